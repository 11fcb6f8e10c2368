"""What release 0.2.0 wrote must open and resume for ever.

The archive holds one run of a tiny `adaptive` network on `photos/`, in float32. `stopped.*` is its checkpoint and log
after two steps of four; `finished.*` is the weights after all four, in 8 bits and in shards. The chroma decoder, whose
size is fixed, started from zeros, so that the archive is small.
"""

import json
import shutil
from hashlib import sha256
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from conftest import ROOT, psnr
from PIL import Image

import ccs_cli
from ccs_cli.codec.models import build_network
from ccs_cli.decoders.tensors import read_tensors
from ccs_cli.decoders.weights import Weights
from ccs_cli.training import loop
from ccs_cli.training.optimiser import Optimiser
from ccs_cli.training.outputs import read_settings
from ccs_cli.training.settings import Settings, choose_model
from ccs_cli.training.trainer import Trainer

SAMPLE = Path(__file__).parent / "samples/run-of-0.2.0.zip"
# As 0.2.0 gives them.
ORDERS = {
    "adaptive": "31fafc0eb71f",
    "multirate": "c46b067cdf2c",
    "mrccsnet": "9f6c00f9abc9",
    "csnet": "ac824349f733",
    "rkccsnet": "4545e6395257",
}


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ZipFile(SAMPLE) as archive:
        archive.extractall()


def test_a_checkpoint_resumes_with_all_its_weights_and_moments(old_run, monkeypatch):
    monkeypatch.setattr(loop, "plot_log", lambda log, target: None)
    halfway, states, take_step = (
        read_tensors(Path("stopped.checkpoint.safetensors")),
        [],
        Trainer.__call__,
    )
    monkeypatch.setattr(
        Trainer, "__call__", lambda self, *at: states.append(self.state()) or take_step(self, *at)
    )
    ccs_cli.train(
        "photos",
        "stopped.safetensors",
        steps=4,
        batch_size=2,
        crop=32,
        storage="float32",
        resume=True,
    )
    np.testing.assert_equal(states[0], halfway)
    assert [
        json.loads(line)["step"] for line in Path("stopped.log.jsonl").read_text().splitlines()
    ] == [1, 2, 3, 4]


def test_weights_in_eight_bits_and_shards_decode(old_run, small):
    encoded = ccs_cli.encode(small, "1/4", model="finished.safetensors")
    decoded = ccs_cli.decode(encoded, "finished.safetensors")
    weights = Weights.open(Path("finished.safetensors"))
    assert (weights.config.widths, weights.training["step"]) == ((4, 4, 16), 4)
    assert psnr(decoded, small) > 44  # 0.2.0 gives 44.35


@pytest.mark.parametrize("name", ORDERS)
def test_parameters_keep_their_places_in_a_checkpoint(name):
    """A checkpoint joins the moments of a group with no names, so a new order would mix them up in silence."""
    config, _ = choose_model(name, None, None, {})
    with torch.device("meta"):
        network = build_network(config)
    optimiser = Optimiser(Settings("photos", config), network, False)
    names = {parameter: name for name, parameter in network.named_parameters()}
    groups = [group["params"] for group in optimiser.adam.param_groups] + [
        muon.parameters for muon in optimiser.muons
    ]
    order = [[names[parameter] for parameter in group] for group in groups]
    assert sha256(repr(order).encode()).hexdigest()[:12] == ORDERS[name]


def test_a_checkpoint_for_a_matrix_resumes_with_that_matrix_alone(tmp_path, monkeypatch, photo):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "plot_log", lambda log, target: None)
    monkeypatch.setattr(
        loop,
        "fingerprint",
        lambda paths: read_settings(Path("m.checkpoint.safetensors")).fingerprint,
    )
    Path("photos").mkdir()
    Image.fromarray(photo[:128, :128]).save("photos/a.png")
    shutil.copy(SAMPLE.with_name("matrix-0.2.0.checkpoint.safetensors"), "m.checkpoint.safetensors")
    matrix = np.load(ROOT / "formats/samples/own-matrix.npy")
    options = {"steps": 40, "crop": 32, "rate": 0.005, "resume": True}
    with pytest.raises(ccs_cli.CcsError, match="was made with init"):
        ccs_cli.train(
            "photos", "m.safetensors", matrix=ccs_cli.sensing_matrix(1 - matrix), **options
        )
    weights = ccs_cli.train(
        "photos", "m.safetensors", matrix=ccs_cli.sensing_matrix(matrix), **options
    )
    decoded = ccs_cli.decode(ROOT / "formats/samples/own-matrix-trained.ccs", weights)
    assert psnr(decoded, photo[60:108, 200:270, 1]) > 38.5
