"""The adaptive sensor, which makes a page in one of two ways.

- For a ratio, it chooses measurements stage by stage, as an adaptive camera would.
- For a quality or a size, it takes every row, and so works as a transform codec.

Steps and thresholds are in grey levels. `selection` explains thresholds and policies. A *budget* is
a number of measurements, and `places` is that of a page or a patch with every row.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain

import numpy as np

from ccs_cli.container.header import Header
from ccs_cli.container.page import ByNetwork, Page
from ccs_cli.cores import map_on_cores
from ccs_cli.entropy import by_network
from ccs_cli.entropy.by_network import CodedPatch
from ccs_cli.entropy.predictor import ROWS, contrast, patch_shape
from ccs_cli.images.planes import Span
from ccs_cli.operators.arrays import Sides
from ccs_cli.operators.family import header_mismatch
from ccs_cli.operators.lattice import Lattice, full_lattice
from ccs_cli.operators.ratio import DEFAULT_RATIO, measurements_at
from ccs_cli.sensing.rate import FINEST_FROM_PLAIN, Rate, as_stored, search_step
from ccs_cli.sensing.scene import Scene
from ccs_cli.sensing.selection import (
    COARSEST,
    GROUP_THRESHOLDS,
    WIDEST_DEAD_ZONE,
    AtThreshold,
    Policy,
    WithinBudget,
    mask_by_policy,
    round_by_policy,
    round_together,
)
from ccs_cli.sensing.sensor import DEFAULT_SHAPE, Measurements, Sensor, Source, window_cells
from ccs_cli.sensing.size import Sensed, fit_file, is_large, overhead
from ccs_cli.sensing.steps import FOR_PSNR, FOR_THE_EYE, Tuning, with_exact_flat_colours
from ccs_cli.sensing.survey import step_for_bits, threshold_for

DEFAULT_QUALITY = 75  # the same as JPEG's usual default

# In photos, the threshold that spends a ratio is about
#     contrast / _UNIT_CONTRAST × ratio ** _THRESHOLD_POWER × (1 - ratio / 2) ** 3,
# where the contrast is the mean difference of row 0 between neighbouring cells.
_UNIT_CONTRAST = 100.0
_THRESHOLD_POWER = -0.8
_MIN_THRESHOLD = 2.0**-10  # for a flat scene, whose contrast is 0
# The default step follows the threshold up to this. Near a ratio of 1/256 the threshold grows
# without bound, but row 0 must stay fine.
_MAX_DEFAULT_STEP = 64.0
# The step of a page with row 0 alone, in sample values. That is 1/4 of one in a cell's mean.
_ROW_ZERO_STEP = 4
# When a rounded page is trimmed, its threshold is at least this share of its step.
_MIN_TRIM_THRESHOLD = 1 / 8

# The step for a quality is offset + gain × (what JPEG multiplies its tables by) ** power.
# For the eye, these give a photo about the SSIMULACRA 2 of that JPEG.
_EYE_STEP_CURVE = {"offset": 1.5, "gain": 24, "power": 0.78}
# For PSNR, these give a usual photo about its PSNR. A search then suits the step to the picture.
_PSNR_STEP_CURVE = {"offset": 1, "gain": 36, "power": 0.6}
_PSNR_STEP_RANGE = 1 / 8, 1.5  # the search's limits, relative to that usual step
_PSNR_SLACK = 0.03  # it stops within this share of JPEG's squared error
_MEAN_DEAD_ZONE = 0.68  # steps; about the mean of the encoder's dead zones
_DECODER_GAIN = 1.25  # the squared error of the linear image over that of the decoded one
# JPEG halves the resolution of chroma. So for the same squared error in RGB, that of our luma may
# be this many times JPEG's.
_COLOUR_GAIN = 1.12

# The share of a size that may stay unused: in a small image, where another pass is cheap,
_FINE_SLACK = 0.007
# and in a large one, or one that is trimmed.
_ROUGH_SLACK = 0.04

# Small patches are rounded and coded together, up to this many cells. Alone, most of their time
# would be numpy's overhead for each call. A larger batch would leave the processor's cache.
_BATCH_CELLS = 4096
_Batch = list[tuple[Scene, int]]  # patches, each as its scene and its index there


def _batches(steps: Mapping[Scene, float]) -> Iterator[_Batch]:
    """Groups the patches of the scenes into batches that are alike in shape, tuning and step."""
    alike = defaultdict(list)
    for scene, step in steps.items():
        planes = len(scene.page.header.rows)
        for index, patch in enumerate(scene.patches):
            alike[patch_shape(patch), planes, scene.tuning, step].append((scene, index))
    for (shape, *_), patches in alike.items():
        size = max(_BATCH_CELLS // math.prod(shape), 1)
        yield from (patches[start : start + size] for start in range(0, len(patches), size))


def with_every_row(steps: Mapping[Scene, float], quality: float | None = None) -> list[Page]:
    """For each scene, at its step, a page that leaves out nothing but what rounds to zero.

    With a `quality`, the pages keep the faint detail that a JPEG of that quality keeps.
    """
    steps = {scene: as_stored(step) for scene, step in steps.items()}

    def code(batch: _Batch) -> list[CodedPatch]:
        step = steps[batch[0][0]]
        if quality:
            patches = [scene.with_faint_detail(index, step, quality) for scene, index in batch]
        else:
            patches = [scene.scaled(index) for scene, index in batch]
        return by_network.encode(round_together(patches, step))

    batches = list(_batches(steps))
    coded = dict(zip(chain(*batches), chain(*map_on_cores(code, batches)), strict=True))
    return [
        scene.packed([coded[scene, index] for index in range(len(scene.patches))], step, None)
        for scene, step in steps.items()
    ]


def _by_policies(
    scene: Scene, policies: Sequence[Policy], step: float, threshold: float, dead_zone: bool
) -> Page:
    """A page of what each patch's policy takes. `threshold` is a guess at theirs."""
    step = as_stored(step)

    def code(index: int) -> CodedPatch:
        y = scene.scaled(index).y
        rounded = round_by_policy(y, step, threshold, policies[index], dead_zone)
        return by_network.encode([rounded])[0]

    coded = map_on_cores(code, range(len(policies)))
    return scene.packed(coded, step, float(np.median([policy.threshold for policy in policies])))


