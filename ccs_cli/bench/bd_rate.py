"""The Bjøntegaard delta rate: the bits of one method against another's, at equal quality."""

import math
from collections import defaultdict
from collections.abc import Sequence

from scipy.interpolate import PchipInterpolator

from ccs_cli.bench.records import Record, metrics_of, score_sign

# Points of bits per pixel and a score that rises with quality.
Curve = Sequence[tuple[float, float]]


def _log_rate(curve: Curve) -> PchipInterpolator | None:
    """The logarithm of the rate as a function of the score; None if there are too few points.

    A point is left out if a cheaper one scores as well, or if its score is infinite.
    """
    scores: list[float] = []
    log_rates = []
    for bpp, score in sorted(curve):
        if max(scores, default=-math.inf) < score < math.inf:
            scores.append(score)
            log_rates.append(math.log(bpp))
    return PchipInterpolator(scores, log_rates) if len(scores) > 1 else None


def bd_rate(curve: Curve, anchor: Curve) -> float | None:
    """-0.2 is 20% fewer bits than `anchor`, over the scores that both reach; None if none."""
    own, theirs = _log_rate(curve), _log_rate(anchor)
    if own is None or theirs is None:
        return None
    low = max(own.x[0], theirs.x[0])
    high = min(own.x[-1], theirs.x[-1])
    if low >= high:
        return None
    area_between = own.integrate(low, high) - theirs.integrate(low, high)
    return math.expm1(area_between / (high - low))


def bd_key(score_name: str) -> str:
    """The key under which a record holds its BD-rate by that score."""
    return "bd_rate" if score_name == "psnr" else f"bd_rate:{score_name}"


def _bd_rates(records: Sequence[Record], anchor: str, score_name: str) -> list[float | None]:
    """For each record, the BD-rate of the curve that it lies on."""
    sign = score_sign(records, score_name)
    keys = [(record["dataset"], record["image"], record["method"]) for record in records]
    curves = defaultdict(list)
    for key, record in zip(keys, records, strict=True):
        if record["bpp"] and not record["noise"] and record.get(score_name) is not None:
            curves[key].append((record["bpp"], sign * record[score_name]))
    rates = {
        (dataset, image, method): bd_rate(curve, curves.get((dataset, image, anchor), []))
        for (dataset, image, method), curve in curves.items()
    }
    return [rates.get(key) for key in keys]


def with_bd_rates(records: Sequence[Record], anchor: str) -> list[Record]:
    """The records with BD-rates against the method `anchor`, by PSNR and by each further metric."""
    extended = [record | {"bd_anchor": anchor} for record in records]
    for name in ("psnr", *metrics_of(records)):
        for record, rate in zip(extended, _bd_rates(records, anchor, name), strict=True):
            record[bd_key(name)] = rate
    return extended
