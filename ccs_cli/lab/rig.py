"""A laboratory's sensor in its own units: what its readings would be like, and how a file holds them.

Readings are (M, cells). Their `weights` are inversely as their noise, and 0 for those that were not taken.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from ccs_cli.operators.arrays import Sides
from ccs_cli.operators.base import GridOperator, Operator
from ccs_cli.operators.block import FEW_ROWS, BlockOperator, singular
from ccs_cli.operators.lattice import usual_spectrum
from ccs_cli.operators.matrix import Matrix
from ccs_cli.operators.mixing import BANDS, Mixing
from ccs_cli.operators.prior import PHOTO_SLOPE, cosine_powers, filtered, to_cosines
from ccs_cli.operators.showing import Showing
from ccs_cli.operators.transform import Patterns

SLOPES = 2.0, 2.5, 3.0  # of a scene's power spectrum
MIDDLE_SLOPE, WHITE = SLOPES[1], 0.0
_MOST_GROUPS = 1 << 12  # that are looked at; more would tell no more
_PROBES, _PROBED_SIDE = 32, 128
_LUCK_OF_PROBES = 8.0  # the factor by which like rows may seem to differ
_ROWS_AT_ONCE = 256


class Directions(NamedTuple):
    """Combinations of weighted readings that are independent for a random scene, and have the same noise."""

    gains: np.ndarray  # the variance that a scene of variance 1 gives each
    counts: np.ndarray  # how many degrees of freedom each stands for
    turn: Callable[[np.ndarray], np.ndarray]  # from (M, n) as they were read, to (directions, n)


class Stored(NamedTuple):
    """Measurements by rows of length 1, (rows, cells), in the scene's units."""

    values: np.ndarray
    weights: np.ndarray
    sums: np.ndarray  # what they would be for a scene of ones


class Rig(ABC):
    slopes: tuple[float, ...] = SLOPES

    def __init__(self, sums: np.ndarray, lengths: np.ndarray) -> None:
        self.sums, self.lengths = sums, lengths  # of each pattern
        self._kept = lru_cache(len(SLOPES) + 1)(lambda key, slope: self._directions(np.frombuffer(key), slope))

    def directions(self, weights: np.ndarray, slope: float) -> Directions:
        """For one cell's weights. They are kept, since frames share them."""
        return self._kept(weights.astype(np.float64).tobytes(), slope)

    @abstractmethod
    def _directions(self, weights: np.ndarray, slope: float) -> Directions: ...

    def stored(self, y: np.ndarray, weights: np.ndarray, means: Callable[[], np.ndarray]) -> Stored:
        """`means` gives the best estimate of each cell's mean."""
        lengths = np.where(self.lengths > 0, self.lengths, 1)[:, None]
        return Stored(y / lengths, weights * self.lengths[:, None], self.sums[:, None] / lengths)


class DenseRig(Rig):
    """Any patterns at all, at the price of factorising them."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix.sums, matrix.lengths * matrix.values.any(1))
        self.matrix = matrix
        if min(matrix.values.shape) > FEW_ROWS:
            self.slopes = (MIDDLE_SLOPE,)

    def _directions(self, weights: np.ndarray, slope: float) -> Directions:
        taken, shape = np.flatnonzero(weights), self.matrix.shape
        shaped = to_cosines(self.matrix.values[taken] * weights[taken, None], shape)
        shaped *= np.sqrt(cosine_powers(shape, slope)).ravel()
        vectors, lengths = singular(shaped)
        spare = len(taken) - len(lengths)  # dependent patterns leave combinations that hold only noise

        def turn(y: np.ndarray) -> np.ndarray:
            y = y[taken] * weights[taken, None]
            turned = vectors.T @ y
            return np.concatenate([turned, y - vectors @ turned]) if spare else turned

        rest = np.zeros(len(taken) if spare else 0)
        return Directions(np.append(lengths**2, rest), np.append(1 + 0 * lengths, rest + spare / len(taken)), turn)


class GroupedRig(Rig):
    """Patterns whose groups see coefficients of their own, which are taken to be independent."""

    def __init__(
        self, sums: np.ndarray, lengths: np.ndarray, on_own: np.ndarray, variances: Callable[[float], np.ndarray]
    ) -> None:
        """`on_own` is as in a Showing. `variances` takes a slope, and gives that of each group's coefficients."""
        super().__init__(sums, lengths)
        self.on_own, self.variances = on_own, cache(variances)

    def _directions(self, weights: np.ndarray, slope: float) -> Directions:
        groups, size, _ = self.on_own.shape
        chosen = np.unique(np.linspace(0, groups - 1, min(groups, _MOST_GROUPS)).astype(int))
        weights = weights.reshape(groups, size)[chosen]
        own = weights[..., None] * self.on_own[chosen]
        powers, vectors = np.linalg.eigh(own @ own.swapaxes(1, 2))
        powers[powers < 1e-12 * powers[:, -1:]] = 0
        counts = (np.square(vectors) * (weights[..., None] > 0)).sum(1)

        def turn(y: np.ndarray) -> np.ndarray:
            weighed = y.reshape(groups, size, -1)[chosen] * weights[..., None]
            return (vectors.swapaxes(1, 2) @ weighed).reshape(counts.size, -1)

        return Directions((powers * self.variances(slope)[chosen, None]).ravel(), counts.ravel(), turn)


