"""RK-CCSNet, from "Sequential Convolution and Runge-Kutta Residual Architecture for Image
Compressed Sensing", ECCV 2020.

Images are (n, 1, H, W), from 0 to 1.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ccs_cli.decoders.mrb.layers import bfloat16_if
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.zoo.mrccsnet import InitialReconstruction
from ccs_cli.zoo.published import BLOCK, DEPTH, SHAPES, WIDTH, PaperNet, conv, in_fast_format


class SequentialSensing(nn.Sequential):
    """The sequential convolutional module: linear convolutions of stride 2, on each block apart."""

    def __init__(self, levels: int, rows: int) -> None:
        inputs = [1] + [WIDTH] * (levels - 1)
        layers = [conv(channels, WIDTH, stride=2, bias=False) for channels in inputs]
        layers.append(conv(WIDTH, rows, 1, bias=False))
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        super().__init__(*layers)

    def forward(self, x: Tensor) -> Tensor:
        n, down, across = len(x), x.shape[2] // BLOCK, x.shape[3] // BLOCK
        blocks = x.reshape(n, down, BLOCK, across, BLOCK).transpose(2, 3)
        y = super().forward(blocks.reshape(-1, 1, BLOCK, BLOCK))
        _, rows, side, _ = y.shape
        side_by_side = y.reshape(n, down, across, rows, side, side).permute(0, 3, 1, 4, 2, 5)
        return side_by_side.reshape(n, rows, down * side, across * side)


class RungeKuttaBlock(nn.Module):
    """A residual block in the form of a second-order Runge-Kutta step with a learned weight."""

    def __init__(self) -> None:
        super().__init__()
        slopes = [nn.Sequential(conv(WIDTH, WIDTH), nn.PReLU(WIDTH)) for _ in range(2)]
        self.slopes = nn.ModuleList(slopes)
        self.alpha = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        weight = torch.exp(-self.alpha.exp())  # between 0 and 1
        first, second = self.slopes  # each is applied twice, with the same parameters
        middle = x + first(first(x)) / (2 * (1 - weight))
        return x + weight * middle + (1 - weight) * second(second(middle))


class RKCCSNet(PaperNet):
    """The network for one ratio."""

    def __init__(self, config: ModelConfig) -> None:
        levels, rows = SHAPES[int(config.divisor)]
        super().__init__(rows, stride=2**levels, block=BLOCK)
        self.sensing = SequentialSensing(levels, rows)
        self.initial = InitialReconstruction(rows, self.stride)
        self.head = conv(1, WIDTH)
        self.tail = conv(WIDTH, 1)
        self.blocks = nn.Sequential(*(RungeKuttaBlock() for _ in range(DEPTH)))
        self.last = conv(WIDTH, WIDTH)

    def forward(self, y: Tensor, low_precision: bool = False) -> tuple[Tensor, Tensor]:
        initial = self.initial(y)
        features = in_fast_format(self.head(initial), low_precision)
        with bfloat16_if(low_precision, y):
            features = features + self.last(self.blocks(features))
            return initial, initial + self.tail(features)

    def pass_through(self) -> Iterator[tuple[nn.Conv2d, bool]]:
        layers = [*self.blocks.modules(), self.last]
        return ((layer, False) for layer in layers if isinstance(layer, nn.Conv2d))
