"""How wrong a picture is, and where, with no original to compare it with.

A stand-in is a scene like the real one whose truth is known. It is sensed and decoded in the same
way, which gives its error. Held-out readings then tell how much harder or easier the real scene is.
The error is likely to lie where the picture changes when readings are held out.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_cli.decoders.base import silent_progress
from ccs_cli.decoders.estimator import Estimator, part_of
from ccs_cli.decoders.held_out import HeldOut, mean_power, seeded_generator
from ccs_cli.operators.arrays import padded
from ccs_cli.operators.base import Operator
from ccs_cli.operators.lattice import CELL, full_lattice
from ccs_cli.sensing.sensor import Measurements

# The constants were chosen on training photos.
_STAND_IN_SHIFT = 5, 3  # pixels down and across, so that its seams lie on no edge of a cell
_MAX_STAND_INS = 4  # for a batch of frames, which then share their mean result
# The decoder's part of the squared misses is what the noise leaves of them. It is taken as at least
# this share of the noise's variance, and this many grey levels² more.
_MIN_SHARE_OF_NOISE = 0.15
_MIN_SQUARED_MISS = 1e-4
# Stand-ins are a little easier than they seem from their misses: real scenes have this many times
# the squared error. The second factor is for patterns that never look at fine detail.
_CALIBRATION = 1.1
_ROUGH_CALIBRATION = 1.6
_MAP_EXPONENT = 0.8  # the squared error grows as the squared change to this power
_MAP_WINDOW = 7  # pixels: the side of the square over which the map is averaged
# Patterns that cover all rows of the lattice about alike, as random ones do, see fine detail too.
# The evenness of their coverage is near 1. For the first Walsh or Fourier patterns it is below 0.6.
_MIN_EVENNESS = 0.75
_NEARLY_COMPLETE = 0.9  # a ratio from which little is left unseen, whatever the patterns
_TINY = 1e-12  # grey levels², which keeps an exact picture from a division by 0


class TileErrors(NamedTuple):
    """The estimate for a batch of n tiles."""

    squared: np.ndarray  # (n, H, W): the expected squared error of each pixel, in grey levels²
    is_rough: bool  # whether the patterns never look at fine detail, or too few can be held out


def stand_ins(pictures: Tensor) -> Tensor:
    """Scenes like `pictures`, (n, H, W), with detail up to their finest pixels.

    A decoded picture lacks the detail that was not measured, but a copy at half the size has it.
    Four mirrored copies fill the plane.
    """
    height, width = pictures.shape[1:]
    half_size = -(-height // 2), -(-width // 2)
    half = F.interpolate(pictures[:, None], half_size, mode="bicubic", antialias=True)[:, 0]
    left = torch.cat([half, half.flip(1)], 1)
    mirrored = torch.cat([left, left.flip(2)], 2)
    return mirrored[:, :height, :width].roll(_STAND_IN_SHIFT, (1, 2))


def sensed_like(measured: Measurements, scenes: Tensor) -> Measurements:
    """The measurements of other scenes, with the operator, noise and rounding of `measured`."""
    clean = measured.operator.sense(scenes)
    y = clean + measured.noise * torch.randn(clean.shape, generator=seeded_generator()).to(clean)
    if measured.step.all():
        steps = y / measured.step
        y = measured.step * steps.round() * (steps.abs() >= measured.dead_zone)
    return replace(measured, values=y)


def _is_rough(operator: Operator, planes: Tensor) -> bool:
    """Whether the operator measures coarse detail and stops, so that no reading shows the rest."""
    if operator.mixes_bands:
        return False
    is_learnt = not (operator.orthonormal or operator.senses_cells_apart)
    if is_learnt:  # a network's own operator, which learnt what is coarse
        return True
    rows = operator.orthonormalised(noise=0.0).operator

    def seen(scenes: Tensor) -> Tensor:
        return full_lattice().sense(padded(rows.adjoint(rows.sense(scenes)), CELL))

    coverage = mean_power(seen, planes, spectrum=1.0).mean((1, 2))
    ratio = coverage.mean()
    # Coverage varies most, by ratio × (1 − ratio), if each row is measured wholly or not at all.
    evenness = 1 - coverage.var() / (ratio * (1 - ratio))
    return bool(ratio < _NEARLY_COMPLETE and evenness < _MIN_EVENNESS)


def _decoder_misses(held_out: HeldOut, misses: Tensor, measured: Measurements) -> Tensor:
    """For each plane, the mean squared miss less what is due to noise."""
    variance = (held_out.noise_per_sigma * measured.sigma.flatten()) ** 2
    # Finer directions count more, as they are more like the detail that was not measured.
    weights = F.normalize(held_out.coarseness.rsqrt(), p=1, dim=0)
    mean_square = misses.square() @ weights
    return torch.maximum(mean_square - variance, _MIN_SHARE_OF_NOISE * variance) + _MIN_SQUARED_MISS


def squared_errors(
    decoder: Estimator, measured: Measurements, pictures: Tensor
) -> tuple[Tensor, bool]:
    """The fields of `TileErrors` for the `pictures` that the decoder made of `measured`."""
    held_out = HeldOut(measured)
    trial = held_out.trial(decoder, measured)
    cells = held_out.measured_cells[None, None].float()
    is_measured = F.interpolate(cells, pictures.shape[1:])[0]

    def mean_where_measured(planes: Tensor) -> Tensor:
        return (planes * is_measured).sum((1, 2)) / is_measured.sum().clamp(min=1) + _TINY

    some = slice(None, None, -(-len(pictures) // _MAX_STAND_INS))
    truths = stand_ins(pictures[some])
    stand_in = sensed_like(part_of(measured, some), truths)
    (decoded,) = decoder.stand_in_decoder.estimate([stand_in], consistent=True)
    stand_in_error = mean_where_measured((decoded - truths).square())
    stand_in_misses = _decoder_misses(held_out, held_out.trial(decoder, stand_in).misses, stand_in)
    is_rough = not held_out.is_evidence or _is_rough(measured.operator, pictures)
    calibration = _ROUGH_CALIBRATION if is_rough else _CALIBRATION
    error_per_miss = calibration * (stand_in_error / stand_in_misses).mean()
    mean_squared = error_per_miss * _decoder_misses(held_out, trial.misses, measured)

    change = (trial.pictures - pictures[:, None]).square().mean(1) + _TINY
    change = F.avg_pool2d(change, _MAP_WINDOW, 1, _MAP_WINDOW // 2, count_include_pad=False)
    profile = change**_MAP_EXPONENT
    return profile * (mean_squared / mean_where_measured(profile))[:, None, None], is_rough


def estimate_errors(decoder: Estimator, luma: Measurements, decoded: np.ndarray) -> TileErrors:
    """The errors of the planes that `decoder` made of `luma`: (n, H, W) in centred grey levels."""
    with decoder.running(), silent_progress():
        pictures = torch.tensor(decoded, device=decoder.device)
        squared, is_rough = squared_errors(decoder, decoder.prepare(luma), pictures)
    return TileErrors(squared.cpu().numpy(), is_rough)
