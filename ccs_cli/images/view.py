"""Decoding a crop or a small copy of a picture.

This module finds the pixels and tiles of such a view. It also crops and shrinks all that a page
stores exactly: alpha, the samples stored aside, and coordinates.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import product
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.errors import OptionError
from ccs_cli.images.maps import moved_tags
from ccs_cli.images.metadata import filter_metadata
from ccs_cli.images.picture import Appearance
from ccs_cli.images.planes import Span, ceil_div, spans
from ccs_cli.images.ranges import Aside, marker_value, put_back, set_aside, step_off_marker
from ccs_cli.images.stack import RESOLUTIONS, Stack, scale_from

FACTORS = (1, 2, 4, 8, 16)  # by which a view can shrink a picture; each divides a cell's side
Scale = str | float | Fraction  # as a user gives it: "1/4", "25%" or 0.25
Crop = str | Sequence[int]  # as a user gives it: "X,Y,W,H", or four numbers
Region = tuple[slice, slice]  # down and across, in pixels


class View(NamedTuple):
    """The part of a picture to decode, and how much to shrink it."""

    crop: tuple[int, int, int, int] | None = None  # left, top, width and height, before shrinking
    factor: int = 1  # this many pixels, across and down, become one

    def region(self, height: int, width: int) -> Region:
        """Returns the crop, widened to multiples of `factor`. Refuses one outside the picture."""
        left, top, across, down = self.crop or (0, 0, width, height)
        if left + across > width or top + down > height:
            raise OptionError(
                f"the region {left},{top},{across},{down} reaches past the {width}×{height} picture"
            )
        return self._widened(top, top + down, height), self._widened(left, left + across, width)

    def _widened(self, start: int, stop: int, length: int) -> slice:
        """Extends a span of pixels to multiples of `factor`, within an axis of that `length`."""
        rounded_stop = ceil_div(stop, self.factor) * self.factor
        return slice(start - start % self.factor, min(rounded_stop, length))

    def size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the height and width of the view of a picture of this size."""
        region = self.region(height, width)
        down, across = (ceil_div(part.stop - part.start, self.factor) for part in region)
        return down, across


WHOLE = View()


def _parse_factor(scale: Scale) -> int:
    """Returns the factor by which a user's scale shrinks, such as 4 for 1/4."""
    for factor in FACTORS:
        spellings = f"1/{factor}", f"{1 / factor:g}", str(1 / factor), f"{100 / factor:g}%"
        if str(scale).strip() in spellings:
            return factor
    raise OptionError(f"the scale must be 1/2, 1/4, 1/8 or 1/16, not '{scale}'")


def _parse_crop(crop: Any) -> tuple[int, int, int, int]:
    """Returns the left, top, width and height of a user's crop."""
    if isinstance(crop, str):
        parts = crop.split(",")
        numbers: list[Any] = [re.fullmatch(r" *\d{1,9} *", part) and int(part) for part in parts]
    else:
        numbers = list(crop) if np.iterable(crop) else []
    are_counts = all(isinstance(number, Integral) and int(number) >= 0 for number in numbers)
    if len(numbers) != 4 or not are_counts:
        raise OptionError(
            f"'{crop}' is no region; write X,Y,W,H in pixels from the top left, as 100,50,640,480"
        )
    left, top, width, height = map(int, numbers)
    if not (width and height):
        raise OptionError(f"the region {left},{top},{width},{height} holds no pixels")
    return left, top, width, height


def make_view(crop: Crop | None, scale: Scale | None) -> View:
    """Checks a user's `--crop` and `--scale`, and returns the view that they ask for."""
    region = None if crop is None else _parse_crop(crop)
    return View(region, 1 if scale is None else _parse_factor(scale))


