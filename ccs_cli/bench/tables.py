"""Records as text: JSON or CSV, or a table with a line for each, in Markdown or LaTeX.

In every format, a name that a user chose stays plain text, whatever characters it holds.
"""

import csv
import json
import math
import re
from collections.abc import Callable, Sequence
from io import StringIO
from typing import Any, NamedTuple

from ccs_cli.bench.bd_rate import bd_key
from ccs_cli.bench.records import (
    SETTINGS,
    Record,
    label_of,
    metrics_of,
    sensing_of,
    setting_phrases,
    unique,
    values_of,
    varying_settings,
)
from ccs_cli.errors import printable

TABLE_SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".tex": "latex"}

# The keys that tables show, in order. Each has its heading and its number format; text has none.
COLUMNS = {
    "dataset": ("data set", ""),
    "image": ("image", ""),
    "method": ("method", ""),
    "matrix_name": ("matrix", ""),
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
    # The rest belong to `bench --speed`.
    "stage": ("stage", ""),
    "seconds": ("seconds", ".3f"),
    "peer": ("peer", ""),
    "peer_seconds": ("peer seconds", ".3f"),
    "relative": ("time / peer", ".3f"),
    "speed_up": ("times as fast", ".1f"),
    "matrix_share": ("of matrix rate", ".0%"),
}
_USERS_METRIC_FORMAT = ".4f"
# The headings of the columns that are aligned to the left.
TEXT_HEADINGS = {title for title, digits in COLUMNS.values() if not digits} - {"target"}
# The columns that a narrow terminal may leave out.
_DISPENSABLE = {
    *("published_psnr", "published_ssim"),
    *("encode_seconds", "decode_seconds", "parameters", "multiply_adds"),
}
_WHEN_NONE = {"psnr": "absent", "image": "mean"}  # what those columns show for an empty value

_FORMULA_STARTS = ("=", "+", "-", "@")  # a spreadsheet runs text that begins with one of these
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    # At the start of a line, these would be taken for arguments of the \\ before them.
    **{character: "{" + character + "}" for character in "[]*"},
    **{character: "\\" + character for character in "&%$#_{}"},
}


class Phrase(NamedTuple):
    """A piece of the text in a table cell."""

    text: str
    bold: bool = False


TableCell = list[Phrase]


class Table(NamedTuple):
    """A table in no particular format."""

    head: list[str]
    body: list[list[TableCell]]
    notes: list[str]  # paragraphs that go below it
    essential: int  # a narrow terminal may leave out the columns after this many


Layout = Callable[[Sequence[Record]], Table]


def _column(key: str) -> tuple[str, str]:
    """The heading and number format of a key, which may be a user's metric or "bd_rate:METRIC"."""
    listed, _, metric = key.partition(":")
    title, number_format = COLUMNS.get(listed, (key, _USERS_METRIC_FORMAT))
    return f"{title} by {heading(metric)}" if metric else title, number_format


def heading(key: str) -> str:
    """What tables and plots call a key of the records."""
    return _column(key)[0]


def printed(key: str, value: Any) -> str:
    """A value of that key, with as many digits as tables give it."""
    return format(value, _column(key)[1])


def table_cell(record: Record, key: str) -> TableCell:
    """One value of a record, as tables show it."""
    if key == "sensing":
        return [Phrase(sensing_of(record))]
    value = label_of(record) if key == "method" else record.get(key)
    return [Phrase(_WHEN_NONE.get(key, "") if value is None else printed(key, value))]


def caption(records: Sequence[Record]) -> str:
    """The conditions that all the records share, in one line."""
    first = records[0]
    labels = {record["method"]: record["label"] for record in records if record.get("label")}
    parts = []
    if "protocol" in first:
        parts.append("{protocol} protocol, scored on {planes}".format_map(first))
    varying = varying_settings(records)
    parts += setting_phrases(first, [key for key in SETTINGS if key not in varying])
    if first.get("payload_only"):
        parts.append("HDF5's own bytes not counted")
    if "every row" in values_of(records, "sensing"):
        parts.append("taking every row is transform coding, not compressed sensing")
    for peer in values_of(records, "sized_by"):
        parts.append(f"codecs at the bytes of {labels.get(peer, peer)}'s rounded files")
    for anchor in values_of(records, "bd_anchor"):
        parts.append(f"BD-rate against {labels.get(anchor, anchor)}, by PSNR")
    for name in metrics_of(records):
        if any(name in each and each[name] is None and not each["absent"] for each in records):
            parts.append(f"no {heading(name)} where an image is too small for it")
    if "matrix_rate" in first:
        parts.append(f"{first['dtype']} at {first['matrix_rate'] / 1e9:.0f} G multiply-adds/s")
    return printable("; ".join(parts + values_of(records, "device")))


