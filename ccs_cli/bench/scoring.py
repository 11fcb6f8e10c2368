"""From an Outcome to a record, and from the records of single images to their mean."""

import math
from collections.abc import Mapping
from numbers import Real
from statistics import fmean
from typing import Any, get_args

import numpy as np

from ccs_cli import __version__
from ccs_cli.bench.methods import MethodSensing, Outcome, Task
from ccs_cli.bench.metrics import Metric
from ccs_cli.bench.protocols import as_scored, luma_ssim, psnr, ssim
from ccs_cli.bench.records import Record, metrics_of, unique
from ccs_cli.decoders.device import device_name, pick_device
from ccs_cli.errors import CcsError
from ccs_cli.sensing.rate import TUNES

Metrics = Mapping[str, Metric]

_SCORES = ("psnr", "ssim", "luma_ssim")
_COUNTS = ("parameters", "multiply_adds")
_COSTS = ("encode_seconds", "decode_seconds", *_COUNTS)
_AVERAGED = ("ratio", "bpp", *_SCORES, *_COSTS)
# The fields of an Outcome that go into its record as they are.
_COPIED = (*_COSTS, "weights", "sensing", "tune", "sized_by", "padding")
_INTERPOLATED = "interpolated between two settings"


def blank_record(method: str, task: Task, protocol: str, metrics: Metrics) -> Record:
    """A record that says what was asked and where it runs, with no result filled in."""
    record = {
        "method": method,
        "sensing": None,
        "target": task.target,
        **dict.fromkeys([*_AVERAGED, *metrics]),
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
        **dict.fromkeys(["weights", "sized_by", "padding", "correction"]),
        "version": __version__,
    }
    if task.matrix:
        record["matrix"] = task.matrix.digest
    if metrics:
        falling = [name for name, metric in metrics.items() if metric.lower_is_better]
        record |= {"metrics": ",".join(metrics), "lower_is_better": ",".join(falling)}
    return record


def _measure(name: str, metric: Metric, reference: np.ndarray, image: np.ndarray) -> float | None:
    """Runs a metric, which may be a user's, and checks its answer. That may be a tensor."""
    try:
        # It gets copies, so that it cannot spoil the next score.
        value: Any = metric.measure(reference.copy(), image.copy())
    except MemoryError:
        raise
    except Exception as error:
        raise CcsError(f"the metric {name} failed with {type(error).__name__}: {error}") from error
    if value is None:
        return None
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise CcsError(f"the metric {name} must return one number, not a {type(value).__name__}")
    if not math.isfinite(value):
        raise CcsError(f"the metric {name} returned {value}; return a finite number, or None")
    return float(value)


def _check_outcome(task: Task, outcome: Outcome) -> None:
    """Raises if the answer of a method, which may be a user's, cannot be scored."""
    shape = np.shape(outcome.image)
    if shape != task.image.shape:
        raise CcsError(f"the method returned the shape {shape} for an image of {task.image.shape}")
    if not np.isfinite(np.asarray(outcome.image)).all():
        raise CcsError("the method returned a picture that holds NaN or infinity")
    for field, choices in (("sensing", get_args(MethodSensing)), ("tune", TUNES)):
        value = getattr(outcome, field)
        if value not in (None, *choices):
            raise CcsError(f"the method's {field} is '{value}'; use one of {', '.join(choices)}")


def score(task: Task, outcome: Outcome, metrics: Metrics) -> Record:
    """The fields of a record that the outcome fills in."""
    _check_outcome(task, outcome)
    reference = task.image
    image = as_scored(reference, outcome.image)
    ratio = outcome.ratio or task.ratio
    return {
        **{name: getattr(outcome, name) for name in _COPIED},
        "correction": ", ".join(outcome.corrections) or "none",
        "ratio": ratio and float(ratio),
        "bpp": outcome.size and 8 * outcome.size / task.pixels,
        "psnr": psnr(reference, image),
        "ssim": ssim(reference, image),
        "luma_ssim": luma_ssim(reference, image) if image.ndim == 3 else None,
        **{name: _measure(name, metric, reference, image) for name, metric in metrics.items()},
    }


def score_at_exact_size(task: Task, outcome: Outcome, metrics: Metrics) -> Record:
    """As `score`, but a codec that cannot hit a size is scored between its two nearest settings.

    Each score is taken to be linear in the logarithm of the size.
    """
    below = score(task, outcome, metrics)
    if not (outcome.above and outcome.size):
        return below
    wanted_bytes, larger = outcome.above
    above = score(task, larger, metrics)
    bpp = 8 * wanted_bytes / task.pixels
    share = math.log(bpp / below["bpp"]) / math.log(above["bpp"] / below["bpp"])
    between: Record = {"bpp": bpp, "correction": ", ".join([*outcome.corrections, _INTERPOLATED])}
    for name in (*_SCORES, *metrics):
        if all(end[name] is not None and math.isfinite(end[name]) for end in (below, above)):
            between[name] = below[name] + share * (above[name] - below[name])
    return below | between


def average(records: list[Record]) -> Record:
    """The record of a data set, from those of its images. A mean needs a value from each image."""
    mean: Record = records[0] | {"image": None, "images": len(records)}
    for key in (*_AVERAGED, *metrics_of(records)):
        values = [record[key] for record in records]
        mean[key] = None if None in values else fmean(values)
    rounded = {key: round(mean[key]) for key in _COUNTS if mean[key] is not None}
    corrections = unique(record["correction"] for record in records)
    return mean | rounded | {"correction": " or ".join(corrections)}
