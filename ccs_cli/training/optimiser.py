"""The optimiser: Muon for the weights of wide convolutions, and torch's Adam for the rest.

Muon (Jordan et al. 2024) is momentum whose update is made orthogonal. All state, and the learning
rates, are tensors that never move in memory, so that a CUDA graph can hold a step.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from ccs_cli.decoders.estimator import Network
from ccs_cli.training.settings import Settings

_USUAL_RATE = 1e-3  # the peak learning rate, as in the MR-CCSNet paper
_BETAS = {"paper": (0.9, 0.999), "fast": (0.9, 0.99)}  # Adam's, by recipe
_TINY = 1e-12  # keeps a division by a norm finite
_ADAM_MOMENTS = {"mean": "exp_avg", "square": "exp_avg_sq"}  # a checkpoint's names, and torch's

# Muon, as Jordan et al. give it.
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # the coefficients of x, x³ and x⁵
_MUON_MOMENTUM = 0.95
# Our own choices for it.
_NARROWEST_FOR_MUON = 16  # channels, in and out
_LINEAR_PARTS = "sensing", "initial"  # these parts of a network are left to Adam
_MUON_RMS = 0.2  # of an update at a rate of 1. It is about Adam's, so one rate serves both
_MUON_DECAY = 0.05  # weight decay, as a multiple of the rate

_CLIP_FACTOR = 2  # the gradient's norm is cut to this multiple of its running mean,
_CLIP_MEMORY = 50  # which is taken over about this many steps


def _group(settings: Settings, network: Network) -> dict[tuple[float, bool], list[Tensor]]:
    """The parameters that learn, by their peak learning rate and by whether Muon moves them.

    A checkpoint stores moments in this order with no names, so it must never change.
    """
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
        higher_terms = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, higher_terms, x, beta=linear)
    return x.mT if tall else x


def _as_matrix(weight: Tensor) -> Tensor:
    """A convolution's weight as (outputs, inputs × taps). In channels-last memory it is a view."""
    return weight.permute(0, 2, 3, 1).flatten(1)


class _Muon:
    """Muon on all weights of one shape as a batch. torch's own takes one matrix at a time."""

    def __init__(self, parameters: list[Tensor], rate: float, dtype: torch.dtype) -> None:
        self.parameters = parameters
        self.rate = rate
        self.dtype = dtype
        self.mean = parameters[0].new_zeros(len(parameters), *_as_matrix(parameters[0]).shape)

    def step(self, schedule: Tensor) -> None:
        """Moves the weights, at `schedule` times the peak rate."""
        gradient = torch.stack([_as_matrix(p.grad) for p in self.parameters])  # type: ignore[arg-type]
        self.mean.lerp_(gradient, 1 - _MUON_MOMENTUM)
        look_ahead = gradient.lerp_(self.mean, _MUON_MOMENTUM)  # Nesterov's momentum
        direction = _orthogonalise(look_ahead, self.dtype)
        rate = schedule * self.rate
        # The RMS of an orthogonal matrix is one over the root of its longer side.
        update = gradient.copy_(direction).mul_(rate * _MUON_RMS * max(gradient.shape[1:]) ** 0.5)
        weights = [_as_matrix(parameter) for parameter in self.parameters]
        torch._foreach_mul_(weights, 1 - _MUON_DECAY * rate)
        torch._foreach_sub_(weights, list(update))


class Optimiser:
    """Moves every parameter. Its learning rate is `schedule` times the peak rate of its group."""

    def __init__(self, settings: Settings, network: Network, low_precision: bool) -> None:
        groups = _group(settings, network)
        self.clip = settings.recipe == "fast"
        self.parameters = [parameter for group in groups.values() for parameter in group]
        zero = self.parameters[0].new_zeros(())
        self.schedule = zero.clone()  # the share of the peak rate
        self.steps = zero.clone()  # that have been taken
        self.mean_norm = zero.clone()  # of recent gradients

        self.adam = torch.optim.Adam([{"params": []}], betas=_BETAS[settings.recipe], fused=True)
        self.adam.param_groups.clear()  # torch wants a group to start with, and there may be none
        alike = defaultdict(list)  # Muon's parameters, by rate and shape
        for (rate, muon), group in groups.items():
            if not muon:
                self.adam.add_param_group({"params": group, "lr": zero.clone(), "peak": rate})
            for parameter in group:
                if muon:
                    alike[rate, parameter.shape].append(parameter)
                else:  # torch would make this state at the first step, too late for a resume
                    moments = {key: torch.zeros_like(parameter) for key in _ADAM_MOMENTS.values()}
                    self.adam.state[parameter] = moments | {"step": zero.clone()}
        dtype = torch.bfloat16 if low_precision else torch.float32
        self.muons = [_Muon(parameters, rate, dtype) for (rate, _), parameters in alike.items()]

    def _own_state(self) -> dict[str, Tensor]:
        """All state but Adam's, by its names in a checkpoint. Adam's groups are numbered first."""
        numbered = enumerate(self.muons, len(self.adam.param_groups))
        means = {f"{index}.mean": muon.mean for index, muon in numbered}
        return {"steps": self.steps, "mean_norm": self.mean_norm} | means

    def _adam_moments(self) -> Iterator[tuple[str, list[Tensor]]]:
        """Each name in a checkpoint, and the moments of a group's parameters that it joins."""
        for index, group in enumerate(self.adam.param_groups):
            states = [self.adam.state[parameter] for parameter in group["params"]]
            for name, torch_name in _ADAM_MOMENTS.items():
                yield f"{index}.{name}", [state[torch_name] for state in states]

    def state_dict(self) -> dict[str, Tensor]:
        """The state for a checkpoint. Adam's moments are joined into one vector for each group."""
        moments = self._adam_moments()
        joined = {name: torch.cat([part.flatten() for part in parts]) for name, parts in moments}
        return self._own_state() | joined

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Takes the state from a checkpoint, by copying into the tensors in place."""
        for name, tensor in self._own_state().items():
            tensor.copy_(state[name])
        for name, parts in self._adam_moments():
            pieces = state[name].split([part.numel() for part in parts])
            for part, piece in zip(parts, pieces, strict=True):
                part.copy_(piece.view(part.shape))
        for moments in self.adam.state.values():
            moments["step"].copy_(self.steps)

    def _clip(self, gradients: list[Tensor]) -> None:
        """Scales the gradients down if their norm is far above that of recent steps."""
        norm = torch.nn.utils.get_total_norm(gradients)
        limit = _CLIP_FACTOR * self.mean_norm  # 0 at the first step, which is not clipped
        clipped = torch.where(limit > 0, torch.minimum(norm, limit), norm)
        torch._foreach_mul_(gradients, clipped / (norm + _TINY))
        self.mean_norm.lerp_(clipped, 1 / self.steps.clamp(max=_CLIP_MEMORY))

    @torch.no_grad()
    def step(self) -> None:
        """Moves all parameters along their gradients."""
        self.steps += 1
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if self.clip:
            self._clip([parameter.grad for parameter in self.parameters])  # type: ignore[misc]
        for group in self.adam.param_groups:
            torch.mul(self.schedule, group["peak"], out=group["lr"])
            # The fused kernel is the same either way, but torch objects if this flag is untrue.
            group["capturable"] = self.schedule.is_cuda and torch.cuda.is_current_stream_capturing()
        self.adam.step()
        for muon in self.muons:
            muon.step(self.schedule)
