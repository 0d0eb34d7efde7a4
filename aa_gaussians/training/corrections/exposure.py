"""Per-photo exposure and colour correction by a bilateral grid (Wang et al., SIGGRAPH 2024).

A grid is [12, luminance, height, width]: in each cell, a 3x4 affine colour map minus the identity.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_LUMINANCE = (0.299, 0.587, 0.114)
_COLOUR_FITS = 5


def apply_grid(grid: Tensor, rgb: Tensor) -> Tensor:
    """The image [H, W, 3] as a photo's camera would have processed it."""
    height, width = rgb.shape[:2]
    planes = rgb.transpose(1, 2).contiguous()  # [H, 3, W]
    red, green, blue = planes.unbind(1)
    luminance = _LUMINANCE[0] * red + _LUMINANCE[1] * green + _LUMINANCE[2] * blue
    # Interpolating down the grid once for each row leaves a 2D look-up, which is far faster than
    # torch's 3D one.
    down = grid.shape[2]
    nodes = torch.arange(down, device=rgb.device)
    rows = torch.linspace(0, down - 1, height, device=rgb.device)
    weights = (1 - (rows[:, None] - nodes).abs()).clamp_min(0)
    per_row = torch.einsum("hy,clyx->hclx", weights, grid).contiguous()
    x = torch.linspace(-1, 1, width, device=rgb.device).expand(height, width)
    where = torch.stack([x, 2 * luminance - 1], dim=-1)[:, None]
    maps = F.grid_sample(per_row, where, padding_mode="border", align_corners=True)
    *by_channel, offset = maps.view(height, 4, 3, width).unbind(1)
    corrected = planes + offset
    for gain, channel in zip(by_channel, (red, green, blue), strict=True):
        corrected = corrected.addcmul(gain, channel[:, None])
    return corrected.transpose(1, 2).contiguous()


def roughness(grid: Tensor) -> Tensor:
    """Total variation, which keeps a grid from painting detail that belongs to the scene."""
    steps = [grid.diff(dim=axis).square().mean() for axis in (1, 2, 3) if grid.shape[axis] > 1]
    return sum(steps, start=0 * grid.sum())


def fit_colours(image: Tensor, truth: Tensor, mask: Tensor | None) -> Tensor:
    """`image` brought close to `truth` by repeated quadratic colour maps, clipped values aside.

    This is nerfstudio's color_correct, which fails on images with few colours, such as grey ones.
    """
    colours, wanted = image.reshape(-1, 3).double(), truth.reshape(-1, 3).double()
    usable = _unclipped(colours) & _unclipped(wanted)
    if mask is not None:
        usable &= mask.reshape(-1, 1)
    for _ in range(_COLOUR_FITS):
        pairs = [colours[:, c, None] * colours[:, c:] for c in range(3)]
        terms = torch.cat([*pairs, colours, torch.ones_like(colours[:, :1])], dim=1)
        ridge = 1e-9 * len(terms) * torch.eye(terms.shape[1]).to(terms)
        changes = []
        for rows, error in zip((usable & _unclipped(colours)).T, (wanted - colours).T, strict=True):
            known = terms[rows]
            changes.append(torch.linalg.solve(known.T @ known + ridge, known.T @ error[rows]))
        colours = (colours + terms @ torch.stack(changes, dim=1)).clamp(0, 1)
    return colours.float().view(image.shape)


def _unclipped(colours: Tensor) -> Tensor:
    return (colours - 0.5).abs() <= 0.5 - 0.5 / 255
