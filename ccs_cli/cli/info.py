"""ccs info."""

import json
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


_CHANNELS = ("", ", red", ", green", ", blue")


def _aside_in_words(aside: "Aside") -> str:
    import numpy as np

    finite = aside.values[np.isfinite(aside.values)]
    ends = f", from {finite.min():g} to {finite.max():g}" if finite.size else ""
    return f"{aside.samples:,} samples stored aside, not sensed: outliers or no-data{ends}"


def _contents(page: "Page") -> list[str]:
    """What a page holds beside its samples."""
    from ccs_cli.images.picture import COLOUR_TABLE_TAG, MAP_TAGS

    appearance, tags = page.appearance, dict(page.appearance.tiff_tags)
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


def _inspect(name: str, stream: IO[bytes], max_pixels: int) -> tuple[list[str], dict[str, Any]]:
    from ccs_cli.codec.models import bundled
    from ccs_cli.container.file import parse, stored_version
    from ccs_cli.images.metadata import has_location

    pages, size = parse(stream, max_pixels), stream.seek(0, 2)
    version, first = stored_version(stream), pages[0].header
    model = next((name for name, weights in bundled().items() if weights.operator == first.operator), None)
    text, facts = summarise([page.header for page in pages], size)
    layout = "plain" if first.plain else "packed"
    lines = [f"{name}: {text}", f"  format {version}, {layout}; operator {first.operator} ({model or 'not bundled'})"]
    number, records = 0, []
    for page in pages:
        header, (low, high) = page.header, page.header.value_range
        number += header.begins_picture
        samples = f"{header.width}×{header.height}, {header.dtype} from {low:g} to {high:g}"
        lines.append(f"  page {number}{_CHANNELS[header.channel]}: {samples}")
        if page.aside is not None:
            lines.append(f"    {_aside_in_words(page.aside)}")
        lines += [f"    {line}" for line in header.describe()]
        if holds := _contents(page):
            lines.append(f"    holds {', '.join(holds)}")
        records.append(header.to_record() | {"samples_aside": page.aside.samples if page.aside else 0, "holds": holds})
    metadata = {page.appearance.metadata for page in pages}
    is_map = any("map coordinates" in _contents(page) for page in pages)
    facts["location"] = is_map or any(map(has_location, metadata))
    facts["metadata_damaged"] = any(each.damaged for each in metadata)
    if facts["location"]:
        lines.append("  it holds a location, which anyone who has the file can read")
    if facts["metadata_damaged"]:
        lines.append("  its EXIF and XMP are damaged; it decodes without them")
    about = {"file": name, "version": version, "layout": layout, "model": model, "operator": first.operator}
    return lines, about | {"width": first.width, "height": first.height} | facts | {"pages": records}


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
