"""Decoders that estimate what was not measured: solvers and networks.

They run in torch, and the guarantee holds each of them to its measurements.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ccs_cli.decoders.base import Reconstructor, RunOptions, TooLargeError
from ccs_cli.decoders.consistency import make_consistent
from ccs_cli.decoders.device import exact_float32, has_bfloat16, pick_device
from ccs_cli.decoders.tensors import Tensors
from ccs_cli.errors import ModelError
from ccs_cli.images.planes import to_channels
from ccs_cli.operators.arrays import rows_first
from ccs_cli.operators.base import GridOperator, Operator, Orthonormalised
from ccs_cli.sensing.sensor import Measurements

# On a GPU, the side of a tile follows the free memory, within limits that we picked.
_GPU_MEMORY_SHARE = 0.5  # of the free memory
_MIN_GPU_TILE = 256  # pixels
_MAX_GPU_TILE = 4096  # pixels


def upload(plane: Measurements, device: torch.device) -> Measurements:
    """Turns a plane's numpy arrays into tensors on `device`.

    The values get channels-last memory, and zeros for any last rows that were left out.
    """
    tensors = {}
    for name, array in plane.arrays.items():
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        is_pinned = device.type == "cuda"  # a copy from pinned memory need not wait for the GPU
        source = tensor.pin_memory() if is_pinned else tensor
        tensors[name] = source.to(device, non_blocking=is_pinned)
    count, stored_rows, height, width = plane.values.shape
    rows = max(stored_rows, plane.operator.rows)
    values = rows_first(torch.zeros(count, height, width, rows, device=device))
    values[:, :stored_rows] = tensors["values"]
    return plane.with_arrays(tensors | {"values": values})


@lru_cache(4)  # one for each plane of a colour image, and one for held-out readings
def _orthonormalised(operator: Operator, noise: float, weighted: bool) -> Orthonormalised:
    """`Operator.orthonormalised`, cached because a large matrix takes long."""
    return operator.orthonormalised(noise, weighted)


def in_orthonormal_rows(measured: Measurements, weighted: bool) -> tuple[Operator, Tensor, Tensor]:
    """The same sensing with orthonormal rows: its operator, its y, and each plane's sigma, (n,).

    `Operator.orthonormalised` explains `weighted`.
    """
    sigmas = measured.sigma.mean((1, 2, 3))
    mean_sigma = sigmas.mean().item()
    # The batch shares one operator, made for its mean sigma. Each plane's sigma scales alike.
    operator, combine, usual_sigma = _orthonormalised(measured.operator, mean_sigma, weighted)
    return operator, combine(measured.values), sigmas / (mean_sigma or 1) * usual_sigma


class KnownRows(NamedTuple):
    """A batch of planes in orthonormal rows, as `in_orthonormal_rows` gives it with weights."""

    operator: Operator
    y: Tensor
    sigmas: Tensor
    mask: Tensor  # false for rows that must be ignored


def known_rows(measured: Measurements, known: Tensor | None) -> KnownRows:
    """The measurements in orthonormal rows, less those held out. `known=None` holds out none.

    If the operator has no directions, `known` is a mask of its own rows, for one plane. The
    other rows are then removed before any are made orthonormal.
    """
    if known is not None and not measured.operator.has_directions:
        fewer = measured.operator.masked(known)
        return known_rows(replace(measured, operator=fewer, values=measured.values * known), None)
    operator, y, sigmas = in_orthonormal_rows(measured, weighted=True)
    mask = measured.taken & measured.whole
    # Making rows orthonormal combines the measurements of each cell. A mask of whole cells still
    # fits after that, but a mask of single measurements does not.
    if not (measured.operator.orthonormal or (operator.on_grid and mask.shape[1] == 1)):
        mask = mask.new_ones(1)
    return KnownRows(operator, y, sigmas, mask if known is None else mask & known)


def directions_of(measured: Measurements, noise: float) -> Orthonormalised:
    """The rows in which measurements are held out: orthogonal ones, or else the operator's own."""
    if not measured.operator.has_directions:
        return Orthonormalised(measured.operator, lambda y: y, noise)
    return _orthonormalised(measured.operator, noise, True)


def part_of(measured: Measurements, planes: slice) -> Measurements:
    """Some planes of a batch."""
    return measured.with_arrays({name: x[planes] for name, x in measured.arrays.items()})


