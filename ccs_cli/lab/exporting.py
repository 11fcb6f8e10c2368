"""Measurements and patterns as plain arrays for other programs. docs/export.md names them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ccs_cli.codec.encoded import Encoded
from ccs_cli.codec.models import ModelChoice, find_sensor
from ccs_cli.errors import OptionError
from ccs_cli.limits import check_array_size, spell
from ccs_cli.operators.arrays import Sides
from ccs_cli.operators.base import Operator
from ccs_cli.operators.matrix import MatrixChoice, scene_of, sensing_matrix
from ccs_cli.operators.ratio import DEFAULT_RATIO, Ratio, parse_ratio
from ccs_cli.operators.transform import ON_OFF, PAIRS, Patterns
from ccs_cli.sensing.matrix import in_own_units

Arrays = dict[str, np.ndarray]

# The names of the arrays of luma and chroma.
_PLANES = ("y", "cb", "cr")
# Patterns are made in batches of so many pixels, which bounds memory.
_PIXELS_AT_ONCE = 1 << 22


def export_measurements(encoded: Encoded, matrix: MatrixChoice | None = None) -> Arrays:
    """A page's measurements as `y`, and for colour `cb` and `cr`, with what places them.

    Each is rows × cells, with the cells in raster order. Those of a matrix are Φx in the units of
    both. Those of other operators are as files hold them.
    """
    page = encoded.pages[0]
    header = page.header
    if header.channel:
        cure = "--matrix with --plain senses them as one"
        raise OptionError(f"each channel was sensed on its own scale; {cure}")
    if len(encoded.pages) > 1:
        raise OptionError(f"the file has {len(encoded.pages)} pages; pick one with --page")
    not_the_image = "so these are not measurements of the image"
    if page.aside is not None and not header.readings:
        raise OptionError(
            f"{page.aside.samples:,} samples are stored aside as outliers or no-data, and a smooth "
            f"fill was sensed in their place, {not_the_image}; --matrix with --plain senses "
            "outliers too"
        )
    if page.alpha is not None and not page.appearance.extra_channel and not page.alpha.all():
        raise OptionError(f"a smooth fill was sensed under alpha 0, {not_the_image}")
    planes = [plane.reshape(len(plane), -1) for plane in encoded.measurements()]
    taken = encoded.taken()
    arrays = dict(zip(_PLANES, in_own_units(planes, header, matrix), strict=False))
    if not all(mask.all() for mask in taken):
        masks = zip(_PLANES, taken, strict=False)
        arrays |= {f"{name}_taken": mask.reshape(len(mask), -1) for name, mask in masks}
    shape = header.height, header.width
    about = {"shape": shape, "cells": header.cells, "range": header.value_range}
    return arrays | {name: np.array(value) for name, value in about.items()}


def _folded(patterns: np.ndarray, shape: Sides) -> np.ndarray:
    """Patterns on a scene that was mirrored out to whole cells, as patterns on the scene itself.

    Each mirrored pixel's weight is added to that of its source. This changes `patterns`.
    """
    for axis, size in zip((1, 2), shape, strict=True):
        lines = np.moveaxis(patterns, axis, 0)
        sources = np.pad(np.arange(size), (0, len(lines) - size), "symmetric")
        for line in range(size, len(lines)):
            lines[sources[line]] += lines[line]
    return np.ascontiguousarray(patterns[:, : shape[0], : shape[1]])


def _in_batches(count: int, shape: Sides) -> Iterator[np.ndarray]:
    """The numbers of `count` patterns of that shape, a batch at a time."""
    size = max(_PIXELS_AT_ONCE // math.prod(shape), 1)
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def patterns_at(
    operator: Operator, y_shape: Sequence[int], places: np.ndarray, shape: Sides
) -> Iterator[np.ndarray]:
    """Batches of the patterns, over a whole scene, of the measurements at those flat `places`."""
    for batch in _in_batches(len(places), shape):
        impulses = np.zeros((len(batch), math.prod(y_shape)), np.float32)
        impulses[np.arange(len(batch)), places[batch]] = 1
        yield _folded(operator.adjoint(impulses.reshape(-1, *y_shape)), shape)


def model_patterns(model: ModelChoice, ratio: Fraction | None, shape: Sides | None) -> np.ndarray:
    """A model's patterns for one cell; or for the scene, if its measurements mix across that."""
    sensor = find_sensor(model, ratio)
    if not sensor.grid.covers_scene:
        return sensor.patterns(ratio)
    if not shape:
        raise OptionError("this model's patterns cover the whole scene, and need its --shape")
    operator = sensor.operator_at(ratio or DEFAULT_RATIO, shape)
    check_array_size((operator.rows, *shape))
    batches = patterns_at(operator, (operator.rows, 1, 1), np.arange(operator.rows), shape)
    return np.concatenate(list(batches))


