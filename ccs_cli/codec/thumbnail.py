"""A small picture straight from the low rows, with neither a network nor the picture at its full size."""

from functools import lru_cache
from itertools import product

import numpy as np

from ccs_cli.container.page import Page
from ccs_cli.images.planes import in_cells, to_channels
from ccs_cli.images.view import View, region_tiles
from ccs_cli.operators.base import GridOperator, Operator
from ccs_cli.operators.lapped import LappedOperator
from ccs_cli.operators.lattice import CELL, Lattice
from ccs_cli.sensing.sensor import Sensor

# For each factor, about twice as many rows as a cell has pixels left. Each count ends a stage of the adaptive coder.
_ROWS = {2: 135, 4: 36, 8: 11, 16: 3}
_TILE = 2048
_REACH = 3  # cells a side that a row sees


def has_low_rows(operator: Operator) -> bool:
    """Whether its first rows hold the coarse picture."""
    return isinstance(operator, Lattice | LappedOperator)


@lru_cache(8)
def _small_patterns(operator: GridOperator, factor: int) -> np.ndarray:
    """What each low row adds to the small pixels of the cells around its own: (3, 3, rows, pixels in a cell)."""
    patterns, side = operator.first(min(operator.rows, _ROWS[factor])).patterns(), CELL // factor
    means = patterns.reshape(-1, _REACH, side, factor, _REACH, side, factor).mean((3, 6))
    return means.transpose(1, 3, 0, 2, 4).reshape(_REACH, _REACH, len(patterns), side**2).copy()


def _small_plane(y: np.ndarray, patterns: np.ndarray, side: int) -> np.ndarray:
    """The adjoint, averaged down to `side` pixels a cell."""
    y = y[: patterns.shape[2]]
    rows, height, width = y.shape
    by_cell = y.reshape(rows, -1).T
    cells = np.zeros((height + 2, width + 2, side**2), np.float32)
    for down, across in product(range(_REACH), repeat=2):
        added = by_cell @ patterns[down, across, :rows]
        cells[down : down + height, across : across + width] += added.reshape(height, width, -1)
    plane = cells.reshape(height + 2, width + 2, side, side).swapaxes(1, 2).reshape((height + 2) * side, -1)
    for lines in (plane, plane.T):  # the mirrored margins fold back
        lines[side : 2 * side] += lines[:side][::-1]
        lines[-2 * side : -side] += lines[-side:][::-1]
    return plane[side:-side, side:-side]


def small_levels(sensor: Sensor, page: Page, view: View) -> np.ndarray:
    """The view in float32 grey levels, (height, width, 1 or 3)."""
    header, factor = page.header, view.factor
    patterns = _small_patterns(sensor.operator_at(None), factor)
    values = page.values.first_rows(_ROWS[factor])
    levels = np.empty((*view.size(header.height, header.width), len(header.rows)), np.float32)
    tiles = region_tiles(view, header.height, header.width, CELL, _TILE, CELL)
    values.prepare(header, *(in_cells(span, CELL) for span in tiles.window))
    for down, across in tiles.spans:
        window = values.window(header, in_cells(down.window, CELL), in_cells(across.window, CELL))
        planes = [_small_plane(y, patterns, CELL // factor) for y, _ in window]
        here, there = tiles.overlap(down, across, factor)
        levels[here] = np.dstack(to_channels(*planes))[there]
    return levels
