"""A user's matrix: reading or seeding one for an image, and finding the one that a file names."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from hashlib import sha256

import numpy as np

from ccs_cli.container.header import LARGEST_BLOCK, MOST_SEED, Grid, Header
from ccs_cli.errors import FormatError, LimitError, ModelError, OptionError
from ccs_cli.exchange.arrays import ArraySource, read_array
from ccs_cli.limits import spell
from ccs_cli.operators import seeded, transform
from ccs_cli.operators.arrays import Sides
from ccs_cli.operators.block import BlockOperator
from ccs_cli.operators.cells import grid_of
from ccs_cli.operators.ratio import DEFAULT_RATIO, Ratio, measurements_at, parse_ratio
from ccs_cli.operators.transform import Patterns, named_patterns

_USUAL_NAMES = ("phi", "patterns", "matrix", "a")
_SMALLEST_BLOCK, _LONGEST_SIDE = 2, 4096
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True, eq=False)
class Matrix:
    """`values` is float32 (M, pixels), in the sensor's own units, for patterns of `shape` that are flattened by rows.

    `kind` and `seed` say how to make a seeded one again.
    """

    values: np.ndarray
    shape: Sides
    kind: str | None = None
    seed: int = 0

    @property
    def rows(self) -> int:
        return len(self.values)

    @property
    def block(self) -> int:
        """The side of a square pattern."""
        if self.shape[0] != self.shape[1]:
            raise OptionError(f"this needs square patterns, and these are {spell(self.shape)}")
        return self.shape[0]

    @property
    def grid(self) -> Grid:
        return grid_of(self.shape)

    @property
    def ratio(self) -> Fraction:
        return Fraction(*self.values.shape)

    @property
    def patterns(self) -> np.ndarray:
        """The rows as pictures, (M, height, width)."""
        return self.values.reshape(self.rows, *self.shape)

    @cached_property
    def digest(self) -> str:
        """The name by which files and weights know these values."""
        return sha256(np.ascontiguousarray(self.values, "<f4").data).hexdigest()[:16]

    @cached_property
    def lengths(self) -> np.ndarray:
        """The L2 norm of each row; 1 for a row of zeros."""
        lengths = np.sqrt(np.einsum("ij,ij->i", self.values, self.values, dtype=np.float64))
        return np.where(lengths > 0, lengths, 1)

    @cached_property
    def sums(self) -> np.ndarray:
        """What each row measures of a block of ones."""
        return self.values.sum(1, np.float64)

    @cached_property
    def operator(self) -> BlockOperator:
        """With every row scaled to length 1, as files hold their measurements."""
        if max(self.shape) > _LONGEST_SIDE:
            raise LimitError(f"patterns of {spell(self.shape)} are over the limit of {_LONGEST_SIDE} pixels a side")
        return BlockOperator(self.values / self.lengths[:, None].astype(np.float32), self.shape)

    def reaches(self, ratio: Fraction) -> bool:
        """Whether it has the rows for a ratio. It may lack one, as papers round either way."""
        return measurements_at(ratio, self.values.shape[1]) <= self.rows + 1

    def first(self, rows: int) -> "Matrix":
        """The matrix of the first rows."""
        return self if rows >= self.rows else replace(self, values=self.values[:rows])

    def transposed_blocks(self) -> "Matrix":
        """The same numbers, read as acting on blocks that are flattened by columns."""
        by_columns = self.values.reshape(self.rows, *self.shape[::-1])
        return Matrix(by_columns.swapaxes(1, 2).reshape(self.values.shape), self.shape)

    def counted_last(self) -> "Matrix":
        """The same array of three axes, read as MATLAB's height × width × M."""
        return Matrix(np.moveaxis(self.patterns, 2, 0).reshape(self.shape[1], -1), (self.rows, self.shape[0]))

    def __hash__(self) -> int:
        return hash((self.digest, self.rows, self.shape, self.kind, self.seed))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Matrix) and hash(other) == hash(self)

    def __repr__(self) -> str:
        return f"matrix ({spell(self.values.shape)}, digest {self.digest})"


