"""Faults of a sensor, and their removal: a missed trigger, bad readings, and those of the light.

Each correction is only a proposal, and is kept if it makes the picture clearly calmer. Where the
patterns come in groups, their totals are evidence too, since they ought to be level.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from ccs_cli.lab.arranging import Places
from ccs_cli.lab.light import EVIDENCE_PER_TERM, LEAST_GAIN_OF_TOTALS, find_light, noticeable_dark
from ccs_cli.lab.robust import robust_sigma, running_median
from ccs_cli.lab.structure import CHANCE, Excerpt, roughness, starts_bright
from ccs_cli.operators.base import MEDIAN_OF_NORMAL

# The constants of this file were chosen with tests/simulation.py.

# With fewer groups of readings than this, nothing is corrected.
_FEWEST_GROUPS = 32

# A missed trigger is sought at so many places, and then again around the best, ever more closely.
_TRIGGER_PLACES = 6
# Pairs that are out of step lose half their power, so mending them may add this much roughness.
_MOST_NEW_ROUGHNESS = math.log(2) / 2
# A reading is strong if it has over this share of the energy of the strongest.
_STRONG = 0.5
# Of a grating's readings, under this share are strong,
_MOST_STRONG_READINGS = 0.1
# and those hold over this share of the energy. A beam's readings fade gradually instead.
_LEAST_STRONG_ENERGY = 0.99

# A reading is suspect if its residual is this many sigmas of those within _SPIKE_REACH groups.
_SPIKE_SIGMAS = 6.0
_SPIKE_REACH = 15
# Under Walsh patterns, a texture's strongest coefficients look like bad readings too. Without
# totals to confirm a fault, leaving readings out must halve the picture's local energy.
_LEAST_SPIKE_GAIN = math.log(2) / 2
# Nor are they bad if the suspects that stay hold this share of what is left, as in a grating.
_SPARSE_ENERGY = 0.95
# A residual below this share of the largest reading is rounding.
_ROUNDING = 1e-6
# In each block, so many suspects are tried, the worst first; or until so many in a row were good.
_MOST_SUSPECTS = 24
_MOST_CLEARED = 3


class Corrected(NamedTuple):
    """Arranged readings without the faults that were found. Those that were left out are NaN."""

    y: np.ndarray
    notices: tuple[str, ...] = ()
    lost: int | None = None  # the index of a reading that the detector missed
    drift: np.ndarray | float = 0.0  # of each frame: the lamp's largest relative change
    dark: np.ndarray | float = 0.0  # of each frame


def with_gap(y: np.ndarray, place: int | None) -> np.ndarray:
    """Puts NaN at a place in time, if any. The later readings move on, and the last is dropped."""
    return y if place is None else np.insert(y[..., :-1], place, np.nan, -1)


def _calmest_gap(excerpt: Excerpt, y: np.ndarray) -> tuple[int, float]:
    """The place at which a gap lowers the unevenness most, and by how much; by a coarse search."""

    def with_gap_at(place: int | None) -> float:
        return roughness(excerpt.unevenness(with_gap(y, place))).mean()

    as_given, gains = with_gap_at(None), dict[int, float]()
    low, high = 0, y.shape[2] - 1
    while True:
        spacing = math.ceil((high - low + 1) / _TRIGGER_PLACES)
        for place in sorted(set(range(low, high + 1, spacing)) - set(gains)):
            gains[place] = as_given - with_gap_at(place)
        best = max(gains, key=gains.__getitem__)
        if spacing == 1 or gains[best] * excerpt.freedom < CHANCE:
            return best, gains[best]
        low, high = max(best - spacing + 1, 0), min(best + spacing - 1, y.shape[2] - 1)


def _is_grating(excerpt: Excerpt, y: np.ndarray) -> bool:
    """Whether a few readings of about one size hold nearly all the detail of the scene."""
    energy = np.square(excerpt.rig.residuals(excerpt.rig.filled(y))).sum((0, 1))
    is_strong = energy > _STRONG * energy.max()
    are_few = is_strong.mean() < _MOST_STRONG_READINGS
    return bool(are_few and energy[is_strong].sum() > _LEAST_STRONG_ENERGY * energy.sum())


def _missed_trigger(excerpt: Excerpt, y: np.ndarray) -> int | None:
    """The index of the reading that was lost from the excerpt's readings `y`, if one was."""
    rig = excerpt.rig
    lacks_flat = rig.has_mean_in_first and not (starts_bright(y) or np.isnan(y[..., 0]).any())
    y = excerpt.without_flat(y)
    if lacks_flat:  # that points to the first reading, so less evidence is needed
        gain = (excerpt.roughness(y) - excerpt.roughness(with_gap(y, 0))).mean()
        if gain * excerpt.freedom > EVIDENCE_PER_TERM:
            return 0
    place, gain = _calmest_gap(excerpt, y)
    if gain * excerpt.freedom < CHANCE:
        return None
    # Totals cannot tell which member of a group was lost. Of places that tie, take the first.
    nearby = range(max(place - rig.group, 0), min(place + rig.group, y.shape[2]))
    found = np.array([excerpt.roughness(with_gap(y, each)).mean() for each in nearby])
    place = nearby[np.argmax((found - found.min()) * excerpt.freedom < EVIDENCE_PER_TERM)]
    if found.min() > excerpt.roughness(y).mean() + _MOST_NEW_ROUGHNESS:
        return None
    # Moving a grating's few strong readings only draws another pattern, calmer by chance.
    if rig.group == 1 and _is_grating(excerpt, y):
        return None
    totals_agree = rig.group > 1 and gain > LEAST_GAIN_OF_TOTALS
    if totals_agree or excerpt.structure(with_gap(y, place)).beats(excerpt.structure(y)).all():
        return place
    return None


