"""Result rows as text: a table with a line for each, in Markdown or LaTeX, or JSON or CSV.

What users named stays text in all of them.
"""

import csv
import json
import math
import re
from collections.abc import Callable, Sequence
from io import StringIO
from typing import Any, NamedTuple

from ccs_cli.bench.rows import CONDITIONS, Row, bd_key, metrics_of, sensing_of, stated, varying
from ccs_cli.errors import printable

TABLE_SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".tex": "latex"}

# key -> heading, number format
COLUMNS = {
    "dataset": ("data set", ""),
    "image": ("image", ""),
    "method": ("method", ""),
    "sensing": ("sensing", ""),
    "tune": ("tuning", ""),
    "target": ("target", ""),
    "step": ("step", "g"),
    "noise": ("noise", "g"),
    "ratio": ("ratio", ".4f"),
    "bpp": ("bpp", ".3f"),
    "psnr": ("PSNR", ".2f"),
    "ssim": ("SSIM", ".4f"),
    "luma_ssim": ("luma SSIM", ".4f"),
    "ms-ssim": ("MS-SSIM", ".4f"),
    "ssimulacra2": ("SSIMULACRA 2", ".2f"),
    "bd_rate": ("BD-rate", "+.1%"),
    "published_psnr": ("published PSNR", ".2f"),
    "published_ssim": ("published SSIM", ".4f"),
    "encode_seconds": ("encode s", ".3f"),
    "decode_seconds": ("decode s", ".3f"),
    "parameters": ("parameters", ","),
    "multiply_adds": ("mult-adds per px", ","),
    "stage": ("stage", ""),
    "seconds": ("seconds", ".3f"),
    "peer": ("peer", ""),
    "peer_seconds": ("peer seconds", ".3f"),
    "relative": ("time / peer", ".3f"),
    "speed_up": ("times as fast", ".1f"),
    "matrix_share": ("of matrix rate", ".0%"),
}
_USERS_FORMAT = ".4f"
LABELS = {title for title, number_format in COLUMNS.values() if not number_format} - {"target"}  # set to the left
_OPTIONAL = {"published_psnr", "published_ssim", "encode_seconds", "decode_seconds", "parameters", "multiply_adds"}

_FORMULA_STARTS = ("=", "+", "-", "@")
_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        **{character: f"{{{character}}}" for character in "[]*"},  # after \\, these would be its arguments
        **{character: "\\" + character for character in "&%$#_{}"},
    }
)


class Phrase(NamedTuple):
    """A piece of a cell's text."""

    text: str
    bold: bool = False


Cell = list[Phrase]


class Table(NamedTuple):
    """Headings, a list of cells for each line, and the notes that go below."""

    head: list[str]
    body: list[list[Cell]]
    notes: list[str]
    essential: int  # a narrow terminal may leave out the columns after this many


Layout = Callable[[Sequence[Row]], Table]


def _column(key: str) -> tuple[str, str]:
    """A key that is not listed is a BD-rate by some metric, or a user's metric."""
    listed, _, metric = key.partition(":")
    title, number_format = COLUMNS.get(listed, (key, _USERS_FORMAT))
    return f"{title} by {heading(metric)}" if metric else title, number_format


def heading(key: str) -> str:
    return _column(key)[0]


def printed(key: str, value: Any) -> str:
    """With as many digits as tables give it."""
    return format(value, _column(key)[1])


def cell_of(row: Row, key: str) -> Cell:
    """One value of a row, as tables show it."""
    value = sensing_of(row) if key == "sensing" else row.get(key)
    if key == "method":
        value = row.get("label") or value
    if value is None:
        return [Phrase({"psnr": "absent", "image": "mean"}.get(key, ""))]
    return [Phrase(printed(key, value))]


