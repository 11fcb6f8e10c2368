"""PNG. libpng decodes the pixels, and keeps 16-bit colour and tRNS exact; the other chunks are handled here.

So are animations. Pillow composes their frames in 8 bits only, and imagecodecs blends alpha as if it were a colour.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import islice, takewhile
from typing import IO, Any, NamedTuple

import numpy as np

from ccs_cli.errors import FormatError
from ccs_cli.images.exif import exif_for_file
from ccs_cli.images.formats.streams import Listing, LazyPage, read_at, size_of
from ccs_cli.images.picture import ORIENTATION_TAG, Appearance, Metadata, Picture, grey_if_neutral, make_picture
from ccs_cli.limits import MAX_METADATA, MAX_PROFILE, check_metadata_size, check_profile_size, inflate

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_SIZE, _DEPTH, _COLOUR_TYPE, _AFTER_HEADER = 16, 24, 25, 33  # positions in a file, which starts with its IHDR chunk
_PALETTE = 3
METRES_PER_INCH = 0.0254
_COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
_LONGEST_COLOUR_CHUNK = 32
_NEEDED_CHUNKS = (b"IHDR", b"tRNS", b"acTL")  # without one of these, the picture would be another
_SIDE_CHUNKS = (b"iCCP", b"pHYs", b"eXIf", *_COLOUR_CHUNKS)
_XMP_KEY = b"XML:com.adobe.xmp\0"  # of an iTXt chunk; two bytes on compression and two empty texts follow it
_TO_BACKGROUND, _TO_PREVIOUS = 1, 2  # what becomes of a frame's area after it is shown
_OVER = 1
_UNSPECIFIED, _SRGB_PRIMARIES, _SRGB_TRANSFER = 2, 1, 13
# Viewers show BT.709 and BT.601 stills as sRGB, and encoders put these tags on any untagged image.
_ORDINARY_PRIMARIES, _ORDINARY_TRANSFERS = (0, 1, 2, 5, 6), (0, 1, 2, 6, 13)
_RGB_AT_FULL_RANGE = (0, 1)

Chunks = dict[bytes, bytes | None]  # bodies by kind; None for one that fails its checksum


def chunk(kind: bytes, body: bytes) -> bytes:
    """A whole chunk: length, kind, body and checksum."""
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


END_CHUNK = chunk(b"IEND", b"")


def walk(stream: IO[bytes], start: int = 0) -> Iterator[tuple[bytes, int]]:
    """The kind and length of each chunk from `start` on. While it is yielded, the stream stands at its body."""
    while len(head := read_at(stream, start, 8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        yield kind, length
        start += length + 12


def _body(stream: IO[bytes], kind: bytes, length: int) -> bytes | None:
    """The body at which the stream stands, unless it fails its checksum."""
    body = stream.read(length)
    return body if chunk(kind, body)[-4:] == stream.read(4) else None


def check_colour_chunks(data: bytes) -> None:
    """A .ccs file must not be able to put other chunks into a decoded PNG."""
    stream = BytesIO(data[:256])
    if b"".join(chunk(kind, stream.read(length)) for kind, length in walk(stream) if kind in _COLOUR_CHUNKS) != data:
        raise FormatError("damaged: the PNG colour chunks are unreadable")


class Cicp(NamedTuple):
    """The numbered colour tags of PNG, AVIF and HEIC (ITU-T H.273), such as 9 and 16 for BT.2020 and PQ."""

    primaries: int
    transfer: int

    def as_chunk(self) -> bytes:
        """A cICP chunk, or nothing if the picture looks the same without."""
        if self.primaries in _ORDINARY_PRIMARIES and self.transfer in _ORDINARY_TRANSFERS:
            return b""
        primaries = _SRGB_PRIMARIES if self.primaries == _UNSPECIFIED else self.primaries
        transfer = _SRGB_TRANSFER if self.transfer == _UNSPECIFIED else self.transfer
        return chunk(b"cICP", bytes([primaries, transfer, *_RGB_AT_FULL_RANGE]))


def cicp_in(png_colour: bytes) -> Cicp | None:
    """The tags among PNG colour chunks, unless the picture looks the same without."""
    stream = BytesIO(png_colour)
    found = (Cicp(*stream.read(2)) for kind, length in walk(stream) if kind == b"cICP" and length == 4)
    return next(filter(Cicp.as_chunk, found), None)


def _survey(stream: IO[bytes]) -> tuple[Chunks, int, int]:
    """The chunks that describe the image, where the last whole chunk ends, and the number of frames."""
    chunks: Chunks = {}
    end, size, frames = len(_SIGNATURE), size_of(stream), 0
    for kind, length in walk(stream, end):
        if kind == b"CgBI":
            raise FormatError("this is Apple's CgBI variant of PNG, which is not supported; export a standard PNG")
        if b"IEND" in chunks or end + length + 12 > size:
            break
        end += length + 12
        # A still image that is not part of the animation counts as its first frame.
        frames += kind == b"fcTL" or (kind == b"IDAT" and not frames)
        if kind == b"iCCP":
            check_profile_size(length)
        if kind in (*_NEEDED_CHUNKS, *_SIDE_CHUNKS, b"IEND"):
            chunks[kind] = _body(stream, kind, min(length, MAX_PROFILE))
    if b"IHDR" not in chunks or any(chunks.get(kind, b"") is None for kind in _NEEDED_CHUNKS):
        raise FormatError("the image is cut or damaged")
    return chunks, end, frames if b"acTL" in chunks else 1


def _dpi(body: bytes) -> tuple[float, float] | None:
    across, down, in_metres = struct.unpack(">IIB", body)
    return (across * METRES_PER_INCH, down * METRES_PER_INCH) if in_metres else None


def _orientation(body: bytes) -> Any:
    from PIL.Image import Exif

    exif = Exif()
    exif.load(body)
    return exif.get(ORIENTATION_TAG)


_PARSERS: dict[bytes, Callable[[bytes], Any]] = {
    b"iCCP": lambda body: inflate(body.partition(b"\0")[2][1:], MAX_PROFILE),
    b"pHYs": _dpi,
    b"eXIf": _orientation,
}


def _side_facts(chunks: Chunks) -> dict[bytes, Any]:
    """What the side chunks say. Like a viewer, this leaves out a damaged one."""
    facts = {}
    for kind, body in chunks.items():
        if body and kind in _PARSERS:
            with suppress(FormatError, SyntaxError, ValueError, struct.error):
                facts[kind] = _PARSERS[kind](body)
        elif body and len(body) <= _LONGEST_COLOUR_CHUNK:
            facts[kind] = chunk(kind, body)
    return facts


def _decode(png: bytes) -> np.ndarray:
    import imagecodecs

    return np.atleast_3d(imagecodecs.png_decode(png))


def _frames(data: bytes) -> Iterator[tuple[np.ndarray, tuple[int, ...]]]:
    """Each frame's samples, and its left, top, disposal and blend. For libpng it becomes a file of its own."""
    stream, shared, coded = BytesIO(data), b"", list[bytes]()
    size, control = data[_SIZE:_DEPTH], (0, 0, _TO_BACKGROUND, 0)
    for kind, length in walk(stream, _AFTER_HEADER):
        body = _body(stream, kind, length) if kind in (b"PLTE", b"tRNS", b"IDAT", b"fdAT", b"fcTL") else b""
        if body is None:
            raise FormatError("the image is damaged: a frame fails its checksum")
        if kind in (b"fcTL", b"IEND") and coded:
            header = chunk(b"IHDR", size + data[_DEPTH : _AFTER_HEADER - 4])
            yield _decode(_SIGNATURE + header + shared + chunk(b"IDAT", b"".join(coded)) + END_CHUNK), control
            coded = []
        if kind == b"fcTL":
            size, control = body[4:12], struct.unpack(">12xII4xBB", body)
            if (np.add(struct.unpack(">II", size), control[:2]) > struct.unpack(">II", data[_SIZE:_DEPTH])).any():
                raise FormatError("the image is damaged: a frame lies outside it")
        elif kind in (b"IDAT", b"fdAT"):
            coded.append(body if kind == b"IDAT" else body[4:])
        elif kind in (b"PLTE", b"tRNS"):
            shared += chunk(kind, body)


