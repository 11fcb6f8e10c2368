import numpy as np
import pytest
import torch
from conftest import psnr

from ccs_cli.decoders.solvers.bcs_spl import solve_bcs_spl
from ccs_cli.decoders.solvers.gsr import solve_gsr
from ccs_cli.decoders.solvers.tv import solve_tv
from ccs_cli.errors import LimitError
from ccs_cli.operators.block import BlockOperator

GAUSSIAN = torch.randn(1024, 1024, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
OPERATOR = BlockOperator(torch.linalg.qr(GAUSSIAN).Q.T[:256].float())


def test_tv_recovers_a_piecewise_constant_image_almost_exactly():
    image = torch.full((64, 64), -60.0)
    image[10:40, 20:50], image[30:58, 5:28] = 90, 10
    assert psnr(solve_tv(OPERATOR, OPERATOR.sense(image)), image) > 60


@pytest.mark.parametrize("solver", [solve_tv, solve_bcs_spl, solve_gsr])
def test_solvers_fit_the_measurements_and_recover_a_photo(solver, small):
    image = torch.tensor(small[:64, :64, 1] - np.float32(127.5))
    y = OPERATOR.sense(image)
    result = solver(OPERATOR, y)
    assert (OPERATOR.sense(result) - y).abs().max() < 0.5 and psnr(result, image) > 27
    if solver is solve_gsr:
        assert psnr(result, image) > psnr(solve_tv(OPERATOR, y), image) + 0.5


@pytest.mark.parametrize("solver", [solve_tv, solve_bcs_spl, solve_gsr])
def test_solvers_take_a_plane_of_zeros(solver):
    assert not solver(OPERATOR, torch.zeros(256, 1, 1)).any()


def test_tv_gains_from_knowing_the_noise(small):
    image = torch.tensor(small[:64, :64, 1] - np.float32(127.5))
    y = OPERATOR.sense(image) + 15 * torch.randn(
        256, 2, 2, generator=torch.Generator().manual_seed(1)
    )
    assert psnr(solve_tv(OPERATOR, y, 15), image) > psnr(solve_tv(OPERATOR, y), image) + 0.5


def test_gsr_refuses_what_it_cannot_hold():
    with pytest.raises(LimitError):
        solve_gsr(OPERATOR, torch.zeros(256, 40, 40))
