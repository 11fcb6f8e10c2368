"""Coder 4, which codes an adaptive patch stage by stage, under the tables that a network picks.

formats/adaptive.md defines the stream, and `by_stages` explains places, quiet places and escapes.
With every row, steps may differ between rows, by the page's *tilt*, and between cells, by each
cell's *step level*. Row 0 and the step levels come first, as residuals of a prediction from the
neighbouring cells.

rANS lanes would waste bytes if they started empty. So they start from raw bits, which the decoder
gets back once it has read the last symbol. Only the *late* raw bits can wait that long: those of
the stages' coded places, whose tokens alone give the evidence. The *early* ones, of row 0, the step
levels and the escapes, are needed to decode what follows them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ccs_cli.entropy import by_stages, network, rans, sections, tokens
from ccs_cli.entropy.by_stages import NO_PLACES, DecodedPatch, SparseStage
from ccs_cli.entropy.network import ROW_ZERO_CLASSES, Context
from ccs_cli.entropy.predictor import EDGES, GROUPS, ROWS, STAGES, groups_of, largest
from ccs_cli.entropy.tokens import TOKENS
from ccs_cli.errors import FormatError

# These are set by the format.
MAX_LEVEL = 32  # a step level lies between this and its negative
LEVELS_PER_OCTAVE = 4
TILT_PER_OCTAVE = 16
_TILT_ROWS = 1, 4, 16, 64, 255  # a tilt gives the steps of row 0 and these, and interpolates
_TILT_NUMBERS = 1 + len(_TILT_ROWS)  # for each group
# For each `_Half` of row 0, the encoder picks one of these to add to the classes of its cells.
_CLASS_OFFSETS = np.arange(-ROW_ZERO_CLASSES, ROW_ZERO_CLASSES)
# (offsets, classes): each class plus each of those offsets, within the range of the tables.
_SHIFTED = (np.arange(ROW_ZERO_CLASSES) + _CLASS_OFFSETS[:, None]).clip(0, ROW_ZERO_CLASSES - 1)

# These are the encoder's choice. A lane is *free* if raw bits fill its first state. More lanes
# decode faster, until they leave the processor's cache.
_MAX_FREE_LANES = 4096
# The lanes carry at most this share of the late raw bits. Those come out only at the end of the
# patch, and a thumbnail, which reads the first stages alone, should not have to wait for them.
_MAX_CARRIED_SHARE = 0.4


@lru_cache(8)
def row_factors(tilt: bytes) -> np.ndarray:
    """(256, 3): the step of each row in each plane, over the page's. With no `tilt`, all are 1."""
    if len(tilt) not in (0, len(GROUPS) * _TILT_NUMBERS):
        raise FormatError("damaged: the steps of the rows have the wrong length")
    by_group = np.zeros((len(GROUPS), ROWS))
    for group, given in enumerate(np.frombuffer(tilt, np.int8).reshape(-1, _TILT_NUMBERS)):
        by_group[group, 0] = given[0]
        by_group[group, 1:] = np.interp(np.log2(np.arange(1, ROWS)), np.log2(_TILT_ROWS), given[1:])
    return np.exp2(by_group[[0, 1, 1]].T / TILT_PER_OCTAVE).astype(np.float32)


def cell_factors(levels: np.ndarray) -> np.ndarray:
    """What each step level multiplies the steps of its cell by."""
    return np.exp2(levels / LEVELS_PER_OCTAVE).astype(np.float32)


class RoundedStage(NamedTuple):
    """One stage of luma or of chroma, ready to code."""

    stage: int
    group: int
    size: int  # the number of places
    coded: np.ndarray  # the places that get a symbol, rising
    codes: np.ndarray  # for each of those, table × TOKENS + token
    places: np.ndarray  # those of them that are not zero
    values: np.ndarray  # one for each of `places`, in steps
    escapes: np.ndarray = NO_PLACES  # with every row: places that get no symbol, but are not zero
    escape_values: np.ndarray = NO_PLACES


class RoundedPatch(NamedTuple):
    """A patch that is ready to code."""

    means: np.ndarray  # row 0 in steps of its own, (planes, ..., h, w)
    stages: Iterable[RoundedStage]  # in the stream's order; it may be a generator, so read it once
    coarseness: int = 0
    quiet_class: int | None = None  # with every row: places below this class are quiet
    levels: np.ndarray | None = None  # the step level of each cell, (..., h, w)

    def residuals(self) -> np.ndarray:
        """Row 0 of each plane and then any step levels, less their predictions from other cells."""
        planes = self.means if self.levels is None else np.concatenate([self.means, [self.levels]])
        flat = planes.reshape(-1, *planes.shape[-2:])
        return tokens.prediction_residuals(flat).reshape(planes.shape)


