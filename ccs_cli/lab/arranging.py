"""Which of a user's readings belongs to which frame, block and pattern.

Arranged readings are (frames, blocks, readings of a block). The last axis is in the order of time.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ccs_cli.container.header import Grid
from ccs_cli.errors import FormatError, OptionError
from ccs_cli.exchange.arrays import ArraySource, read_array
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import Sides

Notify = Callable[[str], object]

# In an index into the user's readings: one that was not taken.
MISSING = -1
# A shorter column may rise steadily by chance, so it is never taken for a count or a time.
_SHORTEST_COUNTER = 16
# The axes that an array may have, the likeliest first. A letter stands for one of _AXIS_NAMES.
_LAYOUTS = "MB", "Mhw", "BM", "MBF", "MhwF", "FMB", "FMhw", "FBM", "BMF", "hw", "MGB", "GMB"
_AXIS_NAMES = {
    "F": "frames",
    "B": "blocks",
    "h": "lines of blocks",
    "w": "columns of blocks",
    "M": "patterns",
    "G": "complements or phase steps",
}


class Places(NamedTuple):
    """The blocks of a scene that were measured. Patterns that cover the scene have one block."""

    shape: Sides  # of the scene, in pixels
    cells: Sides  # of the scene, in blocks
    blocks: np.ndarray  # each block's number in raster order, listed in the order of the readings

    @property
    def are_all(self) -> bool:
        """Whether every block was measured, and in raster order."""
        return np.array_equal(self.blocks, np.arange(math.prod(self.cells)))

    def on_grid(self, values: np.ndarray, fill: float) -> np.ndarray:
        """(n, blocks, k) as (n, lines, columns, k), with `fill` where no block was measured."""
        if not self.are_all:
            measured = values
            values = np.full((len(values), math.prod(self.cells), values.shape[2]), fill)
            values[:, self.blocks] = measured
        return values.reshape(len(values), *self.cells, -1)

    def around(self, centre: int, side: int) -> tuple[np.ndarray, "Places"]:
        """The measured blocks in a window of `side` blocks around one, and their places in it."""
        where = np.stack(np.divmod(self.blocks, self.cells[1]), 1)
        size = np.minimum(self.cells, side)
        where -= np.clip(where[centre] - side // 2, 0, self.cells - size)
        inside = np.flatnonzero(((where >= 0) & (where < size)).all(1))
        return inside, Places(self.shape, (size[0], size[1]), where[inside] @ [size[1], 1])


def _block_positions(
    source: ArraySource, block: int, cells: Sides | None, count_from: int | None, notify: Notify
) -> np.ndarray:
    """The line and column of each block, (n, 2), in blocks and counted from 0."""
    given = np.atleast_2d(read_array(source, ("positions",)))
    given = given.T if given.shape[-1] != 2 else given
    if given.shape[1:] != (2,) or (given % 1).any() or given.min() < 0 or given.max() > 2**31:
        raise FormatError("positions are n × 2 whole numbers: each block's line and column")
    positions = given.astype(np.int64)
    if count_from not in (None, 0, 1) or positions.min() < (count_from or 0):
        raise OptionError("--count-from is 0 or 1, and no position may lie below it")
    for first in (0, 1) if count_from is None else (count_from,):
        if positions.max() >= block and not ((positions - first) % block).any():
            notify(f"the positions were read as the blocks' corners in pixels, from {first}")
            return (positions - first) // block
    if count_from is None and positions.min() > 0:
        count_from = int(cells is not None and (positions.max(0) == cells).any())
        other = f"if they count from {1 - count_from}, give --count-from {1 - count_from}"
        notify(f"the positions were counted in blocks from {count_from}; {other}")
    return positions - (count_from or 0)


def find_places(
    grid: Grid,
    usual_shape: Sides | None,
    shape: Sides | None,
    positions: ArraySource | None,
    count_from: int | None,
    notify: Notify,
) -> Places:
    """Lays the measured blocks out on the scene.

    With no `shape`, the scene reaches as far as the `positions`, or else has the `usual_shape`.
    """
    if positions is None:
        shape = shape or usual_shape
        if not shape:
            raise OptionError("give the scene's --shape, as 64x64")
        cells = grid.cells(*shape)
        return Places(shape, cells, np.arange(math.prod(cells)))
    if grid.covers_scene:
        raise OptionError("--positions places square blocks, and these patterns cover the scene")
    stated_cells = shape and grid.cells(*shape)
    where = _block_positions(positions, grid.block, stated_cells, count_from, notify)
    down, across = (where.max(0) + 1).tolist()
    shape = shape or (down * grid.block, across * grid.block)
    cells = grid.cells(*shape)
    if down > cells[0] or across > cells[1]:
        available = f"a {spell(shape)} scene has {spell(cells)}"
        raise FormatError(f"the positions span {down} × {across} blocks, but {available}")
    blocks = where @ [cells[1], 1]
    if len(np.unique(blocks)) < len(blocks):
        raise FormatError("the positions name a block twice")
    return Places(shape, cells, blocks)


def without_counter(y: np.ndarray, notify: Notify) -> np.ndarray:
    """Of a table of two columns, drops the one that counts or times the other's readings."""
    if y.ndim == 2 and y.shape[1] == 2 and len(y) >= _SHORTEST_COUNTER:
        for column, rises in enumerate(np.diff(y.T)):
            if rises.min() > 0 and rises.std() < rises.mean() / 2:
                notify(f"column {column + 1} rises steadily, so it was taken for a count or a time")
                return y[:, 1 - column]
    return y


