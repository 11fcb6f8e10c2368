import argparse
import os
import sys
from contextlib import suppress
from fractions import Fraction
from io import BytesIO
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ccs_cli.errors import CcsError, LimitError, ModelError
from ccs_cli.exchange import state_dicts
from ccs_cli.exchange.state_dicts import read_state_dict

both_formats = pytest.mark.parametrize("zipped", [False, True], ids=["older", "zip"])
TYPES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
RAMP = torch.arange(-60.0, 60).view(4, 5, 6)
STATE = {"weight": RAMP, "bias": RAMP[1, 2]}


def saved(content, zipped, **options):
    torch.save(content, stream := BytesIO(), _use_new_zipfile_serialization=zipped, **options)
    return stream.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "a.pth"

    def from_bytes(data):
        path.write_bytes(data)
        return read_state_dict(path)

    return from_bytes


def assert_same(arrays, tensors):
    expected = {
        name: (x.float() if x.dtype == torch.bfloat16 else x).detach().numpy()
        for name, x in tensors.items()
    }
    assert list(arrays) == list(expected)
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, expected[name], strict=True)


@both_formats
@given(
    st.sampled_from(TYPES),
    st.permutations(range(3)),
    st.lists(st.slices(6), min_size=3, max_size=3),
)
def test_any_view_of_any_type_is_read_exactly(read, zipped, name, order, slices):
    whole = RAMP.abs().to(getattr(torch, name)).permute(order)
    part = whole[tuple(slice(each.start, each.stop, abs(each.step or 1)) for each in slices)]
    state = {
        "part": part,
        "whole": whole,
        "scalar": whole[1, 1, 1],
        "repeated": whole[0, 0].expand(3, -1),
    }
    assert_same(read(saved(state, zipped)), state)


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_checkpoints_as_training_scripts_save_them(read, zipped, protocol):
    network = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3))
    network.to(memory_format=torch.channels_last)
    state = network.state_dict()
    others = {
        "epoch": 3,
        "args": argparse.Namespace(ratio=Fraction(1, 4)),
        "best": np.float64(30),
        "log": np.ones(3),
    }
    others["optimiser"] = {
        "state": {0: {"exp_avg": RAMP}},
        "device": torch.device("cpu"),
        "seen": {1, 2},
    }
    parallel = {f"module.{name}": tensor for name, tensor in state.items()}
    for content in (
        state,
        parallel,
        others | {"net": state},
        {"ema": STATE, "state_dict": parallel},
    ):
        assert_same(read(saved(content, zipped, pickle_protocol=protocol)), state)
    parameters = dict(network.named_parameters())
    assert_same(read(saved(parameters, zipped, pickle_protocol=protocol)), parameters)


def test_an_archive_from_a_big_endian_machine(read):
    with ZipFile(BytesIO(saved(STATE, True))) as little, ZipFile(stream := BytesIO(), "w") as big:
        swapped = {"byteorder": b"big", "data/0": RAMP.numpy().astype(">f4").tobytes()}
        for name in little.namelist():
            big.writestr(name, swapped.get(name.partition("/")[2], little.read(name)))
    assert_same(read(stream.getvalue()), STATE)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@both_formats
def test_nothing_that_a_pickle_names_is_run_or_imported(read, zipped, tmp_path):
    hook = Calls(os.mkdir, str(tmp_path / "made"))
    assert_same(read(saved({"model": STATE, "hook": hook}, zipped)), STATE)
    assert not (tmp_path / "made").exists()
    if not zipped:
        read(saved({"model": STATE, "class": Fraction}, zipped).replace(b"fractions", b"tabnanny"))
        assert "tabnanny" not in sys.modules


@both_formats
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2), "no state dict"),
        (lambda: {"a": STATE, "b": STATE}, r"several state dicts \(a, b\)"),
        (lambda: {"a": RAMP.to_sparse()}, "plain tensors"),
        (lambda: {"a": RAMP.to("meta")}, "plain tensors"),
        (lambda: {"a": RAMP * 1j}, "plain tensors"),
        (lambda: {"a": torch.ones(1).expand(10**6, 10**6)}, "over the limit"),
    ],
)
def test_what_is_no_plain_state_dict_is_named(read, zipped, make, message):
    with pytest.raises(CcsError, match=message):
        read(saved(make(), zipped))


def test_sizes_that_a_file_claims_are_not_trusted(read, monkeypatch):
    data = saved({"a": torch.ones(77)}, False)
    view_past_the_end = data.replace(b"K\x4d\x85", b"K\x4e\x85")
    for damaged in (
        view_past_the_end,
        b"\x80\x02Nr\xff\xff\xff\x7f.",
        b"\x80\x04\x8e" + bytes(5) + b"\1\0\0.",
    ):
        with pytest.raises(ModelError, match="is damaged"):
            read(damaged)
    monkeypatch.setattr(state_dicts, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(LimitError, match="unpacks"):
        read(saved(STATE, True))


@both_formats
@given(st.floats(0, 0.99), st.integers(1, 255))
def test_damage_ends_in_our_own_error(read, zipped, share, bits):
    data = bytearray(saved(STATE, zipped))
    place = int(share * len(data))
    with pytest.raises(ModelError):
        read(data[:place])
    data[place] ^= bits
    with suppress(CcsError):
        arrays = read(data)
        if zipped:  # the older format has no checksum
            assert_same(arrays, STATE)
