"""The coder of adaptive sensing, which goes through a patch stage by stage. formats/adaptive.md defines the stream."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ccs_cli.entropy import rans, sections, tokens
from ccs_cli.entropy.predictor import (
    CLASSES,
    EDGES,
    ESCAPE_TABLE,
    GROUPS,
    ROWS,
    STAGES,
    TABLE_COUNT,
    Evidence,
    bit_costs,
    class_floor,
    frequencies,
    gap_table,
    groups_of,
    largest,
    tables_for,
)
from ccs_cli.errors import FormatError
from ccs_cli.images.planes import MID_GREY

MOST_COARSENESS = 30
_WHITE = 16 * MID_GREY  # row 0 of a white cell
_SYMBOLS_PER_LANE = 1 << 16  # at most, which bounds the time that any file can take
_SMALL_PATCH, _LARGE_PATCH = 20_000, 100_000  # bytes
_COMPACT, _QUICK = 1500, 400  # bytes per lane
_THINNING = 7  # one symbol in this many tells the size well enough
_NOTHING = np.empty(0, np.intp)


def mean_step(step: float) -> float:
    """The step of row 0: a little finer than the others', so that white and black are whole numbers of it."""
    return _WHITE / math.ceil(_WHITE / step)


class Turn(NamedTuple):
    """One stage of luma or of chroma. Places count through (row, plane, h, w)."""

    stage: int
    group: int
    size: int  # the number of places
    coded: np.ndarray  # the places that get a symbol, in order
    tables: np.ndarray  # one for each of those
    nonzero: np.ndarray  # indices into `coded`
    values: np.ndarray  # one for each of those, in steps
    escapes: np.ndarray = _NOTHING  # with every row: places with no symbol, though not zero
    escape_values: np.ndarray = _NOTHING


class RoundedPatch(NamedTuple):
    """A patch that is ready to code. `turns` is read once."""

    means: np.ndarray  # row 0 in steps of its own, (planes, h, w)
    turns: Iterable[Turn]
    coarseness: int = 0
    quiet_class: int | None = None  # where every row is taken: the least class of size that gets a symbol


class Run(NamedTuple):
    """Symbols as table × TOKENS + token, and the values among them that are not zero."""

    codes: np.ndarray
    values: np.ndarray


def _run(table_of_each: np.ndarray, nonzero: np.ndarray, values: np.ndarray) -> Run:
    codes = table_of_each.astype(np.uint16) * np.uint16(tokens.TOKENS)
    codes[nonzero] += tokens.tokenise(np.abs(values))
    return Run(codes, values)


def _run_under(table: int, values: np.ndarray) -> Run:
    nonzero = np.flatnonzero(values)
    return _run(np.full(len(values), table), nonzero, values[nonzero])


def mean_runs(means: np.ndarray) -> Iterator[Run]:
    """Row 0 of each plane, less its prediction, under the table that suits it best."""
    for plane in means:
        residuals = tokens.prediction_residuals(plane.reshape(-1, *plane.shape[-2:])).ravel()
        counts = np.bincount(tokens.tokenise(np.abs(residuals)), minlength=tokens.TOKENS)
        yield _run_under((bit_costs() @ counts).argmin(), residuals)


def turn_runs(turn: Turn) -> Iterator[Run]:
    """The coded places; then for the escapes, their signed gaps and their magnitudes."""
    yield _run(turn.tables, turn.nonzero, turn.values)
    if len(turn.escapes):
        gaps = np.diff(turn.escapes - np.searchsorted(turn.coded, turn.escapes), prepend=-1)
        table = gap_table(turn.size - len(turn.coded), len(gaps))
        yield _run_under(table, gaps * np.sign(turn.escape_values))
        yield _run_under(ESCAPE_TABLE, np.abs(turn.escape_values) - 1)


