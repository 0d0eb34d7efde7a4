"""A ray-traced yard between four walls, under the sky or a ceiling, written as a capture."""

import json
import math

import cv2
import numpy as np
import plyfile
import torch

from aa_gaussians import Camera

HALF, TOP = 4.0, 2.6  # the walls stand at x, y = ±HALF, and reach from z = 0 to TOP
SKY = (0.62, 0.78, 1.0)
_NOISE = np.random.default_rng(0).random((64, 64, 3)).astype(np.float32)


def cameras(count=24, phase=0.0, size=(96, 64)):
    """On a circle, looking across it and a little up."""
    made = []
    for index in range(count):
        angle = 2 * math.pi * (index + phase) / count
        x, y = math.cos(angle), math.sin(angle)
        eye = (1.5 * x, 1.5 * y, 1.2 + 0.3 * math.sin(5 * angle))
        made.append(Camera.look_at(eye, (-4 * x, -4 * y, 1.8), (0, 0, 1), 0.75 * size[0], *size))
    return made


def off_surface(points):
    """How far each point [N, 3] is from the nearest wall or the ground."""
    return np.minimum(np.abs(HALF - np.abs(points[:, :2]).max(axis=1)), np.abs(points[:, 2]))


def trace(camera, above=SKY, paint=None, texture=0.5):
    """The colours, the depth (0 above the walls) and the points seen.

    `paint` is a plain colour for the upper two thirds of the walls.
    """
    eye, rays = camera.position.numpy(), (camera.rays() @ camera.viewmat[:3, :3]).numpy()
    with np.errstate(divide="ignore"):
        to_wall = ((np.sign(rays[..., :2]) * HALF - eye[:2]) / rays[..., :2]).min(axis=2)
        depth = np.minimum(to_wall, np.where(rays[..., 2] < 0, -eye[2] / rays[..., 2], np.inf))
    points = eye + rays * depth[..., None]
    x, y, z = np.moveaxis(points, 2, 0).astype(np.float32)
    u, v = 3 * (x + 0.8 * y) + 32, 3 * (z + 0.6 * x - 0.7 * y) + 32
    rgb = 0.4 + texture * (cv2.remap(_NOISE, u, v, cv2.INTER_CUBIC) - 0.5)
    if paint:
        rgb[z > TOP / 3] = paint
    rgb[z > TOP], depth[z > TOP] = above, 0
    return rgb, depth, points


def write_yard(folder, expose=lambda index, rgb: rgb, depth_unit=None, points=300, **looks):
    """With a `depth_unit`, it has depth maps that count in it. Millimetres are expected."""
    (folder / "images").mkdir(parents=True)
    frames, seen = [], []
    for index, camera in enumerate(cameras()):
        rgb, depth, hits = trace(camera, **looks)
        (focal, _, cx), (_, _, cy), _ = camera.K.tolist()
        pose = camera.viewmat.inverse() * torch.tensor([1, -1, -1, 1])
        frame = {"file_path": f"images/{index:02d}.png", "transform_matrix": pose.tolist()}
        frame |= {"fl_x": focal, "fl_y": focal, "cx": cx, "cy": cy}
        frames.append(frame | {"w": camera.width, "h": camera.height})
        pixels = (255 * expose(index, rgb).clip(0, 1)).round().astype(np.uint8)
        cv2.imwrite(str(folder / frame["file_path"]), pixels[..., ::-1])
        if depth_unit:
            frames[-1]["depth_file_path"] = name = f"depth{index:02d}.png"
            cv2.imwrite(str(folder / name), (depth / depth_unit).round().astype(np.uint16))
        textured = (depth > 0) & (hits[..., 2] < (TOP / 3 if looks.get("paint") else TOP))
        seen.append(np.hstack([hits[textured], 255 * rgb[textured].clip(0, 1)]))
    listing = {"frames": frames}
    if points:
        chosen = np.random.default_rng(0).choice(np.vstack(seen), points)
        columns = [*chosen[:, :3].T, *chosen[:, 3:].T.astype(np.uint8)]
        vertices = np.rec.fromarrays(columns, names="x,y,z,red,green,blue")
        plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")]).write(folder / "pc.ply")
        listing["ply_file_path"] = "pc.ply"
    (folder / "transforms.json").write_text(json.dumps(listing))
    return folder
