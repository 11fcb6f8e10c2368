"""One pass of the general decoder: a stack of MRBs that takes any linear operator.

The operator's rows are made orthonormal first. Then P = ΦᵀΦ is a projection, which keeps the
measured part of a scene. A pass knows the operator only as P, and the measurements only as their
back-projection Φᵀy. All passes have the same weights.

Unless they are called planes, tensors are the lattice's coefficients, (n, 256, h, w), in grey
levels. The weights were trained with the constants here, so changing one needs new training.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.mrb.adaptive import INPUTS, Conditions, threshold_like
from ccs_cli.decoders.mrb.driver import (
    Conditioning,
    ErrorMap,
    Features,
    MRBStack,
    ReuseBlock,
    State,
)
from ccs_cli.decoders.mrb.layers import (
    CONDITION,
    add_conv,
    bfloat16_if,
    in_float32,
    to_depth,
    to_pixels,
    zeroed,
)
from ccs_cli.decoders.mrb.peaks import PeakFilter
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.operators.arrays import Array, rows_first, rows_last, times
from ccs_cli.operators.base import Operator
from ccs_cli.operators.conjugate_gradient import conjugate_gradient
from ccs_cli.operators.lattice import CELL, Lattice, usual_spectrum
from ccs_cli.operators.mixing import BANDS

TRAINED_PASSES = 4  # the network is told which pass it runs; later ones count as the last of these
_ROWS = CELL**2  # of the lattice
_MIN_COVERAGE = 0.06  # a residual is divided by its row's coverage, but by no less than this
_POWER_FLOOR = 0.05  # grey levels², added to a power before its logarithm is taken

# The gate that amplifies a residual is sigmoid(offset + gain × log SNR). The network learns
# corrections to these starting values.
_GATE_OFFSET = -2
_GATE_GAIN = 0.7
_MEMORY_LOGIT = -0.5  # likewise for the share of the memory that each block keeps
_PEAKS_GAIN = 8  # brings a residual's peaks, in units of the expected error, to about unit size

# A coefficient's likely power is smoothed from the estimate so far.
_ROW_SMOOTHING = 1.3  # rows i and j are averaged with the weight exp(-(√i - √j)² / this)
_BRIGHTNESS_FACTOR = 4  # row 0 says nothing of detail, so it takes this times the energy of row 1
_NEIGHBOUR_SHARE = 0.4  # the weight of the mean of 3×3 cells, against that of the cell itself
_ACTIVITY_SHARE = 0.1  # of a cell's mean energy, added to each of its rows
_ERROR_SCALE = 0.7  # the error to expect, over the root of the power that was not measured

# The last step adds the residual with the gain 1 / (1 + this × noise² / error²), before training.
_NOISE_WEIGHT = 4

# The linear estimate, from which the first pass starts.
LINEAR_ITERATIONS = 24  # at most
QUICK_ITERATIONS = 14  # for training, teaching and a single pass, which lose under 0.1 dB by it
_LINEAR_TOLERANCE = 1e-2  # the mean square of the normal equations' residual at which it stops
_FLAT_PRIOR_ROW = 3  # coarser rows get no more variance than this one, which speeds convergence

Project = Callable[[Tensor], Tensor]  # applies P to coefficients


class Problem(NamedTuple):
    """What one pass hands to the next, for a batch of n planes."""

    back_projection: Tensor  # Φᵀy, which is all that is known of the scene
    estimate: Tensor
    memory: Tensor  # a running sum of residuals, as in approximate message passing
    coverage: Tensor  # (n, 256, 1, 1)
    noise: Tensor  # (n, 1, 1, 1): the sigma of the measurements
    passes: Tensor  # (n, 1, 1, 1): how many are done


class _SelfAdjoint(torch.autograd.Function):
    """Applies P. As P is its own transpose, training needs no gradients from the operator."""

    @staticmethod
    def forward(context: Any, coefficients: Tensor, project: Project) -> Tensor:
        context.project = project
        return project(coefficients)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.project(gradient), None


class _ProjectedLattice(Operator):
    """The operator that the MRBs get: the lattice, and then P.

    `adjoint` leaves P out, because the MRBs also pass it coefficients that were not measured.
    """

    def __init__(self, lattice: Lattice, project: Project) -> None:
        self.lattice = lattice
        self.project = project

    def _project(self, coefficients: Tensor) -> Tensor:
        with in_float32(coefficients):
            return _SelfAdjoint.apply(coefficients.float(), self.project)

    def sense(self, x: Array) -> Array:
        # P differs from call to call, so it is not compiled. As a decorator, `disable` would
        # import the compiler, which takes longer than a small decode.
        is_compiling = torch.compiler.is_compiling()
        project = torch.compiler.disable(self._project) if is_compiling else self._project
        return project(self.lattice.sense(x))

    def adjoint(self, y: Array) -> Array:
        return self.lattice.adjoint(y)


class _Amplifier(nn.Module):
    """Makes up for what P removes from a residual.

    P keeps only the share `coverage` of a coefficient's error, and spreads aliasing over its
    row. Dividing by the coverage restores the error, but amplifies the aliasing too. So a gate
    allows it only where the signal is likely to stand out.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = zeroed(nn.Conv2d(width, _ROWS, 2, stride=2, bias=False))
        self.mixing = zeroed(nn.Linear(CONDITION, 4))

    def forward(self, state: State, conditioning: Conditioning) -> tuple[Tensor, Tensor]:
        """Returns the amplified residual, and the next memory."""
        coverage, log_signal, _ = conditioning.hints
        learned = self.mixing(conditioning.condition).float().T[:, :, None, None, None]
        # Four learned corrections for each plane, which are 0 before training.
        more_memory, more_gain, more_offset, more_residual = learned
        kept_share = torch.sigmoid(2 * more_memory + _MEMORY_LOGIT)
        memory = torch.addcmul(state.residual, kept_share, state.memory)

        memory_power = memory.detach().square().mean((2, 3), keepdim=True)
        log_aliasing = (memory_power / coverage**2 + _POWER_FLOOR).log()
        offset = _GATE_OFFSET + 2 * more_offset
        gain = _GATE_GAIN + more_gain
        # offset + gain × (log_signal - log_aliasing), where only log_signal is a large array.
        logit = torch.addcmul(offset - gain * log_aliasing, gain, log_signal)
        gate = torch.sigmoid(logit.add(self.gate(state.at8), alpha=0.5))

        removed_by_projection = memory * (1 / coverage - 1)
        residual = state.residual * (1 + more_residual)
        return torch.addcmul(residual, gate, removed_by_projection), memory


