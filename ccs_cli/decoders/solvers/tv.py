"""Total variation by augmented Lagrangian and alternating directions, as in TVAL3 (Li et al. 2013).

Minimises the sum of |w| subject to Du = w and Au = y. With noise, the second constraint becomes a penalty.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.solvers.base import Solver, rms
from ccs_cli.operators.base import Operator

_BETA = 0.06  # penalty on Du - w, per grey level
_MU = 0.5  # penalty on Au - y
_TOLERANCE = 0.004
_MOST_ITERATIONS = 1500


def _gradient(u: Tensor) -> Tensor:
    return torch.stack([F.pad(u.diff(dim=0), (0, 0, 0, 1)), F.pad(u.diff(dim=1), (0, 1))])


def _gradient_adjoint(field: Tensor) -> Tensor:
    return -F.pad(field[0, :-1], (0, 0, 1, 1)).diff(dim=0) - F.pad(field[1, :, :-1], (1, 1)).diff(dim=1)


def solve_tv(operator: Operator, y: Tensor, noise: float = 0.0) -> Tensor:
    mu = min(2.5 / noise, 8 * _MU) if noise else _MU

    def hessian(x: Tensor) -> Tensor:
        return _BETA * _gradient_adjoint(_gradient(x)) + mu * operator.adjoint(operator.sense(x))

    u = operator.adjoint(y)
    on_gradient, on_data, curvature = torch.zeros_like(_gradient(u)), torch.zeros_like(y), hessian(u)
    for _ in range(_MOST_ITERATIONS):
        shifted = _gradient(u) + on_gradient
        w = shifted * (1 - 1 / (_BETA * torch.hypot(*shifted)).clamp(min=1))
        residual = _BETA * _gradient_adjoint(w - on_gradient) + mu * operator.adjoint(y - on_data) - curvature
        before, direction, energy = u, residual, residual.square().sum()
        for _ in range(2):  # conjugate gradients on the quadratic in u
            bent = hessian(direction)
            length = energy / (direction * bent).sum().clamp(min=1e-20)
            u, curvature, residual = u + length * direction, curvature + length * bent, residual - length * bent
            previous, energy = energy, residual.square().sum()
            direction = residual + energy / previous.clamp(min=1e-20) * direction
        on_gradient += _gradient(u) - w
        if not noise:
            on_data += operator.sense(u) - y
        if rms(u - before) < _TOLERANCE:
            break
    return u


class TotalVariation(Solver):
    solve = staticmethod(solve_tv)
