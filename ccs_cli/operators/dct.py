"""The DCT."""

import numpy as np


def dct_matrix(size: int) -> np.ndarray:
    """The orthonormal float64 (size, size) transform of a line, lowest frequency first."""
    n = np.arange(size)
    cosines = np.cos(np.pi * (n + 0.5) * n[:, None] / size)
    return cosines / np.linalg.norm(cosines, axis=1, keepdims=True)


def dct_rows(size: int) -> np.ndarray:
    """All basis images of a block as orthonormal float32 rows, (size², size²), lowest radial frequency first."""
    n, basis = np.arange(size), dct_matrix(size)
    order = (n[:, None] ** 2 + n**2).argsort(axis=None, kind="stable")
    return np.kron(basis, basis)[order].astype(np.float32)
