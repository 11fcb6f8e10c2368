"""The global GSM in patterns of ±1, which a micromirror device can show: `--matrix gsm`.

The scene is cut into small squares. A pattern shows one small Walsh function in each square, with
a sign for each square from a scrambled Walsh code. So each reading mixes detail of one size from
the whole scene. Coarse functions get all their codes early, and fine ones a few.

formats/matrices.md defines the patterns, and fixes every constant here. They were chosen on
training photos.
"""

import math
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ccs_cli.container.header import Grid
from ccs_cli.errors import OptionError
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import Array, Sides, gather, like, matmul, separable
from ccs_cli.operators.seeded import random_numbers, signs_of
from ccs_cli.operators.transform import PAIRS, SIGNED, Patterns, Transform
from ccs_cli.operators.walsh import walsh_matrix, walsh_order, walsh_variances

_SHORTEST_SIDE = 16  # of a scene, in pixels
_SQUARE_SIDE = 16  # pixels; a scene with a side of 16 has squares of 8
# Patterns are sorted by their *turn*, which grows with the odds p / (1 - p) of the share p of their
# channel's codes that come before. Adding one over this to p and to 1 - p keeps the odds finite.
_OVERSHOOT_DIVISOR = 32
# Pixels. A scene up to this size has few calm parts, so its fine functions wait longer.
_SMALL_SCENE = 64 * 64


class _Layout(NamedTuple):
    """The constants for one shape of scene.

    A *channel* takes one function from each square, all from one band, and has a code for each
    square. Arrays list the channels in turn, and within a channel the squares or the codes.
    """

    side: int  # of a square, in pixels
    sources: np.ndarray  # where a channel's values lie in the plane of the squares' coefficients
    inverse: np.ndarray  # the inverse of that permutation
    signs: np.ndarray  # ±1: how a channel shows its function in each square
    order: np.ndarray  # the channel and code of each pattern in turn, as a flat index
    functions: list[np.ndarray]  # for each band, its functions (u, v) as u × side + v


def _rarities(side: int) -> np.ndarray:
    """For each function (u, v), a whole number that grows as its power in photos falls."""
    down, across = np.indices((side, side)).reshape(2, -1)
    squared_frequency = (2 * down + 1) ** 2 + (2 * across + 1) ** 2
    return (10 * down + 7) * (10 * across + 7) * squared_frequency**2


