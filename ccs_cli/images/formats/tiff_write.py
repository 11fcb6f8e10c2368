"""Writing TIFF: loose pages, or a stack described in the style that it was read in."""

from collections.abc import Sequence
from dataclasses import replace
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
import tifffile

from ccs_cli.images import exif
from ccs_cli.images.picture import (
    COLOUR_TABLE_TAG,
    EXTRA_SAMPLES_TAG,
    PLANAR_TAG,
    RESOLUTIONS,
    TAG_TYPES,
    Picture,
    Stack,
)
from ccs_cli.images.ranges import NO_DATA_TAG

_BIGTIFF_FROM = 1 << 31  # bytes
_IMAGEJ_TYPES = {  # by photometric interpretation and axes
    ("minisblack", "YX"): ("uint8", "uint16", "int16", "float32"),
    ("palette", "YX"): ("uint8",),
    ("rgb", "YXS"): ("uint8",),
}
_OME_TYPES = ("uint8", "uint16", "int16", "float32", "int8", "uint32", "int32", "float64")


class _Directory(NamedTuple):
    """An image file directory: (H, W), (H, W, S) or planar (S, H, W) samples, and tifffile's options for them."""

    samples: np.ndarray
    axes: str
    options: dict[str, Any]


def _tag_options(tags: dict[int, bytes], no_data: str, is_plain_grey: bool, dtype: np.dtype) -> dict[str, Any]:
    """A colour table with an entry for every value is a palette. Any other is only a tag, as ImageJ writes it."""
    options: dict[str, Any] = {}
    if is_plain_grey and dtype.kind == "u" and len(tags.get(COLOUR_TABLE_TAG, b"")) == 6 << 8 * dtype.itemsize:
        table = np.frombuffer(tags.pop(COLOUR_TABLE_TAG), "<u2")
        options = {"photometric": "palette", "colormap": table.reshape(3, -1)}
    extra: list[tuple[Any, ...]] = [(NO_DATA_TAG, "s", 0, no_data, False)] if no_data else []
    for code in tags.keys() - {PLANAR_TAG, EXTRA_SAMPLES_TAG}:  # tifffile writes those two itself
        values = np.frombuffer(tags[code], TAG_TYPES[code])
        is_text = values.dtype.kind == "S"
        extra.append((code, values.dtype.char.replace("S", "s"), len(values), tags[code] if is_text else values, False))
    return options | {"extratags": extra}


def _directory(first: Picture, *others: Picture) -> _Directory:
    """`others` are grey pages that become further channels of the first."""
    appearance, tags = first.appearance, dict(first.appearance.tiff_tags)
    planes, kinds = [other.pixels for other in others], ["unspecified"] * len(others)
    if first.alpha is not None:
        declared = np.frombuffer(tags.get(EXTRA_SAMPLES_TAG, b""), "<u2")
        place = declared.nonzero()[0][0] if declared.any() else len(planes)
        planes.insert(place, first.alpha)
        kinds.insert(place, "unspecified" if appearance.extra_channel else "unassalpha")
    samples = np.dstack([first.pixels, *planes]) if planes else first.pixels
    axes, layout = ("YXS", "contig") if samples.ndim == 3 else ("YX", None)
    if layout and PLANAR_TAG in tags:
        samples, axes, layout = np.moveaxis(samples, 2, 0), "SYX", "separate"
    grey = "miniswhite" if appearance.min_is_white else "minisblack"
    options = {
        "photometric": "rgb" if first.pixels.ndim == 3 else grey,
        "planarconfig": layout,
        "extrasamples": kinds or None,
        "bitspersample": appearance.white.bit_length() or None,
        "compression": None if appearance.white else "zlib",  # tifffile does not compress packed samples
        "iccprofile": appearance.icc or None,
        "resolution": appearance.dpi,
        "resolutionunit": "inch" if appearance.dpi else None,
        "software": False,
    }
    is_plain_grey = not (layout or appearance.white)
    return _Directory(samples, axes, options | _tag_options(tags, appearance.no_data, is_plain_grey, samples.dtype))


