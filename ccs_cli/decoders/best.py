"""`--best`: a decoder that learns from the picture itself, with no other data.

The general decoder sees only a few cells around each pixel. Two more estimates use what comes
again further away: low rank (low_rank.py), and a copy of the network that was taught on the picture
(teaching.py). Each round improves both from the blend of all estimates so far. Held-out readings
decide that blend, and whether another round is worth it. The constants were chosen on training
photos.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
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
from ccs_cli.decoders.low_rank import self_similar
from ccs_cli.decoders.mrb.general import GeneralNetwork
from ccs_cli.decoders.teaching import TaughtCopy
from ccs_cli.sensing.sensor import Measurements

MAX_ROUNDS = 6
_MIN_GAIN = 0.06  # of the held-out squared error; a round that gains less is the last
_MORE_PASSES = 2  # than the default decoder makes; a taught network goes on gaining from them
# The weights of the four `_Pictures` before any evidence. They count for as much as so many
# held-out readings.
_PRIOR_BLEND = np.array([0.2, 0.3, 0.2, 0.3])
_PRIOR_WORTH = 6.0
# The evidence for a blend is the number of held-out readings times the share of their squared
# misses that it removes. With this much, the result is halfway from the default picture to it.
_EVIDENCE_BY_LUCK = 10.0
_SUM_WEIGHT = 1e3  # of the equation that makes the weights add up to 1
# The thresholds of low rank, in turn, as multiples of the picture's estimated RMS error.
_THRESHOLDS = np.geomspace(0.75, 0.37, 8)
_LAST_LOW_RANKS = 2  # how often low rank runs after the rounds, when it has all readings
_MIN_HIDDEN = 16  # with fewer held-out readings, nothing can be judged
_MIN_SIDE = 16  # pixels; a narrower picture has too few patches to match
_MIN_ERROR = 0.3  # grey levels; a picture that is this near the truth gets no further round
_TINY = 1e-6  # grey levels², so that an exact prediction causes no division by 0


class _Pictures(NamedTuple):
    """The estimates of one plane that are blended, each (1, H, W)."""

    default: Tensor  # the general decoder's
    taught: Tensor  # its taught copy's
    mirrored: Tensor  # that copy's, by way of the scene's mirror image
    similar: Tensor  # low rank's

    def blended(self, weights: Sequence[float]) -> Tensor:
        """Their weighted sum."""
        total = torch.zeros_like(self.default)
        for weight, picture in zip(weights, self, strict=True):
            total.add_(picture, alpha=weight)
        return total


class _Lesson(NamedTuple):
    """What the rounds found, without the held-out readings."""

    network: GeneralNetwork  # the taught copy
    weights: list[float]  # of the four pictures
    similar: Tensor  # the last picture of low rank
    error: float  # the estimated RMS error of the blend with those weights, in grey levels
    gain: float  # the share of the default picture's squared misses that the blend removes


def _best_weights(misses: Tensor) -> list[float]:
    """The weights of the four pictures that best cancel their `misses`, (4, readings).

    They are at least 0, and add up to 1.
    """
    scaled = (misses / (misses.square().mean(1).min() + _TINY).sqrt()).T.cpu().double().numpy()
    prior = _PRIOR_WORTH**0.5 * np.eye(len(_PRIOR_BLEND))
    equations = np.vstack([scaled, prior, np.full(len(_PRIOR_BLEND), _SUM_WEIGHT)])
    wanted = np.concatenate([np.zeros(len(scaled)), prior @ _PRIOR_BLEND, [_SUM_WEIGHT]])
    weights, _ = nnls(equations, wanted)
    return (weights / weights.sum()).tolist()


class _Estimates(NamedTuple):
    """Makes pictures of one plane, each (1, H, W)."""

    measured: Measurements
    known: Tensor | None  # the mask of the directions that it may use; None for all of them
    low_precision: bool

    def by_default(self, network: GeneralNetwork) -> Tensor:
        """The general decoder's picture."""
        return network.planes_from(self.measured, self.known, network.passes, self.low_precision)

    def by_taught(self, network: GeneralNetwork) -> tuple[Tensor, Tensor]:
        """The picture of the taught `network`, and its picture by way of the mirror image."""
        passes = network.passes + _MORE_PASSES
        decode = partial(network.planes_from, self.measured, self.known, passes, self.low_precision)
        return decode(mirrored=False), decode(mirrored=True)

    def by_low_rank(self, start: Tensor, error: float) -> Tensor:
        """The self-similar picture that ADMM reaches from `start`, whose RMS `error` is given."""
        operator, y, sigma, mask = known_rows(self.measured, self.known)

        def correction(plane: Tensor) -> Tensor:
            return operator.adjoint((y - operator.sense(plane[None])) * mask)[0]

        return self_similar(start[0], correction, sigma.item(), error * _THRESHOLDS)[None]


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
        """A stand-in is four copies of one picture, which would be far too easy to learn."""
        return self.general

    def trial(self, measured: Measurements, known: Tensor) -> Tensor:
        return self.general.trial(measured, known)

    def reconstruct(self, planes: Sequence[Measurements]) -> Sequence[Tensor]:
        report = tile_progress.get()
        with silent_progress(), deterministic(self.device):
            luma, *chroma = self.general.reconstruct(planes)
            return [self._improved(luma, planes[0], report), *chroma]

    def _improved(
        self, default: Tensor, measured: Measurements, report: Callable[[float], None]
    ) -> Tensor:
        """Improves the general decoder's picture of one plane, and reports the share done."""
        held_out = HeldOut(measured, max_folds=1)
        if held_out.count < _MIN_HIDDEN or min(default.shape[1:]) < _MIN_SIDE:
            return default
        error = squared_errors(self.general, measured, default)[0].mean().sqrt().item()
        if error < _MIN_ERROR:
            return default
        lesson = self._learn(measured, held_out, error, report)

        # The same estimates once more, with no reading held out.
        estimates = _Estimates(measured, None, self.low_precision)
        taught, mirrored = estimates.by_taught(lesson.network)
        pictures = _Pictures(default, taught, mirrored, lesson.similar)
        for _ in range(_LAST_LOW_RANKS):
            similar = estimates.by_low_rank(pictures.blended(lesson.weights), lesson.error)
            pictures = pictures._replace(similar=similar)
        # A small gain on few readings may be luck. Then the default picture keeps more weight.
        evidence = held_out.count * max(lesson.gain, 0)
        trust = evidence / (evidence + _EVIDENCE_BY_LUCK)
        return default.lerp(pictures.blended(lesson.weights), trust)

    def _learn(
        self,
        measured: Measurements,
        held_out: HeldOut,
        first_error: float,
        report: Callable[[float], None],
    ) -> _Lesson:
        """Runs the rounds without the held-out readings. The default has the RMS `first_error`."""

        def misses(pictures: Sequence[Tensor]) -> Tensor:
            return torch.cat([held_out.misses(each[:, None], measured) for each in pictures])

        estimates = _Estimates(measured, ~held_out.hidden, self.low_precision)
        default = estimates.by_default(self.network)
        pictures = _Pictures(default, default, default, default)
        _, height, width = default.shape
        learner = TaughtCopy(self.untaught, measured, (height, width), self.low_precision)
        crops_done = count(1)

        def after_crop() -> None:
            # The work before and after the rounds is about that of one more.
            report(next(crops_done) / learner.crops / (MAX_ROUNDS + 1))

        first_squared_miss = misses([default]).square().mean() + _TINY
        blend, error = default, first_error
        share_left = 1.0  # of the default picture's squared misses
        for _ in range(MAX_ROUNDS):
            pictures = pictures._replace(similar=estimates.by_low_rank(blend, error))
            learner.learn_from(pictures.blended(_best_weights(misses(pictures))), after_crop)
            taught = learner.for_decoding()
            pictures = _Pictures(default, *estimates.by_taught(taught), pictures.similar)
            weights = _best_weights(misses(pictures))
            blend = pictures.blended(weights)
            share_before = share_left
            share_left = ((misses([blend]).square().mean() + _TINY) / first_squared_miss).item()
            error = first_error * share_left**0.5
            if share_left > (1 - _MIN_GAIN) * share_before or error < _MIN_ERROR:
                break
        return _Lesson(taught, weights, pictures.similar, error, gain=1 - share_left)
