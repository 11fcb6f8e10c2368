"""Comparing methods on one image, or given files with the first of them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ccs_cli import Decoder, Picture, load, read_image
from ccs_cli.bench.codec import GUARANTEE, sensing_facts
from ccs_cli.bench.methods import Method, Outcome, Progress, Task
from ccs_cli.bench.ordinary import QUICK_CODECS
from ccs_cli.bench.protocols import as_scored
from ccs_cli.bench.records import Record, with_label
from ccs_cli.bench.registry import find_methods
from ccs_cli.bench.run import own_ratios, warm_up
from ccs_cli.bench.scoring import Metrics, blank_record, score
from ccs_cli.codec.table import BENCH_MODELS
from ccs_cli.errors import CcsError, LimitError, ModelError
from ccs_cli.images.convert import to_grey
from ccs_cli.images.density import draw_density
from ccs_cli.images.formats.streams import open_seekable
from ccs_cli.images.planes import find_range
from ccs_cli.operators.ratio import DEFAULT_RATIO

ORIGINAL = "original"  # what pictures and --label call the reference
# These methods, which sense with a Gaussian matrix, run by default up to so many pixels.
_QUICK_ON_MATRIX = ("general", "tv", "bcs-spl")
_MAX_QUICK_PIXELS = 300_000
_HDF5_SIGNATURE = b"\x89HDF"
# How the files of lossy codecs begin: JPEG, bare JPEG XL, JPEG XL or AVIF or HEIC in a container,
# and WebP other than its lossless kind.
_LOSSY_SIGNATURE = re.compile(rb"\xff\xd8|\xff\x0a|.{4}(JXL |ftyp)|RIFF.{4}WEBP(?!VP8L)", re.DOTALL)
_SIGNATURE_BYTES = 16  # enough for the longest of those


class Rectangle(NamedTuple):
    """A part of an image, in pixels from the top left."""

    x: int
    y: int
    width: int
    height: int

    def cut_from(self, image: np.ndarray) -> np.ndarray:
        return image[self.y : self.y + self.height, self.x : self.x + self.width]


class Entry(NamedTuple):
    """What one method or file contributes to a comparison."""

    record: Record
    image: np.ndarray | None  # None if the method is absent
    density_map: np.ndarray | None = None  # uint8 (H, W, 3): where adaptive sensing measured


class Comparison(NamedTuple):
    """Entries that were scored against one reference, which is in grey levels."""

    name: str  # of the reference's file
    reference: np.ndarray
    entries: list[Entry]
    label: str = ""  # the user's own name for the reference

    @property
    def records(self) -> list[Record]:
        return [{"image": self.name} | entry.record for entry in self.entries]

    def with_labels(self, labels: Mapping[str, str]) -> "Comparison":
        """With the user's own names for methods and files, and for the "original"."""
        entries = [each._replace(record=with_label(each.record, labels)) for each in self.entries]
        label = labels.get(ORIGINAL) or labels.get(self.name, "")
        return self._replace(entries=entries, label=label)


class GivenFile(NamedTuple):
    """A file that the user gave, once it is read."""

    name: str
    picture: Picture
    facts: dict[str, Any]  # fields of an Outcome: a lossy file's size, a .ccs file's sensing

    def pixels(self, gray: bool) -> np.ndarray:
        return (to_grey(self.picture) if gray else self.picture).pixels


