""".ccs files in `Image.open` and `Image.save`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile, ImageSequence

from ccs_cli.codec.decode import Decoder
from ccs_cli.codec.encode import encode
from ccs_cli.codec.encoded import Encoded
from ccs_cli.container import file as container
from ccs_cli.container.hdf5 import SIGNATURE
from ccs_cli.errors import CcsError, FormatError, OptionError
from ccs_cli.images.exif import EXIF_PREFIX, exif_for_file
from ccs_cli.images.picture import Picture
from ccs_cli.images.read import as_pictures
from ccs_cli.images.view import FACTORS, WHOLE, View, appearance_in
from ccs_cli.images.write import fit_metadata
from ccs_cli.limits import MAX_PIXELS

FORMAT = "CCS"
_RATE_OPTIONS = "quality", "ratio", "bpp", "size", "step", "plain"
_ENCODE_OPTIONS = *_RATE_OPTIONS, "tune", "gray", "model", "matrix", "value_range"
# The type in which Pillow holds grey samples of each of ours.
_GREY_TYPES = {
    "uint16": "uint16",
    **dict.fromkeys(("int8", "int16", "int32"), "int32"),
    **dict.fromkeys(("float16", "float32", "float64"), "float32"),
}


class FileError(CcsError, OSError):
    """Programs that use Pillow expect an OSError of a bad file."""


@contextmanager
def _pillows_errors() -> Iterator[None]:
    try:
        yield
    except OptionError:  # a ValueError already
        raise
    except CcsError as error:
        raise FileError(str(error)) from error


def _as_pillow(picture: Picture) -> Image.Image:
    """Like Pillow's own readers, it gives 16-bit colour in 8 bits."""
    samples = fit_metadata(picture, "png").with_alpha()
    if samples.ndim == 2 and samples.dtype.name in _GREY_TYPES:
        samples = samples.astype(_GREY_TYPES[samples.dtype.name])
    elif samples.dtype == np.uint16:
        samples = (samples >> (picture.appearance.white.bit_length() or 16) - 8).astype(np.uint8)
    elif samples.dtype != np.uint8:
        raise FormatError(f"Pillow has no mode for this picture's {samples.dtype} samples; use ccs_cli.decode")
    return Image.fromarray(samples)


def _info(picture: Picture, size: tuple[int, int]) -> dict[Any, Any]:
    appearance = fit_metadata(picture, "png").appearance
    exif = appearance.metadata.exif and EXIF_PREFIX + exif_for_file(appearance, size)
    info = {"icc_profile": appearance.icc, "dpi": appearance.dpi, "exif": exif, "xmp": appearance.metadata.xmp}
    return {key: value for key, value in info.items() if value}


