"""The stated limits. Each is checked on headers alone, before any pixel is allocated."""

import math
import zlib
from collections.abc import Sequence

from ccs_cli.errors import FormatError, LimitError

MAX_PIXELS = 500_000_000
MAX_SIDE = 1_000_000
MAX_PAGES = 2000
MAX_PROFILE = 32 << 20
MAX_NUMBERS = 128**4  # in a user's array; a square matrix for the largest block
MAX_UNPACKED_BYTES = 2 << 30  # of a zip archive of tensors
MAX_TAGS = 8 << 20  # bytes of all the TIFF tags that a file keeps
MAX_METADATA = 8 << 20  # bytes of all the EXIF and XMP that a file keeps
_SPARE_PADDING = 1 << 20  # pixels; a small image may lie in one large tile
_PIPED_BYTES_PER_PIXEL, _SPARE_PIPED_BYTES = 4, 64 << 20

Shape = tuple[int, ...]


def check_page_count(count: int) -> None:
    if count > MAX_PAGES:
        raise LimitError(f"more than {MAX_PAGES:,} pages, which is the limit")


def check_profile_size(size: int) -> None:
    if size > MAX_PROFILE:
        raise LimitError(f"the colour profile is over the limit of {MAX_PROFILE >> 20} MiB")


def check_tags_size(size: int) -> None:
    if size > MAX_TAGS:
        raise LimitError(f"the colour tables and map tags are over the limit of {MAX_TAGS >> 20} MiB")


def check_metadata_size(size: int) -> None:
    if size > MAX_METADATA:
        raise LimitError(f"the EXIF and XMP are over the limit of {MAX_METADATA >> 20} MiB; leave out --keep-metadata")


def check_sizes(sizes: Sequence[tuple[int, int]], max_pixels: int) -> None:
    """`sizes` holds the height and width of every page."""
    check_page_count(len(sizes))
    if not sizes or min(map(min, sizes)) < 1:
        raise FormatError("the image has no pixels")
    pixels = sum(height * width for height, width in sizes)
    if pixels > max_pixels:
        raise LimitError(f"{pixels:,} pixels is over the limit of {max_pixels:,}; raise it with --max-pixels")
    if max(map(max, sizes)) > MAX_SIDE:
        raise LimitError(f"a side is over the limit of {MAX_SIDE:,} pixels")
    # A thin page costs as much as one a block wide.
    if sum(max(height, 32) * max(width, 32) for height, width in sizes) > max_pixels + 32 * MAX_SIDE:
        raise LimitError(f"padded to whole blocks, the pages are over the limit of {max_pixels:,} pixels")


def check_padding(pixels: int, max_pixels: int) -> None:
    """`pixels` are decoded beyond those of the pages, to fill whole tiles."""
    if pixels > max_pixels // 2 + _SPARE_PADDING:
        raise LimitError(f"the tiles hold {pixels:,} pixels beyond the image; raise the limit with --max-pixels")


def check_piped_size(size: int, max_pixels: int) -> None:
    """A pipe has to be copied before its headers can be read, so its bytes have a limit of their own."""
    limit = _PIPED_BYTES_PER_PIXEL * max_pixels + _SPARE_PIPED_BYTES
    if size > limit:
        raise LimitError(f"the pipe holds over {limit:,} bytes; give a file, or raise the limit with --max-pixels")


def spell(shape: Sequence[int]) -> str:
    """As in 272 × 1089."""
    return " × ".join(map(str, shape)) or "1"


def check_array_size(shape: Shape) -> None:
    if math.prod(shape) > MAX_NUMBERS:
        raise LimitError(f"{spell(shape)} is over the limit of {MAX_NUMBERS:,} numbers")


def pick_page(count: int, page: int | None) -> range:
    """The indices that `--page` selects. Pages count from 1."""
    if page is not None and not 1 <= page <= count:
        raise FormatError(f"there is no page {page}; the pages are 1 to {count}")
    return range(count) if page is None else range(page - 1, page)


def inflate(data: bytes, limit: int) -> bytes:
    """Up to `limit` + 1 bytes, so that the caller sees an overrun without paying for it."""
    inflater = zlib.decompressobj()
    try:
        result = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise FormatError("damaged: a compressed section is unreadable") from error
    if len(result) <= limit and not inflater.eof:
        raise FormatError("damaged: a compressed section ends early")
    return result
