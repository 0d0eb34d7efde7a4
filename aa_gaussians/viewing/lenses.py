"""Rendering through any lens, with any method."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, normalize

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.rendering.render import Image, render

Subpixels = int | Literal["auto"]

_AXES = normalize(
    torch.tensor([axis for axis in itertools.product((-1.0, 0.0, 1.0), repeat=3) if any(axis)])
)
"""No ray is over 28 degrees from one of these, so a pinhole's pixels stay close to the lens's."""
_OVERLAP = 0.03
"""Pinholes fade into each other over this difference in cosine, a few degrees."""
_MARGIN = 2
"""The pixels that bicubic interpolation reads beyond a sample."""
_WIDEST_UNDISTORTION = 4
"""One pinhole stands in for a distorted one if it needs at most this many times the pixels."""


def render_through(
    scene: Gaussians,
    camera: Camera,
    method: Method,
    background: Sequence[float] | Tensor = (0.0, 0.0, 0.0),
    subpixels: Subpixels = 1,
    rays: Tensor | None = None,
) -> Image:
    """Like `render`, for every projection; `rays` [H, W, 3] replace the camera's own.

    What the rasterizer cannot draw directly is resampled from pinhole views with the same pixel
    size. Depth is along the axis for a pinhole, distorted or not, and along the ray otherwise.
    """
    draw = partial(render, scene, method=method, subpixels=subpixels)
    if rays is None and method.draws(camera.projection):
        return draw(camera, background=background)
    camera.validate()
    device = scene.means.device
    rays = camera.rays().detach() if rays is None else rays
    rays = rays.to(device, torch.float32).reshape(-1, 3)
    rays = normalize(rays).nan_to_num(0.0)  # past the edge of its model, a lens has no ray

    if camera.projection == "pinhole" and _fits_one_pinhole(camera, rays):
        pixels = _sample_pinhole(draw, camera, torch.eye(3), rays)
    else:
        pixels = _blend_pinholes(draw, camera, rays)
    if camera.projection == "pinhole":
        pixels[:, 4] *= rays[:, 2]
    pixels = pixels.reshape(camera.height, camera.width, 5)
    # The background comes last, so that empty pixels have exactly its colour.
    rgb = pixels[..., :3] + (1 - pixels[..., 3:4]) * torch.as_tensor(background).to(pixels)
    return Image(rgb, pixels[..., 3].clamp(0, 1), pixels[..., 4])


def _fits_one_pinhole(camera: Camera, rays: Tensor) -> bool:
    slopes = rays[:, :2] / rays[:, 2:]
    sides = (slopes.amax(dim=0) - slopes.amin(dim=0)).cpu() * camera.K.diagonal()[:2]
    return bool(sides.prod() <= _WIDEST_UNDISTORTION * len(rays))


def _blend_pinholes(draw: Callable[[Camera], Image], camera: Camera, rays: Tensor) -> Tensor:
    best = rays.new_zeros(len(rays))
    for axis in _AXES.to(rays):
        best = best.maximum(rays @ axis)
    faintest = (best - _OVERLAP).clamp_min(0)
    total, weights = rays.new_zeros(len(rays), 5), rays.new_zeros(len(rays), 1)
    for axis in _AXES:
        weight = rays @ axis.to(rays) - faintest
        chosen = (weight > 0).nonzero()[:, 0]
        if len(chosen) == 0:
            continue
        down = torch.tensor([0.0, 1.0, 0.0] if abs(axis[1]) < 0.9 else [0.0, 0.0, 1.0])
        right = normalize(torch.linalg.cross(down, axis), dim=0)
        turn = torch.stack([right, torch.linalg.cross(axis, right), axis])
        share = weight[chosen, None]
        total.index_add_(0, chosen, share * _sample_pinhole(draw, camera, turn, rays[chosen]))
        weights.index_add_(0, chosen, share)
    return total / weights.clamp_min(1e-12)


def _sample_pinhole(
    draw: Callable[[Camera], Image], camera: Camera, turn: Tensor, rays: Tensor
) -> Tensor:
    """Colour, alpha and distance [R, 5] along unit rays, from a pinhole turned to face them."""
    local = rays @ turn.T.to(rays)
    K = camera.K.detach().float().clone()
    places = local[:, :2] / local[:, 2:] * K.diagonal()[:2].to(rays) + K[:2, 2].to(rays)
    corner = places.amin(dim=0).floor() - _MARGIN  # whole pixels, so a mild lens blurs nothing
    places -= corner
    K[:2, 2] -= corner.cpu()
    width, height = (math.ceil(side) + _MARGIN for side in places.amax(dim=0).tolist())
    viewmat = camera.viewmat.detach().float().clone()
    viewmat[:3] = turn @ viewmat[:3]
    image = draw(Camera(viewmat, K, width, height, near=camera.near))

    grid = (2 * places / places.new_tensor([width, height]) - 1)[None, None]
    rgba = torch.cat([image.rgb, image.alpha[..., None]], dim=-1).permute(2, 0, 1)
    colours = grid_sample(rgba[None], grid, mode="bicubic", align_corners=False)[0, :, 0].T
    depths = grid_sample(image.depth[None, None], grid, mode="nearest", align_corners=False)
    return torch.cat([colours, depths.reshape(-1, 1) / local[:, 2:]], dim=1)
