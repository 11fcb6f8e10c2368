import json
import zlib
from dataclasses import replace
from hashlib import sha256
from io import BytesIO

import h5py
import numpy as np
import pytest
from conftest import ROOT, both_models, psnr
from contract import assert_is_the_frozen_picture
from fuzzing import fuzz
from PIL import Image
from reference_reader import read_planes

import ccs_cli
from ccs_cli.container.file import serialise, stored_version
from ccs_cli.container.samples import picture_in
from ccs_cli.errors import FormatError, LimitError, ModelError
from ccs_cli.limits import MAX_PAGES, MAX_PROFILE

SAMPLES = ROOT / "formats/samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


def edited(data, change):
    stream = BytesIO(data)
    with h5py.File(stream, "r+") as file:
        change(file)
    return stream.getvalue()


@pytest.mark.parametrize("name", EXPECTED)
def test_frozen_samples_open_whole(name, photo):
    encoded, expected = ccs_cli.load(SAMPLES / name), EXPECTED[name]
    pages = range(1, len(encoded.pages) + 1)
    arrays = [array for page in pages for array in encoded.measurements(page) + encoded.taken(page)]
    digest = sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    assert digest == expected["measurements_sha256"]
    files = {key: SAMPLES / expected[key] for key in ("matrix", "model") if key in expected}

    def decoded(**options):
        pictures = ccs_cli.Decoder(**options, **files).batch([encoded])[0]
        assert [[*p.with_alpha().shape, p.pixels.dtype.name] for p in pictures] == expected["pages"]
        top, left = expected.get("at", (0, 0))
        part = np.atleast_3d(pictures[0].pixels)[top : top + 48, left : left + 70]
        return part / expected.get("scale", 1)

    linear = np.atleast_3d(Image.open(SAMPLES / "pictures" / name.replace(".ccs", ".png")))
    assert np.abs(decoded(initial=True).clip(0, 255) - linear).max() <= 1
    if "decoded" in expected:  # its tiny network is no better than the linear image
        frozen = np.atleast_3d(Image.open(SAMPLES / "pictures" / expected["decoded"]))
        assert_is_the_frozen_picture(decoded(), linear, frozen)
    elif "psnr" in expected:
        # The figures are those of float32. Other CPUs use 8 bits or bfloat16.
        floor = expected["psnr"] - 0.1
        truth = photo[60:108, 200:270, 1]
        green = linear.shape[2] // 2
        assert psnr(linear[..., green], truth) < floor < psnr(decoded()[..., green], truth)


def test_the_frozen_stack_keeps_what_version_4_adds(photo):
    """It is a scene and the same at half the light, in pairs, with noise of 3 and a drift of 2%."""
    data = (SAMPLES / "imported-stack.ccs").read_bytes()
    encoded = ccs_cli.load(data)
    assert stored_version(BytesIO(data)) == 4
    for header in encoded.headers:
        assert header.matrix.ordering == "diagonal"
        assert header.readings.is_estimate and header.readings.is_measured
        assert header.readings.noise == pytest.approx(3.04, abs=0.01)
        assert header.readings.notices == ("a drift of 2.02% in the light was removed",)
        assert header.readings.view_range == pytest.approx((8.0758, 29.4043), abs=1e-4)
    assert ccs_cli.load(serialise(encoded.pages)).headers == encoded.headers

    (pictures,) = ccs_cli.Decoder(initial=True).batch([encoded])
    for page, picture, light in zip(encoded.pages, pictures, (1 / 8, 1 / 16), strict=True):
        scene = photo[60:92, 200:232, 1] * light
        in_shared_range = (scene - 8.0758) / (29.4043 - 8.0758) * 255
        assert psnr(picture_in("png", page, picture).pixels, in_shared_range) > 40


def test_notices_that_are_too_long_are_cut_so_that_the_file_opens():
    page = ccs_cli.load(SAMPLES / "imported-stack.ccs").pages[0]
    readings = page.header.readings._replace(notices=("first", "µ" * 3000))
    data = serialise([replace(page, header=replace(page.header, readings=readings))])
    assert ccs_cli.load(data).headers[0].readings.notices == ("first", "µ" * 2045)


@pytest.mark.parametrize("options", [{}, {"step": 0.02}, {"bpp": 3}, {"model": "mrccsnet"}])
def test_a_reader_written_from_the_specification_agrees(small, options):
    encoded = ccs_cli.encode(small[:48, :70], **{"model": "multirate"} | options)
    planes = [plane.tolist() for plane in encoded.pages[0].planes]
    assert read_planes(BytesIO(encoded.to_bytes())) == planes


