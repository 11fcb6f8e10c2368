"""The decoder that learns from the picture."""

import numpy as np
import pytest
import scipy.sparse
import torch
from conftest import psnr
from PIL import Image, ImageDraw, ImageFont

import ccs_cli
from ccs_cli.decoders import best as best_decoder
from ccs_cli.decoders import teaching
from ccs_cli.decoders.low_rank import low_rank_filter


@pytest.fixture(autouse=True)
def short_lessons(monkeypatch):
    monkeypatch.setattr(teaching, "CROPS_PER_ROUND", 1)
    monkeypatch.setattr(best_decoder, "MAX_ROUNDS", 2)


def page(side):
    """Lines of text in which a few letters come again and again."""
    image = Image.new("L", (side, side), 235)
    for line, top in enumerate(range(0, side, 12)):
        words = ("banana nab " * 9)[line % 5 :]
        ImageDraw.Draw(image).text((1, top), words, 20, font=ImageFont.load_default(11))
    return np.asarray(image)


def test_text_gains_and_the_guarantee_holds():
    text = page(64)
    encoded = ccs_cli.encode(text, 0.3, matrix="gsm", plain=True)
    shares = []
    decoder = ccs_cli.Decoder(best=True)
    (levels,) = decoder.levels(encoded)
    assert psnr(levels.clip(0, 255), text) > psnr(ccs_cli.decode(encoded), text) + 1
    decoder.batch([ccs_cli.encode(text[:32, :32], 0.5, matrix="gsm")], shares.append)
    assert shares == sorted(shares) and 0 < shares[0] < shares[-1] == 1
    patterns = ccs_cli.export_patterns(matrix="gsm", ratio=0.3, shape=text.shape)["patterns"]
    assert np.abs((patterns * (levels - text)).sum((1, 2)) / 64).max() < 0.1


def test_it_is_repeatable_and_changes_nothing_else():
    text = np.dstack([page(48)[:32]] * 3) - np.uint8([0, 5, 15])
    encoded = ccs_cli.encode(text, 0.25, model="global")
    usual = ccs_cli.decode(encoded)
    pictures = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        pictures.append(ccs_cli.decode(encoded, best=True))
        assert torch.equal(state, torch.get_rng_state())
    assert np.array_equal(*pictures)
    assert not np.array_equal(pictures[0], usual)
    assert psnr(pictures[0], text) > psnr(usual, text)
    assert np.array_equal(ccs_cli.decode(encoded), usual)


def test_it_takes_noisy_readings_of_blocks():
    text, random = page(36)[:24] / 255, np.random.default_rng(0)
    phi = random.normal(size=(72, 144))
    y = phi @ text.reshape(2, 12, 3, 12).transpose(1, 3, 0, 2).reshape(144, 6)
    encoded = ccs_cli.import_measurements(
        y + random.normal(0, 0.2, y.shape), phi, (24, 36), noise=0.2
    )
    usual, best = (ccs_cli.decode(encoded, matrix=phi, best=best) for best in (False, True))
    assert psnr(best, text, 1) > psnr(usual, text, 1)


@pytest.mark.parametrize("model", ["multirate", "adaptive"])
def test_it_takes_the_operators_of_other_models(model):
    """The rows of `multirate` are not orthogonal, and `adaptive` leaves some out in each cell."""
    text = page(64)
    encoded = ccs_cli.encode(text, 0.3, model=model, plain=True)
    usual, best = (ccs_cli.decode(encoded, method="general", best=best) for best in (False, True))
    assert psnr(best, text) > psnr(usual, text) + 0.2


def test_it_takes_an_operator_that_is_too_large_for_a_matrix():
    text = page(64)
    phi = scipy.sparse.random_array((2100, text.size), density=0.004, rng=0, format="csr")
    phi.data -= 0.5
    usual, best = (
        ccs_cli.reconstruct(phi @ text.ravel(), phi, text.shape, noise=0, best=best)
        for best in (False, True)
    )
    assert psnr(best, text) > psnr(usual, text) + 3


@pytest.mark.parametrize("options", [[], ["--model", "multirate"]])
def test_another_decoder_s_file_needs_method_general(ccs_here, options):
    ccs_here("encode", "photo.png", *options)
    (line,) = ccs_here("decode", "photo.ccs", "--best", status=1).err.splitlines()
    assert "general decoder" in line


@pytest.mark.parametrize("shape", [(8, 8), (9, 30), (40, 700)])
def test_the_filter_covers_every_pixel_and_removes_noise_from_a_weave(shape):
    down, across = np.indices(shape)
    weave = torch.tensor(40 * np.sin(down) * np.cos(across * np.pi / 3), dtype=torch.float32)
    noisy = weave + 5 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    filtered = low_rank_filter(noisy, best_decoder.GROUPING, 5.0, regrouping=1)(noisy)
    assert filtered.isfinite().all()
    assert (filtered - weave).std() < (0.5 if min(shape) > 16 else 1.02) * (noisy - weave).std()


def test_the_filter_leaves_an_exact_pattern_as_it_is_at_any_threshold():
    text = torch.tensor(page(64) - 127.5, dtype=torch.float32)
    assert (
        low_rank_filter(text, best_decoder.GROUPING, 1e-4, regrouping=0)(text) - text
    ).abs().max() < 2
