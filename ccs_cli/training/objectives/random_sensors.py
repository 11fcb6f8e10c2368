"""Random scenes and sensors, like those that users bring to the general decoder. All draws are torch's, so seeded."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import hadamard
from torch import Tensor

from ccs_cli.decoders.mrb.general_pass import TRAINED_PASSES
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.operators.arrays import Array, from_cells, rows_first, rows_last, to_cells
from ccs_cli.operators.base import Operator
from ccs_cli.operators.block import BlockOperator
from ccs_cli.operators.dct import dct_matrix
from ccs_cli.operators.lattice import CELL, Lattice, lattice_matrices

_BLOCKS = 16, 21, 25, 31, 32, 32, 32
_GAUSSIAN_BASES = 3
_BEAD_REACH = 6  # pixels


def chance() -> float:
    return torch.rand(()).item()


def log_between(low: float, high: float) -> float:
    return low * (high / low) ** chance()


def one_of(*options: Any) -> Any:
    return options[int(chance() * len(options))]


def random_planes(rgb: Tensor) -> Tensor:
    """Mostly luma; now and then chroma, or what laboratories image: beads, cut-outs, a lit disc. In centred levels."""
    luma, cb, cr = to_ycbcr(255 * rgb)
    kind, dark = chance(), one_of(0, log_between(1, 40))
    if kind < 0.03:
        return one_of(cb, cr)
    if kind < 0.05:
        points = (torch.rand_like(luma) < log_between(0.0005, 0.02)) * torch.rand_like(luma)
        bell = torch.exp(-((torch.arange(-_BEAD_REACH, _BEAD_REACH + 1).to(luma) / log_between(0.4, 3)) ** 2))
        beads = F.conv2d(points[:, None], torch.outer(bell, bell)[None, None], padding=_BEAD_REACH)[:, 0]
        luma = (dark + 255 * beads).clamp(max=255)
    elif kind < 0.07:
        level = luma.mean() + chance() * luma.std()
        luma = dark + log_between(100, 215) * torch.sigmoid((luma - level) / log_between(1, 10))
    elif kind < 0.09:
        line = torch.linspace(-1, 1, luma.shape[1], device=luma.device) ** 2
        lit = torch.sigmoid((log_between(0.4, 1.1) - line[:, None] - line) * log_between(5, 80))
        luma = dark + lit * (luma - dark)
    return luma - MID_GREY


class _Separable(Operator):
    """Coefficients of `basis @ x @ basis.T` in blocks, each times a gain from 0 to 1. A block may be shuffled first."""

    def __init__(self, basis: Tensor, gains: Tensor, shuffled: bool = False) -> None:
        self.basis, self.gains = basis, gains
        pixels = len(basis) ** 2
        self.order = torch.randperm(pixels, device=basis.device) if shuffled else slice(None)
        self.inverse = self.order.argsort() if isinstance(self.order, Tensor) else self.order

    def sense(self, x: Array) -> Array:
        blocks = to_cells(x, len(self.basis))[..., self.order].unflatten(-1, self.basis.shape)
        return rows_first((self.basis @ blocks @ self.basis.T * self.gains).flatten(-2))

    def adjoint(self, y: Array) -> Array:
        blocks = self.basis.T @ (rows_last(y).unflatten(-1, self.basis.shape) * self.gains) @ self.basis
        return from_cells(blocks.flatten(-2)[..., self.inverse], len(self.basis))


@cache
def _walsh(side: int, device: torch.device) -> Tensor:
    matrix = hadamard(side)
    by_sequency = matrix[np.count_nonzero(np.diff(matrix), axis=1).argsort()]
    return torch.tensor(by_sequency / side**0.5, dtype=torch.float32, device=device)


@cache
def _cosines(side: int, device: torch.device) -> Tensor:
    return torch.tensor(dct_matrix(side), dtype=torch.float32, device=device)


@cache
def _gaussian(size: int, device: torch.device, seed: int = 0) -> Tensor:
    return torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(seed))).Q.T.to(device)


def _lowest(side: int, ratio: float, power: float = 1.0, jitter: float = 0.0) -> Tensor:
    """1 for the lowest frequencies by a `power`-norm: 1 is a zigzag, 2 a disc. `jitter` makes it a variable density."""
    index = (torch.arange(side) + 1.0) ** power
    key = (index[:, None] + index).log() / power + jitter * torch.randn(side, side)
    key[0, 0] = -torch.inf
    rank = key.flatten().argsort(stable=True).argsort().view(side, side)
    return (rank < max(round(ratio * side**2), 1)).float()


def _uneven(side: int) -> Tensor:
    """Gains as from blurred patterns or speckle, or from uneven exposures."""
    line = torch.arange(side) / side
    blurred = (log_between(0.05, 0.5) / torch.hypot(line[:, None], line)).pow(log_between(1, 3))
    gains = one_of(blurred, blurred, 1.7 * torch.rand(side, side)).clamp(max=1)
    gains[0, 0] = 1
    return gains


class RandomSensor(NamedTuple):
    operator: Operator
    side: int  # of the square that it senses
    passes: int  # that it deserves


def random_sensor(side: int, noisy: bool, device: torch.device) -> RandomSensor:
    """For scenes of up to that side. With noise, some directions may be noisier than others, and so are shorter."""
    kind, ratio, is_uneven = chance(), log_between(0.03, 0.6), noisy and chance() < 0.5
    if kind < 0.44:
        block = one_of(*(block for block in _BLOCKS if block <= side))
        rows = _gaussian(block**2, device, one_of(*range(_GAUSSIAN_BASES)))
        rows = rows[torch.randperm(block**2, device=device)[: round(log_between(0.05, 0.6) * block**2)]]
        if is_uneven:
            rows = rows * (1.7 * torch.rand_like(rows[:, :1])).clamp(max=1)
        return RandomSensor(BlockOperator(rows), side // block * block, TRAINED_PASSES)
    if kind < 0.55:  # like a dense random matrix on the whole scene
        gains = _lowest(side, ratio, jitter=100).to(device)
        return RandomSensor(_Separable(_cosines(side, device), gains, shuffled=True), side, TRAINED_PASSES)
    if kind < 0.91:
        block, jitter = min(one_of(32, 64, 128, 128), 1 << side.bit_length() - 1), one_of(0, 0, 0.15, 0.4, 0.8)
        gains = _lowest(block, 1 if chance() < 0.12 else ratio, log_between(0.3, 4), jitter)
        gains = gains * _uneven(block) if is_uneven else gains
        operator = _Separable(one_of(_walsh, _walsh, _cosines)(block, device), gains.to(device))
        return RandomSensor(operator, side // block * block, 3 if jitter else 2)
    if kind < 0.94:  # a random matrix on the lines, and again on the columns
        gains = _lowest(side, log_between(0.15, 0.6), 12).to(device)
        return RandomSensor(_Separable(_gaussian(side, device), gains), side, TRAINED_PASSES)
    if kind < 0.97:  # single pixels
        gains = (torch.rand(side, side, device=device) < log_between(0.1, 0.7)).float()
        return RandomSensor(_Separable(torch.eye(side, device=device), gains), side, 3)
    overlap, rows = (torch.tensor(matrix, device=device) for matrix in lattice_matrices())
    return RandomSensor(Lattice(overlap, rows[: round(CELL**2 * ratio)]), side, 2)
