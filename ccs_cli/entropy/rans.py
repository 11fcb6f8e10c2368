"""The entropy coder: range asymmetric numeral systems (rANS), in integers only.

Many independent coders, called *lanes*, share one stream of words, so that numpy can advance them
all at once. A *run* is a list of symbols whose tables are known beforehand, and symbol i of a run
goes to lane i mod lanes. In one *round*, each lane codes one symbol. rANS is a stack:
the encoder goes through the symbols backwards.

All constants here are set by the format, in formats/ccs.md and formats/adaptive.md.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ccs_cli.errors import FormatError

PRECISION = 15  # bits
TOTAL = 1 << PRECISION  # the frequencies of a table add up to this
# No lane may hold more symbols than this, which bounds the time that any file can take to decode.
MAX_SYMBOLS_PER_LANE = 1 << 16
_STATE_BYTES = 5  # a lane's state is below 2**40
_EMPTY_BITS = 24
_EMPTY_STATE = 1 << _EMPTY_BITS  # the lowest state, which holds no information
_WORD_BITS = 16  # a state moves to and from the stream in words of this size
_LENGTH_BITS = 4  # in `bits_of_states`, the field that gives a state's length
# What one state takes in `bits_of_states`: about the mean, and the most.
MEAN_STATE_BITS = _LENGTH_BITS + _EMPTY_BITS + _WORD_BITS / 2
MAX_STATE_BITS = _LENGTH_BITS + _EMPTY_BITS + _WORD_BITS - 1


def _lowest_bits(lengths: np.ndarray) -> np.ndarray:
    """(lanes, 64): a mask of the lowest `lengths` bits of each state."""
    return np.arange(64, dtype=np.uint8) < lengths.astype(np.uint8)[:, None]


def bits_of_states(states: np.ndarray) -> np.ndarray:
    """Writes states as single bits: all their lengths, then each one's bits below its leading 1."""
    lengths = np.frexp(states)[1] - 1  # without the leading 1
    length_bits = ((lengths[:, None] - _EMPTY_BITS) >> np.arange(_LENGTH_BITS)) & 1
    bits = np.unpackbits(states.astype("<u8").view(np.uint8), bitorder="little").reshape(-1, 64)
    return np.concatenate([length_bits.astype(np.uint8).ravel(), bits[_lowest_bits(lengths)]])


def states_from_bits(bits: np.ndarray, lanes: int) -> tuple[np.ndarray, int]:
    """Undoes `bits_of_states`, and says how many bits it used. Missing bits count as 0.

    Any bits make valid states, so lanes that start from other data carry it at no cost.
    """
    most_used = lanes * MAX_STATE_BITS
    bits = np.concatenate([bits[:most_used], np.zeros(most_used, bits.dtype)])
    length_bits = bits[: lanes * _LENGTH_BITS].reshape(lanes, -1)
    lengths = _EMPTY_BITS + length_bits @ (1 << np.arange(_LENGTH_BITS))
    used = length_bits.size + int(lengths.sum())
    by_lane = np.zeros((lanes, 64), np.uint8)
    by_lane[_lowest_bits(lengths)] = bits[length_bits.size : used]
    return np.packbits(by_lane, bitorder="little").view("<i8") | (1 << lengths), used