def _over(front: np.ndarray, back: np.ndarray) -> np.ndarray:
    """Porter and Duff's operator on straight colours, with alpha last."""
    opaque = np.float32(np.iinfo(front.dtype).max)
    shown = front[..., -1:] / opaque
    shining_through = back[..., -1:] / opaque * (1 - shown)
    alpha = shown + shining_through
    colours = (front[..., :-1] * shown + back[..., :-1] * shining_through) / np.where(alpha, alpha, 1)
    return np.rint(np.dstack([colours, alpha * opaque]))


def _canvases(data: bytes) -> Iterator[np.ndarray]:
    """The (H, W, channels) canvas while each frame is shown. It is one array, which the next frame changes."""
    width, height = struct.unpack_from(">II", data, _SIZE)
    canvas = None
    for samples, (left, top, disposal, blend) in _frames(data):
        if canvas is None:
            canvas = np.zeros((height, width, samples.shape[2]), samples.dtype)
        area = canvas[top : top + samples.shape[0], left : left + samples.shape[1]]
        before, has_alpha = area.copy(), samples.shape[2] % 2 == 0
        area[:] = _over(samples, before) if blend == _OVER and has_alpha else samples
        yield canvas
        if disposal in (_TO_BACKGROUND, _TO_PREVIOUS):
            area[:] = before if disposal == _TO_PREVIOUS else 0
    raise FormatError("the image is cut short")


