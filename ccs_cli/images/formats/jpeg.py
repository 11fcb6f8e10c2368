"""JPEG. Viewers fill a damaged one with grey and say nothing, so libjpeg-turbo's strict mode decides what is whole."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import IO, NamedTuple

import numpy as np
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from ccs_cli.errors import FormatError
from ccs_cli.images.formats.pillow import from_pillow, metadata_of
from ccs_cli.images.formats.streams import Listing, LazyPage, find, read_at, size_of
from ccs_cli.images.picture import Picture

START, END, SCAN = 0xD8, 0xD9, 0xDA
FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
PROGRESSIVE_FRAMES = {0xC2, 0xCA}
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # restart markers belong to their scan
_ANY_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")  # libjpeg ends a scan even at one that has no meaning
_START_MARKER, _END_MARKER = b"\xff\xd8", b"\xff\xd9"
_DAMAGE = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes")
_FEW_BYTES = 32  # more than this left over after a scan is surplus rows, or decoding lost its place
_BLOCK, _COEFFICIENTS, _TALLEST = 8, 64, 65500
_MOST_SURPLUS = 1 << 22  # pixels, beyond as many again as the image has
# Coded data for a scan that is short of it, whichever restart marker it may be waiting for.
_FILLER = b"".join(bytes(range(37, 250, 7)) + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8)) + b"Z" * 32
_MP_ENTRIES = 0xB002
_CONTAINER_ITEM = re.compile(rb'Item:(?:Length|Padding)="(\d{1,10})"')


class Segment(NamedTuple):
    """From its marker to its last byte. A scan includes its coded data."""

    marker: int
    start: int
    end: int


def walk(stream: IO[bytes]) -> Iterator[Segment]:
    """The segments after the start marker, up to the end marker, the next JPEG or the end of the stream."""
    position, size = 2, size_of(stream)
    while (start := find(stream, _MARKER, position)) < size:
        head = read_at(stream, start, 4)
        marker = head[1]
        if marker == START:
            return
        position = min(start + 2 + (0 if marker == END else int.from_bytes(head[2:])), size)
        if marker == SCAN:
            position = find(stream, _MARKER, position)
        yield Segment(marker, start, position)
        if marker == END:
            return


class FrameHeader(NamedTuple):
    """The header that gives a JPEG's size."""

    bits: int
    height: int
    width: int
    components: int
    segment: Segment


def first_frame(stream: IO[bytes]) -> FrameHeader | None:
    """None if there is none before the first scan."""
    for segment in walk(stream):
        if segment.marker in FRAMES:
            bits, height, width, components = struct.unpack(">BHHB", read_at(stream, segment.start + 4, 6))
            return FrameHeader(bits, height, width, components, segment)
        if segment.marker == SCAN:
            break
    return None


def _damaged(reason: str) -> FormatError:
    return FormatError(f"the image is cut or damaged: {reason}")


