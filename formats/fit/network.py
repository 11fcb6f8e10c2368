"""python network.py [STEPS]: fits coder 4's network and tables, and writes them into the package.

The real encoder runs beside the fit, with the weights so far. So the network learns from the
measurements that it will itself choose and see.
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.numpy import save_file
from torch import Tensor, nn

from ccs_cli.entropy import by_network, network, rans, stored_tensors
from ccs_cli.entropy.by_network import RoundedPatch
from ccs_cli.entropy.network import (
    MOST_EVIDENCE,
    MOST_HIDDEN,
    ROOT_UNIT,
    Context,
    first_row_input,
    guide_inputs,
)
from ccs_cli.entropy.predictor import GROUPS, ROWS, STAGES
from ccs_cli.entropy.tokens import BASES, MAX_MAGNITUDE, TOKENS
from ccs_cli.images.datasets import dataset_images
from ccs_cli.images.planes import Planes
from ccs_cli.operators.lattice import CELL, Lattice, lattice_matrices
from ccs_cli.sensing import selection, steps
from ccs_cli.training.synthetic import draw_picture

OPERATOR = Lattice(*lattice_matrices())
HELD_BACK_ONE_IN = 10  # of the photos; the fit never sees those
PHOTO_SIDE = 400  # pixels of a photo that are encoded, along each side

# For luma, then for chroma: the units of the first layer, how many of those the neighbouring cells
# read, and the units of the second layer.
WIDTHS = (32, 12, 24), (16, 6, 16)
HIDDEN_UNIT = 64  # the stored network's integer for a hidden activation of 1
MAX_ACTIVATION = MOST_HIDDEN / HIDDEN_UNIT

POOL = 160  # encodes that batches are drawn from
STEPS_PER_IMAGE = 3  # of the optimiser, between two new encodes
STEPS_PER_EXPORT = 150  # between two updates of the encoder's weights
CROPS = 14  # in a batch
SIDE = 12  # cells along the side of a crop
LEARNING_RATE = 0.012  # of the first layers at its peak; the later ones get a quarter
DAMPING = 0.02  # is added to the variances of the inputs before they are whitened

# The loss. It does not matter how far a magnitude lies below these:
LEAST_ROUNDED = 0.62  # steps, on a page with every row
LEAST_CHOSEN = 0.35  # thresholds, where measurements are chosen
# Below this predicted root, its logarithm goes on as a straight line, so that gradients survive.
LEAST_ROOT = 0.17
# With every row, magnitudes follow a Burr law of these two shapes, whose mean is the prediction.
POWER = 1.25
TAIL = 7.0
LOG_MEAN = math.log(TAIL) / POWER + math.lgamma(TAIL - 1 / POWER)
LOG_MEAN = LOG_MEAN + math.lgamma(1 + 1 / POWER) - math.lgamma(TAIL)
# Where measurements are chosen, they follow a Laplace law. This share of the least magnitude that
# matters is added to the truth and to the prediction.
FLOOR_SHARE = 0.3
# A predicted root that is more than FAR_TOO_LOW times too small costs SURPRISE_PRICE nats for each
# unit that it lacks.
FAR_TOO_LOW = 3.0
SURPRISE_PRICE = 10.0

COUNTED_IMAGES = 700  # encodes whose tokens are counted for the final tables
PRIOR_WEIGHT = 200  # each table's prior counts as this many tokens
TOKEN_EDGES = np.append(BASES, MAX_MAGNITUDE + 1)  # the magnitudes between tokens


def training_photos(name: str) -> list[Path]:
    paths = dataset_images(name, lambda done: None)
    return [path for index, path in enumerate(paths) if index % HELD_BACK_ONE_IN]


CID22 = training_photos("cid22")
BSDS400 = training_photos("bsds400")


class Example(NamedTuple):
    """What the network saw in one encode, and the truth. Each tensor is (rows, h, w)."""

    inputs: list[Tensor]  # for each group, the evidence over ROOT_UNIT
    sizes: list[Tensor]  # for each group, the logarithms of the true magnitudes
    least: float  # the logarithm of the least magnitude that matters
    chosen: bool  # false for a page with every row


def random_measurements(rng: np.random.Generator) -> np.ndarray:
    """Every row of a part of a photo or of a drawing, (256, 3, h, w)."""
    paths = CID22 if rng.random() < 0.65 else BSDS400
    image = Image.open(paths[rng.integers(len(paths))]).convert("RGB")
    if rng.random() < 0.1:
        image = draw_picture(image, rng).convert("RGB")
    elif rng.random() < 0.4:  # larger photos are softer, and rescaling hides the blocks of a JPEG
        scale = rng.uniform(0.7, 1.7)
        image = image.resize([round(side * scale) for side in image.size], Image.Resampling.LANCZOS)
    pixels = np.rot90(np.asarray(image), rng.integers(4))[:, :: rng.choice([-1, 1])]
    top, left = (rng.integers(max(side - PHOTO_SIDE, CELL)) for side in pixels.shape[:2])
    down, across = slice(top, top + PHOTO_SIDE), slice(left, left + PHOTO_SIDE)
    window = Planes(pixels).window(down, across, CELL)
    return np.ascontiguousarray(OPERATOR.sense(np.stack(window)).swapaxes(0, 1))


def random_encode(rng: np.random.Generator) -> tuple[RoundedPatch, np.ndarray, float]:
    """A patch, its true magnitudes, and the least that matters, both in 2**coarseness steps."""
    y, kind = random_measurements(rng), rng.random()
    step = 2 * 40 ** rng.random() ** 0.6  # from 2 to 80 grey levels
    if kind < 0.55:  # as at a quality or a size
        patch = steps.scaled(y, steps.FOR_THE_EYE if kind < 0.3 else steps.FOR_PSNR)
        return selection.round_every_row(patch, step), np.abs(y) / step, LEAST_ROUNDED
    if kind < 0.75:  # as at a ratio
        threshold = step * 2 ** rng.normal(0, 0.3)
        policy = selection.AtThreshold(threshold)
        rounded = selection.round_by_policy(y, step, threshold, policy, dead_zone=True)
        return rounded, np.abs(y) / step / 2**rounded.coarseness, LEAST_CHOSEN
    # As with --step, or unrounded. Then the threshold is only a guess.
    threshold, coarseness = 0.6 * 80 ** rng.random(), rng.integers(1, 9)
    unit = threshold * 2 ** rng.normal(0.2, 0.9)
    policy = selection.AtThreshold(threshold)
    rounded = selection.round_by_policy(y, unit / 2**coarseness, unit, policy, dead_zone=False)
    return rounded, np.abs(y) / unit, LEAST_CHOSEN * min(threshold / unit, 1)


class Recorded(Context):
    """Stands in for the encoder's Context, so that the fit can read the inputs of the last one."""

    last: Context

    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        Recorded.last = self


