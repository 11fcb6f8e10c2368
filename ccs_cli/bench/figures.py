"""A comparison as a picture: a sheet with error maps, a paper's figure, or a web page."""

import math
import textwrap
from base64 import b64encode
from html import escape
from importlib.resources import files
from io import BytesIO
from itertools import product
from string import Template
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import patches
from matplotlib.figure import Figure, SubFigure
from PIL import Image

from ccs_cli.bench.compare import ORIGINAL, Comparison, Rectangle
from ccs_cli.bench.plots import STYLE, figure_bytes
from ccs_cli.bench.records import Record, metrics_of, sensing_phrase, short_name, shown_name
from ccs_cli.bench.tables import caption, heading, printed, provenance, record_table
from ccs_cli.errors import printable
from ccs_cli.images.density import LEGEND
from ccs_cli.images.planes import to_eight_bit

_VECTOR_SUFFIXES = (".pdf", ".svg")
SHEET_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", *_VECTOR_SUFFIXES)
_MAP_CAPTION = "where the measurements went"
_GREY_SCALE: dict[str, Any] = {"cmap": "gray", "vmin": 0, "vmax": 255}

# The layout of a sheet. These numbers were chosen by eye.
_SHEET_COLUMNS = 4
_SHEET_DPI = 100
_SHEET_COLUMN_WIDTH = 3.4  # inches, with the gap
_SHEET_PICTURE_WIDTH = 3.3  # inches
_SHEET_TITLE_HEIGHT = 0.55  # inches above each picture
_SHEET_NOTES_HEIGHT = 0.5  # inches at the foot
_SHEET_TITLE_CHARACTERS = 40  # in one line
_SHEET_MAX_PIXELS = 600  # a whole image is shrunk to this side
_ASPECT_LIMITS = (0.3, 1.5)  # of a picture's frame, as height over width
_CROP_ASPECT = 0.5  # of the frame that holds the crop and the error map side by side
_CROPS_PER_SIDE = 5  # the crop is a fifth of the image's shorter side
_CROP_SIDE_LIMITS = (32, 160)  # pixels
_FULL_ERROR = 40  # grey levels; the error that gets the brightest colour

# The layout of a paper's figure, which is also chosen by eye.
_FIGURE_MAX_COLUMNS = 6
_FIGURE_DPI = 300
_FIGURE_PICTURE_WIDTH = 1.7  # inches
_FIGURE_MAX_PICTURE_HEIGHT = 3.4  # inches
_FIGURE_GAP = 0.05  # inches between pictures
_FIGURE_LINE_HEIGHT = 0.14  # inches for a line of a caption
_FIGURE_CAPTION_CHARACTERS = 28  # in one line
_FIGURE_MAX_PIXELS = 1200  # a whole image is shrunk to this side, and an inset never is
_FIGURE_FRAME: dict[str, Any] = {"fill": False, "edgecolor": "red", "clip_on": False}


class _Exhibit(NamedTuple):
    """One picture of a comparison: the original, a reconstruction or a map of measurements."""

    name: str
    facts: str  # its scores, or what else it is
    image: np.ndarray
    record: Record | None = None  # only a reconstruction has one

    @property
    def title(self) -> str:
        return f"{self.name} ({sensing_phrase(self.record)})" if self.record else self.name


def _metric_phrases(record: Record) -> list[str]:
    """Such as "MS-SSIM 0.9731", for each score beyond PSNR and SSIM."""
    scored = [name for name in metrics_of([record]) if record[name] is not None]
    return [f"{heading(name)} {printed(name, record[name])}" for name in scored]


def _scores_phrase(record: Record) -> str:
    """The PSNR, and whatever other scores and size the record has."""
    ssim = record["ssim"] and f"SSIM {record['ssim']:.3f}"
    size = record["bpp"] and f"{record['bpp']:.2f} bpp"
    phrases = [f"{record['psnr']:.2f} dB", ssim, size, *_metric_phrases(record)]
    return ", ".join(filter(None, phrases))


def _exhibits(comparison: Comparison) -> list[_Exhibit]:
    """The original, then each reconstruction and its map. Equal maps are shown once."""
    names = [comparison.name, *(record["method"] for record in comparison.records)]
    name = printable(comparison.label) or short_name(comparison.name, names)
    exhibits = [_Exhibit(name, ORIGINAL, comparison.reference)]
    for record, image, density_map in comparison.entries:
        name = shown_name(record, names)
        if image is not None:
            exhibits.append(_Exhibit(name, _scores_phrase(record), image, record))
        shown = (exhibit.image for exhibit in exhibits)
        if density_map is not None and not any(np.array_equal(density_map, each) for each in shown):
            exhibits.append(_Exhibit(name, _MAP_CAPTION, density_map))
    return exhibits


