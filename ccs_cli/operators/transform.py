"""Named patterns, such as Walsh's and Fourier's. They are fast transforms, and need no matrix.

formats/matrices.md defines them and their orders. A new kind is a subclass of `Patterns` that
makes its `Transform`, and an entry in KINDS.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from hashlib import sha256

import numpy as np

from ccs_cli.container.header import LARGEST_BLOCK, ORDERINGS, Grid, Header, MatrixNote
from ccs_cli.errors import LimitError, OptionError
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import (
    Array,
    Sides,
    gather,
    library,
    like,
    rows_first,
    scatter,
    separable,
    to_cells,
)
from ccs_cli.operators.cells import WHOLE_SCENE, CellOperator, grid_of
from ccs_cli.operators.family import Family, Kept, header_mismatch
from ccs_cli.operators.prior import cosine_powers, cosines
from ccs_cli.operators.ratio import DEFAULT_RATIO, measurements_at
from ccs_cli.operators.showing import Showing

# The least side of a block, and the longest side of a pattern, in pixels: limits that we picked.
SMALLEST_BLOCK = 2
LARGEST_SCENE = 1024

# How patterns of two values are shown, as files number it. Fourier's have 3 or 4 phase steps.
SIGNED = 0  # as −1 and 1
ON_OFF = 1  # as 0 and 1
PAIRS = 2  # as 0 and 1, each followed by its complement
# For each of those, the factor on the ±1 pattern in each of its readings.
_AMPLITUDES = {SIGNED: [1.0], ON_OFF: [0.5], PAIRS: [0.5, -0.5]}


def check_block(block: int) -> None:
    """Raises LimitError unless patterns can tile a scene in blocks of that side."""
    if not SMALLEST_BLOCK <= block <= LARGEST_BLOCK:
        raise LimitError(
            f"a block's side must be from {SMALLEST_BLOCK} to {LARGEST_BLOCK} pixels, not {block}"
        )


class Transform(CellOperator):
    """Some coefficients of an orthonormal transform of each cell.

    `places` says where those lie in the flattened transform, in the order of the patterns.
    """

    orthonormal = True

    def __init__(self, places: np.ndarray, shape: Sides, grid: Grid) -> None:
        super().__init__(len(places), shape, grid)
        self.places = places

    @abstractmethod
    def transform(self, planes: Array) -> Array:
        """All coefficients of (n, height, width), in that shape."""

    def inverse(self, coefficients: Array) -> Array:
        """The inverse of `transform`. By default, the transform is its own inverse."""
        return self.transform(coefficients)

    def measure(self, cells: Array) -> Array:
        coefficients = self.transform(cells.reshape(-1, *self.shape))
        return gather(coefficients.reshape(cells.shape), self.places)

    def spread(self, y: Array) -> Array:
        coefficients = scatter(y, self.places, math.prod(self.shape))
        return self.inverse(coefficients.reshape(-1, *self.shape)).reshape(coefficients.shape)

    def _separable_variances(
        self, of_cosines: Callable[[int], np.ndarray], slope: float
    ) -> np.ndarray:
        """`variances`, where the columns of `of_cosines(side)` are the transformed cosines."""
        down, across = (np.abs(of_cosines(side)) ** 2 for side in self.shape)
        return (down @ cosine_powers(self.shape, slope) @ across.T).ravel()[self.places]


@dataclass(frozen=True)
class Patterns(Family):
    """Named patterns, on blocks of side `block`, or else on the whole scene, whatever its shape.

    Readings come in groups: one pattern, a pair, or the phase steps of a fringe. As written here,
    patterns are of ±1, the first is flat, and each group gives one coefficient.

    `ratio` counts coefficients, however many readings each takes. None leaves it to the number of
    readings, or to the default.
    """

    kind: str
    ordering: str | None
    shown: int
    block: int | None = None
    ratio: Fraction | None = None
    values = None  # unlike a Matrix, they are never held as an array

    @classmethod
    @abstractmethod
    def checked_options(
        cls, ordering: str | None, pairs: bool, phases: int | None
    ) -> tuple[str | None, int]:
        """The fields `ordering` and `shown` from a user's options, if this kind takes those."""

    @abstractmethod
    def make_transform(self, shape: Sides, groups: int) -> Transform:
        """The operator of the first groups, on cells of `shape`."""

    def _rows_after(self, shape: Sides) -> np.ndarray:
        """How many coefficients of a cell are known after each group of readings."""
        return np.arange(1, math.prod(shape) + 1)

    def _amplitudes(self, shape: Sides, groups: int) -> np.ndarray:
        """(groups, readings, coefficients): the factor on each basis pattern of RMS 1."""
        return np.tile(np.array(_AMPLITUDES[self.shown])[:, None], (groups, 1, 1))

    @property
    def digest(self) -> str:
        """The name by which files know them."""
        return sha256(f"ccs {self.kind} {self.ordering or 'radial'}".encode()).hexdigest()[:16]

    @cached_property
    def grid(self) -> Grid:  # type: ignore[override]
        return grid_of((self.block, self.block)) if self.block else WHOLE_SCENE

    def reaches(self, ratio: Fraction) -> bool:
        """Whether there are enough patterns for a ratio. There always are."""
        return True

    def in_pairs(self) -> "Patterns":
        """The same patterns, each followed by its complement."""
        return named_patterns(self.kind, self.ratio, self.block, self.ordering, True, None)

    def cell(self, scene: Sides) -> Sides:
        """The shape of a pattern for that scene. Raises an error if there are no such patterns."""
        shape = self.grid.cell_shape(*scene)
        if max(shape) > LARGEST_SCENE:
            raise LimitError(
                f"{self.kind} patterns cover up to {spell([LARGEST_SCENE] * 2)} pixels, "
                f"not {spell(shape)}; give a --block"
            )
        return shape

    def groups_within(self, scene: Sides, rows: int) -> int:
        """How many groups give at most so many coefficients; at least one."""
        return max(int(np.searchsorted(self._rows_after(self.cell(scene)), rows, "right")), 1)

    def groups_at(self, scene: Sides, ratio: Fraction) -> int:
        """How many groups a ratio allows."""
        return self.groups_within(scene, measurements_at(ratio, math.prod(self.cell(scene))))

    def operator(self, scene: Sides, groups: int) -> Transform:
        """The operator that gives the coefficients of the first groups."""
        return _cached_transform(self, self.cell(scene), groups)

    def showing(self, scene: Sides, groups: int) -> Showing:
        """How readings follow from coefficients, for patterns from 0 to 1, or SIGNED ones."""
        shape = self.cell(scene)
        on_own = self._amplitudes(shape, groups)
        on_mean = np.full(on_own.shape[:2], 0.0 if self.shown == SIGNED else 0.5)
        # The first pattern is flat, so its own coefficient is the mean's.
        on_mean[0] += on_own[0, :, 0]
        on_own[0] = 0
        length = math.sqrt(math.prod(shape))
        return Showing(length * on_mean.round(12), length * on_own)  # so that cos(π/2) is 0

    def operators(self, ratio: Fraction | None, shape: Sides, planes: int) -> list[Transform]:
        groups = self.groups_at(shape, ratio or self.ratio or DEFAULT_RATIO)
        return [self.operator(shape, groups)] * planes

    def operator_of(self, header: Header, plane: int) -> Transform:
        shape, rows = (header.height, header.width), header.rows[plane]
        operator = self.operator(shape, self.groups_within(shape, rows))
        if header.grid != self.grid or header.selection or operator.rows != rows:
            raise header_mismatch()
        return operator

    def kept_at(self, header: Header, ratio: Fraction) -> Kept:
        """The coefficients of the first groups."""
        operators = self.operators(ratio, (header.height, header.width), len(header.rows))
        return Kept([slice(operator.rows) for operator in operators])

    def as_readings(
        self, planes: list[np.ndarray], header: Header
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """A page's coefficients, (rows, cells), as readings of the patterns; and each one's sum."""
        shape = self.operator_of(header, 0).shape
        showing = self.showing(shape, self.groups_within(shape, header.rows[0]))
        sums = showing.on_mean.ravel() * math.sqrt(math.prod(shape))
        return [showing.readings(plane.T).T for plane in planes], sums

    def note(self, with_scales: bool = True) -> MatrixNote:
        return MatrixNote(self.kind, ordering=self.ordering, shown=self.shown)


@lru_cache(4)
def _cached_transform(patterns: Patterns, shape: Sides, groups: int) -> Transform:
    return patterns.make_transform(shape, groups)


def _hadamard(size: int) -> np.ndarray:
    """Sylvester's Hadamard matrix of ±1, in its natural order."""
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1)


