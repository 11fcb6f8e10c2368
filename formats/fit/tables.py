"""python tables.py: counts the frequency tables on training images, for the predictor that is in place."""

from fractions import Fraction

import numpy as np
from crops import TRAINING
from PIL import Image
from safetensors.numpy import save_file

from ccs_cli.entropy import predictor as tables
from ccs_cli.entropy import rans
from ccs_cli.entropy.by_stages import turn_runs
from ccs_cli.entropy.tokens import BASES, MAX_MAGNITUDE, TOKENS
from ccs_cli.images.planes import Planes
from ccs_cli.sensing import selection
from ccs_cli.sensing.operators.lattice import CELL, Lattice, lattice_matrices
from ccs_cli.sensing.selection import WithinBudget, round_by_policy, round_every_row

ROUNDS = 3  # the dead zones follow from the tables, and the counts from the dead zones
PRIOR_WEIGHT = 300  # counts
LIMITS = np.append(BASES, MAX_MAGNITUDE + 1)


def laplace(mean: float, first_limit: float) -> np.ndarray:
    """The chance of each token, if magnitudes are exponential and token 1 starts at `first_limit`."""
    return -np.diff(np.exp(-np.maximum(LIMITS - 1 + first_limit, 0) * (LIMITS > 0) / mean))


def prior() -> np.ndarray:
    """A mixture around each class's size; and for the gaps, which are never 0, a wide one."""
    sizes = [float(tables.class_floor(index)) * 1.1 / 16 for index in range(tables.CLASSES)] * 2
    rows = [np.mean([laplace(size * factor, 0.65) for factor in (0.5, 1, 1.6)], 0) for size in sizes]
    gaps = 1.4 * 2.0 ** np.arange(tables.ESCAPE_TABLE - tables.GAP_TABLES)
    rows += [np.mean([laplace(gap * factor, 0) for factor in (0.1, 1, 2)], 0) for gap in gaps]
    return np.array([*rows, laplace(0.5, 1)])


def store(counts: np.ndarray) -> None:
    frequencies = 1 + np.floor(counts / counts.sum(1, keepdims=True) * (rans.TOTAL - TOKENS)).astype(np.int64)
    frequencies[np.arange(len(counts)), counts.argmax(1)] += rans.TOTAL - frequencies.sum(1)
    save_file({"frequencies": frequencies.astype(np.uint16)}, str(tables.TABLES_FILE))
    for cached in (tables.frequencies, tables.bit_costs, selection._dead_zones):
        cached.cache_clear()


def count(paths: list, rng: np.random.Generator) -> np.ndarray:
    operator, counts = Lattice(*lattice_matrices()), np.zeros(tables.TABLE_COUNT * TOKENS)
    for path in paths:
        image = Image.open(path).convert("RGB")
        # Rescaling hides the blocks of the JPEG that each training image is.
        image = image.resize([int(side * scale) for scale in [rng.uniform(0.6, 1)] for side in image.size])
        planes = np.stack(Planes(np.asarray(image)).window(slice(None), slice(None), CELL))
        y = np.ascontiguousarray(operator.sense(planes).swapaxes(0, 1))
        drafts = [round_every_row(y, step) for step in 2 * 50 ** rng.random(3) ** 0.6]
        ratio = Fraction(1, rng.choice([4, 8, 16, 32]).item())
        step = ratio**-0.8 * rng.uniform(0.7, 1.4)
        drafts.append(round_by_policy(y, step, step, WithinBudget(int(ratio * y.size)), True))
        for run in (run for draft in drafts for turn in draft.turns for run in turn_runs(turn)):
            counts += np.bincount(run.codes, minlength=len(counts))
    return counts.reshape(-1, TOKENS)


if __name__ == "__main__":
    store(prior())
    for index in range(ROUNDS):
        paths = TRAINING if index == ROUNDS - 1 else TRAINING[index::8]
        store(count(paths, np.random.default_rng(index)) + PRIOR_WEIGHT * prior())
