"""Another library's operator."""

import numpy as np
import pytest
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from ccs_cli.operators.foreign import Foreign


def test_orthonormal_rows_state_the_noise_that_least_squares_amplify():
    """For Gaussian rows of length 1 at a ratio r, the sigma grows by 1 / √(1 - r)."""
    matrix = np.random.default_rng(1).normal(size=(512, 1024))
    operator = Foreign.of(aslinearoperator(matrix), (32, 32), y=None)
    assert operator.orthonormalised(noise=0.1).noise == pytest.approx(0.1 * 2**0.5, rel=0.12)
    assert operator.orthonormalised(noise=0.0).noise == 0


def test_an_operator_of_float32_is_given_float32():
    matrix = np.random.default_rng(1).normal(size=(8, 16)).astype(np.float32)
    given = set()

    def times(array):
        return lambda vector: given.add(vector.dtype.name) or array @ vector

    linear = LinearOperator(matrix.shape, times(matrix), times(matrix.T), dtype=np.float32)
    patterns = Foreign.of(linear, (4, 4), y=None).patterns()
    np.testing.assert_allclose(patterns.reshape(8, 16), matrix, atol=1e-5)
    assert given == {"float32"}
