"""A user's own torch module as a model. docs/api.md says what the module must offer."""

import math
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
from ccs_cli.operators.arrays import Sides, to_cells
from ccs_cli.operators.base import Operator
from ccs_cli.operators.dct import dct_rows
from ccs_cli.operators.module import LEAST_MARGIN
from ccs_cli.sensing.fixed import FixedSensor
from ccs_cli.zoo.single_ratio import SingleRatioNetwork

Factory = Callable[[Fraction], Any]  # from a ratio to a user's untrained module

_DEFAULT_BLOCK = 32  # pixels, for a module that states no block: the usual one in papers
_DCT_SIDE = 16  # pixels: the block of the DCT by which the default step is chosen

# We find out what a module does by trying it on random planes, with sizes that we picked.
_PROBE_BLOCKS = 3, 4  # down and across; they differ, so that swapped axes show
_NOISE_PROBE_SIDE = 96  # pixels
_NOISE_PROBE_SIGMA = 2.0  # grey levels
_TOLERANCE = 1e-4  # two results count as equal within this share of the larger
_PERTURBATION = 0.1  # the sigma added to parameters, so that a bias that starts at 0 shows
_COMBINATION = 3.0, -1.5  # weights of two planes; they do not sum to 1, so that an offset shows


def _probes(count: int, block: int) -> Tensor:
    """Random planes of a few blocks, (count, 1, H, W). They are the same each time."""
    sides = [blocks * block for blocks in _PROBE_BLOCKS]
    return torch.rand(count, 1, *sides, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _rows_and_stride(name: str, sensing: nn.Module, block: int) -> tuple[int, int]:
    """Reads both from the shape of a probe's measurements. Raises if no file could hold those."""
    x = _probes(1, block)
    y = sensing(x)
    stride = x.shape[2] // y.shape[2] if y.ndim == 4 else 0
    if not stride or block % stride or [side * stride for side in y.shape[2:]] != [*x.shape[2:]]:
        raise ModelError(
            f"the sensing of {name} turns {[*x.shape]} into {[*y.shape]}, not [n, rows, H/stride, "
            f"W/stride] with a stride that divides the module's block, {block}"
        )
    rows = y.shape[1]
    if rows > stride**2:
        raise ModelError(
            f"{name} takes {rows} measurements of {stride**2} pixels; a ratio is at most 1"
        )
    return rows, stride


class CustomNetwork(SingleRatioNetwork):
    """Wraps the module that a user's `factory` makes for one ratio."""

    tuned = False
    spoils_patterns = False  # it may well do so, but its linear image may be no better

    def __init__(self, name: str, factory: Factory, ratio: Fraction) -> None:
        try:
            module = factory(ratio)
        except ValueError as error:
            raise OptionError(f"{name} has no network for the ratio {ratio}: {error}") from error
        sensing = getattr(module, "sensing", None)
        if not (isinstance(module, nn.Module) and isinstance(sensing, nn.Module)):
            raise ModelError(
                f"the factory of {name} must return a torch module that has a module named sensing"
            )
        block = getattr(module, "block", _DEFAULT_BLOCK)
        if block not in range(1, LARGEST_BLOCK + 1):
            raise ModelError(f"the block of {name} must be a side of 1 to {LARGEST_BLOCK} pixels")
        super().__init__(*_rows_and_stride(name, sensing, block), block)
        self.module: Any = module
        self.margin = math.ceil(getattr(module, "margin", self.margin) / block) * block

    @property
    def sensing(self) -> nn.Module:  # type: ignore[override]
        return self.module.sensing

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any
    ) -> Any:
        """Loads as torch does, and then the sensing again.

        A module may hold its sensing under a second name too, which is stored in fewer bits.
        """
        result = super().load_state_dict(state_dict, *arguments, **options)
        exact = {name: state_dict[f"module.sensing.{name}"] for name in self.sensing.state_dict()}
        self.sensing.load_state_dict(exact)
        return result

    def initial_image(self, y: Tensor) -> Tensor:
        """The plane nearest to mid-grey that has the measurements `y`."""
        return self.operator.correction(y)

    def noise_gain(self) -> float:
        """How much the whole network amplifies errors in the measurements. It is at least 1."""
        cells = math.ceil(_NOISE_PROBE_SIDE / self.block) * self.block // self.stride
        seeded = torch.Generator().manual_seed(0)
        noise = _NOISE_PROBE_SIGMA * torch.randn(1, self.rows, cells, cells, generator=seeded)
        results = (self(self.in_own_units(y)) for y in (0 * noise, noise))
        clean, noisy = (self.in_grey_levels(final) for _, final in results)
        return max(((noisy - clean).norm() / noise.norm()).item(), 1.0)

    def sensor(self, weights: Weights) -> FixedSensor:
        return _CustomSensor(self, weights)

    def forward(self, y: Tensor, low_precision: bool = False) -> tuple[Tensor, Tensor]:
        """Returns the module's first and last estimate, which may be one. It runs in float32."""
        result = self.module(y)
        return (result, result) if isinstance(result, Tensor) else (result[0], result[-1])


