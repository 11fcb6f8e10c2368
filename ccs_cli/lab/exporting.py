"""Measurements and patterns as plain arrays, for other programs. docs/sensors.md lists their names."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ccs_cli.codec.encode import choose_sensor
from ccs_cli.codec.encoded import Encoded
from ccs_cli.codec.models import ModelChoice
from ccs_cli.errors import OptionError
from ccs_cli.limits import check_array_size
from ccs_cli.operators.arrays import Sides
from ccs_cli.operators.base import Operator
from ccs_cli.operators.matrix import MatrixChoice, sensing_matrix
from ccs_cli.operators.ratio import DEFAULT_RATIO, Ratio, parse_ratio
from ccs_cli.operators.transform import ON_OFF, Patterns
from ccs_cli.sensing.matrix import in_own_units

Arrays = dict[str, np.ndarray]
_PLANES = ("y", "cb", "cr")
_PIXELS_AT_ONCE = 1 << 22


def export_measurements(encoded: Encoded, matrix: MatrixChoice | None = None) -> Arrays:
    """`y`, and for colour `cb` and `cr`, each rows × cells in raster order; and what is needed to place them.

    Those of a block matrix are Φx in the units of both. Other operators' are as files hold them.
    """
    if encoded.headers[0].channel:
        raise OptionError("each channel was sensed on its own scale; --matrix with --plain senses them as one")
    if len(encoded.pages) > 1:
        raise OptionError(f"the file has {len(encoded.pages)} pages; pick one with --page")
    page = encoded.pages[0]
    if page.aside is not None and not page.header.readings:
        raise OptionError(
            f"{page.aside.samples:,} samples are stored aside as outliers or no-data, and a smooth fill was sensed in "
            "their place, so these are not measurements of the image; --matrix with --plain senses outliers too"
        )
    if page.alpha is not None and not page.appearance.extra_channel and not page.alpha.all():
        raise OptionError("a smooth fill was sensed under alpha 0, so these are not measurements of the image")
    header = page.header
    planes = [plane.reshape(len(plane), -1) for plane in encoded.measurements()]
    taken = encoded.taken()
    arrays = dict(zip(_PLANES, in_own_units(planes, header, matrix), strict=False))
    if not all(mask.all() for mask in taken):
        masks = zip(_PLANES, taken, strict=False)
        arrays |= {f"{name}_taken": mask.reshape(len(mask), -1) for name, mask in masks}
    about = {"shape": (header.height, header.width), "cells": header.cells, "range": header.value_range}
    return arrays | {name: np.array(value) for name, value in about.items()}


def _folded(patterns: np.ndarray, shape: Sides) -> np.ndarray:
    """For a scene that is sensed as if it were mirrored out to whole cells: what they weigh each of its pixels by."""
    for axis, size in zip((1, 2), shape, strict=True):
        lines = np.moveaxis(patterns, axis, 0)
        for line, source in enumerate(np.pad(np.arange(size), (0, len(lines) - size), "symmetric")[size:], size):
            lines[source] += lines[line]
    return np.ascontiguousarray(patterns[:, : shape[0], : shape[1]])


def _in_batches(count: int, shape: Sides) -> Iterator[np.ndarray]:
    size = max(_PIXELS_AT_ONCE // math.prod(shape), 1)
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def patterns_at(operator: Operator, y_shape: Sequence[int], places: np.ndarray, shape: Sides) -> Iterator[np.ndarray]:
    """Batches of what the measurements at those flat `places` see of a whole scene."""
    for batch in _in_batches(len(places), shape):
        impulses = np.zeros((len(batch), math.prod(y_shape)), np.float32)
        impulses[np.arange(len(batch)), places[batch]] = 1
        yield _folded(operator.adjoint(impulses.reshape(-1, *y_shape)), shape)


def model_patterns(model: ModelChoice, ratio: Fraction | None, shape: Sides | None) -> np.ndarray:
    """Those of one cell; or of the scene, for a model that mixes across it."""
    sensor = choose_sensor(model, None, ratio)
    if sensor.grid.stride:
        return sensor.patterns(ratio)
    if not shape:
        raise OptionError("this model's patterns cover the whole scene, and need its --shape")
    operator = sensor.operator_for(ratio or DEFAULT_RATIO, shape)
    rows = operator.rows  # type: ignore[attr-defined]
    check_array_size((rows, *shape))
    return np.concatenate(list(patterns_at(operator, (rows, 1, 1), np.arange(rows), shape)))


class Listing(NamedTuple):
    """Patterns that may be too many to hold at once."""

    shape: tuple[int, ...]  # of all together
    batches: Iterator[np.ndarray]
    stride: int


def _named_listing(named: Patterns, scene: Sides | None) -> Listing:
    if not (scene or named.block):
        raise OptionError("patterns that cover the whole scene need its --shape; or give a --block")
    shape = named.cell(scene or (0, 0))
    groups = named.groups_at(shape, named.ratio or DEFAULT_RATIO)
    operator, (on_mean, on_own) = named.operator(shape, groups), named.showing(shape, groups)
    has_own = on_own.any(1)
    rows = has_own.cumsum().reshape(has_own.shape)

    def batches() -> Iterator[np.ndarray]:
        for batch in _in_batches(on_mean.size, shape):
            group, step = np.divmod(batch, on_mean.shape[1])
            coefficients = np.zeros((len(batch), operator.rows), np.float32)
            coefficients[:, 0] = on_mean[group, step]
            np.add.at(coefficients, (np.arange(len(batch))[:, None], rows[group]), on_own[group, step])
            patterns = operator.spread(coefficients).reshape(-1, *shape)
            yield patterns.round() + 0 if named.ordering else patterns.clip(0, 1)

    return Listing((on_mean.size, *shape), batches(), named.grid.stride)


def list_patterns(
    model: ModelChoice | None,
    ratio: Ratio | None,
    matrix: MatrixChoice | None,
    shape: Sides | None,
    pairs: bool,
    as_shown: bool = False,
) -> Listing:
    """If `as_shown` or in `pairs`, they are from 0 to 1, as a projector shows them."""
    if (model is None) == (matrix is None):
        raise OptionError("patterns are those of either a --model or a --matrix")
    wanted = None if ratio is None else parse_ratio(ratio)
    if matrix is None:
        assert model is not None
        if as_shown and not pairs:
            raise OptionError("a model's patterns are signed, so a projector needs them in --pairs")
        patterns, stride = model_patterns(model, wanted, shape), choose_sensor(model, None, wanted).grid.stride
    elif isinstance(chosen := sensing_matrix(matrix, wanted, shape=shape), Patterns):
        named = chosen.in_pairs() if pairs else chosen
        return _named_listing(replace(named, shown=named.shown or ON_OFF) if as_shown else named, shape)
    else:
        patterns, stride = chosen.patterns, chosen.grid.stride
    if not (pairs or as_shown):
        return Listing(patterns.shape, iter([patterns]), stride)
    off, on = ends_of(patterns)
    shown = ((pattern - off) / (on - off) for pattern in patterns)
    batches = (np.stack([pattern, 1 - pattern][: 1 + pairs]) for pattern in shown)
    return Listing(((1 + pairs) * len(patterns), *patterns.shape[1:]), batches, stride)


def ends_of(patterns: np.ndarray) -> tuple[float, float]:
    """The values that a projector shows as off and as on."""
    peak = max(float(patterns.max()), -float(patterns.min()))
    return -peak if patterns.min() < 0 else 0.0, peak


def export_patterns(
    model: ModelChoice | None = None,
    ratio: Ratio | None = None,
    *,
    matrix: MatrixChoice | None = None,
    shape: Sides | None = None,
    pairs: bool = False,
) -> Arrays:
    """The `patterns` of a model or a matrix, rows × height × width, and the `stride` at which they are applied.

    Those that cover a whole scene need its `shape`, and have a stride of 0. In `pairs` they are from 0 to 1, and each
    is followed by its complement.
    """
    listing = list_patterns(model, ratio, matrix, shape, pairs)
    check_array_size(listing.shape)
    patterns, done = np.empty(listing.shape, np.float32), 0
    for batch in listing.batches:
        patterns[done : done + len(batch)] = batch
        done += len(batch)
    return {"patterns": patterns, "stride": np.array(listing.stride)}
