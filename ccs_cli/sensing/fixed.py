"""Sensing with the same patterns for every image: choosing rows and steps, and trimming."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cache

import numpy as np

from ccs_cli.container.header import Header
from ccs_cli.container.page import Page
from ccs_cli.errors import ModelError, OptionError
from ccs_cli.images.planes import MID_GREY, Planes
from ccs_cli.operators.base import GridOperator, sense_planes
from ccs_cli.operators.lapped import BLOCK, ROWS, LappedOperator
from ccs_cli.operators.ratio import DEFAULT_RATIO, measurements_at
from ccs_cli.sensing.fixed_size import WIDEST_DEAD_ZONE, fit_measurements, fit_sources, round_nearest
from ccs_cli.sensing.rate import FINEST_FROM_PLAIN, Rate, as_stored
from ccs_cli.sensing.sensor import ROUND_UP_FROM, Sensed, Sensor, Source, misfit

_CHROMA_SHARE = 12  # each chroma plane gets one row in this many


def share_rows(ratio: Fraction, planes: int) -> tuple[int, ...]:
    """Rows for Y, or for Y, Cb and Cr. No plane's share falls as the ratio grows, so trimming equals encoding."""
    if ratio * BLOCK**2 > ROWS:
        raise OptionError(f"with this model the ratio must be from 1/256 to 1/2, not {ratio}")
    total = measurements_at(ratio, planes * BLOCK**2)
    if planes == 1:
        return (total,)
    cb = max((total + _CHROMA_SHARE // 2) // _CHROMA_SHARE, 1)
    cr = max(total // _CHROMA_SHARE, 1)
    if total - cb - cr <= ROWS:
        return total - cb - cr, cb, cr
    return ROWS, (total - ROWS + 1) // 2, (total - ROWS) // 2


def trim_pages(pages: Sequence[Page], rate: Rate) -> Sensed:
    """To a ratio, drops the last rows. To a size, also rounds again. It needs no operator, and so no weights."""
    if pages[0].header.selection:
        raise ModelError(f"no bundled model has this file's sensing operator ({pages[0].header.operator})")
    if rate.ratio is None:
        assert rate.size is not None
        finest = min(min(page.header.steps) for page in pages) or FINEST_FROM_PLAIN
        return fit_measurements(pages, [page.measurements() for page in pages], rate.size, finest)
    if not pages[0].header.grid.ordered:
        raise ModelError("this file's rows have no order, so it has no lower ratio; trim it with --bpp or --size")
    trimmed = []
    for page in pages:
        shares = zip(page.planes, share_rows(rate.ratio, len(page.planes)), strict=True)
        trimmed.append(page.with_planes([plane[:rows] for plane, rows in shares], page.header.steps))
    return Sensed(trimmed)


_STEP_NOISE = 0.11  # step² x ratio over the linear error²; costs about 0.1 dB
_LEAST_ERROR = 0.25  # of the spacing of the samples, which were rounded themselves


def default_step(linear_error: float, rows: int, side: float, source: Source, noise_gain: float) -> float:
    """For a plane with so many rows in each cell of side² pixels."""
    error = max(linear_error, _LEAST_ERROR * source.sample_spacing)
    step = error * side * math.sqrt(_STEP_NOISE / rows) / noise_gain
    white = MID_GREY * side  # a whole number of steps, so that paper stays white
    return as_stored(white / math.ceil(white / step))


class FixedSensor(Sensor):
    """Takes the same rows in every cell."""

    def __init__(self, operator: GridOperator, digest: str, noise_gain: Callable[[], float] = lambda: 1.0) -> None:
        """`noise_gain` tells how much the decoder amplifies errors in y, which is 1 for orthonormal rows."""
        self.operator, self.digest, self._noise_gain = operator, digest, cache(noise_gain)
        self.grid, self.margin = operator.grid, operator.margin
        self.dead_zone = WIDEST_DEAD_ZONE if self.grid.ordered else ROUND_UP_FROM
        self._first = cache(operator.first)

    def rows_for(self, ratio: Fraction | None, planes: int) -> tuple[int, ...]:
        """Ordered rows are shared among the planes; unordered ones are all taken."""
        if self.grid.ordered:
            return share_rows(ratio or DEFAULT_RATIO, planes)
        own = Fraction(self.operator.rows, self.grid.stride**2)
        if ratio and ratio < own:
            raise ModelError(f"these weights sense at {own}, which is more than {ratio}")
        return (self.operator.rows,) * planes

    def operator_at(self, ratio: Fraction | None) -> GridOperator:
        return self.operator.first(self.rows_for(ratio, 1)[0]) if ratio else self.operator

    def operator_of(self, header: Header, plane: int) -> GridOperator:
        rows, least = header.rows[plane], 1 if self.grid.ordered else self.operator.rows
        if header.grid != self.grid or header.selection or not least <= rows <= self.operator.rows:
            raise misfit()
        return self._first(rows)

    def patterns(self, ratio: Fraction | None) -> np.ndarray:
        return self.operator_at(ratio).patterns()

    def sense(self, planes: Planes, rows: Sequence[int]) -> list[np.ndarray]:
        """A float32 (rows, h, w) array for each plane, in grey levels."""
        return sense_planes([self.operator.first(count) for count in rows], planes)

    def linear_errors(self, planes: Planes, rows: Sequence[int]) -> list[float]:
        """The mean squared error of each plane's linear image."""
        height, width = planes.pixels.shape[:2]
        originals = planes.window(slice(None), slice(None), 1)
        estimates = (self.operator.first(len(y)).initial(y[None])[0, :height, :width] for y in self.sense(planes, rows))
        return [np.square(plane - estimate).mean() for plane, estimate in zip(originals, estimates, strict=True)]

    def default_steps(self, source: Source, rows: Sequence[int]) -> list[float]:
        """For each plane, the step whose error is small beside that of the linear image."""
        squared = [self.linear_errors(strip, rows) for strip in source.planes.strips()]
        errors, side = np.sqrt(np.mean(squared, 0)), self.grid.stride
        pairs = zip(errors, rows, strict=True)
        return [default_step(error, count, side, source, self._noise_gain()) for error, count in pairs]

    def _page(self, source: Source, rate: Rate) -> Page:
        rows = self.rows_for(rate.ratio, source.planes.count)
        ys = self.sense(source.planes, rows)
        if rate.plain:
            return source.page.with_planes(ys, [0.0] * len(rows))
        steps = [as_stored(rate.step)] * len(rows) if rate.step else self.default_steps(source, rows)
        return source.page.with_planes(list(map(round_nearest, ys, steps)), steps)

    def encode(self, sources: Sequence[Source], rate: Rate) -> Sensed:
        if rate.quality is not None:
            raise OptionError("fixed sensing has no --quality; give a --ratio, --bpp or --size")
        if rate.size is not None:
            return fit_sources(sources, self.operator, rate.size)
        return Sensed([self._page(source, rate) for source in sources])

    def trim(self, pages: Sequence[Page], rate: Rate) -> Sensed:
        return trim_pages(pages, rate)


def lapped_sensor(tensors: Mapping[str, np.ndarray], digest: str) -> FixedSensor:
    """From the tensors of a weights file."""
    return FixedSensor(LappedOperator(tensors["kernel"]), digest)
