"""The Gaussians that training starts from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.spatial import KDTree
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import SH_C0, Gaussians

_OPACITY = 0.1
_NEIGHBOURS = 3
_MOST_RANDOM, _FEWEST_RANDOM, _PIXELS_PER_RANDOM = 100_000, 4_000, 1_200


def initial_gaussians(
    cameras: Sequence[Camera],
    points: Tensor | None,
    colours: Tensor | None,
    seed: int,
    half_side: float | None = None,
) -> Gaussians:
    """A round Gaussian at each point, as wide as the distance to its neighbours.

    `colours` are uint8, or floats in [0, 1]. Without points, random ones fill the cube of
    `half_side` as in the papers, or else the space that the cameras look at.
    """
    generator = torch.Generator().manual_seed(seed)
    if points is not None:
        finite = points.isfinite().all(dim=1)
        points, colours = points[finite].float(), None if colours is None else colours[finite]
    if points is None or len(points) <= _NEIGHBOURS:
        colours = None
        if half_side is None:
            points = _points_in_view(cameras, generator)
        else:
            points = half_side * (2 * torch.rand(_MOST_RANDOM, 3, generator=generator) - 1)
    sh = torch.zeros(len(points), 1, 3)
    if colours is not None:
        sh[:, 0] = (colours / (255 if colours.dtype == torch.uint8 else 1) - 0.5) / SH_C0

    return Gaussians(
        means=points,
        quats=torch.tensor([1.0, 0.0, 0.0, 0.0]).repeat(len(points), 1),
        scales=_spacing(points),
        opacities=torch.full((len(points),), _OPACITY),
        sh=sh,
    )


def thinned(scene: Gaussians, most: int, generator: torch.Generator) -> Gaussians:
    """At most that many: a trained scene's largest, or random seeds widened to fill the gaps."""
    if len(scene) <= most:
        return scene
    if scene.method is not None:
        area = scene.opacities * scene.scales.topk(2, dim=1).values.prod(dim=1)
        return scene[area.argsort(descending=True, stable=True)[:most]]
    kept = scene[torch.randperm(len(scene), generator=generator)[:most].to(scene.means.device)]
    if most <= _NEIGHBOURS:
        return kept
    return replace(kept, scales=_spacing(kept.means.cpu()).to(kept.scales))


def _spacing(points: Tensor) -> Tensor:
    """[N, 3]: the root mean square distance to the nearest neighbours, on every axis."""
    distances, _ = KDTree(points).query(points, _NEIGHBOURS + 1, workers=torch.get_num_threads())
    spacing = torch.from_numpy(distances[:, 1:]).square().mean(dim=1).sqrt().float()
    # Repeated points would have no size at all.
    return spacing.clamp_min(1e-3 * spacing.mean())[:, None].repeat(1, 3)


def camera_to_world(cameras: Sequence[Camera]) -> Tensor:
    """[C, 4, 4] in float64."""
    return torch.stack([camera.viewmat.detach() for camera in cameras]).cpu().double().inverse()


def _points_in_view(cameras: Sequence[Camera], generator: torch.Generator) -> Tensor:
    """Random pixels of random cameras, pushed out to around where the cameras' axes meet."""
    pixels = sum(camera.width * camera.height for camera in cameras)
    count = min(max(pixels // _PIXELS_PER_RANDOM, _FEWEST_RANDOM), _MOST_RANDOM)
    poses = camera_to_world(cameras)
    positions, axes = poses[:, :3, 3], poses[:, :3, 2]
    across = torch.eye(3) - axes[..., None] * axes[:, None]
    focus = torch.linalg.pinv(across.sum(0), rtol=1e-3) @ (across @ positions[..., None]).sum(0)
    depths = ((focus.T - positions) * axes).sum(1)
    spread = (positions - positions.mean(0)).norm(dim=1).max().item() or 1.0
    # Cameras that look outward or in parallel have no focus, so the depth is a wide guess.
    converge = bool(depths.median() > 0.2 * spread)
    depths = depths.clamp_min(0.2 * spread) if converge else torch.full_like(depths, 3 * spread)

    chosen = torch.randint(len(cameras), (count,), generator=generator)
    u, v, w = torch.rand(3, count, generator=generator, dtype=torch.float64)
    sizes = torch.tensor([(camera.width, camera.height) for camera in cameras])[chosen]
    inverse_K = torch.stack([camera.K for camera in cameras]).cpu().double().inverse()[chosen]
    rays = (
        inverse_K
        @ torch.stack([u * sizes[:, 0], v * sizes[:, 1], torch.ones_like(u)], 1)[..., None]
    )
    depth = depths[chosen] * (1.5 if converge else 4.0) ** (2 * w - 1)
    return (positions[chosen] + (poses[chosen, :3, :3] @ rays)[..., 0] * depth[:, None]).float()
