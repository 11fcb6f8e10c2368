"""The method of conjugate gradients, for numpy arrays and torch tensors alike."""

from collections.abc import Callable
from typing import NamedTuple

from ccs_cli.operators.arrays import Array

_Map = Callable[[Array], Array]

# Added to denominators, so that a system that is solved exactly takes steps of 0 and not NaN.
_TINY = 1e-30


class Solution(NamedTuple):
    """An approximate solution of Ax = b."""

    x: Array
    residual: Array  # b − Ax


def conjugate_gradient(
    apply: _Map,
    right_side: Array,
    iterations: int,
    *,
    batch_axes: int = 0,
    precondition: _Map | None = None,
    has_converged: Callable[[Array], bool] | None = None,
    back_project: _Map | None = None,
) -> Solution:
    """Solves Ax = b from x = 0, where `apply` multiplies by a symmetric, positive semidefinite A.

    The first `batch_axes` axes count independent systems. `precondition` approximates A⁻¹.
    `has_converged` gets the residual before each iteration, and may stop the search early.
    Without it, nothing here waits for a GPU.

    With `back_project`, A may be any matrix, and x minimises |b − Ax|² (the method CGLS).
    It multiplies a residual by Aᵀ, and may first drop the part of it that needs no explaining.
    """

    def dot(first: Array, second: Array) -> Array:
        return (first * second).sum(tuple(range(batch_axes, first.ndim)))

    def scaled(batch: Array, factors: Array) -> Array:
        return batch * factors.reshape(*factors.shape, *[1] * (batch.ndim - batch_axes))

    x: Array = None
    direction: Array = None
    energy: Array = None  # the gradient's squared length, as the preconditioner measures it
    residual = right_side
    for _ in range(iterations):
        if has_converged and has_converged(residual):
            break
        gradient = back_project(residual) if back_project else residual
        descent = precondition(gradient) if precondition else gradient
        previous_energy = energy
        energy = dot(gradient, descent)
        if previous_energy is None:
            direction = descent
        else:
            direction = descent + scaled(direction, energy / (previous_energy + _TINY))
        product = apply(direction)
        if back_project:
            # The step is as short as if nothing were dropped, so it never goes too far.
            length = dot(gradient, direction) / (dot(product, product) + _TINY)
        else:
            length = energy / (dot(direction, product) + _TINY)
        x = scaled(direction, length) if x is None else x + scaled(direction, length)
        residual = residual - scaled(product, length)
    if x is None:  # it had converged at once
        x = 0 * (back_project(residual) if back_project else residual)
    return Solution(x, residual)
