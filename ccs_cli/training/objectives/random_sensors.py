"""Batches of random sensors, like those that users bring to the general decoder.

All sensors of a batch have one form and differ only in the values of their tensors. So a batch is
drawn on the device, and takes a few large kernels whatever it holds. We picked the shares and the
ranges to cover the sensors that ccs offers.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import block_diag, hadamard
from torch import Tensor

from ccs_cli.operators.arrays import Array, rows_first, rows_last
from ccs_cli.operators.dct import dct_matrix
from ccs_cli.operators.lattice import CELL
from ccs_cli.operators.mixing import BANDS, CHROMA_STEEPNESS, Mixing, band_shares
from ccs_cli.training.objectives.base import between, log_between

_ROWS = CELL**2  # of the lattice
_SORT_KEYS = 2**31  # random keys below this put the members of a group in a random order

# The global GSM.
_MOST_MIXED_CELLS = 256  # in one transform; it bounds the work on large crops
# Each usual or low ratio at each steepness is one sensor, and all sensors are equally likely.
_USUAL_RATIOS = np.geomspace(0.05, 0.6, 32)
_LOW_RATIOS = np.geomspace(0.008, 0.06, 8)
_STEEPNESSES = 0.9, 1.05, 1.2, 1.4  # around that of luma
_STEEP_RATIOS = np.geomspace(0.03, 0.6, 5)  # these keep the first bands alone, as chroma does

# Other sensors. Sides are in pixels. Each table gives the share of the sensors that have that side.
_GAUSSIAN_BLOCKS = {16: 0.055, 21: 0.055, 25: 0.055, 31: 0.055, 32: 0.17}
_TRANSFORM_BLOCKS = {32: 0.08, 64: 0.08, 128: 0.16}
_BINARY_GSM_CELLS = {4: 0.04, 8: 0.07, 16: 0.03}
_ENDLESS_JITTER = 100  # so large that coefficients are measured at random, whatever their frequency
# Some noisy sensors measure some coefficients worse than others.
_UNEVEN_SHARE = 1 / 2  # of the noisy sensors
_BLURRED_SHARE = 1 / 3  # of the noisy transforms: the patterns lose contrast with frequency
_BLUR_CUTOFFS = 0.05, 0.5  # as a share of the highest frequency
_BLUR_SLOPES = 1, 3  # above the cutoff, a gain falls as frequency to this power
_MOST_EXPOSURE = 1.7  # the other uneven ones have gains uniform from 0 to this, clipped at 1


def _shuffled(x: Tensor, order: Tensor, signs: Tensor) -> Tensor:
    """Permutes the vectors (..., n, length), and gives them the shape and the signs of `signs`."""
    return x.gather(-1, order.expand_as(x)).unflatten(-1, signs.shape[1:]) * signs


def _unshuffled(x: Tensor, order: Tensor, signs: Tensor) -> Tensor:
    """The inverse of `_shuffled`, for matrices (..., n, height, width)."""
    vectors = (x * signs).flatten(-2)
    return torch.empty_like(vectors).scatter_(-1, order.expand_as(vectors), vectors)


def random_signs(*shape: int, device: torch.device) -> Tensor:
    """Floats that are 1 or -1."""
    return 2.0 * torch.randint(2, shape, device=device) - 1


@cache
def _coverages(device: torch.device) -> Tensor:
    """The coverage of the global GSM at each trained ratio and steepness, (sensors, 256)."""
    ratios = [*_USUAL_RATIOS, *_LOW_RATIOS]
    shares = [band_shares(ratio, steepness) for ratio in ratios for steepness in _STEEPNESSES]
    shares += [band_shares(ratio, CHROMA_STEEPNESS) for ratio in _STEEP_RATIOS]
    coverages = np.stack([Mixing(CELL, CELL, each).coverage for each in shares])
    return torch.tensor(coverages).to(device)


class _MixingConstants(NamedTuple):
    """What all global GSMs on patches of one size share."""

    band: Tensor  # (256,): the band of each row
    along_rows: Tensor  # (256, 256): a DCT within each band
    along_cells: Tensor  # a DCT of a run of cells
    kept_from: Tensor  # (256, cells): the least coverage at which each mixed coefficient is kept


@cache
def _mixing_constants(cells: int, device: torch.device) -> _MixingConstants:
    sizes = [band.stop - band.start for band in BANDS]
    run = max(length for length in range(1, _MOST_MIXED_CELLS + 1) if cells % length == 0)
    rng = np.random.default_rng(0)
    kept_from = [(rng.permutation(size * cells) + 1) / (size * cells) for size in sizes]
    floats = (
        block_diag(*map(dct_matrix, sizes)),
        dct_matrix(run),
        np.concatenate(kept_from).reshape(_ROWS, cells),
    )
    band = torch.tensor(np.repeat(np.arange(len(BANDS)), sizes)).to(device)
    return _MixingConstants(band, *(torch.tensor(x).float().to(device) for x in floats))


class GlobalSensors(NamedTuple):
    """Global GSMs, one for each patch. A patch is one or more crops that follow each other.

    As in operators/mixing.py, each band is shuffled, given signs and transformed, and a share of it
    is kept. Here the shuffle is random, and all bands go through the same few matrix products.
    """

    order: Tensor  # (patches, 256 × cells): sorts a patch's coefficients by band, and at random
    signs: Tensor  # (patches, 256, cells)
    coverage: Tensor  # (patches, 256, 1)

    @classmethod
    def draw(cls, patches: int, cells: int, device: torch.device) -> "GlobalSensors":
        """Random ones, for patches of that many cells."""
        keys = torch.randint(_SORT_KEYS, (patches, cells, _ROWS), device=device)
        keys += _SORT_KEYS * _mixing_constants(cells, device).band
        coverages = _coverages(device)
        coverage = coverages[torch.randint(len(coverages), (patches,), device=device), :, None]
        signs = random_signs(patches, _ROWS, cells, device=device)
        return cls(keys.flatten(1).argsort(), signs, coverage)

    def project(self, coefficients: Tensor) -> Tensor:
        """P = ΦᵀΦ on the lattice's coefficients of the crops, (n, 256, h, w)."""
        patches, _, cells = self.signs.shape
        _, along_rows, along_cells, kept_from = _mixing_constants(cells, coefficients.device)
        by_cell = rows_last(coefficients)
        x = _shuffled(by_cell.reshape(patches, -1), self.order, self.signs)
        x = (x.view(-1, len(along_cells)) @ along_cells.T).view_as(x)
        x = along_rows.T @ (along_rows @ x * (kept_from <= self.coverage))
        x = (x.reshape(-1, len(along_cells)) @ along_cells).view(x.shape)
        return rows_first(_unshuffled(x, self.order, self.signs).view(by_cell.shape))


