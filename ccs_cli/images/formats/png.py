"""Reading and writing PNG, which is a series of chunks, each with a kind, a body and a checksum.

libpng decodes the pixels, and keeps 16-bit colour and transparency exact; libdeflate compresses
them. The other chunks are handled here, and so are animations: Pillow composes their frames in
8 bits only, and imagecodecs blends alpha as if it were a colour.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np

from ccs_cli.errors import FormatError
from ccs_cli.images.exif import exif_for_file
from ccs_cli.images.formats.streams import LazyPage, Listing, read_at, size_of
from ccs_cli.images.picture import (
    ORIENTATION_TAG,
    Appearance,
    Metadata,
    Picture,
    grey_if_neutral,
    make_picture,
)
from ccs_cli.limits import (
    MAX_METADATA,
    MAX_PROFILE,
    check_metadata_size,
    check_profile_size,
    inflate,
)

METRES_PER_INCH = 0.0254
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_OVERHEAD = 12  # bytes of a chunk's length, kind and checksum

# Positions in a file, whose first chunk is always its header, IHDR.
_SIZE_FIELDS = slice(16, 24)  # width and height
_FORMAT_FIELDS = slice(24, 29)  # depth, colour type, compression, filter and interlacing
_COLOUR_TYPE_FIELD = 25
_HEADER_END = 33
_PALETTE = 3  # a colour type
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # the others, by the number of channels
_UP_FILTER = 2  # marks a line that is stored as its difference from the line above
_WRITTEN_CHUNK = 1 << 20  # bytes of pixel data in each chunk; our choice, as a chunk has a limit

_COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
_LONGEST_COLOUR_CHUNK = 32  # bytes of the body of cHRM
_ESSENTIAL_CHUNKS = (b"IHDR", b"tRNS", b"acTL")  # without one of these, the picture would differ
_OPTIONAL_CHUNKS = (b"iCCP", b"pHYs", b"eXIf", *_COLOUR_CHUNKS)  # viewers ignore a damaged one
_FRAME_CHUNKS = (b"PLTE", b"tRNS", b"IDAT", b"fdAT", b"fcTL")  # an animation is made of these
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")  # each starts with a keyword
_LONGEST_KEYWORD = 80  # bytes, with its closing zero
_XMP_KEYWORD = b"XML:com.adobe.xmp\0"

# In an animation: what becomes of a frame's area after it is shown, and how a frame is drawn.
_DISPOSE_TO_BACKGROUND = 1
_DISPOSE_TO_PREVIOUS = 2
_BLEND_OVER = 1

# Numbers of ITU-T H.273, for colour primaries and transfer functions.
_UNSPECIFIED = 2
_SRGB_PRIMARIES = 1
_SRGB_TRANSFER = 13
# Viewers show BT.709 and BT.601 stills as sRGB, and encoders put these tags on any untagged image.
_ORDINARY_PRIMARIES = (0, 1, 2, 5, 6)
_ORDINARY_TRANSFERS = (0, 1, 2, 6, 13)
_RGB_AT_FULL_RANGE = (0, 1)  # the last two fields of a cICP chunk

Chunks = dict[bytes, bytes | None]  # bodies by kind; None for one that fails its checksum


def chunk(kind: bytes, body: bytes) -> bytes:
    """Makes a whole chunk: length, kind, body and checksum."""
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


END_CHUNK = chunk(b"IEND", b"")


def walk(stream: IO[bytes], start: int = 0) -> Iterator[tuple[bytes, int]]:
    """Yields the kind and length of each chunk from `start` on, with the stream at its body."""
    while len(head := read_at(stream, start, 8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        yield kind, length
        start += length + _CHUNK_OVERHEAD


def _read_body(stream: IO[bytes], kind: bytes, length: int) -> bytes | None:
    """Reads the body at which the stream stands. Returns None if it fails its checksum."""
    body = stream.read(length)
    return body if chunk(kind, body)[-4:] == stream.read(4) else None


def check_colour_chunks(data: bytes) -> None:
    """Refuses all but whole colour chunks, so that a .ccs file can put no others into a PNG."""
    stream = BytesIO(data[:256])  # the four kinds together take under 100 bytes
    heads = (head for head in walk(stream) if head[0] in _COLOUR_CHUNKS)
    if b"".join(chunk(kind, stream.read(length)) for kind, length in heads) != data:
        raise FormatError("damaged: the PNG colour chunks are unreadable")


class Cicp(NamedTuple):
    """The colour tags of PNG, AVIF and HEIC (ITU-T H.273), such as 9 and 16 for BT.2020 and PQ."""

    primaries: int
    transfer: int

    def as_chunk(self) -> bytes:
        """Returns a cICP chunk, or nothing if the picture looks the same without one."""
        if self.primaries in _ORDINARY_PRIMARIES and self.transfer in _ORDINARY_TRANSFERS:
            return b""
        primaries = _SRGB_PRIMARIES if self.primaries == _UNSPECIFIED else self.primaries
        transfer = _SRGB_TRANSFER if self.transfer == _UNSPECIFIED else self.transfer
        return chunk(b"cICP", bytes([primaries, transfer, *_RGB_AT_FULL_RANGE]))


def cicp_in(png_colour: bytes) -> Cicp | None:
    """Finds the HDR or wide-gamut colour tags among PNG colour chunks, if there are any."""
    stream = BytesIO(png_colour)
    found = (Cicp(*stream.read(2)) for head in walk(stream) if head == (b"cICP", 4))
    return next(filter(Cicp.as_chunk, found), None)


def _scan(stream: IO[bytes]) -> tuple[Chunks, int, int]:
    """Returns the chunks that describe the image, the end of its last chunk, and its frames."""
    chunks: Chunks = {}
    end, size = len(_SIGNATURE), size_of(stream)
    frames = 0
    for kind, length in walk(stream, end):
        if kind == b"CgBI":
            raise FormatError(
                "this is Apple's CgBI variant of PNG, which is not supported; export a standard PNG"
            )
        if b"IEND" in chunks or end + length + _CHUNK_OVERHEAD > size:
            break
        end += length + _CHUNK_OVERHEAD
        # A still image that is not part of the animation counts as its first frame.
        frames += kind == b"fcTL" or (kind == b"IDAT" and not frames)
        if kind == b"iCCP":
            check_profile_size(length)
        if kind in (*_ESSENTIAL_CHUNKS, *_OPTIONAL_CHUNKS, b"IEND"):
            chunks[kind] = _read_body(stream, kind, min(length, MAX_PROFILE))
    if b"IHDR" not in chunks or any(chunks.get(kind, b"") is None for kind in _ESSENTIAL_CHUNKS):
        raise FormatError("the image is cut or damaged")
    return chunks, end, frames if b"acTL" in chunks else 1


def _parse_dpi(body: bytes) -> tuple[float, float] | None:
    across, down, per_metre = struct.unpack(">IIB", body)
    return (across * METRES_PER_INCH, down * METRES_PER_INCH) if per_metre else None


def _parse_orientation(body: bytes) -> Any:
    from PIL.Image import Exif

    exif = Exif()
    exif.load(body)
    return exif.get(ORIENTATION_TAG)


_PARSERS: dict[bytes, Callable[[bytes], Any]] = {
    # A profile follows its name and a byte for the method of compression.
    b"iCCP": lambda body: inflate(body.partition(b"\0")[2][1:], MAX_PROFILE),
    b"pHYs": _parse_dpi,
    b"eXIf": _parse_orientation,
}


def _parse_optional(chunks: Chunks) -> dict[bytes, Any]:
    """Returns what each readable optional chunk says. A colour chunk is returned whole."""
    parsed = {}
    for kind, body in chunks.items():
        if body and kind in _PARSERS:
            with suppress(FormatError, SyntaxError, ValueError, struct.error):
                parsed[kind] = _PARSERS[kind](body)
        elif body and len(body) <= _LONGEST_COLOUR_CHUNK:
            parsed[kind] = chunk(kind, body)
    return parsed


def _decode(png: bytes) -> np.ndarray:
    import imagecodecs

    return np.atleast_3d(imagecodecs.png_decode(png))


def _frames(data: bytes) -> Iterator[tuple[np.ndarray, tuple[int, ...]]]:
    """Yields the samples of each frame of an animation, with its left, top, disposal and blend."""
    stream = BytesIO(data)
    canvas_size = struct.unpack(">II", data[_SIZE_FIELDS])
    # These serve for a still image before the animation, which has no fcTL chunk to give them.
    size_fields, control = data[_SIZE_FIELDS], (0, 0, _DISPOSE_TO_BACKGROUND, 0)
    palette_chunks = b""
    compressed: list[bytes] = []
    for kind, length in walk(stream, _HEADER_END):
        body = _read_body(stream, kind, length) if kind in _FRAME_CHUNKS else b""
        if body is None:
            raise FormatError("the image is damaged: a frame fails its checksum")
        if kind in (b"fcTL", b"IEND") and compressed:
            # libpng knows no animations, so the frame becomes a file of its own.
            header = _SIGNATURE + chunk(b"IHDR", size_fields + data[_FORMAT_FIELDS])
            pixel_chunk = chunk(b"IDAT", b"".join(compressed))
            yield _decode(header + palette_chunks + pixel_chunk + END_CHUNK), control
            compressed = []
        if kind == b"fcTL":
            size_fields, control = body[4:12], struct.unpack(">12xII4xBB", body)
            far_corner = np.add(struct.unpack(">II", size_fields), control[:2])
            if (far_corner > canvas_size).any():
                raise FormatError("the image is damaged: a frame lies outside it")
        elif kind in (b"IDAT", b"fdAT"):
            compressed.append(body if kind == b"IDAT" else body[4:])  # after a sequence number
        elif kind in (b"PLTE", b"tRNS"):
            palette_chunks += chunk(kind, body)


def _blend_over(front: np.ndarray, back: np.ndarray) -> np.ndarray:
    """Applies Porter and Duff's "over" to colours that are not premultiplied, with alpha last."""
    opaque = np.float32(np.iinfo(front.dtype).max)
    front_weight = front[..., -1:] / opaque
    back_weight = back[..., -1:] / opaque * (1 - front_weight)
    alpha = front_weight + back_weight
    premultiplied = front[..., :-1] * front_weight + back[..., :-1] * back_weight
    return np.rint(np.dstack([premultiplied / np.where(alpha, alpha, 1), alpha * opaque]))


