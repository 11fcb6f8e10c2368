"""Going through the stages of one patch: choosing measurements, and rounding them.

A *policy* takes the measurements whose predicted magnitude reaches a *threshold*. It sees only what
it has taken, as a real adaptive camera would. Throughout, `y` holds every row of a patch in grey
levels, (256, planes, ..., h, w), and a *place* is an index into one stage of one group.

No constant here is part of the format, but the decoder is trained for them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from ccs_cli.entropy import predictor, tokens
from ccs_cli.entropy.by_network import RoundedPatch, RoundedStage
from ccs_cli.entropy.by_stages import MAX_COARSENESS, mean_step
from ccs_cli.entropy.network import CLASSES, MEAN_TABLES, ROOT_UNIT, Context, bit_costs, class_floor
from ccs_cli.entropy.predictor import EDGES, GROUPS, ROWS, STAGES, guide_rows
from ccs_cli.errors import LimitError
from ccs_cli.sensing.sensor import BIT_PRICE, ROUND_UP_FROM
from ccs_cli.sensing.steps import Scaled

# The threshold of each stage, relative to the page's. It rises as a power of the row, and is 1 at
# row 40. If it were level, strong edges would take the budget and faint texture would be smeared.
STAGE_THRESHOLDS = [(rows.stop / 40) ** 0.3 for rows in STAGES]
GROUP_THRESHOLDS = (1.0, 1.5)  # of luma and of chroma, relative to the page's
COARSEST = 1020.0  # the largest step or threshold, in grey levels: half of a white cell's row 0

# A policy takes no more chroma once this many successive stages have shown at most _IDLE_EVIDENCE.
_IDLE_STAGES = 2
_IDLE_EVIDENCE = ROOT_UNIT / 2  # that of a quarter of a step, at coarseness 0
# For speed, a budget is planned on at most this many cells, and this many of the rows to come.
_PLANNED_CELLS = 384
_PLANNED_ROWS = 48
# A plan uses the linear predictor, but the network makes the choices. At each stage, the network
# spends the same budget at about this many times the plan's threshold.
_PLAN_GAINS = np.interp(range(len(STAGES)), xp=(0, 4, 12), fp=(0.7, 1.1, 1.15))
# Unrounded measurements have no step. They are given one this many octaves under their threshold.
_UNROUNDED_COARSENESS = 8

WIDEST_DEAD_ZONE = 1.2  # steps; it holds for quiet places, where a value is dearest to code
_QUIET_CLASS = 5  # below this class of prediction, nearly all values are 0, so places are quiet
# A stage is stored as all zeros if its values of one step or more hold no more than this energy for
# each place, in steps². That saves running the network, in the encoder and in the decoder.
_NEGLIGIBLE_ENERGY = 1e-4


class Choice(NamedTuple):
    """What a policy takes in one stage of one group."""

    stage: int
    group: int
    predicted: np.ndarray  # the network's prediction for every place
    taken: np.ndarray  # places, rising


def _reaching(
    context: Context, predicted: np.ndarray, threshold: float, stage: int, group: int
) -> np.ndarray:
    """The places whose prediction reaches a page's `threshold`, in steps. At 0, that is all."""
    least = context.root(threshold * STAGE_THRESHOLDS[stage] * GROUP_THRESHOLDS[group])
    return (predicted >= np.float32(least if threshold else -np.inf)).nonzero()[0]


def _chroma_is_idle(context: Context, taken: list[np.ndarray], stage: int) -> bool:
    """Whether chroma was about zero before `stage`. `taken` has its places for each stage."""
    recent = range(stage - _IDLE_STAGES, stage)
    peaks = (context.of_stage(each, 1).take(taken[each]).max(initial=0) for each in recent)
    return stage >= _IDLE_STAGES and max(peaks) <= _IDLE_EVIDENCE


class Policy(ABC):
    """A rule for which measurements to take."""

    threshold: float  # in grey levels; once the choices are made, the median over the stages

    @abstractmethod
    def choices(self, context: Context, step: float) -> Iterator[Choice]:
        """Yields a choice for each stage and group. Record its evidence before the next."""


