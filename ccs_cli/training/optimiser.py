"""Muon for convolution matrices and torch's Adam for the rest.

All state, and the learning rates, are tensors that never move, so that a CUDA graph can hold a step.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from ccs_cli.decoders.estimator import Network
from ccs_cli.training.settings import Settings

_USUAL_RATE = 1e-3
_BETAS = {"paper": (0.9, 0.999), "fast": (0.9, 0.99)}
_TINY = 1e-12
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # of Jordan et al. (2024)
_NARROWEST_FOR_MUON = 16  # channels
_LINEAR_PARTS = ("sensing", "initial")
_MUON_MOMENTUM = 0.95
_MUON_RMS = 0.2  # of an update at rate 1; about Adam's
_MUON_DECAY = 0.05
_CLIP_FACTOR = 2  # times the running mean of the gradient's norm
_CLIP_MEMORY = 50  # steps
_ADAM_MOMENTS = {"mean": "exp_avg", "square": "exp_avg_sq"}  # a checkpoint's names, and torch's


def _group(settings: Settings, network: Network) -> dict[tuple[float, bool], list[Tensor]]:
    """The parameters that are not frozen, by their peak learning rate and by whether Muon moves them."""
    fast = settings.recipe == "fast"
    relative_rates = settings.objective.recipe.relative_rates if fast else {}
    groups: dict[tuple[float, bool], list[Tensor]] = defaultdict(list)
    for name, parameter in network.named_parameters():
        part = name.split(".")[0]
        rate = (settings.rate or _USUAL_RATE) * relative_rates.get(part, 1.0)
        is_matrix = parameter.ndim == 4 and min(parameter.shape[:2]) >= _NARROWEST_FOR_MUON
        muon = fast and network.tuned and is_matrix and part not in _LINEAR_PARTS
        if parameter.requires_grad:
            groups[rate, muon].append(parameter)
    return groups


def _orthogonalise(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings the singular values of a batch of matrices, (n, rows, columns), near 1."""
    linear, cubic, quintic = _NEWTON_SCHULZ
    tall = x.shape[1] > x.shape[2]
    x = (x / (x.flatten(1).norm(dim=1)[:, None, None] + _TINY)).to(dtype)
    x = x.mT.contiguous() if tall else x
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.mT if tall else x


def _as_matrix(weight: Tensor) -> Tensor:
    """A view, because the weights are channels-last."""
    return weight.permute(0, 2, 3, 1).flatten(1)


class _Muon:
    """Steps all convolutions of one shape as a batch. torch.optim.Muon takes only 2-D tensors, one at a time."""

    def __init__(self, parameters: list[Tensor], rate: float, dtype: torch.dtype) -> None:
        self.parameters, self.rate, self.dtype = parameters, rate, dtype
        self.mean = parameters[0].new_zeros(len(parameters), *_as_matrix(parameters[0]).shape)

    def step(self, schedule: Tensor) -> None:
        gradient = torch.stack([_as_matrix(parameter.grad) for parameter in self.parameters])  # type: ignore[arg-type]
        self.mean.lerp_(gradient, 1 - _MUON_MOMENTUM)
        direction = _orthogonalise(gradient.lerp_(self.mean, _MUON_MOMENTUM), self.dtype)  # Nesterov's look ahead
        rate = schedule * self.rate
        update = gradient.copy_(direction).mul_(rate * _MUON_RMS * max(gradient.shape[1:]) ** 0.5)
        weights = [_as_matrix(parameter) for parameter in self.parameters]
        torch._foreach_mul_(weights, 1 - _MUON_DECAY * rate)
        torch._foreach_sub_(weights, list(update))


class Optimiser:
    """Moves every parameter at `schedule` times its group's rate."""

    def __init__(self, settings: Settings, network: Network, low_precision: bool) -> None:
        groups = _group(settings, network)
        self.clip = settings.recipe == "fast"
        self.parameters = [parameter for group in groups.values() for parameter in group]
        self.schedule, self.steps, self.mean_norm = (self.parameters[0].new_zeros(()) for _ in range(3))

        self.adam = torch.optim.Adam([{"params": []}], betas=_BETAS[settings.recipe], fused=True)
        self.adam.param_groups.clear()  # torch wants a group to start with, and there may be none
        alike = defaultdict(list)  # Muon's parameters, by rate and shape
        for (rate, muon), group in groups.items():
            if not muon:
                self.adam.add_param_group({"params": group, "lr": self.steps.clone(), "peak": rate})
            for parameter in group:
                if muon:
                    alike[rate, parameter.shape].append(parameter)
                else:  # torch would wait for the first step
                    moments = {name: torch.zeros_like(parameter) for name in _ADAM_MOMENTS.values()}
                    self.adam.state[parameter] = moments | {"step": self.steps.clone()}
        dtype = torch.bfloat16 if low_precision else torch.float32
        self.muons = [_Muon(parameters, rate, dtype) for (rate, _), parameters in alike.items()]

    def _own_state(self) -> dict[str, Tensor]:
        """By their names in a checkpoint, which numbers the groups, Adam's first."""
        means = {f"{index}.mean": muon.mean for index, muon in enumerate(self.muons, len(self.adam.param_groups))}
        return {"steps": self.steps, "mean_norm": self.mean_norm} | means

    def _adam_moments(self) -> Iterator[tuple[str, list[Tensor]]]:
        for index, group in enumerate(self.adam.param_groups):
            for name, torch_name in _ADAM_MOMENTS.items():
                yield f"{index}.{name}", [self.adam.state[parameter][torch_name] for parameter in group["params"]]

    def state_dict(self) -> dict[str, Tensor]:
        """Adam's moments are joined into one vector per group."""
        joined = {name: torch.cat([part.flatten() for part in parts]) for name, parts in self._adam_moments()}
        return self._own_state() | joined

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Copies into the tensors that are there."""
        for name, tensor in self._own_state().items():
            tensor.copy_(state[name])
        for name, parts in self._adam_moments():
            for part, piece in zip(parts, state[name].split([part.numel() for part in parts]), strict=True):
                part.copy_(piece.view(part.shape))
        for moments in self.adam.state.values():
            moments["step"].copy_(self.steps)

    def _clip(self, gradients: list[Tensor]) -> None:
        norm = torch.nn.utils.get_total_norm(gradients)
        clipped = torch.where(self.mean_norm > 0, torch.minimum(norm, _CLIP_FACTOR * self.mean_norm), norm)
        torch._foreach_mul_(gradients, clipped / (norm + _TINY))
        self.mean_norm.lerp_(clipped, 1 / self.steps.clamp(max=_CLIP_MEMORY))

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if self.clip:
            self._clip([parameter.grad for parameter in self.parameters])  # type: ignore[misc]
        for group in self.adam.param_groups:
            torch.mul(self.schedule, group["peak"], out=group["lr"])
            # The fused kernel is the same either way, but torch objects if the flag is not the truth.
            group["capturable"] = self.schedule.is_cuda and torch.cuda.is_current_stream_capturing()
        self.adam.step()
        for muon in self.muons:
            muon.step(self.schedule)
