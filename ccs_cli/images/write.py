"""The output formats: what each can hold, how one is chosen, and writing pictures in it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ccs_cli.errors import FormatError, OptionError
from ccs_cli.images.formats.pillow import BEST_QUALITY, write_with_pillow
from ccs_cli.images.formats.png import METRES_PER_INCH, Cicp, cicp_in, write_png
from ccs_cli.images.formats.pnm import write_pnm
from ccs_cli.images.metadata import losses_in_words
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
from ccs_cli.limits import MAX_METADATA, MAX_PROFILE, MAX_SIDE


class Format(NamedTuple):
    """What a kind of output file can hold."""

    suffixes: tuple[str, ...]
    dtypes: Sequence[str] = ("uint8",)
    alpha: bool = False
    pages: bool = False
    longest_side: int = MAX_SIDE  # pixels
    tagged_dtypes: Sequence[str] = ()  # the types that it holds with HDR or wide-gamut colour tags
    longest_metadata: int = MAX_METADATA  # bytes of EXIF, and of XMP
    longest_profile: int = MAX_PROFILE  # bytes
    default_quality: int | None = None  # from 1 to 100; None if the format is lossless


_UP_TO_16_BITS = ("uint8", "uint16")
# Each default quality is a little above that of the format's usual encoder, because the picture
# has been through one lossy codec already.
FORMATS = {
    "png": Format((".png",), _UP_TO_16_BITS, alpha=True, tagged_dtypes=_UP_TO_16_BITS),
    "tiff": Format((".tif", ".tiff"), SAMPLE_TYPES, alpha=True, pages=True),
    "jpeg": Format(
        (".jpg", ".jpeg"),
        longest_side=65500,
        longest_metadata=65400,  # one segment
        longest_profile=255 * 65519,  # 255 segments
        default_quality=85,
    ),
    "webp": Format((".webp",), alpha=True, longest_side=16383, default_quality=85),
    "avif": Format(
        (".avif",), alpha=True, longest_side=16384, tagged_dtypes=_UP_TO_16_BITS, default_quality=75
    ),
    "bmp": Format((".bmp",), longest_metadata=0),
    "pnm": Format((".pnm", ".pgm", ".ppm"), _UP_TO_16_BITS, longest_metadata=0),
}
_HIGHEST_METRIC_DPI = (2**31 - 1) * METRES_PER_INCH  # PNG and BMP count dots per metre in 31 bits
_LONGEST_SAFE_PNG_PROFILE = 1 << 20  # bytes; Pillow refuses to open a PNG with a longer one


def format_of(name: str | Path) -> str:
    """Returns the key of `FORMATS` that a name such as "jpg", or a path's suffix, stands for."""
    suffix = name.suffix if isinstance(name, Path) else "." + name.lstrip(".")
    for key, known in FORMATS.items():
        if suffix.lower() in known.suffixes:
            return key
    raise OptionError(f"cannot tell an image format from '{name}'; ccs writes {', '.join(FORMATS)}")


def _colour_tags(appearance: Appearance) -> Cicp | None:
    """Returns a picture's HDR or wide-gamut colour tags, unless a profile overrides them."""
    return None if appearance.icc else cicp_in(appearance.png_colour)


def _what_is_lost(pages: Sequence[Outline], target: Format) -> str | None:
    """Names something of the pages that a format cannot hold; None if it holds all."""
    first = pages[0]
    is_tagged = _colour_tags(first.appearance) is not None
    if len(pages) > 1 and not target.pages:
        return f"{len(pages)} pages (--page picks one, and -o FOLDER/ takes a file for each)"
    if first.dtype not in (*target.dtypes, *(target.tagged_dtypes if is_tagged else ())):
        return f"{first.dtype} samples"
    if is_tagged and not target.tagged_dtypes:
        return "HDR or wide-gamut colour tags"
    if first.has_alpha and not target.alpha:
        return "alpha"
    if len(first.appearance.icc) > target.longest_profile:
        return f"a colour profile of {len(first.appearance.icc):,} bytes"
    is_too_large = max(first.height, first.width) > target.longest_side
    return f"a side over {target.longest_side} pixels" if is_too_large else None


def _default_format(pages: Sequence[Outline]) -> str:
    """Returns PNG where that holds everything, and else TIFF."""
    first = pages[0].appearance
    # A PNG would keep the values of such a page, but not their meaning. It would show 12-bit
    # samples 16 times too dark, for example.
    needs_tags = first.white or first.no_data or first.stack or first.extra_channel
    has_long_profile = len(first.icc) > _LONGEST_SAFE_PNG_PROFILE and not first.png_colour
    needs_tiff = needs_tags or first.tiff_tags or has_long_profile
    return "tiff" if needs_tiff or _what_is_lost(pages, FORMATS["png"]) else "png"


