"""The commands that exchange arrays with other programs: import and export."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

import ccs_cli
from ccs_cli.cli import options
from ccs_cli.cli.console import FAILURES, describe, say
from ccs_cli.cli.guard import STREAM, check_free
from ccs_cli.cli.jobs import deliver, plan
from ccs_cli.cli.tally import Result, Tally, summarise
from ccs_cli.errors import CcsError, OptionError
from ccs_cli.limits import MAX_PIXELS, check_sizes, spell

if TYPE_CHECKING:
    from ccs_cli.lab.exporting import Listing

_COUNT_FROM_HELP = "Whether --positions count from 0 or from 1.  [default: as they suggest]"
_SAMPLES_HELP = "The readings are a trace with so many samples for each pattern."
_RGB_HELP = "The three columns of readings are from red, green and blue detectors."
_NOISE_HELP = "The readings' sigma, a file with one for each, or poisson.  [default: estimated]"
_RANGE_HELP = "The scene's black and white, as 0,255.  [default: estimated]"
_SHAPE_HELP = "Height by width, as 99x132.  [default: one pattern]"
_STEADY_HELP = "Remove drift, hum, a dark level and bad or lost readings where they show."
_CHECK_HELP = "Let the readings decide what is not stated, and refuse those that do not fit."
_FORMAT_HELP = "png is a folder of patterns.  [default: by the suffix of -o, else npz]"
_FILE_HELP = "A .ccs file, or - for stdin. Leave it out for patterns."
_IMPORTED_MODEL_HELP = f"The patterns were those of {options.MODELS}, or of weights."
_EXPORTED_MODEL_HELP = f"Write the patterns of {options.MODELS}, or of a weights file."
_EXPORTED_SHAPE_HELP = "Of the scene, for patterns that cover it, as 64x64."
_POSITIONS_HELP = "A file with the line and column of each block."
_PROJECTOR_HELP = "Enlarge and centre the images for this height by width, as 768x1024."
_Format = Literal["npz", "mat", "png"]


def _parse_shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9}) *[xX×,] *(\d{1,9})", text.strip())
    if not match:
        raise OptionError(f"'{text}' is not a shape; write the height, then the width, as 99x132")
    return int(match[1]), int(match[2])


def _parse_range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise OptionError(f"'{text}' is not a range; write black, then white, as 0,255") from None
    return low, high


def _parse_noise(text: str | None) -> float | str | None:
    """A number, or else `poisson` or a file."""
    try:
        return None if text is None else float(text)
    except ValueError:
        if text != "poisson" and not re.search(r"\.[a-zA-Z]", str(text)):
            choices = "a sigma, a file with one per reading, or poisson"
            raise OptionError(f"'{text}' is no noise; give {choices}") from None
        return text


def import_(
    measurements: Annotated[str, Argument(help="The readings, in .npy, .npz, .mat or text.")],
    matrix: options.MatrixName = None,
    model: Annotated[str | None, Option(help=_IMPORTED_MODEL_HELP)] = None,
    shape: Annotated[str | None, Option(help=_SHAPE_HELP)] = None,
    output: options.OutputName = None,
    noise: Annotated[str | None, Option(help=_NOISE_HELP)] = None,
    value_range: Annotated[str | None, Option("--range", help=_RANGE_HELP)] = None,
    positions: Annotated[str | None, Option(help=_POSITIONS_HELP)] = None,
    count_from: Annotated[int | None, Option(min=0, max=1, help=_COUNT_FROM_HELP)] = None,
    samples: Annotated[int | None, Option(min=1, help=_SAMPLES_HELP)] = None,
    rgb: Annotated[bool, Option("--rgb", help=_RGB_HELP)] = False,
    pairs: options.Pairs = False,
    ordering: options.Ordering = None,
    phases: options.Phases = None,
    order: options.Order = "C",
    ratio: options.MatrixRatio = None,
    block: options.Block = None,
    seed: options.Seed = 0,
    steady: Annotated[bool, Option(help=_STEADY_HELP)] = True,
    check: Annotated[bool, Option(help=_CHECK_HELP)] = True,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Make a .ccs file from measurements that were taken elsewhere."""
    from ccs_cli.exchange.arrays import split_name

    size = None if shape is None else _parse_shape(shape)
    black_and_white = None if value_range is None else _parse_range(value_range)
    sigma = _parse_noise(noise)
    also_read = [matrix, model, noise, positions]
    (job,) = plan([split_name(measurements)[0]], output, ".ccs", also_read=also_read)
    check_free(job.target, force)
    notices: list[str] = []
    chosen = options.choose_matrix(matrix, ratio, block, seed, order, ordering, False, phases, size)
    encoded = ccs_cli.import_measurements(
        measurements,
        chosen,
        size,
        model=model,
        ratio=ratio,
        noise=sigma,
        value_range=black_and_white,
        positions=positions,
        count_from=count_from,
        pairs=pairs,
        ordering=ordering,
        phases=phases,
        samples=samples,
        rgb=rgb,
        steady=steady,
        check=check,
        notify=notices.append,
        max_pixels=max_pixels,
    )
    data = encoded.to_bytes()
    deliver(job, data, force)
    summary, _ = summarise(encoded.headers, len(data))
    readings, count = encoded.headers[0].readings, len(encoded.headers)
    assert readings
    frames = f"{count} pages, the first with " if count > 1 else ""
    text = f"{summary}; {frames}{readings.describe()}"
    Tally(1, quiet).add(Result(job, "done", text, notices=notices))