def _canvases(data: bytes) -> Iterator[np.ndarray]:
    """Yields an animation's (H, W, channels) canvas for each frame. It is always the same array."""
    width, height = struct.unpack(">II", data[_SIZE_FIELDS])
    canvas = None
    for samples, (left, top, disposal, blend) in _frames(data):
        if canvas is None:
            canvas = np.zeros((height, width, samples.shape[2]), samples.dtype)
        area = canvas[top : top + samples.shape[0], left : left + samples.shape[1]]
        before = area.copy()
        has_alpha = samples.shape[2] % 2 == 0
        area[:] = _blend_over(samples, before) if blend == _BLEND_OVER and has_alpha else samples
        yield canvas
        if disposal in (_DISPOSE_TO_BACKGROUND, _DISPOSE_TO_PREVIOUS):
            area[:] = before if disposal == _DISPOSE_TO_PREVIOUS else 0
    raise FormatError("the image is cut short")


def _read(stream: IO[bytes], chunks: Chunks, length: int, frame: int | None) -> Picture:
    """Reads one `frame` of an animation, or with None a still image."""
    parsed = _parse_optional(chunks)
    icc = parsed.get(b"iCCP", b"")
    check_profile_size(len(icc))
    damaged = [kind for kind in _OPTIONAL_CHUNKS if kind in chunks and kind not in parsed]
    notices = [f"its damaged {kind.decode()} chunk was ignored" for kind in damaged]
    data = read_at(stream, 0, length)
    if b"IEND" not in chunks:
        data += END_CHUNK
        notices.append("the PNG lacks its end chunk, but every pixel is there")
    samples = _decode(data) if frame is None else next(islice(_canvases(data), frame, None))
    if data[_COLOUR_TYPE_FIELD] == _PALETTE:
        samples = grey_if_neutral(samples, icc)
    colour_chunks = b"".join(parsed.get(kind, b"") for kind in _COLOUR_CHUNKS)
    appearance = Appearance(icc, colour_chunks, dpi=parsed.get(b"pHYs"))
    return make_picture(samples, appearance, parsed.get(b"eXIf")).with_notice(*notices)


