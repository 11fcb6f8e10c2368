"""The table of models, each a sensor and its default decoder; and of the decoders that need no weights.

Code is named here as "module:name", and imported when it is first used.
"""

import pkgutil
import re
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple, TypeGuard

from ccs_cli.errors import ModelError, OptionError

Factory = Callable[[Fraction], Any]  # from a ratio to a user's untrained torch module
PAPER_DIVISORS = (64, 32, 16, 8, 4, 2)  # the ratios of MR-CCSNet, which most papers share


class Model(NamedTuple):
    sensor: str = ""  # made from the tensors and the digest of its operator; if empty, the network makes it
    network: str = ""  # made from a ModelConfig
    objective: str = ""  # in training/objectives
    weights: tuple[str, ...] = ()  # its files in weights/. Every released operator stays there
    operator: str = ""  # the digest of an operator that is part of the format, and so needs no weights
    method: str = ""  # the default decoder of a model with no network
    divisors: tuple[int, ...] = ()  # if there is a network for each ratio: one over each
    switches: tuple[str, ...] = ()  # the fields of ModelConfig that `train` may set
    widths: tuple[int, ...] = (48, 96, 128)
    listed: bool = True  # whether users can name it
    factory: Factory | None = None  # of a user's own network


def _published(network: str, weights: str, switches: tuple[str, ...] = ()) -> Model:
    return Model(
        network=f"zoo.mrccsnet:{network}",
        objective="single_ratio:PaperObjective",
        weights=(weights,),
        divisors=PAPER_DIVISORS,
        switches=switches,
    )


MODELS = {
    "adaptive": Model(
        sensor="sensing.adaptive:AdaptiveSensor",
        network="decoders.mrb.adaptive:AdaptiveNetwork",
        objective="adaptive:AdaptiveObjective",
        weights=("adaptive",),
        operator="9deb742d1cd144fe",
        switches=("attention",),
        widths=(32, 64, 96),
    ),
    "global": Model(
        sensor="sensing.mixed:GlobalSensor",
        network="decoders.mrb.general:GeneralNetwork",
        objective="general:GeneralObjective",
        weights=("global",),
        operator="303c70b39ecc8e0a",
        widths=(32, 64, 96),
    ),
    "multirate": Model(
        sensor="sensing.fixed:lapped_sensor",
        network="zoo.multirate:Multirate",
        objective="multirate:MultirateObjective",
        weights=("multirate",),
        switches=("attention",),
    ),
    "mrccsnet": _published("MRCCSNet", "mrccsnet-16", switches=("sensing", "reuse")),
    "csnet": _published("CSNetPlus", "csnet-16"),
    "rkccsnet": _published("RKCCSNet", "rkccsnet-16"),
    "matrix-general": Model(
        sensor="sensing.matrix:held_matrix_sensor",
        network="decoders.mrb.general:MatrixGeneralNetwork",
        objective="general:MatrixGeneralObjective",
        listed=False,
    ),
    "matrix-mrb": Model(
        sensor="sensing.matrix:held_matrix_sensor",
        network="zoo.matrix_mrb:MatrixNetwork",
        objective="matrix:MatrixObjective",
        switches=("attention",),
        listed=False,
    ),
}
DEFAULT_MODEL = "adaptive"
GENERAL_MODEL = "global"  # the best fixed sensing
MATRIX_MODEL = "matrix-general"  # what `train --matrix` makes
PAPER_MODEL = "mrccsnet"  # the peer in speed
BENCH_MODELS = DEFAULT_MODEL, GENERAL_MODEL

SOLVERS = {
    "tv": "decoders.solvers.tv:TotalVariation",
    "bcs-spl": "decoders.solvers.bcs_spl:SmoothedLandweber",
    "gsr": "decoders.solvers.gsr:GroupSparse",
}
GENERAL_METHOD = "general"  # the weights of GENERAL_MODEL on any operator, and the default for a matrix
METHODS = GENERAL_METHOD, *SOLVERS

_ENTRY_POINTS = "ccs.models"
_registered: dict[str, Factory] = {}


def resolve(name: str) -> Any:
    """The code that a table names."""
    return pkgutil.resolve_name(f"ccs_cli.{name}")


def register_model(name: str, factory: Factory) -> None:
    """Makes the networks of `factory` a model. Packages do the same with an entry point in the group `ccs.models`."""
    if name in MODELS or name == "all" or not re.fullmatch(r"\w[\w+-]*", name):
        raise OptionError(f"'{name}' is taken or cannot name a model")
    if _registered.setdefault(name, factory) is not factory:
        raise OptionError(f"another model is registered as '{name}'")


@cache
def _installed() -> dict[str, Any]:
    """The entry points. Scanning for them takes long enough to be put off until a name is unknown."""
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=_ENTRY_POINTS)}


def built_in_names() -> list[str]:
    """The models that come with ccs."""
    return [name for name, model in MODELS.items() if model.listed]


def model_names() -> list[str]:
    """All models, with those of the user and of installed packages."""
    return list(dict.fromkeys([*built_in_names(), *_registered, *_installed()]))


def is_model(name: object) -> TypeGuard[str]:
    """Scans the installed packages only if it must. A name with a dot or a slash is a path."""
    if not isinstance(name, str) or re.search(r"[./\\]", name):
        return False
    return name in built_in_names() or name in model_names()


def find_model(name: str) -> Model:
    if name in MODELS:
        return MODELS[name]
    if name not in model_names():
        raise ModelError(f"no model '{name}' is installed or registered; the models are {', '.join(model_names())}")
    try:
        factory = _registered.get(name) or _installed()[name].load()
    except (ImportError, AttributeError) as error:
        raise ModelError(f"the model '{name}' does not load: {error}") from error
    return Model(network="zoo.custom:CustomNetwork", objective="single_ratio:CustomObjective", factory=factory)
