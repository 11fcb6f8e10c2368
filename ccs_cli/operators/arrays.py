"""The few array steps that numpy and torch spell differently. Nothing here imports torch."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

Array = Any  # a numpy array or a torch tensor
Sides = tuple[int, int]  # height and width


def library(x: Array) -> Any:
    """The module that `x` belongs to: numpy or torch."""
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


def like(constant: Array, x: Array) -> Array:
    """`constant` as the same kind of array as `x`, on its device and of its type."""
    if isinstance(x, np.ndarray):
        return np.asarray(constant, x.dtype)
    return library(x).as_tensor(constant, dtype=x.dtype, device=x.device)


def zeros_as(x: Array, *shape: int) -> Array:
    """Zeros of the same kind as `x`."""
    return np.zeros(shape, x.dtype) if isinstance(x, np.ndarray) else x.new_zeros(shape)


def _onednn_product(x: Array, matrix: Array) -> Array:
    return library(x).ops.mkldnn._linear_pointwise(x, matrix.T.contiguous(), None, "none", [], "")


def passes_trial(kernel: Callable[[], Array], expected: Array, tolerance: float) -> bool:
    """Whether one of torch's private kernels for x86 is there, and right. Any release may change or drop them."""
    backends = sys.modules["torch"].backends
    if not (backends.mkldnn.is_available() and backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    try:
        return bool((kernel() - expected).norm() < tolerance * expected.norm())
    except (AttributeError, RuntimeError, TypeError):
        return False


@cache
def has_onednn_product() -> bool:
    x = sys.modules["torch"].linspace(-1, 2, 16, device="cpu").view(4, 4)
    return passes_trial(lambda: _onednn_product(x, x), x @ x, 1e-5)


def _decodes_on_x86(x: Array) -> bool:
    torch = library(x)
    if torch is np or not (x.is_cpu and torch.is_inference_mode_enabled()):
        return False
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and has_onednn_product()


def times(x: Array, matrix: Array) -> Array:
    """(..., k) by (k, m), as one large product; numpy would make a small one of each line."""
    flat, matrix = x.reshape(-1, x.shape[-1]), like(matrix, x)
    # torch's own product is MKL's, which on AMD's CPUs has half the speed.
    product = _onednn_product(flat, matrix) if _decodes_on_x86(x) else flat @ matrix
    return product.reshape(*x.shape[:-1], matrix.shape[1])


def to_cells(x: Array, side: int | Sides) -> Array:
    """(..., H, W) to (..., H/side, W/side, side²), each cell flattened by rows."""
    *batch, height, width = x.shape
    tall, wide = side if isinstance(side, tuple) else (side, side)
    down, across = height // tall, width // wide
    return x.reshape(*batch, down, tall, across, wide).swapaxes(-3, -2).reshape(*batch, down, across, tall * wide)


def from_cells(cells: Array, side: int | Sides) -> Array:
    """The inverse of `to_cells`."""
    *batch, down, across, _ = cells.shape
    tall, wide = side if isinstance(side, tuple) else (side, side)
    return cells.reshape(*batch, down, across, tall, wide).swapaxes(-3, -2).reshape(*batch, down * tall, across * wide)


def rows_first(y: Array) -> Array:
    """A view of (..., h, w, rows) as (..., rows, h, w)."""
    return library(y).moveaxis(y, -1, -3)


def rows_last(y: Array) -> Array:
    """A view of (..., rows, h, w) as (..., h, w, rows)."""
    return library(y).moveaxis(y, -3, -1)


def mirror(x: Array, width: int) -> Array:
    """(..., H, W) with `width` mirrored pixels added on every side."""
    xp = library(x)
    x = xp.concatenate([xp.flip(x[..., :width, :], (-2,)), x, xp.flip(x[..., -width:, :], (-2,))], -2)
    return xp.concatenate([xp.flip(x[..., :width], (-1,)), x, xp.flip(x[..., -width:], (-1,))], -1)
