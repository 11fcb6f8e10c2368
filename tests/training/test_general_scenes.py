"""The scenes and sensors on which the general decoder trains."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import ccs_cli
from ccs_cli.codec.models import build_network, find_weights, load_network
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.training.facades import draw_facades
from ccs_cli.training.objectives.base import ObjectiveOptions
from ccs_cli.training.objectives.general import GeneralObjective, MatrixGeneralObjective
from ccs_cli.training.objectives.random_scenes import with_text
from ccs_cli.training.objectives.random_sensors import GlobalSensors, draw_separable
from ccs_cli.training.settings import Settings, for_matrix

CPU = torch.device("cpu")
TINY = ModelConfig("global", widths=(4, 4, 4), blocks=1)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        yield


def crops_of(photo, count, side):
    return (
        torch.tensor(photo[:side, : count * side]).unflatten(1, (count, side)).movedim(1, 0) / 255
    )


@pytest.mark.parametrize("side", [32, 96])
def test_random_sensors_have_orthonormal_rows_and_see_only_their_square(side):
    sensors, inside, _ = draw_separable(side, torch.zeros(100, 1, 1, dtype=torch.bool))
    x, y = torch.randn(2, 100, side, side)
    torch.testing.assert_close(
        sensors.sense(sensors.adjoint(y)), y * sensors.gains, atol=1e-4, rtol=0
    )
    products = (sensors.sense(x) * y).sum((1, 2)), (x * sensors.adjoint(y)).sum((1, 2))
    torch.testing.assert_close(*products, atol=0.01, rtol=0)
    assert sensors.adjoint(y)[~inside].abs().max() < 1e-5
    ratios = sensors.gains.sum((1, 2)) / inside.sum((1, 2))
    assert 0.029 < ratios.min() < 0.06 and 0.1 < ratios.median() < 0.3


def test_some_random_sensors_are_the_binary_gsm():
    """Its patterns are ±1 over the whole scene, and repeat in every cell but for a sign."""
    sensors, _, _ = draw_separable(32, torch.zeros(200, 1, 1, dtype=torch.bool))
    impulse = torch.zeros(200, 32, 32)
    impulse[:, 21, 26] = 32
    patterns = sensors._replace(gains=torch.ones(1)).adjoint(impulse)
    is_binary = ((patterns.abs() - 1).abs() < 1e-3).all((1, 2))
    is_scrambled = torch.linalg.matrix_rank(patterns, rtol=1e-3) > 1  # unlike a Walsh pattern
    found = patterns[is_binary & is_scrambled].round()
    assert 15 < len(found) < 45
    cells = found.unfold(1, 4, 4).unfold(2, 4, 4).flatten(1, 2).flatten(2)
    assert ((cells @ cells[:, 0, :, None]).abs() == 16).all()


def test_a_global_sensor_projects_with_its_coverage_and_mixes_a_pair_alone():
    sensors = GlobalSensors.draw(3, 128, CPU)
    x = torch.randn(6, 256, 8, 8)
    seen = sensors.project(x)
    torch.testing.assert_close(sensors.project(seen), seen, atol=1e-4, rtol=0)
    torch.testing.assert_close(seen[:, 0], x[:, 0], atol=1e-4, rtol=0)
    kept = seen.square().reshape(3, 2, 8, -1).mean((1, 3))  # in eight runs of rows
    torch.testing.assert_close(kept, sensors.coverage.view(3, 8, -1).mean(2), atol=0.05, rtol=0)

    x[1:] = 0
    leaked = sensors.project(x).square().sum((1, 2, 3))
    assert leaked[1] > 0.05 * leaked[0] and not leaked[2:].any()


def test_a_few_crops_become_pages_of_text():
    crops = with_text(torch.full((500, 32, 32, 3), 0.5))
    pages = crops[(crops != 0.5).any((1, 2, 3))]
    assert 10 < len(pages) < 35
    assert (pages.flatten(1).median(1).values > 0.6).all() and (pages.std((1, 2, 3)) > 0.05).all()


def test_facades_are_busy_even_from_a_blank_photo_and_follow_their_seed():
    blank = Image.new("RGB", (40, 30), "grey")
    first, again, other = (
        np.asarray(draw_facades(blank, np.random.default_rng(seed)), int) for seed in (0, 0, 1)
    )
    assert (first == again).all() and (first != other).any()
    assert np.mean(np.abs(np.diff([first, other], axis=1)) > 4) > 0.1


@pytest.mark.parametrize(("batch", "pairs"), [(2, 1), (3, 1), (5, 1), (8, 2), (9, 3)])
def test_any_batch_pairs_its_crops(photo, batch, pairs):
    objective = GeneralObjective(build_network(TINY), ObjectiveOptions())
    assert objective(crops_of(photo, batch, 32))[0].isfinite()
    (groups,) = objective.scenes.values()
    assert (len(groups[0].sensors.order), len(groups[0].truth)) == (pairs, 2 * pairs)
    assert sum(len(scenes.truth) for scenes in groups) == batch


def test_a_scene_that_has_run_away_is_replaced_at_the_next_step(photo):
    objective = GeneralObjective(build_network(TINY), ObjectiveOptions())
    objective(crops := crops_of(photo, 7, 32))
    ((_, scenes),) = objective.scenes.values()
    scenes.passes_left.fill_(10)
    scenes.problem.estimate[1] += 1e4
    objective(crops)
    assert scenes.problem.estimate[1].abs().mean() > 1000
    objective(crops)
    assert scenes.problem.estimate[1].abs().mean() < 100
    assert scenes.problem.passes.flatten().tolist() == [3, 1, 3]


def test_scenes_get_a_few_passes_and_are_replaced_in_place(photo):
    objective = GeneralObjective(build_network(TINY), ObjectiveOptions())
    passes, addresses = [], set()
    for _ in range(12):
        objective(crops_of(photo, 7, 32))
        (groups,) = objective.scenes.values()
        passes += [scenes.problem.passes.flatten().clone() for scenes in groups]
        addresses.add(tuple(x.data_ptr() for scenes in groups for x in scenes.by_patch()))
    counts = torch.cat(passes).long().bincount()
    assert len(addresses) == 1
    assert (counts[1:4] > 15).all() and counts[4] > 3 and counts[5:].sum() < 12


@pytest.mark.parametrize("seed", [0, 1])
def test_the_decoder_learns_a_batch_that_it_sees_again_and_again(photo, seed):
    objective = GeneralObjective(build_network(TINY), ObjectiveOptions())
    adam = torch.optim.Adam(objective.network.decoder.parameters(), 0.01)
    scores = []
    for _ in range(15):
        torch.manual_seed(seed)
        objective.scenes.clear()
        adam.zero_grad()
        with torch.enable_grad():
            loss, psnr = objective(crops_of(photo[100:], 3, 32))
            loss.backward()
        adam.step()
        scores.append(psnr.item())
    assert scores[-1] > scores[0] + 0.3


def test_each_step_has_the_gradient_of_one_pass_of_plain_decoding(photo):
    """Keeping scenes in place neither cuts a gradient nor spoils the state of the next pass."""
    network = build_network(TINY)
    weights = list(network.decoder.parameters())
    for weight in weights:  # some start at 0, which would hide the gradients of others
        weight += 0.05 * torch.randn_like(weight)
    objective = GeneralObjective(network, ObjectiveOptions(noisy=False))
    lattice, problem = network.operator, None
    for _ in range(2):
        with torch.enable_grad():
            loss, _ = objective(crops_of(photo[100:], 2, 32))
            ((scenes,),) = objective.scenes.values()
            truth, project = scenes.truth[:, 0], scenes.sensors.project
            coverage = scenes.sensors.coverage.flatten().numpy()
            problem = problem or network.problem_from_back_projection(
                project(lattice.sense(truth)), coverage, 0
            )
            problem = network.decoder(problem, project, lattice, False)
            error = (lattice.adjoint(problem.estimate) - truth).square().mean((1, 2))
            expected = torch.autograd.grad((error + 1.5).log().mean(), weights)
            found = torch.autograd.grad(loss, weights)
        assert sum(bool(gradient.any()) for gradient in found) > 0.9 * len(weights)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
        problem = problem._replace(estimate=problem.estimate.detach())


def test_a_matrix_is_posed_as_in_decoding(photo):
    matrix = ccs_cli.sensing_matrix("gaussian", "1/4", block=12)
    network = load_network(for_matrix(matrix, find_weights("global")))
    objective = MatrixGeneralObjective(network, ObjectiveOptions(noisy=False))
    objective(crops_of(photo, 1, 64))
    ((scenes,),) = objective.scenes.values()
    rows = matrix.operator.orthonormalised(0).operator
    y = rows.sense(scenes.truth[:, 0, :60, :60])
    expected = network.problem_from_measurements(y, rows, 0).problem
    assert torch.allclose(scenes.problem.back_projection, expected.back_projection, atol=0.01)
    assert abs(scenes.problem.coverage.mean() - expected.coverage.mean()) < 0.01


def test_the_default_batch_follows_the_device():
    settings = Settings("photos", TINY)
    assert (settings.batch, settings.on_cuda().batch) == (7, 56)
    assert replace(settings, batch_size=3).on_cuda().batch == 3
    assert replace(settings, crop=1024).on_cuda().batch == 7
