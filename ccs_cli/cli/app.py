"""The `ccs` program. Commands import the library only when they run, to keep the start quick."""

import atexit
import gc
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ccs_cli import __version__
from ccs_cli.cli import bench, compare, decode, encode, exchange, info, train
from ccs_cli.cli.console import (
    FAILURES,
    describe,
    drop_unwritten,
    plain_errors,
    prepare_streams,
    say,
)
from ccs_cli.errors import OptionError

# Allocations between two collections of garbage; Python's default is 700. Collecting among freshly
# imported modules, and again at exit, would take a fifth of a short command's time.
_GC_THRESHOLD = 200_000
# By the shell's convention, a program that a signal ends exits with this plus the signal's number.
_SIGNAL_STATUS = 128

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
    """Prints the version and exits, if --version was given."""
    if wanted:
        print(f"ccs {__version__}", flush=True)
        raise typer.Exit


_VERSION_OPTION = typer.Option("--version", "-V", callback=_show_version, help="Show the version.")


@app.callback()
def _ccs(version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    """Image compressed sensing: a linear encoder and a neural decoder."""


def _skip_last_collection() -> None:
    """Spares the time of Python's collection of garbage at exit.

    A library built with nanobind, such as triton, would report what is left as leaks. So if one is
    loaded, the collection takes place.
    """
    if not any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type)):
        gc.freeze()


def _prepare_process() -> None:
    """Makes the settings that hold for the whole process, and that a library must not make."""
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_last_collection)
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # a closed pipe ends the program silently
    # Exiting by an exception removes temporary files on the way out.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(_SIGNAL_STATUS + number))
    prepare_streams()


def main() -> None:
    """Runs the program. It exits with 1 after a failure, and with 2 after bad usage."""
    _prepare_process()
    try:
        with plain_errors():
            app(prog_name="ccs")
    except FAILURES as error:
        say(f"ccs: {describe(error)}")
        sys.exit(2 if isinstance(error, OptionError) else 1)
    finally:
        drop_unwritten()
