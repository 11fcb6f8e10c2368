"""Decoding in colour: luma first, and then Cb and Cr, whose detail a small network takes from it.

Within a small area, chroma is often a linear function of luma. The network starts from the slope
of that line, as a guided filter does. The weights were trained with the constants here.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.estimator import Network
from ccs_cli.decoders.mrb.driver import EARLY_EXIT, MRBStack
from ccs_cli.decoders.mrb.layers import (
    Refinement,
    add_conv,
    bfloat16_if,
    embedding,
    to_depth,
    zeroed,
)
from ccs_cli.operators.arrays import rows_first, rows_last
from ccs_cli.operators.base import GridOperator, Operator
from ccs_cli.sensing.sensor import Measurements

_WIDTH = 48  # channels
_SQUARE = 4  # pixels: the network has one vector of features for each square of this side
_WINDOW = 5  # squares: the side of the area of local means
_INPUT_CHANNELS = 88  # as `_inputs` makes them
_FINE_LAYERS = 3  # refinements at the size of the squares
_VARIANCE_FLOOR = 4e-4  # of luma, with white as 1; a flatter area says nothing of the slope

# Gains that bring each input to about unit size.
_CHROMA_DETAIL_GAIN = 32
_LUMA_DETAIL_GAIN = 8
_LOST_DETAIL_GAIN = 12
_MEAN_GAIN = 4
_SLOPE_GAIN = 3
_CONTRAST_GAIN = 8
_BRIGHTNESS_GAIN = 2

_OUTPUT_GAIN = 0.1  # on the network's outputs, so that they too can be of unit size
_SLOPE_SHARE = 0.5  # how far the local slope is believed before the network corrects it
FLAT_TOLERANCE = 0.004  # grey levels: just above the rounding error of sensing in float32


def _local_mean(squares: Tensor) -> Tensor:
    return F.avg_pool2d(squares, _WINDOW, 1, _WINDOW // 2, count_include_pad=False)


def _inputs(initial: Tensor, luma: Tensor, coarse_luma: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the network's inputs, (n, 88, H/4, W/4), and the slope of Cb and Cr against luma.

    `initial` is the linear Cb and Cr, (n, 2, H, W), and `luma` is (n, 1, H, W). `coarse_luma`,
    (n, 2, H, W), is what would be left of luma if it were measured as each chroma plane was.
    """
    planes = initial, luma, coarse_luma
    small_chroma, small_luma, small_coarse = (F.avg_pool2d(x, _SQUARE) for x in planes)
    chroma_mean, coarse_mean = _local_mean(small_chroma), _local_mean(small_coarse)
    covariance = _local_mean(small_chroma * small_coarse) - chroma_mean * coarse_mean
    variance = _local_mean(small_coarse**2) - coarse_mean**2
    slope = covariance / (variance + _VARIANCE_FLOOR)

    means = torch.cat([chroma_mean, _local_mean(small_luma)], 1)
    pixels = to_depth(torch.cat([initial, luma], 1), _SQUARE)
    details = pixels - means.repeat_interleave(_SQUARE**2, 1)
    chroma_detail, luma_detail = details.split(2 * _SQUARE**2, 1)
    inputs = [
        _CHROMA_DETAIL_GAIN * chroma_detail,
        _LUMA_DETAIL_GAIN * luma_detail,
        _LOST_DETAIL_GAIN * to_depth(luma - coarse_luma, _SQUARE),
        _MEAN_GAIN * means,
        _SLOPE_GAIN * slope,
        _CONTRAST_GAIN * (small_coarse - coarse_mean),
        _BRIGHTNESS_GAIN * small_luma,
    ]
    return torch.cat(inputs, 1), slope


class Proposal(NamedTuple):
    """The chroma network's answer, before it is checked against the measurements."""

    initial: Tensor  # (n, 2, H, W): the linear Cb and Cr
    update: Tensor  # (n, 2, H, W): what the network would add to them
    known: Tensor  # for each measurement: whether it was taken and not rounded to zero
    of_luma: Tensor  # for each measurement: its value in the decoded luma

    def corrected(
        self, operator: Operator, weigh: Callable[[Tensor], Tensor], low_precision: bool
    ) -> Tensor:
        """Updates the planes. `weigh` says how much of each measurement's change to undo."""
        with bfloat16_if(low_precision, self.update):
            change = operator.sense(self.update.flatten(0, 1)).float()
            contradicted = operator.adjoint(weigh(change))
        return self.initial + self.update - contradicted.reshape(self.initial.shape)


