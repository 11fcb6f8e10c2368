"""A sample of each patch, on which the encoder searches for its step before it senses the whole."""

from collections.abc import Sequence
from dataclasses import replace
from io import BytesIO
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from PIL import Image

from ccs_cli.cores import map_on_cores
from ccs_cli.entropy.by_network import row_zero_runs, turn_runs
from ccs_cli.entropy.network import bit_costs
from ccs_cli.entropy.predictor import EDGES, ROWS, STAGES, Patch
from ccs_cli.images.planes import MID_GREY, Planes, to_eight_bit
from ccs_cli.operators.lattice import CELL, Lattice
from ccs_cli.sensing.rate import search_step
from ccs_cli.sensing.selection import COARSEST, GROUP_THRESHOLDS, TILT, round_every_row
from ccs_cli.sensing.steps import Scaled, Tuning, scaled

_BLOCK = 4  # cells along the side of a sampled block
_BLOCKS = 48
_FRAME = CELL // 2
_LINES = 4  # activity is the range within this many lines
_LEAST_CHANCE = 0.3  # of a flat block, relative to one of mean activity
_JPEG_OFFSET = 4  # pixels; on the grid of a JPEG source, JPEG would seem lossless
_USUAL_STEP = 20.0
_NO_PIXELS = np.empty(0)
_BANDS = 4  # of a stored patch
_CLOSE, _SETTLED, _MOST_TRIALS = 0.0005, 1.25, 4
_LOOKED_AT = 512  # cells of a survey, at most, for a first guess
_THRESHOLD_GAIN = 1.12  # of the default step; chosen on training photos, for bytes and picture together
_BITS_OF_ONE, _BITS_PER_OCTAVE, _HALF_KEPT, _SHARPNESS, _BITS_OF_CELL = 3.0, 1.3, 0.7, 5, 14.0  # fitted to photos
_WITH_NEIGHBOURS = 0.976  # of the bits of sampled blocks, whose edges lack context; measured on training photos
_PATCH_BITS = 8 * 60  # what its numbers take
# A histogram of sizes has a bin for each exponent of a float32 and the first three bits of its fraction.
_BIN_SHIFT = 20
_BIN_SIZES = (np.arange(0x7F000000 >> _BIN_SHIFT, dtype=np.int32) << _BIN_SHIFT | 1 << _BIN_SHIFT - 1).view(np.float32)


