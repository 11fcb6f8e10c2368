"""The decoder of `adaptive`, which takes any subset of the lattice's measurements.

It is told which measurements were taken, and how large each was predicted to be. For that it runs
the encoder's linear predictor (entropy/predictor.py) again, in floats. The weights were trained
with the constants here.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ccs_cli.decoders.mrb.colour import ChromaNetwork, ColourNetwork
from ccs_cli.decoders.mrb.driver import Conditioning, ErrorMap, MRBStack
from ccs_cli.decoders.mrb.layers import CONDITION, switch_to_eight_bits, zeroed
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.entropy.predictor import (
    EVIDENCE_PER_STEP,
    GROUPS,
    ROWS,
    STAGES,
    guide_rows,
    predictor_of,
)
from ccs_cli.operators.arrays import rows_first, rows_last
from ccs_cli.operators.base import MOST_NOISE
from ccs_cli.operators.lattice import Lattice, lattice_matrices
from ccs_cli.sensing.sensor import Measurements

# The networks are told no more than they met in training.
MOST_STEP = 200.0  # grey levels
MOST_THRESHOLD = 90.0  # grey levels

INPUTS = 4  # how many numbers `Conditions.as_inputs` gives
_RMS_OVER_MEAN = 1.3  # for a measurement's size; a Gaussian has 1.25, and a Laplacian 1.41
_PREDICTION_FLOOR = 0.1  # grey levels, added to a predicted size
_CHROMA_ERROR = 0.7  # the typical error of chroma, over that of luma that is sensed alike
_ZERO_EVIDENCE = 0.25  # steps: the most that the predictor assumes of a value rounded to zero
# The network learns to weigh a residual more once it passes the sum of these two.
_INTERVAL_STEPS = 0.55  # steps
_INTERVAL_SIGMAS = 2  # sigmas of the noise
# Taking k fixed rows leaves about the error of the threshold _NO_ROWS_THRESHOLD × exp(-decay × √k).
_NO_ROWS_THRESHOLD = 34  # grey levels
_THRESHOLD_DECAY = 0.2

# Part of the format: weights files hold these bytes in place of the lattice's matrices, and the
# digest of these bytes names the lattice.
_LATTICE_NAME = bytes.fromhex("8d04a9bf7be66e4d85b40656e63c1ca78dde9d8b1e4a44a89933375de4898cb8")


class FloatPredictor(NamedTuple):
    """The linear predictor of measurements' sizes, for luma or for chroma."""

    weight: Tensor  # (row, earlier row, 3): the cell itself, north + south, west + east
    guide: Tensor  # (row, row of luma): chroma is also predicted from luma
    bias: Tensor  # (row,), in units of the larger of the step and the threshold


class Stages(NamedTuple):
    """The outcome of all stages of adaptive sensing. Each field is (n, h, w, 256)."""

    values: Tensor
    taken: Tensor
    predicted: Tensor  # the size that each measurement was expected to have
    evidence: Tensor  # the size that later stages assumed it had: its own, or else the predicted


def beside(x: Tensor) -> list[Tensor]:
    """The neighbours north, south, west and east in (n, h, w, ...). Border cells are repeated."""
    down = torch.cat([x[:, :1], x, x[:, -1:]], 1)
    across = torch.cat([x[:, :, :1], x, x[:, :, -1:]], 2)
    return [down[:, :-2], down[:, 2:], across[:, :, :-2], across[:, :, 2:]]


def with_neighbours(x: Tensor) -> Tensor:
    """Adds a last axis of three: the cell itself, north + south, and west + east."""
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
    """Predicts the size of each stage's measurements from the stages before it.

    Tensors have their rows last. `means` is row 0, and `scale` the unit of the predictor's bias.
    For chroma, `luma` is the evidence of luma. `decide` gets a stage's number and its predictions,
    and returns its values and which of them were taken.
    """
    bias = predictor.bias * scale
    most_if_zero = _ZERO_EVIDENCE * step.expand(*step.shape[:3], ROWS)
    # The evidence of row 0 is not a cell's brightness, but how it differs from its neighbours'.
    contrast = (torch.stack(beside(means)) - means).abs().mean(0)
    evidence = means.new_empty(*means.shape[:3], ROWS, 3)  # the last axis is `with_neighbours`
    evidence[..., :1, :] = with_neighbours(contrast)
    # For each stage: its values, which of them were taken, and their predicted sizes.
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
    """The threshold at which adaptive sensing has about the error of that many fixed rows."""
    return _NO_ROWS_THRESHOLD * torch.exp(-_THRESHOLD_DECAY * rows.sqrt())


