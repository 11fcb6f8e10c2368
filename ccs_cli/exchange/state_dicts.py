"""The tensors in a file of `torch.save` or of safetensors, as numpy arrays.

torch is not imported, and no pickled code runs. Both of torch's formats hold a pickle in which each
tensor is a view of a numbered storage, a flat array. Since torch 1.6 the pickle and the storages
are members of a zip archive. In the older format they follow each other in the file.
"""

import math
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import ZipFile

import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from ccs_cli.errors import CcsError, LimitError, ModelError
from ccs_cli.limits import MAX_UNPACKED_BYTES, Shape, check_array_size

ZIP_SIGNATURE = b"PK\x03\x04"
# torch's older format starts with this number (MAGIC_NUMBER in torch.serialization), pickled in
# any protocol.
_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_OLDER_SIGNATURES = tuple(pickle.dumps(_MAGIC_NUMBER, protocol) for protocol in range(6))
_SIGNATURE_BYTES = max(map(len, _OLDER_SIGNATURES))
# Bytes of the count before each storage in that format, and before the header of safetensors.
_COUNT_BYTES = 8
# numpy has no bfloat16. It is the upper half of a float32, and is read as 16 plain bits.
_BFLOAT16 = np.dtype("u2")
# numpy's type for each of torch's classes of storage.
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
# The same types by their names in safetensors.
_SAFETENSORS_NAMES = ("F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U8", "BOOL")
_SAFETENSORS_TYPES = dict(zip(_SAFETENSORS_NAMES, _STORAGE_TYPES.values(), strict=True))

# What a file holds: the saved object, whose tensors are `_View`s; and the storages by name.
_Contents = tuple[Any, dict[str, np.ndarray]]


class _View(NamedTuple):
    """A tensor, as a part of a storage. Its offset and strides count elements, not bytes."""

    storage: str
    offset: int
    shape: Shape
    strides: Shape


class _Inert:
    """Accepts whatever a pickle does to it, and does nothing.

    It stands in for every class or function that we do not know, such as that of the options which
    a training script saved beside its weights.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = __init__


def _inert_class() -> type:
    """A subclass of `_Inert`. It is new every time, since a pickle can change a class."""
    return type("Inert", (_Inert,), {})


class _Unpickler(pickle.Unpickler):
    """An unpickler that imports nothing. `types` gathers the element type of each storage."""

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
        """The name of the storage that a pickle refers to. Any other reference is inert."""
        match reference:
            case ("storage", str(kind), key, _, _) | ("storage", str(kind), key, _, _, None):
                self.types[key] = np.dtype(_STORAGE_TYPES[kind])
                return key
        return _inert_class()


def _unpickle(stream: BytesIO) -> tuple[Any, dict[str, np.dtype]]:
    """The next pickled object in the stream, and the element types of its storages."""
    start = stream.tell()
    # The unpickler allocates as much as a damaged length asks for, or a damaged index into its
    # table of objects (the memo). This scan fails on such a length, and finds such an index.
    opcodes = pickletools.genops(stream)
    indices: list[Any] = [value for code, value, _ in opcodes if code.name.endswith("PUT")]
    if max(indices, default=0) > len(indices):
        raise ValueError("the memo has gaps")
    stream.seek(start)
    unpickler = _Unpickler(stream)
    return unpickler.load(), unpickler.types


def _elements(data: bytes, dtype: np.dtype, byte_order: str = "little") -> np.ndarray:
    """A storage as a flat array in this machine's byte order. bfloat16 becomes float32."""
    stored_type = dtype.newbyteorder(byte_order)  # type: ignore[arg-type]
    elements = np.frombuffer(data, stored_type).astype(dtype, copy=False)
    return (elements.astype(np.uint32) << 16).view(np.float32) if dtype == _BFLOAT16 else elements


def _read_archive(stream: BytesIO) -> _Contents:
    """Reads torch's zip format."""
    with ZipFile(stream) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise LimitError(
                f"it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB, which is the limit"
            )
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    saved, types = _unpickle(BytesIO(members["data.pkl"]))
    byte_order = members.get("byteorder", b"little").decode()
    storages = {key: _elements(members[f"data/{key}"], types[key], byte_order) for key in types}
    return saved, storages


