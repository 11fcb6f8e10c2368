"""A laboratory's sensor: from patterns and readings as they come, to a picture."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import tifffile
import torch
from conftest import psnr
from PIL import Image
from scipy.linalg import hadamard
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import ccs_cli
from ccs_cli import (
    CcsError,
    Decoder,
    export_measurements,
    export_patterns,
    import_measurements,
    load,
    reconstruct,
)

RANDOM = np.random.default_rng(0).random((300, 24, 24)) < 0.5
PHI = np.random.default_rng(1).normal(size=(36, 144))


@pytest.fixture(scope="module")
def scene_of(photo):
    """From 0 to 1."""
    grey = Image.fromarray(photo[20:340, 130:450]).convert("L")
    return lambda height, width: (
        np.asarray(grey.resize((width, height), Image.Resampling.LANCZOS)) / 255
    )


def read(patterns, scene, sigma=0.0):
    return (patterns * scene).sum((1, 2)) + sigma * np.random.default_rng(2).normal(
        size=len(patterns)
    )


def score(y, patterns, scene, **options):
    encoded = load(import_measurements(y, patterns, **options).to_bytes())
    return psnr(ccs_cli.decode(encoded, matrix=patterns), scene, 1)


def walsh_pairs(side, ratio):
    return export_patterns(matrix="walsh", ratio=ratio, shape=(side, side), pairs=True)["patterns"]


def blocks_of(scene):
    return scene.reshape(-1, 12, scene.shape[1] // 12, 12).swapaxes(1, 2).reshape(-1, 144)


@pytest.mark.parametrize("stated", [False, True])
def test_the_scale_of_patterns_and_readings_never_matters(scene_of, stated):
    scene, patterns = scene_of(16, 16), walsh_pairs(16, "1/2")
    y = read(patterns, scene, 0.05)
    scores = [
        score(gain * y, gain * patterns, scene, noise=0.05 * gain if stated else None)
        for gain in (1, 255, 1e-6)
    ]
    assert min(scores) > 24 and np.ptp(scores) < 0.1


def test_noise_that_is_not_stated_is_estimated_and_shown(scene_of, ccs_here):
    scene, patterns = scene_of(16, 16), np.random.default_rng(0).random((256, 16, 16)) < 0.5
    y = read(patterns, scene, 0.3)
    assert score(y, patterns, scene) > score(y, patterns, scene, noise=0.3) - 0.5
    encoded = import_measurements(y, patterns)
    assert encoded.headers[0].readings.noise == pytest.approx(0.3, rel=0.4)
    encoded.save("y.ccs")
    assert "(estimated)" in ccs_here("info", "y.ccs").out


def test_more_rows_than_pixels_and_oblong_scenes_decode(scene_of):
    patterns = walsh_pairs(16, 1)
    assert score(read(patterns, scene_of(16, 16), 0.02), patterns, scene_of(16, 16)) > 50
    oblong = RANDOM[:, :, :18]
    assert score(read(oblong, scene_of(24, 18)), oblong, scene_of(24, 18)) > 32
    assert score(read(oblong, scene_of(24, 18)), np.moveaxis(oblong, 0, 2), scene_of(24, 18)) > 32


@pytest.mark.parametrize(("drift", "dark"), [(0.01, 0), (0, 40), (0.02, -25)])
def test_a_drifting_lamp_and_a_dark_level_are_removed(scene_of, drift, dark):
    scene = scene_of(24, 24)
    y = read(RANDOM, scene, 0.05)
    spoilt = y * (1 + drift * np.sin(np.linspace(0, 7, len(y)))) + dark
    steady = score(y, RANDOM, scene)
    assert steady > score(y, RANDOM, scene, steady=False) - 0.3
    assert score(spoilt, RANDOM, scene, steady=False, check=False) < steady - 3
    assert score(spoilt, RANDOM, scene) > max(steady - 2.6, 28.3)


def test_each_reading_may_have_its_own_noise_or_be_missing(scene_of):
    scene, sigmas = scene_of(24, 24), np.where(np.arange(300) % 3, 0.02, 3)
    y = read(RANDOM, scene, sigmas)
    knowing = score(y, RANDOM, scene, noise=sigmas)
    assert knowing > score(y, RANDOM, scene, noise=1.7) + 3
    assert score(np.where(sigmas > 1, np.nan, y), RANDOM, scene) == pytest.approx(knowing, abs=1)


def test_photon_counts_take_poisson_noise(scene_of):
    scene, patterns = 300 * scene_of(16, 16), walsh_pairs(16, "1/2")
    counts = np.random.default_rng(0).poisson(read(patterns, scene))
    assert psnr(reconstruct(counts, patterns, noise="poisson"), scene, 300) > 20
    stated = import_measurements(counts, patterns, noise="poisson").headers[0].readings
    assert stated.noise == pytest.approx(np.median(counts) ** 0.5, rel=0.01)


def test_columns_become_pages(scene_of):
    scene, gains = scene_of(24, 24), np.array([0.5, 1, 2])
    pages = reconstruct(np.outer(read(RANDOM, scene), gains), RANDOM)
    assert pages.shape == (3, 24, 24) and psnr(pages / gains[:, None, None], scene, 1) > 27


def test_as_many_blocks_as_rows_are_read_either_way_and_a_wrong_order_is_noticed(scene_of):
    y, notices = PHI @ blocks_of(scene_of(72, 72)).T, []
    right = import_measurements(y, PHI, (72, 72), notify=notices.append)
    assert not notices
    turned = import_measurements(y.T, PHI, (72, 72), notify=notices.append)
    assert np.array_equal(turned.measurements(), right.measurements())
    import_measurements(y, ccs_cli.sensing_matrix(PHI, order="F"), (72, 72), notify=notices.append)
    assert "blocks × patterns" in notices[0] and "--order" in notices[1]


@pytest.mark.parametrize(
    "as_saved", [lambda at: at, lambda at: 12 * at + 1], ids=["blocks", "MATLAB's pixels"]
)
def test_positions_place_scattered_blocks_and_the_rest_is_no_data(scene_of, ccs_here, as_saved):
    scene, places = scene_of(48, 48), np.random.default_rng(0).permutation(16)[:-2]
    positions = np.stack(np.divmod(places, 4), 1)
    scipy.io.savemat(
        "disc.mat", {"y": blocks_of(scene)[places] @ PHI.T, "positions": as_saved(positions)}
    )
    np.save("phi.npy", PHI)
    assert (
        "--positions"
        in ccs_here("import", "disc.mat", "--matrix", "phi.npy", "--shape", "48x48", status=1).err
    )
    ccs_here("import", "disc.mat", "--matrix", "phi.npy", "--positions", "disc.mat:positions")
    ccs_here("decode", "disc.ccs", "--matrix", "phi.npy")
    seen = blocks_of(tifffile.imread("disc.decoded.tif"))
    assert (
        psnr(seen[places], blocks_of(scene)[places], 1) > 23
        and np.isnan(np.delete(seen, places, 0)).all()
    )


def sign_changes(lines):
    return np.count_nonzero(np.diff(lines), axis=-1)


def test_the_walsh_orders_are_those_of_their_definitions():
    from scipy.ndimage import label

    def in_order(ordering):
        named = ccs_cli.sensing_matrix("walsh", 1, ordering=ordering)
        patterns = export_patterns(matrix=named, shape=(8, 8))["patterns"]
        assert set(map(tuple, patterns.reshape(64, 64))) == set(map(tuple, hadamard(64)))
        return patterns

    assert sign_changes(in_order("sequency").reshape(64, 64)).tolist() == list(range(64))
    pieces = [label(pattern > 0)[1] + label(pattern < 0)[1] for pattern in in_order("cake-cutting")]
    assert pieces == sorted(pieces)
    zigzag = in_order("zigzag")
    places = 8 * sign_changes(zigzag[:, :, 0]) + sign_changes(zigzag[:, 0])
    assert places[:12].tolist() == [0, 1, 8, 16, 9, 2, 3, 10, 17, 24, 32, 25]  # as in JPEG


@pytest.mark.parametrize(
    "options",
    [
        "walsh --pairs",
        "walsh --ordering cake-cutting",
        "fourier --phases 3",
        "fourier",
        "binary --block 32",
    ],
)
def test_a_projector_shows_the_exported_images_and_its_readings_import(scene_of, ccs_here, options):
    scene, sensor = (
        scene_of(32, 32),
        ["--matrix", *options.split(), "--shape", "32x32", "--ratio", "30%"],
    )
    sensor += ["--pairs"] * ("binary" in options)
    ccs_here("export", *sensor, "--format", "png", "-o", "shown")
    shown = np.array([Image.open(path) for path in sorted(Path("shown").iterdir())]) / 255
    np.savetxt("y.csv", read(shown, scene, 0.01))
    ccs_here("import", "y.csv", *sensor)
    by_name = psnr(ccs_cli.decode("y.ccs"), scene, 1)
    ccs_here("import", "y.csv", "--matrix", "shown", "-f")
    assert (
        22
        < by_name
        == pytest.approx(psnr(255 * ccs_cli.decode("y.ccs", matrix="shown"), scene, 1), abs=1)
    )


@pytest.mark.parametrize("name", ["walsh", "fourier"])
def test_named_patterns_encode_and_export_what_they_measure(scene_of, name):
    image, named = (
        np.rint(255 * scene_of(32, 64)).astype(np.uint8),
        ccs_cli.sensing_matrix(name, "1/4"),
    )
    y = export_measurements(ccs_cli.encode(image, matrix=named, plain=True))["y"]
    patterns = export_patterns(matrix=named, shape=image.shape)["patterns"]
    np.testing.assert_allclose(y.ravel(), read(patterns.astype(float), image), atol=0.5)
    rounded = ccs_cli.encode(image, matrix=named).to_bytes()
    assert (
        psnr(ccs_cli.decode(rounded), image)
        > psnr(Decoder(initial=True).decode(rounded), image) + 1
    )


def test_many_dense_hadamard_patterns_are_not_factorised(scene_of, monkeypatch):
    scene, patterns = scene_of(64, 64), walsh_pairs(64, "15%")
    monkeypatch.setattr(np.linalg, "eigh", None)
    monkeypatch.setattr("ccs_cli.lab.rig.cho_factor", None)
    assert score(read(patterns, scene, 0.1), patterns, scene) > 24


@pytest.mark.parametrize("model", ["global", "multirate"])
def test_a_sensor_that_shows_a_models_patterns_imports(scene_of, model):
    scene = scene_of(48, 48)
    y = ccs_cli.operator(model, "1/4", scene.shape).sense(scene.astype(np.float32))
    encoded = load(import_measurements(y, shape=scene.shape, model=model, ratio="1/4").to_bytes())
    assert psnr(ccs_cli.decode(encoded), scene, 1) > 28


class Inpainting:
    """With deepinv's interface."""

    def __init__(self, shape):
        self.mask = torch.tensor(np.random.default_rng(0).random(shape) < 0.6)

    def A(self, x):
        return x * self.mask

    A_adjoint = A


