"""How large a scene is: its length, and how many Gaussians it may have."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.captures.lengths import viewing_distance
from aa_gaussians.protocol import Protocol
from aa_gaussians.training.initialise import camera_to_world

BYTES_PER_GAUSSIAN = 2_500
"""Parameters and moments, their copy while densifying, the rasterizer's scratch, and some spare."""
RECORD_BYTES_PER_PIXEL = 520
"""Where a GPU sorts each pixel, it writes the order down. This is a room's, with its spare room."""
FEW_CAMERAS = 50
_PER_ROOT_PIXEL, _FEWEST, _MOST = 64, 1_000, 3_000_000
_LEAST_SHOWN = 0.25  # a thin object is nearly all outline, which needs more than its area tells


def extent(cameras: Sequence[Camera], means: Tensor, protocol: Protocol) -> float:
    """How far the cameras are from what they see. The papers measure the cameras' spread."""
    if protocol.recipe == "ours" and len(means):
        return 1.2 * viewing_distance(cameras, means)
    positions = camera_to_world(cameras)[:, :3, 3]
    return 1.1 * (positions - positions.mean(0)).norm(dim=1).max().item() or 1.0


def budget(
    cameras: Sequence[Camera], seeds: int, protocol: Protocol, shown: float = 1.0, sky: float = 0.0
) -> int:
    """Ours follows the root of the training pixels, as more photos mostly show the same again.

    `shown` is the share of the pixels that are neither masked nor transparent, and `sky` the share
    that needs next to no Gaussians. The papers give MCMC the count of another method's run, for
    which this stands in.
    """
    pixels = sum(camera.width * camera.height for camera in cameras)
    if protocol.recipe == "papers":
        return max(min(max(pixels // 200, min(pixels // 20, 100_000)), _MOST), 3 * seeds)
    pixels = int(pixels * (1 - sky))
    # A small capture cannot pin down as many. Few photos overlap less, though, so each pixel of one
    # can have its own.
    one_photo = int(pixels // len(cameras) * min(FEW_CAMERAS / len(cameras), 1))
    supported = max(pixels // 85, one_photo, min(pixels // 10, 50_000), _FEWEST)
    return min(
        int(_PER_ROOT_PIXEL * math.sqrt(pixels * max(shown, _LEAST_SHOWN))), supported, _MOST
    )
