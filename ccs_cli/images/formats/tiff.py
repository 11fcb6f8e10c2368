"""The pages of a TIFF file: which directories are pages or masks, what stack they make, and where the file ends.

tifffile's own `series` is not used: it opens other files that a description names, and trusts its sizes.
"""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import islice
from logging.handlers import BufferingHandler
from typing import IO, Any

import numpy as np
import tifffile

from ccs_cli.errors import FormatError
from ccs_cli.images import exif
from ccs_cli.images.formats.streams import SIGNATURES, Listing, Pending, find, kind_at, read_at, size_of
from ccs_cli.images.formats.tiff_page import Frame, padding_of, pages_in, read_frame
from ccs_cli.images.picture import RESOLUTIONS, TAG_TYPES, Metadata, Picture, Stack, Tags, scale_from
from ccs_cli.limits import check_metadata_size, check_tags_size

_SIGNATURE = re.compile(SIGNATURES["tiff"])
_DIRECTORIES_PER_PAGE = 16  # a page may bring a mask, and a pyramid of smaller copies of both
_MOST_FALSE_STARTS = 64
_IMAGEJ_AXES = {"T": "frames", "Z": "slices", "C": "channels"}
_METAMORPH_PLANES_TAG = 33629
_NO_UNIT = 1
_UNREADABLE = (ValueError, TypeError, KeyError, IndexError, AttributeError, SyntaxError, OverflowError, RecursionError)


def _shaped_metadata(directory: Any) -> dict[str, Any]:
    with suppress(*_UNREADABLE):
        return dict(json.loads(directory.shaped_description))
    return {}


def _frames_in(directory: Any, alone: bool) -> int:
    """How many frames lie one after another where a directory's data starts. `alone` if it is the only page."""
    shaped, imagej = _shaped_metadata(directory), directory.parent.imagej_metadata or {}
    if shaped.get("truncated"):
        count = math.prod(map(int, shaped["shape"])) // directory.size
    elif alone and directory.is_stk:
        count = directory.tags[_METAMORPH_PLANES_TAG].count
    elif alone:
        # Some writers count the colours of one page as images.
        count = int(imagej.get("images", 1))
        count = 1 if count == directory.samplesperpixel == imagej.get("channels") else count
    else:
        count = 1
    if count <= 1:
        return 1
    if not directory.is_final or directory.dataoffsets[0] + count * directory.nbytes > directory.parent.filehandle.size:
        raise FormatError(f"the image is cut or damaged: it declares {count} frames, and does not hold them")
    return count


def _without_single_axes(style: str, lengths: dict[str, int], metadata: dict[str, Any]) -> Stack:
    kept = {axis: length for axis, length in lengths.items() if length != 1}
    return Stack(style, "".join(kept), tuple(kept.values()), scale_from(metadata))


def _imagej(metadata: dict[str, Any], first: Any, count: int) -> Stack:
    order = metadata.get("order", "czt").replace("default", "czt").upper()[::-1]
    lengths = {axis: metadata.get(_IMAGEJ_AXES[axis], 1) for axis in order}
    if first.samplesperpixel == lengths["C"] and math.prod(lengths.values()) != count:
        lengths["C"] = 1  # the channels are the colours within a page
    if math.prod(lengths.values()) == 1:
        lengths["Z"] = metadata.get("images", 1) if count > 1 else 1  # as ImageJ shows a plain stack
    return _without_single_axes("imagej", lengths, metadata)


def _as_list(elements: Any) -> list[dict[str, Any]]:
    return elements if isinstance(elements, list) else [elements or {}]


def _ome(xml: str, first: Any) -> Stack:
    (image,) = _as_list(tifffile.xml2dict(xml)["OME"]["Image"])
    pixels = image["Pixels"]
    lengths = {axis: pixels[f"Size{axis}"] for axis in pixels["DimensionOrder"][:1:-1]}
    lengths["C"] //= first.samplesperpixel
    for entry in _as_list(pixels.get("TiffData")):
        place = [entry.get(f"First{axis}", 0) for axis in lengths]
        if np.ravel_multi_index(place, tuple(lengths.values())) != entry.get("IFD", 0):
            raise ValueError("the pages are not in the order of the axes")
    return _without_single_axes("ome", lengths, pixels)