def choose_format(pages: Sequence[Outline], wanted: str | None = None) -> str:
    """Returns `wanted`, or the default format. Refuses one that would lose part of the pages."""
    default = _default_format(pages)
    if wanted is None and default != "png" and any(_colour_tags(page.appearance) for page in pages):
        raise FormatError(
            "TIFF cannot hold HDR or wide-gamut colour tags; "
            "use --page with PNG, or --format tiff to drop them"
        )
    if wanted not in (None, default) and (lost := _what_is_lost(pages, FORMATS[wanted])):
        raise FormatError(f"{wanted.upper()} cannot hold {lost}; use {default.upper()}")
    return wanted or default


def _metadata_that_fits(appearance: Appearance, name: str) -> Metadata:
    """Returns a picture's EXIF and XMP, each only if the format `name` has room for it."""
    room = FORMATS[name].longest_metadata
    if name == "avif" and _colour_tags(appearance):
        room = 0  # the encoder that writes colour tags takes no metadata
    metadata = appearance.metadata
    exif, xmp = (data if len(data) <= room else b"" for data in (metadata.exif, metadata.xmp))
    return metadata._replace(exif=exif, xmp=xmp)


def metadata_notice(picture: Picture, name: str) -> str:
    """Says what of a decoded picture's metadata a file in the format `name` lacks, if anything."""
    metadata = picture.appearance.metadata
    written = _metadata_that_fits(picture.appearance, name)
    notices = losses_in_words(metadata)
    is_lost = {"EXIF": metadata.exif != written.exif, "XMP": metadata.xmp != written.xmp}
    if lost := " and ".join(kind for kind in is_lost if is_lost[kind]):
        notices.append(f"{name.upper()} cannot hold this picture's {lost}; PNG and TIFF can")
    return "; ".join(notices)


def fit_metadata(picture: Picture, name: str) -> Picture:
    """Adapts a picture to the format `name`, by leaving out what would be wrong in such a file."""
    pixels, appearance = picture.pixels, picture.appearance
    table = np.frombuffer(dict(appearance.tiff_tags).get(COLOUR_TABLE_TAG, b""), "<u2")
    has_palette = table.size == 3 * 256 and pixels.dtype == np.uint8 and pixels.ndim == 2
    if has_palette and name != "tiff":  # only TIFF holds a colour table, so others get its colours
        pixels = palette_colours(pixels, table.reshape(3, -1))
    appearance = replace(appearance, icc=profile_for(pixels, appearance.icc))
    if name in ("png", "bmp") and appearance.dpi and max(appearance.dpi) > _HIGHEST_METRIC_DPI:
        appearance = replace(appearance, dpi=None)
    appearance = replace(appearance, metadata=_metadata_that_fits(appearance, name))
    alpha = picture.alpha if FORMATS[name].alpha else None  # `choose_format` found it opaque
    return Picture(pixels, alpha, appearance, picture.notice)


def check_quality(quality: int | None, name: str) -> None:
    """Refuses a quality that is out of range, or that the format `name` has no use for."""
    if quality is not None and not 1 <= quality <= BEST_QUALITY:
        raise OptionError(f"--quality must be from 1 to {BEST_QUALITY}, not {quality}")
    if quality is not None and FORMATS[name].default_quality is None:
        raise OptionError(f"--quality is for JPEG, WebP and AVIF; {name.upper()} is lossless")


def write_pictures(pictures: Sequence[Picture], name: str, quality: int | None = None) -> bytes:
    """Returns an image file in the format `name`, which comes from `choose_format`.

    `quality`, from 1 to 100, replaces a lossy format's default.
    """
    check_quality(quality, name)
    quality = quality or FORMATS[name].default_quality or BEST_QUALITY
    colour_tags = _colour_tags(pictures[0].appearance)
    pictures = [fit_metadata(picture, name) for picture in pictures]
    if name == "tiff":
        from ccs_cli.images.formats.tiff_write import write_tiff

        return write_tiff(pictures)
    if name == "avif" and colour_tags:
        from ccs_cli.images.formats.heif import write_tagged_avif

        return write_tagged_avif(pictures[0], colour_tags, quality)
    if name == "png":
        return write_png(pictures[0])
    if name == "pnm":
        return write_pnm(pictures[0])
    return write_with_pillow(pictures[0], name, quality)
