"""Records that `bench` saved as JSON: read, checked, and joined into one run."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ccs_cli.bench.methods import MethodSensing
from ccs_cli.bench.metrics import METRIC_NAME
from ccs_cli.bench.protocols import PROTOCOLS
from ccs_cli.bench.published import with_published
from ccs_cli.bench.records import (
    CONDITIONS,
    Record,
    is_ratio,
    metrics_of,
    parse_target,
    score_sign,
    unique,
    values_of,
)
from ccs_cli.errors import CcsError, FormatError, LimitError, OptionError
from ccs_cli.sensing.rate import TUNES

_MAX_FILE_MIB = 64  # a limit that we picked; it holds about 80,000 records
_MAX_MAGNITUDE = 1e30  # far above any real value, and low enough that arithmetic stays finite
_SAME_PSNR = 1e-3  # dB; two runs of one case agree this well, even on different CPUs
# The key under which a record notes its file while it is read. No metric's name has a space.
_FILE = "saved in"

# The forms of Task.target, with no zeros and a bounded number of digits.
_FRACTION = r"[1-9]\d{0,24}(/[1-9]\d{0,24})?"
_DECIMAL = r"(?=[0.]*[1-9])\d{1,20}(\.\d{1,20})?(e[+-]\d\d)?"
_Target = Annotated[str, Meta(pattern=rf"\A({_FRACTION}|{_DECIMAL} bpp|quality {_DECIMAL})\Z")]
_MetricNames = Annotated[str, Meta(pattern=rf"\A({METRIC_NAME}(,{METRIC_NAME})*)?\Z")]
_Text = Annotated[str, Meta(min_length=1)]
_Number = Annotated[float, Meta(gt=-_MAX_MAGNITUDE, lt=_MAX_MAGNITUDE)]
_Positive = Annotated[float, Meta(gt=0, lt=_MAX_MAGNITUDE)]
_NonNegative = Annotated[float, Meta(ge=0, lt=_MAX_MAGNITUDE)]
_Count = Annotated[int, Meta(ge=0)] | _NonNegative

# The keys of a record, and what each may hold. docs/benchmarks.md says what they mean.
_REQUIRED: dict[str, Any] = {
    **dict.fromkeys(["dataset", "method", "device"], _Text),
    "target": _Target,
    "protocol": Literal[PROTOCOLS],
    "planes": Literal["RGB", "luma"],
    "scale": _Positive,
    "noise": _NonNegative,
    **dict.fromkeys(["as_file", "payload_only"], bool),
    "psnr": _Number | None,
}
# These may be null, or missing as in the records of earlier releases.
_OPTIONAL: dict[str, Any] = {
    **dict.fromkeys(["image", "absent", "label", "sized_by", "bd_anchor"], _Text),
    **dict.fromkeys(["version", "weights", "padding", "correction"], _Text),
    **dict.fromkeys(["matrix", "matrix_name"], _Text),
    **dict.fromkeys(["ratio", "bpp", "step"], _Positive),
    **dict.fromkeys(["ssim", "luma_ssim", "published_psnr", "published_ssim"], _Number),
    **dict.fromkeys(["encode_seconds", "decode_seconds"], _NonNegative),
    **dict.fromkeys(["parameters", "multiply_adds", "images", "seed"], _Count),
    **dict.fromkeys(["metrics", "lower_is_better"], _MetricNames),
    "sensing": MethodSensing,
    "tune": Literal[TUNES],
}
FIELDS = {*_REQUIRED, *_OPTIONAL}
_WITH_DEFAULTS = [(key, kind | None, None) for key, kind in _OPTIONAL.items()]
_SavedRecord = msgspec.defstruct("SavedRecord", [*_REQUIRED.items(), *_WITH_DEFAULTS])
# Scores compare only if they agree in these keys. Each is given with the option that sets it.
_PROTOCOL_OPTIONS = {
    "protocol": "--protocol",
    "planes": "--rgb",
    "scale": "--scale",
    "payload_only": "--payload-only",
}


def _checked(saved: Any, where: str) -> Record:
    """A saved record with all its keys, but without its BD-rates, which belong to its old run."""
    try:
        record = msgspec.structs.asdict(msgspec.convert(saved, _SavedRecord))
        scores = {name: saved[name] for name in metrics_of([record]) if name in saved}
        msgspec.convert(scores, dict[str, _Number | None])
    except (msgspec.ValidationError, ValueError) as error:
        reason = re.sub(r"matching regex .* - ", "of another form - ", str(error))
        hint = "--from takes the rows of bench, not of compare or --speed"
        raise FormatError(f"{where} is not valid: {reason}; {hint}") from error
    if taken := FIELDS.intersection(metrics_of([record])):
        raise FormatError(f"{where} has an impossible metric: {min(taken)}")
    if record["psnr"] is None and not record["absent"]:
        record["psnr"] = math.inf  # of identical images, which JSON cannot hold
    in_saved_order = {key: None for key in saved if key in record or key in scores}
    return with_published(in_saved_order | record | scores)


def _read(path: Path) -> list[Record]:
    max_bytes = _MAX_FILE_MIB << 20
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise LimitError(f"{path} is over {_MAX_FILE_MIB} MiB, which is the limit for saved rows")
    try:
        saved = json.loads(data)  # unlike msgspec, it reads the UTF-16 that PowerShell writes
    except (ValueError, RecursionError) as error:
        hint = "save rows with bench -o rows.json"
        raise FormatError(f"{path} is damaged or is not JSON; {hint}") from error
    if not (isinstance(saved, list) and saved):
        raise FormatError(f"{path} holds no list of rows")
    numbered = enumerate(saved, 1)
    return [_checked(each, f"{path}: row {number}") | {_FILE: path} for number, each in numbered]


def _refuse_mixture(records: Sequence[Record], key: str, what: str) -> None:
    """Raises if the records differ under `key`. `what` is the message's name for that key."""
    for record in records:
        if record[key] != records[0][key]:
            both = " and ".join(f"{each[key]} in {each[_FILE]}" for each in (records[0], record))
            raise CcsError(f"these rows do not compare: {what} is {both}")


