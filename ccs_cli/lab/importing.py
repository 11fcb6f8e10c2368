"""Readings that were taken elsewhere, as a .ccs file."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ccs_cli.codec.encoded import Encoded
from ccs_cli.codec.models import ModelChoice, find_sensor
from ccs_cli.container.header import ORDERINGS, Grid, Header
from ccs_cli.errors import FormatError, ModelError, OptionError
from ccs_cli.exchange.arrays import ArraySource, read_array
from ccs_cli.lab import arranging, conventions
from ccs_cli.lab.arranging import Notify, Places
from ccs_cli.lab.conventions import OVERRULE, Convention, Way
from ccs_cli.lab.corrections import Corrected, with_gap
from ccs_cli.lab.exporting import model_patterns, off_and_on
from ccs_cli.lab.noise import (
    POISSON,
    Noise,
    are_counts,
    arranged_noise,
    guessed_noise,
    read_noise,
    shot_noise,
)
from ccs_cli.lab.rig import OperatorRig, PairedRig, Rig
from ccs_cli.lab.storing import Range, pages_of
from ccs_cli.lab.structure import CHANCE, Excerpt, gradients, roughness, shows_a_scene
from ccs_cli.limits import MAX_PIXELS, check_array_size, check_sizes
from ccs_cli.operators.arrays import Sides, from_cells, to_cells
from ccs_cli.operators.matrix import Matrix, MatrixChoice, scene_of, sensing_matrix
from ccs_cli.operators.named import named_patterns
from ccs_cli.operators.ratio import DEFAULT_RATIO, Ratio, parse_ratio
from ccs_cli.operators.transform import PAIRS, Patterns

# Of several arrays in a file, the readings are the one with such a name.
_USUAL_NAMES = ("y", "measurements")
# Blocks that are transposed leave seams, which add at least this much roughness in nats per pixel.
_SEAMS = 0.01


class _Setup(NamedTuple):
    """What the user says has made the readings."""

    places: Places
    ways: list[Way]  # the stated one first
    hint: str = ""  # for the message if the readings are not as many as the patterns
    header: Header | None = None  # a model's; that of a matrix depends on the way it was shown


# `find_places` with what the user says of the scene. It still needs the grid and the usual shape.
_Placer = Callable[[Grid, Sides | None], Places]


def _matrix_setup(
    matrix: Matrix, y: np.ndarray, has_shape: bool, place: _Placer, pairs: bool
) -> _Setup:
    """For a user's or a seeded matrix. The readings `y` may tell which axis counts its patterns."""
    may_count_last = matrix.shape[0] != matrix.shape[1] and not has_shape
    if may_count_last and matrix.rows not in y.shape and matrix.shape[1] in y.shape:
        matrix = matrix.counted_last()
    if not np.ptp(matrix.values, axis=1).any():
        raise FormatError("every pattern is flat, so they measure nothing but the brightness")
    places = place(matrix.grid, matrix.shape)
    _header_of(matrix, places, matrix.rows)  # to refuse a wrong shape before any long work
    hint = "is the matrix transposed?" if math.prod(matrix.shape) in y.shape else ""
    hint = "--ratio and --block set their number" if matrix.kind else hint
    return _Setup(places, conventions.matrix_ways(matrix, pairs), hint)


def _named_setup(
    named: Patterns, place: _Placer, pairs: bool, ordering: str | None, phases: int | None
) -> _Setup:
    """For gsm, Walsh or Fourier patterns, with the options that the user gave beside them."""
    places = place(named.grid, (named.block, named.block) if named.block else None)
    if pairs or ordering or phases:
        pairs |= named.shown == PAIRS
        order = ordering or named.ordering
        named = named_patterns(named.kind, named.ratio, named.block, order, pairs, phases)
    # Patterns do not record whether an option was stated, but one that is not the default was.
    has_ordering = bool(ordering) or named.ordering not in (None, ORDERINGS[0])
    has_phases = bool(phases) or named.shown == 3
    ways = conventions.named_ways(named, places.shape, has_ordering, has_phases)
    hint = f"is --phases {named.shown} right?" if named.shown > PAIRS else "are they in --pairs?"
    hint = "they come in pairs" if named.shown == PAIRS else hint
    return _Setup(places, ways, "" if named.ratio else hint)


