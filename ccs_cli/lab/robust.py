"""Statistics along an array's last axis that a few wild values do not disturb."""

import numpy as np
from scipy.ndimage import median_filter

from ccs_cli.operators.base import MEDIAN_OF_NORMAL


def quantile(values: np.ndarray, share: float = 0.5) -> np.ndarray:
    """The value below which that share of the others lie, NaN aside. The axis stays, of size 1.

    numpy's `nanquantile` would loop over the other axes in Python.
    """
    last = np.count_nonzero(~np.isnan(values), -1, keepdims=True) - 1
    return np.take_along_axis(np.sort(values), np.rint(share * last).astype(int), -1)


def robust_sigma(values: np.ndarray) -> np.ndarray:
    """The standard deviation of values that scatter around 0. The axis stays, of size 1."""
    return quantile(np.abs(values)) / MEDIAN_OF_NORMAL


def running_median(values: np.ndarray, reach: int) -> np.ndarray:
    """The median of each value and the `reach` neighbours on either side of it."""
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(reach, reach)], "reflect")
    # SciPy's filter is many times quicker on one long vector.
    return median_filter(padded.ravel(), 2 * reach + 1).reshape(padded.shape)[..., reach:-reach]
