"""torch's private kernels are used where they work, and nothing depends on them."""

import os

import numpy as np
import pytest
import torch
from conftest import psnr
from PIL import Image

from ccs_cli import Decoder, encode
from ccs_cli.codec.models import load_reconstructor
from ccs_cli.decoders.mrb import layers
from ccs_cli.decoders.mrb.layers import EightBitConv
from ccs_cli.operators import arrays

CACHES = (
    load_reconstructor,
    layers.has_eight_bits,
    layers.has_fused_kernels,
    arrays.has_onednn_product,
)


@pytest.fixture
def afresh(monkeypatch):
    """Decodes with nothing cached. Returns the grey levels, and whether 8-bit kernels ran."""
    add_to, calls = EightBitConv.add_to, []
    monkeypatch.setattr(
        EightBitConv, "add_to", lambda *arguments: calls.append(True) or add_to(*arguments)
    )

    def run(encoded, bfloat16=False):
        for each in CACHES:
            each.cache_clear()
        layers.has_eight_bits()  # it tries the kernels, which must not count
        calls.clear()
        return Decoder(device="cpu", bfloat16=bfloat16).levels(encoded)[0], bool(calls)

    yield run
    for each in CACHES:
        each.cache_clear()


@pytest.mark.skipif(not layers.has_eight_bits(), reason="needs oneDNN's 8-bit kernels on x86")
@pytest.mark.parametrize(
    "options", [{}, {"ratio": "1/16"}, {"ratio": "1/2", "plain": True}], ids=str
)
def test_eight_bits_keep_the_quality(afresh, monkeypatch, small, options):
    encoded = encode(small, **options)
    quick, quick_used_them = afresh(encoded)
    monkeypatch.setattr(layers, "has_eight_bits", lambda: False)
    plain, plain_used_them = afresh(encoded)
    assert quick_used_them and not plain_used_them
    assert psnr(quick, small) == pytest.approx(psnr(plain, small), abs=0.05)


def refuse(*arguments):
    raise RuntimeError("could not create a primitive descriptor")


@pytest.mark.parametrize(
    ("owner", "name", "stand_in"),
    [
        (torch.backends.cpu, "get_cpu_capability", lambda: "SVE256"),
        (torch.ops, "onednn", object()),
        (EightBitConv, "modulated_silu", refuse),
        (EightBitConv, "modulated_silu", lambda self, x, gain, bias: x),
    ],
    ids=["another CPU", "no kernels", "failing kernels", "wrong kernels"],
)
def test_decoding_falls_back_to_floats(afresh, monkeypatch, small, owner, name, stand_in):
    encoded = encode(small[:32, :32])
    with monkeypatch.context() as patch:
        patch.setattr(layers, "has_eight_bits", lambda: False)
        expected, _ = afresh(encoded)
    monkeypatch.setattr(owner, name, stand_in)
    levels, used_eight_bits = afresh(encoded)
    assert not used_eight_bits
    np.testing.assert_allclose(levels, expected, atol=0.01)


@pytest.mark.parametrize(
    ("owner", "name", "stand_in"),
    [
        (torch.ops, "mkldnn", object()),
        (layers, "_fused_add", refuse),
        (layers, "_fused_silu", lambda layer, x, gain, bias: x),
        (arrays, "_onednn_product", lambda x, matrix: x @ matrix.T),
    ],
    ids=["no kernels", "failing kernels", "wrong kernels", "a wrong product"],
)
@pytest.mark.parametrize("model", ["adaptive", "multirate"])
def test_fused_kernels_can_be_done_without(
    afresh, monkeypatch, small, model, owner, name, stand_in
):
    monkeypatch.setattr(layers, "has_eight_bits", lambda: False)
    encoded = encode(small[:32, :32], "1/4", model=model)
    expected, _ = afresh(encoded)
    monkeypatch.setattr(owner, name, stand_in)
    np.testing.assert_allclose(afresh(encoded)[0], expected, atol=0.15)


def test_bfloat16_keeps_the_quality(small, monkeypatch):
    """It is emulated where the CPU lacks it."""
    image = small[:48, :48]
    encoded, decoder, scores = encode(image, "1/4", model="multirate"), Decoder(device="cpu"), []
    for low_precision in (False, True):
        monkeypatch.setattr(decoder.parts(encoded)[1], "low_precision", low_precision)
        scores.append(psnr(decoder.levels(encoded)[0], image))
    assert 0 < abs(scores[0] - scores[1]) < 0.02


def test_a_cpu_that_is_held_to_avx2_decodes(ccs, small):
    encode(small).save("photo.ccs")
    ccs("decode", "photo.ccs", env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    linear = Decoder(initial=True).decode("photo.ccs")
    assert psnr(Image.open("photo.decoded.png"), small) > max(psnr(linear, small) + 1, 36)
