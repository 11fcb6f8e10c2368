"""The sensor of a matrix or of named patterns, and measurements in that sensor's own units."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from ccs_cli.container.header import NOT_TAKEN, Header
from ccs_cli.images.planes import MID_GREY
from ccs_cli.operators.matrix import Matrix, MatrixChoice, as_given_matrix, matrix_for, read_matrix
from ccs_cli.operators.transform import Patterns
from ccs_cli.sensing.fixed import FixedSensor, noise_map_of


@lru_cache(2)
def matrix_sensor(matrix: Matrix | Patterns) -> FixedSensor:
    """The sensor of a matrix. It is cached, because a large matrix takes long to factorise."""
    return FixedSensor(matrix, matrix.digest)


def held_matrix_sensor(tensors: Mapping[str, np.ndarray], digest: str) -> FixedSensor:
    """The sensor of the matrix that a weights file holds."""
    return matrix_sensor(read_matrix(tensors["sensing.values"]))


def in_own_units(
    planes: list[np.ndarray], header: Header, matrix: MatrixChoice | None
) -> list[np.ndarray]:
    """A page's measurements, each plane (rows, cells), as Φx in the units of Φ and of the samples.

    Those that no matrix sensed stay as the file holds them.
    """
    note = header.matrix
    if note is None and matrix is None:
        return planes
    if header.noise_map:
        is_missing = noise_map_of(header).reshape(planes[0].shape) == NOT_TAKEN
        planes = [np.where(is_missing, np.nan, planes[0])]
    if note and note.lengths and matrix is None:
        planes = [plane * np.array(note.lengths)[:, None] for plane in planes]
        row_sums = np.array(note.sums)
    else:
        planes, row_sums = matrix_for(header, as_given_matrix(matrix)).as_readings(planes, header)
    low, high = header.value_range
    per_level = (high - low) / 255
    luma, *chroma = (plane * per_level for plane in planes)
    mid_grey = low + MID_GREY * per_level
    return [luma + mid_grey * row_sums[:, None], *chroma]
