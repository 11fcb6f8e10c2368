"""Block compressed sensing with smoothed projected Landweber (Gan 2007; Mun and Fowler 2009).

Each iteration smooths with a Wiener filter, projects, hard-thresholds in a transform, and projects again.
The transform is the 8x8 DCT at four shifts, a redundant frame that leaves no block edges.
"""

import math
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.solvers.base import Solver, project, rms
from ccs_cli.operators.base import Operator
from ccs_cli.operators.dct import dct_rows

_PATCH, _SHIFT = 8, 4
_LAMBDA, _DECAY, _STAGES = 14.0, 0.6, 5  # the threshold's factor falls each time the iteration settles
_TOLERANCE = 0.02
_MOST_ITERATIONS = 200


def _wiener(plane: Tensor) -> Tensor:
    """The adaptive 3x3 filter, with the mean local variance as its noise level."""
    padded = F.pad(plane[None], (1,) * 4, mode="replicate")[0]
    moments = torch.stack([padded, padded**2])
    moments = moments[:, :-2] + moments[:, 1:-1] + moments[:, 2:]
    mean, square = (moments[..., :-2] + moments[..., 1:-1] + moments[..., 2:]) / 9
    variance = (square - mean**2).clamp(min=1e-6)
    return mean + (1 - variance.mean() / variance).clamp(min=0) * (plane - mean)


def _threshold(plane: Tensor, basis: Tensor, factor: float) -> Tensor:
    padded = F.pad(plane[None], (_SHIFT,) * 4, mode="reflect")[0]
    total, factor = torch.zeros_like(padded), factor * math.sqrt(2 * math.log(plane.numel()))
    threshold = None
    for part in product((slice(_SHIFT, -_SHIFT), slice(None)), repeat=2):
        blocks = padded[part].unfold(0, _PATCH, _PATCH).unfold(1, _PATCH, _PATCH)
        coefficients = blocks.flatten(2) @ basis.T
        if threshold is None:  # the noise level comes from the finest frequencies
            threshold = factor * coefficients[..., -(_PATCH**2) // 4 :].abs().median().item() / 0.6745
        coefficients[..., 1:] = F.hardshrink(coefficients[..., 1:], threshold)
        total[part] += (coefficients @ basis).view(blocks.shape).transpose(1, 2).reshape(len(blocks) * _PATCH, -1)
    return total[_SHIFT:-_SHIFT, _SHIFT:-_SHIFT] / 4


def solve_bcs_spl(operator: Operator, y: Tensor, noise: float = 0.0) -> Tensor:
    basis = torch.from_numpy(dct_rows(_PATCH)).to(y.device)
    plane = operator.adjoint(y)
    for stage in range(_STAGES):
        for _ in range(_MOST_ITERATIONS):
            sparse = _threshold(project(operator, _wiener(plane), y), basis, _LAMBDA * _DECAY**stage)
            before, plane = plane, project(operator, sparse, y)
            if rms(plane - before) < _TOLERANCE:
                break
    return sparse if noise else plane


class SmoothedLandweber(Solver):
    multiple = _PATCH
    solve = staticmethod(solve_bcs_spl)
