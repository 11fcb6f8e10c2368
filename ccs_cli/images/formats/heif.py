"""HEIC through libheif, and AVIF through libavif.

Both are HEIF files: trees of boxes, each of which has a length, a kind of four letters and a body.
"""

import struct
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from typing import IO, Any

import numpy as np
from PIL import Image

from ccs_cli.errors import FormatError
from ccs_cli.images.formats.pillow import from_pillow, list_frames
from ccs_cli.images.formats.png import Cicp
from ccs_cli.images.formats.streams import LazyPage, Listing, read_at, size_of
from ccs_cli.images.metadata import from_info
from ccs_cli.images.picture import Appearance, Picture, make_picture, unpremultiply, widen

_BOX_HEADER = struct.Struct(">I4s")  # a box's length and kind
_RUNS_TO_THE_END = 0  # as a length, this says that the box ends with the file
_LENGTH_FOLLOWS = 1  # as a length, this says that the real one follows in 8 bytes
_VERSION_AND_FLAGS = 4  # bytes at the start of some boxes

# Flags in the third byte of AV1's configuration box, av1C.
_HIGH_BIT_DEPTH = 0x40
_TWELVE_BITS = 0x20

_DEEP_AVIF_BITS = 12  # the most that AVIF holds
_AVIF_SPEED = 6  # from 0 to 10; Pillow's default
_BEST_LOSSY_QUALITY = 99  # at 100, imagecodecs would replace the colour matrix

# Numbers of ITU-T H.273. A matrix converts between RGB and YCbCr.
_BT_2020_PRIMARIES = 9
_BT_2020_MATRIX = 9
_BT_601_MATRIX = 6


def _file_length(stream: IO[bytes]) -> int:
    """Returns the end of the last top-level box, where another file or other bytes may begin."""
    position, size = 0, size_of(stream)
    while len(head := read_at(stream, position, 16)) >= _BOX_HEADER.size:
        length, kind = _BOX_HEADER.unpack_from(head)
        if length == _LENGTH_FOLLOWS:
            length = int.from_bytes(head[_BOX_HEADER.size :])
        starts_next_file = position > 0 and kind == b"ftyp"
        fits = _BOX_HEADER.size <= length <= size - position
        if starts_next_file or not fits or not kind.isalnum():
            # The box of coded pixels may run to the end, or be cut. The decoder will say which.
            return size if kind == b"mdat" else position
        position += length
    return position


def _read_heic(image: Any) -> Picture:
    """Reads one image. libheif turns it upright itself, so its EXIF orientation is not used."""
    samples, info = np.array(image), image.info
    if samples.dtype == np.uint16:
        samples = widen(samples, info["bit_depth"])
    if image.premultiplied_alpha:
        unpremultiply(samples, np.iinfo(samples.dtype).max)
    colour_chunk = b""
    if tags := info.get("nclx_profile"):
        colour_chunk = Cicp(tags["color_primaries"], tags["transfer_characteristics"]).as_chunk()
    return make_picture(samples, Appearance(info.get("icc_profile") or b"", colour_chunk))


