"""Reading and writing HDF5, with the checks that a damaged or hostile file calls for."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import h5py
import numpy as np

from ccs_cli.errors import CcsError, FormatError
from ccs_cli.images.formats.streams import find, read_at, size_of

SIGNATURE = b"\x89HDF\r\n\x1a\n"
Node = Any  # an h5py group or dataset; h5py has no type annotations
# The exceptions that h5py raises about a damaged file.
DAMAGE = OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError
_NOT_PADDING = re.compile(rb"[^\0\s]")  # only zeros and white space may follow a file
_SHORTEST_SUPERBLOCK = 48  # bytes, in HDF5's specification
# Once an object has more attributes than this, HDF5 moves them to a heap, which adds 2 kB to the
# file. Its default is 8.
_MAX_COMPACT_ATTRIBUTES = 16


def _check_end(stream: IO[bytes]) -> None:
    """Refuses data after the file's end, such as a second file, which HDF5 itself would ignore.

    The end is the third address in the superblock. The offsets are those of HDF5's specification.
    """
    head = read_at(stream, 0, 16)
    version = head[8]
    address_size = head[13] if version < 2 else head[9]
    first_address = 24 + 4 * version if version < 2 else 12
    end = int.from_bytes(read_at(stream, first_address + 2 * address_size, address_size), "little")
    if find(stream, _NOT_PADDING, end) < size_of(stream):
        raise FormatError(
            f"more data follows the .ccs file, from byte {end:,} on; give ccs one file at a time"
        )


@contextmanager
def reading(stream: IO[bytes]) -> Iterator[Node]:
    """Opens a file, and turns whatever h5py raises about it into one error."""
    start = read_at(stream, 0, len(SIGNATURE))
    if not start or not SIGNATURE.startswith(start):
        raise FormatError("not a .ccs file" if start else "the file is empty")
    try:
        with h5py.File(stream, "r") as file:
            _check_end(stream)
            yield file
    except CcsError:
        raise
    except DAMAGE as error:
        if "truncated" in str(error) or size_of(stream) < _SHORTEST_SUPERBLOCK:
            raise FormatError("the file is cut short") from error
        raise FormatError("damaged: its HDF5 structure is unreadable") from error


def writing(stream: IO[bytes]) -> Node:
    """Opens a new file in the layout of HDF5 1.8, which is the smallest and checksums metadata."""
    return h5py.File(stream, "w", libver=("v108", "v108"))


def create_array(parent: Node, name: str, array: np.ndarray) -> Node:
    """Adds a dataset. It has no time stamp, so that equal contents give equal bytes."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_attr_phase_change(_MAX_COMPACT_ATTRIBUTES, _MAX_COMPACT_ATTRIBUTES)
    return parent.create_dataset(name, data=array, dcpl=properties, track_times=False)


def is_group(node: Node) -> bool:
    """Whether the node is a group, and not a dataset."""
    return isinstance(node, h5py.Group)


def child(parent: Node, name: str) -> Node:
    """The group or dataset of that name, or None. Links to other places or files are refused."""
    link = parent.get(name, getlink=True)
    if link is not None and not isinstance(link, h5py.HardLink):
        raise FormatError(f"{name} is a link to other data, which ccs does not follow")
    return None if link is None else parent[name]


def impossible(name: str) -> FormatError:
    """The error for an attribute whose value the format does not allow."""
    return FormatError(f"the attribute '{name}' has an impossible value")


def numbers(
    node: Node, name: str, lengths: Sequence[int], default: list[float] | None = None
) -> list[float]:
    """The finite numbers in an attribute, whose count must be one of `lengths`.

    If it is absent, the result is `default`, or without one an error. The attribute's type is
    checked before it is read, because reading a damaged string can hang.
    """
    if name not in node.attrs:
        if default is None:
            raise FormatError(f"the attribute '{name}' is missing")
        return default
    attribute = node.attrs.get_id(name)
    length = attribute.get_space().get_simple_extent_npoints()
    if attribute.dtype.kind not in "uif" or length not in lengths:
        is_range = len(lengths) > 2
        count = f"{lengths[0]} to {lengths[-1]}" if is_range else " or ".join(map(str, lengths))
        raise FormatError(f"the attribute '{name}' must hold {count} numbers")
    values = np.ravel(node.attrs[name])
    if not np.isfinite(values).all():
        raise FormatError(f"the attribute '{name}' holds NaN or infinity")
    return values.tolist()


def integers(
    node: Node,
    name: str,
    lengths: Sequence[int],
    least: int = 0,
    most: float = math.inf,
    default: list[float] | None = None,
) -> list[int]:
    """Like `numbers`, for an attribute that must hold whole numbers from `least` to `most`."""
    values = numbers(node, name, lengths, default)
    if any(value % 1 or not least <= value <= most for value in values):
        raise impossible(name)
    return [int(value) for value in values]


def check_array(node: Node, kinds: str) -> None:
    """Refuses all but an array of one of numpy's `kinds` that lies uncompressed in this file.

    Reading such an array can take no more memory than the file's own size.
    """
    if not isinstance(node, h5py.Dataset) or node.dtype.kind not in kinds:
        raise FormatError(f"{node.name} is not an array of the right type")
    properties = node.id.get_create_plist()
    if properties.get_layout() != h5py.h5d.CONTIGUOUS or properties.get_external_count():
        raise FormatError(f"{node.name} must be contiguous: not chunked, compressed or external")
    offset = node.id.get_offset()
    if offset is None or offset + node.nbytes > node.file.id.get_filesize():
        raise FormatError(f"{node.name} declares data that is not in the file")
