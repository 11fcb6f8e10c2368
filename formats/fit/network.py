"""python network.py [STEPS]: fits the context network and the tables of coder 4, and writes them into the package.

The real encoder runs beside the fit with the weights so far, so the network learns from what it will choose and see.
"""

import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.numpy import save_file
from torch import Tensor, nn

from ccs_cli.entropy import by_network, network, rans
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

HELD_BACK_ONE_IN = 10
CID22, BSDS400 = (
    [
        path
        for index, path in enumerate(dataset_images(name, lambda done: None))
        if index % HELD_BACK_ONE_IN
    ]
    for name in ("cid22", "bsds400")
)
OPERATOR = Lattice(*lattice_matrices())
# For luma and chroma: the first layer's units, how many of them the neighbours see, and the second layer's units.
WIDTHS = (32, 12, 24), (16, 6, 16)
HIDDEN_UNIT = 64  # of a hidden integer, for ROOT_UNIT of evidence
MOST_UNITS = MOST_HIDDEN / HIDDEN_UNIT
POOL, STEPS_PER_IMAGE, STEPS_PER_EXPORT = 160, 3, 150
CROPS, SIDE = 14, 12  # cells
RATE, DAMPING = 0.012, 0.02
LEAST_ROOT = 0.17
LEAST_ROUNDED, LEAST_CHOSEN = 0.62, 0.35  # of the step, and of the threshold
# Sizes follow a Burr law, scaled so that its mean is the prediction.
POWER, TAIL = 1.25, 7.0
LOG_MEAN = (
    math.log(TAIL) / POWER
    + math.lgamma(TAIL - 1 / POWER)
    + math.lgamma(1 + 1 / POWER)
    - math.lgamma(TAIL)
)
FLOOR_SHARE = 0.3  # of the least size that matters
FAR_TOO_LOW, SURPRISE_PRICE = 3.0, 10.0  # a factor between roots; nats for each root beyond it
COUNTED_IMAGES, PRIOR_WEIGHT = 700, 200
LIMITS = np.append(BASES, MAX_MAGNITUDE + 1)


class Seen(NamedTuple):
    """One encode. Each array is (rows, h, w)."""

    inputs: list[Tensor]  # for each group, in roots of a step
    sizes: list[Tensor]  # the logs of the true ones
    least: float  # it does not matter how far below this a size lies
    chosen: bool


def random_measurements(rng: np.random.Generator) -> np.ndarray:
    paths = CID22 if rng.random() < 0.65 else BSDS400
    image = Image.open(paths[rng.integers(len(paths))]).convert("RGB")
    if rng.random() < 0.1:
        image = draw_picture(image, rng).convert("RGB")
    elif rng.random() < 0.4:  # larger photos are softer, and rescaling hides the blocks of a JPEG
        scale = rng.uniform(0.7, 1.7)
        image = image.resize([round(side * scale) for side in image.size], Image.Resampling.LANCZOS)
    pixels = np.rot90(np.asarray(image), rng.integers(4))[:, :: rng.choice([-1, 1])]
    top, left = (rng.integers(max(side - 400, CELL)) for side in pixels.shape[:2])
    window = Planes(pixels).window(slice(top, top + 400), slice(left, left + 400), CELL)
    return np.ascontiguousarray(OPERATOR.sense(np.stack(window)).swapaxes(0, 1))


def random_encode(rng: np.random.Generator) -> tuple[RoundedPatch, np.ndarray, float]:
    """A patch; and in the unit of its evidence, the true sizes and the least that matters."""
    y, kind, step = random_measurements(rng), rng.random(), 2 * 40 ** rng.random() ** 0.6
    if kind < 0.55:
        patch = steps.scaled(y, steps.FOR_THE_EYE if kind < 0.3 else steps.FOR_PSNR)
        return selection.round_every_row(patch, step), np.abs(y) / step, LEAST_ROUNDED
    if kind < 0.75:
        threshold = step * 2 ** rng.normal(0, 0.3)
        rounded = selection.round_by_policy(
            y, step, threshold, selection.AtThreshold(threshold), True
        )
        return rounded, np.abs(y) / step / 2**rounded.coarseness, LEAST_CHOSEN
    # As with --step, or unrounded. Then the threshold is only a guess.
    threshold, coarseness = 0.6 * 80 ** rng.random(), rng.integers(1, 9)
    unit = threshold * 2 ** rng.normal(0.2, 0.9)
    rounded = selection.round_by_policy(
        y, unit / 2**coarseness, unit, selection.AtThreshold(threshold), False
    )
    return rounded, np.abs(y) / unit, LEAST_CHOSEN * min(threshold / unit, 1)


class Recorded(Context):
    last: Context

    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        Recorded.last = self


selection.Context = Recorded


