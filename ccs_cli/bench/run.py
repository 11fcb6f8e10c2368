"""Running every method on every data set, at every rate."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np

from ccs_cli import sensing_matrix
from ccs_cli.bench.codec import NetworkMethod
from ccs_cli.bench.gallery import Gallery
from ccs_cli.bench.methods import Method, Progress, Task, no_progress
from ccs_cli.bench.protocols import PROTOCOLS, prepare
from ccs_cli.bench.published import with_published
from ccs_cli.bench.records import Record, unique
from ccs_cli.bench.registry import default_methods, find_methods, find_metrics
from ccs_cli.bench.results import ResultsFolder
from ccs_cli.bench.scoring import Metrics, average, blank_record, score_at_exact_size
from ccs_cli.errors import LimitError, ModelError, OptionError
from ccs_cli.images.datasets import dataset_images, dataset_name
from ccs_cli.operators.matrix import MatrixChoice, is_seeded
from ccs_cli.operators.ratio import DEFAULT_RATIO, Ratio, parse_ratio
from ccs_cli.sensing.rate import make_rate

Folder = str | os.PathLike[str]
# One matrix, several, or several by the names that the records are to give them.
Matrices = MatrixChoice | Sequence[MatrixChoice] | Mapping[str, MatrixChoice]

_WARM_UP_SIDE = 32  # pixels; one block of most networks


def warm_up(method: Method, task: Task) -> None:
    """Runs the method on a corner of the image, so that loading it is not part of its timings."""
    corner = task.image[:_WARM_UP_SIDE, :_WARM_UP_SIDE]
    ratio = task.ratio or DEFAULT_RATIO
    if not isinstance(method, ResultsFolder):
        with suppress(ModelError, LimitError):
            method(replace(task, image=corner, ratio=ratio, bpp=None, quality=None, tune=None))


def own_ratios(methods: Mapping[str, Method]) -> list[Fraction]:
    """The ratios of the single-ratio weights files among `methods`, which are their default."""
    networks = [method for method in methods.values() if isinstance(method, NetworkMethod)]
    return sorted({ratio for network in networks for ratio in network.own_ratios})


def plan_tasks(
    common: Task, ratios: Sequence[Ratio], bpps: Sequence[float], qualities: Sequence[int]
) -> list[Task]:
    """`common` at each rate that is asked for, or at the default ratio. Checks the options."""
    if sum(map(bool, (ratios, bpps, qualities))) > 1:
        raise OptionError("give only one of --ratio, --bpp and --quality")
    if (bpps or qualities) and (common.step or common.noise):
        raise OptionError("--step and --noise need a ratio, not --bpp or --quality")
    if not 0 <= common.noise <= 255:
        raise OptionError("--noise must be from 0 to 255")
    if common.noise and common.as_file:
        raise OptionError("to round noisy measurements, give --step in place of --as-file")
    if any(quality not in range(1, 101) for quality in qualities):
        raise OptionError("a quality is a whole number from 1 to 100")
    if common.tune and not (bpps or qualities):
        raise OptionError("--tune needs --bpp or --quality")
    make_rate(step=common.step, tune=common.tune)  # raises for impossible values
    for bpp in bpps:
        make_rate(bpp=bpp)

    tasks = [replace(common, bpp=bpp) for bpp in bpps]
    tasks += [replace(common, quality=int(quality)) for quality in qualities]
    tasks += [replace(common, ratio=parse_ratio(ratio)) for ratio in ratios]
    by_target = {task.target: task for task in tasks}
    return list(by_target.values()) or [replace(common, ratio=DEFAULT_RATIO)]


def _listed(option: Any) -> list[Any]:
    """The values of an option that takes one or several, each once."""
    return unique(np.ravel(option).tolist())


def _by_name(matrices: Matrices | None) -> Mapping[str, Any]:
    """Each matrix by its name. A kind or a file has one, and other matrices are numbered."""
    if matrices is None or isinstance(matrices, Mapping):
        return matrices or {}
    choices = matrices if isinstance(matrices, list | tuple) else [matrices]
    return {
        os.fspath(choice) if isinstance(choice, str | os.PathLike) else f"#{number}": choice
        for number, choice in enumerate(choices, 1)
    }


def _with_matrix(task: Task, choice: Any, block: int | None) -> Task:
    """The task with the matrix for its ratio. `choice` is a seeded kind, or a loaded matrix."""
    if task.ratio is None:
        raise OptionError("--matrix goes with ratios, not with --bpp or --quality")
    matrix = sensing_matrix(choice, task.ratio, block=block, seed=task.seed)
    if not matrix.reaches(task.ratio):
        raise OptionError(f"the matrix senses at {matrix.ratio}, which is less than {task.ratio}")
    return replace(task, matrix=matrix)


def _run_case(
    method: Method,
    task: Task,
    case: Record,
    paths: Iterable[Path],
    metrics: Metrics,
    gallery: Gallery | None,
) -> list[Record]:
    """A record for each image and then their mean; or one absent record, with the reason.

    `case` is the blank record of this data set, method and rate.
    """
    records: list[Record] = []
    colour = case["planes"] == "RGB"
    for path in paths:
        image = prepare(path, case["dataset"], case["protocol"], colour, case["scale"])
        task = replace(task, image=image, path=path)
        if not records:
            warm_up(method, task)
        try:
            outcome = method(task)
        except (ModelError, LimitError) as error:
            return [case | {"absent": str(error), "images": 0}]
        scores = score_at_exact_size(task, outcome, metrics)
        records.append(case | {"image": path.name, "images": 1} | scores)
        if gallery:
            gallery.keep(case, path, image, outcome.image)
    return [*records, average(records)]


def benchmark(
    datasets: Sequence[str],
    methods: Sequence[str] | None = None,
    ratios: Sequence[Ratio] = (),
    *,
    bpps: Sequence[float] = (),
    qualities: Sequence[int] = (),
    tune: str | None = None,
    metrics: Sequence[str] = (),
    matrix: Matrices | None = None,
    block: int | None = None,
    results: Folder | Sequence[Folder] = (),
    protocol: str = "native",
    colour: bool = False,
    scale: float = 1.0,
    step: float | Sequence[float] | None = None,
    noise: float | Sequence[float] = 0.0,
    as_file: bool = False,
    payload_only: bool = False,
    per_image: bool = False,
    save: Folder | None = None,
    overwrite: bool = True,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = no_progress,
) -> Iterator[Record]:
    """Yields a record for each data set, method, matrix, step, noise and rate, as it is finished.

    The options are those of `ccs bench`, which docs/benchmarks.md explains. `matrix` may be a list
    of matrices, or a dict of them by name. `results` are folders of reconstructions that other code
    made. Pictures that are in the folder `save` already are an error, unless `overwrite` is set.
    """
    if protocol not in PROTOCOLS or (colour and protocol == "paper"):
        raise OptionError("the protocol must be native or paper, and paper scores luma only")
    if not 0 < scale <= 1:
        raise OptionError("--scale must be above 0 and at most 1")
    measures = find_metrics(metrics)
    matrices = _by_name(matrix)
    folders = [os.fspath(folder) for folder in _listed(results)]
    found = find_methods(methods or default_methods(bool(matrices), bool(folders)), progress)
    has_rate = ratios or bpps or qualities

    # What all tasks share. The empty image stands for those to come, and says if they have colour.
    common = Task(
        np.empty((0, 0, 3) if colour else (0, 0)),
        tune=tune,
        seed=seed,
        device=device,
        as_file=as_file,
        payload_only=payload_only,
        studio_range=protocol == "paper",
    )
    conditions = product(_listed(step), _listed(noise))
    degraded = [replace(common, step=its_step, noise=sigma) for its_step, sigma in conditions]

    def at_all_rates(default_ratios: Sequence[Ratio]) -> list[Task]:
        """A task for each step, noise and rate. `default_ratios` serve if no rate is given."""
        its_ratios = ratios if has_rate else default_ratios
        return [task for each in degraded for task in plan_tasks(each, its_ratios, bpps, qualities)]

    # Each task goes with the field by which its records name its matrix, if it has one.
    tasks: list[tuple[Task, Record]] = []
    if not matrices:
        tasks = [(task, {}) for task in at_all_rates(own_ratios(found))]
    for name, choice in matrices.items():
        # A seeded kind is made anew for each ratio. Any other matrix has a ratio of its own.
        loaded: Any = choice if is_seeded(choice) else sensing_matrix(choice, block=block)
        for task in at_all_rates(own_ratios(found) if is_seeded(choice) else [loaded.ratio]):
            tasks.append((_with_matrix(task, loaded, block), {"matrix_name": name}))
    if folders and not (has_rate and len(tasks) == 1):
        raise OptionError(
            "--results needs the one --ratio, --bpp or --quality at which they were made, and at "
            "most one matrix, step and noise; join several runs with --from"
        )

    images_by_set = {
        dataset_name(name): dataset_images(name, lambda done: progress("downloading", done))
        for name in datasets
    }
    inputs = list(chain(*images_by_set.values()))
    for folder in folders:
        if folder in found:
            raise OptionError(f"'{folder}' names a method too; write --results ./{folder}")
        found[folder] = reconstructions = ResultsFolder(Path(folder), images_by_set)
        inputs += reconstructions.files.values()

    # A case is one data set, method and task, described by a record that has no result yet.
    cases: list[tuple[Task, Record]] = []
    for dataset, name, (task, naming) in product(images_by_set, found, tasks):
        blank = blank_record(name, task, protocol, measures)
        cases.append((task, {"dataset": dataset, "image": None, **blank, **naming, "scale": scale}))
    gallery = None
    if save is not None:
        gallery = Gallery(Path(save), [case for _, case in cases], overwrite)
        gallery.check(images_by_set, inputs)

    def images_with_progress(cases_done: int, case: Record) -> Iterator[Path]:
        label = "{dataset} {method} {target}".format_map(case)
        paths = images_by_set[case["dataset"]]
        for images_done, path in enumerate(paths):
            progress(label, (cases_done + images_done / len(paths)) / len(cases))
            yield path

    for cases_done, (task, case) in enumerate(cases):
        paths = images_with_progress(cases_done, case)
        records = _run_case(found[case["method"]], task, case, paths, measures, gallery)
        yield from map(with_published, records if per_image else records[-1:])