def _model_setup(model: ModelChoice, ratio: Ratio | None, place: _Placer, pairs: bool) -> _Setup:
    """For a sensor that showed the patterns of one of our models."""
    wanted = DEFAULT_RATIO if ratio is None else parse_ratio(ratio)
    sensor = find_sensor(model, wanted)
    places = place(sensor.grid, None)
    operator = sensor.operator_at(wanted, places.shape)
    header = Header(*places.shape, sensor.digest, (operator.rows,), (0.0,), (0.0,), sensor.grid)
    rig: Rig = OperatorRig(operator, sensor.grid.padded(*places.shape))
    if pairs:
        rig = PairedRig(rig, *off_and_on(model_patterns(model, wanted, places.shape)))
    ways, hint = [conventions.way_of_rig(None, rig)], f"that is at --ratio {wanted}"
    return _Setup(places, ways, hint, replace(header, shares=operator.shares))


def _header_of(patterns: Matrix | Patterns, places: Places, rows: int) -> Header:
    """What all pages share. Raises if the patterns cannot sense a scene of that size."""
    header = Header(*places.shape, patterns.digest, (rows,), (0.0,), (0.0,), patterns.grid)
    patterns.operator_of(header, 0)
    return replace(header, matrix=patterns.note())


def checked_shape(shape: Sequence[int], max_pixels: int = MAX_PIXELS) -> Sides:
    """A user's height and width, once they are whole numbers within the limits."""
    if len(shape) != 2 or not all(isinstance(side, Integral) for side in shape):
        raise OptionError("the shape must be a height and a width")
    sides = int(shape[0]), int(shape[1])
    check_sizes([sides], max_pixels)
    return sides


def _check_frames(convention: Convention, max_pixels: int) -> None:
    """Raises unless the frames are within the limits, and each has a reading."""
    frames, _, count = convention.layout.indices.shape
    check_sizes([convention.places.shape] * frames, max_pixels)
    check_array_size((frames, count, math.prod(convention.places.cells)))
    is_empty = np.isnan(convention.y).all((1, 2))
    if is_empty.any():
        raise FormatError(f"every reading of frame {is_empty.argmax() + 1} is NaN")


def _check_picture(
    excerpt: Excerpt, y: np.ndarray, patterns: Matrix | Patterns, notify: Notify
) -> None:
    """Raises if the excerpt's readings `y` show no scene, and tells if blocks seem transposed."""
    if not shows_a_scene(excerpt, y, patterns.values):
        causes = "they are of other patterns, are in another order, or hold only noise"
        raise ModelError(f"the readings show no scene under these patterns: {causes}; {OVERRULE}")
    if patterns.values is not None and len(excerpt.blocks) > 1:
        pictures, side = excerpt.pictures(y), patterns.grid.block
        cells = to_cells(pictures, side)
        turned = cells.reshape(-1, side, side).swapaxes(1, 2).reshape(cells.shape)
        gain = roughness(gradients(pictures)) - roughness(gradients(from_cells(turned, side)))
        if gain.mean() > _SEAMS + CHANCE / excerpt.freedom:
            notify("the blocks would match better if each were transposed; try the other --order")


def _sigmas(
    noise: Noise, stated: np.ndarray | None, convention: Convention, corrected: Corrected
) -> np.ndarray:
    """The noise of the corrected readings: as `stated`, or else a guess."""
    y, rig = convention.y, convention.excerpt.rig
    if stated is not None:
        sigmas = arranged_noise(stated, convention.layout)
        return with_gap(np.broadcast_to(sigmas, y.shape), corrected.lost)
    if not (convention.way.patterns or rig.is_redundant):
        return np.zeros(())  # every row of a model sees detail, which would pass for noise
    is_shot_noise = noise == POISSON or are_counts(y)
    relative = shot_noise(with_gap(y, corrected.lost)) if is_shot_noise else 1.0
    return guessed_noise(rig, corrected.y, relative)


