"""Fitting a scene to a viewer that draws Gaussians differently from how they were trained."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from rich.progress import track
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.export.portable import needs_rates, portable
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import ADAPTIVE_VARIANCE, Method
from aa_gaussians.rendering.render import render
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.recipe import Recipe

VIEWERS = {
    "0.1": Method("mip", filter_3d=False),
    "0.3": Method("mip", filter_3d=False, filter_2d=0.3),
    "none": Method("classic"),
}
"""How each kind of viewer draws, by its 2D filter. Those with none dilate as 3DGS does."""

_NUDGE = 0.04
"""Views are moved off the training poses by about this fraction of their distance to the scene."""
_SCORED_VIEWS = 8


def draws_alike(first: Method, second: Method) -> bool:
    """Whether two methods give the same image of a scene whose 3D filter is baked in."""
    return (first.name, first.screen_variance) == (second.name, second.screen_variance)


class Likeness:
    """Compares scenes with a model's own images, from views near its training cameras."""

    def __init__(
        self, model: Gaussians, cameras: Sequence[Camera], background: Sequence[float]
    ) -> None:
        self.model, self.cameras, self._background = model, cameras, background
        self._sample = model.means[:: max(1, len(model) // 2000)].cpu()
        generator = torch.Generator().manual_seed(1)
        spread = [cameras[i * len(cameras) // _SCORED_VIEWS] for i in range(_SCORED_VIEWS)]
        self._views = [self.nudged(camera, generator) for camera in spread]
        self._images = [self._image(model, view) for view in self._views]

    def nudged(self, camera: Camera, generator: torch.Generator) -> Camera:
        """The camera moved a little at random, so that a fit cannot learn one grid of pixels."""
        distance = (self._sample - camera.position).norm(dim=1).nanmedian()
        viewmat = camera.viewmat.clone()
        viewmat[:3, 3] += _NUDGE * distance * torch.randn(3, generator=generator)
        return replace(camera, viewmat=viewmat)

    def psnr(self, scene: Gaussians) -> float:
        """The mean PSNR of the scene, drawn with its own method, against the model."""
        scene = scene.to(self.model.means.device)
        errors = [
            float((self._image(scene, view) - image).square().mean())
            for view, image in zip(self._views, self._images, strict=True)
        ]
        return sum(-10 * math.log10(max(error, 1e-10)) for error in errors) / len(errors)

    def _image(self, scene: Gaussians, view: Camera) -> Tensor:
        return render(scene, view, background=self._background).rgb.clamp(0, 1)


def unadapted(model: Gaussians, viewer: Method) -> Gaussians:
    """What the viewer shows of the model's ordinary export, whose sampling rates it ignores."""
    return replace(portable(model), sampling_rates=None, lowest_rates=None, method=viewer)


def adapt(likeness: Likeness, viewer: Method, steps: int) -> Gaussians:
    """The Gaussians that look most like the model when `viewer` draws them."""
    model, cameras = likeness.model, likeness.cameras
    plain = unadapted(model, viewer)
    start = max(plain, replace(_other_start(model), method=viewer), key=likeness.psnr)
    fitter = Fitter(start.map(torch.clone), cameras, viewer, Recipe.fine_tune(), steps)
    generator = torch.Generator().manual_seed(0)
    for _ in track(range(steps), "Adapting", transient=True):
        camera = cameras[int(torch.randint(len(cameras), (), generator=generator))]
        camera = likeness.nudged(camera, generator)
        background = torch.rand(3, generator=generator).tolist()  # a viewer's may be any colour
        fitter.step(camera, render(model, camera, background=background).rgb, background)
    return max(start, portable(fitter.scene()), key=likeness.psnr)


def _other_start(model: Gaussians) -> Gaussians:
    """A second guess: the 3D filter left to a wide 2D one, or AAA's baked as seen face on."""
    model = portable(model, lossless=True)
    if needs_rates(model.method) and model.sampling_rates is not None:
        scales = (
            model.scales.square() + ADAPTIVE_VARIANCE / model.sampling_rates[:, None] ** 2
        ).sqrt()
        face = (model.scales / scales).topk(2, dim=1).values.prod(dim=1)
        model = replace(model, scales=scales, opacities=model.opacities * face)
    return replace(model, sampling_rates=None, lowest_rates=None)