selection.Context = Recorded


def new_example(rng: np.random.Generator) -> Example:
    """Runs the encoder on a random picture."""
    patch, sizes, least = random_encode(rng)
    list(patch.stages)  # rounding is lazy, and fills the context as it goes
    shape, context = sizes.shape[2:], Recorded.last
    inputs = [torch.tensor(each / ROOT_UNIT).view(-1, *shape).bfloat16() for each in context.inputs]
    logs = np.log(np.maximum(sizes[1:], least / 8))
    by_group = [torch.tensor(logs[:, group]).flatten(0, 1).half() for group in GROUPS]
    luma, chroma = inputs
    return Example([luma, torch.cat([chroma, luma])], by_group, math.log(least), context.chosen)


def batch(pool: list[Example], group: int, rng: np.random.Generator) -> tuple[Tensor, ...]:
    """The fields of Example for random crops, (rows, n, h, w). Sizes omit the outer cells."""
    inputs, sizes, least, chosen = [], [], [], []
    for example in (pool[index] for index in rng.integers(len(pool), size=CROPS)):
        top, left = (rng.integers(side - SIDE + 1) for side in example.sizes[0].shape[1:])
        inputs.append(example.inputs[group][:, top : top + SIDE, left : left + SIDE])
        sizes.append(example.sizes[group][:, top + 1 : top + SIDE - 1, left + 1 : left + SIDE - 1])
        least.append([[example.least]])
        chosen.append([[example.chosen]])
    tensors = torch.stack(inputs, 1), torch.stack(sizes, 1).float()
    return *tensors, torch.tensor(least), torch.tensor(chosen)


