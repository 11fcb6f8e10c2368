"""The image files of a run."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from hashlib import file_digest, sha256
from pathlib import Path

import numpy as np

from ccs_cli.errors import CcsError
from ccs_cli.images.convert import as_rgb
from ccs_cli.images.read import read_pictures
from ccs_cli.limits import MAX_PIXELS


@dataclass
class PageReader:
    """Reads every page of a file. One that cannot be read has none, and `notify` is told once."""

    notify: Callable[[str], None] = warnings.warn
    max_pixels: int = MAX_PIXELS
    _skipped: set[Path] = field(default_factory=set)

    def __call__(self, path: Path) -> list[np.ndarray]:
        """uint8, each (H, W, 3)."""
        if path in self._skipped:
            return []
        try:
            with path.open("rb") as stream:
                return as_rgb(read_pictures(stream, self.max_pixels))
        except (CcsError, OSError) as error:
            self._skipped.add(path)
            self.notify(f"skipping {path}: {getattr(error, 'strerror', None) or error}")
            return []


def _digest(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return file_digest(stream, "sha256").digest()
    except OSError:  # the reader will say so
        return b""


def fingerprint(paths: Sequence[Path]) -> str:
    """Changes with the files' bytes and order, but not with their place or dates."""
    with ThreadPoolExecutor() as threads:
        return sha256(b"".join(threads.map(_digest, paths))).hexdigest()
