"""The decoders of adaptive. They take any set of the lattice's measurements, and are told what to expect of each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ccs_cli.decoders.mrb.colour import ChromaNetwork, ColourNetwork
from ccs_cli.decoders.mrb.driver import Conditioning, ErrorMap, MRBStack
from ccs_cli.decoders.mrb.layers import CONDITION, Refinement, has_eight_bits, zeroed
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.entropy.predictor import GROUPS, ROWS, STAGES, UNITS, guide_rows, predictor_of
from ccs_cli.operators.arrays import rows_first, rows_last
from ccs_cli.operators.base import MOST_NOISE
from ccs_cli.operators.lattice import Lattice, lattice_matrices
from ccs_cli.sensing.sensor import Measurements

MOST_STEP, MOST_THRESHOLD = 200.0, 90.0  # grey levels; the networks are told no more than they were trained for
_LEVELS = 4  # numbers that describe how a plane was measured
_RMS_OVER_MEAN = 1.3  # of a measurement's size
_LEAST_PREDICTION = 0.1  # grey levels
_CHROMA_ERROR = 0.7  # relative to the typical error of luma that is sensed alike
_ZERO_EVIDENCE = 0.25  # steps; what a measurement that was rounded to zero counts for at most
# Weights files hold these bytes in place of the lattice, so that their operator has the lattice's digest.
_LATTICE_NAME = bytes.fromhex("8d04a9bf7be66e4d85b40656e63c1ca78dde9d8b1e4a44a89933375de4898cb8")


class FloatPredictor(NamedTuple):
    """For luma, or for chroma. `bias` is relative to the larger of the step and the threshold."""

    weight: Tensor  # (row, earlier row, 3): the cell itself, north + south, west + east
    guide: Tensor  # (row, row of luma)
    bias: Tensor


class Stages(NamedTuple):
    """Each (n, h, w, 256). `predicted` is the size that was expected, and `evidence` what later stages saw."""

    values: Tensor
    taken: Tensor
    predicted: Tensor
    evidence: Tensor


def beside(x: Tensor) -> list[Tensor]:
    """North, south, west and east of each cell. A neighbour outside is the cell itself."""
    down = torch.cat([x[:, :1], x, x[:, -1:]], 1)
    across = torch.cat([x[:, :, :1], x, x[:, :, -1:]], 2)
    return [down[:, :-2], down[:, 2:], across[:, :, :-2], across[:, :, 2:]]


def with_neighbours(x: Tensor) -> Tensor:
    """A last axis more: the cell itself, north + south, and west + east."""
    north, south, west, east = beside(x)
    return torch.stack([x, north + south, west + east], -1)


def walk_stages(
    means: Tensor,
    predictor: FloatPredictor,
    scale: Tensor,
    step: Tensor,
    luma: Tensor | None,
    decide: Callable[[int, Tensor], tuple[Tensor, Tensor]],
) -> Stages:
    """Goes through the stages from row 0, `means`. `decide` gives a stage's values, and which were taken."""
    bias, most_if_zero = predictor.bias * scale, _ZERO_EVIDENCE * step.expand(*step.shape[:3], ROWS)
    contrast = (torch.stack(beside(means)) - means).abs().mean(0)
    evidence = means.new_empty(*means.shape[:3], ROWS, 3)
    evidence[..., :1, :] = with_neighbours(contrast)
    parts = [(means, torch.ones_like(means, dtype=torch.bool), contrast)]
    for stage, rows in enumerate(STAGES):
        weight = predictor.weight[rows, : rows.start].flatten(1)
        predicted = evidence[..., : rows.start, :].flatten(-2) @ weight.T + bias[..., rows]
        if luma is not None:
            predicted += luma[..., guide_rows(stage)] @ predictor.guide[rows, guide_rows(stage)].T
        values, taken = decide(stage, predicted)
        if_empty = torch.where(taken, torch.minimum(predicted, most_if_zero[..., rows]), predicted)
        evidence[..., rows, :] = with_neighbours(torch.where(values != 0, values.abs(), if_empty))
        parts.append((values, taken, predicted))
    values, taken, predicted = (torch.cat(field, -1) for field in zip(*parts, strict=True))
    return Stages(values, taken, predicted, evidence[..., 0])


