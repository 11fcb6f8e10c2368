"""The losses of single-ratio networks, and a start that spares the published ones most of the paper's 200 epochs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.mrb.layers import zeroed
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import studio_luma, to_ycbcr
from ccs_cli.training.objectives.base import CropSource, Objective, Recipe, mean_psnr, rmse
from ccs_cli.zoo.custom import CustomNetwork
from ccs_cli.zoo.mrccsnet import WIDTH, PaperNet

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


_PAPER_INITIAL_WEIGHT, _FAST_INITIAL_WEIGHT = 1.0, 0.1
_LINEAR_STEPS_PER_STEP = 10  # so that a very short run is not all warm start


class PaperObjective(Objective):
    """RMSE(final) + weight × RMSE(initial), on studio-range luma."""

    network: PaperNet
    recipe = Recipe(relative_rates={"sensing": 0.03, "initial": 0.03, "tail": 0.02, "head": 5.0}, has_paper_recipe=True)

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        x = studio_luma(rgb)[:, None]
        initial, final = self.network(self.network.sensing(x), self.options.low_precision)
        weight = _PAPER_INITIAL_WEIGHT if self.options.as_in_paper else _FAST_INITIAL_WEIGHT
        return F.mse_loss(final, x).sqrt() + weight * F.mse_loss(initial, x).sqrt(), mean_psnr(final, x)

    def score(self, rgb: Tensor) -> Tensor:
        x = studio_luma(rgb)[:, None]
        return mean_psnr(self.network(self.network.sensing(x))[1], x)

    def warm_start(self, crops: CropSource, side: int, steps: int | None) -> None:
        if not self.options.as_in_paper:
            start_near_identity(self.network)
            linear_steps = min(LINEAR_STEPS, _LINEAR_STEPS_PER_STEP * (steps or LINEAR_STEPS))
            fit_linear_part(self.network, crops, side, linear_steps)


_FIRST_WEIGHT = 0.1


class CustomObjective(Objective):
    """RMSE(last estimate) + 0.1 × RMSE(first estimate), on luma."""

    network: CustomNetwork
    recipe = Recipe(8, {96: 1.0})

    def _luma(self, rgb: Tensor) -> Tensor:
        """(n, 1, H, W), cut down to whole blocks."""
        block = self.network.block
        side = rgb.shape[1] // block * block
        if not side:
            raise OptionError(f"--crop must be at least the network's block, {block}")
        return to_ycbcr(rgb[:, :side, :side])[0][:, None].contiguous()

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        x = self._luma(rgb)
        first, last = self.network(self.network.sensing(x))
        return (rmse(last, x) + _FIRST_WEIGHT * rmse(first, x)).mean(), mean_psnr(last, x)

    def score(self, rgb: Tensor) -> Tensor:
        return self(rgb)[1]
