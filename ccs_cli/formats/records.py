"""What an image file and a .ccs file hold, once read."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Appearance:
    """The metadata that changes how pixels look or print. ccs keeps no other."""

    icc: bytes = field(default=b"", repr=False)
    png_colour: bytes = b""  # whole gAMA, cHRM, sRGB and cICP chunks
    dpi: tuple[float, float] | None = None
    white: int = 0  # of uint16 samples that use fewer than 16 bits, such as 4095; else 0
    min_is_white: bool = False  # only for signed and float samples; others are inverted on reading


@dataclass(frozen=True, eq=False)
class Picture:
    """One upright page: `pixels` is (H, W) or (H, W, 3), and `alpha` is (H, W) of the same type."""

    pixels: np.ndarray
    alpha: np.ndarray | None = None
    appearance: Appearance = Appearance()
    notice: str = ""

    def with_alpha(self) -> np.ndarray:
        return self.pixels if self.alpha is None else np.dstack([self.pixels, self.alpha])


class Grid(NamedTuple):
    """An image is mirrored out to a multiple of `block`, and measured once per `stride` x `stride` pixels."""

    block: int = 16
    stride: int = 16
    ordered: bool = True  # whether the first rows alone make a lower ratio

    def cells(self, height: int, width: int) -> tuple[int, int]:
        """Height and width of a row of measurements."""
        per_block = self.block // self.stride
        return -(-height // self.block) * per_block, -(-width // self.block) * per_block


@dataclass(frozen=True)
class Header:
    """A page's description. `rows`, `steps` and `noise` have one entry per plane: Y, or Y, Cb and Cr."""

    height: int
    width: int
    operator: str
    rows: tuple[int, ...]
    steps: tuple[float, ...]  # all 0 in a plain file
    noise: tuple[float, ...]
    grid: Grid = field(default_factory=Grid)
    dtype: str = "uint8"
    value_range: tuple[float, float] = (0, 255)  # the sample values that grey levels 0 and 255 stand for

    @property
    def plain(self) -> bool:
        return not any(self.steps)

    @property
    def cells(self) -> tuple[int, int]:
        return self.grid.cells(self.height, self.width)

    @property
    def ratio(self) -> Fraction:
        return Fraction(sum(self.rows), len(self.rows) * self.grid.stride**2)


@dataclass(frozen=True, eq=False)
class Page:
    """`values` holds a (rows, *cells) array per plane: int32 multiples of the step, or float32 if plain."""

    header: Header
    values: tuple[np.ndarray, ...]
    alpha: np.ndarray | None = None
    appearance: Appearance = Appearance()

    def measurements(self, down: slice = slice(None), across: slice = slice(None)) -> list[np.ndarray]:
        """Float32 measurements of each plane in grey levels, optionally of some cells only."""
        planes = zip(self.values, self.header.steps, strict=True)
        return [np.multiply(values[:, down, across], step or 1, dtype=np.float32) for values, step in planes]