def read_given(name: str, decoder: Decoder | None, page: int | None, max_pixels: int) -> GivenFile:
    """Reads an image file, or decodes a .ccs file. With no `decoder`, it must be an original."""
    try:
        with open_seekable(name, max_pixels) as stream:
            signature = stream.read(_SIGNATURE_BYTES)
            size = stream.seek(0, 2)
            stream.seek(0)
            # A pipe can be read only once. A file goes by name, so that limits are checked first.
            file = name if name != "-" and Path(name).is_file() else stream.read()
        if not signature.startswith(_HDF5_SIGNATURE):
            pictures = read_image(file, page=page, max_pixels=max_pixels)
            # A lossless file only carries a result, so its size says nothing about the method.
            facts: dict[str, Any] = {"size": size} if _LOSSY_SIGNATURE.match(signature) else {}
        elif decoder is None:
            raise CcsError(
                "a .ccs file holds no original, so a PSNR against it would not be the picture's "
                "quality; give the original image first, or see the picture with `ccs decode`"
            )
        else:
            encoded = load(file, page=page, max_pixels=max_pixels)
            (pictures,) = decoder.batch([encoded])
            facts = {"size": size, "corrections": (GUARANTEE,), **sensing_facts(encoded)}
        if len(pictures) > 1:
            raise CcsError(f"it has {len(pictures)} pages; choose one with --page")
        find_range(pictures[0].pixels)  # raises if the samples cannot be turned into grey levels
    except CcsError as error:
        raise type(error)(f"{name}: {error}") from error
    return GivenFile(name, pictures[0], facts)


def _grey_levels(pixels: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """`pixels` in grey levels. Beyond 8 bits, the range of the reference spans 0 to 255."""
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
    record = blank_record(name, task, "native", metrics) | score(task, outcome, metrics)
    image = as_scored(task.image, outcome.image)
    if outcome.density is None:
        return Entry(record, image)
    height, width = image.shape[:2]
    return Entry(record, image, draw_density(outcome.density, height, width, outcome.cell))


def compare_files(
    files: Sequence[GivenFile], gray: bool, device: str, metrics: Metrics
) -> Comparison:
    """Scores each file against the first: all on RGB, or all on luma if any of them is grey."""
    first, *others = files
    shapes = [file.picture.pixels.shape for file in files]
    sizes = [f"{width}×{height}" for height, width, *_ in shapes]
    for file, size in zip(files, sizes, strict=True):
        if size != sizes[0]:
            raise CcsError(f"{file.name} is {size}, but {first.name} is {sizes[0]}")
    gray = gray or any(file.picture.pixels.ndim == 2 for file in files)
    reference, *images = (file.pixels(gray) for file in files)
    task = Task(_grey_levels(reference, reference), device=device)
    entries = [
        _entry(file.name, task, Outcome(_grey_levels(image, reference), **file.facts), metrics)
        for file, image in zip(others, images, strict=True)
    ]
    return Comparison(first.name, task.image, entries)


def choose_methods(
    given: GivenFile, names: Sequence[str], settings: Task, progress: Progress
) -> dict[str, Method]:
    """The methods of those names. With no names, those that are quick on this image."""
    is_small = math.prod(given.picture.pixels.shape[:2]) <= _MAX_QUICK_PIXELS
    on_matrix = _QUICK_ON_MATRIX if is_small and not (settings.bpp or settings.quality) else ()
    return find_methods(names or (*BENCH_MODELS, "initial", *on_matrix, *QUICK_CODECS), progress)


def compare_methods(
    given: GivenFile,
    methods: Mapping[str, Method],
    settings: Task,
    gray: bool,
    metrics: Metrics,
    progress: Progress,
) -> Comparison:
    """Runs each method on the image. `settings` is the task without its image.

    If it has no rate, a single-ratio weights file runs at its own ratio.
    """
    pixels = given.pixels(gray)
    task = replace(settings, image=_grey_levels(pixels, pixels))
    if task.target is None:
        ratios = own_ratios(methods)
        task = replace(task, ratio=ratios[0] if len(ratios) == 1 else DEFAULT_RATIO)
    entries: list[Entry] = []
    for name, method in methods.items():
        progress(name, len(entries) / len(methods))
        warm_up(method, task)
        try:
            entries.append(_entry(name, task, method(task), metrics))
        except (ModelError, LimitError) as error:
            absent = blank_record(name, task, "native", metrics) | {"absent": str(error)}
            entries.append(Entry(absent, None))
    return Comparison(given.name, task.image, entries)
