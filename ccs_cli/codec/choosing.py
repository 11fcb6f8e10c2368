"""Settling what `import` could only estimate, before a scene is decoded.

That is the noise, the working range and the decoder. decoders/choice.py chooses them by held-out
readings, on a part of one page. Its choice is then applied to all pages.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ccs_cli.codec.models import load_reconstructor
from ccs_cli.codec.tiling import OUT_OF_MEMORY
from ccs_cli.container.header import Header
from ccs_cli.container.imported import Origin
from ccs_cli.container.page import Page
from ccs_cli.decoders.base import NoiseKnowledge, Reconstructor, RunOptions, TooLargeError
from ccs_cli.errors import CcsError
from ccs_cli.images.planes import Span
from ccs_cli.sensing.sensor import Sensor

# Pixels a side. Of a larger scene in blocks, a part of this size is enough to choose by.
_PART_SIDE = 256
# The solver that takes over from the general decoder where it predicts held-out readings better.
_RIVAL = "tv"


class Settings(NamedTuple):
    """How to decode the pages of one file."""

    sensor: Sensor
    reconstructor: Reconstructor
    gain: float = 1.0  # the working range is narrower than the header's by this factor
    noise: float | None = None  # a sigma in the scene's units, in place of the header's
    notice: str = ""  # tells the user of a noise or a decoder that held-out readings chose

    def applied_to(self, page: Page) -> Page:
        """The same scene, with the chosen noise and in the chosen range."""
        header = page.header
        if self.noise is not None:
            header = replace(header, noise=(self.noise / units_per_level(header),))
        if self.gain == 1:
            return replace(page, header=header)
        # The new page is not rounded, so any rounding counts as noise.
        sigma = math.hypot(header.noise[0], header.steps[0] / 12**0.5)
        low, high = header.value_range
        middle = (low + high) / 2
        reach = (high - middle) / self.gain
        value_range = middle - reach, middle + reach
        header = replace(header, noise=(self.gain * sigma,), value_range=value_range)
        (y,) = page.measurements()
        return replace(page, header=header).with_planes([self.gain * y], [0.0])


def units_per_level(header: Header) -> float:
    """The size of one grey level, in the units of the page's samples."""
    low, high = header.value_range
    return (high - low) / 255


def _energy_by_cell(page: Page) -> np.ndarray:
    """The energy of each cell's measurements of luma, in the scene's units: (h, w)."""
    return np.square(page.measurements()[0] * units_per_level(page.header)).sum(0)


def _busiest_part(page: Page) -> tuple[Span, Span]:
    """The window of whole cells that holds the most energy, down and across."""
    header = page.header
    energy = _energy_by_cell(page)
    cell_shape = header.grid.cell_shape(header.height, header.width)
    counts = np.clip(_PART_SIDE // np.array(cell_shape), 1, energy.shape)
    totals = sliding_window_view(energy, counts).sum((2, 3))
    corner = np.unravel_index(totals.argmax(), totals.shape)
    starts, stops = np.multiply([corner, corner + counts], cell_shape).tolist()
    down, across = map(slice, starts, stops)
    return Span(down, down), Span(across, across)


def choose_settings(
    pages: Sequence[Page],
    sensor: Sensor,
    reconstructor: Reconstructor,
    options: RunOptions,
    is_decoder_named: bool,
    is_noise_stated: bool,
) -> Settings:
    """Chooses once for all frames of an imported file, on the one with the most energy.

    `is_decoder_named` is true if the user gave a model or a method, and `is_noise_stated` if the
    pages hold a noise that was given at decoding. With `options.fast`, no other range or decoder
    is tried. With `options.passes`, no other decoder is.
    """
    readings = pages[0].header.readings
    if not (readings and reconstructor.predicts):
        return Settings(sensor, reconstructor)
    knowledge = NoiseKnowledge.STATED
    if readings.is_estimate and not is_noise_stated:
        knowledge = NoiseKnowledge.MEASURED if readings.is_measured else NoiseKnowledge.GUESSED
    may_rescale = readings.origin == Origin.IMPORTED and not options.fast
    has_rival = pages[0].header.matrix and not (is_decoder_named or options.fast or options.passes)
    if knowledge is NoiseKnowledge.STATED and not (may_rescale or has_rival):
        return Settings(sensor, reconstructor)

    from ccs_cli.decoders.choice import choose
    from ccs_cli.decoders.estimator import Estimator

    page = max(pages, key=lambda each: _energy_by_cell(each).sum())
    luma, *_ = sensor.measurements(page, *_busiest_part(page))
    rival = load_reconstructor(_RIVAL, options) if has_rival else None
    decoders = cast(tuple[Estimator, Estimator | None], (reconstructor, rival))
    try:
        choice = choose(luma, *decoders, knowledge, may_rescale)
    except TooLargeError as error:
        raise CcsError(OUT_OF_MEMORY) from error
    is_kept = knowledge is NoiseKnowledge.STATED or choice.noise == luma.noise.item()
    noise = None if is_kept else choice.noise * units_per_level(page.header)
    chosen = [] if choice.decoder is reconstructor else [f"--method {_RIVAL}"]
    if not is_kept and page.header.readings and page.header.noise[0]:
        in_readings = page.header.readings.noise * choice.noise / page.header.noise[0]
        chosen.append(f"noise of sigma {in_readings:.3g}" if in_readings else "no noise")
    notice = f"held-out readings chose {', and '.join(chosen)}" if chosen else ""
    return Settings(sensor, choice.decoder, choice.gain, noise, notice)
