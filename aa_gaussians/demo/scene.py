"""A small ray tracer and its scene, full of what aliases: wires, spokes, checks and stripes.

It shares nothing with the splatting code but `Camera`. z is up, and the scene is within [-1, 1]^3.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from plyfile import PlyData, PlyElement
from torch import Tensor

from aa_gaussians.camera import Camera

_FLOOR = -0.55
_FENCE_RADIUS, _FENCE_TOP = 0.88, 0.1
_WIRE_RADIUS, _WIRE_SPACING = 0.01, 2 * math.pi / 40
_BALLS = [  # centre, radius, and the two colours of the pattern
    ((0.0, 0.0, 0.0), 0.5, (0.85, 0.12, 0.1), (1.0, 0.95, 0.85)),
    ((0.15, -0.2, 0.68), 0.22, (0.05, 0.25, 0.75), (0.95, 0.8, 0.2)),
]
_BOUND = 1.15
_LIGHT = torch.nn.functional.normalize(torch.tensor([0.5, -0.4, 0.8]), dim=0)
_DISTANCE = 4.0
_FIELD_OF_VIEW = 0.58
_CACHED_RAYS = 1 << 16
_OPENGL_AXES = torch.tensor([1.0, -1.0, -1.0, 1.0])

Size = int | tuple[int, int]
"""A square's side, or width and height."""


def orbit(count: int, size: Size, phase: float = 0.0) -> list[Camera]:
    """Cameras spread evenly above the scene. Another `phase`, up to 1, gives views between them."""
    width, height = (size, size) if isinstance(size, int) else size
    focal = min(width, height) / 2 / math.tan(_FIELD_OF_VIEW / 2)
    cameras = []
    for index in range(count):
        turn = (index + phase) * math.pi * (3 - math.sqrt(5))
        up = 0.1 + 0.8 * (index + phase) / count
        out = math.sqrt(1 - up * up)
        eye = [_DISTANCE * x for x in (out * math.cos(turn), out * math.sin(turn), up)]
        cameras.append(Camera.look_at(eye, (0, 0, -0.1), (0, 0, 1), focal, width, height))
    return cameras


def trace(camera: Camera, samples: int = 3, rays: Tensor | None = None) -> Tensor:
    """The camera's image, [H, W, 4] with straight alpha, from `samples` squared rays a pixel.

    `rays` [H, W, 3], in camera space, replace the camera's own, as for a distorting lens.
    """
    if rays is None:
        rays = camera.scaled(samples).rays()
    elif samples > 1:
        rays = torch.nn.functional.interpolate(
            rays.float().permute(2, 0, 1)[None], scale_factor=samples, mode="bilinear"
        )[0].permute(1, 2, 0)
    height, width = rays.shape[0] // samples, rays.shape[1] // samples
    parts = rays.float().reshape(-1, 3).split(_CACHED_RAYS)
    rgba = torch.cat([_cast(camera, part)[0] for part in parts], dim=1)
    rgba = torch.nn.functional.avg_pool2d(rgba.reshape(4, height * samples, -1), samples)
    rgba[:3] /= rgba[3].clamp_min(1e-6)
    return rgba.permute(1, 2, 0).reshape(height, width, 4).contiguous()


