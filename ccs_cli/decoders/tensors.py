"""The files of weights and checkpoints: safetensors with a JSON record, perhaps cut into shards.

formats/weights.md defines them.
"""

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

# Files of ccs 0.1.0 have no checksum. One that ends in this many zeros was copied only in part.
_TAIL_BYTES = 64


def sum_of(tensors: Tensors) -> str:
    """The checksum of tensors: the SHA-256 of their bytes, in the order of their names."""
    digest = sha256()
    for name in sorted(tensors):
        digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()


def _serialise(tensors: Tensors, record: Record) -> bytes:
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    return safetensors.numpy.save(contiguous, {"ccs": json.dumps(record)})


def _shard_path(path: Path, checksum: str, index: int) -> Path:
    return path.with_name(f"{path.name}.{checksum[:8]}.part{index}")


def write_tensors(
    path: Path, tensors: Tensors, record: Record, shard_size: int | None = None
) -> None:
    """Writes the tensors and the record. Over `shard_size` bytes, `path` is an index of shards.

    Shards are named by their content and the index is written last, so an interrupted write
    leaves the old set whole.
    """
    record = record | {"sha256": sum_of(tensors)}
    data = _serialise(tensors, record)
    shards = []
    if shard_size and len(data) > shard_size:
        checksum = sha256(data).hexdigest()
        for index, start in enumerate(range(0, len(data), shard_size)):
            shards.append(_shard_path(path, checksum, index))
            write_atomically(shards[-1], data[start : start + shard_size])
        data = _serialise({}, record | {"shards": {"count": len(shards), "sha256": checksum}})
    write_atomically(path, data)
    any_shard = f"{escape(path.name)}.{'[0-9a-f]' * 8}.part[0-9]*"
    for stale in set(path.parent.glob(any_shard)) - set(shards):
        stale.unlink()


def read_record(path: Path) -> Record:
    """Reads a file's JSON record, and none of its tensors."""
    try:
        with safe_open(path, "numpy") as file:
            return dict(json.loads(file.metadata()["ccs"]))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} is damaged, or is not a safetensors file written by ccs"
        ) from error


def _ends_in_zeros(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return not any(file.read())


def _join_shards(path: Path, shards: Record) -> bytes:
    """Reads and checks the bytes of the whole file for which `path` is the index."""
    parts = (_shard_path(path, shards["sha256"], index) for index in range(shards["count"]))
    data = b"".join(part.read_bytes() for part in parts)
    if sha256(data).hexdigest() != shards["sha256"]:
        raise ModelError(f"a shard of {path} is damaged")
    return data


def starting_with(prefix: str, tensors: Tensors) -> Tensors:
    """Picks the tensors whose names start with `prefix`."""
    return {name: array for name, array in tensors.items() if name.startswith(prefix)}


def read_tensors(path: Path, prefix: str = "") -> Tensors:
    """Reads the tensors whose names start with `prefix`. With no prefix, checks their checksum."""
    record = read_record(path)
    if shards := record.get("shards"):
        return starting_with(prefix, safetensors.numpy.load(_join_shards(path, shards)))
    with safe_open(path, "numpy") as file:
        names = [name for name in file.offset_keys() if name.startswith(prefix)]
        tensors = {name: file.get_tensor(name) for name in names}
    if prefix:
        return tensors
    expected = record.get("sha256")
    if expected and sum_of(tensors) != expected:
        raise ModelError(f"{path} is damaged: its tensors do not match their checksum")
    if not expected and _ends_in_zeros(path):
        raise ModelError(f"{path} is damaged: it ends in zeros, as after an interrupted copy")
    return tensors
