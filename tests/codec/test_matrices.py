"""Users' own matrices and measurements, through the API."""

from io import BytesIO

import h5py
import numpy as np
import pytest
from conftest import psnr
from PIL import Image

import ccs_cli
from ccs_cli import (
    CcsError,
    Decoder,
    encode,
    export_measurements,
    export_patterns,
    import_measurements,
    load,
)
from ccs_cli.codec.table import PAPER_MODEL

BLOCK = 11
GAUSSIAN = np.random.default_rng(0).standard_normal((48, BLOCK**2))
AWKWARD = {
    "gaussian": GAUSSIAN,
    "zeros and ones": GAUSSIAN > 0,
    "rows of any length": GAUSSIAN * np.logspace(-9, 3, 48)[:, None],
    "dependent and empty rows": np.vstack(
        [GAUSSIAN, GAUSSIAN[:20] + GAUSSIAN[20:40], 0 * GAUSSIAN[:1]]
    ),
}


@pytest.fixture
def scene(photo):
    return photo[100:133, 280:324, 1]


def measure(matrix, scene, order="C"):
    """As a researcher would: M × blocks in raster order."""
    corners = [
        (top, left)
        for top in range(0, scene.shape[0], BLOCK)
        for left in range(0, scene.shape[1], BLOCK)
    ]
    blocks = [scene[top : top + BLOCK, left : left + BLOCK].flatten(order) for top, left in corners]
    return matrix @ np.array(blocks, float).T


@pytest.mark.parametrize("name", AWKWARD)
def test_any_rows_decode_without_training(scene, name):
    matrix = AWKWARD[name]
    encoded = load(encode(scene, matrix=matrix).to_bytes())
    linear = psnr(Decoder(matrix=matrix, initial=True).decode(encoded), scene)
    assert 27 < linear < psnr(ccs_cli.decode(encoded, matrix=matrix), scene) - 1


def test_a_square_matrix_loses_next_to_nothing(scene):
    matrix = np.random.default_rng(1).integers(0, 2, (BLOCK**2, BLOCK**2))
    assert psnr(ccs_cli.decode(encode(scene, matrix=matrix, plain=True), matrix=matrix), scene) > 50
    assert psnr(ccs_cli.decode(encode(scene, matrix=matrix, step=2), matrix=matrix), scene) > 38


@pytest.mark.parametrize("method", ["bcs-spl", "gsr"])
def test_every_solver_takes_any_block(scene, method):
    corner = scene[:13, :20]
    assert (
        psnr(
            ccs_cli.decode(encode(corner, matrix=GAUSSIAN), matrix=GAUSSIAN, method=method), corner
        )
        > 27
    )


def test_a_file_finds_its_matrix_and_refuses_another(small):
    decoder = Decoder(initial=True, tile=40)
    seeded = load(
        encode(
            small, matrix=ccs_cli.sensing_matrix("binary", "1/4", block=9, seed=5), bpp=6
        ).to_bytes()
    )
    assert psnr(decoder.decode(seeded), small) > 25

    first_rows = encode(small, "1/4", matrix=ccs_cli.sensing_matrix(GAUSSIAN, order="F"))
    assert first_rows.headers[0].rows == (30, 30, 30)
    assert psnr(Decoder(initial=True, matrix=GAUSSIAN).decode(first_rows), small) > 25
    with pytest.raises(CcsError, match="with --matrix"):
        decoder.decode(first_rows)
    for other in (GAUSSIAN * 1.001, GAUSSIAN[:9], "gaussian"):
        with pytest.raises(CcsError, match="is not this file's matrix"):
            Decoder(initial=True, matrix=other).decode(first_rows)


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (1 / 255, 0), (3e-9, 0), (200, -30000)])
def test_imported_measurements_keep_their_units(scene, tmp_path, gain, offset):
    truth, matrix = gain * scene.astype(float) + offset, AWKWARD["zeros and ones"]
    y = measure(matrix, truth, "F")
    encoded = load(
        import_measurements(y, ccs_cli.sensing_matrix(matrix, order="F"), scene.shape).to_bytes()
    )
    assert np.allclose(export_measurements(encoded)["y"], y, rtol=0, atol=1e-5 * np.abs(y).max())

    decoder = Decoder(matrix=matrix, initial=True)
    assert psnr((decoder.decode(encoded) - offset) / gain, scene) > 27
    decoder.save(encoded, tmp_path / "view.png")
    view = np.asarray(Image.open(tmp_path / "view.png"))
    assert (
        psnr(view, scene) > 27
        if gain in (1, 1 / 255)
        else np.corrcoef(view.ravel(), scene.ravel())[0, 1] > 0.95
    )


def test_a_star_is_not_clipped_to_the_estimated_range():
    sky = np.full((BLOCK, BLOCK), 100.0)
    sky[3, 7] = 5000
    encoded = import_measurements(measure(GAUSSIAN, sky), GAUSSIAN)
    assert np.abs(ccs_cli.decode(encoded.to_bytes(), matrix=GAUSSIAN) - sky).max() < 50
    assert ccs_cli.decode(encoded, matrix=GAUSSIAN, method="general").max() > 4000


def test_measurements_in_any_clear_layout_are_the_same(scene):
    y = measure(GAUSSIAN, scene)
    layouts = [y, y.T, y.reshape(48, 3, 4), y.T.ravel(), y.T.reshape(-1, 1)]
    assert len({import_measurements(each, GAUSSIAN, (33, 44)).to_bytes() for each in layouts}) == 1
    with pytest.warns(UserWarning, match="pattern after pattern"):
        by_patterns = import_measurements(y.ravel(), GAUSSIAN, (33, 44))
    assert np.allclose(export_measurements(by_patterns)["y"], y, atol=1e-5 * np.abs(y).max())
    with pytest.raises(CcsError, match=r"48 × 12, but a 33 × 45 image needs 48 × 15"):
        import_measurements(y, GAUSSIAN, (33, 45))


def test_exported_measurements_are_the_matrix_times_the_samples(scene):
    deep = scene.astype(np.uint16) * 100 + 3000
    assert np.allclose(
        export_measurements(encode(deep, matrix=GAUSSIAN, plain=True))["y"],
        measure(GAUSSIAN, deep),
        atol=1,
    )


@pytest.mark.parametrize("model", ["multirate", PAPER_MODEL])
def test_exported_patterns_give_the_exported_measurements(photo, model):
    image = photo[:160, :160, 1]
    patterns, stride = export_patterns(model, "1/16").values()
    measured = export_measurements(encode(image, "1/16", model=model, plain=True))
    side, cell = patterns.shape[1], 4
    start = cell * stride - (side - stride) // 2
    expected = (patterns * (image[start : start + side, start : start + side] - 127.5)).sum((1, 2))
    assert np.allclose(measured["y"][:, cell * measured["cells"][1] + cell], expected, atol=0.05)


def test_the_largest_block_fits_the_header(scene):
    matrix = np.random.default_rng(0).integers(0, 2, (3, 128**2))
    data = encode(scene, matrix=matrix).to_bytes()
    assert load(data).headers[0].grid.block == 128
    with h5py.File(stream := BytesIO(data), "r+") as file:
        file["page0"].attrs["matrix"] = [9, 0, 0]
    with pytest.raises(CcsError, match="'matrix' has an impossible value"):
        load(stream.getvalue())