class Run(NamedTuple):
    """Integers that rANS codes in one go."""

    codes: np.ndarray  # for each, table × TOKENS + token
    places: np.ndarray  # for each, where it belongs
    values: np.ndarray  # those that are not zero, for their raw bits


def _run(tables: np.ndarray | int, places: np.ndarray, values: np.ndarray) -> Run:
    """The run that codes signed `values` under those `tables`."""
    codes = tokens.tokenise(np.abs(values)) + np.asarray(tables * TOKENS, np.uint16)
    return Run(codes, places, values[values != 0])


class _Half(NamedTuple):
    """The cells of one colour of a checkerboard, in one plane of `RoundedPatch.residuals`."""

    plane: int
    cells: np.ndarray
    classes: np.ndarray  # for each cell, how large the known residuals around it are
    first_table: int


def _halves(residuals: np.ndarray, planes: int) -> Iterator[_Half]:
    """The halves in the stream's order. "Row 0 and the map" in formats/adaptive.md has the formula.

    Each reads only the `residuals` of the halves before it, so a decoder may fill them in as it
    goes. If there are more of them than `planes`, the last are the step levels.
    """
    height, width = residuals.shape[-2:]
    checkerboard = (np.arange(height)[:, None] + np.arange(width)) % 2 == 1
    is_odd = np.broadcast_to(checkerboard, residuals.shape[1:])
    halves = np.flatnonzero(~is_odd), np.flatnonzero(is_odd)
    for plane in range(len(residuals)):
        is_levels = plane == planes
        first_table = network.LEVEL_TABLES if is_levels else network.MEAN_TABLES
        activity = np.full(is_odd.shape, 4, np.int64)
        if plane:
            guide = np.abs(residuals[0 if is_levels else plane - 1], dtype=np.int64)
            divisor = 4 if is_levels or plane == 1 else 1  # luma is the larger guide
            activity += (2 * guide + sum(tokens.neighbours(guide))) // divisor
        for odd, cells in enumerate(halves):
            if odd:
                even = np.abs(residuals[plane], dtype=np.int64) * ~is_odd
                activity += 2 * sum(tokens.neighbours(even))
            half_octaves = np.frexp(np.minimum(activity.take(cells), 1 << 20) ** 2)[1]
            yield _Half(plane, cells, half_octaves - 5, first_table)  # the least is class 0


def row_zero_runs(residuals: np.ndarray, planes: int) -> Iterator[tuple[int, Run]]:
    """For each `_Half`: the index of the class offset that codes it in fewest bits, and its run."""
    for half in _halves(residuals, planes):
        values = residuals[half.plane].take(half.cells)
        classes = np.arange(half.classes.max(initial=0) + 1)
        bins = half.classes * TOKENS + tokens.tokenise(np.abs(values))
        counts = np.bincount(bins, minlength=len(classes) * TOKENS).reshape(len(classes), -1)
        bits = counts @ network.bit_costs()[half.first_table :][:ROW_ZERO_CLASSES].T
        bits_by_offset = bits[classes, _SHIFTED[:, : len(classes)]].sum(1)
        best = int(bits_by_offset.argmin())
        tables = half.first_table + _SHIFTED[best].take(half.classes)
        yield best, _run(tables, half.cells, values)


def stage_runs(rounded: RoundedStage) -> Iterator[Run]:
    """The run of the coded places. If there are escapes, then their signed gaps and magnitudes."""
    yield Run(rounded.codes, rounded.coded, rounded.values)
    if len(rounded.escapes):
        escapes, values = rounded.escapes, rounded.escape_values
        gaps = escapes - rounded.coded.searchsorted(escapes) + 1  # from the start, in quiet places
        gaps[1:] -= gaps[:-1].copy()  # from the escape before
        octave = by_stages.gap_octave(rounded.size - len(rounded.coded), len(gaps))
        yield _run(network.GAP_TABLES + octave, escapes, gaps * np.sign(values))
        yield _run(network.ESCAPE_TABLE, escapes, np.abs(values) - 1)


def _raw_bits(runs: Sequence[Run]) -> np.ndarray:
    parts = (part for run in runs for part in tokens.raw_bits(run.values))
    return np.concatenate([np.empty(0, bool), *parts])