def _check_block(block: int) -> None:
    if not _SMALLEST_BLOCK <= block <= LARGEST_BLOCK:
        raise LimitError(f"a block's side must be from {_SMALLEST_BLOCK} to {LARGEST_BLOCK} pixels, not {block}")


def _as_patterns(array: np.ndarray, shape: Sides | None) -> np.ndarray:
    """(M, height, width) from that, from MATLAB's B × B × M, or from M × pixels."""
    if array.ndim > 3:
        raise FormatError(f"patterns must be M × pixels or M × height × width, and not {spell(array.shape)}")
    if array.ndim == 3:
        lines, columns, last = array.shape
        counts_last = shape != (columns, last) and (shape == (lines, columns) or lines == columns != last)
        return np.moveaxis(array, 2, 0) if counts_last else array
    rows, pixels = np.atleast_2d(array).shape
    side = math.isqrt(pixels)
    if shape and math.prod(shape) == pixels:
        return array.reshape(rows, *shape)
    if side**2 != pixels:
        is_turned = rows > pixels and (math.isqrt(rows) ** 2 == rows or rows == math.prod(shape or ()))
        hint = "is it transposed?" if is_turned else "give the patterns' --shape"
        raise FormatError(f"the rows are no square patterns in a matrix of {spell(array.shape)}; {hint}")
    return array.reshape(rows, side, side)


def _as_float32(array: np.ndarray) -> np.ndarray:
    peak = max(float(array.max()), -float(array.min()))
    if not peak:
        raise FormatError("the matrix holds only zeros, so it measures nothing")
    if not float(_FLOAT32.tiny / _FLOAT32.eps) <= peak <= float(_FLOAT32.max / LARGEST_BLOCK**2):
        raise FormatError(f"the matrix's values, up to {peak:.3g}, do not suit 32-bit floats; scale them")
    values = np.array(array, np.float32, order="C")
    values += 0  # -0 becomes 0, so that equal values have one digest
    return values


def _own_matrix(patterns: np.ndarray) -> Matrix:
    rows, height, width = patterns.shape
    return Matrix(_as_float32(patterns).reshape(rows, -1), (height, width))


def read_matrix(source: ArraySource, order: str = "C", shape: Sides | None = None) -> Matrix:
    """`order` is "F" if the rows act on blocks flattened by columns. Patterns that are pictures have no order.

    `shape` is that of the scene, which tells that of patterns that cover it.
    """
    if order not in ("C", "F"):
        raise OptionError(f"the order must be C or F, not {order}")
    array = read_array(source, _USUAL_NAMES)
    try:
        patterns = _as_patterns(array, shape)
        if patterns[0].size < 2:
            raise FormatError("a pattern needs at least 2 pixels")
        matrix = _own_matrix(patterns)
    except (FormatError, LimitError) as error:
        if not isinstance(source, str | os.PathLike):
            raise
        raise type(error)(f"{os.fspath(source)}: {error}") from error
    return matrix.transposed_blocks() if order == "F" and array.ndim < 3 else matrix


def rows_at(ratio: Fraction, block: int) -> int:
    """The rows that a ratio allows, and at least one."""
    return max(measurements_at(ratio, block**2), 1)


@lru_cache(2)
def seeded_matrix(kind: str, rows: int, block: int, seed: int) -> Matrix:
    """`kind` is one of seeded.KINDS."""
    _check_block(block)
    if not 0 <= seed <= MOST_SEED:
        raise OptionError(f"the seed must be from 0 to {MOST_SEED}")
    return Matrix(seeded.seeded_values(kind, rows, block, seed), (block, block), kind, seed)


# A matrix, an array, a path, or the name of a kind.
MatrixChoice = Matrix | Patterns | ArraySource
DEFAULT_BLOCK = 32


def is_seeded(choice: MatrixChoice | None) -> bool:
    """Whether ccs makes it, for any ratio. A file with such a name is written `./gaussian`."""
    return isinstance(choice, Patterns) or (isinstance(choice, str) and choice in (*seeded.KINDS, *transform.KINDS))


