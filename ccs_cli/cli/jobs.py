"""Which input goes to which output. Everything that can be refused before any work is refused here."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ccs_cli.atomic import write_atomically
from ccs_cli.cli.guard import STREAM, Inputs, Name, access_of, find_collision, option_files
from ccs_cli.errors import CcsError, FormatError, OptionError

_FILE_SUFFIXES = (".ccs", ".png", ".tif", ".tiff", ".jpg", ".jpeg", ".webp", ".avif", ".bmp", ".pnm", ".pgm", ".ppm")
_KINDS_SHOWN = 6
Finder = Callable[[Path], list[Path]]


class Job(NamedTuple):
    source: str
    target: Path | None  # None is standard output
    named: bool  # whether the user gave the target's whole name
    passed_over: str = ""  # on the first job of a batch: what its folders hold besides

    @property
    def label(self) -> str:
        return "stdin" if self.source == STREAM else self.source


def _place(path: Path) -> Path:
    """The output's suffix replaces that of the result. Numbered frames, such as scan.001, keep their number."""
    return path.with_name(path.name + ".image") if path.suffix[1:].isdigit() else path


def _count_by_suffix(paths: set[Path]) -> str:
    kinds = Counter("hidden" if path.name[0] == "." else path.suffix.lower() or "no suffix" for path in sorted(paths))
    listed = ", ".join(f"{kind}: {count}" for kind, count in kinds.most_common(_KINDS_SHOWN))
    more = ", ..." if len(kinds) > _KINDS_SHOWN else ""
    return listed and f"{len(paths)} other file{'s' * (len(paths) > 1)} passed over ({listed}{more})"


def _expand(inputs: Sequence[str], finder: Finder | None) -> tuple[list[tuple[str, Path]], str]:
    """Each input file, and its place in a mirrored tree; and a count of whatever else the folders hold."""
    found, others = [], set[Path]()
    for name in inputs:
        if finder and name != STREAM and os.path.isdir(name):
            from ccs_cli.images.folders import walk_tree

            paths = finder(Path(name))
            others |= set(walk_tree(Path(name))) - set(paths)
            if not paths:
                raise CcsError(f"{name}: the folder holds nothing to work on")
            found += [(os.path.join(name, path.relative_to(name)), _place(path.relative_to(name))) for path in paths]
        else:
            found.append((name, Path(Path(name).name or "input")))
    return list(dict.fromkeys(found)), _count_by_suffix(others - {Path(name) for name in inputs})


def inputs_of(jobs: Sequence[Job], also_read: Sequence[Name]) -> Inputs:
    return Inputs(chain((job.source for job in jobs), option_files(also_read)))


def page_jobs(job: Job, count: int) -> list[Job]:
    """A job for each page, with its number before the suffix. The numbers are equally long, so the names sort."""
    assert job.target
    stems = (f"{job.target.stem}.{number:0{len(str(count))}}" for number in range(1, count + 1))
    first, *rest = (Job(job.source, job.target.with_stem(stem), False) for stem in stems)
    return [first._replace(passed_over=job.passed_over), *rest]


def check_targets(jobs: Sequence[Job], also_read: Sequence[Name]) -> None:
    """No two jobs may write one file, and none may write an input."""
    if pair := find_collision([job.target for job in jobs if job.target]):
        first, second = (jobs[index] for index in pair)
        raise CcsError(f"{first.label} and {second.label} would both be written to {second.target}; rename one")
    inputs_of(jobs, also_read).protect(job.target for job in jobs)


def given_inputs(inputs: Sequence[str] | None) -> Sequence[str]:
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
    """`finder` lists a folder's files, if folders are allowed. `suffix` replaces that of an input.

    `also_read` holds the values of other options that may name files to read, such as weights.
    """
    inputs = given_inputs(inputs)
    sources, passed_over = _expand(inputs, finder)
    many = len(inputs) > 1 or (finder is not None and os.path.isdir(inputs[0]))
    unnamed = any(name == STREAM or name.startswith(("/dev/fd/", "/dev/stdin")) for name in inputs)
    if output in (STREAM, "/dev/stdout") or (output is None and unnamed):
        if many or json:
            raise OptionError("standard output takes one file and no --json; name the output with -o")
        if sys.stdout.isatty():
            raise CcsError("binary data is not written to a terminal; redirect it, or use -o")
        jobs = [Job(inputs[0], None, False)]
    elif output is None:
        jobs = [Job(name, Path(name).parent / (place.stem + suffix), False) for name, place in sources]
    elif os.path.isdir(output) or output.endswith(("/", os.sep)) or many:
        if unnamed or (output.lower().endswith(_FILE_SUFFIXES) and not os.path.isdir(output)):
            raise OptionError("-o must name a folder for several inputs, and a file for standard input")
        jobs = [Job(name, Path(output, place.parent, place.stem + suffix), False) for name, place in sources]
    else:
        jobs = [Job(inputs[0], Path(output), True)]
    check_targets(jobs, also_read)
    return [jobs[0]._replace(passed_over=passed_over), *jobs[1:]]


def is_finished(target: Path | None, verify: Callable[[Path], object], force: bool) -> bool:
    """For --skip-existing: whether `target` is there and whole, which `verify` denies by raising."""
    if target is None or not target.is_file():
        return False
    if not target.stat().st_size:  # as a shell's > or a power cut leaves it
        target.unlink(missing_ok=True)
        return False
    try:
        verify(target)
    except FormatError as error:
        if not force:
            raise CcsError(f"{target} exists but is not a finished output ({error}); use -f to replace it") from error
        return False
    return True


def check_source(job: Job) -> None:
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

    return sorted(path for path in walk_tree(folder) if path.suffix.lower() == ".ccs" and is_visible_file(path))
