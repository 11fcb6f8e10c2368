"""`Frame`, one image of a TIFF file, and reading its raw samples.

A TIFF file is a chain of directories. Each holds the tags of one image, and points to its samples,
which are cut into segments: strips or tiles. A directory here is a `TiffPage` of tifffile.
"""

import json
import math
import re
from contextlib import suppress
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from tifffile import PHOTOMETRIC, PLANARCONFIG, TIFF

from ccs_cli.errors import FormatError, LimitError
from ccs_cli.images.formats.jpeg import first_frame
from ccs_cli.images.picture import Tags
from ccs_cli.images.planes import ceil_div

# How many of a pixel's samples give its colour, for each colour model that ccs reads.
COLOUR_CHANNELS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,  # CMYK
}
# What parsing a malformed description may raise.
DESCRIPTION_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    SyntaxError,
    OverflowError,
    RecursionError,
)

# The values of the compression tag for which each segment is an image file with a size of its own.
JPEG_CODECS = {6, 7, 33007, 34892}
_JPEG_2000_CODECS = {33003, 33004, 33005, 34712}
_OTHER_CODECS = {22610, 34887, 34927, 34933, 34934, 50001, 50002, 52546}  # PNG, WebP and others
_JPEG_2000_START = b"\xff\x4f\xff\x51"  # the start of the code stream, and the marker of its size
_SHAPE_IN_ERROR = re.compile(r", shape=\(([\d, ]+)\)")
_SPARE_SAMPLES = 1 << 18  # writers round small segments up to whole blocks, or to a usual height


def shaped_description(directory: Any) -> dict[str, Any]:
    """Returns the JSON in which tifffile describes an array that starts here; {} if it has none."""
    with suppress(*DESCRIPTION_ERRORS):
        return dict(json.loads(directory.shaped_description))
    return {}


def is_described(directory: Any) -> bool:
    """Whether a directory has a description of a stack, in one of the three styles."""
    return bool(directory.is_shaped or directory.is_imagej or directory.is_ome)


def is_planar(directory: Any) -> bool:
    """Whether a directory has several channels, and stores them one after another."""
    return directory.planarconfig == PLANARCONFIG.SEPARATE and directory.samplesperpixel > 1


class Frame(NamedTuple):
    """One image of a TIFF file. It becomes one page, or several if it has many channels."""

    directory: Any
    # A large stack may have only one directory, with all frames in a row after the first one's
    # samples. This counts those frames from 0.
    number: int = 0
    mask: Any = None  # the directory of its transparency mask
    leader: Any = None  # the first directory of its stack, which may be the only one with tags
    tags: Tags = ()  # those of `TAG_TYPES` that it has

    @property
    def offset(self) -> int:
        """Where an uncompressed frame's samples start in the file."""
        return self.directory.dataoffsets[0] + self.number * self.directory.nbytes

    @property
    def rgb_array_axis(self) -> str | None:
        """For an RGB frame that tifffile made of an array, the writer's name for the channel axis.

        That is "S" for colours, and "" if no axes were named. For other frames it is None.
        """
        if self.directory.photometric != PHOTOMETRIC.RGB or not self.leader.is_shaped:
            return None
        axes = str(shaped_description(self.leader).get("axes", ""))
        return axes[-3:-2] if is_planar(self.directory) else axes[-1:]

    @property
    def holds_slices(self) -> bool:
        """Whether its "colours" are grey slices. tifffile saves any (4, H, W) array as RGBA.

        It also saves (3, H, W) as RGB. That is believed, unless the writer named another axis.
        """
        axis = self.rgb_array_axis
        if axis in (None, "S") or not is_planar(self.directory):
            return False
        return bool(axis) or self.directory.samplesperpixel == 4

    @property
    def colour_model(self) -> int:
        """The photometric interpretation, with grey for frames that only claim to be RGB."""
        directory = self.directory
        # Zeiss's LSM files call two channels RGB.
        lacks_colours = directory.photometric == PHOTOMETRIC.RGB and directory.samplesperpixel < 3
        is_grey = lacks_colours or self.holds_slices
        return PHOTOMETRIC.MINISBLACK if is_grey else directory.photometric

    @property
    def alpha_index(self) -> int | None:
        """Which of a pixel's samples is declared to be alpha, if any."""
        if self.holds_slices:
            return None
        extras = enumerate(self.directory.extrasamples, COLOUR_CHANNELS.get(self.colour_model, 1))
        alphas = (index for index, kind in extras if kind)
        return next((index for index in alphas if index < self.directory.samplesperpixel), None)

    @property
    def page_count(self) -> int:
        """How many pages the frame becomes.

        The colours and one further channel are one page. With several further channels, each of
        them is a page too, but for alpha.
        """
        channels = self.directory.samplesperpixel
        extras = channels - COLOUR_CHANNELS.get(self.colour_model, channels)
        return 1 if extras < 2 else 1 + extras - (self.alpha_index is not None)