def surface_points(count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Random visible points [count, 3] and their colours, like those of structure from motion."""
    generator = torch.Generator().manual_seed(seed)
    points, colours = [], []
    for camera in orbit(16, 64):
        across = (torch.rand(count // 2 + 16, 2, generator=generator) - 0.5) * _FIELD_OF_VIEW
        rgba, hits = _cast(camera, torch.nn.functional.pad(across, (0, 1), value=1.0))
        points.append(hits)
        colours.append(rgba[:3, rgba[3] > 0].T)
    chosen = torch.randperm(sum(map(len, points)), generator=generator)[:count]
    return torch.cat(points)[chosen], torch.cat(colours)[chosen]


def write_points(path: Path, count: int) -> None:
    """Write seed points as a coloured point cloud."""
    points, colours = surface_points(count)
    columns = [*points.T.numpy(), *(colours.T * 255).round().to(torch.uint8).numpy()]
    dtype = [(name, "f4") for name in "xyz"] + [(name, "u1") for name in ("red", "green", "blue")]
    rows = np.rec.fromarrays(columns, dtype)
    PlyData([PlyElement.describe(rows, "vertex")]).write(path)


def write_dataset(
    folder: Path, size: Size = 200, train_views: int = 40, test_views: int = 4, samples: int = 3
) -> None:
    """Write the scene in the layout of the NeRF synthetic set. Its val views are the test views."""
    folder = Path(folder)
    splits = {"train": orbit(train_views, size), "test": orbit(test_views, size, phase=0.5)}
    for split, cameras in splits.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        frames = []
        for index, camera in enumerate(cameras):
            pixels = (trace(camera, samples) * 255).round().to(torch.uint8)
            Image.fromarray(pixels.numpy()).save(folder / split / f"{index}.png", compress_level=1)
            to_world = camera.viewmat.inverse() * _OPENGL_AXES
            frames.append(
                {"file_path": f"./{split}/{index}", "transform_matrix": to_world.tolist()}
            )
        any_camera = orbit(1, size)[0]
        angle = 2 * math.atan(any_camera.width / 2 / float(any_camera.K[0, 0]))
        text = json.dumps({"camera_angle_x": angle, "frames": frames})
        for name in ("test", "val") if split == "test" else (split,):
            (folder / f"transforms_{name}.json").write_text(text)


def _cast(camera: Camera, rays: Tensor) -> tuple[Tensor, Tensor]:
    """Premultiplied RGBA [4, R] of camera-space rays [R, 3], and the points [hits, 3] they hit."""
    eye = camera.position.float()
    directions = camera.viewmat[:3, :3].float().inverse() @ rays.T
    directions /= directions.square().sum(0).sqrt()
    near = ((eye @ directions).square() > eye @ eye - _BOUND**2).nonzero()[:, 0]
    directions = directions[:, near]

    nearest = torch.full((len(near),), math.inf)
    surface = torch.full((len(near),), -1)
    for index, distance in _distances(eye, directions):
        closer = (distance > 0) & (distance < nearest)  # a miss is NaN
        nearest = torch.where(closer, distance, nearest)
        surface.masked_fill_(closer, index)
    points = eye[:, None] + nearest * directions
    rgba = torch.zeros(4, len(rays))
    for index in range(2 + len(_BALLS)):
        hit = (surface == index).nonzero()[:, 0]
        rgba[:3, near[hit]] = _shade(index, points[:, hit], directions[:, hit])
        rgba[3, near[hit]] = 1
    return rgba, points[:, surface >= 0].T


def _distances(eye: Tensor, directions: Tensor) -> Iterator[tuple[int, Tensor]]:
    """How far each ray goes to surface 0 (the floor), 1 (the fence) and 2 on (the balls)."""
    distance = (_FLOOR - eye[2]) / directions[2]
    radius = (eye[:2, None] + distance * directions[:2]).square().sum(0)
    yield 0, distance.where(radius < 1, math.nan)

    flat = directions[:2].square().sum(0)
    middle = -(eye[:2] @ directions[:2]) / flat
    half = (middle.square() - (eye[:2] @ eye[:2] - _FENCE_RADIUS**2) / flat).sqrt()
    for distance in (middle - half, middle + half):
        x, y, z = eye[:, None] + distance * directions
        # An upright is round: a ray hits the nearest one if it passes close to its axis.
        turn = (torch.atan2(y, x) / _WIRE_SPACING).round() * _WIRE_SPACING
        x, y = x - _FENCE_RADIUS * turn.cos(), y - _FENCE_RADIUS * turn.sin()
        upright = (x * directions[1] - y * directions[0]).square() < _WIRE_RADIUS**2 * flat
        rail = torch.cos((z - _FENCE_TOP + 0.012) * 30) > 0.93
        yield 1, distance.where((upright | rail) & (z > _FLOOR) & (z < _FENCE_TOP), math.nan)

    for index, (centre, ball_radius, _, _) in enumerate(_BALLS):
        offset = torch.tensor(centre) - eye
        middle = offset @ directions
        yield 2 + index, middle - (middle.square() - offset @ offset + ball_radius**2).sqrt()


def _shade(surface: int, points: Tensor, directions: Tensor) -> Tensor:
    """The colours [3, R] of points on one surface."""
    if surface == 1:
        return torch.tensor([[0.1], [0.22], [0.16]]) * (1.4 + points[2])
    if surface == 0:
        normals = torch.tensor([[0.0], [0.0], [1.0]]).expand_as(points)
        pattern = torch.sin(torch.atan2(points[1], points[0]) * 30) > 0
        first, second = (0.3, 0.42, 0.55), (0.92, 0.92, 0.88)
    else:
        centre, radius, first, second = _BALLS[surface - 2]
        normals = (points - torch.tensor(centre)[:, None]) / radius
        bands = torch.sin(normals[2].clamp(-1, 1).asin() * 14)
        if surface == 2:
            bands = bands * torch.sin(torch.atan2(normals[1], normals[0]) * 14)
        pattern = bands > 0
    albedo = torch.where(pattern, torch.tensor(first)[:, None], torch.tensor(second)[:, None])
    facing = _LIGHT @ normals
    light = facing.clamp_min(0)
    for centre, radius, _, _ in _BALLS:
        offset = torch.tensor(centre)[:, None] - points
        along = _LIGHT @ offset
        light = light * ((along <= 0) | (offset.square().sum(0) - along.square() > radius**2))
    mirrored = _LIGHT @ directions - 2 * facing * (normals * directions).sum(0)
    gloss = 0.25 * light * mirrored.clamp_min(0).square().square()
    return (albedo * (0.55 + 0.45 * light) + gloss).clamp(0, 1)
