"""From samples of any type to the planes that operators sense, and back; and tiling of planes.

A range of sample values maps linearly to the grey levels 0 to 255. The planes are the centred
luma, Y − 127.5, and for colour also Cb and Cr.
"""

from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.errors import FormatError

Range = tuple[float, float]  # the sample values that stand for black and for white
EIGHT_BIT: Range = (0, 255)
MID_GREY = 127.5  # grey levels
_EXACT_IN_FLOAT = 2**53  # float64 holds every integer up to this one
_LARGEST_OFFSET = np.nextafter(2.0**64, 0)  # the largest float64 that fits in a uint64

# Full-range YCbCr as in JPEG (ITU-R BT.601): Cb = (B − Y) / _CB_GAIN and Cr = (R − Y) / _CR_GAIN.
_RED_WEIGHT = 0.299  # in luma
_BLUE_WEIGHT = 0.114
_GREEN_WEIGHT = 1 - _RED_WEIGHT - _BLUE_WEIGHT
_CB_GAIN = 2 * (1 - _BLUE_WEIGHT)
_CR_GAIN = 2 * (1 - _RED_WEIGHT)

# An encoder takes its statistics of a large image from strips. More pixels are better, but slower.
_PIXELS_IN_STRIPS = 600_000  # in all of them together
_STRIP_LINES = 64  # in each
_MIN_STRIPS = 6


def needs_integers(value_range: Range) -> bool:
    """Whether a range of 64-bit integers reaches past what floats count exactly."""
    return any(isinstance(end, int) and abs(end) > _EXACT_IN_FLOAT for end in value_range)


def find_range(samples: np.ndarray) -> Range:
    """Returns the least and the greatest sample, but always 0 and 255 for uint8.

    They are floats, unless that would round them.
    """
    if samples.dtype == np.uint8:
        return EIGHT_BIT
    low, high = samples.min().item(), samples.max().item()
    if not np.isfinite(float(high - low)):
        raise FormatError(
            "the image holds NaN or infinity, or its values span more than a float64 can hold"
        )
    return (low, high) if needs_integers((low, high)) else (float(low), float(high))


def _integer_ends(value_range: Range, dtype: np.dtype) -> list[int]:
    """Returns a range's ends as integers if floats would round its samples, and else []."""
    if dtype.kind == "f" or max(map(abs, value_range)) <= _EXACT_IN_FLOAT:
        return []
    return [min(int(end), np.iinfo(dtype).max) for end in value_range]


def add_offsets(
    start: np.ndarray | np.generic, offsets: np.ndarray, limit: np.ndarray | np.generic
) -> np.ndarray:
    """Adds floats to 64-bit integers exactly, once they are rounded and clipped to 0…`limit`."""
    whole_offsets = np.rint(offsets).clip(0, _LARGEST_OFFSET).astype(np.uint64)
    return np.minimum(whole_offsets, limit).view(start.dtype) + start


def to_levels(samples: np.ndarray, value_range: Range) -> np.ndarray:
    """Converts samples to float64 grey levels. For the range 0 to 255 it returns them unchanged."""
    if value_range == EIGHT_BIT:
        return samples
    low, high = value_range
    if ends := _integer_ends(value_range, samples.dtype):
        start = samples.dtype.type(ends[0])
        # Differences wrap around, so as unsigned numbers they are exact.
        distances = (np.maximum(samples, start) - np.minimum(samples, start)).view(np.uint64)
        offsets = distances * np.where(samples < start, -1.0, 1.0)
    else:
        offsets = samples - np.float64(low)
    return offsets / float((high - low) or 1) * 255


def from_levels(levels: np.ndarray, value_range: Range, dtype: np.dtype) -> np.ndarray:
    """Converts grey levels to samples of a type, none of which lies outside the range."""
    low, high = value_range
    offsets = levels.astype(np.float64).clip(0, 255) / 255 * float(high - low)
    if ends := _integer_ends(value_range, dtype):
        return add_offsets(dtype.type(ends[0]), offsets, np.uint64(ends[1] - ends[0]))
    with np.errstate(over="ignore"):  # rounding can carry the largest float over the top
        samples = np.minimum(low + offsets, high)
    return (samples if dtype.kind == "f" else np.rint(samples)).astype(dtype)


def to_eight_bit(levels: np.ndarray) -> np.ndarray:
    """Rounds and clips grey levels to uint8."""
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def channels_of(pixels: np.ndarray) -> np.ndarray:
    """Returns a (channels, H, W) view of an (H, W) or (H, W, channels) image."""
    return np.moveaxis(np.atleast_3d(pixels), 2, 0)


def to_ycbcr(rgb: Any) -> tuple[Any, Any, Any]:
    """Converts an RGB array or tensor, with channels last, to Y, Cb and Cr. Y is not centred."""
    # Working on differences from green makes the chroma of a grey pixel exactly 0.
    green = rgb[..., 1]
    red, blue = rgb[..., 0] - green, rgb[..., 2] - green
    luma = _RED_WEIGHT * red + _BLUE_WEIGHT * blue
    return green + luma, (blue - luma) / _CB_GAIN, (red - luma) / _CR_GAIN


