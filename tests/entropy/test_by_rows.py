from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccs_cli.entropy import by_rows, rans, sections
from ccs_cli.entropy.tokens import MAX_MAGNITUDE, TOKENS
from ccs_cli.errors import FormatError, LimitError

seeds = st.integers(0, 2**32)


@given(seeds, st.integers(1, 9), st.lists(st.integers(1, 40), min_size=1, max_size=4))
def test_rans_returns_any_runs_under_any_tables(seed, lanes, lengths):
    rng, table = np.random.default_rng(seed), by_rows.frequencies()
    runs = [(rng.integers(len(table), size=n), rng.integers(TOKENS, size=n)) for n in lengths]
    decoder = rans.SymbolReader(
        rans.encode([TOKENS * tables + tokens for tables, tokens in runs[::-1]], lanes, table),
        lanes,
        table,
    )
    for tables, tokens in runs:
        assert (decoder.read(tables) == tokens).all()
    decoder.finish()


@given(
    seeds,
    st.sampled_from([(1,), (5,), (128,), (9, 2, 3), (2, 7, 1)]),
    st.tuples(st.integers(1, 7), st.integers(1, 7)),
    st.sampled_from([0, 0.3, 5, 300, 1e6]),
    st.booleans(),
)
def test_any_planes_round_trip(seed, rows, cells, scale, ordered):
    rng, most = np.random.default_rng(seed), MAX_MAGNITUDE // 2
    planes = [
        (scale * rng.standard_cauchy((count, *cells))).clip(-most, most).astype(np.int32)
        for count in rows
    ]
    data = by_rows.encode(by_rows.analyse(planes, ordered), ordered)
    for plane, decoded in zip(planes, by_rows.decode(data, rows, cells, ordered), strict=True):
        np.testing.assert_array_equal(decoded, plane)


def test_a_plane_of_many_bands_and_lanes_round_trips_at_its_estimated_size():
    plane = np.random.default_rng(0).laplace(0, 6, (6, 130, 70)).astype(np.int32)
    analysed = by_rows.analyse([plane], True)
    data = by_rows.encode(analysed, True)
    np.testing.assert_array_equal(by_rows.decode(data, [6], (130, 70), True)[0], plane)
    assert len(data) == pytest.approx(by_rows.estimate_size(analysed), rel=0.002)


def test_context_sums_stay_exact_in_float32():
    for plane in range(3):
        own, beside, guide, bias = by_rows.score_weights(plane)
        assert (255 * (own + 4 * beside + guide).sum(1, np.int64) + bias).max() < 2**24
        assert not np.triu(own + beside).any()


def test_a_value_past_the_last_token_is_refused():
    with pytest.raises(LimitError):
        by_rows.analyse([np.full((1, 1, 1), MAX_MAGNITUDE + 1, np.int32)], True)


@given(st.lists(st.binary(max_size=300), min_size=1, max_size=5))
def test_sections_round_trip_and_notice_a_cut(parts):
    data = sections.join(parts)
    assert sections.split(data, len(parts)) == parts
    with pytest.raises(FormatError):
        sections.split(data[:-1], len(parts))


@given(st.binary(max_size=60))
def test_junk_is_refused_or_has_the_declared_shape(junk):
    with suppress(FormatError):
        assert by_rows.decode(sections.join([b"\1\0" + junk, junk]), [2], (2, 2), True)[
            0
        ].shape == (2, 2, 2)
