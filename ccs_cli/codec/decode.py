"""The decoding API: from a .ccs file to pictures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ccs_cli import atomic
from ccs_cli.codec.checked import Checked, with_errors
from ccs_cli.codec.choosing import Settings, choose_settings
from ccs_cli.codec.encoded import Encoded, load
from ccs_cli.codec.models import ModelChoice, identify, load_reconstructor
from ccs_cli.codec.table import GENERAL_METHOD, METHODS, SOLVERS
from ccs_cli.codec.thumbnail import small_levels
from ccs_cli.codec.tiling import (
    ErrorOutput,
    PageOutput,
    Progress,
    TiledReconstruction,
    region_shape,
)
from ccs_cli.container.header import Header, by_picture
from ccs_cli.container.page import Page
from ccs_cli.container.samples import finish_pictures, join_channels, to_samples
from ccs_cli.decoders.base import Linear, Reconstructor, RunOptions
from ccs_cli.errors import ModelError, OptionError
from ccs_cli.images.formats.streams import File, is_file
from ccs_cli.images.picture import Picture
from ccs_cli.images.planes import MID_GREY
from ccs_cli.images.view import Crop, Scale, block_means, make_view
from ccs_cli.images.write import check_quality, format_of
from ccs_cli.operators.matrix import MatrixChoice, as_given_matrix
from ccs_cli.sensing.sensor import Sensor

# Grey levels. No noise is larger than the whole range from black to white.
_MAX_NOISE = 255
# One instance serves all files, so that their pages can be grouped by reconstructor.
_LINEAR = Linear()


class Decoded(NamedTuple):
    """The pictures of one file, and the same with their estimated errors if those were wanted."""

    pictures: list[Picture]
    checked: list[Checked]
    notice: str  # what held-out readings chose, if anything


def _ignore_progress(share_done: float) -> None:
    """The `Progress` of a caller who gives none."""


def _as_encoded(given: Encoded | File) -> Encoded:
    """Loads a .ccs file, unless it is loaded already."""
    if isinstance(given, Encoded):
        return given
    if not is_file(given):
        raise OptionError(
            f"cannot decode a {type(given).__name__}; "
            "give an Encoded, or a .ccs file's path, bytes or file object"
        )
    return load(given)


def _format_from_name(target: atomic.Target) -> str | None:
    """The image format that a target's suffix asks for; None for a file object with no suffix."""
    if isinstance(target, str | PathLike):
        return format_of(Path(target))
    name = getattr(target, "name", None)
    has_suffix = isinstance(name, str | PathLike) and Path(name).suffix
    return format_of(Path(name)) if has_suffix else None  # type: ignore[arg-type]


