"""Measurements and patterns as plain arrays, for other programs. docs/sensors.md lists their names."""

import numpy as np

from ccs_cli.codec.encode import operator
from ccs_cli.codec.encoded import Encoded
from ccs_cli.codec.matrices import MatrixChoice, matrix_for, offered, sensing_matrix
from ccs_cli.codec.ratio import Ratio, parse_ratio
from ccs_cli.container.header import Header
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import MID_GREY
from ccs_cli.models.catalogue import ModelChoice, find_weights, sensor_for
from ccs_cli.models.matrix.sensor import MatrixSensor
from ccs_cli.operators.base import Operator

Arrays = dict[str, np.ndarray]
_PLANES = ("y", "cb", "cr")


def _row_scales(header: Header, matrix: MatrixChoice | None) -> tuple[np.ndarray, np.ndarray]:
    """The length and the sum of each row, as columns."""
    assert header.matrix is not None
    source = header.matrix if header.matrix.lengths and matrix is None else matrix_for(header, offered(matrix))
    return np.array(source.lengths)[:, None], np.array(source.sums)[:, None]


def _in_own_units(planes: list[np.ndarray], header: Header, matrix: MatrixChoice | None) -> list[np.ndarray]:
    lengths, sums = _row_scales(header, matrix)
    low, high = header.value_range
    per_level = (high - low) / 255
    luma, *chroma = (plane * lengths * per_level for plane in planes)
    return [luma + (low + MID_GREY * per_level) * sums, *chroma]


def export_measurements(encoded: Encoded, matrix: MatrixChoice | None = None) -> Arrays:
    """`y`, and for colour `cb` and `cr`, each rows × cells in raster order; and what is needed to place them.

    Those of a block matrix are Φx in the units of both. Other operators' are as files hold them.
    """
    if len(encoded.pages) > 1:
        raise OptionError(f"the file has {len(encoded.pages)} pages; pick one with --page")
    page = encoded.pages[0]
    if page.aside is not None:
        raise OptionError(
            f"{page.aside.samples:,} samples are stored aside as outliers or no-data, and a smooth fill was sensed in "
            "their place, so these are not measurements of the image; --matrix with --plain senses outliers too"
        )
    if page.alpha is not None and not page.appearance.extra_channel and not page.alpha.all():
        raise OptionError("a smooth fill was sensed under alpha 0, so these are not measurements of the image")
    header = page.header
    planes = [plane.reshape(len(plane), -1) for plane in encoded.measurements()]
    if header.matrix:
        planes = _in_own_units(planes, header, matrix)
    elif matrix is not None:
        raise OptionError("this file was not sensed by a block matrix, so it takes no --matrix")
    arrays = dict(zip(_PLANES, planes, strict=False))
    if encoded.sensing == "adaptive":
        masks = zip(_PLANES, encoded.taken(), strict=False)
        arrays |= {f"{name}_taken": mask.reshape(len(mask), -1) for name, mask in masks}
    about = {"shape": (header.height, header.width), "cells": header.cells, "range": header.value_range}
    return arrays | {name: np.array(value) for name, value in about.items()}


def _patterns_of(sensing: Operator) -> np.ndarray:
    """What each row sees around one cell that is far from every border."""
    block, stride, margin = sensing.grid.block, sensing.grid.stride, sensing.margin
    corner = margin + block
    cells, around = (2 * corner + block) // stride, slice(block, block + stride + 2 * margin)
    patterns = []
    for row in range(sensing.rows):
        impulse = np.zeros((sensing.rows, cells, cells), np.float32)
        impulse[row, corner // stride, corner // stride] = 1
        patterns.append(sensing.adjoint(impulse)[around, around])
    return np.stack(patterns)


def export_patterns(
    model: ModelChoice | None = None, ratio: Ratio | None = None, *, matrix: MatrixChoice | None = None
) -> Arrays:
    """The `patterns` of a model or a matrix, rows × side × side, and the `stride` at which they are applied."""
    if (model is None) == (matrix is None):
        raise OptionError("patterns are those of either a --model or a --matrix")
    if model is not None:
        sensor = sensor_for(find_weights(model, None if ratio is None else parse_ratio(ratio)))
        if not isinstance(sensor, MatrixSensor):
            sensing = operator(model, ratio)
            return {"patterns": _patterns_of(sensing), "stride": np.array(sensing.grid.stride)}
        matrix = sensor.matrix
    assert matrix is not None
    chosen = sensing_matrix(matrix, ratio)
    return {"patterns": chosen.patterns.copy(), "stride": np.array(chosen.block)}
