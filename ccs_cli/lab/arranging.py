"""Which of a user's readings belongs to which frame, pattern and block."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ccs_cli.container.header import Grid
from ccs_cli.errors import FormatError, OptionError
from ccs_cli.exchange.arrays import ArraySource, read_array
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import Sides

_MUCH_SMOOTHER = 0.7
_FEWEST_TICKS = 16  # of a column that counts or times the readings
# The axes that readings may have, the likeliest first: Frames, the M patterns, and Blocks or their height and width.
_LAYOUTS = "MB", "Mhw", "BM", "MBF", "MhwF", "FMB", "FMhw", "FBM", "BMF"


class Places(NamedTuple):
    """The blocks of a scene that were measured."""

    shape: Sides  # in pixels
    cells: Sides
    blocks: np.ndarray  # in raster order: the number of each, in the order of the readings

    @property
    def are_all(self) -> bool:
        return np.array_equal(self.blocks, np.arange(math.prod(self.cells)))


def _block_indices(source: ArraySource, block: int, cells: Sides | None) -> np.ndarray:
    """(n, 2), counted from 0."""
    given = np.atleast_2d(read_array(source, ("positions",)))
    given = given.T if given.shape[-1] != 2 else given
    if given.shape[1:] != (2,) or (given % 1).any() or given.min() < 0 or given.max() > 2**31:
        raise FormatError("positions are a line and a column for each block, as whole numbers in an array of n × 2")
    indices = given.astype(np.int64)
    for first in (0, 1):  # the corners of blocks in pixels, as Python or as MATLAB counts them
        if indices.max() >= block and not ((indices - first) % block).any():
            return (indices - first) // block
    counts_from_one = cells and indices.min() > 0 and (indices.max(0) == cells).any()
    return indices - 1 if counts_from_one else indices


def find_places(grid: Grid, shape: Sides | None, usual_shape: Sides | None, positions: ArraySource | None) -> Places:
    """With no `shape`, the scene reaches as far as the `positions`, or else has the `usual_shape`."""
    if positions is None:
        shape = shape or usual_shape
        if not shape:
            raise OptionError("give the scene's --shape, as 64x64")
        cells = grid.cells(*shape)
        return Places(shape, cells, np.arange(math.prod(cells)))
    if not grid.stride:
        raise OptionError("--positions places square blocks, and these patterns cover the whole scene")
    indices = _block_indices(positions, grid.block, shape and grid.cells(*shape))
    down, across = (indices.max(0) + 1).tolist()
    shape = shape or (down * grid.block, across * grid.block)
    cells = grid.cells(*shape)
    if down > cells[0] or across > cells[1]:
        raise FormatError(f"the positions span {down} × {across} blocks, but a {spell(shape)} scene has {spell(cells)}")
    blocks = indices @ [cells[1], 1]
    if len(np.unique(blocks)) < len(blocks):
        raise FormatError("the positions name a block twice")
    return Places(shape, cells, blocks)


def has_index_column(y: np.ndarray) -> bool:
    """Whether the first column of a table rises steadily, as one that counts or times the readings does."""
    if y.ndim != 2 or len(y) < _FEWEST_TICKS or y.shape[1] < 2:
        return False
    ticks = np.diff(y[:, 0])
    return bool(ticks.min() > 0 and ticks.std() < ticks.mean() / 2)


def count_rows(shape: Sequence[int], blocks: int) -> int:
    """How many readings each block has, where the patterns do not say."""
    sizes = [size for size in shape if size > 1] or [1]
    if len(sizes) == 1:
        return max(sizes[0] // blocks, 1)
    if blocks == 1:
        return max(sizes)
    return sizes[1] if len(sizes) == 2 and sizes[0] == blocks else sizes[0]


def _roughness(y: np.ndarray) -> float:
    """How much the measurements of one block differ from those of the next."""
    return float(np.nansum(np.abs(np.diff(y, axis=1)))) / (y.size - len(y))


def _check_vector(vector: np.ndarray, rows: int, blocks: int) -> None:
    """Neighbouring blocks of any scene are alike, so the wrong reading shows."""
    if min(rows, blocks) == 1:
        return
    if _roughness(vector.reshape(rows, blocks)) < _MUCH_SMOOTHER * _roughness(vector.reshape(blocks, rows).T):
        raise FormatError(
            f"a vector must go block after block, but this one seems to go row after row; save it as {rows} × {blocks}"
        )


def arrange(y: np.ndarray, rows: int, places: Places) -> np.ndarray | None:
    """Indices into the flattened readings, (frames, rows, blocks); None if they have no shape that fits."""
    blocks, index = len(places.blocks), np.arange(y.size)
    shape = tuple(size for size in y.shape if size > 1)
    if len(shape) <= 1 and y.size == rows * blocks:
        _check_vector(y.ravel(), rows, blocks)
        return index.reshape(1, blocks, rows).swapaxes(1, 2)
    frames = y.size // (rows * blocks)
    sizes = {"F": frames, "M": rows, "B": blocks, "h": places.cells[0], "w": places.cells[1]}
    for layout in _LAYOUTS:
        if shape == tuple(sizes[axis] for axis in layout if sizes[axis] > 1) and (places.are_all or "B" in layout):
            axes = layout.replace("hw", "B") + "F" * ("F" not in layout)
            if math.prod(sizes[axis] for axis in axes) == y.size:
                return index.reshape([sizes[axis] for axis in axes]).transpose([axes.index(axis) for axis in "FMB"])
    return None


def mismatch(y: np.ndarray, rows: int, places: Places, hint: str) -> FormatError:
    """For readings that `arrange` cannot place."""
    blocks = len(places.blocks)
    if 2 * rows in y.shape:
        hint = "if each pattern is followed by its complement, give --pairs"
    elif rows in y.shape and y.ndim == 2 and y.size < rows * blocks and places.are_all:
        hint = "if only some blocks were measured, give their --positions"
    if blocks == 1:
        found = f"there are {spell([size for size in y.shape if size > 1])} readings for {rows} patterns"
    else:
        by = f"{spell(places.cells)} blocks" if places.are_all else f"{blocks} positions"
        needs = f"a {spell(places.shape)} image needs {rows} × {blocks}: the patterns by {by}"
        found = f"the measurements are {spell(y.shape)}, but {needs}"
    return FormatError(f"{found}; {hint}" if hint else found)
