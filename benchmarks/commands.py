"""Times each of nerfstudio's commands, from its start to its first result and to its end.

python benchmarks/commands.py CAPTURE [--steps 20] [--earlier CHECKOUT]

The figures are CPU seconds, so other work on the machine does not count. LPIPS is left out.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import tyro
from timing import table

_IDLE_SHARE = 0.03


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:4])


def measure(
    words: list[object], first_result: str, folder: Path, package: Path
) -> tuple[float, float]:
    """`first_result` matches the line that shows it. A viewer is ready once it has fallen idle."""
    command = [Path(sys.executable).with_name(str(words[0])), *map(str, words[1:])]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "AA_GAUSSIANS_LPIPS": "off"}
    environment["PYTHONPATH"] = os.pathsep.join([str(package), os.environ.get("PYTHONPATH", "")])
    before, first, log = sum(os.times()[2:4]), None, []
    with psutil.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        for line in process.stdout:
            log.append(line.decode())
            if first is None and re.search(first_result, log[-1]):
                first = cpu_seconds(process)
                if words[0] == "ns-viewer":
                    first = _when_idle(process)
                    process.terminate()
    if first is None or (process.returncode and words[0] != "ns-viewer"):
        sys.exit(f"{words[0]} failed:\n{''.join(log)}")
    return first, sum(os.times()[2:4]) - before


def _when_idle(process: psutil.Process) -> float:
    while True:
        before = cpu_seconds(process)
        time.sleep(2)
        if cpu_seconds(process) - before < 2 * _IDLE_SHARE:
            return before


def main(capture: Path, /, steps: int = 20, earlier: Path | None = None) -> None:
    """Train for `steps`, and use that run in the other commands.

    `earlier` is a built checkout of another release, which takes turns with this one.
    """
    config = ["--load-config", "outputs/scene/mip-splatting/run/config.yml"]
    train = ["mip-splatting", "--data", capture.absolute(), "--max-num-iterations", steps]
    train += ["--experiment-name", "scene", "--timestamp", "run", "--logging.steps-per-log", 1]
    commands: list[tuple[list[object], str]] = [
        (["ns-train", *train], "^Step "),
        (["ns-viewer", *config], "http://"),
        (["ns-eval", *config], "PSNR|Saved results"),
        (["ns-render", "dataset", *config, "--rendered-output-names", "rgb"], "Complete"),
        (["ns-export", "gaussian-splat", *config, "--output-dir", "export"], "^Wrote|only export"),
    ]
    packages = {"Now": Path(__file__).resolve().parents[1]}
    if earlier:
        packages["Earlier"] = earlier.absolute()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for words, result in commands:
            rows.append([f"`{words[0]}`"])
            for name, package in packages.items():
                (folder := Path(scratch, name)).mkdir(exist_ok=True)
                rows[-1] += [f"{each:.1f}" for each in measure(words, result, folder, package)]
    headings = (f"{name}: {end} (s)" for name in packages for end in ("first result", "end"))
    print(table(["Command", *headings], rows))


if __name__ == "__main__":
    tyro.cli(main)
