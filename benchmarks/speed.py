"""Times frames and whole training steps beside the peers, and writes the tables of the docs.

python benchmarks/speed.py PLAYBOT [--runs RUN...] [--peers FILE...] [--page docs/speed.md]
"""

from __future__ import annotations

import functools
import multiprocessing
import resource
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import tyro
import waits
from peers import Peer, Work
from timing import Stages, median_seconds, publish, table
from torch import Tensor

from aa_gaussians import Camera, Gaussians, Method, render
from aa_gaussians.check import psnr
from aa_gaussians.native import backend
from aa_gaussians.native.loss import photometric_loss
from aa_gaussians.native.rasterizer import FIELDS
from aa_gaussians.runs.checkpoint import load_run
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.recipe import Recipe

STAGES = ("project", "sort", "blend", "loss", "blend backward", "project backward")
METHODS = {
    **{name: Method(name) for name in ("mip", "classic", "analytic", "aaa")},
    "aaa, no culling": Method("aaa", culling=False),
    "aaa, no sort": Method("aaa", sort_per_pixel=False),
}


def playbot_view(width: int = 1280, height: int = 720, distance: float = 1.0) -> Camera:
    target = torch.tensor([0, -0.45, 0])
    eye = target.lerp(torch.tensor([1.3, -1, -1.3]), distance)
    return Camera.look_at(
        eye.tolist(), target.tolist(), (0, -1, 0), 1100 * width / 1280, width, height
    )


@dataclass(frozen=True)
class Timing:
    frame: float
    step: float
    megabytes: float = 0.0
    stages: dict[str, float] | None = None
    agreement: float | None = None


