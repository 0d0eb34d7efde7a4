"""The geometry of refining poses.

A sideways shift and a turn nearly cancel in the image, so steps are taken in directions that the
image tells apart. And the loss cannot see all cameras shift, turn or scale together with the scene;
left free, the scene would wander from the dataset's coordinates and from the held-out views.

An adjustment is [N, 6]: each photo's shift, then its turn about its own centre, in world axes.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.training.initialise import camera_to_world

_POINTS = 256
_WEAKEST = 0.1
"""A motion that shows less than this share of what a pan does is not magnified any further."""


class Rig:
    """`cameras` are views, `photos` says whose each is, and `points` roughly where the scene is."""

    def __init__(self, cameras: Sequence[Camera], photos: Sequence[int], points: Tensor) -> None:
        poses, owners = camera_to_world(cameras), torch.tensor(photos)
        count = max(photos) + 1
        centres = poses.new_zeros(count, 3).index_copy(0, owners, poses[:, :3, 3])
        points = points[:: max(1, len(points) // _POINTS)].cpu().double()
        seen = torch.stack([_sees(camera, points) for camera in cameras])  # [V, P]
        offsets = points - poses[:, None, :3, 3]
        distances = offsets.norm(dim=-1, keepdim=True)
        depth = float(distances[seen].median()) if seen.any() else 1.0

        # How an adjustment moves each point in the image, in radians; and the mean square of that.
        across = cross_matrices(offsets / distances.clamp_min(1e-12))
        nearness = 1 / distances.clamp_min(0.1 * depth)[..., None]
        moves = torch.cat([across @ across * nearness, across], dim=-1) * seen[..., None, None]
        metric = torch.einsum("vpia,vpib->vab", moves, moves)
        metric = metric.new_zeros(count, 6, 6).index_add(0, owners, metric)
        metric /= (
            metric.new_zeros(count)
            .index_add(0, owners, seen.sum(1).double())
            .clamp_min(1)[:, None, None]
        )

        units = metric.new_tensor([depth] * 3 + [1.0] * 3)
        values, vectors = torch.linalg.eigh(metric * units * units[:, None])
        whitening = vectors / values.clamp_min(_WEAKEST**2).sqrt()[:, None] @ vectors.mT
        focal = statistics.median(float(camera.K[0, 0]) for camera in cameras)
        self.pixel_steps = (units[:, None] * whitening / focal).float()
        """[N, 6, 6]: columns are adjustments that each move the image a pixel, in distinct ways."""

        motions = _common_motions(centres - centres.mean(dim=0))  # [N, 6, 7]
        weighted = (metric @ motions).flatten(0, 1).T
        self._motions = motions.float()
        self._amounts = (torch.linalg.pinv(weighted @ motions.flatten(0, 1)) @ weighted).float()

    def drift(self, adjustments: Tensor) -> Tensor:
        """The part of `adjustments` that is a motion of all the cameras as one."""
        return self._motions @ (self._amounts @ adjustments.flatten())


def _sees(camera: Camera, points: Tensor) -> Tensor:
    x, y, z = (camera.K @ camera.viewmat[:3]).double() @ torch.nn.functional.pad(
        points, (0, 1), value=1.0
    ).T
    return (x > 0) & (x < camera.width * z) & (y > 0) & (y < camera.height * z)


def cross_matrices(vectors: Tensor) -> Tensor:
    """[..., 3, 3], which multiply as `vectors` cross."""
    basis = torch.eye(3).to(vectors).expand(*vectors.shape, 3)
    return torch.linalg.cross(basis, vectors[..., None, :].expand_as(basis))


def _common_motions(centres: Tensor) -> Tensor:
    """The adjustments of three shifts, three turns and one scaling of the world."""
    motions = centres.new_zeros(len(centres), 6, 7)
    motions[:, :, :6] = torch.eye(6)
    motions[:, :3, 3:6] = -cross_matrices(centres)
    motions[:, :3, 6] = centres
    return motions
