"""Do these readings, taken this way, show a picture?

A real scene is calm in most places, and readings that are misread or spoilt give a picture that is
busy everywhere. Two numbers measure that on the linear image, both in nats per pixel:

- Roughness is the mean logarithm of the local gradient, about what it takes to code the picture.
  It compares corrections of the same readings.
- Structure is how much rougher the picture gets when the readings are given random signs, which
  keeps its spectrum. It compares readings that are arranged in different ways.

A gain is a fall of roughness. Times the degrees of freedom of the readings, it is called evidence,
and is about a log-likelihood ratio.
"""

import math
from typing import NamedTuple

import numpy as np

from ccs_cli.lab.arranging import Places
from ccs_cli.lab.rig import Rig
from ccs_cli.lab.robust import quantile, robust_sigma

# The constants of this file were chosen with tests/simulation.py.

# Places that are calmer than this share of the mean squared gradient all count as equally calm.
_CALM = 1e-3
# A squared gradient that is mere rounding, in an Excerpt's units.
_ROUNDING = 1e-12
# The most evidence that chance alone is expected to give.
CHANCE = 12.0
# Draws of random signs, over which structure is averaged.
TRIALS = 8
# One structure beats another by this margin in nats per pixel, plus so many sigmas of chance.
_MARGIN = 0.03
_SIGMAS_OF_CHANCE = 3.0
# A handful of readings can draw anything, so that sigma is at least this much evidence.
_LEAST_SIGMA = 3.0
# An excerpt of a stack or of a scene of many blocks holds so many frames, of this side in pixels.
_EXCERPT_FRAMES = 4
_EXCERPT_SIDE = 256

# No pattern collects more light than a flat one. Noise may leave the flat one at this share.
_BRIGHT_START = 0.8
# That must show in over this share of the frames. The others may be dark.
_LIT_FRAMES = 0.7
# Fewer readings of a block than this may fail to show a real scene, so they are never refused.
_FEWEST_TO_REFUSE = 100
# At a ratio below this, readings may be too few to tell a field of stars from noise.
_LOWEST_RATIO_TO_REFUSE = 0.08
# Named patterns cannot be the wrong ones, so refusing their readings is worth less risk.
_FEWEST_NAMED_TO_REFUSE = 1000
# Noise reaches this many sigmas less than once in a million draws.
_BEYOND_NOISE = 5.0
# A scene of a few bright pixels needs about so many readings for each, and this many are sought.
_READINGS_PER_POINT = 6
_MOST_POINTS = 64
# One reading in so many is held out from that search.
_HELD_OUT_EVERY = 8
# The pixels count as found if they leave at most this share of the held-out energy unexplained.
# With many readings a smaller gain will do, as long as it is beyond CHANCE.
_POINTS_RESIDUAL = 0.75


def gradients(pictures: np.ndarray) -> np.ndarray:
    """The differences between neighbouring pixels, down and across: (n, 2, height, width)."""
    steps = np.zeros((len(pictures), 2, *pictures.shape[1:]), pictures.dtype)
    np.subtract(pictures[:, 1:], pictures[:, :-1], out=steps[:, 0, 1:])
    np.subtract(pictures[:, :, 1:], pictures[:, :, :-1], out=steps[:, 1, :, 1:])
    steps[np.isnan(steps)] = 0  # beside a block that was not measured
    return steps


def local_energy(steps: np.ndarray) -> np.ndarray:
    """The squares of `gradients` summed over each 2×2 pixels, (n, height, width). It is never 0."""
    energy = np.einsum("nahw,nahw->nhw", steps, steps)
    energy[:, 1:] += energy[:, :-1]
    energy[:, :, 1:] += energy[:, :, :-1]
    energy += _CALM * energy.mean((1, 2), keepdims=True) + _ROUNDING
    return energy


def roughness(steps: np.ndarray) -> np.ndarray:
    """The roughness of each of n pictures, from their `gradients`."""
    return np.log(local_energy(steps)).mean((1, 2), np.float64) / 2


class Structure(NamedTuple):
    """The structure of readings, and its sigma by chance. Both may be arrays."""

    value: np.ndarray
    sigma: np.ndarray

    def beats(self, other: "Structure") -> np.ndarray:
        """Whether this is clearly the higher. A tie is no evidence for either."""
        chance = _SIGMAS_OF_CHANCE * np.hypot(self.sigma, other.sigma)
        return self.value > np.maximum(other.value, 0) + _MARGIN + chance


NO_STRUCTURE = Structure(np.zeros(()), np.zeros(()))


