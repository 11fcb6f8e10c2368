"""Reading a user's array from .npy, .npz, .mat or text, and writing arrays to .npz or .mat."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from ccs_cli.errors import CcsError, FormatError, LimitError, OptionError
from ccs_cli.exchange import matlab
from ccs_cli.exchange.folders import read_folder
from ccs_cli.exchange.state_dicts import ZIP_SIGNATURE, is_tensor_file
from ccs_cli.exchange.text import read_table
from ccs_cli.limits import Shape, check_array_size

# An array, or a path. A path may end in `:name`, to pick one array or one column of its file.
ArraySource = np.ndarray | str | os.PathLike[str]
# The kinds of file that `write_arrays` makes.
ARRAY_SUFFIXES = (".npz", ".mat")
# A pipe is copied into memory before it is read, so we limit it to 1 GiB.
_MAX_PIPED_BYTES = 1 << 30
_HDF5_SIGNATURE = b"\x89HDF"
# numpy's letters for bool, signed, unsigned, floating and complex types.
_NUMERIC_KINDS = "biufc"


def split_name(source: str | os.PathLike[str]) -> tuple[str, str | None]:
    """Splits `FILE:NAME` into the path and the name, if it has one. Both may hold colons."""
    text = os.fspath(source)
    path = text
    while not (path == "-" or os.path.exists(path)):
        path, colon, _ = path.rpartition(":")
        if not colon:
            return text, None
    return path, text[len(path) + 1 :] or None


def _choose(asked: str | None, usual: Sequence[str], shapes: Mapping[str, Shape]) -> str:
    """The name of the array to read from a file, once its size is known to be within the limit.

    It is the one `asked` for; else the only one that is not a scalar; else the only `usual` one.
    """
    if asked and asked not in shapes:
        raise FormatError(
            f"there is no array '{asked}'; the file has {', '.join(shapes) or 'none'}"
        )
    if not shapes:
        raise FormatError(
            "the file holds no array of numbers; those inside a struct or cell are not read"
        )
    not_scalars = [name for name, shape in shapes.items() if math.prod(shape) > 1]
    names = [asked] if asked else not_scalars or list(shapes)
    likely = names if len(names) == 1 else [name for name in names if name.lower() in usual]
    if len(likely) != 1:
        raise FormatError(
            f"the file holds {', '.join(names)}; pick one by adding :{names[0]} to its name"
        )
    check_array_size(shapes[likely[0]])
    return likely[0]


def _npy_shape(stream: IO[bytes]) -> Shape | None:
    """The shape in a .npy file's header; None if it holds anything but numbers."""
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return shape if dtype.kind in _NUMERIC_KINDS else None


def _read_npy(stream: IO[bytes]) -> np.ndarray:
    """The array of a .npy file, whose size is checked before it is read."""
    shape = _npy_shape(stream)
    if shape is None:
        raise FormatError("not an array of numbers; its rows may differ in length")
    check_array_size(shape)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _read_npz(stream: IO[bytes], choose: matlab.Chooser) -> np.ndarray:
    """One array of a .npz file."""
    with ZipFile(stream) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not names:
            raise FormatError(
                "a zip archive or a workbook, not a .npz file; save the numbers as CSV"
            )
        if {"data", "format", "shape"} <= set(names):
            raise FormatError("a scipy sparse matrix; save its .toarray() instead")
        shapes = {name: _npy_shape(archive.open(f"{name}.npy")) for name in names}
        chosen = choose({name: shape for name, shape in shapes.items() if shape is not None})
        return _read_npy(archive.open(f"{chosen}.npy"))


