"""rANS with 40-bit states and 16-bit words, interleaved over numpy lanes. Integers only."""

from collections.abc import Iterable

import numpy as np

from ccs_cli.errors import FormatError

PRECISION = 15
TOTAL = 1 << PRECISION
STATE_BYTES = 5
_LOWEST = 1 << 24


def encode(runs_last_first: Iterable[np.ndarray], lanes: int, tables: np.ndarray) -> bytes:
    """Each run holds indices into the int64 `tables` of frequencies, flattened. Its symbol i goes to lane i % lanes."""
    all_starts = tables.cumsum(1) - tables
    states = np.full(lanes, _LOWEST, np.int64)
    words = [np.empty(0, np.uint16)]
    for run in runs_last_first:
        starts, frequencies = all_starts.take(run), tables.take(run)
        ceilings, complements = frequencies << (40 - PRECISION), TOTAL - frequencies
        for first in reversed(range(0, len(starts), lanes)):
            part = slice(first, first + lanes)
            state = states[: len(starts) - first]
            full = (state >= ceilings[part]).nonzero()[0]
            if len(full):
                words.append(state[full].astype(np.uint16))
                state[full] >>= 16
            state += state // frequencies[part] * complements[part] + starts[part]
    head = states.astype("<u8").view(np.uint8).reshape(lanes, 8)[:, :STATE_BYTES]
    return head.tobytes() + np.concatenate(words[::-1]).astype("<u2").tobytes()


class SymbolReader:
    def __init__(self, data: bytes, lanes: int, frequencies: np.ndarray) -> None:
        """`frequencies` is (tables, symbols), and each of its rows sums to TOTAL."""
        head = lanes * STATE_BYTES
        if len(data) < head or (len(data) - head) % 2:
            raise FormatError("damaged: the coded measurements have the wrong length")
        digits = np.frombuffer(data, np.uint8, head).reshape(lanes, STATE_BYTES).astype(np.int64)
        self.states = (digits << 8 * np.arange(STATE_BYTES)).sum(1)
        self.words, self.position = np.frombuffer(data, "<u2", offset=head), 0
        self.symbols = frequencies.shape[1]
        self.frequencies = frequencies.ravel().astype(np.int64)
        self.starts = (frequencies.cumsum(1) - frequencies).ravel().astype(np.int64)
        self.codes = np.repeat(np.arange(frequencies.size, dtype=np.uint16), self.frequencies)

    def read(self, tables: np.ndarray) -> np.ndarray:
        """One run: a symbol for each entry of `tables`."""
        lanes, offsets = len(self.states), tables.astype(np.int64) << PRECISION
        codes = np.empty(len(tables), np.int64)
        for first in range(0, len(tables), lanes):
            part = slice(first, first + lanes)
            state = self.states[: len(tables) - first]
            slot = state & (TOTAL - 1)
            codes[part] = self.codes[offsets[part] + slot]
            state[:] = (state >> PRECISION) * self.frequencies[codes[part]] + slot - self.starts[codes[part]]
            low = (state < _LOWEST).nonzero()[0]
            if len(low):
                start, self.position = self.position, self.position + len(low)
                if self.position > len(self.words):
                    raise FormatError("damaged: the coded measurements end early")
                state[low] = state[low] << 16 | self.words[start : self.position]
        return codes % self.symbols

    def finish(self) -> None:
        if self.position != len(self.words) or (self.states != _LOWEST).any():
            raise FormatError("damaged: the coded measurements do not fit the header")
