"""Adaptive sensing by real hardware: asking for the measurements of `adaptive` stage by stage."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ccs_cli.codec.encoded import Encoded
from ccs_cli.codec.models import find_sensor
from ccs_cli.container.header import MAX_LEVELS, Header
from ccs_cli.container.imported import Origin, Readings
from ccs_cli.container.page import Page, Plain
from ccs_cli.container.samples import guess_range
from ccs_cli.entropy.network import Context
from ccs_cli.entropy.predictor import ROWS, STAGES
from ccs_cli.errors import FormatError, OptionError
from ccs_cli.lab.exporting import patterns_at
from ccs_cli.lab.importing import checked_shape
from ccs_cli.lab.storing import Range, check_range
from ccs_cli.operators.lattice import CELL, full_lattice
from ccs_cli.operators.ratio import DEFAULT_RATIO, Ratio, measurements_at, parse_ratio
from ccs_cli.sensing.adaptive import guess_threshold
from ccs_cli.sensing.scene import Scene
from ccs_cli.sensing.selection import Choice, WithinBudget, mask_by_policy


class _Measuring(WithinBudget):
    """The adaptive policy, with each of its choices measured before it looks at the result.

    `measure` gets the stage's first row, and the flat places that were chosen in that stage.
    """

    def __init__(self, budget: int, measure: Callable[[int, np.ndarray], None]) -> None:
        super().__init__(budget)
        self.measure = measure

    def choices(self, context: Context, step: float) -> Iterator[Choice]:
        for choice in super().choices(context, step):
            self.measure(STAGES[choice.stage].start, choice.taken)
            yield choice


def acquire(
    measure: Callable[[np.ndarray], ArrayLike],
    shape: Sequence[int],
    ratio: Ratio = DEFAULT_RATIO,
    *,
    noise: float = 0.0,
    value_range: Range | None = None,
) -> Encoded:
    """Senses a grey scene of `shape` adaptively: each stage is chosen from the readings so far.

    `measure` gets signed float32 patterns, (n, height, width), and returns the sum of each times
    the scene. A large stage takes several calls. `noise` is the sigma of those readings, and
    `value_range` the scene's black and white.
    """
    sides, wanted = checked_shape(shape), parse_ratio(ratio)
    sensor = find_sensor("adaptive")
    if not 0 <= noise < np.inf:
        raise OptionError("the noise sigma must be 0 or more")
    if value_range:
        check_range(*value_range)
    lattice, cells = full_lattice(), sensor.grid.cells(*sides)
    y = np.zeros((ROWS, 1, *cells), np.float32)  # in centred grey levels

    def read(places: np.ndarray) -> np.ndarray:
        readings = [np.empty(0)]
        for patterns in patterns_at(lattice, (ROWS, *cells), places, sides):
            readings.append(np.asarray(measure(patterns), np.float64).ravel())
            if len(readings[-1]) != len(patterns) or not np.isfinite(readings[-1]).all():
                wanted_back = f"a finite number for each of {len(patterns)} patterns"
                raise FormatError(f"measure must return {wanted_back}")
        return np.concatenate(readings)

    # Row 0 gives each cell's mean. Means show little of a scene's contrast, so black is put at 0.
    means = read(np.arange(math.prod(cells))) / CELL
    low, high = value_range or guess_range(np.append(means, 0))
    levels_per_unit = 255 / (high - low)
    y[0] = (CELL * levels_per_unit * (means - (low + high) / 2)).reshape(cells)

    def measure_stage(first_row: int, taken: np.ndarray) -> None:
        places = first_row * len(means) + taken
        y.flat[places] = levels_per_unit * read(places)

    policy = _Measuring(measurements_at(wanted, y.size), measure_stage)
    mask = mask_by_policy(y, guess_threshold(y, wanted), policy)
    gain = 1.0
    if not value_range:  # the linear image tells the range far better than the means did
        middle = (low + high) / 2
        low, high = guess_range(middle + lattice.adjoint(y[:, 0]).astype(float) / levels_per_unit)
        y[0] += CELL * levels_per_unit * (middle - (low + high) / 2)
        gain = 255 / (high - low) / levels_per_unit
    y, sigma = np.float32(gain) * y, gain * levels_per_unit * noise
    if max(np.abs(y).max(), sigma) > MAX_LEVELS:
        scene = f"a scene from {low:g} to {high:g}"
        raise OptionError(f"the readings or their noise are far too large for {scene}")
    readings = Readings(Origin.IMPORTED_WITH_RANGE if value_range else Origin.IMPORTED, noise)
    header = Header(*sides, sensor.digest, (1,), (0.0,), (sigma,), sensor.grid, "float32")
    blank = Page(replace(header, value_range=(low, high), readings=readings), Plain(()))
    return Encoded([Scene(blank, lattice).plain(y, mask, gain * policy.threshold)])
