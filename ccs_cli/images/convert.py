"""Converting pictures to grey, or to 8-bit RGB."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ccs_cli.images.picture import Picture
from ccs_cli.images.planes import add_offsets, to_eight_bit, to_levels, to_ycbcr
from ccs_cli.images.ranges import marker_value, separate, step_off_marker

_STRIP_LINES = 64  # lines that are converted at one time, to save memory


@np.errstate(over="ignore", invalid="ignore")
def _luma(rgb: np.ndarray) -> np.ndarray:
    """Returns the luma of (H, W, 3) samples, rounded if they are integers."""
    if rgb.dtype.name in ("int64", "uint64"):  # floats would round these, but not their differences
        least = rgb.min(2)
        offsets = (rgb - least[..., None]).view(np.uint64)
        return add_offsets(least, to_ycbcr(offsets.astype(np.float64))[0], offsets.max(2))
    luma = to_ycbcr(rgb.astype(np.result_type(rgb, np.float32)))[0]
    if rgb.dtype.kind != "f":
        return np.rint(luma)
    return np.where(np.isfinite(luma), luma, rgb.sum(2))  # the sum keeps an infinite pixel infinite


def to_grey(picture: Picture) -> Picture:
    """Returns a picture's luma, in its own sample type."""
    pixels = picture.pixels
    if pixels.ndim == 2:
        return picture
    grey = np.empty(pixels.shape[:2], pixels.dtype)
    for top in range(0, len(pixels), _STRIP_LINES):
        grey[top : top + _STRIP_LINES] = _luma(pixels[top : top + _STRIP_LINES])
    marker = marker_value(picture.appearance.no_data, pixels.dtype)
    if marker is not None:
        step_off_marker(grey, marker, 0)
        # In 8 bits, one channel often equals the no-data marker by chance, so all three must.
        # In deep data, one is enough: it means that a band is missing.
        is_marker = pixels == marker
        grey[is_marker.all(2) if pixels.dtype == np.uint8 else is_marker.any(2)] = marker
    # An RGB profile is not valid on a grey image.
    return replace(picture, pixels=grey, appearance=replace(picture.appearance, icc=b""))


def as_rgb(pictures: Sequence[Picture]) -> list[np.ndarray]:
    """Returns a read-only uint8 (H, W, 3) array for each page of a file, for training and scoring.

    Deep pages become the grey levels that the encoder would sense. They share one range, so a dark
    page stays dark.
    """
    pages = [picture.pixels for picture in pictures]
    if any(page.dtype != np.uint8 for page in pages):
        parts = separate(pictures, one_scale=True)
        pages = [to_eight_bit(to_levels(part.pixels, part.value_range)) for part in parts]
    return [np.broadcast_to(np.atleast_3d(page), (*page.shape[:2], 3)) for page in pages]
