"""Total variation (TV): the plane with the least sum of gradient lengths |Du|, given Φu = y.

With noise, that constraint becomes the penalty μ/2 × |Φu - y|². These are the two problems that
TVAL3 solves (Li et al. 2013). We solve them by the primal-dual method of Chambolle and Pock, with
over-relaxation. As the rows of Φ are orthonormal, an iteration needs only one Φ and one Φᵀ.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.estimator import in_orthonormal_rows
from ccs_cli.decoders.solvers.base import Solver
from ccs_cli.operators.base import Operator
from ccs_cli.sensing.sensor import Measurements

# μ, per grey level, is _DATA_WEIGHT / noise, up to a limit. A smaller μ smooths more.
_DATA_WEIGHT = 2.5
_MAX_MU = 4.0

# These three set the speed, and not the result. They were chosen on training photos.
_PRIMAL_STEP = 3.0  # grey levels
_DUAL_STEP = 1 / (8 * _PRIMAL_STEP)  # the longest that converges, as |D|² is at most 8
_RELAXATION = 1.9  # how many of its own lengths each step is taken; it must be below 2

_TOLERANCE = 0.001  # grey levels: it stops when the RMS step in the measured cells is smaller
_MAX_ITERATIONS = 1000  # photos need 100 to 300
# A trial on held-out readings stops sooner. With few measurements, more iterations cost little.
_TRIAL_ITERATIONS = 100
_SMALL_TRIAL_ITERATIONS = 400
_FEW_MEASUREMENTS = 512


def _primal_step(plane: Tensor, dual: Tensor) -> Tensor:
    """plane - step × Dᵀ dual. `dual` is (2, ..., H, W): a vector for each pixel."""
    down, across = _PRIMAL_STEP * dual
    moved = plane + down + across
    moved[..., 1:, :] -= down[..., :-1, :]
    moved[..., 1:] -= across[..., :-1]
    return moved


def _dual_step(dual: Tensor, plane: Tensor) -> Tensor:
    """dual + step × D plane, with each pixel's vector then shortened to a length of at most 1."""
    moved = dual.clone()
    down, across = moved
    down[..., :-1, :].add_(plane.diff(dim=-2), alpha=_DUAL_STEP)
    across[..., :-1].add_(plane.diff(dim=-1), alpha=_DUAL_STEP)
    squared_length = down.square().addcmul_(across, across)
    return moved.mul_(squared_length.clamp_(min=1).rsqrt_())


def _in_measured_cells(y: Tensor, plane: Tensor) -> Tensor:
    """0 for the pixels of a cell whose `y` is all zeros, as if not measured; otherwise 1."""
    is_measured = y.any(dim=-3).to(plane).reshape(-1, 1, *y.shape[-2:])
    return F.interpolate(is_measured, plane.shape[-2:]).reshape(plane.shape)


def solve_tv(
    operator: Operator,
    y: Tensor,
    noise: Tensor | float = 0.0,
    *,
    known: Tensor | bool = True,
    iterations: int = _MAX_ITERATIONS,
) -> Tensor:
    """Finds planes (..., H, W) from their measurements, (..., rows, h, w).

    `noise` is the sigma of those: one number, or one for each plane. Measurements for which
    `known` is false are ignored.
    """
    sigma = torch.as_tensor(noise).to(y)[..., None, None, None]
    inverse_mu = (sigma / _DATA_WEIGHT).clamp(min=1 / _MAX_MU) * (sigma > 0)
    gain = known * _PRIMAL_STEP / (_PRIMAL_STEP + inverse_mu)  # the share of a residual to remove
    plane = operator.adjoint(known * y)
    dual = plane.new_zeros(2, *plane.shape)
    # Cells with no measurement never settle, and they become no-data anyway.
    must_settle = _in_measured_cells(y, plane)
    settled_length = _TOLERANCE * must_settle.norm()
    for iteration in range(iterations):
        estimate = _primal_step(plane, dual)
        estimate += operator.adjoint(gain * (y - operator.sense(estimate)))
        step = estimate - plane
        # The first step is 0, as the dual starts at 0.
        if iteration and (must_settle * step).norm() <= settled_length:
            break
        dual.lerp_(_dual_step(dual, estimate + step), _RELAXATION)
        plane = torch.add(plane, step, alpha=_RELAXATION)
    return estimate


class TotalVariation(Solver):
    """The method `tv`."""

    batches = True
    predicts = True

    def trial(self, measured: Measurements, known: Tensor) -> Tensor:
        rows = in_orthonormal_rows(measured, weighted=False)
        is_small = known[0].numel() <= _FEW_MEASUREMENTS
        iterations = _SMALL_TRIAL_ITERATIONS if is_small else _TRIAL_ITERATIONS
        return solve_tv(*rows, known=known, iterations=iterations)

    def reconstruct(self, planes: Sequence[Measurements]) -> Sequence[Tensor]:
        return [solve_tv(*in_orthonormal_rows(plane, weighted=False)) for plane in planes]
