"""Import judges readings by whether they show a picture: conventions, faults, and false alarms.

Scenes are judged by their linear image, which needs no network.
"""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import simulation
from conftest import psnr
from PIL import Image
from scipy import sparse
from scipy.linalg import hadamard
from scipy.signal import lfilter
from scipy.sparse.linalg import aslinearoperator
from simulation import Experiment, experiment, scene_of

import ccs_cli
from ccs_cli import CcsError, export_measurements, import_measurements, load

DOWN, ACROSS = np.indices((64, 64))


def photo(side):
    image = Image.open(simulation.COFFEE).convert("L").crop((110, 10, 490, 390))
    return np.asarray(image.resize((side, side), Image.Resampling.LANCZOS)) / 255


def camera(scene, kind, ratio=0.25, noise_level=0.005, ordering="zigzag"):
    return experiment(scene, kind, ratio, noise_level, np.random.default_rng(0), ordering)


@pytest.fixture(scope="module")
def pairs():
    return camera(photo(64), "walsh pairs")


def linear_psnr(right, readings=None, matrix=None, **options):
    """The score of other readings of a correct experiment's scene, and the notices about them."""
    readings = right.readings if readings is None else readings
    matrix = right.matrix if matrix is None else matrix
    spoilt, notices = Experiment("", right.truth, readings, matrix, right.options), []
    encoded = load(spoilt.imported(notices, **{"noise": right.noise} | options).to_bytes())
    assert list(encoded.headers[0].readings.notices) == notices
    return spoilt.score(encoded, initial=True), "; ".join(notices)


def assert_left_alone(right):
    notices = []
    found, ideal = right.imported(notices, noise=right.noise), right.ideally_imported()
    assert not notices
    assert right.score(found, initial=True) > right.score(ideal, initial=True) - 0.5


@pytest.mark.parametrize("number", range(26))
def test_a_correct_experiment_is_neither_refused_nor_corrected(number):
    right = simulation.correct(number, seed=2)
    notices = []
    found = export_measurements(right.imported(notices))["y"].ravel()
    ideal = export_measurements(right.ideally_imported())["y"].ravel()
    assert not notices
    np.testing.assert_allclose(found, ideal, atol=12 * right.noise + 1e-4 * np.abs(ideal).max())


@pytest.mark.parametrize("mistake", simulation.MISTAKES)
def test_a_mistake_is_put_right_with_a_notice(mistake):
    kinds, spoil = simulation.MISTAKES[mistake]
    if mistake == "frames":
        wrong = simulation.mistaken(list(simulation.MISTAKES).index(mistake))
    else:
        ordering = mistake.split()[0] if mistake.endswith("order") else "zigzag"
        right = camera(photo(64), kinds[0], noise_level=0.002, ordering=ordering)
        wrong = replace(spoil(right, np.random.default_rng(0)), control=right)
    is_right, words = simulation.outcome(wrong)
    assert is_right and "refused" not in words and wrong.cause in words, words


