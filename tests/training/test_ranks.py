from contextlib import nullcontext

import pytest
import torch
from torch import distributed

from ccs_cli.training import trainer


@pytest.mark.parametrize(
    ("device", "has_nccl", "backend"),
    [("cuda", True, "nccl"), ("cuda", False, "gloo"), ("cpu", True, "gloo")],
)
def test_ranks_ask_only_for_a_backend_that_torch_has(monkeypatch, device, has_nccl, backend):
    """The GPU, and Windows' lack of NCCL, are mocked."""
    asked = []
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "0")
    monkeypatch.setattr(trainer, "pick_device", lambda choice, index: torch.device(choice))
    monkeypatch.setattr(trainer, "usable_gpus", lambda: [0])
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(distributed, "init_process_group", asked.append)
    monkeypatch.setattr(distributed, "destroy_process_group", lambda: None)
    with trainer.process_group(device):
        assert asked == [backend]
