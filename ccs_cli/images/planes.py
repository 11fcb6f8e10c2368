"""From samples of any type to the planes that operators sense, one tile at a time, and back.

A range of samples maps to the *grey levels* 0 to 255. The *planes* are Y - 127.5 and, for colour, Cb and Cr.
"""

from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.errors import FormatError

Range = tuple[float, float]
EIGHT_BIT: Range = (0, 255)
MID_GREY = 127.5
_EXACT_IN_FLOAT = 2**53
_LARGEST_OFFSET = np.nextafter(2.0**64, 0)

# Full-range YCbCr as in JPEG: Cb = (B - Y) / CB_GAIN and Cr = (R - Y) / CR_GAIN.
RED, BLUE = 0.299, 0.114
CB_GAIN, CR_GAIN = 2 * (1 - BLUE), 2 * (1 - RED)

_PIXELS_IN_STRIPS = 600_000
_STRIP = 64  # lines
_FEWEST_STRIPS = 6


def needs_integers(value_range: Range) -> bool:
    """Whether a range of 64-bit integers reaches past what floats count exactly."""
    return any(isinstance(end, int) and abs(end) > _EXACT_IN_FLOAT for end in value_range)


def find_range(samples: np.ndarray) -> Range:
    """The least and greatest sample, as floats unless those would round them; 0 and 255 for uint8."""
    if samples.dtype == np.uint8:
        return EIGHT_BIT
    low, high = samples.min().item(), samples.max().item()
    if not np.isfinite(float(high - low)):
        raise FormatError("the image holds NaN or infinity, or its values span more than a float64 can hold")
    return (low, high) if needs_integers((low, high)) else (float(low), float(high))


def _integer_ends(value_range: Range, dtype: np.dtype) -> list[int]:
    """Empty where floats will do."""
    if dtype.kind == "f" or max(map(abs, value_range)) <= _EXACT_IN_FLOAT:
        return []
    return [min(int(end), np.iinfo(dtype).max) for end in value_range]


def add_offsets(start: np.ndarray | np.generic, offsets: np.ndarray, most: np.ndarray | np.generic) -> np.ndarray:
    """64-bit integers plus float `offsets` of up to `most`, which is uint64, without passing through floats."""
    whole = np.rint(offsets).clip(0, _LARGEST_OFFSET).astype(np.uint64)
    return np.minimum(whole, most).view(start.dtype) + start


def to_levels(samples: np.ndarray, value_range: Range) -> np.ndarray:
    """Grey levels as float64, or the samples themselves if they are that already."""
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
    """Samples of a type, none of them outside the range."""
    low, high = value_range
    offsets = levels.astype(np.float64).clip(0, 255) / 255 * float(high - low)
    if ends := _integer_ends(value_range, dtype):
        return add_offsets(dtype.type(ends[0]), offsets, np.uint64(ends[1] - ends[0]))
    with np.errstate(over="ignore"):  # rounding can carry the largest float over the top
        samples = np.minimum(low + offsets, high)
    return (samples if dtype.kind == "f" else np.rint(samples)).astype(dtype)


def to_eight_bit(levels: np.ndarray) -> np.ndarray:
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def channels_of(pixels: np.ndarray) -> np.ndarray:
    """A (channels, height, width) view of a grey or colour image."""
    return np.moveaxis(np.atleast_3d(pixels), 2, 0)


def to_ycbcr(rgb: Any) -> tuple[Any, Any, Any]:
    """Of an array or a tensor with channels last. It works on differences from green, so neutral chroma is 0."""
    red, blue = rgb[..., 0] - rgb[..., 1], rgb[..., 2] - rgb[..., 1]
    offset = RED * red + BLUE * blue
    return rgb[..., 1] + offset, (blue - offset) / CB_GAIN, (red - offset) / CR_GAIN


