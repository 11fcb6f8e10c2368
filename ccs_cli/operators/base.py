"""The contract of a sensing operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.container.header import Header
from ccs_cli.errors import ModelError, OptionError
from ccs_cli.images.planes import Span, in_cells
from ccs_cli.operators.arrays import Array, Sides
from ccs_cli.operators.conjugate_gradient import conjugate_gradient
from ccs_cli.operators.family import Family, header_mismatch
from ccs_cli.operators.ratio import share_rows

# The largest sigma of noise that any network is trained for, in grey levels.
MOST_NOISE = 32.0
# The median size of Gaussian noise, in sigmas.
MEDIAN_OF_NORMAL = 0.6745
# A correction takes at most this many steps of conjugate gradients, which bounds its time.
_MOST_ITERATIONS = 40
# It stops earlier once no measurement is off by this many grey levels.
_TOLERANCE = 0.1
# That tolerance suits planes whose largest value is about this many grey levels.
_USUAL_PEAK = 255.0
# Keeps a plane of zeros from being divided by 0.
_TINY = 1e-20


class LatticeForm(NamedTuple):
    """An orthonormal operator as it acts on the lattice's coefficients, (n, 256, h, w).

    The general decoder works on those, so this form saves it going back to pixels for each Φ.
    """

    coverage: np.ndarray  # (256,): the share of each of the lattice's rows that is measured
    regions: list[tuple[slice, slice]]  # cells, down and across, that are sensed apart from others
    coefficients: Callable[[Array], Array]  # takes y to the coefficients of Φᵀy, for the plane
    projections: Sequence[Callable[[Array], Array]]  # for each region, ΦᵀΦ on its coefficients


class Orthonormalised(NamedTuple):
    """An operator with orthonormal rows that senses the same as another."""

    operator: "Operator"
    combine: Callable[[Array], Array]  # gives its measurements from those of the other
    noise: float  # the sigma of its measurements, in grey levels


class Operator(ABC):
    """A linear map y = Φx, for float numpy arrays and torch tensors. Gradients pass through it.

    A subclass needs only `sense` and `adjoint`. It may override the rest, to be decoded faster
    or better.
    """

    orthonormal = False  # whether ΦΦᵀ is the identity
    rows = 0  # measurements in each cell; 0 if the operator does not say
    on_grid = False  # whether y's last axes are cells, so that a residual has a place in the plane
    senses_cells_apart = False  # whether each measurement sees its own cell and nothing else
    shape: Sides  # of a cell in pixels, if it senses cells apart
    mixes_bands = False  # whether it is a global GSM, which takes a share of every size of detail
    has_low_rows = False  # whether its first rows alone give a thumbnail, in cells of 16 pixels
    shares: tuple[int, ...] = ()  # for a file's header: how much of each band is kept, if any
    kernel: Array = None  # the operator as one (rows, 48, 48) kernel at stride 16, if it is one

    @abstractmethod
    def sense(self, x: Array) -> Array:
        """Φx: (..., H, W) to (..., rows, h, w). An operator on the whole scene has h = w = 1."""

    @abstractmethod
    def adjoint(self, y: Array) -> Array:
        """Φᵀy: (..., rows, h, w) to (..., H, W)."""

    @property
    def has_directions(self) -> bool:
        """Whether `orthonormalised` gives a list of rows, so that some of those can be held out.

        Any other operator is made orthonormal only as a whole, by a `RowSpace`.
        """
        return self.orthonormal or self.senses_cells_apart

    def masked(self, mask: Array) -> "Operator":
        """The operator whose rows give 0 where the `mask`, (1, rows, h, w), is false."""
        return _SomeRows(self, mask)

    def initial(self, y: Array) -> Array:
        """The initial reconstruction of a batch of planes, in centred grey levels."""
        return self.adjoint(y)

    def lattice_form(self, known: Array = None) -> LatticeForm | None:
        """The operator on the lattice's coefficients, or None if those are not what it senses.

        With the mask `known`, (1, rows, 1, 1), it has only those measurements.
        """
        return None

    def noise_gain(self) -> float:
        """How much the initial reconstruction amplifies errors in the measurements."""
        return 1.0

    def variances(self, slope: float) -> np.ndarray | None:
        """Each row's variance, up to a factor, for scenes whose power falls as frequency^-slope.

        None if the operator has no formula for it.
        """
        return None

    def without_noise(self) -> "Operator":
        """The operator from which `with_noise` made this one."""
        return self

    def with_noise(self, noise: float, weights: np.ndarray | None) -> "Operator":
        """The operator for noisy measurements, if its initial reconstruction can allow for that.

        Each measurement is multiplied by its weight, (h, w, rows), and then has the sigma `noise`.
        """
        return self

    def orthonormalised(self, noise: float, weighted: bool = False) -> Orthonormalised:
        """The same sensing with orthonormal rows. `noise` is the sigma of the measurements.

        Directions that are far noisier than most are left out. If `weighted`, they are instead
        scaled down until their noise is the median one, so some rows are shorter than 1.
        """
        if self.orthonormal:
            return Orthonormalised(self, lambda y: y, noise)
        return Orthonormalised(RowSpace(self._project), self.correction, noise)

    def _project(self, x: Array) -> Array:
        """The part of each plane that the operator sees."""
        scale = _USUAL_PEAK / (abs(x).max() + _TINY)  # so that faint planes are found as precisely
        return self.correction(self.sense(x * scale)) / scale

    def correction(
        self, residual: Array, excess_of: Callable[[Array], Array] = lambda residual: residual
    ) -> Array:
        """The least change to a batch of planes that explains their `residual`, y − Φx.

        `excess_of` gives the part of a residual that needs explaining. By default that is all of
        it, and the result is the pseudo-inverse.
        """
        if self.orthonormal:
            return self.adjoint(excess_of(residual))
        return conjugate_gradient(
            self.sense,
            residual,
            _MOST_ITERATIONS,
            batch_axes=1,
            has_converged=lambda rest: abs(excess_of(rest)).max() < _TOLERANCE,
            back_project=lambda rest: self.adjoint(excess_of(rest)),
        ).x


class _SomeRows(Operator):
    """What `Operator.masked` returns."""

    def __init__(self, inner: Operator, kept: Array) -> None:
        self.inner = inner
        self.kept = kept

    def sense(self, x: Array) -> Array:
        return self.inner.sense(x) * self.kept

    def adjoint(self, y: Array) -> Array:
        return self.inner.adjoint(y * self.kept)


class RowSpace(Operator):
    """Stands for another operator, by measuring the part of a plane that the other sees.

    Its measurements are planes. This needs no factorisation, but each call solves a system.
    """

    def __init__(self, project: Callable[[Array], Array]) -> None:
        self.project = project

    def sense(self, x: Array) -> Array:
        return self.project(x)

    def adjoint(self, y: Array) -> Array:
        return y


class GridOperator(Operator, Family):
    """An operator that treats all blocks of a plane alike, and sees little around each.

    So it works tile by tile, on images of any size. A subclass sets `grid`, `margin` and `rows`.
    """

    on_grid = True

    def first(self, rows: int) -> "GridOperator":
        """The operator of a lower ratio. Only one with ordered rows has any."""
        if rows != self.rows:
            raise OptionError(f"this operator has {self.rows} rows, and no other ratio")
        return self

    @cached_property
    def _cached_first(self) -> Callable[[int], "GridOperator"]:
        """`first`, with the same object for the same rows, so that decoders' caches find it."""
        return cache(self.first)

    def operators(self, ratio: Fraction | None, shape: Sides, planes: int) -> Sequence[Any]:
        if ratio and self.grid.ordered:
            return [self.first(rows) for rows in share_rows(ratio, planes)]
        own_ratio = Fraction(self.rows, self.grid.cell_area(*shape))
        if ratio and ratio < own_ratio:
            raise ModelError(f"these weights sense at {own_ratio}, which is more than {ratio}")
        return [self] * planes

    def operator_of(self, header: Header, plane: int) -> "GridOperator":
        fewest = 1 if self.grid.ordered else self.rows
        has_rows = fewest <= header.rows[plane] <= self.rows
        if header.grid != self.grid or header.selection or not has_rows:
            raise header_mismatch()
        return self._cached_first(header.rows[plane])

    def cell_patterns(self, ratio: Fraction | None) -> np.ndarray:
        (operator,) = self.operators(ratio, (self.grid.block, self.grid.block), 1)
        return operator.patterns()

    def check_plane(self, x: Array) -> None:
        """Raises OptionError unless `x` can be sensed as it is."""
        block = self.grid.block
        if x.ndim < 2 or x.shape[-2] % block or x.shape[-1] % block or "float" not in str(x.dtype):
            raise OptionError(f"sensing needs floats, with sides that are multiples of {block}")

    def sense_core(self, window: np.ndarray, down: Span, across: Span) -> np.ndarray:
        """The measurements of a tile's core, (rows, h, w), from the pixels of its window."""
        tall, wide = self.grid.cell_shape(*window.shape)
        core = in_cells(down.core_in_window, tall), in_cells(across.core_in_window, wide)
        return self.sense(window)[:, *core]

    def patterns(self) -> np.ndarray:
        """What each row sees around one cell that is far from every border, (rows, side, side)."""
        block, stride = self.grid.block, self.grid.stride
        corner = self.margin + block  # of that cell, in pixels
        cells = (2 * corner + block) // stride
        around = slice(block, block + stride + 2 * self.margin)  # the cell and its margin
        patterns = []
        for row in range(self.rows):
            impulse = np.zeros((self.rows, cells, cells), np.float32)
            impulse[row, corner // stride, corner // stride] = 1
            patterns.append(self.adjoint(impulse)[around, around])
        return np.stack(patterns)
