"""`Picture`, one page of an image file, and the steps that turn a reader's raw samples into one."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.images.stack import Stack
from ccs_cli.limits import check_profile_size

SAMPLE_TYPES = [f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64)]
SAMPLE_TYPES.remove("float8")
MAX_DPI = 1e8  # dots per inch; a larger value is taken for damage
WHITES = range(256, 65535)  # what `Appearance.white` can be, apart from 0

# Codes of TIFF tags.
ORIENTATION_TAG = 274
PLANAR_TAG = 284
COLOUR_TABLE_TAG = 320
EXTRA_SAMPLES_TAG = 338
GDAL_TAG = 42112

# The tags that place a map on the Earth, each with the type of its values.
MAP_TAGS = {
    33550: "<f8",  # GeoTIFF's pixel scale
    33922: "<f8",  # its tie points
    34264: "<f8",  # its transformation matrix
    34735: "<u2",  # its directory of keys
    34736: "<f8",  # the numbers that those keys refer to
    34737: "S1",  # the texts that they refer to
    50844: "<f8",  # a satellite camera's rational polynomial coefficients (RPC)
}
# Every TIFF tag that a .ccs file may store as a tag. All others are dropped.
TAG_TYPES = {
    ORIENTATION_TAG: "<u2",
    PLANAR_TAG: "<u2",
    COLOUR_TABLE_TAG: "<u2",
    EXTRA_SAMPLES_TAG: "<u2",
    GDAL_TAG: "S1",
    **MAP_TAGS,
}

# The values of the orientation tag for which a viewer transposes, and then flips, the samples.
_TRANSPOSED = (5, 6, 7, 8)
_FLIPPED_VERTICALLY = (3, 4, 7, 8)
_FLIPPED_HORIZONTALLY = (2, 3, 6, 7)

Tags = tuple[tuple[int, bytes], ...]  # (code, the bytes of its values), sorted by code


def is_tag(code: int, values: bytes) -> bool:
    """Whether `code` is a tag that may be stored, and `values` a whole number of its values."""
    is_known = code in TAG_TYPES and isinstance(values, bytes)
    return is_known and len(values) % np.dtype(TAG_TYPES[code]).itemsize == 0


class Metadata(NamedTuple):
    """What a camera or an editor says of a picture. It can be private, so users must ask for it."""

    exif: bytes = b""  # TIFF directories, from their byte order mark on
    xmp: bytes = b""
    damaged: bool = False  # whether some of it was unreadable, and is left out
    dropped: tuple[str, ...] = ()  # the names of parts that were left out on purpose; never stored


@dataclass(frozen=True)
class Appearance:
    """All that a page holds beside its samples: colours, scale, tags and other metadata."""

    icc: bytes = field(default=b"", repr=False)  # the colour profile
    # Whole PNG chunks: gAMA, cHRM, sRGB and cICP. cICP also holds AVIF's and HEIC's colour tags.
    png_colour: bytes = b""
    dpi: tuple[float, float] | None = None  # across and down
    white: int = 0  # for uint16 samples of fewer than 16 bits, their top value, as 4095; else 0
    min_is_white: bool = False  # only for signed and float samples; others are inverted on reading
    no_data: str = ""  # the sample value that marks missing data, spelt as in GDAL's TIFF tag
    extra_channel: bool = False  # whether `alpha` is data of some other kind, such as infrared
    stack: Stack | None = None  # the stack that the page is part of
    tiff_tags: Tags = field(default=(), repr=False)
    metadata: Metadata = field(default=Metadata(), repr=False)

    def with_tags(self, tags: dict[int, bytes]) -> "Appearance":
        """Returns a copy with these TIFF tags in place of its own. Empty tags are left out."""
        return replace(self, tiff_tags=tuple(sorted(tag for tag in tags.items() if tag[1])))

    def opaque_value(self, dtype: np.dtype) -> int:
        """Returns the value of a fully opaque alpha sample of that type."""
        return 1 if dtype.kind == "f" else self.white or np.iinfo(dtype).max


@dataclass(frozen=True, eq=False)
class Picture:
    """One upright page: `pixels` is (H, W) or (H, W, 3), and `alpha` is (H, W) of the same type."""

    pixels: np.ndarray
    alpha: np.ndarray | None = None
    appearance: Appearance = field(default_factory=Appearance)
    notice: str = ""  # what to tell the user about how the page was read

    def with_alpha(self) -> np.ndarray:
        """Returns the pixels, with any alpha as their last channel."""
        return self.pixels if self.alpha is None else np.dstack([self.pixels, self.alpha])

    def with_metadata(self, metadata: Metadata) -> "Picture":
        """Returns a copy with this EXIF and XMP."""
        return replace(self, appearance=replace(self.appearance, metadata=metadata))

    def with_notice(self, *notices: str) -> "Picture":
        """Returns a copy with more things to tell the user. Empty notices are skipped."""
        return replace(self, notice="; ".join(filter(None, (self.notice, *notices))))


class Outline(NamedTuple):
    """What is known of a picture before it is decoded: enough to choose an output format."""

    height: int
    width: int
    dtype: str
    has_alpha: bool
    appearance: Appearance


def needs_alpha(alpha: np.ndarray | None, appearance: Appearance) -> bool:
    """Whether a picture would lose something without this alpha channel."""
    if alpha is None:
        return False
    return appearance.extra_channel or bool((alpha != appearance.opaque_value(alpha.dtype)).any())


def colour_space_of(icc: bytes) -> bytes:
    """Returns the colour space that a profile describes: b"RGB ", b"GRAY", b"CMYK" and so on."""
    return icc[16:20]


def profile_for(pixels: np.ndarray, icc: bytes) -> bytes:
    """Returns `icc` if it describes the colour space of the grey or RGB pixels, and else b""."""
    return icc if colour_space_of(icc) == (b"GRAY" if pixels.ndim == 2 else b"RGB ") else b""


def turn_upright(samples: np.ndarray, orientation: Any) -> np.ndarray:
    """Returns a view of the samples as a viewer shows them, given their orientation tag."""
    if orientation in _TRANSPOSED:
        samples = samples.swapaxes(0, 1)
    if orientation in _FLIPPED_VERTICALLY:
        samples = samples[::-1]
    return samples[:, ::-1] if orientation in _FLIPPED_HORIZONTALLY else samples


def in_native_order(samples: np.ndarray) -> np.ndarray:
    """Returns the same values in this machine's byte order."""
    return samples.astype(samples.dtype.newbyteorder("="), copy=False)


