"""The table of a paper: methods down, ratios or sizes across, PSNR/SSIM in each cell, and what others published."""

import json
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from importlib.resources import files
from typing import Any

from ccs_cli.bench.rows import CONDITIONS, Row, sensing_of, stated, varying
from ccs_cli.bench.tables import Cell, Phrase, Table, caption, cell_of, heading
from ccs_cli.codec.table import PAPER_MODEL
from ccs_cli.decoders import authors

# An entry has one method's mean `psnr` and perhaps `ssim` by ratio, for a `protocol` and a `dataset`. Its `source` is
# the GitHub repository whose table holds them, and its `method`, if any, is ours that is the same network.
_PUBLISHED: list[dict[str, Any]] = json.loads(files(__package__).joinpath("published.json").read_bytes())

_DIGITS = {"psnr": 2, "ssim": 4}
_SENSING_ORDER = ("fixed", "adaptive", "every row", "none", "not stated", "")
_RATIO_SHORTFALL = 0.05  # a method further below the ratio of its column gets a note
_OVERSHOOT = 0.01  # a method further above the rate of its column gets a note, and is never the best


def _published_scores(entry: dict[str, Any], row: Row) -> Row:
    """The entry's PSNR and SSIM, if it has any for the very conditions of `row`: a mean of clean, unrounded luma."""
    changed = any(row[key] for key in (*CONDITIONS, "as_file", "image")) or row["planes"] != "luma" or row["scale"] != 1
    if changed or any(entry[key] != row[key] for key in ("protocol", "dataset")) or row["target"] not in entry["psnr"]:
        return {}
    return {measure: entry.get(measure, {}).get(row["target"]) for measure in _DIGITS}


def with_published(row: Row) -> Row:
    """Adds what the authors of the row's own network report."""
    network = PAPER_MODEL if row["method"] == authors.NAME else row["method"]
    found = (_published_scores(entry, row) for entry in _PUBLISHED if entry.get("method") == network)
    scores = next(filter(None, found), {})
    return row | {f"published_{measure}": scores.get(measure) for measure in _DIGITS}


def _published_rows(rows: Sequence[Row]) -> list[Row]:
    """A row for each published figure that is comparable with one of `rows`."""
    published = []
    for entry in _PUBLISHED:
        facts = {"method": f"{entry['name']} (published)", "sensing": entry["sensing"], "source": entry["source"]}
        for row in {(row["dataset"], row["target"]): row for row in rows if _published_scores(entry, row)}.values():
            published.append(row | dict.fromkeys(("absent", "ratio", "bpp")) | facts | _published_scores(entry, row))
    return published


def _is_ratio(target: str) -> bool:
    return " " not in target  # unlike "0.5 bpp" and "quality 75"


def _headings(targets: list[str]) -> list[str]:
    """Ratios as the literature writes them: 1/64 to 1/2 as fractions, and most others in percent."""
    if not _is_ratio(targets[0]):
        return targets
    ratios = list(map(Fraction, targets))
    whole_percents = all((100 * ratio).denominator == 1 for ratio in ratios)
    if not whole_percents and all(ratio.numerator == 1 for ratio in ratios):
        return targets
    return [f"{100 * float(ratio):g}%" for ratio in ratios]


def _excess(row: Row) -> float:
    """How far the row is above the ratio or size that was asked for, as a share of that."""
    target = row["target"]
    if _is_ratio(target) and row["ratio"]:
        return row["ratio"] / Fraction(target) - 1
    if target.endswith("bpp") and row["bpp"]:
        return row["bpp"] / float(target.removesuffix("bpp")) - 1
    return 0.0


def _scene(row: Row) -> tuple[Any, ...]:
    """Rows compete only if they agree in this."""
    return tuple(row[key] for key in ("dataset", "image", *CONDITIONS))


def _contest(row: Row) -> tuple[Any, ...]:
    """At a ratio, only one kind of sensing competes. At a size, a byte is a byte."""
    return *_scene(row), row["target"], _is_ratio(row["target"]) and sensing_of(row)


