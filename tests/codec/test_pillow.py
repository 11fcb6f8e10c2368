"""Pillow's `open` and `save`, and file objects."""

from io import BytesIO

import numpy as np
import pytest
from conftest import psnr
from image_files import SRGB, saved
from PIL import Image, ImageSequence

import ccs_cli
from ccs_cli import Decoder, encode


@pytest.fixture(autouse=True)
def registered():
    ccs_cli.register_pillow(initial=True)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "I;16", "F"])
def test_an_image_comes_back_in_its_mode(small, tmp_path, mode):
    image = Image.fromarray(small)
    image = image.convert(mode if mode[0] in "LR" else "L").convert(mode)
    image.save(tmp_path / "a.ccs", quality=90)
    with Image.open(tmp_path / "a.ccs") as back:
        assert (back.format, back.mode, back.size) == ("CCS", mode, (90, 75)) and psnr(
            back, image
        ) > 35


def test_size_mode_and_profile_come_from_the_header_alone(small, monkeypatch):
    data = saved(small, "ccs", icc_profile=SRGB, dpi=(300, 300))
    monkeypatch.setattr(Decoder, "batch", None)
    image = Image.open(BytesIO(data))
    assert (image.size, image.mode, image.info) == (
        (90, 75),
        "RGB",
        {"icc_profile": SRGB, "dpi": (300, 300)},
    )


def test_pages_are_frames(small):
    pages = [Image.fromarray(small), Image.fromarray(small[:20, :30, 1])]
    image = Image.open(BytesIO(saved(pages[0], "ccs", save_all=True, append_images=pages[1:])))
    assert image.n_frames == 2
    for frame, page in zip(ImageSequence.Iterator(image), pages, strict=True):
        assert frame.mode == page.mode and psnr(frame, page) > 30


def test_a_thumbnail_takes_the_low_rows(photo):
    image = Image.open(BytesIO(encode(photo).to_bytes()))
    image.draft(None, (70, 40))
    assert image.size == (75, 50) and psnr(image, Image.fromarray(photo).reduce(8)) > 33


def test_exif_is_saved_only_on_request(small):
    exif = Image.Exif()
    exif[306] = "2020:02:02 10:00:00"
    source = Image.open(BytesIO(saved(small, "jpeg", exif=exif)))
    assert not Image.open(BytesIO(saved(source, "ccs"))).getexif()
    assert Image.open(BytesIO(saved(source, "ccs", exif=exif))).getexif()[306] == exif[306]


def test_a_damaged_file_is_an_os_error(small):
    data = encode(small).to_bytes()
    with pytest.raises(OSError, match="cut short"):
        Image.open(BytesIO(data[:-50]))


def test_file_objects_go_wherever_paths_do(small):
    encode(BytesIO(saved(small, "png"))).save(stream := BytesIO())
    stream.seek(0)
    Decoder(initial=True).save(stream, png := BytesIO())
    png.seek(0)
    expected = Decoder(initial=True).decode(encode(small))
    np.testing.assert_array_equal(ccs_cli.read_image(png)[0].pixels, expected)
