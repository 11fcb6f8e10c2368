import ctypes

import numpy as np
import pytest
import torch
from torch.backends import cudnn
from torch.overrides import TorchFunctionMode

from ccs_cli import Decoder, encode
from ccs_cli.codec.models import load_reconstructor
from ccs_cli.decoders.device import cudnn_settings, device_name, has_bfloat16, pick_device
from ccs_cli.errors import CcsError, OptionError
from ccs_cli.training.trainer import process_group

WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "compute_120"]


@pytest.fixture
def machine(monkeypatch):
    def has(*capabilities, mps=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: WHEEL)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)

    return has


@pytest.mark.parametrize(
    ("gpus", "picked"),
    [
        ([(6, 1)], "cpu"),
        ([(7, 0)], "cpu"),
        ([(11, 0)], "cpu"),
        ([(7, 5)], "cuda:0"),
        ([(6, 1), (8, 9)], "cuda:1"),
        ([(10, 3)], "cuda:0"),
        ([(13, 0)], "cuda:0"),
    ],
)
def test_auto_skips_gpus_for_which_torch_has_no_kernels(machine, gpus, picked):
    machine(*gpus)
    assert str(pick_device()) == picked
    if picked == "cpu":
        with pytest.raises(CcsError, match="no kernels"):
            pick_device("cuda")


def test_auto_takes_apples_gpu(machine):
    machine(mps=True)
    device = pick_device()
    assert device.type == "mps" and "Apple" in device_name(device) and not has_bfloat16(device)
    assert pick_device("cpu").type == "cpu"
    machine()
    with pytest.raises(CcsError, match="no MPS"):
        pick_device("mps")


def test_more_ranks_than_gpus_are_refused(machine, monkeypatch):
    machine((9, 0), (6, 1), (9, 0))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(OptionError, match=r"3 ranks.* has 2"), process_group("auto"):
        pass


def tf32_state():
    try:
        old = cudnn.allow_tf32
    except RuntimeError:
        old = "mixed"
    return old, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.benchmark


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("switch", [torch.backends, cudnn.conv], ids=["all", "conv"])
def test_tf32_is_set_and_restored_whichever_switch_the_caller_uses(small, switch, precision):
    try:
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "none"
        switch.fp32_precision = precision
        before = tf32_state()
        for tf32, name in [(False, "ieee"), (True, "tf32")]:
            with cudnn_settings(torch.device("cuda"), tf32, benchmark=True):
                assert tf32_state() == (tf32, name, name, True)
            assert tf32_state() == before
        encoded = encode(small[:32, :32, 1], model="csnet")
        assert Decoder(device="cpu").decode(encoded).shape == (32, 32)
    finally:
        torch.backends.fp32_precision, cudnn.allow_tf32 = "none", True


class EmulatedTf32(TorchFunctionMode):
    """Multiplies as a GPU does: with 10 bits of each factor, where the caller has allowed that."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        is_product = any(name in str(function) for name in ("matmul", "_linear_pointwise"))
        if is_product and torch.backends.cuda.matmul.fp32_precision == "tf32":
            factors = [(x.view(torch.int32) >> 13 << 13).view(x.dtype) for x in arguments[:2]]
            arguments = *factors, *arguments[2:]
        return function(*arguments, **(options or {}))


MATMUL_SWITCHES = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


def matmul_state():
    try:
        old = torch.get_float32_matmul_precision()
    except RuntimeError:
        old = "mixed"
    return old, *(switch.fp32_precision for switch in MATMUL_SWITCHES)


@pytest.fixture
def default_precision_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in (torch.backends, *MATMUL_SWITCHES):
        switch.fp32_precision = "none"


LOWERINGS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "fp32_precision": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
}


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_an_exact_file_stays_exact_whatever_precision_the_program_has_set(
    default_precision_afterwards, lowering
):
    image = np.random.default_rng(0).integers(0, 1 << 16, (32, 32), dtype=np.uint16)
    encoded, decoder = encode(image, 1, plain=True), Decoder(device="cpu")
    np.testing.assert_array_equal(decoder.decode(encoded), image)
    LOWERINGS[lowering]()
    before = matmul_state()
    with EmulatedTf32():
        assert torch.full((1, 1), 1.0001) @ torch.ones(1, 1) == 1
        np.testing.assert_array_equal(decoder.decode(encoded), image)
    assert matmul_state() == before


def test_switches_that_followed_the_general_one_still_do(default_precision_afterwards, small):
    for switch in MATMUL_SWITCHES:
        switch.fp32_precision = "none"
    torch.backends.fp32_precision = "tf32"
    Decoder(device="cpu").decode(encode(small[:16, :16]))
    assert [switch.fp32_precision for switch in MATMUL_SWITCHES] == ["tf32", "tf32"]
    torch.backends.fp32_precision = "ieee"
    assert [switch.fp32_precision for switch in MATMUL_SWITCHES] == ["ieee", "ieee"]


def test_the_programs_autocast_does_not_reach_the_decoder(small):
    encoded, decoder = encode(small[:32, :32]), Decoder(device="cpu")
    expected = decoder.decode(encoded)
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_array_equal(decoder.decode(encoded), expected)


def test_decoding_leaves_the_allocator_and_the_random_numbers_alone(small, monkeypatch):
    load_reconstructor.cache_clear()
    encoded, before = encode(small[:32, :32], model="csnet"), torch.get_rng_state()
    monkeypatch.setattr(ctypes, "CDLL", lambda name: pytest.fail("it reached for libc"))
    Decoder(device="cpu").decode(encoded)
    assert torch.equal(torch.get_rng_state(), before)
