"""The guarantee: a decoder may invent what was not measured, but never contradict what was.

docs/codec.md states it, with its limits. The constants were chosen on synthetic patterns and on training photos.
"""

from collections.abc import Sequence
from functools import cache, reduce
from itertools import chain, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.operators.arrays import rows_first, rows_last, times
from ccs_cli.operators.base import GridOperator
from ccs_cli.operators.lattice import CELL, Lattice, lattice_matrices
from ccs_cli.sensing.sensor import Measurements

_BANDS = 6, 11, 19, 30, 43, 60, 81, 106, 135, 170, 211, 256  # the edges of bands of ordered rows
_MOST_RISE = 2.5  # of a band's power over that of all rows before it. In a photo it falls; networks ruin the rest
_MOST_INVENTED = 0.5  # of the energy that is put into what was not taken, over that of the linear image's error
# Chroma whose power hardly falls is no photo's. It may take this much from luma, by the same measure.
_FLAT_SPECTRUM, _MOST_BORROWED = 0.6, 0.03
_FINE_BANDS = slice(3, None)  # in the coarser ones, the chroma of photos is often flat too
_MOST_EXCESS = 0.04  # of a cell's energy outside the intervals, likewise
_MOST_OVER_CONTRAST = 0.5  # the same over the cell's own energy, where that error is not known
_LEAST_POWER, _USUAL_CONTRAST = 0.3, 100.0  # grey levels²


def _around(cells: Tensor) -> Tensor:
    """The mean of each cell and its eight neighbours."""
    return F.avg_pool2d(cells, 3, 1, 1, count_include_pad=False)


@cache
def _band_means(rows: int) -> np.ndarray:
    """(rows, 2 × bands): the weights of each band's mean, then those of the mean of all before it but row 0."""
    row = np.arange(rows)
    edges = [(first, last) for first, last in pairwise(_BANDS) if first < rows]
    members = [(row >= first) & (row < last) for first, last in edges]
    members += [(row >= 1) & (row < first) for first, _ in edges]
    return np.stack([member / member.sum() for member in members], 1).astype(np.float32)


def _rises(rows: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Around each cell: how far the power of ordered rows rises in each band, and the power of the last band."""
    powers = rows_first(times(rows_last(rows).square(), _band_means(rows.shape[1])))
    band, before = _around(powers).chunk(2, 1)
    return band / (before + variance / 4 + _LEAST_POWER), band[:, -1:]


def _steepest(rises: Tensor) -> Tensor:
    return rises.amax(1, keepdim=True)


def _energy(measurements: Tensor) -> Tensor:
    """Of each cell, averaged with its neighbours."""
    return _around(torch.linalg.vector_norm(measurements, dim=1, keepdim=True).square())


def _linear_spectrum(measured: Measurements) -> Tensor:
    """The linear image in ordered rows, for an operator whose own have no order."""
    linear = measured.operator.initial(measured.values)
    below, beside = (-side % CELL for side in linear.shape[1:])
    return Lattice(*lattice_matrices()).sense(F.pad(linear, (0, beside, 0, below), mode="replicate"))


def _failures_of_ordered(residual: Tensor, measured: Measurements, is_chroma: bool) -> Tensor:
    """(n, 1, h, w): above 1 where the linear image is likely to be the better one."""
    variance = (measured.step * measured.cell_factors) ** 2 / 12 + measured.noise**2
    rises, last_band = _rises(measured.values, variance)
    unmeasured = torch.where(measured.fixed_rows > 0, last_band, measured.threshold**2)
    linear_error = CELL**2 * (variance + unmeasured + _LEAST_POWER)
    misfit = _energy(measured.excess(residual)) / (_MOST_EXCESS * linear_error)
    if is_chroma:
        borrowed = _energy(residual) / (_MOST_BORROWED * linear_error)
        return misfit.maximum(torch.minimum(borrowed, _steepest(rises[:, _FINE_BANDS]) / _FLAT_SPECTRUM))
    failure = misfit.maximum(_steepest(rises) / _MOST_RISE)
    if not measured.threshold.any():
        return failure
    return failure.maximum(_energy(residual * ~measured.taken) / (_MOST_INVENTED * linear_error))


def _failures_of_unordered(excess: Tensor, measured: Measurements, spoils_patterns: bool) -> list[Tensor]:
    """Likewise, with the linear image's spectrum in place of the rows. The maps may differ in size."""
    outside, allowed = _energy(excess), _MOST_OVER_CONTRAST * excess.shape[1]
    if not spoils_patterns and (outside < allowed * _USUAL_CONTRAST).all():
        return []
    spectrum, variance = _linear_spectrum(measured), measured.sigma**2
    contrast = F.interpolate(_energy(spectrum[:, 1:]) / CELL**2, outside.shape[2:])
    misfit = outside / (allowed * (contrast + _USUAL_CONTRAST + variance))
    return [misfit, _steepest(_rises(spectrum, variance)[0]) / _MOST_RISE] if spoils_patterns else [misfit]


def _linear_share(failure: Tensor, size: torch.Size) -> Tensor:
    """For each pixel, (n, H, W). From 1 to 2 a cell fades into the linear image, and from 2 to 3 its neighbours do."""
    share = torch.maximum(failure - 1, F.max_pool2d(failure, 3, 1, 1) - 2).clamp(0, 1)
    return F.interpolate(share, size, mode="bilinear")[:, 0]


def _failures(residual: Tensor, measured: Measurements, is_chroma: bool, spoils_patterns: bool) -> list[Tensor]:
    operator = measured.operator
    if not isinstance(operator, GridOperator):  # its misfit has no place in the plane
        return []
    if is_chroma and (measured.fixed_rows + measured.threshold).any():  # with rows missing, luma is the better judge
        return []
    is_ordered = operator.grid.ordered
    if spoils_patterns and is_ordered and operator.rows > _BANDS[0]:
        return [_failures_of_ordered(residual, measured, is_chroma)]
    return _failures_of_unordered(measured.excess(residual), measured, spoils_patterns and not is_ordered)


def _residual(estimate: Tensor, measured: Measurements) -> Tensor:
    return measured.values - measured.operator.sense(estimate)


def _corrected(estimate: Tensor, residual: Tensor, measured: Measurements) -> Tensor:
    is_outside = measured.excess(residual).any()
    return estimate + measured.operator.correction(residual, measured.excess) if is_outside else estimate


def make_consistent(estimates: Sequence[Tensor], planes: Sequence[Measurements], spoils_patterns: bool) -> list[Tensor]:
    """Planes (n, H, W) whose measurements lie within their tolerance.

    Where luma failed, all planes become linear, as chroma follows it. Where a chroma plane failed, both do.
    """
    residuals, size = list(map(_residual, estimates, planes)), estimates[0].shape[1:]
    shares = []
    for index, (residual, plane) in enumerate(zip(residuals, planes, strict=True)):
        failures = _failures(residual, plane, index > 0, spoils_patterns)
        shares.append([_linear_share(each, size) for each in failures if (each > 1).any()])

    consistent = []
    for index, (estimate, residual, plane) in enumerate(zip(estimates, residuals, planes, strict=True)):
        own_shares = list(chain(*shares)) if index > 0 else shares[0]
        if own_shares:
            estimate = torch.lerp(estimate, plane.operator.initial(plane.values), reduce(torch.maximum, own_shares))
            residual = _residual(estimate, plane)
        consistent.append(_corrected(estimate, residual, plane))
    return consistent