def import_measurements(
    y: ArraySource,
    matrix: MatrixChoice | None = None,
    shape: Sequence[int] | None = None,
    *,
    model: ModelChoice | None = None,
    ratio: Ratio | None = None,
    noise: Noise = None,
    value_range: Range | None = None,
    positions: ArraySource | None = None,
    count_from: int | None = None,
    pairs: bool = False,
    ordering: str | None = None,
    phases: int | None = None,
    samples: int | None = None,
    rgb: bool = False,
    steady: bool = True,
    check: bool = True,
    notify: Notify = warnings.warn,
    max_pixels: int = MAX_PIXELS,
) -> Encoded:
    """Takes y = Φx for a grey scene x of `shape`, height and width; by default it is one pattern.

    Φ is a `matrix`, or that of a `model` at `ratio`. `y` is M × blocks, with the blocks in raster
    order or at `positions`, which count from `count_from`; or it is one vector. A further axis
    holds frames, which become pages. NaN is a reading that was not taken. With `samples`, `y` is
    a trace that has so many for each reading. With `rgb`, its three frames are from red, green and
    blue detectors, and become one picture in colour.

    With `pairs`, each pattern was followed by its complement. `ordering` is that of "walsh", and
    `phases` are the steps of "fourier". `noise` is a sigma in the units of y, one for each reading,
    "poisson", or None for an estimate. The decoded scene is in the units of x, and `value_range`
    gives its black and white.

    `check` lets the readings decide what was left unsaid, and refuses those that contradict what
    was said. `steady` removes the sensor's faults. `notify` is told whatever was chosen or removed.
    docs/import.md has the details.
    """
    if (matrix is None) == (model is None):
        raise OptionError("readings are those of either a --matrix or a --model")
    shape = scene_of(matrix) if shape is None else shape
    sides = None if shape is None else checked_shape(shape, max_pixels)
    notices: list[str] = []
    given = read_array(y, _USUAL_NAMES, with_gaps=True).astype(np.float64)
    if np.isnan(given).all():
        raise FormatError("every reading is NaN")
    if positions is None:
        given = arranging.without_counter(given, notices.append)
    if samples is not None:
        given = arranging.from_trace(given, samples, notices.append)
    stated_noise = read_noise(noise, given)

    def place(grid: Grid, usual: Sides | None) -> Places:
        return arranging.find_places(grid, usual, sides, positions, count_from, notices.append)

    if model is not None:
        if positions is not None or np.isnan(given).any():
            raise OptionError("for NaN or --positions, give a model's patterns as --matrix")
        setup = _model_setup(model, ratio, place, pairs)
        check = steady = False
    else:
        assert matrix is not None
        patterns = sensing_matrix(matrix, ratio, shape=sides)
        if isinstance(patterns, Patterns):
            setup = _named_setup(patterns, place, pairs, ordering, phases)
        else:
            setup = _matrix_setup(patterns, given, bool(sides), place, pairs)
    places, stated_way = setup.places, setup.ways[0]
    check_sizes([places.shape], max_pixels)
    if (ordering or phases) and not stated_way.named:
        raise OptionError("--ordering goes with --matrix walsh, and --phases with --matrix fourier")

    found = list(conventions.conventions(given, setup.ways if check else [stated_way], places))
    if found:  # before any long work
        _check_frames(found[0], max_pixels)

    def sigmas_of(convention: Convention) -> np.ndarray | float:
        return 0.0 if stated_noise is None else arranged_noise(stated_noise, convention.layout)

    chosen = conventions.choose(found, check, steady, sigmas_of)
    if chosen is None:
        raise arranging.mismatch(given.shape, places, stated_way.counts, setup.hint)
    convention, corrected = chosen
    _check_frames(convention, max_pixels)
    notices += [*convention.notices, *corrected.notices]
    shown, excerpt = convention.way.patterns, convention.excerpt
    if check and shown:
        _check_picture(excerpt, excerpt.of(corrected.y), shown, notices.append)
    header = setup.header or _header_of(shown, places, excerpt.rig.rows)  # type: ignore[arg-type]
    may_be_blocks = sides is None and positions is None and not header.grid.covers_scene
    if rgb and (len(corrected.y) != 3 or len(places.blocks) < math.prod(places.cells)):
        raise OptionError("--rgb needs three frames or columns of readings, each of every block")
    if len(corrected.y) > 1 and may_be_blocks and not rgb:
        advice = "if they are blocks of one scene, give its --shape or --positions"
        notices.append(f"{len(corrected.y)} frames became pages; {advice}")

    sigmas = _sigmas(noise, stated_noise, convention, corrected)
    corrected = corrected._replace(notices=tuple(notices))
    is_estimate = stated_noise is None
    pages = pages_of(header, excerpt.rig, places, corrected, sigmas, is_estimate, value_range, rgb)
    for notice in notices:
        notify(notice)
    return Encoded(pages)
