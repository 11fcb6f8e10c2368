"""The contract of a decoder, and the linear decoder. Nothing here imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import NamedTuple

import numpy as np

from ccs_cli.errors import OptionError
from ccs_cli.images.planes import to_channels, to_eight_bit
from ccs_cli.operators.base import Operator
from ccs_cli.sensing.sensor import Measurements

# Passes of the general decoder. A limit of our choice, far above the default of 3.
_MAX_PASSES = 20


class RunOptions(NamedTuple):
    """Where and how a decoder runs."""

    device: str = "auto"  # or cpu, cuda or mps
    device_index: int = 0  # which of the usable GPUs
    fast: bool = False  # whether a network stops at its early exit
    bfloat16: bool = True  # whether a network may use bfloat16, where the hardware has it
    passes: int | None = None  # of the general decoder; None for its default
    best: bool = False  # whether the general decoder goes on to learn from the picture

    def check(self, initial: bool = False, is_solver: bool = False) -> None:
        """Raises unless the options go with each other, and with such a decoder."""
        is_quick = initial or self.fast
        if self.passes is not None and (is_quick or not 1 <= self.passes <= _MAX_PASSES):
            raise OptionError(
                f"--passes is from 1 to {_MAX_PASSES}, and goes with neither --initial nor --fast"
            )
        if self.best and (is_quick or is_solver):
            raise OptionError("--best goes with neither --initial, --fast nor a solver")


class NoiseKnowledge(Enum):
    """How far to trust the noise that comes with a scene's measurements."""

    STATED = "it is obeyed"
    MEASURED = "it is an upper bound, and is kept unless a lower one is clearly better"
    GUESSED = "it only limits the search, if it is not 0"


# Holds the function to which a slow decoder reports how much of its tile is done, from 0 to 1.
tile_progress: ContextVar[Callable[[float], None]] = ContextVar(
    "tile_progress", default=lambda done: None
)


@contextmanager
def silent_progress() -> Iterator[None]:
    """Within it, decoders report no progress. That is for runs that are a step of a longer task."""
    token = tile_progress.set(lambda done: None)
    try:
        yield
    finally:
        tile_progress.reset(token)


class TooLargeError(Exception):
    """The device ran out of memory. Smaller tiles may fit."""


class Reconstructor(ABC):
    """Turns the measurements of tiles into grey levels.

    All reconstructors but the linear one derive from `Estimator`.
    """

    is_linear = False  # whether it gives only the initial reconstruction, which takes little time
    tile = 512  # pixels: the longest side of a tile
    margin = 32  # pixels decoded around a tile, so that it comes out as in the whole image
    predicts = False  # whether it can predict held-out readings, and so be tried on them
    batches = False  # whether small tiles are quicker when they run as one batch
    # Whether a batch may hold tiles of different files. That can change a picture's last bits.
    mixes_files = False

    def accepts(self, operator: Operator) -> bool:
        """Says whether it can decode the measurements of `operator`."""
        return True

    @abstractmethod
    def levels(
        self, planes: Sequence[Measurements], eight_bit: bool, consistent: bool
    ) -> np.ndarray:
        """Decodes n tiles from their Y, or their Y, Cb and Cr, to (n, height, width, 1 or 3).

        The result is uint8 if `eight_bit`, and else float32 that is neither clipped nor rounded.
        With `consistent`, the guarantee holds it to the measurements.
        """


class Linear(Reconstructor):
    """The initial reconstruction, which invents nothing."""

    is_linear = True

    def levels(
        self, planes: Sequence[Measurements], eight_bit: bool, consistent: bool
    ) -> np.ndarray:
        initial = [plane.operator.initial(plane.values) for plane in planes]
        levels = np.stack(to_channels(*initial), 3)
        return to_eight_bit(levels) if eight_bit else levels
