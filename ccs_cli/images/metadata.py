"""Applying the lists of `privacy.py` to a picture, and telling the user what is left out."""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ccs_cli.errors import printable
from ccs_cli.images import exif
from ccs_cli.images.maps import filter_gdal
from ccs_cli.images.picture import GDAL_TAG, MAP_TAGS, Appearance, Metadata, Picture
from ccs_cli.images.privacy import GPS_TAG
from ccs_cli.limits import check_metadata_size

# Other metadata that Pillow finds, and that is never kept: its key in `info`, and its name.
_OTHER_METADATA = {"comment": "the comment", "photoshop": "Photoshop's and IPTC's records"}
_NAMES_IN_NOTICE = 4  # any further ones are only counted
_LONGEST_NAME = 40  # characters

# What gives away a place. The GPS tags are the latitude and longitude of the camera and of its
# subject, and the name of the area.
_GPS_PLACE_TAGS = {2, 4, 20, 22, 28}
_XMP_PLACE = re.compile(rb"(?i)GPS(?:Dest)?L(?:at|ong)|:(?:City|State|Country|Sublocation|Locat)")
_GDAL_PLACE = re.compile(rb'(?i)name="[^"]{0,99}(?:GPS|latitude|longitude|(?<![a-z])l(?:at|on)\b)')


def from_info(info: Mapping[Any, Any]) -> Metadata:
    """Takes the unfiltered metadata from Pillow's `info`, whose EXIF may be bytes or an object."""
    found_exif, xmp = info.get("exif") or b"", info.get("xmp") or b""
    xmp = xmp.encode() if isinstance(xmp, str) else bytes(xmp)
    dropped = tuple(name for key, name in _OTHER_METADATA.items() if info.get(key))
    try:
        data = found_exif if isinstance(found_exif, bytes) else found_exif.tobytes()
    except (SyntaxError, ValueError, TypeError, AttributeError, struct.error):
        return Metadata(b"", xmp, damaged=True, dropped=dropped)
    return Metadata(data, xmp, dropped=dropped)


@lru_cache(maxsize=1)  # the pages of a stack often repeat their metadata
def _filter_exif_and_xmp(found: Metadata) -> Metadata:
    """Rebuilds EXIF and XMP from the parts that may be kept, and names the others."""
    check_metadata_size(len(found.exif) + len(found.xmp))
    tags, order, is_damaged, dropped = exif.unpack(found.exif)
    kept = Metadata()
    if found.xmp:
        from ccs_cli.images.xmp import filter_xmp

        kept = filter_xmp(found.xmp)
    is_damaged = is_damaged or found.damaged or kept.damaged
    dropped = (*dropped, *found.dropped, *kept.dropped)
    return Metadata(exif.pack(tags, order), kept.xmp, is_damaged, dropped)


def filter_metadata(appearance: Appearance, keep_metadata: bool) -> Appearance:
    """Leaves only the metadata that may be kept. The result's `metadata` says what is missing.

    Without `keep_metadata`, that is no EXIF or XMP, and only the GDAL items about the samples.
    """
    metadata = _filter_exif_and_xmp(appearance.metadata) if keep_metadata else Metadata()
    tags = dict(appearance.tiff_tags)
    tags[GDAL_TAG], dropped_items = filter_gdal(tags.get(GDAL_TAG, b""), keep_metadata)
    metadata = metadata._replace(dropped=(*metadata.dropped, *dropped_items))
    return replace(appearance.with_tags(tags), metadata=metadata)


def _list_in_words(names: Sequence[str]) -> str:
    """Lists the first few distinct names, and counts the rest."""
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(printable(name[:_LONGEST_NAME]) for name in distinct[:_NAMES_IN_NOTICE])
    others = len(distinct) - _NAMES_IN_NOTICE
    return f"{shown} and {others} more" if others > 0 else shown


def losses_in_words(metadata: Metadata) -> list[str]:
    """Returns a notice if some metadata was damaged, and one if some was dropped."""
    notices = []
    if metadata.damaged:
        notices.append("its EXIF or XMP is damaged, and what cannot be read is left out")
    if metadata.dropped:
        names = _list_in_words(metadata.dropped)
        notices.append(f"metadata that is not known to be safe is left out: {names}")
    return notices


def prepare_for_storing(picture: Picture, keep_metadata: bool) -> Picture:
    """Filters a picture's metadata, and says in the picture's notice what was left out."""
    appearance = filter_metadata(picture.appearance, keep_metadata)
    kept = appearance.metadata
    picture = replace(picture, appearance=appearance).with_notice(*losses_in_words(kept))
    return picture.with_metadata(Metadata(kept.exif, kept.xmp))


def with_filtered_metadata(picture: Picture, found: Metadata) -> Picture:
    """Gives a picture the part of a file's unfiltered EXIF and XMP that may be kept."""
    return prepare_for_storing(picture.with_metadata(found), keep_metadata=True)


def _has_location(metadata: Metadata) -> bool:
    """Whether EXIF or XMP holds coordinates, or a place's name in a field that is meant for one."""
    gps = exif.unpack(metadata.exif).tags.get(GPS_TAG)
    in_exif = isinstance(gps, dict) and gps.keys() & _GPS_PLACE_TAGS
    return bool(in_exif or _XMP_PLACE.search(metadata.xmp))


def reveals_location(appearance: Appearance) -> bool:
    """Whether a page says where it was taken: as a map, in GDAL's items, or in EXIF or XMP."""
    tags = dict(appearance.tiff_tags)
    in_tags = tags.keys() & MAP_TAGS or _GDAL_PLACE.search(tags.get(GDAL_TAG, b""))
    return bool(in_tags) or _has_location(appearance.metadata)
