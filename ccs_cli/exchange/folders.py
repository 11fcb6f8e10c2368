"""Patterns as a folder of image files, which is how projectors take them."""

import re
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from ccs_cli.atomic import OccupiedError
from ccs_cli.errors import CcsError, FormatError
from ccs_cli.images.folders import list_images
from ccs_cli.limits import check_array_size, spell


def _counting_order(path: Path) -> list[str | int]:
    """A sorting key that compares runs of digits as numbers, so 2.png comes before 10.png."""
    parts = re.split(r"(\d+)", path.as_posix())  # every second part is a run of digits
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _read_pattern(path: Path) -> np.ndarray:
    """The grey samples of one image file: (height, width)."""
    from ccs_cli.images.convert import to_grey
    from ccs_cli.images.read import read_image

    try:
        first, *others = read_image(path)
    except CcsError as error:
        raise type(error)(f"{path.name}: {error}") from error
    if others:
        raise FormatError(f"{path.name} has several pages; each pattern needs a file of its own")
    return to_grey(first).pixels


def read_folder(folder: Path) -> np.ndarray:
    """The samples of a folder's images, in the order of their names: (files, height, width)."""
    paths = sorted(list_images(folder), key=_counting_order)
    if not paths:
        raise FormatError("the folder holds no images")
    first = _read_pattern(paths[0])
    check_array_size((len(paths), *first.shape))
    patterns = np.empty((len(paths), *first.shape), first.dtype)
    for index, path in enumerate(paths):
        pixels = _read_pattern(path)
        if (pixels.shape, pixels.dtype) != (first.shape, first.dtype):
            this, usual = (f"{spell(each.shape)} of {each.dtype}" for each in (pixels, first))
            raise FormatError(f"{path.name} is {this}, but {paths[0].name} is {usual}")
        patterns[index] = pixels
    return patterns


def write_folder(folder: Path, patterns: Iterable[np.ndarray], count: int) -> None:
    """Writes `count` patterns, with values from 0 to 1, as numbered 8-bit PNG files.

    The folder appears whole or not at all.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OccupiedError(
            f"{folder} is not an empty folder, and old patterns must not mix with new; name another"
        )
    target = folder.resolve()
    digits = len(str(count))
    with TemporaryDirectory(prefix=".ccs-", dir=target.parent) as temporary:
        filling = Path(temporary, "patterns")
        filling.mkdir()
        for number, pattern in enumerate(patterns, 1):
            image = Image.fromarray(np.rint(255 * pattern).astype(np.uint8))
            image.save(filling / f"{number:0{digits}}.png")
        if target.exists():
            target.rmdir()
        filling.rename(target)
