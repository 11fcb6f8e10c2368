"""The contract of a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ccs_cli.codec.table import find_model, resolve
from ccs_cli.decoders.estimator import Network

# Given a number and a side, returns random RGB crops in [0, 1], (n, side, side, 3).
CropSource = Callable[[int, int], Tensor]
_LEAST_SQUARED_ERROR = 1e-7  # keeps the gradient of a perfect crop finite


@dataclass(frozen=True)
class Recipe:
    """How a model trains unless the user says otherwise."""

    batch: int = 4
    sides: Mapping[int, float] = field(default_factory=lambda: {64: 1.0})  # crop side -> its share of the steps
    relative_rates: Mapping[str, float] = field(default_factory=dict)  # by the first part of a parameter's name
    has_paper_recipe: bool = False


class ObjectiveOptions(NamedTuple):
    low_precision: bool = False
    noisy: bool = True  # whether some crops get measurement noise
    as_in_paper: bool = False


class Objective(nn.Module, ABC):
    """Crops are RGB in [0, 1], (n, H, W, 3)."""

    recipe = Recipe()
    fits_a_graph = True  # false if it keeps anything from step to step, or waits for the device

    def __init__(self, network: Network, options: ObjectiveOptions) -> None:
        super().__init__()
        self.network, self.options = network, options

    @abstractmethod
    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the mean PSNR of the final image."""

    @abstractmethod
    def score(self, rgb: Tensor) -> Tensor:
        """The mean luma PSNR, with nothing random: the figure for held-back images."""

    def warm_start(self, crops: CropSource, side: int, steps: int | None) -> None:
        """Prepares an untrained network for a run of `steps`, or of an unknown number."""


def rmse(estimate: Tensor, truth: Tensor) -> Tensor:
    """Of each crop: (n, channels, H, W) in units of 255 grey levels to (n, 1, 1, 1)."""
    return ((estimate - truth).square().mean((1, 2, 3), keepdim=True) + _LEAST_SQUARED_ERROR).sqrt()


def mean_psnr(estimate: Tensor, truth: Tensor) -> Tensor:
    """The mean over the crops, in dB."""
    return -20 * rmse(estimate.detach(), truth).log10().mean()


def whole_blocks(planes: Tensor, block: int) -> Tensor:
    """(n, side, side), cut down to whole blocks or mirrored out to one."""
    while planes.shape[1] < block:
        planes = torch.cat([planes, planes.flip(1)], 1)
        planes = torch.cat([planes, planes.flip(2)], 2)
    side = planes.shape[1] // block * block
    return planes[:, :side, :side]


def objective_of(architecture: str) -> type[Objective]:
    """The one that the table of models names."""
    return resolve(f"training.objectives.{find_model(architecture).objective}")
