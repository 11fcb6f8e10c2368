"""MAT-files. Up to version 7 scipy reads them; version 7.3 is HDF5, with every array transposed."""

import math
from collections.abc import Callable, Mapping
from typing import IO, Any

import h5py
import numpy as np

from ccs_cli.errors import FormatError
from ccs_cli.limits import Shape

PREAMBLE = 512  # bytes of a version 7.3 file before its HDF5
_NUMERIC = {"double", "single", "logical", "sparse"} | {f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
_WIDEST_NUMBER = 16  # bytes, of a complex double
_SPARE_CHUNK = 1 << 22  # numbers; a small array that can grow may lie in one large chunk

# Given the shapes of a file's arrays, returns the name of the one to read, once its size is within the limit.
Chooser = Callable[[Mapping[str, Shape]], str]


def read_classic(stream: IO[bytes], choose: Chooser) -> np.ndarray:
    """One array of a file of version 4 to 7."""
    from scipy.io import loadmat, whosmat
    from scipy.sparse import issparse

    name = choose({name: shape for name, shape, kind in whosmat(stream) if kind in _NUMERIC})
    array = loadmat(stream, variable_names=[name])[name]
    if not issparse(array):
        return array
    array = array.tocsc()
    array.check_format()  # toarray trusts the indices
    return array.toarray()


def _members(group: Any) -> dict[str, Any]:
    """Only what lies in this very file."""
    nodes = {name: group[name] for name in group if isinstance(group.get(name, getlink=True), h5py.HardLink)}
    if any(isinstance(node, h5py.Dataset) and (node.external or node.is_virtual) for node in nodes.values()):
        raise FormatError("the file points to data in other files, which ccs does not follow")
    return nodes


def _holds_numbers(dataset: Any) -> bool:
    """One in each place. An HDF5 type can also be text or a whole array, of any size."""
    dtype = dataset.dtype
    parts = [dtype["real"], dtype["imag"]] if dtype.names == ("real", "imag") else [dtype]
    return dtype.itemsize <= _WIDEST_NUMBER and all(part.kind in "biufc" for part in parts)


def _shape(node: Any) -> Shape | None:
    """As MATLAB shows it; None for what is not an array of numbers."""
    kind = np.bytes_(node.attrs.get("MATLAB_class", "double")).decode()
    if kind not in _NUMERIC or "MATLAB_empty" in node.attrs:
        return None
    if isinstance(node, h5py.Dataset):
        return node.shape[::-1] if _holds_numbers(node) else None
    return (int(node.attrs["MATLAB_sparse"]), len(_members(node)["jc"]) - 1) if "MATLAB_sparse" in node.attrs else None


def _values(dataset: Any, most: int) -> np.ndarray:
    """Refuses, before reading, what would take more memory than `most` numbers."""
    if not _holds_numbers(dataset) or dataset.size > most:
        raise FormatError("damaged: a part of the array does not fit its shape")
    if dataset.chunks and math.prod(dataset.chunks) > most + _SPARE_CHUNK:  # a chunk is unpacked whole
        raise FormatError("the array is stored in chunks far larger than itself; save it again with smaller ones")
    values = dataset[()]
    return values["real"] + 1j * values["imag"] if values.dtype.names else values


def _expand_sparse(group: Any, shape: Shape) -> np.ndarray:
    """Compressed columns: `jc` tells where each starts in the row numbers `ir` and the values `data`."""
    parts, places = _members(group), math.prod(shape)
    if "data" not in parts:
        return np.zeros(shape)
    counts = np.diff(_values(parts["jc"], places + 1).astype(np.int64))
    used = slice(counts.sum())
    values = _values(parts["data"], places)[used]
    rows = _values(parts["ir"], places)[used]
    columns = np.searchsorted(counts.cumsum(), np.arange(len(values)), "right")
    dense = np.zeros(shape, values.dtype)
    dense[rows, columns] = values
    return dense


def read_hdf5(stream: IO[bytes], choose: Chooser) -> np.ndarray:
    """One array of a file of version 7.3."""
    with h5py.File(stream, "r") as file:
        nodes = _members(file)
        shapes = {name: shape for name, node in nodes.items() if (shape := _shape(node)) is not None}
        name = choose(shapes)
        if isinstance(nodes[name], h5py.Dataset):
            return _values(nodes[name], nodes[name].size).T
        return _expand_sparse(nodes[name], shapes[name])