def threshold_like(rows: Tensor) -> Tensor:
    """The threshold that leaves about the error of that many fixed rows."""
    return 34 * torch.exp(-0.2 * rows.sqrt())


class Conditions(NamedTuple):
    """How planes were measured. Each field is (n, 1, 1, 1), in grey levels."""

    threshold: Tensor  # 0 if every row was taken
    step: Tensor  # the usual one
    noise: Tensor
    fixed: Tensor  # 1 for the first rows of every cell, as from a fixed sensor; else 0

    @classmethod
    def of(cls, measured: Measurements) -> "Conditions":
        fixed = measured.fixed_rows > 0
        threshold = torch.where(
            fixed, threshold_like(measured.fixed_rows), measured.threshold.clamp(max=MOST_THRESHOLD)
        )
        return cls(threshold, measured.step.clamp(max=MOST_STEP), measured.noise.clamp(max=MOST_NOISE), fixed.float())

    def typical_error(self) -> Tensor:
        """The RMSE to expect, fitted to photos. It brings features and losses of all rates to one scale."""
        return (1 + 2.5 * self.threshold**1.3 + 0.2 * self.step**1.44 + 0.5 * self.noise**2).sqrt()

    def levels(self) -> Tensor:
        """(n, 4), each of a size near 1."""
        levels = [1.5 - 0.6 * torch.log1p(self.threshold / 2), torch.log1p(self.step / 8), torch.log1p(self.noise / 2)]
        return torch.cat([*levels, self.fixed], 1).flatten(1)


def _own_steps(measured: Measurements) -> Tensor:
    return measured.steps.clamp(max=MOST_STEP)


def _kinds(measured: Measurements, conditions: Conditions, predicted: Tensor) -> tuple[Tensor, ...]:
    """Of each measurement: taken or not, rounded to zero or not, its predicted size from -1 to 1, and its interval."""
    relative = (predicted + _LEAST_PREDICTION) / conditions.typical_error()
    interval = 0.55 * _own_steps(measured) + 2 * conditions.noise
    return measured.taken.float(), measured.rounded_to_zero.float(), (relative - 1) / (relative + 1), interval


class _ResidualWeights(nn.Module):
    """Weighs each residual by its measurement's kind and predicted size, and more once it leaves its interval."""

    def __init__(self) -> None:
        super().__init__()
        self.weigh = zeroed(nn.Linear(CONDITION, 7))

    def forward(self, residual: Tensor, conditioning: Conditioning) -> Tensor:
        taken, is_zero, size, interval = conditioning.hints

        def by_kind(if_measured: Tensor, if_zero: Tensor, if_untaken: Tensor) -> Tensor:
            weight = torch.addcmul(if_untaken, taken, if_measured - if_untaken)
            return weight.addcmul(is_zero, if_zero - if_measured)

        weights = self.weigh(conditioning.condition).float().tanh().T[:, :, None, None, None]
        weight = by_kind(1 + weights[0], 1 + weights[1], weights[2]).addcmul(size, by_kind(*weights[3:6]))
        excess = residual - residual.clamp(-interval, interval)
        return (weight * residual).addcmul(weights[6] * taken, excess)


def _expected_errors(measured: Measurements, conditions: Conditions, predicted: Tensor) -> ErrorMap:
    if_empty = _RMS_OVER_MEAN * predicted
    error = torch.where(measured.taken, (_own_steps(measured) ** 2 / 12 + conditions.noise**2).sqrt(), if_empty)
    error = torch.where(measured.rounded_to_zero, torch.minimum(error, if_empty), error)
    return ErrorMap.of(error / conditions.typical_error())


