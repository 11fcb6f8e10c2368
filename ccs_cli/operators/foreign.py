"""Another library's operator: SciPy's `LinearOperator` or sparse matrix, or deepinv's physics."""

import math
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from ccs_cli.errors import FormatError, ModelError, OptionError
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import Array, Sides, as_numpy, like
from ccs_cli.operators.base import MOST_NOISE, Orthonormalised, RowSpace
from ccs_cli.operators.cells import WHOLE_SCENE, CellOperator
from ccs_cli.operators.conjugate_gradient import conjugate_gradient

_Map = Callable[[np.ndarray], np.ndarray]  # from one vector to another

# The relative difference that is allowed between <Φx, y> and <x, Φᵀy>. It is generous, because
# libraries' projectors and filters interpolate.
_MOST_ASYMMETRY = 0.02
# An output below this share of the largest, for random scenes, measures nothing.
_DEAD_OUTPUT = 1e-6
# The relative error at which rows count as orthonormal, and at which least squares are solved.
_TOLERANCE = 1e-3
# Least squares take at most this many steps of conjugate gradients.
_MOST_ITERATIONS = 30
# Least squares add a ridge to ΦᵀΦ, which damps directions whose squared singular value is below
# it. This is the least ridge, for rows of length 1.
_LEAST_RIDGE = 1e-4
# The ridge for noise of 1 grey level. It falls with the variance of weaker noise.
_NOISY_RIDGE = 0.02


def is_foreign(operator: object) -> bool:
    """Whether it is deepinv's physics, SciPy's `LinearOperator` or a sparse matrix."""
    return any(hasattr(operator, name) for name in ("A_adjoint", "rmatvec", "tocsr"))


def _maps_of_physics(physics: Any, shape: Sides, y: Any) -> tuple[_Map, _Map]:
    """Φ and Φᵀ of deepinv's physics, whose measurements are shaped like the batch `y`."""
    import torch

    y = torch.as_tensor(y)
    scene_shape = 1, 1, *shape
    if (found := tuple(physics.A_adjoint(y[:1]).shape)) != scene_shape:
        raise OptionError(
            f"A_adjoint gives {spell(found)} for y[:1], and a grey scene is {spell(scene_shape)}"
        )

    @torch.no_grad()
    def forward(x: np.ndarray) -> np.ndarray:
        scene = torch.tensor(x).to(y.device, y.real.dtype).view(scene_shape)
        return as_numpy(physics.A(scene)).ravel()

    @torch.inference_mode(False)  # some find their adjoint by differentiating
    def backward(values: np.ndarray) -> np.ndarray:
        measurements = torch.tensor(values).to(y).view(1, *y.shape[1:])
        return as_numpy(physics.A_adjoint(measurements)).ravel()

    return forward, backward


def _maps_of_scipy(operator: Any, shape: Sides) -> tuple[_Map, _Map]:
    """Φ and Φᵀ of a `LinearOperator` or a sparse matrix."""
    from scipy.sparse.linalg import aslinearoperator

    linear = aslinearoperator(operator)
    if linear.shape[1] != math.prod(shape):
        raise OptionError(
            f"the operator is {spell(linear.shape)}, but the scene has {math.prod(shape)} pixels"
        )

    # Given a vector of float64, numpy would convert a whole matrix of float32 at every call.
    dtype = np.float32 if linear.dtype == np.float32 else None

    def backward(values: np.ndarray) -> np.ndarray:
        try:
            return linear.rmatvec(np.asarray(values, dtype))
        except NotImplementedError:
            raise OptionError("the operator needs its transpose, rmatvec") from None

    return lambda x: linear.matvec(np.asarray(x, dtype)), backward


