"""Networks and solvers as methods. They run through the codec, so that real files are scored."""

from dataclasses import dataclass, field, replace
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
    find_weights,
    load_network,
    open_weights,
    own_ratio,
    sensor_for,
    takes_any_operator,
)
from ccs_cli.codec.table import DEFAULT_MODEL, GENERAL_METHOD, GENERAL_MODEL, METHODS, SOLVERS
from ccs_cli.container.file import payload_size
from ccs_cli.decoders.tensors import read_record
from ccs_cli.decoders.weights import Weights
from ccs_cli.errors import FormatError, ModelError, OptionError
from ccs_cli.exchange.state_dicts import is_plain_state_dict
from ccs_cli.sensing.rate import as_stored
from ccs_cli.sensing.rounding import round_nearest

GUARANTEE = "the guarantee"  # how records name that correction
# The side in pixels of the plane on which multiply-adds are counted. It is so large that borders
# do not matter, and costs no memory, since the tensors have shapes but no data.
_COUNTED_SIDE = 4096
# Other people's networks get an image whole up to this side in pixels, as from their own test
# code. It covers every named test set, and bounds the memory for a large photo.
_WHOLE_IMAGE_SIDE = 1024
_checksum = cache(Weights.checksum)


def _with_noise(clean: Encoded, task: Task) -> Encoded:
    """An unrounded one-page file with the task's noise added, and then rounded to its step."""
    if task.step and clean.sensing != "fixed":
        raise ModelError("adaptive sensing takes --noise or --step, not both")
    (page,) = clean.pages
    plane_count = len(page.planes)
    rng = np.random.default_rng(task.seed)
    for y, taken in zip(page.planes, clean.taken(), strict=True):
        y += task.noise * rng.standard_normal(y.shape, np.float32) * taken
    if step := as_stored(task.step or 0):
        page = page.with_planes([round_nearest(y, step) for y in page.planes], [step] * plane_count)
    header = replace(page.header, noise=(task.noise,) * plane_count)
    return Encoded([replace(page, header=header)])


def _counted_bytes(task: Task, data: bytes) -> int:
    """The size of a file, without HDF5's own bytes if the task leaves those out."""
    return payload_size(BytesIO(data)) if task.payload_only else len(data)


def _make_file(task: Task, **sensor: Any) -> bytes:
    """The task's image as a .ccs file. `sensor` is the `model` or the `matrix` for `encode`."""
    options = {"ratio": task.ratio, "tune": task.tune, "value_range": (0, 255), **sensor}
    sense = partial(encode, image=task.image, **options)
    try:
        if task.bpp:
            size = int(task.bpp * task.pixels / 8)
            if task.payload_only:  # a file of one pixel shows how many bytes HDF5 adds
                tiny = sense(image=task.image[:1, :1]).to_bytes()
                size += len(tiny) - _counted_bytes(task, tiny)
            return sense(size=size).to_bytes()
        if task.noise:
            return _with_noise(sense(plain=True), task).to_bytes()
        rounded = task.step or task.quality or task.as_file
        return sense(step=task.step, quality=task.quality, plain=not rounded).to_bytes()
    except OptionError as error:  # the options were checked, so this model cannot meet the rate
        raise ModelError(str(error)) from error


def sensing_facts(encoded: Encoded) -> dict[str, Any]:
    """The fields of an Outcome that say how a one-page file was sensed."""
    grid = encoded.headers[0].grid
    return {
        "ratio": encoded.ratio,
        "sensing": encoded.sensing,
        "density": encoded.density() if encoded.sensing == "adaptive" else None,
        "cell": grid.stride,
        "padding": f"mirrored to multiples of {grid.block}" if grid.block > 1 else "none",
    }


def _tuning(task: Task, encoded: Encoded) -> str | None:
    """What `encode` spent the file's bytes on. Only a size or a quality leaves it a choice."""
    if not (task.bpp or task.quality):
        return None
    if encoded.sensing == "fixed":
        return "psnr"
    return task.tune or ("eye" if task.image.dtype == np.uint8 else "psnr")


