"""Cameras for a scene that comes with none: around an object, and within a room."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians

_SAMPLE, _CANDIDATES = 10_000, 600
_BANDS, _SECTORS = 6, 12  # cells of equal area on the sphere
_ENCLOSED = 0.7
"""The share of all directions in which there is something to see, from a place indoors."""
_INDOOR_SHARE = 0.8
_FOCAL = 0.9  # of the width
_PIXELS_PER_SIZE = 1.3
"""How wide a typical Gaussian is in the photos that it was trained on."""
_WIDTHS = (128, 960)
# Lengths are in radii. Half of the Gaussians lie within one radius of their median.
_CLEARANCE, _INDOORS, _OUTDOORS, _NEAR = 0.15, (0.2, 2.0), (1.6, 4.5), 0.01


def centre_and_radius(points: Tensor) -> tuple[Tensor, float]:
    """The median of [N, 3], and the median distance from it. Stray points change neither."""
    sample = points[:: max(1, len(points) // _SAMPLE)]
    centre = sample.median(dim=0).values
    return centre, float((sample - centre).norm(dim=1).median())


def views_of(scene: Gaussians, count: int = 200) -> list[Camera]:
    """Views that between them show the scene as a visitor would see it, at its own resolution."""
    generator = torch.Generator().manual_seed(0)
    sample = scene[torch.randperm(len(scene), generator=generator)[:_SAMPLE]].to("cpu")
    centre, radius = centre_and_radius(sample.means)
    radius = max(radius, 2 * float(sample.scales.amax(dim=1).median())) or 1.0
    points, sizes = (sample.means - centre) / radius, sample.scales / radius
    up = torch.tensor(scene.up or (0.0, -1.0, 0.0)).float()

    places = _scattered(_CANDIDATES, _INDOORS, generator)
    cover = sample.opacities * sizes.topk(2, dim=1).values.prod(dim=1) * len(scene) / len(sample)
    indoors = places[_are_indoors(places, points, 2 * math.pi * cover)]
    inside = round(_INDOOR_SHARE * count) if len(indoors) >= 3 else 0
    outside = _scattered(count - inside, _OUTDOORS, generator)
    if scene.up is not None:  # few look from below
        below = (outside @ up < 0) & (torch.rand(len(outside), generator=generator) < 0.7)
        outside[below] *= -1
    eyes = torch.cat([indoors[torch.arange(inside) % max(len(indoors), 1)], outside])

    # Gaussians are densest where the photographer looked, so a random one is a good target.
    targets = points[torch.randint(len(points), (count,), generator=generator)]
    targets[inside:] *= 0.5
    typical = float(sizes.median(dim=1).values.median())
    views = []
    for eye, target in zip(eyes, targets, strict=True):
        focal = _PIXELS_PER_SIZE * float((points - eye).norm(dim=1).median()) / max(typical, 1e-9)
        width = round(min(max(focal / _FOCAL, _WIDTHS[0]), _WIDTHS[1]))
        steep = normalize(target - eye, dim=0) @ up
        top = up if steep.abs() < 0.99 else torch.eye(3)[up.abs().argmin()]
        pose = [(centre.double() + radius * point.double()).tolist() for point in (eye, target)]
        view = Camera.look_at(pose[0], pose[1], top.tolist(), _FOCAL * width, width, width * 3 // 4)
        views.append(replace(view, near=_NEAR * radius))
    return [views[index] for index in torch.randperm(count, generator=generator)]


def _scattered(count: int, radii: tuple[float, float], generator: torch.Generator) -> Tensor:
    directions = normalize(torch.randn(count, 3, generator=generator), dim=1)
    return directions * torch.empty(count, 1).uniform_(*radii, generator=generator)


def _are_indoors(places: Tensor, points: Tensor, areas: Tensor) -> Tensor:
    """Which places have room around them, and something to see in most directions."""
    found = []
    for some in places.split(50):
        offsets = points - some[:, None]
        distances = offsets.norm(dim=2).clamp_min(1e-6)
        x, y, z = offsets.unbind(2)
        band = ((z / distances + 1) / 2 * _BANDS).long().clamp(0, _BANDS - 1)
        sector = ((y.atan2(x) / math.pi + 1) / 2 * _SECTORS).long().clamp(0, _SECTORS - 1)
        thickness = torch.zeros(len(some), _BANDS * _SECTORS).scatter_add(
            1, band * _SECTORS + sector, areas / distances.square()
        ) * (_BANDS * _SECTORS / (4 * math.pi))
        enclosed = (1 - (-thickness).exp()).mean(dim=1) > _ENCLOSED
        found.append(enclosed & ((distances < _CLEARANCE).float().mean(dim=1) < 3e-4))
    return torch.cat(found)
