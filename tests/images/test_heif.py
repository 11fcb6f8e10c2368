"""HEIC is an extra, and AVIF does without it."""

import struct
import sys
import tomllib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from image_files import SRGB, heic, saved

from ccs_cli import read_image
from ccs_cli.images.formats.png import cicp_in

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 4), np.uint8)


def test_no_default_install_holds_the_gpl_wheel():
    settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    installed = settings["project"]["dependencies"] + settings["dependency-groups"]["encoder"]
    assert not [name for name in installed if "heif" in name]
    assert settings["project"]["optional-dependencies"]["heic"][0].startswith("pillow-heif")


def test_heic_without_the_extra_names_it_and_spares_other_files(ccs_here, monkeypatch):
    Path("a.heic").write_bytes(heic(PIXELS, "RGBA"))
    Path("b.avif").write_bytes(saved(PIXELS, "avif", speed=10))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    messages = ccs_here("encode", "a.heic", "b.avif", status=1).err
    assert "a.heic: HEIC needs the extra `heic`; run `pip install '.[heic]'`" in messages
    assert Path("b.ccs").exists()


def tags_of(data):
    return cicp_in(read_image(data, page=1)[0].appearance.png_colour)


@pytest.mark.parametrize(
    "samples", [PIXELS, PIXELS[..., :3], np.stack([PIXELS] * 2)], ids=["alpha", "rgb", "frames"]
)
def test_the_colour_tags_of_avif_need_no_extra(monkeypatch, samples):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    data = imagecodecs.avif_encode(
        np.ascontiguousarray(samples), 90, speed=10, primaries=9, transfer=16, matrix=9
    )
    assert tags_of(bytes(data)) == (9, 16)


def test_an_icc_profile_overrides_the_tags_of_avif():
    data = bytearray(saved(PIXELS, "avif", speed=10, icc_profile=SRGB))
    struct.pack_into(">HH", data, data.index(b"nclx") + 4, 9, 16)
    assert tags_of(bytes(data)) is None


def test_tags_that_the_primary_image_does_not_own_are_left():
    data = bytearray(
        imagecodecs.avif_encode(
            PIXELS[..., :3].copy(), 90, speed=10, primaries=9, transfer=16, matrix=9
        )
    )
    count = data.index(b"ipma") + 14
    last = count + data[count]
    assert tags_of(bytes(data)) == (9, 16)
    data[last] = 0  # libavif lists the colour last; 0 stands for no property
    assert tags_of(bytes(data)) is None
