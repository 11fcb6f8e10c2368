"""Smooth stand-ins for samples that do not count, so that they neither ring nor cost bytes."""

import numpy as np
from PIL import Image

from ccs_cli.images.planes import Range, channels_of, from_levels, in_cells, tiles, to_levels

_CELL = 16  # pixels; holes are filled over the whole image at this coarseness, and in tiles from there on
_TILE, _MARGIN, _STRIP = 512, 2 * _CELL, 4 * _CELL


def _shrink(plane: np.ndarray, factor: int) -> np.ndarray:
    return np.asarray(Image.fromarray(plane).reduce(factor))


def _double(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    height, width = shape
    box = (0, 0, width / 2, height / 2)
    return np.array(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR, box))


def _push_pull(weighted: np.ndarray, weights: np.ndarray, coarsest: np.ndarray | None = None) -> np.ndarray:
    """Push-pull interpolation of float32 planes: where the weight is 0, the value comes from half the resolution."""
    if coarsest is not None and coarsest.shape == weights.shape:
        return coarsest
    known = weights > 0
    if known.all():
        return weighted / weights
    if known.size == 1:
        return weighted
    values = _double(_push_pull(_shrink(weighted, 2), _shrink(weights, 2), coarsest), weights.shape)
    return np.divide(weighted, weights, out=values, where=known)


def _weighted(samples: np.ndarray, holes: np.ndarray, value_range: Range) -> tuple[np.ndarray, np.ndarray]:
    """Grey levels and ones, both 0 in the holes."""
    with np.errstate(over="ignore", invalid="ignore"):  # anything can lie in a hole
        levels = to_levels(samples, value_range).astype(np.float32)
    levels[holes] = 0
    return levels, (~holes).astype(np.float32)


def _fill_plane(plane: np.ndarray, holes: np.ndarray, value_range: Range) -> None:
    strips = (slice(top, top + _STRIP) for top in range(0, len(plane), _STRIP))
    cells = [[_shrink(each, _CELL) for each in _weighted(plane[strip], holes[strip], value_range)] for strip in strips]
    coarse = _push_pull(*np.hstack(cells))
    for down, across in tiles(len(plane), plane.shape[1], _CELL, _TILE, _MARGIN):
        core, window = (down.core, across.core), (down.window, across.window)
        if holes[core].any():
            coarsest = coarse[in_cells(down.window, _CELL), in_cells(across.window, _CELL)]
            filled = _push_pull(*_weighted(plane[window], holes[window], value_range), coarsest)
            levels = filled[down.core_in_window, across.core_in_window][holes[core]]
            plane[core][holes[core]] = from_levels(levels, value_range, plane.dtype)


def fill_holes(pixels: np.ndarray, holes: np.ndarray, value_range: Range) -> np.ndarray:
    """A copy of the pixels that depends on no sample where `holes`, of the same shape, is true."""
    filled = pixels.copy()
    for plane, its_holes in zip(channels_of(filled), channels_of(holes), strict=True):
        _fill_plane(plane, its_holes, value_range)
    return filled
