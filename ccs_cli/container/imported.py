"""What a page records about the laboratory readings that it was imported from.

formats/matrices.md defines the attributes `readings`, `notices` and `view_range`, which store it.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ccs_cli.container import hdf5

# The length of all the notices of a page together, in bytes of UTF-8: a limit that we picked.
_MOST_NOTICE_BYTES = 4096


class Origin(IntEnum):
    """Where a page's measurements come from. The numbers are those in the file.

    The values of an imported scene have no limits. Its range only says how to view it.
    """

    IMAGE = 0  # ccs sensed an image
    IMPORTED_WITH_RANGE = 1  # the user gave the range
    IMPORTED = 2  # ccs estimated the range


class Readings(NamedTuple):
    """What `import` was told of the readings, or found in them. Levels are in their own units."""

    origin: Origin
    noise: float = 0.0  # the sigma of a typical reading
    is_estimate: bool = False  # whether ccs estimated that sigma; otherwise the user stated it
    drift: float = 0.0  # the lamp's largest relative change from its mean; it was divided out
    dark: float = 0.0  # the dark level that was subtracted
    is_points: bool = False  # whether ccs 0.3.0 took the scene for a few bright pixels
    is_measured: bool = (
        False  # whether an estimate comes from redundant readings, and so is a bound
    )
    notices: tuple[str, ...] = ()  # what `import` chose or removed, in words
    view_range: tuple[float, float] | None = None  # black and white for all frames of a stack

    @property
    def version(self) -> int:
        """The oldest format version that can hold this record."""
        return 4 if self.is_measured or self.notices or self.view_range else 3

    def describe(self) -> str:
        """The record in words, for `ccs info`. Notices, if any, tell of drift and dark level."""
        amount = f"noise of sigma {self.noise:.3g}" if self.noise else "no noise"
        parts = [f"{amount} ({'estimated' if self.is_estimate else 'stated'})"]
        if not self.notices:
            parts += [f"a drift of {self.drift:.2%} removed"] if self.drift else []
            parts += [f"a dark level of {self.dark:.4g} removed"] if self.dark else []
        parts += ["a scene of a few points"] if self.is_points else []
        return ", ".join(parts)


def write_readings(node: hdf5.Node, readings: Readings) -> None:
    """Stores the record in the attributes of a page."""
    origin, noise, is_estimate, drift, dark, is_points, is_measured, notices, view_range = readings
    numbers = origin, noise, is_estimate + is_measured, drift, dark, is_points
    node.attrs["readings"] = np.array(numbers, "<f8")
    if notices:
        node.attrs["notices"] = np.frombuffer("\n".join(notices).encode(), "u1")
    if view_range:
        node.attrs["view_range"] = np.array(view_range, "<f8")


def _read_notices(node: hdf5.Node) -> tuple[str, ...]:
    codes = hdf5.numbers(node, "notices", range(_MOST_NOTICE_BYTES + 1), [])
    if not set(codes) <= set(range(256)):
        raise hdf5.impossible("notices")
    notices = bytes(map(int, codes)).decode(errors="replace").splitlines()
    if not all(notice.isprintable() for notice in notices):
        raise hdf5.impossible("notices")
    return tuple(notices)


def read_readings(node: hdf5.Node) -> Readings | None:
    """The record in the attributes of a page, or None if the page has none."""
    if "readings" not in node.attrs:
        return None
    origin, noise, source, drift, dark, is_points = hdf5.numbers(node, "readings", (6,))
    is_imported = origin in (Origin.IMPORTED_WITH_RANGE, Origin.IMPORTED)
    if (
        not is_imported
        or source not in (0, 1, 2)
        or is_points not in (0, 1)
        or min(noise, drift) < 0
    ):
        raise hdf5.impossible("readings")
    readings = Readings(Origin(int(origin)), noise, source > 0, drift, dark, bool(is_points))
    low, high = hdf5.numbers(node, "view_range", (2,), [0, 0])
    view_range = (low, high) if low < high else None
    return readings._replace(
        is_measured=source == 2, notices=_read_notices(node), view_range=view_range
    )
