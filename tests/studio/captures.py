"""Writes the ray-traced demo scene as the kinds of dataset that people bring."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import plyfile
import torch
from nerfstudio.cameras.cameras import CAMERA_MODEL_TO_TYPE, Cameras
from nerfstudio.data.utils import colmap_parsing_utils as colmap
from PIL import Image

from aa_gaussians import Camera
from aa_gaussians.demo.scene import orbit, surface_points, trace

SIZE = 48
VIEWS = 20
OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])
DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")


@dataclass(frozen=True, eq=False)
class Shot:
    """A photo to take: a pose, and a lens in the keys of transforms.json."""

    viewmat: torch.Tensor
    lens: dict
    extra: dict = field(default_factory=dict)

    def with_lens(self, **changes):
        return replace(self, lens=self.lens | changes)

    def to_world(self, scale=1.0, offset=(0, 0, 0)):
        pose = np.linalg.inv(self.viewmat.double().numpy()) @ OPENGL
        pose[:3, 3] = pose[:3, 3] * scale + offset
        return pose

    def rgba(self):
        return _photograph(self)

    def rgb(self):
        """On black."""
        rgba = self.rgba().astype(float)
        return (rgba[..., :3] * rgba[..., 3:] / 255).round().astype(np.uint8)


@cache
def _photograph(shot, samples=3):
    """Through nerfstudio's own rays, so that our lens model is not checked against itself."""
    lens = shot.lens
    camera = Cameras(
        torch.from_numpy(OPENGL[:3]).float(),
        *(float(lens[key] * samples) for key in ("fl_x", "fl_y", "cx", "cy")),
        width=lens["w"] * samples,
        height=lens["h"] * samples,
        distortion_params=torch.tensor([float(lens.get(key, 0)) for key in DISTORTION_KEYS]),
        camera_type=CAMERA_MODEL_TO_TYPE[lens.get("camera_model", "OPENCV")],
    )
    if lens.keys() & {"camera_model", *DISTORTION_KEYS}:
        rays = camera.generate_rays(0).directions
    else:  # the same, much sooner
        K = camera.get_intrinsics_matrices()
        rays = Camera(shot.viewmat, K, lens["w"] * samples, lens["h"] * samples).rays()
    fine = trace(Camera(shot.viewmat, torch.eye(3), 1, 1), samples=1, rays=rays)
    fine[..., :3] *= fine[..., 3:]
    rgba = fine.view(lens["h"], samples, lens["w"], samples, 4).mean(dim=(1, 3))
    rgba[..., :3] /= rgba[..., 3:].clamp_min(1e-6)
    return (rgba * 255).round().byte().numpy()


@cache
def shots(count=VIEWS, size=SIZE):
    made = []
    for camera in orbit(count, size):
        (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
        lens = {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "w": camera.width, "h": camera.height}
        made.append(Shot(camera.viewmat, lens))
    return tuple(made)


def wide_shots(lens, count=VIEWS, turn=0.9):
    """Close to the scene and turned away from it, so that it spans several faces of the cube."""
    made = []
    for index, camera in enumerate(orbit(count, SIZE)):
        near = Camera.look_at((camera.position / 2).tolist(), (0, 0, 0), (0, 0, 1), 1, 1, 1)
        c, s = math.cos(turn * (-1) ** index), math.sin(turn * (-1) ** index)
        yaw = torch.tensor([[c, 0, s, 0], [0, 1, 0, 0], [-s, 0, c, 0], [0, 0, 0, 1.0]])
        made.append(Shot(yaw @ near.viewmat, lens))
    return made


@cache
def seed_points():
    positions, colours = surface_points(1500)
    return positions.double().numpy(), (colours * 255).byte().numpy()


def save_rgb(shot, path):
    Image.fromarray(shot.rgb()).save(path)


def write_transforms(folder, taken, save=save_rgb, scale=1.0, offset=(0, 0, 0), points=True, **top):
    """As ns-process-data does, with a lens for each frame."""
    (folder / "images").mkdir(parents=True)
    frames = []
    for index, shot in enumerate(taken):
        name = f"images/{index:03d}.png"
        save(shot, folder / name)
        pose = shot.to_world(scale, offset).tolist()
        frames.append({"file_path": name, "transform_matrix": pose, **shot.lens, **shot.extra})
    if points:
        positions, colours = seed_points()
        columns = [*(positions * scale + offset).T, *colours.T]
        vertices = np.rec.fromarrays(columns, names="x,y,z,red,green,blue")
        plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")]).write(folder / "pc.ply")
        top["ply_file_path"] = "pc.ply"
    (folder / "transforms.json").write_text(json.dumps({**top, "frames": frames}))
    return folder


def write_blender(folder, scale=1.0, offset=(0, 0, 0)):
    taken = shots()
    angle = 2 * math.atan(SIZE / 2 / taken[0].lens["fl_x"])
    for split, chosen in {"train": taken, "test": taken[3::8]}.items():
        (folder / split).mkdir(parents=True)
        frames = []
        for index, shot in enumerate(chosen):
            Image.fromarray(shot.rgba()).save(folder / split / f"r_{index}.png")
            pose = shot.to_world(scale, offset).tolist()
            frames.append({"file_path": f"./{split}/r_{index}", "transform_matrix": pose})
        listing = {"camera_angle_x": angle, "frames": frames}
        (folder / f"transforms_{split}.json").write_text(json.dumps(listing))
    return folder


def write_colmap(folder, taken, suffix, model="sparse/0", scale=1.0, offset=(0, 0, 0), points=True):
    (folder / "images").mkdir(parents=True)
    (folder / model).mkdir(parents=True)
    cameras, images = {}, {}
    for index, shot in enumerate(taken, 1):
        save_rgb(shot, folder / "images" / f"{index:03d}.png")
        keys = ("fl_x", "fl_y", "cx", "cy", "k1", "k2", "p1", "p2")
        params = np.array([shot.lens.get(key, 0.0) for key in keys])
        cameras[index] = colmap.Camera(index, "OPENCV", shot.lens["w"], shot.lens["h"], params)
        pose = shot.to_world(scale, offset) @ OPENGL
        quaternion = colmap.rotmat2qvec(pose[:3, :3].T)
        shift = -colmap.qvec2rotmat(quaternion) @ pose[:3, 3]
        no_points = np.zeros((0, 2)), np.zeros(0, int)
        images[index] = colmap.Image(
            index, quaternion, shift, index, f"{index:03d}.png", *no_points
        )
    one = np.array([1])
    cloud = {
        index: colmap.Point3D(index, position * scale + offset, colour, 0.0, one, one)
        for index, (position, colour) in enumerate(zip(*seed_points(), strict=True))
        if points
    }
    colmap.write_model(cameras, images, cloud, str(folder / model), ext=suffix)
    return folder


def edit_listing(folder, edit, name="transforms.json"):
    listing = json.loads((folder / name).read_text())
    edit(listing)
    (folder / name).write_text(json.dumps(listing))
    return folder