class Net(nn.Module):
    """The networks of all stages of a group, side by side.

    A first layer is a fixed start, which averages recent rows, plus weights on whitened inputs.
    """

    def __init__(self, group: int) -> None:
        super().__init__()
        width, self.shared, second = WIDTHS[group]
        planes, stages = group + 1, len(STAGES)
        own = first_row_input(planes) + (ROWS - 1) * planes
        inputs = own + group * (first_row_input(1) + ROWS - 1)
        self.mask = torch.zeros(stages, inputs, dtype=torch.bool)  # what each stage may read
        self.start = torch.zeros(stages, width, inputs)
        self.outputs = [(rows.stop - rows.start) * planes for rows in STAGES]
        for stage, rows in enumerate(STAGES):
            known = first_row_input(planes) + (rows.start - 1) * planes
            self.mask[stage, :known] = True
            self.mask[stage, own:][guide_inputs(stage)] = bool(group)
            recent = slice(max(known - 2 * self.outputs[stage], 4), known)
            count = known - recent.start
            self.start[stage, :, recent] = 1.6 * torch.rand(width, count) / count
            self.start[stage, :, 0] = 0.04 + 0.05 * torch.randn(width)
        self.whitening = [torch.eye(int(count)) for count in self.mask.sum(1)]
        self.first = nn.ParameterList(torch.zeros(width, len(each)) for each in self.whitening)
        mixed = width + 2 * self.shared
        self.second = nn.Parameter(0.12 * torch.randn(stages, second, mixed) + 0.7 / mixed)
        self.last = nn.Parameter(torch.full((stages, max(self.outputs), second), 0.8 / second))

    def whiten(self, inputs: Tensor) -> None:
        """Decorrelates the inputs. They are all positive and much alike, which slows Adam down."""
        inputs = inputs.flatten(1).float()
        moments = inputs @ inputs.T / inputs.shape[1] + DAMPING * torch.eye(len(inputs))
        for stage, mask in enumerate(self.mask):
            values, vectors = torch.linalg.eigh(moments[mask][:, mask])
            inverse_root = (vectors / values.sqrt()) @ vectors.T
            self.whitening[stage] = inverse_root / math.sqrt(len(values)) * 1.5

    def first_layers(self) -> list[Tensor]:
        parts = zip(self.start, self.mask, self.first, self.whitening, strict=True)
        return [start[:, mask] + learned @ whitening for start, mask, learned, whitening in parts]

    def forward(self, inputs: Tensor) -> Tensor:
        """The predicted root of each magnitude in the inner cells, (rows, n, h - 2, w - 2)."""
        roots, shape = [], inputs.shape[1:]
        layers = zip(self.first_layers(), self.second, self.last, strict=True)
        for stage, (first, second, last) in enumerate(layers):
            mask, outputs = self.mask[stage], self.outputs[stage]
            weighted = first.bfloat16() @ inputs.flatten(1)[mask]
            hidden = weighted.view(-1, *shape).float().clamp(0, MAX_ACTIVATION)
            shared = hidden[: self.shared]
            vertical = shared[..., :-2, 1:-1] + shared[..., 2:, 1:-1]
            horizontal = shared[..., 1:-1, :-2] + shared[..., 1:-1, 2:]
            mixed = torch.cat([hidden[..., 1:-1, 1:-1], vertical, horizontal]).flatten(1)
            roots.append(last[:outputs] @ (second @ mixed).clamp(0, MAX_ACTIVATION))
        return torch.cat(roots).view(-1, shape[0], SIDE - 2, SIDE - 2)


