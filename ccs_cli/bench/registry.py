"""Methods and metrics by name: ours, the ordinary codecs, and those of users."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import entry_points
from typing import Any
from weakref import WeakKeyDictionary

from ccs_cli.bench.codec import UNTRAINED, Learned
from ccs_cli.bench.methods import Method, Outcome, Task
from ccs_cli.bench.metrics import BUILT_IN, METRIC_NAME, Measure, Metric
from ccs_cli.bench.ordinary import CODECS, Ordinary
from ccs_cli.bench.saved import FIELDS
from ccs_cli.bench.tables import COLUMNS
from ccs_cli.codec.models import bundled, open_weights, split_weights_name
from ccs_cli.codec.table import DEFAULT_MODEL, is_model, model_names
from ccs_cli.errors import CcsError, ModelError, OptionError
from ccs_cli.zoo import authors

Progress = Callable[[str, float], None]

_PLUGINS = "ccs.methods"  # the groups of entry points
_METRIC_PLUGINS = "ccs.metrics"
_METHODS: dict[str, Method] = UNTRAINED | {name: Ordinary(name, Learned(DEFAULT_MODEL)) for name in CODECS}
_METRICS = dict(BUILT_IN)
_ALWAYS_SCORED = ("psnr", "ssim")
_FIELDS_READ: WeakKeyDictionary[Task, set[str]] = WeakKeyDictionary()


class _WatchedTask(Task):
    """Notes which of its fields a method looks at."""

    def __getattribute__(self, name: str) -> Any:
        _FIELDS_READ.setdefault(self, set()).add(name)
        return super().__getattribute__(name)


def _run_users_method(name: str, method: Method, task: Task) -> Outcome:
    """Raises ModelError, which makes the row absent, if that would claim a condition that the method ignored."""
    watched = _WatchedTask(**vars(task))
    outcome = method(watched)
    read = _FIELDS_READ.get(watched, set())
    for condition in ("noise", "step"):
        # The other two take the task whole, as for another process, where we cannot see what is read.
        if getattr(task, condition) and read.isdisjoint({condition, "__dict__", "__reduce_ex__"}):
            raise ModelError(f"{name} never reads task.{condition}, so it cannot be scored with --{condition}")
    if task.matrix and not outcome.took_matrix:
        raise ModelError(f"{name} does not say that it took the matrix")
    return outcome


def register_method(name: str, method: Method) -> None:
    """Makes `method` available under `name`. Packages do the same with an entry point in the group `ccs.methods`."""
    if name in _METHODS or is_model(name) or name in ("all", authors.NAME) or "," in name:
        raise OptionError(f"'{name}' is taken or cannot name a method")
    _METHODS[name] = partial(_run_users_method, name, method)


def _known() -> list[str]:
    return [*model_names(), *_METHODS, *sorted(entry_points(group=_PLUGINS).names)]


def method_names(names: Sequence[str]) -> list[str]:
    """With "all" spelt out."""
    return [name for given in names for name in (_known() if given == "all" else [given])]


def _find_method(name: str, progress: Progress) -> Method:
    if name == authors.NAME:
        paths = authors.fetch_checkpoints(partial(progress, "downloading"))
        return Learned(name, tuple(map(open_weights, paths)))
    if name in _METHODS:
        return _METHODS[name]
    if is_model(name):
        return Learned(name)
    for plugin in entry_points(group=_PLUGINS, name=name):
        try:
            return partial(_run_users_method, name, plugin.load())
        except (ImportError, AttributeError) as error:
            raise CcsError(f"the method '{name}' does not load: {error}") from error
    if split_weights_name(name)[0].exists():
        return Learned.from_path(name)
    if name in bundled():
        return Learned(name, (bundled()[name],))
    raise OptionError(f"'{name}' is neither a weights file nor one of {', '.join(_known())}, {authors.NAME}, all")


def find_methods(names: Sequence[str], progress: Progress = lambda label, done: None) -> dict[str, Method]:
    """Each name is a method, a weights file, a folder of those, or "all", which downloads nothing.

    Ordinary codecs are held to the size of the first network's files.
    """
    bundled()  # so that a damaged file among them is an error now, and not an absent row later
    found = {name: _find_method(name, progress) for name in method_names(names)}
    networks = [method for method in found.values() if isinstance(method, Learned)]
    return found | {name: Ordinary(name, networks[0]) for name in found if networks and name in CODECS}


def _users_metric(name: str, measure: Measure, lower_is_better: bool) -> Metric:
    """Its name becomes a key of the rows."""
    if name in {*_METRICS, *FIELDS, *COLUMNS} or not re.fullmatch(METRIC_NAME, name):
        raise OptionError(f"'{name}' is taken or cannot name a metric")
    if not callable(measure):
        raise OptionError(f"the metric {name} must be a function of the reference and the result")
    return Metric(measure, lower_is_better or getattr(measure, "lower_is_better", False))


def register_metric(name: str, measure: Measure, *, lower_is_better: bool = False) -> None:
    """Makes `measure(reference, image)` a metric. Packages do the same with an entry point in `ccs.metrics`."""
    _METRICS[name] = _users_metric(name, measure, lower_is_better)


def _find_metric(name: str) -> Metric:
    if name in _METRICS:
        return _METRICS[name]
    for plugin in entry_points(group=_METRIC_PLUGINS, name=name):
        try:
            return _users_metric(name, plugin.load(), False)
        except (ImportError, AttributeError) as error:
            raise CcsError(f"the metric '{name}' does not load: {error}") from error
    known = [*_ALWAYS_SCORED, *_METRICS, *sorted(entry_points(group=_METRIC_PLUGINS).names)]
    raise OptionError(f"'{name}' is not a metric; the metrics are {', '.join(known)}")


def find_metrics(names: Sequence[str]) -> dict[str, Metric]:
    """Those of `names` that rows do not hold anyway."""
    return {name: _find_metric(name) for name in names if name not in _ALWAYS_SCORED}
