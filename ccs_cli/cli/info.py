"""ccs info."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from ccs_cli.cli import options
from ccs_cli.cli.console import FAILURES, describe, printable, say
from ccs_cli.cli.guard import guard_outputs
from ccs_cli.cli.jobs import given_inputs
from ccs_cli.cli.tally import summarise
from ccs_cli.errors import OptionError
from ccs_cli.limits import MAX_PIXELS

if TYPE_CHECKING:
    from ccs_cli.container.header import Header
    from ccs_cli.images.ranges import Aside


def _matrix_in_words(header: "Header") -> str | None:
    if header.matrix is None:
        return None
    seeded = f", {header.matrix.kind} with seed {header.matrix.seed}" if header.matrix.kind else ""
    return f"a matrix for blocks of {header.grid.block}{seeded}"


def _aside_in_words(aside: "Aside") -> str:
    import numpy as np

    finite = aside.values[np.isfinite(aside.values)]
    ends = f", from {finite.min():g} to {finite.max():g}" if finite.size else ""
    return f"{aside.samples:,} samples stored aside, not sensed: outliers or no-data{ends}"


def _as_data(header: "Header", aside: "Aside | None") -> dict[str, Any]:
    note = header.matrix and {
        "kind": header.matrix.kind,
        "seed": header.matrix.seed,
        "imported": bool(header.matrix.origin),
    }
    chosen = header.selection and header.selection._asdict()
    nested = {"grid": header.grid._asdict(), "matrix": note, "selection": chosen}
    return asdict(header) | nested | {"samples_aside": aside.samples if aside else 0}


def _inspect(name: str, stream: IO[bytes], max_pixels: int) -> tuple[list[str], dict[str, Any]]:
    from ccs_cli.container.file import inspect, parse, stored_version
    from ccs_cli.models.catalogue import bundled

    headers, size = inspect(stream, max_pixels), stream.seek(0, 2)
    version = stored_version(stream)
    # Version 1 stores nothing aside, and so is spared the entropy decoding.
    asides = [page.aside for page in parse(stream, max_pixels)] if version > 1 else [None] * len(headers)
    first = headers[0]
    model = next((name for name, weights in bundled().items() if weights.operator == first.operator), None)
    text, facts = summarise(headers, size)
    layout = "plain" if first.plain else "packed"
    sensor = model or _matrix_in_words(first) or "not bundled"
    lines = [f"{name}: {text}", f"  format {version}, {layout}; operator {first.operator} ({sensor})"]
    for number, (header, aside) in enumerate(zip(headers, asides, strict=True), 1):
        low, high = header.value_range
        lines.append(f"  page {number}: {header.width}×{header.height}, {header.dtype} from {low:g} to {high:g}")
        if aside is not None:
            lines.append(f"    {_aside_in_words(aside)}")
        if header.sensing == "adaptive":
            lines.append(f"    {header.taken:,} measurements, at a threshold of about {header.threshold:.3g}")
        for plane, rows, step, noise in zip(("Y", "Cb", "Cr"), header.rows, header.steps, header.noise, strict=False):
            lines.append(f"    {plane:2} {rows:3} rows, step {step:.4g}, noise {noise:g}")
    pages = list(map(_as_data, headers, asides))
    about = {"file": name, "version": version, "layout": layout, "model": model, "operator": first.operator}
    return lines, about | {"width": first.width, "height": first.height} | facts | {"pages": pages}


def _draw_map(data: bytes, target: Path, page: int, max_pixels: int, force: bool) -> str:
    """Writes the picture, and returns its legend."""
    from ccs_cli.atomic import write_atomically
    from ccs_cli.codec.encoded import load
    from ccs_cli.images.density import LEGEND, draw_density
    from ccs_cli.images.picture import Picture
    from ccs_cli.images.write import format_of, write_pictures

    encoded = load(data, page=page, max_pixels=max_pixels)
    header = encoded.headers[0]
    drawn = draw_density(encoded.density(), header.height, header.width, header.grid.stride)
    write_atomically(target, write_pictures([Picture(drawn)], format_of(target)), replace=force)
    return f"  {target} shows {LEGEND.replace('taken', 'that are not zero') if header.every_row else LEGEND}"


def info(
    inputs: options.EncodedInputs = None,
    map_path: Annotated[Path | None, Option("--map", help="Draw where the measurements went, as map.png.")] = None,
    page: Annotated[int, Option(min=1, help="The page for --map.")] = 1,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    as_json: options.JsonLines = False,
    force: options.Force = False,
) -> None:
    """Check .ccs files and show their headers."""
    from ccs_cli.images.formats.streams import open_seekable

    names, failed = given_inputs(inputs), False
    if map_path:
        if len(names) > 1:
            raise OptionError("--map takes one file")
        guard_outputs([map_path], names, force)
    for name in names:
        try:
            with open_seekable(name, max_pixels) as stream:
                lines, facts = _inspect(name, stream, max_pixels)
                if map_path:
                    stream.seek(0)
                    lines.append(_draw_map(stream.read(), map_path, page, max_pixels, force))
        except FAILURES as error:
            say(f"ccs: {describe(error, name)}")
            failed = True
        else:
            print(json.dumps(facts) if as_json else "\n".join(map(printable, lines)), flush=True)
    raise Exit(int(failed))
