import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from conftest import ROOT, both_models, psnr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ccs_cli
from ccs_cli import Decoder, decode, encode, load
from ccs_cli.bench.codec import decoder_cost
from ccs_cli.codec.models import bundled, find_weights
from ccs_cli.errors import FormatError, LimitError, ModelError, OptionError
from ccs_cli.operators.ratio import parse_ratio, share_rows


@pytest.mark.parametrize(
    "text", ["0.0625", "1/16", "6.25%", " 6.25 % ", ".0625", "625e-4", 0.0625, Fraction(1, 16)]
)
def test_ways_to_write_a_ratio(text):
    assert parse_ratio(text) == Fraction(1, 16)


@given(st.text("0123456789./%e-nai ", max_size=12))
def test_any_text_is_a_valid_ratio_or_a_usage_error(text):
    try:
        assert Fraction(1, 256) <= parse_ratio(text) <= 1
    except OptionError as error:
        assert "ratio" in str(error)


def test_rows_round_down_and_never_shrink_as_the_ratio_grows():
    shares = np.array([share_rows(parse_ratio(total / 768), 3) for total in range(3, 385)])
    assert shares.sum(1).tolist() == list(range(3, 385))
    assert shares.min() == 1 and shares.max() == 128 and (np.diff(shares, axis=0) >= 0).all()
    assert share_rows(Fraction(1, 10), 1) == (25,)


@pytest.mark.parametrize("shape", [(1, 1), (1, 1, 3), (1, 40), (33, 2, 3), (16, 16), (17, 31, 3)])
@both_models
def test_any_size_round_trips(photo, model, shape):
    image = photo[100 : 100 + shape[0], 300 : 300 + shape[1], slice(3) if len(shape) == 3 else 1]
    decoded = decode(encode(image, "1/2", model=model).to_bytes())
    assert decoded.shape == shape and decoded.dtype == np.uint8 and psnr(decoded, image) > 32


@both_models
def test_each_stage_and_each_higher_ratio_is_better(small, model):
    encoded = encode(Image.fromarray(small), "1/16", model=model)
    higher = encode(Image.fromarray(small), "1/4", model=model)
    stages = [Decoder(initial=True), Decoder(fast=True), Decoder()]
    pictures = [*(stage.decode(encoded) for stage in stages), decode(higher)]
    scores = [psnr(picture, small) for picture in pictures]
    assert (np.diff(scores) > 0.3).all()


@pytest.mark.parametrize("ratio", ["1/256", "1/16", "1/2"])
@pytest.mark.parametrize("colour", [0, 77, 255, (255, 255, 255), (200, 30, 99)])
@both_models
def test_a_flat_image_decodes_exactly(model, ratio, colour):
    image = np.full((40, 50, *np.shape(colour)), colour, np.uint8)
    np.testing.assert_array_equal(decode(encode(image, ratio, model=model)), image)


@both_models
def test_paper_stays_white_beside_a_picture_and_grey_stays_neutral(small, model):
    page = np.full((96, 200, 3), 255, np.uint8)
    page[:75, :90] = small[..., 1:2]
    decoded = decode(encode(page, model=model))
    assert (decoded[:, 144:] == 255).all() and (decoded == decoded[..., :1]).all()


@pytest.mark.parametrize("ratio", ["1/64", "1/2"])
@both_models
def test_the_default_step_costs_little(photo, model, ratio):
    """Adaptive sensing trades more: its step is as coarse as its threshold."""
    image = photo[:256:2, 100:484:2]
    plain, packed = (encode(image, ratio, model=model, plain=plain) for plain in (True, False))
    loss = psnr(decode(plain), image) - psnr(decode(packed), image)
    assert loss < {"adaptive": 0.7, "multirate": 0.2}[model]
    assert len(packed.to_bytes()) < len(plain.to_bytes()) / 3


def test_trimming_fixed_rows_equals_encoding_at_the_lower_ratio(small):
    source, direct = (encode(small, ratio, model="multirate", step=4) for ratio in ("1/4", "1/32"))
    trimmed = load(source.trim("1/32").to_bytes())
    assert trimmed.headers == direct.headers
    for a, b in zip(trimmed.measurements(), direct.measurements(), strict=True):
        np.testing.assert_array_equal(a, b)
    with pytest.raises(ModelError, match="cannot raise"):
        trimmed.trim("1/16")


@pytest.mark.parametrize(("options", "worst"), [({}, 3), ({"initial": True}, 1)])
def test_tiles_agree_with_the_whole_image(photo, options, worst):
    """A network in 8-bit arithmetic rounds a few samples otherwise. A seam is off by far more."""
    image = photo[:150, 150:400]
    encoded = encode(image)
    whole, tiled = (Decoder(tile=tile, **options).decode(encoded) for tile in (None, 160))
    differences = np.abs(whole.astype(int) - tiled)
    assert differences.max() <= worst
    assert np.percentile(differences, 99.9) <= 2
    assert abs(psnr(whole, image) - psnr(tiled, image)) < 0.02


def test_a_crop_of_a_scene_wide_operator_is_cut_from_the_whole_scene(small):
    walsh = ccs_cli.sensing_matrix("walsh", "25%", shape=(32, 64))
    encoded = encode(small[:32, :64, 1], matrix=walsh)
    whole = Decoder(initial=True).decode(encoded)
    part = Decoder(initial=True, tile=8, crop=(50, 20, 9, 7)).decode(encoded)
    np.testing.assert_array_equal(part, whole[20:27, 50:59])


