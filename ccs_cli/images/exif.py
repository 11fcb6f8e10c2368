"""Reading and writing EXIF, which is a tree of TIFF directories.

Values are copied as bytes, with their types. Pillow would guess each type anew, and spell every
letter beyond ASCII as a question mark.
"""

import struct
from collections.abc import Callable
from fractions import Fraction
from io import SEEK_END, BytesIO
from typing import NamedTuple

import numpy as np

from ccs_cli.images.picture import ORIENTATION_TAG, TAG_TYPES, Appearance
from ccs_cli.images.privacy import EXIF_TAG, KEPT_EXIF, could_hide_picture
from ccs_cli.limits import check_metadata_size

EXIF_PREFIX = b"Exif\0\0"  # precedes EXIF in a JPEG file, and in Pillow's `info`

# Codes of tags.
DESCRIPTION_TAG = 270
X_RESOLUTION_TAG = 282
Y_RESOLUTION_TAG = 283
RESOLUTION_UNIT_TAG = 296
XMP_TAG = 700
_WIDTH_TAG = 40962
_HEIGHT_TAG = 40963

# Tags that get no notice when they are not copied. They say how the source stored its samples,
# or ccs keeps them by other means: TIFF 6.0's own, XMP, the colour profile and GDAL's no-data.
_STORAGE_TAGS = {*range(254, 533), XMP_TAG, 34675, 42113, *TAG_TYPES} - KEPT_EXIF[None]
_TAG_NAMES = {37500: "the maker note", 33723: "IPTC"}  # for notices

# TIFF's numbers for the types of values.
_BYTE = 1
_SHORT = 3
_LONG = 4
_RATIONAL = 5
_SIGNED_RATIONAL = 10
_LONG8 = 16
# The bytes of one number, by type. A rational value is two numbers.
_NUMBER_BYTES = {
    **dict.fromkeys((1, 2, 6, 7, 129), 1),
    **dict.fromkeys((3, 8), 2),
    **dict.fromkeys((4, 5, 9, 10, 11, 13), 4),
    **dict.fromkeys((12, 16, 17, 18), 8),
}

_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}  # by a header's first four bytes
_HEADER_BYTES = 8
_INCHES = 2  # a value of the resolution unit's tag
_UPRIGHT = 1  # a value of the orientation tag
_LARGEST_LONG = 2**32 - 1


class Value(NamedTuple):
    """The values of one tag."""

    kind: int  # TIFF's number for their type
    data: bytes  # little-endian


Directory = dict[int, "Value | Directory"]  # by the tags' codes


class Layout(NamedTuple):
    """The binary layout of directories, in a TIFF file or in EXIF on its own."""

    order: str  # "<" for little-endian, or ">"
    big: bool = False  # whether it is BigTIFF, which has 64-bit counts and offsets

    @property
    def first_link(self) -> int:
        """Where the file's header holds the offset of the first directory."""
        return self.offset.size

    @property
    def entry_count(self) -> struct.Struct:
        """The number of entries, which a directory starts with."""
        return struct.Struct(self.order + ("Q" if self.big else "H"))

    @property
    def entry(self) -> struct.Struct:
        """One tag: its code, type and count, and a field that holds its values or their offset."""
        return struct.Struct(self.order + ("HHQ8s" if self.big else "HHI4s"))

    @property
    def offset(self) -> struct.Struct:
        """A position in the file."""
        return struct.Struct(self.order + ("Q" if self.big else "I"))

    def swapped(self, kind: int, data: bytes) -> bytes:
        """Converts values of a type from this byte order to little-endian, or back."""
        if self.order == "<":
            return data
        return np.frombuffer(data, f"u{_NUMBER_BYTES[kind]}").byteswap().tobytes()


def _value_bytes(kind: int) -> int:
    """Returns the size of one value of a type."""
    return _NUMBER_BYTES[kind] * (2 if kind in (_RATIONAL, _SIGNED_RATIONAL) else 1)


