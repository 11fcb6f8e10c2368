"""Finding weights: by name, by path, or by the digest of their sensing operator."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import Path

from ccs_cli.container.page import Page
from ccs_cli.errors import FormatError, ModelError
from ccs_cli.models.base import Rate, Sensed, Sensor
from ccs_cli.models.table import find_model, is_model, model_names
from ccs_cli.models.weights import Weights, bundled_folder

ModelChoice = str | Path | Weights


@cache
def bundled() -> dict[str, Weights]:
    """By file name. Every released operator stays here, so that old files always find their decoder."""
    return {path.stem: Weights.open(path) for path in sorted(bundled_folder().glob("*.safetensors"))}


def find_weights(model: ModelChoice, ratio: Fraction | None = None) -> Weights:
    """`model` is the name of a model or of bundled weights, or a path."""
    if isinstance(model, Weights):
        return model
    if isinstance(model, str) and is_model(model):
        if fitting := [each for each in find_model(model).shipped() if not ratio or ratio * each.config.divisor >= 1]:
            return min(fitting, key=lambda weights: weights.config.divisor) if ratio else fitting[0]
        name = find_model(model).bundled_name(ratio)
        if name not in bundled():
            if name != model:  # as in mrccsnet-32: `train` takes only that ratio, not those that round down to it
                ratio = Fraction(1, int(name.removeprefix(f"{model}-")))
            at_ratio = f" --ratio {ratio}" if ratio else ""
            raise ModelError(
                f"no {name} weights are bundled; make them with: ccs train --data bsds400 "
                f"--model {model}{at_ratio} --minutes 60 --out {name}.safetensors"
            )
        return bundled()[name]
    if Path(model).is_file():
        return Weights.open(Path(model))
    if isinstance(model, str) and model in bundled():
        return bundled()[model]
    raise ModelError(f"'{model}' is neither a weights file nor one of {', '.join(model_names())}")


def _known_weights(name: object) -> Iterator[Weights]:
    """Of one model, or of all if `name` is None. Other packages are asked last, since that is slow."""
    yield from (weights for weights in bundled().values() if name in (None, weights.config.architecture))
    for each in model_names():
        if name in (None, each):
            with suppress(ModelError, OSError) if name is None else nullcontext():  # a broken package is no cause here
                yield from find_model(each).shipped()


def weights_for(operator: str, model: ModelChoice | None = None) -> Weights:
    """Weights that can decode a file sensed with `operator`."""
    candidates = _known_weights(model) if model is None or is_model(model) else [find_weights(model)]
    for weights in candidates:
        if weights.operator == operator:
            return weights
    subject = "no bundled model has" if model is None else f"{getattr(model, 'path', model)} does not have"
    raise ModelError(f"{subject} this file's sensing operator ({operator}); give the weights that made it with --model")


@lru_cache(8)
def sensor_for(weights: Weights) -> Sensor:
    return weights.model.sensor(weights)


def trim_any(pages: Sequence[Page], rate: Rate) -> Sensed:
    """Only chosen measurements need their model for this, so files made with a user's own weights need none."""
    header = pages[0].header
    known = [weights for weights in bundled().values() if weights.operator == header.operator]
    if header.selection or (known and known[0].model.sensing != "fixed"):
        sensor = sensor_for(weights_for(header.operator))
        if not all(sensor.fits(page.header) for page in pages):
            raise FormatError("the header's rows or grid do not fit its sensing operator")
        return sensor.trim(pages, rate)
    from ccs_cli.models.fixed.trim import trim_pages

    return trim_pages(pages, rate)
