"""How the pages of a microscope's TIFF form arrays, with their axes, pixel sizes and units."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

# The three conventions by which a TIFF describes a stack: ImageJ's, OME's and tifffile's JSON.
STYLES = ("imagej", "ome", "shaped")
_STYLES_WITH_SERIES = ("ome", "shaped")  # these can describe several stacks in one file

# The entries of a description that are kept, under the names that ImageJ and OME give them.
RESOLUTIONS = ("xresolution", "yresolution")  # pixels per unit, from TIFF's own tags
_IMAGEJ_SIZES = ("spacing", "finterval", "fps", "xorigin", "yorigin", "zorigin")
_IMAGEJ_CALIBRATION = ("cf", "c0", "c1", "c2", "c3", "c4")  # a function's number and coefficients
_IMAGEJ_WORDS = ("unit", "yunit", "zunit", "tunit", "vunit", "mode")
_OME_SIZES = ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
_NUMBER_NAMES = (*RESOLUTIONS, *_IMAGEJ_SIZES, *_IMAGEJ_CALIBRATION, *_OME_SIZES)
_WORD_NAMES = (*_IMAGEJ_WORDS, *(f"{name}Unit" for name in _OME_SIZES))

_WORD = re.compile(r"[\w\\/°. -]{1,32}")  # nothing that could end a line or an XML attribute
_AXES = re.compile(r"[A-RT-WZ]{0,16}S?")  # X and Y are the axes within a page

Scale = tuple[tuple[str, float | str], ...]  # (name, value) pairs, sorted by name


def _is_scale_entry(name: Any, value: Any) -> bool:
    """Whether a description's entry is a size or a unit that is kept, with a possible value."""
    if isinstance(value, str):
        return name in _WORD_NAMES and bool(_WORD.fullmatch(value))
    if name not in _NUMBER_NAMES or type(value) not in (int, float):
        return False
    # A resolution must fit TIFF's fraction of two 32-bit integers. Other numbers must be finite.
    return 1e-9 < value < 1e9 if name in RESOLUTIONS else abs(value) < 1e300


def scale_from(description: Mapping[str, Any]) -> Scale:
    """Picks the sizes and units from a description. Names, dates and comments are left behind."""
    return tuple(sorted(entry for entry in description.items() if _is_scale_entry(*entry)))


class Stack(NamedTuple):
    """Says that some pages form an array of `shape`, in C order.

    `axes` has a letter for each dimension: T for time, Z for depth, C for channel, and Q for an
    unnamed one. A last axis S stands for channels that share one TIFF directory. For a single
    page, `axes` and `shape` are empty.
    """

    style: str  # one of STYLES: the convention that it was read in, and is written back in
    axes: str
    shape: tuple[int, ...]
    scale: Scale = ()

    def is_valid(self) -> bool:
        """Whether all fields have values that a TIFF description can hold."""
        return (
            self.style in STYLES
            and isinstance(self.axes, str)
            and bool(_AXES.fullmatch(self.axes))
            and len(self.axes) == len(self.shape)
            and all(type(length) is int and length > 0 for length in self.shape)
            and all(_is_scale_entry(*entry) for entry in self.scale)
        )

    @property
    def page_count(self) -> int:
        return math.prod(self.shape)

    @property
    def pages_per_directory(self) -> int:
        """How many pages share one TIFF directory, as its channels."""
        return self.shape[-1] if self.axes.endswith("S") else 1

    def of_pages(self, count: int) -> "Stack":
        """Returns the stack of `count` of its pages. Unless that is all, only the scale is kept."""
        if count == self.page_count:
            return self
        if count == 1:
            return self._replace(axes="", shape=())
        return self._replace(axes="Q", shape=(count,))

    def channel_of(self, index: int) -> int:
        """Returns the channel that the stack's page `index` belongs to. Both count from 0."""
        position = dict(zip(self.axes, np.unravel_index(index, self.shape), strict=True))
        return int(position.get("C", 0) * self.pages_per_directory + position.get("S", 0))


def find_series(stack_by_page: Sequence[Stack | None]) -> dict[int, Stack]:
    """Finds the stacks that a file's pages form, and returns each by the index of its first page.

    Most files are one stack. A file with several calls them series. The stacks that are returned
    cover every page; if there are none, the pages are loose.
    """
    runs = [(stack, len(list(pages))) for stack, pages in groupby(stack_by_page)]
    series: dict[int, Stack] = {}
    start = 0
    for stack, count in runs:
        if stack is None or stack.style not in _STYLES_WITH_SERIES or count % stack.page_count:
            return {0: stack.of_pages(count)} if stack and len(runs) == 1 else {}
        series |= dict.fromkeys(range(start, start + count, stack.page_count), stack)
        start += count
    return series
