"""How far cameras are from what they see, which is the length that all others are judged by.

The span of the cameras will not do: a street is a thousand times longer than its houses are far.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from aa_gaussians.camera import Camera

_MOST_CAMERAS, _MOST_POINTS = 64, 30_000
"""Evenly spread samples of these sizes stand for all."""
_GRID = 16
"""A view is cut into this many cells each way, and sees the nearest point in each."""
_PARTNERS, _MOST_CANDIDATES = 8, 1000
_LEAST_CROSSING = np.sin(np.radians(15))
"""Axes that are more nearly parallel meet wherever a shaking hand sends them."""


@dataclass(frozen=True)
class Sights:
    """Where cameras stand and what they could see."""

    poses: np.ndarray  # [N, 4, 4], camera to world with OpenCV axes
    windows: np.ndarray  # [N, 4]: the least x/z and y/z in view, then the greatest

    @staticmethod
    def of(poses: np.ndarray, intrinsics: np.ndarray) -> Sights:
        """`intrinsics` has a row of fx, fy, cx, cy, width and height for each camera."""
        focal, centre, size = np.split(intrinsics, 3, axis=1)
        return Sights(poses, np.hstack([-centre / focal, (size - centre) / focal]).clip(-3, 3))

    @property
    def positions(self) -> np.ndarray:
        return self.poses[:, :3, 3]

    def only(self, kept: np.ndarray) -> Sights:
        return Sights(self.poses[kept], self.windows[kept])

    def seen(self, points: np.ndarray) -> list[np.ndarray]:
        """For a sample of the cameras, the distance to the nearest point in each cell with one."""
        columns = np.ascontiguousarray(points[_evenly(len(points), _MOST_POINTS)].T)
        distances = []
        for index in _evenly(len(self.poses), _MOST_CAMERAS):
            pose, (low, high) = self.poses[index], self.windows[index].reshape(2, 2, 1)
            local = pose[:3, :3].T @ (columns - pose[:3, 3:])
            local = local[:, local[2] > 0]
            with np.errstate(all="ignore"):
                cells = (local[:2] / local[2] - low) / (high - low) * _GRID
            inside = ((cells >= 0) & (cells < _GRID)).all(axis=0)
            column, row = cells[:, inside].astype(int)
            nearest = np.full(_GRID * _GRID, np.inf)
            np.minimum.at(nearest, row * _GRID + column, np.linalg.norm(local[:, inside], axis=0))
            distances.append(nearest[np.isfinite(nearest)])
        return distances

    def distance(self, points: np.ndarray | None) -> float:
        """The viewing distance, from the points in view or else from where the cameras aim."""
        if points is not None:
            medians = [np.median(each) for each in self.seen(points) if len(each)]
            if medians:
                return float(np.median(medians))
        return self._to_where_axes_meet() or self._guess()

    def _to_where_axes_meet(self) -> float | None:
        """A camera's axis passes close to those of neighbours that look at the same thing."""
        others = self.poses[_evenly(len(self.poses), _MOST_CANDIDATES)]
        sample, depths = _evenly(len(self.poses), _MOST_CAMERAS), []
        for pose in self.poses[sample]:
            axis, axes, offsets = pose[:3, 2], others[:, :3, 2], others[:, :3, 3] - pose[:3, 3]
            normals = np.cross(axis, axes)
            sines = np.linalg.norm(normals, axis=1)
            normals /= np.maximum(sines, _LEAST_CROSSING)[:, None] ** 2
            own = (np.cross(offsets, axes) * normals).sum(axis=1)
            theirs = (np.cross(offsets, axis) * normals).sum(axis=1)
            miss = np.abs((offsets * normals).sum(axis=1)) * sines
            meet = (sines > _LEAST_CROSSING) & (np.minimum(own, theirs) > 4 * miss)
            if meet.any():
                nearest = np.linalg.norm(offsets[meet], axis=1).argsort()[:_PARTNERS]
                depths.append(np.median(own[meet][nearest]))
        return float(np.median(depths)) if 2 * len(depths) >= len(sample) else None

    def _guess(self) -> float:
        """Cameras that look outward or in parallel tell only that the scene is some steps away."""
        places = np.unique(self.positions, axis=0)
        if len(places) < 2:
            return 1.0
        spread = np.median(np.linalg.norm(places - np.median(places, axis=0), axis=1))
        step = np.median(KDTree(places).query(places, 2)[0][:, 1])
        return float(min(4 * spread, 50 * step))


def viewing_distance(cameras: Sequence[Camera], points: Tensor | None = None) -> float:
    """The median distance from the cameras to what they see, in the units of their world."""
    poses = torch.stack([camera.viewmat.detach() for camera in cameras]).cpu().double().inverse()
    Ks = torch.stack([camera.K for camera in cameras]).numpy(force=True)
    sizes = [(camera.width, camera.height) for camera in cameras]
    intrinsics = np.column_stack([Ks[:, 0, 0], Ks[:, 1, 1], Ks[:, :2, 2], sizes])
    cloud = None
    if points is not None:
        cloud = points[_evenly(len(points), _MOST_POINTS)].numpy(force=True).astype(np.float64)
        cloud = cloud[np.isfinite(cloud).all(axis=1)]
    return Sights.of(poses.numpy(), intrinsics).distance(cloud)


def _evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most), dtype=int)