def caption(rows: Sequence[Row]) -> str:
    """The conditions that all the rows share."""
    row = rows[0]
    peer = next(filter(None, (each.get("sized_by") for each in rows)), None)
    labels = {each["method"]: each["label"] for each in rows if each.get("label")}
    anchor = row.get("bd_anchor")
    every_row = any(each.get("sensing") == "every row" for each in rows)
    unscored = [
        name for name in metrics_of(rows) if any(each.get(name, 0) is None and not each["absent"] for each in rows)
    ]
    parts: list[Any] = [
        "protocol" in row and f"{row['protocol']} protocol, scored on {row['planes']}",
        *stated(row, [name for name in CONDITIONS if name not in varying(rows)]),
        row.get("payload_only") and "HDF5's own bytes not counted",
        every_row and "taking every row is transform coding, not compressed sensing",
        peer and f"codecs at the bytes of {labels.get(peer, peer)}'s rounded files",
        anchor and f"BD-rate against {labels.get(anchor, anchor)}, by PSNR",
        *(f"no {heading(name)} where an image is too small for it" for name in unscored),
        "matrix_rate" in row and f"{row['dtype']} at {row['matrix_rate'] / 1e9:.0f} G multiply-adds/s",
        *dict.fromkeys(each["device"] for each in rows),
    ]
    return printable("; ".join(filter(None, parts)))


def row_table(rows: Sequence[Row]) -> Table:
    """A line per row. Columns that are empty throughout are left out, as are the conditions in the caption."""
    filled = {key for row in rows for key, value in row.items() if value is not None or key in ("psnr", "sensing")}
    metrics = metrics_of(rows)
    columns = [key for key in COLUMNS if key not in metrics]
    place = columns.index("bd_rate")
    columns[place : place + 1] = [*metrics, *map(bd_key, ["psnr", *metrics])]
    keys = [key for key in columns if key in (varying(rows) if key in CONDITIONS else filled)]
    body = [[cell_of(row, key) for key in keys] for row in rows]
    return Table(list(map(heading, keys)), body, [caption(rows)], len(set(keys) - _OPTIONAL))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", printable(text))


def _escape_latex(text: str) -> str:
    return printable(text).translate(_LATEX_ESCAPES)


def _marked_up(table: Table, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """The headings, then each line. `bold` is a template with a %s."""

    def mark_up(cell: Cell) -> str:
        return "".join(bold % escape(span.text) if span.bold else escape(span.text) for span in cell)

    return [list(map(escape, table.head)), *(list(map(mark_up, line)) for line in table.body)]


def to_markdown(table: Table) -> str:
    """A pipe table, with each note as a paragraph."""
    head, *body = _marked_up(table, _escape_markdown, "**%s**")
    rule = ["---"] * len(head)
    lines = "".join(f"| {' | '.join(line)} |\n" for line in [head, rule, *body])
    return lines + "".join(f"\n{_escape_markdown(note)}\n" for note in table.notes)


def to_latex(table: Table) -> str:
    """A tabular that needs no package. The notes are comments above it, for the author's caption."""
    head, *body = (" & ".join(line) + r" \\" for line in _marked_up(table, _escape_latex, r"\textbf{%s}"))
    comments = [f"% {printable(note)}" for note in table.notes]
    alignment = "".join("l" if name in LABELS else "r" for name in table.head)
    start, rule, end = rf"\begin{{tabular}}{{{alignment}}}", r"\hline", r"\end{tabular}"
    return "\n".join([*comments, start, rule, head, rule, *body, rule, end]) + "\n"


def to_json(rows: Sequence[Row]) -> str:
    """The infinite PSNR of identical images becomes null, since JSON has no infinity."""
    finite = [{key: None if value == math.inf else value for key, value in row.items()} for row in rows]
    return "[\n" + ",\n".join(map(json.dumps, finite)) + "\n]\n"


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(value, str):
        return value
    return ("'" if value.lstrip().startswith(_FORMULA_STARTS) else "") + printable(value)


def to_csv(rows: Sequence[Row]) -> str:
    """A heading, and exactly one line for each row."""
    text = StringIO()
    writer = csv.DictWriter(text, list({key: None for row in rows for key in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def render(rows: Sequence[Row], text_format: str, layout: Layout = row_table) -> str:
    """`text_format` is a value of TABLE_SUFFIXES. JSON and CSV are data, so they hold the rows whatever the layout."""
    if text_format in ("json", "csv"):
        return to_json(rows) if text_format == "json" else to_csv(rows)
    return to_markdown(layout(rows)) if text_format == "markdown" else to_latex(layout(rows))
