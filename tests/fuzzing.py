"""Mutates image files, and .ccs files behind valid checksums.

For a long run: python tests/fuzzing.py SECONDS [FIRST_CASE]
"""

import sys
import time
import warnings
import zlib
from collections import Counter
from functools import cache
from io import BytesIO
from itertools import count, takewhile
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import tifffile
from image_files import SRGB, described_tiff, heic, no_data_tag, saved, tiff
from PIL import Image

import ccs_cli
from ccs_cli.codec.table import DEFAULT_MODEL
from ccs_cli.container.samples import picture_in
from ccs_cli.images.formats.png import chunk, walk
from ccs_cli.images.picture import Appearance
from ccs_cli.images.write import write_pictures

ATTRIBUTES = "ccs size operator rows step noise grid sample range taken brief channel".split()
ATTRIBUTES += "matrix row_scales shares patterns readings noise_map notices view_range".split()
ATTRIBUTES += "dpi white min_is_white extra_channel no_data stack series".split()
NUMBERS = [0, 1, 2, 3, 8, 16, 17, 32, 64, 128, 129, 255, 4095, 65535, 2**32 - 1]
NUMBERS += [-1, 0.5, 1e-30, 1e38, 1e300, np.nan, np.inf]
LETTERS = list(b'0123456789-.e"[]{},:CTZ')
MAX_PIXELS = 1_000_000
SAMPLES = Path(__file__).parent.parent / "formats/samples"

COLOUR = np.random.default_rng(0).integers(0, 256, (20, 35, 3), np.uint8)
DEEP = np.random.default_rng(0).integers(300, 4000, (17, 17), np.uint16)
HEIGHTS = np.where(np.eye(17) > 0, -9999, DEEP).astype(np.float32)
MAP = [
    (33550, "d", 3, (30, 30, 0), True),
    (42112, "s", 0, '<GDALMetadata><Item sample="3">2</Item>', True),
]
HYPERSTACK = {
    "imagej": True,
    "resolution": (4, 4),
    "metadata": {"axes": "ZCYX", "unit": "um", "spacing": 2.5},
}


def two_series():
    """An OME TIFF with two stacks, which a .ccs file describes by the attribute `series`."""
    with tifffile.TiffWriter(stream := BytesIO(), ome=True) as writer:
        writer.write(np.stack([DEEP] * 2), metadata={"axes": "TYX", "PhysicalSizeX": 0.5})
        writer.write(DEEP[:9], metadata={"axes": "YX"})
    return stream.getvalue()


@cache
def ccs_files():
    """Every kind of page, packed and plain."""
    described = ccs_cli.Picture(
        DEEP, DEEP // 2, Appearance(SRGB, chunk(b"gAMA", b"\0\0\xb1\x8f"), (72, 72))
    )
    stack = described_tiff(
        np.stack([HEIGHTS] * 4).reshape(2, 2, 17, 17), extratags=no_data_tag("-9999"), **HYPERSTACK
    )
    cases = [
        (COLOUR, {}),
        (COLOUR, {"step": 90}),
        (COLOUR, {"bpp": 12}),
        (DEEP + np.uint64(2**63), {}),
    ]
    cases.append((COLOUR, {"ratio": "1/8", "plain": True}))
    cases += [(image, {"plain": plain}) for image in (described, stack) for plain in (False, True)]
    sensors = [{"model": model} for model in sorted({DEFAULT_MODEL, "multirate", "global"})]
    cases = [(image, options | sensor) for image, options in cases for sensor in sensors]
    cases.append((HEIGHTS, {"matrix": np.random.default_rng(0).normal(size=(16, 64))}))
    cases += [(COLOUR[:16, :32], {"matrix": name}) for name in ("walsh", "fourier")]
    cases.append((two_series(), {}))
    readings = np.append(np.random.default_rng(0).normal(size=63), np.nan)
    imported = ccs_cli.import_measurements(
        readings, "walsh", (16, 16), noise=np.linspace(1, 9, 64), check=False
    )
    files = [ccs_cli.encode(image, **options).to_bytes() for image, options in cases]
    return [*files, imported.to_bytes(), (SAMPLES / "imported-stack.ccs").read_bytes()]


