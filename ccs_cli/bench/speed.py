"""`bench --speed`: the time of each stage of ccs, beside a peer that does like work.

Here a stage is any command or call that is timed, and a sweep is one run through them all.
"""

import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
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

import ccs_cli
from ccs_cli import Decoder, encode, export_measurements, export_patterns, load, sensing_matrix
from ccs_cli.bench.codec import NetworkMethod
from ccs_cli.bench.methods import Progress, Task, timed
from ccs_cli.bench.records import Record
from ccs_cli.codec.models import build_network, find_weights
from ccs_cli.codec.table import DEFAULT_MODEL, PAPER_MODEL
from ccs_cli.decoders.device import device_name, has_bfloat16, pick_device
from ccs_cli.operators.ratio import DEFAULT_RATIO

# The part of each photo that goes into a collage, in pixels. It is the most that all of them fill.
_PIECE_HEIGHT = 400
_PIECE_WIDTH = 500
_LONG_RUN_SECONDS = 10  # a longer run is not repeated, since warming up is a small part of it
_MATRIX_REPEATS = 8  # of the matrix product, which is so short that its time varies much
_GPU_MATRIX_FACTOR = 4  # a GPU needs a matrix with this many times the side to be kept busy
_DEEP_GAIN = 200  # an 8-bit level times this, plus grain below it, fills most of 16 bits
_STAGES = 34  # how many records a sweep yields, for the progress bar


def _run_python(arguments: Sequence[str], folder: Path) -> None:
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)


class Workload(NamedTuple):
    """What a sweep times. Sizes are in pixels, and shapes are a height and a width."""

    small_side: int = 512
    plane_shape: tuple[int, int] = (2000, 1000)
    photo_shape: tuple[int, int] = (3000, 4000)
    scene_side: int = 256  # of the image that matrices and Walsh patterns sense
    thumbnail_side: int = 100
    thumbnails_across: int = 10  # and as many down
    matrix_side: int = 2048  # of the square matrices whose product shows what the device can do
    max_repeats: int = _MATRIX_REPEATS  # of any stage, after its first run
    run_python: Callable[[Sequence[str], Path], None] = _run_python  # its arguments, in a folder


class Timing(NamedTuple):
    """How long one thing took."""

    name: str
    seconds: float


@cache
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
    """A uint8 image of that size, filled with the middle of each photo in turn."""
    collage = np.empty((height, width, *photos[0].shape[2:]), np.uint8)
    corners = product(range(0, height, _PIECE_HEIGHT), range(0, width, _PIECE_WIDTH))
    for (top, left), photo in zip(corners, cycle(photos)):
        above = (photo.shape[0] - _PIECE_HEIGHT) // 2
        beside = (photo.shape[1] - _PIECE_WIDTH) // 2
        piece = collage[top : top + _PIECE_HEIGHT, left : left + _PIECE_WIDTH]
        piece[:] = photo[above : above + piece.shape[0], beside : beside + piece.shape[1]]
    return collage


def grey_plane(height: int, width: int) -> np.ndarray:
    """A grey collage. Its ten photos fill 2000×1000 pixels without repeating."""
    lumas = [np.asarray(Image.fromarray(photo).convert("L")) for photo in _colour_photos()]
    textures = [skimage.data.brick(), skimage.data.grass(), skimage.data.gravel()]
    return _collage([*lumas, skimage.data.camera(), *textures], height, width)


def _sides(image: np.ndarray) -> str:
    return f"{image.shape[1]}×{image.shape[0]}"


def _megapixels(image: np.ndarray) -> str:
    return f"{image.shape[0] * image.shape[1] / 1e6:g} MP"


def _record(stage: Timing, peer: Timing, matrix_share: float | None = None) -> Record:
    """`matrix_share` is the stage's multiply-adds per second over those of a matrix product."""
    return {
        "stage": stage.name,
        "seconds": stage.seconds,
        "peer": peer.name,
        "peer_seconds": peer.seconds,
        "relative": stage.seconds / peer.seconds,
        "speed_up": peer.seconds / stage.seconds,
        "matrix_share": matrix_share,
    }


