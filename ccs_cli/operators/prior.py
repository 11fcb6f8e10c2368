"""The usual spectrum of scenes: cosines whose power falls with their frequency."""

from functools import lru_cache

import numpy as np

from ccs_cli.operators.arrays import Array, Sides, like
from ccs_cli.operators.dct import dct_matrix

PHOTO_SLOPE = 2.6  # the power of photographs falls about as the frequency to this exponent
PHOTO_SPREAD = 60.0  # grey levels around mid-grey
_LOWEST_FREQUENCY = 0.35  # in half cycles per cell

cosines = lru_cache(4)(dct_matrix)


def cosine_powers(shape: Sides, slope: float) -> np.ndarray:
    """The variance of each cosine of a cell whose pixels have variance 1. A `slope` of 0 is white."""
    down, across = (np.arange(side) * max(shape) / side for side in shape)
    power = (down[:, None] ** 2 + across**2 + _LOWEST_FREQUENCY**2) ** (-slope / 2)
    return power / power.mean()


def to_cosines(cells: Array, shape: Sides) -> Array:
    """The DCT of flattened cells, (..., pixels)."""
    down, across = (like(cosines(side), cells) for side in shape)
    return (down @ cells.reshape(-1, *shape) @ across.T).reshape(cells.shape)


def filtered(cells: Array, gains: np.ndarray) -> Array:
    """Flattened cells, with each cosine multiplied by its gain."""
    down, across = (like(cosines(side), cells) for side in gains.shape)
    coefficients = to_cosines(cells, gains.shape).reshape(-1, *gains.shape) * like(gains, cells)
    return (down.T @ coefficients @ across).reshape(cells.shape)
