"""Turning a TIFF frame into pictures. tifffile gives raw samples; here they get their meaning."""

from dataclasses import replace
from typing import IO, Any

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from ccs_cli.errors import FormatError
from ccs_cli.images.formats.pillow import UNITS_PER_INCH, from_cmyk, from_pillow
from ccs_cli.images.formats.tiff_frame import (
    COLOUR_CHANNELS,
    JPEG_CODECS,
    Frame,
    check_segments,
    is_planar,
    raw_samples,
)
from ccs_cli.images.maps import gdal_by_channel
from ccs_cli.images.picture import (
    COLOUR_TABLE_TAG,
    EXTRA_SAMPLES_TAG,
    GDAL_TAG,
    MAP_TAGS,
    ORIENTATION_TAG,
    PLANAR_TAG,
    Appearance,
    Picture,
    grey_if_neutral,
    make_picture,
    palette_colours,
    turn_upright,
    unpremultiply,
)
from ccs_cli.images.ranges import NO_DATA_TAG, clean_marker_text, marker_value
from ccs_cli.images.stack import Stack
from ccs_cli.limits import check_profile_size

_PROFILE_TAG = 34675

# Limits that we picked, to tell a smooth table that displays counts from a palette of colours.
_MIN_TABLE_CHANGES = 64  # how often the colour must change along a display table
_JUMP = 1 / 8  # a change by more than this share of the table's brightest value is a jump
_CHANGES_PER_JUMP = 32  # a display table has at most one jump in this many changes


def _is_display_table(frame: Frame, values: bytes) -> bool:
    """Whether a colour table only displays counts, which can then be sensed as they are.

    Other tables name colours or classes, where a count that is off by one is another colour.
    """
    directory = frame.directory
    has_whole_entries = len(values) % 6 == 0  # an entry is three 16-bit numbers
    if directory.samplesperpixel > 1 or directory.bitspersample < 8 or not has_whole_entries:
        return False
    if directory.photometric != PHOTOMETRIC.PALETTE:
        return directory.bitspersample > 8  # this is how ImageJ stores a table for deep samples
    table = np.frombuffer(values, "<u2").reshape(3, -1).astype(np.int32)
    is_grey = (table == table[0]).all()
    has_holes = frame.mask or NO_DATA_TAG in frame.leader.tags
    # In 8 bits, greys need no table, and a PNG could not show both a table and holes.
    if directory.bitspersample == 8 and (is_grey or has_holes):
        return False
    changes = np.abs(np.diff(table)).max(0)
    jumps = int(np.count_nonzero(changes > _JUMP * table.max()))
    return bool(np.count_nonzero(changes) >= max(_MIN_TABLE_CHANGES, _CHANGES_PER_JUMP * jumps))


def _has_doubtful_alpha(frame: Frame) -> bool:
    """Whether a frame's alpha may really be a fourth band, such as infrared.

    tifffile labels any (H, W, 4) array as RGBA. ccs believes that label only for 8-bit samples.
    """
    directory = frame.directory
    is_default = directory.extrasamples == (EXTRASAMPLE.UNASSALPHA,) and frame.mask is None
    is_deep = directory.bitspersample > 8
    is_unnamed = frame.rgb_array_axis not in (None, "S")
    return is_default and is_deep and is_unnamed and not is_planar(directory)


def _needed_tags(frame: Frame) -> dict[int, bytes]:
    """Picks the tags that say what the samples mean, where they lie, and how they were laid out."""
    directory, found = frame.directory, dict(frame.tags)
    needed = found.keys() & MAP_TAGS
    if needed and directory.tags.valueof(ORIENTATION_TAG, 1) != 1:
        needed.add(ORIENTATION_TAG)
    needed.add(GDAL_TAG)
    if COLOUR_TABLE_TAG in found and _is_display_table(frame, found[COLOUR_TABLE_TAG]):
        needed.add(COLOUR_TABLE_TAG)
    if (frame.page_count > 1 and frame.alpha_index is not None) or _has_doubtful_alpha(frame):
        needed.add(EXTRA_SAMPLES_TAG)
    # A viewer does not care whether colours are planar, but a program that reads an array does.
    has_extra = directory.samplesperpixel == 2 or EXTRASAMPLE.UNSPECIFIED in directory.extrasamples
    is_array = has_extra or frame.page_count > 1 or frame.leader.is_shaped
    if is_planar(directory) and (is_array or needed & found.keys()):
        needed.add(PLANAR_TAG)
    return {code: found[code] for code in needed & found.keys()}


