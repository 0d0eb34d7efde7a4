"""Per-photo exposure and colour correction by a bilateral grid (Wang et al., SIGGRAPH 2024).

A grid is [12, luminance, height, width]: in each cell, a 3x4 affine colour map minus the identity.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from aa_gaussians.training.corrections.row_adam import RowAdam
from aa_gaussians.training.distributed import Ranks

_LUMINANCE = (0.299, 0.587, 0.114)
_ROUGHNESS_WEIGHT = 10.0
_CELL_RATE = 0.1


class Grids:
    """A row is [12, 1 + cells]: a colour map for the whole view, then what each cell adds to it.

    Exposure and white balance are learned quickly and the cells slowly. Cells that move as fast
    make up for what the young scene lacks, and the scene never learns it.
    """

    def __init__(
        self,
        shape: tuple[int, int, int],
        rate: float,
        count: int,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self._shape = shape[::-1]
        cells = math.prod(self._shape)
        self.adam = RowAdam(torch.zeros(count, 12, 1 + cells, device=device), ranks)
        self._rates = rate * torch.tensor([1.0] + [_CELL_RATE] * cells, device=device)

    def apply(self, row: Tensor, rgb: Tensor) -> Tensor:
        return apply_grid((row[:, :1] + row[:, 1:]).view(12, *self._shape), rgb)

    def step(self, view: int, row: Tensor, factor: float) -> None:
        (_ROUGHNESS_WEIGHT * roughness(row[:, 1:].view(12, *self._shape))).backward()
        self.adam.step(view, row, self._rates * factor)
        # The scene keeps the photos' average colours.
        self.adam.table[..., 0] -= self.adam.table[..., 0].mean(dim=0)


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