@lru_cache(4)
def _natural_rows(size: int) -> np.ndarray:
    """For each k, the row of `_hadamard` that changes its sign k times."""
    return np.count_nonzero(np.diff(_hadamard(size)), axis=1).argsort()


@lru_cache(4)
def walsh_matrix(size: int) -> np.ndarray:
    """The orthonormal and symmetric Walsh matrix, whose row k changes its sign k times."""
    return (_hadamard(size)[_natural_rows(size)] / size**0.5).astype(np.float32)


@lru_cache(4)
def _walsh_of_cosines(size: int) -> np.ndarray:
    """The matrix that takes the DCT of a line to its Walsh transform."""
    return walsh_matrix(size) @ cosines(size).T


def _by_parity(size: int, last: int) -> np.ndarray:
    """The even and the odd part of `_walsh_of_cosines`, for Walsh functions up to the `last`."""
    matrix = _walsh_of_cosines(size)[: last + 2 - last % 2]
    return np.array([matrix[0::2, 0::2], matrix[1::2, 1::2]], np.float32)


@lru_cache(4)
def _walsh_order(shape: Sides, ordering: str) -> np.ndarray:
    """The places of the Walsh patterns in a flattened transform, in that ordering."""
    height, width = shape
    # How often each pattern changes its sign from top to bottom, and from left to right.
    down, across = np.indices(shape).reshape(2, -1)
    diagonal = down + across
    # Read line after line, a pattern also changes its sign between one line and the next.
    sequency = across * height + np.where(across % 2, height - 1 - down, down)
    keys = {  # the last key of each sorts first
        "zigzag": (np.where(diagonal % 2, down, across), diagonal),
        "sequency": (sequency,),
        "cake-cutting": (sequency, (down + 1) * (across + 1)),
        "natural": (_natural_rows(height)[down] * width + _natural_rows(width)[across],),
        "diagonal": (down, diagonal),
    }
    return np.lexsort(keys[ordering])


