import json
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from conftest import psnr
from PIL import Image

PHI = np.random.default_rng(0).standard_normal((42, 169))


@pytest.fixture
def grey(ccs_here, photo):
    """Puts phi.mat and photos/grey.png into the folder."""
    scipy.io.savemat("phi.mat", {"Phi": PHI, "other": PHI + 1})
    os.mkdir("photos")
    Image.fromarray(photo[100:126, 280:319, 1]).save("photos/grey.png")
    return photo[100:126, 280:319, 1]


def test_encode_export_import_decode(ccs_here, grey):
    ccs_here("encode", "photos/grey.png", "--matrix", "phi.mat", "--order", "F", "-o", "a.ccs")
    assert "a matrix for blocks of 13" in ccs_here("info", "a.ccs").out
    assert json.loads(ccs_here("info", "a.ccs", "--json").out)["pages"][0]["matrix"]["kind"] is None
    ccs_here("export", "a.ccs", "-o", "y.mat")
    ccs_here(
        "import",
        "y.mat",
        "--matrix",
        "phi.mat:Phi",
        "--order",
        "F",
        "--shape",
        "26x39",
        "--range",
        "0,255",
    )
    ccs_here("decode", "a.ccs", "y.ccs", "--matrix", "phi.mat", "--initial")
    assert psnr(Image.open("a.decoded.png"), grey) > 22
    assert psnr(np.asarray(Image.open("y.decoded.tif")), Image.open("a.decoded.png")) > 50


@pytest.mark.parametrize(
    "command",
    [
        "encode photo.png --matrix phi.mat:Phi -o phi.mat",
        "import y.npy --matrix phi.mat -o phi.mat",
        "import phi.mat:other --matrix gaussian -o phi.mat",
        "export --matrix phi.mat -o phi.mat",
        "train --data photos --matrix phi.mat --steps 1 -o phi.mat",
    ],
)
def test_a_matrix_is_an_input(ccs_here, grey, command):
    before = Path("phi.mat").read_bytes()
    assert "is an input" in ccs_here(*command.split(), "-f", status=1).err
    assert Path("phi.mat").read_bytes() == before


def test_a_trained_decoder_holds_its_matrix_and_joins_the_bench(ccs_here, grey, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    train = "train --data photos --steps 1 --batch-size 1 --crop 32 -o w.safetensors".split()
    ccs_here(*train, "--matrix", "phi.mat")
    assert "matrix" in ccs_here(*train, "--matrix", "phi.mat:other", "--resume", "-f", status=2).err

    ccs_here("encode", "photo.png", "--matrix", "phi.mat")
    ccs_here("decode", "photo.ccs", "--model", "w.safetensors")
    assert psnr(Image.open("photo.decoded.png"), Image.open("photo.png")) > 28

    methods = "initial,w.safetensors,multirate,jpeg"
    bench = f"bench --dataset photos --matrix phi.mat --json --method {methods}"
    linear, trained, *others = json.loads(ccs_here(*bench.split()).out)
    assert trained["psnr"] > linear["psnr"] + 1 and trained["ratio"] == linear["ratio"] == 42 / 169
    assert trained["matrix"] == linear["matrix"] and [bool(row["absent"]) for row in others] == [
        True,
        True,
    ]
