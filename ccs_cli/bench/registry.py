"""Finding methods and metrics by name: ccs's own, the ordinary codecs, and those of users."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from ccs_cli.bench.codec import ANY_MATRIX_METHODS, NetworkMethod
from ccs_cli.bench.methods import Method, Outcome, Progress, Task, no_progress
from ccs_cli.bench.metrics import BUILT_IN, METRIC_NAME, Measure, Metric
from ccs_cli.bench.ordinary import CODECS, OrdinaryMethod
from ccs_cli.bench.records import CONDITIONS
from ccs_cli.bench.saved import FIELDS
from ccs_cli.bench.tables import COLUMNS
from ccs_cli.codec.models import bundled, open_weights, split_weights_name
from ccs_cli.codec.table import (
    BENCH_MODELS,
    DEFAULT_MODEL,
    METHODS,
    is_model,
    model_names,
    register_model,
)
from ccs_cli.errors import CcsError, ModelError, OptionError
from ccs_cli.zoo import authors

# The groups of entry points in which other packages offer methods and metrics.
_METHOD_GROUP = "ccs.methods"
_METRIC_GROUP = "ccs.metrics"
# A user's code as MODULE:NAME. A network may be written WEIGHTS:MODULE:NAME@RATIO.
_CODE_NAME = re.compile(r"(?:(?P<weights>.+):)?(?P<code>[\w.]+:[\w.]+)(?P<ratio>@.+)?")

# The methods that have a name but are no model. `register_method` adds to them.
_METHODS: dict[str, Method] = {
    **ANY_MATRIX_METHODS,
    **{name: OrdinaryMethod(name, NetworkMethod(DEFAULT_MODEL)) for name in CODECS},
}
_METRICS = dict(BUILT_IN)
# "all" leaves these out: the first is far slower than any other, and the second is a download.
_ONLY_BY_NAME = ("best", authors.NAME)
_ALWAYS_SCORED = ("psnr", "ssim")
_ATTRIBUTES_READ: WeakKeyDictionary[Task, set[str]] = WeakKeyDictionary()
# Copying or pickling a task reads these. We cannot watch the copy, so all its fields count as read.
_READ_BY_COPYING = {"__dict__", "__reduce_ex__"}


class _WatchedTask(Task):
    """A task that notes which of its attributes a method reads."""

    def __getattribute__(self, name: str) -> Any:
        _ATTRIBUTES_READ.setdefault(self, set()).add(name)
        return super().__getattribute__(name)


def _run_users_method(name: str, method: Method, task: Task) -> Outcome:
    """Runs a user's method. It gets no score for a noise, a step or a matrix that it ignored."""
    watched = _WatchedTask(**vars(task))
    outcome = method(watched)
    if not isinstance(outcome, Outcome):
        raise CcsError(f"{name} returned a {type(outcome).__name__}, not a ccs_cli.Outcome")
    read = _ATTRIBUTES_READ.get(watched, set())
    for key in CONDITIONS:
        if getattr(task, key) and read.isdisjoint({key, *_READ_BY_COPYING}):
            raise ModelError(f"{name} never reads task.{key}, so it cannot be scored with --{key}")
    if task.matrix and not outcome.took_matrix:
        raise ModelError(f"{name} does not say that it took the matrix")
    return outcome


def register_method(name: str, method: Method) -> None:
    """Makes `method` available under `name`, as an entry point in `ccs.methods` would."""
    if name in _METHODS or is_model(name) or name in ("all", authors.NAME) or "," in name:
        raise OptionError(f"'{name}' is taken or cannot name a method")
    _METHODS[name] = partial(_run_users_method, name, method)


def _import_code(name: str, code: str) -> Any:
    """The object that `code` names as MODULE:NAME. The module may lie in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(code.replace(".py:", ":"))
    except Exception as error:  # importing runs the module, which may raise anything
        reason = f"{type(error).__name__}: {error}"
        raise CcsError(f"'{name}' is no file, and does not load as code: {reason}") from error


def _load_entry_point(group: str, name: str) -> Any:
    """What an installed package offers under that name; None if none does."""
    try:
        return next((point.load() for point in entry_points(group=group, name=name)), None)
    except (ImportError, AttributeError) as error:
        raise CcsError(f"'{name}' does not load: {error}") from error


def _imported_method(name: str, parts: re.Match[str]) -> Method:
    """The method or the network in a user's module. `parts` is a match of _CODE_NAME."""
    code = _import_code(name, parts["code"])
    is_class = inspect.isclass(code)
    is_network = issubclass(code, nn.Module) if is_class else hasattr(code, "weights")
    if parts["weights"] or is_network:
        model = re.sub(r"\W", "-", parts["code"])
        register_model(model, code)
        if parts["weights"]:
            network = model + (parts["ratio"] or "")
            return NetworkMethod.from_path(name, Path(parts["weights"]), network)
        if not getattr(code, "weights", None):
            raise OptionError(f"{name} is a network; give its weights too, as FILE:{name}")
        return NetworkMethod(model)
    try:
        method = code() if is_class else code
        inspect.signature(method).bind("a task")
    except TypeError as error:
        raise OptionError(f"{name} is not a method, which takes one Task: {error}") from error
    return partial(_run_users_method, name, method)


