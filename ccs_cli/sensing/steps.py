"""Steps that differ from row to row and from cell to cell. No constant here is part of the format.

They were chosen on training photos, for SSIMULACRA 2 and PSNR together.
"""

from typing import NamedTuple

import numpy as np

from ccs_cli.entropy import by_network
from ccs_cli.entropy.by_network import LEVELS_PER_OCTAVE, MOST_LEVEL, TILT_PER_OCTAVE
from ccs_cli.images.planes import MID_GREY, Planes
from ccs_cli.operators.lattice import CELL
from ccs_cli.sensing.sensor import BIT_PRICE


class Tuning(NamedTuple):
    """What a page with every row is rounded for."""

    tilt: bytes = b""  # the steps of the rows, as the page stores them
    masking: bool = False  # whether calm and dark cells get finer steps
    bit_price: float = BIT_PRICE

    @property
    def row_factors(self) -> np.ndarray:
        return by_network.row_factors(self.tilt)


def _tilt(octaves: np.ndarray) -> bytes:
    return np.rint(TILT_PER_OCTAVE * octaves).astype(np.int8).tobytes()


# In octaves, for luma and for chroma, at rows 0, 1, 4, 16, 64 and 255.
_EYE_OCTAVES = np.array([[-1.0, -0.95, -0.78, -0.13, 0.35, 0.7], [-0.3, 0.2, 0.3, 0.65, 1.15, 1.5]])
FOR_PSNR, FOR_THE_EYE = Tuning(), Tuning(_tilt(_EYE_OCTAVES), True, 0.08)

# A cell's step grows with its contrast and its brightness to these powers. In a usual cell it is the page's.
_MASKING, _LEAST_CONTRAST, _USUAL_CONTRAST = 0.18, 4.0, 11.0
_DARKNESS, _LEAST_BRIGHTNESS, _USUAL_BRIGHTNESS = 0.1, 40.0, 150.0
FIRST_TEXTURE_ROW = 3  # a slope hides nothing


def masking_levels(luma: np.ndarray) -> np.ndarray:
    """From every row of luma, (256, ..., h, w), the level of each cell."""
    texture = luma[FIRST_TEXTURE_ROW:]
    contrast = np.sqrt(np.einsum("r...,r...->...", texture, texture)) / CELL + _LEAST_CONTRAST
    brightness = np.maximum(luma[0] / CELL + MID_GREY, 0) + _LEAST_BRIGHTNESS
    octaves = _MASKING * np.log2(contrast / _USUAL_CONTRAST) + _DARKNESS * np.log2(brightness / _USUAL_BRIGHTNESS)
    return np.rint(LEVELS_PER_OCTAVE * octaves).clip(-MOST_LEVEL, MOST_LEVEL).astype(np.int32)


_FLAT_SHARE = 0.1  # of the cells; a picture with more that are of one colour is a drawing or a screenshot
_SPOTS = (0, 0), (3, 12), (6, 5), (9, 15), (12, 2), (15, 9)  # the pixels of a cell that are looked at
_EXACT_MEANS = 5.0  # the step of row 0 that leaves R, G and B within half a grey level


def keeping_flat_colours(tuning: Tuning, planes: Planes, step: float) -> Tuning:
    """For a picture with areas of one colour, the steps of row 0 that bring those back exactly."""
    pixels = np.atleast_3d(planes.pixels)
    height, width = (side - side % CELL or side for side in pixels.shape[:2])
    spots = [pixels[min(i, height - 1) : height : CELL, min(j, width - 1) : width : CELL] for i, j in _SPOTS]
    is_flat = np.all([spot == spots[0] for spot in spots[1:]], (0, 3))
    is_clipped = np.any([(spots[0] == end).all(2) for end in planes.value_range], 0)  # exact at any step
    if (is_flat & ~is_clipped).mean() < _FLAT_SHARE:
        return tuning
    octaves = _EYE_OCTAVES.copy()
    octaves[:, 0] = np.minimum(octaves[:, 0], np.log2(_EXACT_MEANS / step))
    return tuning._replace(tilt=_tilt(octaves))


class Scaled(NamedTuple):
    """Measurements, (256, planes, ..., h, w), each over the factors of its step but for row 0. One step rounds all."""

    y: np.ndarray
    tuning: Tuning = FOR_PSNR
    levels: np.ndarray | None = None  # the map, (..., h, w)
    guarded: np.ndarray | None = None  # cells whose luma gets no dead zone


def scaled(y: np.ndarray, tuning: Tuning, levels: np.ndarray | None = None) -> Scaled:
    """Divides `y` in place. With no `levels`, the map is the tuning's own."""
    if levels is None and tuning.masking:
        levels = masking_levels(y[:, 0])
    if levels is not None and not levels.any():
        levels = None
    flat = y.reshape(*y.shape[:2], -1)[1:]
    if tuning.tilt:
        flat *= 1 / tuning.row_factors[1:, : y.shape[1], None]
    if levels is not None:
        flat *= by_network.cell_factors(-levels.ravel())
    return Scaled(y, tuning, levels)
