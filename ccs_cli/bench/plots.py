"""The plot of a run: a panel for each score and data set, and a curve for each method."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ccs_cli.bench.rows import CONDITIONS, Row, metrics_of, sensing_phrase, shown_name, stated, varying
from ccs_cli.bench.tables import caption, heading
from ccs_cli.errors import CcsError, printable

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# Users' text stays text. Publishers refuse the Type 3 fonts that matplotlib would put into a PDF.
STYLE: Any = {"text.parse_math": False, "pdf.fonttype": 42}
_AXIS_TITLES = {
    "bpp": "bits per pixel",
    "ratio": "ratio",
    "noise": "noise sigma (grey levels)",
    "step": "step (grey levels)",
}
_MARKERS = "osD^vP*<>h"  # so that curves differ in black and white too
_PANEL_WIDTH, _PANEL_HEIGHT, _LEAST_WIDTH = 4.2, 3.6, 6.5  # inches


def saved(figure: Figure, suffix: str, dpi: int) -> bytes:
    stream = BytesIO()
    figure.savefig(stream, format=suffix.lstrip("."), dpi=dpi)
    return stream.getvalue()


def _x_axis(rows: Sequence[Row]) -> str:
    """What the run has most values of. A rate is bits per pixel if every row has them, and else the ratio."""
    swept = max(("target", *CONDITIONS), key=lambda key: len({row[key] for row in rows}))
    for axis in ("bpp", "ratio") if swept == "target" else (swept,):
        if all(row[axis] is not None for row in rows):
            return axis
    raise CcsError("these rows share no axis: some have no size, or no ratio or step; plot them apart")


def _curves(rows: Sequence[Row], axis: str) -> list[tuple[str, list[Row]]]:
    """Each curve's label and rows. Whatever varies beside the axis tells curves apart."""
    methods = [row["method"] for row in rows]
    conditions = [name for name in varying(rows) if name != axis]
    by_rate = axis in CONDITIONS and len({row["target"] for row in rows}) > 1
    curves: dict[tuple[str, ...], tuple[str, list[Row]]] = {}
    for row in rows:
        details = [row["target"]] * by_rate + stated(row, conditions)
        label = ", ".join([f"{shown_name(row, methods)} ({sensing_phrase(row)})", *details])
        curves.setdefault((row["method"], *details), (label, []))[1].append(row)
    return list(curves.values())


def _draw_curves(panel: Axes, curves: list[tuple[str, list[Row]]], dataset: str, axis: str, score: str) -> None:
    for index, (name, rows) in enumerate(curves):
        here = sorted((row for row in rows if row["dataset"] == dataset), key=lambda row: row[axis])
        own = score, _MARKERS[index % len(_MARKERS)] + "-", name
        for key, style, label in (own, (f"published_{score}", "x--", f"{name}, published")):
            if points := [(row[axis], row[key]) for row in here if row.get(key) is not None]:
                panel.plot(*zip(*points, strict=True), style, color=f"C{index}", label=label, markersize=4)
    if panel.lines:
        panel.legend(panel.lines, [str(line.get_label()) for line in panel.lines], fontsize="small")


def _mark_axis(panel: Axes, rows: Sequence[Row], axis: str) -> None:
    if axis in CONDITIONS:
        ticks = {f"{row[axis]:g}": row[axis] for row in rows}
    else:
        ticks = {row["target"]: row[axis] for row in rows}
    panel.set(xscale="linear" if axis == "noise" else "log", xlabel=_AXIS_TITLES[axis])
    panel.set_xticks(list(ticks.values()), [f"{x:.2g}" if axis == "bpp" else name for name, x in ticks.items()])
    panel.minorticks_off()
    panel.grid(alpha=0.3)


@matplotlib.rc_context(STYLE)
def plot(rows: Sequence[Row], suffix: str) -> bytes:
    """Data sets go across. PSNR is at the top, and each further metric below it."""
    scored = [row for row in rows if not (row["image"] or row["absent"])]
    if not scored:
        raise CcsError("there is nothing to plot")
    axis = _x_axis(scored)
    curves = _curves(scored, axis)
    datasets = list(dict.fromkeys(row["dataset"] for row in scored))
    scores = ["psnr", *(name for name in metrics_of(rows) if any(row.get(name) is not None for row in scored))]
    size = max(_PANEL_WIDTH * len(datasets), _LEAST_WIDTH), _PANEL_HEIGHT * len(scores) + 0.6
    figure = Figure(size, layout="constrained")
    for score, panels in zip(scores, figure.subplots(len(scores), len(datasets), squeeze=False), strict=True):
        for dataset, panel in zip(datasets, panels, strict=True):
            _draw_curves(panel, curves, dataset, axis, score)
            _mark_axis(panel, [row for row in scored if row["dataset"] == dataset], axis)
            panel.set(title=printable(dataset), ylabel="PSNR (dB)" if score == "psnr" else heading(score))
    figure.suptitle(caption(rows), fontsize="small", wrap=True)
    return saved(figure, suffix, dpi=110)
