"""The adaptive sensor: making a page at a ratio, at a threshold, with every row, at a quality or within a size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import product

import numpy as np

from ccs_cli.container import file as container
from ccs_cli.container.header import Header, Selection
from ccs_cli.container.page import ByStages, Page, Plain
from ccs_cli.cores import map_on_cores
from ccs_cli.entropy import by_stages, sections
from ccs_cli.entropy.predictor import ROWS, Patch, contrast, patches
from ccs_cli.images.planes import Planes, in_cells, spans
from ccs_cli.sensing.operators.lattice import CELL, Lattice, lattice_matrices
from ccs_cli.sensing.rate import DEFAULT_RATIO, FINEST_FROM_PLAIN, Rate, as_stored, measurements_at, search_step
from ccs_cli.sensing.selection import (
    COARSEST,
    GROUP_THRESHOLDS,
    WIDEST_DEAD_ZONE,
    AtThreshold,
    WithinBudget,
    mask_by_policy,
    round_by_policy,
    round_every_row,
)
from ccs_cli.sensing.sensor import Sensed, Sensor, Source, is_large, misfit, overhead, too_small
from ccs_cli.sensing.survey import Survey, sample_measurements, sample_pixels, solve

_TILE = 448  # small enough to stay in the cache


@dataclass
class Scene:
    """`planes` is the picture. Without it, the measurements of `page` stand in, and what that lacks counts as zero."""

    page: Page
    operator: Lattice
    planes: Planes | None = None

    @cached_property
    def patches(self) -> list[Patch]:
        return patches(*self.page.header.cells)

    @cached_property
    def surveys(self) -> list[Survey]:
        """One for each patch."""

        def sample(patch: Patch) -> Survey:
            if self.planes is None:
                return sample_measurements(self.sense(patch))
            return sample_pixels(self.planes, patch, self.operator)

        return map_on_cores(sample, self.patches)

    def sense(self, patch: Patch) -> np.ndarray:
        """Every row of some cells, (256, planes, h, w)."""
        header, (down, across) = self.page.header, patch
        y = np.zeros((ROWS, len(header.rows), down.stop - down.start, across.stop - across.start), np.float32)
        if self.planes is None:
            for plane, stored in enumerate(self.page.measurements(down, across)):
                y[: len(stored), plane] = stored
            return y
        axes = [spans(part, size, CELL, _TILE, CELL) for part, size in zip(patch, header.cells, strict=True)]
        for lines, columns in product(*axes):
            cells = in_cells(lines.core, CELL, down.start), in_cells(columns.core, CELL, across.start)
            for plane, window in enumerate(self.planes.window(lines.window, columns.window, CELL)):
                y[:, plane, *cells] = self.operator.sense_core(window, lines, columns)
        return y

    def code(self, round_patch: Callable[[int, np.ndarray], by_stages.RoundedPatch]) -> list[by_stages.CodedPatch]:
        """`round_patch` takes the number of a patch, and its measurements."""

        def code_one(index: int) -> by_stages.CodedPatch:
            return by_stages.encode(round_patch(index, self.sense(self.patches[index])))

        return map_on_cores(code_one, range(len(self.patches)))

    def packed(self, coded: list[by_stages.CodedPatch], step: float, threshold: float | None) -> Page:
        """The page of these patches. With no threshold, they hold every row."""
        header = self.page.header
        by_group = np.max([patch.rows for patch in coded] or [[1]], 0).tolist()
        rows = (max(by_group), by_group[-1], by_group[-1])[: len(header.rows)]
        taken = header.places if threshold is None else sum(patch.taken for patch in coded)
        header = replace(header, rows=rows, steps=(step,) * len(rows), selection=Selection(taken, threshold or 0.0))
        return replace(self.page, header=header, values=ByStages(sections.join(patch.data for patch in coded)))

    def plain(self, y: np.ndarray, mask: np.ndarray, threshold: float) -> Page:
        """The page of unrounded measurements, each plane up to the last row that any cell took."""
        rows = [np.flatnonzero(plane.any((1, 2)))[-1] + 1 for plane in mask.swapaxes(0, 1)]
        masks = tuple(np.ascontiguousarray(mask[:count, plane]) for plane, count in enumerate(rows))
        values = [np.where(taken, y[: len(taken), plane], np.float32(0)) for plane, taken in enumerate(masks)]
        page = self.page.with_planes(values, [0.0] * len(rows))
        selection = Selection(int(np.count_nonzero(mask)), threshold)
        return replace(page, header=replace(page.header, selection=selection), values=Plain(values, masks))


# In a photo, the threshold is about ratio ** -0.8 at this mean contrast between cells.
_USUAL_CONTRAST, _THRESHOLD_POWER = 100.0, -0.8
_LEAST_SCALE = 2.0**-10
_MOST_DEFAULT_STEP = 64.0  # near 1/256 the threshold grows without bound, but row 0 must stay fine
_STEP_OF_MEANS = 4  # sample values; a quarter of one in a cell's mean
_TAKEN_PER_LARGE = 0.95  # measurements taken for each that is above the threshold

_DEAD_ZONE = 0.68  # steps; about the mean of the encoder's
_DECODER_GAIN = 1.25  # the squared error of the linear image over that of the decoded one
_COLOUR_GAIN = 1.12  # JPEG halves its chroma, so for the same error in RGB our luma may be this much worse
_FINEST_SHARE, _COARSEST_SHARE = 1 / 8, 1.5  # of the usual step at a quality
_QUALITY_SLACK = 0.03


def _budget(scene: Scene, ratio: Fraction) -> int:
    return measurements_at(ratio, scene.page.header.places)


def _share(budget: int, wishes: np.ndarray, places: np.ndarray) -> list[int]:
    """Splits a budget among patches about as they wish. Each gets at least its row 0, and at most all its places."""
    least = places // ROWS
    shares = np.clip(wishes, least, places)
    excess = shares.sum() - budget
    room = shares - least if excess > 0 else places - shares
    shares -= excess * room / (room.sum() or 1)
    return np.diff(np.rint(shares.cumsum()), prepend=0).astype(int).tolist()


def _places(scene: Scene) -> np.ndarray:
    cells = [(down.stop - down.start) * (across.stop - across.start) for down, across in scene.patches]
    return ROWS * len(scene.page.header.rows) * np.array(cells)


def with_every_row(scene: Scene, step: float) -> Page:
    """A transform codec: nothing is left out but what rounds to zero."""
    step = as_stored(step)
    return scene.packed(scene.code(lambda _, y: round_every_row(y, step)), step, None)


def at_threshold(scene: Scene, step: float, threshold: float) -> Page:
    """Takes what is predicted to reach `threshold`, however much that is."""
    step = as_stored(step)
    coded = scene.code(lambda _, y: round_by_policy(y, step, threshold, AtThreshold(threshold), True))
    if sum(patch.taken for patch in coded) == scene.page.header.places:
        return with_every_row(scene, step)
    return scene.packed(coded, step, threshold)


def at_ratio(scene: Scene, ratio: Fraction, step: float | None, finest: float) -> Page:
    """With no `step`, it is about the threshold, but not below `finest`."""
    budget, wishes = _budget(scene, ratio), np.zeros(len(scene.patches))
    if budget == scene.page.header.places:
        return with_every_row(scene, step or finest)

    if budget == scene.page.header.places // ROWS:  # row 0 alone has no threshold to follow
        step = step or _STEP_OF_MEANS * finest

    def step_at(threshold: float) -> float:
        return step or min(threshold, _MOST_DEFAULT_STEP)

    def taken_at(threshold: float) -> float:
        for index, sample in enumerate(scene.surveys):
            rounded = round_by_policy(sample.y, step_at(threshold), threshold, AtThreshold(threshold), True)
            wishes[index] = sample.taken(rounded)
        return wishes.sum()

    threshold = solve(scene.surveys, taken_at, budget, _TAKEN_PER_LARGE, finest)
    policies = [WithinBudget(share) for share in _share(budget, wishes * budget / wishes.sum(), _places(scene))]
    chosen = as_stored(step_at(threshold))
    coded = scene.code(lambda index, y: round_by_policy(y, chosen, threshold, policies[index], step is None))
    return scene.packed(coded, chosen, float(np.median([policy.threshold for policy in policies])))


def unrounded(scene: Scene, ratio: Fraction) -> Page:
    """One pass over the whole page, which never reads a measurement that it did not take."""
    y = scene.sense((slice(0, scene.page.header.cells[0]), slice(0, scene.page.header.cells[1])))
    scale = float(contrast(y[0, 0]).mean()) / _USUAL_CONTRAST * ratio**_THRESHOLD_POWER
    policy = WithinBudget(_budget(scene, ratio))
    mask = mask_by_policy(y, max(scale, _LEAST_SCALE) if y[0, 0].size > 1 else 1.0, policy)
    return scene.plain(y, mask, policy.threshold)


def _usual_step(quality: float) -> float:
    """The step that gives a photo about the PSNR of that JPEG quality, from JPEG's own factor for its tables."""
    factor = 50 / quality if quality < 50 else 2 - quality / 50
    return 1 + 36 * factor**0.6


