"""The guarantee: a decoder may invent what was not measured, but never contradict what was.

It takes two steps, and docs/codec.md states its limits.

1. Each cell gets a *failure score*. Above 1, the linear image is likely to be better there than
   the decoder's estimate, and the cell fades into it.
2. The least change to the plane brings every measurement back into its interval.

The *excess* is the part of a residual that lies outside those intervals.
"""

from collections.abc import Sequence
from functools import cache, reduce
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.operators.arrays import padded, rows_first, rows_last, times
from ccs_cli.operators.lattice import CELL, full_lattice
from ccs_cli.operators.mixing import BANDS
from ccs_cli.sensing.sensor import Measurements

# The lattice's bands whose power is watched. The rows before them are too coarse.
_WATCHED_BANDS = BANDS[3:]
# Those of the bands that are watched in chroma. In coarser ones, even photos have a flat spectrum.
_CHROMA_BANDS = slice(3, None)

# A failure score is a quantity divided by its limit. The limits and the two floors were chosen on
# synthetic patterns and on training photos.
# A band's power over that of all rows before it. In photos power falls, and networks rely on that.
_MAX_RISE = 2.5
# The same for chroma, which counts as a pattern even if its power merely fails to fall.
_MAX_CHROMA_RISE = 0.6
# The energy of the excess, over that of the linear image's expected error.
_MAX_EXCESS = 0.04
# The energy that a decoder puts into rows that were not taken, over the same.
_MAX_INVENTED = 0.5
# The energy that a pattern's chroma borrows from luma, over the same.
_MAX_BORROWED = 0.03
# Where the linear image's error is not known: the power of the excess, over the cell's variance.
_MAX_EXCESS_OVER_CONTRAST = 0.5
_POWER_FLOOR = 0.3  # grey levels², added to powers so that a flat cell does not fail
_CONTRAST_FLOOR = 100.0  # grey levels², added to a cell's variance for the same reason


@cache
@torch.inference_mode(False)
def _band_averages(rows: int, device: torch.device) -> Tensor:
    """A matrix (rows, 2 × bands) that averages each band, and then the rows before each band.

    Row 0 is a cell's brightness, and is left out.
    """
    row = torch.arange(rows)
    bands = [band for band in _WATCHED_BANDS if band.start < rows]
    within = [(row >= band.start) & (row < band.stop) for band in bands]
    before = [(row >= 1) & (row < band.start) for band in bands]
    members = torch.stack(within + before, 1)
    return (members / members.sum(0)).to(device)


def _local_mean(cells: Tensor) -> Tensor:
    """Averages each cell with its eight neighbours."""
    return F.avg_pool2d(cells, 3, 1, 1, count_include_pad=False)


def _local_energy(measurements: Tensor) -> Tensor:
    """The sum of squares in each cell, averaged with its neighbours: (n, 1, h, w)."""
    return _local_mean(torch.linalg.vector_norm(measurements, dim=1, keepdim=True).square())