def _round_trip(task: Task, decoder: Decoder, **sensor: Any) -> tuple[Outcome, Encoded]:
    """Writes the task's file, then reads and decodes it. `sensor` is as for `_make_file`."""
    data, encode_seconds = timed(lambda: _make_file(task, **sensor))
    encoded, load_seconds = timed(lambda: load(data))
    try:
        (image,), decode_seconds = timed(lambda: decoder.levels(encoded))
    except ModelError as error:  # weights that cannot decode their own file are damaged
        raise FormatError(str(error)) from error
    outcome = Outcome(
        image,
        size=None if encoded.headers[0].plain else _counted_bytes(task, data),
        encode_seconds=encode_seconds,
        decode_seconds=load_seconds + decode_seconds,
        tune=_tuning(task, encoded),
        corrections=(GUARANTEE,) if decoder.consistent and not decoder.initial else (),
        **sensing_facts(encoded),
    )
    return outcome, encoded


@cache
def decoder_cost(weights: Weights, rows: int) -> tuple[int, int | None]:
    """A network's parameters, and its multiply-adds per pixel of a grey plane of so many rows."""
    network = load_network(weights).requires_grad_(False).to("meta")
    parameters = sum(parameter.numel() for parameter in network.parameters())
    try:
        # The operator is made on first use, perhaps by autograd, which fails under the counter.
        network.operator  # noqa: B018
        with torch.enable_grad(), FlopCounterMode(display=False) as counter:
            pixels = network.rehearse(rows, _COUNTED_SIDE)
    except RuntimeError:
        if network.tuned:  # ccs's own networks must run without data, but a user's need not
            raise
        return parameters, None
    multiply_adds = counter.get_total_flops() // 2
    return parameters, multiply_adds // pixels


def _on_matrix(task: Task, weights: Weights | None = None, **options: Any) -> Outcome:
    """Senses with the task's matrix, or else with a seeded Gaussian one, and decodes.

    `options` are for the Decoder. `weights` replace those of the general decoder.
    """
    if task.ratio is None:
        raise ModelError(f"{options['method']} takes a ratio, and not a size or a quality")
    matrix = task.matrix or sensing_matrix("gaussian", task.ratio, seed=task.seed)
    options.setdefault("device", task.device)
    decoder = Decoder(weights, matrix=matrix, **options)
    outcome, _ = _round_trip(task, decoder, matrix=matrix)
    if decoder.initial or decoder.method in SOLVERS:
        return outcome
    weights = weights or find_weights(GENERAL_MODEL)
    # The work of the projections depends on the matrix, so multiply-adds are not given.
    parameters, _ = decoder_cost(weights, rows=1)
    return replace(outcome, parameters=parameters, weights=_checksum(weights))


def _weights_in(folder: Path) -> list[Path]:
    """The weights files in a folder, without hidden files and the checkpoints of `train`."""
    suffixes = ("safetensors", "pth", "pt")
    paths = sorted(path for suffix in suffixes for path in folder.glob(f"[!.]*.{suffix}"))
    return [path for path in paths if not _is_checkpoint(path)]


def _is_checkpoint(path: Path) -> bool:
    return not is_plain_state_dict(path) and "checkpoint_version" in read_record(path)


def _runs_at(weights: Weights, ratio: Fraction | None) -> bool:
    """A network that was trained for one ratio is scored at that ratio, and at no other."""
    divisor = weights.config.divisor
    return not divisor or not ratio or ratio * divisor == 1


