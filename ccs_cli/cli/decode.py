"""The command that makes images from .ccs files: decode."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, NamedTuple

from typer import Argument, Option

import ccs_cli
from ccs_cli.cli import options
from ccs_cli.cli.console import FAILURES, plain_errors, progress_bar
from ccs_cli.cli.guard import Inputs, check_free
from ccs_cli.cli.jobs import (
    Job,
    check_source,
    check_targets,
    deliver,
    inputs_of,
    is_finished,
    list_encoded,
    page_jobs,
    plan,
)
from ccs_cli.cli.tally import Result, Tally
from ccs_cli.codec.table import GENERAL_METHOD, METHODS
from ccs_cli.cores import keep_few_kernels, keep_freed_memory
from ccs_cli.errors import OptionError
from ccs_cli.limits import MAX_PIXELS

_GATHER_PIXELS = 8_000_000
_GATHER_FILES = 256


class _Loaded(NamedTuple):
    job: Job
    encoded: "ccs_cli.Encoded"
    image_format: str


def _with_format(job: Job, name: str) -> Job:
    """The job with that image format's suffix, unless the user named its output."""
    from ccs_cli.images.write import FORMATS

    if job.named or not job.target:
        return job
    return job._replace(target=job.target.with_suffix(FORMATS[name].suffixes[0]))


@dataclass
class _DecodeQueue:
    """Small files are gathered for the GPU, and images are written while the next decode."""

    decoder: "ccs_cli.Decoder"
    tally: Tally
    image_format: str | None
    page: int | None
    max_pixels: int
    force: bool
    skip_existing: bool
    splits_pages: bool  # whether each page gets a file of its own
    inputs: Inputs
    _gathered: list[_Loaded] = field(default_factory=list)
    _writing: list[Future[Result]] = field(default_factory=list)

    def _is_done(self, job: Job) -> bool:
        if not self.skip_existing:
            return False
        for name in [self.image_format] if self.image_format else ["png", "tiff"]:
            finished = _with_format(job, name)
            if is_finished(finished.target, partial(ccs_cli.read_image, max_pixels=self.max_pixels), self.force):
                self.tally.add(Result(finished, "skipped"))
                return True
        return False

    def _load(self, job: Job) -> list[_Loaded]:
        """What each output of an input holds."""
        check_source(job)
        encoded = ccs_cli.load(job.source, page=self.page, max_pixels=self.max_pixels)
        if not (self.splits_pages and len(encoded.pictures) > 1):
            name = encoded.image_format(self.image_format, self.decoder.view)
            return [_Loaded(_with_format(job, name), encoded, name)]
        self.decoder.parts(encoded)  # a missing model is one failure, and not one for each page
        pages = zip(page_jobs(job, len(encoded.pictures)), encoded.split(), strict=True)
        loaded = [_Loaded(job, page, page.image_format(self.image_format, self.decoder.view)) for job, page in pages]
        self.inputs.protect(each.job.target for each in loaded)
        if not self.skip_existing:
            for each in loaded:
                check_free(each.job.target, self.force)
        self.tally.total += len(loaded) - 1
        return loaded

    def _gather(self, loaded: _Loaded) -> bool:
        """Says whether to wait for more before decoding."""
        from ccs_cli.container.header import pixel_count

        check_free(loaded.job.target, self.force)
        mixes_files = self.decoder.parts(loaded.encoded)[1].mixes_files
        self._gathered.append(loaded)
        pixels = sum(pixel_count(each.encoded.headers) for each in self._gathered)
        return mixes_files and pixels < _GATHER_PIXELS and len(self._gathered) < _GATHER_FILES

    def _write(self, loaded: _Loaded, pictures: "list[ccs_cli.Picture]") -> Result:
        from ccs_cli.images.write import metadata_notice

        job, encoded, name = loaded
        try:
            data = encoded.image_file(pictures, name)
            deliver(job, data, self.force)
        except FAILURES as error:
            return Result.failure(job, error)
        height, width = pictures[0].pixels.shape[:2]
        facts = {"width": width, "height": height, "pages": len(pictures), "format": name, "bytes": len(data)}
        pages = f", {len(pictures)} pages" if len(pictures) > 1 else ""
        notices = {metadata_notice(picture, name) for picture in pictures} - {""}
        return Result(job, "done", f"{width}×{height} {name.upper()}{pages}", facts, sorted(notices))

    def _finish_writing(self) -> None:
        while self._writing:
            self.tally.add(self._writing.pop(0).result())

    def _decode(self, writer: ThreadPoolExecutor) -> None:
        batch, self._gathered = self._gathered, []
        tally = self.tally

        def progress(done: float) -> None:
            tally.progress(batch[0].job.label, (tally.seen + len(self._writing) + done * len(batch)) / tally.total)

        try:
            with plain_errors():
                decoded = self.decoder.batch([each.encoded for each in batch], progress)
        except FAILURES as error:
            for each in batch:
                tally.add(Result.failure(each.job, error))
            return
        self._finish_writing()
        for loaded, pictures in zip(batch, decoded, strict=True):
            self._writing.append(writer.submit(self._write, loaded, pictures))

    @contextmanager
    def _reporting(self, job: Job) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            self.tally.add(Result.failure(job, error))

    def _outputs(self, jobs: Sequence[Job]) -> Iterator[_Loaded]:
        for job in jobs:
            with self._reporting(job):
                yield from [] if self._is_done(job) else self._load(job)

    def run(self, jobs: Sequence[Job]) -> None:
        with ThreadPoolExecutor(2) as writer:
            for loaded in self._outputs(jobs):
                waits = True
                with self._reporting(loaded.job):
                    waits = (self.splits_pages and self._is_done(loaded.job)) or self._gather(loaded)
                if not waits:
                    self._decode(writer)
            self._decode(writer)
            self._finish_writing()


