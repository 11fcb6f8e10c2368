"""One matrix on every cell, and the best linear estimate from its measurements, whatever the rows are like."""

import math
import sys
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.operators.arrays import Array, Sides, from_cells, library, like, rows_last
from ccs_cli.operators.cells import LEAST_LENGTH, USUAL_ERROR, CellOperator, Reduced, grid_of
from ccs_cli.operators.prior import PHOTO_SLOPE, PHOTO_SPREAD, cosine_powers, filtered
from ccs_cli.operators.showing import Showing, is_orthonormal, recognise

FEW_ROWS = 1024  # that are factorised in a moment, whatever they are like
_LEAST_SHARE = 1e-7  # of the longest direction; float64 resolves no less in a product of rows


class Spectrum(NamedTuple):
    """For rows A and blocks of covariance C: the eigenvectors U and eigenvalues of ACAᵀ, and UᵀAC."""

    vectors: Array  # (M, M)
    powers: Array  # (M,)
    lift: Array  # (M, B²)


def spectrum(unit_rows: np.ndarray, block: int | Sides, slope: float) -> Spectrum:
    """A `slope` of 0 is white. Combinations of rows that measure nothing get no lift."""
    rows = unit_rows.astype(np.float64)
    shaped = filtered(rows, cosine_powers(block if isinstance(block, tuple) else (block, block), slope))
    powers, vectors = np.linalg.eigh(shaped @ rows.T)
    vectors = vectors.astype(np.float32)
    measured = np.linalg.norm(vectors.T @ unit_rows, axis=1) > LEAST_LENGTH
    lift = vectors.T.astype(np.float64) @ shaped
    lift[~measured] = 0
    return Spectrum(vectors, np.where(measured, powers, 1).astype(np.float32), lift.astype(np.float32))


def estimate(y: Array, of_rows: Spectrum, block: int | Sides, noise_share: Array) -> Array:
    """CAᵀ(ACAᵀ + `noise_share`)⁻¹y: (..., M, h, w) to (..., H, W).

    `noise_share` is the variance of the measurements' errors over that of a pixel.
    """
    vectors, powers, lift = (like(part, y) for part in of_rows)
    return from_cells(rows_last(y) @ vectors / (powers + noise_share) @ lift, block)