@dataclass(frozen=True)
class Case:
    scene: Path  # saved tensors
    camera: Camera
    method: Method = METHODS["mip"]
    copies: float = 1  # of each Gaussian, moved by its own size; under 1, a share of them
    peer: str | Path | None = None
    autograd: bool = False
    threads: int | None = None
    instructions: str | None = None

    def run(self) -> Timing:
        """In a process of its own, so that the peak memory is this case's."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["aa_gaussians.training.fitter"])
        with context.Pool(1) as pool:
            return pool.apply(self._measure)

    def _measure(self) -> Timing:
        torch.set_num_threads(self.threads or torch.get_num_threads())
        device = backend.default_device()
        baseline = _peak_megabytes(device)
        scene = self._gaussians().to(device)
        module = (
            backend.load(self.instructions) if self.instructions else backend.module_for(device)
        )
        with backend.using(module):
            # A target that differs wherever there is something to see.
            target = (render(scene, self.camera, "classic").rgb.clamp(0, 1) * 230).byte()
            peer = None if self.peer is None else Peer.load(self.peer)
            frame, step = (peer.prepare if peer else self._prepare)(scene, self.camera, target)
            agreement = peer and psnr(frame(), render(scene, self.camera, peer.method).rgb)
            seconds = median_seconds(frame), median_seconds(step)
            stages = Stages()
            if peer is None:
                with backend.observing(stages):
                    step()
        return Timing(*seconds, _peak_megabytes(device) - baseline, stages.seconds, agreement)

    def _gaussians(self) -> Gaussians:
        scene = Gaussians(**torch.load(self.scene))
        if self.copies == 1:
            return scene
        scene = scene[(torch.arange(round(len(scene) * self.copies)) / self.copies).long()]
        noise = torch.randn(scene.means.shape, generator=torch.Generator().manual_seed(0))
        scene.means += noise * scene.scales.mean(1, keepdim=True)
        return scene

    def _prepare(self, scene: Gaussians, camera: Camera, target: Tensor) -> Work:
        frame = functools.partial(render, scene, camera, self.method)
        if not self.autograd:
            # Rates too small to change the work from one step to the next.
            rates = {name: 1e-6 for name in vars(Recipe()) if name.endswith("_lr")}
            fitter = Fitter(
                scene, [camera], self.method, replace(Recipe.fine_tune(), **rates), 10**6
            )
            return lambda: frame().rgb, lambda: fitter.step(camera, target, (0, 0, 0))

        leaves = [getattr(scene, name).requires_grad_() for name in FIELDS]
        adam = torch.optim.Adam(leaves, lr=1e-9, fused=True)

        def step() -> None:
            rgb = frame().rgb
            gradient = torch.empty_like(rgb)
            photometric_loss(rgb, target, gradient=gradient)
            adam.zero_grad()
            rgb.backward(gradient)
            adam.step()

        return torch.no_grad()(lambda: frame().rgb), step


def _peak_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _times(timing: Timing, unit: Timing | None = None) -> list[str]:
    """Milliseconds for a frame and a step, each with its ratio to `unit`."""
    pairs = [(timing.frame, unit and unit.frame), (timing.step, unit and unit.step)]
    return [
        f"{1e3 * time:.1f}" + (f" ({time / base:.2f}x)" if base else "") for time, base in pairs
    ]


def beside_peers(scenes: dict[str, Case], peers: list[str | Path]) -> str:
    rows = []
    for name, case in scenes.items():
        ours = case.run()
        rows.append([name, "ours, mip", *_times(ours), f"{ours.megabytes:.0f}", ""])
        through_render = replace(case, autograd=True).run()
        label = "ours, `render` + torch's Adam"
        rows.append(
            ["", label, *_times(through_render, ours), f"{through_render.megabytes:.0f}", ""]
        )
        for peer in peers:
            theirs = replace(case, peer=peer).run()
            figures = [
                *_times(theirs, ours),
                f"{theirs.megabytes:.0f}",
                f"{theirs.agreement:.0f} dB",
            ]
            rows.append(["", Peer.load(peer).name, *figures])
    return table(["Scene", "Renderer", "Frame (ms)", "Step (ms)", "Peak MB", "Same image"], rows)


def by_method(scenes: dict[str, Case]) -> str:
    rows = []
    for name, case in scenes.items():
        timings = {label: replace(case, method=method).run() for label, method in METHODS.items()}
        for label, timing in timings.items():
            stages = timing.stages or {}
            parts = [f"{1e3 * stages[stage]:.1f}" if stage in stages else "" for stage in STAGES]
            rows.append([name * (label == "mip"), label, *_times(timing, timings["mip"]), *parts])
    return table(["Scene", "Method", "Frame (ms)", "Step (ms)", *STAGES], rows)


def variations(title: str, cases: dict[str, Case]) -> str:
    """Each case against the first."""
    timings = {name: case.run() for name, case in cases.items()}
    first = next(iter(timings.values()))
    rows = [[name, *_times(t, first), f"{t.megabytes:.0f}"] for name, t in timings.items()]
    return table([title, "Frame (ms)", "Step (ms)", "Peak MB"], rows)


def main(
    playbot: Path,
    /,
    runs: tuple[Path, ...] = (),
    peers: tuple[Path, ...] = (),
    page: Path | None = None,
) -> None:
    """Time the rasterizer and the training step.

    Args:
        playbot: The playbot splat, or any other that stands in the same place.
        runs: Trained runs, each timed from its first training camera.
        peers: Files that each wrap another renderer, as peers.py describes. A GPU adds gsplat.
        page: A Markdown page whose tables are replaced.
    """
    device = backend.default_device()
    on_gpu = device.type == "cuda"
    with tempfile.TemporaryDirectory() as folder:

        def case(name: str, scene: Gaussians, camera: Camera) -> Case:
            torch.save(scene.tensors(), Path(folder, name))
            return Case(Path(folder, name), camera)

        splat = Gaussians.load(playbot)
        base = case("playbot", splat, playbot_view())
        scenes = {"playbot": base}
        for index, (path, run) in enumerate((path, load_run(path)) for path in runs):
            camera, name = run.cameras[0], path.resolve().parents[1].name
            label = f"{name}, {len(run.scene) // 1000}k, {camera.width}x{camera.height}"
            scenes[label] = case(str(index), run.scene, camera)

        def report(name: str, text: str) -> None:
            publish(page, f"{device.type} {name}", text)

        all_peers: list[str | Path] = [*peers, *["gsplat"] * on_gpu]
        heading = f"{backend.describe(device)}, torch {torch.__version__}.\n\n"
        report("peers", heading + beside_peers(scenes, all_peers))
        report("methods", by_method(scenes))
        four_k = playbot_view(3840, 2160)
        sizes = {
            "500k, 1280x720": base,
            "50k": replace(base, copies=0.1),
            "5M": replace(base, copies=10),
            "200x200": replace(base, camera=playbot_view(200, 200)),
            "3840x2160": replace(base, camera=four_k),
            "5M, 3840x2160": replace(base, copies=10, camera=four_k),
            "near": replace(base, camera=playbot_view(distance=0.4)),
            "far": replace(base, camera=playbot_view(distance=8)),
            "inside": replace(base, camera=playbot_view(distance=0.02)),
        }
        report("sizes", variations("playbot, mip", sizes))
        if not on_gpu:
            cases = {
                backend.CPU_BACKENDS[n]: replace(base, instructions=n)
                for n in backend.cpu_backends()
            }
            report(
                "hardware",
                variations("playbot, mip", cases | {"one thread": replace(base, threads=1)}),
            )
        report("waits", waits.measure(splat, device))


if __name__ == "__main__":
    tyro.cli(main)
