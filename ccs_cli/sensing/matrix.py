"""Sensing with a matrix, or with Walsh or Fourier patterns; and the sensor's own units. It needs no torch."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from ccs_cli.container.header import MOST_ROWS_PER_PIXEL, NOT_TAKEN, Header, MatrixNote
from ccs_cli.container.page import Page
from ccs_cli.errors import ModelError, OptionError
from ccs_cli.images.planes import MID_GREY, Span, in_cells
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import Sides, rows_last
from ccs_cli.operators.cells import CellOperator, Weighted
from ccs_cli.operators.matrix import Matrix, MatrixChoice, matrix_for, offered, read_matrix
from ccs_cli.operators.ratio import DEFAULT_RATIO
from ccs_cli.operators.transform import Patterns
from ccs_cli.sensing.fixed import FixedSensor, default_step, trim_pages
from ccs_cli.sensing.fixed_size import fit_measurements, round_vector
from ccs_cli.sensing.rate import Rate, as_stored
from ccs_cli.sensing.sensor import ROUND_UP_FROM, Measurements, Sensed, Sensor, Source, misfit


def weights_of(noise_map: np.ndarray) -> np.ndarray:
    """What gives every measurement the same noise, and 0 for those that were not taken."""
    return np.where(noise_map == NOT_TAKEN, 0, 0.5 ** (noise_map / 2)).astype(np.float32)


def noise_map_of(header: Header) -> np.ndarray:
    """(rows, h, w)."""
    return np.frombuffer(header.noise_map, np.uint8).reshape(header.rows[0], *header.cells)


class CellSensor(Sensor):
    """Every plane gets every row, in each block or in the whole scene."""

    dead_zone = ROUND_UP_FROM

    @abstractmethod
    def operator_for(self, ratio: Fraction | None, shape: Sides) -> CellOperator:
        """For an image of that shape."""

    @abstractmethod
    def note(self, with_scales: bool = True) -> MatrixNote:
        """What a file needs to find the operator again."""

    def operator_at(self, ratio: Fraction | None) -> CellOperator:
        if not self.grid.stride:
            raise OptionError("patterns that cover the whole scene need its --shape")
        return self.operator_for(ratio, (self.grid.block,) * 2)

    def measurements(self, page: Page, down: Span, across: Span) -> list[Measurements]:
        planes, header, weights = super().measurements(page, down, across), page.header, None
        if header.noise_map:
            cells = (in_cells(span.window, self.grid.stride or 1) for span in (down, across))
            weights = weights_of(noise_map_of(header)[:, *cells])
            planes = [replace(plane, values=plane.values * weights) for plane in planes]
            weights = np.ascontiguousarray(rows_last(weights))
        elif not any(header.noise):
            return planes
        pairs = zip(planes, header.noise, strict=True)
        return [replace(plane, operator=Weighted(plane.operator, weights, noise)) for plane, noise in pairs]  # type: ignore[arg-type]

    def _whole_page(self, source: Source, rate: Rate) -> Page:
        shape = source.page.header.height, source.page.header.width
        operator = self.operator_for(rate.ratio, shape)
        planes = source.planes.window(slice(None), slice(None), 1)
        ys = [operator.sense(plane) for plane in planes]
        if rate.plain:
            return source.page.with_planes(ys, [0.0] * len(ys))
        if rate.step:
            steps = [as_stored(rate.step)] * len(ys)
        else:
            errors = (np.std(plane - operator.initial(y[None])[0]) for plane, y in zip(planes, ys, strict=True))
            side, gain = math.sqrt(math.prod(shape)), operator.noise_gain()
            steps = [default_step(float(error), operator.rows, side, source, gain) for error in errors]
        return source.page.with_planes(list(map(round_vector, ys, steps)), steps)

    def encode(self, sources: Sequence[Source], rate: Rate) -> Sensed:
        note = self.note(with_scales=rate.size is None)
        pages = [replace(source.page, header=replace(source.page.header, matrix=note)) for source in sources]
        sources = [source._replace(page=page) for source, page in zip(sources, pages, strict=True)]
        if self.grid.stride:
            operator = self.operator_at(rate.ratio)  # which meets the ratio as nearly as whole rows can
            return FixedSensor(operator, self.digest, operator.noise_gain).encode(sources, rate._replace(ratio=None))
        if rate.quality is not None:
            raise OptionError("fixed sensing has no --quality; give a --ratio, --bpp or --size")
        if rate.size is None:
            return Sensed([self._whole_page(source, rate) for source in sources])
        pages = [self._whole_page(source, Rate(plain=True)) for source in sources]
        finest = min(source.sample_spacing for source in sources) / 2
        return fit_measurements(pages, [page.measurements() for page in pages], rate.size, finest)

    def trim(self, pages: Sequence[Page], rate: Rate) -> Sensed:
        return trim_pages(pages, rate)


class MatrixSensor(CellSensor):
    def __init__(self, matrix: Matrix) -> None:
        self.matrix, self.operator = matrix, matrix.operator
        self.digest, self.grid = matrix.digest, matrix.operator.grid

    def note(self, with_scales: bool = True) -> MatrixNote:
        """The scales let `export` give the sensor's own units without the matrix. A seeded one needs none."""
        matrix = self.matrix
        if matrix.kind or not with_scales:
            return MatrixNote(matrix.kind, matrix.seed)
        return MatrixNote(lengths=tuple(matrix.lengths.tolist()), sums=tuple(matrix.sums.tolist()))

    def operator_for(self, ratio: Fraction | None, shape: Sides) -> CellOperator:
        if not self.grid.stride and shape != self.matrix.shape:
            raise ModelError(f"these patterns are for a scene of {spell(self.matrix.shape)}, not of {spell(shape)}")
        if ratio and ratio + self.matrix.ratio / self.matrix.rows * 2 <= self.matrix.ratio:
            raise ModelError(f"these weights sense at {self.matrix.ratio}, which is more than {ratio}")
        return self.operator

    def patterns(self, ratio: Fraction | None) -> np.ndarray:
        return self.matrix.patterns

    def operator_of(self, header: Header, plane: int) -> CellOperator:
        if header.grid != self.grid or header.selection or header.rows[plane] != self.matrix.rows:
            raise misfit()
        return self.operator_for(None, (header.height, header.width))

    def encode(self, sources: Sequence[Source], rate: Rate) -> Sensed:
        if self.matrix.ratio > MOST_ROWS_PER_PIXEL and not rate.plain:
            raise OptionError(f"a matrix with over {MOST_ROWS_PER_PIXEL} rows for each pixel needs --plain")
        return super().encode(sources, rate)


