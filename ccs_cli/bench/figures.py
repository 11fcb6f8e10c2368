"""A comparison as a picture: a sheet with error maps, a paper's figure with insets, or a web page."""

import textwrap
from base64 import b64encode
from html import escape
from importlib.resources import files
from io import BytesIO
from string import Template
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle
from PIL import Image

from ccs_cli.bench.compare import ORIGINAL, Comparison, Region
from ccs_cli.bench.plots import STYLE, saved
from ccs_cli.bench.rows import Row, metrics_of, sensing_phrase, short_name, shown_name
from ccs_cli.bench.tables import caption, heading, printed, row_table
from ccs_cli.errors import printable
from ccs_cli.images.density import LEGEND
from ccs_cli.images.planes import to_eight_bit

_VECTOR_SUFFIXES = (".pdf", ".svg")
SHEET_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", *_VECTOR_SUFFIXES)
_FULL_ERROR = 40  # grey levels
_COLUMNS = 4
_TITLE_WIDTH = 40  # characters
_MAP = "where the measurements went"
_GREY: dict[str, Any] = {"cmap": "gray", "vmin": 0, "vmax": 255}

# A paper's figure. Lengths are in inches.
_MOST_ACROSS = 6
_TILE_WIDTH, _MOST_HEIGHT, _GAP, _LINE_HEIGHT = 1.7, 3.4, 0.05, 0.14
_PRINT_DPI = 300
_CAPTION_WIDTH = 28  # characters
_PRINTED_SIDE = 1200  # pixels; a whole image is shrunk to this, and an inset never is
_FRAME: dict[str, Any] = {"fill": False, "edgecolor": "red", "linewidth": 1}


def _scores(row: Row) -> list[str]:
    """PSNR, and what else the row has."""
    parts = [f"{row['psnr']:.2f} dB", row["ssim"] and f"SSIM {row['ssim']:.3f}", row["bpp"] and f"{row['bpp']:.2f} bpp"]
    metrics = [f"{heading(name)} {printed(name, row[name])}" for name in metrics_of([row]) if row[name] is not None]
    return [", ".join(filter(None, parts)), *metrics]


class _Tile(NamedTuple):
    """One picture of a comparison, and its caption. Only a result has a `row`."""

    name: str
    facts: str
    image: np.ndarray
    row: Row | None = None

    @property
    def title(self) -> str:
        return f"{self.name} ({sensing_phrase(self.row)})" if self.row else self.name


def _tiles(comparison: Comparison) -> list[_Tile]:
    """The original, then each picture and its map. Two decoders of one file have the same map, which is shown once."""
    names = [comparison.name, *(row["method"] for row in comparison.rows)]
    tiles = [_Tile(printable(comparison.label) or short_name(comparison.name, names), ORIGINAL, comparison.reference)]
    for row, image, density_map in comparison.entries:
        if image is not None:
            tiles.append(_Tile(shown_name(row, names), ", ".join(_scores(row)), image, row))
        if density_map is not None and not any(np.array_equal(density_map, tile.image) for tile in tiles):
            tiles.append(_Tile(shown_name(row, names), _MAP, density_map))
    return tiles


def _notes(comparison: Comparison) -> list[str]:
    has_maps = any(entry.density_map is not None for entry in comparison.entries)
    return [f"Maps show {LEGEND}"] * has_maps + [caption(comparison.rows)]


def _as_pillow(levels: np.ndarray) -> Image.Image:
    return Image.fromarray(to_eight_bit(levels))


def _small(levels: np.ndarray, side: int = 600) -> np.ndarray:
    image = _as_pillow(levels)
    image.thumbnail((side, side))
    return np.asarray(image)


