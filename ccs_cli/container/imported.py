"""What a page records about the laboratory readings that it was imported from.

formats/matrices.md defines the attributes `readings`, `notices` and `view_range`, which store it.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ccs_cli.container import hdf5

# The length of all the notices of a page together, in bytes of UTF-8: the format's limit.
_MAX_NOTICE_BYTES = 4096
# Where the sigma of the readings comes from, by its number in a file.
_SOURCES_OF_SIGMA = _STATED, _GUESSED, _MEASURED = 0, 1, 2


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
    is_points: bool = False  # whether the scene is a few bright pixels; only ccs 0.3.0 sets it
    # Whether that estimate comes from redundant readings, such as the totals of pairs. If not, it
    # is a guess from the last patterns, which see detail too, so it tends to be too high.
    is_measured: bool = False
    notices: tuple[str, ...] = ()  # what `import` chose or removed, in words
    view_range: tuple[float, float] | None = None  # black and white for all frames of a stack

    @property
    def version(self) -> int:
        """The oldest format version that can hold this record."""
        return 4 if self.is_measured or self.notices or self.view_range else 3

    def describe(self) -> str:
        """The record in words, for `ccs info`. Notices, if any, tell of drift and dark level."""
        bound = "up to " if self.is_estimate and not self.is_measured else ""
        amount = f"noise of sigma {bound}{self.noise:.3g}" if self.noise else "no noise"
        parts = [f"{amount} ({'estimated' if self.is_estimate else 'stated'})"]
        if not self.notices:
            parts += [f"a drift of {self.drift:.2%} removed"] if self.drift else []
            parts += [f"a dark level of {self.dark:.4g} removed"] if self.dark else []
        parts += ["a scene of a few points"] if self.is_points else []
        return ", ".join(parts)


def write_readings(node: hdf5.Node, readings: Readings) -> None:
    """Stores the record in the attributes of a page."""
    origin, noise, is_estimate, drift, dark, is_points, is_measured, notices, view_range = readings
    source = _MEASURED if is_measured else _GUESSED if is_estimate else _STATED
    numbers = origin, noise, source, drift, dark, is_points
    node.attrs["readings"] = np.array(numbers, "<f8")
    if notices:
        node.attrs["notices"] = np.frombuffer("\n".join(notices).encode()[:_MAX_NOTICE_BYTES], "u1")
    if view_range:
        node.attrs["view_range"] = np.array(view_range, "<f8")


def _read_notices(node: hdf5.Node) -> tuple[str, ...]:
    """The lines of the attribute `notices`. None of them can steer a terminal."""
    codes = hdf5.integers(node, "notices", range(_MAX_NOTICE_BYTES + 1), most=255, default=[])
    notices = bytes(codes).decode(errors="replace").splitlines()
    if not all(notice.isprintable() for notice in notices):
        raise hdf5.impossible("notices")
    return tuple(notices)


def read_readings(node: hdf5.Node) -> Readings | None:
    """The record in the attributes of a page, or None if the page has none."""
    if "readings" not in node.attrs:
        return None
    origin, noise, source, drift, dark, is_points = hdf5.numbers(node, "readings", (6,))
    is_imported = origin in (Origin.IMPORTED_WITH_RANGE, Origin.IMPORTED)
    are_choices_known = is_imported and source in _SOURCES_OF_SIGMA and is_points in (0, 1)
    if not are_choices_known or min(noise, drift) < 0:
        raise hdf5.impossible("readings")
    low, high = hdf5.numbers(node, "view_range", (2,), [0, 0])
    return Readings(
        Origin(int(origin)),
        noise,
        is_estimate=source != _STATED,
        drift=drift,
        dark=dark,
        is_points=bool(is_points),
        is_measured=source == _MEASURED,
        notices=_read_notices(node),
        view_range=(low, high) if low < high else None,
    )
