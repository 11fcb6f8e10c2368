"""From corrected readings and their noise to the pages of a file, one for each frame."""

import math
from dataclasses import replace

import numpy as np

from ccs_cli.container.header import MAX_LEVELS, NOT_TAKEN, Header, range_fits
from ccs_cli.container.imported import Origin, Readings
from ccs_cli.container.page import Page, Plain
from ccs_cli.container.samples import guess_range
from ccs_cli.errors import FormatError, OptionError
from ccs_cli.images.picture import Appearance
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.images.ranges import set_aside
from ccs_cli.lab.arranging import Places
from ccs_cli.lab.corrections import Corrected
from ccs_cli.lab.rig import Rig
from ccs_cli.lab.robust import quantile

Range = tuple[float, float]  # the scene's values for grey levels 0 and 255

# The working range gives a scene the contrast of the photographs that decoders were trained on.
# A scene's bulk is its pixels without this share at either end.
_TAIL = 0.005
# The bulk spans so many grey levels.
_BULK_LEVELS = 220
# The whole scene spans at most this many times as much, so that a few bright pixels stay in reach.
_MOST_OVER_BULK = 4
# A noisier scene gets less contrast, since decoders know no more noise than this, in grey levels.
_MOST_SIGMA = 14.0
# The least contrast, as a share of the scene's mean. float32 resolves little less.
_LEAST_CONTRAST = 1e-4
# No measurement counts as more precise than the one at this quantile. The noise map starts there.
_MOST_PRECISE = 0.9
# Noise below this many grey levels is none.
_NO_NOISE = 0.01


def check_range(low: float, high: float) -> None:
    """Raises unless a page can have that range."""
    if not (range_fits("float32", low, high) and high - low > np.finfo(np.float32).tiny):
        raise OptionError(f"the range must be two rising 32-bit floats, not {low:g} to {high:g}")


def linear_scenes(rig: Rig, y: np.ndarray, places: Places) -> np.ndarray:
    """The pixels of each frame's linear image, (frames, pixels), in the scene's units."""
    unit = np.abs(np.nan_to_num(y)).max() / rig.usual_length or 1.0
    scenes = rig.pictures(rig.filled(y) / unit, places)[:, : places.shape[0], : places.shape[1]]
    return scenes.reshape(len(y), -1).astype(np.float64) * unit


def working_ranges(scenes: np.ndarray, sigmas: np.ndarray | float = 0.0) -> np.ndarray:
    """A Range for each of the `linear_scenes`, (frames, 2). `sigmas` is each one's known noise."""
    darkest, low, high, brightest = (quantile(scenes, at) for at in (0, _TAIL, 1 - _TAIL, 1))
    middle = (low + high) / 2
    bulk = np.maximum(high - low, (brightest - darkest) / _MOST_OVER_BULK)
    bulk = np.maximum(bulk, _LEAST_CONTRAST * np.abs(middle))
    level = np.maximum(bulk / _BULK_LEVELS, sigmas / _MOST_SIGMA)
    return middle + np.where(level, level, 1 / 255) * [-MID_GREY, MID_GREY]


def _unmeasured(header: Header, taken: np.ndarray) -> np.ndarray:
    """Which pixels lie in blocks that have no measurement. `taken` is (rows, cells)."""
    tall, wide = header.grid.cell_shape(header.height, header.width)
    cells = ~taken.any(0).reshape(header.cells)
    return cells.repeat(tall, 0)[: header.height].repeat(wide, 1)[:, : header.width]


def _page(header: Header, values: np.ndarray, noise_map: np.ndarray) -> Page:
    """The page of `values` and their `noise_map`, (rows, cells). Unmeasured blocks are no-data."""
    header = replace(header, noise_map=noise_map.tobytes() if noise_map.any() else b"")
    page, taken = Page(header, Plain([values.reshape(-1, *header.cells)])), noise_map != NOT_TAKEN
    if taken.any(0).all():
        return page
    unmeasured = _unmeasured(header, taken)
    aside = set_aside(np.full(unmeasured.shape, np.nan, np.float32), unmeasured)
    return replace(page, appearance=Appearance(no_data="nan"), aside=aside)


