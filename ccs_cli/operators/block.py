"""One dense matrix on every cell, and the best linear estimate from its measurements."""

import math
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from ccs_cli.operators.arrays import (
    Array,
    Sides,
    as_numpy,
    from_cells,
    library,
    like,
    matmul,
    rows_last,
    times,
)
from ccs_cli.operators.cells import LEAST_GAIN, USUAL_ERROR, CellOperator, Decomposition, grid_of
from ccs_cli.operators.modulation import Modulation, is_orthonormal, recognise
from ccs_cli.operators.prior import PHOTO_SLOPE, PHOTO_SPREAD, cosine_powers, filtered

# A matrix with up to this many rows is factorised in a moment. For a larger one, we first test
# whether its rows are orthogonal patterns, which need no factorisation.
_FEW_ROWS = 1024
# The least singular value, over the largest, that float64 resolves in the product AAᵀ.
_LEAST_SINGULAR_RATIO = 1e-7


class WienerFilter(NamedTuple):
    """The best linear estimator for M rows A, and cells of covariance C, at any level of noise.

    It is held as the eigendecomposition of ACAᵀ.
    """

    vectors: Array  # (M, M): the eigenvectors U, as columns
    powers: Array  # (M,): the eigenvalues
    to_pixels: Array  # (M, pixels): UᵀAC, which takes each eigenvector back to a cell


def wiener_filter(unit_rows: np.ndarray, shape: Sides, slope: float) -> WienerFilter:
    """The filter for cells of `shape` whose power falls as frequency^-slope.

    Combinations of rows that measure nothing add nothing to an estimate.
    """
    rows = unit_rows.astype(np.float64)
    rows_by_covariance = filtered(rows, cosine_powers(shape, slope))
    powers, vectors = np.linalg.eigh(rows_by_covariance @ rows.T)
    vectors = vectors.astype(np.float32)
    measured = np.linalg.norm(vectors.T @ unit_rows, axis=1) > LEAST_GAIN
    to_pixels = vectors.T.astype(np.float64) @ rows_by_covariance
    to_pixels[~measured] = 0
    powers[~measured] = 1
    return WienerFilter(vectors, powers.astype(np.float32), to_pixels.astype(np.float32))


def wiener_estimate(y: Array, wiener: WienerFilter, shape: Sides, noise_share: Array) -> Array:
    """The linear estimate CAᵀ(ACAᵀ + `noise_share`)⁻¹y: (..., M, h, w) to (..., H, W).

    `noise_share` is the variance of the measurements' errors over that of a pixel.
    """
    vectors, powers, to_pixels = (like(part, y) for part in wiener)
    weights = matmul(rows_last(y), vectors) / (powers + noise_share)
    return from_cells(matmul(weights, to_pixels), shape)