class ShownRig(GroupedRig):
    """Orthogonal patterns as a projector shows them. A file holds their coefficients."""

    def __init__(self, showing: Showing, pixels: int, variances: Callable[[float], np.ndarray]) -> None:
        """`variances` gives those of the coefficients."""
        on_mean, on_own = showing
        firsts = showing.has_own.sum(1).cumsum()
        lengths = np.sqrt(on_mean**2 + np.square(on_own).sum(2)).ravel()
        super().__init__(on_mean.ravel() * pixels**0.5, lengths, on_own, lambda slope: variances(slope)[firsts])
        self.showing, self.pixels = showing, pixels

    def stored(self, y: np.ndarray, weights: np.ndarray, means: Callable[[], np.ndarray]) -> Stored:
        # Patterns of 0 and 1 would all inherit the noise of the one that is all ones, if that alone gave the mean.
        mean = means() * self.pixels**0.5 if (self.sums[:, None] * weights).any(0).all() else None
        values, lengths = self.showing.solve((y * weights).T, weights.T, mean)
        lengths[~weights.any(0)] = 0
        return Stored(values.T, lengths.T, self.pixels**0.5 * np.eye(values.shape[1], 1))


class RecognisedRig(ShownRig):
    """The same as a user's matrix. A file holds a value for each of its rows."""

    def stored(self, y: np.ndarray, weights: np.ndarray, means: Callable[[], np.ndarray]) -> Stored:
        coefficients = super().stored(y, weights, means)
        sees_only_mean = np.repeat(~self.showing.has_own.any(1), self.on_own.shape[1])
        weights = np.where(sees_only_mean[:, None], weights.max(0), weights)
        return Rig.stored(self, self.showing.readings(coefficients.values.T).T, weights, means)


def _variances_of(basis: BlockOperator) -> Callable[[float], np.ndarray]:
    slopes = (*SLOPES, WHITE)
    powers = np.stack([cosine_powers(basis.shape, slope).ravel() for slope in slopes], 1).astype(np.float32)
    parts = np.split(basis.matrix, range(_ROWS_AT_ONCE, basis.rows, _ROWS_AT_ONCE))
    variances = np.concatenate([np.square(to_cosines(part, basis.shape)) @ powers for part in parts])
    return lambda slope: variances[:, slopes.index(slope)].astype(np.float64)


def matrix_rig(matrix: Matrix) -> Rig:
    if not matrix.operator.orthogonal:
        return DenseRig(matrix)
    basis, showing = matrix.operator.orthogonal
    if showing is None:
        return GroupedRig(matrix.sums, matrix.lengths, matrix.lengths[:, None, None], _variances_of(basis))
    lengths = matrix.lengths.reshape(showing.on_mean.shape)
    in_units = Showing(showing.on_mean * lengths, showing.on_own * lengths[..., None])
    return RecognisedRig(in_units, math.prod(matrix.shape), _variances_of(basis))


def transform_rig(named: Patterns, shape: Sides, groups: int) -> Rig:
    operator = named.operator(shape, groups)
    return ShownRig(named.showing(shape, groups), math.prod(operator.shape), operator.variances)


class OperatorRig(GroupedRig):
    """Any operator on planes of `shape`, whose rows are about as long as 1. Its measurements are stored as they are."""

    def __init__(self, operator: Operator, shape: Sides) -> None:
        self.operator, self.shape = operator, shape
        flat = operator.sense(np.ones((1, *shape), np.float32))[0]
        self.flat, ones = flat.reshape(len(flat), -1).astype(np.float64), np.ones(len(flat))
        super().__init__(np.median(self.flat, 1), ones, ones[:, None, None], self._probed)

    def _probed(self, slope: float) -> np.ndarray:
        operator, shape = self.operator, self.shape
        if isinstance(operator, Mixing):
            by_band = np.array([usual_spectrum()[band].mean() for band in BANDS], np.float64) ** (slope / PHOTO_SLOPE)
            return np.repeat(np.tile(by_band, len(operator.counts)), operator.counts.ravel())
        if isinstance(operator, GridOperator) and operator.grid.stride:
            shape = operator.grid.padded(_PROBED_SIDE, _PROBED_SIDE)
        random, gains = np.random.default_rng(0), np.sqrt(cosine_powers(shape, slope))
        scenes = (filtered(random.standard_normal(gains.size, np.float32), gains) for _ in range(_PROBES))
        powers = (np.square(operator.sense(scene.reshape(1, *shape))[0]).mean((1, 2)) for scene in scenes)
        variances = sum(powers, np.zeros(len(self.sums))) / _PROBES
        # Rows that differ only by the luck of the probes would look like a scene under noise.
        low, high = np.percentile(variances, (5, 95))
        return variances if high > _LUCK_OF_PROBES * low else np.full_like(variances, variances.mean())

    def stored(self, y: np.ndarray, weights: np.ndarray, means: Callable[[], np.ndarray]) -> Stored:
        return Stored(y, weights, self.flat)
