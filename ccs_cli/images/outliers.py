"""Finding the samples of a deep image that are cheaper to store aside than to sense.

Such outliers are hot pixels, stars, the sun and fill values, and one rule finds them all. Halving
the sensed range halves the error of every sample within it, which is worth some bits. Each sample
outside the range costs the bits of its value. ccs senses the range with the greatest profit:

    profit = _BITS_PER_HALVING × halvings × samples inside − bits of the samples outside

The constants are rough estimates that we picked. They change which samples are stored aside, and
never how a file is decoded.
"""

import numpy as np

from ccs_cli.images.planes import Range

_DRAWN_SAMPLES = 1 << 14  # this many random samples stand for a channel
_CANDIDATES = 48  # an end of the range is tried at so many gaps, low ranks and high ranks
# What halving the error is worth, in bits for each sample. It is about the share of measurements
# that are not rounded to 0.
_BITS_PER_HALVING = 1 / 8
_FLAT_WEIGHT = 1 / 32  # the weight of a sample that equals a neighbour, and so has little detail
_JUMP_BITS = 1.5  # the cost of sensing the jump to an outlier, which is saved if it is stored aside
_MIN_BITS = 0.5  # the least that it costs to store a sample aside
_GAP = 1 / 8  # of the range's width; an outlier lies at least this far outside the range
_MIN_INTEGER_WIDTH = 16  # narrowing a range to fewer integers than this gains nothing
_BLANK_SHARE = 0.9  # the share of a channel that one value must fill to be a range by itself
_ONE_FLOAT_WIDTH = 2.0**-12  # a range of a single float counts as this share of the full width


def _draw_samples(channel: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, ...]:
    """Draws `valid` samples that stand for an (H, W) channel.

    Returns their values, how many samples each stands for, and for each the share of its two
    neighbours, left and above, that differ from it.
    """
    count = min(channel.size, _DRAWN_SAMPLES)
    drawn = np.random.default_rng(0).choice(channel.size, count, replace=False)
    drawn = drawn[valid.flat[drawn]]
    values = channel.flat[drawn]
    # Add every sample that is darker or brighter than all the drawn ones. Otherwise hot pixels
    # would be missed, and the histogram's tails would have false gaps.
    beyond = (channel < values.min()) | (channel > values.max()) if len(values) else True
    places = np.append(drawn, np.flatnonzero(beyond & valid))
    is_drawn = np.arange(len(places)) < len(drawn)
    weights = np.where(is_drawn, max(channel.size / _DRAWN_SAMPLES, 1), 1)
    values = channel.flat[places]
    differs = [values != channel.flat[places - back] for back in (1, channel.shape[1])]
    return values, weights, np.mean(differs, 0)


def _candidate_ends(values: np.ndarray) -> np.ndarray:
    """Returns the indices into sorted, distinct values at which a range may start or stop.

    They are at the widest gaps, and at ranks that lie ever closer together towards both ends.
    """
    widest_gaps = np.argsort(np.diff(values), kind="stable")[-_CANDIDATES:] + 1
    ranks = np.geomspace(1, len(values), _CANDIDATES).round().astype(int)
    return np.unique(np.concatenate([widest_gaps, ranks, len(values) - ranks]))


@np.errstate(all="ignore")  # floats reach 1e308, and half of all pairs of ends are in wrong order
def best_range(channel: np.ndarray, valid: np.ndarray) -> Range:
    """Returns the range with the greatest profit for the `valid` samples of an (H, W) channel."""
    samples, weights, differing = _draw_samples(channel, valid)
    distinct, value_index = np.unique(samples, return_inverse=True)
    values = distinct.astype(np.float64)

    # Running sums over the sorted values: of what storing them costs, and of the samples that
    # gain from a narrower range. A common value costs less than a rare one, and an area of one
    # value costs only along its edge.
    shares = np.bincount(value_index, weights) / weights.sum()
    bits = np.maximum(-np.log2(shares) - _JUMP_BITS, _MIN_BITS)
    cost = np.append(0, np.cumsum(bits * np.bincount(value_index, weights * differing)))
    gain_weights = weights * np.where(differing < 1, _FLAT_WEIGHT, 1)
    gain = np.append(0, np.cumsum(np.bincount(value_index, gain_weights)))

    # From here on, arrays are tables with an entry for each candidate range, values[start:stop].
    ends = _candidate_ends(values)
    start, stop = ends[:-1, None], ends[None, 1:]
    full_width = min(values[-1] - values[0], np.finfo(np.float64).max)
    width = values[stop - 1] - values[start]
    if channel.dtype.kind == "f":
        width = np.where(width, width, _ONE_FLOAT_WIDTH * full_width)
    else:
        width = width.clip(_MIN_INTEGER_WIDTH)
    # An end that lies in no gap of the histogram cuts through a highlight, whose rim is still
    # sensed. Such an end loses one halving, so the tails of noise and of photographs stay.
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    cuts_low, cuts_high = gaps[start] <= _GAP * width, gaps[stop] <= _GAP * width
    halvings = np.log2(full_width) - np.log2(width) - cuts_low - cuts_high
    cost_outside = cost[start] + cost[-1] - cost[stop]
    profit = _BITS_PER_HALVING * halvings * (gain[stop] - gain[start]) - cost_outside

    fewest_values = np.where(shares[start] < _BLANK_SHARE, 2, 1)
    profit = np.where((stop - start >= fewest_values) & (profit > 0), profit, 0)
    if not profit.any():
        return float(values[0]), float(values[-1])
    best_start, best_stop = np.unravel_index(profit.argmax(), profit.shape)
    return float(values[start[best_start, 0]]), float(values[stop[0, best_stop] - 1])


def find_outliers(pixels: np.ndarray, sensed_range: Range) -> np.ndarray:
    """Returns a mask of the samples that lie well outside a range."""
    low, high = sensed_range
    margin = _GAP * high - _GAP * low  # high − low could overflow
    return (pixels < np.float64(low - margin)) | (pixels > np.float64(high + margin))


@np.errstate(over="ignore", invalid="ignore")
def round_outliers(values: np.ndarray, sensed_range: Range, bits: int) -> np.ndarray:
    """Moves outliers towards the range, until their distance from it has only `bits` bits."""
    nearest_end = values.astype(np.float64).clip(*sensed_range)
    fraction, exponent = np.frexp(values - nearest_end)
    distance = np.ldexp(np.trunc(fraction * 2**bits), exponent - bits)
    rounded = (nearest_end + distance).astype(values.dtype)
    is_extreme = (values == values.min()) | (values == values.max())  # often a fill or saturation
    is_unreliable = ~np.isfinite(rounded) | (np.abs(nearest_end) > 2**52)  # past float64's integers
    return np.where(is_extreme | is_unreliable, values, rounded)
