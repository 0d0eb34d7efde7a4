"""Where to look at a scene from, which way up, and what box holds it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from aa_gaussians.camera import Camera
from aa_gaussians.export.box import Box
from aa_gaussians.gaussians import Gaussians, rotations
from aa_gaussians.rendering.render import render
from aa_gaussians.upright import up_direction

_SAMPLES = 20_000
_OCCLUDERS = 100_000
_CANDIDATES = 24  # of the training cameras
_THUMBNAIL = 48
_ANGLE = 0.9
_AS_GOOD = 0.9  # of the best view's score
_OBJECT_SPREAD, _OBJECT_COARSENING = 2.0, 4.0
"""An object has nearly all its Gaussians within this many times their median distance from its
middle, and its outer ones are at most this many times as large as its inner ones."""


@dataclass(frozen=True, eq=False)
class Viewpoint:
    """A camera that orbits `target`, whatever the shape of its window."""

    eye: np.ndarray
    target: np.ndarray
    up: np.ndarray
    angle: float = _ANGLE
    """The field of view across the window's shorter side, in radians."""

    @property
    def distance(self) -> float:
        return float(np.linalg.norm(self.target - self.eye))

    @property
    def near(self) -> float:
        """A near plane to suit the scene, whose units may be any."""
        return self.distance / 200

    def vertical_angle(self, aspect: float) -> float:
        return 2 * math.atan(math.tan(self.angle / 2) / min(max(aspect, 0.3), 1))

    def camera(self, width: int, height: int) -> Camera:
        focal = min(width, height) / 2 / math.tan(self.angle / 2)
        eye, target, up = (each.tolist() for each in (self.eye, self.target, self.up))
        return replace(Camera.look_at(eye, target, up, focal, width, height), near=self.near)


def up_of(scene: Gaussians, cameras: Sequence[Camera] = ()) -> tuple[np.ndarray, bool]:
    """The unit vector that points up, and whether it is known and not just guessed."""
    if scene.up is not None:
        return np.array(scene.up), True
    return (up_direction(cameras).numpy(), True) if cameras else (_guess_up(scene), False)


def guess_note(up: np.ndarray) -> str:
    direction = " ".join(f"{value:.2g}" for value in up.round(2) + 0)
    return f"The file does not record which way is up; the guess is {direction}."


def _guess_up(scene: Gaussians) -> np.ndarray:
    """Up in a file that does not record it, from the flat Gaussians on floors and tables.

    COLMAP leaves -y within about 45 degrees of up. Blender has an object at the origin, and +z up.
    """
    sample = _sample(scene)
    minus_y, plus_z = np.array([0.0, -1.0, 0.0]), np.array([0.0, 0.0, 1.0])
    if len(sample) == 0:
        return minus_y
    sides, order = sample.scales.sort(dim=1)
    normals = rotations(sample.quats)[torch.arange(len(sample)), :, order[:, 0]].double().numpy()
    flatness = (sample.opacities * (1 - sides[:, 0] / sides[:, 1]).nan_to_num()).numpy()

    def votes(axis: np.ndarray, sharpness: float = 12) -> np.ndarray:
        return flatness * np.exp(sharpness * (np.square(normals @ axis) - 1))

    points = sample.means.double().numpy()
    middle = np.median(points, axis=0)
    radius = np.quantile(np.linalg.norm(points - middle, axis=1), 0.8)
    at_origin = np.linalg.norm(middle[:2]) < 0.4 * radius and abs(middle[2]) < 1.2 * radius
    if at_origin and votes(plus_z).sum() > 1.5 * votes(minus_y).sum():
        return plus_z
    up = minus_y
    for sharpness in [3] * 3 + [6] * 10 + [12] * 10:  # climb to the nearest common normal
        up = _unit((votes(up, sharpness) * (normals @ up)) @ normals + 1e-12 * up)
    # Chance gives any direction 4% of the votes.
    level_ground = votes(up).sum() > 0.08 * flatness.sum()
    tilt = math.degrees(math.acos(min(up @ minus_y, 1)))
    return up if level_ground and 3 < tilt < 50 else minus_y


def first_view(scene: Gaussians, up: np.ndarray, cameras: Sequence[Camera] = ()) -> Viewpoint:
    """The training camera that shows most. Without any, an object whole or a place from within."""
    if cameras:
        chosen = np.unique(np.linspace(0, len(cameras) - 1, _CANDIDATES).astype(int))
        views = [from_camera(cameras[index], up) for index in chosen]
    else:
        views, whole = _around(_sample(scene), up)
        if whole:  # from the front, unless the photos were clearly taken from another side
            scores = np.array([score for score, _ in judge(scene, views)])
            return views[0 if scores[0] >= _AS_GOOD * scores.max() else scores.argmax()]
    return max(judge(scene, views), key=lambda pair: pair[0])[1]


def judge(scene: Gaussians, views: Sequence[Viewpoint]) -> list[tuple[float, Viewpoint]]:
    """How much each view shows, and that view with its target on what is in the middle of it."""
    sample, occluders = _sample(scene), _occluders(scene)
    return [_judged(view, occluders, sample) for view in views]


