"""Crops, small pictures, and a file for each page."""

import os
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
from conftest import psnr
from image_files import described_tiff, no_data_tag, tiff
from PIL import Image

from ccs_cli import CcsError, Decoder, decode, encode, load
from ccs_cli.entropy import by_network, predictor


def shrunk(pixels, factor):
    return np.asarray(Image.fromarray(pixels).reduce(factor))


@pytest.mark.parametrize(
    "options", [{}, {"ratio": "1/8"}, {"model": "multirate"}, {"model": "global"}], ids=str
)
def test_a_crop_has_the_pixels_of_the_whole(photo, options):
    encoded = encode(photo[:170, 150:380], **options)
    crop, whole = decode(encoded, crop=(99, 70, 41, 30)), decode(encoded)[70:100, 99:140]
    assert crop.shape == whole.shape and psnr(crop, whole) > 52
    assert np.abs(crop.astype(int) - whole).max() <= 3


def test_a_crop_reads_only_its_patches(photo, monkeypatch):
    monkeypatch.setattr(predictor, "_PATCH_SIDE", 8)
    monkeypatch.setattr(predictor, "_PATCH_CELLS", 64)
    image = photo[40:, 280:]
    data = encode(image).to_bytes()
    decode_patch = Mock(wraps=by_network.decode)
    monkeypatch.setattr(by_network, "decode", decode_patch)
    expected = image[10:50, 10:50]
    flat = expected.mean((0, 1))
    assert psnr(decode(data, crop="10,10,40,40"), expected) > 35 > psnr(flat, expected)
    assert decode_patch.call_count == 1


@pytest.mark.parametrize("factor", [2, 4, 8, 16])
@pytest.mark.parametrize(
    "options", [{}, {"ratio": "1/4", "model": "multirate"}, {"ratio": "1/2", "model": "global"}]
)
def test_a_small_picture_is_the_whole_one_shrunk(photo, options, factor):
    image = photo[:96, 200:328]
    small = decode(encode(image, **options).to_bytes(), scale=f"1/{factor}")
    assert psnr(small, shrunk(image, factor)) > 29


def test_a_scale_and_a_crop_go_together_at_odd_sizes(small):
    encoded = encode(small)
    whole = decode(encoded, scale="1/4")
    assert whole.shape == (19, 23, 3)
    np.testing.assert_allclose(
        decode(encoded, scale=0.25, crop=(33, 8, 57, 20)), whole[2:7, 8:], atol=1
    )


def test_a_small_picture_needs_no_torch(ccs):
    ccs("encode", "photo.png")
    settings = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = ccs("decode", "photo.ccs", "--scale", "1/8", env=settings).error
    assert "numpy" in imports and "torch" not in imports
    assert Image.open("photo.decoded.png").size == (12, 10)


def test_alpha_no_data_and_coordinates_follow_the_view(small, tmp_path):
    with_alpha = np.dstack([small, small[..., 0] | 1])
    np.testing.assert_array_equal(
        decode(encode(with_alpha), crop=(5, 7, 20, 9))[..., 3], with_alpha[7:16, 5:25, 3]
    )

    heights = small[..., 1].astype(np.float32)
    heights[:12] = -9999
    place = [(33550, "d", 3, (30, 30, 0), True), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0), True)]
    encoded = encode(tiff(heights, extratags=place + no_data_tag("-9999")))
    Decoder(scale="1/4", crop=(8, 4, 40, 40)).save(encoded, tmp_path / "part.tif")
    with tifffile.TiffFile(tmp_path / "part.tif") as file:
        part, tags = file.asarray(), file.pages[0].tags
        column, line, _, east, north, _ = tags[33922].value
        assert tags[33550].value[:2] == (120, 120)
    assert (east - 120 * column, north + 120 * line) == (5e5 + 8 * 30, 4e6 - 4 * 30)
    assert (part[:2] == -9999).all() and part[2:].min() > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"crop": "1,2,3"}, "X,Y,W,H"),
        ({"crop": (-1, 0, 5, 5)}, "X,Y,W,H"),
        ({"crop": (0.5, 0, 5, 5)}, "X,Y,W,H"),
        ({"crop": "1,2,0,4"}, "no pixels"),
        ({"crop": "80,0,11,4"}, "past the 90×75 picture"),
        ({"scale": "1/3"}, "1/2, 1/4, 1/8 or 1/16"),
        ({"scale": 2}, "1/2, 1/4, 1/8 or 1/16"),
    ],
)
def test_a_bad_view_names_its_cause(small, options, cause):
    with pytest.raises(CcsError, match=cause):
        decode(encode(small), **options)


def test_a_folder_gets_a_file_for_each_page(ccs_here, small):
    stack = np.stack([small[..., 1] // (page + 1) for page in range(11)])
    encode(described_tiff(stack, imagej=True)).save("stack.ccs")
    command = "decode", "stack.ccs", "-o", "pages/", "--format", "png", "--initial"
    ccs_here(*command)
    paths = sorted(Path("pages").iterdir())
    expected = Decoder(initial=True).batch([load("stack.ccs")])[0]
    np.testing.assert_array_equal(
        [Image.open(path) for path in paths], [page.pixels for page in expected]
    )
    assert "exists" in ccs_here(*command, status=1).err
    paths[3].unlink()
    ccs_here(*command, "--skip-existing")
    assert sorted(Path("pages").iterdir()) == paths


def test_a_picture_does_not_depend_on_the_files_beside_it(small):
    files, decoder = [encode(small), encode(255 - small)], Decoder(device="cpu")
    np.testing.assert_array_equal(decoder.batch(files)[0][0].pixels, decoder.decode(files[0]))


def test_pages_that_run_together_are_nearly_as_alone(small):
    encoded = encode([small, small // 9, small[::-1]])
    for together, alone in zip(Decoder().batch([encoded])[0], encoded.split(), strict=True):
        assert psnr(together.pixels, decode(alone)) > 50
