import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, psnr
from PIL import Image

import ccs_cli
from ccs_cli.codec.models import find_weights
from ccs_cli.decoders.tensors import read_tensors, write_tensors
from ccs_cli.decoders.weights import ModelConfig, Weights, write_weights
from ccs_cli.errors import ModelError, OptionError
from ccs_cli.training import data, loop, trainer
from ccs_cli.training.data import PageReader, hold_back
from ccs_cli.training.objectives.base import ObjectiveOptions
from ccs_cli.training.outputs import plot_log
from ccs_cli.training.settings import Settings, choose_model
from ccs_cli.training.trainer import Trainer

CPU = torch.device("cpu")
TINY = Settings(
    "photos",
    ModelConfig("multirate", widths=(16, 16, 16), blocks=2),
    steps=6,
    batch_size=2,
    crop=32,
)


@pytest.fixture
def photos(tmp_path, photo, monkeypatch):
    monkeypatch.setattr(
        loop, "plot_log", lambda log, target: None
    )  # slow, and the command's test draws one
    monkeypatch.setattr(data, "_VALIDATION_SIDE", 32)
    (tmp_path / "photos").mkdir()
    for index, image in enumerate(
        [photo[:32, 100:148], photo[100:200, 200:300, 1], photo[200:, 300:], photo[:9, :20]]
    ):
        Image.fromarray(image).save(tmp_path / f"photos/{index}.png")
    return sorted((tmp_path / "photos").iterdir())


def run(settings, photos, name, **options):
    output = loop.Output(photos[0].parent.parent / f"{name}.safetensors", "float32")
    return loop.run(settings, photos, output, CPU, PageReader(), **options), output


def test_the_loss_falls(photos, monkeypatch):
    """Every step gets the same crops, so that a tiny network can gain much in a few steps."""
    monkeypatch.setattr(trainer, "seed_device", lambda device, seed: torch.manual_seed(0))
    figures = []
    settings = replace(TINY, steps=60, batch_size=3, rate=1e-2, freeze_sensing=True)
    run(settings, photos[2:3], "a", observer=lambda done, *these: figures.append(these))
    (first_loss, first_psnr), (last_loss, last_psnr) = figures[0], figures[-1]
    assert last_loss < first_loss / 2 and last_psnr > first_psnr + 6


def test_the_default_model_learns_in_a_few_steps(photos, monkeypatch):
    """At its real size. Every step gets the same crops, sensed in the same way."""
    # Seed 0 draws crops that are nearly flat, and leave little to learn.
    monkeypatch.setattr(trainer, "seed_device", lambda device, seed: torch.manual_seed(1))
    figures = []
    options = {"steps": 12, "batch_size": 2, "crop": 32, "rate": 1e-2, "device": "cpu"}
    ccs_cli.train(
        photos[0].parent,
        photos[0].parent / "w",
        **options,
        observer=lambda _, *both: figures.append(both),
    )
    (first_loss, first_psnr), (last_loss, last_psnr) = figures[0], figures[-1]
    assert last_loss < 0.8 * first_loss and last_psnr > first_psnr + 3


def test_a_published_network_learns_and_works_as_a_model(photos, small):
    settings = replace(TINY, model=ModelConfig("csnet", 8), steps=1, recipe="paper")

    def score(network):
        crops = torch.tensor(data.validation_crop(PageReader()(photos[0])))[None] / 255
        return settings.objective(network, ObjectiveOptions()).score(crops).item()

    before = score(run(settings, photos, "a")[0])
    network, output = run(replace(settings, steps=30), photos, "b")
    assert score(network) > before + 1
    encoded = ccs_cli.encode(small, "1/8", gray=True, model=output.weights)
    assert (
        encoded.ratio == 1 / 8 and ccs_cli.decode(encoded, output.weights).shape == small.shape[:2]
    )


@pytest.mark.parametrize(
    "model",
    [TINY.model, replace(TINY.model, architecture="adaptive"), ModelConfig("rkccsnet", 16)],
    ids=lambda model: model.architecture,
)
def test_a_resumed_run_equals_an_unbroken_one(photos, monkeypatch, model):
    monkeypatch.setattr(
        data, "POOL_PIXELS", 330_000
    )  # too small for the set, so the pool is refilled on the way
    monkeypatch.setattr(data, "_REFILL_STEPS", 2)
    settings = replace(TINY, model=model, steps=5)
    unbroken = run(settings, photos, "a")[1]
    stopped, output = run(settings, photos, "b", observer=lambda done, *_: done > 0.3)
    assert stopped is None and not output.weights.exists()
    with pytest.raises(OptionError, match="seed"):
        run(replace(settings, seed=1), photos, "b", resume=True)
    run(settings, photos, "b", resume=True)
    np.testing.assert_equal(read_tensors(output.checkpoint), read_tensors(unbroken.checkpoint))
    assert [json.loads(line)["step"] for line in output.log.read_text().splitlines()] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(photos, monkeypatch):
    step = Trainer.__call__
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(
        Trainer, "__call__", lambda self, n, done: [np.nan, 0] if n == 2 else step(self, n, done)
    )
    with pytest.raises(ModelError, match="not finite"):
        run(TINY, photos, "a")
    assert (
        read_tensors(photos[0].parent.parent / "a.checkpoint.safetensors")["optimiser.steps"] == 2
    )


