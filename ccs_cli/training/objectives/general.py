"""Training the general decoder.

Here a scene is a crop together with its random sensor and its estimate so far. A step runs one pass
on every scene of the batch, and no gradient flows back into earlier passes. A scene stays in the
batch until it has had its passes, so a step costs one pass however many are trained.

Each step also draws new scenes for a third of the batch, which take the places of finished ones. A
finished scene that finds no successor gets another pass. So all shapes are fixed, and nothing waits
for the device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.estimator import Network
from ccs_cli.decoders.mrb.general import GeneralNetwork, first_problem
from ccs_cli.decoders.mrb.general_pass import QUICK_ITERATIONS, Problem, Project
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.operators.arrays import rows_first
from ccs_cli.operators.base import MOST_NOISE, Operator
from ccs_cli.operators.lattice import CELL, Lattice
from ccs_cli.operators.matrix import Matrix, read_matrix
from ccs_cli.operators.mixing import LUMA_STEEPNESS, Mixing, band_shares
from ccs_cli.training.objectives.base import (
    Objective,
    ObjectiveOptions,
    Recipe,
    log_between,
    mean_psnr,
    whole_blocks,
)
from ccs_cli.training.objectives.random_scenes import random_planes, with_text
from ccs_cli.training.objectives.random_sensors import (
    GlobalSensors,
    SeparableSensors,
    draw_separable,
    random_signs,
)

# We picked these shares and ranges.
_GLOBAL_SHARE = 4 / 7  # of the batch is sensed by the global GSM
_USUAL_PASSES = 3  # so one scene in this many is finished at each step
_SIGMAS = 0.7, MOST_NOISE  # grey levels
_NOISY_GLOBAL_SHARE = 0.2  # of the scenes that the global GSM senses
_NOISY_SHARE = 0.4  # of the other scenes
_NOISY_CHROMA_SHARE = 0.6  # of the crops that train the chroma network
_CHROMA_NOISE_SCALE = 1 / 3  # of a sigma drawn as for luma
_CHROMA_ROWS = 1, 60  # how many of the lattice's first rows the chroma network is given
_CHROMA_WEIGHT = 0.3  # in the loss
_SQUARED_ERROR_FLOOR = 1.5  # grey levels²; keeps flat crops from ruling the logarithm
_DIVERGED_ERROR = 128  # grey levels RMS, which is worse than a plane of mid-grey
_MOST_OVERDUE = -1000  # a value of `passes_left` below any real one
_LEAST_REPORTED_ERROR = 0.0065  # grey levels²; a crop counts as 70 dB at most in the log
_MATRIX_SIGMAS = 0, 0, 0, 0, 0, 0, 2, 10  # grey levels; few, since each needs a factorisation
_VALIDATION_RATIO = 0.1
# As in decoding: a coverage is estimated from this many cells of random signs, and is never 0.
_PROBED_CELLS = 64
_LEAST_COVERAGE = 1.6e-5


class _MatrixSensors(NamedTuple):
    """One operator with orthogonal rows, whose measurements each plane weighs in its own way."""

    operator: Operator
    extent: int  # the side of the square that is sensed, from the top left corner
    gains: Tensor  # (n, rows, 1, 1)

    def sense(self, x: Tensor) -> Tensor:
        return self.operator.sense(x[..., : self.extent, : self.extent]) * self.gains

    def adjoint(self, y: Tensor) -> Tensor:
        return _to_whole_cells(self.operator.adjoint(y * self.gains))


_Sensors = GlobalSensors | SeparableSensors | _MatrixSensors


class _Scenes(NamedTuple):
    """Crops whose sensors have one form, and how far their reconstruction has come."""

    truth: Tensor  # (n, planes, side, side) in centred grey levels; with the global GSM, Y, Cb, Cr
    inside: Tensor  # (n, side, side): a mask of the pixels that were sensed
    # (patches,). A patch is what one sensor measures: two crops with the global GSM, and else one.
    passes_left: Tensor
    problem: Problem
    sensors: _Sensors

    def by_patch(self) -> Iterator[Tensor]:
        """A view of each tensor, with an axis for the patches in front."""
        for field in (self.truth, self.inside, self.passes_left, *self.problem, *self.sensors):
            if isinstance(field, Tensor):
                yield field.unflatten(0, (len(self.passes_left), -1))

    def take_in(self, new: "_Scenes") -> None:
        """Overwrites finished scenes with `new` ones, the most overdue first. Drops the rest."""
        passes_left, places = self.passes_left.topk(len(new.passes_left), largest=False)
        is_finished = passes_left <= 0
        for held, fresh in zip(self.by_patch(), new.by_patch(), strict=True):
            mask = is_finished.view(-1, *[1] * (held.ndim - 1))
            held[places] = torch.where(mask, fresh, held[places])


class _Group(NamedTuple):
    """A part of the batch, and how its crops become scenes."""

    crops: Tensor
    draw: Callable[[Tensor], _Scenes]
    crops_per_patch: int = 1


def _to_whole_cells(planes: Tensor) -> Tensor:
    """Square planes, padded with zeros at the bottom and the right."""
    return F.pad(planes, (0, -planes.shape[-1] % CELL) * 2)


def _project(sensors: _Sensors, lattice: Lattice, coefficients: Tensor) -> Tensor:
    """P = ΦᵀΦ on the lattice's coefficients."""
    if isinstance(sensors, GlobalSensors):
        return sensors.project(coefficients)
    return lattice.sense(sensors.adjoint(sensors.sense(lattice.adjoint(coefficients))))


