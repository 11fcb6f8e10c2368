"""A plain state dict as weights.

Such a file names neither its network nor its ratio. We find both by building each of the user's
networks at the usual ratios, and seeing which has the file's names and shapes.
"""

from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ccs_cli.decoders.tensors import Tensors
from ccs_cli.decoders.weights import HeldWeights, ModelConfig, Weights, operator_digest
from ccs_cli.errors import CcsError, ModelError
from ccs_cli.exchange.state_dicts import read_state_dict
from ccs_cli.limits import Shape
from ccs_cli.operators.ratio import parse_ratio
from ccs_cli.zoo.authors import adopt_checkpoint, is_checkpoint
from ccs_cli.zoo.custom import CustomNetwork, Factory, check_factory
from ccs_cli.zoo.published import SHAPES

# The ratios that papers report. A factory is tried at these, unless the user names another.
_USUAL_RATIOS = (
    *(Fraction(1, divisor) for divisor in reversed(SHAPES)),
    *(Fraction(percent, 100) for percent in (10, 1, 4, 5, 20, 30, 40)),
)


class _Candidate(NamedTuple):
    """A user's network at one ratio."""

    name: str
    factory: Factory
    ratio: Fraction
    real_ratio: Fraction  # after the factory has rounded to whole rows
    shapes: dict[str, Shape]  # of the tensors in its state dict


def _build(name: str, factory: Factory, ratio: Fraction) -> _Candidate:
    with torch.random.fork_rng([]):
        network = CustomNetwork(name, factory, ratio)
    shapes = {key: tuple(tensor.shape) for key, tensor in network.module.state_dict().items()}
    return _Candidate(name, factory, ratio, Fraction(network.rows, network.stride**2), shapes)


def _at_usual_ratios(name: str, factory: Factory) -> Iterator[_Candidate]:
    """Yields the network at each usual ratio that it takes. If it takes none, raises the reason."""
    errors = []
    for ratio in _USUAL_RATIOS:
        try:
            yield _build(name, factory, ratio)
        except Exception as error:  # research code refuses a ratio in any way, even by an assert
            errors.append(error)
    if len(errors) == len(_USUAL_RATIOS):
        # A ModelError is about a module that was built, so it says more than a refused ratio.
        raise next((error for error in errors if isinstance(error, ModelError)), errors[0])


def _candidates(factories: dict[str, Factory], ratio: str) -> tuple[list[_Candidate], list[str]]:
    """Builds each network at the ratio, or at the usual ones. Also says why any did not build."""
    stated = parse_ratio(ratio) if ratio else None
    candidates: list[_Candidate] = []
    reasons = []
    for name, factory in factories.items():
        try:
            built = [_build(name, factory, stated)] if stated else _at_usual_ratios(name, factory)
            candidates += built
        except CcsError as error:
            reasons.append(str(error))
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            reasons.append(f"building {name} raises {type(error).__name__}: {first_line}")
    return candidates, reasons


def _unwrapped(state: Tensors, shapes: dict[str, Shape]) -> Tensors:
    """Strips what a wrapper put before every name, as torch.compile and Lightning do."""
    while (
        state.keys().isdisjoint(shapes)
        and len({name.partition(".")[0] for name in state}) == 1
        and all("." in name for name in state)
    ):
        state = {name.partition(".")[2]: tensor for name, tensor in state.items()}
    return state


def _differences(state: Tensors, candidate: _Candidate) -> list[str]:
    """Describes each way in which the file's tensors are not the candidate's."""
    wanted = candidate.shapes
    found = {name: tensor.shape for name, tensor in _unwrapped(state, wanted).items()}
    resized = [name for name in wanted if name in found and found[name] != wanted[name]]
    return [
        *(f"the file has no {name}" for name in wanted if name not in found),
        *(f"the network has no {name}" for name in found if name not in wanted),
        *(f"{name} is {[*found[name]]} in the file, not {[*wanted[name]]}" for name in resized),
    ]


def _choose(path: Path, state: Tensors, factories: dict[str, Factory], ratio: str) -> _Candidate:
    """Finds the one network that the tensors fit, or raises a message that says why none does."""
    candidates, reasons = _candidates(factories, ratio)
    fitting = [candidate for candidate in candidates if not _differences(state, candidate)]
    if not fitting:
        if nearest := min(candidates, key=lambda c: len(_differences(state, c)), default=None):
            difference = _differences(state, nearest)[0]
            reasons.append(f"{path} does not fit {nearest.name} at {nearest.ratio}: {difference}")
        if not ratio:
            name = nearest.name if nearest else next(iter(factories))
            reasons.append(f"if its ratio is an unusual one, write {path}:{name}@RATIO")
        raise ModelError("; ".join(reasons))
    # Ratios that round to the same rows are one network, which takes the nearest of them.
    best, *others = sorted(fitting, key=lambda each: abs(each.ratio - each.real_ratio))
    for other in others:
        if (other.name, other.real_ratio) != (best.name, best.real_ratio):
            choices = " or ".join(f"{path}:{each.name}@{each.ratio}" for each in (best, other))
            raise ModelError(f"{path} fits several networks; say which, as in {choices}")
    return best


def _adopt(
    path: Path, state: Tensors, factories: dict[str, Factory], ratio: str
) -> tuple[ModelConfig, Tensors]:
    """Returns the config of the user's network that fits, and the tensors under our names."""
    if not factories:
        raise ModelError(
            f"{path} is not a checkpoint of MR-CCSNet, "
            "and no network of yours is registered to load it"
        )
    chosen = _choose(path, state, factories, ratio)
    check_factory(chosen.name, chosen.factory, chosen.ratio)
    tensors = {}
    for name, tensor in _unwrapped(state, chosen.shapes).items():
        if np.isnan(tensor).any():  # an infinity may be meant, as in a mask for attention
            raise ModelError(f"{path} is damaged: {name} holds NaN")
        is_float = tensor.dtype.kind == "f"
        tensors[f"module.{name}"] = tensor.astype(np.float32 if is_float else tensor.dtype)
    return ModelConfig(chosen.name, 1 / chosen.ratio), tensors


@lru_cache(8)
def open_state_dict(
    path: Path, modified: int, factories: tuple[tuple[str, Factory], ...], network: str
) -> Weights:
    """Opens one of the MR-CCSNet authors' files, or a state dict of one of the named `factories`.

    `network` is what the user said of it: NAME, NAME@RATIO or nothing. `modified` is the file's
    time, so that the cache notices a new file.
    """
    name, _, ratio = network.partition("@")
    state = read_state_dict(path)
    if is_checkpoint(state) and not name:
        config, tensors = adopt_checkpoint(path, state)
    else:
        config, tensors = _adopt(path, state, dict(factories), ratio)
    return HeldWeights(path, config, operator_digest(tensors), {}, modified, tensors)
