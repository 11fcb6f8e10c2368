"""Reading PBM, PGM, PPM and PFM, and writing PGM and PPM.

Pillow rescales their deep samples, and knows neither colour PFM nor where a file ends.
"""

import re
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from ccs_cli.errors import FormatError
from ccs_cli.images.formats.streams import LazyPage, Listing, damage_error, find, read_at
from ccs_cli.images.picture import Appearance, Picture, make_picture
from ccs_cli.images.planes import ceil_div

# A file starts with P and one more character, which gives its kind.
_TEXT_KINDS = "123"
_BITMAP_KINDS = "14"
_COLOUR_KINDS = "36F"
_FLOAT_KINDS = "fF"

_LONGEST_HEADER = 1 << 18  # bytes, with its comments
_FIELD = re.compile(rb"(?:\s|#[^\r\n]*+)++([^\s#]{1,32})")  # one word, after blanks and comments
_COMMENT = re.compile(rb"#[^\r\n]*")
_NOT_A_NUMBER = re.compile(rb"[^\d\s]")
_LINE_END = re.compile(rb"[\r\n]")


class _Header(NamedTuple):
    kind: str
    shape: tuple[int, int, int]  # height, width and channels
    white: float  # the largest sample value; in PFM a scale, which is negative for little-endian
    start: int  # the position of the first sample

    @property
    def dtype(self) -> np.dtype:
        if self.kind in _FLOAT_KINDS:
            return np.dtype("<f4" if self.white < 0 else ">f4")
        return np.dtype(">u2" if self.white > 255 else "u1")


def _read_header(stream: IO[bytes]) -> _Header:
    """Parses the header of the file at the start of a stream."""
    head = read_at(stream, 0, _LONGEST_HEADER)
    kind = chr(head[1])
    fields = []
    position = 2
    for _ in range(2 if kind in _BITMAP_KINDS else 3):  # a bitmap states no white
        field = _FIELD.match(head, position)
        if not field:
            raise damage_error("its header is incomplete")
        fields.append(field[1])
        position = field.end()
    if comment := _COMMENT.match(head, position):
        position = comment.end()
    # One byte ends the header, unless its lines end as on Windows.
    position += 2 if head.startswith(b"\r\n", position) and b"\r\n" in head[:position] else 1
    width, height = int(fields[0]), int(fields[1])
    if kind in _FLOAT_KINDS:
        white = float(fields[2])
        is_possible = 0 < abs(white) < np.inf
    else:
        white = 1 if kind in _BITMAP_KINDS else int(fields[2])
        is_possible = 0 < white <= 65535
    if min(width, height) < 0 or not is_possible:
        raise FormatError("the image is damaged: its header has an impossible value")
    return _Header(kind, (height, width, 3 if kind in _COLOUR_KINDS else 1), white, position)


def _end_of_samples(stream: IO[bytes], header: _Header) -> int:
    """Returns the position after the last sample, where another file may begin."""
    if header.kind in _TEXT_KINDS:
        position = find(stream, _NOT_A_NUMBER, header.start)
        while read_at(stream, position, 1) == b"#":
            position = find(stream, _NOT_A_NUMBER, find(stream, _LINE_END, position))
        return position
    height, width, channels = header.shape
    if header.kind in _BITMAP_KINDS:
        return header.start + height * ceil_div(width, 8)
    return header.start + height * width * channels * header.dtype.itemsize


def _parse_samples(data: bytes, header: _Header) -> np.ndarray:
    """Returns the samples in the file's order, however many there are."""
    if header.kind in _TEXT_KINDS:
        text = _COMMENT.sub(b"", data).strip()
        if header.kind in _BITMAP_KINDS:  # its digits need no blanks between them
            return np.frombuffer(text.translate(None, b" \t\n\v\f\r"), np.uint8) - ord("0")
        numbers = np.fromstring(text, np.int32, sep=" ")
        return numbers.clip(0, np.iinfo(header.dtype).max).astype(header.dtype)
    if header.kind in _BITMAP_KINDS:
        lines = np.frombuffer(data, np.uint8).reshape(header.shape[0], -1)
        return np.unpackbits(lines, axis=1, count=header.shape[1])
    return np.frombuffer(data, header.dtype)


def _read(stream: IO[bytes], header: _Header, end: int) -> Picture:
    """Reads the samples up to `end`. Those of under 8 bits are stretched to 8."""
    data = read_at(stream, header.start, end - header.start)
    is_cut = len(data) < end - header.start
    if is_cut or (samples := _parse_samples(data, header)).size != np.prod(header.shape):
        raise damage_error("it does not have the samples that its header declares")
    samples = samples.reshape(header.shape)
    white = 0
    if header.kind in _FLOAT_KINDS:
        samples = samples[::-1]  # PFM stores the bottom line first
    elif header.kind in _BITMAP_KINDS:
        samples = (samples == 0) * np.uint8(255)  # 1 is black
    elif header.white < 255:
        stretched = np.rint(np.arange(256) / header.white * 255).clip(0, 255)
        samples = stretched.astype(np.uint8)[samples]
    elif header.white > 255:
        white = max(int(header.white), int(samples.max()))
    return make_picture(samples, Appearance(white=0 if white == 65535 else white))


def list_pnm(stream: IO[bytes], max_pages: int) -> Listing:
    """Lists the first image of a stream. The format allows any number of them in a row."""
    header = _read_header(stream)
    end = _end_of_samples(stream, header)
    return Listing([LazyPage(*header.shape[:2], partial(_read, stream, header, end))], end)


def write_pnm(picture: Picture) -> bytes:
    """Returns a binary PGM or PPM file."""
    pixels = picture.pixels
    white = picture.appearance.white or np.iinfo(pixels.dtype).max
    head = f"P{5 if pixels.ndim == 2 else 6} {pixels.shape[1]} {pixels.shape[0]} {white}\n"
    return head.encode() + pixels.astype(pixels.dtype.newbyteorder(">")).tobytes()
