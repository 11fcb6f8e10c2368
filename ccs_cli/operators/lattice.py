"""The lattice: an orthonormal GSM of two linear layers on cells of 16×16 pixels.

The first layer works on a grid that is shifted by half a cell, so a measurement sees across the
edges of its own cell. formats/adaptive.md defines the operator.
"""

from functools import cache, cached_property
from importlib.resources import files

import numpy as np
import safetensors.numpy

from ccs_cli.container.header import Grid
from ccs_cli.images.planes import Span
from ccs_cli.operators.arrays import (
    Array,
    from_cells,
    mirror,
    rows_first,
    rows_last,
    times,
    to_cells,
)
from ccs_cli.operators.base import GridOperator

# The side of a cell, in pixels. The format fixes it.
CELL = 16
_HALF = CELL // 2
LATTICE_FILE = files(__package__) / "lattice.safetensors"


def _across_edges(bordered: Array, matrix: Array) -> Array:
    """Applies `matrix` to the shifted cells of a plane that has a border of half a cell.

    The border is then cut off. That loses nothing if it mirrors the plane: the matrix commutes with
    flips, so the result's border is a mirror image too.
    """
    transformed = from_cells(times(to_cells(bordered, CELL), matrix), CELL)
    return transformed[..., _HALF:-_HALF, _HALF:-_HALF]


class Lattice(GridOperator):
    """The first layer is the orthogonal 256×256 `overlap`, and `matrix` holds rows of the second.

    A measurement sees 32×32 pixels, and a flat image excites row 0 alone. With all rows, the
    adjoint is the inverse.
    """

    grid = Grid()
    margin = CELL
    orthonormal = True
    has_low_rows = True

    def __init__(self, overlap: Array, matrix: Array) -> None:
        self.overlap = overlap
        self.matrix = matrix
        self.rows = len(matrix)

    def first(self, rows: int) -> "Lattice":
        return Lattice(self.overlap, self.matrix[:rows])

    @cached_property
    def kernel(self) -> np.ndarray:
        """The same operator as a (rows, 48, 48) kernel at stride 16."""
        return self.patterns()

    def sense(self, x: Array) -> Array:
        self.check_plane(x)
        cells = to_cells(_across_edges(mirror(x, _HALF), self.overlap.T), CELL)
        return rows_first(times(cells, self.matrix.T))

    def sense_core(self, window: np.ndarray, down: Span, across: Span) -> np.ndarray:
        # Only at the plane's own edges does the window lack a border around its core. All four
        # sides are then mirrored, and those that are not needed are cut off again.
        added = _HALF if any(down.at_edges + across.at_edges) else 0
        framed = mirror(window, added) if added else window
        cores = down.core_in_window, across.core_in_window
        bordered = (slice(core.start + added - _HALF, core.stop + added + _HALF) for core in cores)
        return self.sense_bordered(framed[*bordered])

    def sense_bordered(self, bordered: np.ndarray) -> np.ndarray:
        """Senses planes with a border of half a cell: (..., H+16, W+16) to (rows, ..., h, w)."""
        cells = to_cells(_across_edges(bordered, self.overlap.T), CELL)
        return (self.matrix @ cells.reshape(-1, CELL**2).T).reshape(-1, *cells.shape[:-1])

    def adjoint(self, y: Array) -> Array:
        """Φᵀy. If `y` lacks the last rows, they count as zero."""
        cells = times(rows_last(y), self.matrix[: y.shape[-3]])
        return _across_edges(mirror(from_cells(cells, CELL), _HALF), self.overlap)


@cache
def lattice_matrices() -> tuple[np.ndarray, np.ndarray]:
    """The `overlap` and the `matrix` of the lattice that is part of the format."""
    stored = safetensors.numpy.load(LATTICE_FILE.read_bytes())
    return stored["overlap"], stored["rows"]


def full_lattice() -> Lattice:
    """That lattice, with all its rows."""
    return Lattice(*lattice_matrices())


@cache
def usual_spectrum() -> np.ndarray:
    """The variance of each row in grey levels²: its geometric mean over training photos."""
    stored = files(__package__).joinpath("spectrum.safetensors").read_bytes()
    return safetensors.numpy.load(stored)["variance"]
