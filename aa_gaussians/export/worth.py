"""What each Gaussian adds to a scene's images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.export.progress import progress
from aa_gaussians.gaussians import SH_C0, Gaussians
from aa_gaussians.rendering.render import render

_LEAST_CONTRAST = 0.04
"""On a plain wall or a sky, any one Gaussian can go and nothing changes, but they cannot all go. So
each counts as if it differed by this much from what is behind it."""


@dataclass(frozen=True, eq=False)
class Worth:
    """The squared error, over all the views, that a change to one Gaussian alone would cause."""

    removal: Tensor  # [N]: if it were taken out
    recolouring: Tensor  # [N]: if each channel of its constant SH term were off by one


def measure_worth(
    scene: Gaussians, views: Sequence[Camera], backgrounds: Tensor, seed: int = 0
) -> Worth:
    """One backward pass for each view gives every Gaussian's worth, on the CPU.

    A pixel is linear in each opacity, so removing a Gaussian changes it by the opacity times the
    derivative. A backward pass sums such changes over the pixels, where their squares are wanted.
    But with a random sign on each pixel, the square of the sum is on average the sum of the
    squares (Hutchinson's estimator).
    """
    opacities = scene.opacities.clone().requires_grad_()
    colours = scene.sh[:, :1].clone(memory_format=torch.contiguous_format).requires_grad_()
    probe = replace(scene, opacities=opacities, sh=colours)
    removal, recolouring = torch.zeros_like(opacities), torch.zeros_like(colours)
    generator, title = np.random.default_rng(seed), f"Weighing {len(scene):,} Gaussians"
    with torch.enable_grad():
        for view, behind in progress(zip(views, backgrounds, strict=True), title, len(views)):
            image = render(probe, view, background=behind).rgb
            weights = (
                2 * torch.from_numpy(generator.integers(2, size=image.shape, dtype=bool)).to(image)
                - 1
            )
            by_opacity, by_colour = torch.autograd.grad(image, (opacities, colours), weights)
            removal.addcmul_(by_opacity, by_opacity)
            recolouring.addcmul_(by_colour, by_colour)
    shown = recolouring.sum(dim=(1, 2))
    removal = removal * scene.opacities.detach().square() + (_LEAST_CONTRAST / SH_C0) ** 2 * shown
    return Worth(removal.cpu(), shown.cpu())