class Reader:
    """Reads the tags that `privacy.py` lists. `read_at` takes an offset and a length."""

    def __init__(self, read_at: Callable[[int, int], bytes], layout: Layout) -> None:
        self._read_at = read_at
        self._layout = layout
        self._bytes_read = 0
        self.damaged = False  # whether an unreadable tag was passed over
        self.dropped: list[str] = []  # the names of the tags that are not kept

    def _read(self, start: int, length: int) -> bytes:
        """Reads bytes that must lie in the file, and counts them towards the limit on metadata."""
        if length and not (start >= _HEADER_BYTES and self._read_at(start + length - 1, 1)):
            raise struct.error("the values lie outside the file")
        self._bytes_read += length
        check_metadata_size(self._bytes_read)  # any number of tags may point at the same bytes
        return self._read_at(start, length)

    def _value(self, kind: int, count: int, field: bytes) -> Value:
        """Reads a tag's values from its entry's `field`, or from the offset that this holds."""
        length = count * _value_bytes(kind)
        if length > len(field):
            field = self._read(self._layout.offset.unpack(field)[0], length)
        return Value(kind, self._layout.swapped(kind, field[:length]))

    def _entries(self, start: int) -> list[tuple[int, int, int, bytes]]:
        """Reads the code, type, count and field of each tag in the directory at `start`."""
        count_format, entry_format = self._layout.entry_count, self._layout.entry
        try:
            (count,) = count_format.unpack(self._read(start, count_format.size))
            table = self._read(start + count_format.size, count * entry_format.size)
        except struct.error:
            self.damaged = True
            return []
        return list(entry_format.iter_unpack(table))

    def directory(self, start: int, parent: int | None = None) -> Directory:
        """Reads the directory at `start`, and those below it. The tag `parent` points to it."""
        tags: Directory = {}
        for code, kind, count, field in self._entries(start):
            if code in tags or (parent is None and code in _STORAGE_TAGS):
                continue
            try:
                value = self._value(kind, count, field) if code in KEPT_EXIF[parent] else None
            except (struct.error, KeyError):
                self.damaged = True
                continue
            if value is None or could_hide_picture(value.data):
                self.dropped.append(_TAG_NAMES.get(code, f"tag {code}"))
            elif code not in KEPT_EXIF:
                tags[code] = value
            else:  # the tag points to another directory
                offset = int.from_bytes(value.data[: _NUMBER_BYTES[kind]], "little")
                if child := self.directory(offset, code):
                    tags[code] = child
        return tags


class Exif(NamedTuple):
    """A block of EXIF, once it is read and filtered."""

    tags: Directory
    order: str = "<"  # the byte order, which must stay because a comment in UTF-16 depends on it
    damaged: bool = False  # whether an unreadable part was passed over
    dropped: tuple[str, ...] = ()  # the names of the parts that are not kept


def unpack(data: bytes) -> Exif:
    """Reads the tags that are kept from a block of EXIF, as far as it is readable."""
    data = data.removeprefix(EXIF_PREFIX).removeprefix(EXIF_PREFIX)  # some writers double it
    if data[:4] not in _BYTE_ORDERS or len(data) < _HEADER_BYTES:
        return Exif({}, damaged=bool(data))
    layout = Layout(_BYTE_ORDERS[data[:4]])
    reader = Reader(lambda start, length: data[start : start + length], layout)
    (first,) = layout.offset.unpack_from(data, layout.first_link)
    tags = reader.directory(first)
    # The first directory ends with a link to a second one, which holds the thumbnail.
    entry_count = int.from_bytes(layout.swapped(_SHORT, data[first:][:2].ljust(2)), "little")
    link = first + layout.entry_count.size + entry_count * layout.entry.size
    thumbnail = ["the thumbnail"] if any(data[link : link + layout.offset.size]) else []
    return Exif(tags, layout.order, reader.damaged, (*thumbnail, *reader.dropped))


def _append(stream: BytesIO, data: bytes) -> int:
    """Appends data at an even offset, as TIFF demands, and returns that offset."""
    stream.write(bytes(stream.seek(0, SEEK_END) % 2))
    start = stream.tell()
    stream.write(data)
    return start


