"""What the coders share: integers as a token and raw bits, and prediction from neighbouring cells.

A magnitude below 8 is its own *token*. Above that, there are two tokens for each octave, and the
magnitude's lower bits are stored as they are. Those and the sign are its *raw bits*.
"""

from collections.abc import Iterator

import numpy as np

from ccs_cli.errors import FormatError, LimitError

TOKENS = 48  # the size of the alphabet; set by the format
_EXACT_TOKENS = 8  # tokens below this are the magnitude itself; set by the format
_ALL_TOKENS = np.arange(TOKENS)
_IS_EXACT = _ALL_TOKENS < _EXACT_TOKENS
# For each token: how many raw bits its magnitude has, and the least magnitude that it stands for.
RAW_BITS = np.where(_IS_EXACT, 0, _ALL_TOKENS // 2 - 2).astype(np.uint8)
BASES = np.where(_IS_EXACT, _ALL_TOKENS, (2 + _ALL_TOKENS % 2) << RAW_BITS).astype(np.int32)
MAX_MAGNITUDE = int(BASES[-1]) + (1 << int(RAW_BITS[-1])) - 1  # the largest that can be coded
TOO_FINE = "the step is too fine for these measurements; use --plain"


def tokenise(magnitudes: np.ndarray) -> np.ndarray:
    """The token of each magnitude, as uint8. Raises LimitError if one is too large to code."""
    tokens = magnitudes.astype(np.uint8)
    large = (magnitudes > _EXACT_TOKENS).ravel().nonzero()[0]
    if len(large):
        if magnitudes.max() > MAX_MAGNITUDE:
            raise LimitError(TOO_FINE)
        tokens.put(large, BASES.searchsorted(magnitudes.take(large), "right") - 1)
    return tokens


def token_costs(frequencies: np.ndarray) -> np.ndarray:
    """The bits that each token takes under each table, with its sign and raw bits.

    The result is in floats, which may vary between machines, so only encoders may use it.
    """
    information = np.log2(frequencies.sum(1, keepdims=True) / frequencies)
    return information + RAW_BITS + (_ALL_TOKENS > 0)


def raw_bits(nonzero: np.ndarray) -> Iterator[np.ndarray]:
    """The raw bits of values that are not zero: all signs, then all lowest bits, and so on up."""
    yield nonzero < 0
    rest = np.abs(nonzero)
    rest = rest[rest >= _EXACT_TOKENS]
    while len(rest):  # until only the two highest bits are left, which the token gives
        yield (rest & 1).astype(bool)
        rest = rest[rest >= _EXACT_TOKENS] >> 1


def raw_length(nonzero_tokens: np.ndarray) -> int:
    """How many raw bits, signs included, belong to these tokens."""
    return len(nonzero_tokens) + int(RAW_BITS.take(nonzero_tokens).sum())


class RawBits:
    """Reads raw bits in order, from bytes or from an array of single bits."""

    def __init__(self, data: bytes | np.ndarray) -> None:
        is_unpacked = isinstance(data, np.ndarray)
        self.bits = np.asarray(data) if is_unpacked else np.unpackbits(np.frombuffer(data, "u1"))
        self.position = 0

    def take(self, count: int) -> np.ndarray:
        """The next `count` bits."""
        self.position += count
        if self.position > len(self.bits):
            raise FormatError("damaged: the raw bits end early")
        return self.bits[self.position - count : self.position]

    def values(self, tokens: np.ndarray) -> np.ndarray:
        """The signed integers that a run of tokens stands for. This undoes `raw_bits`."""
        nonzero = slice(None) if tokens.all() else np.flatnonzero(tokens)
        signs = 1 - 2 * self.take(int(np.count_nonzero(tokens))).astype(np.int32)
        values = BASES.take(tokens)
        unfinished, bit = np.flatnonzero(tokens >= _EXACT_TOKENS), 0
        while len(unfinished):
            values[unfinished] += self.take(len(unfinished)).astype(np.int32) << bit
            bit += 1
            unfinished = unfinished[RAW_BITS[tokens[unfinished]] > bit]
        values[nonzero] *= signs
        return values

    def finish(self) -> None:
        """Raises FormatError if more is left than the padding of the last byte."""
        if len(self.bits) - self.position >= 8:
            raise FormatError("damaged: raw bits are left over")


def prediction_residuals(rows: np.ndarray) -> np.ndarray:
    """Each integer of (rows, h, w) less the mean of its west and north neighbours."""
    prediction = np.zeros_like(rows)
    prediction[:, 0, 1:] = rows[:, 0, :-1]
    prediction[:, 1:, 0] = rows[:, :-1, 0]
    prediction[:, 1:, 1:] = (rows[:, 1:, :-1] + rows[:, :-1, 1:]) >> 1
    return rows - prediction


def add_prediction(rows: np.ndarray) -> None:
    """Undoes `prediction_residuals` in place."""
    _, height, width = rows.shape
    rows[:, 0], rows[:, :, 0] = rows[:, 0].cumsum(1), rows[:, :, 0].cumsum(1)
    # Cells on one anti-diagonal do not depend on each other, so each diagonal is one operation.
    for diagonal in range(2, height + width - 1):
        down = np.arange(max(1, diagonal - width + 1), min(height, diagonal))
        across = diagonal - down
        rows[:, down, across] += (rows[:, down, across - 1] + rows[:, down - 1, across]) >> 1


def neighbours(x: np.ndarray) -> tuple[np.ndarray, ...]:
    """North, south, west and east of each cell of (..., h, w). One outside is the cell itself."""
    down = np.concatenate([x[..., :1, :], x, x[..., -1:, :]], -2)
    across = np.concatenate([x[..., :1], x, x[..., -1:]], -1)
    return down[..., :-2, :], down[..., 2:, :], across[..., :-2], across[..., 2:]


def add_neighbours(total: np.ndarray, vertical: np.ndarray, horizontal: np.ndarray) -> None:
    """Adds to each cell the north and south `neighbours` of one array, west and east of another."""
    for sums, part in ((total.swapaxes(-1, -2), vertical.swapaxes(-1, -2)), (total, horizontal)):
        sums[..., 1:] += part[..., :-1]
        sums[..., :-1] += part[..., 1:]
        sums[..., 0] += part[..., 0]
        sums[..., -1] += part[..., -1]
