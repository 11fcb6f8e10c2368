"""Only listed metadata is kept, so that no preview and no position survives by accident."""

import base64
import struct
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import pytest
import tifffile
from image_files import round_trip, saved, tiff, with_chunk
from PIL import Image

from ccs_cli import Decoder, Encoded, encode, read_image
from ccs_cli.images import exif
from ccs_cli.images.picture import Metadata

DETAILS, MAKER_NOTE, TAKEN, COMMENT, DESCRIPTION = 34665, 37500, 36867, 37510, 270
GDAL = 42112
PREVIEW = saved(Image.new("RGB", (8, 8), "teal"), "jpeg")
SPELT = base64.b64encode(PREVIEW)
SCALE = '<Item name="SCALE" sample="0" role="scale">0.5</Item>'


def packet(attributes=b"", elements=b""):
    """Well-formed XMP with a title, in which the prefix `new` belongs to some other program."""
    return (
        b'<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
        b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description '
        b'xmlns:new="urn:new" xmlns:xap="http://ns.adobe.com/xap/1.0/" '
        b'xmlns:dc="http://purl.org/dc/elements/1.1/" xap:Rating="4" %s><dc:title><rdf:Alt>'
        b'<rdf:li xml:lang="x-default">Th\xc3\xa9 &amp; cake</rdf:li></rdf:Alt></dc:title>%s'
        b'</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>' % (attributes, elements)
    )


def exif_with(first=None, details=None):
    tags = Image.Exif()
    tags.update(first or {})
    tags.get_ifd(DETAILS).update({TAKEN: "2020:01:02 03:04:05", **(details or {})})
    return tags.tobytes()


def exif_with_thumbnail():
    """The first directory links to a second one, which points to the thumbnail."""
    data = bytearray(exif.pack(exif.unpack(exif_with()).tags, "<"))
    data[-4:] = struct.pack("<I", len(data))
    entries = struct.pack("<HHII", 513, 4, 1, len(data) + 30)
    entries += struct.pack("<HHII", 514, 4, 1, len(PREVIEW))
    return b"Exif\0\0" + data + b"\2\0" + entries + bytes(4) + PREVIEW


WRAPPED = b"&#xA;".join(base64.encodebytes(PREVIEW).split())
HIDING_PLACES = {  # each with its EXIF, its XMP, and what the notice calls it
    "maker note": (exif_with(details={MAKER_NOTE: b"OLYMP\0" + PREVIEW}), packet(), "maker note"),
    "unknown tag": (exif_with(details={50341: PREVIEW[20:]}), packet(), "tag 50341"),
    "comment": (exif_with(details={COMMENT: bytes(8) + PREVIEW}), packet(), "tag 37510"),
    "description": (exif_with({DESCRIPTION: SPELT.decode()}), packet(), "tag 270"),
    "attribute": (exif_with(), packet(b'new:Data="%s"' % SPELT), "Data"),
    "old prefix": (
        exif_with(),
        packet(elements=b"<xap:Thumbnails><new:image>%s</new:image></xap:Thumbnails>" % WRAPPED),
        "Thumbnails",
    ),
    "inside a kept one": (
        exif_with(),
        packet(elements=b"<dc:source><new:pic>%s</new:pic></dc:source>" % SPELT),
        "pic",
    ),
    "as a kept one": (
        exif_with(),
        packet(elements=b"<dc:source>%s</dc:source>" % WRAPPED),
        "source",
    ),
}


def assert_no_preview(data):
    assert PREVIEW[40:80] not in data and SPELT[8:60] not in data


def assert_the_rest_is_kept(data):
    image = Image.open(BytesIO(data))
    assert image.getexif().get_ifd(DETAILS)[TAKEN].startswith("2020")
    assert b'xmp:Rating="4"' in image.info["xmp"]
    assert '"x-default">Thé &amp; cake<'.encode() in image.info["xmp"]


@pytest.mark.parametrize("place", [*HIDING_PLACES, "thumbnail"])
def test_no_preview_survives_a_crop(small, place):
    data, xmp, name = HIDING_PLACES.get(place) or (exif_with_thumbnail(), packet(), "thumbnail")
    pictures = read_image(saved(small, "jpeg", exif=bytes(data), xmp=xmp), keep_metadata=True)
    assert name in pictures[0].notice
    encoded = encode(pictures, "1/16", keep_metadata=True, plain=True)
    assert_no_preview(b"".join(encoded.pages[0].appearance.metadata[:2]))
    Decoder(initial=True, crop="0,0,16,16").save(encoded, stream := BytesIO(), "png")
    assert_no_preview(stream.getvalue())
    assert_the_rest_is_kept(stream.getvalue())


