"""The context model of coder 4: a tiny network that predicts the magnitude of each measurement.

`predictor` defines stages and groups. Each stage of each group has its own three layers. They read
*evidence*: for each earlier measurement, the square root of its magnitude as an integer. A
prediction is in the same unit. Predictions are sorted by size into *classes*, each with an rANS
table.

Inputs and weights are integers whose sums stay under 2**24, so float32 computes them exactly, on
any machine. formats/adaptive.md sets all constants here, and formats/fit/network.py is the fit.
"""

from functools import cache

import numpy as np

from ccs_cli.entropy import stored_tensors
from ccs_cli.entropy.predictor import GAP_OCTAVES, ROWS, STAGES, groups_of, guide_rows
from ccs_cli.entropy.tokens import BASES, neighbours, token_costs

GROUP_NAMES = "luma", "chroma"  # in the names of the stored tensors
LAYER_NAMES = "first", "second", "last"  # likewise
ROOT_UNIT = 16  # the evidence that a magnitude of one step leaves, at coarseness 0
MOST_EVIDENCE = 255  # evidence is clipped to this
MOST_HIDDEN = 2047  # and so are the hidden units
# Where measurements are chosen, a prediction is at least this share of the largest evidence that
# the stage before left in the cell. So a strong edge is taken even if the network misjudges it.
LEAST_SHARE = 0.25

# The inputs of a cell begin with a constant, two flags and its step level.
_SHARED_INPUTS = 4
FLAG = 64  # the value of the constant, and of a flag that is set
_LEVEL_GAIN = 4  # the input for one step level
_SIDES = 4  # next, each plane has the contrast of its row 0 to each side; then come the rows

# The rANS tables begin with four sets of CLASSES: for luma and chroma of pages with every row, and
# then of pages whose measurements were chosen. Each ..._TABLES is the first of a further set.
CLASSES = 48  # of predicted magnitude, four to the octave
ROW_ZERO_CLASSES = 40  # of the residuals of row 0 and of the step levels, two to the octave
MEAN_TABLES = 4 * CLASSES  # for row 0, which holds the means of the cells
LEVEL_TABLES = MEAN_TABLES + ROW_ZERO_CLASSES  # for the step levels
GAP_TABLES = LEVEL_TABLES + ROW_ZERO_CLASSES  # for the gaps between escapes
ESCAPE_TABLE = GAP_TABLES + GAP_OCTAVES  # for an escape's magnitude less one
TABLE_COUNT = ESCAPE_TABLE + 1

# A class is read from the bits of the float32 prediction: its exponent, and three bits more.
_CLASS_SHIFT = 20
_FIRST_CLASS = (127 + 2) << 3  # those bits for a prediction of 4, or 1/16 step, which is class 0


@cache
def frequencies() -> np.ndarray:
    """(TABLE_COUNT, TOKENS): coder 4's rANS tables."""
    return stored_tensors("network")["frequencies"].astype(np.int64)


@cache
def bit_costs() -> np.ndarray:
    """(TABLE_COUNT, TOKENS): the bits that each token takes."""
    return token_costs(frequencies())


@cache
def layers_of(stage: int, group: int) -> list[np.ndarray]:
    """The three matrices that predict a stage, each (outputs, inputs)."""
    prefix = f"{GROUP_NAMES[group]}.{stage}."
    stored = (stored_tensors("network")[prefix + name] for name in LAYER_NAMES)
    # The last stored column is the power of two that divides the weights of each output.
    return [np.ldexp(matrix[:, :-1], -matrix[:, -1:], dtype=np.float32) for matrix in stored]


def first_row_input(planes: int) -> int:
    """Where the evidence of row 1 begins among the inputs of a group with so many planes."""
    return _SHARED_INPUTS + _SIDES * planes


def guide_inputs(stage: int) -> slice:
    """The inputs of luma that a stage of chroma reads too. Luma's contrasts stand for its row 0."""
    rows, offset = guide_rows(stage), first_row_input(1) - 1
    return slice(rows.start + offset if rows.start else _SHARED_INPUTS, rows.stop + offset)


def _sum_neighbours(x: np.ndarray, length: int, stride: int, out: np.ndarray) -> None:
    """Writes the sum of each cell's two `neighbours` along an axis of that length and stride.

    The arrays are flat, as one long sum that is mended at the edges is quicker than many short.
    """
    np.add(x[: -2 * stride], x[2 * stride :], out=out[stride:-stride])
    x, out = x.reshape(-1, length, stride), out.reshape(-1, length, stride)
    np.add(x[:, 0], x[:, min(1, length - 1)], out=out[:, 0])
    np.add(x[:, -1], x[:, max(length - 2, 0)], out=out[:, -1])


def _activate(x: np.ndarray) -> np.ndarray:
    """The network's nonlinearity, in place: a ReLU that also rounds, and has an upper limit."""
    return np.rint(x, out=x).clip(np.float32(0), np.float32(MOST_HIDDEN), out=x)


@cache
def _table_of_bits(first_table: int, coarseness: int) -> np.ndarray:
    """A look-up table from the leading bits of a prediction to the number of its table."""
    classes = np.arange(1 << (31 - _CLASS_SHIFT)) - _FIRST_CLASS + 4 * coarseness
    return (first_table + classes.clip(0, CLASSES - 1)).astype(np.uint16)


