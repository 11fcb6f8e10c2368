"""A picture, or a stored page in its place, as the adaptive sensor goes through it: patch by patch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from ccs_cli.container.header import Selection
from ccs_cli.container.page import ByNetwork, Page, Plain
from ccs_cli.cores import map_on_cores
from ccs_cli.entropy import by_network, sections
from ccs_cli.entropy.by_network import LEVELS_PER_OCTAVE, CodedPatch, RoundedPatch
from ccs_cli.entropy.predictor import ROWS, Patch, patches
from ccs_cli.images.planes import Planes, in_cells, spans
from ccs_cli.operators.lattice import CELL, Lattice
from ccs_cli.sensing.faint import JPEG_BLOCK, jpeg_energies, keep_faint_detail
from ccs_cli.sensing.steps import FOR_PSNR, Scaled, Tuning, scaled
from ccs_cli.sensing.survey import Survey, sample_measurements, sample_pixels

_TILE = 448  # small enough to stay in the cache


def _shape(patch: Patch) -> tuple[int, int]:
    down, across = patch
    return down.stop - down.start, across.stop - across.start


@dataclass
class Scene:
    """`planes` is the picture. Without it, the measurements of `page` stand in, and what that lacks counts as zero."""

    page: Page
    operator: Lattice
    planes: Planes | None = None
    tuning: Tuning = FOR_PSNR
    is_small: bool = False  # whether it is sensed once and kept, and so is its own survey

    @cached_property
    def patches(self) -> list[Patch]:
        return patches(*self.page.header.cells)

    @property
    def places(self) -> np.ndarray:
        """Of each patch."""
        return ROWS * len(self.page.header.rows) * np.prod([_shape(patch) for patch in self.patches], 1)

    @cached_property
    def surveys(self) -> list[Survey]:
        """One for each patch."""

        def sample(patch: Patch) -> Survey:
            if self.is_small:
                return Survey(self._scaled(patch), np.ones(1))
            if self.planes is None:
                return sample_measurements(self._scaled(patch))
            return sample_pixels(self.planes, patch, self.operator, self.tuning)

        return map_on_cores(sample, self.patches)

    def _sense_tiles(self, patch: Patch, y: np.ndarray) -> Iterator[tuple[np.ndarray, Patch]]:
        """Fills `y`. Yields each tile's luma, and the place of its cells in the patch."""
        assert self.planes
        axes = [spans(part, size, CELL, _TILE, CELL) for part, size in zip(patch, self.page.header.cells, strict=True)]
        for lines, columns in product(*axes):
            cells = in_cells(lines.core, CELL, patch[0].start), in_cells(columns.core, CELL, patch[1].start)
            windows = self.planes.window(lines.window, columns.window, CELL)
            for plane, window in enumerate(windows):
                y[:, plane, *cells] = self.operator.sense_core(window, lines, columns)
            yield windows[0][lines.core_in_window, columns.core_in_window], cells

    def _blank(self, patch: Patch) -> np.ndarray:
        return np.zeros((ROWS, len(self.page.header.rows), *_shape(patch)), np.float32)

    def sense(self, patch: Patch) -> np.ndarray:
        """Every row of some cells, (256, planes, h, w)."""
        y = self._blank(patch)
        if self.planes is None:
            for plane, stored in enumerate(self.page.measurements(*patch)):
                y[: len(stored), plane] = stored
        else:
            for _ in self._sense_tiles(patch, y):
                pass
        return y

    def _scaled(self, patch: Patch) -> Scaled:
        if self.planes or not self.tuning.masking:
            return scaled(self.sense(patch), self.tuning)
        stored = self.page.values.step_factors(self.page.header, *patch)[1]
        return scaled(self.sense(patch), self.tuning, np.rint(LEVELS_PER_OCTAVE * np.log2(stored)).astype(np.int32))

    def scaled(self, index: int) -> Scaled:
        """A patch, ready to be rounded. A stored page keeps its map."""
        return self.surveys[index].patch if self.is_small else self._scaled(self.patches[index])

    def with_faint_detail(self, index: int, step: float, quality: float) -> Scaled:
        """The same, with finer steps where `step` would lose what a JPEG of that quality keeps."""
        y = self._blank(self.patches[index])
        per_cell = CELL // JPEG_BLOCK
        by_jpeg = np.empty((2, per_cell * y.shape[2], per_cell * y.shape[3]), np.float32)
        for luma, cells in self._sense_tiles(self.patches[index], y):
            blocks = (slice(per_cell * span.start, per_cell * span.stop) for span in cells)
            by_jpeg[:, *blocks] = jpeg_energies(luma, quality)
        return keep_faint_detail(y, self.tuning, step, by_jpeg)

    def code(self, round_patch: Callable[[int], RoundedPatch]) -> list[CodedPatch]:
        """`round_patch` takes the number of a patch."""
        return map_on_cores(lambda index: by_network.encode(round_patch(index)), range(len(self.patches)))

    def packed(self, coded: list[CodedPatch], step: float, threshold: float | None) -> Page:
        """The page of these patches. With no threshold, they hold every row."""
        header = self.page.header
        by_group = np.max([patch.rows for patch in coded] or [[1]], 0).tolist()
        rows = (max(by_group), by_group[-1], by_group[-1])[: len(header.rows)]
        taken = header.places if threshold is None else sum(patch.taken for patch in coded)
        header = replace(header, rows=rows, steps=(step,) * len(rows), selection=Selection(taken, threshold or 0.0))
        data = sections.join([self.tuning.tilt, *(patch.data for patch in coded)])
        return replace(self.page, header=header, values=ByNetwork(data))

    def plain(self, y: np.ndarray, mask: np.ndarray, threshold: float) -> Page:
        """The page of unrounded measurements, each plane up to the last row that any cell took."""
        rows = [np.flatnonzero(plane.any((1, 2)))[-1] + 1 for plane in mask.swapaxes(0, 1)]
        masks = tuple(np.ascontiguousarray(mask[:count, plane]) for plane, count in enumerate(rows))
        values = [np.where(taken, y[: len(taken), plane], np.float32(0)) for plane, taken in enumerate(masks)]
        page = self.page.with_planes(values, [0.0] * len(rows))
        selection = Selection(int(np.count_nonzero(mask)), threshold)
        return replace(page, header=replace(page.header, selection=selection), values=Plain(values, masks))
