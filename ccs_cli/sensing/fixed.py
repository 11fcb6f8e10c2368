"""The fixed sensor, which takes the same measurements of every image, with any kind of operator.

It senses, chooses a step, rounds, fits a size and trims. All that differs between the kinds is
asked of their `Family`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from ccs_cli.container.header import MOST_ROWS_PER_PIXEL, NOT_TAKEN, Header
from ccs_cli.container.page import Page
from ccs_cli.errors import ModelError, OptionError
from ccs_cli.images.planes import MID_GREY, Planes, Span
from ccs_cli.operators.arrays import Sides, rows_last
from ccs_cli.operators.base import Operator
from ccs_cli.operators.family import Family, RateRules
from ccs_cli.operators.lapped import LappedOperator
from ccs_cli.operators.mixing import GlobalGSM
from ccs_cli.operators.named import patterns_of
from ccs_cli.operators.ratio import LEAST_RATIO
from ccs_cli.sensing.rate import FINEST_FROM_PLAIN, Rate, as_stored
from ccs_cli.sensing.rounding import (
    WIDEST_DEAD_ZONE,
    fit_measurements,
    round_nearest,
    with_measurements,
)
from ccs_cli.sensing.sensor import (
    DEFAULT_SHAPE,
    ROUND_UP_FROM,
    Measurements,
    Sensor,
    Source,
    window_cells,
)
from ccs_cli.sensing.size import Sensed, is_large, overhead

# The default step assumes an RMS error of at least this share of the spacing of the samples,
# since those were rounded themselves.
_LEAST_ERROR = 0.25
# For a size, a large image's chroma is first sensed with only this many ordered rows.
_USUAL_CHROMA_ROWS = 48
# It is sensed again with all rows if the last few of those still hold more than this share of
# the page's non-zero values.
_LAST_CHROMA_ROWS = 4
_NEGLIGIBLE_SHARE = 0.002


def noise_map_of(header: Header) -> np.ndarray:
    """(rows, h, w): how many half octaves each measurement's sigma is above the page's noise."""
    return np.frombuffer(header.noise_map, np.uint8).reshape(header.rows[0], *header.cells)


def _noise_weights(noise_map: np.ndarray) -> np.ndarray:
    """The factors that give every measurement the same noise; 0 for those that were not taken."""
    return np.where(noise_map == NOT_TAKEN, 0, 0.5 ** (noise_map / 2)).astype(np.float32)


def _ratio_for_size(pages: Sequence[Page], budget: int, rules: RateRules) -> Fraction | None:
    """The ratio at which the pages are best in `budget` bytes; None to start from all rows."""
    if not rules.bits_per_measurement:
        return None
    measurements = 8 * (budget - overhead(pages)) / rules.bits_per_measurement
    ratio = measurements / sum(page.header.places for page in pages)
    return min(max(Fraction(ratio), LEAST_RATIO), Fraction(1))


def _at_ratio(page: Page, ratio: Fraction, rules: RateRules) -> Page:
    """The page with only the measurements that a lower ratio would have taken."""
    kept = rules.kept_at(page.header, ratio)
    header = replace(page.header, shares=kept.shares)
    if header.noise_map:
        noise_map = noise_map_of(header)[kept.rows[0]]
        header = replace(header, noise_map=noise_map.tobytes() if noise_map.any() else b"")
    planes = [plane[rows] for plane, rows in zip(page.planes, kept.rows, strict=True)]
    return replace(page, header=header).with_planes(planes, header.steps)


def trim_pages(pages: Sequence[Page], rate: Rate, rules: RateRules | None = None) -> Sensed:
    """Drops measurements to meet a ratio, or rounds them again to meet a size.

    It needs no operator, and so neither weights nor a matrix.
    """
    first = pages[0].header
    if first.selection:
        raise ModelError(f"no bundled model has this file's sensing operator ({first.operator})")
    rules = rules or patterns_of(first) or RateRules()
    finest = min(min(page.header.steps) for page in pages) or FINEST_FROM_PLAIN
    ratio = rate.ratio if rate.size is None else _ratio_for_size(pages, rate.size, rules)
    if ratio:
        pages = [_at_ratio(page, ratio, rules) for page in pages]
    if rate.size is None:
        return Sensed(
            [with_measurements(page, page.planes, page.header.steps, rules) for page in pages]
        )
    measured = [page.measurements() for page in pages]
    return fit_measurements(pages, measured, rate.size, finest, rules)


def _needs_more_chroma(page: Page) -> bool:
    """Whether the last of the usual rows of chroma were still worth coding."""
    last_rows = slice(_USUAL_CHROMA_ROWS - _LAST_CHROMA_ROWS, None)
    in_last_rows = sum(np.count_nonzero(plane[last_rows]) for plane in page.planes[1:])
    return bool(in_last_rows > _NEGLIGIBLE_SHARE * sum(map(np.count_nonzero, page.planes)))


class FixedSensor(Sensor):
    """Senses with the operators of a `family`, which files know by `digest`.

    `noise_gain` tells how much the decoder amplifies errors in y, if that differs from what the
    operator's initial reconstruction does.
    """

    def __init__(
        self, family: Family, digest: str, noise_gain: Callable[[], float] | None = None
    ) -> None:
        self.family = family
        self.digest = digest
        self.grid = family.grid
        self.margin = family.margin
        self.own_ratio = family.own_ratio
        self.dead_zone = WIDEST_DEAD_ZONE if self.grid.ordered else ROUND_UP_FROM
        self._noise_gain = noise_gain and cache(noise_gain)

    def operators(self, ratio: Fraction | None, shape: Sides, planes: int) -> Sequence[Any]:
        """The operator of each plane of an image. With no ratio, each has all rows."""
        return self.family.operators(ratio, shape, planes)

    def operator_at(self, ratio: Fraction | None, shape: Sides = DEFAULT_SHAPE) -> Operator:
        return self.operators(ratio, shape, 1)[0]

    def operator_of(self, header: Header, plane: int) -> Operator:
        return self.family.operator_of(header, plane)

    def patterns(self, ratio: Fraction | None) -> np.ndarray:
        return self.family.cell_patterns(ratio)

    def measurements(self, page: Page, down: Span, across: Span) -> list[Measurements]:
        """As for any sensor. Those of a noisy page are weighted, so that all have one sigma."""
        header = page.header
        planes = super().measurements(page, down, across)
        if not (header.noise_map or any(header.noise)):
            return planes
        weights = None
        if header.noise_map:
            by_row = _noise_weights(noise_map_of(header)[:, *window_cells(header, down, across)])
            planes = [replace(plane, values=plane.values * by_row) for plane in planes]
            weights = np.ascontiguousarray(rows_last(by_row))
        return [
            replace(plane, operator=plane.operator.with_noise(noise, weights))
            for plane, noise in zip(planes, header.noise, strict=True)
        ]

    def linear_errors(self, planes: Planes, operators: Sequence[Operator]) -> list[float]:
        """The mean squared error of each plane's initial reconstruction."""
        height, width = planes.pixels.shape[:2]
        originals = planes.window(slice(None), slice(None), 1)
        ys = self.family.sense_image(operators, planes).ys
        return [
            np.square(original - operator.initial(y[None])[0, :height, :width]).mean()
            for original, operator, y in zip(originals, operators, ys, strict=True)
        ]

    def _default_steps(
        self, source: Source, operators: Sequence[Operator], errors: Sequence[float] | None
    ) -> list[float]:
        """For each plane, a step whose error is small beside the linear image's squared error."""
        if errors is None:  # a few strips of the image are enough, if they can be sensed alone
            parts = [source.planes] if self.grid.covers_scene else source.planes.strips()
            errors = np.mean([self.linear_errors(part, operators) for part in parts], 0).tolist()
        header = source.page.header
        cell_area = self.grid.cell_area(header.height, header.width)
        noise_gain = (self._noise_gain or operators[0].noise_gain)()
        white = MID_GREY * self.family.flat_gain(header)  # the brightness row of a white scene
        steps = []
        for error, operator in zip(errors, operators, strict=True):
            error = max(error, (_LEAST_ERROR * source.sample_spacing) ** 2)
            squared_step = self.family.rounding_share * error * cell_area / operator.rows
            step = math.sqrt(squared_step) / noise_gain
            # White is a whole number of steps, so that paper stays white.
            steps.append(white / math.ceil(white / step))
        return steps

    def _prepare(
        self, source: Source, ratio: Fraction | None, rate: Rate
    ) -> tuple[Page, Sequence[Any]]:
        """A source's page, whose header names the sensing; and the operator of each plane."""
        header = source.page.header
        shape = header.height, header.width
        operators = self.operators(ratio, shape, source.planes.count)
        if operators[0].rows > MOST_ROWS_PER_PIXEL * self.grid.cell_area(*shape) and not rate.plain:
            raise OptionError(
                f"a matrix with over {MOST_ROWS_PER_PIXEL} rows for each pixel needs --plain"
            )
        note = self.family.note(with_scales=rate.size is None)
        shares = tuple(share for operator in operators for share in operator.shares)
        return replace(source.page, header=replace(header, matrix=note, shares=shares)), operators

    def _encode_page(self, source: Source, rate: Rate) -> Page:
        """The page at a ratio, with the user's step, the default one, or none."""
        page, operators = self._prepare(source, rate.ratio or self.family.default_ratio, rate)
        ys, errors = self.family.sense_image(operators, source.planes)
        if rate.plain:
            return page.with_planes(ys, [0.0] * len(ys))
        stated = [rate.step] * len(ys) if rate.step else None
        steps = list(map(as_stored, stated or self._default_steps(source, operators, errors)))
        return with_measurements(page, list(map(round_nearest, ys, steps)), steps, self.family)

    def _encode_to_size(self, sources: Sequence[Source], rate: Rate, budget: int) -> Sensed:
        """The best file within `budget` bytes."""
        ratio = _ratio_for_size([source.page for source in sources], budget, self.family)
        finest = min(source.sample_spacing for source in sources) / 2

        def fit(chroma_rows: int | None) -> Sensed:
            pages, measured = [], []
            for source in sources:
                page, (luma, *chroma) = self._prepare(source, ratio, rate)
                chroma = [each.first(chroma_rows) if chroma_rows else each for each in chroma]
                measured.append(self.family.sense_image([luma, *chroma], source.planes).ys)
                pages.append(page.with_planes(measured[-1], [0.0] * source.planes.count))
            return fit_measurements(pages, measured, budget, finest, self.family)

        if self.grid.ordered and is_large([source.page for source in sources]):
            # Sensing is the largest cost, and a large photo's chroma seldom needs its later rows.
            sensed = fit(_USUAL_CHROMA_ROWS)
            if not any(map(_needs_more_chroma, sensed.pages)):
                return sensed
            del sensed  # which frees its memory
        return fit(None)

    def encode(self, sources: Sequence[Source], rate: Rate) -> Sensed:
        if rate.quality is not None:
            raise OptionError("fixed sensing has no --quality; give a --ratio, --bpp or --size")
        if rate.size is not None:
            return self._encode_to_size(sources, rate, rate.size)
        return Sensed([self._encode_page(source, rate) for source in sources])

    def trim(self, pages: Sequence[Page], rate: Rate) -> Sensed:
        return trim_pages(pages, rate, self.family)


def lapped_sensor(tensors: Mapping[str, np.ndarray], digest: str) -> FixedSensor:
    """The sensor of the model `multirate`, from the tensors of its weights file."""
    return FixedSensor(LappedOperator(tensors["kernel"]), digest)


def global_sensor(tensors: Mapping[str, np.ndarray], digest: str) -> FixedSensor:
    """The sensor of the model `global`. Its operator is part of the format, and needs no tensor."""
    sensor = FixedSensor(GlobalGSM(), digest)
    sensor.dead_zone = 0.5  # this model always rounds to the nearest step
    return sensor
