"""Faults of the light over time: a dark level, which adds to the readings, and hum and drift.

Hum and drift change the lamp, and so multiply the readings. The three are fitted together, as a sum
of terms whose removal makes the picture calmest; or the totals, if the patterns come in groups.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from ccs_cli.lab.robust import robust_sigma, running_median
from ccs_cli.lab.structure import CHANCE, Sample, local_energy, roughness

# The constants of this file were chosen with tests/simulation.py.

# The evidence that each fitted number needs, on top of CHANCE for the fault as a whole.
EVIDENCE_PER_TERM = 3.0
# Hum and drift must each lower the roughness of a picture by this much, in nats per pixel.
_LEAST_GAIN = 0.02
# Totals also vary with the pattern, so a fault must lower theirs by more: to half their variance.
LEAST_GAIN_OF_TOTALS = 0.35
# The degrees of the Legendre polynomials in time that may describe drift.
_DRIFT_DEGREES = 0, 1, 2, 4, 6, 8, 12, 16
_GROUPS_PER_DEGREE = 12
# A fault below this share of the light is ignored, and one of the lamp above that is not believed.
_LEAST_CHANGE = 1e-3
_MOST_CHANGE = 0.5
# Under Walsh and Fourier patterns, these faults look like a bright spot in a corner. One that is
# more than this share of the light must exceed the scene's range so many times, or it may be real.
_SMALL_FAULT = 0.04
_OUT_OF_RANGE = 2.0
# The greys of phase steps are wrong by up to about this share of the light, if shown in 8 bits.
_GREY_ERROR = 5e-3
# A dark level within this many sigmas of 0 is only the noise of the first reading.
_DARK_SIGMAS = 5.0

# Hum has at least so many cycles, and this many times the median power of the periodogram.
_FEWEST_CYCLES = 6
_HUM_POWER = 20.0
# The periodogram has so many frequencies for each reading, and clips its input at so many sigmas.
_OVERSAMPLING = 16
_CLIP_SIGMAS = 3.0

# Rounds of reweighted least squares that minimise roughness, and their relative ridge.
_ROUNDS = 4
_RIDGE = 1e-12
# To bound time and memory, the fit looks at this side of a picture, and so many numbers at once.
_FIT_SIDE = 256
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
        return (y - self.dark[:, None]) / (1 + self.hum + self.drift)[:, None]


def _hum_frequency(sample: Sample, y: np.ndarray) -> float:
    """The cycles per reading of the strongest tone in the residuals, or 0 if none stands out."""
    residuals = sample.rig.residuals(y).sum(1)
    residuals -= running_median(residuals, residuals.shape[1] // _FEWEST_CYCLES // 2)  # drift
    limit = _CLIP_SIGMAS * robust_sigma(residuals)
    length, lowest = _OVERSAMPLING * residuals.shape[1], _OVERSAMPLING * _FEWEST_CYCLES
    spectra = np.fft.rfft(residuals.clip(-limit, limit), length)[:, lowest:]
    power, frequencies = np.square(np.abs(spectra)).sum(0), np.fft.rfftfreq(length)[lowest:]
    stands_out = power.max() > _HUM_POWER * np.median(power)
    return float(frequencies[power.argmax()]) / sample.rig.group if stands_out else 0.0


def _solve(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Solves n normal equations. A term that changes nothing gets an amount of 0."""
    ridge = _RIDGE * np.einsum("nii->n", gram)[:, None, None] + np.finfo(float).tiny
    return np.linalg.solve(gram + ridge * np.eye(gram.shape[1]), moments)[..., 0]


