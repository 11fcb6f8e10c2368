"""Reading an array from .npy, .npz, .mat or text, and writing several to .npz or .mat."""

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
from ccs_cli.exchange.text import read_table
from ccs_cli.limits import Shape, check_array_size

# An array, or a path; a path may end in `:name` to pick one array of a .npz or .mat file.
ArraySource = np.ndarray | str | os.PathLike[str]
ARRAY_SUFFIXES = (".npz", ".mat")
MOST_PIPED_BYTES = 1 << 30
_HDF5 = b"\x89HDF"
_NUMERIC_KINDS = "biufc"


def split_name(source: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The path, and the array's name if it has one after a colon."""
    text = os.fspath(source)
    path, _, name = text.rpartition(":")
    return (path, name) if name and path.lower().endswith(ARRAY_SUFFIXES) and not os.path.exists(text) else (text, None)


def _choose(asked: str | None, usual: Sequence[str], shapes: Mapping[str, Shape]) -> str:
    """The name that was `asked` for; else that of the only array which is no scalar, or the only `usual` one."""
    if asked is not None and asked not in shapes:
        raise FormatError(f"there is no array '{asked}'; the file has {', '.join(shapes) or 'none'}")
    names = [asked] if asked else [name for name, shape in shapes.items() if math.prod(shape) > 1] or list(shapes)
    if not names:
        raise FormatError("the file holds no array of numbers; those inside a struct or cell are not read")
    if len(names) > 1:
        likely = [name for name in names if name.lower() in usual]
        if len(likely) != 1:
            raise FormatError(f"the file holds {', '.join(names)}; pick one by adding :{names[0]} to its name")
        names = likely
    check_array_size(shapes[names[0]])
    return names[0]


def _npy_shape(stream: IO[bytes]) -> Shape | None:
    """None for what is not an array of numbers."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return shape if dtype.kind in _NUMERIC_KINDS else None


def _read_npy(stream: IO[bytes]) -> np.ndarray:
    shape = _npy_shape(stream)
    if shape is None:
        raise FormatError("not an array of numbers; its rows may differ in length")
    check_array_size(shape)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _read_npz(stream: IO[bytes], choose: matlab.Chooser) -> np.ndarray:
    with ZipFile(stream) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not names:
            raise FormatError("a zip archive or a workbook, not a .npz file; save the numbers as CSV")
        if {"data", "format", "shape"} <= set(names):
            raise FormatError("a scipy sparse matrix; save its .toarray() instead")
        shapes = {name: shape for name in names if (shape := _npy_shape(archive.open(f"{name}.npy"))) is not None}
        return _read_npy(archive.open(f"{choose(shapes)}.npy"))


def _read_stream(stream: IO[bytes], is_mat: bool, choose: matlab.Chooser) -> np.ndarray:
    start = stream.read(matlab.PREAMBLE + len(_HDF5))
    stream.seek(0)
    if start.startswith(npy.MAGIC_PREFIX):
        return _read_npy(stream)
    if start.startswith(b"PK\x03\x04"):
        return _read_npz(stream, choose)
    if start.startswith(b"MATLAB") and start[matlab.PREAMBLE :] == _HDF5:
        return matlab.read_hdf5(stream, choose)
    if start.startswith(_HDF5):
        raise FormatError("a .ccs or other HDF5 file, not a .npy, .npz, .mat or CSV file")
    if start.startswith(b"# Created by Octave"):
        raise FormatError("this is Octave's own text format; save it with -v7")
    if start.startswith(b"MATLAB 5") or (is_mat and b"\0" in start[:4]):  # version 4 has no signature
        return matlab.read_classic(stream, choose)
    return read_table(stream)


def _read_file(source: str | os.PathLike[str], usual: Sequence[str]) -> np.ndarray:
    path, asked = split_name(source)
    if path != "-" and os.path.isdir(path):
        return read_folder(Path(path))
    with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
        stream = file if file.seekable() else BytesIO(file.read(MOST_PIPED_BYTES + 1))
        if isinstance(stream, BytesIO) and stream.getbuffer().nbytes > MOST_PIPED_BYTES:
            raise LimitError(f"a pipe may bring {MOST_PIPED_BYTES:,} bytes at most; give a file")
        try:
            return _read_stream(stream, path.lower().endswith(".mat"), partial(_choose, asked, usual))
        except (CcsError, MemoryError, ImportError):
            raise
        except Exception as error:  # the readers raise nearly every type on damaged data
            raise FormatError(f"the file is cut or damaged: {error}") from error


def _as_real(values: Any, with_gaps: bool) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FormatError(f"not an array of numbers: {error}") from error
    if array.dtype.kind not in _NUMERIC_KINDS or not array.size:
        raise FormatError("not an array of numbers, or an empty one")
    check_array_size(array.shape)
    if array.dtype.kind == "c" and array.imag.any():
        raise FormatError("the numbers are complex; stack the real parts above the imaginary ones, as more rows")
    if array.dtype.kind in "fc" and (wrong := np.isinf(array) if with_gaps else ~np.isfinite(array)).any():
        place = np.unravel_index(wrong.argmax(), array.shape)
        what = "infinity" if with_gaps else "NaN or infinity"
        raise FormatError(f"{what} at ({', '.join(str(index + 1) for index in place)}), counting from 1")
    return array.real


def read_array(source: ArraySource, usual: Sequence[str] = (), with_gaps: bool = False) -> np.ndarray:
    """Finite real numbers, in the shape that their author saw. `usual` are lower-case names to prefer in a file.

    `with_gaps` allows NaN. A folder stands for its images, one after another.
    """
    if not isinstance(source, str | os.PathLike):
        return _as_real(source, with_gaps)
    try:
        return _as_real(_read_file(source, usual), with_gaps)
    except CcsError as error:
        raise type(error)(f"{os.fspath(source)}: {error}") from error


def suffix_of(path: Path) -> str:
    """The suffix, once it is one of ARRAY_SUFFIXES."""
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        raise OptionError(f"{path} must end in {' or '.join(ARRAY_SUFFIXES)}")
    return path.suffix.lower()


def write_arrays(arrays: Mapping[str, np.ndarray], suffix: str) -> bytes:
    """A .npz or a .mat file. MATLAB gets doubles, since its integers do not mix with other numbers."""
    stream = BytesIO()
    if suffix == ".npz":
        np.savez(stream, **arrays)  # type: ignore[arg-type]
    else:
        from scipy.io import savemat

        savemat(stream, {name: np.asarray(array, np.float64) for name, array in arrays.items()})
    return stream.getvalue()
