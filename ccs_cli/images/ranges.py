"""Deciding which samples of a page are sensed, and which range of values maps to the grey levels.

Samples that are not sensed are *holes*: no-data, outliers, and samples under alpha 0. A smooth fill
is sensed in their place. No-data and outliers are *stored aside*, exactly, beside the measurements.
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

# The *marker* is the sample value that stands for no-data. GDAL stores it as text in this TIFF tag.
NO_DATA_TAG = 42113
_LONGEST_MARKER = 400  # characters; enough for the lowest float64, written out in full
_NUMBER = re.compile(r"(?ai)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)")
_MARKER_TOLERANCE = 1e-5  # relative; many writers round the lowest float32 to -3.40282e+38

EXACT = 64  # as a number of significant bits for outliers, this keeps every one of them

# Limits that we picked, for when a page or channel gets a range of its own. The less of its range
# a page spans, the worse it comes back.
_FAINT_SHARE = 1 / 2  # a page or channel is faint if it spans less than this of the shared range
# A photograph gains much from YCbCr, so it is split only if one channel spans less than this share
# of the widest.
_FAINT_SHARE_IN_PHOTOGRAPH = 1 / 8
_MIN_EDGE_CORRELATION = 0.3  # between any two channels of a photograph
_MAX_NOISE_CORRELATION = 0.1  # between neighbouring samples of a page that shows only noise
_CORRELATION_PAIRS = 1 << 16  # about this many pairs of neighbours estimate either correlation


def clean_marker_text(text: Any) -> str:
    """Strips a marker's text, and turns a decimal comma into a point. Gives "" for no number."""
    text = text.strip().replace(",", ".") if isinstance(text, str) else ""
    return text if len(text) <= _LONGEST_MARKER and _NUMBER.fullmatch(text) else ""


def marker_value(text: str, dtype: np.dtype) -> Any:
    """Returns the sample that a marker's text stands for; None if no sample can equal it."""
    if not text:
        return None
    if dtype.kind == "f":
        value, largest = float(text), float(np.finfo(dtype).max)
        if abs(abs(value) / largest - 1) < _MARKER_TOLERANCE:
            return dtype.type(np.copysign(largest, value))
        return None if largest < abs(value) < np.inf else dtype.type(value)
    number = int(text) if text.lstrip("+-").isdigit() else float(text)
    bounds = np.iinfo(dtype)
    return dtype.type(number) if bounds.min <= number <= bounds.max and number % 1 == 0 else None


def step_off_marker(samples: np.ndarray, marker: Any, towards: float) -> None:
    """Moves samples that equal the marker by chance to the next value, so that they stay data.

    It works in place. They move in the direction of the value `towards`, if their type allows.
    """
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
    """The samples that a page stores aside, as runs of equal values in raster order.

    A colour pixel counts as three samples. Each array has one entry for each run.
    """

    gaps: np.ndarray  # int64: the samples between a run and the one before it, or the page's start
    lengths: np.ndarray  # int64
    values: np.ndarray  # of the page's sample type

    @property
    def samples(self) -> int:
        """How many samples are stored aside."""
        return int(self.lengths.sum())


def set_aside(pixels: np.ndarray, chosen: np.ndarray) -> Aside | None:
    """Collects the samples where the mask `chosen` is true into runs; None if there are none."""
    if not chosen.any():
        return None
    samples, chosen = pixels.ravel(), chosen.ravel()
    bits = samples.view(f"u{samples.itemsize}")  # so that NaN equals NaN
    continues = chosen[1:] & chosen[:-1] & (bits[1:] == bits[:-1])
    starts = np.flatnonzero(chosen & ~np.append(False, continues))
    ends = np.flatnonzero(chosen & ~np.append(continues, False)) + 1
    return Aside(starts - np.append(0, ends[:-1]), ends - starts, samples[starts])


def put_back(pixels: np.ndarray, aside: Aside) -> None:
    """Writes the samples that were stored aside into C-contiguous pixels."""
    counts = np.column_stack([aside.gaps, aside.lengths]).ravel()
    chosen = np.repeat(np.tile([False, True], len(aside.values)), counts)
    pixels.reshape(-1)[: len(chosen)][chosen] = np.repeat(aside.values, aside.lengths)


