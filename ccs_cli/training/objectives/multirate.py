"""Training multirate."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.mrb.driver import EARLY_EXIT
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.operators.lapped import ROWS, LappedOperator
from ccs_cli.sensing.sensor import ROUND_UP_FROM, Measurements
from ccs_cli.training.objectives.base import Objective, Recipe, mean_psnr, rmse
from ccs_cli.zoo.multirate import FixedConditions, Multirate

_SCORED_ROWS = 16
_EARLY_WEIGHT, _INITIAL_WEIGHT, _FRAME_WEIGHT = 0.1, 0.02, 10
_CHROMA_SHARE = 3  # the small chroma decoder sees one crop in this many

# One number from 0 to 1 says what befalls a crop's measurements. Below the first span they stay clean.
_FOR_SIZE, _ROUNDED, _NOISY = (0.5, 0.78), (0.78, 0.96), (0.92, 1.0)
# The least value, in grey levels or rows, and the octaves above it.
_SIZE_STEPS, _PLAIN_STEPS, _SIGMAS = (8, 4.2), (1.5, 6), (1, 4.6)
_PAPER_ROWS, _PAPER_ROWS_SHARE = (4, 6), 0.55
_FEWEST_ROWS = 0.99
_SIZE_ROWS = 32, 192  # past ROWS, so that many crops have all
# In octaves from luma's.
_CHROMA_ROWS, _CHROMA_SIZE_STEPS, _CHROMA_PLAIN_STEPS = (0.3, -3.5), (-0.6, 0.4), (-1.5, 0.5)

# How the encoder rounds for a size, in steps.
_EXTRA_DEAD_ZONE = 0.3
_NEIGHBOUR_ROWS = 8  # on each side
_QUIET_SHARPNESS = 4
_TINY = 1e-9


def _within(x: Tensor, span: tuple[float, float]) -> Tensor:
    return (x >= span[0]) & (x < span[1])


def _along(span: tuple[float, float], share: Tensor) -> Tensor:
    return span[0] + (span[1] - span[0]) * share


def _in_octaves(scale: tuple[float, float], share: Tensor) -> Tensor:
    least, octaves = scale
    return least * (octaves * share).exp2()


def _draw_conditions(count: int, noisy: bool, device: torch.device) -> tuple[FixedConditions, Tensor]:
    """Conditions for each crop, and whether it is coded as for a size: with many rows and a dead zone."""
    as_in_papers, density, fate, coarseness, loudness = torch.rand(5, count, 1, 1, 1, device=device)
    for_size = _within(fate, _FOR_SIZE)

    fewest, doublings = _PAPER_ROWS
    paper_rows = fewest * (density * doublings).floor().exp2()
    any_rows = _along((_FEWEST_ROWS, ROWS), density**2).round()
    rows = torch.where(as_in_papers < _PAPER_ROWS_SHARE, paper_rows, any_rows)
    rows = torch.where(for_size, _along(_SIZE_ROWS, density).round().clamp(max=ROWS), rows)

    step = torch.where(_within(fate, _ROUNDED), _in_octaves(_PLAIN_STEPS, coarseness), 0.0)
    step = torch.where(for_size, _in_octaves(_SIZE_STEPS, coarseness), step)
    noise = torch.where(_within(fate, _NOISY) & noisy, _in_octaves(_SIGMAS, loudness), 0.0)
    return FixedConditions(rows, step, noise), for_size


def simulate_fixed(operator: LappedOperator, x: Tensor, conditions: FixedConditions, for_size: Tensor) -> Measurements:
    """Senses planes, (n, H, W), adds noise, and rounds as the encoder would."""
    y = operator.sense(x)
    y = y + conditions.noise * torch.randn_like(y)
    with torch.no_grad():
        size = y.abs() / conditions.step.clamp(min=_TINY)
        # As in the encoder, a lone small measurement is dropped more readily than one in a busy block.
        reach = _NEIGHBOUR_ROWS
        busyness = F.avg_pool3d(size.round()[:, None], (2 * reach + 1, 1, 1), 1, (reach, 0, 0))[:, 0]
        quiet = torch.exp(-_QUIET_SHARPNESS * busyness)
        dead_zone = _EXTRA_DEAD_ZONE * quiet * torch.rand_like(conditions.step) * (size < 1)
        threshold = torch.where(for_size, ROUND_UP_FROM + dead_zone, 0.5)
        threshold[:, 0] = 0.5
        rounded = y.sign() * (size + 1 - threshold).floor() * conditions.step
    # Written so that a rounded zero stays exactly zero while gradients pass straight through.
    y = torch.where(conditions.step > 0, rounded + (y - y.detach()), y)
    taken = torch.arange(operator.rows, device=y.device)[:, None, None] < conditions.rows
    return Measurements(
        operator, y * taken, taken, conditions.step, conditions.noise, 0 * conditions.step, conditions.rows
    )


def _error(estimate: Tensor, truth: Tensor) -> Tensor:
    return 255 * rmse(estimate / 255, truth / 255)


def frame_error(operator: LappedOperator) -> Tensor:
    """Mean squared distance of each row from being orthonormal to all rows and their shifts."""
    phi = operator.filters
    identity = F.pad(torch.eye(len(phi), device=phi.device)[:, :, None, None], (2,) * 4)
    return (F.conv2d(phi, phi, padding=2) - identity).square().sum() / len(phi)


class MultirateObjective(Objective):
    """Each crop gets its own ratio, and is sensed clean, quantised, noisy or both."""

    network: Multirate
    # Small crops teach borders and tiny images.
    recipe = Recipe(8, {16: 0.015, 32: 0.015, 64: 0.03, 128: 0.64, 160: 0.3}, {"sensing": 0.2, "chroma": 2.0})

    def _chroma_loss(
        self, chroma: Tensor, luma: Tensor, operator: LappedOperator, of_luma: FixedConditions, for_size: Tensor
    ) -> Tensor:
        """`chroma` is (n, 2, H, W), and `luma` the decoded one, (n, 1, H, W)."""
        sparseness, coarseness = torch.rand(2, *for_size.shape, device=luma.device)
        rows = (of_luma.rows * _along(_CHROMA_ROWS, sparseness).exp2()).round().clamp(1, ROWS)
        octaves = torch.where(for_size, _along(_CHROMA_SIZE_STEPS, coarseness), _along(_CHROMA_PLAIN_STEPS, coarseness))
        step = of_luma.step * octaves.exp2()
        conditions = FixedConditions(*(field.repeat_interleave(2, 0) for field in (rows, step, of_luma.noise)))

        measured = simulate_fixed(operator, chroma.flatten(0, 1), conditions, for_size.repeat_interleave(2, 0))
        decoded = self.network.chroma(measured, luma, self.options.low_precision)
        return (_error(decoded, chroma) / conditions.typical_error()[::2]).mean()

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        luma, cb, cr = to_ycbcr(255 * rgb)
        x, operator = luma[:, None] - MID_GREY, self.network.operator
        conditions, for_size = _draw_conditions(len(x), self.options.noisy, x.device)
        measured = simulate_fixed(operator, x[:, 0], conditions, for_size)

        exits = EARLY_EXIT, len(self.network.decoder.blocks)
        images = self.network.decoder(measured, exits, self.options.low_precision)
        initial, early, final = (_error(images[index], x) for index in (0, 1, -1))
        loss = ((final + _EARLY_WEIGHT * early + _INITIAL_WEIGHT * initial) / conditions.typical_error()).mean()
        if operator.kernel.requires_grad:
            loss = loss + _FRAME_WEIGHT * frame_error(operator)

        some = slice(max(len(x) // _CHROMA_SHARE, 1))
        chroma = torch.stack([cb[some], cr[some]], 1)
        of_luma = FixedConditions(*(field[some] for field in conditions))
        frozen = LappedOperator(operator.kernel.detach())
        loss = loss + self._chroma_loss(chroma, images[-1][some].detach(), frozen, of_luma, for_size[some])
        return loss, mean_psnr(images[-1] / 255, x / 255)

    def score(self, rgb: Tensor) -> Tensor:
        x, decoder = to_ycbcr(255 * rgb)[0] - MID_GREY, self.network.decoder
        zero = x.new_zeros(len(x), 1, 1, 1)
        conditions = FixedConditions(zero + _SCORED_ROWS, zero, zero)
        measured = simulate_fixed(self.network.operator, x, conditions, zero.bool())
        return mean_psnr(decoder(measured, [len(decoder.blocks)], False)[-1] / 255, x[:, None] / 255)
