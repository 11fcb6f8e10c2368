"""What `bench` and `compare` share: checking their options, and printing and saving records.

Modules that are slow to import are imported where they are used, so that `ccs --help` is quick.
"""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from ccs_cli.atomic import write_atomically
from ccs_cli.cli.console import say
from ccs_cli.errors import OptionError, printable

if TYPE_CHECKING:
    import rich.table

    from ccs_cli.bench.tables import Layout, Table, TableCell

Records = Sequence[dict[str, Any]]
Value = TypeVar("Value")
Names = list[str] | None  # an option that may be repeated

MetricNames = Annotated[
    Names,
    Option("--metric", help="Scores to add to PSNR and SSIM: ms-ssim, ssimulacra2 or your own."),
]
Labels = Annotated[
    Names,
    Option("--label", metavar="NAME=TEXT", help="Give a method or a file a name of your choice."),
]
Tune = Annotated[
    Names, Option("--tune", metavar="[eye|psnr]", help="At a size or a quality, as in encode.")
]
AsFile = Annotated[bool, Option("--as-file", help="Score the file that encode writes by default.")]

_PIPE_WIDTH = 1000  # characters; more than any table needs, so that none is folded in a pipe


def single_value(values: Sequence[Value] | None, option: str) -> Value | None:
    """The value of an option that takes one. A second is an error, since others take lists."""
    if values and len(set(values)) > 1:
        raise OptionError(f"{option} takes one value here; run the command once for each")
    return values[0] if values else None


def parse_labels(values: Names, names: Collection[str]) -> dict[str, str]:
    """The TEXT of each NAME=TEXT, by its NAME in `names`. Either part may hold an equals sign."""
    labels = {}
    for value in values or []:
        fitting = [name for name in names if value.startswith(f"{name}=")]
        name = max(fitting, key=len, default="")
        text = value.removeprefix(f"{name}=")
        if not (name and text.strip()):
            known = ", ".join(dict.fromkeys(names))
            raise OptionError(f"--label takes NAME=TEXT, not '{value}'; the names are {known}")
        labels[name] = text
    return labels


def check_suffixes(paths: Sequence[Path], suffixes: Collection[str]) -> None:
    """Refuses an output whose suffix names no format that it can be written in."""
    for path in paths:
        if path.suffix.lower() not in suffixes:
            raise OptionError(f"{path} must end in one of {', '.join(suffixes)}")


def save_records(records: Records, path: Path, layout: "Layout") -> None:
    """Writes the records in the format that the suffix names."""
    from ccs_cli.bench.tables import TABLE_SUFFIXES, render

    text = render(records, TABLE_SUFFIXES[path.suffix.lower()], layout)
    write_atomically(path, text.encode())


def _for_terminal(table: "Table", columns: int, stacked: bool) -> "rich.table.Table":
    """The table's first `columns` columns. If `stacked`, a cell's scores stand one to a line."""
    import rich.table
    from rich.box import SIMPLE_HEAD
    from rich.text import Text

    from ccs_cli.bench.tables import TEXT_HEADINGS

    def shown(cell: "TableCell") -> Text:
        phrases = [Text(printable(text), style="bold" if bold else "") for text, bold in cell]
        without_slashes = phrases[::2]  # a cell of several scores has a slash between each two
        return Text("\n").join(without_slashes) if stacked else Text().join(phrases)

    tight: dict[str, Any] = {"show_edge": False, "pad_edge": False, "collapse_padding": True}
    drawn = rich.table.Table(box=SIMPLE_HEAD, padding=(0, 0, 0, 1), **tight)
    for heading in table.head[:columns]:
        two_lines = heading.replace(" ", "\n", 1)
        if heading in TEXT_HEADINGS:
            drawn.add_column(two_lines, overflow="fold")
        else:
            drawn.add_column(two_lines, overflow="fold", justify="right", no_wrap=True)
    for line in table.body:
        drawn.add_row(*map(shown, line[:columns]))
    return drawn


def _print_table(table: "Table") -> None:
    """Prints a table. To fit a narrow terminal, it drops the last columns, then stacks scores."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    unlimited = console.options.update_width(_PIPE_WIDTH)

    def fits(columns: int) -> bool:
        drawn = _for_terminal(table, columns, stacked=False)
        return console.measure(drawn, options=unlimited).maximum <= console.width

    columns = len(table.head)
    while columns > table.essential and not fits(columns):
        columns -= 1
    console.print(_for_terminal(table, columns, stacked=not fits(columns)))
    for note in table.notes:
        console.print(printable(note), style="dim")
    if columns < len(table.head):
        console.print("a wider terminal or --format shows more columns", style="dim")


def print_records(records: Records, table_format: str, layout: "Layout") -> None:
    """Prints the records to standard output, and why any are absent to standard error."""
    from ccs_cli.bench.records import values_of
    from ccs_cli.bench.tables import render

    if table_format == "table":
        _print_table(layout(records))
    else:
        print(render(records, table_format, layout), end="", flush=True)
    if table_format not in ("json", "csv"):  # those two hold the reasons themselves
        for reason in values_of(records, "absent"):
            say(f"absent: {reason}")
