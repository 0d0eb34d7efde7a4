"""Finds a CUDA compiler that suits this machine's driver, its GPUs and its C++ compiler."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

FROM_PYPI = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"
"""PyPI has no nvcc older than 13."""
PYPI_MAJOR = 13

_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA
_GENERATIONS = {70, 75, 80, 90, 100, 120}  # machine code for x.0 runs on every x.y
_PROBE = "#include <functional>\nstd::function<void(int)> f = [](int) {};\n"


class Unsuitable(Exception):
    """Why a compiler cannot be used."""


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
    except subprocess.CalledProcessError as error:
        raise Unsuitable(
            f"{command[0]} failed: {(error.stderr or error.stdout).strip()}"
        ) from error
    except OSError as error:
        raise Unsuitable(str(error)) from error


@dataclass(frozen=True)
class Gpus:
    """Those in this machine. Where it has none, nothing is ruled out."""

    driver: int | None = None
    capabilities: frozenset[int] = frozenset()

    @staticmethod
    def found() -> Gpus:
        def listed(field: str, pattern: str) -> list[str]:
            try:
                text = _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
            except Unsuitable:  # there is no driver, or it is too old to know that field
                return []
            return re.findall(pattern, text)

        drivers = listed("driver_version", r"(\d+)\.\S+")
        capabilities = (int(text.replace(".", "")) for text in listed("compute_cap", r"\d+\.\d"))
        return Gpus(int(drivers[0]) if drivers else None, frozenset(capabilities))

    def run(self, cuda_major: int) -> bool:
        return self.driver is None or self.driver >= _LEAST_DRIVER.get(cuda_major, 0)


def installed_compilers() -> list[str]:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    names = (os.environ.get("CUDACXX"), shutil.which("nvcc"), shutil.which(f"{home}/bin/nvcc"))
    return list(dict.fromkeys(filter(None, names)))


def pypi_compilers() -> list[str]:
    paths = (Path(folder, f"nvidia/cu{PYPI_MAJOR}/bin/nvcc") for folder in sys.path)
    return [str(path) for path in paths if path.exists()]


def first_suitable(compilers: list[str], gpus: Gpus) -> dict[str, str]:
    """CMake's settings for the first compiler that will do. `Unsuitable` says why none does."""
    reasons = []
    for nvcc in compilers:
        try:
            return _settings(nvcc, gpus)
        except Unsuitable as reason:
            reasons.append(str(reason))
    if not gpus.run(PYPI_MAJOR):
        reasons.append(f"PyPI's nvcc is {_too_new(PYPI_MAJOR, gpus)}")
    raise Unsuitable("\n".join(f"- {reason}" for reason in reasons or ["no nvcc was found"]))


def _too_new(major: int, gpus: Gpus) -> str:
    return f"CUDA {major}, which needs driver {_LEAST_DRIVER[major]}, and this one is {gpus.driver}"


def _settings(nvcc: str, gpus: Gpus) -> dict[str, str]:
    release = re.search(r"release (\d+)", _output(nvcc, "--version"))
    if release and not gpus.run(major := int(release[1])):
        raise Unsuitable(f"{nvcc} is {_too_new(major, gpus)}")
    with tempfile.TemporaryDirectory() as folder:
        # An nvcc can refuse the host's compiler, or be too old for C++17.
        probe = Path(folder, "probe.cu")
        probe.write_text(_PROBE)
        host = ["-ccbin", compiler] if (compiler := os.environ.get("CUDAHOSTCXX")) else []
        _output(nvcc, *host, "-std=c++17", "-c", str(probe), "-o", str(probe.with_suffix(".o")))
    # PyPI's toolkit keeps its libraries in lib, and nvcc looks in lib64.
    flags = [f"-L{Path(nvcc).parents[1] / 'lib'}"]
    if not (architectures := os.environ.get("CUDAARCHS")):
        architectures, flags = "OFF", flags + _targets(nvcc, gpus)
    return {
        "AAG_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": nvcc,
        "CMAKE_CUDA_ARCHITECTURES": architectures,
        "CMAKE_CUDA_FLAGS": " ".join(flags),
    }


def _targets(nvcc: str, gpus: Gpus) -> list[str]:
    """Machine code for the GPUs here, or else for each generation, and PTX for any later one.

    It is all assembled from the PTX of the oldest, as making PTX takes most of the time.
    """
    known = set(map(int, re.findall(r"compute_(\d+)\b", _output(nvcc, "--list-gpu-arch"))))
    if gpus.capabilities and (newest := max(gpus.capabilities)) < min(known):
        raise Unsuitable(f"{nvcc} cannot build for compute capability {newest / 10}")
    chosen = sorted(gpus.capabilities & known or known & _GENERATIONS)
    codes = [*(f"sm_{number}" for number in chosen), f"compute_{chosen[0]}"]
    return [f"-gencode=arch=compute_{chosen[0]},code={code}" for code in codes]