@cache
def image_files():
    """Every reader, and the layouts that have code of their own."""
    with_alpha, frames = np.dstack([COLOUR, COLOUR[..., 0] & 128]), np.stack([DEEP] * 4)
    animated = {"save_all": True, "append_images": [Image.fromarray(255 - COLOUR)]}
    exif = Image.Exif()
    exif[274] = 6
    with tifffile.TiffWriter(masked := BytesIO()) as writer:
        writer.write(COLOUR)
        writer.write(COLOUR[..., 0] > 99, photometric="mask", subfiletype=4)
    files = [
        saved(COLOUR, kind, exif=exif, dpi=(9, 9))
        for kind in ("png", "jpeg", "webp", "avif", "bmp", "ppm")
    ]
    files += [saved(COLOUR, kind, **animated) for kind in ("png", "gif", "webp", "mpo")]
    files += [
        saved(Image.fromarray(COLOUR).convert(mode), "tiff")
        for mode in ("P", "1", "CMYK", "YCbCr", "LAB")
    ]
    files += [
        tiff(COLOUR, compression=codec, tile=(16, 16))
        for codec in ("jpeg", "lzw", "png", "jpeg2000")
    ]
    return [
        *files,
        files[1] + files[0] + files[5],
        saved(with_alpha, "png", icc_profile=SRGB),
        saved(COLOUR, "jpeg", progressive=True, restart_marker_rows=1)[:-2],
        bytes(
            imagecodecs.avif_encode(DEEP >> 2, bitspersample=10, speed=10, primaries=9, transfer=16)
        ),
        heic(COLOUR, "RGB"),
        b"P2 3 2 999 1 2 3 # note\n4 5 6\nP1 2 1 01",
        b"PF 35 20 -1\n" + COLOUR.astype("<f4").tobytes(),
        masked.getvalue(),
        tiff(DEEP, bitspersample=12),
        tiff(COLOUR[..., 0], colormap=np.outer([0, 257, 99], range(256)), extratags=MAP),
        tiff(
            np.dstack([COLOUR] * 2),
            photometric="rgb",
            extrasamples=[0, 2, 0],
            planarconfig="contig",
            extratags=MAP,
        ),
        described_tiff(frames, photometric="minisblack", planarconfig="separate"),
        tiff(HEIGHTS, HEIGHTS, extratags=no_data_tag("-9999")),
        described_tiff(frames, truncate=True, photometric="minisblack"),
        described_tiff(frames.reshape(2, 2, 17, 17), **HYPERSTACK),
        described_tiff(frames, ome=True, metadata={"axes": "TYX", "PhysicalSizeX": 0.5}),
    ]


def mutate_payload(data, rng):
    for _ in range(rng.integers(1, 4)):
        at = int(len(data) * rng.random() ** 2)
        match rng.integers(4):
            case 0:
                data[at : at + rng.integers(1, 9)] = b""
            case 1:
                data[at:at] = rng.bytes(rng.integers(1, 5))
            case _:
                data[at : at + 1] = rng.bytes(1)
    return data


def mutate_numbers(values, rng):
    if values.ndim == 1 and values.size > 8 and values.dtype == np.uint8:  # text, or packed numbers
        byte = rng.choice(LETTERS) if rng.random() < 0.5 else rng.integers(256)
        values[rng.integers(values.size)] = byte
        return values
    with np.errstate(all="ignore"):
        values = values.astype(rng.choice([values.dtype, float]))
        values.flat[rng.integers(values.size)] = np.array(rng.choice(NUMBERS)).astype(values.dtype)
    return values


def mutate_packed(file, rng):
    page = file["page0"]
    attributes, body = dict(page.attrs), bytearray(page[:-4].tobytes())
    direction = 1 if rng.random() < 0.7 else -1  # mutations crowd at the start, or at the end
    body = mutate_payload(body[::direction], rng)[::direction]
    del file["page0"]
    file["page0"] = np.frombuffer(body + zlib.crc32(body).to_bytes(4, "little"), np.uint8)
    file["page0"].attrs.update(attributes)


