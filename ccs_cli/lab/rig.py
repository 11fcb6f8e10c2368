"""A rig: a laboratory's patterns as they were shown, in the units of its readings.

It draws a quick linear image of any readings, tells what in them no scene explains, and converts
them to the measurements that a file holds. Readings are (..., blocks, readings), in order of time.
"""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from ccs_cli.lab.arranging import Places
from ccs_cli.lab.robust import quantile
from ccs_cli.operators.arrays import Sides, from_cells, rows_first
from ccs_cli.operators.base import Operator
from ccs_cli.operators.cells import CellOperator
from ccs_cli.operators.conjugate_gradient import conjugate_gradient
from ccs_cli.operators.matrix import Matrix
from ccs_cli.operators.modulation import Modulation
from ccs_cli.operators.prior import PHOTO_SPREAD, cosine_powers, cosines, to_cosines
from ccs_cli.operators.transform import Patterns

# A pattern counts as lit if its sum is this many times its length. For 0/1 patterns that holds
# from 5 pixels on, and for patterns of mean 0 it rarely does.
_LIT = 2.0
# A rig counts as lit if over this share of its patterns are.
_LIT_PATTERNS = 0.25
# The scene's power is taken to fall as frequency^-2: less steeply than in photographs, so that
# points and fine lines show too.
_SLOPE = 2.0
# The noise's variance that the linear image allows for, over the scene's. It is well above the
# rounding errors of a float32 Gram matrix.
_RIDGE = 3e-3
# Random vectors that measure how much of each reading's noise stays in the residual, to about 12%.
_NOISE_PROBES = 32
# Iterations that predict readings which were not taken. So many gaps are filled exactly.
_MOST_FILL_ITERATIONS = 16
# The patterns of a group add up to the same within this share of one; 8-bit fringes do.
_GROUP_TOLERANCE = 0.03
# A pattern counts as a point if one pixel has this share of its length, as do spots of 3×3 pixels.
_POINT = 0.25
# Patterns whose sums are below this share of their lengths do not measure the scene's mean.
_NO_MEAN = 1e-3


class Stored(NamedTuple):
    """Measurements by rows of length 1, (frames, blocks, rows), in the scene's units."""

    values: np.ndarray
    weights: np.ndarray  # inversely as their noise; 0 for those that were not taken
    sums: np.ndarray  # what a scene of ones would give, (blocks, rows) or (rows,)