class Conditions(NamedTuple):
    """How planes were measured. Each field is (n, 1, 1, 1), in grey levels."""

    threshold: Tensor  # the predicted size below which rows were left out; 0 if none was
    step: Tensor  # the usual one, before factors for rows and cells
    noise: Tensor
    fixed: Tensor  # 1 for the first rows of every cell, as from a fixed sensor; else 0

    @classmethod
    def of(cls, measured: Measurements) -> "Conditions":
        """Reads them from measurements, within the ranges that the networks were trained for."""
        fixed = measured.fixed_rows > 0
        if_adaptive = measured.threshold.clamp(max=MOST_THRESHOLD)
        threshold = torch.where(fixed, threshold_like(measured.fixed_rows), if_adaptive)
        step = measured.step.clamp(max=MOST_STEP)
        return cls(threshold, step, measured.noise.clamp(max=MOST_NOISE), fixed.float())

    def typical_error(self) -> Tensor:
        """The RMS error to expect. Dividing by it brings all rates to one scale.

        The factors and exponents were fitted to photos.
        """
        from_missing_rows = 2.5 * self.threshold**1.3
        from_rounding = 0.2 * self.step**1.44
        from_noise = 0.5 * self.noise**2
        return (1 + from_missing_rows + from_rounding + from_noise).sqrt()

    def as_inputs(self) -> Tensor:
        """The conditions as the network's inputs, (n, 4), each scaled to a size near 1."""
        threshold = 1.5 - 0.6 * torch.log1p(self.threshold / 2)
        inputs = threshold, torch.log1p(self.step / 8), torch.log1p(self.noise / 2), self.fixed
        return torch.cat(inputs, 1).flatten(1)


def _own_steps(measured: Measurements) -> Tensor:
    """Each measurement's step, within the range that the networks were trained for."""
    return measured.steps.clamp(max=MOST_STEP)


def _hints(measured: Measurements, conditions: Conditions, predicted: Tensor) -> tuple[Tensor, ...]:
    """What `_ResidualWeights` is told of each measurement.

    That is whether it was taken, whether it was rounded to zero, its predicted size on a scale
    from -1 to 1, and how large a residual its rounding and noise can explain.
    """
    relative = (predicted + _PREDICTION_FLOOR) / conditions.typical_error()
    size = (relative - 1) / (relative + 1)
    interval = _INTERVAL_STEPS * _own_steps(measured) + _INTERVAL_SIGMAS * conditions.noise
    return measured.taken.float(), measured.rounded_to_zero.float(), size, interval


