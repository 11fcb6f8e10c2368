"""A training run, from images to a weights file."""

import json
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from ccs_cli.codec.models import build_network, find_weights, load_network
from ccs_cli.codec.table import DEFAULT_MODEL, GENERAL_MODEL
from ccs_cli.decoders.device import cudnn_settings, device_name, has_bfloat16, seed_device
from ccs_cli.decoders.estimator import Network
from ccs_cli.decoders.tensors import read_tensors
from ccs_cli.decoders.weights import SensingLayers, Storage, Weights, write_weights
from ccs_cli.errors import ModelError, OptionError
from ccs_cli.images.datasets import dataset_images
from ccs_cli.limits import MAX_PIXELS
from ccs_cli.operators.matrix import Matrix
from ccs_cli.operators.ratio import Ratio
from ccs_cli.operators.transform import Patterns
from ccs_cli.training.data import Crops, PageReader, fingerprint, hold_back, validation_crop
from ccs_cli.training.objectives.base import Objective, ObjectiveOptions
from ccs_cli.training.outputs import Output, Position, plot_log, read_position, read_settings
from ccs_cli.training.settings import RecipeName, Settings, choose_model, for_matrix
from ccs_cli.training.trainer import Trainer, max_over_ranks, process_group, rank, world_size

_CHECKPOINT_SECONDS = 45  # between checkpoints, and so the most work that a crash can lose
_VALIDATIONS = 5  # in a run, evenly spaced

# Is called after each step with the share of the run that is done, the loss and the PSNR.
# It returns True to stop the run.
Observer = Callable[[float, float, float], bool]


def _starting_objective(
    settings: Settings, init: Weights | None, crops: Crops, resume: bool
) -> Objective:
    """Builds the network, from `init` or from nothing, and returns it within its objective."""
    device = crops.pixels.device
    as_in_paper = settings.recipe == "paper"
    seed_device(device, settings.seed)
    network = load_network(init, settings.model) if init else build_network(settings.model)
    low_precision = has_bfloat16(device) and not as_in_paper
    options = ObjectiveOptions(low_precision, settings.noise, as_in_paper)
    objective = settings.objective(network.to(device), options)
    if not init and not resume:
        objective.warm_start(crops, settings.usual_side, settings.steps)
    if settings.freeze_sensing:
        network.sensing.requires_grad_(False)
    return objective


def _validate(objective: Objective, crops: torch.Tensor) -> float | None:
    """The mean luma PSNR of the held-back crops, if there are any."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        score = objective.eval().score(crops).item() if len(crops) else None
    objective.train()
    return score


def _progress(settings: Settings, position: Position) -> float:
    """The share of the run that is done: of its steps or of its minutes, whichever is larger."""
    of_steps = position.step / (settings.steps or math.inf)
    return max(of_steps, position.seconds / 60 / (settings.minutes or math.inf))


@contextmanager
def _torch_set_for_training(device: torch.device, settings: Settings) -> Iterator[None]:
    """Sets torch's flags for a run, and then restores them and its random generators."""
    tf32 = settings.recipe == "paper"  # `fast` uses float32 only where it needs every bit
    accelerators = [] if device.type == "cpu" else [device]
    with (
        cudnn_settings(device, tf32, benchmark=True),
        torch.random.fork_rng(accelerators, device_type=device.type),
        torch.enable_grad(),
    ):
        yield


def _take_steps(
    trainer: Trainer,
    validate: Callable[[], float | None],
    output: Output,
    position: Position,
    began: float,
    observer: Observer,
) -> Position | None:
    """Trains from `position` on. Returns where the run ended, or None if the observer stopped it.

    `began` is the time by `time.monotonic` at which an unbroken run would have begun. Only rank 0
    writes the log and the checkpoints.
    """
    settings = trainer.settings
    done = _progress(settings, position)
    saved_at = position.seconds
    with output.open_log(position.step) if rank() == 0 else nullcontext() as log:
        while done < 1:
            loss, psnr = trainer(position.step, done)
            if not math.isfinite(loss):
                raise ModelError(
                    f"the loss is not finite at step {position.step + 1}; "
                    "the last good checkpoint is kept"
                )
            count, side = settings.batch_shape(position.step)
            asked_to_stop = bool(observer(done, loss, psnr))
            elapsed = time.monotonic() - began
            seconds, stop = max_over_ranks([elapsed, asked_to_stop], trainer.device)
            pixels = position.pixels + world_size() * count * side**2
            position = Position(position.step + 1, pixels, seconds)
            validations_done = int(done * _VALIDATIONS)
            done = min(_progress(settings, position), 1)
            if log:
                score = validate() if int(done * _VALIDATIONS) > validations_done else None
                figures = {"loss": loss, "psnr": psnr, "validation_psnr": score}
                print(json.dumps(asdict(position) | figures), file=log)
                if stop or done == 1 or seconds - saved_at > _CHECKPOINT_SECONDS:
                    output.save_checkpoint(settings, position, trainer.state())
                    saved_at = seconds
            if stop and done < 1:
                return None
    return position