class Rig:
    """The patterns of one `cell`: a block, or the whole scene.

    `sums` is what each pattern reads from a cell of ones, and `lengths` is its L2 norm.
    """

    # So many patterns in a row always add up to the same: 2 for pairs, or the phase steps.
    group = 1
    # Whether the patterns of the first group are flat, as are the first of Walsh and Fourier.
    starts_flat = False
    # Whether a pattern is so small, as in a raster scan, that one reading could be a star's.
    sees_points = False
    # Which of the rows that a file holds are all zeros.
    empty_rows: np.ndarray | bool = False

    def __init__(self, sums: np.ndarray, lengths: np.ndarray, cell: Sides) -> None:
        self.sums, self.lengths, self.cell = sums, lengths, cell
        self.rows = len(sums)  # that a file holds for each block
        self.usual_length = float(np.sqrt(np.mean(lengths**2)))

    @cached_property
    def is_lit(self) -> bool:
        """Whether most readings hold the scene's mean light, so that a change of the lamp shows."""
        return bool(np.mean(np.abs(self.sums) > _LIT * self.lengths) > _LIT_PATTERNS)

    @property
    def has_mean_in_first(self) -> bool:
        """Whether the first reading alone tells the mean light, which all others must be rid of."""
        return self.group == 1 and self.starts_flat and self.is_lit

    @property
    def is_redundant(self) -> bool:
        """Whether some readings follow from the others, so that their noise shows by itself."""
        return self.group > 1 or len(self.sums) > math.prod(self.cell)

    @cached_property
    def _mean_weights(self) -> np.ndarray:
        """Proportional to the weights with which the readings tell the mean best."""
        return self.sums

    def means(self, y: np.ndarray) -> np.ndarray:
        """The mean of each block's pixels, (..., blocks, 1). It is linear in `y`."""
        if np.abs(self.sums).max() < _NO_MEAN * self.usual_length:
            return np.zeros((*y.shape[:-1], 1))
        return y @ self._mean_weights[:, None] / (self._mean_weights @ self.sums)

    def brightness(self, y: np.ndarray) -> np.ndarray:
        """As `means`, but by the median of the brighter patterns, so that `y` may have gaps."""
        bright = np.abs(self.sums) > max(np.abs(self.sums).max() / 4, _NO_MEAN * self.usual_length)
        if not bright.any():
            return np.zeros((*y.shape[:-1], 1))
        return np.nan_to_num(quantile(y[..., bright] / self.sums[bright]))

    def totals(self, y: np.ndarray) -> np.ndarray:
        """The sum of each group's readings, (..., groups). For a steady sensor all are alike."""
        return y.reshape(*y.shape[:-1], -1, self.group) @ np.ones(self.group)

    def filled(self, y: np.ndarray, refined: bool = True) -> np.ndarray:
        """The readings with a prediction in place of each NaN.

        That is what its group's total calls for, or else what a flat scene would give. If
        `refined`, it is what makes the smoothest picture, where that differs.
        """
        gaps = np.isnan(y)
        if not gaps.any():
            return y
        guess = np.where(gaps, self.brightness(y) * self.sums, y)
        if self.group == 1:
            return self._refined(guess, gaps) if refined else guess
        shortfall = np.nan_to_num(quantile(self.totals(y)) - self.totals(guess))
        return guess + gaps * (shortfall / np.maximum(self.totals(gaps), 1)).repeat(self.group, -1)

    def _refined(self, guess: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Improves the `guess` in its `gaps`, if the other readings say anything of them."""
        return guess

    def residuals(self, y: np.ndarray) -> np.ndarray:
        """What a usual scene leaves unexplained, (..., groups), in the units of a reading's noise.

        It holds the sensor's faults and its noise; and without groups, the scene's finest detail.
        """
        if self.group == 1:
            return self._unexplained(y)
        totals = self.totals(y)
        return (totals - quantile(totals)) / math.sqrt(self.group)

    def sigmas_of_residuals(self, sigmas: np.ndarray | float) -> np.ndarray:
        """The noise of the `residuals`, from that of the readings."""
        return np.sqrt(self.totals(np.square(sigmas) + 0 * self.sums) / self.group)

    def _unexplained(self, y: np.ndarray) -> np.ndarray:
        """`residuals`, for patterns that come in no groups."""
        return y - self.brightness(y) * self.sums

    def _pixels(self, detail: np.ndarray) -> np.ndarray:
        """Each block's linear image, (..., pixels), from readings without the mean's light.

        A rig defines either this or its own `pictures`.
        """
        raise NotImplementedError

    def pictures(self, y: np.ndarray, places: Places, signs: np.ndarray | float = 1) -> np.ndarray:
        """The linear images, (n, height, width), of n frames. Unmeasured blocks are NaN.

        `signs` multiply the readings once the mean's light is taken from them.
        """
        means = self.means(y)
        pixels = self._pixels(((y - means * self.sums) * signs).astype(np.float32))
        return from_cells(places.on_grid(pixels + means.astype(np.float32), np.nan), self.cell)

    def stored(self, y: np.ndarray, weights: np.ndarray) -> Stored:
        """What a file holds of readings, whose `weights` are inversely as their noise."""
        lengths = np.where(self.lengths > 0, self.lengths, 1)
        weights = np.where(np.isnan(y), 0, weights * self.lengths)
        return Stored(np.nan_to_num(y) / lengths, weights, self.sums / lengths)


def _are_points(matrix: Matrix) -> bool:
    """Whether a usual pattern has much of its length in one pixel."""
    peaks = np.maximum(matrix.values.max(1), -matrix.values.min(1))
    return bool(np.median(peaks / matrix.lengths) > _POINT)


class OrthogonalRig(Rig):
    """Patterns that are orthogonal as they are, so that the linear image is their adjoint."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix.sums, matrix.lengths, matrix.shape)
        self.basis, self.sees_points = matrix.operator, _are_points(matrix)

    def _pixels(self, detail: np.ndarray) -> np.ndarray:
        return self.basis.spread(detail / self.lengths.astype(np.float32))


class ShownRig(Rig):
    """An orthonormal `basis` as a projector shows it: as 0 and 1, in pairs, or in phase steps."""

    def __init__(self, basis: CellOperator, modulation: Modulation) -> None:
        mean_gains, own_gains = modulation
        self.basis, self.modulation = basis, modulation
        self.group = mean_gains.shape[1]
        # Which of a group's coefficients it measures, besides the mean. Flat patterns have none.
        self.has_own = modulation.has_own
        self.starts_flat = not self.has_own[0].any()
        own_power = np.einsum("gsk,gsk->gk", own_gains, own_gains)
        # The columns of `own_gains` are orthogonal, so this is its pseudo-inverse.
        self.inverse = own_gains / np.where(self.has_own, own_power, 1)[:, None]
        lengths = np.sqrt(mean_gains**2 + np.einsum("gsk,gsk->gs", own_gains, own_gains))
        sums = mean_gains * math.sqrt(math.prod(basis.shape))
        super().__init__(sums.ravel(), lengths.ravel(), basis.shape)

    @cached_property
    def _mean_weights(self) -> np.ndarray:
        mean_gains, own_gains = self.modulation
        as_own = np.einsum("gsk,gs->gk", self.inverse, mean_gains)
        return (mean_gains - np.einsum("gsk,gk->gs", own_gains, as_own)).ravel()

    def _pixels(self, detail: np.ndarray) -> np.ndarray:
        in_groups = detail.reshape(*detail.shape[:-1], -1, self.group)
        own = np.einsum("...gs,gsk->...gk", in_groups, self.inverse)
        coefficients = np.zeros((*detail.shape[:-1], self.basis.rows), np.float32)
        coefficients[..., 1:] = own.reshape(*detail.shape[:-1], -1)[..., self.has_own.ravel()]
        return self.basis.spread(coefficients)


class TransformRig(ShownRig):
    """Walsh or Fourier patterns. A file holds their coefficients, however they were shown."""

    def __init__(self, named: Patterns, scene: Sides, groups: int) -> None:
        """For the first `groups` patterns, pairs or fringes."""
        super().__init__(named.operator(scene, groups), named.modulation(scene, groups))
        self.rows = self.basis.rows

    def stored(self, y: np.ndarray, weights: np.ndarray) -> Stored:
        root_of_pixels = math.sqrt(math.prod(self.cell))
        weights, mean = np.where(np.isnan(y), 0, weights), None
        if self.has_mean_in_first and not weights[..., 0].all():
            # Every coefficient needs the mean, and the one reading that gives it is missing.
            mean = self.means(self.filled(y))[..., 0] * root_of_pixels
        values, precisions = self.modulation.solve(np.nan_to_num(y) * weights, weights, mean)
        precisions[~weights.any(-1)] = 0
        return Stored(values, precisions, root_of_pixels * np.eye(1, self.basis.rows)[0])


class DenseRig(Rig):
    """Any patterns at all, at the price of one Cholesky factorisation.

    The linear image is a ridge regression on cosines, each scaled by its usual amplitude.
    """

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix.sums, matrix.lengths * matrix.values.any(1), matrix.shape)
        self.patterns = matrix.values
        self.divisors = matrix.lengths  # as `lengths`, but not 0 for an empty pattern
        self.empty_rows, self.sees_points = self.lengths == 0, _are_points(matrix)
        self.is_tall = matrix.rows > math.prod(matrix.shape)
        # The patterns come in groups if a random scene gives about the same total in each.
        probe = np.random.default_rng(0).standard_normal(math.prod(matrix.shape), np.float32)
        seen = (self.patterns @ probe) / self.usual_length
        for group in (size for size in (4, 3, 2) if len(seen) % size == 0 and len(seen) > size):
            if seen.reshape(-1, group).sum(1).std() < _GROUP_TOLERANCE * seen.std():
                self.group = group
        self.starts_flat = not np.ptp(self.patterns[: self.group], axis=1).any()
        powers = cosine_powers(self.cell, _SLOPE)
        powers[0, 0] = 0  # the mean is fitted apart, with no prior
        self.amplitudes = np.sqrt(powers / powers.mean()).astype(np.float32)

    @cached_property
    def _factors(self) -> tuple[np.ndarray, tuple[np.ndarray, bool]]:
        """The regression's matrix, and the Cholesky factor of its smaller Gram matrix."""
        design = to_cosines(self.patterns, self.cell)
        design /= self.divisors[:, None].astype(np.float32)
        design *= self.amplitudes.ravel()
        gram = (design.T @ design if self.is_tall else design @ design.T).astype(np.float64)
        gram[np.diag_indices_from(gram)] += _RIDGE
        return design, cho_factor(gram.T, overwrite_a=True, check_finite=False)

    def _regression(self, detail: np.ndarray) -> np.ndarray:
        """The scaled cosines, (n, pixels), that explain n vectors of readings by unit rows."""
        design, factor = self._factors
        right_sides = detail @ design if self.is_tall else detail
        solved = cho_solve(factor, right_sides.T, check_finite=False).T.astype(np.float32)
        return solved if self.is_tall else solved @ design

    def _leftover(self, detail: np.ndarray) -> np.ndarray:
        """What the regression leaves of readings: they times their inverse covariance."""
        vectors = (detail / self.divisors).reshape(-1, self.rows)
        peak = np.abs(vectors).max() or 1.0
        vectors = (vectors / peak).astype(np.float32)
        residual = vectors - self._regression(vectors) @ self._factors[0].T
        return residual.reshape(detail.shape) * (peak * self.usual_length**2 / self.divisors)

    @cached_property
    def _mean_weights(self) -> np.ndarray:
        return self._leftover(self.sums)

    @cached_property
    def _noise_kept(self) -> np.ndarray:
        """The sigma of each reading's `_leftover`, for readings of pure noise with a sigma of 1."""
        noise = np.random.default_rng(0).standard_normal((_NOISE_PROBES, self.rows))
        return np.sqrt(np.mean(self._leftover(noise) ** 2, 0))

    def _unexplained(self, y: np.ndarray) -> np.ndarray:
        return self._leftover(y - self.means(y) * self.sums) / self._noise_kept

    def _refined(self, guess: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        def in_gaps(y: np.ndarray) -> np.ndarray:
            return gaps * self._leftover(y - self.means(y) * self.sums)

        iterations = min(gaps.sum(-1).max(), _MOST_FILL_ITERATIONS)
        right_side, batch_axes = -in_gaps(guess), guess.ndim - 1
        solution = conjugate_gradient(in_gaps, right_side, iterations, batch_axes=batch_axes)
        return guess + solution.x

    def _pixels(self, detail: np.ndarray) -> np.ndarray:
        by_unit_rows = (detail / self.divisors).astype(np.float32)
        found = self._regression(by_unit_rows.reshape(-1, self.rows))
        down, across = (cosines(side).astype(np.float32) for side in self.cell)
        pixels = down.T @ (found.reshape(-1, *self.cell) * self.amplitudes) @ across
        return pixels.reshape(*detail.shape[:-1], -1)


class OperatorRig(Rig):
    """A model's or another library's operator on planes of `shape`, with rows of about length 1.

    Its cells may overlap, so it draws only whole scenes.
    """

    def __init__(self, operator: Operator, shape: Sides) -> None:
        flat = operator.sense(np.ones((1, *shape), np.float32))[0]
        self.operator = operator
        self.sums_by_cell = flat.reshape(len(flat), -1).T.astype(np.float64)
        super().__init__(np.median(self.sums_by_cell, 0), np.ones(len(flat)), shape)

    def _pixels(self, detail: np.ndarray) -> np.ndarray:
        levels_per_unit = PHOTO_SPREAD / (float(detail.std()) or 1)  # `initial` takes grey levels
        return self.operator.initial(rows_first(levels_per_unit * detail)) / levels_per_unit

    def pictures(self, y: np.ndarray, places: Places, signs: np.ndarray | float = 1) -> np.ndarray:
        means = self.means(y).mean(1, keepdims=True)
        detail = ((y - means * self.sums_by_cell) * signs).astype(np.float32)
        return self._pixels(places.on_grid(detail, 0)) + means

    def stored(self, y: np.ndarray, weights: np.ndarray) -> Stored:
        return Stored(y, np.broadcast_to(weights, y.shape), self.sums_by_cell)


class PairedRig(Rig):
    """Another rig's patterns, each followed by its complement.

    `off` and `on` are the values at the two ends of the patterns. Signed ones were shown from 0
    to 1, and others as they are.
    """

    group = 2

    def __init__(self, inner: Rig, off: float, on: float) -> None:
        self.inner, self.is_signed = inner, off < 0
        # A pattern's own reading is this many times the difference of its pair, plus a constant.
        self.gain = on if self.is_signed else 0.5
        total = math.prod(inner.cell) * (1 if self.is_signed else on)
        differences = inner.sums / self.gain - (0 if self.is_signed else total)
        sums = (total + np.outer(differences, [1, -1]).ravel()) / 2
        self.starts_flat = math.isclose(sums[0], total)
        super().__init__(sums, np.full(len(sums), inner.usual_length / self.gain / 2), inner.cell)
        self.rows, self.empty_rows = inner.rows, inner.empty_rows

    def _combined(self, y: np.ndarray) -> np.ndarray:
        """The readings of the inner rig."""
        constant = 0 if self.is_signed else self.totals(y).mean(-1, keepdims=True) / 2
        return self.gain * (y[..., ::2] - y[..., 1::2]) + constant

    def pictures(self, y: np.ndarray, places: Places, signs: np.ndarray | float = 1) -> np.ndarray:
        of_pairs = signs[..., ::2] if isinstance(signs, np.ndarray) else signs
        return self.inner.pictures(self._combined(y), places, of_pairs)

    def stored(self, y: np.ndarray, weights: np.ndarray) -> Stored:
        taken = self.totals(~np.isnan(y))
        variances = self.totals(np.where(np.isnan(y), 0, weights**-2.0))
        # A reading whose complement is missing stands for both, so its noise counts twice.
        variances = np.where(taken, variances, np.inf) * np.where(taken == 1, 4, 1)
        combined = np.where(taken, self._combined(self.filled(y)), np.nan)
        return self.inner.stored(combined, variances**-0.5 / self.gain)


@lru_cache(1)
def matrix_rig(matrix: Matrix) -> Rig:
    """The rig of a user's or a seeded matrix. It is kept, so that it is factorised only once."""
    if not matrix.operator.orthogonal:
        return DenseRig(matrix)
    basis, modulation = matrix.operator.orthogonal
    if modulation is None:
        return OrthogonalRig(matrix)
    mean_gains, own_gains = modulation  # of patterns that were scaled to length 1
    lengths = matrix.lengths.reshape(mean_gains.shape)
    return ShownRig(basis, Modulation(mean_gains * lengths, own_gains * lengths[..., None]))
