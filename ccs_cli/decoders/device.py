"""Choosing a device, and getting the most from it."""

import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ccs_cli.errors import CcsError, OptionError

_FIRST_WITH_BFLOAT16 = 8  # the major compute capability of Ampere


def _has_kernels(index: int) -> bool:
    """Binary code runs on later GPUs of its own generation, and PTX (`compute_`) on all later ones."""
    if torch.version.hip:  # AMD's have other names
        return True
    capability = torch.cuda.get_device_capability(index)
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list())):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def usable_gpus() -> list[int]:
    """The indices of the CUDA devices for which this build of torch has kernels."""
    if not torch.cuda.is_available():
        return []
    with warnings.catch_warnings(action="ignore"):  # torch warns at length of the others
        return list(filter(_has_kernels, range(torch.cuda.device_count())))


def pick_device(name: str = "auto", index: int = 0) -> torch.device:
    """`auto` prefers CUDA, then Apple's MPS. `index` counts the usable GPUs, and wraps around."""
    if name not in ("auto", "cpu", "cuda", "mps"):
        raise OptionError(f"the device must be auto, cpu, cuda or mps, not {name}")
    if name in ("auto", "cuda") and (gpus := usable_gpus()):
        return torch.device("cuda", gpus[index % len(gpus)])
    if name in ("auto", "mps") and torch.backends.mps.is_available():
        return torch.device("mps")
    if name == "cuda" and torch.cuda.is_available():
        raise CcsError(
            f"torch {torch.__version__} has no kernels for this GPU; install a build that has, or use the CPU"
        )
    if name in ("cuda", "mps"):
        raise CcsError(f"{name.upper()} was asked for, but torch finds no {name.upper()} device")
    return torch.device("cpu")


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _FIRST_WITH_BFLOAT16
    try:  # torch has no public way to ask. The second says whether oneDNN is allowed to use what the CPU has
        return (
            device.type == "cpu"
            and torch.cpu._is_avx512_bf16_supported()
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    except AttributeError:
        return False


def device_name(device: torch.device) -> str:
    """For tables and the record of a training run."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU (MPS)"
    return f"{platform.machine()} CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"


@contextmanager
def cudnn_settings(device: torch.device, tf32: bool, benchmark: bool = False) -> Iterator[None]:
    """Sets how CUDA convolves, and puts the caller's settings back.

    torch has an old TF32 switch and new ones, and raises when it reads the old one while they disagree. So both are
    set here, and `cudnn.flags`, which reads the old one, is of no use.
    """
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    kinds = cudnn.conv, cudnn.rnn
    old_benchmark, old_precisions, old_tf32 = cudnn.benchmark, [kind.fp32_precision for kind in kinds], True
    with suppress(RuntimeError):  # the caller uses the new switches, so the old one is at its default
        old_tf32 = cudnn.allow_tf32
    try:
        cudnn.benchmark, cudnn.allow_tf32 = benchmark, tf32
        for kind in kinds:
            kind.fp32_precision = "tf32" if tf32 else "ieee"
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = old_benchmark, old_tf32
        for kind, precision in zip(kinds, old_precisions, strict=True):
            kind.fp32_precision = precision


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds the CPU and `device`; torch.manual_seed would seed every other device too."""
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).manual_seed(seed)