def _shaped(metadata: dict[str, Any], first: Any) -> Stack:
    shape, depth = tuple(metadata["shape"]), len(metadata["shape"]) - len(first.shape)
    if shape[depth:] != first.shape:
        return Stack("shaped", "", (), scale_from(metadata))
    return Stack("shaped", metadata.get("axes", "Q" * depth)[:depth], shape[:depth], scale_from(metadata))


def _described(file: tifffile.TiffFile, count: int) -> Stack | None:
    first: Any = file.pages.first
    resolution = {}
    if first.resolutionunit == _NO_UNIT and first.resolution != (1, 1):
        resolution = dict(zip(RESOLUTIONS, map(float, first.resolution), strict=True))
    if first.is_ome:
        return _ome(first.description, first)
    if file.imagej_metadata:
        return _imagej(file.imagej_metadata | resolution, first, count)
    if shaped := _shaped_metadata(first):
        return _shaped(shaped | resolution, first)
    return None


def _find_stack(file: tifffile.TiffFile, count: int, complete: bool) -> tuple[Stack | None, str]:
    """The stack that a file's `count` pages make, and a notice. Unless `complete`, the file has more pages."""
    declared = (file.imagej_metadata or {}).get("images", 1)
    if complete and count > 1 and declared > count * file.pages.first.samplesperpixel:
        raise FormatError(f"the image is cut or damaged: it declares {declared} frames, and holds {count}")
    misfit = "its description of the stack does not fit its pages, which are kept as loose pages"
    try:
        stack = _described(file, count)
    except _UNREADABLE:
        return None, misfit
    if stack is None:
        return None, ""
    # tifffile describes every array so. Loose pages say as much, and a format older than stacks holds them.
    if stack.axes in ("", "Q", "I") and not dict(stack.scale).keys() - {"mode"} and pages_in(file.pages.first) == 1:
        return None, ""
    if not stack.is_valid() or (complete and math.prod(stack.shape) != count):
        return None, misfit
    return stack, ""


@contextmanager
def _refusing_damage() -> Iterator[None]:
    """At a broken chain of pages tifffile only logs an error, and returns the pages before it."""
    logger, complaints = logging.getLogger("tifffile"), BufferingHandler(1 << 20)
    logger.addHandler(complaints)
    try:
        yield
    finally:
        logger.removeHandler(complaints)
    if any(record.levelno >= logging.ERROR and "TiffPages" in record.getMessage() for record in complaints.buffer):
        raise FormatError("the image is cut or damaged: pages are missing")


def _open(stream: IO[bytes], start: int = 0) -> tifffile.TiffFile:
    size = size_of(stream) - start
    stream.seek(start)
    # For ScanImage's files tifffile would guess most directories from the first few, and list no tags for them.
    return tifffile.TiffFile(stream, name="image", offset=start, size=size, is_scanimage=False)


def _directories(file: tifffile.TiffFile, most: int) -> list[Any]:
    """The directories of up to `most` pages, each followed by those that hang from it."""
    found, pages = [], 0
    for directory in islice(file.pages, most * _DIRECTORIES_PER_PAGE):
        pages += _is_page(directory)
        if pages > most:
            break
        found += [directory, *islice(directory.pages or (), _DIRECTORIES_PER_PAGE)]
    return found


def _is_page(directory: Any) -> bool:
    return not (directory.is_reduced or directory.is_mask or directory.is_subifd)


def _kept_tags(directory: Any, leader: Any, known: dict[bytes, bytes]) -> Tags:
    """Pages share the values that are `known`, since a stack may repeat a large colour table on every one."""
    tags = []
    for code, dtype in TAG_TYPES.items():
        if (tag := directory.tags.get(code) or leader.tags.get(code)) and tag.count:
            check_tags_size(tag.valuebytecount)
            values = read_at(directory.parent.filehandle, tag.valueoffset, tag.valuebytecount)
            if dtype != "S1":
                values = np.frombuffer(values, directory.parent.byteorder + tag.dataformat[-1]).astype(dtype).tobytes()
            tags.append((code, known.setdefault(values, values)))
    check_tags_size(sum(map(len, known)))
    return tuple(tags)


