"""Listing the files in a folder and all its subfolders, and the images among them."""

import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ccs_cli.images.formats.streams import kind_at

_IMAGE_SUFFIXES = re.compile(
    r"\.(png|jpe?g|jpe|jfif|mpo|tiff?|webp|avif|bmp|gif|p[nbgpf]m|hei[cf]|hif)"
)
# Camera raw files, and GDAL's overviews and masks, start like TIFF but are not read as images.
_TIFF_LIKE = re.compile(
    r"\.(3fr|arw|cr2|dcr|dng|erf|fff|gpr|iiq|kdc|mef|mos|nef|nrw|pef|sr[2fw]|ovr|msk)"
)


def walk_tree(folder: Path) -> Iterator[Path]:
    """Yields every file in a tree. A hidden folder is yielded itself, and is not entered.

    Links to folders are followed, after all real folders. So a folder with several names is listed
    once, under its real name if that lies in the tree.
    """
    seen: set[str] = set()
    waiting = deque([folder])
    while waiting:
        parent = waiting.popleft()
        real_path = os.path.realpath(parent)
        if real_path in seen:
            continue
        seen.add(real_path)
        for path in sorted(parent.iterdir()):
            if path.name.startswith(".") or not path.is_dir():
                yield path
            elif not path.is_symlink():
                waiting.appendleft(path)
            elif not Path(real_path).is_relative_to(path.resolve()):  # a link upwards is a loop
                waiting.append(path)


def is_visible_file(path: Path) -> bool:
    """Whether a path is an ordinary file, and not a pipe, a device or hidden like `._a.png`.

    A broken link counts as one, so that the user gets an error when it is opened.
    """
    return not path.name.startswith(".") and (path.is_file() or not path.exists())


def _is_image(path: Path) -> bool:
    """Whether a file has an image's suffix, or else starts like an image."""
    if _IMAGE_SUFFIXES.fullmatch(path.suffix.lower()):
        return True
    if _TIFF_LIKE.fullmatch(path.suffix.lower()) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return kind_at(file, 0) not in (None, "hdf5")


def list_images(folder: Path) -> list[Path]:
    """Lists, in order, the visible files of a tree that have an image's suffix or first bytes."""
    return sorted(path for path in walk_tree(folder) if is_visible_file(path) and _is_image(path))
