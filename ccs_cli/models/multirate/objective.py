"""The loss of multirate."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.images.planes import to_ycbcr
from ccs_cli.models.mrb.layers import Quality
from ccs_cli.models.mrb.luma import EARLY_EXIT
from ccs_cli.models.multirate.gsm import frame_error
from ccs_cli.models.multirate.network import Multirate
from ccs_cli.models.network import Objective, mean_psnr, rmse
from ccs_cli.operators.lapped import ROWS, LappedOperator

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
_ROUND_UP_FROM, _WIDEST_DEAD_ZONE = 0.57, 0.3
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


def _draw_quality(count: int, noisy: bool, device: torch.device) -> tuple[Quality, Tensor]:
    """A quality for each crop, and whether it is coded as for a size: with many rows and a dead zone."""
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
    return Quality(rows, step / 255, noise / 255), for_size


def _degrade(y: Tensor, quality: Quality, for_size: Tensor) -> Tensor:
    """Adds noise to measurements, (n, rows, h, w), and rounds them."""
    y = y + quality.noise * torch.randn_like(y)
    with torch.no_grad():
        size = y.abs() / quality.step.clamp(min=_TINY)
        # As in the encoder, a lone small measurement is dropped more readily than one in a busy block.
        reach = _NEIGHBOUR_ROWS
        busyness = F.avg_pool3d(size.round()[:, None], (2 * reach + 1, 1, 1), 1, (reach, 0, 0))[:, 0]
        quiet = torch.exp(-_QUIET_SHARPNESS * busyness)
        dead_zone = _WIDEST_DEAD_ZONE * quiet * torch.rand_like(quality.step) * (size < 1)
        threshold = torch.where(for_size, _ROUND_UP_FROM + dead_zone, 0.5)
        threshold[:, 0] = 0.5
        rounded = y.sign() * (size + 1 - threshold).floor() * quality.step
    # Written so that a rounded zero stays exactly zero while gradients pass straight through.
    return torch.where(quality.step > 0, rounded + (y - y.detach()), y)


class MultirateObjective(Objective):
    """Each crop gets its own ratio, and is sensed clean, quantised, noisy or both."""

    network: Multirate

    def _chroma_loss(
        self, chroma: Tensor, luma: Tensor, operator: LappedOperator, of_luma: Quality, for_size: Tensor
    ) -> Tensor:
        """`chroma` is (n, 2, H, W), and `luma` the decoded one, (n, 1, H, W)."""
        sparseness, coarseness = torch.rand(2, *for_size.shape, device=luma.device)
        rows = (of_luma.rows * _along(_CHROMA_ROWS, sparseness).exp2()).round().clamp(1, ROWS)
        octaves = torch.where(for_size, _along(_CHROMA_SIZE_STEPS, coarseness), _along(_CHROMA_PLAIN_STEPS, coarseness))
        step = of_luma.step * octaves.exp2()
        quality = Quality(*(field.repeat_interleave(2, 0) for field in (rows, step, of_luma.noise)))

        y = _degrade(operator.sense(chroma.flatten(0, 1)), quality, for_size.repeat_interleave(2, 0))
        decoded = self.network.chroma(y, luma, operator, quality, self.options.low_precision)
        return (rmse(decoded, chroma) / quality.typical_error()[::2]).mean()

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        luma, cb, cr = to_ycbcr(rgb)
        x = luma[:, None] - 0.5
        operator = LappedOperator(self.network.current_kernel())
        quality, for_size = _draw_quality(len(x), self.options.noisy, x.device)
        y = _degrade(operator.sense(x[:, 0]), quality, for_size)

        exits = EARLY_EXIT, len(self.network.decoder.blocks)
        images = self.network.decoder(y, operator, quality, exits, self.options.low_precision)
        initial, early, final = images[0], images[1], images[-1]
        errors = rmse(final, x) + _EARLY_WEIGHT * rmse(early, x) + _INITIAL_WEIGHT * rmse(initial, x)
        loss = (errors / quality.typical_error()).mean()
        if operator.kernel.requires_grad:
            loss = loss + _FRAME_WEIGHT * frame_error(operator)

        some = slice(max(len(x) // _CHROMA_SHARE, 1))
        chroma = torch.stack([cb[some], cr[some]], 1)
        of_luma = Quality(*(field[some] for field in quality))
        frozen = LappedOperator(operator.kernel.detach())
        loss = loss + self._chroma_loss(chroma, final[some].detach(), frozen, of_luma, for_size[some])
        return loss, mean_psnr(final, x)

    def score(self, rgb: Tensor) -> Tensor:
        x = to_ycbcr(rgb)[0][:, None] - 0.5
        operator, decoder = LappedOperator(self.network.current_kernel()[:_SCORED_ROWS]), self.network.decoder
        quality = Quality(*(x.new_full((len(x), 1, 1, 1), value) for value in (_SCORED_ROWS, 0, 0)))
        _, final = decoder(operator.sense(x[:, 0]), operator, quality, (len(decoder.blocks),), False)
        return mean_psnr(final, x)
