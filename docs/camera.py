"""Draws the figures of the pages about sensors, and the README's resolution target.

Run: python docs/camera.py [camera] [target] [block-camera]

The block camera's files are downloaded, unless they are in $CCS_DATA_DIR/block-camera.
"""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

import ccs_cli
from ccs_cli.images.datasets import local_copy

DOCS = Path(__file__).resolve().parent
# The left, top, right and bottom of the cup in the photo, in pixels.
CUP = (110, 10, 490, 390)
# The first blocks of code in sensors.md export the patterns, measure, and import and decode.
CAMERA_STEPS = 3
# The left, top, width and height of the boat in the block camera's field, as on its page.
BOAT = (726, 297, 264, 264)
TARGET_SIDE = 128  # pixels
# Each line of the target: the width of its bars and the size of its digits, in pixels; the digits.
TARGET_LINES = (5, 26, "386"), (4, 20, "5908"), (3, 17, "2683"), (2, 15, "8059")
PAPER, INK = 225, 30  # grey levels


def follow(page, steps=None):
    """Runs a page's first blocks of code in the current folder, and returns their variables."""
    variables = {}
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S)
    for language, block in blocks[:steps]:
        if language == "python":
            exec(block, variables)
        else:
            for line in block.splitlines():
                subprocess.run(shlex.split(line), check=True)
    return variables


def draw(name, pictures, checked=None, inches=2.4, **scale):
    """Saves grey pictures side by side under their titles, and last the map of any `checked`."""
    count = len(pictures) + (checked is not None)
    figure = Figure((inches * count + 0.5, inches + 0.3), layout="compressed")
    panels = figure.subplots(1, count, subplot_kw={"xticks": [], "yticks": []})
    for panel, (title, picture) in zip(panels, pictures.items(), strict=False):
        panel.imshow(picture, "gray", interpolation="nearest", **scale)
        panel.set_title(title, fontsize=10)
    if checked is not None:
        shown = panels[-1].imshow(checked.error_map, "inferno", vmin=0)
        figure.colorbar(shown, label="grey levels")
        panels[-1].set_title(f"--error-map: about {checked.estimated_psnr:.0f} dB", fontsize=10)
    figure.savefig(DOCS / name, dpi=110, bbox_inches="tight")
    Image.open(DOCS / name).convert("RGB").quantize().save(DOCS / name, optimize=True)


def camera():
    Image.open(DOCS / "coffee.png").crop(CUP).save("photo.png")
    variables = follow("sensors.md", CAMERA_STEPS)
    pictures = {
        "one of the patterns": variables["shown"][600],
        "the scene": variables["scene"],
        "--initial": ccs_cli.decode("camera.ccs", initial=True),
        "decoded": ccs_cli.decode("camera.ccs"),
    }
    draw("camera.png", pictures, inches=1.9)


def resolution_target():
    """Groups of three bars, down and across, with digits beside them."""
    image = Image.new("L", (TARGET_SIDE, TARGET_SIDE), PAPER)
    pen, top, margin = ImageDraw.Draw(image), 10, 6
    for width, size, digits in TARGET_LINES:
        length = 5 * width
        for offset in range(0, length, 2 * width):
            pen.rectangle(
                [margin + offset, top, margin + offset + width - 1, top + length - 1], INK
            )
            left = margin + length + 2 * width
            pen.rectangle([left, top + offset, left + length - 1, top + offset + width - 1], INK)
        corner = TARGET_SIDE - margin, top + length / 2
        pen.text(corner, digits, INK, ImageFont.load_default(size), anchor="rm")
        top += length + 12
    return np.asarray(image)


def target():
    scene, checked, titled = resolution_target(), {}, {}
    for name in ("walsh", "gsm"):
        patterns = ccs_cli.sensing_matrix(name, "10%", shape=scene.shape)
        y = ccs_cli.export_measurements(ccs_cli.encode(scene, matrix=patterns, plain=True))["y"]
        imported = ccs_cli.import_measurements(y, patterns, value_range=(0, 255))
        (checked[name],) = ccs_cli.Decoder().check(imported)
        pixels = checked[name].picture.pixels
        psnr = 10 * np.log10(255**2 / np.mean((pixels - scene) ** 2))
        titled[f"{name} at 10%: {psnr:.1f} dB"] = pixels
    draw("target.png", {"the scene, 128×128": scene, **titled}, vmin=0, vmax=255)
    by_walsh, _ = titled.items()
    pictures = dict([("the scene", scene), by_walsh])
    draw("accuracy.png", pictures, checked["walsh"], vmin=0, vmax=255)


def block_camera():
    if local := local_copy("block-camera"):
        for path in local.glob("*.mat"):
            shutil.copyfile(path, path.name)
    follow("block-camera.md")
    linear = ccs_cli.decode("boat.ccs", matrix="phi_0_10_1089.mat", crop=BOAT, initial=True)
    pictures = {"--initial": np.rot90(linear), "decoded": np.rot90(Image.open("boat.png"))}
    draw("block-camera.png", pictures, inches=2.9)


FIGURES = {"camera": camera, "target": target, "block-camera": block_camera}
for wanted in sys.argv[1:] or FIGURES:
    with TemporaryDirectory() as folder, chdir(folder):
        FIGURES[wanted]()
