"""Measurements that were made elsewhere, as a .ccs file."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from ccs_cli.codec.decode import Decoder
from ccs_cli.codec.encoded import Encoded
from ccs_cli.codec.models import ModelChoice, find_sensor
from ccs_cli.container.header import MAX_LEVELS, NOT_TAKEN, Header, Origin, Readings, range_fits
from ccs_cli.container.page import Page, Plain
from ccs_cli.errors import FormatError, OptionError
from ccs_cli.exchange.arrays import ArraySource, read_array
from ccs_cli.images.picture import Appearance
from ccs_cli.images.ranges import set_aside
from ccs_cli.lab import doubts
from ccs_cli.lab.arranging import Places, arrange, count_rows, find_places, has_index_column, mismatch
from ccs_cli.lab.exporting import ends_of, model_patterns
from ccs_cli.lab.readings import Analysis, Range, working_range
from ccs_cli.lab.rig import OperatorRig, Rig, Stored, matrix_rig, transform_rig
from ccs_cli.limits import MAX_PIXELS, check_array_size, check_sizes, spell
from ccs_cli.operators.arrays import Sides
from ccs_cli.operators.matrix import Matrix, MatrixChoice, sensing_matrix
from ccs_cli.operators.ratio import DEFAULT_RATIO, Ratio, parse_ratio
from ccs_cli.operators.transform import ON_OFF, SIGNED, Patterns
from ccs_cli.sensing.matrix import matrix_sensor, noise_map_of

POISSON = "poisson"
Noise = float | str | ArraySource | None
_USUAL_NAMES = ("y", "measurements")
_BEST_SHARE = 10  # percent of the measurements; none counts as more precise than these
_NO_NOISE = 0.01  # grey levels
_MEDIAN_OF_NORMAL = 0.6745  # of the size of a standard normal number
_LIT_SHARE = 0.25  # of the first Walsh reading; the others are half of it if patterns are 0 and 1, and else near 0


class _Setup(NamedTuple):
    """What made the readings. Nothing long has been done with it yet."""

    places: Places
    header: Header  # all that its pages share
    per_cell: int  # readings of a cell
    rig: Callable[[], Rig]
    decoder: Decoder  # the linear one
    ends: Callable[[], Range]  # the values of a pattern that a projector shows as off and as on
    hint: str = ""  # if the readings are not as many
    matrix: Matrix | Patterns | None = None


def _matrix_setup(matrix: Matrix | Patterns, places: Places, rows: int, count: int, rig: Callable[[], Rig]) -> _Setup:
    sensor = matrix_sensor(matrix)
    header = Header(*places.shape, matrix.digest, (rows,), (0.0,), (0.0,), sensor.grid, matrix=sensor.note())
    sensor.operator_of(header, 0)
    decoder = Decoder(matrix=matrix, initial=True)
    return _Setup(places, header, count, rig, decoder, lambda: ends_of(sensor.patterns(None)), matrix=matrix)


def _own_setup(matrix: Matrix, y: np.ndarray, shape: Sides | None, positions: ArraySource | None) -> _Setup:
    if matrix.shape[0] != matrix.shape[1] and not shape and matrix.rows not in y.shape and matrix.shape[1] in y.shape:
        matrix = matrix.counted_last()
    if not np.ptp(matrix.values, axis=1).any():
        raise FormatError("every pattern is flat, so they measure nothing but the scene's brightness")
    places = find_places(matrix.grid, shape, matrix.shape, positions)
    setup = _matrix_setup(matrix, places, matrix.rows, matrix.rows, lambda: matrix_rig(matrix))
    if matrix.kind:
        return setup._replace(hint="--ratio and --block set their number")
    return setup._replace(hint="is the matrix transposed?" if math.prod(matrix.shape) in y.shape else "")


def _named_setup(named: Patterns, y: np.ndarray, shape: Sides | None, positions: ArraySource | None) -> _Setup:
    places = find_places(named.grid, shape, (named.block, named.block) if named.block else None, positions)
    shape, each = places.shape, max(named.shown, 1)
    most = named.groups_at(shape, named.ratio or Fraction(1))
    groups = most if named.ratio else max(count_rows(y.shape, len(places.blocks)) // each, 1)
    if groups > most:
        hint = "; are they in --pairs?" if named.shown == SIGNED else ""
        raise FormatError(
            f"there are {groups * each} readings, but only {most * each} patterns of {spell(named.cell(shape))}{hint}"
        )
    if named.shown == SIGNED and groups > 1 and (index := arrange(y, groups, places)) is not None:
        totals = np.nansum(y.ravel()[index], (0, 2))
        if np.median(totals[1:]) * np.sign(totals[0] or 1) > _LIT_SHARE * abs(totals[0] or np.abs(totals).max()):
            named = replace(named, shown=ON_OFF)
    rows = named.operator(shape, groups).rows
    setup = _matrix_setup(named, places, rows, groups * each, lambda: transform_rig(named, shape, groups))
    return setup._replace(hint=f"they come in groups of {each}" if each > 1 and not named.ratio else "")


def _model_setup(model: ModelChoice, ratio: Fraction, shape: Sides | None) -> _Setup:
    sensor = find_sensor(model, ratio)
    places = find_places(sensor.grid, shape, None, None)
    operator = sensor.operator_for(ratio, places.shape)
    rows, shares = operator.rows, getattr(operator, "shares", ())  # type: ignore[attr-defined]
    header = Header(*places.shape, sensor.digest, (rows,), (0.0,), (0.0,), sensor.grid, shares=shares)
    return _Setup(
        places,
        header,
        rows,
        lambda: OperatorRig(operator, sensor.grid.padded(*places.shape)),
        Decoder(model, initial=True),
        lambda: ends_of(model_patterns(model, ratio, places.shape)),
        f"that is at --ratio {ratio}",
    )


def _sigmas(noise: Noise, y: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, bool]:
    """The noise of each reading as `index` arranges them; and whether that is so only up to a factor."""
    if noise is None or isinstance(noise, Real):
        if not 0 <= float(noise or 0) < np.inf:
            raise OptionError("the noise sigma must be 0 or more")
        return np.broadcast_to(1.0 if noise is None else float(noise), index.shape), noise is None
    if isinstance(noise, str) and noise == POISSON:
        if np.nanmin(y) < 0:
            raise OptionError("--noise poisson is for counts of photons, and some readings are negative")
        are_counts = not np.nansum(y % 1)
        least = 1.0 if are_counts else np.nanmean(y) / 100
        return np.sqrt(y.ravel()[index] + least), not are_counts
    given = read_array(noise, ("noise", "sigma"), with_gaps=True).astype(np.float64)  # type: ignore[arg-type]
    if given.squeeze().shape == y.squeeze().shape:
        sigmas = given.ravel()[index]
    elif given.size == max(given.shape, default=1) in (1, index.shape[1]):
        sigmas = np.broadcast_to(given.reshape(-1, 1), index.shape)
    else:
        raise OptionError(f"the noise is {spell(given.shape)}, but the readings are {spell(y.shape)}")
    if not (sigmas >= 0)[~np.isnan(y.ravel()[index])].all():
        raise OptionError("the noise sigma must be 0 or more for every reading")
    return sigmas, False


def _from_pairs(
    y: np.ndarray, sigmas: np.ndarray, is_relative: bool, ends: Range
) -> tuple[np.ndarray, np.ndarray, bool]:
    """One reading for each pattern and its complement. Signed patterns were shown from 0 to 1."""
    shown, complement = y[:, ::2], y[:, 1::2]
    totals, sigmas = shown + complement, np.hypot(sigmas[:, ::2], sigmas[:, 1::2])
    if is_relative and totals.shape[1] > 1:  # totals differ by noise alone, and neighbours hardly by drift
        steps = np.abs(np.diff(totals, axis=1)) / np.hypot(sigmas[:, 1:], sigmas[:, :-1])
        sigmas, is_relative = sigmas * np.nanmedian(steps, (1, 2), keepdims=True) / _MEDIAN_OF_NORMAL, False
    off, on = ends
    if off:
        return on * (shown - complement), on * sigmas, is_relative
    return (shown - complement + np.nanmean(totals, 1, keepdims=True)) / 2, sigmas / 2, is_relative


def _analysis(rig: Rig, y: np.ndarray, sigmas: np.ndarray, steady: bool) -> tuple[Analysis, np.ndarray, float]:
    """Of one frame, with its weights, and the sigma that has weight 1."""
    taken = ~np.isnan(y)
    stated = sigmas[taken & (sigmas > 0)]
    usual = float(np.median(stated)) if stated.size else 0.0
    relative = np.maximum(sigmas, stated.min()) / usual if usual else np.ones(y.shape)
    weights = np.where(taken, 1 / relative, 0)
    analysis = Analysis(rig, np.where(taken, y, 0), weights)
    if steady:
        analysis.steadied()
    return analysis, weights, usual


def _page(setup: _Setup, stored: Stored, sigma: float, readings: Readings, value_range: Range) -> Page:
    """`sigma` is that of a weight of 1."""
    (values, weights, sums), (low, high), header = stored, value_range, setup.header
    if not (range_fits("float32", low, high) and high - low > np.finfo(np.float32).tiny):
        raise OptionError(f"the scene's range must be two rising 32-bit floats, not {low:g} to {high:g}")
    levels_per_unit, taken = 255 / (high - low), weights > 0
    values = (values - (low + high) / 2 * sums) * levels_per_unit * taken
    best = float(np.percentile(weights[taken], 100 - _BEST_SHARE))
    noise = sigma / best * levels_per_unit
    if max(np.abs(values).max(), noise) > MAX_LEVELS:
        raise OptionError(f"the measurements or their noise are far too large for a scene from {low:g} to {high:g}")

    octaves = np.log2(best / np.where(taken, weights, best))
    is_noisy = noise * 2 ** np.median(octaves[taken]) > _NO_NOISE
    noise_map = np.where(taken, np.rint(2 * octaves * is_noisy).clip(0, NOT_TAKEN - 1), NOT_TAKEN).astype(np.uint8)
    if isinstance(setup.matrix, Matrix):  # patterns of zeros were taken, and need no weight to count for nothing
        noise_map[np.ix_(~setup.matrix.values.any(1), taken.any(0))] = 0
    if not header.matrix:  # a model's decoder takes one sigma
        noise, noise_map = noise * float(np.sqrt(np.mean(4**octaves))), noise_map[:0]
    header = replace(header, noise=(noise * is_noisy,), dtype="float32", value_range=value_range, readings=readings)
    header = replace(header, noise_map=noise_map.tobytes() if noise_map.any() else b"")
    page = Page(header, Plain([values.reshape(-1, *header.cells).astype(np.float32)]))
    if taken.any(0).all():
        return page
    unmeasured = _unmeasured(header, taken)
    aside = set_aside(np.full(unmeasured.shape, np.nan, np.float32), unmeasured)
    return replace(page, appearance=Appearance(no_data="nan"), aside=aside)


def _unmeasured(header: Header, taken: np.ndarray) -> np.ndarray:
    """The pixels of the blocks that have no reading."""
    cells, side = ~taken.any(0).reshape(header.cells), header.grid.stride or max(header.height, header.width)
    return cells.repeat(side, 0)[: header.height].repeat(side, 1)[:, : header.width]


def _linear(setup: _Setup, page: Page) -> np.ndarray:
    """In grey levels, with NaN where nothing was measured."""
    (levels,) = setup.decoder.levels(Encoded([page]))
    if page.aside is not None:
        levels[_unmeasured(page.header, noise_map_of(page.header) != NOT_TAKEN)] = np.nan
    return levels


def _import_frame(
    setup: _Setup, analysis: Analysis, weights: np.ndarray, sigma: float, is_estimate: bool, value_range: Range | None
) -> Page:
    sigma = analysis.noise() if is_estimate else sigma
    origin = Origin.IMPORTED_WITH_RANGE if value_range else Origin.IMPORTED
    is_points = isinstance(setup.matrix, Matrix) and analysis.shows_points(setup.matrix.values)
    readings = Readings(origin, sigma, is_estimate, analysis.drift, analysis.dark, is_points)
    stored = analysis.rig.stored(analysis.y, weights, analysis.means)
    taken = stored.weights > 0
    if not taken.any():
        raise FormatError("the patterns of the readings that were taken measure nothing")

    def page_in(black_and_white: Range) -> Page:
        return _page(setup, stored, sigma, readings, black_and_white)

    if value_range:
        return page_in(value_range)
    sums, usual_sigma = np.broadcast_to(stored.sums, taken.shape)[taken], sigma / np.median(stored.weights[taken])
    return page_in(working_range(stored.values[taken], sums, usual_sigma, lambda it: _linear(setup, page_in(it))))


def checked_shape(shape: Sequence[int], max_pixels: int = MAX_PIXELS) -> Sides:
    if len(shape) != 2 or not all(isinstance(side, Integral) for side in shape):
        raise OptionError("the shape must be a height and a width")
    sides = int(shape[0]), int(shape[1])
    check_sizes([sides], max_pixels)
    return sides


def _in_raster_order(arranged: np.ndarray, places: Places) -> np.ndarray:
    """(M, cells), with NaN in the blocks that were not measured."""
    full = np.full((len(arranged), math.prod(places.cells)), np.nan)
    full[:, places.blocks] = arranged
    return full


def _arranged(y: np.ndarray, count: int, setup: _Setup, max_pixels: int) -> np.ndarray:
    """As `arrange`, if the readings fit the patterns and the limits."""
    places = setup.places
    check_sizes([places.shape], max_pixels)
    index = arrange(y, count, places)
    if index is None:
        raise mismatch(y, count, places, setup.hint)
    check_sizes([places.shape] * len(index), max_pixels)
    check_array_size((len(index), count, math.prod(places.cells)))
    is_empty = np.isnan(y.ravel()[index]).all((1, 2))
    if is_empty.any():
        frame = f" of frame {is_empty.argmax() + 1}" if len(index) > 1 else ""
        raise FormatError(f"every reading{frame} is NaN")
    return index


def _as_estimated(page: Page) -> Page:
    assert page.header.readings
    return replace(page, header=replace(page.header, readings=page.header.readings._replace(is_estimate=True)))


def import_measurements(
    y: ArraySource,
    matrix: MatrixChoice | None = None,
    shape: Sequence[int] | None = None,
    *,
    model: ModelChoice | None = None,
    ratio: Ratio | None = None,
    noise: Noise = None,
    value_range: tuple[float, float] | None = None,
    positions: ArraySource | None = None,
    pairs: bool = False,
    steady: bool = True,
    check: bool = True,
    notify: Callable[[str], object] = warnings.warn,
    max_pixels: int = MAX_PIXELS,
) -> Encoded:
    """Takes y = Φx for a grey scene x of `shape`, height and width; by default it is one pattern.

    Φ is a `matrix`, or that of a `model` at `ratio`. `y` is M × blocks in raster order or at `positions`, or one
    vector; a further axis holds frames, which become pages. NaN is a reading that was not taken. With `pairs`, each
    pattern was followed by its complement. `noise` is a sigma in the units of y, one for each reading, "poisson", or
    None for an estimate. The decoded scene is in the units of x, and `value_range` gives its black and white.
    `steady` removes drift and a dark level. `check` refuses readings that do not fit the patterns. `notify` is told
    what was assumed. docs/sensors.md has the details.
    """
    if (matrix is None) == (model is None):
        raise OptionError("readings are those of either a --matrix or a --model")
    sides = None if shape is None else checked_shape(shape, max_pixels)
    y = read_array(y, _USUAL_NAMES, with_gaps=True).astype(np.float64)
    if y.ndim == 2 and y.shape[1] == 2 and positions is None and has_index_column(y):
        notify("the first column rises steadily, so it was passed over as an index or a time")
        y = y[:, 1]
    if model is not None:
        if positions is not None or np.isnan(y).any():
            raise OptionError("a model needs all its readings; for NaN or --positions, give its patterns as --matrix")
        setup = _model_setup(model, DEFAULT_RATIO if ratio is None else parse_ratio(ratio), sides)
    elif isinstance(chosen := sensing_matrix(matrix, ratio, shape=sides), Patterns):  # type: ignore[arg-type]
        setup, pairs = _named_setup(chosen.in_pairs() if pairs else chosen, y, sides, positions), False
    else:
        setup = _own_setup(chosen, y, sides, positions)
    places, count = setup.places, setup.per_cell * (1 + pairs)
    index = _arranged(y, count, setup, max_pixels)
    if len(index) > 1 and sides is None and positions is None and setup.header.grid.stride:
        notify(f"{len(index)} frames became pages; if they are blocks of one scene, give its --shape or --positions")

    def frames_of(index: np.ndarray) -> tuple[list[tuple[np.ndarray, np.ndarray]], bool]:
        arranged = y.ravel()[index], *_sigmas(noise, y, index)
        readings, sigmas, is_relative = _from_pairs(*arranged, setup.ends()) if pairs else arranged
        frames = zip(readings, sigmas, strict=True)
        return [(_in_raster_order(one, places), _in_raster_order(sigma, places)) for one, sigma in frames], is_relative

    frames, is_relative = frames_of(index)
    rig = setup.rig()
    if count == len(places.blocks) > 1 and y.size > max(y.shape):
        turned, _ = frames_of(index.swapaxes(1, 2))
        if doubts.is_transposed(*(_analysis(rig, *each[0], steady=False)[0] for each in (frames, turned))):
            notify("the readings fit the patterns only as blocks × rows, and were read so")
            frames = turned
    analyses = [_analysis(rig, *frame, steady) for frame in frames]
    if check and setup.matrix:
        doubts.check_patterns(setup.matrix, places.shape, [analysis for analysis, _, _ in analyses])
    pages = [_import_frame(setup, *each, is_relative, value_range) for each in analyses]
    if pairs and noise is None:
        pages = [_as_estimated(page) for page in pages]
    has_blocks = isinstance(setup.matrix, Matrix) and len(places.blocks) > 1
    if has_blocks and doubts.are_blocks_transposed(_linear(setup, pages[0]), setup.header.grid.block):
        notify("the blocks' edges would match better if each were transposed; try the other --order")
    return Encoded(pages)
