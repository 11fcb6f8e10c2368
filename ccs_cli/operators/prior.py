"""A Gaussian model of scenes: independent cosines, whose power falls with their frequency."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ccs_cli.operators.arrays import Array, Sides, like, separable
from ccs_cli.operators.dct import dct_matrix

# The power of photographs falls about as the frequency to this exponent.
PHOTO_SLOPE = 2.6
# The usual RMS distance of a photograph's pixels from mid-grey, in grey levels.
PHOTO_SPREAD = 60.0
# Below this frequency, in half cycles per cell, the power levels off, so that the mean's is finite.
_LOWEST_FREQUENCY = 0.35

# The DCT matrix of a line, kept for the sizes that were used last.
cosines = lru_cache(4)(dct_matrix)


def cosine_powers(shape: Sides, slope: float) -> np.ndarray:
    """The variance of each cosine of a cell whose pixels have variance 1. Slope 0 is white."""
    down, across = (np.arange(side) * max(shape) / side for side in shape)
    power = (down[:, None] ** 2 + across**2 + _LOWEST_FREQUENCY**2) ** (-slope / 2)
    return power / power.mean()


def to_cosines(cells: Array, shape: Sides) -> Array:
    """The two-dimensional DCT of flattened cells, (..., pixels)."""
    down, across = map(cosines, shape)
    return separable(down, cells.reshape(-1, *shape), across).reshape(cells.shape)


def filtered(cells: Array, gains: np.ndarray) -> Array:
    """Flattened cells, with each cosine multiplied by its gain, (height, width)."""
    down, across = map(cosines, gains.shape)
    coefficients = to_cosines(cells, gains.shape).reshape(-1, *gains.shape)
    return separable(down.T, coefficients * like(gains, cells), across.T).reshape(cells.shape)


def separable_variances(
    of_cosines: Callable[[int], np.ndarray], shape: Sides, slope: float
) -> np.ndarray:
    """The variance of each coefficient of a separable transform, (height, width).

    The columns of `of_cosines(side)` are the transforms of the cosines along one side.
    """
    down, across = (np.abs(of_cosines(side)) ** 2 for side in shape)
    return down @ cosine_powers(shape, slope) @ across.T
