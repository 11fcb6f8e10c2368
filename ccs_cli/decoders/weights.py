"""Weights files: a network's config, its tensors and the digest of its sensing operator."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ccs_cli.decoders.tensors import (
    Record,
    Tensors,
    read_record,
    read_tensors,
    starting_with,
    write_tensors,
)
from ccs_cli.errors import ModelError

WEIGHTS_VERSION = 1  # of formats/weights.md
SensingLayers = Literal["gsm", "block", "no-shortcuts"]  # MR-CCSNet's GSM, and two ablations
Storage = Literal["float32", "float16", "int8"]  # how a decoder's large tensors are stored

# Limits of the format, so that a file cannot ask for a huge network.
MOST_BLOCKS = 64
MOST_WIDTH = 1024  # channels

# A file's operator is the tensors whose names begin with the first of these that it has.
_OPERATOR_PREFIXES = "kernel", "module.sensing.", "sensing."
_DIGEST_LENGTH = 16  # hexadecimal digits
_SMALL_TENSOR = 4096  # numbers; fewer stay in float32, as shrinking them would save little
_MAX_PEAK_OVER_RMS = 8  # beyond this, the steps of int8 would be too coarse for the typical weight


@dataclass(frozen=True)
class ModelConfig:
    """All that is needed to build a network. Each model reads only the fields that concern it."""

    architecture: str  # a name in the table of models
    divisor: int | Fraction = 0  # a single-ratio network senses at 1 / divisor
    sensing: SensingLayers = "gsm"
    reuse: bool = True  # whether MR-CCSNet's MRBs get the measurements
    attention: bool = False  # whether features gate the residual in our MRBs
    widths: tuple[int, ...] = (48, 96, 128)  # of our MRBs, at 1/2, 1/4 and 1/8 of the image's size
    blocks: int = 6  # how many MRBs our decoders have
    peak_filters: bool = False  # whether every other MRB of the general decoder has one
    as_released: bool = False  # whether it is built and run exactly as in its authors' code
    studio_range: bool = False  # whether it was trained on luma from 16 to 235, not 0 to 255

    @classmethod
    def from_record(cls, fields: dict[str, Any]) -> "ModelConfig":
        """Reads a file's config, whose missing fields keep their defaults.

        Raises ValueError or TypeError if no network can have it.
        """
        config = cls(**fields)
        config = replace(config, widths=tuple(config.widths))
        if isinstance(config.divisor, str):
            config = replace(config, divisor=Fraction(*map(int, config.divisor.split("/"))))
        if config.blocks not in range(1, MOST_BLOCKS + 1):
            raise ValueError(f"a network has 1 to {MOST_BLOCKS} blocks, not {config.blocks}")
        if not all(width in range(1, MOST_WIDTH + 1) for width in config.widths):
            raise ValueError(f"a network is 1 to {MOST_WIDTH} channels wide")
        hash(config)  # raises if a field holds a JSON list or object
        return config

    def to_record(self) -> dict[str, Any]:
        """Returns the config as JSON values. A fraction becomes a string, such as "10/3"."""
        divisor = int(self.divisor) if self.divisor % 1 == 0 else str(self.divisor)
        return asdict(self) | {"divisor": divisor}


@dataclass(frozen=True)
class Weights:
    """An opened weights file. Tensors are read on request."""

    path: Path
    config: ModelConfig
    operator: str  # the digest of its sensing operator
    training: Record = field(compare=False)  # the record of the run that made it
    modified: int  # the file's time in nanoseconds, so that a cache notices a new file

    @classmethod
    def open(cls, path: Path) -> "Weights":
        """Reads and checks the file's record, but none of its tensors."""
        record = read_record(path)
        if record.get("weights_version", WEIGHTS_VERSION) != WEIGHTS_VERSION:
            raise ModelError(f"{path} was written by a newer ccs; upgrade to use it")
        if not {"config", "operator", "training"} <= record.keys():
            raise ModelError(
                f"{path} holds no finished weights; if it is a checkpoint, use --resume"
            )
        try:
            config = ModelConfig.from_record(record["config"])
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelError(
                f"{path} names a network that this ccs cannot build: {error}"
            ) from error
        return cls(path, config, record["operator"], record["training"], path.stat().st_mtime_ns)

    def tensors(self, prefix: str = "") -> Tensors:
        """Reads the tensors whose names start with `prefix`, and restores them to float32.

        The operator's digest is always checked, and the file's checksum if all are read.
        """
        stored = read_tensors(self.path, prefix)
        if stored and operator_digest(stored) != self.operator:
            raise ModelError(
                f"{self.path} is damaged: its sensing operator does not match its digest"
            )
        return {
            name: _restored(array, stored.get(f"{name}:scale"))
            for name, array in stored.items()
            if not name.endswith(":scale")
        }

    def operator_tensors(self) -> Tensors:
        """Reads only the tensors that define the operator, which is all that an encoder needs."""
        return self.tensors("kernel") or self.tensors("sensing.")

    def checksum(self) -> str:
        """A short hash of the whole file, by which results say which weights they used."""
        return sha256(self.path.read_bytes()).hexdigest()[:_DIGEST_LENGTH]


