"""What all readers share: seekable streams, the signatures of formats, and the listing that a reader returns."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import SEEK_END, BytesIO, TextIOBase
from typing import IO, NamedTuple

from ccs_cli.errors import FormatError
from ccs_cli.images.picture import Metadata, Picture
from ccs_cli.limits import MAX_PIXELS, check_piped_size

File = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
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
_SIGNATURE_LENGTH = 64
_FIRST_CHUNK, _LARGEST_CHUNK = 1 << 9, 1 << 18
_LONGEST_MATCH = 8
_IN_MEMORY = 64 << 20  # bytes of a pipe; more go to a temporary file


class Pending(NamedTuple):
    """A page whose limits can be checked before `read` allocates it."""

    height: int
    width: int
    read: Callable[[], Picture]
    padding: int = 0  # the pixels that are decoded beyond the page's own, as in whole tiles
    channels: int = 1  # the pages, this one included, that can only be decoded together
    metadata: Callable[[], Metadata] = Metadata  # as the file has it; called after `read`, and only on request


class Listing(NamedTuple):
    """One image file at the start of a stream. Another may follow after `length` bytes."""

    pages: Sequence[Pending]
    length: int
    frames: int = 1  # above 1 for an animation


def size_of(stream: IO[bytes]) -> int:
    """The length of a stream in bytes."""
    return stream.seek(0, SEEK_END)


def read_at(stream: IO[bytes], start: int, length: int) -> bytes:
    """Up to `length` bytes. A length from a damaged header allocates no more than the stream holds."""
    length = min(length, size_of(stream) - start)
    if length <= 0:
        return b""
    stream.seek(start)
    return stream.read(length)


def find(stream: IO[bytes], pattern: re.Pattern[bytes], start: int) -> int:
    """Where a pattern of a few bytes next occurs, or else the end of the stream."""
    length = _FIRST_CHUNK
    while data := read_at(stream, start, length + _LONGEST_MATCH):
        match = pattern.search(data)
        if match and match.start() < length:
            return start + match.start()
        start, length = start + length, min(4 * length, _LARGEST_CHUNK)
    return size_of(stream)


def kind_at(stream: IO[bytes], position: int) -> str | None:
    """The kind of image file that begins at a position in a stream, "hdf5" for a .ccs file, or None."""
    start = read_at(stream, position, _SIGNATURE_LENGTH)
    return next((kind for kind, pattern in SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)


def is_file(given: object) -> bool:
    """Whether it is a path, a file's bytes or a file object."""
    return isinstance(given, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(given, "read")


@contextmanager
def open_seekable(file: File, max_pixels: int = MAX_PIXELS) -> Iterator[IO[bytes]]:
    """An image or .ccs file from a path, "-" for standard input, its bytes or a file object, which stays open.

    `max_pixels` bounds a pipe. A file object is read from its start, if it can go back there.
    """
    with ExitStack() as stack:
        if isinstance(file, bytes | bytearray | memoryview):
            stream: IO[bytes] = BytesIO(file)
        elif isinstance(file, str | os.PathLike):
            stream = sys.stdin.buffer if file == "-" else stack.enter_context(open(file, "rb"))
            if file == "-" or not stream.seekable():
                stream = stack.enter_context(_copy_of(stream, max_pixels))
        elif isinstance(file, TextIOBase) or not is_file(file):
            raise FormatError(f"expected a path, a file's bytes or a binary file object, not {type(file).__name__}")
        else:
            if hasattr(file, "seekable") and file.seekable():
                file.seek(0)
            # Readers jump about and may use the file's number, which for one such as a GzipFile is slow or wrong.
            stream = stack.enter_context(_copy_of(file, max_pixels))
        yield stream


@contextmanager
def _copy_of(pipe: IO[bytes], max_pixels: int) -> Iterator[IO[bytes]]:
    from tempfile import SpooledTemporaryFile

    with SpooledTemporaryFile(_IN_MEMORY) as copy:
        # Any reader refuses an unknown start, so there is no need to wait for an end that may never come.
        while (size_of(copy) < _SIGNATURE_LENGTH or kind_at(copy, 0)) and (data := pipe.read(_LARGEST_CHUNK)):
            check_piped_size(size_of(copy) + len(data), max_pixels)
            copy.write(data)
        copy.seek(0)
        yield copy