class CcsImageFile(ImageFile.ImageFile):
    """Measurements stay coded until a frame is loaded."""

    format, format_description = FORMAT, "Compressed-sensing image"
    decoder_options: dict[str, Any] = {}  # noqa: RUF012

    def _open(self) -> None:
        stream: Any = self.fp
        with _pillows_errors():
            if not container.is_ccs(stream):
                raise SyntaxError("not a .ccs file")  # so that Pillow tries its other plugins
            for header in container.read_headers(stream):
                Image._decompression_bomb_check((header.width, header.height))
            pages = container.parse(stream)
        self._frames = Encoded(pages).split()
        self.n_frames, self.is_animated = len(self._frames), len(self._frames) > 1
        self._show(0, WHOLE)

    def _show(self, frame: int, view: View) -> None:
        """Finds the mode and the metadata on a picture of one blank pixel."""
        page = self._frames[frame].pictures[0]
        header, size = page.header, (page.header.height, page.header.width)
        channels = (3,) if header.channel or len(header.rows) == 3 else ()
        alpha = None if page.alpha is None else np.zeros((1, 1), header.dtype)
        dot = Picture(np.zeros((1, 1, *channels), header.dtype), alpha, appearance_in(view, page.appearance, size))
        with _pillows_errors():
            self._mode = _as_pillow(dot).mode
        self._frame, self._view, self._size, self._im = frame, view, view.size(*size)[::-1], None
        self.info = _info(dot, view.size(*size))

    def seek(self, frame: int) -> None:
        if self._seek_check(frame):
            self._show(frame, WHOLE)

    def tell(self) -> int:
        return self._frame

    def draft(self, mode: str | None, size: tuple[int, int] | None) -> tuple[str, tuple[int, int, float, float]] | None:
        """As for JPEG, chooses the smallest scale that is not below `size`. `thumbnail` calls it."""
        if size is None or self._im is not None or self._view != WHOLE:
            return None
        width, height = self.size
        factor = max((each for each in FACTORS if width >= each * size[0] and height >= each * size[1]), default=1)
        self._show(self._frame, View(factor=factor))
        return self.mode, (0, 0, width / factor, height / factor)

    def load(self) -> Any:
        if self._im is None:
            with _pillows_errors():
                decoder = Decoder(**self.decoder_options, scale=1 / self._view.factor)
                ((picture,),) = decoder.batch([self._frames[self._frame]])
            self.im = _as_pillow(picture).copy().im  # one that shares an array's memory is read-only
            self.readonly = 0
            if self.fp and self._exclusive_fp:
                self.fp.close()
            self.fp = None
        return Image.Image.load(self)


def _picture_of(frame: Image.Image, options: dict[str, Any]) -> Picture:
    """Options of Pillow's own kind take the place of the frame's `info`. As with JPEG, `exif` and `xmp` opt in."""
    given = {key: options[key] for key in ("exif", "xmp") if key in options}
    if given:
        frame = frame.copy()
        kept = frame.info.keys() - (() if options.get("keep_metadata") else ("exif", "xmp"))
        frame.info = {key: frame.info[key] for key in kept} | given
        if isinstance(exif := frame.info.get("exif"), Image.Exif):
            frame.info["exif"] = exif.tobytes()
    (picture,) = as_pictures(frame, MAX_PIXELS, bool(given or options.get("keep_metadata")))
    icc, dpi = options.get("icc_profile", picture.appearance.icc), options.get("dpi", picture.appearance.dpi)
    dpi = (float(dpi[0]), float(dpi[1])) if dpi else None
    return replace(picture, appearance=replace(picture.appearance, icc=icc or b"", dpi=dpi))


def _write(frames: Iterator[Image.Image], stream: IO[bytes], options: dict[str, Any]) -> None:
    with _pillows_errors():
        pictures = [_picture_of(frame, options) for frame in frames]
        settings = {key: options[key] for key in _ENCODE_OPTIONS if key in options}
        encode(pictures, **settings, keep_metadata=True).save(stream)  # the pictures hold only what was asked for


def _save(image: Image.Image, stream: IO[bytes], name: str | bytes) -> None:
    _write(iter([image]), stream, image.encoderinfo)


def _save_all(image: Image.Image, stream: IO[bytes], name: str | bytes) -> None:
    images, shown = [image, *image.encoderinfo.get("append_images", ())], image.tell()
    try:
        _write(chain.from_iterable(map(ImageSequence.Iterator, images)), stream, image.encoderinfo)
    finally:
        image.seek(shown)


def register_pillow(**options: Any) -> None:
    """Lets Pillow open and save .ccs files. `options` are those of a `Decoder`, such as `fast` or `device`."""
    if options.keys() & {"crop", "scale"}:
        raise OptionError("register_pillow takes neither crop nor scale; use the image's crop, draft or thumbnail")
    Decoder(**options)  # refuses bad ones now
    CcsImageFile.decoder_options = options
    Image.register_open(FORMAT, CcsImageFile, lambda start: start.startswith(SIGNATURE))
    Image.ID.sort(key=lambda name: name != FORMAT)  # before Pillow's stub for HDF5, which would claim the file
    Image.register_save(FORMAT, _save)
    Image.register_save_all(FORMAT, _save_all)
    Image.register_extension(FORMAT, ".ccs")