@dataclass(eq=False)
class Part:
    """What one page of a .ccs file senses: a whole picture, or one of its colour channels."""

    picture: Picture
    pixels: np.ndarray  # once `separate` returns, the holes are filled
    # Two masks of the pixels' shape. Each may be a plain False, which saves memory in a photograph.
    holes: Any  # the samples that are not sensed
    stored: Any  # the holes whose samples are stored aside
    channel: int = 0  # 1, 2 or 3 if the part is only the red, green or blue of its picture
    value_range: Range = EIGHT_BIT
    aside: Aside | None = None

    @property
    def sensed_samples(self) -> np.ndarray:
        """The samples that are not holes."""
        return self.pixels[~self.holes] if self.holes.any() else self.pixels

    @cached_property
    def best_ranges(self) -> list[Range]:
        """The range that is worth sensing, for each channel that is not all holes."""
        masks = channels_of(np.broadcast_to(~self.holes, self.pixels.shape))
        pairs = zip(channels_of(self.pixels), masks, strict=True)
        return [best_range(np.ascontiguousarray(each), mask) for each, mask in pairs if mask.any()]


def _find_holes(picture: Picture, value_range: Range) -> Part:
    """Makes a part whose holes are the no-data, NaN, infinity, and samples under alpha 0."""
    pixels, alpha = picture.pixels, picture.alpha
    hidden: Any = np.False_
    if alpha is not None and not picture.appearance.extra_channel and not alpha.all():
        is_clear = alpha == 0 if pixels.ndim == 2 else (alpha == 0)[..., None]
        hidden = np.broadcast_to(is_clear, pixels.shape)
    missing = ~np.isfinite(pixels) & ~hidden if pixels.dtype.kind == "f" else np.False_
    marker = marker_value(picture.appearance.no_data, pixels.dtype)
    if marker is not None:
        pixels = np.where(hidden, marker, pixels)
        missing = missing | hidden | (pixels == marker)
    return Part(picture, pixels, holes=missing | hidden, stored=missing, value_range=value_range)


def _hull(ranges: Iterable[Range]) -> Range:
    """Returns the narrowest range that holds them all, or (0, 0) if there are none."""
    lows, highs = zip(*(list(ranges) or [(0.0, 0.0)]), strict=True)
    return min(lows), max(highs)


def _mark_outliers(group: Sequence[Part], value_range: Range | None, bits: int) -> None:
    """Adds outliers to the holes, rounded to so many significant `bits`.

    The parts share one sensed range, so a value that one of them senses is no outlier in another.
    """
    ranges = [each for part in group for each in part.best_ranges]
    # A blank frame says nothing about where the signal lies.
    sensed_range = _hull([(low, high) for low, high in ranges if low < high] or ranges)
    for part in group:
        outliers = find_outliers(part.pixels, sensed_range) & ~part.holes
        if value_range:
            low, high = map(np.float64, value_range)
            outliers &= (part.pixels < low) | (part.pixels > high)
        if not outliers.any():
            continue
        if bits < EXACT:
            rounded = round_outliers(part.pixels[outliers], sensed_range, bits)
            marker = marker_value(part.picture.appearance.no_data, rounded.dtype)
            step_off_marker(rounded, marker, towards=sensed_range[0])
            part.pixels = part.pixels.copy()
            part.pixels[outliers] = rounded
        part.holes, part.stored = part.holes | outliers, part.stored | outliers


