"""Careful access to HDF5 files that may be damaged or hostile."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import SEEK_END
from typing import IO, Any

import h5py
import numpy as np

from ccs_cli.errors import CcsError, FormatError
from ccs_cli.images.formats.streams import find, read_at, size_of

SIGNATURE = b"\x89HDF\r\n\x1a\n"
Node = Any  # an h5py group or dataset; h5py has no type annotations
DAMAGE = OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError  # what h5py raises about it
_NOT_PADDING = re.compile(rb"[^\0\s]")


def _check_end(stream: IO[bytes]) -> None:
    """HDF5 ignores whatever follows the end that its superblock gives, such as a second file."""
    head = read_at(stream, 0, 16)
    version = head[8]
    address_size, addresses = (head[13], 24 + 4 * version) if version < 2 else (head[9], 12)
    end = int.from_bytes(read_at(stream, addresses + 2 * address_size, address_size), "little")
    if find(stream, _NOT_PADDING, end) < size_of(stream):
        raise FormatError(f"more data follows the .ccs file, from byte {end:,} on; give ccs one file at a time")


@contextmanager
def reading(stream: IO[bytes]) -> Iterator[Node]:
    """Opens a file, and turns whatever h5py raises about it into one error."""
    stream.seek(0)
    start = stream.read(len(SIGNATURE))
    if not start or not SIGNATURE.startswith(start):
        raise FormatError("not a .ccs file" if start else "the file is empty")
    length = stream.seek(0, SEEK_END)
    try:
        with h5py.File(stream, "r") as file:
            _check_end(stream)
            yield file
    except CcsError:
        raise
    except DAMAGE as error:
        cut = "truncated" in str(error) or length < 48
        raise FormatError("the file is cut short" if cut else "damaged: its HDF5 structure is unreadable") from error


def writing(stream: IO[bytes]) -> Node:
    """The 1.8 layout is the smallest, checksums all metadata, and opens in every later HDF5."""
    return h5py.File(stream, "w", libver=("v108", "v108"))


def create_array(parent: Node, name: str, array: np.ndarray) -> Node:
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_attr_phase_change(16, 16)  # a ninth attribute would otherwise cost 2 kB
    return parent.create_dataset(name, data=array, dcpl=properties, track_times=False)


def is_group(node: Node) -> bool:
    return isinstance(node, h5py.Group)


def child(parent: Node, name: str) -> Node:
    """None if there is none."""
    link = parent.get(name, getlink=True)
    if link is not None and not isinstance(link, h5py.HardLink):
        raise FormatError(f"{name} is a link to other data, which ccs does not follow")
    return None if link is None else parent[name]


def numbers(node: Node, name: str, lengths: Sequence[int], default: list[float] | None = None) -> list[float]:
    """A numeric attribute. Its type is checked first, because reading a damaged string can hang."""
    if name not in node.attrs:
        if default is None:
            raise FormatError(f"the attribute '{name}' is missing")
        return default
    attribute = node.attrs.get_id(name)
    if attribute.dtype.kind not in "uif" or attribute.get_space().get_simple_extent_npoints() not in lengths:
        count = " or ".join(map(str, lengths)) if len(lengths) <= 2 else f"{lengths[0]} to {lengths[-1]}"
        raise FormatError(f"the attribute '{name}' must hold {count} numbers")
    values = np.ravel(node.attrs[name])
    if not np.isfinite(values).all():
        raise FormatError(f"the attribute '{name}' holds NaN or infinity")
    return values.tolist()


def check_array(node: Node, kinds: str) -> None:
    """Passes only numbers that lie in this very file, so that reading costs no more than the file's size."""
    if not isinstance(node, h5py.Dataset) or node.dtype.kind not in kinds:
        raise FormatError(f"{node.name} is not an array of the right type")
    properties = node.id.get_create_plist()
    if properties.get_layout() != h5py.h5d.CONTIGUOUS or properties.get_external_count():
        raise FormatError(f"{node.name} must be contiguous: not chunked, compressed or external")
    offset = node.id.get_offset()
    if offset is None or offset + node.nbytes > node.file.id.get_filesize():
        raise FormatError(f"{node.name} declares data that is not in the file")
