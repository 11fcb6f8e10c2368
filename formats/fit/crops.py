"""Training crops for the scripts in this folder."""

from collections.abc import Callable

import torch
from torch import Tensor

from ccs_cli.images.datasets import dataset_images
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.training.data import Crops

HELD_BACK_ONE_IN = 20  # of the photos; no fit sees those
PATHS = dataset_images("bsds400", lambda done: None)
TRAINING = [path for index, path in enumerate(PATHS) if index % HELD_BACK_ONE_IN]
SIDE = 160  # pixels; the largest crop


def plane_crops(seed: int) -> Callable[[int, int], Tensor]:
    """Returns a function that draws n crops of a side: centred Y, Cb and Cr, (3, n, side, side)."""
    torch.manual_seed(seed)
    crops = Crops(TRAINING, SIDE, True, seed, torch.device("cpu"))
    crops.prepare(0)

    def draw(count: int, side: int) -> Tensor:
        luma, cb, cr = to_ycbcr(255 * crops(count, side))
        return torch.stack([luma - MID_GREY, cb, cr])

    return draw