class Survey(NamedTuple):
    patch: Scaled  # its measurements are (256, planes, blocks, h, w), or without the blocks if it is the whole patch
    weights: np.ndarray  # how many blocks of the patch each stands for
    luma: np.ndarray = _NO_PIXELS  # (blocks, H + 16, W + 16), centred

    @property
    def cell_weights(self) -> np.ndarray:
        return np.repeat(self.weights, self.patch.y[0, 0].size // len(self.weights))

    def _glance(self) -> tuple[np.ndarray, np.ndarray]:
        """The sizes of every row in some cells, (256, planes, cells), and how many cells each stands for."""
        weights = self.cell_weights
        count = min(len(weights), _LOOKED_AT)
        cells = np.arange(count) * len(weights) // count
        sizes = np.abs(self.patch.y.reshape(ROWS, -1, len(weights)).take(cells, 2))
        return sizes, weights[cells] * len(weights) / count

    def histogram(self) -> np.ndarray:
        """How many measurements of the patch have each of _BIN_SIZES, without row 0."""
        sizes, weights = self._glance()
        bins = sizes[1:].view(np.int32) >> _BIN_SHIFT
        return np.bincount(bins.ravel(), np.broadcast_to(weights, bins.shape).ravel(), len(_BIN_SIZES))

    def takes(self) -> tuple[np.ndarray, np.ndarray]:
        """Thresholds, and how many measurements each adds: a stage is taken about where its mean size is above one."""
        sizes, weights = self._glance()
        by_stage = np.array([sizes[rows].mean(0) / tilt for rows, tilt in zip(STAGES, TILT, strict=True)])
        by_stage[:, 1:] /= GROUP_THRESHOLDS[1]
        counts = np.broadcast_to(np.diff(EDGES)[:, None, None] * weights, by_stage.shape)
        return by_stage.ravel(), counts.ravel()

    def bits(self, step: float) -> float:
        """The size that the patch would have with every row."""
        patch, weights = round_every_row(self.patch, step), self.cell_weights
        residuals = patch.residuals()
        if residuals.ndim > 3:  # the corner of a block has no prediction, which a whole patch does not suffer
            residuals[..., 0, 0] = residuals[..., -1, -1]
        runs = [run for _, run in row_zero_runs(residuals, len(patch.means))]
        runs += [run for turn in patch.turns for run in turn_runs(turn)]
        if len(self.weights) == 1:
            return _PATCH_BITS + weights[0] * sum(bit_costs().take(run.codes).sum() for run in runs)
        bits = sum(weights.take(run.places % len(weights)) @ bit_costs().take(run.codes) for run in runs)
        return _PATCH_BITS + bits * (_WITH_NEIGHBOURS if self.luma.size else 1)

    def jpeg_error(self, quality: float) -> float:
        """The squared error that a JPEG would leave in the luma of the patch."""
        inside = np.s_[:, _JPEG_OFFSET:-_JPEG_OFFSET, _JPEG_OFFSET:-_JPEG_OFFSET]
        blocks = to_eight_bit(self.luma[inside] + MID_GREY)
        Image.fromarray(np.vstack(list(blocks))).save(jpeg := BytesIO(), "JPEG", quality=round(quality))
        errors = np.asarray(Image.open(jpeg, formats=["JPEG"]), np.float32).reshape(blocks.shape) - blocks
        return float(self.weights @ np.square(errors[inside]).sum((1, 2)))

    def luma_error(self, step: float, dead_zone: float) -> float:
        """About the squared error that rounding every row would leave there."""
        sizes = np.abs(self.patch.y[:, 0])
        errors = np.where(sizes < dead_zone * step, sizes**2, np.float32(step**2 / 12))
        return float(self.weights @ errors.sum((0, 2, 3)))


def _activity(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """How much detail each block of height × width pixels has. A lone dot counts."""
    if len(pixels) % _LINES:
        pixels = np.concatenate([pixels, pixels[[-1] * (-len(pixels) % _LINES)]])
    lines = pixels.reshape(-1, _LINES, pixels[0].size)
    ranges = np.subtract(lines.max(1), lines.min(1), dtype=np.float32 if pixels.itemsize < 4 else np.float64)
    ranges = np.add.reduceat(ranges, np.arange(0, len(ranges), height // _LINES), 0)
    return np.add.reduceat(ranges, np.arange(0, ranges.shape[1], width * pixels[0, 0].size), 1)


def _draw(activity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Blocks and their weights: evenly through the order of activity, and the busier the likelier."""
    if len(activity) <= _BLOCKS:
        return np.arange(len(activity)), np.ones(len(activity))
    order = activity.argsort(kind="stable")
    chances = activity[order] / (activity.mean() or 1) + _LEAST_CHANCE
    chances *= _BLOCKS / chances.sum()
    drawn, times = np.unique(np.searchsorted(chances.cumsum(), np.arange(_BLOCKS) + 0.5), return_counts=True)
    return order[drawn], times / chances[drawn]


def sample_pixels(planes: Planes, patch: Patch, operator: Lattice, tuning: Tuning) -> Survey:
    """Senses some blocks of a picture."""
    (top, bottom), (left, right) = ((CELL * span.start, CELL * span.stop) for span in patch)
    height, width = min(bottom - top, _BLOCK * CELL), min(right - left, _BLOCK * CELL)
    activity = _activity(planes.pixels[top:bottom, left:right], height, width)
    drawn, weights = _draw(activity.ravel())
    down, across = np.divmod(drawn, activity.shape[1])
    # Blocks at the far edges move inwards, so that they are whole.
    tops, lefts = np.minimum(top + down * height, bottom - height), np.minimum(left + across * width, right - width)
    weights = weights * (bottom - top) * (right - left) / (activity.size * height * width)

    blocks = []
    for first_line, first_column in zip(tops - _FRAME, lefts - _FRAME, strict=True):
        lines = np.arange(first_line, first_line + height + CELL).clip(0, len(planes.pixels) - 1)
        columns = np.arange(first_column, first_column + width + CELL).clip(0, planes.pixels.shape[1] - 1)
        blocks.append(planes.pixels[:, columns[0] : columns[-1] + 1][lines].take(columns - columns[0], 1))
    stacked = replace(planes, pixels=np.concatenate(blocks)).window(slice(None), slice(None), 1)
    framed = np.reshape(stacked, (len(stacked), len(blocks), height + CELL, width + CELL))
    return Survey(scaled(operator.sense_framed(framed), tuning), weights, framed[0].copy())


def sample_measurements(patch: Scaled) -> Survey:
    """Evenly spread bands of a patch whose measurements are at hand."""
    height = patch.y.shape[2]
    if height <= 2 * _BANDS * _BLOCK:
        return Survey(patch, np.ones(1))
    tops = ((np.arange(_BANDS) + 0.5) * height / _BANDS).astype(int) - _BLOCK // 2
    lines = tops[:, None] + np.arange(_BLOCK)
    bands = Scaled(patch.y.take(lines, 2), patch.tuning, None if patch.levels is None else patch.levels[lines])
    return Survey(bands, np.full(_BANDS, height / (_BANDS * _BLOCK)))


def threshold_for(samples: Sequence[Survey], budget: int, finest: float) -> tuple[float, np.ndarray]:
    """About the threshold at which the patches take `budget` measurements in all, and how many each then takes."""
    takes = [sample.takes() for sample in samples]
    means = np.array([sample.patch.y.shape[1] * sample.cell_weights.sum() for sample in samples])
    thresholds, counts = map(np.concatenate, zip(*takes, strict=True))
    order = thresholds.argsort()[::-1]
    last = min(counts[order].cumsum().searchsorted(budget - means.sum()), len(order) - 1)
    threshold = float(thresholds[order[last]])
    wishes = means + [each_counts[each >= threshold].sum() for each, each_counts in takes]
    return min(max(_THRESHOLD_GAIN * threshold, finest), COARSEST), wishes * budget / wishes.sum()


def _usual_bits(steps: np.ndarray) -> np.ndarray:
    """What a measurement of that size adds to a photo's file, with the zeros around it."""
    return (_BITS_OF_ONE + _BITS_PER_OCTAVE * np.log2(1 + steps)) / (1 + (_HALF_KEPT / (steps + 1e-9)) ** _SHARPNESS)


def step_for_bits(samples: Sequence[Survey], target: float, finest: float) -> float:
    """The step at which every row takes about `target` bits.

    A trial is costly, so it only corrects a guess from the histogram of sizes. One is enough, unless that was far off.
    """
    counts = np.sum([sample.histogram() for sample in samples], 0)
    sizes, counts = _BIN_SIZES[counts > 0].astype(float), counts[counts > 0]
    cells = sum(sample.cell_weights.sum() for sample in samples)
    factor, step = 1.0, _USUAL_STEP

    def guess(step: float) -> float:
        return factor * (counts @ _usual_bits(sizes / step) + cells * _BITS_OF_CELL * (_USUAL_STEP / step) ** 0.4)

    def solved() -> float:
        return search_step(guess, target, max(step, finest), (finest, COARSEST), _CLOSE)

    step = solved()
    for _ in range(_MOST_TRIALS):
        factor *= sum(map_on_cores(methodcaller("bits", step), samples)) / guess(step)
        tried, step = step, solved()
        if 1 / _SETTLED < step / tried < _SETTLED:
            break
    return step
