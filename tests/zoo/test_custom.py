import json
import subprocess
import sys
from fractions import Fraction
from functools import partial
from pathlib import Path

import contract
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import psnr
from PIL import Image
from torch import nn

import ccs_cli
from ccs_cli.codec import table
from ccs_cli.codec.models import load_network
from ccs_cli.decoders.weights import Weights
from ccs_cli.errors import CcsError, ModelError, OptionError
from ccs_cli.operators.dct import dct_rows


class Mine(nn.Module):
    """Good untrained, with habits of research code: batch norm, `view`, sensing under two names."""

    margin = 16

    def __init__(self, ratio, block=16):
        super().__init__()
        if ratio < Fraction(1, 100):
            raise ValueError("too few rows")
        self.block, rows = block, round(ratio * block**2)
        self.phi = self.sensing = nn.Conv2d(1, rows, block, block, bias=False)
        self.sensing.weight.data = 3 * torch.from_numpy(dct_rows(block)[:rows]).view(
            rows, 1, block, block
        )
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1)
        )

    def forward(self, y):
        x = F.conv_transpose2d(y, self.phi.weight, stride=self.block) / 9
        return x + 0.01 * self.features(x).view(len(x), -1)[:, : x[0].numel()].view(x.shape)


class Scrambled(Mine):
    """Its linear image is poor: each row also holds a high frequency, which its decoder ignores."""

    def __init__(self, ratio):
        super().__init__(ratio)
        self.register_buffer("clean", self.sensing.weight.data.clone())
        self.sensing.weight.data += 3 * torch.from_numpy(dct_rows(16)[-len(self.clean) :]).view(
            self.clean.shape
        )

    def forward(self, y):
        return F.conv_transpose2d(y, self.clean, stride=16) / 9


@pytest.fixture(autouse=True)
def own_table(monkeypatch):
    monkeypatch.setattr(table, "_registered", {})
    yield
    table._installed.cache_clear()


@pytest.fixture
def trained(ccs, monkeypatch):
    def train(factory, ratio="1/16", name="mine"):
        ccs_cli.register_model(name, factory)
        return ccs_cli.train(".", f"{name}.safetensors", model=name, ratio=ratio, **quick)

    quick = {"steps": 2, "crop": 64, "batch_size": 2, "rate": 1e-6, "device": "cpu"}
    monkeypatch.setattr("ccs_cli.training.loop.plot_log", lambda log, target: None)
    return train


def test_a_registered_model_keeps_the_contract(trained, photo, tmp_path):
    factory = partial(Mine)
    factory.weights = [trained(factory)]
    contract.keeps_the_contract("mine", photo, tmp_path)
    stored = Weights.open(factory.weights[0])
    assert (
        load_network(stored).sensing.weight.detach().numpy()
        == stored.tensors()["module.sensing.weight"]
    ).all()


@pytest.mark.parametrize(("block", "ratio"), [(16, 0.1), (33, 0.1), (8, 0.75)])
def test_any_block_and_ratio_round_trip(trained, small, block, ratio):
    weights, image = trained(partial(Mine, block=block), ratio), small[..., 1]
    data = ccs_cli.encode(image, ratio, model=weights).to_bytes()
    encoded = ccs_cli.load(data)
    assert encoded.ratio == pytest.approx(round(ratio * block**2) / block**2)
    for options in ({}, {"tile": 40}, {"initial": True}):
        assert psnr(ccs_cli.Decoder(weights, **options).decode(encoded), image) > 28
    (row,) = ccs_cli.benchmark(["."], [str(weights)], [ratio])
    assert row["psnr"] > 28 and row["sensing"] == "fixed"


def test_the_default_step_does_not_come_from_a_poor_linear_image(trained, small):
    weights, image = trained(Scrambled, "1/4"), small[..., 1]
    plain, rounded = (ccs_cli.encode(image, model=weights, plain=plain) for plain in (True, False))
    best = psnr(ccs_cli.decode(plain, weights), image)
    assert psnr(ccs_cli.Decoder(weights, initial=True).decode(plain), image) < best - 10
    assert best - 0.3 < psnr(ccs_cli.decode(rounded, weights), image) < best - 0.01


