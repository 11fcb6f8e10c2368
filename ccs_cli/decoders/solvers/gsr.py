"""Group-based sparse representation (Zhang, Zhao and Gao 2014).

Similar patches form a group, whose own singular vectors are its dictionary, and small singular
values are dropped. low_rank.py does that. Here it starts from total variation, with a threshold
that falls from round to round.
"""

import numpy as np
from torch import Tensor

from ccs_cli.decoders.low_rank import Grouping, self_similar
from ccs_cli.decoders.solvers.base import PlaneSolver
from ccs_cli.decoders.solvers.tv import solve_tv
from ccs_cli.errors import LimitError
from ccs_cli.operators.base import Operator

MOST_PIXELS = 1_100_000  # a limit that we picked, as a megapixel takes minutes
# Thresholds are sigmas in grey levels. These four were chosen on training photos.
_FIRST_THRESHOLD = 30.0
_LAST_THRESHOLD = 2.5
_THRESHOLD_PER_NOISE = 1.0  # the last threshold is at least this many times the noise
_ROUNDS = 20
_GROUPING = Grouping(patch=8, stride=6, members=32)  # the authors' size of patch


def solve_gsr(operator: Operator, y: Tensor, noise: float = 0.0) -> Tensor:
    """Finds one plane from its measurements, whose errors have the sigma `noise`."""
    if (pixels := operator.adjoint(y).numel()) > MOST_PIXELS:
        raise LimitError(f"gsr takes at most {MOST_PIXELS:,} pixels, not {pixels:,}")
    last = max(_LAST_THRESHOLD, _THRESHOLD_PER_NOISE * noise)
    thresholds = np.geomspace(max(_FIRST_THRESHOLD, last), last, _ROUNDS)

    def correction(plane: Tensor) -> Tensor:
        return operator.adjoint(y - operator.sense(plane))

    return self_similar(solve_tv(operator, y, noise), _GROUPING, correction, noise, thresholds)


class GroupSparse(PlaneSolver):
    """The method `gsr`."""

    multiple = _GROUPING.patch
    solve = staticmethod(solve_gsr)
