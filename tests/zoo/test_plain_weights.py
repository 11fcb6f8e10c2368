import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import ccs_cli
from ccs_cli.codec import table
from ccs_cli.codec.models import find_weights, load_network


class Lab(nn.Module):
    block = 8

    def __init__(self, ratio, bias=False):
        super().__init__()
        rows = max(round(ratio * 64), 1)
        self.sensing = nn.Conv2d(1, rows, 8, stride=8, bias=bias)
        self.expand = nn.Sequential(nn.Conv2d(rows, 64, 1), nn.BatchNorm2d(64))

    def forward(self, y):
        return F.pixel_shuffle(self.expand(y), 8)


class Biased(Lab):
    def __init__(self, ratio):
        super().__init__(ratio, bias=True)


@pytest.fixture(autouse=True)
def registered(monkeypatch, tmp_path):
    monkeypatch.setattr(table, "_registered", {"lab": Lab})
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


SAVERS = {
    "plain": torch.save,
    "in a checkpoint": lambda state, path: torch.save(
        {"epoch": 3, "net": prefixed("module.", state)}, path
    ),
    "compiled in Lightning": lambda state, path: torch.save(
        {"state_dict": prefixed("net._orig_mod.", state)}, path
    ),
    "safetensors": safetensors.torch.save_file,
    **{
        f"older format, protocol {protocol}": lambda state, path, protocol=protocol: torch.save(
            state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=False
        )
        for protocol in range(1, 6)
    },
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_dict_loads_as_people_save_it(saver, dtype):
    network = Lab(0.25).to(dtype).eval()
    SAVERS[saver](network.state_dict(), "lab.pt")
    weights, y = find_weights("lab.pt"), torch.rand(1, 16, 2, 2)
    assert (weights.config.architecture, weights.config.divisor) == ("lab", 4)
    assert torch.equal(load_network(weights).eval()(y)[1], network.float()(y))


def test_it_serves_the_codec_and_bench_and_no_pickled_code_runs(ccs_here):
    class Hook:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    Path("nets").mkdir()
    for ratio in (0.1, 0.25):
        torch.save({"model": Lab(ratio).state_dict(), "hook": Hook()}, f"nets/{ratio}.pth")
    rows = json.loads(ccs_here("bench", "--dataset", ".", "--method", "nets", "--json").out)
    assert [(row["target"], row["absent"]) for row in rows] == [("1/10", None), ("1/4", None)]
    ccs_here("encode", "photo.png", "--model", "nets/0.25.pth:lab")
    ccs_here("decode", "photo.ccs", "--model", "nets/0.25.pth")
    assert Image.open("photo.decoded.png").size == (90, 75) and not Path("ran").exists()


def test_a_package_may_ship_state_dicts(monkeypatch, small):
    torch.save(Lab(0.25).state_dict(), "lab.pth")
    table._registered["twin"] = lambda ratio: Lab(ratio)
    monkeypatch.setattr(Lab, "weights", ["lab.pth"], raising=False)
    encoded = ccs_cli.encode(small, model="lab")
    assert np.array_equal(ccs_cli.decode(encoded), ccs_cli.decode(encoded, "lab.pth:twin"))


def test_the_user_says_what_cannot_be_found():
    torch.save(Lab(0.75).state_dict(), "odd.pth")
    with pytest.raises(
        ccs_cli.CcsError, match=r"is \[48, 1, 8, 8\] in the file.*odd.pth:lab@RATIO"
    ):
        find_weights("odd.pth")
    assert find_weights("odd.pth:lab@3/4").config.divisor == Fraction(4, 3)

    torch.save(Lab(0.25).state_dict(), "lab.pth")
    table._registered["twin"] = lambda ratio: Lab(ratio)
    with pytest.raises(ccs_cli.CcsError, match=r"lab.pth:lab@1/4 or lab.pth:twin@1/4"):
        find_weights("lab.pth")
    assert find_weights("lab.pth:twin").config.architecture == "twin"


@pytest.mark.parametrize(
    ("changes", "network", "message"),
    [
        ({"expand.0.bias": None}, "", "at 1/4: the file has no expand.0.bias"),
        ({"more": torch.ones(1)}, "", "the network has no more"),
        ({"expand.0.bias": torch.full([64], torch.nan)}, "", "holds NaN"),
        ({"sensing.bias": torch.ones(16)}, "", "not linear"),
        ({}, ":other", "no model 'other'"),
        ({}, ":csnet", "built in"),
        ({}, ":lab@much", "much"),
    ],
)
def test_a_wrong_state_dict_gets_one_line(ccs_here, changes, network, message):
    table._registered["biased"] = Biased
    state = Lab(0.25).state_dict() | changes
    torch.save({name: tensor for name, tensor in state.items() if tensor is not None}, "lab.pth")
    status = 2 if "@" in network else 1
    (line,) = ccs_here(
        "encode", "photo.png", "--model", f"lab.pth{network}", status=status
    ).err.splitlines()
    assert message in line


def without_sensing(ratio):
    return nn.Conv2d(1, 4, 8)


def picky_and_without_sensing(ratio):
    return without_sensing({Fraction(1, 4): 16}[ratio])


def with_a_huge_block(ratio):
    network = Lab(ratio)
    network.block = 10**6
    return network


def lacking_a_file(ratio):
    raise FileNotFoundError("phi.mat\nand a second line")


@pytest.mark.parametrize("network", ["", ":mine", ":mine@1/4"])
@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (without_sensing, "module named sensing"),
        (picky_and_without_sensing, "module named sensing"),
        (with_a_huge_block, "the block of mine must be"),
        (lacking_a_file, "FileNotFoundError: phi.mat"),
    ],
)
def test_a_network_that_cannot_be_built_gets_the_real_reason(factory, reason, network):
    ccs_cli.register_model("mine", factory)
    torch.save(without_sensing(0.25).state_dict(), "mine.pth")
    with pytest.raises(ccs_cli.CcsError, match=reason) as refusal:
        find_weights(f"mine.pth{network}")
    assert "\n" not in str(refusal.value)
