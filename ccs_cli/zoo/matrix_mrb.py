"""The MRBs of multirate, trained for one block matrix."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.estimator import Network
from ccs_cli.decoders.mrb.driver import Conditioning, MRBStack, State
from ccs_cli.decoders.mrb.layers import in_float32
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.entropy.by_rows import MOST_ROWS
from ccs_cli.operators.arrays import Array
from ccs_cli.operators.base import GridOperator, Operator
from ccs_cli.operators.block import BlockOperator, Spectrum, estimate, spectrum
from ccs_cli.operators.matrix import read_matrix
from ccs_cli.operators.prior import PHOTO_SPREAD
from ccs_cli.sensing.sensor import Measurements
from ccs_cli.zoo.multirate import FixedConditions

# What an estimate gets wrong is nearer to white noise than a photograph is.
_ERROR_SLOPE = 1.3
# The MRBs are told a number of learned rows. At ratio 1, a matrix is worth about this many.
_WORTH_IN_ROWS = 192
_COARSEST_SCALE = 8


def _widened(plane: Tensor) -> Tensor:
    """(n, H, W), with its far edges repeated out to whole cells of the coarsest scale."""
    height, width = plane.shape[1:]
    return F.pad(plane, (0, -width % _COARSEST_SCALE, 0, -height % _COARSEST_SCALE), mode="replicate")


class _Feedback(Operator):
    """What the MRBs take for an operator. Its way back is no transpose, but the error that a residual suggests."""

    def __init__(self, rows: GridOperator, errors: Spectrum, noise_share: Tensor, cells: torch.Size) -> None:
        self.operator, self.errors, self.noise_share = rows, errors, noise_share
        self.block = rows.grid.block
        self.height, self.width = (count * self.block for count in cells)

    def sense(self, x: Array) -> Array:
        with in_float32(x):
            return self.operator.sense(x[:, : self.height, : self.width])

    def adjoint(self, y: Array) -> Array:
        with in_float32(y):
            return _widened(estimate(y, self.errors, self.block, self.noise_share))


class _EqualWeights(nn.Module):
    """A matrix's measurements have no dead zone, so a zero is as good as any other value."""

    def forward(self, residual: Tensor, conditioning: Conditioning) -> Tensor:
        return residual


class _Stack(MRBStack):
    def finish(self, state: State, conditioning: Conditioning, blocks: int) -> Tensor:
        return state.correction + conditioning.operator.adjoint(state.residual)[:, None]


class MatrixSensing(nn.Module):
    """Stores the matrix alone, whatever its shape, and works out the rest when it is loaded."""

    values: Tensor
    unit_rows: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("values", torch.empty(0))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        matrix = read_matrix(state_dict[f"{prefix}values"].numpy())
        self.values = torch.from_numpy(matrix.values)
        self.register_buffer("unit_rows", torch.from_numpy(matrix.operator.matrix), persistent=False)
        for_errors = spectrum(matrix.operator.matrix, matrix.block, _ERROR_SLOPE)
        for use, parts in (("photo", matrix.operator.for_photos), ("error", for_errors)):
            for name, part in parts._asdict().items():
                self.register_buffer(f"{use}_{name}", torch.from_numpy(part), persistent=False)

    def spectrum(self, use: str) -> Spectrum:
        return Spectrum(*(self.get_buffer(f"{use}_{name}") for name in Spectrum._fields))


class MatrixNetwork(Network):
    """Decodes each plane alone. It starts from the best linear estimate, as the transpose would give only noise."""

    sensing: MatrixSensing
    cpu_tile, bytes_per_pixel = 1088, 400

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.sensing = MatrixSensing()
        self.decoder = _Stack(config, 3, _EqualWeights)

    @property
    def operator(self) -> BlockOperator:
        return BlockOperator(self.sensing.unit_rows)

    def own(self, operator: Operator) -> Operator:
        return operator  # which knows its linear estimate

    def conditions(self, measured: Measurements) -> FixedConditions:
        rows, pixels = self.sensing.values.shape
        worth = min(max(_WORTH_IN_ROWS * rows / pixels, 1), MOST_ROWS)
        return FixedConditions.of(measured)._replace(rows=torch.full_like(measured.step, worth))

    def forward(self, measured: Measurements, low_precision: bool) -> Tensor:
        """(n, H, W)."""
        y, conditions, operator = measured.values, self.conditions(measured), self.operator
        variance, scale = conditions.step**2 / 12 + conditions.noise**2, conditions.typical_error()
        feedback = _Feedback(operator, self.sensing.spectrum("error"), variance / scale**2, y.shape[2:])
        initial = _widened(estimate(y, self.sensing.spectrum("photo"), operator.grid.block, variance / PHOTO_SPREAD**2))
        conditioning = Conditioning(feedback, self.decoder.embed(conditions.levels()), scale)
        residual, exits = y - feedback.sense(initial), [len(self.decoder.blocks)]
        final = self.decoder.refine(initial[:, None], residual, conditioning, exits, low_precision)[-1]
        return final[:, 0, : feedback.height, : feedback.width]

    def reconstruct(self, planes: Sequence[Measurements], fast: bool, low_precision: bool) -> Sequence[Tensor]:
        # A plane of zeros, such as neutral chroma, stays exactly that.
        return [self(plane, low_precision) * plane.values.any((1, 2, 3))[:, None, None] for plane in planes]

    def compilable(self) -> Iterable[nn.Module]:
        return self.decoder.blocks
