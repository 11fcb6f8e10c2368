"""EXIF, which is a tree of TIFF directories. Values are copied as bytes, with their types.

Pillow would guess each type anew, and spell every letter beyond ASCII as a question mark.
"""

import struct
from collections.abc import Callable
from fractions import Fraction
from io import SEEK_END, BytesIO
from typing import NamedTuple

import numpy as np

from ccs_cli.images.picture import ORIENTATION_TAG, Appearance
from ccs_cli.limits import check_metadata_size

EXIF_PREFIX = b"Exif\0\0"  # in JPEG, and as Pillow has it
DESCRIPTION_TAG, XMP_TAG, EXIF_TAG, GPS_TAG, INTEROPERABILITY_TAG = 270, 700, 34665, 34853, 40965
X_RESOLUTION_TAG, Y_RESOLUTION_TAG, RESOLUTION_UNIT_TAG = 282, 283, 296
_WIDTH_TAG, _HEIGHT_TAG = 40962, 40963
_CHILDREN = {None: (EXIF_TAG, GPS_TAG), EXIF_TAG: (INTEROPERABILITY_TAG,)}
# The first directory also says how the source's pixels were stored. Only its words are kept: name, description, make,
# model, software, date, artist, computer, rating, copyright, and Windows' title, comment, author, keywords and subject.
_FIRST_TAGS = {269, 270, 271, 272, 305, 306, 315, 316, 18246, 18249, 33432, *range(40091, 40096), *_CHILDREN[None]}
_SUBJECT_TAGS = 37396, 41492  # they count pixels, as they were before turning and cutting
_BYTE, _SHORT, _LONG, _RATIONAL, _LONG8 = 1, 3, 4, 5, 16
# The bytes of a number, for each of TIFF's types.
_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 1, 7: 1, 8: 2, 9: 4, 10: 4, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8, 129: 1}
_PAIRS = 5, 10  # the types whose values are fractions
_MARKS = {b"II*\0": "<", b"MM\0*": ">"}
_HEADER = 8  # bytes
_INCHES, _UPRIGHT = 2, 1
_LARGEST_LONG = 2**32 - 1


class Value(NamedTuple):
    kind: int  # TIFF's number for its type
    data: bytes  # little-endian


Directory = dict[int, "Value | Directory"]


class Layout(NamedTuple):
    """How a TIFF file, or EXIF on its own, spells its directories."""

    order: str
    big: bool = False

    @property
    def first_link(self) -> int:
        """Where the file's header holds the offset of the first directory."""
        return self.offset.size

    @property
    def length(self) -> struct.Struct:
        """A directory's number of entries."""
        return struct.Struct(self.order + ("Q" if self.big else "H"))

    @property
    def entry(self) -> struct.Struct:
        """Code, type, count, and the values or their offset."""
        return struct.Struct(self.order + ("HHQ8s" if self.big else "HHI4s"))

    @property
    def offset(self) -> struct.Struct:
        return struct.Struct(self.order + ("Q" if self.big else "I"))

    def swapped(self, kind: int, data: bytes) -> bytes:
        """From this byte order to little-endian, or back."""
        return data if self.order == "<" else np.frombuffer(data, f"u{_SIZES[kind]}").byteswap().tobytes()


def _value_size(kind: int) -> int:
    return _SIZES[kind] * (2 if kind in _PAIRS else 1)


class Reader:
    """Reads the tags that are kept, and passes over damaged ones. `read_at` takes an offset and a length."""

    def __init__(self, read_at: Callable[[int, int], bytes], layout: Layout) -> None:
        self._read_at, self._layout = read_at, layout
        self._total, self.damaged = 0, False

    def _read(self, start: int, length: int) -> bytes:
        if length and not (start >= _HEADER and self._read_at(start + length - 1, 1)):
            raise struct.error("the values lie outside the file")
        self._total += length
        check_metadata_size(self._total)  # any number of tags may point at the same bytes
        return self._read_at(start, length)

    def _value(self, kind: int, count: int, field: bytes) -> Value:
        length = count * _value_size(kind)
        data = field[:length] if length <= len(field) else self._read(self._layout.offset.unpack(field)[0], length)
        return Value(kind, self._layout.swapped(kind, data))

    def directory(self, start: int, parent: int | None = None) -> Directory:
        layout, tags = self._layout, Directory()
        try:
            (length,) = layout.length.unpack(self._read(start, layout.length.size))
            entries = layout.entry.iter_unpack(self._read(start + layout.length.size, length * layout.entry.size))
        except struct.error:
            self.damaged = True
            return tags
        for code, kind, count, field in entries:
            if code in _SUBJECT_TAGS or code in tags or not (parent or code in _FIRST_TAGS):
                continue
            try:
                value = self._value(kind, count, field)
            except (struct.error, KeyError):
                self.damaged = True
                continue
            if code not in _CHILDREN.get(parent, ()):
                tags[code] = value
            elif child := self.directory(int.from_bytes(value.data[: _SIZES[kind]], "little"), code):
                tags[code] = child
        return tags