def _complaint(data: bytes) -> str:
    """libjpeg's first warning or error. It decodes at an eighth of the size, which reads the same data."""
    try:
        simplejpeg.decode_jpeg(data, _colour_space(data), min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def _colour_space(data: bytes) -> str:
    frame = first_frame(BytesIO(data))
    return {1: "GRAY", 4: "CMYK"}.get(frame.components if frame else 0, "RGB")


def _left_over(complaint: str) -> int:
    match = _LEFT_OVER.search(complaint)
    return int(match[1]) if match else 0


def _tidy(data: bytes, segments: list[Segment]) -> bytes:
    """The file with an end marker and without padding, whose harmless warning would hide any later one."""
    parts = [data[segment.start : segment.end] for segment in segments if segment.marker != END]
    for index, part in enumerate(parts):
        if part[1] == SCAN and part.endswith(bytes(_FEW_BYTES // 2)):
            parts[index] = part.rstrip(b"\0") + bytes(2)
    return b"".join([_START_MARKER, *parts, _END_MARKER])


def _final_scan(data: bytes, segments: list[Segment], frame: FrameHeader) -> Segment | None:
    """The scan that gives every coefficient its last bit. Without an end marker, nothing else shows a cut before it."""
    finished = set()
    for scan in (segment for segment in segments if segment.marker == SCAN):
        components = data[scan.start + 5 : scan.start + 5 + 2 * data[scan.start + 4] : 2]
        first, last, bits = data[scan.start + 5 + 2 * len(components) :][:3]
        if frame.segment.marker not in PROGRESSIVE_FRAMES:
            first, last, bits = 0, _COEFFICIENTS - 1, 0
        if not bits & 15:
            finished |= {(component, index) for component in components for index in range(first, last + 1)}
        if len(finished) >= frame.components * _COEFFICIENTS:
            return scan
    return None


def _is_foreign(data: bytes, left_over: int) -> bool:
    """Whether the bytes left over before the end marker are of another kind than the last that were decoded.

    Almost any bytes decode to something. So if the scan was cut before the foreign ones, it ends among them.
    """
    end = len(data) - len(_END_MARKER) - left_over
    foreign = data[end : -len(_END_MARKER)]
    alphabet = bytes(range(128)) if foreign.isascii() and b"\0" not in foreign else foreign
    return bool(set(data[end - _FEW_BYTES : end]) - set(alphabet))


def _fits_a_greater_height(data: bytes) -> bool:
    """Whether the data left over is whole rows of blocks, found by bisecting on libjpeg's verdict."""
    frame = first_frame(BytesIO(data))
    assert frame is not None
    field = frame.segment.start + 5
    low, high = frame.height // _BLOCK, min(2 * frame.height + _MOST_SURPLUS // frame.width, _TALLEST) // _BLOCK
    while low <= high:
        middle = (low + high) // 2
        complaint = _complaint(data[:field] + (max(middle, 1) * _BLOCK).to_bytes(2) + data[field + 2 :])
        if not complaint:
            return True
        low, high = (middle + 1, high) if _left_over(complaint) else (low, middle - 1)
    return False


def _decode_leniently(data: bytes) -> np.ndarray:
    return np.asarray(JpegImageFile(BytesIO(data)))


def _decode_untidy(data: bytes, segments: list[Segment], frame: FrameHeader) -> tuple[np.ndarray, list[str]]:
    """The samples of a file that libjpeg complained of, and what to tell the user, if every pixel is there."""
    notices, final = [], _final_scan(data, segments, frame)
    # Other bytes after the final scan may hold an end marker by chance.
    is_unended = segments[-1].marker != END or final not in (None, segments[-2])
    if is_unended:
        if final is None:
            raise _damaged("its last scans are missing")
        stop = _ANY_MARKER.search(data, final.start + 2, final.end)
        segments = [*segments[: segments.index(final)], final._replace(end=stop.start() if stop else final.end)]
        notices.append("the JPEG lacks its end marker, but every pixel is there")
    data = _tidy(data, segments)
    complaint = _complaint(data)
    if _DAMAGE.search(complaint):
        raise _damaged(complaint)
    if (left_over := _left_over(complaint)) > _FEW_BYTES:
        if is_unended and _is_foreign(data, left_over):
            notices = ["other bytes stand in place of the JPEG's end marker, and are left out"]
        elif _fits_a_greater_height(data):
            notices.append(f"the JPEG holds more rows than the {frame.height} that it declares, which viewers show")
        else:
            raise _damaged("nothing shows where its data ends and other bytes begin" if is_unended else complaint)
    samples = _decode_leniently(data)
    # The warning may hide a cut. If more data changes the picture, then the decoder ran out of it.
    if complaint and not np.array_equal(samples, _decode_leniently(data[:-2] + _FILLER + _END_MARKER)):
        raise _damaged("its data ends early")
    return samples, notices


def _read(stream: IO[bytes], image: JpegImageFile, segments: list[Segment], frame: FrameHeader, notice: str) -> Picture:
    data, samples = read_at(stream, 0, segments[-1].end), None
    notices: list[str] = []
    if segments[-1].marker == END:
        with suppress(ValueError):
            samples = simplejpeg.decode_jpeg(data, _colour_space(data), strict=True)
    if samples is None:
        samples, notices = _decode_untidy(data, segments, frame)
    elif image.mode == "CMYK":
        samples = _decode_leniently(data)  # Pillow knows which writers invert their inks
    if not _final_scan(data, segments, frame):
        notices.append("the JPEG ends properly but lacks its finest scans, so it may have been cut")
    return from_pillow(image, samples).with_notice("; ".join(filter(None, [*notices, notice])))


def _attachments(stream: IO[bytes], image: JpegImageFile, end: int) -> tuple[int, bool]:
    """Where the previews, gain maps and clips that a camera declares end, and whether any is more than a preview."""
    declared = sum(map(int, _CONTAINER_ITEM.findall(image.info.get("xmp", b""))))
    ends, kinds = [end], []
    # An editor may have cut the attachments off and left their list, so only those that are there count.
    if declared and end + declared <= size_of(stream):
        ends.append(end + declared)
        kinds.append("")
    with suppress(SyntaxError, TypeError, IndexError, KeyError):  # a damaged list
        for entry in (image._getmp() or {})[_MP_ENTRIES][1:]:
            start = image.info["mpoffset"] + entry["DataOffset"]
            if start >= end and read_at(stream, start, 2) == _START_MARKER:
                ends.append(start + entry["Size"])
                kinds.append(entry["Attribute"]["MPType"])
    return max(ends), any("Thumbnail" not in kind for kind in kinds)


def list_jpeg(stream: IO[bytes], most: int) -> Listing:
    """The primary image of a JPEG or MPO file."""
    frame = first_frame(stream)
    if frame is None:
        raise _damaged("it has no frame header")
    if frame.bits in (12, 16):
        raise FormatError(f"{frame.bits}-bit JPEG is not supported; convert it to TIFF or PNG")
    stream.seek(0)
    image, segments = JpegImageFile(stream), list(walk(stream))
    length, has_more = _attachments(stream, image, segments[-1].end)
    notice = "only the primary image is kept, without the gain map, clip or other view attached" if has_more else ""
    read = partial(_read, stream, image, segments, frame, notice)
    return Listing([LazyPage(frame.height, frame.width, read, metadata=partial(metadata_of, image))], length)
