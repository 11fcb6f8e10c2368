"""Self-similarity: like patches from one picture, stacked as a *group*, have a low rank.

Patches are matched across the picture, and each group loses its small singular values. Alternating
that with the measurements (ADMM) restores a letter, a window or a weave from its other copies.
Planes are (H, W) in grey levels. The constants were chosen on training photos.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.images.planes import Span, tiles
from ccs_cli.operators.arrays import gather

# Where the grid of reference patches starts at each regrouping, down and across. Those that
# follow each other have unlike grids, so that their errors differ.
_OFFSETS = (1, 0), (3, 1), (0, 2), (2, 3), (4, 4), (1, 2), (3, 3), (0, 4), (2, 0), (4, 1)
_REACH = 24  # pixels: how far from its reference a patch is sought, at least
_REFERENCES_ACROSS = 8  # a square of so many reference patches a side is matched in one product
_MEAN_IGNORED = 0.9  # the share of a patch's mean that does not count in matching
_SHARPENINGS = 3  # steps of P → 3P² − 2P³, which moves eigenvalues towards 0 and 1
# float32 cannot tell a squared singular value from 0 below this share of its group's energy.
_RESOLUTION = 1e-5
_WEIGHT_OFFSET = 0.05  # member i of a group has the weight (1 + this − Pᵢᵢ)², for its projection P
_ITERATIONS = 3  # of ADMM, for each set of groups
_AVERAGED = 3  # the results with the last so many sets of groups are averaged
_TILE = 320  # pixels: the longest side of a part that is filtered at one time, which bounds memory


class Grouping(NamedTuple):
    """The sizes of patches and groups. Small patches suit a picture that is nearly right."""

    patch: int  # pixels a side
    stride: int  # pixels between the reference patches, each of which gets a group
    members: int  # patches in a group

    def patches(self, plane: Tensor) -> Tensor:
        """The patch at every position, flattened: (lines, columns, patch²)."""
        return plane.unfold(0, self.patch, 1).unfold(1, self.patch, 1).flatten(2)


def _references(stride: int, span: Span, offset: int, positions: int) -> Sequence[Tensor]:
    """Where the reference patches that cover a tile's core start in its window, in short runs."""
    core = span.core_in_window
    regular = torch.arange(core.start + offset, max(core.stop, core.start + offset), stride)
    starts = torch.cat([regular, torch.tensor([core.start, core.stop])])
    return starts.clamp(max=positions - 1).unique().split(_REFERENCES_ACROSS)


def _match(
    window: Tensor, grouping: Grouping, tile: tuple[Span, Span], offsets: tuple[int, int]
) -> Tensor:
    """For each reference patch, the numbers of the patches that are most like it, and its own."""
    patches = grouping.patches(window)
    patches = patches - _MEAN_IGNORED * patches.mean(2, keepdim=True)
    energies = patches.square().sum(2)
    numbers = torch.arange(energies.numel(), device=window.device).view_as(energies)
    size = min(grouping.members, len(numbers[:_REACH, :_REACH].flatten()))
    runs_down, runs_across = map(
        partial(_references, grouping.stride), tile, offsets, energies.shape
    )
    groups = []
    for lines in runs_down:
        for columns in runs_across:
            near = tuple(
                slice(max(int(run[0]) - _REACH, 0), int(run[-1]) + _REACH + 1)
                for run in (lines, columns)
            )
            references = patches[lines[:, None], columns].flatten(0, 1)
            candidates = patches[near].flatten(0, 1)
            # The squared distance, less the reference's own energy, which all candidates share.
            distances = torch.addmm(energies[near].flatten(), references, candidates.T, alpha=-2)
            nearest = distances.topk(size, largest=False, sorted=False).indices
            members = numbers[near].flatten()[nearest]
            # In a flat area, many patches tie with the reference, and may crowd it out.
            own = numbers[lines[:, None], columns].flatten()
            members[:, 0] = torch.where((members == own[:, None]).any(1), members[:, 0], own)
            groups.append(members)
    return torch.cat(groups).int()


