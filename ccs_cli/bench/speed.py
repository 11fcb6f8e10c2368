"""The speed of each stage beside a peer, and beside this machine's own matrix rate."""

import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, cycle, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import skimage.data
import torch
from PIL import Image

from ccs_cli import Decoder, __version__, encode, load
from ccs_cli.bench import codec
from ccs_cli.bench.methods import Task, timed
from ccs_cli.bench.rows import Row

# Heights and widths, which the names of the stages state.
_SMALL = (512, 512)
_PLANE = (2000, 1000)
_PHOTO = (3000, 4000)
_TILE_HEIGHT, _TILE_WIDTH = 400, 500  # the largest that every photo of a collage fills
_LONG_RUN = 10  # seconds; a run this long is not repeated, since warming up is a small part of it
_STAGES = 14  # for the progress bar


def _colour_photos() -> list[np.ndarray]:
    """Sharp photos that scikit-image installs, so that none is enlarged or downloaded."""
    return [
        skimage.data.astronaut(),
        skimage.data.stereo_motorcycle()[0],
        skimage.data.coffee(),
        skimage.data.rocket(),
        skimage.data.immunohistochemistry(),
        skimage.data.hubble_deep_field(),
    ]


def _collage(photos: Sequence[np.ndarray], height: int, width: int) -> np.ndarray:
    """uint8, with the middle of each photo in turn, in reading order."""
    collage = np.empty((height, width, *photos[0].shape[2:]), np.uint8)
    corners = product(range(0, height, _TILE_HEIGHT), range(0, width, _TILE_WIDTH))
    for (top, left), photo in zip(corners, cycle(photos)):
        middle = photo[(photo.shape[0] - _TILE_HEIGHT) // 2 :, (photo.shape[1] - _TILE_WIDTH) // 2 :]
        tile = collage[top : top + _TILE_HEIGHT, left : left + _TILE_WIDTH]
        tile[:] = middle[: tile.shape[0], : tile.shape[1]]
    return collage


def _grey_plane(height: int, width: int) -> np.ndarray:
    """uint8 (height, width). Ten photos fill 2000×1000 pixels without repeating."""
    lumas = [np.asarray(Image.fromarray(photo).convert("L")) for photo in _colour_photos()]
    greys = [skimage.data.camera(), skimage.data.brick(), skimage.data.grass(), skimage.data.gravel()]
    return _collage(lumas + greys, height, width)


class Timing(NamedTuple):
    """How long one thing took."""

    name: str
    seconds: float


def _best(name: str, work: Callable[[], object], repeats: int = 3) -> Timing:
    """The fastest of a few runs, after one to warm up."""
    first = timed(work)[1]
    return Timing(name, first if first > _LONG_RUN else min(timed(work)[1] for _ in range(repeats)))


def _row(stage: Timing, peer: Timing, matrix_share: float | None = None) -> Row:
    return {
        "stage": stage.name,
        "seconds": stage.seconds,
        "peer": peer.name,
        "peer_seconds": peer.seconds,
        "relative": stage.seconds / peer.seconds,
        "speed_up": peer.seconds / stage.seconds,
        "matrix_share": matrix_share,
    }


def _matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Multiply-adds per second of a large square matrix product."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return side**3 / _best("", lambda: (matrix @ matrix)[0, 0].item(), 8).seconds


def _process(folder: Path, name: str, *arguments: str) -> Timing:
    command = [sys.executable, *arguments]
    return _best(name, partial(subprocess.run, command, cwd=folder, check=True, capture_output=True), 5)


def _ccs(folder: Path, name: str, arguments: str) -> Timing:
    return _process(folder, name, "-m", "ccs_cli", *arguments.split())


def _starting(folder: Path) -> Iterator[Row]:
    Image.fromarray(_collage(_colour_photos(), *_SMALL)).save(folder / "small.png")
    imports = _process(folder, "importing numpy, Pillow, h5py, typer", "-c", "import numpy, PIL.Image, h5py, typer")
    yield _row(_ccs(folder, "ccs --help", "--help"), imports)
    yield _row(_ccs(folder, "ccs encode, 512×512", "encode -f small.png"), imports)
    yield _row(_ccs(folder, "ccs info", "info small.ccs"), imports)


def _coding(photo: np.ndarray) -> Iterator[Row]:
    """In memory. A model may code as it senses, and decode only when asked for values, so each is timed whole."""
    encoded = encode(photo)
    planes = zip(encoded.measurements(), encoded.headers[0].steps, strict=True)
    integers = b"".join(np.rint(y / step).astype(np.int16).tobytes() for y, step in planes)
    data, deflated = encoded.to_bytes(), zlib.compress(integers)
    coding = _best("sensing and entropy coding, 12 MP", lambda: encode(photo).to_bytes())
    yield _row(coding, _best("zlib alone", lambda: zlib.compress(integers)))
    decoding = _best("entropy decoding, 12 MP", lambda: load(data).measurements())
    yield _row(decoding, _best("zlib", lambda: zlib.decompress(deflated)))


@cache
@torch.inference_mode()
def _paper_seconds_per_sample(device: torch.device) -> float:
    plane = torch.rand(1, 1, *_SMALL, device=device)
    return _best("", codec.paper_decoding(plane), 1).seconds / plane.numel()


def _paper(device: torch.device, image: np.ndarray) -> Timing:
    return Timing("MR-CCSNet, eager float32, scaled by samples", _paper_seconds_per_sample(device) * image.size)


def _planes(device: torch.device, bfloat16: bool, rate: float) -> Iterator[Row]:
    full, fast = (Decoder(device=device.type, fast=early, bfloat16=bfloat16) for early in (False, True))
    small, plane = _grey_plane(*_SMALL), _grey_plane(*_PLANE)
    decoding = _best("decode, 512×512 plane", partial(full.decode, encode(small).to_bytes()))
    yield _row(decoding, _paper(device, small))

    data = encode(plane).to_bytes()
    decoding = _best("decode, 2 MP plane", partial(full.decode, data))
    per_pixel = codec.Learned(codec.DEFAULT_MODEL)(Task(small, quality=75, device=device.type)).multiply_adds or 0
    yield _row(decoding, _paper(device, plane), per_pixel * plane.size / decoding.seconds / rate)
    yield _row(_best("decode --fast, 2 MP plane", partial(fast.decode, data)), _paper(device, plane))


def _large_photo(folder: Path, device: torch.device) -> Iterator[Row]:
    photo = _collage(_colour_photos(), *_PHOTO)
    Image.fromarray(photo).save(folder / "large.jpg", quality=90)
    to_webp = "from PIL import Image; Image.open('large.jpg').save('large.webp')"
    webp = _process(folder, "Pillow to WebP", "-c", to_webp)
    for option in (f"--ratio {codec.DEFAULT_RATIO}", "--bpp 0.5"):
        yield _row(_ccs(folder, f"ccs encode {option}, 12 MP JPEG", f"encode -f large.jpg {option}"), webp)
    encoding = _ccs(folder, "ccs encode, 12 MP JPEG", "encode -f large.jpg")
    yield _row(encoding, webp)
    yield from _coding(photo)

    warm = _best("decode, 12 MP colour", partial(Decoder(device=device.type).decode, folder / "large.ccs"))
    yield _row(warm, _paper(device, photo))
    yield _row(_ccs(folder, "ccs decode, 12 MP to PNG", f"decode -f large.ccs --device {device.type}"), warm)
    yield _row(_ccs(folder, "ccs decode --initial, 12 MP to PNG", "decode -f large.ccs --initial"), encoding)


def measure_speed(device_choice: str, progress: Callable[[str, float], None]) -> Iterator[Row]:
    """A row for each stage, with the default model. On a CPU, the planes are decoded without bfloat16."""
    progress("timing the peers", 0)
    device = codec.pick_device(device_choice)
    bfloat16 = device.type == "cuda" and codec.has_bfloat16(device)
    dtype = "bfloat16" if bfloat16 else "float32"
    rate = _matrix_rate(device, getattr(torch, dtype))
    machine = {"device": codec.device_name(device), "dtype": dtype, "matrix_rate": rate, "version": __version__}
    with TemporaryDirectory() as name:
        folder = Path(name)
        rows = chain(_starting(folder), _planes(device, bfloat16, rate), _large_photo(folder, device))
        for done, row in enumerate(rows, 1):
            progress("timing", done / _STAGES)
            yield row | machine
