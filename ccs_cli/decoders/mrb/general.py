"""The general decoder, which takes the measurements of any linear operator.

It restates them in the lattice's coefficients, as a `Problem`, and runs several passes over that.
general_pass.py has the pass, and explains P. Unless they are called planes, tensors are
coefficients, (n, 256, h, w), in grey levels.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ccs_cli.decoders.base import tile_progress
from ccs_cli.decoders.estimator import Network, known_rows, part_of
from ccs_cli.decoders.mrb.adaptive import AdaptiveChroma, LatticeBuffers
from ccs_cli.decoders.mrb.colour import FLAT_TOLERANCE
from ccs_cli.decoders.mrb.general_pass import (
    LINEAR_ITERATIONS,
    QUICK_ITERATIONS,
    Pass,
    Problem,
    Project,
)
from ccs_cli.decoders.mrb.layers import switch_to_eight_bits
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.errors import ModelError
from ccs_cli.images.planes import Span
from ccs_cli.operators.arrays import Array, padded, rows_first
from ccs_cli.operators.base import MOST_NOISE, Operator
from ccs_cli.operators.lattice import CELL, Lattice
from ccs_cli.sensing.sensor import Measurements

# The limits below are ones that we picked.
_PROBED_CELLS = 64  # an unknown coverage is estimated from at least this many cells of random signs
_REGION_MARGIN = 2  # cells around a region that the network is shown
_WELL_COVERED = 0.3  # above this coverage, a row of chroma is taken from a pass, not from luma
_MIN_COVERAGE = 1.6e-5  # an estimated coverage is kept above 0, as energies are divided by it
_MAX_ASYMMETRY = 1e-3  # between <Φx, y> and <x, Φᵀy>, relative to |Φx||y|

# Small planes run as one batch, up to this many pixels. More would no longer fit a CPU's cache.
_BATCH_PIXELS = 256 * 256
# A trial on held-out readings makes this many passes, which chose as well as three on simulated
# experiments. A plane of more pixels than this gets one, to save time.
_TRIAL_PASSES = 2
_LARGE_PLANE = 768 * 768

# A pass has diverged if its estimate has far more energy than the measurements imply.
_MAX_ENERGY_RATIO = 1.5
_SPARE_POWER = 1.0  # grey levels² for each coefficient, allowed on top of that
_MIN_MEASUREMENTS = 100  # fewer do not tell the energy well enough

# Part of the format: weights files hold these bytes in place of an operator's tensors.
_OPERATOR_NAME = b"ccs global 1"

_Cells = tuple[slice, slice]  # down and across
_OnePass = Callable[[Problem, Project], Problem]


class Region(NamedTuple):
    """Cells that the operator senses apart from all others, and P on those."""

    cells: _Cells
    project: Project


class PlaneProblem(NamedTuple):
    """The problem of a whole plane, which is solved region by region."""

    problem: Problem
    regions: list[Region]
    size: tuple[int, int]  # the plane's height and width in pixels
    linear: Tensor  # the estimate before any pass


def _seeded_signs(shape: Sequence[int], like: Tensor) -> Tensor:
    """Random signs that are the same each time, so that a file always gives the same picture."""
    bits = torch.randint(2, shape, generator=torch.Generator().manual_seed(0))
    return (2 * bits - 1).to(like)


def _check_adjoint(operator: Operator, y: Tensor) -> None:
    """The dot-product test, which raises unless <Φx, z> = <x, Φᵀz> for a random x and z."""
    x = _seeded_signs([1, *operator.adjoint(y).shape[1:]], y)
    sensed = operator.sense(x)
    z = sensed + sensed.std(correction=0) * _seeded_signs(sensed.shape, y)
    asymmetry = (sensed * z).sum() - (x * operator.adjoint(z)).sum()
    if not asymmetry.abs() <= _MAX_ASYMMETRY * sensed.norm() * z.norm():
        raise ModelError("the operator's adjoint is not the transpose of its sensing")


def first_problem(
    back_projection: Tensor, estimate: Tensor, coverage: Tensor, noise: Array
) -> Problem:
    """The problem before any pass. `noise` is one sigma, or one for each plane."""
    ones = estimate.new_ones(len(estimate), 1, 1, 1)
    memory = torch.zeros_like(back_projection)
    return Problem(back_projection, estimate, memory, coverage * ones, noise * ones, 0 * ones)


def _pixels(measured: Measurements) -> int:
    """How many pixels one plane of the batch has."""
    return measured.operator.adjoint(measured.values[:1]).numel()


def _batches(measured: Measurements) -> list[slice]:
    """The planes that run together."""
    count, operator = len(measured.values), measured.operator
    # The global GSM, and an operator without directions, need another projection for each plane
    # whose readings are held out.
    runs_alone = count == 1 or operator.lattice_form() or not operator.has_directions
    size = 1 if runs_alone else max(_BATCH_PIXELS // _pixels(measured), 1)
    return [slice(start, start + size) for start in range(0, count, size)]


def _with_margin(cells: _Cells) -> tuple[_Cells, _Cells]:
    """Returns a window around the cells of a region, and where those lie in that window."""
    down, across = (
        Span(span, slice(max(span.start - _REGION_MARGIN, 0), span.stop + _REGION_MARGIN))
        for span in cells
    )
    return (down.window, across.window), (down.core_in_window, across.core_in_window)


def _on_core(core: _Cells, function: Project, window: Tensor) -> Tensor:
    """Applies `function` to the core of a window, and gives zeros in its margin."""
    result = torch.zeros_like(window)
    result[..., *core] = function(window[..., *core])
    return result


def _has_diverged(problem: Problem, core: _Cells) -> Tensor:
    """Says for each plane, (n, 1, 1, 1), whether a pass ran away, as it can on binary noise.

    The back-projection holds about the share `coverage` of each row's true energy, or more.
    """
    estimate, coverage = problem.estimate[..., *core], problem.coverage
    row = torch.arange(CELL**2, device=coverage.device)[:, None, None]
    is_measured_detail = (coverage > _MIN_COVERAGE) & (row > 0)

    def energy(coefficients: Tensor, share: Tensor | float) -> Tensor:
        by_row = torch.linalg.vector_norm(coefficients, dim=(2, 3), keepdim=True).square() / share
        return by_row.where(is_measured_detail, 0).sum(1, keepdim=True)

    cells = estimate[0, 0].numel()
    implied = energy(problem.back_projection, coverage)
    allowed = _MAX_ENERGY_RATIO * implied + cells * CELL**2 * _SPARE_POWER
    is_plausible = energy(estimate, 1) <= allowed  # false for NaN too
    measurements = cells * coverage.sum(1, keepdim=True)
    return ~is_plausible & (measurements >= _MIN_MEASUREMENTS)


class GeneralNetwork(Network):
    """The passes, and a chroma network that is used with the global GSM."""

    sensing: LatticeBuffers
    cpu_tile = 1088
    bytes_per_pixel = 500
    margin = fast_margin = 32
    passes = 3
    spoils_patterns = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.sensing = LatticeBuffers()
        self.name_operator()
        self.decoder = Pass(config)
        self.chroma = AdaptiveChroma()

    def name_operator(self) -> None:
        """Adds the tensor whose digest names the operator in a weights file."""
        name = torch.tensor(list(_OPERATOR_NAME), dtype=torch.float32)
        self.sensing.register_buffer("name", name)

    @property
    def operator(self) -> Lattice:
        """The basis in which it works."""
        return Lattice(self.sensing.overlap, self.sensing.matrix)

    def own(self, operator: Operator) -> Operator:
        return operator

    def problem_from_back_projection(
        self, back_projection: Tensor, coverage: np.ndarray, noise: Array
    ) -> Problem:
        """States the problem for an operator that mixes narrow bands, of a known coverage (256,).

        The rows of a band are alike in variance, so Φᵀy is the best linear estimate already.
        """
        by_row = torch.tensor(coverage[:, None, None], device=back_projection.device)
        return first_problem(back_projection, back_projection.clone(), by_row, noise)

    def problem_from_measurements(
        self,
        y: Tensor,
        operator: Operator,
        noise: Array,
        mask: Tensor | None = None,
        iterations: int = LINEAR_ITERATIONS,
    ) -> PlaneProblem:
        """States the problem for any operator whose rows are orthogonal and no longer than 1.

        `mask` is false where a measurement is missing. All planes miss about as many.
        `iterations` are those of the linear estimate.
        """
        mask = y.new_ones(1) if mask is None else mask
        as_plane = operator.adjoint(y * mask)
        height, width = as_plane.shape[1:]

        def project(coefficients: Tensor, mask: Tensor = mask) -> Tensor:
            plane = self.operator.adjoint(coefficients)[:, :height, :width]
            seen = operator.adjoint(operator.sense(plane) * mask)
            return self.operator.sense(padded(seen, CELL))

        back_projection = self.operator.sense(padded(as_plane, CELL))
        _, rows, down, across = back_projection.shape
        # A row's coverage is the share of white noise's power that P leaves in it.
        probe_shape = math.ceil(_PROBED_CELLS / (down * across)), down, across, rows
        probes = rows_first(_seeded_signs(probe_shape, back_projection))
        coverage = project(probes, mask[:1]).square().mean((0, 2, 3), keepdim=True)
        linear = self.decoder.linear_estimate(back_projection, project, noise, iterations)
        coverage = coverage.clamp(_MIN_COVERAGE, 1)
        problem = first_problem(back_projection, linear.clone(), coverage, noise)
        all_cells = slice(0, down), slice(0, across)
        return PlaneProblem(problem, [Region(all_cells, project)], (height, width), linear)

    def plane_problem(
        self,
        measured: Measurements,
        known: Tensor | None = None,
        iterations: int = LINEAR_ITERATIONS,
    ) -> PlaneProblem:
        """States the problem for a batch of planes, perhaps from only their `known` directions."""
        operator, y = measured.operator, measured.values
        if form := operator.lattice_form(known):
            coefficients = form.coefficients(y)
            noise = measured.sigma.clamp(max=MOST_NOISE)
            problem = self.problem_from_back_projection(coefficients, form.coverage, noise)
            regions = list(map(Region, form.regions, form.projections))
            down, across = coefficients.shape[2:]
            return PlaneProblem(problem, regions, (CELL * down, CELL * across), coefficients)
        if not operator.senses_cells_apart:  # those are our own, and known to be right
            _check_adjoint(operator, y)
        orthogonal, y, sigmas, mask = known_rows(measured, known)
        noise = sigmas.clamp(max=MOST_NOISE).view(-1, 1, 1, 1)
        return self.problem_from_measurements(y, orthogonal, noise, mask, iterations)

    def _pass_on_region(
        self, plane: PlaneProblem, one_pass: _OnePass, region: Region, diverged: Tensor
    ) -> None:
        """Runs a pass on one region of `plane`, in place.

        It sets `diverged` for each plane on which the pass runs away. Such planes keep their
        linear estimate. The margin around the region only shows the network the current estimate
        there, and counts as not measured.
        """
        whole = plane.problem
        window, core = _with_margin(region.cells)
        core_only = partial(_on_core, core, lambda coefficients: coefficients)
        part = whole._replace(
            back_projection=core_only(whole.back_projection[..., *window]),
            estimate=whole.estimate[..., *window].contiguous(memory_format=torch.channels_last),
            memory=core_only(whole.memory[..., *window]),
        )
        part = one_pass(part, partial(_on_core, core, region.project))
        diverged |= _has_diverged(part, core)
        linear = plane.linear[..., *region.cells]
        whole.estimate[..., *region.cells] = linear.where(diverged, part.estimate[..., *core])
        whole.memory[..., *region.cells] = part.memory[..., *core].masked_fill_(diverged, 0)

    def _solve(
        self,
        measured: Measurements,
        passes: int,
        low_precision: bool,
        after_region: Callable[[int], None] = lambda regions: None,
        known: Tensor | None = None,
        mirrored: bool = False,
    ) -> PlaneProblem:
        """Runs the passes on a batch of planes, and returns their problem with its last estimate.

        `after_region` is called after each pass on each region, with the number of regions.
        """
        iterations = LINEAR_ITERATIONS if passes > 1 else QUICK_ITERATIONS
        plane = self.plane_problem(measured, known, iterations)
        problem, regions = plane.problem, plane.regions
        decoder = self.decoder.mirrored if mirrored else self.decoder
        one_pass = partial(decoder, lattice=self.operator, low_precision=low_precision)
        diverged = [torch.zeros_like(problem.passes, dtype=torch.bool) for _ in regions]
        for _ in range(0 if self._is_flat(plane) else passes):
            for region, marks in zip(regions, diverged, strict=True):
                if not marks.all():
                    self._pass_on_region(plane, one_pass, region, marks)
                after_region(len(regions))
            problem.passes.add_(1)
        # Only passes need the memory, which is as large as the plane.
        return plane._replace(problem=problem._replace(memory=problem.memory.new_empty(0)))

    def _is_flat(self, plane: PlaneProblem) -> bool:
        """Says whether a plane has one level, as neutral chroma has. Then it needs no network."""
        brightness, detail = plane.problem.estimate.split([1, CELL**2 - 1], 1)
        return bool(max(detail.abs().max(), brightness.max() - brightness.min()) < FLAT_TOLERANCE)

    def chroma_from_luma(
        self, chroma: Tensor, rows: int | Tensor, noise: Tensor, luma: Tensor, low_precision: bool
    ) -> Tensor:
        """Estimates the planes Cb and Cr of each image in turn, (2n, H, W).

        It uses the first `rows` of their coefficients `chroma`, whose errors have the sigma
        `noise`, and takes finer detail from the planes `luma`, (n, H, W).
        """
        row = torch.arange(CELL**2, device=noise.device)[:, None, None]
        taken = (row < rows).expand(len(chroma), -1, -1, -1)
        measured = Measurements.unrounded(self.operator, chroma * taken, noise)
        measured = replace(measured, taken=taken, fixed_rows=torch.zeros_like(noise) + rows)
        return self.chroma(measured, luma[:, None], low_precision).flatten(0, 1)

    def _add_luma_detail(
        self, luma: Tensor, chroma: Sequence[PlaneProblem], low_precision: bool
    ) -> None:
        """Fills in the rows that Cb and Cr do not know well from those of `luma`, in place."""
        problems = [plane.problem for plane in chroma]
        coverage = torch.minimum(*(problem.coverage for problem in problems))
        whole_rows = int((coverage == 1).sum())
        had_a_pass = all(problem.passes.all() for problem in problems)
        covered_rows = int((coverage > _WELL_COVERED).sum()) if had_a_pass else whole_rows
        noise = torch.cat([problem.noise for problem in problems])
        for index, (cells, _) in enumerate(chroma[0].regions):
            window, core = _with_margin(cells)
            cb_cr = torch.cat([problem.estimate[..., *window] for problem in problems])
            guide = self.operator.adjoint(luma[..., *window])
            planes = self.chroma_from_luma(cb_cr, covered_rows, noise, guide, low_precision)
            guesses = self.operator.sense(planes)[..., *core].split(1)
            # The guesses are then brought back to agree with the measurements.
            for (problem, regions, *_), guess in zip(chroma, guesses, strict=True):
                residual = problem.back_projection[..., *cells] - regions[index].project(guess)
                residual[:, :whole_rows] = 0  # the network has weighed those against their noise
                problem.estimate[..., *cells] = guess + residual

    def _estimates(
        self, planes: Sequence[Measurements], luma_passes: int, low_precision: bool
    ) -> tuple[list[Tensor], tuple[int, int]]:
        """Returns the estimated coefficients of each plane, and the size of the planes."""
        # The global GSM measures the first rows of chroma wholly. Luma then tells more about the
        # other rows than further passes would, so chroma gets at most one.
        borrows_from_luma = planes[0].operator.lattice_form() is not None
        chroma_passes = min(luma_passes - 1, 1) if borrows_from_luma else luma_passes
        total_passes = luma_passes + chroma_passes * (len(planes) - 1)
        visits, report = count(1), tile_progress.get()

        def after_region(regions: int) -> None:
            report(next(visits) / regions / total_passes)

        luma = self._solve(planes[0], luma_passes, low_precision, after_region)
        chroma = [self._solve(y, chroma_passes, low_precision, after_region) for y in planes[1:]]
        if borrows_from_luma and not all(map(self._is_flat, chroma)):
            self._add_luma_detail(luma.problem.estimate, chroma, low_precision)
        return [plane.problem.estimate for plane in (luma, *chroma)], luma.size

    def _planes(
        self, planes: Sequence[Measurements], passes: int, low_precision: bool
    ) -> list[Tensor]:
        """Estimates each plane of one batch."""
        estimates, (height, width) = self._estimates(planes, passes, low_precision)
        # Popping frees each array of coefficients as soon as its plane exists.
        return [self.operator.adjoint(estimates.pop(0))[:, :height, :width] for _ in planes]

    def reconstruct(
        self, planes: Sequence[Measurements], fast: bool, low_precision: bool
    ) -> Sequence[Tensor]:
        passes = 1 if fast else self.passes
        by_batch = [
            self._planes([part_of(plane, batch) for plane in planes], passes, low_precision)
            for batch in _batches(planes[0])
        ]
        by_plane = zip(*by_batch, strict=True)
        return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in by_plane]

    def planes_from(
        self,
        measured: Measurements,
        known: Tensor | None,
        passes: int,
        low_precision: bool,
        mirrored: bool = False,
    ) -> Tensor:
        """Estimates one batch of grey planes, perhaps from only their `known` directions.

        With `mirrored`, the passes work on the planes' mirror images.
        """
        solved = self._solve(measured, passes, low_precision, known=known, mirrored=mirrored)
        height, width = solved.size
        return self.operator.adjoint(solved.problem.estimate)[:, :height, :width]

    def trial(self, measured: Measurements, known: Tensor, low_precision: bool) -> Tensor:
        is_large = _pixels(measured) > _LARGE_PLANE
        passes = min(1 if is_large else _TRIAL_PASSES, self.passes)
        planes = [
            self.planes_from(part_of(measured, batch), known[batch], passes, low_precision)
            for batch in _batches(measured)
        ]
        return torch.cat(planes)

    def rehearse(self, rows: int, side: int) -> int:
        blank = torch.empty(1, CELL**2, side // CELL, side // CELL, device="meta")
        problem = first_problem(blank, blank, blank[..., :1, :1], 0.0)
        for _ in range(self.passes):
            self.decoder(problem, torch.clone, self.operator, False)
        return side**2

    def tune_for_cpu(self) -> None:
        switch_to_eight_bits(self)

    def compilable(self) -> Iterable[nn.Module]:
        return self.decoder.blocks


class MatrixGeneralNetwork(GeneralNetwork):
    """The general decoder, fine-tuned for one matrix. Its weights file holds that matrix."""

    def name_operator(self) -> None:
        self.sensing.register_buffer("values", torch.empty(0))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any
    ) -> Any:
        """Makes room for the matrix, whose shape is not known before, and loads as torch does."""
        device = self.sensing.overlap.device
        self.sensing.values = torch.empty_like(state_dict["sensing.values"], device=device)
        return super().load_state_dict(state_dict, *arguments, **options)
