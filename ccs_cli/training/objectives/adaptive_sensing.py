"""The adaptive encoder's choices, simulated in torch and in floating point."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ccs_cli.decoders.mrb.adaptive import MOST_STEP, MOST_THRESHOLD, FloatPredictor, Stages, beside, walk_stages
from ccs_cli.entropy.network import FLAG, LAYER_NAMES, LEAST_SHARE, MOST_EVIDENCE, MOST_HIDDEN, ROOT_UNIT, layers_of
from ccs_cli.entropy.predictor import ROWS, STAGES
from ccs_cli.sensing.selection import TILT, WIDEST_DEAD_ZONE
from ccs_cli.sensing.sensor import ROUND_UP_FROM

_TINY = 1e-9
# The dead zone that the tables give, in steps: it grows by this much each time the predicted size halves.
_DEAD_ZONE_GROWTH, _BUSY = 0.22, 0.6


class Draw(NamedTuple):
    """Each (n, 1, 1, 1), in grey levels. A threshold of 0 takes every row, and a step of 0 does not round."""

    threshold: Tensor
    step: Tensor
    noise: Tensor
    rows: Tensor  # no row from this one on is taken
    drift: Tensor  # log of the last stage's threshold over the middle one's, as under a budget
    dead_zone: Tensor  # 1 for the encoder's usual dead zone, 0 for none
    row_factors: Tensor  # of the step, (n, 1, 1, 256)
    cell_factors: Tensor  # likewise, (n, h, w, 1)

    def steps(self) -> Tensor:
        """Each measurement's own. That of row 0 is the same in every cell."""
        by_row = self.step * self.row_factors
        return torch.where(torch.arange(ROWS, device=by_row.device) > 0, by_row * self.cell_factors, by_row)


class Layers(nn.Module):
    """Those of the encoder's context network for luma, where they follow the training to its device."""

    def __init__(self) -> None:
        super().__init__()
        for stage in range(len(STAGES)):
            for name, matrix in zip(LAYER_NAMES, layers_of(stage, 0), strict=True):
                self.register_buffer(f"{name}{stage}", torch.tensor(matrix), persistent=False)

    def of(self, stage: int) -> list[Tensor]:
        return [self.get_buffer(f"{name}{stage}") for name in LAYER_NAMES]


