"""Drawn pictures in which one motif repeats in perspective, as windows, bricks and tiles do.

We picked the constants. A pair is the range of a random draw, and lengths are in pixels.
"""

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ccs_cli.training.synthetic import SIDE, log_uniform, random_colour

_OVERSAMPLING = 3  # faces are drawn larger and then scaled down, for smooth edges
_CANVAS = _OVERSAMPLING * SIDE
_FACES = 3  # the first covers most or all of the picture, and each other a part of it

# A motif is a piece of the photo, or a few bars and boxes.
_PERIODS = 4, 56  # a motif's height and width, each drawn by itself
_FROM_PHOTO = 0.35  # of the motifs
_PIECE_SIDES = 16, 120  # in the photo
_MOST_BOXES = 6
_BOX_SIDES = 0.05, 1.5  # as shares of the motif's sides; a box over 1 is a bar

# A wall is a grid of motifs.
_WALL = 3 * _CANVAS // 2  # its side
_BRIGHTNESS_SPREADS = 0.01, 0.2  # the sigma of each motif's brightness, as a share of it
_STAGGERED = 0.2  # of the walls, whose lines of motifs are shifted as bricks are

# A face is a wall in perspective.
_TURNS = 0.03, 3  # radians; the sigma of its angle
_SHEAR = 0.3  # the sigma of its slant
_MOST_TILT = 0.45  # its scale changes across the picture by up to about this share, each way
_PHOTO_SHARES = 0.03, 0.5  # how much of the photo shows through, as reflections and shadows do


def _motif(photo: Image.Image, rng: np.random.Generator) -> np.ndarray:
    """What repeats, as RGB on the canvas's scale."""
    size = (_OVERSAMPLING * log_uniform(rng, _PERIODS, 2)).astype(int)
    if rng.random() < _FROM_PHOTO:
        sides = log_uniform(rng, _PIECE_SIDES, 2)
        corner = rng.uniform(0, photo.size - sides)
        piece = photo.resize(size.tolist(), Image.Resampling.BICUBIC, (*corner, *corner + sides))
        return np.asarray(ImageOps.autocontrast(piece, preserve_tone=True))
    motif = Image.new("RGB", size.tolist(), random_colour(rng))
    for _ in range(rng.integers(_MOST_BOXES) + 1):
        sides = size * log_uniform(rng, _BOX_SIDES, 2).clip(max=1)
        corner = rng.uniform(0, size - sides)
        ImageDraw.Draw(motif).rectangle([*corner, *corner + sides], random_colour(rng))
    return np.asarray(motif)


def _wall(motif: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """A grid of the motif, in which each copy has its own brightness."""
    height, width, _ = motif.shape
    down, across = _WALL // height + 1, _WALL // width + 1
    spread = np.float32(log_uniform(rng, _BRIGHTNESS_SPREADS))
    brightness = 1 + spread * rng.standard_normal((down, 1, across), np.float32)
    line = np.tile(motif.reshape(height, -1), across)
    copies = (line * brightness.repeat(width * 3, 2)).clip(0, 255).astype(np.uint8)
    lines = copies.reshape(down, height, across * width, 3)
    if rng.random() < _STAGGERED:
        lines[::2] = np.roll(lines[::2], width // 2, 2)
    return Image.fromarray(lines.reshape(down * height, across * width, 3))


def _in_perspective(wall: Image.Image, rng: np.random.Generator) -> Image.Image:
    """The wall as a camera sees it from a random place. It is transparent beyond its edges."""
    angle = rng.normal(0, log_uniform(rng, _TURNS))
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    # These three map the canvas to the wall, in homogeneous coordinates.
    centred = np.array([[1, 0, -_CANVAS / 2], [0, 1, -_CANVAS / 2], [0, 0, 1]])
    camera = np.eye(3)
    camera[:2, :2] = np.array([[1, 0], [rng.normal(0, _SHEAR), 1]]) @ turn
    camera[2, :2] = rng.uniform(-_MOST_TILT, _MOST_TILT, 2) * 2 / _CANVAS
    on_wall = np.array([[1, 0, _WALL / 2], [0, 1, _WALL / 2], [0, 0, 1]])
    homography = on_wall @ camera @ centred
    coefficients = (homography / homography[2, 2]).ravel()[:8].tolist()
    return wall.convert("RGBA").transform(
        (_CANVAS, _CANVAS), Image.Transform.PERSPECTIVE, coefficients
    )


def draw_facades(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """A random RGB picture of a few walls in perspective, each covered with repeats."""
    photo = photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    canvas = photo.resize((_CANVAS, _CANVAS), Image.Resampling.BICUBIC)
    for number in range(_FACES):
        face = _in_perspective(_wall(_motif(photo, rng), rng), rng)
        if number:
            corners = rng.uniform(-_CANVAS / 2, 3 * _CANVAS / 2, 6).tolist()
            outline = Image.new("L", canvas.size)
            ImageDraw.Draw(outline).polygon(corners, 255)
            face = Image.composite(face, Image.new("RGBA", canvas.size), outline)
        canvas.paste(face, mask=face)
    facades = canvas.resize(photo.size, Image.Resampling.LANCZOS)
    return Image.blend(facades, photo, float(log_uniform(rng, _PHOTO_SHARES)))
