"""The framing of coded data: LEB128 numbers, and *sections*, byte strings that follow their length.

LEB128 stores 7 bits in each byte, the lowest first. A byte's top bit says that another follows.
"""

from collections.abc import Iterable, Iterator

from ccs_cli.errors import FormatError

_MAX_NUMBER_BYTES = 6  # 42 bits; a longer number is taken for damage


def pack_numbers(values: Iterable[int]) -> bytes:
    """Integers of 0 or more, in LEB128."""
    packed = bytearray()
    for value in values:
        while value > 127:
            packed.append(value & 127 | 128)
            value >>= 7
        packed.append(value)
    return bytes(packed)


def _number_at(data: bytes, position: int) -> tuple[int, int]:
    """The number that starts at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + _MAX_NUMBER_BYTES]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    raise FormatError("damaged: a section has no length")


def unpack_numbers(data: bytes) -> Iterator[int]:
    """The inverse of `pack_numbers`."""
    position = 0
    while position < len(data):
        value, position = _number_at(data, position)
        yield value


def join(sections: Iterable[bytes]) -> bytes:
    """The sections one after another, each preceded by its length."""
    return b"".join(pack_numbers([len(section)]) + section for section in sections)


def split(data: bytes, count: int, rest: bool = False) -> list[bytes]:
    """Undoes `join` for `count` sections. With `rest`, whatever follows them is one more item."""
    sections, position = [], 0
    for _ in range(count):
        length, start = _number_at(data, position)
        position = start + length
        sections.append(data[start:position])
    if position > len(data) or (position < len(data) and not rest):
        raise FormatError("damaged: the sections do not add up")
    return [*sections, data[position:]] if rest else sections
