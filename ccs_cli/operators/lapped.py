"""A (rows, 48, 48) kernel at stride 16, with one mirrored block around the plane."""

from functools import cached_property
from itertools import product

import numpy as np

from ccs_cli.container.header import Grid
from ccs_cli.images.planes import Span
from ccs_cli.operators.arrays import Array, from_cells, library, like, mirror, rows_first, rows_last, to_cells
from ccs_cli.operators.base import GridOperator

BLOCK = 16
ROWS = 128
_TAPS = list(product(range(3), repeat=2))


class LappedOperator(GridOperator):
    """Seen block by block, the kernel is a 3×3 convolution: torch's own, or in numpy one product and nine sums."""

    grid, margin = Grid(), BLOCK
    has_low_rows = True

    def __init__(self, kernel: Array) -> None:
        self.kernel, self.rows = kernel, len(kernel)
        self.filters = rows_first(to_cells(kernel, BLOCK))  # (rows, 256, 3, 3)

    def first(self, rows: int) -> "LappedOperator":
        return LappedOperator(self.kernel[:rows])

    @cached_property
    def _matrix(self) -> np.ndarray:
        return self.filters.transpose(2, 3, 0, 1).reshape(-1, BLOCK**2)

    def _inside(self, plane: np.ndarray) -> np.ndarray:
        """Measurements of all blocks but the outermost, which only lend their pixels."""
        down, across = plane.shape[0] // BLOCK, plane.shape[1] // BLOCK
        parts = (self._matrix @ to_cells(plane, BLOCK).reshape(-1, BLOCK**2).T).reshape(3, 3, self.rows, -1)
        # Shifting whole flattened rows is much faster; what wraps around lands in the columns cut off below.
        y = np.zeros((self.rows, (down - 2) * across), plane.dtype)
        length = y.shape[1] - 2
        for row, column in _TAPS:
            y[:, :length] += parts[row, column, :, row * across + column :][:, :length]
        return y.reshape(self.rows, down - 2, across)[:, :, :-2]

    def _spread(self, y: np.ndarray) -> np.ndarray:
        """The transpose of `_inside`, as cells: (h + 2, w + 2, 256)."""
        _, down, across = y.shape
        shifted = np.zeros((3, 3, self.rows, down + 2, across + 2), y.dtype)
        for row, column in _TAPS:
            shifted[row, column, :, row : row + down, column : column + across] = y
        return (shifted.reshape(len(self._matrix), -1).T @ self._matrix).reshape(down + 2, across + 2, -1)

    def sense(self, x: Array) -> Array:
        self.check_plane(x)
        framed = mirror(x.reshape(-1, *x.shape[-2:]), BLOCK)
        if isinstance(x, np.ndarray):
            y = np.stack([self._inside(plane) for plane in framed])
        else:
            y = library(x).conv2d(rows_first(to_cells(framed, BLOCK)), like(self.filters, x))
        return y.reshape(*x.shape[:-2], *y.shape[1:])

    def sense_core(self, window: np.ndarray, down: Span, across: Span) -> np.ndarray:
        # Only at the plane's own edges does the window lack its outer blocks.
        lacking = np.array([down.at_edges, across.at_edges])
        return self._inside(np.pad(window, BLOCK * lacking, "symmetric") if lacking.any() else window)

    def adjoint(self, y: Array) -> Array:
        xp, batch = library(y), y.reshape(-1, *y.shape[-3:])
        if isinstance(y, np.ndarray):
            cells = np.stack([self._spread(each) for each in batch])
        else:
            cells = rows_last(xp.conv_transpose2d(batch, like(self.filters, y)))
        x = from_cells(cells, BLOCK)
        for view in (x, x.swapaxes(1, 2)):  # the mirrored margins fold back
            view[:, BLOCK : 2 * BLOCK] += xp.flip(view[:, :BLOCK], (1,))
            view[:, -2 * BLOCK : -BLOCK] += xp.flip(view[:, -BLOCK:], (1,))
        x = x[:, BLOCK:-BLOCK, BLOCK:-BLOCK]
        return x.reshape(*y.shape[:-3], *x.shape[1:])
