"""What held-out readings choose, and what they say of a picture's error."""

import json

import numpy as np
import pytest
import tifffile
import torch
from conftest import psnr
from PIL import Image
from skimage import data

import ccs_cli


def grey(image, side):
    return np.asarray(Image.fromarray(image).convert("L").resize((side, side)))


def imported(scene, kind, noise_sigma=0.0, ratio=0.25, **options):
    """The scene's readings under signed patterns. `noise_sigma` is for patterns of length 1."""
    encoded = ccs_cli.encode(scene.astype(np.float32), ratio, matrix=kind, plain=True)
    y = ccs_cli.export_measurements(encoded)["y"].ravel()
    y = y + np.random.default_rng(0).normal(0, noise_sigma * len(scene), y.shape)
    return ccs_cli.import_measurements(y, kind, scene.shape, **options)


def score(encoded, scene, **options):
    return psnr(ccs_cli.Decoder(**options).decode(encoded), scene, np.ptp(scene))


def test_fine_detail_is_not_taken_for_noise():
    wall = data.brick()[:256:4, :256:4] / 255
    found = score(imported(wall, "walsh"), wall)
    assert found > score(imported(wall, "walsh", noise=0), wall) - 0.3
    assert found > 24


def test_noise_that_is_not_stated_is_found(photo):
    scene = grey(photo, 64) / 255
    found, stated, ignored = (
        score(imported(scene, "gsm", 0.05, 0.5, noise=noise), scene) for noise in (None, 3.2, 0)
    )
    assert found > stated - 0.5 > ignored + 1


def test_a_stated_noise_is_obeyed_even_if_it_is_wrong(photo):
    scene = grey(photo, 32) / 255
    clean = imported(scene, "walsh", ratio=1)
    assert score(clean, scene) > 50
    assert score(imported(scene, "walsh", ratio=1, noise=3), scene) < 35
    assert score(clean, scene, noise=20) < 35


def test_stars_on_an_uneven_ground_go_to_total_variation(photo):
    random = np.random.default_rng(0)
    scene = 0.1 * grey(photo, 32) / 255
    scene.flat[random.choice(scene.size, 5)] += random.uniform(0.5, 1, 5)
    phi = random.normal(size=(256, scene.size))
    encoded = ccs_cli.import_measurements(phi @ scene.ravel(), phi, scene.shape)
    scores = {name: score(encoded, scene, matrix=phi, method=name) for name in ("tv", "general")}
    assert score(encoded, scene, matrix=phi) > scores["tv"] - 0.5 > scores["general"]


def test_a_small_spot_gets_a_range_that_holds_its_peak():
    down, across = np.mgrid[:64, :64]
    spot = np.exp(-((across - 45) ** 2 + (down - 45) ** 2) / 4)
    phi = np.random.default_rng(0).normal(size=(256, 1024))
    blocks = spot.reshape(2, 32, 2, 32).transpose(1, 3, 0, 2).reshape(1024, 4)
    encoded = ccs_cli.import_measurements(phi @ blocks, phi, spot.shape)
    decoder = ccs_cli.Decoder(matrix=phi, method="general")
    picture = decoder.decode(encoded)
    assert picture.max() == pytest.approx(1, abs=0.05)
    low, high = encoded.headers[0].value_range
    np.testing.assert_allclose(
        low + decoder.levels(encoded)[0] / 255 * (high - low), picture, 0, 1e-4
    )


def test_a_file_gives_the_same_result_whatever_the_random_state(photo):
    file = imported(grey(photo, 32) / 255, "gsm", 0.02).to_bytes()
    results = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        results += ccs_cli.Decoder().check(file)
        assert torch.equal(state, torch.get_rng_state())
    assert np.array_equal(results[0].picture.pixels, results[1].picture.pixels)
    assert np.array_equal(results[0].error_map, results[1].error_map)


