"""Untidy but whole files, colour tags and profiles, rarer formats, and the API's inputs."""

import struct
import subprocess
import sys
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
from conftest import psnr
from image_files import SRGB, heic, pixels, round_trip, saved, tiff, with_chunk
from PIL import Image, ImageCms, ImageFile

from ccs_cli import Picture, encode, load, read_image
from ccs_cli.errors import FormatError, LimitError
from ccs_cli.images.formats.png import END_CHUNK, chunk
from ccs_cli.images.picture import Appearance

JPEGS = [{}, {"progressive": True}, {"restart_marker_rows": 1, "subsampling": 0}]


def with_height(jpeg, height):
    field = max(jpeg.find(b"\xff\xc0\0\x11"), jpeg.find(b"\xff\xc2\0\x11")) + 5
    return jpeg[:field] + height.to_bytes(2) + jpeg[field + 2 :]


@pytest.mark.parametrize("options", JPEGS)
def test_a_jpeg_with_every_pixel_is_read_with_a_notice(small, options):
    clean = saved(small, "jpeg", quality=92, **options)
    (unended,), (surplus,) = read_image(clean[:-2]), read_image(with_height(clean, 32))
    assert "end marker" in unended.notice and np.array_equal(unended.pixels, pixels(clean))
    assert "more rows" in surplus.notice and np.array_equal(surplus.pixels[:31], pixels(clean)[:31])


@pytest.mark.parametrize("options", JPEGS)
@pytest.mark.parametrize("oddity", ["padding", "version"])
def test_a_harmless_warning_hides_no_cut(small, options, oddity):
    clean = saved(small, "jpeg", quality=92, **options)
    odd = (
        clean[:20] + b"\0\0" + clean[20:]
        if oddity == "padding"
        else clean.replace(b"JFIF\0\1", b"JFIF\0\7")
    )
    np.testing.assert_array_equal(pixels(odd), pixels(clean))
    cuts = [len(odd) - 60, *([odd.rindex(b"\xff\xd3")] if "subsampling" in options else [])]
    for cut in cuts:
        with pytest.raises(FormatError, match="cut"):
            read_image(odd[:cut] + b"\xff\xd9")


OTHER_BYTES = {
    "pattern": bytes(range(1, 200)) * 60,
    "text": b"Taken at the harbour, on a grey day in March.\r\n" * 200,
    "trailer": (b"\0\0\1\x0a\x0e\0\0\0Image_UTC_Data1514764800000SEFH" * 200)
    + b"\xff\x37\xff\xc4\0\3SEFT",
    "erased": b"\xff" * 9000,
}


