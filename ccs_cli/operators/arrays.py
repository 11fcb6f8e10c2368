"""The few array steps that numpy and torch spell differently. Nothing here imports torch."""

import sys
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

Array = Any  # a numpy array or a torch tensor
Sides = tuple[int, int]  # height and width

# A call of oneDNN takes long to start, so it gets no product of fewer multiply-adds than this.
_MIN_ONEDNN_WORK = 1 << 23
# The torch copies of numpy constants. Each is dropped when its numpy array is.
_tensors: dict[tuple, Array] = {}


def library(x: Array) -> Any:
    """The module that `x` belongs to: numpy or torch."""
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


def as_numpy(array: Any) -> np.ndarray:
    """A tensor from any device, or anything else that holds numbers, as a numpy array."""
    return array.numpy(force=True) if hasattr(array, "detach") else np.asarray(array)


def _cached_tensor(constant: np.ndarray, dtype: Any, device: Any) -> Array:
    """`constant` as a tensor. It is converted and uploaded once, even if it is a fresh view."""
    torch = sys.modules["torch"]
    shared = torch.from_numpy(constant)
    if device == shared.device and dtype in (None, shared.dtype):
        return shared
    key = shared.data_ptr(), constant.shape, constant.strides, constant.dtype, dtype, device
    if key not in _tensors:
        with torch.inference_mode(False):  # so that training can use a tensor that decoding made
            _tensors[key] = torch.as_tensor(constant, dtype=dtype, device=device)
        owner = constant.base if isinstance(constant.base, np.ndarray) else constant
        weakref.finalize(owner, _tensors.pop, key, None)
    return _tensors[key]


def like(constant: Array, x: Array) -> Array:
    """`constant` as the same kind of array as `x`, on its device and of its type.

    A numpy constant stays on the device for as long as it lives, so it must not be changed.
    """
    if isinstance(x, np.ndarray):
        return np.asarray(constant, x.dtype)
    if isinstance(constant, np.ndarray):
        return _cached_tensor(constant, x.dtype, x.device)
    return constant.to(x)


def gather(x: Array, indices: np.ndarray) -> Array:
    """`x[..., indices]`, for constant indices."""
    if isinstance(x, np.ndarray):
        return x.take(indices, -1)
    return x.index_select(-1, _cached_tensor(indices, None, x.device))


def scatter(x: Array, indices: np.ndarray, length: int) -> Array:
    """The transpose of `gather`: (..., length), with `x` at the `indices` and 0 elsewhere."""
    scattered = zeros_as(x, *x.shape[:-1], length)
    places = indices if isinstance(x, np.ndarray) else _cached_tensor(indices, None, x.device)
    scattered[..., places] = x
    return scattered


def zeros_as(x: Array, *shape: int) -> Array:
    """Zeros of the same kind as `x`."""
    return np.zeros(shape, x.dtype) if isinstance(x, np.ndarray) else x.new_zeros(shape)


def _has_reduced_precision(x: Array) -> bool:
    """Whether the program has told torch to multiply this float32 tensor in TF32 or bfloat16."""
    torch = library(x)
    if torch is np or x.dtype != torch.float32 or torch.compiler.is_compiling():
        return False
    if not (x.is_cuda or x.is_cpu) or torch.is_autocast_enabled(x.device.type):
        return False
    backend = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def matmul(first: Array, second: Array) -> Array:
    """`first @ second`, in full precision whatever `torch.set_float32_matmul_precision` says."""
    if _has_reduced_precision(first):
        return (first.double() @ second.double()).float()
    return first @ second


def separable(down: np.ndarray, planes: Array, across: np.ndarray) -> Array:
    """A separable transform of (..., H, W): `down` acts on each column, `across` on each line."""
    return matmul(matmul(like(down, planes), planes), like(across, planes).mT)


