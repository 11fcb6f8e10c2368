"""The sensing that training simulates is that of the real encoder."""

import numpy as np
import pytest
import torch

import ccs_cli
from ccs_cli.codec.models import find_weights, load_network
from ccs_cli.entropy.predictor import STAGES
from ccs_cli.operators.arrays import rows_first, rows_last
from ccs_cli.sensing.selection import AtThreshold, round_by_policy, round_every_row
from ccs_cli.sensing.steps import Scaled
from ccs_cli.training.objectives.adaptive_sensing import ContextLayers, CropSensing, simulate
from ccs_cli.training.objectives.multirate import simulate_fixed
from ccs_cli.zoo.multirate import FixedConditions


@pytest.fixture
def plane(photo):
    return photo[:256, 150:406, 1] - np.float32(127.5)


@pytest.mark.parametrize(("threshold", "step"), [(0, 6), (0, 25), (8, 8), (20, 5)])
def test_adaptive_sensing_takes_and_rounds_about_the_same(plane, threshold, step):
    y = np.ascontiguousarray(ccs_cli.operator().sense(plane))
    real, taken = np.zeros_like(y), np.full(y.shape, not threshold)
    patch = y[:, None]
    rounded = (
        round_by_policy(patch, step, threshold, AtThreshold(threshold), True)
        if threshold
        else round_every_row(Scaled(patch), step)
    )
    for turn in rounded.stages:
        values, rows = real[STAGES[turn.stage]].reshape(-1), taken[STAGES[turn.stage]].reshape(-1)
        values[turn.places], values[turn.escapes] = turn.values * step, turn.escape_values * step
        rows[turn.coded] = True

    fields = torch.tensor([threshold, step, 0, 256, 0, 1.0, 1, 1])
    sensing = CropSensing(*fields.view(-1, 1, 1, 1, 1))
    predictor = load_network(find_weights("adaptive")).sensing.predictor(0)
    stages = simulate(rows_last(torch.tensor(y)[None]), predictor, sensing, ContextLayers())
    values, chosen = (rows_first(x)[0, 1:].numpy() for x in (stages.values, stages.taken))
    assert (chosen != taken[1:]).sum() < 0.08 * taken[1:].sum()
    assert (np.abs(values - real[1:]) > step / 2).sum() < 0.12 * np.count_nonzero(real[1:])


def test_fixed_sensing_rounds_as_the_encoder_does(photo, plane):
    (real,) = ccs_cli.encode(
        photo[:256, 150:406, 1], "1/8", step=6, model="multirate"
    ).measurements()
    conditions = FixedConditions(*torch.tensor([32.0, 6, 0]).view(-1, 1, 1, 1, 1))
    simulated = simulate_fixed(
        ccs_cli.operator("multirate"),
        torch.tensor(plane)[None],
        conditions,
        torch.tensor(False).view(1, 1, 1, 1),
    )
    assert not simulated.values[0, 32:].any()
    assert (np.abs(simulated.values[0, :32].numpy() - real) > 0.01).mean() < 0.001
