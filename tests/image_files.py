"""Making small image files in memory, and taking them through ccs."""

from io import BytesIO

import tifffile
from PIL import Image, ImageCms

from ccs_cli import Decoder, encode, load, read_image
from ccs_cli.images.formats.png import chunk
from ccs_cli.images.write import write_pictures

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def saved(image, kind, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        stream := BytesIO(), kind, **options
    )
    return stream.getvalue()


def tiff(*pages, **options):
    with tifffile.TiffWriter(stream := BytesIO()) as writer:
        for page in pages:
            writer.write(page, metadata=None, **options)
    return stream.getvalue()


def described_tiff(array, **options):
    """One array, with the description that tifffile, ImageJ or OME gives it."""
    tifffile.imwrite(stream := BytesIO(), array, **options)
    return stream.getvalue()


def no_data_tag(text):
    return [(42113, "s", 0, text, True)]


def heic(samples, mode, **options):
    import pillow_heif

    image = pillow_heif.from_bytes(mode, samples.shape[1::-1], samples.tobytes())
    image.save(stream := BytesIO(), quality=95, enc_params={"preset": "ultrafast"}, **options)
    return stream.getvalue()


def with_chunk(png, kind, body):
    return png[:33] + chunk(kind, body) + png[33:]


def pixels(data, **options):
    return read_image(data, **options)[0].with_alpha()


def decoded(image, ratio=None, **options):
    """The pictures that come back through a .ccs file's bytes."""
    return Decoder(initial=True).batch([load(encode(image, ratio, **options).to_bytes())])[0]


def round_trip(data, wanted=None, **options):
    """The format and bytes of the image that comes back through a .ccs file."""
    encoded = load(encode(data, **options or {"quality": 95}).to_bytes())
    name = encoded.image_format(wanted)
    return name, write_pictures(Decoder(initial=True).batch([encoded])[0], name)
