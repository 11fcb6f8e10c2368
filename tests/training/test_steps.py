from pathlib import Path

import pytest
import torch
from torch import nn

from ccs_cli.decoders.tensors import read_tensors
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.training.objectives.base import Objective, ObjectiveOptions
from ccs_cli.training.outputs import read_position
from ccs_cli.training.settings import Settings, choose_model
from ccs_cli.training.trainer import Trainer

# Written by release 0.1.0 after three steps of Toy. Its `next.` tensors are the weights after
# the fourth.
SAMPLE = Path(__file__).parent / "samples/version-1.checkpoint.safetensors"
SETTINGS = Settings("photos", ModelConfig("multirate"), steps=4)


class Toy(nn.Module):
    tuned = True

    def __init__(self):
        super().__init__()
        self.sensing = nn.Conv2d(2, 3, 2)
        self.decoder = nn.Sequential(nn.Conv2d(3, 16, 2), nn.Conv2d(16, 16, 1))

    def compilable(self):
        return [self]

    def forward(self, x):
        return self.decoder(self.sensing(x))


class ToyObjective(Objective):
    def forward(self, rgb):
        loss = self.network(torch.arange(72.0).view(1, 2, 6, 6).sin()).square().mean()
        return loss, loss.detach()

    score = forward


class NoCrops:
    pixels = torch.empty(0)

    def __call__(self, count, side):
        return torch.empty(count, side, side, 3)


def fourth_step(compile_blocks=False, notify=None):
    network = Toy().to(memory_format=torch.channels_last)
    trainer = Trainer(
        SETTINGS, ToyObjective(network, ObjectiveOptions()), NoCrops(), compile_blocks, notify
    )
    stored = read_tensors(SAMPLE)
    trainer.restore(stored)
    torch.testing.assert_close(
        trainer.state(), {name: stored[name] for name in stored if "next." not in name}
    )
    trainer.optimiser.schedule.fill_(1)
    trainer.step_on_device(1, SETTINGS.usual_side)
    for name, tensor in network.state_dict().items():
        torch.testing.assert_close(tensor.numpy(), stored[f"next.{name}"], rtol=0, atol=1e-6)
    return trainer


def test_a_version_1_checkpoint_goes_on_as_it_would_have():
    assert read_position(SAMPLE, SETTINGS).step == 3
    fourth_step()


def test_a_resumed_run_keeps_its_model_whatever_the_default():
    stored = ModelConfig("csnet", 4, blocks=3)
    assert choose_model(None, None, None, {}, stored) == (stored, None)
    assert (
        Settings.from_record({"data": "photos", "model": {"architecture": "multirate"}, "steps": 4})
        == SETTINGS
    )


@pytest.mark.parametrize("when", ["asked", "forward"])
def test_training_goes_on_when_compiling_fails(monkeypatch, when):
    def no_compiler(*arguments, **options):
        raise RuntimeError("no compiler\nand a long story")

    real = torch.compile
    broken = (
        no_compiler
        if when == "asked"
        else lambda function, **options: real(function, backend=no_compiler)
    )
    monkeypatch.setattr(torch, "compile", broken)
    notices = []
    trainer = fourth_step(True, notices.append)
    trainer.step_on_device(1, SETTINGS.usual_side)
    assert len(notices) == 1 and "without compiling" in notices[0] and "\n" not in notices[0]
