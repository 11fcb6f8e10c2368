"""Our networks and solvers as methods. They run through the codec itself, so scores are those of real files.

This is the only module of bench that reaches into the codec below its public API.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from ccs_cli import Decoder, Encoded, encode, load, sensing_matrix
from ccs_cli.bench.methods import Method, Outcome, Task, timed
from ccs_cli.codec.models import (
    build_network,
    bundled,
    find_weights,
    load_network,
    open_weights,
    own_ratio,
    sensor_for,
    split_weights_name,
    takes_any_operator,
)
from ccs_cli.codec.table import (
    BENCH_MODELS,
    DEFAULT_MODEL,
    GENERAL_METHOD,
    GENERAL_MODEL,
    METHODS,
    PAPER_MODEL,
    is_model,
    model_names,
)
from ccs_cli.container.file import payload_size
from ccs_cli.decoders.device import device_name, has_bfloat16, pick_device
from ccs_cli.decoders.tensors import read_record
from ccs_cli.decoders.weights import Weights
from ccs_cli.errors import FormatError, ModelError, OptionError
from ccs_cli.exchange.state_dicts import is_plain_state_dict
from ccs_cli.operators.matrix import Matrix, MatrixChoice, is_seeded
from ccs_cli.operators.ratio import DEFAULT_RATIO, Ratio, measurements_at, parse_ratio
from ccs_cli.sensing.fixed_size import round_nearest
from ccs_cli.sensing.rate import as_stored, make_rate

# What the rest of bench takes from the codec through this module.
__all__ = [
    "BENCH_MODELS",
    "DEFAULT_MODEL",
    "DEFAULT_RATIO",
    "Matrix",
    "MatrixChoice",
    "Ratio",
    "bundled",
    "device_name",
    "has_bfloat16",
    "is_model",
    "is_seeded",
    "make_rate",
    "model_names",
    "parse_ratio",
    "pick_device",
]

_COUNTED_SIDE = 4096  # so large that borders do not count; the tensors have shapes but no data
_checksum = cache(Weights.checksum)


def _with_noise(clean: Encoded, task: Task) -> Encoded:
    """A plain one-page file with the task's noise added, and rounded to its step if it has one."""
    if task.step and clean.sensing != "fixed":
        raise ModelError("adaptive sensing takes --noise or --step, not both")
    page, rng = clean.pages[0], np.random.default_rng(task.seed)
    for y, taken in zip(page.planes, clean.taken(), strict=True):
        y += task.noise * rng.standard_normal(y.shape, np.float32) * taken
    if step := as_stored(task.step or 0):
        page = page.with_planes([round_nearest(y, step) for y in page.planes], [step] * len(page.planes))
    return Encoded([replace(page, header=replace(page.header, noise=(task.noise,) * len(page.planes)))])


def _uncounted_bytes(task: Task, data: bytes) -> int:
    return len(data) - payload_size(BytesIO(data)) if task.payload_only else 0


def _make_file(task: Task, **sensor: Any) -> bytes:
    """`sensor` is the `model` or the `matrix` for `encode`."""
    sense = partial(encode, image=task.image, ratio=task.ratio, tune=task.tune, value_range=(0, 255), **sensor)
    try:
        if task.bpp:
            free = _uncounted_bytes(task, sense(image=task.image[:1, :1]).to_bytes()) if task.payload_only else 0
            return sense(size=int(task.bpp * task.pixels / 8) + free).to_bytes()
        if task.noise:
            return _with_noise(sense(plain=True), task).to_bytes()
        rounded = task.step or task.quality or task.as_file
        return sense(step=task.step, quality=task.quality, plain=not rounded).to_bytes()
    except OptionError as error:  # the options were checked, so it is this model that lacks the rate
        raise ModelError(str(error)) from error


def sensing_facts(encoded: Encoded) -> dict[str, Any]:
    """The fields of an Outcome that say how a one-page file was sensed. Only adaptive sensing has a map to show."""
    return {
        "ratio": encoded.ratio,
        "sensing": encoded.sensing,
        "density": encoded.density() if encoded.sensing == "adaptive" else None,
        "cell": encoded.headers[0].grid.stride,
    }


