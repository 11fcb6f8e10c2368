"""ccs bench."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Context, Option

from ccs_cli.atomic import write_atomically
from ccs_cli.cli import options
from ccs_cli.cli.console import progress_bar
from ccs_cli.cli.guard import guard_outputs
from ccs_cli.cli.options import split_list
from ccs_cli.cli.report import Labels, MetricNames, Tune, check_outputs, only, parse_labels, print_rows, save_rows
from ccs_cli.codec.table import BENCH_MODELS, PAPER_DIVISORS
from ccs_cli.cores import keep_freed_memory
from ccs_cli.errors import OptionError

Names = list[str] | None
Number = TypeVar("Number", int, float)
_FOR_OUTPUT = {"table_format", "as_json", "output", "force", "quiet"}
_FOR_SAVED = {"saved", "more_saved", "dataset", "method", "model", "label", "paper_table", "bd_rate", "plot"}


def _numbers(values: Names, kind: type[Number], option: str, example: str) -> list[Number]:
    try:
        return [kind(value) for value in split_list(values)]
    except ValueError:
        raise OptionError(f"{option} takes numbers, as in {example}") from None


def _datasets(values: Names) -> list[str]:
    """A comma in the name of a folder separates nothing."""
    names = []
    for value in values or ["set14"]:
        names += [value] if Path(value).is_dir() else split_list([value])
    return names


def _ratios(values: Names) -> list[str]:
    six = [f"1/{divisor}" for divisor in PAPER_DIVISORS]
    return [ratio for value in split_list(values) for ratio in (six if value == "all" else [value])]


def _anchor(named: str | None, methods: list[str], sizes: int) -> str | None:
    """The method that BD-rates are against: the one named, or else the first ordinary codec of a size run."""
    from ccs_cli.bench.ordinary import CODECS

    if sizes > 1:
        return named or next((name for name in methods if name in CODECS), None)
    if named:
        raise OptionError("--bd-rate needs a curve: give at least two values of --bpp or --quality")
    return None


def _refuse_others(context: Context, allowed: set[str], reason: str) -> None:
    """Raises if an option was given that is not among `allowed`."""
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name not in allowed and source and source.name != "DEFAULT":
            raise OptionError(f"{reason}, so it does not take {option.opts[0]}")


def _saved_rows(
    paths: list[Path], datasets: list[str], methods: list[str], labels: Names, named_anchor: str | None
) -> list[dict[str, Any]]:
    """Their BD-rates are worked out anew, by default against the anchor that they had."""
    from ccs_cli.bench.rows import is_ratio, with_bd_rates, with_label
    from ccs_cli.bench.saved import read_rows

    rows = read_rows(paths, datasets, methods)
    present = list(dict.fromkeys(row["method"] for row in rows))
    if named_anchor and named_anchor not in present:
        raise OptionError(f"--bd-rate takes one of the methods in the rows: {', '.join(present)}")
    anchors = [row.pop("bd_anchor") for row in rows]
    sizes = len({row["target"] for row in rows if not is_ratio(row["target"])})
    kept = next((name for name in anchors if name in present and sizes > 1), None)
    anchor = _anchor(named_anchor or kept, present, sizes)
    chosen = parse_labels(labels, present)
    rows = [with_label(row, chosen) for row in rows]
    return with_bd_rates(rows, anchor) if anchor else rows


def bench(
    context: Context,
    more_saved: Annotated[list[Path] | None, Argument(metavar="FILE", help="Further files for --from.")] = None,
    dataset: Annotated[
        Names, Option(help="set5, set14, set11, bsds100, cbsd68, urban100 or folders.  [default: set14]")
    ] = None,
    method: Annotated[
        Names, Option(help=f"Methods, weights files or folders, or all.  [default: {', '.join(BENCH_MODELS)}]")
    ] = None,
    model: Annotated[Names, Option(help="The same as --method.")] = None,
    ratio: Annotated[Names, Option(help="Ratios, or all for the paper's six.  [default: 1/16]")] = None,
    bpp: Annotated[Names, Option(help="File sizes in bits per pixel, in place of ratios.")] = None,
    quality: Annotated[
        Names, Option(help="Qualities from 1 to 100, in place of ratios; encode's default is 75.")
    ] = None,
    tune: Tune = None,
    metric: MetricNames = None,
    matrices: Annotated[Names, Option("--matrix", help=options.MATRIX_HELP)] = None,
    blocks: Annotated[list[int] | None, Option("--block", help=options.BLOCK_HELP)] = None,
    order: options.Order = "C",
    ordering: options.Ordering = None,
    pairs: options.Pairs = False,
    phases: options.Phases = None,
    protocol: Annotated[
        Names, Option(metavar="[native|paper]", help="How images are prepared and scored.  [default: native]")
    ] = None,
    rgb: Annotated[bool, Option("--rgb", help="Sense and score colour, not luma.")] = False,
    scale: Annotated[list[float] | None, Option(help="Shrink the images by this factor first.")] = None,
    step: Annotated[Names, Option(help="Round measurements to these steps, in grey levels.")] = None,
    as_file: Annotated[bool, Option("--as-file", help="Score the file that encode writes by default.")] = False,
    noise: Annotated[Names, Option(help="Add Gaussian noise of these sigmas to the measurements.")] = None,
    payload_only: Annotated[bool, Option("--payload-only", help="Do not count HDF5's own bytes.")] = False,
    per_image: Annotated[bool, Option("--per-image", help="Add a row for each image.")] = False,
    speed: Annotated[bool, Option("--speed", help="Time each stage instead of scoring.")] = False,
    saved: Annotated[
        list[Path] | None, Option("--from", metavar="FILE...", help="Take the rows of these .json files; run nothing.")
    ] = None,
    label: Labels = None,
    paper_table: Annotated[
        bool, Option("--paper-table", help="Methods down, ratios across, the best in bold, with published rows.")
    ] = False,
    bd_rate: Annotated[
        str | None, Option(metavar="METHOD", help="Give BD-rates against this.  [default: the first ordinary codec]")
    ] = None,
    table_format: options.TableFormat = "table",
    as_json: options.Json = False,
    output: Annotated[
        list[Path] | None, Option("--output", "-o", help="Save the rows, as they finish, to .json, .csv, .md or .tex.")
    ] = None,
    plot: Annotated[list[Path] | None, Option(help="Plot the scores to .png, .svg or .pdf.")] = None,
    save: Annotated[Path | None, Option(metavar="DIR", help="Keep every reconstruction in this folder.")] = None,
    seeds: Annotated[list[int] | None, Option("--seed", min=0, max=2**32, help="Seeds everything random.")] = None,
    device: options.Device = "auto",
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Score methods on data sets. Lists take commas: --ratio 1/16,1/4."""
    from ccs_cli.bench.codec import UNTRAINED
    from ccs_cli.bench.paper_table import paper_table as paper_layout
    from ccs_cli.bench.registry import method_names
    from ccs_cli.bench.rows import with_bd_rates, with_label
    from ccs_cli.bench.run import benchmark
    from ccs_cli.bench.tables import TABLE_SUFFIXES
    from ccs_cli.operators.seeded import KINDS as SEEDED_KINDS

    keep_freed_memory()
    matrix, block = only(matrices, "--matrix"), only(blocks, "--block")
    seed = only(seeds, "--seed") or 0
    scoring = dataset, matrix, method, model, ratio, bpp, quality, tune, metric, step, noise
    if speed and any((*scoring, label, plot, paper_table, bd_rate, save)):
        raise OptionError("--speed times fixed stages; it takes no option for data sets, methods, rates or pictures")
    if more_saved and not saved:
        raise OptionError(f"'{more_saved[0]}' follows no option; lists take commas, and saved rows follow --from")
    check_outputs(output or [], TABLE_SUFFIXES)
    if plot:
        from ccs_cli.bench import plots

        check_outputs(plot, plots.PLOT_SUFFIXES)
    layout = paper_layout if paper_table else None
    named = split_list(method) + split_list(model)
    outputs = [*(output or []), *(plot or [])]

    def draw(rows: list[dict[str, Any]]) -> None:
        for path in plot or []:
            write_atomically(path, plots.plot(rows, path.suffix.lower()))

    if saved:
        _refuse_others(context, _FOR_OUTPUT | _FOR_SAVED, "--from runs nothing")
        paths = [*saved, *(more_saved or [])]
        guard_outputs(outputs, paths, force)
        rows = _saved_rows(paths, _datasets(dataset) if dataset else [], named, label, bd_rate)
        for path in output or []:
            save_rows(rows, path, layout)
        print_rows(rows, "json" if as_json else table_format, layout)
        draw(rows)
        return

    methods = named or list(UNTRAINED if matrix else BENCH_MODELS)
    bpps, qualities = _numbers(bpp, float, "--bpp", "0.25,0.5,1"), _numbers(quality, int, "--quality", "50,75")
    anchor = _anchor(bd_rate, methods, len({*bpps, *qualities}))
    labels = parse_labels(label, method_names([*methods, anchor] if anchor else methods))
    guard_outputs(outputs, [*_datasets(dataset), *methods, anchor, matrix], force)
    chosen = options.choose_matrix(matrix, None, block, seed, order, ordering, pairs, phases)

    rows = []
    try:
        with progress_bar(not quiet) as progress:
            if speed:
                from ccs_cli.bench.speed import measure_speed

                results = measure_speed(device, progress)
            else:
                results = benchmark(
                    _datasets(dataset),
                    [*methods, anchor] if anchor else methods,
                    _ratios(ratio),
                    bpps=bpps,
                    qualities=qualities,
                    tune=only(tune, "--tune"),
                    metrics=split_list(metric),
                    matrix=matrix if matrix in SEEDED_KINDS else chosen,  # those are made anew for each ratio
                    block=block,
                    protocol=only(protocol, "--protocol") or "native",
                    colour=rgb,
                    scale=only(scale or [1.0], "--scale") or 0,
                    step=_numbers(step, float, "--step", "4,8") or None,
                    noise=_numbers(noise, float, "--noise", "0,5,10") or 0.0,
                    as_file=as_file,
                    payload_only=payload_only,
                    per_image=per_image,
                    save=save,
                    overwrite=force,
                    seed=seed,
                    device=device,
                    progress=progress,
                )
            for row in results:
                rows.append(with_label(row, labels))
                if anchor:
                    rows = with_bd_rates(rows, anchor)
                for path in output or []:
                    save_rows(rows, path, layout)
    finally:  # finished rows are shown even after Ctrl-C or an error
        if rows:
            print_rows(rows, "json" if as_json else table_format, layout)
    draw(rows)
