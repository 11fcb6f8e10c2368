"""`--best`: a decoder that learns from the picture itself, with no other data.

The general decoder sees only a few cells around each pixel, so it cannot use detail that repeats
elsewhere in the picture. Two methods can: low rank (low_rank.py), and a copy of the network that is
taught on the picture (teaching.py), which also decodes its mirror image. A round improves those
estimates from their blend so far. Held-out readings decide that blend, and whether another round is
worth it. A last round then uses all readings. The constants were chosen on training photos.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from ccs_cli.decoders.base import RunOptions, silent_progress, tile_progress
from ccs_cli.decoders.device import deterministic
from ccs_cli.decoders.error_estimate import squared_errors
from ccs_cli.decoders.estimator import Estimator, NetworkEstimator, known_rows
from ccs_cli.decoders.held_out import HeldOut
from ccs_cli.decoders.low_rank import Grouping, self_similar
from ccs_cli.decoders.mrb.general import GeneralNetwork
from ccs_cli.decoders.teaching import TaughtCopy
from ccs_cli.sensing.sensor import Measurements

MAX_ROUNDS = 6  # with readings held out; one more follows with all of them
# Those rounds stop once one lowers the mean squared miss by less than this share.
_MIN_GAIN = 0.2
_MORE_PASSES = 1  # than the default decoder makes; a taught network goes on gaining from them
_PRIOR_BLEND = np.array([0.1, 0.3, 0.25, 0.35])  # the weights of `_Pictures`, before any evidence
_PRIOR_READINGS = 30.0  # that prior counts as this many held-out readings
# The evidence for a blend is the number of held-out readings times the share of their squared
# misses that it removes. The trust in it is evidence / (evidence + this).
_HALF_TRUST_EVIDENCE = 10.0
# It is this instead if the operator measures only coarse detail, so that nothing judges the rest.
_ROUGH_HALF_TRUST_EVIDENCE = 50.0
_SUM_WEIGHT = 1e3  # of the equation that makes the weights add up to 1
GROUPING = Grouping(patch=6, stride=5, members=24)
# The thresholds of low rank, in turn, as multiples of the picture's estimated RMS error.
_THRESHOLDS = np.geomspace(0.75, 0.37, 8)
_MIN_HIDDEN = 16  # with fewer held-out readings, nothing can be judged
_MIN_SIDE = 16  # pixels; a narrower picture has too few patches to match
_MIN_ERROR = 0.3  # grey levels; with less estimated error, no round with held-out readings starts
_TINY = 1e-6  # grey levels², so that an exact prediction causes no division by 0
# Progress counts in rounds: a half to set up, MAX_ROUNDS, the last round, and a half to finish.
_ROUNDS_BEFORE = 0.5
_ROUNDS_IN_ALL = MAX_ROUNDS + 2

_Report = Callable[[int, float], None]  # is told a round's number, and how much of it is done


class _Pictures(NamedTuple):
    """The estimates of one plane that are blended, each (1, H, W)."""

    default: Tensor  # the general decoder's
    taught: Tensor  # its taught copy's
    mirrored: Tensor  # that copy's, by way of the scene's mirror image
    low_rank: Tensor  # the self-similar picture

    def blended(self, weights: Sequence[float]) -> Tensor:
        """Their weighted sum."""
        total = torch.zeros_like(self.default)
        for weight, picture in zip(weights, self, strict=True):
            total.add_(picture, alpha=weight)
        return total


class _Verdict(NamedTuple):
    """What the held-out readings say of some pictures."""

    weights: list[float]  # of the pictures' best blend
    error: float  # that blend's estimated RMS error, in grey levels
    miss_ratio: float  # its squared misses, as a share of the default picture's


def _best_weights(misses: Tensor) -> list[float]:
    """The weights of the four pictures that best cancel their `misses`, (4, readings).

    They are at least 0, and add up to 1. This is non-negative least squares, with a ridge towards
    the prior.
    """
    scaled = (misses / (misses.square().mean(1).min() + _TINY).sqrt()).T.cpu().double().numpy()
    prior = _PRIOR_READINGS**0.5 * np.eye(len(_PRIOR_BLEND))
    equations = np.vstack([scaled, prior, np.full(len(_PRIOR_BLEND), _SUM_WEIGHT)])
    wanted = np.concatenate([np.zeros(len(scaled)), prior @ _PRIOR_BLEND, [_SUM_WEIGHT]])
    weights, _ = nnls(equations, wanted)
    return (weights / weights.sum()).tolist()


class _Readings(NamedTuple):
    """Some or all readings of one plane, and the ways to make a picture of them."""

    measured: Measurements
    known: Tensor | None  # the mask of the directions that may be used; None for all of them
    low_precision: bool

    def default_picture(self, network: GeneralNetwork) -> Tensor:
        """The general decoder's picture."""
        return network.planes_from(self.measured, self.known, network.passes, self.low_precision)

    def with_taught(self, pictures: _Pictures, learner: TaughtCopy) -> _Pictures:
        """The pictures, with new ones for `taught` and `mirrored`."""
        network = learner.for_decoding()
        passes = network.passes + _MORE_PASSES
        decode = partial(network.planes_from, self.measured, self.known, passes, self.low_precision)
        taught, mirrored = decode(mirrored=False), decode(mirrored=True)
        if not (taught + mirrored).isfinite().all():  # the teaching has diverged
            return pictures
        return pictures._replace(taught=taught, mirrored=mirrored)

    def with_low_rank(self, pictures: _Pictures, verdict: _Verdict) -> _Pictures:
        """The pictures, with a new one for `low_rank`. Low rank starts from their blend."""
        operator, y, sigma, mask = known_rows(self.measured, self.known)

        def correction(plane: Tensor) -> Tensor:
            return operator.adjoint((y - operator.sense(plane[None])) * mask)[0]

        (start,) = pictures.blended(verdict.weights)
        thresholds = verdict.error * _THRESHOLDS
        low_rank = self_similar(start, GROUPING, correction, sigma.item(), thresholds)
        return pictures._replace(low_rank=low_rank[None])


