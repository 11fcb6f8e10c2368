"""From decoded grey levels back to the picture's own samples: the inverse of source.py."""

import numpy as np

from ccs_cli.codec.imported import is_imported
from ccs_cli.container.header import Header
from ccs_cli.container.page import Page
from ccs_cli.images.picture import Picture
from ccs_cli.images.planes import EIGHT_BIT, from_levels
from ccs_cli.images.ranges import marker_value, put_back, step_off_marker


def is_eight_bit(header: Header) -> bool:
    """Whether rounded grey levels are the samples themselves."""
    return header.dtype == "uint8" and header.value_range == EIGHT_BIT


def to_samples(levels: np.ndarray, header: Header) -> np.ndarray:
    """Samples of the page's type. They lie within its range, unless that is only a guess about imported data."""
    if is_imported(header):
        low, high = header.value_range
        return low + levels.astype(np.float64) / 255 * (high - low)
    return from_levels(levels, header.value_range, np.dtype(header.dtype))


def finish_picture(pixels: np.ndarray, page: Page) -> Picture:
    """Adds all that the page stores beside its measurements. Changes `pixels`, which are C-contiguous."""
    low, high = page.header.value_range
    step_off_marker(pixels, marker_value(page.appearance.no_data, pixels.dtype), towards=low / 2 + high / 2)
    if page.aside is not None:
        put_back(pixels, page.aside)
    return Picture(pixels, page.alpha, page.appearance)