def at_threshold(scene: Scene, step: float, threshold: float) -> Page:
    """A page of what is predicted to reach `threshold`, however much that is."""
    policies = [AtThreshold(threshold)] * len(scene.patches)
    page = _by_policies(scene, policies, step, threshold, dead_zone=True)
    # A header that counts all places means "every row", which is coded differently.
    return with_every_row({scene: step})[0] if page.header.every_row else page


def _split_budget(budget: int, demands: np.ndarray, places: np.ndarray) -> list[int]:
    """Splits a budget among patches, close to their `demands`.

    Each gets at least its row 0, and at most all its `places`.
    """
    least = places // ROWS
    shares = np.clip(demands, least, places)
    excess = shares.sum() - budget
    room = shares - least if excess > 0 else places - shares  # how far each share can move
    shares -= excess * room / (room.sum() or 1)
    return np.diff(np.rint(shares.cumsum()), prepend=0).astype(int).tolist()


def at_ratio(scene: Scene, ratio: Fraction, step: float | None, finest: float) -> Page:
    """A rounded page with that ratio of measurements.

    Without a `step`, the threshold serves as the step. `finest` is the least threshold.
    """
    places = scene.page.header.places
    budget = measurements_at(ratio, places)
    if budget == places:
        return with_every_row({scene: step or finest})[0]
    if budget == places // ROWS:  # row 0 alone has no threshold for the step to follow
        step = step or _ROW_ZERO_STEP * finest
    threshold, demands = threshold_for(scene.surveys, budget, finest)
    policies = [WithinBudget(share) for share in _split_budget(budget, demands, scene.places)]
    default_step = min(threshold, _MAX_DEFAULT_STEP)
    return _by_policies(scene, policies, step or default_step, threshold, dead_zone=not step)