def _segment_pixels(directory: Any) -> int:
    """Counts the pixels of one strip or tile."""
    if directory.is_tiled:
        return directory.tiledepth * directory.tilelength * directory.tilewidth
    return min(directory.rowsperstrip, directory.imagelength) * directory.imagewidth


def padding_of(directory: Any) -> int:
    """Counts the pixels of a directory's tiles that lie beyond the edges of its image."""
    if not directory.is_tiled:
        return 0
    height, width = directory.imagelength, directory.imagewidth
    tile_count = ceil_div(height, directory.tilelength) * ceil_div(width, directory.tilewidth)
    return tile_count * _segment_pixels(directory) - height * width


def _declared_samples(segment: bytes, compression: int) -> int:
    """Returns the number of samples that a segment's own header declares; 0 if it has none."""
    if compression in JPEG_CODECS:
        header = first_frame(BytesIO(segment))
        return header.height * header.width * header.components if header else 0
    if compression in _JPEG_2000_CODECS:
        fields = segment[segment.index(_JPEG_2000_START) + 8 :]
        width, height, components = fields[:4], fields[4:8], fields[32:34]
        return math.prod(map(int.from_bytes, (width, height, components)))
    try:
        TIFF.DECOMPRESSORS[compression](segment, out=np.empty(0, np.uint8))
    except ValueError as error:  # before it decodes, imagecodecs says what shape of buffer it needs
        if match := _SHAPE_IN_ERROR.search(str(error)):
            return math.prod(map(int, re.findall(r"\d+", match[1])))
        raise
    return 0


def check_segments(directory: Any) -> None:
    """Refuses segments that are missing, cut, or would decode to far more than their place."""
    file = directory.parent.filehandle
    offsets, lengths = directory.dataoffsets, directory.databytecounts
    if max(map(sum, zip(offsets, lengths, strict=True))) > file.size:
        raise FormatError("the image is cut short")
    if len(offsets) < np.prod(directory.chunked):
        raise FormatError("the image is damaged: it lists too few strips or tiles")
    if directory.compression not in JPEG_CODECS | _JPEG_2000_CODECS | _OTHER_CODECS:
        return  # the remaining codecs stop at the size that they are given
    allowed = 2 * _segment_pixels(directory) * directory.shaped[-1]
    surplus = 0
    for data, _ in file.read_segments(offsets, lengths):
        if data:
            segment = (directory.jpegheader or b"") + data
            surplus += max(_declared_samples(segment, directory.compression) - allowed, 0)
        if surplus > _SPARE_SAMPLES:
            raise LimitError("a strip or tile holds far more pixels than the TIFF declares for it")


def raw_samples(frame: Frame) -> np.ndarray:
    """Decodes a frame to (H, W, samples per pixel), with the values as they are stored."""
    directory, file = frame.directory, frame.directory.parent
    if frame.number:
        dtype = directory.dtype.newbyteorder(file.byteorder)
        samples = file.filehandle.read_array(dtype, directory.size, frame.offset)
    else:
        samples = directory.asarray(squeeze=False)
    # tifffile's full shape is (planar channels, depth, H, W, interleaved channels).
    channels_last = np.moveaxis(samples.reshape(directory.shaped)[:, 0], 0, -1)
    return channels_last.reshape(directory.imagelength, directory.imagewidth, -1)
