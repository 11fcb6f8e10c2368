"""What the training loop needs to know about a network: its loss, and its default recipe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ccs_cli.codec.table import find_model, resolve
from ccs_cli.decoders.estimator import Network

# Given a number n and a side, returns random RGB crops in [0, 1], (n, side, side, 3).
CropSource = Callable[[int, int], Tensor]
# The lowest and the highest value of a random draw.
Interval = tuple[float, float]
# Added to a mean squared error, in units of white², so that a perfect crop has a finite gradient.
_SQUARED_ERROR_FLOOR = 1e-7


@dataclass(frozen=True)
class Recipe:
    """How a model trains unless the user says otherwise."""

    batch: int = 4  # crops in a step
    # For each side of a crop, in pixels, the share of the steps that use it.
    sides: Mapping[int, float] = field(default_factory=lambda: {64: 1.0})
    # Factors of the learning rate, by the first part of a parameter's name.
    relative_rates: Mapping[str, float] = field(default_factory=dict)
    has_paper_recipe: bool = False  # whether `--recipe paper` applies
    cuda_pixels: int = 0  # on CUDA, the batch grows to this many pixels


class ObjectiveOptions(NamedTuple):
    """The settings of a run that concern its loss."""

    low_precision: bool = False  # whether the network may compute in bfloat16
    noisy: bool = True  # whether some crops get measurement noise
    as_in_paper: bool = False  # whether the recipe is `paper`


class Objective(nn.Module, ABC):
    """A network's loss, with the simulated sensing that it needs.

    Its methods take crops as RGB in [0, 1], (n, H, W, 3).
    """

    recipe = Recipe()
    # Whether a step can be replayed as a CUDA graph. After the first, it must have fixed shapes,
    # draw its random numbers on the device, upload nothing, and read no value back.
    fits_a_graph = True

    def __init__(self, network: Network, options: ObjectiveOptions) -> None:
        super().__init__()
        self.network = network
        self.options = options

    @abstractmethod
    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss, and the mean PSNR of the final images."""

    @abstractmethod
    def score(self, rgb: Tensor) -> Tensor:
        """The mean PSNR of luma under fixed sensing conditions, for the validation images."""

    def warm_start(self, crops: CropSource, side: int, steps: int | None) -> None:
        """Prepares an untrained network for a run of `steps`, or of an unknown number."""


def objective_of(architecture: str) -> type[Objective]:
    """The objective that the table of models names for an architecture."""
    return resolve(f"training.objectives.{find_model(architecture).objective}")


def rmse(estimate: Tensor, truth: Tensor) -> Tensor:
    """The RMS error of each crop, (n, 1, 1, 1), of images (n, channels, H, W) whose white is 1."""
    squared_error = (estimate - truth).square().mean((1, 2, 3), keepdim=True)
    return (squared_error + _SQUARED_ERROR_FLOOR).sqrt()


def mean_psnr(estimate: Tensor, truth: Tensor) -> Tensor:
    """The mean PSNR in dB of images (n, channels, H, W) whose white is 1."""
    return -20 * rmse(estimate.detach(), truth).log10().mean()


def between(ends: Interval | Tensor, share: Tensor) -> Tensor:
    """The value that lies `share` of the way from one end to the other."""
    low, high = ends
    return low + (high - low) * share


def log_between(ends: Interval | Tensor, share: Tensor) -> Tensor:
    """The value that lies `share` of the way from one end to the other, on a logarithmic scale."""
    low, high = ends
    return low * (high / low) ** share


def whole_blocks(planes: Tensor, block: int) -> Tensor:
    """Square planes (n, side, side), cut down to whole blocks, or mirrored out to one block."""
    while planes.shape[1] < block:
        planes = torch.cat([planes, planes.flip(1)], 1)
        planes = torch.cat([planes, planes.flip(2)], 2)
    side = planes.shape[1] // block * block
    return planes[:, :side, :side]
