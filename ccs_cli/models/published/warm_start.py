"""A start for the published networks that spares them most of the paper's 200 epochs."""

import torch
import torch.nn.functional as F
from torch import nn

from ccs_cli.images.planes import studio_luma
from ccs_cli.models.mrb.layers import zeroed
from ccs_cli.models.network import CropSource
from ccs_cli.models.published.network import WIDTH, PaperNet

LINEAR_STEPS = 1200


@torch.no_grad()
def start_near_identity(network: PaperNet) -> None:
    """Features respond to edges rather than brightness, pass through the body, and add nothing yet."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d) and name.startswith("blocks"):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                layer.bias.zero_()
    for layer, copies in network.pass_through():
        layer.weight.mul_(0.1)
        if copies:
            layer.weight[:, -WIDTH:, 1, 1] += torch.eye(WIDTH, device=layer.weight.device)
    filters = zeroed(network.head).weight.normal_(0, 3)
    filters -= filters.mean((2, 3), keepdim=True)
    zeroed(network.tail)


def fit_linear_part(network: PaperNet, crops: CropSource, side: int, steps: int) -> None:
    """Trains sensing and expansion alone, with a throwaway linear layer in place of the deep network."""
    device, stride = network.initial.weight.device, network.stride
    stand_in = zeroed(nn.Conv2d(network.rows, stride**2, 3, padding=1, bias=False, device=device))
    layers = [*network.sensing.parameters(), network.initial.weight]
    groups = [{"params": [weight], "lr": 0.05 * weight.detach().std().item()} for weight in layers]
    adam = torch.optim.Adam([*groups, {"params": [stand_in.weight], "lr": 0.02 / stride}], betas=(0.9, 0.99))
    decay = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, steps)
    for _ in range(steps):
        x = studio_luma(crops(4, side))[:, None]
        x = x - 0.9 * x.mean((2, 3), keepdim=True)  # brightness would swamp the gradient of the detail
        y = network.sensing(x)
        initial = network.expand(y)
        final = initial + F.pixel_shuffle(stand_in(y), stride)
        adam.zero_grad()
        (F.mse_loss(final, x).sqrt() + 0.3 * F.mse_loss(initial, x).sqrt()).backward()
        adam.step()
        decay.step()
    network.zero_grad()
