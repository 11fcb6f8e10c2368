"""Reading JPEG, which is a row of segments that each start with a marker.

Viewers fill a damaged JPEG with grey and say nothing, and ccs must not store such a picture. So
a file is first decoded in libjpeg-turbo's strict mode. If that complains, the rest of this module
decides whether the file is only untidy, with every pixel there, or damaged.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import product
from typing import IO, NamedTuple

import numpy as np
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from ccs_cli.errors import FormatError
from ccs_cli.images.formats.pillow import from_pillow, metadata_of
from ccs_cli.images.formats.streams import LazyPage, Listing, damage_error, find, read_at, size_of
from ccs_cli.images.picture import Picture

# A marker is 0xFF and one of these bytes (ITU-T T.81, table B.1).
_START = 0xD8
_END = 0xD9
_SCAN = 0xDA
_RESTARTS = range(0xD0, 0xD8)
_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAMES = {0xC2, 0xCA}
_START_MARKER = bytes([0xFF, _START])
_END_MARKER = bytes([0xFF, _END])
_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # restart markers belong to their scan
_SCAN_STOP = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")  # libjpeg stops even at a meaningless marker

_BLOCK_SIDE = 8  # pixels
_COEFFICIENTS = 64  # in a block
_MAX_HEIGHT = 65500  # pixels; libjpeg's limit

# What libjpeg says of lost data, and of bytes that are left over after a scan.
_DAMAGE = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes")
# So many bytes may be left over. More mean surplus lines, or that the decoder lost its place.
_HARMLESS_BYTES = 32
_SPARE_PIXELS = 1 << 22  # surplus lines may hold as many pixels as the image, and this many more
# Arbitrary bytes that are appended to a scan, to see whether the decoder had run out of data. Every
# restart marker is among them, since the decoder may be waiting for any one.
_FILLER_RUN = bytes(range(37, 250, 7))
_FILLER = b"".join(_FILLER_RUN + bytes([0xFF, restart]) for restart in _RESTARTS) + b"Z" * 32

# Two ways in which a camera lists what it has attached after the image.
_MULTI_PICTURE_TAG = 0xB002  # of the Multi-Picture Format
_CONTAINER_LENGTH = re.compile(rb'Item:(?:Length|Padding)="(\d{1,10})"')  # in Google's XMP


class _Segment(NamedTuple):
    """A segment's marker, and its place in the file. A scan includes its coded data."""

    marker: int
    start: int
    end: int


def _segments(stream: IO[bytes]) -> Iterator[_Segment]:
    """Yields the segments up to the end marker, the next JPEG or the end of the stream."""
    position, size = len(_START_MARKER), size_of(stream)
    while (start := find(stream, _SEGMENT_MARKER, position)) < size:
        head = read_at(stream, start, 4)
        marker = head[1]
        if marker == _START:
            return
        length = 0 if marker == _END else int.from_bytes(head[2:])
        position = min(start + 2 + length, size)
        if marker == _SCAN:
            position = find(stream, _SEGMENT_MARKER, position)
        yield _Segment(marker, start, position)
        if marker == _END:
            return


class FrameHeader(NamedTuple):
    """The segment that gives a JPEG's size."""

    bits: int  # of a sample
    height: int
    width: int
    components: int  # channels
    segment: _Segment


def first_frame(stream: IO[bytes]) -> FrameHeader | None:
    """Reads the frame header. Returns None if there is none before the first scan."""
    for segment in _segments(stream):
        if segment.marker in _FRAMES:
            fields = read_at(stream, segment.start + 4, 6)
            return FrameHeader._make((*struct.unpack(">BHHB", fields), segment))
        if segment.marker == _SCAN:
            break
    return None


def _colour_space(data: bytes) -> str:
    """Returns simplejpeg's name for the channels to decode a file to."""
    frame = first_frame(BytesIO(data))
    return {1: "GRAY", 4: "CMYK"}.get(frame.components if frame else 0, "RGB")


