"""The global GSM: it mixes each band of the lattice across a patch, and keeps a share of it.

Calm cells leave little in such measurements, so a decoder can spend them on the busy ones.
formats/global.md defines the operator.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ccs_cli.container.header import Grid, Header
from ccs_cli.cores import map_on_cores
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import Planes, Span, in_cells, tiles
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import (
    Array,
    Sides,
    gather,
    library,
    like,
    matmul,
    rows_first,
    scatter,
    zeros_as,
)
from ccs_cli.operators.base import LatticeForm, Operator
from ccs_cli.operators.family import Family, Kept, SensedPlanes, header_mismatch
from ccs_cli.operators.lattice import CELL, full_lattice, usual_spectrum
from ccs_cli.operators.prior import PHOTO_SLOPE
from ccs_cli.operators.ratio import DEFAULT_RATIO, LEAST_RATIO
from ccs_cli.operators.seeded import random_numbers, signs_of

# The lattice's rows at which the bands start and end. The format fixes this and the next two.
_BAND_EDGES = 0, 1, 3, 6, 11, 19, 30, 43, 60, 81, 106, 135, 170, 211, 256
# The share of a band that is kept entirely. Shares are whole numbers from 0 to this.
WHOLE = 1 << 15
# The longest side of a patch, in pixels.
PATCH_SIDE = 1024

BANDS = [slice(*edges) for edges in pairwise(_BAND_EDGES)]
_BAND_ROWS = np.diff(_BAND_EDGES)
# Bits that hold the index of any coefficient in a band of a patch.
_INDEX_BITS = 24

# A band's share is a logistic function of the logarithm of its variance in photographs, with this
# slope. A steep one takes the coarse bands whole, and a gentle one some of every band.
LUMA_STEEPNESS = 1.1
CHROMA_STEEPNESS = 8.0
# The logistic curve is stretched by this much at either end, so that it reaches 0 and 1.
_OVERSHOOT = 0.03
# Its midpoint is sought within this distance of the bands' log variances, in so many bisections.
_MIDPOINT_REACH = 10
_BISECTIONS = 50
# The share of a colour image's measurements that goes to each of Cb and Cr.
_CHROMA_SHARE = 0.1


class _Shuffle(NamedTuple):
    """The random constants that mix one band of one shape of patch, named as in the format."""

    order: np.ndarray  # the permutation before the transform
    inverse: np.ndarray  # its inverse
    signs: np.ndarray  # ±1, for each number after the permutation
    kept: np.ndarray  # the order in which the results are kept
    transforms: tuple[np.ndarray, ...]  # Hartley matrices for the rows, lines and columns


def _hartley(size: int) -> np.ndarray:
    """The matrix of the real form of the Fourier transform. It is its own inverse and transpose."""
    angles = 2 * np.pi * np.outer(np.arange(size), np.arange(size)) / size
    return ((np.cos(angles) + np.sin(angles)) / size**0.5).astype(np.float32)


@lru_cache(128)
def _shuffle(*shape: int) -> _Shuffle:
    """The constants for a band's number of rows, and a patch's cells down and across."""
    length = math.prod(shape)
    seed = "ccs global {} {} {}".format(*shape)
    numbers = random_numbers(seed, 2 * length, "<u4").reshape(2, length)
    # With the index in the low bits, a plain sort is stable, and many times as fast as argsort.
    keys = numbers.astype(np.uint64) << _INDEX_BITS | np.arange(length, dtype=np.uint64)
    order, kept = (np.sort(keys) & (1 << _INDEX_BITS) - 1).astype(np.int32)
    inverse = np.empty_like(order)
    inverse[order] = np.arange(length)
    return _Shuffle(order, inverse, signs_of(numbers[0]), kept, tuple(map(_hartley, shape)))


def _transformed(vectors: Array, shuffle: _Shuffle) -> Array:
    """The Hartley transform along all three axes of flattened bands, (n, length)."""
    of_rows, of_lines, of_columns = (like(matrix, vectors) for matrix in shuffle.transforms)
    count = len(vectors)
    vectors = matmul(vectors.reshape(-1, len(of_columns)), of_columns)
    vectors = matmul(of_lines, vectors.reshape(-1, len(of_lines), len(of_columns)))
    return matmul(of_rows, vectors.reshape(count, len(of_rows), -1)).reshape(count, -1)


def _mix(band: Array, count: int) -> Array:
    """The first `count` measurements of a band: (n, rows, h, w) to (n, count)."""
    shuffle = _shuffle(*band.shape[1:])
    shuffled = gather(band.reshape(len(band), -1), shuffle.order) * like(shuffle.signs, band)
    return gather(_transformed(shuffled, shuffle), shuffle.kept[:count])


def _unmix(y: Array, shape: Sequence[int]) -> Array:
    """The transpose of `_mix`, for a band of `shape`."""
    shuffle = _shuffle(*shape)
    transform = scatter(y, shuffle.kept[: y.shape[1]], math.prod(shape))
    shuffled = _transformed(transform, shuffle) * like(shuffle.signs, y)
    return gather(shuffled, shuffle.inverse).reshape(len(y), *shape)


class Mixing(Operator):
    """The global GSM for planes of `height` × `width`, once those are padded to whole cells.

    `shares` says how much of each band is kept, out of WHOLE. Measurements go patch by patch,
    and within a patch band by band.
    """

    orthonormal = True
    mixes_bands = True

    def __init__(
        self, height: int, width: int, shares: Sequence[int], patch_side: int = PATCH_SIDE
    ) -> None:
        self.shares = tuple(shares)
        self.cells = Grid().cells(height, width)
        self.patches = tiles(height, width, CELL, patch_side, CELL)
        self.lattice = full_lattice()
        self.coverage = np.repeat(np.array(shares, np.float32) / WHOLE, _BAND_ROWS)
        # The cells of each patch, down and across.
        self.regions = [(in_cells(a.core, CELL), in_cells(b.core, CELL)) for a, b in self.patches]
        sizes = [[span.stop - span.start for span in region] for region in self.regions]
        self.counts = np.array([self._band_counts(size) for size in sizes])  # (patches, bands)
        self.rows = int(self.counts.sum())
        edges = pairwise([0, *self.counts.sum(1).cumsum().tolist()])
        self.rows_by_patch = [slice(*pair) for pair in edges]

    def _band_counts(self, cells: Sequence[int]) -> list[int]:
        """How many measurements each band gives, in a patch of so many cells down and across."""
        return (_BAND_ROWS * math.prod(cells) * self.shares // WHOLE).tolist()

    def variances(self, slope: float) -> np.ndarray:
        of_photos = np.array([usual_spectrum()[band].mean() for band in BANDS], np.float64)
        by_band = of_photos ** (slope / PHOTO_SLOPE)
        return np.repeat(np.tile(by_band, len(self.counts)), self.counts.ravel())

    def mix(self, coefficients: Array) -> Array:
        """The measurements of one patch: (n, 256, h, w) to (n, count)."""
        brightness = coefficients[:, 0].reshape(len(coefficients), -1)  # which is not mixed
        _, *details = zip(BANDS, self._band_counts(coefficients.shape[2:]), strict=True)
        mixed = [_mix(coefficients[:, band], count) for band, count in details if count]
        return library(coefficients).concatenate([brightness, *mixed], 1)

    def project(self, coefficients: Array) -> Array:
        """ΦᵀΦ on the coefficients of one patch, (n, 256, h, w)."""
        seen = library(coefficients).zeros_like(coefficients)
        counts = self._band_counts(seen.shape[2:])
        for band, share, count in zip(BANDS, self.shares, counts, strict=True):
            if share == WHOLE:
                seen[:, band] = coefficients[:, band]
            elif count:
                part = coefficients[:, band]
                seen[:, band] = _unmix(_mix(part, count), part.shape[1:])
        return seen

    def _unmix_into(self, coefficients: Array, y: Array) -> Array:
        """The transpose of `mix`. It fills in `coefficients`, which must be 0, and returns them."""
        start = 0
        for band, count in zip(BANDS, self._band_counts(coefficients.shape[2:]), strict=True):
            part = coefficients[:, band]
            values = y[:, start : start + count]
            if band.start == 0:
                part[:] = values.reshape(part.shape)
            elif count:
                part[:] = _unmix(values, part.shape[1:])
            start += count
        return coefficients

    def coefficients(self, y: Array) -> Array:
        """The lattice's coefficients of Φᵀy: (n, rows, 1, 1) to (n, 256, h, w)."""
        y = y.reshape(len(y), -1)
        coefficients = rows_first(zeros_as(y, len(y), *self.cells, CELL**2))
        for region, rows in zip(self.regions, self.rows_by_patch, strict=True):
            self._unmix_into(coefficients[..., *region], y[:, rows])
        return coefficients

    def _project_known(self, known: Array, coefficients: Array) -> Array:
        """As `project`, with only the patch's `known` measurements, (1, count)."""
        blank = library(coefficients).zeros_like(coefficients)
        return self._unmix_into(blank, self.mix(coefficients) * known)

    def lattice_form(self, known: Array = None) -> LatticeForm:
        if known is None:
            projections = [self.project] * len(self.regions)
            return LatticeForm(self.coverage, self.regions, self.coefficients, projections)
        mask = known.reshape(1, -1)
        # A band's coverage falls with the share of its measurements that are hidden.
        band_of = np.tile(np.arange(len(BANDS)), len(self.counts)).repeat(self.counts.ravel())
        known_by_band = np.bincount(band_of, mask[0].tolist(), len(BANDS))
        known_share = known_by_band / np.maximum(self.counts.sum(0), 1)
        return LatticeForm(
            self.coverage * known_share.astype(np.float32).repeat(_BAND_ROWS),
            self.regions,
            lambda y: self.coefficients(y * known),
            [partial(self._project_known, mask[:, rows]) for rows in self.rows_by_patch],
        )

    def sense(self, x: Array) -> Array:
        self.lattice.check_plane(x)
        if Grid().cells(*x.shape[-2:]) != self.cells:
            sides = [CELL * count for count in self.cells]
            raise OptionError(f"this operator is for planes of {spell(sides)}")
        coefficients = self.lattice.sense(x.reshape(-1, *x.shape[-2:]))
        by_patch = [self.mix(coefficients[..., *region]) for region in self.regions]
        return library(x).concatenate(by_patch, 1).reshape(*x.shape[:-2], -1, 1, 1)

    def adjoint(self, y: Array) -> Array:
        x = self.lattice.adjoint(self.coefficients(y.reshape(-1, *y.shape[-3:])))
        return x.reshape(*y.shape[:-3], *x.shape[1:])


