"""rANS with 40-bit states and 16-bit words, interleaved over numpy lanes. Integers only."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from ccs_cli.errors import FormatError

PRECISION = 15
TOTAL = 1 << PRECISION
STATE_BYTES = 5
_LEAST_BITS, _WORD_BITS = 24, 16
_LOWEST = 1 << _LEAST_BITS
_LENGTH_BITS = 4
USUAL_STATE_BITS = _LENGTH_BITS + _LEAST_BITS + _WORD_BITS / 2
MOST_STATE_BITS = _LENGTH_BITS + _LEAST_BITS + _WORD_BITS - 1


def _bits_below(lengths: np.ndarray) -> np.ndarray:
    return np.arange(64, dtype=np.uint8) < lengths.astype(np.uint8)[:, None]


def bits_of_states(states: np.ndarray) -> np.ndarray:
    """Every state's length less 25 in 4 bits; then each one's bits but for its leading 1. The lowest bit is first."""
    lengths = np.frexp(states)[1] - 1
    length_bits = (lengths[:, None] - _LEAST_BITS >> np.arange(_LENGTH_BITS) & 1).astype(np.uint8)
    bits = np.unpackbits(states.astype("<u8").view(np.uint8), bitorder="little").reshape(-1, 64)
    return np.concatenate([length_bits.ravel(), bits[_bits_below(lengths)]])


def states_from_bits(bits: np.ndarray, lanes: int) -> tuple[np.ndarray, int]:
    """The inverse, and how many bits it used. Any bits make states, so a lane can carry some for free."""
    most = lanes * MOST_STATE_BITS
    bits = np.pad(bits[:most], (0, max(most - len(bits), 0)))
    head = lanes * _LENGTH_BITS
    lengths = _LEAST_BITS + bits[:head].reshape(lanes, -1) @ (1 << np.arange(_LENGTH_BITS))
    used, spread = head + int(lengths.sum()), np.zeros((lanes, 64), np.uint8)
    spread[_bits_below(lengths)] = bits[head:used]
    return np.packbits(spread, bitorder="little").view("<i8") | 1 << lengths, used


def encode_from(states: np.ndarray, runs_last_first: Iterable[np.ndarray], tables: np.ndarray) -> bytes:
    """The words. `states` change in place.

    Each run holds indices into the int64 `tables` of frequencies, flattened. Its symbol i goes to lane i % lanes.
    """
    all_starts, lanes = tables.cumsum(1) - tables, len(states)
    words = [np.empty(0, np.int64)]
    for run in runs_last_first:
        run = run.astype(np.intp)
        starts, frequencies = all_starts.take(run), tables.take(run)
        ceilings, complements = frequencies << (8 * STATE_BYTES - PRECISION), TOTAL - frequencies
        for first in reversed(range(0, len(starts), lanes)):
            part = slice(first, first + lanes)
            state = states[: len(starts) - first]
            full = (state >= ceilings[part]).nonzero()[0]
            if len(full):
                words.append(state[full])
                state[full] = words[-1] >> _WORD_BITS
            state += state // frequencies[part] * complements[part] + starts[part]
    return np.concatenate(words[::-1]).astype("<u2").tobytes()


def encode(runs_last_first: Iterable[np.ndarray], lanes: int, tables: np.ndarray) -> bytes:
    """From empty lanes: their last states in 5 bytes each, and the words."""
    states = np.full(lanes, _LOWEST, np.int64)
    words = encode_from(states, runs_last_first, tables)
    return states.astype("<u8").view(np.uint8).reshape(lanes, 8)[:, :STATE_BYTES].tobytes() + words


@lru_cache(4)
def _symbol_of_slot(frequencies: bytes, symbols: int) -> np.ndarray:
    counts = np.frombuffer(frequencies, np.int64)
    return np.repeat((np.arange(len(counts)) % symbols).astype(np.uint8), counts)


class SymbolReader:
    def __init__(self, data: bytes, lanes: int | np.ndarray, frequencies: np.ndarray) -> None:
        """`lanes` is their number if `data` begins with their states, and else those states.

        `frequencies` is (tables, symbols), and each of its rows sums to TOTAL.
        """
        self.began_empty = not isinstance(lanes, np.ndarray)
        head = int(lanes) * STATE_BYTES if self.began_empty else 0
        if len(data) < head or (len(data) - head) % 2:
            raise FormatError("damaged: the coded measurements have the wrong length")
        digits = np.frombuffer(data, np.uint8, head).reshape(-1, STATE_BYTES).astype(np.int64)
        self.states = (digits << 8 * np.arange(STATE_BYTES)).sum(1) if self.began_empty else np.asarray(lanes)
        self.words, self.position = np.frombuffer(data, "<u2", offset=head), 0
        self.symbols = frequencies.shape[1]
        self.frequencies = frequencies.ravel().astype(np.int64)
        self.starts = (frequencies.cumsum(1) - frequencies).ravel().astype(np.int64)
        self.symbol_of_slot = _symbol_of_slot(self.frequencies.tobytes(), self.symbols)

    def read(self, tables: np.ndarray) -> np.ndarray:
        """One run: a symbol for each entry of `tables`."""
        lanes, found = len(self.states), np.empty(len(tables), np.uint8)
        for first in range(0, len(tables), lanes):
            part = slice(first, first + lanes)
            table, state = tables[part].astype(np.int64), self.states[: len(tables) - first]
            slot = state & (TOTAL - 1)
            found[part] = symbols = self.symbol_of_slot.take(table << PRECISION | slot)
            codes = table * self.symbols + symbols
            state >>= PRECISION
            state *= self.frequencies.take(codes)
            state += slot - self.starts.take(codes)
            low = (state < _LOWEST).nonzero()[0]
            if len(low):
                start, self.position = self.position, self.position + len(low)
                if self.position > len(self.words):
                    raise FormatError("damaged: the coded measurements end early")
                state[low] = state[low] << _WORD_BITS | self.words[start : self.position]
        return found

    def finish(self) -> None:
        if self.position != len(self.words) or (self.began_empty and (self.states != _LOWEST).any()):
            raise FormatError("damaged: the coded measurements do not fit the header")
