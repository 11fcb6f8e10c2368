"""From measurements to pixels, tile by tile."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ccs_cli import atomic
from ccs_cli.codec.encoded import Encoded, load
from ccs_cli.codec.models import ModelChoice, identify, load_reconstructor
from ccs_cli.codec.table import GENERAL_METHOD, METHODS, SOLVERS
from ccs_cli.codec.thumbnail import has_low_rows, small_levels
from ccs_cli.container.header import Header
from ccs_cli.container.page import Page
from ccs_cli.container.samples import finish_pictures, join_channels, to_samples
from ccs_cli.cores import one_ahead
from ccs_cli.decoders.base import Linear, Reconstructor, RunOptions, TooLargeError, tile_progress
from ccs_cli.errors import CcsError, ModelError, OptionError
from ccs_cli.images.formats.streams import File, is_file
from ccs_cli.images.picture import Picture
from ccs_cli.images.planes import Span, in_cells
from ccs_cli.images.view import Crop, Region, Scale, block_means, make_view, region_tiles
from ccs_cli.images.write import format_of
from ccs_cli.limits import MAX_SIDE
from ccs_cli.operators.matrix import MatrixChoice, offered
from ccs_cli.sensing.sensor import Measurements, Sensor

_SMALLEST_TILE = 128
_MOST_PASSES = 20
_LINEAR = Linear()
_ShareDone = Callable[[float], None]
_Job = tuple[Page, np.ndarray]  # and the array to fill, (height, width, 1 or 3)


class _Tile(NamedTuple):
    page: Page
    down: Span
    across: Span
    target: np.ndarray  # its part of the result
    core: Region  # what of its window goes there


def _as_encoded(given: Encoded | File) -> Encoded:
    if not (isinstance(given, Encoded) or is_file(given)):
        raise OptionError(
            f"cannot decode a {type(given).__name__}; give an Encoded, or a .ccs file's path, bytes or file object"
        )
    return given if isinstance(given, Encoded) else load(given)


class Decoder:
    """Decodes any number of files, and loads each model once.

    `initial` stops at the linear image and needs no torch. `fast` takes the early exit. `noise` replaces the
    sigma in the header. `tile` is the longest side of a tile, which bounds memory. `bfloat16` allows that
    type where the hardware has it. A file that names a block matrix needs that `matrix`, unless it is seeded, and is
    decoded by the `method`; or by a `model` that was trained for it. `passes` is for the general decoder.
    With `consistent` false, a network's picture is left as it is, even where it contradicts the measurements.
    `crop` is the left, top, width and height of the only part to decode. `scale`, from 1/2 to 1/16, gives a small
    picture, if possible from the low rows.
    """

    def __init__(
        self,
        model: ModelChoice | None = None,
        *,
        device: str = "auto",
        initial: bool = False,
        fast: bool = False,
        noise: float | None = None,
        tile: int | None = None,
        device_index: int = 0,
        bfloat16: bool = True,
        matrix: MatrixChoice | None = None,
        method: str | None = None,
        consistent: bool = True,
        passes: int | None = None,
        crop: Crop | None = None,
        scale: Scale | None = None,
    ) -> None:
        if initial and (fast or device in ("cuda", "mps")):
            raise OptionError("--initial runs no network, so it takes neither --fast nor a GPU as --device")
        if passes is not None and (initial or fast or not 1 <= passes <= _MOST_PASSES):
            raise OptionError(f"--passes is from 1 to {_MOST_PASSES}, and goes with neither --initial nor --fast")
        if noise is not None and not 0 <= noise <= 255:
            raise OptionError("the noise sigma must be from 0 to 255 grey levels")
        if method is not None:
            if method not in (GENERAL_METHOD, *SOLVERS):
                raise OptionError(f"there is no method '{method}'; the methods are {', '.join(METHODS)}")
            if initial or model:
                raise OptionError("--method names a decoder, so it takes neither --initial nor --model")
        self.matrix, self.method = None if matrix is None else offered(matrix), method
        self.model, self.noise, self.tile = model, noise, tile
        self.initial, self.consistent = initial, consistent
        self.view = make_view(crop, scale)
        self._options = RunOptions(device, device_index, fast, bfloat16, passes)

    def _takes_low_rows(self, sensor: Sensor, header: Header) -> bool:
        return self.view.factor > 1 and not self.method and has_low_rows(sensor.operator_of(header, 0))

    def _prefers_total_variation(self, encoded: Encoded) -> bool:
        """It finds a few bright pixels almost exactly, where a network that knows photographs does not."""
        asks_for_a_network = self.model or self._options.fast or self._options.passes
        return not asks_for_a_network and all(each.readings and each.readings.is_points for each in encoded.headers)

    def parts(self, encoded: Encoded) -> tuple[Sensor, Reconstructor]:
        """What sensed the file, and what will bring it back. Raises if nothing fits."""
        sensor, default = identify(encoded.headers[0], self.model, self.matrix)
        if self._prefers_total_variation(encoded):
            default = "tv"
        operators = {
            sensor.operator_of(header, plane) for header in encoded.headers for plane in range(len(header.rows))
        }
        is_linear = self.initial or self._takes_low_rows(sensor, encoded.headers[0])
        reconstructor = _LINEAR if is_linear else load_reconstructor(self.method or default, self._options)
        if not all(map(reconstructor.accepts, operators)):
            raise ModelError(f"{self.method or default} cannot decode this file's sensing operator")
        return sensor, reconstructor

    def _batches(self, sensor: Sensor, reconstructor: Reconstructor, jobs: list[_Job], side: int) -> list[list[_Tile]]:
        """Tiles that are alike go together, up to the area of one of that `side`."""
        block, alike = sensor.grid.block, defaultdict(list)
        margin = math.ceil(reconstructor.margin / block) * block
        if not sensor.grid.stride:  # an operator on the whole scene has no tiles, even for a crop
            side = margin = MAX_SIDE * block
        for page, pixels in jobs:
            header = page.header
            tiles = region_tiles(self.view, header.height, header.width, block, side, margin)
            if reconstructor is _LINEAR:  # too quick to hide the entropy decoding behind, so all cores share that
                page.values.prepare(header, *(in_cells(span, sensor.grid.stride or 1) for span in tiles.window))
            rows = tuple(getattr(sensor.operator_of(header, plane), "rows", 0) for plane in range(len(header.rows)))
            for down, across in tiles.spans:
                here, there = tiles.overlap(down, across)
                shape = down.window.stop - down.window.start, across.window.stop - across.window.start
                alike[shape, header.eight_bit, rows, header.sensing].append(
                    _Tile(page, down, across, pixels[here], there)
                )
        batches = []
        for (shape, *_), group in alike.items():
            count = max(side**2 // math.prod(shape), 1) if reconstructor.batches else 1
            batches += [group[start : start + count] for start in range(0, len(group), count)]
        return batches

    def _fill(
        self, sensor: Sensor, reconstructor: Reconstructor, jobs: list[_Job], side: int, raw: bool, progress: _ShareDone
    ) -> None:
        def measured(batch: list[_Tile]) -> list[Measurements]:
            by_tile = [sensor.measurements(tile.page, tile.down, tile.across) for tile in batch]
            return [Measurements.joined(plane) for plane in zip(*by_tile, strict=True)]

        batches = self._batches(sensor, reconstructor, jobs, side)
        done, total = 0, sum(map(len, batches))
        for batch, planes in zip(batches, one_ahead(measured, batches), strict=True):
            eight_bit = batch[0].page.header.eight_bit and not raw
            tile_progress.set(lambda share, before=done: progress((before + share) / total))  # type: ignore[misc]
            for tile, levels in zip(batch, reconstructor.levels(planes, eight_bit, self.consistent), strict=True):
                levels = levels[tile.core]
                tile.target[:] = levels if eight_bit or raw else to_samples(levels, tile.page.header)
            done += len(batch)
            progress(done / total)

    def _decode(self, files: Sequence[Encoded], raw: bool, progress: _ShareDone) -> list[list[np.ndarray]]:
        """For each file, the view of each page."""
        jobs, results = defaultdict(list), []
        in_levels = raw or self.view.factor > 1  # levels are shrunk before they become samples
        for number, encoded in enumerate(files):
            (sensor, reconstructor), arrays = self.parts(encoded), []
            for page in encoded.pages:
                header = page.header
                if self._takes_low_rows(sensor, header):
                    arrays.append(small_levels(sensor, page, self.view))
                    continue
                if self.noise is not None:
                    page = replace(page, header=replace(header, noise=(self.noise,) * len(header.rows)))
                region = self.view.region(header.height, header.width)
                shape = *(span.stop - span.start for span in region), len(header.rows)
                arrays.append(np.empty(shape, np.float32 if in_levels else header.dtype))
                jobs[sensor, reconstructor, 0 if reconstructor.mixes_files else number].append((page, arrays[-1]))
            results.append(arrays)
        for (sensor, reconstructor, _), its_jobs in jobs.items():
            side = self.tile or reconstructor.tile
            while True:
                try:
                    self._fill(sensor, reconstructor, its_jobs, side, in_levels, progress)
                    break
                except TooLargeError:
                    side //= 2
                    if side < _SMALLEST_TILE:
                        raise CcsError("the device has too little free memory; use --device cpu") from None
                    reconstructor.tile = min(side, reconstructor.tile)
        return [
            [self._finished(array, header, raw) for array, header in zip(arrays, encoded.headers, strict=True)]
            for arrays, encoded in zip(results, files, strict=True)
        ]

    def _finished(self, array: np.ndarray, header: Header, raw: bool) -> np.ndarray:
        if array.shape[:2] != self.view.size(header.height, header.width):
            array = block_means(array, self.view.factor).astype(np.float32)
        if self.view.factor > 1 and not raw:
            array = to_samples(array, header).astype(header.dtype, copy=False)
        return array if len(header.rows) == 3 else array[..., 0]

    def batch(self, files: Sequence[Encoded | File], progress: _ShareDone = lambda done: None) -> list[list[Picture]]:
        """The pages of several files. On CUDA, small images of one size run together."""
        loaded = list(map(_as_encoded, files))
        return [
            finish_pictures(arrays, encoded.pages, self.view)
            for arrays, encoded in zip(self._decode(loaded, False, progress), loaded, strict=True)
        ]

    def levels(self, encoded: Encoded | File) -> list[np.ndarray]:
        """Each page as float32 grey levels, neither clipped nor rounded."""
        encoded = _as_encoded(encoded)
        return join_channels(self._decode([encoded], True, lambda done: None)[0], encoded.pages)

    def decode(self, encoded: Encoded | File) -> np.ndarray:
        """The image of a one-page file, as (height, width) or (height, width, channels) with any alpha last."""
        encoded = _as_encoded(encoded)
        if len(encoded.pictures) > 1:
            raise OptionError(f"the file has {len(encoded.pictures)} pages; use load(..., page=n) or Decoder.batch")
        return self.batch([encoded])[0][0].with_alpha()

    def save(self, encoded: Encoded | File, path: atomic.Target, format: str | None = None) -> None:
        """Decodes all pages into an image file, with their metadata. `format`, or else the suffix, picks the format.

        `path` may be a binary file object. One with no name gets PNG if that holds everything, and else TIFF.
        """
        encoded, name = _as_encoded(encoded), path if isinstance(path, str | PathLike) else getattr(path, "name", None)
        is_named = isinstance(name, str | PathLike) and (name is path or Path(name).suffix)
        wanted = format_of(format) if format else format_of(Path(name)) if is_named else None  # type: ignore[arg-type]
        image_format = encoded.image_format(wanted, self.view)
        atomic.save(path, encoded.image_file(self.batch([encoded])[0], image_format))


def decode(
    encoded: Encoded | File,
    model: ModelChoice | None = None,
    *,
    device: str = "auto",
    matrix: MatrixChoice | None = None,
    method: str | None = None,
    crop: Crop | None = None,
    scale: Scale | None = None,
) -> np.ndarray:
    """Short for `Decoder(model, ...).decode(encoded)`."""
    return Decoder(model, device=device, matrix=matrix, method=method, crop=crop, scale=scale).decode(encoded)
