"""The context model of coder 4: a tiny network that predicts each measurement's size, and the tables that follow.

It works on the square roots of sizes. Inputs and weights are integers whose sums stay under 2**24, so float32 holds
every step exactly, on any machine. formats/adaptive.md defines it, and formats/fit/network.py fits it.
"""

from functools import cache
from importlib.resources import files

import numpy as np
import safetensors.numpy

from ccs_cli.entropy.predictor import ROWS, STAGES, groups_of, guide_rows
from ccs_cli.entropy.tokens import BASES, token_costs

NETWORK_FILE = files(__package__) / "network.safetensors"
GROUP_NAMES, LAYER_NAMES = ("luma", "chroma"), ("first", "second", "last")
ROOT_UNIT = 16  # the evidence of one step, at coarseness 0
MOST_EVIDENCE, MOST_HIDDEN = 255, 2047
LEAST_SHARE = 0.25  # of the latest evidence, that a chosen measurement is predicted to leave
FLAG, _LEVEL_GAIN = 64, 4
_SHARED_INPUTS = 4  # a constant, two flags and the cell's level
_SIDES = 4  # then for each plane, a contrast to each side

CLASSES = 48  # of predicted size, four to the octave
ROW_ZERO_CLASSES = 40  # two to the octave
# The first table of each family. Sizes come first: luma and chroma with every row, then both when chosen.
MEAN_TABLES = 4 * CLASSES
LEVEL_TABLES = MEAN_TABLES + ROW_ZERO_CLASSES
GAP_TABLES = LEVEL_TABLES + ROW_ZERO_CLASSES  # one for each octave of the mean gap between escapes
ESCAPE_TABLE = GAP_TABLES + 24  # for an escape's magnitude less one
TABLE_COUNT = ESCAPE_TABLE + 1

_CLASS_SHIFT = 20  # leaves a float32's exponent and three bits of its fraction
_FIRST_CLASS = (127 + 2) << 3  # that of a prediction of 4, which is a sixteenth of a step


@cache
def _stored() -> dict[str, np.ndarray]:
    return safetensors.numpy.load(NETWORK_FILE.read_bytes())


@cache
def frequencies() -> np.ndarray:
    """(TABLE_COUNT, tokens)."""
    return _stored()["frequencies"].astype(np.int64)


@cache
def bit_costs() -> np.ndarray:
    return token_costs(frequencies())


@cache
def layers_of(stage: int, group: int) -> list[np.ndarray]:
    """Three matrices. The last column of a stored one is the power of two that divides its row."""
    stored = (_stored()[f"{GROUP_NAMES[group]}.{stage}.{name}"] for name in LAYER_NAMES)
    return [np.ldexp(matrix[:, :-1], -matrix[:, -1:], dtype=np.float32) for matrix in stored]


def first_row_input(planes: int) -> int:
    """Where row 1 begins among the inputs of a group."""
    return _SHARED_INPUTS + _SIDES * planes


def guide_inputs(stage: int) -> slice:
    """The inputs of luma that chroma also gets. In place of row 0, those are its contrasts."""
    rows, offset = guide_rows(stage), first_row_input(1) - 1
    return slice(rows.start + offset if rows.start else _SHARED_INPUTS, rows.stop + offset)


def beside(x: np.ndarray) -> tuple[np.ndarray, ...]:
    """North, south, west and east of each cell of (..., h, w). A neighbour outside is the cell itself."""
    down = np.concatenate([x[..., :1, :], x, x[..., -1:, :]], -2)
    across = np.concatenate([x[..., :1], x, x[..., -1:]], -1)
    return down[..., :-2, :], down[..., 2:, :], across[..., :-2], across[..., 2:]


def _sum_beside(x: np.ndarray, length: int, stride: int, total: np.ndarray) -> None:
    """Of flat arrays: both neighbours along an axis. One long sum, mended at the edges, is quicker than many short."""
    np.add(x[: -2 * stride], x[2 * stride :], out=total[stride:-stride])
    x, total = x.reshape(-1, length, stride), total.reshape(-1, length, stride)
    np.add(x[:, 0], x[:, min(1, length - 1)], out=total[:, 0])
    np.add(x[:, -1], x[:, max(length - 2, 0)], out=total[:, -1])


def _activate(x: np.ndarray) -> np.ndarray:
    return np.rint(x, out=x).clip(np.float32(0), np.float32(MOST_HIDDEN), out=x)


@cache
def _table_of_bits(first_table: int, coarseness: int) -> np.ndarray:
    classes = np.arange(1 << 31 - _CLASS_SHIFT) - _FIRST_CLASS + 4 * coarseness
    return (first_table + classes.clip(0, CLASSES - 1)).astype(np.uint16)


def class_floor(size_class: int) -> np.float32:
    """The least prediction of a class, at coarseness 0."""
    return np.int32((size_class + _FIRST_CLASS) << _CLASS_SHIFT).view(np.float32)


