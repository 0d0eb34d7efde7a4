"""Finding the Gaussians that hang in the air."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.captures.lengths import viewing_distance
from aa_gaussians.export.backdrop import backdrop
from aa_gaussians.gaussians import Gaussians

_TOO_CLOSE = 0.1
"""Nothing real stands before a camera at under this share of its distance from the scene."""
_NEIGHBOURS = 12
_REACH = 3.0  # standard deviations
_SPACINGS = 4.0
_LARGEST_CLUMP = 0.002  # of all the Gaussians


def floaters(scene: Gaussians, cameras: Sequence[Camera] = ()) -> Tensor:
    """Which Gaussians of a CPU scene are specks apart from it, or veil a training camera, [N]."""
    return _specks(scene) | _veils(scene, cameras)


def _veils(scene: Gaussians, cameras: Sequence[Camera]) -> Tensor:
    found = torch.zeros(len(scene), dtype=torch.bool)
    if not cameras:
        return found
    tree, sample = KDTree(scene.means), scene.means[:: max(1, len(scene) // 5000)]
    usual = viewing_distance(cameras, scene.means)
    for camera in cameras:
        seen = sample[_in_view(sample, camera)]
        if len(seen):
            # A close-up is nearer than usual. Down a street, most of what is in view is hidden.
            distance = min(float((seen - camera.position).norm(dim=1).median()), usual)
            within = tree.query_ball_point(camera.position, _TOO_CLOSE * distance)
            close = torch.tensor(within, dtype=torch.long)
            found[close[_in_view(scene.means[close], camera)]] = True
    return found


def _in_view(points: Tensor, camera: Camera) -> Tensor:
    x, y, z = camera.K @ (camera.viewmat[:3, :3] @ points.T + camera.viewmat[:3, 3:])
    return (x > 0) & (x < camera.width * z) & (y > 0) & (y < camera.height * z)


def _specks(scene: Gaussians) -> Tensor:
    """Small clumps that touch nothing else. The Gaussians of a surface overlap."""
    count, means = len(scene), scene.means.numpy()
    if count * _LARGEST_CLUMP < 1:
        return torch.zeros(count, dtype=torch.bool)
    tree = KDTree(means)
    gaps, near = tree.query(means, range(2, _NEIGHBOURS + 2), workers=torch.get_num_threads())
    sizes = scene.scales.amax(dim=1).numpy()
    reach = np.maximum(_REACH * (sizes[:, None] + sizes[near]), _SPACINGS * np.median(gaps[:, 0]))
    rows, places = np.nonzero(gaps < reach)
    links = coo_array((np.ones(len(rows), bool), (rows, near[rows, places])), (count, count))
    clump = connected_components(links, directed=False)[1]
    small = np.bincount(clump)[clump] <= count * _LARGEST_CLUMP
    small &= ~np.isin(clump, clump[backdrop(scene).numpy()])
    if small.all() or not small.any():
        return torch.zeros(count, dtype=torch.bool)

    # A dense knot has no neighbour but its own, even where it lies on a surface.
    gap, nearest = KDTree(means[~small]).query(means[small])
    touching = gap < _REACH * (sizes[small] + sizes[~small][nearest])
    return torch.from_numpy(small & ~np.isin(clump, clump[small][touching]))
