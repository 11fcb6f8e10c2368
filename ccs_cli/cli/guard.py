"""What keeps a command from destroying or exposing its user's files."""

import os
import stat
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from glob import escape
from pathlib import Path
from tempfile import NamedTemporaryFile

from ccs_cli.atomic import ANYONE, OccupiedError, claim
from ccs_cli.errors import CcsError

STREAM = "-"
STDIN, STDOUT = 0, 1
# What an option holds: the name of a file, a folder, a data set or a model, or nothing.
Name = str | Path | None


def _regular_file(file: str | Path | int) -> os.stat_result | None:
    try:
        status = os.stat(STDIN if file == STREAM else file)
    except OSError:  # whoever opens it will say why
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _files_of(name: str | Path) -> list[str | Path]:
    """A folder stands for its images, and a weights file for its shards too. `file.mat:name` is that file."""
    if name != STREAM and os.path.isdir(name):
        from ccs_cli.images.folders import list_images

        return [*list_images(Path(name))]
    path = Path(name)
    return [name, str(name).rpartition(":")[0], *path.parent.glob(f"{escape(path.name)}.*.part[0-9]*")]


def option_files(names: Iterable[Name]) -> Iterator[str | Path]:
    """The files that a command with these option values may read. The bundled weights are always among them."""
    from ccs_cli.codec.models import bundled_folder
    from ccs_cli.images.datasets import dataset_folder

    yield from bundled_folder().glob("*.safetensors")
    for name in filter(None, names):
        yield from _files_of(dataset_folder(str(name)))


class Inputs:
    """The files that a command reads, which are looked up once, and only if a target exists."""

    def __init__(self, files: Iterable[str | Path]) -> None:
        self._files = files

    @cached_property
    def _identities(self) -> set[tuple[int, int]]:
        return {(status.st_dev, status.st_ino) for status in map(_regular_file, self._files) if status}

    def protect(self, targets: Iterable[Path | None]) -> None:
        """Refuses a target that is one of them under any name. None is standard output."""
        for target in targets:
            status = _regular_file(target or STDOUT)
            if status and (status.st_dev, status.st_ino) in self._identities:
                name = target or "standard output"
                raise CcsError(f"{name} is an input, and would be overwritten; name another output with -o")


def _ignores_case(target: Path) -> bool:
    """Asks the file system, since any system can mount either kind."""
    folder = next(parent for parent in target.parents if parent.is_dir())
    with NamedTemporaryFile(prefix=".ccs-", dir=folder) as probe:
        return (folder / Path(probe.name).name.upper()).exists()


def find_collision(targets: Sequence[Path]) -> tuple[int, int] | None:
    """The indices of two targets that are one file."""
    exact: dict[str, int] = {}
    folded: dict[str, int] = {}
    for index, target in enumerate(targets):
        place = os.path.realpath(target)
        if (first := exact.setdefault(place, index)) != index:
            return first, index
        first = folded.setdefault(unicodedata.normalize("NFD", place).casefold(), index)
        if first != index and _ignores_case(Path(place)):
            return first, index
    return None


def access_of(source: str | Path) -> int:
    """The permission bits that a file made from `source` may have, so that no one new can read it."""
    status = _regular_file(source)
    return status.st_mode | stat.S_IRWXU if status else ANYONE


def check_free(target: Path | None, force: bool) -> None:
    """Refuses early what the write would refuse late."""
    if target is not None and target.is_file() and not force:
        raise OccupiedError(f"{target} exists; use -f to overwrite it")


def guard_outputs(outputs: Sequence[Path], inputs: Iterable[Name], force: bool, resumed: Sequence[Path] = ()) -> None:
    """For long runs: checks now that `outputs` can be written, and guards them until the process ends.

    `inputs` are the values of all options that may name something to read. No output replaces an input or, without
    `force`, a file that this run did not write; those in `resumed` may exist already. Outputs are as private as the
    most private input.
    """
    if not outputs:
        return
    names = list(filter(None, inputs))
    Inputs(option_files(names)).protect(outputs)
    if pair := find_collision(outputs):
        raise CcsError(f"{outputs[pair[0]]} and {outputs[pair[1]]} are the same file; name another output")
    access = ANYONE
    for name in names:
        for source in _files_of(name):
            access &= access_of(source)
    for target in outputs:
        check_free(target, force or target in resumed)
        if target.is_dir() or not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
            raise CcsError(f"{target} cannot be written: it is a folder, or its folder is missing or read-only")
        claim(target, force, access)
