"""The plain layout: one group per page, with arrays that any HDF5 library reads and writes."""

import zlib
from collections.abc import Iterable

import numpy as np

from ccs_cli.container import extras, hdf5
from ccs_cli.container.header import MAX_LEVELS, Header
from ccs_cli.container.page import Page, Plain
from ccs_cli.errors import FormatError
from ccs_cli.images.picture import Appearance
from ccs_cli.images.ranges import Aside
from ccs_cli.limits import check_profile_size

# The datasets that hold the runs of samples stored aside.
_ASIDE = "aside_gaps", "aside_lengths", "aside_values"


def _checksum(arrays: Iterable[np.ndarray]) -> int:
    """The CRC-32 of the arrays' bytes, one after another."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def write(file: hdf5.Node, name: str, page: Page) -> hdf5.Node:
    """Adds the page's group to the file, and returns it."""
    values = page.values
    assert isinstance(values, Plain)
    arrays = {f"plane{index}": np.asarray(y, "<f4") for index, y in enumerate(values.planes)}
    arrays |= {f"taken{index}": mask.view(np.uint8) for index, mask in enumerate(values.masks)}
    if page.alpha is not None:
        arrays["alpha"] = page.alpha
    blobs = {"icc": page.appearance.icc, "png_colour": page.appearance.png_colour}
    arrays |= {key: np.frombuffer(blob, np.uint8) for key, blob in blobs.items() if blob}
    if page.aside is not None:
        arrays |= zip(_ASIDE, page.aside, strict=True)
    group = file.create_group(name)
    for key, array in arrays.items():
        hdf5.create_array(group, key, array)
    group.attrs["crc32"] = np.uint32(_checksum(arrays.values()))
    return group


def _array(group: hdf5.Node, name: str, shape: tuple[int, ...] | None) -> np.ndarray | None:
    """The array of that name, or None. With no `shape`, it may be as large as an ICC profile."""
    node = hdf5.child(group, name)
    if node is None:
        return None
    hdf5.check_array(node, "uif")
    if shape is None:
        check_profile_size(node.nbytes)
    elif node.shape != shape:
        raise FormatError(
            f"{node.name} has the shape {node.shape}, but the header calls for {shape}"
        )
    return node[()]


def _array_per_plane(group: hdf5.Node, prefix: str, header: Header) -> list[np.ndarray]:
    """The arrays `prefix`0, `prefix`1 and so on, each (rows, h, w). All must be there."""
    arrays = []
    for index, rows in enumerate(header.rows):
        array = _array(group, f"{prefix}{index}", (rows, *header.cells))
        if array is None:
            raise FormatError(f"{group.name}/{prefix}{index} is missing")
        arrays.append(array)
    return arrays


def _checked_masks(
    masks: list[np.ndarray], planes: list[np.ndarray], header: Header
) -> tuple[np.ndarray, ...]:
    """The masks of an adaptive page as booleans, if they agree with its header and its planes."""
    taken = tuple(mask != 0 for mask in masks)
    if taken and sum(map(np.count_nonzero, taken)) != header.taken:
        raise FormatError(
            "the masks do not hold as many measurements as the attribute 'taken' says"
        )
    for mask, plane in zip(taken, planes, strict=False):
        if not mask[0].all() or plane.any(where=~mask):
            raise FormatError("row 0 must be taken everywhere, and what was not taken must be 0")
    return taken


def _aside_arrays(group: hdf5.Node, header: Header) -> list[np.ndarray]:
    """The gaps, lengths and values of the samples stored aside; or no arrays, if there are none."""
    node = hdf5.child(group, _ASIDE[-1])
    if node is None:
        return []
    hdf5.check_array(node, "uif")
    arrays = [array for name in _ASIDE if (array := _array(group, name, (node.size,))) is not None]
    if len(arrays) != len(_ASIDE) or node.dtype.name != header.dtype:
        raise FormatError(
            f"{_ASIDE[-1]} must be {header.dtype}, like the image, and have its gaps and lengths"
        )
    return arrays


def read(group: hdf5.Node, header: Header) -> Page:
    """The page in a group. Another program may have written it, so every array is checked."""
    if not header.plain:
        raise FormatError("a plain page has no step")
    planes = _array_per_plane(group, "plane", header)
    if not all(np.isfinite(plane).all() for plane in planes):
        raise FormatError("the measurements hold NaN or infinity")
    masks = _array_per_plane(group, "taken", header) if header.selection else []
    alpha = _array(group, "alpha", (header.height, header.width))
    blobs = [_array(group, name, None) for name in ("icc", "png_colour")]
    runs = _aside_arrays(group, header)

    arrays = *planes, *masks, alpha, *blobs, *runs
    checksum = _checksum(array for array in arrays if array is not None)
    if hdf5.numbers(group, "crc32", (1,), [checksum]) != [checksum]:
        raise FormatError(
            "damaged: the arrays fail their checksum; "
            "if you edited them, delete the attribute 'crc32'"
        )
    if any(max(float(plane.max()), -float(plane.min())) > MAX_LEVELS for plane in planes):
        raise FormatError("the measurements are far too large to be grey levels")
    if alpha is not None and alpha.dtype.name != header.dtype:
        raise FormatError(f"the alpha plane must be {header.dtype}, like the image")

    icc, png_colour = (b"" if blob is None else blob.tobytes() for blob in blobs)
    values = tuple(np.asarray(plane, np.float32) for plane in planes)
    aside = extras.checked_aside(Aside(*runs), header) if runs else None
    taken = _checked_masks(masks, planes, header)
    return Page(header, Plain(values, taken), alpha, Appearance(icc, png_colour), aside)
