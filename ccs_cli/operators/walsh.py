"""Walsh–Hadamard patterns, `--matrix walsh`. formats/matrices.md defines them and their orders."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ccs_cli.container.header import ORDERINGS
from ccs_cli.errors import OptionError
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import (
    Array,
    Sides,
    gather,
    like,
    rows_first,
    scatter,
    separable,
    to_cells,
)
from ccs_cli.operators.prior import cosines, separable_variances
from ccs_cli.operators.transform import PAIRS, SIGNED, Patterns, Transform


def _hadamard(size: int) -> np.ndarray:
    """Sylvester's Hadamard matrix of ±1, in its natural order."""
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1)


@lru_cache(4)
def _natural_rows(size: int) -> np.ndarray:
    """For each k, the row of `_hadamard` that changes its sign k times."""
    return np.count_nonzero(np.diff(_hadamard(size)), axis=1).argsort()


@lru_cache(4)
def walsh_matrix(size: int) -> np.ndarray:
    """The orthonormal and symmetric Walsh matrix, whose row k changes its sign k times."""
    return (_hadamard(size)[_natural_rows(size)] / size**0.5).astype(np.float32)


@lru_cache(4)
def _walsh_of_cosines(size: int) -> np.ndarray:
    """The matrix that takes the DCT of a line to its Walsh transform."""
    return walsh_matrix(size) @ cosines(size).T


def _by_parity(size: int, last: int) -> np.ndarray:
    """The even and the odd part of `_walsh_of_cosines`, for Walsh functions up to the `last`."""
    matrix = _walsh_of_cosines(size)[: last + 2 - last % 2]
    return np.array([matrix[0::2, 0::2], matrix[1::2, 1::2]], np.float32)


@lru_cache(8)  # import tries every ordering
def walsh_order(shape: Sides, ordering: str) -> np.ndarray:
    """The places of the Walsh patterns in a flattened transform, in that ordering."""
    height, width = shape
    # How often each pattern changes its sign from top to bottom, and from left to right.
    down, across = np.indices(shape).reshape(2, -1)
    diagonal = down + across
    # Read line after line, a pattern also changes its sign between one line and the next.
    sequency = across * height + np.where(across % 2, height - 1 - down, down)
    keys = {  # the last key of each sorts first
        "zigzag": (np.where(diagonal % 2, down, across), diagonal),
        "sequency": (sequency,),
        "cake-cutting": (sequency, (down + 1) * (across + 1)),
        "natural": (_natural_rows(height)[down] * width + _natural_rows(width)[across],),
        "diagonal": (down, diagonal),
    }
    return np.lexsort(keys[ordering])


def walsh_variances(shape: Sides, slope: float) -> np.ndarray:
    """The variance of each Walsh coefficient, if the scene's power falls as frequency^-slope."""
    return separable_variances(_walsh_of_cosines, shape, slope)


class _WalshTransform(Transform):
    """The two-dimensional Walsh transform, as a matrix product along each axis."""

    def transform(self, planes: Array) -> Array:
        down, across = map(walsh_matrix, self.shape)
        return separable(down, planes, across)

    def variances(self, slope: float) -> np.ndarray:
        return walsh_variances(self.shape, slope).ravel()[self.places]

    def covariance(self, powers: np.ndarray) -> Callable[[Array], Array]:
        """Goes straight from the measured Walsh functions to cosines, and back.

        Even functions hold only even cosines, and odd ones odd. So along each axis the two halves
        go apart, which halves the work. Arrays are (n, 2, 2, lines / 2, columns / 2).
        """
        if min(self.shape) == 1:
            return super().covariance(powers)
        lines, columns = np.divmod(self.places, self.shape[1])
        down = _by_parity(self.shape[0], lines.max())[:, None]
        across = _by_parity(self.shape[1], columns.max())
        # The smallest such array that holds all measured functions.
        box = 2, 2, down.shape[-2], across.shape[-2]
        places = np.ravel_multi_index((lines % 2, columns % 2, lines // 2, columns // 2), box)
        gains = np.ascontiguousarray(rows_first(to_cells(powers, 2)), np.float32)
        gains = gains.reshape(2, 2, *gains.shape[1:])

        def multiply(y: Array) -> Array:
            walsh = scatter(y, places, math.prod(box)).reshape(-1, *box)
            dct = separable(down.mT, walsh, across.mT)
            walsh = separable(down, dct * like(gains, y), across)
            return gather(walsh.reshape(*y.shape[:-1], -1), places)

        return multiply


class Walsh(Patterns):
    """Products of two Walsh functions, in one of the ORDERINGS."""

    @classmethod
    def checked_options(
        cls, ordering: str | None, pairs: bool, phases: int | None
    ) -> tuple[str | None, int]:
        if phases or ordering not in (None, *ORDERINGS):
            raise OptionError(
                f"Walsh patterns take no --phases, and their orderings are {', '.join(ORDERINGS)}"
            )
        return ordering or ORDERINGS[0], PAIRS if pairs else SIGNED

    def cell(self, scene: Sides) -> Sides:
        shape = super().cell(scene)
        if any(side & (side - 1) for side in shape):
            raise OptionError(
                f"Walsh patterns have sides that are powers of two, not {spell(shape)}; "
                "give such a --block, or use --matrix fourier"
            )
        return shape

    def make_transform(self, shape: Sides, groups: int) -> Transform:
        return _WalshTransform(walsh_order(shape, self.ordering)[:groups], shape, self.grid)
