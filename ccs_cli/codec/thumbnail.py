"""A small picture straight from the coarsest rows, with no network and no full-size image.

The linear image is a sum of patterns, each weighted by its measurement. Shrinking is linear too,
so the small picture is the same sum of shrunken patterns.
"""

from functools import lru_cache
from itertools import product

import numpy as np

from ccs_cli.container.page import Page
from ccs_cli.images.planes import in_cells, to_channels
from ccs_cli.images.view import View, region_tiles
from ccs_cli.operators.base import GridOperator
from ccs_cli.operators.lattice import CELL
from ccs_cli.sensing.sensor import Sensor

# How many rows to use for each shrinking factor: about twice as many as a cell has pixels left.
# Each count ends a stage of the adaptive coder, so later stages need not be decoded.
_ROWS_FOR_FACTOR = {2: 135, 4: 36, 8: 11, 16: 3}
# Pixels a side, before shrinking. A limit of our choice on the memory for measurements.
_TILE_SIDE = 2048
# Cells a side that a pattern covers: its own cell, and one neighbour in each direction.
_PATTERN_CELLS = 3


@lru_cache(8)
def _small_patterns(operator: GridOperator, factor: int) -> np.ndarray:
    """The coarse patterns, shrunk and cut into their 3×3 cells: (3, 3, rows, pixels in a cell)."""
    rows = min(operator.rows, _ROWS_FOR_FACTOR[factor])
    side = CELL // factor
    one_axis = _PATTERN_CELLS, side, factor
    patterns = operator.first(rows).patterns().reshape(rows, *one_axis, *one_axis)
    shrunk = patterns.mean((3, 6))  # (rows, cell down, line, cell across, column)
    by_cell = shrunk.transpose(1, 3, 0, 2, 4)
    return by_cell.reshape(_PATTERN_CELLS, _PATTERN_CELLS, rows, side**2).copy()


def _small_plane(y: np.ndarray, patterns: np.ndarray, side: int) -> np.ndarray:
    """Φᵀy for measurements (rows, h, w), shrunk to `side` pixels a cell: (h side, w side)."""
    y = y[: patterns.shape[2]]
    rows, height, width = y.shape
    by_cell = y.reshape(rows, -1).T
    # The patterns at the border reach one cell beyond the plane.
    cells = np.zeros((height + 2, width + 2, side**2), np.float32)
    for down, across in product(range(_PATTERN_CELLS), repeat=2):
        added = by_cell @ patterns[down, across, :rows]
        cells[down : down + height, across : across + width] += added.reshape(height, width, -1)
    squares = cells.reshape(height + 2, width + 2, side, side)
    plane = squares.swapaxes(1, 2).reshape((height + 2) * side, -1)
    # Sensing mirrors the plane at its borders, so the adjoint folds that extra cell back in.
    for lines in (plane, plane.T):
        lines[side : 2 * side] += lines[:side][::-1]
        lines[-2 * side : -side] += lines[-side:][::-1]
    return plane[side:-side, side:-side]


def small_levels(sensor: Sensor, page: Page, view: View) -> np.ndarray:
    """The cropped and shrunken page in float32 grey levels: (height, width, 1 or 3)."""
    header = page.header
    patterns = _small_patterns(sensor.operator_at(None), view.factor)
    values = page.values.first_rows(_ROWS_FOR_FACTOR[view.factor])
    levels = np.empty((*view.size(header.height, header.width), len(header.rows)), np.float32)
    tiles = region_tiles(view, header.height, header.width, CELL, _TILE_SIDE, margin=CELL)
    values.prepare(header, *(in_cells(span, CELL) for span in tiles.window))
    for down, across in tiles.spans:
        window = values.window(header, in_cells(down.window, CELL), in_cells(across.window, CELL))
        planes = [_small_plane(y, patterns, CELL // view.factor) for y, _ in window]
        in_output, in_window = tiles.overlap(down, across, view.factor)
        levels[in_output] = np.dstack(to_channels(*planes))[in_window]
    return levels