def _tuning(task: Task, encoded: Encoded) -> str | None:
    """Only a size or a quality leaves a choice. It is made as `encode` makes it."""
    if not (task.bpp or task.quality):
        return None
    if encoded.sensing == "fixed":
        return "psnr"
    return task.tune or ("eye" if task.image.dtype == np.uint8 else "psnr")


def _round_trip(task: Task, decoder: Decoder, **sensor: Any) -> tuple[Outcome, Encoded]:
    data, encode_seconds = timed(lambda: _make_file(task, **sensor))
    encoded, load_seconds = timed(lambda: load(data))
    try:
        (image,), decode_seconds = timed(lambda: decoder.levels(encoded))
    except ModelError as error:  # weights that cannot decode their own file are damaged
        raise FormatError(str(error)) from error
    outcome = Outcome(
        image,
        size=None if encoded.headers[0].plain else len(data) - _uncounted_bytes(task, data),
        encode_seconds=encode_seconds,
        decode_seconds=load_seconds + decode_seconds,
        tune=_tuning(task, encoded),
        **sensing_facts(encoded),
    )
    return outcome, encoded


def _with_costs(outcome: Outcome, weights: Weights, rows: int) -> Outcome:
    parameters, multiply_adds = decoder_cost(weights, rows)
    return replace(outcome, parameters=parameters, multiply_adds=multiply_adds, weights=_checksum(weights))


def _solve(solver: str, task: Task, weights: Weights | None = None) -> Outcome:
    """On the run's matrix, or else on a seeded Gaussian one. `weights` replace the general decoder's own."""
    if task.ratio is None:
        raise ModelError(f"{solver} takes a ratio, and not a size or a quality")
    matrix = task.matrix or sensing_matrix("gaussian", task.ratio, seed=task.seed)
    decoder = Decoder(weights, matrix=matrix, method=None if weights else solver, device=task.device)
    outcome = _round_trip(task, decoder, matrix=matrix)[0]
    if solver != GENERAL_METHOD:
        return outcome
    # The work of its projections depends on the matrix, so it has no one count of multiply-adds.
    return replace(_with_costs(outcome, weights or find_weights(GENERAL_MODEL), 1), multiply_adds=None)


def with_matrix(task: Task, choice: MatrixChoice, block: int | None) -> Task:
    """The task with the matrix for its ratio."""
    if task.ratio is None:
        raise OptionError("--matrix goes with ratios, not with --bpp or --quality")
    matrix = sensing_matrix(choice, task.ratio, block=block, seed=task.seed)
    if isinstance(matrix, Matrix) and measurements_at(task.ratio, matrix.values.shape[1]) > matrix.rows + 1:
        raise OptionError(f"the matrix senses at {matrix.ratio}, which is less than {task.ratio}")
    return replace(task, matrix=matrix)


@cache
def decoder_cost(weights: Weights, rows: int) -> tuple[int, int | None]:
    """The network's parameters, and the multiply-adds per pixel to decode one grey plane."""
    network = load_network(weights).requires_grad_(False).to("meta")
    parameters = sum(parameter.numel() for parameter in network.parameters())
    try:
        network.operator  # noqa: B018  It is made on first use, perhaps by autograd, which fails under the counter.
        with torch.enable_grad(), FlopCounterMode(display=False) as counter:
            pixels = network.rehearse(rows, _COUNTED_SIDE)
    except RuntimeError:
        if network.tuned:
            raise
        return parameters, None  # a user's network may need real numbers to run
    return parameters, counter.get_total_flops() // 2 // pixels


def paper_decoding(plane: torch.Tensor) -> Callable[[], object]:
    """The work of the paper's network on a (1, 1, H, W) plane. Its time does not depend on the weights."""
    network = build_network(find_weights(PAPER_MODEL).config).to(plane.device)
    network.sensing.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    y = network.sensing(plane)
    return lambda: network(y)[1].cpu()


