"""The files that a run writes: its weights, a checkpoint, a log, and a plot of the log."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from io import BytesIO
from pathlib import Path
from typing import IO, get_args

import numpy as np
from matplotlib.figure import Figure

from ccs_cli.atomic import write_atomically
from ccs_cli.decoders.tensors import read_record, read_tensors, starting_with, write_tensors
from ccs_cli.decoders.weights import HeldWeights, Storage, Weights
from ccs_cli.errors import CcsError, ModelError, OptionError
from ccs_cli.training.settings import Settings

CHECKPOINT_VERSION = 1
_SMALLEST_SHARD = 100_000  # bytes; keeps a slip such as `16` from making millions of files
_PLOTTED_POINTS = 50  # the noisy loss is drawn as the means of this many stretches


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    pixels: int = 0  # in all crops so far
    seconds: float = 0.0


@dataclass(frozen=True)
class Output:
    """Where and how the weights are written. The other files are named after them."""

    weights: Path
    storage: Storage = "float16"
    shard_size: int | None = None

    def _beside(self, ending: str) -> Path:
        return self.weights.with_name(self.weights.name.removesuffix(".safetensors") + ending)

    @property
    def checkpoint(self) -> Path:
        """The file from which the run can be resumed."""
        return self._beside(".checkpoint.safetensors")

    @property
    def log(self) -> Path:
        """The file with a line of JSON for each step."""
        return self._beside(".log.jsonl")

    @property
    def curve(self) -> Path:
        """The plot of the log."""
        return self._beside(".curve.png")

    def check(self, start: Weights | None, resume: bool, force: bool) -> None:
        """Refuses, before any training, an output that would fail or would overwrite a file."""
        if self.storage not in get_args(Storage):
            raise OptionError(f"--storage must be one of {', '.join(get_args(Storage))}")
        if self.shard_size is not None and self.shard_size < _SMALLEST_SHARD:
            raise OptionError("--shard-size must be at least 100k")
        if self.weights.is_dir():
            raise CcsError(f"{self.weights} is a folder; name a file for the weights")
        if start and self.weights.exists() and self.weights.samefile(start.path):
            raise CcsError(
                f"{self.weights} is an input, and would be overwritten; name another output"
            )
        if self.checkpoint.exists() and not (resume or force):
            raise CcsError(
                f"{self.checkpoint} exists; continue it with --resume, or start again with -f"
            )
        for path in [self.weights] if resume else [self.weights, self.log, self.curve]:
            if path.is_file() and not force:
                raise CcsError(f"{path} exists; use -f to overwrite it")

    def save_checkpoint(
        self, settings: Settings, position: Position, state: dict[str, np.ndarray]
    ) -> None:
        """Replaces the checkpoint. `state` holds every tensor that a step changes."""
        if not all(np.isfinite(array).all() for array in state.values()):
            raise ModelError(
                f"the weights are not finite at step {position.step}; "
                "the last good checkpoint is kept"
            )
        record = {
            "checkpoint_version": CHECKPOINT_VERSION,
            "settings": settings.to_record(),
            "position": asdict(position),
        }
        write_tensors(self.checkpoint, state, record, self.shard_size)

    def checkpoint_weights(self) -> Weights:
        """The weights of the network in the checkpoint."""
        stored = starting_with("network.", read_tensors(self.checkpoint))
        tensors = {name.removeprefix("network."): array for name, array in stored.items()}
        config = read_settings(self.checkpoint).model
        return HeldWeights(self.checkpoint, config, "", {}, 0, tensors)

    def open_log(self, steps_done: int) -> IO[str]:
        """Opens the log for appending. Lines of steps that the checkpoint lacks are dropped."""
        lines = self.log.read_bytes().splitlines(keepends=True) if self.log.exists() else []
        write_atomically(self.log, b"".join(lines[:steps_done]))
        return self.log.open("a", buffering=1)


def read_settings(path: Path) -> Settings:
    """The settings of the run that left a checkpoint."""
    if not path.exists():
        raise ModelError(f"there is no checkpoint {path} to resume")
    record = read_record(path)
    if record.get("checkpoint_version") == CHECKPOINT_VERSION:
        with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
            return Settings.from_record(record["settings"])
    raise ModelError(f"{path} is not a checkpoint that this version of ccs reads")


def _flattened(settings: Settings) -> dict[str, object]:
    """The settings and the network's config together, by the names that a message gives them."""
    return asdict(settings) | asdict(settings.model) | {"model": settings.model.architecture}


def read_position(path: Path, settings: Settings) -> Position:
    """Where the run in a checkpoint stopped. Raises unless it had these settings."""
    stored = read_settings(path)
    if stored.fingerprint not in (None, settings.fingerprint):
        raise OptionError(f"the images in {settings.data} are not those that {path} was made with")
    # The images' folder may have moved. But a checkpoint of 0.1.0 has no fingerprint, and knows its
    # images by the folder's name alone.
    free_to_differ = "data" if stored.fingerprint else "fingerprint"
    before = _flattened(stored)
    for name, value in _flattened(settings).items():
        if name != free_to_differ and before[name] != value:
            raise OptionError(f"{path} was made with {name} {before[name]}, not {value}")
    return Position(**read_record(path)["position"])


def plot_log(path: Path, target: Path) -> None:
    """Draws the loss and the validation of a log as a PNG."""
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    if not lines:
        return
    figure = Figure((9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)

    points = np.array([(line["step"], line["loss"]) for line in lines])
    means = [part.mean(0) for part in np.array_split(points, min(len(points), _PLOTTED_POINTS))]
    left.plot(*np.transpose(means))
    left.set(xlabel="step", ylabel="training loss")

    scored = [line for line in lines if line["validation_psnr"] is not None]
    scores = [line["validation_psnr"] for line in scored]
    right.plot([line["step"] for line in scored], scores, "o-")
    right.set(xlabel="step", ylabel="PSNR of held-back images (dB)")
    figure.savefig(png := BytesIO(), format="png")
    write_atomically(target, png.getvalue())
