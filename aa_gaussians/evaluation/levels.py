"""Scores of a scene on held-out views, level by level."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from aa_gaussians.captures.pyramid import block_means, composite, downscale_mask
from aa_gaussians.captures.views import View
from aa_gaussians.evaluation.colours import fit_colours
from aa_gaussians.evaluation.lpips import Lpips
from aa_gaussians.evaluation.scores import image_scores
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.protocol import OURS, Protocol
from aa_gaussians.rendering.render import render


@dataclass
class Scored:
    level: int
    scores: dict[str, float]
    truth: Tensor
    image: Tensor
    mask: Tensor | None

    def side_by_side(self) -> Tensor:
        return torch.cat([self.truth, self.image], dim=1)


@dataclass(frozen=True)
class Scorer:
    """Compares a scene with photos. `protocol` is in the scene's units: see `Protocol.scaled`."""

    scene: Gaussians
    background: tuple[float, float, float]
    levels: Sequence[int] = (1,)
    protocol: Protocol = OURS
    subpixels: int | Literal["auto"] | None = None
    lpips: Lpips | None = None
    colour_fit: bool = False
    """Also give each score after a colour fit, as `cc_psnr` and so on."""
    expose: Callable[[View, Tensor], Tensor] | None = None
    """Maps a rendered image to what that view's camera would record. It never sees the photo."""

    def summary(self, views: Sequence[View]) -> dict[str, float]:
        scored = [{each.level: each.scores for each in self.score(view)} for view in views]
        return summarise(scored, with_std=False)

    def as_recorded(self, view: View, image: Tensor) -> Tensor:
        return (self.expose(view, image) if self.expose else image).clamp(0, 1)

    @torch.no_grad()
    def score(self, view: View) -> Iterator[Scored]:
        """One view at each level that leaves it a pixel."""
        scene, protocol, device = self.scene, self.protocol, self.scene.means.device
        photo, photo_mask = view.read()
        full = composite(photo, self.background)
        for level in sorted(set(self.levels)):
            if level > min(photo.shape[:2]):
                continue
            if protocol.levels == "papers":
                pixels = composite(view.photo.downscale(photo, level), self.background)
            else:
                pixels = block_means(full, level)
            truth = torch.from_numpy(pixels).to(device).clamp(0, 1)
            kept = downscale_mask(photo_mask, level)
            mask = None if kept is None else torch.from_numpy(kept).to(device)

            start = time.perf_counter()
            camera = protocol.camera_for(scene.method or Method(), view.camera.scaled(1 / level))
            subpixels = self.subpixels or protocol.subpixels
            image = render(scene, camera, None, self.background, subpixels).rgb
            if image.is_cuda:
                torch.cuda.synchronize(device)
            fps = 1 / (time.perf_counter() - start)
            image = self.as_recorded(view, image)

            scores = image_scores(image, truth, mask, self.lpips, protocol.ssim_border)
            if scores and self.colour_fit:
                fitted = fit_colours(image, truth, mask)
                after = image_scores(fitted, truth, mask, self.lpips, protocol.ssim_border)
                scores |= {f"cc_{name}": value for name, value in after.items()}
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
