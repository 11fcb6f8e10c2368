"""What a sensor's readings show of their own noise, of a drifting lamp, of a dark level, and of their patterns.

All of it comes from one model: a Gaussian scene whose power falls with frequency, plus white noise, fitted by
marginal likelihood. A misfit is the negative logarithm of that likelihood, so differences between them are evidence.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legval, legvander

from ccs_cli.lab.rig import MIDDLE_SLOPE, WHITE, Directions, Rig

_EVIDENCE_FOR_NOISE, _EVIDENCE_FOR_PHOTO = 3.0, 3.0
_EVIDENCE_FOR_DARK, _EVIDENCE_FOR_DRIFT, _EVIDENCE_PER_TERM = 10.0, 8.0, 2.0
_LOG_FLOORS = np.arange(-32.0, 5.0, 2.0)  # the noise's variance over the largest gain
_LOG_STEPS = np.linspace(-2, 2, 17)
_DRIFT_TERMS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48  # Legendre polynomials in time
_READINGS_PER_TERM = 12
_MEAN_LIGHT = 2.0  # a pattern's sum over its length, from which drift shows
_MOST_DRIFT, _MOST_DOUBT = 0.5, 0.005  # of the lamp's mean, and the standard error that its estimate may have
_NEGLIGIBLE = 1e-6  # of the readings
_MOST_CELLS, _CALM_SHARE = 64, 4  # that are looked at; noise shows best in the calmest one in four
_FEWEST_READINGS = 8
_USUAL_MEAN = 1.5  # of a scene, over its standard deviation
_READINGS_PER_PIXEL, _MOST_BRIGHT_PIXELS = 8, 64  # of a sparse scene
_POINTS = 0.1  # the most that its pixels leave unforetold
_TINY = 1e-300

_BULK, _BULK_LEVELS = (0.5, 99.5), 220  # these percentiles of a scene are so many grey levels apart, as in a photo
_MOST_OVER_BULK = 4  # the whole of a scene, over that
_MOST_SIGMA = 14.0  # grey levels; a noisier scene gets less contrast, since decoders know no more noise
_LEAST_CONTRAST = 1e-4  # of a scene's mean; float32 resolves little less


def _regress(regressors: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """The least-squares coefficients, and the squared error."""
    norms = np.linalg.norm(regressors, axis=0) + _TINY
    coefficients = np.linalg.lstsq(regressors / norms, y, 1e-10)[0] / norms[:, None]
    return coefficients, float(np.square(y - regressors @ coefficients).sum()) + _TINY


class Fit(NamedTuple):
    misfit: float
    noise: float  # the sigma of a reading of weight 1; 0 if nothing shows any
    spread: np.ndarray  # the variance of each direction, up to a factor
    directions: Directions

    def whitened(self, y: np.ndarray) -> np.ndarray:
        return self.directions.turn(y) / np.sqrt(self.spread)[:, None]


def _fit(directions: Directions, regressors: np.ndarray, y: np.ndarray) -> Fit:
    """All cells are taken as one, whose power is their mean: they differ too much to be pooled as evidence."""
    gains, counts, turn = directions
    regressors, y, top = turn(regressors), turn(y), gains.max() or 1.0
    freedom = max(counts.sum() - regressors.shape[1], 1)
    unit_regressors = regressors / (np.linalg.norm(regressors, axis=0) + _TINY)
    rank = np.linalg.matrix_rank(unit_regressors, 1e-8)
    columns = np.asfortranarray(np.hstack([unit_regressors, y]))

    def at(log_floor: float) -> Fit:
        floor = top * np.exp(log_floor)
        spread = gains + floor
        # The triangle of a QR decomposition has the same lengths and angles as its many rows.
        triangle = np.asarray(np.linalg.qr(columns / np.sqrt(spread)[:, None], "r"))
        whitened, readings = np.hsplit(triangle, [regressors.shape[1]])
        scale = _regress(whitened, readings)[1] / y.shape[1] / freedom
        # A direction that the regressors explain says nothing, however small its variance.
        explained = np.linalg.svd(whitened, compute_uv=False)
        volume = counts @ np.log(spread) + 2 * np.log(explained[:rank]).sum()
        misfit = ((counts.sum() - rank) * np.log(scale) + volume) / 2
        return Fit(misfit, float(np.sqrt(scale * floor)), spread, directions)

    coarse = list(map(at, _LOG_FLOORS))
    around = _LOG_FLOORS[np.argmin([fit.misfit for fit in coarse])]
    best = min(map(at, around + _LOG_STEPS), key=lambda fit: fit.misfit)
    return best if coarse[0].misfit - best.misfit > _EVIDENCE_FOR_NOISE else best._replace(noise=0.0)


def _evenly(indices: np.ndarray) -> np.ndarray:
    return indices[:: -(-len(indices) // _MOST_CELLS)]


class Analysis:
    """Of one frame. `y` and `weights` are (M, cells), with 0 in both for a reading that was not taken."""

    def __init__(self, rig: Rig, y: np.ndarray, weights: np.ndarray) -> None:
        self.rig, self.y, self.drift, self.dark = rig, y, 0.0, 0.0
        self.taken = weights > 0
        # The model has one set of weights, so it looks at the cells that took what the fullest one took.
        rows = self.taken[:, self.taken.sum(0).argmax()]
        self.cells = np.flatnonzero(self.taken[rows].all(0))
        # A pattern that shows nothing, and reads exactly that, has no noise like the others'.
        rows = rows & ((rig.lengths > 0) | y.any(1))
        self.weights = np.zeros(len(y))
        self.weights[rows] = np.mean(weights[np.ix_(rows, self.cells)] ** -2.0, 1) ** -0.5
        self._flat = np.stack([rig.sums, np.ones(len(y))], 1)
        self._is_telling = int(rows.sum()) >= _FEWEST_READINGS

    def _fitted(self, cells: np.ndarray, slopes: tuple[float, ...]) -> Fit:
        fits = (_fit(self.rig.directions(self.weights, slope), self._flat, self.y[:, cells]) for slope in slopes)
        return min(fits, key=lambda fit: fit.misfit)

    def steadied(self) -> None:
        """Removes the drift and the dark level that the readings show. Both are common to all cells."""
        if not self._is_telling:
            return
        sums, time = self.rig.sums, np.linspace(-1, 1, len(self.y))
        is_lit = np.mean(np.abs(sums) > _MEAN_LIGHT * self.rig.lengths) > 0.25
        count = np.count_nonzero(self.weights)
        choices = [0, *(terms for terms in _DRIFT_TERMS if is_lit and terms * _READINGS_PER_TERM <= count)]
        # The dark level, the scene's mean, and the lamp's terms times that.
        regressors = np.column_stack([np.ones(len(sums)), legvander(time, choices[-1])])
        regressors[:, 1:] *= sums[:, None]
        y = self.y[:, self.cells].mean(1, keepdims=True)
        fit = _fit(self.rig.directions(self.weights, MIDDLE_SLOPE), regressors, y)
        triangle = np.asarray(np.linalg.qr(np.column_stack([fit.whitened(regressors), fit.whitened(y)]), "r"))
        freedom = fit.directions.counts.sum() - regressors.shape[1]

        def cost(has_dark: bool, terms: int) -> tuple[float, float, np.ndarray]:
            """With the dark level and the lamp's terms that go with it."""
            used = triangle[:, 1 - has_dark : 2 + terms]
            found, error = _regress(used, triangle[:, -1:])
            dark, (mean, *others) = found[0, 0] * has_dark, found[int(has_dark) :, 0]
            lamp = np.array([1, *np.divide(others, mean or np.inf)])
            if terms:
                variances = np.square(np.linalg.pinv(used)[-terms:]).sum(1) * error / freedom
                doubt = np.sqrt(variances @ (1 / (2 * np.arange(1, terms + 1) + 1)))
                if doubt > _MOST_DOUBT * abs(mean) or np.abs(legval(np.linspace(-1, 1), lamp) - 1).max() > _MOST_DRIFT:
                    return np.inf, 0, lamp
            price = has_dark * _EVIDENCE_FOR_DARK + bool(terms) * _EVIDENCE_FOR_DRIFT + terms * _EVIDENCE_PER_TERM
            return freedom / 2 * np.log(error) + price, dark, lamp

        _, dark, terms = min((cost(dark, terms) for dark in (False, True) for terms in choices), key=lambda c: c[0])
        lamp = legval(time, terms)
        drift = float(np.abs(lamp - 1).max())
        if max(drift, abs(dark) / (np.abs(y).max() + _TINY)) > _NEGLIGIBLE:
            self.y, self.drift, self.dark = (self.y - dark) / lamp[:, None] * self.taken, drift, float(dark)

    @cached_property
    def as_photo(self) -> Fit:
        return self._fitted(_evenly(self.cells), self.rig.slopes)

    @cached_property
    def _as_white(self) -> Fit:
        return self._fitted(_evenly(self.cells), (WHITE,))

    @property
    def is_white(self) -> bool:
        """Whether the scene's power need not fall with frequency."""
        return bool(self._as_white.misfit < self.as_photo.misfit + _EVIDENCE_FOR_PHOTO)

    @property
    def strongest(self) -> np.ndarray:
        """The readings of the cell in which they vary most."""
        y = self.y[self.weights > 0]
        return y[:, self.cells[y[:, self.cells].std(0).argmax()]]

    def shows_points(self, rows: np.ndarray) -> bool:
        """Whether the scene is a few bright pixels on a flat ground, and little else."""
        return self._is_telling and self.is_white and unforetold(rows[self.weights > 0], self.strongest) < _POINTS

    @cached_property
    def _as_noise(self) -> float:
        """The misfit of a constant plus noise, as if the readings had nothing to do with the patterns."""
        directions = self.as_photo.directions
        nothing = directions._replace(gains=0 * directions.gains)
        return _fit(nothing, self._flat[:, 1:], self.y[:, _evenly(self.cells)]).misfit

    @property
    def evidence(self) -> float:
        """That the readings are of a scene under these patterns."""
        return self._as_noise - self.as_photo.misfit

    @property
    def usual_evidence(self) -> float:
        """About what a photograph would give."""
        gains, counts, turn = self.as_photo.directions
        spread = gains + np.median(gains[gains > 0]) / 10
        of_mean = _regress(turn(self._flat[:, 1:]), _USUAL_MEAN * turn(self._flat[:, :1]))[1]
        return float(counts.sum() * np.log((counts @ spread + of_mean) / counts.sum()) - counts @ np.log(spread)) / 2

    def noise(self) -> float:
        """The sigma of a reading of weight 1. Where it cannot be told from fine detail, it is 0."""
        if not ((self._is_telling and self.as_photo.noise) or len(self.cells) >= _CALM_SHARE):
            return 0.0
        if self.is_white:  # such as stars, which are no noise
            return self._as_white.noise
        if len(self.cells) < _CALM_SHARE:
            return self.as_photo.noise
        flat, y = (self.weights[:, None] * each for each in (self._flat, self.y[:, self.cells]))
        by_contrast = self.cells[np.square(y - flat @ _regress(flat, y)[0]).sum(0).argsort()]
        return self._fitted(_evenly(by_contrast[: len(self.cells) // _CALM_SHARE]), self.rig.slopes).noise

    def means(self) -> np.ndarray:
        """Of each cell."""
        sums, fit = self.rig.sums[:, None], self.as_photo
        means = _regress(fit.whitened(sums), fit.whitened(self.y))[0][0]
        for cell in np.setdiff1d(np.flatnonzero(self.taken.any(0)), self.cells):
            own = fit._replace(directions=self.rig.directions(self.weights * self.taken[:, cell], MIDDLE_SLOPE))
            own = _fit(own.directions, sums, self.y[:, [cell]])
            means[cell] = _regress(own.whitened(sums), own.whitened(self.y[:, [cell]]))[0].item()
        return means


def unforetold(rows: np.ndarray, y: np.ndarray) -> float:
    """The share of their squared error that some readings keep, once matching pursuit has fitted the others."""
    held_out = np.arange(len(y)) % 4 == 3
    flat = np.stack([rows.sum(1), np.ones(len(y))], 1)
    known, errors = rows[~held_out] - rows[~held_out].mean(0), []
    chosen: list[int] = []
    norms = np.linalg.norm(known, axis=0).astype(np.float64) + _TINY
    for _ in range(min(len(y) // _READINGS_PER_PIXEL, _MOST_BRIGHT_PIXELS) + 1):
        regressors = np.column_stack([flat, rows.take(chosen, 1)])
        residual = y - regressors @ _regress(regressors[~held_out], y[~held_out, None])[0][:, 0]
        errors.append(np.square(residual[held_out]).sum())
        chosen.append(int(np.argmax(np.abs(residual[~held_out].astype(known.dtype) @ known) / norms)))
    return float(min(errors) / errors[0]) if errors[0] else 1.0


Range = tuple[float, float]


def working_range(values: np.ndarray, sums: np.ndarray, sigma: float, linear: Callable[[Range], np.ndarray]) -> Range:
    """The black and white that give a scene the contrast of a photograph, which is what decoders know.

    `values` are measurements by unit rows, `sigma` their noise, and `sums` theirs of ones. `linear` is the initial
    image in grey levels, for any range.
    """
    mean = float(values @ sums / (sums @ sums)) if sums @ sums > _NEGLIGIBLE else 0.0
    reach = max(2 * float(np.sqrt(np.mean((values - mean * sums) ** 2))), _LEAST_CONTRAST * abs(mean)) or 1.0
    scene = mean + reach * (linear((mean - reach, mean + reach)).astype(np.float64) / 127.5 - 1)
    low, high = np.nanpercentile(scene, _BULK)
    middle, whole = (low + high) / 2, np.nanmax(scene) - np.nanmin(scene)
    reach = max(high - low, whole / _MOST_OVER_BULK, _LEAST_CONTRAST * max(abs(middle), reach)) * 127.5 / _BULK_LEVELS
    reach = max(reach, sigma * 127.5 / _MOST_SIGMA)
    return float(middle - reach), float(middle + reach)
