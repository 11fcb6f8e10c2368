"""Simulates the adaptive encoder in torch, in floating point and on a batch of crops."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ccs_cli.decoders.mrb.adaptive import (
    MOST_STEP,
    MOST_THRESHOLD,
    FloatPredictor,
    Stages,
    beside,
    walk_stages,
)
from ccs_cli.entropy.network import (
    FLAG,
    LAYER_NAMES,
    LEAST_SHARE,
    MOST_EVIDENCE,
    MOST_HIDDEN,
    ROOT_UNIT,
    layers_of,
)
from ccs_cli.entropy.predictor import ROWS, STAGES
from ccs_cli.sensing.selection import STAGE_THRESHOLDS, WIDEST_DEAD_ZONE
from ccs_cli.sensing.sensor import ROUND_UP_FROM
from ccs_cli.training.objectives.base import Interval, between, log_between

_TINY = 1e-9  # keeps a division by a step or a size finite

# The encoder's dead zone is wider where it predicts a small measurement. These follow its tables.
_BUSY_SIZE = 0.6  # steps; below this predicted size,
_DEAD_ZONE_GROWTH = 0.22  # the dead zone grows by this many steps each time that size halves

# How the crops are sensed. We picked the shares, and the ranges to cover what the encoder does.
# These three are shares of all crops. The rest take every row, and are rounded.
_FIXED_ROWS = 0.08  # the first rows of every cell, not rounded
_UNROUNDED = 0.27  # adaptive, not rounded
_ROUNDED = 0.17  # adaptive and rounded
_THRESHOLDS = 0.6, MOST_THRESHOLD  # grey levels
_STEPS = 1.5, MOST_STEP  # grey levels, with every row
# Most adaptive files have a step near their threshold, but --step and `trim` give any.
_NEAR_THRESHOLD = 0.7  # the share of the adaptive crops whose step is near their threshold
_NEAR_STEPS = 0.75, 1.4  # the steps of those, as multiples of the threshold
_ANY_STEPS = 0.1, 3  # and the steps of the others
_SIGMAS = 1, 24  # grey levels
_NOISY_FIXED = 0.5  # of the crops with fixed rows get noise,
_NOISY = 0.05  # and of the others
_CUT_SHORT = 0.03  # of the adaptive crops lack their last rows
_DRIFT = 0.25  # the sigma of CropSensing.drift
_DEAD_ZONES = 0.4, 1.2  # the range of CropSensing.dead_zone
# A uniform draw is raised to such a power, which favours the coarse or the full end of its range.
_THRESHOLD_SKEW = 0.95
_STEP_SKEW = 0.7
_ROWS_SKEW = 0.7

# Steps for the eye grow with the number of the row, and with the contrast of the cell.
_FOR_THE_EYE = 0.6  # of the crops with every row
_ROW_POWERS = 0.14, 0.3
_CONTRAST_POWERS = 0.05, 0.25
_USUAL_ROW = 22  # the step of this row, counted from 1, has the factor 1
_USUAL_CONTRAST = 12.0  # grey levels; a cell of this contrast has the factor 1
_LEAST_CONTRAST = 5.0  # grey levels, added to each cell's contrast
_CELL_SPREAD = 0.1  # octaves; this sigma stands for what else the encoder weighs in a cell
_PROTECTED_CELLS = 0.03  # the share of the cells that get a finer step for faint detail,
_PROTECTED_OCTAVES = 2.0  # by up to this much


class CropSensing(NamedTuple):
    """How each crop of a batch is sensed. A field is (n, 1, 1, 1) unless it says otherwise."""

    threshold: Tensor  # grey levels; 0 takes every row
    step: Tensor  # grey levels; 0 does not round
    noise: Tensor  # grey levels
    rows: Tensor  # no row from this one on is taken
    # To meet a ratio, the encoder moves its threshold from stage to stage. This is the logarithm
    # of the factor from the middle stage to the last.
    drift: Tensor
    dead_zone: Tensor  # 1 for the encoder's usual dead zone, 0 for none
    row_factors: Tensor  # of the step, (n, 1, 1, 256)
    cell_factors: Tensor  # of the step, (n, h, w, 1)

    def steps(self) -> Tensor:
        """The step of each measurement, (n, h, w, 256). That of row 0 is the same in every cell."""
        by_row = self.step * self.row_factors
        is_detail = torch.arange(ROWS, device=by_row.device) > 0
        return torch.where(is_detail, by_row * self.cell_factors, by_row)


class ContextLayers(nn.Module):
    """The matrices of the encoder's context network for luma, as buffers on the device."""

    def __init__(self) -> None:
        super().__init__()
        for stage in range(len(STAGES)):
            for name, matrix in zip(LAYER_NAMES, layers_of(stage, 0), strict=True):
                self.register_buffer(f"{name}{stage}", torch.tensor(matrix), persistent=False)

    def of(self, stage: int) -> list[Tensor]:
        """The three matrices of a stage."""
        return [self.get_buffer(f"{name}{stage}") for name in LAYER_NAMES]