@dataclass(frozen=True)
class NetworkMethod:
    """A network as a method.

    It raises ModelError if it cannot do a task, which makes the record absent. Damaged weights
    raise FormatError, which ends the run.
    """

    name: str  # of a model, unless there are `files`
    files: tuple[Weights, ...] = ()  # one, or one for each ratio
    # Options of Decoder that replace the model's default decoder, as for `initial` and `best`.
    # If the task has a matrix, that senses in place of the model.
    decoding: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_path(cls, name: str, path: Path, network: str) -> "NetworkMethod":
        """From a weights file or a folder of them. `network` is as for `open_weights`."""
        paths = _weights_in(path) if path.is_dir() else [path]
        files = tuple(open_weights(file, network) for file in paths)
        for weights in files:
            load_network(weights)  # so that a bad file fails before the run
        divisors = {weights.config.divisor for weights in files} - {0}  # 0 serves every ratio
        if not files or len(files) > max(len(divisors), 1):
            raise OptionError(
                f"to be one method, the folder {name} must hold one weights file, "
                "or one for each ratio"
            )
        return cls(name, files)

    @property
    def own_ratios(self) -> set[Fraction]:
        """The ratios that its files were made for; none if it takes any."""
        return set(filter(None, map(own_ratio, self.files)))

    def _weights(self, task: Task) -> Weights:
        """The weights that fit the task's matrix and ratio."""
        if task.matrix and all(weights.operator != task.matrix.digest for weights in self.files):
            raise ModelError(
                f"{self.name} was not trained for this matrix; "
                f"use {GENERAL_METHOD}, or see `ccs train --matrix`"
            )
        candidates = self.files or [find_weights(self.name, task.ratio)]
        fitting = [weights for weights in candidates if _runs_at(weights, task.ratio)]
        if len(fitting) != 1:
            ratios = ", ".join(str(own_ratio(weights)) for weights in candidates)
            raise ModelError(f"{self.name} senses at {ratios} only")
        (weights,) = fitting
        if task.studio_range:  # the image is in that range already, so it is not mapped again
            weights = replace(weights, config=replace(weights.config, studio_range=False))
        try:
            sensor_for(weights)
        except ModelError as error:
            raise FormatError(str(error)) from error
        return weights

    def file_size(self, task: Task) -> int:
        """The bytes of its rounded file, as the task counts them."""
        data = _make_file(replace(task, as_file=True), model=self._weights(task))
        return _counted_bytes(task, data)

    def __call__(self, task: Task) -> Outcome:
        if task.matrix and self.decoding:
            return _on_matrix(task, **self.decoding)
        if task.matrix and self.files and takes_any_operator(self.files[0]):
            return _on_matrix(task, self.files[0])
        weights = self._weights(task)
        # The single-ratio networks are other people's: the published ones, and users' own. They
        # are scored as they answer. So is every network under the paper's protocol.
        is_foreign = bool(weights.config.divisor)
        options: dict[str, Any] = {
            "device": task.device,
            "consistent": not (is_foreign or task.studio_range),
            "tile": _WHOLE_IMAGE_SIDE if is_foreign else None,
        }
        decoder = Decoder(weights, **options | self.decoding)
        outcome, encoded = _round_trip(task, decoder, model=weights)
        corrections = list(outcome.corrections)
        if weights.config.studio_range:
            corrections.append("grey levels mapped to studio range and back")
        if is_foreign and max(task.image.shape) > _WHOLE_IMAGE_SIDE:
            corrections.append(f"decoded in tiles of {_WHOLE_IMAGE_SIDE}")
        outcome = replace(outcome, weights=_checksum(weights), corrections=tuple(corrections))
        if self.decoding:  # the network's costs are not those of another decoder
            return outcome
        parameters, multiply_adds = decoder_cost(weights, encoded.headers[0].rows[0])
        return replace(outcome, parameters=parameters, multiply_adds=multiply_adds)


# The methods that take any matrix, with no training for it.
ANY_MATRIX_METHODS: dict[str, Method] = {
    "initial": NetworkMethod(DEFAULT_MODEL, decoding={"initial": True, "device": "cpu"}),
    "best": NetworkMethod(GENERAL_MODEL, decoding={"best": True}),
    **{name: partial(_on_matrix, method=name) for name in METHODS},
}
