"""Checking a Picture that a caller built, before any of it gets into a file."""

from dataclasses import replace
from numbers import Integral, Real

import numpy as np

from ccs_cli.errors import FormatError
from ccs_cli.images.picture import MAX_DPI, SAMPLE_TYPES, Appearance, Picture
from ccs_cli.images.png_chunks import check_colour_chunks
from ccs_cli.images.ranges import clean_marker_text
from ccs_cli.images.samples import in_native_order
from ccs_cli.images.stack import Stack
from ccs_cli.limits import check_profile_size


def _require(condition: object, message: str) -> None:
    if not condition:
        raise FormatError(message)


def _is_plain_array(array: object) -> bool:
    return isinstance(array, np.ndarray) and not hasattr(array, "mask")


def _check_appearance(appearance: Appearance, pixels: np.ndarray) -> None:
    _require(isinstance(appearance, Appearance), "a Picture's appearance must be that of another Picture")
    icc, dpi, white, stack = appearance.icc, appearance.dpi, appearance.white, appearance.stack
    _require(isinstance(icc, bytes) and isinstance(appearance.png_colour, bytes), "icc and png_colour must be bytes")
    check_profile_size(len(icc))
    check_colour_chunks(appearance.png_colour)
    if dpi is not None:
        is_pair = isinstance(dpi, tuple) and len(dpi) == 2 and all(isinstance(dots, Real) for dots in dpi)
        _require(is_pair and all(0 < dots < MAX_DPI for dots in dpi), "dpi must be a tuple of two numbers above 0")
    if white:
        fits = isinstance(white, Integral) and pixels.dtype == np.uint16 and 256 <= white < 65535
        _require(fits and pixels.max(initial=0) <= white, "white must be from 256 to 65534, and bound uint16 pixels")
    _require(clean_marker_text(appearance.no_data) == appearance.no_data, "no_data must be a number as text")
    _require(stack is None or (isinstance(stack, Stack) and stack.is_valid()), "the stack's description is not valid")


def checked(picture: Picture) -> Picture:
    """The picture in this machine's byte order, if its parts fit together."""
    pixels, alpha = picture.pixels, picture.alpha
    is_image = _is_plain_array(pixels) and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,))
    _require(is_image, "a Picture's pixels must be a numpy array of (height, width) or (height, width, 3)")
    _require(pixels.dtype.name in SAMPLE_TYPES, f"{pixels.dtype} samples are not supported")
    if alpha is not None:
        fits = _is_plain_array(alpha) and alpha.shape == pixels.shape[:2] and alpha.dtype.name == pixels.dtype.name
        _require(fits, f"a Picture's alpha must be {pixels.dtype.name} of {pixels.shape[:2]}, like its pixels")
        alpha = in_native_order(alpha)
    pixels = in_native_order(pixels)
    _check_appearance(picture.appearance, pixels)
    return replace(picture, pixels=pixels, alpha=alpha)
