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
from ccs_cli.entropy.by_network import RoundedPatch, Turn
from ccs_cli.entropy.by_stages import MOST_COARSENESS, mean_step
from ccs_cli.entropy.network import CLASSES, ROOT_UNIT, Context, bit_costs, class_floor
from ccs_cli.entropy.predictor import GROUPS, ROWS, STAGES, UNITS, groups_of, guide_rows, largest, predictor_of
from ccs_cli.errors import LimitError
from ccs_cli.sensing.sensor import BIT_PRICE, ROUND_UP_FROM
from ccs_cli.sensing.steps import Scaled

# The threshold rises from stage to stage. Without this, strong edges take the budget and faint texture is smeared.
TILT = [(rows.stop / 40) ** 0.3 for rows in STAGES]
GROUP_THRESHOLDS = (1.0, 1.5)  # of luma and of chroma, relative to the page's
COARSEST = 1020.0  # step or threshold; half of white

_PLANNED_CELLS, _PLANNED_ROWS = 384, 48  # at most; a plan looks at a sample of each
# At these stages, the network spends a budget at so many times the threshold that the linear forecast gives.
_PLAN_GAINS = np.interp(range(len(STAGES)), (0, 4, 12), (0.7, 1.1, 1.15))
_IDLE_STAGES = 2  # chroma that shows nothing for this long is given up
_FINE_COARSENESS = 8  # unrounded measurements count as rounded to a step this many octaves under their threshold
_FINE = 2**_FINE_COARSENESS
_IDLE_EVIDENCE = ROOT_UNIT / 2
_ROW_TILT = np.repeat([1, *TILT], [1, *(rows.stop - rows.start for rows in STAGES)]).astype(np.float32)[:, None]


class Choice(NamedTuple):
    stage: int
    group: int
    predicted: np.ndarray
    taken: np.ndarray  # places, in order


def _above(context: Context, predicted: np.ndarray, steps: float, stage: int, group: int) -> np.ndarray:
    least = context.root(steps * TILT[stage] * GROUP_THRESHOLDS[group]) if steps else -np.inf
    return (predicted >= np.float32(least)).nonzero()[0]


def _is_idle(context: Context, recent: list[np.ndarray], stage: int) -> bool:
    """Whether the chroma that was taken in the last stages, if any, was all about zero."""
    seen = (context.of_turn(each, 1).take(recent[each]).max(initial=0) for each in range(stage - _IDLE_STAGES, stage))
    return stage >= _IDLE_STAGES and max(seen) <= _IDLE_EVIDENCE


class Policy(ABC):
    threshold: float  # in grey levels; once the choices are made, the median over the stages

    @abstractmethod
    def choices(self, context: Context, step: float) -> Iterator[Choice]:
        """The caller records each choice in `context` before it asks for the next."""


