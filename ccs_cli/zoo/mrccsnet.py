"""The three published single-ratio networks: MR-CCSNet, CSNet+ and RK-CCSNet. They work on planes in [0, 1].

Each one's sensing is linear, from (n, 1, H, W) to (n, rows, H/stride, W/stride).
"""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.mrb.layers import bfloat16_if
from ccs_cli.decoders.weights import ModelConfig, Weights
from ccs_cli.operators.dct import dct_rows
from ccs_cli.sensing.fixed import FixedSensor
from ccs_cli.zoo.single_ratio import SingleRatioNetwork

PAPER_BLOCK = 32
# 1 / ratio -> (stride-2 levels, measurement channels)
SHAPES = {2: (1, 2), 4: (2, 4), 8: (2, 2), 16: (3, 4), 32: (3, 2), 64: (4, 4)}


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)


class PooledSensing(nn.Module):
    """The paper's GSM: stride-2 convolutions over the whole image, with average-pool shortcuts."""

    def __init__(self, levels: int, rows: int, shortcuts: bool) -> None:
        super().__init__()
        self.shortcuts = shortcuts
        self.lift = conv(1, 32, bias=False)
        self.levels = nn.ModuleList(conv(32, 32, stride=2, bias=False) for _ in range(levels))
        self.mix = conv(32, rows, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.lift(x)
        for level in self.levels:
            x = level(x) + F.avg_pool2d(x, 2) if self.shortcuts else level(x)
        return self.mix(x)


class BlockSensing(nn.Conv2d):
    """One matrix on every block, starting as the lowest DCT frequencies."""

    def __init__(self, size: int, rows: int) -> None:
        super().__init__(1, rows, size, size, bias=False)
        self.weight.data.copy_(torch.from_numpy(dct_rows(size)[:rows]).view_as(self.weight))


class SequentialSensing(nn.Sequential):
    """RK-CCSNet's module: stride-2 convolutions on each 32x32 block alone."""

    def __init__(self, levels: int, rows: int) -> None:
        layers = [conv(64 if level else 1, 64, stride=2, bias=False) for level in range(levels)]
        layers.append(conv(64, rows, 1, bias=False))
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        super().__init__(*layers)

    def forward(self, x: Tensor) -> Tensor:
        n, down, across = len(x), x.shape[2] // PAPER_BLOCK, x.shape[3] // PAPER_BLOCK
        blocks = x.reshape(n, down, PAPER_BLOCK, across, PAPER_BLOCK).transpose(2, 3)
        y = super().forward(blocks.reshape(-1, 1, PAPER_BLOCK, PAPER_BLOCK))
        _, rows, side, _ = y.shape
        y = y.reshape(n, down, across, rows, side, side).permute(0, 3, 1, 4, 2, 5)
        return y.reshape(n, rows, down * side, across * side)


WIDTH = 64
DEPTH = 8
SHORT_BLOCK_DIVISORS = (4, 8)  # at these ratios, the authors' blocks have no fusion at the coarsest scale
_STUDIO_RANGE = 16 / 255, 235 / 255


class PaperNet(SingleRatioNetwork):
    """Linear sensing, a 1x1 expansion with a pixel shuffle, and a deep correction to it."""

    def __init__(self, sensing: nn.Module, rows: int, stride: int, block: int, bias: bool = True) -> None:
        super().__init__()
        self.rows, self.stride, self.block = rows, stride, block
        self.sensing = sensing
        self.initial = conv(rows, stride**2, 1, bias=False)
        if isinstance(sensing, BlockSensing):
            self.initial.weight.data.copy_(sensing.weight.data.flatten(1).T[:, :, None, None])
        self.head, self.tail = conv(1, WIDTH, bias=bias), conv(WIDTH, 1, bias=bias)

    def body(self, features: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def pass_through(self) -> Iterator[tuple[nn.Conv2d, bool]]:
        """Layers to start small so that the body begins near the identity, and which must copy their last inputs."""
        raise NotImplementedError

    def compilable(self) -> Iterable[nn.Module]:
        return self.get_submodule("blocks").children()

    def expand(self, y: Tensor) -> Tensor:
        """The initial reconstruction, (n, 1, H, W)."""
        return F.pixel_shuffle(self.initial(y), self.stride)

    def initial_image(self, y: Tensor) -> Tensor:
        return self.in_grey_levels(self.expand(self.in_own_units(y)))[:, 0]

    def _noise_gain(self) -> float:
        impulses = torch.eye(self.rows)[:, :, None, None] * self.operator.lengths
        return self.expand(impulses).norm().item() / self.rows**0.5

    def sensor(self, weights: Weights) -> FixedSensor:
        return FixedSensor(self.operator, weights.operator, self._noise_gain)

    def forward(self, y: Tensor, low_precision: bool = False) -> tuple[Tensor, Tensor]:
        """The initial and the final reconstruction."""
        initial = self.expand(y)
        features = self.head(initial)
        with bfloat16_if(low_precision, y):
            features = features.to(torch.bfloat16 if low_precision else y.dtype, memory_format=torch.channels_last)
            return initial, initial + self.tail(self.body(features, y))


class _SecondHalf(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, WIDTH:]


class PaperMRB(nn.Module):
    """At each scale, coarsest first: fuse measurement features, then the block's own compacted features.

    In a `short` block, the measurement features of the coarsest scale go straight to the second step.
    """

    def __init__(self, levels: int, rows: int, reuse: bool, short: bool) -> None:
        super().__init__()
        scales = range(levels + 1)
        self.compact = nn.ModuleList(conv(WIDTH, WIDTH, stride=2) for _ in range(levels))
        self.spread = nn.ModuleList(conv(rows, 4**scale, 1) for scale in scales if reuse)
        self.extract = nn.ModuleList(conv(1, WIDTH) for _ in scales if reuse)
        self.fuse = nn.ModuleList(conv(WIDTH * (1 + reuse), WIDTH) for _ in scales)
        if short:
            self.fuse[0] = _SecondHalf()
        self.merge = nn.ModuleList(conv(2 * WIDTH, WIDTH * (4 if scale < levels else 1)) for scale in scales)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        pyramid = [x]
        for layer in self.compact:
            pyramid.append(F.relu(layer(pyramid[-1])))
        x = pyramid[-1]
        for scale, skip in enumerate(reversed(pyramid)):
            if self.spread:
                matched = F.relu(self.extract[scale](F.pixel_shuffle(F.relu(self.spread[scale](y)), 2**scale)))
                x = torch.cat([x, matched.contiguous(memory_format=torch.channels_last)], 1)
            x = F.relu(self.merge[scale](torch.cat([F.relu(self.fuse[scale](x)), skip], 1)))
            if scale < len(self.compact):
                x = F.pixel_shuffle(x, 2).contiguous(memory_format=torch.channels_last)
        return x


class MRCCSNet(PaperNet):
    def __init__(self, config: ModelConfig) -> None:
        levels, rows = SHAPES[int(config.divisor)]
        pooled = config.sensing != "block"
        sensing = PooledSensing(levels, rows, config.sensing == "gsm") if pooled else BlockSensing(2**levels, rows)
        super().__init__(sensing, rows, 2**levels, 2**levels)
        short = config.as_released and config.divisor in SHORT_BLOCK_DIVISORS
        self.blocks = nn.ModuleList(PaperMRB(levels, rows, config.reuse, short) for _ in range(DEPTH))
        self.needs_float32 = config.as_released  # their weights never met bfloat16
        if config.studio_range:
            self.black, self.white = _STUDIO_RANGE

    def forward(self, y: Tensor, low_precision: bool = False) -> tuple[Tensor, Tensor]:
        return super().forward(y, low_precision and not self.needs_float32)

    def body(self, features: Tensor, y: Tensor) -> Tensor:
        features = F.relu(features)
        for block in self.blocks:
            features = block(features, y)
        return features

    def pass_through(self) -> Iterator[tuple[nn.Conv2d, bool]]:
        return ((block.merge[-1], True) for block in self.modules() if isinstance(block, PaperMRB))  # type: ignore[misc]


class CSNetBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = conv(WIDTH, WIDTH), conv(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(x + F.relu(self.first(x))))


class CSNetPlus(PaperNet):
    def __init__(self, config: ModelConfig) -> None:
        rows = PAPER_BLOCK**2 // config.divisor
        super().__init__(BlockSensing(PAPER_BLOCK, rows), rows, PAPER_BLOCK, PAPER_BLOCK, bias=False)
        self.blocks = nn.Sequential(*(CSNetBlock() for _ in range(DEPTH)))

    def body(self, features: Tensor, y: Tensor) -> Tensor:
        return self.blocks(F.relu(features))

    def pass_through(self) -> Iterator[tuple[nn.Conv2d, bool]]:
        for block in self.modules():
            if isinstance(block, CSNetBlock):
                yield from ((block.first, False), (block.second, True))


class RungeKuttaBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.slopes = nn.ModuleList(nn.Sequential(conv(WIDTH, WIDTH), nn.PReLU(WIDTH)) for _ in range(2))
        self.alpha = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        share = torch.exp(-self.alpha.exp())
        first, second = self.slopes
        middle = x + first(first(x)) / (2 * (1 - share))
        return x + share * middle + (1 - share) * second(second(middle))


class RKCCSNet(PaperNet):
    def __init__(self, config: ModelConfig) -> None:
        levels, rows = SHAPES[int(config.divisor)]
        super().__init__(SequentialSensing(levels, rows), rows, 2**levels, PAPER_BLOCK)
        self.blocks = nn.Sequential(*(RungeKuttaBlock() for _ in range(DEPTH)))
        self.last = conv(WIDTH, WIDTH)

    def body(self, features: Tensor, y: Tensor) -> Tensor:
        return features + self.last(self.blocks(features))

    def pass_through(self) -> Iterator[tuple[nn.Conv2d, bool]]:
        yield from ((layer, False) for layer in self.blocks.modules() if isinstance(layer, nn.Conv2d))
        yield self.last, False
