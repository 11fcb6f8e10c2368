"""The sensor of the model `global`: sharing a ratio among planes and bands, rounding, fitting a size, and trimming."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from ccs_cli.container import file as container
from ccs_cli.container.header import Grid, Header
from ccs_cli.container.page import Page
from ccs_cli.cores import map_on_cores
from ccs_cli.entropy import by_segments
from ccs_cli.entropy.by_stages import mean_step
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import Span
from ccs_cli.operators.lattice import CELL, usual_spectrum
from ccs_cli.operators.mixing import BANDS, WHOLE, Mixing
from ccs_cli.operators.ratio import DEFAULT_RATIO
from ccs_cli.sensing.fixed_size import round_vector
from ccs_cli.sensing.rate import FINEST_FROM_PLAIN, Rate, as_stored, search_step
from ccs_cli.sensing.sensor import Sensed, Sensor, Source, misfit, overhead, too_small

LUMA_STEEPNESS, CHROMA_STEEPNESS = 1.1, 8.0  # how fast a band's share falls with its usual variance
_CHROMA_SHARE = 0.1  # of the measurements, for each of Cb and Cr
_OVERSHOOT = 0.03  # lets a logistic curve reach 0 and 1
_LEAST_RATIO = Fraction(1, 256)  # the first band alone
_USUAL_SHAPE = 64, 64

_STEP_NOISE = 0.04  # step² × ratio, over the squared error of as many first rows; costs about 0.1 dB
_LEAST_ERROR = 0.25  # of the spacing of the samples, which were rounded themselves
_BITS_PER_MEASUREMENT = 2.5  # at which a size gives the best picture
_USUAL_STEP, _COARSEST = 16.0, 2040.0
_SLACK = 0.004  # the share of a budget that may stay unused

_SIZES = np.array([band.stop - band.start for band in BANDS])


@lru_cache(64)
def band_shares(ratio: float, steepness: float) -> tuple[int, ...]:
    """How much of each band a plane keeps. No share falls as the ratio grows, so trimming equals encoding."""
    levels = np.array([np.log(usual_spectrum()[band]).mean() for band in BANDS], np.float64)

    def shares_at(middle: float) -> np.ndarray:
        shares = (1 + 2 * _OVERSHOOT) / (1 + np.exp(steepness * (middle - levels))) - _OVERSHOOT
        return np.append(WHOLE, np.floor(shares[1:].clip(0, 1) * WHOLE)).astype(int)

    generous, mean = levels.min() - 10, levels.max() + 10
    for _ in range(50):
        middle = (generous + mean) / 2
        generous, mean = (middle, mean) if shares_at(middle) @ _SIZES > ratio * WHOLE * CELL**2 else (generous, middle)
    return tuple(shares_at(mean).tolist())


def _shares(ratio: Fraction | float, planes: int) -> tuple[int, ...]:
    """Of each band of each plane."""
    if planes == 1:
        return band_shares(float(ratio), LUMA_STEEPNESS)
    total = 3 * float(ratio)
    chroma = max(_CHROMA_SHARE * total, (total - 1) / 2, float(_LEAST_RATIO))
    return band_shares(total - 2 * chroma, LUMA_STEEPNESS) + 2 * band_shares(chroma, CHROMA_STEEPNESS)


_mixing = lru_cache(8)(Mixing)


def _operators(header: Header) -> list[Mixing]:
    starts = range(0, len(header.shares), len(BANDS))
    return [_mixing(header.height, header.width, header.shares[start : start + len(BANDS)]) for start in starts]


def _sense(source: Source, ratio: Fraction | float) -> tuple[Page, list[float]]:
    """The unrounded page; and for each plane, the squared error that as many first rows would leave."""
    header = replace(source.page.header, shares=_shares(ratio, source.planes.count))
    operators = _operators(header)
    cells = math.prod(operators[0].cells)

    def sense_patch(patch: tuple[Span, Span]) -> list[tuple[np.ndarray, float]]:
        windows = source.planes.window(patch[0].window, patch[1].window, CELL)
        results = []
        for operator, window in zip(operators, windows, strict=True):
            coefficients = operator.lattice.sense_core(window, *patch)
            rest = coefficients[operator.rows // cells :].ravel()
            results.append((operator.mix(coefficients[None])[0], float(rest @ rest)))
        return results

    by_plane = list(zip(*map_on_cores(sense_patch, operators[0].patches), strict=True))
    ys = [np.concatenate([y for y, _ in plane])[:, None, None] for plane in by_plane]
    errors = [sum(energy for _, energy in plane) / (cells * CELL**2) for plane in by_plane]
    return replace(source.page, header=header).with_planes(ys, [0.0] * len(ys)), errors


def _with_fewer(page: Page, ratio: Fraction | float) -> Page:
    """Each band keeps its first measurements."""
    shares = np.minimum(page.header.shares, _shares(ratio, len(page.header.rows)))
    header, planes = replace(page.header, shares=tuple(shares.tolist())), []
    for y, before, after in zip(page.planes, _operators(page.header), _operators(header), strict=True):
        starts = before.counts.cumsum() - before.counts.ravel()
        planes.append(
            np.concatenate([y[start:][:count] for start, count in zip(starts, after.counts.flat, strict=True)])
        )
    return replace(page, header=header).with_planes(planes, page.header.steps)


def _segmented(page: Page, planes: Sequence[np.ndarray]) -> by_segments.Segmented:
    lengths = np.concatenate([operator.counts.ravel() for operator in _operators(page.header)])
    return by_segments.analyse([plane.ravel() for plane in planes], lengths)


def _packed(page: Page, planes: Sequence[np.ndarray], steps: Sequence[float]) -> Page:
    return page.with_planes(planes, steps, by_segments.encode(_segmented(page, planes)))


def _in_steps(ys: Sequence[np.ndarray], steps: Sequence[float]) -> list[np.ndarray]:
    return [round_vector(y, step) for y, step in zip(ys, steps, strict=True)]


def _ratio_for(budget: int, pages: Sequence[Page]) -> float:
    """The ratio at which the pages are best in so many bytes."""
    samples = sum(page.header.places for page in pages)
    ratio = 8 * (budget - overhead(pages)) / _BITS_PER_MEASUREMENT / samples
    return float(np.clip(ratio, float(_LEAST_RATIO), 1))


def _fit(pages: Sequence[Page], budget: int, finest: float) -> Sensed:
    """The pages with one step, in at most `budget` bytes."""
    measured = [page.measurements() for page in pages]

    def rounded(step: float) -> Iterator[tuple[Page, list[np.ndarray]]]:
        return ((page, _in_steps(ys, [step] * len(ys))) for page, ys in zip(pages, measured, strict=True))

    def size_at(step: float) -> float:
        return sum(_segmented(*each).size for each in rounded(as_stored(step)))

    room, step = max(budget - overhead(pages), 1.0), max(_USUAL_STEP, finest)
    while True:
        step = as_stored(search_step(size_at, room, step, (finest, _COARSEST), _SLACK))
        packed = [_packed(page, planes, [step] * len(planes)) for page, planes in rounded(step)]
        data = container.serialise(packed)
        if len(data) <= budget:
            return Sensed(packed, data)
        if step >= _COARSEST:
            raise too_small(budget, len(data), pages)
        room = max(size_at(step) - (len(data) - budget), 1)


class GlobalSensor(Sensor):
    """Its operator is part of the format, so it needs nothing of a weights file."""

    grid = Grid(CELL, 0, ordered=False)

    def __init__(self, tensors: Mapping[str, np.ndarray], digest: str) -> None:
        self.digest = digest

    def operator_for(self, ratio: Fraction | None, shape: tuple[int, int]) -> Mixing:
        return _mixing(*shape, _shares(ratio or 1, 1))

    def operator_at(self, ratio: Fraction | None) -> Mixing:
        return self.operator_for(ratio, _USUAL_SHAPE)

    def operator_of(self, header: Header, plane: int) -> Mixing:
        shares, is_alike = header.shares, header.grid == self.grid and not header.selection
        are_shares = len(shares) == len(header.rows) * len(BANDS) and max(shares) == min(shares[:: len(BANDS)]) == WHOLE
        if not (is_alike and are_shares and _operators(header)[plane].rows == header.rows[plane]):
            raise misfit()
        return _operators(header)[plane]

    def _page(self, source: Source, rate: Rate) -> Page:
        page, errors = _sense(source, rate.ratio or DEFAULT_RATIO)
        if rate.plain:
            return page
        steps, samples = [], page.header.places / len(errors)
        for error, count in zip(errors, page.header.rows, strict=True):
            error = max(error, (_LEAST_ERROR * source.sample_spacing) ** 2)
            steps.append(as_stored(rate.step or mean_step(math.sqrt(_STEP_NOISE * error * samples / count))))
        return _packed(page, _in_steps(page.planes, steps), steps)

    def encode(self, sources: Sequence[Source], rate: Rate) -> Sensed:
        if rate.quality is not None:
            raise OptionError("fixed sensing has no --quality; give a --ratio, --bpp or --size")
        if rate.size is None:
            return Sensed([self._page(source, rate) for source in sources])
        ratio = _ratio_for(rate.size, [source.page for source in sources])
        finest = min(source.sample_spacing for source in sources) / 2
        return _fit([_sense(source, ratio)[0] for source in sources], rate.size, finest)

    def trim(self, pages: Sequence[Page], rate: Rate) -> Sensed:
        for page in pages:
            for plane in range(len(page.header.rows)):
                self.operator_of(page.header, plane)
        if rate.size is not None:
            finest = min(min(page.header.steps) for page in pages) or FINEST_FROM_PLAIN
            ratio = _ratio_for(rate.size, pages)
            return _fit([_with_fewer(page, ratio) for page in pages], rate.size, finest)
        fewer = [_with_fewer(page, rate.ratio or 1) for page in pages]
        return Sensed([page if page.header.plain else _packed(page, page.planes, page.header.steps) for page in fewer])
