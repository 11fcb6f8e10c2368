"""The search for the best file within a number of bytes, which every sensor uses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from ccs_cli.container import file as container
from ccs_cli.container.header import pixel_count
from ccs_cli.container.page import ByRows, Page
from ccs_cli.errors import LimitError
from ccs_cli.sensing.rate import as_stored, search_step

# Above this many pixels, a search stops sooner, and leaves more of its budget unused.
_LARGE_IMAGE = 2_000_000
# About the bytes in which a page states the length of its measurements.
_LENGTH_BYTES = 2


class Sensed(NamedTuple):
    """The pages of a file, and its bytes if they had to be made on the way."""

    pages: Sequence[Page]
    data: bytes | None = None


class Candidate(NamedTuple):
    """A file at one setting, which need not have been entropy-coded yet."""

    size: float  # the bytes of its measurements, exact or estimated
    finish: Callable[[], Sensed]  # makes the file, with its bytes


def serialised(pages: Sequence[Page]) -> Sensed:
    """The pages, with the bytes of their file."""
    return Sensed(pages, container.serialise(pages))


def overhead(pages: Sequence[Page]) -> int:
    """The bytes of a file that are not measurements: HDF5, alpha and profiles."""

    def emptied(page: Page) -> Page:
        header = replace(page.header, steps=(1.0,) * len(page.header.rows))
        return replace(page, header=header, values=ByRows(b""))

    return len(container.serialise(list(map(emptied, pages)))) + _LENGTH_BYTES * len(pages)


def is_large(pages: Sequence[Page]) -> bool:
    """Whether another pass over the image would cost more than it is worth."""
    return pixel_count(page.header for page in pages) > _LARGE_IMAGE


def _too_small(budget: int, least: int, pages: Sequence[Page]) -> LimitError:
    """The error for a budget below the `least` bytes that the pages can take."""
    pixels = pixel_count(page.header for page in pages)
    bpp = math.ceil(8e4 * least / pixels) / 1e4  # bits per pixel, rounded up to four decimals
    return LimitError(
        f"{budget} bytes is too few; the minimum for this image is {least} ({bpp} bpp)"
    )


def fit_size(
    candidate_at: Callable[[float], Candidate],
    budget: int,
    room: float,
    start: float,
    bounds: tuple[float, float],
    slack: float,
) -> Sensed:
    """The file of the finest setting that fits `budget` bytes, `room` of them for measurements.

    A setting, such as a step, shrinks the file as it grows. The search goes from `start`, stays
    within `bounds`, and may leave the share `slack` of the room unused. Where an estimate was too
    hopeful, it goes on with that much less room.
    """
    latest: dict[float, Candidate] = {}

    def candidate(setting: float) -> Candidate:
        if setting not in latest:
            latest.clear()  # first, so that two roundings of a large image are never held at once
            latest[setting] = candidate_at(setting)
        return latest[setting]

    coarsest = bounds[1]
    while True:
        setting = search_step(lambda each: candidate(each).size, max(room, 1), start, bounds, slack)
        pages, data = sensed = candidate(setting).finish()
        assert data is not None
        if len(data) <= budget:
            return sensed
        if setting >= coarsest:
            raise _too_small(budget, len(data), pages)
        room = candidate(setting).size - (len(data) - budget)
        start = as_stored(setting) if room >= 1 else coarsest


def fit_file(
    pages_at: Callable[[float], Sequence[Page]],
    budget: int,
    start: float,
    bounds: tuple[float, float],
    slack: float,
) -> Sensed:
    """`fit_size` for pages whose size is known only once they are coded."""
    file_at = cache(lambda setting: serialised(pages_at(setting)))
    fixed_bytes = overhead(file_at(start).pages)

    def candidate_at(setting: float) -> Candidate:
        size = len(file_at(setting).data or b"") - fixed_bytes
        return Candidate(max(size, 1), partial(file_at, setting))

    return fit_size(candidate_at, budget, budget - fixed_bytes, start, bounds, slack)