@pytest.mark.parametrize("side", [24, 80], ids=["as a matrix", "without"])
def test_any_librarys_operator_reconstructs(scene_of, side):
    scene, physics = scene_of(side, side), Inpainting((side, side))
    sparse = scipy.sparse.eye_array(side**2).tocsr()[np.flatnonzero(physics.mask)]
    found = [
        reconstruct(sparse @ scene.ravel(), each, scene.shape)
        for each in (sparse, aslinearoperator(3 * sparse))
    ]
    found.append(reconstruct(physics.A(torch.tensor(scene)[None, None]), physics, scene.shape))
    assert (
        min(psnr(gain * each, scene, 1) for gain, each in zip((1, 3, 1), found, strict=True))
        > {24: 24, 80: 32}[side]
    )


def test_an_adjoint_that_is_no_transpose_is_refused():
    wrong = LinearOperator(PHI.shape, lambda x: PHI @ x, lambda y: PHI[::-1].T @ y)
    with pytest.raises(CcsError, match="not the transpose"):
        reconstruct(np.ones(36), wrong, (12, 12))


def test_acquire_drives_a_sensor_stage_by_stage(scene_of):
    scene, counts = scene_of(40, 48), []

    def measure(patterns):
        counts.append(len(patterns))
        return read(patterns, scene)

    encoded = load(ccs_cli.acquire(measure, scene.shape, "1/4").to_bytes())
    assert len(counts) > 5 and sum(counts) == 48 * 48 // 4 and encoded.sensing == "adaptive"
    assert psnr(ccs_cli.decode(encoded), scene, 1) > 28
    with pytest.raises(CcsError, match="a finite number for each"):
        ccs_cli.acquire(lambda patterns: [1.0], scene.shape)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda y: {"y": y[:-1]}, "299 readings for 300 patterns"),
        (lambda y: {"y": np.repeat(y, 2)}, "--pairs"),
        (lambda y: {"y": y * np.nan}, "every reading is NaN"),
        (lambda y: {"y": np.roll(y, 1)}, "other patterns"),
        (lambda y: {"matrix": np.ones((300, 24, 24))}, "measure nothing"),
        (lambda y: {"noise": np.ones(7)}, "the noise is 7"),
        (lambda y: {"noise": -1}, "0 or more"),
        (lambda y: {"y": -y, "noise": "poisson"}, "negative"),
        (lambda y: {"positions": np.array([[0, 0], [0, 0]])}, "twice"),
        (lambda y: {"matrix": "walsh"}, "--shape"),
        (lambda y: {"matrix": "walsh", "shape": (24, 24)}, "powers of two"),
        (lambda y: {"matrix": "walsh", "shape": (2048, 2048)}, "up to 1024"),
        (lambda y: {"matrix": "walsh", "shape": (16, 16)}, "only 256 patterns"),
        (lambda y: {"matrix": np.broadcast_to(True, (20_000, 128, 128))}, "over the limit"),
    ],
)
def test_what_cannot_be_right_names_its_cause(scene_of, change, cause):
    y = read(RANDOM, scene_of(24, 24))
    with pytest.raises(CcsError, match=cause):
        import_measurements(**{"y": y, "matrix": RANDOM} | change(y))


