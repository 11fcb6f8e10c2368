"""`matrix-mrb`: the MRBs of `multirate`, trained for one block matrix.

It decodes with the weights that `train --matrix` made in release 0.2.0.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ccs_cli.decoders.estimator import Network
from ccs_cli.decoders.mrb.driver import Conditioning, MRBStack, State
from ccs_cli.decoders.mrb.layers import in_float32
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.entropy.by_rows import MOST_ROWS
from ccs_cli.operators.arrays import Array, Sides, padded
from ccs_cli.operators.base import Operator
from ccs_cli.operators.block import BlockOperator, WienerFilter, wiener_estimate, wiener_filter
from ccs_cli.operators.matrix import read_matrix
from ccs_cli.operators.prior import PHOTO_SPREAD
from ccs_cli.sensing.sensor import Measurements
from ccs_cli.zoo.multirate import INPUTS, FixedConditions

# The weights were trained with these constants.
# The power of an estimate's error falls as frequency to this exponent: half as fast as a photo's.
_ERROR_SLOPE = 1.3
# The MRBs are told how many rows of `multirate` a matrix is worth: its ratio times this.
_WORTH_IN_ROWS = 192
_COARSEST_SCALE = 8  # pixels: the side of a feature at the MRBs' coarsest scale


def _padded_estimate(y: Tensor, wiener: WienerFilter, shape: Sides, noise_share: Tensor) -> Tensor:
    """`wiener_estimate`, with its far edges repeated out to a size that the MRBs take."""
    return padded(wiener_estimate(y, wiener, shape, noise_share), _COARSEST_SCALE, "replicate")


class _Feedback(Operator):
    """The operator that the MRBs get, on padded planes of that many `cells`.

    Its `adjoint` is no transpose, but the best linear estimate of the error that left a residual.
    `noise_share` is the variance of the measurements' noise over that of this error.
    """

    def __init__(
        self, operator: BlockOperator, errors: WienerFilter, noise_share: Tensor, cells: torch.Size
    ) -> None:
        self.operator = operator
        self.errors = errors
        self.noise_share = noise_share
        self.height, self.width = (count * operator.grid.block for count in cells)

    def sense(self, x: Array) -> Array:
        with in_float32(x):
            return self.operator.sense(x[:, : self.height, : self.width])

    def adjoint(self, y: Array) -> Array:
        with in_float32(y):
            return _padded_estimate(y, self.errors, self.operator.shape, self.noise_share)


class _EqualWeights(nn.Module):
    """A matrix's measurements have no dead zone, so a zero is as good as any other value."""

    def forward(self, residual: Tensor, conditioning: Conditioning) -> Tensor:
        return residual


class _Stack(MRBStack):
    """MRBs whose last step trusts the residual fully."""

    def finish(self, state: State, conditioning: Conditioning, blocks: int) -> Tensor:
        return state.correction + conditioning.operator.adjoint(state.residual)[:, None]


class MatrixSensing(nn.Module):
    """Stores a matrix of any shape, and derives its linear estimators when it is loaded."""

    values: Tensor
    unit_rows: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("values", torch.empty(0))

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *others: Any
    ) -> None:
        matrix = read_matrix(state_dict[f"{prefix}values"].numpy())
        self.values = torch.from_numpy(matrix.values)
        unit_rows = matrix.operator.matrix
        self.register_buffer("unit_rows", torch.from_numpy(unit_rows), persistent=False)
        for_errors = wiener_filter(unit_rows, (matrix.block, matrix.block), _ERROR_SLOPE)
        for use, parts in (("photo", matrix.operator.for_photos), ("error", for_errors)):
            for name, part in parts._asdict().items():
                self.register_buffer(f"{use}_{name}", torch.from_numpy(part), persistent=False)

    def wiener(self, use: str) -> WienerFilter:
        """The linear estimator for a "photo", or for the "error" of an estimate."""
        return WienerFilter(*(self.get_buffer(f"{use}_{name}") for name in WienerFilter._fields))


class MatrixNetwork(Network):
    """Decodes each plane alone, from its best linear estimate. The adjoint would be too poor."""

    sensing: MatrixSensing
    cpu_tile = 1088
    bytes_per_pixel = 400

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.sensing = MatrixSensing()
        self.decoder = _Stack(config, INPUTS, _EqualWeights)

    @property
    def operator(self) -> BlockOperator:
        return BlockOperator(self.sensing.unit_rows)

    def own(self, operator: Operator) -> Operator:
        return operator  # the file's own can give the linear image, which the guarantee needs

    def conditions(self, measured: Measurements) -> FixedConditions:
        """Describes the measurements in the terms of `multirate`."""
        rows, pixels = self.sensing.values.shape
        worth = min(max(_WORTH_IN_ROWS * rows / pixels, 1), MOST_ROWS)
        return FixedConditions.of(measured)._replace(rows=torch.full_like(measured.step, worth))

    def forward(self, measured: Measurements, low_precision: bool) -> Tensor:
        """Estimates the planes, (n, H, W), in centred grey levels."""
        y = measured.values
        conditions = self.conditions(measured)
        variance = conditions.step**2 / 12 + conditions.noise**2
        scale = conditions.typical_error()
        of_photos, of_errors = map(self.sensing.wiener, ("photo", "error"))
        feedback = _Feedback(self.operator, of_errors, variance / scale**2, y.shape[2:])
        initial = _padded_estimate(y, of_photos, self.operator.shape, variance / PHOTO_SPREAD**2)
        conditioning = Conditioning(feedback, self.decoder.embed(conditions.as_inputs()), scale)
        residual = y - feedback.sense(initial)
        initial = initial[:, None]
        exits = [len(self.decoder.blocks)]
        _, final = self.decoder.refine(initial, residual, conditioning, exits, low_precision)
        return final[:, 0, : feedback.height, : feedback.width]

    def reconstruct(
        self, planes: Sequence[Measurements], fast: bool, low_precision: bool
    ) -> Sequence[Tensor]:
        # A plane of zeros, such as neutral chroma, stays exactly that.
        return [self(y, low_precision) * y.values.any((1, 2, 3))[:, None, None] for y in planes]

    def compilable(self) -> Iterable[nn.Module]:
        return self.decoder.blocks
