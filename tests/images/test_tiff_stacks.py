"""Arrays that tifffile saves as colour without being asked, and files with several series."""

from io import BytesIO

import h5py
import numpy as np
import pytest
import tifffile
from conftest import psnr
from image_files import described_tiff, round_trip

from ccs_cli import Decoder, encode, load, read_image
from ccs_cli.errors import FormatError


@pytest.fixture
def grey(small):
    return small[:24, :32, 1]


def series_in(data):
    return tifffile.TiffFile(BytesIO(data)).series


def slices_of(grey, shape, dtype="uint16"):
    """Slices that differ. The last is 0 in half of its pixels, as photon counts often are."""
    slices = np.stack([np.roll(grey, 5 * index, 1) for index in range(np.prod(shape))])
    slices[-1, :12] = 0
    return slices.reshape(*shape, *grey.shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ((4,), "uint16", None),
        ((4,), "uint8", None),
        ((2, 4), "float32", None),
        ((3,), "uint16", None),
        ((4,), "uint16", "ZYX"),
        ((2, 3), "uint8", "TZYX"),
    ],
)
def test_slices_that_tifffile_calls_colours_come_back_in_their_shape(grey, shape, dtype, axes):
    array = slices_of(grey, shape, dtype)
    described = {"axes": axes} if axes else {}
    source = described_tiff(array, photometric="rgb", planarconfig="separate", metadata=described)
    (back,) = series_in(round_trip(source, quality=98, tune="psnr")[1])
    assert back.shape == array.shape and (not axes or back.axes == axes)
    for before, after in zip(
        array.reshape(-1, 24, 32), back.asarray().reshape(-1, 24, 32), strict=True
    ):
        assert psnr(after, before) > 35


def test_a_deep_fourth_band_hides_nothing(grey):
    bands = np.moveaxis(slices_of(grey, (4,)), 0, 2)
    (back,) = series_in(round_trip(described_tiff(bands, photometric="rgb"))[1])
    assert back.keyframe.extrasamples == (tifffile.EXTRASAMPLE.UNASSALPHA,)
    np.testing.assert_array_equal(back.asarray()[..., 3], bands[..., 3])
    assert psnr(back.asarray()[:12, :, :3], bands[:12, :, :3]) > 25


@pytest.mark.parametrize("metadata", [None, {"axes": "SYX"}])
def test_planar_rgba_that_is_called_so_keeps_its_alpha(grey, metadata):
    array = slices_of(grey, (4,))
    source = described_tiff(array, photometric="rgb", planarconfig="separate", metadata=metadata)
    (picture,) = read_image(source)
    assert not picture.appearance.extra_channel and np.array_equal(picture.alpha, array[3])


def with_series(series, **options):
    with tifffile.TiffWriter(stream := BytesIO(), **options) as writer:
        for array, axes, size in series:
            metadata = {"axes": axes, "PhysicalSizeX": size}
            writer.write(
                array, photometric="rgb" if "S" in axes else "minisblack", metadata=metadata
            )
    return stream.getvalue()


def pixel_sizes(data):
    file = tifffile.TiffFile(BytesIO(data))
    if not file.is_ome:
        return [description["PhysicalSizeX"] for description in file.shaped_metadata]
    images = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
    images = images if isinstance(images, list) else [images]
    return [image["Pixels"]["PhysicalSizeX"] for image in images]


@pytest.mark.parametrize(("ome", "alike"), [(True, True), (True, False), (False, False)])
def test_every_series_keeps_its_axes_and_pixel_size(small, grey, ome, alike):
    first = slices_of(grey, (2, 2))
    series = [(first, "ZCYX", 0.325), (first[..., ::-1], "ZCYX", 0.325)]
    if not alike:
        series[1:] = (small[:16, :20], "YXS", 2.5), (first[0, :, :16], "TYX", 0.1)
    source = with_series(series, ome=ome)
    assert not any(picture.notice for picture in read_image(source))
    data = round_trip(source)[1]
    assert pixel_sizes(data) == [size for _, _, size in series]
    assert tifffile.TiffFile(BytesIO(data)).is_ome == ome
    for back, (array, axes, _) in zip(series_in(data), series, strict=True):
        assert back.axes == axes and psnr(back.asarray(), array) > 28


def test_one_page_of_a_later_series_keeps_that_series_pixel_size(grey):
    stack = slices_of(grey, (2,))
    source = with_series([(stack, "ZYX", 0.5), (stack, "TYX", 3.0)], ome=True)
    assert pixel_sizes(round_trip(read_image(source, page=3))[1]) == [3.0]
    chosen = load(encode(source).to_bytes(), page=4)
    Decoder(initial=True, scale="1/2").save(chosen, stream := BytesIO(), "tiff")
    assert pixel_sizes(stream.getvalue()) == [6.0]


@pytest.mark.parametrize("text", [None, '{"style":"ome","axes":"Z","shape":[3],"scale":{}}'])
def test_series_that_do_not_cover_the_pages_are_refused(grey, text):
    source = with_series([(slices_of(grey, (2,)), "ZYX", 0.5)] * 2, ome=True)
    with h5py.File(stream := BytesIO(encode(source).to_bytes()), "r+") as file:
        del file["page2"].attrs["series"]
        if text:
            file["page2"].attrs["series"] = np.frombuffer(text.encode(), np.uint8)
    with pytest.raises(FormatError, match="series"):
        load(stream.getvalue())