class TransformSensor(CellSensor):
    """Files hold orthonormal coefficients, however the patterns are shown."""

    def __init__(self, named: Patterns) -> None:
        self.named, self.digest, self.grid = named, named.digest, named.grid

    def note(self, with_scales: bool = True) -> MatrixNote:
        return MatrixNote(self.named.kind, ordering=self.named.ordering, shown=self.named.shown)

    def operator_for(self, ratio: Fraction | None, shape: Sides) -> CellOperator:
        return self.named.operator(shape, self.named.groups_at(shape, ratio or self.named.ratio or DEFAULT_RATIO))

    def operator_of(self, header: Header, plane: int) -> CellOperator:
        shape, rows = (header.height, header.width), header.rows[plane]
        operator = self.named.operator(shape, self.named.groups_within(shape, rows))
        if header.grid != self.grid or header.selection or operator.rows != rows:
            raise misfit()
        return operator


@lru_cache(2)
def matrix_sensor(matrix: Matrix | Patterns) -> CellSensor:
    """Kept, because a large matrix takes long to factorise."""
    return TransformSensor(matrix) if isinstance(matrix, Patterns) else MatrixSensor(matrix)


def held_matrix_sensor(tensors: Mapping[str, np.ndarray], digest: str) -> CellSensor:
    """Of the matrix in a weights file."""
    return matrix_sensor(read_matrix(tensors["sensing.values"]))


def in_own_units(planes: list[np.ndarray], header: Header, matrix: MatrixChoice | None) -> list[np.ndarray]:
    """A matrix's measurements, each (rows, cells), as Φx in the units of both. Others stay as files hold them."""
    if header.matrix is None and matrix is None:
        return planes
    note, shape = header.matrix, (header.height, header.width)
    scales = note if note and note.lengths and matrix is None else matrix_for(header, offered(matrix))
    if header.noise_map:
        planes = [np.where(noise_map_of(header).reshape(planes[0].shape) == NOT_TAKEN, np.nan, planes[0])]
    if isinstance(scales, Patterns):
        matrix_sensor(scales).operator_of(header, 0)
        showing = scales.showing(shape, scales.groups_within(shape, header.rows[0]))
        planes = [showing.readings(plane.T).T for plane in planes]
        sums = showing.on_mean.ravel() * math.sqrt(math.prod(scales.cell(shape)))
    else:
        planes, sums = [plane * np.array(scales.lengths)[:, None] for plane in planes], np.array(scales.sums)
    low, high = header.value_range
    per_level = (high - low) / 255
    luma, *chroma = (plane * per_level for plane in planes)
    return [luma + (low + MID_GREY * per_level) * sums[:, None], *chroma]