def make_picture(samples: np.ndarray, appearance: Appearance, orientation: Any = 1) -> Picture:
    """Turns the samples upright, splits off alpha, and drops a DPI or profile that cannot be right.

    `samples` is (H, W), or (H, W, 1 to 4) for grey, grey and alpha, RGB, or RGBA.
    """
    check_profile_size(len(appearance.icc))
    samples = np.atleast_3d(turn_upright(in_native_order(samples), orientation))
    dpi = None
    if appearance.dpi and all(0 < dots < MAX_DPI for dots in appearance.dpi):
        across, down = map(float, appearance.dpi)
        dpi = (down, across) if orientation in _TRANSPOSED else (across, down)
    pixels = samples[..., 0] if samples.shape[2] < 3 else samples[..., :3]
    alpha = None if samples.shape[2] % 2 else samples[..., -1]
    icc = profile_for(pixels, appearance.icc)
    return Picture(pixels, alpha, replace(appearance, dpi=dpi, icc=icc))


def grey_if_neutral(samples: np.ndarray, icc: bytes) -> np.ndarray:
    """Reduces RGB or RGBA to one grey channel if R = G = B, unless the profile needs RGB.

    Many programs save a grey image as a palette of greys.
    """
    if samples.ndim < 3 or samples.shape[2] < 3 or colour_space_of(icc) == b"RGB ":
        return samples
    has_colour = (samples[..., :2] != samples[..., 1:3]).any()
    return samples if has_colour else samples[..., 2:]


def palette_colours(indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Looks up uint8 RGB in TIFF's (3, n) colour table, which some writers fill with 8 bits."""
    eight_bit_table = table if table.max() < 256 else table >> 8
    return eight_bit_table.astype(np.uint8).T[indices]


def widen(samples: np.ndarray, bits: int) -> np.ndarray:
    """Stretches uint16 samples of 9 to 16 `bits` to 16, by repeating their top bits below them."""
    added_bits = 16 - bits
    return (samples << added_bits) | (samples >> (bits - added_bits))


def unpremultiply(samples: np.ndarray, opaque: float) -> None:
    """Divides the premultiplied colours of (H, W, colours + alpha) by their alpha, in place."""
    alpha = samples[..., -1:]
    gain = np.divide(opaque, alpha, out=np.zeros(alpha.shape), where=alpha > 0)
    colours = samples[..., :-1] * gain
    is_float = samples.dtype.kind == "f"
    samples[..., :-1] = colours if is_float else np.rint(colours).clip(None, opaque)
