"""Picks the native module for a device, and hands tensors to it."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

CPU_BACKENDS = {"avx512": "AVX-512", "avx2": "AVX2", "portable": "portable"}
"""Module names and their labels, fastest first."""

_REBUILD = "reinstall with `AA_GAUSSIANS_CUDA=1 pip install --force-reinstall --no-deps <source>`"
_DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")

_override: ContextVar[ModuleType | None] = ContextVar("backend", default=None)
_observer: ContextVar[Callable[[str], None] | None] = ContextVar("observer", default=None)


class FaultyKernels(OSError):
    """The GPU runs the kernels, and their results are wrong."""


def load(name: str) -> ModuleType:
    return importlib.import_module(f"aa_gaussians.cuda._{name}")


def cpu_backends() -> list[str]:
    """The CPU back ends that this processor can run, fastest first."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    names = list(CPU_BACKENDS)
    return names[names.index(best) :] if best in names else ["portable"]


@functools.cache
def _cpu_name() -> str:
    usable = cpu_backends()
    name = os.environ.get("AA_GAUSSIANS_CPU", usable[0])
    if name not in usable:
        raise ValueError(f"AA_GAUSSIANS_CPU is {name!r}, but this processor runs only {usable}")
    return name


@functools.cache
def default_module(device_type: str) -> ModuleType:
    if device_type == "cpu":
        return load(_cpu_name())
    try:
        return load("cuda")
    except ModuleNotFoundError as error:
        raise RuntimeError(f"aa-gaussians was built without CUDA; {_REBUILD}") from error


@functools.cache
def _checked_module(device: torch.device) -> ModuleType:
    module = default_module(device.type)
    if device.type == "cuda":
        from aa_gaussians.native.first_use import require_agreement  # it builds on this module

        require_agreement(module, device)
    return module


def module_for(device: torch.device) -> ModuleType:
    """The module that does a device's work. A GPU's must first pass the first-use check."""
    return _override.get() or _checked_module(device)


@contextmanager
def _set(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def using(module: ModuleType) -> Any:
    """A context in which this thread's work goes to `module`, whatever the default."""
    return _set(_override, module)


def observing(observer: Callable[[str], None]) -> Any:
    """A context in which `observer` is called with the name of each stage as it ends."""
    return _set(_observer, observer)


def context(module: ModuleType, device: torch.device) -> Any:
    """Where a call runs: torch's thread count, or its current stream on that GPU."""
    if device.type == "cpu":
        return module.Context(torch.get_num_threads(), 0, 0, _observer.get())
    stream = torch.cuda.current_stream(device)
    return module.Context(1, stream.device.index, stream.cuda_stream, _observer.get())


def share(tensor: Tensor | None) -> Any:
    """A contiguous tensor as the native modules take it, without a copy."""
    return None if tensor is None else to_dlpack(tensor)


def describe(device: torch.device | str) -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU ({CPU_BACKENDS[_cpu_name()]}, {threads} thread{'s' * (threads > 1)})"


def cuda_obstacle() -> str | None:
    """Why the CUDA path cannot run here and how to mend that, or None if it can."""
    if torch.version.cuda is None:
        return "this build of torch has no CUDA; install one that has, from pytorch.org"
    if not torch.cuda.is_available():
        return (
            f"torch finds no GPU; check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows a driver "
            f"for CUDA {torch.version.cuda} or later"
        )
    try:
        fault = default_module("cuda").device_fault(torch.cuda.current_device())
    except RuntimeError as error:
        return str(error)
    if fault:
        return (
            f"the kernels cannot run on this GPU ({fault}); update the driver, or put a matching "
            f"nvcc on PATH and {_REBUILD}"
        )
    return None


def has_nvidia_gpu() -> bool:
    """Whether the machine has one, usable or not, that the user has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return torch.cuda.is_available() or any(map(os.path.exists, _DRIVER_FILES))


def default_device() -> torch.device:
    """The GPU if it can be used. A machine that has one and cannot is told why."""
    obstacle = cuda_obstacle()
    if obstacle is None:
        device = torch.device("cuda", torch.cuda.current_device())
        module_for(device)  # wrong kernels stop a command before it has begun
        return device
    if has_nvidia_gpu():
        warnings.warn(f"aa-gaussians is running on the CPU: {obstacle}.", stacklevel=2)
    return torch.device("cpu")


def device_to_measure(kind: str | None) -> torch.device:
    """As `default_device`, or of the kind given. It never puts the CPU in a GPU's place."""
    if kind == "cpu" or (kind is None and not has_nvidia_gpu()):
        return torch.device("cpu")
    if obstacle := cuda_obstacle():
        raise SystemExit(f"The GPU cannot be used: {obstacle}.")
    return default_device()