class _CustomSensor(FixedSensor):
    """The sensor of a user's network."""

    def __init__(self, network: CustomNetwork, weights: Weights) -> None:
        super().__init__(network.operator, weights.operator, network.noise_gain)
        self.operator = network.operator
        self.named_ratio = Fraction(1, weights.config.divisor)

    def operators(self, ratio: Fraction | None, shape: Sides, planes: int) -> Sequence[Any]:
        """All rows serve the ratio that the weights name, even if the factory rounded it up."""
        takes_all = ratio and ratio >= self.named_ratio
        return super().operators(None if takes_all else ratio, shape, planes)

    def linear_errors(self, planes: Planes, operators: Sequence[Operator]) -> list[float]:
        """The mean squared error of a block DCT at the same ratio, for each plane.

        The default step follows this error. The network's own linear image would be a poor
        guide, as it may be far worse than what the network achieves.
        """
        kept = max(round(_DCT_SIDE**2 * self.operator.rows / self.operator.grid.stride**2), 1)
        dropped = dct_rows(_DCT_SIDE)[kept:].T
        padded = planes.window(slice(None), slice(None), _DCT_SIDE)
        return [np.square(to_cells(x, _DCT_SIDE) @ dropped).sum() / x.size for x in padded]


def _agree(first: Tensor, second: Tensor) -> bool:
    """Says whether two results are equal but for rounding."""
    return bool((first - second).abs().max() <= _TOLERANCE * first.abs().max())


def _is_linear(network: CustomNetwork) -> bool:
    """Says whether sensing a weighted sum of planes gives that sum of their measurements."""
    first, second = _probes(2, network.block).split(1)
    a, b = _COMBINATION
    sense = network.sensing
    return _agree(sense(a * first + b * second), a * sense(first) + b * sense(second))


def _is_local(network: CustomNetwork) -> bool:
    """Says whether a block is sensed alike in a large plane and in a tile with the usual margin."""
    block, stride = network.block, network.stride
    margin = math.ceil(LEAST_MARGIN / block) * block
    plane = torch.rand(1, 1, 4 * margin + block, 4 * margin + block)
    tile = plane[..., margin:-margin, margin:-margin]

    def middle_block(x: Tensor, border: int) -> Tensor:
        cells = slice(border // stride, (border + block) // stride)
        return network.sensing(x)[..., cells, cells]

    return _agree(middle_block(plane, 2 * margin), middle_block(tile, margin))


@torch.no_grad()
def check_factory(name: str, factory: Factory, ratio: Fraction) -> None:
    """Raises unless the network's files could be decoded, tile by tile, from its weights alone."""
    subject = f"the sensing of {name}"
    with torch.random.fork_rng([]):
        network, twin = (CustomNetwork(name, factory, ratio).eval() for _ in range(2))
        for parameter in network.sensing.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=_PERTURBATION)
        if not _is_linear(network):
            raise ModelError(
                f"{subject} is not linear; it can have no bias, activation or normalisation"
            )
        if not _is_local(network):
            raise ModelError(
                f"{subject} must treat all blocks alike, and see {LEAST_MARGIN} px around at most"
            )
        if not network.sensing.state_dict():
            raise ModelError(f"{subject} needs a parameter or a buffer, by which files can name it")
        twin.load_state_dict(network.state_dict())
        x = _probes(2, network.block)
        y = network.sensing(x)
        if not _agree(y, twin.sensing(x)):
            raise ModelError(
                f"{subject} has numbers outside its state dict; use register_buffer for them"
            )
        if (shape := network(y)[1].shape) != x.shape:
            raise ModelError(
                f"{name} turns the measurements of {[*x.shape]} into {[*shape]}; "
                "the shapes must be equal"
            )