class Tiles(NamedTuple):
    """The tiles that cover a region of a page."""

    region: Region
    spans: list[tuple[Span, Span]]  # down and across, for each tile

    @property
    def window(self) -> Region:
        """The part of the page that the tiles read, with their margins."""
        (top, left), (bottom, right) = self.spans[0], self.spans[-1]
        down = slice(top.window.start, bottom.window.stop)
        return down, slice(left.window.start, right.window.stop)

    def overlap(self, down: Span, across: Span, factor: int = 1) -> tuple[Region, Region]:
        """Finds the pixels that a tile contributes to the region, after shrinking by `factor`.

        Returns their place in the region, and their place in the tile's window.
        """
        in_region: list[slice] = []
        in_window: list[slice] = []
        for part, span in zip(self.region, (down, across), strict=True):
            start, stop = max(part.start, span.core.start), min(part.stop, span.core.stop)
            for places, origin in ((in_region, part.start), (in_window, span.window.start)):
                places.append(slice((start - origin) // factor, ceil_div(stop - origin, factor)))
        return (in_region[0], in_region[1]), (in_window[0], in_window[1])


def region_tiles(view: View, height: int, width: int, block: int, side: int, margin: int) -> Tiles:
    """Covers a view with evenly sized tiles of whole blocks, each about `side` pixels at most."""
    region = view.region(height, width)
    # A crop that is `side` long should take one tile, though it may touch one more block.
    longest = side + block if view.crop else side
    by_axis = []
    for part, length in zip(region, (height, width), strict=True):
        touched_blocks = slice(part.start // block, ceil_div(part.stop, block))
        by_axis.append(spans(touched_blocks, ceil_div(length, block), block, longest, margin))
    return Tiles(region, list(product(by_axis[0], by_axis[1])))


def _block_sums(samples: np.ndarray, factor: int) -> np.ndarray:
    """Sums squares of `factor` pixels a side, as float64. Those at the far edges may be smaller."""
    height, width = (ceil_div(side, factor) for side in samples.shape[:2])
    lines = np.zeros((height, *samples.shape[1:]))
    for start in range(factor):
        lines[: len(samples[start::factor])] += samples[start::factor]
    sums = np.zeros((height, width, *samples.shape[2:]))
    for start in range(factor):
        sums[:, : lines[:, start::factor].shape[1]] += lines[:, start::factor]
    return sums


def block_means(samples: np.ndarray, factor: int) -> np.ndarray:
    """Shrinks (H, W) or (H, W, channels) by averaging squares of `factor` pixels a side."""
    counts = _block_sums(np.broadcast_to(True, samples.shape), factor)
    return _block_sums(samples, factor) / counts


def _shrink_exact(
    samples: np.ndarray, known: np.ndarray, estimate: Any, factor: int, marker: Any
) -> np.ndarray:
    """Shrinks exactly stored samples by averaging squares, and leaves no-data out of each mean.

    A sample that is not `known` counts as its square's value in `estimate`, which is shrunk
    already. A square that holds nothing but no-data stays no-data.
    """
    missing = known & ~np.isfinite(samples)
    if marker is not None:
        missing |= known & (samples == marker)
    counts = _block_sums(~missing, factor)
    terms = np.where(known & ~missing, samples, 0)
    # Every sum is divided by the area. For 64 bits that comes first, or the sum could overflow.
    area = factor**2
    if terms.itemsize == 8:
        sums = _block_sums(terms / np.float64(area), factor)
    else:
        sums = _block_sums(terms, factor) / area
    means = (sums + _block_sums(~known, factor) / area * estimate) / (counts.clip(1) / area)
    if samples.dtype.kind != "f":
        bounds = np.iinfo(samples.dtype)
        highest = bounds.max if bounds.bits < 64 else np.nextafter(bounds.max, 0)  # as a float
        means = np.rint(means).clip(bounds.min, highest)
    result = means.astype(samples.dtype)
    step_off_marker(result, marker, 0)
    return np.where(counts > 0, result, samples[::factor, ::factor])


def alpha_in(view: View, alpha: np.ndarray, appearance: Appearance) -> np.ndarray:
    """Crops and shrinks a page's (H, W) alpha or extra channel."""
    alpha = alpha[view.region(len(alpha), alpha.shape[1])]
    if view.factor == 1:
        return alpha
    marker = marker_value(appearance.no_data, alpha.dtype) if appearance.extra_channel else None
    return _shrink_exact(alpha, np.ones(alpha.shape, bool), 0, view.factor, marker)


def _runs_in_lines(aside: Aside, lines: slice, line_length: int) -> Aside:
    """Cuts the runs down to some whole lines. Runs that lie elsewhere get a length of 0."""
    ends = np.cumsum(aside.gaps + aside.lengths)
    first, last = lines.start * line_length, lines.stop * line_length
    starts, ends = (each.clip(first, last) for each in (ends - aside.lengths, ends))
    return Aside(starts - np.append(first, ends[:-1]), ends - starts, aside.values)


def aside_in(
    view: View, aside: Aside, size: tuple[int, int], pixels: np.ndarray, marker: Any
) -> Aside | None:
    """Crops and shrinks the samples stored aside for a page of `size`, its height and width.

    Returns the runs to write over `pixels`, which are the decoded view.
    """
    if view == WHOLE:
        return aside
    down, across = view.region(*size)
    shape = down.stop - down.start, size[1], *pixels.shape[2:]
    samples, known = np.zeros(shape, pixels.dtype), np.zeros(shape, bool)
    aside = _runs_in_lines(aside, down, samples[0].size)
    put_back(samples, aside)
    put_back(known, aside._replace(values=np.ones(len(aside.values), bool)))
    samples, known = samples[:, across], known[:, across]
    if view.factor == 1:
        return set_aside(samples, known)
    shrunk = _shrink_exact(samples, known, pixels, view.factor, marker)
    return set_aside(shrunk, _block_sums(known, view.factor) > 0)


def _moved_stack(stack: Stack, left: int, top: int, factor: int) -> Stack:
    """Adjusts a stack's scale to the part that starts at `left` and `top`, shrunk by `factor`."""
    scale: dict[str, Any] = dict(stack.scale)
    if "unit" in scale and factor > 1:  # without a resolution, a pixel is one unit
        scale = dict.fromkeys(RESOLUTIONS, 1) | scale
    for name in scale.keys() & RESOLUTIONS:
        scale[name] /= factor
    for name in scale.keys() & ("PhysicalSizeX", "PhysicalSizeY"):
        scale[name] *= factor
    cuts = {"xorigin": left, "yorigin": top}
    scale |= {name: (scale[name] - cuts[name]) / factor for name in scale.keys() & cuts}
    return stack._replace(scale=scale_from(scale))


def appearance_in(view: View, appearance: Appearance, size: tuple[int, int]) -> Appearance:
    """Returns the appearance of a decoded view of a page of `size`, its height and width.

    Map coordinates, DPI and pixel sizes are adjusted to the view. The metadata is filtered again,
    because a file of release 0.3.0 may hold previews of the whole picture.
    """
    appearance = filter_metadata(appearance, keep_metadata=True)
    if view == WHOLE:
        return appearance
    down, across = view.region(*size)
    placement = across.start, down.start, view.factor
    dpi, stack = appearance.dpi, appearance.stack
    return replace(
        appearance.with_tags(moved_tags(appearance.tiff_tags, *placement)),
        dpi=dpi and (dpi[0] / view.factor, dpi[1] / view.factor),
        stack=stack and _moved_stack(stack, *placement),
    )