def at_quality(scene: Scene, quality: float) -> Page:
    """The step that leaves the error of a JPEG. So stars in a flat sky get a finer one than a photo does."""
    usual = _usual_step(quality)
    gain = _DECODER_GAIN * (_COLOUR_GAIN if len(scene.page.header.rows) > 1 else 1)
    allowed = gain * sum(sample.jpeg_error(quality) for sample in scene.surveys)

    def error_at(fineness: float) -> float:
        return 1 + sum(sample.luma_error(1 / fineness, _DEAD_ZONE) for sample in scene.surveys)

    # The error falls as 1 / step grows, just as a size falls as the step grows.
    bounds = 1 / (_COARSEST_SHARE * usual), 1 / max(_FINEST_SHARE * usual, 1)
    return with_every_row(scene, 1 / search_step(error_at, 1 + allowed, 1 / usual, bounds, _QUALITY_SLACK))


DEFAULT_QUALITY = 75
# The share of a budget that may stay unused, for a large image and for any other.
_ROUGH_SLACK, _FINE_SLACK = 0.04, 0.004
_BYTES_PER_LARGE = 0.92  # for each measurement that is above the step


def _overhead(scenes: Sequence[Scene]) -> int:
    return overhead([scene.packed([], 1.0, None) for scene in scenes])