def test_text_that_holds_no_numbers_is_quoted(tmp_path):
    (tmp_path / "y.txt").write_text("np.float64(1.5)\n")
    with pytest.raises(CcsError, match=r"line 1 reads 'np.float64\(1.5\)'"):
        import_measurements(tmp_path / "y.txt", RANDOM)


def test_a_noise_map_that_does_not_fit_is_refused(scene_of, tmp_path):
    y = read(RANDOM, scene_of(24, 24))
    y[5] = np.nan
    import_measurements(y, RANDOM).save(tmp_path / "y.ccs")
    with h5py.File(tmp_path / "y.ccs", "r+") as file:
        file["page0"].attrs["noise_map"] = np.zeros(7, np.uint8)
    with pytest.raises(CcsError, match="noise_map"):
        load(tmp_path / "y.ccs")


@pytest.mark.parametrize("kind", ["walsh", "fourier"])
def test_the_linear_image_of_a_large_scene_gives_its_readings_back(photo, kind):
    matrix, scene = ccs_cli.sensing_matrix(kind, "1/4"), photo[:256, 100:356, 1]
    linear = ccs_cli.Decoder(initial=True).decode(ccs_cli.encode(scene, matrix=matrix, plain=True))
    shown, again = (
        ccs_cli.encode(each, matrix=matrix, plain=True).measurements()[0]
        for each in (scene, linear)
    )
    assert np.sqrt(np.mean((shown - again) ** 2)) < 1.5