def _operator_prefix(names: Iterable[str]) -> str:
    """How the names of the tensors that define the operator begin."""
    found = (start for start in _OPERATOR_PREFIXES if any(x.startswith(start) for x in names))
    return next(found, "sensing.")


def operator_digest(tensors: Tensors) -> str:
    """Hashes those of `tensors` that define the operator. `.ccs` files name it by the result."""
    digest = sha256()
    for _, array in sorted(starting_with(_operator_prefix(tensors), tensors).items()):
        digest.update(array.astype("<f4").tobytes())
    return digest.hexdigest()[:_DIGEST_LENGTH]


@dataclass(frozen=True)
class HeldWeights(Weights):
    """Weights that are held in memory, as those of a plain state dict. `path` is their source."""

    held: Tensors = field(compare=False, repr=False)

    def tensors(self, prefix: str = "") -> Tensors:
        return starting_with(prefix, self.held)


def _restored(array: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    """Undoes `_stored`."""
    if scale is not None:
        return array * scale
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _stored(name: str, array: np.ndarray, storage: Storage) -> Tensors:
    """One tensor as a file holds it: in `storage`, or in more bits if that would harm it.

    int8 has a scale for each output channel, which is stored as NAME:scale.
    """
    if storage == "float32" or array.size < _SMALL_TENSOR or array.dtype != np.float32:
        return {name: array}
    peak = np.abs(array).max(tuple(range(1, array.ndim)), keepdims=True)
    if peak.max() > np.finfo(np.float16).max:
        return {name: array}
    if storage == "float16" or peak.mean() >= _MAX_PEAK_OVER_RMS * array.std():
        return {name: array.astype(np.float16)}
    scale = np.maximum(peak / 127, np.float32(1e-12))  # 127 is the largest int8; never 0
    return {name: np.rint(array / scale).astype(np.int8), f"{name}:scale": scale}


def write_weights(
    path: Path,
    config: ModelConfig,
    tensors: Tensors,
    training: Record,
    storage: Storage = "float16",
    shard_size: int | None = None,
) -> None:
    """Writes a weights file. `training` is the record of the run.

    The operator and the initial reconstruction stay in float32, whatever the `storage`.
    """
    stored: Tensors = {}
    linear_part = *_OPERATOR_PREFIXES, "initial."
    for name, array in tensors.items():
        stored |= _stored(name, array, "float32" if name.startswith(linear_part) else storage)
    record = {
        "weights_version": WEIGHTS_VERSION,
        "config": config.to_record(),
        "operator": operator_digest(tensors),
        "training": training,
    }
    write_tensors(path, stored, record, shard_size)
