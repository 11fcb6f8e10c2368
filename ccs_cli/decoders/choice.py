"""Choosing by held-out readings what the user did not state: the range, the noise and the decoder.

The constants were chosen on simulated experiments with training photos and drawn scenes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ccs_cli.decoders.base import NoiseKnowledge
from ccs_cli.decoders.device import exact_float32
from ccs_cli.decoders.estimator import Estimator, upload
from ccs_cli.decoders.held_out import HeldOut, Trial, repeated
from ccs_cli.images.planes import MID_GREY
from ccs_cli.operators.base import MOST_NOISE
from ccs_cli.sensing.sensor import Measurements

_MIN_HIDDEN = 4  # directions; fewer are no evidence for anything
# One decoder is clearly better than another if it wins by this many standard errors.
_CLEAR_LEAD = 2.0
# Grey levels. A decoder's own inexactness causes misses this small, so they show neither noise nor
# that another decoder would be better.
_NEGLIGIBLE_MISS = 0.5

# A network knows pictures that lie within black and white. Another range is tried if a trial's
# picture reaches further than this from mid-grey, in grey levels; or not even that far.
_HIGHEST_PEAK = 1.25 * MID_GREY
_LOWEST_PEAK = 0.4 * MID_GREY
_MAX_RANGE_TRIALS = 2
_MAX_GAIN = 8.0  # in one trial, so that a flat scene does not become its own rounding errors

_MEDIAN_OF_NORMAL = 0.6745  # the median size of a standard normal number
# A decoder's misses hold the noise and its own error, so their sigma bounds the noise. These
# factors allow for chance: in the bound that the search starts from, and in its result.
_SEARCH_ALLOWANCE = 1.1
_RESULT_ALLOWANCE = 1.2
_RUNGS = 0.0, 0.35, 1.0  # the sigmas that are tried, as shares of the bound
_SHARES = np.linspace(0, 1, 21)  # those that are judged, with misses interpolated between rungs
_PRIOR = (_SHARES + 0.1) ** -0.5  # how likely each of them is before any trial
_EVIDENCE_PER_MISS = 2.0  # the weight of each held-out reading against that prior
_FAINT_NOISE = 1.0  # grey levels; a result below this is taken as 0, if 0 predicted best
# Misses count as log(miss² + this × the median miss²), so that a few large ones do not decide.
_OUTLIER_SCALE = 3.0
_TINY = 1e-4  # grey levels², which keeps that logarithm finite


class Choice(NamedTuple):
    """How to decode a scene."""

    decoder: Estimator
    gain: float  # multiplies the measurements, so that the picture spans the grey levels
    noise: float  # the sigma of the measurements before that gain, in grey levels


def _robust_sigma(misses: Tensor) -> float:
    """The sigma of the misses, from their median."""
    return misses.abs().median().item() / _MEDIAN_OF_NORMAL


def _is_negligible(misses: Tensor) -> bool:
    return bool(misses.square().mean() < _NEGLIGIBLE_MISS**2)


def _is_clearly_better(misses: Tensor, than: Tensor) -> bool:
    """Whether one trial's misses are smaller than another's by more than chance."""
    lead = than.abs() - misses.abs()
    standard_error = lead.std() / len(lead) ** 0.5
    return bool(lead.mean() > _CLEAR_LEAD * standard_error and misses.norm() < than.norm())


def _weigh_shares(misses: np.ndarray) -> np.ndarray:
    """The probability of each of the `_SHARES`, from the misses at each rung, (rungs, count)."""
    interpolation = np.transpose([np.interp(_SHARES, _RUNGS, rung) for rung in np.eye(len(_RUNGS))])
    squared = np.square(interpolation @ misses)
    floor = _OUTLIER_SCALE * np.median(squared, 1).min() + _TINY
    losses = np.log(squared + floor).sum(1)
    weights = _PRIOR * np.exp(_EVIDENCE_PER_MISS * (losses.min() - losses))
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

    def fit_range(self, decoder: Estimator, noise: float, first: Trial) -> tuple[float, Trial]:
        """The gain that fits the picture between black and white, if that predicts better."""
        gain, best = 1.0, first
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
        self, decoder: Estimator, gain: float, noise_free: Tensor, measured_noise: float | None
    ) -> tuple[float, Tensor]:
        """The sigma that predicts best, and the smallest misses of any trial.

        `noise_free` are the misses with a sigma of 0. `measured_noise` is an upper bound, if any.
        """
        # A direction's noise is this many times that of a measurement.
        noise_gain = self.held_out.noise_gain
        hidden_values = self.held_out.values(self.measured)
        bound = _SEARCH_ALLOWANCE * min(_robust_sigma(noise_free), _robust_sigma(hidden_values))
        bound = min(bound, MOST_NOISE / gain) / noise_gain
        is_plausible = measured_noise is not None and measured_noise < _RESULT_ALLOWANCE * bound
        if measured_noise is not None and is_plausible:
            bound = measured_noise
        if gain * noise_gain * bound < _NEGLIGIBLE_MISS:
            return (bound if is_plausible else 0.0), noise_free

        noisy = self.run(decoder, gain, [rung * bound for rung in _RUNGS[1:]]).misses
        misses = torch.cat([noise_free[None], noisy])
        if is_plausible and not any(_is_clearly_better(lower, misses[-1]) for lower in misses):
            return bound, misses[-1]
        probabilities = _weigh_shares(misses.double().cpu().numpy())
        tighter_bound = _RESULT_ALLOWANCE * min(map(_robust_sigma, misses)) / noise_gain
        noise = min(float(probabilities @ _SHARES) * bound, tighter_bound)
        is_none = probabilities.argmax() == 0 and gain * noise_gain * noise < _FAINT_NOISE
        return (0.0 if is_none else noise), min(misses, key=torch.norm)


@torch.inference_mode()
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
    is_measured = knowledge is NoiseKnowledge.MEASURED
    is_stated = knowledge is NoiseKnowledge.STATED or (is_measured and noise < _NEGLIGIBLE_MISS)
    with exact_float32(decoder.device):
        trials = _Trials(upload(measured, decoder.device))
        if trials.held_out.count < _MIN_HIDDEN:
            return Choice(decoder, gain, noise)
        first_noise = noise if is_stated else 0.0
        best = trials.run(decoder, gain, [first_noise])
        if may_rescale:
            gain, best = trials.fit_range(decoder, first_noise, best)
        misses = best.misses[0]
        bound = noise if is_measured else None
        if not is_stated:
            noise, misses = trials.fit_noise(decoder, gain, misses, bound)
        if not rival or _is_negligible(gain * misses):
            return Choice(decoder, gain, noise)
        if not _is_clearly_better(trials.run(rival, gain, [noise]).misses[0], misses):
            return Choice(decoder, gain, noise)
        if not is_stated:  # the better decoder is also the better judge of the noise
            noise_free = trials.run(rival, gain, [0.0]).misses[0]
            noise, _ = trials.fit_noise(rival, gain, noise_free, bound)
        return Choice(rival, gain, noise)
