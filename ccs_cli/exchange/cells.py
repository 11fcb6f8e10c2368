"""The lines and cells of a table in text, and the numbers that the cells spell."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cache, cached_property
from itertools import chain, islice

from ccs_cli.errors import FormatError

# The table must start within this many lines. We picked a count above any instrument's preamble.
SAMPLE_LINES = 1000
# Lines of the table that vote on its separator and its columns: enough to outvote a few odd ones.
VOTING_LINES = 25
# The first of these that a line holds separates its cells. If it holds none, spaces do.
_SEPARATORS = ";\t,"
# Word processors turn a minus into one of these.
_MINUS_SIGNS = str.maketrans("−–", "--")
# Characters of a bad cell or line that an error message quotes.
QUOTED_LENGTH = 60

# How spreadsheets, R and databases write a value that is absent, and a formula that failed.
_ABSENT = r"(?i:#?n/?a|null|none)"
_FAILED_FORMULA = r"#[A-Z][A-Z/\d]*[!?]"
# A line that starts with # or % is a comment, unless that is a cell such as #N/A.
_COMMENT_MARK = re.compile(rf"\s*(?!{_ABSENT}\b|{_FAILED_FORMULA})[#%]+ *")
_NUMBER = r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?"
# Such as "0,5 0,25", where the commas cannot be separators.
_SPACED_NUMBERS = re.compile(rf"\s*{_NUMBER}(?<!,)( +(?!,){_NUMBER}(?<!,))+\s*")
_QUOTED = re.compile(r'"[^"]*"')
_COMPLEX = re.compile(r"\(?[-+\d.e]*\d[ij]\)?", re.IGNORECASE)
# Such as "1,234", which is about one in Germany and about a thousand in Britain.
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_TRUTH_VALUES = {"true": "1", "false": "0"}
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)


class Kind(IntEnum):
    """What a cell holds."""

    EMPTY = auto()
    ABSENT = auto()  # such as n/a
    NUMBER = auto()
    TIME = auto()  # a date, or a time on the clock
    GARBLED = auto()  # meant as a number, but no plain one: "1.5 V", "1+2i" or "#DIV/0!"
    WORD = auto()


# The kinds of cell that stand for a reading that was not taken.
BLANK = (Kind.EMPTY, Kind.ABSENT)
# A cell is of the first kind whose pattern matches all of it.
_PATTERNS = {
    Kind.EMPTY: "",
    Kind.ABSENT: _ABSENT,
    Kind.NUMBER: rf"{_NUMBER}|(?i:[-+]?(nan|inf|infinity))",
    Kind.TIME: r"(\d+[-/]\w+[-/]\d|\d\d?\.\d\d?\.\d\d|\d\d? \w{3,} \d{4}|\d+:\d\d).*",
    Kind.GARBLED: rf"\(?[-+<>]?[.,]?\d.*|{_FAILED_FORMULA}",
    Kind.WORD: ".*",
}
_ANY_KIND = re.compile("|".join(f"(?P<{kind.name}>{text})" for kind, text in _PATTERNS.items()))


def kind_of(cell: str) -> Kind:
    """What the text of a cell holds."""
    return Kind[_ANY_KIND.fullmatch(cell).lastgroup]  # type: ignore[union-attr, misc]


@dataclass
class Line:
    """A line of text, split into cells."""

    number: int  # counted from 1
    cells: list[str]
    separator: str
    is_comment: bool  # whether it began with # or %

    def cell(self, column: int) -> str:
        """The text in a column, which is empty beyond the end of the line."""
        return self.cells[column] if column < len(self.cells) else ""

    @cached_property
    def kinds(self) -> list[Kind]:
        """What each cell holds."""
        # Cells that differ only in their digits are of one kind, so a long line has few forms.
        forms = "\0".join(self.cells).translate(_DIGITS_TO_ZERO).split("\0")
        return list(map(cache(kind_of), forms))

    @cached_property
    def width(self) -> int:
        """How many cells there are, up to the last that is not empty."""
        counts = range(len(self.cells), 0, -1)
        return next((count for count in counts if self.cells[count - 1]), 0)


def _separator_of(text: str) -> str:
    """The character that separates the cells of a line."""
    unquoted = _QUOTED.sub("", text)
    separator = next(filter(unquoted.__contains__, _SEPARATORS), " ")
    return " " if separator == "," and _SPACED_NUMBERS.fullmatch(text) else separator


def split_lines(texts: Iterator[str]) -> Iterator[Line]:
    """Splits lines of text into cells, and leaves out the blank lines.

    The table's usual separator splits every line that has it. Titles may have another.
    """
    sample = list(islice(texts, SAMPLE_LINES))
    with_digits = (text for text in reversed(sample) if re.search(r"\d", text))
    votes = Counter(map(_separator_of, islice(with_digits, VOTING_LINES)))
    usual = max(votes, key=votes.__getitem__, default=" ")
    for number, text in enumerate(chain(sample, texts), 1):
        if "\0" in text:
            raise FormatError(
                "not a .npy, .npz or .mat file, nor text in UTF-8; save it as CSV in UTF-8"
            )
        comment = _COMMENT_MARK.match(text)
        text = text[comment.end() if comment else 0 :].translate(_MINUS_SIGNS).strip(" \n")
        separator = usual if usual != " " and usual in text else _separator_of(text)
        reader = csv.reader([text], delimiter=separator, skipinitialspace=True)
        cells = list(map(str.strip, next(reader)))
        if any(map(text.lower().__contains__, _TRUTH_VALUES)):
            cells = [_TRUTH_VALUES.get(cell.lower(), cell) for cell in cells]
        # pandas and the csv module write a lone empty cell as "", to tell it from a blank line.
        if any(cells) or text == '""':
            yield Line(number, cells, separator, bool(comment))


def _number_in(line: Line, column: int) -> float:
    """The number in a cell, which may have a decimal comma; NaN if it is absent."""
    cell = line.cells[column]
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        if kind_of(cell) in BLANK:
            return math.nan
    place = f"line {line.number}, column {column + 1}"
    what = "complex" if _COMPLEX.fullmatch(cell) else "not a plain number"
    raise FormatError(f"{place}: '{cell[:QUOTED_LENGTH]}' is {what}")


class NumberReader:
    """Turns cells into numbers, and keeps track of whether a comma can be a decimal mark."""

    def __init__(self) -> None:
        self._first_comma: str | None = None  # where it is, for an error message
        self._has_decimal_comma = False  # whether some comma cannot be a thousands mark
        self._has_point = False

    def read(self, line: Line, columns: Sequence[int]) -> list[float]:
        """The numbers in those columns, with NaN where one is absent."""
        cells = [line.cells[column] for column in columns]
        text = "".join(cells)
        self._has_point |= "." in text
        if "," in text:
            with_commas = [cell for cell in cells if "," in cell]
            self._first_comma = self._first_comma or f"line {line.number}: '{with_commas[0]}'"
            self._has_decimal_comma |= not all(map(_MAYBE_THOUSANDS.fullmatch, with_commas))
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            return list(map(float, cells))
        except ValueError:
            return [_number_in(line, column) for column in columns]

    def check_commas(self) -> None:
        """Raises unless every comma in the cells that were read is surely a decimal mark."""
        if self._first_comma and (self._has_point or not self._has_decimal_comma):
            raise FormatError(
                f"{self._first_comma} may have a decimal comma or a thousands mark; "
                "write plain numbers"
            )
