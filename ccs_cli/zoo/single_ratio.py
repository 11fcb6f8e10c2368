"""The base of networks that sense at one ratio, as published networks and users' networks do.

Such a network has its own units: images go from 0 to 1, and its operator's rows have any length.
A `.ccs` file holds measurements of centred grey levels, by rows of unit length. This converts.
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
    """Its `sensing` is linear, from (n, 1, H, W) to (n, rows, H / stride, W / stride).

    H and W are multiples of `block`.
    """

    black = 0.0  # grey level 0, in the network's units
    white = 1.0  # grey level 255

    def __init__(self, rows: int, stride: int, block: int) -> None:
        super().__init__()
        self.rows, self.stride, self.block = rows, stride, block

    @abstractmethod
    def initial_image(self, y: Tensor) -> Tensor:
        """From a file's measurements to the linear image, (n, H, W), in centred grey levels."""

    @abstractmethod
    def forward(self, y: Tensor, low_precision: bool = False) -> tuple[Tensor, Tensor]:
        """Returns the initial and the final reconstruction, all in the network's own units."""

    @abstractmethod
    def sensor(self, weights: Weights) -> FixedSensor:
        """Returns the encoder's half of the model. Unlike our own sensors, it needs torch."""

    @cached_property
    def operator(self) -> ModuleOperator:
        """It is made once, so ask only when the network is trained and on its final device."""
        grid = Grid(self.block, self.stride, ordered=False)
        return ModuleOperator(self.sensing, self.rows, grid, self.initial_image)

    def in_own_units(self, y: Tensor) -> Tensor:
        """Converts a file's measurements, (n, rows, h, w), to those that the network expects."""
        height, width = (cells * self.stride for cells in y.shape[2:])
        mid_grey = y.new_full((1, 1, height, width), (self.black + self.white) / 2)
        return y * self.operator.lengths * (self.white - self.black) / 255 + self.sensing(mid_grey)

    def in_grey_levels(self, plane: Tensor) -> Tensor:
        """Converts the network's image to centred grey levels."""
        return (plane - (self.black + self.white) / 2) * (255 / (self.white - self.black))

    def reconstruct(
        self, planes: Sequence[Measurements], fast: bool, low_precision: bool
    ) -> Sequence[Tensor]:
        estimates = []
        for plane in planes:
            y = plane.values.contiguous()
            _, final = self(self.in_own_units(y), low_precision)
            # A plane of zeros, such as neutral chroma, stays exactly that.
            estimates.append(self.in_grey_levels(final)[:, 0] * y.any((1, 2, 3))[:, None, None])
        return estimates
