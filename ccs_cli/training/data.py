"""Training data: the files of a run, and random crops that are cut and augmented on the training device."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from hashlib import file_digest, sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ccs_cli.errors import CcsError
from ccs_cli.images.convert import as_rgb
from ccs_cli.images.read import read_pictures
from ccs_cli.limits import MAX_PIXELS
from ccs_cli.training.synthetic import draw_picture

POOL_PIXELS = 300_000_000
_REFILL_STEPS = 2000
_WINDOW = 1024  # of a larger image, each filling of the pool takes one such square
_SMALLER_SCALES = (0.9, 0.8, 0.7, 0.6, 0.5)
_ORIGINAL_WEIGHT = 3  # crops come from an image this many times as often as from each of its copies
_ENTRIES = 1 << 16
_READ_AHEAD = 16  # files
_HELD_BACK_ONE_IN, _MOST_HELD_BACK = 10, 12
_VALIDATION_SIDE = 128

# Changes of colour: the share of the crops that get each, and its range.
_KEEPS_HUE = 0.6
_SATURATIONS = 0.9, 1.7
_KEEPS_GAMMA, _LOG_GAMMAS = 0.7, (-0.4, 0.4)
_USUAL_GAINS = 0.8, 1.05
_HAZY, _HAZY_GAINS = 0.03, (0.2, 0.6)  # haze and dim scenes
_CLIPPED, _CLIPPED_GAINS = 0.05, (1.2, 3.2)  # clipped highlights
_INVERTED = 0.1


@dataclass
class PageReader:
    """Reads every page of a file. One that cannot be read has none, and `notify` is told once."""

    notify: Callable[[str], None] = warnings.warn
    max_pixels: int = MAX_PIXELS
    _skipped: set[Path] = field(default_factory=set)

    def __call__(self, path: Path) -> list[np.ndarray]:
        """uint8, each (H, W, 3)."""
        if path in self._skipped:
            return []
        try:
            with path.open("rb") as stream:
                return as_rgb(read_pictures(stream, self.max_pixels))
        except (CcsError, OSError) as error:
            self._skipped.add(path)
            self.notify(f"skipping {path}: {getattr(error, 'strerror', None) or error}")
            return []


def _digest(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return file_digest(stream, "sha256").digest()
    except OSError:  # the reader will say so
        return b""


def fingerprint(paths: Sequence[Path]) -> str:
    """Changes with the files' bytes and order, but not with their place or dates."""
    with ThreadPoolExecutor() as threads:
        return sha256(b"".join(threads.map(_digest, paths))).hexdigest()


