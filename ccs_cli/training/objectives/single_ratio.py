"""The losses of single-ratio networks: the published ones, and users' own.

The published ones also get a warm start, which spares them most of the paper's 200 epochs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ccs_cli.decoders.mrb.layers import zeroed
from ccs_cli.errors import OptionError
from ccs_cli.images.planes import studio_luma, to_ycbcr
from ccs_cli.training.objectives.base import CropSource, Objective, Recipe, mean_psnr, rmse
from ccs_cli.zoo.custom import CustomNetwork
from ccs_cli.zoo.published import WIDTH, PaperNet

# The weight of the initial reconstruction in the loss, beside 1 for the final image.
_PAPER_INITIAL_WEIGHT = 1.0  # as in the MR-CCSNet paper
_INITIAL_WEIGHT = 0.1  # in our own recipe

# The warm start. We picked these values.
_BODY_SCALE = 0.1  # of the random weights of layers that are to pass their input through
_HEAD_SIGMA = 3  # of the random filters in the first layer
_LINEAR_STEPS = 1200  # that train the linear part alone,
_LINEAR_STEPS_PER_STEP = 10  # but no more than this many for each step of the run
_LINEAR_BATCH = 4  # crops
_LINEAR_RATE = 0.05  # a layer's learning rate is this times the standard deviation of its weights
_STAND_IN_RATE = 0.02  # the stand-in for the deep network learns at this over the stride
_LINEAR_BETAS = 0.9, 0.99  # Adam's
_LINEAR_INITIAL_WEIGHT = 0.3  # of the initial reconstruction in the loss of those steps
_BRIGHTNESS_REMOVED = 0.9  # the share of a crop's mean, which would swamp the gradient of detail


def _loss(initial: Tensor, final: Tensor, truth: Tensor, initial_weight: float) -> Tensor:
    """The paper's loss: the sum of the RMS errors of the two images, each over the whole batch."""
    return F.mse_loss(final, truth).sqrt() + initial_weight * F.mse_loss(initial, truth).sqrt()


@torch.no_grad()
def start_near_identity(network: PaperNet) -> None:
    """Makes the head respond to edges, the blocks pass features on, and the tail add nothing."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d) and name.startswith("blocks"):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                layer.bias.zero_()
    for layer, copies_input in network.pass_through():
        layer.weight.mul_(_BODY_SCALE)
        if copies_input:
            layer.weight[:, -WIDTH:, 1, 1] += torch.eye(WIDTH, device=layer.weight.device)
    filters = zeroed(network.head).weight.normal_(0, _HEAD_SIGMA)
    filters -= filters.mean((2, 3), keepdim=True)
    zeroed(network.tail)


def fit_linear_part(network: PaperNet, crops: CropSource, side: int, steps: int) -> None:
    """Trains sensing and expansion, with one linear layer as a stand-in for the deep network."""
    device = network.initial.weight.device
    stride = network.stride
    stand_in = zeroed(nn.Conv2d(network.rows, stride**2, 3, padding=1, bias=False, device=device))
    layers = [*network.sensing.parameters(), network.initial.weight]
    rates = {weight: _LINEAR_RATE * weight.detach().std().item() for weight in layers}
    rates[stand_in.weight] = _STAND_IN_RATE / stride
    groups = [{"params": [weight], "lr": rate} for weight, rate in rates.items()]
    adam = torch.optim.Adam(groups, betas=_LINEAR_BETAS)
    decay = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, steps)
    for _ in range(steps):
        x = studio_luma(crops(_LINEAR_BATCH, side))[:, None]
        x = x - _BRIGHTNESS_REMOVED * x.mean((2, 3), keepdim=True)
        y = network.sensing(x)
        initial = network.expand(y)
        final = initial + F.pixel_shuffle(stand_in(y), stride)
        adam.zero_grad()
        _loss(initial, final, x, _LINEAR_INITIAL_WEIGHT).backward()
        adam.step()
        decay.step()
    network.zero_grad()


class PaperObjective(Objective):
    """The loss of the published networks, on luma from 16 to 235 as in their papers."""

    network: PaperNet
    recipe = Recipe(
        relative_rates={"sensing": 0.03, "initial": 0.03, "tail": 0.02, "head": 5.0},
        has_paper_recipe=True,
    )

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        x = studio_luma(rgb)[:, None]
        initial, final = self.network(self.network.sensing(x), self.options.low_precision)
        weight = _PAPER_INITIAL_WEIGHT if self.options.as_in_paper else _INITIAL_WEIGHT
        return _loss(initial, final, x, weight), mean_psnr(final, x)

    def score(self, rgb: Tensor) -> Tensor:
        x = studio_luma(rgb)[:, None]
        return mean_psnr(self.network(self.network.sensing(x))[1], x)

    def warm_start(self, crops: CropSource, side: int, steps: int | None) -> None:
        if not self.options.as_in_paper:
            start_near_identity(self.network)
            linear_steps = min(_LINEAR_STEPS, _LINEAR_STEPS_PER_STEP * (steps or _LINEAR_STEPS))
            fit_linear_part(self.network, crops, side, linear_steps)


class CustomObjective(Objective):
    """The loss of a user's network: the RMSE of its last estimate, and a little of its first."""

    network: CustomNetwork
    recipe = Recipe(8, {96: 1.0})

    def _luma(self, rgb: Tensor) -> Tensor:
        """The luma of the crops, (n, 1, H, W), cut down to whole blocks."""
        block = self.network.block
        side = rgb.shape[1] // block * block
        if not side:
            raise OptionError(f"--crop must be at least the network's block, {block}")
        return to_ycbcr(rgb[:, :side, :side])[0][:, None].contiguous()

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        x = self._luma(rgb)
        first, last = self.network(self.network.sensing(x))
        return (rmse(last, x) + _INITIAL_WEIGHT * rmse(first, x)).mean(), mean_psnr(last, x)

    def score(self, rgb: Tensor) -> Tensor:
        return self(rgb)[1]
