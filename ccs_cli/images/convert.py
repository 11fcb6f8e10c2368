"""A picture as grey, or as 8-bit RGB."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ccs_cli.images.picture import Picture
from ccs_cli.images.planes import add_offsets, to_eight_bit, to_levels, to_ycbcr
from ccs_cli.images.ranges import marker_value, separate, step_off_marker

_STRIP = 64  # lines


@np.errstate(over="ignore", invalid="ignore")
def _luma(rgb: np.ndarray) -> np.ndarray:
    if rgb.dtype.name in ("int64", "uint64"):  # which floats would round
        least = rgb.min(2)
        offsets = (rgb - least[..., None]).view(np.uint64)
        return add_offsets(least, to_ycbcr(offsets.astype(np.float64))[0], offsets.max(2))
    luma = to_ycbcr(rgb.astype(np.result_type(rgb, np.float32)))[0]
    # Infinity stays infinity.
    return np.where(np.isfinite(luma), luma, rgb.sum(2)) if rgb.dtype.kind == "f" else np.rint(luma)


def to_grey(picture: Picture) -> Picture:
    """Luma, in the picture's own sample type."""
    pixels = picture.pixels
    if pixels.ndim == 2:
        return picture
    grey = np.empty(pixels.shape[:2], pixels.dtype)
    for top in range(0, len(pixels), _STRIP):
        grey[top : top + _STRIP] = _luma(pixels[top : top + _STRIP])
    marker = marker_value(picture.appearance.no_data, pixels.dtype)
    if marker is not None:
        step_off_marker(grey, marker, 0)
        # In 8 bits, one channel often has the marker's value by chance. In deep data, it means a band is missing.
        grey[(pixels == marker).all(2) if pixels.dtype == np.uint8 else (pixels == marker).any(2)] = marker
    # An RGB profile is not valid on a grey image.
    return replace(picture, pixels=grey, appearance=replace(picture.appearance, icc=b""))


def as_rgb(pictures: Sequence[Picture]) -> list[np.ndarray]:
    """A read-only uint8 (H, W, 3) array for each page of a file, for training and scoring.

    Deep pages are what the encoder would sense of them. They share a scale, so a dark one stays dark.
    """
    pages = [picture.pixels for picture in pictures]
    if any(page.dtype != np.uint8 for page in pages):
        parts = separate(pictures, one_scale=True)
        pages = [to_eight_bit(to_levels(part.pixels, part.value_range)) for part in parts]
    return [np.broadcast_to(np.atleast_3d(page), (*page.shape[:2], 3)) for page in pages]
