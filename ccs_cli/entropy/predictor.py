"""The layout of an adaptive page, in stages and patches; and the linear predictor of magnitudes.

The predictor is the context model of coder 2: it predicts a measurement's magnitude from those that
were coded before it. It also lets the encoder plan a budget, and tells the decoder what to expect.
It reads *evidence*: for each earlier measurement, an integer that says how large it was, or if it
was not taken, how large it was expected to be.

Evidence and weights are integers whose sums stay under 2**24, so float32 computes them exactly, on
any machine. All constants here are set by formats/adaptive.md.
"""

from functools import cache
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from ccs_cli.entropy import stored_tensors
from ccs_cli.entropy.tokens import add_neighbours, neighbours

ROWS = 256  # of the lattice
# The first row of each stage, and then the end of the last. Row 0 comes before all stages.
EDGES = (
    *(1, 3, 5, 8, 11, 15, 19, 24, 30, 36, 43, 51, 60),
    *(70, 81, 93, 106, 120, 135, 152, 170, 190, 211, 233, ROWS),
)
STAGES = [slice(first, last) for first, last in pairwise(EDGES)]  # the rows of each stage
# The planes of each *group*. In each stage, luma is coded first, and then Cb and Cr together.
GROUPS = (slice(0, 1), slice(1, 3))

_PATCH_SIDE = 128  # cells along the side of a square patch of the largest size
_PATCH_CELLS = _PATCH_SIDE**2  # the most cells in a patch of any shape

Patch = tuple[slice, slice]  # a rectangle of cells: down, and across

EVIDENCE_PER_STEP = 16  # the evidence that a magnitude of one step leaves, at coarseness 0
_MAX_EVIDENCE = 4095  # keeps the predictor's sums under 2**24
_MAX_ZERO_EVIDENCE = 4  # the most that a measurement leaves if it was rounded to 0, at coarseness 0

# Coder 2's tables: one for each *class* of predicted magnitude in luma, the same for chroma, then
# those for escapes.
CLASSES = 64  # four to the octave
GAP_OCTAVES = 24  # gaps between escapes have a table for each octave of their mean
GAP_TABLES = 2 * CLASSES  # the first of those
TABLE_COUNT = GAP_TABLES + GAP_OCTAVES + 1  # the last table is for the magnitudes of escapes
# A class is read from the bits of the float32 prediction: its exponent, and two bits more.
_CLASS_SHIFT = 21
_FIRST_CLASS = (127 - 5) << 2  # those bits for a prediction of 2**-5, which is class 0


def guide_rows(stage: int) -> slice:
    """The rows of luma that help to predict a stage of chroma: that stage's, and the one before."""
    return slice(EDGES[stage - 1] if stage else 0, EDGES[stage + 1])


def groups_of(planes: int) -> tuple[slice, ...]:
    """The GROUPS that a page with 1 or 3 planes has."""
    return GROUPS[: 1 + (planes > 1)]


