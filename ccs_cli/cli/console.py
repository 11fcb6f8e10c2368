"""Messages and progress, all on standard error."""

import errno
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ccs_cli.errors import CcsError, printable

# The errors that are reported in one line. Any other is a bug, and shows its traceback.
FAILURES = (CcsError, OSError, MemoryError)
# Is told a label, and the share of the work that is done from 0 to 1.
Progress = Callable[[str, float], None]

# torch, its libraries and the dynamic loader have no one type of error for a lack of memory, so it
# is known by their messages.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|CPUAllocator|bad_alloc|ALLOC_FAILED|failed to map segment"
)
_ON_A_GPU = re.compile(r"CUDA|CUBLAS|CUDNN|MPS")
# The packages that an install of the small encoder lacks, by the name of their module.
_OPTIONAL_PACKAGES = {
    **{name: name for name in ("torch", "matplotlib", "scipy", "pooch", "requests")},
    "skimage": "scikit-image",
}


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turns a missing package or a lack of memory, which are no bugs, into one of FAILURES."""
    try:
        yield
    except (RuntimeError, ImportError) as error:
        missing_module = error.name if isinstance(error, ModuleNotFoundError) else None
        if package := _OPTIONAL_PACKAGES.get(missing_module or ""):
            raise CcsError(
                f"this needs {package}; run `pip install {package}`, "
                "or `pip install .` in the clone for all of ccs"
            ) from error
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        if _ON_A_GPU.search(str(error)):
            raise CcsError(
                "the GPU is out of memory; use smaller batches or images, or --device cpu"
            ) from error
        raise MemoryError from error


def prepare_streams() -> None:
    """Replaces closed standard streams, and lets the output streams print any character.

    If a stream stayed closed, the next file to be opened would take its number.
    """
    # Input and output are opened the wrong way round, so using them fails. Messages just vanish.
    stand_ins = {
        "stdin": ("r", os.O_WRONLY),
        "stdout": ("w", os.O_RDONLY),
        "stderr": ("w", os.O_WRONLY),
    }
    for name, (mode, flags) in stand_ins.items():
        if getattr(sys, name) is None:
            number = os.open(os.devnull, flags)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, mode))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def drop_unwritten() -> None:
    """Keeps Python from failing once more, at exit, on a stream that is closed or full."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: str) -> None:
    """Prints one line on standard error."""
    with suppress(OSError):  # a message that cannot be shown must not stop the work
        print(printable(message), file=sys.stderr, flush=True)


def describe(error: BaseException, subject: str | None = None) -> str:
    """An error as one line, which starts with `subject`, such as a file's name, if given."""
    parts = [subject, str(error)]
    if isinstance(error, MemoryError):
        parts[1] = "out of memory"
    elif isinstance(error, OSError) and error.errno == errno.EBADF:
        parts[1] = "standard input or output is closed"
    elif isinstance(error, OSError) and error.strerror:
        parts[1:] = [error.filename and str(error.filename), error.strerror]
    return ": ".join(dict.fromkeys(filter(None, parts)))  # names a file only once


@contextmanager
def progress_bar(wanted: bool = True) -> Iterator[Progress]:
    """Yields a function that takes a label and the share done. It draws only on a terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda label, done: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    shares_terminal = sys.stdout.isatty()  # then printed lines must go above the bar
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=shares_terminal
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda label, done: bar.update(task, description=printable(label), completed=done)