def from_trace(trace: np.ndarray, samples: int, notify: Notify) -> np.ndarray:
    """One reading for every `samples` of an oscilloscope's trace, along its longest axis.

    A detector that is still settling mixes the previous level into the first samples. As many are
    left out as make the error least: that leak, plus the noise of the mean of the others.
    """
    axis = int(np.argmax(trace.shape))
    if samples < 1 or trace.shape[axis] % samples or trace.shape[axis] < 2 * samples:
        raise OptionError(f"--samples {samples} does not divide a trace of {trace.shape[axis]}")
    by_pattern = np.moveaxis(trace, axis, -1)
    by_pattern = by_pattern.reshape(*by_pattern.shape[:-1], -1, samples)
    settled = by_pattern[..., samples // 2 :].mean(-1)
    jumps = np.nan_to_num(-np.diff(settled)).ravel()
    excess = np.nan_to_num(by_pattern - settled[..., None])[..., 1:, :].reshape(-1, samples)
    # For each sample of a pattern, the share of the previous level that is still in it.
    leaks = jumps @ excess / (jumps @ jumps or 1)
    variance = np.var(excess - np.outer(jumps, leaks))
    kept = np.arange(samples, 0, -1)  # if 0, 1, 2, … are skipped
    leak_of_mean = np.cumsum(leaks[::-1])[::-1] / kept
    skipped = int(np.argmin(leak_of_mean**2 * np.mean(jumps**2) + variance / kept))
    if skipped:
        notify(f"the detector settles in the first {skipped} of each {samples} samples: left out")
    return np.moveaxis(by_pattern[..., skipped:].mean(-1), -1, axis)


class Layout(NamedTuple):
    """One way to arrange a user's array."""

    given: np.ndarray
    indices: np.ndarray  # into the flattened array, (frames, blocks, readings); or MISSING
    words: str  # for a notice
    is_unusual: bool = False  # whether it needs that notice even if nothing else fits

    def arranged(self, array: np.ndarray) -> np.ndarray:
        """Arranges an array that has the shape of the user's. NaN stands for MISSING."""
        return np.append(array, np.nan).take(self.indices)

    @property
    def y(self) -> np.ndarray:
        """The user's readings, arranged."""
        return self.arranged(self.given)


def _by_axes(given: np.ndarray, places: Places, group: int) -> Iterator[Layout]:
    """Every way to name the array's axes that fits the number of blocks and the `group`."""
    shape = tuple(size for size in given.shape if size > 1) or (1,)
    blocks, index = len(places.blocks), np.arange(given.size)
    if len(shape) == 1 and blocks > 1 and len(index) % blocks == 0:
        yield Layout(given, index.reshape(1, blocks, -1), "the vector was read block after block")
        by_patterns = index.reshape(1, -1, blocks).swapaxes(1, 2)
        yield Layout(given, by_patterns, "the vector was read pattern after pattern")
    required = {"B": blocks, "h": places.cells[0], "w": places.cells[1], "G": group}
    for axes in dict.fromkeys(each.replace("B", "" if blocks == 1 else "B") for each in _LAYOUTS):
        sizes = dict(zip(axes, shape, strict=False))
        fits = all(required.get(axis, size) == size for axis, size in sizes.items())
        if len(axes) == len(shape) and fits and (places.are_all or "h" not in axes):
            order = [axes.index(axis) for axis in "FBhwMG" if axis in axes]
            arranged = index.reshape(shape).transpose(order).reshape(sizes.get("F", 1), blocks, -1)
            names = " × ".join(_AXIS_NAMES[axis] for axis in axes)
            yield Layout(given, arranged, f"the array was read as {names}", "G" in axes)


def layouts(given: np.ndarray, places: Places, counts: range, group: int) -> list[Layout]:
    """The ways to arrange an array so that a block has one of those `counts` of readings.

    The likeliest comes first. `group` is 2 for pairs, the number of phase steps, or else 1.
    Last come those that are one reading short, which they lack at the end.
    """
    named = list(_by_axes(given, places, group))
    named.sort(key=lambda layout: (layout.is_unusual, -layout.indices.shape[2]))
    found = [layout for layout in named if layout.indices.shape[2] in counts]
    if found and group > 1 and not found[0].is_unusual:
        index = found[0].indices
        in_runs = index.reshape(*index.shape[:2], group, -1).swapaxes(2, 3).reshape(index.shape)
        halves = "the second half of the readings was taken for the complements of the first"
        steps = "the readings were taken to come one phase step after another"
        found.append(Layout(given, in_runs, halves if group == 2 else steps, is_unusual=True))
    for layout in named:
        count = layout.indices.shape[2]
        if count not in counts and count + 1 in counts:
            index = np.pad(layout.indices, [(0, 0), (0, 0), (0, 1)], constant_values=MISSING)
            found.append(layout._replace(indices=index))
    return found


def table_layouts(table: np.ndarray, order: np.ndarray) -> list[Layout]:
    """For Walsh coefficients that stand at their numbers of sign changes, or else line by line.

    `order` lists the flat places as the patterns come. Zeros beyond all other entries are padding.
    """
    is_set = np.nan_to_num(table) != 0
    # How many entries are set below and to the right of each, itself included.
    from_the_end = is_set[::-1, ::-1].cumsum(0).cumsum(1)[::-1, ::-1]
    index = np.where(from_the_end.ravel()[order] > 0, order, MISSING)
    index = index[: np.flatnonzero(index != MISSING).max(initial=0) + 1]
    words = "the array was read as a table of Walsh coefficients"
    by_lines = Layout(table, np.arange(len(order))[None, None], f"{words}, line by line", True)
    return [Layout(table, index[None, None], words, True), by_lines]


def mismatch(shape: tuple[int, ...], places: Places, counts: range, hint: str) -> FormatError:
    """The error for readings that fit none of the `counts`."""
    count, blocks = counts[-1], len(places.blocks)
    if 2 * count in shape:
        hint = "if each pattern is followed by its complement, give --pairs"
    elif count in shape and len(shape) == 2 and math.prod(shape) < count * blocks:
        hint = "if only some blocks were measured, give their --positions"
    if blocks == 1:
        found = f"there are {spell([size for size in shape if size > 1] or [1])} readings"
        if len(counts) == 1:
            found += f" for {count} patterns"
        elif max(shape) > count:
            found += f", but only {count} patterns of {spell(places.shape)}"
    else:
        by = f"{spell(places.cells)} blocks" if places.are_all else f"{blocks} positions"
        needs = f"needs {count if len(counts) == 1 else 'M'} × {blocks}: the patterns by {by}"
        found = f"the measurements are {spell(shape)}, but a {spell(places.shape)} image {needs}"
    return FormatError(f"{found}; {hint}" if hint else found)
