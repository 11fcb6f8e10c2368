"""Safetensors files with a JSON record, optionally cut into shards."""

import json
from glob import escape
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ccs_cli.atomic import write_atomically
from ccs_cli.errors import ModelError

Tensors = dict[str, np.ndarray]
Record = dict[str, Any]

_TAIL_BYTES = 64  # no file that ccs wrote without a checksum ends in so many zeros


def sum_of(tensors: Tensors) -> str:
    """The SHA-256 of the tensors' bytes, in the order of their names."""
    digest = sha256()
    for name in sorted(tensors):
        digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()


def _serialise(tensors: Tensors, record: Record) -> bytes:
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    return safetensors.numpy.save(contiguous, {"ccs": json.dumps(record)})


def _shard_path(path: Path, checksum: str, index: int) -> Path:
    return path.with_name(f"{path.name}.{checksum[:8]}.part{index}")


def write_tensors(path: Path, tensors: Tensors, record: Record, shard_size: int | None = None) -> None:
    """Shards are named by content and their index is written last, so a kill leaves the old set whole."""
    record = record | {"sha256": sum_of(tensors)}
    data, shards = _serialise(tensors, record), []
    if shard_size and len(data) > shard_size:
        checksum = sha256(data).hexdigest()
        for index, start in enumerate(range(0, len(data), shard_size)):
            shards.append(_shard_path(path, checksum, index))
            write_atomically(shards[-1], data[start : start + shard_size])
        data = _serialise({}, record | {"shards": {"count": len(shards), "sha256": checksum}})
    write_atomically(path, data)
    for stale in set(path.parent.glob(f"{escape(path.name)}.{'[0-9a-f]' * 8}.part[0-9]*")) - set(shards):
        stale.unlink()


def read_record(path: Path) -> Record:
    """Reads no tensor."""
    try:
        with safe_open(path, "numpy") as file:
            return dict(json.loads(file.metadata()["ccs"]))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is damaged, or is not a safetensors file written by ccs") from error


def _ends_in_zeros(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return not any(file.read())


def _join_shards(path: Path, shards: Record) -> bytes:
    data = b"".join(_shard_path(path, shards["sha256"], index).read_bytes() for index in range(shards["count"]))
    if sha256(data).hexdigest() != shards["sha256"]:
        raise ModelError(f"a shard of {path} is damaged")
    return data


def starting_with(prefix: str, tensors: Tensors) -> Tensors:
    return {name: array for name, array in tensors.items() if name.startswith(prefix)}


def read_tensors(path: Path, prefix: str = "") -> Tensors:
    """The tensors whose names start with `prefix`. Only a reading of all is checked."""
    record = read_record(path)
    if shards := record.get("shards"):
        everything = safetensors.numpy.load(_join_shards(path, shards))
        return starting_with(prefix, everything)
    with safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys() if name.startswith(prefix)}
    if prefix:
        return tensors
    expected = record.get("sha256")
    if expected and sum_of(tensors) != expected:
        raise ModelError(f"{path} is damaged: its tensors do not match their checksum")
    if not expected and _ends_in_zeros(path):
        raise ModelError(f"{path} is damaged: it ends in zeros, as after an interrupted copy")
    return tensors