class _Context:
    """What the encoder's network predicts of luma, in grey levels. `unit` is the size that leaves ROOT_UNIT."""

    def __init__(self, layers: Layers, means: Tensor, unit: Tensor) -> None:
        self.layers, self.unit = layers, unit
        flag, zero = torch.full_like(means, FLAG), torch.zeros_like(means)
        self.inputs = torch.cat([flag, flag, zero, zero], -1)
        self.record(torch.cat(beside(means), -1) - means)

    def record(self, sizes: Tensor) -> None:
        self.latest = (ROOT_UNIT * (sizes.abs() / self.unit).sqrt()).clamp(max=MOST_EVIDENCE)
        self.inputs = torch.cat([self.inputs, self.latest], -1)

    def predict(self, stage: int) -> Tensor:
        first, second, last = self.layers.of(stage)
        own = (self.inputs @ first.T).clamp(0, MOST_HIDDEN)
        north, south, west, east = beside(own[..., : (second.shape[1] - len(first)) // 2])
        hidden = (torch.cat([own, north + south, west + east], -1) @ second.T).clamp(0, MOST_HIDDEN)
        roots = (hidden @ last.T).maximum(LEAST_SHARE * self.latest.amax(-1, keepdim=True))
        return self.unit * (roots / ROOT_UNIT).square()


def simulate(
    y: Tensor, predictor: FloatPredictor, draw: Draw, layers: Layers | None = None, luma: Tensor | None = None
) -> Stages:
    """Chooses among `y`, (n, h, w, 256), and rounds.

    Luma is chosen by the encoder's `layers`. Chroma is chosen by the linear predictor, from the evidence of `luma`.
    """
    rounds, step = draw.step > 0, draw.steps().clamp(min=_TINY)
    y = y + draw.noise * torch.randn_like(y)
    size = y.abs() / step
    rounded = torch.where(rounds, y.sign() * (size + 1 - ROUND_UP_FROM).floor().clamp(min=1) * step, y)
    size = torch.where(rounds, size, torch.inf)
    allowed = torch.arange(ROWS, device=y.device) < draw.rows

    means = torch.where(rounds, (y[..., :1] / step[..., :1]).round() * step[..., :1], y[..., :1])
    unit = torch.maximum(draw.step, draw.threshold).clamp(min=_TINY)
    context = None if layers is None else _Context(layers, means, unit)

    def decide(stage: int, predicted: Tensor) -> tuple[Tensor, Tensor]:
        rows = STAGES[stage]
        if context:
            predicted = torch.where(draw.threshold > 0, context.predict(stage), predicted)
        threshold = draw.threshold * TILT[stage] * torch.exp(draw.drift * (2 * stage / len(STAGES) - 1))
        taken = (predicted >= threshold) & allowed[..., rows]
        quietness = (_BUSY * step[..., rows] / (predicted + _TINY)).log2().clamp(min=0)
        dead_zone = (ROUND_UP_FROM + draw.dead_zone * _DEAD_ZONE_GROWTH * quietness).clamp(max=WIDEST_DEAD_ZONE)
        values = rounded[..., rows] * (taken & (size[..., rows] >= dead_zone))
        if context:
            context.record(torch.where(taken, values, predicted))
        return values, taken

    return walk_stages(means, predictor, torch.maximum(step, draw.threshold), draw.steps(), luma, decide)


# Shares of the crops, by how they are sensed. The rest take every row.
_FIXED_ROWS, _UNROUNDED, _ROUNDED = 0.08, 0.27, 0.17
_NOISY, _CUT_SHORT = 0.05, 0.03
_DRIFT = 0.25
_FOR_THE_EYE = 0.6  # of the crops with every row
# A step grows with its row's number, and with its cell's contrast, to such powers.
_TILTS, _MASKINGS = (0.14, 0.3), (0.05, 0.25)
_USUAL_ROW, _USUAL_CONTRAST, _LEAST_CONTRAST = 22, 12.0, 5.0
_CELL_SPREAD, _SPECKED, _SPECK_OCTAVES = 0.1, 0.03, 2.0  # the map also follows brightness, and small things


def _cell_factors(luma: Tensor, masking: Tensor) -> Tensor:
    contrast = luma[..., 1:].square().mean(-1, keepdim=True).sqrt() + _LEAST_CONTRAST
    has_speck = torch.rand_like(contrast) < _SPECKED
    octaves = _CELL_SPREAD * torch.randn_like(contrast) - _SPECK_OCTAVES * torch.rand_like(contrast) * has_speck
    return (contrast / _USUAL_CONTRAST) ** masking * octaves.exp2()


def random_draw(luma: Tensor, noisy: bool) -> tuple[Draw, Tensor]:
    """A random way to sense each crop of `luma`, (n, h, w, 256), and whether it has a plain sensor's fixed rows."""
    count, device = len(luma), luma.device

    def chance() -> Tensor:
        return torch.rand(count, 1, 1, 1, device=device)

    def log_between(low: float, high: float, lean: float = 1.0) -> Tensor:
        return low * (high / low) ** (chance() ** lean)

    kind = chance()
    fixed, unrounded = kind < _FIXED_ROWS, kind < _FIXED_ROWS + _UNROUNDED
    at_ratio = ~fixed & (kind < _FIXED_ROWS + _UNROUNDED + _ROUNDED)
    threshold = log_between(0.6, MOST_THRESHOLD, lean=0.95) * at_ratio
    # Most rounded files have a step near their threshold, but --step and `trim` make it much finer.
    relative_step = torch.where(chance() < 0.7, log_between(0.75, 1.4), log_between(0.1, 3))
    step = torch.where(at_ratio, threshold * relative_step, log_between(1.5, MOST_STEP, lean=0.7))
    step = step.clamp(max=MOST_STEP) * ~unrounded
    noise = log_between(1, 24) * (chance() < torch.where(fixed, 0.5, _NOISY)) * noisy
    rows = torch.where(fixed | (at_ratio & (chance() < _CUT_SHORT)), log_between(1, ROWS, lean=0.7).round(), ROWS)
    drift = _DRIFT * torch.randn_like(step)
    for_the_eye = ~fixed & ~at_ratio & (chance() < _FOR_THE_EYE)
    row_factors = ((torch.arange(ROWS, device=device) + 1) / _USUAL_ROW) ** (log_between(*_TILTS) * for_the_eye)
    cell_factors = torch.where(for_the_eye, _cell_factors(luma, log_between(*_MASKINGS)), 1)
    return Draw(threshold, step, noise, rows, drift, 0.4 + 0.8 * chance(), row_factors, cell_factors), fixed
