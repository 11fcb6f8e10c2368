"""Writing a file so that it appears whole or not at all."""

import os
from pathlib import Path
from zlib import crc32


def write_atomically(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # a named pipe or a device cannot be replaced
        path.write_bytes(data)
        return
    target = path.resolve()
    draft = target.with_name(f".ccs-{crc32(os.fsencode(target.name)):08x}-{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
