"""`render` and `render_features`: Gaussians and a camera to a differentiable image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from aa_gaussians.camera import MAX_PIXELS, MAX_SIDE, Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method, MethodName
from aa_gaussians.native.rasterizer import TILE
from aa_gaussians.rendering.checks import refusing_negative, validate, validate_features
from aa_gaussians.rendering.passes import BLACK, needs_gradients, rasterize
from aa_gaussians.rendering.passes import Image as Image
from aa_gaussians.rendering.resize import resized
from aa_gaussians.rendering.subpixels import samples_across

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
    blends k x k samples in each pixel; "auto" picks k, which need not be whole, from the
    scene's sampling rates. A Gaussian with a non-finite value is left out.
    """
    validate(scene, camera)
    scene, chosen = _with_method(scene, method)
    colour = _colour(background)
    side = samples_across(scene, camera) if subpixels == "auto" else _side(subpixels, camera)
    with refusing_negative(scene.scales):
        image = _draw(scene, camera, chosen, colour, side)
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
    scene: Gaussians, camera: Camera, method: Method, background: list[float], side: float
) -> Image:
    """The image at side x side samples a pixel, in one pass."""
    width, height = round(side * camera.width), round(side * camera.height)
    if (width, height) == (camera.width, camera.height):
        return rasterize(scene, camera, method, background)[0]
    stretch = camera.K.new_tensor([[width / camera.width], [height / camera.height], [1]])
    fine = replace(camera, K=camera.K * stretch, width=width, height=height)
    # The kernels average any whole side that divides a tile, and the fine image never exists.
    in_kernels = side % 1 == 0 and not needs_gradients(scene, camera)
    shrink = math.gcd(int(side), TILE) if in_kernels else 1
    image, _ = rasterize(scene, fine, method, background, shrink=shrink)
    return image if shrink == side else _averaged(image, camera)


def _averaged(image: Image, camera: Camera) -> Image:
    average = partial(resized, width=camera.width, height=camera.height)
    alpha = average(image.alpha).clamp(0, 1)
    # Depth takes no negative weights, which at a silhouette could put it behind the camera.
    cover, weighted = (average(x, sharp=False) for x in (image.alpha, image.alpha * image.depth))
    depth = weighted / cover.clamp_min(_TINY) * alpha.sign()
    return Image(average(image.rgb), alpha * cover.sign(), depth)


def average_down(pixels: Tensor, side: int) -> Tensor:
    """The mean of each whole side x side block of [H, W] or [H, W, C]."""
    means = avg_pool2d(torch.atleast_3d(pixels).permute(2, 0, 1)[None], side)[0].permute(1, 2, 0)
    return means if pixels.ndim == 3 else means[..., 0]
