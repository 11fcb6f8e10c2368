"""The encoding API: from an image to measurements. With our own models it imports no torch."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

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
from ccs_cli.sensing.rate import Rate, make_rate
from ccs_cli.sensing.sensor import DEFAULT_SHAPE, Sensor, Source

if TYPE_CHECKING:
    from ccs_cli.codec.decode import Decoder
    from ccs_cli.operators.matrix import MatrixChoice

# Outliers and no-data are stored beside the measurements. If they take at most this share of a
# size, no cheaper way to store them is tried. We picked it to spare the extra encodes.
_NEGLIGIBLE_ASIDE_SHARE = 1 / 8
# The precisions in bits at which outliers are tried when they take more, the finest first.
_OUTLIER_BITS = (EXACT, 8, 5)
# As a precision of outliers, this means that none are set aside: they are sensed with the rest.
_SENSE_OUTLIERS = 0
# Gaps between the values of a 16-bit sample. No step is finer than one of them, whatever the type.
_MAX_SAMPLE_GAPS = 65535


def choose_sensor(
    model: ModelChoice, matrix: "MatrixChoice | None", ratio: Fraction | None
) -> Sensor:
    """The sensor of the matrix if there is one, and else that of the model."""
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
    """What the sensor needs of a picture, or of one channel that is sensed apart."""
    picture = part.picture
    planes = Planes(part.pixels, part.value_range)
    height, width = picture.pixels.shape[:2]
    # The sensor replaces these placeholders for each plane's rows, step and noise.
    rows = (1,) * planes.count
    zeros = (0.0,) * planes.count
    sensing = sensor.digest, rows, zeros, zeros, sensor.grid
    samples = picture.pixels.dtype.name, planes.value_range
    header = Header(height, width, *sensing, *samples, channel=part.channel)
    if not header.begins_picture:  # alpha and metadata are stored once, with the first channel
        picture = Picture(picture.pixels, None, Appearance(no_data=picture.appearance.no_data))
    page = Page(header, Plain(()), picture.alpha, picture.appearance, part.aside)
    low, high = planes.value_range
    is_float = picture.pixels.dtype.kind == "f"
    gaps = _MAX_SAMPLE_GAPS if is_float else min(max(high - low, 255), _MAX_SAMPLE_GAPS)
    return Source(planes, page, 255 / gaps)


def _sense(sensor: Sensor, parts: Sequence[Part], rate: Rate) -> Encoded:
    """Senses each part as a page of one file."""
    return Encoded(*sensor.encode([_source(part, sensor) for part in parts], rate))


@np.errstate(over="ignore", invalid="ignore")
def _squared_error(parts: Sequence[Part], decoded: Sequence[Picture]) -> float:
    """The sum of squared errors of the `decoded` pictures, over the samples that were sensed."""
    total = 0.0
    pictures = iter(decoded)
    for part in parts:
        if part.channel <= 1:  # a whole picture, or the first of its three channels
            pixels = next(pictures).pixels
        samples = pixels[..., part.channel - 1] if part.channel else pixels
        errors = np.subtract(part.pixels, samples, dtype=np.float64)
        total += np.square(errors).sum(where=~part.holes)
    return total


def _share_size_with_outliers(
    parts_with: Callable[[int], list[Part]], sensor: Sensor, rate: Rate, linear: "Decoder"
) -> Encoded:
    """Encodes to a size of which the outliers would take much.

    `parts_with` sets them aside at a precision in bits. The finest precision wins at which the
    linear image of the other samples is no worse than if the outliers are sensed with them.
    """

    def attempt(outlier_bits: int) -> tuple[float, Encoded]:
        parts = parts_with(outlier_bits)
        encoded = _sense(sensor, parts, rate)
        return _squared_error(parts, linear.batch([encoded])[0]), encoded

    error_if_sensed, all_sensed = attempt(_SENSE_OUTLIERS)
    for bits in _OUTLIER_BITS:
        with suppress(LimitError):  # at this precision, the outliers alone exceed the size
            error, encoded = attempt(bits)
            if error <= error_if_sensed:
                return encoded
    return all_sensed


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

    Give one rate: a `ratio`, optionally with a `step` or `plain`; a `quality`; or a size, as `bpp`
    or as `size` in bytes. With none, the adaptive model takes a quality of 75, and others a ratio.

    Other options:
        tune: "eye" or "psnr", at a quality or a size. The default is "eye" for 8-bit samples.
        gray: Keep luma only.
        keep_metadata: Store EXIF and XMP, which may say when and where a photo was taken.
        matrix: Patterns that sense in place of the model. `sensing_matrix` has more options.
        value_range: The samples that count as black and white. By default they are found from the
            image, as docs/ranges.md describes.
    """
    # A bad rate is refused before the image is read, but its bytes depend on the pixels.
    rate_for = partial(make_rate, ratio, step, plain, bpp, size, quality, tune=tune)
    sensor = choose_sensor(model, matrix, rate_for().ratio)
    pictures = as_pictures(image, max_pixels, keep_metadata)
    rate = rate_for(pixels=sum(math.prod(picture.pixels.shape[:2]) for picture in pictures))
    if gray:
        pictures = [to_grey(picture) for picture in pictures]
    value_range = None if value_range is None else _checked_range(value_range, pictures)

    # Unrounded measurements by a matrix simulate a real sensor, which sees every sample as it is:
    # no outlier is set aside, and no channel is sensed apart.
    simulates_sensor = plain and matrix is not None
    has_size = rate.size is not None
    parts_with = partial(
        separate, pictures, value_range, one_scale=has_size, split=not simulates_sensor
    )
    parts = parts_with(_SENSE_OUTLIERS if simulates_sensor else EXACT)
    aside_bytes = (len(pack_aside(part.aside)) for part in parts if part.aside)
    if rate.size is None or sum(aside_bytes) <= _NEGLIGIBLE_ASIDE_SHARE * rate.size:
        return _sense(sensor, parts, rate)
    from ccs_cli.codec.decode import Decoder  # here, as it would slow the start of every encoding

    linear = Decoder(model if matrix is None else None, initial=True, matrix=matrix)
    return _share_size_with_outliers(parts_with, sensor, rate, linear)


def operator(
    model: ModelChoice = DEFAULT_MODEL,
    ratio: Ratio | None = None,
    shape: tuple[int, int] = DEFAULT_SHAPE,
) -> Operator:
    """A model's operator Φ, with the rows that sense a grey plane at `ratio`, or else all rows.

    An operator that mixes across the picture takes only planes of that height and width, `shape`.
    """
    wanted = None if ratio is None else parse_ratio(ratio)
    return find_sensor(model, wanted).operator_at(wanted, shape)


def sensing_kernel(model: ModelChoice = DEFAULT_MODEL) -> np.ndarray:
    """A model's operator as one float32 kernel, (rows, 48, 48), to be applied at stride 16.

    Fixed sensing at a ratio of k/256 uses its first k rows.
    """
    kernel = operator(model).kernel
    if kernel is None:
        raise ModelError(f"the operator of {model} does not fold into one kernel")
    return np.array(kernel)
