"""The contents of a .ccs file."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from ccs_cli import atomic
from ccs_cli.codec.models import find_sensor, format_model
from ccs_cli.codec.table import resolve
from ccs_cli.container import file as container
from ccs_cli.container.header import Header, Sensing, by_picture, overall_ratio, pixel_count
from ccs_cli.container.page import Page
from ccs_cli.container.samples import outline_in, picture_in
from ccs_cli.errors import ModelError, OptionError
from ccs_cli.images.formats.streams import File, open_seekable
from ccs_cli.images.picture import Picture
from ccs_cli.images.view import WHOLE, View
from ccs_cli.images.write import choose_format, write_pictures
from ccs_cli.limits import MAX_PIXELS, pick_page
from ccs_cli.operators.ratio import Ratio
from ccs_cli.sensing.rate import make_rate

_RATIO_TOLERANCE = 1.001  # a file made at a ratio may fall this much short of it


class Encoded:
    """The measurements of an image, page by page."""

    def __init__(self, pages: Sequence[Page], data: bytes | None = None) -> None:
        self.pages, self._data = tuple(pages), data

    @property
    def headers(self) -> list[Header]:
        return [page.header for page in self.pages]

    @property
    def pictures(self) -> list[Page]:
        """The first page of each picture. One whose channels were sensed apart has two more."""
        return [page for page in self.pages if page.header.begins_picture]

    def split(self) -> list["Encoded"]:
        """One for each picture."""
        return [Encoded(self.pages[its_pages]) for its_pages in by_picture(self.headers)]

    def _page(self, number: int) -> Page:
        return self.pages[pick_page(len(self.pages), number)[0]]

    @property
    def ratio(self) -> Fraction:
        return overall_ratio(self.headers)

    @property
    def sensing(self) -> Sensing:
        """One of "fixed", "adaptive" and "every row". The last is a whole transform, not compressed sensing."""
        return self.headers[0].sensing

    def taken(self, page: int = 1) -> list[np.ndarray]:
        """For each plane, a mask of the shape of its measurements: which of them were taken."""
        return [np.broadcast_to(taken, y.shape).copy() for y, taken in self._page(page).window()]

    def density(self, page: int = 1) -> np.ndarray:
        """(h, w): each cell's measurements over its samples. Where every row is taken, the non-zero ones count."""
        return self._page(page).density

    def measurements(self, page: int = 1) -> list[np.ndarray]:
        """A float32 (rows, height, width) array in grey levels for each plane. Pages count from 1."""
        return self._page(page).measurements()

    def image_format(self, wanted: str | None, view: View = WHOLE) -> str:
        """The image format that the pages go to. Raises if the one that is `wanted` would lose something."""
        return choose_format([outline_in(wanted, page, view) for page in self.pictures], wanted)

    def image_file(self, pictures: Sequence[Picture], image_format: str) -> bytes:
        """The decoded `pictures` of the pages, written in that format."""
        return write_pictures(list(map(partial(picture_in, image_format), self.pictures, pictures)), image_format)

    def to_bytes(self) -> bytes:
        if self._data is None:
            self._data = container.serialise(self.pages)
        return self._data

    def save(self, path: atomic.Target) -> None:
        """Writes atomically, and replaces a file that is there. `path` may be a binary file object."""
        atomic.save(path, self.to_bytes())

    def trim(self, ratio: Ratio | None = None, *, bpp: float | None = None, size: int | None = None) -> "Encoded":
        """The same image at a lower `ratio`, or within `bpp` or `size` bytes. The file never grows."""
        if [ratio, bpp, size].count(None) != 2:
            raise OptionError("trim takes one of --ratio, --bpp and --size")
        rate = make_rate(ratio, bpp=bpp, size=size, pixels=pixel_count(self.headers))
        if rate.ratio and rate.ratio > max(header.ratio for header in self.headers) * _RATIO_TOLERANCE:
            raise ModelError(
                f"the file's ratio is {float(self.ratio):.4g}, and trimming cannot raise it to {rate.ratio}"
            )
        if rate.size is not None and len(self.to_bytes()) <= rate.size:
            return self
        # Fixed rows are trimmed without their operator, so files made with a user's own weights need none.
        model = format_model(self.headers[0])
        trimmed = Encoded(
            *(find_sensor(model).trim if model else resolve("sensing.fixed:trim_pages"))(self.pages, rate)
        )
        # Fewer measurements can still take more bytes, if they are coded for speed rather than size.
        return trimmed if len(trimmed.to_bytes()) <= len(self.to_bytes()) else self


def load(file: File, *, page: int | None = None, max_pixels: int = MAX_PIXELS) -> Encoded:
    """Reads and checks a .ccs file, from a path, its bytes or a binary file object."""
    with open_seekable(file, max_pixels) as stream:
        pages = container.parse(stream, max_pixels, page)
        stream.seek(0)
        return Encoded(pages, None if page or pages[0].header.plain else stream.read())