class _AmplifyingBlock(ReuseBlock):
    """An MRB whose residual goes through an `_Amplifier`."""

    def weigh(self, state: State, conditioning: Conditioning) -> tuple[Tensor, Tensor]:
        return self.doubt(state, conditioning)


class _PeakBlock(_AmplifyingBlock):
    """An MRB that also takes regular patterns from the memory, with a `PeakFilter`."""

    def __init__(self, config: ModelConfig, amplifier: nn.Module) -> None:
        super().__init__(config, amplifier)
        width2 = config.widths[0]
        self.peaks = PeakFilter()
        self.peaks_in = zeroed(nn.Conv2d(2**2, width2, 1, bias=False))  # adds them to the features
        self.peaks_out = zeroed(nn.Conv2d(width2, 2**2, 1, bias=False))  # gives their step size

    def propose(
        self, state: State, back_projection: Tensor, conditioning: Conditioning
    ) -> tuple[Features, Tensor]:
        coverage, _, plane_before_pass = conditioning.hints
        estimate = (plane_before_pass + state.correction)[:, 0]
        amplified = conditioning.operator.adjoint(state.memory / coverage)
        peaks = self.peaks(estimate, amplified, conditioning.condition)[:, None]

        scaled = (peaks * (_PEAKS_GAIN / conditioning.scale)).to(state.at2.dtype)
        at2 = add_conv(state.at2, self.peaks_in, to_depth(scaled, 2))
        state = State(at2, state.at4, state.at8, state.correction, state.residual, state.memory)
        (at2, at4, at8), update = super().propose(state, back_projection, conditioning)
        step_size = 2 * to_pixels(self.peaks_out(at2)).float()
        return (at2, at4, at8), update.addcmul(step_size, peaks)