def _busiest_crop(reference: np.ndarray) -> Region:
    """The square with the most detail."""
    side = min(max(min(reference.shape[:2]) // 5, 32), 160, *reference.shape[:2])
    grey = np.asarray(_as_pillow(reference).convert("L"), np.int16)
    tops, lefts = (range(0, size - side + 1, max(side // 2, 1)) for size in grey.shape)

    def detail(corner: tuple[int, int]) -> int:
        crop = grey[corner[0] : corner[0] + side, corner[1] : corner[1] + side]
        return sum(np.abs(np.diff(crop, axis=axis)).sum() for axis in (0, 1))

    top, left = max(((top, left) for top in tops for left in lefts), key=detail)
    return Region(left, top, side, side)


def _draw_tile(part: SubFigure, tile: _Tile, reference: np.ndarray, aspect: float, crop: Region) -> None:
    """The image whole. Below a picture go its crop and, unless it is the reference, its error."""
    height, width = reference.shape[:2]
    panels = part.subplot_mosaic([["whole", "whole"], ["crop", "error"]], height_ratios=[aspect, 0.5])
    for panel in panels.values():
        panel.set_axis_off()
    panels["whole"].imshow(_small(tile.image), extent=(0, width, height, 0), **_GREY)
    panels["whole"].set_title(
        "\n".join(textwrap.fill(line, _TITLE_WIDTH) for line in (tile.title, tile.facts)), fontsize=10
    )
    if tile.facts == _MAP:
        return
    panels["whole"].add_patch(Rectangle((crop.x, crop.y), crop.width, crop.height, fill=False, edgecolor="cyan"))
    zoomed = _as_pillow(crop.of(tile.image))
    panels["crop"].imshow(zoomed, interpolation="nearest", **_GREY)
    if tile.row:
        error = np.atleast_3d(np.abs(np.subtract(tile.image, reference, dtype=np.float32))).mean(2)
        panels["error"].imshow(_small(error), cmap="inferno", vmin=0, vmax=_FULL_ERROR)


@matplotlib.rc_context(STYLE)
def draw_sheet(comparison: Comparison, suffix: str) -> bytes:
    """Whole images, a zoomed crop and error maps, in the format of `suffix`."""
    reference, tiles = comparison.reference, _tiles(comparison)
    aspect = np.clip(reference.shape[0] / reference.shape[1], 0.3, 1.5)
    columns = min(len(tiles), _COLUMNS)
    lines = -(-len(tiles) // columns)
    figure = Figure((3.4 * columns, lines * (3.3 * (aspect + 0.5) + 0.55) + 0.5), layout="constrained")
    crop = _busiest_crop(reference)
    for tile, part in zip(tiles, figure.subfigures(lines, columns, squeeze=False).flat, strict=False):
        _draw_tile(part, tile, reference, aspect, crop)
    legend = f"Below each image: the marked crop, and the error from 0 (black) to {_FULL_ERROR} grey levels (yellow)"
    figure.supxlabel("\n".join([legend, *_notes(comparison)]), fontsize=8, wrap=True)
    return saved(figure, suffix, dpi=100)


def _caption_lines(tile: _Tile) -> list[str]:
    """The name; then PSNR/SSIM as in a paper's table, the other scores, and the sensing."""
    lines = [tile.name]
    if row := tile.row:
        lines.append("/".join(printed(name, row[name]) for name in ("psnr", "ssim") if row[name] is not None))
        lines += _scores(row)[1:]
        sensing, *tuning = sensing_phrase(row).split(", ")
        lines += [f"{row['bpp']:.2f} bpp, {sensing}" if row["bpp"] else sensing, *tuning]
    else:
        lines.append("PSNR/SSIM")
    return [part for line in lines for part in textwrap.wrap(line, _CAPTION_WIDTH)]


@matplotlib.rc_context(STYLE)
def draw_insets(comparison: Comparison, zoom: Region, suffix: str) -> bytes:
    """Each picture with `zoom` marked, that region enlarged below it, and a caption. Pixels are not interpolated."""
    tiles = [tile for tile in _tiles(comparison) if tile.facts != _MAP]
    captions = list(map(_caption_lines, tiles))
    height, width = comparison.reference.shape[:2]
    whole_height = min(_TILE_WIDTH * height / width, _MOST_HEIGHT)
    inset_height = min(_TILE_WIDTH * zoom.height / zoom.width, _MOST_HEIGHT)
    caption_height = _LINE_HEIGHT * max(map(len, captions))
    pitch_across, pitch_down = _TILE_WIDTH + _GAP, whole_height + inset_height + caption_height + 4 * _GAP
    lines = -(-len(tiles) // _MOST_ACROSS)
    columns = -(-len(tiles) // lines)
    size = np.array([columns * pitch_across + _GAP, lines * pitch_down])
    figure = Figure(tuple(size))

    def show(levels: np.ndarray, left: float, top: float, tall: float, extent: Region, frame: Region) -> None:
        panel = figure.add_axes((*((left, top - tall) / size), *((_TILE_WIDTH, tall) / size)))
        edges = extent.x, extent.x + extent.width, extent.y + extent.height, extent.y
        shrinks = suffix not in _VECTOR_SUFFIXES and levels.shape[1] > _TILE_WIDTH * _PRINT_DPI
        # In RGB, as a colour map would move grey levels. "none" puts the very pixels into a PDF.
        panel.imshow(_as_pillow(levels).convert("RGB"), interpolation="hanning" if shrinks else "none", extent=edges)
        panel.add_patch(Rectangle((frame.x, frame.y), frame.width, frame.height, clip_on=False, **_FRAME))
        panel.set_axis_off()

    for index, (tile, caption_lines) in enumerate(zip(tiles, captions, strict=True)):
        line, column = divmod(index, columns)
        left, top = _GAP + column * pitch_across, size[1] - _GAP - line * pitch_down
        show(_small(tile.image, _PRINTED_SIDE), left, top, whole_height, Region(0, 0, width, height), zoom)
        top -= whole_height + _GAP
        show(zoom.of(tile.image), left, top, inset_height, zoom, zoom)
        top -= inset_height + _GAP
        x, y = (left + _TILE_WIDTH / 2, top) / size
        figure.text(x, y, "\n".join(caption_lines), size=8, ha="center", va="top")
    return saved(figure, suffix, dpi=_PRINT_DPI)


def _option(tile: _Tile) -> str:
    png = BytesIO()
    _as_pillow(tile.image).save(png, "png")
    source = "data:image/png;base64," + b64encode(png.getvalue()).decode()
    return f'<option data-image="{source}">{escape(tile.title)}: {escape(tile.facts)}</option>'


def _table_line(tag: str, texts: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(printable(text))}</{tag}>" for text in texts) + "</tr>"


def write_page(comparison: Comparison) -> bytes:
    """One self-contained web page, as UTF-8. Either side of its slider can show any picture or map."""
    tiles = _tiles(comparison)
    table = row_table([entry.row for entry in comparison.entries])
    lines = [_table_line("td", [phrase.text for (phrase,) in cells]) for cells in table.body]
    page = Template(files(__package__).joinpath("report.html").read_text("utf-8")).substitute(
        title=escape(tiles[0].name),
        caption=escape(". ".join(_notes(comparison))),
        options="".join(map(_option, tiles)),
        table=_table_line("th", table.head) + "".join(lines),
        width=comparison.reference.shape[1],
    )
    return page.encode()
