"""Result rows: scoring one outcome, averaging over images, and comparing curves."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from numbers import Real
from pathlib import PurePath
from statistics import fmean
from typing import Any, get_args

import numpy as np
from scipy.interpolate import PchipInterpolator

from ccs_cli import __version__
from ccs_cli.bench.methods import MethodSensing, Outcome, Task
from ccs_cli.bench.metrics import Metric
from ccs_cli.bench.protocols import as_scored, luma_ssim, psnr, ssim
from ccs_cli.decoders.device import device_name, pick_device
from ccs_cli.errors import CcsError, printable
from ccs_cli.sensing.rate import TUNES

Row = dict[str, Any]
Metrics = Mapping[str, Metric]
Curve = Sequence[tuple[float, float]]  # points of bits per pixel and a score that rises with quality

CONDITIONS = ("step", "noise")  # a run may have several values of each, beside its rates
_SENSING_PHRASES = {
    "fixed": "fixed sensing",
    "adaptive": "adaptive sensing",
    "every row": "every row",
    "none": "no sensing",
    None: "sensing not stated",
}
_SCORES = ("psnr", "ssim", "luma_ssim")
_COUNTS = ("parameters", "multiply_adds")
_COSTS = ("encode_seconds", "decode_seconds", *_COUNTS)
_MEASURES = ("ratio", "bpp", *_SCORES, *_COSTS)


def blank_row(method: str, task: Task, protocol: str, metrics: Metrics) -> Row:
    """What was asked and where it ran, with no measure filled in."""
    falling = [name for name, metric in metrics.items() if metric.lower_is_better]
    return {
        "method": method,
        "sensing": None,
        "target": task.target,
        **dict.fromkeys([*_MEASURES, *metrics]),
        "ratio": task.ratio and float(task.ratio),
        "absent": None,
        "protocol": protocol,
        "planes": "RGB" if task.image.ndim == 3 else "luma",
        "tune": task.tune,
        "step": task.step,
        "as_file": task.as_file,
        "noise": task.noise,
        "payload_only": task.payload_only,
        "seed": task.seed,
        "device": device_name(pick_device(task.device)),
        "weights": None,
        "sized_by": None,
        **({"matrix": task.matrix.digest} if task.matrix else {}),
        **({"metrics": ",".join(metrics), "lower_is_better": ",".join(falling)} if metrics else {}),
        "version": __version__,
    }


def metrics_of(rows: Sequence[Row]) -> list[str]:
    """The keys of the scores that were asked for beside PSNR and SSIM."""
    return list(dict.fromkeys(name for row in rows for name in (row.get("metrics") or "").split(",") if name))


def direction(rows: Sequence[Row], score_name: str) -> int:
    """1 if a higher score is better, and -1 if a lower one is."""
    return -1 if any(score_name in (row.get("lower_is_better") or "").split(",") for row in rows) else 1


def sensing_of(row: Row) -> str:
    """The row's kind of sensing as tables show it, which is empty only if the row is absent."""
    return row["sensing"] or ("" if row["absent"] else "not stated")


def sensing_phrase(row: Row) -> str:
    """The row's kind of sensing and its tuning, for a legend or a caption."""
    tuning = {"eye": ", tuned for the eye", "psnr": ", tuned for PSNR"}.get(row.get("tune", ""), "")
    return _SENSING_PHRASES[row["sensing"]] + tuning


def short_name(name: str, names: Sequence[str]) -> str:
    """A file's own name, with as many of its folders as tell it from its namesakes among `names`."""
    own = PurePath(name)
    others = {PurePath(other).parts for other in set(names)} - {own.parts}
    length = next(length for length in count(1) if all(other[-length:] != own.parts[-length:] for other in others))
    return printable(str(PurePath(*own.parts[-length:])))


def shown_name(row: Row, names: Sequence[str]) -> str:
    """What a picture calls the row's method. `names` are those of all methods in it."""
    return printable(row.get("label") or "") or short_name(row["method"], names)


def with_label(row: Row, labels: Mapping[str, str]) -> Row:
    """`labels` has the user's names for methods."""
    return row | {"label": labels[row["method"]]} if row.get("method") in labels else row


def is_ratio(target: str) -> bool:
    return " " not in target  # unlike "0.5 bpp" and "quality 75"


def varying(rows: Sequence[Row]) -> list[str]:
    """The conditions in which the rows differ."""
    return [name for name in CONDITIONS if len({row.get(name) for row in rows}) > 1]


def stated(row: Row, conditions: Sequence[str]) -> list[str]:
    """Such as "noise 5", for each of the conditions that the row has."""
    return [f"{name} {row[name]:g}" for name in conditions if row.get(name)]


def _between(smaller: Row, larger: Row, bpp: float, metrics: Metrics) -> Row:
    """The scores at `bpp`, linear in its logarithm."""
    share = math.log(bpp / smaller["bpp"]) / math.log(larger["bpp"] / smaller["bpp"])
    given = [name for name in (*_SCORES, *metrics) if None not in (smaller[name], larger[name])]
    known = [name for name in given if math.isfinite(smaller[name] + larger[name])]
    return {name: smaller[name] + share * (larger[name] - smaller[name]) for name in known} | {"bpp": bpp}


