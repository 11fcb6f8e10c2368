"""Lossless coders: arrays of integers in, bytes out.

Every coder splits an integer into a token and raw bits (`tokens`), picks a table of frequencies for
the token, and codes it with rANS (`rans`). They differ in how they pick the table:

- `by_network` (coder 4) serves adaptive sensing, with the context model in `network`.
- `by_stages` (coder 2) reads the adaptive pages of format version 2, with that in `predictor`.
- `by_rows` (coder 1) serves fixed sensing on a grid of cells.
- `by_segments` (coder 3) serves operators on a whole scene.

A file names its coder by that number. What rANS calls a *symbol* is always a token.
"""

from functools import cache
from importlib.resources import files

import numpy as np
import safetensors.numpy


@cache
def stored_tensors(name: str) -> dict[str, np.ndarray]:
    """The tensors of `name`.safetensors in this folder, which are part of the file format."""
    return safetensors.numpy.load((files(__package__) / f"{name}.safetensors").read_bytes())
