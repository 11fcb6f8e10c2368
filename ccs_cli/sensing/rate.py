"""How much of an image to keep, as a ratio, a step, a quality or a size; and the search for a step that meets it."""

import math
import struct
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from ccs_cli.errors import OptionError
from ccs_cli.operators.ratio import Ratio, parse_ratio

_FINEST_STEP, _COARSEST_STEP = 2.0**-10, 1024
_MOST_BUDGET = 1e15
TUNES = "eye", "psnr"


class Rate(NamedTuple):
    """How much of an image to keep, as the user asked. `size` is in bytes, for the whole file."""

    ratio: Fraction | None = None
    step: float | None = None
    plain: bool = False
    size: int | None = None
    quality: float | None = None
    tune: str | None = None  # one of TUNES; with None, the samples decide


def make_rate(
    ratio: Ratio | None = None,
    step: float | None = None,
    plain: bool = False,
    bpp: float | None = None,
    size: int | None = None,
    quality: float | None = None,
    pixels: int = 1,
    tune: str | None = None,
) -> Rate:
    """Checks the options for the rate. `pixels` turns `bpp` into bytes."""
    given = {"ratio": ratio, "step": step, "plain": plain or None, "bpp": bpp, "size": size, "quality": quality}
    names = [name for name, value in given.items() if value is not None]
    if len(names) > 1 and names not in (["ratio", "step"], ["ratio", "plain"]):
        raise OptionError(f"--{' and --'.join(names)} cannot be used together")
    if step is not None and not _FINEST_STEP <= step <= _COARSEST_STEP:
        raise OptionError(f"the step must be from 0.001 to {_COARSEST_STEP} grey levels; --plain does not round at all")
    if any(value is not None and not 0 < value < _MOST_BUDGET for value in (bpp, size)):
        raise OptionError("a budget must be a number above 0")
    if quality is not None and not 1 <= quality <= 100:
        raise OptionError("the quality must be from 1 to 100")
    if tune is not None and tune not in TUNES:
        raise OptionError(f"--tune takes {' or '.join(TUNES)}, not '{tune}'")
    if tune == "eye" and {"ratio", "step", "plain"} & set(names):
        raise OptionError(f"--tune eye needs a quality or a size; with --{names[0]}, all measurements share one step")
    if bpp is not None:
        size = math.floor(bpp * pixels / 8)
    return Rate(None if ratio is None else parse_ratio(ratio), step, plain, size, quality, tune)


FINEST_FROM_PLAIN = 2.0**-9  # the least step when unrounded pages are trimmed: half the spacing of 16-bit samples
# Slopes of log(amount) against log(step).
_USUAL_SLOPE, _STEEPEST, _FLATTEST = -0.9, -3.0, -0.2
_MOST_TRIALS = 16
_CLOSE_ENOUGH = 1.001


def as_stored(step: float) -> float:
    """The step as a header will hold it, in 32 bits."""
    return struct.unpack("f", struct.pack("f", step))[0]


def search_step(
    amount_at: Callable[[float], float], target: float, step: float, bounds: tuple[float, float], slack: float
) -> float:
    """The finest step tried whose amount is within `target`; it stops once less than `slack` of that is unused."""
    finest, coarsest = bounds
    too_fine, fitting = 0.0, math.inf
    slope, last = _USUAL_SLOPE, None
    for _ in range(_MOST_TRIALS):
        amount = amount_at(step)
        too_fine, fitting = (step, fitting) if amount > target else (too_fine, step)
        cornered = fitting <= max(finest, too_fine * _CLOSE_ENOUGH) or too_fine >= coarsest
        if cornered or 1 - slack <= amount / target <= 1:
            break
        if last:
            slope = min(max(math.log(amount / last[1]) / math.log(step / last[0]), _STEEPEST), _FLATTEST)
        last, aim = (step, amount), target * (1 - slack / 2)
        step = min(max(step * (aim / amount) ** (1 / slope), finest), coarsest)
        if not too_fine < step < fitting:
            step = math.sqrt(too_fine * fitting)
    return min(fitting, coarsest)
