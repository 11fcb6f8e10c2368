"""What a kind of fixed sensing tells the fixed sensor: its operator at each ratio and size."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.container.header import Grid, Header, MatrixNote
from ccs_cli.errors import FormatError, ModelError, OptionError
from ccs_cli.images.planes import Planes, in_cells, tiles
from ccs_cli.operators.arrays import Sides
from ccs_cli.operators.ratio import DEFAULT_RATIO, share_rows

# The side in pixels of the tiles in which an image is sensed: small enough for the CPU's cache.
_TILE = 448


class SensedPlanes(NamedTuple):
    """The measurements of an image."""

    ys: list[np.ndarray]  # for each plane, float32 (rows, h, w) in grey levels
    # The mean squared error of each plane's linear image, if sensing found it on the way.
    linear_errors: list[float] | None = None


class Kept(NamedTuple):
    """The measurements that a page keeps at a lower ratio."""

    rows: Sequence[slice | np.ndarray]  # for each plane, an index into its rows
    shares: tuple[int, ...] = ()  # for the new header


def header_mismatch() -> FormatError:
    """The error for a page that the operator which it names cannot have sensed."""
    return FormatError("the header's rows or grid do not fit its sensing operator")


class RateRules:
    """How fixed measurements are rounded and trimmed. A page's header is all that this needs.

    These defaults serve any operator, so files are trimmed without its weights or its matrix.
    """

    # The default step makes step² × ratio this share of the linear image's mean squared error.
    # Rounding then costs about 0.1 dB.
    rounding_share = 0.11
    # If set, a size in bytes is met at the ratio that gives each measurement this many bits.
    bits_per_measurement: float | None = None

    def flat_gain(self, header: Header) -> float:
        """What the row that measures brightness gives for a flat scene of 1 grey level."""
        return math.sqrt(header.grid.cell_area(header.height, header.width))

    def segments(self, header: Header) -> np.ndarray | None:
        """The lengths of runs of measurements that are alike in size, for the entropy coder.

        None leaves the choice to the coder.
        """
        return None

    def kept_at(self, header: Header, ratio: Fraction) -> Kept:
        """Which of a page's measurements a lower ratio would have taken."""
        if not header.grid.ordered:
            raise ModelError(
                "this file's rows have no order, so it has no lower ratio; "
                "trim it with --bpp or --size"
            )
        return Kept([slice(rows) for rows in share_rows(ratio, len(header.rows))])


class Family(RateRules, ABC):
    """One kind of fixed sensing, with an operator for each ratio and each size of image.

    A `GridOperator`, a `Matrix`, named `Patterns` and the `GlobalGSM` are families.
    """

    grid: Grid
    margin = 0  # how many pixels around its block a measurement sees, in whole blocks

    @abstractmethod
    def operators(self, ratio: Fraction | None, shape: Sides, planes: int) -> Sequence[Any]:
        """The operator of each plane of an image of `shape`. With no ratio, each has all rows."""

    @abstractmethod
    def operator_of(self, header: Header, plane: int) -> Any:
        """The operator that sensed a plane of a page. Raises FormatError if none here can have."""

    @property
    def default_ratio(self) -> Fraction | None:
        """The ratio if the user names none. None takes all rows."""
        return DEFAULT_RATIO if self.grid.ordered else None

    @property
    def own_ratio(self) -> Fraction | None:
        """The ratio of a matrix, which has only one. None for other families."""
        return None

    def note(self, with_scales: bool = True) -> MatrixNote | None:
        """What a file needs, beside the digest, to find the operator again."""
        return None

    def cell_patterns(self, ratio: Fraction | None) -> np.ndarray:
        """What each measurement of a cell sees, (rows, height, width)."""
        raise OptionError(
            "this model's patterns are not the same in every cell, so they cannot be listed"
        )

    def sense_image(self, operators: Sequence[Any], planes: Planes) -> SensedPlanes:
        """Senses each plane with its `GridOperator`, tile by tile."""
        shape = planes.pixels.shape[0], planes.pixels.shape[1]
        block = self.grid.block
        tall, wide = self.grid.cell_shape(*shape)
        ys = [np.empty((each.rows, *self.grid.cells(*shape)), np.float32) for each in operators]
        for down, across in tiles(*shape, block, max(_TILE, tall, wide), self.margin):
            cells = in_cells(down.core, tall), in_cells(across.core, wide)
            windows = planes.window(down.window, across.window, block)
            for y, operator, window in zip(ys, operators, windows, strict=True):
                y[:, *cells] = operator.sense_core(window, down, across)
        return SensedPlanes(ys)