def provenance(records: Sequence[Record]) -> str:
    """What a reviewer needs to repeat the records: the version, weights, padding and correction."""
    versions = ", ".join(sorted(values_of(records, "version")))
    sentences = [f"Made with ccs {versions}".strip()]
    for key in ("weights", "padding", "correction"):
        uses = []
        for value in values_of(records, key):
            methods = unique(label_of(record) for record in records if record.get(key) == value)
            uses.append(f"{value} ({', '.join(methods)})")
        if uses:
            sentences.append(f"{key.capitalize()}: {'; '.join(uses)}")
    return ". ".join(sentences)


def record_table(records: Sequence[Record]) -> Table:
    """A line for each record, without empty columns and the settings that the caption gives."""
    metrics = metrics_of(records)
    columns = [key for key in COLUMNS if key not in metrics]
    place = columns.index("bd_rate")  # further metrics go before it, and their BD-rates after it
    columns[place : place + 1] = [*metrics, *map(bd_key, ["psnr", *metrics])]
    shown = {key for record in records for key, value in record.items() if value is not None}
    shown |= {"psnr", "sensing"} & records[0].keys()  # they say "absent" or "not stated"
    shown = shown.difference(SETTINGS).union(varying_settings(records))
    keys = [key for key in columns if key in shown]
    body = [[table_cell(record, key) for key in keys] for record in records]
    notes = [caption(records), provenance(records)]
    return Table(list(map(heading, keys)), body, notes, essential=len(set(keys) - _DISPENSABLE))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", printable(text))


def _escape_latex(text: str) -> str:
    return printable(text).translate(str.maketrans(_LATEX_ESCAPES))


def _marked_up(table: Table, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """The texts of the headings, and then of each line. `bold` is a template with a %s."""

    def mark_up(cell: TableCell) -> str:
        return "".join((bold if phrase.bold else "%s") % escape(phrase.text) for phrase in cell)

    return [list(map(escape, table.head)), *(list(map(mark_up, line)) for line in table.body)]


def to_markdown(table: Table) -> str:
    """A pipe table, with each note as a paragraph."""
    head, *body = _marked_up(table, _escape_markdown, "**%s**")
    rule = ["---"] * len(head)
    lines = "".join(f"| {' | '.join(line)} |\n" for line in [head, rule, *body])
    return lines + "".join(f"\n{_escape_markdown(note)}\n" for note in table.notes)


def to_latex(table: Table) -> str:
    """A tabular that needs no package. The notes are comments above it, for the author's use."""
    texts = _marked_up(table, _escape_latex, r"\textbf{%s}")
    head, *body = (" & ".join(line) + r" \\" for line in texts)
    comments = [f"% {printable(note)}" for note in table.notes]
    alignment = "".join("l" if title in TEXT_HEADINGS else "r" for title in table.head)
    begin = r"\begin{tabular}{" + alignment + "}"
    rule = r"\hline"
    return "\n".join([*comments, begin, rule, head, rule, *body, rule, r"\end{tabular}"]) + "\n"


def to_json(records: Sequence[Record]) -> str:
    """A list with a line for each record. JSON has no infinity, so such a PSNR becomes null."""
    lines = [
        json.dumps({key: None if value == math.inf else value for key, value in record.items()})
        for record in records
    ]
    return "[\n" + ",\n".join(lines) + "\n]\n"


def _spreadsheet_safe(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(value, str):
        return value
    return ("'" if value.lstrip().startswith(_FORMULA_STARTS) else "") + printable(value)


def to_csv(records: Sequence[Record]) -> str:
    """A line of keys, and exactly one line for each record."""
    text = StringIO()
    keys = unique(key for record in records for key in record)
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(keys)
    writer.writerows([_spreadsheet_safe(record.get(key)) for key in keys] for record in records)
    return text.getvalue()


def render(records: Sequence[Record], text_format: str, layout: Layout = record_table) -> str:
    """The records in a format of TABLE_SUFFIXES. JSON and CSV are data, and ignore the layout."""
    if text_format in ("json", "csv"):
        return to_json(records) if text_format == "json" else to_csv(records)
    return to_markdown(layout(records)) if text_format == "markdown" else to_latex(layout(records))
