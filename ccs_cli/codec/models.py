"""From the table's names to things that run: weights, sensors, networks and decoders."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ccs_cli.codec.table import (
    GENERAL_METHOD,
    GENERAL_MODEL,
    MODELS,
    SOLVERS,
    Model,
    find_model,
    is_model,
    model_names,
    resolve,
)
from ccs_cli.container.header import Header
from ccs_cli.decoders.base import Reconstructor, RunOptions
from ccs_cli.decoders.weights import ModelConfig, Weights
from ccs_cli.errors import ModelError
from ccs_cli.exchange.state_dicts import is_plain_state_dict
from ccs_cli.operators.ratio import DEFAULT_RATIO
from ccs_cli.sensing.sensor import Sensor

if TYPE_CHECKING:
    from ccs_cli.decoders.estimator import Network
    from ccs_cli.operators.matrix import Matrix

ModelChoice = str | Path | Weights


def bundled_folder() -> Path:
    """Where the weights that come with ccs lie."""
    return Path(str(files("ccs_cli.weights")))


@cache
def bundled() -> dict[str, Weights]:
    """The weights that the table names, by file name."""
    names = [name for model in MODELS.values() for name in model.weights]
    return {name: Weights.open(bundled_folder() / f"{name}.safetensors") for name in names}


def open_weights(path: Path, network: str = "") -> Weights:
    """A file of ours, or a plain state dict. `network` may say whose that is, as NAME or NAME@RATIO."""
    if is_plain_state_dict(path):
        return resolve("zoo.plain_weights:open_state_dict")(path, network)
    return Weights.open(path)


def split_weights_name(name: str | Path) -> tuple[Path, str]:
    """The arguments of `open_weights` for FILE or for FILE:NETWORK."""
    file, _, network = str(name).rpartition(":")
    return (Path(file), network) if file and not Path(name).exists() else (Path(name), "")


def _weights_of(name: str) -> list[Weights]:
    """Those that come with a model, from ccs or from its own package."""
    model = find_model(name)
    given = map(split_weights_name, getattr(model.factory, "weights", ()))
    of_package = [open_weights(path, network or name) for path, network in given]
    return [bundled()[file] for file in model.weights] + of_package


def _at_ratio(name: str, ratio: Fraction | None) -> Weights:
    """A single-ratio network stands for the ratios that round down to its own."""
    divisors, candidates = find_model(name).divisors, _weights_of(name)
    if divisors:
        lower = [divisor for divisor in divisors if (ratio or DEFAULT_RATIO) * divisor >= 1]
        if not lower:
            raise ModelError(f"the published networks go no lower than 1/{max(divisors)}")
        ratio = Fraction(1, min(lower))
        candidates = [weights for weights in candidates if weights.config.divisor == min(lower)]
    elif ratio:
        fitting = (each for each in candidates if not each.config.divisor or ratio * each.config.divisor >= 1)
        candidates = sorted(fitting, key=lambda weights: weights.config.divisor)
    if candidates:
        return candidates[0]
    file, option = f"{name}-{1 / ratio}" if divisors and ratio else name, f" --ratio {ratio}" if ratio else ""
    raise ModelError(
        f"no {file} weights are bundled; make them with: ccs train --data bsds400 "
        f"--model {name}{option} --minutes 60 --out {file}.safetensors"
    )


def find_weights(model: ModelChoice, ratio: Fraction | None = None) -> Weights:
    """`model` is the name of a model or of bundled weights, or a path."""
    if isinstance(model, Weights):
        return model
    if is_model(model):
        return _at_ratio(model, ratio)
    path, network = split_weights_name(model)
    if path.is_file():
        return open_weights(path, network)
    if isinstance(model, str) and model in bundled():
        return bundled()[model]
    raise ModelError(f"'{model}' is neither a weights file nor one of {', '.join(model_names())}")


def _known_weights() -> Iterator[Weights]:
    """Other packages are asked last, since that is slow."""
    yield from bundled().values()
    for name in model_names():
        with suppress(ModelError, OSError):  # a broken package is no cause here
            yield from _weights_of(name)


def weights_for(operator: str, model: ModelChoice | None = None) -> Weights:
    """Weights that can decode a file sensed with `operator`."""
    candidates = _known_weights() if model is None else _weights_of(model) if is_model(model) else [find_weights(model)]
    for weights in candidates:
        if weights.operator == operator:
            return weights
    subject = "no bundled model has" if model is None else f"{getattr(model, 'path', model)} does not have"
    raise ModelError(f"{subject} this file's sensing operator ({operator}); give the weights that made it with --model")


def build_network(config: ModelConfig) -> "Network":
    """An untrained network, with its decoder's convolutions in channels-last memory."""
    import torch

    model = find_model(config.architecture)
    kind = resolve(model.network)
    network = kind(config.architecture, model.factory, Fraction(1, config.divisor)) if model.factory else kind(config)
    for name, part in network.named_children():
        if network.tuned and name != "sensing":
            part.to(memory_format=torch.channels_last)
    return network


