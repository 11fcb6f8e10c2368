"""Turning whatever a caller gives as an image into checked pictures.

A file's first bytes choose its reader. Each reader lists the sizes of the pages first, so that
the limits are checked before any pixel is allocated.
"""

import logging
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from numbers import Integral, Real
from typing import IO, Any, cast

import numpy as np
from PIL import Image, ImageFile

from ccs_cli import limits
from ccs_cli.errors import CcsError, FormatError, LimitError
from ccs_cli.images.formats.pillow import from_pillow, metadata_of
from ccs_cli.images.formats.png import check_colour_chunks
from ccs_cli.images.formats.streams import (
    File,
    LazyPage,
    Listing,
    find,
    is_file,
    kind_at,
    open_seekable,
    rest_of,
    size_of,
)
from ccs_cli.images.metadata import prepare_for_storing
from ccs_cli.images.picture import (
    MAX_DPI,
    SAMPLE_TYPES,
    WHITES,
    Appearance,
    Picture,
    in_native_order,
    is_tag,
    make_picture,
)
from ccs_cli.images.ranges import clean_marker_text
from ccs_cli.images.stack import Stack
from ccs_cli.limits import MAX_PAGES, MAX_PIXELS

Images = File | np.ndarray | Image.Image | Picture | Sequence[np.ndarray | Image.Image | Picture]
_ARRAY_SHAPES = "(height, width), or (height, width, 1 to 4 channels)"  # for messages
# For each kind of file, the module of `formats/` that has its reader, `list_<kind>`. It is imported
# only when a file needs it.
_READER_MODULES = {
    "png": "png",
    "jpeg": "jpeg",
    "tiff": "tiff",
    "webp": "pillow",
    "bmp": "pillow",
    "gif": "pillow",
    "avif": "heif",
    "heic": "heif",
    "pnm": "pnm",
}
# Files in a row may be padded with zeros, white space or 0xFF, though a JPEG starts with 0xFF too.
_NOT_PADDING = re.compile(rb"[^\0\s\xff]|\xff\xd8")
_pillow_lock = threading.RLock()


def _list_file(stream: IO[bytes], start: int, max_pages: int) -> Listing:
    """Lists up to `max_pages` pages of the image file that begins at `start` of a stream."""
    kind, size = kind_at(stream, start), size_of(stream)
    if not size:
        raise FormatError("the file is empty")
    if kind == "hdf5":
        raise FormatError("this is a .ccs or other HDF5 file, not an image")
    if kind is None:
        raise FormatError(
            "not a PNG, JPEG, TIFF, WebP, AVIF, HEIC, BMP, GIF or PNM image, or a damaged one"
        )
    if start:  # readers expect their file at position 0
        stream = rest_of(stream, start)
    module = import_module(f"ccs_cli.images.formats.{_READER_MODULES[kind]}")
    return getattr(module, f"list_{kind}")(stream, max_pages)


def _list_pages(stream: IO[bytes], page: int | None) -> tuple[list[LazyPage], str]:
    """Lists the pages of all image files in a row, as far as `page` or just past the limit.

    Also returns a notice about any bytes that follow them.
    """
    pages: list[LazyPage] = []
    max_pages = MAX_PAGES + 1 if page is None or page < 1 else page
    start, size = 0, size_of(stream)
    while True:
        listing = _list_file(stream, start, max_pages - len(pages))
        if listing.frames > 1 and page is None:
            raise FormatError(
                f"this is an animation of {listing.frames} frames; choose one with --page"
            )
        pages += listing.pages
        start += max(listing.length, 1)
        if not kind_at(stream, start):
            start = find(stream, _NOT_PADDING, start)
        if start == size or len(pages) >= max_pages:
            return pages, ""
        if kind_at(stream, start) == "hdf5":
            raise FormatError("a .ccs or other HDF5 file follows the image")
        if not kind_at(stream, start):
            rest = f"the {size - start:,} bytes after the image"
            return pages, f"{rest} do not start another, and are left out"


