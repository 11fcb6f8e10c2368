"""Synthetic pictures that are unlike photographs: periodic, binary, one-pixel and saturated."""

import numpy as np

BAYER = np.array([[0, 8, 2, 10], [12, 4, 14, 6], [3, 11, 1, 9], [15, 7, 13, 5]])  # for dithering
KINDS = "checker stripes sine dither noise dots lines zone saturated mosaic halftone blocks".split()


def pattern(kind, seed, photo, side=48, colour=False):
    """An 8-bit picture between two random greys or colours, or between black and white."""
    rng = np.random.default_rng(seed)
    down, across = np.mgrid[:side, :side]
    size, angle = rng.integers(1, 6), rng.uniform(0, np.pi)
    top, left = rng.integers(0, 300, 2)
    grey = photo[top : top + side, left : left + side, 1] / 255
    waves = np.cos(across * 2 * np.pi / (size + 2)) + np.cos(down * 2 * np.pi / (size + 2))
    along = across * np.cos(angle) + down * np.sin(angle)
    square = np.ones((size + 1, size + 1))
    share = {
        "checker": (across // size + down // size) % 2,
        "stripes": (across if angle < 1.5 else down) % (size + 1) < (size + 1) / 2,
        "sine": 0.5 + 0.5 * np.cos(along * rng.uniform(0.3, 3.1)),
        "dither": 16 * grey > BAYER[down % 4, across % 4] + 0.5,
        "noise": rng.random((side, side)) < 0.5,
        "dots": rng.random((side, side)) < 0.002 * size,
        "lines": (across % (7 * size) == 3) | (down % (9 * size) == 2),
        "zone": 0.5 + 0.5 * np.cos(np.pi * (across**2 + down**2) / (side * size)),
        "saturated": np.clip((grey - grey.mean()) * 6 * size + 0.5, 0, 1),
        "mosaic": grey * np.choose(down % 2 + across % 2, [0.5, 1, 0.6]),
        "halftone": grey > 0.5 + waves / 4,
        "blocks": np.kron(rng.random((side, side)) < 0.5, square)[:side, :side],
    }[kind].astype(float)
    first, second = rng.integers(0, 256, (2, 3))
    if rng.random() < 0.5:
        first, second = 255 * (first > 127), 255 * (first <= 127)
    pixels = np.rint(first + (second - first) * share[..., None]).astype(np.uint8)
    return pixels if colour else pixels[..., 0]