def run(
    settings: Settings,
    paths: Sequence[Path],
    output: Output,
    device: torch.device,
    read: PageReader,
    init: Weights | None = None,
    resume: bool = False,
    compile_blocks: bool = False,
    observer: Observer = lambda done, loss, psnr: False,
) -> Network | None:
    """Trains and writes the outputs. Returns the network, or None if the observer stopped it."""
    settings = replace(settings, fingerprint=fingerprint(paths))
    position = read_position(output.checkpoint, settings) if resume else Position()
    began = time.monotonic() - position.seconds
    training_paths, held_back = hold_back(paths)
    if not any(map(read, training_paths)):  # then only the held-back files may be readable
        training_paths, held_back = held_back, []

    with _torch_set_for_training(device, settings):
        augment = settings.recipe == "fast"
        crops = Crops(training_paths, max(settings.sides), augment, settings.seed, device, read)
        crops.prepare(position.step)
        objective = _starting_objective(settings, init, crops, resume)
        trainer = Trainer(settings, objective, crops, compile_blocks, read.notify)
        if resume:
            trainer.restore(read_tensors(output.checkpoint))
        centres = np.array([validation_crop(pages) for pages in map(read, held_back) if pages])
        validate = partial(_validate, objective, torch.tensor(centres, device=device) / 255)
        end = _take_steps(trainer, validate, output, position, began, observer)

    if end and rank() == 0:
        record = settings.to_record() | asdict(end)
        record |= {"device": device_name(device), "ranks": world_size()}
        record["data"] = Path(settings.data).name  # weights are shared, and a path may be private
        tensors = objective.network.export()
        write_weights(
            output.weights, settings.model, tensors, record, output.storage, output.shard_size
        )
        plot_log(output.log, output.curve)
    return objective.network if end else None


def _start_for_matrix(
    matrix: Matrix | Patterns, init: str | None, output: Output, resume: bool
) -> Weights:
    """The weights from which a run for a user's matrix starts."""
    if not isinstance(matrix, Matrix) or matrix.grid.covers_scene:
        raise OptionError(
            "train takes a matrix for square blocks; "
            "`ccs export --block` saves Walsh or Fourier patterns as one"
        )
    donor = output.checkpoint_weights() if resume else find_weights(init or GENERAL_MODEL)
    return for_matrix(matrix, donor)


def train(
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    model: str | None = None,
    ratio: Ratio | None = None,
    matrix: Matrix | Patterns | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    crop: int | None = None,
    rate: float | None = None,
    recipe: RecipeName = "fast",
    init: str | PathLike[str] | None = None,
    freeze_sensing: bool = False,
    resume: bool = False,
    sensing: SensingLayers | None = None,
    reuse: bool | None = None,
    attention: bool | None = None,
    noise: bool = True,
    storage: Storage = "float16",
    shard_size: int | None = None,
    compile: bool | None = None,
    seed: int = 0,
    device: str = "auto",
    max_pixels: int = MAX_PIXELS,
    force: bool = False,
    observer: Observer = lambda done, loss, psnr: False,
    notify: Callable[[str], None] = warnings.warn,
) -> Path | None:
    """Trains on a folder or a named set, with the options of `ccs train`.

    Returns the path of the weights. After each step, `observer` gets the share of the run that is
    done, the loss and the PSNR. If it returns True, the run leaves a checkpoint and returns None.
    `notify` is told of images that are skipped, and if compiling fails.
    """
    output = Output(Path(out), storage, shard_size)
    resumed = read_settings(output.checkpoint) if resume else None
    if freeze_sensing and not (init or matrix):  # then the operator is that of the bundled weights
        init = model or (resumed.model.architecture if resumed else DEFAULT_MODEL)
    switches = {"sensing": sensing, "reuse": reuse, "attention": attention}
    init = str(init) if init else None
    if matrix and ratio:
        raise OptionError("a matrix has its own ratio; give no other")
    if matrix and model:
        raise OptionError("--model and --matrix cannot be used together")
    start: Weights | None
    if matrix:
        start = _start_for_matrix(matrix, init, output, resume)
        config, _ = choose_model(None, None, None, switches, start.config)
    else:
        resumed_model = resumed.model if resumed else None
        config, start = choose_model(model, ratio, init, switches, resumed_model)
    output.check(start, resume, force)
    origin = resumed.init if resumed else start.checksum() if start else None
    if matrix:  # the settings name the matrix, so that a run resumes with no other
        checksum = str(origin).partition(" and ")[0]  # a checkpoint's names its own matrix too
        origin = f"{checksum} and matrix {matrix.digest}"
    settings = Settings(
        str(data),
        config,
        recipe=recipe,
        steps=steps,
        minutes=minutes,
        batch_size=resumed.batch_size if resumed and batch_size is None else batch_size,
        crop=crop,
        rate=rate,
        seed=seed,
        init=origin,
        freeze_sensing=freeze_sensing,
        noise=noise,
    )
    settings.check()
    with process_group(device) as own_device:
        paths = dataset_images(settings.data)
        if own_device.type == "cuda" and not resume:
            settings = settings.on_cuda()
        settings = settings.with_length(len(paths))
        compiled = own_device.type == "cuda" if compile is None else compile
        read = PageReader(notify if rank() == 0 else lambda message: None, max_pixels)
        network = run(settings, paths, output, own_device, read, start, resume, compiled, observer)
    return None if network is None else output.weights