def gap_table(quiet: int, escapes: int) -> int:
    """For `escapes` non-zero values among `quiet` measurements."""
    return GAP_TABLES + (quiet // escapes).bit_length() - 1


class Context:
    """What is known so far of the sizes in a patch: for each group, the network's inputs, (inputs, cells).

    `means` is row 0 in steps, (planes, ..., h, w), and `levels` is the map of steps. A size of 2**coarseness steps
    leaves ROOT_UNIT of evidence. A turn's arrays are flat, in the order (row, plane, ..., h, w).
    """

    def __init__(
        self,
        means: np.ndarray,
        *,
        chosen: bool,
        coarseness: int = 0,
        tilted: bool = False,
        levels: np.ndarray | None = None,
    ) -> None:
        self.chosen, self.coarseness = chosen, coarseness
        self.cells, self._shape = means[0].size, means.shape[-2:]
        self.of_token = self.evidence(BASES)
        self.inputs: list[np.ndarray] = []
        self.rows: list[np.ndarray] = []  # views of the inputs from row 1 on, (255, planes × cells)
        means = means.astype(np.int64)
        contrasts = self.evidence(np.abs(np.stack(beside(means)) - means))
        for group in groups_of(len(means)):
            planes = group.stop - group.start
            first = first_row_input(planes)
            inputs = np.zeros((first + (ROWS - 1) * planes, self.cells), np.float32)
            inputs[0], inputs[1], inputs[2] = FLAG, FLAG * chosen, FLAG * tilted
            inputs[3] = 0 if levels is None else _LEVEL_GAIN * levels.ravel()
            inputs[_SHARED_INPUTS:first] = contrasts[:, group].reshape(-1, self.cells)
            self.inputs.append(inputs)
            self.rows.append(inputs[first:].reshape(ROWS - 1, -1))

    def root(self, steps: np.ndarray | float) -> np.ndarray:
        """Sizes in the network's terms."""
        return np.sqrt(steps * (ROOT_UNIT**2 / 2**self.coarseness))

    def evidence(self, steps: np.ndarray) -> np.ndarray:
        return np.minimum(np.rint(self.root(steps)), MOST_EVIDENCE).astype(np.float32)

    def sizes(self, group: int, rows: int, cells: np.ndarray) -> np.ndarray:
        """Of the first `rows` in some cells, (rows, planes × cells), in 2**coarseness steps. Row 0 is the contrast."""
        planes = group + 1
        known = self.inputs[group][_SHARED_INPUTS : first_row_input(planes) + (rows - 1) * planes].take(cells, 1)
        sizes = np.square(known / ROOT_UNIT).reshape(-1, planes * len(cells))
        sizes[_SIDES - 1] = sizes[:_SIDES].mean(0)
        return sizes[_SIDES - 1 :]

    def predict(self, stage: int, group: int) -> np.ndarray:
        """The root of the size that each measurement of a turn is expected to have."""
        first, second, last = layers_of(stage, group)
        guide = self.inputs[0][guide_inputs(stage)] if group else ()
        width, own = len(first), first.shape[1] - len(guide)
        hidden = np.empty((second.shape[1], self.cells), np.float32)
        np.matmul(first[:, :own], self.inputs[group][:own], out=hidden[:width])
        if group:
            hidden[:width] += first[:, own:] @ guide
        vertical, horizontal = hidden[width:].reshape(2, -1)
        shared = _activate(hidden[:width]).ravel()[: len(vertical)]
        lines, columns = self._shape
        _sum_beside(shared, lines, columns, vertical)
        _sum_beside(shared, columns, 1, horizontal)
        predicted = (last @ _activate(second @ hidden)).reshape(-1, (group + 1) * self.cells)
        if self.chosen:  # a network can be wrong about what it never saw, and a strong edge must not be left out
            np.maximum(predicted, self._latest(stage, group).max(0) * LEAST_SHARE, out=predicted)
        return predicted.ravel()

    def _latest(self, stage: int, group: int) -> np.ndarray:
        """The evidence of the stage before, or the contrasts: (rows, planes × cells)."""
        contrasts = self.inputs[group][_SHARED_INPUTS : first_row_input(group + 1)]
        return (self.of_turn(stage - 1, group) if stage else contrasts).reshape(-1, (group + 1) * self.cells)

    def tables(self, predicted: np.ndarray, group: int) -> np.ndarray:
        """The table of each measurement."""
        table_of_bits = _table_of_bits((2 * self.chosen + group) * CLASSES, self.coarseness)
        return table_of_bits.take(predicted.view(np.int32) >> _CLASS_SHIFT, mode="clip")

    def of_turn(self, stage: int, group: int) -> np.ndarray:
        """The evidence of a turn's places, which is 0 until it is written here."""
        return self.rows[group][STAGES[stage].start - 1 : STAGES[stage].stop - 1].reshape(-1)

    def leave_out(self, stage: int, group: int, predicted: np.ndarray) -> np.ndarray:
        """As `of_turn`, but each place starts as one that was not taken."""
        return np.rint(predicted).clip(np.float32(0), np.float32(MOST_EVIDENCE), out=self.of_turn(stage, group))
