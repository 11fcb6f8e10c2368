"""The coder of fixed sensing, which goes row by row. formats/ccs.md defines the stream.

A measurement's frequency table follows from its expected size: a weighted sum of those already coded in its cell, in
the four cells beside it, and in the plane before. The weights are part of the format.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from ccs_cli.entropy import rans, sections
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

SIZES = np.minimum(BASES, 255).astype(np.uint8)  # what a token counts for in later contexts
MOST_ROWS = 128  # of an ordered plane
_CELLS_AT_ONCE = 4096


class _Influences(NamedTuple):
    """(128, 128) each, but `bias`. Row r weighs the sizes that predict row r."""

    own: np.ndarray
    beside: np.ndarray
    guide: np.ndarray
    bias: np.ndarray


@cache
def _stored() -> dict[str, np.ndarray]:
    return safetensors.numpy.load(files(__package__).joinpath("contexts.safetensors").read_bytes())


def frequencies() -> np.ndarray:
    """(tables, TOKENS)."""
    return _stored()["frequencies"].astype(np.int64)


@cache
def bit_costs() -> np.ndarray:
    return token_costs(frequencies())


@cache
def _table_of_score() -> np.ndarray:
    thresholds = _stored()["thresholds"]
    return np.repeat(np.arange(len(thresholds) + 1, dtype=np.uint8), [*np.diff(thresholds, prepend=0), 1])


@cache
def _weights(plane: int) -> _Influences:
    return _Influences(*(_stored()[name][plane].astype(np.int32) for name in _Influences._fields))


def _add_beside(score: np.ndarray, beside: np.ndarray) -> None:
    """Adds the four neighbours of each cell. At an edge, the cell stands in for the one it lacks."""
    add_neighbours(score, beside)
    add_neighbours(score.swapaxes(-1, -2), beside.swapaxes(-1, -2))


def tables_of_row(plane: int, earlier: np.ndarray, guide: np.ndarray) -> np.ndarray:
    """The decoder's form, in integers: tables for the row after `earlier`, the sizes of the rows before it."""
    weights, row = _weights(plane), len(earlier)

    def weigh(matrix: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        used = np.flatnonzero(matrix[row, : len(sizes)])
        return np.einsum("r,rhw->hw", matrix[row, used], sizes[used], dtype=np.int32)

    score = weigh(weights.own, earlier) + weigh(weights.guide, guide) + weights.bias[row]
    _add_beside(score, weigh(weights.beside, earlier))
    return _table_of_score().take(score, mode="clip")


def tables_of_plane(plane: int, sizes: np.ndarray, guide: np.ndarray) -> np.ndarray:
    """The encoder's form, all rows at once. Every sum is an integer under 2**24, so float32 is exact."""
    weights, (rows, height, width) = _weights(plane), sizes.shape
    own_and_beside = np.concatenate([weights.own[:rows, :rows], weights.beside[:rows, :rows]]).astype(np.float32)
    from_guide = weights.guide[:rows, : len(guide)].astype(np.float32)
    tables, band = np.empty_like(sizes), max(_CELLS_AT_ONCE // width, 4)
    for top in range(0, height, band):
        above = min(top, 1)
        part = np.s_[:, top - above : top + band + 1]
        score, beside = np.tensordot(own_and_beside, sizes[part].astype(np.float32), 1).reshape(2, rows, -1, width)
        if len(guide):
            score += np.tensordot(from_guide, guide[part].astype(np.float32), 1)
        score += weights.bias[:rows, None, None].astype(np.float32)
        _add_beside(score, beside)
        tables[:, top : top + band] = _table_of_score().take(
            score[:, above : above + band].astype(np.intp), mode="clip"
        )
    return tables


# Bytes per lane. A lane wastes about 4 bytes, and more lanes are faster.
COMPACT, QUICK = 1500, 400
_SYMBOLS_PER_LANE = 1 << 16  # at most, which bounds the time that any file can take


@dataclass
class Symbols:
    """A plane ready to code. All three are (rows, height, width); `residuals` has the predictions taken off."""

    residuals: list[np.ndarray]
    tokens: np.ndarray
    tables: np.ndarray

    def codes(self, row: int) -> np.ndarray:
        return (self.tables[row] * np.uint16(TOKENS) + self.tokens[row]).ravel()

    @cached_property
    def bits(self) -> float:
        costs = bit_costs().ravel()
        return float(np.sum([costs.take(self.codes(row)).sum() for row in range(len(self.tokens))]))


def _predicted_rows(rows: int, ordered: bool) -> int:
    """Of ordered rows only the first follows brightness; of unordered ones, all do."""
    return 1 if ordered else rows


def analyse(planes: Sequence[np.ndarray], ordered: bool) -> list[Symbols]:
    analysed, guide = [], np.empty((0, *planes[0].shape[1:]), np.uint8)
    for index, values in enumerate(planes):
        predicted = _predicted_rows(len(values), ordered)
        residuals = [*prediction_residuals(values[:predicted]), *values[predicted:]]
        tokens = np.stack([tokenise(np.abs(row)) for row in residuals])
        sizes = np.stack([SIZES.take(row) for row in tokens])
        tables = tables_of_plane(index, sizes, guide) if ordered else np.empty_like(tokens)
        for row in range(predicted):
            tables[row] = (bit_costs() @ np.bincount(tokens[row].ravel(), minlength=TOKENS)).argmin()
        analysed.append(Symbols(residuals, tokens, tables))
        guide = sizes
    return analysed


def _lane_count(analysed: Sequence[Symbols], bits: float, bytes_per_lane: int) -> int:
    needed = -(-sum(plane.tokens.size for plane in analysed) // _SYMBOLS_PER_LANE)
    return min(max(needed, int(bits / 8 / bytes_per_lane)), analysed[0].tokens[0].size, 0xFFFF)


def estimate_size(analysed: Sequence[Symbols]) -> float:
    """The length of `encode(analysed)` in bytes, nearly, without coding it."""
    bits = sum(plane.bits for plane in analysed)
    return bits / 8 + 4 * _lane_count(analysed, bits, COMPACT) + 6 + len(analysed)


def _raw_bits(plane: Symbols) -> Iterator[np.ndarray]:
    for residuals, tokens in zip(plane.residuals, plane.tokens, strict=True):
        yield from raw_bits(residuals.take(np.flatnonzero(tokens)))


def encode(analysed: Sequence[Symbols], ordered: bool, bytes_per_lane: int = COMPACT) -> bytes:
    codes = (plane.codes(row) for plane in analysed[::-1] for row in reversed(range(len(plane.tokens))))
    lanes = _lane_count(analysed, sum(plane.bits for plane in analysed), bytes_per_lane)
    coded = rans.encode(codes, lanes, frequencies())
    chosen = b"".join(plane.tables[: _predicted_rows(len(plane.tables), ordered), 0, 0].tobytes() for plane in analysed)
    raw = np.packbits(np.concatenate([bits for plane in analysed for bits in _raw_bits(plane)]))
    return sections.join([lanes.to_bytes(2, "little") + chosen + coded, raw.tobytes()])


def decode(data: bytes, rows: Sequence[int], cells: tuple[int, int], ordered: bool) -> tuple[np.ndarray, ...]:
    if ordered and max(rows) > MOST_ROWS:
        raise FormatError(f"a packed page without 'taken' has at most {MOST_ROWS} rows")
    coded, raw_bytes = sections.split(data, 2)
    table, count = frequencies(), cells[0] * cells[1]
    start = 2 + sum(_predicted_rows(each, ordered) for each in rows)
    lanes = int.from_bytes(coded[:2], "little")
    if len(coded) < start or max(coded[2:start]) >= len(table):
        raise FormatError("damaged: no such frequency table")
    if not min(-(-count * sum(rows) // _SYMBOLS_PER_LANE), 0xFFFF) <= lanes <= count:
        raise FormatError("damaged: an impossible number of lanes")
    decoder, raw, chosen = rans.SymbolReader(coded[start:], lanes, table), RawBits(raw_bytes), iter(coded[2:start])
    planes, guide = [], np.empty((0, *cells), np.uint8)
    for index, length in enumerate(rows):
        values, sizes = np.empty((length, *cells), np.int32), np.empty((length, *cells), np.uint8)
        predicted = _predicted_rows(length, ordered)
        for row in range(length):
            if row < predicted:
                tables = np.full(count, next(chosen))
            else:
                tables = tables_of_row(index, sizes[:row], guide).ravel()
            tokens = decoder.read(tables)
            values[row], sizes[row] = raw.values(tokens).reshape(cells), SIZES[tokens].reshape(cells)
        add_prediction(values[:predicted])
        planes.append(values)
        guide = sizes
    decoder.finish()
    raw.finish()
    return tuple(planes)
