"""Our Measurements Reuse Block (MRB), and the stack of MRBs that all our decoders are built on.

The paper's MRB (zoo/mrccsnet.py) looks at the measurements y. Ours looks at the residual y - Φx̂,
and each block updates the estimate x̂. Features live at 1/2, 1/4 and 1/8 of the plane's size.

Layers' names are keys in weights files, so they cannot change. The weights were trained with the
constants here.
"""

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

EARLY_EXIT = 2  # the number of blocks after which --fast stops
_EDGE_GAIN = 48  # brings the edges of a plane that spans -0.5 to 0.5 to about unit size
_RESIDUAL_GAIN = 4  # the same for a back-projected residual, in units of the expected error
_CROSS_SCALE_GAIN = 0.5  # on features that pass from one scale to the next
_DETAIL_GAIN = 0.5  # on the detail that a block adds, in units of the expected error
# A cell's error, relative to the typical one, is mapped to (error + floor) / divisor.
_ERROR_FLOOR = 0.3  # keeps it above 0 in flat cells
_ERROR_DIVISOR = 1.2  # keeps it near 1 in usual ones

Features = tuple[Tensor, Tensor, Tensor]  # the first three fields of a `State`


class State(NamedTuple):
    """What one MRB hands to the next. MRBs avoid `_replace`, which torch 2.11 cannot compile."""

    at2: Tensor  # features at 1/2 of the plane's size
    at4: Tensor  # at 1/4
    at8: Tensor  # at 1/8
    correction: Tensor  # (n, 1, H, W): the estimate so far, less the initial reconstruction
    residual: Tensor  # y - Φx̂
    memory: Tensor  # a running sum of earlier residuals, for blocks that keep one


class Conditioning(NamedTuple):
    """What all MRBs are told."""

    operator: Operator  # links updates of the estimate with the residual
    condition: Tensor  # (n, CONDITION): an embedding of how the planes were measured
    scale: Tensor  # grey levels: the error to expect in the plane, or in each of its pixels
    hints: tuple[Tensor, ...] = ()  # what else the blocks of one decoder need to know
    mask: Tensor | float = 1.0  # 0 for measurements that have no residual


class Fusion(Refinement):
    """One scale of an MRB. `absorb` adds features of the residual, and a call refines the sum."""

    def __init__(self, inputs: int, width: int, attention: bool) -> None:
        super().__init__(width)
        self.inject = nn.Conv2d(inputs, width, 1, bias=False)
        self.attend = zeroed(nn.Conv2d(width, width, 1, bias=False)) if attention else None

    def absorb(self, features: Tensor, measured: Tensor) -> Tensor:
        """Adds `measured` to the features. With attention, they gate it by a factor of 0 to 2."""
        if self.attend is None:
            return add_conv(features, self.inject, measured)
        return features + self.inject(measured) * 2 * torch.sigmoid(self.attend(features))