def mutate_plain(page, rng):
    name = rng.choice(list(page))
    values = mutate_numbers(page[name][()], rng)
    del page.attrs["crc32"], page[name]
    if (kind := rng.integers(10)) < 9:
        page[name] = values if kind else values[1:]


def mutate_ccs(original, rng):
    stream = BytesIO(original)
    with h5py.File(stream, "r+") as file:
        page = file["page0"]
        if rng.random() < 0.5:
            mutate_packed(file, rng) if isinstance(page, h5py.Dataset) else mutate_plain(page, rng)
        else:
            names = ATTRIBUTES if rng.random() < 0.5 else list(page.attrs)
            for name in rng.choice(names, rng.integers(1, 3), replace=False):
                before = page.attrs.pop(name, rng.choice(NUMBERS, 2))
                values = mutate_numbers(np.array(before, ndmin=1), rng)
                if (kind := rng.integers(10)) < 9:
                    page.attrs[name] = {0: "text", 1: values[1:]}.get(kind, values)
    return stream.getvalue()


def with_valid_checksums(png):
    stream = BytesIO(png)
    return png[:8] + b"".join(chunk(kind, stream.read(length)) for kind, length in walk(stream, 8))


def mutate_image(original, rng):
    data = bytearray(original)
    if (kind := rng.integers(10)) == 0:
        return original[: rng.integers(len(original))]
    if kind < 3:
        return bytes(mutate_payload(data, rng))
    # In place, so that offsets still hold, and mostly in the headers.
    for _ in range(rng.integers(1, 4)):
        at = int(len(data) * rng.random() ** 3)
        data[at] = rng.choice(
            [0, 1, 2, 4, 16, 127, 255, rng.choice(LETTERS), data[at] ^ 1 << rng.integers(8)]
        )
    return with_valid_checksums(bytes(data)) if data.startswith(b"\x89PNG") else bytes(data)


def decode_whole(data):
    encoded = ccs_cli.load(data, max_pixels=MAX_PIXELS)
    pictures = ccs_cli.Decoder(initial=True).batch([encoded])[0]
    header, pixels = encoded.headers[0], pictures[0].pixels
    assert pixels.shape[:2] == (header.height, header.width)
    assert encoded.pages[0].aside is not None or np.isfinite(pixels).all()
    assert write_pictures(pictures, encoded.image_format(None))
    if header.unbounded:  # an imported scene also has a view in 8 bits
        assert picture_in("png", encoded.pages[0], pictures[0]).pixels.dtype == np.uint8
    assert all(line.isprintable() for line in header.describe())


def take_through(data, page):
    """Whatever a reader accepts must get through a .ccs file and back into an image."""
    pictures = ccs_cli.read_image(data, page=page, max_pixels=MAX_PIXELS)
    try:
        decode_whole(ccs_cli.encode(pictures).to_bytes())
    except ccs_cli.CcsError as error:
        raise AssertionError("read, but then refused") from error


def outcome(action, *arguments):
    """Returns "refused" or "decoded"; anything else raises."""
    with warnings.catch_warnings(action="error"):
        try:
            action(*arguments)
        except ccs_cli.CcsError as error:
            assert "\n" not in str(error)
            return "refused"
        return "decoded"


def ccs_case(number):
    files = ccs_files()
    mutated = mutate_ccs(files[number % len(files)], np.random.default_rng(number))
    return outcome(decode_whole, mutated)


def image_case(number):
    files, rng = image_files(), np.random.default_rng(number)
    mutated = mutate_image(files[number % len(files)], rng)
    page = [None, None, 1, 2][rng.integers(4)]
    return outcome(take_through, mutated, page)


def fuzz(numbers, cases=(ccs_case,)):
    """Counts the outcomes. A fault is raised with the case that repeats it."""
    outcomes = Counter()
    for number in numbers:
        for case in cases:
            try:
                outcomes[case(number)] += 1
            except BaseException as error:
                error.add_note(f"in {case.__name__}({number})")
                raise
    return outcomes


if __name__ == "__main__":
    end, first = time.monotonic() + float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    print(fuzz(takewhile(lambda _: time.monotonic() < end, count(first)), (ccs_case, image_case)))