def _measured(name: str, metric: Metric, reference: np.ndarray, image: np.ndarray) -> float | None:
    """A user's metric gets copies, so that it cannot spoil the next score. It may answer with a tensor."""
    try:
        value: Any = metric.measure(reference.copy(), image.copy())
    except MemoryError:
        raise
    except Exception as error:
        raise CcsError(f"the metric {name} failed with {type(error).__name__}: {error}") from error
    if value is None:
        return None
    number = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
    if not isinstance(number, Real):
        raise CcsError(f"the metric {name} must return one number, but its {type(value).__name__} is not one")
    if not math.isfinite(number):
        raise CcsError(f"the metric {name} returned {number}; it must return a finite number, or None")
    return float(number)


def score(task: Task, outcome: Outcome, metrics: Metrics, interpolate: bool) -> Row:
    """With `interpolate`, a codec is scored at exactly the size wanted, between its two settings around it."""
    if np.shape(outcome.image) != task.image.shape:
        raise CcsError(f"the method returned the shape {np.shape(outcome.image)} for an image of {task.image.shape}")
    kinds = get_args(MethodSensing)
    if outcome.sensing not in (None, *kinds):
        raise CcsError(f"the method calls its sensing '{outcome.sensing}'; use one of {', '.join(kinds)}")
    if outcome.tune not in (None, *TUNES):
        raise CcsError(f"the method calls its tuning '{outcome.tune}'; use {' or '.join(TUNES)}")
    image = as_scored(task.image, outcome.image)
    row: Row = {
        **{name: getattr(outcome, name) for name in (*_COSTS, "weights", "sensing", "tune", "sized_by")},
        "psnr": psnr(task.image, image),
        "ssim": ssim(task.image, image),
        "luma_ssim": luma_ssim(task.image, image) if image.ndim == 3 else None,
        **{name: _measured(name, metric, task.image, image) for name, metric in metrics.items()},
        "bpp": outcome.size and 8 * outcome.size / task.pixels,
    }
    if outcome.ratio:
        row["ratio"] = float(outcome.ratio)
    if interpolate and outcome.above and outcome.size:
        wanted, larger = outcome.above
        row |= _between(row, score(task, larger, metrics, False), 8 * wanted / task.pixels, metrics)
    return row


def average(rows: list[Row]) -> Row:
    """The first row, with the mean of each measure that all rows have."""
    measures = [*_MEASURES, *metrics_of(rows)]
    means = {name: fmean(row[name] for row in rows) for name in measures if all(row[name] is not None for row in rows)}
    counts = {name: round(means[name]) for name in _COUNTS if name in means}
    return rows[0] | dict.fromkeys(measures) | means | counts


def _log_rate(curve: Curve) -> PchipInterpolator | None:
    """The logarithm of the rate as a function of the score, through the points that no cheaper point matches."""
    log_rates: dict[float, float] = {}
    for bpp, value in sorted(curve):
        if max(log_rates, default=-math.inf) < value < math.inf:
            log_rates[value] = math.log(bpp)
    return PchipInterpolator(list(log_rates), list(log_rates.values())) if len(log_rates) > 1 else None


def bd_rate(curve: Curve, anchor: Curve) -> float | None:
    """The Bjøntegaard delta rate: -0.2 is 20% fewer bits than `anchor`, over the scores that both reach, if any."""
    own, theirs = _log_rate(curve), _log_rate(anchor)
    if own is None or theirs is None:
        return None
    low, high = max(own.x[0], theirs.x[0]), min(own.x[-1], theirs.x[-1])
    if low >= high:
        return None
    return math.expm1((own.integrate(low, high) - theirs.integrate(low, high)) / (high - low))


def bd_key(score_name: str) -> str:
    """Where a row holds its BD-rate by that score."""
    return "bd_rate" if score_name == "psnr" else f"bd_rate:{score_name}"


def _bd_rates(rows: Sequence[Row], anchor: str, score_name: str) -> list[float | None]:
    """For each row, that of the curve that it lies on."""
    sign, curves = direction(rows, score_name), defaultdict(list)
    keys = [(row["dataset"], row["image"], row["method"]) for row in rows]
    for key, row in zip(keys, rows, strict=True):
        if row["bpp"] and not row["noise"] and row.get(score_name) is not None:
            curves[key].append((row["bpp"], sign * row[score_name]))
    rates = {key: bd_rate(curve, curves.get((*key[:2], anchor), [])) for key, curve in curves.items()}
    return [rates.get(key) for key in keys]


def with_bd_rates(rows: Sequence[Row], anchor: str) -> list[Row]:
    """Each row gains BD-rates, by PSNR and by each metric, against the method `anchor` on the same images."""
    columns = {bd_key(name): _bd_rates(rows, anchor, name) for name in ("psnr", *metrics_of(rows))}
    return [
        row | {key: rates[index] for key, rates in columns.items()} | {"bd_anchor": anchor}
        for index, row in enumerate(rows)
    ]
