"""ccs import and ccs export, which exchange measurements and patterns with other programs."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ccs_cli.cli import options
from ccs_cli.cli.console import FAILURES, describe, say
from ccs_cli.cli.guard import check_free
from ccs_cli.cli.jobs import Job, deliver, plan
from ccs_cli.cli.tally import summarise
from ccs_cli.errors import CcsError, OptionError
from ccs_cli.limits import MAX_PIXELS

MatrixRatio = Annotated[str | None, Option(help="The share of rows to take.  [default: all; 1/16 if seeded]")]


def _parse_shape(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9}) *[xX×,] *(\d{1,9})", text.strip())
    if not match:
        raise OptionError(f"'{text}' is not a shape; write the height, then the width, as 99x132")
    return int(match[1]), int(match[2])


def _parse_range(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise OptionError(f"'{text}' is not a range; write black, then white, as 0,255") from None
    return low, high


def _finish(job: Job, data: bytes, text: str, force: bool, quiet: bool) -> None:
    deliver(job, data, force)
    if not quiet:
        say(f"{job.label} -> {job.target or 'stdout'}: {text}")


def import_(
    measurements: Annotated[str, Argument(help="M × blocks, or one vector, in .npy, .npz, .mat or .csv.")],
    matrix: Annotated[str, Option(help=options.MATRIX_HELP)],
    shape: Annotated[str | None, Option(help="Height by width, as 99x132.  [default: one block]")] = None,
    output: options.OutputName = None,
    noise: Annotated[float, Option(help="The measurements' noise sigma, in their own units.")] = 0.0,
    value_range: Annotated[
        str | None, Option("--range", help="The scene's black and white, as 0,255.  [default: estimated]")
    ] = None,
    order: options.Order = "C",
    ratio: MatrixRatio = None,
    block: options.Block = None,
    seed: options.Seed = 0,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Make a .ccs file from measurements that were taken elsewhere."""
    from ccs_cli.codec.importing import import_measurements
    from ccs_cli.exchange.arrays import split_name

    size, black_and_white = _parse_shape(shape), _parse_range(value_range)
    (job,) = plan([split_name(measurements)[0]], output, ".ccs", also_read=[matrix])
    check_free(job.target, force)
    chosen = options.choose_matrix(matrix, ratio, block, seed, order)
    assert chosen is not None
    encoded = import_measurements(
        measurements, chosen, size, noise=noise, value_range=black_and_white, max_pixels=max_pixels
    )
    data, (low, high) = encoded.to_bytes(), encoded.headers[0].value_range
    _finish(
        job, data, f"{summarise(encoded.headers, len(data))[0]}; a scene from {low:.4g} to {high:.4g}", force, quiet
    )


def export(
    file: Annotated[str | None, Argument(help="A .ccs file, or - for stdin. Leave it out for patterns.")] = None,
    output: options.OutputName = None,
    model: Annotated[str | None, Option(help=f"Write the patterns of {options.MODELS}, or of a weights file.")] = None,
    matrix: options.MatrixName = None,
    ratio: MatrixRatio = None,
    block: options.Block = None,
    seed: options.Seed = 0,
    order: options.Order = "C",
    array_format: Annotated[
        Literal["npz", "mat"] | None, Option("--format", help="[default: by the suffix of -o, else npz]")
    ] = None,
    page: options.PageNumber = None,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Write the measurements of a .ccs file, or the patterns of a model or matrix, to .npz or .mat."""
    from ccs_cli.codec.encoded import load
    from ccs_cli.codec.exporting import export_measurements, export_patterns
    from ccs_cli.exchange.arrays import split_name, suffix_of, write_arrays
    from ccs_cli.limits import spell

    source = file or model or matrix
    if source is None or (file and any((model, ratio, block, seed))):
        raise OptionError("give a .ccs file for its measurements, or else --model or --matrix for patterns")
    suffix = f".{array_format or 'npz'}"
    (job,) = plan([split_name(source)[0]], output, suffix, also_read=[model, matrix])
    if job.named and job.target and (Path(job.target).suffix or not array_format):
        suffix = suffix_of(job.target)
        if array_format and suffix != f".{array_format}":
            raise OptionError(f"--format {array_format} contradicts the name {output}")
    check_free(job.target, force)
    if file:
        try:
            encoded = load(file, page=page, max_pixels=max_pixels)
        except FAILURES as error:
            raise CcsError(describe(error, job.label)) from error
        arrays = export_measurements(encoded, matrix)
    else:
        arrays = export_patterns(model, ratio, matrix=options.choose_matrix(matrix, ratio, block, seed, order))
    text = ", ".join(f"{name} {spell(array.shape)}" for name, array in arrays.items() if array.ndim > 1)
    _finish(job, write_arrays(arrays, suffix), text, force, quiet)
