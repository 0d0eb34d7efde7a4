"""What each Gaussian adds to a scene's images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.rendering.render import render


@dataclass(frozen=True, eq=False)
class Worth:
    """The squared error, over all the views, that a change to one Gaussian alone would cause."""

    removal: Tensor  # [N]: if it were taken out
    recolouring: Tensor  # [N]: if each channel of its constant SH term were off by one


def measure_worth(scene: Gaussians, views: Sequence[Camera], seed: int = 0) -> Worth:
    """One backward pass for each view gives every Gaussian's worth, on the CPU.

    A pixel is linear in each opacity, so removing a Gaussian changes it by the opacity times the
    derivative. A backward pass sums such changes over the pixels, where their squares are wanted.
    But with a random weight on each pixel, the square of the sum is on average the sum of the
    squares (Hutchinson's estimator).
    """
    device = scene.means.device
    opacities, colours = (x.clone().requires_grad_() for x in (scene.opacities, scene.sh[:, :1]))
    probe = replace(scene, opacities=opacities, sh=colours)
    removal, recolouring = torch.zeros(2, len(scene), device=device)
    generator = torch.Generator().manual_seed(seed)
    with torch.enable_grad():
        for view in views:
            image = render(probe, view, background=torch.rand(3, generator=generator)).rgb
            weights = torch.randn(image.shape, generator=generator).to(device)
            by_opacity, by_colour = torch.autograd.grad(image, (opacities, colours), weights)
            removal.addcmul_(by_opacity, by_opacity)
            recolouring += by_colour.square().sum(dim=(1, 2))
    return Worth((removal * scene.opacities.detach().square()).cpu(), recolouring.cpu())
