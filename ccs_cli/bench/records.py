"""Records, and what tables and plots ask about them.

A record is one line of results: a method at one rate, on one image or as a data set's mean. It is
a plain dict, as `benchmark` yields it and JSON holds it. saved.py lists its keys.
"""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import count
from pathlib import PurePath
from typing import Any, TypeVar

from ccs_cli.errors import printable

Record = dict[str, Any]
_Value = TypeVar("_Value")

# What degrades the measurements. Records compete with each other only if they agree in these.
CONDITIONS = ("step", "noise")
# The keys of which one run may have several values, apart from data sets, methods and rates.
SETTINGS = ("matrix_name", *CONDITIONS)
# A score whose real ratio misses its target by more than this share belongs to another ratio.
# Rounding to whole rows stays within it: the papers' 1% of a 33×33 block is 8% short.
_MAX_RATIO_MISS = 0.1
_SENSING_PHRASES = {
    "fixed": "fixed sensing",
    "adaptive": "adaptive sensing",
    "every row": "every row",
    "none": "no sensing",
    None: "sensing not stated",
}
_TUNING_PHRASES = {"eye": ", tuned for the eye", "psnr": ", tuned for PSNR", None: ""}


def unique(values: Iterable[_Value]) -> list[_Value]:
    """Each value once, in the order in which they first come."""
    return list(dict.fromkeys(values))


def values_of(records: Iterable[Record], key: str) -> list[Any]:
    """The different values that the records have under `key`, without the empty ones."""
    return unique(record[key] for record in records if record.get(key))


def metrics_of(records: Sequence[Record], key: str = "metrics") -> list[str]:
    """The scores beyond PSNR and SSIM that the records list under `key`."""
    return unique(name for names in values_of(records, key) for name in names.split(","))


def score_sign(records: Sequence[Record], score_name: str) -> int:
    """1 if a higher score is better, and -1 if a lower one is."""
    return -1 if score_name in metrics_of(records, "lower_is_better") else 1


def sensing_of(record: Record) -> str:
    """The kind of sensing as tables show it, which is empty only if the record is absent."""
    return record["sensing"] or ("" if record["absent"] else "not stated")


def sensing_phrase(record: Record) -> str:
    """The kind of sensing and the tuning, for a legend or a caption."""
    return _SENSING_PHRASES[record["sensing"]] + _TUNING_PHRASES[record["tune"]]


def short_name(name: str, names: Sequence[str]) -> str:
    """A file's name, with as many of its folders as tell it from the other files in `names`."""
    parts = PurePath(name).parts
    others = {PurePath(other).parts for other in names} - {parts}
    endings = (parts[-length:] for length in count(1))
    ending = next(end for end in endings if all(other[-len(end) :] != end for other in others))
    return printable(str(PurePath(*ending)))


def label_of(record: Record) -> str:
    """What a table calls the record's method."""
    return record.get("label") or record["method"]


def shown_name(record: Record, names: Sequence[str]) -> str:
    """What a picture calls the record's method. `names` are those of all methods in the picture."""
    return printable(record.get("label") or short_name(record["method"], names))


def with_label(record: Record, labels: Mapping[str, str]) -> Record:
    """The record with the user's own name for its method, if `labels` has one."""
    label = labels.get(record.get("method", ""))
    return record | {"label": label} if label else record


def varying_settings(records: Sequence[Record]) -> list[str]:
    """Those of SETTINGS in which the records differ."""
    return [key for key in SETTINGS if len({record.get(key) for record in records}) > 1]


def setting_phrases(record: Record, settings: Iterable[str]) -> list[str]:
    """Such as "noise 5" or "matrix walsh", for each of the `settings` that the record has."""
    return [
        f"{key} {record[key]:g}" if key in CONDITIONS else f"matrix {record[key]}"
        for key in settings
        if record.get(key)
    ]


def parse_target(target: str) -> tuple[str, Fraction]:
    """The unit of a rate, which is "ratio", "bpp" or "quality", and its value."""
    unit = next((unit for unit in ("bpp", "quality") if unit in target), "ratio")
    return unit, Fraction(target.replace(unit, ""))


def is_ratio(target: str) -> bool:
    """Whether a rate is a sampling ratio, and not a size or a quality."""
    return parse_target(target)[0] == "ratio"


def rate_excess(record: Record) -> float:
    """How far the real ratio or size is above the target, as a share of it; 0 if not known."""
    unit, wanted = parse_target(record["target"])
    spent = record.get(unit)  # records have no key "quality"
    return spent / wanted - 1 if spent else 0.0


def missed_its_ratio(record: Record) -> bool:
    """Whether the method sensed at another ratio than the one that was asked for."""
    return is_ratio(record["target"]) and abs(rate_excess(record)) > _MAX_RATIO_MISS


def under_own_ratio(record: Record) -> Record:
    """The record, with its real ratio as its target if it missed the one that was asked for."""
    if not missed_its_ratio(record):
        return record
    return record | {"target": str(Fraction(f"{record['ratio']:g}"))}
