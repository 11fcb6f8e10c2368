"""A sample of each patch, on which the encoder searches for its step before it senses the whole."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from io import BytesIO
from typing import NamedTuple

import numpy as np
from PIL import Image

from ccs_cli.entropy.by_stages import RoundedPatch, mean_runs, turn_runs
from ccs_cli.entropy.predictor import Patch, bit_costs
from ccs_cli.images.planes import MID_GREY, Planes, to_eight_bit
from ccs_cli.sensing.operators.lattice import CELL, Lattice
from ccs_cli.sensing.rate import search_step
from ccs_cli.sensing.selection import COARSEST

_BLOCK = 4  # cells along the side of a sampled block
_BLOCKS = 48
_FRAME = CELL // 2
_LINES = 4  # activity is the range within this many lines
_LEAST_CHANCE = 0.3  # of a flat block, relative to one of mean activity
_JPEG_OFFSET = 4  # pixels; on the grid of a JPEG source, JPEG would seem lossless
_USUAL_STEP = 20.0
_NO_PIXELS = np.empty(0)
_BANDS = 4  # of a stored patch
_ROUGH_SLACK, _SETTLED, _MOST_TRIALS = 0.004, 1.25, 4


class Survey(NamedTuple):
    y: np.ndarray  # (256, planes, blocks, h, w)
    weights: np.ndarray  # how many blocks of the patch each stands for
    luma: np.ndarray = _NO_PIXELS  # (blocks, H + 16, W + 16), centred

    def _weigh(self, places: np.ndarray) -> np.ndarray:
        return np.repeat(self.weights, self.y[0, 0, 0].size).take(places % self.y[0, 0].size)

    def large(self, size: float) -> float:
        """The number of cells, and of measurements above `size`: a cheap stand-in for `taken` and `bits`."""
        by_block = (np.abs(self.y[1:]) > size).sum((0, 1), np.uint16).sum((1, 2))
        return float(self.weights @ (by_block + self.y[0, 0, 0].size))

    def taken(self, patch: RoundedPatch) -> float:
        """The number of measurements that the patch would take."""
        means = self.weights.sum() * self.y[0, :, 0].size
        return means + sum(self._weigh(turn.coded).sum() for turn in patch.turns)

    def bits(self, patch: RoundedPatch) -> float:
        """The size that the patch would have."""
        costs, total = bit_costs().ravel(), 0.0
        for run in mean_runs(patch.means):
            # The corner of a block has no prediction, which a whole patch does not suffer.
            each = costs.take(run.codes).reshape(len(self.weights), -1)
            total += self.weights @ each[:, -max(each.shape[1] - 1, 1) :].mean(1) * each.shape[1]
        for turn in patch.turns:
            for run, places in zip(turn_runs(turn), (turn.coded, turn.escapes, turn.escapes), strict=False):
                total += self._weigh(places) @ costs.take(run.codes)
        return total

    def jpeg_error(self, quality: float) -> float:
        """The squared error that a JPEG would leave in the luma of the patch."""
        inside = np.s_[:, _JPEG_OFFSET:-_JPEG_OFFSET, _JPEG_OFFSET:-_JPEG_OFFSET]
        blocks = to_eight_bit(self.luma[inside] + MID_GREY)
        Image.fromarray(np.vstack(list(blocks))).save(jpeg := BytesIO(), "JPEG", quality=round(quality))
        errors = np.asarray(Image.open(jpeg, formats=["JPEG"]), np.float32).reshape(blocks.shape) - blocks
        return float(self.weights @ np.square(errors[inside]).sum((1, 2)))

    def luma_error(self, step: float, dead_zone: float) -> float:
        """About the squared error that rounding every row would leave there."""
        sizes = np.abs(self.y[:, 0])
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


def sample_pixels(planes: Planes, patch: Patch, operator: Lattice) -> Survey:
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
    return Survey(operator.sense_framed(framed), weights, framed[0].copy())


def sample_measurements(y: np.ndarray) -> Survey:
    """Evenly spread bands of a patch whose measurements are at hand, (256, planes, h, w)."""
    height = y.shape[2]
    if height <= 2 * _BANDS * _BLOCK:
        return Survey(y[:, :, None], np.ones(1))
    tops = ((np.arange(_BANDS) + 0.5) * height / _BANDS).astype(int) - _BLOCK // 2
    bands = np.ascontiguousarray(y[:, :, tops[:, None] + np.arange(_BLOCK)])
    return Survey(bands, np.full(_BANDS, height / (_BANDS * _BLOCK)))


def solve(
    samples: Sequence[Survey], amount_at: Callable[[float], float], target: float, usual: float, finest: float
) -> float:
    """The step or threshold at which `amount_at` is about `target`.

    That is costly to ask, so it only corrects `usual`, the amount for each measurement that is larger than the setting.
    """
    factor, setting = usual, _USUAL_STEP

    def stand_in(setting: float) -> float:
        return factor * sum(sample.large(setting) for sample in samples)

    def solved() -> float:
        return search_step(stand_in, target, max(setting, finest), (finest, COARSEST), _ROUGH_SLACK)

    setting = solved()
    for _ in range(_MOST_TRIALS):
        factor *= amount_at(setting) / stand_in(setting)
        tried, setting = setting, solved()
        if 1 / _SETTLED < setting / tried < _SETTLED:
            break
    return setting
