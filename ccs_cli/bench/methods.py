"""The one interface behind which `bench` and `compare` see every method."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np

if TYPE_CHECKING:
    from ccs_cli.operators.matrix import Matrix
    from ccs_cli.operators.transform import Patterns

_Value = TypeVar("_Value")
# "every row" is a transform codec and "none" an ordinary one; neither is compressed sensing.
MethodSensing = Literal["fixed", "adaptive", "every row", "none"]


@dataclass(frozen=True, eq=False)
class Task:
    """One image to sense and reconstruct, at a `ratio`, within `bpp` or at a `quality`; the others are None."""

    image: np.ndarray  # (H, W) or (H, W, 3) grey levels from 0 to 255, uint8 or float32
    ratio: Fraction | None = None
    bpp: float | None = None
    step: float | None = None
    noise: float = 0.0
    seed: int = 0
    device: str = "auto"
    as_file: bool = False  # round at the default step even though none is given
    payload_only: bool = False  # leave HDF5's own bytes out of all sizes
    quality: int | None = None
    studio_range: bool = False  # the image is luma from 16 to 235, as under the paper protocol
    matrix: "Matrix | Patterns | None" = None  # the matrix to sense with, if the run has one
    tune: str | None = None  # "eye" or "psnr", if the user asked for one

    @property
    def pixels(self) -> int:
        return self.image.shape[0] * self.image.shape[1]

    @property
    def target(self) -> str | None:
        """The rate that is asked for, as tables name it."""
        if self.bpp:
            return f"{self.bpp:g} bpp"
        if self.quality:
            return f"quality {self.quality}"
        return str(self.ratio) if self.ratio else None


@dataclass(frozen=True, eq=False)
class Outcome:
    """A reconstruction in grey levels, and whatever else the method knows."""

    image: np.ndarray
    ratio: Fraction | float | None = None
    size: int | None = None
    encode_seconds: float | None = None
    decode_seconds: float | None = None
    parameters: int | None = None
    multiply_adds: int | None = None  # per pixel of a grey plane
    weights: str | None = None
    # A codec with whole-number settings cannot hit a size: the size wanted, and its next setting up.
    above: "tuple[int, Outcome] | None" = None
    sensing: MethodSensing | None = None
    density: np.ndarray | None = None  # (h, w): the share of its rows that each cell took, from 0 to 1
    cell: int | None = None  # the side of those cells in pixels; None if they divide the image evenly
    sized_by: str | None = None  # the method whose file set the size
    took_matrix: bool = False  # whether it sensed with the task's matrix
    tune: str | None = None  # "eye" or "psnr": what it spent its bytes on


Method = Callable[[Task], Outcome]


def timed(work: Callable[[], _Value]) -> tuple[_Value, float]:
    """The result and its seconds. Work that returns its result to the host is synchronised by that."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start
