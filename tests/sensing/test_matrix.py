from hashlib import shake_128
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccs_cli import CcsError, sensing_matrix


def stream(text, size, count):
    data = shake_128(text.encode()).digest(size * count)
    return [
        int.from_bytes(data[start : start + size], "little") for start in range(0, len(data), size)
    ]


def as_specified(kind, block, seed):
    """formats/matrices.md in plain Python."""
    name, count = f"ccs {kind} {block} {seed}", block**2
    if kind == "gaussian":
        rows = [stream(f"{name} {row}", 2, count) for row in range(count)]
        return [
            [round(NormalDist().inv_cdf((n + 0.5) / 65536) * 4096) / 4096 for n in row]
            for row in rows
        ]
    if kind == "binary":
        return [[(-1) ** n for n in stream(f"{name} {row}", 1, count)] for row in range(count)]
    rows, columns = (
        sorted(range(count), key=stream(f"{name} {part}", 8, count).__getitem__)
        for part in ("rows", "columns")
    )
    rows.remove(0)
    return [[(-1) ** (row & column).bit_count() for column in columns] for row in [0, *rows]]


@given(
    st.sampled_from(["gaussian", "binary", "hadamard"]),
    st.sampled_from([2, 4, 8]),
    st.integers(0, 2**32),
)
def test_seeded_matrices_are_as_specified(kind, block, seed):
    expected = as_specified(kind, block, seed)
    assert sensing_matrix(kind, 1, block=block, seed=seed).values.tolist() == expected
    assert (
        sensing_matrix(kind, "1/4", block=block, seed=seed).values.tolist()
        == expected[: block**2 // 4]
    )


def test_no_gaussian_value_depends_on_a_library_s_last_bits():
    exact = np.array([NormalDist().inv_cdf((n + 0.5) / 65536) for n in range(32768)]) * 4096
    assert np.abs(exact % 1 - 0.5).min() > 1e-7


@pytest.mark.parametrize("kind", ["gaussian", "binary", "hadamard"])
def test_a_copy_of_a_seeded_matrix_has_its_digest(kind):
    matrix = sensing_matrix(kind)
    assert sensing_matrix(matrix.values.astype(float)).digest == matrix.digest


def test_hadamard_rows_are_orthogonal():
    values = sensing_matrix("hadamard", 1, block=16, seed=3).values
    assert np.array_equal(values @ values.T, 256 * np.eye(256))


def test_equal_values_have_one_digest_whatever_their_type_or_layout():
    patterns = np.random.default_rng(0).integers(0, 2, (5, 3, 3))
    flat = patterns.reshape(5, 9)
    same = [flat, flat.astype(bool), np.where(flat, 1, -0.0), patterns, np.moveaxis(patterns, 0, 2)]
    digests = {sensing_matrix(each).digest for each in same}
    digests.add(sensing_matrix(patterns.reshape(5, 9, order="F"), order="F").digest)
    assert len(digests) == 1 and sensing_matrix(flat, order="F").digest not in digests


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (np.ones((1089, 272)), {}, "1089 × 272; is it transposed"),
        (np.ones((4, 10)), {}, "4 × 10; give the patterns' --shape"),
        (np.ones((2, 2, 2, 2)), {}, "not 2 × 2 × 2 × 2"),
        (np.zeros((2, 4)), {}, "only zeros"),
        (np.full((2, 4), 1e300), {}, "scale them"),
        (np.ones((2, 4)), {"block": 3}, "blocks of 2"),
        ("hadamard", {"block": 33}, "power of two"),
        ("gaussian", {"block": 10**6}, "from 2 to 128"),
        ("gaussian", {"block": 0}, "from 2 to 128"),
    ],
)
def test_what_is_no_block_matrix_is_refused(source, options, cause):
    with pytest.raises(CcsError, match=cause):
        sensing_matrix(source, **options)