class AtThreshold(Policy):
    """Keeps to one threshold, however many measurements that takes."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def choices(self, context: Context, step: float) -> Iterator[Choice]:
        groups = len(context.rows)
        chroma_taken: list[np.ndarray] = []
        for stage in range(len(STAGES)):
            if groups > 1 and _chroma_is_idle(context, chroma_taken, stage):
                groups = 1
            for group in range(groups):
                predicted = context.predict(stage, group)
                taken = _reaching(context, predicted, self.threshold / step, stage, group)
                yield Choice(stage, group, predicted, taken)
            chroma_taken.append(taken)


@cache
def _forecast(first_stage: int) -> np.ndarray:
    """A linear map from what is known of a cell before `first_stage` to its later magnitudes.

    It is the linear predictor, rolled forward for a cell whose neighbours are like it. Its inputs
    are a 1 and the known magnitudes of Y, Cb and Cr. Its outputs are evenly spread later rows, each
    divided by its relative threshold. The shape is (3 planes, later rows, inputs).
    """
    known = STAGES[first_stage].start
    forecast = np.zeros((3, ROWS, 1 + 3 * known), np.float32)
    forecast[:, :known, 1:] = np.eye(3 * known).reshape(3, known, -1)
    for group, planes in enumerate(GROUPS):
        nearby, guide, bias = predictor.predictor_of(group)
        # The cell itself, its two vertical neighbours and its two horizontal ones are all alike.
        weights = np.tensordot(np.array([1, 2, 2], np.float32), nearby, 1)
        for stage, rows in enumerate(STAGES[first_stage:], first_stage):
            forecast[planes, rows] = weights[rows, : rows.start] @ forecast[planes, : rows.start]
            forecast[planes, rows, :1] += bias[rows] / predictor.EVIDENCE_PER_STEP
            if group:
                guiding = guide_rows(stage)
                forecast[planes, rows] += guide[rows, guiding] @ forecast[0, guiding]
    by_row = np.repeat([1, *STAGE_THRESHOLDS], np.diff(EDGES, prepend=0)).astype(np.float32)
    by_plane = np.array(GROUP_THRESHOLDS, np.float32)[[0, 1, 1]]
    forecast /= np.outer(by_plane, by_row)[..., None]
    count = min(ROWS - known, _PLANNED_ROWS)
    later = known + ((np.arange(count) + 0.5) * (ROWS - known) / count).astype(int)
    return forecast[:, later].copy()


def _planned_threshold(context: Context, first_stage: int, groups: int, budget: int) -> float:
    """The threshold, in steps, at which the stages from `first_stage` on should take `budget`."""
    count, known = min(context.cells, _PLANNED_CELLS), STAGES[first_stage].start
    cells = np.arange(count) * context.cells // count
    inputs = [np.ones((1, count), np.float32)]
    for group in range(groups):
        magnitudes = context.magnitudes(group, known, cells).reshape(known, -1, count)
        inputs.extend(magnitudes.swapaxes(0, 1))
    planes = len(inputs) - 1
    forecast = _forecast(first_stage)[:planes, :, : 1 + planes * known]
    expected = (forecast @ np.concatenate(inputs)).ravel()
    # The forecast covers only some cells and rows, so it gets that share of the budget.
    wanted = max(round(budget * count / context.cells * forecast.shape[1] / (ROWS - known)), 1)
    if wanted >= len(expected):
        return 0.0
    least_wanted = np.partition(expected, -wanted)[-wanted]
    return float(_PLAN_GAINS[first_stage] * least_wanted) * 2**context.coarseness


class WithinBudget(Policy):
    """Takes exactly `budget` measurements, row 0 included, in one pass.

    Before each stage, it plans a threshold for all that remain from what is known so far.
    """

    def __init__(self, budget: int) -> None:
        self.budget, self.threshold = budget, 0.0

    def choices(self, context: Context, step: float) -> Iterator[Choice]:
        per_row = [rows.shape[1] for rows in context.rows]  # places, for each group
        left, groups = self.budget - sum(per_row), len(per_row)
        thresholds: list[float] = []
        chroma_taken: list[np.ndarray] = []
        for stage, rows in enumerate(STAGES):
            if left <= 0:
                break
            luma_can_spend_it = left <= (ROWS - rows.start) * per_row[0]
            if groups > 1 and luma_can_spend_it and _chroma_is_idle(context, chroma_taken, stage):
                groups = 1
            thresholds.append(_planned_threshold(context, stage, groups, left))
            later_places = (ROWS - rows.start) * sum(per_row[:groups])
            for group in range(groups):
                predicted = context.predict(stage, group)
                later_places -= len(predicted)
                taken = _reaching(context, predicted, thresholds[-1], stage, group)
                # Take no more than is left, and no fewer than the later places could make up for.
                count = min(max(len(taken), left - later_places), left, len(predicted))
                taken = taken if count == len(taken) else predictor.largest(predicted, count)
                left -= count
                yield Choice(stage, group, predicted, taken)
            chroma_taken.append(taken)
        thresholds = thresholds or [_planned_threshold(context, 0, groups, 1)]
        self.threshold = float(np.median(thresholds)) * step


@cache
def dead_zones(bit_price: float) -> np.ndarray:
    """For each table, the magnitude in steps from which storing a 1 is worth its bits over a 0."""
    costs = bit_costs()[:MEAN_TABLES]  # those for predicted magnitudes
    # Storing 1 for a magnitude x lowers the squared error by 2x - 1.
    break_even = 0.5 + bit_price / 2 * (costs[:, 1] - costs[:, 0])
    zones = break_even.clip(ROUND_UP_FROM, WIDEST_DEAD_ZONE)
    with_every_row = zones.reshape(-1, CLASSES)[: len(GROUPS)]
    with_every_row[:, :_QUIET_CLASS] = WIDEST_DEAD_ZONE
    return zones.astype(np.float32)


def _as_integers(values: np.ndarray) -> np.ndarray:
    """Truncates to int32. Raises LimitError if a value is too large to code."""
    if np.abs(values).max(initial=0) > tokens.MAX_MAGNITUDE:
        raise LimitError(tokens.TOO_FINE)
    return values.astype(np.int32)


def _round_nonzero(in_steps: np.ndarray, round_up_from: float = ROUND_UP_FROM) -> np.ndarray:
    """Rounds measurements that lie outside their dead zone, so none becomes 0."""
    magnitudes = np.maximum(np.abs(in_steps) + (1 - round_up_from), 1)
    return _as_integers(np.copysign(magnitudes, in_steps))


def _round_means(y: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Row 0 rounded to the nearest, given a step for each of Y, Cb and Cr."""
    in_steps = [plane / mean_step(float(step)) for plane, step in zip(y[0], steps, strict=False)]
    return _as_integers(np.rint(in_steps))


