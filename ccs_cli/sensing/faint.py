"""Keeping the faint detail that JPEG keeps: specks, stars, thin lines, faint text and weaves.

A cell is 16 pixels wide, so such detail leaves a little in many rows, and at the usual step all of
that rounds to zero. One rule prevents it. The *kept energy* of a rounded signal is its inner
product with the original, so the kept share of the energy is also the kept share of the contrast.
JPEG's is found by rounding the 8×8 DCT as JPEG does. A cell that would keep clearly less than that
is *guarded*: it loses its dead zone, and gets a finer step until it keeps enough.

No constant here is part of the format. They were chosen on drawn pictures and on training photos,
to keep two thirds of what JPEG keeps for few bytes.
"""

from functools import cache
from io import BytesIO

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from ccs_cli.entropy.by_network import LEVELS_PER_OCTAVE, cell_factors
from ccs_cli.operators.dct import dct_matrix
from ccs_cli.sensing.selection import WIDEST_DEAD_ZONE
from ccs_cli.sensing.sensor import ROUND_UP_FROM
from ccs_cli.sensing.steps import FIRST_TEXTURE_ROW, Scaled, Tuning, masking_levels, scaled

JPEG_BLOCK = 8  # pixels along a side
# A cell is refined if it would keep less than this share of what JPEG keeps,
_REFINE_BELOW = 0.7
# and then until it keeps this share. The margin covers the rough match between blocks and cells.
_REFINE_UNTIL = 0.85
# A cell's rows reach into the blocks around it. Those count this much, relative to its own four.
_WEIGHT_OF_OUTER_BLOCKS = 0.25
# A cell may fall short by this share of the energy that JPEG keeps in and around it. Otherwise the
# last trace of a speck in the cell next door would need a very fine step.
_NEGLIGIBLE_SHARE = 0.05
# A shortfall is also ignored if it is below this share of the energy that JPEG itself loses in the
# background. So film grain and sensor noise, which JPEG mostly drops too, cost no bytes.
_HIDDEN_BY_BACKGROUND = 0.3
# The background is the third calmest of the 3×3 cells around a cell.
_BACKGROUND_RANK = 2
# A step becomes at most three octaves finer, which bounds the bytes and the time of one cell.
_MOST_REFINEMENTS = 3 * LEVELS_PER_OCTAVE
_VALUES_AT_ONCE = 1 << 17  # few enough to stay in the processor's cache


@cache
def _jpeg_transform(quality: int) -> tuple[np.ndarray, np.ndarray]:
    """The (61, 64) map from a block to its DCT in units of JPEG's steps, and those steps squared.

    The mean and the two slopes of the block are left out, as they are no detail.
    """
    jpeg = BytesIO()
    Image.new("L", (JPEG_BLOCK, JPEG_BLOCK)).save(jpeg, "JPEG", quality=quality)
    jpeg.seek(0)
    steps = np.array(JpegImageFile(jpeg).quantization[0])
    index = np.arange(JPEG_BLOCK)
    dct = dct_matrix(JPEG_BLOCK)
    is_detail = np.add.outer(index, index).ravel() > 1
    transform = np.kron(dct, dct) / steps[:, None]
    return transform[is_detail].astype(np.float32), steps[is_detail].astype(np.float32) ** 2


