"""Deep colour pages whose channels are sensed apart."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
from image_files import SRGB, decoded, described_tiff

from ccs_cli import Decoder, Encoded, Picture, encode, load, read_image
from ccs_cli.errors import FormatError
from ccs_cli.images.picture import Appearance


@pytest.fixture
def stains(small):
    """A bright, a dim and an empty channel."""
    return np.dstack([small[..., 0], small[::-1, :, 1], small[..., 2]]) * np.array(
        [200, 4, 0], np.uint16
    )


@pytest.mark.parametrize(
    "options", [{}, {"ratio": "1/8"}, {"ratio": "1/8", "model": "multirate"}, {"plain": True}]
)
def test_channels_come_back_as_those_of_a_hyperstack(stains, options):
    hyperstack = described_tiff(np.moveaxis(stains, 2, 0), imagej=True, metadata={"axes": "CYX"})
    expected = np.dstack([picture.pixels for picture in decoded(hyperstack, **options)])
    encoded = load(encode(stains, **options).to_bytes())
    np.testing.assert_array_equal(Decoder(initial=True).decode(encoded), expected)
    assert Decoder(initial=True).levels(encoded)[0].shape == stains.shape


def test_alpha_profile_no_data_and_outliers_survive_a_size_and_a_trim(stains):
    image, alpha = stains.astype(np.int32), np.full(stains.shape[:2], 7, np.int32)
    image[:9, :, 2], image[20::9, ::7, 1] = -1, 60000 + np.arange(13) ** 3
    encoded = encode(Picture(image, alpha, Appearance(SRGB, no_data="-1")), size=5000).trim(
        size=4000
    )
    (back,) = Decoder(initial=True).batch([load(encoded.to_bytes())])[0]
    assert len(encoded.to_bytes()) <= 4000 and back.appearance.icc == SRGB
    np.testing.assert_array_equal(back.alpha, alpha)
    np.testing.assert_array_equal(back.pixels[..., 2], image[..., 2])
    np.testing.assert_array_equal(back.pixels[20::9, ::7, 1], image[20::9, ::7, 1])


def test_the_commands_count_pictures(ccs_here, stains, small):
    frames = np.stack([small * np.uint16(200), stains])
    tifffile.imwrite("frames.tif", frames, photometric="rgb", metadata={"axes": "TYXS"})
    ccs_here("encode", "frames.tif", "-o", "frames.ccs")
    told = ccs_here("info", "frames.ccs").out
    assert "format 3" in told and "page 2, green" in told
    ccs_here("decode", "frames.ccs", "--initial", "-o", "all.tif")
    ccs_here("decode", "frames.ccs", "--initial", "--page", 2, "-o", "second.png")
    back = tifffile.imread("all.tif")
    assert back.shape == frames.shape and not back[1, ..., 2].any()
    np.testing.assert_array_equal(read_image("second.png")[0].pixels, back[1])


@pytest.mark.parametrize("channels", [(1, 2), (2, 3, 1), (1, 3, 2), (0, 2, 3), (1, 2, 4)])
def test_channels_that_make_no_picture_are_refused(stains, channels):
    pages = zip(encode(stains).pages, channels, strict=False)
    wrong = Encoded(
        [replace(page, header=replace(page.header, channel=channel)) for page, channel in pages]
    )
    with pytest.raises(FormatError, match="channel"):
        load(wrong.to_bytes())
