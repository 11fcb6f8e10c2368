"""Walsh and Fourier patterns, which need no matrix. formats/matrices.md defines them and their orders."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from hashlib import sha256

import numpy as np

from ccs_cli.container.header import LARGEST_BLOCK, ORDERINGS, Grid
from ccs_cli.errors import LimitError, OptionError
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import Array, Sides, library, like, zeros_as
from ccs_cli.operators.cells import WHOLE_SCENE, CellOperator, grid_of
from ccs_cli.operators.prior import cosine_powers, cosines
from ccs_cli.operators.ratio import measurements_at
from ccs_cli.operators.showing import Showing

KINDS = "walsh", "fourier"
LARGEST_SCENE = 1024  # its side
SIGNED, ON_OFF, PAIRS = 0, 1, 2  # how Walsh patterns are shown; for Fourier's, 3 or 4 is the number of phase steps


def _hadamard(size: int) -> np.ndarray:
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1)


def _sign_changes(size: int) -> np.ndarray:
    return np.count_nonzero(np.diff(_hadamard(size)), axis=1)


@lru_cache(4)
def _walsh(size: int) -> np.ndarray:
    """Orthonormal and symmetric. Row k changes its sign k times."""
    return (_hadamard(size)[_sign_changes(size).argsort()] / size**0.5).astype(np.float32)


@lru_cache(4)
def _walsh_order(shape: Sides, ordering: str) -> np.ndarray:
    """Of the patterns that change their sign `down` times from top to bottom, and `across` times from left to right."""
    down, across = np.indices(shape).reshape(2, -1)
    if ordering == "zigzag":
        diagonal = down + across
        return np.lexsort((np.where(diagonal % 2, down, across), diagonal))
    if ordering == "diagonal":
        return np.lexsort((down, down + across))
    if ordering == "natural":
        down_places, across_places = (_sign_changes(side).argsort() for side in shape)
        return np.lexsort((across_places[across], down_places[down]))
    # Read line after line, a pattern also changes its sign from the end of a line to the start of the next.
    sequency = across * shape[0] + np.where(across % 2, shape[0] - 1 - down, down)
    return np.argsort(sequency) if ordering == "sequency" else np.lexsort((sequency, (down + 1) * (across + 1)))


@lru_cache(4)
def _frequencies(shape: Sides) -> np.ndarray:
    """(fringes, 2): where each frequency and its negative lie in a flattened spectrum, the lowest first."""
    height, width = shape
    down, across = np.indices(shape).reshape(2, -1)
    places = np.stack([down * width + across, -down % height * width + -across % width], 1)
    radius = (np.minimum(down, height - down) * width) ** 2 + (np.minimum(across, width - across) * height) ** 2
    places = places[np.argsort(radius, kind="stable")]
    return places[places[:, 0] <= places[:, 1]]


def _are_distinct(frequencies: np.ndarray) -> np.ndarray:
    """A frequency that is its own negative has only one coefficient."""
    return np.stack([np.ones(len(frequencies), bool), frequencies[:, 0] != frequencies[:, 1]], 1)


class Transform(CellOperator):
    """The first rows of the Walsh transform; or of Hartley's, which is the real form of Fourier's."""

    orthonormal = True

    def __init__(self, is_walsh: bool, places: np.ndarray, shape: Sides, grid: Grid) -> None:
        super().__init__(len(places), shape, grid)
        self.is_walsh, self.places = is_walsh, places

    def _transformed(self, cells: Array) -> Array:
        """Either is its own inverse."""
        planes = cells.reshape(-1, *self.shape)
        if self.is_walsh:
            down, across = (like(_walsh(side), cells) for side in self.shape)
            return (down @ planes @ across).reshape(cells.shape)
        spectrum = library(cells).fft.fft2(planes, norm="ortho")
        return (spectrum.real - spectrum.imag).reshape(cells.shape)

    def measure(self, cells: Array) -> Array:
        return self._transformed(cells)[..., self.places]

    def spread(self, y: Array) -> Array:
        spectrum = zeros_as(y, *y.shape[:-1], math.prod(self.shape))
        spectrum[..., self.places] = y
        return self._transformed(spectrum)

    def variances(self, slope: float) -> np.ndarray:
        """Of each measurement of a scene whose power falls with that slope."""
        down, across = (
            np.abs(_walsh(side) @ cosines(side).T if self.is_walsh else np.fft.fft(cosines(side), norm="ortho").T) ** 2
            for side in self.shape
        )
        return (down @ cosine_powers(self.shape, slope) @ across.T).ravel()[self.places]


@dataclass(frozen=True)
class Patterns:
    """Walsh or Fourier patterns, on blocks of side `block` or else on the whole scene, whatever its shape.

    `ratio` counts coefficients, however many readings each takes; None leaves it to the readings, or to the default.
    """

    kind: str
    ordering: str | None
    shown: int
    block: int | None = None
    ratio: Fraction | None = None
    values = None  # unlike a Matrix, they are never held as an array

    def reaches(self, ratio: Fraction) -> bool:
        """Whether there are enough patterns for a ratio. There always are."""
        return True

    @property
    def digest(self) -> str:
        """The name by which files know them."""
        return sha256(f"ccs {self.kind} {self.ordering or 'radial'}".encode()).hexdigest()[:16]

    @property
    def grid(self) -> Grid:
        return grid_of((self.block, self.block)) if self.block else WHOLE_SCENE

    def in_pairs(self) -> "Patterns":
        """Each followed by its complement."""
        return named_patterns(self.kind, self.ratio, self.block, self.ordering, True, None)

    def cell(self, scene: Sides) -> Sides:
        """The shape of a pattern for that scene."""
        shape = (self.block, self.block) if self.block else scene
        if max(shape) > LARGEST_SCENE:
            most = spell([LARGEST_SCENE] * 2)
            raise LimitError(f"{self.kind} patterns cover up to {most} pixels, not {spell(shape)}; give a --block")
        if self.kind == "walsh" and any(side & (side - 1) for side in shape):
            raise OptionError(
                f"Walsh patterns have sides that are powers of two, not {spell(shape)}; give such a --block, "
                "or use --matrix fourier"
            )
        return shape

    def _ends(self, scene: Sides) -> np.ndarray:
        """How many coefficients are known after each group of readings."""
        shape = self.cell(scene)
        if self.kind == "walsh":
            return np.arange(1, math.prod(shape) + 1)
        return _are_distinct(_frequencies(shape)).sum(1).cumsum()

    def groups_within(self, scene: Sides, rows: int) -> int:
        """How many patterns, pairs or fringes give at most so many coefficients; at least one."""
        return max(int(np.searchsorted(self._ends(scene), rows, "right")), 1)

    def groups_at(self, scene: Sides, ratio: Fraction) -> int:
        return self.groups_within(scene, measurements_at(ratio, math.prod(self.cell(scene))))

    def operator(self, scene: Sides, groups: int) -> Transform:
        return _transform(self.ordering, self.cell(scene), self.grid, groups)

    def showing(self, scene: Sides, groups: int) -> Showing:
        """For patterns from 0 to 1, or if they are SIGNED, of -1 and 1."""
        shape = self.cell(scene)
        if self.kind == "walsh":
            swings = np.array([[1.0], [0.5], [0.5, -0.5]][self.shown])
            on_own = np.tile(swings[:, None], (groups, 1, 1))
        else:
            phases = 2 * np.pi * np.arange(self.shown) / self.shown
            swings = np.stack([np.cos(phases) - np.sin(phases), np.cos(phases) + np.sin(phases)], 1) / 4
            on_own, alone = np.tile(swings, (groups, 1, 1)), ~_are_distinct(_frequencies(shape)[:groups])[:, 1]
            on_own[alone] = swings.sum(1, keepdims=True) * [1, 0]
        on_mean = np.full(on_own.shape[:2], 0.0 if self.shown == SIGNED else 0.5)
        on_mean[0] += on_own[0, :, 0]
        on_own[0] = 0
        length = math.sqrt(math.prod(shape))
        return Showing(length * on_mean.round(12), length * on_own)


@lru_cache(4)
def _transform(ordering: str | None, shape: Sides, grid: Grid, groups: int) -> Transform:
    if ordering:
        return Transform(True, _walsh_order(shape, ordering)[:groups], shape, grid)
    frequencies = _frequencies(shape)[:groups]
    return Transform(False, frequencies[_are_distinct(frequencies)], shape, grid)


def named_patterns(
    kind: str, ratio: Fraction | None, block: int | None, ordering: str | None, pairs: bool, phases: int | None
) -> Patterns:
    """Checks the options that go with a kind."""
    if block is not None and not 2 <= block <= LARGEST_BLOCK:
        raise LimitError(f"a block's side must be from 2 to {LARGEST_BLOCK} pixels, not {block}")
    if kind == "fourier":
        if ordering or pairs or phases not in (None, 3, 4):
            raise OptionError("Fourier patterns take --phases 3 or 4, and neither --ordering nor --pairs")
        return Patterns(kind, None, phases or 4, block, ratio)
    if phases or ordering not in (None, *ORDERINGS):
        raise OptionError(f"Walsh patterns take no --phases, and their orderings are {', '.join(ORDERINGS)}")
    return Patterns(kind, ordering or ORDERINGS[0], PAIRS if pairs else SIGNED, block, ratio)
