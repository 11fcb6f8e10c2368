"""Rounding fixed measurements: to a given step, or to the one step that fills a size in bytes."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ccs_cli.container.page import Page
from ccs_cli.entropy import by_rows, by_segments, tokens
from ccs_cli.errors import LimitError
from ccs_cli.images.planes import MID_GREY
from ccs_cli.operators.family import RateRules
from ccs_cli.operators.lapped import BLOCK
from ccs_cli.sensing.rate import as_stored, search_step
from ccs_cli.sensing.sensor import BIT_PRICE, ROUND_UP_FROM
from ccs_cli.sensing.size import Candidate, Sensed, fit_size, is_large, overhead, serialised

# Measurements that are rounded at a time, which bounds the temporary memory.
_CHUNK = 1 << 16

# The largest measurement of an ordered row that may be rounded to 0, in steps.
WIDEST_DEAD_ZONE = 1.4
# The coder's contexts come from a first rounding, which adds this many steps and rounds down.
_FIRST_ROUNDING = 0.35
# The largest magnitude, in steps, that a context tells apart.
_LARGEST_MAGNITUDE = 255
# Row 0 of a cell that is a quarter of a grey level from white; a flat cell gives BLOCK × its level.
_NEARLY_WHITE = BLOCK * (MID_GREY - 0.25)
# A lone measurement below this many steps is not worth its bits.
_WORTH_CODING = 0.9
# What a 0 costs in a row that holds little else, in bits.
_BITS_PER_ZERO = 0.006

# The search for a step differs between a scene that has many cells, and one that is a single cell.
# It starts at this step, in grey levels.
_START_FOR_CELLS = 32.0
_START_FOR_SCENE = 16.0
# The coarsest step for cells, in grey levels.
_COARSEST_FOR_CELLS = 512.0
# The share of a budget that may stay unused. Less takes more tries.
_SLACK_FOR_CELLS = 0.003
_SLACK_FOR_SCENE = 0.004
_ROUGH_SLACK = 0.02  # for a large image, and for a first guess
# A large image's first step is guessed from about so many cells,
_SAMPLE_CELLS = 3000
# which lie in strips that are so many cells high.
_STRIP_CELLS = 4

_Unrounded = Sequence[list[np.ndarray]]  # by page and plane: (rows, h, w) in grey levels


class _Rounded(NamedTuple):
    """One page, rounded but not yet entropy-coded."""

    size: float  # about the bytes of its measurements
    page: Callable[[], Page]  # codes them


def round_nearest(y: np.ndarray, step: float) -> np.ndarray:
    """Rounds float32 measurements to whole steps, as int32. Reuses the memory of `y`."""
    if max(y.max(), -y.min()) / step > tokens.MAX_MAGNITUDE:
        raise LimitError(tokens.TOO_FINE)
    flat = y.reshape(-1)
    values = flat.view(np.int32)
    for start in range(0, len(flat), _CHUNK):
        values[start : start + _CHUNK] = np.rint(flat[start : start + _CHUNK] / step)
    return values.reshape(y.shape)


def _in_segments(
    page: Page, values: Sequence[np.ndarray], steps: Sequence[float], rules: RateRules
) -> _Rounded:
    """Prepares the whole steps of a scene that is one cell for their coder."""
    header = page.with_planes(values, steps).header
    segmented = by_segments.analyse([plane.ravel() for plane in values], rules.segments(header))
    with_code = partial(page.with_planes, values, steps)
    return _Rounded(segmented.size, lambda: with_code(by_segments.encode(segmented)))


def with_measurements(
    page: Page, values: Sequence[np.ndarray], steps: Sequence[float], rules: RateRules
) -> Page:
    """The page with these measurements: in whole steps, or in grey levels if the steps are 0."""
    if page.header.grid.covers_scene and any(steps):
        return _in_segments(page, values, steps, rules).page()
    return page.with_planes(values, steps)


@cache
def _dead_zones() -> np.ndarray:
    """For each of the coder's tables, the steps from which a 1 is worth its extra bits over a 0."""
    costs = by_rows.bit_costs()
    break_even = 0.5 + BIT_PRICE / 2 * (costs[:, 1] - costs[:, 0])
    return np.clip(break_even, 0.5, WIDEST_DEAD_ZONE).astype(np.float32)


def _round_means(means: np.ndarray, step: float) -> np.ndarray:
    """Rounds row 0: outwards for white and black cells, so that clipping restores them exactly."""
    outwards = np.sign(means) * np.ceil(np.abs(means) / step)
    return np.where(np.abs(means) > _NEARLY_WHITE, outwards, np.rint(means / step))


def _useful_rows(y: np.ndarray, step: float) -> int:
    """The number of rows past which the few large measurements do not repay coding the zeros."""
    gains = []  # for each row: the squared error that coding it saves, less the price of its bits
    for row in y:
        large = row[np.abs(row) > _WORTH_CODING * step] / step
        cost_of_zeros = BIT_PRICE * _BITS_PER_ZERO * row.size
        gains.append((large**2 - _WORTH_CODING**2).sum() - cost_of_zeros)
    return int(np.cumsum(gains).argmax()) + 1


