"""Times frames and whole training steps, and writes the tables of docs/speed.md.

python benchmarks/speed.py RUN... PLAYBOT --baseline CHECKOUT --page docs/speed.md
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from timing import publish, table

import aa_gaussians
from aa_gaussians import Camera, Gaussians
from aa_gaussians.check import random_scene
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.native import backend

VIEWS = 5
TABLES = ("scenes", "methods", "sizes", "hardware", "waits")
TIMES = ["Frame (ms)", "Step (ms)"]


@dataclass(frozen=True)
class Case:
    """workload.py says what `crowd` and `copies` do."""

    scene: str  # a file of tensors and cameras
    device: str
    rounds: int
    threads: int = 1
    method: dict[str, Any] = field(default_factory=lambda: {"name": "mip"})
    build: str = str(Path(aa_gaussians.__file__).parents[1])
    instructions: str = backend.cpu_backends()[0]
    peer: str | None = None
    zoom: float = 1
    crowd: float = 1
    copies: int = 1
    channels: int = 0


@dataclass(frozen=True)
class Timing:
    frame: float
    step: float
    megabytes: float
    agreement: float  # in dB, with our image or that of the first case


def race(cases: dict[str, Case]) -> dict[str, Timing]:
    """The cases take turns, so that a slow spell of the machine hits all alike."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        images = {name: f"{folder}/{index}" for index, name in enumerate(cases)}
        workers = {n: stack.enter_context(_start(c, images[n])) for n, c in cases.items()}
        rounds = max(case.rounds for case in cases.values())
        # The first round warms up.
        results = [{n: _round(n, w) for n, w in workers.items()} for _ in range(rounds + 1)][1:]
        timings, first = {}, next(iter(images.values()))
        for name, case in cases.items():
            image = torch.load(images[name])
            expected = torch.load(images[name] + ".expected" if case.peer else first)
            medians = {k: statistics.median(r[name][k] for r in results) for k in results[0][name]}
            same = psnr(image, expected) if image.shape == expected.shape else math.nan
            timings[name] = Timing(**medians, agreement=same)
        return timings