class CodedPatch(NamedTuple):
    """The bytes of a patch, and what the page's header must know of it."""

    data: bytes
    rows: list[int]  # for each group, how many rows its stages cover
    taken: int  # how many measurements were taken, if they were chosen


class _Prepared(NamedTuple):
    """A patch for which only rANS is left to do."""

    stream: rans.Stream
    numbers: list[int]  # those at the head of the patch
    bits: np.ndarray  # the raw bits that the lanes do not carry
    rows: list[int]  # as in CodedPatch
    taken: int  # likewise

    def with_words(self, words: bytes) -> CodedPatch:
        """The finished patch, once its stream has been coded."""
        bits = np.packbits(np.concatenate([rans.bits_of_states(self.stream.states), self.bits]))
        data = sections.join([sections.pack_numbers(self.numbers), words]) + bits.tobytes()
        return CodedPatch(data, self.rows, self.taken)


def _start_lanes(symbols: int, late_bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first states of the lanes, which carry the last of the `late_bits`; and the rest."""
    free_lanes = int(_MAX_CARRIED_SHARE * len(late_bits) / rans.MEAN_STATE_BITS)
    needed_lanes = -(-symbols // rans.MAX_SYMBOLS_PER_LANE)
    lanes = max(min(free_lanes, _MAX_FREE_LANES), needed_lanes)
    if (missing := lanes * rans.MAX_STATE_BITS - len(late_bits)) > 0:
        late_bits = np.pad(late_bits, (0, missing))
    states, carried = rans.states_from_bits(late_bits[::-1], lanes)
    return states, late_bits[: len(late_bits) - carried]


def _prepare(patch: RoundedPatch) -> _Prepared:
    """Lays a patch out as formats/adaptive.md says under "A patch"."""
    every_row, planes = patch.quiet_class is not None, len(patch.means)
    offsets, first_runs = zip(*row_zero_runs(patch.residuals(), planes), strict=True)
    runs, early, late = list(first_runs), list(first_runs), []
    counts = np.zeros((len(groups_of(planes)), len(STAGES)), int)  # see PatchReader.counts
    for rounded in patch.stages:
        count = 1 + len(rounded.escapes) if every_row else len(rounded.coded)
        counts[rounded.group, rounded.stage] = count
        coded, *escapes = stage_runs(rounded)
        runs += [coded, *escapes]
        early += escapes
        late.append(coded)
    codes = [run.codes for run in runs]
    states, kept_bits = _start_lanes(sum(map(len, codes)), _raw_bits(late))

    used = [np.trim_zeros(each, "b").tolist() for each in counts]
    setting = patch.coarseness if patch.quiet_class is None else patch.quiet_class
    numbers = [len(states), len(kept_bits), setting, int(patch.levels is not None), *offsets]
    for each in used:
        numbers += [len(each), *each]
    bits = np.concatenate([kept_bits, _raw_bits(early)])
    rows = [EDGES[len(each)] for each in used]
    taken = patch.means.size + sum(len(run.codes) for run in late)
    return _Prepared(rans.Stream(codes, states), numbers, bits, rows, taken)


def encode(patches: Sequence[RoundedPatch]) -> list[CodedPatch]:
    """Codes each patch. Small ones are quicker together, and get the same bytes as alone."""
    prepared = list(map(_prepare, patches))
    words = rans.encode_together([each.stream for each in prepared], network.frequencies())
    return list(map(_Prepared.with_words, prepared, words))


class _Reader(by_stages.PatchReader):
    """Reads a patch of coder 4, whose late raw bits lie apart from the others."""

    first_gap_table = network.GAP_TABLES

    def _open_symbols(self, coded: bytes, lanes: int) -> rans.SymbolReader:
        states, used = rans.states_from_bits(self.raw.bits, lanes)
        self.raw.take(used)
        # These are the late raw bits that the lanes do not carry.
        self.kept_bits = self.raw.take(self.number(len(self.raw.bits)))
        return rans.SymbolReader(coded, states, network.frequencies())

    def late_bits(self, is_at_end: bool) -> tokens.RawBits:
        """The late raw bits. Those that the lanes carry are there only after the last symbol."""
        carried = [rans.bits_of_states(self.symbols.states)[::-1]] if is_at_end else []
        return tokens.RawBits(np.concatenate([self.kept_bits, *carried]))

    def row_zero(self, offsets: Sequence[int], planes: int, cells: tuple[int, int]) -> np.ndarray:
        """Row 0 of each plane, and then any step levels. `offsets` has an index for each half."""
        found = np.zeros((len(offsets) // 2, *cells), np.int32)
        for offset, half in zip(offsets, _halves(found, planes), strict=True):
            tables = half.first_table + _SHIFTED[offset].take(half.classes)
            found[half.plane].put(half.cells, self.values(tables))
        tokens.add_prediction(found)
        if np.abs(found[planes:], dtype=np.int64).max(initial=0) > MAX_LEVEL:
            raise FormatError("damaged: a cell has an impossible step")
        return found


class _ReadStage(NamedTuple):
    """One stage of a group as it was read, before its late raw bits are known."""

    group: int
    taken: np.ndarray | None = None  # None with every row
    places: np.ndarray = NO_PLACES  # the coded places that are not zero
    tokens: np.ndarray = NO_PLACES  # one for each of those
    escapes: np.ndarray = NO_PLACES
    escape_values: np.ndarray = NO_PLACES


def _read_stage(
    reader: _Reader, context: Context, quiet_class: int, stage: int, group: int, count: int
) -> _ReadStage:
    """Reads a stage of a group, with its `PatchReader.counts`, and records its evidence."""
    if not context.chosen and count == 0:
        return _ReadStage(group)
    predicted = context.predict(stage, group)
    if context.chosen:
        coded = largest(predicted, count)
        evidence = context.as_untaken(stage, group, predicted)
        evidence[coded] = 0
    else:
        coded = (predicted >= network.class_floor(quiet_class)).nonzero()[0]
        evidence = context.of_stage(stage, group)
    coded_tokens = reader.tokens(context.tables(predicted.take(coded), group))
    nonzero = (coded_tokens != 0).nonzero()[0]
    taken = coded if context.chosen else None
    read = _ReadStage(group, taken, coded.take(nonzero), coded_tokens.take(nonzero))
    evidence[read.places] = context.of_token.take(read.tokens)
    if context.chosen or count == 1:
        return read
    escapes, values = reader.escapes(count - 1, coded, len(predicted))
    escape_tokens = tokens.tokenise(np.minimum(np.abs(values), tokens.MAX_MAGNITUDE))
    evidence[escapes] = context.of_token.take(escape_tokens)
    return read._replace(escapes=escapes, escape_values=values)


def decode(
    data: bytes,
    planes: int,
    cells: tuple[int, int],
    every_row: bool,
    most_rows: int = ROWS,
    tilted: bool = False,
) -> DecodedPatch:
    """Decodes the stages of a patch that lie within `most_rows`.

    The other stages are read only if the lanes carry raw bits that these need.
    """
    reader = _Reader(data, planes * math.prod(cells))
    quiet_class = reader.number(network.CLASSES - 1) if every_row else 0
    coarseness = 0 if every_row else reader.number(by_stages.MAX_COARSENESS)
    has_levels = reader.number(most=1 if every_row else 0)
    offsets = [reader.number(len(_CLASS_OFFSETS) - 1) for _ in range(2 * (planes + has_levels))]
    counts = reader.counts(planes, math.prod(cells), every_row)
    found = reader.row_zero(offsets, planes, cells)
    means, levels = found[:planes], found[planes] if has_levels else None
    chosen = not every_row
    context = Context(means, chosen=chosen, coarseness=coarseness, tilted=tilted, levels=levels)

    def read_stages(stages: range) -> list[_ReadStage]:
        order = by_stages.coding_order(counts, stages)
        return [_read_stage(reader, context, quiet_class, *each) for each in order]

    wanted = sum(rows.stop <= most_rows for rows in STAGES[: len(counts[0])])
    stages, unwanted = read_stages(range(wanted)), range(wanted, len(counts[0]))
    needed_bits = (tokens.raw_length(read.tokens) for read in stages)
    is_at_end = not unwanted or sum(needed_bits) > len(reader.kept_bits)
    if is_at_end:
        read_stages(unwanted)
        reader.finish()
    late = reader.late_bits(is_at_end)
    by_group: list[list[SparseStage]] = [[] for _ in counts]
    for read in stages:
        values = np.concatenate([late.values(read.tokens), read.escape_values])
        by_group[read.group].append((read.taken, np.append(read.places, read.escapes), values))
    if not unwanted and late.bits[late.position :].any():
        raise FormatError("damaged: raw bits are left over")
    return by_stages.decoded_patch(means, by_group, counts, levels)
