"""`--best`: a decoder that learns from the picture itself, with no other data.

The general decoder sees only a few cells around each pixel. Two more estimates use what comes
again further away: low rank (low_rank.py), and a copy of the network that was taught on the picture
(teaching.py). Each round improves both from their blend so far. Held-out readings decide that
blend, and whether another round is worth it. The constants were chosen on training photos.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import cast

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from ccs_cli.decoders.base import RunOptions, silent_progress, tile_progress
from ccs_cli.decoders.device import deterministic
from ccs_cli.decoders.error_estimate import squared_errors
from ccs_cli.decoders.estimator import Estimator, NetworkEstimator, in_orthonormal_rows
from ccs_cli.decoders.held_out import HeldOut
from ccs_cli.decoders.low_rank import PATCH, self_similar
from ccs_cli.decoders.mrb.general import GeneralNetwork
from ccs_cli.decoders.teaching import CROPS_PER_ROUND, TaughtCopy
from ccs_cli.operators.base import Operator
from ccs_cli.sensing.sensor import Measurements

_MAX_ROUNDS = 4
_MIN_GAIN = 0.06  # of the held-out squared error; a round that gains less is the last
# The weights of the general decoder, its taught copy and low rank, before any evidence. They count
# for as much as so many held-out readings.
_PRIOR_BLEND = np.array([0.3, 0.45, 0.25])
_PRIOR_WORTH = 6.0
# The evidence for a blend is the number of held-out readings times the share of their squared
# misses that it removes. With this much, the result is halfway from the general decoder to it.
_EVIDENCE_BY_LUCK = 10.0
_SUM_WEIGHT = 1e3  # of the equation that makes the weights add up to 1
# The thresholds of low rank, in turn, as multiples of the picture's estimated RMS error.
_THRESHOLDS = np.geomspace(0.9, 0.4, 8)
_MIN_HIDDEN = 16  # with fewer held-out readings, nothing can be judged
_MIN_ERROR = 0.3  # grey levels; a picture that is this near the truth is left as it is
_TINY = 1e-6  # grey levels², so that an exact prediction causes no division by 0


def _blend(misses: Tensor) -> list[float]:
    """The weights of the three estimates that best cancel their `misses`, (3, readings).

    They are at least 0, and add up to 1.
    """
    scaled = (misses / (misses.square().mean(1).min() + _TINY).sqrt()).T.cpu().double().numpy()
    prior = _PRIOR_WORTH**0.5 * np.eye(len(_PRIOR_BLEND))
    equations = np.vstack([scaled, prior, np.full(len(_PRIOR_BLEND), _SUM_WEIGHT)])
    wanted = np.concatenate([np.zeros(len(scaled)), prior @ _PRIOR_BLEND, [_SUM_WEIGHT]])
    weights, _ = nnls(equations, wanted)
    return (weights / weights.sum()).tolist()


def _mixture(weights: Sequence[float], pictures: Sequence[Tensor]) -> Tensor:
    return torch.stack([w * x for w, x in zip(weights, pictures, strict=True)]).sum(0)


class _Refinement:
    """The work on one plane. Pictures are (1, H, W).

    `known` is the mask of the directions that a step may use. With None, it uses all of them.
    """

    def __init__(self, general: NetworkEstimator, measured: Measurements) -> None:
        self.general = general
        self.measured = measured
        self.held_out = HeldOut(measured, max_folds=1)
        self.operator, self.y, sigmas = in_orthonormal_rows(measured, weighted=True)
        self.noise = sigmas.item()

    def decode(self, network: GeneralNetwork, known: Tensor | None, sign: int = 1) -> Tensor:
        """The network's picture. With a `sign` of -1 it decodes the negative, with other errors."""
        measured = replace(self.measured, values=sign * self.measured.values)
        low_precision = self.general.low_precision
        return sign * network.planes_from(measured, known, network.passes, low_precision)

    def low_rank(self, start: Tensor, known: Tensor | None, error: float) -> Tensor:
        """The self-similar picture that ADMM reaches from `start`, whose RMS `error` is given."""

        def correction(plane: Tensor) -> Tensor:
            residual = self.y - self.operator.sense(plane[None])
            return self.operator.adjoint(residual if known is None else residual * known)[0]

        return self_similar(start[0], correction, self.noise, error * _THRESHOLDS)[None]

    def misses(self, pictures: Sequence[Tensor]) -> Tensor:
        """How far each picture is from the held-out readings, (pictures, readings)."""
        return torch.cat([self.held_out.misses(each[:, None], self.measured) for each in pictures])

    def run(
        self, default: Tensor, untaught: GeneralNetwork, report: Callable[[float], None]
    ) -> Tensor:
        """Improves the general decoder's `default` picture, and reports the share that is done."""
        if self.held_out.count < _MIN_HIDDEN or min(default.shape[1:]) < 2 * PATCH:
            return default
        squared, _ = squared_errors(self.general, self.measured, default)
        error = squared.mean().sqrt().item()
        if error < _MIN_ERROR:
            return default
        crops_done = count(1)

        def after_crop() -> None:
            report(next(crops_done) / CROPS_PER_ROUND / (_MAX_ROUNDS + 1))

        known = ~self.held_out.hidden
        network = cast(GeneralNetwork, self.general.network)
        _, height, width = default.shape
        learner = TaughtCopy(untaught, self.measured, (height, width), self.general.low_precision)
        general = (self.decode(network, known) + self.decode(network, known, -1)) / 2
        taught = best = general
        squared_miss = squared_at_first = self.misses([general]).square().mean().item() + _TINY
        for _ in range(_MAX_ROUNDS):
            similar = self.low_rank(best, known, error)
            pictures = general, taught, similar
            learner.learn_from(_mixture(_blend(self.misses(pictures)), pictures), after_crop)
            taught = self.decode(learner.network, known)
            pictures = general, taught, similar
            weights = _blend(self.misses(pictures))
            best = _mixture(weights, pictures)
            squared_before = squared_miss
            squared_miss = self.misses([best]).square().mean().item() + _TINY
            error *= (squared_miss / squared_before) ** 0.5
            if squared_miss > (1 - _MIN_GAIN) * squared_before:
                break

        # A small gain on few readings may be luck. Then the general decoder keeps more weight.
        evidence = self.held_out.count * max(1 - squared_miss / squared_at_first, 0)
        trust = evidence / (evidence + _EVIDENCE_BY_LUCK)
        # The same three estimates once more, with no reading held out.
        general = (default + self.decode(network, None, -1)) / 2
        taught = self.decode(learner.network, None)
        similar = self.low_rank((taught + best) / 2, None, error)
        return general.lerp(_mixture(weights, [general, taught, similar]), trust)


class Best(Estimator):
    """Decodes as the general decoder does, and then improves the luma."""

    def __init__(self, network: GeneralNetwork, options: RunOptions) -> None:
        super().__init__(options)
        # The copy keeps layers that can learn. Those of the decoder may run in 8-bit integers.
        self.untaught = copy.deepcopy(network).requires_grad_(False).to(self.device)
        self.general = NetworkEstimator(network, options)
        self.untaught.passes = network.passes
        self.tile = network.cpu_tile
        self.margin = network.margin

    @property
    def stand_in_decoder(self) -> Estimator:
        """A stand-in is four copies of one picture, which would be far too easy to learn."""
        return self.general

    def predicts(self, operator: Operator) -> bool:
        return self.general.predicts(operator)

    accepts = predicts

    def trial(self, measured: Measurements, known: Tensor) -> Tensor:
        return self.general.trial(measured, known)

    def reconstruct(self, planes: Sequence[Measurements]) -> Sequence[Tensor]:
        report = tile_progress.get()
        with silent_progress(), deterministic(self.device):
            luma, *chroma = self.general.reconstruct(planes)
            return [_Refinement(self.general, planes[0]).run(luma, self.untaught, report), *chroma]
