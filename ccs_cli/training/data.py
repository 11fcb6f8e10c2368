"""Training data: the files of a run, and random crops that are cut on the training device."""

import math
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
from ccs_cli.training.facades import draw_facades
from ccs_cli.training.objectives.base import between
from ccs_cli.training.synthetic import draw_picture

# We picked all these limits and shares.
POOL_PIXELS = 300_000_000  # that stay on the device, at 3 bytes each
_GPU_POOL_SHARE = 0.05  # of a GPU's memory, if that holds more pixels
_REFILL_STEPS = 2000  # if the images do not fit the pool, it gets others after this many steps
_WINDOW = 1024  # pixels; of a larger image, each filling of the pool takes one square of this side
_SMALLER_SCALES = 0.9, 0.8, 0.7, 0.6, 0.5  # of the copies that augment an image
_ORIGINAL_WEIGHT = 3  # crops come from an image this many times as often as from each copy
# A crop's picture is drawn from a table, which lists each picture as often as its weight says. The
# list is repeated up to this length, since a CUDA graph needs a fixed size.
_ENTRIES = 1 << 16
_READ_AHEAD = 16  # files that are read at one time
_HELD_BACK_ONE_IN = 10  # one file in this many is kept for validation,
_MOST_HELD_BACK = 12  # but no more than this many files
_VALIDATION_SIDE = 128  # pixels

# Changes of colour. A single number is a share of the crops, and a pair is the range of a draw.
_KEEPS_HUE = 0.6  # the other crops have their channels permuted
_SATURATIONS = 0.9, 1.7  # factors of the distance from grey
_KEEPS_GAMMA = 0.7  # the other crops are raised to a power,
_LOG_GAMMAS = -0.4, 0.4  # which has such a logarithm
_USUAL_GAINS = 0.8, 1.05  # factors of the distance from mid-grey
_HAZY = 0.03  # haze and dim scenes
_HAZY_GAINS = 0.2, 0.6
_CLIPPED = 0.05  # clipped highlights and shadows
_CLIPPED_GAINS = 1.2, 3.2
_INVERTED = 0.1  # negatives


@dataclass
class PageReader:
    """Reads image files. An unreadable one has no pages, and `notify` is told of it once."""

    notify: Callable[[str], None] = warnings.warn
    max_pixels: int = MAX_PIXELS
    _skipped: set[Path] = field(default_factory=set)

    def __call__(self, path: Path) -> list[np.ndarray]:
        """The file's pages as uint8 RGB, each (H, W, 3)."""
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
    except OSError:  # PageReader reports the file
        return b""


def fingerprint(paths: Sequence[Path]) -> str:
    """A digest of the files' bytes and their order. Their folder and their dates do not count."""
    with ThreadPoolExecutor() as threads:
        return sha256(b"".join(threads.map(_digest, paths))).hexdigest()


