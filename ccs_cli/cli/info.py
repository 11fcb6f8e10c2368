"""The command that checks and describes .ccs files: info."""

import json
import os
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from ccs_cli.cli import options
from ccs_cli.cli.console import FAILURES, describe, say
from ccs_cli.cli.guard import guard_outputs
from ccs_cli.cli.jobs import given_inputs
from ccs_cli.cli.tally import summarise
from ccs_cli.errors import OptionError, printable
from ccs_cli.limits import MAX_PIXELS

if TYPE_CHECKING:
    from ccs_cli.container.page import Page
    from ccs_cli.images.ranges import Aside

# What follows a page's number, by its `channel`: 0 for a whole picture, else one sensed apart.
_CHANNEL_SUFFIXES = ("", ", red", ", green", ", blue")


def _aside_in_words(aside: "Aside") -> str:
    """Describes the samples that a page stores beside its measurements."""
    import numpy as np

    finite = aside.values[np.isfinite(aside.values)]
    ends = f", from {finite.min():g} to {finite.max():g}" if finite.size else ""
    return f"{aside.samples:,} samples stored aside, not sensed: outliers or no-data{ends}"


def _contents(page: "Page") -> list[str]:
    """The names of what a page holds beside its samples."""
    from ccs_cli.images.picture import COLOUR_TABLE_TAG, MAP_TAGS

    appearance = page.appearance
    tags = dict(appearance.tiff_tags)
    parts = {
        "extra channel" if appearance.extra_channel else "alpha": page.alpha is not None,
        "colour profile": appearance.icc,
        "colour tags": appearance.png_colour,
        "colour table": COLOUR_TABLE_TAG in tags,
        "DPI": appearance.dpi,
        "no-data tag": appearance.no_data,
        "stack axes": appearance.stack,
        "map coordinates": tags.keys() & MAP_TAGS,
        "EXIF": appearance.metadata.exif,
        "XMP": appearance.metadata.xmp,
    }
    return [name for name, is_held in parts.items() if is_held]


def _page_lines(page: "Page", number: int) -> list[str]:
    """Describes a page, which belongs to the picture of that number."""
    header = page.header
    low, high = header.value_range
    samples = f"{header.width}×{header.height}, {header.dtype} from {low:g} to {high:g}"
    details = [] if page.aside is None else [_aside_in_words(page.aside)]
    details += header.describe()
    if holds := _contents(page):
        details.append(f"holds {', '.join(holds)}")
    title = f"  page {number}{_CHANNEL_SUFFIXES[header.channel]}: {samples}"
    return [title, *(f"    {line}" for line in details)]


def _page_record(page: "Page") -> dict[str, Any]:
    """Describes a page for --json."""
    samples_aside = page.aside.samples if page.aside else 0
    return page.header.to_record() | {"samples_aside": samples_aside, "holds": _contents(page)}


def _inspect(name: str, stream: IO[bytes], max_pixels: int) -> tuple[list[str], dict[str, Any]]:
    """Checks a file, and describes it twice: as lines of text, and as a record for --json."""
    from ccs_cli.codec.models import bundled
    from ccs_cli.container.file import parse, stored_version
    from ccs_cli.images.metadata import reveals_location

    pages = parse(stream, max_pixels)
    summary, facts = summarise([page.header for page in pages], size=stream.seek(0, os.SEEK_END))
    first = pages[0].header
    version = stored_version(stream)
    layout = "plain" if first.plain else "packed"
    fitting = (model for model, weights in bundled().items() if weights.operator == first.operator)
    model = next(fitting, None)
    record = {
        "file": name,
        "version": version,
        "layout": layout,
        "model": model,
        "operator": first.operator,
        "width": first.width,
        "height": first.height,
        **facts,
        "location": any(reveals_location(page.appearance) for page in pages),
        "metadata_damaged": any(page.appearance.metadata.damaged for page in pages),
        "pages": [_page_record(page) for page in pages],
    }

    lines = [
        f"{name}: {summary}",
        f"  format {version}, {layout}; operator {first.operator} ({model or 'not bundled'})",
    ]
    number = 0
    for page in pages:
        number += page.header.begins_picture
        lines += _page_lines(page, number)
    if record["location"]:
        lines.append("  it holds a location, which anyone who has the file can read")
    if record["metadata_damaged"]:
        lines.append("  its EXIF and XMP are damaged; it decodes without them")
    return lines, record


def _draw_map(data: bytes, target: Path, page: int, max_pixels: int, force: bool) -> str:
    """Writes a picture of how many measurements each cell has, and returns its legend."""
    from ccs_cli.atomic import write_atomically
    from ccs_cli.codec.encoded import load
    from ccs_cli.images.density import LEGEND, draw_density
    from ccs_cli.images.picture import Picture
    from ccs_cli.images.write import format_of, write_pictures

    encoded = load(data, page=page, max_pixels=max_pixels)
    header = encoded.headers[0]
    drawn = draw_density(encoded.density(), header.height, header.width, header.grid.stride)
    write_atomically(target, write_pictures([Picture(drawn)], format_of(target)), replace=force)
    legend = LEGEND.replace("taken", "that are not zero") if header.every_row else LEGEND
    return f"  {target} shows {legend}"


def info(
    inputs: options.EncodedInputs = None,
    map_path: Annotated[
        Path | None, Option("--map", help="Draw where the measurements went, as map.png.")
    ] = None,
    page: Annotated[int, Option(min=1, help="The page for --map.")] = 1,
    max_pixels: options.MaxPixels = MAX_PIXELS,
    as_json: options.JsonLines = False,
    force: options.Force = False,
) -> None:
    """Check .ccs files and show their headers."""
    from ccs_cli.images.formats.streams import open_seekable

    names = given_inputs(inputs)
    failed = False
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
