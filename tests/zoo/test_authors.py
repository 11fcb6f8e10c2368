"""The authors' checkpoints. Random tensors under their names stand in for the real files."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from serving import serving

from ccs_cli import CcsError, Decoder, benchmark, encode
from ccs_cli.bench import protocols
from ccs_cli.codec.models import build_network, load_network, open_weights
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.images import datasets
from ccs_cli.zoo import authors

# For each divisor: the levels, the rows, and the output channels of those of a block's
# convolutions that do not halve the size.
NETWORKS = {
    2: (1, 2, [64, 256, 64, 64]),
    4: (2, 4, [256, 64, 256, 64, 64]),
    8: (2, 2, [256, 64, 256, 64, 64]),
    16: (3, 4, [64, 256] * 3 + [64, 64]),
    32: (3, 2, [64, 256] * 3 + [64, 64]),
    64: (4, 4, [64, 256] * 4 + [64, 64]),
}
POOL = torch.randn(400_000, generator=torch.Generator().manual_seed(0))


def shapes(divisor):
    levels, rows, outputs = NETWORKS[divisor]
    linear = {
        "csm.0": [32, 1, 3, 3],
        f"csm.{levels + 1}": [rows, 32, 1, 1],
        "initial": [4**levels, rows, 1, 1],
    }
    linear |= {f"csm.{level + 1}.conv.0": [32, 32, 3, 3] for level in range(levels)}
    convolutions = [[64, 64, 3, 3]] * levels + [[count, 128, 3, 3] for count in outputs]
    block = {f"conv{number}.0": shape for number, shape in enumerate(convolutions, 1)}
    for scale in range(levels + 1):
        block[f"mix{scale + 1}.0"] = [4**scale, rows, 1, 1]
        block[f"mix{scale + 1}.{3 if scale else 2}"] = [64, 1, 3, 3]
    biased = {"conv1": [64, 1, 3, 3], "conv2": [1, 64, 3, 3]}
    biased |= {
        f"res{number}.{name}": shape for number in range(1, 9) for name, shape in block.items()
    }
    weights = {f"{name}.weight": shape for name, shape in (linear | biased).items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in biased.items()}


def random_state(divisor):
    """Weights that keep the signal's size and leave no ReLU dead.

    They are overlapping views of one pool, which keeps the files small.
    """
    state, scaled = {}, {}
    for offset, (name, shape) in enumerate(shapes(divisor).items()):
        fan_in = int(np.prod(shape[1:]))
        key = "bias" if len(shape) == 1 else fan_in
        if key not in scaled:
            scaled[key] = POOL.abs() * 0.3 + 0.1 if len(shape) == 1 else POOL * (1 / fan_in) ** 0.5
        state[name] = scaled[key][7 * offset :][: int(np.prod(shape))].view(shape)
        if ".mix" in name and name.endswith(".0.bias"):
            state[name] = state[name] + 3
    return state


def their_network(state, divisor, x):
    """The wiring of model/mrccsnet.py in fze0012/MR-CCSNet, on its own names."""
    levels = NETWORKS[divisor][0]

    def conv(name, *inputs, stride=1):
        weight = state[f"{name}.weight"]
        return F.conv2d(
            torch.cat(inputs, 1), weight, state.get(f"{name}.bias"), stride, weight.shape[-1] // 2
        )

    def block(prefix, x):
        numbers = iter(range(1, 15))

        def step(*inputs, stride=1):
            out = conv(f"{prefix}.conv{next(numbers)}.0", *inputs, stride=stride).relu()
            return F.pixel_shuffle(out, 2) if out.shape[1] == 256 else out

        def mix(scale):
            spread = F.pixel_shuffle(conv(f"{prefix}.mix{scale + 1}.0", y).relu(), 2**scale)
            return conv(f"{prefix}.mix{scale + 1}.{3 if scale else 2}", spread).relu()

        skips = [x]
        for _ in range(levels):
            skips.append(step(skips[-1], stride=2))
        if divisor in (4, 8):
            middle = step(step(skips[2], mix(0)), mix(1))
            return step(step(step(skips[1], middle), mix(2)), x)
        x = skips[-1]
        for scale, skip in enumerate(reversed(skips)):
            x = step(step(x, mix(scale)), skip)
        return x

    y = conv("csm.0", x)
    for level in range(levels):
        y = conv(f"csm.{level + 1}.conv.0", y, stride=2) + F.avg_pool2d(y, 2)
    y = conv(f"csm.{levels + 1}", y)
    initial = F.pixel_shuffle(conv("initial", y), 2**levels)
    features = conv("conv1", initial).relu()
    for number in range(1, 9):
        features = block(f"res{number}", features)
    return initial + conv("conv2", features)


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Saves as from a GPU."""
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")

    def write(content, name="mrccsnet.pth", zipped=False):
        torch.save(content, tmp_path / name, _use_new_zipfile_serialization=zipped)
        assert b"cuda:0" in (tmp_path / name).read_bytes()
        return tmp_path / name

    return write


def test_the_names_and_shapes_are_those_of_the_real_files():
    listing = Path(os.environ.get("CCS_DATA_DIR", "data")).parent / "authors-checkpoints.json"
    if not listing.exists():
        pytest.skip("needs authors-checkpoints.json beside $CCS_DATA_DIR")
    for divisor in NETWORKS:
        first_block = {
            name: shape for name, shape in shapes(divisor).items() if not "res2" <= name < "res9"
        }
        assert first_block == json.loads(listing.read_text())[f"mrccsnet_{1 / divisor}.pth"]


