"""Sinusoidal fringes, `--matrix fourier`. formats/matrices.md defines them and their order."""

from functools import lru_cache

import numpy as np

from ccs_cli.errors import OptionError
from ccs_cli.operators.arrays import Array, Sides, library
from ccs_cli.operators.prior import cosines, separable_variances
from ccs_cli.operators.transform import Patterns, Transform


@lru_cache(4)
def _fringes(shape: Sides) -> np.ndarray:
    """(fringes, 2): where each frequency and its negative lie in a flattened spectrum.

    The lowest frequency comes first.
    """
    height, width = shape
    down, across = np.indices(shape).reshape(2, -1)
    places = np.stack([down * width + across, -down % height * width + -across % width], 1)
    # Cycles per pixel, times height × width so that they are whole numbers.
    vertical = np.minimum(down, height - down) * width
    horizontal = np.minimum(across, width - across) * height
    places = places[np.argsort(vertical**2 + horizontal**2, kind="stable")]
    return places[places[:, 0] <= places[:, 1]]


def _are_distinct(fringes: np.ndarray) -> np.ndarray:
    """(fringes, 2): which places count. A frequency that is its own negative has only one."""
    return np.stack([np.ones(len(fringes), bool), fringes[:, 0] != fringes[:, 1]], 1)


class _HartleyTransform(Transform):
    """The real form of the Fourier transform, whose patterns are cos θ + sin θ."""

    def transform(self, planes: Array) -> Array:
        spectrum = library(planes).fft.fft2(planes, norm="ortho")
        return spectrum.real - spectrum.imag

    def variances(self, slope: float) -> np.ndarray:
        def of_cosines(side: int) -> np.ndarray:
            return np.fft.fft(cosines(side), norm="ortho").T

        return separable_variances(of_cosines, self.shape, slope).ravel()[self.places]


class Fourier(Patterns):
    """Sinusoidal fringes, lowest frequency first. Each is shown in 3 or 4 phase steps."""

    @classmethod
    def checked_options(
        cls, ordering: str | None, pairs: bool, phases: int | None
    ) -> tuple[str | None, int]:
        if ordering or pairs or phases not in (None, 3, 4):
            raise OptionError(
                "Fourier patterns take --phases 3 or 4, and neither --ordering nor --pairs"
            )
        return None, phases or 4

    def make_transform(self, shape: Sides, groups: int) -> Transform:
        fringes = _fringes(shape)[:groups]
        return _HartleyTransform(fringes[_are_distinct(fringes)], shape, self.grid)

    def _rows_after(self, shape: Sides) -> np.ndarray:
        return _are_distinct(_fringes(shape)).sum(1).cumsum()

    def _amplitudes(self, shape: Sides, groups: int) -> np.ndarray:
        # ½ cos(θ + phase), as a sum of the Hartley patterns of a frequency and of its negative.
        phases = 2 * np.pi * np.arange(self.shown) / self.shown
        cos, sin = np.cos(phases), np.sin(phases)
        of_fringe = np.stack([cos - sin, cos + sin], 1) / 4
        amplitudes = np.tile(of_fringe, (groups, 1, 1))
        # A frequency that is its own negative has one coefficient, which takes both amplitudes.
        is_own_negative = ~_are_distinct(_fringes(shape)[:groups])[:, 1]
        amplitudes[is_own_negative] = of_fringe.sum(1, keepdims=True) * [1, 0]
        return amplitudes