def jpeg_energies(luma: np.ndarray, quality: float) -> np.ndarray:
    """For each 8×8 block, the energy of detail that JPEG keeps and the whole: (2, H/8, W/8)."""
    transform, squared_steps = _jpeg_transform(round(quality))
    down, across = (side // JPEG_BLOCK for side in luma.shape)
    # Each line of a block is moved as one item, which is much faster than pixel by pixel.
    block_lines = luma.view(f"V{JPEG_BLOCK * luma.itemsize}").reshape(down, JPEG_BLOCK, across)
    blocks = block_lines.swapaxes(1, 2).copy().view(luma.dtype).reshape(down * across, -1)
    dct = transform @ blocks.T
    kept = np.rint(dct)
    kept *= dct
    whole = np.square(dct, out=dct)
    return np.reshape([squared_steps @ kept, squared_steps @ whole], (2, down, across))


def _our_energies(
    detail: np.ndarray, row_factors: np.ndarray, cell_steps: np.ndarray
) -> np.ndarray:
    """The energy of (rows, cells) measurements, and the part outside any dead zone: (2, cells)."""
    energies = np.zeros((2, len(cell_steps)), np.float32)
    squared_dead_zones = (WIDEST_DEAD_ZONE * cell_steps) ** 2
    rows_at_once = _VALUES_AT_ONCE // len(cell_steps)
    for first in range(0, len(detail), rows_at_once):
        rows = slice(first, first + rows_at_once)
        # Each row is divided by its factor, to meet the cell's dead zone; `weights` undoes that.
        weights = row_factors[rows, 0] ** 2
        scaled_squares = np.square(detail[rows])
        scaled_squares *= 1 / weights[:, None]
        energies[0] += weights @ scaled_squares
        scaled_squares *= scaled_squares >= squared_dead_zones
        energies[1] += weights @ scaled_squares
    return energies


def _by_cell(by_block: np.ndarray) -> np.ndarray:
    """Sums (..., 2h, 2w) values of blocks over the 4×4 blocks that each cell sees: (..., h, w)."""
    for _ in ("across", "down"):
        first, second = by_block[..., 0::2], by_block[..., 1::2]
        total = first + second
        total[..., 1:] += _WEIGHT_OF_OUTER_BLOCKS * second[..., :-1]
        total[..., :-1] += _WEIGHT_OF_OUTER_BLOCKS * first[..., 1:]
        by_block = total.swapaxes(-1, -2)
    return by_block


def _background(by_cell: np.ndarray) -> np.ndarray:
    """For each cell, a low value among the 3×3 around it, which a lone mark does not raise."""
    height, width = by_cell.shape
    framed = np.pad(by_cell, 1, "reflect")
    around = [framed[i : i + height, j : j + width] for i, j in np.ndindex(3, 3)]
    return np.sort(np.stack(around, -1))[..., _BACKGROUND_RANK]


def keep_faint_detail(y: np.ndarray, tuning: Tuning, step: float, by_jpeg: np.ndarray) -> Scaled:
    """As `scaled`, but refines the cells in which `step` would lose detail that JPEG keeps.

    `y` is (256, planes, h, w), and `by_jpeg` holds the `jpeg_energies` of the same cells.
    """
    levels = masking_levels(y[:, 0]) if tuning.masking else np.zeros(y.shape[2:], np.int32)
    row_factors = tuning.row_factors[FIRST_TEXTURE_ROW:, :1]
    cell_steps = np.float32(step) * cell_factors(levels.ravel())
    detail = y[FIRST_TEXTURE_ROW:].reshape(len(row_factors), -1)  # the cells of luma come first
    whole, surely_kept = _our_energies(detail[:, : levels.size], row_factors, cell_steps)

    jpeg_kept, jpeg_whole = _by_cell(by_jpeg)
    jpeg_share = (jpeg_kept / (jpeg_whole + np.finfo(np.float32).tiny)).clip(max=1)
    background_loss = _background(jpeg_whole - jpeg_kept).clip(min=0).ravel()
    kept_as_by_jpeg = jpeg_share.ravel() * whole
    negligible = _NEGLIGIBLE_SHARE * jpeg_kept.ravel()
    shortfall = _REFINE_BELOW * kept_as_by_jpeg - negligible - surely_kept
    is_guarded = shortfall > _HIDDEN_BY_BACKGROUND * background_loss
    if not is_guarded.any():
        return scaled(y, tuning, levels)

    cells = np.flatnonzero(is_guarded)
    wanted = _REFINE_UNTIL * kept_as_by_jpeg - negligible
    magnitudes = np.abs(detail.take(cells, 1))
    levels.flat[cells] -= _refinements(magnitudes, row_factors * cell_steps[cells], wanted[cells])
    return scaled(y, tuning, levels)._replace(guarded=is_guarded.reshape(levels.shape))


def _refinements(magnitudes: np.ndarray, steps: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """How many levels finer each cell's steps must be to keep the `wanted` energy.

    `magnitudes` and `steps` are (rows, cells), in grey levels. There is no dead zone.
    """
    in_steps, energy_per_step = magnitudes / steps, magnitudes * steps
    refinements = np.zeros(len(wanted), np.int32)
    is_short = np.ones(len(wanted), bool)
    for factor in cell_factors(np.arange(_MOST_REFINEMENTS)):
        rounded = np.floor(in_steps * factor + np.float32(1 - ROUND_UP_FROM))
        kept = np.einsum("rc,rc->c", energy_per_step, rounded) / factor
        is_still_short = kept < wanted[is_short]
        is_short[is_short] = is_still_short
        if not is_short.any():
            break
        refinements += is_short
        in_steps = in_steps.compress(is_still_short, 1)
        energy_per_step = energy_per_step.compress(is_still_short, 1)
    return refinements
