"""One directory of a TIFF. tifffile returns raw samples; what they mean is worked out here."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from io import BytesIO
from typing import IO, Any, NamedTuple

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TIFF

from ccs_cli.errors import FormatError, LimitError
from ccs_cli.images.formats.jpeg import first_frame
from ccs_cli.images.formats.pillow import UNITS_PER_INCH, from_cmyk, from_pillow
from ccs_cli.images.picture import (
    COLOUR_TABLE_TAG,
    EXTRA_SAMPLES_TAG,
    GDAL_TAG,
    MAP_TAGS,
    ORIENTATION_TAG,
    PLANAR_TAG,
    Appearance,
    Picture,
    Stack,
    Tags,
    grey_if_neutral,
    make_picture,
    palette_colours,
    unassociate,
)
from ccs_cli.images.ranges import NO_DATA_TAG, clean_marker_text, marker_value
from ccs_cli.limits import check_profile_size

_COLOURS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_PROFILE_TAG = 34675
_GDAL_ITEM = re.compile(rb"(?=<Item\b|</GDALMetadata>)")
_FROM_A_CAMERA = re.compile(rb'<Item[^>]*\b(?:name|domain)="(?:EXIF|GPS|xml:XMP)')  # GDAL copies these from a JPEG
_GDAL_SAMPLE = re.compile(rb' sample="(\d{1,5})"')
_JUMP = 1 / 8  # of a colour table's brightest value
_FEWEST_SHADES, _SHADES_PER_JUMP = 64, 32
_JPEG = {6, 7, 33007, 34892}
_JPEG_2000 = {33003, 33004, 33005, 34712}
_OTHER_IMAGE_CODECS = {22610, 34887, 34927, 34933, 34934, 50001, 50002, 52546}  # JPEG XR and XL, LERC, PNG, WebP
_NEEDED_SHAPE = re.compile(r", shape=\(([\d, ]+)\)")
_SPARE_SAMPLES = 1 << 18  # writers round small segments up to whole blocks, or to their usual height


class Frame(NamedTuple):
    """Large stacks have one directory, whose data the other frames follow; `index` counts them."""

    directory: Any
    index: int  # type: ignore[assignment]
    mask: Any = None  # a directory
    leader: Any = None  # the first directory of an array, which may be the only one to carry its tags
    tags: Tags = ()  # all that might be kept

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
    expected, surplus = _segment_pixels(directory) * directory.shaped[-1], 0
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


def _orientation(page: Any, appearance: Appearance) -> Any:
    """A map keeps its tag and is not turned, because its coordinates refer to the samples as they are stored."""
    return 1 if ORIENTATION_TAG in dict(appearance.tiff_tags) else page.tags.valueof(ORIENTATION_TAG)


def _with_mask(picture: Picture, frame: Frame) -> Picture:
    page, pixels, appearance = frame.directory, picture.pixels, picture.appearance
    if appearance.extra_channel:
        raise FormatError("a mask and an unnamed extra channel cannot both be kept; save the channels as pages")
    visible = _visible(frame.mask, page.imagelength, page.imagewidth)
    visible = make_picture(visible, Appearance(), _orientation(page, appearance)).pixels
    opaque = 1 if pixels.dtype.kind == "f" else appearance.white or np.iinfo(pixels.dtype).max
    alpha = pixels.dtype.type(opaque) if picture.alpha is None else picture.alpha
    return replace(picture, alpha=np.where(visible, alpha, pixels.dtype.type(0)))


def _through_pillow(stream: IO[bytes], frame: Frame, stack: Stack | None) -> Picture:
    from PIL.TiffImagePlugin import TiffImageFile

    page, tags = frame.directory, _needed_tags(frame)
    if ORIENTATION_TAG in tags:
        raise FormatError("a turned map in Lab or YCbCr is not supported; save it as RGB")
    stream.seek(0)
    image = TiffImageFile(stream)
    image.seek(page.index)
    if sorted(image.size) != sorted((page.imagewidth, page.imagelength)):
        raise FormatError("the image is damaged: it declares two sizes")
    picture = from_pillow(image)
    return replace(picture, appearance=_with_tags(replace(picture.appearance, stack=stack), tags))


def _interpret(samples: np.ndarray, page: Any, kind: int, extra: tuple[int, ...], appearance: Appearance) -> Picture:
    """`samples` holds the colours of the photometric `kind`, and at most one `extra` sample."""
    orientation = _orientation(page, appearance)
    if samples.dtype.kind not in "buif":
        raise FormatError(f"{samples.dtype} samples are not supported")
    white = 1 if samples.dtype.kind == "f" else 2**page.bitspersample - 1
    samples = samples.astype(np.uint8) if samples.dtype == bool else samples
    notice = ""
    # Without a tag, viewers take only a fourth channel for alpha.
    if EXTRASAMPLE.UNSPECIFIED in extra or (samples.shape[2] == 2 and not extra):
        appearance, notice = replace(appearance, extra_channel=True), "an unnamed extra channel is kept exactly"
    if kind in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED) or page.bitspersample < 8:
        samples, appearance = _to_eight_bits(samples, page, kind, white, appearance)
        white = 255
    if EXTRASAMPLE.ASSOCALPHA in extra:
        unassociate(samples, white)
    if kind == PHOTOMETRIC.SEPARATED:
        return from_cmyk(samples, appearance, orientation)
    if kind == PHOTOMETRIC.MINISWHITE and samples.dtype.kind == "u" and not appearance.no_data:
        samples[..., 0] = white - samples[..., 0]
    elif kind == PHOTOMETRIC.MINISWHITE:
        appearance = replace(appearance, min_is_white=True)
    if samples.dtype == np.uint16 and white < 65535:
        appearance = replace(appearance, white=white)
    return make_picture(samples, appearance, orientation, notice)


def _to_eight_bits(
    samples: np.ndarray, page: Any, kind: int, white: int, appearance: Appearance
) -> tuple[np.ndarray, Appearance]:
    """The colours that a viewer shows. A no-data marker means nothing among those, so it becomes alpha."""
    missing = None
    if appearance.no_data and samples.shape[2] == _COLOURS[kind]:
        missing = (samples == float(appearance.no_data)).all(2)
    if kind == PHOTOMETRIC.PALETTE:
        samples = np.dstack([palette_colours(samples[..., 0], page.colormap), _rescale(samples[..., 1:], white)])
        samples = grey_if_neutral(samples, appearance.icc)
    else:
        samples = samples * np.uint8(255) if white == 1 == samples.itemsize else _rescale(samples, white)
    if missing is not None:
        samples = np.dstack([samples, ~missing * np.uint8(255)])
    return samples, replace(appearance, no_data="")


def _shows_counts(frame: Frame, values: bytes) -> bool:
    """Whether a colour table only displays counts. If it names colours or classes, a wrong count would be far off."""
    page = frame.directory
    if page.samplesperpixel > 1 or page.bitspersample < 8 or len(values) % 6:
        return False
    if page.photometric != PHOTOMETRIC.PALETTE:
        return page.bitspersample > 8  # as ImageJ stores its table for deep samples
    table = np.frombuffer(values, "<u2").reshape(3, -1).astype(np.int32)
    # In 8 bits, greys need no table, and a PNG could not show both a table and holes.
    if page.bitspersample == 8 and ((table == table[0]).all() or frame.mask or NO_DATA_TAG in frame.leader.tags):
        return False
    steps = np.abs(np.diff(table)).max(0)
    jumps = int(np.count_nonzero(steps > _JUMP * table.max()))
    return bool(np.count_nonzero(steps) >= max(_FEWEST_SHADES, _SHADES_PER_JUMP * jumps))


def _needed_tags(frame: Frame) -> dict[int, bytes]:
    """Those that say what the samples mean, where they lie, or how their channels were laid out."""
    page, found = frame.directory, dict(frame.tags)
    tags = {code: found[code] for code in MAP_TAGS.keys() & found}
    if tags and page.tags.valueof(ORIENTATION_TAG, 1) != 1 and ORIENTATION_TAG in found:
        tags[ORIENTATION_TAG] = found[ORIENTATION_TAG]
    if GDAL_TAG in found:
        tags[GDAL_TAG] = b"".join(item for item in _GDAL_ITEM.split(found[GDAL_TAG]) if not _FROM_A_CAMERA.match(item))
    if COLOUR_TABLE_TAG in found and _shows_counts(frame, found[COLOUR_TABLE_TAG]):
        tags[COLOUR_TABLE_TAG] = found[COLOUR_TABLE_TAG]
    if pages_in(page) > 1 and _alpha_index(page) is not None:
        tags[EXTRA_SAMPLES_TAG] = found[EXTRA_SAMPLES_TAG]
    has_channels = pages_in(page) > 1 or page.samplesperpixel == 2 or EXTRASAMPLE.UNSPECIFIED in page.extrasamples
    if page.shaped[0] > 1 and (tags or has_channels):
        tags[PLANAR_TAG] = found[PLANAR_TAG]
    return tags


def _with_tags(appearance: Appearance, tags: dict[int, bytes]) -> Appearance:
    return replace(appearance, tiff_tags=tuple(sorted(tag for tag in tags.items() if tag[1])))


def _gdal_by_sample(metadata: bytes) -> dict[int, bytes]:
    """What GDAL's metadata says of each channel, such as its scale, as it would of a file with that channel alone."""
    items: dict[int, bytes] = defaultdict(bytes)
    for item in _GDAL_ITEM.split(metadata):
        if sample := _GDAL_SAMPLE.search(item):
            items[int(sample[1])] += item.replace(sample[0], b' sample="0"')
    return {index: b"<GDALMetadata>%s</GDALMetadata>\0" % text for index, text in items.items()}


