"""Scores that are given on request, beside PSNR and SSIM."""

from collections.abc import Callable
from io import BytesIO
from typing import NamedTuple

import numpy as np
from PIL import Image

from ccs_cli.images.planes import to_eight_bit

_MS_SSIM_LEAST_SIDE = 161  # the 11-pixel window must fit the fifth scale
_SSIMULACRA_LEAST_SIDE = 8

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


def _as_file(levels: np.ndarray) -> BytesIO:
    stream = BytesIO()
    Image.fromarray(to_eight_bit(levels)).save(stream, "bmp")
    return stream


def ssimulacra2(reference: np.ndarray, image: np.ndarray) -> float | None:
    """SSIMULACRA 2.1, of the two as 8-bit sRGB. 100 is identical, 70 high quality and 30 low."""
    from ssimulacra2 import compute_ssimulacra2

    if min(reference.shape[:2]) < _SSIMULACRA_LEAST_SIDE:
        return None
    return float(compute_ssimulacra2(_as_file(reference), _as_file(image)))


BUILT_IN = {"ms-ssim": Metric(ms_ssim), "ssimulacra2": Metric(ssimulacra2)}
