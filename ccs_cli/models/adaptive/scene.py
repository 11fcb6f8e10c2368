"""What the encoder codes: a picture that is sensed patch by patch, or a stored page that is trimmed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from ccs_cli.container import sections
from ccs_cli.container.by_stages import coder
from ccs_cli.container.by_stages.stages import ROWS, Patch, patches
from ccs_cli.container.by_stages.values import StagedValues
from ccs_cli.container.header import Selection
from ccs_cli.container.page import Page
from ccs_cli.cores import map_on_cores
from ccs_cli.images.planes import Planes, in_cells, spans
from ccs_cli.models.adaptive.survey import Survey, sample_measurements, sample_pixels
from ccs_cli.operators.lattice import CELL, Lattice

_TILE = 448  # small enough to stay in the cache


@dataclass
class Scene:
    """`planes` is the picture. Without it, the measurements of `page` stand in, and what that lacks counts as zero."""

    page: Page
    operator: Lattice
    planes: Planes | None = None

    @cached_property
    def patches(self) -> list[Patch]:
        return patches(*self.page.header.cells)

    @cached_property
    def surveys(self) -> list[Survey]:
        """One for each patch."""

        def sample(patch: Patch) -> Survey:
            if self.planes is None:
                return sample_measurements(self.sense(patch))
            return sample_pixels(self.planes, patch, self.operator)

        return map_on_cores(sample, self.patches)

    def sense(self, patch: Patch) -> np.ndarray:
        """Every row of some cells, (256, planes, h, w)."""
        header, (down, across) = self.page.header, patch
        y = np.zeros((ROWS, len(header.rows), down.stop - down.start, across.stop - across.start), np.float32)
        if self.planes is None:
            for plane, stored in enumerate(self.page.measurements(down, across)):
                y[: len(stored), plane] = stored
            return y
        axes = [spans(part, size, CELL, _TILE, CELL) for part, size in zip(patch, header.cells, strict=True)]
        for lines, columns in product(*axes):
            cells = in_cells(lines.core, CELL, down.start), in_cells(columns.core, CELL, across.start)
            for plane, window in enumerate(self.planes.window(lines.window, columns.window, CELL)):
                y[:, plane, *cells] = self.operator.sense_core(window, lines, columns)
        return y

    def code(self, draft_of: Callable[[int, np.ndarray], coder.Draft]) -> list[coder.CodedPatch]:
        """`draft_of` takes the number of a patch, and its measurements."""

        def code_one(index: int) -> coder.CodedPatch:
            return coder.encode(draft_of(index, self.sense(self.patches[index])))

        return map_on_cores(code_one, range(len(self.patches)))

    def packed(self, coded: list[coder.CodedPatch], step: float, threshold: float | None) -> Page:
        """The page of these patches. With no threshold, they hold every row."""
        header = self.page.header
        by_group = np.max([patch.rows for patch in coded], 0).tolist()
        rows = (max(by_group), by_group[-1], by_group[-1])[: len(header.rows)]
        taken = header.places if threshold is None else sum(patch.taken for patch in coded)
        header = replace(header, rows=rows, steps=(step,) * len(rows), selection=Selection(taken, threshold or 0.0))
        staged = StagedValues(sections.join(patch.data for patch in coded), header)
        return replace(self.page, header=header, values=(), taken=(), staged=staged)

    def plain(self, y: np.ndarray, mask: np.ndarray, threshold: float) -> Page:
        """The page of unrounded measurements, each plane up to the last row that any cell took."""
        rows = [np.flatnonzero(plane.any((1, 2)))[-1] + 1 for plane in mask.swapaxes(0, 1)]
        masks = tuple(np.ascontiguousarray(mask[:count, plane]) for plane, count in enumerate(rows))
        values = [np.where(taken, y[: len(taken), plane], np.float32(0)) for plane, taken in enumerate(masks)]
        page = self.page.with_values(values, [0.0] * len(rows))
        selection = Selection(int(np.count_nonzero(mask)), threshold)
        return replace(page, header=replace(page.header, selection=selection), taken=masks)