def _split(places: np.ndarray, items: np.ndarray, size: int, count: int) -> list[tuple]:
    """Cuts the places of a batch, and an item for each, into `count` patches of `size` places."""
    if count == 1:
        return [(places, items)]
    edges = pairwise(places.searchsorted(size * np.arange(count + 1)).tolist())
    return [(places[a:b] - index * size, items[a:b]) for index, (a, b) in enumerate(edges)]


class _EveryRow:
    """Rounds every row of a batch of patches, whose places follow each other patch by patch."""

    def __init__(self, patches: Sequence[Scaled], step: float) -> None:
        self.patches, self.step = patches, step
        tuning, shape = patches[0].tuning, patches[0].y.shape[2:]
        self.cells = math.prod(shape)  # in each patch
        self.dead_zones = dead_zones(tuning.bit_price)
        mean_steps = np.float32(step) * tuning.row_factors[0]
        self.means = [_round_means(patch.y, mean_steps) for patch in patches]
        levels = np.zeros((len(patches), *shape), np.int32)
        self.guarded = np.zeros(levels.shape, bool)
        for index, patch in enumerate(patches):
            levels[index] = 0 if patch.levels is None else patch.levels
            self.guarded[index] = patch.guarded
        means = np.stack(self.means, 1)
        self.context = Context(means, chosen=False, tilted=bool(tuning.tilt), levels=levels)

    def _by_patch(self, of_stage: np.ndarray) -> np.ndarray:
        """A view of one of the context's flat arrays, as (patches, rows × planes, cells)."""
        return of_stage.reshape(-1, len(self.patches), self.cells).swapaxes(0, 1)

    def round_stage(self, stage: int, group: int) -> Iterator[tuple[int, RoundedStage]]:
        """Yields the index and the stage of each patch in which that stage is not all zeros."""
        context, count = self.context, len(self.patches)
        y = np.array([patch.y[STAGES[stage], GROUPS[group]] for patch in self.patches])
        size = y.size // count  # places in each patch
        places = (np.abs(y) >= np.float32(ROUND_UP_FROM * self.step)).ravel().nonzero()[0]
        if not len(places):
            return
        in_steps = y.take(places) / np.float32(self.step)
        owners = places // size  # the patch of each
        magnitudes = np.abs(in_steps)
        if group == 0:  # in a guarded cell, luma passes any dead zone and is never negligible
            guarded = self.guarded.repeat(y.shape[1], 0)  # for each place
            magnitudes[guarded.take(places)] = np.inf
        large_energies = np.bincount(owners, np.square(magnitudes) * (magnitudes >= 1), count)
        is_stored = large_energies > _NEGLIGIBLE_ENERGY * size
        stored = is_stored.nonzero()[0].tolist()
        if not stored:
            return

        predicted = self._by_patch(context.predict(stage, group)).ravel()
        zones = self.dead_zones.take(context.tables(predicted.take(places), group))
        kept = ((magnitudes >= zones) & is_stored.take(owners)).nonzero()[0]
        places, values = places.take(kept), _round_nonzero(in_steps.take(kept))
        nonzero_tokens = tokens.tokenise(np.abs(values))
        evidence = self._by_patch(context.of_stage(stage, group))
        evidence.put(places, context.of_token.take(nonzero_tokens))

        is_coded = predicted >= class_floor(_QUIET_CLASS)
        coded, has_symbol = is_coded.nonzero()[0], is_coded.take(places)
        all_tokens = np.zeros(y.size, np.uint8)
        all_tokens[places] = nonzero_tokens
        tables = context.tables(predicted.take(coded), group)
        codes = tables * np.uint16(tokens.TOKENS) + all_tokens.take(coded)
        symbols = _split(coded, codes, size, count)
        nonzero = _split(places[has_symbol], values[has_symbol], size, count)
        escapes = _split(places[~has_symbol], values[~has_symbol], size, count)
        for i in stored:
            yield i, RoundedStage(stage, group, size, *symbols[i], *nonzero[i], *escapes[i])


