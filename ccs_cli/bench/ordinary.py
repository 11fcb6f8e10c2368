"""JPEG, WebP, AVIF and JPEG XL as methods, held to the bytes of a .ccs file."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cache
from io import BytesIO
from typing import Any

import numpy as np
from imagecodecs import jpegxl_decode, jpegxl_encode
from PIL import Image

from ccs_cli.bench.codec import Learned
from ccs_cli.bench.methods import Outcome, Task, timed
from ccs_cli.errors import ModelError
from ccs_cli.images.write import FORMATS

# The format and its encoder's options. Where there are none, the library's defaults hold.
CODECS: dict[str, tuple[str, dict[str, Any]]] = {
    "jpeg": ("jpeg", {"optimize": True}),  # optimised Huffman tables cost nothing, and help small files
    "webp": ("webp", {}),
    "avif": ("avif", {}),  # tuned for the eye, with halved chroma
    "avif-psnr": ("avif", {"subsampling": "4:4:4", "speed": 4, "advanced": {"tune": "psnr"}}),
    "jxl": ("jxl", {"effort": 7}),  # as cjxl; it is tuned for the eye, and imagecodecs offers nothing else
}
_TUNINGS = {"avif": "eye", "avif-psnr": "psnr", "jxl": "eye"}  # the other two have no such setting
QUICK_CODECS = ("jpeg", "webp", "avif")
_QUALITIES = range(101)


def _compress(codec: str, image: np.ndarray, quality: int) -> bytes:
    kind, options = CODECS[codec]
    if kind == "jxl":
        return bytes(jpegxl_encode(image, quality, **options))
    if max(image.shape) > FORMATS[kind].longest_side:
        raise ModelError(f"the image is too large for {codec}")
    grey = {"subsampling": "4:0:0"} if kind == "avif" and image.ndim == 2 else {}  # no bytes for empty chroma
    stream = BytesIO()
    Image.fromarray(image).save(stream, kind, quality=quality, **options | grey)
    return stream.getvalue()


def _decompress(codec: str, data: bytes, mode: str) -> np.ndarray:
    return jpegxl_decode(data) if codec == "jxl" else np.asarray(Image.open(BytesIO(data)).convert(mode))


@dataclass(frozen=True)
class Ordinary:
    """A codec as a method. Where the task names no size, it gets that of `peer`'s file."""

    codec: str
    peer: Learned

    def __call__(self, task: Task) -> Outcome:
        """The best quality that fits; or, if none does, the lowest, whose larger size then shows."""
        if task.noise or task.matrix:
            raise ModelError(f"{self.codec} takes no measurements, so neither --noise nor --matrix applies")
        budget = int(task.bpp * task.pixels / 8) if task.bpp else self.peer.file_size(task)
        sized_by = None if task.bpp else self.peer.name
        source = np.rint(task.image).astype(np.uint8)

        @cache
        def compress(quality: int) -> tuple[bytes, float]:
            return timed(lambda: _compress(self.codec, source, quality))

        def outcome(quality: int) -> Outcome:
            data, encode_seconds = compress(quality)
            image, decode_seconds = timed(lambda: _decompress(self.codec, data, "L" if source.ndim == 2 else "RGB"))
            costs = len(data), encode_seconds, decode_seconds
            return Outcome(image, None, *costs, sensing="none", sized_by=sized_by, tune=_TUNINGS.get(self.codec))

        first_over = bisect_right(_QUALITIES, budget, key=lambda quality: len(compress(quality)[0]))
        if first_over in (0, len(_QUALITIES)):
            return outcome(min(first_over, _QUALITIES[-1]))
        return replace(outcome(first_over - 1), above=(budget, outcome(first_over)))