class ReuseBlock(nn.Module):
    """An MRB: takes in the residual at each scale on the way down, and refines on the way up.

    `residual_weights` is a module that decides how much each measurement's residual counts.
    """

    def __init__(self, config: ModelConfig, residual_weights: nn.Module) -> None:
        super().__init__()
        width2, width4, width8 = config.widths
        self.doubt = residual_weights  # `doubt` is its key in weights files
        # At 1/k of its size, a plane is k² channels. The finest scale takes two planes.
        self.at2 = Fusion(2 * 2**2, width2, config.attention)
        self.at4 = Fusion(4**2, width4, config.attention)
        self.at8 = Fusion(8**2, width8, config.attention)
        self.down4 = nn.Conv2d(width2, width4, 2, stride=2, bias=False)
        self.down8 = nn.Conv2d(width4, width8, 2, stride=2, bias=False)
        self.up4 = nn.ConvTranspose2d(width8, width4, 2, stride=2, bias=False)
        self.up2 = nn.ConvTranspose2d(width4, width2, 2, stride=2, bias=False)
        # It gives two planes: new detail, and each pixel's correction to the step size.
        self.out = zeroed(nn.Conv2d(width2, 2 * 2**2, 1, bias=False))
        self.trust = zeroed(nn.Linear(CONDITION, 1))  # gives the logit of the step size

    def weigh(self, state: State, conditioning: Conditioning) -> tuple[Tensor, Tensor]:
        """Returns the weighted residual, and the next memory."""
        return self.doubt(state.residual, conditioning), state.memory

    def propose(
        self, state: State, back_projection: Tensor, conditioning: Conditioning
    ) -> tuple[Features, Tensor]:
        """Returns the next features, and the update of the estimate."""
        at2, at4, at8, correction, _, _ = state
        condition, scale = conditioning.condition, conditioning.scale
        measured = (back_projection * (_RESIDUAL_GAIN / scale)).to(at2.dtype)
        so_far = (correction / scale).to(at2.dtype)
        at2 = self.at2.absorb(at2, to_depth(torch.cat([measured, so_far], 1), 2))
        at4 = add_conv(at4, self.down4, at2, _CROSS_SCALE_GAIN)
        at4 = self.at4.absorb(at4, to_depth(measured, 4))
        at8 = add_conv(at8, self.down8, at4, _CROSS_SCALE_GAIN)
        at8 = self.at8.absorb(at8, to_depth(measured, 8))

        at8 = self.at8(at8, condition)
        at4 = self.at4(add_conv(at4, self.up4, at8, _CROSS_SCALE_GAIN), condition)
        at2 = self.at2(add_conv(at2, self.up2, at4, _CROSS_SCALE_GAIN), condition)

        # The update is a gradient step, whose size is from 0 to 2 in each pixel, plus new detail.
        detail, local_logit = to_pixels(self.out(at2)).float().chunk(2, 1)
        step_size = 2 * torch.sigmoid(self.trust(condition)[:, :, None, None].float() + local_logit)
        update = step_size * back_projection + _DETAIL_GAIN * scale * detail
        return (at2, at4, at8), update

    def forward(self, state: State, conditioning: Conditioning) -> State:
        operator = conditioning.operator
        weighted, memory = self.weigh(state, conditioning)
        back_projection = operator.adjoint(weighted)[:, None]
        state = State(state.at2, state.at4, state.at8, state.correction, state.residual, memory)
        features, update = self.propose(state, back_projection, conditioning)
        # Updating the residual from the small update, not from the image, keeps bfloat16 accurate.
        residual = state.residual - conditioning.mask * operator.sense(update[:, 0])
        return State(*features, state.correction + update, residual, memory)


def _head_input(initial: Tensor) -> Tensor:
    """A plane from -0.5 to 0.5 and its edges, as 8 channels of about unit size at 1/2 its size."""
    blurred = F.avg_pool2d(F.pad(initial, (1,) * 4, mode="replicate"), 3, 1)
    return to_depth(torch.cat([2 * initial, _EDGE_GAIN * (initial - blurred)], 1), 2)


class ErrorMap(NamedTuple):
    """The error to expect in each place, relative to the typical error of the plane."""

    by_row: Tensor  # (n, 256, h, w): in each of the lattice's coefficients
    by_pixel: Tensor  # (n, 1, H, W)

    @classmethod
    def of(cls, by_row: Tensor) -> "ErrorMap":
        """Completes the map from the errors of the coefficients."""
        by_cell = (by_row.square().mean(1, keepdim=True).sqrt() + _ERROR_FLOOR) / _ERROR_DIVISOR
        return cls(by_row, F.interpolate(by_cell, scale_factor=CELL, mode="bilinear"))