def _probed_coverage(project: Project, inside: Tensor) -> Tensor:
    """The share of white noise's power that P leaves in each row, (n, 256, 1, 1)."""
    sensed_cells = F.max_pool2d(inside[:, None].float(), CELL)
    count, _, down, across = sensed_cells.shape
    probes = math.ceil(_PROBED_CELLS / (down * across))
    signs = random_signs(probes, count, down, across, CELL**2, device=inside.device)
    power = project(rows_first(signs)).square().mean(0).sum((2, 3), keepdim=True)
    return (power / sensed_cells.sum((2, 3), keepdim=True)).clamp(_LEAST_COVERAGE, 1)


def _varied(passes: Tensor) -> Tensor:
    """Gives a quarter of the scenes one pass more, and another quarter one fewer."""
    return passes + torch.randint(2, (2, len(passes)), device=passes.device).sum(0) - 1


def _retire_diverged(groups: Sequence[_Scenes], squared_errors: Tensor) -> None:
    """Marks scenes that have run away, to be replaced next. More passes would overflow."""
    by_group = squared_errors.split([len(scenes.truth) for scenes in groups])
    for scenes, errors in zip(groups, by_group, strict=True):
        worst = errors.view(len(scenes.passes_left), -1).amax(1)
        scenes.passes_left.masked_fill_(worst > _DIVERGED_ERROR**2, _MOST_OVERDUE)


