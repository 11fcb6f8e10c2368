"""What to train and how: the network, the settings of a run, and the two recipes."""

import math
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any, Literal, get_args

import numpy as np

from ccs_cli.codec.models import bundled, find_weights
from ccs_cli.codec.table import DEFAULT_MODEL, GENERAL_MODEL, MATRIX_MODEL, find_model, is_model
from ccs_cli.decoders.weights import HeldWeights, ModelConfig, SensingLayers, Weights
from ccs_cli.errors import ModelError, OptionError
from ccs_cli.images.datasets import TEST_SETS, dataset_name
from ccs_cli.operators.matrix import Matrix
from ccs_cli.operators.ratio import DEFAULT_RATIO, Ratio, parse_ratio
from ccs_cli.training.objectives.base import Objective, objective_of
from ccs_cli.zoo.custom import check_factory

RecipeName = Literal["fast", "paper"]

# The recipe of the MR-CCSNet paper.
_PAPER_EPOCHS = 200
_PAPER_SIDE = 96  # pixels, of a crop
_PAPER_DROPS = 60, 90, 120, 150, 180  # the epochs at which the learning rate falls,
_PAPER_DROP_FACTOR = 0.25  # by this factor

# Our own recipe, `fast`.
_WARM_UP_STEPS = 100  # the learning rate rises for this many steps,
_WARM_UP_SHARE = 0.05  # or for this share of the run if that is shorter
_DECAY_SHARE = 0.85  # it falls to 0 over this last share of the run
_MOST_SMALL_CROPS = 8  # at most so many small crops take the place of one of the usual side
_DEFAULT_MINUTES = 60

_CROP_SIDES = range(32, 1025, 32)  # pixels; whole blocks of every built-in network


@dataclass(frozen=True)
class Settings:
    """Everything that decides the result of a run. A checkpoint resumes only under equal settings.

    The fields are the options of `ccs train`. None stands for the default of the model's recipe.
    """

    data: str
    model: ModelConfig
    recipe: RecipeName = "fast"
    steps: int | None = None
    minutes: float | None = None
    batch_size: int | None = None
    crop: int | None = None
    rate: float | None = None
    seed: int = 0
    init: str | None = None  # the checksum of the starting weights, and the digest of any matrix
    freeze_sensing: bool = False
    noise: bool = True
    fingerprint: str | None = None  # a digest of the training images

    @classmethod
    def from_record(cls, fields: dict[str, Any]) -> "Settings":
        """The settings in a checkpoint. Fields that an older one lacks keep their defaults."""
        return replace(cls(**fields), model=ModelConfig.from_record(fields["model"]))

    def to_record(self) -> dict[str, Any]:
        """The settings as plain data, for JSON."""
        return asdict(self) | {"model": self.model.to_record()}

    @property
    def objective(self) -> type[Objective]:
        """The class of the model's loss."""
        return objective_of(self.model.architecture)

    @property
    def batch(self) -> int:
        """The number of crops of the usual side in one step."""
        return self.batch_size or self.objective.recipe.batch

    @property
    def sides(self) -> dict[int, float]:
        """For each side of a crop, in pixels, the share of the steps that use it."""
        if self.crop or self.recipe == "paper":
            return {self.crop or _PAPER_SIDE: 1.0}
        return dict(self.objective.recipe.sides)

    @property
    def usual_side(self) -> int:
        """The side of the crops in most steps."""
        return max(self.sides, key=self.sides.__getitem__)

    def batch_shape(self, step: int) -> tuple[int, int]:
        """The number and the side of the crops at a step. Smaller crops come in larger numbers."""
        rng = np.random.default_rng([self.seed, step])
        side = int(rng.choice(list(self.sides), p=list(self.sides.values())))
        per_usual_crop = min((self.usual_side / side) ** 2, _MOST_SMALL_CROPS)
        return round(self.batch * per_usual_crop), side

    def schedule(self, step: int, progress: float) -> float:
        """The learning rate as a share of its peak. `progress` is the share of the run so far."""
        if self.recipe == "paper":
            drops = sum(progress * _PAPER_EPOCHS >= epoch for epoch in _PAPER_DROPS)
            return _PAPER_DROP_FACTOR**drops
        warm_up = max((step + 1) / _WARM_UP_STEPS, progress / _WARM_UP_SHARE)
        decay = (1 - progress) / _DECAY_SHARE
        return min(warm_up, 1) * min(decay, 1)

    def check(self) -> None:
        """Refuses impossible settings, and training on a test set."""
        if dataset_name(self.data) in TEST_SETS:
            raise OptionError(f"{self.data} is a test set; train on bsds400 or on a folder")
        if self.crop is not None and self.crop not in _CROP_SIDES:
            raise OptionError("--crop must be a multiple of 32, up to 1024")
        counts = [count for count in (self.steps, self.batch_size) if count is not None]
        if min(counts, default=1) < 1 or self.seed < 0:
            raise OptionError("--steps and --batch-size must be at least 1, and --seed at least 0")
        if self.recipe not in get_args(RecipeName):
            raise OptionError("--recipe must be fast or paper")
        if self.model.sensing not in get_args(SensingLayers):
            raise OptionError("--sensing must be gsm, block or no-shortcuts")
        if not all(value is None or 0 < value < math.inf for value in (self.minutes, self.rate)):
            raise OptionError("--minutes and --rate must be above 0")
        if self.recipe == "paper" and not self.objective.recipe.has_paper_recipe:
            raise OptionError(
                f"--recipe paper is for the published networks, not {self.model.architecture}"
            )

    def on_cuda(self) -> "Settings":
        """Fills in a batch that is large enough to keep a GPU busy, unless the user gave one."""
        crops = self.objective.recipe.cuda_pixels // self.usual_side**2
        return self if self.batch_size or crops <= self.batch else replace(self, batch_size=crops)

    def with_length(self, images: int) -> "Settings":
        """Fills in how long the run takes, unless the user gave its steps or its minutes."""
        if self.steps or self.minutes:
            return self
        if self.recipe == "paper":
            return replace(self, steps=_PAPER_EPOCHS * math.ceil(images / self.batch))
        return replace(self, minutes=_DEFAULT_MINUTES)