def box_around(scene: Gaussians, up: np.ndarray) -> Box:
    """A level box that holds the scene but for its strays."""
    nearest_axis = np.eye(3)[np.abs(up).argmax()] * np.sign(up[np.abs(up).argmax()])
    turn = Rotation.align_vectors(up, nearest_axis)[0].as_matrix()
    points = _sample(scene).means.double().numpy() @ turn
    points = points if len(points) else np.array([[-1.0] * 3, [1.0] * 3])
    least, low, high, most = np.quantile(points, [0, 0.05, 0.95, 1], axis=0)
    margin = (high - low).max() or 1.0
    low, high = np.maximum(least, low - margin / 4), np.minimum(most, high + margin / 4)
    parts = (turn @ (low + high) / 2, high - low + margin / 20, turn)
    return Box(*map(torch.from_numpy, parts))


def _sample(scene: Gaussians) -> Gaussians:
    """Some of the Gaussians that show, on the CPU."""
    sample = scene[:: max(1, len(scene) // _SAMPLES)].to("cpu")
    sample = sample[sample.means.isfinite().all(dim=1) & sample.scales.isfinite().all(dim=1)]
    return sample[sample.opacities >= sample.opacities.nanmedian() / 2]


def _occluders(scene: Gaussians) -> Gaussians:
    """The Gaussians that hide most, so that judging a view is quick at any count."""
    cover = (scene.opacities * scene.scales.square().sum(dim=1)).nan_to_num()
    return scene[cover.topk(min(len(scene), _OCCLUDERS), sorted=False).indices]


def from_camera(camera: Camera, up: np.ndarray) -> Viewpoint:
    """The camera made level, with its target one unit ahead."""
    eye = camera.position.double().numpy()
    _, down, forward = (_unit(row) for row in camera.viewmat[:3, :3].double().numpy())
    if abs(forward @ up) > 0.999:  # an orbit has no heading at its poles
        forward = _unit(forward - 0.05 * down)
    half = min(camera.width / float(camera.K[0, 0]), camera.height / float(camera.K[1, 1])) / 2
    angle = 2 * math.atan(half) if camera.projection == "pinhole" else math.inf
    return Viewpoint(eye, eye + forward, up, min(angle, 1.3))


def _around(sample: Gaussians, up: np.ndarray) -> tuple[list[Viewpoint], bool]:
    """Views of a scene's subject, and whether it is an object that they show whole."""
    back = -np.eye(3)[1 if abs(up[2]) > 0.8 else 2]
    back = _unit(back - up * (back @ up))

    def view(target: np.ndarray, distance: float, turn: float, rise: float) -> Viewpoint:
        level = math.cos(turn) * back + math.sin(turn) * np.cross(up, back)
        eye = target + distance * (math.cos(rise) * level + math.sin(rise) * up)
        return Viewpoint(eye, target, up)

    turns = np.linspace(0, 2 * math.pi, 8, endpoint=False)
    points = sample.means.double().numpy() if len(sample) else np.zeros((1, 3))
    middle = np.quantile(points, [0.02, 0.98], axis=0).mean(axis=0)
    radius = np.quantile(np.linalg.norm(points - middle, axis=1), 0.99)
    sizes = sample.scales.median(dim=1).values.numpy() if len(sample) else np.ones(1)
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    near, half, far, most = np.quantile(distances, [0.2, 0.5, 0.8, 0.98])
    inner, outer = np.median(sizes[distances <= near]), np.median(sizes[distances >= far])
    if most <= _OBJECT_SPREAD * half and outer <= _OBJECT_COARSENING * inner:
        radius = (radius + 2 * float(np.median(sizes))) or 1.0
        distance = 1.05 * radius / math.sin(_ANGLE / 2)
        return [view(middle, distance, turn, 0.4) for turn in turns + 0.4], True
    # Gaussians are finest where the photos were taken from close by, which is the subject.
    fine = points[sizes <= np.quantile(sizes, 0.25)]
    subject = np.median(fine, axis=0)
    reach = np.median(np.linalg.norm(fine - subject, axis=1)) or most
    places = itertools.product((reach, 1.7 * reach, 3 * reach), turns, (0.05, 0.4))
    return [view(subject, *place) for place in places], False


def _judged(view: Viewpoint, occluders: Gaussians, sample: Gaussians) -> tuple[float, Viewpoint]:
    camera = view.camera(_THUMBNAIL * 4 // 3, _THUMBNAIL)
    with torch.no_grad():
        image = render(occluders, camera, "classic")
    surface = image.depth.where(image.alpha > 0.5, math.inf).cpu()
    local = sample.means @ camera.viewmat[:3, :3].T + camera.viewmat[:3, 3]
    depths = local[:, 2]
    places = (local @ camera.K.T)[:, :2] / depths[:, None]
    size = torch.tensor([camera.width, camera.height])
    inside = (depths > 0) & ((places >= 0) & (places < size)).all(dim=1)
    (x, y), depths = places[inside].long().T, depths[inside]
    seen = depths < 1.15 * surface[y, x]
    x, y, depths = x[seen], y[seen], depths[seen]
    if len(depths) == 0:
        return 0.0, view
    # The root favours detail all over the image to the same detail in one corner.
    score = float(torch.bincount(y // 4 * camera.width + x // 4).sqrt().sum())
    off_centre = torch.hypot(x + 0.5 - camera.width / 2, y + 0.5 - camera.height / 2)
    central = depths[off_centre <= max(_THUMBNAIL / 6, float(off_centre.min()))]
    target = view.eye + _unit(view.target - view.eye) * float(central.median())
    return score, Viewpoint(view.eye, target, view.up, view.angle)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