@pytest.mark.parametrize(
    ("scene", "kind"),
    [
        (np.exp(-((ACROSS - 32) ** 2 + (DOWN - 32) ** 2) / 32), "walsh on-off"),
        (ACROSS[:16, :16] // 4 % 2 * 1.0, "hadamard on-off"),
        (0.1 + 0.8 * (ACROSS % 8 < 4), "walsh pairs"),
        (0.1 + 0.8 * (ACROSS % 8 < 4), "walsh on-off"),
        (0.1 + 0.8 * (ACROSS % 8 < 4), "gsm on-off"),
        (0.1 + 0.8 * (ACROSS % 6 < 3), "walsh signed"),
        (photo(64) * (ACROSS >= 32), "walsh on-off"),
    ],
    ids=["beam", "grating", "Ronchi in pairs", "Ronchi", "Ronchi by gsm", "bars of 3", "half dark"],
)
@pytest.mark.parametrize("noise_level", [0, 0.01])
def test_scenes_unlike_photographs_get_no_correction(scene, kind, noise_level):
    assert_left_alone(camera(scene, kind, 1.0 if len(scene) < 64 else 0.25, noise_level))


def test_stars_under_a_raster_scan_or_few_random_patterns_are_accepted():
    stars = scene_of("stars", 16, np.random.default_rng(1))
    for scene in (stars, 5 * stars + photo(16)):
        assert_left_alone(Experiment("", scene, scene.ravel(), np.eye(256)))
    assert_left_alone(camera(scene_of("stars", 32, np.random.default_rng(1)), "gaussian"))


def test_patterns_that_lose_light_are_no_fault_of_the_lamp():
    signed = hadamard(256)
    shown = signed.reshape(-1, 16, 16)
    edges = sum(np.count_nonzero(np.diff(shown, axis=axis), (1, 2)) for axis in (1, 2))
    light = np.stack([signed > 0, signed < 0], 1) @ (1000 * photo(16)).ravel()
    counts = np.random.default_rng(0).poisson(light * (1 - 0.3 * edges / edges.max())[:, None])
    assert not import_measurements(counts.ravel(), signed, pairs=True).headers[0].readings.notices


@pytest.mark.parametrize(
    "detector", [lambda y: np.minimum(y, 0.7 * y.max()), lambda y: y**0.9], ids=["clips", "bends"]
)
@pytest.mark.parametrize("kind", ["walsh pairs", "fourier 4"])
def test_no_notice_blames_the_lamp_for_the_detector(detector, kind):
    right = camera(photo(64), kind)
    _, notices = linear_psnr(right, detector(right.readings.clip(0)))
    assert not any(fault in notices for fault in ("drift", "hum", "lost"))


def test_bad_readings_are_counted_and_info_shows_it(pairs, ccs_here):
    y = pairs.readings.copy()
    y[[90, 500, 701, 1300, 2001]] += np.linspace(0.02, 0.1, 5) * y[0]
    score, notices = linear_psnr(pairs, y)
    assert score > linear_psnr(pairs)[0] - 0.1 > linear_psnr(pairs, y, steady=False)[0] + 1
    np.save("y.npy", y)
    said = ccs_here(*"import y.npy --matrix walsh --shape 64x64 --pairs".split()).err
    assert notices == "5 bad readings were left out" and notices in said
    assert notices in ccs_here("info", "y.ccs").out


def test_what_was_stated_is_obeyed_or_refused(pairs):
    sequency = camera(photo(64), "walsh pairs", ordering="sequency").readings
    fringes = camera(photo(32), "fourier 3", 1 / 2).readings[:720]
    for readings, options, cause in [
        (sequency, {"ordering": "zigzag", "pairs": True}, "--ordering sequency far better"),
        (pairs.readings, {"ordering": "sequency", "pairs": True}, "--ordering zigzag far better"),
        (pairs.readings[::2], {"pairs": True}, "no --pairs"),
        (fringes, {"matrix": "fourier", "shape": (32, 32), "phases": 4}, "--phases 3"),
    ]:
        options = {"matrix": "walsh", "shape": (64, 64)} | options
        with pytest.raises(CcsError, match=cause):
            import_measurements(readings, **options)
        obeyed = import_measurements(readings, **options, check=False, steady=False).headers[0]
        assert obeyed.matrix.ordering == options.get("ordering", obeyed.matrix.ordering)
        assert not obeyed.readings.notices


def test_pure_noise_is_refused():
    with pytest.raises(CcsError, match="show no scene"):
        import_measurements(np.random.default_rng(0).normal(size=1024), "walsh", (64, 64))


def test_one_vector_of_blocks_under_patterns_of_0_and_1_is_read():
    right = camera(photo(64), "on-off blocks")
    assert linear_psnr(right, right.readings.T.ravel()) == linear_psnr(right)


def test_a_fading_stack_is_viewed_on_one_scale(pairs, ccs_here):
    lights = np.array([1, 0.5, 0.1])
    encoded = import_measurements(np.outer(pairs.readings, lights), "walsh", (64, 64), pairs=True)
    encoded.save("fading.ccs")
    for page in "123":
        ccs_here("decode", "fading.ccs", "--initial", "--page", page, "-o", f"{page}.png")
    means = np.array([np.mean(Image.open(f"{page}.png")) for page in "123"])
    np.testing.assert_allclose(means / means[0], lights, atol=0.01)


def test_a_notice_says_how_positions_were_counted_and_an_option_states_it():
    right, places = camera(photo(128), "gaussian blocks", 0.1), np.argwhere(np.ones((3, 3)))
    y = right.readings[:, places @ [4, 1]]

    def measured_blocks(**options):
        encoded = import_measurements(y, right.matrix, (128, 128), positions=places + 1, **options)
        return np.argwhere(~np.isnan(export_measurements(encoded)["y"][0].reshape(4, 4)))

    with pytest.warns(UserWarning, match="from 0; if they count from 1, give --count-from 1"):
        assert np.array_equal(measured_blocks(), places + 1)
    assert np.array_equal(measured_blocks(count_from=1), places)


def test_a_trace_gives_its_settled_samples(pairs):
    settling = lfilter([0.6], [1, -0.4], np.repeat(pairs.readings, 20))
    trace = settling + np.random.default_rng(0).normal(0, 0.3, len(settling))
    score, notices = linear_psnr(pairs, trace, samples=20)
    assert score > linear_psnr(pairs)[0] - 0.2 and "settles" in notices
    with pytest.raises(CcsError, match="--samples 7 does not divide"):
        linear_psnr(pairs, trace, samples=7)


def test_a_counting_column_may_come_second(pairs):
    table = np.column_stack([pairs.readings, np.arange(len(pairs.readings))])
    score, notices = linear_psnr(pairs, table)
    assert score == linear_psnr(pairs)[0] and "column 2" in notices


def test_noise_from_totals_is_measured_and_any_other_is_a_guess(pairs):
    measured = load(pairs.imported().to_bytes()).headers[0].readings
    assert measured.is_measured and measured.noise == pytest.approx(pairs.noise, rel=0.1)
    single = camera(photo(64), "walsh signed")
    guessed = single.imported().headers[0].readings
    assert guessed.is_estimate and not guessed.is_measured and guessed.noise > single.noise


def test_noise_that_grows_with_a_blocks_brightness_shapes_the_map():
    random = np.random.default_rng(0)
    patterns, brightness = random.normal(size=(40, 64)), np.linspace(0.02, 1, 64)
    y = np.outer(patterns.sum(1), brightness) + random.normal(0, 0.1 * brightness, (40, 64))
    header = import_measurements(y, patterns, (64, 64)).headers[0]
    half_octaves = np.frombuffer(header.noise_map, np.uint8).reshape(40, 64).mean(0)
    assert half_octaves[-8:].mean() > half_octaves[:8].mean() + 4


def test_a_large_operator_of_0_and_1_reconstructs_as_its_matrix_does():
    scene, random = photo(16), np.random.default_rng(0)
    rows = random.integers(0, 2, (128, 256)).astype(np.float32)
    repeated = np.tile(rows, (17, 1))  # too many to be written out as a matrix
    quick = {"noise": 0, "passes": 1}
    scores = [
        Experiment("", scene, None, None).psnr(
            ccs_cli.reconstruct(each @ scene.ravel(), aslinearoperator(each), scene.shape, **quick)
        )
        for each in (rows, repeated)
    ]
    assert scores[1] > scores[0] - 1 > 15


def test_acquire_finds_the_range_of_text_in_any_units():
    text = 1000 * scene_of("text", 32, np.random.default_rng(0))
    low, high = (
        ccs_cli.acquire(lambda patterns: (patterns * text).sum((1, 2)), text.shape, "1/2")
        .headers[0]
        .value_range
    )
    assert low < 100 and 900 < high < low + 2000


def test_notices_that_would_steer_a_terminal_are_refused(pairs, tmp_path):
    pairs.imported().save(tmp_path / "y.ccs")
    with h5py.File(tmp_path / "y.ccs", "r+") as file:
        file["page0"].attrs["notices"] = np.frombuffer(b"\x1b[2J", np.uint8)
    with pytest.raises(CcsError, match="notices"):
        load(tmp_path / "y.ccs")


def test_binary_patterns_are_exported_as_bytes_or_enlarged_for_a_projector(ccs_here):
    command = "export --matrix walsh --pairs --shape 4x4 --ratio 1/4".split()
    ccs_here(*command, "-o", "w.npz")
    patterns = np.load("w.npz")["patterns"]
    assert patterns.itemsize == 1 and np.array_equal(patterns[::2], 1 - patterns[1::2])
    ccs_here(*command, "--format", "png", "--projector", "13x20", "-o", "shown")
    enlarged = np.pad(255 * np.kron(patterns[2], np.ones((3, 3))), [(0, 1), (4, 4)])
    assert np.array_equal(Image.open("shown/3.png"), enlarged)
    assert "do not fit" in ccs_here(*command, "--format", "png", "--projector", "3x9", status=2).err


def test_three_detectors_give_one_picture_in_colour():
    scene = np.asarray(Image.open(simulation.COFFEE).convert("RGB").resize((32, 32))) / 255
    y = np.stack([camera(scene[..., each], "walsh pairs", 1.0).readings for each in range(3)], 1)
    encoded = load(import_measurements(y, "walsh", (32, 32), pairs=True, rgb=True).to_bytes())
    assert np.abs(ccs_cli.Decoder(initial=True).decode(encoded) - scene).mean() < 0.01
    assert np.abs(ccs_cli.decode(encoded) - scene).mean() < 0.01
    with pytest.raises(CcsError, match="--rgb needs three"):
        import_measurements(y[:, :2], "walsh", (32, 32), pairs=True, rgb=True)


@pytest.mark.parametrize("kind", ["walsh pairs", "gaussian"])
def test_reconstruct_takes_the_first_readings_for_a_preview(kind):
    right = camera(photo(16), kind, 1.0)
    options = right.options | {"noise": right.noise, "fast": True}
    early, late = (
        right.psnr(ccs_cli.reconstruct(right.readings[:count], right.matrix, **options))
        for count in (101, 241)
    )
    assert 15 < early < late - 2


def test_named_patterns_that_have_their_shape_need_it_nowhere_else():
    named, scene = ccs_cli.sensing_matrix("gsm", "1/2", shape=(16, 32)), photo(32)[:16]
    patterns = ccs_cli.export_patterns(matrix=named)["patterns"]
    y = (patterns * scene).sum((1, 2))
    assert patterns.shape == (256, 16, 32)
    assert import_measurements(y, named).headers[0].width == 32
    assert np.abs(ccs_cli.reconstruct(y[:200], named) - scene).mean() < 0.03


@pytest.mark.parametrize("orthogonal", [True, False])
def test_the_noise_of_a_large_operator_is_found_by_held_out_readings(orthogonal):
    scene, random = photo(48), np.random.default_rng(0)
    rows = sparse.eye_array(48**2) + (0 if orthogonal else 0.5) * sparse.eye_array(48**2, k=7)
    y = rows @ scene.ravel() + random.normal(0, 0.04, 48**2)
    ignored, stated, found = (
        psnr(ccs_cli.reconstruct(y, rows.tocsr(), scene.shape, noise=noise, passes=1), scene, 1)
        for noise in (0, np.float64(0.04), None)
    )
    assert found > stated - 1 > ignored + 1


@pytest.mark.parametrize("number", [52, 65])
def test_a_stated_order_is_not_refused_for_one_that_only_moves_bright_pixels(number):
    experiment = simulation.correct(number, seed=13)
    assert experiment.matrix.ordering == "sequency"
    assert experiment.imported().headers[0].matrix.ordering == "sequency"


def test_a_grating_in_pairs_is_not_taken_for_one_in_halves():
    notices = []
    simulation.correct(158, seed=14).imported(notices)
    assert notices == []


def test_stars_are_not_refused_where_the_readings_are_too_few_to_show_them():
    assert simulation.correct(190, seed=14).imported().ratio < 0.06


def test_noise_that_square_patterns_amplify_is_not_taken_for_a_bright_scene():
    """Without allowing for the noise, the picture is 20 times as bright as the scene."""
    noisy = simulation.correct(7, seed=15)
    assert noisy.score(noisy.imported()) > 28


def test_a_slight_error_in_brightness_does_not_bring_back_the_linear_image():
    """The scene is bricks, under random patterns of 0 and 1. Its linear image scores 16 dB."""
    bricks = simulation.correct(60, seed=15)
    assert bricks.score(bricks.imported(noise=0.07)) > 21


@pytest.mark.parametrize("number", [224, 263], ids=["no missed trigger", "no pairs"])
def test_few_readings_show_no_mistake_by_chance(number):
    """Both scenes have a side of 16 pixels. The first is stripes that are one pixel wide."""
    assert_left_alone(simulation.correct(number, seed=3))


def test_three_phase_steps_are_found_where_fours_add_up_alike_too():
    """The scene is a beam, whose readings soon fade to the mean light."""
    is_right, words = simulation.outcome(simulation.mistaken(22, seed=16))
    assert is_right and "--phases 3" in words


@pytest.mark.parametrize("lost", [10, 40])
def test_a_missed_trigger_is_found_in_the_few_strong_readings_of_a_beam(lost):
    beam = np.exp(-((ACROSS - 30) ** 2 + (DOWN - 35) ** 2) / 128)
    right = camera(beam, "walsh signed", 1.0, noise_level=0)
    score, notices = linear_psnr(right, np.append(np.delete(right.readings, lost), 0))
    assert "a reading was lost" in notices and score > 30
