"""The speed of each stage beside a peer, and beside this machine's own matrix rate."""

import math
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from io import BytesIO
from itertools import chain, cycle, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import skimage.data
import tifffile
import torch
from PIL import Image

from ccs_cli import Decoder, __version__, encode, export_measurements, export_patterns, load, sensing_matrix
from ccs_cli.bench import codec
from ccs_cli.bench.methods import Task, timed
from ccs_cli.bench.rows import Row

# Heights and widths, which the names of the stages state.
_SMALL = (512, 512)
_PLANE = (2000, 1000)
_PHOTO = (3000, 4000)
_THUMBNAIL, _THUMBNAILS = 100, 100  # the side of each, and their number
_SCENE = (256, 256)
_TILE_HEIGHT, _TILE_WIDTH = 400, 500  # the largest that every photo of a collage fills
_LONG_RUN = 10  # seconds; a run this long is not repeated, since warming up is a small part of it
_STAGES = 34  # for the progress bar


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


def _process(folder: Path, name: str, *arguments: str, repeats: int = 3) -> Timing:
    command = [sys.executable, *arguments]
    return _best(name, partial(subprocess.run, command, cwd=folder, check=True, capture_output=True), repeats)


def _ccs(folder: Path, name: str, arguments: str, repeats: int = 3) -> Timing:
    return _process(folder, name, "-m", "ccs_cli", *arguments.split(), repeats=repeats)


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
    coding = _encoding("sensing and entropy coding, 12 MP", photo)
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

    data = encode(plane, model="global").to_bytes()
    for name, decoder in (("decode", full), ("decode --fast", fast)):
        yield _row(_best(f"{name}, 2 MP plane of global", partial(decoder.decode, data), 1), _paper(device, plane))


def _to_webp(*images: np.ndarray) -> Timing:
    def save_all() -> None:
        for image in images:
            Image.fromarray(image).save(BytesIO(), "WEBP")

    return _best("Pillow to WebP", save_all)


def _to_tiff(image: np.ndarray) -> Timing:
    return _best("tifffile with zlib", lambda: tifffile.imwrite(BytesIO(), image, compression="zlib"))


def _encoding(name: str, image: np.ndarray | list[np.ndarray], **options: Any) -> Timing:
    return _best(name, lambda: encode(image, **options).to_bytes())


def _kinds_of_image() -> Iterator[Row]:
    photo, plane = _collage(_colour_photos(), *_SMALL), _grey_plane(*_PLANE)
    webp = _to_webp(photo)
    yield _row(_encoding("encode, 512×512", photo), webp)
    yield _row(_encoding("encode to a size, 512×512", photo, bpp=1), webp)
    with_alpha = np.dstack([photo, photo[::-1, :, 1]])
    yield _row(_encoding("encode, 512×512 with alpha", with_alpha), _to_webp(with_alpha))
    grain = np.random.default_rng(0).integers(200, size=plane.shape)
    for dtype in ("uint16", "float32"):
        deep = (200.0 * plane + grain).astype(dtype)
        yield _row(_encoding(f"encode, 2 MP plane of {dtype}", deep), _to_tiff(deep))

    data = encode(plane).to_bytes()
    trimming = _best("trim to a size, 2 MP plane", lambda: load(data).trim(bpp=0.5).to_bytes())
    yield _row(trimming, _encoding("encoding it to that size", plane, bpp=0.5))
    yield _row(_best("export, 2 MP plane", lambda: export_measurements(load(data))), _encoding("encoding it", plane))