class _Luma(MRBStack):
    def forward(
        self, measured: Measurements, predicted: Tensor, exits: Sequence[int], low_precision: bool
    ) -> list[Tensor]:
        """`predicted` is the size that each measurement was expected to have."""
        operator, conditions = measured.operator, Conditions.of(measured)
        errors = _expected_errors(measured, conditions, predicted)
        scale = conditions.typical_error() * errors.by_pixel.sqrt()
        # Every row has a residual, since even one that was not taken says something.
        kinds = _kinds(measured, conditions, predicted)
        conditioning = Conditioning(operator, self.embed(conditions.levels()), scale, kinds)
        initial, residual = operator.adjoint(measured.values)[:, None], torch.zeros_like(measured.values)
        return self.refine(initial, residual, conditioning, exits, low_precision, errors)


class AdaptiveChroma(ChromaNetwork):
    def __init__(self) -> None:
        super().__init__(_LEVELS)
        self.doubt = _ResidualWeights()

    def forward(self, measured: Measurements, luma: Tensor, low_precision: bool) -> Tensor:
        operator, conditions = measured.operator, Conditions.of(measured)
        condition, error = self.embed(conditions.levels()), conditions.typical_error()
        proposal = self.propose(measured, luma, _CHROMA_ERROR * error[::2], condition[::2], low_precision)
        # Chroma is likely to be large where luma is.
        conditioning = Conditioning(operator, condition, error, _kinds(measured, conditions, proposal.of_luma.abs()))
        return proposal.corrected(operator, lambda residual: self.doubt(residual, conditioning), low_precision)


class _FixedParts(nn.Module):
    """The operator and the predictor are part of the format, so a weights file only names them."""

    overlap: Tensor
    matrix: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("checksum", torch.tensor(list(_LATTICE_NAME), dtype=torch.float32))
        for name, matrix in zip(("overlap", "matrix"), lattice_matrices(), strict=True):
            self.register_buffer(name, torch.tensor(matrix), persistent=False)
        for group in range(len(GROUPS)):
            places, guide, bias = map(torch.tensor, predictor_of(group))
            predictor = FloatPredictor(places.permute(1, 2, 0).contiguous(), guide, bias[:, 0] / UNITS)
            for name, tensor in predictor._asdict().items():
                self.register_buffer(f"{name}{group}", tensor, persistent=False)

    def predictor(self, group: int) -> FloatPredictor:
        return FloatPredictor(*(self.get_buffer(f"{name}{group}") for name in FloatPredictor._fields))


class AdaptiveNetwork(ColourNetwork):
    sensing: _FixedParts
    margin, fast_margin = 32, 16
    least_rows = ROWS

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.sensing = _FixedParts()
        self.decoder = _Luma(config, _LEVELS, _ResidualWeights, reads_errors=True)
        self.chroma = AdaptiveChroma()

    @property
    def operator(self) -> Lattice:
        return Lattice(self.sensing.overlap, self.sensing.matrix)

    def _predicted(self, luma: Measurements) -> Tensor:
        """What the encoder expected. Here it only guides the decoder, so it may use floats, and a tile its own."""
        threshold, _, _, fixed = Conditions.of(luma)
        step = rows_last(_own_steps(luma))
        values, taken = rows_last(luma.values), rows_last(luma.taken.expand_as(luma.values))
        scale = torch.maximum(step, threshold * (1 - fixed))

        def decide(stage: int, predicted: Tensor) -> tuple[Tensor, Tensor]:
            return values[..., STAGES[stage]], taken[..., STAGES[stage]]

        return rows_first(walk_stages(values[..., :1], self.sensing.predictor(0), scale, step, None, decide).predicted)

    def decode_luma(self, measured: Measurements, exits: Sequence[int], low_precision: bool) -> list[Tensor]:
        return self.decoder(measured, self._predicted(measured), exits, low_precision)

    def tune_for_cpu(self) -> None:
        for part in self.modules():
            if isinstance(part, Refinement) and has_eight_bits():
                part.use_eight_bits()
