"""Output formats, what each can hold, and writing them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ccs_cli.errors import FormatError, OptionError
from ccs_cli.images.formats.pillow import write_with_pillow
from ccs_cli.images.formats.png import Cicp, cicp_in, write_png
from ccs_cli.images.formats.pnm import write_pnm
from ccs_cli.images.metadata import DAMAGE_NOTICE
from ccs_cli.images.picture import (
    COLOUR_TABLE_TAG,
    SAMPLE_TYPES,
    Appearance,
    Metadata,
    Outline,
    Picture,
    palette_colours,
    profile_for,
)
from ccs_cli.limits import MAX_METADATA, MAX_SIDE


class Format(NamedTuple):
    """What a kind of output file can hold."""

    suffixes: tuple[str, ...]
    dtypes: Sequence[str] = ("uint8",)
    alpha: bool = False
    pages: bool = False
    longest_side: int = MAX_SIDE
    tagged_dtypes: Sequence[str] = ()  # the types that it holds together with HDR or wide-gamut tags
    longest_metadata: int = MAX_METADATA  # in bytes, of EXIF and of XMP
    default_quality: int | None = None  # from 1 to 100; None if the format is lossless


FORMATS = {
    "png": Format((".png",), ("uint8", "uint16"), alpha=True, tagged_dtypes=("uint8", "uint16")),
    "tiff": Format((".tif", ".tiff"), SAMPLE_TYPES, alpha=True, pages=True),
    "jpeg": Format((".jpg", ".jpeg"), longest_side=65500, longest_metadata=65400, default_quality=85),
    "webp": Format((".webp",), alpha=True, longest_side=16383, default_quality=85),
    "avif": Format((".avif",), alpha=True, longest_side=16384, tagged_dtypes=("uint8", "uint16"), default_quality=75),
    "bmp": Format((".bmp",), longest_metadata=0),
    "pnm": Format((".pnm", ".pgm", ".ppm"), ("uint8", "uint16"), longest_metadata=0),
}
_WRITERS = {"png": write_png, "pnm": write_pnm}
_MOST_METRIC_DPI = (2**31 - 1) * 0.0254  # PNG and BMP count pixels per metre in 31 bits


def format_of(name: str | Path) -> str:
    """The format that a name such as "jpg", or a path's suffix, stands for."""
    suffix = (name.suffix if isinstance(name, Path) else "." + name.lstrip(".")).lower()
    for key, known in FORMATS.items():
        if suffix in known.suffixes:
            return key
    raise OptionError(f"cannot tell an image format from '{name}'; ccs writes {', '.join(FORMATS)}")


def _needed_tags(appearance: Appearance) -> Cicp | None:
    """The colour tags, unless a profile stands in for them."""
    return None if appearance.icc else cicp_in(appearance.png_colour)


def _loss(pages: Sequence[Outline], target: Format) -> str | None:
    first = pages[0]
    tagged = _needed_tags(first.appearance) is not None
    if len(pages) > 1 and not target.pages:
        return f"{len(pages)} pages (--page picks one, and -o FOLDER/ takes a file for each)"
    if first.dtype not in (*target.dtypes, *(target.tagged_dtypes if tagged else ())):
        return f"{first.dtype} samples"
    if tagged and not target.tagged_dtypes:
        return "HDR or wide-gamut colour tags"
    if first.has_alpha and not target.alpha:
        return "alpha"
    return f"a side over {target.longest_side} pixels" if max(first.height, first.width) > target.longest_side else None


def _best_format(pages: Sequence[Outline]) -> str:
    # A PNG would keep the values, but show 12-bit samples 16 times too dark, and lose what the others mean.
    appearance = pages[0].appearance
    only_tiff_says = appearance.white or appearance.no_data or appearance.stack or appearance.extra_channel
    return "tiff" if only_tiff_says or appearance.tiff_tags or _loss(pages, FORMATS["png"]) else "png"


def choose_format(pages: Sequence[Outline], wanted: str | None = None) -> str:
    """`wanted` if it loses no depth, colour, alpha or pages; by default PNG where that holds everything, else TIFF."""
    best = _best_format(pages)
    if wanted is None and any(_needed_tags(page.appearance) for page in pages) and best != "png":
        raise FormatError(
            "TIFF cannot hold HDR or wide-gamut colour tags; use --page with PNG, or --format tiff to drop them"
        )
    if wanted not in (None, best) and (loss := _loss(pages, FORMATS[wanted])):
        raise FormatError(f"{wanted.upper()} cannot hold {loss}; use {best.upper()}")
    return wanted or best


def _held_metadata(appearance: Appearance, name: str) -> Metadata:
    longest = 0 if name == "avif" and _needed_tags(appearance) else FORMATS[name].longest_metadata
    exif, xmp = (data if len(data) <= longest else b"" for data in appearance.metadata[:2])
    return appearance.metadata._replace(exif=exif, xmp=xmp)


def metadata_notice(picture: Picture, name: str) -> str:
    """What to tell the user, if a file in that format lacks some of the picture's EXIF and XMP."""
    metadata, held = picture.appearance.metadata, _held_metadata(picture.appearance, name)
    lost = [kind for kind, data, kept in zip(("EXIF", "XMP"), metadata, held, strict=False) if data != kept]
    if lost:
        return f"{name.upper()} cannot hold this picture's {' and '.join(lost)}; PNG and TIFF can"
    return DAMAGE_NOTICE if metadata.damaged else ""


def fit_metadata(picture: Picture, name: str) -> Picture:
    """Without what would be wrong in the file. Only TIFF holds a colour table, so others get its 8-bit colours."""
    table = np.frombuffer(dict(picture.appearance.tiff_tags).get(COLOUR_TABLE_TAG, b""), "<u2")
    if name != "tiff" and table.size == 3 * 256 and picture.pixels.dtype == np.uint8 and picture.pixels.ndim == 2:
        picture = replace(picture, pixels=palette_colours(picture.pixels, table.reshape(3, -1)))
    if not FORMATS[name].alpha:  # `choose_format` has checked that it is opaque
        picture = replace(picture, alpha=None)
    appearance = replace(picture.appearance, icc=profile_for(picture.pixels, picture.appearance.icc))
    if name in ("png", "bmp") and appearance.dpi and max(appearance.dpi) > _MOST_METRIC_DPI:
        appearance = replace(appearance, dpi=None)
    return replace(picture, appearance=appearance).with_metadata(_held_metadata(appearance, name))


def check_quality(quality: int | None, name: str) -> None:
    """Refuses a quality that is out of range, or that the format `name` has no use for."""
    if quality is None:
        return
    if not 1 <= quality <= 100:
        raise OptionError(f"--quality must be from 1 to 100, not {quality}")
    if FORMATS[name].default_quality is None:
        raise OptionError(f"--quality is for JPEG, WebP and AVIF output; {name.upper()} is lossless")


def write_pictures(pictures: Sequence[Picture], name: str, quality: int | None = None) -> bytes:
    """`name` comes from `choose_format`. `quality` replaces a lossy format's default."""
    check_quality(quality, name)
    quality = quality or FORMATS[name].default_quality or 100
    tags = _needed_tags(pictures[0].appearance)
    pictures = [fit_metadata(picture, name) for picture in pictures]
    if name == "tiff":
        from ccs_cli.images.formats.tiff_write import write_tiff

        return write_tiff(pictures)
    if name == "avif" and tags:
        from ccs_cli.images.formats.heif import write_tagged_avif

        return write_tagged_avif(pictures[0], tags, quality)
    return _WRITERS[name](pictures[0]) if name in _WRITERS else write_with_pillow(pictures[0], name, quality)
