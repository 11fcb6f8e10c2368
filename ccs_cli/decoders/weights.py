"""Weights files: a network's config, its tensors and the digest of its sensing operator."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ccs_cli.decoders.tensors import Record, Tensors, read_record, read_tensors, starting_with, write_tensors
from ccs_cli.errors import ModelError

SensingLayers = Literal["gsm", "block", "no-shortcuts"]
MOST_BLOCKS, MOST_WIDTH = 64, 1024


@dataclass(frozen=True)
class ModelConfig:
    """`architecture` is a name in the table of models. Each model reads the other fields that concern it."""

    architecture: str
    divisor: int | Fraction = 0  # a single-ratio network senses at 1 / divisor
    sensing: SensingLayers = "gsm"
    reuse: bool = True
    attention: bool = False
    widths: tuple[int, ...] = (48, 96, 128)
    blocks: int = 6
    as_released: bool = False  # built and run exactly as in its authors' code
    studio_range: bool = False  # it knows luma from 16 to 235 only, so decoding maps grey levels there and back

    @classmethod
    def from_record(cls, fields: dict[str, Any]) -> "ModelConfig":
        """Fields that a file lacks keep their defaults. Raises ValueError or TypeError for impossible ones."""
        config = cls(**fields)
        config = replace(config, widths=tuple(config.widths))
        if isinstance(config.divisor, str):
            config = replace(config, divisor=Fraction(*map(int, config.divisor.split("/"))))
        if config.blocks not in range(1, MOST_BLOCKS + 1):
            raise ValueError(f"a network has 1 to {MOST_BLOCKS} blocks, not {config.blocks}")
        if not all(width in range(1, MOST_WIDTH + 1) for width in config.widths):
            raise ValueError(f"a network is 1 to {MOST_WIDTH} channels wide")
        hash(config)  # no lists or objects
        return config

    def to_record(self) -> dict[str, Any]:
        return asdict(self) | {"divisor": int(self.divisor) if self.divisor % 1 == 0 else str(self.divisor)}


WEIGHTS_VERSION = 1
Storage = Literal["float32", "float16", "int8"]

_OPERATOR_PREFIXES = "kernel", "module.sensing.", "sensing."  # the first that a file has defines its operator
_SMALL_TENSOR = 4096
_PEAK_OVER_RMS = 8  # beyond this, an 8-bit grid would drown the typical weight


@dataclass(frozen=True)
class Weights:
    """An opened weights file. Tensors are read on request."""

    path: Path
    config: ModelConfig
    operator: str
    training: Record = field(compare=False)
    modified: int  # so that a cache notices when the file is replaced

    @classmethod
    def open(cls, path: Path) -> "Weights":
        record = read_record(path)
        if record.get("weights_version", WEIGHTS_VERSION) != WEIGHTS_VERSION:
            raise ModelError(f"{path} was written by a newer ccs; upgrade to use it")
        if not {"config", "operator", "training"} <= record.keys():
            raise ModelError(f"{path} holds no finished weights; if it is a checkpoint, use --resume")
        try:
            config = ModelConfig.from_record(record["config"])
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f"{path} names a network that this ccs cannot build: {error}") from error
        return cls(path, config, record["operator"], record["training"], path.stat().st_mtime_ns)

    def tensors(self, prefix: str = "") -> Tensors:
        """Those whose names start with `prefix`. Only a reading of all checks more than the operator."""
        stored = read_tensors(self.path, prefix)
        if stored and operator_digest(stored) != self.operator:
            raise ModelError(f"{self.path} is damaged: its sensing operator does not match its digest")
        return {
            name: _expand(array, stored.get(f"{name}:scale"))
            for name, array in stored.items()
            if not name.endswith(":scale")
        }

    def operator_tensors(self) -> Tensors:
        """Those that define the operator."""
        return self.tensors(_OPERATOR_PREFIXES[0]) or self.tensors(_OPERATOR_PREFIXES[-1])

    def checksum(self) -> str:
        """Of the whole file, to tell in results and records which weights were used."""
        return sha256(self.path.read_bytes()).hexdigest()[:16]


def _operator_prefix(names: Iterable[str]) -> str:
    """How the names of the tensors that define the operator begin."""
    return next((prefix for prefix in _OPERATOR_PREFIXES if any(name.startswith(prefix) for name in names)), "sensing.")


def operator_digest(tensors: Tensors) -> str:
    """The name by which `.ccs` files know the operator among `tensors`."""
    digest = sha256()
    for _, array in sorted(starting_with(_operator_prefix(tensors), tensors).items()):
        digest.update(array.astype("<f4").tobytes())
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class HeldWeights(Weights):
    """Weights that are in memory, and in no file of ours. `path` is the file that they come from."""

    held: Tensors = field(compare=False, repr=False)

    def tensors(self, prefix: str = "") -> Tensors:
        return starting_with(prefix, self.held)


def _expand(array: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    if scale is not None:
        return array * scale
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _shrink(name: str, array: np.ndarray, storage: Storage) -> Tensors:
    if storage == "float32" or array.size < _SMALL_TENSOR or array.dtype != np.float32:
        return {name: array}
    peak = np.abs(array).max(tuple(range(1, array.ndim)), keepdims=True)
    if peak.max() > np.finfo(np.float16).max:
        return {name: array}
    if storage == "float16" or peak.mean() >= _PEAK_OVER_RMS * array.std():
        return {name: array.astype(np.float16)}
    scale = np.maximum(peak / 127, np.float32(1e-12))
    return {name: np.rint(array / scale).astype(np.int8), f"{name}:scale": scale}


def write_weights(
    path: Path,
    config: ModelConfig,
    tensors: Tensors,
    training: Record,
    storage: Storage = "float16",
    shard_size: int | None = None,
) -> None:
    """`storage` is for the decoder's large tensors. `training` is the record of the run."""
    stored: Tensors = {}
    linear_part = *_OPERATOR_PREFIXES, "initial."
    for name, array in tensors.items():
        stored |= _shrink(name, array, "float32" if name.startswith(linear_part) else storage)
    operator = operator_digest(tensors)
    record = {
        "weights_version": WEIGHTS_VERSION,
        "config": config.to_record(),
        "operator": operator,
        "training": training,
    }
    write_tensors(path, stored, record, shard_size)
