"""The model's frame: where nerfstudio's parsers put a capture, worked out in float64.

Poses are camera to world with OpenGL axes, [N, 4, 4]: a camera has y up, and looks along -z.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.spatial.transform import Rotation

from aa_gaussians.captures.listing import Listing
from aa_gaussians.captures.options import Centring, Orientation, ReadOptions

_FAR = 20.0
"""Cameras this many times their own spread from the origin lose precision in float32."""
_LEAST_PAN = math.sin(math.radians(10))
"""Cameras that pan less than this do not tell the vertical by their horizontal axes."""


def stock_frame(listing: Listing, poses: np.ndarray, options: ReadOptions) -> np.ndarray:
    """The similarity [4, 4] from the listing's coordinates."""
    usual = listing.normalised
    centre = _centre(poses, options.center_method or ("poses" if usual else "none"))
    method = listing.orientation or options.orientation_method or ("up" if usual else "none")
    rotation, scale = _rotation(poses, method), options.scale_factor
    if usual if options.auto_scale_poses is None else options.auto_scale_poses:
        scale /= np.abs((poses[:, :3, 3] - centre) @ rotation.T).max() or 1.0
    frame = np.eye(4)
    frame[:3] = scale * np.column_stack([rotation, -rotation @ centre])
    return frame


def _centre(poses: np.ndarray, method: Centring) -> np.ndarray:
    positions = poses[:, :3, 3]
    mean = positions.mean(axis=0)
    if method == "none":
        spread = np.linalg.norm(positions - mean, axis=1).max()
        return mean if np.linalg.norm(mean) > _FAR * spread > 0 else np.zeros(3)
    return mean if method == "poses" else _focus(positions, -poses[:, :3, 2], mean)


def _focus(positions: np.ndarray, axes: np.ndarray, point: np.ndarray) -> np.ndarray:
    """The point nearest to the axes of the cameras that face it, starting from `point`."""
    facing = ((point - positions) * axes).sum(axis=1) > 0
    while facing.sum() > 1:
        positions, axes = positions[facing], axes[facing]
        across = np.eye(3) - axes[:, :, None] * axes[:, None]
        pull = np.einsum("nij,nj->i", across, positions - point)
        point = point + np.linalg.lstsq(across.sum(axis=0), pull, rcond=1e-9)[0]
        facing = ((point - positions) * axes).sum(axis=1) > 0
        if facing.all():
            break
    return point


def _rotation(poses: np.ndarray, method: Orientation) -> np.ndarray:
    up = poses[:, :3, 1].mean(axis=0)
    if method == "pca":
        offsets = poses[:, :3, 3] - poses[:, :3, 3].mean(axis=0)
        rotation = np.linalg.eigh(offsets.T @ offsets)[1][:, ::-1].copy()
        rotation[:, 2] *= np.sign(np.linalg.det(rotation))
        return rotation if rotation[2] @ up >= 0 else np.diag([1.0, -1.0, -1.0]) @ rotation
    if method == "vertical" and len(poses) > 2:
        _, spread, directions = np.linalg.svd(poses[:, :3, 0], full_matrices=False)
        if spread[1] > _LEAST_PAN * math.sqrt(len(poses)):
            up = directions[2] * math.copysign(1, directions[2] @ up)
        else:
            up = up - directions[0] * (directions[0] @ up)
    if method == "none" or np.linalg.norm(up) < 1e-9:
        return np.eye(3)
    axis = np.cross(up, [0, 0, 1.0])
    sine = np.linalg.norm(axis)
    axis = axis / sine if sine > 1e-9 else np.array([0, 1.0, 0])
    return Rotation.from_rotvec(axis * math.atan2(sine, up[2])).as_matrix()
