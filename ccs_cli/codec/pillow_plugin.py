"""A Pillow plug-in: .ccs files in `Image.open` and `Image.save`."""

import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image, ImageFile, ImageSequence

from ccs_cli.codec.decode import Decoder
from ccs_cli.codec.encode import encode
from ccs_cli.codec.encoded import Encoded
from ccs_cli.container import file as container
from ccs_cli.container.hdf5 import SIGNATURE
from ccs_cli.errors import CcsError, FormatError, OptionError
from ccs_cli.images.exif import EXIF_PREFIX, exif_for_file
from ccs_cli.images.formats.pillow import metadata_of
from ccs_cli.images.metadata import from_info, with_filtered_metadata
from ccs_cli.images.picture import ORIENTATION_TAG, Picture
from ccs_cli.images.read import as_pictures
from ccs_cli.images.view import FACTORS
from ccs_cli.images.write import fit_metadata
from ccs_cli.limits import MAX_PIXELS

FORMAT = "CCS"
# The options of `Image.save` that are handed on to `encode`.
_RATE_OPTIONS = ("quality", "ratio", "bpp", "size", "step", "plain")
_ENCODE_OPTIONS = (*_RATE_OPTIONS, "tune", "gray", "model", "matrix", "value_range")
# Keys of an image's `info` that say how its pixels look. Options of `save` can replace them.
_APPEARANCE_KEYS = ("icc_profile", "dpi", "transparency")
# For each of our sample types but uint8, the type in which Pillow holds a grey image.
_GREY_TYPES = {
    "uint16": "uint16",
    **dict.fromkeys(("int8", "int16", "int32"), "int32"),
    **dict.fromkeys(("float16", "float32", "float64"), "float32"),
}


class FileError(CcsError, OSError):
    """A bad file. It is an `OSError` too, since programs that use Pillow expect that."""


@contextmanager
def _errors_as_in_pillow() -> Iterator[None]:
    """Makes each of our errors an `OSError`, except a bad option, which is a `ValueError`."""
    try:
        yield
    except OptionError:
        raise
    except CcsError as error:
        raise FileError(str(error)) from error


def _as_pillow(picture: Picture) -> Image.Image:
    """The picture in the nearest mode. As with Pillow's readers, 16-bit colour becomes 8-bit."""
    samples = fit_metadata(picture, "png").with_alpha()
    if samples.ndim == 2 and samples.dtype.name in _GREY_TYPES:
        samples = samples.astype(_GREY_TYPES[samples.dtype.name])
    elif samples.dtype == np.uint16:
        bits = picture.appearance.white.bit_length() or 16
        samples = (samples >> (bits - 8)).astype(np.uint8)
    elif samples.dtype != np.uint8:
        raise FormatError(
            f"Pillow has no mode for this picture's {samples.dtype} samples; use ccs_cli.decode"
        )
    return Image.fromarray(samples)