class SeparableSensors(NamedTuple):
    """Operators with orthogonal rows, one for each of n planes (..., n, side, side).

    A plane X becomes AXAᵀ, is shuffled and given signs, becomes BXBᵀ, and is multiplied by gains.
    With suitable A, B and shuffle this is a Walsh or a cosine transform, a mask of pixels, the
    binary GSM, or as good as a dense random matrix on each block.
    """

    first: Tensor  # A, (n, side, side)
    second: Tensor  # B, likewise
    order: Tensor  # (n, side²)
    signs: Tensor  # (n, side, side)
    gains: Tensor  # (n, side, side), from 0 to 1. A coefficient that is not measured has 0

    def sense(self, x: Tensor) -> Tensor:
        """Φx, in the shape of the planes."""
        x = _shuffled((self.first @ x @ self.first.mT).flatten(-2), self.order, self.signs)
        return self.second @ x @ self.second.mT * self.gains

    def adjoint(self, y: Tensor) -> Tensor:
        """Φᵀy."""
        x = self.second.mT @ (y * self.gains) @ self.second
        return self.first.mT @ _unshuffled(x, self.order, self.signs).view(y.shape) @ self.first


class _Design(NamedTuple):
    """A family of `SeparableSensors`. Its vectors describe both the lines and the columns.

    The coefficients of lowest frequency are measured. Frequency (u, v) counts as the logarithm of
    the `power`-norm of (u + 1, v + 1), plus Gaussian `jitter`. Power 1 is a zigzag, and 2 a disc.
    Once designs are drawn for a batch, each field is a tensor with an entry for each sensor.
    """

    first: Array  # A, (side, side)
    second: Array  # B
    # The next two, (side,), label each line and column. The shuffle moves the entries of AXAᵀ that
    # have one pair of `source` labels, in a random order, to the places with those `target` labels.
    source: Array
    target: Array
    position: Array  # within a block. Equal positions get equal random numbers, so blocks are alike
    frequency: Array  # of each place in BXBᵀ
    extent: Array  # the side of the square that is sensed, from the top left corner
    # The next three are the ranges from which each sensor draws its own value.
    ratios: Array = (0.03, 0.6)
    powers: Array = (0.3, 4)
    jitters: Array = (_ENDLESS_JITTER, _ENDLESS_JITTER)
    passes: Array = 4  # that the decoder needs for such a sensor


