"""python gaussian.py: writes the tables of `entropy.by_segments` into the package.

Each is a rounded Gaussian, mixed with a little of a wider one so that outliers stay cheap.
"""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from scipy.special import erf

from ccs_cli.entropy import by_segments, rans
from ccs_cli.entropy.tokens import BASES, TOKENS

SIGMAS = 2 ** (np.arange(96) / 4 - 3)[:, None]  # in steps, by quarter octaves from 1/8
WIDER = 3  # the sigma of the wider Gaussian, over that of the main one
WIDER_SHARE = 0.004  # its share of the probability


def token_shares(sigmas: np.ndarray) -> np.ndarray:
    """(tables, TOKENS): the probability of each token, for rounded Gaussians."""
    edges = np.append((BASES - 0.5).clip(0), np.inf)
    return np.diff(erf(edges / sigmas / 2**0.5))


shares = (1 - WIDER_SHARE) * token_shares(SIGMAS) + WIDER_SHARE * token_shares(WIDER * SIGMAS)
# Every token gets a frequency of at least 1, and the likeliest gets what rounding leaves over.
frequencies = 1 + np.floor(shares * (rans.TOTAL - TOKENS)).astype(int)
frequencies[np.arange(len(SIGMAS)), frequencies.argmax(1)] += rans.TOTAL - frequencies.sum(1)
target = Path(by_segments.__file__).with_name("gaussian.safetensors")
save_file({"frequencies": frequencies.astype(np.uint16)}, target)
