"""Training crops for the scripts in this folder."""

from collections.abc import Callable

import torch
from torch import Tensor

from ccs_cli.images.datasets import dataset_images
from ccs_cli.images.planes import MID_GREY, to_ycbcr
from ccs_cli.training.data import Crops

PATHS = dataset_images("bsds400", lambda done: None)
TRAINING = [path for index, path in enumerate(PATHS) if index % 20]
SIDE = 160


def plane_crops(seed: int) -> Callable[[int, int], Tensor]:
    """Given a number and a side, the result draws centred Y, Cb and Cr in grey levels, (3, n, side, side)."""
    torch.manual_seed(seed)
    crops = Crops(TRAINING, SIDE, True, seed, torch.device("cpu"))
    crops.prepare(0)

    def draw(count: int, side: int) -> Tensor:
        luma, cb, cr = to_ycbcr(255 * crops(count, side))
        return torch.stack([luma - MID_GREY, cb, cr])

    return draw
