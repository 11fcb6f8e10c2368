"""Simulated experiments with a single-pixel or block camera: correct ones, and ones with a mistake.

    python tests/simulation.py --seed 1             # both kinds, judged by the linear image
    python tests/simulation.py --seed 1 --network   # correct ones also by the default decoder

`correct(number, seed)` and `mistaken(number, seed)` each make one experiment, always the same.
"""

import argparse
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.linalg import hadamard
from skimage import data

import ccs_cli

COFFEE = Path(__file__).resolve().parent.parent / "docs" / "coffee.png"
BUNDLED_PHOTOS = "camera", "astronaut", "chelsea", "coins", "moon", "brick", "rocket"
SCENES = "photo", "beam", "grating", "text", "stars", "dark"
WALSH = "walsh signed", "walsh on-off", "walsh pairs"
GSM = "gsm on-off", "gsm pairs"
FOURIER = "fourier 3", "fourier 4"
DENSE = "gaussian", "random on-off", "random pairs", "hadamard on-off"
BLOCKS = "gaussian blocks", "on-off blocks"
PATTERNS = *WALSH, *GSM, *FOURIER, *DENSE, *BLOCKS
RATIOS = 0.05, 0.1, 0.25, 0.5, 1.0
MOST_DENSE_ROWS = 1024  # more would only take longer
EQUAL_ABOVE = 45.0  # dB; higher scores count as this
MOST_LOSS = 1.5  # dB


@dataclass(frozen=True)
class Experiment:
    """`options` are what the user gives `import_measurements` beside readings and matrix."""

    name: str
    truth: np.ndarray  # (height, width), or (frames, height, width)
    readings: np.ndarray
    matrix: object
    options: dict = field(default_factory=dict)
    noise: float = 0.0  # the true sigma of a reading
    control: "Experiment | None" = None  # the same without its mistake
    cause: str = ""  # what a refusal of the mistake must name
    knows_mean: bool = True  # whether the readings still tell the scene's mean

    def imported(self, notices=None, **options):
        notify = ([] if notices is None else notices).append
        options = self.options | options
        return ccs_cli.import_measurements(self.readings, self.matrix, notify=notify, **options)

    def ideally_imported(self):
        """With the true noise stated, and nothing chosen or corrected."""
        return self.imported(noise=self.noise, steady=False, check=False)

    def decoded(self, encoded, **options):
        own = self.matrix if isinstance(self.matrix, np.ndarray) else None
        pictures = ccs_cli.Decoder(matrix=own, **options).batch([encoded])[0]
        return np.squeeze([picture.pixels for picture in pictures])

    def psnr(self, scene):
        """With the truth's range as the peak, and at most EQUAL_ABOVE."""
        if scene.shape != self.truth.shape:
            return 0.0
        error = scene - self.truth
        error = error if self.knows_mean else error - error.mean()
        squared = np.mean(error**2) / np.ptp(self.truth) ** 2
        return min(-10 * np.log10(squared + 1e-30), EQUAL_ABOVE)

    def score(self, encoded, **options):
        return self.psnr(self.decoded(encoded, **options))


@cache
def _photos():
    arrays = [getattr(data, name)() for name in BUNDLED_PHOTOS]
    images = [Image.open(COFFEE), *map(Image.fromarray, arrays)]
    return [image.convert("L") for image in images]


def _photo(side, random):
    image = _photos()[random.integers(len(_photos()))]
    size = int(min(image.size) * random.uniform(0.5, 1))
    left, top = (int(random.integers(length - size + 1)) for length in image.size)
    part = image.crop((left, top, left + size, top + size))
    return np.asarray(part.resize((side, side), Image.Resampling.LANCZOS)) / 255


def _beam(side, random):
    """A Gaussian beam or a disc, near the centre."""
    down, across = np.indices((side, side)) - side * random.uniform(0.4, 0.6, (2, 1, 1))
    radius = np.hypot(down, across) / (side * random.uniform(0.07, 0.2))
    return np.exp(-(radius**2) / 2) if random.random() < 0.6 else 1.0 * (radius < 1.5)


def _grating(side, random):
    """Bars that line up with the pixels, or fringes at any angle."""
    down, across = np.indices((side, side))
    period = side / random.choice([2, 4, 8])
    if random.random() < 0.5:
        along = (down, across)[random.integers(2)]
        return 0.1 + 0.8 * (along % period < period / 2)
    angle, phase = random.uniform(0, np.pi, 2)
    along = down * np.sin(angle) + across * np.cos(angle)
    return 0.5 + 0.4 * np.cos(2 * np.pi * along / (1.3 * period) + phase)


