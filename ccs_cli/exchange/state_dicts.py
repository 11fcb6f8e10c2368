"""The tensors of a file that `torch.save` or safetensors wrote, as numpy arrays. No torch, and no pickled code runs.

Both of torch's formats hold a pickle in which each tensor is a view of a numbered storage. Since torch 1.6 the pickle
and the storages are members of a zip archive; before that, they follow each other.
"""

import math
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from ccs_cli.errors import CcsError, LimitError, ModelError
from ccs_cli.limits import MAX_UNPACKED_BYTES, Shape, check_array_size

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C  # starts the older format
_ZIP_START = b"PK\x03\x04"
_OLDER_STARTS = tuple(pickle.dumps(_MAGIC_NUMBER, protocol) for protocol in range(6))
_COUNT_BYTES = 8
_BFLOAT16 = np.dtype("u2")  # numpy has no such type; it is the upper half of a float32
_STORAGE_TYPES: dict[str, Any] = {
    "DoubleStorage": "f8",
    "FloatStorage": "f4",
    "HalfStorage": "f2",
    "BFloat16Storage": _BFLOAT16,
    "LongStorage": "i8",
    "IntStorage": "i4",
    "ShortStorage": "i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}
_SAFETENSORS_TYPES = dict(
    zip(("F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U8", "BOOL"), _STORAGE_TYPES.values(), strict=True)
)


class _View(NamedTuple):
    """A tensor. Its offset and strides count elements of the storage."""

    storage: str
    offset: int
    shape: Shape
    strides: Shape


class _Inert:
    """Stands for every other class or function that a pickle names, such as the options saved beside the weights."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = __init__


def _inert_class() -> type:
    """A new one each time, as a pickle can change what it is given."""
    return type("Inert", (_Inert,), {})


class _Unpickler(pickle.Unpickler):
    """Imports nothing. `types` gathers the type of each storage's elements."""

    def __init__(self, stream: BytesIO) -> None:
        super().__init__(stream, encoding="latin1")  # which takes any string of Python 2
        self.types: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *flags: tensor
            case "torch", _ if name in _STORAGE_TYPES:
                return name
        return _inert_class()

    def persistent_load(self, reference: Any) -> str | type:
        """The name of a storage. Storages of other types are inert, and so are the classes of whole modules."""
        match reference:
            case ("storage", str(kind), key, _, _) | ("storage", str(kind), key, _, _, None):
                self.types[key] = np.dtype(_STORAGE_TYPES[kind])
                return key
        return _inert_class()


def _unpickle(stream: BytesIO) -> tuple[Any, dict[str, np.dtype]]:
    """The next object, and the types of its storages."""
    start = stream.tell()
    # The unpickler would allocate by a damaged length or memo index. This scan trusts neither.
    indices: list[Any] = [value for code, value, _ in pickletools.genops(stream) if code.name.endswith("PUT")]
    if max(indices, default=0) > len(indices):
        raise ValueError("the memo has gaps")
    stream.seek(start)
    unpickler = _Unpickler(stream)
    return unpickler.load(), unpickler.types


def _elements(data: bytes, dtype: np.dtype, byte_order: str = "little") -> np.ndarray:
    elements = np.frombuffer(data, dtype.newbyteorder(byte_order)).astype(dtype, copy=False)  # type: ignore[arg-type]
    return (elements.astype(np.uint32) << 16).view(np.float32) if dtype == _BFLOAT16 else elements


def _read_archive(stream: BytesIO) -> tuple[Any, dict[str, np.ndarray]]:
    with ZipFile(stream) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise LimitError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB, which is the limit")
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    saved, types = _unpickle(BytesIO(members["data.pkl"]))
    byte_order = members.get("byteorder", b"little").decode()
    return saved, {key: _elements(members[f"data/{key}"], dtype, byte_order) for key, dtype in types.items()}


def _read_older_format(stream: BytesIO) -> tuple[Any, dict[str, np.ndarray]]:
    _magic, _version, _platform, (saved, types), (keys, _) = (_unpickle(stream) for _ in range(5))
    storages = {}
    for key in keys:
        count = int.from_bytes(stream.read(_COUNT_BYTES), "little")
        storages[key] = _elements(stream.read(count * types[key].itemsize), types[key]).reshape(count)
    if stream.read(1):  # this format has no checksum, but a zeroed count leaves bytes over
        raise ValueError("bytes follow the last storage")
    return saved, storages


def _read_safetensors(stream: BytesIO) -> tuple[Any, dict[str, np.ndarray]]:
    """Each tensor is a storage of its own."""
    views, storages = {}, {}
    for name, tensor in deserialize(stream.read()):
        storages[name] = _elements(tensor["data"], np.dtype(_SAFETENSORS_TYPES[tensor["dtype"]]))
        shape = tuple(tensor["shape"])
        views[name] = _View(name, 0, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
    return views, storages


def _reader(path: Path) -> Callable[[BytesIO], tuple[Any, dict[str, np.ndarray]]]:
    with path.open("rb") as file:
        start = file.read(max(map(len, _OLDER_STARTS)))
    if start.startswith(_ZIP_START):
        return _read_archive
    return _read_older_format if start.startswith(_OLDER_STARTS) else _read_safetensors


def is_plain_state_dict(path: Path) -> bool:
    """Whether torch wrote the file, or it is a safetensors file without the record that ccs puts in its own."""
    if _reader(path) is not _read_safetensors:
        return True
    try:
        with safe_open(path, "numpy") as file:
            return "ccs" not in (file.metadata() or {})
    except SafetensorError:
        return False


def _is_state_dict(value: Any) -> bool:
    views = list(value.values()) if isinstance(value, dict) else []
    return bool(views) and all(isinstance(view, _View) and isinstance(view.storage, str) for view in views)


def _find_state_dict(path: Path, saved: Any) -> dict[Any, _View]:
    """A training script often saves it in a dict, beside the epoch and the optimiser."""
    if _is_state_dict(saved):
        return saved
    names = [name for name in saved if _is_state_dict(saved[name])] if isinstance(saved, dict) else []
    if not names:
        raise ModelError(f"{path} holds no state dict, or one with more than plain tensors; ccs runs no pickled code")
    if len(names) > 1 and "state_dict" not in names:
        raise ModelError(f"{path} holds several state dicts ({', '.join(map(str, names))}); save one of them alone")
    return saved["state_dict" if "state_dict" in names else names[0]]


def _array(view: _View, storage: np.ndarray) -> np.ndarray:
    """numpy checks that the view lies within the storage."""
    check_array_size(view.shape)
    strides = [stride * storage.itemsize for stride in view.strides]
    start = view.offset * storage.itemsize if all(view.shape) else 0  # an empty view may lie anywhere
    return np.ndarray(view.shape, storage.dtype, storage, start, strides)


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Tensors by name, without the `module.` of DataParallel. They may be read-only; bfloat16 becomes float32."""
    data, read = path.read_bytes(), _reader(path)
    try:
        saved, storages = read(BytesIO(data))
        views = _find_state_dict(path, saved)
        prefix = "module." if all(name.startswith("module.") for name in views) else ""
        return {name.removeprefix(prefix): _array(view, storages[view.storage]) for name, view in views.items()}
    except LimitError as error:
        raise LimitError(f"{path}: {error}") from error
    except (CcsError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise ModelError(f"{path} is damaged, or holds more than plain tensors") from error
