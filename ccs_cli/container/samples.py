"""From a page's decoded grey levels back to its picture: its own samples, and all that is stored beside them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ccs_cli.container.header import Header, Origin, by_picture
from ccs_cli.container.page import Page
from ccs_cli.images.picture import Outline, Picture
from ccs_cli.images.planes import from_levels, to_eight_bit
from ccs_cli.images.ranges import marker_value, put_back, step_off_marker
from ccs_cli.images.view import WHOLE, View, alpha_in, appearance_in, aside_in
from ccs_cli.images.write import FORMATS

_USUAL_WHITES = (1.0, 255.0)
_OVERSHOOT = 0.25  # of the range; reconstructions ring
_DIMMEST = 1 / 8  # of the range
_BULK = 0.5, 99.5  # percentiles


def to_samples(levels: np.ndarray, header: Header) -> np.ndarray:
    """Samples of the page's type. They lie within its range, unless that is only a guess about imported data."""
    if header.unbounded:
        low, high = header.value_range
        return low + levels.astype(np.float64) / 255 * (high - low)
    if header.eight_bit:
        return to_eight_bit(levels)
    return from_levels(levels, header.value_range, np.dtype(header.dtype))


def join_channels(arrays: list[np.ndarray], pages: Sequence[Page]) -> list[np.ndarray]:
    """An array for each picture, from one for each page."""
    pictures = (arrays[its_pages] for its_pages in by_picture([page.header for page in pages]))
    return [np.dstack(channels) if len(channels) > 1 else channels[0] for channels in pictures]


def _picture(pixels: np.ndarray, page: Page, view: View) -> Picture:
    alpha = None if page.alpha is None else alpha_in(view, page.alpha, page.appearance)
    return Picture(pixels, alpha, appearance_in(view, page.appearance, (page.header.height, page.header.width)))


def finish_pictures(arrays: list[np.ndarray], pages: Sequence[Page], view: View = WHOLE) -> list[Picture]:
    """Adds all that the pages store beside their measurements. Changes `arrays`, which are C-contiguous."""
    for pixels, page in zip(arrays, pages, strict=True):
        header, marker = page.header, marker_value(page.appearance.no_data, pixels.dtype)
        low, high = header.value_range
        step_off_marker(pixels, marker, towards=low / 2 + high / 2)
        if page.aside and (aside := aside_in(view, page.aside, (header.height, header.width), pixels, marker)):
            put_back(pixels, aside)
    firsts = (page for page in pages if page.header.begins_picture)
    return [_picture(pixels, page, view) for pixels, page in zip(join_channels(arrays, pages), firsts, strict=True)]


def guess_range(scene: np.ndarray) -> tuple[float, float]:
    """0 to 1 or 0 to 255 if the scene suits that, and else its extremes."""
    darkest, brightest = np.percentile(scene, _BULK)
    low, high = float(scene.min()), float(scene.max())
    for white in _USUAL_WHITES:
        is_within = darkest / white >= -_OVERSHOOT and brightest / white <= 1 + _OVERSHOOT
        if is_within and _DIMMEST < high / white < 2:
            return 0.0, white
    return (low, high) if low < high else (low, low + (abs(low) or 1))


def _is_viewed(page: Page, image_format: str | None) -> bool:
    """An imported scene has no sample type, so a format that holds no floats gets 8 bits for viewing."""
    return page.header.unbounded and image_format is not None and "float32" not in FORMATS[image_format].dtypes


def outline_in(image_format: str | None, page: Page, view: View) -> Outline:
    """What the page needs of the format that the user asked for, if any."""
    header = page.header
    dtype = "uint8" if _is_viewed(page, image_format) else header.dtype
    return Outline(*view.size(header.height, header.width), dtype, page.alpha is not None, page.appearance)


def picture_in(image_format: str, page: Page, picture: Picture) -> Picture:
    """The page's decoded picture as that format holds it."""
    if not _is_viewed(page, image_format):
        return picture
    header, scene = page.header, picture.pixels.astype(np.float64)
    measured = ~np.isnan(scene)
    is_guess = header.origin == Origin.IMPORTED and measured.any()
    low, high = guess_range(scene[measured]) if is_guess else header.value_range
    scene[~measured] = low
    view = to_eight_bit((scene - low) / ((high - low) or 1) * 255)
    return replace(picture, pixels=view, appearance=replace(picture.appearance, no_data=""))
