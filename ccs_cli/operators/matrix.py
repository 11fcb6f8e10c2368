"""A user's matrix: reading or seeding one for an image, and finding the one that a file names."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from hashlib import sha256

import numpy as np

from ccs_cli.container.header import LARGEST_BLOCK, MOST_SEED, Grid, Header, MatrixNote
from ccs_cli.errors import FormatError, LimitError, ModelError, OptionError
from ccs_cli.exchange.arrays import ArraySource, read_array
from ccs_cli.limits import spell
from ccs_cli.operators import named, seeded
from ccs_cli.operators.arrays import Sides
from ccs_cli.operators.block import BlockOperator
from ccs_cli.operators.cells import grid_of
from ccs_cli.operators.family import Family, header_mismatch
from ccs_cli.operators.named import named_patterns, patterns_of
from ccs_cli.operators.ratio import DEFAULT_RATIO, Ratio, measurements_at, parse_ratio
from ccs_cli.operators.transform import Patterns, check_block

# The side in pixels of a seeded matrix's blocks, if the user names none.
DEFAULT_BLOCK = 32
# The names that are tried, in this order, in a file that holds several arrays.
_USUAL_NAMES = "phi", "patterns", "matrix", "a"
# The longest side of a pattern, in pixels: a limit that we picked, as its DCT is a dense matrix.
_LONGEST_SIDE = 4096
# A matrix's largest value must lie between these two. Then float32 keeps the precision of its
# smaller values, and the sum of a block's row does not overflow.
_LEAST_PEAK = float(np.finfo(np.float32).tiny / np.finfo(np.float32).eps)
_MOST_PEAK = float(np.finfo(np.float32).max / LARGEST_BLOCK**2)


@dataclass(frozen=True, eq=False)
class Matrix(Family):
    """A sensing matrix, for patterns of `shape` that are flattened line by line.

    `values` is float32 (M, pixels), in the sensor's own units. `kind` and `seed` say how to make
    a seeded matrix again.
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

    @cached_property
    def grid(self) -> Grid:  # type: ignore[override]
        return grid_of(self.shape)

    @property
    def ratio(self) -> Fraction:
        return Fraction(*self.values.shape)

    own_ratio = ratio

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
        """The operator with every row scaled to length 1, as files hold their measurements."""
        if max(self.shape) > _LONGEST_SIDE:
            raise LimitError(
                f"patterns of {spell(self.shape)} are over the limit of "
                f"{_LONGEST_SIDE} pixels a side"
            )
        return BlockOperator(self.values / self.lengths[:, None].astype(np.float32), self.shape)

    def operators(self, ratio: Fraction | None, shape: Sides, planes: int) -> list[BlockOperator]:
        if self.grid.cell_shape(*shape) != self.shape:
            raise ModelError(
                f"these patterns are for a scene of {spell(self.shape)}, not of {spell(shape)}"
            )
        # It may have one row more than the ratio allows, as papers round up as often as down.
        if ratio and ratio * self.values.shape[1] + 2 <= self.rows:
            raise ModelError(f"these weights sense at {self.ratio}, which is more than {ratio}")
        return [self.operator] * planes

    def operator_of(self, header: Header, plane: int) -> BlockOperator:
        if header.grid != self.grid or header.selection or header.rows[plane] != self.rows:
            raise header_mismatch()
        return self.operators(None, (header.height, header.width), 1)[0]

    def cell_patterns(self, ratio: Fraction | None) -> np.ndarray:
        return self.patterns

    def note(self, with_scales: bool = True) -> MatrixNote:
        """What a file records of the matrix. `with_scales` adds each row's length and sum.

        Those let `export` give the sensor's own units without the matrix. A seeded matrix needs
        none, as it can be made again.
        """
        if self.kind or not with_scales:
            return MatrixNote(self.kind, self.seed)
        return MatrixNote(lengths=tuple(self.lengths.tolist()), sums=tuple(self.sums.tolist()))

    def as_readings(
        self, planes: list[np.ndarray], header: Header
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """A page's measurements, (rows, cells), as Φx with this very Φ; and each row's sum."""
        return [plane * self.lengths[:, None] for plane in planes], self.sums

    def reaches(self, ratio: Fraction) -> bool:
        """Whether it has the rows for a ratio. It may lack one, as papers round either way."""
        return measurements_at(ratio, self.values.shape[1]) <= self.rows + 1

    def first(self, rows: int) -> "Matrix":
        """The matrix of the first rows."""
        return self if rows >= self.rows else replace(self, values=self.values[:rows])

    def transposed_blocks(self) -> "Matrix":
        """The same numbers, read as acting on blocks that are flattened column by column."""
        by_columns = self.values.reshape(self.rows, *self.shape[::-1])
        return Matrix(by_columns.swapaxes(1, 2).reshape(self.values.shape), self.shape)

    def counted_last(self) -> "Matrix":
        """The same array of three axes, read as MATLAB's height × width × M."""
        patterns = np.moveaxis(self.patterns, 2, 0)
        return Matrix(patterns.reshape(len(patterns), -1), patterns.shape[1:])

    def __hash__(self) -> int:
        return hash((self.digest, self.rows, self.shape, self.kind, self.seed))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Matrix) and hash(other) == hash(self)

    def __repr__(self) -> str:
        return f"matrix ({spell(self.values.shape)}, digest {self.digest})"


