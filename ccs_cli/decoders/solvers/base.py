"""What the solvers share. They work on (H, W) tensors in grey levels, and on operators with orthonormal rows."""

from abc import abstractmethod
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.base import RunOptions
from ccs_cli.decoders.estimator import Estimator, orthonormalised_on
from ccs_cli.errors import OptionError
from ccs_cli.operators.arrays import Array
from ccs_cli.operators.base import Operator
from ccs_cli.operators.cells import CellOperator
from ccs_cli.sensing.sensor import Measurements


class _Widened(Operator):
    """Takes planes whose sides are multiples of a number, and sees nothing beyond the measured area."""

    def __init__(self, inner: Operator, height: int, width: int, multiple: int) -> None:
        self.inner, self.height, self.width = inner, height, width
        self.padding = 0, -width % multiple, 0, -height % multiple

    def sense(self, x: Array) -> Array:
        return self.inner.sense(x[: self.height, : self.width])

    def adjoint(self, y: Array) -> Array:
        return F.pad(self.inner.adjoint(y), self.padding)


class Solver(Estimator):
    tile = 640
    multiple = 1  # of which a plane's sides must be multiples

    def __init__(self, options: RunOptions) -> None:
        if options.fast:
            raise OptionError("a solver has no early exit, so it takes no --fast")
        if options.passes:
            raise OptionError("only the general decoder takes --passes")
        super().__init__(options)

    def accepts(self, operator: Operator) -> bool:
        return isinstance(operator, CellOperator)

    @staticmethod
    @abstractmethod
    def solve(operator: Operator, y: Tensor, noise: float = 0.0) -> Tensor:
        """One plane from its measurements, whose errors have the sigma `noise`."""

    def _solve_plane(self, measured: Measurements) -> Tensor:
        operator, combine, noise = orthonormalised_on(self.device, measured.operator, measured.sigma.item())
        y = combine(measured.values[0])
        linear = operator.adjoint(y)
        if not y.any():  # such as neutral chroma
            return linear
        height, width = linear.shape
        return self.solve(_Widened(operator, height, width, self.multiple), y, noise)[:height, :width]

    def reconstruct(self, planes: Sequence[Measurements]) -> Sequence[Tensor]:
        return [self._solve_plane(plane)[None] for plane in planes]


def project(operator: Operator, plane: Tensor, y: Tensor) -> Tensor:
    """The nearest plane that has the measurements `y`: one Landweber step."""
    return plane + operator.adjoint(y - operator.sense(plane))


def rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item()
