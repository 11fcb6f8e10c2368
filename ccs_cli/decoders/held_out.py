"""Held-out readings: hiding some measurements from a decoder, and seeing how well it predicts them.

That judges a reconstruction with no original to compare it with. What is hidden are directions of
the operator once its rows are orthonormal, so no matrix is factorised a second time. Of an operator
that cannot list those, its own rows are hidden.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ccs_cli.decoders.estimator import Estimator, directions_of
from ccs_cli.operators.lattice import CELL, full_lattice, usual_spectrum
from ccs_cli.sensing.sensor import Measurements

# The finer half of the directions is dealt into this many folds, and a trial hides one fold: a
# tenth of all. Coarse directions are never hidden, since each holds much of the picture.
_FOLDS = 5
# A small scene has few directions in a fold, so it gets a trial for each of several folds, until
# they add up to this many pixels. It trades time against the luck of the draw.
_TRIAL_PIXELS = 2 * 64 * 64
# The directions are ranked by what they see of random scenes, with at least this many cells in all.
_PROBED_CELLS = 256
_MIN_PROBES = 4  # scenes
_MIN_HIDDEN = 4  # directions; fewer are no evidence for anything
_MIN_SQUARED_LENGTH = 0.05  # of a direction that may be hidden; a usual one has 1


class Trial(NamedTuple):
    """What a decoder made of each of n planes, without the directions of each fold in turn."""

    pictures: Tensor  # (n, folds, H, W), in centred grey levels
    misses: Tensor  # (n, hidden directions): the prediction less the measurement, in grey levels


def seeded_generator() -> torch.Generator:
    """Random numbers that are the same each time, so that a file always gives the same result."""
    return torch.Generator().manual_seed(0)


def mean_power(sense: Callable[[Tensor], Tensor], like: Tensor, spectrum: Tensor | float) -> Tensor:
    """The mean square of what `sense` gives for random scenes in the shape of the planes `like`.

    The mean is over the scenes alone. They are Gaussian, with the variance `spectrum` in each of
    the lattice's rows.
    """
    height, width = like.shape[1:]
    down, across = -(-height // CELL), -(-width // CELL)
    count = max(_PROBED_CELLS // (down * across), _MIN_PROBES)
    generator = seeded_generator()

    def power(batch: int) -> Tensor:
        coefficients = torch.randn(batch, CELL**2, down, across, generator=generator)
        scenes = full_lattice().adjoint(coefficients.mul_(spectrum**0.5).to(like))
        return sense(scenes[:, :height, :width]).square().mean(0)

    if down * across <= _PROBED_CELLS:
        return power(count)
    return torch.stack([power(1) for _ in range(count)]).mean(0)  # this bounds the memory


def repeated(measured: Measurements, times: int) -> Measurements:
    """The batch with each of its planes repeated."""
    arrays = measured.arrays.items()
    return measured.with_arrays({name: x.repeat_interleave(times, 0) for name, x in arrays})


class HeldOut:
    """The folds of hidden directions for a batch of planes that share their operator."""

    def __init__(self, measured: Measurements, max_folds: int = _FOLDS) -> None:
        """`measured` is on the decoder's device."""
        # The directions are weighed to have one noise: `noise_per_sigma` times a measurement's.
        self.operator, self.combine, self.noise_per_sigma = directions_of(measured, noise=1.0)
        planes = self.operator.adjoint(self.combine(measured.values[:1]))
        spectrum = torch.tensor(usual_spectrum())[:, None, None]
        of_photos = mean_power(self.operator.sense, planes, spectrum)
        of_white = mean_power(self.operator.sense, planes, 1.0)
        # A direction that the patterns hardly measure has been shortened, and holds mostly noise.
        is_usable = of_white > _MIN_SQUARED_LENGTH
        self.measured_cells = is_usable.any(0)  # (h, w)
        # Adaptive sensing skips rows, and a cell at a tile's edge may see pixels outside it.
        is_usable &= measured.taken[0] & measured.whole[0]
        coarseness = of_photos / of_white  # photos have more power in coarser detail
        is_fine = is_usable & (coarseness <= coarseness[is_usable].median())

        order = torch.randperm(int(is_fine.sum()), generator=seeded_generator())
        fold_of = torch.full_like(coarseness, -1, dtype=torch.long)
        fold_of[is_fine] = order.to(planes.device) % _FOLDS
        pixels = len(measured.values) * planes.numel()
        folds = min(max(_TRIAL_PIXELS // pixels, 1), max_folds)
        self.hidden = torch.stack([fold_of == fold for fold in range(folds)])  # (folds, rows, h, w)
        self.coarseness = coarseness.expand_as(self.hidden)[self.hidden]  # (count,)
        self.count = int(self.hidden.sum())
        self.is_evidence = self.count >= _MIN_HIDDEN

    def values(self, measured: Measurements) -> Tensor:
        """The measurements in the hidden directions, (n, count)."""
        by_fold = self.combine(measured.values)[:, None].expand(-1, *self.hidden.shape)
        return by_fold[:, self.hidden]

    def misses(self, pictures: Tensor, measured: Measurements) -> Tensor:
        """The `misses` of a trial that gave those `pictures`."""
        predicted = self.operator.sense(pictures.flatten(0, 1)).unflatten(0, pictures.shape[:2])
        return predicted[:, self.hidden] - self.values(measured)

    def trial(self, decoder: Estimator, measured: Measurements) -> Trial:
        """Decodes the planes of `measured` without each fold, and predicts that fold."""
        count, folds = len(measured.values), len(self.hidden)
        known = ~self.hidden.repeat(count, 1, 1, 1)
        pictures = decoder.trial(repeated(measured, folds), known).unflatten(0, (count, folds))
        return Trial(pictures, self.misses(pictures, measured))
