"""Picking regular patterns out of a residual, by the peaks of a windowed Fourier transform.

A weave or a row of windows that is lost in the aliasing of one cell stands out in a window of many
cells, where its power falls into a few frequencies. The weights were trained with these constants.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.mrb.layers import CONDITION, in_float32, zeroed
from ccs_cli.operators.arrays import matmul, times

_HOP = 32  # pixels between windows. It is also their number of frequencies a side
_WINDOW = 2 * _HOP
_NEIGHBOURS = 4  # a peak is judged against the frequencies within this distance
_POWER_FLOOR = 0.05  # grey levels², added to a power before its logarithm is taken

# A frequency is kept if it passes two gates. Each is a sigmoid of
#     gain × log(the estimate's power / floor) + other gain × log(its corrected power / floor)
# plus an offset. These are the two gains and the offset before training.
_PEAK_GATE = 1.5, 0.0, -4.0  # its floor is the power of nearby frequencies
_ALIASING_GATE = 0.5, 0.7, 0.0  # its floor is the power of the aliasing
_CORRECTION_SCALES = 2, 2, 6  # factors of the corrections to those three, which the network learns


def _waves_down() -> Tensor:
    """For each frequency a cosine and a sine under a sine window, (2 × hop, window).

    The frequencies lie half a step from 0, so that each has both. Windows that overlap by half
    form a tight frame: this is Malvar's modulated complex lapped transform.
    """
    place = (torch.arange(_WINDOW) + 0.5) / _WINDOW
    angles = 2 * torch.pi * (torch.arange(_HOP)[:, None] + 0.5) * place
    waves = torch.stack([angles.cos(), angles.sin()], 1).flatten(0, 1)
    return waves * (torch.pi * place).sin() / _HOP**0.5


def _waves_across() -> Tensor:
    """A matrix (2 × window, 4 × hop) that completes the transform along lines.

    From the cosine and the sine part of the transform down, it makes the plane waves
    exp(i(uy + vx)), called rising, and exp(i(uy − vx)), called falling. Its columns are the real
    parts of both, and then their imaginary parts.
    """
    cos, sin = _waves_down().T.unflatten(1, (_HOP, 2)).unbind(2)
    return torch.cat([torch.cat([cos, cos, sin, -sin], 1), torch.cat([-sin, sin, cos, cos], 1)])


def _overlap_added(windows: Tensor, axis: int) -> Tensor:
    """Adds up windows that `axis` numbers and the next axis spans, and drops the outer halves."""
    first_halves, second_halves = windows.chunk(2, axis + 1)
    hops = windows.shape[axis] - 1
    total = first_halves.narrow(axis, 1, hops) + second_halves.narrow(axis, 0, hops)
    return total.flatten(axis, axis + 1)


def _power(spectrum: Tensor) -> Tensor:
    real, imaginary = spectrum.unbind(-2)
    return real.square().addcmul_(imaginary, imaginary)


def _log(power: Tensor) -> Tensor:
    """The logarithm, which overwrites `power`."""
    return power.add_(_POWER_FLOOR).log_()


class PeakFilter(nn.Module):
    """Keeps of a residual the frequencies at which the scene has a peak above the aliasing.

    The axes of a spectrum are the plane, the window down, the frequency down, the window across,
    the real or imaginary part, and the frequency across: of rising waves, and then of falling ones.
    """

    down: Tensor
    across: Tensor
    smoothing: Tensor  # (hop, hop): averages each frequency with its neighbours
    starting_values: Tensor
    correction_scales: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.corrections = zeroed(nn.Linear(CONDITION, len(_PEAK_GATE + _ALIASING_GATE)))
        frequency = torch.arange(_HOP)
        is_near = (frequency[:, None] - frequency).abs() <= _NEIGHBOURS
        constants = {
            "down": _waves_down(),
            "across": _waves_across(),
            "smoothing": F.normalize(is_near.float(), p=1, dim=1),
            "starting_values": torch.tensor(_PEAK_GATE + _ALIASING_GATE),
            "correction_scales": torch.tensor(_CORRECTION_SCALES).repeat(2),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def spectrum(self, planes: Tensor) -> Tensor:
        """The windowed Fourier transform of planes, (n, H, W)."""
        _, height, width = planes.shape
        framed = F.pad(planes, (_HOP, _HOP + -width % _HOP, _HOP, _HOP + -height % _HOP))
        lines = matmul(self.down, framed.unfold(1, _WINDOW, _HOP).mT).unflatten(2, (_HOP, 2))
        windows = lines.unfold(4, _WINDOW, _HOP).transpose(3, 4).flatten(4)
        return times(windows, self.across).unflatten(4, (2, -1))

    def planes(self, spectrum: Tensor, height: int, width: int) -> Tensor:
        """The inverse of `spectrum`."""
        windows = times(spectrum.flatten(4), self.across.T).unflatten(4, (2, _WINDOW))
        lines = _overlap_added(windows.transpose(3, 4), 4).flatten(2, 3)
        return _overlap_added(matmul(self.down.T / 2, lines), 1)[:, :height, :width]

    def _gate(self, estimate: Tensor, residual_spectrum: Tensor, condition: Tensor) -> Tensor:
        """For each frequency of the residual, the share to keep."""
        spectrum = self.spectrum(estimate)
        # These four are logarithms of powers. Aliasing is about the same in every window.
        estimated = _log(_power(spectrum))
        corrected = _log(_power(spectrum.add_(residual_spectrum)))
        nearby = times(estimated.unflatten(4, (2, _HOP)), self.smoothing.T).flatten(3)
        nearby = (self.smoothing @ nearby).view_as(estimated)
        aliasing = _log(_power(residual_spectrum).mean(1, keepdim=True).mean(3, keepdim=True))

        learned = self.starting_values + self.correction_scales * self.corrections(condition)
        for_peak, for_aliasing = learned.T[:, :, None, None, None, None].chunk(2)

        def stands_out(floor: Tensor, gain: Tensor, other_gain: Tensor, offset: Tensor) -> Tensor:
            # offset + gain × (estimated - floor) + other_gain × (corrected - floor), in few steps.
            logit = torch.addcmul(offset, -gain - other_gain, floor)
            return logit.addcmul(gain, estimated).addcmul_(other_gain, corrected).sigmoid_()

        return stands_out(nearby, *for_peak) * stands_out(aliasing, *for_aliasing)

    def forward(self, estimate: Tensor, residual: Tensor, condition: Tensor) -> Tensor:
        """Filters planes (n, H, W). `residual` is what `estimate` lacks, plus aliasing."""
        spectrum = self.spectrum(residual)
        with in_float32(estimate):  # bfloat16 would bury faint peaks under the brightness
            gate = self._gate(estimate.detach(), spectrum.detach().float(), condition.float())
        kept = gate.to(spectrum.dtype)[..., None, :] * spectrum
        return self.planes(kept, *residual.shape[1:]).float()
