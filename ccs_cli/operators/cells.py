"""Operators that sense each cell of a plane by itself. A cell is a block, or the whole scene.

By its singular value decomposition, any such operator is an orthonormal basis whose directions
are measured more or less precisely. A direction's *gain* is its singular value. Here, arrays that
are called cells are (..., h, w, pixels), and their measurements are (..., h, w, rows).
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ccs_cli.container.header import LARGEST_BLOCK, Grid
from ccs_cli.operators.arrays import Array, Sides, from_cells, like, rows_first, rows_last, to_cells
from ccs_cli.operators.base import MOST_NOISE, GridOperator, Orthonormalised
from ccs_cli.operators.conjugate_gradient import conjugate_gradient
from ccs_cli.operators.prior import PHOTO_SLOPE, PHOTO_SPREAD, cosine_powers, filtered

WHOLE_SCENE = Grid(1, 0, ordered=False)
# Rows have length 1. A direction with a gain below this holds only rounding errors.
LEAST_GAIN = 1e-3
# The error in grey levels that the linear estimate always allows for. It keeps nearly dependent
# rows from amplifying what was rounded.
USUAL_ERROR = 1.0

# Decoders take one sigma for all directions. So a direction is left out if it is this many times
# as noisy as the median one.
_MOST_NOISE_RATIO = 4
# A direction with a sigma below this, in grey levels, is always kept.
_HARMLESS_NOISE = 1.0
# Random scenes from which the preconditioner estimates the variance of each direction.
_PROBES = 8
# The linear estimate takes at most this many steps of conjugate gradients.
_MOST_ITERATIONS = 100
# It stops earlier once each cell's RMS residual is below this many sigmas.
_TOLERANCE = 0.3


def grid_of(shape: Sides) -> Grid:
    """The grid for patterns of `shape`: small squares tile a scene, and others cover all of it."""
    is_block = 1 < shape[0] == shape[1] <= LARGEST_BLOCK
    return Grid(*shape, ordered=False) if is_block else WHOLE_SCENE


class Decomposition(NamedTuple):
    """An operator in its singular directions."""

    basis: "CellOperator"  # the directions, as orthonormal rows
    # The singular values, (..., rows). A direction's noise is a measurement's divided by its
    # gain, which is 0 if the direction is not seen.
    gains: np.ndarray
    coefficients: Callable[[Array], Array]  # takes y to the scene's coefficients in the basis


def _usual_noise(noises: np.ndarray, among: np.ndarray) -> float:
    """The median of some directions' noise, in the noisiest cell that still shows a scene.

    Noise grows with light, so the cells that matter are often the noisiest, however few they are.
    """
    rows = noises.shape[-1]
    by_cell = np.where(among, noises, np.nan).reshape(-1, rows)
    medians = np.nanmedian(by_cell[among.reshape(-1, rows).any(1)], 1)
    return float(medians.max(where=medians <= PHOTO_SPREAD, initial=medians.min()))


def _equalise_noise(gains: np.ndarray, noise: float, weighted: bool) -> tuple[np.ndarray, float]:
    """A factor for each direction that gives all about one noise; and the sigma of that noise.

    `Operator.orthonormalised` explains `weighted`.
    """
    measured = gains > 0
    if not (noise and measured.any()):
        return measured.astype(np.float32), noise
    with np.errstate(divide="ignore"):
        noises = noise / gains
    # Noise as strong as a whole photo is too much, unless even the best directions come near it.
    limit = _MOST_NOISE_RATIO * _usual_noise(noises, measured)
    limit = np.clip(limit, _HARMLESS_NOISE, PHOTO_SPREAD)
    lowest = np.percentile(noises[measured], 1)
    kept = noises <= max(limit, _MOST_NOISE_RATIO * lowest)
    if not weighted:
        return kept.astype(np.float32), float(np.sqrt(np.mean(noises[kept] ** 2)))
    usual = min(_usual_noise(noises, kept), MOST_NOISE)
    return np.minimum(usual / noises, 1).astype(np.float32), usual


class CellOperator(GridOperator):
    """Takes `rows` measurements of each cell of `shape`."""

    senses_cells_apart = True

    def __init__(self, rows: int, shape: Sides, grid: Grid) -> None:
        self.rows = rows
        self.shape = shape
        self.grid = grid

    @abstractmethod
    def measure(self, cells: Array) -> Array:
        """`sense` for cells: (..., pixels) to (..., rows)."""

    @abstractmethod
    def spread(self, y: Array) -> Array:
        """The transpose of `measure`."""

    def sense(self, x: Array) -> Array:
        self.check_plane(x)
        return rows_first(self.measure(to_cells(x, self.shape)))

    def adjoint(self, y: Array) -> Array:
        return from_cells(self.spread(rows_last(y)), self.shape)

    def covariance(self, powers: np.ndarray) -> Callable[[Array], Array]:
        """Multiplication by ΦCΦᵀ, for scenes whose cosines are independent, with those `powers`."""
        return lambda y: self.measure(filtered(self.spread(y), powers))

    def decomposed(self, weights: np.ndarray | None = None) -> Decomposition:
        """The decomposition of this operator, with each row multiplied by a weight, (h, w, rows).

        An operator whose rows are not orthonormal overrides this.
        """
        if weights is None:
            return Decomposition(self, np.ones(self.rows, np.float32), lambda y: y)
        divisors = np.where(weights > 0, weights, 1)
        return Decomposition(self, weights, lambda y: y / like(divisors, y))

    def with_noise(self, noise: float, weights: np.ndarray | None) -> "Weighted":
        return Weighted(self, weights, noise)

    def orthonormalised(self, noise: float, weighted: bool = False) -> Orthonormalised:
        basis, gains, coefficients = self.decomposed()
        scales, usual_noise = _equalise_noise(gains, noise, weighted)

        def combine(y: Array) -> Array:
            return rows_first(coefficients(rows_last(y)) * like(scales, y))

        scaled = basis if (scales == 1).all() else Weighted(basis, scales)
        return Orthonormalised(scaled, combine, usual_noise)

    def noise_gain(self) -> float:
        gains = self.decomposed().gains
        wiener_gains = gains / (gains**2 + (USUAL_ERROR / PHOTO_SPREAD) ** 2)
        return float(np.sqrt(np.mean(wiener_gains**2)))

    def initial(self, y: Array, noise: float = 0.0) -> Array:
        """The best linear estimate for photographs, if measurements have the sigma `noise`."""
        return _linear_estimate(self.decomposed(), y, noise)


def _preconditioner(
    decomposition: Decomposition, powers: np.ndarray, variance: float, y: Array
) -> Callable[[Array], Array]:
    """About (ACAᵀ + σ²)⁻¹. It is exact if the rows of A are cosines with one gain."""
    basis, gains, _ = decomposition
    inverse = basis.covariance(1 / (powers + variance))
    if (gains == 1).all():
        return inverse
    shape = _PROBES, *y.shape[-2:], powers.size
    white = np.random.default_rng(0).standard_normal(shape, np.float32)
    scenes = filtered(like(white, y), powers**0.5)
    signal = (basis.measure(scenes) ** 2).mean(0)
    scales = ((signal + variance) / (like(gains, y) ** 2 * signal + variance)) ** 0.5
    return lambda values: scales * inverse(scales * values)


def _linear_estimate(decomposition: Decomposition, y: Array, noise: float) -> Array:
    """CAᵀ(ACAᵀ + σ²)⁻¹y in each cell, for the operator A and the covariance C of photographs."""
    basis = decomposition.basis
    gains = like(decomposition.gains, y)
    powers = PHOTO_SPREAD**2 * cosine_powers(basis.shape, PHOTO_SLOPE)
    variance = noise**2 + USUAL_ERROR**2
    covariance = basis.covariance(powers)
    measured = gains * decomposition.coefficients(rows_last(y))
    solution, residual = conjugate_gradient(
        lambda values: gains * covariance(gains * values) + variance * values,
        measured,
        _MOST_ITERATIONS,
        batch_axes=y.ndim - 1,
        precondition=_preconditioner(decomposition, powers, variance, y),
        has_converged=lambda residual: (residual**2).mean(-1).max() < _TOLERANCE**2 * variance,
    )
    cells = filtered(basis.spread(gains * solution), powers)
    # In a large scene the powers span nine decades, and float32 leaves errors of a few grey levels
    # in the lowest frequencies. They show as a gap between the true residual and the one that
    # conjugate gradients report, so that gap is added back.
    gap = measured - gains * basis.measure(cells) - variance * solution - residual
    cells = cells + basis.spread(gap * gains / (gains**2 + LEAST_GAIN**2))
    return from_cells(cells, basis.shape)


class Weighted(CellOperator):
    """Another operator, with each measurement multiplied by a weight so that all have one `noise`.

    `weights` is (h, w, rows). A weight of 0 is a measurement that was not taken, and None weighs
    all alike.
    """

    def __init__(self, inner: CellOperator, weights: np.ndarray | None, noise: float = 0.0) -> None:
        super().__init__(inner.rows, inner.shape, inner.grid)
        self.inner = inner
        self.mixes_bands = inner.mixes_bands
        self.weights = weights
        self.noise = noise

    def without_noise(self) -> CellOperator:
        return self.inner

    def _weigh(self, y: Array) -> Array:
        return y if self.weights is None else y * like(self.weights, y)

    def measure(self, cells: Array) -> Array:
        return self._weigh(self.inner.measure(cells))

    def spread(self, y: Array) -> Array:
        return self.inner.spread(self._weigh(y))

    def decomposed(self, weights: np.ndarray | None = None) -> Decomposition:
        assert weights is None
        return self.inner.decomposed(self.weights)

    def initial(self, y: Array, noise: float = 0.0) -> Array:
        if self.weights is None:
            return self.inner.initial(y, noise or self.noise)
        return super().initial(y, noise or self.noise)
