"""Reading a patch stage by stage: what coders 2 and 4 share, and the decoder of coder 2.

formats/adaptive.md defines both. A *place* is the index of a measurement within one stage of one
group, in the order (row, plane, h, w). A page is of one of two kinds:

- Its measurements were *chosen*: only the places with the largest predictions were taken.
- It holds *every row*. Places with a small prediction are *quiet*: they get no symbol and count as
  0. The few quiet places that are not 0 are listed apart, as *escapes*.
"""

import math
from typing import NamedTuple

import numpy as np

from ccs_cli.entropy import predictor, rans, sections, tokens
from ccs_cli.entropy.predictor import EDGES, GAP_OCTAVES, GROUPS, ROWS, STAGES, groups_of
from ccs_cli.errors import FormatError
from ccs_cli.images.planes import MID_GREY

# A patch whose threshold is many steps has large magnitudes, which would saturate the evidence. So
# they are first divided by a power of two, whose exponent is the patch's *coarseness*.
MAX_COARSENESS = 30  # set by the format
NO_PLACES = np.empty(0, np.intp)
_WHITE = 16 * MID_GREY  # row 0 of a white cell, in centred grey levels


def mean_step(step: float) -> float:
    """The step of row 0: a little finer than `step`, so that white and black are exact."""
    return _WHITE / math.ceil(_WHITE / step)


