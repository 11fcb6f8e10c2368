"""Faults of the light over time: a dark level, which adds to the readings, and hum and drift.

Hum and drift change the lamp, and so multiply the readings. The three are fitted together, as a sum
of terms whose removal makes the picture calmest; or the totals, if the patterns come in groups.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from ccs_cli.lab.robust import robust_sigma, running_median
from ccs_cli.lab.structure import CHANCE, Excerpt, local_energy, roughness

# The constants of this file were chosen with tests/simulation.py.

# The evidence that each fitted number needs, on top of CHANCE for the fault as a whole.
EVIDENCE_PER_TERM = 3.0
# Hum and drift must each lower the roughness of a picture by this much, in nats per pixel.
_LEAST_GAIN = 0.02
# Totals also vary with the pattern, so a fault must lower theirs by more: to half their variance.
LEAST_GAIN_OF_TOTALS = 0.35
# The degrees of the Legendre polynomials in time that may describe drift.
_DRIFT_DEGREES = 0, 1, 2, 4, 6, 8, 12, 16
# Each degree needs so many groups of readings.
_GROUPS_PER_DEGREE = 12
# A fault below this share of the light is ignored.
_LEAST_CHANGE = 1e-3
# Hum or drift above this share of the light is not believed.
_MOST_CHANGE = 0.5
# Under Walsh and Fourier patterns, these faults look like a bright spot in a corner. One that is
# more than this share of the light must exceed the scene's range so many times, or it may be real.
_SMALL_FAULT = 0.04
_OUT_OF_RANGE = 2.0
# The greys of phase steps are wrong by up to about this share of the light, if shown in 8 bits.
_GREY_ERROR = 5e-3
# A dark level within this many sigmas of 0 is only the noise of the first reading.
_DARK_SIGMAS = 5.0

# Hum has at least so many cycles. What is slower is drift.
_FEWEST_CYCLES = 6
# Its tone has this many times the median power of the periodogram.
_HUM_POWER = 20.0
# The periodogram has so many frequencies for each reading.
_OVERSAMPLING = 16
# Its input is clipped at so many sigmas, so that a few strong coefficients do not swamp it.
_CLIP_SIGMAS = 3.0

# Rounds of reweighted least squares that minimise roughness.
_ROUNDS = 4
# Their ridge, as a share of the Gram matrix's trace.
_RIDGE = 1e-12
# To bound its time, the fit looks at only so many pixels a side.
_FIT_SIDE = 256
# To bound its memory, it takes frames in batches of so many numbers.
_NUMBERS_AT_ONCE = 1 << 22

# Where each fault's terms lie among all.
_DARK = 0
_HUM = slice(1, 5)
_DRIFT = slice(5, None)


class Light(NamedTuple):
    """What was found in each frame. Readings are (y - dark) / (1 + hum + drift)."""

    dark: np.ndarray  # (frames, 1)
    hum: np.ndarray  # (frames, readings or 1)
    drift: np.ndarray  # likewise
    period: float = 0.0  # of the hum, in readings

    def removed_from(self, y: np.ndarray) -> np.ndarray:
        """Arranged readings as they would have been without these faults."""
        return (y - self.dark[:, None]) / (1 + self.hum + self.drift)[:, None]


def _hum_frequency(excerpt: Excerpt, y: np.ndarray) -> float:
    """The cycles per reading of the strongest tone in the residuals, or 0 if none stands out."""
    residuals = excerpt.rig.residuals(y).sum(1)
    residuals -= running_median(residuals, residuals.shape[1] // _FEWEST_CYCLES // 2)  # drift
    limit = _CLIP_SIGMAS * robust_sigma(residuals)
    length, lowest = _OVERSAMPLING * residuals.shape[1], _OVERSAMPLING * _FEWEST_CYCLES
    spectra = np.fft.rfft(residuals.clip(-limit, limit), length)[:, lowest:]
    power, frequencies = np.square(np.abs(spectra)).sum(0), np.fft.rfftfreq(length)[lowest:]
    stands_out = power.max() > _HUM_POWER * np.median(power)
    return float(frequencies[power.argmax()]) / excerpt.rig.group if stands_out else 0.0


def _solve(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Solves n normal equations. A term that changes nothing gets an amount of 0."""
    ridge = _RIDGE * np.einsum("nii->n", gram)[:, None, None] + np.finfo(float).tiny
    return np.linalg.solve(gram + ridge * np.eye(gram.shape[1]), moments)[..., 0]