def _read(stream: IO[bytes], chunks: Chunks, length: int, frame: int | None) -> Picture:
    facts = _side_facts(chunks)
    icc = facts.get(b"iCCP", b"")
    check_profile_size(len(icc))
    data = read_at(stream, 0, length) + (b"" if b"IEND" in chunks else END_CHUNK)
    samples = _decode(data) if frame is None else next(islice(_canvases(data), frame, None))
    if data[_COLOUR_TYPE] == _PALETTE:
        samples = grey_if_neutral(samples, icc)
    colour = b"".join(facts.get(kind, b"") for kind in _COLOUR_CHUNKS)
    picture = make_picture(samples, Appearance(icc, colour, facts.get(b"pHYs")), facts.get(b"eXIf"))
    damaged = [kind.decode() for kind in _SIDE_CHUNKS if kind in chunks and kind not in facts]
    unended = "" if b"IEND" in chunks else "the PNG lacks its end chunk, but every pixel is there"
    return picture.with_notice(*(f"its damaged {kind} chunk was ignored" for kind in damaged), unended)


def _xmp(body: bytes) -> bytes:
    is_compressed = body[len(_XMP_KEY)]
    _, _, text = body[len(_XMP_KEY) + 2 :].split(b"\0", 2)
    return inflate(text, MAX_METADATA) if is_compressed else text


def _metadata(stream: IO[bytes]) -> Metadata:
    found, damaged = {}, False
    for kind, length in takewhile(lambda head: head[0] != b"IEND", walk(stream, len(_SIGNATURE))):
        start = stream.tell()
        if kind == b"eXIf" or (kind == b"iTXt" and stream.read(len(_XMP_KEY)) == _XMP_KEY):
            check_metadata_size(length)
            stream.seek(start)
            found[kind] = _body(stream, kind, length)
    try:
        xmp = _xmp(body) if (body := found.get(b"iTXt")) else b""
    except (FormatError, IndexError, ValueError):
        xmp, damaged = b"", True
    return Metadata(found.get(b"eXIf") or b"", xmp, damaged or None in found.values())


def list_png(stream: IO[bytes], most: int) -> Listing:
    """A PNG image or animation."""
    chunks, length, frames = _survey(stream)
    width, height = struct.unpack(">II", read_at(stream, _SIZE, 8))
    indices = range(min(frames, most)) if frames > 1 else [None]
    read, metadata = partial(_read, stream, chunks, length), partial(_metadata, stream)
    pages = [LazyPage(height, width, partial(read, index), metadata=metadata) for index in indices]
    return Listing(pages, length, frames)


def write_png(picture: Picture) -> bytes:
    """A PNG file with the picture's profile, colour chunks, DPI and metadata."""
    import imagecodecs

    # For photos, that is over twice as fast as trying every filter and match, and 3% larger.
    quickly = {"level": 1, "filter": imagecodecs.PNG.FILTER.PAETH, "strategy": imagecodecs.PNG.STRATEGY.RLE}
    data = memoryview(imagecodecs.png_encode(np.ascontiguousarray(picture.with_alpha()), **quickly))
    appearance = picture.appearance
    extra = appearance.png_colour
    if appearance.icc:
        extra += chunk(b"iCCP", b"ICC\0\0" + zlib.compress(appearance.icc))
    if appearance.dpi:
        extra += chunk(b"pHYs", struct.pack(">IIB", *(round(dots / METRES_PER_INCH) for dots in appearance.dpi), 1))
    if appearance.metadata.exif:
        extra += chunk(b"eXIf", exif_for_file(appearance, picture.pixels.shape))
    if appearance.metadata.xmp:
        extra += chunk(b"iTXt", _XMP_KEY + bytes(4) + appearance.metadata.xmp)
    return b"".join([data[:_AFTER_HEADER], extra, data[_AFTER_HEADER:]])
