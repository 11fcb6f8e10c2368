"""ccs bench."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Context, Option

from ccs_cli.atomic import write_atomically
from ccs_cli.cli import options, report
from ccs_cli.cli.console import progress_bar
from ccs_cli.cli.guard import guard_outputs
from ccs_cli.cli.options import split_list
from ccs_cli.cli.report import Names, single_value
from ccs_cli.codec.table import BENCH_MODELS, PAPER_DIVISORS
from ccs_cli.cores import keep_freed_memory
from ccs_cli.errors import OptionError

Number = TypeVar("Number", int, float)
_DEFAULT_DATASET = "set14"
# The parameters of `bench` that go with every kind of run, with --speed, and with --from.
_FOR_OUTPUT = {"table_format", "as_json", "output", "force", "quiet"}
_FOR_SPEED = {*_FOR_OUTPUT, "speed", "device"}
_FOR_SAVED = {
    *_FOR_OUTPUT,
    *("saved", "more_saved", "dataset", "method", "model"),
    *("label", "paper_table", "bd_rate", "plot"),
}


def _numbers(values: Names, kind: type[Number], option: str, example: str) -> list[Number]:
    """The numbers of an option that takes a list."""
    try:
        return [kind(value) for value in split_list(values)]
    except ValueError:
        raise OptionError(f"{option} takes numbers, as in {example}") from None


def _names_or_paths(values: Names) -> list[str]:
    """The items of an option that takes a list. A comma in an existing path separates nothing."""
    names = []
    for value in values or []:
        names += [value] if Path(value).exists() else split_list([value])
    return names


def _ratios(values: Names) -> list[str]:
    """The values of --ratio, with "all" replaced by the six ratios of the paper."""
    papers = [f"1/{divisor}" for divisor in PAPER_DIVISORS]
    given = split_list(values)
    return [ratio for value in given for ratio in (papers if value == "all" else [value])]


def _anchor(named: str | None, methods: list[str], size_count: int) -> str | None:
    """The method that BD-rates are against: the one named, or else the first ordinary codec.

    It is None unless the run has at least two sizes or qualities, which `size_count` counts.
    """
    from ccs_cli.bench.ordinary import CODECS

    if size_count > 1:
        return named or next((name for name in methods if name in CODECS), None)
    if named:
        raise OptionError("--bd-rate needs a curve: give at least two values of --bpp or --quality")
    return None


def _refuse_other_options(context: Context, allowed: set[str], reason: str) -> None:
    """Raises if the user gave an option whose parameter is not among `allowed`."""
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name not in allowed and source and source.name != "DEFAULT":
            raise OptionError(f"{reason}, so it does not take {option.opts[0]}")


def _saved_records(
    paths: list[Path], datasets: list[str], methods: list[str], label: Names, bd_rate: str | None
) -> list[dict[str, Any]]:
    """The records for --from. BD-rates are worked out anew, by default against the old anchor."""
    from ccs_cli.bench.bd_rate import with_bd_rates
    from ccs_cli.bench.records import is_ratio, values_of, with_label
    from ccs_cli.bench.saved import read_records

    records = read_records(paths, datasets, methods)
    present = values_of(records, "method")
    if bd_rate and bd_rate not in present:
        raise OptionError(f"--bd-rate takes one of the methods in the rows: {', '.join(present)}")
    old_anchors = [record.pop("bd_anchor") for record in records]
    size_count = sum(not is_ratio(target) for target in values_of(records, "target"))
    old_anchor = next((name for name in old_anchors if name in present and size_count > 1), None)
    anchor = _anchor(bd_rate or old_anchor, present, size_count)
    labels = report.parse_labels(label, present)
    records = [with_label(record, labels) for record in records]
    return with_bd_rates(records, anchor) if anchor else records


def _matrices(names: list[str], *settings: Any) -> dict[str, Any]:
    """What each --matrix stands for. `settings` are those of `choose_matrix` after the ratio."""
    from ccs_cli.operators.matrix import is_seeded

    matrices = {}
    if not names:
        options.choose_matrix(None, None, *settings)  # refuses settings that need a matrix
    for name in names:
        matrix = options.choose_matrix(name, None, *settings)
        # A kind such as gaussian is passed on by its name, to be drawn anew for each ratio.
        is_random = is_seeded(name) and not is_seeded(matrix)
        matrices[name] = name if is_random else matrix
    return matrices


def bench(
    context: Context,
    more_saved: Annotated[
        list[Path] | None, Argument(metavar="FILE", help="Further files for --from.")
    ] = None,
    dataset: Annotated[
        Names,
        Option(help="set5, set14, set11, bsds100, cbsd68, urban100 or folders.  [default: set14]"),
    ] = None,
    method: Annotated[
        Names,
        Option(
            help="Methods, weights files or folders, MODULE:NAME, or all.  "
            f"[default: {', '.join(BENCH_MODELS)}]"
        ),
    ] = None,
    model: Annotated[Names, Option(help="The same as --method.")] = None,
    results: Annotated[
        Names, Option(metavar="FOLDER", help="Score reconstructions that other code made.")
    ] = None,
    ratio: Annotated[
        Names, Option(help="Ratios, or all for the paper's six.  [default: 1/16]")
    ] = None,
    bpp: Annotated[Names, Option(help="File sizes in bits per pixel, in place of ratios.")] = None,
    quality: Annotated[
        Names, Option(help="Qualities from 1 to 100, in place of ratios; encode's default is 75.")
    ] = None,
    tune: report.Tune = None,
    metric: report.MetricNames = None,
    matrix: Annotated[Names, Option(help=f"{options.MATRIX_HELP} Give several to compare.")] = None,
    blocks: Annotated[list[int] | None, Option("--block", help=options.BLOCK_HELP)] = None,
    order: options.Order = "C",
    ordering: options.Ordering = None,
    pairs: options.Pairs = False,
    phases: options.Phases = None,
    protocol: Annotated[
        Names,
        Option(metavar="[native|paper]", help="How images are prepared.  [default: native]"),
    ] = None,
    rgb: Annotated[bool, Option("--rgb", help="Sense and score colour, not luma.")] = False,
    scale: Annotated[list[float] | None, Option(help="First shrink images by this factor.")] = None,
    step: Annotated[Names, Option(help="Round measurements to these steps (grey levels).")] = None,
    as_file: report.AsFile = False,
    noise: Annotated[
        Names, Option(help="Add Gaussian noise of these sigmas to the measurements.")
    ] = None,
    payload_only: Annotated[
        bool, Option("--payload-only", help="Do not count HDF5's own bytes.")
    ] = False,
    per_image: Annotated[bool, Option("--per-image", help="Add a row for each image.")] = False,
    speed: Annotated[bool, Option("--speed", help="Time each stage instead of scoring.")] = False,
    saved: Annotated[
        list[Path] | None,
        Option("--from", metavar="FILE...", help="Take the rows of .json files; run nothing."),
    ] = None,
    label: report.Labels = None,
    paper_table: Annotated[
        bool,
        Option("--paper-table", help="Methods down, ratios across, with published figures."),
    ] = False,
    bd_rate: Annotated[
        str | None,
        Option(metavar="METHOD", help="Give BD-rates against this.  [default: the first codec]"),
    ] = None,
    table_format: options.TableFormat = "table",
    as_json: options.Json = False,
    output: Annotated[
        list[Path] | None,
        Option("--output", "-o", help="Save rows, as they finish, to .json, .csv, .md or .tex."),
    ] = None,
    plot: Annotated[list[Path] | None, Option(help="Plot scores to .png, .svg or .pdf.")] = None,
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Keep every reconstruction in this folder.")
    ] = None,
    seeds: Annotated[
        list[int] | None, Option("--seed", min=0, max=2**32, help="Seeds everything random.")
    ] = None,
    device: options.Device = "auto",
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Score methods on data sets. Lists take commas: --ratio 1/16,1/4."""
    from ccs_cli.bench.bd_rate import with_bd_rates
    from ccs_cli.bench.paper_table import paper_table as paper_layout
    from ccs_cli.bench.records import with_label
    from ccs_cli.bench.registry import default_methods, method_names
    from ccs_cli.bench.run import benchmark
    from ccs_cli.bench.tables import TABLE_SUFFIXES, record_table

    keep_freed_memory()
    if speed:
        _refuse_other_options(context, _FOR_SPEED, "--speed times fixed stages")
    if more_saved and not saved:
        raise OptionError(
            f"'{more_saved[0]}' follows no option; lists take commas, and saved rows follow --from"
        )
    table_files = output or []
    plot_files = plot or []
    report.check_suffixes(table_files, TABLE_SUFFIXES)
    if plot_files:
        from ccs_cli.bench import plots

        report.check_suffixes(plot_files, plots.PLOT_SUFFIXES)
    layout = paper_layout if paper_table else record_table
    printed_format = "json" if as_json else table_format
    datasets = _names_or_paths(dataset)
    methods = split_list(method) + split_list(model)

    def draw_plots(records: report.Records) -> None:
        for path in plot_files:
            write_atomically(path, plots.plot(records, path.suffix.lower()))

    if saved:
        _refuse_other_options(context, _FOR_SAVED, "--from runs nothing")
        paths = [*saved, *(more_saved or [])]
        guard_outputs(table_files + plot_files, paths, force)
        records = _saved_records(paths, datasets, methods, label, bd_rate)
        for path in table_files:
            report.save_records(records, path, layout)
        report.print_records(records, printed_format, layout)
        draw_plots(records)
        return

    datasets = datasets or [_DEFAULT_DATASET]
    matrix_names = _names_or_paths(matrix)
    folders = _names_or_paths(results)
    methods = methods or default_methods(bool(matrix_names), bool(folders))
    bpps = _numbers(bpp, float, "--bpp", "0.25,0.5,1")
    qualities = _numbers(quality, int, "--quality", "50,75")
    anchor = _anchor(bd_rate, methods, len({*bpps, *qualities}))
    if anchor:
        methods.append(anchor)
    labels = report.parse_labels(label, method_names(methods) + folders)
    guard_outputs(table_files + plot_files, [*datasets, *methods, *matrix_names, *folders], force)
    factor = single_value(scale, "--scale")
    block = single_value(blocks, "--block")
    seed = single_value(seeds, "--seed") or 0

    records = []
    try:
        with progress_bar(not quiet) as progress:
            if speed:
                from ccs_cli.bench.speed import measure_speed

                run = measure_speed(device, progress)
            else:
                run = benchmark(
                    datasets,
                    methods,
                    _ratios(ratio),
                    bpps=bpps,
                    qualities=qualities,
                    tune=single_value(tune, "--tune"),
                    metrics=split_list(metric),
                    matrix=_matrices(matrix_names, block, seed, order, ordering, pairs, phases),
                    block=block,
                    results=folders,
                    protocol=single_value(protocol, "--protocol") or "native",
                    colour=rgb,
                    scale=1.0 if factor is None else factor,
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
            for record in run:
                records.append(with_label(record, labels))
                if anchor:
                    records = with_bd_rates(records, anchor)
                for path in table_files:
                    report.save_records(records, path, layout)
    finally:  # finished records are shown even after Ctrl-C or an error
        if records:
            report.print_records(records, printed_format, layout)
    draw_plots(records)
