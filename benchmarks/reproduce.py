"""Runs or resumes experiments on any capture, and writes their table and figures.

python benchmarks/reproduce.py lego mic --only 'st/mip*' 'mt/*-paper' --out results
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import torch
import tyro
from experiments import ALL, Experiment
from results_page import write_results
from torch import Tensor
from torch.nn.functional import avg_pool2d
from torchvision.utils import save_image

from aa_gaussians import Camera, render
from aa_gaussians.formats.files import replacing
from aa_gaussians.training.recipe import FULL_RUN


def clocks() -> dict[str, float]:
    times = os.times()
    return {"seconds": times.elapsed, "cpu_seconds": times.children_user + times.children_system}


def train(experiment: Experiment, data: Path, folder: Path, steps: int) -> dict[str, float]:
    """Trains into `folder`, or goes on from its checkpoint. Returns the time of all attempts."""
    record = folder / "time.json"
    spent = json.loads(record.read_text()) if record.exists() else {}
    if not any(folder.glob("run/*/0/scores.json")):
        flags = ["--data", data, "--output-dir", folder, "--max-num-iterations", str(steps)]
        flags += ["--experiment-name", "run", "--timestamp", "0", "--vis", "tensorboard"]
        flags += ["--steps-per-eval-image", "0", "--steps-per-eval-all-images", "0"]
        folder.mkdir(parents=True, exist_ok=True)
        start = clocks()
        try:
            ns_train = Path(sys.executable).with_name("ns-train")
            subprocess.run([ns_train, *experiment.arguments(), *flags], check=True)
        finally:
            spent = {name: spent.get(name, 0) + now - start[name] for name, now in clocks().items()}
            write_json(record, spent)
    return spent


def write_json(path: Path, content: dict) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode())


def three_times_as_wide(camera: Camera) -> Camera:
    K = camera.K.clone()
    K[:2, 2] += torch.tensor([camera.width, camera.height])
    return replace(camera, K=K, width=3 * camera.width, height=3 * camera.height)


def score(folder: Path) -> dict[str, float]:
    """ns-eval's scores, and PSNR with one sample a pixel, at the limit, and at the wide angle."""
    from nerfstudio.utils.eval_utils import eval_setup

    from aa_gaussians.studio.evaluation import score_view, summarise
    from aa_gaussians.training.scores import image_scores

    config, pipeline, _, _ = eval_setup(next(folder.glob("run/*/0/config.yml")))
    model, views = pipeline.model, pipeline.datamanager.eval_views
    levels = config.pipeline.datamanager.eval_downscales
    scene, background = model.scene(), model.eval_background()
    results, extras = [], defaultdict(list)

    def draw(camera: Camera) -> Tensor:
        return render(scene, camera, background=background).rgb.clamp(0, 1)

    for view in views:
        scored = list(score_view(model, view, levels, config.pipeline.as_published, pipeline.lpips))
        results.append({each.level: each.scores for each in scored})
        camera = view.camera
        full, wide = draw(camera), draw(three_times_as_wide(camera))
        for each in scored:
            images = {
                "plain": draw(camera.scaled(1 / each.level)),
                "limit": avg_pool2d(full.permute(2, 0, 1), each.level).permute(1, 2, 0),
            }
            if each.level == 1:
                images["wide"] = wide[camera.height : -camera.height, camera.width : -camera.width]
            for name, image in images.items():
                psnr = image_scores(image, each.truth, each.mask, None).get("psnr")
                extras[f"{name}_d{each.level}"] += [] if psnr is None else [psnr]
            if view is views[0]:
                for name, image in (("truth", each.truth), ("image", each.image)):
                    save_image(image.permute(2, 0, 1), folder / f"{name}_d{each.level}.png")
    means = {name: statistics.fmean(values) for name, values in extras.items()}
    return (
        summarise(results, with_std=False) | means | {"gaussians": len(scene), "views": len(views)}
    )


def main(
    captures: tuple[Path, ...],
    /,
    only: tuple[str, ...] = ("*",),
    out: Path = Path("outputs/results"),
    steps: int = FULL_RUN,
) -> None:
    """Train and score each experiment that is not finished, then write OUT/results.md.

    Args:
        captures: Blender, COLMAP or nerfstudio folders.
        only: Patterns for PROTOCOL/VARIANT, as experiments.py lists them.
        out: Where runs, the table and the figures go.
        steps: The length of each run.
    """
    for pattern in only:
        if not any(fnmatch(str(each), pattern) for each in ALL):
            sys.exit(f"No experiment matches {pattern!r}. They are: {' '.join(map(str, ALL))}")
    names = [capture.resolve().name for capture in captures]
    if len(set(names)) < len(names):
        sys.exit("Results are filed under each capture's folder name, and two of these share one.")
    chosen = [each for each in ALL if any(fnmatch(str(each), pattern) for pattern in only)]
    for name, capture in zip(names, captures, strict=True):
        for experiment in chosen:
            folder = out / f"{name}-{steps}" / str(experiment)
            if not (folder / "result.json").exists():
                spent = train(experiment, capture, folder, steps)
                result = score(folder) | spent | {"steps": steps, "scene": name}
                write_json(folder / "result.json", result)
    write_results(out)


if __name__ == "__main__":
    tyro.cli(main)
