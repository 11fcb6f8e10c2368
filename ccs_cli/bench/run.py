"""Running methods over data sets, and keeping their pictures."""

import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ccs_cli import Picture, sensing_matrix
from ccs_cli.atomic import write_atomically
from ccs_cli.bench import codec
from ccs_cli.bench.methods import Method, Task
from ccs_cli.bench.paper_table import with_published
from ccs_cli.bench.protocols import PROTOCOLS, prepare
from ccs_cli.bench.registry import find_methods, find_metrics
from ccs_cli.bench.rows import Metrics, Row, average, blank_row, score, stated, varying
from ccs_cli.errors import CcsError, LimitError, ModelError, OptionError
from ccs_cli.images.datasets import dataset_images, dataset_name
from ccs_cli.images.planes import to_eight_bit
from ccs_cli.images.write import write_pictures

_WARM_UP_SIDE = 32
_ORIGINALS = ("original",)


def warm_up(method: Method, task: Task) -> None:
    """Loads what the method needs, so that timings are warm."""
    corner = task.image[:_WARM_UP_SIDE, :_WARM_UP_SIDE]
    with suppress(ModelError, LimitError):
        method(replace(task, image=corner, ratio=task.ratio or codec.DEFAULT_RATIO, bpp=None, quality=None, tune=None))


def own_ratios(methods: Mapping[str, Method]) -> list[Fraction]:
    """The ratios of the single-ratio weights files among `methods`, which stand in for the default."""
    networks = [method for method in methods.values() if isinstance(method, codec.Learned)]
    return sorted({ratio for network in networks for ratio in network.own_ratios})


def plan_tasks(
    common: Task, ratios: Sequence[codec.Ratio], bpps: Sequence[float], qualities: Sequence[int]
) -> list[Task]:
    """`common` at each rate that is asked for, or at the default ratio. Raises if the options do not go together."""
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
    codec.make_rate(step=common.step, tune=common.tune)
    for bpp in bpps:
        codec.make_rate(bpp=bpp)

    tasks = [replace(common, bpp=bpp) for bpp in bpps]
    tasks += [replace(common, quality=int(quality)) for quality in qualities]
    tasks = tasks or [replace(common, ratio=codec.parse_ratio(ratio)) for ratio in ratios or [codec.DEFAULT_RATIO]]
    return list({task.target: task for task in tasks}.values())


def _values(option: Any) -> list[Any]:
    """One value or several, each once."""
    return list(dict.fromkeys(np.ravel(option).tolist()))


def _folder_name(name: str) -> str:
    """One level, whatever the name holds: "../runs/a.pth" gives runs_a.pth, and "1/16" gives 1_16."""
    return re.sub(r"[^\w.+-]+", "_", name).strip("._") or "_"


def _identity(path: Path) -> tuple[int, int]:
    return path.stat().st_dev, path.stat().st_ino


class _Gallery:
    """Every reconstruction of a run, as FOLDER/data set/method/rate/image.png."""

    def __init__(self, folder: Path, cells: Sequence[Row], overwrite: bool) -> None:
        self.folder, self.cells, self.overwrite = folder, cells, overwrite
        self._conditions = varying(cells)
        self._saved: set[Path] = set()

    def _paths(self, cell: Row, image: Path) -> list[Path]:
        """For what the method is given, and for its result."""
        name = image.name if image.suffix == ".png" else f"{image.name}.png"  # a.jpg and a.bmp stay apart
        rate = " ".join([cell["target"], *stated(cell, self._conditions)])
        places = _ORIGINALS, (cell["method"], rate)
        return [self.folder.joinpath(*map(_folder_name, (cell["dataset"], *place)), name) for place in places]

    def check(self, sets: Mapping[str, Sequence[Path]]) -> None:
        """Raises, before any work is done, if a picture would replace what it must not."""
        inputs = {_identity(image) for images in sets.values() for image in images}
        owners: dict[Path, object] = {}
        for cell in self.cells:
            for image in sets[cell["dataset"]]:
                original, result = self._paths(cell, image)
                for path, owner in ((original, image), (result, (image, cell))):
                    if path.exists() and _identity(path) in inputs:
                        raise OptionError(f"{path} is an input, and would be overwritten; save to another folder")
                    if owners.setdefault(path, owner) != owner:
                        raise OptionError(f"two pictures would both be saved as {path}; rename an image, set or method")
                    if path.exists() and not self.overwrite:
                        raise CcsError(f"{path} exists; use -f to overwrite it")
        self.folder.mkdir(parents=True, exist_ok=True)

    def keep(self, cell: Row, image: Path, given: np.ndarray, result: np.ndarray) -> None:
        """Saves `result` in 8 bits, and once what the method was `given`. Both are as private as `image`."""
        for path, levels in zip(self._paths(cell, image), (given, result), strict=True):
            if path not in self._saved:
                path.parent.mkdir(parents=True, exist_ok=True)
                png = write_pictures([Picture(to_eight_bit(levels))], "png")
                write_atomically(path, png, replace=self.overwrite, access=image.stat().st_mode | stat.S_IRWXU)
                self._saved.add(path)