def lane_count(bits: float, symbols: int) -> int:
    """A lane wastes about 4 bytes, and more lanes are faster. A small patch is quick anyway, and spends less."""
    size = bits / 8
    bytes_per_lane = np.interp(size, (_SMALL_PATCH, _LARGE_PATCH), (_COMPACT, _QUICK))
    return max(int(size / bytes_per_lane), -(-symbols // _SYMBOLS_PER_LANE), 1)


class CodedPatch(NamedTuple):
    data: bytes
    rows: list[int]  # for each group, how many rows its stages cover
    taken: int


def encode(patch: RoundedPatch) -> CodedPatch:
    every_row = patch.quiet_class is not None
    runs, taken = list(mean_runs(patch.means)), patch.means.size
    mean_tables = [int(run.codes[0]) // tokens.TOKENS for run in runs]
    counts = np.zeros((len(groups_of(len(patch.means))), len(STAGES)), int)
    for turn in patch.turns:
        counts[turn.group, turn.stage] = 1 + len(turn.escapes) if every_row else len(turn.coded)
        taken += len(turn.coded)
        runs += turn_runs(turn)

    bits = sum(bit_costs().take(run.codes[::_THINNING]).sum() for run in runs) * _THINNING
    lanes = lane_count(bits, sum(len(run.codes) for run in runs))
    coded = rans.encode((run.codes for run in runs[::-1]), lanes, frequencies())
    raw = np.packbits(np.concatenate([part for run in runs for part in tokens.raw_bits(run.values)]))

    used = [np.trim_zeros(each, "b").tolist() for each in counts]
    numbers = [lanes, patch.coarseness if patch.quiet_class is None else patch.quiet_class, *mean_tables]
    for each in used:
        numbers += [len(each), *each]
    data = sections.join([sections.pack_numbers(numbers), coded]) + raw.tobytes()
    return CodedPatch(data, [EDGES[len(each)] for each in used], taken)


class _Reader:
    """The numbers, symbols and raw bits of a patch."""

    def __init__(self, data: bytes, cells: int) -> None:
        numbers, coded, raw = sections.split(data, 2, rest=True)
        self._numbers = sections.unpack_numbers(numbers)
        lanes = self.number(cells * EDGES[-1], least=1)
        self._symbols_left = lanes * _SYMBOLS_PER_LANE
        self._decoder, self._raw = rans.SymbolReader(coded, lanes, frequencies()), tokens.RawBits(raw)

    def number(self, most: int, least: int = 0) -> int:
        number = next(self._numbers, -1)
        if not least <= number <= most:
            raise FormatError("damaged: a patch has an impossible number")
        return number

    def values(self, table_of_each: np.ndarray) -> np.ndarray:
        self._symbols_left -= len(table_of_each)
        if self._symbols_left < 0:
            raise FormatError("damaged: an impossible number of lanes")
        return self._raw.values(self._decoder.read(table_of_each))

    def escapes(self, count: int, coded: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        quiet = np.delete(np.arange(size), coded)
        if count > len(quiet):
            raise FormatError("damaged: more escapes than places")
        gaps = self.values(np.full(count, gap_table(len(quiet), count)))
        ranks = np.abs(gaps).cumsum(dtype=np.int64) - 1
        if not gaps.all() or ranks[-1] >= len(quiet):
            raise FormatError("damaged: an escape lies outside its stage")
        return quiet[ranks], np.sign(gaps) * (np.abs(self.values(np.full(count, ESCAPE_TABLE))) + 1)

    def finish(self) -> None:
        self._decoder.finish()
        self._raw.finish()
        if next(self._numbers, None) is not None:
            raise FormatError("damaged: a patch has numbers left over")


class DecodedPatch(NamedTuple):
    """For each group, `values` is (rows, planes, h, w) in steps, without row 0, which `means` holds.

    Its type is the smallest that will do, and the lowest number of that type marks what was not taken.
    """

    means: np.ndarray
    values: list[np.ndarray]
    taken: int


def _compact(stages: list[tuple[np.ndarray | None, np.ndarray, np.ndarray]], shape: tuple[int, ...]) -> np.ndarray:
    peak = max((int(np.abs(values).max(initial=0)) for _, _, values in stages), default=0)
    dtype = np.min_scalar_type(-peak - 1)
    dense = np.zeros((EDGES[len(stages)], *shape), dtype)
    for rows, (taken, places, values) in zip(STAGES, stages, strict=False):
        flat = dense[rows].reshape(-1)
        if taken is not None:
            flat[:] = np.iinfo(dtype).min
            flat[taken] = 0
        flat[places] = values
    return dense[1:]


def decode(data: bytes, planes: int, cells: tuple[int, int], every_row: bool, most_rows: int = ROWS) -> DecodedPatch:
    """Stops after the last stage that lies within `most_rows`."""
    reader, area = _Reader(data, planes * math.prod(cells)), math.prod(cells)
    setting = reader.number(CLASSES - 1 if every_row else MOST_COARSENESS)
    mean_tables = [reader.number(TABLE_COUNT - 1) for _ in range(planes)]
    counts = []
    for members in groups_of(planes):
        per_row = (members.stop - members.start) * area
        used = STAGES[: reader.number(len(STAGES))]
        counts.append([reader.number((rows.stop - rows.start) * per_row + every_row) for rows in used])
    counts[0] += [0] * (len(counts[-1]) - len(counts[0]))  # chroma needs the luma's evidence

    means = np.stack([reader.values(np.full(area, table)).reshape(cells) for table in mean_tables])
    tokens.add_prediction(means)
    evidence = Evidence(means.astype(np.int64), 0 if every_row else setting)
    found: list[list] = [[] for _ in counts]
    stages = sum(rows.stop <= most_rows for rows in STAGES[: len(counts[0])])
    for stage in range(stages):
        for group, count in ((group, each[stage]) for group, each in enumerate(counts) if stage < len(each)):
            if every_row and count == 0:
                found[group].append((None, _NOTHING, _NOTHING))
                continue
            predicted = evidence.predict(stage, group)
            coded = np.flatnonzero(predicted >= class_floor(setting)) if every_row else largest(predicted, count)
            values = reader.values(tables_for(predicted[coded], group, evidence.coarseness))
            places, values = coded[values != 0], values[values != 0]
            if every_row and count > 1:
                escapes, escape_values = reader.escapes(count - 1, coded, len(predicted))
                places, values = np.concatenate([places, escapes]), np.concatenate([values, escape_values])
            taken = None if every_row else coded
            evidence.record(stage, group, predicted, taken, places, values)
            found[group].append((taken, places, values))
    if stages == len(counts[0]):
        reader.finish()
    dense = [_compact(each, means[group].shape) for each, group in zip(found, GROUPS, strict=False)]
    return DecodedPatch(means, dense, means.size + sum(map(sum, counts)))