def _make_entries(stream: BytesIO, layout: Layout, tags: Directory) -> dict[int, bytes]:
    """Packs an entry for each tag. Values that are too long for an entry go to the stream."""
    entries = {}
    for code, value in tags.items():
        if isinstance(value, dict):
            start = _append_directory(stream, layout, _make_entries(stream, layout, value))
            offset_kind = _LONG8 if layout.big else _LONG
            value = Value(offset_kind, start.to_bytes(layout.offset.size, "little"))
        field = layout.swapped(value.kind, value.data)
        if len(field) > layout.offset.size:
            field = layout.offset.pack(_append(stream, field))
        count = len(value.data) // _value_bytes(value.kind)
        entries[code] = layout.entry.pack(code, value.kind, count, field)
    return entries


def _append_directory(
    stream: BytesIO, layout: Layout, entries: dict[int, bytes], following: int = 0
) -> int:
    """Appends a directory that links to the one at `following`, and returns its offset."""
    count = layout.entry_count.pack(len(entries))
    table = b"".join(entries[code] for code in sorted(entries))
    return _append(stream, count + table + layout.offset.pack(following))


def pack(tags: Directory, order: str) -> bytes:
    """Writes a block of EXIF, which is empty if there are no tags."""
    if not tags:
        return b""
    layout, stream = Layout(order), BytesIO(bytes(_HEADER_BYTES))
    start = _append_directory(stream, layout, _make_entries(stream, layout, tags))
    mark = next(mark for mark in _BYTE_ORDERS if _BYTE_ORDERS[mark] == order)
    stream.seek(0)
    stream.write(mark + layout.offset.pack(start))
    return stream.getvalue()


def extend_directory(
    stream: BytesIO, layout: Layout, link: int, start: int, tags: Directory
) -> int:
    """Adds `tags` to the directory at `start` of a TIFF file, unless it has them already.

    The longer directory goes to the end of the file, and its offset is written at `link`.
    Returns the position of its own link to the next directory.
    """
    stream.seek(start)
    (count,) = layout.entry_count.unpack(stream.read(layout.entry_count.size))
    old_entries = [stream.read(layout.entry.size) for _ in range(count)]
    (following,) = layout.offset.unpack(stream.read(layout.offset.size))
    entries = _make_entries(stream, layout, tags)
    entries |= {layout.entry.unpack(entry)[0]: entry for entry in old_entries}
    start = _append_directory(stream, layout, entries, following)
    next_link = stream.tell() - layout.offset.size
    stream.seek(link)
    stream.write(layout.offset.pack(start))
    return next_link


def _rational(number: float) -> Value:
    """Spells a positive number as TIFF's fraction of two 32-bit integers."""
    fraction = Fraction(number).limit_denominator(int(_LARGEST_LONG / (number + 1)))
    return Value(_RATIONAL, struct.pack("<II", fraction.numerator, fraction.denominator))


def _exif_with_size(appearance: Appearance, shape: tuple[int, ...]) -> Exif:
    """Unpacks a picture's EXIF, and states in it the height and width of `shape`."""
    exif = unpack(appearance.metadata.exif)
    if isinstance(details := exif.tags.get(EXIF_TAG), dict):
        for code, side in zip((_HEIGHT_TAG, _WIDTH_TAG), shape, strict=False):
            details[code] = Value(_LONG, struct.pack("<I", side))
    return exif


def exif_for_file(appearance: Appearance, shape: tuple[int, ...]) -> bytes:
    """Returns a picture's EXIF, which says that it is upright and gives its size and DPI."""
    tags, order, *_ = _exif_with_size(appearance, shape)
    tags[ORIENTATION_TAG] = Value(_SHORT, struct.pack("<H", _UPRIGHT))
    if appearance.dpi:
        tags[X_RESOLUTION_TAG], tags[Y_RESOLUTION_TAG] = map(_rational, appearance.dpi)
        tags[RESOLUTION_UNIT_TAG] = Value(_SHORT, struct.pack("<H", _INCHES))
    return pack(tags, order)


def tags_for_tiff(appearance: Appearance, shape: tuple[int, ...]) -> Directory:
    """Returns the tags that put a picture's EXIF and XMP into its directory of a TIFF file."""
    tags = _exif_with_size(appearance, shape).tags
    if appearance.metadata.xmp:
        tags[XMP_TAG] = Value(_BYTE, appearance.metadata.xmp)
    return tags