@pytest.mark.parametrize("kind", ["png", "jpeg", "tiff", "webp"])
def test_previews_in_an_older_file_do_not_reach_a_crop(ccs_here, small, kind):
    """Release 0.3.0 stored maker notes and unknown XMP properties as they came."""
    (page,) = encode(small, "1/16", plain=True).pages
    stored = Metadata(HIDING_PLACES["maker note"][0][6:], HIDING_PLACES["attribute"][1])
    item = b'<GDALMetadata><Item name="quicklook">%s</Item></GDALMetadata>\0' % SPELT
    appearance = replace(page.appearance, metadata=stored, tiff_tags=((GDAL, item),))
    Encoded([replace(page, appearance=appearance)]).save("old.ccs")
    told = ccs_here("decode", "old.ccs", "--initial", "--crop", "0,0,16,16", "-o", f"a.{kind}").err
    assert_no_preview(Path(f"a.{kind}").read_bytes())
    assert_the_rest_is_kept(Path(f"a.{kind}").read_bytes())
    assert "the maker note, Data, quicklook" in " ".join(told.split())


@pytest.mark.parametrize(
    "xmp",
    [
        b'<x:xmpmeta><rdf:Description undeclared:Data="%s"/></x:xmpmeta>' % SPELT,
        packet(elements=b"<xap:Thumbnails>%s" % SPELT),
        b'<!DOCTYPE a [<!ENTITY e "%s">]>' % SPELT + packet(elements=b"<dc:type>&e;</dc:type>"),
        packet(elements=b"<rdf:li>" * 2000 + SPELT + b"</rdf:li>" * 2000),
    ],
    ids=["undeclared prefix", "unclosed element", "entity", "deep nesting"],
)
def test_xmp_that_cannot_be_parsed_is_left_out(small, xmp):
    (picture,) = read_image(saved(small, "webp", xmp=xmp), keep_metadata=True)
    assert "damaged" in picture.notice and not picture.appearance.metadata.xmp


def test_an_xml_comment_is_not_copied(small):
    source = saved(small, "jpeg", xmp=packet(elements=b"<!--%s-->" % SPELT))
    xmp = read_image(source, keep_metadata=True)[0].appearance.metadata.xmp
    assert b"cake" in xmp and SPELT[8:60] not in xmp


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff"])
def test_a_maker_note_is_dropped_with_a_notice(small, kind):
    """Like Canon's, this one is a directory whose offsets count from the start of the EXIF."""
    note = struct.pack("<HHHII", 1, 6, 2, 8, 70) + bytes(4) + b"EOS 40D\0"
    source = saved(small, kind, exif=exif_with(details={MAKER_NOTE: note}))
    (picture,) = read_image(source, keep_metadata=True)
    assert picture.notice.endswith("left out: the maker note")
    assert b"2020:01" in picture.appearance.metadata.exif
    assert b"EOS" not in picture.appearance.metadata.exif


def test_other_texts_are_named_when_metadata_is_asked_for(small):
    sources = {
        "the text 'Author'": with_chunk(saved(small, "png"), b"tEXt", b"Author\0private"),
        "the comment": saved(small, "jpeg", comment="private"),
        "tag 65000": tiff(small, extratags=[(65000, "s", 0, "private", True)]),
    }
    for name, source in sources.items():
        assert read_image(source, keep_metadata=True)[0].notice.endswith(name)
        assert not read_image(source)[0].notice


def with_gdal_items(samples, items, **options):
    tag = GDAL, "s", 0, f"<GDALMetadata>\n  {items}\n</GDALMetadata>\n", True
    return tiff(samples, extratags=[tag], **options)


@pytest.mark.parametrize(
    "item",
    [
        '<Item name="GpsLatitude">48.85</Item>',
        '<Item name="drone-dji:GpsLongitude">48.85</Item>',
        '<Item name="site" sample="0">48.85 N</Item>',
        '<Item name="NC_GLOBAL#geospatial_lat_min">48.85</Item>',
        '<Item name="DESCRIPTION">flown at 48.85 N</Item>',
        '<Item name="units" lat="48.85">m</Item>',
        '<Item name="units"><place>48.85</place></Item>',
    ],
)
def test_by_default_gdal_keeps_only_what_the_samples_mean(small, item):
    units = '<Item name="height#units">m</Item>'
    source = with_gdal_items(small[..., 0], item + SCALE + units)
    assert "left out" in read_image(source)[0].notice
    kept = tifffile.TiffFile(BytesIO(round_trip(source)[1])).pages[0].tags[GDAL].value
    assert kept == f"<GDALMetadata>{SCALE}{units}</GDALMetadata>"


def test_gdal_items_of_a_further_channel_are_filtered_too(small):
    item = '<Item name="site" sample="2">48.85 N</Item>'
    source = with_gdal_items(small, item, photometric="minisblack", planarconfig="contig")
    assert [picture.appearance.tiff_tags for picture in read_image(source)] == [()] * 3


def test_info_tells_of_a_position_that_gdal_kept_on_request(ccs_here, small):
    Path("a.tif").write_bytes(with_gdal_items(small, '<Item name="GpsLatitude">48.85</Item>'))
    assert "GpsLatitude" in ccs_here("encode", "a.tif").err
    assert "location" not in ccs_here("info", "a.ccs").out
    ccs_here("encode", "a.tif", "--keep-metadata", "-f")
    assert "holds a location" in ccs_here("info", "a.ccs").out