def loss_of(roots: Tensor, sizes: Tensor, least: Tensor, chosen: Tensor) -> Tensor:
    """The negative log-likelihood of a cell in bits, up to a constant."""
    log_mean = 2 * (roots.clamp(min=LEAST_ROOT).log() + (roots / LEAST_ROOT - 1).clamp(max=0))
    z = POWER * (torch.maximum(sizes, least) - log_mean + LOG_MEAN) - math.log(TAIL)
    soft = F.softplus(z)
    if_small = -torch.log(1e-9 - torch.expm1(-TAIL * soft))  # the Burr law's mass below `least`
    burr = torch.where(sizes < least, if_small, (TAIL + 1) * soft - z)
    # A large measurement that is not chosen loses its energy, which is far worse than a few bits.
    floor = least + math.log(FLOOR_SHARE)
    log_mean = torch.logaddexp(log_mean, floor)
    laplace = (torch.logaddexp(sizes, floor) - log_mean).exp() + log_mean
    surprise = ((sizes / 2).exp() / FAR_TOO_LOW - roots).relu() * SURPRISE_PRICE
    return torch.where(chosen, laplace + surprise, burr).sum(0).mean() / math.log(2)


def as_integers(matrix: Tensor, most_inputs: np.ndarray | float) -> np.ndarray:
    """A stored matrix. Each row is scaled by the largest power of two that int8 and float32 allow.

    `most_inputs` bounds the layer's inputs, and so its sums, which must stay under 2**24.
    """
    weights = matrix.detach().double().numpy()
    within_int8 = 127 / np.abs(weights).max(1)
    within_float32 = 0.95 * 2**24 / (np.abs(weights) * most_inputs).sum(1)
    shift = np.floor(np.log2(np.minimum(within_int8, within_float32))).clip(max=24)[:, None]
    return np.hstack([np.rint(weights * 2**shift), shift]).astype(np.int8)


def store(nets: list[Net], counts: np.ndarray) -> None:
    """Writes the networks, and tables for these `counts` of tokens. The encoder then uses them."""
    shares = counts / counts.sum(1, keepdims=True)
    frequencies = 1 + np.floor(shares * (rans.TOTAL - TOKENS)).astype(np.int64)
    frequencies[np.arange(len(counts)), counts.argmax(1)] += rans.TOTAL - frequencies.sum(1)
    tensors, gain = {"frequencies": frequencies.astype(np.uint16)}, HIDDEN_UNIT / ROOT_UNIT
    for group_name, net, (width, shared, _) in zip(network.GROUP_NAMES, nets, WIDTHS, strict=True):
        most_mixed = MOST_HIDDEN * np.repeat([1, 2], [width, 2 * shared])
        for stage, first in enumerate(net.first_layers()):
            last = net.last[stage, : net.outputs[stage]]
            layers = (
                (first * gain, MOST_EVIDENCE),
                (net.second[stage], most_mixed),
                (last / gain, MOST_HIDDEN),
            )
            for name, layer in zip(network.LAYER_NAMES, layers, strict=True):
                tensors[f"{group_name}.{stage}.{name}"] = as_integers(*layer)
    save_file(tensors, Path(network.__file__).with_name("network.safetensors"))
    for cached in (stored_tensors, network.layers_of, network.frequencies, network.bit_costs):
        cached.cache_clear()
    selection.dead_zones.cache_clear()


