"""Teaching a copy of the general decoder on one picture: internal learning, at test time.

The picture is the best estimate so far. Crops of it are sensed as the scene was, and the copy
learns to bring them back. The constants were chosen on training photos.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.held_out import seeded_generator
from ccs_cli.decoders.mrb.general import GeneralNetwork
from ccs_cli.decoders.mrb.general_pass import QUICK_ITERATIONS
from ccs_cli.operators.arrays import Sides
from ccs_cli.operators.lattice import CELL
from ccs_cli.operators.mixing import WHOLE, Mixing
from ccs_cli.sensing.sensor import Measurements

_CROP = 128  # pixels: about the side of a crop
_MARGIN = 8  # pixels by which a crop may pass the picture's edge, so that even a small one shifts
# For a plane of up to `_USUAL_SIDE` pixels a side. Beyond that, the count grows as √pixels.
CROPS_PER_ROUND = 7
_USUAL_SIDE = 256
_MOST_CROPS = 56  # in a round, which a plane of 4 megapixels reaches
_LEARNING_RATE = 5e-4  # Adam's, at its peak
_BETAS = 0.6, 0.999  # Adam's. With so few steps, a short momentum learns faster
_WARM_UP_CROPS = 2  # over which that rate rises
_FIRST_BLOCK = 2  # the MRBs before this one do not learn, which saves a fifth of the time


def _crop_sensing(
    network: GeneralNetwork, measured: Measurements, shape: Sides
) -> tuple[Measurements, Sides]:
    """How crops of a plane of that `shape` are sensed, with dummy values; and the crops' shape.

    If the plane's cells are no larger than a crop, that is its own operator. Otherwise it is a
    small global GSM, which measures as much of each band.
    """
    operator, noise = measured.operator.without_noise(), measured.sigma
    if operator.senses_cells_apart and max(operator.shape) <= _CROP:
        cell_shape = operator.shape
        whole_cells = [round(_CROP / side) * side for side in cell_shape]
        height, width = map(min, shape, whole_cells)
    else:
        problem = network.plane_problem(measured).problem
        _, *details = network.decoder.band_means @ problem.coverage.flatten()
        height, width = (min(side + -side % CELL, _CROP) for side in shape)
        operator = Mixing(height, width, [WHOLE, *(int(WHOLE * share) for share in details)])
        noise = problem.noise
    return Measurements.unrounded(operator, torch.zeros_like(noise), noise), (height, width)


class TaughtCopy:
    """A copy of the network that learns. The original and torch's random state stay as they are."""

    def __init__(
        self, network: GeneralNetwork, measured: Measurements, shape: Sides, low_precision: bool
    ) -> None:
        """It will learn a plane of that `shape`, whose measurements are `measured`."""
        self.sensing, self.crop_shape = _crop_sensing(network, measured, shape)
        self.low_precision = low_precision
        growth = max(math.prod(shape) ** 0.5 / _USUAL_SIDE, 1)
        self.crops = min(round(CROPS_PER_ROUND * growth), _MOST_CROPS)
        self.random = seeded_generator()
        with torch.inference_mode(False):
            self.network = copy.deepcopy(network)
            taught = self.network.decoder.blocks[_FIRST_BLOCK:]
            parameters = taught.requires_grad_().parameters()
            self.optimiser = torch.optim.Adam(parameters, betas=_BETAS, fused=True)

    def for_decoding(self) -> GeneralNetwork:
        """The network as it is now, in the form that decodes fastest."""
        if self.low_precision or not self.sensing.noise.is_cpu:
            return self.network
        network = copy.deepcopy(self.network)  # in 8 bits it could learn no more
        network.tune_for_cpu()
        return network

    def _crop(self, framed: Tensor) -> Tensor:
        """A random crop, (1, height, width)."""
        top, left = (
            int(torch.randint(side - size + 1, (), generator=self.random))
            for side, size in zip(framed.shape[1:], self.crop_shape, strict=True)
        )
        height, width = self.crop_shape
        return framed[:, top : top + height, left : left + width].clone()

    def _learn(self, truth: Tensor) -> None:
        """Senses a crop, and takes a step of the optimiser after each pass on it."""
        y = self.sensing.operator.sense(truth)
        y = y + self.sensing.noise * torch.randn(y.shape, generator=self.random).to(y)
        measured = replace(self.sensing, values=y)
        plane = self.network.plane_problem(measured, iterations=QUICK_ITERATIONS)
        problem = plane.problem
        (region,) = plane.regions
        height, width = plane.size
        lattice = self.network.operator
        for _ in range(self.network.passes):
            with torch.enable_grad():
                problem = self.network.decoder(problem, region.project, lattice, self.low_precision)
                error = lattice.adjoint(problem.estimate)[:, :height, :width] - truth
                self.optimiser.zero_grad()
                # The logarithm lets calm and busy crops count alike, as they do in PSNR.
                error.square().mean().log1p().backward()
            self.optimiser.step()
            problem = problem._replace(
                estimate=problem.estimate.detach(), memory=problem.memory.detach()
            )

    @torch.inference_mode(False)
    @torch.no_grad()
    def learn_from(self, picture: Tensor, report: Callable[[float], None]) -> None:
        """Learns from crops of `picture`, (1, H, W), and reports the share that is done."""
        below, beside = np.subtract(self.crop_shape, picture.shape[1:]).clip(0).tolist()
        framed = F.pad(picture, (0, beside, 0, below), "replicate")
        framed = F.pad(framed, (_MARGIN,) * 4, "reflect")
        for number in range(self.crops):
            warm_up = min((number + 1) / _WARM_UP_CROPS, 1)
            decay = 1 - number / self.crops
            self.optimiser.param_groups[0]["lr"] = warm_up * decay * _LEARNING_RATE
            self._learn(self._crop(framed))
            report((number + 1) / self.crops)
