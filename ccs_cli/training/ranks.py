"""Joining the other ranks of a torchrun job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as distributed

from ccs_cli.errors import OptionError
from ccs_cli.models.device import pick_device, usable_gpus


def _device_of_rank(choice: str) -> torch.device:
    device = pick_device(choice, int(os.environ.get("LOCAL_RANK", 0)))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cuda" and ranks > len(usable_gpus()):
        raise OptionError(
            f"{ranks} ranks need a GPU each, and this machine has {len(usable_gpus())} that torch can use"
        )
    if device.type == "mps" and distributed.is_torchelastic_launched():
        raise OptionError("ranks cannot share gradients on MPS; train without torchrun, or with --device cpu")
    return device


@contextmanager
def joined(device_choice: str) -> Iterator[tuple[torch.device, int]]:
    """This process's device and rank. Outside torchrun it is rank 0 of one. A group that is there already stays."""
    device = _device_of_rank(device_choice)
    joins = distributed.is_torchelastic_launched() and not distributed.is_initialized()
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if joins:
            has_nccl = device.type == "cuda" and distributed.is_nccl_available()  # Windows lacks it
            distributed.init_process_group("nccl" if has_nccl else "gloo")
        try:
            yield device, distributed.get_rank() if distributed.is_initialized() else 0
        finally:
            if joins:
                distributed.destroy_process_group()
