"""The packed layout: one uint8 dataset per page, with everything coded and a CRC-32 at the end."""

import zlib

import numpy as np

from ccs_cli.container import extras, hdf5
from ccs_cli.container.attributes import read_coder
from ccs_cli.container.header import Header
from ccs_cli.container.page import CODERS, Page
from ccs_cli.entropy import sections
from ccs_cli.errors import FormatError
from ccs_cli.images.picture import Appearance
from ccs_cli.limits import MAX_PROFILE, check_profile_size, inflate

_SECTIONS = 4  # measurements, alpha, ICC profile and PNG colour chunks
_CRC_BYTES = 4


def _crc(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CRC_BYTES, "little")


def _pack_alpha(alpha: np.ndarray) -> bytes:
    """Deflates each byte's difference from the byte above; or one sample, if all are equal."""
    lines = np.ascontiguousarray(alpha, alpha.dtype.newbyteorder("<")).view(np.uint8)
    if (alpha == alpha[0, 0]).all():
        return zlib.compress(lines[0, : alpha.itemsize].tobytes())
    return zlib.compress(np.diff(lines, axis=0, prepend=np.uint8(0)).tobytes())


def _unpack_alpha(data: bytes, header: Header) -> np.ndarray:
    """The inverse of `_pack_alpha`."""
    dtype = np.dtype(header.dtype).newbyteorder("<")
    length = header.height * header.width * dtype.itemsize
    data = inflate(data, length)
    if len(data) == dtype.itemsize:
        return np.full((header.height, header.width), np.frombuffer(data, dtype)[0])
    if len(data) != length:
        raise FormatError("damaged: the alpha plane has the wrong size")
    return np.frombuffer(data, np.uint8).reshape(header.height, -1).cumsum(0, np.uint8).view(dtype)


def write(file: hdf5.Node, name: str, page: Page) -> hdf5.Node:
    """Adds the page's dataset to the file, and returns it."""
    alpha = b"" if page.alpha is None else _pack_alpha(page.alpha)
    icc = page.appearance.icc and zlib.compress(page.appearance.icc, zlib.Z_BEST_COMPRESSION)
    runs = b"" if page.aside is None else extras.pack_aside(page.aside)
    coded = page.values.pack(page.header)
    body = sections.join([coded, alpha, icc, page.appearance.png_colour]) + runs
    return hdf5.create_array(file, name, np.frombuffer(body + _crc(body), np.uint8))


def _verified_body(node: hdf5.Node) -> bytes:
    """The dataset's bytes before its checksum, if they match that."""
    hdf5.check_array(node, "u")
    data = node[()].tobytes()
    body = data[:-_CRC_BYTES]
    if _crc(body) != data[-_CRC_BYTES:]:
        raise FormatError("damaged: the measurements fail their checksum")
    return body


def read(node: hdf5.Node, header: Header) -> Page:
    """The page in a dataset. Its measurements stay coded until they are needed."""
    body = _verified_body(node)
    if not all(header.steps):
        raise FormatError("a packed page needs a step for every plane")
    coded, packed_alpha, icc, png_colour, runs = sections.split(body, _SECTIONS, rest=True)
    icc = icc and inflate(icc, MAX_PROFILE)
    check_profile_size(len(icc))
    aside = extras.unpack_aside(runs, header) if runs else None
    coder = CODERS.get(read_coder(node, header))
    if coder is None:
        raise FormatError("the page's entropy coder is unknown; if a newer ccs wrote it, upgrade")
    alpha = _unpack_alpha(packed_alpha, header) if packed_alpha else None
    return Page(header, coder(coded), alpha, Appearance(icc, png_colour), aside)
