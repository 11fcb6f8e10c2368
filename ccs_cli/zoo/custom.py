"""A user's own torch module as a model. docs/api.md says what the module must offer."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ccs_cli.container.header import LARGEST_BLOCK
from ccs_cli.decoders.weights import Weights
from ccs_cli.errors import ModelError, OptionError
from ccs_cli.images.planes import Planes
from ccs_cli.operators.arrays import to_cells
from ccs_cli.operators.dct import dct_rows
from ccs_cli.operators.module import LEAST_MARGIN
from ccs_cli.sensing.fixed import FixedSensor
from ccs_cli.zoo.single_ratio import SingleRatioNetwork

_USUAL_BLOCK = 32
_PROBE_BLOCKS = 3, 4  # down and across
_PROBE_SIDE, _PROBE_NOISE = 96, 2.0  # pixels, and grey levels
_DCT_SIDE = 16


class CustomNetwork(SingleRatioNetwork):
    """Finds the grid and the rows of the module's sensing by trying it."""

    tuned = False
    spoils_patterns = False  # it may, but its linear image may be mere noise

    def __init__(self, name: str, factory: Callable[[Fraction], Any], ratio: Fraction) -> None:
        super().__init__()
        try:
            module: Any = factory(ratio)
        except ValueError as error:
            raise OptionError(f"{name} has no network for the ratio {ratio}: {error}") from error
        if not isinstance(module, nn.Module) or not isinstance(getattr(module, "sensing", None), nn.Module):
            raise ModelError(f"the factory of {name} must return a torch module that has a module named sensing")
        self.module: Any = module
        self.block = getattr(module, "block", _USUAL_BLOCK)
        if self.block not in range(1, LARGEST_BLOCK + 1):
            raise ModelError(f"the block of {name} must be a side of 1 to {LARGEST_BLOCK} pixels")
        self.margin = -(-getattr(module, "margin", self.margin) // self.block) * self.block
        self.rows, self.stride = self._try_sensing(name)

    @property
    def sensing(self) -> nn.Module:  # type: ignore[override]
        return self.module.sensing

    def probes(self, count: int) -> Tensor:
        """Random planes of a few blocks, (count, 1, H, W). They are the same each time."""
        sides = [blocks * self.block for blocks in _PROBE_BLOCKS]
        return torch.rand(count, 1, *sides, generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def _try_sensing(self, name: str) -> tuple[int, int]:
        x = self.probes(1)
        y = self.sensing(x)
        stride = x.shape[2] // y.shape[2] if y.ndim == 4 else 0
        if not stride or self.block % stride or [side * stride for side in y.shape[2:]] != [*x.shape[2:]]:
            raise ModelError(
                f"the sensing of {name} turns {[*x.shape]} into {[*y.shape]}, not [n, rows, H/stride, W/stride] "
                f"with a stride that divides the module's block, {self.block}"
            )
        if y.shape[1] > stride**2:
            raise ModelError(f"{name} takes {y.shape[1]} measurements of {stride**2} pixels; a ratio is at most 1")
        return y.shape[1], stride

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        """A decoder may hold the sensing under a second name, stored in fewer bits. So the exact one loads last."""
        result = super().load_state_dict(state_dict, *arguments, **options)
        self.sensing.load_state_dict({name: state_dict[f"module.sensing.{name}"] for name in self.sensing.state_dict()})
        return result

    def initial_image(self, y: Tensor) -> Tensor:
        """The plane nearest to mid-grey that explains `y`."""
        return self.operator.correction(y)

    def noise_gain(self) -> float:
        """How much the network itself amplifies errors in the measurements."""
        cells = -(-_PROBE_SIDE // self.block) * self.block // self.stride
        noise = _PROBE_NOISE * torch.randn(1, self.rows, cells, cells, generator=torch.Generator().manual_seed(0))
        clean, noisy = (self.in_grey_levels(self(self.in_own_units(y))[1]) for y in (0 * noise, noise))
        return max(((noisy - clean).norm() / noise.norm()).item(), 1.0)

    def sensor(self, weights: Weights) -> FixedSensor:
        return _CustomSensor(self, weights)

    def forward(self, y: Tensor, low_precision: bool = False) -> tuple[Tensor, Tensor]:
        """The module's first and last estimate, which may be one. It always runs in float32."""
        result = self.module(y)
        return (result, result) if isinstance(result, Tensor) else (result[0], result[-1])


class _CustomSensor(FixedSensor):
    """Its linear image may say nothing of what the network achieves, so its default step goes by a DCT."""

    def __init__(self, network: CustomNetwork, weights: Weights) -> None:
        super().__init__(network.operator, weights.operator, network.noise_gain)
        self.named_ratio = Fraction(1, weights.config.divisor)

    def rows_for(self, ratio: Fraction | None, planes: int) -> tuple[int, ...]:
        """The factory may have rounded its ratio up to a whole row."""
        return super().rows_for(None if ratio and ratio >= self.named_ratio else ratio, planes)

    def linear_errors(self, planes: Planes, rows: Sequence[int]) -> list[float]:
        kept = max(round(_DCT_SIDE**2 * self.operator.rows / self.operator.grid.stride**2), 1)
        dropped = dct_rows(_DCT_SIDE)[kept:].T
        padded = planes.window(slice(None), slice(None), _DCT_SIDE)
        return [np.square(to_cells(plane, _DCT_SIDE) @ dropped).sum() / plane.size for plane in padded]


_TOLERANCE = 1e-4  # of the largest measurement
_SHAKE = 0.1  # moves parameters off their start, where a bias may be 0
_MIXTURE = 3.0, -1.5  # they do not add up to 1, so that an offset shows


def _agree(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= _TOLERANCE * first.abs().max())


def _is_linear(network: CustomNetwork) -> bool:
    first, second = network.probes(2).split(1)
    a, b = _MIXTURE
    return _agree(network.sensing(a * first + b * second), a * network.sensing(first) + b * network.sensing(second))


def _is_local(network: CustomNetwork) -> bool:
    """Whether a block is sensed alike in a large plane and in a tile with the usual margin."""
    block, stride = network.block, network.stride
    margin = -(-LEAST_MARGIN // block) * block
    plane = torch.rand(1, 1, 4 * margin + block, 4 * margin + block)
    tile = plane[..., margin:-margin, margin:-margin]

    def middle(y: Tensor, border: int) -> Tensor:
        cells = slice(border // stride, (border + block) // stride)
        return y[..., cells, cells]

    return _agree(middle(network.sensing(plane), 2 * margin), middle(network.sensing(tile), margin))


@torch.no_grad()
def check_factory(name: str, factory: Callable[[Fraction], Any], ratio: Fraction) -> None:
    """Raises unless files that the network senses could be decoded again, tile by tile, from its weights."""
    with torch.random.fork_rng([]):
        network, twin = (CustomNetwork(name, factory, ratio).eval() for _ in range(2))
        for parameter in network.sensing.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=_SHAKE)
        if not _is_linear(network):
            raise ModelError(f"the sensing of {name} is not linear; it can have no bias, activation or normalisation")
        if not _is_local(network):
            raise ModelError(
                f"the sensing of {name} must treat all blocks alike, and see {LEAST_MARGIN} px around at most"
            )
        if not network.sensing.state_dict():
            raise ModelError(f"the sensing of {name} needs a parameter or a buffer, by which files can name it")
        twin.load_state_dict(network.state_dict())
        x = network.probes(2)
        y = network.sensing(x)
        if not _agree(y, twin.sensing(x)):
            raise ModelError(f"the sensing of {name} has numbers outside its state dict; use register_buffer for them")
        if (shape := network(y)[1].shape) != x.shape:
            raise ModelError(f"{name} turns the measurements of {[*x.shape]} into {[*shape]}; the shapes must be equal")