def _parse_xmp(body: bytes) -> bytes:
    """Returns the XMP in the body of an iTXt chunk."""
    # After the keyword come two bytes on compression, and two texts that XMP leaves empty.
    is_compressed = body[len(_XMP_KEYWORD)]
    _, _, text = body[len(_XMP_KEYWORD) + 2 :].split(b"\0", 2)
    return inflate(text, MAX_METADATA) if is_compressed else text


def _read_metadata(stream: IO[bytes]) -> Metadata:
    """Reads the unfiltered EXIF and XMP, and the names of all other texts, which are dropped."""
    found: Chunks = {}
    dropped = []
    for kind, length in walk(stream, len(_SIGNATURE)):
        if kind == b"IEND":
            break
        start = stream.tell()
        head = stream.read(min(length, _LONGEST_KEYWORD))
        if kind == b"eXIf" or (kind == b"iTXt" and head.startswith(_XMP_KEYWORD)):
            check_metadata_size(length)
            stream.seek(start)
            found[kind] = _read_body(stream, kind, length)
        elif kind in _TEXT_CHUNKS:
            keyword = head.partition(b"\0")[0].decode("latin-1")
            dropped.append(f"the text '{keyword}'")
    is_damaged = None in found.values()
    try:
        xmp = _parse_xmp(body) if (body := found.get(b"iTXt")) else b""
    except (FormatError, IndexError, ValueError):
        xmp, is_damaged = b"", True
    return Metadata(found.get(b"eXIf") or b"", xmp, is_damaged, tuple(dropped))


