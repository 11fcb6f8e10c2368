"""The loss of `matrix-mrb`, the decoder for a block matrix that release 0.2.0 trained."""

import torch
from torch import Tensor

from ccs_cli.decoders.estimator import Network
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.sensing.sensor import Measurements
from ccs_cli.training.objectives.base import (
    Objective,
    ObjectiveOptions,
    Recipe,
    log_between,
    mean_psnr,
    rmse,
    whole_blocks,
)
from ccs_cli.zoo.matrix_mrb import MatrixNetwork

# We picked these shares of the crops. Those that are neither rounded nor noisy are sensed exactly.
_ROUNDED = 0.3
_NOISY = 0.15
_CHROMA = 0.1  # these show Cb in place of luma
_STEPS = 1.5, 48  # grey levels
_SIGMAS = 1, 2**4.6  # grey levels


class MatrixObjective(Objective):
    """The RMSE of luma, and now and then of chroma, sensed clean, rounded or with noise."""

    network: MatrixNetwork
    recipe = Recipe(4, {128: 1.0})

    def __init__(self, network: Network, options: ObjectiveOptions) -> None:
        super().__init__(network, options)
        if not self.network.sensing.values.numel():
            raise OptionError("this decoder is trained for a matrix; give it with --matrix")

    def _sense(self, x: Tensor, step: Tensor, noise: Tensor) -> Measurements:
        """Senses planes (n, H, W), adds noise, and rounds unless `step` is 0."""
        operator = self.network.operator
        y = operator.sense(x)
        y = y + noise * torch.randn_like(y)
        y = torch.where(step > 0, (y / step).round() * step, y)
        zero = torch.zeros_like(step)
        return Measurements(operator, y, zero == 0, step, noise, zero, zero + operator.rows)

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        plane, kind, size = torch.rand(3, len(rgb), 1, 1, 1, device=rgb.device)
        luma, cb, _ = to_ycbcr(255 * rgb)
        x = torch.where(plane[:, 0] < _CHROMA, cb, luma - MID_GREY)
        x = whole_blocks(x, self.network.operator.grid.block)
        step = torch.where(kind < _ROUNDED, log_between(_STEPS, size), 0.0)
        noisy = (kind > 1 - _NOISY) & self.options.noisy
        noise = torch.where(noisy, log_between(_SIGMAS, size), 0.0)
        measured = self._sense(x, step, noise)
        final = self.network(measured, self.options.low_precision)[:, None] / 255
        truth = x[:, None] / 255
        typical = self.network.conditions(measured).typical_error() / 255
        return (rmse(final, truth) / typical).mean(), mean_psnr(final, truth)

    def score(self, rgb: Tensor) -> Tensor:
        x = whole_blocks(to_ycbcr(255 * rgb)[0] - MID_GREY, self.network.operator.grid.block)
        exact = x.new_zeros(len(x), 1, 1, 1)
        final = self.network(self._sense(x, exact, exact), False)
        return mean_psnr(final[:, None] / 255, x[:, None] / 255)