def _round_ordered(ys: Sequence[np.ndarray], step: float) -> list[np.ndarray]:
    """Drops the last rows, and rounds to zero, wherever the bits saved repay the error."""
    planes = []
    guide = np.empty((0, *ys[0].shape[1:]), np.uint8)  # the magnitudes of the plane before
    for index, all_rows in enumerate(ys):
        y = all_rows[: _useful_rows(all_rows, step)]
        values = np.empty(y.shape, np.int32)
        values[0] = _round_means(y[0], step)
        # A first rounding tells which table will code each value, and so what a 1 costs there.
        magnitudes = np.empty(y.shape, np.uint8)
        of_means = np.abs(tokens.prediction_residuals(values[:1]))
        magnitudes[0] = np.minimum(of_means, _LARGEST_MAGNITUDE)
        for row in range(1, len(y)):
            guess = np.abs(y[row]) / step + _FIRST_ROUNDING
            magnitudes[row] = np.minimum(guess, _LARGEST_MAGNITUDE)
        tables = by_rows.tables_of_plane(index, magnitudes, guide)
        guide = magnitudes
        for row in range(1, len(y)):
            magnitude = np.abs(y[row]) / step
            kept = magnitude >= _dead_zones().take(tables[row])
            raised = np.maximum(magnitude + (1 - ROUND_UP_FROM), 1)  # a kept value is never 0
            values[row] = np.copysign(raised * kept, y[row])  # the cast rounds towards zero
        planes.append(values)
    return planes


def _round_page(page: Page, ys: list[np.ndarray], step: float, rules: RateRules) -> _Rounded:
    """Rounds all planes with one step, as an error in Y, Cb or Cr costs about the same in RGB."""
    step = as_stored(step)
    steps = [step] * len(ys)
    grid = page.header.grid
    if grid.ordered:
        values = _round_ordered(ys, step)
    else:
        values = [round_nearest(y.copy(), step) for y in ys]
    if grid.covers_scene:
        return _in_segments(page, values, steps, rules)
    symbols = by_rows.analyse(values, grid.ordered)
    size = by_rows.estimate_size(symbols)
    with_code = partial(page.with_planes, values, steps)
    return _Rounded(size, lambda: with_code(by_rows.encode(symbols, grid.ordered)))


def _candidate(
    pages: Sequence[Page], rules: RateRules, measured: _Unrounded, step: float
) -> Candidate:
    """The file in which all pages are rounded with `step`."""
    rounded = [_round_page(page, ys, step, rules) for page, ys in zip(pages, measured, strict=True)]
    size = sum(each.size for each in rounded)
    return Candidate(size, lambda: serialised([each.page() for each in rounded]))


def _first_step(
    candidate: Callable[[_Unrounded, float], Candidate],
    measured: _Unrounded,
    room: float,
    bounds: tuple[float, float],
) -> float:
    """A step to start from: that which fits evenly spread strips into their share of the room."""
    cells = sum(ys[0][0].size for ys in measured)
    if cells < 2 * _SAMPLE_CELLS:
        return _START_FOR_CELLS
    period = _STRIP_CELLS * (cells // _SAMPLE_CELLS)

    def strips_of(y: np.ndarray) -> np.ndarray:
        return y.compress(np.arange(y.shape[1]) % period < _STRIP_CELLS, 1)

    strips = [list(map(strips_of, ys)) for ys in measured]
    share = sum(ys[0][0].size for ys in strips) / cells

    def size_at(step: float) -> float:
        return candidate(strips, step).size

    return search_step(size_at, room * share, _START_FOR_CELLS, bounds, _ROUGH_SLACK)


def fit_measurements(
    pages: Sequence[Page], measured: _Unrounded, budget: int, finest: float, rules: RateRules
) -> Sensed:
    """A file of at most `budget` bytes, in which `measured` replaces the pages' measurements.

    All share one step, which is at least `finest`.
    """
    grid = pages[0].header.grid
    candidate = partial(_candidate, pages, rules)
    room = max(budget - overhead(pages), 1.0)
    if grid.covers_scene:
        # One measurement may hold the brightness of the whole scene, and so be very large.
        largest = max(float(np.abs(y).max()) for ys in measured for y in ys)
        finest = max(finest, 2 * largest / tokens.MAX_MAGNITUDE)
        coarsest = MID_GREY * max(rules.flat_gain(page.header) for page in pages)
        bounds = finest, max(coarsest, finest)
        slack = _SLACK_FOR_SCENE
        start = max(_START_FOR_SCENE, finest)
    else:
        bounds = finest, _COARSEST_FOR_CELLS
        slack = _ROUGH_SLACK if is_large(pages) else _SLACK_FOR_CELLS
        aim = room * (1 - slack / 4)  # a little below the room, so that the first try often fits
        start = _first_step(candidate, measured, aim, bounds)
    try:
        return fit_size(partial(candidate, measured), budget, room, start, bounds, slack)
    except LimitError:
        if not grid.ordered:
            raise
    # Even the coarsest step takes too many bytes, so only the cells' means are left.
    means = [[y[:1] for y in ys] for ys in measured]
    coarsest = bounds[1]
    return fit_size(partial(candidate, means), budget, room, coarsest, (coarsest, coarsest), slack)
