"""How images are prepared and scored. docs/benchmarks.md defines the two protocols."""

import math
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.metrics import structural_similarity

from ccs_cli import CcsError, read_image
from ccs_cli.images.convert import as_rgb
from ccs_cli.images.planes import studio_luma, to_eight_bit, to_ycbcr

PROTOCOLS = ("native", "paper")
_PAPER_SIZE = (256, 256)
_PAPER_CROP = (320, 480)  # width, height
_SSIM_WINDOW = 11
_SSIM_STRIP = 512


def _first_page(path: Path) -> Image.Image:
    try:
        return Image.fromarray(as_rgb(read_image(path, page=1))[0])
    except CcsError as error:
        raise type(error)(f"{path}: {error}") from error


def prepare(path: Path, dataset: str, protocol: str, colour: bool = False, scale: float = 1.0) -> np.ndarray:
    """Grey levels: uint8 under `native`, unrounded float32 under `paper`."""
    image = _first_page(path)
    if scale != 1:
        image = image.resize(
            (max(int(image.width * scale), 1), max(int(image.height * scale), 1)), Image.Resampling.LANCZOS
        )
    if protocol == "native":
        return np.asarray(image if colour else image.convert("L"))
    if dataset == "bsds100":
        # The centre crop of torchvision 0.6, which the authors pin: halves round to even, and Pillow pads with black.
        width, height = _PAPER_CROP
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        image = image.crop((left, top, left + width, top + height))
    else:
        image = image.resize(_PAPER_SIZE, Image.Resampling.BILINEAR)
    return (255 * studio_luma(np.asarray(image) / 255)).astype(np.float32)


def as_scored(reference: np.ndarray, image: np.ndarray) -> np.ndarray:
    """An 8-bit reference is compared with an 8-bit result."""
    return to_eight_bit(image) if reference.dtype == np.uint8 else image


def psnr(reference: np.ndarray, image: np.ndarray) -> float:
    """In dB, for a peak of 255; infinite for identical images."""
    error = np.square(np.subtract(reference, image, dtype=np.float32)).mean(dtype=np.float64)
    return 10 * math.log10(255**2 / error) if error else math.inf


def ssim(reference: np.ndarray, image: np.ndarray) -> float | None:
    """None for an image smaller than the window. Taken in strips, which bounds the memory."""
    if min(reference.shape[:2]) < _SSIM_WINDOW:
        return None
    overlap, scores, heights = _SSIM_WINDOW - 1, [], []
    for top in range(0, len(reference) - overlap, _SSIM_STRIP):
        a, b = (np.atleast_3d(x[top : top + _SSIM_STRIP + overlap]).astype(np.float64) for x in (reference, image))
        options = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
        scores.append(structural_similarity(a, b, data_range=255, channel_axis=2, **options))
        heights.append(len(a) - overlap)
    return float(np.average(scores, weights=heights))


def luma_ssim(reference: np.ndarray, image: np.ndarray) -> float | None:
    """The SSIM of the full-range, unrounded luma of two (H, W, 3) images."""
    return ssim(to_ycbcr(reference.astype(np.float32))[0], to_ycbcr(image.astype(np.float32))[0])
