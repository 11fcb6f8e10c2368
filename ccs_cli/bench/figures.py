"""Results as pictures: a plot of a run, and a comparison as a labelled sheet or as a web page."""

import textwrap
from base64 import b64encode
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from io import BytesIO
from itertools import count
from pathlib import PurePath
from string import Template
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle
from PIL import Image

from ccs_cli.bench.compare import Comparison
from ccs_cli.bench.rows import Row, stated, varying
from ccs_cli.bench.tables import caption, row_table
from ccs_cli.errors import CcsError, printable
from ccs_cli.images.density import LEGEND
from ccs_cli.images.planes import to_eight_bit

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
SHEET_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".pdf")
_FULL_ERROR = 40  # grey levels
_COLUMNS = 4
_TITLE_WIDTH = 40  # characters
_MAP = "where the measurements went"
_GREY: dict[str, Any] = {"cmap": "gray", "vmin": 0, "vmax": 255}
_SENSING_NAMES = {
    "fixed": "fixed sensing",
    "adaptive": "adaptive sensing",
    "every row": "every row",
    "none": "no sensing",
    None: "sensing not stated",
}

Crop = tuple[int, int, int]  # top, left, side


def _short_name(name: str, names: Sequence[str]) -> str:
    """A file's own name, with as many of its folders as tell it from its namesakes among `names`."""
    own = PurePath(name)
    others = {PurePath(other).parts for other in names} - {own.parts}
    length = next(length for length in count(1) if all(other[-length:] != own.parts[-length:] for other in others))
    return printable(str(PurePath(*own.parts[-length:])))


def _labelled(row: Row, names: Sequence[str]) -> str:
    return f"{_short_name(row['method'], names)} ({_SENSING_NAMES[row['sensing']]})"


def _summary(row: Row) -> str:
    """PSNR, and SSIM and bits per pixel where the row has them."""
    parts = [f"{row['psnr']:.2f} dB", row["ssim"] and f"SSIM {row['ssim']:.3f}", row["bpp"] and f"{row['bpp']:.2f} bpp"]
    return ", ".join(filter(None, parts))


def _saved(figure: Figure, suffix: str, dpi: int) -> bytes:
    stream = BytesIO()
    figure.savefig(stream, format=suffix.lstrip("."), dpi=dpi)
    return stream.getvalue()


@matplotlib.rc_context({"text.parse_math": False})
def plot(rows: Sequence[Row], suffix: str) -> bytes:
    """PSNR in a panel per data set. The x axis is bits per pixel if every row has them, else the ratio."""
    means = [row for row in rows if not row["image"]]
    scored = [row for row in means if not row["absent"]]
    if not scored:
        raise CcsError("there is nothing to plot")
    axis = "bpp" if all(row["bpp"] for row in scored) else "ratio"
    datasets = list(dict.fromkeys(row["dataset"] for row in scored))
    methods, conditions = [row["method"] for row in scored], varying(rows)

    def curve(row: Row) -> tuple[str, ...]:
        return row["method"], *stated(row, conditions)

    labels = {curve(row): ", ".join([_labelled(row, methods), *stated(row, conditions)]) for row in scored}
    figure = Figure((max(4.2 * len(datasets), 6.5), 4.2), layout="constrained")
    for dataset, panel in zip(datasets, figure.subplots(1, len(datasets), squeeze=False)[0], strict=True):
        here = sorted((row for row in means if row["dataset"] == dataset and row[axis]), key=lambda row: row[axis])
        for index, (which, name) in enumerate(labels.items()):
            for key, style, label in (("psnr", "o-", name), ("published_psnr", "x--", f"{name}, published")):
                if points := [(row[axis], row[key]) for row in here if curve(row) == which and row[key]]:
                    panel.plot(*zip(*points, strict=True), style, color=f"C{index}", label=label, markersize=4)
        x_label = "bits per pixel" if axis == "bpp" else "ratio"
        panel.set(title=printable(dataset), xscale="log", xlabel=x_label, ylabel="PSNR (dB)")
        ticks = {row["target"]: row[axis] for row in here}
        panel.set_xticks(list(ticks.values()), [f"{x:.2g}" if axis == "bpp" else name for name, x in ticks.items()])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        panel.legend(fontsize="small")
    figure.suptitle(caption(rows), fontsize="small")
    return _saved(figure, suffix, dpi=110)


