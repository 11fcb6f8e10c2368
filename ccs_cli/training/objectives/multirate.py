"""The loss of `multirate`, whose operator learns together with its decoders."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.mrb.driver import EARLY_EXIT
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.operators.lapped import ROWS, LappedOperator
from ccs_cli.sensing.sensor import ROUND_UP_FROM, Measurements
from ccs_cli.training.objectives.base import Interval, Objective, Recipe, between, mean_psnr, rmse
from ccs_cli.zoo.multirate import FixedConditions, Multirate

# We picked these weights, shares and ranges. In the loss, the final image has the weight 1.
_EARLY_WEIGHT = 0.1  # of the image that --fast gives
_INITIAL_WEIGHT = 0.02  # of the linear image
_FRAME_WEIGHT = 10  # of the operator's distance from a tight frame
_CROPS_PER_CHROMA = 3  # the small chroma network sees one crop in this many
_VALIDATION_ROWS = 16  # a ratio of 1/16

# Each crop draws one number from 0 to 1. Below 0.5 its measurements stay exact, and otherwise:
_FOR_SIZE = 0.5, 0.78  # they are coded as for a size, with many rows and a dead zone
_ROUNDED = 0.78, 0.96  # they are rounded to the nearest step
_NOISY = 0.92, 1.0  # they get noise

# Each of these is the least value, in grey levels or in rows, and the octaves above it.
_SIZE_STEPS = 8, 4.2
_PLAIN_STEPS = 1.5, 6
_SIGMAS = 1, 4.6
_PAPER_ROWS = 4, 6  # whole octaves give the ratios that papers report, 1/64 to 1/2
_PAPER_ROWS_SHARE = 0.55  # of the crops that are not coded for a size
_ANY_ROWS = 0.99, ROWS  # the range for the rest
_SIZE_ROWS = 32, 192  # the range when coding for a size; it passes ROWS, so many crops have all

# Ranges for chroma, in octaves from the rows and the step of luma.
_CHROMA_ROWS = 0.3, -3.5
_CHROMA_SIZE_STEPS = -0.6, 0.4
_CHROMA_PLAIN_STEPS = -1.5, 0.5

# When coding for a size, the encoder drops a small measurement more readily among quiet rows.
_EXTRA_DEAD_ZONE = 0.3  # steps, at most
_NEIGHBOUR_ROWS = 8  # on each side; their mean size in steps is the busyness
_QUIET_SHARPNESS = 4  # the extra dead zone falls as exp(-this × busyness)
_TINY = 1e-9  # keeps a division by a step finite


def _within(x: Tensor, span: Interval) -> Tensor:
    return (x >= span[0]) & (x < span[1])


def _in_octaves(scale: tuple[float, float], share: Tensor) -> Tensor:
    """The value `share` of the way up a `scale`, which is a least value and a number of octaves."""
    least, octaves = scale
    return least * (octaves * share).exp2()


def _draw_conditions(
    count: int, noisy: bool, device: torch.device
) -> tuple[FixedConditions, Tensor]:
    """Random rows, step and noise for each crop, and whether it is coded as for a size."""
    draws = torch.rand(5, count, 1, 1, 1, device=device)
    for_paper_rows, for_rows, kind, for_step, for_noise = draws
    for_size = _within(kind, _FOR_SIZE)

    fewest, doublings = _PAPER_ROWS
    paper_rows = fewest * (for_rows * doublings).floor().exp2()
    any_rows = between(_ANY_ROWS, for_rows**2).round()
    rows = torch.where(for_paper_rows < _PAPER_ROWS_SHARE, paper_rows, any_rows)
    rows = torch.where(for_size, between(_SIZE_ROWS, for_rows).round().clamp(max=ROWS), rows)

    step = torch.where(_within(kind, _ROUNDED), _in_octaves(_PLAIN_STEPS, for_step), 0.0)
    step = torch.where(for_size, _in_octaves(_SIZE_STEPS, for_step), step)
    noise = torch.where(_within(kind, _NOISY) & noisy, _in_octaves(_SIGMAS, for_noise), 0.0)
    return FixedConditions(rows, step, noise), for_size


def simulate_fixed(
    operator: LappedOperator, x: Tensor, conditions: FixedConditions, for_size: Tensor
) -> Measurements:
    """Senses planes, (n, H, W), adds noise, and rounds as the encoder would.

    `for_size` says which planes get the dead zone that the encoder uses to meet a file size.
    """
    y = operator.sense(x)
    y = y + conditions.noise * torch.randn_like(y)
    with torch.no_grad():
        size = y.abs() / conditions.step.clamp(min=_TINY)
        window = 2 * _NEIGHBOUR_ROWS + 1, 1, 1
        busyness = F.avg_pool3d(size.round()[:, None], window, 1, (_NEIGHBOUR_ROWS, 0, 0))[:, 0]
        quiet = torch.exp(-_QUIET_SHARPNESS * busyness)
        dead_zone = _EXTRA_DEAD_ZONE * quiet * torch.rand_like(conditions.step) * (size < 1)
        threshold = torch.where(for_size, ROUND_UP_FROM + dead_zone, 0.5)
        threshold[:, 0] = 0.5  # the mean of a block is always rounded to the nearest step
        rounded = y.sign() * (size + 1 - threshold).floor() * conditions.step
    # Written so that a rounded zero stays exactly zero while gradients pass straight through.
    y = torch.where(conditions.step > 0, rounded + (y - y.detach()), y)
    taken = torch.arange(operator.rows, device=y.device)[:, None, None] < conditions.rows
    rows, step, noise = conditions
    return Measurements(operator, y * taken, taken, step, noise, torch.zeros_like(step), rows)


def _error(estimate: Tensor, truth: Tensor) -> Tensor:
    """The RMS error of each crop, in grey levels."""
    return 255 * rmse(estimate / 255, truth / 255)


def frame_error(operator: LappedOperator) -> Tensor:
    """Mean squared distance of each row from being orthonormal to all rows and their shifts."""
    phi = operator.filters
    identity = F.pad(torch.eye(len(phi), device=phi.device)[:, :, None, None], (2,) * 4)
    return (F.conv2d(phi, phi, padding=2) - identity).square().sum() / len(phi)


class MultirateObjective(Objective):
    """The RMSE over the error to expect. Each crop has its own ratio, rounding and noise."""

    network: Multirate
    # Small crops teach borders and tiny images.
    recipe = Recipe(
        batch=8,
        sides={16: 0.015, 32: 0.015, 64: 0.03, 128: 0.64, 160: 0.3},
        relative_rates={"sensing": 0.2, "chroma": 2.0},
    )

    def _chroma_loss(
        self,
        chroma: Tensor,
        luma: Tensor,
        operator: LappedOperator,
        of_luma: FixedConditions,
        for_size: Tensor,
    ) -> Tensor:
        """The loss for true `chroma`, (n, 2, H, W), given the decoded `luma`, (n, 1, H, W)."""
        for_rows, for_step = torch.rand(2, *for_size.shape, device=luma.device)
        rows = (of_luma.rows * between(_CHROMA_ROWS, for_rows).exp2()).round().clamp(1, ROWS)
        if_for_size = between(_CHROMA_SIZE_STEPS, for_step)
        octaves = torch.where(for_size, if_for_size, between(_CHROMA_PLAIN_STEPS, for_step))
        step = of_luma.step * octaves.exp2()
        by_crop = rows, step, of_luma.noise, for_size
        *by_plane, for_size = (field.repeat_interleave(2, 0) for field in by_crop)
        conditions = FixedConditions(*by_plane)

        measured = simulate_fixed(operator, chroma.flatten(0, 1), conditions, for_size)
        decoded = self.network.chroma(measured, luma, self.options.low_precision)
        expected = conditions.typical_error()[::2]  # the same for Cb and Cr
        return (_error(decoded, chroma) / expected).mean()

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        luma, cb, cr = to_ycbcr(255 * rgb)
        x = luma[:, None] - MID_GREY
        operator = self.network.operator
        conditions, for_size = _draw_conditions(len(x), self.options.noisy, x.device)
        measured = simulate_fixed(operator, x[:, 0], conditions, for_size)

        exits = EARLY_EXIT, len(self.network.decoder.blocks)
        images = self.network.decoder(measured, exits, self.options.low_precision)
        initial, early, final = (_error(images[index], x) for index in (0, 1, -1))
        error = final + _EARLY_WEIGHT * early + _INITIAL_WEIGHT * initial
        loss = (error / conditions.typical_error()).mean()
        if operator.kernel.requires_grad:
            loss = loss + _FRAME_WEIGHT * frame_error(operator)

        some = slice(max(len(x) // _CROPS_PER_CHROMA, 1))
        chroma = torch.stack([cb[some], cr[some]], 1)
        of_luma = FixedConditions(*(field[some] for field in conditions))
        frozen = LappedOperator(operator.kernel.detach())
        decoded = images[-1][some].detach()
        loss = loss + self._chroma_loss(chroma, decoded, frozen, of_luma, for_size[some])
        return loss, mean_psnr(images[-1] / 255, x / 255)

    def score(self, rgb: Tensor) -> Tensor:
        x = to_ycbcr(255 * rgb)[0] - MID_GREY
        decoder = self.network.decoder
        zero = x.new_zeros(len(x), 1, 1, 1)
        conditions = FixedConditions(zero + _VALIDATION_ROWS, zero, zero)
        measured = simulate_fixed(self.network.operator, x, conditions, zero.bool())
        final = decoder(measured, [len(decoder.blocks)], False)[-1]
        return mean_psnr(final / 255, x[:, None] / 255)
