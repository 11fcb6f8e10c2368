"""A user's block matrix: reading or seeding one for an image, and finding the one that a file names."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from hashlib import sha256

import numpy as np

from ccs_cli.container.header import LARGEST_BLOCK, MOST_SEED, Header
from ccs_cli.errors import FormatError, LimitError, ModelError, OptionError
from ccs_cli.exchange.arrays import ArraySource, read_array
from ccs_cli.limits import spell
from ccs_cli.sensing.operators.block import BlockOperator
from ccs_cli.sensing.operators.seeded import KINDS, seeded_values
from ccs_cli.sensing.rate import DEFAULT_RATIO, Ratio, measurements_at, parse_ratio

_USUAL_NAMES = ("phi", "patterns", "matrix", "a")
_SMALLEST_BLOCK = 2
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True, eq=False)
class Matrix:
    """`values` is float32 (M, B²), in the sensor's own units, for B×B blocks that are flattened by rows.

    `kind` and `seed` say how to make a seeded one again.
    """

    values: np.ndarray
    kind: str | None = None
    seed: int = 0

    @property
    def rows(self) -> int:
        return len(self.values)

    @property
    def block(self) -> int:
        return math.isqrt(self.values.shape[1])

    @property
    def ratio(self) -> Fraction:
        return Fraction(*self.values.shape)

    @property
    def patterns(self) -> np.ndarray:
        """The rows as pictures, (M, B, B)."""
        return self.values.reshape(self.rows, self.block, self.block)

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
        return BlockOperator(self.values / self.lengths[:, None].astype(np.float32))

    def first(self, rows: int) -> "Matrix":
        """The matrix of the first rows."""
        return self if rows >= self.rows else Matrix(self.values[:rows], self.kind, self.seed)

    def transposed_blocks(self) -> "Matrix":
        """The same numbers, read as acting on blocks that are flattened by columns."""
        return Matrix(self.patterns.swapaxes(1, 2).reshape(self.values.shape))

    def __hash__(self) -> int:
        return hash((self.digest, self.values.shape, self.kind, self.seed))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Matrix) and hash(other) == hash(self)

    def __repr__(self) -> str:
        return f"matrix ({spell(self.values.shape)}, digest {self.digest})"


def _check_block(block: int) -> None:
    if not _SMALLEST_BLOCK <= block <= LARGEST_BLOCK:
        raise LimitError(f"a block's side must be from {_SMALLEST_BLOCK} to {LARGEST_BLOCK} pixels, not {block}")


def _as_rows(array: np.ndarray) -> np.ndarray:
    """(M, B²) from that, from M × B × B patterns, or from MATLAB's B × B × M."""
    shape = array.shape
    if array.ndim == 3 and shape[0] == shape[1] != shape[2]:
        array = np.moveaxis(array, 2, 0)
    if array.ndim == 3 and array.shape[1] == array.shape[2]:
        array = array.reshape(len(array), -1)
    array = np.atleast_2d(array)
    rows, columns = len(array), array.shape[-1]
    if array.ndim > 2 or math.isqrt(columns) ** 2 != columns or rows > columns:
        hint = "; is it transposed?" if array.ndim == 2 and rows > columns and math.isqrt(rows) ** 2 == rows else ""
        raise FormatError(f"a matrix must be M × B² or M × B × B, with M at most B², and not {spell(shape)}{hint}")
    _check_block(math.isqrt(columns))
    return array


def _as_float32(array: np.ndarray) -> np.ndarray:
    peak = max(float(array.max()), -float(array.min()))
    if not peak:
        raise FormatError("the matrix holds only zeros")
    if not float(_FLOAT32.tiny / _FLOAT32.eps) <= peak <= float(_FLOAT32.max / LARGEST_BLOCK**2):
        raise FormatError(f"the matrix's values, up to {peak:.3g}, do not suit 32-bit floats; scale them")
    values = np.array(array, np.float32, order="C")
    values += 0  # -0 becomes 0, so that equal values have one digest
    return values


def read_matrix(source: ArraySource, order: str = "C") -> Matrix:
    """`order` is "F" if the rows act on blocks flattened by columns. Patterns that are pictures have no order."""
    if order not in ("C", "F"):
        raise OptionError(f"the order must be C or F, not {order}")
    array = read_array(source, _USUAL_NAMES)
    try:
        matrix = Matrix(_as_float32(_as_rows(array)))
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
    return Matrix(seeded_values(kind, rows, block, seed), kind, seed)


# A matrix, an array, a path, or the name of a seeded kind.
MatrixChoice = Matrix | ArraySource
DEFAULT_BLOCK = 32


def is_seeded(choice: MatrixChoice | None) -> bool:
    """A file with such a name is written `./gaussian`."""
    return isinstance(choice, str) and choice in KINDS


def sensing_matrix(
    source: MatrixChoice, ratio: Ratio | None = None, *, block: int | None = None, seed: int = 0, order: str = "C"
) -> Matrix:
    """A seeded matrix for `ratio`, `block` and `seed`; or one's own, of which a lower `ratio` takes the first rows.

    `order` is "F" if one's own acts on blocks that are flattened by columns, as in MATLAB.
    """
    wanted = None if ratio is None else parse_ratio(ratio)
    if is_seeded(source):
        if order != "C":
            raise OptionError("--order is for a matrix in a file")
        block = DEFAULT_BLOCK if block is None else block
        return seeded_matrix(str(source), rows_at(wanted or DEFAULT_RATIO, block), block, seed)
    matrix = source if isinstance(source, Matrix) else read_matrix(source, order)
    if block not in (None, matrix.block):
        raise OptionError(f"the matrix is for blocks of {matrix.block}, not of {block}")
    # Papers round up as often as down: their 10% of 33 × 33 is 109 rows.
    if wanted is None or rows_at(wanted, matrix.block) + 1 >= matrix.rows:
        return matrix
    return matrix.first(rows_at(wanted, matrix.block))


def _candidates(header: Header, given: Matrix | str | None) -> Iterator[Matrix]:
    """A file may have used the first rows only, and either order."""
    note, rows, block = header.matrix, header.rows[0], header.grid.block
    if note is None:
        raise OptionError("this file was not sensed by a block matrix, so it takes no --matrix")
    if isinstance(given, Matrix):
        yield given.first(rows)
        yield given.first(rows).transposed_blocks()
    elif kind := given or note.kind:
        yield seeded_matrix(kind, rows, block, note.seed)


def matrix_for(header: Header, given: Matrix | str | None) -> Matrix:
    """The matrix that sensed a page. `given` is what the user offers: a matrix, a seeded kind or nothing."""
    for matrix in _candidates(header, given):
        if matrix.digest == header.operator:
            return matrix
    needed = f"this file's matrix ({header.rows[0]} × {header.grid.block**2}, digest {header.operator})"
    if given is None:
        raise ModelError(f"give {needed} with --matrix")
    raise ModelError(f"the given {given} is not {needed}")


def offered(choice: MatrixChoice | None) -> Matrix | str | None:
    """A user's choice as `matrix_for` takes it."""
    if choice is None or isinstance(choice, Matrix):
        return choice
    return str(choice) if is_seeded(choice) else read_matrix(choice)
