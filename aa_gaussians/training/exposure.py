"""Per-photo exposure and colour correction by a bilateral grid (Wang et al., SIGGRAPH 2024).

A grid is [12, luminance, height, width]: in each cell, a 3x4 affine colour map minus the identity.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_LUMINANCE = (0.299, 0.587, 0.114)
_CLIPPED = 0.5 / 255


def apply_grid(grid: Tensor, rgb: Tensor) -> Tensor:
    """The image [H, W, 3] as a photo's camera would have processed it."""
    height, width = rgb.shape[:2]
    red, green, blue = rgb.unbind(-1)
    luminance = _LUMINANCE[0] * red + _LUMINANCE[1] * green + _LUMINANCE[2] * blue
    x = torch.linspace(-1, 1, width, device=rgb.device).expand(height, width)
    y = torch.linspace(-1, 1, height, device=rgb.device)[:, None].expand(height, width)
    where = torch.stack([x, y, 2 * luminance - 1], dim=-1)
    maps = F.grid_sample(grid[None], where[None, None], padding_mode="border", align_corners=True)
    by_red, by_green, by_blue, offset = maps.view(4, 3, height, width)
    return rgb + (by_red * red + by_green * green + by_blue * blue + offset).permute(1, 2, 0)


def roughness(grid: Tensor) -> Tensor:
    """Total variation, which keeps a grid from painting detail that belongs to the scene."""
    steps = [grid.diff(dim=axis).square().mean() for axis in (1, 2, 3) if grid.shape[axis] > 1]
    return sum(steps, start=0 * grid.sum())


def fit_colours(image: Tensor, truth: Tensor, mask: Tensor | None) -> Tensor:
    """`image` under the quadratic colour map that brings it closest to `truth`, clipping aside.

    nerfstudio's color_correct fails on images with few colours, such as grey ones.
    """
    colours, wanted = image.reshape(-1, 3).double(), truth.reshape(-1, 3).double()
    pairs = [colours[:, c, None] * colours[:, c:] for c in range(3)]
    terms = torch.cat([*pairs, colours, torch.ones_like(colours[:, :1])], dim=1)
    usable = (torch.minimum(colours, wanted) > _CLIPPED) & (
        torch.maximum(colours, wanted) < 1 - _CLIPPED
    )
    if mask is not None:
        usable &= mask.reshape(-1, 1)
    ridge = 1e-6 * torch.eye(terms.shape[1]).to(terms)
    changes = []
    for rows, error in zip(usable.T, (wanted - colours).T, strict=True):
        known = terms[rows]
        changes.append(terms @ torch.linalg.solve(known.T @ known + ridge, known.T @ error[rows]))
    return (colours + torch.stack(changes, dim=1)).clamp(0, 1).float().view_as(image)
