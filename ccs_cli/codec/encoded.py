"""The contents of a .ccs file, as the API hands them out."""

from collections.abc import Sequence
from fractions import Fraction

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

# A file holds a whole number of measurements, so it falls a little short of the ratio that was
# asked for. `trim` accepts a ratio up to this factor above the file's.
_RATIO_TOLERANCE = 1.001


class Encoded:
    """The measurements of an image, page by page. Methods count pages from 1."""

    def __init__(
        self, pages: Sequence[Page], data: bytes | None = None, whole: "Encoded | None" = None
    ) -> None:
        """`data` is the .ccs file that holds those pages, if the caller has it.

        `whole` is the file that they were split from, if any.
        """
        self.whole = whole
        self.pages = tuple(pages)
        self._data = data

    @property
    def headers(self) -> list[Header]:
        """The header of each page."""
        return [page.header for page in self.pages]

    @property
    def pictures(self) -> list[Page]:
        """The first page of each picture.

        A picture is one page, unless its three channels were sensed apart: then it is three.
        """
        return [page for page in self.pages if page.header.begins_picture]

    def split(self) -> list["Encoded"]:
        """An `Encoded` for each picture."""
        return [Encoded(self.pages[some], whole=self) for some in by_picture(self.headers)]

    def _page(self, number: int) -> Page:
        (index,) = pick_page(len(self.pages), number)
        return self.pages[index]

    @property
    def ratio(self) -> Fraction:
        """Measurements per sample, over all pages."""
        return overall_ratio(self.headers)

    @property
    def sensing(self) -> Sensing:
        """How the measurements were chosen: "fixed", "adaptive" or "every row".

        The last is a whole transform, and not compressed sensing.
        """
        return self.headers[0].sensing

    def measurements(self, page: int = 1) -> list[np.ndarray]:
        """For each plane, a float32 array in grey levels: (rows, cells down, cells across)."""
        return self._page(page).measurements()

    def taken(self, page: int = 1) -> list[np.ndarray]:
        """For each plane, a mask in the shape of its measurements: which of them were taken."""
        planes = self._page(page).window()
        return [np.broadcast_to(taken, values.shape).copy() for values, taken in planes]

    def density(self, page: int = 1) -> np.ndarray:
        """Measurements per sample in each cell: (cells down, cells across).

        If every row was taken, only measurements that are not zero count.
        """
        return self._page(page).density

    def image_format(self, wanted: str | None, view: View = WHOLE) -> str:
        """The format for the decoded image. Raises if the `wanted` one would lose something."""
        return choose_format([outline_in(wanted, page, view) for page in self.pictures], wanted)

    def image_file(
        self, pictures: Sequence[Picture], image_format: str, quality: int | None = None
    ) -> bytes:
        """The image file that holds this file's decoded `pictures`."""
        pairs = zip(self.pictures, pictures, strict=True)
        converted = [picture_in(image_format, page, picture) for page, picture in pairs]
        return write_pictures(converted, image_format, quality)

    def to_bytes(self) -> bytes:
        """The .ccs file."""
        if self._data is None:
            self._data = container.serialise(self.pages)
        return self._data

    def save(self, path: atomic.Target) -> None:
        """Writes the .ccs file to a binary file object, or to a path in place of any file there."""
        atomic.save(path, self.to_bytes())

    def trim(
        self, ratio: Ratio | None = None, *, bpp: float | None = None, size: int | None = None
    ) -> "Encoded":
        """The same image at a lower `ratio`, or within `bpp` or `size` bytes. It never grows."""
        if [ratio, bpp, size].count(None) != 2:
            raise OptionError("trim takes one of --ratio, --bpp and --size")
        rate = make_rate(ratio, bpp=bpp, size=size, pixels=pixel_count(self.headers))
        highest_ratio = max(header.ratio for header in self.headers)
        if rate.ratio and rate.ratio > highest_ratio * _RATIO_TOLERANCE:
            raise ModelError(
                f"the file's ratio is {float(self.ratio):.4g}, "
                f"and trimming cannot raise it to {rate.ratio}"
            )
        if rate.size is not None and len(self.to_bytes()) <= rate.size:
            return self
        # A model whose operator is not part of the format has fixed rows, which can be dropped
        # without the operator. So a file of a user's own weights is trimmed without them.
        model = format_model(self.headers[0])
        trim_pages = find_sensor(model).trim if model else resolve("sensing.fixed:trim_pages")
        trimmed = Encoded(*trim_pages(self.pages, rate))
        # Fewer measurements can take more bytes, if their coder is built for speed and not size.
        return trimmed if len(trimmed.to_bytes()) <= len(self.to_bytes()) else self


def load(file: File, *, page: int | None = None, max_pixels: int = MAX_PIXELS) -> Encoded:
    """Reads and checks a .ccs file, from a path, its bytes or a binary file object."""
    with open_seekable(file, max_pixels) as stream:
        pages = container.parse(stream, max_pixels, page)
        # The bytes of a plain file would double its memory, and one page is not the whole file.
        if page or pages[0].header.plain:
            return Encoded(pages)
        stream.seek(0)
        return Encoded(pages, stream.read())