def _appearance(frame: Frame, stack: Stack | None) -> Appearance:
    """Reads a frame's profile, no-data marker, DPI and the tags that are kept."""
    directory = frame.directory
    profile = directory.tags.get(_PROFILE_TAG) or frame.leader.tags.get(_PROFILE_TAG)
    check_profile_size(profile.count if profile else 0)
    icc = profile.value if profile and isinstance(profile.value, bytes) else b""
    no_data_tag = directory.tags.get(NO_DATA_TAG) or frame.leader.tags.get(NO_DATA_TAG)
    no_data = clean_marker_text(no_data_tag and no_data_tag.value)
    dpi = None
    if "XResolution" in directory.tags and directory.resolutionunit in UNITS_PER_INCH:
        per_inch = UNITS_PER_INCH[directory.resolutionunit]
        dpi = per_inch * directory.resolution[0], per_inch * directory.resolution[1]
    return Appearance(icc, dpi=dpi, no_data=no_data, stack=stack).with_tags(_needed_tags(frame))


def _orientation(directory: Any, appearance: Appearance) -> Any:
    """Returns the turn to apply. A map gets none, as its coordinates refer to stored samples."""
    is_turned_map = ORIENTATION_TAG in dict(appearance.tiff_tags)
    return 1 if is_turned_map else directory.tags.valueof(ORIENTATION_TAG)


def _rescale(samples: np.ndarray, white: float) -> np.ndarray:
    """Scales samples from 0 to `white` to uint8."""
    if white == 1 and samples.itemsize == 1:  # one bit a sample, as in large scans
        return samples * np.uint8(255)
    return np.rint(samples * np.float32(255 / white)).astype(np.uint8)


def _to_eight_bits(
    samples: np.ndarray, directory: Any, model: int, white: int, appearance: Appearance
) -> np.ndarray:
    """Returns the 8-bit colours that a viewer shows. No-data becomes an alpha channel."""
    if model == PHOTOMETRIC.PALETTE:
        colours = palette_colours(samples[..., 0], directory.colormap)
        shown = np.dstack([colours, _rescale(samples[..., 1:], white)])
        shown = grey_if_neutral(shown, appearance.icc)
    else:
        shown = _rescale(samples, white)
    if appearance.no_data and samples.shape[2] == COLOUR_CHANNELS[model]:
        missing = (samples == float(appearance.no_data)).all(2)
        shown = np.dstack([shown, ~missing * np.uint8(255)])
    return shown


def _interpret(
    samples: np.ndarray, directory: Any, model: int, extra: tuple[int, ...], appearance: Appearance
) -> Picture:
    """Makes a picture of the colours of a colour `model`, and at most one further channel.

    `extra` holds what the file declares that channel to be, as an `EXTRASAMPLE`.
    """
    if samples.dtype.kind not in "buif":
        raise FormatError(f"{samples.dtype} samples are not supported")
    orientation = _orientation(directory, appearance)
    white = 1 if samples.dtype.kind == "f" else 2**directory.bitspersample - 1
    samples = samples.astype(np.uint8) if samples.dtype == bool else samples
    notice = ""
    # Without a declaration, viewers take a fourth channel for alpha, but not a second.
    if EXTRASAMPLE.UNSPECIFIED in extra or (samples.shape[2] == 2 and not extra):
        appearance = replace(appearance, extra_channel=True)
        notice = "an unnamed extra channel is kept exactly"
    if model in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED) or directory.bitspersample < 8:
        samples = _to_eight_bits(samples, directory, model, white, appearance)
        appearance = replace(appearance, no_data="")
        white = 255
    if EXTRASAMPLE.ASSOCALPHA in extra:
        unpremultiply(samples, white)
    if model == PHOTOMETRIC.SEPARATED:
        return from_cmyk(samples, appearance, orientation)
    if model == PHOTOMETRIC.MINISWHITE and samples.dtype.kind == "u" and not appearance.no_data:
        samples[..., 0] = white - samples[..., 0]
    elif model == PHOTOMETRIC.MINISWHITE:
        appearance = replace(appearance, min_is_white=True)
    if samples.dtype == np.uint16 and white < 65535:
        appearance = replace(appearance, white=white)
    return make_picture(samples, appearance, orientation).with_notice(notice)