def _read_older_format(stream: BytesIO) -> _Contents:
    """Reads torch's format of before 1.6: five pickles, and then each storage after its length."""
    for _skipped in ("magic number", "version", "platform"):
        _unpickle(stream)
    saved, types = _unpickle(stream)
    keys, _ = _unpickle(stream)
    storages = {}
    for key in keys:
        count = int.from_bytes(stream.read(_COUNT_BYTES), "little")
        data = stream.read(count * types[key].itemsize)
        storages[key] = _elements(data, types[key]).reshape(count)  # fails if the file is cut
    if stream.read(1):  # this format has no checksum, but a zeroed count leaves bytes over
        raise ValueError("bytes follow the last storage")
    return saved, storages


def _read_safetensors(stream: BytesIO) -> _Contents:
    """Reads a safetensors file, in which each tensor is a storage of its own."""
    views = {}
    storages = {}
    for name, tensor in deserialize(stream.read()):
        storages[name] = _elements(tensor["data"], np.dtype(_SAFETENSORS_TYPES[tensor["dtype"]]))
        shape = tuple(tensor["shape"])
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        views[name] = _View(name, 0, shape, strides)
    return views, storages


def _reader(path: Path) -> Callable[[BytesIO], _Contents]:
    """The function that reads the file's format."""
    with path.open("rb") as file:
        start = file.read(_SIGNATURE_BYTES)
    if start.startswith(ZIP_SIGNATURE):
        return _read_archive
    return _read_older_format if start.startswith(_OLDER_SIGNATURES) else _read_safetensors


def is_tensor_file(stream: IO[bytes]) -> bool:
    """Whether `torch.save` or safetensors wrote the file. It moves the stream's position."""
    start = stream.read(_SIGNATURE_BYTES)
    if start.startswith(ZIP_SIGNATURE):
        return any(name.endswith("/data.pkl") for name in ZipFile(stream).namelist())
    # safetensors starts with the length of its JSON header, whose highest byte is 0.
    return start.startswith(_OLDER_SIGNATURES) or start[_COUNT_BYTES - 1 :].startswith(b'\0{"')


def is_plain_state_dict(path: Path) -> bool:
    """Whether the file holds tensors alone, without the record that ccs adds to its own weights."""
    if _reader(path) is not _read_safetensors:
        return True
    try:
        with safe_open(path, "numpy") as file:
            return "ccs" not in (file.metadata() or {})
    except SafetensorError:
        return False


def _is_state_dict(value: Any) -> bool:
    """Whether it is a dict of tensors, all of types that we can read."""
    if not (isinstance(value, dict) and value):
        return False
    return all(isinstance(view, _View) and isinstance(view.storage, str) for view in value.values())


def _find_state_dict(path: Path, saved: Any) -> dict[Any, _View]:
    """The state dict in what was saved. Often it lies in a dict, beside the optimiser's state."""
    if _is_state_dict(saved):
        return saved
    entries = saved if isinstance(saved, dict) else {}
    names = [name for name, entry in entries.items() if _is_state_dict(entry)]
    if not names:
        raise ModelError(
            f"{path} holds no state dict, or one with more than plain tensors; "
            "ccs runs no pickled code"
        )
    if len(names) > 1 and "state_dict" not in names:
        listed = ", ".join(map(str, names))
        raise ModelError(f"{path} holds several state dicts ({listed}); save one of them alone")
    return saved["state_dict" if "state_dict" in names else names[0]]


def _array(view: _View, storage: np.ndarray) -> np.ndarray:
    """The tensor as an array. numpy raises if the view reaches beyond its storage."""
    check_array_size(view.shape)
    strides = [stride * storage.itemsize for stride in view.strides]
    # The offset of an empty tensor can be anything.
    start = view.offset * storage.itemsize if all(view.shape) else 0
    return np.ndarray(view.shape, storage.dtype, storage, start, strides)


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """A file's tensors by name, without the prefix `module.` that DataParallel adds.

    The arrays may be read-only. bfloat16 becomes float32.
    """
    data = path.read_bytes()
    read = _reader(path)
    try:
        saved, storages = read(BytesIO(data))
        views = _find_state_dict(path, saved)
        prefix = "module." if all(name.startswith("module.") for name in views) else ""
        arrays = {name: _array(view, storages[view.storage]) for name, view in views.items()}
        return {name.removeprefix(prefix): array for name, array in arrays.items()}
    except LimitError as error:
        raise LimitError(f"{path}: {error}") from error
    except (CcsError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise ModelError(f"{path} is damaged, or holds more than plain tensors") from error