def _fit(
    scenes: Sequence[Scene], page_at: Callable[[Scene, float], Page], budget: int, start: float, finest: float
) -> Sensed:
    """The best file within `budget` bytes. `page_at` takes a scene, and a setting that shrinks it as it grows."""
    pages, fixed = [scene.page for scene in scenes], _overhead(scenes)
    best, least = None, 0

    def size_at(setting: float) -> float:
        nonlocal best, least
        made = [page_at(scene, setting) for scene in scenes]
        data = container.serialise(made)
        least = len(data)
        if len(data) <= budget and (best is None or setting < best[0]):
            best = setting, Sensed(made, data)
        return max(len(data) - fixed, 1)

    slack = _ROUGH_SLACK if is_large(pages) else _FINE_SLACK
    search_step(size_at, max(budget - fixed, 1), start, (finest, COARSEST), slack)
    if best is None:
        size_at(COARSEST)
    if best is None:
        raise too_small(budget, least, pages)
    return best[1]


def _fit_pictures(scenes: Sequence[Scene], budget: int, finest: float) -> Sensed:
    samples = [sample for scene in scenes for sample in scene.surveys]

    def size_at(step: float) -> float:
        return sum(sample.bits(round_every_row(sample.y, step)) for sample in samples) / 8 + 1

    room = max(budget - _overhead(scenes), 1) * (1 - _ROUGH_SLACK / 2)
    return _fit(scenes, with_every_row, budget, solve(samples, size_at, room, _BYTES_PER_LARGE, finest), finest)


def _trimmed(scene: Scene, setting: float) -> Page:
    """Rounding twice costs least when the new step is a multiple of the old."""
    header = scene.page.header
    step = max(header.steps)
    if header.every_row:
        return with_every_row(scene, max(setting, step))
    return at_threshold(scene, step * max(setting // step, 1) if step else setting, setting)


class AdaptiveSensor(Sensor):
    """Its operator is part of the format, so it needs nothing of a weights file."""

    grid, margin, dead_zone = Lattice.grid, Lattice.margin, WIDEST_DEAD_ZONE

    def __init__(self, tensors: Mapping[str, np.ndarray], digest: str) -> None:
        self.operator, self.digest = Lattice(*lattice_matrices()), digest

    def operator_at(self, ratio: Fraction | None) -> Lattice:
        return self.operator.first(measurements_at(ratio or Fraction(1), ROWS))

    def operator_of(self, header: Header, plane: int) -> Lattice:
        if header.grid != self.grid:
            raise misfit()
        return self.operator if header.every_row else self.operator.first(header.rows[plane])

    def patterns(self, ratio: Fraction | None) -> np.ndarray:
        return self.operator_at(ratio).patterns()

    def selection(self, header: Header, plane: int) -> tuple[float, int]:
        if not header.selection:
            return super().selection(header, plane)
        return header.threshold * GROUP_THRESHOLDS[plane > 0], 0

    def encode(self, sources: Sequence[Source], rate: Rate) -> Sensed:
        scenes = [Scene(source.page, self.operator, source.planes) for source in sources]
        spacing = min(source.sample_spacing for source in sources)
        if rate.size is not None:
            return _fit_pictures(scenes, rate.size, spacing / 2)

        def page_of(scene: Scene) -> Page:
            if rate.plain:
                return unrounded(scene, rate.ratio or DEFAULT_RATIO)
            if rate.ratio or rate.step:
                return at_ratio(scene, rate.ratio or DEFAULT_RATIO, rate.step, spacing)
            return at_quality(scene, rate.quality or DEFAULT_QUALITY)

        # A fresh copy of each scene, so that its samples go when its page is made.
        return Sensed([page_of(replace(scene)) for scene in scenes])

    def trim(self, pages: Sequence[Page], rate: Rate) -> Sensed:
        if pages[0].header.grid != self.grid:
            raise misfit()
        scenes = [Scene(page, self.operator) for page in pages]
        if rate.ratio is None:
            assert rate.size is not None
            headers = [page.header for page in pages]
            finest = max(min(h.steps[0] if h.every_row else h.threshold for h in headers), FINEST_FROM_PLAIN)
            return _fit(scenes, _trimmed, rate.size, 2 * finest, finest)
        trimmed = []
        for scene in scenes:
            header, step = scene.page.header, rate.step or max(scene.page.header.steps)
            ratio = min(rate.ratio, header.ratio)
            trimmed.append(at_ratio(scene, ratio, step, step / 8) if step else unrounded(scene, ratio))
        return Sensed(trimmed)
