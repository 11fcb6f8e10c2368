"""Stores a page's header as numeric HDF5 attributes, and reads it back with every value checked.

An attribute that has its default value is left out. formats/ccs.md lists them.
"""

import math
import struct
from dataclasses import replace

import numpy as np

from ccs_cli.container.hdf5 import Node, impossible, integers, numbers
from ccs_cli.container.header import (
    LARGEST_BLOCK,
    MAX_LEVELS,
    MOST_ROWS_PER_PIXEL,
    MOST_SEED,
    ORDERINGS,
    WAYS_TO_SHOW,
    Grid,
    Header,
    MatrixNote,
    Selection,
    range_fits,
)
from ccs_cli.container.imported import Origin, read_readings, write_readings
from ccs_cli.container.page import ByRows, ByStages
from ccs_cli.errors import FormatError
from ccs_cli.images.picture import SAMPLE_TYPES
from ccs_cli.images.planes import EIGHT_BIT, needs_integers
from ccs_cli.limits import MAX_NUMBERS

FORMAT_VERSION = 4  # the newest that this release reads
# The kinds of matrix. A file names one by its index here, and None is a user's own.
_KINDS = None, "gaussian", "binary", "hadamard", "walsh", "fourier", "gsm"
# The kinds of sample, by their number in a file, which is also TIFF's.
_SAMPLE_KINDS = {1: "uint", 2: "int", 3: "float"}
# The attribute `brief`: height, width, digest, rows of luma and of chroma, step, measurements taken
# and threshold. On a packed adaptive page it stands for five attributes, which saves 270 bytes.
_BRIEF = struct.Struct("<II8sHHfQf")
_DIGEST_BYTES = 8
# How many numbers an attribute may hold.
_CCS_LENGTHS = 2, 3  # version and pages; from version 3 on, also the coder
_FUTURE_CCS_LENGTHS = range(1, 9)  # so that a newer version is reported as such, not as damage
_SHARES_LENGTHS = range(1, 256)  # far more than the bands of three planes
_PLANE_COUNTS = 1, 3


def _as_brief(header: Header) -> np.ndarray:
    """The bytes of the attribute `brief`."""
    luma_rows, chroma_rows = (*header.rows, 0)[:2]
    digest = bytes.fromhex(header.operator)
    sensing = luma_rows, chroma_rows, header.steps[0], header.taken, header.threshold
    return np.frombuffer(_BRIEF.pack(header.height, header.width, digest, *sensing), "u1")


def _write_in_full(node: Node, header: Header) -> None:
    """Writes the five attributes that `brief` stands for."""
    node.attrs["size"] = np.array([header.height, header.width], "<u4")
    node.attrs["operator"] = np.frombuffer(bytes.fromhex(header.operator), "u1")
    has_many_rows = header.grid.covers_scene or max(header.rows) >= 2**16
    node.attrs["rows"] = np.array(header.rows, "<u4" if has_many_rows else "<u2")
    if not header.plain:
        node.attrs["step"] = np.array(header.steps, "<f4")
    if header.selection:
        node.attrs["taken"] = np.array(header.selection, "<f8")


def _write_matrix_note(node: Node, note: MatrixNote) -> None:
    """Writes the attributes `matrix`, `row_scales` and `patterns`."""
    node.attrs["matrix"] = np.array([_KINDS.index(note.kind), note.seed, note.origin], "<u8")
    if note.lengths:
        node.attrs["row_scales"] = np.array([note.lengths, note.sums], "<f4")
    if note.kind in WAYS_TO_SHOW:
        ordering = ORDERINGS.index(note.ordering) if note.ordering else 0
        node.attrs["patterns"] = np.array([ordering, note.shown], "u1")


