"""Drawing a map of how many measurements each cell of an image took."""

import numpy as np
from PIL import Image

LEGEND = "the share of rows taken: none (black), 1/16 (blue), 1/4 (green), all (white)"
# The RGB colours are evenly spaced in the square root of the share of rows, because at the usual
# ratios most cells take few rows.
_COLOURS = np.array([(0, 0, 0), (30, 70, 190), (30, 170, 110), (245, 215, 60), (255, 255, 255)])


def draw_density(
    density: np.ndarray, height: int, width: int, cell: int | None = None
) -> np.ndarray:
    """Draws `density`, each cell's share of rows from 0 to 1, as a uint8 (height, width, 3) map.

    Cells are `cell` pixels a side, from the top left. With None they are stretched to fill the map.
    """
    stops = np.linspace(0, 1, len(_COLOURS))
    channels = [np.interp(np.sqrt(density), stops, channel) for channel in _COLOURS.T]
    cells = Image.fromarray(np.rint(np.dstack(channels)).astype(np.uint8))
    covered = (0, 0, width / cell, height / cell) if cell else None
    return np.asarray(cells.resize((width, height), Image.Resampling.NEAREST, covered))
