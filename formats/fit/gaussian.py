"""Writes the tables of the coder by segments: rounded Gaussians, with a little of a wider one against outliers."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from scipy.special import erf

from ccs_cli.entropy import by_segments, rans
from ccs_cli.entropy.tokens import BASES, TOKENS

SIGMAS = 2 ** (np.arange(96) / 4 - 3)[:, None]
WIDER, WIDER_SHARE = 3, 0.004


def token_shares(sigmas: np.ndarray) -> np.ndarray:
    edges = np.append((BASES - 0.5).clip(0), np.inf)
    return np.diff(erf(edges / sigmas / 2**0.5))


shares = (1 - WIDER_SHARE) * token_shares(SIGMAS) + WIDER_SHARE * token_shares(WIDER * SIGMAS)
frequencies = 1 + np.floor(shares * (rans.TOTAL - TOKENS)).astype(int)
frequencies[np.arange(len(SIGMAS)), frequencies.argmax(1)] += rans.TOTAL - frequencies.sum(1)
target = Path(by_segments.__file__).with_name("gaussian.safetensors")
save_file({"frequencies": frequencies.astype(np.uint16)}, target)