def laplace(means: np.ndarray, spread: tuple[float, ...], first_limit: float) -> np.ndarray:
    """The probability of each token, for magnitudes that follow a mixture of exponential laws.

    Their means are `means` times each of `spread`. Token 1 starts at the magnitude `first_limit`.
    """
    limits = np.maximum(TOKEN_EDGES - 1 + first_limit, 0) * (TOKEN_EDGES > 0)
    return np.mean([-np.diff(np.exp(-limits / (factor * means[:, None]))) for factor in spread], 0)


def prior() -> np.ndarray:
    """(TABLE_COUNT, TOKENS): a guess at every table, for classes that photos seldom reach."""
    floors = [network.class_floor(index) for index in range(network.CLASSES)]
    sizes = (np.array(floors) / ROOT_UNIT) ** 2 * 1.09  # the middle of a quarter octave
    residuals = np.append(0.04, 2 ** (np.arange(1, network.ROW_ZERO_CLASSES) / 2 - 4))
    gaps = 1.4 * 2.0 ** np.arange(network.ESCAPE_TABLE - network.GAP_TABLES)
    families = [laplace(sizes, (0.7, 1, 1.3), 0.7)] * 4 + [laplace(residuals, (0.4, 1, 2), 0.5)] * 2
    return np.vstack([*families, laplace(gaps, (0.1, 1, 2), 0), laplace(np.array([0.5]), (1,), 1)])


def runs_of(patch: RoundedPatch) -> Iterator[by_network.Run]:
    """All that a patch would give to rANS."""
    yield from (run for _, run in by_network.row_zero_runs(patch.residuals(), len(patch.means)))
    yield from (run for rounded in patch.stages for run in by_network.stage_runs(rounded))


def count(images: int, rng: np.random.Generator) -> np.ndarray:
    """How often each table meets each token in so many random encodes, plus the prior."""
    runs = (run for _ in range(images) for run in runs_of(random_encode(rng)[0]))
    counts = sum(np.bincount(run.codes, minlength=network.TABLE_COUNT * TOKENS) for run in runs)
    return counts.reshape(-1, TOKENS) + PRIOR_WEIGHT * prior()


def fit(total: int) -> None:
    """Trains for `total` steps, and then counts the tokens for the tables."""
    torch.manual_seed(0)
    rng, nets, counts = np.random.default_rng(0), [Net(0), Net(1)], prior()
    store(nets, counts)
    pool = [new_example(rng) for _ in range(POOL // 2)]
    for group, net in enumerate(nets):
        net.whiten(torch.cat([batch(pool, group, rng)[0] for _ in range(12)], 1))
    first = [weights for net in nets for weights in net.first]
    later = [weights for net in nets for weights in (net.second, net.last)]
    adam = torch.optim.Adam([{"params": first}, {"params": later}], betas=(0.9, 0.98))
    for index in range(total):
        for parameters, rate in zip(
            adam.param_groups, (LEARNING_RATE, LEARNING_RATE / 4), strict=True
        ):
            parameters["lr"] = rate * min(1, (index + 1) / 30, 1.4 * (1 - index / total))
        group = index % 3 == 2  # chroma has far fewer bits
        inputs, *truth = batch(pool, group, rng)
        adam.zero_grad()
        loss_of(nets[group](inputs), *truth).backward()
        nn.utils.clip_grad_norm_(nets[group].parameters(), 1)
        adam.step()
        if index % STEPS_PER_IMAGE == 0:
            pool = [*pool[1 - POOL :], new_example(rng)]
        if index % STEPS_PER_EXPORT == STEPS_PER_EXPORT - 1:
            store(nets, counts)
        if index == total // 2:
            counts = count(COUNTED_IMAGES // 8, rng)
    # The dead zones follow from the tables, and the counts from the dead zones.
    for images in (COUNTED_IMAGES // 8, COUNTED_IMAGES):
        store(nets, counts)
        counts = count(images, rng)
    store(nets, counts)


if __name__ == "__main__":
    fit(int(sys.argv[1]) if len(sys.argv) > 1 else 20_000)
