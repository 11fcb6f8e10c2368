"""MAT-files. scipy reads versions 4 to 7. Version 7.3 is HDF5, with every array transposed."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any

import h5py
import numpy as np

from ccs_cli.errors import FormatError
from ccs_cli.limits import Shape

# Bytes of text before the HDF5 data, from the format of version 7.3.
PREAMBLE = 512
# The classes of MATLAB that hold numbers.
_INTEGER_CLASSES = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_NUMERIC_CLASSES = {"double", "single", "logical", "sparse"} | _INTEGER_CLASSES
# Bytes of the widest number, a complex double.
_WIDEST_NUMBER = 16
# Numbers by which an HDF5 chunk may exceed its array. We allow some, since a small array that can
# grow may lie in one large chunk.
_SPARE_CHUNK = 1 << 22

# A function that takes the shapes of a file's arrays by name. It returns the name of the one to
# read, after checking its size against the limit.
Chooser = Callable[[Mapping[str, Shape]], str]


def read_classic(stream: IO[bytes], choose: Chooser) -> np.ndarray:
    """One array of a file of version 4 to 7."""
    from scipy.io import loadmat, whosmat
    from scipy.io.matlab import matfile_version, varmats_from_mat
    from scipy.sparse import issparse

    # `whosmat` raises a TypeError on an object, such as a string or a table. So each variable is
    # listed apart, and objects are passed over. Version 4, which scipy numbers 0, has no objects.
    is_version_4 = matfile_version(stream)[0] == 0
    parts = [stream] if is_version_4 else [part for _, part in varmats_from_mat(stream)]
    listed = []
    for part in parts:
        with suppress(TypeError):
            listed += whosmat(part)
    parts.clear()  # they are a copy of the whole file
    shapes = {name: shape for name, shape, kind in listed if kind in _NUMERIC_CLASSES}
    shapes.pop("__function_workspace__", None)  # scipy's name for the hidden data of objects
    name = choose(shapes)
    array = loadmat(stream, variable_names=[name])[name]
    if not issparse(array):
        return array
    array = array.tocsc()
    array.check_format()  # toarray trusts the indices
    return array.toarray()


def _members(group: Any) -> dict[str, Any]:
    """The members of an HDF5 group by name, without links. Data in other files is refused."""
    links = {name: group.get(name, getlink=True) for name in group}
    nodes = {name: group[name] for name, link in links.items() if isinstance(link, h5py.HardLink)}
    datasets = (node for node in nodes.values() if isinstance(node, h5py.Dataset))
    if any(dataset.external or dataset.is_virtual for dataset in datasets):
        raise FormatError("the file points to data in other files, which ccs does not follow")
    return nodes


def _holds_numbers(dataset: Any) -> bool:
    """Whether each element is one number. In HDF5 it can also be text or an array, of any size."""
    dtype = dataset.dtype
    parts = [dtype["real"], dtype["imag"]] if dtype.names == ("real", "imag") else [dtype]
    return dtype.itemsize <= _WIDEST_NUMBER and all(part.kind in "biufc" for part in parts)


def _shape(node: Any) -> Shape | None:
    """The shape of a variable as MATLAB shows it; None if it is no array of numbers."""
    kind = np.bytes_(node.attrs.get("MATLAB_class", "double")).decode()
    if kind not in _NUMERIC_CLASSES or "MATLAB_empty" in node.attrs:
        return None
    if isinstance(node, h5py.Dataset):
        return node.shape[::-1] if _holds_numbers(node) else None
    if "MATLAB_sparse" not in node.attrs:
        return None
    return int(node.attrs["MATLAB_sparse"]), len(_members(node)["jc"]) - 1


def _values(dataset: Any, limit: int) -> np.ndarray:
    """Reads a dataset, unless that would take more memory than `limit` numbers."""
    if not _holds_numbers(dataset) or dataset.size > limit:
        raise FormatError("damaged: a part of the array does not fit its shape")
    # HDF5 unpacks a whole chunk, however little of it is used.
    if dataset.chunks and math.prod(dataset.chunks) > limit + _SPARE_CHUNK:
        raise FormatError(
            "the array is stored in chunks far larger than itself; save it again with smaller ones"
        )
    values = dataset[()]
    return values["real"] + 1j * values["imag"] if values.dtype.names else values


def _expand_sparse(group: Any, shape: Shape) -> np.ndarray:
    """The dense form of a sparse array.

    MATLAB stores it column by column: `data` holds the values, `ir` the row of each, and `jc` the
    index at which each column starts.
    """
    parts = _members(group)
    size = math.prod(shape)
    if "data" not in parts:
        return np.zeros(shape)
    counts = np.diff(_values(parts["jc"], size + 1).astype(np.int64))
    used = slice(counts.sum())
    values = _values(parts["data"], size)[used]
    rows = _values(parts["ir"], size)[used]
    columns = np.searchsorted(counts.cumsum(), np.arange(len(values)), "right")
    dense = np.zeros(shape, values.dtype)
    dense[rows, columns] = values
    return dense


def read_hdf5(stream: IO[bytes], choose: Chooser) -> np.ndarray:
    """One array of a file of version 7.3."""
    with h5py.File(stream, "r") as file:
        nodes = _members(file)
        found = {name: _shape(node) for name, node in nodes.items()}
        shapes = {name: shape for name, shape in found.items() if shape is not None}
        name = choose(shapes)
        if isinstance(nodes[name], h5py.Dataset):
            return _values(nodes[name], nodes[name].size).T
        return _expand_sparse(nodes[name], shapes[name])