def _suspicion(excerpt: Excerpt, y: np.ndarray, sigmas: np.ndarray | float) -> np.ndarray:
    """Each group's residual if that is an outlier, and else 0: (frames × blocks, groups)."""
    rig = excerpt.rig
    residuals = rig.residuals(rig.filled(y))
    sizes = np.abs(residuals - running_median(residuals, _SPIKE_REACH))
    usual = np.maximum(running_median(sizes, _SPIKE_REACH) / MEDIAN_OF_NORMAL, robust_sigma(sizes))
    least = _SPIKE_SIGMAS * np.fmax(usual, rig.sigmas_of_residuals(sigmas))
    sizes[..., : int(rig.starts_flat)] = 0  # these tell the mean, which no roughness can judge
    is_outlier = sizes > least + _ROUNDING * np.nanmax(np.abs(y))
    return (sizes * is_outlier).reshape(-1, sizes.shape[2])


def _without_spikes(whole: Excerpt, y: np.ndarray, sigmas: np.ndarray | float) -> np.ndarray:
    """Sets bad readings to NaN. Each block of each frame is judged by its own picture."""
    suspicion, group = _suspicion(whole, y, sigmas), whole.rig.group
    active = np.flatnonzero(suspicion.any(1))
    if not len(active) or whole.rig.sees_points:
        return y
    given = y.reshape(-1, 1, y.shape[2])
    excerpt = Excerpt(whole.rig, Places(whole.rig.cell, (1, 1), np.arange(1)), given)
    # A refined prediction would make the picture calmer even in place of a good reading.
    fill = partial(excerpt.rig.filled, refined=False)
    cleaned, suspects = given.copy(), suspicion > 0
    # For each block: its least roughness so far, and how many suspects in a row proved good.
    calmest, cleared = np.zeros((2, len(given)))
    calmest[active] = excerpt.roughness(fill(given[active]))
    for _ in range(_MOST_SUSPECTS):
        worst, so_far = suspicion[active].argmax(1), cleaned[active]
        suspicion[active, worst] = 0
        cleared[active] += 1
        for member in range(group):
            trial = so_far.copy()
            trial[np.arange(len(active)), 0, worst * group + member] = np.nan
            found = excerpt.roughness(fill(trial))
            # A group's total has pointed to this fault already, so it needs less evidence.
            wins = (calmest[active] - found) * excerpt.freedom > CHANCE / group**2
            cleaned[active[wins]], calmest[active[wins]] = trial[wins], found[wins]
            cleared[active[wins]] = 0
        active = active[suspicion[active].any(1) & (cleared[active] < _MOST_CLEARED)]
        if not len(active):
            break
    changed = np.flatnonzero((np.isnan(cleaned) != np.isnan(given)).any((1, 2)))
    if group == 1 and excerpt.rig.starts_flat and len(changed):
        # A grating is a few outstanding readings too, but what it leaves behind is no picture.
        before, after = (excerpt.structure(fill(each[changed])) for each in (given, cleaned))
        gains = excerpt.roughness(fill(given[changed])) - calmest[changed]
        is_real = after.beats(before._replace(sigma=0 * before.sigma)) & (gains > _LEAST_SPIKE_GAIN)
        energy = excerpt.rig.residuals(fill(cleaned[changed]))[:, 0, 1:] ** 2
        is_sparse = (energy * suspects[changed, 1:]).sum(1) > _SPARSE_ENERGY * energy.sum(1)
        restored = changed[~is_real | is_sparse]
        cleaned[restored] = given[restored]
    return cleaned.reshape(y.shape)


def corrected(excerpt: Excerpt, y: np.ndarray, sigmas: np.ndarray | float) -> Corrected:
    """All the arranged readings `y` without the faults that they show. `sigmas` is stated noise."""
    if y.shape[2] < _FEWEST_GROUPS * excerpt.rig.group:
        return Corrected(y)
    lost = _missed_trigger(excerpt, excerpt.of(y))
    y = with_gap(y, lost)
    cleaned = _without_spikes(excerpt, y, sigmas)
    if not np.array_equal(cleaned, y, equal_nan=True):  # large ones may have hidden others
        cleaned = _without_spikes(excerpt, cleaned, sigmas)
    bad = np.count_nonzero(np.isnan(cleaned) != np.isnan(y))
    filled = excerpt.rig.filled(cleaned)
    light = find_light(excerpt, filled)
    drift, hum = np.abs(light.drift).max(1), np.abs(light.hum).max()
    dark = noticeable_dark(excerpt, filled, light) if light.dark.any() else 0 * drift

    notices = []
    if lost is not None:
        notices.append(f"a reading was lost near number {lost + 1}, so later ones were moved on")
    if bad:
        notices.append(f"{bad} bad {'readings were' if bad > 1 else 'reading was'} left out")
    if drift.any():
        notices.append(f"a drift of {drift.max():.2%} in the light was removed")
    if hum:
        notices.append(f"a hum of {hum:.2%}, every {light.period:.1f} readings, was removed")
    if dark.any():
        notices.append(f"a dark level of {np.median(dark[dark != 0]):.4g} was removed")
    return Corrected(light.removed_from(cleaned), tuple(notices), lost, drift, dark)