def _check_comparable(records: Sequence[Record]) -> None:
    """Raises unless the records could all have come from one run."""
    for key, option in _PROTOCOL_OPTIONS.items():
        _refuse_mixture(records, key, f"{key} ({option})")
    # --as-file changes a score only at a ratio with no step.
    unstepped = [record for record in records if is_ratio(record["target"]) and not record["step"]]
    _refuse_mixture(unstepped, "as_file", "as_file (--as-file)")
    means = [record for record in records if record["images"] and not record["image"]]
    for dataset in values_of(means, "dataset"):
        its_means = [mean for mean in means if mean["dataset"] == dataset]
        _refuse_mixture(its_means, "images", f"the number of images in {dataset}")
    for name in metrics_of(records):
        directions = [
            record | {name: "higher" if score_sign([record], name) > 0 else "lower"}
            for record in records
            if name in record
        ]
        _refuse_mixture(directions, name, f"the better {name}")


def _name_tunings(records: Sequence[Record]) -> None:
    """Renames a method that ran with both tunings, as in adaptive-eye and adaptive-psnr."""
    tunings = defaultdict(set)
    for record in records:
        if not (is_ratio(record["target"]) or record["absent"] or record["sensing"] == "none"):
            tunings[record["method"]].add(record["tune"])
    for record in records:
        if record["tune"] and len(tunings[record["method"]]) > 1:
            record |= {"method": "{method}-{tune}".format_map(record), "label": None}


def _joined(first: Record, second: Record) -> Record:
    """One record from two of the same case. A result replaces an absence; two must agree."""
    if first["absent"] or second["absent"]:
        return second if first["absent"] else first
    same_psnr = math.isclose(first["psnr"], second["psnr"], abs_tol=_SAME_PSNR)
    if first["weights"] != second["weights"] or not same_psnr:
        case = "{method} at {target} on {dataset}".format_map(first)
        files = f"{first[_FILE]} and {second[_FILE]}"
        raise CcsError(f"{files} have different results for {case}; leave one out")
    lists = ("metrics", "lower_is_better")
    return second | first | {key: ",".join(metrics_of([first, second], key)) for key in lists}


def _chosen(records: list[Record], key: str, wanted: Sequence[str]) -> list[Record]:
    """The records that have one of the `wanted` values under `key`; all if none is wanted."""
    present = values_of(records, key)
    for name in wanted:
        if name not in present:
            have = ", ".join(present)
            raise OptionError(f"the saved rows have no {key} '{name}'; they have {have}")
    return [record for record in records if not wanted or record[key] in wanted]


def read_records(
    paths: Sequence[Path], datasets: Sequence[str] = (), methods: Sequence[str] = ()
) -> list[Record]:
    """The records of all the files, in the order of a run.

    `datasets` and `methods`, if given, choose among the records and set their order.
    """
    records = [record for path in paths for record in _read(path)]
    _name_tunings(records)
    records = _chosen(_chosen(records, "dataset", datasets), "method", methods)
    _check_comparable(records)
    datasets = datasets or values_of(records, "dataset")
    methods = methods or values_of(records, "method")
    matrices = unique(record["matrix_name"] for record in records)
    by_case: dict[tuple[Any, ...], Record] = {}
    for record in records:
        case = (
            datasets.index(record["dataset"]),
            methods.index(record["method"]),
            matrices.index(record["matrix_name"]),
            *(record[key] or 0 for key in CONDITIONS),
            parse_target(record["target"]),
            record["image"] is None,  # the mean comes after the images
            record["image"],
        )
        by_case[case] = _joined(by_case[case], record) if case in by_case else record
    for record in by_case.values():
        del record[_FILE]
    return [by_case[case] for case in sorted(by_case)]
