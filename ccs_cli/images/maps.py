"""GeoTIFF's tags, for a map that is cut or shrunk."""

import re

import numpy as np

from ccs_cli.images.picture import GDAL_TAG, Tags

_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEYS, _RPC = 33550, 33922, 34264, 34735, 50844
_RASTER_TYPE_KEY, _PIXEL_IS_POINT = 1025, 2
_RPC_LENGTH, _RPC_OFFSETS, _RPC_SCALES = 92, [3, 2], [8, 7]  # each across, then down
_STATISTICS = re.compile(rb'<Item name="STATISTICS_[^<]*</Item>\s*')  # of the whole map, so no longer true


def _counts_from_centres(keys: bytes) -> bool:
    """Whether raster coordinates are 0 at the centre of the first pixel, and not at its corner."""
    entries = np.frombuffer(keys, "<u2", len(keys) // 8 * 4).reshape(-1, 4)[1:]
    return [_RASTER_TYPE_KEY, 0, 1, _PIXEL_IS_POINT] in entries.tolist()


@np.errstate(all="ignore")  # a tag may hold any number
def moved_tags(tags: Tags, left: int, top: int, factor: int) -> Tags:
    """The tags of the part that starts at `left` and `top`, in which `factor` × `factor` pixels have become one."""
    found = dict(tags)
    codes = _PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _RPC
    scale, ties, matrix, rpc = arrays = [np.frombuffer(found.get(code, b""), "<f8").copy() for code in codes]
    corner = np.array([left, top], float)
    centre = corner + (factor - 1) / 2
    origin = centre if _counts_from_centres(found.get(_KEYS, b"")) else corner  # old = origin + factor × new
    if len(ties) == 6 and len(scale) >= 2:  # many readers expect a lone tie point to be at 0, 0
        ties[3:5] += (origin - ties[:2]) * scale[:2] * (1, -1)
        ties[:2] = 0
    elif len(ties) % 6 == 0:
        points = ties.reshape(-1, 6)
        points[:, :2] = (points[:, :2] - origin) / factor
    scale[:2] *= factor
    if len(matrix) == 16:
        rows = matrix.reshape(4, 4)
        rows[:, 3] += rows[:, :2] @ origin
        rows[:, :2] *= factor
    if len(rpc) == _RPC_LENGTH:  # it always counts from centres
        rpc[_RPC_OFFSETS] = (rpc[_RPC_OFFSETS] - centre) / factor
        rpc[_RPC_SCALES] /= factor
    found |= {code: array.tobytes() for code, array in zip(codes, arrays, strict=True)}
    found[GDAL_TAG] = _STATISTICS.sub(b"", found.get(GDAL_TAG, b""))
    return tuple(sorted(tag for tag in found.items() if tag[1]))
