"""scikit-build-core, told where a CUDA compiler is.

A toolkit that is already installed is preferred, as it is likely to suit the driver. Otherwise the
compiler comes from PyPI, for the build only. AA_GAUSSIANS_CUDA=0 skips the CUDA path, and
AA_GAUSSIANS_CUDA=1 makes it an error to be unable to build it.
CUDAARCHS overrides the GPUs built for.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  (the hooks that need no change)

_TOOLKIT = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"
_CHOICE = os.environ.get("AA_GAUSSIANS_CUDA")
_WANTED = _CHOICE == "1" or (_CHOICE != "0" and sys.platform == "linux")


def _installed_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which(f"{home}/bin/nvcc")


def _nvcc() -> str | None:
    from_pypi = (Path(folder, "nvidia/cu13/bin/nvcc") for folder in sys.path)
    return _installed_nvcc() or next((str(path) for path in from_pypi if path.exists()), None)


def _output(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _architectures(nvcc: str) -> str:
    """The GPUs in this machine, or else one of each generation. The last also gets PTX."""
    known = {
        int(word[8:]) for word in _output(nvcc, "--list-gpu-arch").split() if word[8:].isdigit()
    }
    try:
        listed = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        chosen = {int(line.replace(".", "")) for line in listed.split()} & known
    except (OSError, ValueError, subprocess.CalledProcessError):
        chosen = set()
    # Machine code for x.0 runs on every x.y.
    *older, newest = sorted(chosen or known & {70, 75, 80, 90, 100, 120})
    return ";".join([*(f"{number}-real" for number in older), str(newest)])


def _cuda_settings() -> dict[str, str]:
    nvcc = _nvcc()
    if nvcc is None:
        raise OSError("no nvcc was found")
    with tempfile.TemporaryDirectory() as folder:
        # An nvcc can refuse the host's compiler, or be too old for C++17.
        probe = Path(folder, "probe.cu")
        probe.write_text("#include <functional>\nstd::function<void(int)> f = [](int) {};\n")
        _output(nvcc, "-std=c++17", "-c", str(probe), "-o", str(probe.with_suffix(".o")))
    return {
        "AAG_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": nvcc,
        "CMAKE_CUDA_ARCHITECTURES": os.environ.get("CUDAARCHS") or _architectures(nvcc),
        # PyPI's toolkit keeps its libraries in lib, and nvcc looks in lib64.
        "CMAKE_CUDA_FLAGS": f"-L{Path(nvcc).parents[1] / 'lib'}",
    }


def _with_toolkit(hook: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def requirements(config_settings: Any = None) -> list[str]:
        return hook(config_settings) + ([_TOOLKIT] if _WANTED and not _installed_nvcc() else [])

    return requirements


def _with_cuda(hook: Callable[..., str]) -> Callable[..., str]:
    def run(
        wheel_directory: str, config_settings: Any = None, metadata_directory: Any = None
    ) -> str:
        try:
            defines = _cuda_settings() if _WANTED else {}
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or error
            if _CHOICE == "1":
                raise SystemExit(f"Cannot build the CUDA path: {reason}") from error
            print(f"Building without CUDA: {reason}", file=sys.stderr)
            defines = {}
        settings = {f"cmake.define.{name}": value for name, value in defines.items()}
        return hook(wheel_directory, settings | (config_settings or {}), metadata_directory)

    return run


get_requires_for_build_wheel = _with_toolkit(build.get_requires_for_build_wheel)
get_requires_for_build_editable = _with_toolkit(build.get_requires_for_build_editable)
build_wheel = _with_cuda(build.build_wheel)
build_editable = _with_cuda(build.build_editable)