class BlockOperator(CellOperator):
    """A (rows, pixels) matrix on cells that are flattened line by line; square ones by default."""

    def __init__(self, matrix: Array, shape: Sides | None = None) -> None:
        shape = shape or (math.isqrt(matrix.shape[1]),) * 2
        super().__init__(len(matrix), shape, grid_of(shape))
        self.matrix = matrix
        # The frames of a file often share their weights.
        self._decomposed_with = lru_cache(1)(self._decompose_with)

    def measure(self, cells: Array) -> Array:
        # It is transposed after `like`, so that this and `spread` share one copy on the device.
        return times(cells, like(self.matrix, cells).T)

    def spread(self, y: Array) -> Array:
        return times(y, self.matrix)

    @cached_property
    def orthogonal(self) -> "tuple[BlockOperator, Modulation | None] | None":
        """The orthonormal basis behind a large matrix, and how its rows show that basis.

        The second is None if the rows are the basis. A small matrix, or any other, gives None.
        """
        if self.rows <= _FEW_ROWS:
            return None
        if is_orthonormal(self.matrix):
            return self, None
        found = recognise(self.matrix)
        return found and (BlockOperator(found[0], self.shape), found[1])

    @cached_property
    def _svd(self) -> tuple[np.ndarray, np.ndarray, "BlockOperator"]:
        """The singular value decomposition: U, the singular values, and Vᵀ as an operator.

        Directions that hold only rounding errors are left out.
        """
        rows = self.matrix.astype(np.float64)
        is_tall = len(rows) > rows.shape[1]
        powers, vectors = np.linalg.eigh(rows.T @ rows if is_tall else rows @ rows.T)
        kept = powers > max(LEAST_GAIN**2, _LEAST_SINGULAR_RATIO**2 * powers[-1])
        gains = np.sqrt(powers[kept])
        vectors = rows @ vectors[:, kept] / gains if is_tall else vectors[:, kept]
        # float32 suffices from here on, since the measurements are combined in it too.
        basis = (vectors / gains).T.astype(np.float32) @ self.matrix.astype(np.float32, copy=False)
        return vectors, gains, BlockOperator(basis, self.shape)

    def decomposed(self, weights: np.ndarray | None = None) -> Decomposition:
        if self.orthogonal:
            basis, modulation = self.orthogonal
            if modulation:
                weights = np.ones(self.rows) if weights is None else weights
                return _decompose_shown(basis, modulation, weights)
            return super().decomposed(weights)
        if weights is not None:
            return self._decomposed_with(weights.astype(np.float32).tobytes(), weights.shape)
        return self._unweighted

    @cached_property
    def _unweighted(self) -> Decomposition:
        """`decomposed` for rows that all count alike."""
        vectors, gains, basis = self._svd
        to_basis = vectors / gains
        return Decomposition(basis, gains, lambda y: matmul(y, like(to_basis, y)))

    def _decompose_with(self, weight_bytes: bytes, shape: tuple[int, ...]) -> Decomposition:
        """`decomposed` for float32 weights of `shape`, which come as bytes for the cache's sake.

        All cells share the basis of the rows. Each set of weights rotates it in its own way.
        """
        vectors, gains, basis = self._svd
        weights = np.frombuffer(weight_bytes, np.float32).reshape(shape)
        rows_in_basis = vectors * gains  # (rows, directions)
        by_cell = weights.reshape(-1, self.rows)
        distinct, set_of_cell = np.unique(by_cell, axis=0, return_inverse=True)
        powers = np.zeros((*shape[:-1], len(gains)))
        rotations = []
        for index, cell_weights in enumerate(distinct):
            cells = np.flatnonzero(set_of_cell == index)
            weighted = cell_weights[:, None] * rows_in_basis
            eigenvalues, rotation = np.linalg.eigh(weighted.T @ weighted)
            powers.reshape(-1, len(gains))[cells] = eigenvalues
            rotations.append((cells, rotation.astype(np.float32)))
        rotated = _Rotated(basis, rotations)
        measured = powers > LEAST_GAIN**2
        inverse_powers = 1 / np.where(measured, powers, np.inf)

        def coefficients(y: Array) -> Array:
            # In float64, since dividing by small powers magnifies what is rounded here.
            in_basis = as_numpy(y).astype(np.float64) * weights @ rows_in_basis
            return like(rotated.rotate(in_basis) * inverse_powers, y)

        return Decomposition(rotated, np.sqrt(powers * measured), coefficients)

    @cached_property
    def for_photos(self) -> WienerFilter:
        """The best linear estimator for photographs."""
        return wiener_filter(self.matrix, self.shape, PHOTO_SLOPE)

    @property
    def _has_closed_form(self) -> bool:
        """Whether the linear estimate is found sooner by factorising than by iterating."""
        is_tall = self.rows > self.matrix.shape[1]
        return self.rows <= _FEW_ROWS or not (self.orthogonal or is_tall)

    def noise_gain(self) -> float:
        if not self._has_closed_form:
            return super().noise_gain()
        _, powers, to_pixels = self.for_photos
        by_row = np.linalg.norm(to_pixels, axis=1) / (powers + (USUAL_ERROR / PHOTO_SPREAD) ** 2)
        return float(np.sqrt(np.mean(by_row**2)))

    def initial(self, y: Array, noise: float = 0.0) -> Array:
        if not self._has_closed_form:
            return super().initial(y, noise)
        noise_share = (noise**2 + USUAL_ERROR**2) / PHOTO_SPREAD**2
        return wiener_estimate(y, self.for_photos, self.shape, noise_share)


def _decompose_shown(
    basis: BlockOperator, modulation: Modulation, weights: np.ndarray
) -> Decomposition:
    """The decomposition of rows that are a projector's way to show an orthonormal `basis`."""
    solve = partial(modulation.solve, weights=weights)
    _, gains = solve(weights)  # these do not depend on the readings, so any will do
    return Decomposition(basis, gains, lambda y: like(solve(as_numpy(y))[0], y))


class _Rotated(CellOperator):
    """A basis that is rotated differently in different cells.

    `rotations` pairs the flat indices of some cells with their orthogonal matrix.
    """

    def __init__(self, basis: CellOperator, rotations: list[tuple[np.ndarray, np.ndarray]]) -> None:
        super().__init__(basis.rows, basis.shape, basis.grid)
        self.basis = basis
        self.rotations = rotations

    def rotate(self, y: Array, back: bool = False) -> Array:
        """Takes coefficients in the basis to those in each cell's own directions, or back."""
        by_cell = y.reshape(*y.shape[:-3], -1, self.rows)
        rotated = library(y).empty_like(by_cell)
        for cells, rotation in self.rotations:
            matrix = like(rotation.T if back else rotation, y)
            rotated[..., cells, :] = matmul(by_cell[..., cells, :], matrix)
        return rotated.reshape(y.shape)

    def measure(self, cells: Array) -> Array:
        return self.rotate(self.basis.measure(cells))

    def spread(self, y: Array) -> Array:
        return self.basis.spread(self.rotate(y, back=True))
