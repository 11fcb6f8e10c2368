import json
import shutil
from fractions import Fraction

import numpy as np
import pytest
import safetensors.numpy
from conftest import ROOT

from ccs_cli import Decoder, encode
from ccs_cli.codec import models
from ccs_cli.codec.models import bundled, find_weights
from ccs_cli.decoders.tensors import read_record, read_tensors, sum_of, write_tensors
from ccs_cli.decoders.weights import ModelConfig, Weights, write_weights
from ccs_cli.errors import ModelError
from ccs_cli.training.settings import choose_model

SOURCE = ROOT / "weights/csnet-16.safetensors"


def zero(path, start, count):
    data = bytearray(path.read_bytes())
    start %= len(data)
    data[start : start + count] = bytes(count)
    path.write_bytes(data)


def without_checksum(path, **config):
    """As release 0.1.0 wrote them."""
    record = {name: value for name, value in read_record(SOURCE).items() if name != "sha256"}
    record["config"] |= config
    safetensors.numpy.save_file(read_tensors(SOURCE), path, {"ccs": json.dumps(record)})
    return path


def test_every_bundled_file_carries_its_checksum():
    for each in bundled().values():
        assert read_record(each.path)["sha256"] == sum_of(safetensors.numpy.load_file(each.path))


@pytest.mark.parametrize(("start", "count"), [(-100_000, 100_000), (-4, 4), (-300_000, 4096)])
def test_damage_is_noticed_in_new_and_in_bundled_files(tmp_path, start, count):
    source = find_weights("csnet")
    write_weights(tmp_path / "new", source.config, source.tensors(), {})
    shutil.copy(SOURCE, tmp_path)
    for path in (tmp_path / "new", tmp_path / SOURCE.name):
        operator = Weights.open(path).tensors("sensing.")
        zero(path, start, count)
        with pytest.raises(ModelError, match="checksum"):
            models.load_network(Weights.open(path))
        np.testing.assert_equal(Weights.open(path).tensors("sensing."), operator)


@pytest.mark.parametrize("count", [512, 100_000])
def test_an_old_file_opens_unless_it_ends_in_zeros(tmp_path, count):
    path = without_checksum(tmp_path / "old")
    models.load_network(Weights.open(path))
    zero(path, -count, count)
    with pytest.raises(ModelError, match="ends in zeros"):
        models.load_network(Weights.open(path))


def test_a_damaged_checkpoint_is_noticed(tmp_path):
    write_tensors(tmp_path / "a", {"x": np.ones(100, np.float32)}, {})
    zero(tmp_path / "a", -50, 4)
    with pytest.raises(ModelError, match="checksum"):
        read_tensors(tmp_path / "a")


@pytest.mark.parametrize(
    "config",
    [
        {"blocks": 10**6},
        {"blocks": "6"},
        {"widths": [48, 10**5, 128]},
        {"blocks": 64, "widths": [1024] * 3},
        {"divisor": "1/0"},
        {"reuse": []},
        {"unheard_of": 1},
    ],
)
def test_an_impossible_network_is_refused_before_it_is_built(tmp_path, monkeypatch, config):
    monkeypatch.setattr(models, "build_network", lambda config: pytest.fail("it was built"))
    with pytest.raises(ModelError, match="network"):
        models.load_network(Weights.open(without_checksum(tmp_path / "huge", **config)))


def test_a_config_returns_from_its_record():
    config = ModelConfig("csnet", Fraction(10, 3), studio_range=True)
    assert ModelConfig.from_record(json.loads(json.dumps(config.to_record()))) == config


def test_storage_spares_integers_and_numbers_beyond_float16(tmp_path):
    tensors = {
        "order": np.arange(2**40, 2**40 + 5000),
        "large": np.linspace(0, 1e6, 5000, dtype=np.float32),
    }
    write_weights(tmp_path / "w", ModelConfig("multirate"), tensors, {})
    np.testing.assert_equal(Weights.open(tmp_path / "w").tensors(), tensors)


def test_the_name_that_info_prints_is_a_model_everywhere(ccs_here, small):
    encode(small[:32, :32], model="csnet").save("a.ccs")
    name = json.loads(ccs_here("info", "a.ccs", "--json").out)["model"]
    assert name == "csnet-16"
    ccs_here("encode", "photo.png", "--model", name)
    ccs_here("decode", "photo.ccs", "--model", name, "--initial")
    assert (
        name
        in ccs_here("bench", "--dataset", ".", "--model", name, "--ratio", "1/16", "--json").out
    )
    assert Decoder(name, initial=True).decode("a.ccs").shape == (32, 32, 3)
    assert choose_model(name, None, None, {})[0] == ModelConfig("csnet", 16)
