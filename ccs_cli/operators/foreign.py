"""An operator of another library: SciPy's `LinearOperator` or sparse matrix, or deepinv's physics."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ccs_cli.errors import FormatError, ModelError, OptionError
from ccs_cli.limits import spell
from ccs_cli.operators.arrays import Array, Sides, like
from ccs_cli.operators.base import MOST_NOISE, Operator, Orthonormalised
from ccs_cli.operators.cells import WHOLE_SCENE, CellOperator

_Map = Callable[[np.ndarray], np.ndarray]  # from one vector to another
_MOST_ASYMMETRY = 0.02  # between <Φx, y> and <x, Φᵀy>; libraries' projectors and filters interpolate
_TOLERANCE = 1e-3
_MOST_ITERATIONS = 30
_LEAST_POWER, _NOISY_POWER = 1e-4, 0.02  # of a row's; directions that are weaker count as hardly measured
_TINY = 1e-30


def is_foreign(operator: object) -> bool:
    return any(hasattr(operator, name) for name in ("A_adjoint", "rmatvec", "tocsr"))


def _as_numpy(array: Any) -> np.ndarray:
    return array.detach().cpu().resolve_conj().numpy() if hasattr(array, "detach") else np.asarray(array)


def _maps_of_physics(physics: Any, shape: Sides, y: Any) -> tuple[_Map, _Map]:
    import torch

    y = torch.as_tensor(y)
    if (found := tuple(physics.A_adjoint(y[:1]).shape)) != (1, 1, *shape):
        raise OptionError(f"A_adjoint gives {spell(found)} for y[:1], and a grey scene is {spell((1, 1, *shape))}")

    @torch.no_grad()
    def forward(x: np.ndarray) -> np.ndarray:
        return _as_numpy(physics.A(torch.tensor(x).to(y.device, y.real.dtype).view(1, 1, *shape))).ravel()

    def backward(values: np.ndarray) -> np.ndarray:
        with torch.inference_mode(False):  # some find their adjoint by differentiating
            return _as_numpy(physics.A_adjoint(torch.tensor(values).to(y).view(1, *y.shape[1:]))).ravel()

    return forward, backward


def _maps_of_scipy(operator: Any, shape: Sides) -> tuple[_Map, _Map]:
    from scipy.sparse.linalg import aslinearoperator

    linear = aslinearoperator(operator)
    if linear.shape[1] != math.prod(shape):
        raise OptionError(f"the operator is {spell(linear.shape)}, but the scene has {math.prod(shape)} pixels")

    def backward(values: np.ndarray) -> np.ndarray:
        try:
            return linear.rmatvec(values)
        except NotImplementedError:
            raise OptionError("the operator needs its transpose, rmatvec") from None

    return linear.matvec, backward


class Foreign(CellOperator):
    """Its real rows that measure something, divided by their usual `length`."""

    def __init__(self, forward: _Map, backward: _Map, shape: Sides, is_batch: bool) -> None:
        self._forward, self._backward, self._is_batch = forward, backward, is_batch
        random = np.random.default_rng(0)
        scenes = random.standard_normal((2, math.prod(shape)))
        outputs = np.stack([np.ravel(forward(scene)) for scene in scenes])
        self._outputs, self._is_complex = outputs.shape[1], np.iscomplexobj(outputs)
        sizes = np.abs(self._real(outputs)).max(0)
        self._live = sizes > 1e-6 * sizes.max()
        if not self._live.any():
            raise FormatError("the operator gives only zeros or NaN, so it measures nothing")
        super().__init__(int(self._live.sum()), shape, WHOLE_SCENE)
        self.length = float(np.sqrt(np.mean(self._real(outputs)[:, self._live] ** 2)))

        sensed = self.measure(scenes[0])
        probe = sensed + random.standard_normal(self.rows)
        back = self.spread(probe)
        if not abs(sensed @ probe - scenes[0] @ back) <= _MOST_ASYMMETRY * (sensed @ sensed):
            raise ModelError("the operator's adjoint is not the transpose of its sensing")
        again = self.measure(back)
        gain = again @ probe / (probe @ probe)
        self.orthonormal = bool(np.linalg.norm(again - gain * probe) < _TOLERANCE * np.linalg.norm(again))
        self.length *= math.sqrt(gain) if self.orthonormal else 1

    @classmethod
    def of(cls, operator: Any, shape: Sides, y: Any) -> "Foreign":
        """`y` shows what a physics takes."""
        if hasattr(operator, "A_adjoint"):
            return cls(*_maps_of_physics(operator, shape, y), shape, is_batch=True)
        return cls(*_maps_of_scipy(operator, shape), shape, is_batch=False)

    def _real(self, outputs: np.ndarray) -> np.ndarray:
        return np.concatenate([outputs.real, outputs.imag], -1) if self._is_complex else outputs.real

    def readings(self, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """A user's y as (frames, rows), and what the rows that measure nothing read."""
        y = _as_numpy(y)
        frames = y.reshape(len(y), -1) if self._is_batch else y.reshape(len(y), -1).T
        if frames.shape[1] != self._outputs:
            raise FormatError(f"there are {spell(y.shape)} readings, but the operator gives {self._outputs}")
        frames = self._real(frames).astype(np.float64)
        return frames[:, self._live], frames[:, ~self._live]

    def _each(self, apply: _Map, vectors: Array) -> Array:
        flat = _as_numpy(vectors).reshape(-1, vectors.shape[-1]).astype(np.float64)
        return like(np.stack([apply(each) for each in flat]) / self.length, vectors).reshape(*vectors.shape[:-1], -1)

    def measure(self, cells: Array) -> Array:
        return self._each(lambda x: self._real(np.ravel(self._forward(x)))[self._live], cells)

    def spread(self, y: Array) -> Array:
        def backward(values: np.ndarray) -> np.ndarray:
            full = np.zeros(len(self._live))
            full[self._live] = values
            return np.ravel(self._backward([1, 1j] @ full.reshape(2, -1) if self._is_complex else full)).real

        return self._each(backward, y)

    def patterns(self) -> np.ndarray:
        """In the user's units."""
        return self.length * self.spread(np.eye(self.rows, dtype=np.float32)).reshape(-1, *self.shape)

    def least_squares(self, y: Array, ridge: float) -> Array:
        """(ΦᵀΦ + `ridge`)⁻¹Φᵀy, by conjugate gradients."""
        direction = residual = self.adjoint(y)
        solution, energy = 0 * residual, (residual**2).sum()
        enough = _TOLERANCE**2 * energy
        for _ in range(_MOST_ITERATIONS):
            bent = self.adjoint(self.sense(direction)) + ridge * direction
            length = energy / ((direction * bent).sum() + _TINY)
            solution, residual = solution + length * direction, residual - length * bent
            previous, energy = energy, (residual**2).sum()
            if energy <= enough:
                break
            direction = residual + energy / previous * direction
        return solution

    def unexplained(self, y: np.ndarray) -> float:
        """The size of what no scene explains in these readings. Their noise is at least that."""
        y = y.reshape(1, -1, 1, 1) - 0.0
        for _ in range(2):
            y = y - self.sense(self.least_squares(y, _LEAST_POWER))
        return float(y.std())

    def orthonormalised(self, noise: float, weighted: bool = False) -> Orthonormalised:
        if self.orthonormal:
            return super().orthonormalised(noise, weighted)
        # Directions that are measured weakly are noisy, and count for less.
        ridge = max(_LEAST_POWER, (noise / MOST_NOISE) ** 2, min(_NOISY_POWER, noise**2 * _NOISY_POWER))
        return Orthonormalised(_Seen(self, ridge), lambda y: self.least_squares(y, ridge), noise)


class _Seen(Operator):
    """The part of a plane that an operator sees."""

    def __init__(self, inner: Foreign, ridge: float) -> None:
        self.inner, self.ridge = inner, ridge

    def sense(self, x: Array) -> Array:
        return self.inner.least_squares(self.inner.sense(x), self.ridge)

    def adjoint(self, y: Array) -> Array:
        return y
