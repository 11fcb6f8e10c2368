"""Tables of numbers in text, as spreadsheets, data loggers and LabVIEW save them.

A file has a preamble of titles, settings and headings, and then the table. The first lines show
where the table starts and which columns hold numbers. From there on every line must fit: a line
that does not is an error, since skipping it would give each later reading to the wrong pattern.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from io import TextIOWrapper
from itertools import chain, islice, pairwise, repeat, zip_longest
from typing import IO

import numpy as np

from ccs_cli.errors import FormatError
from ccs_cli.exchange.cells import (
    BLANK,
    QUOTED_LENGTH,
    SAMPLE_LINES,
    VOTING_LINES,
    Kind,
    Line,
    NumberReader,
    kind_of,
    split_lines,
)
from ccs_cli.limits import MAX_NUMBERS, check_array_size

# Fewer rising numbers than this may rise by chance, and are not taken for headings.
_MIN_NUMERIC_HEADINGS = 3
# From the LabVIEW Measurement format (.lvm): its first word, and the heading of its time columns.
_LABVIEW_TITLE = "LabVIEW"
_LABVIEW_TIME = "X_Value"

# The label of a line that a spreadsheet's user put under the readings.
_SUMMARY_LABEL = re.compile(r"(total|sum|mean|average):?", re.IGNORECASE)
# The units that a meter writes beside its readings, with the prefixes of its ranges.
_UNIT = re.compile(r"[pnuµμmk]?[VAW]")


def _labview_table(lines: Iterator[Line]) -> Iterator[Line]:
    """The headings and the data of a LabVIEW file, with its time columns emptied.

    Each segment of such a file repeats settings and headings. Those lines start with a word.
    """
    headings: list[str] = []
    for line in lines:
        if line.cells[0] == _LABVIEW_TIME and not headings:
            headings = line.cells
            yield line
        elif headings and kind_of(line.cells[0]) != Kind.WORD:
            pairs = zip_longest(line.cells, headings[: len(line.cells)])
            cells = ["" if heading == _LABVIEW_TIME else cell for cell, heading in pairs]
            yield replace(line, cells=cells)


def _fits(kinds: Sequence[Kind], usual: Sequence[Kind]) -> bool:
    """Whether a line is laid out as a `usual` line of the table, apart from blank cells."""
    pairs = zip(kinds, usual, strict=False)
    is_alike = all(kind == other or kind in BLANK or other in BLANK for kind, other in pairs)
    return is_alike and len(kinds) == len(usual)


def _is_heading(line: Line, usual: Sequence[Kind]) -> bool:
    """Whether a line is a title or names the columns. `usual` is the kinds of a line of data."""
    kinds = line.kinds
    # pandas numbers the columns 0, 1, 2…, after an empty cell if it numbers the lines too.
    names = line.cells[0 if line.cells[0] else 1 : line.width]
    is_counting = line.width > 1 and all(name == str(i) for i, name in enumerate(names))
    if is_counting and line.cells != ["0", "1"]:  # those two could be a pattern
        return True
    if Kind.NUMBER not in kinds:
        is_bad_number = kinds == [Kind.GARBLED] or set(kinds) <= set(BLANK)
        return not (is_bad_number or (Kind.NUMBER in usual and _fits(kinds, usual)))
    # A spectrometer heads its columns with their wavelengths, as in "pattern,400,401,402".
    if kinds[0] != Kind.WORD or usual[0] == Kind.WORD or set(kinds[1:]) != {Kind.NUMBER}:
        return False
    numbers = NumberReader().read(line, range(1, len(kinds)))
    return len(numbers) >= _MIN_NUMERIC_HEADINGS and all(a < b for a, b in pairwise(numbers))


def _table_start(sample: Sequence[Line]) -> int:
    """The index of the table's first line, which follows the last heading of the preamble.

    Settings such as "Gain,3" belong to the preamble only if a heading follows them.
    """
    last_first = (line.kinds for line in reversed(sample) if not line.is_comment)
    usual = next((kinds for kinds in last_first if Kind.NUMBER in kinds), [Kind.WORD])
    start = 0
    for index, line in enumerate(sample):
        if line.is_comment:
            start = index + 1 if start == index else start
        elif _is_heading(line, usual):
            start = index + 1
        elif Kind.NUMBER in line.kinds and (line.kinds[0] != Kind.WORD or line.kinds == usual):
            break  # this is data, and no setting
    return start


def _holds_numbers(kinds: tuple[Kind, ...], heading: str) -> bool:
    """Whether a column holds numbers, judging by its heading and the `kinds` of its first cells."""
    numbers = kinds.count(Kind.NUMBER) + kinds.count(Kind.GARBLED)
    labels = kinds.count(Kind.WORD) + kinds.count(Kind.TIME)
    is_unused = not numbers and kind_of(heading) == Kind.WORD  # such as "Comment"
    return numbers >= labels and not is_unused


def _numeric_columns(preamble: Sequence[Line], table: Sequence[Line]) -> list[int]:
    """The columns that hold numbers, and not words, times or the labels of lines."""
    headings = next((line.cells for line in reversed(preamble) if not line.is_comment), [])
    voters = table[:VOTING_LINES]
    stop = max(1, *(line.width for line in voters))
    start = next((at for at in range(stop) if any(line.cell(at) for line in voters)), 0)
    if headings[:1] == [""]:  # pandas and R give the labels of lines an empty heading
        start = max(start, 1)
    if all(set(line.kinds) == {Kind.NUMBER} for line in voters):
        return list(range(start, stop))
    by_column = zip_longest(*(line.kinds for line in voters), fillvalue=Kind.EMPTY)
    # A wide table has many columns, but few that differ in their kinds.
    is_numeric = list(map(cache(_holds_numbers), by_column, chain(headings, repeat(""))))
    return [column for column in range(start, stop) if is_numeric[column]]


def _named_column(asked: str, preamble: Sequence[Line], table: Sequence[Line]) -> int:
    """The index of the column with that heading, or else with that number counted from 1."""
    width = max(line.width for line in table[:VOTING_LINES])
    # Where spaces separate cells, a heading of two words would shift all later ones.
    headings = [
        line
        for line in preamble
        if line.width == width or (line.width > width and line.separator != " ")
    ]
    for line in reversed(headings):
        if line.cells.count(asked) > 1:
            raise FormatError(f"several columns are headed '{asked}'; pick one by its number")
        if asked in line.cells:
            return line.cells.index(asked)
    if asked.isdecimal() and 1 <= int(asked) <= width:
        return int(asked) - 1
    names = ", ".join(filter(None, headings[-1].cells)) if headings else ""
    choices = f"one of {names[: 2 * QUOTED_LENGTH]}, or " if names else ""
    raise FormatError(f"there is no column '{asked}'; give {choices}a number from 1 to {width}")


def _check_for_split_decimals(table: Sequence[Line]) -> None:
    """Refuses one column with decimal commas, such as "0,05", which looks like two columns."""
    texts = [line.separator.join(line.cells) for line in table]
    padded = [text for text in texts if re.search(r",0\d", text)]
    if padded and all(re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", text) for text in texts):
        raise FormatError(f"'{padded[0]}' may be one number or two; write decimal points")


def _check_units(line: Line, columns: Sequence[int], units: dict[int, str]) -> None:
    """Refuses a unit that changes beside a column, as from V to mV.

    `units` holds the first unit that was seen after each column, and is added to.
    """
    for column in columns:
        unit = line.cell(column + 1)
        if _UNIT.fullmatch(unit) and units.setdefault(column, unit) != unit:
            raise FormatError(
                f"line {line.number} is in {unit}, after lines in {units[column]}; use one unit"
            )


def _check_layout(line: Line, columns: Sequence[int], takes_all: bool) -> None:
    """Refuses a total, and a line that lacks one of the `columns`.

    If the caller `takes_all` columns of numbers, a number beyond them is refused too.
    """
    if _SUMMARY_LABEL.fullmatch(line.cells[0]):
        raise FormatError(f"line {line.number} is a {line.cells[0]} of the others; delete it")
    beyond = line.cells[columns[-1] + 1 :] if takes_all else []
    if len(line.cells) <= columns[-1] or Kind.NUMBER in map(kind_of, beyond):
        count = line.kinds.count(Kind.NUMBER)
        raise FormatError(
            f"line {line.number} has {count} numbers, which does not fit the lines around it"
        )


def _read_lines(lines: Iterator[Line], column: str | None) -> np.ndarray:
    """Finds the table among the lines of a file, and reads its numbers."""
    first = list(islice(lines, 1))
    is_labview = first and first[0].cells[0].startswith(_LABVIEW_TITLE)
    lines = _labview_table(lines) if is_labview else chain(first, lines)
    sample = list(islice(lines, SAMPLE_LINES))
    start = _table_start(sample)
    preamble = sample[:start]
    table = [line for line in sample[start:] if not line.is_comment]

    columns = []
    if table and column:
        columns = [_named_column(column, preamble, table)]
    elif table:
        columns = _numeric_columns(preamble, table)
    if not columns:
        text = " ".join(sample[-1].cells)[:QUOTED_LENGTH] if sample else ""
        example = text and f"; line {sample[-1].number} reads '{text}'"
        raise FormatError(f"the file holds no plain numbers{example}")
    _check_for_split_decimals(table)

    reader = NumberReader()
    may_have_units = [this for this, following in pairwise([*columns, -1]) if following != this + 1]
    units: dict[int, str] = {}
    values = array("d")
    for line in chain(table, lines):
        if not line.is_comment:
            _check_layout(line, columns, takes_all=not column)
            _check_units(line, may_have_units, units)
            values.extend(reader.read(line, columns))
        if len(values) > MAX_NUMBERS:
            check_array_size((len(values) // len(columns), len(columns)))
    reader.check_commas()
    return np.frombuffer(values).reshape(-1, len(columns))


def read_table(stream: IO[bytes], column: str | None = None) -> np.ndarray:
    """A float64 array (lines, columns) of all columns of numbers, or of the one `column`.

    An empty cell, or one such as n/a, becomes NaN. The stream is closed afterwards.
    """
    with TextIOWrapper(stream, "utf-8-sig", errors="replace") as text:
        return _read_lines(split_lines(text), column)
