"""Comparing methods on one image, or given files with the first of them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ccs_cli import Decoder, Picture, load, read_image
from ccs_cli.bench.codec import sensing_facts
from ccs_cli.bench.methods import Method, Outcome, Task
from ccs_cli.bench.ordinary import QUICK_CODECS
from ccs_cli.bench.protocols import as_scored
from ccs_cli.bench.registry import Progress, find_methods
from ccs_cli.bench.rows import Metrics, Row, blank_row, score, with_label
from ccs_cli.bench.run import own_ratios, warm_up
from ccs_cli.codec.table import BENCH_MODELS
from ccs_cli.errors import CcsError, LimitError, ModelError
from ccs_cli.images.convert import to_grey
from ccs_cli.images.density import draw_density
from ccs_cli.images.formats.streams import open_seekable
from ccs_cli.images.planes import find_range
from ccs_cli.operators.ratio import DEFAULT_RATIO

ORIGINAL = "original"
_SOLVERS_ARE_QUICK_UP_TO = 300_000  # pixels
_HDF5_START = b"\x89HDF"
# How the files of lossy codecs begin: JPEG, JPEG XL, AVIF and HEIC, and WebP but for its lossless kind.
_LOSSY_START = re.compile(rb"\xff\xd8|\xff\x0a|.{4}(JXL |ftyp)|RIFF.{4}WEBP(?!VP8L)", re.DOTALL)
_START_LENGTH = 16


class Region(NamedTuple):
    """A rectangle of pixels, from the top left."""

    x: int
    y: int
    width: int
    height: int

    def of(self, image: np.ndarray) -> np.ndarray:
        return image[self.y : self.y + self.height, self.x : self.x + self.width]


class Entry(NamedTuple):
    """One method's or file's scores, its picture unless it is absent, and any map of its measurements."""

    row: Row
    image: np.ndarray | None
    density_map: np.ndarray | None = None  # uint8 (H, W, 3)


class Comparison(NamedTuple):
    """Entries scored against one reference, in grey levels."""

    name: str
    reference: np.ndarray
    entries: list[Entry]
    label: str = ""  # the user's name for the reference

    @property
    def rows(self) -> list[Row]:
        return [{"image": self.name} | entry.row for entry in self.entries]

    def with_labels(self, labels: Mapping[str, str]) -> "Comparison":
        """`labels` has the user's names for methods and files. The reference is also called "original"."""
        entries = [entry._replace(row=with_label(entry.row, labels)) for entry in self.entries]
        return self._replace(entries=entries, label=labels.get(ORIGINAL) or labels.get(self.name, ""))


class Opened(NamedTuple):
    """A file's picture, and as fields of an Outcome what else it tells: a lossy file's size, a .ccs file's sensing."""

    name: str
    picture: Picture
    facts: dict[str, Any]


def read_given(name: str, decoder: Decoder, page: int | None, max_pixels: int) -> Opened:
    """Reads an image file, or decodes a .ccs file."""
    try:
        with open_seekable(name, max_pixels) as stream:
            start, size = stream.read(_START_LENGTH), stream.seek(0, 2)
            stream.seek(0)
            # A pipe can be read only once. A file goes by name, so that its limits are checked before it is read.
            file = name if name != "-" and Path(name).is_file() else stream.read()
        if start.startswith(_HDF5_START):
            encoded = load(file, page=page, max_pixels=max_pixels)
            (pictures,) = decoder.batch([encoded])
            facts = {"size": size, **sensing_facts(encoded)}
        else:
            pictures = read_image(file, page=page, max_pixels=max_pixels)
            # A lossless file only carries some method's result, and its size says nothing of that method.
            facts = {"size": size} if _LOSSY_START.match(start) else {}
        if len(pictures) > 1:
            raise CcsError(f"it has {len(pictures)} pages; choose one with --page")
        find_range(pictures[0].pixels)
    except CcsError as error:
        raise type(error)(f"{name}: {error}") from error
    return Opened(name, pictures[0], facts)


def _levels(pixels: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Grey levels, in which the range of a deep reference spans 0 to 255."""
    if pixels.dtype == reference.dtype == np.uint8:
        return pixels
    samples = pixels.astype(np.float64)
    if {pixels.dtype.name, reference.dtype.name} == {"uint8", "uint16"}:
        samples *= np.iinfo(reference.dtype).max / np.iinfo(pixels.dtype).max
    elif pixels.dtype != reference.dtype:
        raise CcsError(f"{pixels.dtype} samples have no common scale with {reference.dtype} ones")
    low, high = find_range(reference)
    return ((samples - low) / ((high - low) or 1) * 255).astype(np.float32)


def _entry(name: str, task: Task, outcome: Outcome, metrics: Metrics) -> Entry:
    row = blank_row(name, task, "native", metrics) | score(task, outcome, metrics, interpolate=False)
    height, width = task.image.shape[:2]
    density_map = None if outcome.density is None else draw_density(outcome.density, height, width, outcome.cell)
    return Entry(row, as_scored(task.image, outcome.image), density_map)


def compare_files(files: Sequence[Opened], gray: bool, device: str, metrics: Metrics) -> Comparison:
    """All are scored on RGB, or all on luma if any of them is grey."""
    first, *others = files
    for other in others:
        sizes = ["{1}×{0}".format(*file.picture.pixels.shape) for file in (other, first)]
        if sizes[0] != sizes[1]:
            raise CcsError(f"{other.name} is {sizes[0]}, but {first.name} is {sizes[1]}")
    gray = gray or any(file.picture.pixels.ndim == 2 for file in files)
    reference, *images = ((to_grey(file.picture) if gray else file.picture).pixels for file in files)
    task = Task(_levels(reference, reference), device=device)
    entries = [
        _entry(file.name, task, Outcome(_levels(image, reference), **file.facts), metrics)
        for file, image in zip(others, images, strict=True)
    ]
    return Comparison(first.name, task.image, entries)


def choose_methods(given: Opened, names: Sequence[str], settings: Task, progress: Progress) -> dict[str, Method]:
    """With no `names`, the quick methods and codecs."""
    is_small = math.prod(given.picture.pixels.shape[:2]) <= _SOLVERS_ARE_QUICK_UP_TO
    solvers = ("general", "tv", "bcs-spl") if is_small and not (settings.bpp or settings.quality) else ()
    return find_methods(names or (*BENCH_MODELS, "initial", *solvers, *QUICK_CODECS), progress)


def compare_methods(
    given: Opened, methods: Mapping[str, Method], settings: Task, gray: bool, metrics: Metrics, progress: Progress
) -> Comparison:
    """`settings` is the task but for its image. With no rate, a single-ratio weights file runs at its own ratio."""
    pixels = (to_grey(given.picture) if gray else given.picture).pixels
    task = replace(settings, image=_levels(pixels, pixels))
    if not (task.bpp or task.quality or task.ratio):
        own = own_ratios(methods)
        task = replace(task, ratio=own[0] if len(own) == 1 else DEFAULT_RATIO)
    entries: list[Entry] = []
    for name, method in methods.items():
        progress(name, len(entries) / len(methods))
        warm_up(method, task)
        try:
            entries.append(_entry(name, task, method(task), metrics))
        except (ModelError, LimitError) as error:
            entries.append(Entry(blank_row(name, task, "native", metrics) | {"absent": str(error)}, None))
    return Comparison(given.name, task.image, entries)