# What a user may give as a matrix: one of these two classes, an array, a path, or a kind's name.
MatrixChoice = Matrix | Patterns | ArraySource


def _as_patterns(array: np.ndarray, shape: Sides | None) -> np.ndarray:
    """Patterns as (M, height, width): from that, from MATLAB's B × B × M, or from M × pixels."""
    if array.ndim > 3:
        raise FormatError(
            f"patterns must be M × pixels or M × height × width, and not {spell(array.shape)}"
        )
    if array.ndim == 3:
        first, middle, last = array.shape
        starts_with_pattern = shape == (first, middle) or first == middle != last
        is_counted_last = starts_with_pattern and shape != (middle, last)
        return np.moveaxis(array, 2, 0) if is_counted_last else array
    rows, pixels = np.atleast_2d(array).shape
    if shape and math.prod(shape) == pixels:
        return array.reshape(rows, *shape)
    side = math.isqrt(pixels)
    if side**2 != pixels:
        columns_fit = math.isqrt(rows) ** 2 == rows or rows == math.prod(shape or ())
        seems_transposed = rows > pixels and columns_fit
        hint = "is it transposed?" if seems_transposed else "give the patterns' --shape"
        raise FormatError(
            f"the rows are no square patterns in a matrix of {spell(array.shape)}; {hint}"
        )
    return array.reshape(rows, side, side)


def _from_patterns(patterns: np.ndarray) -> Matrix:
    """The matrix of (M, height, width), if float32 can hold it."""
    peak = max(float(patterns.max()), -float(patterns.min()))
    if not peak:
        raise FormatError("the matrix holds only zeros, so it measures nothing")
    if not _LEAST_PEAK <= peak <= _MOST_PEAK:
        raise FormatError(
            f"the matrix's values, up to {peak:.3g}, do not suit 32-bit floats; scale them"
        )
    values = np.array(patterns, np.float32, order="C")
    values += 0  # -0 becomes 0, so that equal values have one digest
    return Matrix(values.reshape(len(values), -1), patterns.shape[1:])


def read_matrix(source: ArraySource, order: str = "C", shape: Sides | None = None) -> Matrix:
    """A user's matrix, from an array or a file.

    `order` is "F" if the rows act on blocks that are flattened column by column; patterns that
    come as pictures have no order. `shape` is the scene's, in case the patterns cover it.
    """
    if order not in ("C", "F"):
        raise OptionError(f"the order must be C or F, not {order}")
    array = read_array(source, _USUAL_NAMES)
    try:
        patterns = _as_patterns(array, shape)
        if patterns[0].size < 2:
            raise FormatError("a pattern needs at least 2 pixels")
        matrix = _from_patterns(patterns)
    except (FormatError, LimitError) as error:
        if not isinstance(source, str | os.PathLike):
            raise
        raise type(error)(f"{os.fspath(source)}: {error}") from error
    return matrix.transposed_blocks() if order == "F" and array.ndim < 3 else matrix


@lru_cache(2)
def seeded_matrix(kind: str, rows: int, block: int, seed: int) -> Matrix:
    """The matrix of one of seeded.KINDS, for blocks of that side."""
    check_block(block)
    if not 0 <= seed <= MOST_SEED:
        raise OptionError(f"the seed must be from 0 to {MOST_SEED}")
    return Matrix(seeded.KINDS[kind](rows, block, seed), (block, block), kind, seed)


