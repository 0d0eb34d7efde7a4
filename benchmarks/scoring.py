"""What is measured of a finished run: scores, frame times, and pictures of its first test view."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import interleaved_seconds
from torchvision.utils import save_image

from aa_gaussians import Camera, render
from aa_gaussians.captures.views import View
from aa_gaussians.evaluation.levels import summarise
from aa_gaussians.evaluation.scores import image_scores
from aa_gaussians.rendering.render import average_down

_TIMED_VIEWS = 5


def three_times_as_wide(camera: Camera) -> Camera:
    K = camera.K.clone()
    K[:2, 2] += torch.tensor([camera.width, camera.height])
    return replace(camera, K=K, width=3 * camera.width, height=3 * camera.height)


def spread(views: Sequence[View], count: int) -> set[View]:
    """That many of the views, evenly spaced."""
    return {views[index * len(views) // count] for index in range(count)}


def score(folder: Path, lpips_views: int | None = None) -> dict[str, float]:
    """ns-eval's scores, and these means over the test views, each with a suffix such as _d2:

    plain, limit: PSNR with one sample a pixel, and of the full-size image averaged down.
    wide: PSNR of the middle of a frame three times as wide and high, at the training level only.
    ms: a frame as the model draws it, on five of the views.
    """
    from nerfstudio.utils.eval_utils import eval_setup

    config, pipeline, _, _ = eval_setup(next(folder.glob("run/*/0/config.yml")))
    model, data = pipeline.model, config.pipeline.datamanager
    views, levels = pipeline.datamanager.eval_views, data.eval_downscales
    wide_level = min(levels, key=lambda level: abs(level - min(data.train_downscales)))
    scorer, scene = pipeline.scorer(), model.scene()
    with_lpips, timed = spread(views, lpips_views or len(views)), spread(views, _TIMED_VIEWS)
    results, extras = [], defaultdict(list)

    def draw(camera: Camera, **options: Any) -> torch.Tensor:
        camera = scorer.protocol.camera_for(scene.method, camera)
        return render(scene, camera, None, scorer.background, **options).rgb

    for view in views:
        scored = list((scorer if view in with_lpips else replace(scorer, lpips=None)).score(view))
        results.append({each.level: each.scores for each in scored})
        full = draw(view.camera)
        frames: dict[str, Callable[[], object]] = {}
        for each in scored:
            camera, suffix = view.camera.scaled(1 / each.level), f"_d{each.level}"
            frames["ms" + suffix] = partial(draw, camera, subpixels=model.eval_subpixels())
            images = {"plain": draw(camera), "limit": average_down(full, each.level)}
            if each.level == wide_level:
                wide = draw(three_times_as_wide(camera))
                images["wide"] = wide[camera.height : -camera.height, camera.width : -camera.width]
            images = {name: scorer.as_recorded(view, image) for name, image in images.items()}
            for name, image in images.items():
                psnr = image_scores(image, each.truth, each.mask, None).get("psnr")
                extras[name + suffix] += [] if psnr is None else [psnr]
            if view is views[0]:
                pictures = {"truth": each.truth, "image": each.image, "plain": images["plain"]}
                for name, image in pictures.items():
                    save_image(image.permute(2, 0, 1), folder / f"{name}{suffix}.png")
        if view in timed:
            for name, seconds in interleaved_seconds(frames).items():
                extras[name].append(1e3 * seconds)

    means = {name: statistics.fmean(values) for name, values in extras.items() if values}
    facts = {"gaussians": len(scene), "views": len(views), "on_gpu": scene.means.is_cuda}
    return summarise(results, with_std=False) | means | facts
