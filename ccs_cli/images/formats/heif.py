"""HEIC through libheif, and AVIF, which has the same container, through libavif."""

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
from ccs_cli.images.formats.streams import Listing, LazyPage, read_at, size_of
from ccs_cli.images.metadata import from_info
from ccs_cli.images.picture import Appearance, Picture, make_picture, unpremultiply, widen

_TO_THE_END, _LONG_BOX = 0, 1  # special lengths of a box
_HIGH_BIT_DEPTH, _TWELVE_BITS = 0x40, 0x20  # flags of AV1's configuration box
_AVIF_BITS, _AVIF_SPEED = 12, 6
_BT_2020_PRIMARIES, _BT_2020_MATRIX, _BT_601_MATRIX = 9, 9, 6
_VERSION_AND_FLAGS = 4  # bytes at the start of some boxes


def _file_length(stream: IO[bytes]) -> int:
    """The end of the last top-level box, which is where the next file's `ftyp` box or anything else begins."""
    position, size = 0, size_of(stream)
    while len(head := read_at(stream, position, 16)) >= 8:
        length, kind = struct.unpack_from(">I4s", head)
        if length == _LONG_BOX:
            length = int.from_bytes(head[8:])
        if length == _TO_THE_END and kind == b"mdat":
            return size
        if not kind.isalnum() or (position and kind == b"ftyp") or not 8 <= length <= size - position:
            return size if kind == b"mdat" else position  # what a cut file lacks is for the decoder to say
        position += length
    return position


def _colour_chunk(info: dict[str, Any]) -> bytes:
    tags = info.get("nclx_profile")
    return Cicp(tags["color_primaries"], tags["transfer_characteristics"]).as_chunk() if tags else b""


def _read_heic(image: Any) -> Picture:
    """libheif turns the image upright itself; its EXIF orientation is only a copy."""
    samples, bits = np.array(image), image.info["bit_depth"]
    if samples.dtype == np.uint16:
        samples = widen(samples, bits)
    if image.premultiplied_alpha:
        unpremultiply(samples, np.iinfo(samples.dtype).max)
    return make_picture(samples, Appearance(image.info.get("icc_profile") or b"", _colour_chunk(image.info)))


def list_heic(stream: IO[bytes], most: int) -> Listing:
    """Every image of a HEIC file. Thumbnails, depth maps and gain maps are not among them."""
    try:
        import pillow_heif  # an extra, as its wheels hold x265, which is under the GPL
    except ModuleNotFoundError as error:
        raise FormatError(
            "HEIC needs the extra `heic`; run `pip install '.[heic]'` in the clone, or `pip install pillow-heif`"
        ) from error
    length = _file_length(stream)
    file = pillow_heif.open_heif(read_at(stream, 0, length), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    pages = [
        LazyPage(image.size[1], image.size[0], partial(_read_heic, image), metadata=partial(from_info, image.info))
        for image in file
    ]
    return Listing(pages[:most], length)


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The kind and the body of each box in a row."""
    position = 0
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        start = position + 8
        if length == _LONG_BOX:
            length = int.from_bytes(data[start : start + 8])
            start += 8
        position = len(data) if length == _TO_THE_END else max(position + length, start)
        yield kind, data[start:position]


def _body(data: bytes, kind: bytes) -> bytes:
    return next((body for found, body in _boxes(data) if found == kind), b"")


def _property_numbers(associations: bytes, item: int) -> list[int]:
    """The properties that an `ipma` box gives to an item, counted from 1."""
    version, flags = associations[0], associations[3]
    item_bytes = 4 if version else 2
    number_bytes = 2 if flags & 1 else 1
    mask = 0x7FFF if flags & 1 else 0x7F  # the top bit marks a property as essential
    entries = BytesIO(associations[_VERSION_AND_FLAGS + 4 :])
    while owner := entries.read(item_bytes):
        count = int.from_bytes(entries.read(1))
        numbers = [int.from_bytes(entries.read(number_bytes)) & mask for _ in range(count)]
        if int.from_bytes(owner) == item:
            return numbers
    return []


def _avif_colour_chunk(data: bytes) -> bytes:
    """The colour tags of the primary image, which Pillow does not report. A gain map has tags of its own."""
    meta = _body(data, b"meta")[_VERSION_AND_FLAGS:]
    properties = _body(meta, b"iprp")
    associations = _body(properties, b"ipma")
    if not associations:  # an animation need not have a still image
        return b""
    primary = int.from_bytes(_body(meta, b"pitm")[_VERSION_AND_FLAGS:])
    numbers = _property_numbers(associations, primary)
    boxes = enumerate(_boxes(_body(properties, b"ipco")), start=1)
    colours = {body[:4]: body[4:] for number, (kind, body) in boxes if kind == b"colr" and number in numbers}
    if set(colours) != {b"nclx"}:  # an ICC profile overrides the tags
        return b""
    return Cicp(*struct.unpack_from(">HH", colours[b"nclx"])).as_chunk()


def _read_avif(data: bytes, image: Image.Image) -> Picture:
    colour = _avif_colour_chunk(data)
    flags = data[data.index(b"av1C") + 6]
    if not flags & _HIGH_BIT_DEPTH:
        return from_pillow(image, png_colour=colour)
    import imagecodecs  # Pillow would truncate the samples to 8 bits

    samples = imagecodecs.avif_decode(data, index=image.tell())
    return from_pillow(image, widen(samples, 12 if flags & _TWELVE_BITS else 10), colour)


def list_avif(stream: IO[bytes], most: int) -> Listing:
    """An AVIF image or animation."""
    from PIL.AvifImagePlugin import AvifImageFile

    length = _file_length(stream)
    data = read_at(stream, 0, length)
    return list_frames(AvifImageFile(BytesIO(data)), length, most, partial(_read_avif, data))


def write_tagged_avif(picture: Picture, tags: Cicp, quality: int) -> bytes:
    """Pillow writes neither tags nor more than 8 bits."""
    import imagecodecs

    samples, bits = picture.with_alpha(), 8
    if samples.dtype == np.uint16:
        samples, bits = samples >> 16 - _AVIF_BITS, _AVIF_BITS
    matrix = _BT_2020_MATRIX if tags.primaries == _BT_2020_PRIMARIES else _BT_601_MATRIX
    options = {"bitspersample": bits, "speed": _AVIF_SPEED, "pixelformat": "yuv444", "matrix": matrix}
    # At quality 100 imagecodecs would replace the matrix.
    return bytes(imagecodecs.avif_encode(np.ascontiguousarray(samples), min(quality, 99), **options, **tags._asdict()))  # type: ignore[arg-type]