def write_header(node: Node, header: Header, coder: int, page_count: int, version: int) -> None:
    """Stores the header of one page in a file of `page_count` pages."""
    node.attrs["ccs"] = np.array([version, page_count, coder], "<u2")
    if header.selection and not header.plain:
        node.attrs["brief"] = _as_brief(header)
    else:
        _write_in_full(node, header)
    if header.plain or any(header.noise):
        node.attrs["noise"] = np.array(header.noise, "<f4")
    if not header.grid.ordered:
        node.attrs["grid"] = np.array([header.grid.block, header.grid.stride], "u1")
    if header.matrix:
        _write_matrix_note(node, header.matrix)
    if header.readings:
        write_readings(node, header.readings)
    if header.noise_map:
        node.attrs["noise_map"] = np.frombuffer(header.noise_map, "u1")
    if header.shares:
        node.attrs["shares"] = np.array(header.shares, "<u2")
    if header.channel:
        node.attrs["channel"] = np.uint8(header.channel)
    if header.dtype != "uint8":
        kind = next(n for n, name in _SAMPLE_KINDS.items() if header.dtype.startswith(name))
        node.attrs["sample"] = np.array([kind, 8 * np.dtype(header.dtype).itemsize], "u1")
    if header.value_range != EIGHT_BIT:
        dtype = header.dtype if needs_integers(header.value_range) else "<f8"
        node.attrs["range"] = np.array(header.value_range, dtype)


def _grey_levels(node: Node, name: str, planes: int) -> tuple[float, ...]:
    """An attribute with a step or a sigma for each plane, which are 0 if it is absent."""
    values = numbers(node, name, (planes,), [0.0] * planes)
    if min(values) < 0 or max(values) > MAX_LEVELS:
        raise impossible(name)
    return tuple(map(float, values))


def read_version(first: Node) -> int:
    """The format version of the file whose first page is `first`. A newer one is refused."""
    if first is None or "ccs" not in first.attrs:
        raise FormatError("an HDF5 file, but not a .ccs file")
    version = numbers(first, "ccs", _FUTURE_CCS_LENGTHS)[0]
    if version > FORMAT_VERSION:
        raise FormatError(f"format version {version:g} is newer than this ccs reads; upgrade ccs")
    return integers(first, "ccs", _CCS_LENGTHS)[0]


def read_page_count(first: Node) -> int:
    """The number of pages that the file declares, once its version is known to be readable."""
    read_version(first)
    return integers(first, "ccs", _CCS_LENGTHS)[1]


def read_coder(node: Node, header: Header) -> int:
    """The number of a packed page's entropy coder. Before version 3 it follows from the header."""
    named = numbers(node, "ccs", _CCS_LENGTHS, [])[2:]
    implied = ByStages if header.selection else ByRows
    return int(named[0]) if named else implied.coder


def _read_grid(node: Node) -> Grid:
    """The page's grid. Without the attribute, it is that of the lattice."""
    is_matrix = "matrix" in node.attrs
    if "grid" not in node.attrs and not is_matrix:
        return Grid()
    block, stride = integers(node, "grid", (2,), most=LARGEST_BLOCK)
    grid = Grid(block, stride, ordered=False)
    # A matrix senses whole blocks. A network may have several cells in a block.
    divides_block = stride > 0 and (block == stride > 1 if is_matrix else block % stride == 0)
    if not block or not (grid.covers_scene or divides_block):
        raise impossible("grid")
    return grid


def _read_samples(node: Node) -> tuple[str, tuple[float, float]]:
    """The type of the image's samples, and their range."""
    kind, bits = integers(node, "sample", (2,), default=[1, 8])
    dtype = f"{_SAMPLE_KINDS.get(kind)}{bits}"
    if dtype not in SAMPLE_TYPES:
        raise impossible("sample")
    low, high = numbers(node, "range", (2,), list(EIGHT_BIT))
    if not range_fits(dtype, low, high):
        raise FormatError("the attribute 'range' does not fit the sample type")
    return dtype, (low, high)


def _read_matrix_note(node: Node, rows: int) -> MatrixNote | None:
    """What the page records about its matrix, or None if another operator sensed it."""
    if "matrix" not in node.attrs:
        return None
    kind, seed, origin = integers(node, "matrix", (3,), most=MOST_SEED)
    if kind >= len(_KINDS) or origin > max(Origin):
        raise impossible("matrix")
    scales = tuple(numbers(node, "row_scales", (2 * rows,), []))
    note = MatrixNote(_KINDS[kind], seed, Origin(origin), scales[:rows], scales[rows:])
    if note.kind not in WAYS_TO_SHOW:
        return note
    index, shown = integers(node, "patterns", (2,))
    if index >= len(ORDERINGS) or shown not in WAYS_TO_SHOW[note.kind]:
        raise impossible("patterns")
    return replace(note, ordering=ORDERINGS[index] if note.kind == "walsh" else None, shown=shown)


