"""What bench and compare share: checking their options, and printing and saving their rows."""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from typer import Option

from ccs_cli.atomic import write_atomically
from ccs_cli.cli.console import say
from ccs_cli.errors import OptionError

if TYPE_CHECKING:
    import rich.table

    from ccs_cli.bench.tables import Cell, Layout, Table

Rows = Sequence[dict[str, Any]]
MetricNames = Annotated[
    list[str] | None, Option("--metric", help="Scores to add to PSNR and SSIM: ms-ssim, ssimulacra2 or your own.")
]
Labels = Annotated[
    list[str] | None, Option("--label", metavar="NAME=TEXT", help="Call a method or a file by a name of your choice.")
]
Tune = Annotated[list[str] | None, Option("--tune", metavar="[eye|psnr]", help="At a size or a quality, as in encode.")]
Value = TypeVar("Value")
_UNLIMITED = 1000  # columns, for a pipe


def only(values: Sequence[Value] | None, option: str) -> Value | None:
    """The value of an option that takes one. Others beside it take lists, so a repeat must not be dropped unseen."""
    if values and len(set(values)) > 1:
        raise OptionError(f"{option} takes one value here; run the command once for each")
    return values[0] if values else None


def parse_labels(values: Sequence[str] | None, names: Collection[str]) -> dict[str, str]:
    """Each value is NAME=TEXT, for one of `names`. Either side may hold another equals sign."""
    labels = {}
    for value in values or []:
        name = max((name for name in names if value.startswith(f"{name}=")), key=len, default=None)
        if name is None or not value[len(name) + 1 :].strip():
            raise OptionError(
                f"--label takes NAME=TEXT, not '{value}'; the names are {', '.join(dict.fromkeys(names))}"
            )
        labels[name] = value[len(name) + 1 :]
    return labels


def check_outputs(paths: Sequence[Path], suffixes: Collection[str]) -> None:
    """Refuses a path whose suffix names no format."""
    for path in paths:
        if path.suffix.lower() not in suffixes:
            raise OptionError(f"{path} must end in one of {', '.join(suffixes)}")


def save_rows(rows: Rows, path: Path, layout: "Layout | None" = None) -> None:
    """Writes the format that the suffix names. The default layout is a line per row."""
    from ccs_cli.bench.tables import TABLE_SUFFIXES, render, row_table

    text = render(rows, TABLE_SUFFIXES[path.suffix.lower()], layout or row_table)
    write_atomically(path, text.encode())


def _for_terminal(table: "Table", columns: int, stacked: bool) -> "rich.table.Table":
    """The first `columns` columns. With `stacked`, the parts of a cell stand one above the other."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    from ccs_cli.bench.tables import LABELS
    from ccs_cli.errors import printable

    def shown(cell: "Cell") -> Text:
        spans = [Text(printable(span.text), style="bold" if span.bold else "") for span in cell]
        return Text("\n").join(spans[::2]) if stacked else Text().join(spans)  # every other span is a separator

    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0, 0, 1))
    for heading in table.head[:columns]:
        is_label = heading in LABELS
        justify: Literal["left", "right"] = "left" if is_label else "right"
        drawn.add_column(heading.replace(" ", "\n", 1), justify=justify, overflow="fold", no_wrap=not is_label)
    for line in table.body:
        drawn.add_row(*map(shown, line[:columns]))
    return drawn


def _print_table(table: "Table") -> None:
    from rich.console import Console

    from ccs_cli.errors import printable

    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _UNLIMITED)
    unlimited = console.options.update_width(_UNLIMITED)

    def fits(columns: int) -> bool:
        return console.measure(_for_terminal(table, columns, False), options=unlimited).maximum <= console.width

    columns = len(table.head)
    while columns > table.essential and not fits(columns):
        columns -= 1
    console.print(_for_terminal(table, columns, stacked=not fits(columns)))
    for note in table.notes:
        console.print(printable(note), style="dim")
    if columns < len(table.head):
        console.print("a wider terminal or --format shows more columns", style="dim")


def print_rows(rows: Rows, table_format: str, layout: "Layout | None" = None) -> None:
    """Prints to standard output. The default layout is a line per row."""
    from ccs_cli.bench.tables import render, row_table

    layout = layout or row_table
    if table_format == "table":
        _print_table(layout(rows))
    else:
        print(render(rows, table_format, layout), end="", flush=True)
    if table_format not in ("json", "csv"):  # those two hold the reasons themselves
        for reason in dict.fromkeys(row["absent"] for row in rows if row.get("absent")):
            say(f"absent: {reason}")