def _kind(page: Any) -> int:
    """The photometric interpretation. Zeiss's LSM files call two channels RGB."""
    is_false_rgb = page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel < 3
    return PHOTOMETRIC.MINISBLACK if is_false_rgb else page.photometric


def _alpha_index(page: Any) -> int | None:
    """Which of a pixel's samples is declared to be alpha."""
    declared = enumerate(page.extrasamples, _COLOURS.get(_kind(page), 1))
    return next((index for index, extra in declared if extra and index < page.samplesperpixel), None)


def pages_in(page: Any) -> int:
    """One page holds a directory's colours and one more sample. Of several more, all but alpha are pages."""
    extras = page.samplesperpixel - _COLOURS.get(_kind(page), page.samplesperpixel)
    return 1 if extras < 2 else 1 + extras - (_alpha_index(page) is not None)


def _pictures(frame: Frame, stack: Stack | None) -> list[Picture]:
    page, tags, appearance = frame.directory, _needed_tags(frame), _appearance(frame, stack)
    marker = marker_value(appearance.no_data, page.dtype) if page.dtype.kind in "uif" else None
    page.nodata = 0 if marker is None else marker  # for tiles that a sparse file leaves out
    samples, kind = _raw_samples(frame), _kind(page)
    if COLOUR_TABLE_TAG in tags and kind == PHOTOMETRIC.PALETTE:
        kind = PHOTOMETRIC.MINISBLACK
    if pages_in(page) == 1:
        return [_interpret(samples, page, kind, page.extrasamples, _with_tags(appearance, tags))]
    colours, alpha = _COLOURS[kind], _alpha_index(page)
    first = [*range(colours)] if alpha is None else [*range(colours), alpha]
    extra = () if alpha is None else (page.extrasamples[alpha - colours],)
    pictures = [_interpret(samples[..., first], page, kind, extra, _with_tags(appearance, tags))]
    gdal = _gdal_by_sample(tags.get(GDAL_TAG, b""))
    for index in sorted({*range(page.samplesperpixel)} - {*first}):
        own = _with_tags(appearance, tags | {GDAL_TAG: gdal.get(index, b"")})
        pictures.append(_interpret(samples[..., index : index + 1], page, PHOTOMETRIC.MINISBLACK, (), own))
    return pictures


def read_frame(stream: IO[bytes], frame: Frame, stack: Stack | None) -> list[Picture]:
    """The upright pictures of a frame, as many as `pages_in` says. The first has any mask as its alpha."""
    page, kind = frame.directory, _kind(frame.directory)
    needs_pillow = kind == PHOTOMETRIC.CIELAB or (kind == PHOTOMETRIC.YCBCR and page.compression not in _JPEG)
    is_rare = kind not in _COLOURS or page.samplesperpixel < _COLOURS[kind] or (needs_pillow and pages_in(page) > 1)
    if is_rare or page.imagedepth > 1 or (page.is_reduced and page.subifds):
        raise FormatError("this kind of TIFF (camera raw, a volume or a rare colour space) is not supported")
    _check_whole(page)
    first, *rest = [_through_pillow(stream, frame, stack)] if needs_pillow else _pictures(frame, stack)
    return [first if frame.mask is None else _with_mask(first, frame), *rest]