class MRBStack(nn.Module):
    """MRBs that refine an initial reconstruction, (n, 1, H, W), in centred grey levels.

    `inputs` numbers describe how a plane was measured, and `embed` makes the condition of them.
    `residual_weights` makes one such module for each block. With `reads_errors`, the first
    features also hold an `ErrorMap`.
    """

    def __init__(
        self,
        config: ModelConfig,
        inputs: int,
        residual_weights: Callable[[], nn.Module],
        reads_errors: bool = False,
    ) -> None:
        super().__init__()
        self.widths = widths = config.widths
        self.embed = embedding(inputs)
        self.head = nn.Conv2d(2 * 2**2, widths[0], 3, padding=1)  # reads `_head_input`
        if reads_errors:  # these read ErrorMap.by_row and ErrorMap.by_pixel
            self.unsure_of_rows = zeroed(nn.Conv2d(CELL**2, 4 * widths[2], 1, bias=False))
            self.unsure_here = zeroed(nn.Conv2d(1, widths[0], 1, bias=False))
        blocks = [self.block(config, residual_weights(), index) for index in range(config.blocks)]
        self.blocks = nn.ModuleList(blocks)
        self.add_last_step(config, residual_weights)

    def block(self, config: ModelConfig, residual_weights: nn.Module, index: int) -> ReuseBlock:
        """Makes the MRB of that number."""
        return ReuseBlock(config, residual_weights)

    def add_last_step(self, config: ModelConfig, residual_weights: Callable[[], nn.Module]) -> None:
        """Makes the layers of `finish`: a step size for each exit, and residual weights."""
        self.trust = zeroed(nn.Linear(CONDITION, config.blocks))
        self.doubt = residual_weights()

    def first_state(
        self, initial: Tensor, residual: Tensor, errors: ErrorMap | None, memory: Tensor
    ) -> State:
        """Makes the input of the first block."""
        at2 = self.head(_head_input(initial / 255))
        count, _, height, width = at2.shape
        at4 = rows_first(at2.new_zeros(count, height // 2, width // 2, self.widths[1]))
        at8 = rows_first(at2.new_zeros(count, height // 4, width // 4, self.widths[2]))
        if errors:
            by_pixel = F.avg_pool2d(errors.by_pixel, 2).log()
            # A 1×1 convolution of one channel is a product, which this adds in the same step.
            at2 = at2.addcmul(self.unsure_here.weight.transpose(0, 1).to(at2), by_pixel.to(at2))
            at8 = F.pixel_shuffle(self.unsure_of_rows(torch.log1p(errors.by_row)), 2)
            at8 = at8.contiguous(memory_format=torch.channels_last)
        state = State(at2, at4, at8, torch.zeros_like(initial), residual, memory)
        # If the first block's inputs need gradients, as later ones do, torch compiles one block.
        is_training = at2.requires_grad
        return State(*(x if x.requires_grad else x.requires_grad_(is_training) for x in state))

    def finish(self, state: State, conditioning: Conditioning, blocks: int) -> Tensor:
        """Returns the correction after that many blocks, with a last gradient step."""
        with in_float32(state.correction):
            step_sizes = 2 * torch.sigmoid(self.trust(conditioning.condition))
        weighted = self.doubt(state.residual, conditioning)
        back_projection = conditioning.operator.adjoint(weighted)[:, None]
        return state.correction + step_sizes[:, blocks - 1, None, None, None] * back_projection

    def states(
        self, state: State, conditioning: Conditioning, exits: Sequence[int]
    ) -> Iterator[tuple[int, State]]:
        """Runs the blocks. After each number of them in `exits`, yields that and the state."""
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
        """Returns the initial image, then the estimate after each number of blocks in `exits`."""
        no_memory = residual.new_empty(0)
        with bfloat16_if(low_precision, initial):
            # The first state gets no name here, so that its features are freed after one block.
            states = self.states(
                self.first_state(initial, residual, errors, no_memory), conditioning, exits
            )
            corrections = (self.finish(state, conditioning, blocks) for blocks, state in states)
            return [initial, *(initial + correction for correction in corrections)]