def _normal_equations(signals: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The equations for the amounts of `terms` whose removal makes each of n `signals` calmest.

    Both are as `Excerpt.unevenness` gives them. The result is (n, terms, terms) and (n, terms, 1).
    """
    flat_terms, weights = terms.reshape(len(terms), -1), np.ones(signals.shape)
    for _ in range(_ROUNDS):
        weighted = weights.reshape(len(signals), 1, -1) * flat_terms
        gram, moments = weighted @ flat_terms.T, weighted @ signals.reshape(len(signals), -1, 1)
        rest = signals - np.tensordot(_solve(gram, moments), terms, 1)
        weights[:] = 1 / local_energy(rest)[:, None]
    return gram, moments


class _Terms:
    """The terms that may disturb an excerpt's readings `y`.

    `waves` is each term's course in time, and `terms` what it adds to the readings.
    """

    def __init__(self, excerpt: Excerpt, y: np.ndarray) -> None:
        rig, count = excerpt.rig, y.shape[2]
        sees_lamp = rig.is_lit or rig.group > 1
        highest = count // rig.group // _GROUPS_PER_DEGREE if sees_lamp else 0
        self.excerpt = excerpt
        self.degrees = [degree for degree in _DRIFT_DEGREES if degree <= highest]
        self.frequency = _hum_frequency(excerpt, y) if sees_lamp else 0.0
        time, phase = np.linspace(-1, 1, count), 2 * np.pi * self.frequency * np.arange(count)
        # The two tones that grow with time make up for a small error of the frequency.
        tones = np.cos(phase), np.sin(phase), time * np.cos(phase), time * np.sin(phase)
        polynomials = legvander(time, self.degrees[-1]).T
        self.waves = np.vstack([polynomials[0], *tones, polynomials[1:]])
        brightness = np.abs(rig.brightness(y)).mean(0) + np.finfo(float).tiny
        self.terms = self.waves[:, None] * (brightness / brightness.mean() * rig.sums)
        self.terms[_DARK] = rig.usual_length

    def _signals(self, y: np.ndarray) -> np.ndarray:
        """The unevenness of `y`. Of a large picture it keeps the corners, where faults show."""
        signals = self.excerpt.unevenness(y)
        for axis in (2, 3):
            if signals.shape[axis] > _FIT_SIDE and self.excerpt.rig.group == 1:
                signals = signals.take(np.arange(-_FIT_SIDE // 2, _FIT_SIDE // 2), axis)
        return signals.astype(np.float64)

    def _choices(self) -> tuple[np.ndarray, np.ndarray]:
        """Every combination of faults as a mask of the terms, and the gain that it must bring."""
        is_grouped, freedom = self.excerpt.rig.group > 1, self.excerpt.freedom_of_unevenness
        least_gain = LEAST_GAIN_OF_TOTALS if is_grouped else _LEAST_GAIN
        masks, prices = [], []
        # Totals cannot tell a dark level from the mean.
        options = self.degrees, range(1 + bool(self.frequency)), range(2 - is_grouped)
        for degree, has_hum, has_dark in product(*options):
            mask = np.zeros(len(self.terms), bool)
            mask[_DARK], mask[_HUM], mask[_DRIFT][:degree] = has_dark, has_hum, True
            of_lamp = has_hum + bool(degree)
            evidence = CHANCE * (of_lamp + has_dark) + EVIDENCE_PER_TERM * mask.sum()
            masks.append(mask)
            prices.append(evidence / freedom + least_gain * of_lamp)
        return np.array(masks), np.array(prices)

    def amounts(self, y: np.ndarray) -> np.ndarray:
        """How much of each term the readings `y` hold, (frames, terms), in the scene's units.

        The excerpt decides which terms bring the gain that they must. The others get 0.
        """
        excerpt, (masks, prices) = self.excerpt, self._choices()
        amounts, used = np.zeros((len(y), len(self.terms))), np.flatnonzero(masks.any(0))
        if not len(used):
            return amounts
        terms = self._signals(self.terms[used] * excerpt.unit)
        signals = self._signals(excerpt.of(y))
        gram, moments = _normal_equations(signals, terms)

        def roughness_without(mask: np.ndarray) -> float:
            found = _solve(gram[:, mask][:, :, mask], moments[:, mask])
            return roughness(signals - np.tensordot(found, terms[mask], 1)).mean()

        best = masks[np.argmin(prices + [roughness_without(mask) for mask in masks[:, used]]), used]
        step = max(_NUMBERS_AT_ONCE // terms.size, 1)
        for first in range(0, len(y) if best.any() else 0, step):
            signals = self._signals(y[first : first + step, excerpt.blocks])
            found = _solve(*_normal_equations(signals, terms[best]))
            amounts[first : first + step, used[best]] = found * excerpt.unit
        return amounts


def _dark_of_first_group(excerpt: Excerpt, y: np.ndarray) -> np.ndarray:
    """Each frame's dark level, (frames, 1), from a first group of flat patterns, or else 0.

    It is what those would read with no light. It counts only if the group's total is like the next.
    """
    rig = excerpt.rig
    sums = rig.sums[: rig.group]
    if not (rig.starts_flat and np.ptp(sums)):
        return np.zeros((len(y), 1))
    intercept = np.linalg.pinv(np.column_stack([np.ones(rig.group), sums]))[0]
    darks, steps = y[..., : rig.group] @ intercept, np.diff(rig.residuals(y))
    least = _DARK_SIGMAS * robust_sigma(steps)[..., 0]
    least += (_LEAST_CHANGE if rig.group == 2 else _GREY_ERROR) * np.abs(y).max()
    is_real = (np.abs(darks) > least) & (np.abs(steps[..., 0]) < least + np.abs(darks) / 2)
    return darks.mean(1, keepdims=True) * (is_real.mean(1, keepdims=True) > 0.5)


def _is_believable(excerpt: Excerpt, y: np.ndarray, light: Light) -> bool:
    """Whether removing the light's faults helps the picture, and takes none of the scene away."""
    before, after = excerpt.of(y), excerpt.of(light.removed_from(y))
    gain = (excerpt.roughness(before) - excerpt.roughness(after)).mean()
    if excerpt.rig.group > 1:  # drift hardly changes such a picture, and the totals have shown it
        return bool(gain > 0 or not light.hum.any())
    old, new = excerpt.pictures(before), excerpt.pictures(after)
    is_small = np.abs(after - before).max() < _SMALL_FAULT * np.abs(after.mean())
    is_large = np.nanmax(np.abs(new - old)) > _OUT_OF_RANGE * (np.nanmax(new) - np.nanmin(new))
    may_be_scene = excerpt.rig.starts_flat and not (is_small or is_large)
    return bool(gain * excerpt.freedom > CHANCE and not may_be_scene)


def find_light(excerpt: Excerpt, y: np.ndarray) -> Light:
    """The faults of the light that all the readings `y` show. They have no gaps."""
    rig, dark = excerpt.rig, _dark_of_first_group(excerpt, y)
    only_dark = Light(dark, 0 * dark, 0 * dark)
    fit = _Terms(excerpt, excerpt.of(y) - dark[excerpt.frames, None])
    amounts = fit.amounts(y - dark[:, None])
    if not amounts.any():
        return only_dark
    dark = dark + amounts[:, [_DARK]] * rig.usual_length
    brightness = (y[:, excerpt.blocks].mean((1, 2))[:, None] - dark) / (rig.sums.mean() or np.inf)
    shares = amounts / np.where(brightness, brightness, np.inf)

    def wave(fault: slice) -> np.ndarray:
        values = shares[:, fault] @ fit.waves[fault]
        size = np.abs(values).max(1, keepdims=True)
        return values * ((size > _LEAST_CHANGE) & (size < _MOST_CHANGE))

    light = Light(dark, wave(_HUM), wave(_DRIFT), 1 / (fit.frequency or np.inf))
    return light if _is_believable(excerpt, y, light) else only_dark


def noticeable_dark(excerpt: Excerpt, y: np.ndarray, light: Light) -> np.ndarray:
    """Each frame's dark level, or 0 where that may be only the noise of the first reading."""
    noise = robust_sigma(np.diff(excerpt.rig.residuals(excerpt.of(y)))).mean()
    dark = light.dark[:, 0]
    return dark * (np.abs(dark) > _DARK_SIGMAS * noise * excerpt.rig.starts_flat)