def _many_small(folder: Path, device: torch.device) -> Iterator[Row]:
    side = _THUMBNAIL * math.isqrt(_THUMBNAILS)
    whole = _collage(_colour_photos(), side, side)
    pages = [page for line in np.vsplit(whole, side // _THUMBNAIL) for page in np.hsplit(line, side // _THUMBNAIL)]
    yield _row(_encoding("encode, 100 pages of 100×100", pages), _to_webp(*pages))
    decoder = Decoder(device=device.type)
    as_one = _best("the same pixels as one page", partial(decoder.decode, encode(whole).to_bytes()), 1)
    yield _row(_best("decode, those pages", partial(decoder.batch, [encode(pages).to_bytes()]), 1), as_one)

    (folder / "small").mkdir()
    for number, page in enumerate(pages):
        Image.fromarray(page).save(folder / f"small/{number}.png")
    to_webp = "import glob, PIL.Image as I; [I.open(name).save('a.webp') for name in glob.glob('small/*.png')]"
    webp = _process(folder, "Pillow to WebP", "-c", to_webp)
    yield _row(_ccs(folder, "ccs encode -r, 100 files of 100×100", "encode -rf small -o coded"), webp)


def _sensors(folder: Path, device: torch.device) -> Iterator[Row]:
    scene = _grey_plane(*_SCENE)
    Image.fromarray(scene).save(folder / "scene.png")
    encode(scene).save(folder / "scene.ccs")
    walsh = sensing_matrix("walsh", "1/4", pairs=True)
    np.save(folder / "y.npy", export_measurements(encode(scene, matrix=walsh, plain=True))["y"])
    importing = _ccs(folder, "ccs import, 256×256 Walsh", "import -f y.npy --matrix walsh --pairs --shape 256x256")
    yield _row(importing, _ccs(folder, "ccs encode, 256×256", "encode -f scene.png"))
    ordinary = _ccs(folder, "ccs decode, 256×256", f"decode -f scene.ccs --device {device.type}", 1)
    yield _row(_ccs(folder, "ccs decode, 256×256 Walsh", f"decode -f y.ccs --device {device.type}", 1), ordinary)
    yield _row(_ccs(folder, "ccs compare, two files of 256×256", "compare scene.png scene.decoded.png", 1), ordinary)

    patterns = export_patterns(matrix=sensing_matrix("gaussian", "1/4"))["patterns"]
    data = encode(scene, matrix=patterns).to_bytes()
    general, *solvers = (
        _best(f"{name}, 256×256", partial(Decoder(matrix=patterns, method=name, device=device.type).decode, data), 1)
        for name in ("general", "tv", "bcs-spl")
    )
    yield from (_row(solver, general) for solver in solvers)


def _large_photo(folder: Path, device: torch.device) -> Iterator[Row]:
    photo = _collage(_colour_photos(), *_PHOTO)
    Image.fromarray(photo).save(folder / "large.jpg", quality=90)
    to_webp = "from PIL import Image; Image.open('large.jpg').save('large.webp')"
    webp = _process(folder, "Pillow to WebP", "-c", to_webp)
    for option in (f"--ratio {codec.DEFAULT_RATIO}", "--bpp 0.5"):
        yield _row(_ccs(folder, f"ccs encode {option}, 12 MP JPEG", f"encode -f large.jpg {option}"), webp)
    encoding = _ccs(folder, "ccs encode, 12 MP JPEG", "encode -f large.jpg")
    yield _row(encoding, webp)
    yield _row(
        _ccs(folder, "ccs encode --model global, 12 MP JPEG", "encode -f large.jpg --model global -o g.ccs"), webp
    )
    yield from _coding(photo)

    warm = _best("decode, 12 MP colour", partial(Decoder(device=device.type).decode, folder / "large.ccs"), 1)
    yield _row(warm, _paper(device, photo))
    decode = f"decode -f large.ccs --device {device.type}"
    yield _row(_ccs(folder, "ccs decode, 12 MP to PNG", decode, 1), warm)
    initial = _ccs(folder, "ccs decode --initial, 12 MP to PNG", "decode -f large.ccs --initial")
    yield _row(initial, encoding)
    yield _row(_ccs(folder, "ccs decode --scale 1/8, 12 MP", "decode -f large.ccs --scale 1/8"), initial)
    crop = _ccs(folder, "ccs decode --crop, 512×512 of 12 MP", f"{decode} --crop 1800,1300,512,512", 2)
    yield _row(crop, _ccs(folder, "ccs decode, 512×512", decode.replace("large", "small"), 2))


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
        rows = chain(
            _starting(folder),
            _planes(device, bfloat16, rate),
            _large_photo(folder, device),
            _kinds_of_image(),
            _many_small(folder, device),
            _sensors(folder, device),
        )
        for done, row in enumerate(rows, 1):
            progress("timing", done / _STAGES)
            yield row | machine