def _notes(comparison: Comparison) -> list[str]:
    """The legend of the maps, if there are any, and the conditions of the comparison."""
    has_maps = any(entry.density_map is not None for entry in comparison.entries)
    legend = [f"Maps show {LEGEND}"] if has_maps else []
    return [*legend, caption(comparison.records)]


def _as_pillow(levels: np.ndarray) -> Image.Image:
    return Image.fromarray(to_eight_bit(levels))


def _shrunk(levels: np.ndarray, max_side: int) -> np.ndarray:
    """The image in 8 bits, with neither side longer than `max_side` pixels."""
    image = _as_pillow(levels)
    image.thumbnail((max_side, max_side))
    return np.asarray(image)


def _busiest_crop(reference: np.ndarray) -> Rectangle:
    """The square with the largest total variation, among squares that overlap by half."""
    grey = np.asarray(_as_pillow(reference).convert("L"), np.int16)
    shorter_side = min(grey.shape)
    side = min(int(np.clip(shorter_side // _CROPS_PER_SIDE, *_CROP_SIDE_LIMITS)), shorter_side)
    tops, lefts = (range(0, size - side + 1, max(side // 2, 1)) for size in grey.shape)

    def total_variation(square: Rectangle) -> int:
        return sum(np.abs(np.diff(square.cut_from(grey), axis=axis)).sum() for axis in (0, 1))

    squares = (Rectangle(left, top, side, side) for top, left in product(tops, lefts))
    return max(squares, key=total_variation)


def _outline(area: Rectangle, **style: Any) -> patches.Rectangle:
    return patches.Rectangle((area.x, area.y), area.width, area.height, **style)


def _draw_on_sheet(
    part: SubFigure, exhibit: _Exhibit, reference: np.ndarray, aspect: float, crop: Rectangle
) -> None:
    """Draws an exhibit whole. A picture has its crop below it, and a reconstruction its error."""
    height, width = reference.shape[:2]
    mosaic: Any = [["whole", "whole"], ["crop", "error"]]
    panels = part.subplot_mosaic(mosaic, height_ratios=[aspect, _CROP_ASPECT])
    for panel in panels.values():
        panel.set_axis_off()
    whole = _shrunk(exhibit.image, _SHEET_MAX_PIXELS)
    panels["whole"].imshow(whole, extent=(0, width, height, 0), **_GREY_SCALE)
    wrap = textwrap.TextWrapper(_SHEET_TITLE_CHARACTERS).fill
    panels["whole"].set_title(f"{wrap(exhibit.title)}\n{wrap(exhibit.facts)}", fontsize=10)
    if exhibit.facts == _MAP_CAPTION:
        return
    panels["whole"].add_patch(_outline(crop, fill=False, edgecolor="cyan"))
    zoomed = _as_pillow(crop.cut_from(exhibit.image))
    panels["crop"].imshow(zoomed, interpolation="nearest", **_GREY_SCALE)
    if exhibit.record:
        difference = np.subtract(exhibit.image, reference, dtype=np.float32)
        error = _shrunk(np.atleast_3d(np.abs(difference)).mean(2), _SHEET_MAX_PIXELS)
        panels["error"].imshow(error, cmap="inferno", vmin=0, vmax=_FULL_ERROR)


@matplotlib.rc_context(STYLE)
def draw_sheet(comparison: Comparison, suffix: str) -> bytes:
    """A file in the format of `suffix`, with whole images, an enlarged crop and error maps."""
    reference = comparison.reference
    exhibits = _exhibits(comparison)
    aspect = np.clip(reference.shape[0] / reference.shape[1], *_ASPECT_LIMITS)
    columns = min(len(exhibits), _SHEET_COLUMNS)
    lines = math.ceil(len(exhibits) / columns)
    line_height = _SHEET_PICTURE_WIDTH * (aspect + _CROP_ASPECT) + _SHEET_TITLE_HEIGHT
    size = (columns * _SHEET_COLUMN_WIDTH, lines * line_height + _SHEET_NOTES_HEIGHT)
    figure = Figure(size, layout="constrained")
    crop = _busiest_crop(reference)
    parts = figure.subfigures(lines, columns, squeeze=False).flat
    for exhibit, part in zip(exhibits, parts, strict=False):
        _draw_on_sheet(part, exhibit, reference, aspect, crop)
    legend = (
        "Below each image: the marked crop, and the error "
        f"from 0 (black) to {_FULL_ERROR} grey levels (yellow)"
    )
    figure.supxlabel("\n".join([legend, *_notes(comparison)]), fontsize=8, wrap=True)
    return figure_bytes(figure, suffix, _SHEET_DPI)


def _caption_lines(exhibit: _Exhibit) -> list[str]:
    """The caption in a paper's figure: the name, PSNR/SSIM, other scores, size and sensing."""
    lines = [exhibit.name, "PSNR/SSIM"]
    if record := exhibit.record:
        scores = [printed(key, record[key]) for key in ("psnr", "ssim") if record[key] is not None]
        size = f"{record['bpp']:.2f} bpp, " if record["bpp"] else ""
        sensing, *tuning = sensing_phrase(record).split(", ")
        lines = [exhibit.name, "/".join(scores), *_metric_phrases(record), size + sensing, *tuning]
    return [part for line in lines for part in textwrap.wrap(line, _FIGURE_CAPTION_CHARACTERS)]


def _printed_height(area: Rectangle) -> float:
    """The height in inches that a part of an image gets in a paper's figure."""
    return min(_FIGURE_PICTURE_WIDTH * area.height / area.width, _FIGURE_MAX_PICTURE_HEIGHT)


@matplotlib.rc_context(STYLE)
def draw_insets(comparison: Comparison, zoom: Rectangle, suffix: str) -> bytes:
    """A paper's figure: each picture with `zoom` marked, that part enlarged, and a caption."""
    exhibits = [exhibit for exhibit in _exhibits(comparison) if exhibit.facts != _MAP_CAPTION]
    captions = list(map(_caption_lines, exhibits))
    height, width = comparison.reference.shape[:2]
    whole = Rectangle(0, 0, width, height)
    lines = math.ceil(len(exhibits) / _FIGURE_MAX_COLUMNS)
    columns = math.ceil(len(exhibits) / lines)
    # Lengths are in inches from the bottom left. matplotlib wants them as shares of `size`.
    column_width = _FIGURE_PICTURE_WIDTH + _FIGURE_GAP
    caption_height = _FIGURE_LINE_HEIGHT * max(map(len, captions))
    line_height = _printed_height(whole) + _printed_height(zoom) + caption_height + 4 * _FIGURE_GAP
    size = np.array([columns * column_width + _FIGURE_GAP, lines * line_height])
    figure = Figure(tuple(size))

    def show(levels: np.ndarray, area: Rectangle, left: float, top: float) -> float:
        """Draws `levels`, which are that `area` of the image. Returns the top of what follows."""
        bottom = top - _printed_height(area)
        corner = np.array([left, bottom]) / size
        sides = np.array([_FIGURE_PICTURE_WIDTH, top - bottom]) / size
        panel = figure.add_axes((*corner, *sides))
        edges = (area.x, area.x + area.width, area.y + area.height, area.y)
        is_dense = levels.shape[1] > _FIGURE_PICTURE_WIDTH * _FIGURE_DPI
        # "none" puts the very pixels into a PDF. Only a raster with fewer pixels must filter them.
        interpolation = "hanning" if is_dense and suffix not in _VECTOR_SUFFIXES else "none"
        rgb = _as_pillow(levels).convert("RGB")  # a colour map would move grey levels
        panel.imshow(rgb, interpolation=interpolation, extent=edges)
        panel.add_patch(_outline(zoom, **_FIGURE_FRAME))
        panel.set_axis_off()
        return bottom - _FIGURE_GAP

    for index, (exhibit, caption_lines) in enumerate(zip(exhibits, captions, strict=True)):
        line, column = divmod(index, columns)
        left = _FIGURE_GAP + column * column_width
        top = size[1] - _FIGURE_GAP - line * line_height
        top = show(_shrunk(exhibit.image, _FIGURE_MAX_PIXELS), whole, left, top)
        top = show(zoom.cut_from(exhibit.image), zoom, left, top)
        x, y = (left + _FIGURE_PICTURE_WIDTH / 2, top) / size
        figure.text(x, y, "\n".join(caption_lines), size=8, ha="center", va="top")
    return figure_bytes(figure, suffix, _FIGURE_DPI)


def _html_option(exhibit: _Exhibit) -> str:
    """An item of the page's menus, which holds the exhibit's picture."""
    png = BytesIO()
    _as_pillow(exhibit.image).save(png, "png")
    source = "data:image/png;base64," + b64encode(png.getvalue()).decode()
    return f'<option data-image="{source}">{escape(f"{exhibit.title}: {exhibit.facts}")}</option>'


def _html_line(tag: str, texts: list[str]) -> str:
    """One line of the page's table. `tag` is "th" or "td"."""
    cells = "".join(f"<{tag}>{escape(printable(text))}</{tag}>" for text in texts)
    return f"<tr>{cells}</tr>"


def write_page(comparison: Comparison) -> bytes:
    """One self-contained web page, in UTF-8. Either side of its slider can show any exhibit."""
    exhibits = _exhibits(comparison)
    table = record_table([entry.record for entry in comparison.entries])
    lines = [_html_line("td", [phrase.text for (phrase,) in cells]) for cells in table.body]
    notes = [*_notes(comparison), printable(provenance(comparison.records))]
    template = Template(files(__package__).joinpath("report.html").read_text("utf-8"))
    page = template.substitute(
        title=escape(exhibits[0].name),
        caption=escape(". ".join(notes)),
        options="".join(map(_html_option, exhibits)),
        table=_html_line("th", table.head) + "".join(lines),
        width=comparison.reference.shape[1],
    )
    return page.encode()