def _weights_in(folder: Path) -> list[Path]:
    """Without the checkpoints of `train`, and the hidden twin that macOS leaves beside each file."""
    paths = sorted(path for suffix in ("safetensors", "pth", "pt") for path in folder.glob(f"[!.]*.{suffix}"))
    return [path for path in paths if is_plain_state_dict(path) or "checkpoint_version" not in read_record(path)]


def _serves(weights: Weights, ratio: Fraction | None) -> bool:
    """A single-ratio network stands for the ratios that round down to its own."""
    divisor = weights.config.divisor
    return not (divisor and ratio) or 1 <= ratio * divisor < 2


@dataclass(frozen=True)
class Learned:
    """A network as a method. A ModelError means that it lacks the rate; damaged weights are no such."""

    name: str  # of a model, unless there are `files`
    files: tuple[Weights, ...] = ()  # one, or one for each ratio
    initial: bool = False  # stop at the linear image, which any matrix has too

    @classmethod
    def from_path(cls, name: str) -> "Learned":
        """A weights file, or a folder of those. Each is loaded, so that a bad one fails before the run."""
        path, network = split_weights_name(name)
        files = tuple(open_weights(file, network) for file in (_weights_in(path) if path.is_dir() else [path]))
        for weights in files:
            load_network(weights)
        divisors = {weights.config.divisor for weights in files} - {0}
        if not files or len(files) > max(len(divisors), 1):
            raise OptionError(f"to be one method, the folder {name} must hold one weights file, or one for each ratio")
        return cls(name, files)

    @property
    def own_ratios(self) -> set[Fraction]:
        """The ratios that its files were made for; none if it takes any."""
        return set(filter(None, map(own_ratio, self.files)))

    def _weights(self, task: Task) -> Weights:
        if task.matrix and all(weights.operator != task.matrix.digest for weights in self.files):
            raise ModelError(
                f"{self.name} was not trained for this matrix; use {GENERAL_METHOD}, or see `ccs train --matrix`"
            )
        candidates = self.files or [find_weights(self.name, task.ratio)]
        fitting = [weights for weights in candidates if _serves(weights, task.ratio)]
        if len(fitting) != 1:
            ratios = ", ".join(str(Fraction(1, weights.config.divisor)) for weights in candidates)
            raise ModelError(f"{self.name} senses at {ratios} only")
        (weights,) = fitting
        if task.studio_range:  # the protocol has done what the codec would do for such a network
            weights = replace(weights, config=replace(weights.config, studio_range=False))
        try:
            sensor_for(weights)
        except ModelError as error:
            raise FormatError(str(error)) from error
        return weights

    def file_size(self, task: Task) -> int:
        """The bytes of its rounded file, as `task` counts them."""
        data = _make_file(replace(task, as_file=True), model=self._weights(task))
        return len(data) - _uncounted_bytes(task, data)

    def __call__(self, task: Task) -> Outcome:
        if self.initial and task.matrix:
            return _round_trip(task, Decoder(matrix=task.matrix, initial=True), matrix=task.matrix)[0]
        if task.matrix and self.files and takes_any_operator(self.files[0]):
            return _solve(GENERAL_METHOD, task, self.files[0])
        weights = self._weights(task)
        # Under the paper's protocol, a network is scored as it was published.
        options: dict[str, Any] = {"device": task.device, "consistent": not task.studio_range}
        decoder = Decoder(weights, initial=True) if self.initial else Decoder(weights, **options)
        outcome, encoded = _round_trip(task, decoder, model=weights)
        if self.initial:
            return replace(outcome, weights=_checksum(weights))
        return _with_costs(outcome, weights, encoded.headers[0].rows[0])


# The methods that take any matrix.
UNTRAINED: dict[str, Method] = {
    "initial": Learned(DEFAULT_MODEL, initial=True),
    **{name: partial(_solve, name) for name in METHODS},
}
