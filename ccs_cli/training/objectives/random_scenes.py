"""Turns some crops of photos into the other scenes that users bring to the general decoder.

Every kind of scene is computed for every crop, and one is then picked, so that the shapes are fixed
and nothing waits for the device. We picked the shares and the ranges. A pair is the range of a
random draw. Planes are (n, side, side) in grey levels, and `dark`, (n, 1, 1), is their background.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.training.objectives.base import between, log_between
from ccs_cli.training.synthetic import draw_sheet_of_text

_TEXT_SHARE = 0.04  # of the crops
_SHEET_SLACK = 768  # pixels by which the sheet of text is larger than a crop
_INKS = 0.0, 0.3  # shares of white
_PAPERS = 0.7, 1.0  # shares of white

# Shares of the scenes. The rest are luma.
_CHROMA_SHARE = 0.03
_LABORATORY_SHARE = 0.02  # each for beads, cut-outs and lit discs
_DARK_LEVELS = 1, 40  # grey levels of the background, in the half of those where it is not black
_BEAD_DENSITIES = 0.0005, 0.02  # beads per pixel
_BEAD_RADII = 0.4, 3  # pixels
_CUT_OUT_CONTRASTS = 100, 215  # grey levels
_CUT_OUT_SOFTNESS = 1, 10  # grey levels of the photo over which an edge rises
_DISC_SQUARED_RADII = 0.4, 1.1  # where half a side is 1
_DISC_SHARPNESS = 5, 80  # the slope of its edge, in the same units


@cache
def _text_crops(side: int, device: torch.device) -> Tensor:
    """A view of every square of a sheet of text, (tops, lefts, side, side). Ink is 0, paper 1."""
    sheet = draw_sheet_of_text(side + _SHEET_SLACK, np.random.default_rng(0))
    shades = torch.tensor(np.asarray(sheet, np.float32) / 255).to(device)
    return shades.unfold(0, side, 1).unfold(1, side, 1)


def with_text(rgb: Tensor) -> Tensor:
    """The crops (n, side, side, 3), of which a few are replaced with parts of a page of text."""
    count, side = rgb.shape[:2]
    top, left = torch.randint(_SHEET_SLACK, (2, count), device=rgb.device)
    kind, ink, paper = torch.rand(3, count, 1, 1, 1, device=rgb.device)
    text = _text_crops(side, rgb.device)[top, left, :, :, None]
    page = torch.lerp(between(_INKS, ink), between(_PAPERS, paper), text)
    return torch.where(kind < _TEXT_SHARE, page, rgb)


def _beads(luma: Tensor, dark: Tensor) -> Tensor:
    """Gaussian spots of random brightness."""
    density, radius = torch.rand(2, *dark.shape, device=luma.device)
    is_bead = torch.rand_like(luma) < log_between(_BEAD_DENSITIES, density)
    line = torch.arange(luma.shape[1], device=luma.device)
    distance = (line[:, None] - line) / log_between(_BEAD_RADII, radius)
    blur = torch.exp(-distance.square())
    return (dark + 255 * (blur @ (is_bead * torch.rand_like(luma)) @ blur)).clamp(max=255)


def _cut_out(luma: Tensor, dark: Tensor) -> Tensor:
    """The bright parts of the photo as flat shapes, like a mask in front of a lamp."""
    height, contrast, softness = torch.rand(3, *dark.shape, device=luma.device)
    spread, mean = torch.std_mean(luma, (1, 2), keepdim=True)
    above_threshold = luma - mean - height * spread
    shapes = torch.sigmoid(above_threshold / log_between(_CUT_OUT_SOFTNESS, softness))
    return dark + log_between(_CUT_OUT_CONTRASTS, contrast) * shapes


def _lit_disc(luma: Tensor, dark: Tensor) -> Tensor:
    """The photo, lit only within a round beam."""
    size, sharpness = torch.rand(2, *dark.shape, device=luma.device)
    squares = torch.linspace(-1, 1, luma.shape[1], device=luma.device).square()
    depth = log_between(_DISC_SQUARED_RADII, size) - squares[:, None] - squares
    return torch.lerp(dark, luma, torch.sigmoid(depth * log_between(_DISC_SHARPNESS, sharpness)))


def random_planes(rgb: Tensor) -> Tensor:
    """A plane for each crop, (n, side, side), in centred grey levels.

    Most are luma. A few are chroma, text, or what laboratories image: beads, cut-outs, a lit disc.
    """
    luma, cb, cr = to_ycbcr(255 * with_text(rgb))
    kind, coin, darkness = torch.rand(3, len(rgb), 1, 1, device=rgb.device)
    dark = log_between(_DARK_LEVELS, darkness) * (coin < 0.5)
    scene = luma
    for number, make in enumerate((_beads, _cut_out, _lit_disc)):
        scene = torch.where(kind // _LABORATORY_SHARE == number, make(luma, dark), scene)
    chroma = torch.where(coin < 0.5, cb, cr)
    return torch.where(kind > 1 - _CHROMA_SHARE, chroma, scene - MID_GREY)
