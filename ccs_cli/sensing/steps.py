"""Quantisation steps that differ from row to row and from cell to cell, to suit the eye.

No constant here is part of the format. Unless a comment says otherwise, they were chosen on
training photos, for SSIMULACRA 2 and PSNR together.
"""

from typing import NamedTuple

import numpy as np

from ccs_cli.entropy import by_network
from ccs_cli.entropy.by_network import LEVELS_PER_OCTAVE, MAX_LEVEL, TILT_PER_OCTAVE
from ccs_cli.images.planes import MID_GREY, Planes
from ccs_cli.operators.lattice import CELL
from ccs_cli.sensing.sensor import BIT_PRICE

# The steps of rows 0, 1, 4, 16, 64 and 255, in octaves above the page's step: luma, then chroma.
_EYE_OCTAVES = np.array([[-1.0, -0.95, -0.78, -0.13, 0.35, 0.7], [-0.3, 0.2, 0.3, 0.65, 1.15, 1.5]])
_EYE_BIT_PRICE = 0.08  # steps² for one bit; below BIT_PRICE, so dead zones are narrower

# Masking: errors show less in busy and in bright cells. So a cell's step is the page's, times
#     ((contrast + offset) / usual contrast) ** power × the same for its brightness.
# Contrast is the RMS of the cell's texture. Both it and brightness are in grey levels.
_CONTRAST_POWER = 0.18
_CONTRAST_OFFSET = 4.0
_USUAL_CONTRAST = 11.0
_BRIGHTNESS_POWER = 0.1
_BRIGHTNESS_OFFSET = 40.0
_USUAL_BRIGHTNESS = 150.0
FIRST_TEXTURE_ROW = 3  # the rows before it are a cell's mean and its two slopes

# A picture counts as a drawing or a screenshot if this share of its cells is of one colour.
_DRAWING_FLAT_SHARE = 0.1
# For speed, only these pixels of a cell, as (line, column), are tested for having one colour.
_TESTED_PIXELS = (0, 0), (3, 12), (6, 5), (9, 15), (12, 2), (15, 9)
_EXACT_MEANS_STEP = 5.0  # the step of row 0 that leaves R, G and B within half a grey level


class Tuning(NamedTuple):
    """How a page with every row is rounded: the meaning of `--tune`."""

    tilt: bytes = b""  # the steps of the rows, as the page stores them; empty if all are alike
    masking: bool = False  # whether calm and dark cells get finer steps
    bit_price: float = BIT_PRICE  # the squared error, in steps², that is worth one bit

    @property
    def row_factors(self) -> np.ndarray:
        """(256, 3): the step of each row in each plane, over the page's."""
        return by_network.row_factors(self.tilt)


def _stored_tilt(octaves: np.ndarray) -> bytes:
    return np.rint(TILT_PER_OCTAVE * octaves).astype(np.int8).tobytes()


FOR_PSNR = Tuning()
FOR_THE_EYE = Tuning(_stored_tilt(_EYE_OCTAVES), masking=True, bit_price=_EYE_BIT_PRICE)


def masking_levels(luma: np.ndarray) -> np.ndarray:
    """The step level of each cell, (..., h, w), from every row of luma, (256, ..., h, w)."""
    texture = luma[FIRST_TEXTURE_ROW:]
    contrast = np.sqrt(np.einsum("r...,r...->...", texture, texture)) / CELL + _CONTRAST_OFFSET
    brightness = np.maximum(luma[0] / CELL + MID_GREY, 0) + _BRIGHTNESS_OFFSET
    octaves = _CONTRAST_POWER * np.log2(contrast / _USUAL_CONTRAST)
    octaves += _BRIGHTNESS_POWER * np.log2(brightness / _USUAL_BRIGHTNESS)
    return np.rint(LEVELS_PER_OCTAVE * octaves).clip(-MAX_LEVEL, MAX_LEVEL).astype(np.int32)


def with_exact_flat_colours(tuning: Tuning, planes: Planes, step: float) -> Tuning:
    """For a drawing, makes row 0 fine enough for its areas of one colour to come back exactly."""
    pixels = np.atleast_3d(planes.pixels)
    # Only whole cells are tested, unless the picture is smaller than one.
    height, width = (side - side % CELL or side for side in pixels.shape[:2])
    first, *others = (
        pixels[min(line, height - 1) : height : CELL, min(column, width - 1) : width : CELL]
        for line, column in _TESTED_PIXELS
    )
    is_flat = np.all([other == first for other in others], (0, 3))
    # Black and white are exact at any step, so they do not count.
    is_black_or_white = np.any([(first == end).all(2) for end in planes.value_range], 0)
    if (is_flat & ~is_black_or_white).mean() < _DRAWING_FLAT_SHARE:
        return tuning
    octaves = _EYE_OCTAVES.copy()
    octaves[:, 0] = np.minimum(octaves[:, 0], np.log2(_EXACT_MEANS_STEP / step))
    return tuning._replace(tilt=_stored_tilt(octaves))


class Scaled(NamedTuple):
    """Measurements divided by the factors of their rows and cells, so that one step rounds all."""

    y: np.ndarray  # (256, planes, ..., h, w); row 0 is not divided
    tuning: Tuning = FOR_PSNR
    levels: np.ndarray | None = None  # the step level of each cell, (..., h, w); None if all are 0
    guarded: np.ndarray | bool = False  # a mask of the cells whose luma gets no dead zone


def scaled(y: np.ndarray, tuning: Tuning, levels: np.ndarray | None = None) -> Scaled:
    """Divides `y` in place. Without `levels`, the cells get those that the tuning calls for."""
    if levels is None and tuning.masking:
        levels = masking_levels(y[:, 0])
    if levels is not None and not levels.any():
        levels = None
    later_rows = y.reshape(*y.shape[:2], -1)[1:]
    if tuning.tilt:
        later_rows *= 1 / tuning.row_factors[1:, : y.shape[1], None]
    if levels is not None:
        later_rows *= by_network.cell_factors(-levels.ravel())
    return Scaled(y, tuning, levels)
