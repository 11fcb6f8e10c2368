"""Finding the small things that a JPEG keeps and a dead zone would not: specks, stars and thin lines.

A cell is 16 pixels wide, so a speck leaves a little in every row, and at the usual step all of that rounds to zero.
"""

import numpy as np

from ccs_cli.images.planes import MID_GREY
from ccs_cli.operators.lattice import CELL

_BLOCK = 8
_REACH = 2  # pixels; a small thing differs from both sides at this distance
_SPILL = 3  # pixels; closer than this to another cell, much of it is measured there
# A block holds a small thing if its highest ridge is this many times its mean, or the highest of a calm neighbour.
_OVER_MEAN, _OVER_NEIGHBOURS = 24.0, 2.7
_CALM_NEIGHBOUR = 5  # the sixth calmest of the eight, since a line runs through two
# With JPEG's tables as they are at quality 50: the least ridge, and the least sum of them, that it keeps.
_LEAST_HEIGHT, _LEAST_MASS = 12.0, 60.0
_STEP_PER_MASS = 0.14


def _ridges(pixels: np.ndarray) -> np.ndarray:
    """How far each pixel lies beyond both of its neighbours, down or across. Edges and slopes give 0."""
    framed, width = np.pad(pixels, _REACH, "reflect"), 2 * _REACH
    inner = slice(_REACH, -_REACH)
    sides = (framed[:-width, inner], framed[width:, inner]), (framed[inner, :-width], framed[inner, width:])
    lowest = np.maximum(*(np.minimum(*pair) for pair in sides))
    highest = np.minimum(*(np.maximum(*pair) for pair in sides))
    return np.maximum(np.maximum(pixels, highest) - highest, lowest - np.minimum(pixels, lowest))


def _by_block(combine: np.ufunc, ridges: np.ndarray, dtype: type) -> np.ndarray:
    lines = combine.reduce(ridges.reshape(-1, _BLOCK, ridges.shape[1]), 1, dtype)
    return combine.reduce(lines.reshape(len(lines), -1, _BLOCK).transpose(2, 0, 1).copy(), 0, dtype)


def speck_steps(luma: np.ndarray, jpeg_factor: float) -> np.ndarray:
    """For each cell of a plane, the coarsest step that keeps its small things; infinite if it has none.

    `jpeg_factor` is what a JPEG of the same quality multiplies its tables by.
    """
    ridges = _ridges((luma + np.float32(MID_GREY + 0.5)).clip(0, 255).astype(np.uint8))
    peaks, sums = _by_block(np.maximum, ridges, np.uint8), _by_block(np.add, ridges, np.uint16)
    down, across = (peaks >= max(_LEAST_HEIGHT * jpeg_factor, 1)).nonzero()
    framed, peak = np.pad(peaks, 1, "reflect"), peaks[down, across]
    around = np.array([framed[down + i, across + j] for i, j in np.ndindex(3, 3) if (i, j) != (1, 1)])
    is_alone = (around <= peak / _OVER_NEIGHBOURS).sum(0) > _CALM_NEIGHBOUR
    is_alone |= peak >= _OVER_MEAN / _BLOCK**2 * sums[down, across]
    down, across, peak = down[is_alone], across[is_alone], peak[is_alone]

    blocks = ridges.reshape(len(peaks), _BLOCK, -1, _BLOCK)[down, :, across].reshape(-1, _BLOCK**2)
    mass = (blocks * (blocks > peak[:, None] // 3)).sum(1)
    is_kept = mass >= _LEAST_MASS * jpeg_factor
    line, column = np.divmod(blocks.argmax(1), _BLOCK) + _BLOCK * np.array([down, across])
    steps = np.full((len(luma) // CELL, luma.shape[1] // CELL), np.inf, np.float32)
    spill = np.array([[-_SPILL], [_SPILL]])
    lines = ((line[is_kept] + spill) // CELL).clip(0, steps.shape[0] - 1)
    columns = ((column[is_kept] + spill) // CELL).clip(0, steps.shape[1] - 1)
    np.minimum.at(steps, (lines[:, None], columns), np.broadcast_to(_STEP_PER_MASS * mass[is_kept], (2, *lines.shape)))
    return steps
