"""Drawn pictures with what photos lack: text, flat areas, hard edges and fine regular patterns.

We picked the constants. A pair is the range of a random draw, and lengths are in pixels.
"""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDE = 320  # of a drawn picture
_SATURATIONS = 0, 0.4, 1  # a colour has one of these, where 0 is grey

# Text. Lower case and spaces are repeated so that they are drawn more often.
_LETTERS = list(
    string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + ".,-()" + " " * 20
)
_ON_PAPER = 0.8  # the chance that the ground is one colour, and not the photo
_WHITE_PAPER = 0.5  # the chance that this colour is white
_BLACK_INK = 0.6  # the chance that a line is then black
_FONT_SIZES = 9, 45
_LINE_LENGTHS = 4, 60  # letters
_INDENTS = -20, 80
_LINE_SPACINGS = 1.2, 1.2, 1.5, 4  # a line takes one of these times its font's size
_PRINT_SIZES = 8, 24  # of the fonts on a sheet that is full of text
_PRINT_SPACING = 1.25  # a line there takes this times its font's size
_PARAGRAPH_LINES = 5  # so many lines there have one size
_NARROWEST_LETTERS = 0.45  # their mean width is more than this share of the font's size

# Shapes. They are drawn larger and then scaled down, for smooth edges.
_OVERSAMPLING = 3
_SHAPE_COUNTS = 6, 180
_RADII = 12, 300
_ASPECTS = 0.2, 1  # of the half-axes of a box or an ellipse, as shares of its radius
_PEN_WIDTHS = 2, 10
_PHOTO_SHARES = 0, 0.25  # one of these is how much of the photo shows through

# Gratings.
_GRATINGS = 3  # in one picture
_PERIODS = 2.5, 15
_BENDS = 0, 10  # the RMS distance by which stripes are moved sideways
_SQUARENESS = 0.7, 2.5  # a sine is multiplied by this and put through tanh
_CONTRASTS = 0.08, 0.5  # as shares of the photo's brightness
_BEND_CELLS = 6  # the bend is a smooth random field with this many values across the picture
_REGION_CELLS = 5  # likewise the field that says where a grating lies:
_REGION_LEVEL = 0.3  # where that field is above this many sigmas,
_REGION_SHARPNESS = 3, 30  # and fading in with this slope


def log_uniform(
    rng: np.random.Generator, ends: tuple[float, float], count: int | None = None
) -> np.ndarray:
    """One number, or `count` numbers, whose logarithms are uniform between those of the ends."""
    low, high = ends
    return low * (high / low) ** np.asarray(rng.random(count))


def random_colour(rng: np.random.Generator) -> tuple[int, ...]:
    """A random RGB colour."""
    saturation = rng.choice(_SATURATIONS)
    tint = rng.uniform(0, 255, 3)
    grey = rng.uniform(0, 255)
    return tuple(int(value) for value in saturation * tint + (1 - saturation) * grey)


def _text(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Lines of random letters in many sizes and colours, on paper or on the photo."""
    is_white = rng.random() < _WHITE_PAPER
    page = photo
    if rng.random() < _ON_PAPER:
        page = Image.new("RGB", photo.size, "white" if is_white else random_colour(rng))
    draw = ImageDraw.Draw(page)
    top = 0
    while top < SIDE:
        size = int(log_uniform(rng, _FONT_SIZES))
        line = "".join(rng.choice(_LETTERS, rng.integers(*_LINE_LENGTHS)))
        ink = "black" if is_white and rng.random() < _BLACK_INK else random_colour(rng)
        draw.text((int(rng.integers(*_INDENTS)), top), line, ink, ImageFont.load_default(size))
        top += int(size * rng.choice(_LINE_SPACINGS))
    return page


def draw_sheet_of_text(side: int, rng: np.random.Generator) -> Image.Image:
    """A grey square that is filled with paragraphs of small black print on white."""
    sheet = Image.new("L", (side, side), "white")
    top = 0
    while top < side:
        size = int(log_uniform(rng, _PRINT_SIZES))
        font = ImageFont.load_default(size)
        line_length = int(side / size / _NARROWEST_LETTERS)
        for letters in rng.choice(_LETTERS, (_PARAGRAPH_LINES, line_length)):
            ImageDraw.Draw(sheet).text((0, top), "".join(letters), "black", font)
            top += round(size * _PRINT_SPACING)
    return sheet


def _shapes(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Overlapping polygons, lines, ellipses and boxes, with the smaller ones on top."""
    side = _OVERSAMPLING * SIDE
    canvas = Image.new("RGB", (side, side), random_colour(rng))
    draw = ImageDraw.Draw(canvas)
    count = int(log_uniform(rng, _SHAPE_COUNTS))
    for radius in sorted(log_uniform(rng, _RADII, count), reverse=True):
        centre = rng.uniform(0, side, 2)
        corners = (centre + rng.normal(0, radius, (4, 2))).ravel().tolist()
        half = radius * rng.uniform(*_ASPECTS, 2)
        box = [*(centre - half), *(centre + half)]
        match rng.integers(4):
            case 0:
                draw.polygon(corners, random_colour(rng))
            case 1:
                draw.line(corners, random_colour(rng), int(rng.integers(*_PEN_WIDTHS)))
            case 2:
                draw.ellipse(box, random_colour(rng))
            case _:
                draw.rectangle(box, random_colour(rng))
    shapes = canvas.resize(photo.size, Image.Resampling.BICUBIC)
    return Image.blend(shapes, photo, rng.choice(_PHOTO_SHARES))


def _smooth_field(rng: np.random.Generator, cells: int) -> np.ndarray:
    """Gaussian noise of `cells` × `cells` values, enlarged to the picture's size."""
    coarse = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def _stripes(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """The photo with bent gratings woven into parts of it, as on cloth, fences and roofs."""
    down, across = np.mgrid[:SIDE, :SIDE]
    pixels = np.asarray(photo, np.float32)
    for _ in range(_GRATINGS):
        angle = rng.uniform(0, np.pi)
        period = log_uniform(rng, _PERIODS)
        bend = rng.uniform(*_BENDS) * _smooth_field(rng, _BEND_CELLS)
        distance = down * np.sin(angle) + across * np.cos(angle) + bend
        wave = np.tanh(rng.uniform(*_SQUARENESS) * np.sin(2 * np.pi * distance / period))
        sharpness = rng.uniform(*_REGION_SHARPNESS)
        region = sharpness * (_smooth_field(rng, _REGION_CELLS) - _REGION_LEVEL)
        pixels = pixels * (1 + rng.uniform(*_CONTRASTS) * wave * region.clip(0, 1))[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_picture(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """A random RGB picture of text, shapes or stripes, which may use the photo as its ground."""
    painters = _text, _shapes, _stripes, _stripes
    paint = painters[rng.integers(len(painters))]
    return paint(photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC), rng)