def singular(rows: np.ndarray, least: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """The left singular vectors of float64 rows, as columns, and their singular values; only those above `least`."""
    is_tall = len(rows) > rows.shape[1]
    powers, vectors = np.linalg.eigh(rows.T @ rows if is_tall else rows @ rows.T)
    kept = powers > max(least**2, _LEAST_SHARE**2 * powers[-1], 0)
    vectors, lengths = vectors[:, kept], np.sqrt(powers[kept])
    return rows @ vectors / lengths if is_tall else vectors, lengths


class BlockOperator(CellOperator):
    """A (rows, pixels) matrix on cells of `shape`, which are flattened by rows. By default they are square."""

    def __init__(self, matrix: Array, shape: Sides | None = None) -> None:
        shape = shape or (math.isqrt(matrix.shape[1]),) * 2
        super().__init__(len(matrix), shape, grid_of(shape))
        self.matrix = matrix
        self._weighed = lru_cache(1)(self._reduced_with)  # the frames of a file often share their weights

    def measure(self, cells: Array) -> Array:
        return (cells.reshape(-1, cells.shape[-1]) @ like(self.matrix, cells).T).reshape(*cells.shape[:-1], -1)

    def spread(self, y: Array) -> Array:
        return (y.reshape(-1, self.rows) @ like(self.matrix, y)).reshape(*y.shape[:-1], -1)

    def to(self, device: Any) -> "BlockOperator":
        return BlockOperator(sys.modules["torch"].as_tensor(self.matrix, device=device), self.shape)

    @cached_property
    def orthogonal(self) -> "tuple[BlockOperator, Showing | None] | None":
        """For many rows that need no factorising: their basis, and unless they are just that, how they show it."""
        if self.rows <= FEW_ROWS:
            return None
        if is_orthonormal(self.matrix):
            return self, None
        found = recognise(self.matrix)
        return found and (BlockOperator(found[0], self.shape), found[1])

    @cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray, "BlockOperator"]:
        """The singular value decomposition."""
        rows = self.matrix.astype(np.float64)
        vectors, lengths = singular(rows, LEAST_LENGTH)
        return vectors, lengths, BlockOperator(((vectors / lengths).T @ rows).astype(np.float32), self.shape)

    def reduced(self, weights: np.ndarray | None = None) -> Reduced:
        if self.orthogonal:
            basis, showing = self.orthogonal
            return _reduced_showing(basis, showing, weights) if showing else super().reduced(weights)
        if weights is not None:
            return self._weighed(weights.astype(np.float32).tobytes(), weights.shape)
        vectors, lengths, basis = self._factors
        return Reduced(basis, lengths, lambda y: y @ like(vectors / lengths, y))

    def _reduced_with(self, weight_bytes: bytes, shape: tuple[int, ...]) -> Reduced:
        """All cells share the basis of the rows, and each set of weights turns that into directions of its own."""
        vectors, lengths, basis = self._factors
        weights, mixing = np.frombuffer(weight_bytes, np.float32).reshape(shape), vectors * lengths
        kinds, kind_of = np.unique(weights.reshape(-1, self.rows), axis=0, return_inverse=True)
        powers, turns = np.zeros((*shape[:-1], len(lengths))), []
        for index, kind in enumerate(kinds):
            weighed, cells = kind[:, None] * mixing, np.flatnonzero(kind_of == index)
            powers.reshape(-1, len(lengths))[cells], turn = np.linalg.eigh(weighed.T @ weighed)
            turns.append((cells, turn.astype(np.float32)))
        turned, measured = _Turned(basis, turns), powers > LEAST_LENGTH**2
        inverse = 1 / np.where(measured, powers, np.inf)

        def coefficients(y: Array) -> Array:
            # In float64, since dividing by small powers magnifies what is rounded here.
            exact = _as_numpy(y).astype(np.float64) * weights @ mixing
            return like(turned.turn(exact) * inverse, y)

        return Reduced(turned, np.sqrt(powers * measured), coefficients)

    @cached_property
    def for_photos(self) -> Spectrum:
        return spectrum(self.matrix, self.shape, PHOTO_SLOPE)

    @property
    def _has_closed_form(self) -> bool:
        """Whether factorising for photos is quicker than iterating."""
        return self.rows <= FEW_ROWS or not (self.orthogonal or self.rows > self.matrix.shape[1])

    def noise_gain(self) -> float:
        if not self._has_closed_form:
            return super().noise_gain()
        _, powers, lift = self.for_photos
        gains = np.linalg.norm(lift, axis=1) / (powers + (USUAL_ERROR / PHOTO_SPREAD) ** 2)
        return float(np.sqrt(np.mean(gains**2)))

    def initial(self, y: Array, noise: float = 0.0) -> Array:
        if not self._has_closed_form:
            return super().initial(y, noise)
        return estimate(y, self.for_photos, self.shape, (noise**2 + USUAL_ERROR**2) / PHOTO_SPREAD**2)


def _as_numpy(y: Array) -> np.ndarray:
    return y if isinstance(y, np.ndarray) else y.cpu().numpy()


def _reduced_showing(basis: BlockOperator, showing: Showing, weights: np.ndarray | None) -> Reduced:
    each = np.ones(showing.on_mean.size) if weights is None else weights
    return Reduced(basis, showing.solve(each, each)[1], lambda y: like(showing.solve(_as_numpy(y), each)[0], y))


class _Turned(CellOperator):
    """A basis, and for each group of cells an orthogonal matrix that turns it."""

    def __init__(self, basis: CellOperator, turns: list[tuple[np.ndarray, np.ndarray]]) -> None:
        super().__init__(basis.rows, basis.shape, basis.grid)
        self.basis, self.turns = basis, turns

    def turn(self, y: Array, back: bool = False) -> Array:
        by_cell = y.reshape(*y.shape[:-3], -1, self.rows)
        turned = library(y).empty_like(by_cell)
        for cells, turn in self.turns:
            turned[..., cells, :] = by_cell[..., cells, :] @ like(turn.T if back else turn, y)
        return turned.reshape(y.shape)

    def measure(self, cells: Array) -> Array:
        return self.turn(self.basis.measure(cells))

    def spread(self, y: Array) -> Array:
        return self.basis.spread(self.turn(y, back=True))

    def to(self, device: Any) -> "_Turned":
        return _Turned(self.basis.to(device), self.turns)
