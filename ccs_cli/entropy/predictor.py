"""Stages and patches; and the linear predictor of sizes, which is coder 2's context model and guides the decoder.

Evidence and weights are integers whose sums stay under 2**24, so float32 holds every step exactly, on any machine.
"""

from functools import cache
from importlib.resources import files
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from ccs_cli.entropy.tokens import add_neighbours

ROWS = 256
EDGES = (1, 3, 5, 8, 11, 15, 19, 24, 30, 36, 43, 51, 60, 70, 81, 93, 106, 120, 135, 152, 170, 190, 211, 233, ROWS)
STAGES = [slice(first, last) for first, last in pairwise(EDGES)]
# Luma goes alone, and Cb and Cr go together.
GROUPS = (slice(0, 1), slice(1, 3))

_PATCH_SIDE = 128  # cells
_PATCH_CELLS = _PATCH_SIDE**2

Patch = tuple[slice, slice]


def guide_rows(stage: int) -> slice:
    """The rows of luma that help to predict a stage of chroma: its own, and those of the stage before."""
    return slice(EDGES[stage - 1] if stage else 0, EDGES[stage + 1])


def groups_of(planes: int) -> tuple[slice, ...]:
    return GROUPS[: 1 + (planes > 1)]


def _even_parts(length: int, longest: int) -> list[slice]:
    count = -(-length // longest)
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]