@pytest.mark.parametrize("divisor", NETWORKS)
def test_each_ratio_loads_as_they_wire_it_and_every_tensor_counts(divisor, save):
    state = random_state(divisor)
    network = load_network(open_weights(save(state, zipped=divisor > 8)))
    x = torch.rand(1, 1, 16, 16, generator=torch.Generator().manual_seed(1))
    result = network(network.sensing(x), low_precision=True)[1]
    torch.testing.assert_close(result, their_network(state, divisor, x), atol=1e-4, rtol=0)

    result.square().sum().backward()
    assert len(list(network.parameters())) == len(state)
    assert [name for name, tensor in network.named_parameters() if not tensor.grad.any()] == []


def test_their_older_format_needs_no_torch_load(save, monkeypatch):
    """From torch 2.16 on, it reads that format only by running the pickle."""
    monkeypatch.delattr(torch, "load")
    assert open_weights(save(random_state(2))).config.divisor == 2


def test_their_networks_always_see_studio_range_luma(save, tmp_path, photo, monkeypatch):
    state, rgb = random_state(4), photo[100:132, 300:332]
    path = save({"state_dict": {f"module.{name}": tensor for name, tensor in state.items()}})

    def theirs(studio):
        return (
            255
            * their_network(state, 4, torch.tensor(studio / 255).float()[None, None])[0, 0].numpy()
        )

    grey = rgb[..., 1]
    (decoded,) = Decoder(path, device="cpu", consistent=False).levels(
        encode(grey, model=path, plain=True)
    )
    assert decoded == pytest.approx((theirs(16 + grey / 255 * 219) - 16) * 255 / 219, abs=0.05)

    # The protocol hands over studio range itself.
    # The folder stands for its one file, at that file's ratio.
    monkeypatch.setattr(protocols, "_PAPER_SIZE", (32, 32))
    Image.fromarray(rgb).save(tmp_path / "image.png")
    (row,) = benchmark([str(tmp_path)], [str(tmp_path)], protocol="paper", device="cpu")
    studio = rgb / 255 @ [65.481, 128.553, 24.966] + 16
    assert row["psnr"] == pytest.approx(
        10 * np.log10(255**2 / np.mean((theirs(studio) - studio) ** 2)), abs=1e-3
    )
    assert (row["target"], row["sensing"]) == ("1/4", "fixed")
    assert row["parameters"] == sum(tensor.numel() for tensor in state.values())


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_bad_file_gets_one_line_and_runs_no_code(zipped, save, tmp_path):
    state = random_state(2)
    bad = {
        "runs no pickled code": state | {"hook": MakesAFolder(tmp_path / "made")},
        "holds no state dict": [state["conv1.bias"]],
        "not a checkpoint of MR-CCSNet": {"layer.weight": state["conv1.bias"]},
        r"no conv2.bias of \[1\]": state | {"conv2.bias": torch.zeros(2)},
        "which has no res9": state | {"res9.conv1.0.bias": torch.zeros(64)},
        "finite": state | {"conv2.bias": torch.tensor([torch.nan])},
    }
    for index, (message, content) in enumerate(bad.items()):
        with pytest.raises(CcsError, match=message):
            open_weights(save(content, f"{index}.pth", zipped))
    assert not (tmp_path / "made").exists()

    data = save(state, zipped=zipped).read_bytes()
    half = len(data) // 2
    damaged = {"cut": data[:half], "zeroed": data[:half].ljust(len(data), b"\0")}
    if zipped:  # the older format has no checksum
        damaged["flipped"] = data[:half] + bytes([data[half] ^ 1]) + data[half + 1 :]
    for name, content in damaged.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(CcsError, match="is damaged"):
            open_weights(tmp_path / name)


@pytest.mark.parametrize("divisor", [4, 8])
def test_weights_trained_by_ccs_keep_their_coarsest_fusion(divisor):
    record = {"architecture": "mrccsnet", "divisor": divisor, "widths": [48, 96, 128]}
    with torch.device("meta"):
        state = build_network(ModelConfig.from_record(record)).state_dict()
    assert state["blocks.0.fuse.0.weight"].shape == (64, 128, 3, 3)


def test_the_method_fetches_their_files_once_and_checks_them(save, ccs_here, tmp_path, monkeypatch):
    remote = "trained_model/mrccsnet_0.25.pth"
    folder = f"site/{authors._SOURCE['github']}/{authors._SOURCE['commit']}"
    Path(folder, remote).parent.mkdir(parents=True)
    served = save(random_state(4), f"{folder}/{remote}")
    Image.open("photo.png").crop((0, 0, 32, 32)).save("photo.png")
    command = "bench", "--dataset", ".", "--method", "mrccsnet-authors", "--json"
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with serving(tmp_path, monkeypatch):
        monkeypatch.setitem(
            authors._SOURCE, "git_blob_sha1", {remote: authors._SOURCE["git_blob_sha1"][remote]}
        )
        assert "fails its checksum" in ccs_here(*command, status=1).err and not list(
            tmp_path.glob("cache/*/*")
        )
        authors._SOURCE["git_blob_sha1"][remote] = datasets._git_blob_sha1(served.read_bytes())
        (row,) = json.loads(ccs_here(*command).out)
        assert (row["target"], row["sensing"], row["absent"]) == ("1/4", "fixed", None)
        served.unlink()
        (cached,) = authors.fetch_checkpoints(print)

        monkeypatch.setenv("CCS_DATA_DIR", str(Path("cache").rename("data")))
        (local,) = authors.fetch_checkpoints(print)
        assert local == Path("data/mrccsnet-authors", cached.name)
        local.write_bytes(b"mine")
        assert (
            "is not the file at" in ccs_here(*command, status=1).err
            and local.read_bytes() == b"mine"
        )
