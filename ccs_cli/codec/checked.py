"""A decoded picture with its estimated error, and that estimate as words and as an image file."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ccs_cli.codec.choosing import units_per_level
from ccs_cli.codec.tiling import PageOutput
from ccs_cli.container.imported import Origin
from ccs_cli.errors import OptionError
from ccs_cli.images.picture import Picture
from ccs_cli.images.write import write_pictures

# Whole numbers are off by 1/√12 from rounding alone. This is the variance of that.
_ROUNDING_VARIANCE = 1 / 12
_MAX_PSNR = 100.0  # dB; float32 resolves little more
_FIGURE_INCHES = 5.0  # the longer side of a coloured map
_FIGURE_DPI = 150
_TOP_PERCENTILE = 99.5  # errors from this percentile of a map upwards get the brightest colour


class Checked(NamedTuple):
    """A decoded picture, and how far from the truth it is likely to be. For colour, its luma."""

    picture: Picture
    estimated_error: float  # RMS, in the units of the picture's samples
    estimated_psnr: float  # dB
    error_map: np.ndarray  # float32 (height, width): the RMS error to expect in each pixel
    is_rough: bool  # whether the readings tell little about fine detail, so that it may be far off


def _variance(output: PageOutput) -> np.ndarray:
    """The expected squared error of each pixel of a page, in the units of its samples."""
    assert output.errors
    return output.errors.squared.astype(np.float64) * units_per_level(output.page.header) ** 2


def with_errors(picture: Picture, outputs: Sequence[PageOutput]) -> Checked:
    """Sums up the estimates for the pages of one picture."""
    header = outputs[0].page.header
    is_rough = any(output.errors and output.errors.is_rough for output in outputs)
    variance = np.mean([_variance(output) for output in outputs], 0)
    if picture.pixels.dtype.kind != "f":
        variance += _ROUNDING_VARIANCE
    scene = np.atleast_3d(picture.pixels)[..., 0]
    is_measured = np.isfinite(scene)
    error_map = np.where(is_measured, np.sqrt(variance), np.nan).astype(np.float32)
    if not is_measured.any():
        return Checked(picture, math.nan, math.nan, error_map, is_rough)
    error = math.sqrt(variance[is_measured].mean())
    # The range of an imported scene is the picture's own, unless the user stated one.
    is_own_range = header.origin == Origin.IMPORTED
    peak = float(np.ptp(scene[is_measured] if is_own_range else header.value_range))
    psnr = min(20 * math.log10(peak / error), _MAX_PSNR) if peak and error else _MAX_PSNR
    return Checked(picture, error, psnr, error_map, is_rough)


def summarise(pages: Sequence[Checked]) -> tuple[str, dict[str, float | bool | None]]:
    """The mean estimate of a file's pages, in words and as data."""
    error = float(np.mean([page.estimated_error for page in pages]))
    psnr = float(np.mean([page.estimated_psnr for page in pages]))
    is_rough = any(page.is_rough for page in pages)
    if math.isnan(error):
        return "nothing here was measured", {"estimated_error": None, "estimated_psnr": None}
    words = f"estimated error {error:.2g} RMS, or {psnr:.0f} dB"
    if is_rough:
        words += " (rough: the readings tell little about fine detail)"
    return words, {"estimated_error": error, "estimated_psnr": psnr, "estimate_is_rough": is_rough}


def check_map_format(image_format: str, page_count: int) -> None:
    """Raises unless the error maps of so many pages can be written in that format."""
    if image_format not in ("tiff", "png", "jpeg", "webp"):
        raise OptionError("an error map is a float TIFF, or a coloured PNG, JPEG or WebP")
    if page_count > 1 and image_format != "tiff":
        raise OptionError(f"the error maps of {page_count} pages need a TIFF; --page picks one")


def error_map_file(pages: Sequence[Checked], image_format: str) -> bytes:
    """The maps as a float TIFF in the picture's units, or the one map in colours with a scale."""
    if image_format == "tiff":
        return write_pictures([Picture(page.error_map) for page in pages], image_format)
    from matplotlib.figure import Figure

    (page,) = pages
    figure = Figure((_FIGURE_INCHES, _FIGURE_INCHES), _FIGURE_DPI, layout="compressed")
    axes = figure.subplots()
    top = np.nanpercentile(page.error_map, _TOP_PERCENTILE)
    shown = axes.imshow(page.error_map, "inferno", vmin=0, vmax=top)
    figure.colorbar(shown, label="expected RMS error", extend="max")
    figure.savefig(file := io.BytesIO(), format=image_format, bbox_inches="tight")
    return file.getvalue()
