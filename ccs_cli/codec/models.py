"""From the name of a model, a weights file or a header to a sensor and a decoder that run."""

from collections.abc import Iterable, Iterator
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
    STATE_DICT_READER,
    Model,
    find_model,
    is_model,
    model_names,
    resolve,
    users_factories,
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

ModelChoice = str | Path | Weights  # what `--model` takes: a name, or weights


def bundled_folder() -> Path:
    """Returns the folder of the weights that come with ccs."""
    return Path(str(files("ccs_cli.weights")))


@cache
def bundled() -> dict[str, Weights]:
    """Returns the weights that come with ccs, by the names of their files."""
    names = [name for model in MODELS.values() for name in model.weights]
    return {name: Weights.open(bundled_folder() / f"{name}.safetensors") for name in names}


def open_weights(path: Path, network: str = "") -> Weights:
    """Opens a weights file of ccs, or a plain state dict.

    `network` may say which network a state dict is for, as NAME or NAME@RATIO.
    """
    if not is_plain_state_dict(path):
        return Weights.open(path)
    factories = tuple(users_factories(network.partition("@")[0]).items())
    return resolve(STATE_DICT_READER)(path, path.stat().st_mtime_ns, factories, network)


def split_weights_name(name: str | Path) -> tuple[Path, str]:
    """Splits FILE or FILE:NETWORK into the arguments of `open_weights`."""
    file, _, network = str(name).rpartition(":")
    return (Path(file), network) if file and not Path(name).exists() else (Path(name), "")


def _weights_of(name: str) -> list[Weights]:
    """Returns the weights that come with a model, from ccs or from the model's own package."""
    model = find_model(name)
    given = map(split_weights_name, getattr(model.factory, "weights", ()))
    of_package = [open_weights(path, network or name) for path, network in given]
    return [bundled()[file] for file in model.weights] + of_package


def _at_ratio(name: str, ratio: Fraction | None) -> Weights:
    """Picks a model's weights for a ratio. Of single-ratio networks, that is the next one below.

    A *divisor* is 1 / the ratio that weights were trained for, and 0 if they take any ratio.
    """
    divisors = find_model(name).divisors
    candidates = _weights_of(name)
    if divisors:
        lower = [divisor for divisor in divisors if (ratio or DEFAULT_RATIO) * divisor >= 1]
        if not lower:
            raise ModelError(f"the published networks go no lower than 1/{max(divisors)}")
        ratio = Fraction(1, min(lower))
        candidates = [weights for weights in candidates if weights.config.divisor == min(lower)]
    elif ratio:
        # Weights for a higher ratio than the wanted one do not fit.
        fitting = (each for each in candidates if not 0 < ratio * each.config.divisor < 1)
        candidates = sorted(fitting, key=lambda weights: weights.config.divisor)
    if candidates:
        return candidates[0]
    file = f"{name}-{1 / ratio}" if divisors and ratio else name
    option = f" --ratio {ratio}" if ratio else ""
    raise ModelError(
        f"no {file} weights are bundled; make them with: ccs train --data bsds400 "
        f"--model {name}{option} --minutes 60 --out {file}.safetensors"
    )


def find_weights(model: ModelChoice, ratio: Fraction | None = None) -> Weights:
    """Finds weights by the name of a model, by a path, or by the name of a bundled file."""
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
    """Yields the bundled weights, and then those of other packages, which are slow to find."""
    yield from bundled().values()
    for name in model_names():
        with suppress(ModelError, OSError):  # a broken package must not hide the others
            yield from _weights_of(name)


def weights_for(operator: str, model: ModelChoice | None = None) -> Weights:
    """Finds weights whose operator has that digest, among those of `model` or else among all."""
    if model is None:
        candidates: Iterable[Weights] = _known_weights()
    else:
        candidates = _weights_of(model) if is_model(model) else [find_weights(model)]
    for weights in candidates:
        if weights.operator == operator:
            return weights
    given = getattr(model, "path", model)
    subject = "no bundled model has" if model is None else f"{given} does not have"
    raise ModelError(
        f"{subject} this file's sensing operator ({operator}); "
        "give the weights that made it with --model"
    )


