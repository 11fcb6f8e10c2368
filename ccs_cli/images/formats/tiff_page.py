"""One page of a TIFF. tifffile returns raw samples; what they mean is worked out here."""

import math
import re
from dataclasses import replace
from io import BytesIO
from typing import IO, Any, NamedTuple

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TIFF

from ccs_cli.errors import FormatError, LimitError
from ccs_cli.images.formats.jpeg import first_frame
from ccs_cli.images.formats.pillow import UNITS_PER_INCH, from_cmyk, from_pillow
from ccs_cli.images.picture import (
    ORIENTATION_TAG,
    Appearance,
    Picture,
    Stack,
    grey_if_neutral,
    make_picture,
    unassociate,
)
from ccs_cli.images.ranges import NO_DATA_TAG, clean_marker_text, marker_value
from ccs_cli.limits import check_profile_size

_COLOURS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_PROFILE_TAG = 34675
_JPEG = {6, 7, 33007, 34892}
_JPEG_2000 = {33003, 33004, 33005, 34712}
_OTHER_IMAGE_CODECS = {22610, 34887, 34927, 34933, 34934, 50001, 50002, 52546}  # JPEG XR and XL, LERC, PNG, WebP
_NEEDED_SHAPE = re.compile(r", shape=\(([\d, ]+)\)")
_MOST_CHANNELS = 5
_SPARE_SAMPLES = 1 << 18  # writers round small segments up to whole blocks, or to their usual height


class Frame(NamedTuple):
    """Large stacks have one directory, whose data the other frames follow; `index` counts them."""

    directory: Any
    index: int  # type: ignore[assignment]
    mask: Any = None  # a directory
    leader: Any = None  # the first directory of an array, which may be the only one to carry its tags

    @property
    def offset(self) -> int:
        """Where an uncompressed frame's samples start."""
        return self.directory.dataoffsets[0] + self.index * self.directory.nbytes


def _appearance(frame: Frame, stack: Stack | None) -> Appearance:
    page = frame.directory
    profile, no_data = (page.tags.get(code) or frame.leader.tags.get(code) for code in (_PROFILE_TAG, NO_DATA_TAG))
    check_profile_size(profile.count if profile else 0)
    per_inch = UNITS_PER_INCH.get(page.resolutionunit) if "XResolution" in page.tags else None
    dpi = (per_inch * page.resolution[0], per_inch * page.resolution[1]) if per_inch else None
    icc = profile.value if profile and isinstance(profile.value, bytes) else b""
    return Appearance(icc, dpi=dpi, no_data=clean_marker_text(no_data and no_data.value), stack=stack)


def _rescale(samples: np.ndarray, white: float) -> np.ndarray:
    return np.rint(samples * np.float32(255 / white)).astype(np.uint8)


def _segment_pixels(directory: Any) -> int:
    if directory.is_tiled:
        return directory.tiledepth * directory.tilelength * directory.tilewidth
    return min(directory.rowsperstrip, directory.imagelength) * directory.imagewidth


