"""The global GSM: each band of the lattice's rows is mixed across the cells of a patch, and a share of it is kept.

Calm cells leave little in such measurements, so a decoder can spend them on the busy ones.
formats/global.md defines it.
"""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from hashlib import shake_128
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ccs_cli.container.header import Grid
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import Span, in_cells, tiles
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import Array, library, rows_first, zeros_as
from ccs_cli.operators.base import LatticeForm, Operator
from ccs_cli.operators.lattice import CELL, Lattice, lattice_matrices, usual_spectrum
from ccs_cli.operators.prior import PHOTO_SLOPE

BANDS = [slice(*edges) for edges in pairwise((0, 1, 3, 6, 11, 19, 30, 43, 60, 81, 106, 135, 170, 211, 256))]
WHOLE = 1 << 15  # the share of a band that is kept entirely
_PATCH = 1024  # the longest side, in pixels
_INDEX_BITS = 24


class _Shuffle(NamedTuple):
    """For one band of one shape of patch. The arrays are numpy's, or tensors on one device."""

    order: Array
    inverse: Array
    signs: Array
    kept: Array  # the order in which coefficients are kept
    transforms: tuple[Array, ...]  # for rows, lines and columns


def _hartley(size: int) -> np.ndarray:
    """The real form of the Fourier transform. It is symmetric, and its own inverse."""
    angles = 2 * np.pi * np.outer(np.arange(size), np.arange(size)) / size
    return ((np.cos(angles) + np.sin(angles)) / size**0.5).astype(np.float32)


@lru_cache(128)
def _shuffle(shape: tuple[int, int, int], device: Any) -> _Shuffle:
    """`shape` is a band's rows, and the patch's cells down and across. `device` is None for numpy."""
    if device is not None:
        torch = sys.modules["torch"]
        *indices, transforms = _shuffle(shape, None)
        with torch.inference_mode(False):
            upload = partial(torch.as_tensor, device=device)
            return _Shuffle._make([*map(upload, indices), tuple(map(upload, transforms))])
    length = math.prod(shape)
    stream = shake_128("ccs global {} {} {}".format(*shape).encode()).digest(8 * length)
    numbers = np.frombuffer(stream, "<u4").reshape(2, length)
    # With the index in the low bits no two keys are equal, and a plain sort is many times as fast as argsort.
    keys = numbers.astype(np.uint64) << _INDEX_BITS | np.arange(length, dtype=np.uint64)
    order, kept = (np.sort(keys) & (1 << _INDEX_BITS) - 1).astype(np.int32)
    inverse = np.empty_like(order)
    inverse[order] = np.arange(length)
    signs = np.where(numbers[0] & 1, np.float32(-1), np.float32(1))
    return _Shuffle(order, inverse, signs, kept, tuple(map(_hartley, shape)))


def _take(vectors: Array, index: Array) -> Array:
    return vectors.take(index, 1) if isinstance(vectors, np.ndarray) else vectors.index_select(1, index)


def _transformed(vectors: Array, shuffle: _Shuffle) -> Array:
    """The Hartley transform along all three axes of each of (n, length)."""
    of_rows, of_lines, of_columns = shuffle.transforms
    count = len(vectors)
    vectors = vectors.reshape(-1, len(of_columns)) @ of_columns
    vectors = of_lines @ vectors.reshape(-1, len(of_lines), len(of_columns))
    return (of_rows @ vectors.reshape(count, len(of_rows), -1)).reshape(count, -1)


def _shuffle_for(shape: Sequence[int], array: Array) -> _Shuffle:
    return _shuffle(tuple(shape), None if isinstance(array, np.ndarray) else array.device)


def _mix(band: Array, count: int) -> Array:
    """(n, rows, h, w) to its first `count` measurements, (n, count)."""
    shuffle = _shuffle_for(band.shape[1:], band)
    shuffled = _take(band.reshape(len(band), -1), shuffle.order) * shuffle.signs
    return _take(_transformed(shuffled, shuffle), shuffle.kept[:count])


def _unmix(y: Array, shape: Sequence[int]) -> Array:
    """The transpose of `_mix`, for a band of `shape`."""
    shuffle = _shuffle_for(shape, y)
    spread = zeros_as(y, len(y), math.prod(shape))
    spread[:, shuffle.kept[: y.shape[1]]] = y
    return _take(_transformed(spread, shuffle) * shuffle.signs, shuffle.inverse).reshape(len(y), *shape)


