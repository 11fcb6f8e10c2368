"""Scores that are given on request, beside PSNR and SSIM."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.ndimage import correlate1d

METRIC_NAME = r"[A-Za-z][\w+-]{0,39}"
_MS_SSIM_LEAST_SIDE = 161  # the 11-pixel window must fit the fifth scale
_SSIMULACRA_LEAST_SIDE = 8
# The impulse response of libjxl's recursive Gaussian of sigma 1.5 (Charalampidis 2016).
_BLUR_TO_CENTRE = (0.009414368, 0.036011115, 0.109335373, 0.212928592, 0.264621105)

# From the reference and a result, both (H, W) or (H, W, 3) in grey levels, to a score; None if they are too small.
Measure = Callable[[np.ndarray, np.ndarray], float | None]


class Metric(NamedTuple):
    measure: Measure
    lower_is_better: bool = False


def ms_ssim(reference: np.ndarray, image: np.ndarray) -> float | None:
    """Wang, Simoncelli and Bovik 2003. For colour, the mean over R, G and B, as learned codecs report it."""
    import pytorch_msssim
    import torch

    if min(reference.shape[:2]) < _MS_SSIM_LEAST_SIDE:
        return None
    a, b = (torch.tensor(np.atleast_3d(x), dtype=torch.float32).permute(2, 0, 1)[None] for x in (reference, image))
    return float(pytorch_msssim.ms_ssim(a, b, data_range=255))


def _blur(planes: np.ndarray) -> np.ndarray:
    """As libjxl's, which takes everything outside the image for zero."""
    taps = [*_BLUR_TO_CENTRE, *_BLUR_TO_CENTRE[-2::-1]]
    return correlate1d(correlate1d(planes, taps, 0, mode="constant"), taps, 1, mode="constant")


def ssimulacra2(reference: np.ndarray, image: np.ndarray) -> float | None:
    """SSIMULACRA 2.1, of the two as sRGB. 100 is identical, 70 high quality and 30 low.

    The library gives the colour space, the error maps and the weights. Its own loop over the scales mirrors two of
    the borders and stops a scale early, which puts it several points off libjxl's program.
    """
    from ssimulacra2 import ssimulacra2 as parts

    if min(reference.shape[:2]) < _SSIMULACRA_LEAST_SIDE:
        return None
    shape = *reference.shape[:2], 3
    linear = [parts.srgb_to_linear(np.broadcast_to(np.atleast_3d(x).clip(0, 255), shape)) for x in (reference, image)]
    pyramid = parts.Msssim()
    for _ in range(parts.kNumScales):
        a, b = (parts.make_positive_xyb(parts.linear_rgb_to_xyb(x)) for x in linear)
        mean_a, mean_b = _blur(a), _blur(b)
        scale = parts.MsssimScale()
        scale.avg_ssim = parts.ssim_map(mean_a, mean_b, _blur(a * a), _blur(b * b), _blur(a * b))
        scale.avg_edgediff = parts.edge_diff_map(a, mean_a, b, mean_b)
        pyramid.scales.append(scale)
        if min(a.shape[:2]) < _SSIMULACRA_LEAST_SIDE:
            break
        linear = [parts.downsample(x, 2, 2) for x in linear]
    return float(pyramid.score())


BUILT_IN = {"ms-ssim": Metric(ms_ssim), "ssimulacra2": Metric(ssimulacra2)}
