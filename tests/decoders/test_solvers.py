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
    linear = BlockOperator(OPERATOR.matrix.numpy()).initial(y.numpy())
    assert (OPERATOR.sense(result) - y).abs().max() < 0.5
    assert psnr(result, image) > max(psnr(linear, image) + 2, 27)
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


class Counting(BlockOperator):
    calls = 0

    def sense(self, x):
        self.calls += 1
        return super().sense(x)


def test_tv_needs_few_products_with_the_matrix(small):
    image = torch.tensor(small[:64, :64, 1] - np.float32(127.5))
    operator = Counting(OPERATOR.matrix)
    assert psnr(solve_tv(operator, OPERATOR.sense(image)), image) > 38
    assert operator.calls < 200


def test_tv_does_not_wait_for_cells_that_were_not_measured(small):
    image = torch.tensor(small[:64, :64, 1] - np.float32(127.5))
    y = torch.zeros(256, 2, 8)
    y[..., :2] = OPERATOR.sense(image)
    operator = Counting(OPERATOR.matrix)
    plane = solve_tv(operator, y, known=y != 0)
    assert psnr(plane[:, :64], image) > 37
    assert operator.calls < 500


def test_tv_solves_a_batch_as_it_solves_each_plane_without_its_hidden_rows(small):
    planes = torch.tensor(small[:32, :64, :2] - np.float32(127.5)).permute(2, 0, 1)
    y, noise = OPERATOR.sense(planes), torch.tensor([0.0, 5.0])
    y[:, 200:] = 1e4
    known = (torch.arange(256) < 200)[:, None, None]
    together = solve_tv(OPERATOR, y, noise, known=known, iterations=30)
    fewer_rows = BlockOperator(OPERATOR.matrix[:200])
    for plane, own_y, sigma in zip(together, y, noise.tolist(), strict=True):
        alone = solve_tv(fewer_rows, own_y[:200], sigma, iterations=30)
        torch.testing.assert_close(plane, alone, atol=0.01, rtol=0)


def test_gsr_refuses_what_it_cannot_hold():
    with pytest.raises(LimitError):
        solve_gsr(OPERATOR, torch.zeros(256, 40, 40))
