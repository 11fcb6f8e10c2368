"""What an output format takes and refuses, and the quality of the lossy ones."""

from io import BytesIO

import imagecodecs
import numpy as np
import pytest
from conftest import psnr
from image_files import SRGB, pixels, round_trip, saved, tiff
from PIL import Image

from ccs_cli import Picture, read_image
from ccs_cli.errors import FormatError, OptionError
from ccs_cli.images.formats.png import chunk
from ccs_cli.images.picture import Appearance, Outline
from ccs_cli.images.write import choose_format, write_pictures

HDR = Appearance(png_colour=chunk(b"cICP", bytes([9, 16, 0, 1])))


def test_hdr_pages_lose_their_tags_only_on_request():
    page = Outline(4, 4, "uint16", False, HDR)
    assert choose_format([page]) == "png" and choose_format([page, page], "tiff") == "tiff"
    with pytest.raises(FormatError, match="HDR"):
        choose_format([page, page])


@pytest.mark.parametrize(
    ("name", "channels", "dtype"),
    [("jpeg", 3, "uint8"), ("jpeg", 1, "uint8"), ("bmp", 3, "uint8"), ("pnm", 3, "uint16")],
)
def test_opaque_alpha_is_no_loss(small, name, channels, dtype):
    white = np.iinfo(dtype).max
    colours = small[..., :channels].astype(dtype) * (white // 255)
    image = np.dstack([colours, np.full(small.shape[:2], white, dtype)])
    assert psnr(pixels(round_trip(image, name)[1]), colours.squeeze(), white) > 30
    image[5, 5, -1] -= 1
    with pytest.raises(FormatError, match="alpha"):
        round_trip(image, name)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 7, 2), (7, 5, 3), (600, 500, 4)])
def test_libpng_reads_back_what_is_written(shape, dtype):
    samples = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    colours = samples[..., :3] if shape[2] > 2 else samples[..., 0]
    picture = Picture(colours, None if shape[2] % 2 else samples[..., -1])
    read = imagecodecs.png_decode(write_pictures([picture], "png"))
    np.testing.assert_array_equal(np.atleast_3d(read), samples, strict=True)


def test_an_extra_channel_is_never_taken_for_opaque(small):
    bands = np.dstack([small, np.full(small.shape[:2], 255, np.uint8)])
    with pytest.raises(FormatError, match="alpha"):
        round_trip(tiff(bands, photometric="rgb", extrasamples=["unspecified"]), "jpeg")


@pytest.mark.parametrize(
    ("name", "appearance"),
    [("jpeg", Appearance()), ("webp", Appearance()), ("avif", Appearance()), ("avif", HDR)],
)
def test_quality_trades_bytes_for_error(small, name, appearance):
    picture = Picture(small, appearance=appearance)
    low, default, best = (write_pictures([picture], name, quality) for quality in (30, None, 100))
    assert len(low) < len(default) < 0.6 * len(best)
    assert psnr(pixels(low), small) < psnr(pixels(default), small) < psnr(pixels(best), small)
    assert psnr(pixels(default), small) > 30


def test_webp_at_quality_100_is_lossless(small):
    np.testing.assert_array_equal(pixels(write_pictures([Picture(small)], "webp", 100)), small)


@pytest.mark.parametrize(("name", "quality"), [("jpeg", 0), ("webp", 101), ("png", 80)])
def test_a_quality_that_means_nothing_is_refused(small, name, quality):
    with pytest.raises(OptionError, match="--quality"):
        write_pictures([Picture(small)], name, quality)


def long_profile(length):
    return length.to_bytes(4) + SRGB[4:].ljust(length - 4, b"\0")


@pytest.mark.parametrize("kind", ["tiff", "png"])
def test_a_slide_scanners_profile_comes_back_in_a_file_that_pillow_opens(small, kind):
    profile = long_profile(13_000_000)
    name, data = round_trip(saved(small, kind, icc_profile=profile))
    assert name == "tiff" and Image.open(BytesIO(data)).info["icc_profile"] == profile


def test_jpeg_takes_a_long_profile_only_as_far_as_its_segments_go(small):
    profile = long_profile(13_000_000)
    data = write_pictures([Picture(small, appearance=Appearance(profile))], "jpeg")
    assert read_image(data)[0].appearance.icc == profile
    page = Outline(4, 4, "uint8", False, Appearance(long_profile(17_000_000)))
    with pytest.raises(FormatError, match="colour profile"):
        choose_format([page], "jpeg")
