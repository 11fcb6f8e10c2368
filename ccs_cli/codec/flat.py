"""Where a plane is exactly flat, its initial image is already right, and a network could only disturb it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_TOLERANCE = 0.004  # grey levels; above the rounding noise of float32 sensing


def busy_cells(y: np.ndarray) -> np.ndarray:
    """(height, width): False for a cell that, with its eight neighbours, measures nothing but one brightness."""
    textured = (np.abs(y[1:]) > _TOLERANCE).any(0)
    busy = np.zeros_like(textured)
    around = (sliding_window_view(np.pad(each, 1, "edge"), each.shape) for each in (textured, y[0]))
    for textures, brightnesses in zip(*around, strict=True):
        busy |= (textures | (np.abs(brightnesses - y[0]) > _TOLERANCE)).any(0)
    return busy