def padding_of(directory: Any) -> int:
    """The pixels of whole tiles that lie beyond the page."""
    if not directory.is_tiled:
        return 0
    count = -(-directory.imagelength // directory.tilelength) * -(-directory.imagewidth // directory.tilewidth)
    return count * _segment_pixels(directory) - directory.imagelength * directory.imagewidth


def _declared_samples(data: bytes, compression: int) -> int:
    """The size in a segment's own header; 0 if it has none."""
    if compression in _JPEG:
        frame = first_frame(BytesIO(data))
        return frame.height * frame.width * frame.components if frame else 0
    if compression in _JPEG_2000:
        # The SIZ marker segment, which follows the start of the code stream, gives the extent and the components.
        size = data[data.index(b"\xff\x4f\xff\x51") + 8 :]
        return int.from_bytes(size[:4]) * int.from_bytes(size[4:8]) * int.from_bytes(size[32:34])
    try:
        TIFF.DECOMPRESSORS[compression](data, out=np.empty(0, np.uint8))
    except ValueError as error:  # before it decodes, imagecodecs says what shape of buffer it needs
        if match := _NEEDED_SHAPE.search(str(error)):
            return math.prod(map(int, re.findall(r"\d+", match[1])))
        raise
    return 0


def _check_segments(directory: Any) -> None:
    """Refuses a strip or tile that is an image file of its own, and much larger than its place in the page."""
    if directory.compression not in _JPEG | _JPEG_2000 | _OTHER_IMAGE_CODECS:
        return  # the other codecs stop at the size that they are given
    channels = min(directory.samplesperpixel, _MOST_CHANNELS)
    expected, surplus = _segment_pixels(directory) * channels, 0
    file = directory.parent.filehandle
    for data, _ in file.read_segments(directory.dataoffsets, directory.databytecounts):
        if data:
            declared = _declared_samples((directory.jpegheader or b"") + data, directory.compression)
            surplus += max(declared - 2 * expected, 0)
        if surplus > _SPARE_SAMPLES:
            raise LimitError("a strip or tile holds far more pixels than the TIFF declares for it")


def _check_whole(page: Any) -> None:
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
        raise FormatError("the image is cut short")
    if len(page.dataoffsets) < np.prod(page.chunked):
        raise FormatError("the image is damaged: it lists too few strips or tiles")
    _check_segments(page)


def _raw_samples(frame: Frame) -> np.ndarray:
    """(H, W, samples per pixel)."""
    page = frame.directory
    if frame.index:
        dtype = page.dtype.newbyteorder(page.parent.byteorder)
        samples = page.parent.filehandle.read_array(dtype, page.size, frame.offset).reshape(page.shaped)
    else:
        samples = page.asarray(squeeze=False)
    return np.moveaxis(samples[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)


def _visible(mask: Any, height: int, width: int) -> np.ndarray:
    """A transparency mask as (height, width) booleans. It may have another resolution than its page."""
    if mask.samplesperpixel != 1 or mask.imagedepth != 1:
        raise FormatError("the image is damaged: its mask is not one plane")
    _check_whole(mask)
    visible = _raw_samples(Frame(mask, 0))[..., 0] != 0
    return visible[np.ix_(np.arange(height) * len(visible) // height, np.arange(width) * visible.shape[1] // width)]


def _with_mask(picture: Picture, frame: Frame) -> Picture:
    page, pixels, appearance = frame.directory, picture.pixels, picture.appearance
    if appearance.extra_channel:
        raise FormatError("a mask and an unnamed extra channel cannot both be kept; save the channels as pages")
    visible = _visible(frame.mask, page.imagelength, page.imagewidth)
    visible = make_picture(visible, Appearance(), page.tags.valueof(ORIENTATION_TAG)).pixels
    opaque = 1 if pixels.dtype.kind == "f" else appearance.white or np.iinfo(pixels.dtype).max
    alpha = pixels.dtype.type(opaque) if picture.alpha is None else picture.alpha
    return replace(picture, alpha=np.where(visible, alpha, pixels.dtype.type(0)))


def _through_pillow(stream: IO[bytes], page: Any, stack: Stack | None) -> Picture:
    from PIL.TiffImagePlugin import TiffImageFile

    stream.seek(0)
    image = TiffImageFile(stream)
    image.seek(page.index)
    if sorted(image.size) != sorted((page.imagewidth, page.imagelength)):
        raise FormatError("the image is damaged: it declares two sizes")
    picture = from_pillow(image)
    return replace(picture, appearance=replace(picture.appearance, stack=stack))


def _interpret(samples: np.ndarray, page: Any, appearance: Appearance) -> Picture:
    kind, orientation = page.photometric, page.tags.valueof(ORIENTATION_TAG)
    if samples.dtype.kind not in "buif":
        raise FormatError(f"{samples.dtype} samples are not supported")
    white = 1 if samples.dtype.kind == "f" else 2**page.bitspersample - 1
    samples = samples.astype(np.uint8) if samples.dtype == bool else samples
    if kind in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED) or page.bitspersample < 8:
        samples, appearance = _to_eight_bits(samples, page, white, appearance)
        white = 255
    if EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
        unassociate(samples, white)
    notice = ""
    # Without a tag, viewers take only a fourth channel for alpha.
    if EXTRASAMPLE.UNSPECIFIED in page.extrasamples or (page.samplesperpixel == 2 and not page.extrasamples):
        appearance, notice = replace(appearance, extra_channel=True), "an unnamed extra channel is kept exactly"
    if kind == PHOTOMETRIC.SEPARATED:
        return from_cmyk(samples, appearance, orientation)
    if kind == PHOTOMETRIC.MINISWHITE and samples.dtype.kind == "u" and not appearance.no_data:
        samples[..., 0] = white - samples[..., 0]
    elif kind == PHOTOMETRIC.MINISWHITE:
        appearance = replace(appearance, min_is_white=True)
    if samples.dtype == np.uint16 and white < 65535:
        appearance = replace(appearance, white=white)
    return make_picture(samples, appearance, orientation, notice)


def _to_eight_bits(samples: np.ndarray, page: Any, white: int, appearance: Appearance) -> tuple[np.ndarray, Appearance]:
    """The colours that a viewer shows. A no-data marker means nothing among those, so it becomes alpha."""
    missing = None
    if appearance.no_data and samples.shape[2] == _COLOURS[page.photometric]:
        missing = (samples == float(appearance.no_data)).all(2)
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = page.colormap.T if page.colormap.max() < 256 else page.colormap.T >> 8
        samples = np.dstack([palette.astype(np.uint8)[samples[..., 0]], _rescale(samples[..., 1:], white)])
        samples = grey_if_neutral(samples, appearance.icc)
    else:
        samples = samples * np.uint8(255) if white == 1 == samples.itemsize else _rescale(samples, white)
    if missing is not None:
        samples = np.dstack([samples, ~missing * np.uint8(255)])
    return samples, replace(appearance, no_data="")


def read_frame(stream: IO[bytes], frame: Frame, stack: Stack | None) -> Picture:
    """The upright picture of a page, with its mask as alpha."""
    page = frame.directory
    kind = page.photometric
    if kind not in _COLOURS or page.imagedepth > 1 or (page.is_reduced and page.subifds):
        raise FormatError("this kind of TIFF (camera raw, a volume or a rare colour space) is not supported")
    if page.samplesperpixel - _COLOURS[kind] not in (0, 1):
        raise FormatError(f"{page.samplesperpixel} channels are neither grey nor RGB; save them as pages")
    _check_whole(page)
    if kind == PHOTOMETRIC.CIELAB or (kind == PHOTOMETRIC.YCBCR and page.compression not in _JPEG):
        picture = _through_pillow(stream, page, stack)
    else:
        appearance = _appearance(frame, stack)
        marker = marker_value(appearance.no_data, page.dtype) if page.dtype.kind in "uif" else None
        page.nodata = 0 if marker is None else marker  # for tiles that a sparse file leaves out
        picture = _interpret(_raw_samples(frame), page, appearance)
    return picture if frame.mask is None else _with_mask(picture, frame)
