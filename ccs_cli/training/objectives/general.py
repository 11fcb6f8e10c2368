"""Training the general decoder.

A scene stays in the batch for one step per pass, so a step costs one pass however many are trained. The crops of a
scene share one operator, so that a larger batch takes no more calls.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.estimator import Network, orthonormalised_on
from ccs_cli.decoders.mrb.general import GeneralNetwork
from ccs_cli.decoders.mrb.general_pass import TRAINED_PASSES, Problem, Project
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.operators.base import MOST_NOISE
from ccs_cli.operators.matrix import read_matrix
from ccs_cli.operators.mixing import Mixing
from ccs_cli.sensing.mixed import LUMA_STEEPNESS, band_shares
from ccs_cli.training.objectives.base import Objective, ObjectiveOptions, Recipe, mean_psnr, whole_blocks
from ccs_cli.training.objectives.random_sensors import (
    RandomSensor,
    chance,
    log_between,
    one_of,
    random_planes,
    random_sensor,
)

_LEAST_ERROR = 1.5  # squared grey levels; keeps flat crops from ruling the logarithm
_SIGMAS = 0.7, MOST_NOISE
_SCORED_RATIO = 0.1
_CHROMA_ROWS, _CHROMA_WEIGHT = (1, 60), 0.3


@dataclass
class _Scene:
    truth: Tensor  # (n, side, side)
    problem: Problem
    project: Project
    life: int  # the passes that are left
    chroma: Tensor | None = None  # (n, 2, side, side), if `truth` is its luma


def _log_error(estimate: Tensor, truth: Tensor) -> Tensor:
    return ((estimate - truth).square().mean((1, 2)) + _LEAST_ERROR).log().mean()


def _side_by_side(operator: Mixing, coefficients: Tensor) -> Tensor:
    """P on pairs of crops, as on the busy and the calm part of one picture."""
    if len(coefficients) % 2:
        return operator.project(coefficients)
    return torch.cat(operator.project(torch.cat(coefficients.chunk(2), 3)).chunk(2, 3))


class GeneralObjective(Objective):
    network: GeneralNetwork
    recipe = Recipe(7, {32: 0.04, 64: 0.08, 128: 0.88}, {"decoder": 0.8})
    fits_a_graph = False
    shares: tuple[int, ...] = 2, 2, 1, 1, 1  # of the batch, for each scene. Those of 2 are sensed by the global GSM

    def __init__(self, network: Network, options: ObjectiveOptions) -> None:
        super().__init__(network, options)
        self.scenes: dict[tuple[int, ...], _Scene] = {}

    def _noise(self, share: float) -> float:
        return log_between(*_SIGMAS) if self.options.noisy and chance() < share else 0.0

    def _mixed(self, truth: Tensor, ratio: float, steepness: float, noise: float) -> _Scene:
        operator = Mixing(truth.shape[1], truth.shape[2], band_shares(ratio, steepness))
        project = partial(_side_by_side, operator)
        seen = project(self.network.operator.sense(truth + noise * torch.randn_like(truth)))
        return _Scene(truth, self.network.pose_mixed(seen, operator, noise), project, TRAINED_PASSES - 1)

    def _sensed(self, planes: Tensor, sensor: RandomSensor, noise: float) -> _Scene:
        truth = planes[:, : sensor.side, : sensor.side]
        y = sensor.operator.sense(truth)
        problem, ((_, project),), _ = self.network.pose_any(y + noise * torch.randn_like(y), sensor.operator, noise)
        return _Scene(truth, problem, project, sensor.passes)

    def new_scene(self, rgb: Tensor, share: int) -> _Scene:
        if share == 1:
            noise = self._noise(0.4)
            return self._sensed(random_planes(rgb), random_sensor(rgb.shape[1], noise > 0, rgb.device), noise)
        ratio = log_between(0.008, 0.06) if chance() < 0.2 else log_between(0.05, 0.6)
        luma, cb, cr = to_ycbcr(255 * rgb)
        scene = self._mixed(luma - MID_GREY, ratio, log_between(0.9, 1.4), self._noise(0.2))
        return replace(scene, chroma=torch.stack([cb, cr], 1))

    def _chroma_loss(self, chroma: Tensor, luma: Tensor) -> Tensor:
        truth, noise = chroma.flatten(0, 1), self._noise(0.6) / 3
        known = self.network.operator.sense(truth + noise * torch.randn_like(truth))
        rows, sigma = round(log_between(*_CHROMA_ROWS)), truth.new_full((len(truth), 1, 1, 1), noise)
        return _log_error(self.network.guided(known, rows, sigma, luma, self.options.low_precision), truth)

    def _one_pass(self, scenes: Sequence[_Scene], low_precision: bool) -> list[Tensor]:
        """Runs all scenes as one batch, on the grid of the largest, and returns their planes."""
        counts, sizes = [len(scene.truth) for scene in scenes], [scene.problem.seen.shape[2] for scene in scenes]

        def joined(tensors: Iterable[Tensor]) -> Tensor:
            padded = [F.pad(x, (0, max(sizes) - size) * 2) for x, size in zip(tensors, sizes, strict=True)]
            return torch.cat(padded).contiguous(memory_format=torch.channels_last)

        def parts(batch: Tensor) -> list[Tensor]:
            return [x[..., :size, :size] for x, size in zip(batch.split(counts), sizes, strict=True)]

        def project(coefficients: Tensor) -> Tensor:
            return joined(scene.project(x) for scene, x in zip(scenes, parts(coefficients), strict=True))

        seen, estimates, memories, *numbers = zip(*(scene.problem for scene in scenes), strict=True)
        problem = Problem(joined(seen), joined(estimates), joined(memories), *map(torch.cat, numbers))
        problem = self.network.decoder(problem, project, self.network.operator, low_precision)
        planes = []
        for scene, estimate, memory in zip(scenes, parts(problem.estimate), parts(problem.memory), strict=True):
            done = {"estimate": estimate.detach(), "memory": memory.detach(), "passes": scene.problem.passes + 1}
            scene.problem, scene.life = scene.problem._replace(**done), scene.life - 1
            side = scene.truth.shape[1]
            planes.append(self.network.operator.adjoint(estimate)[:, :side, :side])
        return planes

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        ends = np.rint(np.cumsum(self.shares) * len(rgb) / sum(self.shares)).astype(int).clip(1)
        scenes = []
        for index, (crops, share) in enumerate(zip(rgb.tensor_split(ends[:-1].tolist()), self.shares, strict=True)):
            key = index, *crops.shape
            if len(crops) and (key not in self.scenes or self.scenes[key].life <= 0):
                with torch.no_grad():
                    self.scenes[key] = self.new_scene(crops, share)
                self.scenes[key].life += one_of(-1, 0, 0, 1)
            scenes += [self.scenes[key]] if len(crops) else []
        pairs = list(zip(self._one_pass(scenes, self.options.low_precision), scenes, strict=True))
        loss = torch.stack([len(planes) * _log_error(planes, scene.truth) for planes, scene in pairs]).sum() / len(rgb)
        psnr = torch.stack([mean_psnr(planes[:, None] / 255, scene.truth[:, None] / 255) for planes, scene in pairs])
        planes, first = pairs[0]
        if first.chroma is not None:
            loss = loss + _CHROMA_WEIGHT * self._chroma_loss(first.chroma, planes.detach())
        return loss, psnr.mean()

    def scored_scene(self, planes: Tensor) -> _Scene:
        return self._mixed(planes, _SCORED_RATIO, LUMA_STEEPNESS, 0.0)

    def score(self, rgb: Tensor) -> Tensor:
        scene = self.scored_scene(to_ycbcr(255 * rgb)[0] - MID_GREY)
        for _ in range(self.network.passes):
            (planes,) = self._one_pass([scene], False)
        return mean_psnr(planes[:, None] / 255, scene.truth[:, None] / 255)


class MatrixGeneralObjective(GeneralObjective):
    """Fine-tuning, gently, for the matrix that the network holds."""

    recipe = Recipe(4, {160: 1.0}, {"decoder": 0.15})
    shares = 1, 1, 1, 1

    def __init__(self, network: Network, options: ObjectiveOptions) -> None:
        super().__init__(network, options)
        if not self.network.sensing.values.numel():
            raise OptionError("this decoder is trained for a matrix; give it with --matrix")
        self.matrix = read_matrix(self.network.sensing.values.cpu().numpy())
        self.network.chroma.requires_grad_(False)

    def _by_matrix(self, planes: Tensor, noise: float) -> _Scene:
        rows, _, noise = orthonormalised_on(planes.device, self.matrix.operator, noise, True)
        truth = whole_blocks(planes, self.matrix.block)
        return self._sensed(truth, RandomSensor(rows, truth.shape[1], self.network.passes), noise)

    def new_scene(self, rgb: Tensor, share: int) -> _Scene:
        # Each sigma needs rows of its own, so there are few.
        return self._by_matrix(random_planes(rgb), one_of(2.0, 10.0) if self._noise(0.25) else 0.0)

    def scored_scene(self, planes: Tensor) -> _Scene:
        return self._by_matrix(planes, 0.0)
