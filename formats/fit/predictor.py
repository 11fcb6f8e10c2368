"""python predictor.py OUT: fits the linear predictor of magnitudes, in `entropy.predictor`.

The fit is by maximum likelihood under a Laplace law. It learns the logarithms of the weights, which
keeps them positive.
"""

import sys

import numpy as np
import torch
from crops import SIDE, plane_crops
from safetensors.numpy import save_file
from torch import Tensor

from ccs_cli.decoders.mrb.adaptive import FloatPredictor, Stages, with_neighbours
from ccs_cli.entropy.predictor import EVIDENCE_PER_STEP, ROWS, STAGES, guide_rows
from ccs_cli.operators.arrays import rows_last
from ccs_cli.operators.lattice import Lattice, lattice_matrices
from ccs_cli.sensing.selection import GROUP_THRESHOLDS
from ccs_cli.training.objectives.adaptive_sensing import CropSensing, random_sensing, simulate

STEPS = 1800  # of the optimiser
BATCH = 20  # crops
LEARNING_RATE = 0.06  # it falls to 0 in the second half
# The largest sum of a row's integer weights. 4095 times that, and the bias, stay under 2**24.
MAX_TOTAL = 3900
MAX_WEIGHT = 255  # weights are stored in one byte
NEIGHBOURS = np.array([1, 2, 2])  # how many cells the own, vertical and horizontal weights read

# Masks of the weights that a row may have: for the rows of earlier stages, and for those of luma.
EARLIER, GUIDING = torch.zeros(2, ROWS, ROWS)
for stage, rows in enumerate(STAGES):
    EARLIER[rows, : rows.start] = GUIDING[rows, guide_rows(stage)] = 1


def starting_logs(y: Tensor, guided: bool) -> list[Tensor]:
    """The first parameters: a row is the mean of the earlier ones, scaled by their usual sizes."""
    sizes = y.abs().mean((0, 1, 2))
    sizes[0] = 2 * sizes[1]
    even = sizes[:, None] / sizes / torch.arange(ROWS).clamp(min=1)[:, None]
    guide = 1e-3 + 0.02 * guided * torch.eye(ROWS)
    parts = even[..., None] * torch.tensor([0.5, 0.1, 0.1]), guide, 0.03 * sizes / sizes[1]
    return [part.log().requires_grad_() for part in parts]


def from_logs(logs: list[Tensor]) -> FloatPredictor:
    """The predictor that the parameters stand for."""
    weight, guide, bias = (log.exp() for log in logs)
    return FloatPredictor(weight * EARLIER[..., None], guide * GUIDING, bias)


def loss_of(
    y: Tensor, predictor: FloatPredictor, sensing: CropSensing, luma: Tensor | None
) -> tuple[Tensor, Stages]:
    """The negative log-likelihood of `y`, given only what a simulated encoder took; and that."""
    with torch.no_grad():
        seen = simulate(y, predictor, sensing, luma=luma)
    bias = predictor.bias * torch.maximum(sensing.steps(), sensing.threshold)
    predicted = with_neighbours(seen.evidence).flatten(-2) @ predictor.weight.flatten(1).T + bias
    if luma is not None:
        predicted = predicted + luma @ predictor.guide.T
    # Errors far below the threshold and the step change neither the choice nor the bits.
    floor = 0.1 * torch.maximum(sensing.threshold, 0.25 * sensing.step) + 0.05
    likelihood = (y.abs() + floor) / (predicted + floor) + (predicted + floor).log()
    return (likelihood[..., 1:] * (sensing.rows == ROWS)).mean(), seen


def fit() -> list[FloatPredictor]:
    """The predictors of luma and of chroma."""
    crops, operator = plane_crops(1), Lattice(*lattice_matrices())
    y = rows_last(operator.sense(crops(300, 128)))
    logs = [starting_logs(y[0], False), starting_logs(y[1:].flatten(0, 1), True)]
    adam = torch.optim.Adam([*logs[0], *logs[1]], betas=(0.9, 0.99), eps=1e-12)
    for index in range(STEPS):
        adam.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - index / STEPS))
        planes = crops(BATCH, SIDE)
        luma = rows_last(operator.sense(planes[0]))
        chroma = rows_last(operator.sense(planes[1 + index % 2]))
        sensing = random_sensing(luma, False)[0]
        luma_loss, seen = loss_of(luma, from_logs(logs[0]), sensing, None)
        sensing = sensing._replace(threshold=sensing.threshold * GROUP_THRESHOLDS[1])
        chroma_loss, _ = loss_of(chroma, from_logs(logs[1]), sensing, seen.evidence)
        adam.zero_grad()
        (luma_loss + chroma_loss).backward()
        adam.step()
    return [from_logs(each) for each in logs]


def as_integers(predictor: FloatPredictor, guided: bool) -> dict[str, np.ndarray]:
    """The stored tensors. Each row is scaled by the largest power of two that keeps sums exact."""
    weight, guide, bias = (part.detach().double().numpy() for part in predictor)
    guide = guide * guided
    total = (weight * NEIGHBOURS).sum((1, 2)) + guide.sum(1) + 1e-3
    peak = np.maximum(weight.max((1, 2)), guide.max(1)) + 1e-3
    shift = np.floor(np.log2(np.minimum(MAX_TOTAL / total, (MAX_WEIGHT - 1) / peak)))
    gain = 2 ** shift[:, None]

    def rounded(matrix: np.ndarray) -> np.ndarray:
        """Carries each rounding error on to the next weight, so that small ones keep their sum."""
        return np.diff(np.rint((matrix * gain).cumsum(1)), prepend=0).astype(np.uint8)

    own, vertical, horizontal = (rounded(weight[..., place]) for place in range(3))
    bias = np.maximum(np.rint(EVIDENCE_PER_STEP * bias * gain[:, 0]), 1).astype(np.int32)
    matrices = {"own": own, "vertical": vertical, "horizontal": horizontal, "guide": rounded(guide)}
    return matrices | {"bias": bias, "shift": shift.astype(np.uint8)}


if __name__ == "__main__":
    luma, chroma = (as_integers(predictor, bool(group)) for group, predictor in enumerate(fit()))
    save_file({name: np.stack([luma[name], chroma[name]]) for name in luma}, sys.argv[1])
