"""Conversion between Pillow images and Pictures, and the formats left to Pillow: BMP, GIF and WebP.

Each format is opened by its own class. `Image.open` would load all of Pillow's plug-ins, and apply
its pixel limit in place of ours.
"""

import struct
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from io import BytesIO
from typing import IO, Any

import numpy as np
from PIL import Image

from ccs_cli.errors import FormatError
from ccs_cli.images import exif
from ccs_cli.images.formats.streams import LazyPage, Listing, read_at, size_of
from ccs_cli.images.metadata import from_info
from ccs_cli.images.picture import (
    ORIENTATION_TAG,
    Appearance,
    Metadata,
    Picture,
    colour_space_of,
    grey_if_neutral,
    make_picture,
)
from ccs_cli.limits import check_profile_size

UNITS_PER_INCH = {2: 1, 3: 2.54}  # by the value of the resolution unit's tag: inch or centimetre
BEST_QUALITY = 100
_FULL_CHROMA_QUALITY = 90  # from this quality on, JPEG and AVIF keep chroma at full resolution
_HIGHEST_JFIF_DPI = 65535  # JPEG's own header holds a 16-bit integer
_GIF_HEADER_BYTES = 13
_GIF_FRAME = struct.Struct("<HHHHB")  # a frame's left, top, width, height and flags


def _to_srgb(image: Image.Image, icc: bytes) -> Image.Image:
    """Returns the RGB image that looks as a grey or CMYK one does under its profile."""
    from PIL import ImageCms

    srgb: Any = ImageCms.createProfile("sRGB")
    try:
        converted: Any = ImageCms.profileToProfile(image, BytesIO(icc), srgb, outputMode="RGB")
    except ImageCms.PyCMSError as error:
        raise FormatError("its colour profile is damaged") from error
    return converted


def from_cmyk(inks: np.ndarray, appearance: Appearance, orientation: Any) -> Picture:
    """Makes an RGB picture of `inks`, which is uint8 (H, W, 4), or (H, W, 5) with alpha."""
    image = Image.frombytes("CMYK", inks.shape[1::-1], inks[..., :4].tobytes())
    if colour_space_of(appearance.icc) == b"CMYK":
        rgb = _to_srgb(image, appearance.icc)
        notice = "CMYK was converted to sRGB through its profile"
    else:
        rgb = image.convert("RGB")
        notice = "CMYK without a profile was converted to RGB"
    samples = np.dstack([np.asarray(rgb), inks[..., 4:]])
    return make_picture(samples, replace(appearance, icc=b""), orientation).with_notice(notice)


def _geometry_tags(image: Image.Image) -> dict[int, Any] | None:
    """Returns the EXIF tags for orientation and resolution, or None if they are unreadable."""
    codes = ORIENTATION_TAG, exif.X_RESOLUTION_TAG, exif.Y_RESOLUTION_TAG, exif.RESOLUTION_UNIT_TAG
    try:
        tags = image.getexif()
        return {code: tags[code] for code in codes if code in tags}
    except (SyntaxError, ValueError, struct.error):
        return None


def _dpi(image: Image.Image, tags: dict[int, Any]) -> tuple[float, float] | None:
    """Returns the dots per inch, across and down, if the image or its EXIF `tags` state them."""
    if image.format not in ("JPEG", "MPO") or image.info.get("jfif_unit") in (1, 2):
        return image.info.get("dpi")
    # This JPEG can state its resolution only in EXIF. Pillow would make up 72 if it does not,
    # and use the horizontal value for both directions if it does.
    try:
        per_inch = UNITS_PER_INCH[tags.get(exif.RESOLUTION_UNIT_TAG, 2)]
        across = tags[exif.X_RESOLUTION_TAG]
        return per_inch * float(across), per_inch * float(tags.get(exif.Y_RESOLUTION_TAG, across))
    except (KeyError, TypeError, ValueError):
        return None


def _samples(image: Image.Image, icc: bytes) -> np.ndarray:
    """Returns deep and CMYK samples as they are, and all others as 8-bit grey or RGB."""
    if image.mode.startswith("I") or image.mode in ("F", "CMYK"):
        return np.asarray(image)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode += "A" if image.has_transparency_data else ""
    samples = np.asarray(image if image.mode == mode else image.convert(mode))
    return grey_if_neutral(samples, icc) if image.mode in ("P", "PA") else samples


def from_pillow(
    image: Image.Image, samples: np.ndarray | None = None, png_colour: bytes = b""
) -> Picture:
    """Makes an upright picture of a Pillow image. `samples` replaces what Pillow would decode."""
    icc = b"" if image.mode == "LAB" else image.info.get("icc_profile") or b""  # Lab becomes sRGB
    check_profile_size(len(icc))
    if samples is None:
        image.load()  # Pillow turns a TIFF here, and then drops its orientation tag
        samples = _samples(image, icc)
    tags = _geometry_tags(image)
    notice = "its damaged EXIF data was ignored" if tags is None else ""
    appearance = Appearance(icc, png_colour, _dpi(image, tags or {}))
    orientation = tags.get(ORIENTATION_TAG) if tags else None
    if image.mode == "CMYK":
        return from_cmyk(samples, appearance, orientation).with_notice(notice)
    return make_picture(samples, appearance, orientation).with_notice(notice)


