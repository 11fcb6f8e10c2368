"""The contract of a sensor: what it gets from a picture, and what it hands to a decoder."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ccs_cli.container.header import Grid, Header
from ccs_cli.container.page import Page
from ccs_cli.images.planes import Planes, Span, in_cells
from ccs_cli.operators.arrays import Array, Sides, library, rows_first, rows_last
from ccs_cli.operators.base import Operator
from ccs_cli.sensing.rate import Rate
from ccs_cli.sensing.size import Sensed

# The squared error, in steps², that encoders accept to save one bit.
BIT_PRICE = 0.12
# Encoders round a magnitude up from this fraction of a step, and so a little towards zero.
ROUND_UP_FROM = 0.56
# Noise can explain a residual of up to this many sigmas.
_NOISE_REACH = 3
# The height and width, in pixels, for which an operator is made if the caller names none.
DEFAULT_SHAPE = 64, 64


class Source(NamedTuple):
    """A picture that is ready to be sensed."""

    planes: Planes
    page: Page  # all that is stored of it but its measurements
    sample_spacing: float  # the distance between two neighbouring sample values, in grey levels


@dataclass(frozen=True)
class Measurements:
    """All that a decoder gets of one plane, for a batch of n tiles.

    Arrays are numpy's or torch's, in grey levels, and broadcast to the shape of `values`.
    """

    operator: Operator
    # (n, rows, h, w), and 0 where not taken. On the way to a decoder, the operator's last rows may
    # be left out if they are all 0.
    values: Array
    taken: Array  # whether each measurement was taken
    step: Array  # 0 if they are not rounded
    noise: Array  # the sigma of their error before rounding
    threshold: Array  # adaptive sensing skipped measurements that it expected to be below this
    fixed_rows: Array  # how many rows a fixed sensor took in every cell; 0 if they were chosen
    whole: Array = True  # false for cells that also saw pixels outside the tile
    dead_zone: float = 0.5  # in steps: how large a measurement that is stored as 0 may have been
    row_factors: Array = 1.0  # (n, 256, 1, 1): what multiplies the step of each row
    cell_factors: Array = 1.0  # (n, 1, h, w): what multiplies that of each cell, but for row 0

    @classmethod
    def unrounded(cls, operator: Operator, values: Array, noise: Array) -> "Measurements":
        """Measurements that were all taken, with no step. `noise` is (n, 1, 1, 1)."""
        zero = library(noise).zeros_like(noise)
        return cls(operator, values, zero == 0, zero, noise, zero, zero, whole=zero == 0)

    @property
    def arrays(self) -> dict[str, Array]:
        """The fields that are arrays, by name."""
        names = (each.name for each in fields(self) if each.name != "operator")
        return {name: value for name in names if hasattr(value := getattr(self, name), "shape")}

    def with_arrays(self, arrays: dict[str, Array]) -> "Measurements":
        """The same with other `arrays`, such as their copies on a GPU."""
        return replace(self, **arrays)

    @classmethod
    def joined(cls, tiles: Sequence["Measurements"]) -> "Measurements":
        """One batch of tiles that are alike in operator and shape."""
        first = tiles[0]
        if len(tiles) == 1:
            return first
        rows = max(tile.values.shape[1] for tile in tiles)
        values = np.zeros((len(tiles), rows, *first.values.shape[2:]), np.float32)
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
        """The error to expect in a measurement that was taken, before any factors on its step.

        Rounding to a step has the variance step² / 12.
        """
        return (self.step**2 / 12 + self.noise**2) ** 0.5

    @cached_property
    def rounded_to_zero(self) -> Array:
        """Whether each measurement was taken, and fell into the dead zone."""
        return self.taken & (self.values == 0) & (self.step > 0)

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        """The least and the greatest residual that rounding and noise can explain."""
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


def window_cells(header: Header, down: Span, across: Span) -> tuple[slice, slice]:
    """The cells of a tile's window, down and across."""
    tall, wide = header.grid.cell_shape(header.height, header.width)
    return in_cells(down.window, tall), in_cells(across.window, wide)


class Sensor(ABC):
    """The encoder's half of a model.

    It chooses measurements and rounds them, and it tells a decoder what those of a file mean.
    """

    digest: str  # the name by which files know its operator
    grid: Grid
    margin = 0  # how many pixels around its block a measurement sees
    dead_zone = 0.5  # in steps: how large a measurement that it stores as 0 may have been
    own_ratio: Fraction | None = None  # that of its matrix, if it senses with one

    @abstractmethod
    def operator_at(self, ratio: Fraction | None, shape: Sides = DEFAULT_SHAPE) -> Operator:
        """The fixed operator that senses a grey plane at `ratio`. With None, it has all rows.

        The plane's `shape` matters only if the patterns cover the scene.
        """

    @abstractmethod
    def operator_of(self, header: Header, plane: int) -> Operator:
        """The operator that sensed a plane of a page. Raises FormatError if none here can have."""

    @abstractmethod
    def encode(self, sources: Sequence[Source], rate: Rate) -> Sensed:
        """Senses the sources, and makes a page of each."""

    @abstractmethod
    def trim(self, pages: Sequence[Page], rate: Rate) -> Sensed:
        """The same pages at a lower ratio or size."""

    @abstractmethod
    def patterns(self, ratio: Fraction | None) -> np.ndarray:
        """What each measurement of a cell sees, (rows, side, side)."""

    def selection(self, header: Header, plane: int) -> tuple[float, int]:
        """The `threshold` and the `fixed_rows` for a plane's `Measurements`."""
        return 0.0, header.rows[plane]

    def measurements(self, page: Page, down: Span, across: Span) -> list[Measurements]:
        """The measurements of a tile's window: for each plane, a batch of one."""
        header = page.header
        stored = page.window(*window_cells(header, down, across))
        # Cells at the window's edges saw pixels outside it, except at the plane's own edges.
        whole = np.ones((1, 1, *stored[0][0].shape[1:]), bool)
        edge = self.margin // self.grid.cell_shape(header.height, header.width)[0]
        for cells, span in ((whole[0, 0], down), (whole[0, 0].T, across)):
            starts_plane, ends_plane = span.at_edges
            cells[:edge] &= starts_plane
            cells[len(cells) - edge :] &= ends_plane
        planes = []
        for plane, (values, taken) in enumerate(stored):
            numbers = header.steps[plane], header.noise[plane], *self.selection(header, plane)
            step, noise, threshold, fixed_rows = np.array(numbers, "f4").reshape(-1, 1, 1, 1, 1)
            arrays = values[None], taken[None], step, noise, threshold, fixed_rows, whole
            planes.append(Measurements(self.operator_of(header, plane), *arrays, self.dead_zone))
        return planes
