"""What the named patterns share. They are fast transforms, and need no matrix.

A new kind is a subclass of `Patterns` that makes its `Transform`, and an entry in named.py.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from hashlib import sha256

import numpy as np

from ccs_cli.container.header import LARGEST_BLOCK, Grid, Header, MatrixNote
from ccs_cli.errors import LimitError
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import Array, Sides, gather, scatter
from ccs_cli.operators.cells import WHOLE_SCENE, CellOperator, grid_of
from ccs_cli.operators.family import Family, Kept, header_mismatch
from ccs_cli.operators.modulation import Modulation
from ccs_cli.operators.ratio import DEFAULT_RATIO, measurements_at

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


@dataclass(frozen=True)
class Patterns(Family):
    """Named patterns, on blocks of side `block`, or else on the whole scene, whatever its shape.

    Readings come in groups: one pattern, a pair, or the phase steps of a fringe. Unless a subclass
    says otherwise, patterns are of ±1, the first is flat, and each group gives one coefficient.

    `ratio` counts coefficients, however many readings each takes. None leaves it to the number of
    readings, or to the default. `scene` is the height and width that the user gave, if any. It only
    saves giving them again: the patterns still sense an image of any other size.
    """

    kind: str  # one of named.KINDS
    ordering: str | None  # None if the kind has only one
    shown: int  # SIGNED, ON_OFF or PAIRS; or the number of phase steps
    block: int | None = None
    ratio: Fraction | None = None
    scene: Sides | None = field(default=None, compare=False)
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
        """The name by which files know them. The format says "radial" for a kind's only order."""
        return sha256(f"ccs {self.kind} {self.ordering or 'radial'}".encode()).hexdigest()[:16]

    @cached_property
    def grid(self) -> Grid:  # type: ignore[override]
        return grid_of((self.block, self.block)) if self.block else WHOLE_SCENE

    def reaches(self, ratio: Fraction) -> bool:
        """Whether there are enough patterns for a ratio. There always are."""
        return True

    def in_pairs(self) -> "Patterns":
        """The same patterns, each followed by its complement."""
        _, shown = self.checked_options(self.ordering, pairs=True, phases=None)
        return replace(self, shown=shown)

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

    def modulation(self, scene: Sides, groups: int) -> Modulation:
        """How readings follow from coefficients, for patterns from 0 to 1, or SIGNED ones."""
        shape = self.cell(scene)
        own_gains = self._amplitudes(shape, groups)
        mean_gains = np.full(own_gains.shape[:2], 0.0 if self.shown == SIGNED else 0.5)
        # The first pattern is flat, so its own coefficient is the mean's.
        mean_gains[0] += own_gains[0, :, 0]
        own_gains[0] = 0
        length = math.sqrt(math.prod(shape))  # of a pattern of ±1
        # Rounding makes cos(π/2) exactly 0.
        return Modulation(length * mean_gains.round(12), length * own_gains)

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
        modulation = self.modulation(shape, self.groups_within(shape, header.rows[0]))
        sums = modulation.mean_gains.ravel() * math.sqrt(math.prod(shape))
        return [modulation.readings(plane.T).T for plane in planes], sums

    def note(self, with_scales: bool = True) -> MatrixNote:
        return MatrixNote(self.kind, ordering=self.ordering, shown=self.shown)


@lru_cache(8)  # import tries every ordering
def _cached_transform(patterns: Patterns, shape: Sides, groups: int) -> Transform:
    return patterns.make_transform(shape, groups)
