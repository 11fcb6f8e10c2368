"""Matrices made from a seed. formats/matrices.md defines them, bit for bit."""

from functools import cache
from hashlib import shake_128
from statistics import NormalDist

import numpy as np

from ccs_cli.errors import OptionError

_QUANTILES = 1 << 16
_GAUSSIAN_GRID = 4096  # values are rounded to this grid, so that no library's last bit matters


def _stream(kind: str, block: int, seed: int, part: int | str, dtype: str, count: int) -> np.ndarray:
    digest = shake_128(f"ccs {kind} {block} {seed} {part}".encode()).digest(count * np.dtype(dtype).itemsize)
    return np.frombuffer(digest, dtype)


@cache
def _quantiles() -> np.ndarray:
    inverse = NormalDist().inv_cdf
    exact = np.array([inverse((index + 0.5) / _QUANTILES) for index in range(_QUANTILES)])
    return (np.rint(exact * _GAUSSIAN_GRID).astype(int) / _GAUSSIAN_GRID).astype(np.float32)  # and no -0


def _gaussian(rows: int, block: int, seed: int) -> np.ndarray:
    return np.stack([_quantiles()[_stream("gaussian", block, seed, row, "<u2", block**2)] for row in range(rows)])


def _binary(rows: int, block: int, seed: int) -> np.ndarray:
    return _signs(np.stack([_stream("binary", block, seed, row, "u1", block**2) for row in range(rows)]))


def _hadamard(rows: int, block: int, seed: int) -> np.ndarray:
    if block & (block - 1):
        raise OptionError(f"a Hadamard matrix needs a block whose side is a power of two, not {block}")

    def shuffled(part: str) -> np.ndarray:
        return np.argsort(_stream("hadamard", block, seed, part, "<u8", block**2), kind="stable").astype(np.uint16)

    order = shuffled("rows")
    taken = np.concatenate([order[order == 0], order[order != 0]])[:rows]  # only row 0 sees the brightness
    return _signs(np.bitwise_count(taken[:, None] & shuffled("columns")))


def _signs(numbers: np.ndarray) -> np.ndarray:
    """1 for even numbers, -1 for odd ones."""
    return np.where(numbers & 1, np.float32(-1), np.float32(1))


_MAKERS = {"gaussian": _gaussian, "binary": _binary, "hadamard": _hadamard}
KINDS = tuple(_MAKERS)


def seeded_values(kind: str, rows: int, block: int, seed: int) -> np.ndarray:
    """Float32 (rows, block²). Fewer rows are the first of more."""
    return _MAKERS[kind](rows, block, seed)