@dataclass
class _Sweep:
    """The groups of stages, each a method that yields records. They share files in `folder`."""

    workload: Workload
    folder: Path
    device: torch.device

    def time(self, name: str, work: Callable[[], object], repeats: int = 3) -> Timing:
        """The fastest of a few runs, after one to warm up."""
        _, first = timed(work)
        repeats = 0 if first > _LONG_RUN_SECONDS else min(repeats, self.workload.max_repeats)
        return Timing(name, min((timed(work)[1] for _ in range(repeats)), default=first))

    def python(self, name: str, program: str) -> Timing:
        """Times a whole Python process."""
        return self.time(name, partial(self.workload.run_python, ["-c", program], self.folder))

    def ccs(self, name: str, command: str, repeats: int = 3) -> Timing:
        """Times a whole ccs process. Its stage is called "ccs NAME"."""
        arguments = ["-m", "ccs_cli", *command.split()]
        run = partial(self.workload.run_python, arguments, self.folder)
        return self.time(f"ccs {name}", run, repeats)

    def ccs_decode(self, name: str, arguments: str, repeats: int = 1) -> Timing:
        return self.ccs(name, f"decode -f {arguments} --device {self.device.type}", repeats)

    def encoding(self, name: str, image: np.ndarray | list[np.ndarray], **options: Any) -> Timing:
        return self.time(name, lambda: encode(image, **options).to_bytes())

    def to_webp(self, *images: np.ndarray) -> Timing:
        def save_all() -> None:
            for image in images:
                Image.fromarray(image).save(BytesIO(), "WEBP")

        return self.time("Pillow to WebP", save_all)

    def to_tiff(self, image: np.ndarray) -> Timing:
        write = partial(tifffile.imwrite, data=image, compression="zlib")
        return self.time("tifffile with zlib", lambda: write(BytesIO()))

    def matrix_rate(self, dtype: torch.dtype) -> float:
        """The multiply-adds per second of a large square matrix product."""
        side = self.workload.matrix_side * (_GPU_MATRIX_FACTOR if self.device.type == "cuda" else 1)
        matrix = torch.randn(side, side, device=self.device, dtype=dtype)
        timing = self.time("", lambda: (matrix @ matrix)[0, 0].item(), _MATRIX_REPEATS)
        return side**3 / timing.seconds

    @cached_property
    def small_photo(self) -> np.ndarray:
        return _collage(_colour_photos(), self.workload.small_side, self.workload.small_side)

    @cached_property
    def plane(self) -> np.ndarray:
        return grey_plane(*self.workload.plane_shape)

    @cached_property
    @torch.inference_mode()
    def _paper_seconds_per_sample(self) -> float:
        """Of MR-CCSNet. Its time does not depend on its weights, so they are left untrained."""
        plane = torch.rand(1, 1, *self.small_photo.shape[:2], device=self.device)
        network: Any = build_network(find_weights(PAPER_MODEL).config).to(self.device)
        y = network.sensing.to(memory_format=torch.channels_last)(plane)
        return self.time("", lambda: network(y)[1].cpu(), repeats=1).seconds / plane.numel()

    def paper_network(self, image: np.ndarray) -> Timing:
        """The time that the paper's network would take to decode the image."""
        seconds = self._paper_seconds_per_sample * image.size
        return Timing("MR-CCSNet, eager float32, scaled by samples", seconds)

    def starting(self) -> Iterator[Record]:
        """Commands whose time is mostly that of starting Python."""
        Image.fromarray(self.small_photo).save(self.folder / "small.png")
        program = "import numpy, PIL.Image, h5py, typer"
        peer = self.python("importing numpy, Pillow, h5py, typer", program)
        yield _record(self.ccs("--help", "--help"), peer)
        yield _record(self.ccs(f"encode, {_sides(self.small_photo)}", "encode -f small.png"), peer)
        yield _record(self.ccs("info", "info small.ccs"), peer)

    def decoding_planes(self, bfloat16: bool, matrix_rate: float) -> Iterator[Record]:
        """The networks on grey planes, in memory."""
        full = Decoder(device=self.device.type, bfloat16=bfloat16)
        fast = Decoder(device=self.device.type, bfloat16=bfloat16, fast=True)
        small = grey_plane(*self.small_photo.shape[:2])
        data = encode(small).to_bytes()
        decoding = self.time(f"decode, {_sides(small)} plane", partial(full.decode, data))
        yield _record(decoding, self.paper_network(small))

        plane = f"{_megapixels(self.plane)} plane"
        peer = self.paper_network(self.plane)
        data = encode(self.plane).to_bytes()
        decoding = self.time(f"decode, {plane}", partial(full.decode, data))
        outcome = NetworkMethod(DEFAULT_MODEL)(Task(small, quality=75, device=self.device.type))
        rate = (outcome.multiply_adds or 0) * self.plane.size / decoding.seconds
        yield _record(decoding, peer, rate / matrix_rate)
        yield _record(self.time(f"decode --fast, {plane}", partial(fast.decode, data)), peer)

        data = encode(self.plane, model="global").to_bytes()
        for name, decoder in (("decode", full), ("decode --fast", fast)):
            decode = partial(decoder.decode, data)
            yield _record(self.time(f"{name}, {plane} of global", decode, repeats=1), peer)

    def entropy_coding(self, photo: np.ndarray) -> Iterator[Record]:
        """Beside zlib on the same integers. Coding is timed with sensing, as they interleave."""
        size = _megapixels(photo)
        encoded = encode(photo)
        planes = zip(encoded.measurements(), encoded.headers[0].steps, strict=True)
        integers = b"".join(np.rint(y / step).astype(np.int16).tobytes() for y, step in planes)
        coding = self.encoding(f"sensing and entropy coding, {size}", photo)
        yield _record(coding, self.time("zlib alone", partial(zlib.compress, integers)))
        data = encoded.to_bytes()
        decoding = self.time(f"entropy decoding, {size}", lambda: load(data).measurements())
        inflate = partial(zlib.decompress, zlib.compress(integers))
        yield _record(decoding, self.time("zlib", inflate))

    def large_photo(self) -> Iterator[Record]:
        """Encoding and decoding a camera's JPEG."""
        photo = _collage(_colour_photos(), *self.workload.photo_shape)
        size = _megapixels(photo)
        Image.fromarray(photo).save(self.folder / "large.jpg", quality=90)
        program = "from PIL import Image; Image.open('large.jpg').save('large.webp')"
        webp = self.python("Pillow to WebP", program)

        def encoding_to(output: str, command: str) -> Timing:
            return self.ccs(f"{command}, {size} JPEG", f"{command} -f large.jpg -o {output}")

        yield _record(encoding_to("other.ccs", f"encode --ratio {DEFAULT_RATIO}"), webp)
        yield _record(encoding_to("other.ccs", "encode --bpp 0.5"), webp)
        encoding = encoding_to("large.ccs", "encode")
        yield _record(encoding, webp)
        yield _record(encoding_to("other.ccs", "encode --model global"), webp)
        yield from self.entropy_coding(photo)

        decode = partial(Decoder(device=self.device.type).decode, self.folder / "large.ccs")
        in_memory = self.time(f"decode, {size} colour", decode, repeats=1)
        yield _record(in_memory, self.paper_network(photo))
        yield _record(self.ccs_decode(f"decode, {size} to PNG", "large.ccs"), in_memory)
        initial = self.ccs(f"decode --initial, {size} to PNG", "decode -f large.ccs --initial")
        yield _record(initial, encoding)
        thumbnail = self.ccs(f"decode --scale 1/8, {size}", "decode -f large.ccs --scale 1/8")
        yield _record(thumbnail, initial)
        side = self.workload.small_side
        top, left = ((length - side) // 2 for length in self.workload.photo_shape)
        arguments = f"large.ccs --crop {left},{top},{side},{side}"
        crop = self.ccs_decode(f"decode --crop, {side}×{side} of {size}", arguments, repeats=2)
        yield _record(crop, self.ccs_decode(f"decode, {side}×{side}", "small.ccs", repeats=2))

    def kinds_of_image(self) -> Iterator[Record]:
        """Encoding with alpha and with deep samples, and trimming and exporting, in memory."""
        photo = self.small_photo
        size = _sides(photo)
        webp = self.to_webp(photo)
        yield _record(self.encoding(f"encode, {size}", photo), webp)
        yield _record(self.encoding(f"encode to a size, {size}", photo, bpp=1), webp)
        rgba = np.dstack([photo, photo[::-1, :, 1]])
        yield _record(self.encoding(f"encode, {size} with alpha", rgba), self.to_webp(rgba))

        plane = f"{_megapixels(self.plane)} plane"
        grain = np.random.default_rng(0).integers(_DEEP_GAIN, size=self.plane.shape)
        for dtype in ("uint16", "float32"):
            deep = (_DEEP_GAIN * self.plane.astype(int) + grain).astype(dtype)
            yield _record(self.encoding(f"encode, {plane} of {dtype}", deep), self.to_tiff(deep))

        data = encode(self.plane).to_bytes()
        trim = self.time(f"trim to a size, {plane}", lambda: load(data).trim(bpp=0.5).to_bytes())
        yield _record(trim, self.encoding("encoding it to that size", self.plane, bpp=0.5))
        export = self.time(f"export, {plane}", lambda: export_measurements(load(data)))
        yield _record(export, self.encoding("encoding it", self.plane))

    def thumbnails(self) -> Iterator[Record]:
        """Many small images, as the pages of one file and as files of their own."""
        across = self.workload.thumbnails_across
        side = across * self.workload.thumbnail_side
        whole = _collage(_colour_photos(), side, side)
        pages = [page for strip in np.vsplit(whole, across) for page in np.hsplit(strip, across)]
        count, size = len(pages), _sides(pages[0])
        encoding = self.encoding(f"encode, {count} pages of {size}", pages)
        yield _record(encoding, self.to_webp(*pages))
        decoder = Decoder(device=self.device.type)
        as_one = partial(decoder.decode, encode(whole).to_bytes())
        as_pages = partial(decoder.batch, [encode(pages).to_bytes()])
        peer = self.time("the same pixels as one page", as_one, repeats=1)
        yield _record(self.time("decode, those pages", as_pages, repeats=1), peer)

        (self.folder / "small").mkdir()
        for number, page in enumerate(pages):
            Image.fromarray(page).save(self.folder / f"small/{number}.png")
        program = (
            "import glob, PIL.Image\n"
            "for name in glob.glob('small/*.png'): PIL.Image.open(name).save('a.webp')"
        )
        encoding = self.ccs(f"encode -r, {count} files of {size}", "encode -rf small -o coded")
        yield _record(encoding, self.python("Pillow to WebP", program))

    def sensors(self) -> Iterator[Record]:
        """A laboratory's Walsh readings, `compare`, and the solvers on a Gaussian matrix."""
        side = self.workload.scene_side
        scene = grey_plane(side, side)
        size = _sides(scene)
        Image.fromarray(scene).save(self.folder / "scene.png")
        walsh = sensing_matrix("walsh", "1/4", pairs=True)
        readings = export_measurements(encode(scene, matrix=walsh, plain=True))["y"]
        np.save(self.folder / "y.npy", readings)
        command = f"import -f y.npy --matrix walsh --pairs --shape {side}x{side}"
        importing = self.ccs(f"import, {size} Walsh", command)
        yield _record(importing, self.ccs(f"encode, {size}", "encode -f scene.png"))
        decoding = self.ccs_decode(f"decode, {size}", "scene.ccs")
        yield _record(self.ccs_decode(f"decode, {size} Walsh", "y.ccs"), decoding)
        command = "compare scene.png scene.decoded.png"
        yield _record(self.ccs(f"compare, two files of {size}", command, repeats=1), decoding)

        patterns = export_patterns(matrix=sensing_matrix("gaussian", "1/4"))["patterns"]
        data = encode(scene, matrix=patterns).to_bytes()

        def solving(method: str) -> Timing:
            decoder = Decoder(matrix=patterns, method=method, device=self.device.type)
            return self.time(f"{method}, {size}", partial(decoder.decode, data), repeats=1)

        general = solving("general")
        yield from (_record(solving(solver), general) for solver in ("tv", "bcs-spl"))


def measure_speed(
    device_choice: str, progress: Progress, workload: Workload | None = None
) -> Iterator[Record]:
    """Yields a record for each stage. On a CPU, the grey planes are decoded without bfloat16."""
    progress("timing the peers", 0)
    device = pick_device(device_choice)
    bfloat16 = device.type == "cuda" and has_bfloat16(device)
    dtype = "bfloat16" if bfloat16 else "float32"
    with TemporaryDirectory() as folder:
        sweep = _Sweep(workload or Workload(), Path(folder), device)
        matrix_rate = sweep.matrix_rate(getattr(torch, dtype))
        machine = {
            "device": device_name(device),
            "dtype": dtype,
            "matrix_rate": matrix_rate,
            "version": ccs_cli.__version__,
        }
        records = chain(
            sweep.starting(),
            sweep.decoding_planes(bfloat16, matrix_rate),
            sweep.large_photo(),
            sweep.kinds_of_image(),
            sweep.thumbnails(),
            sweep.sensors(),
        )
        for done, record in enumerate(records, 1):
            progress("timing", done / _STAGES)
            yield record | machine
