"""nerfstudio's cameras as ours."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from nerfstudio.cameras.camera_utils import radial_and_tangential_undistort
from nerfstudio.cameras.cameras import Cameras, CameraType
from torch import Tensor

from aa_gaussians.camera import Camera, Projection

_PROJECTIONS: dict[int, Projection] = {
    CameraType.PERSPECTIVE.value: "pinhole",
    CameraType.FISHEYE.value: "fisheye",
    CameraType.EQUIRECTANGULAR.value: "equirectangular",
}


def viewmat_of(camera_to_worlds: Tensor) -> Tensor:
    """World to camera [..., 4, 4] with OpenCV axes, from nerfstudio's OpenGL poses [..., 3, 4]."""
    poses = camera_to_worlds[..., :3, :]
    rotation = (poses[..., :3] * poses.new_tensor([1.0, -1.0, -1.0])).mT
    top = torch.cat([rotation, -rotation @ poses[..., 3:]], dim=-1)
    bottom = poses.new_tensor([0.0, 0.0, 0.0, 1.0]).expand(*poses.shape[:-2], 1, 4)
    return torch.cat([top, bottom], dim=-2)


def to_cameras(cameras: Cameras) -> list[Camera]:
    """Each camera on the CPU, without its distortion."""
    viewmats = viewmat_of(cameras.camera_to_worlds.reshape(-1, 3, 4).float().cpu())
    fields = ("camera_type", "fx", "fy", "cx", "cy", "width", "height")
    rows = zip(*(getattr(cameras, name).flatten().tolist() for name in fields), strict=True)
    converted = []
    for viewmat, (kind, fx, fy, cx, cy, width, height) in zip(viewmats, rows, strict=True):
        if kind not in _PROJECTIONS:
            raise ValueError(
                f"{CameraType(kind).name} cameras are not supported; "
                "use a perspective, fisheye or equirectangular one"
            )
        if kind == CameraType.EQUIRECTANGULAR.value:  # nerfstudio counts pixels per half turn
            fx, fy = fx / math.pi, fy / math.pi
        K = torch.tensor([[fx, 0, cx], [0, fy, cy], [0, 0, 1.0]])
        converted.append(Camera(viewmat, K, int(width), int(height), _PROJECTIONS[kind]))
    return converted


def to_camera(cameras: Cameras, index: int = 0) -> Camera:
    """One camera on the CPU, without its distortion."""
    return to_cameras(cameras[index] if cameras.shape else cameras)[0]


def lens_rays(cameras: Cameras, index: int = 0) -> Tensor | None:
    """The rays [H, W, 3] of a distorted camera, as `Camera.rays` gives them; else None."""
    camera = to_camera(cameras, index)
    if cameras.distortion_params is None or camera.projection == "equirectangular":
        return None
    params = cameras.distortion_params
    params = params.reshape(-1, params.shape[-1])[index]
    if not params.any():
        return None
    return _undistorted_rays(
        tuple(camera.K.flatten().tolist()),
        camera.width,
        camera.height,
        camera.projection,
        tuple(params.tolist()),
    )


@lru_cache(maxsize=2)  # a capture's frames usually share one lens
def _undistorted_rays(
    K: tuple[float, ...], width: int, height: int, projection: Projection, params: tuple[float, ...]
) -> Tensor:
    plane = Camera(torch.eye(4), torch.tensor(K).reshape(3, 3), width, height).rays()[..., :2]
    rows = [radial_and_tangential_undistort(part, torch.tensor(params)) for part in plane.split(32)]
    plane = torch.cat(rows)
    if projection == "pinhole":
        return torch.nn.functional.pad(plane, (0, 1), value=1.0)
    angle = plane.norm(dim=-1, keepdim=True)
    return torch.cat([plane * torch.sinc(angle / math.pi), angle.cos()], dim=-1)
