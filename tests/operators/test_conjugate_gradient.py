import numpy as np
import pytest
import torch

from ccs_cli.operators.conjugate_gradient import conjugate_gradient

RANDOM = np.random.default_rng(0)
TALL = RANDOM.standard_normal((12, 6))
SQUARE = TALL.T @ TALL
# Three systems of very different sizes, of which one is 0.
RIGHT_SIDES = RANDOM.standard_normal((3, 6)) * [[1e6], [1e-3], [0]]


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
def test_each_system_of_a_batch_is_solved_in_as_many_steps_as_it_has_unknowns(kind):
    x, residual = conjugate_gradient(lambda x: x @ kind(SQUARE), kind(RIGHT_SIDES), 6, batch_axes=1)
    np.testing.assert_allclose(x, RIGHT_SIDES @ np.linalg.inv(SQUARE), rtol=1e-6)
    np.testing.assert_allclose(residual, RIGHT_SIDES - np.asarray(x) @ SQUARE, atol=1e-6)


def test_with_the_inverse_as_preconditioner_it_stops_after_one_step():
    steps = []
    x, _ = conjugate_gradient(
        lambda x: steps.append(x) or SQUARE @ x,
        RIGHT_SIDES[0],
        100,
        precondition=lambda residual: np.linalg.solve(SQUARE, residual),
        has_converged=lambda residual: abs(residual).max() < 1e-3,
    )
    assert len(steps) == 1 and np.allclose(SQUARE @ x, RIGHT_SIDES[0])


def test_least_squares_may_have_other_axes_than_their_measurements():
    y = np.random.default_rng(1).standard_normal((2, 12, 1, 1))
    x, _ = conjugate_gradient(
        lambda x: (x @ TALL.T)[..., None, None],
        y,
        6,
        batch_axes=1,
        back_project=lambda residual: residual[..., 0, 0] @ TALL,
    )
    np.testing.assert_allclose(x, y[..., 0, 0] @ np.linalg.pinv(TALL).T, atol=1e-8)


def test_without_a_stopping_rule_it_reads_no_value():
    blank = torch.empty(2, 6, device="meta")
    assert conjugate_gradient(torch.clone, blank, 3, batch_axes=1).x.shape == blank.shape
