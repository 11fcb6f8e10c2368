"""Walsh and Fourier patterns: their orders, their linear estimate, and trimming their files."""

import numpy as np
import pytest
from scipy.linalg import hadamard

import ccs_cli
from ccs_cli import encode, export_patterns, import_measurements, load, sensing_matrix
from ccs_cli.operators.modulation import recognise
from ccs_cli.operators.prior import cosine_powers, filtered


def walsh_operator(shape, ratio=1, ordering=None):
    return sensing_matrix("walsh", ordering=ordering).operators(ratio, shape, 1)[0]


def signs_of(operator):
    return np.sign(operator.spread(np.eye(operator.rows))).reshape(-1, *operator.shape)


@pytest.mark.parametrize("shape", [(8, 8), (4, 16), (1, 8)])
def test_the_natural_order_is_scipy_s(shape):
    signs = signs_of(walsh_operator(shape, ordering="natural"))
    np.testing.assert_array_equal(signs.reshape(len(signs), -1), hadamard(len(signs)))


def test_the_diagonal_order_walks_every_diagonal_downwards():
    signs = signs_of(walsh_operator((4, 4), ordering="diagonal"))
    changes = [tuple(np.count_nonzero(np.diff(line)) for line in (p[:, 0], p[0])) for p in signs]
    assert changes == sorted(np.ndindex(4, 4), key=lambda pair: (sum(pair), pair[0]))


@pytest.mark.parametrize("ordering", ["zigzag", "cake-cutting", "natural"])
@pytest.mark.parametrize("shape", [(16, 32), (2, 16), (1, 16)])
@pytest.mark.parametrize("ratio", [0.04, 0.3, 1])
def test_the_short_cut_to_the_covariance_of_walsh_patterns_is_exact(ordering, shape, ratio):
    operator, powers = walsh_operator(shape, ratio, ordering), cosine_powers(shape, 1)
    y = np.random.default_rng(0).standard_normal((3, 1, 1, operator.rows))
    expected = operator.measure(filtered(operator.spread(y), powers))
    np.testing.assert_allclose(operator.covariance(powers)(y), expected, atol=1e-4)


@pytest.mark.parametrize("options", [{"step": 3}, {"plain": True}])
@pytest.mark.parametrize("block", [None, 8])
@pytest.mark.parametrize("kind", ["walsh", "fourier"])
def test_trimming_equals_encoding(small, kind, block, options):
    matrix = sensing_matrix(kind, block=block)
    source, direct = (encode(small[:32, :32], r, matrix=matrix, **options) for r in ("3/4", "1/8"))
    assert load(source.to_bytes()).trim("1/8").to_bytes() == direct.to_bytes()


@pytest.mark.parametrize("kind", ["walsh", "fourier"])
def test_trimming_an_import_gives_its_first_readings_and_their_gaps(small, kind):
    patterns = export_patterns(matrix=kind, ratio="1/2", shape=(16, 16))["patterns"]
    y = (patterns * small[:16, :16, 1]).sum((1, 2)).astype(float)
    each = 4 if kind == "fourier" else 1
    y[5 * each : 6 * each] = y[-each:] = np.nan
    whole = import_measurements(y, kind, (16, 16), noise=0, value_range=(0, 255))
    trimmed = load(whole.trim("1/8").to_bytes())
    first, every = (ccs_cli.export_measurements(each)["y"].ravel() for each in (trimmed, whole))
    assert 31 <= trimmed.headers[0].rows[0] <= 32 and np.isnan(first).sum() == each
    np.testing.assert_array_equal(first, every[: len(first)])
    assert np.isfinite(ccs_cli.Decoder(initial=True).decode(trimmed)).all()


@pytest.mark.parametrize("in_pairs", [False, True])
def test_the_basis_behind_patterns_of_0_and_1_is_recognised(in_pairs):
    signed = hadamard(64)[:20]
    shown = np.stack([signed, -signed], 1).reshape(-1, 64) if in_pairs else signed
    rows = sensing_matrix((shown > 0).astype(float)).operator.matrix
    basis, modulation = recognise(rows)
    np.testing.assert_allclose(basis, signed / 8, atol=1e-6)
    scene = np.random.default_rng(0).normal(size=64)
    np.testing.assert_allclose(modulation.readings(basis @ scene), rows @ scene, atol=1e-5)


@pytest.mark.parametrize("in_pairs", [False, True])
def test_over_a_thousand_own_patterns_of_0_and_1_are_inverted(in_pairs):
    signed = hadamard(2048)[: 520 if in_pairs else 1040]
    shown = np.stack([signed, -signed], 1).reshape(-1, 2048) if in_pairs else signed
    operator = sensing_matrix((shown > 0).astype(float), shape=(32, 64)).operator
    scene = np.random.default_rng(0).normal(0, 40, (1, 32, 64)).astype(np.float32)
    orthonormal, combine, _ = operator.orthonormalised(noise=0.0)
    found = combine(operator.sense(scene)).ravel()
    np.testing.assert_allclose(found, signed @ scene.ravel() / 2048**0.5, atol=0.01)
    np.testing.assert_allclose(found, orthonormal.sense(scene).ravel(), atol=0.01)