def _figure(row: Row, measure: str) -> float | None:
    """As it is printed, so that equal figures are both the best."""
    value = row["luma_ssim" if measure == "ssim" and row["planes"] == "RGB" else measure]
    return None if value is None else round(value, _DIGITS[measure])


def _cell(row: Row, rivals: list[Row]) -> Cell:
    """`rivals` are all who compete, so they include the row unless it took too much."""
    phrases: Cell = []
    for measure, digits in _DIGITS.items():
        own, theirs = _figure(row, measure), [_figure(rival, measure) for rival in rivals]
        # A rival's SSIM that was not published may be the best.
        best = len(rivals) > 1 and row in rivals and all(other is not None and other <= (own or 0) for other in theirs)
        if own is not None:
            phrases += [Phrase("/"), Phrase(f"{own:.{digits}f}", best)]
    return phrases[1:]


def _off_target(rows: Sequence[Row], headings: dict[str, str]) -> list[str]:
    missed, conditions = [], varying(rows)
    for row in rows:
        excess, target = _excess(row), row["target"]
        if excess > _OVERSHOOT or (_is_ratio(target) and excess < -_RATIO_SHORTFALL):
            spent = f"{row['ratio']:.2%}" if _is_ratio(target) else f"{row['bpp']:.3f} bpp"
            where = ", ".join([row["dataset"], *stated(row, conditions)])
            missed.append(f"{row['method']} took {spent} for {headings[target]} on {where}")
    return missed


def _credit(source: str, published: Sequence[Row]) -> str:
    names = (row["method"].removesuffix(" (published)") for row in published if row["source"] == source)
    return f"{source} for {', '.join(dict.fromkeys(names))}"


def _notes(rows: Sequence[Row], published: Sequence[Row], headings: dict[str, str]) -> list[str]:
    ssim = "luma SSIM" if rows[0]["planes"] == "RGB" else "SSIM"
    contest = "within each kind of sensing" if _is_ratio(rows[0]["target"]) else "in each column"
    lists = {
        "Off target: ": _off_target([row for row in rows if not row["image"]], headings),
        "Published rows were not run here. They are from tables on GitHub: ": [
            _credit(source, published) for source in sorted({row["source"] for row in published})
        ],
    }
    legend = f"PSNR/{ssim}, the best {contest} in bold; {caption(rows)}"
    return [legend, *(start + "; ".join(items) for start, items in lists.items() if items)]


def paper_table(rows: Sequence[Row]) -> Table:
    """The rows of `benchmark`, with all that was published for the same conditions."""
    targets = list(dict.fromkeys(row["target"] for row in rows))
    headings = dict(zip(targets, _headings(targets), strict=True))
    published = _published_rows(rows)

    lines: dict[tuple[Any, ...], dict[str, Row]] = defaultdict(dict)  # the rows of one line, by target
    rivals = defaultdict(list)
    for row in [*published, *rows]:
        lines[*_scene(row), row["method"]][row["target"]] = row
        if not row["absent"] and _excess(row) <= _OVERSHOOT:
            rivals[_contest(row)].append(row)

    # A row that has scores, if there is one, stands for its line.
    leads = [min(line.values(), key=lambda row: bool(row["absent"])) for line in lines.values()]
    scenes = list(dict.fromkeys(map(_scene, rows)))
    leads.sort(key=lambda row: (scenes.index(_scene(row)), _SENSING_ORDER.index(sensing_of(row))))

    image = ["image"] if any(row["image"] for row in rows) else []
    before = ["dataset", *image, *varying(rows), "method", "sensing"]
    after = ["bd_rate"] if any(row.get("bd_rate") is not None for row in rows) else []
    body = []
    for lead in leads:
        line = lines[*_scene(lead), lead["method"]]
        scores = [_cell(row, rivals[_contest(row)]) if row else [] for row in map(line.get, targets)]
        body.append([*(cell_of(lead, key) for key in before), *scores, *(cell_of(lead, key) for key in after)])
    head = [*map(heading, before), *headings.values(), *map(heading, after)]
    return Table(head, body, _notes(rows, published, headings), len(head))
