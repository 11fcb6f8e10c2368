"""The operators that solvers work with. Planes are (H, W) tensors in grey levels."""

from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor

SIDE = 32


class Operator(Protocol):
    """Linear, with orthonormal rows: forward(adjoint(y)) is y."""

    def forward(self, plane: Tensor) -> Tensor: ...

    def adjoint(self, y: Tensor) -> Tensor: ...


@lru_cache(2)
def _orthonormal_gaussian(seed: int) -> Tensor:
    gaussian = torch.randn(SIDE**2, SIDE**2, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return torch.linalg.qr(gaussian).Q.T.float().contiguous()


class BlockGaussian:
    """One seeded Gaussian matrix, orthonormalised, on every 32x32 block."""

    def __init__(self, rows: int, seed: int, device: torch.device) -> None:
        self.matrix = _orthonormal_gaussian(seed)[:rows].to(device)

    def forward(self, plane: Tensor) -> Tensor:
        """(H, W) to (H/32, W/32, rows)."""
        return plane.unfold(0, SIDE, SIDE).unfold(1, SIDE, SIDE).flatten(2) @ self.matrix.T

    def adjoint(self, y: Tensor) -> Tensor:
        return (y @ self.matrix).unflatten(2, (SIDE, SIDE)).transpose(1, 2).reshape(len(y) * SIDE, -1)


def project(operator: Operator, plane: Tensor, y: Tensor) -> Tensor:
    """The nearest plane that has the measurements `y`: one Landweber step."""
    return plane + operator.adjoint(y - operator.forward(plane))


def rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item()