def _normal_equations(signals: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those for the amounts of the `terms` whose removal makes each of n `signals` calmest.

    Both are as `Sample.unevenness` gives them. The result is (n, terms, terms) and (n, terms, 1).
    """
    flat_terms, weights = terms.reshape(len(terms), -1), np.ones(signals.shape)
    for _ in range(_ROUNDS):
        weighted = weights.reshape(len(signals), 1, -1) * flat_terms
        gram, moments = weighted @ flat_terms.T, weighted @ signals.reshape(len(signals), -1, 1)
        rest = signals - np.tensordot(_solve(gram, moments), terms, 1)
        weights[:] = 1 / local_energy(rest)[:, None]
    return gram, moments


class _Model:
    """The terms that may disturb a sample's readings `y`."""

    def __init__(self, sample: Sample, y: np.ndarray) -> None:
        rig, count = sample.rig, y.shape[2]
        sees_lamp = rig.is_lit or rig.group > 1
        highest = sees_lamp * count // rig.group // _GROUPS_PER_DEGREE
        self.sample = sample
        self.degrees = [degree for degree in _DRIFT_DEGREES if degree <= highest]
        self.frequency = _hum_frequency(sample, y) if sees_lamp else 0.0
        time, phase = np.linspace(-1, 1, count), 2 * np.pi * self.frequency * np.arange(count)
        # The two tones that grow with time make up for a small error of the frequency.
        tones = np.cos(phase), np.sin(phase), time * np.cos(phase), time * np.sin(phase)
        polynomials = legvander(time, self.degrees[-1]).T
        self.waves = np.vstack([polynomials[0], *tones, polynomials[1:]])
        brightness = np.abs(rig.brightness(y)).mean(0) + np.finfo(float).tiny
        self.terms = self.waves[:, None] * (brightness / brightness.mean() * rig.sums)
        self.terms[_DARK] = rig.usual_length

    def _signals(self, y: np.ndarray) -> np.ndarray:
        """Of a large picture only the corners, where faults of ordered patterns gather."""
        signals = self.sample.unevenness(y)
        for axis in (2, 3):
            if signals.shape[axis] > _FIT_SIDE and self.sample.rig.group == 1:
                signals = signals.take(np.arange(-_FIT_SIDE // 2, _FIT_SIDE // 2), axis)
        return signals.astype(np.float64)

    def _choices(self) -> tuple[np.ndarray, np.ndarray]:
        """Every combination of faults as a mask of the terms, and the gain that it must bring."""
        is_grouped, freedom = self.sample.rig.group > 1, self.sample.freedom_of_unevenness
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
        """Of each term in each frame of the readings `y`, (frames, terms), in the scene's units.

        The sample decides which terms are worth their price. The others get 0.
        """
        sample, (masks, prices) = self.sample, self._choices()
        amounts, used = np.zeros((len(y), len(self.terms))), np.flatnonzero(masks.any(0))
        if not len(used):
            return amounts
        terms, signals = self._signals(self.terms[used] * sample.unit), self._signals(sample.of(y))
        gram, moments = _normal_equations(signals, terms)

        def roughness_without(mask: np.ndarray) -> float:
            found = _solve(gram[:, mask][:, :, mask], moments[:, mask])
            return roughness(signals - np.tensordot(found, terms[mask], 1)).mean()

        best = masks[np.argmin(prices + [roughness_without(mask) for mask in masks[:, used]]), used]
        step = max(_NUMBERS_AT_ONCE // terms.size, 1)
        for first in range(0, len(y) if best.any() else 0, step):
            signals = self._signals(y[first : first + step, sample.blocks])
            found = _solve(*_normal_equations(signals, terms[best]))
            amounts[first : first + step, used[best]] = found * sample.unit
        return amounts


def _dark_of_first_group(sample: Sample, y: np.ndarray) -> np.ndarray:
    """Of each frame, (frames, 1). Flat patterns that differ tell it, if their total is right."""
    rig = sample.rig
    sums = rig.sums[: rig.group]
    if not (rig.starts_flat and np.ptp(sums)):
        return np.zeros((len(y), 1))
    intercept = np.linalg.pinv(np.column_stack([np.ones(rig.group), sums]))[0]
    darks, steps = y[..., : rig.group] @ intercept, np.diff(rig.residuals(y))
    least = _DARK_SIGMAS * robust_sigma(steps)[..., 0]
    least += (_LEAST_CHANGE if rig.group == 2 else _GREY_ERROR) * np.abs(y).max()
    is_real = (np.abs(darks) > least) & (np.abs(steps[..., 0]) < least + np.abs(darks) / 2)
    return darks.mean(1, keepdims=True) * (is_real.mean(1, keepdims=True) > 0.5)


def _is_believable(sample: Sample, y: np.ndarray, light: Light) -> bool:
    """Whether removing the light's faults helps the picture, and takes none of the scene away."""
    before, after = sample.of(y), sample.of(light.removed_from(y))
    gain = (sample.roughness(before) - sample.roughness(after)).mean()
    if sample.rig.group > 1:  # drift hardly changes such a picture, and the totals have shown it
        return bool(gain > 0 or not light.hum.any())
    old, new = sample.pictures(before), sample.pictures(after)
    is_small = np.abs(after - before).max() < _SMALL_FAULT * np.abs(after.mean())
    is_large = np.nanmax(np.abs(new - old)) > _OUT_OF_RANGE * (np.nanmax(new) - np.nanmin(new))
    may_be_scene = sample.rig.starts_flat and not (is_small or is_large)
    return bool(gain * sample.freedom > CHANCE and not may_be_scene)


def find_light(sample: Sample, y: np.ndarray) -> Light:
    """The faults of the light that all the readings `y` show. They have no gaps."""
    rig, dark = sample.rig, _dark_of_first_group(sample, y)
    steady = Light(dark, 0 * dark, 0 * dark)
    model = _Model(sample, sample.of(y) - dark[sample.frames, None])
    amounts = model.amounts(y - dark[:, None])
    if not amounts.any():
        return steady
    dark = dark + amounts[:, [_DARK]] * rig.usual_length
    brightness = (y[:, sample.blocks].mean((1, 2))[:, None] - dark) / (rig.sums.mean() or np.inf)
    shares = amounts / np.where(brightness, brightness, np.inf)

    def wave(fault: slice) -> np.ndarray:
        values = shares[:, fault] @ model.waves[fault]
        size = np.abs(values).max(1, keepdims=True)
        return values * ((size > _LEAST_CHANGE) & (size < _MOST_CHANGE))

    light = Light(dark, wave(_HUM), wave(_DRIFT), 1 / (model.frequency or np.inf))
    return light if _is_believable(sample, y, light) else steady


def noticeable_dark(sample: Sample, y: np.ndarray, light: Light) -> np.ndarray:
    """Each frame's dark level, or 0 where that may be only the noise of the first reading."""
    noise = robust_sigma(np.diff(sample.rig.residuals(sample.of(y)))).mean()
    return (light.dark * (np.abs(light.dark) > _DARK_SIGMAS * noise * sample.rig.starts_flat))[:, 0]
