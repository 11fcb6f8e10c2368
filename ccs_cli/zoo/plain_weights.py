"""A plain state dict as weights. It names neither its network nor its ratio, so both are found by what it fits."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ccs_cli.codec.table import PAPER_DIVISORS, Factory, built_in_names, find_model, model_names
from ccs_cli.decoders.tensors import Tensors
from ccs_cli.decoders.weights import HeldWeights, ModelConfig, Weights, operator_digest
from ccs_cli.errors import ModelError
from ccs_cli.exchange.state_dicts import read_state_dict
from ccs_cli.limits import Shape
from ccs_cli.operators.ratio import parse_ratio
from ccs_cli.zoo.authors import adopt_checkpoint, is_checkpoint
from ccs_cli.zoo.custom import CustomNetwork, check_factory

# The ratios that papers report. A factory is tried at these, unless the user names another.
_USUAL_RATIOS = (
    *(Fraction(1, divisor) for divisor in PAPER_DIVISORS),
    *(Fraction(percent, 100) for percent in (10, 1, 4, 5, 20, 30, 40)),
)


class _Candidate(NamedTuple):
    """A registered network at one ratio."""

    name: str
    factory: Factory
    ratio: Fraction
    real_ratio: Fraction  # after the factory has rounded to whole rows
    shapes: dict[str, Shape]


def _build(name: str, factory: Factory, ratio: Fraction) -> _Candidate:
    with torch.random.fork_rng([]):
        network = CustomNetwork(name, factory, ratio)
    shapes = {key: tuple(tensor.shape) for key, tensor in network.module.state_dict().items()}
    return _Candidate(name, factory, ratio, Fraction(network.rows, network.stride**2), shapes)


def _candidates(factories: dict[str, Factory], ratio: str) -> Iterator[_Candidate]:
    for name, factory in factories.items():
        if ratio:
            yield _build(name, factory, parse_ratio(ratio))
            continue
        for usual in _USUAL_RATIOS:
            with suppress(Exception):  # research code refuses a ratio in any way: a KeyError, an assert, a missing file
                yield _build(name, factory, usual)


def _unwrapped(state: Tensors, shapes: dict[str, Shape]) -> Tensors:
    """Without what a wrapper put before every name, as torch.compile and Lightning do."""
    while (
        state.keys().isdisjoint(shapes)
        and len({name.partition(".")[0] for name in state}) == 1
        and all("." in name for name in state)
    ):
        state = {name.partition(".")[2]: tensor for name, tensor in state.items()}
    return state


def _misfits(state: Tensors, candidate: _Candidate) -> list[str]:
    """Each way in which the tensors are not the candidate's."""
    shapes = candidate.shapes
    state = _unwrapped(state, shapes)
    resized = [name for name in shapes if name in state and state[name].shape != shapes[name]]
    return [
        *(f"the file has no {name}" for name in shapes if name not in state),
        *(f"the network has no {name}" for name in state if name not in shapes),
        *(f"{name} is {[*state[name].shape]} in the file, not {[*shapes[name]]}" for name in resized),
    ]


def _choose(path: Path, state: Tensors, candidates: list[_Candidate]) -> _Candidate:
    """Ratios that round to the same rows are one network, which takes the name of the nearest."""
    fitting = [candidate for candidate in candidates if not _misfits(state, candidate)]
    if not fitting:
        nearest = min(candidates, key=lambda candidate: len(_misfits(state, candidate)))
        hint = f"; if its ratio is an unusual one, write {path}:{nearest.name}@RATIO" * (len(candidates) > 1)
        raise ModelError(f"{path} does not fit {nearest.name} at {nearest.ratio}: {_misfits(state, nearest)[0]}{hint}")
    fitting.sort(key=lambda candidate: abs(candidate.ratio - candidate.real_ratio))
    best = fitting[0]
    for other in fitting:
        if (other.name, other.real_ratio) != (best.name, best.real_ratio):
            choices = " or ".join(f"{path}:{each.name}@{each.ratio}" for each in (best, other))
            raise ModelError(f"{path} fits several networks; say which, as in {choices}")
    return best


def _adopt(path: Path, state: Tensors, factories: dict[str, Factory], ratio: str) -> tuple[ModelConfig, Tensors]:
    if not factories:
        raise ModelError(f"{path} is not a checkpoint of MR-CCSNet, and no network of yours is registered to load it")
    candidates = list(_candidates(factories, ratio))
    if not candidates:
        raise ModelError(f"{' or '.join(factories)} builds at no usual ratio; write {path}:NAME@RATIO")
    chosen = _choose(path, state, candidates)
    check_factory(chosen.name, chosen.factory, chosen.ratio)
    tensors = {}
    for name, tensor in _unwrapped(state, chosen.shapes).items():
        if np.isnan(tensor).any():  # an infinity may be meant, as in a mask for attention
            raise ModelError(f"{path} is damaged: {name} holds NaN")
        tensors[f"module.{name}"] = tensor.astype(np.float32 if tensor.dtype.kind == "f" else tensor.dtype)
    return ModelConfig(chosen.name, 1 / chosen.ratio), tensors


def _factories(name: str) -> dict[str, Factory]:
    """That of the network named, or else those of all the user's networks that load."""
    if name in built_in_names():
        raise ModelError(f"{name} is built in; after a file's colon goes the name of a network that you registered")
    found = {name: find_model(name).factory} if name else {}
    for each in () if name else model_names():
        with suppress(ModelError):  # a broken package is no cause here
            found[each] = find_model(each).factory
    return {each: factory for each, factory in found.items() if factory}


@lru_cache(8)
def _open(path: Path, modified: int, factories: tuple[tuple[str, Factory], ...], named: bool, ratio: str) -> Weights:
    """`modified` keeps the cache fresh."""
    state = read_state_dict(path)
    theirs = is_checkpoint(state) and not named
    config, tensors = adopt_checkpoint(path, state) if theirs else _adopt(path, state, dict(factories), ratio)
    return HeldWeights(path, config, operator_digest(tensors), {}, modified, tensors)


def open_state_dict(path: Path, network: str = "") -> Weights:
    """One of the MR-CCSNet authors' files, or of a registered network. `network` is NAME, NAME@RATIO or empty."""
    name, _, ratio = network.partition("@")
    return _open(path, path.stat().st_mtime_ns, tuple(_factories(name).items()), bool(name), ratio)
