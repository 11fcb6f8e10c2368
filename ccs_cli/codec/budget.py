"""Fitting a file into a number of bytes, by choosing one step for all pages and the rows for each plane."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ccs_cli.codec.quantise import BIT_PRICE, as_stored, round_for_size
from ccs_cli.codec.sensors import Sensor
from ccs_cli.codec.source import Source
from ccs_cli.errors import LimitError
from ccs_cli.formats import container, entropy
from ccs_cli.formats.records import Page

_COARSEST = 512.0
_BYTES_PER_STEP = -0.9  # the usual slope of log(bytes) against log(step)

Measured = list[list[np.ndarray]]  # pages, planes


class Trial(NamedTuple):
    """One page rounded at one step."""

    step: float
    values: list[np.ndarray]
    symbols: list[entropy.Symbols]


def _round(ys: list[np.ndarray], step: float, ordered: bool) -> Trial:
    """All planes share the step: an error in Y, Cb or Cr costs about the same in RGB."""
    values = round_for_size(ys, as_stored(step), ordered)
    return Trial(as_stored(step), values, entropy.analyse(values, ordered))


def _useful_rows(ys: list[np.ndarray], step: float, ordered: bool) -> list[int]:
    """For each plane, the number of rows past which the bits buy too little."""
    if not ordered:
        return [len(y) for y in ys]
    rows = []
    for y, values, symbols in zip(ys, *_round(ys, step, ordered)[1:], strict=True):
        gains = [(kept * (2 * row / step - kept)).sum() for row, kept in zip(y, values, strict=True)]
        rows.append(int(np.cumsum(gains - BIT_PRICE / 2 * symbols.bits).argmax()) + 1)
    return rows


def _search(size_at: Callable[[float], float], target: float, step: float, finest: float, slack: float) -> float:
    """The finest step tried whose size is within `target`; it stops once less than `slack` of it is unused."""
    too_fine, fitting, slope, last = 0.0, math.inf, _BYTES_PER_STEP, None
    for _ in range(16):
        size = size_at(step)
        too_fine, fitting = (step, fitting) if size > target else (too_fine, step)
        if 1 - slack <= size / target <= 1 or fitting <= max(finest, too_fine * 1.001) or too_fine >= _COARSEST:
            break
        if last:
            slope = min(max(math.log(size / last[1]) / math.log(step / last[0]), -3), -0.2)
        last, step = (step, size), min(max(step * (target * (1 - slack / 2) / size) ** (1 / slope), finest), _COARSEST)
        if not too_fine < step < fitting:
            step = math.sqrt(too_fine * fitting)
    return min(fitting, _COARSEST)


class _Fitter:
    def __init__(self, sources: Sequence[Source], sensor: Sensor, budget: int) -> None:
        self.sources, self.sensor, self.budget, self.ordered = sources, sensor, budget, sensor.grid.ordered
        self.finest = min(source.sample_spacing for source in sources) / 2
        blank = [
            source.page([np.zeros((1, 1, 1))] * source.planes.count, [1.0] * source.planes.count) for source in sources
        ]
        self.room = max(budget - len(container.serialise(blank, [b""] * len(blank))) - 2 * len(blank), 1)

    def _survey(self, everything: bool) -> tuple[Measured, list[float]]:
        """All rows of a sample of each page, and how many times larger each page is than its sample."""
        samples, factors = [], []
        for source in self.sources:
            strips = [source.planes] if everything else source.planes.sample()
            sensed = [self.sensor.sense(strip, [self.sensor.most_rows] * strip.count) for strip in strips]
            samples.append([np.concatenate(parts, 1) for parts in zip(*sensed, strict=True)])
            factors.append(self.sensor.grid.cells(*source.planes.pixels.shape[:2])[0] / samples[-1][0].shape[1])
        return samples, factors

    def _choose_rows(self, everything: bool) -> tuple[Measured, float]:
        """The measurements worth keeping, and a first guess at the step."""
        samples, factors = self._survey(everything)

        def size_at(step: float) -> float:
            sizes = [entropy.estimate_size(_round(ys, step, self.ordered).symbols) for ys in samples]
            return float(np.dot(sizes, factors))

        step, measured = _search(size_at, self.room, 32.0, self.finest, 0.1), []
        for source, ys, factor in zip(self.sources, samples, factors, strict=True):
            rows = _useful_rows(ys, step, self.ordered)
            kept = [y[:count] for y, count in zip(ys, rows, strict=True)]
            measured.append(kept if factor == 1 else self.sensor.sense(source.planes, rows))
        return measured, step

    def _file(self, trials: list[Trial]) -> tuple[list[Page], bytes]:
        pages = [source.page(trial.values, [trial.step] * len(trial.values)) for source, trial in zip(self.sources, trials, strict=True)]
        return pages, container.serialise(pages, [entropy.encode(trial.symbols, self.ordered) for trial in trials])

    def fit(self, everything: bool = False) -> tuple[list[Page], bytes]:
        measured, guess = self._choose_rows(everything)

        @lru_cache(1)
        def trials(step: float) -> list[Trial]:
            return [_round(ys, step, self.ordered) for ys in measured]

        def size_at(step: float) -> float:
            return sum(entropy.estimate_size(trial.symbols) for trial in trials(step))

        # Another pass over a large image costs more than its last per cent is worth.
        slack = 0.02 if sum(source.planes.pixels.size for source in self.sources) > 6e6 else 0.003
        target, step = float(self.room), guess
        while True:
            step = _search(size_at, target, step, self.finest, slack)
            if step < 0.6 * guess and not everything:  # the sample misled, so its choice of rows may be wrong too
                return self.fit(everything=True)
            pages, data = self._file(trials(step))
            if len(data) <= self.budget:
                return pages, data
            if step >= _COARSEST:
                break
            target = max(size_at(step) - (len(data) - self.budget), 1)
        least = [[y[:1] if self.ordered else y for y in ys] for ys in measured]
        pages, data = self._file([_round(ys, _COARSEST, self.ordered) for ys in least])
        if len(data) > self.budget:
            bpp = math.ceil(8e4 * len(data) / sum(page.header.height * page.header.width for page in pages)) / 1e4
            raise LimitError(f"{self.budget} bytes is too few; the minimum for this image is {len(data)} ({bpp} bpp)")
        return pages, data


def fit_budget(sources: Sequence[Source], sensor: Sensor, budget: int) -> tuple[list[Page], bytes]:
    """The pages, and a file of at most `budget` bytes that holds them."""
    return _Fitter(sources, sensor, budget).fit()
