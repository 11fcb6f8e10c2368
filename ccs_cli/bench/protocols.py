"""How images are prepared and scored. docs/benchmarks.md defines the two protocols."""

import math
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.metrics import structural_similarity

from ccs_cli import CcsError, Picture, read_image
from ccs_cli.images.convert import as_rgb
from ccs_cli.images.planes import studio_luma, to_eight_bit, to_ycbcr

PROTOCOLS = ("native", "paper")
# Width and height in pixels, from the test code of the MR-CCSNet authors.
_PAPER_SIZE = (256, 256)  # to which they resize
_PAPER_CROP = (320, 480)  # to which they crop BSDS100 instead
# SSIM as in Wang et al. 2004: a Gaussian window of 11×11 pixels, and population covariance.
_SSIM_WINDOW = 11
_SSIM_OPTIONS = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
_SSIM_STRIP = 512  # lines that are scored at one time, which bounds the memory


def read_first_page(path: Path) -> Picture:
    """The first page of an image file. An error names the file."""
    try:
        return read_image(path, page=1)[0]
    except CcsError as error:
        raise type(error)(f"{path}: {error}") from error


def prepare(
    path: Path, dataset: str, protocol: str, colour: bool = False, scale: float = 1.0
) -> np.ndarray:
    """The image that methods get, in grey levels: uint8 under `native`, float32 under `paper`."""
    (rgb,) = as_rgb([read_first_page(path)])
    image = Image.fromarray(rgb)
    if scale != 1:
        width, height = (max(int(side * scale), 1) for side in image.size)
        image = image.resize((width, height), Image.Resampling.LANCZOS)
    if protocol == "native":
        return np.asarray(image if colour else image.convert("L"))
    if dataset == "bsds100":
        # The centre crop of torchvision 0.6, which the authors pin: halves round to even, and
        # Pillow fills what lies outside the image with black.
        width, height = _PAPER_CROP
        left = round((image.width - width) / 2)
        top = round((image.height - height) / 2)
        image = image.crop((left, top, left + width, top + height))
    else:
        image = image.resize(_PAPER_SIZE, Image.Resampling.BILINEAR)
    return (255 * studio_luma(np.asarray(image) / 255)).astype(np.float32)


def as_scored(reference: np.ndarray, image: np.ndarray) -> np.ndarray:
    """The reconstruction as it is scored: clipped and rounded if the reference has 8 bits."""
    return to_eight_bit(image) if reference.dtype == np.uint8 else image


def psnr(reference: np.ndarray, image: np.ndarray) -> float:
    """In dB, for a peak of 255; infinite for identical images."""
    error = np.subtract(reference, image, dtype=np.float32)
    mean_square = np.square(error).mean(dtype=np.float64)
    return 10 * math.log10(255**2 / mean_square) if mean_square else math.inf


def ssim(reference: np.ndarray, image: np.ndarray) -> float | None:
    """The mean SSIM over all channels; None for an image that is smaller than the window."""
    if min(reference.shape[:2]) < _SSIM_WINDOW:
        return None
    overlap = _SSIM_WINDOW - 1
    scores, heights = [], []
    for top in range(0, len(reference) - overlap, _SSIM_STRIP):
        lines = slice(top, top + _SSIM_STRIP + overlap)
        a, b = (np.atleast_3d(each[lines]).astype(np.float64) for each in (reference, image))
        scores.append(structural_similarity(a, b, data_range=255, channel_axis=2, **_SSIM_OPTIONS))
        heights.append(len(a) - overlap)
    return float(np.average(scores, weights=heights))


def luma_ssim(reference: np.ndarray, image: np.ndarray) -> float | None:
    """The SSIM of the full-range, unrounded luma of two (H, W, 3) images."""
    return ssim(*(to_ycbcr(rgb.astype(np.float32))[0] for rgb in (reference, image)))
