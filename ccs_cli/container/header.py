"""A page's header: its size, the operator that sensed it, and how it was rounded.

attributes.py stores a header in a file and reads it back.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from ccs_cli.container.imported import Origin, Readings
from ccs_cli.errors import FormatError
from ccs_cli.images.planes import EIGHT_BIT

# Limits that the format sets.
MOST_SEED = 2**32  # of a seeded matrix
LARGEST_BLOCK = 128  # pixels a side
MAX_LEVELS = 1e6  # grey levels; no real step, sigma or measurement comes near this
MOST_ROWS_PER_PIXEL = 4  # in a packed page, which may unpack to far more than its own size

# In a map of noise, this byte marks a measurement that was not taken.
NOT_TAKEN = 255
# The orders of Walsh patterns. A file names one by its index here.
ORDERINGS = "zigzag", "sequency", "cake-cutting", "natural", "diagonal"
# The orders and the kinds of patterns that need version 4 of the format.
_SINCE_VERSION_4 = {"natural", "diagonal", "gsm"}
# How a projector showed named patterns. A file names a way by its index here.
_WAYS_SHOWN = "of -1 and 1", "of 0 and 1", "in pairs", "in 3 phase steps", "in 4 phase steps"
# The kinds of named patterns, each with the indices of the ways in which it can be shown.
WAYS_TO_SHOW = {"gsm": (0, 1, 2), "walsh": (0, 1, 2), "fourier": (3, 4)}

Sensing = Literal["fixed", "adaptive", "every row"]


class Grid(NamedTuple):
    """How an operator divides an image into cells, each of which gets one measurement per row.

    The image is first mirrored out to a multiple of `block` pixels. A cell is then a square of
    `stride` pixels a side, or the whole scene, which a file marks with a stride of 0.
    """

    block: int = 16
    stride: int = 16
    ordered: bool = True  # whether the first rows alone make a lower ratio

    @property
    def covers_scene(self) -> bool:
        """Whether the whole scene is one cell."""
        return self.stride == 0

    def padded(self, height: int, width: int) -> tuple[int, int]:
        """The size of an image once it is mirrored out to whole blocks, in pixels."""
        return height + -height % self.block, width + -width % self.block

    def cell_shape(self, height: int, width: int) -> tuple[int, int]:
        """The height and width of one cell in an image of that size, in pixels."""
        return self.padded(height, width) if self.covers_scene else (self.stride, self.stride)

    def cell_area(self, height: int, width: int) -> int:
        """The number of pixels in one cell of an image of that size."""
        return math.prod(self.cell_shape(height, width))

    def cells(self, height: int, width: int) -> tuple[int, int]:
        """The number of cells down and across an image of that size."""
        cell_height, cell_width = self.cell_shape(height, width)
        height, width = self.padded(height, width)
        return height // cell_height, width // cell_width


@dataclass(frozen=True)
class MatrixNote:
    """What a page records about the matrix that sensed it."""

    kind: str | None = None  # None for a user's own matrix, which the file does not hold
    seed: int = 0  # with `kind`, it makes a seeded matrix again
    origin: Origin = Origin.IMAGE  # as format version 2 has it; `Header.origin` is the one to use
    lengths: tuple[float, ...] = field(default=(), repr=False)  # the L2 norm of each row, if known
    sums: tuple[float, ...] = field(default=(), repr=False)  # the sum of each row, if known
    ordering: str | None = None  # of Walsh patterns: one of ORDERINGS
    shown: int = 0  # how named patterns were shown: an index that WAYS_TO_SHOW allows

    def describe(self, grid: Grid) -> str:
        """The matrix in words, for `ccs info`."""
        cells = "the whole scene" if grid.covers_scene else f"blocks of {grid.block}"
        if self.kind not in WAYS_TO_SHOW:
            seeded = f", {self.kind} with seed {self.seed}" if self.kind else ""
            return f"a matrix for {cells}{seeded}"
        order = f", in {self.ordering} order" if self.ordering else ""
        return f"{self.kind} patterns {_WAYS_SHOWN[self.shown]} for {cells}{order}"


class Selection(NamedTuple):
    """What adaptive sensing chose for a page."""

    taken: int  # the number of measurements
    threshold: float  # grey levels; about the least predicted size of a measurement that was taken


@dataclass(frozen=True)
class Header:
    """The description of a page.

    `rows`, `steps` and `noise` have one entry for each plane: Y alone, or Y, Cb and Cr.
    """

    height: int
    width: int
    operator: str  # its digest, in hexadecimal
    rows: tuple[int, ...]  # how many of the operator's rows are used
    steps: tuple[float, ...]  # grey levels; all 0 on a plain page
    noise: tuple[float, ...]  # the sigma of a measurement before rounding, in grey levels
    grid: Grid = field(default_factory=Grid)
    dtype: str = "uint8"  # of the image's samples
    value_range: tuple[float, float] = EIGHT_BIT  # the samples that grey levels 0 and 255 stand for
    selection: Selection | None = None  # None for fixed sensing
    matrix: MatrixNote | None = field(default=None, kw_only=True)  # if a matrix sensed the page
    # If the model `global` sensed the page: the share of each band that it measured, by plane.
    shares: tuple[int, ...] = field(default=(), kw_only=True)
    readings: Readings | None = field(default=None, kw_only=True)  # if the page was imported
    # If measurements differ in noise, a byte b for each: its sigma is `noise` × √2 to the power b,
    # unless b is NOT_TAKEN.
    noise_map: bytes = field(default=b"", kw_only=True, repr=False)
    # 1, 2 or 3 if the page is only the red, the green or the blue of a picture.
    channel: int = field(default=0, kw_only=True)

    @property
    def version(self) -> int:
        """The format version that a file with this page declares: 3, unless the page needs 4."""
        if self.matrix and {self.matrix.kind, self.matrix.ordering} & _SINCE_VERSION_4:
            return 4
        return self.readings.version if self.readings else 3

    @property
    def begins_picture(self) -> bool:
        """Whether the page is a whole picture, or the first of a picture's three channels."""
        return self.channel <= 1

    @property
    def plain(self) -> bool:
        """Whether the measurements are stored as floats, with no rounding and no entropy coder."""
        return not any(self.steps)

    @property
    def origin(self) -> Origin:
        """Whether the page was sensed from an image, or imported."""
        source = self.readings or self.matrix
        return source.origin if source else Origin.IMAGE

    @property
    def unbounded(self) -> bool:
        """Whether samples may lie outside `value_range`, as those of an imported scene may."""
        return self.origin != Origin.IMAGE and self.dtype == "float32"

    @property
    def eight_bit(self) -> bool:
        """Whether rounded grey levels are the samples themselves."""
        return self.dtype == "uint8" and self.value_range == EIGHT_BIT

    @property
    def cells(self) -> tuple[int, int]:
        """The number of cells down and across."""
        return self.grid.cells(self.height, self.width)

    @property
    def places(self) -> int:
        """The number of samples in all planes, once they are padded to whole blocks."""
        return len(self.rows) * math.prod(self.grid.padded(self.height, self.width))

    @property
    def taken(self) -> int:
        """The number of measurements in all planes."""
        if self.selection:
            return self.selection.taken
        return sum(self.rows) * math.prod(self.cells) - self.noise_map.count(NOT_TAKEN)

    @property
    def ratio(self) -> Fraction:
        """The sampling ratio: measurements per sample."""
        return Fraction(self.taken, self.places)

    @property
    def threshold(self) -> float:
        """The threshold of adaptive sensing in grey levels, or 0 for fixed sensing."""
        return self.selection.threshold if self.selection else 0.0

    @property
    def every_row(self) -> bool:
        """Whether the page holds a whole transform, and so is not compressed sensing."""
        return self.selection is not None and self.taken == self.places

    @property
    def sensing(self) -> Sensing:
        """The kind of sensing, as results and `ccs info` name it."""
        return "every row" if self.every_row else "adaptive" if self.selection else "fixed"

    def to_record(self) -> dict[str, Any]:
        """The header as plain data, for JSON."""
        note = self.matrix and {
            "kind": self.matrix.kind,
            "seed": self.matrix.seed,
            "imported": bool(self.origin),
            "ordering": self.matrix.ordering,
            "shown": self.matrix.shown,
        }
        return asdict(self) | {
            "grid": self.grid._asdict(),
            "matrix": note,
            "selection": self.selection and self.selection._asdict(),
            "readings": self.readings and self.readings._asdict(),
            "noise_map": bool(self.noise_map),
        }

    def describe(self) -> Iterator[str]:
        """What was measured, as lines for `ccs info`."""
        if self.matrix:
            yield self.matrix.describe(self.grid)
        if self.readings:
            yield f"readings with {self.readings.describe()}"
            yield from (f"note: {notice}" for notice in self.readings.notices)
        if missing := self.noise_map.count(NOT_TAKEN):
            yield f"{missing:,} measurements were not taken"
        if self.sensing == "adaptive":
            yield f"{self.taken:,} measurements, at a threshold of about {self.threshold:.3g}"
        planes = zip(("Y", "Cb", "Cr"), self.rows, self.steps, self.noise, strict=False)
        for plane, rows, step, noise in planes:
            yield f"{plane:2} {rows:3} rows, step {step:.4g}, noise {noise:g}"


