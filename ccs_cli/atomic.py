"""Writing a file so that it appears whole or not at all, and never in place of someone else's work."""

import os
import secrets
import stat
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedWriter, RawIOBase, TextIOBase
from pathlib import Path
from typing import IO

from ccs_cli.errors import CcsError, OptionError

ANYONE = 0o777
_NEW_FILE = 0o666
Target = str | os.PathLike[str] | IO[bytes]
_Stamp = tuple[int, int, int]


class OccupiedError(CcsError):
    """A file is in the way of an output."""


@dataclass
class _Claim:
    """What a long run knows of one of its outputs."""

    stamp: _Stamp | None  # of the file that may be replaced
    force: bool
    access: int


_claims: dict[str, _Claim] = {}


def _status(path: str | Path) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _stamp(status: os.stat_result | None) -> _Stamp | None:
    return None if status is None else (status.st_ino, status.st_size, status.st_mtime_ns)


def claim(path: Path, force: bool, access: int = ANYONE) -> None:
    """Makes every later write to `path` in this process keep to `access` and, unless `force`, spare others' files.

    The file that is there now may be replaced, and so may those that this process writes.
    """
    _claims[os.path.realpath(path)] = _Claim(_stamp(_status(path)), force, access)


def _move_if_free(temporary: Path, target: Path) -> None:
    """Raises FileExistsError if `target` is taken. Of two runs that race, exactly one wins."""
    try:
        os.link(temporary, target)
    except FileExistsError:
        raise
    except OSError:  # FAT, exFAT and some network shares have no hard links
        target.touch(exist_ok=False)
        temporary.replace(target)


def _write_temporary(temporary: Path, data: bytes, old: os.stat_result | None, access: int) -> None:
    mode = (stat.S_IMODE(old.st_mode) if old else _NEW_FILE) & access
    with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if old:
            temporary.chmod(mode)  # the umask is for new files only
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _move_claimed(temporary: Path, target: Path, held: _Claim) -> None:
    """A long run's result is too dear to drop, so it goes beside a file that has taken its place."""
    written = _stamp(temporary.stat())
    try:
        if held.force or (held.stamp and held.stamp == _stamp(_status(target))):
            temporary.replace(target)
        else:
            _move_if_free(temporary, target)
    except FileExistsError:
        spare = temporary.replace(target.with_stem(f"{target.stem}.{secrets.token_hex(3)}"))
        raise OccupiedError(
            f"{target.name} was written by something else during this run, and is kept; this run's is {spare}"
        ) from None
    held.stamp = written


def save(target: Target, data: bytes) -> None:
    """To a path, in place of any file that is there; or to a binary file object, which stays open."""
    if isinstance(target, str | os.PathLike):
        write_atomically(Path(target), data)
    elif isinstance(target, TextIOBase) or not hasattr(target, "write"):
        raise OptionError(f"expected a path or a binary file object, not {type(target).__name__}")
    elif isinstance(target, RawIOBase):  # which may take only a part at a time
        buffered = BufferedWriter(target)
        try:
            buffered.write(data)
        finally:
            buffered.detach()
    else:
        target.write(data)


def write_atomically(path: Path, data: bytes, *, replace: bool = True, access: int = ANYONE) -> None:
    """Without `replace`, an existing file is an OccupiedError. `access` masks the file's permission bits."""
    old = _status(path)
    if old and not stat.S_ISREG(old.st_mode):  # a named pipe or a device cannot be replaced
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    held = _claims.get(str(target))
    temporary = target.with_name(f".ccs-{secrets.token_hex(8)}.tmp")
    try:
        _write_temporary(temporary, data, old, access & held.access if held else access)
        if held:
            _move_claimed(temporary, target, held)
        elif replace:
            temporary.replace(target)
        else:
            _move_if_free(temporary, target)
    except FileExistsError:
        raise OccupiedError(f"{path} exists; use -f to overwrite it") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
