"""EXIF and XMP: dropped by default, and kept on request."""

import json
from io import BytesIO
from pathlib import Path

import h5py
import numpy as np
import pytest
from conftest import psnr
from hypothesis import given
from hypothesis import strategies as st
from image_files import saved
from PIL import Image

from ccs_cli import CcsError, Decoder, encode
from ccs_cli.images import exif
from ccs_cli.images.privacy import EXIF_TAG, GPS_TAG

DATE, ORIENTATION, TAKEN = 306, 274, 36867
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6" dc:title="Tea"/></x:xmpmeta>'


@pytest.fixture
def from_a_camera(small):
    """Stored on its side, as JPEG."""
    tags = Image.Exif()
    tags[DATE], tags[ORIENTATION] = "2021:03:04 05:06:07", 6
    tags.get_ifd(EXIF_TAG)[TAKEN] = "2020:01:02 03:04:05"
    tags.get_ifd(GPS_TAG)[2] = (48.0, 51.0, 30.0)
    return saved(np.rot90(small), "jpeg", exif=tags, xmp=XMP, quality=95)


def test_the_default_keeps_none_and_info_tells_of_a_location(ccs_here, from_a_camera):
    Path("a.jpg").write_bytes(from_a_camera)
    ccs_here("encode", "a.jpg")
    assert not json.loads(ccs_here("info", "a.ccs", "--json").out)["location"]
    assert list(h5py.File(BytesIO(Path("a.ccs").read_bytes()))) == ["page0"]
    ccs_here("encode", "a.jpg", "--keep-metadata", "-f")
    told = ccs_here("info", "a.ccs").out
    assert "holds EXIF, XMP" in told and "holds a location" in told


@pytest.mark.parametrize("kind", ["png", "jpeg", "tiff", "webp", "avif"])
def test_they_are_written_back_and_the_picture_is_turned_once(from_a_camera, small, kind):
    data = encode(from_a_camera, keep_metadata=True).to_bytes()
    Decoder(initial=True).save(data, stream := BytesIO(), kind)
    image = Image.open(stream)
    tags = image.getexif()
    assert tags.get(ORIENTATION, 1) == 1 and tags[DATE].startswith("2021")
    assert tags.get_ifd(EXIF_TAG)[TAKEN].startswith("2020")
    assert tags.get_ifd(GPS_TAG)[2] == (48, 51, 30)
    assert b'<rdf:Description tiff:Orientation="1" dc:title="Tea" />' in image.info["xmp"]
    assert psnr(image, small) > 30


def test_a_size_counts_them_and_trimming_keeps_them(from_a_camera):
    encoded = encode(from_a_camera, size=2500, keep_metadata=True)
    assert len(encoded.to_bytes()) <= 2500
    assert b"Tea" in encoded.trim(size=2000).pages[0].appearance.metadata.xmp


def test_too_much_is_refused(small):
    data = saved(small, "webp", xmp=bytes(9 << 20))
    assert len(encode(data).to_bytes()) < 5000
    with pytest.raises(CcsError, match="over the limit of 8 MiB"):
        encode(data, keep_metadata=True)


def test_damage_to_them_never_costs_the_picture(from_a_camera, small, ccs_here):
    encode(from_a_camera, keep_metadata=True).save("a.ccs")
    with h5py.File("a.ccs", "r+") as file:
        file["metadata"][20] ^= 1
    assert "damaged" in ccs_here("decode", "a.ccs", "--initial").err
    assert psnr(Image.open("a.decoded.png"), small) > 30

    Path("b.webp").write_bytes(saved(small, "webp", exif=b"II*\0\xff\xff\0\0"))
    assert "damaged" in ccs_here("encode", "b.webp", "--keep-metadata").err


VALUES = st.builds(
    lambda kind, count, seed: exif.Value(kind, np.random.default_rng(seed).bytes(8 * count)),
    st.sampled_from([1, 2, 3, 4, 5, 7, 10, 12]),
    st.integers(0, 4),
    st.integers(0, 99),
)


@given(
    st.dictionaries(st.integers(0, 30), VALUES, min_size=1),
    VALUES,
    st.sampled_from("<>"),
    st.integers(0, 999),
)
def test_any_tags_return_and_any_damage_is_passed_over(gps, date, order, seed):
    tags, rng = {DATE: date, GPS_TAG: gps}, np.random.default_rng(seed)
    data = bytearray(exif.pack(tags, order))
    assert exif.unpack(bytes(data)) == exif.Exif(tags, order)
    data[rng.integers(len(data))] = rng.integers(256)
    damaged = exif.unpack(bytes(data))
    assert exif.unpack(exif.pack(damaged.tags, damaged.order)).tags == damaged.tags