class CcsImageFile(ImageFile.ImageFile):
    """An opened .ccs file. Its pages are frames, and each is decoded when it is loaded."""

    format = FORMAT
    format_description = "Compressed-sensing image"
    decoder_options: ClassVar[dict[str, Any]] = {}

    # Pillow pickles only the pixels of the current frame. With these defaults, the unpickled
    # object is an image of one frame.
    n_frames = 1
    is_animated = False
    _frame = 0
    _draft_factor = 1  # the frame is decoded this many times smaller

    def _open(self) -> None:
        stream: Any = self.fp
        with _errors_as_in_pillow():
            if not container.is_ccs(stream):
                raise SyntaxError("not a .ccs file")  # so that Pillow tries its other plug-ins
            for header in container.read_headers(stream):
                Image._decompression_bomb_check((header.width, header.height))
            self._frames = Encoded(container.parse(stream)).split()
        self.n_frames = len(self._frames)
        self.is_animated = self.n_frames > 1
        self._select(0)

    def _select(self, frame: int) -> None:
        """Takes on the size, mode and metadata of a frame, without decoding it."""
        page = self._frames[frame].pictures[0]
        header = page.header
        # One blank pixel goes the way of the decoded frame, and so gets its mode and its profile.
        is_colour = header.channel or len(header.rows) == 3
        pixel = np.zeros((1, 1, 3) if is_colour else (1, 1), header.dtype)
        alpha = None if page.alpha is None else np.zeros((1, 1), header.dtype)
        blank = Picture(pixel, alpha, page.appearance)
        with _errors_as_in_pillow():
            self._mode = _as_pillow(blank).mode
        self._frame = frame
        self._size = header.width, header.height
        self._draft_factor = 1
        self._im = self._exif = None  # what Pillow has cached of the previous frame

        appearance = fit_metadata(blank, "png").appearance
        exif = appearance.metadata.exif
        frame_info = {
            "icc_profile": appearance.icc,
            "dpi": appearance.dpi,
            "exif": exif and EXIF_PREFIX + exif_for_file(appearance, (self.height, self.width)),
            "xmp": appearance.metadata.xmp,
        }
        for key in frame_info:
            self.info.pop(key, None)
        self.info.update({key: value for key, value in frame_info.items() if value})

    def seek(self, frame: int) -> None:
        if not 0 <= frame < self.n_frames:
            raise EOFError(f"the image has no frame {frame}")
        if frame != self._frame:
            self._select(frame)

    def tell(self) -> int:
        return self._frame

    def draft(
        self, mode: str | None, size: tuple[int, int] | None
    ) -> tuple[str, tuple[int, int, float, float]] | None:
        """Chooses the smallest scale that is not below `size`, as for JPEG. `thumbnail` calls it.

        Returns the mode, and the box that the whole picture fills in the small one.
        """
        if size is None or self._im is not None or self._draft_factor > 1:
            return None
        width, height = self.size
        fitting = (each for each in FACTORS if width >= each * size[0] and height >= each * size[1])
        factor = self._draft_factor = max(fitting, default=1)
        self._size = -(-width // factor), -(-height // factor)
        return self.mode, (0, 0, width / factor, height / factor)

    def load(self) -> Any:
        if self._im is None:
            with _errors_as_in_pillow():
                decoder = Decoder(**self.decoder_options, scale=1 / self._draft_factor)
                ((picture,),) = decoder.batch([self._frames[self._frame]])
            # An image that shares the memory of an array is read-only, so this takes a copy.
            self.im = _as_pillow(picture).copy().im
            self.readonly = 0
            if self.fp and self._exclusive_fp:
                self.fp.close()
            self.fp = None
        return Image.Image.load(self)


def _picture_of(frame: Image.Image, options: dict[str, Any]) -> Picture:
    """The frame with its pixels as they are, and with the metadata that `options` ask for.

    As with Pillow's writers, no orientation tag turns the pixels, and EXIF and XMP are saved only
    on request.
    """
    untagged = frame.copy()
    stated = frame.info | options
    untagged.info = {key: stated[key] for key in _APPEARANCE_KEYS if stated.get(key) is not None}
    (picture,) = as_pictures(untagged, MAX_PIXELS)
    own = metadata_of(frame)._asdict() if options.get("keep_metadata") else {}
    metadata = from_info(own | options)
    _warn_of_orientation(metadata.exif)
    return with_filtered_metadata(picture, metadata)


def _warn_of_orientation(data: bytes) -> None:
    """Warns if EXIF that is to be saved says that the picture is turned."""
    exif = Image.Exif()
    with suppress(SyntaxError, ValueError, struct.error):  # damaged EXIF states no orientation
        exif.load(data)
        if exif.get(ORIENTATION_TAG, 1) != 1:
            warnings.warn(
                "a .ccs file holds no orientation tag, and the pixels are saved as they are; "
                "call ImageOps.exif_transpose first to turn them",
                stacklevel=2,
            )


def _write(frames: Iterable[Image.Image], stream: IO[bytes], options: dict[str, Any]) -> None:
    """Encodes the frames as the pages of one file."""
    if options.get("lossless"):
        raise OptionError("ccs has no lossless mode; give a high quality, or save as PNG or TIFF")
    if isinstance(options.get("quality"), str):  # one of JPEG's presets, such as "keep"
        raise OptionError(f"quality must be a number, not '{options['quality']}'")
    with _errors_as_in_pillow():
        pictures = [_picture_of(frame, options) for frame in frames]
        settings = {key: options[key] for key in _ENCODE_OPTIONS if key in options}
        # The pictures hold only the metadata that was asked for.
        encode(pictures, **settings, keep_metadata=True).save(stream)


def _save(image: Image.Image, stream: IO[bytes], name: str | bytes) -> None:
    """Pillow's hook for saving the current frame."""
    _write([image], stream, image.encoderinfo)


def _save_all(image: Image.Image, stream: IO[bytes], name: str | bytes) -> None:
    """Pillow's hook for saving every frame of the image and of its `append_images`."""
    images = [image, *image.encoderinfo.get("append_images", ())]
    current_frame = image.tell()
    try:
        _write(chain.from_iterable(map(ImageSequence.Iterator, images)), stream, image.encoderinfo)
    finally:
        image.seek(current_frame)


def register_pillow(**options: Any) -> None:
    """Lets Pillow open and save .ccs files. `options` are those of a `Decoder`, such as `fast`."""
    if options.keys() & {"crop", "scale"}:
        raise OptionError(
            "register_pillow takes neither crop nor scale; use the image's crop, draft or thumbnail"
        )
    Decoder(**options)  # so that bad options are refused here, and not at the first `load`
    CcsImageFile.decoder_options = options
    Image.register_open(FORMAT, CcsImageFile, lambda start: start.startswith(SIGNATURE))
    # Pillow has a stub for HDF5, which would claim a .ccs file if it were asked first.
    Image.ID.sort(key=lambda name: name != FORMAT)
    Image.register_save(FORMAT, _save)
    Image.register_save_all(FORMAT, _save_all)
    Image.register_extension(FORMAT, ".ccs")