def _row_smoothing() -> Tensor:
    """A matrix (256, 256) that averages each of the lattice's rows with those of like frequency."""
    frequency = torch.arange(_ROWS).sqrt()
    weights = torch.exp(-(frequency[:, None] - frequency).square() / _ROW_SMOOTHING)
    of_detail = F.normalize(weights, p=1, dim=1)[1:, 1:]
    return F.pad(torch.cat([_BRIGHTNESS_FACTOR * of_detail[:1], of_detail]), (1, 0))


class Pass(MRBStack):
    """Improves the estimate of a `Problem`."""

    spectrum: Tensor  # (256, 1, 1): each row's usual variance in photos
    band_means: Tensor  # (bands, 256): averages the rows of each band
    row_smoothing: Tensor  # (256, 256): averages each row with those of like frequency

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, INPUTS, partial(_Amplifier, config.widths[2]), reads_errors=True)
        inputs = len(BANDS) + 3 + TRAINED_PASSES  # as `_describe` makes them
        self.describe = nn.Sequential(
            nn.Linear(inputs, CONDITION), nn.SiLU(), zeroed(nn.Linear(CONDITION, CONDITION))
        )
        rows = torch.arange(_ROWS)
        in_band = torch.stack([(rows >= band.start) & (rows < band.stop) for band in BANDS])
        spectrum = torch.tensor(usual_spectrum())[:, None, None]
        self.register_buffer("spectrum", spectrum, persistent=False)
        self.register_buffer("band_means", F.normalize(in_band.float(), 1, 1), persistent=False)
        self.register_buffer("row_smoothing", _row_smoothing(), persistent=False)

    def block(self, config: ModelConfig, residual_weights: nn.Module, index: int) -> ReuseBlock:
        # A peak filter in every block would be too slow.
        has_peak_filter = config.peak_filters and index % 2 == 0
        return (_PeakBlock if has_peak_filter else _AmplifyingBlock)(config, residual_weights)

    def add_last_step(self, config: ModelConfig, residual_weights: Callable[[], nn.Module]) -> None:
        self.trust = zeroed(nn.Linear(CONDITION, 1))

    def _describe(self, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
        """Sums up how the planes were measured.

        Returns the condition of the MRBs, the RMS error to expect, and how many of the lattice's
        first rows would be worth as much as the operator.
        """
        coverage, noise = problem.coverage, problem.noise
        ratio = coverage.mean(1, keepdim=True).clamp(1 / _ROWS, 1)
        # 0 if each row is measured wholly or not at all, and 1 if all rows are covered alike.
        partly_covered = (coverage * (1 - coverage)).mean(1, keepdim=True)
        evenness = partly_covered / (ratio * (1 - ratio) + 1e-3)
        # Even coverage wastes measurements on weak rows, so it is worth only half as many.
        rows = _ROWS * ratio * (1 - 0.5 * evenness**2)
        step, is_fixed = torch.zeros_like(noise), torch.ones_like(noise)
        conditions = Conditions(threshold_like(rows), step, noise * ratio.sqrt(), is_fixed)

        # Each input is scaled to about -1 to 1.
        by_band = 2 * coverage.flatten(1) @ self.band_means.T - 1
        overall = torch.cat([1 + ratio.log() / 2, 2 * evenness - 1, torch.log1p(noise / 2)], 1)
        number = problem.passes.flatten(1).clamp(max=TRAINED_PASSES - 1)
        which_pass = number == torch.arange(TRAINED_PASSES, device=noise.device)
        inputs = torch.cat([by_band, overall.flatten(1), which_pass], 1)
        condition = self.embed(conditions.as_inputs()) + self.describe(inputs)
        return condition, conditions.typical_error(), rows

    def _local_spectrum(self, problem: Problem, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logarithm of each coefficient's likely power, and the error to expect in it.

        Both are judged from the estimate so far. `rows` is as `_describe` gives it.
        """
        coverage, spectrum = problem.coverage, self.spectrum
        whitened = problem.estimate.square() / spectrum
        energy = rows_first(times(rows_last(whitened), self.row_smoothing.T))
        of_neighbours = F.avg_pool2d(energy, 3, 1, 1, count_include_pad=False)
        energy = torch.lerp(energy, of_neighbours, _NEIGHBOUR_SHARE)
        # How busy each cell is, relative to the usual spectrum.
        activity = (energy * coverage).sum(1, keepdim=True) / coverage.sum(1, keepdim=True)
        signal = energy.add(activity, alpha=_ACTIVITY_SHARE) * spectrum + _POWER_FLOOR

        # What was not measured is taken to be no stronger than the first row that would be lacking,
        # if the operator were so many first rows.
        first_lacking = spectrum.take(rows.long().clamp(1, _ROWS - 1))
        unmeasured = torch.minimum(spectrum, first_lacking) * (1 - coverage)
        from_noise = rows_last(problem.noise**2 * coverage)
        variance = from_noise.addcmul(rows_last(activity), rows_last(unmeasured))
        return signal.log(), _ERROR_SCALE * rows_first(variance).sqrt()

    def forward(
        self, problem: Problem, project: Project, lattice: Lattice, low_precision: bool
    ) -> Problem:
        """Returns the problem after one more pass. `low_precision` allows bfloat16."""
        condition, typical_error, rows = self._describe(problem)
        log_signal, error = self._local_spectrum(problem, rows)
        errors = ErrorMap.of(error / typical_error)
        scale = typical_error * errors.by_pixel.sqrt()
        plane = lattice.adjoint(problem.estimate)[:, None]
        hints = problem.coverage.clamp(min=_MIN_COVERAGE), log_signal, plane
        conditioning = Conditioning(_ProjectedLattice(lattice, project), condition, scale, hints)

        residual = problem.back_projection - project(problem.estimate)
        with bfloat16_if(low_precision, plane):
            state = self.first_state(plane, residual, errors, problem.memory.detach())
            ((_, state),) = self.states(state, conditioning, [len(self.blocks)])

        # A Wiener gain on the last residual. Without noise it is 1, and the result is consistent.
        learned = (4 * self.trust(condition))[:, :, None, None].exp()
        gain = 1 / (1 + _NOISE_WEIGHT * (problem.noise / typical_error) ** 2 * learned)
        estimate = problem.estimate + lattice.sense(state.correction[:, 0]) + gain * state.residual
        return problem._replace(estimate=estimate, memory=state.memory, passes=problem.passes + 1)

    def mirrored(
        self, problem: Problem, project: Project, lattice: Lattice, low_precision: bool
    ) -> Problem:
        """A pass on the scene's mirror image. Its errors differ from a plain pass's.

        Mirroring mixes rows of like frequency, so the coverage stays about right as it is.
        """

        def mirror(coefficients: Tensor) -> Tensor:
            return lattice.sense(lattice.adjoint(coefficients).flip(-1))

        def mirror_problem(of: Problem) -> Problem:
            return of._replace(
                back_projection=mirror(of.back_projection),
                estimate=mirror(of.estimate),
                memory=mirror(of.memory),
            )

        def mirrored_project(coefficients: Tensor) -> Tensor:
            return mirror(project(mirror(coefficients)))

        improved = self(mirror_problem(problem), mirrored_project, lattice, low_precision)
        return mirror_problem(improved)

    def linear_estimate(
        self,
        back_projection: Tensor,
        project: Project,
        noise: Array,
        iterations: int,
        may_wait: bool = True,
    ) -> Tensor:
        """The linear estimate with the least squared error, for scenes of the usual spectrum.

        With S the standard deviations of the rows, it is Sz, where (SPS + noise²)z = SΦᵀy.
        `noise` is one sigma, or (n, 1, 1, 1). Unless it `may_wait` for the device to learn that
        all planes have converged, it runs every iteration.
        """

        def is_unsolved(residual: Tensor) -> Tensor:
            return residual.square().mean((1, 2, 3), keepdim=True) >= _LINEAR_TOLERANCE

        deviations = self.spectrum.clamp(max=self.spectrum[_FLAT_PRIOR_ROW]).sqrt()
        deviations[0] *= 2  # brightness varies more than any detail
        solution = conjugate_gradient(
            lambda z: deviations * project(deviations * z) + noise**2 * z,
            deviations * back_projection,
            iterations,
            batch_axes=1,
            precondition=lambda residual: residual * is_unsolved(residual),  # the rest stand still
            has_converged=lambda residual: may_wait and not is_unsolved(residual).any(),
        )
        return deviations * solution.x
