"""The GSM of the model `multirate`: a (rows, 48, 48) kernel at stride 16, on a mirrored plane."""

from functools import cached_property
from itertools import product

import numpy as np

from ccs_cli.container.header import Grid
from ccs_cli.images.planes import Span
from ccs_cli.operators.arrays import (
    Array,
    from_cells,
    library,
    like,
    mirror,
    rows_first,
    rows_last,
    to_cells,
)
from ccs_cli.operators.base import GridOperator
from ccs_cli.operators.ratio import MOST_ORDERED_ROWS

# The kernel's stride, in pixels.
BLOCK = 16
# The rows of a whole kernel.
ROWS = MOST_ORDERED_ROWS
# The 3 × 3 blocks that a measurement sees, as their line and column.
_TAPS = list(product(range(3), repeat=2))


class LappedOperator(GridOperator):
    """Applies the kernel as a 3×3 convolution over blocks, whose pixels are its channels.

    torch has that convolution. In numpy it is one matrix product and nine sums.
    """

    grid = Grid()
    margin = BLOCK
    has_low_rows = True

    def __init__(self, kernel: Array) -> None:
        self.kernel = kernel
        self.rows = len(kernel)
        self.filters = rows_first(to_cells(kernel, BLOCK))  # (rows, 256, 3, 3)

    def first(self, rows: int) -> "LappedOperator":
        return LappedOperator(self.kernel[:rows])

    @cached_property
    def _matrix(self) -> np.ndarray:
        """The filters of all taps, one below the other: (9 × rows, 256)."""
        return self.filters.transpose(2, 3, 0, 1).reshape(-1, BLOCK**2)

    def _sense_bordered(self, plane: np.ndarray) -> np.ndarray:
        """The measurements of all blocks but the outermost, which only lend their pixels."""
        down, across = (side // BLOCK for side in plane.shape)
        blocks = to_cells(plane, BLOCK).reshape(-1, BLOCK**2)
        by_tap = (self._matrix @ blocks.T).reshape(3, 3, self.rows, -1)
        # Shifting the flattened blocks is much faster than shifting along two axes. What wraps
        # around lands in the last two columns, which are cut off.
        y = np.zeros((self.rows, (down - 2) * across), plane.dtype)
        length = y.shape[1] - 2
        for line, column in _TAPS:
            y[:, :length] += by_tap[line, column, :, line * across + column :][:, :length]
        return y.reshape(self.rows, down - 2, across)[:, :, :-2]

    def _spread(self, y: np.ndarray) -> np.ndarray:
        """The transpose of `_sense_bordered`, as cells: (h + 2, w + 2, 256)."""
        _, down, across = y.shape
        by_tap = np.zeros((3, 3, self.rows, down + 2, across + 2), y.dtype)
        for line, column in _TAPS:
            by_tap[line, column, :, line : line + down, column : column + across] = y
        blocks = by_tap.reshape(len(self._matrix), -1).T @ self._matrix
        return blocks.reshape(down + 2, across + 2, -1)

    def sense(self, x: Array) -> Array:
        self.check_plane(x)
        bordered = mirror(x.reshape(-1, *x.shape[-2:]), BLOCK)
        if isinstance(x, np.ndarray):
            y = np.stack([self._sense_bordered(plane) for plane in bordered])
        else:
            y = library(x).conv2d(rows_first(to_cells(bordered, BLOCK)), like(self.filters, x))
        return y.reshape(*x.shape[:-2], *y.shape[1:])

    def sense_core(self, window: np.ndarray, down: Span, across: Span) -> np.ndarray:
        # Only at the plane's own edges does the window lack its outer blocks.
        lacking = np.array([down.at_edges, across.at_edges])
        bordered = np.pad(window, BLOCK * lacking, "symmetric") if lacking.any() else window
        return self._sense_bordered(bordered)

    def adjoint(self, y: Array) -> Array:
        xp = library(y)
        batch = y.reshape(-1, *y.shape[-3:])
        if isinstance(y, np.ndarray):
            cells = np.stack([self._spread(each) for each in batch])
        else:
            cells = rows_last(xp.conv_transpose2d(batch, like(self.filters, y)))
        x = from_cells(cells, BLOCK)
        for view in (x, x.swapaxes(1, 2)):  # the transpose of mirroring folds the margins back
            view[:, BLOCK : 2 * BLOCK] += xp.flip(view[:, :BLOCK], (1,))
            view[:, -2 * BLOCK : -BLOCK] += xp.flip(view[:, -BLOCK:], (1,))
        x = x[:, BLOCK:-BLOCK, BLOCK:-BLOCK]
        return x.reshape(*y.shape[:-3], *x.shape[1:])
