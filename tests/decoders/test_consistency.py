"""The picture agrees with its file, whatever the network makes of it."""

import numpy as np
import pytest
import skimage.data
import torch
from conftest import psnr
from hypothesis import given, settings
from hypothesis import strategies as st
from patterns import KINDS, pattern
from torch.overrides import TorchFunctionMode

import ccs_cli
from ccs_cli import Decoder, decode, encode
from ccs_cli.images.planes import Planes

ADAPTIVE = [
    {},
    {"quality": 30},
    {"quality": 100},
    {"ratio": "1/16"},
    {"ratio": "1/2"},
    {"ratio": "1/4", "plain": True},
]
FIXED = [{}, {"ratio": "1/2"}, {"ratio": "1/4", "plain": True}, {"bpp": 6}]
RATES = ADAPTIVE + [rate | {"model": "multirate"} for rate in FIXED] + [{"model": "csnet"}]


def sample_psnr(decoded, image):
    """An RMS error of under one grey level counts as none."""
    return min(psnr(decoded, image), 48.1)


def worst_excess(encoded, levels, model):
    """How far, in grey levels, a measurement lies outside the interval that docs/codec.md gives."""
    operator, header, worst = ccs_cli.operator(model), encoded.headers[0], 0
    dead_zone = {"adaptive": 1.2, "multirate": 1.4}.get(model, 0.56)
    planes = Planes(levels).window(slice(None), slice(None), 1)
    by_row, by_cell = encoded.pages[0].values.step_factors(header, slice(None), slice(None))
    for index, (plane, y, taken) in enumerate(
        zip(planes, encoded.measurements(), encoded.taken(), strict=True)
    ):
        step = header.steps[index] * by_row[: len(y), index, None, None] * by_cell
        step[0] /= by_cell
        excess = (
            np.abs(operator.sense(plane)[: len(y)] - y) - np.where(y == 0, dead_zone, 0.56) * step
        )
        worst = max(worst, (excess - 3 * header.noise[0])[taken].max())
    return worst


@settings(max_examples=120)
@given(
    st.sampled_from(KINDS),
    st.integers(0, 999),
    st.sampled_from(RATES),
    st.booleans(),
    st.booleans(),
)
def test_no_pattern_is_worse_than_its_linear_image_or_outside_its_file(
    photo, kind, seed, rate, colour, bfloat16
):
    model = rate.get("model", "adaptive")
    image = pattern(kind, seed, photo, 64 if model == "csnet" else 48, colour and model != "csnet")
    encoded = encode(image, **rate)
    (levels,) = Decoder(bfloat16=bfloat16).levels(encoded)
    linear = sample_psnr(Decoder(initial=True).decode(encoded), image)
    assert sample_psnr(np.rint(levels).clip(0, 255), image) > linear - 0.5
    assert worst_excess(encoded, levels, model) < 0.11


MATRIX = ccs_cli.sensing_matrix("gaussian", "1/4", block=16)
GENERAL_RATES = [rate | {"model": "global"} for rate in FIXED]
GENERAL_RATES += [{"matrix": MATRIX}, {"matrix": MATRIX, "plain": True}]


def worst_excess_of_fixed_sensing(encoded, levels):
    """As `worst_excess`, where each plane has an operator of its own, and one step."""
    sensor, _ = Decoder().parts(encoded)
    header, worst = encoded.headers[0], 0
    planes = Planes(levels).window(slice(None), slice(None), 1)
    for index, (plane, y) in enumerate(zip(planes, encoded.measurements(), strict=True)):
        miss = np.abs(sensor.operator_of(header, index).sense(plane) - y)
        worst = max(worst, miss.max() - 0.56 * header.steps[index] - 3 * header.noise[index])
    return worst


@settings(max_examples=16)
@given(st.sampled_from(KINDS), st.integers(0, 999), st.sampled_from(GENERAL_RATES), st.booleans())
def test_the_general_decoder_leaves_no_pattern_outside_its_file(photo, kind, seed, rate, colour):
    image = pattern(kind, seed, photo, 48, colour)
    encoded = encode(image, **rate)
    (levels,) = Decoder().levels(encoded)
    assert worst_excess_of_fixed_sensing(encoded, levels) < 0.11
    # It does not give way on patterns. docs/results.md gives the worst loss on a larger sample.
    linear = sample_psnr(Decoder(initial=True).decode(encoded), image)
    assert sample_psnr(np.rint(levels).clip(0, 255), image) > linear - 6.5


