"""The model `global`: its operator, its files and their rates."""

import subprocess
import sys
from fractions import Fraction
from hashlib import shake_128
from io import BytesIO
from itertools import pairwise

import h5py
import numpy as np
import pytest
from conftest import psnr
from hypothesis import given
from hypothesis import strategies as st

import ccs_cli
from ccs_cli import CcsError, Decoder, decode, encode, load
from ccs_cli.operators import mixing

EDGES = 0, 1, 3, 6, 11, 19, 30, 43, 60, 81, 106, 135, 170, 211, 256


def as_specified(plane, shares, most_cells):
    """From formats/global.md alone."""
    coefficients, measurements = ccs_cli.operator("adaptive").sense(plane), []

    def parts(n):
        k = -(-n // most_cells)
        return [slice(n * i // k, n * (i + 1) // k) for i in range(k)]

    for down in parts(coefficients.shape[1]):
        for across in parts(coefficients.shape[2]):
            for (first, last), share in zip(pairwise(EDGES), shares, strict=True):
                v = coefficients[first:last, down, across]
                if first:
                    stream = shake_128("ccs global {} {} {}".format(*v.shape).encode()).digest(
                        8 * v.size
                    )
                    a, b = np.frombuffer(stream, "<u4").reshape(2, -1)
                    z = (v.ravel()[a.argsort(kind="stable")] * np.where(a % 2, -1, 1)).reshape(
                        v.shape
                    )
                    for axis in range(3):
                        spectrum = np.fft.fft(z, axis=axis, norm="ortho")
                        z = spectrum.real - spectrum.imag
                    v = z.ravel()[b.argsort(kind="stable")]
                measurements += v.ravel()[: v.size * share // 32768].tolist()
    return measurements


@pytest.fixture
def small_patches(monkeypatch):
    monkeypatch.setattr(mixing, "PATCH_SIDE", 64)


@pytest.mark.parametrize("ratio", ["1/10", 1])
def test_the_operator_is_that_of_the_specification(photo, small_patches, ratio):
    image = photo[:75, 200:340, 1]
    encoded = load(encode(image, ratio, model="global", plain=True).to_bytes())
    plane = np.pad(image - np.float32(127.5), [(0, 5), (0, 4)], "symmetric")
    (y,) = encoded.measurements()
    np.testing.assert_allclose(
        y.ravel(), as_specified(plane, encoded.headers[0].shares, 4), atol=0.01
    )
    operator = ccs_cli.operator("global", ratio, image.shape)
    np.testing.assert_allclose(operator.sense(operator.adjoint(y)), y, atol=0.01)
    np.testing.assert_array_equal(ccs_cli.export_measurements(encoded)["y"].ravel(), y.ravel())


@given(st.floats(1 / 256, 1), st.floats(1 / 256, 1), st.sampled_from([1, 3]))
def test_shares_meet_a_ratio_and_never_fall_as_it_grows(first, second, planes):
    lower, higher = (
        np.array(mixing.plane_shares(ratio, planes)) for ratio in sorted([first, second])
    )
    taken = (lower.reshape(planes, -1) @ np.diff(EDGES)).mean() / 256 / 32768
    assert (lower <= higher).all() and -1e-4 < taken - min(first, second) < 1e-9


@pytest.mark.parametrize("options", [{"step": 4}, {"plain": True}])
@pytest.mark.parametrize("gray", [False, True])
def test_trimming_equals_encoding(small, small_patches, options, gray):
    source, direct = (
        encode(small, ratio, model="global", gray=gray, **options) for ratio in ("3/4", "1/20")
    )
    assert load(source.to_bytes()).trim("1/20").to_bytes() == direct.to_bytes()
    assert Fraction(45, 1000) < direct.ratio <= Fraction(1, 20)


@pytest.mark.parametrize("size", [2000])
def test_a_size_is_nearly_filled_when_encoding_and_when_trimming(photo, size):
    image = photo[:160, :240]
    fresh, trimmed = (
        encode(image, model="global", size=size),
        encode(image, "1/4", model="global").trim(size=size),
    )
    assert (
        0.97 * size <= len(fresh.to_bytes()) <= size
        and 0.9 * size <= len(trimmed.to_bytes()) <= size
    )
    assert psnr(decode(trimmed.to_bytes()), image) > psnr(decode(fresh), image) - 0.5 > 23
    with pytest.raises(CcsError, match="minimum"):
        encode(image, model="global", size=300)


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (33, 2, 3), (17, 31, 3)])
def test_any_size_round_trips(photo, shape):
    image = photo[100 : 100 + shape[0], 300 : 300 + shape[1], slice(3) if len(shape) == 3 else 1]
    assert psnr(decode(encode(image, "1/2", model="global").to_bytes()), image) > 32


def test_every_measurement_loses_nothing(small):
    np.testing.assert_array_equal(decode(encode(small, 1, model="global", plain=True)), small)


@pytest.mark.parametrize("colour", [0, 77, 255, (200, 30, 99)])
def test_a_flat_image_decodes_exactly_and_grey_stays_neutral(small, colour):
    image = np.full((40, 50, *np.shape(colour)), colour, np.uint8)
    np.testing.assert_array_equal(decode(encode(image, model="global")), image)
    decoded = decode(encode(np.dstack([small[:32, :32, 1]] * 3), model="global"))
    assert (decoded == decoded[..., :1]).all()


def test_it_beats_the_same_rows_everywhere_and_rounding_costs_little(photo):
    image = photo[:192, 150:342]
    plain, rounded = (
        psnr(decode(encode(image, model="global", plain=plain)), image) for plain in (True, False)
    )
    assert plain - 0.25 < rounded > psnr(decode(encode(image, model="multirate")), image) + 0.5


def test_no_seam_shows_between_patches(photo, small_patches):
    image = photo[96:224, 150:406, 1]
    errors = np.square(Decoder().levels(encode(image, "1/8", model="global"))[0] - image)
    distance = np.minimum(np.arange(256) % 64, -np.arange(1, 257) % 64)[32:-32]
    by_column = errors.mean(0)[32:-32]
    assert by_column[distance < 2].mean() < 1.25 * by_column[distance < 16].mean()


def test_encoding_and_the_linear_image_need_no_torch(ccs):
    code = (
        "import sys, ccs_cli as c; trimmed = c.encode('photo.png', model='global').trim(0.02); "
        "c.Decoder(initial=True).decode(trimmed)"
    )
    subprocess.run(
        [sys.executable, "-c", code + "; assert 'torch' not in sys.modules"],
        check=True,
        timeout=100,
    )


def test_decoding_does_not_import_the_compiler(ccs):
    code = "import sys, ccs_cli as c; c.decode(c.encode('photo.png', model='global'))"
    subprocess.run(
        [sys.executable, "-c", code + "; assert 'torch._dynamo' not in sys.modules"],
        check=True,
        timeout=100,
    )


@pytest.mark.parametrize(
    "change", [lambda s: s[:-1], lambda s: s // 2, lambda s: np.where(s == 0, 9000, s)]
)
def test_shares_that_do_not_fit_the_measurements_are_refused(small, change):
    with h5py.File(stream := BytesIO(encode(small, model="global").to_bytes()), "r+") as file:
        file["page0"].attrs["shares"] = change(file["page0"].attrs["shares"])
    for use in (decode, lambda data: load(data).trim("1/64")):
        with pytest.raises(CcsError, match="do not fit"):
            use(stream.getvalue())
