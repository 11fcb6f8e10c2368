"""Fitting fixed sensing into a number of bytes, by choosing one step for all pages and the rows for each plane."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ccs_cli.container import file as container
from ccs_cli.container.page import Page
from ccs_cli.entropy import by_rows, tokens
from ccs_cli.errors import LimitError
from ccs_cli.images.planes import MID_GREY
from ccs_cli.operators.base import GridOperator, sense_planes
from ccs_cli.operators.lapped import BLOCK
from ccs_cli.sensing.rate import as_stored, search_step
from ccs_cli.sensing.sensor import BIT_PRICE, ROUND_UP_FROM, Sensed, Source, fit_file, is_large, overhead, too_small

WIDEST_DEAD_ZONE = 1.4  # steps
_GUESS_OFFSET = 0.35  # contexts come from a first rounding, with a dead zone in the middle of the range
_LARGEST_SIZE = 255  # that a context tells apart
_NEARLY_WHITE = BLOCK * (MID_GREY - 0.25)  # row 0 of a flat cell is BLOCK times its level


def round_nearest(y: np.ndarray, step: float) -> np.ndarray:
    """float32 (rows, h, w) to whole steps, as int32. Reuses the memory of `y`."""
    if max(y.max(), -y.min()) / step > tokens.MAX_MAGNITUDE:
        raise LimitError(tokens.TOO_FINE)
    values = y.view(np.int32)
    for index, row in enumerate(y):
        values[index] = np.rint(row / step)
    return values


def round_vector(y: np.ndarray, step: float) -> np.ndarray:
    """The same for the many rows of a whole scene, which it leaves as they are."""
    return round_nearest(y.reshape(1, -1).copy(), step).reshape(y.shape)


@cache
def _dead_zones() -> np.ndarray:
    """For each table, the size in steps from which a 1 is worth its extra bits over a 0."""
    costs = by_rows.bit_costs()
    return np.clip(0.5 + BIT_PRICE / 2 * (costs[:, 1] - costs[:, 0]), 0.5, WIDEST_DEAD_ZONE).astype(np.float32)


def _round_means(means: np.ndarray, step: float) -> np.ndarray:
    """White and black cells are rounded outwards, so that clipping brings them back exactly."""
    return np.where(
        np.abs(means) > _NEARLY_WHITE, np.sign(means) * np.ceil(np.abs(means) / step), np.rint(means / step)
    )


def round_for_size(ys: Sequence[np.ndarray], step: float, ordered: bool) -> list[np.ndarray]:
    """Rounds towards zero where the context model makes that cheap enough to repay the error.

    Each plane is (rows, h, w), in grey levels before and in whole steps after.
    """
    if not ordered:
        return [round_nearest(y.copy(), step) for y in ys]
    planes, guide = [], np.empty((0, *ys[0].shape[1:]), np.uint8)
    for index, y in enumerate(ys):
        values, sizes = np.empty(y.shape, np.int32), np.empty(y.shape, np.uint8)
        values[0] = _round_means(y[0], step)
        sizes[0] = np.minimum(np.abs(tokens.prediction_residuals(values[:1])), _LARGEST_SIZE)
        for row in range(1, len(y)):
            sizes[row] = np.minimum(np.abs(y[row]) / step + _GUESS_OFFSET, _LARGEST_SIZE)
        tables, guide = by_rows.tables_of_plane(index, sizes, guide), sizes
        for row in range(1, len(y)):
            size = np.abs(y[row]) / step
            kept = size >= _dead_zones().take(tables[row])
            values[row] = np.copysign(np.maximum(size + (1 - ROUND_UP_FROM), 1) * kept, y[row])
        planes.append(values)
    return planes


_USUAL_STEP, _COARSEST = 32.0, 512.0
_LARGE = 0.9  # steps; a lone measurement below this is not worth its bits
_BITS_PER_ZERO = 0.006
_SAMPLE_CELLS = 3000  # from which the first step is guessed
_USUAL_CHROMA_ROWS = 48
# The share of a budget that may stay unused, for a large image and for any other.
_ROUGH_SLACK, _FINE_SLACK = 0.02, 0.003
_BAND = 4  # cells
_LAST_ROWS = 4  # of those that were sensed of chroma
_TRACE = 0.002  # of the non-zero values

_Unrounded = list[list[np.ndarray]]  # pages, planes; each (rows, h, w)


class _Trial(NamedTuple):
    """One page rounded at one step."""

    step: float
    values: list[np.ndarray]
    symbols: list[by_rows.Symbols]


def _useful_rows(y: np.ndarray, step: float) -> int:
    """The number of rows past which the few large measurements do not repay coding all the zeros."""
    gains = []
    for row in y:
        large = row[np.abs(row) > _LARGE * step] / step
        gains.append((large**2 - _LARGE**2).sum() - BIT_PRICE * _BITS_PER_ZERO * row.size)
    return int(np.cumsum(gains).argmax()) + 1


def _round(ys: list[np.ndarray], step: float, ordered: bool) -> _Trial:
    """All planes share the step: an error in Y, Cb or Cr costs about the same in RGB."""
    step = as_stored(step)
    values = round_for_size([y[: _useful_rows(y, step)] for y in ys] if ordered else ys, step, ordered)
    return _Trial(step, values, by_rows.analyse(values, ordered))


def _first_guess(measured: _Unrounded, ordered: bool, room: float, finest: float) -> float:
    """The step that fits evenly spread bands of the pages into their share of the room."""
    cells = sum(ys[0][0].size for ys in measured)
    if cells < 2 * _SAMPLE_CELLS:
        return _USUAL_STEP
    period = _BAND * (cells // _SAMPLE_CELLS)

    def bands_of(y: np.ndarray) -> np.ndarray:
        return y.compress(np.arange(y.shape[1]) % period < _BAND, 1)

    bands = [list(map(bands_of, ys)) for ys in measured]
    share = sum(ys[0][0].size for ys in bands) / cells

    def size_at(step: float) -> float:
        return sum(by_rows.estimate_size(_round(ys, step, ordered).symbols) for ys in bands)

    return search_step(size_at, room * share, _USUAL_STEP, (finest, _COARSEST), _ROUGH_SLACK)


def _file(pages: Sequence[Page], trials: Sequence[_Trial]) -> tuple[list[Page], bytes]:
    filled = []
    for page, trial in zip(pages, trials, strict=True):
        coded = by_rows.encode(trial.symbols, page.header.grid.ordered)
        filled.append(page.with_planes(trial.values, [trial.step] * len(trial.values), coded))
    return filled, container.serialise(filled)


def _needs_more_rows(page: Page) -> bool:
    """Whether the last chroma rows that were sensed still hold more than a trace of the page's non-zero values."""
    last = sum(np.count_nonzero(plane[_USUAL_CHROMA_ROWS - _LAST_ROWS :]) for plane in page.planes[1:])
    return bool(last > _TRACE * sum(np.count_nonzero(plane) for plane in page.planes))