def _read_stream(
    stream: IO[bytes], max_pixels: int, page: int | None, keep_metadata: bool
) -> list[Picture]:
    """Lists the pages, checks them against the limits, and only then decodes the chosen ones."""
    listed, notice = _list_pages(stream, page)
    chosen = [listed[index] for index in limits.pick_page(len(listed), page)]
    # To read one channel of a TIFF directory, all of its channels are decoded.
    decoded = chosen if page is None else chosen * chosen[0].channels
    limits.check_sizes([(each.height, each.width) for each in decoded], max_pixels)
    limits.check_padding(sum(each.padding for each in decoded), max_pixels)
    pictures = []
    metadata_blocks: set[bytes] = set()  # what repeats from page to page counts once
    for each in chosen:
        picture = each.read().with_metadata(each.metadata()) if keep_metadata else each.read()
        pictures.append(prepare_for_storing(picture, keep_metadata))
        if keep_metadata:
            kept = pictures[-1].appearance.metadata
            metadata_blocks |= {kept.exif, kept.xmp}
            limits.check_metadata_size(sum(map(len, metadata_blocks)))
    return [*pictures[:-1], pictures[-1].with_notice(notice)]


@contextmanager
def _pillow_setting(module: Any, name: str, value: Any) -> Iterator[None]:
    """Changes one of Pillow's global settings, and then restores the calling program's value."""
    with _pillow_lock:
        before = getattr(module, name)
        setattr(module, name, value)
        try:
            yield
        finally:
            setattr(module, name, before)


@contextmanager
def _quiet_decoders() -> Iterator[None]:
    """Hides the libraries' warnings, which are about dropped metadata or valid interlaced PNGs."""
    logger, handler = logging.getLogger("imagecodecs"), logging.NullHandler()
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.removeHandler(handler)


