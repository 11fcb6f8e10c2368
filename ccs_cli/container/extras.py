"""What a page stores beside its measurements and alpha: samples set aside, and the picture's metadata."""

import json
import math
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
from ccs_cli.images.exif import EXIF_TAG, XMP_TAG
from ccs_cli.images.formats.png import check_colour_chunks
from ccs_cli.images.picture import COLOUR_TABLE_TAG, MAX_DPI, Appearance, Metadata, Stack, Tags, is_tag
from ccs_cli.images.ranges import Aside, clean_marker_text
from ccs_cli.limits import MAX_METADATA, MAX_TAGS, check_metadata_size, check_tags_size, inflate

_LONGEST_TEXT = 4096
_TAG_RECORD = struct.Struct("<HHI")  # the page from which it holds, the tag's code, and the length of its values
_METADATA_TAGS = EXIF_TAG, XMP_TAG


def sample_count(header: Header) -> int:
    """A colour pixel is three samples."""
    return header.height * header.width * len(header.rows)


def checked_aside(aside: Aside, header: Header) -> Aside:
    """Runs from a file, if they lie within the page."""
    gaps, lengths, values = aside
    counts = np.concatenate([gaps, lengths], dtype=np.float64)
    if not (len(values) and counts.min() >= 0 and counts.sum() <= sample_count(header)):
        raise FormatError("damaged: the samples stored aside do not fit the page")
    return Aside(gaps.astype(np.int64), lengths.astype(np.int64), values.astype(header.dtype))


def pack_aside(aside: Aside) -> bytes:
    """Gaps, lengths and values, each as planes of bytes: high bytes are alike, and compress well together."""
    counts = (np.asarray(array, "<u8") for array in (aside.gaps, aside.lengths))
    arrays = (*counts, aside.values.astype(aside.values.dtype.newbyteorder("<")))
    return zlib.compress(b"".join(array.view(np.uint8).reshape(len(array), -1).T.tobytes() for array in arrays))


def unpack_aside(data: bytes, header: Header) -> Aside:
    """The inverse of `pack_aside`."""
    dtypes = [np.dtype("<u8"), np.dtype("<u8"), np.dtype(header.dtype).newbyteorder("<")]
    run_size = sum(dtype.itemsize for dtype in dtypes)
    data = inflate(data, run_size * sample_count(header))
    if len(data) % run_size or not data:
        raise FormatError("damaged: the samples stored aside have the wrong size")
    planes = np.split(np.frombuffer(data, np.uint8).reshape(run_size, -1), [8, 16])
    gaps, lengths, values = (each.T.copy().view(dtype)[:, 0] for each, dtype in zip(planes, dtypes, strict=True))
    return checked_aside(Aside(gaps, lengths, values), header)


def _write_text(node: hdf5.Node, name: str, text: str) -> None:
    node.attrs[name] = np.frombuffer(text.encode("ascii"), np.uint8)


def _read_text(node: hdf5.Node, name: str) -> str:
    codes = hdf5.numbers(node, name, range(_LONGEST_TEXT + 1), [])
    if any(code not in range(128) for code in codes):
        raise FormatError(f"the attribute '{name}' is not ASCII")
    return bytes(map(int, codes)).decode()


def write_appearance(node: hdf5.Node, appearance: Appearance) -> None:
    """The attributes of one page. Its profile and colour chunks are in its layout."""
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


def read_appearance(node: hdf5.Node, page: Page, stack: Stack | None, tags: Tags, metadata: Metadata) -> Appearance:
    """The page's appearance so far, with what its attributes add."""
    header = page.header
    check_colour_chunks(page.appearance.png_colour)
    across, down = hdf5.numbers(node, "dpi", (2,), [0, 0])
    white = int(hdf5.numbers(node, "white", (1,), [0])[0])
    no_data = _read_text(node, "no_data")
    if clean_marker_text(no_data) != no_data:
        raise FormatError("the attribute 'no_data' is not a number")
    return replace(
        page.appearance,
        dpi=(across, down) if 0 < min(across, down) <= max(across, down) < MAX_DPI else None,
        white=white if header.dtype == "uint16" and max(header.value_range[1], 256) <= white < 65535 else 0,
        min_is_white=any(hdf5.numbers(node, "min_is_white", (1,), [0])),
        extra_channel=any(hdf5.numbers(node, "extra_channel", (1,), [0])),
        no_data=no_data,
        stack=stack,
        tiff_tags=tags,
        metadata=metadata,
    )