def _read_stream(
    stream: IO[bytes], is_named_mat: bool, asked: str | None, usual: Sequence[str]
) -> np.ndarray:
    """Reads an array file of any kind, which its first bytes tell. Other files are refused."""
    if is_tensor_file(stream):
        raise FormatError(
            "a torch checkpoint or other file of tensors, not an array file; "
            "give a network's weights as --model, or save the one array with numpy.save"
        )
    stream.seek(0)
    start = stream.read(matlab.PREAMBLE + len(_HDF5_SIGNATURE))
    stream.seek(0)
    choose = partial(_choose, asked, usual)
    if start.startswith(npy.MAGIC_PREFIX):
        if asked:
            raise FormatError(f"a .npy file holds one array with no name; leave out :{asked}")
        return _read_npy(stream)
    if start.startswith(ZIP_SIGNATURE):
        return _read_npz(stream, choose)
    if start.startswith(b"MATLAB") and start[matlab.PREAMBLE :] == _HDF5_SIGNATURE:
        return matlab.read_hdf5(stream, choose)
    if start.startswith(_HDF5_SIGNATURE):
        raise FormatError("a .ccs or other HDF5 file, not a .npy, .npz, .mat or CSV file")
    if start.startswith(b"# Created by Octave"):
        raise FormatError("this is Octave's own text format; save it with -v7")
    # A MAT-file of version 4 has no signature, but a zero among its first four bytes.
    if start.startswith(b"MATLAB 5") or (is_named_mat and b"\0" in start[:4]):
        return matlab.read_classic(stream, choose)
    return read_table(stream, asked)


def _read_file(source: str | os.PathLike[str], usual: Sequence[str]) -> np.ndarray:
    """The array in a file, in a folder of images, or for "-" on standard input."""
    path, asked = split_name(source)
    is_stdin = path == "-"
    if not is_stdin and os.path.isdir(source):
        return read_folder(Path(source))
    with open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as file:
        stream = file if file.seekable() else BytesIO(file.read(_MAX_PIPED_BYTES + 1))
        if isinstance(stream, BytesIO) and stream.getbuffer().nbytes > _MAX_PIPED_BYTES:
            raise LimitError(f"a pipe may bring {_MAX_PIPED_BYTES:,} bytes at most; give a file")
        try:
            return _read_stream(stream, path.lower().endswith(".mat"), asked, usual)
        except (CcsError, MemoryError, ImportError):
            raise
        except Exception as error:  # the readers raise nearly every type on damaged data
            raise FormatError(f"the file is cut or damaged: {error}") from error


def _as_real(values: Any, with_gaps: bool) -> np.ndarray:
    """The values as an array. They must be real and finite, but `with_gaps` allows NaN."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FormatError(f"not an array of numbers: {error}") from error
    if array.dtype.kind not in _NUMERIC_KINDS or not array.size:
        raise FormatError("not an array of numbers, or an empty one")
    check_array_size(array.shape)
    if array.dtype.kind == "c" and array.imag.any():
        raise FormatError(
            "the numbers are complex; stack the real parts above the imaginary ones, as more rows"
        )
    if array.dtype.kind not in "fc":
        return array
    is_wrong = np.isinf(array) if with_gaps else ~np.isfinite(array)
    if is_wrong.any():
        indices = np.unravel_index(is_wrong.argmax(), array.shape)
        place = ", ".join(str(index + 1) for index in indices)
        what = "infinity" if with_gaps else "an empty cell, NaN or infinity"
        raise FormatError(f"{what} at ({place}), counting from 1")
    return array.real


def read_array(
    source: ArraySource, usual: Sequence[str] = (), with_gaps: bool = False
) -> np.ndarray:
    """Finite real numbers, in the shape that their author saw in Python or MATLAB.

    `usual` holds lower-case names to prefer, if a file has several arrays. `with_gaps` allows NaN.
    A folder stands for its images, one after another.
    """
    if not isinstance(source, str | os.PathLike):
        return _as_real(source, with_gaps)
    try:
        return _as_real(_read_file(source, usual), with_gaps)
    except CcsError as error:
        raise type(error)(f"{os.fspath(source)}: {error}") from error


def suffix_of(path: Path) -> str:
    """The lower-case suffix of an output. Raises unless `write_arrays` can make such a file."""
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        raise OptionError(f"{path} must end in {' or '.join(ARRAY_SUFFIXES)}")
    return path.suffix.lower()


def write_arrays(arrays: Mapping[str, np.ndarray], suffix: str) -> bytes:
    """A .npz or a .mat file. MATLAB gets doubles, as its integers do not mix with other numbers."""
    stream = BytesIO()
    if suffix == ".npz":
        np.savez(stream, **arrays)  # type: ignore[arg-type]
    else:
        from scipy.io import savemat

        savemat(stream, {name: np.asarray(array, np.float64) for name, array in arrays.items()})
    return stream.getvalue()
