"""Orthogonal patterns as a projector shows them: from 0 to 1, in pairs, or in phase steps.

Light cannot be negative, so each reading holds some of the scene's mean beside the coefficient
that its pattern is meant to measure.
"""

from typing import NamedTuple

import numpy as np

# Added to a group's normal equations, relative to their usual size, so that they always invert.
_RIDGE = 1e-10
# A coefficient counts as not measured if its gain is below this share of the largest.
_UNSEEN = 1e-4
# The relative error within which rows count as orthonormal; well above that of float32.
_TOLERANCE = 1e-4


class Modulation(NamedTuple):
    """How readings follow from orthonormal coefficients, of which the first is the mean's.

    Readings come in groups. Each group sees the first coefficient, and one or two of its own,
    which no other group sees.
    """

    mean_gains: np.ndarray  # (groups, readings): each reading's gain on the first coefficient
    own_gains: np.ndarray  # (groups, readings, 1 or 2): its gains on the group's own coefficients

    @property
    def has_own(self) -> np.ndarray:
        """(groups, 1 or 2): which own coefficients exist. One that does not has gains of 0."""
        return np.asarray(self.own_gains.any(1))

    def readings(self, coefficients: np.ndarray) -> np.ndarray:
        """What the detector reads: (..., coefficients) to (..., readings)."""
        batch = coefficients.shape[:-1]
        own = np.zeros((*batch, *self.has_own.shape))
        own[..., self.has_own] = coefficients[..., 1:]
        from_own = np.einsum("gsk,...gk->...gs", self.own_gains, own)
        return (from_own + self.mean_gains * coefficients[..., :1, None]).reshape(*batch, -1)

    def solve(
        self, y: np.ndarray, weights: np.ndarray, mean: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients that fit the readings best, and how precisely each is measured.

        That precision is a weighted reading's noise over the coefficient's, and 0 if it is unseen.
        `y` is (..., readings), already multiplied by `weights`. `mean`, (...), is the first
        coefficient if that is known.
        """
        # Indices: s is a reading within its group, and i, j and k are the group's own coefficients.
        y = y.reshape(*y.shape[:-1], *self.mean_gains.shape)
        weights = weights.reshape(*weights.shape[:-1], *self.mean_gains.shape)
        own_gains = weights[..., None] * self.own_gains
        mean_gains = weights * self.mean_gains
        largest_gain = np.abs(self.own_gains).max()
        ridge = _RIDGE * largest_gain**2 * np.eye(own_gains.shape[-1])
        covariance = np.linalg.inv(np.einsum("...si,...sj->...ij", own_gains, own_gains) + ridge)

        def fit_own(readings: np.ndarray) -> np.ndarray:
            back_projected = np.einsum("...sk,...s->...k", own_gains, readings)
            return np.einsum("...ij,...j->...i", covariance, back_projected)

        # The mean shows only in the part of its gains that the own coefficients cannot imitate.
        only_mean = mean_gains - np.einsum("...sk,...k->...s", own_gains, fit_own(mean_gains))
        mean_power = np.square(only_mean).sum((-2, -1))
        if mean is None:
            is_seen = mean_power > (_UNSEEN * largest_gain) ** 2
            mean = (only_mean * y).sum((-2, -1)) / np.where(is_seen, mean_power, np.inf)
        else:
            mean_power = np.maximum(mean_power, largest_gain**2)
        own = fit_own(y - mean_gains * mean[..., None, None])[..., self.has_own]
        own_precisions = np.einsum("...ii->...i", covariance)[..., self.has_own] ** -0.5
        precisions = np.concatenate([np.sqrt(mean_power)[..., None], own_precisions], -1)
        precisions[precisions < _UNSEEN * largest_gain] = 0
        return np.concatenate([mean[..., None], own], -1) * (precisions > 0), precisions


def is_orthonormal(rows: np.ndarray) -> bool:
    """Whether AAᵀ is the identity. One random vector tells, in two passes over the rows."""
    probe = np.random.default_rng(0).standard_normal(len(rows), np.float32)
    return bool(np.linalg.norm(rows @ (probe @ rows) - probe) < _TOLERANCE * np.linalg.norm(probe))


def recognise(rows: np.ndarray) -> tuple[np.ndarray, Modulation] | None:
    """The orthonormal basis behind rows of length 1, and how they show it; None if there is none.

    Hadamard patterns of 0 and 1 have one, alone or each followed by its complement.
    """
    flat_length = rows.shape[1] ** 0.5  # of a pattern of ones
    mean_gains = rows.sum(1, np.float64) / flat_length
    own_power = np.einsum("ij,ij->i", rows, rows, dtype=np.float64) - mean_gains**2
    own_gains = np.sqrt(np.where(own_power > _TOLERANCE, own_power, 0))

    # The two rows of a pair see opposite things in a random scene whose mean is 0.
    probe = np.random.default_rng(0).standard_normal(rows.shape[1:], np.float32)
    seen = rows @ (probe - probe.mean()) / np.where(own_gains, own_gains, np.inf)
    are_pairs = len(rows) % 2 == 0 and np.allclose(seen[::2], -seen[1::2], atol=10 * _TOLERANCE)
    signs = np.array([1, -1] if are_pairs else [1])
    by_group = own_gains.reshape(-1, len(signs)) * signs
    modulation = Modulation(mean_gains.reshape(by_group.shape), by_group[..., None])

    # The basis is the flat pattern, and the first row of each group without its mean.
    firsts = np.flatnonzero(modulation.has_own) * len(signs)
    basis = rows[np.append(0, firsts)]
    basis[0] = 1 / flat_length
    basis[1:] -= (mean_gains[firsts, None] / flat_length).astype(np.float32)
    basis[1:] /= own_gains[firsts, None].astype(np.float32)
    if not (own_gains.any() and is_orthonormal(basis)):
        return None
    # Rows that see the mean must also tell it apart from their own coefficients.
    _, precisions = modulation.solve(mean_gains, np.ones(len(rows)))
    ignores_mean = np.abs(mean_gains).max() < _TOLERANCE
    return (basis, modulation) if precisions[0] or ignores_mean else None