class Estimator(Reconstructor):
    """A decoder in torch. A subclass writes `reconstruct`, and gets devices and the guarantee."""

    # Whether it ruins fine patterns that are unlike photographs, such as dithering. If so, the
    # guarantee puts the linear image in their place.
    spoils_patterns = False

    def __init__(self, options: RunOptions) -> None:
        self.device = pick_device(options.device, options.device_index)
        self.fast = options.fast
        self.low_precision = options.bfloat16 and has_bfloat16(self.device)

    @abstractmethod
    def reconstruct(self, planes: Sequence[Measurements]) -> Sequence[Tensor]:
        """Estimates each plane, as (n, H, W) in centred grey levels."""

    def prepare(self, plane: Measurements) -> Measurements:
        """Brings a plane's measurements into the form that `reconstruct` takes."""
        return upload(plane, self.device)

    def trial(self, measured: Measurements, known: Tensor) -> Tensor:
        """A quick estimate of one batch of planes, with some of their directions held out.

        `known` is false for those, and has the rows of `directions_of`. Unless a decoder
        `predicts`, the estimate is the image of least norm that has the other measurements.
        """
        operator, combine, _ = directions_of(measured, noise=0.0)
        return operator.correction(combine(measured.values), lambda residual: residual * known)

    @property
    def stand_in_decoder(self) -> "Estimator":
        """What decodes the stand-in scene, from which error_estimate.py judges this decoder."""
        return self

    def estimate(self, planes: Sequence[Measurements], consistent: bool) -> Sequence[Tensor]:
        """`reconstruct`, and then the guarantee if the result is to be `consistent`."""
        estimates = self.reconstruct(planes)
        return make_consistent(estimates, planes, self.spoils_patterns) if consistent else estimates

    @contextmanager
    def running(self) -> Iterator[None]:
        """Decoding runs within this: exact float32, no gradients, one error for a full device."""
        try:
            with torch.inference_mode(), exact_float32(self.device):
                yield
        except torch.OutOfMemoryError as error:
            raise TooLargeError from error

    def levels(
        self, planes: Sequence[Measurements], eight_bit: bool, consistent: bool
    ) -> np.ndarray:
        with self.running():
            estimates = self.estimate([self.prepare(plane) for plane in planes], consistent)
            channels = list(to_channels(*estimates))
            if eight_bit:
                channels = [channel.round_().clamp_(0, 255).byte() for channel in channels]
            levels = torch.stack(channels, 3)
        if levels.is_cuda:  # the download is quicker into pinned memory
            levels = torch.empty(levels.shape, dtype=levels.dtype, pin_memory=True).copy_(levels)
        return levels.cpu().numpy()


class Network(nn.Module, ABC):
    """The contract of a network with weights. `NetworkEstimator` makes a decoder of it."""

    sensing: nn.Module  # the layers of its operator, which --freeze-sensing freezes
    # Whether it is known to work with channels-last memory, the Muon optimiser and CUDA graphs.
    tuned = True
    spoils_patterns = True  # see `Estimator`
    cpu_tile = 512  # pixels: the side of the tiles that a CPU decodes fastest
    bytes_per_pixel = 2500  # of device memory while it decodes
    margin = 64  # pixels decoded around a tile, so that it comes out as in the whole image
    fast_margin: int | None = None  # the same at its early exit; None if it has no early exit
    passes: int | None = None  # how often it runs on a plane; None if it cannot be repeated
    batches = True  # whether it takes several tiles at once

    @property
    def operator(self) -> GridOperator:
        """The operator that it was trained for, on the network's device."""
        raise NotImplementedError

    def own(self, operator: Operator) -> Operator:
        """Returns the network's copy of a file's operator, which is on the device already."""
        return self.operator.first(operator.rows)

    @abstractmethod
    def reconstruct(
        self, planes: Sequence[Measurements], fast: bool, low_precision: bool
    ) -> Sequence[Tensor]:
        """Estimates each plane, as (n, H, W) in centred grey levels.

        `fast` asks for the early exit, and `low_precision` allows bfloat16.
        """

    def trial(self, measured: Measurements, known: Tensor, low_precision: bool) -> Tensor:
        """As `Estimator.trial`. Only a network that has `passes` can leave measurements out."""
        raise NotImplementedError

    def rehearse(self, rows: int, side: int) -> int:
        """Decodes one square plane on torch's `meta` device, so that its work can be counted.

        The plane has `rows` measurements in each cell. Returns its number of pixels.
        """
        operator = self.operator.first(rows)
        side -= side % operator.grid.block
        y = torch.empty(1, rows, *operator.grid.cells(side, side), device="meta")
        blank = Measurements.unrounded(operator, y, noise=y.new_ones(1, 1, 1, 1))
        self.reconstruct([blank], fast=False, low_precision=False)
        return side**2

    def tune_for_cpu(self) -> None:
        """Switches to forms of its layers that only decode, and only on a CPU."""

    def compilable(self) -> Iterable[nn.Module]:
        """Returns the parts that are worth `torch.compile` in training."""
        return []

    def export(self) -> Tensors:
        """Returns the tensors that a weights file stores."""
        return {name: tensor.detach().cpu().numpy() for name, tensor in self.state_dict().items()}


class NetworkEstimator(Estimator):
    """Decodes with a network, in tiles that suit the device."""

    def __init__(self, network: Network, options: RunOptions) -> None:
        super().__init__(options)
        margin = network.fast_margin if options.fast else network.margin
        if margin is None:
            raise ModelError("this network has no early exit, so it takes no --fast")
        if options.passes:
            if not network.passes:
                raise ModelError("only the general decoder takes --passes")
            network.passes = options.passes
        self.network = network.requires_grad_(False).eval().to(self.device)
        self.spoils_patterns = network.spoils_patterns
        self.tile = network.cpu_tile
        self.margin = margin
        self.batches = network.batches
        self.predicts = bool(network.passes)
        if self.device.type == "cpu":
            network.tune_for_cpu()
        if self.device.type == "cuda":
            self.mixes_files = self.batches
            free_bytes, _ = torch.cuda.mem_get_info(self.device)
            pixels = _GPU_MEMORY_SHARE * free_bytes / network.bytes_per_pixel
            self.tile = int(np.clip(pixels**0.5, _MIN_GPU_TILE, _MAX_GPU_TILE))

    def trial(self, measured: Measurements, known: Tensor) -> Tensor:
        if not self.predicts:
            return super().trial(measured, known)
        return self.network.trial(measured, known, self.low_precision)

    def prepare(self, plane: Measurements) -> Measurements:
        return super().prepare(replace(plane, operator=self.network.own(plane.operator)))

    def reconstruct(self, planes: Sequence[Measurements]) -> Sequence[Tensor]:
        return self.network.reconstruct(planes, self.fast, self.low_precision)
