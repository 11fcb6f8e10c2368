"""Sensing with a block matrix, and the sensor's own units. It needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from ccs_cli.container.header import Header, MatrixNote
from ccs_cli.images.planes import MID_GREY
from ccs_cli.sensing.fixed import FixedSensor
from ccs_cli.sensing.operators.matrix import Matrix, MatrixChoice, matrix_for, offered, read_matrix, sensing_matrix
from ccs_cli.sensing.rate import Rate
from ccs_cli.sensing.sensor import Sensed, Source


class MatrixSensor(FixedSensor):
    """Every plane gets every row."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix.operator, matrix.digest, matrix.operator.noise_gain)
        self.matrix = matrix

    def note(self, with_scales: bool = True) -> MatrixNote:
        """The scales let `export` give the sensor's own units without the matrix. A seeded one needs none."""
        matrix = self.matrix
        if matrix.kind or not with_scales:
            return MatrixNote(matrix.kind, matrix.seed)
        return MatrixNote(lengths=tuple(matrix.lengths.tolist()), sums=tuple(matrix.sums.tolist()))

    def encode(self, sources: Sequence[Source], rate: Rate) -> Sensed:
        note = self.note(with_scales=rate.size is None)
        pages = [replace(source.page, header=replace(source.page.header, matrix=note)) for source in sources]
        noted = [source._replace(page=page) for source, page in zip(sources, pages, strict=True)]
        # The matrix has met the ratio already, as nearly as whole rows can.
        wanted = rate.ratio and rate.ratio + self.matrix.ratio / self.matrix.rows
        return super().encode(noted, rate._replace(ratio=wanted))

    def patterns(self, ratio: Fraction | None) -> np.ndarray:
        return sensing_matrix(self.matrix, ratio).patterns.copy()


@lru_cache(2)
def matrix_sensor(matrix: Matrix) -> MatrixSensor:
    """Kept, because a large matrix takes long to factorise."""
    return MatrixSensor(matrix)


def held_matrix_sensor(tensors: Mapping[str, np.ndarray], digest: str) -> MatrixSensor:
    """Of the matrix in a weights file."""
    return matrix_sensor(read_matrix(tensors["sensing.values"]))


def in_own_units(planes: list[np.ndarray], header: Header, matrix: MatrixChoice | None) -> list[np.ndarray]:
    """A matrix's measurements, each (rows, cells), as Φx in the units of both. Others stay as files hold them."""
    if header.matrix is None and matrix is None:
        return planes
    note = header.matrix
    scales = note if note and note.lengths and matrix is None else matrix_for(header, offered(matrix))
    lengths, sums = np.array(scales.lengths)[:, None], np.array(scales.sums)[:, None]
    low, high = header.value_range
    per_level = (high - low) / 255
    luma, *chroma = (plane * lengths * per_level for plane in planes)
    return [luma + (low + MID_GREY * per_level) * sums, *chroma]
