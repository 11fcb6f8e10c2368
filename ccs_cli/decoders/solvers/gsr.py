"""Group-based sparse representation (Zhang, Zhao and Gao 2014), solved by split Bregman iteration.

Similar patches form a group, whose own singular vectors are its dictionary; small singular values are
dropped. For speed, the threshold starts high and falls, and each set of groups and dictionaries serves
several Bregman iterations.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.solvers.base import Solver, project
from ccs_cli.decoders.solvers.tv import solve_tv
from ccs_cli.errors import LimitError
from ccs_cli.operators.base import Operator

MOST_PIXELS = 1_100_000  # the dictionaries take 1 kB per pixel
_PATCH, _STRIDE, _GROUP, _REACH = 8, 4, 60, 16
_FIRST_THRESHOLD, _LAST_THRESHOLD, _ROUNDS, _ITERATIONS = 400.0, 50.0, 14, 5
_GROUPS_AT_ONCE = 256


def _match(plane: Tensor) -> Tensor:
    """(groups, 60): for each reference patch, the top-left pixel indices of the patches most like it."""
    height, width = plane.shape
    span = 2 * _REACH + 1
    padded = F.pad(plane, (_REACH,) * 4, value=1e6)  # patches that leave the image never match
    distances = []
    for down in range(span):
        squares = (padded[down : down + height].unfold(1, width, 1).transpose(0, 1) - plane).square_()
        cells = squares.unflatten(1, (-1, _STRIDE)).sum(2).unflatten(2, (-1, _STRIDE)).sum(3)
        distances.append(F.avg_pool2d(cells, _PATCH // _STRIDE, 1))
    scores = torch.cat(distances).flatten(1).T.contiguous()
    scores[:, span**2 // 2] = -1  # a patch always belongs to its own group
    best = scores.topk(_GROUP, largest=False, sorted=False).indices
    corners = torch.arange(plane.numel(), device=plane.device).view_as(plane)[
        : 1 - _PATCH : _STRIDE, : 1 - _PATCH : _STRIDE
    ]
    return corners.reshape(-1, 1) + (best // span - _REACH) * width + best % span - _REACH


class _Groups:
    """Groups of one estimate, each with the projection onto its leading singular vectors."""

    def __init__(self, plane: Tensor, threshold: float) -> None:
        self.shape, width = plane.shape, plane.shape[1]
        corners = _match(plane)
        self.members = (corners - corners // width * (_PATCH - 1)).split(_GROUPS_AT_ONCE)  # as patch numbers
        patches, self.projections = self._patches(plane), []
        for members in self.members:
            group = patches[members]
            energies, vectors = torch.linalg.eigh(group @ group.mT)
            kept = energies > threshold**2
            kept[:, -1] = True
            self.projections.append(vectors * kept[:, None] @ vectors.mT)
        counts = torch.bincount(torch.cat(self.members).flatten(), minlength=len(patches))
        self.coverage = self._overlay(counts[:, None].float().expand_as(patches))

    def _patches(self, plane: Tensor) -> Tensor:
        return plane.unfold(0, _PATCH, 1).unfold(1, _PATCH, 1).reshape(-1, _PATCH**2)

    def _overlay(self, patches: Tensor) -> Tensor:
        return F.fold(patches.T, (self.shape[0], self.shape[1]), _PATCH)[0]

    def approximate(self, plane: Tensor) -> Tensor:
        patches = self._patches(plane)
        total = torch.zeros_like(patches)
        for members, projection in zip(self.members, self.projections, strict=True):
            group = patches.index_select(0, members.flatten()).view(-1, _GROUP, _PATCH**2)
            total.index_add_(0, members.flatten(), (projection @ group).flatten(0, 1))
        return self._overlay(total) / self.coverage


def solve_gsr(operator: Operator, y: Tensor, noise: float = 0.0) -> Tensor:
    if (pixels := operator.adjoint(y).numel()) > MOST_PIXELS:
        raise LimitError(f"gsr takes at most {MOST_PIXELS:,} pixels, not {pixels:,}")
    plane = solve_tv(operator, y, noise)
    last = max(_LAST_THRESHOLD, 18 * noise)
    bregman = torch.zeros_like(plane)
    for index in range(_ROUNDS):
        groups = _Groups(plane + bregman, last * max(_FIRST_THRESHOLD / last, 1) ** (1 - index / (_ROUNDS - 1)))
        for _ in range(_ITERATIONS):
            sparse = groups.approximate(plane + bregman)
            bregman += plane - sparse
            plane = project(operator, sparse - bregman, y)
    return sparse if noise else project(operator, sparse, y)


class GroupSparse(Solver):
    multiple = _REACH
    solve = staticmethod(solve_gsr)
