"""Which samples of a deep image are cheaper to store aside than to sense: hot pixels, stars, the sun, fill values.

One rule serves them all. Halving the range halves the error of every sample within it, which is worth some bits.
A sample outside it costs the bits of its value. The range to sense is the one that leaves the greatest profit.
"""

import numpy as np

from ccs_cli.images.planes import Range

_DRAWN = 1 << 14  # samples that stand for a plane
_CANDIDATES = 48  # of each kind, for an end of the range
_BITS_PER_OCTAVE = 1 / 8  # what half the error is worth, for each sample: about the share of measurements above 0
_FLAT_WORTH = 1 / 32  # of that, for a sample that repeats a neighbour: a flat area has little to resolve
_JUMP_BITS = 1.5  # sensing the jump to an outlier would cost this, too
_LEAST_BITS = 0.5  # to store a sample, over what sensing it would cost
_GAP = 1 / 8  # of the range; an outlier lies at least this far outside it
_NARROWEST = 16  # a range of fewer integers is resolved no better
_BLANK = 0.9  # the share of a plane that one value must fill to be a range by itself
_FINEST = 2.0**-12  # of all floats' range: how wide one float counts


def _draw(plane: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some counted samples, how many each stands for, and which share of its neighbours, left and above, differ."""
    drawn = np.random.default_rng(0).choice(plane.size, min(plane.size, _DRAWN), replace=False)
    drawn = drawn[counted.flat[drawn]]
    values = plane.flat[drawn]
    # All that lie beyond the drawn ones, so that no hot pixel is missed and no tail seems to have a gap.
    beyond = (plane < values.min()) | (plane > values.max()) if len(values) else True
    places = np.append(drawn, np.flatnonzero(beyond & counted))
    weights = np.where(np.arange(len(places)) < len(drawn), max(plane.size / _DRAWN, 1), 1)
    values = plane.flat[places]
    return values, weights, np.mean([values != plane.flat[places - back] for back in (1, plane.shape[1])], 0)


def _cuts(values: np.ndarray) -> np.ndarray:
    """Where a range may begin or end among sorted values: at the widest gaps, and ever more densely to the ends."""
    widest = np.argsort(np.diff(values), kind="stable")[-_CANDIDATES:] + 1
    ranks = np.geomspace(1, len(values), _CANDIDATES).round().astype(int)
    return np.unique(np.concatenate([widest, ranks, len(values) - ranks]))


@np.errstate(all="ignore")  # floats reach 1e308, and half of all pairs of ends are the wrong way round
def best_range(plane: np.ndarray, counted: np.ndarray) -> Range:
    """The range that is worth sensing of a plane in which some samples are `counted`."""
    samples, weights, novelty = _draw(plane, counted)
    distinct, index = np.unique(samples, return_inverse=True)
    values = distinct.astype(np.float64)
    # Storing an area of one value costs only along its edge, and a common value costs less than a rare one.
    shares = np.bincount(index, weights) / weights.sum()
    bits = np.maximum(-np.log2(shares) - _JUMP_BITS, _LEAST_BITS)
    cost = np.append(0, np.cumsum(bits * np.bincount(index, weights * novelty)))
    worth = np.append(0, np.cumsum(np.bincount(index, weights * np.where(novelty < 1, _FLAT_WORTH, 1))))

    cuts = _cuts(values)
    start, stop = cuts[:-1, None], cuts[None, 1:]
    whole = min(values[-1] - values[0], np.finfo(np.float64).max)
    width = values[stop - 1] - values[start]
    width = np.where(width, width, _FINEST * whole) if plane.dtype.kind == "f" else width.clip(_NARROWEST)
    # An end that lies in no gap cuts through a highlight, whose rim stays to be sensed. That forfeits an octave.
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    octaves = np.log2(whole) - np.log2(width) - (gaps[start] <= _GAP * width) - (gaps[stop] <= _GAP * width)
    profit = _BITS_PER_OCTAVE * octaves * (worth[stop] - worth[start]) - (cost[start] + cost[-1] - cost[stop])

    is_range = stop - start > (shares[start] < _BLANK)
    profit = np.where(is_range & (profit > 0), profit, 0)
    if not profit.any():
        return float(values[0]), float(values[-1])
    row, column = np.unravel_index(profit.argmax(), profit.shape)
    return float(values[start[row, 0]]), float(values[stop[0, column] - 1])


def find_outliers(pixels: np.ndarray, sensed: Range) -> np.ndarray:
    """A mask of the samples that lie well outside a range."""
    low, high = sensed
    margin = _GAP * high - _GAP * low
    return (pixels < np.float64(low - margin)) | (pixels > np.float64(high + margin))


@np.errstate(over="ignore", invalid="ignore")
def round_outliers(values: np.ndarray, sensed: Range, bits: int) -> np.ndarray:
    """Outliers moved towards the range, so that their distance from it has only a few significant bits."""
    end = values.astype(np.float64).clip(*sensed)
    fraction, exponent = np.frexp(values - end)
    rounded = (end + np.ldexp(np.trunc(fraction * 2**bits), exponent - bits)).astype(values.dtype)
    # The extremes are often fill values or saturation, and floats cannot hold every integer.
    exact = (values == values.min()) | (values == values.max()) | ~np.isfinite(rounded) | (np.abs(end) > 2**52)
    return np.where(exact, values, rounded)
