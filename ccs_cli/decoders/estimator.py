"""Decoders that estimate what was not measured. They run in torch, and each is held to its measurements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ccs_cli.decoders.base import Reconstructor, RunOptions, TooLargeError
from ccs_cli.decoders.consistency import make_consistent
from ccs_cli.decoders.device import cudnn_settings, has_bfloat16, pick_device
from ccs_cli.decoders.tensors import Tensors
from ccs_cli.errors import ModelError
from ccs_cli.images.planes import to_channels
from ccs_cli.operators.arrays import rows_first
from ccs_cli.operators.base import GridOperator, Operator, Orthonormalised
from ccs_cli.sensing.sensor import Measurements

_GPU_TILES = 256, 4096  # the least and the most side
_MEMORY_SHARE = 0.5  # of what is free on the GPU


def upload(plane: Measurements, device: torch.device) -> Measurements:
    """As tensors on the device, with all the operator's rows, and in channels-last memory."""
    tensors = {}
    for name, array in plane.arrays.items():
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        tensors[name] = (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
        )
    count, stored, height, width = plane.values.shape
    rows = max(stored, getattr(plane.operator, "rows", 0))
    values = rows_first(torch.zeros(count, height, width, rows, device=device))
    values[:, :stored] = tensors["values"]
    return plane.with_arrays(tensors | {"values": values})


@lru_cache(3)
def orthonormalised_on(
    device: torch.device, operator: Operator, noise: float, weighted: bool = False
) -> Orthonormalised:
    """Kept, because a large matrix takes long to factorise and to upload."""
    found = operator.orthonormalised(noise, weighted)
    return found._replace(operator=found.operator.to(device))


class Estimator(Reconstructor):
    """A new decoder writes `reconstruct`. Tiles, devices and consistency are taken care of."""

    spoils_patterns = False  # whether the linear image is better in cells that are unlike a photograph

    def __init__(self, options: RunOptions) -> None:
        self.device = pick_device(options.device, options.device_index)
        self.fast, self.low_precision = options.fast, options.bfloat16 and has_bfloat16(self.device)

    @abstractmethod
    def reconstruct(self, planes: Sequence[Measurements]) -> Sequence[Tensor]:
        """For each plane (n, H, W), in centred grey levels."""

    def prepare(self, plane: Measurements) -> Measurements:
        """The measurements as `reconstruct` gets them."""
        return upload(plane, self.device)

    @torch.inference_mode()
    def levels(self, planes: Sequence[Measurements], eight_bit: bool, consistent: bool) -> np.ndarray:
        try:
            # TF32 would keep only 10 bits of the initial image.
            with cudnn_settings(self.device, tf32=False):
                planes = [self.prepare(plane) for plane in planes]
                estimates = self.reconstruct(planes)
                if consistent:
                    estimates = make_consistent(estimates, planes, self.spoils_patterns)
            channels = to_channels(*estimates)
            levels = torch.stack([each.round_().clamp_(0, 255).byte() if eight_bit else each for each in channels], 3)
        except torch.OutOfMemoryError as error:
            raise TooLargeError from error
        if levels.is_cuda:
            levels = torch.empty(levels.shape, dtype=levels.dtype, pin_memory=True).copy_(levels)
        return levels.cpu().numpy()


class Network(nn.Module, ABC):
    """The contract of a network with weights."""

    sensing: nn.Module  # what --freeze-sensing freezes
    tuned = True  # whether it takes channels-last memory, Muon and CUDA graphs; a user's may not
    spoils_patterns = True  # as for an Estimator
    cpu_tile = 512  # the side at which it is fastest on a CPU
    bytes_per_pixel = 2500  # of device memory while it decodes
    margin = 64  # pixels around a tile that make it agree with the whole image
    fast_margin: int | None = None  # the same for the early exit; None if there is none
    passes: int | None = None  # how often it runs; None if it cannot be repeated
    batches = True  # whether it takes several tiles at once

    @property
    def operator(self) -> GridOperator:
        """The operator that it was trained for, on its device."""
        raise NotImplementedError

    def own(self, operator: Any) -> Operator:
        """A file's operator, as the network prefers it."""
        return self.operator.first(operator.rows)

    @abstractmethod
    def reconstruct(self, planes: Sequence[Measurements], fast: bool, low_precision: bool) -> Sequence[Tensor]:
        """For each plane (n, H, W), in centred grey levels."""

    def rehearse(self, rows: int, side: int) -> int:
        """Decodes a blank grey plane on the `meta` device, so that its work can be counted. Returns its pixels."""
        operator, one = self.operator.first(rows), torch.ones(1, 1, 1, 1, device="meta")
        side -= side % operator.grid.block
        y = one.new_empty(1, rows, *operator.grid.cells(side, side))
        self.reconstruct([Measurements(operator, y, one.bool(), one, one, one, one, one.bool())], False, False)
        return side**2

    def tune_for_cpu(self) -> None:
        """Called once before it decodes on a CPU, for what would be wrong in training or on a GPU."""

    def compilable(self) -> Iterable[nn.Module]:
        """The parts that repay compiling in training."""
        return []

    def export(self) -> Tensors:
        """The tensors to store."""
        return {name: tensor.detach().cpu().numpy() for name, tensor in self.state_dict().items()}


class NetworkEstimator(Estimator):
    def __init__(self, network: Network, options: RunOptions) -> None:
        super().__init__(options)
        self.network = network.requires_grad_(False).eval().to(self.device)
        self.spoils_patterns = network.spoils_patterns
        margin = network.fast_margin if options.fast else network.margin
        if margin is None:
            raise ModelError("this network has no early exit, so it takes no --fast")
        if options.passes:
            if not network.passes:
                raise ModelError("only the general decoder takes --passes")
            network.passes = options.passes
        self.tile, self.margin, self.batches = network.cpu_tile, margin, network.batches
        if self.device.type == "cpu":
            network.tune_for_cpu()
        if self.device.type == "cuda":
            self.mixes_files = self.batches
            pixels = torch.cuda.mem_get_info(self.device)[0] * _MEMORY_SHARE / network.bytes_per_pixel
            self.tile = int(np.clip(pixels**0.5, *_GPU_TILES))

    def prepare(self, plane: Measurements) -> Measurements:
        return super().prepare(replace(plane, operator=self.network.own(plane.operator)))

    def reconstruct(self, planes: Sequence[Measurements]) -> Sequence[Tensor]:
        return self.network.reconstruct(planes, self.fast, self.low_precision)