def _band_rises(coefficients: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each band's power over that of the rows before it, and the last band's power.

    `coefficients` go from coarse to fine, and have errors of that `variance`.
    """
    averages = _band_averages(coefficients.shape[1], coefficients.device)
    powers = rows_first(times(rows_last(coefficients).square(), averages))
    in_band, before_band = _local_mean(powers).chunk(2, 1)
    return in_band / (before_band + variance / 4 + _POWER_FLOOR), in_band[:, -1:]


def _ordered_scores(residual: Tensor, measured: Measurements, is_chroma: bool) -> Tensor:
    """The failure scores, (n, 1, h, w), for an operator whose rows go from coarse to fine."""
    variance = (measured.step * measured.cell_factors) ** 2 / 12 + measured.noise**2
    rises, last_band = _band_rises(measured.values, variance)
    # A row that was not taken is about as large as the last band, or as the adaptive threshold.
    unmeasured_power = torch.where(measured.fixed_rows > 0, last_band, measured.threshold**2)
    linear_error = CELL**2 * (variance + unmeasured_power + _POWER_FLOOR)
    contradiction = _local_energy(measured.excess(residual)) / (_MAX_EXCESS * linear_error)
    if is_chroma:
        borrowing = _local_energy(residual) / (_MAX_BORROWED * linear_error)
        pattern = rises[:, _CHROMA_BANDS].amax(1, keepdim=True) / _MAX_CHROMA_RISE
        return contradiction.maximum(torch.minimum(borrowing, pattern))
    scores = contradiction.maximum(rises.amax(1, keepdim=True) / _MAX_RISE)
    if not measured.threshold.any():
        return scores
    # Adaptive sensing left rows out because it expected them to be small.
    invention = _local_energy(residual * ~measured.taken) / (_MAX_INVENTED * linear_error)
    return scores.maximum(invention)


def _unordered_scores(excess: Tensor, measured: Measurements, find_patterns: bool) -> list[Tensor]:
    """Maps of failure scores for any other operator with cells. They may differ in size.

    Its rows show no spectrum, so the lattice's coefficients of the linear image stand in. With
    `find_patterns`, a second map marks fine patterns, whose power rises with frequency.
    """
    excess_energy = _local_energy(excess)
    limit = _MAX_EXCESS_OVER_CONTRAST * excess.shape[1]
    if not find_patterns and (excess_energy < limit * _CONTRAST_FLOOR).all():
        return []
    # Patterns of 0 and 1 magnify even a slight error in brightness. So the excess counts for no
    # more than the change to the plane that would remove it.
    change = measured.operator.correction(excess)[:, None]
    down, across = excess.shape[2:]
    cell_pixels = change[0].numel() / (down * across)
    change_energy = cell_pixels * F.adaptive_avg_pool2d(change.square(), (down, across))
    excess_energy = excess_energy.minimum(_local_mean(change_energy))
    linear = measured.operator.initial(measured.values)
    coefficients = full_lattice().sense(padded(linear, CELL, "replicate"))
    contrast = F.interpolate(_local_energy(coefficients[:, 1:]) / CELL**2, excess.shape[2:])
    contradiction = excess_energy / (limit * (contrast + _CONTRAST_FLOOR + measured.sigma**2))
    if not find_patterns:
        return [contradiction]
    rises, _ = _band_rises(coefficients, measured.sigma**2)
    return [contradiction, rises.amax(1, keepdim=True) / _MAX_RISE]


def _failure_scores(
    residual: Tensor, measured: Measurements, is_chroma: bool, spoils_patterns: bool
) -> list[Tensor]:
    """Maps of one plane's failure scores, each (n, 1, h, w). There may be none."""
    operator: Any = measured.operator
    if not operator.on_grid:  # a measurement of the whole scene has no place in the plane
        return []
    # Chroma is judged by itself only if adaptive sensing took all its rows. Else luma tells more.
    if is_chroma and (measured.fixed_rows + measured.threshold).any():
        return []
    is_ordered = operator.grid.ordered
    if spoils_patterns and is_ordered and operator.rows > _WATCHED_BANDS[0].start:
        return [_ordered_scores(residual, measured, is_chroma)]
    find_patterns = spoils_patterns and not is_ordered
    return _unordered_scores(measured.excess(residual), measured, find_patterns)


def _linear_share(scores: Tensor, size: torch.Size) -> Tensor:
    """The weight of the linear image in each pixel, (n, H, W).

    As a cell's score goes from 1 to 2 the cell fades into it, and from 2 to 3 its neighbours do.
    """
    worst_neighbour = F.max_pool2d(scores, 3, 1, 1)
    share = torch.maximum(scores - 1, worst_neighbour - 2).clamp(0, 1)
    return F.interpolate(share, size, mode="bilinear")[:, 0]


def _residual(estimate: Tensor, measured: Measurements) -> Tensor:
    return measured.values - measured.operator.sense(estimate)


def make_consistent(
    estimates: Sequence[Tensor], planes: Sequence[Measurements], spoils_patterns: bool
) -> list[Tensor]:
    """Changes the estimates of Y, or of Y, Cb and Cr, each (n, H, W), to agree with `planes`.

    Where luma failed, all planes become linear, because networks derive chroma from luma. Where
    a chroma plane failed, both chroma planes do.
    """
    size = estimates[0].shape[1:]
    residuals = list(map(_residual, estimates, planes))
    shares = []
    for index, (residual, plane) in enumerate(zip(residuals, planes, strict=True)):
        maps = _failure_scores(residual, plane, index > 0, spoils_patterns)
        shares.append([_linear_share(scores, size) for scores in maps if (scores > 1).any()])

    consistent = []
    for index, plane in enumerate(planes):
        estimate, residual = estimates[index], residuals[index]
        own_shares = list(chain(*shares)) if index > 0 else shares[0]
        if own_shares:
            linear = plane.operator.initial(plane.values)
            estimate = torch.lerp(estimate, linear, reduce(torch.maximum, own_shares))
            residual = _residual(estimate, plane)
        if plane.excess(residual).any():
            estimate = estimate + plane.operator.correction(residual, plane.excess)
        consistent.append(estimate)
    return consistent