class ChromaNetwork(nn.Module):
    """Proposes the detail that Cb and Cr lack. `inputs` numbers describe how they were measured."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.embed = embedding(inputs)
        self.head = nn.Conv2d(_INPUT_CHANNELS, _WIDTH, 1)
        self.fine = nn.ModuleList(Refinement(_WIDTH) for _ in range(_FINE_LAYERS))
        self.down = nn.Conv2d(_WIDTH, _WIDTH, 2, stride=2, bias=False)
        self.coarse = Refinement(_WIDTH)
        self.up = nn.ConvTranspose2d(_WIDTH, _WIDTH, 2, stride=2, bias=False)
        self.out = zeroed(nn.Conv2d(_WIDTH, 4 * _SQUARE**2, 1, bias=False))

    def propose(
        self,
        measured: Measurements,
        luma: Tensor,
        error: Tensor,
        condition: Tensor,
        low_precision: bool,
    ) -> Proposal:
        """Runs the network. `measured` holds Cb and Cr of each image in turn.

        `luma` is the decoded luma, (n, 1, H, W), and `error` the RMS error to expect in chroma.
        """
        operator = measured.operator
        shape = len(luma), 2, *luma.shape[2:]
        initial = operator.adjoint(measured.values).reshape(shape)
        # A measurement rounded to zero says little, so the luma may fill it in too.
        known = measured.taken & ~measured.rounded_to_zero
        known[:, 0] = True
        of_luma = operator.sense(luma[:, 0]).repeat_interleave(2, 0)
        coarse_luma = operator.adjoint(known * of_luma).reshape(shape)
        inputs, slope = _inputs(initial / 255, luma / 255, coarse_luma / 255)
        with bfloat16_if(low_precision, luma):
            # A small U-Net: one layer at the squares' size, one at half of that, and then the rest.
            features = self.head(inputs.contiguous(memory_format=torch.channels_last))
            features = self.fine[0](features, condition)
            features = add_conv(features, self.up, self.coarse(self.down(features), condition))
            for layer in self.fine[1:]:
                features = layer(features, condition)
            detail, more_slope = F.pixel_shuffle(self.out(features), _SQUARE).float().chunk(2, 1)
        slope = F.interpolate(slope, scale_factor=_SQUARE, mode="bilinear")
        slope = _OUTPUT_GAIN * more_slope + _SLOPE_SHARE * slope
        update = _OUTPUT_GAIN * error * detail + slope * (luma - coarse_luma)
        return Proposal(initial, update, known, of_luma)


def _busy_cells(y: Tensor) -> Tensor:
    """(n, 1, h, w): 0 where a cell and its eight neighbours measure as one flat level, else 1."""

    def most_around(x: Tensor) -> Tensor:
        return F.max_pool2d(x, 3, 1, 1)

    brightness = y[:, :1]
    brightest, darkest = most_around(brightness), -most_around(-brightness)
    change = torch.maximum(brightest - brightness, brightness - darkest)
    if y.shape[1] > 1:
        change = torch.maximum(change, most_around(y[:, 1:].abs().amax(1, keepdim=True)))
    return (change > FLAT_TOLERANCE).float()


def _keeping_flat_areas(measured: Measurements, decode: Callable[[], Tensor]) -> Tensor:
    """Returns what `decode` gives, (n, 1, H, W), but the linear image where the scene is flat."""
    busy = _busy_cells(measured.values)
    # On a GPU, looking at `busy` would mean waiting for it, so both images are always made.
    if busy.is_cpu and busy.all():
        return decode()
    initial = measured.operator.adjoint(measured.values)[:, None]
    if busy.is_cpu and not busy.any():
        return initial
    return torch.lerp(initial, decode(), F.interpolate(busy, initial.shape[2:], mode="bilinear"))


def _with_rows(measured: Measurements, operator: GridOperator) -> Measurements:
    """Restates measurements for an operator with more rows, which count as not taken."""
    rows = measured.values.shape[1]
    if rows == operator.rows:
        return measured
    padding = 0, 0, 0, 0, 0, operator.rows - rows  # F.pad lists the last axis first
    taken = F.pad(measured.taken.expand(-1, rows, -1, -1), padding)
    return replace(measured, operator=operator, values=F.pad(measured.values, padding), taken=taken)


def _interleaved(cb: Measurements, cr: Measurements) -> Measurements:
    """Makes one batch, with Cb and Cr of each image in turn."""
    arrays = {}
    for name, of_cb in cb.arrays.items():
        pair = [rows_last(x) for x in torch.broadcast_tensors(of_cb, cr.arrays[name])]
        arrays[name] = rows_first(torch.stack(pair, 1).flatten(0, 1))
    return cb.with_arrays(arrays)


class ColourNetwork(Network):
    """A stack of MRBs for luma, and a chroma network."""

    decoder: MRBStack
    chroma: ChromaNetwork
    cpu_tile = 1088
    bytes_per_pixel = 400
    min_rows = 1  # the fewest rows that its decoders take

    def _with_equal_rows(self, planes: Sequence[Measurements]) -> list[Measurements]:
        """Gives all planes the same number of rows."""
        rows = max(self.min_rows, *(plane.values.shape[1] for plane in planes))
        operator = self.operator.first(rows)
        return [_with_rows(plane, operator) for plane in planes]

    def decode_luma(
        self, measured: Measurements, exits: Sequence[int], low_precision: bool
    ) -> list[Tensor]:
        """Returns the initial image, then the estimate after each number of blocks in `exits`."""
        return self.decoder(measured, exits, low_precision)

    def reconstruct(
        self, planes: Sequence[Measurements], fast: bool, low_precision: bool
    ) -> Sequence[Tensor]:
        (grey,) = self._with_equal_rows(planes[:1])
        blocks = len(self.decoder.blocks)
        exits = [min(blocks, EARLY_EXIT) if fast else blocks]
        luma = _keeping_flat_areas(grey, lambda: self.decode_luma(grey, exits, low_precision)[-1])
        if len(planes) == 1:
            return [luma[:, 0]]
        colour = _interleaved(*self._with_equal_rows(planes[1:]))

        def decode_chroma() -> Tensor:
            return self.chroma(colour, luma, low_precision).flatten(0, 1)[:, None]

        chroma = _keeping_flat_areas(colour, decode_chroma)
        return [luma[:, 0], chroma[0::2, 0], chroma[1::2, 0]]

    def compilable(self) -> Iterable[nn.Module]:
        return self.decoder.blocks
