"""A page's header as numeric HDF5 attributes. Those that have their usual value are left out."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from fractions import Fraction
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from ccs_cli.container.hdf5 import Node, numbers
from ccs_cli.errors import FormatError
from ccs_cli.images.picture import SAMPLE_TYPES
from ccs_cli.images.planes import EIGHT_BIT, needs_integers
from ccs_cli.limits import MAX_NUMBERS

FORMAT_VERSION = 3
MOST_SEED = 2**32
_MOST_SHARES = 256
_KINDS = (None, "gaussian", "binary", "hadamard", "walsh", "fourier")  # by their number in the file
ORDERINGS = "zigzag", "sequency", "cake-cutting", "natural", "diagonal"  # of Walsh patterns, likewise
_WAYS_TO_SHOW = {"walsh": (0, 1, 2), "fourier": (3, 4)}
NOT_TAKEN = 255  # in a map of noise
MOST_ROWS_PER_PIXEL = 4  # of a page that is not plain, and so may be far smaller than what it unpacks to


class Origin(IntEnum):
    """Where the measurements come from. An imported scene has no limits to its values, only a range for viewing."""

    IMAGE = 0
    IMPORTED_WITH_RANGE = 1
    IMPORTED = 2  # its range is an estimate


@dataclass(frozen=True)
class MatrixNote:
    """`kind` and `seed` make a seeded matrix again. `lengths` and `sums`, if given, are those of the rows.

    Walsh and Fourier patterns are `shown` in one of the ways that operators/transform.py names.
    """

    kind: str | None = None
    seed: int = 0
    origin: Origin = Origin.IMAGE
    lengths: tuple[float, ...] = field(default=(), repr=False)
    sums: tuple[float, ...] = field(default=(), repr=False)
    ordering: str | None = None
    shown: int = 0

    def describe(self, grid: "Grid") -> str:
        cells = f"blocks of {grid.block}" if grid.stride else "the whole scene"
        if self.kind not in _WAYS_TO_SHOW:
            return f"a matrix for {cells}" + (f", {self.kind} with seed {self.seed}" if self.kind else "")
        way = ("of -1 and 1", "of 0 and 1", "in pairs", "in 3 phase steps", "in 4 phase steps")[self.shown]
        return f"{self.kind} patterns {way} for {cells}" + (f", in {self.ordering} order" if self.ordering else "")


class Readings(NamedTuple):
    """What `import` was told of a sensor's readings, or found in them. Levels are in their own units."""

    origin: Origin
    noise: float = 0.0  # the sigma of a usual one
    is_estimate: bool = False
    drift: float = 0.0  # of the lamp from its mean, at most; it was divided out
    dark: float = 0.0  # the level that was subtracted
    is_points: bool = False  # whether the scene is a few bright pixels, which total variation finds best

    def describe(self) -> str:
        amount = f"noise of sigma {self.noise:.3g}" if self.noise else "no noise"
        parts = [f"{amount} ({'estimated' if self.is_estimate else 'stated'})"]
        parts += [f"a drift of {self.drift:.2%} removed"] * bool(self.drift)
        parts += [f"a dark level of {self.dark:.4g} removed"] * bool(self.dark)
        parts += ["a scene of a few points"] * self.is_points
        return ", ".join(parts)


def _write_note(node: Node, note: MatrixNote) -> None:
    """Adds the note's attributes to a page."""
    node.attrs["matrix"] = np.array([_KINDS.index(note.kind), note.seed, note.origin], "<u8")
    if note.lengths:
        node.attrs["row_scales"] = np.array([note.lengths, note.sums], "<f4")
    if note.kind in _WAYS_TO_SHOW:
        node.attrs["patterns"] = np.array([ORDERINGS.index(note.ordering or ORDERINGS[0]), note.shown], "u1")


