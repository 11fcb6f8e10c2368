"""Writing TIFF: loose pages, or stacks that are described in the style that they were read in."""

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
    TAG_TYPES,
    Appearance,
    Picture,
)
from ccs_cli.images.ranges import NO_DATA_TAG
from ccs_cli.images.stack import RESOLUTIONS, Stack, find_series

_BIGTIFF_FROM = 1 << 31  # bytes of samples; half of what classic TIFF's offsets can reach
# The sample types that ImageJ reads, by colour model and the axes of one directory.
_IMAGEJ_TYPES = {
    ("minisblack", "YX"): ("uint8", "uint16", "int16", "float32"),
    ("palette", "YX"): ("uint8",),
    ("rgb", "YXS"): ("uint8",),
}
_OME_TYPES = ("uint8", "uint16", "int16", "float32", "int8", "uint32", "int32", "float64")


class _Directory(NamedTuple):
    """One image of a TIFF file, ready for tifffile."""

    picture: Picture  # its first page, whose metadata it carries
    samples: np.ndarray
    axes: str  # of the samples: "YX", "YXS", or "SYX" if they are planar
    options: dict[str, Any]  # for `TiffWriter.write`


def _tag_options(appearance: Appearance, samples: np.ndarray) -> dict[str, Any]:
    """Returns tifffile's options for a picture's colour table, no-data marker and map tags."""
    tags = dict(appearance.tiff_tags)
    options: dict[str, Any] = {"extratags": []}
    # A colour table with an entry for every value is a palette. Any other is written only as a
    # tag, as ImageJ does. An entry is 6 bytes.
    is_plain_grey = samples.ndim == 2 and samples.dtype.kind == "u" and not appearance.white
    if is_plain_grey and len(tags.get(COLOUR_TABLE_TAG, b"")) == 6 * 256**samples.itemsize:
        table = np.frombuffer(tags.pop(COLOUR_TABLE_TAG), "<u2")
        options |= {"photometric": "palette", "colormap": table.reshape(3, -1)}
    if appearance.no_data:
        options["extratags"].append((NO_DATA_TAG, "s", 0, appearance.no_data, False))
    for code in tags.keys() - {PLANAR_TAG, EXTRA_SAMPLES_TAG}:  # tifffile writes those two itself
        values = np.frombuffer(tags[code], TAG_TYPES[code])
        kind, data = ("s", tags[code]) if values.dtype.kind == "S" else (values.dtype.char, values)
        options["extratags"].append((code, kind, len(values), data, False))
    return options


def _directory(first: Picture, *others: Picture) -> _Directory:
    """Prepares a picture for writing. `others` are grey pages that become its further channels."""
    appearance, tags = first.appearance, dict(first.appearance.tiff_tags)
    extras = [other.pixels for other in others]
    extra_kinds = ["unspecified"] * len(others)
    if first.alpha is not None:
        declared = np.frombuffer(tags.get(EXTRA_SAMPLES_TAG, b""), "<u2")
        place = declared.nonzero()[0][0] if declared.any() else len(extras)
        was_alpha = declared.any() or not appearance.extra_channel
        extras.insert(place, first.alpha)
        extra_kinds.insert(place, "unassalpha" if was_alpha else "unspecified")
    samples = np.dstack([first.pixels, *extras]) if extras else first.pixels
    axes = "YX" if samples.ndim == 2 else "SYX" if PLANAR_TAG in tags else "YXS"
    if axes == "SYX":
        samples = np.moveaxis(samples, 2, 0)
    grey = "miniswhite" if appearance.min_is_white else "minisblack"
    options = {
        "photometric": "rgb" if first.pixels.ndim == 3 else grey,
        "planarconfig": {"YXS": "contig", "SYX": "separate"}.get(axes),
        "extrasamples": extra_kinds or None,
        "bitspersample": appearance.white.bit_length() or None,
        "compression": None if appearance.white else "zlib",  # tifffile cannot, if bits are packed
        "iccprofile": appearance.icc or None,
        "resolution": appearance.dpi,
        "resolutionunit": "inch" if appearance.dpi else None,
        "software": False,
    }
    return _Directory(first, samples, axes, options | _tag_options(appearance, samples))


def _form_one_array(pictures: Sequence[Picture], stack: Stack) -> bool:
    """Whether a stack's directories would be alike, and all their further channels are grey."""
    first = pictures[0]
    if first.pixels.shape[1:] == (1,) and stack.pages_per_directory == 1:
        return False  # tifffile would take a width of 1 for a channel axis
    for index, picture in enumerate(pictures):
        if index % stack.pages_per_directory:  # a further channel
            fits = picture.pixels.shape == first.pixels.shape[:2] and picture.alpha is None
        else:
            appearance = replace(picture.appearance, metadata=first.appearance.metadata)
            is_alike = (picture.alpha is None) == (first.alpha is None)
            is_alike &= appearance == first.appearance
            fits = is_alike and picture.pixels.shape == first.pixels.shape
        if not fits or picture.pixels.dtype != first.pixels.dtype:
            return False
    return True