def _read_with_tifffile(frame: Frame, stack: Stack | None) -> list[Picture]:
    """Reads a frame's colours and alpha as one picture, and each further channel as a grey one."""
    directory, appearance = frame.directory, _appearance(frame, stack)
    tags = dict(appearance.tiff_tags)
    is_numeric = directory.dtype.kind in "uif"
    marker = marker_value(appearance.no_data, directory.dtype) if is_numeric else None
    directory.nodata = 0 if marker is None else marker  # for tiles that a sparse file leaves out
    samples, model = raw_samples(frame), frame.colour_model
    if COLOUR_TABLE_TAG in tags and model == PHOTOMETRIC.PALETTE:
        model = PHOTOMETRIC.MINISBLACK
    if frame.page_count == 1:
        extra = (EXTRASAMPLE.UNSPECIFIED,) if _has_doubtful_alpha(frame) else directory.extrasamples
        return [_interpret(samples, directory, model, extra, appearance)]

    first_channels, extra = list(range(COLOUR_CHANNELS[model])), ()
    if frame.alpha_index is not None:
        extra = (directory.extrasamples[frame.alpha_index - len(first_channels)],)
        first_channels.append(frame.alpha_index)
    pictures = [_interpret(samples[..., first_channels], directory, model, extra, appearance)]
    gdal = gdal_by_channel(tags.get(GDAL_TAG, b""))
    for index in sorted({*range(directory.samplesperpixel)} - {*first_channels}):
        own_appearance = appearance.with_tags(tags | {GDAL_TAG: gdal.get(index, b"")})
        grey = samples[..., index : index + 1]
        pictures.append(_interpret(grey, directory, PHOTOMETRIC.MINISBLACK, (), own_appearance))
    return pictures


def _read_with_pillow(stream: IO[bytes], frame: Frame, stack: Stack | None) -> list[Picture]:
    """Reads a Lab or YCbCr frame, which Pillow converts to RGB and tifffile does not."""
    from PIL.TiffImagePlugin import TiffImageFile

    directory, tags = frame.directory, _needed_tags(frame)
    if ORIENTATION_TAG in tags:
        raise FormatError("a turned map in Lab or YCbCr is not supported; save it as RGB")
    stream.seek(0)
    image = TiffImageFile(stream)
    image.seek(directory.index)
    if sorted(image.size) != sorted((directory.imagewidth, directory.imagelength)):
        raise FormatError("the image is damaged: it declares two sizes")
    picture = from_pillow(image)
    return [replace(picture, appearance=replace(picture.appearance, stack=stack).with_tags(tags))]


def _read_mask(mask: Any, height: int, width: int) -> np.ndarray:
    """Returns which of (height, width) pixels are visible. The mask may have another resolution."""
    if mask.samplesperpixel != 1 or mask.imagedepth != 1:
        raise FormatError("the image is damaged: its mask is not one plane")
    check_segments(mask)
    visible = raw_samples(Frame(mask))[..., 0] != 0
    lines = np.arange(height) * mask.imagelength // height
    columns = np.arange(width) * mask.imagewidth // width
    return visible[np.ix_(lines, columns)]


def _with_mask(picture: Picture, frame: Frame) -> Picture:
    """Sets a picture's alpha to 0 wherever its frame's mask hides it."""
    directory, appearance, dtype = frame.directory, picture.appearance, picture.pixels.dtype
    if appearance.extra_channel:
        raise FormatError(
            "a mask and an unnamed extra channel cannot both be kept; save the channels as pages"
        )
    visible = _read_mask(frame.mask, directory.imagelength, directory.imagewidth)
    visible = turn_upright(visible, _orientation(directory, appearance))
    alpha = dtype.type(appearance.opaque_value(dtype)) if picture.alpha is None else picture.alpha
    return replace(picture, alpha=np.where(visible, alpha, dtype.type(0)))


def read_frame(stream: IO[bytes], frame: Frame, stack: Stack | None) -> list[Picture]:
    """Reads the `frame.page_count` upright pictures of a frame. The first has any alpha."""
    directory, model = frame.directory, frame.colour_model
    is_raw_ycbcr = model == PHOTOMETRIC.YCBCR and directory.compression not in JPEG_CODECS
    needs_pillow = model == PHOTOMETRIC.CIELAB or is_raw_ycbcr
    has_colours = model in COLOUR_CHANNELS and directory.samplesperpixel >= COLOUR_CHANNELS[model]
    is_rare = not has_colours or (needs_pillow and frame.page_count > 1)
    is_camera_raw = directory.is_reduced and directory.subifds  # a thumbnail, with the rest below
    if is_rare or is_camera_raw or directory.imagedepth > 1:
        raise FormatError(
            "this kind of TIFF (camera raw, a volume or a rare colour space) is not supported"
        )
    check_segments(directory)
    if needs_pillow:
        first, *rest = _read_with_pillow(stream, frame, stack)
    else:
        first, *rest = _read_with_tifffile(frame, stack)
    return [first if frame.mask is None else _with_mask(first, frame), *rest]
