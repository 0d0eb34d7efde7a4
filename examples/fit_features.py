"""Lifts 2D feature maps of 32 channels into a scene, so that any new view has a map too.

The maps would come from a network such as DINO, run on the photos. Here they are made up: each
channel is a wave over the surface of a sphere.
"""

import math

import torch
from torch import Tensor

from aa_gaussians import Camera, Gaussians, render_features

CHANNELS, SIDE = 32, 40


def sphere(count: int = 1500) -> Gaussians:
    """Stands in for `Gaussians.load("splat.ply")`."""
    means = torch.nn.functional.normalize(torch.randn(count, 3), dim=1)
    scales, opacities = torch.full((count, 3), 0.06), torch.full((count,), 0.9)
    return Gaussians(means, torch.randn(count, 4), scales, opacities, torch.zeros(count, 1, 3))


def view(angle: float, waves: Tensor) -> tuple[Camera, Tensor, Tensor]:
    """A camera, the pixels that show the sphere, and their true features."""
    eye = (3 * math.sin(angle), math.sin(3 * angle), 3 * math.cos(angle))
    camera = Camera.look_at(eye, (0, 0, 0), (0, -1, 0), 1.3 * SIDE, SIDE, SIDE)
    rays = torch.nn.functional.normalize(camera.rays(), dim=-1) @ camera.viewmat[:3, :3]
    along = -rays @ camera.position
    inside = 1 - camera.position.square().sum() + along.square()
    points = camera.position + (along - inside.clamp_min(0).sqrt())[..., None] * rays
    mask = inside > 0.2
    return camera, mask, torch.sin(points[mask] @ waves)


def main(steps: int = 120) -> tuple[float, float]:
    """The mean error of the features in a view that was not fitted, before and after."""
    torch.manual_seed(0)
    scene, waves = sphere(), torch.randn(3, CHANNELS)
    views = [view(2 * math.pi * i / 12, waves) for i in range(12)]
    features = torch.zeros(len(scene), CHANNELS, requires_grad=True)
    optimizer = torch.optim.Adam([features], lr=0.03)

    def error(camera: Camera, mask: Tensor, truth: Tensor) -> Tensor:
        return (render_features(scene, camera, features)[mask] - truth).abs().mean()

    unseen = view(0.26, waves)
    before = error(*unseen).item()
    for step in range(steps):
        optimizer.zero_grad()
        error(*views[5 * step % len(views)]).backward()
        optimizer.step()
    return before, error(*unseen).item()


if __name__ == "__main__":
    print("The error in a new view falls from {:.3f} to {:.3f}.".format(*main()))
