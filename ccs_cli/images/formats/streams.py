"""What all readers share: seekable streams, the formats' signatures, and the listing of pages."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import SEEK_END, SEEK_SET, BufferedIOBase, BytesIO, TextIOBase
from typing import IO, NamedTuple, cast

from ccs_cli.errors import FormatError
from ccs_cli.images.picture import Metadata, Picture
from ccs_cli.limits import MAX_PIXELS, check_piped_size

File = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
# A regular expression for the first bytes of each kind of file.
SIGNATURES = {
    "png": rb"\x89PNG",
    "jpeg": rb"\xff\xd8\xff",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "webp": rb"RIFF....WEBP",
    "avif": rb"....ftyp(?:avi[fs]|m[is]f1(?:....)+?avi[fs])",
    "heic": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "gif": rb"GIF8[79]a",
    "pnm": rb"P[1-6fF](?:\s*#|\s+(?:[-+\d]|$))",
    "hdf5": rb"\x89HDF",
}
_SIGNATURE_BYTES = 64  # enough to tell all of these apart
_FIRST_READ = 1 << 9  # bytes; a search starts small, because most matches are near
_LARGEST_READ = 1 << 18  # bytes
_LONGEST_MATCH = 8  # bytes; the reads of a search overlap by this much
_PIPE_IN_MEMORY = 64 << 20  # bytes; a longer pipe goes to a temporary file


class LazyPage(NamedTuple):
    """A page that is not decoded yet, so that its size can be checked against the limits first."""

    height: int
    width: int
    read: Callable[[], Picture]
    padding: int = 0  # the pixels that are decoded beyond the page's own, as in TIFF's whole tiles
    channels: int = 1  # the pages, this one included, that can only be decoded together
    metadata: Callable[[], Metadata] = Metadata  # unfiltered; called on request, after `read`


class Listing(NamedTuple):
    """What a reader finds of the image file at the start of a stream."""

    pages: Sequence[LazyPage]
    length: int  # bytes; another file may follow
    frames: int = 1  # above 1 for an animation


class _Rest(BufferedIOBase):
    """A stream from `start` on. It has no `fileno`, by which Pillow would read the first file."""

    def __init__(self, stream: IO[bytes], start: int) -> None:
        self._stream, self._start = stream, start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        return self._stream.read(-1 if size is None else size)

    def seek(self, offset: int, whence: int = SEEK_SET) -> int:
        if whence == SEEK_SET:
            offset = self._start + max(offset, 0)
        return self._stream.seek(offset, whence) - self._start


def rest_of(stream: IO[bytes], start: int) -> IO[bytes]:
    """Returns what follows `start` as a stream of its own, at position 0."""
    stream.seek(start)
    return cast(IO[bytes], _Rest(stream, start))


def damage_error(reason: str) -> FormatError:
    """Returns the error for an image that cannot be read whole."""
    return FormatError(f"the image is cut or damaged: {reason}")


def size_of(stream: IO[bytes]) -> int:
    """Returns the length of a stream in bytes."""
    return stream.seek(0, SEEK_END)


def read_at(stream: IO[bytes], start: int, length: int) -> bytes:
    """Reads up to `length` bytes. A damaged length allocates no more than the stream holds."""
    length = min(length, size_of(stream) - start)
    if length <= 0:
        return b""
    stream.seek(start)
    return stream.read(length)


def find(stream: IO[bytes], pattern: re.Pattern[bytes], start: int) -> int:
    """Returns where a pattern of a few bytes next occurs, or else the end of the stream."""
    length = _FIRST_READ
    while data := read_at(stream, start, length + _LONGEST_MATCH):
        match = pattern.search(data)
        if match and match.start() < length:
            return start + match.start()
        start += length
        length = min(4 * length, _LARGEST_READ)
    return size_of(stream)


def kind_at(stream: IO[bytes], position: int) -> str | None:
    """Returns the key of `SIGNATURES` for the file that begins at a position, if one does."""
    head = read_at(stream, position, _SIGNATURE_BYTES)
    matches = (kind for kind, pattern in SIGNATURES.items() if re.match(pattern, head, re.DOTALL))
    return next(matches, None)


def is_file(given: object) -> bool:
    """Whether a caller gave a path, a file's bytes or a file object."""
    is_path_or_bytes = isinstance(given, str | os.PathLike | bytes | bytearray | memoryview)
    return is_path_or_bytes or hasattr(given, "read")


@contextmanager
def open_seekable(file: File, max_pixels: int = MAX_PIXELS) -> Iterator[IO[bytes]]:
    """Opens an image or .ccs file from a path, "-" for standard input, its bytes or a file object.

    A file object is read from its start, if it can go back there, and stays open.
    `max_pixels` bounds how much of a pipe is read.
    """
    with ExitStack() as stack:
        if isinstance(file, bytes | bytearray | memoryview):
            stream: IO[bytes] = BytesIO(file)
        elif isinstance(file, str | os.PathLike):
            stream = sys.stdin.buffer if file == "-" else stack.enter_context(open(file, "rb"))
            if file == "-" or not stream.seekable():
                stream = stack.enter_context(_seekable_copy(stream, max_pixels))
        elif isinstance(file, TextIOBase) or not is_file(file):
            raise FormatError(
                "expected a path, a file's bytes or a binary file object, "
                f"not {type(file).__name__}"
            )
        else:
            if hasattr(file, "seekable") and file.seekable():
                file.seek(0)
            # Readers seek a lot and may use the file descriptor. For a GzipFile or the like,
            # the first is slow and the second gives the wrong bytes.
            stream = stack.enter_context(_seekable_copy(file, max_pixels))
        yield stream


@contextmanager
def _seekable_copy(pipe: IO[bytes], max_pixels: int) -> Iterator[IO[bytes]]:
    """Copies a stream into memory, or into a temporary file if it is long."""
    from tempfile import SpooledTemporaryFile

    with SpooledTemporaryFile(_PIPE_IN_MEMORY) as copy:
        while data := pipe.read(_LARGEST_READ):
            check_piped_size(size_of(copy) + len(data), max_pixels)
            copy.write(data)
            if size_of(copy) >= _SIGNATURE_BYTES and not kind_at(copy, 0):
                break  # every reader will refuse it, and its end may never come
        copy.seek(0)
        yield copy
