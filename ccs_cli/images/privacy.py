"""The lists of the metadata that ccs keeps. Whatever is not on them is dropped.

Cameras and editors put previews of the whole picture under names of their own, and a preview
would give away what a crop has cut off. No list of such names could be complete, so these lists
name what is known to be safe. The TIFF tags that describe the samples are in `picture.TAG_TYPES`.
"""

import re

# The codes of the EXIF tags that point to further directories.
EXIF_TAG = 34665
GPS_TAG = 34853
INTEROPERABILITY_TAG = 40965

# The tags that are kept on request, by the tag that points to their directory (EXIF 3.0).
# The maker note is not among them: it may hold previews, and its offsets break when it is moved.
# Nor are the subject's area and location, which count pixels before any turn or crop.
KEPT_EXIF: dict[int | None, set[int]] = {
    None: {
        *(269, 270, 271, 272),  # document name, description, make and model
        *(305, 306, 315, 316, 33432),  # software, date, artist, computer and copyright
        *(18246, 18249),  # rating
        *range(40091, 40096),  # Windows' title, comment, author, keywords and subject
        *(EXIF_TAG, GPS_TAG),
    },
    EXIF_TAG: {
        *(33434, 33437, 34850, 34852, 34855),  # exposure time, f-number, program, spectrum and ISO
        *range(34864, 34870),  # further measures of sensitivity
        *(36864, 40960, 37121, 37122),  # versions, order of components, and bits per pixel
        *(36867, 36868, 36880, 36881, 36882, 37520, 37521, 37522),  # dates, zones and subseconds
        *range(37377, 37387),  # shutter, aperture, brightness, metering, flash and focal length
        37510,  # the user's comment
        *range(37888, 37894),  # temperature, humidity, pressure, depth, acceleration and elevation
        *(40961, 40962, 40963, 42240),  # colour space, width, height and gamma
        *(41483, 41486, 41487, 41488, 41493, 41495),  # flash energy, and the sensor's geometry
        *(41728, 41729, 41730),  # the kinds of source, scene and colour filter
        *range(41985, 41995),  # exposure mode, white balance, zoom, contrast and the like
        *(41996, 42016, 42080, 42081),  # range of distance, unique ID, and composite images
        *range(42032, 42045),  # owner, serial numbers, lens, title, photographer and software
        INTEROPERABILITY_TAG,
    },
    GPS_TAG: set(range(32)),  # all that the standard defines
    INTEROPERABILITY_TAG: {1, 2},  # the name and version of the rules that the file follows
}

