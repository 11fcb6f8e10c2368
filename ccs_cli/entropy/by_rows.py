"""The coder for fixed sensing on a grid, which goes row by row. formats/ccs.md defines the stream.

If the rows are *ordered*, from coarse to fine, a measurement's table follows from its *score*: a
weighted sum of the magnitudes already coded in its cell, in the four cells around it, and in the
plane before, which is its *guide*. The weights are part of the format.

Rows that follow the brightness of a cell are predicted from the neighbouring cells instead. Each
such row has one table, whose number the stream gives.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ccs_cli.entropy import rans, sections, stored_tensors
from ccs_cli.entropy.tokens import (
    BASES,
    TOKENS,
    RawBits,
    add_neighbours,
    add_prediction,
    prediction_residuals,
    raw_bits,
    token_costs,
    tokenise,
)
from ccs_cli.errors import FormatError

MOST_ROWS = 128  # of an ordered plane; the format has no weights for more
# Choices of coded bytes per rANS lane. More lanes are faster, but each wastes about _LANE_OVERHEAD.
COMPACT = 1500
QUICK = 400
_LANE_OVERHEAD = 4  # bytes
_STREAM_OVERHEAD = 6  # bytes, about, for the number of lanes and the lengths of the sections
_MAX_LANES = 0xFFFF  # the stream gives their number in two bytes
_CELLS_AT_ONCE = 4096  # few enough for their scores to stay in the processor's cache
_MAGNITUDE_OF_TOKEN = np.minimum(BASES, 255).astype(np.uint8)  # as later scores count it


class ScoreWeights(NamedTuple):
    """The integer weights of one plane. Entry (r, q) weighs row q in the score of row r."""

    own: np.ndarray  # (128, 128), for the same cell
    beside: np.ndarray  # (128, 128), for each of its four neighbours
    guide: np.ndarray  # (128, 128), for the same cell in the plane before
    bias: np.ndarray  # (128,)


@cache
def score_weights(plane: int) -> ScoreWeights:
    """The weights for Y, Cb or Cr."""
    stored = stored_tensors("contexts")
    return ScoreWeights(*(stored[name][plane].astype(np.int32) for name in ScoreWeights._fields))


def frequencies() -> np.ndarray:
    """(tables, TOKENS): the rANS tables."""
    return stored_tensors("contexts")["frequencies"].astype(np.int64)


@cache
def bit_costs() -> np.ndarray:
    """(tables, TOKENS): the bits that each token takes."""
    return token_costs(frequencies())


@cache
def _table_of_score() -> np.ndarray:
    """A look-up table from scores to table numbers. Its last entry serves all higher scores."""
    thresholds = stored_tensors("contexts")["thresholds"]
    tables = np.arange(len(thresholds) + 1, dtype=np.uint8)
    return np.repeat(tables, [*np.diff(thresholds, prepend=0), 1])


def _tables_of_row(plane: int, earlier: np.ndarray, guide: np.ndarray) -> np.ndarray:
    """For the decoder: the (h, w) tables of the next row, from the magnitudes of `earlier` rows."""
    weights, row = score_weights(plane), len(earlier)

    def weigh(matrix: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        used = np.flatnonzero(matrix[row, : len(magnitudes)])
        return np.einsum("r,rhw->hw", matrix[row, used], magnitudes[used], dtype=np.int32)

    score = weigh(weights.own, earlier) + weigh(weights.guide, guide) + weights.bias[row]
    beside = weigh(weights.beside, earlier)
    add_neighbours(score, beside, beside)
    return _table_of_score().take(score, mode="clip")


def tables_of_plane(plane: int, magnitudes: np.ndarray, guide: np.ndarray) -> np.ndarray:
    """For the encoder: the same tables for all rows at once, (rows, h, w).

    Every sum is an integer under 2**24, so float32 gives the decoder's scores exactly.
    """
    rows, height, width = magnitudes.shape
    weights = ScoreWeights(*(each[:rows].astype(np.float32) for each in score_weights(plane)))
    own_and_beside = np.concatenate([weights.own[:, :rows], weights.beside[:, :rows]])
    tables, lines = np.empty_like(magnitudes), max(_CELLS_AT_ONCE // width, 4)
    for top in range(0, height, lines):
        above = min(top, 1)  # how many lines above these are read, as their neighbours
        with_neighbours = np.s_[:, top - above : top + lines + 1]
        weighted = np.tensordot(own_and_beside, magnitudes[with_neighbours].astype(np.float32), 1)
        score, beside = weighted.reshape(2, rows, -1, width)
        if len(guide):
            guiding = guide[with_neighbours].astype(np.float32)
            score += np.tensordot(weights.guide[:, : len(guide)], guiding, 1)
        score += weights.bias[:, None, None]
        add_neighbours(score, beside, beside)
        inner = score[:, above : above + lines].astype(np.intp)
        tables[:, top : top + lines] = _table_of_score().take(inner, mode="clip")
    return tables


@dataclass
class Symbols:
    """A plane that is ready to code. Each field has an (h, w) array for each row."""

    residuals: list[np.ndarray]  # the integers to code: the values, less any prediction
    tokens: np.ndarray
    tables: np.ndarray

    def codes(self, row: int) -> np.ndarray:
        """A row as a run for rANS: table × TOKENS + token."""
        return (self.tables[row] * np.uint16(TOKENS) + self.tokens[row]).ravel()

    @cached_property
    def bits(self) -> float:
        """What the tokens and raw bits will take."""
        by_row = [bit_costs().take(self.codes(row)).sum() for row in range(len(self.tokens))]
        return float(np.sum(by_row))


def _predicted_rows(rows: int, ordered: bool) -> int:
    """How many of the first rows follow the brightness, and so are predicted from other cells."""
    return 1 if ordered else rows


def analyse(planes: Sequence[np.ndarray], ordered: bool) -> list[Symbols]:
    """Finds the token and the table of each value of int32 planes, each (rows, h, w)."""
    analysed, guide = [], np.empty((0, *planes[0].shape[1:]), np.uint8)
    for index, values in enumerate(planes):
        predicted = _predicted_rows(len(values), ordered)
        residuals = [*prediction_residuals(values[:predicted]), *values[predicted:]]
        tokens = np.stack([tokenise(np.abs(row)) for row in residuals])
        magnitudes = np.stack([_MAGNITUDE_OF_TOKEN.take(row) for row in tokens])
        tables = tables_of_plane(index, magnitudes, guide) if ordered else np.empty_like(tokens)
        for row in range(predicted):
            bits_by_table = bit_costs() @ np.bincount(tokens[row].ravel(), minlength=TOKENS)
            tables[row] = bits_by_table.argmin()
        analysed.append(Symbols(residuals, tokens, tables))
        guide = magnitudes
    return analysed


def _lane_count(analysed: Sequence[Symbols], bytes_per_lane: int) -> int:
    """One lane for so many bytes, within the format's limits. A run has one symbol per cell."""
    wanted = int(sum(plane.bits for plane in analysed) / 8 / bytes_per_lane)
    needed = -(-sum(plane.tokens.size for plane in analysed) // rans.MAX_SYMBOLS_PER_LANE)
    return min(max(needed, wanted), analysed[0].tokens[0].size, _MAX_LANES)


def estimate_size(analysed: Sequence[Symbols]) -> float:
    """A close estimate of the length of `encode(analysed)` in bytes, without coding it."""
    payload = sum(plane.bits for plane in analysed) / 8
    lanes = _lane_count(analysed, COMPACT)
    return payload + _LANE_OVERHEAD * lanes + _STREAM_OVERHEAD + len(analysed)


def _raw_bits(plane: Symbols) -> Iterator[np.ndarray]:
    for residuals, tokens in zip(plane.residuals, plane.tokens, strict=True):
        yield from raw_bits(residuals.take(np.flatnonzero(tokens)))


def encode(analysed: Sequence[Symbols], ordered: bool, bytes_per_lane: int = COMPACT) -> bytes:
    """The stream for the result of `analyse`."""
    rows = [(plane, row) for plane in analysed for row in range(len(plane.tokens))]
    lanes = _lane_count(analysed, bytes_per_lane)
    coded = rans.encode((plane.codes(row) for plane, row in rows[::-1]), lanes, frequencies())
    predicted = (plane.tables[: _predicted_rows(len(plane.tables), ordered)] for plane in analysed)
    given_tables = b"".join(tables[:, 0, 0].tobytes() for tables in predicted)
    raw = np.packbits(np.concatenate([bits for plane in analysed for bits in _raw_bits(plane)]))
    return sections.join([lanes.to_bytes(2, "little") + given_tables + coded, raw.tobytes()])


def decode(
    data: bytes, rows: Sequence[int], cells: tuple[int, int], ordered: bool
) -> tuple[np.ndarray, ...]:
    """The int32 planes in a stream, given the `rows` of each and the (h, w) of the `cells`."""
    if ordered and max(rows) > MOST_ROWS:
        raise FormatError(f"a packed page without 'taken' has at most {MOST_ROWS} rows")
    coded, raw_bytes = sections.split(data, 2)
    all_tables, cell_count = frequencies(), cells[0] * cells[1]
    lanes = int.from_bytes(coded[:2], "little")
    start = 2 + sum(_predicted_rows(each, ordered) for each in rows)
    if len(coded) < start or max(coded[2:start]) >= len(all_tables):
        raise FormatError("damaged: no such frequency table")
    needed_lanes = -(-cell_count * sum(rows) // rans.MAX_SYMBOLS_PER_LANE)
    if not min(needed_lanes, _MAX_LANES) <= lanes <= cell_count:
        raise FormatError("damaged: an impossible number of lanes")
    given_tables = iter(coded[2:start])
    symbols, raw = rans.SymbolReader(coded[start:], lanes, all_tables), RawBits(raw_bytes)
    planes, guide = [], np.empty((0, *cells), np.uint8)
    for index, count in enumerate(rows):
        values = np.empty((count, *cells), np.int32)
        magnitudes = np.empty((count, *cells), np.uint8)
        predicted = _predicted_rows(count, ordered)
        for row in range(count):
            if row < predicted:
                tables = np.full(cell_count, next(given_tables))
            else:
                tables = _tables_of_row(index, magnitudes[:row], guide).ravel()
            tokens = symbols.read(tables)
            values[row] = raw.values(tokens).reshape(cells)
            magnitudes[row] = _MAGNITUDE_OF_TOKEN[tokens].reshape(cells)
        add_prediction(values[:predicted])
        planes.append(values)
        guide = magnitudes
    symbols.finish()
    raw.finish()
    return tuple(planes)