def list_heic(stream: IO[bytes], max_pages: int) -> Listing:
    """Lists every image of a HEIC file. Thumbnails, depth maps and gain maps are not among them."""
    try:
        import pillow_heif  # an extra, as its wheels hold x265, which is under the GPL
    except ModuleNotFoundError as error:
        raise FormatError(
            "HEIC needs the extra `heic`; "
            "run `pip install '.[heic]'` in the clone, or `pip install pillow-heif`"
        ) from error
    length = _file_length(stream)
    data = read_at(stream, 0, length)
    pages = []
    for image in pillow_heif.open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=False):
        width, height = image.size
        metadata = partial(from_info, image.info)
        pages.append(LazyPage(height, width, partial(_read_heic, image), metadata=metadata))
    return Listing(pages[:max_pages], length)


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields the kind and the body of each box in a row."""
    position = 0
    while position + _BOX_HEADER.size <= len(data):
        length, kind = _BOX_HEADER.unpack_from(data, position)
        start = position + _BOX_HEADER.size
        if length == _LENGTH_FOLLOWS:
            length = int.from_bytes(data[start : start + 8])
            start += 8
        position = len(data) if length == _RUNS_TO_THE_END else max(position + length, start)
        yield kind, data[start:position]


def _find_box(data: bytes, kind: bytes) -> bytes:
    """Returns the body of the first box of a kind, or b"" if there is none."""
    return next((body for found, body in _boxes(data) if found == kind), b"")


def _property_numbers(associations: bytes, item: int) -> list[int]:
    """Returns the properties, counted from 1, that an `ipma` box gives to one image of a file."""
    version, flags = associations[0], associations[3]
    item_bytes = 4 if version else 2
    number_bytes = 2 if flags & 1 else 1
    mask = 0x7FFF if flags & 1 else 0x7F  # the top bit marks a property as essential
    entries = BytesIO(associations[_VERSION_AND_FLAGS + 4 :])  # after their count
    while owner := entries.read(item_bytes):
        count = int.from_bytes(entries.read(1))
        numbers = [int.from_bytes(entries.read(number_bytes)) & mask for _ in range(count)]
        if int.from_bytes(owner) == item:
            return numbers
    return []


def _avif_colour_chunk(data: bytes) -> bytes:
    """Returns the primary image's colour tags as a PNG chunk. Pillow does not report them."""
    meta = _find_box(data, b"meta")[_VERSION_AND_FLAGS:]
    properties = _find_box(meta, b"iprp")
    associations = _find_box(properties, b"ipma")
    if not associations:  # an animation need not have a still image
        return b""
    # Only the primary image's properties count, because a gain map has colour tags of its own.
    primary = int.from_bytes(_find_box(meta, b"pitm")[_VERSION_AND_FLAGS:])
    numbers = _property_numbers(associations, primary)
    numbered = enumerate(_boxes(_find_box(properties, b"ipco")), start=1)
    own_boxes = [box for number, box in numbered if number in numbers]
    colours = {body[:4]: body[4:] for kind, body in own_boxes if kind == b"colr"}
    if set(colours) != {b"nclx"}:  # there are no tags, or an ICC profile overrides them
        return b""
    return Cicp(*struct.unpack_from(">HH", colours[b"nclx"])).as_chunk()


def _read_avif(data: bytes, image: Image.Image) -> Picture:
    """Reads the frame that `image` is at, in 8 bits or widened to 16."""
    colour_chunk = _avif_colour_chunk(data)
    flags = data[data.index(b"av1C") + len(b"av1C") + 2]
    if not flags & _HIGH_BIT_DEPTH:
        return from_pillow(image, png_colour=colour_chunk)
    import imagecodecs  # Pillow would truncate the samples to 8 bits

    samples = imagecodecs.avif_decode(data, index=image.tell())
    return from_pillow(image, widen(samples, 12 if flags & _TWELVE_BITS else 10), colour_chunk)


def list_avif(stream: IO[bytes], max_pages: int) -> Listing:
    """Lists an AVIF image or animation."""
    from PIL.AvifImagePlugin import AvifImageFile

    length = _file_length(stream)
    data = read_at(stream, 0, length)
    return list_frames(AvifImageFile(BytesIO(data)), length, max_pages, partial(_read_avif, data))


def write_tagged_avif(picture: Picture, tags: Cicp, quality: int) -> bytes:
    """Returns an AVIF file with colour tags. Pillow writes neither those nor more than 8 bits."""
    import imagecodecs

    samples = np.ascontiguousarray(picture.with_alpha())
    is_deep = samples.dtype == np.uint16
    options: dict[str, Any] = {
        "level": min(quality, _BEST_LOSSY_QUALITY),
        "speed": _AVIF_SPEED,
        "bitspersample": _DEEP_AVIF_BITS if is_deep else 8,
        "pixelformat": "yuv444",
        "matrix": _BT_2020_MATRIX if tags.primaries == _BT_2020_PRIMARIES else _BT_601_MATRIX,
    }
    samples = samples >> (16 - _DEEP_AVIF_BITS) if is_deep else samples
    return bytes(imagecodecs.avif_encode(samples, **options, **tags._asdict()))
