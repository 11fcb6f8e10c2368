"""Surveys: small parts of each patch that stand for the whole.

On them, the encoder estimates the step or threshold that a quality, a ratio or a size calls for, so
that it seldom has to sense and code the whole picture twice.
"""

from collections.abc import Sequence
from dataclasses import replace
from io import BytesIO
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from PIL import Image

from ccs_cli.cores import map_on_cores
from ccs_cli.entropy.by_network import row_zero_runs, stage_runs
from ccs_cli.entropy.network import bit_costs
from ccs_cli.entropy.predictor import EDGES, ROWS, STAGES, Patch
from ccs_cli.images.planes import MID_GREY, Planes, to_eight_bit
from ccs_cli.operators.lattice import CELL, Lattice
from ccs_cli.sensing.rate import search_step
from ccs_cli.sensing.selection import COARSEST, GROUP_THRESHOLDS, STAGE_THRESHOLDS, round_every_row
from ccs_cli.sensing.steps import Scaled, Tuning, scaled

# A survey consists of *parts*: squares of a picture, or strips across a stored patch. Larger or
# more parts give better estimates, and take longer.
_PART_SIDE = 4  # cells along the side of a square, or down a strip
_SQUARES = 48  # in one patch
_STRIPS = 4  # in one patch
_QUICK_CELLS = 512  # a first guess looks at no more cells of a survey than this
_ACTIVITY_LINES = 4  # a square's activity is the sum of the pixels' ranges within so many lines
# A square's chance to be drawn is proportional to this plus its activity over the mean activity.
_FLAT_CHANCE = 0.3
# JPEG is tried this many pixels off the grid, since on a JPEG source's own it would seem lossless.
_JPEG_OFFSET = 4

# The estimated threshold is multiplied by this. Chosen on training photos, for size and PSNR.
_THRESHOLD_GAIN = 1.12
# A square's edge cells lack neighbours to be predicted from. In the whole patch, the same cells
# take this share of the bits; measured on training photos.
_WITH_NEIGHBOURS = 0.976
_PATCH_HEAD_BITS = 8 * 60  # about what the numbers at the head of a patch take

# A model of a file's bits, fitted to photos. A measurement of x steps and the zeros around it add
#     (_LEAST_BITS + _BITS_PER_OCTAVE × log2(1 + x)) / (1 + (_HALF_KEPT / x) ** _SHARPNESS),
# and row 0 of a cell adds _CELL_BITS × (_USUAL_STEP / step) ** _CELL_POWER.
_LEAST_BITS = 3.0
_BITS_PER_OCTAVE = 1.3
_HALF_KEPT = 0.7  # steps; about half of the measurements of this magnitude survive the dead zone
_SHARPNESS = 5
_CELL_BITS = 14.0
_CELL_POWER = 0.4
_USUAL_STEP = 20.0  # grey levels
_MODEL_SLACK = 0.0005  # the model is solved to within this share of the bits
# The model is corrected by coding the surveys: at most so many times, and not again once the step
# has moved by less than _SETTLED_FACTOR.
_MAX_CORRECTIONS = 4
_SETTLED_FACTOR = 1.25

# A histogram of magnitudes has eight bins to the octave. A bin's number is the leading bits of the
# float32: its exponent, and three bits more.
_BIN_SHIFT = 20
_BINS = np.arange(np.float32(2.0**127).view(np.int32) >> _BIN_SHIFT, dtype=np.int32)
_BIN_CENTRES = ((2 * _BINS + 1) << (_BIN_SHIFT - 1)).view(np.float32)