def rms_of_squares(x):
    return np.sqrt(np.square(x).reshape(len(x) // 8, 8, -1, 8).mean((1, 3))).ravel()


@pytest.mark.parametrize(
    "sensing", [{"model": "global"}, {"matrix": "gsm"}, {"matrix": "gaussian"}]
)
def test_the_estimate_and_the_map_are_near_the_true_error(sensing):
    scene = grey(data.camera(), 64)
    (checked,) = ccs_cli.Decoder().check(ccs_cli.encode(scene, 0.25, **sensing))
    error = checked.picture.pixels - scene.astype(float)
    assert checked.estimated_psnr == pytest.approx(psnr(error, 0), abs=2)
    assert np.corrcoef(rms_of_squares(error), rms_of_squares(checked.error_map))[0, 1] > 0.7
    assert checked.estimated_error == pytest.approx(np.sqrt(np.mean(checked.error_map**2)))
    assert not checked.is_rough


@pytest.mark.parametrize(
    "sensing", [{"matrix": "fourier"}, {"model": "multirate"}, {"model": "csnet"}]
)
def test_patterns_that_never_look_at_fine_detail_get_a_rough_estimate(small, sensing):
    scene = small[:64, :64]
    (checked,) = ccs_cli.Decoder().check(ccs_cli.encode(scene, 1 / 16, **sensing))
    luma = [grey(pixels, 64) for pixels in (checked.picture.pixels, scene)]
    assert checked.is_rough
    assert checked.estimated_psnr == pytest.approx(psnr(*luma), abs=6)


def test_decode_reports_the_error_of_an_imported_scene_and_writes_its_map(ccs_here, photo):
    scene = 1000 * grey(photo, 32).astype(float)
    imported(scene, "gsm", ratio=0.5).save("scene.ccs")
    assert "estimated error" in ccs_here("decode", "scene.ccs", "--error-map", "map.png").err
    assert Image.open("map.png").mode in ("RGB", "RGBA")

    facts = json.loads(ccs_here("decode", "-f", "scene.ccs", "--json", "--error-map", "m.tif").out)
    true_error = np.std(tifffile.imread("scene.decoded.tif") - scene)
    assert 0.5 < facts["estimated_error"] / true_error < 2
    assert facts["estimated_psnr"] == pytest.approx(psnr(true_error, 0, np.ptp(scene)), abs=6)
    error_map = tifffile.imread("m.tif")
    assert (error_map.dtype, error_map.shape) == (np.float32, scene.shape)
    assert np.sqrt(np.mean(error_map**2)) == pytest.approx(facts["estimated_error"], 1e-4)


def test_other_files_are_checked_only_on_request(ccs_here, small):
    ccs_here("encode", "photo.png", "--model", "multirate", "-o", "fixed.ccs")
    assert "estimated" not in ccs_here("decode", "fixed.ccs").err
    assert "rough" in ccs_here("decode", "-f", "fixed.ccs", "--check").err
    ccs_here("encode", "photo.png", "--ratio", "1/16")
    assert "fixed sensing only" in ccs_here("decode", "photo.ccs", "--check", status=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--error-map", "photo.png"], "exists"),
        (["--error-map", "a.png", "-o", "a.png"], "both be written"),
        (["--error-map", "map.bmp"], "float TIFF"),
        (["--check", "--initial"], "--initial"),
    ],
)
def test_a_map_that_cannot_be_made_is_refused_before_decoding(ccs, ccs_here, arguments, message):
    ccs_here("encode", "photo.png", "--model", "multirate")
    assert message in ccs_here("decode", "photo.ccs", *arguments, status=1).err


def test_frames_come_out_alike_in_one_file_and_in_a_file_each(ccs_here, photo):
    frames = np.stack([np.roll(grey(photo, 32), shift, 1) for shift in range(3)])
    patterns = ccs_cli.export_patterns(matrix="gsm", ratio=0.5, shape=(32, 32))["patterns"]
    y = np.einsum("mij,fij->fm", patterns, frames.astype(float))
    y += np.random.default_rng(0).normal(0, 200, y.shape)
    ccs_cli.import_measurements(y.T, "gsm", (32, 32), ratio=0.5).save("video.ccs")
    ccs_here("decode", "video.ccs", "-o", "all.tif")
    printed = ccs_here("decode", "video.ccs", "-o", "each/", "--format", "pnm")
    assert printed.err.count("estimated error") == 3
    for number, whole in enumerate(tifffile.imread("all.tif"), 1):
        alone = np.asarray(Image.open(f"each/video.decoded.{number}.pnm"))
        assert np.abs(alone - whole.clip(0, 255)).max() <= 0.51
        assert psnr(alone, frames[number - 1]) > 25


def test_blocks_that_were_not_measured_do_not_count(photo):
    scene = grey(photo, 48) / 255
    phi = np.random.default_rng(0).normal(size=(128, 256))
    blocks = scene.reshape(3, 16, 3, 16).transpose(1, 3, 0, 2).reshape(256, 9)
    y = phi @ blocks
    y[:, 6:] = np.nan
    encoded = ccs_cli.import_measurements(y, phi, scene.shape, noise=0, value_range=(0, 1))
    (checked,) = ccs_cli.Decoder(matrix=phi, method="general").check(encoded)
    assert np.isnan(checked.error_map[32:]).all()
    assert checked.estimated_psnr == pytest.approx(
        psnr(checked.picture.pixels[:32], scene[:32], 1), abs=3
    )


@pytest.mark.parametrize("method", ["general", "tv"])
def test_a_bright_and_noisy_object_in_a_large_dark_field_stays_sharp(photo, method):
    random, lit = np.random.default_rng(0), grey(photo, 32) / 255
    phi = random.normal(size=(96, 256))

    def decoded(side):
        scene = np.zeros((side, side))
        scene[:32, :32] = lit
        blocks = scene.reshape(side // 16, 16, -1, 16).transpose(1, 3, 0, 2).reshape(256, -1)
        sigmas = np.where(blocks.any(0), 0.2, 0.01) * np.ones((96, 1))
        y = phi @ blocks + random.normal(0, sigmas)
        encoded = ccs_cli.import_measurements(y, phi, scene.shape, noise=sigmas, value_range=(0, 1))
        return ccs_cli.decode(encoded, matrix=phi, method=method)[:28, :28]

    alone, in_field = (psnr(decoded(side), lit[:28, :28], 1) for side in (32, 80))
    assert in_field > alone - 1.5
