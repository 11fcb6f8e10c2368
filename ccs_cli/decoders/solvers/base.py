"""What the solvers share.

A solver finds planes, (H, W), in centred grey levels. Its operator has orthonormal rows.
"""

from abc import abstractmethod
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.base import RunOptions
from ccs_cli.decoders.estimator import Estimator, in_orthonormal_rows
from ccs_cli.errors import OptionError
from ccs_cli.operators.arrays import Array
from ccs_cli.operators.base import Operator
from ccs_cli.sensing.sensor import Measurements


class _Padded(Operator):
    """An operator on planes that are padded to a `multiple`. It does not measure the padding."""

    def __init__(self, inner: Operator, height: int, width: int, multiple: int) -> None:
        self.inner = inner
        self.height, self.width = height, width
        self.padding = 0, -width % multiple, 0, -height % multiple

    def sense(self, x: Array) -> Array:
        return self.inner.sense(x[: self.height, : self.width])

    def adjoint(self, y: Array) -> Array:
        return F.pad(self.inner.adjoint(y), self.padding)


class Solver(Estimator):
    """A decoder with no weights."""

    tile = 640

    def __init__(self, options: RunOptions) -> None:
        if options.fast:
            raise OptionError("a solver has no early exit, so it takes no --fast")
        if options.passes:
            raise OptionError("only the general decoder takes --passes")
        super().__init__(options)

    def accepts(self, operator: Operator) -> bool:
        return operator.senses_cells_apart


class PlaneSolver(Solver):
    """A solver that takes one plane at a time. A subclass writes `solve`."""

    multiple = 1  # pixels: the sides of the planes that `solve` gets are multiples of this

    @staticmethod
    @abstractmethod
    def solve(operator: Operator, y: Tensor, noise: float = 0.0) -> Tensor:
        """Finds one plane from its measurements, whose errors have the sigma `noise`."""

    def _solve_plane(self, measured: Measurements) -> Tensor:
        """Finds the one plane of a batch, as (1, H, W)."""
        operator, (y,), noise = in_orthonormal_rows(measured, weighted=False)
        linear = operator.adjoint(y)
        if not y.any():  # such as neutral chroma
            return linear[None]
        height, width = linear.shape
        padded = _Padded(operator, height, width, self.multiple)
        return self.solve(padded, y, noise.item())[None, :height, :width]

    def reconstruct(self, planes: Sequence[Measurements]) -> Sequence[Tensor]:
        return [self._solve_plane(plane) for plane in planes]


def rms(x: Tensor) -> float:
    """The root of the mean square."""
    return x.square().mean().sqrt().item()