@lru_cache(64)
def band_shares(ratio: float, steepness: float) -> tuple[int, ...]:
    """How much of each band a plane keeps at a ratio, out of WHOLE.

    No share falls as the ratio grows, so trimming a file equals encoding it again.
    """
    log_variances = np.array([np.log(usual_spectrum()[band]).mean() for band in BANDS], np.float64)

    def shares_at(midpoint: float) -> np.ndarray:
        falloff = 1 + np.exp(steepness * (midpoint - log_variances))
        shares = ((1 + 2 * _OVERSHOOT) / falloff - _OVERSHOOT).clip(0, 1)
        return np.append(WHOLE, np.floor(shares[1:] * WHOLE)).astype(int)

    too_low = log_variances.min() - _MIDPOINT_REACH
    high_enough = log_variances.max() + _MIDPOINT_REACH
    for _ in range(_BISECTIONS):
        midpoint = (too_low + high_enough) / 2
        if shares_at(midpoint) @ _BAND_ROWS > ratio * WHOLE * CELL**2:
            too_low = midpoint
        else:
            high_enough = midpoint
    return tuple(shares_at(high_enough).tolist())


def plane_shares(ratio: Fraction | float, planes: int) -> list[tuple[int, ...]]:
    """The `band_shares` of Y, or of Y, Cb and Cr, that together meet a ratio."""
    if planes == 1:
        return [band_shares(float(ratio), LUMA_STEEPNESS)]
    total = 3 * float(ratio)
    # Chroma gets more than its share once luma would pass a ratio of 1.
    chroma = max(_CHROMA_SHARE * total, (total - 1) / 2, float(LEAST_RATIO))
    of_chroma = band_shares(chroma, CHROMA_STEEPNESS)
    return [band_shares(total - 2 * chroma, LUMA_STEEPNESS), of_chroma, of_chroma]


