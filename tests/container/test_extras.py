"""What format version 2 stores beside the measurements."""

from io import BytesIO

import h5py
import numpy as np
import pytest
from conftest import ROOT
from fuzzing import fuzz, image_case
from reference_reader import read_aside

import ccs_cli
from ccs_cli.errors import FormatError

SAMPLES = ROOT / "formats/samples"


@pytest.mark.parametrize("name", ["extras.ccs", "extras-plain.ccs"])
def test_frozen_extras_open_whole(name):
    first, second = ccs_cli.Decoder(initial=True).batch([ccs_cli.load(SAMPLES / name)])[0]
    assert (second.pixels == -9999).sum() == (second.pixels[:10, :20] == -9999).sum() == 200
    assert second.pixels[30, 40] == 1e6 and np.isnan(second.pixels[47, 69])
    scale = {"mode": "grayscale", "spacing": 2.5, "unit": "um", "xresolution": 4, "yresolution": 4}
    assert first.appearance.stack == ("imagej", "Z", (2,), tuple(scale.items()))
    assert first.appearance.no_data == "-9999"


def test_a_reader_written_from_the_specification_finds_the_samples():
    expected = {70 * down + across: -9999 for down in range(10) for across in range(20)}
    expected |= {70 * 30 + 40: 1e6, 70 * 48 - 1: np.nan}
    found = read_aside(SAMPLES / "extras.ccs", "page1")
    assert found == {place: np.array(value, "<f4").tobytes() for place, value in expected.items()}
    assert read_aside(SAMPLES / "extras.ccs", "page0") == {}


def text(value):
    return np.frombuffer(value.encode(), np.uint8)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("no_data", text("0\nImageJ"), "not a number"),
        ("stack", text('{"style":"imagej","axes":"Z","shape":[3],"scale":{}}'), "does not fit"),
        (
            "stack",
            text('{"style":"imagej","axes":"Z","shape":[2],"scale":{"unit":"m\\nimages=9"}}'),
            "does not fit",
        ),
        ("stack", text("[" * 4000), "unreadable"),
        ("aside_gaps", np.full(12, 1000), "do not fit"),
        ("aside_lengths", np.full(12, -1), "do not fit"),
        ("aside_values", np.zeros(12, np.uint8), "float32"),
    ],
)
def test_each_fault_is_named(name, value, message):
    stream = BytesIO((SAMPLES / "extras-plain.ccs").read_bytes())
    with h5py.File(stream, "r+") as file:
        if name in file["page1"]:
            del file["page1"][name], file["page1"].attrs["crc32"]
            file["page1"][name] = value
        else:
            file["page0"].attrs[name] = value
    with pytest.raises(FormatError, match=message):
        ccs_cli.load(stream.getvalue())


def test_mutated_images_are_refused_or_come_through():
    outcomes = fuzz(range(140), [image_case])
    assert outcomes["refused"] > 50 and outcomes["decoded"] > 20
