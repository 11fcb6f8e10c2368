"""One matrix on every block, and the best linear estimate from its measurements, whatever the rows are like."""

import math
import sys
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.container.header import Grid
from ccs_cli.sensing.operators.arrays import Array, from_cells, like, rows_first, rows_last, to_cells
from ccs_cli.sensing.operators.base import GridOperator, Orthonormalised
from ccs_cli.sensing.operators.dct import dct_matrix

PHOTO_SLOPE = 2.6  # the power of photographs falls about as the frequency to this exponent
PHOTO_SPREAD = 60.0  # grey levels around mid-grey
# Rows have length 1. A combination of them that is this much shorter holds little but rounding errors.
LEAST_LENGTH = 1e-3
_LOWEST_FREQUENCY = 0.35  # in half cycles per block
_USUAL_ERROR = 1.0  # grey levels; allowing for it keeps nearly dependent rows from amplifying what was rounded
# Orthonormal rows have one noise level, so combinations of rows that are far noisier than most are left out.
_MOST_OVER_MEDIAN = 4
_HARMLESS_NOISE = 1.0  # grey levels
MOST_NOISE = 32.0  # grey levels; no network is trained for more


class Spectrum(NamedTuple):
    """For rows A and blocks of covariance C: the eigenvectors U and eigenvalues of ACAᵀ, and UᵀAC."""

    vectors: Array  # (M, M)
    powers: Array  # (M,)
    lift: Array  # (M, B²)


def _shaped(rows: np.ndarray, block: int, slope: float) -> np.ndarray:
    """AC, for the C with unit variance per pixel whose power in the block's DCT falls with `slope`."""
    index, cosines = np.arange(block), dct_matrix(block)
    power = (index[:, None] ** 2 + index**2 + _LOWEST_FREQUENCY**2) ** (-slope / 2)
    coefficients = cosines @ rows.reshape(-1, block, block) @ cosines.T
    coefficients *= power / power.mean()
    return (cosines.T @ coefficients @ cosines).reshape(rows.shape)


def spectrum(unit_rows: np.ndarray, block: int, slope: float) -> Spectrum:
    """A `slope` of 0 is white. Combinations of rows that measure nothing get no lift."""
    rows = unit_rows.astype(np.float64)
    shaped = _shaped(rows, block, slope) if slope else rows
    powers, vectors = np.linalg.eigh(shaped @ rows.T)
    vectors = vectors.astype(np.float32)
    measured = np.linalg.norm(vectors.T @ unit_rows, axis=1) > LEAST_LENGTH
    lift = vectors.T.astype(np.float64) @ shaped
    lift[~measured] = 0
    return Spectrum(vectors, np.where(measured, powers, 1).astype(np.float32), lift.astype(np.float32))


def estimate(y: Array, of_rows: Spectrum, block: int, noise_share: Array) -> Array:
    """CAᵀ(ACAᵀ + `noise_share`)⁻¹y: (..., M, h, w) to (..., H, W).

    `noise_share` is the variance of the measurements' errors over that of a pixel.
    """
    vectors, powers, lift = (like(part, y) for part in of_rows)
    return from_cells(rows_last(y) @ vectors / (powers + noise_share) @ lift, block)


class BlockOperator(GridOperator):
    """A (rows, B²) matrix on B×B blocks, which are flattened by rows."""

    margin = 0

    def __init__(self, matrix: Array) -> None:
        side = math.isqrt(matrix.shape[1])
        self.matrix, self.rows = matrix, len(matrix)
        self.grid = Grid(side, side, ordered=False)

    def sense(self, x: Array) -> Array:
        self.check_plane(x)
        return rows_first(to_cells(x, self.grid.block) @ like(self.matrix, x).T)

    def adjoint(self, y: Array) -> Array:
        return from_cells(rows_last(y) @ like(self.matrix, y), self.grid.block)

    def to(self, device: Any) -> "BlockOperator":
        return BlockOperator(sys.modules["torch"].as_tensor(self.matrix, device=device))

    @cached_property
    def for_photos(self) -> Spectrum:
        return spectrum(self.matrix, self.grid.block, PHOTO_SLOPE)

    @cached_property
    def _for_white_noise(self) -> Spectrum:
        return spectrum(self.matrix, self.grid.block, 0)

    def noise_gain(self) -> float:
        """How much the initial image amplifies errors in the measurements."""
        _, powers, lift = self.for_photos
        gains = np.linalg.norm(lift, axis=1) / (powers + (_USUAL_ERROR / PHOTO_SPREAD) ** 2)
        return float(np.sqrt(np.mean(gains**2)))

    def initial(self, y: Array) -> Array:
        return estimate(y, self.for_photos, self.grid.block, (_USUAL_ERROR / PHOTO_SPREAD) ** 2)

    def orthonormalised(self, noise: float, weighted: bool = False) -> Orthonormalised:
        vectors, powers, lift = self._for_white_noise
        lengths, measured = np.sqrt(powers), lift.any(1)
        noises = np.where(measured, noise / lengths, np.inf)
        bearable = np.clip(_MOST_OVER_MEDIAN * np.median(noises[measured]), _HARMLESS_NOISE, PHOTO_SPREAD)
        kept = noises <= max(bearable, _MOST_OVER_MEDIAN * noises.min())
        usual, scales = float(np.sqrt(np.mean(noises[kept] ** 2))), 1 / lengths
        if weighted and noise:
            usual, kept = float(min(np.median(noises[kept]), MOST_NOISE)), measured
            scales = scales * np.minimum(usual / noises, 1).astype(np.float32)
        combination = vectors[:, kept] * scales[kept]

        def combine(y: Array) -> Array:
            return rows_first(rows_last(y) @ like(combination, y))

        return Orthonormalised(BlockOperator(lift[kept] * scales[kept, None]), combine, usual)
