"""One case of speed.py, in a process of its own, so that its build and its peak memory are its own.

It reads the case from the file named, and then times one round for each line of its input. It also
runs on the 0.1.0 release, so it uses only names that both have.
"""

from __future__ import annotations

import functools
import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aa_gaussians import Camera, Gaussians, Method, render
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.recipe import Recipe

Work = tuple[Callable[[], Tensor], Callable[[], Any]]


def crowded(scene: Gaussians, copies: float) -> Gaussians:
    """That many of each Gaussian, each moved by its own size. Under 1, a share of them."""
    if copies == 1:
        return scene
    scene = scene[(torch.arange(round(len(scene) * copies)) / copies).long()]
    noise = torch.randn(scene.means.shape, generator=torch.Generator().manual_seed(0))
    return replace(scene, means=scene.means + noise * scene.scales.mean(1, keepdim=True))


def side_by_side(scene: Gaussians, cameras: list[Camera], copies: int) -> Gaussians:
    """Copies in a row that passes under the cameras, so that they see only the first."""
    if copies == 1:
        return scene
    down = sum(camera.viewmat[1, :3] for camera in cameras)
    pitch = 4 * (scene.means - scene.means.median(0).values).norm(dim=1).quantile(0.99)
    rows = torch.arange(len(scene) * copies)
    shifts = (rows // len(scene))[:, None] * (-pitch * down / down.norm())
    scene = scene[rows % len(scene)]
    return replace(scene, means=scene.means + shifts)


def ours(case: dict[str, Any], scene: Gaussians, cameras: list[Camera]) -> Callable[..., Work]:
    method = Method(**case["method"])
    # Rates too small to change the work from one step to the next.
    rates = {each.name: 1e-6 for each in fields(Recipe) if each.name.endswith("_lr")}
    fitter = Fitter(scene, cameras, method, replace(Recipe.fine_tune(), **rates), 10**6)
    draw = functools.partial(render, method=method)
    if case["channels"]:
        from aa_gaussians import render_features

        features = torch.randn(len(scene), case["channels"], device=scene.means.device)
        return lambda _, camera, __: (lambda: render_features(scene, camera, features, method), int)
    return lambda _, camera, target: (
        lambda: draw(scene, camera).rgb,
        lambda: fitter.step(camera, target, (0, 0, 0)),
    )


def clock(device: torch.device) -> float:
    """One thread is timed by the processor time that it gets, which other programs do not take."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def peak_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    # getrusage's peak would start from the parent's.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def serve(case: dict[str, Any]) -> None:
    torch.set_num_threads(case["threads"])
    device = torch.device(case["device"])
    before = peak_megabytes(device)
    saved = torch.load(case["scene"], mmap=True)
    cameras = [Camera(**each).scaled(case["zoom"]) for each in saved["cameras"]]
    scene = crowded(Gaussians(**saved["gaussians"]), case["crowd"])
    scene = side_by_side(scene, cameras, case["copies"]).to(device)
    if case["peer"]:
        from peers import Peer

        peer = Peer.load(case["peer"])
        prepare, drawn_as = peer.prepare, peer.method
    else:
        prepare, drawn_as = ours(case, scene, cameras), None
    # Targets that differ wherever there is something to see.
    targets = [(render(scene, each, "classic").rgb.clamp(0, 1) * 230).byte() for each in cameras]
    views = [prepare(scene, *each) for each in zip(cameras, targets, strict=True)]
    torch.save(views[0][0]().cpu(), case["image"])
    if drawn_as:
        torch.save(render(scene, cameras[0], drawn_as).rgb.cpu(), case["image"] + ".expected")

    repeats = 10 if device.type == "cuda" else 1  # a GPU's work is queued
    for _ in sys.stdin:
        seconds: Counter[str] = Counter()
        for place, name in enumerate(("frame", "step")):
            start = clock(device)
            for work in views * repeats:
                work[place]()
            seconds[name] = (clock(device) - start) / (repeats * len(views))
        print(json.dumps({**seconds, "megabytes": peak_megabytes(device) - before}), flush=True)


if __name__ == "__main__":
    serve(json.loads(Path(sys.argv[1]).read_text()))
