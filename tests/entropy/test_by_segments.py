from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccs_cli.entropy import by_segments, rans, sections
from ccs_cli.entropy.tokens import MAX_MAGNITUDE
from ccs_cli.errors import FormatError


@given(
    st.integers(0, 999),
    st.lists(st.integers(1, 600), min_size=1, max_size=3),
    st.sampled_from([0, 0.3, 40, 1e7]),
    st.booleans(),
)
def test_any_vectors_round_trip(seed, counts, scale, smooth):
    rng = np.random.default_rng(seed)
    vectors = [scale * rng.standard_cauchy(count) for count in counts]
    vectors = [
        (each.cumsum() if smooth else each).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE).astype(np.int32)
        for each in vectors
    ]
    lengths = (
        np.diff([0, *np.sort(rng.integers(sum(counts), size=5)), sum(counts)]) if seed % 2 else None
    )
    decoded = by_segments.decode(by_segments.encode(by_segments.analyse(vectors, lengths)), counts)
    np.testing.assert_equal(decoded, vectors)


@pytest.mark.parametrize("sigma", [0.7, 5, 300])
def test_gaussians_cost_their_entropy_and_their_estimate(sigma):
    vector = np.rint(np.random.default_rng(0).normal(0, sigma, 20_000)).astype(np.int32)
    segmented = by_segments.analyse([vector], np.array([len(vector)]))
    size, entropy = (
        len(by_segments.encode(segmented)),
        np.log2(2 * np.pi * np.e * (sigma**2 + 1 / 12)) / 2,
    )
    assert 8 * size / len(vector) < entropy + 0.1
    assert size == pytest.approx(segmented.size, rel=0.005)


def test_no_token_is_impossible():
    tables = by_segments.gaussian_tables()
    assert tables.min() > 0 and (tables.sum(1) == rans.TOTAL).all()


@given(st.binary(max_size=6), st.binary(max_size=30))
def test_junk_is_refused_or_has_the_declared_length(numbers, junk):
    for head in (numbers, b"\1\4" + numbers[:1]):
        with suppress(FormatError):
            assert len(by_segments.decode(sections.join([head, junk]) + junk[:2], [4])[0]) == 4
