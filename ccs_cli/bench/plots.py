"""The plot of a run: a panel for each score and data set, and a curve for each method."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ccs_cli.bench.records import (
    CONDITIONS,
    Record,
    metrics_of,
    sensing_phrase,
    setting_phrases,
    shown_name,
    under_own_ratio,
    values_of,
    varying_settings,
)
from ccs_cli.bench.tables import caption, heading
from ccs_cli.errors import CcsError, printable

_Series = tuple[str, list[Record]]  # the label of a curve, and the records of its points

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
STYLE: Any = {
    "text.parse_math": False,  # a $ in a user's name starts no formula
    "pdf.fonttype": 42,  # TrueType, since publishers refuse matplotlib's default Type 3 fonts
}
_AXIS_TITLES = {
    "bpp": "bits per pixel",
    "ratio": "ratio",
    "noise": "noise sigma (grey levels)",
    "step": "step (grey levels)",
}
_MARKERS = "osD^vP*<>h"  # one for each curve, so that they differ in black and white too
# Lengths in inches, chosen by eye.
_PANEL_WIDTH = 4.2
_PANEL_HEIGHT = 3.6
_CAPTION_HEIGHT = 0.6
_MIN_WIDTH = 6.5  # of the whole plot, so that its caption fits
_DPI = 110


def figure_bytes(figure: Figure, suffix: str, dpi: int) -> bytes:
    """The figure as a file in the format of `suffix`."""
    stream = BytesIO()
    figure.savefig(stream, format=suffix.lstrip("."), dpi=dpi)
    return stream.getvalue()


def _x_axis(records: Sequence[Record]) -> str:
    """The key for the x axis: the rate, step or noise, whichever the run has most values of."""
    swept = max(("target", *CONDITIONS), key=lambda key: len({each[key] for each in records}))
    for axis in ("bpp", "ratio") if swept == "target" else (swept,):
        if all(record[axis] is not None for record in records):
            return axis
    raise CcsError(
        "these rows share no axis: some have no size, or no ratio or step; plot them apart"
    )


def _curves(records: Sequence[Record], axis: str) -> list[_Series]:
    """A curve for each method, and for each value of whatever else varies beside the axis."""
    methods = values_of(records, "method")
    settings = [key for key in varying_settings(records) if key != axis]
    rate_varies = axis in CONDITIONS and len(values_of(records, "target")) > 1
    curves: dict[tuple[str, ...], _Series] = {}
    for record in records:
        details = [record["target"]] if rate_varies else []
        details += setting_phrases(record, settings)
        label = ", ".join([f"{shown_name(record, methods)} ({sensing_phrase(record)})", *details])
        _, points = curves.setdefault((record["method"], *details), (label, []))
        points.append(record)
    return list(curves.values())


def _draw_curves(panel: Axes, curves: list[_Series], dataset: str, axis: str, score: str) -> None:
    """Draws each curve, and dashed in the same colour any figures that its authors published."""
    for index, (name, records) in enumerate(curves):
        here = [record for record in records if record["dataset"] == dataset]
        # Each has the key of its scores, its style and its label.
        measured = (score, _MARKERS[index % len(_MARKERS)] + "-", name)
        published = (f"published_{score}", "x--", f"{name}, published")
        for key, style, label in (measured, published):
            points = sorted((each[axis], each[key]) for each in here if each.get(key) is not None)
            if points:
                x, y = zip(*points, strict=True)
                panel.plot(x, y, style, color=f"C{index}", label=label, markersize=4)
    if panel.lines:  # labels are passed, since matplotlib would hide one that begins with _
        panel.legend(panel.lines, [str(line.get_label()) for line in panel.lines], fontsize="small")


def _mark_axis(panel: Axes, records: Sequence[Record], axis: str) -> None:
    """Puts a tick on the x axis for each rate, step or noise of the records."""
    if axis in CONDITIONS:
        ticks = {f"{record[axis]:g}": record[axis] for record in records}
    else:
        ticks = {record["target"]: record[axis] for record in records}
    labels = [f"{x:.2g}" if axis == "bpp" else name for name, x in ticks.items()]
    panel.set(xscale="linear" if axis == "noise" else "log", xlabel=_AXIS_TITLES[axis])
    panel.set_xticks(list(ticks.values()), labels)
    panel.minorticks_off()
    panel.grid(alpha=0.3)


@matplotlib.rc_context(STYLE)
def plot(records: Sequence[Record], suffix: str) -> bytes:
    """The plot as a file. Data sets go across; PSNR is at the top, and further metrics below."""
    means = [under_own_ratio(each) for each in records if not (each["image"] or each["absent"])]
    if not means:
        raise CcsError("there is nothing to plot")
    axis = _x_axis(means)
    curves = _curves(means, axis)
    datasets = values_of(means, "dataset")
    names = ("psnr", *metrics_of(records))
    scores = [name for name in names if any(mean.get(name) is not None for mean in means)]
    width = max(_PANEL_WIDTH * len(datasets), _MIN_WIDTH)
    figure = Figure((width, _PANEL_HEIGHT * len(scores) + _CAPTION_HEIGHT), layout="constrained")
    grid = figure.subplots(len(scores), len(datasets), squeeze=False)
    for score, panels in zip(scores, grid, strict=True):
        for dataset, panel in zip(datasets, panels, strict=True):
            _draw_curves(panel, curves, dataset, axis, score)
            _mark_axis(panel, [mean for mean in means if mean["dataset"] == dataset], axis)
            panel.set_title(printable(dataset))
            panel.set_ylabel("PSNR (dB)" if score == "psnr" else heading(score))
    figure.suptitle(caption(records), fontsize="small", wrap=True)
    return figure_bytes(figure, suffix, _DPI)