def class_floor(class_number: int) -> np.float32:
    """The least prediction that falls into a class, at coarseness 0."""
    return np.int32((class_number + _FIRST_CLASS) << _CLASS_SHIFT).view(np.float32)


class Context:
    """The evidence left so far in a patch, and the network's predictions from it.

    `means` is row 0 in steps, (planes, ..., h, w), and `levels` holds each cell's step level.
    `chosen` is false for a page with every row, and `tilted` says whether rows differ in step.
    A magnitude of 2**coarseness steps leaves ROOT_UNIT of evidence.

    The arrays of a stage are flat, in the order (row, plane, ..., h, w).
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
        self.of_token = self.evidence(BASES)  # the evidence that each token leaves
        self.inputs: list[np.ndarray] = []  # for each group, (inputs, cells)
        self.rows: list[np.ndarray] = []  # views of those from row 1 on, (255, planes × cells)
        means = means.astype(np.int64)
        contrasts = self.evidence(np.abs(np.stack(neighbours(means)) - means))
        for group in groups_of(len(means)):
            planes = group.stop - group.start
            first = first_row_input(planes)
            inputs = np.zeros((first + (ROWS - 1) * planes, self.cells), np.float32)
            inputs[:3] = [[FLAG], [FLAG * chosen], [FLAG * tilted]]
            inputs[3] = 0 if levels is None else _LEVEL_GAIN * levels.ravel()
            inputs[_SHARED_INPUTS:first] = contrasts[:, group].reshape(-1, self.cells)
            self.inputs.append(inputs)
            self.rows.append(inputs[first:].reshape(ROWS - 1, -1))

    def root(self, magnitudes: np.ndarray | float) -> np.ndarray:
        """Converts magnitudes from steps to the unit of evidence and predictions."""
        return np.sqrt(magnitudes * (ROOT_UNIT**2 / 2**self.coarseness))

    def evidence(self, magnitudes: np.ndarray) -> np.ndarray:
        """The evidence that measurements leave, from their magnitudes in steps."""
        return np.minimum(np.rint(self.root(magnitudes)), MOST_EVIDENCE).astype(np.float32)

    def magnitudes(self, group: int, rows: int, cells: np.ndarray) -> np.ndarray:
        """What the evidence says of the first `rows` in some cells, in 2**coarseness steps.

        The result is (rows, planes × cells). Its row 0 is the mean contrast to the neighbours.
        """
        planes = group + 1  # one of luma, or two of chroma
        end = first_row_input(planes) + (rows - 1) * planes
        evidence = self.inputs[group][_SHARED_INPUTS:end].take(cells, 1)
        magnitudes = np.square(evidence / ROOT_UNIT).reshape(-1, planes * len(cells))
        magnitudes[_SIDES - 1] = magnitudes[:_SIDES].mean(0)
        return magnitudes[_SIDES - 1 :]

    def predict(self, stage: int, group: int) -> np.ndarray:
        """The evidence that each measurement of a stage is expected to leave."""
        first, second, last = layers_of(stage, group)
        guide = self.inputs[0][guide_inputs(stage)] if group else ()  # chroma also reads luma
        units, own_inputs = len(first), first.shape[1] - len(guide)
        # The second layer reads the first one's units, and sums of some of them over neighbours.
        hidden = np.empty((second.shape[1], self.cells), np.float32)
        np.matmul(first[:, :own_inputs], self.inputs[group][:own_inputs], out=hidden[:units])
        if group:
            hidden[:units] += first[:, own_inputs:] @ guide
        vertical, horizontal = hidden[units:].reshape(2, -1)
        shared = _activate(hidden[:units]).ravel()[: len(vertical)]
        lines, columns = self._shape
        _sum_neighbours(shared, lines, columns, vertical)
        _sum_neighbours(shared, columns, 1, horizontal)
        predicted = (last @ _activate(second @ hidden)).reshape(-1, (group + 1) * self.cells)
        if self.chosen:
            least = self._evidence_before(stage, group).max(0) * LEAST_SHARE
            np.maximum(predicted, least, out=predicted)
        return predicted.ravel()

    def _evidence_before(self, stage: int, group: int) -> np.ndarray:
        """The previous stage's evidence, (rows, planes × cells). Stage 0 gets the contrasts."""
        contrasts = self.inputs[group][_SHARED_INPUTS : first_row_input(group + 1)]
        evidence = self.of_stage(stage - 1, group) if stage else contrasts
        return evidence.reshape(-1, (group + 1) * self.cells)

    def tables(self, predicted: np.ndarray, group: int) -> np.ndarray:
        """The table for each prediction."""
        table_of_bits = _table_of_bits((2 * self.chosen + group) * CLASSES, self.coarseness)
        return table_of_bits.take(predicted.view(np.int32) >> _CLASS_SHIFT, mode="clip")

    def of_stage(self, stage: int, group: int) -> np.ndarray:
        """A view of the evidence of a stage, for the coder to write into. It starts as 0."""
        return self.rows[group][STAGES[stage].start - 1 : STAGES[stage].stop - 1].reshape(-1)

    def as_untaken(self, stage: int, group: int, predicted: np.ndarray) -> np.ndarray:
        """Records a stage as not taken, which leaves its predictions, and returns `of_stage`."""
        evidence = self.of_stage(stage, group)
        return np.rint(predicted).clip(np.float32(0), np.float32(MOST_EVIDENCE), out=evidence)
