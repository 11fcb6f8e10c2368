"""ccs compare."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ccs_cli.atomic import write_atomically
from ccs_cli.cli import options, report
from ccs_cli.cli.console import progress_bar
from ccs_cli.cli.guard import guard_outputs
from ccs_cli.cli.options import split_list
from ccs_cli.cli.report import Names, single_value
from ccs_cli.cores import keep_freed_memory
from ccs_cli.errors import OptionError
from ccs_cli.limits import MAX_PIXELS


def compare(
    inputs: Annotated[
        list[str], Argument(help="One image; or an original, then images or .ccs files to score.")
    ],
    ratios: Annotated[
        Names, Option("--ratio", help="As 0.0625, 1/16 or 6.25%.  [default: 1/16]")
    ] = None,
    bpps: Annotated[
        list[float] | None,
        Option("--bpp", help="A file size in bits per pixel, in place of a ratio."),
    ] = None,
    qualities: Annotated[
        list[int] | None, Option("--quality", help="A quality from 1 to 100, in place of a ratio.")
    ] = None,
    method: Annotated[
        Names, Option(help="Methods, weights files, MODULE:NAME, or all.  [default: quick ones]")
    ] = None,
    steps: Annotated[
        list[float] | None, Option("--step", help="Round measurements to this many grey levels.")
    ] = None,
    as_file: report.AsFile = False,
    tune: report.Tune = None,
    metric: report.MetricNames = None,
    zooms: Annotated[
        Names,
        Option("--zoom", metavar="X,Y,W,H", help="Draw a paper's figure, with this part enlarged."),
    ] = None,
    label: report.Labels = None,
    gray: options.Gray = False,
    model: Annotated[
        str | None, Option(help="The weights for given .ccs files, if they are not bundled.")
    ] = None,
    page: options.PageNumber = None,
    table_format: options.TableFormat = "table",
    as_json: options.Json = False,
    output: Annotated[
        list[Path] | None,
        Option("--output", "-o", help="A picture (.png, .pdf), a page (.html), or rows (.csv)."),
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
    from ccs_cli.bench import compare as comparing
    from ccs_cli.bench.figures import SHEET_SUFFIXES, draw_insets, draw_sheet, write_page
    from ccs_cli.bench.methods import Task
    from ccs_cli.bench.registry import find_metrics
    from ccs_cli.bench.run import plan_tasks
    from ccs_cli.bench.tables import TABLE_SUFFIXES, record_table
    from ccs_cli.images.view import make_view

    keep_freed_memory()
    common = Task(
        np.empty(0),
        step=single_value(steps, "--step"),
        as_file=as_file,
        tune=single_value(tune, "--tune"),
        seed=seed,
        device=device,
    )
    settings, *further_rates = plan_tasks(common, ratios or [], bpps or [], qualities or [])
    if further_rates:
        raise OptionError("compare takes one rate; bench takes several")
    if not ratios:  # the methods may have a ratio of their own
        settings = replace(settings, ratio=None)
    first, *others = inputs
    asks_for_sensing = any((ratios, bpps, qualities, method, steps, as_file))
    if (others and asks_for_sensing) or (model and not others):
        raise OptionError(
            "a rate, --step, --as-file and --method are for one image, "
            "and --model is for given files"
        )
    metrics = find_metrics(split_list(metric))
    outputs = output or []
    report.check_suffixes(outputs, [*SHEET_SUFFIXES, ".html", *TABLE_SUFFIXES])
    view = make_view(single_value(zooms, "--zoom"), None)
    zoom = comparing.Rectangle(*view.crop) if view.crop else None
    if zoom and not any(path.suffix.lower() in SHEET_SUFFIXES for path in outputs):
        raise OptionError("--zoom needs a picture to draw, as in -o figure.pdf")
    guard_outputs(outputs, [*inputs, model, *split_list(method)], force)

    with progress_bar(not quiet) as progress:
        original = comparing.read_given(first, None, page, max_pixels)
        view.region(*original.picture.pixels.shape[:2])  # refuses a zoom that leaves the picture
        if others:
            labels = report.parse_labels(label, [comparing.ORIGINAL, *inputs])
            decoder = Decoder(model, device=device)
            files = [comparing.read_given(name, decoder, page, max_pixels) for name in others]
            result = comparing.compare_files([original, *files], gray, device, metrics)
        else:
            methods = comparing.choose_methods(original, split_list(method), settings, progress)
            labels = report.parse_labels(label, [comparing.ORIGINAL, first, *methods])
            result = comparing.compare_methods(original, methods, settings, gray, metrics, progress)
    result = result.with_labels(labels)

    report.print_records(result.records, "json" if as_json else table_format, record_table)
    for path in outputs:
        suffix = path.suffix.lower()
        if suffix in TABLE_SUFFIXES:
            report.save_records(result.records, path, record_table)
        elif suffix == ".html":
            write_atomically(path, write_page(result))
        elif zoom:
            write_atomically(path, draw_insets(result, zoom, suffix))
        else:
            write_atomically(path, draw_sheet(result, suffix))
