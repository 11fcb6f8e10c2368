"""The filter that picks regular patterns out of a residual."""

import pytest
import torch

from ccs_cli.decoders.mrb.layers import CONDITION
from ccs_cli.decoders.mrb.peaks import PeakFilter


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def grating(down, across):
    """A wave with so many radians a pixel."""
    place = torch.arange(128)
    return torch.cos(down * place[:, None] + across * place)[None]


@pytest.mark.parametrize("shape", [(16, 16), (32, 96), (80, 48)])
def test_planes_come_back_from_their_spectrum(shape):
    planes, peaks = noise(2, *shape), PeakFilter()
    again = peaks.planes(peaks.spectrum(planes), *shape)
    torch.testing.assert_close(again, planes, atol=1e-4, rtol=0)


def test_a_rising_wave_and_a_falling_one_have_their_own_frequencies():
    rising, falling = (
        PeakFilter().spectrum(grating(0.7, across))[0, 2, :, 2].square().sum(1)
        for across in (1.3, -1.3)
    )
    assert rising[:, :32].sum() > 1000 * rising[:, 32:].sum()
    assert falling[:, 32:].sum() > 1000 * falling[:, :32].sum()


@torch.no_grad()
def test_it_keeps_the_rest_of_a_faint_grating_and_drops_the_aliasing():
    missing, aliasing = 4 * grating(0.7, 1.3), 8 * noise(1, 128, 128)
    found = PeakFilter()(missing, missing + aliasing, torch.zeros(1, CONDITION))
    assert (found - missing).norm() < 0.4 * missing.norm() < 0.15 * aliasing.norm()
