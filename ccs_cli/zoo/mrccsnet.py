"""MR-CCSNet, from Fan, Lian and Quan, "Global Sensing and Measurements Reuse for Image Compressed
Sensing", CVPR 2022.

    image x ──▶ GSM ──▶ y ──▶ initial reconstruction ──▶ MRB ──▶ … ──▶ MRB ──▶ + ──▶ image
                        │                │                ▲             ▲      ▲
                        └────────────────│────────────────┴─────────────┘      │
                                         └─────────────────────────────────────┘

Images are (n, 1, H, W), from 0 to 1. Where the authors' code departs from their text, this follows
the code. The layers' names are keys in weights files, and authors.py maps them to the authors'.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.mrb.layers import bfloat16_if
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.zoo.published import DEPTH, SHAPES, WIDTH, BlockSensing, PaperNet, conv, in_fast_format

_GSM_WIDTH = 32  # channels, as in the authors' code
# At the ratios 1/4 and 1/8, the authors' MRBs lack one convolution. We call those blocks short.
SHORT_BLOCK_DIVISORS = (4, 8)
# The authors' weights know luma only in the studio range of ITU-R BT.601.
_STUDIO_BLACK = 16 / 255
_STUDIO_WHITE = 235 / 255


class GlobalSensingModule(nn.Module):
    """The GSM: from an image to its measurements, (n, rows, H / 2^levels, W / 2^levels).

    Strided convolutions run over the whole image, so measurements overlap and leave no block
    edges. Average-pooling shortcuts carry the features of every level into the measurements.
    There is no bias and no activation, so the module is linear.
    """

    def __init__(self, levels: int, rows: int, shortcuts: bool) -> None:
        super().__init__()
        self.shortcuts = shortcuts
        self.lift = conv(1, _GSM_WIDTH, bias=False)
        halving = [conv(_GSM_WIDTH, _GSM_WIDTH, stride=2, bias=False) for _ in range(levels)]
        self.levels = nn.ModuleList(halving)
        self.mix = conv(_GSM_WIDTH, rows, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.lift(x)
        for level in self.levels:
            x = level(x) + F.avg_pool2d(x, 2) if self.shortcuts else level(x)
        return self.mix(x)


class InitialReconstruction(nn.Conv2d):
    """A learned linear map from the measurements of each cell to its side × side pixels.

    It is a 1×1 convolution and a pixel shuffle. The paper's text has a depth-wise convolution.
    """

    def __init__(self, rows: int, side: int) -> None:
        super().__init__(rows, side**2, 1, bias=False)
        self.side = side

    def forward(self, y: Tensor) -> Tensor:
        return F.pixel_shuffle(super().forward(y), self.side)


class _SecondHalf(nn.Module):
    """Stands in for the convolution that a short block lacks: keeps the measurements' features."""

    def forward(self, x: Tensor) -> Tensor:
        return x[:, WIDTH:]


class MeasurementsReuseBlock(nn.Module):
    """The MRB: refines features, (n, 64, H, W), by looking at the measurements again.

    It compacts the features to the size of the measurements, and then brings them back to full
    size. At each scale on the way up, it fuses them with features of the measurements, and then
    with its own features from the way down. Without `reuse`, it gets no measurements.
    """

    def __init__(self, levels: int, rows: int, reuse: bool, short: bool) -> None:
        super().__init__()
        scales = range(levels + 1)  # 0 is the coarsest
        self.compact = nn.ModuleList(conv(WIDTH, WIDTH, stride=2) for _ in range(levels))
        self.spread = nn.ModuleList(conv(rows, 4**scale, 1) for scale in scales if reuse)
        self.extract = nn.ModuleList(conv(1, WIDTH) for _ in scales if reuse)
        self.fuse = nn.ModuleList(conv(2 * WIDTH if reuse else WIDTH, WIDTH) for _ in scales)
        if short:
            self.fuse[0] = _SecondHalf()
        outputs = [4 * WIDTH] * levels + [WIDTH]  # a pixel shuffle follows all but the last
        self.merge = nn.ModuleList(conv(2 * WIDTH, width) for width in outputs)

    def _measurement_features(self, y: Tensor, scale: int) -> Tensor:
        """Spreads the measurements into one image of that scale's size, and extracts features."""
        image = F.pixel_shuffle(F.relu(self.spread[scale](y)), 2**scale)
        return in_fast_format(F.relu(self.extract[scale](image)))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        compacted = [x]
        for layer in self.compact:
            compacted.append(F.relu(layer(compacted[-1])))
        x = compacted[-1]
        for scale, from_way_down in enumerate(reversed(compacted)):
            if self.spread:
                x = torch.cat([x, self._measurement_features(y, scale)], 1)
            x = F.relu(self.fuse[scale](x))
            x = F.relu(self.merge[scale](torch.cat([x, from_way_down], 1)))
            if scale < len(self.compact):
                x = in_fast_format(F.pixel_shuffle(x, 2))
        return x


class MRCCSNet(PaperNet):
    """The network for one ratio. `config.sensing` and `config.reuse` switch its parts off."""

    blocks: nn.ModuleList

    def __init__(self, config: ModelConfig) -> None:
        levels, rows = SHAPES[int(config.divisor)]
        super().__init__(rows, stride=2**levels, block=2**levels)
        if config.sensing == "block":
            self.sensing = BlockSensing(self.stride, rows)
        else:
            self.sensing = GlobalSensingModule(levels, rows, shortcuts=config.sensing == "gsm")
        self.initial = InitialReconstruction(rows, self.stride)
        if isinstance(self.sensing, BlockSensing):
            self.initial.weight.data.copy_(self.sensing.adjoint_weight())
        self.head = conv(1, WIDTH)
        self.tail = conv(WIDTH, 1)
        short = config.as_released and config.divisor in SHORT_BLOCK_DIVISORS
        blocks = [MeasurementsReuseBlock(levels, rows, config.reuse, short) for _ in range(DEPTH)]
        self.blocks = nn.ModuleList(blocks)
        self.needs_float32 = config.as_released  # the authors did not train in bfloat16
        if config.studio_range:
            self.black, self.white = _STUDIO_BLACK, _STUDIO_WHITE

    def forward(self, y: Tensor, low_precision: bool = False) -> tuple[Tensor, Tensor]:
        low_precision = low_precision and not self.needs_float32
        initial = self.initial(y)
        features = F.relu(in_fast_format(self.head(initial), low_precision))
        with bfloat16_if(low_precision, y):  # the deep reconstruction
            for block in self.blocks:
                features = block(features, y)
            return initial, initial + self.tail(features)

    def pass_through(self) -> Iterator[tuple[nn.Conv2d, bool]]:
        return ((block.merge[-1], True) for block in self.blocks)  # type: ignore[index, misc]
