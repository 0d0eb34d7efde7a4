"""scikit-build-core, told where a CUDA compiler is.

A toolkit that is already installed is preferred. If none suits, the compiler comes from PyPI, for
the build only. AA_GAUSSIANS_CUDA=0 skips the CUDA path. Being unable to build it is an error on a
machine with a GPU, and with AA_GAUSSIANS_CUDA=1. CUDAARCHS overrides the GPUs built for.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import toolkit
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  (the hooks that need no change)

_REMEDY = """Do one of these, and install again:
- Put an nvcc that suits the driver and the GPU on the PATH. For a driver from 525 to 579, that is
  CUDA 12: `conda install -c conda-forge cuda-nvcc=12.9`, or NVIDIA's own installer.
- Install the wheel that `scripts/wheel` builds, which is for driver 525 and later.
- Set AA_GAUSSIANS_CUDA=0, to work on the CPU alone."""


def _wanted() -> bool:
    choice = os.environ.get("AA_GAUSSIANS_CUDA")
    return choice == "1" or (choice != "0" and sys.platform == "linux")


def cuda_requirements() -> list[str]:
    if not _wanted():
        return []
    gpus = toolkit.Gpus.found()
    try:
        toolkit.first_suitable(toolkit.installed_compilers(), gpus)
    except toolkit.Unsuitable:
        return [toolkit.FROM_PYPI] if gpus.run(toolkit.PYPI_MAJOR) else []
    return []


def cuda_defines() -> dict[str, str]:
    if not _wanted():
        return {}
    gpus = toolkit.Gpus.found()
    try:
        return toolkit.first_suitable(
            toolkit.installed_compilers() + toolkit.pypi_compilers(), gpus
        )
    except toolkit.Unsuitable as reasons:
        # pip shows a build's output only if it fails, and a GPU must not go unused in silence.
        if gpus.driver is not None or os.environ.get("AA_GAUSSIANS_CUDA") == "1":
            raise SystemExit(f"Cannot build the CUDA path:\n{reasons}\n{_REMEDY}") from None
        print(f"Building without CUDA:\n{reasons}", file=sys.stderr)
        return {}


def _with_toolkit(hook: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def requirements(config_settings: Any = None) -> list[str]:
        return hook(config_settings) + cuda_requirements()

    return requirements


def _with_cuda(hook: Callable[..., str]) -> Callable[..., str]:
    def run(
        wheel_directory: str, config_settings: Any = None, metadata_directory: Any = None
    ) -> str:
        settings = {f"cmake.define.{name}": value for name, value in cuda_defines().items()}
        return hook(wheel_directory, settings | (config_settings or {}), metadata_directory)

    return run


get_requires_for_build_wheel = _with_toolkit(build.get_requires_for_build_wheel)
get_requires_for_build_editable = _with_toolkit(build.get_requires_for_build_editable)
build_wheel = _with_cuda(build.build_wheel)
build_editable = _with_cuda(build.build_editable)
