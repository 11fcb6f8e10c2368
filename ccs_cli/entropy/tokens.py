"""What the coders share: integers as a token and raw bits, and prediction from neighbouring cells."""

from collections.abc import Iterator

import numpy as np

from ccs_cli.errors import FormatError, LimitError

TOKENS = 48
_tokens = np.arange(TOKENS)
# A magnitude is its token's base plus that token's number of raw bits.
RAW_BITS = np.where(_tokens < 8, 0, _tokens // 2 - 2).astype(np.uint8)
BASES = np.where(_tokens < 8, _tokens, (2 + _tokens % 2) << RAW_BITS).astype(np.int32)
MAX_MAGNITUDE = int(BASES[-1]) + (1 << int(RAW_BITS[-1])) - 1
TOO_FINE = "the step is too fine for these measurements; use --plain"


def tokenise(magnitudes: np.ndarray) -> np.ndarray:
    tokens = magnitudes.astype(np.uint8)
    large = np.flatnonzero(magnitudes > 8)
    if len(large):
        if magnitudes.max() > MAX_MAGNITUDE:
            raise LimitError(TOO_FINE)
        tokens.put(large, np.searchsorted(BASES, magnitudes.take(large), "right") - 1)
    return tokens


def token_costs(frequencies: np.ndarray) -> np.ndarray:
    """Bits for a token under each table, sign and raw bits included. For encoders only."""
    return np.log2(frequencies.sum(1, keepdims=True) / frequencies) + RAW_BITS + (_tokens > 0)


def raw_bits(nonzero: np.ndarray) -> Iterator[np.ndarray]:
    """What the tokens of a run leave open, from its non-zero values."""
    yield nonzero < 0
    rest = np.abs(nonzero)
    rest = rest[rest >= 8]
    while len(rest):  # lowest bit first, until only the two bits that the token gives are left
        yield (rest & 1).astype(bool)
        rest = rest[rest >= 8] >> 1


def raw_length(nonzero_tokens: np.ndarray) -> int:
    return len(nonzero_tokens) + int(RAW_BITS.take(nonzero_tokens).sum())


class RawBits:
    def __init__(self, data: bytes | np.ndarray) -> None:
        """Takes bytes, or an array of single bits."""
        self.bits = data if isinstance(data, np.ndarray) else np.unpackbits(np.frombuffer(data, np.uint8))
        self.position = 0

    def take(self, count: int) -> np.ndarray:
        self.position += count
        if self.position > len(self.bits):
            raise FormatError("damaged: the raw bits end early")
        return self.bits[self.position - count : self.position]

    def values(self, tokens: np.ndarray) -> np.ndarray:
        nonzero = slice(None) if tokens.all() else np.flatnonzero(tokens)
        values, signs = BASES.take(tokens), 1 - 2 * self.take(int(np.count_nonzero(tokens))).astype(np.int32)
        longer, bit = np.flatnonzero(tokens >= 8), 0
        while len(longer):
            values[longer] += self.take(len(longer)).astype(np.int32) << bit
            bit += 1
            longer = longer[RAW_BITS[tokens[longer]] > bit]
        values[nonzero] *= signs
        return values

    def finish(self) -> None:
        if len(self.bits) - self.position >= 8:
            raise FormatError("damaged: raw bits are left over")


def prediction_residuals(rows: np.ndarray) -> np.ndarray:
    """Each value less the mean of its west and north neighbours."""
    prediction = np.zeros_like(rows)
    prediction[:, 0, 1:], prediction[:, 1:, 0] = rows[:, 0, :-1], rows[:, :-1, 0]
    prediction[:, 1:, 1:] = (rows[:, 1:, :-1] + rows[:, :-1, 1:]) >> 1
    return rows - prediction


def add_prediction(rows: np.ndarray) -> None:
    """Cells on one anti-diagonal do not depend on each other, so each diagonal is one operation."""
    _, height, width = rows.shape
    rows[:, 0], rows[:, :, 0] = rows[:, 0].cumsum(1), rows[:, :, 0].cumsum(1)
    for diagonal in range(2, height + width - 1):
        down = np.arange(max(1, diagonal - width + 1), min(height, diagonal))
        across = diagonal - down
        rows[:, down, across] += (rows[:, down, across - 1] + rows[:, down - 1, across]) >> 1


def add_neighbours(total: np.ndarray, part: np.ndarray) -> None:
    """Adds the cells before and after along the last axis. At an edge, the cell stands in for the one it lacks."""
    total[..., 1:] += part[..., :-1]
    total[..., :-1] += part[..., 1:]
    total[..., 0] += part[..., 0]
    total[..., -1] += part[..., -1]
