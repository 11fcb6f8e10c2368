"""One page of a .ccs file, once read, and the forms in which it can hold its measurements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ccs_cli.container.header import Header
from ccs_cli.cores import map_on_cores
from ccs_cli.entropy import by_network, by_rows, by_segments, by_stages, sections
from ccs_cli.entropy.predictor import ROWS, Patch, patch_shape, patches
from ccs_cli.errors import FormatError
from ccs_cli.images.picture import Appearance
from ccs_cli.images.ranges import Aside

_ALL_TAKEN = np.ones((1, 1, 1), bool)  # a mask that broadcasts to any measurements
_EVERYWHERE = slice(0, np.iinfo(np.intp).max)  # all cells, down or across
# The measurements of a rectangle of cells. For each plane, it holds a float32 array (rows, h, w) in
# grey levels, and a mask of those that were taken, which broadcasts to that array.
Window = list[tuple[np.ndarray, np.ndarray]]


def _within(header: Header, down: slice, across: slice) -> list[slice]:
    """The spans of cells, cut to the page and with explicit ends."""
    height, width = header.cells
    return [slice(*down.indices(height)), slice(*across.indices(width))]


def _cell_counts(header: Header, down: slice, across: slice) -> list[int]:
    """The number of the page's cells in each span."""
    return [span.stop - span.start for span in _within(header, down, across)]


class Values(ABC):
    """The measurements of a page, in the form in which it stores them.

    Coded measurements are decoded only when needed. `down` and `across` are spans of cells.
    """

    coder = 0  # the number by which a file names their entropy coder; 0 for none

    def __init__(self, coded: bytes | None = None) -> None:
        self.coded = coded

    @abstractmethod
    def window(self, header: Header, down: slice, across: slice) -> Window:
        """The measurements of a rectangle of cells."""

    def prepare(self, header: Header, down: slice, across: slice) -> None:  # noqa: B027
        """Decodes ahead all the cells that windows will ask for, so that cores share the work."""

    def step_factors(
        self, header: Header, down: slice, across: slice
    ) -> tuple[np.ndarray, np.ndarray]:
        """What the page's step is multiplied by: by row and plane, (256, 3), and by cell, (h, w).

        Both are 1 unless a coder says otherwise.
        """
        return by_network.row_factors(b""), np.ones(_cell_counts(header, down, across), np.float32)

    def first_rows(self, count: int) -> "Values":
        """Values that may lack the rows from `count` on, if the coder can skip those."""
        return self

    def pack(self, header: Header) -> bytes:
        """The entropy-coded bytes of the measurements."""
        assert self.coded is not None
        return self.coded


class Plain(Values):
    """Measurements that are not rounded: a float32 array for each plane, and masks if adaptive."""

    def __init__(self, planes: Sequence[np.ndarray], masks: Sequence[np.ndarray] = ()) -> None:
        self.planes = planes
        self.masks = masks

    def window(self, header: Header, down: slice, across: slice) -> Window:
        masks = [mask[:, down, across] for mask in self.masks] or [_ALL_TAKEN] * len(self.planes)
        ys = [plane[:, down, across].copy() for plane in self.planes]
        return list(zip(ys, masks, strict=True))


class ByRows(Values):
    """Fixed sensing of many cells: an int32 array (rows, h, w) for each plane, in steps."""

    coder = 1

    def __init__(self, coded: bytes | None = None, planes: Sequence[np.ndarray] = ()) -> None:
        self.coded = coded
        self._planes = planes

    def planes(self, header: Header) -> Sequence[np.ndarray]:
        """The measurements in steps. They are decoded on the first call."""
        if not self._planes:
            coded = self.pack(header)
            self._planes = by_rows.decode(coded, header.rows, header.cells, header.grid.ordered)
        return self._planes

    def window(self, header: Header, down: slice, across: slice) -> Window:
        return [
            (np.multiply(plane[:, down, across], step, dtype=np.float32), _ALL_TAKEN)
            for plane, step in zip(self.planes(header), header.steps, strict=True)
        ]

    def pack(self, header: Header) -> bytes:
        if self.coded is None:
            analysis = by_rows.analyse(self._planes, header.grid.ordered)
            self.coded = by_rows.encode(analysis, header.grid.ordered, by_rows.QUICK)
        return self.coded