def seen_in_encode(rng: np.random.Generator) -> Seen:
    patch, sizes, least = random_encode(rng)
    list(patch.turns)
    shape, context = sizes.shape[2:], Recorded.last
    inputs = [torch.tensor(each / ROOT_UNIT).view(-1, *shape).bfloat16() for each in context.inputs]
    logs = [
        torch.tensor(np.log(np.maximum(sizes[1:, group], least / 8))).flatten(0, 1).half()
        for group in GROUPS
    ]
    return Seen(
        [inputs[0], torch.cat([inputs[1], inputs[0]])], logs, math.log(least), context.chosen
    )


def batch(pool: list[Seen], group: int, rng: np.random.Generator) -> tuple[Tensor, ...]:
    """The fields of Seen, for n crops: inputs (inputs, n, side, side), and the sizes of the inner cells."""
    inputs, sizes, least, chosen = [], [], [], []
    for seen in (pool[index] for index in rng.integers(len(pool), size=CROPS)):
        top, left = (rng.integers(side - SIDE + 1) for side in seen.sizes[0].shape[1:])
        inputs.append(seen.inputs[group][:, top : top + SIDE, left : left + SIDE])
        sizes.append(seen.sizes[group][:, top + 1 : top + SIDE - 1, left + 1 : left + SIDE - 1])
        least.append([[seen.least]])
        chosen.append([[seen.chosen]])
    return (
        torch.stack(inputs, 1),
        torch.stack(sizes, 1).float(),
        torch.tensor(least),
        torch.tensor(chosen),
    )


class Net(nn.Module):
    """The networks of all stages of a group, side by side."""

    def __init__(self, group: int) -> None:
        super().__init__()
        (width, self.shared, second), planes, stages = WIDTHS[group], group + 1, len(STAGES)
        own = first_row_input(planes) + (ROWS - 1) * planes
        inputs = own + group * (first_row_input(1) + ROWS - 1)
        self.mask, self.start = (
            torch.zeros(stages, inputs, dtype=torch.bool),
            torch.zeros(stages, width, inputs),
        )
        self.outputs = [(rows.stop - rows.start) * planes for rows in STAGES]
        for stage, rows in enumerate(STAGES):
            known = first_row_input(planes) + (rows.start - 1) * planes
            self.mask[stage, :known] = True
            self.mask[stage, own:][guide_inputs(stage)] = bool(group)
            recent = slice(max(known - 2 * self.outputs[stage], 4), known)
            self.start[stage, :, recent] = (
                1.6 * torch.rand(width, recent.stop - recent.start) / (known - recent.start)
            )
            self.start[stage, :, 0] = 0.04 + 0.05 * torch.randn(width)
        self.whitening = [torch.eye(int(count)) for count in self.mask.sum(1)]
        self.first = nn.ParameterList(torch.zeros(width, len(each)) for each in self.whitening)
        mixed = width + 2 * self.shared
        self.second = nn.Parameter(0.12 * torch.randn(stages, second, mixed) + 0.7 / mixed)
        self.last = nn.Parameter(torch.full((stages, max(self.outputs), second), 0.8 / second))

    def whiten(self, inputs: Tensor) -> None:
        """The inputs are all positive and much alike, which Adam alone takes long to get over."""
        inputs = inputs.flatten(1).float()
        moments = inputs @ inputs.T / inputs.shape[1] + DAMPING * torch.eye(len(inputs))
        for stage, mask in enumerate(self.mask):
            values, vectors = torch.linalg.eigh(moments[mask][:, mask])
            self.whitening[stage] = (
                (vectors / values.sqrt()) @ vectors.T / math.sqrt(len(values)) * 1.5
            )

    def first_layers(self) -> list[Tensor]:
        parts = zip(self.start, self.mask, self.first, self.whitening, strict=True)
        return [start[:, mask] + learned @ whitening for start, mask, learned, whitening in parts]

    def forward(self, inputs: Tensor) -> Tensor:
        roots, shape = [], inputs.shape[1:]
        stages = zip(
            self.first_layers(), self.mask, self.second, self.last, self.outputs, strict=True
        )
        for first, mask, second, last, outputs in stages:
            hidden = (
                (first.bfloat16() @ inputs.flatten(1)[mask])
                .view(-1, *shape)
                .float()
                .clamp(0, MOST_UNITS)
            )
            shared = hidden[: self.shared]
            vertical = shared[..., :-2, 1:-1] + shared[..., 2:, 1:-1]
            horizontal = shared[..., 1:-1, :-2] + shared[..., 1:-1, 2:]
            mixed = torch.cat([hidden[..., 1:-1, 1:-1], vertical, horizontal]).flatten(1)
            roots.append(last[:outputs] @ (second @ mixed).clamp(0, MOST_UNITS))
        return torch.cat(roots).view(-1, shape[0], SIDE - 2, SIDE - 2)


