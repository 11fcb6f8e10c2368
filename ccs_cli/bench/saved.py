"""Rows that `bench` saved as JSON: read, checked, and joined into one run."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, get_args

from ccs_cli.bench.methods import MethodSensing
from ccs_cli.bench.metrics import METRIC_NAME
from ccs_cli.bench.protocols import PROTOCOLS
from ccs_cli.bench.rows import CONDITIONS, Row, direction, is_ratio, metrics_of
from ccs_cli.errors import CcsError, FormatError, LimitError, OptionError
from ccs_cli.sensing.rate import TUNES

_MOST_BYTES = 64 << 20
_LARGEST = 1e30  # of any number
_NUMBER = r"(?=[0.]*[1-9])\d{1,20}(\.\d{1,20})?(e[+-]\d\d)?"  # above 0, as the format g writes it
_TARGET = rf"[1-9]\d{{0,24}}(/[1-9]\d{{0,24}})?|{_NUMBER} bpp|quality {_NUMBER}"
_SAME_SCORE = 1e-3  # two runs of one cell agree this well, even on different CPUs
_FILE = "saved in"  # keys for our own use have a space, which no metric's name has

Check = Callable[[Any], bool]


def _text(pattern: str = ".+") -> Check:
    return lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value, re.DOTALL))


def _one_of(*choices: Any) -> Check:
    return lambda value: any(value == choice and type(value) is type(choice) for choice in choices)


def _number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST


def _positive(value: Any) -> bool:
    return _number(value) and value > 0


def _amount(value: Any) -> bool:
    return _number(value) and value >= 0


_REQUIRED: dict[str, Check] = {
    **dict.fromkeys(("dataset", "method", "device"), _text()),
    "target": _text(_TARGET),
    "protocol": _one_of(*PROTOCOLS),
    "planes": _one_of("RGB", "luma"),
    "scale": _positive,
    "noise": _amount,
    **dict.fromkeys(("as_file", "payload_only"), _one_of(True, False)),
    "psnr": lambda value: value is None or _number(value),
}
# These may be null, or missing as in the rows of earlier versions.
_OPTIONAL: dict[str, Check] = {
    **dict.fromkeys(("image", "absent", "label", "weights", "sized_by", "matrix", "version", "bd_anchor"), _text()),
    **dict.fromkeys(("ratio", "bpp", "step"), _positive),
    **dict.fromkeys(("ssim", "luma_ssim", "published_psnr", "published_ssim"), _number),
    **dict.fromkeys(("encode_seconds", "decode_seconds", "parameters", "multiply_adds", "images", "seed"), _amount),
    **dict.fromkeys(("metrics", "lower_is_better"), _text(rf"({METRIC_NAME}(,{METRIC_NAME})*)?")),
    "sensing": _one_of(*get_args(MethodSensing)),
    "tune": _one_of(*TUNES),
}
FIELDS = {*_REQUIRED, *_OPTIONAL}
# Scores compare only if they agree in these. The values are the options that set them.
_PROTOCOL = {"protocol": "--protocol", "planes": "--rgb", "scale": "--scale", "payload_only": "--payload-only"}


def _check(row: Row, checks: dict[str, Check], where: str, required: bool = False) -> None:
    for key, is_valid in checks.items():
        if required and key not in row:
            raise FormatError(f"{where} has no {key}; --from takes the rows of bench, not of compare or --speed")
        if (required or row.get(key) is not None) and not is_valid(row[key]):
            raise FormatError(f"{where} has an impossible {key}: {json.dumps(row[key]):.40}")


def _checked(row: Any, where: str) -> Row:
    """Without its BD-rates, which belong to the run that it was in."""
    if not isinstance(row, dict):
        raise FormatError(f"{where} is not a row of bench")
    _check(row, _REQUIRED, where, required=True)
    _check(row, _OPTIONAL, where)
    metrics = metrics_of([row])
    if taken := FIELDS.intersection(metrics):
        raise FormatError(f"{where} has an impossible metric: {min(taken)}")
    _check(row, dict.fromkeys(metrics, _number), where)
    kept = {key: value for key, value in row.items() if key in FIELDS or key in metrics}
    kept |= {key: None for key in _OPTIONAL if key not in row}
    if row["psnr"] is None and not kept["absent"]:
        kept["psnr"] = math.inf  # which JSON cannot hold
    return kept


def _read(path: Path) -> list[Row]:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise LimitError(f"{path} is over {_MOST_BYTES >> 20} MiB, which is the limit for saved rows")
    try:
        rows = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is damaged or is not JSON; save rows with bench -o rows.json") from error
    if not (isinstance(rows, list) and rows):
        raise FormatError(f"{path} holds no list of rows")
    return [_checked(row, f"{path}: row {number}") | {_FILE: path} for number, row in enumerate(rows, 1)]


def _refuse_mixture(rows: Sequence[Row], value_of: Callable[[Row], Any], what: str) -> None:
    for row in rows:
        if value_of(row) != value_of(rows[0]):
            both = " and ".join(f"{value_of(each)} in {each[_FILE]}" for each in (rows[0], row))
            raise CcsError(f"these rows do not compare: {what} is {both}")


def _check_alike(rows: Sequence[Row]) -> None:
    for key, option in _PROTOCOL.items():
        _refuse_mixture(rows, itemgetter(key), f"{key} ({option})")
    unstepped = [row for row in rows if is_ratio(row["target"]) and not row["step"]]
    _refuse_mixture(unstepped, itemgetter("as_file"), "as_file (--as-file)")
    means = defaultdict(list)
    for row in rows:
        if row["images"] and not row["image"]:
            means[row["dataset"]].append(row)
    for dataset, its_rows in means.items():
        _refuse_mixture(its_rows, itemgetter("images"), f"the number of images in {dataset}")
    for name in metrics_of(rows):
        scored = [row for row in rows if name in row]
        _refuse_mixture(scored, partial(_better, name), f"the better {name}")


def _better(metric: str, row: Row) -> str:
    return "higher" if direction([row], metric) > 0 else "lower"


def _with_tunings_named(rows: Sequence[Row]) -> list[Row]:
    """A method that ran with both tunings is two methods, such as adaptive-eye and adaptive-psnr."""
    tunings = defaultdict(set)
    for row in rows:
        if not (is_ratio(row["target"]) or row["absent"] or row["sensing"] == "none"):
            tunings[row["method"]].add(row["tune"])
    return [
        row | {"method": f"{row['method']}-{row['tune']}", "label": None}
        if row["tune"] and len(tunings[row["method"]]) > 1
        else row
        for row in rows
    ]


def _joined(first: Row, second: Row) -> Row:
    """Two rows for one cell. A result stands before an absence, and two results must agree."""
    if first["absent"] or second["absent"]:
        return second if first["absent"] else first
    if first["weights"] != second["weights"] or not math.isclose(first["psnr"], second["psnr"], abs_tol=_SAME_SCORE):
        cell = "{method} at {target} on {dataset}".format_map(first)
        raise CcsError(f"{first[_FILE]} and {second[_FILE]} have different results for {cell}; leave one out")
    metrics = metrics_of([first, second])
    falling = [name for name in metrics if direction([first, second], name) < 0]
    return second | first | {"metrics": ",".join(metrics), "lower_is_better": ",".join(falling)}


def _rate(target: str) -> tuple[str, Fraction]:
    """Its unit and its value."""
    unit = next((unit for unit in ("bpp", "quality") if unit in target), "")
    return unit, Fraction(target.replace(unit, "").strip())


def _picked(rows: list[Row], key: str, wanted: Sequence[str]) -> list[Row]:
    """The rows with the `wanted` values, in that order. With none wanted, all are, in the order in which they came."""
    present = list(dict.fromkeys(row[key] for row in rows))
    for name in wanted:
        if name not in present:
            raise OptionError(f"the saved rows have no {key} '{name}'; they have {', '.join(present)}")
    places = {name: place for place, name in enumerate(wanted or present)}
    return [row | {f"{key} place": places[row[key]]} for row in rows if row[key] in places]


def read_rows(paths: Sequence[Path], datasets: Sequence[str] = (), methods: Sequence[str] = ()) -> list[Row]:
    """The rows of all the files, in the order of a run. `datasets` and `methods` choose among them."""
    rows = _with_tunings_named([row for path in paths for row in _read(path)])
    rows = _picked(_picked(rows, "dataset", datasets), "method", methods)
    _check_alike(rows)
    cells: dict[tuple[Any, ...], Row] = {}
    for row in rows:
        conditions = (row[name] or 0 for name in CONDITIONS)
        image = not row["image"], row["image"]  # the mean comes last
        cell = row.pop("dataset place"), row.pop("method place"), *conditions, _rate(row["target"]), image
        cells[cell] = _joined(cells[cell], row) if cell in cells else row
    return [{key: value for key, value in cells[cell].items() if key != _FILE} for cell in sorted(cells)]
