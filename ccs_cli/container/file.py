"""The .ccs file: pages in HDF5, each packed or plain. formats/ccs.md defines it."""

from collections.abc import Sequence
from dataclasses import replace
from io import BytesIO
from typing import IO

from ccs_cli.container import extras, hdf5, packed, plain
from ccs_cli.container.header import Header, read_header, read_page_count, read_version, write_header
from ccs_cli.container.page import Page
from ccs_cli.errors import FormatError
from ccs_cli.images.picture import Stack, Tags
from ccs_cli.limits import MAX_PIXELS, check_page_count, check_sizes, pick_page


def lowest_version(page: Page) -> int:
    """The oldest format version that holds the page, so that an older ccs refuses only what it would misread."""
    return max(page.header.lowest_version, extras.lowest_version(page))


def serialise(pages: Sequence[Page], coded: Sequence[bytes] = ()) -> bytes:
    """`coded` holds each page's entropy-coded measurements, if the caller has them already."""
    stream, version = BytesIO(), max(map(lowest_version, pages))
    with hdf5.writing(stream) as file:
        for index, page in enumerate(pages):
            if page.header.plain:
                node = plain.write(file, f"page{index}", page)
            else:
                node = packed.write(file, f"page{index}", page, coded[index] if coded else None)
            write_header(node, page.header, version, len(pages))
            extras.write_appearance(node, page.appearance)
        extras.write_stack(file["page0"], pages)
        extras.write_tags(file, pages)
    return stream.getvalue()


def _open_pages(file: hdf5.Node, max_pixels: int) -> list[tuple[hdf5.Node, Header]]:
    count = read_page_count(hdf5.child(file, "page0"))
    check_page_count(count)
    nodes = [hdf5.child(file, f"page{index}") for index in range(count)]
    if any(node is None for node in nodes) or f"page{count}" in file:
        raise FormatError(f"the file does not hold the {count} pages that it declares")
    headers = [read_header(node) for node in nodes]
    check_sizes([(header.height, header.width) for header in headers], max_pixels)
    if len({(header.operator, header.grid) for header in headers}) > 1:
        raise FormatError("the pages name different sensing operators")
    return list(zip(nodes, headers, strict=True))


def _read_page(node: hdf5.Node, header: Header, stack: Stack | None, tags: Tags) -> Page:
    page = (plain if hdf5.is_group(node) else packed).read(node, header)
    return replace(page, appearance=extras.read_appearance(node, page, stack, tags))


def parse(stream: IO[bytes], max_pixels: int = MAX_PIXELS, page: int | None = None) -> list[Page]:
    """Every page of a file, or only `page`, counted from 1."""
    with hdf5.reading(stream) as file:
        pages = _open_pages(file, max_pixels)
        stack = extras.read_stack(file["page0"], len(pages))
        tags = extras.read_tags(file, len(pages))
        return [_read_page(*pages[index], stack, tags[index]) for index in pick_page(len(pages), page)]


def inspect(stream: IO[bytes], max_pixels: int = MAX_PIXELS) -> list[Header]:
    """The headers, once every checksum holds. Skips the entropy decoding."""
    with hdf5.reading(stream) as file:
        pages = _open_pages(file, max_pixels)
        extras.read_tags(file, len(pages))
        for node, header in pages:
            (plain if hdf5.is_group(node) else packed).verify(node, header)
        return [header for _, header in pages]


def stored_version(stream: IO[bytes]) -> int:
    """The format version that a file declares."""
    with hdf5.reading(stream) as file:
        return read_version(hdf5.child(file, "page0"))


def payload_size(stream: IO[bytes]) -> int:
    """The bytes of a packed file that are not HDF5's own."""
    with hdf5.reading(stream) as file:
        return sum(node.nbytes for node, _ in _open_pages(file, MAX_PIXELS))