class Survey(NamedTuple):
    """Every row of some parts of a patch. The methods give estimates for the whole patch."""

    patch: Scaled  # its y is (256, planes, parts, h, w), or (256, planes, h, w) for a whole patch
    weights: np.ndarray  # how many parts of the patch each stands for
    luma: np.ndarray = np.empty(0)  # of squares: pixels with a frame, (parts, H + 16, W + 16)

    @property
    def cell_weights(self) -> np.ndarray:
        """How many cells of the patch each surveyed cell stands for."""
        return np.repeat(self.weights, self.patch.y[0, 0].size // len(self.weights))

    def _quick_magnitudes(self) -> tuple[np.ndarray, np.ndarray]:
        """The magnitudes in evenly spread cells, (256, planes, cells), and each cell's weight."""
        weights = self.cell_weights
        count = min(len(weights), _QUICK_CELLS)
        cells = np.arange(count) * len(weights) // count
        magnitudes = np.abs(self.patch.y.reshape(ROWS, -1, len(weights)).take(cells, 2))
        return magnitudes, weights[cells] * len(weights) / count

    def histogram(self) -> np.ndarray:
        """How many measurements, without row 0, have a magnitude near each of _BIN_CENTRES."""
        magnitudes, weights = self._quick_magnitudes()
        bins = magnitudes[1:].view(np.int32) >> _BIN_SHIFT
        return np.bincount(bins.ravel(), np.broadcast_to(weights, bins.shape).ravel(), len(_BINS))

    def counts_by_threshold(self) -> tuple[np.ndarray, np.ndarray]:
        """Thresholds, and how many more measurements a policy takes once it falls below each.

        This assumes that a cell's stage is taken whole if its mean magnitude reaches the threshold.
        """
        magnitudes, weights = self._quick_magnitudes()
        stages = zip(STAGES, STAGE_THRESHOLDS, strict=True)
        thresholds = np.array([magnitudes[rows].mean(0) / factor for rows, factor in stages])
        thresholds[:, 1:] /= GROUP_THRESHOLDS[1]
        counts = np.broadcast_to(np.diff(EDGES)[:, None, None] * weights, thresholds.shape)
        return thresholds.ravel(), counts.ravel()

    def bits(self, step: float) -> float:
        """The coded size, with every row at `step`."""
        patch, weights = round_every_row(self.patch, step), self.cell_weights
        residuals = patch.residuals()
        if residuals.ndim > 3:  # the survey consists of parts
            # A part's first cell has no neighbour to predict it, so another's residual stands in.
            residuals[..., 0, 0] = residuals[..., -1, -1]
        runs = [run for _, run in row_zero_runs(residuals, len(patch.means))]
        runs += [run for rounded in patch.stages for run in stage_runs(rounded)]
        costs = bit_costs()
        if len(self.weights) == 1:
            return _PATCH_HEAD_BITS + weights[0] * sum(costs.take(run.codes).sum() for run in runs)
        bits = sum(weights.take(run.places % len(weights)) @ costs.take(run.codes) for run in runs)
        return _PATCH_HEAD_BITS + bits * (_WITH_NEIGHBOURS if self.luma.size else 1)

    def jpeg_error(self, quality: float) -> float:
        """The sum of the squared errors that a JPEG would leave in luma, in grey levels²."""
        inside = np.s_[:, _JPEG_OFFSET:-_JPEG_OFFSET, _JPEG_OFFSET:-_JPEG_OFFSET]
        squares, jpeg = to_eight_bit(self.luma[inside] + MID_GREY), BytesIO()
        Image.fromarray(np.vstack(list(squares))).save(jpeg, "JPEG", quality=round(quality))
        decoded = np.asarray(Image.open(jpeg, formats=["JPEG"]), np.float32)
        errors = decoded.reshape(squares.shape) - squares
        return float(self.weights @ np.square(errors[inside]).sum((1, 2)))

    def luma_error(self, step: float, dead_zone: float) -> float:
        """As `jpeg_error`, for rounding every row to `step`. `dead_zone` is in steps."""
        magnitudes = np.abs(self.patch.y[:, 0])
        errors = np.where(magnitudes < dead_zone * step, magnitudes**2, np.float32(step**2 / 12))
        return float(self.weights @ errors.sum((0, 2, 3)))


def _activity(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """How much detail each square of height × width pixels has. Even a lone dot counts."""
    if missing := -len(pixels) % _ACTIVITY_LINES:
        pixels = np.concatenate([pixels, pixels[[-1] * missing]])
    lines = pixels.reshape(-1, _ACTIVITY_LINES, pixels[0].size)  # the channels lie side by side
    exact_type = np.float32 if pixels.itemsize < 4 else np.float64
    ranges = np.subtract(lines.max(1), lines.min(1), dtype=exact_type)
    tops = np.arange(0, len(ranges), height // _ACTIVITY_LINES)
    lefts = np.arange(0, ranges.shape[1], width * pixels[0, 0].size)
    return np.add.reduceat(np.add.reduceat(ranges, tops, 0), lefts, 1)


def _draw_squares(activity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices and weights of the squares to survey.

    This is systematic sampling in the order of activity, and busier squares are likelier.
    """
    if len(activity) <= _SQUARES:
        return np.arange(len(activity)), np.ones(len(activity))
    order = activity.argsort(kind="stable")
    chances = activity[order] / (activity.mean() or 1) + _FLAT_CHANCE
    chances *= _SQUARES / chances.sum()
    hits = np.searchsorted(chances.cumsum(), np.arange(_SQUARES) + 0.5)
    drawn, times = np.unique(hits, return_counts=True)
    return order[drawn], times / chances[drawn]


def survey_pixels(planes: Planes, patch: Patch, operator: Lattice, tuning: Tuning) -> Survey:
    """Senses some squares of one patch of a picture."""
    (top, bottom), (left, right) = ((CELL * span.start, CELL * span.stop) for span in patch)
    height, width = min(bottom - top, _PART_SIDE * CELL), min(right - left, _PART_SIDE * CELL)
    pixels = planes.pixels
    activity = _activity(pixels[top:bottom, left:right], height, width)
    drawn, weights = _draw_squares(activity.ravel())
    down, across = np.divmod(drawn, activity.shape[1])
    # Squares at the far edges move inwards to be whole, and the weights allow for that overlap.
    tops = np.minimum(top + down * height, bottom - height)
    lefts = np.minimum(left + across * width, right - width)
    weights = weights * (bottom - top) * (right - left) / (activity.size * height * width)

    squares = []  # each with the frame of half a cell that the lattice sees
    for line, column in zip(tops - CELL // 2, lefts - CELL // 2, strict=True):
        lines = np.arange(line, line + height + CELL).clip(0, len(pixels) - 1)
        columns = np.arange(column, column + width + CELL).clip(0, pixels.shape[1] - 1)
        squares.append(pixels[:, columns[0] : columns[-1] + 1][lines].take(columns - columns[0], 1))
    stacked = replace(planes, pixels=np.concatenate(squares)).window(slice(None), slice(None), 1)
    framed = np.reshape(stacked, (len(stacked), len(squares), height + CELL, width + CELL))
    return Survey(scaled(operator.sense_bordered(framed), tuning), weights, framed[0].copy())


def survey_measurements(patch: Scaled) -> Survey:
    """Picks evenly spread strips from a patch whose measurements are at hand."""
    height = patch.y.shape[2]
    if height <= 2 * _STRIPS * _PART_SIDE:
        return Survey(patch, np.ones(1))
    tops = ((np.arange(_STRIPS) + 0.5) * height / _STRIPS).astype(int) - _PART_SIDE // 2
    lines = tops[:, None] + np.arange(_PART_SIDE)
    levels = None if patch.levels is None else patch.levels[lines]
    strips = Scaled(patch.y.take(lines, 2), patch.tuning, levels)
    return Survey(strips, np.full(_STRIPS, height / lines.size))


def threshold_for(
    surveys: Sequence[Survey], budget: int, finest: float
) -> tuple[float, np.ndarray]:
    """Estimates the threshold that spends `budget` measurements, and each patch's share of them."""
    by_patch = [survey.counts_by_threshold() for survey in surveys]
    row_zero = np.array([each.patch.y.shape[1] * each.cell_weights.sum() for each in surveys])
    thresholds, counts = map(np.concatenate, zip(*by_patch, strict=True))
    falling = thresholds.argsort()[::-1]
    last = min(counts[falling].cumsum().searchsorted(budget - row_zero.sum()), len(falling) - 1)
    threshold = float(thresholds[falling[last]])
    demands = row_zero + [added[reached >= threshold].sum() for reached, added in by_patch]
    return min(max(_THRESHOLD_GAIN * threshold, finest), COARSEST), demands * budget / demands.sum()


def _modelled_bits(in_steps: np.ndarray) -> np.ndarray:
    """What a measurement of that magnitude, in steps, adds to a photo's file."""
    bits_if_kept = _LEAST_BITS + _BITS_PER_OCTAVE * np.log2(1 + in_steps)
    return bits_if_kept / (1 + (_HALF_KEPT / (in_steps + 1e-9)) ** _SHARPNESS)


def step_for_bits(surveys: Sequence[Survey], target: float, finest: float) -> float:
    """Estimates the step at which the patches take `target` bits with every row.

    Even the surveys are slow to code, so that only corrects a model which needs just a histogram.
    """
    counts = np.sum([survey.histogram() for survey in surveys], 0)
    magnitudes, counts = _BIN_CENTRES[counts > 0].astype(float), counts[counts > 0]
    cells = sum(survey.cell_weights.sum() for survey in surveys)
    correction = 1.0

    def modelled(step: float) -> float:
        row_zero = cells * _CELL_BITS * (_USUAL_STEP / step) ** _CELL_POWER
        return correction * (counts @ _modelled_bits(magnitudes / step) + row_zero)

    def solve(start: float) -> float:
        return search_step(modelled, target, max(start, finest), (finest, COARSEST), _MODEL_SLACK)

    step = solve(_USUAL_STEP)
    for _ in range(_MAX_CORRECTIONS):
        correction *= sum(map_on_cores(methodcaller("bits", step), surveys)) / modelled(step)
        tried, step = step, solve(step)
        if 1 / _SETTLED_FACTOR < step / tried < _SETTLED_FACTOR:
            break
    return step