def gap_octave(quiet: int, escapes: int) -> int:
    """The octave of the mean gap between `escapes` among `quiet` places. It picks their table."""
    return (quiet // escapes).bit_length() - 1


class PatchReader:
    """Reads the numbers, symbols and raw bits of a patch, and checks each against its limits."""

    first_gap_table = predictor.GAP_TABLES

    def __init__(self, data: bytes, cells: int) -> None:
        """`cells` counts those of all planes."""
        numbers, coded, raw = sections.split(data, 2, rest=True)
        self._numbers, self.raw = sections.unpack_numbers(numbers), tokens.RawBits(raw)
        lanes = self.number(min(cells * ROWS, len(data)), least=1)
        self._symbols_left = lanes * rans.MAX_SYMBOLS_PER_LANE
        self.symbols = self._open_symbols(coded, lanes)

    def _open_symbols(self, coded: bytes, lanes: int) -> rans.SymbolReader:
        return rans.SymbolReader(coded, lanes, predictor.frequencies())

    def number(self, most: int, least: int = 0) -> int:
        """The next of the numbers at the head of the patch."""
        number = next(self._numbers, -1)
        if not least <= number <= most:
            raise FormatError("damaged: a patch has an impossible number")
        return number

    def counts(self, planes: int, cells: int, every_row: bool) -> list[list[int]]:
        """For each group, the *count* of each of its stages: how many places were taken.

        With every row, a count is 0 if the stage is all zeros, and otherwise 1 plus its escapes.
        """
        counts = []
        for members in groups_of(planes):
            per_row = (members.stop - members.start) * cells
            row_counts = np.diff(EDGES)[: self.number(len(STAGES))].tolist()
            counts.append([self.number(rows * per_row + every_row) for rows in row_counts])
        counts[0] += [0] * (len(counts[-1]) - len(counts[0]))  # chroma needs luma's evidence
        return counts

    def tokens(self, tables: np.ndarray) -> np.ndarray:
        """The tokens of the next run, given the table of each."""
        self._symbols_left -= len(tables)
        if self._symbols_left < 0:
            raise FormatError("damaged: an impossible number of lanes")
        return self.symbols.read(tables)

    def values(self, tables: np.ndarray) -> np.ndarray:
        """The signed integers of the next run, given the table of each."""
        return self.raw.values(self.tokens(tables))

    def escapes(self, count: int, coded: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The places and values of `count` escapes. Of `size` places, all but `coded` are quiet."""
        quiet = size - len(coded)
        if count > quiet:
            raise FormatError("damaged: more escapes than places")
        gaps = self.values(np.full(count, self.first_gap_table + gap_octave(quiet, count)))
        among_quiet = np.abs(gaps).cumsum(dtype=np.int64) - 1
        if not gaps.all() or among_quiet[-1] >= quiet:
            raise FormatError("damaged: an escape lies outside its stage")
        quiet_before = coded - np.arange(len(coded))  # for each coded place
        places = among_quiet + quiet_before.searchsorted(among_quiet, "right")
        magnitudes = np.abs(self.values(np.full(count, self.first_gap_table + GAP_OCTAVES))) + 1
        return places, np.sign(gaps) * magnitudes

    def finish(self) -> None:
        """Raises FormatError if anything is left unread."""
        self.symbols.finish()
        self.raw.finish()
        if next(self._numbers, None) is not None:
            raise FormatError("damaged: a patch has numbers left over")


class DecodedPatch(NamedTuple):
    """The integers that a patch stores."""

    means: np.ndarray  # row 0 in steps of its own, (planes, h, w)
    # For each group, the other rows in steps, (rows, planes, h, w), in the smallest integer type
    # that will do. The lowest number of that type marks what was not taken.
    values: list[np.ndarray]
    taken: int  # how many measurements were taken, if they were chosen
    levels: np.ndarray | None = None  # the step level of each cell, (h, w)


# One stage of one group: the places that were taken or None for all, the places that are not zero,
# and the values of those.
SparseStage = tuple[np.ndarray | None, np.ndarray, np.ndarray]


def _dense(stages: list[SparseStage], shape: tuple[int, ...]) -> np.ndarray:
    """The stages of a group as one of `DecodedPatch.values`. `shape` is (planes, h, w)."""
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


def decoded_patch(
    means: np.ndarray,
    by_group: list[list[SparseStage]],
    counts: list[list[int]],
    levels: np.ndarray | None = None,
) -> DecodedPatch:
    """Puts together what a decoder has read."""
    values = [_dense(stages, means[GROUPS[group]].shape) for group, stages in enumerate(by_group)]
    return DecodedPatch(means, values, means.size + sum(map(sum, counts)), levels)


def coding_order(counts: list[list[int]], stages: range) -> list[tuple[int, int, int]]:
    """The (stage, group, count) of those `stages` that the patch holds, in the stream's order."""
    pairs = ((stage, group) for stage in stages for group in range(len(counts)))
    return [(s, g, counts[g][s]) for s, g in pairs if s < len(counts[g])]


def decode(
    data: bytes, planes: int, cells: tuple[int, int], every_row: bool, most_rows: int = ROWS
) -> DecodedPatch:
    """Decodes a patch of coder 2, up to the last stage that lies within `most_rows`."""
    area = math.prod(cells)
    reader = PatchReader(data, planes * area)
    quiet_class = reader.number(predictor.CLASSES - 1) if every_row else 0
    coarseness = 0 if every_row else reader.number(MAX_COARSENESS)
    mean_tables = [reader.number(predictor.TABLE_COUNT - 1) for _ in range(planes)]
    counts = reader.counts(planes, area, every_row)

    means = np.stack([reader.values(np.full(area, table)).reshape(cells) for table in mean_tables])
    tokens.add_prediction(means)
    evidence = predictor.Evidence(means.astype(np.int64), coarseness)
    by_group: list[list[SparseStage]] = [[] for _ in counts]
    wanted = sum(rows.stop <= most_rows for rows in STAGES[: len(counts[0])])
    for stage, group, count in coding_order(counts, range(wanted)):
        if every_row and count == 0:
            by_group[group].append((None, NO_PLACES, NO_PLACES))
            continue
        predicted = evidence.predict(stage, group)
        taken = None if every_row else predictor.largest(predicted, count)
        least = predictor.class_floor(quiet_class)
        coded = np.flatnonzero(predicted >= least) if taken is None else taken
        values = reader.values(evidence.tables(predicted[coded], group))
        places, values = coded[values != 0], values[values != 0]
        if every_row and count > 1:
            escapes, escape_values = reader.escapes(count - 1, coded, len(predicted))
            places, values = np.append(places, escapes), np.append(values, escape_values)
        evidence.record(stage, group, predicted, taken, places, values)
        by_group[group].append((taken, places, values))
    if wanted == len(counts[0]):
        reader.finish()
    return decoded_patch(means, by_group, counts)