class Excerpt:
    """The part of a file by which all is judged: a few frames, around the busiest block.

    Its methods take readings of its own blocks, (n, blocks, readings), which may hold NaN.
    """

    def __init__(self, rig: Rig, places: Places, y: np.ndarray) -> None:
        contrast = np.nansum(np.abs(np.diff(y)), -1)
        frame, block = np.unravel_index(contrast.argmax(), contrast.shape)
        first = max(min(frame, len(y) - _EXCERPT_FRAMES), 0)
        self.frames = slice(first, first + _EXCERPT_FRAMES)
        self.blocks, self.places = places.around(int(block), max(_EXCERPT_SIDE // rig.cell[0], 1))
        self.rig = rig
        # Pictures are drawn in this unit of the scene, so that float32 holds their squares.
        self.unit = float(np.abs(np.nan_to_num(self.of(y))).max() / rig.usual_length) or 1.0
        # The degrees of freedom of one frame's picture, and of its `unevenness`.
        groups = y.shape[2] // rig.group
        self.freedom = len(self.blocks) * min(groups, math.prod(rig.cell))
        self.freedom_of_unevenness = groups if rig.group > 1 else self.freedom

    def of(self, y: np.ndarray) -> np.ndarray:
        """This excerpt's part of all the arranged readings."""
        return y[self.frames, self.blocks]

    def pictures(self, y: np.ndarray, signs: np.ndarray | float = 1) -> np.ndarray:
        """The linear image of each frame, in this excerpt's unit."""
        return self.rig.pictures(self.rig.filled(y) / self.unit, self.places, signs)

    def without_flat(self, y: np.ndarray) -> np.ndarray:
        """Leaves out the flat pattern's reading, where its error would draw a spot in a corner."""
        return np.where(np.arange(y.shape[2]) < self.rig.has_mean_in_first, np.nan, y)

    def unevenness(self, y: np.ndarray) -> np.ndarray:
        """What a sensor's faults disturb most: the picture's `gradients`, or the groups' totals.

        It is linear in `y`, and either has the four axes that `roughness` takes.
        """
        if self.rig.group == 1:
            return gradients(self.pictures(y))
        totals = self.rig.totals(self.rig.filled(y)).mean(1) / (self.unit * self.rig.usual_length)
        return (totals - totals.mean(1, keepdims=True))[:, None, None]

    def roughness(self, y: np.ndarray) -> np.ndarray:
        """The roughness of each frame's picture."""
        return roughness(gradients(self.pictures(y)))

    def structure(self, y: np.ndarray, trials: int = TRIALS) -> Structure:
        """The structure of each frame, against so many `trials` of random signs."""
        y, group = self.rig.filled(self.without_flat(y)), self.rig.group
        shape = trials, 1, y.shape[1], y.shape[2] // group
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), shape).repeat(group, 3)
        by_chance = np.stack([roughness(gradients(self.pictures(y, each))) for each in signs])
        sigma = np.hypot(by_chance.std(0), _LEAST_SIGMA / self.freedom)
        return Structure(by_chance.mean(0) - self.roughness(y), sigma)


def starts_bright(y: np.ndarray) -> bool:
    """Whether in most frames the first reading stands out most, as that of a flat pattern must."""
    excess = np.nan_to_num(y - quantile(y))
    firsts = excess[..., 0].sum(1)
    # Light has one sign in all frames, though the detector may invert it.
    is_bright = firsts * np.sign(firsts.sum()) > _BRIGHT_START * np.abs(excess).sum(1).max(1)
    return bool(is_bright.mean() > _LIT_FRAMES)


def _has_points(rows: np.ndarray, y: np.ndarray) -> bool:
    """Whether a few bright pixels, found by matching pursuit, predict held-out readings."""
    held_out = np.arange(1, len(y) + 1) % _HELD_OUT_EVERY == 0
    known = rows[~held_out] - rows[~held_out].mean(0)
    norms = np.linalg.norm(known, axis=0)
    regressors, errors = np.ones((len(y), 1)), []
    for _ in range(min(len(y) // _READINGS_PER_POINT, _MOST_POINTS)):
        residual = y - regressors @ np.linalg.lstsq(regressors[~held_out], y[~held_out])[0]
        errors.append(np.square(residual[held_out]).sum())
        match = residual[~held_out].astype(np.float32) @ known / np.where(norms, norms, np.inf)
        regressors = np.column_stack([regressors, rows[:, np.abs(match).argmax()]])
    enough = max(_POINTS_RESIDUAL, math.exp(-CHANCE / held_out.sum()))
    return bool(min(errors) < enough * errors[0])


def shows_a_scene(excerpt: Excerpt, y: np.ndarray, rows: np.ndarray | None) -> bool:
    """False only if the readings look like noise in every way. `rows` are a matrix's patterns."""
    fewest = _FEWEST_NAMED_TO_REFUSE
    if rows is not None:
        for_stars = min(_LOWEST_RATIO_TO_REFUSE * rows.shape[1], _READINGS_PER_POINT * _MOST_POINTS)
        fewest = max(_FEWEST_TO_REFUSE, int(for_stars))
    if np.count_nonzero(~np.isnan(y), 2).max() < fewest * excerpt.rig.group:
        return True
    rig, filled = excerpt.rig, excerpt.rig.filled(y)
    vectors = filled.reshape(-1, y.shape[2])
    busiest = vectors[np.abs(np.diff(vectors)).sum(1).argmax()] / (excerpt.unit * rig.usual_length)
    summed, sums = vectors.sum(0), rig.sums - rig.sums.mean()
    for vector in (busiest, summed):
        varying = vector - np.median(vector)
        limit = _BEYOND_NOISE * robust_sigma(varying).item()
        if np.abs(varying).max() >= limit or abs(varying @ sums) > limit * np.linalg.norm(sums):
            return True  # a few patterns stand out, or the readings follow the patterns' brightness
    pixels = excerpt.pictures(excerpt.without_flat(filled)).ravel()
    pixels = pixels - quantile(pixels)
    # The largest of n normal numbers is about √(2 ln n) sigmas, and one more allows for luck.
    by_chance = (math.sqrt(2 * math.log(len(pixels))) + 1) * robust_sigma(pixels)
    if np.nanmax(pixels) > by_chance or excerpt.structure(filled).beats(NO_STRUCTURE).any():
        return True  # a star stands out, or the picture has structure
    if rows is None:  # light that is too faint for the flat pattern to stand out is a scene too
        is_faint = limit / len(summed) ** 0.5 < abs(summed.mean()) < limit
        return starts_bright(filled) or is_faint
    in_pairs = len(busiest) == 2 * len(rows)
    return _has_points(rows, busiest[::2] - busiest[1::2] if in_pairs else busiest)
