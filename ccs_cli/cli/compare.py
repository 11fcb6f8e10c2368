"""ccs compare."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ccs_cli.atomic import write_atomically
from ccs_cli.cli import options
from ccs_cli.cli.console import progress_bar
from ccs_cli.cli.guard import guard_outputs
from ccs_cli.cli.report import Labels, MetricNames, Tune, check_outputs, only, parse_labels, print_rows, save_rows
from ccs_cli.cores import keep_freed_memory
from ccs_cli.errors import OptionError
from ccs_cli.limits import MAX_PIXELS


def compare(
    inputs: Annotated[list[str], Argument(help="One image; or an original, then images or .ccs files to score.")],
    ratios: Annotated[list[str] | None, Option("--ratio", help="As 0.0625, 1/16 or 6.25%.  [default: 1/16]")] = None,
    bpps: Annotated[
        list[float] | None, Option("--bpp", help="A file size in bits per pixel, in place of a ratio.")
    ] = None,
    qualities: Annotated[
        list[int] | None, Option("--quality", help="A quality from 1 to 100, in place of a ratio.")
    ] = None,
    method: Annotated[list[str] | None, Option(help="Methods, weights files, or all.  [default: quick ones]")] = None,
    steps: Annotated[list[float] | None, Option("--step", help="Round measurements to this many grey levels.")] = None,
    as_file: Annotated[bool, Option("--as-file", help="Score the file that encode writes by default.")] = False,
    tune: Tune = None,
    metric: MetricNames = None,
    zooms: Annotated[
        list[str] | None, Option("--zoom", metavar="X,Y,W,H", help="Draw a paper's figure, with this region enlarged.")
    ] = None,
    label: Labels = None,
    gray: options.Gray = False,
    model: Annotated[str | None, Option(help="The weights for given .ccs files, if they are not bundled.")] = None,
    page: options.PageNumber = None,
    table_format: options.TableFormat = "table",
    as_json: options.Json = False,
    output: Annotated[
        list[Path] | None, Option("--output", "-o", help="A picture (.png, .pdf), a page (.html), or rows as in bench.")
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    max_pixels: options.MaxPixels = MAX_PIXELS,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Compare methods on one image, or score files against the first."""
    import numpy as np

    from ccs_cli import Decoder
    from ccs_cli.bench.compare import ORIGINAL, Region, choose_methods, compare_files, compare_methods, read_given
    from ccs_cli.bench.figures import SHEET_SUFFIXES, draw_insets, draw_sheet, write_page
    from ccs_cli.bench.methods import Task
    from ccs_cli.bench.registry import find_metrics
    from ccs_cli.bench.run import plan_tasks
    from ccs_cli.bench.tables import TABLE_SUFFIXES
    from ccs_cli.images.view import make_view

    keep_freed_memory()
    common = Task(
        np.empty(0), step=only(steps, "--step"), as_file=as_file, tune=only(tune, "--tune"), seed=seed, device=device
    )
    settings, *others = plan_tasks(common, ratios or [], bpps or [], qualities or [])
    if others:
        raise OptionError("compare takes one rate; bench takes several")
    if not ratios:  # the methods may have one of their own
        settings = replace(settings, ratio=None)
    if (len(inputs) > 1 and any((ratios, bpps, qualities, method, steps, as_file))) or (len(inputs) == 1 and model):
        raise OptionError("a rate, --step, --as-file and --method are for one image, and --model is for given files")
    metrics = find_metrics(options.split_list(metric))
    check_outputs(output or [], [*SHEET_SUFFIXES, ".html", *TABLE_SUFFIXES])
    view = make_view(only(zooms, "--zoom"), None)
    zoom = Region(*view.crop) if view.crop else None
    if zoom and not any(path.suffix.lower() in SHEET_SUFFIXES for path in output or []):
        raise OptionError("--zoom needs a picture to draw, as in -o figure.pdf")
    guard_outputs(output or [], [*inputs, model, *options.split_list(method)], force)
    with progress_bar(not quiet) as progress:
        given = [read_given(name, Decoder(model, device=device), page, max_pixels) for name in inputs]
        view.region(*given[0].picture.pixels.shape[:2])  # refuses a zoom that leaves the picture
        methods = {} if len(given) > 1 else choose_methods(given[0], options.split_list(method), settings, progress)
        labels = parse_labels(label, [ORIGINAL, *inputs, *methods])
        if methods:
            comparison = compare_methods(given[0], methods, settings, gray, metrics, progress)
        else:
            comparison = compare_files(given, gray, device, metrics)
    comparison = comparison.with_labels(labels)
    print_rows(comparison.rows, "json" if as_json else table_format)
    for path in output or []:
        suffix = path.suffix.lower()
        if suffix in TABLE_SUFFIXES:
            save_rows(comparison.rows, path)
        elif suffix == ".html":
            write_atomically(path, write_page(comparison))
        else:
            write_atomically(path, draw_insets(comparison, zoom, suffix) if zoom else draw_sheet(comparison, suffix))