def _write_images(folder: str | None, listing: "Listing", quiet: bool) -> None:
    """Writes each pattern as a PNG in a new folder."""
    from ccs_cli.exchange.folders import write_folder

    if folder is None or folder == STREAM:
        raise OptionError("--format png writes a folder; name it with -o")
    count, *sides = listing.shape
    write_folder(Path(folder), listing.patterns, count)
    if not quiet:
        say(f"{folder}: {count} patterns of {spell(sides)}")


def export(
    file: Annotated[str | None, Argument(help=_FILE_HELP)] = None,
    output: options.OutputName = None,
    model: Annotated[str | None, Option(help=_EXPORTED_MODEL_HELP)] = None,
    matrix: options.MatrixName = None,
    ratio: options.MatrixRatio = None,
    block: options.Block = None,
    seed: options.Seed = 0,
    order: options.Order = "C",
    shape: Annotated[str | None, Option(help=_EXPORTED_SHAPE_HELP)] = None,
    pairs: options.Pairs = False,
    ordering: options.Ordering = None,
    phases: options.Phases = None,
    array_format: Annotated[_Format | None, Option("--format", help=_FORMAT_HELP)] = None,
    projector: Annotated[str | None, Option(help=_PROJECTOR_HELP)] = None,
    page: options.PageNumber = None,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Write a .ccs file's measurements, or a model's or a matrix's patterns, for other programs."""
    from ccs_cli.exchange.arrays import split_name, suffix_of, write_arrays
    from ccs_cli.lab.exporting import list_patterns

    source, as_images = file or model or matrix, array_format == "png"
    for_patterns = model, ratio, block, seed, shape, pairs, ordering, phases, as_images
    if source is None or (file and any(for_patterns)):
        raise OptionError("give a .ccs file for its measurements, or else --model or --matrix")
    if projector and not as_images:
        raise OptionError("--projector goes with --format png")
    size = None if shape is None else _parse_shape(shape)

    def patterns() -> "Listing":
        sensing = matrix, ratio, block, seed, order, ordering, False, phases, size
        return list_patterns(model, ratio, options.choose_matrix(*sensing), size, pairs, as_images)

    if as_images:
        listing = patterns().on_device(_parse_shape(projector)) if projector else patterns()
        check_sizes([(listing.shape[1], listing.shape[2])], max_pixels)
        _write_images(output, listing, quiet)
        return
    suffix = f".{array_format or 'npz'}"
    (job,) = plan([split_name(source)[0]], output, suffix, also_read=[model, matrix])
    if job.named and job.target and (job.target.suffix or not array_format):
        suffix = suffix_of(job.target)
        if array_format and suffix != f".{array_format}":
            raise OptionError(f"--format {array_format} contradicts the name {output}")
    check_free(job.target, force)
    if file:
        try:
            encoded = ccs_cli.load(file, page=page, max_pixels=max_pixels)
        except FAILURES as error:
            raise CcsError(describe(error, job.label)) from error
        arrays = ccs_cli.export_measurements(encoded, matrix)
    else:
        listing = patterns()
        arrays = listing.arrays(listing.dtype)
    sizes = (f"{name} {spell(array.shape)}" for name, array in arrays.items() if array.ndim > 1)
    deliver(job, write_arrays(arrays, suffix), force)
    Tally(1, quiet).add(Result(job, "done", ", ".join(sizes)))