def _series_of(pictures: Sequence[Picture]) -> list[tuple[Stack, list[_Directory]]]:
    """Groups pictures into stacks of directories. Returns none if they must be loose pages."""
    series = []
    for start, stack in find_series([picture.appearance.stack for picture in pictures]).items():
        pages = pictures[start : start + stack.page_count]
        if not _form_one_array(pages, stack):
            return []
        step = stack.pages_per_directory
        directories = [_directory(*pages[at : at + step]) for at in range(0, len(pages), step)]
        if stack.axes.endswith("S"):  # that axis lies within each directory
            stack = stack._replace(axes=stack.axes[:-1], shape=stack.shape[:-1])
        series.append((stack, directories))
    return series


def _style_for(stack: Stack, first: _Directory) -> str:
    """Returns the stack's own style if that can describe it. tifffile's style always can."""
    dtype, options = first.samples.dtype.name, first.options
    if "unassalpha" in (options["extrasamples"] or ()) or options["bitspersample"]:
        return "shaped"
    if stack.style == "imagej":
        is_in_order = stack.axes == "".join(axis for axis in "TZC" if axis in stack.axes)
        dtypes = _IMAGEJ_TYPES.get((options["photometric"], first.axes), ())
        fits = is_in_order and dtype in dtypes and not options["extrasamples"]
    else:
        has_ome_axes = len(set(stack.axes) & set("TZC")) == len(stack.axes)
        fits = has_ome_axes and dtype in _OME_TYPES and options["photometric"] != "miniswhite"
    return stack.style if fits else "shaped"


def _escaped(value: float | str) -> float | str:
    r"""Spells a word for ImageJ's description, which is ASCII: µm becomes \u00B5m."""
    if not isinstance(value, str):
        return value
    return "".join(letter if letter.isascii() else f"\\u{ord(letter):04X}" for letter in value)


def _write_series(stream: BytesIO, series: list[tuple[Stack, list[_Directory]]], big: bool) -> None:
    """Writes stacks, all in one style. `big` says that they may not fit a classic TIFF."""
    styles = {_style_for(stack, directories[0]) for stack, directories in series}
    style = styles.pop() if len(styles) == 1 else "shaped"
    file_options: dict[str, Any] = {style: True, "bigtiff": big and style != "imagej"}
    with tifffile.TiffWriter(stream, **file_options) as writer:
        for stack, directories in series:
            first, scale = directories[0], dict(stack.scale)
            options = first.options
            resolution = [scale.pop(name, 1) for name in RESOLUTIONS]
            if not options["resolution"]:
                options |= {"resolution": resolution, "resolutionunit": "none"}
            if style == "imagej":
                # ImageJ reads only uncompressed classic TIFF, and past 4 GB only one directory.
                options |= {"compression": None, "truncate": big}
                scale = {name: _escaped(value) for name, value in scale.items()}
            samples = np.stack([directory.samples for directory in directories])
            samples = samples.reshape(*stack.shape, *first.samples.shape)
            writer.write(samples, metadata=scale | {"axes": stack.axes + first.axes}, **options)


def _add_metadata(stream: BytesIO, pictures: Sequence[Picture]) -> None:
    """Adds EXIF and XMP, which tifffile cannot write, to each directory of a finished file."""
    stream.seek(0)
    with tifffile.TiffFile(stream) as file:
        layout = exif.Layout(file.byteorder, file.is_bigtiff)
        offsets = [directory.offset for directory in file.pages]
    link = layout.first_link
    # A large ImageJ stack has only one directory for all its pictures.
    for offset, picture in zip(offsets, pictures, strict=False):
        tags = exif.tags_for_tiff(picture.appearance, picture.pixels.shape)
        link = exif.extend_directory(stream, layout, link, offset, tags)


def write_tiff(pictures: Sequence[Picture]) -> bytes:
    """Returns a TIFF file of any pages."""
    stream = BytesIO()
    big = sum(picture.pixels.nbytes for picture in pictures) > _BIGTIFF_FROM
    if series := _series_of(pictures):
        _write_series(stream, series, big)
        pictures = [directory.picture for _, directories in series for directory in directories]
    else:
        with tifffile.TiffWriter(stream, bigtiff=big) as writer:
            for directory in map(_directory, pictures):
                writer.write(directory.samples, metadata=None, **directory.options)
    if any(each.appearance.metadata.exif or each.appearance.metadata.xmp for each in pictures):
        _add_metadata(stream, pictures)
    return stream.getvalue()
