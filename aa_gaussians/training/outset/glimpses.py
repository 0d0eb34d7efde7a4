"""Small copies of training photos, from which seeds and the sky are found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from aa_gaussians.captures.image_cache import Target

_MOST_PIXELS = 60_000


@dataclass(frozen=True, eq=False)
class Glimpse:
    rgb: np.ndarray  # uint8 [H, W, 3]
    valid: np.ndarray  # bool [H, W]: neither masked nor transparent
    depth: np.ndarray | None  # measured, and 0 where it is not
    K: np.ndarray
    viewmat: np.ndarray

    @staticmethod
    def of(target: Target) -> Glimpse:
        pixels, camera = target.image.numpy(force=True), target.camera
        full = np.array([camera.width, camera.height])
        size = np.maximum(full * min(np.sqrt(_MOST_PIXELS / full.prod()), 1), 1).astype(int)

        def small(image: np.ndarray, interpolation: int = cv2.INTER_AREA) -> np.ndarray:
            return cv2.resize(image, size.tolist(), interpolation=interpolation)

        kept = np.ones(pixels.shape[:2], bool) if pixels.shape[2] == 3 else pixels[..., 3] > 127
        if target.mask is not None:
            kept &= target.mask.numpy(force=True)
        rgb = pixels[..., :3] if kept.all() else pixels[..., :3] * kept[..., None]
        depth = None
        if target.depth is not None:
            depth = small(target.depth.numpy(force=True), cv2.INTER_NEAREST_EXACT)
        K = camera.K.numpy(force=True) * np.append(size / full, 1)[:, None].astype(np.float32)
        valid = small(kept * np.uint8(255)) == 255
        return Glimpse(small(rgb), valid, depth, K, camera.viewmat.numpy(force=True))

    @cached_property
    def grey(self) -> np.ndarray:
        return cv2.cvtColor(self.rgb, cv2.COLOR_RGB2GRAY)

    @cached_property
    def contrast(self) -> np.ndarray:
        """The range of the grey bytes around each pixel."""
        return cv2.morphologyEx(self.grey, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))

    @property
    def position(self) -> np.ndarray:
        return -self.viewmat[:3, 3] @ self.viewmat[:3, :3]

    def rays(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """[N, 3] in the world, each one unit long along the camera's axis."""
        pixels = np.column_stack([columns + 0.5, rows + 0.5, np.ones(len(rows))])
        return pixels @ np.linalg.inv(self.K).T @ self.viewmat[:3, :3]

    def project(self, points: np.ndarray) -> tuple[np.ndarray, ...]:
        """Which of the points [N, 3] are in view, and the row, column and depth of those."""
        matrix = self.K @ self.viewmat[:3]
        x, y, z = matrix[:, :3] @ points.T + matrix[:, 3:]
        bottom, right = np.array(self.valid.shape, np.float32) - 0.01  # rounding stays inside
        seen = np.flatnonzero((x > 0) & (y > 0) & (x < right * z) & (y < bottom * z))
        z = z[seen]
        return seen, (y[seen] / z).astype(int), (x[seen] / z).astype(int), z


Glimpses = Callable[[int], Glimpse]
"""Gives that of a training view."""


def evenly(count: int, most: int) -> list[int]:
    """At most that many indices, spread over all."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