class Hidden(nn.Conv2d):
    def __init__(self):
        super().__init__(1, 16, 16, 16, bias=False)
        self.mask = torch.randn(16, 1, 1)

    def forward(self, x):
        return super().forward(x) * self.mask


def zero_bias():
    layer = nn.Conv2d(1, 16, 16, 16)
    nn.init.zeros_(layer.bias)
    return layer


@pytest.mark.parametrize(
    ("sensing", "message"),
    [
        (zero_bias, "not linear"),
        (lambda: nn.Sequential(nn.Conv2d(1, 16, 16, 16, bias=False), nn.ReLU()), "not linear"),
        (lambda: nn.Conv2d(1, 16, 112, 16, 48, bias=False), "32 px around"),
        (lambda: nn.Conv2d(1, 16, 12, 12, bias=False), "stride that divides"),
        (lambda: nn.Flatten(), "stride that divides"),
        (lambda: nn.Conv2d(1, 5, 2, 2, bias=False), "at most 1"),
        (lambda: nn.Conv2d(1, 16, 8, 8, bias=False), "shapes must be equal"),
        (lambda: nn.AvgPool2d(16), "parameter or a buffer"),
        (Hidden, "register_buffer"),
        (lambda: None, "module named sensing"),
    ],
)
def test_a_network_that_could_not_work_is_refused_before_it_trains(trained, sensing, message):
    def factory(ratio):
        module = Mine(ratio)
        module.sensing = sensing()
        return module

    with pytest.raises(ModelError, match=message):
        trained(factory)
    assert not list(Path().glob("mine.*"))


def test_names_and_ratios_are_checked(trained):
    with pytest.raises(OptionError, match="too few rows"):
        trained(Mine, "1/128")
    for name in ("multirate", "mine", "a/b", "a.b", "a,b", "all"):
        with pytest.raises(OptionError):
            ccs_cli.register_model(name, Scrambled)


def test_an_entry_point_works_in_every_command(ccs_here, tmp_path, monkeypatch, small):
    (tmp_path / "site/lab-1.dist-info").mkdir(parents=True)
    (tmp_path / "site/lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    (tmp_path / "site/lab-1.dist-info/entry_points.txt").write_text(
        "[ccs.models]\nbroken = no_such_module:Net\nlab = test_custom:Mine\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    table._installed.cache_clear()
    train = "train --data . --steps 1 --crop 32 --rate 1e-6 -o lab.safetensors --model".split()
    assert "does not load" in ccs_here(*train, "broken", status=1).err
    ccs_here(*train, "lab")
    Path("lab.curve.png").unlink()
    ccs_here("encode", "photo.png", "--model", "lab.safetensors")
    assert "--model" in ccs_here("decode", "photo.ccs", status=1).err
    ccs_here("compare", "photo.png", "--method", "lab.safetensors", "-o", "sheet.json")
    assert json.loads(Path("sheet.json").read_text())[0]["psnr"] > 25

    monkeypatch.setattr(Mine, "weights", [tmp_path / "lab.safetensors"], raising=False)
    (row,) = json.loads(
        ccs_here("bench", "--dataset", ".", "--method", "lab", "--ratio", "1/16", "--json").out
    )
    assert row["psnr"] > 25 and row["parameters"] == sum(
        map(torch.numel, Mine(1 / 16).parameters())
    )
    ccs_here("decode", "photo.ccs")
    assert psnr(np.asarray(Image.open("photo.decoded.png")), small) > 25

    monkeypatch.setattr(table, "_installed", table.cache(dict))
    with pytest.raises(CcsError, match="no model 'lab' is installed"):
        load_network(Weights.open(Path("lab.safetensors")))


NO_SCAN = """
from ccs_cli.codec import table
table._installed = None
from ccs_cli.cli.app import app
for arguments in ["--help"], ["encode", "photo.png"], ["decode", "photo.ccs", "--initial"]:
    app(arguments, standalone_mode=False)
"""


def test_built_in_models_need_no_scan_of_the_packages(ccs):
    subprocess.run([sys.executable, "-c", NO_SCAN], check=True, capture_output=True, timeout=100)
    assert Path("photo.decoded.png").exists()
