import struct
import zlib
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
import tifffile
from conftest import psnr
from image_files import SRGB, described_tiff, pixels, round_trip, saved, tiff, with_chunk
from PIL import Image, ImageOps

from ccs_cli import Decoder, encode, read_image
from ccs_cli.errors import FormatError, LimitError
from ccs_cli.images.formats.png import chunk
from ccs_cli.images.write import FORMATS
from ccs_cli.limits import MAX_PAGES, MAX_PROFILE


@pytest.mark.parametrize("kind", ["png", "jpeg", "tiff", "webp", "avif", "bmp", "gif", "ppm"])
def test_every_kind_is_read_by_content_and_refused_when_cut(small, kind):
    data = saved(small, kind)
    assert psnr(pixels(data), Image.open(BytesIO(data)).convert("RGB")) > 50
    for length in (10, len(data) // 2, len(data) - 40):
        with pytest.raises(FormatError):
            read_image(data[:length])


@pytest.mark.parametrize("name", FORMATS)
def test_every_output_format_holds_the_image(small, name):
    assert psnr(Image.open(BytesIO(round_trip(saved(small, "png"), name)[1])), small) > 33


@pytest.mark.parametrize("progressive", [False, True])
def test_a_damaged_jpeg_is_refused_and_an_untidy_one_is_not(small, progressive):
    data = saved(small, "jpeg", progressive=progressive)
    most = len(data) * 4 // 5
    repeated = data[:-2] + data[-150:]
    for damaged in (data[:most] + b"\xff\xd9", data[:most] + bytes(len(data) - most), repeated):
        with pytest.raises(FormatError, match="damaged"):
            read_image(damaged)
    for untidy in (
        data + b"trailer",
        data[:20] + bytes(3) + data[20:],
        data[:-2] + bytes(300) + data[-2:],
    ):
        assert psnr(pixels(untidy), pixels(data)) > 50


@pytest.mark.parametrize(
    "dtype", ["uint16", "int8", "int16", "uint32", "int32", "float16", "float32", "float64"]
)
@pytest.mark.parametrize("channels", [1, slice(3)])
def test_deep_samples_keep_type_and_scale(small, dtype, channels):
    source = small[..., channels].astype(float)
    low, span = {"u": (291, 403), "i": (-100, 220), "f": (-0.004, 0.01)}[dtype[0]]
    image = (low + source / 255 * span).astype(dtype)
    name, data = round_trip(tiff(image, photometric="rgb" if image.ndim == 3 else "minisblack"))
    back = imagecodecs.png_decode(data) if name == "png" else tifffile.imread(BytesIO(data))
    assert name == ("png" if dtype == "uint16" else "tiff")
    assert back.dtype == dtype and psnr(back, image, span) > 34


@pytest.mark.parametrize("channels", [1, slice(3)])
def test_sixteen_bit_png_and_pnm_are_read_exactly(small, channels):
    image = small[..., channels].astype(np.uint16) * 255 + 7
    head = f" # comment 9\n{image.shape[1]} {image.shape[0]}\n65535\n".encode()
    binary = b"P%d" % (image.ndim + 3) + head + image.astype(">u2").tobytes()
    text = b"P%d" % image.ndim + head + " ".join(map(str, image.ravel())).encode()
    for data in (imagecodecs.png_encode(image), binary, text):
        np.testing.assert_array_equal(pixels(bytes(data)), image)


def test_twelve_bits_keep_their_values_and_their_white(small):
    image = small.astype(np.uint16) * 16
    for source in (
        tiff(image, bitspersample=12),
        b"P6 90 75 4095\n" + image.astype(">u2").tobytes(),
    ):
        page = tifffile.TiffFile(BytesIO(round_trip(source)[1])).pages[0]
        assert page.bitspersample == 12 and psnr(page.asarray(), image, 4095) > 34
        assert round_trip(source, "pnm")[1].startswith(b"P6 90 75 4095\n")


def test_a_deep_avif_keeps_its_depth(small):
    image = small.astype(np.uint16) * 4
    read = pixels(bytes(imagecodecs.avif_encode(image, level=100, bitspersample=10, speed=10)))
    assert read.dtype == np.uint16 and psnr(read / 65535, image / 1023, 1) > 60


def test_tiff_layouts_give_the_colours_a_viewer_shows(small):
    grey, palette = small[..., 1], np.random.default_rng(0).integers(0, 256, (3, 256), np.uint16)
    cases = [
        (
            tiff(
                small.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", tile=(16, 16)
            ),
            small,
        ),
        (tiff(255 - grey, photometric="miniswhite"), grey),
        (tiff(grey > 99, photometric="miniswhite"), 255 * (grey <= 99)),
        (tiff(grey >> 4, bitspersample=4), (grey >> 4) * 17),
        (tiff(grey >> 6, bitspersample=2), (grey >> 6) * 85),
        (tiff(grey, colormap=palette * 257), palette.T[grey]),
        (tiff(grey, colormap=np.tile(np.arange(256, dtype=np.uint16) * 256, (3, 1))), grey),
        (
            tiff(np.dstack([small // 5, np.full_like(grey, 51)]), extrasamples=["assocalpha"]),
            np.dstack([small // 5 * 5, np.full_like(grey, 51)]),
        ),
    ]
    for data, expected in cases:
        np.testing.assert_array_equal(pixels(data), expected)
    for data in (
        tiff(small, compression="jpeg"),
        saved(Image.fromarray(small).convert("YCbCr"), "tiff"),
    ):
        assert psnr(pixels(data), small) > 28


def test_a_min_is_white_float_tiff_stays_one(small):
    data = round_trip(tiff(small[..., 0].astype(np.float32), photometric="miniswhite"))[1]
    page = tifffile.TiffFile(BytesIO(data)).pages[0]
    assert page.photometric == 0 and psnr(page.asarray(), small[..., 0]) > 34


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize("plain", [False, True])
def test_alpha_is_exact(small, dtype, colours, plain):
    alpha = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, small.shape[:2], dtype)
    for each in (alpha, np.full_like(alpha, 200)):
        source = bytes(
            imagecodecs.png_encode(np.dstack([small[..., :colours].astype(dtype), each]))
        )
        _, back = round_trip(source, plain=plain)
        np.testing.assert_array_equal(imagecodecs.png_decode(back)[..., colours], each)
    np.testing.assert_array_equal(
        tifffile.imread(BytesIO(round_trip(source, "tiff")[1]))[..., colours], each
    )


def test_a_transparent_colour_becomes_alpha():
    image = np.array([[1000, 1001], [3, 1000]], np.uint16)
    png = with_chunk(bytes(imagecodecs.png_encode(image)), b"tRNS", struct.pack(">H", 1000))
    assert pixels(png)[..., 1].tolist() == [[0, 65535], [65535, 0]]
    gif = saved(Image.fromarray(np.array([[0, 9]], np.uint8)), "gif", transparency=9)
    assert pixels(gif)[..., -1].tolist() == [[255, 0]]


@pytest.mark.parametrize("kind", ["jpeg", "webp", "tiff", "png", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright_exactly_once(small, kind, orientation):
    small = small[:24, :40]
    exif, marked = Image.Exif(), Image.fromarray(small)
    exif[274] = marked.getexif()[274] = orientation
    data, upright = saved(small, kind, exif=exif), ImageOps.exif_transpose(marked)
    back = Image.open(BytesIO(round_trip(data)[1]))
    assert back.size == upright.size and psnr(back, upright) > 26 and 274 not in back.getexif()
    assert psnr(Decoder(initial=True).decode(encode(Image.open(BytesIO(data)))), upright) > 26


@pytest.mark.parametrize("source", ["png", "jpeg", "tiff"])
@pytest.mark.parametrize("target", ["png", "jpeg", "tiff"])
def test_profile_and_dpi_are_kept_and_the_rest_is_dropped(small, source, target):
    exif = Image.Exif()
    exif[315] = "a private name"
    data = saved(
        small,
        source,
        icc_profile=SRGB,
        dpi=(300, 150),
        **({} if source == "tiff" else {"exif": exif}),
    )
    out = round_trip(data, target)[1]
    info = Image.open(BytesIO(out)).info
    assert info["icc_profile"] == SRGB
    assert np.allclose(np.array(info["dpi"], float), (300, 150), atol=0.1)
    assert b"private" not in out + encode(data, plain=True).to_bytes()


def test_png_gamma_is_kept_and_no_dpi_is_invented(small):
    png = with_chunk(saved(small, "png"), b"gAMA", struct.pack(">I", 70000))
    assert Image.open(BytesIO(round_trip(png)[1])).info == {"gamma": 0.7}
    exif = Image.Exif()
    exif[274] = 1
    assert read_image(saved(small, "jpeg", exif=exif))[0].appearance.dpi is None


@pytest.mark.parametrize("kind", ["jpeg", "tiff"])
def test_cmyk_becomes_rgb_with_a_notice(small, kind):
    (picture,) = read_image(
        saved(
            Image.fromarray(small).convert("CMYK"),
            kind,
            **({"quality": 98} if kind == "jpeg" else {}),
        )
    )
    assert psnr(picture.pixels, small) > 35 and "CMYK" in picture.notice


def test_pages_of_any_size_and_type_come_back_as_pages(small):
    pages = [small, small[:20, :33, 0].astype(np.uint16), small[:9, :50]]
    name, data = round_trip(tiff(*pages))
    back = [page.asarray() for page in tifffile.TiffFile(BytesIO(data)).pages]
    assert name == "tiff"
    assert [(p.shape, p.dtype) for p in back] == [(p.shape, p.dtype) for p in pages]
    np.testing.assert_array_equal(pixels(tiff(*pages), page=2), pages[1])
    with pytest.raises(FormatError, match="no page 4"):
        read_image(tiff(*pages), page=4)


def test_a_stack_cut_between_pages_is_refused(small):
    data = tiff(small, small, small)
    with pytest.raises(FormatError, match="cut"):
        read_image(data[: tifffile.TiffFile(BytesIO(data)).pages[2].offset])


def test_thumbnails_are_not_pages(small):
    with tifffile.TiffWriter(stream := BytesIO()) as writer:
        writer.write(small)
        writer.write(small[::4, ::4], subfiletype=1)
    mpo = saved(small, "mpo", save_all=True, append_images=[Image.fromarray(small[::4, ::4])])
    for data in (stream.getvalue(), mpo):
        assert [picture.pixels.shape for picture in read_image(data)] == [small.shape]


@pytest.mark.parametrize("kind", ["gif", "png", "webp", "avif"])
def test_an_animation_needs_a_page(small, kind):
    data = saved(small, kind, save_all=True, append_images=[Image.fromarray(255 - small)])
    with pytest.raises(FormatError, match="--page"):
        read_image(data)
    assert psnr(pixels(data, page=2)[..., :3], 255 - small) > 26


def test_an_output_format_that_would_lose_something_is_refused(small):
    cases = [
        (small.astype(np.uint16), "jpeg", "uint16"),
        (small[..., :2], "bmp", "alpha"),
        ([small, small], "png", "pages"),
    ]
    for image, name, reason in cases:
        with pytest.raises(FormatError, match=reason):
            encode(image).image_format(name)


def test_limits_are_checked_on_headers(small):
    png = saved(small, "png")
    giant_header = chunk(b"IHDR", struct.pack(">IIBBBBB", 30000, 30000, 8, 2, 0, 0, 0))
    giant = png[:8] + giant_header + png[33:]
    bomb = with_chunk(png, b"iCCP", b"x\0\0" + zlib.compress(bytes(MAX_PROFILE + 1), 1))
    frames = np.zeros((MAX_PAGES + 1, 1, 2), np.uint8)
    stack = described_tiff(frames, photometric="minisblack", truncate=True)
    for data, reason in (
        (giant, "pixels"),
        (b"P5 30000 30000 255\n", "pixels"),
        (bomb, "profile"),
        (stack, "pages"),
    ):
        with pytest.raises(LimitError, match=reason):
            read_image(data)
