"""Listing the files of a tree, and the images among them."""

import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ccs_cli.images.formats.streams import kind_at

_SUFFIXES = re.compile(r"\.(png|jpe?g|jpe|jfif|mpo|tiff?|webp|avif|bmp|gif|p[nbgpf]m|hei[cf]|hif)")
# These start like TIFF, but are no images of their own: camera raw files, and GDAL's overviews and masks.
_TIFF_LIKE = re.compile(r"\.(3fr|arw|cr2|dcr|dng|erf|fff|gpr|iiq|kdc|mef|mos|nef|nrw|pef|sr[2fw]|ovr|msk)")


def walk_tree(folder: Path) -> Iterator[Path]:
    """Everything in a tree but the folders that are entered, which are all but hidden ones.

    Links to folders are followed. A folder with several names is listed once, under its real one if that is in the
    tree.
    """
    seen: set[str] = set()
    waiting = deque([folder])
    while waiting:
        parent = waiting.popleft()
        place = os.path.realpath(parent)
        if place in seen:
            continue
        seen.add(place)
        for path in sorted(parent.iterdir()):
            if path.name.startswith(".") or not path.is_dir():
                yield path
            elif not path.is_symlink():
                waiting.appendleft(path)
            elif not Path(place).is_relative_to(path.resolve()):  # a link upwards is a loop
                waiting.append(path)


def is_visible_file(path: Path) -> bool:
    """Not a hidden one such as `._a.png`, a pipe or a device. A broken link counts, so that its opener reports it."""
    return not path.name.startswith(".") and (path.is_file() or not path.exists())


def _is_image(path: Path) -> bool:
    if _SUFFIXES.fullmatch(path.suffix.lower()):
        return True
    if _TIFF_LIKE.fullmatch(path.suffix.lower()) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return kind_at(file, 0) not in (None, "hdf5")


def list_images(folder: Path) -> list[Path]:
    """The visible files in a tree that are images by their first bytes, or should be by their suffix. Sorted."""
    return sorted(path for path in walk_tree(folder) if is_visible_file(path) and _is_image(path))
