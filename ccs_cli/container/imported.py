"""What a page records about the laboratory readings that it was imported from.

formats/matrices.md defines the attribute `readings`, in which this is stored.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ccs_cli.container import hdf5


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
    is_points: bool = False  # whether the scene is a few bright pixels, which `tv` decodes best

    @property
    def version(self) -> int:
        """The oldest format version that can hold this record."""
        return 3

    def describe(self) -> str:
        """The record in words, for `ccs info`."""
        amount = f"noise of sigma {self.noise:.3g}" if self.noise else "no noise"
        parts = [f"{amount} ({'estimated' if self.is_estimate else 'stated'})"]
        parts += [f"a drift of {self.drift:.2%} removed"] if self.drift else []
        parts += [f"a dark level of {self.dark:.4g} removed"] if self.dark else []
        parts += ["a scene of a few points"] if self.is_points else []
        return ", ".join(parts)


def write_readings(node: hdf5.Node, readings: Readings) -> None:
    """Stores the record in the attributes of a page."""
    node.attrs["readings"] = np.array(readings, "<f8")


def read_readings(node: hdf5.Node) -> Readings | None:
    """The record in the attributes of a page, or None if the page has none."""
    if "readings" not in node.attrs:
        return None
    origin, noise, is_estimate, drift, dark, is_points = hdf5.numbers(node, "readings", (6,))
    is_imported = origin in (Origin.IMPORTED_WITH_RANGE, Origin.IMPORTED)
    if not is_imported or not {is_estimate, is_points} <= {0, 1} or min(noise, drift) < 0:
        raise hdf5.impossible("readings")
    return Readings(Origin(int(origin)), noise, bool(is_estimate), drift, dark, bool(is_points))