class Listing(NamedTuple):
    """Patterns that may be too many to hold at once."""

    shape: tuple[int, ...]  # of all together: their number, height and width
    patterns: Iterator[np.ndarray]  # one by one
    stride: int  # the side of a cell, or 0 for the whole scene
    dtype: type = np.float32  # the smallest type that holds them exactly

    def arrays(self, dtype: type) -> Arrays:
        """All `patterns` as one array of that type, and the `stride`."""
        check_array_size(self.shape)
        one_pattern = np.dtype((dtype, self.shape[1:]))
        patterns = np.fromiter(self.patterns, one_pattern, count=self.shape[0])
        return {"patterns": patterns, "stride": np.array(self.stride)}

    def on_device(self, device: Sides) -> "Listing":
        """Each pattern enlarged by the largest whole factor that fits, and centred on black."""
        count, *sides = self.shape
        factor = min(np.floor_divide(device, sides))
        if not factor:
            raise OptionError(f"patterns of {spell(sides)} do not fit a device of {spell(device)}")
        spare = np.subtract(device, np.multiply(sides, factor))
        margins = np.column_stack([spare // 2, spare - spare // 2])
        enlarged = (pattern.repeat(factor, 0).repeat(factor, 1) for pattern in self.patterns)
        placed = (np.pad(pattern, margins) for pattern in enlarged)
        return self._replace(shape=(count, *device), patterns=placed)


def _named_listing(named: Patterns, scene: Sides | None) -> Listing:
    """Named patterns as they are shown. Each is made from its few coefficients."""
    if not (scene or named.block):
        raise OptionError("patterns that cover the whole scene need its --shape; or give a --block")
    shape = named.cell(scene or (0, 0))
    groups = named.groups_at(shape, named.ratio or DEFAULT_RATIO)
    operator, modulation = named.operator(shape, groups), named.modulation(shape, groups)
    mean_gains, own_gains = modulation
    is_binary = named.shown <= PAIRS
    # The row of the operator for each of a group's coefficients. Row 0 is the mean.
    own_rows = modulation.has_own.cumsum().reshape(groups, -1)

    def one_by_one() -> Iterator[np.ndarray]:
        for batch in _in_batches(mean_gains.size, shape):
            group, step = np.divmod(batch, mean_gains.shape[1])
            coefficients = np.zeros((len(batch), operator.rows), np.float32)
            coefficients[:, 0] = mean_gains[group, step]
            own_places = np.arange(len(batch))[:, None], own_rows[group]
            np.add.at(coefficients, own_places, own_gains[group, step])
            patterns = operator.spread(coefficients).reshape(-1, *shape)
            # Adding 0 turns -0 into 0.
            yield from patterns.round() + 0 if is_binary else patterns.clip(0, 1)

    dtype = np.int8 if is_binary else np.float32
    return Listing((mean_gains.size, *shape), one_by_one(), named.grid.stride, dtype)


def off_and_on(patterns: np.ndarray) -> tuple[float, float]:
    """The values of the patterns that a projector shows as off and as on."""
    peak = max(float(patterns.max()), -float(patterns.min()))
    return -peak if patterns.min() < 0 else 0.0, peak


def list_patterns(
    model: ModelChoice | None,
    ratio: Ratio | None,
    matrix: MatrixChoice | None,
    shape: Sides | None,
    pairs: bool,
    as_shown: bool = False,
) -> Listing:
    """The patterns of a model or a matrix. If `as_shown` or in `pairs`, they are from 0 to 1."""
    if (model is None) == (matrix is None):
        raise OptionError("patterns are those of either a --model or a --matrix")
    wanted = None if ratio is None else parse_ratio(ratio)
    shape = scene_of(matrix) if shape is None else shape
    if matrix is None:
        assert model is not None
        if as_shown and not pairs:
            raise OptionError("a model's patterns are signed, so a projector needs them in --pairs")
        patterns = model_patterns(model, wanted, shape)
        stride = find_sensor(model, wanted).grid.stride
    elif isinstance(chosen := sensing_matrix(matrix, wanted, shape=shape), Patterns):
        named = chosen.in_pairs() if pairs else chosen
        named = replace(named, shown=named.shown or ON_OFF) if as_shown else named
        return _named_listing(named, shape)
    else:
        patterns, stride = chosen.patterns, chosen.grid.stride
    if not (pairs or as_shown):
        return Listing(patterns.shape, iter(patterns), stride)
    off, on = off_and_on(patterns)
    shown = ((pattern - off) / (on - off) for pattern in patterns)
    if pairs:
        shown = (each for pattern in shown for each in (pattern, 1 - pattern))
    return Listing(((1 + pairs) * len(patterns), *patterns.shape[1:]), shown, stride)


def export_patterns(
    model: ModelChoice | None = None,
    ratio: Ratio | None = None,
    *,
    matrix: MatrixChoice | None = None,
    shape: Sides | None = None,
    pairs: bool = False,
) -> Arrays:
    """The float32 `patterns` of a model or a matrix, rows × height × width, and their `stride`.

    Those that cover a whole scene need its `shape`, and have a stride of 0. In `pairs` they are
    from 0 to 1, and each is followed by its complement.
    """
    return list_patterns(model, ratio, matrix, shape, pairs).arrays(np.float32)
