"""Decoding in colour: the luma first, then Cb and Cr by a small network that borrows their detail from it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.estimator import Network
from ccs_cli.decoders.mrb.driver import EARLY_EXIT, MRBStack
from ccs_cli.decoders.mrb.layers import Refinement, add_conv, bfloat16_if, embedding, to_depth, zeroed
from ccs_cli.operators.arrays import rows_first, rows_last
from ccs_cli.operators.base import GridOperator, Operator
from ccs_cli.sensing.sensor import Measurements

_WIDTH = 48
_CELL = 4  # the network works on 4x4 cells
_WINDOW = 5  # cells, for local means
_HINTS = 88  # channels
_FINE_LAYERS = 3
_LEAST_VARIANCE = 4e-4  # of luma; a flatter patch says nothing of the slope
# Gains that bring each hint to about unit size.
_CHROMA_DETAIL, _LUMA_DETAIL, _UNSEEN_DETAIL, _MEAN, _SLOPE, _SEEN_CONTRAST, _BRIGHTNESS = 32, 8, 12, 4, 3, 8, 2
_OUTPUT_GAIN = 0.1
_SLOPE_SHARE = 0.5  # how far the local slope is believed before the network corrects it
_FLAT_TOLERANCE = 0.004  # grey levels; above the rounding noise of float32 sensing


def _local_mean(cells: Tensor) -> Tensor:
    return F.avg_pool2d(cells, _WINDOW, 1, _WINDOW // 2, count_include_pad=False)


def _hints(initial: Tensor, luma: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Network inputs per cell, (n, 88, H/4, W/4), and the local slope of chroma against luma, (n, 2, H/4, W/4).

    `initial` is the linear Cb and Cr, (n, 2, H, W). `luma` is (n, 1, H, W), and `seen` is what the measurements of
    each chroma plane would show of it, (n, 2, H, W).
    """
    chroma_cells, luma_cells, seen_cells = (F.avg_pool2d(x, _CELL) for x in (initial, luma, seen))
    chroma_mean, seen_mean = _local_mean(chroma_cells), _local_mean(seen_cells)
    covariance = _local_mean(chroma_cells * seen_cells) - chroma_mean * seen_mean
    variance = _local_mean(seen_cells**2) - seen_mean**2
    slope = covariance / (variance + _LEAST_VARIANCE)

    means = torch.cat([chroma_mean, _local_mean(luma_cells)], 1)
    details = to_depth(torch.cat([initial, luma], 1), _CELL) - means.repeat_interleave(_CELL**2, 1)
    chroma_detail, luma_detail = details.split(2 * _CELL**2, 1)
    hints = [
        _CHROMA_DETAIL * chroma_detail,
        _LUMA_DETAIL * luma_detail,
        _UNSEEN_DETAIL * to_depth(luma - seen, _CELL),
        _MEAN * means,
        _SLOPE * slope,
        _SEEN_CONTRAST * (seen_cells - seen_mean),
        _BRIGHTNESS * luma_cells,
    ]
    return torch.cat(hints, 1), slope


class Proposal(NamedTuple):
    """The linear Cb and Cr and what to add to them, each (n, 2, H, W); and two arrays like their measurements."""

    initial: Tensor
    update: Tensor
    known: Tensor  # whether a measurement is telling
    of_luma: Tensor  # what it would be in the luma

    def corrected(self, operator: Operator, weigh: Callable[[Tensor], Tensor], low_precision: bool) -> Tensor:
        """The planes with their update, less as much as the measurements contradict of it."""
        with bfloat16_if(low_precision, self.update):
            contradicted = operator.adjoint(weigh(operator.sense(self.update.flatten(0, 1)).float()))
        return self.initial + self.update - contradicted.reshape(self.initial.shape)


