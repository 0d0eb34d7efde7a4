"""What we are timed beside.

A peer has a NAME, the METHOD with which we draw the same image, and `prepare(scene, camera,
target)`, which returns two functions: one draws a frame on black, and one takes a training step.
`speed.py --peers FILE` loads more from files that define those three names.
"""

from __future__ import annotations

import functools
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aa_gaussians import Camera, Gaussians, Method

Work = tuple[Callable[[], Tensor], Callable[[], Any]]


@dataclass
class Peer:
    name: str
    method: Method
    prepare: Callable[[Gaussians, Camera, Tensor], Work]

    @staticmethod
    def load(source: str | Path) -> Peer:
        if source == "gsplat":
            return Peer("gsplat", Method("mip", filter_3d=False, filter_2d=0.3), _gsplat)
        names = runpy.run_path(str(source))
        return Peer(names["NAME"], names["METHOD"], names["prepare"])


@functools.cache
def _trainable(scene: Gaussians) -> tuple[list[Tensor], list[torch.optim.Adam]]:
    """One model for all the views of a scene, so that its memory is counted once."""
    raw = (scene.means, scene.quats, scene.scales.log(), scene.opacities.logit(1e-6))
    leaves = [t.clone().requires_grad_() for t in (*raw, scene.sh[:, :1], scene.sh[:, 1:])]
    return leaves, [torch.optim.Adam([leaf], lr=1e-6, eps=1e-15) for leaf in leaves]


def _gsplat(scene: Gaussians, camera: Camera, target: Tensor) -> Work:
    """gsplat's antialiased mode, called as splatfacto calls it, with its loss and optimizers."""
    from gsplat import rasterization
    from pytorch_msssim import SSIM

    (means, quats, scales, opacities, *sh), optimizers = _trainable(scene)
    viewmats, Ks = (matrix[None].to(means) for matrix in (camera.viewmat, camera.K))
    view = (viewmats, Ks, camera.width, camera.height)
    options = {"packed": False, "absgrad": True, "rasterize_mode": "antialiased"}
    similarity = SSIM(data_range=1.0, size_average=True, channel=3)

    def draw() -> Tensor:
        fields = (means, quats, scales.exp(), opacities.sigmoid(), torch.cat(sh, dim=1))
        images, _, _ = rasterization(*fields, *view, sh_degree=scene.sh_degree, **options)
        return images[0]

    def step() -> None:
        x, y = (image.permute(2, 0, 1)[None] for image in (draw().clamp(0, 1), target / 255))
        (0.8 * (x - y).abs().mean() + 0.2 * (1 - similarity(x, y))).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return torch.no_grad()(draw), step
