"""The loss of a user's network."""

from torch import Tensor

from ccs_cli.errors import OptionError
from ccs_cli.images.planes import to_ycbcr
from ccs_cli.models.custom.network import CustomNetwork
from ccs_cli.models.network import Objective, mean_psnr, rmse

_FIRST_WEIGHT = 0.1


class CustomObjective(Objective):
    """RMSE(last estimate) + 0.1 × RMSE(first estimate), on luma."""

    network: CustomNetwork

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