class Decoder:
    """Decodes any number of files, and loads each model once.

    What reconstructs:
        model: Weights, or their name or path. By default, the bundled ones that fit the file.
        method: "general" or a solver, in place of the model's own decoder.
        initial: Stop at the linear image, which needs no torch.
        fast: Take the network's early exit, which is faster and a little worse.
        best: Let the general decoder learn from the picture, which is far slower.
        passes: How many passes the general decoder makes.
        consistent: If false, a network's picture may contradict the measurements.

    What the file does not say:
        matrix: The patterns that sensed the file, if they are the user's own.
        noise: The sigma of the measurements in grey levels, in place of the header's.

    Which part of the picture:
        crop: The left, top, width and height of the only part to decode, in pixels.
        scale: 1/2, 1/4, 1/8 or 1/16, for a small picture. Most files need no network for it.

    Where it runs:
        device, device_index: "auto", "cpu", "cuda" or "mps"; and which of several GPUs.
        tile: The longest side of a tile in pixels, which bounds the memory.
        bfloat16: Whether reduced precision may be used on hardware that has it.
    """

    def __init__(
        self,
        model: ModelChoice | None = None,
        *,
        device: str = "auto",
        initial: bool = False,
        fast: bool = False,
        best: bool = False,
        noise: float | None = None,
        tile: int | None = None,
        device_index: int = 0,
        bfloat16: bool = True,
        matrix: MatrixChoice | None = None,
        method: str | None = None,
        consistent: bool = True,
        passes: int | None = None,
        crop: Crop | None = None,
        scale: Scale | None = None,
    ) -> None:
        if initial and (fast or device in ("cuda", "mps")):
            raise OptionError(
                "--initial runs no network, so it takes neither --fast nor a GPU as --device"
            )
        options = RunOptions(device, device_index, fast, bfloat16, passes, best)
        options.check(initial, is_solver=method in SOLVERS)
        if noise is not None and not 0 <= noise <= _MAX_NOISE:
            raise OptionError(f"the noise sigma must be from 0 to {_MAX_NOISE} grey levels")
        if method not in (None, GENERAL_METHOD, *SOLVERS):
            known = ", ".join(METHODS)
            raise OptionError(f"there is no method '{method}'; the methods are {known}")
        if method and (initial or model):
            raise OptionError("--method names a decoder, so it takes neither --initial nor --model")
        self.model = model
        self.method = method
        self.initial = initial
        self.consistent = consistent
        self.matrix = None if matrix is None else as_given_matrix(matrix)
        self.noise = noise
        self.tile = tile
        self.view = make_view(crop, scale)
        self._options = options
        self._settings_by_file: WeakKeyDictionary[Encoded, Settings] = WeakKeyDictionary()

    def decode(self, encoded: Encoded | File) -> np.ndarray:
        """The image of a one-page file: (height, width), or (height, width, channels).

        Any alpha is the last channel.
        """
        encoded = _as_encoded(encoded)
        if (count := len(encoded.pictures)) > 1:
            raise OptionError(f"the file has {count} pages; use load(..., page=n) or Decoder.batch")
        return self.batch([encoded])[0][0].with_alpha()

    def batch(
        self, files: Sequence[Encoded | File], progress: Progress = _ignore_progress
    ) -> list[list[Picture]]:
        """For each file, a picture for each page. On CUDA, small images of one size run together.

        `progress` is called with the share of the work that is done, from 0 to 1.
        """
        loaded = [_as_encoded(file) for file in files]
        return [each.pictures for each in self.run(loaded, [False] * len(loaded), progress)]

    def check(self, encoded: Encoded | File) -> list[Checked]:
        """Each picture of a file with fixed sensing, and an estimate of its error."""
        return self.run([_as_encoded(encoded)], [True])[0].checked

    def run(
        self,
        files: Sequence[Encoded],
        checks: Sequence[bool],
        progress: Progress = _ignore_progress,
    ) -> list[Decoded]:
        """As `batch`. `checks` says for each file whether to estimate its errors too."""
        results = []
        by_file = self._decode_pages(files, checks, as_levels=False, progress=progress)
        for encoded, outputs in zip(files, by_file, strict=True):
            pages = [output.page for output in outputs]
            arrays = [self._at_final_size(output, as_levels=False) for output in outputs]
            pictures = finish_pictures(arrays, pages, self.view)
            its_pages = by_picture([page.header for page in pages])
            pairs = zip(pictures, its_pages, strict=True) if outputs[0].errors else ()
            checked = [with_errors(picture, outputs[some]) for picture, some in pairs]
            results.append(Decoded(pictures, checked, self._settings(encoded).notice))
        return results

    def why_unchecked(self, encoded: Encoded) -> str | None:
        """Why this decoder cannot estimate the error of that file, or None if it can."""
        if encoded.sensing != "fixed":
            return f"the error is estimated for fixed sensing only, and this is {encoded.sensing}"
        if self.initial or self.view.factor > 1:
            return "the error is not estimated with --initial or --scale"
        return None

    def levels(self, encoded: Encoded | File) -> list[np.ndarray]:
        """Each page as float32 grey levels, neither clipped nor rounded."""
        encoded = _as_encoded(encoded)
        (outputs,) = self._decode_pages([encoded], [False], as_levels=True)
        arrays = [self._at_final_size(output, as_levels=True) for output in outputs]
        if (gain := self._settings(encoded).gain) != 1:  # back to the header's range
            arrays = [MID_GREY + (levels - MID_GREY) / gain for levels in arrays]
        return join_channels(arrays, encoded.pages)

    def save(
        self,
        encoded: Encoded | File,
        path: atomic.Target,
        format: str | None = None,
        *,
        quality: int | None = None,
    ) -> None:
        """Decodes all pages into an image file, with their metadata.

        `format`, or else the suffix of `path`, picks the image format. `path` may be a binary file
        object; one with no name gets PNG if that holds everything, and else TIFF. `quality`, from
        1 to 100, is that of a JPEG, WebP or AVIF file.
        """
        encoded = _as_encoded(encoded)
        wanted = format_of(format) if format else _format_from_name(path)
        image_format = encoded.image_format(wanted, self.view)
        check_quality(quality, image_format)
        (pictures,) = self.batch([encoded])
        atomic.save(path, encoded.image_file(pictures, image_format, quality))

    def parts(self, encoded: Encoded) -> tuple[Sensor, Reconstructor]:
        """The sensor that made the file, and the reconstructor that will decode it.

        Raises a `ModelError` if the weights or the matrix are missing, or do not fit.
        """
        first_header = encoded.headers[0]
        sensor, default = identify(first_header, self.model, self.matrix)
        choice = self.method or default
        operators = {
            sensor.operator_of(header, plane)
            for header in encoded.headers
            for plane in range(len(header.rows))
        }
        if self.initial or self._makes_thumbnail(sensor, first_header):
            return sensor, _LINEAR
        reconstructor = load_reconstructor(choice, self._options)
        if not all(map(reconstructor.accepts, operators)):
            raise ModelError(f"{choice} cannot decode this file's sensing operator")
        return sensor, reconstructor

    def _settings(self, encoded: Encoded) -> Settings:
        """How to decode a file. The pictures that were split from one file share its settings."""
        whole = encoded.whole or encoded
        if whole not in self._settings_by_file:
            sensor, reconstructor = self.parts(whole)
            pages = [self._with_stated_noise(page) for page in whole.pages]
            is_decoder_named = bool(self.model or self.method)
            is_noise_stated = self.noise is not None
            self._settings_by_file[whole] = choose_settings(
                pages, sensor, reconstructor, self._options, is_decoder_named, is_noise_stated
            )
        return self._settings_by_file[whole]

    def _makes_thumbnail(self, sensor: Sensor, header: Header) -> bool:
        """Whether a small picture is wanted, and can come straight from the coarse rows."""
        is_small = self.view.factor > 1
        return is_small and not self.method and sensor.operator_of(header, 0).has_low_rows

    def _with_stated_noise(self, page: Page) -> Page:
        """The page with the user's noise, if any, in place of its header's."""
        if self.noise is None:
            return page
        noise_by_plane = (self.noise,) * len(page.header.rows)
        return replace(page, header=replace(page.header, noise=noise_by_plane))

    def _empty_output(self, page: Page, dtype: str, is_checked: bool) -> PageOutput:
        """The arrays that will receive the wanted part of a page."""
        header = page.header
        shape = region_shape(self.view.region(header.height, header.width))
        errors = ErrorOutput(np.empty(shape, np.float32)) if is_checked else None
        return PageOutput(page, np.empty((*shape, len(header.rows)), dtype), errors)

    def _decode_pages(
        self,
        files: Sequence[Encoded],
        checks: Sequence[bool],
        as_levels: bool,
        progress: Progress = _ignore_progress,
    ) -> list[list[PageOutput]]:
        """For each file, each page with its samples or its float32 grey levels."""
        # A small picture is averaged in grey levels, and only then rounded to samples.
        tiles_as_levels = as_levels or self.view.factor > 1
        outputs_by_file = []
        groups = defaultdict(list)  # pages whose tiles may share a batch
        for index, (encoded, is_checked) in enumerate(zip(files, checks, strict=True)):
            if is_checked and (reason := self.why_unchecked(encoded)):
                raise OptionError(reason)
            settings = self._settings(encoded)
            # Unless a batch may mix files, each file is a group, with all that was split from it.
            file = None if settings.reconstructor.mixes_files else (encoded.whole or index)
            outputs = []
            for page in encoded.pages:
                if self._makes_thumbnail(settings.sensor, page.header):
                    outputs.append(PageOutput(page, small_levels(settings.sensor, page, self.view)))
                    continue
                page = settings.applied_to(self._with_stated_noise(page))
                dtype = "float32" if tiles_as_levels else page.header.dtype
                outputs.append(self._empty_output(page, dtype, is_checked))
                groups[settings.sensor, settings.reconstructor, file].append(outputs[-1])
            outputs_by_file.append(outputs)

        for (sensor, reconstructor, _), outputs in groups.items():
            tiled = TiledReconstruction(
                sensor, reconstructor, self.view, self.consistent, tiles_as_levels, progress
            )
            tiled.fill(outputs, self.tile)
        return outputs_by_file

    def _at_final_size(self, output: PageOutput, as_levels: bool) -> np.ndarray:
        """Shrinks a page to the scale that was asked for. A grey page loses its channel axis."""
        array = output.pixels
        header = output.page.header
        if array.shape[:2] != self.view.size(header.height, header.width):
            array = block_means(array, self.view.factor).astype(np.float32)
        if self.view.factor > 1 and not as_levels:
            array = to_samples(array, header).astype(header.dtype, copy=False)
        is_colour = len(header.rows) == 3
        return array if is_colour else array[..., 0]


def decode(encoded: Encoded | File, model: ModelChoice | None = None, **options: Any) -> np.ndarray:
    """Short for `Decoder(model, **options).decode(encoded)`."""
    return Decoder(model, **options).decode(encoded)
