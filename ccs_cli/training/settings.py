"""What to train and how: the network, the settings of a run, and the two recipes."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from ccs_cli.codec.ratio import Ratio, parse_ratio
from ccs_cli.errors import OptionError
from ccs_cli.images.datasets import TEST_SETS, dataset_name
from ccs_cli.models.base import Model
from ccs_cli.models.catalogue import bundled, find_weights
from ccs_cli.models.config import ModelConfig, SensingLayers
from ccs_cli.models.table import DEFAULT_MODEL, find_model, is_model
from ccs_cli.models.weights import Weights

RecipeName = Literal["fast", "paper"]

_PAPER_EPOCHS = 200
_PAPER_SIDE = 96
_PAPER_DROPS, _PAPER_DROP_FACTOR = (60, 90, 120, 150, 180), 0.25
_WARM_UP_STEPS, _WARM_UP_SHARE = 100, 0.05  # the rate peaks after whichever comes first
_DECAY_SHARE = 0.85  # of the run
_MOST_SMALL_CROPS = 8  # in place of one of the usual side
_DEFAULT_MINUTES = 60
_CROPS = range(32, 1025, 32)


@dataclass(frozen=True)
class Settings:
    """Everything that decides the result of a run. A checkpoint resumes only under equal settings."""

    data: str
    model: ModelConfig
    recipe: RecipeName = "fast"
    steps: int | None = None
    minutes: float | None = None
    batch_size: int | None = None
    crop: int | None = None
    rate: float | None = None
    seed: int = 0
    init: str | None = None  # the checksum of the starting weights
    freeze_sensing: bool = False
    noise: bool = True
    fingerprint: str | None = None  # of the images

    @classmethod
    def from_record(cls, fields: dict[str, Any]) -> "Settings":
        """Fields that an older checkpoint lacks keep their defaults."""
        return replace(cls(**fields), model=ModelConfig.from_record(fields["model"]))

    def to_record(self) -> dict[str, Any]:
        return asdict(self) | {"model": self.model.to_record()}

    @property
    def kind(self) -> Model:
        return find_model(self.model.architecture)

    @property
    def batch(self) -> int:
        return self.batch_size or self.kind.recipe.batch

    @property
    def sides(self) -> dict[int, float]:
        if self.crop or self.recipe == "paper":
            return {self.crop or _PAPER_SIDE: 1.0}
        return dict(self.kind.recipe.sides)

    @property
    def usual_side(self) -> int:
        return max(self.sides, key=self.sides.__getitem__)

    def batch_shape(self, step: int) -> tuple[int, int]:
        """The number and side of the crops at a step. Batches hold about as many pixels whatever the side."""
        rng = np.random.default_rng([self.seed, step])
        side = int(rng.choice(list(self.sides), p=list(self.sides.values())))
        return round(self.batch * min((self.usual_side / side) ** 2, _MOST_SMALL_CROPS)), side

    def schedule(self, step: int, progress: float) -> float:
        """The share of the peak learning rate."""
        if self.recipe == "paper":
            return _PAPER_DROP_FACTOR ** sum(progress * _PAPER_EPOCHS >= epoch for epoch in _PAPER_DROPS)
        warm_up = max((step + 1) / _WARM_UP_STEPS, progress / _WARM_UP_SHARE)
        decay = (1 - progress) / _DECAY_SHARE
        return min(warm_up, 1) * min(decay, 1)

    def check(self) -> None:
        """Refuses what is impossible, or would spoil a result."""
        if dataset_name(self.data) in TEST_SETS:
            raise OptionError(f"{self.data} is a test set; train on bsds400 or on a folder")
        if self.crop is not None and self.crop not in _CROPS:
            raise OptionError("--crop must be a multiple of 32, up to 1024")
        if any(value is not None and value < 1 for value in (self.steps, self.batch_size)) or self.seed < 0:
            raise OptionError("--steps and --batch-size must be at least 1, and --seed at least 0")
        if self.recipe not in get_args(RecipeName) or self.model.sensing not in get_args(SensingLayers):
            raise OptionError("--recipe must be fast or paper, and --sensing gsm, block or no-shortcuts")
        if any(value is not None and not 0 < value < math.inf for value in (self.minutes, self.rate)):
            raise OptionError("--minutes and --rate must be above 0")
        if self.recipe == "paper" and not self.kind.recipe.has_paper_recipe:
            raise OptionError(f"--recipe paper is for the published networks, not {self.model.architecture}")

    def with_length(self, images: int) -> "Settings":
        """Fills in how long the run takes, unless the user said so."""
        if self.steps or self.minutes:
            return self
        if self.recipe == "paper":
            return replace(self, steps=_PAPER_EPOCHS * math.ceil(images / self.batch))
        return replace(self, minutes=_DEFAULT_MINUTES)


def choose_model(
    architecture: str | None,
    ratio: Ratio | None,
    init: str | None,
    switches: dict[str, Any],
    resumed: ModelConfig | None = None,
) -> tuple[ModelConfig, Weights | None]:
    """The network to train and the weights to start from. A switch that is None was not given.

    A run that is resumed keeps its network, `resumed`, whatever the defaults have become.
    """
    wanted = None if ratio is None else parse_ratio(ratio)
    start = find_weights(init, wanted) if init else None
    known = resumed or (start.config if start else None)
    if architecture in bundled() and not is_model(architecture):  # as `ccs info` prints it
        known = bundled()[architecture].config
        architecture = known.architecture
    model = find_model(architecture or (known.architecture if known else DEFAULT_MODEL))
    if known and known.architecture == model.name:
        config = replace(known, divisor=model.configure(wanted).divisor) if wanted else known
    else:
        config = model.configure(wanted)
    for name, value in switches.items():
        if value is not None:
            if name not in model.switches:
                raise OptionError(f"{model.name} has no {name} switch")
            config = replace(config, **{name: value})
    if start and replace(config, attention=start.config.attention) != start.config:
        raise OptionError(f"{init} is a different network from the one asked for")
    return config, start