class AtThreshold(Policy):
    """One threshold throughout."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def choices(self, context: Context, step: float) -> Iterator[Choice]:
        groups = len(context.rows)
        recent: list[np.ndarray] = []
        for stage in range(len(STAGES)):
            if groups > 1 and _is_idle(context, recent, stage):
                groups = 1
            for group in range(groups):
                predicted = context.predict(stage, group)
                taken = _above(context, predicted, self.threshold / step, stage, group)
                yield Choice(stage, group, predicted, taken)
            recent.append(taken)


@cache
def _forecast(first_stage: int) -> np.ndarray:
    """(3, rows, 1 + known rows × 3): from a 1 and a cell's known sizes to some later ones, over their thresholds.

    It is the linear predictor, rolled forward for a cell whose neighbours are like it.
    """
    known = STAGES[first_stage].start
    sizes = np.zeros((3, ROWS, 1 + 3 * known), np.float32)
    sizes[:, :known, 1:] = np.eye(3 * known).reshape(3, known, -1)
    for group, planes in enumerate(GROUPS):
        predictor = predictor_of(group)
        collapsed = np.tensordot(np.array([1, 2, 2], np.float32), predictor.places, 1)
        for stage, rows in enumerate(STAGES[first_stage:], first_stage):
            sizes[planes, rows] = collapsed[rows, : rows.start] @ sizes[planes, : rows.start]
            sizes[planes, rows, :1] += predictor.bias[rows] / UNITS
            if group:
                sizes[planes, rows] += predictor.guide[rows, guide_rows(stage)] @ sizes[0, guide_rows(stage)]
    sizes /= _ROW_TILT * np.array(GROUP_THRESHOLDS, np.float32)[[0, 1, 1], None, None]
    count = min(ROWS - known, _PLANNED_ROWS)
    return sizes[:, known + ((np.arange(count) + 0.5) * (ROWS - known) / count).astype(int)].copy()


def _plan(context: Context, first_stage: int, groups: int, left: int) -> float:
    """The threshold, in steps, that should spend `left`."""
    count, known = min(context.cells, _PLANNED_CELLS), STAGES[first_stage].start
    cells = np.arange(count) * context.cells // count
    sizes = [context.sizes(group, known, cells).reshape(known, -1, count) for group in range(groups)]
    inputs = np.concatenate([np.ones((1, count), np.float32), *(each for x in sizes for each in x.swapaxes(0, 1))])
    forecast = _forecast(first_stage)[: 2 * groups - 1, :, : len(inputs)]
    ranked = (forecast @ inputs).ravel()
    wanted = max(round(left * count / context.cells * forecast.shape[1] / (ROWS - known)), 1)
    if wanted >= len(ranked):
        return 0.0
    return float(_PLAN_GAINS[first_stage] * np.partition(ranked, -wanted)[-wanted]) * 2**context.coarseness


class WithinBudget(Policy):
    """Spends a budget in one pass: each stage plans the rest from what is known so far. Row 0 counts too."""

    def __init__(self, budget: int) -> None:
        self.budget, self.threshold = budget, 0.0

    def choices(self, context: Context, step: float) -> Iterator[Choice]:
        per_row = [rows.shape[1] for rows in context.rows]
        left, groups = self.budget - sum(per_row), len(per_row)
        thresholds: list[float] = []
        recent: list[np.ndarray] = []
        for stage, rows in enumerate(STAGES):
            if left <= 0:
                break
            if groups > 1 and left <= (ROWS - rows.start) * per_row[0] and _is_idle(context, recent, stage):
                groups = 1
            thresholds.append(_plan(context, stage, groups, left))
            places_left = (ROWS - rows.start) * sum(per_row[:groups])
            for group in range(groups):
                predicted = context.predict(stage, group)
                places_left -= len(predicted)
                taken = _above(context, predicted, thresholds[-1], stage, group)
                count = min(max(len(taken), left - places_left), left, len(predicted))
                taken = taken if count == len(taken) else largest(predicted, count)
                left -= count
                yield Choice(stage, group, predicted, taken)
            recent.append(taken)
        self.threshold = float(np.median(thresholds or [_plan(context, 0, groups, 1)])) * step


WIDEST_DEAD_ZONE = 1.2  # steps; also what an escape must reach
_QUIET_CLASS = 5  # of predicted size; below it, values are so seldom not zero that they are listed instead
# A turn is left out if its values of at least _LARGE steps hold no more than this energy per place, in steps².
_LARGE, _WORTH_A_TURN = 1.0, 1e-4


@cache
def _dead_zones(price: float) -> np.ndarray:
    """For each table of sizes, the size in steps from which a 1 is worth its extra bits over a 0."""
    costs = bit_costs()[: 4 * CLASSES]
    dead_zones = (0.5 + price / 2 * (costs[:, 1] - costs[:, 0])).clip(ROUND_UP_FROM, WIDEST_DEAD_ZONE)
    dead_zones.reshape(-1, CLASSES)[: len(GROUPS), :_QUIET_CLASS] = WIDEST_DEAD_ZONE
    return dead_zones.astype(np.float32)


def _whole(values: np.ndarray) -> np.ndarray:
    if np.abs(values).max(initial=0) > tokens.MAX_MAGNITUDE:
        raise LimitError(tokens.TOO_FINE)
    return values.astype(np.int32)


def _away_from_zero(steps: np.ndarray, round_up_from: float = ROUND_UP_FROM) -> np.ndarray:
    """Rounds measurements that are known to be worth at least one step."""
    return _whole(np.copysign(np.maximum(np.abs(steps) + (1 - round_up_from), 1), steps))


def _means(y: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return _whole(np.rint([plane / mean_step(float(step)) for plane, step in zip(y[0], steps, strict=False)]))


def _turn_of_every_row(context: Context, patch: Scaled, step: float, stage: int, group: int) -> Turn | None:
    part = patch.y[STAGES[stage], GROUPS[group]].ravel()
    places = (np.abs(part) >= np.float32(ROUND_UP_FROM * step)).nonzero()[0]
    steps = part.take(places) / np.float32(step)
    sizes = np.abs(steps)
    is_guarded = False if patch.guarded is None or group else patch.guarded.take(places % context.cells)
    if (sizes * (sizes >= _LARGE)) @ sizes <= _WORTH_A_TURN * len(part) and not np.any(is_guarded):
        return None
    predicted = context.predict(stage, group)
    dead_zones = _dead_zones(patch.tuning.bit_price).take(context.tables(predicted.take(places), group))
    kept = ((sizes >= dead_zones) | is_guarded).nonzero()[0]
    places, values = places.take(kept), _away_from_zero(steps.take(kept))
    nonzero_tokens, all_tokens = tokens.tokenise(np.abs(values)), np.zeros(len(part), np.uint8)
    all_tokens[places] = nonzero_tokens
    context.of_turn(stage, group)[places] = context.of_token.take(nonzero_tokens)

    is_loud = predicted >= class_floor(_QUIET_CLASS)
    coded, has_symbol = is_loud.nonzero()[0], is_loud.take(places)
    codes = context.tables(predicted.take(coded), group) * np.uint16(tokens.TOKENS) + all_tokens.take(coded)
    own, escapes = ((places[which], values[which]) for which in (has_symbol, ~has_symbol))
    return Turn(stage, group, len(part), coded, codes, *own, *escapes)


def round_every_row(patch: Scaled, step: float) -> RoundedPatch:
    """Takes everything. Predictions only choose tables, and which values are too unlikely to get a symbol each."""
    means = _means(patch.y, np.float32(step) * patch.tuning.row_factors[0])
    context = Context(means, chosen=False, tilted=bool(patch.tuning.tilt), levels=patch.levels)
    groups = range(len(groups_of(len(means))))
    turns = (_turn_of_every_row(context, patch, step, stage, g) for stage in range(len(STAGES)) for g in groups)
    return RoundedPatch(means, filter(None, turns), quiet_class=_QUIET_CLASS, levels=patch.levels)


def round_by_policy(y: np.ndarray, step: float, threshold: float, policy: Policy, dead_zone: bool) -> RoundedPatch:
    """Takes what `policy` chooses. `threshold` is about what it will ask, and sets the unit of the evidence.

    A dead zone drops what is not worth its bits.
    """
    means = _means(y, np.full(3, step, np.float32))
    coarseness = int(np.clip(np.rint(np.log2(max(threshold / step, 1))), 0, MOST_COARSENESS))

    def turns() -> Iterator[Turn]:
        context = Context(means, chosen=True, coarseness=coarseness)
        for stage, group, predicted, taken in policy.choices(context, step):
            tables = context.tables(predicted.take(taken), group)
            steps = y[STAGES[stage], GROUPS[group]].take(taken) / np.float32(step)
            kept = (np.abs(steps) >= (_dead_zones(BIT_PRICE).take(tables) if dead_zone else 0.5)).nonzero()[0]
            values = _away_from_zero(steps.take(kept), ROUND_UP_FROM if dead_zone else 0.5)
            taken_tokens = np.zeros(len(taken), np.uint8)
            taken_tokens[kept] = tokens.tokenise(np.abs(values))
            context.leave_out(stage, group, predicted)[taken] = context.of_token.take(taken_tokens)
            codes = tables * np.uint16(tokens.TOKENS) + taken_tokens
            yield Turn(stage, group, len(predicted), taken, codes, taken.take(kept), values)

    return RoundedPatch(means, turns(), coarseness)


def mask_by_policy(y: np.ndarray, scale: float, policy: Policy) -> np.ndarray:
    """The mask of what `policy` takes. `scale` is about the threshold that it will ask."""
    mask, context = np.zeros(y.shape, bool), Context(y[0] * (_FINE / scale), chosen=True, coarseness=_FINE_COARSENESS)
    mask[0] = True
    for stage, group, predicted, taken in policy.choices(context, scale / _FINE):
        part = STAGES[stage], GROUPS[group]
        mask[part].flat[taken] = True
        sizes = np.abs(y[part].take(taken)) * (_FINE / scale)
        context.leave_out(stage, group, predicted)[taken] = context.evidence(sizes)
    return mask
