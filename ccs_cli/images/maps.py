"""The tags of a map: GeoTIFF's coordinates, and GDAL's metadata, which is a list of XML items."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ccs_cli.images.picture import GDAL_TAG, Tags
from ccs_cli.images.privacy import KEPT_GDAL_NAMES, KEPT_GDAL_ROLES, could_hide_picture

# Codes of TIFF tags.
_PIXEL_SCALE_TAG = 33550
_TIE_POINTS_TAG = 33922
_TRANSFORMATION_TAG = 34264
_KEYS_TAG = 34735
_RPC_TAG = 50844

_PIXEL_IS_POINT = [1025, 0, 1, 2]  # the entry among GeoTIFF's keys for "RasterPixelIsPoint"
_TIE_POINT_LENGTH = 6  # numbers: a pixel's (i, j, k), and its place (x, y, z) on the map
_RPC_LENGTH = 92  # numbers in a satellite camera's model
_RPC_OFFSETS = [3, 2]  # the indices of its image offsets, across and down
_RPC_SCALES = [8, 7]  # the indices of its image scales, across and down

_ITEM_START = re.compile(rb"(?=<Item\b|</GDALMetadata>)")
_PLAIN_ITEM = re.compile(rb'<Item(?: (?:name|sample|role|domain)="[^"<>]*")+(?:>[^<]*</Item| ?/)>')
_ATTRIBUTE = re.compile(rb' (name|role)="([^"]*)"')
_SAMPLE = re.compile(rb' sample="(\d{1,5})"')  # the channel that an item is about
_STATISTICS = re.compile(rb'<Item name="STATISTICS_[^<]*</Item>\s*')


def _gdal_items(metadata: bytes) -> list[bytes]:
    """Splits GDAL's XML into its `Item` elements."""
    return [part.strip() for part in _ITEM_START.split(metadata) if part.startswith(b"<Item")]


def _gdal_metadata(items: Iterable[bytes]) -> bytes:
    """Joins items into GDAL's XML, which is empty if there are none."""
    text = b"".join(items)
    return text and b"<GDALMetadata>%s</GDALMetadata>\0" % text


def filter_gdal(metadata: bytes, keep_metadata: bool) -> tuple[bytes, list[str]]:
    """Returns what is kept of GDAL's metadata, and the names of the items that are not.

    Items that say what the samples mean are kept. With `keep_metadata`, so is any short text.
    """
    kept, dropped = [], []
    for item in _gdal_items(metadata):
        attributes = dict(_ATTRIBUTE.findall(item.partition(b">")[0]))
        name = attributes.get(b"name", b"a nameless item").decode(errors="replace")
        role = attributes.get(b"role", b"").decode(errors="replace")
        own_name = name.rpartition("#")[2].lower()  # GDAL writes netCDF's as "variable#name"
        is_wanted = keep_metadata or role in KEPT_GDAL_ROLES or own_name in KEPT_GDAL_NAMES
        if is_wanted and _PLAIN_ITEM.fullmatch(item) and not could_hide_picture(item):
            kept.append(item)
        else:
            dropped.append(name)
    return _gdal_metadata(kept), dropped


def gdal_by_channel(metadata: bytes) -> dict[int, bytes]:
    """Splits GDAL's metadata by channel, each part as if for a file with that channel alone."""
    by_channel = defaultdict(list)
    for item in _gdal_items(metadata):
        if sample := _SAMPLE.search(item):
            by_channel[int(sample[1])].append(item.replace(sample[0], b' sample="0"'))
    return {channel: _gdal_metadata(items) for channel, items in by_channel.items()}


def _counts_from_centres(keys: bytes) -> bool:
    """Whether raster coordinates are 0 at the centre of the first pixel, and not at its corner."""
    # The keys are rows of four 16-bit numbers, and the first row is a header.
    rows = np.frombuffer(keys, "<u2", len(keys) // 8 * 4).reshape(-1, 4)
    return _PIXEL_IS_POINT in rows[1:].tolist()


@np.errstate(all="ignore")  # a tag may hold any number
def moved_tags(tags: Tags, left: int, top: int, factor: int) -> dict[int, bytes]:
    """Returns a map's tags for the part that starts at `left` and `top`, shrunk by `factor`."""
    found = dict(tags)
    codes = _PIXEL_SCALE_TAG, _TIE_POINTS_TAG, _TRANSFORMATION_TAG, _RPC_TAG
    arrays = {code: np.frombuffer(found.get(code, b""), "<f8").copy() for code in codes}
    scale, ties, matrix, rpc = arrays.values()

    # In raster coordinates, old = origin + factor × new.
    corner = np.array([left, top], float)
    centre = corner + (factor - 1) / 2
    origin = centre if _counts_from_centres(found.get(_KEYS_TAG, b"")) else corner
    if len(ties) == _TIE_POINT_LENGTH and len(scale) >= 2:
        # Many readers expect a lone tie point at pixel (0, 0). A map's y rises upwards.
        ties[3:5] += (origin - ties[:2]) * scale[:2] * (1, -1)
        ties[:2] = 0
    elif len(ties) % _TIE_POINT_LENGTH == 0:
        points = ties.reshape(-1, _TIE_POINT_LENGTH)
        points[:, :2] = (points[:, :2] - origin) / factor
    scale[:2] *= factor
    if len(matrix) == 4 * 4:
        affine = matrix.reshape(4, 4)
        affine[:, 3] += affine[:, :2] @ origin
        affine[:, :2] *= factor
    if len(rpc) == _RPC_LENGTH:  # this model always counts from the centres of pixels
        rpc[_RPC_OFFSETS] = (rpc[_RPC_OFFSETS] - centre) / factor
        rpc[_RPC_SCALES] /= factor

    found |= {code: array.tobytes() for code, array in arrays.items()}
    found[GDAL_TAG] = _STATISTICS.sub(b"", found.get(GDAL_TAG, b""))  # they are of the whole map
    return found