def list_png(stream: IO[bytes], max_pages: int) -> Listing:
    """Lists a PNG image or animation."""
    chunks, length, frames = _scan(stream)
    width, height = struct.unpack(">II", read_at(stream, _SIZE_FIELDS.start, 8))
    indices = range(min(frames, max_pages)) if frames > 1 else [None]
    read = partial(_read, stream, chunks, length)
    metadata = partial(_read_metadata, stream)
    pages = [LazyPage(height, width, partial(read, index), metadata=metadata) for index in indices]
    return Listing(pages, length, frames)


def _compress(samples: np.ndarray) -> bytes:
    """Filters and deflates (H, W, channels) samples.

    For a photo this is ten times as fast as libpng's defaults, and gives 7% more bytes.
    """
    from imagecodecs import deflate_encode

    big_endian = np.ascontiguousarray(samples, samples.dtype.newbyteorder(">"))
    lines = big_endian.reshape(len(samples), -1).view(np.uint8)
    filtered = np.empty((len(lines), 1 + lines.shape[1]), np.uint8)
    filtered[:, 0] = _UP_FILTER
    filtered[0, 1:] = lines[0]
    np.subtract(lines[1:], lines[:-1], out=filtered[1:, 1:])
    return deflate_encode(filtered.ravel(), level=1)  # type: ignore[arg-type, return-value]


def write_png(picture: Picture) -> bytes:
    """Returns a PNG file with the picture's profile, colour chunks, DPI and metadata."""
    samples = np.atleast_3d(picture.with_alpha())
    height, width, channels = samples.shape
    header = struct.pack(">IIBB3x", width, height, 8 * samples.itemsize, _COLOUR_TYPES[channels])
    appearance = picture.appearance
    extra = appearance.png_colour
    if appearance.icc:
        extra += chunk(b"iCCP", b"ICC\0\0" + zlib.compress(appearance.icc))
    if appearance.dpi:
        dots_per_metre = (round(dots / METRES_PER_INCH) for dots in appearance.dpi)
        extra += chunk(b"pHYs", struct.pack(">IIB", *dots_per_metre, 1))
    if appearance.metadata.exif:
        extra += chunk(b"eXIf", exif_for_file(appearance, picture.pixels.shape))
    if appearance.metadata.xmp:
        extra += chunk(b"iTXt", _XMP_KEYWORD + bytes(4) + appearance.metadata.xmp)
    compressed = BytesIO(_compress(samples))
    bodies = iter(partial(compressed.read, _WRITTEN_CHUNK), b"")
    pixel_chunks = [chunk(b"IDAT", body) for body in bodies]
    return b"".join([_SIGNATURE, chunk(b"IHDR", header), extra, *pixel_chunks, END_CHUNK])
