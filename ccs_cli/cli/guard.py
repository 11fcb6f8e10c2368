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

# The name that stands for standard input or output.
STREAM = "-"
# The file descriptors of those two.
STDIN = 0
STDOUT = 1
# What an option holds: the name of a file, a folder, a data set or a model, or nothing.
Name = str | Path | None


def _regular_file(file: str | Path | int) -> os.stat_result | None:
    """The status of a path or a file descriptor; None unless it is an ordinary file."""
    try:
        status = os.stat(STDIN if file == STREAM else file)
    except OSError:  # whoever opens it will say why
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _files_of(name: str | Path) -> list[str | Path]:
    """The files that an option's value may stand for.

    Those are a folder's images; a weights file and its shards; or the FILE of `FILE:NAME`.
    """
    if name != STREAM and os.path.isdir(name):
        from ccs_cli.images.folders import list_images

        return [*list_images(Path(name))]
    from ccs_cli.exchange.arrays import split_name

    path = Path(name)
    shards = path.parent.glob(f"{escape(path.name)}.*.part[0-9]*")
    return [split_name(name)[0], *shards]


def option_files(names: Iterable[Name]) -> Iterator[str | Path]:
    """The files that a command with these option values may read, and the bundled weights."""
    from ccs_cli.codec.models import bundled_folder
    from ccs_cli.images.datasets import dataset_folder

    yield from bundled_folder().glob("*.safetensors")
    for name in filter(None, names):
        yield from _files_of(dataset_folder(str(name)))


class Inputs:
    """The files that a command reads. They are looked up once, and only if a target exists."""

    def __init__(self, files: Iterable[str | Path]) -> None:
        self._files = files

    @cached_property
    def _identities(self) -> set[tuple[int, int]]:
        """The device and the inode of each file, which are the same under all of its names."""
        statuses = filter(None, map(_regular_file, self._files))
        return {(status.st_dev, status.st_ino) for status in statuses}

    def protect(self, targets: Iterable[Path | None]) -> None:
        """Refuses a target that is an input, under any name. None stands for standard output."""
        for target in targets:
            status = _regular_file(target or STDOUT)
            if status and (status.st_dev, status.st_ino) in self._identities:
                name = target or "standard output"
                raise CcsError(
                    f"{name} is an input, and would be overwritten; name another output with -o"
                )


def _ignores_case(target: Path) -> bool:
    """Whether the target's disk takes "a" and "A" for one name. It tries, as disks differ."""
    folder = next(parent for parent in target.parents if parent.is_dir())
    with NamedTemporaryFile(prefix=".ccs-", dir=folder) as probe:
        return (folder / Path(probe.name).name.upper()).exists()


def find_collision(targets: Sequence[Path]) -> tuple[int, int] | None:
    """The indices of two targets that would be the same file, if there are such."""
    exact: dict[str, int] = {}
    folded: dict[str, int] = {}
    for index, target in enumerate(targets):
        place = os.path.realpath(target)
        if (first := exact.setdefault(place, index)) != index:
            return first, index
        # Disks that ignore case may also ignore how an accented letter is composed.
        first = folded.setdefault(unicodedata.normalize("NFD", place).casefold(), index)
        if first != index and _ignores_case(Path(place)):
            return first, index
    return None


def access_of(source: str | Path) -> int:
    """The permission bits that a file made from `source` may have, so no one new can read it."""
    status = _regular_file(source)
    return status.st_mode | stat.S_IRWXU if status else ANYONE


def check_free(target: Path | None, force: bool) -> None:
    """Refuses an existing target before any work is done. The write itself checks again."""
    if target is not None and target.is_file() and not force:
        raise OccupiedError(f"{target} exists; use -f to overwrite it")


def guard_outputs(
    outputs: Sequence[Path], inputs: Iterable[Name], force: bool, resumed: Sequence[Path] = ()
) -> None:
    """Checks that a long run can write its `outputs`, and guards them until the process ends.

    `inputs` are the values of all options that may name something to read. No output replaces an
    input. Without `force`, none replaces a file that this run did not write, except those in
    `resumed`. Outputs are as private as the most private input.
    """
    if not outputs:
        return
    names = list(filter(None, inputs))
    Inputs(option_files(names)).protect(outputs)
    if pair := find_collision(outputs):
        first, second = (outputs[index] for index in pair)
        raise CcsError(f"{first} and {second} are the same file; name another output")
    access = ANYONE
    for name in names:
        for source in _files_of(name):
            access &= access_of(source)
    for target in outputs:
        check_free(target, force or target in resumed)
        if target.is_dir() or not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
            raise CcsError(
                f"{target} cannot be written: it is a folder, or its folder is missing or read-only"
            )
        claim(target, force, access)