def patches(height: int, width: int) -> list[Patch]:
    """Rectangles of cells that are coded independently, so that memory is bounded and cores can share the work."""
    down = _even_parts(height, _PATCH_CELLS // min(width, _PATCH_SIDE))
    tallest = -(-height // len(down))
    return list(product(down, _even_parts(width, _PATCH_CELLS // tallest)))


PREDICTOR_FILE = files(__package__) / "predictor.safetensors"
UNITS = 16  # of evidence in a step, at coarseness 0
_MOST_EVIDENCE = 4095
_ZERO_EVIDENCE = 4  # what a measurement that was rounded to zero counts for at most, at coarseness 0


class Predictor(NamedTuple):
    """Of luma or of chroma, with each row's power of two applied."""

    places: np.ndarray  # (3, row, earlier row): the cell itself, north + south, west + east
    guide: np.ndarray  # (row, row of luma)
    bias: np.ndarray  # (row, 1)


@cache
def predictor_of(group: int) -> Predictor:
    stored = {name: array[group] for name, array in safetensors.numpy.load(PREDICTOR_FILE.read_bytes()).items()}
    scale = np.ldexp(np.float32(1), -stored["shift"].astype(np.int32))[:, None]
    places = np.stack([stored["own"], stored["vertical"], stored["horizontal"]])
    return Predictor(places * scale, stored["guide"] * scale, stored["bias"][:, None].astype(np.float32) * scale)


def contrast(means: np.ndarray) -> np.ndarray:
    """For row 0, (..., h, w): the mean distance of each cell from its four neighbours."""
    framed = np.pad(means, [(0, 0)] * (means.ndim - 2) + [(1, 1)] * 2, "edge")
    beside = framed[..., :-2, 1:-1], framed[..., 2:, 1:-1], framed[..., 1:-1, :-2], framed[..., 1:-1, 2:]
    return np.sum([np.abs(other - means) for other in beside], 0) / 4


class Evidence:
    """What is known so far of the sizes in a patch. A unit is 2**coarseness / 16 steps.

    `means` is row 0 in steps, (planes, ..., h, w). A stage's arrays are flat, in the order (row, plane, ..., h, w).
    """

    def __init__(self, means: np.ndarray, coarseness: int) -> None:
        self.coarseness, self.units = coarseness, UNITS / 2**coarseness
        self.most_if_zero = _ZERO_EVIDENCE >> coarseness
        self.sizes = [np.zeros((ROWS, *means[planes].shape), np.float32) for planes in groups_of(len(means))]
        for sizes, planes in zip(self.sizes, groups_of(len(means)), strict=True):
            sizes[0] = self._in_units(contrast(means[planes]))

    def _in_units(self, steps: np.ndarray) -> np.ndarray:
        return np.minimum(np.rint(steps * self.units), _MOST_EVIDENCE)

    def predict(self, stage: int, group: int) -> np.ndarray:
        """The expected size of every measurement of a stage, in units."""
        rows, sizes, predictor = STAGES[stage], self.sizes[group], predictor_of(group)
        weights = predictor.places[:, rows, : rows.start].reshape(-1, rows.start)
        weighted = weights @ sizes[: rows.start].reshape(rows.start, -1)
        own, vertical, horizontal = weighted.reshape(3, *sizes[rows].shape)
        add_neighbours(own.swapaxes(-1, -2), vertical.swapaxes(-1, -2))
        add_neighbours(own, horizontal)
        rest = predictor.bias[rows]
        if group:
            luma = self.sizes[0][guide_rows(stage)]
            rest = rest + predictor.guide[rows, guide_rows(stage)] @ luma.reshape(len(luma), -1)
        by_plane = own.reshape(*own.shape[:2], -1)
        by_plane += rest[:, None]
        return own.ravel()

    def record(
        self,
        stage: int,
        group: int,
        predicted: np.ndarray,
        taken: np.ndarray | None,
        places: np.ndarray,
        values: np.ndarray,
    ) -> None:
        """`taken` lists the measurements that were, or is None for all. `places` lists those with non-zero `values`."""
        sizes, most_if_zero = self.sizes[group][STAGES[stage]].reshape(-1), self.most_if_zero
        np.rint(np.minimum(predicted, most_if_zero if taken is None else _MOST_EVIDENCE, out=sizes), out=sizes)
        if taken is not None:
            sizes[taken] = np.minimum(sizes[taken], most_if_zero)
        sizes[places] = self._in_units(np.abs(values))


def largest(predicted: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest predictions, in order. Of equal ones, the first are taken."""
    if count == 0:
        return np.empty(0, np.intp)
    least = np.partition(predicted, -count)[-count]
    chosen = predicted > least
    chosen[np.flatnonzero(predicted == least)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)


TABLES_FILE = files(__package__) / "tables.safetensors"
CLASSES = 64  # of predicted size, for luma and then for chroma; four to the octave
GAP_TABLES = 2 * CLASSES  # the first of 24, one for each octave of the mean gap between escapes
ESCAPE_TABLE = GAP_TABLES + 24  # for an escape's magnitude less one
TABLE_COUNT = ESCAPE_TABLE + 1

_CLASS_SHIFT = 21  # leaves a float32's exponent and two bits of its fraction
_FIRST_CLASS = (127 - 5) << 2  # that of 2**-5 units


@cache
def frequencies() -> np.ndarray:
    """(TABLE_COUNT, tokens)."""
    return safetensors.numpy.load(TABLES_FILE.read_bytes())["frequencies"].astype(np.int64)


@cache
def _table_of_bits(group: int, coarseness: int) -> np.ndarray:
    classes = np.arange(1 << 31 - _CLASS_SHIFT) - _FIRST_CLASS + 4 * coarseness
    return group * CLASSES + classes.clip(0, CLASSES - 1)


def tables_for(predicted: np.ndarray, group: int, coarseness: int) -> np.ndarray:
    """The table of each measurement, from its predicted size in units."""
    return _table_of_bits(group, coarseness).take(predicted.view(np.int32) >> _CLASS_SHIFT)


def class_floor(size_class: int) -> np.float32:
    """The least prediction of a class, at coarseness 0."""
    return np.int32((size_class + _FIRST_CLASS) << _CLASS_SHIFT).view(np.float32)


def gap_table(quiet: int, escapes: int) -> int:
    """For `escapes` non-zero values among `quiet` measurements."""
    return GAP_TABLES + (quiet // escapes).bit_length() - 1