@both_models
@pytest.mark.parametrize("plain", [False, True])
def test_no_cut_or_flipped_bit_changes_the_contents_unnoticed(small, model, plain):
    data = ccs_cli.encode(small[:16, :32, 1], "1/64", model=model, plain=plain).to_bytes()
    original = ccs_cli.load(data)
    for length in [*range(100), *range(100, len(data), 5), len(data) - 1]:
        with pytest.raises(FormatError, match=r"cut short|empty"):
            ccs_cli.load(data[:length])
    # A stride of 7 bits reaches every byte, and each place in a byte in turn. A plain file gets a
    # longer one, since it is larger and mostly values.
    for bit in range(0, 8 * len(data), 23 if plain else 7):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            loaded = ccs_cli.load(bytes(flipped))
            contents = loaded.measurements(), loaded.taken()
        except FormatError:
            continue
        assert loaded.headers == original.headers
        np.testing.assert_equal(contents, (original.measurements(), original.taken()))


def test_mutations_behind_a_valid_checksum_are_refused_or_decoded():
    outcomes = fuzz(range(400))
    assert outcomes["refused"] > 200 and outcomes["decoded"] > 20


@both_models
def test_a_sensor_can_write_a_plain_file_with_default_h5py_settings(small, model):
    image, kernel = small[:64, :80, 1], ccs_cli.sensing_kernel(model)[:64]
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image - 127.5, 16, "symmetric"), (48, 48)
    )[::16, ::16]
    expected = ccs_cli.encode(image, "1/2", model=model, plain=True)
    operator, taken = expected.headers[0].operator, expected.taken()[0][:64]
    with h5py.File(stream := BytesIO(), "w") as file:
        file["page0/plane0"] = np.einsum("kuv,ijuv->kij", kernel, windows)
        file["page0"].attrs.update(
            ccs=[1.0, 1.0], size=image.shape, rows=64, operator=list(bytes.fromhex(operator))
        )
    (y,) = ccs_cli.load(stream.getvalue()).measurements()
    np.testing.assert_allclose(y * taken, expected.measurements()[0][:64], atol=0.01)
    decoded = ccs_cli.decode(stream.getvalue())
    linear = ccs_cli.Decoder(initial=True).decode(ccs_cli.load(stream.getvalue()))
    assert psnr(decoded, image) > max(33, psnr(linear, image) + 0.5)


@pytest.mark.parametrize(("ordering", "version"), [("zigzag", 3), ("natural", 4), ("diagonal", 4)])
def test_a_file_declares_version_4_only_if_it_needs_it(small, ordering, version):
    patterns = ccs_cli.sensing_matrix("walsh", "1/4", block=16, ordering=ordering)
    data = ccs_cli.encode(small[:16, :16, 1], matrix=patterns).to_bytes()
    assert stored_version(BytesIO(data)) == version
    assert ccs_cli.load(data).headers[0].matrix.ordering == ordering


def set_attribute(name, value):
    return lambda file: file["page0"].attrs.create(name, value)


def replace_plane(**options):
    def change(file):
        shape = file["page0/plane0"].shape
        del file["page0/plane0"]
        file["page0"].create_dataset("plane0", shape, "f4", **options)

    return change


def link_outside(file):
    del file["page0/plane0"]
    file["page0/plane0"] = h5py.ExternalLink("other.h5", "data")


def put_nan(file):
    file["page0/plane0"][0, 0, 0] = np.nan


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (set_attribute("ccs", [9, 1]), FormatError, "newer"),
        (set_attribute("ccs", [1, 2]), FormatError, "2 pages"),
        (set_attribute("ccs", [1, 3 * (MAX_PAGES + 1)]), LimitError, "pages"),
        (set_attribute("size", [100000, 100000]), LimitError, "--max-pixels"),
        (set_attribute("size", [75, 200]), FormatError, "shape"),
        (set_attribute("rows", "16"), FormatError, "numbers"),
        (set_attribute("operator", [1] * 8), ModelError, "0101010101010101"),
        (lambda file: file.move("page0", "other"), FormatError, "not a .ccs"),
        (put_nan, FormatError, "NaN"),
        (link_outside, FormatError, "link"),
        (replace_plane(external=[("other.bin", 0, 10**6)]), FormatError, "contiguous"),
        (replace_plane(compression="gzip"), FormatError, "contiguous"),
        (replace_plane(), FormatError, "not in the file"),
    ],
)
@both_models
def test_each_fault_is_named(small, model, change, error, message):
    data = edited(ccs_cli.encode(small, gray=True, model=model, plain=True).to_bytes(), change)
    with pytest.raises(error, match=message):
        ccs_cli.decode(data)


def test_a_profile_bomb_is_refused(small, monkeypatch):
    picture = ccs_cli.Picture(small, appearance=ccs_cli.images.picture.Appearance(b"x"))
    bomb = zlib.compress(bytes(MAX_PROFILE + (12 << 20)))
    with monkeypatch.context() as patch:
        patch.setattr(zlib, "compress", lambda *_: bomb)
        data = ccs_cli.encode(picture).to_bytes()
    with pytest.raises(LimitError, match="profile"):
        ccs_cli.load(data)
