"""The table of models, each a sensor and its default decoder, and the table of solvers.

Code is named here as "module:name" and imported when it is first used, so that a command loads
only the parts that it needs. This is the codec's only way into zoo/.
"""

import pkgutil
import re
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple, TypeGuard

from ccs_cli.errors import ModelError, OptionError

Factory = Callable[[Fraction], Any]  # from a ratio to a user's untrained torch module
PAPER_DIVISORS = (64, 32, 16, 8, 4, 2)  # 1 / ratio, for the ratios of the MR-CCSNet paper


class Model(NamedTuple):
    """Where the parts of one model are, and what it can do."""

    # Makes the sensor from its operator's tensors and digest. If empty, the network makes it.
    sensor: str = ""
    network: str = ""  # makes the network from a ModelConfig
    objective: str = ""  # its loss, named from the folder training/objectives
    weights: tuple[str, ...] = ()  # its files in weights/, where every released operator stays
    operator: str = ""  # its digest, if the operator is part of the format and needs no weights
    method: str = ""  # the default decoder, if the model has no network
    divisors: tuple[int, ...] = ()  # 1 / ratio for each ratio, if each has a network of its own
    switches: tuple[str, ...] = ()  # the fields of ModelConfig that `train` may set
    widths: tuple[int, ...] = (48, 96, 128)  # the default of ModelConfig.widths in training
    listed: bool = True  # whether users can name it
    factory: Factory | None = None  # of a user's own network


def _published(network: str, weights: str, switches: tuple[str, ...] = ()) -> Model:
    """The model of a published network, which is trained for one ratio at a time."""
    return Model(
        network=f"zoo.{network}",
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
        sensor="sensing.fixed:global_sensor",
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
    "mrccsnet": _published("mrccsnet:MRCCSNet", "mrccsnet-16", switches=("sensing", "reuse")),
    "csnet": _published("csnet:CSNetPlus", "csnet-16"),
    "rkccsnet": _published("rkccsnet:RKCCSNet", "rkccsnet-16"),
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
_USERS_MODEL = Model(network="zoo.custom:CustomNetwork", objective="single_ratio:CustomObjective")
DEFAULT_MODEL = "adaptive"
GENERAL_MODEL = "global"  # the model whose weights are the general decoder
MATRIX_MODEL = "matrix-general"  # what `train --matrix` makes
PAPER_MODEL = "mrccsnet"  # the network that `bench` compares speed with
BENCH_MODELS = DEFAULT_MODEL, GENERAL_MODEL  # what `bench` and `compare` score by default

SOLVERS = {
    "tv": "decoders.solvers.tv:TotalVariation",
    "bcs-spl": "decoders.solvers.bcs_spl:SmoothedLandweber",
    "gsr": "decoders.solvers.gsr:GroupSparse",
}
GENERAL_METHOD = "general"  # the general decoder on any operator; the default for a matrix
METHODS = GENERAL_METHOD, *SOLVERS  # the choices of --method

STATE_DICT_READER = "zoo.plain_weights:open_state_dict"  # for weights that ccs did not write

_ENTRY_POINTS = "ccs.models"  # the group in which other packages offer their factories
_registered: dict[str, Factory] = {}  # by `register_model`


def resolve(name: str) -> Any:
    """Imports and returns the code that a table names."""
    return pkgutil.resolve_name(f"ccs_cli.{name}")


def register_model(name: str, factory: Factory) -> None:
    """Makes the networks of `factory` a model of that name.

    A package does the same with an entry point in the group `ccs.models`.
    """
    if name in MODELS or name == "all" or not re.fullmatch(r"\w[\w+-]*", name):
        raise OptionError(f"'{name}' is taken or cannot name a model")
    if _registered.setdefault(name, factory) is not factory:
        raise OptionError(f"another model is registered as '{name}'")


@cache
def _installed() -> dict[str, Any]:
    """The entry points of other packages. Scanning is slow, so only an unknown name asks for it."""
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=_ENTRY_POINTS)}


def built_in_names() -> list[str]:
    """Returns the names of the models that come with ccs."""
    return [name for name, model in MODELS.items() if model.listed]


def model_names() -> list[str]:
    """Returns the names of all models, with those of the user and of installed packages."""
    return list(dict.fromkeys([*built_in_names(), *_registered, *_installed()]))


def is_model(name: object) -> TypeGuard[str]:
    """Says whether `name` names a model. A name with a dot or a slash is a path."""
    if not isinstance(name, str) or re.search(r"[./\\]", name):
        return False
    return name in built_in_names() or name in model_names()  # the first needs no scan


def find_model(name: str) -> Model:
    """Returns the model of that name, be it built in, registered or installed."""
    if name in MODELS:
        return MODELS[name]
    if name not in model_names():
        known = ", ".join(model_names())
        raise ModelError(f"no model '{name}' is installed or registered; the models are {known}")
    try:
        factory = _registered.get(name) or _installed()[name].load()
    except (ImportError, AttributeError) as error:
        raise ModelError(f"the model '{name}' does not load: {error}") from error
    return _USERS_MODEL._replace(factory=factory)


def users_factories(name: str = "") -> dict[str, Factory]:
    """Returns the factory of the user's model `name`, or else those of all that load."""
    if name in built_in_names():
        raise ModelError(
            f"{name} is built in; "
            "after a file's colon goes the name of a network that you registered"
        )
    factories = {}
    for each in [name] if name else model_names():
        try:
            if factory := find_model(each).factory:
                factories[each] = factory
        except ModelError:
            if name:  # otherwise a broken package must not get in the way of others
                raise
    return factories
