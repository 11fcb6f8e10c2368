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
    """So that 2.png comes before 10.png."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.as_posix()))]


def _read_pattern(path: Path) -> np.ndarray:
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
    """(files, height, width): their samples, in the order of their names."""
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
    """An 8-bit PNG for each pattern, whose values are from 0 to 1. The folder appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OccupiedError(f"{folder} is not an empty folder, and old patterns must not mix with new; name another")
    target = folder.resolve()
    with TemporaryDirectory(prefix=".ccs-", dir=target.parent) as temporary:
        filling = Path(temporary, "patterns")
        filling.mkdir()
        for number, pattern in enumerate(patterns, 1):
            image = Image.fromarray(np.rint(255 * pattern).astype(np.uint8))
            image.save(filling / f"{number:0{len(str(count))}}.png")
        if target.exists():
            target.rmdir()
        filling.rename(target)
