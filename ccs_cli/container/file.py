"""The .ccs file: pages in HDF5, each packed or plain. formats/ccs.md defines it."""

from collections.abc import Sequence
from dataclasses import replace
from io import BytesIO
from typing import IO

from ccs_cli.container import attributes, extras, hdf5, packed, plain
from ccs_cli.container.header import Header, by_picture
from ccs_cli.container.page import Page
from ccs_cli.errors import FormatError
from ccs_cli.images.picture import Metadata, Tags
from ccs_cli.images.stack import Stack
from ccs_cli.limits import MAX_PIXELS, check_page_count, check_sizes, pick_page


def serialise(pages: Sequence[Page]) -> bytes:
    """The bytes of a file that holds these pages."""
    stream = BytesIO()
    version = max(page.header.version for page in pages)
    with hdf5.writing(stream) as file:
        for index, page in enumerate(pages):
            node = (plain if page.header.plain else packed).write(file, f"page{index}", page)
            attributes.write_header(node, page.header, page.values.coder, len(pages), version)
            extras.write_appearance(node, page.appearance)
        pictures = [page for page in pages if page.header.begins_picture]
        extras.write_stacks(file, pages)
        extras.write_tags(file, pictures)
        extras.write_metadata(file, pictures)
    return stream.getvalue()


def _open_pages(file: hdf5.Node, max_pixels: int) -> list[tuple[hdf5.Node, Header]]:
    """The node and the header of every page, checked against the limits."""
    count = attributes.read_page_count(hdf5.child(file, "page0"))
    check_page_count(count // 3)  # the limit counts pictures, and one may be three pages
    nodes = [hdf5.child(file, f"page{index}") for index in range(count)]
    if any(node is None for node in nodes) or f"page{count}" in file:
        raise FormatError(f"the file does not hold the {count} pages that it declares")
    headers = [attributes.read_header(node) for node in nodes]
    sizes = [(header.height, header.width) for header in headers if header.begins_picture]
    check_sizes(sizes, max_pixels)
    if len({(header.operator, header.grid) for header in headers}) > 1:
        raise FormatError("the pages name different sensing operators")
    return list(zip(nodes, headers, strict=True))


def _read_page(
    node: hdf5.Node, header: Header, stack: Stack | None, tags: Tags, metadata: Metadata
) -> Page:
    """Reads a packed or a plain page, and adds what the file stores for all pages together."""
    page = (plain if hdf5.is_group(node) else packed).read(node, header)
    return replace(page, appearance=extras.read_appearance(node, page, stack, tags, metadata))


def parse(stream: IO[bytes], max_pixels: int = MAX_PIXELS, page: int | None = None) -> list[Page]:
    """Reads all pages, or only those of picture number `page` (from 1), and verifies checksums."""
    with hdf5.reading(stream) as file:
        pages = _open_pages(file, max_pixels)
        pictures = by_picture([header for _, header in pages])
        stacks = extras.read_stacks([node for node, header in pages if header.begins_picture])
        tags = extras.read_tags(file, len(pictures))
        metadata = extras.read_metadata(file, len(pictures))
        return [
            _read_page(node, header, stacks[index], tags[index], metadata[index])
            for index in pick_page(len(pictures), page)
            for node, header in pages[pictures[index]]
        ]


def is_ccs(stream: IO[bytes]) -> bool:
    """Whether an HDF5 file is a .ccs file."""
    with hdf5.reading(stream) as file:
        first = hdf5.child(file, "page0")
        return first is not None and "ccs" in first.attrs


def read_headers(stream: IO[bytes]) -> list[Header]:
    """The header of every page. No measurements are read."""
    with hdf5.reading(stream) as file:
        return [header for _, header in _open_pages(file, MAX_PIXELS)]


def stored_version(stream: IO[bytes]) -> int:
    """The format version that a file declares."""
    with hdf5.reading(stream) as file:
        return attributes.read_version(hdf5.child(file, "page0"))


def payload_size(stream: IO[bytes]) -> int:
    """The size of a packed file's pages in bytes, without HDF5's structure and the headers."""
    with hdf5.reading(stream) as file:
        return sum(node.nbytes for node, _ in _open_pages(file, MAX_PIXELS))
