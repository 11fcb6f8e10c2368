"""The stated limits. Each is checked on headers alone, before any pixel is allocated."""

import math
import zlib
from collections.abc import Sequence

from ccs_cli.errors import FormatError, LimitError

# We picked each of these limits: well above real inputs, and low enough that a small hostile or
# damaged file cannot take all memory. docs/codec.md lists them for users.

# Pixels of all pages together. --max-pixels changes it.
MAX_PIXELS = 500_000_000
# Pixels of a page's longer side.
MAX_SIDE = 1_000_000
# Pages of a file. Each wavelength is a page, and a spectrometer's line sensor has up to 16,384.
MAX_PAGES = 20_000
# Bytes of a colour profile. Those of slide scanners reach 13 MB.
MAX_PROFILE = 32 << 20
# Numbers in a user's array: a square matrix for the largest block, of 128×128 pixels.
MAX_NUMBERS = 128**4
# Bytes of a zip archive of tensors, once it is unpacked.
MAX_UNPACKED_BYTES = 2 << 30
# Bytes of all the TIFF tags that a file keeps.
MAX_TAGS = 8 << 20
# Bytes of all the EXIF and XMP that a file keeps.
MAX_METADATA = 8 << 20

# Pixels a side of a usual block. A thinner page is padded to this, and costs as much.
_USUAL_BLOCK = 32
# Pixels of padding that are allowed whatever the limit, as a small image may lie in a large tile.
_SPARE_PADDING = 1 << 20
# A pipe may bring this many bytes for each pixel of the limit: those of uncompressed 8-bit RGBA.
_PIPED_BYTES_PER_PIXEL = 4
# It may bring this many bytes more, for headers and metadata.
_SPARE_PIPED_BYTES = 64 << 20

Shape = tuple[int, ...]


def check_page_count(count: int) -> None:
    """Refuses too many pages."""
    if count > MAX_PAGES:
        raise LimitError(f"more than {MAX_PAGES:,} pages, which is the limit")


def check_profile_size(size: int) -> None:
    """Refuses a colour profile of too many bytes."""
    if size > MAX_PROFILE:
        raise LimitError(f"the colour profile is over the limit of {MAX_PROFILE >> 20} MiB")


def check_tags_size(size: int) -> None:
    """Refuses too many bytes of TIFF tags."""
    if size > MAX_TAGS:
        raise LimitError(
            f"the colour tables and map tags are over the limit of {MAX_TAGS >> 20} MiB"
        )


def check_metadata_size(size: int) -> None:
    """Refuses too many bytes of EXIF and XMP."""
    if size > MAX_METADATA:
        raise LimitError(
            f"the EXIF and XMP are over the limit of {MAX_METADATA >> 20} MiB; "
            "leave out --keep-metadata"
        )


def check_sizes(sizes: Sequence[tuple[int, int]], max_pixels: int) -> None:
    """Refuses pages that are empty or too large. `sizes` holds the height and width of each."""
    check_page_count(len(sizes))
    if not sizes or min(map(min, sizes)) < 1:
        raise FormatError("the image has no pixels")
    pixels = sum(height * width for height, width in sizes)
    if pixels > max_pixels:
        raise LimitError(
            f"{pixels:,} pixels is over the limit of {max_pixels:,}; raise it with --max-pixels"
        )
    if max(map(max, sizes)) > MAX_SIDE:
        raise LimitError(f"a side is over the limit of {MAX_SIDE:,} pixels")
    padded = sum(max(height, _USUAL_BLOCK) * max(width, _USUAL_BLOCK) for height, width in sizes)
    # The allowance is the padding of one page that is as long and as thin as a page can be.
    if padded > max_pixels + _USUAL_BLOCK * MAX_SIDE:
        raise LimitError(
            f"padded to whole blocks, the pages are over the limit of {max_pixels:,} pixels"
        )


def check_padding(pixels: int, max_pixels: int) -> None:
    """Refuses a TIFF whose tiles hold too many `pixels` beyond the edges of its pages."""
    if pixels > max_pixels // 2 + _SPARE_PADDING:
        raise LimitError(
            f"the tiles hold {pixels:,} pixels beyond the image; raise the limit with --max-pixels"
        )


def check_piped_size(size: int, max_pixels: int) -> None:
    """Refuses too many bytes from a pipe, which is copied before its headers can be read."""
    limit = _PIPED_BYTES_PER_PIXEL * max_pixels + _SPARE_PIPED_BYTES
    if size > limit:
        raise LimitError(
            f"the pipe holds over {limit:,} bytes; "
            "give a file, or raise the limit with --max-pixels"
        )


def spell(shape: Sequence[int]) -> str:
    """A shape for a message, as in "272 × 1089"."""
    return " × ".join(map(str, shape)) or "1"


def check_array_size(shape: Shape) -> None:
    """Refuses an array of too many numbers."""
    if math.prod(shape) > MAX_NUMBERS:
        raise LimitError(f"{spell(shape)} is over the limit of {MAX_NUMBERS:,} numbers")


def pick_page(count: int, page: int | None) -> range:
    """The indices, from 0, of all `count` pages, or of the one `page` that is counted from 1."""
    if page is not None and not 1 <= page <= count:
        raise FormatError(f"there is no page {page}; the pages are 1 to {count}")
    return range(count) if page is None else range(page - 1, page)


def inflate(data: bytes, limit: int) -> bytes:
    """Decompresses zlib data. It stops at `limit` + 1 bytes, so the caller can see an excess."""
    inflater = zlib.decompressobj()
    try:
        result = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise FormatError("damaged: a compressed section is unreadable") from error
    if len(result) <= limit and not inflater.eof:
        raise FormatError("damaged: a compressed section ends early")
    return result
