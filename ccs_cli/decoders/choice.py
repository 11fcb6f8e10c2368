"""Choosing by held-out readings what the user did not state: the range, the noise and the decoder.

The constants were chosen on simulated experiments with training photos and drawn scenes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ccs_cli.decoders.base import NoiseKnowledge
from ccs_cli.decoders.estimator import Estimator, upload
from ccs_cli.decoders.held_out import HeldOut, Trial, repeated
from ccs_cli.images.planes import MID_GREY
from ccs_cli.operators.base import MEDIAN_OF_NORMAL, MOST_NOISE
from ccs_cli.sensing.sensor import Measurements

# One decoder is clearly better than another if it wins by this many standard errors.
_CLEAR_LEAD = 2.0
# Grey levels. A decoder's own inexactness causes misses this small, so they show neither noise nor
# that another decoder would be better.
_NEGLIGIBLE_MISS = 0.5

# A network knows pictures that span black to white. So another range is tried if the greatest
# distance of a trial's picture from mid-grey is not between these two, in grey levels.
_LOWEST_PEAK = 0.4 * MID_GREY
_HIGHEST_PEAK = 1.25 * MID_GREY
_MAX_RANGE_TRIALS = 2
_MAX_GAIN = 8.0  # in one trial, so that a flat scene does not become its own rounding errors

# A decoder's misses hold the noise and its own error, so their sigma is a ceiling for the noise.
# These factors allow for chance: in the ceiling of the search, and in that of its result.
_SEARCH_ALLOWANCE = 1.1
_RESULT_ALLOWANCE = 1.2
_GUESS_ALLOWANCE = 1.25  # the guess of `import` errs high, so the noise is below this many times it
# Sigmas, as fractions of the ceiling. A few get a trial, and misses are interpolated for the rest.
_TRIED = 0.0, 0.35, 1.0
_CANDIDATES = np.linspace(0, 1, 21)
# How likely each candidate is before any trial. Most of a ceiling is usually the decoder's error.
_PRIOR = 1 / np.sqrt(_CANDIDATES + 0.1)
# Misses are taken to have Student's distribution, so that a few large ones do not decide. The
# likelihood of one is (miss² + _TAIL_START × the median miss²) to the power of -_TAIL_EXPONENT.
_TAIL_START = 3.0
_TAIL_EXPONENT = 2.0
_TINY = 1e-4  # grey levels², added so that the likelihood stays finite
_FAINT_NOISE = 1.0  # grey levels; a result below this is taken as 0, if 0 is the likeliest


class Choice(NamedTuple):
    """How to decode a scene."""

    decoder: Estimator
    gain: float  # multiplies the measurements, so that the picture spans the grey levels
    noise: float  # the sigma of the measurements before that gain, in grey levels


def _robust_sigma(misses: Tensor) -> float:
    """The sigma of the misses, from their median."""
    return misses.abs().median().item() / MEDIAN_OF_NORMAL


def _is_negligible(misses: Tensor) -> bool:
    """Whether the decoder predicts as well as any can."""
    return bool(misses.square().mean() < _NEGLIGIBLE_MISS**2)


def _is_clearly_better(misses: Tensor, than: Tensor) -> bool:
    """Whether one trial's misses are smaller than another's by more than chance."""
    lead = than.abs() - misses.abs()
    standard_error = lead.std() / len(lead) ** 0.5
    return bool(lead.mean() > _CLEAR_LEAD * standard_error and misses.norm() < than.norm())


def _posterior(misses: np.ndarray) -> np.ndarray:
    """The probability of each candidate sigma, from the misses of the tried ones, (3, count)."""
    interpolation = [np.interp(_CANDIDATES, _TRIED, one) for one in np.eye(len(_TRIED))]
    squared = np.square(np.transpose(interpolation) @ misses)
    tail_start = _TAIL_START * np.median(squared, 1).min() + _TINY
    log_likelihoods = -_TAIL_EXPONENT * np.log(squared + tail_start).sum(1)
    weights = _PRIOR * np.exp(log_likelihoods - log_likelihoods.max())
    return weights / weights.sum()


class _Trials:
    """Trials on one plane. Sigmas and misses are in the grey levels that the plane came in."""

    def __init__(self, measured: Measurements) -> None:
        self.measured = measured
        self.held_out = HeldOut(measured)

    def run(self, decoder: Estimator, gain: float, noises: list[float]) -> Trial:
        """A trial for each sigma. Its pictures are as the decoder gave them, with the gain."""
        batch = repeated(self.measured, len(noises))
        noise = batch.noise.new_tensor(noises).view_as(batch.noise)
        batch = replace(batch, values=gain * batch.values, step=gain * batch.step)
        pictures, misses = self.held_out.trial(decoder, replace(batch, noise=gain * noise))
        return Trial(pictures, misses / gain)

    def fit_range(
        self, decoder: Estimator, gain: float, noise: float, best: Trial
    ) -> tuple[float, Trial]:
        """The gain that fits the picture between black and white, if that predicts better.

        `best` is the trial with the given gain and noise. The one with the new gain is returned.
        """
        for _ in range(_MAX_RANGE_TRIALS):
            peak = best.pictures.abs().max().item()
            is_exact = _is_negligible(gain * best.misses)
            if peak >= _LOWEST_PEAK and (peak <= _HIGHEST_PEAK or is_exact):
                break
            other_gain = gain * MID_GREY / max(peak, MID_GREY / _MAX_GAIN)
            other = self.run(decoder, other_gain, [noise])
            if not other.misses.norm() < best.misses.norm():
                break
            gain, best = other_gain, other
        return gain, best

    def fit_noise(
        self, decoder: Estimator, gain: float, noise_free: Trial, measured_noise: float | None
    ) -> tuple[float, Trial]:
        """The sigma that predicts best, and the best of the trials.

        `noise_free` is the trial with a sigma of 0. `measured_noise` is what `import` measured
        from redundant readings, if it had any. That is kept unless a lower one is clearly better.
        """
        per_sigma = self.held_out.noise_per_sigma
        hidden_values = self.held_out.values(self.measured)
        ceiling = _SEARCH_ALLOWANCE * min(map(_robust_sigma, (noise_free.misses, hidden_values)))
        ceiling = min(ceiling, MOST_NOISE / gain) / per_sigma
        ceiling = min(ceiling, _GUESS_ALLOWANCE * self.measured.noise.item() or ceiling)
        is_measured = measured_noise is not None and measured_noise < _RESULT_ALLOWANCE * ceiling
        if measured_noise is not None and is_measured:
            ceiling = measured_noise
        # Ignored noise can widen the picture's range, and so lower the gain. Whether noise is
        # negligible is therefore judged at a gain of at least 1.
        miss_per_sigma = max(gain, 1) * per_sigma
        if miss_per_sigma * ceiling < _NEGLIGIBLE_MISS:
            return (ceiling if is_measured else 0.0), noise_free

        noisy = self.run(decoder, gain, [fraction * ceiling for fraction in _TRIED[1:]])
        pictures, misses = map(torch.cat, zip(noise_free, noisy, strict=True))
        if is_measured and not any(_is_clearly_better(lower, misses[-1]) for lower in misses):
            return ceiling, Trial(pictures[-1:], misses[-1:])
        posterior = _posterior(misses.cpu().double().numpy())
        most = _RESULT_ALLOWANCE * min(map(_robust_sigma, misses)) / per_sigma
        noise = min(float(posterior @ _CANDIDATES) * ceiling, most)
        if posterior.argmax() == 0 and miss_per_sigma * noise < _FAINT_NOISE:
            noise = 0.0
        best = misses.norm(dim=1).argmin(keepdim=True)
        return noise, Trial(pictures[best], misses[best])


def choose(
    measured: Measurements,
    decoder: Estimator,
    rival: Estimator | None,
    knowledge: NoiseKnowledge,
    may_rescale: bool,
) -> Choice:
    """Chooses for one plane, from its measurements as numpy arrays.

    `rival` replaces `decoder` if it is clearly better. Without `may_rescale`, the gain is 1.
    """
    gain, noise = 1.0, measured.noise.item()
    measured_noise = noise if knowledge is NoiseKnowledge.MEASURED else None
    is_faint = measured_noise is not None and measured_noise < _NEGLIGIBLE_MISS
    keeps_noise = knowledge is NoiseKnowledge.STATED or is_faint
    with decoder.running():
        trials = _Trials(upload(measured, decoder.device))
        if not trials.held_out.is_evidence:
            return Choice(decoder, gain, noise)
        first_noise = noise if keeps_noise else 0.0
        best = trials.run(decoder, gain, [first_noise])
        if may_rescale:
            gain, best = trials.fit_range(decoder, gain, first_noise, best)
        if not keeps_noise:
            noise, best = trials.fit_noise(decoder, gain, best, measured_noise)
        if may_rescale and noise != first_noise:  # noise that was ignored may have set the range
            gain, best = trials.fit_range(decoder, gain, noise, best)
        misses = best.misses[0]
        if not rival or _is_negligible(gain * misses):
            return Choice(decoder, gain, noise)
        # The noise that suits one decoder may be its own error, so the rival also tries none.
        rivals = [trials.run(rival, gain, [sigma]) for sigma in sorted({first_noise, noise})]
        if not any(_is_clearly_better(trial.misses[0], misses) for trial in rivals):
            return Choice(decoder, gain, noise)
        if not keeps_noise:  # the better decoder is also the better judge of the noise
            noise, _ = trials.fit_noise(rival, gain, rivals[0], measured_noise)
        return Choice(rival, gain, noise)