def _read_note(node: Node) -> MatrixNote | None:
    """None for a page of any other operator."""
    if "matrix" not in node.attrs:
        return None
    values = numbers(node, "matrix", (3,))
    limits = len(_KINDS) - 1, MOST_SEED, max(Origin)
    if any(value % 1 or not 0 <= value <= most for value, most in zip(values, limits, strict=True)):
        raise FormatError("the attribute 'matrix' has an impossible value")
    kind, seed, origin = map(int, values)
    rows = int(numbers(node, "rows", (1, 3))[0])
    scales = numbers(node, "row_scales", (2 * rows,), [])
    note = MatrixNote(_KINDS[kind], seed, Origin(origin), tuple(scales[:rows]), tuple(scales[rows:]))
    if note.kind not in _WAYS_TO_SHOW:
        return note
    ordering, shown = _whole(node, "patterns", (2,), np.inf, least=0)
    if ordering >= len(ORDERINGS) or shown not in _WAYS_TO_SHOW[note.kind]:
        raise FormatError("the attribute 'patterns' has an impossible value")
    return replace(note, ordering=ORDERINGS[ordering] if note.kind == "walsh" else None, shown=shown)


MAX_LEVELS = 1e6  # no step, sigma or measurement in grey levels comes near this
LARGEST_BLOCK = 128  # its side
# One attribute in place of five, which spares a small file 270 bytes: size, operator, rows, step and taken.
_BRIEF = struct.Struct("<II8sHHfQf")
_SAMPLE_KINDS = "uif"  # numbered from 1, as in TIFF
Sensing = Literal["fixed", "adaptive", "every row"]


class Grid(NamedTuple):
    """An image is mirrored out to a multiple of `block`, and measured once per `stride` × `stride` pixels.

    With a stride of 0, the whole scene is one cell.
    """

    block: int = 16
    stride: int = 16
    ordered: bool = True  # whether the first rows alone make a lower ratio

    @property
    def covers_scene(self) -> bool:
        """Whether the whole scene is one cell."""
        return self.stride == 0

    def cell_shape(self, height: int, width: int) -> tuple[int, int]:
        """The height and width of one cell in an image of that size, in pixels."""
        return self.padded(height, width) if self.covers_scene else (self.stride, self.stride)

    def padded(self, height: int, width: int) -> tuple[int, int]:
        return height + -height % self.block, width + -width % self.block

    def cells(self, height: int, width: int) -> tuple[int, int]:
        """Height and width of a row of measurements."""
        height, width = self.padded(height, width)
        return (height // self.stride, width // self.stride) if self.stride else (1, 1)

    def cell_area(self, height: int, width: int) -> int:
        return self.stride**2 or math.prod(self.padded(height, width))


class Selection(NamedTuple):
    """Of a page whose measurements were chosen: how many were taken, and the threshold of their predicted size."""

    taken: int
    threshold: float


@dataclass(frozen=True)
class Header:
    """A page's description. `rows`, `steps` and `noise` have one entry per plane: Y, or Y, Cb and Cr."""

    height: int
    width: int
    operator: str
    rows: tuple[int, ...]
    steps: tuple[float, ...]  # all 0 in a plain file
    noise: tuple[float, ...]
    grid: Grid = field(default_factory=Grid)
    dtype: str = "uint8"
    value_range: tuple[float, float] = (0, 255)  # the sample values that grey levels 0 and 255 stand for
    selection: Selection | None = None  # None if every cell has the same rows
    matrix: MatrixNote | None = field(default=None, kw_only=True)  # if a block matrix sensed the page
    shares: tuple[int, ...] = field(default=(), kw_only=True)  # of each band of each plane, if they were mixed
    readings: Readings | None = field(default=None, kw_only=True)  # if they were imported
    # A byte for each measurement, if they differ in noise: half octaves above `noise`, or NOT_TAKEN.
    noise_map: bytes = field(default=b"", kw_only=True, repr=False)
    channel: int = field(default=0, kw_only=True)  # 1, 2 or 3 if the page is only the red, green or blue of a picture

    @property
    def begins_picture(self) -> bool:
        return self.channel <= 1

    @property
    def plain(self) -> bool:
        return not any(self.steps)

    @property
    def origin(self) -> Origin:
        source = self.readings or self.matrix
        return source.origin if source else Origin.IMAGE

    @property
    def unbounded(self) -> bool:
        """Whether samples may lie outside `value_range`, as in a scene that was measured outside ccs."""
        return self.origin != Origin.IMAGE and self.dtype == "float32"

    @property
    def eight_bit(self) -> bool:
        """Whether rounded grey levels are the samples themselves."""
        return self.dtype == "uint8" and self.value_range == EIGHT_BIT

    @property
    def cells(self) -> tuple[int, int]:
        return self.grid.cells(self.height, self.width)

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.taken, self.places)

    @property
    def places(self) -> int:
        """The samples of all planes, once they are padded to whole blocks."""
        return len(self.rows) * math.prod(self.grid.padded(self.height, self.width))

    @property
    def taken(self) -> int:
        if self.selection:
            return self.selection.taken
        return sum(self.rows) * math.prod(self.cells) - self.noise_map.count(NOT_TAKEN)

    @property
    def threshold(self) -> float:
        return self.selection.threshold if self.selection else 0.0

    @property
    def every_row(self) -> bool:
        """Whether the page holds a whole transform, and so is not compressed sensing."""
        return self.selection is not None and self.taken == self.places

    @property
    def sensing(self) -> Sensing:
        return "every row" if self.every_row else "adaptive" if self.selection else "fixed"

    def to_record(self) -> dict[str, Any]:
        """As plain data, for JSON."""
        note = self.matrix and {
            "kind": self.matrix.kind,
            "seed": self.matrix.seed,
            "imported": bool(self.origin),
            "ordering": self.matrix.ordering,
            "shown": self.matrix.shown,
        }
        selection = self.selection and self.selection._asdict()
        readings = self.readings and self.readings._asdict()
        parts = {"grid": self.grid._asdict(), "matrix": note, "selection": selection, "readings": readings}
        return asdict(self) | parts | {"noise_map": bool(self.noise_map)}

    def describe(self) -> Iterator[str]:
        """What was measured, in lines of words."""
        if self.matrix:
            yield self.matrix.describe(self.grid)
        if self.readings:
            yield f"readings with {self.readings.describe()}"
        if missing := self.noise_map.count(NOT_TAKEN):
            yield f"{missing:,} measurements were not taken"
        if self.sensing == "adaptive":
            yield f"{self.taken:,} measurements, at a threshold of about {self.threshold:.3g}"
        for plane, rows, step, noise in zip(("Y", "Cb", "Cr"), self.rows, self.steps, self.noise, strict=False):
            yield f"{plane:2} {rows:3} rows, step {step:.4g}, noise {noise:g}"


