"""Scores that are given on request, beside PSNR and SSIM."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.ndimage import correlate1d

from ccs_cli.images.planes import channels_of

# A metric's name becomes a key of the records, and an item of a list with commas.
METRIC_NAME = r"[A-Za-z][\w+-]{0,39}"
_MS_SSIM_MIN_SIDE = 161  # pixels; the 11-pixel window must fit after four halvings
_SSIMULACRA_MIN_SIDE = 8  # pixels, as in libjxl
# The impulse response of libjxl's recursive Gaussian of sigma 1.5 (Charalampidis 2016), from its
# edge to its centre. The other half is the mirror image.
_HALF_BLUR = (0.009414368, 0.036011115, 0.109335373, 0.212928592, 0.264621105)

# From the reference and a reconstruction, both (H, W) or (H, W, 3) in grey levels, to a score.
# The score is None if the images are too small for it.
Measure = Callable[[np.ndarray, np.ndarray], float | None]


class Metric(NamedTuple):
    """A score, and the direction in which it improves."""

    measure: Measure
    lower_is_better: bool = False


def ms_ssim(reference: np.ndarray, image: np.ndarray) -> float | None:
    """Multi-scale SSIM (Wang, Simoncelli and Bovik 2003). For colour, the mean over R, G and B."""
    import pytorch_msssim
    import torch

    if min(reference.shape[:2]) < _MS_SSIM_MIN_SIDE:
        return None
    a, b = (torch.tensor(channels_of(each)).float()[None] for each in (reference, image))
    return float(pytorch_msssim.ms_ssim(a, b, data_range=255))


def _blur(planes: np.ndarray) -> np.ndarray:
    """The Gaussian blur of libjxl, which takes everything outside the image for zero."""
    taps = np.pad(_HALF_BLUR, (0, len(_HALF_BLUR) - 1), "reflect")
    blurred_down = correlate1d(planes, taps, axis=0, mode="constant")
    return correlate1d(blurred_down, taps, axis=1, mode="constant")


def ssimulacra2(reference: np.ndarray, image: np.ndarray) -> float | None:
    """SSIMULACRA 2.1, with both images taken as sRGB. 100 is identical, 70 high quality, 30 low.

    The library gives the colour space, the error maps and the weights. We loop over the scales
    ourselves, because its loop mirrors two of the borders and stops one scale early, which puts it
    several points away from libjxl's program.
    """
    from ssimulacra2 import ssimulacra2 as parts

    if min(reference.shape[:2]) < _SSIMULACRA_MIN_SIDE:
        return None
    shape = (*reference.shape[:2], 3)
    srgb = [np.broadcast_to(np.atleast_3d(each).clip(0, 255), shape) for each in (reference, image)]
    linear = [parts.srgb_to_linear(each) for each in srgb]
    pyramid = parts.Msssim()
    for _ in range(parts.kNumScales):
        a, b = (parts.make_positive_xyb(parts.linear_rgb_to_xyb(each)) for each in linear)
        mean_a, mean_b = _blur(a), _blur(b)
        scale = parts.MsssimScale()
        scale.avg_ssim = parts.ssim_map(mean_a, mean_b, _blur(a * a), _blur(b * b), _blur(a * b))
        scale.avg_edgediff = parts.edge_diff_map(a, mean_a, b, mean_b)
        pyramid.scales.append(scale)
        if min(a.shape[:2]) < _SSIMULACRA_MIN_SIDE:
            break
        linear = [parts.downsample(each, 2, 2) for each in linear]
    return float(pyramid.score())


BUILT_IN = {"ms-ssim": Metric(ms_ssim), "ssimulacra2": Metric(ssimulacra2)}
