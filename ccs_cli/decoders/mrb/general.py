"""The general decoder: it poses any operator's measurements as a problem, and runs passes over that, patch by patch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.base import tile_progress
from ccs_cli.decoders.estimator import Network, orthonormalised_on
from ccs_cli.decoders.mrb.adaptive import AdaptiveChroma
from ccs_cli.decoders.mrb.general_pass import Pass, Problem, Project
from ccs_cli.decoders.mrb.layers import Refinement, has_eight_bits
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.errors import ModelError
from ccs_cli.images.planes import Span
from ccs_cli.operators.arrays import rows_first
from ccs_cli.operators.base import MOST_NOISE, GridOperator, Operator
from ccs_cli.operators.lattice import CELL, Lattice, lattice_matrices
from ccs_cli.operators.mixing import Mixing, cells_of
from ccs_cli.sensing.sensor import Measurements

_PROBED_CELLS = 64  # at least
_MARGIN = 2  # cells around a patch
_WELL_COVERED = 0.3  # a pass finds a row of chroma better than luma can, if this share of it is measured
_FLAT = 0.004  # grey levels; above the rounding noise of float32 sensing
_MOST_ENERGY = 1.5  # of an estimate, over that which mixed measurements imply
_FAINT = 1.0  # grey levels² that an estimate may have on top of that
_FAIR_SAMPLE = 100  # the fewest measurements that tell that energy
_MOST_ASYMMETRY = 1e-3  # between <Φx, y> and <x, Φᵀy>, relative to their usual size
_NAME = b"ccs global 1"  # weights files hold it in place of the operator, which is part of the format

_Cells = tuple[slice, slice]


class Region(NamedTuple):
    """Cells that the operator senses apart from all others, and P on those."""

    cells: _Cells
    project: Project


class Posed(NamedTuple):
    problem: Problem
    regions: list[Region]
    size: tuple[int, int]  # of the plane that was sensed


class _Sensing(nn.Module):
    overlap: Tensor
    matrix: Tensor
    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, matrix in zip(("overlap", "matrix"), lattice_matrices(), strict=True):
            self.register_buffer(name, torch.tensor(matrix), persistent=False)


def _seeded_signs(shape: Sequence[int], like: Tensor) -> Tensor:
    """The same each time, so that a file always gives the same picture."""
    return (2 * torch.randint(2, shape, generator=torch.Generator().manual_seed(0)) - 1).to(like)


def _check_transpose(operator: Operator, y: Tensor, size: Sequence[int]) -> None:
    x = _seeded_signs([1, *size], y)
    sensed = operator.sense(x)
    probe = sensed + sensed.std(correction=0) * _seeded_signs(sensed.shape, y)
    forth, back = (sensed * probe).sum(), (x * operator.adjoint(probe)).sum()
    if not (forth - back).abs() <= _MOST_ASYMMETRY * sensed.norm() * probe.norm():
        raise ModelError("the operator's adjoint is not the transpose of its sensing")


def _with_margin(cells: _Cells, whole: torch.Size) -> tuple[_Cells, _Cells]:
    """A region's window in the whole, and the region in its window."""
    down, across = (Span(span, slice(max(span.start - _MARGIN, 0), span.stop + _MARGIN)) for span in cells)
    return (down.window, across.window), (down.core_in_window, across.core_in_window)


def _within(core: _Cells, project: Project, coefficients: Tensor) -> Tensor:
    """P on a window. Nothing is seen of its margin, which only shows the network what lies around."""
    seen = torch.zeros_like(coefficients)
    seen[..., *core] = project(coefficients[..., *core])
    return seen


def _has_diverged(estimate: Tensor, seen: Tensor, coverage: Tensor) -> bool:
    """For mixed measurements. A pass can run away on strong fine patterns, such as dithering or binary noise."""
    if coverage.sum() * seen[0, 0].numel() < _FAIR_SAMPLE:
        return False
    is_detail = (coverage > 0) & (torch.arange(CELL**2, device=coverage.device)[:, None, None] > 0)
    found, shown = (torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True).square() for x in (estimate, seen))
    implied = (shown / coverage)[is_detail].sum()
    return not found[is_detail].sum() <= _MOST_ENERGY * implied + seen.numel() * _FAINT