def _onednn_product(x: Array, matrix: Array) -> Array:
    """`x @ matrix` by oneDNN, the library of fast CPU kernels that torch includes."""
    # It is quick on a row-major or column-major matrix, and 100 times slower on any other.
    weight = matrix.T if matrix.is_contiguous() else matrix.T.contiguous()
    return library(x).ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def kernel_works(kernel: Callable[[], Array], expected: Array, tolerance: float) -> bool:
    """Whether one of torch's private kernels for x86 exists, and gives the `expected` result.

    Any release of torch may change or drop those kernels. `tolerance` is a relative error.
    """
    backends = sys.modules["torch"].backends
    if not (backends.mkldnn.is_available() and backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    try:
        return bool((kernel() - expected).norm() < tolerance * expected.norm())
    except (AttributeError, RuntimeError, TypeError):
        return False


@cache
def has_onednn_product() -> bool:
    """Whether oneDNN's matrix product can be used on this machine."""
    x = sys.modules["torch"].linspace(-1, 2, 16, device="cpu").view(4, 4)
    return kernel_works(lambda: _onednn_product(x, x), x @ x, 1e-5)


def _suits_onednn(x: Array) -> bool:
    """Whether `x` is a float32 tensor on an x86 CPU, for which no gradient will be needed."""
    torch = library(x)
    if torch is np or torch.compiler.is_compiling():  # the compiler cannot trace what follows
        return False
    if not (x.is_cpu and torch.is_inference_mode_enabled()):
        return False
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_float32 and not _has_reduced_precision(x) and has_onednn_product()


def times(x: Array, matrix: Array) -> Array:
    """Multiplies (..., k) by a constant (k, m) in one large product, not many small ones."""
    # torch's own product is MKL's, which has half the speed of oneDNN's on AMD's CPUs.
    vectors = x.reshape(-1, x.shape[-1])
    is_large = len(vectors) * matrix.shape[0] * matrix.shape[1] >= _MIN_ONEDNN_WORK
    multiply = _onednn_product if is_large and _suits_onednn(x) else matmul
    product = multiply(vectors, like(matrix, x))
    return product.reshape(*x.shape[:-1], matrix.shape[1])


def to_cells(x: Array, side: int | Sides) -> Array:
    """Cuts (..., H, W) into cells, (..., H/side, W/side, side²), each flattened line by line."""
    *batch, height, width = x.shape
    tall, wide = side if isinstance(side, tuple) else (side, side)
    down, across = height // tall, width // wide
    cells = x.reshape(*batch, down, tall, across, wide).swapaxes(-3, -2)
    return cells.reshape(*batch, down, across, tall * wide)


def from_cells(cells: Array, side: int | Sides) -> Array:
    """The inverse of `to_cells`."""
    *batch, down, across, _ = cells.shape
    tall, wide = side if isinstance(side, tuple) else (side, side)
    lines = cells.reshape(*batch, down, across, tall, wide).swapaxes(-3, -2)
    return lines.reshape(*batch, down * tall, across * wide)


def rows_first(y: Array) -> Array:
    """A view of (..., h, w, rows) as (..., rows, h, w)."""
    return library(y).moveaxis(y, -1, -3)


def rows_last(y: Array) -> Array:
    """A view of (..., rows, h, w) as (..., h, w, rows)."""
    return library(y).moveaxis(y, -3, -1)


def padded(planes: Array, multiple: int, mode: str = "constant") -> Array:
    """A tensor (n, H, W), padded below and on the right until its sides are a `multiple`."""
    below, beside = (-side % multiple for side in planes.shape[1:])
    return library(planes).nn.functional.pad(planes, (0, beside, 0, below), mode)


def mirror(x: Array, width: int) -> Array:
    """(..., H, W) with `width` mirrored pixels added on every side."""
    flip, concatenate = library(x).flip, library(x).concatenate
    x = concatenate([flip(x[..., :width, :], (-2,)), x, flip(x[..., -width:, :], (-2,))], -2)
    return concatenate([flip(x[..., :width], (-1,)), x, flip(x[..., -width:], (-1,))], -1)
