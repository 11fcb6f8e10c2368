"""The table of a paper: methods down, ratios or sizes across, PSNR/SSIM in each cell, and what others published."""

import json
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from importlib.resources import files
from typing import Any

from ccs_cli.bench.rows import CONDITIONS, Row, bd_key, direction, is_ratio, metrics_of, sensing_of, stated, varying
from ccs_cli.bench.tables import Cell, Phrase, Table, caption, cell_of, heading, printed
from ccs_cli.codec.table import PAPER_MODEL
from ccs_cli.zoo import authors

# An entry has one method's mean `psnr` and perhaps `ssim` by ratio, for a `protocol` and a `dataset`. Its `source` is
# the GitHub repository whose table holds them, and its `method`, if any, is ours that is the same network.
_PUBLISHED: list[dict[str, Any]] = json.loads(files(__package__).joinpath("published.json").read_bytes())

_MEASURES = ("psnr", "ssim")
_GAP = "-"  # for a missing score before one that is there
_SENSING_ORDER = ("fixed", "adaptive", "every row", "none", "not stated", "")
_RATIO_SHORTFALL = 0.05  # a method further below the ratio of its column gets a note
_OVERSHOOT = 0.01  # a method further above the rate of its column gets a note, and is never the best


def _published_scores(entry: dict[str, Any], row: Row) -> Row:
    """The entry's PSNR and SSIM, if it has any for the very conditions of `row`: a mean of clean, unrounded luma."""
    changed = any(row[key] for key in (*CONDITIONS, "as_file", "image")) or row["planes"] != "luma" or row["scale"] != 1
    if changed or any(entry[key] != row[key] for key in ("protocol", "dataset")) or row["target"] not in entry["psnr"]:
        return {}
    return {measure: entry.get(measure, {}).get(row["target"]) for measure in _MEASURES}


def with_published(row: Row) -> Row:
    """Adds what the authors of the row's own network report."""
    network = PAPER_MODEL if row["method"] == authors.NAME else row["method"]
    found = (_published_scores(entry, row) for entry in _PUBLISHED if entry.get("method") == network)
    scores = next(filter(None, found), {})
    return row | {f"published_{measure}": scores.get(measure) for measure in _MEASURES}


def _published_rows(rows: Sequence[Row]) -> list[Row]:
    """A row for each published figure that is comparable with one of `rows`."""
    published = []
    for entry in _PUBLISHED:
        facts = {"method": f"{entry['name']} (published)", "sensing": entry["sensing"], "taken from": entry["source"]}
        for row in {(row["dataset"], row["target"]): row for row in rows if _published_scores(entry, row)}.values():
            unknown = dict.fromkeys(("absent", "ratio", "bpp", "label", "tune", *metrics_of([row])))
            published.append(row | unknown | facts | _published_scores(entry, row))
    return published


def _headings(targets: list[str]) -> dict[str, str]:
    """Ratios as the literature writes them: 1/64 to 1/2 as fractions, and most others in percent."""
    ratios = {target: Fraction(target) for target in targets if is_ratio(target)}
    whole_percents = all((100 * ratio).denominator == 1 for ratio in ratios.values())
    if not whole_percents and all(ratio.numerator == 1 for ratio in ratios.values()):
        ratios = {}
    return {target: f"{100 * float(ratios[target]):g}%" if target in ratios else target for target in targets}


def _excess(row: Row) -> float:
    """How far the row is above the ratio or size that was asked for, as a share of that."""
    target = row["target"]
    if is_ratio(target) and row["ratio"]:
        return row["ratio"] / Fraction(target) - 1
    if target.endswith("bpp") and row["bpp"]:
        return row["bpp"] / float(target.removesuffix("bpp")) - 1
    return 0.0


def _scene(row: Row) -> tuple[Any, ...]:
    """Rows compete only if they agree in this."""
    return tuple(row[key] for key in ("dataset", "image", *CONDITIONS))


