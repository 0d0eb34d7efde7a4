"""Each Gaussian's place and size on the screen, as gsplat reports them in its `info`.

The image does not come from these: the kernels project for themselves. Tensors here have the
Gaussians along their last axis, where torch's element-wise operations are fastest.
"""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.rendering.reference import JACOBIAN_MARGIN, MIN_ALPHA

_MOST_SIGMAS = 3.33  # where an opaque splat falls to MIN_ALPHA
_LARGEST_RADIUS = 2.0**30


class Projected(NamedTuple):
    radii: Tensor  # int32, 0 if out of view: [N] as in gsplat 1.4, or [N, 2] as in later ones
    means2d: Tensor  # [N, 2]
    depths: Tensor  # [N]
    conics: Tensor  # [N, 3]
    opacities: Tensor  # [N]
    seen: Tensor  # [N]
    clipped: Tensor  # [N], beyond the far plane or under the least radius


def project(
    scene: Gaussians, camera: Camera, method: Method, far_plane: float, radius_clip: float
) -> Projected:
    viewmat, K = (m.to(scene.means, non_blocking=True) for m in (camera.viewmat, camera.K))
    focal, centre = K.diagonal()[:2, None], K[:2, 2:]
    size = torch.tensor([[camera.width], [camera.height]]).to(K, non_blocking=True)
    points = torch.addmm(viewmat[:3, 3:], viewmat[:3, :3], scene.means.T)
    if camera.projection == "pinhole":
        margins = (-JACOBIAN_MARGIN, 1 + JACOBIAN_MARGIN)
        low, high = ((edge * size - centre) / focal for edge in margins)
        in_front, places, jacobian = _pinhole(points, camera.near, low, high)
    else:
        in_front, places, jacobian = _fisheye(points, camera.near)
    means2d = places * focal + centre
    across, down = _in_own_axes((focal[..., None] * viewmat[:3, :3].T) @ jacobian, scene)

    xx, xy, yy = (across * across).sum(0), (across * down).sum(0), (down * down).sum(0)
    plain = (xx * yy - xy * xy).clamp_min(0)
    added = method.screen_variance
    determinant = (plain + added * (xx + yy + added)).clamp_min(1e-20)
    xx, yy, opacities = xx + added, yy + added, scene.opacities
    if method.traits.compensate:
        opacities = opacities * (plain / determinant).clamp_min(1e-20).sqrt()

    with torch.no_grad():
        radii = _radii(xx, yy, determinant, opacities)
        clipped = (points[2] > far_plane) | (radii.amax(0) <= radius_clip)
        inside = (means2d + radii > 0) & (means2d - radii < size)
        seen = in_front & inside[0] & inside[1] & ~clipped
        radii = radii.where(seen, 0).clamp_max(_LARGEST_RADIUS).int().T.squeeze(1)
    conics = torch.stack([yy, -xy, xx]) / determinant
    return Projected(radii, means2d.T, points[2], conics.T, opacities, seen, clipped)


def _pinhole(points: Tensor, near: float, low: Tensor, high: Tensor) -> tuple[Tensor, ...]:
    """Which points show, their places at a focal length of 1, and those's Jacobian [2, 3, N]."""
    in_front = points[2] > near
    inverse = points[2].where(in_front, 1).reciprocal()
    places = points[:2] * inverse
    x, y = places.clamp(low, high) * -inverse
    zero = torch.zeros_like(x)
    return in_front, places, torch.stack([inverse, zero, x, zero, inverse, y]).unflatten(0, (2, 3))


def _fisheye(points: Tensor, near: float) -> tuple[Tensor, ...]:
    x, y, z = points
    x = x + 1e-12  # the axis has no direction of its own
    radius = torch.hypot(x, y)
    angle, squared = torch.atan2(radius, z), radius * radius + z * z
    c, s = x / radius, y / radius
    outward = torch.stack([z * c, z * s, -radius]) / squared
    around = torch.stack([-s, c, torch.zeros_like(c)]) * (angle / radius)
    jacobian = torch.stack([c * outward - s * around, s * outward + c * around])
    return squared > near * near, torch.stack([c, s]) * angle, jacobian


def _in_own_axes(rows: Tensor, scene: Gaussians) -> Tensor:
    """`rows` [2, 3, N] times each Gaussian's rotation and scales."""
    quats = scene.quats.T.contiguous()
    quats = quats * (quats * quats).sum(0).clamp_min(1e-30).rsqrt()
    w, x, y, z = quats
    (a, b, c), scales = rows.unbind(1), scene.scales.T.contiguous()
    # Two cross products with (x, y, z), written out: torch's own is far slower on a CPU.
    p, q, r = 2 * (y * c - z * b), 2 * (z * a - x * c), 2 * (x * b - y * a)
    turned = (a - w * p + y * r - z * q, b - w * q + z * p - x * r, c - w * r + x * q - y * p)
    return torch.stack(turned, dim=1) * scales


def _radii(xx: Tensor, yy: Tensor, determinant: Tensor, opacities: Tensor) -> Tensor:
    """[2, N] where gsplat bounds a splat by a box that follows its opacity, or else [1, N]."""
    if has_two_radii():
        sigmas = (2 * (opacities / MIN_ALPHA).clamp_min(1).log()).sqrt().clamp_max(_MOST_SIGMAS)
        return (sigmas * torch.stack([xx, yy]).sqrt()).ceil()
    middle = (xx + yy) / 2
    largest = middle + (middle * middle - determinant).clamp_min(0.01).sqrt()
    return (3 * largest.sqrt()).ceil()[None]


def has_two_radii() -> bool:
    """gsplat 1.5 changed the shape of the radii, and the strategies that read them with it."""
    version = getattr(sys.modules.get("gsplat"), "__version__", None) or _installed_version()
    return version is None or tuple(map(int, version.split(".")[:2])) >= (1, 5)


@functools.cache
def _installed_version() -> str | None:
    try:
        return importlib.metadata.version("gsplat")
    except importlib.metadata.PackageNotFoundError:
        return None
