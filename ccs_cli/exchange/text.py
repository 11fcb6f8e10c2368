"""Tables of numbers as text, the way programs and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from io import TextIOWrapper
from typing import IO

import numpy as np

from ccs_cli.errors import FormatError
from ccs_cli.limits import check_array_size

_MISSING = r"#[A-Z/0]+[!?]|#?(?i:n/?a|null|none)\b"  # as spreadsheets and R write it
_COMMENT = re.compile(rf"\s*(?!{_MISSING})[#%]")
_SEPARATORS = ";\t,"  # the first that a line holds parts its cells; else spaces do
_MINUS_SIGNS = str.maketrans("−–", "--")
_STARTS_AS_A_NUMBER = re.compile(rf"[-+]?[.,]?\d|(?i:[-+]?(nan|inf)|{_MISSING})$")
_COMPLEX = re.compile(r"\(?[-+\d.e]*\d[ij]\)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_TRUTHS = {"true": "1", "false": "0"}


def _split(line: str) -> list[str]:
    unquoted = re.sub(r'"[^"]*"', "", line)
    separator = next((each for each in _SEPARATORS if each in unquoted), " ")
    if separator == "," and re.search(r"\d +[-+\d]", unquoted):  # 0,5 0,25
        separator = " "
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return [_TRUTHS.get(cell.lower(), cell) for cell in cells]


def _lines(text: IO[str]) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each line that holds something."""
    for number, line in enumerate(text, 1):
        if "\0" in line:
            raise FormatError("not a .npy, .npz or .mat file, nor text in UTF-8; save it as CSV in UTF-8")
        if not _COMMENT.match(line) and (cells := _split(line.translate(_MINUS_SIGNS))):
            yield number, cells


def _is_heading(cells: list[str]) -> bool:
    """Words, or the column numbers 0, 1, 2… that pandas writes, after an empty cell if it numbers the rows too."""
    names = cells if cells[0] else cells[1:]
    is_counting = len(cells) > 1 and names == [str(index) for index in range(len(names))]
    could_be_a_pattern = cells == ["0", "1"]
    return (is_counting and not could_be_a_pattern) or not any(map(_STARTS_AS_A_NUMBER.match, cells))


class _Numbers:
    """Reads cells, and finds out whether their commas and points can be trusted as decimal marks."""

    def __init__(self) -> None:
        self.first_comma: str | None = None
        self.has_points = self.has_decimal_commas = False

    def read(self, number: int, cells: list[str]) -> np.ndarray:
        if with_comma := [cell for cell in cells if "," in cell]:
            self.first_comma = self.first_comma or f"line {number}: '{with_comma[0]}'"
            self.has_decimal_commas |= not all(map(_MAYBE_THOUSANDS.fullmatch, with_comma))
        self.has_points |= any("." in cell for cell in cells)
        values = np.empty(len(cells))
        for column, cell in enumerate(cells):
            try:
                values[column] = float(cell.replace(",", "."))
            except ValueError:
                what = "complex" if _COMPLEX.fullmatch(cell) else "not a plain number"
                raise FormatError(f"line {number}, column {column + 1}: '{cell[:40]}' is {what}") from None
        return values

    def check_marks(self) -> None:
        if self.first_comma and (self.has_points or not self.has_decimal_commas):
            raise FormatError(f"{self.first_comma} may have a decimal comma or a thousands mark; write plain numbers")


def read_table(stream: IO[bytes]) -> np.ndarray:
    """A float64 (lines, columns) array. Titles and headings above the numbers are passed over."""
    rows: list[np.ndarray] = []
    numbers, skipped_columns, last_heading = _Numbers(), 0, ""
    for number, cells in _lines(TextIOWrapper(stream, "utf-8-sig", errors="replace")):
        if not rows and _is_heading(cells):
            skipped_columns = 0 if cells[0] else 1  # a column with no heading labels the rows
            last_heading = f"; line {number} reads '{' '.join(cells)[:60]}'"
            continue
        rows.append(numbers.read(number, cells[skipped_columns:]))
        if len(rows[-1]) != len(rows[0]):
            raise FormatError(f"line {number} has {len(rows[-1])} numbers, but the lines above have {len(rows[0])}")
        check_array_size((len(rows), len(rows[0])))
    if not rows:
        raise FormatError(f"the file holds no plain numbers{last_heading}")
    numbers.check_marks()
    return np.stack(rows)
