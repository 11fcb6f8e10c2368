"""From readings and any linear operator straight to a picture."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from ccs_cli.codec.decode import Decoder
from ccs_cli.codec.models import load_reconstructor
from ccs_cli.codec.table import GENERAL_METHOD
from ccs_cli.decoders.base import RunOptions
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import MID_GREY
from ccs_cli.lab.importing import Noise, checked_shape, import_measurements
from ccs_cli.lab.readings import Analysis, Range, working_range
from ccs_cli.lab.rig import OperatorRig
from ccs_cli.operators.foreign import Foreign, is_foreign
from ccs_cli.sensing.sensor import Measurements

# An operator within both limits is written out as a matrix, which tells most about its readings.
_MOST_ROWS, _MOST_NUMBERS = 2048, 1 << 24


def _without_matrix(operator: Foreign, y: np.ndarray, noise: float | None, options: RunOptions) -> np.ndarray:
    """One frame."""
    y, rig = y / operator.length, OperatorRig(operator, operator.shape)
    if noise is None:
        sigma = max(Analysis(rig, y[:, None], np.ones((len(y), 1))).noise(), operator.unexplained(y))
    else:
        sigma = noise / operator.length

    def in_levels(value_range: Range) -> tuple[np.ndarray, float]:
        low, high = value_range
        values = (y - (low + high) / 2 * rig.sums) * 255 / (high - low)
        return values.astype(np.float32).reshape(1, -1, 1, 1), sigma * 255 / (high - low)

    low, high = working_range(y, rig.sums, sigma, lambda each: operator.initial(*in_levels(each)) + MID_GREY)
    values, sigma = in_levels((low, high))
    zero = np.zeros((1, 1, 1, 1), np.float32)
    measured = Measurements(operator, values, zero == 0, zero, zero + sigma, zero, zero, zero == 0)
    levels = load_reconstructor(GENERAL_METHOD, options).levels([measured], False, True)[0, ..., 0]
    return (low + levels.astype(np.float64) / 255 * (high - low)).astype(np.float32)


def reconstruct(
    y: Any,
    operator: Any,
    shape: Sequence[int] | None = None,
    *,
    noise: Noise = None,
    passes: int | None = None,
    device: str = "auto",
    **options: Any,
) -> np.ndarray:
    """The grey scene x of `shape` from y = Φx, in its own units: float32 (height, width), or a stack of frames.

    `operator` is whatever `import_measurements` takes as a matrix, and `options` are those of that function. It may
    also be a SciPy `LinearOperator` or sparse matrix on the flattened scene, or an object with deepinv's `A` and
    `A_adjoint`, for which y is a batch.
    """
    if is_foreign(operator):
        if shape is None:
            raise OptionError("an operator needs the scene's shape")
        foreign = Foreign.of(operator, checked_shape(shape), y)
        frames, unused = foreign.readings(y)
        if noise is None and unused.any():  # outputs that see nothing hold noise alone
            noise = float(np.sqrt(np.mean(unused**2)))
        elif not (noise is None or isinstance(noise, Real | str)):
            noise = foreign.readings(noise)[0].T
        if foreign.rows > _MOST_ROWS or foreign.rows * math.prod(shape) > _MOST_NUMBERS:
            if options or not (noise is None or (isinstance(noise, Real) and noise >= 0)) or np.isnan(frames).any():
                raise OptionError("an operator this large takes one sigma as its noise, no NaN, and no other options")
            run = RunOptions(device, passes=passes)
            scenes = [_without_matrix(foreign, frame, noise, run) for frame in frames]  # type: ignore[arg-type]
            return scenes[0] if len(scenes) == 1 else np.stack(scenes)
        y, operator = frames.T, foreign.patterns()
    decoder = Decoder(matrix=operator, passes=passes, device=device)
    encoded = import_measurements(y, operator, shape, noise=noise, **options)
    scenes = [picture.pixels for picture in decoder.batch([encoded])[0]]
    return scenes[0] if len(scenes) == 1 else np.stack(scenes)
