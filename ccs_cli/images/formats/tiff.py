"""Listing a TIFF file: which directories are images and which are masks, and where it ends."""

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

from ccs_cli.images import exif
from ccs_cli.images.formats.streams import (
    SIGNATURES,
    LazyPage,
    Listing,
    damage_error,
    find,
    kind_at,
    read_at,
    size_of,
)
from ccs_cli.images.formats.tiff_frame import Frame, is_described, padding_of, shaped_description
from ccs_cli.images.formats.tiff_page import read_frame
from ccs_cli.images.formats.tiff_stacks import find_stacks
from ccs_cli.images.picture import TAG_TYPES, Metadata, Picture, Tags
from ccs_cli.limits import check_metadata_size, check_tags_size

_SIGNATURE = re.compile(SIGNATURES["tiff"])
_DIRECTORIES_PER_PAGE = 16  # a page may bring a mask, and a pyramid of smaller copies of both
_MAX_FALSE_SIGNATURES = 64  # after this many, the search for a following TIFF file gives up
_METAMORPH_PLANES_TAG = 33629  # it has one value for each frame


@contextmanager
def _refusing_damage() -> Iterator[None]:
    """Refuses a broken chain of directories, for which tifffile would only log an error."""
    logger, log = logging.getLogger("tifffile"), BufferingHandler(capacity=1 << 20)
    logger.addHandler(log)
    try:
        yield
    finally:
        logger.removeHandler(log)
    errors = (record for record in log.buffer if record.levelno >= logging.ERROR)
    if any("TiffPages" in error.getMessage() for error in errors):
        raise damage_error("pages are missing")


def _open(stream: IO[bytes], start: int = 0) -> tifffile.TiffFile:
    """Opens the TIFF file that begins at `start` of a stream."""
    size = size_of(stream) - start
    stream.seek(start)
    # For ScanImage's files, tifffile would guess most directories and list no tags for them.
    return tifffile.TiffFile(stream, name="image", offset=start, size=size, is_scanimage=False)


def _is_main_image(directory: Any) -> bool:
    """Whether a directory is a page, and not a thumbnail, a mask or a level of a pyramid."""
    return not (directory.is_reduced or directory.is_mask or directory.is_subifd)


def _directories(file: tifffile.TiffFile, max_pages: int) -> list[Any]:
    """Lists the directories of up to `max_pages` images, each followed by its sub-directories."""
    found = []
    image_count = 0
    for directory in islice(file.pages, max_pages * _DIRECTORIES_PER_PAGE):
        image_count += _is_main_image(directory)
        if image_count > max_pages:
            break
        found += [directory, *islice(directory.pages or (), _DIRECTORIES_PER_PAGE)]
    return found


def _frame_count(directory: Any, is_only_image: bool) -> int:
    """Counts the frames that lie one after another where a directory's samples start."""
    shaped, imagej = shaped_description(directory), directory.parent.imagej_metadata or {}
    count = 1
    if shaped.get("truncated"):
        count = math.prod(map(int, shaped["shape"])) // directory.size
    elif is_only_image and directory.is_stk:
        count = directory.tags[_METAMORPH_PLANES_TAG].count
    elif is_only_image:
        count = int(imagej.get("images", 1))
        if count == directory.samplesperpixel == imagej.get("channels"):
            count = 1  # some writers count the colours of one frame as images
    if count <= 1:
        return 1
    end = directory.dataoffsets[0] + count * directory.nbytes
    if not directory.is_final or end > directory.parent.filehandle.size:
        raise damage_error(f"it declares {count} frames, and does not hold them")
    return count


def _read_tags(directory: Any, leader: Any, known_values: dict[bytes, bytes]) -> Tags:
    """Reads the tags of `TAG_TYPES` from a directory, or else from its stack's first, `leader`.

    Equal values share their memory through `known_values`, because a stack may repeat a large
    colour table on every page.
    """
    file, tags = directory.parent, []
    for code, dtype in TAG_TYPES.items():
        if (tag := directory.tags.get(code) or leader.tags.get(code)) and tag.count:
            check_tags_size(tag.valuebytecount)
            values = read_at(file.filehandle, tag.valueoffset, tag.valuebytecount)
            if dtype != "S1":
                stored_type = file.byteorder + tag.dataformat[-1]
                values = np.frombuffer(values, stored_type).astype(dtype).tobytes()
            tags.append((code, known_values.setdefault(values, values)))
    check_tags_size(sum(map(len, known_values)))
    return tuple(tags)


