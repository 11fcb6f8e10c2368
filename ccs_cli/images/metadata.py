"""EXIF and XMP, for those who ask to keep them: what of them is kept, and what they give away."""

import re
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from ccs_cli.images import exif
from ccs_cli.images.picture import Metadata, Picture
from ccs_cli.limits import check_metadata_size

DAMAGE_NOTICE = "its EXIF or XMP is damaged, and what cannot be read is left out"
_XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation\s{0,9}(?:=\s{0,9}["']|>)\s{0,9})[2-8]""")
_XMP_THUMBNAILS = b"<xmp:Thumbnails>", b"</xmp:Thumbnails>"
_XMP_PLACE = re.compile(rb"GPS(?:Dest)?L(?:at|ong)|:(?:City|State|Country|Sublocation|Location)", re.IGNORECASE)
_GPS_PLACES = {2, 4, 20, 22, 28}  # the latitude and longitude of the camera and of its subject, and the area's name


def from_info(info: Mapping[Any, Any]) -> Metadata:
    """From a dictionary such as Pillow's `info`. Its EXIF may be bytes, or an object of Pillow's."""
    data, xmp = info.get("exif") or b"", info.get("xmp") or b""
    xmp = xmp.encode() if isinstance(xmp, str) else bytes(xmp)
    try:
        return Metadata(data if isinstance(data, bytes) else data.tobytes(), xmp)
    except (SyntaxError, ValueError, TypeError, AttributeError, struct.error):
        return Metadata(b"", xmp, damaged=True)


def _kept_xmp(xmp: bytes) -> bytes:
    before, _, rest = xmp.partition(_XMP_THUMBNAILS[0])
    _, is_closed, after = rest.partition(_XMP_THUMBNAILS[1])
    return _XMP_ORIENTATION.sub(rb"\g<1>1", before + after if is_closed else xmp)


def with_kept(picture: Picture, found: Metadata) -> Picture:
    """The picture is upright by now, so no orientation is kept. Nor is a thumbnail, which would outlive a crop."""
    check_total_size([found])
    tags, order, is_damaged = exif.unpack(found.exif)
    picture = picture.with_metadata(Metadata(exif.pack(tags, order), _kept_xmp(found.xmp)))
    return picture.with_notice(DAMAGE_NOTICE if is_damaged or found.damaged else "")


def check_total_size(by_page: Iterable[Metadata]) -> None:
    """What repeats counts once."""
    check_metadata_size(sum(map(len, {data for each in by_page for data in (each.exif, each.xmp)})))


def has_location(metadata: Metadata) -> bool:
    """Whether it holds coordinates, or the name of a place in a field that is meant for one."""
    gps = exif.unpack(metadata.exif).tags.get(exif.GPS_TAG)
    return bool((isinstance(gps, dict) and gps.keys() & _GPS_PLACES) or _XMP_PLACE.search(metadata.xmp))
