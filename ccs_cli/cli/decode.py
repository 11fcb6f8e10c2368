"""The command that makes images from .ccs files: decode."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ccs_cli
from ccs_cli.cli import options
from ccs_cli.cli.console import progress_bar
from ccs_cli.cli.decode_queue import DecodeQueue, with_format
from ccs_cli.cli.guard import check_free
from ccs_cli.cli.jobs import Job, check_targets, inputs_of, list_encoded, plan
from ccs_cli.cli.tally import Tally
from ccs_cli.codec.table import GENERAL_METHOD, METHODS
from ccs_cli.cores import keep_few_kernels, keep_freed_memory
from ccs_cli.errors import OptionError
from ccs_cli.limits import MAX_PIXELS

_FORMAT_HELP = "png, tiff, jpeg, webp, avif, bmp or pnm.  [default: png, else tiff]"


def _format_for_name(target: Path, wanted: str | None) -> str:
    """The image format of an output that the user named. Its suffix and --format must agree."""
    from ccs_cli.images.write import FORMATS, format_of

    if wanted is None:
        return format_of(target)
    for name, known in FORMATS.items():
        if name != wanted and target.suffix.lower() in known.suffixes:
            raise OptionError(f"--format {wanted} contradicts the name {target}")
    return wanted


def _share_of_this_process(jobs: list[Job]) -> tuple[list[Job], int]:
    """The jobs of this process and the index of its GPU. Under torchrun, processes take turns."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return jobs, 0
    rank = int(os.environ["RANK"])
    processes = int(os.environ["WORLD_SIZE"])
    return jobs[rank::processes], int(os.environ["LOCAL_RANK"])


def decode(
    inputs: Annotated[
        list[str] | None, Argument(help=".ccs files, folders with -r, or - for stdin.")
    ] = None,
    output: options.OutputName = None,
    image_format: Annotated[str | None, Option("--format", help=_FORMAT_HELP)] = None,
    quality: Annotated[
        int | None, Option(help="Of a JPEG, WebP or AVIF, 1 to 100.  [default: 85; AVIF 75]")
    ] = None,
    scale: Annotated[
        str | None, Option(help="1/2, 1/4, 1/8 or 1/16: a small picture, quickly.")
    ] = None,
    crop: Annotated[
        str | None, Option(metavar="X,Y,W,H", help="Decode only this part, in pixels.")
    ] = None,
    initial: Annotated[
        bool, Option("--initial", help="Stop at the linear image; needs no torch.")
    ] = False,
    fast: Annotated[
        bool, Option("--fast", help="Take the early exit: faster, and a little worse.")
    ] = False,
    best: Annotated[
        bool, Option("--best", help="Learn from the picture: better, and tens of times slower.")
    ] = False,
    check: Annotated[
        bool, Option("--check", help="Estimate the error, as is done for imported scenes.")
    ] = False,
    error_map: Annotated[
        Path | None, Option(help="Write each pixel's expected error: a float TIFF, or a PNG.")
    ] = None,
    noise: Annotated[
        float | None, Option(help="The measurements' noise sigma, in place of the header's.")
    ] = None,
    model: Annotated[
        str | None, Option(help="A weights file.  [default: the bundled one that fits]")
    ] = None,
    matrix: Annotated[
        str | None, Option(help="The block matrix that sensed the files, unless it is seeded.")
    ] = None,
    method: Annotated[
        str | None, Option(help=f"{', '.join(METHODS)}.  [default for a matrix: {GENERAL_METHOD}]")
    ] = None,
    passes: Annotated[
        int | None, Option(help="Of the general decoder; --fast is one.  [default: 3]")
    ] = None,
    order: Annotated[
        str, Option(hidden=True, help="Accepted as elsewhere, but the file tells.")
    ] = "C",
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
    from ccs_cli.images.write import FORMATS, check_quality, format_of

    wanted = None if image_format is None else format_of(image_format)
    suffix = ".decoded" + FORMATS[wanted or "png"].suffixes[0]
    also_read = [model, matrix]
    jobs = plan(inputs, output, suffix, list_encoded if recursive else None, as_json, also_read)
    if wanted is None:  # what PNG cannot hold goes to TIFF, so those names must be safe too
        check_targets([with_format(job, "tiff") for job in jobs], also_read)
    first = jobs[0]
    if first.named and first.target and first.target.suffix:
        wanted = _format_for_name(first.target, wanted)
    check_quality(quality, wanted or "png")
    # In a folder, a format that holds only one page gets a file for each.
    writes_to_folder = output is not None and first.target is not None and not first.named
    splits_pages = writes_to_folder and wanted is not None and not FORMATS[wanted].pages
    map_job = None
    if error_map:
        map_job = Job(first.source, error_map, named=True)
        if len(jobs) > 1 or splits_pages:
            raise OptionError("--error-map goes with one input and one output file")
        format_of(error_map)
        for image in (first, with_format(first, "tiff")):
            check_targets([image, map_job], also_read)
        check_free(error_map, force)
    protected = inputs_of(jobs, also_read)  # of all processes
    jobs, device_index = _share_of_this_process(jobs)

    if not initial:
        keep_few_kernels()
    if not (initial or best):  # --best frees arrays of many sizes, which would not be reused
        keep_freed_memory()
    decoder = ccs_cli.Decoder(
        model,
        device=device,
        initial=initial,
        fast=fast,
        best=best,
        noise=noise,
        device_index=device_index,
        matrix=matrix,
        method=method,
        passes=passes,
        crop=crop,
        scale=scale,
    )
    with progress_bar(not quiet) as progress:
        tally = Tally(len(jobs), quiet, as_json, progress)
        queue = DecodeQueue(
            decoder,
            tally,
            image_format=wanted,
            quality=quality,
            check=check or error_map is not None,
            error_map=map_job,
            page=page,
            max_pixels=max_pixels,
            force=force,
            skip_existing=skip_existing,
            splits_pages=splits_pages,
            inputs=protected,
        )
        queue.run(jobs)
    tally.finish()
