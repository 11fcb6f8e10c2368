"""The packed layout: one uint8 dataset per page, with everything coded and a CRC-32 at the end."""

import zlib

import numpy as np

from ccs_cli.container import extras, hdf5
from ccs_cli.container.header import Header, read_coder
from ccs_cli.container.page import CODERS, Page
from ccs_cli.entropy import sections
from ccs_cli.errors import FormatError
from ccs_cli.images.picture import Appearance
from ccs_cli.limits import MAX_PROFILE, check_profile_size, inflate


def _pack_alpha(alpha: np.ndarray) -> bytes:
    lines = np.ascontiguousarray(alpha, alpha.dtype.newbyteorder("<")).view(np.uint8)
    if (alpha == alpha[0, 0]).all():
        return zlib.compress(lines[0, : alpha.itemsize].tobytes())
    return zlib.compress(np.diff(lines, axis=0, prepend=np.uint8(0)).tobytes())


def _unpack_alpha(data: bytes, header: Header) -> np.ndarray:
    dtype, shape = np.dtype(header.dtype).newbyteorder("<"), (header.height, header.width)
    length = header.height * header.width * dtype.itemsize
    data = inflate(data, length)
    if len(data) == dtype.itemsize:
        return np.full(shape, np.frombuffer(data, dtype)[0])
    if len(data) != length:
        raise FormatError("damaged: the alpha plane has the wrong size")
    return np.frombuffer(data, np.uint8).reshape(header.height, -1).cumsum(0, np.uint8).view(dtype)


def write(file: hdf5.Node, name: str, page: Page) -> hdf5.Node:
    icc, alpha = page.appearance.icc, b"" if page.alpha is None else _pack_alpha(page.alpha)
    aside = b"" if page.aside is None else extras.pack_aside(page.aside)
    coded = page.values.pack(page.header)
    body = sections.join([coded, alpha, icc and zlib.compress(icc, 9), page.appearance.png_colour]) + aside
    return hdf5.create_array(file, name, np.frombuffer(body + zlib.crc32(body).to_bytes(4, "little"), np.uint8))


def _verified_sections(node: hdf5.Node, header: Header) -> list[bytes]:
    hdf5.check_array(node, "u")
    data = node[()].tobytes()
    if zlib.crc32(data[:-4]).to_bytes(4, "little") != data[-4:]:
        raise FormatError("damaged: the measurements fail their checksum")
    if not all(header.steps):
        raise FormatError("a packed page needs a step for every plane")
    return sections.split(data[:-4], 4, rest=True)


def read(node: hdf5.Node, header: Header) -> Page:
    coded, alpha, icc, png_colour, runs = _verified_sections(node, header)
    icc = icc and inflate(icc, MAX_PROFILE)
    check_profile_size(len(icc))
    aside = extras.unpack_aside(runs, header) if runs else None
    coder = CODERS.get(read_coder(node, header))
    if coder is None:
        raise FormatError("the page's entropy coder is unknown; if a newer ccs wrote it, upgrade")
    return Page(
        header, coder(coded), _unpack_alpha(alpha, header) if alpha else None, Appearance(icc, png_colour), aside
    )
