"""`render` and `render_features`: Gaussians and a camera to a differentiable image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from aa_gaussians.camera import MAX_PIXELS, MAX_SIDE, Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method, MethodName
from aa_gaussians.native.rasterizer import TILE
from aa_gaussians.rendering.checks import refusing_negative, validate, validate_features
from aa_gaussians.rendering.passes import BLACK, needs_gradients, rasterize
from aa_gaussians.rendering.passes import Image as Image
from aa_gaussians.rendering.subpixels import plan

_TINY = 1e-12


def render(
    scene: Gaussians,
    camera: Camera,
    method: MethodName | Method | None = None,
    background: Sequence[float] | Tensor = BLACK,
    subpixels: int | Literal["auto"] = 1,
) -> Image:
    """Draw `scene` on its own device. Gradients reach its parameters and the camera's matrices.

    `method` defaults to the one that the scene was trained with, or else to "mip". `subpixels`
    blends k x k samples in each pixel; "auto" picks k for each part of the image from the
    scene's sampling rates. A Gaussian with a non-finite value is left out.
    """
    validate(scene, camera)
    scene, chosen = _with_method(scene, method)
    colour = _colour(background)
    layers = plan(scene, camera) if subpixels == "auto" else [(_side(subpixels, camera), None)]
    with refusing_negative(scene.scales):
        images = [_draw(scene, camera, chosen, colour, side, part) for side, part in layers]
    image = images[0] if len(images) == 1 else _mix(images, [part for _, part in layers])
    if isinstance(background, Tensor) and background.requires_grad:
        change = (background - background.detach()).to(image.rgb)
        return Image(image.rgb + (1 - image.alpha)[..., None] * change, image.alpha, image.depth)
    return image


def render_features(
    scene: Gaussians, camera: Camera, features: Tensor, method: MethodName | Method | None = None
) -> Tensor:
    """Blend `features` [N, C], of any sign, into [H, W, C] with the weights that colours get.

    Where nothing is, the result is 0. Gradients reach `features` and all that they do in `render`,
    but for `scene.sh`, which is not read.
    """
    validate(scene, camera)
    validate_features(features, scene)
    scene, chosen = _with_method(scene, method)
    colourless = replace(scene, sh=scene.means.new_zeros(len(scene), 1, 3))
    with refusing_negative(scene.scales):
        _, blended = rasterize(colourless, camera, chosen, features=features)
    assert blended is not None
    return blended


def _with_method(scene: Gaussians, method: MethodName | Method | None) -> tuple[Gaussians, Method]:
    if method is not None and scene.method_guessed:  # its filter_3D depends on whose it is
        scene, method = scene.named(method), None
    return scene, Method.of(scene.method or Method() if method is None else method)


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
    fine = camera if side == 1 else camera.scaled(side)
    wanted = None
    if part is not None and part.numel() > 1:
        wanted = (max_pool2d(part[None], TILE // side, ceil_mode=True) > 0).to(torch.uint8)
    # The kernels average any side that divides a tile, and the fine image never exists.
    shrink = 1 if needs_gradients(scene, camera) else math.gcd(side, TILE)
    image, _ = rasterize(scene, fine, method, background, shrink=shrink, wanted=wanted)
    return _shrink(image, side // shrink)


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
