"""Parting a file's samples into those that are sensed, each page on a scale, and those stored aside or left out.

docs/ranges.md has the rules in words.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.images.fill import fill_holes
from ccs_cli.images.outliers import best_range, find_outliers, round_outliers
from ccs_cli.images.picture import Picture
from ccs_cli.images.planes import EIGHT_BIT, Range, channels_of, find_range, to_levels
from ccs_cli.images.stack import find_series

NO_DATA_TAG = 42113  # GDAL's
LONGEST_MARKER = 400  # the lowest float64, written out in full
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_ROUNDED = 1e-5  # many writers give the lowest float32 as -3.40282e+38

EXACT = 64  # significant bits of an outlier
_FAINT = 1 / 2  # of a shared range; the less of the scale a page or channel spans, the worse it comes back
_FAINT_IN_PHOTOGRAPH = 1 / 8  # of the widest channel; channels that are alike gain much from YCbCr
_ALIKE = 0.3  # the least correlation between the edges in a photograph's channels
_NOISE = 0.1  # a page is noise if neighbouring samples correlate less than this
_PAIRS = 1 << 16  # of neighbours, to tell either


def clean_marker_text(text: Any) -> str:
    """A no-data tag's text without blanks, and with a decimal point for a comma; empty if it is no number."""
    text = text.strip().replace(",", ".") if isinstance(text, str) else ""
    return text if len(text) <= LONGEST_MARKER and _NUMBER.fullmatch(text) else ""


def marker_value(text: str, dtype: np.dtype) -> Any:
    """The sample that a marker's text stands for; None if there is no marker, or no sample can equal it."""
    if not text:
        return None
    if dtype.kind == "f":
        value, largest = float(text), float(np.finfo(dtype).max)
        if abs(abs(value) / largest - 1) < _ROUNDED:
            return dtype.type(np.copysign(largest, value))
        return None if largest < abs(value) < np.inf else dtype.type(value)
    number = int(text) if text.lstrip("+-").isdigit() else float(text)
    bounds = np.iinfo(dtype)
    return dtype.type(number) if bounds.min <= number <= bounds.max and number % 1 == 0 else None


def step_off_marker(samples: np.ndarray, marker: Any, towards: float) -> None:
    """Moves samples that equal the marker by chance to the next value, in place, so that they still count as data."""
    if marker is None or not np.isfinite(marker):
        return
    is_float = samples.dtype.kind == "f"
    bounds = np.finfo(samples.dtype) if is_float else np.iinfo(samples.dtype)
    upwards = marker == bounds.min or (marker != bounds.max and float(marker) < towards)
    if is_float:
        samples[samples == marker] = np.nextafter(marker, bounds.max if upwards else bounds.min)
    else:
        samples[samples == marker] = int(marker) + (1 if upwards else -1)


class Aside(NamedTuple):
    """Runs of equal samples in raster order, in which a colour pixel is three samples. All arrays are (runs,)."""

    gaps: np.ndarray  # int64: the samples between a run and the one before it, or the start of the image
    lengths: np.ndarray  # int64
    values: np.ndarray  # of the image's type

    @property
    def samples(self) -> int:
        return int(self.lengths.sum())


def set_aside(pixels: np.ndarray, chosen: np.ndarray) -> Aside | None:
    """The samples where `chosen`, of the same shape, is true; None if there are none."""
    if not chosen.any():
        return None
    samples, chosen = pixels.ravel(), chosen.ravel()
    bits = samples.view(f"u{samples.itemsize}")  # so that NaN equals NaN
    continues = chosen[1:] & chosen[:-1] & (bits[1:] == bits[:-1])
    starts = np.flatnonzero(chosen & ~np.append(False, continues))
    ends = np.flatnonzero(chosen & ~np.append(continues, False)) + 1
    return Aside(starts - np.append(0, ends[:-1]), ends - starts, samples[starts])