def _walsh(size: int) -> np.ndarray:
    """The orthonormal Walsh transform, in the order of sequency."""
    matrix = hadamard(size)
    return matrix[np.count_nonzero(np.diff(matrix), axis=1).argsort()] / size**0.5


def _gaussian(size: int) -> np.ndarray:
    """A random orthogonal matrix, which is the same in every run."""
    return np.linalg.qr(np.random.default_rng(size).standard_normal((size, size)))[0]


def _in_blocks(matrix: np.ndarray, extent: int, side: int) -> np.ndarray:
    """The matrix repeated along the diagonal up to `extent`, and padded with zeros to `side`."""
    return np.pad(np.kron(np.eye(extent // len(matrix)), matrix), (0, side - extent))


def _transform(basis: np.ndarray, side: int) -> _Design:
    """Some coefficients of a separable transform of each block. Nothing is shuffled."""
    place = np.arange(side)
    in_block = place % len(basis)
    extent = side - side % len(basis)
    first = _in_blocks(basis, extent, side)
    return _Design(first, np.eye(side), place, place, in_block, in_block, extent)


def _dense(block: int, side: int) -> _Design:
    """Random transforms before and after a shuffle of each block, like a Gaussian matrix."""
    design = _transform(_gaussian(block), side)
    group = np.arange(side) // block
    return design._replace(second=design.first, source=group, target=group, ratios=(0.05, 0.6))


def _binary_gsm(cell: int, extent: int, side: int) -> _Design:
    """Each Walsh function of a cell is mixed across all cells by a scrambled Hadamard code.

    Coarse functions get all their codes, and fine ones a few. `extent` is a power of two.
    """
    place = np.arange(side)
    codes = extent // cell
    first, second = (_in_blocks(_walsh(size), extent, side) for size in (cell, codes))
    source = np.where(place < extent, place % cell, place)
    target = np.where(place < extent, place // codes, place)
    design = _Design(first, second, source, target, place, target, extent)
    return design._replace(powers=(0.3, 1), jitters=(0.35, 0.7))


def _designs(side: int) -> Iterator[tuple[float, _Design]]:
    """Yields each family of sensors for scenes of that side, with its share of all sensors."""
    power_of_two = 2 ** (side.bit_length() - 1)  # the largest that fits
    for block, share in _GAUSSIAN_BLOCKS.items():
        yield share, _dense(block, side)
    for block, share in _TRANSFORM_BLOCKS.items():
        for make, part in (_walsh, share * 2 / 3), (dct_matrix, share / 3):
            design = _transform(make(min(block, power_of_two)), side)
            lowest = design._replace(jitters=(0, 0), passes=2)
            yield 0.35 * part, lowest  # the lowest frequencies
            yield 0.53 * part, design._replace(jitters=(0.1, 0.8), passes=3)  # a variable density
            yield 0.12 * part, lowest._replace(ratios=(1, 1))  # every coefficient
    for cell, share in _BINARY_GSM_CELLS.items():
        yield share, _binary_gsm(cell, power_of_two, side)
    yield 0.09, _dense(side, side)  # a dense matrix on the whole scene
    # One random matrix on the lines, and again on the columns: a high power keeps a square.
    on_lines = _transform(_gaussian(side), side)
    yield 0.03, on_lines._replace(ratios=(0.15, 0.6), powers=(12, 12), jitters=(0, 0))
    yield 0.03, _transform(np.eye(side), side)._replace(ratios=(0.1, 0.7), passes=3)  # pixels


@cache
def _design_table(side: int, device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """The running sum of the designs' shares, and each field of `_Design` for all the designs."""
    shares, designs = zip(*_designs(side), strict=True)
    fields = [torch.tensor(np.array(values)) for values in zip(*designs, strict=True)]
    fields = [(x.float() if x.is_floating_point() else x).to(device) for x in fields]
    return torch.tensor(np.cumsum(shares)[:-1] / sum(shares)).float().to(device), fields


def _in_plane(labels: Tensor) -> Tensor:
    """From a label for each line or column, (n, side), a label for each pixel, (n, side²)."""
    return (labels[:, :, None] * labels.shape[1] + labels[:, None]).flatten(1)


def _lowest_frequencies(design: _Design, inside: Tensor, normal: Tensor) -> Tensor:
    """A mask of the coefficients that are measured. `normal` is the jitter's Gaussian noise."""
    shares = torch.rand(3, len(inside), 1, 1, device=inside.device)
    intervals = design.ratios, design.powers, design.jitters
    ratios, powers, jitters = (ends.T[..., None, None] for ends in intervals)
    ratio = log_between(ratios, shares[0])
    power = log_between(powers, shares[1])
    u, v = design.frequency[:, :, None], design.frequency[:, None]
    level = ((u + 1) ** power + (v + 1) ** power).log() / power
    level = level + between(jitters, shares[2]) * normal
    level = level.masked_fill(u + v == 0, -torch.inf).masked_fill(~inside, torch.inf)
    last = (ratio * (inside.sum((1, 2), keepdim=True) - 1)).long()
    return level <= level.flatten(1).sort().values[..., None].gather(1, last)


def _noisy_gains(design: _Design, uniform: Tensor) -> Tensor:
    """The gains of a noisy sensor: all 1, falling with frequency, or at random from `uniform`."""
    kind, cutoff, slope = torch.rand(3, len(uniform), 1, 1, device=uniform.device)
    frequency = design.frequency / (design.frequency[:, :, None].amax(1) + 1)
    radius = torch.hypot(frequency[:, :, None], frequency[:, None])
    blurred = (log_between(_BLUR_CUTOFFS, cutoff) / radius) ** log_between(_BLUR_SLOPES, slope)
    gains = torch.where((kind < _UNEVEN_SHARE) & (radius > 0), _MOST_EXPOSURE * uniform, 1)
    has_frequencies = design.jitters[:, :1, None] < _ENDLESS_JITTER
    return torch.where((kind < _BLURRED_SHARE) & has_frequencies, blurred, gains).clamp(max=1)


def draw_separable(side: int, is_noisy: Tensor) -> tuple[SeparableSensors, Tensor, Tensor]:
    """A random sensor for each entry of `is_noisy`, (n, 1, 1).

    Also returns a mask of the pixels that each senses, (n, side, side), and the passes it needs.
    """
    count, device = len(is_noisy), is_noisy.device
    bounds, table = _design_table(side, device)
    chosen = torch.bucketize(torch.rand(count, device=device), bounds)
    design = _Design._make(field[chosen] for field in table)

    # Four random numbers for each position, and so the same four in every block.
    position = _in_plane(design.position).expand(4, -1, -1)
    for_order, *others = torch.rand(position.shape, device=device).gather(2, position)
    for_signs, for_jitter, for_gains = (x.view(count, side, side) for x in others)

    keys = _SORT_KEYS * _in_plane(design.source) + (_SORT_KEYS * for_order).long()
    targets = _in_plane(design.target).argsort(stable=True)
    order = torch.empty_like(targets).scatter_(1, targets, keys.argsort(stable=True))
    signs = torch.where(for_signs < 0.5, 1.0, -1.0)

    in_extent = torch.arange(side, device=device) < design.extent[:, None]
    inside = in_extent[:, :, None] & in_extent[:, None]
    normal = torch.special.ndtri(for_jitter.clamp(min=torch.finfo().eps))
    measured = _lowest_frequencies(design, inside, normal)
    gains = measured * torch.where(is_noisy, _noisy_gains(design, for_gains), 1)
    return SeparableSensors(design.first, design.second, order, signs, gains), inside, design.passes