def _with_our_limits(read: Callable[[], list[Picture]], max_pixels: int) -> list[Picture]:
    """Calls `read` so that cut files are refused and our pixel limit holds, however Pillow is set.

    Pillow's settings are global, so each is changed only if it stands in the way.
    """
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        with _pillow_setting(ImageFile, "LOAD_TRUNCATED_IMAGES", False):
            return _with_our_limits(read, max_pixels)
    try:
        return read()
    except Image.DecompressionBombError:
        # Pillow refuses an image only at twice its limit.
        with _pillow_setting(Image, "MAX_IMAGE_PIXELS", (max_pixels + 1) // 2):
            return read()


def read_pictures(
    stream: IO[bytes],
    max_pixels: int = MAX_PIXELS,
    page: int | None = None,
    keep_metadata: bool = False,
) -> list[Picture]:
    """Reads every page of a seekable stream, or only `page`, counted from 1.

    Several image files in a row count as the pages of one.
    """
    read = partial(_read_stream, stream, max_pixels, page, keep_metadata)
    try:
        with _quiet_decoders():
            return _with_our_limits(read, max_pixels)
    except (CcsError, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(
            f"the image is over the limit of {max_pixels:,} pixels; raise it with --max-pixels"
        ) from error
    except Exception as error:  # the decoders raise nearly every type on damaged data
        raise FormatError(f"the image is cut or damaged: {' '.join(str(error).split())}") from error


def read_image(
    file: File,
    *,
    page: int | None = None,
    keep_metadata: bool = False,
    max_pixels: int = MAX_PIXELS,
) -> list[Picture]:
    """Reads the pages of an image file, from a path, its bytes or a file object."""
    with open_seekable(file, max_pixels) as stream:
        return read_pictures(stream, max_pixels, page, keep_metadata)


def _from_masked(array: Any) -> Picture:
    """Turns masked samples into no-data: NaN, or an integer that no other sample has."""
    if array.dtype.kind == "f":
        return make_picture(array.filled(np.nan), Appearance(no_data="nan"))
    bounds, unmasked = np.iinfo(array.dtype), array.compressed()
    for marker in (array.fill_value, bounds.min, bounds.max):
        if bounds.min <= marker <= bounds.max and marker not in unmasked:
            return make_picture(array.filled(marker), Appearance(no_data=str(marker)))
    raise FormatError("the masked array needs a fill_value that none of its other samples has")


def _from_array(array: np.ndarray) -> Picture:
    """Makes a picture of a user's array. Booleans become black and white."""
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise FormatError(
            f"an image array must be {_ARRAY_SHAPES}, not {array.shape}; give pages as a list"
        )
    if array.dtype.kind in "uif" and np.any(getattr(array, "mask", False)):
        return _from_masked(array)
    array = np.asarray(array)
    return make_picture(array * np.uint8(255) if array.dtype == bool else array, Appearance())


def _as_picture(image: Any, keep_metadata: bool) -> Picture:
    """Makes a picture of one page that a user gave, which is not checked yet."""
    if isinstance(image, Picture):
        return image
    if isinstance(image, Image.Image):
        picture = from_pillow(image)
        return picture.with_metadata(metadata_of(image)) if keep_metadata else picture
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if any(base.__module__ == "torch" for base in type(image).__mro__):
        raise FormatError(
            f"a torch tensor must first become a numpy array of {_ARRAY_SHAPES}; "
            "for (channels, height, width), use tensor.permute(1, 2, 0).numpy(force=True)"
        )
    raise FormatError(
        f"a page must be a numpy array, a Pillow image or a Picture, not {type(image).__name__}"
    )


def _require(condition: object, message: str) -> None:
    if not condition:
        raise FormatError(message)


def _is_plain_array(array: object) -> bool:
    return isinstance(array, np.ndarray) and not hasattr(array, "mask")


def _check_appearance(appearance: Appearance, pixels: np.ndarray) -> None:
    """Refuses an appearance that a caller made, if a .ccs file could not hold it."""
    is_ours = isinstance(appearance, Appearance)
    _require(is_ours, "a Picture's appearance must be that of another Picture")
    are_bytes = isinstance(appearance.icc, bytes) and isinstance(appearance.png_colour, bytes)
    _require(are_bytes, "icc and png_colour must be bytes")
    limits.check_profile_size(len(appearance.icc))
    check_colour_chunks(appearance.png_colour)
    if (dpi := appearance.dpi) is not None:
        is_pair = isinstance(dpi, tuple) and len(dpi) == 2
        is_valid = is_pair and all(isinstance(dots, Real) and 0 < dots < MAX_DPI for dots in dpi)
        _require(is_valid, "dpi must be a tuple of two numbers above 0")
    if white := appearance.white:
        fits = isinstance(white, Integral) and pixels.dtype == np.uint16 and white in WHITES
        is_bound = fits and pixels.max(initial=0) <= white
        _require(is_bound, "white must be from 256 to 65534, and bound uint16 pixels")
    is_number = clean_marker_text(appearance.no_data) == appearance.no_data
    _require(is_number, "no_data must be a number as text")
    if (stack := appearance.stack) is not None:
        is_valid = isinstance(stack, Stack) and stack.is_valid()
        _require(is_valid, "the stack's description is not valid")
    for code, values in appearance.tiff_tags:
        _require(values and is_tag(code, values), "a TIFF tag is not valid")


def _checked(picture: Picture) -> Picture:
    """Returns the picture in this machine's byte order, if its parts fit together."""
    pixels, alpha = picture.pixels, picture.alpha
    _require(
        _is_plain_array(pixels) and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,)),
        "a Picture's pixels must be a numpy array of (height, width) or (height, width, 3)",
    )
    dtype, size = pixels.dtype.name, pixels.shape[:2]
    _require(dtype in SAMPLE_TYPES, f"{pixels.dtype} samples are not supported")
    if alpha is not None:
        fits = _is_plain_array(alpha) and alpha.shape == size and alpha.dtype.name == dtype
        _require(fits, f"a Picture's alpha must be {dtype} of {size}, like its pixels")
        alpha = in_native_order(alpha)
    pixels = in_native_order(pixels)
    _check_appearance(picture.appearance, pixels)
    return replace(picture, pixels=pixels, alpha=alpha)


def as_pictures(image: Images, max_pixels: int, keep_metadata: bool = False) -> list[Picture]:
    """Returns the checked pages of anything that `encode` takes."""
    if is_file(image):
        image = read_image(cast(File, image), keep_metadata=keep_metadata, max_pixels=max_pixels)
    pages = image if isinstance(image, Sequence) else [image]
    pictures = [_checked(_as_picture(page, keep_metadata)) for page in pages]
    limits.check_sizes([picture.pixels.shape[:2] for picture in pictures], max_pixels)
    return [prepare_for_storing(picture, keep_metadata) for picture in pictures]
