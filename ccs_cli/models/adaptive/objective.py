"""The loss of adaptive. Only the decoders learn: the operator and the predictor are part of the format."""

import torch
from torch import Tensor

from ccs_cli.container.by_stages.stages import ROWS
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.models.adaptive.doubt import Conditions, Measured, threshold_like
from ccs_cli.models.adaptive.network import AdaptiveNetwork
from ccs_cli.models.adaptive.rules import GROUP_THRESHOLDS
from ccs_cli.models.adaptive.simulate import Draw, Simulated, random_draw, simulate
from ccs_cli.models.mrb.luma import EARLY_EXIT
from ccs_cli.models.network import Objective, mean_psnr
from ccs_cli.operators.arrays import rows_first, rows_last

_EARLY_WEIGHT = 0.15
_CHROMA_SHARE = 3  # the small chroma decoder sees one crop in this many
_LEAST_SQUARED_ERROR = 0.05  # below the rounding of 8-bit samples, nothing more is to gain
_OUTLIER_SHARE = 0.6  # a crop that is far worse than its rate suggests must not drown the others
_SATURATED = MID_GREY - 0.01
_SCORED_THRESHOLD = 10.0  # about a ratio of 1/10


def _measured(simulated: Simulated, draw: Draw, fixed: Tensor) -> Measured:
    threshold = torch.where(fixed, threshold_like(draw.rows), draw.threshold)
    conditions = Conditions(threshold, draw.step, draw.noise, fixed.float())
    return Measured(
        rows_first(simulated.values), rows_first(simulated.taken), rows_first(simulated.predicted), conditions
    )


def _error(estimate: Tensor, truth: Tensor) -> Tensor:
    """The RMSE of each crop. Overshooting white or black costs nothing, since samples are clipped."""
    difference = estimate - truth
    clipped = (truth.abs() > _SATURATED) & (difference * truth > 0)
    return (torch.where(clipped, 0, difference).square().mean((1, 2, 3), keepdim=True) + _LEAST_SQUARED_ERROR).sqrt()


class AdaptiveObjective(Objective):
    """Each crop is sensed in a way of its own: at a ratio, with every row or with fixed rows; rounded or not."""

    network: AdaptiveNetwork

    @torch.no_grad()
    def _sense(self, planes: Tensor, draw: Draw, luma: Tensor | None = None) -> Simulated:
        y = rows_last(self.network.operator.sense(planes.flatten(0, 1)))
        return simulate(y, self.network.sensing.predictor(0 if luma is None else 1), draw, luma)

    def _chroma_loss(self, chroma: Tensor, luma: Tensor, evidence: Tensor, draw: Draw, fixed: Tensor) -> Tensor:
        def for_both(x: Tensor) -> Tensor:
            return x[: len(chroma), None].expand(-1, 2, *x.shape[1:]).flatten(0, 1)

        # A fixed sensor spends fewer rows on chroma.
        rows = torch.where(fixed, (draw.rows ** (0.4 + 0.6 * torch.rand_like(draw.rows))).round(), draw.rows)
        draw = draw._replace(threshold=draw.threshold * GROUP_THRESHOLDS[1], rows=rows)
        draw = Draw(*map(for_both, draw))
        measured = _measured(self._sense(chroma, draw, for_both(evidence)), draw, for_both(fixed))
        decoded = self.network.chroma(measured, luma[: len(chroma)], self.network.operator, self.options.low_precision)
        return (_error(decoded, chroma) / measured.conditions.typical_error()[::2]).mean()

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        luma, cb, cr = to_ycbcr(255 * rgb)
        x, decoder = luma[:, None] - MID_GREY, self.network.decoder
        draw, fixed = random_draw(len(x), self.options.noisy, x.device)
        simulated = self._sense(x, draw)
        measured = _measured(simulated, draw, fixed)
        exits = min(EARLY_EXIT, len(decoder.blocks)), len(decoder.blocks)
        images = decoder(measured, self.network.operator, exits, self.options.low_precision)
        initial, early, final = (_error(images[index], x) for index in (0, 1, -1))
        usual = torch.maximum(measured.conditions.typical_error(), _OUTLIER_SHARE * initial)
        loss = ((final + _EARLY_WEIGHT * early) / usual).mean()

        chroma = torch.stack([cb, cr], 1)[: max(len(x) // _CHROMA_SHARE, 1)]
        loss = loss + self._chroma_loss(chroma, images[-1].detach(), simulated.evidence, draw, fixed)
        return loss, mean_psnr(images[-1] / 255, x / 255)

    def score(self, rgb: Tensor) -> Tensor:
        x = to_ycbcr(255 * rgb)[0][:, None] - MID_GREY
        zero, decoder = x.new_zeros(len(x), 1, 1, 1), self.network.decoder
        draw = Draw(zero + _SCORED_THRESHOLD, zero, zero, zero + ROWS, zero, zero)
        measured = _measured(self._sense(x, draw), draw, zero.bool())
        return mean_psnr(decoder(measured, self.network.operator, (len(decoder.blocks),), False)[1] / 255, x / 255)
