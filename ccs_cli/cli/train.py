"""The command `ccs train`."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from typer import Exit, Option

import ccs_cli
from ccs_cli.cli import options
from ccs_cli.cli.console import Progress, progress_bar, say
from ccs_cli.cli.guard import guard_outputs
from ccs_cli.codec.table import DEFAULT_MODEL
from ccs_cli.cores import keep_freed_memory
from ccs_cli.limits import MAX_PIXELS

_STOPPING = signal.SIGINT, signal.SIGTERM  # these end a run after its step, with a checkpoint
_SMOOTHING = 0.05  # the weight of the last step in the running means that are shown


class _Watcher:
    """Shows progress. From the first step on, it turns Ctrl-C or SIGTERM into a request to stop."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.signal = 0  # the number of the signal that came, if any
        self.means: np.ndarray | None = None  # of the loss and the PSNR

    def _ask_to_stop(self, number: int, frame: object) -> None:
        self.signal = number

    def __call__(self, done: float, loss: float, psnr: float) -> bool:
        if self.means is None:
            for number in _STOPPING:
                signal.signal(number, self._ask_to_stop)
            self.means = np.array([loss, psnr])
        self.means += _SMOOTHING * (np.array([loss, psnr]) - self.means)
        self.progress("loss {:.4f}, PSNR {:.2f} dB".format(*self.means), done)
        return bool(self.signal)


@contextmanager
def _fast_cpu_settings() -> Iterator[None]:
    """Sets the process up for training on a CPU. At the end it also restores signal handlers."""
    import torch

    keep_freed_memory()
    handlers = {number: signal.getsignal(number) for number in _STOPPING}
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def train(
    data: Annotated[str, Option(help="bsds400, or a folder of images.")],
    out: Annotated[
        Path, Option("--out", "-o", help="The weights file; the log and checkpoint go beside it.")
    ],
    model: Annotated[
        str | None, Option(help=f"{options.MODELS}.  [default: {DEFAULT_MODEL}]")
    ] = None,
    ratio: Annotated[
        str | None,
        Option(help="For single-ratio networks; 1/2 to 1/64 if published.  [default: 1/16]"),
    ] = None,
    matrix: options.MatrixName = None,
    block: options.Block = None,
    order: options.Order = "C",
    steps: Annotated[int | None, Option(min=1, help="Stop after this many steps.")] = None,
    minutes: Annotated[
        float | None, Option(help="Stop after this long.  [default: 60, without --steps]")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Crops per step and rank.  [default: by model and device]")
    ] = None,
    crop: Annotated[
        int | None, Option(min=32, max=1024, help="The side of all crops, a multiple of 32.")
    ] = None,
    rate: Annotated[float | None, Option(help="The peak learning rate.  [default: 0.001]")] = None,
    recipe: Annotated[Literal["fast", "paper"], Option(help="paper is MR-CCSNet's.")] = "fast",
    init: Annotated[str | None, Option(help="Fine-tune this model or weights file.")] = None,
    freeze_sensing: Annotated[
        bool, Option("--freeze-sensing", help="Train a decoder for existing files.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Continue the same command from its checkpoint.")
    ] = False,
    sensing: Annotated[
        Literal["gsm", "block", "no-shortcuts"] | None,
        Option(help="Ablation: replace the paper's GSM."),
    ] = None,
    no_reuse: Annotated[
        bool, Option("--no-reuse", help="Ablation: the paper's MRBs get no measurements.")
    ] = False,
    attention: Annotated[
        bool, Option("--attention", help="Let each MRB weigh the measurements by place.")
    ] = False,
    no_noise: Annotated[
        bool, Option("--no-noise", help="Train without measurement noise.")
    ] = False,
    storage: Annotated[
        Literal["float32", "float16", "int8"], Option(help="The type of large decoder tensors.")
    ] = "float16",
    shard_size: Annotated[
        str | None, Option(help="Split checkpoints and weights at this size, as 16MiB.")
    ] = None,
    compile_blocks: Annotated[
        bool | None,
        Option("--compile/--no-compile", help="Compile the blocks.  [default: on CUDA]"),
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    max_pixels: options.MaxPixels = MAX_PIXELS,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Train or fine-tune a model."""
    from ccs_cli.images.datasets import dataset_images
    from ccs_cli.training.outputs import Output

    output = Output(out)
    beside = [output.checkpoint, output.log, output.curve]
    resumable = beside if output.checkpoint.exists() else []
    guard_outputs([out, *beside], [data, init, matrix], force, resumed=resumable)
    is_first_rank = os.environ.get("RANK", "0") == "0"  # under torchrun, no other prints
    with _fast_cpu_settings(), progress_bar(is_first_rank and not quiet) as progress:
        dataset_images(data, lambda done: progress("downloading", done))
        progress("preparing", 0)
        watcher = _Watcher(progress)
        finished = ccs_cli.train(
            data,
            out,
            model=model,
            ratio=None if matrix else ratio,
            matrix=options.choose_matrix(matrix, ratio, block, seed, order),
            steps=steps,
            minutes=minutes,
            batch_size=batch_size,
            crop=crop,
            rate=rate,
            recipe=recipe,
            init=init,
            freeze_sensing=freeze_sensing,
            resume=resume,
            sensing=sensing,
            reuse=False if no_reuse else None,
            attention=attention or None,
            noise=not no_noise,
            storage=storage,
            shard_size=options.parse_size(shard_size),
            compile=compile_blocks,
            seed=seed,
            device=device,
            max_pixels=max_pixels,
            force=force,
            observer=watcher,
            notify=lambda message: None if quiet else say(f"note: {message}"),
        )
    if is_first_rank and not (quiet and finished):
        written = f"wrote {out}, {output.log} and {output.curve}"
        say(written if finished else "stopped; add --resume to continue")
    if not finished:
        raise Exit(128 + (watcher.signal or signal.SIGINT))  # as a shell reports a signal