def _even_parts(length: int, longest: int) -> list[slice]:
    """Cuts a length into the fewest nearly equal parts that are no longer than `longest`."""
    count = -(-length // longest)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def patches(height: int, width: int) -> list[Patch]:
    """Cuts height × width cells into patches, which bounds memory and lets cores share the work."""
    down = _even_parts(height, _PATCH_CELLS // min(width, _PATCH_SIDE))
    tallest = -(-height // len(down))
    return list(product(down, _even_parts(width, _PATCH_CELLS // tallest)))


def patch_shape(patch: Patch) -> tuple[int, int]:
    """The height and width of a patch, in cells."""
    down, across = patch
    return down.stop - down.start, across.stop - across.start


def largest(predicted: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest predictions, rising. Of equal ones, the first win."""
    if count == 0:
        return np.empty(0, np.intp)
    least = np.partition(predicted, -count)[-count]
    chosen = predicted > least
    chosen[np.flatnonzero(predicted == least)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)


class Predictor(NamedTuple):
    """The weights that predict each row's magnitude, for luma or for chroma."""

    nearby: np.ndarray  # (3, row, earlier row): for the cell itself, north + south, west + east
    guide: np.ndarray  # (row, row of luma); only chroma uses it
    bias: np.ndarray  # (row, 1)


@cache
def predictor_of(group: int) -> Predictor:
    """The stored weights of a group, with each row divided by its stored power of two."""
    stored = {name: array[group] for name, array in stored_tensors("predictor").items()}
    scale = np.ldexp(np.float32(1), -stored["shift"].astype(np.int32))[:, None]
    nearby = np.stack([stored["own"], stored["vertical"], stored["horizontal"]])
    bias = stored["bias"][:, None].astype(np.float32)
    return Predictor(nearby * scale, stored["guide"] * scale, bias * scale)


def contrast(means: np.ndarray) -> np.ndarray:
    """For row 0, (..., h, w): the mean distance of each cell from its four neighbours."""
    return np.sum([np.abs(other - means) for other in neighbours(means)], 0) / 4


class Evidence:
    """Coder 2's context model: the evidence left so far in a patch, and predictions from it.

    `means` is row 0 in steps, (planes, h, w).
    One unit of evidence is 2**coarseness / EVIDENCE_PER_STEP steps.
    The arrays of a stage are flat, in the order (row, plane, h, w).
    """

    def __init__(self, means: np.ndarray, coarseness: int) -> None:
        self.coarseness = coarseness
        self.by_group = []
        for planes in groups_of(len(means)):
            self.by_group.append(np.zeros((ROWS, *means[planes].shape), np.float32))
            self.by_group[-1][0] = self._in_units(contrast(means[planes]))

    def _in_units(self, in_steps: np.ndarray) -> np.ndarray:
        units_per_step = EVIDENCE_PER_STEP / 2**self.coarseness
        return np.minimum(np.rint(in_steps * units_per_step), _MAX_EVIDENCE)

    def predict(self, stage: int, group: int) -> np.ndarray:
        """The expected magnitude of each measurement of a stage, in units of evidence."""
        rows, evidence, predictor = STAGES[stage], self.by_group[group], predictor_of(group)
        weights = predictor.nearby[:, rows, : rows.start].reshape(-1, rows.start)
        weighted = weights @ evidence[: rows.start].reshape(rows.start, -1)
        predicted, vertical, horizontal = weighted.reshape(3, *evidence[rows].shape)
        add_neighbours(predicted, vertical, horizontal)
        shared = predictor.bias[rows]  # by all planes of the group
        if group:
            luma = self.by_group[0][guide_rows(stage)]
            shared = shared + predictor.guide[rows, guide_rows(stage)] @ luma.reshape(len(luma), -1)
        by_plane = predicted.reshape(*predicted.shape[:2], -1)
        by_plane += shared[:, None]
        return predicted.ravel()

    def tables(self, predicted: np.ndarray, group: int) -> np.ndarray:
        """The table for each prediction."""
        classes = (predicted.view(np.int32) >> _CLASS_SHIFT) - _FIRST_CLASS + 4 * self.coarseness
        return group * CLASSES + classes.clip(0, CLASSES - 1)

    def record(
        self,
        stage: int,
        group: int,
        predicted: np.ndarray,
        taken: np.ndarray | None,
        places: np.ndarray,
        values: np.ndarray,
    ) -> None:
        """Notes the evidence of a stage.

        `taken` lists the measurements that were taken, or is None if all were. `places` lists those
        that are not zero, and `values` holds them, in steps.
        """
        evidence = self.by_group[group][STAGES[stage]].reshape(-1)
        most_if_zero = _MAX_ZERO_EVIDENCE >> self.coarseness
        np.minimum(predicted, most_if_zero if taken is None else _MAX_EVIDENCE, out=evidence)
        np.rint(evidence, out=evidence)
        if taken is not None:
            evidence[taken] = np.minimum(evidence[taken], most_if_zero)
        evidence[places] = self._in_units(np.abs(values))


@cache
def frequencies() -> np.ndarray:
    """(TABLE_COUNT, TOKENS): coder 2's rANS tables."""
    return stored_tensors("tables")["frequencies"].astype(np.int64)


def class_floor(class_number: int) -> np.float32:
    """The least prediction that falls into a class, at coarseness 0."""
    return np.int32((class_number + _FIRST_CLASS) << _CLASS_SHIFT).view(np.float32)