def round_together(patches: Sequence[Scaled], step: float) -> list[RoundedPatch]:
    """As `round_every_row` for each of several patches of one shape and tuning, but quicker."""
    batch = _EveryRow(patches, step)
    stages: list[list[RoundedStage]] = [[] for _ in patches]
    for stage, group in product(range(len(STAGES)), range(len(batch.context.rows))):
        for index, rounded in batch.round_stage(stage, group):
            stages[index].append(rounded)
    return [
        RoundedPatch(means, its_stages, quiet_class=_QUIET_CLASS, levels=patch.levels)
        for patch, means, its_stages in zip(patches, batch.means, stages, strict=True)
    ]


def round_every_row(patch: Scaled, step: float) -> RoundedPatch:
    """Takes and rounds every measurement. Predictions only pick tables and dead zones."""
    return round_together([patch], step)[0]


def round_by_policy(
    y: np.ndarray, step: float, threshold: float, policy: Policy, dead_zone: bool
) -> RoundedPatch:
    """Takes what `policy` chooses, and rounds it.

    `threshold` is a guess at the policy's own, and sets the unit of the evidence. With `dead_zone`,
    values that are not worth their bits become 0; without, all are rounded to the nearest.
    """
    means = _round_means(y, np.full(3, step, np.float32))
    coarseness = int(np.clip(np.rint(np.log2(max(threshold / step, 1))), 0, MAX_COARSENESS))

    def stages() -> Iterator[RoundedStage]:
        context = Context(means, chosen=True, coarseness=coarseness)
        for stage, group, predicted, taken in policy.choices(context, step):
            tables = context.tables(predicted.take(taken), group)
            in_steps = y[STAGES[stage], GROUPS[group]].take(taken) / np.float32(step)
            zones = dead_zones(BIT_PRICE).take(tables) if dead_zone else 0.5
            kept = (np.abs(in_steps) >= zones).nonzero()[0]
            values = _round_nonzero(in_steps.take(kept), ROUND_UP_FROM if dead_zone else 0.5)
            taken_tokens = np.zeros(len(taken), np.uint8)
            taken_tokens[kept] = tokens.tokenise(np.abs(values))
            context.as_untaken(stage, group, predicted)[taken] = context.of_token.take(taken_tokens)
            codes = tables * np.uint16(tokens.TOKENS) + taken_tokens
            yield RoundedStage(stage, group, len(predicted), taken, codes, taken.take(kept), values)

    return RoundedPatch(means, stages(), coarseness)


def mask_by_policy(y: np.ndarray, threshold: float, policy: Policy) -> np.ndarray:
    """A mask of what `policy` takes, without rounding. `threshold` is a guess at the policy's."""
    steps_per_grey = 2**_UNROUNDED_COARSENESS / threshold
    context = Context(y[0] * steps_per_grey, chosen=True, coarseness=_UNROUNDED_COARSENESS)
    mask = np.zeros(y.shape, bool)
    mask[0] = True
    step = threshold / 2**_UNROUNDED_COARSENESS
    for stage, group, predicted, taken in policy.choices(context, step):
        part = STAGES[stage], GROUPS[group]
        mask[part].flat[taken] = True
        magnitudes = np.abs(y[part].take(taken)) * steps_per_grey
        context.as_untaken(stage, group, predicted)[taken] = context.evidence(magnitudes)
    return mask
