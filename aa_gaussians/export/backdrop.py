"""What lies far behind everything else, such as a dome of sky."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.export.views import centre_and_radius
from aa_gaussians.gaussians import Gaussians

_BULK = 0.8
_FAR = 8.0  # times the radius that holds the bulk of the Gaussians
_WIDE = 0.01  # radians, as seen from the middle of the scene; a speck is narrower
_FACE_SIDE = 320


def backdrop(scene: Gaussians) -> Tensor:
    """Which Gaussians of a CPU scene are far out and wide, [N]."""
    centre, radius = centre_and_radius(scene.means, _BULK)
    distances = (scene.means - centre).norm(dim=1)
    return (distances > _FAR * radius) & (scene.scales.amax(dim=1) > _WIDE * distances)


def views_of_backdrop(scene: Gaussians) -> list[Camera]:
    """Faces of a cube that show the backdrop alone. A visitor looks up where no photo did."""
    centre, radius = centre_and_radius(scene.means, _BULK)
    offsets = scene.means[backdrop(scene)] - centre
    axes = torch.cat([torch.eye(3), -torch.eye(3)])
    views = []
    for axis in axes[(offsets @ axes.T).argmax(dim=1).unique()] if radius else ():
        pose = [each.tolist() for each in (centre, centre + radius * axis, axis.roll(1))]
        view = Camera.look_at(pose[0], pose[1], pose[2], _FACE_SIDE / 2, _FACE_SIDE, _FACE_SIDE)
        views.append(replace(view, near=_FAR * radius / 3**0.5))
    return views
