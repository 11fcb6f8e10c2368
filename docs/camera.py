"""Runs the single-pixel camera of sensors.md on the sample photo, and draws camera.png.

Run: python docs/camera.py
"""

import re
import shlex
import subprocess
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib.figure import Figure
from PIL import Image

import ccs_cli

DOCS = Path(__file__).resolve().parent
# The left, top, right and bottom of the cup in the photo, in pixels.
CUP = (110, 10, 490, 390)
# The page's first blocks of code export the patterns, measure, and import and decode.
STEPS = 3

blocks = re.findall(r"```(\w+)\n(.*?)```", (DOCS / "sensors.md").read_text("utf-8"), re.S)
with TemporaryDirectory() as folder, chdir(folder):
    Image.open(DOCS / "coffee.png").crop(CUP).save("photo.png")
    variables: dict = {}
    for language, block in blocks[:STEPS]:
        if language == "python":
            exec(block, variables)
        else:
            for line in block.splitlines():
                subprocess.run(shlex.split(line), check=True)
    pictures = {
        "one of the patterns": variables["shown"][120],
        "the scene": variables["scene"],
        "--initial": ccs_cli.Decoder(initial=True).decode("camera.ccs"),
        "decoded": ccs_cli.decode("camera.ccs"),
    }

figure = Figure((8, 2.3), layout="constrained")
panels = figure.subplots(1, len(pictures))
for panel, (title, picture) in zip(panels, pictures.items(), strict=True):
    panel.imshow(picture, cmap="gray", interpolation="nearest")
    panel.set(title=title, xticks=[], yticks=[])
figure.savefig(DOCS / "camera.png", dpi=110)
