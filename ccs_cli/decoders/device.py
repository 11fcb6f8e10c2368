"""Choosing a torch device, and setting the precision of its arithmetic."""

import platform
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ccs_cli.errors import CcsError, OptionError

_FIRST_WITH_BFLOAT16 = 8  # the major compute capability of NVIDIA's Ampere GPUs
_backends: Any = torch.backends  # its switches have no type annotations


def _has_kernels(index: int) -> bool:
    """Says whether this build of torch has code that the GPU of that index can run.

    Binary code (`sm_`) runs on later GPUs of its own generation, and PTX (`compute_`) on all
    later GPUs.
    """
    if torch.version.hip:  # AMD's architectures have other names
        return True
    capability = torch.cuda.get_device_capability(index)
    built_for = " ".join(torch.cuda.get_arch_list())
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", built_for):
        is_new_enough = (int(major), int(minor)) <= capability
        if is_new_enough and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def usable_gpus() -> list[int]:
    """Returns the indices of the CUDA devices for which this build of torch has kernels."""
    if not torch.cuda.is_available():
        return []
    with warnings.catch_warnings(action="ignore"):  # torch warns at length about the others
        return list(filter(_has_kernels, range(torch.cuda.device_count())))


def pick_device(name: str = "auto", index: int = 0) -> torch.device:
    """Returns the device of that name. `auto` prefers CUDA, then Apple's MPS, then the CPU.

    `index` counts the usable GPUs, and wraps around.
    """
    if name not in ("auto", "cpu", "cuda", "mps"):
        raise OptionError(f"the device must be auto, cpu, cuda or mps, not {name}")
    if name in ("auto", "cuda") and (gpus := usable_gpus()):
        return torch.device("cuda", gpus[index % len(gpus)])
    if name in ("auto", "mps") and torch.backends.mps.is_available():
        return torch.device("mps")
    if name == "cuda" and torch.cuda.is_available():
        raise CcsError(
            f"torch {torch.__version__} has no kernels for this GPU; "
            "install a build that has, or use the CPU"
        )
    if name in ("cuda", "mps"):
        raise CcsError(f"{name.upper()} was asked for, but torch finds no {name.upper()} device")
    return torch.device("cpu")


def has_bfloat16(device: torch.device) -> bool:
    """Says whether the hardware multiplies bfloat16 itself. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _FIRST_WITH_BFLOAT16
    try:  # torch has no public way to ask
        cpu_has_it = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        return cpu_has_it and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # oneDNN may use it
    except AttributeError:
        return False


def device_name(device: torch.device) -> str:
    """Describes the hardware, for tables and for the record of a training run."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU (MPS)"
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU, {threads} thread{'s' if threads > 1 else ''}"


# torch has two generations of switches for the precision of float32: the older `allow_tf32` and
# `set_float32_matmul_precision`, and the newer `fp32_precision` of each backend. Reading an older
# one raises while the two disagree, so the functions below set both, and put both back.


@contextmanager
def _restoring_precisions(switches: Sequence[Any]) -> Iterator[None]:
    """On leaving, gives each of the newer switches its `fp32_precision` back."""
    before = [switch.fp32_precision for switch in switches]
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = "none"  # so it follows its backend again, if it did before
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision


@contextmanager
def cudnn_settings(device: torch.device, tf32: bool, benchmark: bool = False) -> Iterator[None]:
    """Sets whether CUDA convolves in TF32 and times its algorithms, until the block ends."""
    if device.type != "cuda":
        yield
        return
    cudnn = _backends.cudnn
    old_benchmark = cudnn.benchmark
    old_tf32 = True  # torch's default, which holds if the caller uses the newer switches
    with suppress(RuntimeError):
        old_tf32 = cudnn.allow_tf32
    with _restoring_precisions([cudnn.conv, cudnn.rnn]):
        try:
            cudnn.benchmark = benchmark
            cudnn.allow_tf32 = tf32
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if tf32 else "ieee"
            yield
        finally:
            cudnn.benchmark = old_benchmark
            cudnn.allow_tf32 = old_tf32


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Makes products and convolutions use all of float32, whatever the calling program has set.

    TF32 keeps 10 bits of each number and bfloat16 keeps 7, which a 16-bit image would show.
    """
    old_precision = "highest"  # torch's default, which holds if the caller uses the newer switches
    with suppress(RuntimeError):
        old_precision = torch.get_float32_matmul_precision()
    switches = _backends.cuda.matmul, _backends.mkldnn.matmul, _backends.mkldnn.conv
    with (
        _restoring_precisions(switches),
        cudnn_settings(device, tf32=False),
        torch.autocast(device.type, enabled=False),
    ):
        try:
            torch.set_float32_matmul_precision("highest")
            _backends.mkldnn.conv.fp32_precision = "ieee"
            yield
        finally:
            torch.set_float32_matmul_precision(old_precision)


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Makes a GPU add up in the same order each time, as a CPU does."""
    if device.type == "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds the CPU and `device`. `torch.manual_seed` would seed every other device too."""
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).manual_seed(seed)