class _Tile(NamedTuple):
    """One picture of a comparison, with the two lines of its caption."""

    name: str
    facts: str
    image: np.ndarray


def _tiles(comparison: Comparison) -> list[_Tile]:
    """The original, then each picture and its map. Two decoders of one file have the same map, which is shown once."""
    names = [comparison.name, *(row["method"] for row in comparison.rows)]
    tiles = [_Tile(_short_name(comparison.name, names), "original", comparison.reference)]
    for row, image, density_map in comparison.entries:
        if image is not None:
            tiles.append(_Tile(_labelled(row, names), _summary(row), image))
        if density_map is not None and not any(np.array_equal(density_map, tile.image) for tile in tiles):
            tiles.append(_Tile(_short_name(row["method"], names), _MAP, density_map))
    return tiles


def _notes(comparison: Comparison) -> list[str]:
    has_maps = any(entry.density_map is not None for entry in comparison.entries)
    return [f"Maps show {LEGEND}"] * has_maps + [caption(comparison.rows)]


def _as_pillow(levels: np.ndarray) -> Image.Image:
    return Image.fromarray(to_eight_bit(levels))


def _small(levels: np.ndarray) -> np.ndarray:
    image = _as_pillow(levels)
    image.thumbnail((600, 600))
    return np.asarray(image)


def _busiest_crop(reference: np.ndarray) -> Crop:
    """The square with the most detail."""
    side = min(max(min(reference.shape[:2]) // 5, 32), 160, *reference.shape[:2])
    grey = np.asarray(_as_pillow(reference).convert("L"), np.int16)
    tops, lefts = (range(0, size - side + 1, max(side // 2, 1)) for size in grey.shape)

    def detail(corner: tuple[int, int]) -> int:
        crop = grey[corner[0] : corner[0] + side, corner[1] : corner[1] + side]
        return sum(np.abs(np.diff(crop, axis=axis)).sum() for axis in (0, 1))

    return *max(((top, left) for top in tops for left in lefts), key=detail), side


def _draw_tile(part: SubFigure, tile: _Tile, reference: np.ndarray, aspect: float, crop: Crop) -> None:
    """The image whole. Below a picture go its crop and, unless it is the reference, its error."""
    height, width = reference.shape[:2]
    panels = part.subplot_mosaic([["whole", "whole"], ["crop", "error"]], height_ratios=[aspect, 0.5])
    for panel in panels.values():
        panel.set_axis_off()
    panels["whole"].imshow(_small(tile.image), extent=(0, width, height, 0), **_GREY)
    panels["whole"].set_title(f"{textwrap.fill(tile.name, _TITLE_WIDTH)}\n{tile.facts}", fontsize=10)
    if tile.facts == _MAP:
        return
    top, left, side = crop
    panels["whole"].add_patch(Rectangle((left, top), side, side, fill=False, edgecolor="cyan"))
    zoomed = _as_pillow(tile.image[top : top + side, left : left + side])
    panels["crop"].imshow(zoomed, interpolation="nearest", **_GREY)
    if tile.facts != "original":
        error = np.atleast_3d(np.abs(np.subtract(tile.image, reference, dtype=np.float32))).mean(2)
        panels["error"].imshow(_small(error), cmap="inferno", vmin=0, vmax=_FULL_ERROR)


@matplotlib.rc_context({"text.parse_math": False})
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
    return _saved(figure, suffix, dpi=100)


def _option(tile: _Tile) -> str:
    png = BytesIO()
    _as_pillow(tile.image).save(png, "png")
    source = "data:image/png;base64," + b64encode(png.getvalue()).decode()
    return f'<option data-image="{source}">{escape(tile.name)}: {tile.facts}</option>'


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
