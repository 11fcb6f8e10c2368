"""Messages and progress, all on standard error."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ccs_cli.errors import CcsError

FAILURES = (CcsError, OSError, MemoryError)
Progress = Callable[[str, float], None]


def printable(text: str) -> str:
    """Control characters in a name must not reach the terminal, nor break the line."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def describe(error: BaseException, subject: str | None = None) -> str:
    """One line, which starts with `subject` if there is one."""
    parts = [subject, str(error)]
    if isinstance(error, MemoryError):
        parts[1] = "out of memory"
    elif isinstance(error, OSError) and error.strerror:
        parts[1:] = [error.filename and str(error.filename), error.strerror]
    return ": ".join(dict.fromkeys(filter(None, parts)))


@contextmanager
def progress_bar(wanted: bool = True) -> Iterator[Progress]:
    """Yields a function that takes a label and the share done. It draws only on a terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda label, done: None
        return
    from rich import progress
    from rich.console import Console

    label = progress.TextColumn("{task.description}", markup=False)
    columns = label, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("", total=1)
        yield lambda text, done: bar.update(task, description=printable(text), completed=done)
