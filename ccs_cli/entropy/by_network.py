"""Coder 4, which codes a patch stage by stage under the tables that a network picks. formats/adaptive.md defines it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ccs_cli.entropy import rans, sections, tokens
from ccs_cli.entropy.by_stages import MOST_COARSENESS, SYMBOLS_PER_LANE, DecodedPatch, PatchReader, compact
from ccs_cli.entropy.network import (
    CLASSES,
    ESCAPE_TABLE,
    LEVEL_TABLES,
    MEAN_TABLES,
    ROW_ZERO_CLASSES,
    Context,
    beside,
    bit_costs,
    class_floor,
    frequencies,
    gap_table,
)
from ccs_cli.entropy.predictor import EDGES, GROUPS, ROWS, STAGES, groups_of, largest
from ccs_cli.errors import FormatError

MOST_LEVEL = 32  # of a cell, either way
LEVELS_PER_OCTAVE = 4
_KNOTS = 1, 4, 16, 64, 255  # the rows, after row 0, whose steps a file gives
TILT_NUMBERS, TILT_PER_OCTAVE = 1 + len(_KNOTS), 16

_MOST_LANES = 4096  # more would leave the cache
_CARRIED_SHARE = 0.4  # of the raw bits, at most. Those in the lanes come out last, which a thumbnail cannot wait for
_OFFSETS = np.arange(-ROW_ZERO_CLASSES, ROW_ZERO_CLASSES)
_NOTHING = np.empty(0, np.intp)


@lru_cache(8)
def row_factors(tilt: bytes) -> np.ndarray:
    """(256, 3): each row's step in each plane, over the page's. With no `tilt`, all are 1."""
    if len(tilt) not in (0, len(GROUPS) * TILT_NUMBERS):
        raise FormatError("damaged: the steps of the rows have the wrong length")
    octaves = np.zeros((len(GROUPS), ROWS))
    for row, given in zip(octaves, np.frombuffer(tilt, np.int8).reshape(-1, TILT_NUMBERS), strict=False):
        row[0], row[1:] = given[0], np.interp(np.log2(np.arange(1, ROWS)), np.log2(_KNOTS), given[1:])
    return np.exp2(octaves[[0, 1, 1]].T / TILT_PER_OCTAVE).astype(np.float32)


def cell_factors(levels: np.ndarray) -> np.ndarray:
    """What the map does to the steps of each cell."""
    return np.exp2(levels / LEVELS_PER_OCTAVE).astype(np.float32)


class Turn(NamedTuple):
    """One stage of luma or of chroma. Places count through (row, plane, h, w)."""

    stage: int
    group: int
    size: int  # the number of places
    coded: np.ndarray  # the places that get a symbol, in order
    codes: np.ndarray  # for each of those, table × TOKENS + token
    places: np.ndarray  # those of them that are not zero
    values: np.ndarray  # one for each of those, in steps
    escapes: np.ndarray = _NOTHING  # with every row: places with no symbol, though not zero
    escape_values: np.ndarray = _NOTHING


class RoundedPatch(NamedTuple):
    """A patch that is ready to code. `turns` is read once."""

    means: np.ndarray  # row 0 in steps of its own, (planes, h, w)
    turns: Iterable[Turn]
    coarseness: int = 0
    quiet_class: int | None = None  # where every row is taken: the least class of size that gets a symbol
    levels: np.ndarray | None = None  # the map of steps, (h, w)

    def residuals(self) -> np.ndarray:
        """Row 0 of each plane and then the map, less their predictions."""
        planes = self.means if self.levels is None else np.concatenate([self.means, self.levels[None]])
        return tokens.prediction_residuals(planes.reshape(-1, *planes.shape[-2:])).reshape(planes.shape)


class Run(NamedTuple):
    """Symbols as table × TOKENS + token, the place of each, and the values among them that are not zero."""

    codes: np.ndarray
    places: np.ndarray
    values: np.ndarray


def _run(tables: np.ndarray | int, places: np.ndarray, values: np.ndarray) -> Run:
    codes = tokens.tokenise(np.abs(values)).astype(np.uint16)
    return Run(codes + np.asarray(tables * tokens.TOKENS, np.uint16), places, values[values != 0])


class _Half(NamedTuple):
    """The cells of one colour of a checkerboard, in one plane of residuals."""

    plane: int
    cells: np.ndarray
    classes: np.ndarray  # of the residuals that are known around each
    family: int

    def tables(self, offset: np.ndarray | int, classes: np.ndarray) -> np.ndarray:
        return self.family + np.clip(classes + offset, 0, ROW_ZERO_CLASSES - 1)


def _halves(residuals: np.ndarray, planes: int) -> Iterator[_Half]:
    """Each reads only the `residuals` of the halves before it, so a decoder may fill them in as it goes."""
    height, width = residuals.shape[-2:]
    is_odd = np.broadcast_to((np.arange(height)[:, None] + np.arange(width)) % 2 == 1, residuals.shape[1:])
    halves = np.flatnonzero(~is_odd), np.flatnonzero(is_odd)
    for plane in range(len(residuals)):
        around = np.full(is_odd.shape, 4, np.int64)
        if plane:
            before = np.abs(residuals[plane - 1 if plane < planes else 0], dtype=np.int64)
            around += (2 * before + sum(beside(before))) // (4 if plane == 1 or plane == planes else 1)
        for odd, cells in enumerate(halves):
            if odd:
                around += 2 * sum(beside(np.abs(residuals[plane], dtype=np.int64) * ~is_odd))
            classes = np.frexp(np.minimum(around.take(cells), 1 << 20) ** 2)[1] - 5
            yield _Half(plane, cells, classes, MEAN_TABLES if plane < planes else LEVEL_TABLES)


def row_zero_runs(residuals: np.ndarray, planes: int) -> Iterator[tuple[int, Run]]:
    """For each half of each plane: which of the offsets to its classes suits it best, and its run."""
    for half in _halves(residuals, planes):
        values = residuals[half.plane].take(half.cells)
        classes = np.arange(half.classes.max(initial=0) + 1)
        pairs = half.classes * tokens.TOKENS + tokens.tokenise(np.abs(values))
        counts = np.bincount(pairs, minlength=len(classes) * tokens.TOKENS).reshape(len(classes), -1)
        bits = counts @ bit_costs()[half.family : half.family + ROW_ZERO_CLASSES].T
        best = int(bits[classes, half.tables(_OFFSETS[:, None], classes) - half.family].sum(1).argmin())
        yield best, _run(half.tables(_OFFSETS[best], half.classes), half.cells, values)


def turn_runs(turn: Turn) -> Iterator[Run]:
    """The coded places; then for the escapes, their signed gaps and their magnitudes."""
    yield Run(turn.codes, turn.coded, turn.values)
    if len(turn.escapes):
        gaps = turn.escapes - turn.coded.searchsorted(turn.escapes) + 1
        gaps[1:] -= gaps[:-1].copy()
        table = gap_table(turn.size - len(turn.coded), len(gaps))
        yield _run(table, turn.escapes, gaps * np.sign(turn.escape_values))
        yield _run(ESCAPE_TABLE, turn.escapes, np.abs(turn.escape_values) - 1)


def _raw_bits(runs: Sequence[Run]) -> np.ndarray:
    return np.concatenate([np.empty(0, bool), *(part for run in runs for part in tokens.raw_bits(run.values))])


class CodedPatch(NamedTuple):
    data: bytes
    rows: list[int]  # for each group, how many rows its stages cover
    taken: int


def encode(patch: RoundedPatch) -> CodedPatch:
    every_row, taken = patch.quiet_class is not None, patch.means.size
    offsets, first_runs = zip(*row_zero_runs(patch.residuals(), len(patch.means)), strict=True)
    runs, early, late = list(first_runs), list(first_runs), []
    counts = np.zeros((len(groups_of(len(patch.means))), len(STAGES)), int)
    for turn in patch.turns:
        counts[turn.group, turn.stage] = 1 + len(turn.escapes) if every_row else len(turn.coded)
        taken += len(turn.coded)
        own, *escapes = turn_runs(turn)
        runs += [own, *escapes]
        early += escapes
        late.append(own)

    # Lanes start from the last raw bits, and so cost nothing.
    late_bits, symbols = _raw_bits(late), sum(len(run.codes) for run in runs)
    free_lanes = min(int(_CARRIED_SHARE * len(late_bits) / rans.USUAL_STATE_BITS), _MOST_LANES)
    lanes = max(free_lanes, -(-symbols // SYMBOLS_PER_LANE))
    late_bits = np.pad(late_bits, (0, max(lanes * rans.MOST_STATE_BITS - len(late_bits), 0)))
    states, carried = rans.states_from_bits(late_bits[::-1], lanes)
    words = rans.encode_from(states, (run.codes for run in runs[::-1]), frequencies())
    kept = late_bits[: len(late_bits) - carried]

    used = [each[: np.flatnonzero(each).max(initial=-1) + 1].tolist() for each in counts]
    setting = patch.coarseness if patch.quiet_class is None else patch.quiet_class
    numbers = [lanes, len(kept), setting, int(patch.levels is not None), *offsets]
    for each in used:
        numbers += [len(each), *each]
    bits = np.packbits(np.concatenate([rans.bits_of_states(states), kept, _raw_bits(early)]))
    data = sections.join([sections.pack_numbers(numbers), words]) + bits.tobytes()
    return CodedPatch(data, [EDGES[len(each)] for each in used], taken)


class _Reader(PatchReader):
    """The raw bits of the turns' own runs come apart from the others, and the last of them out of the lanes."""

    gap_table, escape_table = staticmethod(gap_table), ESCAPE_TABLE

    def _open(self, coded: bytes, lanes: int) -> rans.SymbolReader:
        states, used = rans.states_from_bits(self.raw.bits, lanes)
        self.raw.take(used)
        self.kept = self.raw.take(self.number(len(self.raw.bits)))
        return rans.SymbolReader(coded, states, frequencies())

    def late_bits(self, is_at_end: bool) -> tokens.RawBits:
        if not is_at_end:
            return tokens.RawBits(self.kept)
        return tokens.RawBits(np.concatenate([self.kept, rans.bits_of_states(self.symbols.states)[::-1]]))

    def row_zero(self, offsets: Sequence[int], planes: int, cells: tuple[int, int]) -> np.ndarray:
        found = np.zeros((len(offsets) // 2, *cells), np.int32)
        for offset, half in zip(offsets, _halves(found, planes), strict=True):
            found[half.plane].put(half.cells, self.values(half.tables(_OFFSETS[offset], half.classes)))
        tokens.add_prediction(found)
        if np.abs(found[planes:], dtype=np.int64).max(initial=0) > MOST_LEVEL:
            raise FormatError("damaged: a cell has an impossible step")
        return found


class _ReadTurn(NamedTuple):
    """A turn whose own values are known only by their tokens so far."""

    taken: np.ndarray | None = None
    places: np.ndarray = _NOTHING
    tokens: np.ndarray = _NOTHING
    escapes: np.ndarray = _NOTHING
    escape_values: np.ndarray = _NOTHING


def _read_turn(reader: _Reader, context: Context, stage: int, group: int, count: int, quiet_class: int) -> _ReadTurn:
    if not context.chosen and count == 0:
        return _ReadTurn()
    predicted = context.predict(stage, group)
    if context.chosen:
        coded, evidence = largest(predicted, count), context.leave_out(stage, group, predicted)
        evidence[coded] = 0
    else:
        coded, evidence = (predicted >= class_floor(quiet_class)).nonzero()[0], context.of_turn(stage, group)
    read = reader.tokens(context.tables(predicted.take(coded), group))
    nonzero = (read != 0).nonzero()[0]
    turn = _ReadTurn(coded if context.chosen else None, coded.take(nonzero), read.take(nonzero))
    evidence[turn.places] = context.of_token.take(turn.tokens)
    if context.chosen or count == 1:
        return turn
    escapes, values = reader.escapes(count - 1, coded, len(predicted))
    evidence[escapes] = context.of_token.take(tokens.tokenise(np.minimum(np.abs(values), tokens.MAX_MAGNITUDE)))
    return turn._replace(escapes=escapes, escape_values=values)


def decode(
    data: bytes, planes: int, cells: tuple[int, int], every_row: bool, most_rows: int = ROWS, tilted: bool = False
) -> DecodedPatch:
    """Leaves out the stages that do not lie within `most_rows`, and if it can, does not read them."""
    reader = _Reader(data, planes * math.prod(cells))
    setting = reader.number(CLASSES - 1 if every_row else MOST_COARSENESS)
    has_map = reader.number(every_row)
    offsets = [reader.number(len(_OFFSETS) - 1) for _ in range(2 * (planes + has_map))]
    counts = reader.counts(planes, math.prod(cells), every_row)
    found = reader.row_zero(offsets, planes, cells)
    means, levels = found[:planes], found[planes] if has_map else None
    context = Context(means, chosen=not every_row, coarseness=0 if every_row else setting, tilted=tilted, levels=levels)

    def read_stages(stages: range) -> list[tuple[int, _ReadTurn]]:
        turns = ((stage, group) for stage in stages for group, each in enumerate(counts) if stage < len(each))
        return [(g, _read_turn(reader, context, stage, g, counts[g][stage], setting)) for stage, g in turns]

    wanted = sum(rows.stop <= most_rows for rows in STAGES[: len(counts[0])])
    turns, rest = read_stages(range(wanted)), range(wanted, len(counts[0]))
    is_at_end = not rest or sum(tokens.raw_length(turn.tokens) for _, turn in turns) > len(reader.kept)
    if is_at_end:
        read_stages(rest)
        reader.finish()
    bits = reader.late_bits(is_at_end)
    by_group: list[list] = [[] for _ in counts]
    for group, turn in turns:
        values = np.concatenate([bits.values(turn.tokens), turn.escape_values])
        by_group[group].append((turn.taken, np.concatenate([turn.places, turn.escapes]), values))
    if not rest and bits.bits[bits.position :].any():
        raise FormatError("damaged: raw bits are left over")
    dense = [compact(each, means[group].shape) for each, group in zip(by_group, GROUPS, strict=False)]
    return DecodedPatch(means, dense, means.size + sum(map(sum, counts)), levels)
