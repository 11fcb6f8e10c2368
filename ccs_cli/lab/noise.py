"""The noise of arranged readings: as the user stated it, or a first guess.

The guess errs high, since fine detail passes for noise. Decoding lowers it by held-out readings.
"""

from numbers import Real

import numpy as np

from ccs_cli.errors import OptionError
from ccs_cli.exchange.arrays import ArraySource, read_array
from ccs_cli.lab.arranging import Layout
from ccs_cli.lab.rig import Rig
from ccs_cli.lab.robust import quantile, robust_sigma
from ccs_cli.limits import spell

POISSON = "poisson"
# A sigma in the readings' units; an array or a file with one for each; POISSON; or None to guess.
Noise = float | str | ArraySource | None

# Ordered patterns see least of the scene at the end, so noise is judged from the last quarter of
# the residuals, but from at least so many.
_RESIDUALS_WANTED = 32
# A frame with fewer residuals than this has no noise that could be told from its scene.
_FEWEST_RESIDUALS = 24
# Of many blocks, the one at this quantile of calm tells the noise. Others show mostly texture.
_CALM_BLOCKS = 0.25
# Blocks are put in so many classes by brightness, if each gets enough of them.
_BRIGHTNESS_CLASSES = 6
# That is enough blocks for one class.
_BLOCKS_PER_CLASS = 8
# Noise counts as growing with brightness if the classes differ by this factor. Texture does less.
_GROWING = 3.0
# Where light is not counted in photons, a reading of 0 is as noisy as this share of the mean.
_DIMMEST_LIGHT = 0.01


def are_counts(y: np.ndarray) -> bool:
    """Whether the readings could be counts of photons."""
    return not (np.nansum(y % 1) or np.nanmin(y) < 0)


def read_noise(noise: Noise, y: np.ndarray) -> np.ndarray | None:
    """The sigmas that the user stated, in any shape. None if their size is left to a guess."""
    if noise is None:
        return None
    if isinstance(noise, str) and noise == POISSON:
        if np.nanmin(y) < 0:
            raise OptionError("--noise poisson is for counts of photons, but some are negative")
        return np.sqrt(y + 1) if are_counts(y) else None
    if isinstance(noise, Real):
        if not 0 <= float(noise) < np.inf:
            raise OptionError("the noise sigma must be 0 or more")
        return np.array(float(noise))
    return read_array(noise, ("noise", "sigma"), with_gaps=True).astype(np.float64)  # type: ignore[arg-type]


def arranged_noise(sigmas: np.ndarray, layout: Layout) -> np.ndarray:
    """Stated sigmas, so that they broadcast to the user's readings as the layout arranges them."""
    given = layout.given
    if sigmas.squeeze().shape == given.squeeze().shape:
        arranged = layout.arranged(sigmas)
    elif sigmas.size == max(sigmas.shape, default=1) in (1, layout.indices.shape[2]):
        arranged = sigmas.ravel()
    else:
        shapes = f"the noise is {spell(sigmas.shape)}, but the readings are {spell(given.shape)}"
        raise OptionError(shapes)
    if not ((arranged >= 0) | np.isnan(layout.y)).all():
        raise OptionError("the noise sigma must be 0 or more for every reading")
    return arranged


def shot_noise(y: np.ndarray) -> np.ndarray:
    """The sigmas of readings whose variance grows with the light, up to a factor."""
    return np.sqrt(y + (1 if are_counts(y) else _DIMMEST_LIGHT * np.nanmean(y)))


def _by_brightness(brightness: np.ndarray, sigmas: np.ndarray) -> np.ndarray | float:
    """How the noise of blocks, (frames, blocks, 1), grows with their brightness, up to a factor."""
    size = sigmas.size // _BRIGHTNESS_CLASSES
    if sigmas.shape[1] < _BRIGHTNESS_CLASSES * _BLOCKS_PER_CLASS:
        return 1.0
    classes = brightness.argsort(None)[-_BRIGHTNESS_CLASSES * size :].reshape(-1, size)
    levels = quantile(brightness.ravel()[classes])[:, 0]
    calmest = quantile(sigmas.ravel()[classes], _CALM_BLOCKS)[:, 0]
    # Noise never falls with light, so what exceeds that of a brighter class is texture.
    noises = np.minimum.accumulate(calmest[::-1])[::-1]
    return np.interp(brightness, levels, noises) if 0 < _GROWING * noises[0] < noises[-1] else 1.0


def guessed_noise(rig: Rig, y: np.ndarray, relative: np.ndarray | float) -> np.ndarray:
    """Sigmas that broadcast to the corrected readings `y`, and are proportional to `relative`."""
    residuals = rig.residuals(rig.filled(y)) / rig.sigmas_of_residuals(relative)
    residuals[np.isnan(rig.totals(y))] = np.nan
    wanted = max(residuals.shape[2] // (1 if rig.is_redundant else 4), _RESIDUALS_WANTED)
    # Differences ignore whatever changes slowly.
    steps = np.diff(residuals[..., -wanted:]) / np.sqrt(2)
    if steps[0].size < _FEWEST_RESIDUALS:
        return np.zeros(())
    of_blocks = robust_sigma(steps)
    growth = _by_brightness(rig.brightness(y), of_blocks)
    scales = quantile((of_blocks / growth)[..., 0], 0.5 if rig.is_redundant else _CALM_BLOCKS)
    return np.nan_to_num(scales)[..., None] * growth * relative