@pytest.mark.parametrize("options", JPEGS)
@pytest.mark.parametrize("kind", OTHER_BYTES)
def test_other_bytes_may_stand_for_the_end_marker_but_not_for_pixels(small, options, kind):
    clean = saved(small, "jpeg", quality=92, **options)
    (picture,) = read_image(clean[:-2] + OTHER_BYTES[kind])
    assert "end marker" in picture.notice and np.array_equal(picture.pixels, pixels(clean))
    for lost in (100, 400, len(clean) // 2):
        with pytest.raises(FormatError, match="cut"):
            read_image(clean[:-lost] + OTHER_BYTES[kind])


def test_a_progressive_jpeg_cut_between_scans_is_refused(small):
    data = saved(small, "jpeg", progressive=True)
    with pytest.raises(FormatError, match="scans"):
        read_image(data[: data.rindex(b"\xff\xc4")])
    ended_early = data[: data.rindex(b"\xff\xc4")] + b"\xff\xd9"  # which is legal
    assert "finest scans" in read_image(ended_early)[0].notice


def with_bad_checksum(png, kind, body):
    return png[:33] + chunk(kind, body)[:-4] + b"oops" + png[33:]


def test_a_png_with_every_pixel_is_read_with_a_notice(small):
    clean = saved(small, "png")
    untidy = {
        "pHYs": with_bad_checksum(clean, b"pHYs", struct.pack(">IIB", 2835, 2835, 1)),
        "gAMA": with_bad_checksum(clean, b"gAMA", struct.pack(">I", 70000)),
        "iCCP": with_chunk(clean, b"iCCP", b"name\0\0not zlib"),
        "eXIf": with_chunk(clean, b"eXIf", b"not a TIFF header"),
        "end chunk": clean[:-12],
    }
    for cause, data in untidy.items():
        (picture,) = read_image(data)
        assert cause in picture.notice and picture.appearance == Appearance()
        np.testing.assert_array_equal(picture.pixels, small)
    with pytest.raises(
        FormatError, match="damaged"
    ):  # it would show what is meant to be transparent
        read_image(with_bad_checksum(clean, b"tRNS", bytes(6)))


def test_unsupported_variants_are_named(small):
    png = saved(small, "png")
    twelve_bits = bytes(imagecodecs.jpeg8_encode(small.astype(np.uint16) * 16, bitspersample=12))
    for data, name in (
        (png[:8] + chunk(b"CgBI", b"P\0 \6") + png[8:], "CgBI"),
        (twelve_bits, "12-bit JPEG"),
    ):
        with pytest.raises(FormatError, match=name):
            read_image(data)


def animated_png(first, *later):
    """`later` holds (samples, left, top, disposal, blend) for each further frame."""
    parts, number = [], 0
    for samples, left, top, disposal, blend in [(first, 0, 0, 0, 0), *later]:
        png = bytes(imagecodecs.png_encode(np.ascontiguousarray(samples)))
        control = struct.pack(
            ">IIIIIHHBB", number, *samples.shape[1::-1], left, top, 1, 9, disposal, blend
        )
        coded = png[png.index(b"IDAT") + 4 : -16]
        frame = (
            chunk(b"fdAT", struct.pack(">I", number + 1) + coded)
            if parts
            else chunk(b"IDAT", coded)
        )
        parts += [] if parts else [png[:33], chunk(b"acTL", struct.pack(">II", 1 + len(later), 0))]
        parts += [chunk(b"fcTL", control), frame]
        number += 2 if number else 1
    return b"".join(parts) + END_CHUNK


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_sixteen_bit_animation_keeps_its_depth(channels):
    first, patch = np.split(
        np.random.default_rng(0).integers(0, 65536, (14, 10, channels), np.uint16), [10]
    )
    data = animated_png(first, (patch, 0, 2, 2, 0), (patch[:, :3], 7, 6, 0, 0))
    second, third = first.copy(), first.copy()
    second[2:6], third[6:, 7:] = patch, patch[:, :3]
    for page, expected in enumerate([first, second, third], 1):
        np.testing.assert_array_equal(np.atleast_3d(pixels(data, page=page)), expected)


def test_an_animation_blends_its_frames():
    back, front = np.uint16([[[60000, 65535]]]), np.uint16([[[10000, 13107]]])
    assert pixels(animated_png(back, (front, 0, 0, 0, 1)), page=2).tolist() == [[[50000, 65535]]]


@pytest.mark.parametrize(("bits", "primaries", "transfer"), [(10, 9, 16), (12, 9, 18), (8, 12, 13)])
def test_colour_tags_reach_the_output(small, bits, primaries, transfer):
    image = small[:24, :32] if bits == 8 else small[:24, :32].astype(np.uint16) << bits - 8
    tags = {"primaries": primaries, "transfer": transfer, "matrix": 9}
    source = bytes(imagecodecs.avif_encode(image, 95, bitspersample=bits, speed=10, **tags))
    (name, png), (_, avif) = round_trip(source), round_trip(source, "avif")
    assert name == "png" and b"cICP" + bytes([primaries, transfer, 0, 1]) in png
    assert b"nclx" + struct.pack(">HH", primaries, transfer) in avif
    assert psnr(pixels(avif), pixels(source), np.iinfo(image.dtype).max) > 33
    with pytest.raises(FormatError, match="colour tags"):
        round_trip(source, "tiff")


def test_heic_is_read_with_its_depth_alpha_colour_and_orientation(small):
    exif = Image.Exif()
    exif[274] = 6
    (turned,) = read_image(heic(small, "RGB", exif=exif.tobytes(), icc_profile=SRGB))
    assert psnr(turned.pixels, np.rot90(small, -1)) > 33 and turned.appearance.icc == SRGB
    tags = {"color_primaries": 9, "transfer_characteristics": 18, "matrix_coefficients": 9}
    deep = np.dstack([small, small[..., 0]]).astype(np.uint16) * 257
    data = heic(deep, "RGBA;16", **tags)
    assert psnr(pixels(data), deep, 65535) > 33 and b"cICP\x09\x12" in round_trip(data)[1]
    with pytest.raises(FormatError, match="cut"):
        read_image(data[:-200])
    with pytest.raises(LimitError):
        read_image(data, max_pixels=1000)


def test_a_profile_goes_only_on_pixels_of_its_colour_space(small):
    lab = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    linear_grey = bytes(imagecodecs.cms_profile("gray", gamma=1.0))
    mismatched = [
        saved(Image.fromarray(small).convert("LAB"), "tiff", icc_profile=lab),
        saved(small[..., 0], "jpeg", icc_profile=SRGB),
        tiff(small, iccprofile=linear_grey),
    ]
    for source in mismatched:
        assert not Image.open(BytesIO(round_trip(source)[1])).info.get("icc_profile")
    grey = saved(np.full((16, 16), 55, np.uint8), "png", icc_profile=linear_grey)
    assert Image.open(BytesIO(round_trip(grey)[1])).info["icc_profile"] == linear_grey
    for name in ("webp", "avif"):
        image = Image.open(BytesIO(round_trip(grey, name)[1]))
        assert not image.info.get("icc_profile") and abs(np.mean(image) - 128) < 2


@pytest.mark.parametrize("dpi", [(70000, 70000), (300, 2_540_000), (0.25, 0.5)])
def test_jpeg_holds_any_dpi(small, dpi):
    (picture,) = read_image(
        round_trip(tiff(small[:16, :16], resolution=dpi, resolutionunit="inch"), "jpeg")[1]
    )
    assert picture.appearance.dpi == pytest.approx(dpi)


GREY = np.zeros((8, 8), np.uint8)


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (Picture(np.zeros((8, 8, 4), np.uint8)), "pixels"),
        (Picture([[1, 2]]), "pixels"),
        (Picture(GREY > 0), "bool"),
        (Picture(GREY, GREY[:4]), "alpha"),
        (Picture(GREY, GREY.astype(float)), "alpha"),
        (Picture(GREY, appearance={}), "appearance"),
        (Picture(GREY, appearance=Appearance(icc="sRGB")), "bytes"),
        (Picture(GREY, appearance=Appearance(png_colour=b"junk")), "chunks"),
        (Picture(GREY, appearance=Appearance(dpi=300)), "dpi"),
        (Picture(GREY + np.uint16(5000), appearance=Appearance(white=4095)), "white"),
        (Picture(GREY, appearance=Appearance(no_data=-9999)), "no_data"),
        (np.zeros((3, 8, 8)), r"not \(3, 8, 8\)"),
        (None, "NoneType"),
    ],
)
def test_what_is_no_image_is_named(picture, message):
    with pytest.raises(FormatError, match=message):
        encode(picture)


