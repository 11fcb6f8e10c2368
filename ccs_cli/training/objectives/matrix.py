"""The loss of the decoder for a block matrix."""

import torch
from torch import Tensor

from ccs_cli.decoders.estimator import Network
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.sensing.sensor import Measurements
from ccs_cli.training.objectives.base import Objective, ObjectiveOptions, Recipe, mean_psnr, rmse, whole_blocks
from ccs_cli.zoo.matrix_mrb import MatrixNetwork

# Shares of the crops. The rest are sensed exactly.
_ROUNDED, _NOISY = 0.3, 0.15
_CHROMA = 0.1
# Steps and noise sigmas start here, in grey levels, and span this many octaves.
_FINEST_STEP, _STEP_OCTAVES = 1.5, 5.0
_LEAST_NOISE, _NOISE_OCTAVES = 1.0, 4.6


class MatrixObjective(Objective):
    """The RMSE of luma, and now and then of chroma, sensed clean, rounded or with noise."""

    network: MatrixNetwork
    recipe = Recipe(4, {128: 1.0})

    def __init__(self, network: Network, options: ObjectiveOptions) -> None:
        super().__init__(network, options)
        if not self.network.sensing.values.numel():
            raise OptionError("this decoder is trained for a matrix; give it with --matrix")

    def _sense(self, x: Tensor, step: Tensor, noise: Tensor) -> Measurements:
        operator = self.network.operator
        y = operator.sense(x)
        y = y + noise * torch.randn_like(y)
        y = torch.where(step > 0, (y / step).round() * step, y)
        zero = torch.zeros_like(step)
        return Measurements(operator, y, zero == 0, step, noise, zero, zero + operator.rows)

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        plane, fault, size = torch.rand(3, len(rgb), 1, 1, 1, device=rgb.device)
        luma, cb, _ = to_ycbcr(255 * rgb)
        x = whole_blocks(torch.where(plane[:, 0] < _CHROMA, cb, luma - MID_GREY), self.network.operator.grid.block)
        step = torch.where(fault < _ROUNDED, _FINEST_STEP * (_STEP_OCTAVES * size).exp2(), 0.0)
        noisy = (fault > 1 - _NOISY) & self.options.noisy
        noise = torch.where(noisy, _LEAST_NOISE * (_NOISE_OCTAVES * size).exp2(), 0.0)
        measured = self._sense(x, step, noise)
        final, truth = self.network(measured, self.options.low_precision)[:, None] / 255, x[:, None] / 255
        typical = self.network.conditions(measured).typical_error() / 255
        return (rmse(final, truth) / typical).mean(), mean_psnr(final, truth)

    def score(self, rgb: Tensor) -> Tensor:
        x = whole_blocks(to_ycbcr(255 * rgb)[0] - MID_GREY, self.network.operator.grid.block)
        exact = x.new_zeros(len(x), 1, 1, 1)
        return mean_psnr(self.network(self._sense(x, exact, exact), False)[:, None] / 255, x[:, None] / 255)
