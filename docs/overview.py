"""Senses and decodes the sample photo with `global`, and draws each step in overview.png.

Run: python docs/overview.py
"""

import io
import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import ccs_cli

DOCS = Path(__file__).resolve().parent
# The left, top, right and bottom of the part of the photo that is the scene, in pixels.
CROP = (232, 120, 424, 312)
RATIO = "1/16"

# The drawing's unit is one of its pixels, and y runs down.
WIDTH = 1200
HEIGHT = 400
DPI = 100
SIDE = 230  # of a picture; the measurements are drawn to the same scale
MIDDLE = 185  # the height at which the pictures and the arrows between them are centred
SCENE_X = 125
MEASUREMENTS_X = 378
INITIAL_X = 640
RESULT_X = 1075
MRBS_X = np.linspace(795, 920, 3)  # three boxes stand for all MRBs
REUSE_Y = 345  # the height of the line that takes the measurements to the MRBs
REUSE_COLOUR = "#c2410c"
COLOURS = 256  # in the file's palette, which keeps it small

scene = np.asarray(Image.open(DOCS / "coffee.png").convert("L").crop(CROP))
encoded = ccs_cli.encode(scene, RATIO, model="global", plain=True)
(y,) = encoded.measurements()
initial = ccs_cli.decode(encoded, initial=True)
result = ccs_cli.decode(encoded)

figure = Figure((WIDTH / DPI, HEIGHT / DPI), DPI)
axes = figure.add_axes((0, 0, 1, 1))
axes.set_axis_off()


def show(picture, x, title, caption, side=SIDE):
    """Draws a picture in grey levels, with a title above and a caption below."""
    extent = x - side / 2, x + side / 2, MIDDLE + side / 2, MIDDLE - side / 2
    axes.imshow(picture, "gray", vmin=0, vmax=255, extent=extent, interpolation="nearest")
    axes.text(x, MIDDLE - side / 2 - 32, title, ha="center", size=13, weight="bold")
    axes.text(x, MIDDLE - side / 2 - 10, caption, ha="center", size=11)


def arrow(start, end, colour="black"):
    style = {"arrowstyle": "-|>", "color": colour, "linewidth": 1.6, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=style)


def box(x, name, rotation=0):
    """Draws a step of the model on the line of arrows."""
    style = {"boxstyle": "round,pad=0.45", "facecolor": "#dbeafe", "edgecolor": "#1d4ed8"}
    axes.text(x, MIDDLE, name, ha="center", va="center", size=12, rotation=rotation, bbox=style)


def score(picture):
    return f"{peak_signal_noise_ratio(scene, picture):.1f} dB"


# The measurements are laid out as a square, with 0 as mid-grey.
per_side = math.ceil(y.size**0.5)
y_side = SIDE * per_side / len(scene)
y_as_picture = 127.5 + 40 * np.resize(y, (per_side, per_side)) / np.median(np.abs(y))
show(scene, SCENE_X, "scene x", f"{scene.size:,} pixels")
show(y_as_picture, MEASUREMENTS_X, "y = Φx", f"{y.size:,} measurements", y_side)
show(initial, INITIAL_X, "initial reconstruction", score(initial))
show(result, RESULT_X, "result", score(result))

arrow((SCENE_X + SIDE / 2, MIDDLE), (MEASUREMENTS_X - y_side / 2, MIDDLE))
arrow((MEASUREMENTS_X + y_side / 2, MIDDLE), (INITIAL_X - SIDE / 2, MIDDLE))
arrow((INITIAL_X + SIDE / 2, MIDDLE), (RESULT_X - SIDE / 2, MIDDLE))
box((SCENE_X + SIDE / 2 + MEASUREMENTS_X - y_side / 2) / 2 - 4, "GSM")
box((MEASUREMENTS_X + y_side / 2 + INITIAL_X - SIDE / 2) / 2 - 4, "linear")

reuse_xs = MEASUREMENTS_X, MEASUREMENTS_X, MRBS_X[-1]
axes.plot(reuse_xs, (MIDDLE + y_side / 2, REUSE_Y, REUSE_Y), color=REUSE_COLOUR, linewidth=1.6)
for x in MRBS_X:
    box(x, "MRB", rotation=90)
    arrow((x, REUSE_Y), (x, MIDDLE + 28), REUSE_COLOUR)
reuse = "every MRB reuses the measurements"
axes.text(INITIAL_X, REUSE_Y + 26, reuse, ha="center", size=12, color=REUSE_COLOUR)

axes.set(xlim=(0, WIDTH), ylim=(HEIGHT, 0))
figure.savefig(drawn := io.BytesIO(), format="png")
Image.open(drawn).convert("RGB").quantize(COLOURS).save(DOCS / "overview.png", optimize=True)