def _band_edges(count: int) -> list[int]:
    """Where bands start and end among the functions. Each is about half as wide as all before."""
    edges = [0, 1]
    while edges[-1] < count:
        width = max(edges[-1] // 4 * 2, 2)
        edges.append(min(edges[-1] + width, count))
    return edges


@lru_cache(4)
def _layout(shape: Sides) -> _Layout:
    """Follows the numbered steps in formats/matrices.md, and uses its names."""
    height, width = shape
    side = min(_SQUARE_SIDE, min(shape) // 2)
    grid = height // side, width // side
    squares = math.prod(grid)
    numbers = random_numbers(f"ccs gsm {height} {width}", 2 * height * width, "<u4")
    for_functions, for_codes = numbers.reshape(2, side**2, squares)

    rarities = _rarities(side)
    ranked = rarities.argsort(kind="stable")
    bands = [slice(*edges) for edges in pairwise(_band_edges(side**2))]
    functions = np.empty((side**2, squares), int)  # that each channel takes from each square
    rarity_of_channel = np.empty(side**2)
    for band in bands:
        functions[band] = ranked[band][for_functions[band].argsort(0, kind="stable")]
        rarity_of_channel[band] = rarities[ranked[(band.start + band.stop) // 2]]
    top, left = side * np.indices(grid).reshape(2, -1)
    sources = ((top + functions // side) * width + left + functions % side).ravel()
    signs = signs_of(for_functions)
    codes = for_codes.argsort(1, kind="stable")

    # A pattern's turn is its odds times its channel's delay, so rare functions come late.
    share = _OVERSHOOT_DIVISOR * np.arange(squares) + _OVERSHOOT_DIVISOR // 2
    odds = (share + squares) / (_OVERSHOOT_DIVISOR * squares - share + squares)
    delays = np.sqrt(rarity_of_channel)
    if height * width <= _SMALL_SCENE:
        delays *= np.sqrt(np.sqrt(delays))
    turns = delays[:, None] * odds
    # Channel 0 holds the squares' means. It is not scrambled, and comes first, coarse to fine.
    signs[0] = 1
    codes[0] = walsh_order(grid, "zigzag")
    turns[0] = 0
    places = squares * np.arange(side**2)[:, None] + codes
    order = places.ravel()[turns.argsort(None, kind="stable")]
    by_band = [ranked[band] for band in bands]
    return _Layout(side, sources, sources.argsort(), signs.ravel(), order, by_band)


class _BinaryTransform(Transform):
    """Two Walsh transforms, within the squares and across them, with a shuffle between."""

    mixes_bands = True

    def __init__(self, shape: Sides, rows: int, grid: Grid) -> None:
        self.layout = _layout(shape)
        super().__init__(self.layout.order[:rows], shape, grid)
        self.squares = shape[0] // self.layout.side, shape[1] // self.layout.side

    def _within_squares(self, planes: Array) -> Array:
        """The Walsh transform of each square, flattened: (n, pixels). It is its own inverse."""
        side = self.layout.side
        walsh = like(walsh_matrix(side), planes)
        across = matmul(planes.reshape(-1, side), walsh)
        return matmul(walsh, across.reshape(-1, side, self.shape[1])).reshape(len(planes), -1)

    def _across_squares(self, channels: Array) -> Array:
        """The Walsh transform of each channel, flattened: (n, pixels). It is its own inverse."""
        down, across = map(walsh_matrix, self.squares)
        by_code = separable(down, channels.reshape(-1, *self.squares), across)
        return by_code.reshape(len(channels), -1)

    def transform(self, planes: Array) -> Array:
        channels = gather(self._within_squares(planes), self.layout.sources)
        scrambled = channels * like(self.layout.signs, planes)
        return self._across_squares(scrambled).reshape(planes.shape)

    def inverse(self, coefficients: Array) -> Array:
        channels = self._across_squares(coefficients) * like(self.layout.signs, coefficients)
        planes = self._within_squares(gather(channels, self.layout.inverse))
        return planes.reshape(coefficients.shape)

    def variances(self, slope: float) -> np.ndarray:
        """Each function gets the mean variance of the scene's Walsh patterns that repeat it."""
        side, (down, across) = self.layout.side, self.squares
        of_scene = walsh_variances(self.shape, slope).reshape(side, down, side, across)
        of_function = of_scene.mean((1, 3)).ravel()
        by_band = [np.full(len(band), of_function[band].mean()) for band in self.layout.functions]
        by_code = np.concatenate(by_band).repeat(down * across)
        by_code[: down * across] = of_scene[0, :, 0].ravel()
        return by_code[self.places]


class BinaryGSM(Patterns):
    """The kind `gsm`. It has one ordering, and is shown as ±1, as 0 and 1, or in pairs."""

    @classmethod
    def checked_options(
        cls, ordering: str | None, pairs: bool, phases: int | None
    ) -> tuple[str | None, int]:
        if ordering or phases:
            raise OptionError("gsm patterns take neither --ordering nor --phases")
        return None, PAIRS if pairs else SIGNED

    def cell(self, scene: Sides) -> Sides:
        shape = super().cell(scene)
        if any(side & (side - 1) or side < _SHORTEST_SIDE for side in shape):
            raise OptionError(
                f"gsm patterns have sides that are powers of two from {_SHORTEST_SIDE} up, "
                f"not {spell(shape)}; give such a --block, or use --matrix fourier"
            )
        return shape

    def make_transform(self, shape: Sides, groups: int) -> Transform:
        return _BinaryTransform(shape, groups, self.grid)
