"""One pass of the native rasterizer as a differentiable function. Nothing here checks its input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.native.backend import share
from aa_gaussians.native.rasterizer import (
    FIELDS,
    SCREEN_GRADIENTS,
    VIEW_GRADIENTS,
    Rasterizer,
    viewmat_gradient,
)

BLACK = (0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Image:
    rgb: Tensor  # [H, W, 3], not clamped
    alpha: Tensor  # [H, W]
    depth: Tensor  # [H, W], the mean over the blend weights; 0 where alpha is 0


def needs_gradients(scene: Gaussians, camera: Camera, *others: Tensor | None) -> bool:
    tensors = (*(getattr(scene, name) for name in FIELDS), camera.viewmat, camera.K, *others)
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def rasterize(
    scene: Gaussians,
    camera: Camera,
    method: Method,
    background: Sequence[float] = BLACK,
    *,
    features: Tensor | None = None,
    screen: Tensor | None = None,
    shrink: int = 1,
) -> tuple[Image, Tensor | None]:
    """The image, and `features` [N, C] blended with the same weights into [H, W, C].

    `screen` [N, SCREEN_GRADIENTS] is never read. It is there to be given a gradient: that of each
    Gaussian's place in pixels, x and y, then the sums of each pixel's absolute share in those.
    `shrink` averages squares of pixels as they are made, and has neither gradients nor features.
    """
    fields = [getattr(scene, name).contiguous() for name in FIELDS]
    rates = None if scene.sampling_rates is None else scene.sampling_rates.contiguous()
    features = None if features is None else features.contiguous()
    one = _Pass(camera, method, background, fields, rates, shrink)
    if needs_gradients(scene, camera, features, screen):
        if camera.K.requires_grad and camera.projection != "pinhole":
            raise ValueError(
                f"camera.K has a gradient only for a pinhole, not for a {camera.projection} "
                "camera; detach it"
            )
        inputs = (camera.viewmat, camera.K, screen, features, rates, *fields)
        rgb, alpha, depth, blended = _Differentiable.apply(one, *inputs)
    else:
        rgb, alpha, depth, blended = one.forward(features, keep=False)
    return Image(rgb, alpha, depth), blended


class _Pass:
    """A borrowed rasterizer with its view and scene, which the backward pass needs again."""

    def __init__(
        self,
        camera: Camera,
        method: Method,
        background: Sequence[float],
        fields: list[Tensor],
        rates: Tensor | None,
        shrink: int,
    ) -> None:
        self.rasterizer = Rasterizer(fields[0].device)
        self.view = self.rasterizer.view(camera, method, background)
        self.scene = self.rasterizer.scene(fields, rates)
        self.shrink = shrink
        self.size = (camera.height // shrink, camera.width // shrink)

    def _empty(self, *channels: int) -> Tensor:
        shape = (*self.size, *channels)
        return torch.empty(shape, dtype=torch.float32, device=self.rasterizer.device)

    def forward(
        self, features: Tensor | None, keep: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        rasterizer, parts = self.rasterizer, (self._empty(3), self._empty(), self._empty())
        image, blended, bound = rasterizer.image(*parts), None, None
        if features is not None:
            blended = self._empty(features.shape[1])
            bound = rasterizer.features(features, blended)
        inputs = (self.scene, self.view, image, keep, self.shrink)
        while True:
            rasterizer.native.forward(rasterizer.context(), *inputs, features=bound)
            if rasterizer.native.fitted():
                return *parts, blended


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        one: _Pass,
        viewmat: Tensor,
        K: Tensor,
        screen: Tensor | None,
        features: Tensor | None,
        rates: Tensor | None,
        *fields: Tensor,
    ) -> tuple[Tensor | None, ...]:
        ctx.one = one
        ctx.set_materialize_grads(False)
        outputs = one.forward(features, keep=True)
        # Saving lets autograd notice if any of them changes before the backward pass.
        ctx.save_for_backward(*outputs, viewmat, K, features, rates, *fields)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        rgb, alpha, depth, blended, viewmat, K, features, _, *fields = ctx.saved_tensors
        rasterizer: Rasterizer = ctx.one.rasterizer
        _, wants_viewmat, wants_K, wants_screen, *_ = ctx.needs_input_grad
        # The kernels have a quicker way for a loss on colour alone.
        parts = [rgb] if all(d is None for d in d_outputs[1:]) else [rgb, alpha, depth]
        d_parts = [
            torch.zeros_like(part) if d is None else d.contiguous()
            for part, d in zip(parts, d_outputs, strict=False)
        ]
        d_fields = [torch.empty_like(field) for field in fields]
        d_view = rgb.new_empty(VIEW_GRADIENTS) if wants_viewmat or wants_K else None
        d_screen = rgb.new_empty(len(fields[0]), SCREEN_GRADIENTS) if wants_screen else None
        d_features, bound = None, {}
        if (d_blended := d_outputs[3]) is not None:
            d_features = torch.empty_like(features)
            bound["features"] = rasterizer.features(features, blended)
            bound["d_features"] = rasterizer.features(d_features, d_blended.contiguous())
        rasterizer.native.backward(
            rasterizer.context(),
            ctx.one.scene,
            rasterizer.image(*parts),
            rasterizer.image(*d_parts),
            into=rasterizer.gradients(d_fields),
            statistics=None,
            view_gradients=share(d_view),
            screen=share(d_screen),
            **bound,
        )
        d_viewmat = d_K = None
        if d_view is not None:
            d_viewmat = viewmat_gradient(viewmat, d_view)
            d_K = _intrinsics_gradient(K, viewmat, d_viewmat) if wants_K else None
        return (None, d_viewmat, d_K, d_screen, d_features, None, *d_fields)


def _intrinsics_gradient(K: Tensor, viewmat: Tensor, d_viewmat: Tensor) -> Tensor:
    """A pinhole's image depends on K only through K @ viewmat[:3], so one gradient gives both."""
    d_stretch = d_viewmat[:3].double() @ viewmat[:3].double().T
    d_K = torch.zeros_like(K)
    d_K[:2] = d_stretch[:2].to(K) / K.diagonal()[:2, None]
    d_K[0, 1] = d_K[1, 0] = 0  # there is no skew
    return d_K