class GeneralNetwork(Network):
    sensing: _Sensing
    cpu_tile, bytes_per_pixel = 1088, 500
    margin, fast_margin = 32, 32
    passes = 3
    batches = False
    spoils_patterns = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.sensing = _Sensing()
        self.name_operator()
        self.decoder = Pass(config)
        self.chroma = AdaptiveChroma()

    def name_operator(self) -> None:
        """Adds the tensor whose digest names the operator in a weights file."""
        self.sensing.register_buffer("name", torch.tensor(list(_NAME), dtype=torch.float32))

    @property
    def operator(self) -> Lattice:
        """The basis in which it works."""
        return Lattice(self.sensing.overlap, self.sensing.matrix)

    def own(self, operator: Operator) -> Operator:
        return operator

    def _analysed(self, plane: Tensor) -> Tensor:
        return self.operator.sense(F.pad(plane, (0, -plane.shape[2] % CELL, 0, -plane.shape[1] % CELL)))

    def pose_mixed(self, seen: Tensor, operator: Mixing, noise: float) -> Problem:
        """Bands are narrow, so Φᵀy is the best linear estimate already."""
        each = seen.new_ones(len(seen), 1, 1, 1)
        coverage = each * torch.tensor(operator.coverage[:, None, None], device=seen.device)
        return Problem(seen, seen.clone(), torch.zeros_like(seen), coverage, noise * each, 0 * each)

    def pose_any(self, y: Tensor, operator: Operator, noise: float, mask: Tensor | bool = True) -> Posed:
        """The operator's rows are orthogonal, and no longer than 1. `mask` is false for missing measurements."""
        back = operator.adjoint(y * mask)
        height, width = back.shape[1:]

        def project(coefficients: Tensor) -> Tensor:
            plane = self.operator.adjoint(coefficients)[:, :height, :width]
            return self._analysed(operator.adjoint(operator.sense(plane) * mask))

        seen = self._analysed(back)
        _, rows, down, across = seen.shape
        probes = rows_first(_seeded_signs([-(-_PROBED_CELLS // (down * across)), down, across, rows], seen))
        coverage = project(probes).square().mean((0, 2, 3), keepdim=True).clamp(_FLAT**2, 1)
        estimate, each = self.decoder.linear_estimate(seen, project, noise), seen.new_ones(len(seen), 1, 1, 1)
        problem = Problem(seen, estimate, torch.zeros_like(seen), coverage * each, noise * each, 0 * each)
        return Posed(problem, [Region((slice(0, down), slice(0, across)), project)], (height, width))

    def _pose(self, measured: Measurements) -> Posed:
        operator, y, noise = measured.operator, measured.values, measured.sigma.mean().item()
        if isinstance(operator, Mixing):
            problem = self.pose_mixed(operator.coefficients(y), operator, min(noise, MOST_NOISE))
            regions = [Region(cells_of(patch), operator.project) for patch in operator.patches]
            return Posed(problem, regions, (CELL * operator.cells[0], CELL * operator.cells[1]))
        _check_transpose(operator, y, operator.adjoint(y).shape[1:])
        mask = measured.taken & measured.whole
        rows, combine, noise = orthonormalised_on(y.device, operator, noise, True)
        # The rows of a block are combined within its cell, so a mask of cells still fits. Other masks do not.
        fits = operator.orthonormal or (isinstance(rows, GridOperator) and mask.shape[1] == 1)
        return self.pose_any(combine(y), rows, min(noise, MOST_NOISE), mask if fits else True)

    def _run_pass(self, posed: Posed, diverged: list[_Cells] | None, low_precision: bool) -> Iterator[None]:
        """Visits the regions in turn, each with a margin from the current estimate. Yields after each.

        A region that has once `diverged` keeps its linear estimate. That is None if it cannot be told.
        """
        whole = posed.problem
        for cells, project in posed.regions:
            if diverged and cells in diverged:
                yield
                continue
            window, core = _with_margin(cells, whole.seen.shape[2:])
            estimate = whole.estimate[..., *window].contiguous(memory_format=torch.channels_last)
            seen, memory = (_within(core, lambda part: part, x[..., *window]) for x in (whole.seen, whole.memory))
            part = whole._replace(seen=seen, estimate=estimate, memory=memory)
            part = self.decoder(part, partial(_within, core, project), self.operator, low_precision)
            estimate = part.estimate
            if diverged is not None and _has_diverged(estimate[..., *core], seen, whole.coverage):
                diverged.append(cells)
                estimate = seen
            whole.estimate[..., *cells], whole.memory[..., *cells] = estimate[..., *core], part.memory[..., *core]
            yield
        whole.passes.add_(1)

    def guided(self, known: Tensor, rows: int, noise: Tensor, luma: Tensor, low_precision: bool) -> Tensor:
        """Cb and Cr of each image in turn, (2n, H, W), from their first `rows` and the detail of `luma`, (n, H, W)."""
        zero = 0 * noise
        taken = (torch.arange(CELL**2, device=noise.device)[:, None, None] < rows).expand(len(known), -1, -1, -1)
        measured = Measurements(self.operator, known * taken, taken, zero, noise, zero, zero + rows)
        return self.chroma(measured, luma[:, None], low_precision).flatten(0, 1)

    def _guide(self, luma: Tensor, chroma: Sequence[Posed], low_precision: bool) -> None:
        """Gives Cb and Cr the detail of the luma's coefficients, beyond the rows that they know well themselves."""
        coverage = torch.minimum(*(posed.problem.coverage for posed in chroma))
        exact = int((coverage == 1).sum())
        rows = int((coverage > _WELL_COVERED).sum()) if all(posed.problem.passes.all() for posed in chroma) else exact
        noise = torch.cat([posed.problem.noise for posed in chroma])
        for cells, _ in chroma[0].regions:
            window, core = _with_margin(cells, luma.shape[2:])
            known = torch.cat([posed.problem.estimate[..., *window] for posed in chroma])
            planes = self.guided(known, rows, noise, self.operator.adjoint(luma[..., *window]), low_precision)
            for posed, guess in zip(chroma, self.operator.sense(planes)[..., *core].split(1), strict=True):
                residual = posed.problem.seen[..., *cells] - posed.regions[0].project(guess)
                residual[:, :exact] = 0  # the network has weighed those against their noise
                posed.problem.estimate[..., *cells] = guess + residual

    def _is_flat(self, posed: Posed) -> bool:
        """Then the linear estimate is right already, as for neutral chroma."""
        estimate = posed.problem.estimate
        return bool(max(estimate[:, 1:].abs().max(), estimate[:, 0].max() - estimate[:, 0].min()) < _FLAT)

    def reconstruct(self, planes: Sequence[Measurements], fast: bool, low_precision: bool) -> Sequence[Tensor]:
        # The global GSM takes the first rows of chroma whole. Luma then tells more of the rest than further passes.
        is_guided = isinstance(planes[0].operator, Mixing)
        luma_passes = 1 if fast else self.passes
        chroma_passes = min(luma_passes - 1, 1) if is_guided else luma_passes
        total, done, report = luma_passes + chroma_passes * (len(planes) - 1), 0, tile_progress.get()

        def solved(plane: Measurements, passes: int) -> Posed:
            nonlocal done
            posed = self._pose(plane)
            diverged: list[_Cells] | None = [] if isinstance(plane.operator, Mixing) else None
            for _ in range(0 if self._is_flat(posed) else passes):
                for _ in self._run_pass(posed, diverged, low_precision):
                    done += 1
                    report(done / len(posed.regions) / total)
            return posed._replace(problem=posed.problem._replace(memory=posed.problem.noise))  # frees what is large

        luma = solved(planes[0], luma_passes)
        chroma = [solved(plane, chroma_passes) for plane in planes[1:]]
        if is_guided and not all(map(self._is_flat, chroma)):
            self._guide(luma.problem.estimate, chroma, low_precision)
        height, width = luma.size
        estimates = [posed.problem.estimate for posed in (luma, *chroma)]
        del luma, chroma  # each array is as large as a plane, so they go before the planes come
        return [self.operator.adjoint(estimates.pop(0))[:, :height, :width] for _ in planes]

    def rehearse(self, rows: int, side: int) -> int:
        blank, one = (
            torch.empty(1, *shape, device="meta") for shape in ((CELL**2, side // CELL, side // CELL), (1, 1, 1))
        )
        for _ in range(self.passes):
            self.decoder(Problem(blank, blank, blank, blank[..., :1, :1], one, one), torch.clone, self.operator, False)
        return side**2

    def tune_for_cpu(self) -> None:
        for part in self.modules():
            if isinstance(part, Refinement) and has_eight_bits():
                part.use_eight_bits()

    def compilable(self) -> Iterable[nn.Module]:
        return self.decoder.blocks


class MatrixGeneralNetwork(GeneralNetwork):
    """The same, fine-tuned for one matrix, which it holds."""

    def name_operator(self) -> None:
        self.sensing.register_buffer("values", torch.empty(0))

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        self.sensing.values = torch.empty_like(state_dict["sensing.values"], device=self.sensing.overlap.device)
        return super().load_state_dict(state_dict, *arguments, **options)