def _frames(directories: list[Any]) -> Iterator[Frame]:
    """Yields the frames. Thumbnails and masks are frames only if the file has nothing else."""
    images: list[Frame] = []
    for directory in directories:
        if _is_main_image(directory):
            images.append(Frame(directory))
        elif images and directory.is_mask and not directory.is_reduced:
            images[-1] = images[-1]._replace(mask=directory)
    described = None  # the last directory that had a description
    known_values: dict[bytes, bytes] = {}
    for image in images or [Frame(each) for each in directories if not each.is_subifd]:
        directory = image.directory
        if is_described(directory):
            described = directory
        leader = directory if described is None else described
        if (leader.shape, leader.dtype) != (directory.shape, directory.dtype):
            leader = directory
        tags = _read_tags(directory, leader, known_values)
        for number in range(_frame_count(directory, is_only_image=len(images) == 1)):
            yield Frame(directory, number, image.mask, leader, tags)


def _used_length(directories: list[Any], frames: list[Frame]) -> int:
    """Returns the end of the last byte that any directory, tag or segment takes."""
    ends = [frame.offset + frame.directory.nbytes for frame in frames if frame.number]
    for directory in directories:
        layout = directory.parent.tiff
        ends += map(sum, zip(directory.dataoffsets, directory.databytecounts, strict=False))
        ends += [tag.valueoffset + tag.valuebytecount for tag in directory.tags]
        ends += [tag.offset + layout.tagsize + layout.offsetsize for tag in directory.tags]
    return max(ends, default=0)


def _file_length(stream: IO[bytes], used_length: int) -> int:
    """Returns where the next image starts, as a TIFF states no length and may have spare bytes."""
    for start in (used_length, used_length + 1):  # files are padded to an even length
        if kind_at(stream, start):
            return start
    position, size = used_length, size_of(stream)
    for _ in range(_MAX_FALSE_SIGNATURES):
        position = find(stream, _SIGNATURE, position)
        if position == size:
            break
        with suppress(Exception):  # the signature can occur by chance, or in a camera's notes
            if _open(stream, position).pages.first.dataoffsets:
                return position
        position += 1
    return size


def _read_page(read_pictures: Callable[[], list[Picture]], index: int, notice: str) -> Picture:
    """Returns one of the pictures of a frame, which are decoded together."""
    with _refusing_damage():
        return read_pictures()[index].with_notice(notice)


def _read_metadata(stream: IO[bytes], directory: Any) -> Metadata:
    """Reads an image's XMP, and its EXIF, whose first directory is the image's own."""
    xmp = b""
    if tag := directory.tags.get(exif.XMP_TAG):
        check_metadata_size(tag.valuebytecount)
        xmp = read_at(stream, tag.valueoffset, tag.valuebytecount)
    layout = exif.Layout(directory.parent.byteorder, directory.parent.is_bigtiff)
    reader = exif.Reader(partial(read_at, stream), layout)
    tags = reader.directory(directory.offset)
    if is_described(directory):  # the writer describes the stack anew
        tags.pop(exif.DESCRIPTION_TAG, None)
    return Metadata(exif.pack(tags, layout.order), xmp, reader.damaged, tuple(reader.dropped))


def list_tiff(stream: IO[bytes], max_pages: int) -> Listing:
    """Lists up to `max_pages` pages of a TIFF file."""
    with _refusing_damage():
        file = _open(stream)
        directories = _directories(file, max_pages)
        frames = list(islice(_frames(directories), max_pages))
        if not frames:
            raise damage_error("it has no pages")
        stacks, notice = find_stacks(file, frames, complete=len(frames) < max_pages)
        length = _file_length(stream, _used_length(directories, frames))
    pages: list[LazyPage] = []
    for frame, stack in zip(frames, stacks, strict=True):
        directory, channels = frame.directory, frame.page_count
        height, width = directory.imagelength, directory.imagewidth
        padding = padding_of(directory)
        if frame.mask is not None:
            padding += padding_of(frame.mask) + max(frame.mask.size - directory.size, 0)
        read_once = cache(partial(read_frame, stream, frame, stack))
        metadata = partial(_read_metadata, stream, directory)
        for index in range(min(channels, max_pages - len(pages))):
            read = partial(_read_page, read_once, index, notice)
            pages.append(LazyPage(height, width, read, padding, channels, metadata))
    return Listing(pages, length)
