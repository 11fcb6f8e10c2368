"""What TIFF says of its samples: colour tables, maps, calibration, and further channels."""

import struct
import zlib
from io import BytesIO

import h5py
import numpy as np
import pytest
import tifffile
from conftest import psnr
from hypothesis import given
from hypothesis import strategies as st
from image_files import decoded, described_tiff, pixels, round_trip, tiff
from PIL import Image

from ccs_cli import Decoder, Picture, encode, load, read_image
from ccs_cli.errors import FormatError, LimitError
from ccs_cli.images.picture import Appearance
from ccs_cli.limits import MAX_PAGES

SCALES = "".join(
    f'<Item name="SCALE" sample="{band}" role="scale">0.00{band + 1}</Item>' for band in range(5)
)
PLACE = [
    (33550, "d", 3, (30, 30, 0), True),
    (33922, "d", 6, (0, 0, 0, 5e5, 4000000.123, 0), True),
    (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633), True),
    (34736, "d", 1, (298.257223563,), True),
    (34737, "s", 0, "WGS 84 / UTM zone 33N|", True),
]
TURNED_GRID = [(34264, "d", 16, tuple(range(16)), True), (50844, "d", 92, tuple(range(92)), True)]


def gdal(items):
    return [(42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>", True)]


def opened(data):
    return tifffile.TiffFile(BytesIO(data))


def version(data):
    with h5py.File(BytesIO(data)) as file:
        return file["page0"].attrs["ccs"][0]


def green_table(length):
    return np.uint16([np.zeros(length), np.linspace(0, 65535, length), np.zeros(length)])


@pytest.fixture
def grey(small):
    return small[:24, :36, 1]


@pytest.fixture
def bands(grey):
    """Seven, each with a brightness of its own."""
    return np.dstack([np.roll(grey, 4 * band, 1).astype(np.uint16) * 2**band for band in range(7)])


@pytest.mark.parametrize(
    ("dtype", "entries", "frames", "options"),
    [
        ("uint16", 65536, 1, {"photometric": "palette"}),
        ("uint16", 65536, 2, {"photometric": "palette", "byteorder": ">"}),
        ("uint16", 256, 2, {"imagej": True}),
        ("float32", 256, 1, {"imagej": True}),
        ("uint8", 256, 2, {"imagej": True}),
    ],
)
def test_counts_come_back_with_their_table(grey, dtype, entries, frames, options):
    counts = np.stack([grey] * frames).astype(dtype).squeeze() * (1 if dtype == "uint8" else 12)
    data = described_tiff(counts, colormap=green_table(entries), **options)
    name, back = round_trip(data)
    page = opened(back).pages[0]
    assert name == "tiff"
    assert page.dtype == dtype
    assert page.photometric == opened(data).pages[0].photometric
    bare = list(counts.reshape(-1, 24, 36))
    expected = [picture.pixels for picture in decoded(bare, quality=95, tune="psnr")]
    np.testing.assert_array_equal([each.asarray() for each in opened(back).pages], expected)
    np.testing.assert_array_equal(page.colormap, green_table(entries))
    assert len(encode(data).to_bytes()) < len(encode(bare).to_bytes()) + 3000


def test_other_formats_show_an_eight_bit_table(grey):
    shown = Image.open(BytesIO(round_trip(tiff(grey, colormap=green_table(256)), "png")[1]))
    assert psnr(shown, np.dstack([0 * grey, grey, 0 * grey])) > 34


@pytest.mark.parametrize(("dtype", "spacing"), [("uint8", 1), ("uint16", 1), ("uint16", 1000)])
def test_a_table_of_classes_gives_their_colours(grey, dtype, spacing):
    classes = (grey // 16).astype(dtype) * spacing
    table = np.zeros((3, np.iinfo(dtype).max + 1), np.uint16)
    table[:, : 16 * spacing : spacing] = np.random.default_rng(0).integers(0, 65536, (3, 16))
    np.testing.assert_array_equal(pixels(tiff(classes, colormap=table)), table.T[classes] >> 8)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tags", "options"),
    [
        ("int16", PLACE + gdal(SCALES), {}),
        ("uint8", TURNED_GRID, {"tile": (16, 16)}),
        ("float32", [*PLACE, (274, "H", 1, 6, True), (42113, "s", 0, "-9999", True)], {}),
    ],
)
def test_a_map_keeps_its_place_and_scale(grey, plain, dtype, tags, options):
    data = described_tiff(
        grey.astype(dtype), extratags=tags, byteorder=">", metadata=None, **options
    )
    name, back = round_trip(data, plain=plain, **({"ratio": "1/2"} if plain else {}))
    before, after = opened(data).pages[0], opened(back).pages[0]
    assert name == "tiff" and psnr(after.asarray(), grey) > 30
    for code, *_ in tags:
        np.testing.assert_array_equal(after.tags[code].value, before.tags[code].value)


def test_what_a_camera_wrote_stays_dropped(grey):
    items = '<Item name="EXIF_GPSLatitude">private</Item>'
    items += '<Item name="doc" domain="xml:XMP"><a>private</a></Item>'
    back = round_trip(
        tiff(grey, extratags=[*gdal(items + SCALES), (315, "s", 0, "private", True)])
    )[1]
    assert b"private" not in back and opened(back).pages[0].tags[42112].value == gdal(SCALES)[0][3]


def test_imagejs_calibration_comes_back(grey):
    calibration = {"cf": 0, "c0": -32768.0, "c1": 0.5, "vunit": "HU"}
    data = described_tiff(grey.astype(np.uint16), imagej=True, metadata=calibration)
    assert calibration.items() <= opened(round_trip(data)[1]).imagej_metadata.items()
    assert version(encode(data).to_bytes()) == 3


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    ("count", "frames", "options"),
    [
        (2, (), {"photometric": "minisblack", "extrasamples": [0]}),
        (3, (2,), {"photometric": "minisblack", "compression": "zlib", "tile": (16, 16)}),
        (7, (), {"photometric": "minisblack", "extratags": PLACE + gdal(SCALES)}),
        (5, (2,), {"photometric": "rgb", "extrasamples": [0, 0]}),
        (6, (), {"photometric": "rgb", "extrasamples": [0, 2, 0]}),
        (4, (), {"photometric": "minisblack", "ome": True}),
    ],
)
def test_channels_come_back_as_they_were(bands, planar, count, frames, options):
    image = np.broadcast_to(bands[..., :count], (*frames, 24, 36, count))
    axes = "T" * len(frames) + ("SYX" if planar else "YXS")
    layout = {"planarconfig": "separate" if planar else "contig", "metadata": {"axes": axes}}
    data = described_tiff(np.moveaxis(image, -1, -3) if planar else image, **layout, **options)
    before, after = opened(data), opened(round_trip(data)[1])
    assert (after.is_ome, after.series[0].axes) == (before.is_ome, axes)
    for fact in ("shape", "dtype", "photometric", "planarconfig", "extrasamples", "geotiff_tags"):
        assert getattr(after.pages[0], fact) == getattr(before.pages[0], fact)
    back = np.moveaxis(after.asarray(), -3, -1) if planar else after.asarray()
    for band in range(2 if options["photometric"] == "rgb" else 0, count):
        assert psnr(back[..., band], image[..., band], float(np.ptp(image[..., band]))) > 35


def test_one_channel_keeps_its_own_scale(bands, tmp_path):
    data = tiff(
        bands, photometric="minisblack", planarconfig="contig", extratags=PLACE + gdal(SCALES)
    )
    np.testing.assert_array_equal(pixels(data, page=4), bands[..., 3])
    Decoder(initial=True).save(load(encode(data).to_bytes(), page=4), tmp_path / "one.tif")
    with tifffile.TiffFile(tmp_path / "one.tif") as file:
        assert file.pages[0].shape == (24, 36) and file.pages[0].tags[33550].value == (30, 30, 0)
        own_item = gdal('<Item name="SCALE" sample="0" role="scale">0.004</Item>')
        assert file.pages[0].tags[42112].value == own_item[0][3]


def test_channels_and_tags_count_against_the_limits(bands, grey):
    data = tiff(bands, photometric="minisblack", planarconfig="contig")
    for page in (None, 1):
        with pytest.raises(LimitError, match="pixels"):
            read_image(data, page=page, max_pixels=bands.size - 1)
    with pytest.raises(LimitError, match="pages"):
        read_image(
            tiff(
                np.zeros((2, 2, MAX_PAGES + 1), np.uint8),
                photometric="minisblack",
                planarconfig="contig",
            )
        )
    with pytest.raises(LimitError, match="tags"):
        read_image(tiff(grey, extratags=gdal(" " * (8 << 20))))


def tagged(tags):
    return Picture(
        np.zeros((2, 2), np.uint8), appearance=Appearance(tiff_tags=tuple(sorted(tags.items())))
    )


VALUES = st.sampled_from([b"8 bytes.", b"\xff" * 24, bytes(range(48))])


@given(
    st.lists(st.dictionaries(st.sampled_from([320, 33550, 34737]), VALUES), min_size=1, max_size=3)
)
def test_any_tags_get_through_a_file(tags):
    pages = load(encode(list(map(tagged, tags)), "1/16", plain=True).to_bytes()).pages
    assert [dict(page.appearance.tiff_tags) for page in pages] == tags


@pytest.mark.parametrize(
    ("records", "error"),
    [
        (struct.pack("<HHI", 0, 34853, 4) + b"GPS.", FormatError),
        (struct.pack("<HHI", 1, 34737, 1) + b"a", FormatError),
        (struct.pack("<HHI", 0, 33550, 3) + b"abc", FormatError),
        (struct.pack("<HHI", 0, 34737, 9) + b"cut", FormatError),
        (b"cut", FormatError),
        (bytes(9 << 20), LimitError),
    ],
    ids=["foreign tag", "no such page", "part of a value", "cut value", "cut record", "too large"],
)
def test_damaged_tags_are_refused(records, error):
    with h5py.File(stream := BytesIO(encode(tagged({34737: b"a"})).to_bytes()), "r+") as file:
        del file["tags"]
        file["tags"] = np.frombuffer(zlib.compress(records, 1), np.uint8)
    with pytest.raises(error, match="tags"):
        load(stream.getvalue())
