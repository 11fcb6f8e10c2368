"""XMP, which is metadata in XML. It is built anew from the properties that `privacy.py` lists."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ccs_cli.images.picture import Metadata
from ccs_cli.images.privacy import KEPT_XMP, could_hide_picture

# From the parser's name of a property, "{namespace}title", to the one that is written, "dc:title".
_WRITTEN_NAMES = {
    f"{{{namespace}}}{name}": f"{prefix}:{name}"
    for prefix, (namespace, names) in KEPT_XMP.items()
    for name in names.split()
}
_DECLARATIONS = " ".join(f'xmlns:{prefix}="{entry[0]}"' for prefix, entry in KEPT_XMP.items())
_NOT_CONTENT = re.compile(rb"<\?xml [^<>]*>|\0")  # XML's declaration, and padding
_DEEPEST_NESTING = 32  # elements; real packets stay under 10


def _parse(xmp: bytes) -> Element:
    """Parses a packet inside an element of ours, which declares the usual prefixes.

    Within an element, XML allows no document type, and so no entities that could expand.
    """
    content = _NOT_CONTENT.sub(b"", xmp)
    return ElementTree.fromstring(b"<packet %s>%s</packet>" % (_DECLARATIONS.encode(), content))


def _kept_value(name: str, value: str, dropped: list[str]) -> str | None:
    """Returns the value to write for a property. For one that is dropped, it notes the name."""
    if name not in _WRITTEN_NAMES or could_hide_picture(value.encode()):
        dropped.append(name.rpartition("}")[2])
        return None
    return "1" if _WRITTEN_NAMES[name] == "tiff:Orientation" else value  # a Picture is upright


def _kept_children(parent: Element, dropped: list[str], depth: int = 0) -> list[Element]:
    """Copies what is kept of an element's children. Adds the names of the rest to `dropped`."""
    if depth > _DEEPEST_NESTING:
        raise ElementTree.ParseError
    copies = []
    for child in parent:
        text = _kept_value(child.tag, (child.text or "").strip(), dropped)
        if text is None:
            continue
        copy = Element(_WRITTEN_NAMES[child.tag])
        copy.text = text
        for name, value in child.items():
            if (kept := _kept_value(name, value, dropped)) is not None:
                copy.set(_WRITTEN_NAMES[name], kept)
        copy.extend(_kept_children(child, dropped, depth + 1))
        copies.append(copy)
    return copies


def _serialise(root: Element) -> bytes:
    """Writes an element as UTF-8, with a declaration of each prefix that it uses."""
    names = [name for element in root.iter() for name in (element.tag, *element.keys())]
    prefixes = sorted({name.partition(":")[0] for name in names} - {"xml"})
    root.attrib |= {f"xmlns:{prefix}": KEPT_XMP[prefix][0] for prefix in prefixes}
    return ElementTree.tostring(root, "utf-8")


def filter_xmp(xmp: bytes) -> Metadata:
    """Returns the XMP that is kept, and the names of the rest. Bad XML is all dropped."""
    dropped: list[str] = []
    try:
        roots = _kept_children(_parse(xmp), dropped)
    except ElementTree.ParseError:
        return Metadata(damaged=True)
    return Metadata(xmp=_serialise(roots[0]) if roots else b"", dropped=tuple(dropped))
