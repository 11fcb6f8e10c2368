"""Orthogonal patterns as a projector shows them: lifted above zero, in complementary pairs, or in phase steps."""

from typing import NamedTuple

import numpy as np

_RIDGE = 1e-10
_UNSEEN = 1e-4  # of the usual length
_TOLERANCE = 1e-4  # relative; well above the errors of float32


class Showing(NamedTuple):
    """How readings follow from orthonormal coefficients, of which the first is that of a flat scene.

    Readings come in groups. Each sees the first coefficient, and one or two that no other group sees.
    """

    on_mean: np.ndarray  # (groups, readings)
    on_own: np.ndarray  # (groups, readings, 1 or 2); a column of zeros is no coefficient

    @property
    def has_own(self) -> np.ndarray:
        return np.asarray(self.on_own.any(1))

    def readings(self, coefficients: np.ndarray) -> np.ndarray:
        """(..., coefficients) to (..., readings)."""
        batch = coefficients.shape[:-1]
        own = np.zeros((*batch, *self.has_own.shape))
        own[..., self.has_own] = coefficients[..., 1:]
        y = np.einsum("gsk,...gk->...gs", self.on_own, own) + self.on_mean * coefficients[..., :1, None]
        return y.reshape(*batch, -1)

    def solve(
        self, y: np.ndarray, weights: np.ndarray, mean: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients that fit best, and for each, the noise of a weighted reading over its own; 0 if unseen.

        `y` is (..., readings), already multiplied by `weights`. `mean`, (...), is the first one if that is known.
        """
        y, weights = (array.reshape(*array.shape[:-1], *self.on_mean.shape) for array in (y, weights))
        own, flat, usual = weights[..., None] * self.on_own, weights * self.on_mean, np.abs(self.on_own).max()
        ridge = _RIDGE * usual**2 * np.eye(own.shape[-1])
        inverse = np.linalg.inv(np.einsum("...si,...sj->...ij", own, own) + ridge)

        def fit(readings: np.ndarray) -> np.ndarray:
            return np.einsum("...ij,...j->...i", inverse, np.einsum("...sk,...s->...k", own, readings))

        only_mean = flat - np.einsum("...sk,...k->...s", own, fit(flat))
        precision = np.square(only_mean).sum((-2, -1))
        if mean is None:
            mean = (only_mean * y).sum((-2, -1)) / np.where(precision > (_UNSEEN * usual) ** 2, precision, np.inf)
        else:
            precision = np.maximum(precision, usual**2)
        rest = fit(y - flat * mean[..., None, None])[..., self.has_own]
        lengths = np.einsum("...ii->...i", inverse)[..., self.has_own] ** -0.5
        lengths = np.concatenate([np.sqrt(precision)[..., None], lengths], -1)
        lengths[lengths < _UNSEEN * usual] = 0
        return np.concatenate([mean[..., None], rest], -1) * (lengths > 0), lengths


def is_orthonormal(rows: np.ndarray) -> bool:
    """By one random vector, which takes two passes over the rows where comparing them all would take thousands."""
    probe = np.random.default_rng(0).standard_normal(len(rows), np.float32)
    return bool(np.linalg.norm(rows @ (probe @ rows) - probe) < _TOLERANCE * np.linalg.norm(probe))


def recognise(rows: np.ndarray) -> tuple[np.ndarray, Showing] | None:
    """Orthonormal rows and how they are shown, if that is what these unit rows are: as are 0/1 Hadamard patterns."""
    pixels = rows.shape[1]
    on_mean = rows.sum(1, np.float64) / pixels**0.5
    own = np.einsum("ij,ij->i", rows, rows, dtype=np.float64) - on_mean**2
    own = np.sqrt(np.where(own > _TOLERANCE, own, 0))
    probe = np.random.default_rng(0).standard_normal([pixels], np.float32)
    seen = rows @ (probe - probe.mean()) / np.where(own, own, np.inf)
    are_pairs = len(rows) % 2 == 0 and np.allclose(seen[::2], -seen[1::2], atol=10 * _TOLERANCE)
    signs = np.array([1, -1] if are_pairs else [1])
    showing = Showing(on_mean.reshape(-1, len(signs)), (own.reshape(-1, len(signs)) * signs)[..., None])

    firsts = np.append(0, np.flatnonzero(showing.has_own) * len(signs))
    basis = rows[firsts]
    basis[1:] -= (on_mean[firsts[1:], None] / pixels**0.5).astype(np.float32)
    basis[1:] /= own[firsts[1:], None].astype(np.float32)
    basis[0] = pixels**-0.5
    if not (own.any() and is_orthonormal(basis)):
        return None
    tells_mean = showing.solve(on_mean, np.ones(len(rows)))[1][0] or np.abs(on_mean).max() < _TOLERANCE
    return (basis, showing) if tells_mean else None
