"""The adaptive sensor: making a page at a ratio, at a threshold, with every row, at a quality or within a size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from ccs_cli.container.header import Header
from ccs_cli.container.page import ByNetwork, Page
from ccs_cli.entropy.predictor import ROWS, contrast
from ccs_cli.images.planes import Span, in_cells
from ccs_cli.operators.lattice import CELL, Lattice, lattice_matrices
from ccs_cli.operators.ratio import DEFAULT_RATIO, measurements_at
from ccs_cli.sensing.rate import FINEST_FROM_PLAIN, Rate, as_stored, search_step
from ccs_cli.sensing.scene import Scene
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
from ccs_cli.sensing.sensor import Measurements, Sensed, Sensor, Source, fit_file, is_large, misfit, overhead
from ccs_cli.sensing.steps import FOR_PSNR, FOR_THE_EYE, keeping_flat_colours
from ccs_cli.sensing.survey import step_for_bits, threshold_for

# In a photo, the threshold is about ratio ** -0.8 at this mean contrast between cells. At high ratios it falls faster.
_USUAL_CONTRAST, _THRESHOLD_POWER = 100.0, -0.8
_LEAST_SCALE = 2.0**-10
_MOST_DEFAULT_STEP = 64.0  # near 1/256 the threshold grows without bound, but row 0 must stay fine
_STEP_OF_MEANS = 4  # sample values; a quarter of one in a cell's mean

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


def with_every_row(scene: Scene, step: float) -> Page:
    """A transform codec: nothing is left out but what rounds to zero."""
    step = as_stored(step)
    return scene.packed(scene.code(lambda index: round_every_row(scene.scaled(index), step)), step, None)


def at_threshold(scene: Scene, step: float, threshold: float) -> Page:
    """Takes what is predicted to reach `threshold`, however much that is."""
    step = as_stored(step)
    coded = scene.code(
        lambda index: round_by_policy(scene.scaled(index).y, step, threshold, AtThreshold(threshold), True)
    )
    if sum(patch.taken for patch in coded) == scene.page.header.places:
        return with_every_row(scene, step)
    return scene.packed(coded, step, threshold)


def at_ratio(scene: Scene, ratio: Fraction, step: float | None, finest: float) -> Page:
    """With no `step`, it is about the threshold, but not below `finest`."""
    budget = _budget(scene, ratio)
    if budget == scene.page.header.places:
        return with_every_row(scene, step or finest)

    if budget == scene.page.header.places // ROWS:  # row 0 alone has no threshold to follow
        step = step or _STEP_OF_MEANS * finest

    threshold, wishes = threshold_for(scene.surveys, budget, finest)
    policies = [WithinBudget(share) for share in _share(budget, wishes, scene.places)]
    chosen = as_stored(step or min(threshold, _MOST_DEFAULT_STEP))
    coded = scene.code(
        lambda index: round_by_policy(scene.scaled(index).y, chosen, threshold, policies[index], not step)
    )
    return scene.packed(coded, chosen, float(np.median([policy.threshold for policy in policies])))


def unrounded_scale(y: np.ndarray, ratio: Fraction) -> float:
    """About the threshold that a ratio will ask, from row 0 alone."""
    scale = float(contrast(y[0, 0]).mean()) / _USUAL_CONTRAST * ratio**_THRESHOLD_POWER * (1 - ratio / 2) ** 3
    return max(scale, _LEAST_SCALE) if y[0, 0].size > 1 else 1.0


def unrounded(scene: Scene, ratio: Fraction) -> Page:
    """One pass over the whole page, which never reads a measurement that it did not take."""
    y = scene.sense((slice(0, scene.page.header.cells[0]), slice(0, scene.page.header.cells[1])))
    policy = WithinBudget(_budget(scene, ratio))
    mask = mask_by_policy(y, unrounded_scale(y, ratio), policy)
    return scene.plain(y, mask, policy.threshold)


def _jpeg_factor(quality: float) -> float:
    """What a JPEG of that quality multiplies its tables by."""
    return 50 / quality if quality < 50 else 2 - quality / 50


def _step_for_the_eye(quality: float) -> float:
    """The step that gives a photo about the SSIMULACRA 2 of that JPEG quality."""
    return 1.5 + 24 * _jpeg_factor(quality) ** 0.78


def _step_for_psnr(scene: Scene, quality: float) -> float:
    """The step that leaves the error of a JPEG. So stars in a flat sky get a finer one than a photo does."""
    usual = 1 + 36 * _jpeg_factor(quality) ** 0.6
    gain = _DECODER_GAIN * (_COLOUR_GAIN if len(scene.page.header.rows) > 1 else 1)
    allowed = gain * sum(sample.jpeg_error(quality) for sample in scene.surveys)

    def error_at(fineness: float) -> float:
        return 1 + sum(sample.luma_error(1 / fineness, _DEAD_ZONE) for sample in scene.surveys)

    # The error falls as 1 / step grows, just as a size falls as the step grows.
    bounds = 1 / (_COARSEST_SHARE * usual), 1 / max(_FINEST_SHARE * usual, 1)
    return 1 / search_step(error_at, 1 + allowed, 1 / usual, bounds, _QUALITY_SLACK)


def at_quality(scene: Scene, quality: float) -> Page:
    """About as good as a JPEG of that quality, by the scene's tuning, and with the small things that it keeps."""
    assert scene.planes
    if scene.tuning == FOR_PSNR:
        step = as_stored(_step_for_psnr(scene, quality))
    else:
        step = as_stored(_step_for_the_eye(quality))
        scene = replace(scene, tuning=keeping_flat_colours(scene.tuning, scene.planes, step))
    coded = scene.code(lambda index: round_every_row(scene.with_faint_detail(index, step, quality), step))
    return scene.packed(coded, step, None)


