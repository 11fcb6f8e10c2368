"""The contract of a decoder, and the linear one. Nothing here imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from ccs_cli.images.planes import to_channels, to_eight_bit
from ccs_cli.operators.base import Operator
from ccs_cli.sensing.sensor import Measurements


class RunOptions(NamedTuple):
    """Where and how to decode. docs/api.md has their meanings."""

    device: str = "auto"
    device_index: int = 0
    fast: bool = False
    bfloat16: bool = True
    passes: int | None = None


# A decoder whose one tile takes long calls this with the share of it that is done.
tile_progress: ContextVar[Callable[[float], None]] = ContextVar("tile_progress", default=lambda done: None)


class TooLargeError(Exception):
    """The device ran out of memory; smaller tiles may fit."""


class Reconstructor(ABC):
    """Turns the measurements of tiles into grey levels. All but the linear one derive from `Estimator`."""

    tile = 512  # the longest side of a tile
    margin = 32  # pixels around a tile that make it agree with the whole image
    batches = False  # whether small tiles are best run together
    mixes_files = False  # whether even those of different files are. A batch can change the last bits of a picture

    def accepts(self, operator: Operator) -> bool:
        """Whether it can decode that operator's measurements."""
        return True

    @abstractmethod
    def levels(self, planes: Sequence[Measurements], eight_bit: bool, consistent: bool) -> np.ndarray:
        """(n, height, width, 1 or 3): uint8 if `eight_bit`, else float32 that is neither clipped nor rounded."""


class Linear(Reconstructor):
    """The initial reconstruction, which invents nothing."""

    def levels(self, planes: Sequence[Measurements], eight_bit: bool, consistent: bool) -> np.ndarray:
        levels = np.stack(to_channels(*(plane.operator.initial(plane.values) for plane in planes)), 3)
        return to_eight_bit(levels) if eight_bit else levels
