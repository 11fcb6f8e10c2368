"""What an image file holds once it is read, and how any reader's raw samples become that."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.limits import check_profile_size

SAMPLE_TYPES = [f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64)]
SAMPLE_TYPES.remove("float8")
MAX_DPI = 1e8
ORIENTATION_TAG, PLANAR_TAG, COLOUR_TABLE_TAG, EXTRA_SAMPLES_TAG, GDAL_TAG = 274, 284, 320, 338, 42112
# GeoTIFF's pixel scale, tie points, transformation and three directories of keys; and a satellite's RPC model.
MAP_TAGS = {33550: "<f8", 33922: "<f8", 34264: "<f8", 34735: "<u2", 34736: "<f8", 34737: "S1", 50844: "<f8"}
# Every TIFF tag that is kept as it is, and the type of its values.
TAG_TYPES = {
    ORIENTATION_TAG: "<u2",
    PLANAR_TAG: "<u2",
    COLOUR_TABLE_TAG: "<u2",
    EXTRA_SAMPLES_TAG: "<u2",
    GDAL_TAG: "S1",
    **MAP_TAGS,
}

_IMAGEJ_SIZES = ("spacing", "finterval", "fps", "xorigin", "yorigin", "zorigin")
_OME_SIZES = ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
RESOLUTIONS = ("xresolution", "yresolution")  # pixels per unit, from the TIFF tags
CALIBRATION = ("cf", "c0", "c1", "c2", "c3", "c4")  # ImageJ's function from samples to values, and its coefficients
_NUMBERS = (*CALIBRATION, *_IMAGEJ_SIZES, *_OME_SIZES, *RESOLUTIONS)
_WORDS = ("unit", "yunit", "zunit", "tunit", "vunit", "mode", *(f"{name}Unit" for name in _OME_SIZES))
_WORD = re.compile(r"[\w\\/°. -]{1,32}")  # nothing that could end a line or an XML attribute
_AXES = re.compile(r"[A-RT-WZ]{0,16}S?")  # X and Y lie within a page
STYLES = ("imagej", "ome", "shaped")

Scale = tuple[tuple[str, float | str], ...]
Tags = tuple[tuple[int, bytes], ...]  # codes of TAG_TYPES in rising order, each with the bytes of its values


def _is_scale(name: Any, value: Any) -> bool:
    if isinstance(value, str):
        return name in _WORDS and bool(_WORD.fullmatch(value))
    if name not in _NUMBERS or type(value) not in (int, float):
        return False
    return 1e-9 < value < 1e9 if name in RESOLUTIONS else abs(value) < 1e300


def scale_from(metadata: Mapping[str, Any]) -> Scale:
    """The entries that give sizes and units. Names, dates and comments are left behind."""
    return tuple(sorted((name, value) for name, value in metadata.items() if _is_scale(name, value)))


class Stack(NamedTuple):
    """The pages are an array of `shape` in C order. Both `axes` and `shape` are empty for a single page.

    Along a last axis S, the pages are channels that one TIFF directory holds together.
    """

    style: str  # whose TIFF description says so: ImageJ's, OME's, or tifffile's "shaped" JSON
    axes: str  # a letter each, such as T for time, Z for depth and C for channel; Q is unnamed, and S is below
    shape: tuple[int, ...]
    scale: Scale = ()  # under the names that the style uses

    def is_valid(self) -> bool:
        """Whether all fields have values that a TIFF description can hold."""
        return (
            self.style in STYLES
            and isinstance(self.axes, str)
            and bool(_AXES.fullmatch(self.axes))
            and len(self.axes) == len(self.shape)
            and all(type(length) is int and length > 0 for length in self.shape)
            and all(_is_scale(*entry) for entry in self.scale)
        )

    @property
    def pages_per_directory(self) -> int:
        return self.shape[-1] if self.axes.endswith("S") else 1

    def of_pages(self, count: int) -> "Stack":
        """What still holds once only `count` pages are left."""
        if count == math.prod(self.shape):
            return self
        if count == 1:
            return self._replace(axes="", shape=())
        return self._replace(axes="Q", shape=(count,))

    def channel_of(self, index: int) -> int:
        """The channel that a page belongs to."""
        place = dict(zip(self.axes, np.unravel_index(index, self.shape), strict=True))
        return int(place.get("C", 0) * self.pages_per_directory + place.get("S", 0))


def is_tag(code: int, values: bytes) -> bool:
    """Whether these are whole values of a tag that is kept."""
    return code in TAG_TYPES and isinstance(values, bytes) and not len(values) % np.dtype(TAG_TYPES[code]).itemsize


class Metadata(NamedTuple):
    """What a camera or an editor says of a picture. It can be private, so it is kept only on request."""

    exif: bytes = b""  # TIFF directories, from their byte order mark on
    xmp: bytes = b""
    damaged: bool = False  # whether some of it was unreadable, and is left out


@dataclass(frozen=True)
class Appearance:
    """What changes how pixels look, print or are measured; and the `metadata` that does not."""

    icc: bytes = field(default=b"", repr=False)
    png_colour: bytes = b""  # whole gAMA, cHRM, sRGB and cICP chunks; cICP also holds the tags of AVIF and HEIC
    dpi: tuple[float, float] | None = None
    white: int = 0  # of uint16 samples that use fewer than 16 bits, such as 4095; else 0
    min_is_white: bool = False  # only for signed and float samples; others are inverted on reading
    no_data: str = ""  # the sample value that marks missing data, spelt as in GDAL's TIFF tag
    extra_channel: bool = False  # whether `alpha` is data of some other kind, such as infrared
    stack: Stack | None = None  # the same on all pages of a file
    tiff_tags: Tags = field(default=(), repr=False)
    metadata: Metadata = field(default=Metadata(), repr=False)


@dataclass(frozen=True, eq=False)
class Picture:
    """One upright page: `pixels` is (H, W) or (H, W, 3), and `alpha` is (H, W) of the same type."""

    pixels: np.ndarray
    alpha: np.ndarray | None = None
    appearance: Appearance = field(default_factory=Appearance)
    notice: str = ""

    def with_alpha(self) -> np.ndarray:
        """The pixels, with any alpha as their last channel."""
        return self.pixels if self.alpha is None else np.dstack([self.pixels, self.alpha])

    def with_metadata(self, metadata: Metadata) -> "Picture":
        return replace(self, appearance=replace(self.appearance, metadata=metadata))

    def with_notice(self, *notices: str) -> "Picture":
        """The same picture with more things, if any, to tell the user."""
        return replace(self, notice="; ".join(filter(None, (self.notice, *notices))))


class Outline(NamedTuple):
    """What is known of a picture before it is decoded: enough to choose a format for it."""

    height: int
    width: int
    dtype: str
    has_alpha: bool
    appearance: Appearance


def needs_alpha(alpha: np.ndarray | None, appearance: Appearance) -> bool:
    """Whether a picture would lose something without this alpha channel."""
    if alpha is None or appearance.extra_channel:
        return alpha is not None
    opaque = 1 if alpha.dtype.kind == "f" else appearance.white or np.iinfo(alpha.dtype).max
    return bool((alpha != opaque).any())


def space_of(icc: bytes) -> bytes:
    """The colour space that a profile describes: b"RGB ", b"GRAY", b"CMYK", b"Lab " and so on."""
    return icc[16:20]


def profile_for(pixels: np.ndarray, icc: bytes) -> bytes:
    """`icc`, or nothing if it describes another colour space than that of the (H, W) or (H, W, 3) pixels."""
    return icc if space_of(icc) == (b"GRAY" if pixels.ndim == 2 else b"RGB ") else b""


def _upright(samples: np.ndarray, orientation: Any) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    return samples[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def in_native_order(samples: np.ndarray) -> np.ndarray:
    """The same values in this machine's byte order."""
    return samples.astype(samples.dtype.newbyteorder("="), copy=False)


