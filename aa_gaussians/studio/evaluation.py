"""Scores of a model on held-out views, level by level."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aa_gaussians.captures.pyramid import block_means, composite, downscale_mask
from aa_gaussians.captures.views import View
from aa_gaussians.evaluation.scores import Lpips, image_scores
from aa_gaussians.rendering.render import render
from aa_gaussians.studio.model import GaussianModel
from aa_gaussians.training.corrections.exposure import fit_colours


@dataclass
class Scored:
    level: int
    scores: dict[str, float]
    truth: Tensor
    image: Tensor
    mask: Tensor | None

    def side_by_side(self) -> Tensor:
        return torch.cat([self.truth, self.image], dim=1)


@torch.no_grad()
def score_view(
    model: GaussianModel,
    view: View,
    levels: Sequence[int],
    as_published: bool,
    lpips: Lpips | None,
) -> Iterator[Scored]:
    """One view at each level that leaves it a pixel."""
    scene, background = model.scene(), tuple(model.eval_background().tolist())
    photo, photo_mask = view.read()
    full = composite(photo, background)
    for level in sorted(set(levels)):
        if level > min(photo.shape[:2]):
            continue
        if as_published:
            pixels = composite(view.photo.downscale(photo, level), background)
        else:
            pixels = block_means(full, level)
        truth = torch.from_numpy(pixels).to(model.device).clamp(0, 1)
        kept = downscale_mask(photo_mask, level)
        mask = None if kept is None else torch.from_numpy(kept).to(model.device)

        start = time.perf_counter()
        camera = view.camera.scaled(1 / level)
        image = render(scene, camera, None, background, model.eval_subpixels()).rgb.clamp(0, 1)
        if image.is_cuda:
            torch.cuda.synchronize(image.device)
        fps = 1 / (time.perf_counter() - start)

        scores = image_scores(image, truth, mask, lpips)
        if scores and model.config.color_corrected_metrics:
            fitted = fit_colours(image, truth, mask)
            scores |= {f"cc_{k}": v for k, v in image_scores(fitted, truth, mask, lpips).items()}
        yield Scored(level, scores | {"fps": fps}, truth, image, mask)


def summarise(views: Sequence[dict[int, dict[str, float]]], with_std: bool) -> dict[str, float]:
    """From each view's scores by level: `psnr_d2` is a mean over views, `psnr` over the levels."""
    by_name: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for view in views:
        for level, scores in view.items():
            for name, value in scores.items():
                by_name[name][level].append(value)
    summary = {}
    for name, levels in by_name.items():
        summary[name] = statistics.fmean(map(statistics.fmean, levels.values()))
        per_view = [[scores[name] for scores in v.values() if name in scores] for v in views]
        if with_std:
            summary[f"{name}_std"] = _std([statistics.fmean(each) for each in per_view if each])
        for level, values in sorted(levels.items()):
            summary[f"{name}_d{level}"] = statistics.fmean(values)
            if with_std:
                summary[f"{name}_d{level}_std"] = _std(values)
    return summary


def _std(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0
