"""`render`: Gaussians and a camera to a differentiable image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import avg_pool2d, max_pool2d

from aa_gaussians.camera import MAX_PIXELS, MAX_SIDE, Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method, MethodName
from aa_gaussians.native.backend import share
from aa_gaussians.native.rasterizer import FIELDS, VIEW_GRADIENTS, Rasterizer, viewmat_gradient
from aa_gaussians.rendering.subpixels import plan

_TILE = 16
_TINY = 1e-12


@dataclass(frozen=True, eq=False)
class Image:
    rgb: Tensor  # [H, W, 3], not clamped
    alpha: Tensor  # [H, W]
    depth: Tensor  # [H, W], the mean over the blend weights; 0 where alpha is 0


def render(
    scene: Gaussians,
    camera: Camera,
    method: MethodName | Method | None = None,
    background: Sequence[float] | Tensor = (0.0, 0.0, 0.0),
    subpixels: int | Literal["auto"] = 1,
) -> Image:
    """Draw `scene` on its own device. Gradients reach its parameters and `camera.viewmat`.

    `method` defaults to the one that the scene was trained with, or else to "mip". `subpixels`
    blends k x k samples in each pixel; "auto" picks k for each part of the image from the
    scene's sampling rates. A Gaussian with a non-finite value is left out.
    """
    if not isinstance(scene, Gaussians):
        raise TypeError(f"scene must be Gaussians, not {type(scene).__name__}")
    if not isinstance(camera, Camera):
        raise TypeError(f"camera must be a Camera, not {type(camera).__name__}")
    scene.validate()
    camera.validate()
    chosen = Method.of(scene.method or "mip" if method is None else method)
    colour = _colour(background)
    layers = plan(scene, camera) if subpixels == "auto" else [(_side(subpixels, camera), None)]

    images = [_draw(scene, camera, chosen, colour, side, part) for side, part in layers]
    image = images[0] if len(images) == 1 else _mix(images, [part for _, part in layers])
    if isinstance(background, Tensor) and background.requires_grad:
        change = (background - background.detach()).to(image.rgb)
        return Image(image.rgb + (1 - image.alpha)[..., None] * change, image.alpha, image.depth)
    return image


def _colour(background: Sequence[float] | Tensor) -> list[float]:
    try:
        values = background.tolist() if isinstance(background, Tensor) else background
        colour = [float(value) for value in values]
    except (TypeError, ValueError):
        colour = []
    if len(colour) != 3 or not all(map(math.isfinite, colour)):
        raise ValueError(f"background must be three finite numbers, not {background!r}")
    return colour


def _side(subpixels: Any, camera: Camera) -> int:
    if not isinstance(subpixels, Integral) or int(subpixels) < 1:
        raise ValueError(f'subpixels must be a positive integer or "auto", not {subpixels!r}')
    width, height = (int(side) * int(subpixels) for side in (camera.width, camera.height))
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise ValueError(
            f"subpixels={subpixels} makes {width} x {height} samples, over the limit of "
            f"{MAX_SIDE} a side and {MAX_PIXELS} in all"
        )
    return int(subpixels)


def _draw(
    scene: Gaussians,
    camera: Camera,
    method: Method,
    background: list[float],
    side: int,
    part: Tensor | None,
) -> Image:
    """The image at side x side samples a pixel. It is only valid where `part` is positive."""
    fields = [getattr(scene, name).contiguous() for name in FIELDS]
    rates = None if scene.sampling_rates is None else scene.sampling_rates.contiguous()
    rasterizer = Rasterizer(scene.means.device)
    fine = camera if side == 1 else camera.scaled(side)
    view = rasterizer.view(fine, method, background)
    wanted = None
    if part is not None and part.numel() > 1:
        wanted = (max_pool2d(part[None], _TILE // side, ceil_mode=True) > 0).to(torch.uint8)

    if torch.is_grad_enabled() and any(t.requires_grad for t in (camera.viewmat, *fields)):
        parts = _Rasterize.apply(rasterizer, view, fine, wanted, rates, camera.viewmat, *fields)
        return _shrink(Image(*parts), side)
    # The kernels average any side that divides a tile, and the fine image never exists.
    shrink = math.gcd(side, _TILE)
    bound = rasterizer.scene(fields, rates)
    parts = _forward(rasterizer, bound, view, fine, wanted, shrink, keep=False)
    return _shrink(Image(*parts), side // shrink)


def _forward(
    rasterizer: Rasterizer,
    scene: Any,
    view: Any,
    camera: Camera,
    wanted: Tensor | None,
    shrink: int,
    keep: bool,
) -> tuple[Tensor, ...]:
    size = (camera.height // shrink, camera.width // shrink)
    parts = tuple(
        torch.empty(shape, dtype=torch.float32, device=rasterizer.device)
        for shape in ((*size, 3), size, size)
    )
    image = rasterizer.image(*parts)
    while True:
        context = rasterizer.context()
        rasterizer.native.forward(context, scene, view, image, keep, shrink, share(wanted))
        if rasterizer.native.fitted():
            return parts


class _Rasterize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rasterizer: Rasterizer,
        view: Any,
        camera: Camera,
        wanted: Tensor | None,
        rates: Tensor | None,
        viewmat: Tensor,
        *fields: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.rasterizer, ctx.scene = rasterizer, rasterizer.scene(fields, rates)
        parts = _forward(rasterizer, ctx.scene, view, camera, wanted, shrink=1, keep=True)
        # Saving lets autograd notice if any of them changes before the backward pass.
        ctx.save_for_backward(*parts, viewmat, rates, *fields)
        return parts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor | None, ...]:
        rgb, alpha, depth, viewmat, _, *fields = ctx.saved_tensors
        rasterizer: Rasterizer = ctx.rasterizer
        d_fields = [torch.empty_like(field) for field in fields]
        d_view = rgb.new_empty(VIEW_GRADIENTS) if ctx.needs_input_grad[5] else None
        rasterizer.native.backward(
            rasterizer.context(),
            ctx.scene,
            rasterizer.image(rgb, alpha, depth),
            rasterizer.image(*(part.contiguous() for part in d_parts)),
            into=rasterizer.gradients(d_fields),
            statistics=None,
            view_gradients=share(d_view),
        )
        d_viewmat = None if d_view is None else viewmat_gradient(viewmat, d_view)
        return (None, None, None, None, None, d_viewmat, *d_fields)


def average_down(pixels: Tensor, side: int) -> Tensor:
    """The mean of each whole side x side block of [H, W] or [H, W, C]."""
    means = avg_pool2d(torch.atleast_3d(pixels).permute(2, 0, 1)[None], side)[0].permute(1, 2, 0)
    return means if pixels.ndim == 3 else means[..., 0]


def _from_means(rgb: Tensor, alpha: Tensor, weighted_depth: Tensor) -> Image:
    return Image(rgb.contiguous(), alpha, weighted_depth / alpha.clamp_min(_TINY))


def _shrink(image: Image, side: int) -> Image:
    if side == 1:
        return image
    parts = (image.rgb, image.alpha, image.alpha * image.depth)
    return _from_means(*(average_down(part, side) for part in parts))


def _mix(images: list[Image], shares: list[Any]) -> Image:
    rgb = alpha = weighted_depth = images[0].alpha.new_zeros(())
    for image, share_of_pixel in zip(images, shares, strict=True):
        rgb = rgb.addcmul(image.rgb, share_of_pixel[..., None])
        cover = image.alpha * share_of_pixel
        alpha, weighted_depth = alpha + cover, weighted_depth.addcmul(cover, image.depth)
    return _from_means(rgb, alpha, weighted_depth)
