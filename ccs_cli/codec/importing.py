"""Measurements that were made elsewhere, as a .ccs file."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from ccs_cli.codec.encoded import Encoded
from ccs_cli.container.header import MAX_LEVELS, Header, Origin, range_fits
from ccs_cli.container.page import Page, Plain
from ccs_cli.container.samples import guess_range
from ccs_cli.errors import FormatError, OptionError
from ccs_cli.exchange.arrays import ArraySource, read_array
from ccs_cli.limits import MAX_PIXELS, check_sizes, spell
from ccs_cli.sensing.matrix import MatrixSensor, matrix_sensor
from ccs_cli.sensing.operators.matrix import MatrixChoice, sensing_matrix

_USUAL_NAMES = ("y", "measurements")
_MUCH_SMOOTHER = 0.7


def _roughness(y: np.ndarray) -> float:
    """How much the measurements of one block differ from those of the next."""
    return float(np.abs(np.diff(y, axis=1)).mean())


def _from_vector(vector: np.ndarray, rows: int, blocks: int) -> np.ndarray:
    y = vector.reshape(blocks, rows).T
    # Neighbouring blocks of any scene are alike, so the wrong reading shows.
    if min(rows, blocks) > 1 and _roughness(vector.reshape(rows, blocks)) < _MUCH_SMOOTHER * _roughness(y):
        raise FormatError(
            f"a vector must go block after block, but this one seems to go row after row; save it as {rows} × {blocks}"
        )
    return y


def _arrange(y: np.ndarray, rows: int, cells: tuple[int, int], shape: Sequence[int]) -> np.ndarray:
    """(rows, h, w)."""
    blocks = cells[0] * cells[1]
    if y.shape in ((rows, blocks), (rows, *cells)):
        return y.reshape(rows, *cells)
    if y.shape == (blocks, rows):
        return y.T.reshape(rows, *cells)
    if y.size == max(y.shape, default=1) == rows * blocks:
        return _from_vector(y.ravel(), rows, blocks).reshape(rows, *cells)
    raise FormatError(
        f"the measurements are {spell(y.shape)}, but a {spell(shape)} image needs {rows} × {blocks}: "
        f"the matrix's rows by {spell(cells)} blocks"
    )


def _estimate_range(per_length: np.ndarray, sensor: MatrixSensor) -> tuple[float, float]:
    peak = float(np.abs(per_length).max()) or 1.0
    return guess_range(sensor.operator.initial((per_length / peak).astype(np.float32)).astype(np.float64) * peak)


def import_measurements(
    y: ArraySource,
    matrix: MatrixChoice,
    shape: Sequence[int] | None = None,
    *,
    noise: float = 0.0,
    value_range: tuple[float, float] | None = None,
    max_pixels: int = MAX_PIXELS,
) -> Encoded:
    """Takes y = Φx for a grey scene x of `shape`, height and width; by default it is one block.

    `y` is M × blocks in raster order, or one vector. It and the sigma `noise` are in the sensor's units, and the
    decoded scene is in those of x. `value_range` gives the x of black and of white, and is estimated if it is None.
    """
    matrix = sensing_matrix(matrix)
    sensor, grid = matrix_sensor(matrix), matrix.operator.grid
    shape = (matrix.block, matrix.block) if shape is None else tuple(shape)
    if len(shape) != 2 or not all(isinstance(side, Integral) for side in shape):
        raise OptionError("the shape must be a height and a width")
    if not 0 <= noise < np.inf:
        raise OptionError("the noise sigma must be 0 or more")
    height, width = map(int, shape)
    check_sizes([(height, width)], max_pixels)

    measured = _arrange(read_array(y, _USUAL_NAMES), matrix.rows, grid.cells(height, width), shape)
    lengths, sums = matrix.lengths[:, None, None], matrix.sums[:, None, None]
    low, high = value_range or _estimate_range(measured / lengths, sensor)
    if not (range_fits("float32", low, high) and high - low > np.finfo(np.float32).tiny):
        raise OptionError(f"the scene's range must be two rising 32-bit floats, not {low:g} to {high:g}")
    levels_per_unit = 255 / (high - low)
    values = (measured - (low + high) / 2 * sums) / lengths * levels_per_unit
    sigma = noise * levels_per_unit * float(np.sqrt(np.mean(lengths**-2)))
    if max(np.abs(values).max(), sigma) > MAX_LEVELS:
        raise OptionError(f"the measurements or their noise are far too large for a scene from {low:g} to {high:g}")

    note = replace(sensor.note(), origin=Origin.IMPORTED_WITH_RANGE if value_range else Origin.IMPORTED)
    header = Header(height, width, matrix.digest, (matrix.rows,), (0.0,), (sigma,), grid, "float32", (low, high))
    return Encoded([Page(replace(header, matrix=note), Plain([values.astype(np.float32)]))])
