"""A folder of reconstructions that other code made, as a method: `bench --results`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ccs_cli.bench.methods import Outcome, Task
from ccs_cli.bench.protocols import read_first_page
from ccs_cli.errors import CcsError
from ccs_cli.exchange.arrays import read_array
from ccs_cli.images.folders import is_visible_file, list_images, walk_tree
from ccs_cli.images.planes import studio_luma, to_ycbcr

_ARRAY_SUFFIXES = (".npy", ".npz", ".mat")
_END_OF_WORD = re.compile(r"[\W_]|$")
# What other code uses for white: 1 in floats, or the largest number of 8 or of 16 bits.
_WHITES = (1, 255, 65535)
# A picture's mean may be this many times white. That leaves room for a network that overshoots.
_MAX_MEAN_OVER_WHITE = 2


def _match(folder: Path, images: Sequence[Path]) -> dict[Path, Path]:
    """For each image, the one file in the tree whose name begins with the image's, in any case.

    A file belongs to the longest name that fits: img_1_2_out.png to img_1_2, and not to img_1.
    """
    images_by_name = defaultdict(set)
    for image in images:
        for name in (image.name, image.stem):
            images_by_name[name.casefold()].add(image)
    arrays = [path for path in walk_tree(folder) if path.suffix.lower() in _ARRAY_SUFFIXES]
    matched: dict[Path, Path] = {}
    for file in [*list_images(folder), *filter(is_visible_file, arrays)]:
        name = file.name.casefold()
        beginnings = {name[: end.start()] for end in _END_OF_WORD.finditer(name)}
        if fitting := beginnings & images_by_name.keys():
            image, *namesakes = sorted(images_by_name[max(fitting, key=len)])
            if namesakes:
                raise CcsError(f"{file} may be the result for {image} or for {namesakes[0]}")
            if matched.setdefault(image, file) != file:
                raise CcsError(f"{matched[image]} and {file} are both results for {image.name}")
    if missing := [image for image in images if image not in matched]:
        raise CcsError(
            f"{folder} has no result for {len(missing)} of the {len(images)} images; "
            f"the name of one should begin with {missing[0].stem}"
        )
    return matched


def _read(file: Path) -> np.ndarray:
    """The samples of an image file or an array, in their own units, with any channels last."""
    if file.suffix.lower() not in _ARRAY_SUFFIXES:
        return read_first_page(file).pixels
    array = read_array(file).squeeze()
    has_channels_first = array.ndim == 3 and len(array) == 3 and array.shape[2] != 3
    return np.moveaxis(array, 0, 2) if has_channels_first else array


def _find_whites(files: Sequence[Path]) -> dict[np.dtype, int]:
    """The value of white, for each type of sample among the files.

    The brightest picture decides, so that one dark picture is not taken to run from 0 to 1.
    """
    whites: dict[np.dtype, int] = {}
    for file in files:
        samples = _read(file)
        mean = samples.mean(dtype=np.float64)
        choices = _WHITES if samples.dtype.kind == "f" else _WHITES[1:]
        white = next((each for each in choices if mean <= _MAX_MEAN_OVER_WHITE * each), None)
        if white is None or not np.isfinite(samples).all():
            raise CcsError(f"{file} must hold finite values from 0 to 1, to 255 or to 65535")
        whites[samples.dtype] = max(white, whites.get(samples.dtype, 0))
    return whites


class ResultsFolder:
    """Answers each task with the file that belongs to its image.

    All files are matched and read once when it is made, so that a bad one fails before the run.
    """

    def __init__(self, folder: Path, images_by_set: Mapping[str, Sequence[Path]]) -> None:
        subfolders = {path.name.casefold(): path for path in folder.iterdir() if path.is_dir()}
        self.files: dict[Path | None, Path] = {}  # by the path of the image
        for dataset, images in images_by_set.items():
            its_folder = subfolders.get(Path(dataset).name.casefold(), folder)
            self.files.update(_match(its_folder, images).items())
        self._whites = _find_whites(list(self.files.values()))

    def __call__(self, task: Task) -> Outcome:
        file = self.files[task.path]
        samples = _read(file)
        white = self._whites[samples.dtype]
        levels = samples.astype(np.float64) * (255 / white)
        corrections = [] if white == 255 else [f"scaled from a white of {white}"]
        if levels.shape == (*task.image.shape, 3):  # RGB, where luma is scored
            # Three equal channels are luma already, in whatever range the protocol has.
            is_colour = np.ptp(levels, axis=2).any()
            if is_colour:
                corrections.append("luma taken from RGB")
            if is_colour and task.studio_range:
                levels = 255 * studio_luma(levels / 255)
            else:
                levels = to_ycbcr(levels)[0]
        if levels.shape != task.image.shape:
            raise CcsError(
                f"{file} has the shape {levels.shape}, but its image is scored as "
                f"{task.image.shape}; crop any padding, and check --protocol, --scale and --rgb"
            )
        return Outcome(levels, corrections=tuple(corrections))
