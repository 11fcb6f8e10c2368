"""The Measurements Reuse Block, which is fed with what is still unexplained, y - Φx; and the loop over such blocks."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.mrb.layers import (
    CONDITION,
    Refinement,
    add_conv,
    bfloat16_if,
    embedding,
    in_float32,
    to_depth,
    to_pixels,
    zeroed,
)
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.operators.arrays import rows_first
from ccs_cli.operators.base import Operator
from ccs_cli.operators.lattice import CELL

EARLY_EXIT = 2  # blocks
_ROWS = 256  # of an error map
_EDGE_GAIN, _RESIDUAL_GAIN = 48, 4  # they bring inputs to about unit size
_FLAT_ERROR, _USUAL_ERROR = 0.3, 1.2  # keep the local error, relative to the typical one, above 0 and near 1


class State(NamedTuple):
    """What one MRB hands to the next: features at three scales, the image so far less the initial one, y - Φx."""

    at2: Tensor
    at4: Tensor
    at8: Tensor
    correction: Tensor
    residual: Tensor
    memory: Tensor  # a running sum of earlier residuals, for blocks that keep one


class Conditioning(NamedTuple):
    """What all MRBs are told."""

    operator: Operator  # between updates of the image and the residual
    condition: Tensor  # (n, CONDITION): how the planes were measured
    scale: Tensor  # the error to expect in the image
    hints: tuple[Tensor, ...] = ()  # whatever the residual weights need to know of each measurement
    mask: Tensor | float = 1.0  # 0 for measurements that have no residual


class Fusion(Refinement):
    """One scale of an MRB: takes in measurement features, then refines them."""

    def __init__(self, inputs: int, width: int, attention: bool) -> None:
        super().__init__(width)
        self.inject = nn.Conv2d(inputs, width, 1, bias=False)
        self.attend = zeroed(nn.Conv2d(width, width, 1, bias=False)) if attention else None

    def take(self, features: Tensor, measured: Tensor) -> Tensor:
        if self.attend is None:
            return add_conv(features, self.inject, measured)
        return features + self.inject(measured) * 2 * torch.sigmoid(self.attend(features))


class ReuseBlock(nn.Module):
    """MRB: compacts the features to 1/8 scale and fuses the unexplained measurements at every scale."""

    def __init__(self, config: ModelConfig, residual_weights: nn.Module) -> None:
        super().__init__()
        width2, width4, width8 = config.widths
        self.doubt = residual_weights  # weights files know it by this name
        self.at2 = Fusion(8, width2, config.attention)
        self.at4 = Fusion(16, width4, config.attention)
        self.at8 = Fusion(64, width8, config.attention)
        self.down4 = nn.Conv2d(width2, width4, 2, stride=2, bias=False)
        self.down8 = nn.Conv2d(width4, width8, 2, stride=2, bias=False)
        self.up4 = nn.ConvTranspose2d(width8, width4, 2, stride=2, bias=False)
        self.up2 = nn.ConvTranspose2d(width4, width2, 2, stride=2, bias=False)
        self.out = zeroed(nn.Conv2d(width2, 8, 1, bias=False))
        self.trust = zeroed(nn.Linear(CONDITION, 1))

    def weigh(self, state: State, conditioning: Conditioning) -> tuple[Tensor, Tensor]:
        """The residual as far as it is trusted, and the next memory."""
        return self.doubt(state.residual, conditioning), state.memory

    def forward(self, state: State, conditioning: Conditioning) -> State:
        at2, at4, at8, correction, residual, _ = state
        weighted, memory = self.weigh(state, conditioning)
        operator, condition, scale, _, mask = conditioning
        unexplained = operator.adjoint(weighted)[:, None]
        measured = (unexplained * (_RESIDUAL_GAIN / scale)).to(at2.dtype)
        at2 = self.at2.take(at2, to_depth(torch.cat([measured, (correction / scale).to(at2.dtype)], 1), 2))
        at4 = self.at4.take(add_conv(at4, self.down4, at2, 0.5), to_depth(measured, 4))
        at8 = self.at8.take(add_conv(at8, self.down8, at4, 0.5), to_depth(measured, 8))
        at8 = self.at8(at8, condition)
        at4 = self.at4(add_conv(at4, self.up4, at8, 0.5), condition)
        at2 = self.at2(add_conv(at2, self.up2, at4, 0.5), condition)
        detail, local_trust = to_pixels(self.out(at2)).float().chunk(2, 1)
        trust = 2 * torch.sigmoid(self.trust(condition)[:, :, None, None].float() + local_trust)
        update = trust * unexplained + 0.5 * scale * detail
        # Updating the residual from the small update, not from the image, keeps bfloat16 accurate.
        return State(at2, at4, at8, correction + update, residual - mask * operator.sense(update[:, 0]), memory)


def _head_input(initial: Tensor) -> Tensor:
    edges = initial - F.avg_pool2d(F.pad(initial, (1,) * 4, mode="replicate"), 3, 1)
    return to_depth(torch.cat([2 * initial, _EDGE_GAIN * edges], 1), 2)


class ErrorMap(NamedTuple):
    """The error to expect, relative to the typical one."""

    by_row: Tensor  # (n, 256, h, w)
    by_pixel: Tensor  # (n, 1, H, W)

    @classmethod
    def of(cls, by_row: Tensor) -> "ErrorMap":
        by_cell = (by_row.square().mean(1, keepdim=True).sqrt() + _FLAT_ERROR) / _USUAL_ERROR
        return cls(by_row, F.interpolate(by_cell, scale_factor=CELL, mode="bilinear"))


class MRBStack(nn.Module):
    """Planes are (n, 1, H, W), in centred grey levels. `levels` numbers describe how they were measured."""

    block = ReuseBlock

    def __init__(
        self, config: ModelConfig, levels: int, residual_weights: Callable[[], nn.Module], reads_errors: bool = False
    ) -> None:
        super().__init__()
        self.widths = widths = config.widths
        self.embed = embedding(levels)
        self.head = nn.Conv2d(8, widths[0], 3, padding=1)
        if reads_errors:
            self.unsure_of_rows = zeroed(nn.Conv2d(_ROWS, 4 * widths[2], 1, bias=False))
            self.unsure_here = zeroed(nn.Conv2d(1, widths[0], 1, bias=False))
        self.blocks = nn.ModuleList(self.block(config, residual_weights()) for _ in range(config.blocks))
        self.add_last_step(config, residual_weights)

    def add_last_step(self, config: ModelConfig, residual_weights: Callable[[], nn.Module]) -> None:
        """The parameters of `finish`."""
        self.trust = zeroed(nn.Linear(CONDITION, config.blocks))
        self.doubt = residual_weights()

    def first_state(self, initial: Tensor, residual: Tensor, errors: ErrorMap | None, memory: Tensor) -> State:
        at2 = self.head(_head_input(initial / 255))
        count, _, height, width = at2.shape
        at4, at8 = (rows_first(at2.new_zeros(count, height >> i, width >> i, self.widths[i])) for i in (1, 2))
        if errors:
            by_pixel = F.avg_pool2d(errors.by_pixel, 2).log()
            at2 = at2.addcmul(self.unsure_here.weight.transpose(0, 1).to(at2), by_pixel.to(at2))
            at8 = F.pixel_shuffle(self.unsure_of_rows(torch.log1p(errors.by_row)), 2)
            at8 = at8.contiguous(memory_format=torch.channels_last)
        state = State(at2, at4, at8, torch.zeros_like(initial), residual, memory)
        # With gradients required from the start, one compiled block serves every position.
        return State(*(x if x.requires_grad else x.requires_grad_(at2.requires_grad) for x in state))

    def finish(self, state: State, conditioning: Conditioning, blocks: int) -> Tensor:
        """What to add to the initial image after that many blocks: their correction, and what it leaves unexplained."""
        with in_float32(state.correction):
            trust = 2 * torch.sigmoid(self.trust(conditioning.condition))[:, blocks - 1, None, None, None]
        unexplained = conditioning.operator.adjoint(self.doubt(state.residual, conditioning))[:, None]
        return state.correction + trust * unexplained

    def states(self, state: State, conditioning: Conditioning, exits: Sequence[int]) -> Iterator[tuple[int, State]]:
        """The loop over the blocks. Yields their number and their state at each exit."""
        for blocks, block in enumerate(self.blocks[: max(exits)], 1):
            state = block(state, conditioning)
            if blocks in exits:
                yield blocks, state

    def refine(
        self,
        initial: Tensor,
        residual: Tensor,
        conditioning: Conditioning,
        exits: Sequence[int],
        low_precision: bool,
        errors: ErrorMap | None = None,
    ) -> list[Tensor]:
        """The initial image, then the estimate after each number of blocks in `exits`."""
        with bfloat16_if(low_precision, initial):
            states = self.states(
                self.first_state(initial, residual, errors, residual.new_empty(0)), conditioning, exits
            )
            return [initial, *(initial + self.finish(state, conditioning, blocks) for blocks, state in states)]