class _ResidualWeights(nn.Module):
    """Decides how much each measurement's residual counts.

    A measurement is of one of three kinds: measured, rounded to zero, or not taken. Each kind has
    a learned weight, and a slope in the predicted size. A seventh number adds weight to the part
    of a residual that lies outside its interval.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weigh = zeroed(nn.Linear(CONDITION, 7))

    def forward(self, residual: Tensor, conditioning: Conditioning) -> Tensor:
        taken, is_zero, size, interval = conditioning.hints

        def by_kind(if_measured: Tensor, if_zero: Tensor, if_untaken: Tensor) -> Tensor:
            weight = torch.addcmul(if_untaken, taken, if_measured - if_untaken)
            return weight.addcmul(is_zero, if_zero - if_measured)

        learned = self.weigh(conditioning.condition).float().tanh().T[:, :, None, None, None]
        of_measured, of_zero, of_untaken, *slopes, of_excess = learned
        weight = by_kind(1 + of_measured, 1 + of_zero, of_untaken).addcmul(size, by_kind(*slopes))
        excess = residual - residual.clamp(-interval, interval)
        return (weight * residual).addcmul(of_excess * taken, excess)


def _expected_errors(measured: Measurements, conditions: Conditions, predicted: Tensor) -> ErrorMap:
    """The error of each coefficient of the initial reconstruction."""
    if_empty = _RMS_OVER_MEAN * predicted
    if_taken = (_own_steps(measured) ** 2 / 12 + conditions.noise**2).sqrt()
    error = torch.where(measured.taken, if_taken, if_empty)
    error = torch.where(measured.rounded_to_zero, torch.minimum(error, if_empty), error)
    return ErrorMap.of(error / conditions.typical_error())


class _Luma(MRBStack):
    """The MRBs, which start from the adjoint of the measurements."""

    def forward(
        self, measured: Measurements, predicted: Tensor, exits: Sequence[int], low_precision: bool
    ) -> list[Tensor]:
        """`predicted` is the size that each measurement was expected to have."""
        operator, conditions = measured.operator, Conditions.of(measured)
        errors = _expected_errors(measured, conditions, predicted)
        scale = conditions.typical_error() * errors.by_pixel.sqrt()
        # There is no mask: a row that was not taken is likely to be small, so it has a residual.
        hints = _hints(measured, conditions, predicted)
        conditioning = Conditioning(operator, self.embed(conditions.as_inputs()), scale, hints)
        initial = operator.adjoint(measured.values)[:, None]
        residual = torch.zeros_like(measured.values)  # as the rows are orthonormal
        return self.refine(initial, residual, conditioning, exits, low_precision, errors)


class AdaptiveChroma(ChromaNetwork):
    """Proposes detail for Cb and Cr, and takes back what their measurements contradict."""

    def __init__(self) -> None:
        super().__init__(INPUTS)
        self.doubt = _ResidualWeights()  # `doubt` is its key in weights files

    def forward(self, measured: Measurements, luma: Tensor, low_precision: bool) -> Tensor:
        """Estimates (n, 2, H, W) from Cb and Cr of each image in turn, and its decoded luma."""
        conditions = Conditions.of(measured)
        condition = self.embed(conditions.as_inputs())
        error = conditions.typical_error()
        error_of_cb = _CHROMA_ERROR * error[::2]  # the conditions of Cb serve for both
        proposal = self.propose(measured, luma, error_of_cb, condition[::2], low_precision)
        # Chroma is likely to be large where luma is.
        hints = _hints(measured, conditions, proposal.of_luma.abs())
        conditioning = Conditioning(measured.operator, condition, error, hints)
        weigh = partial(self.doubt, conditioning=conditioning)
        return proposal.corrected(measured.operator, weigh, low_precision)


class LatticeBuffers(nn.Module):
    """Holds the lattice, so that it moves to a network's device. Weights files do not store it."""

    overlap: Tensor
    matrix: Tensor
    values: Tensor  # only in a network that was trained for a user's matrix: that matrix

    def __init__(self) -> None:
        super().__init__()
        for name, matrix in zip(("overlap", "matrix"), lattice_matrices(), strict=True):
            self.register_buffer(name, torch.tensor(matrix), persistent=False)


class _FixedParts(LatticeBuffers):
    """Holds the predictors too, which are likewise part of the format."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("checksum", torch.tensor(list(_LATTICE_NAME), dtype=torch.float32))
        for group in range(len(GROUPS)):
            places, guide, bias = map(torch.tensor, predictor_of(group))
            weight = places.permute(1, 2, 0).contiguous()
            predictor = FloatPredictor(weight, guide, bias[:, 0] / EVIDENCE_PER_STEP)
            for name, tensor in predictor._asdict().items():
                self.register_buffer(f"{name}{group}", tensor, persistent=False)

    def predictor(self, group: int) -> FloatPredictor:
        """Returns the predictor of luma, which is group 0, or of chroma."""
        return FloatPredictor(*(self.get_buffer(f"{x}{group}") for x in FloatPredictor._fields))


class AdaptiveNetwork(ColourNetwork):
    """The decoders of luma and of chroma. Its operator does not learn."""

    sensing: _FixedParts
    margin = 32
    fast_margin = 16
    min_rows = ROWS

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.sensing = _FixedParts()
        self.decoder = _Luma(config, INPUTS, _ResidualWeights, reads_errors=True)
        self.chroma = AdaptiveChroma()

    @property
    def operator(self) -> Lattice:
        return Lattice(self.sensing.overlap, self.sensing.matrix)

    def _predicted(self, luma: Measurements) -> Tensor:
        """The size that the encoder expected each measurement to have.

        This only guides the network, so it need not be exact: it uses floats, and one tile alone.
        """
        threshold, _, _, fixed = Conditions.of(luma)
        step = rows_last(_own_steps(luma))
        values, taken = rows_last(luma.values), rows_last(luma.taken.expand_as(luma.values))
        scale = torch.maximum(step, threshold * (1 - fixed))

        def decide(stage: int, predicted: Tensor) -> tuple[Tensor, Tensor]:
            return values[..., STAGES[stage]], taken[..., STAGES[stage]]

        stages = walk_stages(values[..., :1], self.sensing.predictor(0), scale, step, None, decide)
        return rows_first(stages.predicted)

    def decode_luma(
        self, measured: Measurements, exits: Sequence[int], low_precision: bool
    ) -> list[Tensor]:
        return self.decoder(measured, self._predicted(measured), exits, low_precision)

    def tune_for_cpu(self) -> None:
        switch_to_eight_bits(self)
