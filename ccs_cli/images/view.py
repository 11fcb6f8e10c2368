"""A part of a picture, or a small copy: which pixels it covers, and what becomes of all that is stored exactly."""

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
from ccs_cli.images.picture import RESOLUTIONS, Appearance, Stack, scale_from
from ccs_cli.images.planes import Span, spans
from ccs_cli.images.ranges import Aside, marker_value, put_back, set_aside, step_off_marker

FACTORS = (1, 2, 4, 8, 16)
Scale = str | float | Fraction
Crop = str | Sequence[int]
Region = tuple[slice, slice]  # down and across, in pixels of the whole picture


class View(NamedTuple):
    """`crop` is left, top, width and height in the whole picture. `factor` × `factor` pixels become one."""

    crop: tuple[int, int, int, int] | None = None
    factor: int = 1

    def region(self, height: int, width: int) -> Region:
        """The crop, widened to whole pixels of the small picture. Raises if the picture does not hold it."""
        left, top, across, down = self.crop or (0, 0, width, height)
        if left + across > width or top + down > height:
            raise OptionError(f"the region {left},{top},{across},{down} reaches past the {width}×{height} picture")
        return self._widened(top, top + down, height), self._widened(left, left + across, width)

    def _widened(self, start: int, stop: int, end: int) -> slice:
        return slice(start - start % self.factor, min(stop + -stop % self.factor, end))

    def size(self, height: int, width: int) -> tuple[int, int]:
        """The height and width of the result."""
        down, across = (-((span.start - span.stop) // self.factor) for span in self.region(height, width))
        return down, across


WHOLE = View()


def _parse_factor(scale: Scale) -> int:
    for factor in FACTORS:
        if str(scale).strip() in (f"1/{factor}", f"{1 / factor:g}", str(1 / factor), f"{100 / factor:g}%"):
            return factor
    raise OptionError(f"the scale must be 1/2, 1/4, 1/8 or 1/16, not '{scale}'")


def _parse_crop(crop: Any) -> tuple[int, int, int, int]:
    if isinstance(crop, str):
        numbers = [int(part) if re.fullmatch(r" *\d{1,9} *", part) else None for part in crop.split(",")]
    else:
        numbers = list(crop) if np.iterable(crop) else []
    if len(numbers) != 4 or not all(isinstance(number, Integral) and int(number) >= 0 for number in numbers):
        raise OptionError(f"'{crop}' is no region; write X,Y,W,H in pixels from the top left, as 100,50,640,480")
    left, top, width, height = map(int, numbers)  # type: ignore[arg-type]
    if not (width and height):
        raise OptionError(f"the region {left},{top},{width},{height} holds no pixels")
    return left, top, width, height


def make_view(crop: Crop | None, scale: Scale | None) -> View:
    """From a user's options."""
    return View(None if crop is None else _parse_crop(crop), 1 if scale is None else _parse_factor(scale))


class Tiles(NamedTuple):
    """Those that cover a region."""

    region: Region
    spans: list[tuple[Span, Span]]

    @property
    def window(self) -> Region:
        """All that they read."""
        first, last = self.spans[0], self.spans[-1]
        return slice(first[0].window.start, last[0].window.stop), slice(first[1].window.start, last[1].window.stop)

    def overlap(self, down: Span, across: Span, factor: int = 1) -> tuple[Region, Region]:
        """What a tile's core shares with the region: as a part of the region, and as a part of the tile's window."""
        in_region: list[slice] = []
        in_window: list[slice] = []
        for part, span in zip(self.region, (down, across), strict=True):
            start, stop = max(part.start, span.core.start), min(part.stop, span.core.stop)
            for parts, origin in ((in_region, part.start), (in_window, span.window.start)):
                parts.append(slice((start - origin) // factor, -((origin - stop) // factor)))
        return (in_region[0], in_region[1]), (in_window[0], in_window[1])


def region_tiles(view: View, height: int, width: int, block: int, side: int, margin: int) -> Tiles:
    """Evenly sized tiles, of whole blocks. A crop that is `side` long takes one, though it touches one more block."""
    region, longest = view.region(height, width), side + block if view.crop else side
    axes = (
        spans(slice(part.start // block, -(-part.stop // block)), -(-length // block), block, longest, margin)
        for part, length in zip(region, (height, width), strict=True)
    )
    return Tiles(region, list(product(*axes)))  # type: ignore[arg-type]


def block_sums(samples: np.ndarray, factor: int) -> np.ndarray:
    """Of (H, W) or (H, W, channels), as float64. The last blocks may be smaller."""
    height, width = (-(-side // factor) for side in samples.shape[:2])
    lines = np.zeros((height, *samples.shape[1:]))
    for start in range(factor):
        lines[: len(samples[start::factor])] += samples[start::factor]
    sums = np.zeros((height, width, *samples.shape[2:]))
    for start in range(factor):
        sums[:, : lines[:, start::factor].shape[1]] += lines[:, start::factor]
    return sums


def block_means(samples: np.ndarray, factor: int) -> np.ndarray:
    return block_sums(samples, factor) / block_sums(np.broadcast_to(True, samples.shape), factor)


def _shrunk(samples: np.ndarray, known: np.ndarray, rest: Any, factor: int, marker: Any) -> np.ndarray:
    """The mean of each block, without its no-data. Samples that are not `known` count as that block's value in `rest`.

    A block that holds nothing but no-data stays so.
    """
    missing = known & ~np.isfinite(samples)
    if marker is not None:
        missing |= known & (samples == marker)
    counts = block_sums(~missing, factor)
    area = factor**2  # dividing by it first keeps the largest floats from overflowing
    terms = np.where(known & ~missing, samples, 0)
    sums = block_sums(terms / np.float64(area), factor) if terms.itemsize == 8 else block_sums(terms, factor) / area
    means = (sums + block_sums(~known, factor) / area * rest) / (counts.clip(1) / area)
    if samples.dtype.kind != "f":
        bounds = np.iinfo(samples.dtype)
        means = np.rint(means).clip(bounds.min, bounds.max if bounds.bits < 64 else np.nextafter(bounds.max, 0))
    result = means.astype(samples.dtype)
    step_off_marker(result, marker, 0)
    return np.where(counts > 0, result, samples[::factor, ::factor])


def alpha_in(view: View, alpha: np.ndarray, appearance: Appearance) -> np.ndarray:
    alpha = alpha[view.region(len(alpha), alpha.shape[1])]
    if view.factor == 1:
        return alpha
    marker = marker_value(appearance.no_data, alpha.dtype) if appearance.extra_channel else None
    return _shrunk(alpha, np.ones(alpha.shape, bool), 0, view.factor, marker)


def _lines_of(aside: Aside, lines: slice, line_length: int) -> Aside:
    """The runs of some whole lines. Those that lie elsewhere become empty."""
    ends = np.cumsum(aside.gaps + aside.lengths)
    first, last = lines.start * line_length, lines.stop * line_length
    starts, ends = (each.clip(first, last) for each in (ends - aside.lengths, ends))
    return Aside(starts - np.append(first, ends[:-1]), ends - starts, aside.values)


def aside_in(view: View, aside: Aside, size: tuple[int, int], pixels: np.ndarray, marker: Any) -> Aside | None:
    """The runs to write over `pixels`, which are the view of a page of that `size`."""
    if view == WHOLE:
        return aside
    down, across = view.region(*size)
    shape = down.stop - down.start, size[1], *pixels.shape[2:]
    samples, known = np.zeros(shape, pixels.dtype), np.zeros(shape, bool)
    aside = _lines_of(aside, down, samples[0].size)
    put_back(samples, aside)
    put_back(known, aside._replace(values=np.ones(len(aside.values), bool)))
    samples, known = samples[:, across], known[:, across]
    if view.factor == 1:
        return set_aside(samples, known)
    return set_aside(_shrunk(samples, known, pixels, view.factor, marker), block_sums(known, view.factor) > 0)


def _stack_in(stack: Stack, left: int, top: int, factor: int) -> Stack:
    scale: dict[str, Any] = dict(stack.scale)
    if "unit" in scale and factor > 1:  # without a resolution, a pixel is one unit
        scale = dict.fromkeys(RESOLUTIONS, 1) | scale
    scale |= {name: scale[name] / factor for name in RESOLUTIONS if name in scale}
    scale |= {name: scale[name] * factor for name in ("PhysicalSizeX", "PhysicalSizeY") if name in scale}
    scale |= {
        name: (scale[name] - cut) / factor for name, cut in (("xorigin", left), ("yorigin", top)) if name in scale
    }
    return stack._replace(scale=scale_from(scale))


def appearance_in(view: View, appearance: Appearance, size: tuple[int, int]) -> Appearance:
    """Every pixel stays where it is on the map, on paper and under the microscope."""
    if view == WHOLE:
        return appearance
    down, across = view.region(*size)
    place, dpi = (across.start, down.start, view.factor), appearance.dpi
    return replace(
        appearance,
        dpi=dpi and (dpi[0] / view.factor, dpi[1] / view.factor),
        stack=appearance.stack and _stack_in(appearance.stack, *place),
        tiff_tags=moved_tags(appearance.tiff_tags, *place),
    )
