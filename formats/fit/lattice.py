"""python lattice.py OUT: fits the lattice so that photos have sparse coefficients.

It starts from a lapped orthogonal transform, and finally orders the rows by their mean magnitude.
"""

import sys

import torch
from crops import plane_crops
from safetensors.torch import save_file
from torch import Tensor

from ccs_cli.operators.lattice import CELL, Lattice

STEPS = 3500  # of the optimiser
LEARNING_RATE = 1.5e-3  # at its peak
WARM_UP = 50  # steps
BATCH = 16  # crops
SIDE = 128  # pixels along the side of a crop
ORDERING_CROPS = 2000  # the rows are ordered on this many
ROWS = CELL**2
HALF = CELL // 2
SMALL = 8.0  # grey levels; a coefficient's loss is quadratic below this, and logarithmic above


def dct(size: int, shift: float = 0) -> Tensor:
    """DCT-II, or DCT-IV with a shift of one half."""
    index = torch.arange(size, dtype=torch.float64)
    cosines = torch.cos(torch.pi / size * (index[:, None] + shift) * (index + 0.5))
    return torch.nn.functional.normalize(cosines)


def lapped_start() -> Tensor:
    """The pre-filter of Tran, Liang and Tu (2003), which makes a block DCT a lapped transform."""
    eye = torch.eye(HALF, dtype=torch.float64)
    sums, differences = torch.cat([eye, eye.flip(0)], 1), torch.cat([eye.flip(0), -eye], 1)
    butterfly = torch.cat([sums, differences]) / 2**0.5
    mixing = (dct(HALF).T @ dct(HALF, 0.5)).flip(0, 1)
    return butterfly @ torch.block_diag(eye, mixing) @ butterfly


def rotation(free: Tensor, allowed: Tensor) -> Tensor:
    """Cayley's map from any matrix to an orthogonal one, which mixes only the `allowed` pairs."""
    skew, eye = (free - free.T) * allowed, torch.eye(ROWS, dtype=free.dtype)
    return torch.linalg.solve(eye + skew, eye - skew)


def build(free: Tensor) -> Lattice:
    """The lattice for the parameters (2, ROWS, ROWS), which are two rotations in the DCT basis.

    Neither touches the mean. The first mixes only functions of the same symmetry, so that the
    overlap commutes with flips.
    """
    index = torch.arange(ROWS)
    parity = index // CELL % 2 * 2 + index % 2
    not_mean = (index > 0) & (index[:, None] > 0)
    basis = torch.kron(dct(CELL), dct(CELL)).to(free.dtype)
    start = torch.kron(lapped_start(), lapped_start()).to(free.dtype)
    overlap = basis.T @ rotation(free[0], not_mean & (parity == parity[:, None])) @ basis @ start
    return Lattice(overlap, rotation(free[1], not_mean) @ basis)


if __name__ == "__main__":
    crops, free = plane_crops(0), torch.zeros(2, ROWS, ROWS, requires_grad=True)
    adam = torch.optim.Adam([free])
    for step in range(STEPS):
        schedule = min(step / WARM_UP, 1, 1.5 * (1 - step / STEPS))
        adam.param_groups[0]["lr"] = LEARNING_RATE * schedule
        adam.zero_grad()
        detail = build(free).sense(crops(BATCH, SIDE)[0])[:, 1:]
        torch.log1p((detail / SMALL) ** 2).mean().backward()
        adam.step()
    fitted = build(free.detach().double())
    mean_magnitudes = fitted.sense(crops(ORDERING_CROPS, SIDE)[0]).abs().mean((0, 2, 3))
    rows = fitted.matrix[mean_magnitudes.argsort(descending=True)]
    save_file({"overlap": fitted.overlap.float().contiguous(), "rows": rows.float()}, sys.argv[1])