class _Context:
    """The encoder's context network (entropy/network.py), which predicts sizes of measurements.

    A size is a measurement's absolute value. The network sees and gives its square root, scaled so
    that a size of `unit` is ROOT_UNIT. `means` are the measurements of row 0, (n, h, w, 1).
    """

    def __init__(self, layers: ContextLayers, means: Tensor, unit: Tensor) -> None:
        self.layers = layers
        self.unit = unit
        flag = torch.full_like(means, FLAG)
        zero = torch.zeros_like(means)
        self.inputs = torch.cat([flag, flag, zero, zero], -1)
        self.record(torch.cat(beside(means), -1) - means)

    def record(self, sizes: Tensor) -> None:
        """Adds what a stage has found, in grey levels, to the inputs of later stages."""
        self.latest = (ROOT_UNIT * (sizes.abs() / self.unit).sqrt()).clamp(max=MOST_EVIDENCE)
        self.inputs = torch.cat([self.inputs, self.latest], -1)

    def predict(self, stage: int) -> Tensor:
        """The likely size of each measurement of a stage, in grey levels."""
        first, second, last = self.layers.of(stage)
        own = (self.inputs @ first.T).clamp(0, MOST_HIDDEN)
        shared = (second.shape[1] - len(first)) // 2  # features that the cells beside also see
        north, south, west, east = beside(own[..., :shared])
        features = torch.cat([own, north + south, west + east], -1)
        hidden = (features @ second.T).clamp(0, MOST_HIDDEN)
        roots = (hidden @ last.T).maximum(LEAST_SHARE * self.latest.amax(-1, keepdim=True))
        return self.unit * (roots / ROOT_UNIT).square()


def simulate(
    y: Tensor,
    predictor: FloatPredictor,
    sensing: CropSensing,
    layers: ContextLayers | None = None,
    luma: Tensor | None = None,
) -> Stages:
    """Adds noise to the coefficients `y`, (n, h, w, 256), and chooses and rounds them by stages.

    With `layers`, the context network chooses, as the encoder does for luma. Otherwise the linear
    `predictor` does, which for chroma also takes the evidence of `luma`.
    """
    rounds = sensing.step > 0
    step = sensing.steps().clamp(min=_TINY)
    y = y + sensing.noise * torch.randn_like(y)
    size = y.abs() / step
    # Only the dead zone, which depends on the stages before, can round a measurement to 0.
    whole_steps = (size + 1 - ROUND_UP_FROM).floor().clamp(min=1)
    rounded = torch.where(rounds, y.sign() * whole_steps * step, y)
    size = torch.where(rounds, size, torch.inf)
    allowed = torch.arange(ROWS, device=y.device) < sensing.rows

    means = torch.where(rounds, (y[..., :1] / step[..., :1]).round() * step[..., :1], y[..., :1])
    unit = torch.maximum(sensing.step, sensing.threshold).clamp(min=_TINY)
    context = None if layers is None else _Context(layers, means, unit)

    def decide(stage: int, predicted: Tensor) -> tuple[Tensor, Tensor]:
        """The values of a stage's measurements, and a mask of those that are taken."""
        rows = STAGES[stage]
        if context:
            predicted = torch.where(sensing.threshold > 0, context.predict(stage), predicted)
        lateness = 2 * stage / len(STAGES) - 1  # -1 at the first stage, and near 1 at the last
        drift = torch.exp(sensing.drift * lateness)
        threshold = sensing.threshold * STAGE_THRESHOLDS[stage] * drift
        taken = (predicted >= threshold) & allowed[..., rows]
        halvings = (_BUSY_SIZE * step[..., rows] / (predicted + _TINY)).log2().clamp(min=0)
        widening = sensing.dead_zone * _DEAD_ZONE_GROWTH * halvings
        dead_zone = (ROUND_UP_FROM + widening).clamp(max=WIDEST_DEAD_ZONE)
        values = rounded[..., rows] * (taken & (size[..., rows] >= dead_zone))
        if context:
            context.record(torch.where(taken, values, predicted))
        return values, taken

    units = torch.maximum(step, sensing.threshold)
    return walk_stages(means, predictor, units, sensing.steps(), luma, decide)