class Exif(NamedTuple):
    tags: Directory
    order: str = "<"  # which stays, since makers' notes and comments depend on it
    damaged: bool = False


def unpack(data: bytes) -> Exif:
    """Whatever is readable of the tags that are kept. The thumbnail is not among them."""
    data = data.removeprefix(EXIF_PREFIX).removeprefix(EXIF_PREFIX)
    if data[:4] not in _MARKS or len(data) < _HEADER:
        return Exif({}, damaged=bool(data))
    layout = Layout(_MARKS[data[:4]])
    reader = Reader(lambda start, length: data[start : start + length], layout)
    tags = reader.directory(*layout.offset.unpack_from(data, layout.first_link))
    return Exif(tags, layout.order, reader.damaged)


def _append(stream: BytesIO, data: bytes) -> int:
    """Returns the offset of the data, which TIFF wants even."""
    stream.write(bytes(stream.seek(0, SEEK_END) % 2))
    start = stream.tell()
    stream.write(data)
    return start


def _entries(stream: BytesIO, layout: Layout, tags: Directory) -> dict[int, bytes]:
    """Appends the values that are too long for their entry."""
    entries = {}
    for code, value in tags.items():
        if isinstance(value, dict):
            start = _append_directory(stream, layout, _entries(stream, layout, value))
            value = Value(_LONG8 if layout.big else _LONG, start.to_bytes(layout.offset.size, "little"))
        data = layout.swapped(*value)
        field = data if len(data) <= layout.offset.size else layout.offset.pack(_append(stream, data))
        entries[code] = layout.entry.pack(code, value.kind, len(data) // _value_size(value.kind), field)
    return entries


def _append_directory(stream: BytesIO, layout: Layout, entries: dict[int, bytes], following: int = 0) -> int:
    table = b"".join(entries[code] for code in sorted(entries))
    return _append(stream, layout.length.pack(len(entries)) + table + layout.offset.pack(following))


def pack(tags: Directory, order: str) -> bytes:
    """The inverse of `unpack`; empty if there are no tags."""
    if not tags:
        return b""
    layout, stream = Layout(order), BytesIO(bytes(_HEADER))
    start = _append_directory(stream, layout, _entries(stream, layout, tags))
    stream.seek(0)
    stream.write(next(mark for mark in _MARKS if _MARKS[mark] == order) + layout.offset.pack(start))
    return stream.getvalue()


def extend_directory(stream: BytesIO, layout: Layout, link: int, start: int, tags: Directory) -> int:
    """Copies a TIFF's directory to its end with the `tags` that it lacks, and writes the new offset at `link`.

    Returns where the copy links to the next directory.
    """
    stream.seek(start)
    (length,) = layout.length.unpack(stream.read(layout.length.size))
    old = [stream.read(layout.entry.size) for _ in range(length)]
    (following,) = layout.offset.unpack(stream.read(layout.offset.size))
    entries = _entries(stream, layout, tags) | {layout.entry.unpack(entry)[0]: entry for entry in old}
    start = _append_directory(stream, layout, entries, following)
    next_link = stream.tell() - layout.offset.size
    stream.seek(link)
    stream.write(layout.offset.pack(start))
    return next_link


def _rational(number: float) -> Value:
    fraction = Fraction(number).limit_denominator(int(_LARGEST_LONG / (number + 1)))
    return Value(_RATIONAL, struct.pack("<II", fraction.numerator, fraction.denominator))


def _exif_of(appearance: Appearance, shape: tuple[int, ...]) -> Exif:
    """With the `shape` that the picture has now."""
    exif = unpack(appearance.metadata.exif)
    if isinstance(details := exif.tags.get(EXIF_TAG), dict):
        for code, side in zip((_HEIGHT_TAG, _WIDTH_TAG), shape, strict=False):
            details[code] = Value(_LONG, struct.pack("<I", side))
    return exif


def exif_for_file(appearance: Appearance, shape: tuple[int, ...]) -> bytes:
    """The picture's EXIF, which also says that it is upright, and gives its size and resolution."""
    tags, order, _ = _exif_of(appearance, shape)
    tags[ORIENTATION_TAG] = Value(_SHORT, struct.pack("<H", _UPRIGHT))
    if dpi := appearance.dpi:
        tags[X_RESOLUTION_TAG], tags[Y_RESOLUTION_TAG] = map(_rational, dpi)
        tags[RESOLUTION_UNIT_TAG] = Value(_SHORT, struct.pack("<H", _INCHES))
    return pack(tags, order)


def tags_for_tiff(appearance: Appearance, shape: tuple[int, ...]) -> Directory:
    """What a TIFF's own directory gains from the picture's EXIF and XMP."""
    tags, xmp = _exif_of(appearance, shape).tags, appearance.metadata.xmp
    return tags | {XMP_TAG: Value(_BYTE, xmp)} if xmp else tags