def guess_threshold(y: np.ndarray, ratio: Fraction) -> float:
    """A guess at the threshold that spends `ratio`, which reads only luma's row 0 of `y`."""
    relative_contrast = float(contrast(y[0, 0]).mean()) / _UNIT_CONTRAST
    threshold = relative_contrast * ratio**_THRESHOLD_POWER * (1 - ratio / 2) ** 3
    return max(threshold, _MIN_THRESHOLD) if y[0, 0].size > 1 else 1.0


def unrounded(scene: Scene, ratio: Fraction) -> Page:
    """A plain page, chosen in one pass that never reads a measurement which it did not take."""
    header = scene.page.header
    y = scene.sense((slice(0, header.cells[0]), slice(0, header.cells[1])))
    policy = WithinBudget(measurements_at(ratio, header.places))
    mask = mask_by_policy(y, guess_threshold(y, ratio), policy)
    return scene.plain(y, mask, policy.threshold)


def _usual_step(quality: float, offset: float, gain: float, power: float) -> float:
    """The step for a JPEG quality, on one of the step curves above."""
    table_factor = 50 / quality if quality < 50 else 2 - quality / 50  # libjpeg's formula
    return offset + gain * table_factor**power


def _step_for_psnr(scene: Scene, quality: float) -> float:
    """The step that leaves the squared error of a JPEG of that quality.

    JPEG leaves little in a flat sky with stars, so such a picture gets a finer step than a photo.
    """
    usual = _usual_step(quality, **_PSNR_STEP_CURVE)
    finest, coarsest = (share * usual for share in _PSNR_STEP_RANGE)
    gain = _DECODER_GAIN * (_COLOUR_GAIN if len(scene.page.header.rows) > 1 else 1)
    allowed = gain * sum(survey.jpeg_error(quality) for survey in scene.surveys)

    # search_step wants a positive amount that falls as its setting grows. So the setting is the
    # inverse of the step, and 1 is added to the errors.
    def error_at(inverse_step: float) -> float:
        return 1 + sum(each.luma_error(1 / inverse_step, _MEAN_DEAD_ZONE) for each in scene.surveys)

    bounds = 1 / coarsest, 1 / max(finest, 1)
    return 1 / search_step(error_at, 1 + allowed, 1 / usual, bounds, _PSNR_SLACK)


def at_quality(scenes: Sequence[Scene], quality: float) -> list[Page]:
    """Pages about as good as JPEGs of that quality, with the faint detail that those keep."""
    steps = {}
    for scene in scenes:
        assert scene.planes
        if scene.tuning == FOR_PSNR:
            steps[scene] = _step_for_psnr(scene, quality)
            del scene.surveys  # a long stack would otherwise hold one for each page
        else:
            steps[scene] = as_stored(_usual_step(quality, **_EYE_STEP_CURVE))
            scene.tuning = with_exact_flat_colours(scene.tuning, scene.planes, steps[scene])
    return with_every_row(steps, quality)


def _step_for_size(scenes: Sequence[Scene], size: int, slack: float, finest: float) -> float:
    """Estimates the step at which pages with every row fill `size` bytes, less half the slack."""
    surveys = [survey for scene in scenes for survey in scene.surveys]
    empty_pages = [scene.packed([], 1.0, None) for scene in scenes]
    room = max(size - overhead(empty_pages), 1)
    return step_for_bits(surveys, 8 * room * (1 - slack / 2), finest)


def _tuning_for(page: Page, tune: str | None) -> Tuning:
    """The tuning that `tune` names. By default, only ordinary 8-bit pictures get the eye's."""
    is_ordinary = page.header.eight_bit and not (page.appearance.stack or page.appearance.no_data)
    is_for_the_eye = tune == "eye" if tune else is_ordinary
    return FOR_THE_EYE if is_for_the_eye else FOR_PSNR


def _stored_tuning(page: Page) -> Tuning:
    """The tuning that a page was rounded with."""
    tilt = page.values.tilt if isinstance(page.values, ByNetwork) else b""
    return FOR_THE_EYE._replace(tilt=tilt) if tilt else FOR_PSNR