def cells_of(patch: tuple[Span, Span]) -> tuple[slice, slice]:
    down, across = patch
    return in_cells(down.core, CELL), in_cells(across.core, CELL)


class Mixing(Operator):
    """For planes of `height` × `width`, once those are padded to whole cells. Rows are orthonormal.

    `shares` says how much of each band is kept, out of WHOLE. Measurements go patch by patch, and band by band.
    """

    orthonormal = True

    def __init__(self, height: int, width: int, shares: Sequence[int]) -> None:
        self.shares, self.cells = tuple(shares), Grid().cells(height, width)
        self.patches = tiles(height, width, CELL, _PATCH, CELL)
        self.lattice = Lattice(*lattice_matrices())
        areas = [math.prod(span.stop - span.start for span in cells_of(patch)) for patch in self.patches]
        self.counts = np.array(list(map(self._counts, areas)))  # by patch and band
        self.rows = int(self.counts.sum())
        regions = [cells_of(patch) for patch in self.patches]
        self.lattice_form = LatticeForm(self.coverage, regions, self.coefficients, self.project)

    def variances(self, slope: float) -> np.ndarray:
        of_photos = np.array([usual_spectrum()[band].mean() for band in BANDS], np.float64)
        by_band = of_photos ** (slope / PHOTO_SLOPE)
        return np.repeat(np.tile(by_band, len(self.counts)), self.counts.ravel())

    def _counts(self, cells: int) -> list[int]:
        return [
            (band.stop - band.start) * cells * share // WHOLE for band, share in zip(BANDS, self.shares, strict=True)
        ]

    @property
    def coverage(self) -> np.ndarray:
        """The share of each of the lattice's rows that is measured."""
        return np.repeat(np.array(self.shares, np.float32) / WHOLE, [band.stop - band.start for band in BANDS])

    def mix(self, coefficients: Array) -> Array:
        """The measurements of one patch: (n, 256, h, w) to (n, count). The first band is not mixed."""
        _, *counts = self._counts(math.prod(coefficients.shape[2:]))
        mixed = (_mix(coefficients[:, band], count) for band, count in zip(BANDS[1:], counts, strict=True) if count)
        return library(coefficients).concatenate([coefficients[:, 0].reshape(len(coefficients), -1), *mixed], 1)

    def project(self, coefficients: Array) -> Array:
        """What the measurements of one patch show of its coefficients, (n, 256, h, w)."""
        seen = library(coefficients).zeros_like(coefficients)
        for band, share, count in zip(BANDS, self.shares, self._counts(math.prod(seen.shape[2:])), strict=True):
            part = coefficients[:, band]
            if count:
                seen[:, band] = part if share == WHOLE else _unmix(_mix(part, count), part.shape[1:])
        return seen

    def coefficients(self, y: Array) -> Array:
        """The transpose as far as the lattice: (n, rows, 1, 1) to (n, 256, h, w)."""
        y, start = y.reshape(len(y), -1), 0
        coefficients = rows_first(zeros_as(y, len(y), *self.cells, BANDS[-1].stop))
        for patch, counts in zip(self.patches, self.counts.tolist(), strict=True):
            for band, count in zip(BANDS, counts, strict=True):
                part, values = coefficients[:, band, *cells_of(patch)], y[:, start : start + count]
                if count:
                    part[:] = _unmix(values, part.shape[1:]) if band.start else values.reshape(part.shape)
                start += count
        return coefficients

    def sense(self, x: Array) -> Array:
        self.lattice.check_plane(x)
        if Grid().cells(*x.shape[-2:]) != self.cells:
            raise OptionError(f"this operator is for planes of {spell([CELL * count for count in self.cells])}")
        coefficients = self.lattice.sense(x.reshape(-1, *x.shape[-2:]))
        y = library(x).concatenate([self.mix(coefficients[..., *cells_of(patch)]) for patch in self.patches], 1)
        return y.reshape(*x.shape[:-2], -1, 1, 1)

    def adjoint(self, y: Array) -> Array:
        x = self.lattice.adjoint(self.coefficients(y.reshape(-1, *y.shape[-3:])))
        return x.reshape(*y.shape[:-3], *x.shape[1:])
