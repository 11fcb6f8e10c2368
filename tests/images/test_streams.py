"""Stacks, masks, files in a row, and pipes."""

import io
import struct
import sys
from io import BytesIO
from types import SimpleNamespace

import imagecodecs
import numpy as np
import pytest
import tifffile
from conftest import psnr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from image_files import described_tiff, heic, pixels, round_trip, saved, tiff
from PIL import Image

from ccs_cli import Decoder, encode, load, read_image
from ccs_cli.errors import FormatError, LimitError

KINDS = ["png", "jpeg", "tiff", "webp", "avif", "bmp", "gif", "ppm"]


@pytest.fixture
def frames(small):
    return np.stack([np.roll(small[:20, :33, 1], 5 * index, 1) for index in range(6)])


@pytest.mark.parametrize("kind", KINDS)
def test_files_in_a_row_are_pages(small, kind):
    files = [
        saved(small[:30, :41], kind),
        saved(small[40:, 50:], kind),
        saved(small[:9, :9, 0], "png"),
    ]
    for stream in (
        b"".join(files),
        b"\n".join(files) + b"\n\0\0" if kind != "avif" else b"".join(files),
    ):
        pages = read_image(stream)
        assert len(pages) == 3 and not any(page.notice for page in pages)
        for page, file in zip(pages, files, strict=True):
            np.testing.assert_array_equal(page.with_alpha(), pixels(file))
    np.testing.assert_array_equal(pixels(stream, page=2), pixels(files[1]))
    with pytest.raises(FormatError):
        read_image(files[0] + files[1][: len(files[1]) // 2])
    with pytest.raises(LimitError):
        read_image(stream, max_pixels=30 * 41 + 100)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_later_file_is_read_from_its_own_bytes(small, tmp_path, compression):
    """Pillow reads Lab TIFFs, and would go to the descriptor of a file if it had one."""
    files = []
    for part in small[:30, :40], small[30:60, 40:80]:
        lab = Image.fromarray(part).convert("LAB")
        lab.save(file := BytesIO(), "tiff", compression=compression)
        files.append(file.getvalue())
    (path := tmp_path / "two.tif").write_bytes(b"".join(files))
    for given_as in path, path.read_bytes():
        np.testing.assert_array_equal(read_image(given_as)[1].pixels, pixels(files[1]))


def test_what_else_follows_an_image_is_named(small):
    jpeg = saved(small, "jpeg")
    assert "9 bytes after" in read_image(jpeg + b"a trailer")[0].notice
    with pytest.raises(FormatError, match="follows"):
        read_image(jpeg + encode(small).to_bytes())
    assert len(read_image(tiff(small) + b"unused bytes" + tiff(small))) == 2
    assert len(read_image(heic(small, "RGB") * 2)) == 2


def test_what_a_camera_attaches_is_no_page(small):
    gain_map = saved(small[::4, ::4, 0], "jpeg")
    listed = (
        saved(small, "jpeg", xmp=b'<Container:Item Item:Length="%d"/>' % len(gain_map)) + gain_map
    )
    mpo = saved(small, "mpo", save_all=True, append_images=[Image.fromarray(small[::4, ::4])])
    for data in (listed, mpo):
        first, second = read_image(data * 2)
        assert first.pixels.shape == second.pixels.shape == small.shape
        assert "primary" in first.notice


@pytest.mark.parametrize("plain", [False, True])
def test_nothing_may_follow_a_ccs_file(small, plain):
    data = encode(small, plain=plain).to_bytes()
    for more in (data, saved(small, "png"), b"\0\0x"):
        with pytest.raises(FormatError, match="follows"):
            load(data + more)
    assert load(data + b"\n\0").headers == load(data).headers


@given(
    st.data(),
    st.sampled_from([1, 3, 100, 255, 4095, 65535]),
    st.sampled_from([1, 3]),
    st.booleans(),
)
def test_any_pnm_is_read_exactly(data, white, channels, as_text):
    image = data.draw(arrays("uint16", (3, 5, channels), elements=st.integers(0, white)))
    blank = data.draw(st.sampled_from([b" ", b"\n", b"\r\n", b" # P6 9 9\n"]))
    head = blank.join([b"P%d" % ((2 if as_text else 5) + channels // 3), b"5", b"3", b"%d" % white])
    head += blank if blank == b"\r\n" else b"\n"
    text = b"".join(b"%d%s" % (value, blank) for value in image.ravel())
    file = head + (text if as_text else image.astype(">u2" if white > 255 else "u1").tobytes())
    first, second = read_image(file * 2)
    expected = image if white > 255 else np.rint(image / white * 255)
    assert (np.atleast_3d(first.pixels) == expected).all() and (second.pixels == first.pixels).all()


def test_bitmaps_are_black_where_set():
    for data in (b"P1 3 2\n101 0#\n10", b"P4 3 2\n\xa0\x40"):
        assert pixels(data).tolist() == [[0, 255, 0], [255, 0, 255]]


@pytest.mark.parametrize(
    ("magic", "scale", "dtype"), [("PF", -1, "<f4"), ("PF", 2.5, ">f4"), ("Pf", -1, "<f4")]
)
def test_pfm_is_read_upright(small, magic, scale, dtype):
    image = (small if magic == "PF" else small[..., 0]) / np.float32(7)
    data = f"{magic}\n90 75\n{scale}\n".encode() + image[::-1].astype(dtype).tobytes()
    np.testing.assert_array_equal(pixels(data), image)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("uint8", {"photometric": "minisblack"}),
        ("uint16", {"imagej": True, "metadata": {"axes": "TYX"}, "byteorder": ">"}),
        ("float32", {"imagej": True, "metadata": {"axes": "ZYX"}}),
    ],
)
def test_a_stack_with_one_directory_has_all_its_frames(frames, dtype, options):
    data = described_tiff(frames.astype(dtype), truncate=True, **options)
    np.testing.assert_array_equal([page.pixels for page in read_image(data)], frames)
    np.testing.assert_array_equal(pixels(data, page=5), frames[4])
    assert len(read_image(data * 2)) == 12
    with pytest.raises(FormatError, match="6 frames"):
        read_image(data[:-100])
    with pytest.raises(LimitError):
        read_image(data, max_pixels=frames.size - 1)


def test_a_metamorph_stack_has_all_its_planes(frames):
    per_plane = [(33628, "2I", 6, (0, 0) * 6, True), (33629, "2I", 6, (1, 1) * 6, True)]
    data = tiff(frames[0], extratags=per_plane) + frames[1:].tobytes()
    np.testing.assert_array_equal([page.pixels for page in read_image(data)], frames)


IMAGEJ = {"imagej": True, "resolution": (4, 2.5)}
OME_SCALE = {
    "PhysicalSizeX": 0.25,
    "PhysicalSizeXUnit": "µm",
    "PhysicalSizeZ": 3.0,
    "TimeIncrement": 1.5,
}


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "scale"),
    [
        (
            (3, 2),
            "uint8",
            IMAGEJ,
            {"axes": "ZCYX", "unit": "um", "spacing": 2.5, "mode": "composite"},
        ),
        ((2, 3), "float32", IMAGEJ, {"axes": "TZYX", "unit": "\\u00B5m", "finterval": 0.5}),
        ((), "uint16", IMAGEJ, {"axes": "YX", "unit": "nm"}),
        ((2, 3), "uint16", {"ome": True}, {"axes": "CTYX", **OME_SCALE}),
        ((3, 1, 2), "int32", {}, {"axes": "TEZYX", "spacing": 7}),
    ],
)
def test_a_hyperstack_keeps_its_axes_and_scale(frames, tmp_path, shape, dtype, options, scale):
    stack = frames[: int(np.prod(shape))].reshape(*shape, 20, 33).astype(dtype)
    data = described_tiff(
        stack, photometric="minisblack", metadata=scale | {"Name": "private"}, **options
    )
    name, back = round_trip(data)
    before, after = (tifffile.TiffFile(BytesIO(each)) for each in (data, back))
    assert name == "tiff" and b"private" not in back + encode(data).to_bytes()
    (series,) = after.series
    assert series.kind == before.series[0].kind
    assert (series.axes, series.shape) == (scale["axes"], stack.shape)
    assert after.pages[0].resolution == before.pages[0].resolution
    assert psnr(after.asarray(), stack) > 34
    described = after.imagej_metadata or (after.shaped_metadata or [None])[0]
    described = described or tifffile.xml2dict(after.ome_metadata)["OME"]["Image"]["Pixels"]
    assert all(described[key] == value for key, value in scale.items() if key != "axes")
    Decoder(initial=True).save(load(encode(data).to_bytes(), page=1), tmp_path / "one.tif")
    (one,) = read_image(tmp_path / "one.tif")
    assert one.pixels.shape == (20, 33)
    assert one.appearance.stack.scale == read_image(data)[0].appearance.stack.scale


def test_a_description_that_does_not_fit_loses_no_page(frames):
    pages = read_image(tiff(*frames, description="ImageJ=1.53\nimages=4\nslices=2\nchannels=2\n"))
    assert len(pages) == 6
    assert pages[0].appearance.stack is None
    assert "loose pages" in pages[0].notice


@pytest.mark.parametrize(
    ("dtype", "opaque", "zoom"), [("uint8", 255, 1), ("uint16", 65535, 2), ("float32", 1, 1)]
)
def test_a_tiff_mask_is_the_alpha(small, dtype, opaque, zoom):
    visible = small[..., 1] > 60
    with tifffile.TiffWriter(stream := BytesIO()) as writer:
        writer.write(small[..., 0])
        writer.write(small.astype(dtype), photometric="rgb")
        writer.write(small[::2, ::2], subfiletype=1)
        writer.write(visible.repeat(zoom, 0).repeat(zoom, 1), photometric="mask", subfiletype=4)
        writer.write(visible[::2, ::2], photometric="mask", subfiletype=5)
    bare, masked = read_image(stream.getvalue())
    assert bare.alpha is None and masked.alpha.dtype == dtype
    np.testing.assert_array_equal(masked.alpha, visible * opaque)


@pytest.mark.parametrize("codec", ["jpeg", "png", "webp", "jpeg2000", "jpegxl", "lerc"])
@pytest.mark.parametrize("tile", [None, (16, 16)])
def test_a_strip_or_tile_larger_than_declared_is_refused(small, codec, tile):
    options = {"compression": codec, "tile": tile, "photometric": "rgb"}
    assert psnr(pixels(described_tiff(small, **options)), small) > 28
    segment = getattr(imagecodecs, f"{codec.replace('2000', '2k')}_encode")(
        np.zeros((320, 320, 3), np.uint8)
    )
    with pytest.raises(LimitError, match="strip or tile"):
        read_image(described_tiff(iter([bytes(segment)]), shape=(16, 16, 3), dtype="u1", **options))


def test_tiles_count_against_the_limit():
    data = tiff(np.zeros((16, 16), np.uint8), tile=(32, 32), compression="zlib")
    for tag in (322, 323):
        data = data.replace(
            struct.pack("<HHII", tag, 4, 1, 32), struct.pack("<HHII", tag, 4, 1, 8192)
        )
    with pytest.raises(LimitError, match="tiles"):
        read_image(data, max_pixels=1_000_000)


class Endless(io.RawIOBase):
    def __init__(self, start):
        self.start, self.served = start, 0

    def readable(self):
        return True

    def readinto(self, buffer):
        assert self.served < 100 << 20
        data, self.start = self.start.ljust(len(buffer), b"y"), b""
        buffer[:] = data
        self.served += len(buffer)
        return len(buffer)


@pytest.mark.parametrize(
    ("read", "start", "error"),
    [
        (read_image, b"", FormatError),
        (load, b"", FormatError),
        (read_image, b"P5 9 9 255\n", LimitError),
    ],
)
def test_an_endless_pipe_is_refused(monkeypatch, read, start, error):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BufferedReader(Endless(start))))
    with pytest.raises(error):
        read("-", max_pixels=1000)
