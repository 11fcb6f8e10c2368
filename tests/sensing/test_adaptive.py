from fractions import Fraction
from hashlib import sha256
from io import BytesIO

import numpy as np
import pytest
import scipy.io
from conftest import psnr
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

import ccs_cli
from ccs_cli import Decoder, decode, encode, load
from ccs_cli.entropy import predictor as stages
from ccs_cli.operators.lattice import LATTICE_FILE
from ccs_cli.sensing.scene import Scene
from ccs_cli.sensing.selection import WithinBudget, round_by_policy

initial = Decoder(initial=True).decode


@settings(max_examples=12)
@given(st.floats(1 / 256, 1), st.integers(1, 75), st.booleans(), st.booleans())
def test_a_ratio_is_met_and_never_passed(photo, ratio, height, gray, plain):
    encoded = load(
        encode(photo[60 : 60 + height, 200:290], ratio, gray=gray, plain=plain).to_bytes()
    )
    taken, places = sum(mask.sum() for mask in encoded.taken()), encoded.headers[0].places
    assert encoded.ratio == Fraction(taken, places)
    assert ratio - 1 / places < encoded.ratio <= ratio + 1e-09


@pytest.mark.parametrize("rounded", [False, True])
def test_what_was_not_taken_changes_nothing(small, monkeypatch, rounded):
    """A rounded file surveys the picture for its step, so here its one pass is run alone."""
    sense, seen = Scene.sense, []
    monkeypatch.setattr(
        Scene, "sense", lambda self, patch: seen.append(sense(self, patch)) or seen[-1]
    )
    first = encode(small, "1/10", plain=True)
    y, taken = seen[0], np.zeros(seen[0].shape, bool)

    def rounded_stages(y):
        return list(round_by_policy(y, 4.0, 8.0, WithinBudget(y.size // 10), True).stages)

    if rounded:
        taken[0] = True
        for each in rounded_stages(y):
            taken[stages.STAGES[each.stage], stages.GROUPS[each.group]].flat[each.coded] = True
    else:
        for plane, mask in enumerate(first.taken()):
            taken[: len(mask), plane] = mask
    assert taken.sum() == y.size // 10
    for other in (-y, np.full_like(y, np.nan), np.full_like(y, -1e4)):
        changed = np.where(taken, y, other)
        if rounded:
            np.testing.assert_equal(rounded_stages(changed), rounded_stages(y))
        else:
            monkeypatch.setattr(Scene, "sense", lambda self, patch, changed=changed: changed)
            assert encode(small, "1/10", plain=True).to_bytes() == first.to_bytes()


@pytest.mark.parametrize("options", [{}, {"quality": 98}, {"quality": 20, "tune": "psnr"}], ids=str)
def test_pages_that_are_coded_together_get_the_bytes_that_they_get_alone(photo, options):
    noise = np.random.default_rng(0).integers(256, size=(40, 56, 3), dtype=np.uint8)
    speck = np.full_like(noise, 255)
    speck[9, 40] = 230
    crops = [photo[top : top + 40, 200:256] for top in (0, 100, 200)]
    greys = [crop[..., 1] for crop in crops]
    pages = [speck, *crops, noise, *greys, photo[:20, :20], np.full_like(noise, 255), crops[0] // 8]
    together = [page.values.coded for page in encode(pages, **options).pages]
    assert together == [encode(page, **options).pages[0].values.coded for page in pages]


def test_measurements_go_where_the_detail_is(photo):
    image = np.full((64, 192), 200, np.uint8)
    image[:, :64] = photo[100:164, 250:314, 1]
    encoded = encode(image, "1/16")
    density = encoded.density()
    assert encoded.sensing == "adaptive" and density[:, :4].mean() > 10 * density[:, 6:].mean()
    assert (
        psnr(decode(encoded), image)
        > psnr(decode(encode(image, "1/16", model="multirate")), image) + 3
    )


@pytest.mark.parametrize("options", [{}, {"ratio": "1/8"}, {"bpp": 2}])
def test_patches_join_without_a_seam(photo, monkeypatch, options):
    image = photo[:150, 150:350]
    whole = psnr(initial(encode(image, **options)), image)
    monkeypatch.setattr(stages, "_PATCH_SIDE", 6)
    monkeypatch.setattr(stages, "_PATCH_CELLS", 36)
    encoded = load(encode(image, **options).to_bytes())
    assert len(encoded.pages[0].values.decoded(encoded.headers[0])) > 3
    assert psnr(initial(encoded), image) > whole - 0.8
    assert encoded.ratio == Fraction(options.get("ratio", 1))
    assert psnr(Decoder(initial=True, tile=48).decode(encoded), initial(encoded)) > 70


@pytest.mark.parametrize("quality", [30, 75, 92])
def test_tuned_for_psnr_a_quality_gives_about_the_psnr_of_that_jpeg_in_fewer_bytes(photo, quality):
    image = photo[:256, 150:406, 1]
    Image.fromarray(image).save(jpeg := BytesIO(), "JPEG", quality=quality)
    encoded = encode(image, quality=quality, tune="psnr")
    assert encoded.sensing == "every row" and len(encoded.to_bytes()) < 0.8 * jpeg.tell()
    assert psnr(decode(encoded), image) == pytest.approx(psnr(Image.open(jpeg), image), abs=1.5)


def test_the_default_is_quality_75_unless_a_step_or_plain_is_given(small):
    assert encode(small).to_bytes() == encode(small, quality=75).to_bytes()
    assert encode(small, step=3).ratio == encode(small, plain=True).ratio == Fraction(1, 16)


def test_flat_colours_come_back_exactly_and_for_psnr_so_does_colour_on_flat_luma():
    image = np.full((48, 96, 3), (200, 30, 99), np.uint8)
    np.testing.assert_array_equal(decode(encode(image)), image)
    image[20:24, 40:44] = 191, 37, 87  # of the same luma
    decoded = decode(encode(image, tune="psnr"))
    assert psnr(decoded[20:24, 40:44], image[20:24, 40:44]) > 35  # 29 if it were lost


def test_a_jpeg_source_gets_no_finer_step_than_its_original(photo):
    Image.fromarray(photo[:160, :160]).save(jpeg := BytesIO(), "JPEG", quality=75)
    assert len(encode(jpeg.getvalue()).to_bytes()) < 1.3 * len(encode(photo[:160, :160]).to_bytes())


def sparse_pictures():
    rng, (down, across) = np.random.default_rng(0), np.mgrid[:96, :96]
    stars = 10 + sum(
        30 * np.exp(-((down - y) ** 2 + (across - x) ** 2) / 2)
        for y, x in rng.uniform(5, 90, (5, 2))
    )
    dot, dithered, checkered = np.full((3, 96, 96), 255.0)
    dot[41, 57] = 0
    dithered[30:62, 20:52] = 255 * np.asarray(Image.new("L", (32, 32), 100).convert("1"))
    checkered[30:62, 20:52] = 255 * ((down + across) % 2)[:32, :32]
    return {"stars": stars, "dot": dot, "dithered": dithered, "checkerboard": checkered}


@pytest.mark.parametrize("name", sparse_pictures())
def test_what_no_predictor_foresees_survives(name):
    image = np.rint(sparse_pictures()[name]).astype(np.uint8)
    blank = psnr(np.median(image), image)
    assert psnr(decode(encode(image)), image) > blank + 8
    adaptive, fixed = (
        psnr(decode(encode(image, "1/16", model=m)), image) for m in ("adaptive", "multirate")
    )
    assert adaptive > fixed - 0.05


@pytest.mark.parametrize(
    "options", [{}, {"bpp": 0.6}, *({"bpp": bpp, "model": "multirate"} for bpp in (0.3, 0.33))]
)
def test_paper_stays_white_around_text(options):
    page = Image.new("RGB", (256, 96), "white")
    ImageDraw.Draw(page).text((4, 4), "0123456789 0123", "black", ImageFont.load_default(12))
    decoded = decode(encode(page, **options))
    assert (decoded[64:] == 255).all() and psnr(decoded, page) > 24


@pytest.mark.parametrize(
    "options", [{}, {"ratio": "1/16"}, {"ratio": "1/2"}, {"ratio": "1/2", "model": "multirate"}]
)
def test_the_network_does_not_spoil_saturated_text(options):
    page = Image.new("RGB", (128, 64), "red")
    for top, ink in ((2, "blue"), (22, "lime"), (42, "cyan")):
        ImageDraw.Draw(page).text((2, top), "Saturated 0123456789", ink, ImageFont.load_default(12))
    encoded = encode(page, **options)
    # The picture may be the linear image itself, which torch and numpy can round differently.
    assert psnr(decode(encoded), page) >= psnr(initial(encoded), page) - 0.001


def test_a_large_budget_is_nearly_lossless(small):
    assert psnr(decode(encode(small, bpp=12)), small) > 48


@pytest.mark.parametrize("plain", [False, True])
def test_trimming_is_nearly_a_fresh_encode(photo, plain):
    image = photo[:160, 150:390]
    source = load(encode(image, "1/4", plain=plain).to_bytes())
    trimmed = load(source.trim("1/16").to_bytes())
    fresh = encode(image, "1/16", plain=plain, step=source.headers[0].steps[0] or None)
    assert trimmed.ratio == Fraction(1, 16)
    assert psnr(initial(trimmed), image) > psnr(initial(fresh), image) - 0.3


@pytest.mark.parametrize("model", ["adaptive", "multirate"])
@pytest.mark.parametrize("options", [{"bpp": 3}, {"ratio": "1/4"}, {"ratio": "1/4", "plain": True}])
def test_trimming_fits_a_size_and_never_grows_a_file(photo, model, options):
    image = photo[:96, 200:328]
    source = load(encode(image, model=model, **options).to_bytes())
    trimmed = source.trim(size=2200).to_bytes()
    fresh = encode(image, size=2200, model=model)
    # A fresh adaptive file takes every row, but one trimmed from a ratio must still choose.
    allowed = 2.5 if source.sensing == "adaptive" else 2
    assert 1900 < len(trimmed) <= 2200
    assert psnr(initial(trimmed), image) > psnr(initial(fresh), image) - allowed
    for rate in (
        {"size": 10**7},
        {"ratio": source.ratio},
        {"ratio": source.ratio * Fraction(99, 100)},
    ):
        assert len(source.trim(**rate).to_bytes()) <= len(source.to_bytes())


def test_the_kernel_is_the_operator(small):
    plane = small[:48, :64, 1] - np.float32(127.5)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(plane, 16, "symmetric"), (48, 48))[
        ::16, ::16
    ]
    y, operator = np.einsum("kuv,ijuv->kij", ccs_cli.sensing_kernel(), windows), ccs_cli.operator()
    np.testing.assert_allclose(operator.sense(plane), y, atol=0.01)
    np.testing.assert_allclose(operator.adjoint(y), plane, atol=0.01)


def test_info_draws_the_map(ccs_here):
    ccs_here("encode", "photo.png", "--ratio", "1/16")
    assert (
        "adaptive sensing at ratio 0.0625" in ccs_here("info", "photo.ccs", "--map", "map.png").out
    )
    assert Image.open("map.png").size == (90, 75) and len(Image.open("map.png").getcolors()) > 5
    assert "exists" in ccs_here("info", "photo.ccs", "--map", "map.png", status=1).err


def test_the_operator_keeps_its_digest(small):
    """The digest is a name and no checksum, so the lattice's bytes are pinned here too."""
    assert sha256(LATTICE_FILE.read_bytes()).hexdigest()[:16] == "a19d22bf5e4b093d"
    assert encode(small).headers[0].operator == "9deb742d1cd144fe"


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
@pytest.mark.parametrize(
    "options", [{}, {"ratio": "1/8"}, {"ratio": "1/8", "plain": True}], ids=str
)
def test_export_holds_the_measurements_and_which_were_taken(ccs_here, small, options, suffix):
    encoded = encode(small, **options)
    encoded.save("photo.ccs")
    ccs_here("export", "photo.ccs", "-o", f"y{suffix}")
    arrays = dict(np.load("y.npz")) if suffix == ".npz" else scipy.io.loadmat("y.mat")
    assert arrays["shape"].ravel().tolist() == [75, 90]
    assert arrays["cells"].ravel().tolist() == [5, 6]
    for name, y in zip(("y", "cb", "cr"), encoded.measurements(), strict=True):
        np.testing.assert_array_equal(arrays[name].reshape(y.shape), y)
    masks = {
        name: arrays[f"{name}_taken"] > 0 for name in ("y", "cb", "cr") if f"{name}_taken" in arrays
    }
    assert sum(mask.sum() for mask in masks.values()) == (3 * 256 * 30 // 8 if options else 0)
    for (name, mask), taken in zip(masks.items(), encoded.taken(), strict=False):
        assert (mask.reshape(taken.shape) == taken).all() and not arrays[name][~mask].any()