def pixel_count(headers: Iterable[Header]) -> int:
    """Of all pictures together."""
    return sum(header.height * header.width for header in headers if header.begins_picture)


def by_picture(headers: Sequence[Header]) -> list[slice]:
    """The pages of each picture: one, or its red, green and blue."""
    starts = [index for index, header in enumerate(headers) if header.begins_picture]
    pictures = [slice(start, stop) for start, stop in pairwise([0, *starts[1:], len(headers)])]
    for pages in (headers[picture] for picture in pictures):
        kinds = [(header.channel, len(header.rows)) for header in pages]
        alike = len({(header.height, header.width, header.dtype) for header in pages}) == 1
        if not (alike and kinds in ([(0, 1)], [(0, 3)], [(1, 1), (2, 1), (3, 1)])):
            raise FormatError("the attribute 'channel' does not fit the pages")
    return pictures


def overall_ratio(headers: Sequence[Header]) -> Fraction:
    """Measurements over colour samples, for all pages together."""
    return Fraction(sum(header.taken for header in headers), sum(header.places for header in headers))


def _as_brief(header: Header) -> np.ndarray:
    luma_rows, chroma_rows = (*header.rows, 0)[:2]
    fields = header.height, header.width, bytes.fromhex(header.operator), luma_rows, chroma_rows, header.steps[0]
    return np.frombuffer(_BRIEF.pack(*fields, header.taken, header.threshold), "u1")


