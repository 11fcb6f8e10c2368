"""Adaptive sensing by real hardware: asking for the measurements of `adaptive` stage by stage."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ccs_cli.codec.encoded import Encoded
from ccs_cli.codec.models import find_sensor
from ccs_cli.container.header import MAX_LEVELS, Header, Origin, Readings, range_fits
from ccs_cli.container.page import Page, Plain
from ccs_cli.container.samples import guess_range
from ccs_cli.entropy.network import Context
from ccs_cli.entropy.predictor import ROWS, STAGES
from ccs_cli.errors import FormatError, OptionError
from ccs_cli.lab.exporting import patterns_at
from ccs_cli.lab.importing import checked_shape
from ccs_cli.operators.lattice import CELL, Lattice, lattice_matrices
from ccs_cli.operators.ratio import DEFAULT_RATIO, Ratio, measurements_at, parse_ratio
from ccs_cli.sensing.adaptive import unrounded_scale
from ccs_cli.sensing.scene import Scene
from ccs_cli.sensing.selection import Choice, WithinBudget, mask_by_policy

_MODEL = "adaptive"


class _Asking(WithinBudget):
    """Has each choice measured before it is looked at."""

    def __init__(self, budget: int, take: Callable[[int, np.ndarray], None]) -> None:
        super().__init__(budget)
        self.take = take

    def choices(self, context: Context, step: float) -> Iterator[Choice]:
        for choice in super().choices(context, step):
            self.take(STAGES[choice.stage].start, choice.taken)
            yield choice


def acquire(
    measure: Callable[[np.ndarray], ArrayLike],
    shape: Sequence[int],
    ratio: Ratio = DEFAULT_RATIO,
    *,
    noise: float = 0.0,
    value_range: tuple[float, float] | None = None,
) -> Encoded:
    """Senses a grey scene of `shape` adaptively: each stage's patterns are chosen from the readings so far.

    `measure` gets signed float32 patterns, (n, height, width), and returns the sum of each times the scene. A large
    stage takes several calls. `noise` is the sigma of those readings, and `value_range` the scene's black and white.
    """
    sides, wanted, sensor = checked_shape(shape), parse_ratio(ratio), find_sensor(_MODEL)
    if not 0 <= noise < np.inf:
        raise OptionError("the noise sigma must be 0 or more")
    if value_range and not (range_fits("float32", *value_range) and value_range[0] < value_range[1]):
        raise OptionError("the scene's range must be two rising 32-bit floats")
    lattice, cells = Lattice(*lattice_matrices()), sensor.grid.cells(*sides)
    y = np.zeros((ROWS, 1, *cells), np.float32)

    def read(places: np.ndarray) -> np.ndarray:
        readings = [np.empty(0)]
        for patterns in patterns_at(lattice, (ROWS, *cells), places, sides):
            readings.append(np.asarray(measure(patterns), np.float64).ravel())
            if len(readings[-1]) != len(patterns) or not np.isfinite(readings[-1]).all():
                raise FormatError(f"measure must return a finite number for each of its {len(patterns)} patterns")
        return np.concatenate(readings)

    means = read(np.arange(math.prod(cells))) / CELL
    low, high = value_range or guess_range(means)
    levels_per_unit = 255 / (high - low)
    y[0] = (CELL * levels_per_unit * (means - (low + high) / 2)).reshape(cells)

    def take(first_row: int, taken: np.ndarray) -> None:
        places = first_row * len(means) + taken
        y.flat[places] = levels_per_unit * read(places)

    policy = _Asking(measurements_at(wanted, y.size), take)
    mask = mask_by_policy(y, unrounded_scale(y, wanted), policy)
    sigma = noise * levels_per_unit
    if max(np.abs(y).max(), sigma) > MAX_LEVELS:
        raise OptionError(f"the readings or their noise are far too large for a scene from {low:g} to {high:g}")
    readings = Readings(Origin.IMPORTED_WITH_RANGE if value_range else Origin.IMPORTED, noise)
    header = Header(*sides, sensor.digest, (1,), (0.0,), (sigma,), sensor.grid, "float32", (low, high))
    return Encoded(
        [Scene(Page(replace(header, readings=readings), Plain(())), lattice).plain(y, mask, policy.threshold)]
    )