def to_channels(centred_luma: Any, *chroma: Any) -> tuple[Any, ...]:
    """Converts planes, as arrays or tensors, to a grey channel or to R, G and B, in grey levels."""
    luma = centred_luma + MID_GREY
    if not chroma:
        return (luma,)
    blue, red = _CB_GAIN * chroma[0], _CR_GAIN * chroma[1]  # as differences from luma
    green = luma - (_RED_WEIGHT * red + _BLUE_WEIGHT * blue) / _GREEN_WEIGHT
    return luma + red, green, luma + blue


def studio_luma(rgb: Any) -> Any:
    """Converts RGB from 0 to 1 to the luma that papers score, from 16/255 to 235/255 (BT.601)."""
    return ((235 - 16) * to_ycbcr(rgb)[0] + 16) / 255


@dataclass(frozen=True, eq=False)
class Planes:
    """The planes of an image. They are computed one window at a time, to save memory."""

    pixels: np.ndarray  # (H, W) or (H, W, 3) samples
    value_range: Range = EIGHT_BIT

    @property
    def count(self) -> int:
        return 1 if self.pixels.ndim == 2 else 3

    def window(self, down: slice, across: slice, block: int) -> list[np.ndarray]:
        """Returns a window of each plane as float32, mirrored at the far edges to whole blocks."""
        pixels = np.atleast_3d(self.pixels[down, across])
        below, beside = -pixels.shape[0] % block, -pixels.shape[1] % block
        if below or beside:
            pixels = np.pad(pixels, [(0, below), (0, beside), (0, 0)], "symmetric")
        channels = channels_of(to_levels(pixels, self.value_range)).astype(np.float32, order="C")
        luma, *chroma = to_ycbcr(np.moveaxis(channels, 0, 2)) if self.count == 3 else channels
        luma -= MID_GREY
        return [luma, *chroma]

    def strips(self) -> list["Planes"]:
        """Returns evenly spread strips that stand for a large image, or a small image whole."""
        height, width = self.pixels.shape[:2]
        is_wide = width > 2 * height  # then the strips are vertical
        length, breadth = (width, height) if is_wide else (height, width)
        count = max(_PIXELS_IN_STRIPS // (_STRIP_LINES * breadth), _MIN_STRIPS)
        if length < 2 * count * _STRIP_LINES:
            return [self]
        centres = [(2 * index + 1) * length // (2 * count) for index in range(count)]
        cuts = [slice(at - _STRIP_LINES // 2, at + _STRIP_LINES // 2) for at in centres]
        strips = [self.pixels[:, cut] if is_wide else self.pixels[cut] for cut in cuts]
        return [replace(self, pixels=strip) for strip in strips]


class Span(NamedTuple):
    """The extent of a tile along one axis, in pixels."""

    core: slice  # the part that the tile is responsible for
    window: slice  # the part that it reads: the core and its margins

    @property
    def core_in_window(self) -> slice:
        """The core, counted from the start of the window."""
        return slice(self.core.start - self.window.start, self.core.stop - self.window.start)

    @property
    def at_edges(self) -> tuple[bool, bool]:
        """Whether the window has no margin before the core, and whether it has none after it."""
        return self.window.start == self.core.start, self.window.stop == self.core.stop


def ceil_div(number: int, divisor: int) -> int:
    """Divides integers, and rounds up."""
    return -(-number // divisor)


def in_cells(pixels: slice, stride: int, first: int = 0) -> slice:
    """Converts a slice of pixels to one of cells `stride` wide, counted from the cell `first`."""
    return slice(pixels.start // stride - first, pixels.stop // stride - first)


def spans(part: slice, blocks: int, block: int, longest: int, margin: int) -> list[Span]:
    """Divides a `part` of an axis into spans of even size.

    The axis has so many `blocks`, each `block` pixels long, and `part` is a slice of them. A span's
    core is at most `longest` pixels, or one block. Its window adds `margin` pixels on each side.
    """
    length = part.stop - part.start
    count = ceil_div(length, max(longest // block, 1))
    edges = [(part.start + length * index // count) * block for index in range(count + 1)]
    return [
        Span(slice(start, stop), slice(max(start - margin, 0), min(stop + margin, blocks * block)))
        for start, stop in pairwise(edges)
    ]


def tiles(height: int, width: int, block: int, side: int, margin: int) -> list[tuple[Span, Span]]:
    """Covers a plane, padded to whole blocks, with even tiles whose cores are at most `side`."""
    counts = ceil_div(height, block), ceil_div(width, block)
    down, across = (spans(slice(0, blocks), blocks, block, side, margin) for blocks in counts)
    return list(product(down, across))
