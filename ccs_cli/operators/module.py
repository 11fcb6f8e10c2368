"""A linear torch module as an operator."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ccs_cli.container.header import Grid
from ccs_cli.operators.arrays import Array
from ccs_cli.operators.base import GridOperator

_PROBE_BLOCKS = 3  # a measurement sees no further than the blocks beside its own
LEAST_MARGIN = 32


class ModuleOperator(GridOperator):
    """Wraps a module from (n, 1, H, W) to (n, rows, H/stride, W/stride), and scales each row to unit length."""

    def __init__(self, module: nn.Module, rows: int, grid: Grid, expand: Callable[[Tensor], Tensor]) -> None:
        """`expand` is the linear reconstruction."""
        self.module, self.rows, self.grid = module, rows, grid
        self._expand = expand
        self.margin = -(-LEAST_MARGIN // grid.block) * grid.block
        side = _PROBE_BLOCKS * self.margin
        centre = side // 2 // grid.stride
        device = next((tensor.device for tensor in module.state_dict().values()), None)
        with torch.inference_mode(False), torch.enable_grad():
            probes = torch.zeros(rows, 1, side, side, device=device, requires_grad=True)
            (filters,) = torch.autograd.grad(module(probes)[:, :, centre, centre].trace(), probes)
            lengths = filters.flatten(1).norm(dim=1)[:, None, None]  # away from the borders
            self.lengths = torch.where(lengths > 0, lengths, 1)  # a row may measure nothing

    def _tensor(self, x: Array) -> Tensor:
        return torch.as_tensor(x.copy() if isinstance(x, np.ndarray) else x).to(self.lengths)

    def _as_given(self, result: Tensor, given: Array) -> Array:
        return result.detach().cpu().numpy().astype(given.dtype) if isinstance(given, np.ndarray) else result.to(given)

    def sense(self, x: Array) -> Array:
        self.check_plane(x)
        y = self.module(self._tensor(x).reshape(-1, 1, *x.shape[-2:])) / self.lengths
        return self._as_given(y.reshape(*x.shape[:-2], *y.shape[1:]), x)

    def initial(self, y: Array) -> Array:
        return self._as_given(self._expand(self._tensor(y)), y)

    def adjoint(self, y: Array) -> Array:
        """The gradient of a linear map is its transpose."""
        with torch.inference_mode(False), torch.enable_grad():
            weights = self._tensor(y).clone()
            sides = [cells * self.grid.stride for cells in y.shape[-2:]]
            blank = weights.new_zeros(*y.shape[:-3], *sides, requires_grad=True)
            (x,) = torch.autograd.grad(self.sense(blank), blank, weights, create_graph=weights.requires_grad)
        return self._as_given(x, y)
