"""Random matrices that are made from a seed. formats/matrices.md defines them, bit for bit."""

from functools import cache
from hashlib import shake_128
from statistics import NormalDist

import numpy as np

from ccs_cli.errors import OptionError

# The format draws Gaussian values from this many quantiles: one for each 16-bit number.
_QUANTILES = 1 << 16
# It rounds them to multiples of one over this, so that no library's last bit matters.
_GAUSSIAN_GRID = 4096


def random_numbers(seed: str, count: int, dtype: str) -> np.ndarray:
    """Random integers from SHAKE-128. Unlike numpy's, they are the same in every release."""
    return np.frombuffer(shake_128(seed.encode()).digest(count * np.dtype(dtype).itemsize), dtype)


def _stream(kind: str, block: int, seed: int, part: int | str, dtype: str) -> np.ndarray:
    """A random number for each pixel of a block. `part` names the row or the permutation."""
    return random_numbers(f"ccs {kind} {block} {seed} {part}", block**2, dtype)


@cache
def _quantiles() -> np.ndarray:
    """The Gaussian value that each 16-bit number stands for."""
    inverse = NormalDist().inv_cdf
    exact = np.array([inverse((index + 0.5) / _QUANTILES) for index in range(_QUANTILES)])
    on_grid = np.rint(exact * _GAUSSIAN_GRID).astype(int)  # as integers, which have no -0
    return (on_grid / _GAUSSIAN_GRID).astype(np.float32)


def signs_of(numbers: np.ndarray) -> np.ndarray:
    """1 for even numbers, -1 for odd ones."""
    return np.where(numbers & 1, np.float32(-1), np.float32(1))


def _gaussian(rows: int, block: int, seed: int) -> np.ndarray:
    streams = (_stream("gaussian", block, seed, row, "<u2") for row in range(rows))
    return np.stack([_quantiles()[stream] for stream in streams])


def _binary(rows: int, block: int, seed: int) -> np.ndarray:
    return signs_of(np.stack([_stream("binary", block, seed, row, "u1") for row in range(rows)]))


def _hadamard(rows: int, block: int, seed: int) -> np.ndarray:
    """Rows of a Hadamard matrix whose rows and columns are shuffled."""
    if block & (block - 1):
        raise OptionError(
            f"a Hadamard matrix needs a block whose side is a power of two, not {block}"
        )

    def permutation(part: str) -> np.ndarray:
        keys = _stream("hadamard", block, seed, part, "<u8")
        return np.argsort(keys, kind="stable").astype(np.uint16)

    order = permutation("rows")
    # Row 0 comes first, as no other sees the brightness.
    taken = np.concatenate([order[order == 0], order[order != 0]])[:rows]
    return signs_of(np.bitwise_count(taken[:, None] & permutation("columns")))


# Each makes float32 (rows, block²) from the rows, the block and the seed. A matrix with fewer rows
# is the top of one with more.
KINDS = {"gaussian": _gaussian, "binary": _binary, "hadamard": _hadamard}