class ChromaNetwork(nn.Module):
    """Proposes the detail that Cb and Cr lack. `levels` numbers describe how they were measured."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.embed = embedding(levels)
        self.head = nn.Conv2d(_HINTS, _WIDTH, 1)
        self.fine = nn.ModuleList(Refinement(_WIDTH) for _ in range(_FINE_LAYERS))
        self.down = nn.Conv2d(_WIDTH, _WIDTH, 2, stride=2, bias=False)
        self.coarse = Refinement(_WIDTH)
        self.up = nn.ConvTranspose2d(_WIDTH, _WIDTH, 2, stride=2, bias=False)
        self.out = zeroed(nn.Conv2d(_WIDTH, 4 * _CELL**2, 1, bias=False))

    def propose(
        self, measured: Measurements, luma: Tensor, error: Tensor, condition: Tensor, low_precision: bool
    ) -> Proposal:
        """`measured` holds Cb and Cr of each image in turn. `luma` is (n, 1, H, W), and `error` is that to expect."""
        operator, planes = measured.operator, (len(luma), 2, *luma.shape[2:])
        initial = operator.adjoint(measured.values).reshape(planes)
        # A measurement rounded to zero says little, so the luma may fill it in too.
        known = measured.taken & ~measured.rounded_to_zero
        known[:, 0] = True
        of_luma = operator.sense(luma[:, 0]).repeat_interleave(2, 0)
        seen = operator.adjoint(known * of_luma).reshape(planes)
        hints, slope = _hints(initial / 255, luma / 255, seen / 255)
        with bfloat16_if(low_precision, luma):
            features = self.fine[0](self.head(hints.contiguous(memory_format=torch.channels_last)), condition)
            features = add_conv(features, self.up, self.coarse(self.down(features), condition))
            for layer in self.fine[1:]:
                features = layer(features, condition)
            detail, gain = F.pixel_shuffle(self.out(features), _CELL).float().chunk(2, 1)
        gain = _OUTPUT_GAIN * gain + _SLOPE_SHARE * F.interpolate(slope, scale_factor=_CELL, mode="bilinear")
        return Proposal(initial, _OUTPUT_GAIN * error * detail + gain * (luma - seen), known, of_luma)


def _busy_cells(y: Tensor) -> Tensor:
    """(n, 1, h, w): 0 for a cell that, with its eight neighbours, measures nothing but one brightness; else 1."""

    def most_around(x: Tensor) -> Tensor:
        return F.max_pool2d(x, 3, 1, 1)

    brightness = y[:, :1]
    change = torch.maximum(most_around(brightness) - brightness, brightness + most_around(-brightness))
    if y.shape[1] > 1:
        change = torch.maximum(change, most_around(y[:, 1:].abs().amax(1, keepdim=True)))
    return (change > _FLAT_TOLERANCE).float()


def _spare_flat(measured: Measurements, decode: Callable[[], Tensor]) -> Tensor:
    """The decoded planes, (n, 1, H, W). Where they measure exactly flat, the linear image is right already."""
    busy = _busy_cells(measured.values)
    # Only on a CPU is it cheap to look, and so to skip the half that is not needed.
    if busy.is_cpu and busy.all():
        return decode()
    initial = measured.operator.adjoint(measured.values)[:, None]
    if busy.is_cpu and not busy.any():
        return initial
    return torch.lerp(initial, decode(), F.interpolate(busy, initial.shape[2:], mode="bilinear"))


def _with_rows(measured: Measurements, operator: GridOperator) -> Measurements:
    """As measurements of an operator with more rows, which were not taken."""
    rows = measured.values.shape[1]
    if rows == operator.rows:
        return measured
    padding = 0, 0, 0, 0, 0, operator.rows - rows
    values, taken = (F.pad(x, padding) for x in (measured.values, measured.taken.expand(-1, rows, -1, -1)))
    return replace(measured, operator=operator, values=values, taken=taken)


def _in_turn(cb: Measurements, cr: Measurements) -> Measurements:
    """One batch, with Cb and Cr of each image in turn."""
    pairs = {name: torch.broadcast_tensors(array, cr.arrays[name]) for name, array in cb.arrays.items()}
    stacked = {name: torch.stack([rows_last(x) for x in pair], 1) for name, pair in pairs.items()}
    return cb.with_arrays({name: rows_first(array.flatten(0, 1)) for name, array in stacked.items()})


class ColourNetwork(Network):
    """An MRB stack for luma, and a chroma network."""

    decoder: MRBStack
    chroma: ChromaNetwork
    cpu_tile, bytes_per_pixel = 1088, 400
    least_rows = 1  # that its decoders take

    def _alike(self, planes: Sequence[Measurements]) -> list[Measurements]:
        operator = self.operator.first(max(self.least_rows, *(plane.values.shape[1] for plane in planes)))
        return [_with_rows(plane, operator) for plane in planes]

    def decode_luma(self, measured: Measurements, exits: Sequence[int], low_precision: bool) -> list[Tensor]:
        """The initial image, then the estimate after each number of blocks in `exits`."""
        return self.decoder(measured, exits, low_precision)

    def reconstruct(self, planes: Sequence[Measurements], fast: bool, low_precision: bool) -> Sequence[Tensor]:
        (grey,) = self._alike(planes[:1])
        blocks = len(self.decoder.blocks[: EARLY_EXIT if fast else None])
        luma = _spare_flat(grey, lambda: self.decode_luma(grey, [blocks], low_precision)[-1])
        if len(planes) == 1:
            return [luma[:, 0]]
        colour = _in_turn(*self._alike(planes[1:]))
        chroma = _spare_flat(colour, lambda: self.chroma(colour, luma, low_precision).flatten(0, 1)[:, None])
        return [luma[:, 0], chroma[0::2, 0], chroma[1::2, 0]]

    def compilable(self) -> Iterable[nn.Module]:
        return self.decoder.blocks