def _least_size(config: ModelConfig) -> int:
    """Each block has at least a 3x3 convolution of each width."""
    return config.blocks * sum(9 * width**2 for width in config.widths)


def load_network(weights: Weights, config: ModelConfig | None = None) -> "Network":
    """`config` may add attention to the stored network; its gates start neutral."""
    import torch

    tensors = weights.tensors()
    no_fit = ModelError(f"{weights.path} does not fit the network that it names")
    # A small file must not make us build a huge network.
    stored = sum(array.size for array in tensors.values())
    if _least_size(weights.config) > max(stored, _least_size(ModelConfig(weights.config.architecture))):
        raise no_fit
    try:
        with torch.random.fork_rng([]):  # loading must not disturb the caller's random numbers
            network = build_network(config or weights.config)
        gates = {name: tensor for name, tensor in network.state_dict().items() if ".attend." in name and config}
        network.load_state_dict(gates | {name: torch.tensor(array) for name, array in tensors.items()})
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise no_fit from error
    return network


@lru_cache(8)
def sensor_for(weights: Weights) -> Sensor:
    model = find_model(weights.config.architecture)
    if not model.sensor:
        network: Any = load_network(weights).requires_grad_(False).eval()
        return network.sensor(weights)
    if model.operator not in ("", weights.operator):
        raise ModelError(f"{weights.path} was made for another operator than this ccs has")
    try:
        return resolve(model.sensor)(weights.operator_tensors(), weights.operator)
    except KeyError as error:
        raise ModelError(f"{weights.path} does not fit the network that it names") from error


@cache
def _format_sensor(model: Model) -> Sensor:
    return resolve(model.sensor)({}, model.operator)


def find_sensor(model: ModelChoice, ratio: Fraction | None = None) -> Sensor:
    """The encoder's half of a model, or of weights."""
    if is_model(model) and find_model(model).operator:
        return _format_sensor(find_model(model))
    return sensor_for(find_weights(model, ratio))


def format_model(header: Header) -> str | None:
    """The name of the model whose operator sensed a page, if that operator is part of the format."""
    return next((name for name, model in MODELS.items() if model.operator == header.operator), None)


def takes_any_operator(model: ModelChoice) -> bool:
    """Whether those are weights of the general decoder, for no operator in particular."""
    return (model if is_model(model) else find_weights(model).config.architecture) == GENERAL_MODEL


def identify(header: Header, model: ModelChoice | None, matrix: "Matrix | str | None") -> tuple[Sensor, Weights | str]:
    """The sensor that a page names, and its default decoder: weights, or the name of a method."""
    if model and takes_any_operator(model):
        return identify(header, None, matrix)[0], find_weights(model)
    if matrix or (header.matrix and not model):
        from ccs_cli.operators.matrix import matrix_for
        from ccs_cli.sensing.matrix import matrix_sensor

        sensor = matrix_sensor(matrix_for(header, matrix))
        return sensor, weights_for(header.operator, model) if model else GENERAL_METHOD
    if not model and (name := format_model(header)) and MODELS[name].method:
        return find_sensor(name), MODELS[name].method
    weights = weights_for(header.operator, model)
    return sensor_for(weights), weights


@lru_cache(4)
def load_reconstructor(decoder: Weights | str, options: RunOptions) -> Reconstructor:
    if decoder in SOLVERS:
        return resolve(SOLVERS[str(decoder)])(options)
    from ccs_cli.decoders.estimator import NetworkEstimator

    return NetworkEstimator(
        load_network(find_weights(GENERAL_MODEL if decoder == GENERAL_METHOD else decoder)), options
    )


def own_ratio(weights: Weights) -> Fraction | None:
    """The one ratio at which the weights sense; None if they take any."""
    if weights.config.divisor:
        return Fraction(1, weights.config.divisor)
    matrix = getattr(sensor_for(weights), "matrix", None)
    return matrix and matrix.ratio
