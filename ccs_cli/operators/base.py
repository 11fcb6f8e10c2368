"""The contract of a sensing operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.container.header import Grid
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import Planes, Span, in_cells, tiles
from ccs_cli.operators.arrays import Array

MOST_NOISE = 32.0  # grey levels; no network is trained for more
_TILE = 448  # small enough to stay in the cache
_MOST_ITERATIONS = 40
_CLOSE_ENOUGH = 0.1  # grey levels
_USUAL_SIZE = 255.0
_TINY = 1e-20


def _dot(first: Array, second: Array) -> Array:
    """For each item of a batch."""
    return (first * second).reshape(len(first), -1).sum(1)


def _scaled(batch: Array, factors: Array) -> Array:
    return batch * factors.reshape(-1, *[1] * (batch.ndim - 1))


class LatticeForm(NamedTuple):
    """An orthonormal operator as it acts on the lattice's coefficients, (n, 256, h, w)."""

    coverage: np.ndarray  # (256,): the share of each of the lattice's rows that is measured
    regions: list[tuple[slice, slice]]  # cells, down and across, that are sensed apart from others
    coefficients: Callable[[Array], Array]  # those of Φᵀy, for the whole plane, from y
    project: Callable[[Array], Array]  # ΦᵀΦ on the coefficients of one region


class Operator(ABC):
    """A linear map y = Φx, for float numpy arrays and torch tensors alike. Gradients pass through it."""

    orthonormal = False  # whether ΦΦᵀ is the identity
    rows = 0  # measurements in each cell; 0 if the operator does not say
    on_grid = False  # whether y's last two axes are cells, so that a residual has a place in the plane
    senses_cells_apart = False  # whether each measurement sees its own cell and nothing else
    has_low_rows = False  # whether the first rows hold a coarse picture, in cells of 16 pixels
    shares: tuple[int, ...] = ()  # for a file's header: how much of each band is kept, if it has bands
    kernel: Array = None  # the operator as one (rows, 48, 48) kernel at stride 16, if it is one
    lattice_form: LatticeForm | None = None  # None unless it senses the lattice's coefficients

    def variances(self, slope: float) -> np.ndarray | None:
        """Each row's variance, up to a factor, for scenes whose power falls as frequency^-slope.

        None if the operator has no formula for it.
        """
        return None

    @abstractmethod
    def sense(self, x: Array) -> Array:
        """Φx: (..., H, W) to (..., rows, h, w). An operator on the whole scene has h = w = 1."""

    @abstractmethod
    def adjoint(self, y: Array) -> Array:
        """Φᵀy: (..., rows, h, w) to (..., H, W)."""

    def initial(self, y: Array) -> Array:
        """The linear reconstruction of a batch of planes, in centred grey levels."""
        return self.adjoint(y)

    def to(self, device: Any) -> "Operator":
        """The same operator, with any large constants on a torch device."""
        return self

    def orthonormalised(self, noise: float, weighted: bool = False) -> "Orthonormalised":
        """The same sensing with orthonormal rows. `noise` is the sigma of the measurements.

        Directions that are far noisier than most are left out or, if `weighted`, shortened until they are not.
        """
        if self.orthonormal:
            return Orthonormalised(self, lambda y: y, noise)
        return Orthonormalised(_RowSpace(self), self.correction, noise)

    def correction(self, residual: Array, excess_of: Callable[[Array], Array] = lambda residual: residual) -> Array:
        """The least change to a batch of planes that removes the excess from their `residual`, y - Φx.

        By default all of it is excess, and this is the pseudo-inverse. It is found by conjugate gradients.
        """
        excess = excess_of(residual)
        direction = gradient = self.adjoint(excess)
        if self.orthonormal:
            return gradient
        change = 0 * gradient
        for _ in range(_MOST_ITERATIONS):
            if abs(excess).max() < _CLOSE_ENOUGH:
                break
            sensed = self.sense(direction)
            # As if every measurement were outside its interval, so that a step never goes too far.
            length = _dot(gradient, direction) / (_dot(sensed, sensed) + _TINY)
            change = change + _scaled(direction, length)
            residual = residual - _scaled(sensed, length)
            excess = excess_of(residual)
            previous, gradient = gradient, self.adjoint(excess)
            momentum = _dot(gradient, gradient) / (_dot(previous, previous) + _TINY)
            direction = gradient + _scaled(direction, momentum)
        return change


class Orthonormalised(NamedTuple):
    """An operator with orthonormal rows, how to get its measurements from those of another, and their noise."""

    operator: Operator
    combine: Callable[[Array], Array]
    noise: float


class _RowSpace(Operator):
    """Measures the part of a plane that another operator sees. That takes many of its steps, but needs nothing else."""

    def __init__(self, inner: Operator) -> None:
        self.inner = inner

    def sense(self, x: Array) -> Array:
        scale = _USUAL_SIZE / (abs(x).max() + _TINY)  # so that small planes are found as precisely as large ones
        return self.inner.correction(self.inner.sense(x * scale)) / scale

    def adjoint(self, y: Array) -> Array:
        return y


class GridOperator(Operator):
    """An operator that treats all blocks of a plane alike, and sees little around each. So it works tile by tile."""

    grid: Grid
    margin: int  # how many pixels around its block a measurement sees, in whole blocks
    on_grid = True

    def first(self, rows: int) -> "GridOperator":
        """The operator of a lower ratio. Only one with ordered rows has any."""
        if rows != self.rows:
            raise OptionError(f"this operator has {self.rows} rows, and no other ratio")
        return self

    def check_plane(self, x: Array) -> None:
        """Raises unless `x` can be sensed as it is."""
        block = self.grid.block
        if x.ndim < 2 or x.shape[-2] % block or x.shape[-1] % block or "float" not in str(x.dtype):
            raise OptionError(f"sensing needs floats, with sides that are multiples of {block}")

    def sense_core(self, window: np.ndarray, down: Span, across: Span) -> np.ndarray:
        """The measurements of a tile's core, (rows, h, w), from the pixels of its window."""
        stride = self.grid.stride
        return self.sense(window)[:, in_cells(down.core_in_window, stride), in_cells(across.core_in_window, stride)]

    def patterns(self) -> np.ndarray:
        """What each row sees around one cell that is far from every border, (rows, side, side)."""
        block, stride = self.grid.block, self.grid.stride
        corner = self.margin + block
        cells = (2 * corner + block) // stride
        around = slice(block, block + stride + 2 * self.margin)
        patterns = []
        for row in range(self.rows):
            impulse = np.zeros((self.rows, cells, cells), np.float32)
            impulse[row, corner // stride, corner // stride] = 1
            patterns.append(self.adjoint(impulse)[around, around])
        return np.stack(patterns)


def sense_planes(operators: Sequence[GridOperator], planes: Planes) -> list[np.ndarray]:
    """A float32 (rows, h, w) array for each plane, by that plane's operator. Works tile by tile."""
    height, width = planes.pixels.shape[:2]
    grid, margin = operators[0].grid, operators[0].margin
    ys = [np.empty((operator.rows, *grid.cells(height, width)), np.float32) for operator in operators]
    for down, across in tiles(height, width, grid.block, _TILE, margin):
        cells = np.s_[:, in_cells(down.core, grid.stride), in_cells(across.core, grid.stride)]
        windows = planes.window(down.window, across.window, grid.block)
        for y, operator, window in zip(ys, operators, windows, strict=True):
            y[cells] = operator.sense_core(window, down, across)
    return ys
