"""Listing the files of a tree, and the images among them."""

import os
import re
from collections import deque
from pathlib import Path

from ccs_cli.images.formats.streams import kind_at

_SUFFIXES = re.compile(r"\.(png|jpe?g|jpe|jfif|mpo|tiff?|webp|avif|bmp|gif|p[nbgpf]m|hei[cf]|hif)", re.IGNORECASE)
_UNMISTAKABLE = ("png", "jpeg", "gif", "webp", "avif", "heic")


def visible_files(folder: Path) -> list[Path]:
    """The files in a tree, sorted, without hidden ones such as `._a.png`, pipes, sockets or devices.

    Links to folders are followed. A folder with several names is listed once, under its real one if that is in the
    tree. A broken link is listed, so that whoever opens it reports it.
    """
    found: list[Path] = []
    seen: set[str] = set()
    waiting = deque([folder])
    while waiting:
        parent = waiting.popleft()
        place = os.path.realpath(parent)
        if place in seen:
            continue
        seen.add(place)
        for path in sorted(parent.iterdir()):
            if path.name.startswith("."):
                continue
            if path.is_file() or not path.exists():
                found.append(path)
            elif path.is_dir() and not path.is_symlink():
                waiting.appendleft(path)
            elif path.is_dir() and not Path(place).is_relative_to(path.resolve()):  # a link upwards is a loop
                waiting.append(path)
    return sorted(found)


def _is_image(path: Path) -> bool:
    if _SUFFIXES.fullmatch(path.suffix):
        return True
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        kind = kind_at(file, 0)
    # Camera raw files start like TIFF, and lie beside JPEGs of the same name.
    return kind in _UNMISTAKABLE or (kind == "tiff" and not path.suffix)


def list_images(folder: Path) -> list[Path]:
    """The visible files in a tree that are images by their suffix or by their first bytes."""
    return list(filter(_is_image, visible_files(folder)))