def _trimmed(scene: Scene, setting: float) -> Page:
    """A stored page at a coarser `setting`: its step if it has every row, else its threshold."""
    header = scene.page.header
    step = max(header.steps)
    if header.every_row:
        return with_every_row({scene: max(setting, step)})[0]
    # Rounding twice adds least error when the new step is a multiple of the old.
    return at_threshold(scene, step * max(setting // step, 1) if step else setting, setting)


class AdaptiveSensor(Sensor):
    """Senses with the lattice. That is part of the format, so a weights file only names it."""

    grid = Lattice.grid
    margin = Lattice.margin
    dead_zone = WIDEST_DEAD_ZONE

    def __init__(self, tensors: Mapping[str, np.ndarray], digest: str) -> None:
        self.operator, self.digest = full_lattice(), digest

    def operator_at(self, ratio: Fraction | None, shape: Sides = DEFAULT_SHAPE) -> Lattice:
        return self.operator.first(measurements_at(ratio or Fraction(1), ROWS))

    def operator_of(self, header: Header, plane: int) -> Lattice:
        if header.grid != self.grid:
            raise header_mismatch()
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
        cells = window_cells(page.header, down, across)
        by_row, by_cell = page.values.step_factors(page.header, *cells)
        return [
            replace(plane, row_factors=rows.reshape(1, -1, 1, 1), cell_factors=by_cell[None, None])
            for plane, rows in zip(planes, by_row.T, strict=False)
        ]

    def encode(self, sources: Sequence[Source], rate: Rate) -> Sensed:
        spacing = min(source.sample_spacing for source in sources)

        def tuned(source: Source, is_small: bool = False) -> Scene:
            tuning = _tuning_for(source.page, rate.tune)
            return Scene(source.page, self.operator, source.planes, tuning, is_small)

        if rate.size is not None:
            is_small = not is_large([source.page for source in sources])
            scenes = [tuned(source, is_small) for source in sources]
            finest, slack = spacing / 2, _FINE_SLACK if is_small else _ROUGH_SLACK
            start = _step_for_size(scenes, rate.size, slack, finest)

            def pages_at(step: float) -> list[Page]:
                return with_every_row(dict.fromkeys(scenes, step))

            return fit_file(pages_at, rate.size, start, (finest, COARSEST), slack)

        if not (rate.plain or rate.ratio or rate.step):
            return Sensed(at_quality(list(map(tuned, sources)), rate.quality or DEFAULT_QUALITY))

        def page_of(source: Source) -> Page:
            is_small = not is_large([source.page])
            scene = Scene(source.page, self.operator, source.planes, is_small=is_small)
            if rate.plain:
                return unrounded(scene, rate.ratio or DEFAULT_RATIO)
            return at_ratio(scene, rate.ratio or DEFAULT_RATIO, rate.step, spacing)

        return Sensed(list(map(page_of, sources)))

    def trim(self, pages: Sequence[Page], rate: Rate) -> Sensed:
        if pages[0].header.grid != self.grid:
            raise header_mismatch()
        if rate.ratio is None:
            assert rate.size is not None
            return self._trim_to_size(pages, rate.size)
        return Sensed([self._trim_to_ratio(page, rate.ratio) for page in pages])

    def _trim_to_ratio(self, page: Page, ratio: Fraction) -> Page:
        scene, ratio = Scene(page, self.operator), min(ratio, page.header.ratio)
        if step := max(page.header.steps):
            return at_ratio(scene, ratio, step, _MIN_TRIM_THRESHOLD * step)
        return unrounded(scene, ratio)

    def _trim_to_size(self, pages: Sequence[Page], size: int) -> Sensed:
        is_small = not is_large(pages)
        scenes = [Scene(p, self.operator, None, _stored_tuning(p), is_small) for p in pages]
        headers = [page.header for page in pages]
        settings = (each.steps[0] if each.every_row else each.threshold for each in headers)
        finest = max(min(settings), FINEST_FROM_PLAIN)
        have_every_row = all(header.every_row for header in headers)
        start = _step_for_size(scenes, size, _ROUGH_SLACK, finest) if have_every_row else 2 * finest

        def pages_at(setting: float) -> list[Page]:
            return [_trimmed(scene, setting) for scene in scenes]

        return fit_file(pages_at, size, start, (finest, COARSEST), _ROUGH_SLACK)
