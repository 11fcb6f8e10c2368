"""What a file stores beside measurements and alpha: exact samples, and the pictures' metadata."""

import json
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from io import BytesIO
from itertools import accumulate
from operator import or_

import numpy as np

from ccs_cli.container import hdf5
from ccs_cli.container.header import Header
from ccs_cli.container.page import Page
from ccs_cli.errors import CcsError, FormatError
from ccs_cli.images.exif import XMP_TAG
from ccs_cli.images.formats.png import check_colour_chunks
from ccs_cli.images.picture import (
    COLOUR_TABLE_TAG,
    MAX_DPI,
    WHITES,
    Appearance,
    Metadata,
    Tags,
    is_tag,
)
from ccs_cli.images.privacy import EXIF_TAG
from ccs_cli.images.ranges import Aside, clean_marker_text
from ccs_cli.images.stack import Stack, find_series
from ccs_cli.limits import MAX_METADATA, MAX_TAGS, check_metadata_size, check_tags_size, inflate

_LONGEST_TEXT = 4096  # characters in an attribute; the format's limit
# What precedes a tag's values: the page from which it holds, its code, and their length in bytes.
_TAG_RECORD = struct.Struct("<HHI")
_METADATA_TAGS = EXIF_TAG, XMP_TAG
_RUN_COUNT = np.dtype("<u8")  # the type of a run's gap and of its length


def _sample_count(header: Header) -> int:
    """The number of samples in the page's image. A colour pixel is three."""
    return header.height * header.width * len(header.rows)


def checked_aside(aside: Aside, header: Header) -> Aside:
    """The runs that a file holds, in the types of `Aside`. They must lie within the page."""
    gaps, lengths, values = aside
    counts = np.concatenate([gaps, lengths], dtype=np.float64)
    if not (len(values) and counts.min() >= 0 and counts.sum() <= _sample_count(header)):
        raise FormatError("damaged: the samples stored aside do not fit the page")
    return Aside(gaps.astype(np.int64), lengths.astype(np.int64), values.astype(header.dtype))


def pack_aside(aside: Aside) -> bytes:
    """Deflates byte 0 of every run, then byte 1, and so on, since their high bytes are alike."""
    counts = (np.asarray(array, _RUN_COUNT) for array in (aside.gaps, aside.lengths))
    arrays = (*counts, aside.values.astype(aside.values.dtype.newbyteorder("<")))
    by_byte = (array.view(np.uint8).reshape(len(array), -1).T for array in arrays)
    return zlib.compress(b"".join(part.tobytes() for part in by_byte))


def unpack_aside(data: bytes, header: Header) -> Aside:
    """The inverse of `pack_aside`."""
    sample = np.dtype(header.dtype).newbyteorder("<")
    run = np.dtype([("gap", _RUN_COUNT), ("length", _RUN_COUNT), ("value", sample)])
    data = inflate(data, run.itemsize * _sample_count(header))
    if len(data) % run.itemsize or not data:
        raise FormatError("damaged: the samples stored aside have the wrong size")
    runs = np.frombuffer(data, np.uint8).reshape(run.itemsize, -1).T.copy().view(run)[:, 0]
    return checked_aside(Aside(runs["gap"], runs["length"], runs["value"]), header)


def _write_text(node: hdf5.Node, name: str, text: str) -> None:
    """Stores text as its ASCII codes, since an HDF5 string would add 4 kB to the file."""
    node.attrs[name] = np.frombuffer(text.encode("ascii"), np.uint8)


def _read_text(node: hdf5.Node, name: str) -> str:
    """The text that `_write_text` stored, which is empty if there is no such attribute."""
    codes = hdf5.integers(node, name, range(_LONGEST_TEXT + 1), most=127, default=[])
    return bytes(codes).decode("ascii")


def write_appearance(node: hdf5.Node, appearance: Appearance) -> None:
    """Stores the parts of a page's appearance that are attributes."""
    if appearance.dpi:
        node.attrs["dpi"] = np.array(appearance.dpi, "<f4")
    if appearance.white:
        node.attrs["white"] = np.uint16(appearance.white)
    if appearance.min_is_white:
        node.attrs["min_is_white"] = np.uint8(1)
    if appearance.extra_channel:
        node.attrs["extra_channel"] = np.uint8(1)
    if appearance.no_data:
        _write_text(node, "no_data", appearance.no_data)


def read_appearance(
    node: hdf5.Node, page: Page, stack: Stack | None, tags: Tags, metadata: Metadata
) -> Appearance:
    """Completes the page's appearance from its attributes. An absurd dpi or white is dropped."""
    header = page.header
    check_colour_chunks(page.appearance.png_colour)
    across, down = hdf5.numbers(node, "dpi", (2,), [0, 0])
    white = int(hdf5.numbers(node, "white", (1,), [0])[0])
    no_data = _read_text(node, "no_data")
    if clean_marker_text(no_data) != no_data:
        raise FormatError("the attribute 'no_data' is not a number")
    is_white = white in WHITES and header.dtype == "uint16" and white >= header.value_range[1]
    return replace(
        page.appearance,
        dpi=(across, down) if 0 < min(across, down) <= max(across, down) < MAX_DPI else None,
        white=white if is_white else 0,
        min_is_white=any(hdf5.numbers(node, "min_is_white", (1,), [0])),
        extra_channel=any(hdf5.numbers(node, "extra_channel", (1,), [0])),
        no_data=no_data,
        stack=stack,
        tiff_tags=tags,
        metadata=metadata,
    )