def _fit_whole_scenes(pages: Sequence[Page], measured: _Unrounded, budget: int, finest: float) -> Sensed:
    """Each plane is one vector, which has a coder of its own."""

    def pages_at(step: float) -> list[Page]:
        step, pairs = as_stored(step), zip(pages, measured, strict=True)
        return [page.with_planes([round_vector(y, step) for y in ys], [step] * len(ys)) for page, ys in pairs]

    largest = max(float(np.abs(y).max()) for ys in measured for y in ys)
    finest, coarsest = max(finest, 2 * largest / tokens.MAX_MAGNITUDE), max(largest, _COARSEST)
    return fit_file(pages_at, budget, max(_USUAL_STEP, finest), (finest, coarsest), _FINE_SLACK)


def fit_measurements(pages: Sequence[Page], measured: _Unrounded, budget: int, finest: float) -> Sensed:
    """A file of at most `budget` bytes, in which `measured` replaces the measurements of `pages`."""
    if not pages[0].header.grid.stride:
        return _fit_whole_scenes(pages, measured, budget, finest)
    ordered = pages[0].header.grid.ordered
    latest: dict[float, list[_Trial]] = {}

    def trials(step: float) -> list[_Trial]:
        if step not in latest:
            latest.clear()  # first, so that two roundings of a large image are never held at once
            latest[step] = [_round(ys, step, ordered) for ys in measured]
        return latest[step]

    def size_at(step: float) -> float:
        return sum(by_rows.estimate_size(trial.symbols) for trial in trials(step))

    slack = _ROUGH_SLACK if is_large(pages) else _FINE_SLACK
    room = max(budget - overhead(pages), 1.0)
    step = _first_guess(measured, ordered, room * (1 - slack / 4), finest)
    while step < _COARSEST or not latest:
        step = search_step(size_at, room, step, (finest, _COARSEST), slack)
        filled, data = _file(pages, trials(step))
        if len(data) <= budget:
            return Sensed(filled, data)
        room = max(size_at(step) - (len(data) - budget), 1)

    # Even the coarsest step is too large, so only the cells' means are left.
    fewest = [[y[:1] for y in ys] for ys in measured] if ordered else measured
    filled, data = _file(pages, [_round(ys, _COARSEST, ordered) for ys in fewest])
    if len(data) > budget:
        raise too_small(budget, len(data), pages)
    return Sensed(filled, data)


def fit_sources(sources: Sequence[Source], operator: GridOperator, budget: int) -> Sensed:
    """Senses the sources, and fits them into `budget` bytes."""
    pages = [source.page for source in sources]
    finest = min(source.sample_spacing for source in sources) / 2

    def fit(chroma: GridOperator) -> Sensed:
        operators = [operator, chroma, chroma]
        measured = [sense_planes(operators[: source.planes.count], source.planes) for source in sources]
        return fit_measurements(pages, measured, budget, finest)

    if operator.grid.ordered and is_large(pages):
        # Sensing is the largest cost, and the chroma of a large photo seldom needs its later rows.
        sensed = fit(operator.first(_USUAL_CHROMA_ROWS))
        if not any(_needs_more_rows(page) for page in sensed.pages):
            return sensed
        del sensed
    return fit(operator)
