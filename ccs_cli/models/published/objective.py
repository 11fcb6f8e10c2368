"""The loss of the published networks."""

import torch.nn.functional as F
from torch import Tensor

from ccs_cli.images.planes import studio_luma
from ccs_cli.models.network import CropSource, Objective, mean_psnr
from ccs_cli.models.published.network import PaperNet
from ccs_cli.models.published.warm_start import LINEAR_STEPS, fit_linear_part, start_near_identity

_PAPER_INITIAL_WEIGHT, _FAST_INITIAL_WEIGHT = 1.0, 0.1
_LINEAR_STEPS_PER_STEP = 10  # so that a very short run is not all warm start


class PaperObjective(Objective):
    """RMSE(final) + weight × RMSE(initial), on studio-range luma."""

    network: PaperNet

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        x = studio_luma(rgb)[:, None]
        initial, final = self.network(self.network.sensing(x), self.options.low_precision)
        weight = _PAPER_INITIAL_WEIGHT if self.options.as_in_paper else _FAST_INITIAL_WEIGHT
        return F.mse_loss(final, x).sqrt() + weight * F.mse_loss(initial, x).sqrt(), mean_psnr(final, x)

    def score(self, rgb: Tensor) -> Tensor:
        x = studio_luma(rgb)[:, None]
        return mean_psnr(self.network(self.network.sensing(x))[1], x)

    def warm_start(self, crops: CropSource, side: int, steps: int | None) -> None:
        if not self.options.as_in_paper:
            start_near_identity(self.network)
            fit_linear_part(
                self.network, crops, side, min(LINEAR_STEPS, _LINEAR_STEPS_PER_STEP * (steps or LINEAR_STEPS))
            )