def _text(side, random):
    paper, size = random.choice([0, 255]), int(random.integers(10, max(side // 3, 13)))
    image = Image.new("L", (side, side), int(paper))
    for top in range(0, side, size + 3):
        words = "".join(random.choice(list("ABEGHKRSacegmnst0358  "), 20))
        font = ImageFont.load_default(size)
        ImageDraw.Draw(image).text((1, top), "E" + words, int(255 - paper), font=font)
    return np.asarray(image) / 255


def _stars(side, random):
    scene = 0.2 * _photo(side, random) * (random.random() < 0.3)
    count = random.integers(2, side // 4 + 2)
    scene.flat[random.choice(side**2, count, replace=False)] += random.uniform(0.3, 1, count)
    return scene


def _dark(side, random):
    """A photo of which only the brightest parts are lit."""
    photo = _photo(side, random)
    return (photo / photo.max()) ** 6


def scene_of(kind, side, random):
    """One of SCENES, from 0 to about 1."""
    makers = dict(zip(SCENES, (_photo, _beam, _grating, _text, _stars, _dark), strict=True))
    return makers[kind](side, random)


def named_readings(scene, named):
    """What a camera reads under named patterns."""
    encoded = ccs_cli.encode(scene.astype(np.float32), matrix=named, plain=True)
    return ccs_cli.export_measurements(encoded)["y"].ravel().astype(np.float64)


def _named_camera(kind, scene, ratio, ordering):
    options = {"shape": scene.shape}
    if kind in FOURIER:
        phases = int(kind[-1])
        readings = named_readings(scene, ccs_cli.sensing_matrix("fourier", ratio, phases=phases))
        return readings, ccs_cli.sensing_matrix("fourier", phases=phases), options
    name, shown = kind.split()
    ordering = ordering if name == "walsh" else None
    signed = named_readings(scene, ccs_cli.sensing_matrix(name, ratio, ordering=ordering))
    pairs = (scene.sum() + np.outer(signed, [1, -1])) / 2
    readings = {"signed": signed, "on-off": pairs[:, 0], "pairs": pairs.ravel()}[shown]
    matrix = ccs_cli.sensing_matrix(name, ordering=ordering)
    return readings, matrix, options | {"pairs": shown == "pairs"}


def _own_camera(kind, scene, ratio, random):
    block = min(len(scene) // 2, 32) if kind in BLOCKS else len(scene)
    rows = min(max(round(ratio * block**2), 4), MOST_DENSE_ROWS)
    if kind.startswith("gaussian"):
        patterns = random.standard_normal((rows, block**2), np.float32)
    elif kind == "hadamard on-off":
        chosen = np.append(0, 1 + random.permutation(block**2 - 1))[:rows]
        down, across = hadamard(block)[[chosen // block, chosen % block]]
        patterns = 1.0 * (down[:, :, None] * across[:, None] > 0).reshape(rows, -1)
    else:
        patterns = random.integers(0, 2, (rows, block**2)).astype(np.float32)
    count = len(scene) // block
    blocks = scene.reshape(count, block, count, block).transpose(1, 3, 0, 2)
    readings = np.squeeze(patterns @ blocks.reshape(block**2, -1))
    options = {"shape": scene.shape}
    if kind != "random pairs":
        return readings, patterns, options
    pairs = np.stack([readings, scene.sum() - readings], 1)
    return pairs.ravel(), 2 * patterns - 1, options | {"pairs": True}


def experiment(scene, kind, ratio, noise_level, random, ordering="zigzag", name=""):
    """A correct one with patterns of that `kind`.

    `noise_level` is the noise of a reading by a pattern of length 1, over the scene's range.
    """
    if kind in WALSH + GSM + FOURIER:
        readings, matrix, options = _named_camera(kind, scene, ratio, ordering)
        length = len(scene) / (1 if kind == "walsh signed" else 2)
    else:
        readings, matrix, options = _own_camera(kind, scene, ratio, random)
        length = matrix.std() * matrix.shape[1] ** 0.5
    noise = float(noise_level * np.ptp(scene) * length)
    readings = readings + random.normal(0, noise, readings.shape)
    name = f"{name}, {kind}, {len(scene)} px, {ratio:.0%}, noise {noise_level:.1%}"
    return Experiment(name, scene, readings, matrix, options, noise)


def correct(number, seed=0):
    """Any 78 numbers in a row hold every kind of scene under every kind of pattern."""
    random = np.random.default_rng([seed, 0, number])
    subject, kind = SCENES[number % len(SCENES)], PATTERNS[number % len(PATTERNS)]
    side = random.choice([16, 32, 64] if kind in DENSE else [16, 32, 64, 128])
    noise_level = random.choice([0, 0, 0.004, 0.015, 0.04])
    ordering = random.choice(["zigzag", "zigzag", "sequency", "cake-cutting"])
    scene, ratio = scene_of(subject, side, random), random.choice(RATIOS)
    return experiment(scene, kind, ratio, noise_level, random, str(ordering), f"{number} {subject}")


def _forgetting(option):
    def spoil(right, random):
        options = {name: value for name, value in right.options.items() if name != option}
        matrix = right.matrix if option == "pairs" else ccs_cli.sensing_matrix("fourier")
        if option == "ordering":
            matrix = ccs_cli.sensing_matrix("walsh")
        return replace(right, matrix=matrix, options=options, cause=f"--{option}")

    return spoil


def _changing(change, cause, **fields):
    def spoil(right, random):
        readings = change(right.readings.copy(), random)
        return replace(right, readings=readings, cause=cause, **fields)

    return spoil


def _drift(y, random):
    time = np.linspace(0, random.uniform(2, 8), len(y)) + random.uniform(0, 6)
    lamp = 1 + random.uniform(0.005, 0.03) * np.sin(time)
    return y * lamp / lamp.mean()


def _hum(y, random):
    time = 2 * np.pi * np.arange(len(y)) / random.uniform(5, 40) + random.uniform(0, 6)
    return y * (1 + random.uniform(0.003, 0.01) * np.sin(time))


def _spikes(y, random):
    count = random.integers(1, 6)
    y[random.choice(len(y), count)] += random.uniform(0.1, 0.5, count) * y.max()
    return y


def _dropout(y, random):
    y[random.integers(8, len(y))] = 0
    return y


def _missed_trigger(y, random):
    return np.append(np.delete(y, random.integers(8, len(y) * 3 // 4)), y[-1])


def _as_table(right, random):
    """Each signed reading at the numbers of sign changes of its pattern."""
    side = len(right.truth)
    down, across = np.indices((side, side)).reshape(2, -1)
    diagonal = down + across
    zigzag = np.lexsort((np.where(diagonal % 2, down, across), diagonal))
    table = np.zeros(side**2)
    table[zigzag[: len(right.readings)]] = right.readings
    return replace(right, readings=table.reshape(side, side), cause="table")


_LIT = "walsh on-off", "walsh pairs", "random on-off", "fourier 4", "gsm pairs"
_PAIRED = "walsh pairs", "random pairs", "gsm pairs"
# For each mistake: the patterns with which it is made, and how it spoils a correct experiment.
MISTAKES = {
    "natural order": (WALSH, _forgetting("ordering")),
    "diagonal order": (WALSH, _forgetting("ordering")),
    "sequency order": (WALSH, _forgetting("ordering")),
    "pairs forgotten": (_PAIRED, _forgetting("pairs")),
    "phases forgotten": (("fourier 3",), _forgetting("phases")),
    "pairs in columns": (_PAIRED, _changing(lambda y, _: y.reshape(-1, 2), "complement")),
    "pairs in halves": (_PAIRED, _changing(lambda y, _: y.reshape(-1, 2).T.ravel(), "half")),
    "table": (("walsh signed",), _as_table),
    "frames": (WALSH, _changing(lambda y, _: y.T, "frames")),
    "one vector": (BLOCKS, _changing(lambda y, _: y.ravel(), "vector")),
    "AC coupling": (("walsh on-off",), _changing(lambda y, _: y - y.mean(), "", knows_mean=False)),
    "first lost": (_LIT, _changing(lambda y, _: y[1:], "reading")),
    "missed trigger": (_LIT, _changing(_missed_trigger, "reading")),
    "drift": (_LIT, _changing(_drift, "drift")),
    "dark level": (_LIT, _changing(lambda y, random: y + random.uniform(0.02, 0.3) * y[0], "dark")),
    "hum": (_LIT, _changing(_hum, "hum")),
    "spikes": (_LIT, _changing(_spikes, "reading")),
    "dropout": (_LIT, _changing(_dropout, "reading")),
}


def _video(right, kind, ratio, random):
    """The scene moving sideways, in more frames than it has readings: (readings, frames)."""
    shifts = np.arange(len(right.readings) + 20) // 4
    steps = np.stack([np.roll(right.truth, shift, 1) for shift in range(len(right.truth))])
    each = np.stack([_named_camera(kind, scene, ratio, "zigzag")[0] for scene in steps], 1)
    readings = each[:, shifts % len(steps)]
    readings = readings + random.normal(0, right.noise, readings.shape)
    matrix = ccs_cli.sensing_matrix("walsh", ratio)
    return replace(right, truth=steps[shifts % len(steps)], readings=readings, matrix=matrix)


def mistaken(number, seed=0):
    """The mistakes come in turn. Each is made on a scene that has enough readings to show it."""
    random = np.random.default_rng([seed, 1, number])
    mistake = list(MISTAKES)[number % len(MISTAKES)]
    kinds, spoil = MISTAKES[mistake]
    kind = str(random.choice(kinds))
    subject = random.choice(["photo", "photo", "photo", "beam", "text", "dark"])
    side = random.choice([32, 64] if kind in DENSE else [32, 64, 128])
    ratio = random.choice([0.25, 0.5, 1.0])
    if mistake == "frames":
        side, ratio = 16, 0.25
    ordering = mistake.split()[0] if mistake.endswith("order") else "zigzag"
    scene, noise_level = scene_of(subject, side, random), random.choice([0, 0.002, 0.008])
    name = f"{number} {mistake}: {subject}"
    right = experiment(scene, kind, ratio, noise_level, random, ordering, name)
    if mistake == "frames":
        right = _video(right, kind, ratio, random)
        return replace(spoil(right, random), matrix="walsh", control=right)
    return replace(spoil(right, random), control=right)


def harm(experiment, network=False):
    """The dB that a correct experiment loses by import's choices, and import's notices.

    By the linear image, the true noise is stated on both sides. By the network, only on the ideal.
    """
    notices = []
    ideal = experiment.ideally_imported()
    found = experiment.imported(notices, **({} if network else {"noise": experiment.noise}))
    scores = [experiment.score(each, initial=not network) for each in (ideal, found)]
    return scores[0] - scores[1], notices


def outcome(experiment):
    """Whether a mistake was put right or refused with its cause, and what import said."""
    notices = []
    try:
        found = experiment.imported(notices, noise=experiment.noise)
    except ccs_cli.CcsError as error:
        return bool(experiment.cause) and experiment.cause in str(error), f"refused: {error}"
    ideal = experiment.control.decoded(experiment.control.ideally_imported(), initial=True)
    loss = experiment.psnr(ideal) - experiment.score(found, initial=True)
    return loss <= MOST_LOSS, f"{loss:.1f} dB lost; {'; '.join(notices)}"


def _report_correct(count, seed, network):
    losses, refused, noticed = [], 0, 0
    for each in (correct(number, seed) for number in range(count)):
        try:
            loss, notices = harm(each, network)
        except ccs_cli.CcsError as error:
            refused += 1
            print(f"{each.name}: refused: {error}")
            continue
        losses.append(loss)
        noticed += bool(notices)
        if notices or loss > MOST_LOSS:
            print(f"{each.name}: {loss:.1f} dB lost; {'; '.join(notices)}")
    harmed = sum(loss > MOST_LOSS for loss in losses)
    print(f"{count} correct: {refused} refused, {harmed} harmed, {noticed} with a notice")
    print(f"mean loss {np.mean(losses):.2f} dB, worst {max(losses):.2f} dB")


def _report_mistaken(count, seed):
    good = 0
    for each in (mistaken(number, seed) for number in range(count)):
        is_good, words = outcome(each)
        good += is_good
        if not is_good:
            print(f"{each.name}: {words}")
    print(f"{count} with a mistake: {good} right, or refused with the cause")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--correct", type=int, default=300)
    parser.add_argument("--mistaken", type=int, default=100)
    parser.add_argument("--network", action="store_true")
    arguments = parser.parse_args()
    if arguments.correct:
        _report_correct(arguments.correct, arguments.seed, arguments.network)
    if arguments.mistaken:
        _report_mistaken(arguments.mistaken, arguments.seed)
