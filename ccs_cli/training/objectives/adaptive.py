"""The loss of adaptive. Only the decoders learn: the operator and the predictor are part of the format."""

import torch
from torch import Tensor

from ccs_cli.decoders.mrb.adaptive import AdaptiveNetwork, Conditions, Stages
from ccs_cli.decoders.mrb.driver import EARLY_EXIT
from ccs_cli.entropy.predictor import ROWS
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.operators.arrays import rows_first, rows_last
from ccs_cli.sensing.selection import GROUP_THRESHOLDS
from ccs_cli.sensing.sensor import Measurements
from ccs_cli.training.objectives.adaptive_sensing import Draw, Layers, random_draw, simulate
from ccs_cli.training.objectives.base import Objective, ObjectiveOptions, Recipe, mean_psnr

_EARLY_WEIGHT = 0.15
_CHROMA_SHARE = 2  # the small chroma decoder sees one crop in this many
_MOST_COARSER_CHROMA = 0.8
_LEAST_SQUARED_ERROR = 0.05  # below the rounding of 8-bit samples, nothing more is to gain
_OUTLIER_SHARE = 0.6  # a crop that is far worse than its rate suggests must not drown the others
_SATURATED = MID_GREY - 0.01
_SCORED_THRESHOLD = 10.0  # about a ratio of 1/10


def _error(estimate: Tensor, truth: Tensor) -> Tensor:
    """The RMSE of each crop. Overshooting white or black costs nothing, since samples are clipped."""
    difference = estimate - truth
    clipped = (truth.abs() > _SATURATED) & (difference * truth > 0)
    return (torch.where(clipped, 0, difference).square().mean((1, 2, 3), keepdim=True) + _LEAST_SQUARED_ERROR).sqrt()


class AdaptiveObjective(Objective):
    """Each crop is sensed in a way of its own: at a ratio, with every row or with fixed rows; rounded or not."""

    network: AdaptiveNetwork
    # Small crops teach borders and tiny images.
    recipe = Recipe(4, {16: 0.01, 64: 0.03, 160: 0.96}, {"chroma": 1.5})

    def __init__(self, network: AdaptiveNetwork, options: ObjectiveOptions) -> None:
        super().__init__(network, options)
        self.layers = Layers().to(network.sensing.matrix.device)

    @torch.no_grad()
    def _every_row(self, planes: Tensor) -> Tensor:
        return rows_last(self.network.operator.sense(planes.flatten(0, 1)))

    @torch.no_grad()
    def _sense(self, y: Tensor, draw: Draw, fixed: Tensor, luma: Tensor | None = None) -> tuple[Measurements, Stages]:
        group, layers = (0, self.layers) if luma is None else (1, None)
        stages = simulate(y, self.network.sensing.predictor(group), draw, layers, luma)
        arrays = rows_first(stages.values), rows_first(stages.taken), draw.step, draw.noise, draw.threshold
        factors = {"row_factors": rows_first(draw.row_factors), "cell_factors": rows_first(draw.cell_factors)}
        return Measurements(self.network.operator, *arrays, draw.rows * fixed, **factors), stages

    def _chroma_loss(self, chroma: Tensor, luma: Tensor, evidence: Tensor, draw: Draw, fixed: Tensor) -> Tensor:
        def for_both(x: Tensor) -> Tensor:
            return x[: len(chroma), None].expand(-1, 2, *x.shape[1:]).flatten(0, 1)

        # A fixed sensor spends fewer rows on chroma.
        rows = torch.where(fixed, (draw.rows ** (0.4 + 0.6 * torch.rand_like(draw.rows))).round(), draw.rows)
        # For the eye, its steps are coarser than luma's.
        coarser = torch.where(draw.row_factors[..., -1:] > 1, 1 + _MOST_COARSER_CHROMA * torch.rand_like(rows), 1)
        draw = draw._replace(threshold=draw.threshold * GROUP_THRESHOLDS[1], rows=rows)
        draw = draw._replace(row_factors=draw.row_factors * coarser)
        draw = Draw(*map(for_both, draw))
        measured, _ = self._sense(self._every_row(chroma), draw, for_both(fixed), for_both(evidence))
        decoded = self.network.chroma(measured, luma[: len(chroma)], self.options.low_precision)
        return (_error(decoded, chroma) / Conditions.of(measured).typical_error()[::2]).mean()

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        luma, cb, cr = to_ycbcr(255 * rgb)
        x, decoder = luma[:, None] - MID_GREY, self.network.decoder
        y = self._every_row(x)
        draw, fixed = random_draw(y, self.options.noisy)
        measured, stages = self._sense(y, draw, fixed)
        exits = min(EARLY_EXIT, len(decoder.blocks)), len(decoder.blocks)
        images = decoder(measured, rows_first(stages.predicted), exits, self.options.low_precision)
        initial, early, final = (_error(images[index], x) for index in (0, 1, -1))
        usual = torch.maximum(Conditions.of(measured).typical_error(), _OUTLIER_SHARE * initial)
        loss = ((final + _EARLY_WEIGHT * early) / usual).mean()

        chroma = torch.stack([cb, cr], 1)[: max(len(x) // _CHROMA_SHARE, 1)]
        loss = loss + self._chroma_loss(chroma, images[-1].detach(), stages.evidence, draw, fixed)
        return loss, mean_psnr(images[-1] / 255, x / 255)

    def score(self, rgb: Tensor) -> Tensor:
        x = to_ycbcr(255 * rgb)[0][:, None] - MID_GREY
        zero, decoder = x.new_zeros(len(x), 1, 1, 1), self.network.decoder
        draw = Draw(zero + _SCORED_THRESHOLD, zero, zero, zero + ROWS, zero, zero, zero + 1, zero + 1)
        measured, stages = self._sense(self._every_row(x), draw, zero.bool())
        final = decoder(measured, rows_first(stages.predicted), [len(decoder.blocks)], False)[-1]
        return mean_psnr(final / 255, x / 255)
