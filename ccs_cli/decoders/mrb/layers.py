"""The layers that our decoders share, and their fast forms for decoding on x86 CPUs.

There a convolution runs in 8-bit integers, or is fused with the sum or the activation that follows
it. torch has no public way to call those kernels of oneDNN, so each is used only if a test call
gives the right answer.
"""

import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.operators.arrays import kernel_works, times

CONDITION = 64  # the length of the vector that tells a decoder how its planes were measured
Layer = TypeVar("Layer", bound=nn.Module)

_MAX_INT8_WEIGHT = 63  # AVX2 adds pairs of products in 16 bits, which larger weights could overflow
_MAX_UINT8 = 255
_MIN_RANGE = 1e-12  # keeps the scale of an array of zeros above 0
_GEOMETRY_3X3 = [1, 1], [1, 1], [1, 1], 1  # stride, padding, dilation and groups, for oneDNN
_FLOAT_OUTPUT = 1.0, 0, torch.float32  # the scale, zero point and type of a result, likewise
_TEST_CHANNELS = 16  # of the small layer on which the fast kernels are tested
_TEST_TOLERANCE = 0.03  # relative error: rounding to 8 bits stays below it, a wrong kernel not


def _quantised(x: Tensor) -> tuple[Tensor, float, int]:
    """Rounds a channels-last batch to bytes. Returns those, their scale and their zero point."""
    flat = x.permute(0, 2, 3, 1)
    low, high = map(float, torch.aminmax(flat))
    low, high = min(low, 0), max(high, _MIN_RANGE)
    scale = (high - low) / _MAX_UINT8
    zero_point = round(-low / scale)
    storage = torch.quantize_per_tensor(flat, scale, zero_point, torch.quint8).untyped_storage()
    as_bytes = torch.empty(0, dtype=torch.uint8).set_(storage)  # a view, where int_repr copies
    return as_bytes.view(flat.shape).permute(0, 3, 1, 2), scale, zero_point


