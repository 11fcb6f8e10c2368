"""Reading a patch stage by stage: what coders 2 and 4 share, and the rest of coder 2. See formats/adaptive.md."""

import math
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
SYMBOLS_PER_LANE = 1 << 16  # at most, which bounds the time that any file can take
_NOTHING = np.empty(0, np.intp)


def mean_step(step: float) -> float:
    """The step of row 0: a little finer than the others', so that white and black are whole numbers of it."""
    return _WHITE / math.ceil(_WHITE / step)


class PatchReader:
    """The numbers, symbols and raw bits of a patch."""

    gap_table, escape_table = staticmethod(gap_table), ESCAPE_TABLE

    def __init__(self, data: bytes, cells: int) -> None:
        numbers, coded, raw = sections.split(data, 2, rest=True)
        self._numbers, self.raw = sections.unpack_numbers(numbers), tokens.RawBits(raw)
        lanes = self.number(min(cells * ROWS, len(data)), least=1)
        self._symbols_left = lanes * SYMBOLS_PER_LANE
        self.symbols = self._open(coded, lanes)

    def _open(self, coded: bytes, lanes: int) -> rans.SymbolReader:
        return rans.SymbolReader(coded, lanes, frequencies())

    def number(self, most: int, least: int = 0) -> int:
        number = next(self._numbers, -1)
        if not least <= number <= most:
            raise FormatError("damaged: a patch has an impossible number")
        return number

    def counts(self, planes: int, cells: int, every_row: bool) -> list[list[int]]:
        """For each group, one for each of its stages."""
        counts = []
        for members in groups_of(planes):
            per_row = (members.stop - members.start) * cells
            used = STAGES[: self.number(len(STAGES))]
            counts.append([self.number((rows.stop - rows.start) * per_row + every_row) for rows in used])
        counts[0] += [0] * (len(counts[-1]) - len(counts[0]))  # chroma needs the luma's evidence
        return counts

    def tokens(self, table_of_each: np.ndarray) -> np.ndarray:
        self._symbols_left -= len(table_of_each)
        if self._symbols_left < 0:
            raise FormatError("damaged: an impossible number of lanes")
        return self.symbols.read(table_of_each)

    def values(self, table_of_each: np.ndarray) -> np.ndarray:
        return self.raw.values(self.tokens(table_of_each))

    def escapes(self, count: int, coded: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Their places and values."""
        quiet = size - len(coded)
        if count > quiet:
            raise FormatError("damaged: more escapes than places")
        gaps = self.values(np.full(count, self.gap_table(quiet, count)))
        ranks = np.abs(gaps).cumsum(dtype=np.int64) - 1
        if not gaps.all() or ranks[-1] >= quiet:
            raise FormatError("damaged: an escape lies outside its stage")
        quiet_before = coded - np.arange(len(coded))
        places = ranks + quiet_before.searchsorted(ranks, "right")
        return places, np.sign(gaps) * (np.abs(self.values(np.full(count, self.escape_table))) + 1)

    def finish(self) -> None:
        self.symbols.finish()
        self.raw.finish()
        if next(self._numbers, None) is not None:
            raise FormatError("damaged: a patch has numbers left over")


class DecodedPatch(NamedTuple):
    """For each group, `values` is (rows, planes, h, w) in steps, without row 0, which `means` holds.

    Its type is the smallest that will do, and the lowest number of that type marks what was not taken.
    """

    means: np.ndarray
    values: list[np.ndarray]
    taken: int
    levels: np.ndarray | None = None  # the map of steps


def compact(stages: list[tuple[np.ndarray | None, np.ndarray, np.ndarray]], shape: tuple[int, ...]) -> np.ndarray:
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
    reader, area = PatchReader(data, planes * math.prod(cells)), math.prod(cells)
    setting = reader.number(CLASSES - 1 if every_row else MOST_COARSENESS)
    mean_tables = [reader.number(TABLE_COUNT - 1) for _ in range(planes)]
    counts = reader.counts(planes, area, every_row)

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
    dense = [compact(each, means[group].shape) for each, group in zip(found, GROUPS, strict=False)]
    return DecodedPatch(means, dense, means.size + sum(map(sum, counts)))
