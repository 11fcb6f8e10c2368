"""The loss of `adaptive`. Only its decoders learn, since its sensor is part of the format."""

import torch
from torch import Tensor

from ccs_cli.decoders.mrb.adaptive import AdaptiveNetwork, Conditions, Stages
from ccs_cli.decoders.mrb.driver import EARLY_EXIT
from ccs_cli.entropy.predictor import ROWS
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.operators.arrays import rows_first, rows_last
from ccs_cli.sensing.selection import GROUP_THRESHOLDS
from ccs_cli.sensing.sensor import Measurements
from ccs_cli.training.objectives.adaptive_sensing import (
    ContextLayers,
    CropSensing,
    random_sensing,
    simulate,
)
from ccs_cli.training.objectives.base import Objective, ObjectiveOptions, Recipe, between, mean_psnr

# We picked these weights and shares.
_EARLY_WEIGHT = 0.15  # in the loss, of the image that --fast gives; the final image has 1
_CROPS_PER_CHROMA = 2  # the small chroma network sees one crop in this many
_CHROMA_ROW_POWERS = 0.4, 1.0  # with fixed rows, chroma gets luma's number to such a power
_MOST_COARSER_CHROMA = 0.8  # steps for the eye are up to this share coarser in chroma than in luma
_SQUARED_ERROR_FLOOR = 0.05  # grey levels²; there is nothing to gain below the rounding to 8 bits
# A crop's error is divided by the one that its sensing suggests, or by this share of its linear
# image's error if that is more. So a very hard crop cannot drown the others.
_OUTLIER_SHARE = 0.6
_SATURATED = MID_GREY - 0.01  # centred grey levels beyond this are black or white
_VALIDATION_THRESHOLD = 10.0  # grey levels; it gives a ratio of about 1/10


def _error(estimate: Tensor, truth: Tensor) -> Tensor:
    """The RMSE of each crop. Passing white or black costs nothing, since samples are clipped."""
    difference = estimate - truth
    is_clipped = (truth.abs() > _SATURATED) & (difference * truth > 0)
    squared_error = torch.where(is_clipped, 0, difference).square().mean((1, 2, 3), keepdim=True)
    return (squared_error + _SQUARED_ERROR_FLOOR).sqrt()


class AdaptiveObjective(Objective):
    """The RMSE of luma and chroma, each over the error to expect from the crop's random sensing."""

    network: AdaptiveNetwork
    # Small crops teach borders and tiny images.
    recipe = Recipe(4, {16: 0.01, 64: 0.03, 160: 0.96}, {"chroma": 1.5})

    def __init__(self, network: AdaptiveNetwork, options: ObjectiveOptions) -> None:
        super().__init__(network, options)
        self.layers = ContextLayers().to(network.sensing.matrix.device)

    @torch.no_grad()
    def _coefficients(self, planes: Tensor) -> Tensor:
        """All rows of the lattice, (n × planes, h, w, 256), for crops (n, planes, H, W)."""
        return rows_last(self.network.operator.sense(planes.flatten(0, 1)))

    @torch.no_grad()
    def _sense(
        self, y: Tensor, sensing: CropSensing, fixed: Tensor, luma: Tensor | None = None
    ) -> tuple[Measurements, Stages]:
        """Chooses and rounds the coefficients `y` of luma; or of chroma, if `luma` is given.

        `luma` is what luma's stages have found, from which the sizes of chroma are predicted.
        `fixed` says which crops have the first rows of every cell, as from a fixed sensor.
        """
        is_luma = luma is None
        predictor = self.network.sensing.predictor(0 if is_luma else 1)
        stages = simulate(y, predictor, sensing, self.layers if is_luma else None, luma)
        measured = Measurements(
            self.network.operator,
            rows_first(stages.values),
            rows_first(stages.taken),
            sensing.step,
            sensing.noise,
            sensing.threshold,
            sensing.rows * fixed,
            row_factors=rows_first(sensing.row_factors),
            cell_factors=rows_first(sensing.cell_factors),
        )
        return measured, stages

    def _chroma_loss(
        self, chroma: Tensor, luma: Tensor, evidence: Tensor, sensing: CropSensing, fixed: Tensor
    ) -> Tensor:
        """The loss for `chroma`, (n, 2, H, W), of the first crops.

        `luma` is the decoded luma of all crops, and the other arguments say how that was sensed.
        """

        def for_both(x: Tensor) -> Tensor:
            """The entry of each of those crops twice, for Cb and Cr."""
            return x[: len(chroma), None].expand(-1, 2, *x.shape[1:]).flatten(0, 1)

        fewer_rows = sensing.rows ** between(_CHROMA_ROW_POWERS, torch.rand_like(sensing.rows))
        rows = torch.where(fixed, fewer_rows.round(), sensing.rows)
        is_for_the_eye = sensing.row_factors[..., -1:] > 1
        coarser = torch.where(is_for_the_eye, 1 + _MOST_COARSER_CHROMA * torch.rand_like(rows), 1)
        sensing = sensing._replace(threshold=sensing.threshold * GROUP_THRESHOLDS[1], rows=rows)
        sensing = sensing._replace(row_factors=sensing.row_factors * coarser)
        sensing = CropSensing(*map(for_both, sensing))
        y = self._coefficients(chroma)
        measured, _ = self._sense(y, sensing, for_both(fixed), for_both(evidence))
        decoded = self.network.chroma(measured, luma[: len(chroma)], self.options.low_precision)
        expected = Conditions.of(measured).typical_error()[::2]  # the same for Cb and Cr
        return (_error(decoded, chroma) / expected).mean()

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        luma, cb, cr = to_ycbcr(255 * rgb)
        x = luma[:, None] - MID_GREY
        decoder = self.network.decoder
        y = self._coefficients(x)
        sensing, fixed = random_sensing(y, self.options.noisy)
        measured, stages = self._sense(y, sensing, fixed)
        exits = min(EARLY_EXIT, len(decoder.blocks)), len(decoder.blocks)
        images = decoder(measured, rows_first(stages.predicted), exits, self.options.low_precision)
        initial, early, final = (_error(images[index], x) for index in (0, 1, -1))
        expected = torch.maximum(Conditions.of(measured).typical_error(), _OUTLIER_SHARE * initial)
        loss = ((final + _EARLY_WEIGHT * early) / expected).mean()

        chroma = torch.stack([cb, cr], 1)[: max(len(x) // _CROPS_PER_CHROMA, 1)]
        decoded = images[-1].detach()
        loss = loss + self._chroma_loss(chroma, decoded, stages.evidence, sensing, fixed)
        return loss, mean_psnr(images[-1] / 255, x / 255)

    def score(self, rgb: Tensor) -> Tensor:
        x = to_ycbcr(255 * rgb)[0][:, None] - MID_GREY
        decoder = self.network.decoder
        zero = x.new_zeros(len(x), 1, 1, 1)
        threshold = zero + _VALIDATION_THRESHOLD
        sensing = CropSensing(
            threshold,
            step=zero,
            noise=zero,
            rows=zero + ROWS,
            drift=zero,
            dead_zone=zero,
            row_factors=zero + 1,
            cell_factors=zero + 1,
        )
        measured, stages = self._sense(self._coefficients(x), sensing, zero.bool())
        final = decoder(measured, rows_first(stages.predicted), [len(decoder.blocks)], False)[-1]
        return mean_psnr(final / 255, x / 255)
