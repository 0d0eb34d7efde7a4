"""The camera that `render` looks through."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

Projection = Literal["pinhole", "fisheye", "equirectangular"]

NEAR = 0.01
"""The default near plane."""
MAX_SIDE = 32768
MAX_PIXELS = 1 << 28
"""Keeps every index into an RGBA image within 31 bits."""


@dataclass(frozen=True, eq=False)
class Camera:
    """A view with OpenCV axes (x right, y down, z forward). Pixel centres are at half-integers.

    With (u, v) = ((x - cx) / fx, (y - cy) / fy), a pinhole's ray is (u, v, 1), a fisheye's is
    |(u, v)| radians off the axis, and an equirectangular one has longitude u and latitude v.
    """

    viewmat: Tensor  # [4, 4], world to camera
    K: Tensor  # [3, 3]
    width: int
    height: int
    projection: Projection = "pinhole"
    near: float = NEAR  # nothing nearer than this is drawn

    @staticmethod
    def look_at(
        eye: Sequence[float],
        target: Sequence[float],
        up: Sequence[float],
        focal: float,
        width: int,
        height: int,
    ) -> Camera:
        """A pinhole at `eye` with its principal point in the middle."""
        position = np.asarray(eye, dtype=np.float64)
        forward = np.asarray(target) - position
        right = np.cross(forward, up)
        axes = np.stack([right, np.cross(forward, right), forward])
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        viewmat = torch.eye(4)
        viewmat[:3] = torch.from_numpy(np.column_stack([axes, -axes @ position]))
        K = torch.tensor([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1.0]])
        return Camera(viewmat, K, width, height)

    @property
    def position(self) -> Tensor:
        """The camera's centre in the world, [3]."""
        return -torch.linalg.solve(self.viewmat[:3, :3], self.viewmat[:3, 3])

    def scaled(self, factor: float) -> Camera:
        """The same view with `factor` times the focal length; a partial last pixel is dropped."""
        K = self.K * self.K.new_tensor([[factor], [factor], [1.0]])
        width, height = (max(1, math.floor(n * factor + 1e-6)) for n in (self.width, self.height))
        return replace(self, K=K, width=width, height=height)

    def rays(self) -> Tensor:
        """Each pixel's direction in camera space, [H, W, 3]: z is 1 for a pinhole, else unit.

        Pixels that lie beyond the whole sphere get zeros.
        """
        K = self.K
        u = (torch.arange(self.width).to(K) + 0.5 - K[0, 2]) / K[0, 0]
        v = (torch.arange(self.height).to(K) + 0.5 - K[1, 2]) / K[1, 1]
        u, v = torch.meshgrid(u, v, indexing="xy")
        if self.projection == "pinhole":
            return torch.stack([u, v, torch.ones_like(u)], dim=-1)
        if self.projection == "equirectangular":
            exists = (u.abs() <= math.pi) & (v.abs() <= math.pi / 2)
            rays = torch.stack([v.cos() * u.sin(), v.sin(), v.cos() * u.cos()], dim=-1)
            return rays * exists[..., None]
        angle = torch.hypot(u, v)
        sinc = torch.sinc(angle / math.pi)
        return (
            torch.stack([u * sinc, v * sinc, angle.cos()], dim=-1) * (angle <= math.pi)[..., None]
        )

    def validate(self) -> None:
        """Raise an error that names the first field that no image can be made with."""
        for name, side in (("width", self.width), ("height", self.height)):
            if not isinstance(side, Integral):
                raise TypeError(f"camera.{name} must be an integer, not {side!r}")
            if not 1 <= side <= MAX_SIDE:
                raise ValueError(f"camera.{name} must be from 1 to {MAX_SIDE}, not {side}")
        if self.width * self.height > MAX_PIXELS:
            raise ValueError(
                f"camera.width x camera.height is {self.width} x {self.height}, "
                f"over the limit of {MAX_PIXELS} pixels"
            )
        if self.projection not in get_args(Projection):
            raise ValueError(
                f"camera.projection must be one of {get_args(Projection)}, not {self.projection!r}"
            )
        if not isinstance(self.near, Real) or not 0 < self.near < math.inf:
            raise ValueError(f"camera.near must be a positive number, not {self.near!r}")
        viewmat, K = _finite_matrix("viewmat", self.viewmat, 4), _finite_matrix("K", self.K, 3)
        if np.abs(viewmat[3] - (0, 0, 0, 1)).max() > 1e-2:
            raise ValueError(f"camera.viewmat must end in the row 0 0 0 1, not {viewmat[3]}")
        linear = viewmat[:3, :3]
        if abs(np.linalg.det(linear)) <= 1e-6 * np.linalg.norm(linear) ** 3:
            raise ValueError("camera.viewmat is singular")
        if K[0, 0] <= 0 or K[1, 1] <= 0:
            raise ValueError(f"camera.K needs positive focal lengths, not {K[0, 0]}, {K[1, 1]}")
        if np.abs([K[0, 1], K[1, 0], K[2, 0], K[2, 1], K[2, 2] - 1]).max() > 1e-5:
            raise ValueError("camera.K must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")


def _finite_matrix(name: str, matrix: Tensor, side: int) -> np.ndarray:
    if not isinstance(matrix, Tensor) or not matrix.is_floating_point():
        found = getattr(matrix, "dtype", "")
        raise TypeError(
            f"camera.{name} must be a floating-point tensor, not {type(matrix).__name__} {found}"
        )
    if matrix.shape != (side, side):
        raise ValueError(f"camera.{name} must be [{side}, {side}], not {list(matrix.shape)}")
    if matrix.is_meta:
        raise ValueError(f"camera.{name} is on the meta device, which holds no values")
    values = matrix.double().numpy(force=True)
    if not np.isfinite(values).all():
        raise ValueError(f"camera.{name} has a non-finite value")
    return values
