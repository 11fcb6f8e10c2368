"""Scores the estimate of the error against the truth, on Set11 at 25%.

Run it in docs/results: python ../estimates.py > estimates.json
"""

import json

import numpy as np
from PIL import Image

import ccs_cli
from ccs_cli.images.datasets import dataset_images

RATIO = "25%"
SQUARE = 8  # pixels: maps are compared by the RMS error in squares of this side
SENSING = {
    "global": {"model": "global"},
    "gaussian, 33×33": {"matrix": ccs_cli.sensing_matrix("gaussian", RATIO, block=33)},
    "gsm": {"matrix": "gsm"},
    "walsh": {"matrix": "walsh"},
}


def by_square(errors: np.ndarray) -> np.ndarray:
    """The RMS of each square."""
    squares = errors.reshape(len(errors) // SQUARE, SQUARE, -1, SQUARE)
    return np.sqrt(np.square(squares).mean((1, 3))).ravel()


def score(image: np.ndarray, options: dict) -> tuple[float, float]:
    """The estimated PSNR less the true one, and the map's correlation with the true error."""
    (checked,) = ccs_cli.Decoder().check(ccs_cli.encode(image, RATIO, plain=True, **options))
    errors = checked.picture.pixels - image.astype(float)
    psnr = 10 * np.log10(255**2 / np.square(errors).mean())
    correlation = np.corrcoef(by_square(errors), by_square(checked.error_map))[0, 1]
    return checked.estimated_psnr - psnr, correlation


if __name__ == "__main__":
    images = [np.asarray(Image.open(path).convert("L")) for path in dataset_images("set11")]
    records = []
    for name, options in SENSING.items():
        differences, correlations = np.transpose([score(image, options) for image in images])
        record = {"patterns": name, "bias": differences.mean(), "off_by": abs(differences).mean()}
        records.append(record | {"worst": abs(differences).max(), "map": correlations.mean()})
    print(json.dumps(records, indent=1))