def _push(
    states: np.ndarray, runs_last_first: Iterable[np.ndarray], tables: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pushes runs onto `states`, which change in place. Returns the words, and the lane of each."""
    all_starts, lanes = tables.cumsum(1) - tables, len(states)
    words, word_lanes = [np.empty(0, np.int64)], [np.empty(0, np.intp)]
    for run in runs_last_first:
        run = run.astype(np.intp)
        starts, frequencies = all_starts.take(run), tables.take(run)
        # A state at its ceiling would overflow, so it first gives a word to the stream.
        ceilings = frequencies << (8 * _STATE_BYTES - PRECISION)
        complements = TOTAL - frequencies
        for first in reversed(range(0, len(starts), lanes)):
            part = slice(first, first + lanes)
            state = states[: len(starts) - first]
            full = (state >= ceilings[part]).nonzero()[0]
            if len(full):
                words.append(state[full])
                word_lanes.append(full)
                state[full] = words[-1] >> _WORD_BITS
            # This is x // f × TOTAL + x % f + start, with one division.
            state += state // frequencies[part] * complements[part] + starts[part]
    return np.concatenate(words[::-1]).astype("<u2"), np.concatenate(word_lanes[::-1])


def encode(runs_last_first: Iterable[np.ndarray], lanes: int, tables: np.ndarray) -> bytes:
    """Codes runs on lanes that start empty, and returns their final states and then the words.

    `tables` is (tables, symbols) of int64 frequencies. A run holds a *code* for each of its
    symbols: the number of its table × symbols + the symbol.
    """
    states = np.full(lanes, _EMPTY_STATE, np.int64)
    words, _ = _push(states, runs_last_first, tables)
    state_bytes = states.astype("<u8").view(np.uint8).reshape(lanes, 8)
    return state_bytes[:, :_STATE_BYTES].tobytes() + words.tobytes()


class Stream(NamedTuple):
    """What one decoder will read, and the lanes that are to code it."""

    runs: Sequence[np.ndarray]  # as for `encode`, but in the decoder's order
    states: np.ndarray  # one for each lane; coding turns them into the final states, in place

    def in_rounds(self, filler: int) -> np.ndarray:
        """(rounds, lanes): the code that each lane gets in each round, or `filler` if none."""
        fillers = np.full(len(self.states), filler, np.uint16)
        parts = [part for run in self.runs for part in (run, fillers[: -len(run) % len(fillers)])]
        return np.concatenate(parts).reshape(-1, len(fillers))


def encode_together(streams: Sequence[Stream], tables: np.ndarray) -> list[bytes]:
    """The words of each stream. Their lanes advance side by side, which saves calls of numpy."""
    if len(streams) == 1:
        return [_push(streams[0].states, streams[0].runs[::-1], tables)[0].tobytes()]
    # The filler is a symbol that is certain, in a table of its own, so it changes no state.
    by_stream = [stream.in_rounds(filler=tables.size) for stream in streams]
    tables = np.vstack([tables, TOTAL * np.eye(1, tables.shape[1], dtype=np.int64)])
    # The longest streams get the first lanes, so that a late round can leave out the others.
    order = sorted(range(len(streams)), key=lambda index: -len(by_stream[index]))
    states = np.concatenate([streams[index].states for index in order])
    edges = np.cumsum([0, *(len(streams[index].states) for index in order)])
    codes = np.empty((len(by_stream[order[0]]), len(states)), np.uint16)
    busy_lanes = np.empty(len(codes), int)  # in each round
    for index, (first, stop) in zip(order, pairwise(edges), strict=True):
        rounds = len(by_stream[index])
        codes[:rounds, first:stop], busy_lanes[:rounds] = by_stream[index], stop
    runs = [each[:busy] for each, busy in zip(codes, busy_lanes, strict=True)]
    words, lanes = _push(states, runs[::-1], tables)
    coded = [b""] * len(streams)
    for index, (first, stop) in zip(order, pairwise(edges), strict=True):
        streams[index].states[:] = states[first:stop]
        coded[index] = words[(lanes >= first) & (lanes < stop)].tobytes()
    return coded


@lru_cache(4)
def _symbol_of_slot(frequencies: bytes, symbols: int) -> np.ndarray:
    """The decoder's look-up table, flat: for each table, the symbol of each of its TOTAL slots.

    A state's lowest bits are its slot, and a symbol owns as many slots as its frequency. The
    frequencies come as bytes, so that they can be the key of the cache.
    """
    counts = np.frombuffer(frequencies, np.int64)
    return np.repeat((np.arange(len(counts)) % symbols).astype(np.uint8), counts)


class SymbolReader:
    """The rANS decoder. `frequencies` is (tables, symbols).

    For the output of `encode`, `lanes` is their number. For that of `encode_together`, it is their
    final states.
    """

    def __init__(self, data: bytes, lanes: int | np.ndarray, frequencies: np.ndarray) -> None:
        self.began_empty = not isinstance(lanes, np.ndarray)
        head = int(lanes) * _STATE_BYTES if self.began_empty else 0
        if len(data) < head or (len(data) - head) % 2:
            raise FormatError("damaged: the coded measurements have the wrong length")
        state_bytes = np.frombuffer(data, np.uint8, head).reshape(-1, _STATE_BYTES)
        stored_states = state_bytes @ (256 ** np.arange(_STATE_BYTES, dtype=np.int64))
        self.states = stored_states if self.began_empty else np.asarray(lanes)
        self.words, self.position = np.frombuffer(data, "<u2", offset=head), 0
        self.symbols = frequencies.shape[1]
        self.frequencies = frequencies.ravel().astype(np.int64)
        self.starts = (frequencies.cumsum(1) - frequencies).ravel().astype(np.int64)
        self.symbol_of_slot = _symbol_of_slot(self.frequencies.tobytes(), self.symbols)

    def read(self, tables: np.ndarray) -> np.ndarray:
        """Decodes one run: a symbol for each table number in `tables`."""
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
            low = (state < _EMPTY_STATE).nonzero()[0]
            if len(low):
                start, self.position = self.position, self.position + len(low)
                if self.position > len(self.words):
                    raise FormatError("damaged: the coded measurements end early")
                state[low] = state[low] << _WORD_BITS | self.words[start : self.position]
        return found

    def finish(self) -> None:
        """Raises FormatError if words are left, or if lanes that began empty do not end so."""
        holds_more = self.began_empty and (self.states != _EMPTY_STATE).any()
        if self.position != len(self.words) or holds_more:
            raise FormatError("damaged: the coded measurements do not fit the header")