class Foreign(CellOperator):
    """Another library's operator, with its rows divided by their RMS `length`.

    A complex output counts as two real rows, and rows that measure nothing are left out.
    `is_batch` says whether the user's y counts frames along its first axis, and not its last.
    """

    def __init__(self, forward: _Map, backward: _Map, shape: Sides, is_batch: bool) -> None:
        self._forward = forward
        self._backward = backward
        self._is_batch = is_batch
        random = np.random.default_rng(0)
        scenes = random.standard_normal((2, math.prod(shape)))
        outputs = np.stack([np.ravel(forward(scene)) for scene in scenes])
        self._output_count = outputs.shape[1]
        self._is_complex = np.iscomplexobj(outputs)
        sizes = np.abs(self._real(outputs)).max(0)
        self._live = sizes > _DEAD_OUTPUT * sizes.max()  # the outputs that measure something
        if not self._live.any():
            raise FormatError("the operator gives only zeros or NaN, so it measures nothing")
        super().__init__(int(self._live.sum()), shape, WHOLE_SCENE)
        self._kept = np.ones(self.rows, bool)  # the rows that are not held out
        self.length = float(np.sqrt(np.mean(self._real(outputs)[:, self._live] ** 2)))

        # The dot-product test: <Φx, z> must equal <x, Φᵀz>.
        sensed = self.measure(scenes[0])
        probe = sensed + random.standard_normal(self.rows)
        spread = self.spread(probe)
        if not abs(sensed @ probe - scenes[0] @ spread) <= _MOST_ASYMMETRY * (sensed @ sensed):
            raise ModelError("the operator's adjoint is not the transpose of its sensing")

        # The rows are orthogonal and of one length if ΦΦᵀ only scales the probe.
        returned = self.measure(spread)
        gain = returned @ probe / (probe @ probe)
        deviation = np.linalg.norm(returned - gain * probe)
        self.orthonormal = bool(deviation < _TOLERANCE * np.linalg.norm(returned))
        self.length *= math.sqrt(gain) if self.orthonormal else 1

    @classmethod
    def of(cls, operator: Any, shape: Sides, y: Any) -> "Foreign":
        """Wraps an operator for scenes of `shape`. `y` is the user's readings."""
        if hasattr(operator, "A_adjoint"):
            return cls(*_maps_of_physics(operator, shape, y), shape, is_batch=True)
        return cls(*_maps_of_scipy(operator, shape), shape, is_batch=False)

    def _real(self, outputs: np.ndarray) -> np.ndarray:
        """Outputs as real numbers: the real parts, and then any imaginary ones."""
        if self._is_complex:
            return np.concatenate([outputs.real, outputs.imag], -1)
        return outputs.real

    def readings(self, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """A user's y as (frames, rows); and what the rows that measure nothing have read."""
        y = as_numpy(y)
        frames = y.reshape(len(y), -1) if self._is_batch else y.reshape(len(y), -1).T
        if frames.shape[1] != self._output_count:
            raise FormatError(
                f"there are {spell(y.shape)} readings, but the operator gives {self._output_count}"
            )
        frames = self._real(frames).astype(np.float64)
        return frames[:, self._live], frames[:, ~self._live]

    def _on_each(self, apply: _Map, vectors: Array) -> Array:
        """Applies one of the library's maps to each vector of a batch, and divides by `length`."""
        flat = as_numpy(vectors).reshape(-1, vectors.shape[-1]).astype(np.float64)
        results = np.stack([apply(each) for each in flat]) / self.length
        return like(results, vectors).reshape(*vectors.shape[:-1], -1)

    def measure(self, cells: Array) -> Array:
        def forward(scene: np.ndarray) -> np.ndarray:
            return self._real(np.ravel(self._forward(scene)))[self._live] * self._kept

        return self._on_each(forward, cells)

    def spread(self, y: Array) -> Array:
        def backward(values: np.ndarray) -> np.ndarray:
            real = np.zeros(len(self._live))
            real[self._live] = values * self._kept
            outputs = [1, 1j] @ real.reshape(2, -1) if self._is_complex else real
            return np.ravel(self._backward(outputs)).real

        return self._on_each(backward, y)

    def patterns(self) -> np.ndarray:
        """Each row as a picture, in the user's units."""
        unit_rows = self.spread(np.eye(self.rows, dtype=np.float32))
        return self.length * unit_rows.reshape(-1, *self.shape)

    @property
    def has_directions(self) -> bool:
        return self.orthonormal  # it is too large to be decomposed, as other cell operators are

    def masked(self, mask: Array) -> "Foreign":
        fewer = copy(self)
        fewer._kept = self._kept & as_numpy(mask).ravel()
        return fewer

    def least_squares(self, y: Array, ridge: float) -> Array:
        """(ΦᵀΦ + `ridge`)⁻¹Φᵀy."""
        right_side = self.adjoint(y)
        enough = _TOLERANCE**2 * (right_side**2).sum()
        return conjugate_gradient(
            lambda x: self.adjoint(self.sense(x)) + ridge * x,
            right_side,
            _MOST_ITERATIONS,
            has_converged=lambda residual: (residual**2).sum() <= enough,
        ).x

    def orthonormalised(self, noise: float, weighted: bool = False) -> Orthonormalised:
        if self.orthonormal:
            return super().orthonormalised(noise, weighted)
        # Directions that are measured weakly are noisy, and the ridge makes them count for less.
        ridge = max(_LEAST_RIDGE, (noise / MOST_NOISE) ** 2, _NOISY_RIDGE * min(noise**2, 1))
        row_space = RowSpace(lambda x: self.least_squares(self.sense(x), ridge))
        if noise:
            # Least squares amplify noise. White readings beside a white scene show by how much.
            white = np.random.default_rng(0).standard_normal
            of_readings = self.least_squares(white((1, self.rows, 1, 1)), ridge)
            of_scene = row_space.sense(white((1, *self.shape)))
            noise *= float(np.linalg.norm(of_readings) / np.linalg.norm(of_scene))
        return Orthonormalised(row_space, lambda y: self.least_squares(y, ridge), noise)
