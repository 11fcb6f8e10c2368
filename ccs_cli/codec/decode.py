"""From measurements to pixels, tile by tile."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from os import PathLike
from pathlib import Path

import numpy as np

from ccs_cli.atomic import write_atomically
from ccs_cli.codec.encoded import Encoded, load
from ccs_cli.codec.engines import Engine, LinearEngine, TooLargeError
from ccs_cli.codec.imported import outlines_for, pictures_for
from ccs_cli.codec.matrices import MatrixChoice, matrix_for, offered
from ccs_cli.codec.restore import finish_picture, is_eight_bit, to_samples
from ccs_cli.container.header import Header
from ccs_cli.container.page import Page, Window
from ccs_cli.errors import CcsError, FormatError, ModelError, OptionError
from ccs_cli.images.formats.streams import File
from ccs_cli.images.picture import Picture
from ccs_cli.images.planes import Span, in_cells, tiles
from ccs_cli.images.write import choose_format, format_of, write_pictures
from ccs_cli.models.catalogue import ModelChoice, sensor_for, weights_for
from ccs_cli.models.matrix.sensor import sensor_of
from ccs_cli.models.weights import Weights
from ccs_cli.operators.matrix import Matrix
from ccs_cli.solvers.table import DEFAULT_SOLVER, find_solver

_SMALLEST_TILE = 128
_ShareDone = Callable[[float], None]


@lru_cache(4)
def _engine(weights: Weights, device: str, device_index: int, initial: bool, fast: bool, bfloat16: bool) -> Engine:
    if initial:
        return LinearEngine(sensor_for(weights))
    from ccs_cli.codec.neural import NeuralEngine

    return NeuralEngine(weights, device, device_index, fast, bfloat16)


@lru_cache(2)
def _matrix_engine(matrix: Matrix, method: str, device: str, device_index: int, initial: bool) -> Engine:
    if initial:
        return LinearEngine(sensor_of(matrix))
    from ccs_cli.codec.solving import SolverEngine

    return SolverEngine(matrix, method, device, device_index)


def _as_encoded(given: Encoded | File) -> Encoded:
    if not isinstance(given, Encoded | str | bytes | PathLike):
        raise OptionError(f"cannot decode a {type(given).__name__}; give an Encoded, or a .ccs file's path or bytes")
    return given if isinstance(given, Encoded) else load(given)


def _window(page: Page, down: Span, across: Span) -> Window:
    stride = page.header.grid.stride
    return page.window(in_cells(down.window, stride), in_cells(across.window, stride))


class Decoder:
    """Decodes any number of files, and loads each model once.

    `initial` stops at the linear image and needs no torch. `fast` takes the early exit. `noise` replaces the
    sigma in the header. `tile` is the longest side of a tile, which bounds memory. `bfloat16` allows that
    type where the hardware has it. A file that names a block matrix needs that `matrix`, unless it is seeded, and is
    decoded by the solver `method`; or it needs a `model` that was trained for it.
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
    ) -> None:
        if initial and (fast or device in ("cuda", "mps")):
            raise OptionError("--initial runs no network, so it takes neither --fast nor a GPU as --device")
        if noise is not None and not 0 <= noise <= 255:
            raise OptionError("the noise sigma must be from 0 to 255 grey levels")
        if method is not None:
            find_solver(method)
            if initial or model:
                raise OptionError("--method names a solver, so it takes neither --initial nor --model")
        self.matrix, self.method = offered(matrix), method
        self.model, self.noise, self.tile = model, noise, tile
        self._engine_options = device, device_index, initial, fast, bfloat16

    def _engine_for_matrix(self, headers: list[Header]) -> Engine:
        matrix = matrix_for(headers[0], self.matrix)
        device, device_index, initial, fast, _ = self._engine_options
        if not all(map(sensor_of(matrix).fits, headers)):
            raise FormatError("the header's rows or grid do not fit its matrix")
        if fast:
            raise OptionError("a solver has no early exit, so it takes no --fast")
        return _matrix_engine(matrix, self.method or DEFAULT_SOLVER, device, device_index, initial)

    def engine(self, encoded: Encoded) -> Engine:
        """Raises if no model fits the file."""
        first = encoded.headers[0]
        if first.matrix and self.model is None:
            return self._engine_for_matrix(encoded.headers)
        if not first.matrix and (self.matrix or self.method):
            raise ModelError("this file was not sensed by a block matrix, so it takes neither --matrix nor --method")
        weights = weights_for(encoded.headers[0].operator, self.model)
        if not all(map(sensor_for(weights).fits, encoded.headers)):
            raise FormatError("the header's rows or grid do not fit its sensing operator")
        return _engine(weights, *self._engine_options)

    def _fill(
        self, engine: Engine, jobs: list[tuple[Page, np.ndarray]], side: int, raw: bool, progress: _ShareDone
    ) -> None:
        alike = defaultdict(list)
        for page, pixels in jobs:
            header = page.header
            margin = math.ceil(engine.margin / header.grid.block) * header.grid.block
            for down, across in tiles(header.height, header.width, header.grid.block, side, margin):
                shape = down.window.stop - down.window.start, across.window.stop - across.window.start
                alike[shape, header.rows, is_eight_bit(header) and not raw].append((page, pixels, down, across))
        done, total = 0, sum(map(len, alike.values()))
        for ((height, width), _, eight_bit), group in alike.items():
            count = max(side**2 // (height * width), 1) if engine.batches else 1
            for start in range(0, len(group), count):
                batch = group[start : start + count]
                decoded = engine.run([_window(page, down, across) for page, _, down, across in batch], eight_bit)
                for (page, pixels, down, across), levels in zip(batch, decoded, strict=True):
                    target = np.atleast_3d(pixels)[down.core, across.core]
                    core = levels[down.core_in_window, across.core_in_window][: target.shape[0], : target.shape[1]]
                    target[:] = core if eight_bit or raw else to_samples(core, page.header)
                done += len(batch)
                progress(done / total)

    def _decode(self, files: Sequence[Encoded], raw: bool, progress: _ShareDone) -> list[list[np.ndarray]]:
        jobs, results = defaultdict(list), []
        for encoded in files:
            engine, arrays = self.engine(encoded), []
            for page in encoded.pages:
                header = page.header
                if self.noise is not None:
                    page = replace(page, header=replace(header, noise=(self.noise,) * len(header.rows)))
                shape = (header.height, header.width, 3)[: 2 + (len(header.rows) == 3)]
                arrays.append(np.empty(shape, np.float32 if raw else header.dtype))
                jobs[engine].append((page, arrays[-1]))
            results.append(arrays)
        for engine, its_jobs in jobs.items():
            side = self.tile or engine.side
            while True:
                try:
                    self._fill(engine, its_jobs, side, raw, progress)
                    break
                except TooLargeError:
                    side //= 2
                    if side < _SMALLEST_TILE:
                        raise CcsError("the device has too little free memory; use --device cpu") from None
                    engine.side = min(side, engine.side)
        return results

    def batch(self, files: Sequence[Encoded], progress: _ShareDone = lambda done: None) -> list[list[Picture]]:
        """The pages of several files. On CUDA, small images of one size run together."""
        files = list(map(_as_encoded, files))
        return [
            [finish_picture(pixels, page) for pixels, page in zip(arrays, encoded.pages, strict=True)]
            for arrays, encoded in zip(self._decode(files, False, progress), files, strict=True)
        ]

    def levels(self, encoded: Encoded) -> list[np.ndarray]:
        """Each page as float32 grey levels, neither clipped nor rounded."""
        return self._decode([_as_encoded(encoded)], True, lambda done: None)[0]

    def decode(self, encoded: Encoded | File) -> np.ndarray:
        """The image of a one-page file, as (height, width) or (height, width, channels) with any alpha last."""
        encoded = _as_encoded(encoded)
        if len(encoded.pages) > 1:
            raise OptionError(f"the file has {len(encoded.pages)} pages; use load(..., page=n) or Decoder.batch")
        return self.batch([encoded])[0][0].with_alpha()

    def save(self, encoded: Encoded, path: str | PathLike[str]) -> None:
        """Decodes all pages into an image file, with their metadata. The suffix picks the format."""
        encoded, wanted = _as_encoded(encoded), format_of(Path(path))
        name = choose_format(outlines_for(encoded.pages, wanted), wanted)
        pictures = pictures_for(self.batch([encoded])[0], encoded.pages, name)
        write_atomically(Path(path), write_pictures(pictures, name))


def decode(
    encoded: Encoded | File,
    model: ModelChoice | None = None,
    *,
    device: str = "auto",
    matrix: MatrixChoice | None = None,
    method: str | None = None,
) -> np.ndarray:
    """Short for `Decoder(model, ...).decode(encoded)`."""
    return Decoder(model, device=device, matrix=matrix, method=method).decode(encoded)
