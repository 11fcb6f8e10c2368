"""The rule for outliers: fill values, budgets, and what commands say of samples stored aside."""

import json

import numpy as np
import pytest
import tifffile
from conftest import psnr
from hypothesis import given, settings
from hypothesis import strategies as st
from image_files import decoded

from ccs_cli import Picture, encode, export_measurements
from ccs_cli.errors import OptionError

DOWN, ACROSS = np.mgrid[:75, :90]
CHANCE = np.random.default_rng(0).random(DOWN.shape)


@pytest.fixture(scope="module")
def beads():
    rng = np.random.default_rng(0)
    down, across = np.mgrid[:96, :96]
    spots = (
        np.exp(-((down - y) ** 2 + (across - x) ** 2) / 4.5) for y, x in rng.integers(5, 91, (5, 2))
    )
    return (
        sum(spot * rng.uniform(2e3, 2e4) for spot in spots) + rng.normal(100, 3, down.shape)
    ).astype(np.uint16)


FILLS = {
    "two codes at the top of the type": ("int16", [(DOWN < 9, 32767), (DOWN > 65, 32766)]),
    "three on both sides": (
        "float32",
        [(DOWN < 12, -9999), (ACROSS < 9, -8888), (DOWN + ACROSS > 140, 1e30)],
    ),
    "two that are scattered": ("float64", [(CHANCE < 0.15, -9999), (CHANCE > 0.85, -9998)]),
    "two that leave little": ("int32", [(DOWN > 15, -32768), (DOWN > 60, -32767)]),
    "two in columns": ("uint16", [(ACROSS % 8 == 0, 65535), (ACROSS % 8 == 1, 65534)]),
}


@pytest.mark.parametrize("name", FILLS)
def test_any_number_of_fill_values_come_back_like_declared_no_data(small, name):
    dtype, fills = FILLS[name]
    image, filled = small[..., 1].astype(dtype), np.zeros(DOWN.shape, bool)
    for where, value in fills:
        image[where] = value
        filled |= where
    back, declared = decoded(image)[0].pixels, decoded(np.ma.array(image, mask=filled))[0].pixels
    np.testing.assert_array_equal(back[filled], image[filled])
    np.testing.assert_array_equal(back[~filled], declared[~filled])


def test_hot_pixels_on_a_blank_frame_are_exact():
    image = np.where(CHANCE < 0.002, np.float32(9), np.float32(0))
    assert encode(image).pages[0].aside.samples == np.count_nonzero(image)
    np.testing.assert_array_equal(decoded(image)[0].pixels, image)


def test_shapes_of_a_few_values_are_sensed():
    radius = np.hypot(DOWN - 37, ACROSS - 45)
    phantom = np.select([radius < 12, radius < 30, radius < 32], [0.3, 0.2, 1.0])
    for image in (phantom, (radius < 25) * np.uint16(65535)):
        assert encode(image).pages[0].aside is None


@pytest.mark.parametrize(
    "options", [{"ratio": "1/64"}, {"quality": 20}, {"ratio": "1/16", "model": "multirate"}]
)
def test_a_size_is_as_good_as_a_setting_that_fits_it(beads, options):
    size = len(encode(beads, **options).to_bytes())
    fitted = decoded(beads, size=size, model=options.get("model", "adaptive"))[0].pixels
    assert psnr(fitted, beads, 2e4) > psnr(decoded(beads, **options)[0].pixels, beads, 2e4) - 0.1


def test_outliers_that_do_not_fit_a_size_are_sensed(small):
    image = small[..., 1].astype(np.float32)
    image[CHANCE < 0.005] = 1000 + 1e4 * CHANCE[CHANCE < 0.005]
    least = len(encode(image, "1/256", step=1024).to_bytes())
    assert encode(image).pages[0].aside is not None
    assert encode(image, size=least - 130).pages[0].aside is None


@settings(max_examples=10)
@given(st.integers(0, 2**32 - 1))
def test_a_plain_file_of_a_matrix_holds_measurements_of_the_image_itself(beads, seed):
    matrix = np.random.default_rng(seed).normal(size=(16, 256))
    blocks = beads.reshape(6, 16, 6, 16).swapaxes(1, 2).reshape(36, 256)
    exported = export_measurements(encode(beads, matrix=matrix, plain=True))["y"]
    np.testing.assert_allclose(exported, matrix @ blocks.T, atol=1)


def test_export_refuses_measurements_of_a_fill(beads, small):
    holed = np.where(DOWN < 9, np.nan, small[..., 1])
    clear = Picture(small, (DOWN > 9) * np.uint8(255))
    as_sensor = {"matrix": "gaussian", "plain": True}
    for image, options in [
        (beads, {"plain": True}),
        (beads, {"matrix": "gaussian"}),
        (holed, as_sensor),
        (clear, {}),
    ]:
        with pytest.raises(OptionError, match="not measurements of the image"):
            export_measurements(encode(image, **options))


def test_the_range_that_bench_gives_leaves_every_sample_to_be_sensed(beads):
    levels = (beads / beads.max() * 255).astype(np.float32)
    assert encode(levels).pages[0].aside is not None
    assert encode(levels, value_range=(0, 255)).pages[0].aside is None


def test_info_tells_what_is_stored_aside(ccs_here, small):
    tifffile.imwrite("map.tif", np.where(DOWN < 10, -9999, small[..., 1].astype(np.int16)))
    ccs_here("encode", "map.tif", "-o", "map.ccs")
    told = ccs_here("info", "map.ccs").out
    assert "900 samples stored aside, not sensed: outliers or no-data, from -9999" in told
    assert json.loads(ccs_here("info", "map.ccs", "--json").out)["pages"][0]["samples_aside"] == 900
