"""Decoding with another library's operator that is too large to be written out as a matrix.

No file is made. This goes from readings to grey levels, chooses as decoding does, and goes back.
"""

import math
from typing import cast

import numpy as np

from ccs_cli.codec.models import load_reconstructor
from ccs_cli.codec.table import GENERAL_METHOD
from ccs_cli.decoders.base import NoiseKnowledge, RunOptions
from ccs_cli.decoders.choice import choose
from ccs_cli.decoders.estimator import Estimator
from ccs_cli.images.planes import MID_GREY
from ccs_cli.lab.arranging import Places
from ccs_cli.lab.rig import OperatorRig
from ccs_cli.lab.storing import linear_scenes, working_ranges
from ccs_cli.operators.foreign import Foreign
from ccs_cli.sensing.sensor import Measurements

# Patterns of 0 and 1 see a flat scene far more strongly than any other. From this gain on, over
# that of a usual scene, iterations would settle the mean and little else.
_MOST_GAIN_OF_MEAN = 4.0


def _with_weak_mean(operator: Foreign, frames: np.ndarray) -> tuple[Foreign, np.ndarray]:
    """An equivalent operator that sees a flat scene no more strongly than others, and its readings.

    Both operators' readings are in the user's units.
    """
    pixels = math.prod(operator.shape)
    of_flat = operator.measure(np.full(pixels, pixels**-0.5))
    gain = float(np.linalg.norm(of_flat))
    if gain < _MOST_GAIN_OF_MEAN * max(operator.rows / pixels, 1) ** 0.5:
        return operator, frames

    def weakened(y: np.ndarray) -> np.ndarray:
        return y - (1 - 1 / gain) / gain**2 * (y @ of_flat)[..., None] * of_flat

    def forward(scene: np.ndarray) -> np.ndarray:
        return operator.length * weakened(operator.measure(scene))

    def backward(y: np.ndarray) -> np.ndarray:
        return operator.length * operator.spread(weakened(y))

    return Foreign(forward, backward, operator.shape, is_batch=False), weakened(frames)


def _measured(operator: Foreign, values: np.ndarray, sigma: float) -> Measurements:
    """One plane's unrounded measurements, in grey levels."""
    noise = np.full((1, 1, 1, 1), sigma, np.float32)
    return Measurements.unrounded(operator, values.astype(np.float32).reshape(1, -1, 1, 1), noise)


def _chosen_noise(operator: Foreign, values: np.ndarray, options: RunOptions) -> float:
    """The sigma, in grey levels, under which one plane's held-out readings are predicted best."""
    if not operator.orthonormal:  # each projection then solves a system, so trials make one pass
        options = options._replace(passes=1)
    decoder = cast(Estimator, load_reconstructor(GENERAL_METHOD, options))
    plane = _measured(operator, values, 0)
    return choose(plane, decoder, None, NoiseKnowledge.GUESSED, may_rescale=False).noise


def scenes_of(
    operator: Foreign, frames: np.ndarray, noise: float | None, options: RunOptions
) -> list[np.ndarray]:
    """The scene of each of the `frames`, (n, rows), by the general decoder.

    A `noise` of None is chosen once, on the frame with the most contrast.
    """
    operator, frames = _with_weak_mean(operator, frames)
    frames, rig = frames / operator.length, OperatorRig(operator, operator.shape)
    linear = linear_scenes(rig, frames[:, None], Places(operator.shape, (1, 1), np.arange(1)))
    sigma = (noise or 0) / operator.length
    ranges = working_ranges(linear, sigma)
    middles, levels_per_unit = ranges.mean(1), 255 / np.diff(ranges)[:, 0]
    values = (frames - np.outer(middles, rig.sums)) * levels_per_unit[:, None]
    if noise is None:
        frame = levels_per_unit.argmin()
        sigma = _chosen_noise(operator, values[frame], options) / levels_per_unit[frame]
    decoder, scenes = load_reconstructor(GENERAL_METHOD, options), []
    for y, middle, scale in zip(values, middles, levels_per_unit, strict=True):
        levels = decoder.levels([_measured(operator, y, sigma * scale)], False, True)[0, ..., 0]
        scenes.append((middle + (levels.astype(np.float64) - MID_GREY) / scale).astype(np.float32))
    return scenes