RANK_SCRIPT = """
import torch
from pathlib import Path
from ccs_cli.training.trainer import process_group, rank
from test_training import TINY, loop
loop.plot_log = lambda log, target: None
with process_group("cpu") as device:
    paths = sorted(Path("photos").iterdir())
    network = loop.run(TINY, paths, loop.Output(Path("out.safetensors")), device, loop.PageReader())
    torch.save(network.state_dict(), f"rank{rank()}.pt")
"""


def test_two_ranks_stay_in_step_on_different_crops(photos, tmp_path, monkeypatch):
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join(map(str, (ROOT, ROOT / "tests", Path(__file__).parent)))
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run([*torchrun, "rank.py"], cwd=tmp_path, check=True, timeout=200)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    alone = run(TINY, photos, "alone")[0].state_dict()
    assert (alone["decoder.head.weight"] - first["decoder.head.weight"]).abs().max() > 1e-5


def test_the_command_survives_ctrl_c_and_frozen_sensing_keeps_the_digest(
    ccs_here, photos, small, monkeypatch
):
    monkeypatch.setattr(loop, "plot_log", plot_log)
    arguments = "train --data photos --out mine.safetensors --freeze-sensing --steps 8".split()
    arguments += "--batch-size 1 --crop 32 --shard-size 8M --attention".split()
    process = subprocess.Popen(
        [sys.executable, "-m", "ccs_cli", *arguments, "--model", "multirate"]
    )
    log = Path("mine.log.jsonl")
    while process.poll() is None and not (log.exists() and log.read_text()):
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    assert "--resume" in ccs_here(*arguments, status=1).err
    ccs_here(*arguments, "--resume")  # the model is the checkpoint's
    assert (
        max(path.stat().st_size for path in Path().glob("mine.*")) <= 8e6
        and Image.open("mine.curve.png").width
    )
    mine, default = Weights.open(Path("mine.safetensors")), find_weights("multirate")
    assert mine.operator == default.operator
    assert (mine.tensors()["decoder.head.weight"] != default.tensors()["decoder.head.weight"]).any()
    assert (
        psnr(ccs_cli.decode(ccs_cli.encode(small, model="multirate"), "mine.safetensors"), small)
        > 25
    )


def test_validation_images_are_held_back():
    for count in (1, 2, 30, 400):
        training, held = hold_back(range(count))
        assert (
            sorted(training + held) == list(range(count)) and training and bool(held) == (count > 1)
        )


def test_the_paper_recipe_is_the_papers():
    settings = Settings(
        "bsds400", choose_model("mrccsnet", "1/4", None, {})[0], "paper"
    ).with_length(400)
    assert (settings.steps, settings.batch_shape(7), settings.model.divisor) == (20000, (4, 96), 4)
    assert [settings.schedule(0, epoch / 200) for epoch in (0, 59, 60, 95, 199)] == [
        1,
        1,
        0.25,
        0.25**2,
        0.25**5,
    ]


def test_a_test_set_is_refused_before_it_is_fetched(tmp_path, monkeypatch):
    monkeypatch.delattr("ccs_cli.training.loop.dataset_images")
    with pytest.raises(OptionError, match="test set"):
        ccs_cli.train("Set11", tmp_path / "w")


def test_shards_replace_their_predecessors_and_notice_damage(tmp_path):
    path = tmp_path / "a[1].safetensors"
    for value in (1, 2):
        write_tensors(path, {"x": np.full(1000, value, np.float32)}, {}, shard_size=1500)
    assert (read_tensors(path)["x"] == 2).all() and len(list(tmp_path.iterdir())) == 4
    next(tmp_path.glob("*.part1")).write_bytes(b"damaged")
    with pytest.raises(ModelError, match="shard"):
        read_tensors(path)


def test_eight_bit_storage_spares_the_operator(tmp_path):
    tensors = dict(
        zip(
            ("kernel", "decoder.w"),
            np.random.default_rng(0).standard_normal((2, 64, 500), np.float32),
            strict=True,
        )
    )
    write_weights(tmp_path / "w", ModelConfig("multirate"), tensors, {}, "int8")
    stored = Weights.open(tmp_path / "w").tensors()
    assert (stored["kernel"] == tensors["kernel"]).all()
    assert 0 < np.abs(stored["decoder.w"] - tensors["decoder.w"]).max() < 0.03
