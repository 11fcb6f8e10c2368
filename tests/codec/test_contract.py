"""The contracts, shown with every model, and with a toy of each part."""

import shutil
import zlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch.nn.functional as F
from conftest import ROOT, psnr
from contract import keeps_the_contract

from ccs_cli import Decoder, Encoded, decode, encode, load
from ccs_cli.codec import models, table
from ccs_cli.container import page as pages
from ccs_cli.container.header import Grid
from ccs_cli.decoders.estimator import Estimator
from ccs_cli.errors import FormatError, ModelError
from ccs_cli.operators.arrays import from_cells, rows_first, rows_last, times, to_cells
from ccs_cli.operators.base import GridOperator
from ccs_cli.operators.dct import dct_rows
from ccs_cli.sensing.fixed import FixedSensor


@pytest.mark.parametrize("name", table.built_in_names())
def test_every_model_keeps_the_contract(name, photo, tmp_path):
    keeps_the_contract(name, photo, tmp_path)


@pytest.mark.parametrize("name", table.built_in_names())
def test_every_network_gains_on_the_linear_image(name, small):
    image = small[:48, :64, 1]
    encoded = encode(image, "1/16", model=name)
    assert psnr(decode(encoded), image) > psnr(Decoder(initial=True).decode(encoded), image) + 0.4


def test_the_default_decoder_does_not_depend_on_the_names_of_the_weights(
    small, tmp_path, monkeypatch
):
    for path in ROOT.glob("weights/*.safetensors"):
        (tmp_path / path.name).symlink_to(path)
    for name in ("a", "z"):
        shutil.copy(ROOT / "weights/adaptive.safetensors", tmp_path / f"{name}.safetensors")
    monkeypatch.setattr(models, "bundled_folder", lambda: tmp_path)
    monkeypatch.setattr(models, "bundled", models.bundled.__wrapped__)
    assert (
        models.identify(encode(small).headers[0], None, None)[1].path
        == tmp_path / "adaptive.safetensors"
    )


# A new operator is its own file and a line of the table.
class LowCosines(GridOperator):
    grid, margin, rows, orthonormal = Grid(8, 8, ordered=False), 0, 16, True

    def sense(self, x):
        return rows_first(times(to_cells(x, 8), dct_rows(8)[:16].T))

    def adjoint(self, y):
        return from_cells(times(rows_last(y), dct_rows(8)[:16]), 8)


# So is a new decoder.
class Smoother(Estimator):
    def accepts(self, operator):
        return isinstance(operator, LowCosines)

    def reconstruct(self, planes):
        linear = (plane.operator.initial(plane.values) for plane in planes)
        return [F.avg_pool2d(image, 3, 1, 1, count_include_pad=False) for image in linear]


# A new coder is its own file, a line in container/page.py, and the sensor that chooses it.
class Deflated(pages.Values):
    coder = 99

    def window(self, header, down, across):
        plane = np.frombuffer(zlib.decompress(self.coded), np.int32).reshape(-1, *header.cells)
        return pages.ByRows(planes=[plane]).window(header, down, across)


@pytest.fixture
def toys(monkeypatch):
    def toy_sensor(tensors, digest):
        return FixedSensor(LowCosines(), digest)

    monkeypatch.setattr(
        models, "toys", SimpleNamespace(sensor=toy_sensor, decoder=Smoother), raising=False
    )
    toy = table.Model(
        sensor="codec.models:toys.sensor", operator="0123456789abcdef", method="smooth"
    )
    monkeypatch.setitem(table.MODELS, "toy", toy)
    monkeypatch.setitem(table.SOLVERS, "smooth", "codec.models:toys.decoder")


def test_a_toy_operator_and_a_toy_decoder_get_all_that_the_codec_offers(toys, small):
    for rate in ({}, {"plain": True}, {"size": 4000}):
        encoded = load(encode(small, model="toy", **rate).to_bytes())
        assert psnr(Decoder(tile=32).decode(encoded), small) > 32
    assert len(encoded.trim(size=2500).to_bytes()) <= 2500

    image = small[:72, :88, 1]
    encoded = encode(image, model="toy", plain=True)
    for consistent in (True, False):
        (levels,) = Decoder(consistent=consistent).levels(encoded)
        assert (
            np.abs(LowCosines().sense(levels - 127.5) - encoded.measurements()[0]).max() < 0.1
        ) == consistent
    with pytest.raises(ModelError, match="smooth cannot decode"):
        decode(encode(image), method="smooth")


def test_a_file_names_its_coder_apart_from_its_operator(small, monkeypatch):
    encoded = encode(small[..., 1], model="multirate")
    (page,) = encoded.pages
    data = Encoded(
        [replace(page, values=Deflated(zlib.compress(page.planes[0].tobytes())))]
    ).to_bytes()
    with pytest.raises(FormatError, match="coder is unknown"):
        load(data)
    monkeypatch.setitem(pages.CODERS, Deflated.coder, Deflated)
    np.testing.assert_array_equal(decode(data), decode(encoded))
