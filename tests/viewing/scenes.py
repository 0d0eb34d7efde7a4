"""Small scenes, and the score that the tests of this folder compare images by."""

import torch

from aa_gaussians import Gaussians
from aa_gaussians.demo.scene import surface_points
from aa_gaussians.evaluation import scores
from aa_gaussians.gaussians import SH_C0

FACADE_PLACE = (40.0, -25.0, 60.0)
"""Where the middle of the `facade` capture is, in its own coordinates."""


def psnr(first, second):
    return scores.psnr(first.clamp(0, 1), second.clamp(0, 1))


def speckled(method=None, count=3000):
    """Elongated Gaussians on the demo's surfaces, with strongly view-dependent colour."""
    generator = torch.Generator().manual_seed(0)
    means, colours = surface_points(count)
    sh = 0.15 * torch.randn(count, 16, 3, generator=generator)
    sh[:, 0] = (colours - 0.5) / SH_C0
    rates = 40 + 20 * torch.rand(count, generator=generator)
    return Gaussians(
        means,
        torch.randn(count, 4, generator=generator),
        0.004 + 0.05 * torch.rand(count, 3, generator=generator) ** 2,
        0.2 + 0.8 * torch.rand(count, generator=generator),
        sh,
        rates,
        rates / 2,
        method,
    )
