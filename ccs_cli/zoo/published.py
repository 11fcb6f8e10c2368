"""What MR-CCSNet shares with CSNet+ and RK-CCSNet, the networks that its paper compares it to."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ccs_cli.decoders.weights import Weights
from ccs_cli.operators.dct import dct_rows
from ccs_cli.sensing.fixed import FixedSensor
from ccs_cli.zoo.single_ratio import SingleRatioNetwork

# These sizes are those of the MR-CCSNet authors' code.
WIDTH = 64  # channels in the deep reconstruction
DEPTH = 8  # blocks in the deep reconstruction
BLOCK = 32  # pixels: the side of the blocks that CSNet+ and RK-CCSNet sense apart
# For each 1 / ratio: the `levels` of convolutional sensing, each of which halves the image's sides,
# and the `rows`, its output channels. So the ratio is rows / 4^levels.
SHAPES = {2: (1, 2), 4: (2, 4), 8: (2, 2), 16: (3, 4), 32: (3, 2), 64: (4, 4)}


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    """A convolution that is padded to keep the image's size, apart from its stride."""
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)


def in_fast_format(features: Tensor, low_precision: bool = False) -> Tensor:
    """The same features in channels-last memory, and in bfloat16 if `low_precision`."""
    dtype = torch.bfloat16 if low_precision else features.dtype
    return features.to(dtype, memory_format=torch.channels_last)


class BlockSensing(nn.Conv2d):
    """Block compressed sensing: one learned matrix on every block. It starts as the DCT."""

    def __init__(self, side: int, rows: int) -> None:
        super().__init__(1, rows, side, side, bias=False)
        self.weight.data.copy_(torch.from_numpy(dct_rows(side)[:rows]).view_as(self.weight))

    def adjoint_weight(self) -> Tensor:
        """The transpose of the matrix, as the weight of a 1×1 convolution."""
        return self.weight.data.flatten(1).T[:, :, None, None]


class PaperNet(SingleRatioNetwork):
    """A published network: linear sensing, a linear initial reconstruction, and a deep one.

    Checkpoints depend on the order of parameters, so a subclass makes its layers in this order.
    """

    sensing: nn.Module
    initial: nn.Conv2d  # from measurements to the initial reconstruction
    head: nn.Conv2d  # from that to features
    tail: nn.Conv2d  # from features to what is added to it
    blocks: nn.Module  # the deep layers between the head and the tail

    @abstractmethod
    def pass_through(self) -> Iterator[tuple[nn.Conv2d, bool]]:
        """Tells training how to start the blocks near the identity.

        Yields each layer that should start with small weights. The flag with it is true if no
        shortcut goes around the layer, so that it must also copy its last WIDTH input channels.
        """

    def compilable(self) -> Iterable[nn.Module]:
        return self.blocks.children()

    def expand(self, y: Tensor) -> Tensor:
        """The initial reconstruction, (n, 1, H, W), in the network's own units."""
        return self.initial(y)

    def initial_image(self, y: Tensor) -> Tensor:
        return self.in_grey_levels(self.initial(self.in_own_units(y)))[:, 0]

    def _noise_gain(self) -> float:
        """How much the initial reconstruction amplifies errors in the measurements."""
        impulses = torch.eye(self.rows)[:, :, None, None] * self.operator.lengths
        return self.initial(impulses).norm().item() / self.rows**0.5

    def sensor(self, weights: Weights) -> FixedSensor:
        return FixedSensor(self.operator, weights.operator, self._noise_gain)
