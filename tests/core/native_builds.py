"""Builds the modules that only tests use: the emulator, and the sanitized back ends."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]


def build(folder, targets, *options):
    folder = ROOT / "build" / folder
    folder.mkdir(parents=True, exist_ok=True)
    configure = ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"]
    configure += [f"-DPython_EXECUTABLE={sys.executable}", "-DAAG_EMULATOR=ON", *options]
    with FileLock(folder / "lock"):
        for command in (configure, ["cmake", "--build", folder, "-j2", "--target", *targets]):
            result = subprocess.run(command, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
    return [next(folder.glob(f"{target}.*.so")) for target in targets]


def load(path):
    spec = importlib.util.spec_from_file_location(Path(path).name.split(".")[0], path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