def _read_noise_map(node: Node, header: Header) -> bytes:
    """The attribute `noise_map`, which must have a byte for each measurement."""
    stored = node.attrs.get_id("noise_map")
    is_grey_matrix = header.matrix and len(header.rows) == 1
    if not is_grey_matrix or stored.shape != (header.taken,) or stored.dtype != np.uint8:
        raise FormatError("the attribute 'noise_map' does not fit the measurements")
    return node.attrs["noise_map"].tobytes()


def _with_selection(header: Header, taken: float, threshold: float) -> Header:
    """The header of an adaptive page, once its count and its threshold are checked."""
    possible = 0 < taken <= header.places and 0 <= threshold <= MAX_LEVELS
    if taken % 1 or not (possible and header.grid.ordered):
        raise FormatError(
            "the number of measurements taken, or their threshold, has an impossible value"
        )
    return replace(header, selection=Selection(int(taken), float(threshold)))


def _read_brief(node: Node) -> Header:
    """The header of a page that has the attribute `brief`."""
    brief = bytes(integers(node, "brief", (_BRIEF.size,), most=255))
    height, width, digest, luma_rows, chroma_rows, step, taken, threshold = _BRIEF.unpack(brief)
    rows = (luma_rows, chroma_rows, chroma_rows) if chroma_rows else (luma_rows,)
    if not (min(rows) > 0 and max(rows) <= Grid().stride ** 2 and 0 < step <= MAX_LEVELS):
        raise impossible("brief")
    steps = (step,) * len(rows)
    noise = _grey_levels(node, "noise", len(rows))
    header = Header(height, width, digest.hex(), rows, steps, noise, Grid(), *_read_samples(node))
    return _with_selection(header, taken, threshold)


def _row_limit(node: Node, grid: Grid, height: int, width: int) -> int:
    """The most rows that a page may declare. Only a matrix may have more than a cell has pixels."""
    area = grid.cell_area(height, width)
    if "matrix" not in node.attrs:
        return area
    # On a plain page, only the sizes of the matrix and of its measurements set a limit.
    numbers_per_row = max(area, math.prod(grid.cells(height, width)))
    plain_limit = 0 if "step" in node.attrs else MAX_NUMBERS // numbers_per_row
    return max(MOST_ROWS_PER_PIXEL * area, plain_limit)


def _read_in_full(node: Node) -> Header:
    """The header of a page that has no attribute `brief`."""
    height, width = integers(node, "size", (2,), least=1)
    digest = bytes(integers(node, "operator", (_DIGEST_BYTES,), most=255))
    grid = _read_grid(node)
    rows = tuple(integers(node, "rows", _PLANE_COUNTS, 1, _row_limit(node, grid, height, width)))
    steps = _grey_levels(node, "step", len(rows))
    noise = _grey_levels(node, "noise", len(rows))
    header = Header(height, width, digest.hex(), rows, steps, noise, grid, *_read_samples(node))
    header = replace(header, matrix=_read_matrix_note(node, rows[0]), readings=read_readings(node))
    if header.readings and "noise_map" in node.attrs:
        header = replace(header, noise_map=_read_noise_map(node, header))
    header = replace(header, shares=tuple(integers(node, "shares", _SHARES_LENGTHS, default=[])))
    if "taken" in node.attrs:
        header = _with_selection(header, *numbers(node, "taken", (2,)))
    return header


def read_header(node: Node) -> Header:
    """The header of a page. Raises FormatError if any value is impossible."""
    header = _read_brief(node) if "brief" in node.attrs else _read_in_full(node)
    if "channel" in node.attrs:
        header = replace(header, channel=integers(node, "channel", (1,), least=1, most=3)[0])
    return header
