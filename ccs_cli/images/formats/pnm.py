"""PBM, PGM, PPM and PFM. Pillow rescales their deep samples, and knows neither colour PFM nor where a file ends."""

import re
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from ccs_cli.errors import FormatError
from ccs_cli.images.formats.streams import Listing, LazyPage, find, read_at
from ccs_cli.images.picture import Appearance, Picture, make_picture

_LONGEST_HEADER = 1 << 18
_FIELD = re.compile(rb"(?:\s|#[^\r\n]*+)++([^\s#]{1,32})")
_COMMENT = re.compile(rb"#[^\r\n]*")
_NOT_A_NUMBER, _LINE_END = re.compile(rb"[^\d\s]"), re.compile(rb"[\r\n]")
_TEXT, _BITMAPS, _COLOUR, _FLOAT = "123", "14", "36F", "fF"  # by the letter after the P


class _Header(NamedTuple):
    kind: str
    shape: tuple[int, int, int]
    white: float  # for PFM, below 0 means little-endian
    start: int

    @property
    def dtype(self) -> np.dtype:
        if self.kind in _FLOAT:
            return np.dtype("<f4" if self.white < 0 else ">f4")
        return np.dtype(">u2" if self.white > 255 else "u1")


def _read_header(stream: IO[bytes]) -> _Header:
    head = read_at(stream, 0, _LONGEST_HEADER)
    kind, fields, position = chr(head[1]), [], 2
    for _ in range(2 if kind in _BITMAPS else 3):
        field = _FIELD.match(head, position)
        if not field:
            raise FormatError("the image is cut or damaged: its header is incomplete")
        fields.append(field[1])
        position = field.end()
    if comment := _COMMENT.match(head, position):
        position = comment.end()
    # One byte ends the header, unless its lines end as on Windows.
    position += 2 if head.startswith(b"\r\n", position) and b"\r\n" in head[:position] else 1
    white = 1 if kind in _BITMAPS else float(fields[2]) if kind in _FLOAT else int(fields[2])
    width, height = int(fields[0]), int(fields[1])
    if min(width, height) < 0 or not (0 < abs(white) < np.inf if kind in _FLOAT else 0 < white < 65536):
        raise FormatError("the image is damaged: its header has an impossible value")
    return _Header(kind, (height, width, 3 if kind in _COLOUR else 1), white, position)


def _end_of_samples(stream: IO[bytes], header: _Header) -> int:
    height, width, channels = header.shape
    if header.kind not in _TEXT:
        line = -(-width // 8) if header.kind in _BITMAPS else width * channels * header.dtype.itemsize
        return header.start + height * line
    position = find(stream, _NOT_A_NUMBER, header.start)
    while read_at(stream, position, 1) == b"#":
        position = find(stream, _NOT_A_NUMBER, find(stream, _LINE_END, position))
    return position


def _numbers(data: bytes, header: _Header) -> np.ndarray:
    """The samples in file order, however many there are."""
    if header.kind in _TEXT:
        text = _COMMENT.sub(b"", data).strip()
        if header.kind in _BITMAPS:
            return np.frombuffer(text.translate(None, b" \t\n\v\f\r"), np.uint8) - ord("0")
        return np.fromstring(text, np.int32, sep=" ").clip(0, np.iinfo(header.dtype).max).astype(header.dtype)
    if header.kind in _BITMAPS:
        return np.unpackbits(np.frombuffer(data, np.uint8).reshape(header.shape[0], -1), 1, header.shape[1])
    return np.frombuffer(data, header.dtype)


def _read(stream: IO[bytes], header: _Header, end: int) -> Picture:
    data = read_at(stream, header.start, end - header.start)
    if len(data) < end - header.start or (samples := _numbers(data, header)).size != np.prod(header.shape):
        raise FormatError("the image is cut or damaged: it does not have the samples that its header declares")
    samples, white = samples.reshape(header.shape), 0
    if header.kind in _FLOAT:
        samples = samples[::-1]
    elif header.kind in _BITMAPS:
        samples = (samples == 0) * np.uint8(255)
    elif header.white < 255:
        samples = np.rint(np.arange(256) / header.white * 255).clip(0, 255).astype(np.uint8)[samples]
    elif header.white > 255:
        white = max(int(header.white), int(samples.max())) % 65535
    return make_picture(samples, Appearance(white=white))


def list_pnm(stream: IO[bytes], most: int) -> Listing:
    """The first image of a stream; the format allows any number in a row."""
    header = _read_header(stream)
    end = _end_of_samples(stream, header)
    return Listing([LazyPage(*header.shape[:2], partial(_read, stream, header, end))], end)


def write_pnm(picture: Picture) -> bytes:
    """Binary PGM or PPM."""
    pixels = picture.pixels
    white = picture.appearance.white or np.iinfo(pixels.dtype).max
    head = f"P{5 if pixels.ndim == 2 else 6} {pixels.shape[1]} {pixels.shape[0]} {white}\n"
    return head.encode() + pixels.astype(pixels.dtype.newbyteorder(">")).tobytes()
