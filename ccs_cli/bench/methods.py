"""The one interface through which `bench` and `compare` see every method: a Task to an Outcome."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

_Value = TypeVar("_Value")
# "every row" is a transform codec and "none" an ordinary one; neither is compressed sensing.
MethodSensing = Literal["fixed", "adaptive", "every row", "none"]
# Is told what is being done, and the share of the work that is finished, from 0 to 1.
Progress = Callable[[str, float], None]


@dataclass(frozen=True, eq=False)
class Task:
    """One image to sense and reconstruct. Only one of `ratio`, `bpp` and `quality` is set."""

    image: np.ndarray  # (H, W) or (H, W, 3) grey levels from 0 to 255, uint8 or float32
    ratio: Fraction | None = None
    bpp: float | None = None  # the size allowed for the file, in bits per pixel
    step: float | None = None  # the quantisation step, in grey levels
    noise: float = 0.0  # sigma of the noise to add, in grey levels on rows of unit length
    seed: int = 0
    device: str = "auto"
    as_file: bool = False  # if no step is given, round at the default step
    payload_only: bool = False  # leave HDF5's own bytes out of all sizes
    quality: int | None = None  # from 1 to 100
    studio_range: bool = False  # the image is luma from 16 to 235, as under the paper protocol
    matrix: Any = None  # what `sensing_matrix` returns, if the run prescribes the patterns
    tune: str | None = None  # "eye" or "psnr", if the user asked for one
    path: Path | None = None  # the image's file, if it belongs to a data set

    @property
    def pixels(self) -> int:
        return self.image.shape[0] * self.image.shape[1]

    @property
    def target(self) -> str | None:
        """The rate that is asked for, as tables name it: "1/16", "0.5 bpp" or "quality 75"."""
        if self.bpp:
            return f"{self.bpp:g} bpp"
        if self.quality:
            return f"quality {self.quality}"
        return str(self.ratio) if self.ratio else None


@dataclass(frozen=True, eq=False)
class Outcome:
    """A reconstruction in grey levels, and whatever else the method can tell about it."""

    image: np.ndarray
    ratio: Fraction | float | None = None  # the ratio that it really took
    size: int | None = None  # of its file, in bytes
    encode_seconds: float | None = None
    decode_seconds: float | None = None
    parameters: int | None = None
    multiply_adds: int | None = None  # per pixel of a grey plane
    weights: str | None = None  # a checksum or a name that identifies them
    # For a codec that cannot hit a size: the bytes wanted, and its outcome at the next setting up.
    above: "tuple[int, Outcome] | None" = None
    sensing: MethodSensing | None = None
    density: np.ndarray | None = None  # (h, w): the share of its rows that each cell took
    cell: int | None = None  # the side of those cells in pixels; None if they divide the image
    sized_by: str | None = None  # the method whose file set the size
    took_matrix: bool = False  # whether it sensed with the task's matrix
    tune: str | None = None  # "eye" or "psnr": what it spent its bytes on
    padding: str | None = None  # in words, how the image was extended to whole blocks
    corrections: tuple[str, ...] = ()  # in words, all that was done to the method's own answer


Method = Callable[[Task], Outcome]


def no_progress(label: str, done: float) -> None:
    """A Progress that shows nothing."""


def timed(work: Callable[[], _Value]) -> tuple[_Value, float]:
    """The result of `work`, and its seconds. GPU work must copy its result back to be counted."""
    start = time.perf_counter()
    result = work()
    return result, time.perf_counter() - start