def build_network(config: ModelConfig) -> "Network":
    """Builds an untrained network, with its decoder's convolutions in channels-last memory."""
    import torch

    model = find_model(config.architecture)
    make = resolve(model.network)
    if model.factory:
        network = make(config.architecture, model.factory, Fraction(1, config.divisor))
    else:
        network = make(config)
    for name, part in network.named_children():
        if network.tuned and name != "sensing":
            part.to(memory_format=torch.channels_last)
    return network


def _min_parameters(config: ModelConfig) -> int:
    """A lower bound on a network's size: each block has a 3×3 convolution of each width."""
    return config.blocks * sum(9 * width**2 for width in config.widths)


def load_network(weights: Weights, config: ModelConfig | None = None) -> "Network":
    """Builds the network that the weights name, and loads them.

    A `config` may add attention, which the weights lack. Its gates then start neutral.
    """
    import torch

    tensors = weights.tensors()
    no_fit = ModelError(f"{weights.path} does not fit the network that it names")
    # A small file must not make us build a huge network.
    stored = sum(array.size for array in tensors.values())
    of_default = _min_parameters(ModelConfig(weights.config.architecture))
    if _min_parameters(weights.config) > max(stored, of_default):
        raise no_fit
    try:
        with torch.random.fork_rng([]):  # loading must not disturb the caller's random numbers
            network = build_network(config or weights.config)
        untrained = network.state_dict() if config else {}
        gates = {name: tensor for name, tensor in untrained.items() if ".attend." in name}
        network.load_state_dict(gates | {name: torch.tensor(x) for name, x in tensors.items()})
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise no_fit from error
    return network


@lru_cache(8)
def sensor_for(weights: Weights) -> Sensor:
    """Returns the sensor of the operator that the weights were trained for."""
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
    """The sensor of a model whose operator is part of the format. It reads no weights."""
    return resolve(model.sensor)({}, model.operator)


def find_sensor(model: ModelChoice, ratio: Fraction | None = None) -> Sensor:
    """Returns the sensor of a model, or of weights."""
    if is_model(model) and find_model(model).operator:
        return _format_sensor(find_model(model))
    return sensor_for(find_weights(model, ratio))


def format_model(header: Header) -> str | None:
    """Names the model that sensed a page, if its operator is part of the format."""
    return next((name for name, model in MODELS.items() if model.operator == header.operator), None)


def takes_any_operator(model: ModelChoice) -> bool:
    """Says whether `model` is the general decoder, and not trained for one operator."""
    return (model if is_model(model) else find_weights(model).config.architecture) == GENERAL_MODEL


def identify(
    header: Header, model: ModelChoice | None, matrix: "Matrix | str | None"
) -> tuple[Sensor, Weights | str]:
    """Returns the sensor that a page names, and its decoder: weights, or the name of a method.

    `model` and `matrix` are what the user gave, if anything.
    """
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
    """Returns the decoder for weights, or for the name of a method."""
    if decoder in SOLVERS:
        return resolve(SOLVERS[str(decoder)])(options)
    from ccs_cli.decoders.estimator import NetworkEstimator

    weights = find_weights(GENERAL_MODEL if decoder == GENERAL_METHOD else decoder)
    network = load_network(weights)
    if not options.best:
        return NetworkEstimator(network, options)
    if not network.passes:  # only the general decoder has passes
        raise ModelError("--best needs the general decoder, which --method general selects")
    return resolve("decoders.best:Best")(network, options)


def own_ratio(weights: Weights) -> Fraction | None:
    """Returns the one ratio at which the weights sense, or None if they take any."""
    if weights.config.divisor:
        return Fraction(1, weights.config.divisor)
    return sensor_for(weights).own_ratio