DEFAULT_QUALITY = 75
# The share of a budget that may stay unused, for a large image or one that is rounded again, and for any other.
_ROUGH_SLACK, _FINE_SLACK = 0.04, 0.007


def _fit(
    scenes: Sequence[Scene], page_at: Callable[[Scene, float], Page], budget: int, finest: float, slack: float
) -> Sensed:
    def pages_at(setting: float) -> list[Page]:
        return [page_at(scene, setting) for scene in scenes]

    has_every_row = all(scene.planes or scene.page.header.every_row for scene in scenes)
    start = _step_for_size(scenes, budget, slack, finest) if has_every_row else 2 * finest
    return fit_file(pages_at, budget, start, (finest, COARSEST), slack)


def _step_for_size(scenes: Sequence[Scene], budget: int, slack: float, finest: float) -> float:
    """About the step at which every row fills the budget, but for half the slack."""
    samples = [sample for scene in scenes for sample in scene.surveys]
    room = max(budget - overhead([scene.packed([], 1.0, None) for scene in scenes]), 1)
    return step_for_bits(samples, 8 * room * (1 - slack / 2), finest)


def _stored_scene(page: Page, operator: Lattice, is_small: bool) -> Scene:
    """A page that was rounded for the eye stays so."""
    tilt = page.values.tilt if isinstance(page.values, ByNetwork) else b""
    return Scene(page, operator, tuning=FOR_THE_EYE._replace(tilt=tilt) if tilt else FOR_PSNR, is_small=is_small)


def _trimmed(scene: Scene, setting: float) -> Page:
    """Rounding twice costs least when the new step is a multiple of the old."""
    header = scene.page.header
    step = max(header.steps)
    if header.every_row:
        return with_every_row(scene, max(setting, step))
    return at_threshold(scene, step * max(setting // step, 1) if step else setting, setting)


def _is_for_viewing(page: Page) -> bool:
    """Whether it is an ordinary 8-bit picture, and not deeper samples, a microscope's stack or a map."""
    appearance = page.appearance
    return page.header.eight_bit and not appearance.stack and not appearance.no_data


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

    def measurements(self, page: Page, down: Span, across: Span) -> list[Measurements]:
        planes = super().measurements(page, down, across)
        if not page.header.every_row:
            return planes
        by_row, by_cell = page.values.step_factors(page.header, *(in_cells(x.window, CELL) for x in (down, across)))
        return [
            replace(plane, row_factors=factors.reshape(1, -1, 1, 1), cell_factors=by_cell[None, None])
            for plane, factors in zip(planes, by_row.T, strict=False)
        ]

    def encode(self, sources: Sequence[Source], rate: Rate) -> Sensed:
        is_small = not is_large([source.page for source in sources])
        spacing = min(source.sample_spacing for source in sources)

        def for_every_row(source: Source) -> Scene:
            is_for_the_eye = rate.tune == "eye" if rate.tune else _is_for_viewing(source.page)
            return Scene(source.page, self.operator, source.planes, FOR_THE_EYE if is_for_the_eye else FOR_PSNR)

        if rate.size is not None:
            scenes = [replace(for_every_row(source), is_small=is_small) for source in sources]
            return _fit(scenes, with_every_row, rate.size, spacing / 2, _FINE_SLACK if is_small else _ROUGH_SLACK)

        def page_of(source: Source) -> Page:
            if not (rate.plain or rate.ratio or rate.step):
                return at_quality(for_every_row(source), rate.quality or DEFAULT_QUALITY)
            scene = Scene(source.page, self.operator, source.planes, is_small=not is_large([source.page]))
            if rate.plain:
                return unrounded(scene, rate.ratio or DEFAULT_RATIO)
            return at_ratio(scene, rate.ratio or DEFAULT_RATIO, rate.step, spacing)

        return Sensed(list(map(page_of, sources)))

    def trim(self, pages: Sequence[Page], rate: Rate) -> Sensed:
        if pages[0].header.grid != self.grid:
            raise misfit()
        if rate.ratio is None:
            assert rate.size is not None
            is_small = not is_large(pages)
            scenes = [_stored_scene(page, self.operator, is_small) for page in pages]
            headers = [page.header for page in pages]
            finest = max(min(h.steps[0] if h.every_row else h.threshold for h in headers), FINEST_FROM_PLAIN)
            return _fit(scenes, _trimmed, rate.size, finest, _ROUGH_SLACK)
        trimmed = []
        for scene in (Scene(page, self.operator) for page in pages):
            header, step = scene.page.header, rate.step or max(scene.page.header.steps)
            ratio = min(rate.ratio, header.ratio)
            trimmed.append(at_ratio(scene, ratio, step, step / 8) if step else unrounded(scene, ratio))
        return Sensed(trimmed)
