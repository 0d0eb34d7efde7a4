"""How large a scene is: its length, and how many Gaussians it may have."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.protocol import Protocol
from aa_gaussians.training.initialise import camera_to_world

BYTES_PER_GAUSSIAN = 2_500
"""Parameters and moments, their copy while densifying, the rasterizer's scratch, and some spare."""


def extent(cameras: Sequence[Camera], means: Tensor, protocol: Protocol) -> float:
    """The papers' measure is the cameras' spread, which is too small if they all face one way."""
    positions = camera_to_world(cameras)[:, :3, 3]
    spread = 1.1 * (positions - positions.mean(0)).norm(dim=1).max().item()
    if protocol.recipe == "ours" and len(means):
        spread = max(spread, (means.cpu() - positions.mean(0)).norm(dim=1).median().item())
    return spread or 1.0


def budget(cameras: Sequence[Camera], initial_count: int) -> int:
    """A Gaussian for every 200 training pixels, and up to ten times that for a small capture."""
    pixels = sum(camera.width * camera.height for camera in cameras)
    return max(min(max(pixels // 200, min(pixels // 20, 100_000)), 3_000_000), 3 * initial_count)
