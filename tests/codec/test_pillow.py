"""Pillow's `open` and `save`, and file objects."""

import copy
import pickle
from io import BytesIO

import numpy as np
import pytest
from conftest import psnr
from image_files import SRGB, saved
from PIL import Image, ImageSequence
from PIL.ExifTags import Base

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
        assert (back.format, back.mode, back.size) == ("CCS", mode, (90, 75))
        assert psnr(back, image) > 35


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


def exif_with(**tags):
    exif = Image.Exif()
    exif.update({Base[name]: value for name, value in tags.items()})
    return exif


def resaved(image, kind, **options):
    image.save(stream := BytesIO(), kind, **options)
    return Image.open(stream)


TURNED_SOURCES = {
    "jpeg": {"exif": exif_with(Orientation=6)},
    "png": {"exif": exif_with(Orientation=2)},
    "webp": {"xmp": b'<rdf:Description tiff:Orientation="8"/>'},
}


@pytest.mark.parametrize("degrees", [None, -90])
@pytest.mark.parametrize("kind", TURNED_SOURCES)
def test_pixels_are_saved_as_they_are_whatever_the_orientation_tag(small, kind, degrees):
    image = Image.open(BytesIO(saved(small, kind, **TURNED_SOURCES[kind])))
    if degrees:
        image = image.rotate(degrees, expand=True)
    ours, pillows = (resaved(image, kind, quality=90) for kind in ("ccs", "png"))
    assert ours.size == pillows.size and psnr(ours, pillows) > 35
    assert image.getexif()[Base.Orientation] != 1


def test_an_orientation_that_cannot_be_saved_is_reported(small):
    exif = exif_with(Orientation=6, Artist="Ada")
    with pytest.warns(UserWarning, match="exif_transpose"):
        image = resaved(Image.fromarray(small), "ccs", exif=exif, dpi=(100, 200))
    assert (image.size, image.info["dpi"]) == ((90, 75), (100, 200))
    assert image.getexif()[Base.Artist] == "Ada"


@pytest.mark.parametrize(
    "options",
    [
        {"lossless": True},
        {"lossless": 1, "quality": 100},
        {"lossless": True, "save_all": True},
        {"quality": "keep"},
    ],
)
def test_a_promise_that_ccs_cannot_keep_is_an_error(small, tmp_path, options):
    with pytest.raises(ValueError, match=r"lossless|number"):
        Image.fromarray(small).save(tmp_path / "a.ccs", **options)
    assert not list(tmp_path.iterdir())


def test_the_transparency_option_is_honoured():
    image = Image.fromarray(np.uint8([[0, 200]] * 2))
    ours, pillows = (resaved(image, kind, transparency=0) for kind in ("ccs", "png"))
    assert ours.mode == "LA"
    assert ours.getchannel("A").tobytes() == pillows.convert("LA").getchannel("A").tobytes()


def test_each_frame_has_its_own_exif_and_the_users_info_stays(small):
    artists = ["Ada", None, "Bo"]
    tags = [{"exif": exif_with(Artist=artist)} if artist else {} for artist in artists]
    pages = [Image.open(BytesIO(saved(small, "png", **each))) for each in tags]
    image = resaved(pages[0], "ccs", save_all=True, append_images=pages[1:], keep_metadata=True)
    image.info["mine"] = 1
    for frame in (0, 1, 2, 0):
        image.seek(frame)
        assert image.getexif().get(Base.Artist) == artists[frame]
    assert image.info["mine"] == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda image: pickle.loads(pickle.dumps(image))])
def test_a_pickled_frame_is_an_image_of_one_frame(small, clone):
    first, second = Image.fromarray(small), Image.fromarray(small[:40, :50])
    image = resaved(first, "ccs", save_all=True, append_images=[second])
    image.seek(1)
    twin = clone(image)
    assert (twin.tell(), twin.n_frames) == (0, 1)
    assert [frame.tobytes() for frame in ImageSequence.Iterator(twin)] == [image.tobytes()]
    twin.thumbnail((10, 10))
    assert resaved(twin, "tiff", save_all=True).size == (10, 8)


def test_a_thumbnail_keeps_its_info_as_that_of_a_jpeg_does(small):
    thumbnails = [resaved(Image.fromarray(small), kind, dpi=(300, 300)) for kind in ("ccs", "jpeg")]
    for image in thumbnails:
        image.info["mine"] = 1
        image.thumbnail((10, 10))
        assert (image.size, image.info["dpi"], image.info["mine"]) == ((10, 8), (300, 300), 1)
    assert psnr(*thumbnails) > 35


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
