"""From whatever a caller gives as an image to checked pictures. A file's first bytes choose its reader."""

import logging
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from numbers import Integral, Real
from typing import IO, Any, cast

import numpy as np
from PIL import Image, ImageFile

from ccs_cli.errors import CcsError, FormatError, LimitError
from ccs_cli.images.formats.pillow import from_pillow, metadata_of
from ccs_cli.images.formats.png import check_colour_chunks
from ccs_cli.images.formats.streams import File, Listing, Pending, find, is_file, kind_at, open_seekable, size_of
from ccs_cli.images.metadata import check_total_size, with_kept
from ccs_cli.images.picture import (
    MAX_DPI,
    SAMPLE_TYPES,
    Appearance,
    Metadata,
    Picture,
    Stack,
    in_native_order,
    is_tag,
    make_picture,
)
from ccs_cli.images.ranges import clean_marker_text
from ccs_cli.limits import MAX_PAGES, MAX_PIXELS, check_padding, check_profile_size, check_sizes, pick_page

Images = File | np.ndarray | Image.Image | Picture | Sequence[np.ndarray | Image.Image | Picture]
_SHAPES = "(height, width), or (height, width, 1 to 4 channels)"
# Each is imported when a file needs it, along with its decoder.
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
_NOT_PADDING = re.compile(rb"[^\0\s\xff]|\xff\xd8")
_pillow_lock = threading.RLock()


def _reader(kind: str | None, size: int) -> Callable[[IO[bytes], int], Listing]:
    if not size:
        raise FormatError("the file is empty")
    if kind == "hdf5":
        raise FormatError("this is a .ccs or other HDF5 file, not an image")
    if kind is None:
        raise FormatError("not a PNG, JPEG, TIFF, WebP, AVIF, HEIC, BMP, GIF or PNM image, or a damaged one")
    return getattr(import_module(f"ccs_cli.images.formats.{_READER_MODULES[kind]}"), f"list_{kind}")


def _rest(stream: Any, start: int) -> Any:
    """A stream from `start` on, as if it were a file of its own."""
    from tifffile import FileHandle

    return FileHandle(stream, name="image", offset=start, size=size_of(stream) - start)


def _list_pages(stream: IO[bytes], page: int | None) -> tuple[list[Pending], str]:
    """The pages of all images in a row, as far as `page` or just past the limit, and a notice about the rest."""
    pages: list[Pending] = []
    start, size, most = 0, size_of(stream), MAX_PAGES + 1 if page is None or page < 1 else page
    while len(pages) < most:
        listing = _reader(kind_at(stream, start), size)(_rest(stream, start) if start else stream, most - len(pages))
        if listing.frames > 1 and page is None:
            raise FormatError(f"this is an animation of {listing.frames} frames; choose one with --page")
        pages += listing.pages
        start += max(listing.length, 1)
        if not kind_at(stream, start):
            start = find(stream, _NOT_PADDING, start)
        if start == size or len(pages) >= most:
            break
        if kind_at(stream, start) == "hdf5":
            raise FormatError("a .ccs or other HDF5 file follows the image")
        if not kind_at(stream, start):
            return pages, f"the {size - start:,} bytes after the image do not start another, and are left out"
    return pages, ""


def _read_stream(stream: IO[bytes], max_pixels: int, page: int | None, keep_metadata: bool) -> list[Picture]:
    pages, notice = _list_pages(stream, page)
    pages = [pages[index] for index in pick_page(len(pages), page)]
    decoded = pages if page is None else pages * pages[0].channels
    check_sizes([(each.height, each.width) for each in decoded], max_pixels)
    check_padding(sum(each.padding for each in decoded), max_pixels)
    pictures = []
    for each in pages:
        pictures.append(with_kept(each.read(), each.metadata()) if keep_metadata else each.read())
        if keep_metadata:
            check_total_size(picture.appearance.metadata for picture in pictures)
    return [*pictures[:-1], pictures[-1].with_notice(notice)]


@contextmanager
def _set_for_now(module: Any, name: str, value: Any) -> Iterator[None]:
    """Pillow takes these settings only as globals, which belong to the program that calls ccs."""
    with _pillow_lock:
        before = getattr(module, name)
        setattr(module, name, value)
        try:
            yield
        finally:
            setattr(module, name, before)


@contextmanager
def _quiet_decoders() -> Iterator[None]:
    """They warn of metadata that is dropped anyway, and libpng of valid interlaced files."""
    logger, handler = logging.getLogger("imagecodecs"), logging.NullHandler()
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.removeHandler(handler)


