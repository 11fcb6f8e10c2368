"""Operators on users' torch tensors: where their constants live, and how exact they are."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import ccs_cli
from ccs_cli.operators.arrays import has_onednn_product, like, times

SHAPE = 32, 32
OPERATORS = {
    "lattice": lambda: ccs_cli.operator("adaptive"),
    "global": lambda: ccs_cli.operator("global", "1/4", SHAPE),
    "walsh": lambda: ccs_cli.sensing_matrix("walsh").operators(1, SHAPE, 1)[0],
    "gaussian": lambda: ccs_cli.sensing_matrix("gaussian", block=16).operator,
}


class RoughProducts(TorchFunctionMode):
    """Rounds the factors of float32 products to bfloat16, as some hardware does when allowed."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if "matmul" in function.__name__:
            arguments = [x.bfloat16().float() if x.dtype == torch.float32 else x for x in arguments]
        return function(*arguments, **options or {})


@pytest.fixture
def medium_precision():
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = [backend.fp32_precision for backend in backends]
    torch.set_float32_matmul_precision("medium")
    with RoughProducts():
        yield
    torch.set_float32_matmul_precision("highest")
    for backend, precision in zip(backends, before, strict=True):
        backend.fp32_precision = precision


@pytest.mark.parametrize("name", OPERATORS)
def test_transforms_stay_exact_when_torch_may_round_its_products(name, medium_precision):
    operator = OPERATORS[name]()
    assert torch.full((1, 1), 257.0) @ torch.ones(1, 1) == 256
    x = np.random.default_rng(0).uniform(-128, 128, SHAPE).astype(np.float32)
    y = operator.sense(x)
    np.testing.assert_allclose(operator.sense(torch.tensor(x)), y, atol=1e-3)
    np.testing.assert_allclose(operator.adjoint(torch.tensor(y)), operator.adjoint(y), atol=1e-3)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_second_call_uploads_nothing(name, monkeypatch):
    operator, x = OPERATORS[name](), torch.empty(SHAPE, device="meta")
    operator.adjoint(operator.sense(x))
    monkeypatch.delattr(torch, "as_tensor")
    assert operator.adjoint(operator.sense(x)).shape == SHAPE


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_constant_s_tensor_serves_training_and_dies_with_it(dtype):
    constant, x = np.ones((4, 4), np.float32), torch.ones(4, dtype=dtype, requires_grad=True)
    with torch.inference_mode():
        tensor = weakref.ref(like(constant.T, x))
    (like(constant.T, x) * x).sum().backward()
    assert x.grad.tolist() == [4] * 4
    del constant
    gc.collect()
    assert tensor() is None


class ProductWeights(TorchFunctionMode):
    """Collects the matrices that oneDNN is given."""

    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if "_linear_pointwise" in function.__name__:
            self.seen.append(arguments[1])
        return function(*arguments, **options or {})


@pytest.mark.skipif(not has_onednn_product(), reason="needs oneDNN")
def test_onednn_gets_a_matrix_with_no_gaps_and_no_needless_copy():
    x, whole = torch.randn(256, 256), torch.randn(256, 512)
    with torch.inference_mode(), ProductWeights() as weights:
        for matrix in whole, whole[:, ::2]:
            torch.testing.assert_close(times(x, matrix), x @ matrix, atol=1e-3, rtol=0)
    of_whole, of_half = weights.seen
    assert of_whole.data_ptr() == whole.data_ptr()
    assert of_half.is_contiguous()
