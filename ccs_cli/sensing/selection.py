"""Going through the stages of one patch: choosing the measurements whose predicted size is large, and rounding them.

`y` is (256, planes, ..., h, w) in grey levels, with every row. A policy sees only what was taken. No constant here is
part of the format, but the decoder is trained for them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from ccs_cli.entropy import tokens
from ccs_cli.entropy.by_stages import MOST_COARSENESS, RoundedPatch, Turn, mean_step
from ccs_cli.entropy.predictor import (
    GROUPS,
    ROWS,
    STAGES,
    Evidence,
    bit_costs,
    class_floor,
    groups_of,
    guide_rows,
    largest,
    predictor_of,
    tables_for,
)
from ccs_cli.errors import LimitError
from ccs_cli.sensing.sensor import BIT_PRICE, ROUND_UP_FROM

# The threshold rises from stage to stage. Without this, strong edges take the budget and faint texture is smeared.
TILT = [(rows.stop / 40) ** 0.3 for rows in STAGES]
GROUP_THRESHOLDS = (1.0, 1.5)  # of luma and of chroma, relative to the page's
COARSEST = 1020.0  # step or threshold; half of white


_PLANNED_CELLS = 384
_LARGE_PATCH, _STAGES_PER_PLAN = 4096, 2  # the many cells of a large patch change its plan slowly
_IDLE_STAGES = 2  # chroma that shows nothing for this long is given up
_ROW_TILT = np.repeat([1, *TILT], [1, *(rows.stop - rows.start for rows in STAGES)]).astype(np.float32)[:, None]


class Choice(NamedTuple):
    stage: int
    group: int
    predicted: np.ndarray
    taken: np.ndarray  # places, in order


def _above(predicted: np.ndarray, threshold: float, stage: int, group: int) -> np.ndarray:
    return np.flatnonzero(predicted >= np.float32(threshold * TILT[stage] * GROUP_THRESHOLDS[group]))


def _is_idle(evidence: Evidence, recent: list[np.ndarray], stage: int) -> bool:
    """Whether the chroma that was taken in the last stages, if any, was all zero."""
    pairs = zip(STAGES[stage - _IDLE_STAGES : stage], recent[-_IDLE_STAGES:], strict=False)
    largest_seen = (evidence.sizes[1][rows].take(taken).max(initial=0) for rows, taken in pairs)
    return stage >= _IDLE_STAGES and max(largest_seen) <= evidence.most_if_zero


class Policy(ABC):
    threshold: float  # in grey levels; once the choices are made, the median over the stages

    @abstractmethod
    def choices(self, evidence: Evidence, step: float) -> Iterator[Choice]:
        """The caller records each choice in `evidence` before it asks for the next."""


class AtThreshold(Policy):
    """One threshold throughout."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def choices(self, evidence: Evidence, step: float) -> Iterator[Choice]:
        groups = len(evidence.sizes)
        recent: list[np.ndarray] = []
        for stage in range(len(STAGES)):
            if groups > 1 and _is_idle(evidence, recent, stage):
                groups = 1
            for group in range(groups):
                predicted = evidence.predict(stage, group)
                taken = _above(predicted, self.threshold * evidence.units / step, stage, group)
                yield Choice(stage, group, predicted, taken)
            recent.append(taken)


@cache
def _collapsed(group: int) -> np.ndarray:
    """The predictor for a cell whose neighbours are like it."""
    return np.tensordot(np.array([1, 2, 2], np.float32), predictor_of(group).places, 1)


def _plan(evidence: Evidence, first_stage: int, groups: int, left: int) -> float:
    """The threshold, in units, that should spend `left`. Rolls the predictor forward on a sample of cells."""
    cells = evidence.sizes[0][0].size
    chosen = np.linspace(0, cells - 1, min(cells, _PLANNED_CELLS)).astype(np.intp)
    known, scores = STAGES[first_stage].start, []
    luma: np.ndarray = np.empty(0)
    for group, all_sizes in enumerate(evidence.sizes[:groups]):
        planes, predictor = all_sizes.shape[1], predictor_of(group)
        sizes = np.empty((ROWS, planes * len(chosen)), np.float32)
        sizes[:known] = all_sizes[:known].reshape(known, planes, -1).take(chosen, 2).reshape(known, -1)
        for stage, rows in enumerate(STAGES[first_stage:], first_stage):
            sizes[rows] = _collapsed(group)[rows, : rows.start] @ sizes[: rows.start] + predictor.bias[rows]
            if group:
                sizes[rows] += np.tile(predictor.guide[rows, guide_rows(stage)] @ luma[guide_rows(stage)], planes)
        luma = sizes
        scores.append((sizes[known:] / (_ROW_TILT[known:] * GROUP_THRESHOLDS[group])).ravel())
    ranked = np.concatenate(scores)
    wanted = max(round(left * len(chosen) / cells), 1)
    return 0.0 if wanted >= len(ranked) else float(np.partition(ranked, -wanted)[-wanted])


