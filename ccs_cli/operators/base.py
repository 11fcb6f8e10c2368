"""The contract of a sensing operator."""

from abc import ABC, abstractmethod
from fractions import Fraction

import numpy as np

from ccs_cli.container.header import Grid
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import Planes, Span, in_cells, tiles
from ccs_cli.operators.arrays import Array

_TILE = 448  # small enough to stay in the cache
_HAIR = Fraction(1, 10**9)  # a ratio that was given as a float, such as 49 / 768, may fall just short


def measurements_at(ratio: Fraction, samples: int) -> int:
    """How many measurements of that many samples a ratio allows."""
    return int(ratio * samples + _HAIR)


class Operator(ABC):
    """A linear map y = Φx, for float numpy arrays and torch tensors alike. Gradients pass through it."""

    grid: Grid
    margin: int  # how many pixels around its block a measurement sees, in whole blocks
    rows: int  # measurements per cell
    digest: str = ""  # the name by which files know it, if they do

    @abstractmethod
    def sense(self, x: Array) -> Array:
        """Φx: (..., H, W) to (..., rows, H/stride, W/stride). H and W are multiples of the block."""

    @abstractmethod
    def adjoint(self, y: Array) -> Array:
        """Φᵀy: (..., rows, h, w) to (..., h·stride, w·stride)."""

    def first(self, rows: int) -> "Operator":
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


def sense_planes(operators: list[Operator], planes: Planes) -> list[np.ndarray]:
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