def loss_of(roots: Tensor, sizes: Tensor, least: Tensor, chosen: Tensor) -> Tensor:
    """Bits for a cell, but for a constant. Below LEAST_ROOT, the log goes on as a straight line."""
    log_mean = 2 * (roots.clamp(min=LEAST_ROOT).log() + (roots / LEAST_ROOT - 1).clamp(max=0))
    z = POWER * (torch.maximum(sizes, least) - log_mean + LOG_MEAN) - math.log(TAIL)
    soft = F.softplus(z)
    nats = torch.where(
        sizes < least, -torch.log(1e-9 - torch.expm1(-TAIL * soft)), (TAIL + 1) * soft - z
    )
    # A large measurement that is not chosen costs its energy, far more than the bits of a surprise.
    floor = least + math.log(FLOOR_SHARE)
    log_mean = torch.logaddexp(log_mean, floor)
    laplace = (torch.logaddexp(sizes, floor) - log_mean).exp() + log_mean
    laplace = (
        laplace + ((sizes / 2).exp() / FAR_TOO_LOW - roots).relu() * SURPRISE_PRICE
    )  # also where it is flat
    return torch.where(chosen, laplace, nats).sum(0).mean() / math.log(2)


def as_integers(matrix: Tensor, most_inputs: np.ndarray | float) -> np.ndarray:
    """Each row gets the largest power of two that keeps its weights in 8 bits and its sums exact."""
    weights = matrix.detach().double().numpy()
    room = np.minimum(
        127 / np.abs(weights).max(1), 0.95 * 2**24 / (np.abs(weights) * most_inputs).sum(1)
    )
    shift = np.floor(np.log2(room)).clip(max=24)[:, None]
    return np.hstack([np.rint(weights * 2**shift), shift]).astype(np.int8)


def store(nets: list[Net], counts: np.ndarray) -> None:
    frequencies = 1 + np.floor(
        counts / counts.sum(1, keepdims=True) * (rans.TOTAL - TOKENS)
    ).astype(np.int64)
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
    save_file(tensors, str(network.NETWORK_FILE))
    for cached in (
        network._stored,
        network.layers_of,
        network.frequencies,
        network.bit_costs,
        selection._dead_zones,
    ):
        cached.cache_clear()


def laplace(means: np.ndarray, spread: tuple[float, ...], first_limit: float) -> np.ndarray:
    """The chance of each token, for a mixture of exponential magnitudes, if token 1 starts at `first_limit`."""
    limits = np.maximum(LIMITS - 1 + first_limit, 0) * (LIMITS > 0)
    return np.mean([-np.diff(np.exp(-limits / (factor * means[:, None]))) for factor in spread], 0)


def prior() -> np.ndarray:
    sizes = np.array(
        [(network.class_floor(index) / ROOT_UNIT) ** 2 * 1.09 for index in range(network.CLASSES)]
    )
    residuals = np.append(0.04, 2 ** (np.arange(1, network.ROW_ZERO_CLASSES) / 2 - 4))
    gaps = 1.4 * 2.0 ** np.arange(network.ESCAPE_TABLE - network.GAP_TABLES)
    families = [laplace(sizes, (0.7, 1, 1.3), 0.7)] * 4 + [laplace(residuals, (0.4, 1, 2), 0.5)] * 2
    return np.vstack([*families, laplace(gaps, (0.1, 1, 2), 0), laplace(np.array([0.5]), (1,), 1)])


def runs_of(patch: RoundedPatch) -> Iterator[by_network.Run]:
    yield from (run for _, run in by_network.row_zero_runs(patch.residuals(), len(patch.means)))
    yield from (run for turn in patch.turns for run in by_network.turn_runs(turn))


def count(images: int, rng: np.random.Generator) -> np.ndarray:
    runs = (run for _ in range(images) for run in runs_of(random_encode(rng)[0]))
    counts = sum(np.bincount(run.codes, minlength=network.TABLE_COUNT * TOKENS) for run in runs)
    return counts.reshape(-1, TOKENS) + PRIOR_WEIGHT * prior()


def fit(total: int) -> None:
    torch.manual_seed(0)
    rng, nets, counts = np.random.default_rng(0), [Net(0), Net(1)], prior()
    store(nets, counts)
    pool = [seen_in_encode(rng) for _ in range(POOL // 2)]
    for group, net in enumerate(nets):
        net.whiten(torch.cat([batch(pool, group, rng)[0] for _ in range(12)], 1))
    first = [weights for net in nets for weights in net.first]
    later = [weights for net in nets for weights in (net.second, net.last)]
    adam = torch.optim.Adam([{"params": first}, {"params": later}], betas=(0.9, 0.98))
    for index in range(total):
        for parameters, rate in zip(adam.param_groups, (RATE, RATE / 4), strict=True):
            parameters["lr"] = rate * min(1, (index + 1) / 30, 1.4 * (1 - index / total))
        group = index % 3 == 2  # chroma has far fewer bits
        inputs, *truth = batch(pool, group, rng)
        adam.zero_grad()
        loss_of(nets[group](inputs), *truth).backward()
        nn.utils.clip_grad_norm_(nets[group].parameters(), 1)
        adam.step()
        if index % STEPS_PER_IMAGE == 0:
            pool = [*pool[1 - POOL :], seen_in_encode(rng)]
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
