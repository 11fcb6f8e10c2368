"""Steps that follow the eye, and the small things that they keep."""

from io import BytesIO

import numpy as np
import pytest
from conftest import psnr
from image_files import saved
from PIL import Image, ImageDraw, ImageFont

from ccs_cli import CcsError, decode, encode, operator
from ccs_cli.bench.metrics import ssimulacra2
from ccs_cli.images.planes import Planes
from ccs_cli.sensing import adaptive
from ccs_cli.sensing.scene import Scene
from ccs_cli.sensing.steps import FOR_THE_EYE


def test_at_one_size_each_tuning_wins_by_its_own_measure(photo):
    image = photo[:256, 150:406]
    for_eye, for_psnr = (decode(encode(image, bpp=0.7, tune=tune)) for tune in ("eye", "psnr"))
    assert ssimulacra2(image, for_eye) > ssimulacra2(image, for_psnr) + 2
    assert 0 < psnr(for_psnr, image) - psnr(for_eye, image) < 1


@pytest.mark.parametrize("quality", [30, 75, 92])
def test_a_quality_looks_about_as_good_as_that_jpeg_in_fewer_bytes(photo, quality):
    jpeg, data = saved(photo, "jpeg", quality=quality), encode(photo, quality=quality).to_bytes()
    lead = ssimulacra2(photo, decode(data)) - ssimulacra2(
        photo, np.asarray(Image.open(BytesIO(jpeg)))
    )
    assert -3 < lead < 12 and len(data) < 0.85 * len(jpeg)


def test_only_ordinary_8_bit_pictures_are_tuned_for_the_eye_by_default(small):
    deep = small.astype(np.uint16) * 200
    for options in ({}, {"bpp": 3}):
        assert (
            encode(small, **options).to_bytes() == encode(small, tune="eye", **options).to_bytes()
        )
        assert encode(deep, **options).to_bytes() == encode(deep, tune="psnr", **options).to_bytes()
    for options in ({"tune": "ear"}, {"tune": "eye", "ratio": "1/8"}):
        with pytest.raises(CcsError, match="tune"):
            encode(small, **options)


def small_things(kind, ground, ink, seed):
    """A picture, and a label for the pixels of each thing."""
    labels, rng = Image.new("L", (128, 128)), np.random.default_rng(seed)
    for number, (top, left) in enumerate(
        np.mgrid[:4, :4].reshape(2, -1).T * 32 + rng.integers(4, 22, (16, 2)), 1
    ):
        reach = {"speck": (0, 0), "star": (1, 1), "line": (9, int(rng.integers(9)))}[kind]
        draw = ImageDraw.Draw(labels)
        (draw.line if kind == "line" else draw.rectangle)(
            [left, top, left + reach[0], top + reach[1]], number
        )
    labels = np.asarray(labels)
    return np.where(labels, ink, ground).astype(np.uint8), labels


@pytest.mark.parametrize("tune", ["eye", "psnr"])
@pytest.mark.parametrize(
    ("kind", "ground", "ink"),
    [("speck", 200, 90), ("speck", 20, 100), ("star", 10, 50), ("line", 150, 125)],
)
def test_what_jpeg_keeps_is_kept(kind, ground, ink, tune):
    image, labels = small_things(kind, ground, ink, ink)
    ours, jpeg = (
        decode(encode(image, tune=tune)),
        np.asarray(Image.open(BytesIO(saved(image, "jpeg")))),
    )
    for number in range(1, 17):
        kept, by_jpeg = (
            (each[labels == number].mean() - ground) / (ink - ground) for each in (ours, jpeg)
        )
        assert by_jpeg < 0.3 or kept > 2 / 3 * min(by_jpeg, 1)


def faint_text(ink, paper, size):
    image, font = Image.new("L", (64, 64), paper), ImageFont.load_default(size)
    for line, words in enumerate(["Sparse 2006", "basis pursuit", "y = Ax + e", "mirror 1024"]):
        ImageDraw.Draw(image).text((1, line * (size + 4)), words, ink, font)
    return np.asarray(image)


def weave(ground, amplitude, *waves):
    """Each wave is its number of cycles per pixel, down and across."""
    phases = 2 * np.pi * np.tensordot(waves, np.mgrid[:64, :64], 1)
    return np.rint(ground + amplitude * np.cos(phases).sum(0)).astype(np.uint8)


FAINT_PICTURES = {
    "text on white": faint_text(245, 255, 11),
    "large text on grey": faint_text(140, 128, 14),
    "small text on black": faint_text(30, 20, 9),
    "upright threads": weave(180, 4, (0, 1 / 4)),
    "twill": weave(200, 4, (1 / 7, 1 / 7)),
    "canvas": weave(150, 3, (0, 1 / 5), (1 / 5, 0)),
}


@pytest.mark.parametrize("tune", ["eye", "psnr"])
@pytest.mark.parametrize("name", FAINT_PICTURES)
def test_faint_text_and_weaves_keep_two_thirds_of_the_contrast_that_jpeg_keeps(name, tune):
    image = FAINT_PICTURES[name]
    detail = image - image.mean()
    ours, jpeg = decode(encode(image, tune=tune)), Image.open(BytesIO(saved(image, "jpeg")))
    kept, by_jpeg = (np.vdot(detail, each) / np.vdot(detail, detail) for each in (ours, jpeg))
    assert by_jpeg > 0.5 and kept > 2 / 3 * by_jpeg


def test_a_size_takes_about_one_pass(photo, monkeypatch):
    passes, with_every_row = [], adaptive.with_every_row
    monkeypatch.setattr(
        adaptive,
        "with_every_row",
        lambda *arguments: passes.append(1) or with_every_row(*arguments),
    )
    for size in (8_000, 20_000, 50_000):
        assert 0.98 * size < len(encode(photo, size=size).to_bytes()) <= size
    assert len(passes) <= 6


def test_keeping_faint_detail_costs_a_photo_little(photo):
    page = encode(photo).pages[0]
    scene = Scene(page, operator(), Planes(photo), FOR_THE_EYE)
    without = adaptive.with_every_row({scene: page.header.steps[0]})[0]
    assert 1 < len(page.values.coded) / len(without.values.coded) < 1.03