def test_a_tensor_or_an_array_in_the_wrong_place_is_named():
    import torch

    with pytest.raises(FormatError, match=r"torch tensor.*permute"):
        encode(torch.zeros(8, 8, 3))
    with pytest.raises(FormatError, match="not ndarray"):
        load(GREY)


def test_a_big_endian_picture_is_the_same_picture(small):
    deep = small[..., :2].astype(np.uint16) * 9
    swapped = deep.astype(">u2")
    assert encode(Picture(swapped[..., 0], swapped[..., 1])).to_bytes() == encode(deep).to_bytes()


@pytest.mark.parametrize("kind", ["webp", "gif", "bmp"])
def test_pillows_settings_neither_change_nor_matter(small, monkeypatch, kind):
    data = saved(small, kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert pixels(data).shape == small.shape
    with pytest.raises(FormatError):
        read_image(data[:-300])
    with pytest.raises(LimitError):
        read_image(data, max_pixels=1000)
    assert (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES) == (100, True)


def test_encoding_leaves_the_bomb_guard_on_and_imports_only_its_decoder(small):
    script = (
        "import sys, PIL.Image, ccs_cli; ccs_cli.encode('-'); assert PIL.Image.MAX_IMAGE_PIXELS;"
        "heavy = {'imagecodecs', 'simplejpeg', 'tifffile', 'pillow_heif', 'scipy'};"
        "assert not heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], input=saved(small, "webp"), check=True)