# The XMP properties that are kept on request: for each prefix, its namespace and its names.
# An element or attribute at any depth must be here, so the first three hold XMP's own syntax.
KEPT_XMP = {
    "x": ("adobe:ns:meta/", "xmpmeta xapmeta xmptk"),
    "xml": ("http://www.w3.org/XML/1998/namespace", "lang"),
    "rdf": (
        "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
        "RDF Description Seq Bag Alt li about parseType resource",
    ),
    "dc": (
        "http://purl.org/dc/elements/1.1/",
        "contributor coverage creator date description format identifier language publisher "
        "relation rights source subject title type",
    ),
    "xmp": (
        "http://ns.adobe.com/xap/1.0/",
        "CreateDate CreatorTool Identifier Label MetadataDate ModifyDate Nickname Rating",
    ),
    "xmpRights": (
        "http://ns.adobe.com/xap/1.0/rights/",
        "Certificate Marked Owner UsageTerms WebStatement",
    ),
    "xmpMM": ("http://ns.adobe.com/xap/1.0/mm/", "DocumentID InstanceID OriginalDocumentID"),
    "photoshop": (
        "http://ns.adobe.com/photoshop/1.0/",
        "AuthorsPosition CaptionWriter Category City Country Credit DateCreated Headline "
        "Instructions Source State SupplementalCategories TransmissionReference Urgency",
    ),
    "Iptc4xmpCore": (
        "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
        "AltTextAccessibility CiAdrCity CiAdrCtry CiAdrExtadr CiAdrPcode CiAdrRegion CiEmailWork "
        "CiTelWork CiUrlWork CountryCode CreatorContactInfo ExtDescrAccessibility "
        "IntellectualGenre Location Scene SubjectCode",
    ),
    "Iptc4xmpExt": (
        "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
        "City CountryCode CountryName DigitalSourceType Event LocationCreated LocationShown "
        "PersonInImage ProvinceState Sublocation WorldRegion",
    ),
    "tiff": (
        "http://ns.adobe.com/tiff/1.0/",
        "Artist Copyright DateTime ImageDescription Make Model Orientation Software",
    ),
    "exif": (
        "http://ns.adobe.com/exif/1.0/",
        "ApertureValue DateTimeDigitized DateTimeOriginal ExposureBiasValue ExposureProgram "
        "ExposureTime FNumber FocalLength FocalLengthIn35mmFilm GPSAltitude GPSAltitudeRef "
        "GPSImgDirection GPSImgDirectionRef GPSLatitude GPSLongitude GPSMapDatum GPSTimeStamp "
        "GPSVersionID ISOSpeedRatings MeteringMode ShutterSpeedValue UserComment WhiteBalance",
    ),
    "exifEX": ("http://cipa.jp/exif/1.0/", "LensMake LensModel PhotographicSensitivity"),
    "aux": ("http://ns.adobe.com/exif/1.0/aux/", "Lens LensID LensInfo SerialNumber"),
    "lr": ("http://ns.adobe.com/lightroom/1.0/", "hierarchicalSubject"),
    "cc": ("http://creativecommons.org/ns#", "attributionName attributionURL license"),
    "GPano": (
        "http://ns.google.com/photos/1.0/panorama/",
        "CroppedAreaImageHeightPixels CroppedAreaImageWidthPixels CroppedAreaLeftPixels "
        "CroppedAreaTopPixels FullPanoHeightPixels FullPanoWidthPixels PoseHeadingDegrees "
        "ProjectionType UsePanoramaViewer",
    ),
    "drone-dji": (
        "http://www.dji.com/drone-dji/1.0/",
        "AbsoluteAltitude FlightPitchDegree FlightRollDegree FlightYawDegree GimbalPitchDegree "
        "GimbalRollDegree GimbalYawDegree GpsLatitude GpsLongitude RelativeAltitude",
    ),
}

# The items of GDAL's metadata that say what the samples mean. These are kept by default.
KEPT_GDAL_ROLES = {"scale", "offset", "unittype", "description", "colorinterp"}
KEPT_GDAL_NAMES = {  # in lower case
    *("scale", "offset", "unittype", "area_or_point", "layer_type"),
    *("nbits", "pixeltype", "nodata_values"),
    *("scale_factor", "add_offset", "units", "long_name", "standard_name"),  # netCDF's names
    *("_fillvalue", "missing_value", "valid_range", "valid_min", "valid_max"),
    *("wavelength", "wavelength_units", "fwhm", "central_wavelength_um", "fwhm_um"),
    *("statistics_minimum", "statistics_maximum", "statistics_mean", "statistics_stddev"),
    *("statistics_valid_percent", "statistics_approximate"),
}

_LONGEST_VALUE = 4096  # bytes; about twice IPTC's limit for a caption
_IMAGE_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|WEBPVP8|ftyp|II\*\0|MM\0\*")
_ENCODED_DATA = re.compile(rb"[A-Za-z0-9+/]{64}")  # a line of base64 or hexadecimal, and no word


def could_hide_picture(value: bytes) -> bool:
    """Whether a value is unsafe under any name: it is long, or holds an image or encoded data."""
    text = value.replace(b"\0", b"").strip()  # without padding, and without UTF-16's zeros
    is_long = len(text) > _LONGEST_VALUE
    return is_long or bool(_IMAGE_SIGNATURE.search(value) or _ENCODED_DATA.search(text))