def make_picture(samples: np.ndarray, appearance: Appearance, orientation: Any = 1, notice: str = "") -> Picture:
    """`samples` is (H, W), or (H, W, n) for grey, grey and alpha, RGB, or RGBA."""
    check_profile_size(len(appearance.icc))
    samples = np.atleast_3d(_upright(in_native_order(samples), orientation))
    channels, dpi = samples.shape[2], appearance.dpi
    if dpi and all(0 < value < MAX_DPI for value in dpi):
        dpi = (float(dpi[1]), float(dpi[0])) if orientation in (5, 6, 7, 8) else (float(dpi[0]), float(dpi[1]))
    else:
        dpi = None
    pixels = samples[..., 0] if channels < 3 else samples[..., :3]
    appearance = replace(appearance, dpi=dpi, icc=profile_for(pixels, appearance.icc))
    return Picture(pixels, None if channels % 2 else samples[..., -1], appearance, notice)


def grey_if_neutral(samples: np.ndarray, icc: bytes) -> np.ndarray:
    """A palette of greys is how many programs save a grey image. An RGB profile needs RGB, though."""
    if samples.ndim < 3 or samples.shape[2] < 3 or space_of(icc) == b"RGB ":
        return samples
    return samples if (samples[..., :2] != samples[..., 1:3]).any() else samples[..., 2:]


def palette_colours(indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The uint8 RGB that TIFF's (3, n) colour table gives. Some writers fill it with 8-bit values."""
    return (table if table.max() < 256 else table >> 8).astype(np.uint8).T[indices]


def widen(samples: np.ndarray, bits: int) -> np.ndarray:
    """uint16 samples of 9 to 16 `bits`, stretched to 16, which shows the same picture."""
    return samples << 16 - bits | samples >> 2 * bits - 16


def unassociate(samples: np.ndarray, opaque: float) -> None:
    """Makes the premultiplied colours of (H, W, colours + alpha) straight, in place."""
    alpha = samples[..., -1:]
    colours = samples[..., :-1] * np.divide(opaque, alpha, out=np.zeros(alpha.shape), where=alpha > 0)
    samples[..., :-1] = colours if samples.dtype.kind == "f" else np.rint(colours).clip(None, opaque)