def test_running_out_of_device_memory_retries_with_smaller_tiles(photo, monkeypatch):
    encoded, sizes = encode(photo[:64], gray=True), []
    network = Decoder().parts(encoded)[1].network
    reconstruct = network.reconstruct
    expected = decode(encoded)

    def cramped(planes, *options):
        sizes.append(planes[0].values.shape[3])
        if sizes[-1] > 30:
            raise torch.OutOfMemoryError
        return reconstruct(planes, *options)

    monkeypatch.setattr(network, "reconstruct", cramped)
    monkeypatch.setattr(Decoder().parts(encoded)[1], "tile", 1024)
    assert psnr(decode(encoded), expected) > 55 and sizes[0] > 30


@both_models
def test_batched_images_equal_single_ones(photo, monkeypatch, model):
    steps = {0: 2, 100: 30, 200: 9}
    files = [
        encode(photo[top : top + 40, 200:250], model=model, step=step)
        for top, step in steps.items()
    ]
    singles = [decode(file) for file in files]
    monkeypatch.setattr(Decoder().parts(files[0])[1], "batches", True)
    for (picture,), single in zip(Decoder().batch(files), singles, strict=True):
        assert psnr(picture.pixels, single) > 50


@both_models
def test_knowing_the_noise_helps(small, model):
    image = small[..., 1]
    encoded = encode(image, "1/4", model=model, plain=True)
    y = encoded.pages[0].planes[0]
    y += np.random.default_rng(0).normal(0, 15, y.shape) * encoded.taken()[0]
    assert psnr(Decoder(noise=15).decode(encoded), image) > psnr(decode(encoded), image) + 1


@pytest.mark.parametrize("size", [900, 1500, 4000])
@both_models
def test_a_budget_is_nearly_filled_and_never_passed(photo, model, size):
    encoded = encode(photo[:160, :240], model=model, size=size)
    assert 0.97 * size <= len(encoded.to_bytes()) <= size
    reloaded = load(encoded.to_bytes())
    for stored, kept in zip(reloaded.measurements(), encoded.measurements(), strict=True):
        np.testing.assert_array_equal(stored, kept)


@both_models
def test_a_budget_beats_a_ratio_at_equal_size(small, model):
    by_ratio = encode(small, "1/16", model=model)
    by_size = encode(small, model=model, size=len(by_ratio.to_bytes()), tune="psnr")
    assert psnr(decode(by_size), small) > psnr(decode(by_ratio), small) + 0.5


@both_models
def test_a_budget_counts_all_pages_and_alpha(small, model):
    pages = [np.dstack([small, small[..., 0] // 64]), small[:40, :, 0]]
    assert 0.95 * 4000 < len(encode(pages, model=model, size=4000).to_bytes()) <= 4000


@both_models
def test_a_small_patch_of_detail_in_a_large_image_gets_its_rows(photo, model):
    image = np.full((1600, 1600), 200, np.uint8)
    image[64:128, :600] = photo[100:164, :, 1]
    assert encode(image, model=model, size=6000).headers[0].rows[0] > 64


@both_models
def test_an_impossible_budget_gives_a_minimum_that_works(small, model):
    with pytest.raises(LimitError, match="minimum") as refusal:
        encode(small, model=model, bpp=0.01)
    least = int(re.search(r"image is (\d+)", str(refusal.value))[1])
    assert len(encode(small, model=model, size=least).to_bytes()) <= least


@pytest.mark.parametrize("model", ["mrccsnet", "csnet", "rkccsnet"])
def test_published_networks_work_behind_the_same_interface(small, model):
    image = small[:50, :70, 1]
    encoded = load(encode(image, "10%", model=model).to_bytes())
    assert encoded.ratio == Fraction(1, 16)
    assert psnr(decode(encoded), image) > psnr(Decoder(initial=True).decode(encoded), image) > 22
    with pytest.raises(ModelError, match=f"ccs train --data bsds400 --model {model} --ratio 1/4 "):
        encode(image, "1/4", model=model)
    with pytest.raises(ModelError, match="sensing operator"):
        decode(encoded, "multirate")


def test_bundled_weights_keep_to_their_budgets():
    assert sum(path.stat().st_size for path in (ROOT / "weights").glob("*.*")) < 30e6
    assert len({weights.operator for weights in bundled().values()}) == len(bundled()) == 6
    assert 100_000 < decoder_cost(find_weights("multirate"), 128)[1] <= 250_000


@pytest.mark.parametrize(
    ("image", "options", "error"),
    [
        (np.zeros((4, 4, 5), np.uint8), {}, FormatError),
        (np.zeros((0, 4), np.uint8), {}, FormatError),
        (np.zeros((4, 4), complex), {}, FormatError),
        (np.tile([-1e308, 1e308], (4, 2)), {}, FormatError),
        (np.zeros((4, 4), np.uint8), {"max_pixels": 15}, LimitError),
        (np.zeros((4, 4), np.uint8), {"step": float("nan")}, OptionError),
        (np.zeros((4, 4), np.uint8), {"ratio": 0.1, "bpp": 1}, OptionError),
        (np.zeros((4, 4), np.uint8), {"model": "nothing"}, ModelError),
    ],
)
def test_bad_arguments_raise_our_errors(image, options, error):
    with pytest.raises(error):
        ccs_cli.encode(image, **options)


@both_models
def test_fine_colour_detail_in_a_large_image_gets_its_rows(model):
    image = np.full((1500, 1500, 3), 128, np.uint8)
    image[:64, :256, 2] = np.random.default_rng(0).integers(0, 256, (64, 256))
    assert encode(image, model=model, size=12000).headers[0].rows[1] > 100
