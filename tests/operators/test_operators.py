from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ccs_cli
from ccs_cli.codec.models import find_weights, load_network
from ccs_cli.codec.table import model_names
from ccs_cli.images.planes import MID_GREY, tiles, to_channels, to_ycbcr
from ccs_cli.operators.block import BlockOperator
from ccs_cli.operators.lapped import LappedOperator
from ccs_cli.training.objectives.multirate import frame_error

OPERATORS = {name: partial(ccs_cli.operator, name, "1/16") for name in model_names()}
OPERATORS["block"] = lambda shape: BlockOperator(
    np.random.default_rng(0).normal(0, 1 / 32, (100, 1024))
)


@pytest.mark.parametrize("height", [32, 64])
@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_keeps_the_contract(name, height):
    operator, rng = OPERATORS[name](shape=(height, 96)), np.random.default_rng(0)
    a, b = pair = rng.standard_normal((2, height, 96), np.float32)
    y = rng.standard_normal(operator.sense(a).shape, np.float32)
    close = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)

    assert len(y) == operator.rows and operator.sense(a).dtype == np.float32
    close(operator.sense(2 * a - 3 * b), 2 * operator.sense(a) - 3 * operator.sense(b))
    assert (operator.sense(a) * y).sum() == pytest.approx((a * operator.adjoint(y)).sum(), abs=1e-3)
    close(operator.sense(pair)[1], operator.sense(b))

    x, weights = torch.tensor(a, requires_grad=True), torch.tensor(y, requires_grad=True)
    sensed, spread = operator.sense(x), operator.adjoint(weights)
    close(sensed.detach(), operator.sense(a))
    close(spread.detach(), operator.adjoint(y))
    close(torch.autograd.grad(sensed, x, torch.tensor(y))[0], operator.adjoint(y))
    close(torch.autograd.grad(spread, weights, torch.tensor(a))[0], operator.sense(a))
    with torch.inference_mode():  # as in decoding, which may take other kernels
        close(operator.sense(torch.tensor(a)), operator.sense(a))
        close(operator.adjoint(torch.tensor(y)), operator.adjoint(y))

    with pytest.raises(ccs_cli.CcsError, match="multiples"):
        operator.sense(a[1:])


def test_the_stored_kernel_is_the_folded_pyramid_and_nearly_a_tight_frame():
    network = load_network(find_weights("multirate"))
    torch.testing.assert_close(network.sensing.fold(), network.kernel, atol=1e-5, rtol=0)
    assert frame_error(LappedOperator(network.kernel)) < 1e-3


def test_sensing_in_tiles_equals_sensing_the_whole(photo):
    image = np.tile(photo[..., 1], (3, 2))[:1001, :903]
    whole = np.pad(image - np.float32(127.5), [(0, 7), (0, 9)], "symmetric")
    expected = ccs_cli.operator("multirate", "1/16").sense(torch.tensor(whole))
    sensed = ccs_cli.encode(image, plain=True, model="multirate").measurements()[0]
    np.testing.assert_allclose(sensed, expected, atol=0.01)


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([8, 16, 32]), st.integers(1, 200))
def test_tile_cores_cover_every_pixel_once(height, width, block, side):
    covered = np.zeros((-(-height // block) * block, -(-width // block) * block), int)
    for down, across in tiles(height, width, block, side, 32):
        covered[down.window, across.window][down.core_in_window, across.core_in_window] += 1
        assert down.window.start % block == across.window.stop % block == 0
    assert (covered == 1).all()


def test_colour_conversion_inverts_and_keeps_grey_neutral(small):
    luma, *chroma = to_ycbcr(small.astype(np.float32))
    np.testing.assert_allclose(np.dstack(to_channels(luma - MID_GREY, *chroma)), small, atol=1e-3)
    assert not np.any(to_ycbcr(np.dstack([small[..., 0]] * 3).astype(np.float32))[1:])