def put_back(pixels: np.ndarray, aside: Aside) -> None:
    """Writes the runs into C-contiguous pixels."""
    counts = np.column_stack([aside.gaps, aside.lengths]).ravel()
    chosen = np.repeat(np.tile([False, True], len(aside.values)), counts)
    pixels.reshape(-1)[: len(chosen)][chosen] = np.repeat(aside.values, aside.lengths)


@dataclass(eq=False)
class Part:
    """What one page of a .ccs file senses. Once `separate` is done, `pixels` has smooth stand-ins in its holes."""

    picture: Picture
    pixels: np.ndarray
    # Masks of the pixels' shape; or False, which spares a photograph the memory.
    holes: Any  # what is not sensed
    stored: Any  # the holes whose samples are stored aside
    channel: int = 0  # 1, 2 or 3 if the part is only the red, green or blue of its picture
    value_range: Range = EIGHT_BIT
    aside: Aside | None = None

    @property
    def counted(self) -> np.ndarray:
        """The samples that are not holes."""
        return self.pixels[~self.holes] if self.holes.any() else self.pixels

    @cached_property
    def best_ranges(self) -> list[Range]:
        """The range that is worth sensing of each channel in which any sample counts."""
        counted = channels_of(np.broadcast_to(~self.holes, self.pixels.shape))
        channels = zip(channels_of(self.pixels), counted, strict=True)
        return [best_range(np.ascontiguousarray(plane), mask) for plane, mask in channels if mask.any()]


def _with_holes(picture: Picture, value_range: Range) -> Part:
    """Finds the samples that do not count: no-data, NaN and infinity, and those under alpha 0."""
    pixels = picture.pixels
    hidden: Any = np.False_
    if picture.alpha is not None and not picture.appearance.extra_channel and not picture.alpha.all():
        hidden = np.broadcast_to((picture.alpha == 0).T, pixels.shape[::-1]).T
    missing = ~np.isfinite(pixels) & ~hidden if pixels.dtype.kind == "f" else np.False_
    marker = marker_value(picture.appearance.no_data, pixels.dtype)
    if marker is not None:
        pixels = np.where(hidden, marker, pixels)
        missing = missing | hidden | (pixels == marker)
    return Part(picture, pixels, missing | hidden, missing, value_range=value_range)


def _hull(ranges: Iterable[Range]) -> Range:
    """The least range that holds them all."""
    lows, highs = zip(*(list(ranges) or [(0.0, 0.0)]), strict=True)
    return min(lows), max(highs)


def _mark_outliers(stack: Sequence[Part], value_range: Range | None, bits: int) -> None:
    """What is worth sensing on one page or channel is no outlier on another."""
    ranges = [each for part in stack for each in part.best_ranges]
    # A blank frame says nothing about where the signal lies.
    sensed = _hull([(low, high) for low, high in ranges if low < high] or ranges)
    for part in stack:
        outliers = find_outliers(part.pixels, sensed) & ~part.holes
        if value_range:
            outliers &= (part.pixels < np.float64(value_range[0])) | (part.pixels > np.float64(value_range[1]))
        if bits < EXACT and outliers.any():
            rounded = round_outliers(part.pixels[outliers], sensed, bits)
            step_off_marker(rounded, marker_value(part.picture.appearance.no_data, rounded.dtype), sensed[0])
            part.pixels = part.pixels.copy()
            part.pixels[outliers] = rounded
        if outliers.any():
            part.holes, part.stored = part.holes | outliers, part.stored | outliers


def _is_noise(part: Part, own: Range) -> bool:
    """Whether a page shows nothing but noise, as a dark frame does."""
    samples, lag = part.counted.ravel(), len(channels_of(part.pixels))
    stride = len(samples) // _PAIRS | 1
    left, right = (to_levels(each, own).astype(np.float64) for each in (samples[:-lag:stride], samples[lag::stride]))
    return len(left) > 1 and bool(np.mean(np.square(left - right)) / 2 > (1 - _NOISE) * left.var())