def _start(case: Case, image: str) -> subprocess.Popen[str]:
    Path(image + ".json").write_text(json.dumps(asdict(case) | {"image": image}))
    path = os.pathsep.join([case.build, os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, Path(__file__).with_name("workload.py"), image + ".json"],
        env=os.environ | {"PYTHONPATH": path, "AA_GAUSSIANS_CPU": case.instructions},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _round(name: str, worker: subprocess.Popen[str]) -> dict[str, float]:
    print(file=worker.stdin, flush=True)
    for line in worker.stdout or ():
        if line.startswith("{"):  # a peer may print too
            return json.loads(line)
    raise SystemExit(f"{name} stopped, with the error above")


def _times(timing: Timing, unit: Timing) -> list[str]:
    """Milliseconds for a frame and a step, each with its ratio to `unit`."""
    return [
        f"{1e3 * time:.1f}" + f" ({time / base:.2f}x)" * (timing is not unit)
        for time, base in [(timing.frame, unit.frame), (timing.step, unit.step)]
    ]


def beside_others(scenes: dict[str, Case], baseline: str | None, peers: list[str]) -> str:
    rows = []
    for scene, case in scenes.items():
        others = {"0.1.0": {"build": baseline}} if baseline else {}
        others |= {Path(peer).stem: {"peer": peer} for peer in peers}
        labels = {name: backend.CPU_BACKENDS[name] for name in backend.cpu_backends()[:-1]}
        if case.device != "cpu" or not labels:
            labels = {case.instructions: backend.describe(case.device)}
        timings = race(
            {
                f"{renderer}, {label}": replace(case, instructions=instructions, **changes)
                for instructions, label in labels.items()
                for renderer, changes in ({"Ours": {}} | others).items()
            }
        )
        for index, (name, timing) in enumerate(timings.items()):
            ours = timings["Ours, " + name.partition(", ")[2]]
            same = f"{timing.agreement:.0f} dB" * (index > 0)
            figures = [*_times(timing, ours), f"{timing.megabytes:.0f}", same]
            rows.append([scene * (index == 0), name, *figures])
    return table(["Scene", "Renderer", *TIMES, "Peak MB", "Same image"], rows)


def by_method(scenes: dict[str, Case], baseline: str | None) -> str:
    rows = []
    for scene, case in scenes.items():
        cases = {name: replace(case, method={"name": name}) for name in ("mip", "analytic", "aaa")}
        earlier = {f"{n} before": replace(c, build=baseline) for n, c in cases.items() if baseline}
        timings = race(cases | earlier)
        for name in cases:
            row = [scene * (name == "mip"), name, *_times(timings[name], timings["mip"])]
            rows.append(row + (_times(timings[f"{name} before"], timings[name]) if earlier else []))
    before = ["0.1.0's frame", "0.1.0's step"] if baseline else []
    return table(["Scene", "Method", *TIMES, *before], rows)


def variations(title: str, first: Case, cases: dict[str, Case]) -> str:
    """Each case races the first alone, because the large ones would not fit in memory together."""
    rows = []
    for name, case in cases.items():
        unit, timing = race({title: first, name: case}).values()
        frame, step = _times(timing, unit)
        rows.append([name, frame, step * (not case.channels), f"{timing.megabytes:.0f}"])
    return table([title, *TIMES, "Peak MB"], rows)


def sizes(case: Case, small: bool) -> dict[str, Case]:
    cases = {"A tenth of the Gaussians": replace(case, crowd=0.1)}
    if small:
        return cases
    return cases | {
        "Ten times as many, in the same place": replace(case, crowd=10),
        "Ten copies side by side, one in view": replace(case, copies=10),
        "A quarter of the width and height": replace(case, zoom=0.25),
        "Four times the width and height": replace(case, zoom=4),
        "32 feature channels": replace(case, channels=32),
    }


def _circle(width: int, height: int) -> list[Camera]:
    """Views from around playbot."""
    angles = [2 * math.pi * (view / VIEWS - 1 / 8) for view in range(VIEWS)]
    eyes = [(1.84 * math.cos(angle), -1, 1.84 * math.sin(angle)) for angle in angles]
    focal = 1100 * width / 1280
    return [Camera.look_at(eye, (0, -0.45, 0), (0, -1, 0), focal, width, height) for eye in eyes]


def read_scene(path: Path | None, small: bool) -> tuple[str, Gaussians, list[Camera]]:
    circle = _circle(96, 54) if small else _circle(1280, 720)
    if path is None:
        return "generated", random_scene(2000 if small else 500_000, 0, size=0.005), circle
    if path.suffix == ".yml" or (path / "config.yml").exists():
        from aa_gaussians.runs.checkpoint import load_run  # a bare host lacks what it imports

        run = load_run(path)
        cameras = run.cameras[:: math.ceil(len(run.cameras) / VIEWS)]
        return (run.data or path).name, run.scene, cameras
    return path.stem, Gaussians.load(path), circle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scenes", nargs="*", type=Path, help="runs, and splat files that stand where playbot does")
    add("--device", choices=["cpu", "cuda"])
    add("--baseline", help="a built checkout of 0.1.0")
    add("--peers", nargs="*", default=[], help="gsplat, or files as peers.py describes")
    add("--only", nargs="*", choices=TABLES, default=TABLES, help="the tables to make")
    add("--rounds", type=int, default=5)
    add("--small", action="store_true", help="a quick rehearsal, whose figures mean nothing")
    add("--page", type=Path, help="a Markdown page whose tables are replaced")
    options = parser.parse_args()
    options.device = backend.device_to_measure(options.device).type

    with tempfile.TemporaryDirectory() as folder:
        scenes = {}
        for index, path in enumerate(options.scenes or [None]):
            name, scene, cameras = read_scene(path, options.small)
            views = [{k: vars(c)[k] for k in ("viewmat", "K", "width", "height")} for c in cameras]
            torch.save({"gaussians": scene.tensors(), "cameras": views}, f"{folder}/{index}")
            label = f"{name}, {len(scene) // 1000}k, {cameras[0].width}x{cameras[0].height}"
            rounds = 1 if options.small else options.rounds
            scenes[label] = Case(f"{folder}/{index}", options.device, rounds)
        title, first = next(iter(scenes.items()))

        def waits() -> str:
            from waits import measure

            return measure(scene, torch.device(options.device), options.small)

        hardware = {
            "Two threads": replace(first, threads=2),
            "Neither AVX2 nor AVX-512": replace(first, instructions="portable"),
        }
        makers = {
            "scenes": lambda: beside_others(scenes, options.baseline, options.peers),
            "methods": lambda: by_method(scenes, options.baseline),
            "sizes": lambda: variations(title, first, sizes(first, options.small)),
            "hardware": lambda: variations(title, first, hardware),
            "waits": waits,
        }
        for name in options.only:
            if name != "hardware" or options.device == "cpu":
                publish(options.page, f"{options.device} {name}", makers[name]())


if __name__ == "__main__":
    main()