def _write_in_full(node: Node, header: Header) -> None:
    attributes = node.attrs
    attributes["size"] = np.array([header.height, header.width], "<u4")
    attributes["operator"] = np.frombuffer(bytes.fromhex(header.operator), "u1")
    attributes["rows"] = np.array(header.rows, "<u2" if header.grid.stride and max(header.rows) < 2**16 else "<u4")
    if not header.plain:
        attributes["step"] = np.array(header.steps, "<f4")
    if header.selection:
        attributes["taken"] = np.array(header.selection, "<f8")


def write_header(node: Node, header: Header, coder: int, page_count: int) -> None:
    attributes = node.attrs
    attributes["ccs"] = np.array([FORMAT_VERSION, page_count, coder], "<u2")
    if header.selection and not header.plain:
        attributes["brief"] = _as_brief(header)
    else:
        _write_in_full(node, header)
    if header.plain or any(header.noise):
        attributes["noise"] = np.array(header.noise, "<f4")
    if not header.grid.ordered:
        attributes["grid"] = np.array(header.grid[:2], "u1")
    if header.matrix:
        _write_note(node, header.matrix)
    if header.readings:
        attributes["readings"] = np.array(header.readings, "<f8")
    if header.noise_map:
        attributes["noise_map"] = np.frombuffer(header.noise_map, "u1")
    if header.shares:
        attributes["shares"] = np.array(header.shares, "<u2")
    if header.channel:
        attributes["channel"] = np.uint8(header.channel)
    if header.dtype != "uint8":
        dtype = np.dtype(header.dtype)
        attributes["sample"] = np.array([_SAMPLE_KINDS.index(dtype.kind) + 1, 8 * dtype.itemsize], "u1")
    if header.value_range != (0, 255):
        exact = needs_integers(header.value_range)
        attributes["range"] = np.array(header.value_range, header.dtype if exact else "<f8")


def _whole(node: Node, name: str, lengths: Sequence[int], most: float, least: int = 1) -> list[int]:
    values = numbers(node, name, lengths)
    if any(value % 1 or not least <= value <= most for value in values):
        raise FormatError(f"the attribute '{name}' has an impossible value")
    return [int(value) for value in values]


def _levels(node: Node, name: str, planes: int) -> tuple[float, ...]:
    values = numbers(node, name, (planes,), [0.0] * planes)
    if min(values) < 0 or max(values) > MAX_LEVELS:
        raise FormatError(f"the attribute '{name}' has an impossible value")
    return tuple(map(float, values))


def read_version(first: Node) -> int:
    """The format version of the file whose first page is `first`."""
    if first is None or "ccs" not in first.attrs:
        raise FormatError("an HDF5 file, but not a .ccs file")
    version = numbers(first, "ccs", tuple(range(1, 9)))[0]
    if version > FORMAT_VERSION:
        raise FormatError(f"format version {version:g} is newer than this ccs reads; upgrade ccs")
    return _whole(first, "ccs", (2, 3), np.inf, least=0)[0]


def read_page_count(first: Node) -> int:
    """The number of pages that the file declares, once its version is known to be readable."""
    read_version(first)
    return _whole(first, "ccs", (2, 3), np.inf, least=0)[1]


def read_coder(node: Node, header: Header) -> int:
    """The number of a packed page's entropy coder. Before version 3 it follows from the header."""
    named = numbers(node, "ccs", (2, 3), [])[2:]
    return int(named[0]) if named else 2 if header.selection else 1


def _read_grid(node: Node) -> Grid:
    if "grid" not in node.attrs and "matrix" not in node.attrs:
        return Grid()
    block, stride = _whole(node, "grid", (2,), LARGEST_BLOCK, least=0)
    if not block or (stride and not (block == stride > 1 if "matrix" in node.attrs else block % stride == 0)):
        raise FormatError("the attribute 'grid' has an impossible value")
    return Grid(block, stride, ordered=False)


def range_fits(dtype: str, low: float, high: float) -> bool:
    bounds = np.finfo(dtype) if dtype.startswith("float") else np.iinfo(dtype)
    return float(bounds.min) <= low <= high <= float(bounds.max) and high - low < np.inf


