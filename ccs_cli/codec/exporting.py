"""Measurements and patterns as plain arrays, for other programs. docs/sensors.md lists their names."""

import numpy as np

from ccs_cli.codec.encode import choose_sensor
from ccs_cli.codec.encoded import Encoded
from ccs_cli.codec.models import ModelChoice
from ccs_cli.codec.table import DEFAULT_MODEL
from ccs_cli.errors import OptionError
from ccs_cli.sensing.matrix import in_own_units
from ccs_cli.sensing.operators.matrix import MatrixChoice
from ccs_cli.sensing.rate import Ratio, parse_ratio

Arrays = dict[str, np.ndarray]
_PLANES = ("y", "cb", "cr")


def export_measurements(encoded: Encoded, matrix: MatrixChoice | None = None) -> Arrays:
    """`y`, and for colour `cb` and `cr`, each rows × cells in raster order; and what is needed to place them.

    Those of a block matrix are Φx in the units of both. Other operators' are as files hold them.
    """
    if encoded.headers[0].channel:
        raise OptionError("each channel was sensed on its own scale; --matrix with --plain senses them as one")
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
    taken = encoded.taken()
    arrays = dict(zip(_PLANES, in_own_units(planes, header, matrix), strict=False))
    if not all(mask.all() for mask in taken):
        masks = zip(_PLANES, taken, strict=False)
        arrays |= {f"{name}_taken": mask.reshape(len(mask), -1) for name, mask in masks}
    about = {"shape": (header.height, header.width), "cells": header.cells, "range": header.value_range}
    return arrays | {name: np.array(value) for name, value in about.items()}


def export_patterns(
    model: ModelChoice | None = None, ratio: Ratio | None = None, *, matrix: MatrixChoice | None = None
) -> Arrays:
    """The `patterns` of a model or a matrix, rows × side × side, and the `stride` at which they are applied."""
    if (model is None) == (matrix is None):
        raise OptionError("patterns are those of either a --model or a --matrix")
    wanted = None if ratio is None else parse_ratio(ratio)
    sensor = choose_sensor(model or DEFAULT_MODEL, matrix, wanted)
    return {"patterns": sensor.patterns(wanted), "stride": np.array(sensor.grid.stride)}
