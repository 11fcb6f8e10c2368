"""The global GSM in patterns of ±1."""

import math
import struct
import subprocess
import sys
from hashlib import shake_128

import numpy as np
import pytest
from conftest import psnr
from PIL import Image
from scipy.linalg import hadamard

import ccs_cli


def walsh(size):
    return sorted(hadamard(size), key=lambda row: np.count_nonzero(np.diff(row)))


def specified_patterns(height, width, count):
    """Step by step as formats/matrices.md says."""
    side = 8 if 16 in (height, width) else 16
    down, across = height // side, width // side
    squares, ranks = down * across, side**2

    def rarity(u, v):
        return (10 * u + 7) * (10 * v + 7) * ((2 * u + 1) ** 2 + (2 * v + 1) ** 2) ** 2

    functions = sorted(np.ndindex(side, side), key=lambda function: rarity(*function))
    bands = [range(1)]
    while (rank := bands[-1].stop) < ranks:
        bands.append(range(rank, min(rank + max(2 * (rank // 4), 2), ranks)))
    stream = shake_128(f"ccs gsm {height} {width}".encode()).digest(8 * ranks * squares)
    f, g = np.reshape(struct.unpack(f"<{2 * ranks * squares}I", stream), (2, ranks, squares))

    def zigzag(code):
        p, q = divmod(code, across)
        return p + q, p if (p + q) % 2 else q

    inside, of_lines, of_columns = walsh(side), walsh(down), walsh(across)
    turns, patterns = [], []
    for band in bands:
        delay = math.sqrt(rarity(*functions[(band.start + band.stop) // 2]))
        delay *= math.sqrt(math.sqrt(delay)) if height * width <= 4096 else 1
        for index, channel in enumerate(band):
            shown = []
            for square in range(squares):
                u, v = functions[sorted(band, key=f[:, square].item)[index]]
                sign = -1 if channel and f[channel, square] % 2 else 1
                shown.append(sign * np.outer(inside[u], inside[v]))
            plane = np.reshape(shown, (down, across, side, side)).swapaxes(1, 2)
            codes = sorted(range(squares), key=g[channel].item if channel else zigzag)
            for j, code in enumerate(codes):
                signs = np.outer(of_lines[code // across], of_columns[code % across])
                patterns.append((plane, signs[:, None, :, None]))
                t = 32 * j + 16
                turn = delay * ((t + squares) / (33 * squares - t))
                turns.append(turn if channel else 0)
    first = np.argsort(turns, kind="stable")[:count]
    return np.array([np.multiply(*patterns[index]).reshape(height, width) for index in first])


@pytest.mark.parametrize(("shape", "ratio"), [((16, 16), 1), ((16, 64), 1), ((128, 64), 0.1)])
def test_the_patterns_are_those_of_the_specification(shape, ratio):
    patterns = ccs_cli.export_patterns(matrix="gsm", ratio=ratio, shape=shape)["patterns"]
    assert np.array_equal(patterns, specified_patterns(*shape, len(patterns)))
    rows = patterns.reshape(len(patterns), -1).astype(np.float32)
    assert np.array_equal(rows @ rows.T, math.prod(shape) * np.eye(len(rows)))


@pytest.fixture
def scene(photo):
    return np.asarray(Image.fromarray(photo[:, 100:500]).convert("L").resize((128, 128)))


def test_a_lower_ratio_is_a_prefix_of_a_higher_one(scene):
    more, fewer = (ccs_cli.encode(scene, ratio, matrix="gsm", plain=True) for ratio in (0.5, 0.1))
    (y,) = fewer.measurements()
    assert np.array_equal(y, more.measurements()[0][: len(y)])
    assert np.array_equal(y, ccs_cli.load(more.trim(0.1).to_bytes()).measurements()[0])


def test_it_gives_a_better_picture_than_walsh_patterns(scene):
    gsm, zigzag = (
        psnr(ccs_cli.decode(ccs_cli.encode(scene, 0.25, matrix=kind)), scene)
        for kind in ("gsm", "walsh")
    )
    assert gsm > zigzag + 1.5


def test_readings_in_pairs_come_back_as_the_scene(scene):
    small = scene[::4, ::4] / 255
    patterns = ccs_cli.export_patterns(matrix="gsm", ratio=1, shape=small.shape)["patterns"]
    lit = np.stack([patterns > 0, patterns < 0], 1).reshape(-1, *small.shape)
    encoded = ccs_cli.import_measurements((lit * small).sum((1, 2)), "gsm", (32, 32), pairs=True)
    assert psnr(ccs_cli.decode(encoded), small, 1) > 60


@pytest.mark.parametrize("shape", [(8, 8), (48, 64)])
def test_other_sides_are_refused(shape):
    with pytest.raises(ccs_cli.CcsError, match="powers of two from 16"):
        ccs_cli.encode(np.zeros(shape, np.uint8), 0.5, matrix="gsm")


def test_encoding_needs_no_torch():
    program = (
        "import sys, numpy, ccs_cli; ccs_cli.encode(numpy.eye(32), matrix='gsm').to_bytes(); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