def write_stacks(file: hdf5.Node, pages: Sequence[Page]) -> None:
    """Describes each stack on its first page: as `stack`, or if there are several as `series`."""
    firsts = [index for index, page in enumerate(pages) if page.header.begins_picture]
    series = find_series([pages[index].appearance.stack for index in firsts])
    name = "stack" if len(series) == 1 else "series"
    for start, stack in series.items():
        record = stack._asdict() | {"scale": dict(stack.scale)}
        _write_text(file[f"page{firsts[start]}"], name, json.dumps(record, separators=(",", ":")))


def _parse_stack(node: hdf5.Node, name: str) -> Stack:
    """The stack that an attribute describes in JSON. Its values are not checked yet."""
    try:
        record = json.loads(_read_text(node, name))
        scale = tuple(sorted(record["scale"].items()))
        return Stack(record["style"], record["axes"], tuple(record["shape"]), scale)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(f"the attribute '{name}' is unreadable") from error


def read_stacks(nodes: Sequence[hdf5.Node]) -> list[Stack | None]:
    """The stack that each picture belongs to, given the node of each picture's first page."""
    name = "stack" if _read_text(nodes[0], "stack") else "series"
    if not _read_text(nodes[0], name):
        return [None] * len(nodes)
    by_picture: list[Stack | None] = []
    while left := len(nodes) - len(by_picture):
        stack = _parse_stack(nodes[len(by_picture)], name)
        fewest = left if name == "stack" else 1  # a `stack` covers the whole file
        if not (stack.is_valid() and fewest <= stack.page_count <= left):
            raise FormatError(f"the attribute '{name}' does not fit the pages")
        by_picture += [stack] * stack.page_count
    return by_picture


def _write_records(
    file: hdf5.Node,
    name: str,
    by_page: Iterable[dict[int, bytes]],
    check_size: Callable[[int], None],
) -> None:
    """Stores the tags of all pages in the dataset `name`, each only at the pages where it changes.

    A stack would otherwise repeat its colour table on every page. An empty value removes a tag.
    """
    records = bytearray()
    before: dict[int, bytes] = {}
    for index, tags in enumerate(by_page):
        with_removals = dict.fromkeys(before, b"") | tags
        for code, values in sorted(with_removals.items() - before.items()):
            if code == COLOUR_TABLE_TAG:  # a ramp of colours deflates well only as differences
                differences = np.diff(np.frombuffer(values, "<u2"), prepend=np.uint16(0))
                values = differences.astype("<u2").tobytes()
            records += _TAG_RECORD.pack(index, code, len(values)) + values
            check_size(len(records))
        before = tags
    if records:
        deflated = zlib.compress(records, zlib.Z_BEST_COMPRESSION)
        hdf5.create_array(file, name, np.frombuffer(deflated, np.uint8))


def _inflated(file: hdf5.Node, name: str, limit: int) -> bytes:
    """The contents of a deflated dataset, or no bytes if the file has none of that name."""
    if (node := hdf5.child(file, name)) is None:
        return b""
    hdf5.check_array(node, "u")
    return inflate(node[()].tobytes(), limit)


def _read_records(
    data: bytes, page_count: int, is_valid: Callable[[int, bytes], bool]
) -> Iterator[dict[int, bytes]]:
    """The tags of each page, from what `_write_records` stored. A removed tag has no bytes."""
    changes: list[dict[int, bytes]] = [{} for _ in range(page_count)]
    records = BytesIO(data)
    last = -1, 0  # the page and the code of the record before; they must rise
    while head := records.read(_TAG_RECORD.size):
        # A record that is cut short is filled up so that its length is impossible.
        index, code, length = _TAG_RECORD.unpack(head.ljust(_TAG_RECORD.size, b"\xff"))
        values = records.read(length)
        is_in_order = last < (index, code) and index < page_count
        if not (is_in_order and len(values) == length and is_valid(code, values)):
            raise FormatError("damaged: the TIFF tags are unreadable")
        if code == COLOUR_TABLE_TAG:
            values = np.frombuffer(values, "<u2").cumsum().astype("<u2").tobytes()
        changes[index][code] = values
        last = index, code
    return accumulate(changes, or_)


def write_tags(file: hdf5.Node, pages: Sequence[Page]) -> None:
    """Stores the TIFF tags of each page."""
    by_page = (dict(page.appearance.tiff_tags) for page in pages)
    _write_records(file, "tags", by_page, check_tags_size)


def read_tags(file: hdf5.Node, page_count: int) -> list[Tags]:
    """The TIFF tags of each page."""
    data = _inflated(file, "tags", MAX_TAGS)
    check_tags_size(len(data))
    by_page = _read_records(data, page_count, is_tag)
    return [tuple((code, tags[code]) for code in sorted(tags) if tags[code]) for tags in by_page]


def write_metadata(file: hdf5.Node, pages: Sequence[Page]) -> None:
    """Stores the EXIF and XMP of each page."""
    metadata = (page.appearance.metadata for page in pages)
    by_page = ({EXIF_TAG: each.exif, XMP_TAG: each.xmp} for each in metadata)
    present = ({code: data for code, data in tags.items() if data} for tags in by_page)
    _write_records(file, "metadata", present, check_metadata_size)


def read_metadata(file: hdf5.Node, page_count: int) -> list[Metadata]:
    """The EXIF and XMP of each page. If they are damaged, the pictures decode without them."""
    try:
        data = _inflated(file, "metadata", MAX_METADATA)
        check_metadata_size(len(data))
        by_page = _read_records(data, page_count, lambda code, _: code in _METADATA_TAGS)
    except (CcsError, *hdf5.DAMAGE):
        return [Metadata(damaged=True)] * page_count
    return [Metadata(tags.get(EXIF_TAG, b""), tags.get(XMP_TAG, b"")) for tags in by_page]