def _complaint(data: bytes) -> str:
    """Returns libjpeg's first warning or error about a file, or "" if it has none."""
    try:
        # Decoding at the smallest scale, 1/8, is quicker and reads the same data.
        simplejpeg.decode_jpeg(data, _colour_space(data), min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def _left_over(complaint: str) -> int:
    """Returns the number of bytes that a complaint says were left over after a scan."""
    match = _LEFT_OVER.search(complaint)
    return int(match[1]) if match else 0


def _tidy(data: bytes, segments: list[_Segment]) -> bytes:
    """Rebuilds a file with an end marker and without padding.

    libjpeg reports only its first warning, so one about padding would hide one about damage.
    """
    parts = [data[segment.start : segment.end] for segment in segments if segment.marker != _END]
    for index, part in enumerate(parts):
        if part[1] == _SCAN and part.endswith(bytes(_HARMLESS_BYTES // 2)):
            parts[index] = part.rstrip(b"\0") + bytes(2)
    return b"".join([_START_MARKER, *parts, _END_MARKER])


def _final_scan(data: bytes, segments: list[_Segment], frame: FrameHeader) -> _Segment | None:
    """Finds the scan that gives every coefficient its last bit. None means that scans are lost."""
    finished: set[tuple[int, int]] = set()  # (component, coefficient)
    for scan in (segment for segment in segments if segment.marker == _SCAN):
        # The header has two bytes for each component, and then the coefficients and bits it codes.
        list_start = scan.start + 5
        list_end = list_start + 2 * data[scan.start + 4]
        first, last, bit_positions = data[list_end : list_end + 3]
        lowest_bit = bit_positions & 0x0F
        if frame.segment.marker not in _PROGRESSIVE_FRAMES:
            first, last, lowest_bit = 0, _COEFFICIENTS - 1, 0
        if lowest_bit == 0:
            finished.update(product(data[list_start:list_end:2], range(first, last + 1)))
        if len(finished) >= frame.components * _COEFFICIENTS:
            return scan
    return None


def _ends_in_other_data(data: bytes, left_over: int) -> bool:
    """Whether the `left_over` bytes at the end, such as text, are unlike the last decoded ones.

    Almost any bytes decode to something. So if the scan was cut and other bytes follow, decoding
    ends among those, and the last decoded bytes look like the left-over ones. If they differ, the
    scan was whole.
    """
    scan_end = len(data) - len(_END_MARKER) - left_over
    rest = data[scan_end : -len(_END_MARKER)]
    is_text = rest.isascii() and b"\0" not in rest
    alphabet = set(range(128) if is_text else rest)
    return not alphabet.issuperset(data[scan_end - _HARMLESS_BYTES : scan_end])


def _fits_a_greater_height(data: bytes) -> bool:
    """Whether the left-over data is more lines of the image than its header declares.

    It searches by bisection for a height at which libjpeg has no complaint.
    """
    frame = first_frame(BytesIO(data))
    assert frame is not None
    height_field = frame.segment.start + 5
    greatest = min(2 * frame.height + _SPARE_PIXELS // frame.width, _MAX_HEIGHT)
    low, high = frame.height // _BLOCK_SIDE, greatest // _BLOCK_SIDE
    while low <= high:
        middle = (low + high) // 2
        height = max(middle, 1) * _BLOCK_SIDE
        complaint = _complaint(data[:height_field] + height.to_bytes(2) + data[height_field + 2 :])
        if not complaint:
            return True
        low, high = (middle + 1, high) if _left_over(complaint) else (low, middle - 1)
    return False


def _decode_leniently(data: bytes) -> np.ndarray:
    """Decodes with Pillow, which passes over libjpeg's warnings."""
    return np.asarray(JpegImageFile(BytesIO(data)))


def _decode_untidy(
    data: bytes, segments: list[_Segment], frame: FrameHeader
) -> tuple[np.ndarray, list[str]]:
    """Decodes a file that libjpeg complained of, if every pixel is there. Also returns notices."""
    notices = []
    final = _final_scan(data, segments, frame)
    # Other bytes after the final scan may hold an end marker by chance.
    is_unended = segments[-1].marker != _END or final not in (None, segments[-2])
    if is_unended:
        if final is None:
            raise damage_error("its last scans are missing")
        stop = _SCAN_STOP.search(data, final.start + 2, final.end)
        earlier = segments[: segments.index(final)]
        segments = [*earlier, final._replace(end=stop.start() if stop else final.end)]
        notices.append("the JPEG lacks its end marker, but every pixel is there")
    data = _tidy(data, segments)
    complaint = _complaint(data)
    if _DAMAGE.search(complaint):
        raise damage_error(complaint)
    if (left_over := _left_over(complaint)) > _HARMLESS_BYTES:
        if is_unended and _ends_in_other_data(data, left_over):
            notices = ["other bytes stand in place of the JPEG's end marker, and are left out"]
        elif _fits_a_greater_height(data):
            notices.append(
                f"the JPEG holds more rows than the {frame.height} that it declares, "
                "which viewers show"
            )
        elif is_unended:
            raise damage_error("nothing shows where its data ends and other bytes begin")
        else:
            raise damage_error(complaint)
    samples = _decode_leniently(data)
    if complaint:
        # That warning may hide a cut. If more data changes the picture, the decoder ran out of it.
        extended = data.removesuffix(_END_MARKER) + _FILLER + _END_MARKER
        if not np.array_equal(samples, _decode_leniently(extended)):
            raise damage_error("its data ends early")
    return samples, notices


def _read(
    stream: IO[bytes],
    image: JpegImageFile,
    segments: list[_Segment],
    frame: FrameHeader,
    notice: str,
) -> Picture:
    """Decodes the primary image: strictly if that works, and otherwise as an untidy file."""
    data = read_at(stream, 0, segments[-1].end)
    samples = None
    notices: list[str] = []
    if segments[-1].marker == _END:
        with suppress(ValueError):
            samples = simplejpeg.decode_jpeg(data, _colour_space(data), strict=True)
    if samples is None:
        samples, notices = _decode_untidy(data, segments, frame)
    elif image.mode == "CMYK":
        samples = _decode_leniently(data)  # Pillow knows which writers invert their inks
    if not _final_scan(data, segments, frame):
        notices.append("the JPEG ends properly but lacks its finest scans, so it may have been cut")
    return from_pillow(image, samples).with_notice(*notices, notice)


def _attachments(stream: IO[bytes], image: JpegImageFile, end: int) -> tuple[int, bool]:
    """Finds the previews, gain maps and clips that a camera put after the image's `end`.

    Returns where they end, and whether any of them is more than a preview.
    """
    ends, kinds = [end], []
    # An editor may have cut the attachments off and left their list, so each must be there.
    declared = sum(map(int, _CONTAINER_LENGTH.findall(image.info.get("xmp", b""))))
    if declared and end + declared <= size_of(stream):
        ends.append(end + declared)
        kinds.append("unknown")
    with suppress(SyntaxError, TypeError, IndexError, KeyError):  # a missing or damaged list
        for entry in (image._getmp() or {})[_MULTI_PICTURE_TAG][1:]:
            start = image.info["mpoffset"] + entry["DataOffset"]
            if start >= end and read_at(stream, start, 2) == _START_MARKER:
                ends.append(start + entry["Size"])
                kinds.append(entry["Attribute"]["MPType"])
    return max(ends), any("Thumbnail" not in kind for kind in kinds)


def list_jpeg(stream: IO[bytes], max_pages: int) -> Listing:
    """Lists the primary image of a JPEG or MPO file."""
    frame = first_frame(stream)
    if frame is None:
        raise damage_error("it has no frame header")
    if frame.bits in (12, 16):
        raise FormatError(f"{frame.bits}-bit JPEG is not supported; convert it to TIFF or PNG")
    stream.seek(0)
    image = JpegImageFile(stream)
    segments = list(_segments(stream))
    length, has_more = _attachments(stream, image, segments[-1].end)
    notice = "only the primary image is kept, without the gain map, clip or other view attached"
    read = partial(_read, stream, image, segments, frame, notice if has_more else "")
    page = LazyPage(frame.height, frame.width, read, metadata=partial(metadata_of, image))
    return Listing([page], length)
