"""python lattice.py OUT: fits the lattice, so that measurements are sparse, and orders its rows by their mean size."""

import sys

import torch
from crops import plane_crops
from safetensors.torch import save_file
from torch import Tensor

from ccs_cli.operators.lattice import CELL, Lattice

STEPS, RATE, WARM_UP = 3500, 1.5e-3, 50
ROWS, HALF = CELL**2, CELL // 2
SMALL = 8.0  # grey levels; the loss of a measurement is quadratic below this, and logarithmic above


def dct(size: int, shift: float = 0) -> Tensor:
    """DCT-II, or DCT-IV with a shift of one half."""
    index = torch.arange(size, dtype=torch.float64)
    return torch.nn.functional.normalize(
        torch.cos(torch.pi / size * (index[:, None] + shift) * (index + 0.5))
    )


def lapped_start() -> Tensor:
    """The pre-filter of Tran, Liang and Tu (2003), which turns a block DCT into a lapped orthogonal transform."""
    eye = torch.eye(HALF, dtype=torch.float64)
    butterfly = (
        torch.cat([torch.cat([eye, eye.flip(0)], 1), torch.cat([eye.flip(0), -eye], 1)]) / 2**0.5
    )
    return butterfly @ torch.block_diag(eye, (dct(HALF).T @ dct(HALF, 0.5)).flip(0, 1)) @ butterfly


def rotation(free: Tensor, allowed: Tensor) -> Tensor:
    """Cayley's map from any matrix to an orthogonal one."""
    skew, eye = (free - free.T) * allowed, torch.eye(ROWS, dtype=free.dtype)
    return torch.linalg.solve(eye + skew, eye - skew)


def build(free: Tensor) -> Lattice:
    """Rotations in the DCT basis. Neither touches the mean; the first keeps each parity class to itself."""
    index = torch.arange(ROWS)
    parity = index // CELL % 2 * 2 + index % 2
    not_mean = (index > 0) & (index[:, None] > 0)
    basis, start = (
        torch.kron(matrix, matrix).to(free.dtype) for matrix in (dct(CELL), lapped_start())
    )
    overlap = basis.T @ rotation(free[0], not_mean & (parity == parity[:, None])) @ basis @ start
    return Lattice(overlap, rotation(free[1], not_mean) @ basis)


if __name__ == "__main__":
    crops, free = plane_crops(0), torch.zeros(2, ROWS, ROWS, requires_grad=True)
    adam = torch.optim.Adam([free])
    for step in range(STEPS):
        adam.param_groups[0]["lr"] = RATE * min(step / WARM_UP, 1, 1.5 * (1 - step / STEPS))
        adam.zero_grad()
        torch.log1p((build(free).sense(crops(16, 128)[0])[:, 1:] / SMALL) ** 2).mean().backward()
        adam.step()
    fitted = build(free.detach().double())
    order = fitted.sense(crops(2000, 128)[0]).abs().mean((0, 2, 3)).argsort(descending=True)
    save_file(
        {"overlap": fitted.overlap.float().contiguous(), "rows": fitted.matrix[order].float()},
        sys.argv[1],
    )