def write_stack(first: hdf5.Node, pages: Sequence[Page]) -> None:
    """Describes the stack on the first page, if all pages belong to it."""
    stack = pages[0].appearance.stack
    if stack and all(page.appearance.stack == stack for page in pages):
        record = stack.of_pages(len(pages))._asdict() | {"scale": dict(stack.scale)}
        _write_text(first, "stack", json.dumps(record, separators=(",", ":")))


def read_stack(first: hdf5.Node, page_count: int) -> Stack | None:
    """The stack that a file's pages make, if it describes one."""
    text = _read_text(first, "stack")
    if not text:
        return None
    try:
        record = json.loads(text)
        stack = Stack(record["style"], record["axes"], tuple(record["shape"]), tuple(sorted(record["scale"].items())))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError("the attribute 'stack' is unreadable") from error
    if not stack.is_valid() or math.prod(stack.shape) != page_count:
        raise FormatError("the attribute 'stack' does not fit the pages")
    return stack


def _write_records(
    file: hdf5.Node, name: str, by_page: Iterable[dict[int, bytes]], check_size: Callable[[int], None]
) -> None:
    """Stores each tag at the pages where it changes, since a stack repeats its colour table on every one."""
    records, before = bytearray(), dict[int, bytes]()
    for index, tags in enumerate(by_page):
        for code, values in sorted((dict.fromkeys(before, b"") | tags).items() - before.items()):
            if code == COLOUR_TABLE_TAG:  # a ramp deflates only as differences
                values = np.diff(np.frombuffer(values, "<u2"), prepend=np.uint16(0)).astype("<u2").tobytes()
            records += _TAG_RECORD.pack(index, code, len(values)) + values
            check_size(len(records))
        before = tags
    if records:
        hdf5.create_array(file, name, np.frombuffer(zlib.compress(records, 9), np.uint8))


def _inflated(file: hdf5.Node, name: str, limit: int) -> bytes:
    if (node := hdf5.child(file, name)) is None:
        return b""
    hdf5.check_array(node, "u")
    return inflate(node[()].tobytes(), limit)


def _read_records(data: bytes, page_count: int, is_valid: Callable[[int, bytes], bool]) -> Iterator[dict[int, bytes]]:
    """The tags of each page. One that was removed is empty."""
    changes: list[dict[int, bytes]] = [{} for _ in range(page_count)]
    records, last = BytesIO(data), (-1, 0)
    while head := records.read(_TAG_RECORD.size):
        index, code, length = _TAG_RECORD.unpack(head.ljust(_TAG_RECORD.size, b"\xff"))
        values = records.read(length)
        if not (last < (index, code) and index < page_count and len(values) == length and is_valid(code, values)):
            raise FormatError("damaged: the TIFF tags are unreadable")
        if code == COLOUR_TABLE_TAG:
            values = np.frombuffer(values, "<u2").cumsum().astype("<u2").tobytes()
        changes[index][code], last = values, (index, code)
    return accumulate(changes, or_)


def write_tags(file: hdf5.Node, pages: Sequence[Page]) -> None:
    _write_records(file, "tags", (dict(page.appearance.tiff_tags) for page in pages), check_tags_size)


def read_tags(file: hdf5.Node, page_count: int) -> list[Tags]:
    """The TIFF tags of each page."""
    data = _inflated(file, "tags", MAX_TAGS)
    check_tags_size(len(data))
    return [tuple(sorted(tag for tag in tags.items() if tag[1])) for tags in _read_records(data, page_count, is_tag)]


def write_metadata(file: hdf5.Node, pages: Sequence[Page]) -> None:
    by_page = ({EXIF_TAG: page.appearance.metadata.exif, XMP_TAG: page.appearance.metadata.xmp} for page in pages)
    present = ({code: data for code, data in tags.items() if data} for tags in by_page)
    _write_records(file, "metadata", present, check_metadata_size)


def read_metadata(file: hdf5.Node, page_count: int) -> list[Metadata]:
    """The EXIF and XMP of each page. They lie apart from all else, so that damage to them costs no picture."""
    try:
        data = _inflated(file, "metadata", MAX_METADATA)
        check_metadata_size(len(data))
        by_page = _read_records(data, page_count, lambda code, _: code in _METADATA_TAGS)
    except (CcsError, *hdf5.DAMAGE):
        return [Metadata(damaged=True)] * page_count
    return [Metadata(tags.get(EXIF_TAG, b""), tags.get(XMP_TAG, b"")) for tags in by_page]
