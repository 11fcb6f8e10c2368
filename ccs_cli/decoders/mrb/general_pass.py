"""One pass of the general decoder, which takes any linear operator.

It knows an operator only as P = ΦᵀΦ, for orthonormal rows, and the measurements only as Φᵀy. Passes
repeat with the same weights. Unless they are called planes, tensors are lattice coefficients, (n, 256, h, w).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.mrb.adaptive import Conditions, threshold_like
from ccs_cli.decoders.mrb.driver import Conditioning, ErrorMap, MRBStack, ReuseBlock, State
from ccs_cli.decoders.mrb.layers import CONDITION, bfloat16_if, in_float32, zeroed
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.operators.arrays import Array, rows_first, rows_last, times
from ccs_cli.operators.base import Operator
from ccs_cli.operators.lattice import CELL, Lattice, usual_spectrum
from ccs_cli.operators.mixing import BANDS

TRAINED_PASSES = 4
_LEAST_COVERAGE = 0.06  # a residual is amplified by at most the inverse of this
_LEAST_POWER = 0.05  # grey levels²
_LINEAR_STEPS, _SETTLED = 24, 1e-2
_ROW_NEARNESS, _NEIGHBOUR_SHARE = 1.3, 0.4  # how the local spectrum is smoothed along rows, and across cells

Project = Callable[[Tensor], Tensor]


class Problem(NamedTuple):
    """What lives from pass to pass. The last three are (n, 256, 1, 1) or (n, 1, 1, 1)."""

    seen: Tensor  # Φᵀy: all that is known of the scene
    estimate: Tensor
    memory: Tensor  # a running sum of residuals, as in approximate message passing
    coverage: Tensor  # the share of each row that the operator sees
    noise: Tensor
    passes: Tensor  # that are done


class _SelfAdjoint(torch.autograd.Function):
    """P is its own transpose, so an operator needs no gradient of its own."""

    @staticmethod
    def forward(context: Any, coefficients: Tensor, project: Project) -> Tensor:
        context.project = project
        return project(coefficients)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.project(gradient), None


class _Feedback(Operator):
    """What the MRBs take for an operator: from an update to what P shows of it, and from coefficients to a plane."""

    def __init__(self, lattice: Lattice, project: Project) -> None:
        self.lattice, self.project = lattice, project

    def _seen(self, coefficients: Tensor) -> Tensor:
        with in_float32(coefficients):
            return _SelfAdjoint.apply(coefficients.float(), self.project)

    def sense(self, x: Array) -> Array:
        # As a decorator, `disable` would import the compiler, which takes longer than a small decode.
        seen = torch.compiler.disable(self._seen) if torch.compiler.is_compiling() else self._seen
        return seen(self.lattice.sense(x))

    def adjoint(self, y: Array) -> Array:
        return self.lattice.adjoint(y)


class _Amplification(nn.Module):
    """Adds the memory to the residual, amplified where the signal is likely to stand out of the aliasing."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = zeroed(nn.Conv2d(width, CELL**2, 2, stride=2, bias=False))
        self.mixing = zeroed(nn.Linear(CONDITION, 4))

    def forward(self, state: State, conditioning: Conditioning) -> tuple[Tensor, Tensor]:
        coverage, log_signal = conditioning.kinds
        keep, slope, bias, fresh = self.mixing(conditioning.condition).float().T[:, :, None, None, None]
        memory = torch.addcmul(state.residual, torch.sigmoid(2 * keep - 0.5), state.memory)
        log_aliasing = (memory.detach().square().mean((2, 3), keepdim=True) / coverage**2 + _LEAST_POWER).log()
        logit = torch.addcmul(2 * bias - 2 - (0.7 + slope) * log_aliasing, 0.7 + slope, log_signal)
        stands_out = torch.sigmoid(logit.add(self.gate(state.at8), alpha=0.5))
        return torch.addcmul(state.residual * (1 + fresh), stands_out, memory * (1 / coverage - 1)), memory


class _Block(ReuseBlock):
    def weigh(self, state: State, conditioning: Conditioning) -> tuple[Tensor, Tensor]:
        return self.doubt(state, conditioning)