class WithinBudget(Policy):
    """Spends a budget in one pass: each stage plans the rest from what is known so far. Row 0 counts too."""

    def __init__(self, budget: int) -> None:
        self.budget, self.threshold = budget, 0.0

    def choices(self, evidence: Evidence, step: float) -> Iterator[Choice]:
        per_row = [sizes[0].size for sizes in evidence.sizes]
        left, groups = self.budget - sum(per_row), len(per_row)
        plan_every = _STAGES_PER_PLAN if per_row[0] > _LARGE_PATCH else 1
        thresholds: list[float] = []
        recent: list[np.ndarray] = []
        for stage, rows in enumerate(STAGES):
            if left <= 0:
                break
            if groups > 1 and left <= (ROWS - rows.start) * per_row[0] and _is_idle(evidence, recent, stage):
                groups = 1
            if stage % plan_every == 0:
                thresholds.append(_plan(evidence, stage, groups, left))
            places_left = (ROWS - rows.start) * sum(per_row[:groups])
            for group in range(groups):
                predicted = evidence.predict(stage, group)
                places_left -= len(predicted)
                taken = _above(predicted, thresholds[-1], stage, group)
                count = min(max(len(taken), left - places_left), left, len(predicted))
                taken = taken if count == len(taken) else largest(predicted, count)
                left -= count
                yield Choice(stage, group, predicted, taken)
            recent.append(taken)
        self.threshold = float(np.median(thresholds or [_plan(evidence, 0, groups, 1)])) * step / evidence.units


WIDEST_DEAD_ZONE = 1.2  # steps; also what an escape must reach
_QUIET_CLASS = 27  # of predicted size; below it, values are so seldom not zero that they are listed instead
# A turn is left out if its values of at least _LARGE steps hold no more than this energy per place, in steps².
_LARGE, _WORTH_A_TURN = 1.0, 1e-4


@cache
def _dead_zones() -> np.ndarray:
    """For each table, the size in steps from which a 1 is worth its extra bits over a 0."""
    costs = bit_costs()
    dead_zones = 0.5 + BIT_PRICE / 2 * (costs[:, 1] - costs[:, 0])
    return dead_zones.clip(ROUND_UP_FROM, WIDEST_DEAD_ZONE).astype(np.float32)


def _whole(values: np.ndarray) -> np.ndarray:
    if np.abs(values).max(initial=0) > tokens.MAX_MAGNITUDE:
        raise LimitError(tokens.TOO_FINE)
    return values.astype(np.int32)


def _away_from_zero(y: np.ndarray, step: float, round_up_from: float = ROUND_UP_FROM) -> np.ndarray:
    """Measurements that are known to be worth at least one step, in steps."""
    return _whole(np.copysign(np.maximum(np.abs(y) / step + (1 - round_up_from), 1), y))


def _round(y: np.ndarray, table_of_each: np.ndarray, step: float, dead_zone: bool) -> tuple[np.ndarray, np.ndarray]:
    """Which of `y` are not zero once rounded, and their values. A dead zone drops what is not worth its bits."""
    least = (_dead_zones() * step).take(table_of_each) if dead_zone else step / 2
    nonzero = np.flatnonzero(np.abs(y) >= least)
    return nonzero, _away_from_zero(y.take(nonzero), step, ROUND_UP_FROM if dead_zone else 0.5)


def _means(y: np.ndarray, step: float) -> np.ndarray:
    return _whole(np.rint(y[0] / mean_step(step)))


def round_every_row(y: np.ndarray, step: float) -> RoundedPatch:
    """Takes all of `y`. The predictor only chooses tables, and which values are too unlikely to get a symbol each."""
    means = _means(y, step)

    def turns() -> Iterator[Turn]:
        evidence = Evidence(means, 0)
        for stage, rows in enumerate(STAGES):
            for group, planes in enumerate(groups_of(len(means))):
                part = y[rows, planes].ravel()
                large = np.flatnonzero(np.abs(part) >= _LARGE * step)
                sizes = np.abs(part.take(large)) / step
                if np.square(sizes).sum() <= _WORTH_A_TURN * len(part):
                    continue
                predicted = evidence.predict(stage, group)
                loud = predicted >= class_floor(_QUIET_CLASS)
                coded = np.flatnonzero(loud)
                table_of_each = tables_for(predicted.take(coded), group, 0)
                nonzero, values = _round(part.take(coded), table_of_each, step, True)
                escapes = large[(sizes >= WIDEST_DEAD_ZONE) & ~loud.take(large)]
                escape_values = _away_from_zero(part.take(escapes), step)
                places = np.concatenate([coded.take(nonzero), escapes])
                evidence.record(stage, group, predicted, None, places, np.concatenate([values, escape_values]))
                yield Turn(stage, group, len(part), coded, table_of_each, nonzero, values, escapes, escape_values)

    return RoundedPatch(means, turns(), quiet_class=_QUIET_CLASS)


def round_by_policy(y: np.ndarray, step: float, threshold: float, policy: Policy, dead_zone: bool) -> RoundedPatch:
    """Takes what `policy` chooses. `threshold` is about what it will ask, and sets the unit of the evidence."""
    means = _means(y, step)
    coarseness = int(np.clip(np.rint(np.log2(max(threshold / step, 1))), 0, MOST_COARSENESS))

    def turns() -> Iterator[Turn]:
        evidence = Evidence(means, coarseness)
        for stage, group, predicted, taken in policy.choices(evidence, step):
            table_of_each = tables_for(predicted.take(taken), group, coarseness)
            nonzero, values = _round(y[STAGES[stage], GROUPS[group]].take(taken), table_of_each, step, dead_zone)
            evidence.record(stage, group, predicted, taken, taken.take(nonzero), values)
            yield Turn(stage, group, len(predicted), taken, table_of_each, nonzero, values)

    return RoundedPatch(means, turns(), coarseness)


def mask_by_policy(y: np.ndarray, scale: float, policy: Policy) -> np.ndarray:
    """The mask of what `policy` takes. `scale` is about the threshold that it will ask."""
    mask, evidence = np.zeros(y.shape, bool), Evidence(y[0] / scale, 0)
    mask[0] = True
    for stage, group, predicted, taken in policy.choices(evidence, scale):
        part = STAGES[stage], GROUPS[group]
        mask[part].flat[taken] = True
        evidence.record(stage, group, predicted, taken, taken, y[part].take(taken) / scale)
    return mask