def metadata_of(image: Image.Image) -> Metadata:
    """Returns the unfiltered EXIF and XMP of a loaded image."""
    if image.format != "TIFF":
        return from_info(image.info)
    return from_info({"exif": image.getexif(), "xmp": image.info.get("xmp")})


def list_frames(
    image: Image.Image,
    length: int,
    max_pages: int,
    read: Callable[[Image.Image], Picture] = from_pillow,
    size: tuple[int, int] | None = None,
) -> Listing:
    """Lists the frames of an opened file. `size` replaces the height and width of its first."""

    def read_frame(index: int) -> Picture:
        image.seek(index)
        return read(image)

    frames = getattr(image, "n_frames", 1)
    height, width = size or (image.height, image.width)
    pages = [
        LazyPage(height, width, partial(read_frame, index), metadata=partial(metadata_of, image))
        for index in range(min(frames, max_pages))
    ]
    return Listing(pages, length, frames)


def list_bmp(stream: IO[bytes], max_pages: int) -> Listing:
    """Lists a Windows bitmap."""
    from PIL.BmpImagePlugin import BmpImageFile

    length, _, pixels_start = struct.unpack("<III", read_at(stream, 2, 12))
    stream.seek(0)
    image = BmpImageFile(stream)
    tile: Any = image.tile[0]
    if tile.codec_name == "raw":  # the declared length is often wrong, and here it can be computed
        line_bytes = tile.args[1]
        length = max(length, pixels_start + line_bytes * image.height)
    return list_frames(image, length if length > pixels_start else size_of(stream), max_pages)


def list_webp(stream: IO[bytes], max_pages: int) -> Listing:
    """Lists a WebP image or animation."""
    from PIL.WebPImagePlugin import WebPImageFile

    length = 8 + int.from_bytes(read_at(stream, 4, 4), "little")  # RIFF's header, and what follows
    return list_frames(WebPImageFile(BytesIO(read_at(stream, 0, length))), length, max_pages)


def _gif_palette_bytes(flags: int) -> int:
    """Returns a palette's length. The top flag says if there is one, the low three its size."""
    return 3 * (2 << (flags & 7)) if flags & 0x80 else 0


def _measure_gif(stream: IO[bytes]) -> tuple[int, tuple[int, int]]:
    """Returns a GIF's length, and the height and width of its canvas, which frames can enlarge."""
    width, height, flags = struct.unpack("<HHB", read_at(stream, 6, 5))
    stream.seek(_GIF_HEADER_BYTES + _gif_palette_bytes(flags))
    # A comma starts a frame, "!" starts an extension, and ";" ends the file.
    while (kind := stream.read(1)) not in (b";", b""):
        if kind == b"," and len(frame := stream.read(_GIF_FRAME.size)) == _GIF_FRAME.size:
            left, top, across, down, flags = _GIF_FRAME.unpack(frame)
            width, height = max(width, left + across), max(height, top + down)
            stream.read(_gif_palette_bytes(flags))
        elif kind != b"!":
            continue  # viewers skip stray bytes between blocks
        stream.read(1)  # the code size of a frame, or the label of an extension
        while block_bytes := int.from_bytes(stream.read(1)):
            stream.read(block_bytes)
    return stream.tell(), (height, width)


def list_gif(stream: IO[bytes], max_pages: int) -> Listing:
    """Lists a GIF image or animation."""
    from PIL.GifImagePlugin import GifImageFile

    length, size = _measure_gif(stream)
    image = GifImageFile(BytesIO(read_at(stream, 0, length)))
    return list_frames(image, length, max_pages, size=size)


def _metadata_options(picture: Picture, name: str) -> dict[str, Any]:
    """Returns the options of `Image.save` for a picture's DPI, EXIF and XMP."""
    dpi, metadata = picture.appearance.dpi, picture.appearance.metadata
    dpi_needs_exif = dpi and name == "jpeg" and not 1 <= min(dpi) <= max(dpi) <= _HIGHEST_JFIF_DPI
    options: dict[str, Any] = {"dpi": None if dpi_needs_exif else dpi, "xmp": metadata.xmp}
    if metadata.exif or dpi_needs_exif:
        data = exif.exif_for_file(picture.appearance, picture.pixels.shape)
        options["exif"] = exif.EXIF_PREFIX + data
    return {key: value for key, value in options.items() if value}


def _quality_options(name: str, quality: int) -> dict[str, Any]:
    """Returns the options of `Image.save` for a quality from 1 to 100."""
    if name == "webp" and quality == BEST_QUALITY:
        return {"lossless": True, "exact": True}
    subsampling = "4:4:4" if quality >= _FULL_CHROMA_QUALITY else "4:2:0"
    return {"quality": quality, "subsampling": subsampling}


def write_with_pillow(picture: Picture, name: str, quality: int) -> bytes:
    """Returns a JPEG, WebP, AVIF or BMP file."""
    samples, icc = picture.with_alpha(), picture.appearance.icc
    if icc and picture.pixels.ndim == 2 and name in ("webp", "avif"):
        # These formats are read back as RGB, to which a grey profile does not apply.
        rgb = np.asarray(_to_srgb(Image.fromarray(picture.pixels), icc))
        samples, icc = replace(picture, pixels=rgb).with_alpha(), b""
    options = _quality_options(name, quality) | _metadata_options(picture, name)
    Image.fromarray(samples).save(stream := BytesIO(), name, icc_profile=icc, **options)
    return stream.getvalue()
