"""The `ccs` program. Commands import the library only when they run, which keeps the start quick."""

import atexit
import gc
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ccs_cli import __version__
from ccs_cli.cli import bench, compare, decode, encode, exchange, info, train
from ccs_cli.cli.console import FAILURES, describe, drop_unwritten, plain_errors, prepare_streams, say
from ccs_cli.errors import OptionError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "encode": encode.encode,
    "decode": decode.decode,
    "info": info.info,
    "trim": encode.trim,
    "import": exchange.import_,
    "export": exchange.export,
    "train": train.train,
    "bench": bench.bench,
    "compare": compare.compare,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ccs {__version__}", flush=True)
        raise typer.Exit


@app.callback()
def _ccs(
    version: Annotated[bool, typer.Option("--version", "-V", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Image compressed sensing: a linear encoder and a neural decoder."""


def _skip_last_collection() -> None:
    """Unless a library built with nanobind is loaded, such as triton: it would report all that is left as leaks."""
    if not any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type)):
        gc.freeze()


def _prepare_process() -> None:
    # Collecting garbage among freshly imported modules, and again at exit, is a fifth of a short command's time.
    gc.set_threshold(200_000)
    atexit.register(_skip_last_collection)
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # a closed pipe ends the program silently
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that no temporary file stays
    prepare_streams()


def main() -> None:
    """Runs the program, and ends the process."""
    _prepare_process()
    try:
        with plain_errors():
            app(prog_name="ccs")
    except FAILURES as error:
        say(f"ccs: {describe(error)}")
        sys.exit(2 if isinstance(error, OptionError) else 1)
    finally:
        drop_unwritten()