def sensing_matrix(
    source: MatrixChoice,
    ratio: Ratio | None = None,
    *,
    block: int | None = None,
    seed: int = 0,
    order: str = "C",
    ordering: str | None = None,
    pairs: bool = False,
    phases: int | None = None,
    shape: Sides | None = None,
) -> Matrix | Patterns:
    """A seeded matrix for `ratio`, `block` and `seed`; or one's own, of which a lower `ratio` takes the first rows.

    `order` is "F" if one's own acts on blocks that are flattened by columns, as in MATLAB. Its rows are square
    patterns, unless they have as many pixels as `shape`.
    "walsh" takes an `ordering` and `pairs`, and "fourier" 3 or 4 `phases`. With no `block`, they cover the scene.
    """
    wanted = None if ratio is None else parse_ratio(ratio)
    if is_seeded(source) and order != "C":
        raise OptionError("--order is for a matrix in a file")
    if isinstance(source, str) and source in transform.KINDS:
        return named_patterns(source, wanted, block, ordering, pairs, phases)
    if ordering or pairs or phases:
        raise OptionError("--ordering and --pairs go with --matrix walsh, and --phases with --matrix fourier")
    if isinstance(source, Patterns):
        return replace(source, ratio=wanted or source.ratio)
    if is_seeded(source):
        block = DEFAULT_BLOCK if block is None else block
        return seeded_matrix(str(source), rows_at(wanted or DEFAULT_RATIO, block), block, seed)
    matrix = source if isinstance(source, Matrix) else read_matrix(source, order, shape)
    if block is not None and block != matrix.block:
        raise OptionError(f"the matrix is for blocks of {matrix.block}, not of {block}")
    rows = max(measurements_at(wanted, math.prod(matrix.shape)), 1) if wanted else matrix.rows
    # Papers round up as often as down: their 10% of 33 × 33 is 109 rows.
    return matrix if rows + 1 >= matrix.rows else matrix.first(rows)


def _cell_of(header: Header) -> Sides:
    return (header.grid.block,) * 2 if header.grid.stride else (header.height, header.width)


def _candidates(header: Header, given: Matrix | Patterns | str | None) -> Iterator[Matrix | Patterns]:
    """A file may have used the first rows only, either order, and either end of an array to count patterns."""
    note, rows, shape = header.matrix, header.rows[0], _cell_of(header)
    if note is None:
        raise OptionError("this file was not sensed by a matrix, so it takes no --matrix")
    if isinstance(given, Matrix):
        if math.prod(given.shape) == math.prod(shape):
            first = given.first(rows)
            first = first if first.shape == shape else replace(first, shape=shape)
            yield first
            yield first.transposed_blocks()
        if (given.rows, given.shape[0]) == shape:
            yield given.counted_last().first(rows)
    elif (kind := getattr(given, "kind", given) or note.kind) in seeded.KINDS:
        yield seeded_matrix(kind, rows, header.grid.block, note.seed)
    elif kind and kind == note.kind:
        yield Patterns(kind, note.ordering, note.shown, header.grid.stride or None)


def matrix_for(header: Header, given: Matrix | Patterns | str | None) -> Matrix | Patterns:
    """The matrix that sensed a page. `given` is what the user offers: a matrix, the name of a kind, or nothing."""
    for matrix in _candidates(header, given):
        if matrix.digest == header.operator:
            return matrix
    needed = f"this file's matrix ({header.rows[0]} × {math.prod(_cell_of(header))}, digest {header.operator})"
    if given is None:
        raise ModelError(f"give {needed} with --matrix")
    raise ModelError(f"the given {given} is not {needed}")


def offered(choice: MatrixChoice | None) -> Matrix | str | None:
    """A user's choice as `matrix_for` takes it. The file will tell the shape of the patterns."""
    if choice is None or isinstance(choice, Matrix):
        return choice
    if is_seeded(choice):
        return choice.kind if isinstance(choice, Patterns) else str(choice)
    array = np.atleast_2d(read_array(choice, _USUAL_NAMES))  # type: ignore[arg-type]
    return _own_matrix(array if array.ndim == 3 else array.reshape(len(array), 1, -1))
