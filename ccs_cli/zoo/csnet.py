"""CSNet+, from Shi, Jiang, Liu and Zhao, "Image Compressed Sensing Using Convolutional Neural
Network", IEEE Transactions on Image Processing, 2020.

It senses each block apart with a learned matrix, and refines the initial reconstruction with
residual blocks. Images are (n, 1, H, W), from 0 to 1.
"""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.mrb.layers import bfloat16_if
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.zoo.mrccsnet import InitialReconstruction
from ccs_cli.zoo.published import BLOCK, DEPTH, WIDTH, BlockSensing, PaperNet, conv, in_fast_format


class ResidualBlock(nn.Module):
    """Two convolutions, with a shortcut around the first."""

    def __init__(self) -> None:
        super().__init__()
        self.first = conv(WIDTH, WIDTH)
        self.second = conv(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(x + F.relu(self.first(x))))


class CSNetPlus(PaperNet):
    """The network for one ratio."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(rows=BLOCK**2 // config.divisor, stride=BLOCK, block=BLOCK)
        self.sensing = BlockSensing(BLOCK, self.rows)
        self.initial = InitialReconstruction(self.rows, BLOCK)
        self.initial.weight.data.copy_(self.sensing.adjoint_weight())
        self.head = conv(1, WIDTH, bias=False)
        self.tail = conv(WIDTH, 1, bias=False)
        self.blocks = nn.Sequential(*(ResidualBlock() for _ in range(DEPTH)))

    def forward(self, y: Tensor, low_precision: bool = False) -> tuple[Tensor, Tensor]:
        initial = self.initial(y)
        features = F.relu(in_fast_format(self.head(initial), low_precision))
        with bfloat16_if(low_precision, y):
            return initial, initial + self.tail(self.blocks(features))

    def pass_through(self) -> Iterator[tuple[nn.Conv2d, bool]]:
        for block in self.modules():
            if isinstance(block, ResidualBlock):
                yield from ((block.first, False), (block.second, True))
