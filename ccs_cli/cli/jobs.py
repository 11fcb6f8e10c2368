"""Which input goes to which output. What can be refused before any work is refused here."""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ccs_cli.atomic import write_atomically
from ccs_cli.cli.guard import STREAM, Inputs, Name, access_of, find_collision, option_files
from ccs_cli.errors import CcsError, FormatError, OptionError

# A name after -o that ends in one of these is meant as a file, and not as a new folder.
_FILE_SUFFIXES = re.compile(r"\.(ccs|png|tiff?|jpe?g|webp|avif|bmp|p[ngp]m)$", re.IGNORECASE)
# How many suffixes the notice of passed-over files lists, to keep it to one line.
_SUFFIXES_SHOWN = 6
# Lists the files in a folder's tree that a command works on.
Finder = Callable[[Path], list[Path]]


class Job(NamedTuple):
    """One input, and where its output goes."""

    source: str
    target: Path | None  # None is standard output
    named: bool  # whether -o gave the target's whole path; if not, missing folders are made
    passed_over: str = ""  # on the first job only: a notice of the other files in the folders

    @property
    def label(self) -> str:
        """The input's name in messages."""
        return "stdin" if self.source == STREAM else self.source


def _keeping_number(path: Path) -> Path:
    """Adds a dummy suffix to a name such as scan.001, for the output's suffix to replace."""
    return path.with_name(path.name + ".image") if path.suffix[1:].isdigit() else path


def _passed_over_notice(paths: set[Path]) -> str:
    """Counts the files that a command leaves out, by their suffix. It is empty if none are."""
    kinds = Counter(
        "hidden" if path.name.startswith(".") else path.suffix.lower() or "no suffix"
        for path in sorted(paths)
    )
    listed = ", ".join(f"{kind}: {count}" for kind, count in kinds.most_common(_SUFFIXES_SHOWN))
    more = ", ..." if len(kinds) > _SUFFIXES_SHOWN else ""
    files = "files" if len(paths) > 1 else "file"
    return listed and f"{len(paths)} other {files} passed over ({listed}{more})"


def _expand(inputs: Sequence[str], finder: Finder | None) -> tuple[list[tuple[str, Path]], str]:
    """Replaces the folders among the inputs with their files.

    Returns each file with its relative path in an output folder, and the notice of other files.
    """
    found = []
    others = set[Path]()
    for name in inputs:
        if not (finder and name != STREAM and os.path.isdir(name)):
            found.append((name, Path(Path(name).name or "input")))
            continue
        from ccs_cli.images.folders import walk_tree

        paths = finder(Path(name))
        if not paths:
            raise CcsError(f"{name}: the folder holds nothing to work on")
        others |= set(walk_tree(Path(name))) - set(paths)
        relative = (path.relative_to(name) for path in paths)
        found += [(os.path.join(name, path), _keeping_number(path)) for path in relative]
    return list(dict.fromkeys(found)), _passed_over_notice(others - set(map(Path, inputs)))


def inputs_of(jobs: Sequence[Job], also_read: Sequence[Name]) -> Inputs:
    """All that a command reads: the jobs' sources, and the files that other options name."""
    return Inputs(chain((job.source for job in jobs), option_files(also_read)))


def page_jobs(job: Job, count: int) -> list[Job]:
    """A job for each page, as in name.01.png. The numbers are equally long, so the names sort."""
    assert job.target
    digits = len(str(count))
    stems = (f"{job.target.stem}.{number:0{digits}}" for number in range(1, count + 1))
    first, *rest = (Job(job.source, job.target.with_stem(stem), named=False) for stem in stems)
    return [first._replace(passed_over=job.passed_over), *rest]


def check_targets(jobs: Sequence[Job], also_read: Sequence[Name]) -> None:
    """No two jobs may write one file, and none may write an input."""
    if pair := find_collision([job.target for job in jobs if job.target]):
        first, second = (jobs[index] for index in pair)
        raise CcsError(
            f"{first.label} and {second.label} would both be written to {second.target}; rename one"
        )
    inputs_of(jobs, also_read).protect(job.target for job in jobs)


def given_inputs(inputs: Sequence[str] | None) -> Sequence[str]:
    """The inputs, or with none, standard input unless that is a terminal."""
    if not inputs and sys.stdin.isatty():
        raise OptionError("no input; give a file, or pipe one in")
    return inputs or [STREAM]


def plan(
    inputs: Sequence[str] | None,
    output: str | None,
    suffix: str,
    finder: Finder | None = None,
    json: bool = False,
    also_read: Sequence[Name] = (),
) -> list[Job]:
    """The jobs of a command, from its inputs and its -o.

    `suffix` replaces that of an input. `finder` lists a folder's files, if folders are allowed.
    `json` says that --json needs standard output.
    `also_read` holds the values of other options that may name files to read, such as weights.
    """
    inputs = given_inputs(inputs)
    sources, passed_over = _expand(inputs, finder)
    many = len(inputs) > 1 or (finder is not None and os.path.isdir(inputs[0]))
    piped = any(name == STREAM or name.startswith(("/dev/fd/", "/dev/stdin")) for name in inputs)
    renamed = [(name, place.with_name(place.stem + suffix)) for name, place in sources]
    if output in (STREAM, "/dev/stdout") or (output is None and piped):
        if many or json:
            raise OptionError(
                "standard output takes one file and no --json; name the output with -o"
            )
        if sys.stdout.isatty():
            raise CcsError("binary data is not written to a terminal; redirect it, or use -o")
        jobs = [Job(inputs[0], None, named=False)]
    elif output is None:
        jobs = [Job(name, Path(name).parent / place.name, named=False) for name, place in renamed]
    elif os.path.isdir(output) or output.endswith(("/", os.sep)) or many:
        if piped or (_FILE_SUFFIXES.search(output) and not os.path.isdir(output)):
            raise OptionError(
                "-o must name a folder for several inputs, and a file for standard input"
            )
        jobs = [Job(name, Path(output, place), named=False) for name, place in renamed]
    else:
        jobs = [Job(inputs[0], Path(output), named=True)]
    check_targets(jobs, also_read)
    return [jobs[0]._replace(passed_over=passed_over), *jobs[1:]]


def is_finished(target: Path | None, verify: Callable[[Path], object], force: bool) -> bool:
    """For --skip-existing: whether `target` is there and whole. `verify` raises if it is not."""
    if target is None or not target.is_file():
        return False
    if not target.stat().st_size:  # as a shell's > or a power cut leaves it
        target.unlink(missing_ok=True)
        return False
    try:
        verify(target)
    except FormatError as error:
        if not force:
            raise CcsError(
                f"{target} exists but is not a finished output ({error}); use -f to replace it"
            ) from error
        return False
    return True


def check_source(job: Job) -> None:
    """Refuses a folder that was given without -r."""
    if job.source != STREAM and os.path.isdir(job.source):
        raise CcsError("this is a folder; use -r")


def deliver(job: Job, data: bytes, force: bool) -> None:
    """Writes a job's output, no more widely readable than its source."""
    if job.target is None:
        with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
            stdout.write(data)
        return
    if not job.named:
        job.target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(job.target, data, replace=force, access=access_of(job.source))


def list_encoded(folder: Path) -> list[Path]:
    """The visible .ccs files in a tree."""
    from ccs_cli.images.folders import is_visible_file, walk_tree

    encoded = (path for path in walk_tree(folder) if path.suffix.lower() == ".ccs")
    return sorted(filter(is_visible_file, encoded))
