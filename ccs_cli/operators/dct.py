"""The discrete cosine transform (DCT-II), as matrices."""

import numpy as np


def dct_matrix(size: int) -> np.ndarray:
    """The orthonormal float64 (size, size) transform of a line, lowest frequency first."""
    index = np.arange(size)
    cosines = np.cos(np.pi * (index + 0.5) * index[:, None] / size)
    return cosines / np.linalg.norm(cosines, axis=1, keepdims=True)


def dct_rows(size: int) -> np.ndarray:
    """The basis images of a block as float32 rows, (size², size²), by rising radial frequency."""
    frequency = np.arange(size)
    order = (frequency[:, None] ** 2 + frequency**2).argsort(axis=None, kind="stable")
    basis = dct_matrix(size)
    return np.kron(basis, basis)[order].astype(np.float32)