class Best(Estimator):
    """Decodes as the general decoder does, and then improves the luma."""

    predicts = True

    def __init__(self, network: GeneralNetwork, options: RunOptions) -> None:
        super().__init__(options)
        # The copy keeps layers that can learn. Those of the decoder may run in 8-bit integers.
        self.untaught = copy.deepcopy(network).requires_grad_(False).to(self.device)
        self.general = NetworkEstimator(network, options)
        self.network = network
        self.untaught.passes = network.passes
        self.tile = network.cpu_tile
        self.margin = network.margin

    @property
    def stand_in_decoder(self) -> Estimator:
        """The estimate's test scene is four copies of one picture, and far too easy to learn."""
        return self.general

    def trial(self, measured: Measurements, known: Tensor) -> Tensor:
        return self.general.trial(measured, known)

    def reconstruct(self, planes: Sequence[Measurements]) -> Sequence[Tensor]:
        report_share = tile_progress.get()

        def report(round_number: int, share_of_round: float) -> None:
            report_share((_ROUNDS_BEFORE + round_number + share_of_round) / _ROUNDS_IN_ALL)

        with silent_progress(), deterministic(self.device):
            luma, *chroma = self.general.reconstruct(planes)
            report_share(_ROUNDS_BEFORE / 2 / _ROUNDS_IN_ALL)
            return [self._improved(luma, planes[0], report), *chroma]

    def _improved(self, default: Tensor, measured: Measurements, report: _Report) -> Tensor:
        """Improves the general decoder's picture of one plane."""
        held_out = HeldOut(measured, max_folds=1)
        _, height, width = default.shape
        if held_out.count < _MIN_HIDDEN or min(height, width) < _MIN_SIDE:
            return default
        squared, is_rough = squared_errors(self.general, measured, default)
        error = squared.mean().sqrt().item()
        del squared  # which is as large as the picture
        if error < _MIN_ERROR:
            return default
        learner = TaughtCopy(self.untaught, measured, (height, width), self.low_precision)
        pictures, verdict = self._held_out_rounds(measured, held_out, learner, error, report)

        # A small gain on few readings may be luck. Then the default picture keeps more weight.
        evidence = held_out.count * (1 - verdict.miss_ratio)
        if evidence <= 0:
            return default
        half_trust = _ROUGH_HALF_TRUST_EVIDENCE if is_rough else _HALF_TRUST_EVIDENCE
        trust = evidence / (evidence + half_trust)

        # The last round redoes the estimates with all readings, teaches on their blend, and redoes
        # them once more. No reading is left to judge it, so the verdict stands.
        readings = _Readings(measured, None, self.low_precision)
        pictures = pictures._replace(default=default)
        pictures = readings.with_taught(pictures, learner)
        pictures = readings.with_low_rank(pictures, verdict)
        learner.learn_from(pictures.blended(verdict.weights), partial(report, MAX_ROUNDS))
        pictures = readings.with_taught(pictures, learner)
        pictures = readings.with_low_rank(pictures, verdict)

        return default.lerp(pictures.blended(verdict.weights), trust)

    def _held_out_rounds(
        self,
        measured: Measurements,
        held_out: HeldOut,
        learner: TaughtCopy,
        default_error: float,
        report: _Report,
    ) -> tuple[_Pictures, _Verdict]:
        """Runs rounds without the held-out readings, for as long as those show a gain.

        `default_error` is the estimated RMS error of the general decoder's picture.
        """

        def judged(pictures: _Pictures) -> _Verdict:
            misses = torch.cat([held_out.misses(each[:, None], measured) for each in pictures])
            weights = _best_weights(misses)
            of_default = misses[0].square().mean() + _TINY
            of_blend = (misses.new_tensor(weights) @ misses).square().mean() + _TINY
            miss_ratio = (of_blend / of_default).item()
            return _Verdict(weights, default_error * miss_ratio**0.5, miss_ratio)

        readings = _Readings(measured, ~held_out.hidden, self.low_precision)
        default = readings.default_picture(self.network)
        pictures = _Pictures(default, default, default, default)
        verdict = judged(pictures)
        for number in range(MAX_ROUNDS):
            report(number, 0.0)
            pictures = readings.with_low_rank(pictures, verdict)
            learner.learn_from(pictures.blended(judged(pictures).weights), partial(report, number))
            pictures = readings.with_taught(pictures, learner)
            before, verdict = verdict, judged(pictures)
            gain = 1 - verdict.miss_ratio / before.miss_ratio
            if gain < _MIN_GAIN or verdict.error < _MIN_ERROR:
                break
        return pictures, verdict
