"""`multirate`: one learned operator, and one decoder, for every ratio up to 1/2.

It has the three parts of MR-CCSNet. Its rows go from coarse to fine, so the first rows of each
cell are the operator of a lower ratio. weights/README.md lists the other differences.
"""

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

INPUTS = 3  # how many numbers `FixedConditions.as_inputs` gives
_MAX_STEP = 160.0  # grey levels: the largest step in training, and the most that the MRBs are told
_LEVEL_WIDTHS = 1, 4, 16, 64  # the channels that enter each level of the GSM
# Before training, each row is a cosine plus up to this much of higher ones. That gives the
# decoder aliases from which it can learn to recover them.
_LEAK = 0.3
# Grey levels², or 1% of white squared: the variance of the error in a measurement of the chroma
# network's update. The network learns a factor for it.
_CHROMA_PRIOR = 6.5025
# Fitted to photos: with k rows, the RMS error is about _ERROR_OF_NO_ROWS × exp(-_ERROR_DECAY × √k).
_ERROR_OF_NO_ROWS = 15.81  # grey levels
_ERROR_DECAY = 0.13


def _starting_rows() -> Tensor:
    """Orthonormal rows near the lowest frequencies of the DCT, (128, 1, 16, 16)."""
    # Each row leaks a random mixture of higher cosines, and later rows leak more.
    higher = F.normalize(torch.randn(ROWS, BLOCK**2).triu(1), dim=1)
    leak = higher * (torch.arange(ROWS)[:, None] / ROWS).sqrt()
    in_cosines = torch.linalg.qr((torch.eye(ROWS, BLOCK**2) + _LEAK * leak).T).Q.T
    in_cosines = in_cosines * in_cosines.diagonal().sign()[:, None]
    return (in_cosines @ torch.from_numpy(dct_rows(BLOCK))).view(ROWS, 1, BLOCK, BLOCK)


def _with_brightness_in_row_0(kernel: Tensor) -> Tensor:
    """Changes a kernel (128, 48, 48) so that row 0 alone sees a flat image, and reproduces it."""
    around_centre = (BLOCK,) * 4
    # A symmetric row behaves at mirrored borders as it does elsewhere.
    first = kernel[:1] + kernel[:1].flip(1)
    first = (first + first.flip(2)) / 4
    # Its copies in neighbouring cells must add up to the same value at every pixel.
    unevenness = first.view(3, BLOCK, 3, BLOCK).sum((0, 2)) - 1 / BLOCK
    offsets = kernel[1:].sum((1, 2), keepdim=True).expand(-1, BLOCK, BLOCK) / BLOCK**2
    others = kernel[1:] - F.pad(offsets, around_centre)
    return torch.cat([first - F.pad(unevenness, around_centre), others])


class GlobalSensing(nn.Module):
    """The GSM in the form in which it trains: a linear pyramid of strided convolutions.

    Its shortcuts are pixel unshuffles, which lose nothing. A last 1×1 convolution makes the rows.
    """

    def __init__(self) -> None:
        super().__init__()
        # Each layer adds to a shortcut and starts at 0, so the pyramid starts as `_starting_rows`.
        self.stem = nn.Parameter(torch.zeros(1, 1, 3, 3))
        self.levels = nn.ParameterList(torch.zeros(4 * n, n, 4, 4) for n in _LEVEL_WIDTHS)
        rows = _starting_rows()
        for _ in self.levels:
            rows = F.pixel_unshuffle(rows, 2)
        self.mix = nn.Parameter(rows.clone())

    def fold(self) -> Tensor:
        """Returns the whole pyramid as one kernel of stride 16, (128, 48, 48)."""
        kernel: Tensor = self.mix
        for weight in list(self.levels)[::-1]:
            gain = (weight.shape[1] / _LEVEL_WIDTHS[-1]) ** -0.25 / 2  # more for narrow levels
            shortcut = F.pad(F.pixel_shuffle(kernel, 2), (1,) * 4)
            kernel = F.conv_transpose2d(kernel, gain * weight, stride=2) + shortcut
        kernel = F.conv_transpose2d(kernel, self.stem) + F.pad(kernel, (1,) * 4)
        return _with_brightness_in_row_0(kernel[:, 0])


