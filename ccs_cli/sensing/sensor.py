"""The contract of a sensor: what it gets from a picture, and the measurements that it hands to a decoder."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ccs_cli.container import file as container
from ccs_cli.container.header import Grid, Header, pixel_count
from ccs_cli.container.page import ByRows, Page
from ccs_cli.errors import FormatError, LimitError, OptionError
from ccs_cli.images.planes import Planes, Span, in_cells
from ccs_cli.operators.arrays import Array, library, rows_first, rows_last
from ccs_cli.operators.base import Operator
from ccs_cli.sensing.rate import Rate, search_step

BIT_PRICE = 0.12  # the squared error, in steps², that is worth one bit
ROUND_UP_FROM = 0.56  # steps; encoders round a little towards zero
_NOISE_REACH = 3  # sigmas
_LARGE_IMAGE = 2_000_000  # pixels
_LENGTH_BYTES = 2  # what the length of a section of measurements adds


class Source(NamedTuple):
    """A picture that is ready to be sensed."""

    planes: Planes
    page: Page  # all that is stored of it but its measurements
    sample_spacing: float  # the distance between two neighbouring sample values, in grey levels


class Sensed(NamedTuple):
    """The pages of a file, and its bytes if they had to be made on the way."""

    pages: Sequence[Page]
    data: bytes | None = None


@dataclass(frozen=True)
class Measurements:
    """All that a decoder gets of one plane, for a batch of n tiles. Arrays are numpy's or torch's, in grey levels.

    `values` is (n, rows, h, w), and 0 where not `taken`. The other arrays broadcast to it. On the way to a decoder,
    the operator's last rows may be left out if they are all 0.
    """

    operator: Operator
    values: Array
    taken: Array
    step: Array  # 0 if they are not rounded
    noise: Array  # its sigma
    threshold: Array  # about the size below which a measurement was not expected to be worth taking
    fixed_rows: Array  # how many rows a fixed sensor took in every cell; 0 if they were chosen, or all
    whole: Array = True  # false for cells that also saw pixels outside the tile
    dead_zone: float = 0.5  # in steps: how large a measurement that is stored as 0 may have been
    # A measurement's own step is `step` times a factor for its row, (n, 256, 1, 1), and but for row 0, times one for
    # its cell, (n, 1, h, w).
    row_factors: Array = 1.0
    cell_factors: Array = 1.0

    @property
    def arrays(self) -> dict[str, Array]:
        values = ((each.name, getattr(self, each.name)) for each in fields(self) if each.name != "operator")
        return {name: value for name, value in values if hasattr(value, "shape")}

    def with_arrays(self, arrays: dict[str, Array]) -> "Measurements":
        return replace(self, **arrays)

    @classmethod
    def joined(cls, tiles: Sequence["Measurements"]) -> "Measurements":
        """One batch of tiles that are alike in operator and shape."""
        first = tiles[0]
        if len(tiles) == 1:
            return first
        values = np.zeros(
            (len(tiles), max(tile.values.shape[1] for tile in tiles), *first.values.shape[2:]), np.float32
        )
        for padded, tile in zip(values, tiles, strict=True):
            padded[: tile.values.shape[1]] = tile.values[0]
        names = first.arrays.keys() - {"values"}
        joined = {name: np.concatenate([getattr(tile, name) for tile in tiles]) for name in names}
        return first.with_arrays(joined | {"values": values})

    @cached_property
    def steps(self) -> Array:
        """Each measurement's own step."""
        if isinstance(self.row_factors, float):
            return self.step
        by_row = rows_last(self.step * self.row_factors)
        steps = by_row * rows_last(self.cell_factors)
        steps[..., 0] = by_row[..., 0]
        return rows_first(steps)

    @property
    def sigma(self) -> Array:
        """The error to expect in a measurement that was taken, at the usual step."""
        return (self.step**2 / 12 + self.noise**2) ** 0.5

    @cached_property
    def rounded_to_zero(self) -> Array:
        return self.taken & (self.values == 0) & (self.step > 0)

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        where = library(self.values).where
        spare = _NOISE_REACH * self.noise + where(self.taken & self.whole, 0, math.inf)
        if_zero, if_not = (reach * self.steps + spare for reach in (self.dead_zone, ROUND_UP_FROM))
        has_dead_zone = self.values == 0
        has_dead_zone[:, 0] = False  # the brightness is rounded to the nearest
        tolerance = where(has_dead_zone, if_zero, if_not)
        return -tolerance, tolerance

    def excess(self, residual: Array) -> Array:
        """The part of a residual, y - Φx, that neither rounding nor noise can explain."""
        return residual - residual.clip(*self._bounds)


