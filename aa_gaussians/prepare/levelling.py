"""A reconstruction's arbitrary coordinates, made into those that web viewers expect."""

from __future__ import annotations

import numpy as np
import pycolmap
import torch

from aa_gaussians.camera import Camera
from aa_gaussians.captures.lengths import viewing_distance
from aa_gaussians.upright import up_direction

_VIEWING_DISTANCE = 3.0


def level(model: pycolmap.Reconstruction) -> None:
    """Put the scene at the origin, a few units from the cameras, with y straight down.

    The first camera, as far as it is level, looks along z.
    """
    cameras = [_camera_of(model.image(key)) for key in sorted(model.reg_image_ids())]
    points = np.array([point.xyz for point in model.points3D.values()])
    down = -up_direction(cameras).numpy()
    first = cameras[0].viewmat[:3, :3].numpy()
    level_axis = first[0] if abs(first[0] @ down) < 0.9 else first[1]
    forward = np.cross(level_axis, down)
    forward /= np.linalg.norm(forward)
    rotation = np.stack([np.cross(down, forward), down, forward])
    scale = _VIEWING_DISTANCE / viewing_distance(cameras, torch.from_numpy(points))
    shift = -scale * rotation @ np.median(points, axis=0)
    model.transform(pycolmap.Sim3d(scale, pycolmap.Rotation3d(rotation), shift))


def _camera_of(image: pycolmap.Image) -> Camera:
    viewmat = np.vstack([image.cam_from_world().matrix(), [0, 0, 0, 1]])
    assert image.camera is not None  # a model's images have one
    K = torch.from_numpy(image.camera.calibration_matrix())
    return Camera(torch.from_numpy(viewmat), K, image.camera.width, image.camera.height)
