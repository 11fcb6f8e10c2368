"""Operators that sense each cell of a plane by itself, where a cell is a square block or the whole scene.

Whatever their rows are like, each is an orthonormal basis whose directions are measured more or less precisely.
Arrays that are called cells are (..., h, w, pixels), and their measurements are (..., h, w, rows).
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.container.header import LARGEST_BLOCK, Grid
from ccs_cli.operators.arrays import Array, Sides, from_cells, like, rows_first, rows_last, to_cells
from ccs_cli.operators.base import MOST_NOISE, GridOperator, Orthonormalised
from ccs_cli.operators.prior import PHOTO_SLOPE, PHOTO_SPREAD, cosine_powers, filtered

WHOLE_SCENE = Grid(1, 0, ordered=False)
# Rows have length 1. A combination of them that is this much shorter holds little but rounding errors.
LEAST_LENGTH = 1e-3
USUAL_ERROR = 1.0  # grey levels; allowing for it keeps nearly dependent rows from amplifying what was rounded
# Orthonormal rows have one noise level, so combinations of rows that are far noisier than most are left out.
_MOST_OVER_MEDIAN = 4
_HARMLESS_NOISE = 1.0  # grey levels
_PROBES = 8
_MOST_ITERATIONS, _CLOSE_ENOUGH = 100, 0.3  # the latter in sigmas
_TINY = 1e-30


def grid_of(shape: Sides) -> Grid:
    """Patterns that are square and small enough tile a scene. Others are the scene."""
    return Grid(*shape, ordered=False) if 1 < shape[0] == shape[1] <= LARGEST_BLOCK else WHOLE_SCENE


class Reduced(NamedTuple):
    """An operator in its singular directions."""

    basis: "CellOperator"  # with orthonormal rows
    lengths: np.ndarray  # (..., rows): a direction's noise is that of a measurement over this; 0 if it is unseen
    coefficients: Callable[[Array], Array]  # in the basis, from the operator's measurements


def _equalised(lengths: np.ndarray, noise: float, weighted: bool) -> tuple[np.ndarray, float]:
    """A scale for each direction, and the noise of the scaled ones."""
    measured = lengths > 0
    if not (noise and measured.any()):
        return measured.astype(np.float32), noise
    with np.errstate(divide="ignore"):
        noises = noise / lengths
    bearable = np.clip(_MOST_OVER_MEDIAN * np.median(noises[measured]), _HARMLESS_NOISE, PHOTO_SPREAD)
    kept = noises <= max(bearable, _MOST_OVER_MEDIAN * np.percentile(noises[measured], 1))
    if not weighted:
        return kept.astype(np.float32), float(np.sqrt(np.mean(noises[kept] ** 2)))
    usual = float(min(np.median(noises[kept]), MOST_NOISE))
    return np.minimum(usual / noises, 1).astype(np.float32), usual


class CellOperator(GridOperator):
    margin = 0
    senses_cells_apart = True

    def __init__(self, rows: int, shape: Sides, grid: Grid) -> None:
        self.rows, self.shape, self.grid = rows, shape, grid

    @abstractmethod
    def measure(self, cells: Array) -> Array:
        """`sense`, for cells."""

    @abstractmethod
    def spread(self, y: Array) -> Array:
        """The transpose of `measure`."""

    def sense(self, x: Array) -> Array:
        self.check_plane(x)
        return rows_first(self.measure(to_cells(x, self.shape)))

    def adjoint(self, y: Array) -> Array:
        return from_cells(self.spread(rows_last(y)), self.shape)

    def to(self, device: Any) -> "CellOperator":
        return self

    def reduced(self, weights: np.ndarray | None = None) -> Reduced:
        """Of this operator with each measurement multiplied by its weight, (h, w, rows). As here, if orthonormal."""
        if weights is None:
            return Reduced(self, np.ones(self.rows, np.float32), lambda y: y)
        return Reduced(self, weights, lambda y: y / like(np.where(weights > 0, weights, 1), y))

    def orthonormalised(self, noise: float, weighted: bool = False) -> Orthonormalised:
        basis, lengths, coefficients = self.reduced()
        scales, usual = _equalised(lengths, noise, weighted)

        def combine(y: Array) -> Array:
            return rows_first(coefficients(rows_last(y)) * like(scales, y))

        return Orthonormalised(basis if (scales == 1).all() else Weighted(basis, scales), combine, usual)

    def noise_gain(self) -> float:
        """How much the initial image amplifies errors in the measurements."""
        lengths = self.reduced().lengths
        return float(np.sqrt(np.mean((lengths / (lengths**2 + (USUAL_ERROR / PHOTO_SPREAD) ** 2)) ** 2)))

    def initial(self, y: Array, noise: float = 0.0) -> Array:
        return _linear_estimate(self.reduced(), y, noise)


def _linear_estimate(reduced: Reduced, y: Array, noise: float) -> Array:
    """The best for the usual spectrum C: CAᵀ(ACAᵀ + σ²)⁻¹y, by preconditioned conjugate gradients in each cell."""
    basis, lengths, coefficients = reduced
    powers = PHOTO_SPREAD**2 * cosine_powers(basis.shape, PHOTO_SLOPE)
    variance, lengths = noise**2 + USUAL_ERROR**2, like(lengths, y)
    residual = lengths * coefficients(rows_last(y))

    def lift(values: Array) -> Array:
        return filtered(basis.spread(lengths * values), powers)

    def dot(first: Array, second: Array) -> Array:
        return (first * second).sum(-1)[..., None]

    probes = np.random.default_rng(0).standard_normal((_PROBES, *residual.shape[-3:-1], powers.size), np.float32)
    seen = (basis.measure(filtered(like(probes, y), powers**0.5)) ** 2).mean(0)
    scales = ((seen + variance) / (lengths**2 * seen + variance)) ** 0.5

    def preconditioned(values: Array) -> Array:
        """The exact inverse if the rows are cosines of one length, and near it for other ordered patterns."""
        return scales * basis.measure(filtered(basis.spread(scales * values), 1 / (powers + variance)))

    solution, direction = 0 * residual, preconditioned(residual)
    energy = dot(residual, direction)
    for _ in range(_MOST_ITERATIONS):
        if (residual**2).mean(-1).max() < _CLOSE_ENOUGH**2 * variance:
            break
        bent = lengths * basis.measure(lift(direction)) + variance * direction
        length = energy / (dot(direction, bent) + _TINY)
        solution, residual = solution + length * direction, residual - length * bent
        descent = preconditioned(residual)
        previous, energy = energy, dot(residual, descent)
        direction = descent + energy / (previous + _TINY) * direction
    return from_cells(lift(solution), basis.shape)


class Weighted(CellOperator):
    """Another operator with each measurement multiplied by a weight, (h, w, rows), so that all have one `noise`.

    A weight of 0 is a measurement that was not taken, and None weighs all alike.
    """

    def __init__(self, inner: CellOperator, weights: np.ndarray | None, noise: float = 0.0) -> None:
        super().__init__(inner.rows, inner.shape, inner.grid)
        self.inner, self.weights, self.noise = inner, weights, noise

    def _weighed(self, y: Array) -> Array:
        return y if self.weights is None else y * like(self.weights, y)

    def measure(self, cells: Array) -> Array:
        return self._weighed(self.inner.measure(cells))

    def spread(self, y: Array) -> Array:
        return self.inner.spread(self._weighed(y))

    def to(self, device: Any) -> "Weighted":
        return Weighted(self.inner.to(device), self.weights, self.noise)

    def reduced(self, weights: np.ndarray | None = None) -> Reduced:
        assert weights is None
        return self.inner.reduced(self.weights)

    def initial(self, y: Array, noise: float = 0.0) -> Array:
        if self.weights is None:
            return self.inner.initial(y, noise or self.noise)
        return super().initial(y, noise or self.noise)
