"""Muon for convolution matrices and Adam for the rest, with all state in tensors that never move.

That lets a CUDA graph capture a step, and a checkpoint be loaded by copying.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor


class Group(NamedTuple):
    parameters: list[Tensor]
    rate: float
    muon: bool = False


def _orthogonalise(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Five Newton-Schulz steps on a batch of matrices, with the coefficients of Jordan et al. (2024)."""
    tall = x.shape[1] > x.shape[2]
    x = (x / (x.flatten(1).norm(dim=1)[:, None, None] + 1e-12)).to(dtype)
    x = x.mT.contiguous() if tall else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def _as_matrix(weight: Tensor) -> Tensor:
    """A view, because the weights are channels-last."""
    return weight.permute(0, 2, 3, 1).flatten(1)


class Optimiser:
    def __init__(self, groups: list[Group], betas: tuple[float, float], clip: bool, low_precision: bool) -> None:
        self.betas, self.clip = betas, clip
        self.dtype = torch.bfloat16 if low_precision else torch.float32
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.groups = [group for group in groups if group.parameters and not group.muon]
        alike = defaultdict(list)
        for group in groups:
            for parameter in group.parameters if group.muon else []:
                alike[group.rate, parameter.shape].append(parameter)
        self.groups += [Group(parameters, rate, True) for (rate, _), parameters in alike.items()]
        self.state = {name: self.parameters[0].new_zeros(()) for name in ("steps", "mean_norm")}
        self.schedule = self.parameters[0].new_zeros(())
        for index, (parameters, _, muon) in enumerate(self.groups):
            shape = (
                (len(parameters), *_as_matrix(parameters[0]).shape) if muon else (sum(p.numel() for p in parameters),)
            )
            for moment in ("mean",) if muon else ("mean", "square"):
                self.state[f"{index}.{moment}"] = parameters[0].new_zeros(shape)

    def _clip(self, gradients: list[Tensor]) -> None:
        """Limits the gradient norm to twice its running mean."""
        norm, mean = torch.stack(torch._foreach_norm(gradients)).norm(), self.state["mean_norm"]
        clipped = torch.where(mean > 0, torch.minimum(norm, 2 * mean), norm)
        torch._foreach_mul_(gradients, clipped / (norm + 1e-12))
        mean.lerp_(clipped, (1 / self.state["steps"]).clamp(min=0.02))

    def _muon(self, index: int, group: Group, gradients: list[Tensor]) -> None:
        gradient = torch.stack([_as_matrix(each) for each in gradients])
        direction = _orthogonalise(gradient.lerp_(self.state[f"{index}.mean"].lerp_(gradient, 0.05), 0.95), self.dtype)
        rate = self.schedule * group.rate
        update = gradient.copy_(direction).mul_(rate * 0.2 * max(gradient.shape[1:]) ** 0.5)  # RMS 0.2, like Adam's
        weights = [_as_matrix(parameter) for parameter in group.parameters]
        torch._foreach_mul_(weights, 1 - 0.05 * rate)
        torch._foreach_sub_(weights, list(update))

    def _adam(self, index: int, group: Group, gradients: list[Tensor]) -> None:
        gradient = torch.cat([each.flatten() for each in gradients])
        first, second = self.betas
        mean = self.state[f"{index}.mean"].lerp_(gradient, 1 - first)
        square = self.state[f"{index}.square"].lerp_(gradient.square(), 1 - second)
        steps = self.state["steps"]
        update = (
            mean * (self.schedule * group.rate / (1 - first**steps)) / ((square / (1 - second**steps)).sqrt() + 1e-8)
        )
        pieces = update.split([parameter.numel() for parameter in group.parameters])
        for parameter, piece in zip(group.parameters, pieces, strict=True):
            parameter.sub_(piece.view(parameter.shape))

    @torch.no_grad()
    def step(self) -> None:
        """Moves every parameter at `schedule` times its group's rate."""
        self.state["steps"] += 1
        gradients = [[torch.zeros_like(p) if p.grad is None else p.grad for p in g.parameters] for g in self.groups]
        if self.clip:
            self._clip([gradient for some in gradients for gradient in some])
        for index, group in enumerate(self.groups):
            (self._muon if group.muon else self._adam)(index, group, gradients[index])
