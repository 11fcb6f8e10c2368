"""The figures that other people have published, and the records that they compare with."""

import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from ccs_cli.bench.records import CONDITIONS, Record, metrics_of, missed_its_ratio
from ccs_cli.codec.table import PAPER_MODEL
from ccs_cli.zoo import authors

# An entry holds one method's mean `psnr`, and perhaps `ssim`, by ratio, for a `protocol` and a
# `dataset`. Its `source` is the GitHub repository whose table has those figures. Its `method`, if
# it has one, is the name of the same network in ccs.
Entry = dict[str, Any]
_ENTRIES: list[Entry] = json.loads(files(__package__).joinpath("published.json").read_bytes())
MEASURES = ("psnr", "ssim")
# What a record of a run may say, and a published table does not.
_UNKNOWN = ("absent", "ratio", "bpp", "label", "tune", "matrix_name")


def _published_scores(entry: Entry, record: Record) -> Record:
    """The entry's PSNR and SSIM for the very conditions of `record`; empty if it has none."""
    is_comparable = (
        (record["protocol"], record["dataset"]) == (entry["protocol"], entry["dataset"])
        and (record["planes"], record["scale"]) == ("luma", 1)
        and not any(record[key] for key in (*CONDITIONS, "as_file", "image"))
        and record["target"] in entry["psnr"]
    )
    if not is_comparable:
        return {}
    return {measure: entry.get(measure, {}).get(record["target"]) for measure in MEASURES}


def with_published(record: Record) -> Record:
    """The record with what the authors of its own network report at its ratio, or with None."""
    network = PAPER_MODEL if record["method"] == authors.NAME else record["method"]
    scores: Record = {}
    for entry in _ENTRIES:
        if entry.get("method") == network and not missed_its_ratio(record):
            scores |= _published_scores(entry, record)
    return record | {f"published_{measure}": scores.get(measure) for measure in MEASURES}


def published_records(records: Sequence[Record]) -> list[Record]:
    """A record for each published figure that compares with one of `records`.

    Each has two further keys: the method's `name`, and the `source` of the figure.
    """
    published = {}
    for number, entry in enumerate(_ENTRIES):
        facts = {key: entry[key] for key in ("name", "sensing", "source")}
        facts["method"] = f"{entry['name']} (published)"
        for record in records:
            if scores := _published_scores(entry, record):
                unknown = dict.fromkeys([*_UNKNOWN, *metrics_of([record])])
                published[number, record["target"]] = record | unknown | facts | scores
    return list(published.values())
