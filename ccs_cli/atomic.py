"""Writing a file so that it appears whole or not at all, and never replaces someone else's work.

The data goes to a temporary file beside the target, which is then renamed.
"""

import os
import secrets
import stat
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedWriter, RawIOBase, TextIOBase
from pathlib import Path
from typing import IO

from ccs_cli.errors import CcsError, OptionError

# A mask of permission bits that takes none away.
ANYONE = 0o777
# The permission bits of a new file before the umask, as `open` gives them.
_NEW_FILE = 0o666
Target = str | os.PathLike[str] | IO[bytes]
# A file's inode, size and time of change. If all three are the same, no one has written to it.
_Stamp = tuple[int, int, int]


class OccupiedError(CcsError):
    """A file is in the way of an output."""


@dataclass
class _Claim:
    """What a long run, such as training, may replace when it writes one output again and again."""

    stamp: _Stamp | None  # of the one file that may be replaced; None if there was none
    force: bool  # whether any other file may be replaced too
    access: int  # a mask of permission bits


# This process's claims, by the real path of the output.
_claims: dict[str, _Claim] = {}


def _status(path: str | Path) -> os.stat_result | None:
    """`os.stat`, or None if there is no such file."""
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _stamp(status: os.stat_result | None) -> _Stamp | None:
    """What identifies this version of a file."""
    return None if status is None else (status.st_ino, status.st_size, status.st_mtime_ns)


def claim(path: Path, force: bool, access: int = ANYONE) -> None:
    """Guards every later write to `path` in this process.

    A write may replace the file that is there now, or one that this process wrote. It replaces any
    other only with `force`. `access` masks the permission bits of what is written.
    """
    _claims[os.path.realpath(path)] = _Claim(_stamp(_status(path)), force, access)


def _move_if_free(temporary: Path, target: Path) -> None:
    """Moves the file into place, or raises FileExistsError. If two runs race, exactly one wins."""
    try:
        os.link(temporary, target)
    except FileExistsError:
        raise
    except OSError:  # FAT, exFAT and some network shares have no hard links
        target.touch(exist_ok=False)
        temporary.replace(target)


def _write_temporary(temporary: Path, data: bytes, old: os.stat_result | None, access: int) -> None:
    """Writes the data through to the disk, with the permissions of the `old` file if it has one."""
    mode = (stat.S_IMODE(old.st_mode) if old else _NEW_FILE) & access
    with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if old:
            temporary.chmod(mode)  # undoes the umask, which is meant for new files
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _move_claimed(temporary: Path, target: Path, held: _Claim) -> None:
    """Moves a long run's output into place.

    If someone else's file is there, the output is saved under another name, so neither is lost.
    """
    written = _stamp(temporary.stat())
    try:
        if held.force or (held.stamp and held.stamp == _stamp(_status(target))):
            temporary.replace(target)
        else:
            _move_if_free(temporary, target)
    except FileExistsError:
        spare = temporary.replace(target.with_stem(f"{target.stem}.{secrets.token_hex(3)}"))
        raise OccupiedError(
            f"{target.name} was written by something else during this run, and is kept; "
            f"this run's is {spare}"
        ) from None
    held.stamp = written


def save(target: Target, data: bytes) -> None:
    """Writes to a path, in place of any file there; or to a binary file object, left open."""
    if isinstance(target, str | os.PathLike):
        write_atomically(Path(target), data)
    elif isinstance(target, TextIOBase) or not hasattr(target, "write"):
        raise OptionError(f"expected a path or a binary file object, not {type(target).__name__}")
    elif isinstance(target, RawIOBase):  # its `write` may take only a part of the data
        buffered = BufferedWriter(target)
        try:
            buffered.write(data)
        finally:
            buffered.detach()
    else:
        target.write(data)


def write_atomically(
    path: Path, data: bytes, *, replace: bool = True, access: int = ANYONE
) -> None:
    """Writes a file that appears whole or not at all.

    Without `replace`, an existing file is an OccupiedError. `access` masks the permission bits.
    """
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
