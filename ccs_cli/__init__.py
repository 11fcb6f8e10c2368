"""Image compressed sensing. docs/api.md describes the names exported here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ccs_cli.bench.methods import Outcome as Outcome
    from ccs_cli.bench.methods import Task as Task
    from ccs_cli.bench.registry import register_method as register_method
    from ccs_cli.bench.registry import register_metric as register_metric
    from ccs_cli.bench.run import benchmark as benchmark
    from ccs_cli.codec.checked import Checked as Checked
    from ccs_cli.codec.decode import Decoder as Decoder
    from ccs_cli.codec.decode import decode as decode
    from ccs_cli.codec.encode import encode as encode
    from ccs_cli.codec.encode import operator as operator
    from ccs_cli.codec.encode import sensing_kernel as sensing_kernel
    from ccs_cli.codec.encoded import Encoded as Encoded
    from ccs_cli.codec.encoded import load as load
    from ccs_cli.codec.pillow_plugin import register_pillow as register_pillow
    from ccs_cli.codec.table import register_model as register_model
    from ccs_cli.errors import CcsError as CcsError
    from ccs_cli.images.picture import Picture as Picture
    from ccs_cli.images.read import read_image as read_image
    from ccs_cli.lab.acquiring import acquire as acquire
    from ccs_cli.lab.exporting import export_measurements as export_measurements
    from ccs_cli.lab.exporting import export_patterns as export_patterns
    from ccs_cli.lab.importing import import_measurements as import_measurements
    from ccs_cli.lab.reconstructing import reconstruct as reconstruct
    from ccs_cli.operators.matrix import sensing_matrix as sensing_matrix
    from ccs_cli.training.loop import train as train

__version__ = "0.4.0"

# The public names, by their module. Each module is imported when one of its names is first used, so
# that `ccs --help` loads neither numpy nor torch.
_MODULES = {
    "bench.methods": ("Outcome", "Task"),
    "bench.registry": ("register_method", "register_metric"),
    "bench.run": ("benchmark",),
    "codec.checked": ("Checked",),
    "codec.decode": ("Decoder", "decode"),
    "codec.encode": ("encode", "operator", "sensing_kernel"),
    "codec.encoded": ("Encoded", "load"),
    "codec.pillow_plugin": ("register_pillow",),
    "codec.table": ("register_model",),
    "errors": ("CcsError",),
    "images.picture": ("Picture",),
    "images.read": ("read_image",),
    "lab.acquiring": ("acquire",),
    "lab.exporting": ("export_measurements", "export_patterns"),
    "lab.importing": ("import_measurements",),
    "lab.reconstructing": ("reconstruct",),
    "operators.matrix": ("sensing_matrix",),
    "training.loop": ("train",),
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"ccs_cli.{module}"), name))
    raise AttributeError(f"module 'ccs_cli' has no attribute '{name}'")
