"""The weights and checkpoints of earlier releases must open, decode and resume for ever.

All networks are tiny, and were trained on `photos/` in float32. Their chroma decoders, whose size
is fixed, started from zeros, so that the archives are small.

run-of-0.2.0.zip holds a run of `adaptive`. `stopped.*` is its checkpoint and log after two steps of
four, and `finished.*` its weights after all four, in 8 bits and in shards.

run-of-0.3.0.zip holds a run of `global`, and a run of `train --matrix` that starts from it. Each
has `stopped-NAME.*`, its checkpoint after 98 steps of 100, and `NAME.safetensors`, its weights.
`NAME.png` is what 0.3.0 decoded from `NAME.ccs`. For `adaptive`, it used `finished.safetensors`.
"""

import json
import shutil
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, psnr
from contract import assert_is_the_frozen_picture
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

SAMPLES = Path(__file__).parent / "samples"
# Digests of the order of parameters in a checkpoint, by the model and its `peak_filters`.
ORDERS = {
    ("adaptive", False): "31fafc0eb71f",
    ("multirate", False): "c46b067cdf2c",
    ("mrccsnet", False): "9f6c00f9abc9",
    ("csnet", False): "ac824349f733",
    ("rkccsnet", False): "4545e6395257",
    ("global", False): "774b36ac6c3b",
    ("matrix-general", False): "774b36ac6c3b",
    ("global", True): "169ca790e4b6",
}


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "plot_log", lambda log, target: None)
    for release in ("0.2.0", "0.3.0"):
        shutil.unpack_archive(SAMPLES / f"run-of-{release}.zip")


def assert_decodes_as_frozen(file, weights, picture):
    encoded = ccs_cli.load(file)
    decoded = ccs_cli.Decoder(weights).decode(encoded)
    linear = ccs_cli.Decoder(weights, initial=True).decode(encoded)
    assert_is_the_frozen_picture(decoded, linear, Image.open(picture))


def digest_by_name(trainer):
    """Of each parameter followed by its own moments, in the order of the parameters' names."""
    states = trainer.optimiser.adam.state.items()
    moments = {parameter: (state["exp_avg"], state["exp_avg_sq"]) for parameter, state in states}
    for muon in trainer.optimiser.muons:
        moments |= zip(muon.parameters, zip(muon.mean), strict=True)
    digest = sha256()
    for _, parameter in sorted(trainer.network.named_parameters()):
        for tensor in (parameter, *moments.get(parameter, ())):
            digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]


@pytest.mark.parametrize(
    ("name", "rate", "digest"),
    [("global", 0.004, "09fe827d0cf7"), ("matrix", 0.01, "24e1dd6a3565")],
)
def test_a_run_of_the_general_decoder_decodes_and_resumes(old_run, monkeypatch, name, rate, digest):
    assert_decodes_as_frozen(f"{name}.ccs", f"{name}.safetensors", f"{name}.png")

    digests, take_step = [], Trainer.__call__

    def watched_step(trainer, *position):
        digests.append(digest_by_name(trainer))
        return take_step(trainer, *position)

    monkeypatch.setattr(Trainer, "__call__", watched_step)
    matrix = ccs_cli.sensing_matrix("gaussian", "1/4", block=8) if name == "matrix" else None
    options = {"steps": 100, "crop": 32, "rate": rate, "matrix": matrix, "resume": True}
    weights = ccs_cli.train("photos", f"stopped-{name}.safetensors", **options)
    assert len(digests) == 2 and digests[0] == digest != digests[1]
    assert_decodes_as_frozen(f"{name}.ccs", weights, f"{name}.png")


def test_a_checkpoint_resumes_with_all_its_weights_and_moments(old_run, monkeypatch):
    halfway = read_tensors(Path("stopped.checkpoint.safetensors"))
    states, take_step = [], Trainer.__call__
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
    assert psnr(ccs_cli.decode(encoded, "finished.safetensors"), small) > 44  # 0.2.0 gives 44.35
    assert_decodes_as_frozen("adaptive.ccs", "finished.safetensors", "adaptive.png")
    weights = Weights.open(Path("finished.safetensors"))
    assert (weights.config.widths, weights.training["step"]) == ((4, 4, 16), 4)


def test_a_checkpoint_resumes_though_its_starting_weights_are_now_another_network(old_run):
    options = {"steps": 100, "crop": 32, "rate": 0.004, "init": "global", "resume": True}
    weights = ccs_cli.train("photos", "stopped-global.safetensors", **options)
    assert_decodes_as_frozen("global.ccs", weights, "global.png")


@pytest.mark.parametrize(("name", "peak_filters"), ORDERS)
def test_parameters_keep_their_places_in_a_checkpoint(name, peak_filters):
    """A checkpoint joins a group's moments with no names, so a new order would mix them up."""
    config, _ = choose_model(name, None, None, {})
    config = replace(config, peak_filters=peak_filters)
    with torch.device("meta"):
        network = build_network(config)
    optimiser = Optimiser(Settings("photos", config), network, False)
    names = {parameter: name for name, parameter in network.named_parameters()}
    groups = [group["params"] for group in optimiser.adam.param_groups] + [
        muon.parameters for muon in optimiser.muons
    ]
    order = [[names[parameter] for parameter in group] for group in groups]
    assert sha256(repr(order).encode()).hexdigest()[:12] == ORDERS[name, peak_filters]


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
    shutil.copy(SAMPLES / "matrix-0.2.0.checkpoint.safetensors", "m.checkpoint.safetensors")
    matrix = np.load(ROOT / "formats/samples/own-matrix.npy")
    options = {"steps": 40, "crop": 32, "rate": 0.005, "resume": True}
    with pytest.raises(ccs_cli.CcsError, match="was made with init"):
        ccs_cli.train(
            "photos", "m.safetensors", matrix=ccs_cli.sensing_matrix(1 - matrix), **options
        )
    weights = ccs_cli.train(
        "photos", "m.safetensors", matrix=ccs_cli.sensing_matrix(matrix), **options
    )
    picture = ROOT / "formats/samples/pictures/own-matrix-trained.decoded.png"
    assert_decodes_as_frozen(ROOT / "formats/samples/own-matrix-trained.ccs", weights, picture)
