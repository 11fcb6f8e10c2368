"""Filling the holes of an image smoothly, so that they cause no ringing and cost few bytes.

The method is push-pull interpolation: a hole takes its value from a copy of the image at half the
resolution, which is filled in the same way. To bound the memory, the coarse copies are computed
for the whole image, and the fine ones tile by tile.
"""

import numpy as np
from PIL import Image

from ccs_cli.images.planes import Range, channels_of, from_levels, in_cells, tiles, to_levels

# We picked these sizes to bound the memory.
_COARSE = 16  # the copy of the whole image is smaller by this factor; finer copies are of one tile
_TILE_SIDE = 512  # pixels
_TILE_MARGIN = 2 * _COARSE  # pixels
_STRIP_LINES = 4 * _COARSE  # so many lines are shrunk at one time


def _shrink(plane: np.ndarray, factor: int) -> np.ndarray:
    """Averages squares of `factor` pixels a side."""
    return np.asarray(Image.fromarray(plane).reduce(factor))


def _double(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Enlarges a plane twofold, to a `shape` whose sides may be odd."""
    height, width = shape
    box = (0, 0, width / 2, height / 2)
    return np.array(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR, box))


def _push_pull(
    weighted: np.ndarray, weights: np.ndarray, coarse: np.ndarray | None = None
) -> np.ndarray:
    """Returns `weighted / weights`, interpolated wherever a weight is 0. All are float32 (H, W).

    `coarse` is a smaller copy that is filled already. The recursion stops at its size.
    """
    if coarse is not None and coarse.shape == weights.shape:
        return coarse
    known = weights > 0
    if known.all():
        return weighted / weights
    if known.size == 1:
        return weighted
    halved = _push_pull(_shrink(weighted, 2), _shrink(weights, 2), coarse)
    return np.divide(weighted, weights, out=_double(halved, weights.shape), where=known)


def _levels_and_weights(
    samples: np.ndarray, holes: np.ndarray, value_range: Range
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the samples' grey levels and a weight of 1 for each. Both are 0 in the holes."""
    with np.errstate(over="ignore", invalid="ignore"):  # anything can lie in a hole
        levels = to_levels(samples, value_range).astype(np.float32)
    levels[holes] = 0
    return levels, (~holes).astype(np.float32)


def _fill_channel(channel: np.ndarray, holes: np.ndarray, value_range: Range) -> None:
    """Fills the holes of an (H, W) channel in place."""
    height, width = channel.shape
    shrunk_strips = []
    for top in range(0, height, _STRIP_LINES):
        strip = slice(top, top + _STRIP_LINES)
        pair = _levels_and_weights(channel[strip], holes[strip], value_range)
        shrunk_strips.append([_shrink(plane, _COARSE) for plane in pair])
    coarse = _push_pull(*np.concatenate(shrunk_strips, axis=1))
    for down, across in tiles(height, width, _COARSE, _TILE_SIDE, _TILE_MARGIN):
        core, window = (down.core, across.core), (down.window, across.window)
        if holes[core].any():
            its_coarse = coarse[in_cells(down.window, _COARSE), in_cells(across.window, _COARSE)]
            levels, weights = _levels_and_weights(channel[window], holes[window], value_range)
            filled = _push_pull(levels, weights, its_coarse)
            in_holes = filled[down.core_in_window, across.core_in_window][holes[core]]
            channel[core][holes[core]] = from_levels(in_holes, value_range, channel.dtype)


def fill_holes(pixels: np.ndarray, holes: np.ndarray, value_range: Range) -> np.ndarray:
    """Returns a copy of the pixels with a smooth fill wherever the mask `holes` is true."""
    filled = pixels.copy()
    for channel, its_holes in zip(channels_of(filled), channels_of(holes), strict=True):
        _fill_channel(channel, its_holes, value_range)
    return filled
