"""Writing TIFF: loose pages, or a stack described in the style that it was read in."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
import tifffile

from ccs_cli.images.picture import RESOLUTIONS, Picture, Stack
from ccs_cli.images.ranges import NO_DATA_TAG

_BIGTIFF_FROM = 1 << 31  # bytes
_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
_OME_TYPES = (*_IMAGEJ_TYPES, "int8", "uint32", "int32", "float64")


def _options(picture: Picture) -> dict[str, Any]:
    appearance = picture.appearance
    grey = "miniswhite" if appearance.min_is_white else "minisblack"
    extra = "unspecified" if appearance.extra_channel else "unassalpha"
    return {
        "photometric": "rgb" if picture.pixels.ndim == 3 else grey,
        "planarconfig": "contig" if picture.pixels.ndim == 3 or picture.alpha is not None else None,
        "extrasamples": None if picture.alpha is None else [extra],
        "bitspersample": appearance.white.bit_length() or None,
        "compression": None if appearance.white else "zlib",  # tifffile does not compress packed samples
        "iccprofile": appearance.icc or None,
        "resolution": appearance.dpi,
        "resolutionunit": "inch" if appearance.dpi else None,
        "extratags": [(NO_DATA_TAG, "s", 0, appearance.no_data, False)] if appearance.no_data else None,
        "software": False,
    }


def _stack_of(pictures: Sequence[Picture]) -> Stack | None:
    """None unless the pages are alike, as those of one array must be."""
    kinds = {(each.pixels.shape, each.pixels.dtype, each.alpha is None, each.appearance) for each in pictures}
    stack = pictures[0].appearance.stack
    is_column = pictures[0].pixels.shape[1:] == (1,)  # tifffile would take its width for a channel
    return stack.of_pages(len(pictures)) if stack and len(kinds) == 1 and not is_column else None


def _style(stack: Stack, picture: Picture) -> str:
    """The stack's own, or else tifffile's JSON, which describes any array."""
    dtype, is_grey = picture.pixels.dtype.name, picture.pixels.ndim == 2
    if picture.alpha is not None or picture.appearance.white or picture.appearance.min_is_white:
        return "shaped"
    in_imagej_order = stack.axes == "".join(axis for axis in "TZC" if axis in stack.axes)
    if stack.style == "imagej" and in_imagej_order and (dtype in _IMAGEJ_TYPES if is_grey else dtype == "uint8"):
        return "imagej"
    if stack.style == "ome" and dtype in _OME_TYPES and len(set(stack.axes) & set("TZC")) == len(stack.axes):
        return "ome"
    return "shaped"


def _write_stack(stream: BytesIO, pictures: Sequence[Picture], stack: Stack, big: bool) -> None:
    first, options, scale = pictures[0].with_alpha(), _options(pictures[0]), dict(stack.scale)
    style = _style(stack, pictures[0])
    resolution = [scale.pop(name, 1) for name in RESOLUTIONS]
    if not options["resolution"]:
        options |= {"resolution": resolution, "resolutionunit": "none"}
    if style == "imagej":
        # ImageJ itself reads only uncompressed classic TIFF, and past 4 GB only with one directory.
        options |= {"compression": None, "truncate": big}
        # Its description is ASCII, in which it spells other letters as \u00B5.
        scale = {name: _escaped(value) if isinstance(value, str) else value for name, value in scale.items()}
    samples = np.stack([picture.with_alpha() for picture in pictures]).reshape(*stack.shape, *first.shape)
    metadata = scale | {"axes": stack.axes + "YXS"[: first.ndim]}
    with tifffile.TiffWriter(stream, bigtiff=big and style != "imagej", **{style: True}) as writer:  # type: ignore[arg-type]
        writer.write(samples, metadata=metadata, **options)


def _escaped(word: str) -> str:
    return "".join(letter if letter.isascii() else f"\\u{ord(letter):04X}" for letter in word)


def write_tiff(pictures: Sequence[Picture]) -> bytes:
    """A TIFF file of any pages."""
    stream, big = BytesIO(), sum(picture.pixels.nbytes for picture in pictures) > _BIGTIFF_FROM
    if stack := _stack_of(pictures):
        _write_stack(stream, pictures, stack, big)
    else:
        with tifffile.TiffWriter(stream, bigtiff=big) as writer:
            for picture in pictures:
                writer.write(picture.with_alpha(), metadata=None, **_options(picture))
    return stream.getvalue()
