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
from ccs_cli.entropy.predictor import ROWS, Patch, patches
from ccs_cli.errors import FormatError
from ccs_cli.images.picture import Appearance
from ccs_cli.images.ranges import Aside

_ALL = np.ones((1, 1, 1), bool)
_EVERYWHERE = slice(0, np.iinfo(np.intp).max)
# For each plane: float32 measurements (rows, h, w) in grey levels, and a mask of those taken that broadcasts to them.
Window = list[tuple[np.ndarray, np.ndarray]]


def _within(header: Header, down: slice, across: slice) -> list[slice]:
    return [slice(*span.indices(size)) for span, size in zip((down, across), header.cells, strict=True)]


def _shape(header: Header, down: slice, across: slice) -> list[int]:
    return [span.stop - span.start for span in _within(header, down, across)]


class Values(ABC):
    """The measurements of a page, as it stores them. Those that were read coded stay so until they are needed."""

    coder = 0  # the number by which a file names their entropy coder; 0 for none

    def __init__(self, coded: bytes | None = None) -> None:
        self.coded = coded

    @abstractmethod
    def window(self, header: Header, down: slice, across: slice) -> Window:
        """The measurements of some cells."""

    def prepare(self, header: Header, down: slice, across: slice) -> None:  # noqa: B027
        """Told of all the cells that windows will ask for, so that cores can share their decoding."""

    def step_factors(self, header: Header, down: slice, across: slice) -> tuple[np.ndarray, np.ndarray]:
        """Of a page with every row, what multiplies its step: by row and plane, (256, 3), and by cell, (h, w)."""
        return by_network.row_factors(b""), np.ones(_shape(header, down, across), np.float32)

    def first_rows(self, count: int) -> "Values":
        """Values that may lack the rows from `count` on, if the coder can skip those."""
        return self

    def pack(self, header: Header) -> bytes:
        """Their entropy-coded bytes."""
        assert self.coded is not None
        return self.coded


class Plain(Values):
    """A float32 array for each plane, and if the measurements were chosen, a mask for each."""

    def __init__(self, planes: Sequence[np.ndarray], masks: Sequence[np.ndarray] = ()) -> None:
        self.planes, self.masks = planes, masks

    def window(self, header: Header, down: slice, across: slice) -> Window:
        masks = [mask[:, down, across] for mask in self.masks] or [_ALL] * len(self.planes)
        return [(plane[:, down, across].copy(), mask) for plane, mask in zip(self.planes, masks, strict=True)]


class ByRows(Values):
    """An int32 array for each plane, in steps."""

    coder = 1

    def __init__(self, coded: bytes | None = None, planes: Sequence[np.ndarray] = ()) -> None:
        self.coded, self._planes = coded, planes

    def planes(self, header: Header) -> Sequence[np.ndarray]:
        if not self._planes:
            self._planes = by_rows.decode(self.pack(header), header.rows, header.cells, header.grid.ordered)
        return self._planes

    def window(self, header: Header, down: slice, across: slice) -> Window:
        planes = zip(self.planes(header), header.steps, strict=True)
        return [(np.multiply(plane[:, down, across], step, dtype=np.float32), _ALL) for plane, step in planes]

    def pack(self, header: Header) -> bytes:
        if self.coded is None:
            ordered = header.grid.ordered
            self.coded = by_rows.encode(by_rows.analyse(self._planes, ordered), ordered, by_rows.QUICK)
        return self.coded


class BySegments(ByRows):
    """The same for a whole scene, whose measurements are one long vector."""

    coder = 3

    def planes(self, header: Header) -> Sequence[np.ndarray]:
        if not self._planes:
            if header.grid.stride:
                raise FormatError("the header's grid does not fit its entropy coder")
            vectors = by_segments.decode(self.pack(header), header.rows)
            self._planes = [vector[:, None, None] for vector in vectors]
        return self._planes

    def pack(self, header: Header) -> bytes:
        if self.coded is None:
            self.coded = by_segments.encode(by_segments.analyse([plane.ravel() for plane in self._planes]))
        return self.coded


def _overlap(first: slice, second: slice) -> tuple[slice, slice] | None:
    """What two spans share, as a part of each."""
    start, stop = max(first.start, second.start), min(first.stop, second.stop)
    if start >= stop:
        return None
    return slice(start - first.start, stop - first.start), slice(start - second.start, stop - second.start)


