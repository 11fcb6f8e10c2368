"""multirate: one fixed operator, and one pair of decoders for every ratio up to 1/2."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.mrb.colour import ChromaNetwork, ColourNetwork
from ccs_cli.decoders.mrb.driver import Conditioning, MRBStack
from ccs_cli.decoders.mrb.layers import CONDITION, zeroed
from ccs_cli.decoders.tensors import Tensors
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.operators.base import MOST_NOISE
from ccs_cli.operators.dct import dct_rows
from ccs_cli.operators.lapped import BLOCK, ROWS, LappedOperator
from ccs_cli.sensing.sensor import Measurements

_MOST_STEP = 160.0  # grey levels; the network is told no more than it was trained for
_PRIOR_VARIANCE = 6.5025  # of the error of chroma's update in a measurement
_LEAK = 0.3


class GlobalSensing(nn.Module):
    """A linear pyramid whose space-to-depth shortcuts carry every level to a last 1x1 convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Parameter(torch.zeros(1, 1, 3, 3))
        self.levels = nn.ParameterList(torch.zeros(4 * width, width, 4, 4) for width in (1, 4, 16, 64))
        # Leaking higher frequencies into later rows gives the decoder aliases to recover them from.
        leak = F.normalize(torch.randn(ROWS, BLOCK**2).triu(1), dim=1) * (torch.arange(ROWS)[:, None] / ROWS).sqrt()
        rows = torch.linalg.qr((torch.eye(ROWS, BLOCK**2) + _LEAK * leak).T).Q.T
        rows = (rows * rows.diagonal().sign()[:, None] @ torch.from_numpy(dct_rows(BLOCK))).view(ROWS, 1, BLOCK, BLOCK)
        for _ in self.levels:
            rows = F.pixel_unshuffle(rows, 2)
        self.mix = nn.Parameter(rows.clone())

    def fold(self) -> Tensor:
        """The whole pyramid as one stride-16 kernel of shape (128, 48, 48)."""
        kernel: Tensor = self.mix
        for weight in list(self.levels)[::-1]:
            gain = (weight.shape[1] / 64) ** -0.25 / 2
            shortcut = F.pad(F.pixel_shuffle(kernel, 2), (1,) * 4)
            kernel = F.conv_transpose2d(kernel, gain * weight, stride=2) + shortcut
        kernel = (F.conv_transpose2d(kernel, self.stem) + F.pad(kernel, (1,) * 4))[:, 0]
        # Row 0 alone reproduces a flat image, borders included; the other rows ignore one.
        mean = kernel[:1] + kernel[:1].flip(1)
        mean = (mean + mean.flip(2)) / 4
        mean = mean - F.pad(mean.view(3, BLOCK, 3, BLOCK).sum((0, 2)) - 1 / BLOCK, (BLOCK,) * 4)
        offsets = kernel[1:].sum((1, 2), keepdim=True).expand(-1, BLOCK, BLOCK) / BLOCK**2
        return torch.cat([mean, kernel[1:] - F.pad(offsets, (BLOCK,) * 4)])


class FixedConditions(NamedTuple):
    """How planes were measured. Each field is (n, 1, 1, 1); step and noise are in grey levels."""

    rows: Tensor
    step: Tensor
    noise: Tensor

    @classmethod
    def of(cls, measured: Measurements) -> "FixedConditions":
        return cls(measured.fixed_rows, measured.step.clamp(max=_MOST_STEP), measured.noise.clamp(max=MOST_NOISE))

    def typical_error(self) -> Tensor:
        """The RMSE to expect, fitted to photos. It brings features and losses of all ratios to one scale."""
        unmeasured = 15.81 * torch.exp(-0.13 * self.rows.sqrt())
        return (unmeasured**2 + self.rows / BLOCK**2 * (self.step**2 / 24 + self.noise**2)).sqrt()

    def levels(self) -> Tensor:
        """(n, 3), each of a size near 1."""
        levels = [self.rows.log2() / 2 - 2, torch.log1p(self.step / 8), torch.log1p(self.noise / 2)]
        return torch.cat(levels, 1).flatten(1)


class _ZeroWeights(nn.Module):
    """Weighs the residual of measurements that were rounded to zero, which say less than the others."""

    def __init__(self) -> None:
        super().__init__()
        self.weigh = zeroed(nn.Linear(CONDITION, ROWS))

    def forward(self, residual: Tensor, conditioning: Conditioning) -> Tensor:
        (is_zero,) = conditioning.hints
        weight = self.weigh(conditioning.condition)[:, : residual.shape[1], None, None].float().tanh()
        return residual * (1 + weight * is_zero)


class _Luma(MRBStack):
    def forward(self, measured: Measurements, exits: Sequence[int], low_precision: bool) -> list[Tensor]:
        operator, conditions, mask = measured.operator, FixedConditions.of(measured), measured.taken.float()
        initial = operator.adjoint(measured.values)
        residual = mask * (measured.values - operator.sense(initial))
        residual = residual.contiguous(memory_format=torch.channels_last)
        kinds = (measured.rounded_to_zero.float(),)
        conditioning = Conditioning(operator, self.embed(conditions.levels()), conditions.typical_error(), kinds, mask)
        return self.refine(initial[:, None], residual, conditioning, exits, low_precision)


class _Chroma(ChromaNetwork):
    def __init__(self) -> None:
        super().__init__(6)
        self.trust = zeroed(nn.Linear(CONDITION, 2 * ROWS))

    def forward(self, measured: Measurements, luma: Tensor, low_precision: bool) -> Tensor:
        conditions, count = FixedConditions.of(measured), len(luma)
        condition = self.embed(conditions.levels().view(count, -1))
        error = conditions.typical_error().view(count, 2, 1, 1)
        proposal = self.propose(measured, luma, error, condition, low_precision)
        prior = _PRIOR_VARIANCE * self.trust(condition).view(2 * count, ROWS, 1, 1).exp()
        prior = prior[:, : measured.values.shape[1]]
        trust = proposal.known * prior / (prior + conditions.step**2 / 12 + conditions.noise**2)
        return proposal.corrected(measured.operator, trust.mul, low_precision)


class Multirate(ColourNetwork):
    kernel: Tensor  # the operator that files name; `sensing` is only the form in which it trains
    sensing: GlobalSensing
    margin, fast_margin = 48, 32

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.sensing = GlobalSensing()
        self.decoder = _Luma(config, 3, _ZeroWeights)
        self.chroma = _Chroma()
        with torch.no_grad():
            self.register_buffer("kernel", self.sensing.fold())

    @property
    def operator(self) -> LappedOperator:
        return LappedOperator(self.sensing.fold() if self.sensing.mix.requires_grad else self.kernel)

    def export(self) -> Tensors:
        """A trained pyramid is folded here, on the CPU; a frozen kernel keeps its bytes."""
        return super().export() | {"kernel": copy.deepcopy(self).cpu().operator.kernel.detach().numpy()}
