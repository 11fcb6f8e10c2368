"""Turns decoded grey levels back into pictures, with all that their pages store beside them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ccs_cli.container.header import Header, by_picture
from ccs_cli.container.imported import Origin
from ccs_cli.container.page import Page
from ccs_cli.images.picture import Outline, Picture, needs_alpha
from ccs_cli.images.planes import from_levels, to_eight_bit
from ccs_cli.images.ranges import marker_value, put_back, step_off_marker
from ccs_cli.images.view import WHOLE, View, alpha_in, appearance_in, aside_in
from ccs_cli.images.write import FORMATS

# Limits that we picked for guessing the range of an imported scene.
_USUAL_WHITES = 1.0, 255.0  # the ranges that are tried go from 0 to one of these
_BULK_PERCENTILES = 0.5, 99.5  # the samples between these must fit the range
_OVERSHOOT = 0.25  # those samples may pass it by this share, since reconstructions ring
_DIMMEST_PEAK = 1 / 8  # the brightest sample must be above this share of white
_BRIGHTEST_PEAK = 2  # the brightest sample must be below this multiple of white


def to_samples(levels: np.ndarray, header: Header) -> np.ndarray:
    """Grey levels as samples of the page's type, clipped to its range unless it was imported."""
    if header.unbounded:
        low, high = header.value_range
        return low + levels.astype(np.float64) / 255 * (high - low)
    if header.eight_bit:
        return to_eight_bit(levels)
    return from_levels(levels, header.value_range, np.dtype(header.dtype))


def join_channels(arrays: list[np.ndarray], pages: Sequence[Page]) -> list[np.ndarray]:
    """Turns an array for each page into one for each picture, by joining red, green and blue."""
    pictures = (arrays[its_pages] for its_pages in by_picture([page.header for page in pages]))
    return [np.dstack(channels) if len(channels) > 1 else channels[0] for channels in pictures]


def _picture(pixels: np.ndarray, page: Page, view: View) -> Picture:
    """The pixels with the page's alpha and appearance, as `view` shows those."""
    alpha = None if page.alpha is None else alpha_in(view, page.alpha, page.appearance)
    size = page.header.height, page.header.width
    return Picture(pixels, alpha, appearance_in(view, page.appearance, size))


def finish_pictures(
    arrays: list[np.ndarray], pages: Sequence[Page], view: View = WHOLE
) -> list[Picture]:
    """Makes pictures of decoded pages: puts back the samples stored aside, alpha and metadata.

    `arrays` holds the samples of each page. They must be C-contiguous, and are changed in place.
    """
    for pixels, page in zip(arrays, pages, strict=True):
        size = page.header.height, page.header.width
        marker = marker_value(page.appearance.no_data, pixels.dtype)
        low, high = page.header.value_range
        step_off_marker(pixels, marker, towards=low / 2 + high / 2)
        if page.aside and (aside := aside_in(view, page.aside, size, pixels, marker)):
            put_back(pixels, aside)
    firsts = (page for page in pages if page.header.begins_picture)
    pictures = zip(join_channels(arrays, pages), firsts, strict=True)
    return [_picture(pixels, page, view) for pixels, page in pictures]


def guess_range(scene: np.ndarray) -> tuple[float, float]:
    """A range in which to view a scene: 0 to 1 or 0 to 255 if one suits it, else its extremes."""
    darkest, brightest = np.percentile(scene, _BULK_PERCENTILES)
    low, high = float(scene.min()), float(scene.max())
    for white in _USUAL_WHITES:
        is_within = darkest / white >= -_OVERSHOOT and brightest / white <= 1 + _OVERSHOOT
        if is_within and _DIMMEST_PEAK < high / white < _BRIGHTEST_PEAK:
            return 0.0, white
    return (low, high) if low < high else (low, low + (abs(low) or 1))


def _becomes_eight_bit(page: Page, image_format: str | None) -> bool:
    """Whether the page is an imported scene that gets 8 bits, as the format holds no floats."""
    lacks_floats = image_format is not None and "float32" not in FORMATS[image_format].dtypes
    return page.header.unbounded and lacks_floats


def outline_in(image_format: str | None, page: Page, view: View) -> Outline:
    """The size, type and extras that the page will have in that image format, before decoding."""
    header = page.header
    dtype = "uint8" if _becomes_eight_bit(page, image_format) else header.dtype
    has_alpha = needs_alpha(page.alpha, page.appearance)
    return Outline(*view.size(header.height, header.width), dtype, has_alpha, page.appearance)


def picture_in(image_format: str, page: Page, picture: Picture) -> Picture:
    """The page's decoded picture as that format holds it.

    An imported scene becomes 8-bit if it must. Its black and white are the user's range, or else
    that of its stack, or else a guess. Other pictures stay as they are.
    """
    if not _becomes_eight_bit(page, image_format):
        return picture
    scene = picture.pixels.astype(np.float64)
    measured = ~np.isnan(scene)
    low, high = page.header.value_range
    if page.header.origin == Origin.IMPORTED and measured.any():
        of_the_stack = page.header.readings and page.header.readings.view_range
        low, high = of_the_stack or guess_range(scene[measured])
    scene[~measured] = low
    view = to_eight_bit((scene - low) / ((high - low) or 1) * 255)
    return replace(picture, pixels=view, appearance=replace(picture.appearance, no_data=""))
