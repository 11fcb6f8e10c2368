"""The layers that our decoders share, and their fast forms for decoding on x86.

There a convolution runs in 8-bit integers, or fused with the sum or the activation that follows it. These kernels of
oneDNN are not public in torch, so each is used only if a trial call gives the right answer.
"""

import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.operators.arrays import passes_trial, times

_MOST_WEIGHT = 63  # AVX2 adds pairs of products in 16 bits, which larger weights could overflow
_LEVELS = 255
_TINY = 1e-12
_GEOMETRY = [1, 1], [1, 1], [1, 1], 1  # stride, padding, dilation, groups
_AS_FLOATS = 1.0, 0, torch.float32  # the scale, zero and type of a result
_TRIAL_CHANNELS, _TRIAL_ERROR = 16, 0.03


def _rounded(x: Tensor) -> tuple[Tensor, float, int]:
    """A channels-last batch as bytes, with their scale and their zero."""
    flat = x.permute(0, 2, 3, 1)
    low, high = map(float, torch.aminmax(flat))
    low, high = min(low, 0), max(high, _TINY)
    scale = (high - low) / _LEVELS
    zero = round(-low / scale)
    storage = torch.quantize_per_tensor(flat, scale, zero, torch.quint8).untyped_storage()
    return torch.empty(0, dtype=torch.uint8).set_(storage).view(flat.shape).permute(0, 3, 1, 2), scale, zero


class EightBitConv:
    """Stands in for a 3×3 layer with no bias, on one image at a time. Each input is rounded to its own range."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self.scales = layer.weight.abs().amax((1, 2, 3)).clamp(min=_TINY) / _MOST_WEIGHT
        self.zeros = torch.zeros(len(self.scales), dtype=torch.int64)
        weight = (layer.weight / self.scales[:, None, None, None]).round().to(torch.int8).contiguous()
        self.weight = torch.ops.onednn.qconv_prepack(weight, self.scales, 1.0, 0, *_GEOMETRY, None)

    def _convolve(self, x: Tensor, scales: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        weights = self.weight, scales, self.zeros, bias
        return torch.ops.onednn.qconv_pointwise(*_rounded(x), *weights, *_GEOMETRY, *_AS_FLOATS, activation, [], "")

    def modulated_silu(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        """silu(gain × layer(x) + bias), with a gain and a bias for each channel."""
        return self._convolve(x, self.scales * gain, bias, "swish")

    def add_to(self, total: Tensor, x: Tensor) -> Tensor:
        """total + layer(x), in place. torch's fused sum would copy its result, and so is slower."""
        return total.add_(self._convolve(x, self.scales, None, "none"))


def _trial_inputs() -> tuple[nn.Conv2d, Tensor, Tensor, Tensor]:
    """A layer, its input, and a gain and a bias for each channel."""
    with torch.random.fork_rng([]):
        layer = nn.Conv2d(_TRIAL_CHANNELS, _TRIAL_CHANNELS, 3, padding=1, bias=False)
        x = torch.randn(1, _TRIAL_CHANNELS, 8, 8).contiguous(memory_format=torch.channels_last)
        return layer, x, torch.randn(_TRIAL_CHANNELS), torch.randn(_TRIAL_CHANNELS)


def _expected(layer: nn.Conv2d, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return x + layer(F.silu(gain[:, None, None] * layer(x) + bias[:, None, None]))


@cache
@torch.no_grad()
def has_eight_bits() -> bool:
    layer, x, gain, bias = inputs = _trial_inputs()

    def trial() -> Tensor:
        quick = EightBitConv(layer)
        return quick.add_to(x.clone(), quick.modulated_silu(x, gain, bias))

    with warnings.catch_warnings(action="ignore"):  # torch means to drop its rounding
        return passes_trial(trial, _expected(*inputs), _TRIAL_ERROR)


@cache
def has_fused_kernels(dtype: torch.dtype) -> bool:
    layer, x, gain, bias = inputs = _trial_inputs()

    def trial() -> Tensor:
        return _fused_add(x.to(dtype, copy=True), layer, _fused_silu(layer, x.to(dtype), gain, bias), 1.0)

    return passes_trial(trial, _expected(*inputs), _TRIAL_ERROR)


def _can_fuse(x: Tensor) -> bool:
    return x.is_cpu and not torch.is_grad_enabled() and has_fused_kernels(x.dtype)


def _geometry(layer: nn.Conv2d) -> tuple:
    return layer.padding, layer.stride, layer.dilation, layer.groups


def _add_upsampled(total: Tensor, weight: Tensor, x: Tensor) -> Tensor:
    """A 2x2, stride-2 transposed convolution is one matrix product for the even lines and one for the odd."""
    cells = x.permute(0, 2, 3, 1).flatten(0, 1)
    lines = total.permute(0, 2, 3, 1).view(len(cells), 2, cells.shape[1], -1)
    for parity, matrix in enumerate(weight.permute(2, 0, 3, 1).flatten(2)):
        lines[:, parity] += times(cells, matrix)
    return total


def _fused_add(total: Tensor, layer: nn.Conv2d, x: Tensor, gain: float) -> Tensor:
    weight = (gain * layer.weight).to(total.dtype)
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        total, x.to(total.dtype), weight, None, *_geometry(layer), "add", None, None, [], None
    )