def _all_methods() -> list[str]:
    """The methods that "all" stands for."""
    offered = sorted(entry_points(group=_METHOD_GROUP).names)
    return [name for name in (*model_names(), *_METHODS, *offered) if name not in _ONLY_BY_NAME]


def default_methods(has_matrix: bool, has_results: bool) -> list[str]:
    """The methods that `bench` runs if none is named."""
    if has_results:
        return []
    return ["initial", *METHODS] if has_matrix else list(BENCH_MODELS)


def method_names(names: Sequence[str]) -> list[str]:
    """The names, with "all" replaced by the methods that it stands for."""
    return [name for given in names for name in (_all_methods() if given == "all" else [given])]


def _find_method(name: str, progress: Progress) -> Method:
    if name == authors.NAME:
        paths = authors.fetch_checkpoints(partial(progress, "downloading"))
        return NetworkMethod(name, tuple(map(open_weights, paths)))
    if name in _METHODS:
        return _METHODS[name]
    if is_model(name):
        return NetworkMethod(name)
    if plugin := _load_entry_point(_METHOD_GROUP, name):
        return partial(_run_users_method, name, plugin)
    path, network = split_weights_name(name)
    # FILE:NAME may be weights and their network, or else a module and some code in it.
    is_python = network and (path.suffix == ".py" or (path / "__init__.py").exists())
    if path.exists() and not is_python:
        return NetworkMethod.from_path(name, path, network)
    if name in bundled():
        return NetworkMethod(name, (bundled()[name],))
    if parts := _CODE_NAME.fullmatch(name):
        return _imported_method(name, parts)
    known = ", ".join([*_all_methods(), *_ONLY_BY_NAME, "all"])
    raise OptionError(f"'{name}' is neither a weights file nor one of {known}, nor MODULE:NAME")


def find_methods(names: Sequence[str], progress: Progress = no_progress) -> dict[str, Method]:
    """The methods that the names stand for. docs/benchmarks.md lists the kinds of name.

    Ordinary codecs are held to the size of the first network's files.
    """
    bundled()  # so that a damaged bundled file is an error now, and not an absent record later
    found = {name: _find_method(name, progress) for name in method_names(names)}
    networks = [method for method in found.values() if isinstance(method, NetworkMethod)]
    if networks:
        found |= {name: OrdinaryMethod(name, networks[0]) for name in found if name in CODECS}
    return found


def _users_metric(name: str, measure: Measure, lower_is_better: bool = False) -> Metric:
    """Checks a user's metric. Its name must be free, since it becomes a key of the records."""
    if name in {*_METRICS, *FIELDS, *COLUMNS} or not re.fullmatch(METRIC_NAME, name):
        raise OptionError(f"'{name}' is taken or cannot name a metric")
    if not callable(measure):
        raise OptionError(f"the metric {name} must be a function of the reference and the result")
    return Metric(measure, lower_is_better or getattr(measure, "lower_is_better", False))


def register_metric(name: str, measure: Measure, *, lower_is_better: bool = False) -> None:
    """Makes `measure(reference, image)` a metric, as an entry point in `ccs.metrics` would."""
    _METRICS[name] = _users_metric(name, measure, lower_is_better)


def _find_metric(name: str) -> tuple[str, Metric]:
    """The metric's key in the records, and the metric. The key of MODULE:NAME is NAME."""
    if name in _METRICS:
        return name, _METRICS[name]
    measure = _import_code(name, name) if ":" in name else _load_entry_point(_METRIC_GROUP, name)
    if measure is None:
        known = [*_ALWAYS_SCORED, *_METRICS, *sorted(entry_points(group=_METRIC_GROUP).names)]
        raise OptionError(f"'{name}' is not a metric; the metrics are {', '.join(known)}")
    key = name.rpartition(":")[2]
    return key, _users_metric(key, measure)


def find_metrics(names: Sequence[str]) -> dict[str, Metric]:
    """The metrics that the names stand for, without PSNR and SSIM, which every record has."""
    return dict(_find_metric(name) for name in names if name not in _ALWAYS_SCORED)
