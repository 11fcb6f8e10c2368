"""Between Pillow images and Pictures, and the formats that Pillow reads unaided: BMP, GIF and WebP.

Plugins are opened by their class. `Image.open` would load all of them, and apply Pillow's pixel limit in place of ours.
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
from ccs_cli.images.exif import EXIF_PREFIX, RESOLUTION_UNIT_TAG, X_RESOLUTION_TAG, Y_RESOLUTION_TAG, exif_for_file
from ccs_cli.images.formats.streams import Listing, Pending, read_at, size_of
from ccs_cli.images.metadata import from_info
from ccs_cli.images.picture import (
    ORIENTATION_TAG,
    Appearance,
    Metadata,
    Picture,
    grey_if_neutral,
    make_picture,
    space_of,
)
from ccs_cli.limits import check_profile_size

UNITS_PER_INCH = {2: 1, 3: 2.54}  # by the value of the resolution unit's tag
_MOST_JFIF_DPI = 65535
_GIF_HEADER, _GIF_FRAME_HEADER = 13, 10
_FULL_CHROMA_QUALITY = 90  # from here on chroma is not subsampled, as in ImageMagick and libvips


def to_srgb(image: Image.Image, icc: bytes) -> Image.Image:
    """The RGB image that looks as a grey or CMYK one does under its profile."""
    from PIL import ImageCms

    try:
        return ImageCms.profileToProfile(image, BytesIO(icc), ImageCms.createProfile("sRGB"), outputMode="RGB")  # type: ignore[arg-type, return-value]
    except ImageCms.PyCMSError as error:
        raise FormatError("its colour profile is damaged") from error


def from_cmyk(inks: np.ndarray, appearance: Appearance, orientation: Any) -> Picture:
    """`inks` is uint8 (H, W, 4), or (H, W, 5) with alpha."""
    image = Image.frombytes("CMYK", inks.shape[1::-1], inks[..., :4].tobytes())
    if space_of(appearance.icc) == b"CMYK":
        rgb, notice = to_srgb(image, appearance.icc), "CMYK was converted to sRGB through its profile"
    else:
        rgb, notice = image.convert("RGB"), "CMYK without a profile was converted to RGB"
    return make_picture(np.dstack([np.asarray(rgb), inks[..., 4:]]), replace(appearance, icc=b""), orientation, notice)


def _exif_of(image: Image.Image) -> dict[int, Any] | None:
    """The tags that ccs uses; None if they are unreadable."""
    try:
        exif = image.getexif()
        used = (ORIENTATION_TAG, X_RESOLUTION_TAG, Y_RESOLUTION_TAG, RESOLUTION_UNIT_TAG)
        return {tag: exif[tag] for tag in used if tag in exif}
    except (SyntaxError, ValueError, struct.error):
        return None


def _dpi(image: Image.Image, exif: dict[int, Any]) -> tuple[float, float] | None:
    if image.format not in ("JPEG", "MPO") or image.info.get("jfif_unit") in (1, 2):
        return image.info.get("dpi")
    # Here Pillow would make up 72, or use the horizontal value for both.
    try:
        per_inch, across = UNITS_PER_INCH[exif.get(RESOLUTION_UNIT_TAG, 2)], exif[X_RESOLUTION_TAG]
        return per_inch * float(across), per_inch * float(exif.get(Y_RESOLUTION_TAG, across))
    except (KeyError, TypeError, ValueError):
        return None


def _samples(image: Image.Image, icc: bytes) -> np.ndarray:
    if image.mode.startswith("I") or image.mode in ("F", "CMYK"):
        return np.asarray(image)
    mode = ("L" if image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * image.has_transparency_data
    samples = np.asarray(image if image.mode == mode else image.convert(mode))
    return grey_if_neutral(samples, icc) if image.mode in ("P", "PA") else samples


def from_pillow(image: Image.Image, samples: np.ndarray | None = None, png_colour: bytes = b"") -> Picture:
    """`samples` replaces the pixels that Pillow would decode."""
    icc = b"" if image.mode == "LAB" else image.info.get("icc_profile") or b""  # Lab becomes sRGB
    check_profile_size(len(icc))
    if samples is None:
        image.load()  # Pillow turns a TIFF here, and then drops its orientation tag
        samples = _samples(image, icc)
    exif = _exif_of(image)
    notice = "its damaged EXIF data was ignored" if exif is None else ""
    appearance, orientation = Appearance(icc, png_colour, _dpi(image, exif or {})), (exif or {}).get(ORIENTATION_TAG)
    picture = (from_cmyk if image.mode == "CMYK" else make_picture)(samples, appearance, orientation)
    return picture.with_notice(notice)


def metadata_of(image: Image.Image) -> Metadata:
    """The EXIF and XMP of a loaded image."""
    if image.format != "TIFF":
        return from_info(image.info)
    return from_info({"exif": image.getexif(), "xmp": image.info.get("xmp")})


def list_frames(
    image: Image.Image,
    length: int,
    most: int,
    read: Callable[[Image.Image], Picture] = from_pillow,
    size: tuple[int, int] | None = None,
) -> Listing:
    """Up to `most` frames of an opened file. `size` replaces the height and width of its first frame."""

    def read_frame(index: int) -> Picture:
        image.seek(index)
        return read(image)

    frames, (height, width) = getattr(image, "n_frames", 1), size or (image.height, image.width)
    metadata, indices = partial(metadata_of, image), range(min(frames, most))
    pages = [Pending(height, width, partial(read_frame, index), metadata=metadata) for index in indices]
    return Listing(pages, length, frames)


def list_bmp(stream: IO[bytes], most: int) -> Listing:
    """A Windows bitmap."""
    from PIL.BmpImagePlugin import BmpImageFile

    declared, _, start = struct.unpack("<III", read_at(stream, 2, 12))
    stream.seek(0)
    image = BmpImageFile(stream)
    if image.tile[0].codec_name == "raw":  # the declared length is often wrong, and here it is not needed
        line_length = image.tile[0].args[1]  # type: ignore[index]
        declared = max(declared, start + line_length * image.height)  # type: ignore[operator]
    return list_frames(image, declared if declared > start else size_of(stream), most)


def list_webp(stream: IO[bytes], most: int) -> Listing:
    """A WebP image or animation."""
    from PIL.WebPImagePlugin import WebPImageFile

    length = 8 + int.from_bytes(read_at(stream, 4, 4), "little")
    return list_frames(WebPImageFile(BytesIO(read_at(stream, 0, length))), length, most)


def _gif_palette_length(flags: int) -> int:
    return 3 * (2 << (flags & 7)) if flags & 0x80 else 0


def _measure_gif(stream: IO[bytes]) -> tuple[int, tuple[int, int]]:
    """The file's length, and the height and width of its canvas, which any frame can enlarge."""
    width, height, flags = struct.unpack("<HHB", read_at(stream, 6, 5))
    stream.seek(_GIF_HEADER + _gif_palette_length(flags))
    while (kind := stream.read(1)) not in (b";", b""):
        if kind == b"," and len(frame := stream.read(_GIF_FRAME_HEADER - 1)) == _GIF_FRAME_HEADER - 1:
            left, top, across, down, flags = struct.unpack("<HHHHB", frame)
            width, height = max(width, left + across), max(height, top + down)
            stream.read(_gif_palette_length(flags))
        elif kind != b"!":
            continue  # viewers skip stray bytes between blocks
        stream.read(1)  # the code size of a frame, or the label of an extension
        while block := int.from_bytes(stream.read(1)):
            stream.read(block)
    return stream.tell(), (height, width)


