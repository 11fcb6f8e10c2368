"""Another library's operator."""

import numpy as np
import pytest
from scipy.sparse.linalg import aslinearoperator

from ccs_cli.operators.foreign import Foreign


def test_orthonormal_rows_state_the_noise_that_least_squares_amplify():
    """For Gaussian rows of length 1 at a ratio r, the sigma grows by 1 / √(1 - r)."""
    matrix = np.random.default_rng(1).normal(size=(512, 1024))
    operator = Foreign.of(aslinearoperator(matrix), (32, 32), y=None)
    assert operator.orthonormalised(noise=0.1).noise == pytest.approx(0.1 * 2**0.5, rel=0.12)
    assert operator.orthonormalised(noise=0.0).noise == 0
