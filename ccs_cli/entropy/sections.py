"""LEB128 numbers, and sections: byte strings, each after its length as such a number."""

from collections.abc import Iterable, Iterator

from ccs_cli.errors import FormatError

_MOST_BYTES = 6  # of one number


def pack_numbers(values: Iterable[int]) -> bytes:
    packed = bytearray()
    for value in values:
        while value > 127:
            packed.append(value & 127 | 128)
            value >>= 7
        packed.append(value)
    return bytes(packed)


def _number_at(data: bytes, position: int) -> tuple[int, int]:
    """A number, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + _MOST_BYTES]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    raise FormatError("damaged: a section has no length")


def unpack_numbers(data: bytes) -> Iterator[int]:
    position = 0
    while position < len(data):
        value, position = _number_at(data, position)
        yield value


def join(sections: Iterable[bytes]) -> bytes:
    return b"".join(pack_numbers([len(section)]) + section for section in sections)


def split(data: bytes, count: int, rest: bool = False) -> list[bytes]:
    """`count` sections, which fill the data; or with `rest`, those and then whatever follows them."""
    sections, position = [], 0
    for _ in range(count):
        length, start = _number_at(data, position)
        position = start + length
        sections.append(data[start:position])
    if position > len(data) or (position < len(data) and not rest):
        raise FormatError("damaged: the sections do not add up")
    return [*sections, data[position:]] if rest else sections