def is_seeded(choice: MatrixChoice | None) -> bool:
    """Whether ccs makes the patterns itself, at any ratio: a seeded matrix or named patterns.

    A kind's name is never taken for a file's. Such a file is written `./gaussian`.
    """
    is_kind = isinstance(choice, str) and choice in (*seeded.KINDS, *named.KINDS)
    return is_kind or isinstance(choice, Patterns)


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
    """A seeded matrix, named patterns, or your own matrix.

    "gaussian", "binary" and "hadamard" are made from `ratio`, `block` and `seed`.

    "gsm" takes `pairs`, "walsh" also an `ordering`, and "fourier" 3 or 4 `phases`. With no `block`,
    their patterns cover the scene. They remember its `shape`, so other calls need not be told it.

    Of your own matrix, a lower `ratio` takes the first rows. They are square patterns, unless they
    have as many pixels as `shape`. `order` is "F" if they act on blocks that are flattened column
    by column, as in MATLAB.
    """
    wanted = None if ratio is None else parse_ratio(ratio)
    if is_seeded(source) and order != "C":
        raise OptionError("--order is for a matrix in a file")
    if isinstance(source, str) and source in named.KINDS:
        return replace(named_patterns(source, wanted, block, ordering, pairs, phases), scene=shape)
    if ordering or pairs or phases:
        raise OptionError(
            "--pairs goes with --matrix gsm or walsh, --ordering with walsh, "
            "and --phases with fourier"
        )
    if isinstance(source, Patterns):
        return replace(source, ratio=wanted or source.ratio, scene=shape or source.scene)
    if is_seeded(source):
        block = DEFAULT_BLOCK if block is None else block
        rows = max(measurements_at(wanted or DEFAULT_RATIO, block**2), 1)
        return seeded_matrix(str(source), rows, block, seed)
    matrix = source if isinstance(source, Matrix) else read_matrix(source, order, shape)
    if block is not None and block != matrix.block:
        raise OptionError(f"the matrix is for blocks of {matrix.block}, not of {block}")
    rows = max(measurements_at(wanted, math.prod(matrix.shape)), 1) if wanted else matrix.rows
    # Papers round up as often as down: their 10% of 33 × 33 is 109 rows.
    return matrix if rows + 1 >= matrix.rows else matrix.first(rows)


def scene_of(choice: object) -> Sides | None:
    """The scene's shape, if `choice` is named patterns that `sensing_matrix` made for one."""
    return choice.scene if isinstance(choice, Patterns) else None


def _candidates(header: Header, given: Matrix | str | None) -> Iterator[Matrix | Patterns]:
    """The matrices that may have sensed a page, for its digest to choose from.

    A user's array may have been used with only its first rows, with blocks flattened either way,
    and with its patterns counted along its first or its last axis.
    """
    note, rows = header.matrix, header.rows[0]
    if note is None:
        raise OptionError("this file was not sensed by a matrix, so it takes no --matrix")
    if isinstance(given, Matrix):
        shape = header.grid.cell_shape(header.height, header.width)
        if math.prod(given.shape) == math.prod(shape):
            first = given.first(rows)
            first = first if first.shape == shape else replace(first, shape=shape)
            yield first
            yield first.transposed_blocks()
        if (given.rows, given.shape[0]) == shape:
            yield given.counted_last().first(rows)
    elif (kind := given or note.kind) in seeded.KINDS:
        yield seeded_matrix(kind, rows, header.grid.block, note.seed)
    elif kind == note.kind and (patterns := patterns_of(header)):
        yield patterns


def matrix_for(header: Header, given: Matrix | str | None) -> Matrix | Patterns:
    """The matrix that sensed a page. The user has `given` a matrix, a kind's name, or nothing."""
    for matrix in _candidates(header, given):
        if matrix.digest == header.operator:
            return matrix
    pixels = header.grid.cell_area(header.height, header.width)
    needed = f"this file's matrix ({header.rows[0]} × {pixels}, digest {header.operator})"
    if given is None:
        raise ModelError(f"give {needed} with --matrix")
    raise ModelError(f"the given {given} is not {needed}")


def as_given_matrix(choice: MatrixChoice | None) -> Matrix | str | None:
    """A user's choice as `matrix_for` takes it. The file will tell the shape of the patterns."""
    if choice is None or isinstance(choice, Matrix):
        return choice
    if is_seeded(choice):
        return choice.kind if isinstance(choice, Patterns) else str(choice)
    array = np.atleast_2d(read_array(choice, _USUAL_NAMES))  # type: ignore[arg-type]
    return _from_patterns(array if array.ndim == 3 else array.reshape(len(array), 1, -1))
