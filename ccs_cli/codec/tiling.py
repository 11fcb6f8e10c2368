"""Reconstructing pages tile by tile, so that memory does not grow with the image.

A tile is reconstructed from a window, which is its core and a margin around it. Only the core is
kept. Small tiles of one kind run through the reconstructor together, as a batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from ccs_cli.container.page import Page
from ccs_cli.container.samples import to_samples
from ccs_cli.cores import one_ahead
from ccs_cli.decoders.base import Reconstructor, TooLargeError, tile_progress
from ccs_cli.errors import CcsError
from ccs_cli.images.planes import MID_GREY, Span, in_cells, to_ycbcr
from ccs_cli.images.view import Region, View, region_tiles
from ccs_cli.sensing.sensor import Measurements, Sensor

if TYPE_CHECKING:
    from ccs_cli.decoders.estimator import Estimator

# Pixels a side. If a device runs out of memory, tiles are halved down to this limit of our
# choice. Smaller ones would consist mostly of margin.
_MIN_TILE_SIDE = 128
OUT_OF_MEMORY = "the device has too little free memory; use --device cpu"

# Is told the share of the work that is done, from 0 to 1.
Progress = Callable[[float], None]


@dataclass
class ErrorOutput:
    """What receives the estimate of a page's error."""

    squared: np.ndarray  # (height, width): the expected squared error of luma, in grey levels²
    is_rough: bool = False  # whether the page's readings tell little about fine detail


class PageOutput(NamedTuple):
    """A page to reconstruct, and the array that receives it: (height, width, 1 or 3)."""

    page: Page
    pixels: np.ndarray
    errors: ErrorOutput | None = None  # None if no estimate is wanted


class _Tile(NamedTuple):
    """One tile of a page."""

    output: PageOutput
    down: Span
    across: Span
    in_output: Region  # where its core goes
    in_window: Region  # where that lies in its window


@dataclass(frozen=True)
class TiledReconstruction:
    """Reconstructs pages that share one sensor and one reconstructor."""

    sensor: Sensor
    reconstructor: Reconstructor
    view: View  # only its crop matters here; the caller does any shrinking
    consistent: bool  # whether to enforce the guarantee
    as_levels: bool  # whether the outputs receive float32 grey levels, and not samples
    progress: Progress

    def fill(self, outputs: Sequence[PageOutput], tile_side: int | None = None) -> None:
        """Reconstructs each page into its array, with smaller tiles if memory runs out.

        `tile_side` is the longest side of a tile in pixels, by default the reconstructor's.
        """
        side = tile_side or self.reconstructor.tile
        while True:
            try:
                return self._run(self._batches(outputs, side))
            except TooLargeError:
                side //= 2
            if side < _MIN_TILE_SIDE:
                raise CcsError(OUT_OF_MEMORY)
            # Later files start from the smaller side, and do not run out of memory again.
            self.reconstructor.tile = min(side, self.reconstructor.tile)

    def _tiles(self, output: PageOutput, side: int) -> list[_Tile]:
        """Cuts the wanted part of a page into tiles whose cores are at most `side` pixels long."""
        page = output.page
        header = page.header
        size = header.height, header.width
        grid = self.sensor.grid
        cell_shape = grid.cell_shape(*size)
        margin = math.ceil(self.reconstructor.margin / grid.block) * grid.block
        # A cell cannot be reconstructed in parts. If one covers the whole scene, these two lines
        # give a single tile, whose window is the scene even for a crop.
        side = max(side, *cell_shape)
        margin = max(margin, max(cell_shape) - grid.block)
        layout = region_tiles(self.view, *size, grid.block, side, margin)
        if self.reconstructor.is_linear:
            # There is no slow work to overlap the entropy decoding with, so all cores do it first.
            page.values.prepare(header, *map(in_cells, layout.window, cell_shape))
        return [_Tile(output, *spans, *layout.overlap(*spans)) for spans in layout.spans]

    def _batches(self, outputs: Sequence[PageOutput], side: int) -> list[list[_Tile]]:
        """Groups tiles of one kind into batches, each with no more pixels than a full tile."""
        tiles_by_kind = defaultdict(list)
        for output in outputs:
            header = output.page.header
            planes = range(len(header.rows))
            rows = tuple(self.sensor.operator_of(header, plane).rows for plane in planes)
            for tile in self._tiles(output, side):
                shape = region_shape((tile.down.window, tile.across.window))
                # A map of noise is part of the operator, and differs from tile to tile.
                corner = tile.down.window.start, tile.across.window.start
                noise = (header.noise_map, corner) if header.noise_map else None
                kind = shape, header.eight_bit, rows, header.sensing, noise, output.errors is None
                tiles_by_kind[kind].append(tile)
        batches = []
        for (shape, *_), tiles in tiles_by_kind.items():
            size = max(side**2 // math.prod(shape), 1) if self.reconstructor.batches else 1
            batches += [tiles[start : start + size] for start in range(0, len(tiles), size)]
        return batches

    def _measurements(self, batch: list[_Tile]) -> list[Measurements]:
        """For each plane, the measurements of all tiles of the batch."""
        measure = self.sensor.measurements
        by_tile = [measure(tile.output.page, tile.down, tile.across) for tile in batch]
        return [Measurements.joined(plane) for plane in zip(*by_tile, strict=True)]

    def _estimate_errors(self, batch: list[_Tile], luma: Measurements, windows: np.ndarray) -> None:
        """Fills in the errors of the tiles, whose grey levels are `windows`."""
        from ccs_cli.decoders.error_estimate import estimate_errors

        levels = windows.astype(np.float32)
        decoded = to_ycbcr(levels)[0] if levels.shape[-1] == 3 else levels[..., 0]
        found = estimate_errors(cast("Estimator", self.reconstructor), luma, decoded - MID_GREY)
        for tile, squared in zip(batch, found.squared, strict=True):
            assert tile.output.errors
            tile.output.errors.squared[tile.in_output] = squared[tile.in_window]
            tile.output.errors.is_rough = found.is_rough

    def _run(self, batches: list[list[_Tile]]) -> None:
        """Reconstructs each batch, while a thread entropy-decodes the next one."""
        total = sum(map(len, batches))
        finished = 0

        def report(tiles_before: int, share_of_tile: float = 0.0) -> None:
            self.progress((tiles_before + share_of_tile) / total)

        for batch, planes in zip(batches, one_ahead(self._measurements, batches), strict=True):
            header = batch[0].output.page.header
            eight_bit = header.eight_bit and not self.as_levels
            needs_conversion = not (eight_bit or self.as_levels)
            tile_progress.set(partial(report, finished))
            windows = self.reconstructor.levels(planes, eight_bit, self.consistent)
            for tile, window in zip(batch, windows, strict=True):
                page, pixels, _ = tile.output
                core = window[tile.in_window]
                pixels[tile.in_output] = to_samples(core, page.header) if needs_conversion else core
            if batch[0].output.errors:
                self._estimate_errors(batch, planes[0], windows)
            finished += len(batch)
            report(finished)


def region_shape(region: Region) -> tuple[int, int]:
    """The height and width of a region, in pixels."""
    down, across = region
    return down.stop - down.start, across.stop - across.start
