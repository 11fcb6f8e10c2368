import re
from dataclasses import replace
from pathlib import Path

import numpy as np

import ccs_cli
from ccs_cli.container.page import ByNetwork
from ccs_cli.decoders.base import Linear, TooLargeError


def test_a_damaged_file_does_not_fail_the_others_of_its_batch(ccs_here, monkeypatch, small):
    monkeypatch.setattr(Linear, "mixes_files", True)  # as a network does on a GPU
    encoded = ccs_cli.encode(small)
    encoded.save("a.ccs")
    encoded.save("c.ccs")
    (page,) = encoded.pages
    ccs_cli.Encoded([replace(page, values=ByNetwork(page.values.coded[:-9]))]).save("b.ccs")
    printed = ccs_here("decode", "a.ccs", "b.ccs", "c.ccs", "--initial", status=1)
    assert "b.ccs: damaged" in printed.err and "1 of 3 inputs failed" in printed.err
    assert Path("a.decoded.png").exists() and Path("c.decoded.png").exists()


def save_noisy_scene(photo, sigma):
    walsh = ccs_cli.sensing_matrix("walsh", "1/2")
    encoded = ccs_cli.encode(photo[100:132, 250:282, 1], matrix=walsh, plain=True)
    y = ccs_cli.export_measurements(encoded)["y"]
    noisy = y + np.random.default_rng(0).normal(0, sigma, y.shape)
    ccs_cli.import_measurements(noisy, "walsh", (32, 32)).save("scene.ccs")


def test_decode_tells_the_noise_that_it_chose_in_the_units_of_the_readings(ccs_here, photo):
    save_noisy_scene(photo, sigma=300)
    told = re.search(r"chose .*noise of sigma (\S+)", ccs_here("decode", "scene.ccs").err)
    assert 150 < float(told[1]) < 600


def test_a_full_device_while_choosing_is_one_clear_line(ccs_here, monkeypatch, photo):
    def exhaust(*arguments):
        raise TooLargeError

    save_noisy_scene(photo, sigma=300)
    monkeypatch.setattr("ccs_cli.decoders.choice.choose", exhaust)
    assert "too little free memory" in ccs_here("decode", "scene.ccs", status=1).err