@cache
def _packing_indices(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices that pack a flat symmetric matrix into its upper triangle; and that unpack it."""
    down, across = np.indices((size, size))
    in_triangle = np.minimum(down, across) * size + np.maximum(down, across)
    return np.unique(in_triangle.ravel(), return_inverse=True)


class _TileFilter:
    """The groups of one tile, each with the projection onto its large singular values."""

    def __init__(
        self,
        plane: Tensor,
        grouping: Grouping,
        tile: tuple[Span, Span],
        threshold: float,
        offsets: tuple[int, int],
    ) -> None:
        self.grouping = grouping
        self.window = tuple(span.window for span in tile)
        self.shape = plane[self.window].shape
        self.members = _match(plane[self.window], grouping, tile, offsets)
        groups, _ = self._groups(plane)
        size = self.members.shape[1]
        # The largest singular value of a group that holds only noise, with the threshold as sigma.
        of_noise = threshold * (grouping.patch + size**0.5)
        energies = groups.square().sum((1, 2), keepdim=True)
        squared_cutoff = (_RESOLUTION * energies).clamp(min=of_noise**2)
        gram = groups @ groups.mT / squared_cutoff
        # The Wiener filter, sharpened, is nearly the projection, and needs no eigenvectors.
        identity = torch.eye(size, device=plane.device)
        projection = identity - torch.linalg.inv(gram + identity)
        for _ in range(_SHARPENINGS):
            square = projection @ projection
            projection = torch.baddbmm(square, square, projection, beta=3, alpha=-2)
        # These are most of the memory of a large picture, so only a triangle is kept, in float16.
        pack, _ = _packing_indices(size)
        self.triangle = gather(projection.flatten(1), pack).half()
        # A member keeps this share of its own noise. The less it keeps, the more it counts.
        noise_kept = projection.diagonal(dim1=1, dim2=2)
        self.weights = (1 + _WEIGHT_OFFSET - noise_kept).square().half()  # (groups, size)

    def _groups(self, plane: Tensor) -> tuple[Tensor, Tensor]:
        """The patches of each group less their means, (groups, size, patch²); and those means."""
        patches = self.grouping.patches(plane[self.window]).flatten(0, 1)
        groups = patches.index_select(0, self.members.flatten()).unflatten(0, self.members.shape)
        means = groups.mean(2, keepdim=True)
        return groups - means, means

    def _overlaid(self, patches: Tensor) -> Tensor:
        """Adds up a patch for each member, (members, patch²), each in its place in the window."""
        height, width = self.shape
        patch = self.grouping.patch
        total = patches.new_zeros((height - patch + 1) * (width - patch + 1), patch**2)
        total.index_add_(0, self.members.flatten(), patches)
        return F.fold(total.T, (height, width), patch)[0]

    def total_weight(self) -> Tensor:
        """The sum of the weights of the members that cover each pixel of the window."""
        patch = self.grouping.patch
        lines, columns = (side - patch + 1 for side in self.shape)
        weights = self.weights.flatten().float()
        starts = weights.new_zeros(lines * columns).index_add_(0, self.members.flatten(), weights)
        padded = F.pad(starts.view(1, lines, columns), (patch - 1,) * 4)
        return F.avg_pool2d(padded, patch, 1, divisor_override=1)[0]

    def total(self, plane: Tensor) -> Tensor:
        """The weighted sum of all filtered members over the window."""
        groups, means = self._groups(plane)
        size = self.members.shape[1]
        _, unpack = _packing_indices(size)
        projection = gather(self.triangle.float(), unpack).view(-1, size, size)
        filtered = torch.baddbmm(means, projection, groups).mul_(self.weights[..., None])
        return self._overlaid(filtered.flatten(0, 1))


def low_rank_filter(
    plane: Tensor, grouping: Grouping, threshold: float, regrouping: int
) -> Callable[[Tensor], Tensor]:
    """The linear filter that makes the groups of `plane` of low rank.

    It drops what noise could explain whose sigma is `threshold`. Each regrouping puts the
    reference patches elsewhere.
    """
    offsets = _OFFSETS[regrouping % len(_OFFSETS)]
    parts = tiles(len(plane), plane.shape[1], 1, _TILE, _REACH + grouping.patch)
    filters = [_TileFilter(plane, grouping, tile, threshold, offsets) for tile in parts]
    total_weight = torch.zeros_like(plane)
    for each in filters:
        total_weight[each.window] += each.total_weight()

    def filtered(noisy: Tensor) -> Tensor:
        total = torch.zeros_like(noisy)
        for each in filters:
            total[each.window] += each.total(noisy)
        return total.div_(total_weight)

    return filtered


def self_similar(
    plane: Tensor,
    grouping: Grouping,
    correction: Callable[[Tensor], Tensor],
    noise: float,
    thresholds: np.ndarray,
) -> Tensor:
    """Runs ADMM from `plane`, with new groups for each threshold in turn.

    `correction` gives Φᵀ(y − Φx) for a plane x, where the rows of Φ are orthonormal and y has that
    `noise`. Grouping anew matters more than iterating.
    """
    dual = torch.zeros_like(plane)
    mean = torch.zeros_like(plane)
    averaged = min(_AVERAGED, len(thresholds))
    for regrouping, threshold in enumerate(thresholds.tolist()):
        low_rank = low_rank_filter(plane + dual, grouping, threshold, regrouping)
        wiener_gain = threshold**2 / (threshold**2 + noise**2)
        for _ in range(_ITERATIONS):
            filtered = low_rank(plane + dual)
            dual += plane - filtered
            plane = filtered - dual
            plane += wiener_gain * correction(plane)
        if regrouping >= len(thresholds) - averaged:
            mean.add_(filtered, alpha=1 / averaged)
        del low_rank  # so that two filters are never in memory
    return mean if noise else mean + correction(mean)