class ByStages(Values):
    """Patches that are coded apart, each with the measurements that were chosen in it."""

    coder = 2

    def __init__(self, coded: bytes | None = None, most_rows: int = ROWS) -> None:
        self.coded, self._most_rows = coded, most_rows
        self._patches: dict[int, by_stages.DecodedPatch] = {}

    def decoded(
        self, header: Header, down: slice = _EVERYWHERE, across: slice = _EVERYWHERE
    ) -> Sequence[tuple[Patch, by_stages.DecodedPatch]]:
        """The patches that hold some cells. No other is decoded, and none twice."""
        places = patches(*header.cells)
        wanted = [index for index, place in enumerate(places) if all(map(_overlap, place, (down, across)))]
        if missing := [index for index in wanted if index not in self._patches]:
            self._decode(header, places, missing)
        return [(places[index], self._patches[index]) for index in wanted]

    def prepare(self, header: Header, down: slice, across: slice) -> None:
        self.decoded(header, down, across)

    def _sections(self, header: Header, count: int) -> list[bytes]:
        return sections.split(self.pack(header), count)

    def _decode_patch(self, data: bytes, header: Header, cells: tuple[int, int]) -> by_stages.DecodedPatch:
        return by_stages.decode(data, len(header.rows), cells, header.every_row, self._most_rows)

    def _decode(self, header: Header, places: Sequence[Patch], missing: Sequence[int]) -> None:
        coded = self._sections(header, len(places))

        def decode_one(index: int) -> by_stages.DecodedPatch:
            down, across = places[index]
            cells = down.stop - down.start, across.stop - across.start
            return self._decode_patch(coded[index], header, cells)

        fresh = dict(zip(missing, map_on_cores(decode_one, missing), strict=True))
        decoded = (self._patches | fresh).values()
        counted = (
            header.every_row or len(decoded) < len(places) or sum(patch.taken for patch in decoded) == header.taken
        )
        most_rows = header.rows[0], min(header.rows[-2:])  # of luma and of chroma
        overfull = any(
            len(group) >= most for patch in decoded for group, most in zip(patch.values, most_rows, strict=False)
        )
        if overfull or not counted:
            raise FormatError("damaged: the coded measurements do not fit the header")
        self._patches.update(fresh)

    def first_rows(self, count: int) -> "ByStages":
        """A stage that ends after `count` is left out whole."""
        return type(self)(self.coded, count)

    def _parts(self, header: Header, down: slice, across: slice) -> Iterator[tuple[by_stages.DecodedPatch, Any, Any]]:
        """Each patch that holds some of the cells, with their index in the window and in the patch."""
        down, across = _within(header, down, across)
        for (patch_down, patch_across), patch in self.decoded(header, down, across):
            lines, columns = _overlap(down, patch_down), _overlap(across, patch_across)
            assert lines and columns
            yield patch, np.s_[..., lines[0], columns[0]], np.s_[..., lines[1], columns[1]]

    def window(self, header: Header, down: slice, across: slice) -> Window:
        ys = [np.zeros((rows, *_shape(header, down, across)), np.float32) for rows in header.rows]
        masks = [_ALL if header.every_row else np.zeros(y.shape, bool) for y in ys]
        by_row, by_cell = self.step_factors(header, down, across)
        steps = np.float32(header.steps[0]) * by_row.T
        for patch, here, there in self._parts(header, down, across):
            planes = [values for group in patch.values for values in group[there].swapaxes(0, 1)]
            for y, mask, step, means, values in zip(ys, masks, steps, patch.means, planes, strict=False):
                rows = slice(1, 1 + len(values))
                y[0][here] = means[there] * by_stages.mean_step(float(step[0]))
                if not header.every_row:
                    mask[0][here], mask[rows][here] = True, values != np.iinfo(values.dtype).min
                    values = values * mask[rows][here]
                np.multiply(values, step[rows, None, None], out=y[rows][here])
                if patch.levels is not None:
                    y[rows][here] *= by_cell[here]
        return list(zip(ys, masks, strict=True))


class ByNetwork(ByStages):
    """The same, after a section with the steps of the rows. A patch may have a map of steps by cell."""

    coder = 4

    @cached_property
    def tilt(self) -> bytes:
        assert self.coded is not None
        return sections.split(self.coded, 1, rest=True)[0]

    def _sections(self, header: Header, count: int) -> list[bytes]:
        if self.tilt and not header.every_row:
            raise FormatError("damaged: only a page with every row has a step for each")
        return super()._sections(header, 1 + count)[1:]

    def _decode_patch(self, data: bytes, header: Header, cells: tuple[int, int]) -> by_stages.DecodedPatch:
        return by_network.decode(data, len(header.rows), cells, header.every_row, self._most_rows, bool(self.tilt))

    def step_factors(self, header: Header, down: slice, across: slice) -> tuple[np.ndarray, np.ndarray]:
        by_cell = super().step_factors(header, down, across)[1]
        for patch, here, there in self._parts(header, down, across):
            if patch.levels is not None:
                by_cell[here] = by_network.cell_factors(patch.levels[there])
        return by_network.row_factors(self.tilt), by_cell


CODERS: dict[int, type[Values]] = {kind.coder: kind for kind in (ByRows, ByStages, BySegments, ByNetwork)}


@dataclass(frozen=True, eq=False)
class Page:
    header: Header
    values: Values
    alpha: np.ndarray | None = None
    appearance: Appearance = field(default_factory=Appearance)
    aside: Aside | None = None

    def window(self, down: slice = slice(None), across: slice = slice(None)) -> Window:
        return self.values.window(self.header, down, across)

    def measurements(self, down: slice = slice(None), across: slice = slice(None)) -> list[np.ndarray]:
        """Float32 measurements of each plane in grey levels, optionally of some cells only."""
        return [y for y, _ in self.window(down, across)]

    def with_planes(self, planes: Sequence[np.ndarray], steps: Sequence[float], coded: bytes | None = None) -> "Page":
        """The same picture with the same rows in every cell: in whole steps, or in grey levels if those are 0."""
        header = replace(self.header, rows=tuple(map(len, planes)), steps=tuple(steps), selection=None)
        packed = ByRows if header.grid.stride else BySegments
        return replace(self, header=header, values=packed(coded, planes) if any(steps) else Plain(planes))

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
        """(h, w): each cell's measurements over its samples. Where every row is taken, the non-zero ones count."""
        masks = [y != 0 if self.header.every_row else np.broadcast_to(taken, y.shape) for y, taken in self.window()]
        return np.sum([mask.sum(0) for mask in masks], 0) / (
            len(masks) * self.header.grid.cell_area(self.header.height, self.header.width)
        )