def _frames(directories: list[Any]) -> Iterator[Frame]:
    """Thumbnails and masks are no pages, unless the file has nothing else."""
    pages: list[list[Any]] = []
    for directory in directories:
        if _is_page(directory):
            pages.append([directory, None])
        elif pages and directory.is_mask and not directory.is_reduced:
            pages[-1][1] = directory
    leader, known = None, dict[bytes, bytes]()
    for directory, mask in pages or [[each, None] for each in directories if not each.is_subifd]:
        if directory.is_shaped or directory.is_imagej or directory.is_ome:
            leader = directory
        is_led = leader is not None and (leader.shape, leader.dtype) == (directory.shape, directory.dtype)
        first = leader if is_led else directory
        tags = _kept_tags(directory, first, known)
        for index in range(_frames_in(directory, alone=len(pages) == 1)):
            yield Frame(directory, index, mask, first, tags)


def _used_length(directories: list[Any], frames: list[Frame]) -> int:
    ends = [frame.offset + frame.directory.nbytes for frame in frames if frame.index]
    for directory in directories:
        layout = directory.parent.tiff
        ends += map(sum, zip(directory.dataoffsets, directory.databytecounts, strict=False))
        ends += [tag.valueoffset + tag.valuebytecount for tag in directory.tags]
        ends += [tag.offset + layout.tagsize + layout.offsetsize for tag in directory.tags]
    return max(ends, default=0)


def _file_length(stream: IO[bytes], used: int) -> int:
    """A TIFF states no length, and may have bytes that no page uses. So it runs until another image starts."""
    position, size = used, size_of(stream)
    for start in (used, used + 1):  # files are padded to an even length
        if kind_at(stream, start):
            return start
    for _ in range(_MOST_FALSE_STARTS):
        position = find(stream, _SIGNATURE, position)
        if position == size:
            break
        with suppress(Exception):  # the signature's four bytes can occur by chance, or in a camera's notes
            if _open(stream, position).pages.first.dataoffsets:
                return position
        position += 1
    return size


def _with_channels(stack: Stack | None, frames: list[Frame]) -> Stack | None:
    """The stack of the pages that the frames' channels become. Frames that differ in those make none."""
    count, *others = {pages_in(frame.directory) for frame in frames}
    if others or count == 1:
        return None if others else stack
    stack = stack or Stack("shaped", "", ()).of_pages(len(frames))
    return stack._replace(axes=stack.axes + "S", shape=(*stack.shape, count))


def _read(pictures: Callable[[], list[Picture]], index: int, notice: str) -> Picture:
    with _refusing_damage():
        return pictures()[index].with_notice(notice)


def _metadata(stream: IO[bytes], directory: Any) -> Metadata:
    """A TIFF directory is itself the first directory of EXIF."""
    xmp, layout = b"", exif.Layout(directory.parent.byteorder, directory.parent.is_bigtiff)
    if tag := directory.tags.get(exif.XMP_TAG):
        check_metadata_size(tag.valuebytecount)
        xmp = read_at(stream, tag.valueoffset, tag.valuebytecount)
    reader = exif.Reader(partial(read_at, stream), layout)
    tags = reader.directory(directory.offset)
    if directory.is_shaped or directory.is_imagej or directory.is_ome:
        tags.pop(exif.DESCRIPTION_TAG, None)
    return Metadata(exif.pack(tags, layout.order), xmp, reader.damaged)


def list_tiff(stream: IO[bytes], most: int) -> Listing:
    """Up to `most` pages of a TIFF file."""
    with _refusing_damage():
        file = _open(stream)
        directories = _directories(file, most)
        frames = list(islice(_frames(directories), most))
        if not frames:
            raise FormatError("the image is cut or damaged: it has no pages")
        stack, notice = _find_stack(file, len(frames), complete=len(frames) < most)
        length = _file_length(stream, _used_length(directories, frames))
    stack, pages = _with_channels(stack, frames), list[Pending]()
    for frame in frames:
        directory, count = frame.directory, pages_in(frame.directory)
        padding = padding_of(directory)
        if frame.mask is not None:
            padding += padding_of(frame.mask) + max(frame.mask.size - directory.size, 0)
        pictures = cache(partial(read_frame, stream, frame, stack))
        metadata = partial(_metadata, stream, directory)
        for index in range(min(count, most - len(pages))):
            read = partial(_read, pictures, index, notice)
            pages.append(Pending(directory.imagelength, directory.imagewidth, read, padding, count, metadata))
    return Listing(pages, length)