def _contest(row: Row) -> tuple[Any, ...]:
    """At a ratio, only one kind of sensing competes. At a size, a byte is a byte."""
    return *_scene(row), row["target"], is_ratio(row["target"]) and sensing_of(row)


def _figure(row: Row, measure: str) -> str | None:
    """As it is printed, so that equal figures are both the best."""
    value = row.get("luma_ssim" if measure == "ssim" and row["planes"] == "RGB" else measure)
    return None if value is None else printed(measure, value)


def _cell(row: Row, rivals: list[Row], measures: dict[str, int]) -> Cell:
    """`rivals` are all who compete, so they include the row unless it took too much. `measures` has their signs."""
    phrases: Cell = []
    for measure, sign in measures.items():
        own, theirs = _figure(row, measure), [_figure(rival, measure) for rival in rivals]
        # A rival's score that was not published may be the best.
        best = own and all(other and sign * float(other) <= sign * float(own) for other in theirs)
        phrases += [Phrase("/"), Phrase(own or _GAP, bool(best) and len(rivals) > 1 and row in rivals)]
    while phrases and phrases[-1].text == _GAP:
        del phrases[-2:]
    return phrases[1:]


def _off_target(rows: Sequence[Row], headings: dict[str, str]) -> list[str]:
    missed, conditions = [], varying(rows)
    for row in rows:
        excess, target = _excess(row), row["target"]
        if excess > _OVERSHOOT or (is_ratio(target) and excess < -_RATIO_SHORTFALL):
            spent = f"{row['ratio']:.2%}" if is_ratio(target) else f"{row['bpp']:.3f} bpp"
            where = ", ".join([row["dataset"], *stated(row, conditions)])
            missed.append(f"{row.get('label') or row['method']} took {spent} for {headings[target]} on {where}")
    return missed


def _credit(source: str, published: Sequence[Row]) -> str:
    names = (row["method"].removesuffix(" (published)") for row in published if row["taken from"] == source)
    return f"{source} for {', '.join(dict.fromkeys(names))}"


def _notes(rows: Sequence[Row], published: Sequence[Row], headings: dict[str, str]) -> list[str]:
    ssim = "luma SSIM" if rows[0]["planes"] == "RGB" else "SSIM"
    contest = "within each kind of sensing" if is_ratio(rows[0]["target"]) else "in each column"
    lists = {
        "Off target: ": _off_target([row for row in rows if not row["image"]], headings),
        "Published rows were not run here. They are from tables on GitHub: ": [
            _credit(source, published) for source in sorted({row["taken from"] for row in published})
        ],
    }
    measures = "/".join(["PSNR", ssim, *map(heading, metrics_of(rows))])
    legend = f"{measures}, the best {contest} in bold; {caption(rows)}"
    return [legend, *(start + "; ".join(items) for start, items in lists.items() if items)]


def paper_table(rows: Sequence[Row]) -> Table:
    """The rows of `benchmark`, with all that was published for the same conditions."""
    targets = list(dict.fromkeys(row["target"] for row in rows))
    headings = _headings(targets)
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
    tune = ["tune"] if any(row.get("tune") for row in rows) else []
    before = ["dataset", *image, *varying(rows), "method", "sensing", *tune]
    metrics = metrics_of(rows)
    after = [key for key in map(bd_key, ["psnr", *metrics]) if any(row.get(key) is not None for row in rows)]
    measures = {name: direction(rows, name) for name in (*_MEASURES, *metrics)}
    body = []
    for lead in leads:
        line = lines[*_scene(lead), lead["method"]]
        scores = [_cell(row, rivals[_contest(row)], measures) if row else [] for row in map(line.get, targets)]
        body.append([*(cell_of(lead, key) for key in before), *scores, *(cell_of(lead, key) for key in after)])
    head = [*map(heading, before), *headings.values(), *map(heading, after)]
    return Table(head, body, _notes(rows, published, headings), len(head))
