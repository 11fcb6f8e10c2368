from dataclasses import replace
from io import BytesIO

import h5py
import numpy as np
import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_reader import read_chosen

import ccs_cli
from ccs_cli.entropy import by_network, network, predictor, rans, stored_tensors
from ccs_cli.errors import FormatError
from ccs_cli.sensing.selection import WithinBudget, round_by_policy, round_every_row
from ccs_cli.sensing.steps import FOR_PSNR, FOR_THE_EYE, scaled

SAMPLES = ROOT / "formats/samples"


def agrees(data, *patch_limits):
    encoded = ccs_cli.load(data)
    read, ys = read_chosen(BytesIO(data), *patch_limits), encoded.measurements()
    expected = [np.zeros_like(y) for y in ys]
    for (plane, *place), value in read.items():
        expected[plane][*place] = value
    for y, other in zip(ys, expected, strict=True):
        np.testing.assert_allclose(y, other, rtol=1e-6)
    if encoded.sensing == "adaptive":
        assert set(read) == {
            (p, *place) for p, mask in enumerate(encoded.taken()) for place in np.argwhere(mask)
        }


@pytest.mark.parametrize("name", ["adaptive-every-row", "adaptive-ratio", "adaptive-fine-step"])
def test_a_reader_written_from_the_specification_agrees_on_coder_2(name):
    agrees((SAMPLES / f"{name}.ccs").read_bytes())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quality": 10, "tune": "psnr"},
        {"gray": True},
        {"ratio": "1/16"},
        {"ratio": "1/8", "step": 0.02},
    ],
    ids=str,
)
def test_a_reader_written_from_the_specification_agrees_on_coder_4(photo, monkeypatch, options):
    monkeypatch.setattr(predictor, "_PATCH_SIDE", 2)
    monkeypatch.setattr(predictor, "_PATCH_CELLS", 4)
    image = photo[60:92, 200:245].copy()
    image[:, 20:] = 255
    image[9, 40] = 0  # makes escapes
    agrees(ccs_cli.encode(image, **options).to_bytes(), 4, 2)


@settings(max_examples=100)
@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(1, 4), st.integers(1, 4)),
    share=st.none() | st.floats(1 / 256, 0.99),
    step=st.sampled_from([0.01, 1, 30, 1000]),
)
def test_any_patch_returns_as_it_was_rounded(seed, shape, share, step):
    rng, tuning = (
        np.random.default_rng(seed),
        FOR_THE_EYE if seed % 2 and share is None else FOR_PSNR,
    )
    y = (
        (rng.standard_cauchy((256, *shape)) * 10 ** rng.uniform(-2, 1))
        .clip(-4000, 4000)
        .astype(np.float32)
    )
    if share is None:
        draft = round_every_row(scaled(y, tuning), step)
    else:
        draft = round_by_policy(y, step, 5.0, WithinBudget(int(share * y.size)), seed % 2)
    stages, expected = list(draft.stages), np.full(y.shape, 0 if share is None else np.nan)
    for each in stages:
        flat = expected[predictor.STAGES[each.stage], predictor.GROUPS[each.group]].flat
        flat[each.coded], flat[each.places], flat[each.escapes] = 0, each.values, each.escape_values
    assert not (np.abs(expected - y / step)[1:] > 1.25).any()

    data = by_network.encode([draft._replace(stages=stages)])[0].data
    patch = by_network.decode(data, shape[0], shape[1:], share is None, tilted=bool(tuning.tilt))
    np.testing.assert_equal((patch.means, patch.levels), (draft.means, draft.levels))
    for values, planes in zip(patch.values, predictor.GROUPS, strict=False):
        found = np.where(values == np.iinfo(values.dtype).min, np.nan, values)
        np.testing.assert_array_equal(found, expected[1 : 1 + len(values), planes])
        assert not (np.abs(expected[1 + len(values) :, planes]) > 0).any()

    low = by_network.decode(data, shape[0], shape[1:], share is None, 11, bool(tuning.tilt))
    np.testing.assert_array_equal(low.values[0] > 0, patch.values[0][:10] > 0)


def test_no_sum_of_the_network_can_round_and_no_token_is_impossible():
    for name, matrix in stored_tensors("network").items():
        if name != "frequencies":
            most_input = (
                network.MOST_EVIDENCE if name.endswith("first") else 2 * network.MOST_HIDDEN
            )
            assert most_input * np.abs(matrix[:, :-1], dtype=int).sum(1).max() < 2**24
    assert network.frequencies().min() > 0 and (network.frequencies().sum(1) == rans.TOTAL).all()


@given(st.integers(1, 70_000), st.integers(1, 400), st.booleans())
def test_patches_cover_a_page_and_keep_to_their_size(long, short, tall):
    height, width = (long, short) if tall else (short, long)
    areas = [
        (down.stop - down.start) * (across.stop - across.start)
        for down, across in predictor.patches(height, width)
    ]
    assert sum(areas) == height * width
    assert max(areas) <= 16384
    assert len(areas) <= 1 + sum(areas) // 3000


def test_no_sum_of_the_predictor_can_round_and_no_token_is_impossible():
    stored = stored_tensors("predictor")
    own, vertical, horizontal, guide = (
        stored[name].sum(2, int) for name in ("own", "vertical", "horizontal", "guide")
    )
    assert (4095 * (own + 2 * vertical + 2 * horizontal + guide) + stored["bias"]).max() < 2**24
    assert stored["bias"].min() > 0 and predictor.frequencies().min() > 0
    assert (predictor.frequencies().sum(1) == rans.TOTAL).all()


@pytest.mark.parametrize(
    "source", [{}, {"ratio": "1/16"}, "adaptive-every-row.ccs", "adaptive-ratio.ccs"]
)
def test_damage_behind_a_good_checksum_is_refused_or_harmless(small, source):
    encoded = (
        ccs_cli.load(SAMPLES / source)
        if isinstance(source, str)
        else ccs_cli.encode(small[:32, :32], **source)
    )
    page, rng, refused = encoded.pages[0], np.random.default_rng(0), 0
    for position in range(60):
        data = bytearray(page.values.coded)
        data[position] ^= 1 << rng.integers(8)
        try:
            ys = replace(page, values=type(page.values)(bytes(data))).measurements()
            assert [len(y) for y in ys] == list(page.header.rows)
        except FormatError:
            refused += 1
    assert refused > 40


def in_brief(position, value):
    return lambda page: page.attrs.update(
        brief=np.where(np.arange(36) == position, value, page.attrs["brief"])
    )


@pytest.mark.parametrize(
    ("plain", "change", "message"),
    [
        (False, in_brief(31, 1), "impossible"),
        (False, in_brief(24, 1), "do not fit"),
        (False, in_brief(18, 1), "do not fit"),
        (False, in_brief(23, 255), "impossible"),
        (True, lambda page: page.pop("taken1"), "missing"),
        (True, lambda page: page.attrs.update(taken=[100, 1]), "as many"),
    ],
)
def test_a_header_that_contradicts_its_measurements_is_refused(small, plain, change, message):
    stream = BytesIO(ccs_cli.encode(small, "1/16", plain=plain).to_bytes())
    with h5py.File(stream, "r+") as file:
        change(file["page0"])
    with pytest.raises(FormatError, match=message):
        ccs_cli.load(stream.getvalue()).measurements()
