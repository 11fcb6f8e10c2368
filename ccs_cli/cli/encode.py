"""The commands that make .ccs files: encode and trim."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

import ccs_cli
from ccs_cli.cli import options
from ccs_cli.cli.console import FAILURES, plain_errors, progress_bar
from ccs_cli.cli.guard import check_free
from ccs_cli.cli.jobs import Job, check_source, deliver, is_finished, list_encoded, plan
from ccs_cli.cli.tally import Result, Tally, summarise
from ccs_cli.codec.table import DEFAULT_MODEL
from ccs_cli.cores import map_in_processes
from ccs_cli.errors import OptionError
from ccs_cli.limits import MAX_PIXELS


def _run(
    work: Callable[[Job], Result], jobs: Sequence[Job], quiet: bool, as_json: bool, workers: int = 1
) -> None:
    """Does the work of each job, in several processes if asked, and reports the results."""
    many = len(jobs) > 1
    results = map_in_processes(work, jobs, workers) if many and workers != 1 else map(work, jobs)
    with progress_bar(many and not quiet) as progress:
        tally = Tally(len(jobs), quiet, as_json, progress)
        for result in results:
            tally.add(result)
    tally.finish()


def _encode_one(
    settings: dict[str, Any], page: int | None, force: bool, skip_existing: bool, job: Job
) -> Result:
    """Encodes one input and writes its file. `settings` are the options of `ccs_cli.encode`."""
    from ccs_cli.images.formats.streams import open_seekable
    from ccs_cli.images.read import read_pictures

    max_pixels = settings["max_pixels"]
    verify = partial(ccs_cli.load, max_pixels=max_pixels)
    try:
        if skip_existing and is_finished(job.target, verify, force):
            return Result(job, "skipped")
        check_source(job)
        check_free(job.target, force)
        with open_seekable(job.source, max_pixels) as stream:
            source_size = stream.seek(0, os.SEEK_END)
            pictures = read_pictures(stream, max_pixels, page, settings["keep_metadata"])
        with plain_errors():
            encoded = ccs_cli.encode(pictures, **settings)
        data = encoded.to_bytes()
        deliver(job, data, force)
    except OptionError:  # a rate that the model lacks is bad usage, whatever the file
        raise
    except FAILURES as error:
        return Result.failure(job, error)
    notices = list(dict.fromkeys(picture.notice for picture in pictures if picture.notice))
    if aside := sum(each.aside.samples for each in encoded.pages if each.aside is not None):
        notices.append(
            f"outliers and no-data are stored beside the measurements: {aside:,} of the samples"
        )
    if len(data) > source_size:
        notices.append(f"the .ccs file is larger than its source, which has {source_size:,} bytes")
    return Result(job, "done", *summarise(encoded.headers, len(data)), notices)


def encode(
    inputs: Annotated[
        list[str] | None, Argument(help="Images, folders with -r, or - for stdin.")
    ] = None,
    output: options.OutputName = None,
    ratio: Annotated[
        str | None, Option(help="Take this share of measurements: 0.0625, 1/16 or 6.25%.")
    ] = None,
    quality: Annotated[
        int | None, Option(help="1 to 100, as for JPEG.  [default: 75, with no other rate]")
    ] = None,
    tune: Annotated[
        str | None, Option(help="eye or psnr.  [default: eye for 8-bit samples, else psnr]")
    ] = None,
    step: options.Step = None,
    plain: Annotated[bool, Option("--plain", help="Store unrounded float32 arrays.")] = False,
    bpp: options.Bpp = None,
    size: options.Size = None,
    gray: options.Gray = False,
    keep_metadata: Annotated[
        bool, Option("--keep-metadata", help="Store EXIF and XMP, with any location.")
    ] = False,
    model: Annotated[str, Option(help=f"{options.MODELS}, or a weights file.")] = DEFAULT_MODEL,
    matrix: options.MatrixName = None,
    block: options.Block = None,
    seed: options.Seed = 0,
    order: options.Order = "C",
    ordering: options.Ordering = None,
    pairs: options.Pairs = False,
    phases: options.Phases = None,
    page: options.PageNumber = None,
    recursive: options.Recursive = False,
    skip_existing: options.SkipExisting = False,
    workers: Annotated[
        int, Option("--jobs", "-j", min=0, help="Files to encode at once; 0 is one per core.")
    ] = 1,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    as_json: options.JsonLines = False,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Sense images into .ccs files."""
    from ccs_cli.codec.models import find_weights, sensor_for
    from ccs_cli.images.folders import list_images
    from ccs_cli.sensing.rate import make_rate

    budget = options.parse_size(size)
    wanted = make_rate(ratio, step, plain, bpp, budget, quality, tune=tune).ratio
    settings: dict[str, Any] = {
        "ratio": wanted,
        "step": step,
        "plain": plain,
        "bpp": bpp,
        "size": budget,
        "quality": quality,
        "tune": tune,
        "gray": gray,
        "keep_metadata": keep_metadata,
        "max_pixels": max_pixels,
    }
    if matrix is not None and model != DEFAULT_MODEL:
        raise OptionError("--model and --matrix cannot be used together")
    chosen = options.choose_matrix(matrix, ratio, block, seed, order, ordering, pairs, phases)
    settings |= {"matrix": chosen} if chosen else {"model": find_weights(model, wanted)}
    if wanted and not chosen:
        # A ratio that the model lacks is bad usage, so it is refused before any input is read.
        sensor_for(settings["model"]).operator_at(wanted)
    finder = list_images if recursive else None
    jobs = plan(inputs, output, ".ccs", finder, as_json, also_read=[model, matrix])
    _run(partial(_encode_one, settings, page, force, skip_existing), jobs, quiet, as_json, workers)


def trim(
    inputs: options.EncodedInputs = None,
    ratio: Annotated[
        str | None, Option(help="The lower ratio, as 1/64, 0.015625 or 1.5625%.")
    ] = None,
    bpp: options.Bpp = None,
    size: options.Size = None,
    output: options.OutputName = None,
    recursive: options.Recursive = False,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    as_json: options.JsonLines = False,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Lower the ratio or the size of .ccs files without their source images."""
    from ccs_cli.sensing.rate import make_rate

    if [ratio, bpp, size].count(None) != 2:
        raise OptionError("trim takes one of --ratio, --bpp and --size")
    budget = options.parse_size(size)
    rate = make_rate(ratio, bpp=bpp, size=budget)
    jobs = plan(inputs, output, ".trimmed.ccs", list_encoded if recursive else None, as_json)

    def trim_one(job: Job) -> Result:
        try:
            check_source(job)
            check_free(job.target, force)
            encoded = ccs_cli.load(job.source, max_pixels=max_pixels)
            trimmed = encoded.trim(rate.ratio, bpp=bpp, size=budget)
            data = trimmed.to_bytes()
            deliver(job, data, force)
        except FAILURES as error:
            return Result.failure(job, error)
        return Result(job, "done", *summarise(trimmed.headers, len(data)))

    _run(trim_one, jobs, quiet, as_json)