class BySegments(ByRows):
    """Fixed sensing of a whole scene, whose measurements are one long vector for each plane."""

    coder = 3

    def planes(self, header: Header) -> Sequence[np.ndarray]:
        if not self._planes:
            if not header.grid.covers_scene:
                raise FormatError("the header's grid does not fit its entropy coder")
            vectors = by_segments.decode(self.pack(header), header.rows)
            self._planes = [vector[:, None, None] for vector in vectors]
        return self._planes

    def pack(self, header: Header) -> bytes:
        if self.coded is None:
            vectors = [plane.ravel() for plane in self._planes]
            self.coded = by_segments.encode(by_segments.analyse(vectors))
        return self.coded


def _overlap(first: slice, second: slice) -> tuple[slice, slice] | None:
    """What two spans share, counted from the start of each; or None if they share nothing."""
    start, stop = max(first.start, second.start), min(first.stop, second.stop)
    if start >= stop:
        return None
    in_first = slice(start - first.start, stop - first.start)
    return in_first, slice(start - second.start, stop - second.start)


class ByStages(Values):
    """Adaptive sensing: patches that are coded apart, each with the measurements chosen in it.

    With `most_rows`, only the stages that end within so many rows are decoded.
    """

    coder = 2

    def __init__(self, coded: bytes | None = None, most_rows: int = ROWS) -> None:
        self.coded = coded
        self._most_rows = most_rows
        self._patches: dict[int, by_stages.DecodedPatch] = {}

    def decoded(
        self, header: Header, down: slice = _EVERYWHERE, across: slice = _EVERYWHERE
    ) -> Sequence[tuple[Patch, by_stages.DecodedPatch]]:
        """The place and contents of each patch that holds any of the cells. Each decodes once."""
        places = patches(*header.cells)
        spans = down, across
        wanted = [index for index, place in enumerate(places) if all(map(_overlap, place, spans))]
        if missing := [index for index in wanted if index not in self._patches]:
            self._decode(header, places, missing)
        return [(places[index], self._patches[index]) for index in wanted]

    def prepare(self, header: Header, down: slice, across: slice) -> None:
        self.decoded(header, down, across)

    def _sections(self, header: Header, count: int) -> list[bytes]:
        """The coded bytes of each of the page's `count` patches."""
        return sections.split(self.pack(header), count)

    def _decode_patch(
        self, data: bytes, header: Header, cells: tuple[int, int]
    ) -> by_stages.DecodedPatch:
        """Decodes one patch, which has so many `cells` down and across."""
        return by_stages.decode(data, len(header.rows), cells, header.every_row, self._most_rows)

    def _decode(self, header: Header, places: Sequence[Patch], missing: Sequence[int]) -> None:
        """Decodes and keeps the patches whose indices are `missing`, on all cores."""
        coded = self._sections(header, len(places))

        def decode_one(index: int) -> by_stages.DecodedPatch:
            return self._decode_patch(coded[index], header, patch_shape(places[index]))

        fresh = dict(zip(missing, map_on_cores(decode_one, missing), strict=True))
        decoded = (self._patches | fresh).values()
        can_count = len(decoded) == len(places) and not header.every_row
        miscounted = can_count and sum(patch.taken for patch in decoded) != header.taken
        # A patch has the values of luma, and perhaps of chroma, from row 1 on.
        declared = header.rows[0], min(header.rows[-2:])
        pairs = (pair for patch in decoded for pair in zip(patch.values, declared, strict=False))
        if miscounted or any(1 + len(values) > rows for values, rows in pairs):
            raise FormatError("damaged: the coded measurements do not fit the header")
        self._patches.update(fresh)

    def first_rows(self, count: int) -> "ByStages":
        """Values that decode only the stages that end within the first `count` rows."""
        return type(self)(self.coded, count)

    def _parts(
        self, header: Header, down: slice, across: slice
    ) -> Iterator[tuple[by_stages.DecodedPatch, Any, Any]]:
        """Each patch that overlaps a window, with the overlap's index in the window and patch."""
        down, across = _within(header, down, across)
        for (patch_down, patch_across), patch in self.decoded(header, down, across):
            lines, columns = _overlap(down, patch_down), _overlap(across, patch_across)
            assert lines and columns
            yield patch, np.s_[..., lines[0], columns[0]], np.s_[..., lines[1], columns[1]]

    def window(self, header: Header, down: slice, across: slice) -> Window:
        cells = _cell_counts(header, down, across)
        ys = [np.zeros((rows, *cells), np.float32) for rows in header.rows]
        masks = [_ALL_TAKEN if header.every_row else np.zeros(y.shape, bool) for y in ys]
        by_row, by_cell = self.step_factors(header, down, across)
        steps = np.float32(header.steps[0]) * by_row.T
        for patch, in_window, in_patch in self._parts(header, down, across):
            planes = [values for group in patch.values for values in group[in_patch].swapaxes(0, 1)]
            by_plane = zip(ys, masks, steps, patch.means, planes, strict=False)
            for y, mask, step, means, values in by_plane:
                # Row 0 holds the cells' means, which are coded apart and have a step of their own.
                rows = slice(1, 1 + len(values))
                y[0][in_window] = means[in_patch] * by_stages.mean_step(float(step[0]))
                if not header.every_row:
                    mask[0][in_window] = True
                    # The lowest integer marks a measurement that was not taken.
                    mask[rows][in_window] = values != np.iinfo(values.dtype).min
                    values = values * mask[rows][in_window]
                np.multiply(values, step[rows, None, None], out=y[rows][in_window])
                if patch.levels is not None:  # each cell has a step of its own
                    y[rows][in_window] *= by_cell[in_window]
        return list(zip(ys, masks, strict=True))