def _read_samples(node: Node) -> tuple[str, tuple[float, float]]:
    kind, bits = _whole(node, "sample", (2,), 64) if "sample" in node.attrs else (1, 8)
    dtype = {1: "uint", 2: "int", 3: "float"}.get(kind, "") + str(bits)
    if dtype not in SAMPLE_TYPES:
        raise FormatError("the attribute 'sample' has an impossible value")
    low, high = numbers(node, "range", (2,), [0, 255])
    if not range_fits(dtype, low, high):
        raise FormatError("the attribute 'range' does not fit the sample type")
    return dtype, (low, high)


def _with_selection(header: Header, taken: float, threshold: float) -> Header:
    possible = 0 < taken <= header.places and 0 <= threshold <= MAX_LEVELS
    if taken % 1 or not (possible and header.grid.ordered):
        raise FormatError("the number of measurements taken, or their threshold, has an impossible value")
    return replace(header, selection=Selection(int(taken), float(threshold)))


def _read_brief(node: Node) -> Header:
    brief = bytes(_whole(node, "brief", (_BRIEF.size,), 255, least=0))
    height, width, operator, luma_rows, chroma_rows, step, taken, threshold = _BRIEF.unpack(brief)
    rows = (luma_rows, chroma_rows, chroma_rows) if chroma_rows else (luma_rows,)
    if not (min(rows) > 0 and max(rows) <= Grid().stride ** 2 and 0 < step <= MAX_LEVELS):
        raise FormatError("the attribute 'brief' has an impossible value")
    noise, steps = _levels(node, "noise", len(rows)), (step,) * len(rows)
    header = Header(height, width, operator.hex(), rows, steps, noise, Grid(), *_read_samples(node))
    return _with_selection(header, taken, threshold)


def _most_rows(node: Node, grid: Grid, height: int, width: int) -> int:
    """Only a user's matrix has more rows than a cell has pixels."""
    area = grid.cell_area(height, width)
    if "matrix" not in node.attrs:
        return area
    if_plain = 0 if "step" in node.attrs else MAX_NUMBERS // max(area, math.prod(grid.cells(height, width)))
    return max(MOST_ROWS_PER_PIXEL * area, if_plain)


def _with_readings(node: Node, header: Header) -> Header:
    origin, noise, is_estimate, drift, dark, is_points = numbers(node, "readings", (6,))
    if origin not in (1, 2) or not {is_estimate, is_points} <= {0, 1} or min(noise, drift) < 0:
        raise FormatError("the attribute 'readings' has an impossible value")
    readings = Readings(Origin(int(origin)), noise, bool(is_estimate), drift, dark, bool(is_points))
    header = replace(header, readings=readings)
    if "noise_map" not in node.attrs:
        return header
    stored = node.attrs.get_id("noise_map")
    if stored.shape != (header.taken,) or stored.dtype != np.uint8 or len(header.rows) > 1 or not header.matrix:
        raise FormatError("the attribute 'noise_map' does not fit the measurements")
    return replace(header, noise_map=node.attrs["noise_map"].tobytes())


def _read_in_full(node: Node) -> Header:
    height, width = _whole(node, "size", (2,), np.inf)
    operator, grid = bytes(_whole(node, "operator", (8,), 255, least=0)).hex(), _read_grid(node)
    rows = tuple(_whole(node, "rows", (1, 3), _most_rows(node, grid, height, width)))
    steps, noise = _levels(node, "step", len(rows)), _levels(node, "noise", len(rows))
    header = Header(height, width, operator, rows, steps, noise, grid, *_read_samples(node), matrix=_read_note(node))
    if "readings" in node.attrs:
        header = _with_readings(node, header)
    if "shares" in node.attrs:
        header = replace(header, shares=tuple(_whole(node, "shares", range(1, _MOST_SHARES), np.inf, least=0)))
    return _with_selection(header, *numbers(node, "taken", (2,))) if "taken" in node.attrs else header


def read_header(node: Node) -> Header:
    header = _read_brief(node) if "brief" in node.attrs else _read_in_full(node)
    return replace(header, channel=_whole(node, "channel", (1,), 3)[0]) if "channel" in node.attrs else header
