"""From an image to measurements. With the default model, nothing here imports torch."""

import math
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np

from ccs_cli.codec.decode import Decoder
from ccs_cli.codec.encoded import Encoded
from ccs_cli.codec.models import ModelChoice, find_sensor
from ccs_cli.codec.table import DEFAULT_MODEL
from ccs_cli.container.extras import pack_aside
from ccs_cli.container.header import Header, range_fits
from ccs_cli.container.page import Page, Plain
from ccs_cli.errors import LimitError, ModelError, OptionError
from ccs_cli.images.convert import to_grey
from ccs_cli.images.picture import Appearance, Picture
from ccs_cli.images.planes import Planes, Range
from ccs_cli.images.ranges import EXACT, Part, separate
from ccs_cli.images.read import Images, as_pictures
from ccs_cli.limits import MAX_PIXELS
from ccs_cli.operators.base import Operator
from ccs_cli.operators.ratio import Ratio, parse_ratio
from ccs_cli.sensing.rate import make_rate
from ccs_cli.sensing.sensor import Sensor, Source

if TYPE_CHECKING:
    from ccs_cli.operators.matrix import MatrixChoice

_SMALL_SHARE = 1 / 8  # of a budget; samples stored aside that take no more are not worth a second thought
_OUTLIER_BITS = (EXACT, 8, 5)
_MOST_DISTINCT = 65535  # sample values in a range; steps go no finer


def choose_sensor(model: ModelChoice, matrix: "MatrixChoice | None", ratio: Fraction | None) -> Sensor:
    """That of the matrix if there is one, else the model's."""
    if matrix is None:
        return find_sensor(model, ratio)
    if model != DEFAULT_MODEL:
        raise OptionError("--model and --matrix cannot be used together")
    from ccs_cli.operators.matrix import sensing_matrix
    from ccs_cli.sensing.matrix import matrix_sensor

    return matrix_sensor(sensing_matrix(matrix, ratio))


def _checked_range(value_range: Range, pictures: Sequence[Picture]) -> Range:
    """A user's range as Python numbers, if it fits every page."""
    low, high = (end.item() if isinstance(end, np.generic) else end for end in value_range)
    for dtype in {picture.pixels.dtype.name for picture in pictures}:
        if not (range_fits(dtype, low, high) and low < high):
            raise OptionError(f"value_range must be two rising {dtype} values")
    return low, high


def _source(part: Part, sensor: Sensor) -> Source:
    picture, planes = part.picture, Planes(part.pixels, part.value_range)
    height, width = picture.pixels.shape[:2]
    rows, zeros = (1,) * planes.count, (0.0,) * planes.count
    samples = picture.pixels.dtype.name, planes.value_range
    header = Header(height, width, sensor.digest, rows, zeros, zeros, sensor.grid, *samples, channel=part.channel)
    if not header.begins_picture:
        picture = Picture(picture.pixels, None, Appearance(no_data=picture.appearance.no_data))
    low, high = planes.value_range
    distinct = _MOST_DISTINCT if picture.pixels.dtype.kind == "f" else min(max(high - low, 255), _MOST_DISTINCT)
    return Source(planes, Page(header, Plain(()), picture.alpha, picture.appearance, part.aside), 255 / distinct)


@np.errstate(over="ignore", invalid="ignore")
def _squared_error(parts: Sequence[Part], decoded: Sequence[Picture]) -> float:
    """Over the samples that were sensed."""
    total, pictures = 0.0, iter(decoded)
    for part in parts:
        if part.channel <= 1:
            back = next(pictures).pixels
        errors = np.subtract(part.pixels, back[..., part.channel - 1] if part.channel else back, dtype=np.float64)
        total += np.square(errors).sum(where=~part.holes)
    return total


def encode(
    image: Images,
    ratio: Ratio | None = None,
    *,
    step: float | None = None,
    plain: bool = False,
    bpp: float | None = None,
    size: int | None = None,
    quality: float | None = None,
    tune: str | None = None,
    gray: bool = False,
    keep_metadata: bool = False,
    model: ModelChoice = DEFAULT_MODEL,
    matrix: "MatrixChoice | None" = None,
    value_range: tuple[float, float] | None = None,
    max_pixels: int = MAX_PIXELS,
) -> Encoded:
    """Senses an array, a Pillow image, a list of those as pages, or an image file.

    Give a `ratio`, optionally with a `step` or `plain`; a `quality`; or a budget, `bpp` or `size` in bytes. With none,
    the model chooses: a quality of 75 if it is adaptive, and else a ratio.
    At a quality or a size, `tune` is "eye" or "psnr": the default is "eye" for 8-bit samples, and else "psnr".
    A block `matrix` senses in place of a model; `sensing_matrix` has more options for it.
    `value_range` fixes the values that count as black and white; docs/ranges.md says how else they are found.
    `keep_metadata` stores EXIF and XMP, which may say when and where a photo was taken.
    """
    sensor = choose_sensor(model, matrix, make_rate(ratio, step, plain, bpp, size, quality, tune=tune).ratio)
    pictures = as_pictures(image, max_pixels, keep_metadata)
    pixels = sum(math.prod(picture.pixels.shape[:2]) for picture in pictures)
    rate = make_rate(ratio, step, plain, bpp, size, quality, pixels, tune)
    if gray:
        pictures = [to_grey(picture) for picture in pictures]
    value_range = None if value_range is None else _checked_range(value_range, pictures)

    # Unrounded measurements by a matrix stand for a real sensor's, which sees every sample as it is.
    as_is = plain and matrix is not None

    def parts_with(outlier_bits: int) -> list[Part]:
        return separate(pictures, value_range, outlier_bits, one_scale=rate.size is not None, split=not as_is)

    def sense(parts: list[Part]) -> Encoded:
        sources = [_source(part, sensor) for part in parts]
        return Encoded(*sensor.encode(sources, rate))

    parts = parts_with(0 if as_is else EXACT)
    aside_sizes = (len(pack_aside(part.aside)) for part in parts if part.aside)
    if rate.size is None or sum(aside_sizes) <= _SMALL_SHARE * rate.size:
        return sense(parts)

    # Outliers compete with measurements for the budget. Try sensing them, and storing them as exactly as fits.
    linear = Decoder(model if matrix is None else None, initial=True, matrix=matrix)

    def attempt(outlier_bits: int) -> tuple[float, Encoded]:
        encoded = sense(parts := parts_with(outlier_bits))
        return _squared_error(parts, linear.batch([encoded])[0]), encoded

    error_if_sensed, all_sensed = attempt(0)
    for bits in _OUTLIER_BITS:
        with suppress(LimitError):
            error, encoded = attempt(bits)
            if error <= error_if_sensed:
                return encoded
    return all_sensed


def operator(
    model: ModelChoice = DEFAULT_MODEL, ratio: Ratio | None = None, shape: tuple[int, int] = (64, 64)
) -> Operator:
    """A model's linear operator, with the rows that sense a grey plane at `ratio`; or else with all its rows.

    One that mixes across the picture is for planes of one `shape`.
    """
    wanted = None if ratio is None else parse_ratio(ratio)
    return find_sensor(model, wanted).operator_for(wanted, shape)


def sensing_kernel(model: ModelChoice = DEFAULT_MODEL) -> np.ndarray:
    """The float32 (rows, 48, 48) kernel, applied at stride 16. A fixed sensor at ratio k/256 uses its first k rows."""
    kernel = getattr(operator(model), "kernel", None)
    if kernel is None:
        raise ModelError(f"the operator of {model} does not fold into one kernel")
    return np.array(kernel)