def list_gif(stream: IO[bytes], most: int) -> Listing:
    """A GIF image or animation."""
    from PIL.GifImagePlugin import GifImageFile

    length, size = _measure_gif(stream)
    return list_frames(GifImageFile(BytesIO(read_at(stream, 0, length))), length, most, size=size)


def _metadata_options(picture: Picture, name: str) -> dict[str, Any]:
    """A resolution that JPEG's own header cannot hold goes into EXIF."""
    dpi, metadata = picture.appearance.dpi, picture.appearance.metadata
    needs_exif = dpi and name == "jpeg" and not 1 <= min(dpi) <= max(dpi) <= _MOST_JFIF_DPI
    options: dict[str, Any] = {"dpi": None if needs_exif else dpi, "xmp": metadata.xmp}
    if metadata.exif or needs_exif:
        options["exif"] = EXIF_PREFIX + exif_for_file(picture.appearance, picture.pixels.shape)
    return {key: value for key, value in options.items() if value}


def _quality_options(name: str, quality: int) -> dict[str, Any]:
    if name == "webp":
        return {"lossless": True, "exact": True} if quality == 100 else {"quality": quality}
    return {"quality": quality, "subsampling": "4:4:4" if quality >= _FULL_CHROMA_QUALITY else "4:2:0"}


def write_with_pillow(picture: Picture, name: str, quality: int) -> bytes:
    """A JPEG, WebP, AVIF or BMP file."""
    samples, icc = picture.with_alpha(), picture.appearance.icc
    if icc and picture.pixels.ndim == 2 and name in ("webp", "avif"):  # these come back as RGB
        rgb = np.asarray(to_srgb(Image.fromarray(picture.pixels), icc))
        samples, icc = replace(picture, pixels=rgb).with_alpha(), b""
    options = _quality_options(name, quality) | _metadata_options(picture, name)
    Image.fromarray(samples).save(stream := BytesIO(), name, icc_profile=icc, **options)
    return stream.getvalue()
