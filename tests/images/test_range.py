"""Outliers, no-data, hidden colour, and the scale of a stack."""

from io import BytesIO

import numpy as np
import pytest
import tifffile
from conftest import psnr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from image_files import decoded, described_tiff, no_data_tag, round_trip, tiff

from ccs_cli import Picture, encode, read_image
from ccs_cli.container.extras import pack_aside, unpack_aside
from ccs_cli.container.header import Header
from ccs_cli.images.picture import SAMPLE_TYPES, Appearance
from ccs_cli.images.ranges import put_back, separate, set_aside

DOWN, ACROSS = np.mgrid[:75, :90]
CORNER = DOWN + ACROSS < 50
LOWEST = float(np.finfo(np.float32).min)


def spot(down, across, radius):
    return (DOWN - down) ** 2 + (ACROSS - across) ** 2 <= radius**2


def stars(image):
    glow = sum(
        peak * np.exp(-((DOWN - y) ** 2 + (ACROSS - x) ** 2) / 2)
        for peak, y, x in [(5e4, 20, 9), (9e3, 60, 70)]
    )
    return (image + np.floor(glow)).astype(image.dtype)


def painted(where, value):
    return lambda image: np.where(
        where if image.ndim == 2 else where[..., None], value, image
    ).astype(image.dtype)


OUTLIERS = {
    "hot pixel": ("uint16", 100, 1, painted(spot(50, 70, 0), 65535)),
    "hot corner in colour": (
        "uint16",
        100,
        slice(3),
        painted(spot(74, 89, 1), [4095, 9000, 65535]),
    ),
    "dead pixels": ("uint16", 100, 1, painted((DOWN % 25 == 7) & (ACROSS % 30 == 4), 0)),
    "dead column": ("int16", 20000, 1, painted(ACROSS == 33, -32768)),
    "stars": ("uint16", 100, 1, stars),
    "sun": ("float32", 0, 1, painted(spot(20, 60, 8), 1e7 + DOWN)),
    "undeclared no-data": ("float64", 400, 1, painted(ACROSS < 40, -9999)),
}


@pytest.mark.parametrize("name", OUTLIERS)
def test_outliers_come_back_and_leave_the_rest_alone(small, name):
    dtype, offset, channels, spoil = OUTLIERS[name]
    clean = (small[..., channels] * 2.0 + offset).astype(dtype)
    image = spoil(clean)
    same, far = image == clean, np.abs(image - clean.astype(float)) > 1000
    back, reference = decoded(image)[0].pixels, decoded(clean)[0].pixels
    assert psnr(back[same], clean[same], 510) > psnr(reference[same], clean[same], 510) - 0.5
    exact = far if name == "stars" else ~same
    np.testing.assert_array_equal(back[exact], image[exact])


