"""The work of `ccs decode`: loading files, decoding them in batches, and writing the images."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import ccs_cli
from ccs_cli.cli.console import FAILURES, plain_errors
from ccs_cli.cli.guard import Inputs, check_free
from ccs_cli.cli.jobs import Job, check_source, deliver, is_finished, page_jobs
from ccs_cli.cli.tally import Result, Tally

if TYPE_CHECKING:
    from ccs_cli.codec.decode import Decoded

# A GPU decodes small files faster together. A batch is closed at either of these limits, which we
# picked to bound its memory and the wait for its first image.
_BATCH_PIXELS = 8_000_000
_BATCH_FILES = 256
# Threads that compress and write finished images while the next batch is decoded.
_WRITER_THREADS = 2


class _Output(NamedTuple):
    """An image file to be written, and the measurements that it is made from."""

    job: Job
    encoded: "ccs_cli.Encoded"
    image_format: str
    has_next_frame: bool = False  # whether another frame of the same imported file follows


def with_format(job: Job, image_format: str) -> Job:
    """The job with that image format's suffix, unless the user named its output."""
    from ccs_cli.images.write import FORMATS

    if job.named or not job.target:
        return job
    suffix = FORMATS[image_format].suffixes[0]
    return job._replace(target=job.target.with_suffix(suffix))


