"""Networks that work on planes in [0, 1], with measurements of any scale.

Files hold measurements of centred planes in grey levels, with every row of the operator scaled to unit length.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from ccs_cli.container.header import Grid
from ccs_cli.decoders.estimator import Network
from ccs_cli.decoders.weights import Weights
from ccs_cli.operators.module import ModuleOperator
from ccs_cli.sensing.fixed import FixedSensor
from ccs_cli.sensing.sensor import Measurements


class SingleRatioNetwork(Network):
    """`sensing` is linear, from (n, 1, H, W) to (n, rows, H/stride, W/stride). H and W are multiples of `block`."""

    rows: int
    stride: int
    block: int
    black, white = 0.0, 1.0  # what grey levels 0 and 255 are to the network

    @abstractmethod
    def initial_image(self, y: Tensor) -> Tensor:
        """The linear reconstruction of a file's measurements: (n, rows, h, w) to (n, H, W), in centred grey levels."""

    @abstractmethod
    def forward(self, y: Tensor, low_precision: bool = False) -> tuple[Tensor, Tensor]:
        """The initial and the final reconstruction."""

    @cached_property
    def operator(self) -> ModuleOperator:
        """For a network that is trained, and on the device where it stays."""
        return ModuleOperator(self.sensing, self.rows, Grid(self.block, self.stride, ordered=False), self.initial_image)

    def in_own_units(self, y: Tensor) -> Tensor:
        """A file's measurements, (n, rows, h, w), as the network expects them."""
        grey = y.new_full((1, 1, y.shape[2] * self.stride, y.shape[3] * self.stride), (self.black + self.white) / 2)
        return y * self.operator.lengths * (self.white - self.black) / 255 + self.sensing(grey)

    def in_grey_levels(self, plane: Tensor) -> Tensor:
        return (plane - (self.black + self.white) / 2) * (255 / (self.white - self.black))

    def reconstruct(self, planes: Sequence[Measurements], fast: bool, low_precision: bool) -> Sequence[Tensor]:
        estimates = []
        for plane in planes:
            y = plane.values.contiguous()
            final = self(self.in_own_units(y), low_precision)[1]
            # A plane of zeros, such as neutral chroma, stays exactly that.
            estimates.append(self.in_grey_levels(final)[:, 0] * y.any((1, 2, 3))[:, None, None])
        return estimates

    @abstractmethod
    def sensor(self, weights: Weights) -> FixedSensor:
        """The encoder's half. Unlike our own, it needs torch."""
