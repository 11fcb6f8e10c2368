"""The MR-CCSNet authors' checkpoints: bare state dicts, in torch's own formats, under their own names."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from ccs_cli.decoders.published import DEPTH, SHAPES, SHORT_BLOCK_DIVISORS, WIDTH, MRCCSNet
from ccs_cli.decoders.tensors import Tensors
from ccs_cli.decoders.weights import HeldWeights, ModelConfig, Weights, operator_digest
from ccs_cli.errors import ModelError
from ccs_cli.exchange.state_dicts import read_state_dict

# Their short block joins (own features, fused features) at its two coarser scales; ours always the reverse.
_JOINED_IN_REVERSE = (".merge.0.weight", ".merge.1.weight")


def _block_layers(divisor: int) -> dict[str, str]:
    """Our name for each layer of a block -> theirs. They number a block's convolutions in the order of use."""
    levels, _ = SHAPES[divisor]
    in_order = [f"compact.{level}" for level in range(levels)]
    in_order += [f"{part}.{scale}" for scale in range(levels + 1) for part in ("fuse", "merge")]
    if divisor in SHORT_BLOCK_DIVISORS:
        in_order.remove("fuse.0")
    layers = {ours: f"conv{number}.0" for number, ours in enumerate(in_order, 1)}
    for scale in range(levels + 1):
        layers[f"spread.{scale}"] = f"mix{scale + 1}.0"
        layers[f"extract.{scale}"] = f"mix{scale + 1}.{3 if scale else 2}"  # a pixel shuffle comes before all but one
    return layers


def _layers(divisor: int) -> dict[str, str]:
    """Our name for each layer of the network -> theirs."""
    levels, _ = SHAPES[divisor]
    layers = {"sensing.lift": "csm.0", "sensing.mix": f"csm.{levels + 1}"}
    layers |= {f"sensing.levels.{level}": f"csm.{level + 1}.conv.0" for level in range(levels)}
    layers |= {"initial": "initial", "head": "conv1", "tail": "conv2"}
    for ours, theirs in _block_layers(divisor).items():
        layers |= {f"blocks.{block}.{ours}": f"res{block + 1}.{theirs}" for block in range(DEPTH)}
    return layers


def _divisor(path: Path, state: Tensors) -> int:
    """From the shape of the expansion, since a file can be renamed."""
    for divisor, (levels, rows) in SHAPES.items():
        if "initial.weight" in state and state["initial.weight"].shape == (4**levels, rows, 1, 1):
            return divisor
    raise ModelError(f"{path} is not a checkpoint of MR-CCSNet, the one kind of torch file that ccs reads")


@lru_cache(2)
def _read(path: Path, modified: int) -> tuple[ModelConfig, Tensors]:
    """The network's config, and its tensors under our names. `modified` keeps the cache fresh."""
    state = read_state_dict(path)
    divisor = _divisor(path, state)
    config = ModelConfig("mrccsnet", divisor, as_released=True, studio_range=True)
    with torch.device("meta"):
        blanks = MRCCSNet(config).state_dict()
    layers, tensors = _layers(divisor), {}
    for name, blank in blanks.items():
        layer, _, kind = name.rpartition(".")
        theirs = f"{layers[layer]}.{kind}"
        tensor = state.pop(theirs, None)
        if tensor is None or tensor.shape != blank.shape:
            raise ModelError(f"{path} is not MR-CCSNet at 1/{divisor}: it has no {theirs} of {[*blank.shape]}")
        if tensor.dtype.kind != "f" or not np.isfinite(tensor).all():
            raise ModelError(f"{path} is damaged: {theirs} does not hold finite floats")
        tensors[name] = tensor.astype(np.float32)
        if divisor in SHORT_BLOCK_DIVISORS and name.endswith(_JOINED_IN_REVERSE):
            tensors[name] = np.roll(tensors[name], WIDTH, axis=1)
    if state:
        raise ModelError(f"{path} is not MR-CCSNet at 1/{divisor}, which has no {next(iter(state))}")
    return config, tensors


def open_checkpoint(path: Path) -> Weights:
    """One of their files, seen as one of ours."""
    modified = path.stat().st_mtime_ns
    config, tensors = _read(path, modified)
    return HeldWeights(path, config, operator_digest(tensors), {}, modified, tensors)
