"""The MR-CCSNet authors' checkpoints: fetching them, and giving their tensors our names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ccs_cli.decoders.tensors import Tensors
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.errors import ModelError
from ccs_cli.images.datasets import download, local_copy
from ccs_cli.zoo.mrccsnet import SHORT_BLOCK_DIVISORS, MRCCSNet
from ccs_cli.zoo.published import DEPTH, SHAPES, WIDTH

NAME = "mrccsnet-authors"  # of the method in `bench`, and of the folder that holds the files
# Where the files are, with the checksum that git has for each.
_SOURCE: dict[str, Any] = {
    "github": "fze0012/MR-CCSNet",
    "commit": "f813e597065dbecc705663d2f65669d0eac29c8f",
    "git_blob_sha1": {
        "trained_model/mrccsnet_0.015625.pth": "e91920a0ae76d118a41f4630bc65c5c5b465b357",
        "trained_model/mrccsnet_0.03125.pth": "6822c399cc43d7a81650025dd26082281436b7a0",
        "trained_model/mrccsnet_0.0625.pth": "bfd04543efabacb4ce454fb00c058b039c7b28d9",
        "trained_model/mrccsnet_0.125.pth": "ae0b7eb38e2d0e77c6a02c4cba6169570b02355d",
        "trained_model/mrccsnet_0.25.pth": "147fecdfedc1f0a35f83faa50c6d2af8d985993b",
        "trained_model/mrccsnet_0.5.pth": "a6467618072be31b554dd810489e7babbe155786",
    },
}

# Our `merge` layers take the fused features first, and then those from the way down. In the
# authors' short blocks, these two layers take them in the other order.
_JOINED_IN_REVERSE = (".merge.0.weight", ".merge.1.weight")


def _block_layers(divisor: int) -> dict[str, str]:
    """Maps our name for each layer of an MRB to theirs, which counts layers in order of use."""
    levels, _ = SHAPES[divisor]
    in_order = [f"compact.{level}" for level in range(levels)]
    in_order += [f"{part}.{scale}" for scale in range(levels + 1) for part in ("fuse", "merge")]
    if divisor in SHORT_BLOCK_DIVISORS:
        in_order.remove("fuse.0")
    layers = {ours: f"conv{number}.0" for number, ours in enumerate(in_order, 1)}
    for scale in range(levels + 1):
        layers[f"spread.{scale}"] = f"mix{scale + 1}.0"
        # Their coarsest scale has no pixel shuffle, so the next layer comes one place earlier.
        layers[f"extract.{scale}"] = f"mix{scale + 1}.{3 if scale else 2}"
    return layers


def _layers(divisor: int) -> dict[str, str]:
    """Maps our name for each layer of the network to theirs."""
    levels, _ = SHAPES[divisor]
    layers = {"sensing.lift": "csm.0", "sensing.mix": f"csm.{levels + 1}"}
    layers |= {f"sensing.levels.{level}": f"csm.{level + 1}.conv.0" for level in range(levels)}
    layers |= {"initial": "initial", "head": "conv1", "tail": "conv2"}
    for ours, theirs in _block_layers(divisor).items():
        layers |= {f"blocks.{i}.{ours}": f"res{i + 1}.{theirs}" for i in range(DEPTH)}
    return layers


def is_checkpoint(state: Tensors) -> bool:
    """Says whether the tensors are named as in the authors' code."""
    return "csm.0.weight" in state


def _divisor(path: Path, state: Tensors) -> int:
    """Finds 1 / ratio from the shape of the initial reconstruction, as a file can be renamed."""
    for divisor, (levels, rows) in SHAPES.items():
        if "initial.weight" in state and state["initial.weight"].shape == (4**levels, rows, 1, 1):
            return divisor
    raise ModelError(f"{path} is not a checkpoint of MR-CCSNet at any of its six ratios")


def adopt_checkpoint(path: Path, state: Tensors) -> tuple[ModelConfig, Tensors]:
    """Checks one of their state dicts, and returns its config and its tensors under our names."""
    state = dict(state)
    divisor = _divisor(path, state)
    config = ModelConfig("mrccsnet", divisor, as_released=True, studio_range=True)
    with torch.device("meta"):
        blanks = MRCCSNet(config).state_dict()
    layers = _layers(divisor)
    refusal = f"{path} is not MR-CCSNet at 1/{divisor}"
    tensors = {}
    for name, blank in blanks.items():
        layer, _, kind = name.rpartition(".")
        theirs = f"{layers[layer]}.{kind}"
        tensor = state.pop(theirs, None)
        if tensor is None or tensor.shape != blank.shape:
            raise ModelError(f"{refusal}: it has no {theirs} of {[*blank.shape]}")
        if tensor.dtype.kind != "f" or not np.isfinite(tensor).all():
            raise ModelError(f"{path} is damaged: {theirs} does not hold finite floats")
        tensors[name] = tensor.astype(np.float32)
        if divisor in SHORT_BLOCK_DIVISORS and name.endswith(_JOINED_IN_REVERSE):
            tensors[name] = np.roll(tensors[name], WIDTH, axis=1)
    if state:
        raise ModelError(f"{refusal}, which has no {next(iter(state))}")
    return config, tensors


def fetch_checkpoints(progress: Callable[[float], None]) -> list[Path]:
    """Returns their six files, from $CCS_DATA_DIR or else from their repository.

    The files have no licence, so ccs cannot ship them.
    """
    return download(NAME, _SOURCE, progress, local_copy(NAME))