def range_fits(dtype: str, low: float, high: float) -> bool:
    """Whether `low` to `high` can be the `value_range` of samples of that type."""
    bounds = np.finfo(dtype) if dtype.startswith("float") else np.iinfo(dtype)
    return float(bounds.min) <= low <= high <= float(bounds.max) and high - low < np.inf


def pixel_count(headers: Iterable[Header]) -> int:
    """The number of pixels in all pictures together."""
    return sum(header.height * header.width for header in headers if header.begins_picture)


def overall_ratio(headers: Sequence[Header]) -> Fraction:
    """The sampling ratio of all pages together."""
    taken = sum(header.taken for header in headers)
    return Fraction(taken, sum(header.places for header in headers))


def _is_one_picture(headers: Sequence[Header]) -> bool:
    """Whether the pages are one whole picture, or the red, green and blue of one."""
    channels = [header.channel for header in headers]
    forms = {(header.height, header.width, header.dtype) for header in headers}
    are_grey = all(len(header.rows) == 1 for header in headers)
    return channels == [0] or (channels == [1, 2, 3] and len(forms) == 1 and are_grey)


def by_picture(headers: Sequence[Header]) -> list[slice]:
    """For each picture, the slice of `headers` that holds its page, or its three channels."""
    starts = [index for index, header in enumerate(headers) if header.begins_picture]
    pictures = [slice(start, stop) for start, stop in pairwise([0, *starts[1:], len(headers)])]
    if not all(_is_one_picture(headers[picture]) for picture in pictures):
        raise FormatError("the attribute 'channel' does not fit the pages")
    return pictures