@dataclass
class DecodeQueue:
    """Decodes many files, and reports each to the tally. One that fails does not stop the rest."""

    decoder: "ccs_cli.Decoder"
    tally: Tally
    image_format: str | None  # None for PNG where that holds everything, and else TIFF
    quality: int | None  # of a lossy image format
    check: bool  # whether to estimate the error of files that were not imported, too
    error_map: Job | None  # where the map of the estimated error goes
    page: int | None
    max_pixels: int
    force: bool
    skip_existing: bool
    splits_pages: bool  # whether each page gets a file of its own
    inputs: Inputs  # the files that must not be overwritten
    _batch: list[_Output] = field(default_factory=list)
    _writing: list[Future[Result]] = field(default_factory=list)

    def run(self, jobs: Sequence[Job]) -> None:
        """Returns when every image is written."""
        with ThreadPoolExecutor(_WRITER_THREADS) as writer:
            for output in self._outputs(jobs):
                if self._add_to_batch(output):
                    self._decode(self._batch, writer)
                    self._batch = []
            self._decode(self._batch, writer)
            self._wait_for_writes()

    @contextmanager
    def _reporting_failure(self, job: Job) -> Iterator[None]:
        """Reports an error as the failure of that job, and carries on after the block."""
        try:
            yield
        except FAILURES as error:
            self.tally.add(Result.failure(job, error))

    def _skips(self, job: Job) -> bool:
        """For --skip-existing: whether the job's image is finished. If so, that is reported."""
        if not self.skip_existing:
            return False
        read = partial(ccs_cli.read_image, max_pixels=self.max_pixels)
        for image_format in [self.image_format] if self.image_format else ["png", "tiff"]:
            candidate = with_format(job, image_format)
            if is_finished(candidate.target, read, self.force):
                self.tally.add(Result(candidate, "skipped"))
                return True
        return False

    def _outputs(self, jobs: Sequence[Job]) -> Iterator[_Output]:
        """Loads one input at a time, and yields the image files to be made from it."""
        for job in jobs:
            with self._reporting_failure(job):
                if not self._skips(job):
                    yield from self._load(job)

    def _output(self, job: Job, encoded: "ccs_cli.Encoded") -> _Output:
        """Chooses the image format, and with it the suffix of the job's target."""
        image_format = encoded.image_format(self.image_format, self.decoder.view)
        return _Output(with_format(job, image_format), encoded, image_format)

    def _load(self, job: Job) -> list[_Output]:
        """The outputs of one input: a single file, or a file for each page."""
        from ccs_cli.codec.checked import check_map_format

        check_source(job)
        encoded = ccs_cli.load(job.source, page=self.page, max_pixels=self.max_pixels)
        page_count = len(encoded.pictures)
        if self.error_map:
            check_map_format(self._map_format, page_count)
        if page_count == 1 or not self.splits_pages:
            return [self._output(job, encoded)]
        self.decoder.parts(encoded)  # a missing model is one failure, and not one for each page
        outputs = list(map(self._output, page_jobs(job, page_count), encoded.split()))
        self.inputs.protect(output.job.target for output in outputs)
        if not self.skip_existing:
            for output in outputs:
                check_free(output.job.target, self.force)
        self.tally.total += page_count - 1
        is_imported = encoded.headers[0].readings is not None
        return [*(each._replace(has_next_frame=is_imported) for each in outputs[:-1]), outputs[-1]]

    @property
    def _map_format(self) -> str:
        from ccs_cli.images.write import format_of

        assert self.error_map and self.error_map.target
        return format_of(self.error_map.target)

    def _checks(self, encoded: "ccs_cli.Encoded") -> bool:
        """Whether to estimate the error: if asked to, and for an imported scene where possible."""
        is_imported = encoded.headers[0].readings is not None
        return self.check or (is_imported and not self.decoder.why_unchecked(encoded))

    def _add_to_batch(self, output: _Output) -> bool:
        """Adds the output, unless it is skipped or fails. Returns whether the batch is now full."""
        from ccs_cli.container.header import pixel_count

        with self._reporting_failure(output.job):
            if self.splits_pages and self._skips(output.job):
                return False
            check_free(output.job.target, self.force)
            _, reconstructor = self.decoder.parts(output.encoded)
            self._batch.append(output)
            pixels = sum(pixel_count(each.encoded.headers) for each in self._batch)
            has_room = pixels < _BATCH_PIXELS and len(self._batch) < _BATCH_FILES
            return not (has_room and (reconstructor.mixes_files or output.has_next_frame))
        return False

    def _decode(self, batch: list[_Output], writer: ThreadPoolExecutor) -> None:
        """Decodes the outputs together, and hands their pictures to the writer's threads."""

        def show_progress(share_of_batch: float) -> None:
            files_done = self.tally.seen + len(self._writing) + share_of_batch * len(batch)
            self.tally.progress(batch[0].job.label, files_done / self.tally.total)

        files = [output.encoded for output in batch]
        try:
            with plain_errors():
                decoded = self.decoder.run(files, list(map(self._checks, files)), show_progress)
        except FAILURES as error:
            sources = dict.fromkeys(output.job.source for output in batch)
            if len(sources) > 1:  # perhaps only one input is at fault, so each is tried alone
                for source in sources:
                    self._decode([each for each in batch if each.job.source == source], writer)
                return
            for output in batch:
                self.tally.add(Result.failure(output.job, error))
            return
        self._wait_for_writes()  # so that no more than two batches are in memory
        for output, result in zip(batch, decoded, strict=True):
            self._writing.append(writer.submit(self._write, output, result))

    def _write(self, output: _Output, decoded: "Decoded") -> Result:
        """Writes one image file and any error map, and says what the image holds."""
        from ccs_cli.codec.checked import error_map_file, summarise
        from ccs_cli.images.write import metadata_notice

        job, encoded, image_format, has_next_frame = output
        pictures, checked, choice_notice = decoded
        try:
            data = encoded.image_file(pictures, image_format, self.quality)
            deliver(job, data, self.force)
            if self.error_map:
                deliver(self.error_map, error_map_file(checked, self._map_format), self.force)
        except FAILURES as error:
            return Result.failure(job, error)
        height, width = pictures[0].pixels.shape[:2]
        facts = {
            "width": width,
            "height": height,
            "pages": len(pictures),
            "format": image_format,
            "bytes": len(data),
        }
        pages = f", {len(pictures)} pages" if len(pictures) > 1 else ""
        summary = f"{width}×{height} {image_format.upper()}{pages}"
        if checked:
            estimate, estimate_facts = summarise(checked)
            summary += f"; {estimate}"
            facts |= estimate_facts
        notices = {metadata_notice(picture, image_format) for picture in pictures}
        if not has_next_frame:  # all frames share one choice, so it is told once
            notices.add(choice_notice)
        return Result(job, "done", summary, facts, sorted(notices - {""}))

    def _wait_for_writes(self) -> None:
        """Reports the images that are being written, in order, as each is finished."""
        while self._writing:
            self.tally.add(self._writing.pop(0).result())