def _share_range(stack: Sequence[Part], one_scale: bool) -> None:
    """One range for a stack, so that bytes go where the signal is. Unless `one_scale`, a faint page keeps its own."""
    own = {part: find_range(part.counted) for part in stack if not part.holes.all()}
    low, high = find_range(np.array(_hull(own.values()), stack[0].pixels.dtype))  # which refuses one that overflows
    narrowest = 0 if one_scale else _FAINT * (high - low)
    faint = {part: ends for part, ends in own.items() if ends[1] - ends[0] < narrowest and not _is_noise(part, ends)}
    shared = _hull(ends for part, ends in own.items() if part not in faint)
    for part in stack:
        part.value_range = faint.get(part, shared)


@np.errstate(all="ignore")  # a blank channel correlates with nothing
def _has_faint_channel(part: Part) -> bool:
    """Whether a colour page is better sensed as three grey ones, each on its own scale."""
    ranges = part.best_ranges
    low, high = _hull(ranges)
    widths = [top - bottom for bottom, top in ranges]
    if not any(widths) or min(widths) >= _FAINT * (high - low):
        return False
    lines = slice(None, None, part.pixels.size // (3 * _PAIRS) + 1)
    holes = np.broadcast_to(part.holes, part.pixels.shape)[lines].any(2)
    colours = part.pixels[lines][~holes].astype(np.float64).clip(low, high)
    edges = np.abs(np.diff(colours, axis=0))
    is_photograph = len(edges) > 1 and np.corrcoef(edges.T).min() > _ALIKE
    return not is_photograph or min(widths) < _FAINT_IN_PHOTOGRAPH * max(widths)


def _split(part: Part) -> list[Part]:
    """A grey part for each colour channel."""
    holes, stored = (np.broadcast_to(mask, part.pixels.shape) for mask in (part.holes, part.stored))
    return [Part(part.picture, part.pixels[..., at], holes[..., at], stored[..., at], at + 1) for at in range(3)]


def _stack_channels(pictures: Sequence[Picture]) -> list[int]:
    stacks = find_series([picture.appearance.stack for picture in pictures]).values()
    channels = [stack.channel_of(index) for stack in stacks for index in range(stack.page_count)]
    return channels or [0] * len(pictures)


def separate(
    pictures: Sequence[Picture],
    value_range: Range | None = None,
    outlier_bits: int = EXACT,
    one_scale: bool = False,
    split: bool = False,
) -> list[Part]:
    """The pages of one file. A `value_range` fixes the scale, and no sample within it is an outlier.

    Outliers keep `outlier_bits` significant bits; with 0, they are sensed like the rest.
    With `one_scale`, a grey level means the same on every page of a stack, however faint.
    With `split`, a colour page that has a faint channel becomes three parts.
    """
    parts: list[Part] = []
    stacks: dict[Hashable, list[Part]] = defaultdict(list)
    for picture, channel in zip(pictures, _stack_channels(pictures), strict=True):
        whole, appearance = _with_holes(picture, value_range or EIGHT_BIT), picture.appearance
        is_deep = picture.pixels.dtype != np.uint8  # else its scale is fixed
        may_split = split and is_deep and picture.pixels.ndim == 3 and not value_range
        for part in _split(whole) if may_split and _has_faint_channel(whole) else [whole]:
            parts.append(part)
            if is_deep:
                stacks[part.pixels.dtype, appearance.white, channel, part.channel].append(part)
    for stack in stacks.values():
        if outlier_bits:
            _mark_outliers(stack, value_range, outlier_bits)
        if not value_range:
            _share_range(stack, one_scale)
    for part in parts:
        if part.holes.any():
            part.aside = set_aside(part.pixels, part.stored)
            part.pixels = fill_holes(part.pixels, part.holes, part.value_range)
    return parts