def _cell_factors(luma: Tensor, contrast_power: Tensor) -> Tensor:
    """Factors of the step as for the eye, (n, h, w, 1), from coefficients (n, h, w, 256)."""
    contrast = luma[..., 1:].square().mean(-1, keepdim=True).sqrt() + _LEAST_CONTRAST
    is_protected = torch.rand_like(contrast) < _PROTECTED_CELLS
    octaves = _CELL_SPREAD * torch.randn_like(contrast)
    octaves = octaves - _PROTECTED_OCTAVES * torch.rand_like(contrast) * is_protected
    return (contrast / _USUAL_CONTRAST) ** contrast_power * octaves.exp2()


def random_sensing(luma: Tensor, noisy: bool) -> tuple[CropSensing, Tensor]:
    """A random way to sense each crop of `luma`, (n, h, w, 256), and whether its rows are fixed."""

    def uniform() -> Tensor:
        return torch.rand(len(luma), 1, 1, 1, device=luma.device)

    def log_uniform(ends: Interval, skew: float = 1.0) -> Tensor:
        return log_between(ends, uniform() ** skew)

    kind = uniform()
    fixed = kind < _FIXED_ROWS
    unrounded = kind < _FIXED_ROWS + _UNROUNDED
    adaptive = ~fixed & (kind < _FIXED_ROWS + _UNROUNDED + _ROUNDED)
    threshold = log_uniform(_THRESHOLDS, _THRESHOLD_SKEW) * adaptive
    is_near = uniform() < _NEAR_THRESHOLD
    relative_step = torch.where(is_near, log_uniform(_NEAR_STEPS), log_uniform(_ANY_STEPS))
    step = torch.where(adaptive, threshold * relative_step, log_uniform(_STEPS, _STEP_SKEW))
    step = step.clamp(max=MOST_STEP) * ~unrounded
    noise = log_uniform(_SIGMAS) * (uniform() < torch.where(fixed, _NOISY_FIXED, _NOISY)) * noisy
    lacks_rows = fixed | (adaptive & (uniform() < _CUT_SHORT))
    rows = torch.where(lacks_rows, log_uniform((1, ROWS), _ROWS_SKEW).round(), ROWS)
    drift = _DRIFT * torch.randn_like(step)

    for_the_eye = ~fixed & ~adaptive & (uniform() < _FOR_THE_EYE)
    relative_row = (torch.arange(ROWS, device=luma.device) + 1) / _USUAL_ROW
    row_factors = relative_row ** (log_uniform(_ROW_POWERS) * for_the_eye)
    cell_factors = torch.where(for_the_eye, _cell_factors(luma, log_uniform(_CONTRAST_POWERS)), 1)
    dead_zone = between(_DEAD_ZONES, uniform())
    drawn = CropSensing(threshold, step, noise, rows, drift, dead_zone, row_factors, cell_factors)
    return drawn, fixed