def decode(
    inputs: Annotated[list[str] | None, Argument(help=".ccs files, folders with -r, or - for stdin.")] = None,
    output: options.OutputName = None,
    image_format: Annotated[
        str | None, Option("--format", help="png, tiff, jpeg, webp, avif, bmp or pnm.  [default: png, else tiff]")
    ] = None,
    scale: Annotated[str | None, Option(help="1/2, 1/4, 1/8 or 1/16: a small picture, quickly.")] = None,
    crop: Annotated[str | None, Option(metavar="X,Y,W,H", help="Decode only this part, in pixels.")] = None,
    initial: Annotated[bool, Option("--initial", help="Stop at the linear image; needs no torch.")] = False,
    fast: Annotated[bool, Option("--fast", help="Take the early exit: faster, and a little worse.")] = False,
    noise: Annotated[float | None, Option(help="The measurements' noise sigma, in place of the header's.")] = None,
    model: Annotated[str | None, Option(help="A weights file.  [default: the bundled one that fits]")] = None,
    matrix: Annotated[str | None, Option(help="The block matrix that sensed the files, unless it is seeded.")] = None,
    method: Annotated[
        str | None, Option(help=f"{', '.join(METHODS)}.  [default for a matrix: {GENERAL_METHOD}]")
    ] = None,
    passes: Annotated[int | None, Option(help="Of the general decoder; --fast is one.  [default: 3]")] = None,
    order: Annotated[str, Option(hidden=True, help="Accepted as elsewhere, but the file tells.")] = "C",
    device: options.Device = "auto",
    page: options.PageNumber = None,
    recursive: options.Recursive = False,
    skip_existing: options.SkipExisting = False,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    as_json: options.JsonLines = False,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Reconstruct images from .ccs files."""
    from ccs_cli.images.write import FORMATS, format_of

    wanted = None if image_format is None else format_of(image_format)
    suffix = ".decoded" + FORMATS[wanted or "png"].suffixes[0]
    jobs = plan(inputs, output, suffix, list_encoded if recursive else None, as_json, [model, matrix])
    if wanted is None:  # what PNG cannot hold goes to TIFF
        check_targets([_with_format(job, "tiff") for job in jobs], [model, matrix])
    if jobs[0].named and jobs[0].target and jobs[0].target.suffix:
        by_suffix = [name for name, known in FORMATS.items() if jobs[0].target.suffix.lower() in known.suffixes]
        if wanted and by_suffix not in ([], [wanted]):
            raise OptionError(f"--format {wanted} contradicts the name {output}")
        wanted = wanted or format_of(jobs[0].target)
    has_folder = output is not None and jobs[0].target is not None and not jobs[0].named
    splits_pages = has_folder and wanted is not None and not FORMATS[wanted].pages
    read = inputs_of(jobs, [model, matrix])
    if not initial:
        keep_freed_memory()
        keep_few_kernels()
    local_rank = 0
    if "TORCHELASTIC_RUN_ID" in os.environ:  # under torchrun, each rank takes its share
        jobs = jobs[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])]
        local_rank = int(os.environ["LOCAL_RANK"])
    decoder = ccs_cli.Decoder(
        model,
        device=device,
        initial=initial,
        fast=fast,
        noise=noise,
        device_index=local_rank,
        matrix=matrix,
        method=method,
        passes=passes,
        crop=crop,
        scale=scale,
    )
    with progress_bar(not quiet) as progress:
        tally = Tally(len(jobs), quiet, as_json, progress)
        _DecodeQueue(decoder, tally, wanted, page, max_pixels, force, skip_existing, splits_pages, read).run(jobs)
    tally.finish()