def hold_back(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Splits files into those for training, at least one, and an even spread for validation."""
    count = min(math.ceil(len(paths) / _HELD_BACK_ONE_IN), _MOST_HELD_BACK, len(paths) - 1)
    held = [paths[index * len(paths) // count] for index in range(count)]
    return [path for path in paths if path not in held], held


def _padded(rgb: np.ndarray, side: int) -> np.ndarray:
    """The image, mirrored at the bottom and the right until both sides are at least `side`."""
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


def _pool_pixels(device: torch.device) -> int:
    """The size of the pool. A GPU stands idle while it is filled, so a large one gets more."""
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return max(POOL_PIXELS, int(_GPU_POOL_SHARE * memory / 3))


class Crops:
    """Cuts random crops from a pool of pictures, which lie in one buffer on the device.

    If the images do not all fit, the pool is filled with others as training goes on. Those fillings
    are numbered, and a filling's number seeds all its choices, so that a run can be resumed.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        side: int,
        augment: bool,
        seed: int,
        device: torch.device,
        read: PageReader | None = None,
    ) -> None:
        """`side` is the largest crop's. `augment` adds copies, drawings, turns and recolouring."""
        self.paths = paths
        self.side = side
        self.augment = augment
        self.seed = seed
        self.read = read or PageReader()
        self.pixels = torch.empty(_pool_pixels(device), 3, dtype=torch.uint8, device=device)
        # Each entry is a picture's start in `pixels`, its height and its width.
        self.entries = torch.empty(_ENTRIES, 3, dtype=torch.int64, device=device)
        self.filling = -1  # the number of the filling that the pool holds; -1 while it is empty
        self.holds_everything = False

    def _variants(self, page: np.ndarray, rng: np.random.Generator) -> list[_Variant]:
        """A window of the page; and if augmenting, smaller copies of that and two drawings."""
        top, left = (rng.integers(max(size - _WINDOW, 0) + 1) for size in page.shape[:2])
        window = page[top : top + _WINDOW, left : left + _WINDOW]
        copies = []
        if self.augment:
            photo = Image.fromarray(window)
            width, height = photo.size
            sizes = [(round(width * scale), round(height * scale)) for scale in _SMALLER_SCALES]
            sizes = [size for size in sizes if min(size) >= self.side]
            copies = [photo.resize(size, Image.Resampling.BICUBIC) for size in sizes]
            copies += [draw_picture(photo, rng), draw_facades(photo, rng)]
        original = _Variant(_padded(window, self.side), _ORIGINAL_WEIGHT)
        return [original, *(_Variant(_padded(np.asarray(copy), self.side), 1) for copy in copies)]

    def _load(self, index: int, filling: int) -> _Loaded:
        """The pictures that one file gives to a filling. A long stack gives only some pages."""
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
        """Loads the files in a random order, a few at a time."""
        order = np.random.default_rng([self.seed, filling]).permutation(len(self.paths))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for start in range(0, len(order), _READ_AHEAD):
                indices = order[start : start + _READ_AHEAD]
                yield from threads.map(lambda index: self._load(index, filling), indices)

    def _fill(self, filling: int) -> None:
        """Fills the pool with as many files as fit."""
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
        """Random crops as RGB in [0, 1], (count, side, side, 3)."""
        device = self.pixels.device
        mirror, flip, turn, down, across = torch.rand(5, count, 1, 1, device=device)
        chosen = self.entries[torch.randint(_ENTRIES, (count,), device=device)]
        start, height, width = chosen.T[:, :, None, None]

        span = torch.arange(side, device=device)
        lines = span[:, None]
        columns = torch.where(mirror < 0.5, span, side - 1 - span)
        if self.augment:
            lines = torch.where(flip < 0.5, lines, side - 1 - lines)
            stays = turn < 0.5  # the other crops are transposed
            lines, columns = torch.where(stays, lines, columns), torch.where(stays, columns, lines)

        top = (down * (height - side + 1)).long()
        left = (across * (width - side + 1)).long()
        rgb = self.pixels[start + (top + lines) * width + left + columns] / 255
        return _recolour(rgb) if self.augment else rgb


def _size(variants: list[_Variant]) -> int:
    """The number of pixels in the pictures."""
    return sum(variant.pixels.size // 3 for variant in variants)


def _recolour(rgb: Tensor) -> Tensor:
    """Gives each crop, (n, H, W, 3), its own hue, saturation, gamma and contrast."""
    draws = torch.rand(7, len(rgb), 1, 1, 1, device=rgb.device)
    hue, saturation, curve, gamma, scene, contrast, sign = draws
    channel_order = torch.rand(len(rgb), 1, 1, 3, device=rgb.device).argsort(3).expand_as(rgb)

    rgb = torch.where(hue < _KEEPS_HUE, rgb, rgb.gather(3, channel_order))
    grey = rgb.mean(3, keepdim=True)
    rgb = torch.lerp(grey, rgb, between(_SATURATIONS, saturation**2)).clamp(0, 1)
    rgb = rgb ** torch.where(curve < _KEEPS_GAMMA, 1.0, between(_LOG_GAMMAS, gamma).exp())

    gain = between(_USUAL_GAINS, contrast)
    gain = torch.where(scene < _HAZY + _CLIPPED, between(_CLIPPED_GAINS, contrast), gain)
    gain = torch.where(scene < _HAZY, between(_HAZY_GAINS, contrast), gain)
    gain = torch.where(sign < _INVERTED, -gain, gain)
    return ((rgb - 0.5) * gain + 0.5).clamp(0, 1)