def _is_noise(part: Part, own_range: Range) -> bool:
    """Whether a page shows nothing but noise, as a dark frame does."""
    samples = part.sensed_samples.ravel()
    lag = len(channels_of(part.pixels))  # from a sample to the same channel of the next pixel
    stride = (len(samples) // _CORRELATION_PAIRS) | 1  # odd, so that it meets every column
    left = to_levels(samples[:-lag:stride], own_range).astype(np.float64)
    right = to_levels(samples[lag::stride], own_range).astype(np.float64)
    # Half the mean squared difference is the variance × (1 − correlation).
    threshold = 1 - _MAX_NOISE_CORRELATION
    return len(left) > 1 and bool(np.mean(np.square(left - right)) / 2 > threshold * left.var())


def _share_range(group: Sequence[Part], one_scale: bool) -> None:
    """Gives the parts one range, so that bytes go to where the signal is.

    Unless `one_scale`, a faint page that shows more than noise keeps a range of its own.
    """
    own = {part: find_range(part.sensed_samples) for part in group if not part.holes.all()}
    extremes = np.array(_hull(own.values()), group[0].pixels.dtype)
    low, high = find_range(extremes)  # this refuses a range whose width overflows
    min_width = 0 if one_scale else _FAINT_SHARE * (high - low)
    narrow = [part for part, (bottom, top) in own.items() if top - bottom < min_width]
    faint = {part: own[part] for part in narrow if not _is_noise(part, own[part])}
    shared = _hull(own[part] for part in own if part not in faint)
    for part in group:
        part.value_range = faint.get(part, shared)


@np.errstate(all="ignore")  # the correlation with a blank channel is NaN
def _has_faint_channel(part: Part) -> bool:
    """Whether a colour page is better sensed as three grey ones, each with its own range."""
    low, high = _hull(part.best_ranges)
    widths = [top - bottom for bottom, top in part.best_ranges]
    if not any(widths) or min(widths) >= _FAINT_SHARE * (high - low):
        return False
    # Unlike stains or spectral bands, a photograph's channels have their edges in the same places.
    lines = slice(None, None, part.pixels.size // (3 * _CORRELATION_PAIRS) + 1)
    holes = np.broadcast_to(part.holes, part.pixels.shape)[lines].any(2)
    colours = part.pixels[lines][~holes].astype(np.float64).clip(low, high)
    edges = np.abs(np.diff(colours, axis=0))
    is_photograph = len(edges) > 1 and np.corrcoef(edges.T).min() > _MIN_EDGE_CORRELATION
    return not is_photograph or min(widths) < _FAINT_SHARE_IN_PHOTOGRAPH * max(widths)


def _split_channels(part: Part) -> list[Part]:
    """Makes a grey part of each colour channel."""
    holes, stored = (np.broadcast_to(mask, part.pixels.shape) for mask in (part.holes, part.stored))
    return [
        Part(part.picture, part.pixels[..., at], holes[..., at], stored[..., at], channel=at + 1)
        for at in range(3)
    ]


def _stack_channels(pictures: Sequence[Picture]) -> list[int]:
    """Returns the channel of its stack that each picture belongs to; 0 for loose pages."""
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
    """Prepares the pictures of one file for sensing: finds their ranges, and fills their holes.

    A `value_range` fixes the range, and no sample within it is an outlier.
    Outliers keep `outlier_bits` significant bits; with 0, they are sensed like the rest.
    With `one_scale`, a grey level means the same on every page of a stack, however faint.
    With `split`, a deep colour picture that has a faint channel becomes three parts.
    """
    parts: list[Part] = []
    groups: dict[Hashable, list[Part]] = defaultdict(list)  # the parts that may share a range
    for picture, channel in zip(pictures, _stack_channels(pictures), strict=True):
        whole = _find_holes(picture, value_range or EIGHT_BIT)
        dtype = picture.pixels.dtype
        is_deep = dtype != np.uint8  # the range of uint8 is fixed
        may_split = split and is_deep and picture.pixels.ndim == 3 and not value_range
        for part in _split_channels(whole) if may_split and _has_faint_channel(whole) else [whole]:
            parts.append(part)
            if is_deep:
                groups[dtype, picture.appearance.white, channel, part.channel].append(part)
    for group in groups.values():
        if outlier_bits:
            _mark_outliers(group, value_range, outlier_bits)
        if not value_range:
            _share_range(group, one_scale)
    for part in parts:
        if part.holes.any():
            part.aside = set_aside(part.pixels, part.stored)
            part.pixels = fill_holes(part.pixels, part.holes, part.value_range)
    return parts
