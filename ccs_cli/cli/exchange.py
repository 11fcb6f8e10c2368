"""The commands that exchange arrays with other programs: import and export."""

import re
from typing import Annotated, Literal

from typer import Argument, Option

import ccs_cli
from ccs_cli.cli import options
from ccs_cli.cli.console import FAILURES, describe, say
from ccs_cli.cli.guard import check_free
from ccs_cli.cli.jobs import deliver, plan
from ccs_cli.cli.tally import summarise
from ccs_cli.errors import CcsError, OptionError
from ccs_cli.limits import MAX_PIXELS, spell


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
    ratio: options.MatrixRatio = None,
    block: options.Block = None,
    seed: options.Seed = 0,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Make a .ccs file from measurements that were taken elsewhere."""
    from ccs_cli.exchange.arrays import split_name

    size = None if shape is None else _parse_shape(shape)
    black_and_white = None if value_range is None else _parse_range(value_range)
    (job,) = plan([split_name(measurements)[0]], output, ".ccs", also_read=[matrix])
    check_free(job.target, force)
    chosen = options.choose_matrix(matrix, ratio, block, seed, order)
    assert chosen is not None
    encoded = ccs_cli.import_measurements(
        measurements, chosen, size, noise=noise, value_range=black_and_white, max_pixels=max_pixels
    )
    data = encoded.to_bytes()
    deliver(job, data, force)
    summary, _ = summarise(encoded.headers, len(data))
    low, high = encoded.headers[0].value_range
    if not quiet:
        say(f"{job.label} -> {job.target or 'stdout'}: {summary}; a scene from {low:.4g} to {high:.4g}")


def export(
    file: Annotated[str | None, Argument(help="A .ccs file, or - for stdin. Leave it out for patterns.")] = None,
    output: options.OutputName = None,
    model: Annotated[str | None, Option(help=f"Write the patterns of {options.MODELS}, or of a weights file.")] = None,
    matrix: options.MatrixName = None,
    ratio: options.MatrixRatio = None,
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
    from ccs_cli.exchange.arrays import split_name, suffix_of, write_arrays

    source = file or model or matrix
    if source is None or (file and any((model, ratio, block, seed))):
        raise OptionError("give a .ccs file for its measurements, or else --model or --matrix for patterns")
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
        arrays = ccs_cli.export_patterns(model, ratio, matrix=options.choose_matrix(matrix, ratio, block, seed, order))
    text = ", ".join(f"{name} {spell(array.shape)}" for name, array in arrays.items() if array.ndim > 1)
    deliver(job, write_arrays(arrays, suffix), force)
    if not quiet:
        say(f"{job.label} -> {job.target or 'stdout'}: {text}")