class ByNetwork(ByStages):
    """Adaptive sensing whose patches are coded by a network. Steps may differ by row and cell."""

    coder = 4

    @cached_property
    def tilt(self) -> bytes:
        """The bytes that code each row's factor of the step. They are empty if all are 1."""
        assert self.coded is not None
        return sections.split(self.coded, 1, rest=True)[0]

    def _sections(self, header: Header, count: int) -> list[bytes]:
        if self.tilt and not header.every_row:
            raise FormatError("damaged: only a page with every row has a step for each")
        return super()._sections(header, 1 + count)[1:]

    def _decode_patch(
        self, data: bytes, header: Header, cells: tuple[int, int]
    ) -> by_stages.DecodedPatch:
        planes = len(header.rows)
        has_tilt = bool(self.tilt)
        return by_network.decode(data, planes, cells, header.every_row, self._most_rows, has_tilt)

    def step_factors(
        self, header: Header, down: slice, across: slice
    ) -> tuple[np.ndarray, np.ndarray]:
        by_cell = super().step_factors(header, down, across)[1]
        for patch, in_window, in_patch in self._parts(header, down, across):
            if patch.levels is not None:
                by_cell[in_window] = by_network.cell_factors(patch.levels[in_patch])
        return by_network.row_factors(self.tilt), by_cell


# The forms of packed measurements, by the number that a page gives for its coder.
CODERS: dict[int, type[Values]] = {
    kind.coder: kind for kind in (ByRows, ByStages, BySegments, ByNetwork)
}


@dataclass(frozen=True, eq=False)
class Page:
    """One page of a file: its header, its measurements, and what is stored exactly beside them."""

    header: Header
    values: Values
    alpha: np.ndarray | None = None
    appearance: Appearance = field(default_factory=Appearance)
    aside: Aside | None = None  # samples such as outliers and no-data

    def window(self, down: slice = slice(None), across: slice = slice(None)) -> Window:
        """The measurements of a rectangle of cells, by default of all, with their masks."""
        return self.values.window(self.header, down, across)

    def measurements(
        self, down: slice = slice(None), across: slice = slice(None)
    ) -> list[np.ndarray]:
        """Float32 measurements of each plane in grey levels, optionally of some cells only."""
        return [y for y, _ in self.window(down, across)]

    def with_planes(
        self, planes: Sequence[np.ndarray], steps: Sequence[float], coded: bytes | None = None
    ) -> "Page":
        """The same page with other measurements of fixed sensing, (rows, h, w) for each plane.

        They are in whole steps, or in grey levels if `steps` are 0. `coded` is their bytes.
        """
        rows = tuple(map(len, planes))
        header = replace(self.header, rows=rows, steps=tuple(steps), selection=None)
        packed = BySegments if header.grid.covers_scene else ByRows
        values = Plain(planes) if header.plain else packed(coded, planes)
        return replace(self, header=header, values=values)

    @property
    def planes(self) -> Sequence[np.ndarray]:
        """The arrays that hold the measurements, as `with_planes` takes them."""
        if isinstance(self.values, ByRows):
            return self.values.planes(self.header)
        if not isinstance(self.values, Plain):
            raise FormatError("the header's rows do not fit its entropy coder")
        return self.values.planes

    @property
    def density(self) -> np.ndarray:
        """The sampling ratio of each cell, (h, w). If every row was taken, zeros do not count."""
        header = self.header
        counted = (y != 0 if header.every_row else taken for y, taken in self.window())
        shapes = ((rows, *header.cells) for rows in header.rows)
        counts = [mask.sum(0) for mask in map(np.broadcast_to, counted, shapes)]
        return np.mean(counts, 0) / header.grid.cell_area(header.height, header.width)