def _stack_of(pictures: Sequence[Picture]) -> Stack | None:
    """None unless the directories are alike, as those of one array must be, and their further channels are grey."""
    first, stack = pictures[0], pictures[0].appearance.stack
    if not stack or (first.pixels.shape[1:] == (1,) and stack.pages_per_directory == 1):
        return None  # tifffile would take the width of a column for a channel
    stack = stack.of_pages(len(pictures))
    for index, each in enumerate(pictures):
        is_channel = index % stack.pages_per_directory
        shape = first.pixels.shape[:2] if is_channel else first.pixels.shape
        rest_fits = each.alpha is None if is_channel else (each.alpha is None) == (first.alpha is None)
        if (each.pixels.shape, each.pixels.dtype) != (shape, first.pixels.dtype) or not rest_fits:
            return None
        if not is_channel and replace(each.appearance, metadata=first.appearance.metadata) != first.appearance:
            return None
    return stack


def _style(stack: Stack, first: _Directory) -> str:
    """The stack's own, or else tifffile's JSON, which describes any array."""
    dtype, options = first.samples.dtype.name, first.options
    if "unassalpha" in (options["extrasamples"] or ()) or options["bitspersample"]:
        return "shaped"
    in_imagej_order = stack.axes == "".join(axis for axis in "TZC" if axis in stack.axes)
    imagej_types = _IMAGEJ_TYPES.get((options["photometric"], first.axes), ())
    if stack.style == "imagej" and in_imagej_order and dtype in imagej_types and not options["extrasamples"]:
        return "imagej"
    has_ome_axes = len(set(stack.axes) & set("TZC")) == len(stack.axes)
    if stack.style == "ome" and dtype in _OME_TYPES and has_ome_axes and options["photometric"] != "miniswhite":
        return "ome"
    return "shaped"


def _write_stack(stream: BytesIO, pictures: Sequence[Picture], stack: Stack, big: bool) -> None:
    count = stack.pages_per_directory
    directories = [_directory(*pictures[start : start + count]) for start in range(0, len(pictures), count)]
    if stack.axes.endswith("S"):
        stack = stack._replace(axes=stack.axes[:-1], shape=stack.shape[:-1])
    first, scale = directories[0], dict(stack.scale)
    options, style = first.options, _style(stack, first)
    resolution = [scale.pop(name, 1) for name in RESOLUTIONS]
    if not options["resolution"]:
        options |= {"resolution": resolution, "resolutionunit": "none"}
    if style == "imagej":
        # ImageJ itself reads only uncompressed classic TIFF, and past 4 GB only with one directory.
        options |= {"compression": None, "truncate": big}
        # Its description is ASCII, in which it spells other letters as \u00B5.
        scale = {name: _escaped(value) if isinstance(value, str) else value for name, value in scale.items()}
    samples = np.stack([each.samples for each in directories]).reshape(*stack.shape, *first.samples.shape)
    with tifffile.TiffWriter(stream, bigtiff=big and style != "imagej", **{style: True}) as writer:  # type: ignore[arg-type]
        writer.write(samples, metadata=scale | {"axes": stack.axes + first.axes}, **options)


def _escaped(word: str) -> str:
    return "".join(letter if letter.isascii() else f"\\u{ord(letter):04X}" for letter in word)


def _add_metadata(stream: BytesIO, pictures: Sequence[Picture]) -> None:
    """tifffile writes no EXIF. So each directory that has metadata moves to the file's end, with the tags for it."""
    stream.seek(0)
    with tifffile.TiffFile(stream) as file:
        layout, offsets = exif.Layout(file.byteorder, file.is_bigtiff), [page.offset for page in file.pages]
    link = layout.first_link
    for offset, picture in zip(offsets, pictures, strict=False):  # a large ImageJ stack has one directory
        tags = exif.tags_for_tiff(picture.appearance, picture.pixels.shape)
        link = exif.extend_directory(stream, layout, link, offset, tags)


def write_tiff(pictures: Sequence[Picture]) -> bytes:
    """A TIFF file of any pages."""
    stream, big = BytesIO(), sum(picture.pixels.nbytes for picture in pictures) > _BIGTIFF_FROM
    if stack := _stack_of(pictures):
        _write_stack(stream, pictures, stack, big)
    else:
        with tifffile.TiffWriter(stream, bigtiff=big) as writer:
            for samples, _, options in map(_directory, pictures):
                writer.write(samples, metadata=None, **options)
    if any(picture.appearance.metadata.exif or picture.appearance.metadata.xmp for picture in pictures):
        _add_metadata(stream, pictures[:: stack.pages_per_directory if stack else 1])
    return stream.getvalue()