class EightBitConv:
    """A 3×3 convolution with no bias, in 8-bit integers, for one image at a time.

    Each input is rounded within its own range, so no calibration is needed.
    """

    def __init__(self, layer: nn.Conv2d) -> None:
        self.scales = layer.weight.abs().amax((1, 2, 3)).clamp(min=_MIN_RANGE) / _MAX_INT8_WEIGHT
        self.zero_points = torch.zeros(len(self.scales), dtype=torch.int64)
        weight = (layer.weight / self.scales[:, None, None, None]).round().to(torch.int8)
        self.weight = torch.ops.onednn.qconv_prepack(
            weight.contiguous(), self.scales, 1.0, 0, *_GEOMETRY_3X3, None
        )

    def _convolve(self, x: Tensor, scales: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        weights = self.weight, scales, self.zero_points, bias
        return torch.ops.onednn.qconv_pointwise(
            *_quantised(x), *weights, *_GEOMETRY_3X3, *_FLOAT_OUTPUT, activation, [], ""
        )

    def modulated_silu(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        """silu(gain × layer(x) + bias), with a gain and a bias for each channel."""
        return self._convolve(x, self.scales * gain, bias, "swish")

    def add_to(self, total: Tensor, x: Tensor) -> Tensor:
        """total + layer(x), in place. torch's fused sum would copy its result, and so is slower."""
        return total.add_(self._convolve(x, self.scales, None, "none"))


def _test_inputs() -> tuple[nn.Conv2d, Tensor, Tensor, Tensor]:
    """A random layer, its input, and a gain and a bias for each channel."""
    with torch.random.fork_rng([]):
        layer = nn.Conv2d(_TEST_CHANNELS, _TEST_CHANNELS, 3, padding=1, bias=False)
        x = torch.randn(1, _TEST_CHANNELS, 8, 8).contiguous(memory_format=torch.channels_last)
        return layer, x, torch.randn(_TEST_CHANNELS), torch.randn(_TEST_CHANNELS)


def _test_answer(layer: nn.Conv2d, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """What a test of the fast kernels must give, by torch's ordinary ones."""
    return x + layer(F.silu(gain[:, None, None] * layer(x) + bias[:, None, None]))


@cache
@torch.no_grad()
def has_eight_bits() -> bool:
    """Says whether `EightBitConv` works with this torch and this CPU."""
    layer, x, gain, bias = inputs = _test_inputs()

    def test() -> Tensor:
        eight_bit = EightBitConv(layer)
        return eight_bit.add_to(x.clone(), eight_bit.modulated_silu(x, gain, bias))

    with warnings.catch_warnings(action="ignore"):  # torch has deprecated quantize_per_tensor
        return kernel_works(test, _test_answer(*inputs), _TEST_TOLERANCE)


def _geometry(layer: nn.Conv2d) -> tuple:
    """A layer's settings, in the order in which the fused kernels take them."""
    return layer.padding, layer.stride, layer.dilation, layer.groups


def _fused_add(total: Tensor, layer: nn.Conv2d, x: Tensor, gain: float) -> Tensor:
    """total + gain × layer(x), in place and in one kernel."""
    weight = (gain * layer.weight).to(total.dtype)
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        total, x.to(total.dtype), weight, None, *_geometry(layer), "add", None, None, [], None
    )


def _fused_silu(layer: nn.Conv2d, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """silu(gain × layer(x) + bias), in one kernel."""
    weight = (layer.weight * gain[:, None, None, None]).to(x.dtype)
    return torch.ops.mkldnn._convolution_pointwise(
        x, weight, bias.to(x.dtype), *_geometry(layer), "swish", [], None
    )


@cache
def has_fused_kernels(dtype: torch.dtype) -> bool:
    """Says whether the two fused kernels work for that type, with this torch and this CPU."""
    layer, x, gain, bias = inputs = _test_inputs()

    def test() -> Tensor:
        hidden = _fused_silu(layer, x.to(dtype), gain, bias)
        return _fused_add(x.to(dtype, copy=True), layer, hidden, 1.0)

    return kernel_works(test, _test_answer(*inputs), _TEST_TOLERANCE)


def _can_fuse(x: Tensor) -> bool:
    """Says whether the fused kernels may take `x`. They have no gradients."""
    return x.is_cpu and not torch.is_grad_enabled() and has_fused_kernels(x.dtype)


def _add_upsampled(total: Tensor, weight: Tensor, x: Tensor) -> Tensor:
    """Adds a transposed 2×2 convolution of stride 2 to `total`, in place.

    That is one matrix product for the even lines of the result, and one for the odd lines.
    """
    input_lines = x.permute(0, 2, 3, 1).flatten(0, 1)
    count, width, _ = input_lines.shape
    line_pairs = total.permute(0, 2, 3, 1).view(count, 2, width, -1)
    for parity, matrix in enumerate(weight.permute(2, 0, 3, 1).flatten(2)):
        line_pairs[:, parity] += times(input_lines, matrix)
    return total


def add_conv(
    total: Tensor, layer: nn.Conv2d | nn.ConvTranspose2d, x: Tensor, gain: float = 1.0
) -> Tensor:
    """total + gain × layer(x), for a layer with no bias. Outside training it overwrites `total`."""
    if torch.is_grad_enabled():
        return total.add(layer(x), alpha=gain)
    if not _can_fuse(total):
        return total.add_(layer(x), alpha=gain)
    if isinstance(layer, nn.ConvTranspose2d):
        return _add_upsampled(total, (gain * layer.weight).to(total.dtype), x)
    return _fused_add(total, layer, x, gain)


def modulated_silu(layer: nn.Conv2d, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """silu(gain × layer(x) + bias), with a gain and a bias of shape (n, channels)."""
    if len(x) == 1 and _can_fuse(x):
        return _fused_silu(layer, x, gain[0], bias[0])
    modulated = torch.addcmul(bias[:, :, None, None], layer(x), gain[:, :, None, None])
    return F.silu(modulated, inplace=not torch.is_grad_enabled())


def _can_move_pairs(x: Tensor) -> bool:
    """Says whether two float32 may move as one float64, which shuffles ten times as fast."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled()


def to_pixels(x: Tensor) -> Tensor:
    """`pixel_shuffle` by 2, out of channels-last memory: (n, 4c, h, w) to (n, c, 2h, 2w)."""
    if not _can_move_pairs(x):
        return F.pixel_shuffle(x, 2)
    pairs = x.permute(0, 2, 3, 1).contiguous().view(torch.float64).unflatten(3, (-1, 2))
    return pairs.permute(0, 3, 1, 4, 2).flatten(2, 3).contiguous().view(torch.float32)


def to_depth(x: Tensor, factor: int) -> Tensor:
    """`pixel_unshuffle`, straight into channels-last memory: each square becomes channels."""
    n, channels, height, width = x.shape
    if factor == 2 and _can_move_pairs(x):
        pairs = x.contiguous().view(torch.float64)
        lines = [pairs[:, channel, parity::2] for channel in range(channels) for parity in range(2)]
        return torch.stack(lines, -1).view(torch.float32).permute(0, 3, 1, 2)
    down, across = height // factor, width // factor
    squares = x.reshape(n, channels, down, factor, across, factor).permute(0, 2, 4, 1, 3, 5)
    return squares.reshape(n, down, across, -1).contiguous().permute(0, 3, 1, 2)


def zeroed(layer: Layer) -> Layer:
    """Sets a layer's parameters to zero, so that it adds nothing until it is trained."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def embedding(inputs: int) -> nn.Sequential:
    """A small network that makes the condition from a few numbers."""
    first, second = nn.Linear(inputs, CONDITION), nn.Linear(CONDITION, CONDITION)
    return nn.Sequential(first, nn.SiLU(), second, nn.SiLU())


def bfloat16_if(enabled: bool, like: Tensor) -> AbstractContextManager:
    """A context in which layers run in bfloat16 on the device of `like`, if `enabled`."""
    if not enabled:
        return nullcontext()
    return torch.autocast(like.device.type, torch.bfloat16, cache_enabled=False)


def in_float32(like: Tensor) -> AbstractContextManager:
    """Suspends `bfloat16_if`. The `meta` device, on which work is counted, has no autocast."""
    return nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)


class Refinement(nn.Module):
    """A residual pair of 3×3 convolutions. The condition sets a gain and a bias between them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.film = zeroed(nn.Linear(CONDITION, 2 * width))  # feature-wise linear modulation
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.conv2 = zeroed(nn.Conv2d(width, width, 3, padding=1, bias=False))
        self.eight_bit: list[EightBitConv] = []  # stand-ins for both, when decoding on a CPU

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        gain, bias = self.film(condition).chunk(2, 1)
        if self.eight_bit and len(features) == 1 and features.dtype == torch.float32:
            first, second = self.eight_bit
            return second.add_to(features, first.modulated_silu(features, 1 + gain[0], bias[0]))
        return add_conv(features, self.conv2, modulated_silu(self.conv1, features, 1 + gain, bias))


def switch_to_eight_bits(network: nn.Module) -> None:
    """Makes each `Refinement` run in 8 bits, if the CPU can. It can then learn no more."""
    for part in network.modules():
        if isinstance(part, Refinement) and has_eight_bits():
            part.eight_bit = [EightBitConv(part.conv1), EightBitConv(part.conv2)]
