"""A picture made ready for sensing, and the page that its measurements become."""

from collections.abc import Sequence

import numpy as np

from ccs_cli.container.header import Grid, Header, range_fits
from ccs_cli.container.page import Page
from ccs_cli.errors import OptionError
from ccs_cli.images.picture import Picture
from ccs_cli.images.planes import Planes, Range
from ccs_cli.images.ranges import Part


class Source:
    """`planes` is what gets sensed; `page` adds all that is stored beside the measurements."""

    def __init__(self, part: Part, operator: str, grid: Grid) -> None:
        self.picture, self.operator, self.grid = part.picture, operator, grid
        self.planes, self.aside = Planes(part.pixels, part.value_range), part.aside

    @property
    def sample_spacing(self) -> float:
        """The distance between two neighbouring sample values, in grey levels."""
        low, high = self.planes.value_range
        return 255 / (65535 if self.picture.pixels.dtype.kind == "f" else min(max(high - low, 255), 65535))

    def page(self, values: Sequence[np.ndarray], steps: Sequence[float]) -> Page:
        """The page that holds these measurements."""
        height, width = self.picture.pixels.shape[:2]
        rows, noise = tuple(map(len, values)), (0.0,) * len(values)
        samples = self.picture.pixels.dtype.name, self.planes.value_range
        header = Header(height, width, self.operator, rows, tuple(steps), noise, self.grid, *samples)
        return Page(header, tuple(values), self.picture.alpha, self.picture.appearance, aside=self.aside)


def checked_range(value_range: Range, pictures: Sequence[Picture]) -> Range:
    """A user's range as Python numbers, if it fits every page."""
    low, high = (end.item() if isinstance(end, np.generic) else end for end in value_range)
    for dtype in {picture.pixels.dtype.name for picture in pictures}:
        if not (range_fits(dtype, low, high) and low < high):
            raise OptionError(f"value_range must be two rising {dtype} values")
    return low, high