@pytest.mark.parametrize(
    "sensing", [{"model": "global"}, {"matrix": MATRIX}], ids=["global", "matrix"]
)
def test_without_the_guarantee_the_general_decoder_would_leave_its_file(photo, sensing):
    encoded = encode(pattern("lines", 1, photo, colour=True), **sensing)
    free, held = (Decoder(consistent=each).levels(encoded)[0] for each in (False, True))
    assert worst_excess_of_fixed_sensing(encoded, free) > 0.11
    assert worst_excess_of_fixed_sensing(encoded, held) < 0.11


class Uploads(TorchFunctionMode):
    """Notes the shape of each numpy array that is made a tensor. Like a GPU, it copies it."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.tensor, torch.as_tensor) and isinstance(arguments[0], np.ndarray):
            self.shapes.append(arguments[0].shape)
            return function(*arguments, **(options or {})).clone()
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("model", ["adaptive", "csnet"])
def test_a_second_decode_uploads_no_constants(small, model):
    encoded = encode(small[:32, :32], "1/16", model=model)
    with Uploads():
        decode(encoded)
    with Uploads() as seen:
        decode(encoded)
    assert seen.shapes == []


@pytest.mark.parametrize("quality", [75, 100])
@pytest.mark.parametrize("kind", ["checker", "stripes", "dither", "zone", "mosaic"])
def test_the_finest_patterns_come_back_as_the_file_holds_them(photo, kind, quality):
    one_pixel = (
        pattern(kind, seed, photo, 64)
        for seed in range(99)
        if np.random.default_rng(seed).integers(1, 6) == 1
    )
    image = max(one_pixel, key=np.ptp)
    encoded = encode(image, quality=quality)
    linear = psnr(Decoder(initial=True).decode(encoded), image)
    assert psnr(decode(encoded), image) > linear - 0.5


@pytest.mark.parametrize("model", ["adaptive", "multirate", "rkccsnet"])
@pytest.mark.parametrize(
    "fault", [lambda x: 0.5 * x + 20, lambda x: x.flip(2), lambda x: x + 30 * torch.randn_like(x)]
)
def test_a_network_that_is_far_wrong_gives_way_to_the_linear_image(
    photo, monkeypatch, model, fault
):
    image = photo[64:128, 192:256, 1]
    encoded, decoder = encode(image, "1/16", model=model), Decoder()
    network = decoder.parts(encoded)[1].network
    reconstruct = network.reconstruct
    torch.manual_seed(0)
    monkeypatch.setattr(
        network, "reconstruct", lambda *arguments: [fault(reconstruct(*arguments)[0])]
    )
    (levels,) = decoder.levels(encoded)
    assert worst_excess(encoded, levels, model) < 0.11
    assert psnr(levels, image) > psnr(Decoder(initial=True).decode(encoded), image) - 1
    assert psnr(Decoder(consistent=False).decode(encoded), image) < 22


def test_a_photo_keeps_what_the_network_gains(photo):
    image = photo[:192, 150:342]
    encoded = encode(image)
    assert (
        psnr(decode(encoded), image) > psnr(Decoder(consistent=False).decode(encoded), image) - 0.02
    )


def test_tiles_agree_with_the_file_across_their_edges(photo):
    image = photo[:96, 150:342]
    encoded = encode(image, "1/4", plain=True)
    assert worst_excess(encoded, Decoder(tile=96).levels(encoded)[0], "adaptive") < 0.5


def test_a_photo_with_busy_colour_is_not_taken_for_a_pattern():
    image = skimage.data.hubble_deep_field()[:512, :768]
    encoded = encode(image)
    assert (
        psnr(decode(encoded), image) > psnr(Decoder(consistent=False).decode(encoded), image) - 0.1
    )


@pytest.mark.parametrize("rate", [{"ratio": "1/2"}, {"ratio": "1/4", "plain": True}])
@pytest.mark.parametrize("kind", ["noise", "dither", "checker"])
def test_the_general_decoder_does_not_run_away_on_strong_fine_patterns(photo, kind, rate):
    images = (pattern(kind, seed, photo) for seed in range(40))
    for image in [image for image in images if np.ptp(image) == 255][:4]:
        encoded = encode(image, model="global", **rate)
        assert psnr(decode(encoded), image) > psnr(Decoder(initial=True).decode(encoded), image) - 3