def hold_back(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Training and validation images: a tenth is held back, spread evenly, at most twelve, and none of one."""
    count = min(-(-len(paths) // _HELD_BACK_ONE_IN), _MOST_HELD_BACK, len(paths) - 1)
    held = [paths[index * len(paths) // count] for index in range(count)]
    return [path for path in paths if path not in held], held


def _padded(rgb: np.ndarray, side: int) -> np.ndarray:
    """Mirrored at the bottom and the right, until both sides are at least `side`."""
    down, across = (max(side - size, 0) for size in rgb.shape[:2])
    return np.pad(rgb, [(0, down), (0, across), (0, 0)], "symmetric")


def validation_crop(pages: list[np.ndarray]) -> np.ndarray:
    """The centre of a file's middle page."""
    rgb = _padded(pages[len(pages) // 2], _VALIDATION_SIDE)
    top, left = ((size - _VALIDATION_SIDE) // 2 for size in rgb.shape[:2])
    return rgb[top : top + _VALIDATION_SIDE, left : left + _VALIDATION_SIDE]


class _Variant(NamedTuple):
    """A picture in the pool, uint8 (H, W, 3), and how often crops come from it."""

    pixels: np.ndarray
    weight: int


class _Loaded(NamedTuple):
    """The pictures made from one file, and whether they show all of it."""

    variants: list[_Variant]
    whole: bool


class Crops:
    """Keeps a pool of pictures in one device buffer. If the set does not fit, the pool is refilled as training goes."""

    def __init__(
        self,
        paths: Sequence[Path],
        side: int,
        augment: bool,
        seed: int,
        device: torch.device,
        read: PageReader | None = None,
    ) -> None:
        """`side` is the largest crop. `augment` adds rescaled copies, drawn pictures and changes of colour."""
        self.paths, self.side, self.augment, self.seed = paths, side, augment, seed
        self.read = read or PageReader()
        self.pixels = torch.empty(POOL_PIXELS, 3, dtype=torch.uint8, device=device)
        self.entries = torch.empty(_ENTRIES, 3, dtype=torch.int64, device=device)  # start, height and width
        self.filling, self.holds_everything = -1, False

    def _variants(self, page: np.ndarray, rng: np.random.Generator) -> list[_Variant]:
        top, left = (rng.integers(max(size - _WINDOW, 0) + 1) for size in page.shape[:2])
        window = page[top : top + _WINDOW, left : left + _WINDOW]
        copies = []
        if self.augment:
            photo = Image.fromarray(window)
            sizes = [(round(photo.width * scale), round(photo.height * scale)) for scale in _SMALLER_SCALES]
            copies = [photo.resize(size, Image.Resampling.BICUBIC) for size in sizes if min(size) >= self.side]
            copies.append(draw_picture(photo, rng))
        original = _Variant(_padded(window, self.side), _ORIGINAL_WEIGHT)
        return [original, *(_Variant(_padded(np.asarray(copy), self.side), 1) for copy in copies)]

    def _load(self, index: int, filling: int) -> _Loaded:
        """Of a long stack, each filling takes some pages, so that the files read at once fit the pool."""
        pages = self.read(self.paths[index])
        rng = np.random.default_rng([self.seed, filling, index])
        room = len(self.pixels) // min(len(self.paths), _READ_AHEAD)
        variants: list[_Variant] = []
        for number in rng.permutation(len(pages)):
            of_page = self._variants(pages[number], rng)
            room -= _size(of_page)
            if room < 0 and variants:
                return _Loaded(variants, False)
            variants += of_page
        return _Loaded(variants, all(max(page.shape) <= _WINDOW for page in pages))

    def _shuffled(self, filling: int) -> Iterator[_Loaded]:
        order = np.random.default_rng([self.seed, filling]).permutation(len(self.paths))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for start in range(0, len(order), _READ_AHEAD):
                yield from threads.map(lambda index: self._load(index, filling), order[start : start + _READ_AHEAD])

    def _fill(self, filling: int) -> None:
        entries: list[tuple[int, int, int]] = []
        start = 0
        self.holds_everything = True
        for variants, whole in self._shuffled(filling):
            if start + _size(variants) > len(self.pixels) or len(entries) > _ENTRIES:
                self.holds_everything = False
                break
            self.holds_everything &= whole
            for pixels, weight in variants:
                height, width, _ = pixels.shape
                self.pixels[start : start + height * width] = torch.from_numpy(pixels).view(-1, 3)
                entries += [(start, height, width)] * weight
                start += height * width
        if not entries:
            raise CcsError("none of the training images can be read")
        self.holds_everything &= len(entries) <= _ENTRIES
        self.entries.copy_(torch.from_numpy(np.resize(entries, self.entries.shape)))
        self.filling = filling

    def prepare(self, step: int) -> None:
        """Makes the pool what it is at `step`, whether or not the run was resumed."""
        if self.filling < 0:
            self._fill(0)
        if not self.holds_everything and self.filling != step // _REFILL_STEPS:
            self._fill(step // _REFILL_STEPS)

    def __call__(self, count: int, side: int) -> Tensor:
        """RGB in [0, 1], (count, side, side, 3)."""
        device = self.pixels.device
        mirror, flip, turn, down, across = torch.rand(5, count, 1, 1, device=device)
        chosen = self.entries[torch.randint(_ENTRIES, (count,), device=device)]
        start, height, width = chosen.T[:, :, None, None]

        span = torch.arange(side, device=device)
        rows = span[:, None]
        columns = torch.where(mirror < 0.5, span, side - 1 - span)
        if self.augment:
            rows = torch.where(flip < 0.5, rows, side - 1 - rows)
            rows, columns = torch.where(turn < 0.5, rows, columns), torch.where(turn < 0.5, columns, rows)

        top = (down * (height - side + 1)).long()
        left = (across * (width - side + 1)).long()
        rgb = self.pixels[start + (top + rows) * width + left + columns] / 255
        return _recolour(rgb) if self.augment else rgb


def _size(variants: list[_Variant]) -> int:
    return sum(variant.pixels.size // 3 for variant in variants)


def _between(ends: tuple[float, float], share: Tensor) -> Tensor:
    low, high = ends
    return low + (high - low) * share


def _recolour(rgb: Tensor) -> Tensor:
    """Gives each crop, (n, H, W, 3), its own hue, saturation, gamma and contrast."""
    draws = torch.rand(7, len(rgb), 1, 1, 1, device=rgb.device)
    hue, saturation, curve, gamma, scene, contrast, sign = draws
    channel_order = torch.rand(len(rgb), 1, 1, 3, device=rgb.device).argsort(3).expand_as(rgb)

    rgb = torch.where(hue < _KEEPS_HUE, rgb, rgb.gather(3, channel_order))
    rgb = torch.lerp(rgb.mean(3, keepdim=True), rgb, _between(_SATURATIONS, saturation**2)).clamp(0, 1)
    rgb = rgb ** torch.where(curve < _KEEPS_GAMMA, 1.0, _between(_LOG_GAMMAS, gamma).exp())

    gain = _between(_USUAL_GAINS, contrast)
    gain = torch.where(scene < _HAZY + _CLIPPED, _between(_CLIPPED_GAINS, contrast), gain)
    gain = torch.where(scene < _HAZY, _between(_HAZY_GAINS, contrast), gain)
    gain = torch.where(sign < _INVERTED, -gain, gain)
    return ((rgb - 0.5) * gain + 0.5).clamp(0, 1)