def test_noise_and_eight_bit_images_have_no_outliers(small):
    noise = np.random.default_rng(0).normal(1000, 50, (300, 300))
    eight_bit = painted(spot(9, 9, 0), 255)(small // 16)
    for image in (noise, noise.astype(np.uint16), small.astype(np.uint16) * 200, eight_bit):
        assert separate([Picture(image)])[0].aside is None


def test_a_given_range_keeps_its_samples_in_the_measurements(small):
    image = painted(spot(9, 9, 0), 4000)(small[..., 1].astype(np.uint16))
    image[40, 40] = 65535
    (page,) = encode(image, value_range=(0, 4095)).pages
    assert page.header.value_range == (0, 4095) and page.aside.values.tolist() == [65535]


def test_outliers_give_way_to_a_budget(small):
    image = small[..., 1].astype(np.float32)
    sun = spot(30, 30, 9)
    image[sun] = np.random.default_rng(0).uniform(1e5, 2e5, sun.sum())
    assert np.array_equal(decoded(image, size=5000)[0].pixels[sun], image[sun])
    rounded = decoded(image, size=2000)[0].pixels
    assert np.allclose(rounded[sun], image[sun], rtol=0.01)
    assert psnr(rounded[~sun], image[~sun]) > 30
    assert len(encode(image, size=900).to_bytes()) <= 900


@pytest.mark.parametrize(
    ("dtype", "text", "marker", "hole", "plain"),
    [
        ("float32", "-9999", -9999, CORNER, False),
        ("float32", "-3.40282e+38", LOWEST, ACROSS > 20, False),
        ("float64", "nan", np.nan, spot(40, 40, 20), True),
        ("int16", "-32768", -32768, DOWN % 9 == 0, False),
        ("uint8", "0", 0, CORNER, True),
        ("uint8", "100", 100, CORNER, False),
    ],
)
def test_no_data_keeps_its_pixels_its_marker_and_its_tag(small, dtype, text, marker, hole, plain):
    clean = small[..., 1].astype(dtype)
    image = painted(hole, marker)(clean)
    name, data = round_trip(tiff(image, extratags=no_data_tag(text)), ratio="1/2", plain=plain)
    (picture,) = read_image(data)
    missing = np.isnan(image) | (image == marker)
    assert name == "tiff" and tifffile.TiffFile(BytesIO(data)).pages[0].tags[42113].value == text
    np.testing.assert_array_equal(np.isnan(picture.pixels) | (picture.pixels == marker), missing)
    reference = decoded(clean, "1/2", plain=plain)[0].pixels
    without_holes = psnr(reference[~missing], clean[~missing])
    assert psnr(picture.pixels[~missing], clean[~missing]) > without_holes - 1


def test_no_data_survives_colour_grey_and_trimming(small):
    image = painted(CORNER, -9999)(small.astype(np.float32))
    image[70, 80, 2] = -9999
    picture = Picture(image, appearance=Appearance(no_data="-9999"))
    trimmed = encode(picture, "1/4").trim("1/32")
    np.testing.assert_array_equal(trimmed.pages[0].aside.samples, (image == -9999).sum())
    np.testing.assert_array_equal(decoded(picture)[0].pixels == -9999, image == -9999)
    np.testing.assert_array_equal(
        decoded(picture, gray=True)[0].pixels == -9999, (image == -9999).any(2)
    )


@pytest.mark.parametrize("options", [{}, {"imagej": True}])
def test_a_tag_on_the_first_page_of_a_stack_holds_for_all(small, options):
    stack = np.stack([small[..., 0], painted(CORNER, 0)(small[..., 1].clip(1, None))])
    pages = read_image(round_trip(described_tiff(stack, extratags=no_data_tag("0"), **options))[1])
    assert pages[1].appearance.no_data == "0"
    assert (pages[1].appearance.stack is not None) == bool(options)
    np.testing.assert_array_equal(pages[1].pixels == 0, CORNER)


def test_tiles_that_a_sparse_map_leaves_out_are_no_data():
    tiles = iter([np.ones((16, 16), np.float32), None])
    data = described_tiff(
        tiles, shape=(16, 32), dtype="f4", tile=(16, 16), extratags=no_data_tag(repr(LOWEST))
    )
    assert read_image(data)[0].pixels[0, 15:17].tolist() == [1, LOWEST]


def test_no_data_in_a_palette_becomes_alpha(small):
    palette = np.random.default_rng(0).integers(0, 65536, (3, 256), np.uint16)
    (picture,) = read_image(
        tiff(CORNER * np.uint8(7), colormap=palette, extratags=no_data_tag("7"))
    )
    np.testing.assert_array_equal(picture.alpha == 0, CORNER)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_masked_array_is_no_data(small, dtype):
    (picture,) = decoded(np.ma.array(small[..., 1].clip(1, None).astype(dtype), mask=CORNER))
    np.testing.assert_array_equal(np.isnan(picture.pixels) | (picture.pixels == 0), CORNER)
    assert picture.appearance.no_data in ("nan", "0")


@given(st.data(), st.sampled_from(["float16", "float32", "int8", "uint16", "int64", "uint64"]))
def test_any_array_comes_back_within_its_range_and_with_its_nans(data, dtype):
    image = data.draw(arrays(dtype, st.sampled_from([(1, 1), (5, 30), (9, 4, 3)])))
    back, finite = decoded(image, plain=True)[0].pixels, np.isfinite(image)
    np.testing.assert_array_equal(back[~finite], image[~finite])
    if finite.any():
        assert image[finite].min() <= back[finite].min()
        assert back[finite].max() <= image[finite].max()


@given(st.data(), st.sampled_from(SAMPLE_TYPES))
def test_samples_set_aside_come_back_bit_for_bit(data, dtype):
    image = data.draw(arrays(dtype, (4, 5, 3)))
    chosen = data.draw(arrays(bool, (4, 5, 3)).filter(np.any))
    header = Header(4, 5, "", (1, 1, 1), (1, 1, 1), (0, 0, 0), dtype=dtype)
    back = np.zeros_like(image)
    put_back(back, unpack_aside(pack_aside(set_aside(image, chosen)), header))
    assert back[chosen].tobytes() == image[chosen].tobytes() and not back[~chosen].any()


@pytest.mark.parametrize(("dtype", "end"), [("int64", "max"), ("int64", "min"), ("uint64", "max")])
@pytest.mark.parametrize("unit", [1, 2**54])
def test_sixty_four_bit_integers_do_not_wrap(small, dtype, end, unit):
    distance = (small - small.min()).astype(dtype) * unit
    bound = np.dtype(dtype).type(getattr(np.iinfo(dtype), end))
    image = bound - distance if end == "max" else bound + distance
    for gray in (False, True):
        back = decoded(image, "1/2", gray=gray)[0].pixels
        expected = distance @ [0.299, 0.587, 0.114] if gray else distance
        assert psnr(bound - back if end == "max" else back - bound, expected, 255.0 * unit) > 33


@pytest.mark.parametrize(
    ("dtype", "place", "dark_frames"), [("uint16", 0, 2), ("float32", 3, 3), ("int32", 1, 1)]
)
def test_a_budget_goes_to_the_page_with_the_signal(small, dtype, place, dark_frames):
    signal = (small[..., 1] * 2.0 + 100).astype(dtype)
    pages = list((np.random.default_rng(0).poisson(3, (dark_frames, 75, 90)) + 100).astype(dtype))
    pages.insert(place, signal)
    noiseless = [page if page is signal else np.full_like(page, 103) for page in pages]
    size = 1500 + 550 * dark_frames
    noisy, clean = (decoded(stack, size=size)[place].pixels for stack in (pages, noiseless))
    assert psnr(noisy, signal, 510) > psnr(clean, signal, 510) - 1.5
    assert len({header.value_range for header in encode(pages).headers}) == 1


def test_which_pages_share_a_scale(small):
    bright = small[..., 1].astype(np.uint16) * 100
    ranges = [
        header.value_range for header in encode([bright, bright + 500, bright // 100]).headers
    ]
    assert ranges[0] == ranges[1] == (bright.min(), bright.max() + 500) and ranges[2][1] < 256
    channels = described_tiff(
        np.stack([bright, bright // 100]), imagej=True, metadata={"axes": "CYX"}
    )
    whites = [header.value_range[1] for header in encode(channels, bpp=4).headers]
    assert whites == [bright.max(), bright.max() // 100]


@pytest.mark.parametrize(
    ("dtype", "channels", "hidden"),
    [
        ("uint8", slice(3), ACROSS >= 40),
        ("uint16", 1, spot(30, 50, 25)),
        ("float32", slice(3), DOWN % 20 < 10),
    ],
)
def test_colour_under_alpha_0_is_not_in_the_file_and_leaves_no_fringe(
    small, dtype, channels, hidden
):
    image, alpha = small[..., channels].astype(dtype), (~hidden).astype(dtype)
    secret = painted(hidden, np.nan if dtype == "float32" else np.iinfo(dtype).max)(image)
    assert encode(Picture(image, alpha)).to_bytes() == encode(Picture(secret, alpha)).to_bytes()
    (back,), (opaque,) = decoded(Picture(secret, alpha), "1/16"), decoded(image, "1/16")
    edge = ~hidden & (np.roll(hidden, 2, 0) | np.roll(hidden, -2, 1))
    assert psnr(back.pixels[edge], image[edge]) > psnr(opaque.pixels[edge], image[edge]) - 1
    np.testing.assert_array_equal(back.alpha, alpha)


def test_an_unnamed_channel_hides_nothing(small):
    bands = np.dstack([small, CORNER * np.uint8(200)])
    name, data = round_trip(tiff(bands, photometric="rgb", extrasamples=["unspecified"]))
    page = tifffile.TiffFile(BytesIO(data)).pages[0]
    assert name == "tiff" and page.extrasamples == (0,) and psnr(page.asarray(), bands) > 34


def test_a_large_hole_is_filled_without_seams():
    ramp = np.tile(np.linspace(0, 1000, 1100, dtype=np.float32), (40, 1))
    image = ramp.copy()
    image[:, 100:1000] = np.nan
    filled = separate([Picture(image)])[0].pixels
    assert np.abs(np.diff(filled)).max() < 4 and np.array_equal(filled[:, :100], ramp[:, :100])


@pytest.mark.parametrize(
    ("gains", "unrelated", "channels"),
    [
        ((200, 200, 200), False, [0]),
        ((200, 140, 60), False, [0]),  # a photograph by lamplight
        ((200, 200, 4), False, [1, 2, 3]),
        ((200, 200, 60), True, [1, 2, 3]),
        ((200, 4, 0), True, [1, 2, 3]),
    ],
)
def test_which_colour_pages_are_split(small, gains, unrelated, channels):
    image = np.dstack([small[..., 0], small[::-1, :, 1], small[:, ::-1, 2]]) if unrelated else small
    image = image * np.array(gains, np.uint16)
    image[5, 5, 2] = 65535  # a hot pixel does not make its channel bright
    assert [part.channel for part in separate([Picture(image)], split=True)] == channels
