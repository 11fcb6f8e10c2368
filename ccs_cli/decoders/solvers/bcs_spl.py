"""Block compressed sensing with smoothed projected Landweber (Gan 2007; Mun and Fowler 2009).

Each iteration smooths with a Wiener filter, projects onto the measurements, sets small coefficients
of a transform to zero, and projects again. The transform is the 8×8 DCT at four shifts, which
leaves no block edges.
"""

import math
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.solvers.base import PlaneSolver, rms
from ccs_cli.operators.base import MEDIAN_OF_NORMAL, Operator
from ccs_cli.operators.dct import dct_rows

_SIDE = 8  # pixels: of the DCT's squares
_SHIFT = _SIDE // 2  # pixels, down or across or both
_MIN_VARIANCE = 1e-6  # grey levels²; keeps the Wiener filter from dividing by 0

# The threshold is λ × sigma × √(2 ln pixels). λ falls each time that the iteration settles. These
# are values that we picked: a higher start and more values of λ take longer, and converge better.
_FIRST_LAMBDA = 14.0
_LAMBDA_DECAY = 0.6
_LAMBDAS = 5  # how many values it takes
_TOLERANCE = 0.02  # grey levels: it has settled when the RMS change is smaller
_MAX_ITERATIONS = 200  # for each λ


def _project(operator: Operator, plane: Tensor, y: Tensor) -> Tensor:
    """Returns the nearest plane that has the measurements `y`: one Landweber step."""
    return plane + operator.adjoint(y - operator.sense(plane))


def _wiener(plane: Tensor) -> Tensor:
    """The adaptive 3×3 Wiener filter, which takes the mean local variance as that of the noise."""
    padded = F.pad(plane[None], (1,) * 4, mode="replicate")[0]
    moments = torch.stack([padded, padded**2])
    moments = moments[:, :-2] + moments[:, 1:-1] + moments[:, 2:]
    mean, square = (moments[..., :-2] + moments[..., 1:-1] + moments[..., 2:]) / 9
    variance = (square - mean**2).clamp(min=_MIN_VARIANCE)
    return mean + (1 - variance.mean() / variance).clamp(min=0) * (plane - mean)


def _threshold(plane: Tensor, basis: Tensor, factor: float) -> Tensor:
    """Sets small DCT coefficients to zero, and averages the four shifts. `factor` is λ."""
    padded = F.pad(plane[None], (_SHIFT,) * 4, mode="reflect")[0]
    total = torch.zeros_like(padded)
    sigmas = factor * math.sqrt(2 * math.log(plane.numel()))
    threshold = None
    for part in product((slice(_SHIFT, -_SHIFT), slice(None)), repeat=2):
        blocks = padded[part].unfold(0, _SIDE, _SIDE).unfold(1, _SIDE, _SIDE)
        coefficients = blocks.flatten(2) @ basis.T
        if threshold is None:  # sigma is estimated from the finest quarter of the frequencies
            finest = coefficients[..., -(_SIDE**2) // 4 :]
            threshold = sigmas * finest.abs().median().item() / MEDIAN_OF_NORMAL
        coefficients[..., 1:] = F.hardshrink(coefficients[..., 1:], threshold)
        restored = (coefficients @ basis).view(blocks.shape)
        total[part] += restored.transpose(1, 2).reshape(len(blocks) * _SIDE, -1)
    return total[_SHIFT:-_SHIFT, _SHIFT:-_SHIFT] / 4


def solve_bcs_spl(operator: Operator, y: Tensor, noise: float = 0.0) -> Tensor:
    """Finds one plane from its measurements. With `noise`, it leaves out the last projection."""
    basis = torch.from_numpy(dct_rows(_SIDE)).to(y.device)
    plane = operator.adjoint(y)
    for decays in range(_LAMBDAS):
        for _ in range(_MAX_ITERATIONS):
            before = plane
            smoothed = _project(operator, _wiener(plane), y)
            sparse = _threshold(smoothed, basis, _FIRST_LAMBDA * _LAMBDA_DECAY**decays)
            plane = _project(operator, sparse, y)
            if rms(plane - before) < _TOLERANCE:
                break
    return sparse if noise else plane


class SmoothedLandweber(PlaneSolver):
    """The method `bcs-spl`."""

    multiple = _SIDE
    solve = staticmethod(solve_bcs_spl)