def _run_cell(
    method: Method, task: Task, cell: Row, paths: Iterable[Path], metrics: Metrics, gallery: _Gallery | None
) -> list[Row]:
    """A row per image, then their mean; or one absent row, if the method cannot do this."""
    rows: list[Row] = []
    for path in paths:
        image = prepare(path, cell["dataset"], cell["protocol"], cell["planes"] == "RGB", cell["scale"])
        task = replace(task, image=image)
        if not rows:
            warm_up(method, task)
        try:
            outcome = method(task)
        except (ModelError, LimitError) as error:
            return [cell | {"absent": str(error), "images": 0}]
        rows.append(cell | {"image": path.name, "images": 1} | score(task, outcome, metrics, interpolate=True))
        if gallery:
            gallery.keep(cell, path, image, outcome.image)
    return [*rows, average(rows) | {"image": None, "images": len(rows)}]


def benchmark(
    datasets: Sequence[str],
    methods: Sequence[str] | None = None,
    ratios: Sequence[codec.Ratio] = (),
    *,
    bpps: Sequence[float] = (),
    qualities: Sequence[int] = (),
    tune: str | None = None,
    metrics: Sequence[str] = (),
    matrix: codec.MatrixChoice | None = None,
    block: int | None = None,
    protocol: str = "native",
    colour: bool = False,
    scale: float = 1.0,
    step: float | Sequence[float] | None = None,
    noise: float | Sequence[float] = 0.0,
    as_file: bool = False,
    payload_only: bool = False,
    per_image: bool = False,
    save: str | PathLike[str] | None = None,
    overwrite: bool = True,
    seed: int = 0,
    device: str = "auto",
    progress: Callable[[str, float], None] = lambda label, done: None,
) -> Iterator[Row]:
    """Yields a row for each data set, method, step, noise sigma and ratio, size or quality, as each is finished.

    Each name in `metrics` is a further key of the rows.
    `save` is a folder for every reconstruction. Pictures that are there already are an error, unless `overwrite`.
    With a `matrix`, all methods sense with it; by default they are those that need no training.
    """
    if protocol not in PROTOCOLS or (colour and protocol == "paper"):
        raise OptionError("the protocol must be native or paper, and paper scores luma only")
    if not 0 < scale <= 1:
        raise OptionError("--scale must be above 0 and at most 1")
    measures = find_metrics(metrics)
    found = find_methods(methods or (list(codec.UNTRAINED) if matrix is not None else codec.BENCH_MODELS), progress)
    usual_ratios = own_ratios(found)
    if matrix is not None and not codec.is_seeded(matrix):  # a seeded one is made anew for each ratio
        matrix = sensing_matrix(matrix, block=block)
        usual_ratios = [matrix.ratio or codec.DEFAULT_RATIO]
    if not (ratios or bpps or qualities):
        ratios = usual_ratios

    common = Task(
        np.empty((0, 0, 3) if colour else (0, 0)),
        tune=tune,
        seed=seed,
        device=device,
        as_file=as_file,
        payload_only=payload_only,
        studio_range=protocol == "paper",
    )
    tasks = []
    for each_step, sigma in product(_values(step), _values(noise)):
        tasks += plan_tasks(replace(common, step=each_step, noise=sigma), ratios, bpps, qualities)
    if matrix is not None:
        tasks = [codec.with_matrix(task, matrix, block) for task in tasks]

    sets = {dataset_name(name): dataset_images(name, lambda done: progress("downloading", done)) for name in datasets}
    cells: list[tuple[Task, Row]] = [
        (task, {"dataset": dataset, "image": None} | blank_row(name, task, protocol, measures) | {"scale": scale})
        for dataset, name, task in product(sets, found, tasks)
    ]
    gallery = None if save is None else _Gallery(Path(save), [cell for _, cell in cells], overwrite)
    if gallery:
        gallery.check(sets)

    def images(index: int, cell: Row) -> Iterator[Path]:
        paths = sets[cell["dataset"]]
        for done, path in enumerate(paths):
            progress("{dataset} {method} {target}".format_map(cell), (index + done / len(paths)) / len(cells))
            yield path

    for index, (task, cell) in enumerate(cells):
        rows = _run_cell(found[cell["method"]], task, cell, images(index, cell), measures, gallery)
        yield from map(with_published, rows if per_image else rows[-1:])