def _relative_weights(y: np.ndarray, sigmas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights that are inversely as the `sigmas`, and each frame's sigma for a weight of 1."""
    noisy = np.where(np.isnan(y) | ~(sigmas > 0), np.nan, sigmas).reshape(len(y), -1)
    usual, least = quantile(noisy), quantile(noisy, 0)
    weights = np.nan_to_num(usual / np.fmax(noisy, least), nan=1)
    return weights.reshape(y.shape), np.nan_to_num(usual)


def _noise_maps(
    header: Header, rig: Rig, weights: np.ndarray, noises: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's sigma as its header states it, (frames, 1), and the map that goes with that.

    A measurement's sigma is its frame's entry of `noises`, in grey levels, divided by its weight.
    The map says by how many half octaves each sigma exceeds the header's.
    """
    taken = weights > 0
    by_frame = np.where(taken, weights, np.nan).reshape(len(weights), -1)
    best = quantile(by_frame, _MOST_PRECISE)
    noises = noises / best * (noises / quantile(by_frame) > _NO_NOISE)
    relative = best[..., None] / np.where(taken, weights, best[..., None])
    if not header.matrix:  # a model's decoder takes one sigma
        return noises * np.sqrt(np.mean(relative**2, (1, 2)))[:, None], np.zeros(weights.shape)
    half_octaves = np.rint(2 * np.log2(relative)).clip(0, NOT_TAKEN - 1) * (noises > 0)[..., None]
    # A pattern of zeros was taken, and needs no weight to count for nothing.
    taken |= rig.empty_rows & taken.any(2, keepdims=True)
    return noises, np.where(taken, half_octaves, NOT_TAKEN)


def _as_stored(values: np.ndarray, places: Places, fill: float, dtype: type) -> np.ndarray:
    """(frames, blocks, rows) as (frames, rows, cells), with `fill` in the unmeasured cells."""
    by_cell = places.on_grid(values, fill).reshape(len(values), math.prod(places.cells), -1)
    return by_cell.swapaxes(1, 2).astype(dtype, order="C")


def _in_colour(pages: list[Page]) -> Page:
    """One page of Y, Cb and Cr from those of red, green and blue, which have the same range."""
    header = pages[0].header
    planes = to_ycbcr(np.stack([page.measurements()[0] for page in pages], -1))
    variances = np.square(to_ycbcr(np.eye(3))) @ [page.header.noise[0] ** 2 for page in pages]
    header = replace(header, rows=header.rows * 3, steps=header.steps * 3, noise_map=b"")
    return Page(replace(header, noise=tuple(np.sqrt(variances).tolist())), Plain(list(planes)))


def pages_of(
    header: Header,
    rig: Rig,
    places: Places,
    corrected: Corrected,
    sigmas: np.ndarray,
    is_estimate: bool,
    value_range: Range | None,
    rgb: bool,
) -> list[Page]:
    """The pages of the corrected readings. `header` has the sensor and the scene's size.

    With `rgb`, the three frames become one page in colour. That has no noise map, and so no gaps.
    """
    y, frames = rig.filled(corrected.y) if rgb else corrected.y, len(corrected.y)
    weights, usual_sigmas = _relative_weights(y, sigmas)
    values, weights, sums = rig.stored(y, weights)
    if not weights.any((1, 2)).all():
        raise FormatError("the patterns of the readings that were taken measure nothing")

    origin = Origin.IMPORTED_WITH_RANGE if value_range else Origin.IMPORTED
    record = Readings(origin, is_estimate=is_estimate, notices=corrected.notices)
    record = record._replace(is_measured=is_estimate and rig.is_redundant)
    if value_range:
        ranges = np.tile(value_range, (frames, 1))
    else:
        scenes = linear_scenes(rig, y, places)
        usual_weights = quantile(np.where(weights, weights, np.nan).reshape(frames, -1))
        ranges = working_ranges(scenes, 0 if is_estimate else usual_sigmas / usual_weights)
        if rgb:
            ranges[:] = working_ranges(scenes.reshape(1, -1))
        elif frames > 1:
            record = record._replace(view_range=guess_range(scenes[~np.isnan(scenes)]))
    for low, high in ranges.tolist():
        check_range(low, high)

    levels_per_unit, middles = 255 / np.diff(ranges), ranges.mean(1)[:, None, None]
    values = (values - middles * sums) * levels_per_unit[..., None] * (weights > 0)
    noises, noise_maps = _noise_maps(header, rig, weights, usual_sigmas * levels_per_unit)
    if max(np.abs(values).max(), noises.max()) > MAX_LEVELS:
        scene = f"a scene from {low:g} to {high:g}"
        raise OptionError(f"the measurements or their noise are far too large for {scene}")
    values = _as_stored(values, places, 0, np.float32)
    noise_maps = _as_stored(noise_maps, places, NOT_TAKEN, np.uint8)

    drifts, darks = (np.broadcast_to(each, frames) for each in (corrected.drift, corrected.dark))
    numbers = np.column_stack([usual_sigmas, drifts, darks, noises, ranges]).tolist()
    header, pages = replace(header, dtype="float32"), []
    for frame, (sigma, drift, dark, noise, low, high) in enumerate(numbers):
        readings = record._replace(noise=sigma, drift=drift, dark=dark)
        own = replace(header, noise=(noise,), value_range=(low, high), readings=readings)
        pages.append(_page(own, values[frame], noise_maps[frame]))
    return [_in_colour(pages)] if rgb else pages
