"""The table of a paper: methods down, rates across, and PSNR/SSIM where they meet."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from ccs_cli.bench.bd_rate import bd_key
from ccs_cli.bench.published import MEASURES, published_records
from ccs_cli.bench.records import (
    CONDITIONS,
    Record,
    is_ratio,
    label_of,
    metrics_of,
    missed_its_ratio,
    parse_target,
    rate_excess,
    score_sign,
    sensing_of,
    setting_phrases,
    under_own_ratio,
    unique,
    values_of,
    varying_settings,
)
from ccs_cli.bench.tables import (
    Phrase,
    Table,
    TableCell,
    caption,
    heading,
    printed,
    provenance,
    table_cell,
)

_MISSING_SCORE = "-"  # stands in a table cell only if another score follows it
_SENSING_ORDER = ("fixed", "adaptive", "every row", "none", "not stated", "")
# Shares of a column's rate, which we picked. Taking less than the ratio only earns a note. Taking
# more than the ratio or the size also bars a method from being the best.
_MAX_SHORTFALL = 0.05
_MAX_OVERSHOOT = 0.01


def _rate_headings(asked: list[str], taken: list[str]) -> dict[str, str]:
    """The heading of each rate that was asked for, or taken in its place, in rising order.

    Ratios are written as in the literature: 1/64 to 1/2 as fractions, and most others in percent.
    """
    headings = {target: target for target in sorted(asked + taken, key=parse_target)}
    ratios = [Fraction(target) for target in asked if is_ratio(target)]
    are_whole_percents = all((100 * ratio).denominator == 1 for ratio in ratios)
    are_unit_fractions = all(ratio.numerator == 1 for ratio in ratios)
    if are_unit_fractions and not are_whole_percents:
        return headings
    percents = {target: 100 * Fraction(target) for target in headings if is_ratio(target)}
    return headings | {target: f"{float(percent):g}%" for target, percent in percents.items()}


def _section(record: Record) -> tuple[Any, ...]:
    """The part of the table that a record is in: its images, step and noise."""
    return tuple(record[key] for key in ("dataset", "image", *CONDITIONS))


def _line(record: Record) -> tuple[Any, ...]:
    """What the records in one line of the table have in common."""
    return *_section(record), record["method"], record.get("matrix_name")


def _contest(record: Record) -> tuple[Any, ...]:
    """What records that compete have in common. At a ratio, that includes the kind of sensing."""
    sensing = sensing_of(record) if is_ratio(record["target"]) else None
    return *_section(record), record["target"], sensing


def _printed_score(record: Record, measure: str) -> str | None:
    """Scores are compared as they are printed, so that two equal figures are both the best."""
    key = "luma_ssim" if measure == "ssim" and record["planes"] == "RGB" else measure
    return None if record.get(key) is None else printed(measure, record[key])


def _scores_cell(record: Record, contestants: list[Record], signs: dict[str, int]) -> TableCell:
    """The record's scores with slashes between them, and the best in bold.

    `contestants` include the record, unless it overshot. `signs` has the `score_sign` of each.
    """
    competes = record in contestants and len(contestants) > 1
    phrases: TableCell = []
    for measure, sign in signs.items():
        own = _printed_score(record, measure)
        scores = [_printed_score(contestant, measure) for contestant in contestants]
        # If a rival's score was not published, it may be the best, so that none is bold.
        is_best = own and all(each and sign * float(each) <= sign * float(own) for each in scores)
        phrases += [Phrase("/"), Phrase(own or _MISSING_SCORE, competes and bool(is_best))]
    while phrases and phrases[-1].text == _MISSING_SCORE:
        del phrases[-2:]  # the score and its slash
    return phrases[1:]  # without the first slash


def _off_target(records: Sequence[Record], headings: dict[str, str]) -> list[str]:
    """A phrase for each mean whose real ratio or size is far from the one that was asked for."""
    phrases = []
    settings = varying_settings(records)
    for record in records:
        target = record["target"]
        fell_short = is_ratio(target) and rate_excess(record) < -_MAX_SHORTFALL
        if not record["image"] and (fell_short or rate_excess(record) > _MAX_OVERSHOOT):
            spent = f"{record['ratio']:.2%}" if is_ratio(target) else f"{record['bpp']:.3f} bpp"
            where = ", ".join([record["dataset"], *setting_phrases(record, settings)])
            phrases.append(f"{label_of(record)} took {spent} for {headings[target]} on {where}")
    return phrases


def _notes(records: Sequence[Record], published: list[Record], off_target: list[str]) -> list[str]:
    """The legend, what the figures were made with, who missed a rate, and the sources."""
    first = records[0]
    ssim = "luma SSIM" if first["planes"] == "RGB" else "SSIM"
    measures = "/".join(["PSNR", ssim, *map(heading, metrics_of(records))])
    among = "within each kind of sensing" if is_ratio(first["target"]) else "in each column"
    notes = [f"{measures}, the best {among} in bold; {caption(records)}", provenance(records)]
    if off_target:
        notes.append("Off target: " + "; ".join(off_target))
    credits = []
    for source in sorted(values_of(published, "source")):
        names = unique(record["name"] for record in published if record["source"] == source)
        credits.append(f"{source} for {', '.join(names)}")
    if credits:
        start = "Published rows were not run here. They are from tables on GitHub: "
        notes.append(start + "; ".join(credits))
    return notes


def paper_table(records: Sequence[Record]) -> Table:
    """The records of `benchmark`, with all that was published for the same conditions.

    A method that sensed at another ratio than was asked for stands under the one that it took.
    """
    moved = [under_own_ratio(record) for record in records if missed_its_ratio(record)]
    published = published_records([*records, *moved])
    headings = _rate_headings(values_of(records, "target"), values_of(moved, "target"))

    lines: dict[tuple[Any, ...], dict[str, Record]] = defaultdict(dict)  # each line, by target
    for record in [*published, *records]:
        placed = under_own_ratio(record)
        line = lines[_line(record)]
        # If two records meet in one place, the one that was asked for at that ratio stays.
        if placed is record or placed["target"] not in line:
            line[placed["target"]] = placed
    contestants = defaultdict(list)
    for line in lines.values():
        for record in line.values():
            if not record["absent"] and rate_excess(record) <= _MAX_OVERSHOOT:
                contestants[_contest(record)].append(record)

    # A line's lead is the record that gives it its labels: one with scores, if there is any.
    leads = [min(line.values(), key=lambda each: bool(each["absent"])) for line in lines.values()]
    sections = unique(map(_section, records))
    leads.sort(key=lambda lead: _SENSING_ORDER.index(sensing_of(lead)))
    leads.sort(key=lambda lead: sections.index(_section(lead)))

    label_keys = ["dataset", "image", *varying_settings(records), "method", "sensing", "tune"]
    unused = {key for key in ("image", "tune") if not values_of(records, key)}
    left_keys = [key for key in label_keys if key not in unused]
    metrics = metrics_of(records)
    bd_keys = map(bd_key, ["psnr", *metrics])
    right_keys = [key for key in bd_keys if any(each.get(key) is not None for each in records)]
    signs = {name: score_sign(records, name) for name in (*MEASURES, *metrics)}
    body = []
    for lead in leads:
        cells = [table_cell(lead, key) for key in left_keys]
        for each in map(lines[_line(lead)].get, headings):
            cells.append(_scores_cell(each, contestants[_contest(each)], signs) if each else [])
        body.append(cells + [table_cell(lead, key) for key in right_keys])
    head = [*map(heading, left_keys), *headings.values(), *map(heading, right_keys)]
    notes = _notes(records, published, _off_target(records, headings))
    return Table(head, body, notes, essential=len(head))
