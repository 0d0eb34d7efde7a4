"""The parts of gpu.sh that are neither tests nor tables of speed.py."""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import torch
from timing import table

from aa_gaussians import Fitter, Recipe, render
from aa_gaussians.check import awkward_camera, random_scene
from aa_gaussians.native import backend
from aa_gaussians.native.trial import trial

METHODS = ("mip", "analytic", "aaa")
MOST_LOSS = 0.5
"""In dB. Sums in another order send densification another way, so two runs differ a little."""


def exercise(device: torch.device, small: bool) -> None:
    """Work for a sanitizer: every kernel, then enough Gaussians for every loop to go round."""
    trial(backend.default_module(device.type), device)
    camera = awkward_camera(*((67, 21) if small else (203, 117)))
    tangle = random_scene(300 if small else 20_000, 0, size=0.05, elongation=1.0).to(device)
    tangle.opacities *= 0.3
    target = torch.full((camera.height, camera.width, 4), 200, dtype=torch.uint8, device=device)
    for method in METHODS:
        fitter = Fitter(tangle, [camera], method, Recipe.fine_tune(), 2)
        for _ in range(2):
            assert 0 < fitter.step(camera, target, (1, 1, 1)) < 1
        assert render(fitter.scene(), camera, subpixels=4).rgb.isfinite().all()


def training(device: torch.device, small: bool, data: Path | None = None) -> None:
    """The same runs on the device and on the CPU, which must score alike."""
    from aa_gaussians import read_capture
    from aa_gaussians.demo.scene import write_dataset
    from aa_gaussians.evaluation.levels import Scorer
    from aa_gaussians.training.loop import TrainingLoop

    steps, rows, losses = 10 if small else 1000, [], []
    with tempfile.TemporaryDirectory() as folder:
        if data is None:
            write_dataset(data := Path(folder), *((24, 6, 1) if small else (128, 40, 4)), samples=2)
        capture = read_capture(data)
        level = max(capture.train_views[0].camera.width // 400, 1)
        for method in METHODS[: 1 if small else None]:
            scores = []
            for place in (device, torch.device("cpu")):
                loop = TrainingLoop(capture, method, steps, levels=[level], device=place)
                for _ in range(steps):
                    loop.step()
                scorer = Scorer(loop.fitter.scene(), loop.background, [level])
                scores.append(scorer.summary(capture.eval_views[:8])["psnr"])
            rows.append([method, steps, *(f"{score:.2f}" for score in scores)])
            losses.append(scores[1] - scores[0])
    print(table(["Method", "Steps", f"PSNR on {backend.describe(device)}", "On the CPU"], rows))
    if not all(loss <= MOST_LOSS for loss in losses):
        sys.exit(f"A run scores over {MOST_LOSS} dB less than on the CPU")


def kernels(device: torch.device, small: bool, path: Path | None = None) -> None:
    """The time in each kernel of a step, CUB's included, by torch's profiler."""
    from speed import read_scene
    from workload import ours

    _, scene, cameras = read_scene(path, small)
    scene, on_gpu = scene.to(device), device.type == "cuda"
    targets = [(render(scene, each, "classic").rgb.clamp(0, 1) * 230).byte() for each in cameras]
    times: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for method in METHODS:
        prepare = ours({"method": {"name": method}, "channels": 0}, scene, cameras)
        steps = [prepare(scene, *view)[1] for view in zip(cameras, targets, strict=True)]
        for step in steps:
            step()
        activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else None
        with torch.profiler.profile(activities=activity and [activity]) as profile:
            for step in steps:
                step()
        for event in profile.key_averages():
            name = re.split(r"[<(]", event.key.replace("(anonymous namespace)", ""))[0]
            spent = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            times[name.split("::")[-1]][method] += spent / len(steps)
    rows = sorted(times.items(), key=lambda item: -item[1].total())
    figures = [[name, *(f"{by[m]:.0f}" for m in METHODS)] for name, by in rows if by.total()]
    print(table(["Microseconds in a step", *METHODS], figures))


def main() -> None:
    parts = {part.__name__: part for part in (exercise, training, kernels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--small", action="store_true", help="a quick rehearsal")
    parser.add_argument("part", choices=parts)
    parser.add_argument("input", nargs="*", type=Path, help="a capture to train on, or a scene")
    options = parser.parse_args()
    parts[options.part](backend.device_to_measure(options.device), options.small, *options.input)


if __name__ == "__main__":
    main()