def _whatever_pillow_is_set_to(read: Callable[[], list[Picture]], max_pixels: int) -> list[Picture]:
    """Changes one of Pillow's settings only while it stands in the way, which it seldom does."""
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        with _set_for_now(ImageFile, "LOAD_TRUNCATED_IMAGES", False):
            return _whatever_pillow_is_set_to(read, max_pixels)
    try:
        return read()
    except Image.DecompressionBombError:
        with _set_for_now(Image, "MAX_IMAGE_PIXELS", -(-max_pixels // 2)):  # Pillow refuses twice this
            return read()


def read_pictures(
    stream: IO[bytes], max_pixels: int = MAX_PIXELS, page: int | None = None, keep_metadata: bool = False
) -> list[Picture]:
    """Every page of a seekable stream, or only `page`, counted from 1. Files in a row count as pages."""
    try:
        with _quiet_decoders():
            return _whatever_pillow_is_set_to(lambda: _read_stream(stream, max_pixels, page, keep_metadata), max_pixels)
    except (CcsError, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(f"the image is over the limit of {max_pixels:,} pixels; raise it with --max-pixels") from error
    except Exception as error:  # the decoders raise nearly every type on damaged data
        raise FormatError(f"the image is cut or damaged: {' '.join(str(error).split())}") from error


def read_image(
    file: File, *, page: int | None = None, keep_metadata: bool = False, max_pixels: int = MAX_PIXELS
) -> list[Picture]:
    """The pages of an image file, from a path, its bytes or a file object."""
    with open_seekable(file, max_pixels) as stream:
        return read_pictures(stream, max_pixels, page, keep_metadata)


def _from_masked(array: Any) -> Picture:
    """The masked samples become no-data: NaN among floats, or else an extreme of the type that no other sample has."""
    if array.dtype.kind == "f":
        return make_picture(array.filled(np.nan), Appearance(no_data="nan"))
    bounds, data = np.iinfo(array.dtype), array.compressed()
    for marker in (array.fill_value, bounds.min, bounds.max):
        if bounds.min <= marker <= bounds.max and marker not in data:
            return make_picture(array.filled(marker), Appearance(no_data=str(marker)))
    raise FormatError("the masked array needs a fill_value that none of its other samples has")


def _from_array(array: np.ndarray) -> Picture:
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise FormatError(f"an image array must be {_SHAPES}, not {array.shape}; give pages as a list")
    if array.dtype.kind in "uif" and np.any(getattr(array, "mask", False)):
        return _from_masked(array)
    array = np.asarray(array)
    return make_picture(array * np.uint8(255) if array.dtype == bool else array, Appearance())


def _as_picture(image: Any) -> Picture:
    if isinstance(image, Picture):
        return image
    if isinstance(image, Image.Image):
        return from_pillow(image)
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if any(kind.__module__ == "torch" for kind in type(image).__mro__):
        raise FormatError(
            f"a torch tensor must first become a numpy array of {_SHAPES}; "
            "for (channels, height, width), use tensor.permute(1, 2, 0).numpy(force=True)"
        )
    raise FormatError(f"a page must be a numpy array, a Pillow image or a Picture, not {type(image).__name__}")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise FormatError(message)


def _is_plain_array(array: object) -> bool:
    return isinstance(array, np.ndarray) and not hasattr(array, "mask")


def _check_appearance(appearance: Appearance, pixels: np.ndarray) -> None:
    _require(isinstance(appearance, Appearance), "a Picture's appearance must be that of another Picture")
    icc, dpi, white, stack = appearance.icc, appearance.dpi, appearance.white, appearance.stack
    _require(isinstance(icc, bytes) and isinstance(appearance.png_colour, bytes), "icc and png_colour must be bytes")
    check_profile_size(len(icc))
    check_colour_chunks(appearance.png_colour)
    if dpi is not None:
        is_pair = isinstance(dpi, tuple) and len(dpi) == 2 and all(isinstance(dots, Real) for dots in dpi)
        _require(is_pair and all(0 < dots < MAX_DPI for dots in dpi), "dpi must be a tuple of two numbers above 0")
    if white:
        fits = isinstance(white, Integral) and pixels.dtype == np.uint16 and 256 <= white < 65535
        _require(fits and pixels.max(initial=0) <= white, "white must be from 256 to 65534, and bound uint16 pixels")
    _require(clean_marker_text(appearance.no_data) == appearance.no_data, "no_data must be a number as text")
    _require(stack is None or (isinstance(stack, Stack) and stack.is_valid()), "the stack's description is not valid")
    _require(all(values and is_tag(code, values) for code, values in appearance.tiff_tags), "a TIFF tag is not valid")


def _checked(picture: Picture) -> Picture:
    """The picture in this machine's byte order, if its parts fit together."""
    pixels, alpha = picture.pixels, picture.alpha
    is_image = _is_plain_array(pixels) and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,))
    _require(is_image, "a Picture's pixels must be a numpy array of (height, width) or (height, width, 3)")
    _require(pixels.dtype.name in SAMPLE_TYPES, f"{pixels.dtype} samples are not supported")
    if alpha is not None:
        fits = _is_plain_array(alpha) and alpha.shape == pixels.shape[:2] and alpha.dtype.name == pixels.dtype.name
        _require(fits, f"a Picture's alpha must be {pixels.dtype.name} of {pixels.shape[:2]}, like its pixels")
        alpha = in_native_order(alpha)
    pixels = in_native_order(pixels)
    _check_appearance(picture.appearance, pixels)
    return replace(picture, pixels=pixels, alpha=alpha)


def _page_of(image: Any, keep_metadata: bool) -> Picture:
    picture = _checked(_as_picture(image))
    if not keep_metadata:
        return picture.with_metadata(Metadata())
    return with_kept(picture, metadata_of(image)) if isinstance(image, Image.Image) else picture


def as_pictures(image: Images, max_pixels: int, keep_metadata: bool = False) -> list[Picture]:
    """The pages of anything that `encode` takes."""
    if is_file(image):
        image = read_image(cast(File, image), keep_metadata=keep_metadata, max_pixels=max_pixels)
    pictures = [_page_of(each, keep_metadata) for each in (image if isinstance(image, Sequence) else [image])]
    check_sizes([picture.pixels.shape[:2] for picture in pictures], max_pixels)
    return pictures