class FixedConditions(NamedTuple):
    """How planes were measured. Each field is (n, 1, 1, 1)."""

    rows: Tensor  # in each cell
    step: Tensor  # grey levels
    noise: Tensor  # grey levels

    @classmethod
    def of(cls, measured: Measurements) -> "FixedConditions":
        """Reads them from measurements, within the ranges that the network was trained for."""
        step = measured.step.clamp(max=_MAX_STEP)
        return cls(measured.fixed_rows, step, measured.noise.clamp(max=MOST_NOISE))

    def typical_error(self) -> Tensor:
        """The RMS error to expect. Dividing by it brings all ratios to one scale."""
        unmeasured = _ERROR_OF_NO_ROWS * torch.exp(-_ERROR_DECAY * self.rows.sqrt())
        in_measurement = self.step**2 / 24 + self.noise**2  # half the variance of rounding
        return (unmeasured**2 + self.rows / BLOCK**2 * in_measurement).sqrt()

    def as_inputs(self) -> Tensor:
        """The conditions as the network's inputs, (n, 3), each scaled to a size near 1."""
        inputs = self.rows.log2() / 2 - 2, torch.log1p(self.step / 8), torch.log1p(self.noise / 2)
        return torch.cat(inputs, 1).flatten(1)


class _ZeroWeights(nn.Module):
    """Weighs the residuals of measurements that were rounded to zero, which say less."""

    def __init__(self) -> None:
        super().__init__()
        self.weigh = zeroed(nn.Linear(CONDITION, ROWS))

    def forward(self, residual: Tensor, conditioning: Conditioning) -> Tensor:
        (is_zero,) = conditioning.hints
        by_row = self.weigh(conditioning.condition)[:, : residual.shape[1], None, None]
        return residual * (1 + by_row.float().tanh() * is_zero)


class _Luma(MRBStack):
    """The MRBs, which start from the adjoint of the measurements."""

    def forward(
        self, measured: Measurements, exits: Sequence[int], low_precision: bool
    ) -> list[Tensor]:
        operator = measured.operator
        mask = measured.taken.float()
        initial = operator.adjoint(measured.values)
        residual = mask * (measured.values - operator.sense(initial))
        residual = residual.contiguous(memory_format=torch.channels_last)
        conditions = FixedConditions.of(measured)
        condition = self.embed(conditions.as_inputs())
        hints = (measured.rounded_to_zero.float(),)
        conditioning = Conditioning(operator, condition, conditions.typical_error(), hints, mask)
        return self.refine(initial[:, None], residual, conditioning, exits, low_precision)


class _Chroma(ChromaNetwork):
    """Proposes detail for Cb and Cr, and takes back what their measurements contradict."""

    def __init__(self) -> None:
        super().__init__(2 * INPUTS)
        self.trust = zeroed(nn.Linear(CONDITION, 2 * ROWS))

    def forward(self, measured: Measurements, luma: Tensor, low_precision: bool) -> Tensor:
        count = len(luma)
        conditions = FixedConditions.of(measured)
        condition = self.embed(conditions.as_inputs().view(count, -1))
        error = conditions.typical_error().view(count, 2, 1, 1)
        proposal = self.propose(measured, luma, error, condition, low_precision)
        # The more exact a measurement is, the more of the network's change to it is undone.
        prior = _CHROMA_PRIOR * self.trust(condition).view(2 * count, ROWS, 1, 1).exp()
        prior = prior[:, : measured.values.shape[1]]
        total_variance = prior + conditions.step**2 / 12 + conditions.noise**2
        wiener_gain = proposal.known * prior / total_variance
        return proposal.corrected(measured.operator, wiener_gain.mul, low_precision)


class Multirate(ColourNetwork):
    """The GSM, and the decoders of luma and of chroma."""

    kernel: Tensor  # the operator that files name; `sensing` is only the form in which it trains
    sensing: GlobalSensing
    margin = 48
    fast_margin = 32

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.sensing = GlobalSensing()
        self.decoder = _Luma(config, INPUTS, _ZeroWeights)
        self.chroma = _Chroma()
        with torch.no_grad():
            self.register_buffer("kernel", self.sensing.fold())

    @property
    def operator(self) -> LappedOperator:
        is_learning = self.sensing.mix.requires_grad
        return LappedOperator(self.sensing.fold() if is_learning else self.kernel)

    def export(self) -> Tensors:
        """A trained pyramid is folded here, on the CPU. A frozen kernel keeps its bytes."""
        kernel = copy.deepcopy(self).cpu().operator.kernel
        return super().export() | {"kernel": kernel.detach().numpy()}
