"""JPEG, WebP, AVIF and JPEG XL as methods, held to the bytes of a .ccs file."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cache
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from imagecodecs import jpegxl_decode, jpegxl_encode
from PIL import Image

from ccs_cli.bench.codec import NetworkMethod
from ccs_cli.bench.methods import Outcome, Task, timed
from ccs_cli.errors import ModelError
from ccs_cli.images.write import FORMATS


class Codec(NamedTuple):
    """An ordinary encoder, and how it is set up."""

    format: str
    options: dict[str, Any]  # where they differ from the library's defaults
    tune: str | None = None  # what it spends its bytes on, if it has such a setting


_AVIF_FOR_PSNR = {"subsampling": "4:4:4", "speed": 4, "advanced": {"tune": "psnr"}}
CODECS = {
    "jpeg": Codec("jpeg", {"optimize": True}),  # optimised Huffman tables help small files
    "webp": Codec("webp", {}),
    "avif": Codec("avif", {}, "eye"),
    "avif-psnr": Codec("avif", _AVIF_FOR_PSNR, "psnr"),
    "jxl": Codec("jxl", {"effort": 7}, "eye"),  # the default effort of cjxl
}
QUICK_CODECS = ("jpeg", "webp", "avif")
_QUALITIES = range(101)  # the settings that all these encoders take


def _compress(codec: Codec, image: np.ndarray, quality: int) -> bytes:
    if codec.format == "jxl":
        return bytes(jpegxl_encode(image, quality, **codec.options))
    if max(image.shape) > FORMATS[codec.format].longest_side:
        raise ModelError(f"the image is too large for {codec.format}")
    options = codec.options
    if codec.format == "avif" and image.ndim == 2:
        options = options | {"subsampling": "4:0:0"}  # spends no bytes on empty chroma
    stream = BytesIO()
    Image.fromarray(image).save(stream, codec.format, quality=quality, **options)
    return stream.getvalue()


def _decompress(codec: Codec, data: bytes, is_grey: bool) -> np.ndarray:
    if codec.format == "jxl":
        return jpegxl_decode(data)
    return np.asarray(Image.open(BytesIO(data)).convert("L" if is_grey else "RGB"))


@dataclass(frozen=True)
class OrdinaryMethod:
    """One of CODECS as a method. If the task has no size, the file of `sized_by` sets it."""

    name: str
    sized_by: NetworkMethod

    def __call__(self, task: Task) -> Outcome:
        """The best quality that fits. If none does it is the lowest, whose larger size shows."""
        if task.noise or task.matrix:
            raise ModelError(
                f"{self.name} takes no measurements, so neither --noise nor --matrix applies"
            )
        codec = CODECS[self.name]
        budget = int(task.bpp * task.pixels / 8) if task.bpp else self.sized_by.file_size(task)
        source = np.rint(task.image).astype(np.uint8)

        @cache
        def compress(quality: int) -> tuple[bytes, float]:
            return timed(lambda: _compress(codec, source, quality))

        def outcome(quality: int) -> Outcome:
            data, encode_seconds = compress(quality)
            image, decode_seconds = timed(lambda: _decompress(codec, data, source.ndim == 2))
            return Outcome(
                image,
                size=len(data),
                encode_seconds=encode_seconds,
                decode_seconds=decode_seconds,
                sensing="none",
                sized_by=None if task.bpp else self.sized_by.name,
                tune=codec.tune,
            )

        # The lowest quality whose file is over the budget.
        too_large = bisect_right(_QUALITIES, budget, key=lambda quality: len(compress(quality)[0]))
        if too_large in (0, len(_QUALITIES)):  # no setting fits, or all do
            return outcome(min(too_large, _QUALITIES[-1]))
        return replace(outcome(too_large - 1), above=(budget, outcome(too_large)))