def _untrained(name: str, ratio: Fraction | None) -> ModelConfig:
    """The network to train for `ratio`, which is None if the user gave none."""
    model = find_model(name)
    if not (model.divisors or model.factory):
        if ratio:
            raise OptionError(
                f"{name} learns every ratio at once; --ratio is for single-ratio networks"
            )
        return ModelConfig(name, widths=model.widths, peak_filters=name == GENERAL_MODEL)
    divisor = 1 / (ratio or DEFAULT_RATIO)
    if model.factory:
        check_factory(name, model.factory, 1 / divisor)
        return ModelConfig(name, divisor)
    if divisor not in model.divisors:
        ratios = ", ".join(f"1/{each}" for each in model.divisors)
        raise OptionError(f"{name} has no network for the ratio {ratio}; its ratios are {ratios}")
    return ModelConfig(name, int(divisor))


def for_matrix(matrix: Matrix, donor: Weights) -> Weights:
    """The weights from which training for a user's matrix starts: `donor`, with that matrix."""
    config, tensors = donor.config, donor.tensors()
    if config.architecture == GENERAL_MODEL:
        config = replace(config, architecture=MATRIX_MODEL)
        del tensors["sensing.name"]
    elif "sensing.values" not in tensors:
        raise ModelError(
            f"a decoder for a matrix starts from {GENERAL_MODEL} weights, "
            "or from another such decoder"
        )
    tensors = tensors | {"sensing.values": matrix.values}
    return HeldWeights(donor.path, config, matrix.digest, {}, donor.modified, tensors)


def choose_model(
    architecture: str | None,
    ratio: Ratio | None,
    init: str | None,
    switches: dict[str, Any],
    resumed: ModelConfig | None = None,
) -> tuple[ModelConfig, Weights | None]:
    """The network to train, and the weights to start from, if any.

    `switches` are the options for ablations, by their names in `ModelConfig`. None means not given.
    A run that is resumed keeps its network, `resumed`, whatever the defaults have become.
    """
    wanted = None if ratio is None else parse_ratio(ratio)
    start = find_weights(init, wanted) if init else None
    # The network that a checkpoint or the starting weights prescribe, if any.
    known = resumed or (start.config if start else None)
    if architecture in bundled() and not is_model(architecture):  # such as mrccsnet-16
        known = bundled()[architecture].config
        architecture = known.architecture
    architecture = architecture or (known.architecture if known else DEFAULT_MODEL)
    if not known or known.architecture != architecture:
        config = _untrained(architecture, wanted)
    elif wanted:
        config = replace(known, divisor=_untrained(architecture, wanted).divisor)
    else:
        config = known
    for name, value in switches.items():
        if value is not None:
            if name not in find_model(architecture).switches:
                raise OptionError(f"{architecture} has no {name} switch")
            config = replace(config, **{name: value})
    # Attention can be added to trained weights, since its gates start with no effect.
    if not start or replace(config, attention=start.config.attention) == start.config:
        return config, start
    if resumed and init in bundled():  # those have changed since, and the checkpoint has its own
        return config, None
    raise OptionError(f"{init} is a different network from the one asked for")
