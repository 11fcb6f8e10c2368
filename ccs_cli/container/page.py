"""One page of a .ccs file, once read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ccs_cli.container.by_stages.values import StagedValues
from ccs_cli.container.header import Header
from ccs_cli.images.picture import Appearance, Outline
from ccs_cli.images.ranges import Aside


class Window(NamedTuple):
    """The measurements of one tile and its margin: for each plane, float32 (rows, h, w) in grey levels."""

    header: Header
    ys: list[np.ndarray]
    taken: Sequence[np.ndarray] = ()  # masks of the same shapes, if measurements were chosen


@dataclass(frozen=True, eq=False)
class Page:
    """`values` holds a (rows, *cells) array per plane: int32 multiples of the step, or float32 if plain.

    Where measurements were chosen, a plain page adds the masks `taken`, and a packed one has `staged` instead.
    """

    header: Header
    values: tuple[np.ndarray, ...]
    alpha: np.ndarray | None = None
    appearance: Appearance = field(default_factory=Appearance)
    taken: tuple[np.ndarray, ...] = ()
    staged: StagedValues | None = None
    aside: Aside | None = None

    def measurements(self, down: slice = slice(None), across: slice = slice(None)) -> list[np.ndarray]:
        """Float32 measurements of each plane in grey levels, optionally of some cells only."""
        return self.window(down, across).ys

    def window(self, down: slice = slice(None), across: slice = slice(None)) -> Window:
        """What a decoder needs of some cells."""
        if self.staged:
            return Window(self.header, *self.staged.window(down, across))
        planes = zip(self.values, self.header.steps, strict=True)
        ys = [np.multiply(values[:, down, across], step or 1, dtype=np.float32) for values, step in planes]
        return Window(self.header, ys, [mask[:, down, across] for mask in self.taken])

    def with_values(self, values: Sequence[np.ndarray], steps: Sequence[float]) -> "Page":
        """The same picture with other measurements."""
        header = replace(self.header, rows=tuple(map(len, values)), steps=tuple(steps), selection=None)
        return replace(self, header=header, values=tuple(values), taken=(), staged=None)

    @property
    def outline(self) -> Outline:
        header = self.header
        return Outline(header.height, header.width, header.dtype, self.alpha is not None, self.appearance)
