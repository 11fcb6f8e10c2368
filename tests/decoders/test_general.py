"""One decoder for any operator."""

import numpy as np
import pytest
from conftest import psnr
from patterns import pattern
from PIL import Image

import ccs_cli
from ccs_cli import CcsError, Decoder, decode, encode
from ccs_cli.codec.models import load_reconstructor
from ccs_cli.decoders.base import RunOptions
from ccs_cli.operators.base import Operator
from ccs_cli.sensing.sensor import Measurements

GAUSSIAN = {"matrix": ccs_cli.sensing_matrix("gaussian", "1/4", block=33)}


@pytest.fixture
def image(photo):
    return photo[66:165, 198:297, 1]


@pytest.mark.parametrize(
    "sensing", [GAUSSIAN, {"model": "global", "ratio": "1/10"}], ids=["matrix", "global"]
)
def test_each_pass_gains_and_a_file_always_gives_the_same_picture(image, sensing):
    encoded = encode(image, plain=True, **sensing)
    linear, fast, one, usual = (
        Decoder(**each).decode(encoded)
        for each in ({"initial": True}, {"fast": True}, {"passes": 1}, {})
    )
    assert psnr(linear, image) + 2 < psnr(fast, image) < psnr(usual, image) - 0.2
    np.testing.assert_array_equal(fast, one)
    load_reconstructor.cache_clear()
    np.testing.assert_array_equal(decode(encoded), usual)


def test_it_is_the_default_for_a_matrix_and_far_ahead_of_total_variation(image):
    encoded = encode(image, **GAUSSIAN)
    np.testing.assert_array_equal(decode(encoded), decode(encoded, method="general"))
    np.testing.assert_array_equal(decode(encoded), decode(encoded, "global"))
    assert psnr(decode(encoded), image) > psnr(decode(encoded, method="tv"), image) + 2


def test_its_tiles_agree_with_the_whole(photo):
    image = photo[66:132, 99:363, 1]
    encoded = encode(image, **GAUSSIAN)
    assert psnr(Decoder(tile=132).decode(encoded), image) > psnr(decode(encoded), image) - 0.15


@pytest.mark.parametrize(
    "sensing", [GAUSSIAN, {"model": "global", "ratio": "1/4"}], ids=["matrix", "global"]
)
def test_knowing_the_noise_helps(image, sensing):
    encoded = encode(image, plain=True, **sensing)
    (y,) = encoded.pages[0].planes
    y += np.random.default_rng(0).normal(0, 12, y.shape)
    assert psnr(Decoder(noise=12).decode(encoded), image) > psnr(decode(encoded), image) + 2


@pytest.mark.parametrize(
    "sensing", [{"ratio": "1/8"}, {"model": "multirate"}, {"model": "csnet"}], ids=str
)
def test_it_decodes_the_operators_of_other_models(image, sensing):
    image = image[:48, :64]
    encoded = encode(image, **sensing)
    assert psnr(decode(encoded, method="general"), image) > psnr(
        Decoder(initial=True).decode(encoded), image
    )


class Dense(Operator):
    """On a whole scene of 24 × 20, with rows that are far from orthonormal."""

    def __init__(self, forth, back):
        self.forth, self.back = forth, back

    def sense(self, x):
        return (x.reshape(len(x), -1) @ x.new_tensor(self.forth).T)[..., None, None]

    def adjoint(self, y):
        return (y.flatten(1) @ y.new_tensor(self.back)).view(-1, 24, 20)


def test_any_operator_will_do_if_its_adjoint_is_right(photo):
    scene, rows = photo[100:124, 280:300, 1], np.random.default_rng(0).normal(0, 0.05, (200, 480))
    y, zero = (
        (rows @ (scene.ravel() - 127.5)).astype(np.float32),
        np.zeros((1, 1, 1, 1), np.float32),
    )

    def levels(operator):
        measured = Measurements(
            operator, y.reshape(1, -1, 1, 1), zero == 0, zero, zero, zero, zero, zero == 0
        )
        return load_reconstructor("general", RunOptions("cpu")).levels([measured], True, True)[
            0, ..., 0
        ]

    assert psnr(levels(Dense(rows, rows)), scene) > 32
    for wrong in (rows[::-1].copy(), 1.05 * rows, np.linalg.pinv(rows).T):
        with pytest.raises(CcsError, match="not the transpose"):
            levels(Dense(rows, wrong))


def test_passes_are_for_this_decoder_alone(image):
    for encoded, options in ((encode(image), {}), (encode(image, **GAUSSIAN), {"method": "tv"})):
        with pytest.raises(CcsError, match="only the general decoder"):
            Decoder(passes=2, **options).decode(encoded)
    for options in ({"passes": 0}, {"passes": 2, "fast": True}, {"passes": 2, "initial": True}):
        with pytest.raises(CcsError, match="--passes"):
            Decoder(**options)


def test_progress_moves_within_one_picture(small):
    shares = []
    Decoder().batch([encode(small, model="global")], shares.append)
    assert shares == sorted(shares) and shares[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])


def test_weights_trained_from_nothing_decode_any_matrix(ccs_here, photo, monkeypatch):
    """tests/training/test_general_scenes.py shows that training learns."""
    monkeypatch.setattr("ccs_cli.training.loop.plot_log", lambda log, target: None)
    image = photo[:64, 200:264, 1]
    Image.fromarray(photo[:200, 150:400]).save("photo.png")
    ccs_cli.train(".", "2.safetensors", model="global", steps=2, rate=1e-4, crop=32, device="cpu")
    assert psnr(decode(encode(image, **GAUSSIAN), "2.safetensors"), image) > 24


@pytest.mark.parametrize(
    ("matrix", "kind", "seed"),
    [("fourier", "dither", 1), ("fourier", "halftone", 1), ("walsh", "noise", 0)],
)
def test_passes_that_run_away_leave_the_linear_image_and_spare_other_pages(
    photo, matrix, kind, seed
):
    hard, easy = pattern(kind, seed, photo, 64), photo[100:164, 200:264, 1]
    encoded = encode([hard, easy], "75%", matrix=matrix, plain=True)
    (decoded,), (linear,) = (Decoder(initial=each).batch([encoded]) for each in (False, True))
    assert psnr(decoded[0].pixels, hard) > psnr(linear[0].pixels, hard) - 1.5
    assert psnr(decoded[1].pixels, easy) > psnr(linear[1].pixels, easy) + 1


@pytest.mark.parametrize("sensing", [{"model": "adaptive"}, {"matrix": "walsh"}], ids=str)
def test_detail_that_is_guessed_at_the_lowest_ratio_is_no_runaway(photo, sensing):
    encoded = encode(photo[:256, :256, 1], "1/256", **sensing)
    two, three = (decode(encoded, method="general", passes=passes) for passes in (2, 3))
    assert (two != three).mean() > 0.1  # a picture that has run away stays the linear one