_cached_mixing = lru_cache(8)(Mixing)


class GlobalGSM(Family):
    """The `Mixing` of each ratio and each size of image."""

    grid = Grid(CELL, 0, ordered=False)
    default_ratio = DEFAULT_RATIO
    # Its own linear image is poor, so this is a share of the error that the lattice's first rows
    # would leave at the same ratio.
    rounding_share = 0.04
    bits_per_measurement = 2.5  # at which a given size gives the best picture

    def operators(self, ratio: Fraction | None, shape: Sides, planes: int) -> list[Mixing]:
        all_shares = plane_shares(ratio or 1, planes)
        return [_cached_mixing(*shape, shares, PATCH_SIDE) for shares in all_shares]

    def operator_of(self, header: Header, plane: int) -> Mixing:
        shares, bands = header.shares, len(BANDS)
        if header.grid != self.grid or header.selection or len(shares) != len(header.rows) * bands:
            raise header_mismatch()
        own = shares[plane * bands : (plane + 1) * bands]
        operator = _cached_mixing(header.height, header.width, own, PATCH_SIDE)
        if not own[0] == max(own) == WHOLE or operator.rows != header.rows[plane]:
            raise header_mismatch()
        return operator

    def _operators_of(self, header: Header) -> list[Mixing]:
        return [self.operator_of(header, plane) for plane in range(len(header.rows))]

    def flat_gain(self, header: Header) -> float:
        return CELL

    def segments(self, header: Header) -> np.ndarray:
        """One for each band of each patch."""
        return np.concatenate([operator.counts.ravel() for operator in self._operators_of(header)])

    def kept_at(self, header: Header, ratio: Fraction) -> Kept:
        """Each band of each patch keeps its first measurements."""
        rows = []
        kept_shares: tuple[int, ...] = ()
        wanted = plane_shares(ratio, len(header.rows))
        for before, shares in zip(self._operators_of(header), wanted, strict=True):
            shares = tuple(map(min, before.shares, shares))
            after = _cached_mixing(header.height, header.width, shares, PATCH_SIDE)
            dropped = (before.counts - after.counts).ravel()
            dropped_earlier = np.repeat(dropped.cumsum() - dropped, after.counts.ravel())
            rows.append(np.arange(after.rows) + dropped_earlier)
            kept_shares += shares
        return Kept(rows, kept_shares)

    def sense_image(self, operators: Sequence[Mixing], planes: Planes) -> SensedPlanes:
        """Senses patch by patch. `rounding_share` explains the linear errors that it gives."""
        cells = math.prod(operators[0].cells)

        def sense_patch(patch: tuple[Span, Span]) -> list[tuple[np.ndarray, float]]:
            """For each plane, the measurements and the energy of the later rows."""
            windows = planes.window(patch[0].window, patch[1].window, CELL)
            results = []
            for operator, window in zip(operators, windows, strict=True):
                coefficients = operator.lattice.sense_core(window, *patch)
                later = coefficients[operator.rows // cells :].ravel()
                results.append((operator.mix(coefficients[None])[0], float(later @ later)))
            return results

        by_plane = list(zip(*map_on_cores(sense_patch, operators[0].patches), strict=True))
        ys = [np.concatenate([y for y, _ in plane])[:, None, None] for plane in by_plane]
        errors = [sum(energy for _, energy in plane) / (cells * CELL**2) for plane in by_plane]
        return SensedPlanes(ys, errors)
