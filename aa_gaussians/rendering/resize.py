"""The means of an image's pixels over a coarser grid, whose edges may fall inside them."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


def resized(pixels: Tensor, width: int, height: int, sharp: bool = True) -> Tensor:
    """[H, W] or [H, W, C] at a size that is no larger. At a whole ratio it is the plain mean.

    An edge that cuts a pixel shares it out. Sharing by area alone blurs, so `sharp` follows the
    slope that its neighbours show, and may overshoot a little at a step.
    """
    for size in (height, width):
        rows, weights = (
            torch.from_numpy(table).to(pixels.device, non_blocking=True)
            for table in _taps(len(pixels), size, sharp)
        )
        # Weighted sums of whole rows, in one pass on either device.
        sums = embedding_bag(rows, pixels.flatten(1), mode="sum", per_sample_weights=weights)
        pixels = sums.view(size, *pixels.shape[1:]).transpose(0, 1).contiguous()
    return pixels


@lru_cache(maxsize=8)
def _taps(before: int, after: int, sharp: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each new row, the old rows that it reads and their weights."""
    if before % after == 0:
        rows = np.arange(before).reshape(after, -1)
        return rows, np.full(rows.shape, after / before, np.float32)
    edges = np.arange(after + 1)[:, None] * before / after
    rows = edges[:-1].astype(int) + np.arange(-sharp, math.ceil(before / after) + 1 + sharp)
    shares = _share_before(edges[1:] - rows, sharp) - _share_before(edges[:-1] - rows, sharp)
    return rows.clip(0, before - 1), (shares * (after / before)).astype(np.float32)


def _share_before(offset: np.ndarray, sharp: bool) -> np.ndarray:
    """How much of a pixel counts as lying before an edge that is `offset` past its own start.

    The image's running sum is known at the pixels' edges. `sharp` joins those values with a
    Catmull-Rom spline, and otherwise they are joined with straight lines.
    """
    inside = offset.clip(0, 1)
    if not sharp:
        return inside
    early, late = (offset + 1).clip(0, 1), (offset - 1).clip(0, 1)
    own = inside * (1 + inside * (3 - 2 * inside))
    return (own - early * early * (1 - early) + late * (1 - late) ** 2) / 2