class _WalshTransform(Transform):
    def transform(self, planes: Array) -> Array:
        down, across = map(walsh_matrix, self.shape)
        return separable(down, planes, across)

    def variances(self, slope: float) -> np.ndarray:
        return self._separable_variances(_walsh_of_cosines, slope)

    def covariance(self, powers: np.ndarray) -> Callable[[Array], Array]:
        """Goes straight from the measured Walsh functions to cosines, and back.

        Even functions hold only even cosines, and odd ones odd. So along each axis the two halves
        go apart, which halves the work. Arrays are (n, 2, 2, lines / 2, columns / 2).
        """
        if min(self.shape) == 1:
            return super().covariance(powers)
        lines, columns = np.divmod(self.places, self.shape[1])
        down = _by_parity(self.shape[0], lines.max())[:, None]
        across = _by_parity(self.shape[1], columns.max())
        box = 2, 2, down.shape[-2], across.shape[-2]
        places = np.ravel_multi_index((lines % 2, columns % 2, lines // 2, columns // 2), box)
        gains = np.ascontiguousarray(rows_first(to_cells(powers, 2)), np.float32)
        gains = gains.reshape(2, 2, *gains.shape[1:])

        def multiply(y: Array) -> Array:
            walsh = scatter(y, places, math.prod(box)).reshape(-1, *box)
            dct = separable(down.mT, walsh, across.mT)
            walsh = separable(down, dct * like(gains, y), across)
            return gather(walsh.reshape(*y.shape[:-1], -1), places)

        return multiply


class Walsh(Patterns):
    """Products of two Walsh functions, in one of the ORDERINGS."""

    @classmethod
    def checked_options(
        cls, ordering: str | None, pairs: bool, phases: int | None
    ) -> tuple[str | None, int]:
        if phases or ordering not in (None, *ORDERINGS):
            raise OptionError(
                f"Walsh patterns take no --phases, and their orderings are {', '.join(ORDERINGS)}"
            )
        return ordering or ORDERINGS[0], PAIRS if pairs else SIGNED

    def cell(self, scene: Sides) -> Sides:
        shape = super().cell(scene)
        if any(side & (side - 1) for side in shape):
            raise OptionError(
                f"Walsh patterns have sides that are powers of two, not {spell(shape)}; "
                "give such a --block, or use --matrix fourier"
            )
        return shape

    def make_transform(self, shape: Sides, groups: int) -> Transform:
        return _WalshTransform(_walsh_order(shape, self.ordering)[:groups], shape, self.grid)


@lru_cache(4)
def _fringes(shape: Sides) -> np.ndarray:
    """(fringes, 2): where each frequency and its negative lie in a flattened spectrum.

    The lowest frequency comes first.
    """
    height, width = shape
    down, across = np.indices(shape).reshape(2, -1)
    places = np.stack([down * width + across, -down % height * width + -across % width], 1)
    # Cycles per pixel, times height × width so that they are whole numbers.
    vertical = np.minimum(down, height - down) * width
    horizontal = np.minimum(across, width - across) * height
    places = places[np.argsort(vertical**2 + horizontal**2, kind="stable")]
    return places[places[:, 0] <= places[:, 1]]


def _are_distinct(fringes: np.ndarray) -> np.ndarray:
    """(fringes, 2): which places count. A frequency that is its own negative has only one."""
    return np.stack([np.ones(len(fringes), bool), fringes[:, 0] != fringes[:, 1]], 1)


class _HartleyTransform(Transform):
    """The real form of the Fourier transform, whose patterns are cos θ + sin θ."""

    def transform(self, planes: Array) -> Array:
        spectrum = library(planes).fft.fft2(planes, norm="ortho")
        return spectrum.real - spectrum.imag

    def variances(self, slope: float) -> np.ndarray:
        def of_cosines(side: int) -> np.ndarray:
            return np.fft.fft(cosines(side), norm="ortho").T

        return self._separable_variances(of_cosines, slope)


class Fourier(Patterns):
    """Sinusoidal fringes, lowest frequency first. Each is shown in 3 or 4 phase steps."""

    @classmethod
    def checked_options(
        cls, ordering: str | None, pairs: bool, phases: int | None
    ) -> tuple[str | None, int]:
        if ordering or pairs or phases not in (None, 3, 4):
            raise OptionError(
                "Fourier patterns take --phases 3 or 4, and neither --ordering nor --pairs"
            )
        return None, phases or 4

    def make_transform(self, shape: Sides, groups: int) -> Transform:
        fringes = _fringes(shape)[:groups]
        return _HartleyTransform(fringes[_are_distinct(fringes)], shape, self.grid)

    def _rows_after(self, shape: Sides) -> np.ndarray:
        return _are_distinct(_fringes(shape)).sum(1).cumsum()

    def _amplitudes(self, shape: Sides, groups: int) -> np.ndarray:
        # ½ cos(θ + phase), as a sum of the Hartley patterns of a frequency and of its negative.
        phases = 2 * np.pi * np.arange(self.shown) / self.shown
        cos, sin = np.cos(phases), np.sin(phases)
        of_fringe = np.stack([cos - sin, cos + sin], 1) / 4
        amplitudes = np.tile(of_fringe, (groups, 1, 1))
        is_own_negative = ~_are_distinct(_fringes(shape)[:groups])[:, 1]
        amplitudes[is_own_negative] = of_fringe.sum(1, keepdims=True) * [1, 0]
        return amplitudes


KINDS: dict[str, type[Patterns]] = {"walsh": Walsh, "fourier": Fourier}


def named_patterns(
    kind: str,
    ratio: Fraction | None,
    block: int | None,
    ordering: str | None,
    pairs: bool,
    phases: int | None,
) -> Patterns:
    """The patterns of one of the KINDS, once the options that go with it are checked."""
    if block is not None:
        check_block(block)
    ordering, shown = KINDS[kind].checked_options(ordering, pairs, phases)
    return KINDS[kind](kind, ordering, shown, block, ratio)


def patterns_of(header: Header) -> Patterns | None:
    """The named patterns that sensed a page; None if something else did."""
    note = header.matrix
    if not note or note.kind not in KINDS:
        return None
    return KINDS[note.kind](note.kind, note.ordering, note.shown, header.grid.stride or None)
