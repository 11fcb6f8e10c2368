"""A linear torch module as an operator."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ccs_cli.container.header import Grid
from ccs_cli.operators.arrays import Array, as_numpy
from ccs_cli.operators.base import GridOperator

# How many pixels around its block a module's measurement is taken to see, at least.
LEAST_MARGIN = 32


class ModuleOperator(GridOperator):
    """Wraps a module from (n, 1, H, W) to (n, rows, H/stride, W/stride).

    Each row is scaled to length 1. `initial` is the network's own initial reconstruction.
    """

    def __init__(
        self, module: nn.Module, rows: int, grid: Grid, initial: Callable[[Tensor], Tensor]
    ) -> None:
        self.module = module
        self.rows = rows
        self.grid = grid
        self.margin = -(-LEAST_MARGIN // grid.block) * grid.block
        self._initial = initial
        # A row's pattern is the gradient of its measurement, in a cell with a margin on each side.
        side = 3 * self.margin
        centre = side // 2 // grid.stride
        device = next((tensor.device for tensor in module.state_dict().values()), None)
        with torch.inference_mode(False), torch.enable_grad():
            probes = torch.zeros(rows, 1, side, side, device=device, requires_grad=True)
            of_own_rows = module(probes)[:, :, centre, centre].trace()  # probe i is for row i
            (patterns,) = torch.autograd.grad(of_own_rows, probes)
            lengths = patterns.flatten(1).norm(dim=1)[:, None, None]
            self.lengths = torch.where(lengths > 0, lengths, 1)  # a row may measure nothing

    def _tensor(self, x: Array) -> Tensor:
        """`x` on the module's device, and of its type."""
        return torch.as_tensor(x.copy() if isinstance(x, np.ndarray) else x).to(self.lengths)

    def _as_given(self, result: Tensor, given: Array) -> Array:
        """`result` as the same kind of array as the caller has `given`."""
        if isinstance(given, np.ndarray):
            return as_numpy(result).astype(given.dtype)
        return result.to(given)

    def sense(self, x: Array) -> Array:
        self.check_plane(x)
        y = self.module(self._tensor(x).reshape(-1, 1, *x.shape[-2:])) / self.lengths
        return self._as_given(y.reshape(*x.shape[:-2], *y.shape[1:]), x)

    def initial(self, y: Array) -> Array:
        return self._as_given(self._initial(self._tensor(y)), y)

    def adjoint(self, y: Array) -> Array:
        """The gradient of a linear map is its transpose."""
        with torch.inference_mode(False), torch.enable_grad():
            weights = self._tensor(y).clone()
            sides = [cells * self.grid.stride for cells in y.shape[-2:]]
            blank = weights.new_zeros(*y.shape[:-3], *sides, requires_grad=True)
            sensed = self.sense(blank)
            (x,) = torch.autograd.grad(sensed, blank, weights, create_graph=weights.requires_grad)
        return self._as_given(x, y)
