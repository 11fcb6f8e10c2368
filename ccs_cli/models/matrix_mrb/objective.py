"""The loss of the decoder for a block matrix."""

import torch
from torch import Tensor

from ccs_cli.errors import OptionError
from ccs_cli.images.planes import to_ycbcr
from ccs_cli.models.matrix_mrb.network import MatrixNetwork
from ccs_cli.models.network import Network, Objective, ObjectiveOptions, mean_psnr, rmse

# Shares of the crops. The rest are sensed exactly.
_ROUNDED, _NOISY = 0.3, 0.15
_CHROMA = 0.1
# Steps and noise sigmas start here, in grey levels, and span this many octaves.
_FINEST_STEP, _STEP_OCTAVES = 1.5, 5.0
_LEAST_NOISE, _NOISE_OCTAVES = 1.0, 4.6


def _whole_blocks(planes: Tensor, block: int) -> Tensor:
    """(n, side, side), cut down to whole blocks or mirrored out to one."""
    while planes.shape[1] < block:
        planes = torch.cat([planes, planes.flip(1)], 1)
        planes = torch.cat([planes, planes.flip(2)], 2)
    side = planes.shape[1] // block * block
    return planes[:, :side, :side]


class MatrixObjective(Objective):
    """The RMSE of luma, and now and then of chroma, sensed clean, rounded or with noise."""

    network: MatrixNetwork

    def __init__(self, network: Network, options: ObjectiveOptions) -> None:
        super().__init__(network, options)
        if not self.network.sensing.values.numel():
            raise OptionError("this decoder is trained for a matrix; give it with --matrix")

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        operator = self.network.operator
        plane, fault, size = torch.rand(3, len(rgb), 1, 1, 1, device=rgb.device)
        luma, cb, _ = to_ycbcr(rgb)
        x = _whole_blocks(torch.where(plane[:, 0] < _CHROMA, cb, luma - 0.5), operator.grid.block)
        step = torch.where(fault < _ROUNDED, _FINEST_STEP * (_STEP_OCTAVES * size).exp2(), 0.0)
        noisy = (fault > 1 - _NOISY) & self.options.noisy
        noise = torch.where(noisy, _LEAST_NOISE * (_NOISE_OCTAVES * size).exp2(), 0.0)
        quality = self.network.quality(step / 255, noise / 255)

        y = operator.sense(x)
        y = y + quality.noise * torch.randn_like(y)
        y = torch.where(step > 0, (y / quality.step).round() * quality.step, y)
        final = self.network(y, quality, self.options.low_precision)
        return (rmse(final, x[:, None]) / quality.typical_error()).mean(), mean_psnr(final, x[:, None])

    def score(self, rgb: Tensor) -> Tensor:
        operator = self.network.operator
        x = _whole_blocks(to_ycbcr(rgb)[0] - 0.5, operator.grid.block)
        exact = x.new_zeros(len(x), 1, 1, 1)
        return mean_psnr(self.network(operator.sense(x), self.network.quality(exact, exact), False), x[:, None])
