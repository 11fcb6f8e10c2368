"""From readings and any linear operator straight to a picture."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from ccs_cli.codec.decode import Decoder
from ccs_cli.decoders.base import RunOptions
from ccs_cli.errors import OptionError
from ccs_cli.lab.importing import checked_shape, import_measurements
from ccs_cli.lab.noise import Noise
from ccs_cli.operators import seeded
from ccs_cli.operators.foreign import Foreign, is_foreign
from ccs_cli.operators.matrix import MatrixChoice, scene_of, sensing_matrix
from ccs_cli.operators.transform import Patterns

# Another library's operator within both limits is written out as a matrix, which tells most about
# its readings. Beyond them, factorising it would take longer than iterating with it.
_MOST_ROWS = 2048
_MOST_NUMBERS = 1 << 24


def _so_far(
    y: np.ndarray, choice: MatrixChoice, shape: Sequence[int] | None, pairs: bool
) -> tuple[np.ndarray, MatrixChoice]:
    """For a camera that is still running: its whole groups of readings, and their patterns."""
    if shape is None or (isinstance(choice, str) and choice in seeded.KINDS):
        return y, choice
    sides = checked_shape(shape)
    patterns = sensing_matrix(choice, shape=sides)
    group = max(patterns.shown if isinstance(patterns, Patterns) else 1, 1 + pairs)
    if patterns.grid.cells(*sides) != (1, 1) or len(y) < group:
        return y, patterns
    y = y[: len(y) - len(y) % group]
    if isinstance(patterns, Patterns):
        return y, replace(patterns, ratio=None)
    return y, patterns.first(len(y) // group)


def reconstruct(
    y: Any,
    operator: Any,
    shape: Sequence[int] | None = None,
    *,
    noise: Noise = None,
    fast: bool = False,
    passes: int | None = None,
    best: bool = False,
    device: str = "auto",
    **options: Any,
) -> np.ndarray:
    """The grey scene x from y = Φx, in its own units: float32 of `shape`, or a stack of frames.

    `operator` is whatever `import_measurements` takes as a matrix, and `options` are those of that
    function. It may also be a SciPy `LinearOperator` or sparse matrix on the flattened scene, or an
    object with deepinv's `A` and `A_adjoint`, for which y is a batch.

    `fast`, `passes`, `best` and `device` are those of `Decoder`. For a preview, a vector y may hold
    only the first readings of patterns that cover the `shape`.
    """
    shape = scene_of(operator) if shape is None else shape
    if is_foreign(operator):
        if shape is None:
            raise OptionError("an operator needs the scene's shape")
        foreign = Foreign.of(operator, checked_shape(shape), y)
        frames, unused = foreign.readings(y)
        if noise is None and unused.any():  # outputs that see nothing hold noise alone
            noise = float(np.sqrt(np.mean(unused**2)))
        elif not (noise is None or isinstance(noise, Real | str)):
            noise = foreign.readings(noise)[0].T
        if foreign.rows > _MOST_ROWS or foreign.rows * math.prod(shape) > _MOST_NUMBERS:
            is_one_sigma = noise is None or (isinstance(noise, Real) and noise >= 0)
            if options or not is_one_sigma or np.isnan(frames).any():
                allowed = "one sigma as its noise, no NaN, and no other options"
                raise OptionError(f"an operator this large takes {allowed}")
            from ccs_cli.lab.matrix_free import scenes_of

            run = RunOptions(device, fast=fast, passes=passes, best=best)
            run.check()
            return _stacked(scenes_of(foreign, frames, noise, run))  # type: ignore[arg-type]
        y, operator = frames.T, foreign.patterns()
    elif isinstance(y, np.ndarray) and y.ndim == 1:
        y, operator = _so_far(y, operator, shape, options.get("pairs", False))
    decoder = Decoder(matrix=operator, fast=fast, passes=passes, best=best, device=device)
    encoded = import_measurements(y, operator, shape, noise=noise, **options)
    return _stacked([picture.pixels for picture in decoder.batch([encoded])[0]])


def _stacked(scenes: list[np.ndarray]) -> np.ndarray:
    return scenes[0] if len(scenes) == 1 else np.stack(scenes)