class Pass(MRBStack):
    block = _Block
    spectrum: Tensor
    band_means: Tensor
    near_rows: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, 4, partial(_Amplification, config.widths[2]), reads_errors=True)
        self.describe = nn.Sequential(
            nn.Linear(len(BANDS) + 3 + TRAINED_PASSES, CONDITION), nn.SiLU(), zeroed(nn.Linear(CONDITION, CONDITION))
        )
        rows = torch.arange(CELL**2)
        in_band = torch.stack([(rows >= band.start) & (rows < band.stop) for band in BANDS])
        distances = rows.sqrt()[:, None] - rows.sqrt()
        near_rows = F.normalize(torch.exp(-distances.square() / _ROW_NEARNESS), 1, 1)[1:, 1:]
        self.register_buffer("spectrum", torch.tensor(usual_spectrum())[:, None, None], persistent=False)
        self.register_buffer("band_means", F.normalize(in_band.float(), 1, 1), persistent=False)
        # Row 0 is the brightness, and no guide to detail: it takes four times the energy of row 1 in its place.
        self.register_buffer("near_rows", F.pad(torch.cat([4 * near_rows[:1], near_rows]), (1, 0)), persistent=False)

    def add_last_step(self, config: ModelConfig, residual_weights: Callable[[], nn.Module]) -> None:
        self.trust = zeroed(nn.Linear(CONDITION, 1))

    def _condition(self, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
        """The operator in a few numbers; the error to expect; and how many first rows it is worth."""
        coverage, noise = problem.coverage, problem.noise
        ratio = coverage.mean(1, keepdim=True).clamp(1 / CELL**2, 1)
        mixedness = (coverage * (1 - coverage)).mean(1, keepdim=True) / (ratio * (1 - ratio) + 1e-3)
        rows = CELL**2 * ratio * (1 - 0.5 * mixedness**2)
        conditions = Conditions(threshold_like(rows), 0 * noise, noise * ratio.sqrt(), torch.ones_like(noise))
        levels = torch.cat([1 + ratio.log() / 2, 2 * mixedness - 1, torch.log1p(noise / 2)], 1).flatten(1)
        passes = problem.passes.flatten(1).clamp(max=TRAINED_PASSES - 1) == torch.arange(
            TRAINED_PASSES, device=noise.device
        )
        described = torch.cat([2 * coverage.flatten(1) @ self.band_means.T - 1, levels, passes], 1)
        return self.embed(conditions.levels()) + self.describe(described), conditions.typical_error(), rows

    def _local_spectrum(self, problem: Problem, rows: Tensor) -> tuple[Tensor, Tensor]:
        """From the estimate so far: the logarithm of each coefficient's likely power, and the error to expect in it."""
        coverage, spectrum = problem.coverage, self.spectrum
        energy = rows_first(times(rows_last(problem.estimate.square() / spectrum), self.near_rows.T))
        energy = torch.lerp(energy, F.avg_pool2d(energy, 3, 1, 1, count_include_pad=False), _NEIGHBOUR_SHARE)
        activity = (energy * coverage).sum(1, keepdim=True) / coverage.sum(1, keepdim=True)
        log_signal = (energy.add(activity, alpha=0.1) * spectrum + _LEAST_POWER).log()
        unseen = torch.minimum(spectrum, spectrum.take(rows.long().clamp(1, CELL**2 - 1))) * (1 - coverage)
        error = rows_last(problem.noise**2 * coverage).addcmul(rows_last(activity), rows_last(unseen))
        return log_signal, 0.7 * rows_first(error).sqrt()

    def forward(self, problem: Problem, project: Project, lattice: Lattice, low_precision: bool) -> Problem:
        condition, typical, rows = self._condition(problem)
        log_signal, error = self._local_spectrum(problem, rows)
        errors = ErrorMap.of(error / typical)
        kinds = problem.coverage.clamp(min=_LEAST_COVERAGE), log_signal
        conditioning = Conditioning(_Feedback(lattice, project), condition, typical * errors.by_pixel.sqrt(), kinds)
        start, residual = lattice.adjoint(problem.estimate)[:, None], problem.seen - project(problem.estimate)
        with bfloat16_if(low_precision, start):
            state = self.first_state(start, residual, errors, problem.memory.detach())
            ((_, state),) = self.states(state, conditioning, [len(self.blocks)])
        # Without noise, the result agrees with the measurements.
        trust = 1 / (1 + 4 * (problem.noise / typical) ** 2 * (4 * self.trust(condition))[:, :, None, None].exp())
        estimate = problem.estimate + lattice.sense(state.correction[:, 0]) + trust * state.residual
        return problem._replace(estimate=estimate, memory=state.memory, passes=problem.passes + 1)

    def linear_estimate(self, seen: Tensor, project: Project, noise: float) -> Tensor:
        """The best for the usual spectrum, by conjugate gradients."""
        spread = self.spectrum.clamp(max=self.spectrum[3]).sqrt()
        spread[0] *= 2
        solution = torch.zeros_like(seen)
        direction = residual = spread * seen
        energy = residual.square().sum()
        for _ in range(_LINEAR_STEPS):
            if energy < _SETTLED * seen.numel():
                break
            bent = spread * project(spread * direction) + noise**2 * direction
            length = energy / (direction * bent).sum()
            solution, residual = solution + length * direction, residual - length * bent
            previous, energy = energy, residual.square().sum()
            direction = residual + energy / previous * direction
        return spread * solution