def to_channels(centred_luma: Any, *chroma: Any) -> tuple[Any, ...]:
    """Planes, as arrays or tensors, back to grey or to R, G and B in grey levels."""
    luma = centred_luma + MID_GREY
    if not chroma:
        return (luma,)
    blue, red = CB_GAIN * chroma[0], CR_GAIN * chroma[1]
    return luma + red, luma - (RED * red + BLUE * blue) / (1 - RED - BLUE), luma + blue


def studio_luma(rgb: Any) -> Any:
    """The paper's luma, 16/255 to 235/255, from RGB in [0, 1]."""
    return (219 * to_ycbcr(rgb)[0] + 16) / 255


@dataclass(frozen=True, eq=False)
class Planes:
    """The planes of an image, made one window at a time."""

    pixels: np.ndarray
    value_range: Range = EIGHT_BIT

    @property
    def count(self) -> int:
        return 1 if self.pixels.ndim == 2 else 3

    def window(self, down: slice, across: slice, block: int) -> list[np.ndarray]:
        """Past the image's far edges, the window is mirrored out to whole blocks."""
        pixels = np.atleast_3d(self.pixels[down, across])
        below, beside = -pixels.shape[0] % block, -pixels.shape[1] % block
        if below or beside:
            pixels = np.pad(pixels, [(0, below), (0, beside), (0, 0)], "symmetric")
        channels = channels_of(to_levels(pixels, self.value_range)).astype(np.float32, order="C")
        luma, *chroma = to_ycbcr(np.moveaxis(channels, 0, 2)) if self.count == 3 else channels
        luma -= MID_GREY
        return [luma, *chroma]

    def strips(self) -> list["Planes"]:
        """Evenly spread strips that stand for a large image; a small image itself."""
        axis = int(self.pixels.shape[1] > 2 * self.pixels.shape[0])  # strips run the short way across a wide one
        length, breadth = self.pixels.shape[axis], self.pixels.shape[1 - axis]
        count = max(_PIXELS_IN_STRIPS // (_STRIP * breadth), _FEWEST_STRIPS)
        if length < 2 * count * _STRIP:
            return [self]
        starts = [(2 * index + 1) * length // (2 * count) - _STRIP // 2 for index in range(count)]
        strips = [slice(start, start + _STRIP) for start in starts]
        return [replace(self, pixels=self.pixels[:, strip] if axis else self.pixels[strip]) for strip in strips]


class Span(NamedTuple):
    """Along one axis, in pixels: the part that a tile is responsible for, and the part that it reads."""

    core: slice
    window: slice

    @property
    def core_in_window(self) -> slice:
        return slice(self.core.start - self.window.start, self.core.stop - self.window.start)

    @property
    def at_edges(self) -> tuple[bool, bool]:
        """Whether the window has no margin before the core, and after it."""
        return self.window.start == self.core.start, self.window.stop == self.core.stop


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def in_cells(pixels: slice, stride: int, first: int = 0) -> slice:
    """The cells of a span of pixels, counted from the cell `first`."""
    return slice(pixels.start // stride - first, pixels.stop // stride - first)


def spans(part: slice, blocks: int, block: int, longest: int, margin: int) -> list[Span]:
    """Evenly sized spans that cover `part` of an axis of `blocks` blocks."""
    length = part.stop - part.start
    count = -(-length // max(longest // block, 1))
    edges = [(part.start + length * index // count) * block for index in range(count + 1)]
    return [Span(slice(a, b), slice(max(a - margin, 0), min(b + margin, blocks * block))) for a, b in pairwise(edges)]


def tiles(height: int, width: int, block: int, side: int, margin: int) -> list[tuple[Span, Span]]:
    """Evenly sized tiles that cover the plane once it is padded to whole blocks. No core is longer than `side`."""
    counts = -(-height // block), -(-width // block)
    down, across = (spans(slice(0, blocks), blocks, block, side, margin) for blocks in counts)
    return list(product(down, across))