class GeneralObjective(Objective):
    """The mean logarithm of the squared error after each pass, under random sensors."""

    network: GeneralNetwork
    recipe = Recipe(7, {32: 0.04, 64: 0.08, 128: 0.88}, {"decoder": 0.8}, cuda_pixels=56 * 128**2)

    def __init__(self, network: Network, options: ObjectiveOptions) -> None:
        super().__init__(network, options)
        # For each shape of a batch, the scenes of each group. Checkpoints do not hold them.
        self.scenes: dict[torch.Size, list[_Scenes]] = {}

    def _sigmas(self, count: int, noisy_share: float, device: torch.device) -> Tensor:
        """Random sigmas in grey levels, (count, 1, 1, 1). All but `noisy_share` of them are 0."""
        kind, size = torch.rand(2, count, 1, 1, 1, device=device)
        return log_between(_SIGMAS, size) * (kind < noisy_share * self.options.noisy)

    def _global_scenes(self, crops_per_patch: int, rgb: Tensor) -> _Scenes:
        """Senses crops with the global GSM.

        Mixing two crops in one patch imitates a large picture, which has busy and calm parts.
        """
        luma, cb, cr = to_ycbcr(255 * with_text(rgb))
        truth = torch.stack([luma - MID_GREY, cb, cr], 1)
        patches = len(rgb) // crops_per_patch
        sensors = GlobalSensors.draw(patches, luma.numel() // patches // CELL**2, rgb.device)
        noise = self._sigmas(patches, _NOISY_GLOBAL_SHARE, rgb.device)
        noise = noise.repeat_interleave(crops_per_patch, 0)
        coverage = sensors.coverage[..., None].repeat_interleave(crops_per_patch, 0)

        noisy = truth[:, 0] + noise[:, 0] * torch.randn_like(luma)
        back_projection = sensors.project(self.network.operator.sense(noisy))
        problem = first_problem(back_projection, back_projection.clone(), coverage, noise)
        passes = torch.full((patches,), _USUAL_PASSES, device=rgb.device)
        inside = torch.ones_like(luma, dtype=torch.bool)
        return _Scenes(truth, inside, _varied(passes), problem, sensors)

    def _sensed(
        self,
        planes: Tensor,
        noise: Tensor,
        sensors: SeparableSensors | _MatrixSensors,
        inside: Tensor,
        passes: Tensor,
    ) -> _Scenes:
        """Senses planes, and states their problem as decoding does for an unknown operator."""
        project = partial(_project, sensors, self.network.operator)
        y = sensors.sense(planes)
        y = y + noise.view(-1, *[1] * (y.ndim - 1)) * torch.randn_like(y)
        back_projection = self.network.operator.sense(sensors.adjoint(y))
        decoder = self.network.decoder
        estimate = decoder.linear_estimate(
            back_projection, project, noise, QUICK_ITERATIONS, may_wait=y.is_cpu
        )
        coverage = _probed_coverage(project, inside)
        problem = first_problem(back_projection, estimate, coverage, noise)
        return _Scenes(planes[:, None], inside, _varied(passes), problem, sensors)

    def _other_scenes(self, rgb: Tensor) -> _Scenes:
        """Senses each crop with a random sensor other than the global GSM."""
        noise = self._sigmas(len(rgb), _NOISY_SHARE, rgb.device)
        sensors, inside, passes = draw_separable(rgb.shape[1], is_noisy=noise[:, 0] > 0)
        return self._sensed(random_planes(rgb), noise, sensors, inside, passes)

    def _groups(self, rgb: Tensor) -> list[_Group]:
        """Divides a batch. The global GSM gets whole pairs, or the one crop of a batch of one."""
        per_patch = min(len(rgb), 2)
        count = per_patch * max(round(len(rgb) * _GLOBAL_SHARE / per_patch), 1)
        groups = [_Group(rgb[:count], partial(self._global_scenes, per_patch), per_patch)]
        if count < len(rgb):
            groups.append(_Group(rgb[count:], self._other_scenes))
        return groups

    @torch.no_grad()
    def _renewed_scenes(self, rgb: Tensor) -> list[_Scenes]:
        """The scenes for this step. Their tensors stay in place, so a CUDA graph can hold them."""
        groups = self._groups(rgb)
        if rgb.shape not in self.scenes:
            self.scenes[rgb.shape] = [group.draw(group.crops) for group in groups]
        for scenes, group in zip(self.scenes[rgb.shape], groups, strict=True):
            patches = math.ceil(len(scenes.passes_left) / _USUAL_PASSES)
            scenes.take_in(group.draw(group.crops[: patches * group.crops_per_patch]))
        return self.scenes[rgb.shape]

    def _one_pass(self, groups: Sequence[_Scenes]) -> Tensor:
        """Runs a pass on all scenes as one batch, and returns their planes, (n, side, side)."""
        lattice = self.network.operator
        counts = [len(scenes.truth) for scenes in groups]

        def joined(*parts: Tensor) -> Tensor:
            return torch.cat(parts).contiguous(memory_format=torch.channels_last)

        def project(coefficients: Tensor) -> Tensor:
            parts = zip(groups, coefficients.split(counts), strict=True)
            return joined(*(_project(scenes.sensors, lattice, part) for scenes, part in parts))

        problem = Problem(*map(joined, *(scenes.problem for scenes in groups)))
        problem = self.network.decoder(problem, project, lattice, self.options.low_precision)
        estimates, memories = (x.detach().split(counts) for x in (problem.estimate, problem.memory))
        for scenes, estimate, memory in zip(groups, estimates, memories, strict=True):
            scenes.problem.estimate.copy_(estimate)
            scenes.problem.memory.copy_(memory)
            scenes.problem.passes.add_(1)
            scenes.passes_left.sub_(1)
        return lattice.adjoint(problem.estimate)

    def _chroma_loss(self, chroma: Tensor, luma: Tensor) -> Tensor:
        """The loss of the chroma network, for true `chroma` (n, 2, H, W) and decoded `luma`."""
        truth = chroma.flatten(0, 1)
        noise = _CHROMA_NOISE_SCALE * self._sigmas(len(luma), _NOISY_CHROMA_SHARE, luma.device)
        rows = log_between(_CHROMA_ROWS, torch.rand_like(noise)).round()
        noise, rows = (x.repeat_interleave(2, 0) for x in (noise, rows))
        known = self.network.operator.sense(truth + noise[:, 0] * torch.randn_like(truth))
        low_precision = self.options.low_precision
        decoded = self.network.chroma_from_luma(known, rows, noise, luma, low_precision)
        return ((decoded - truth).square().mean((1, 2)) + _SQUARED_ERROR_FLOOR).log().mean()

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        groups = self._renewed_scenes(rgb)
        planes = self._one_pass(groups)
        truth = torch.cat([scenes.truth[:, 0] for scenes in groups])
        inside = torch.cat([scenes.inside for scenes in groups])
        squared_error = ((planes - truth).square() * inside).sum((1, 2)) / inside.sum((1, 2))
        _retire_diverged(groups, squared_error.detach())
        loss = (squared_error + _SQUARED_ERROR_FLOOR).log().mean()
        if isinstance(groups[0].sensors, GlobalSensors):
            count = len(groups[0].passes_left)  # the small chroma network needs half of those crops
            chroma = groups[0].truth[:count, 1:]
            loss = loss + _CHROMA_WEIGHT * self._chroma_loss(chroma, planes[:count].detach())
        relative_error = squared_error.detach().clamp(min=_LEAST_REPORTED_ERROR) / 255**2
        return loss, -10 * relative_error.log10().mean()

    def _validation_problem(self, planes: Tensor) -> tuple[Tensor, Problem, Project]:
        """Senses planes as the encoder does. Returns the sensed part, its problem, and P."""
        side = planes.shape[1]
        operator = Mixing(side, side, band_shares(_VALIDATION_RATIO, LUMA_STEEPNESS))
        back_projection = operator.project(self.network.operator.sense(planes))
        problem = self.network.problem_from_back_projection(back_projection, operator.coverage, 0)
        return planes, problem, operator.project

    def score(self, rgb: Tensor) -> Tensor:
        truth, problem, project = self._validation_problem(to_ycbcr(255 * rgb)[0] - MID_GREY)
        for _ in range(self.network.passes):
            problem = self.network.decoder(problem, project, self.network.operator, False)
        side = truth.shape[1]
        planes = self.network.operator.adjoint(problem.estimate)[:, :side, :side]
        return mean_psnr(planes[:, None] / 255, truth[:, None] / 255)


def _orthogonal_rows(matrix: Matrix, device: torch.device) -> tuple[Operator, Tensor, Tensor]:
    """The matrix with orthonormal rows; and for each of _MATRIX_SIGMAS, their gains and noise.

    Under noise, decoding shortens the rows that the matrix measures badly. The gains do the same.
    """
    found = {sigma: matrix.operator.orthonormalised(sigma, True) for sigma in set(_MATRIX_SIGMAS)}
    operators = {sigma: each.operator for sigma, each in found.items()}
    ones = torch.ones(operators[0].rows, 1, 1, device=device)
    # The rows are orthogonal, so ΦΦᵀ is diagonal, and holds their squared lengths.
    squares = {sigma: each.sense(each.adjoint(ones)) for sigma, each in operators.items()}
    gains = torch.stack([squares[sigma].clamp(min=0).sqrt() for sigma in _MATRIX_SIGMAS])
    noise = torch.tensor([found[sigma].noise for sigma in _MATRIX_SIGMAS], dtype=torch.float32)
    return operators[0], gains, noise.view(-1, 1, 1, 1).to(device)


class MatrixGeneralObjective(GeneralObjective):
    """Fine-tunes the general decoder, at a low rate, for the matrix that the network holds."""

    recipe = Recipe(4, {160: 1.0}, {"decoder": 0.15})
    fits_a_graph = False  # the operator of a user's matrix may upload constants at each call

    def __init__(self, network: Network, options: ObjectiveOptions) -> None:
        super().__init__(network, options)
        values = self.network.sensing.get_buffer("values")
        if not values.numel():
            raise OptionError("this decoder is trained for a matrix; give it with --matrix")
        self.matrix = read_matrix(values.cpu().numpy())
        self.rows_on = cache(partial(_orthogonal_rows, self.matrix))
        self.network.chroma.requires_grad_(False)

    def _matrix_scenes(self, rgb: Tensor) -> _Scenes:
        operator, gains, sigmas = self.rows_on(rgb.device)
        choices = len(sigmas) if self.options.noisy else 1  # the first sigma is 0
        chosen = torch.randint(choices, (len(rgb),), device=rgb.device)
        planes = whole_blocks(random_planes(rgb), self.matrix.block)
        sensors = _MatrixSensors(operator, planes.shape[1], gains[chosen])
        inside = _to_whole_cells(torch.ones_like(planes, dtype=torch.bool))
        passes = torch.full_like(chosen, _USUAL_PASSES)
        return self._sensed(_to_whole_cells(planes), sigmas[chosen], sensors, inside, passes)

    def _groups(self, rgb: Tensor) -> list[_Group]:
        return [_Group(rgb, self._matrix_scenes)]

    def _validation_problem(self, planes: Tensor) -> tuple[Tensor, Problem, Project]:
        truth = whole_blocks(planes, self.matrix.block)
        operator = self.rows_on(planes.device)[0]
        plane = self.network.problem_from_measurements(operator.sense(truth), operator, 0)
        return truth, plane.problem, plane.regions[0].project
