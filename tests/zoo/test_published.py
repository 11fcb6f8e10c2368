import pytest
import torch

from ccs_cli.codec.models import build_network
from ccs_cli.codec.table import PAPER_DIVISORS
from ccs_cli.decoders.weights import ModelConfig
from ccs_cli.zoo.mrccsnet import GlobalSensingModule

CONFIGS = [
    ModelConfig(name, divisor)
    for name in ("mrccsnet", "csnet", "rkccsnet")
    for divisor in PAPER_DIVISORS
]
CONFIGS += [
    ModelConfig("mrccsnet", 16, "block"),
    ModelConfig("mrccsnet", 16, "no-shortcuts", reuse=False),
]


@pytest.mark.parametrize(
    "config", CONFIGS, ids=lambda c: f"{c.architecture}-{c.divisor}-{c.sensing}"
)
@torch.no_grad()
def test_published_networks_sense_linearly_at_their_ratio(config):
    torch.manual_seed(0)
    network, (a, b) = build_network(config), torch.randn(2, 1, 1, 32, 64)
    y = network.sensing(a)
    torch.testing.assert_close(
        network.sensing(2 * a - b), 2 * y - network.sensing(b), atol=1e-4, rtol=0
    )
    assert y.numel() * config.divisor == a.numel()
    assert [image.shape for image in network(y)] == [a.shape] * 2


def test_mrccsnet_at_one_sixteenth_is_the_authors_network():
    network = build_network(ModelConfig("mrccsnet", 16))
    assert isinstance(network.sensing, GlobalSensingModule)
    assert sum(parameter.numel() for parameter in network.parameters()) == 10_975_401
    assert network.sensing(torch.zeros(1, 1, 96, 64)).shape == (1, 4, 12, 8)
