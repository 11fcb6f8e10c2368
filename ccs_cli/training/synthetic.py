"""Drawn pictures with what photographs lack: text, flat areas, hard edges and fine regular patterns."""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDE = 320
_LETTERS = list(string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + ".,-()" + " " * 20)


def _colour(rng: np.random.Generator) -> tuple[int, ...]:
    saturation = rng.choice([0, 0.4, 1])
    return tuple(int(value) for value in saturation * rng.uniform(0, 255, 3) + (1 - saturation) * rng.uniform(0, 255))


def _text(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    white = rng.random() < 0.5
    page = Image.new("RGB", photo.size, "white" if white else _colour(rng)) if rng.random() < 0.8 else photo
    draw, top = ImageDraw.Draw(page), 0
    while top < SIDE:
        size = int(9 * 5 ** rng.random())
        line = "".join(rng.choice(_LETTERS, rng.integers(4, 60)))
        ink = "black" if white and rng.random() < 0.6 else _colour(rng)
        draw.text((int(rng.integers(-20, 80)), top), line, ink, ImageFont.load_default(size))
        top += int(size * rng.choice([1.2, 1.2, 1.5, 4]))
    return page


def _shapes(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    canvas = Image.new("RGB", (3 * SIDE,) * 2, _colour(rng))
    draw = ImageDraw.Draw(canvas)
    for radius in sorted(12 * 25 ** rng.random(int(6 * 30 ** rng.random())), reverse=True):
        centre = rng.uniform(0, 3 * SIDE, 2)
        corners = (centre + rng.normal(0, radius, (4, 2))).ravel().tolist()
        half = radius * rng.uniform(0.2, 1, 2)
        box = [*(centre - half), *(centre + half)]
        match rng.integers(4):
            case 0:
                draw.polygon(corners, _colour(rng))
            case 1:
                draw.line(corners, _colour(rng), int(rng.integers(2, 10)))
            case 2:
                draw.ellipse(box, _colour(rng))
            case _:
                draw.rectangle(box, _colour(rng))
    return Image.blend(canvas.resize(photo.size, Image.Resampling.BICUBIC), photo, rng.choice([0, 0.25]))


def _smooth_field(rng: np.random.Generator, cells: int) -> np.ndarray:
    coarse = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def _stripes(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """The photo with bent gratings woven into parts of it, as on cloth, fences and roofs."""
    down, across = np.mgrid[:SIDE, :SIDE]
    pixels = np.asarray(photo, np.float32)
    for _ in range(3):
        angle, period = rng.uniform(0, np.pi), 2.5 * 6 ** rng.random()
        distance = down * np.sin(angle) + across * np.cos(angle) + rng.uniform(0, 10) * _smooth_field(rng, 6)
        wave = np.tanh(rng.uniform(0.7, 2.5) * np.sin(2 * np.pi * distance / period))
        region = np.clip(rng.uniform(3, 30) * (_smooth_field(rng, 5) - 0.3), 0, 1)
        pixels = pixels * (1 + rng.uniform(0.08, 0.5) * wave * region)[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_picture(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    painter = (_text, _shapes, _stripes, _stripes)[rng.integers(4)]
    return painter(photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC), rng)
