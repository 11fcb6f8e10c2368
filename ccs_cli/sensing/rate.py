"""How much of an image to keep, and the search for a step that meets such a target."""

import math
import struct
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from ccs_cli.errors import OptionError
from ccs_cli.operators.ratio import Ratio, parse_ratio

# The steps that a user may ask for, in grey levels: limits that we picked.
_FINEST_STEP = 2.0**-10
_COARSEST_STEP = 1024
# The least step when unrounded pages are trimmed: half the spacing of 16-bit samples.
FINEST_FROM_PLAIN = 2.0**-9
# A budget, in bytes or in bits per pixel, must be below this, which keeps infinity out.
_MOST_BUDGET = 1e15
# What adaptive sensing may be tuned for: how a picture looks, or its squared error.
TUNES = "eye", "psnr"

# The search takes log(amount) for a straight line against log(step). It starts with this slope,
_USUAL_SLOPE = -0.9
# and keeps the slopes that it measures between these two, so that no try jumps too far.
_STEEPEST_SLOPE = -3.0
_FLATTEST_SLOPE = -0.2
# It gives up after this many tries, which bounds its time,
_MOST_TRIES = 16
# or once a step that fits is within this factor of one that does not.
_LEAST_STEP_RATIO = 1.001


class Rate(NamedTuple):
    """How much of an image to keep, as the user asked."""

    ratio: Fraction | None = None
    step: float | None = None  # in grey levels
    plain: bool = False  # whether measurements are stored unrounded
    size: int | None = None  # in bytes, for the whole file
    quality: float | None = None  # from 1 to 100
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
    options = "ratio", "step", "plain", "bpp", "size", "quality"
    values = ratio, step, plain or None, bpp, size, quality
    names = [name for name, value in zip(options, values, strict=True) if value is not None]
    if len(names) > 1 and names not in (["ratio", "step"], ["ratio", "plain"]):
        raise OptionError(f"--{' and --'.join(names)} cannot be used together")
    if step is not None and not _FINEST_STEP <= step <= _COARSEST_STEP:
        raise OptionError(
            f"the step must be from 0.001 to {_COARSEST_STEP} grey levels; "
            "--plain does not round at all"
        )
    if any(value is not None and not 0 < value < _MOST_BUDGET for value in (bpp, size)):
        raise OptionError("a budget must be a number above 0")
    if quality is not None and not 1 <= quality <= 100:
        raise OptionError("the quality must be from 1 to 100")
    if tune is not None and tune not in TUNES:
        raise OptionError(f"--tune takes {' or '.join(TUNES)}, not '{tune}'")
    if tune == "eye" and {"ratio", "step", "plain"} & set(names):
        raise OptionError(
            f"--tune eye needs a quality or a size; "
            f"with --{names[0]}, all measurements share one step"
        )
    if bpp is not None:
        size = math.floor(bpp * pixels / 8)
    return Rate(None if ratio is None else parse_ratio(ratio), step, plain, size, quality, tune)


def as_stored(step: float) -> float:
    """The step as a header will hold it, in 32 bits."""
    return struct.unpack("f", struct.pack("f", step))[0]


def search_step(
    amount_at: Callable[[float], float],
    target: float,
    step: float,
    bounds: tuple[float, float],
    slack: float,
) -> float:
    """The finest step that was tried, from `step` on, whose amount is within `target`.

    The amount, such as a size, falls as the step grows. The search stays within `bounds`, and
    stops once less than the share `slack` of the target is unused.
    """
    finest, coarsest = bounds
    too_fine = 0.0  # the coarsest step that exceeded the target
    fitting = math.inf  # the finest that did not
    slope = _USUAL_SLOPE
    previous = None
    aim = target * (1 - slack / 2)
    for _ in range(_MOST_TRIES):
        amount = amount_at(step)
        if amount > target:
            too_fine = step
        else:
            fitting = step
        has_no_room = fitting <= max(finest, too_fine * _LEAST_STEP_RATIO) or too_fine >= coarsest
        if has_no_room or 1 - slack <= amount / target <= 1:
            break
        if previous:
            previous_step, previous_amount = previous
            slope = math.log(amount / previous_amount) / math.log(step / previous_step)
            slope = min(max(slope, _STEEPEST_SLOPE), _FLATTEST_SLOPE)
        previous = step, amount
        step = min(max(step * (aim / amount) ** (1 / slope), finest), coarsest)
        if not too_fine < step < fitting:  # the line leaves the bracket, so bisect instead
            step = math.sqrt(too_fine * fitting)
    return min(fitting, coarsest)
