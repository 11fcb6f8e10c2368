"""What the adaptive sensor looks at, patch by patch: a picture, or a stored page to be trimmed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from ccs_cli.container.header import Selection
from ccs_cli.container.page import ByNetwork, Page, Plain
from ccs_cli.cores import map_on_cores
from ccs_cli.entropy import sections
from ccs_cli.entropy.by_network import LEVELS_PER_OCTAVE, CodedPatch
from ccs_cli.entropy.predictor import ROWS, Patch, patch_shape, patches
from ccs_cli.images.planes import Planes, in_cells, spans
from ccs_cli.operators.lattice import CELL, Lattice
from ccs_cli.sensing.faint import JPEG_BLOCK, jpeg_energies, keep_faint_detail
from ccs_cli.sensing.steps import FOR_PSNR, Scaled, Tuning, scaled
from ccs_cli.sensing.survey import Survey, survey_measurements, survey_pixels

_TILE_SIDE = 448  # pixels that are sensed at one time; few enough to stay in the processor's cache


@dataclass(eq=False)
class Scene:
    """The source of one page's measurements. Methods that take an `index` mean that of a patch."""

    page: Page  # gives the header, and all else that the new page keeps
    operator: Lattice
    # The picture. Without it, the measurements of `page` stand in, and what it lacks counts as 0.
    planes: Planes | None = None
    tuning: Tuning = FOR_PSNR
    is_small: bool = False  # whether it is sensed once and kept whole, as its own survey

    @cached_property
    def patches(self) -> list[Patch]:
        """The cells of each patch, in the order of the file."""
        return patches(*self.page.header.cells)

    @property
    def places(self) -> np.ndarray:
        """How many measurements each patch has, with every row."""
        cells = np.prod([patch_shape(patch) for patch in self.patches], 1)
        return ROWS * len(self.page.header.rows) * cells

    @cached_property
    def surveys(self) -> list[Survey]:
        """A survey of each patch."""

        def survey(patch: Patch) -> Survey:
            if self.is_small:
                return Survey(self._sense_scaled(patch), np.ones(1))
            if self.planes is None:
                return survey_measurements(self._sense_scaled(patch))
            return survey_pixels(self.planes, patch, self.operator, self.tuning)

        return map_on_cores(survey, self.patches)

    def sense(
        self, patch: Patch, on_tile: Callable[[np.ndarray, Patch], None] | None = None
    ) -> np.ndarray:
        """Every row of some cells, (256, planes, h, w).

        `on_tile` is given the luma of each tile of a picture, and the tile's cells in the patch.
        """
        y = np.zeros((ROWS, len(self.page.header.rows), *patch_shape(patch)), np.float32)
        if self.planes is None:
            for plane, stored in enumerate(self.page.measurements(*patch)):
                y[: len(stored), plane] = stored
            return y
        axes = zip(patch, self.page.header.cells, strict=True)
        tiles = product(*(spans(part, cells, CELL, _TILE_SIDE, CELL) for part, cells in axes))
        for down, across in tiles:
            lines = in_cells(down.core, CELL, patch[0].start)
            columns = in_cells(across.core, CELL, patch[1].start)
            windows = self.planes.window(down.window, across.window, CELL)
            for plane, window in enumerate(windows):
                y[:, plane, lines, columns] = self.operator.sense_core(window, down, across)
            if on_tile:
                on_tile(windows[0][down.core_in_window, across.core_in_window], (lines, columns))
        return y

    def _sense_scaled(self, patch: Patch) -> Scaled:
        """Senses a patch, and divides it by the factors that the tuning gives the steps."""
        if self.planes or not self.tuning.masking:
            return scaled(self.sense(patch), self.tuning)
        # A stored page keeps the step levels that it has.
        _, cell_factors = self.page.values.step_factors(self.page.header, *patch)
        levels = np.rint(LEVELS_PER_OCTAVE * np.log2(cell_factors)).astype(np.int32)
        return scaled(self.sense(patch), self.tuning, levels)

    def scaled(self, index: int) -> Scaled:
        """Every row of a patch, scaled so that one step rounds them all."""
        if self.is_small:
            return self.surveys[index].patch
        return self._sense_scaled(self.patches[index])

    def with_faint_detail(self, index: int, step: float, quality: float) -> Scaled:
        """As `scaled`, with finer steps where `step` would lose what a JPEG would keep."""
        patch, per_cell = self.patches[index], CELL // JPEG_BLOCK
        by_jpeg = np.empty((2, *(per_cell * side for side in patch_shape(patch))), np.float32)

        def try_jpeg(luma: np.ndarray, cells: Patch) -> None:
            blocks = (slice(per_cell * span.start, per_cell * span.stop) for span in cells)
            by_jpeg[:, *blocks] = jpeg_energies(luma, quality)

        return keep_faint_detail(self.sense(patch, try_jpeg), self.tuning, step, by_jpeg)

    def packed(self, coded: list[CodedPatch], step: float, threshold: float | None) -> Page:
        """The page that holds these patches. With no `threshold`, they have every row.

        With no patches at all, it serves to measure the overhead of a page.
        """
        header = self.page.header
        by_group = np.max([patch.rows for patch in coded] or [[1]], 0).tolist()
        # Chroma is predicted from luma, so luma has at least as many rows.
        rows = (max(by_group), by_group[-1], by_group[-1])[: len(header.rows)]
        taken = header.places if threshold is None else sum(patch.taken for patch in coded)
        selection = Selection(taken, threshold or 0.0)
        header = replace(header, rows=rows, steps=(step,) * len(rows), selection=selection)
        data = sections.join([self.tuning.tilt, *(patch.data for patch in coded)])
        return replace(self.page, header=header, values=ByNetwork(data))

    def plain(self, y: np.ndarray, mask: np.ndarray, threshold: float) -> Page:
        """The page that holds the measurements under `mask`, unrounded."""
        masks, values = [], []
        for plane, taken in enumerate(mask.swapaxes(0, 1)):
            rows = np.flatnonzero(taken.any((1, 2)))[-1] + 1  # up to the last that any cell took
            masks.append(np.ascontiguousarray(taken[:rows]))
            values.append(np.where(masks[-1], y[:rows, plane], np.float32(0)))
        page = self.page.with_planes(values, [0.0] * len(values))
        header = replace(page.header, selection=Selection(int(np.count_nonzero(mask)), threshold))
        return replace(page, header=header, values=Plain(values, tuple(masks)))