class Sensor(ABC):
    """The encoder's half of a model: it chooses measurements and rounds them, and can tell a decoder what they mean."""

    digest: str  # the name by which files know its operator
    grid: Grid
    margin = 0  # how many pixels around its block a measurement sees
    dead_zone = 0.5

    @abstractmethod
    def operator_at(self, ratio: Fraction | None) -> Operator:
        """The fixed operator that senses a grey plane at `ratio`; or with None, that with all rows."""

    @abstractmethod
    def operator_of(self, header: Header, plane: int) -> Operator:
        """The operator that sensed a plane of a page. Raises FormatError if this sensor cannot have."""

    @abstractmethod
    def encode(self, sources: Sequence[Source], rate: Rate) -> Sensed:
        """A page for each source."""

    @abstractmethod
    def trim(self, pages: Sequence[Page], rate: Rate) -> Sensed:
        """The same pages at a lower ratio or size."""

    def operator_for(self, ratio: Fraction | None, shape: tuple[int, int]) -> Operator:
        """As `operator_at`, for planes of that height and width."""
        return self.operator_at(ratio)

    def patterns(self, ratio: Fraction | None) -> np.ndarray:
        """What each measurement of a cell sees, (rows, side, side)."""
        raise OptionError("this model's patterns are not the same in every cell, so they cannot be listed")

    def selection(self, header: Header, plane: int) -> tuple[float, int]:
        """The `threshold` and the `fixed_rows` of a plane."""
        return 0.0, header.rows[plane]

    def measurements(self, page: Page, down: Span, across: Span) -> list[Measurements]:
        """For each plane, a batch of one tile."""
        header, stride = page.header, self.grid.stride or 1
        stored = page.window(in_cells(down.window, stride), in_cells(across.window, stride))
        whole, lost = np.ones((1, 1, *stored[0][0].shape[1:]), bool), self.margin // stride
        for cells, span in ((whole[0, 0], down), (whole[0, 0].T, across)):
            starts_plane, ends_plane = span.at_edges
            cells[:lost] &= starts_plane
            cells[len(cells) - lost :] &= ends_plane
        planes = []
        for plane, (values, taken) in enumerate(stored):
            numbers = np.array([header.steps[plane], header.noise[plane], *self.selection(header, plane)], np.float32)
            step, noise, threshold, fixed_rows = numbers.reshape(-1, 1, 1, 1, 1)
            arrays = values[None], taken[None], step, noise, threshold, fixed_rows, whole
            planes.append(Measurements(self.operator_of(header, plane), *arrays, self.dead_zone))
        return planes


def misfit() -> FormatError:
    return FormatError("the header's rows or grid do not fit its sensing operator")


def overhead(pages: Sequence[Page]) -> int:
    """The bytes of a file that are not measurements: HDF5, alpha and profiles."""
    empty = [
        replace(page, header=replace(page.header, steps=(1.0,) * len(page.header.rows)), values=ByRows(b""))
        for page in pages
    ]
    return len(container.serialise(empty)) + _LENGTH_BYTES * len(pages)


def is_large(pages: Sequence[Page]) -> bool:
    """Whether another pass over the image would cost more than it is worth."""
    return pixel_count(page.header for page in pages) > _LARGE_IMAGE


def too_small(budget: int, least: int, pages: Sequence[Page]) -> LimitError:
    """The error for a budget below the `least` bytes that the pages can take."""
    bpp = math.ceil(8e4 * least / pixel_count(page.header for page in pages)) / 1e4
    return LimitError(f"{budget} bytes is too few; the minimum for this image is {least} ({bpp} bpp)")


def fit_file(
    pages_at: Callable[[float], Sequence[Page]], budget: int, start: float, bounds: tuple[float, float], slack: float
) -> Sensed:
    """The best file within `budget` bytes. `pages_at` takes a setting that shrinks the pages as it grows."""
    best, least, pages = None, 0, pages_at(start)
    fixed = overhead(pages)

    def size_at(setting: float) -> float:
        nonlocal best, least
        made = pages if setting == start else pages_at(setting)
        data = container.serialise(made)
        least = len(data)
        if least <= budget and (best is None or setting < best[0]):
            best = setting, Sensed(made, data)
        return max(least - fixed, 1)

    search_step(size_at, max(budget - fixed, 1), start, bounds, slack)
    if best is None:
        size_at(bounds[1])
    if best is None:
        raise too_small(budget, least, pages)
    return best[1]