def _fused_silu(layer: nn.Conv2d, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    weight = (layer.weight * gain[:, None, None, None]).to(x.dtype)
    return torch.ops.mkldnn._convolution_pointwise(x, weight, bias.to(x.dtype), *_geometry(layer), "swish", [], None)


def add_conv(total: Tensor, layer: nn.Conv2d | nn.ConvTranspose2d, x: Tensor, gain: float = 1.0) -> Tensor:
    """total + gain × layer(x), for a layer with no bias. Outside training, `total` is overwritten."""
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


CONDITION = 64
Layer = TypeVar("Layer", bound=nn.Module)


def _moves_pairs(x: Tensor) -> bool:
    """On a CPU, moving two float32 at a time as one float64 makes a shuffle by 2 ten times as fast."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled()


def to_pixels(x: Tensor) -> Tensor:
    """`pixel_shuffle` by 2, out of channels-last memory."""
    if not _moves_pairs(x):
        return nn.functional.pixel_shuffle(x, 2)
    pairs = x.permute(0, 2, 3, 1).contiguous().view(torch.float64).unflatten(3, (-1, 2))
    return pairs.permute(0, 3, 1, 4, 2).flatten(2, 3).contiguous().view(torch.float32)


def to_depth(x: Tensor, factor: int) -> Tensor:
    """`pixel_unshuffle` straight into channels-last memory."""
    n, channels, height, width = x.shape
    if factor == 2 and _moves_pairs(x):
        pairs = x.contiguous().view(torch.float64)
        lines = [pairs[:, channel, parity::2] for channel in range(channels) for parity in range(2)]
        return torch.stack(lines, -1).view(torch.float32).permute(0, 3, 1, 2)
    cells = x.reshape(n, channels, height // factor, factor, width // factor, factor).permute(0, 2, 4, 1, 3, 5)
    return cells.reshape(n, height // factor, width // factor, -1).contiguous().permute(0, 3, 1, 2)


def zeroed(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def embedding(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, CONDITION), nn.SiLU(), nn.Linear(CONDITION, CONDITION), nn.SiLU())


def bfloat16_if(enabled: bool, like: Tensor) -> AbstractContextManager:
    return torch.autocast(like.device.type, torch.bfloat16, cache_enabled=False) if enabled else nullcontext()


def in_float32(like: Tensor) -> AbstractContextManager:
    """Suspends `bfloat16_if`. The `meta` device, on which work is counted, has no autocast."""
    return nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)


class Refinement(nn.Module):
    """A residual pair of convolutions, modulated by the quality of the measurements."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.film = zeroed(nn.Linear(CONDITION, 2 * width))
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.conv2 = zeroed(nn.Conv2d(width, width, 3, padding=1, bias=False))
        self.eight_bit: list[EightBitConv] = []

    def use_eight_bits(self) -> None:
        """From now on it decodes on the CPU, and learns no more."""
        self.eight_bit = [EightBitConv(self.conv1), EightBitConv(self.conv2)]

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        gain, bias = self.film(condition).chunk(2, 1)
        if self.eight_bit and len(features) == 1 and features.dtype == torch.float32:
            first, second = self.eight_bit
            return second.add_to(features, first.modulated_silu(features, 1 + gain[0], bias[0]))
        return add_conv(features, self.conv2, modulated_silu(self.conv1, features, 1 + gain, bias))


def switch_to_eight_bits(network: nn.Module) -> None:
    for part in network.modules():
        if isinstance(part, Refinement) and has_eight_bits():
            part.use_eight_bits()
