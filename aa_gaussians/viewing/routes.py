"""Smooth routes for a camera: around a scene, or the way that its photos were taken."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.viewing.framing import Viewpoint, from_camera, judge

_STEP = 0.02
"""Routes are measured by how far they move the image, in radians. This is between two stations."""
_SMOOTHING = 0.15
_WIDEST_GAP = math.radians(100)
"""An orbit goes all the way round unless it would cross a wider gap between the cameras."""
_SECTORS = 24
_JUDGED_STRIDE = 10  # of an orbit's 361 stations
_IN_SIGHT = 0.6
"""A view that shows less than this share of what a good one does is blocked, or off the scene."""


@dataclass(frozen=True)
class Route:
    """Stations [N, 5] of x, y, z, heading and pitch, in axes whose z is the view's up."""

    stations: np.ndarray
    view: Viewpoint
    """Gives up, the field of view, and how far away the scene is."""
    closed: bool

    @property
    def length(self) -> float:
        return float(_progress(self.stations, self.view)[-1])

    def views(self, count: int) -> list[Viewpoint]:
        """At an even pace. A closed route loops seamlessly; an open one starts and stops gently."""
        shares = np.linspace(0, 1, count, endpoint=not self.closed)
        if not self.closed:
            speeds = np.clip(np.minimum(shares, 1 - shares) / 0.1, 1e-6, 1)
            shares = np.cumsum(speeds) / speeds.sum()
        stations = _at(self.stations, self.view, shares * self.length)
        heading, pitch = stations[:, 3], stations[:, 4].clip(-1.55, 1.55)
        ahead = np.column_stack([np.cos(heading), np.sin(heading), np.tan(pitch)])
        ahead *= self.view.distance * np.cos(pitch)[:, None]
        axes = _level_axes(self.view)
        return [
            replace(self.view, eye=eye, target=eye + step)
            for eye, step in zip(stations[:, :3] @ axes, ahead @ axes, strict=True)
        ]


def along(cameras: Sequence[Camera], view: Viewpoint) -> Route:
    """Past the training cameras, without the shake of the hand that held them."""
    stations = _stations([from_camera(camera, view.up) for camera in cameras], view)
    # A wide lens is trained as several views from one place.
    moved = np.linalg.norm(np.diff(stations[:, :3], axis=0), axis=1) > 1e-5 * view.distance
    stations = stations[np.r_[True, moved]] if moved.any() else stations
    as_taken, toured = _unwrapped(stations), _unwrapped(_nearest_first(stations, view))
    shuffled = _progress(as_taken, view)[-1] > 2.5 * _progress(toured, view)[-1]
    stations = toured if shuffled else as_taken
    even = _at(stations, view, np.arange(0, _progress(stations, view)[-1] + _STEP, _STEP))
    return Route(gaussian_filter1d(even, _SMOOTHING / _STEP, axis=0, mode="nearest"), view, False)


def subject_of(cameras: Sequence[Camera], view: Viewpoint) -> np.ndarray | None:
    """The point that most of the cameras look at, if there is one."""
    views = [from_camera(camera, view.up) for camera in cameras]
    eyes = np.array([each.eye for each in views])
    ahead = np.array([each.target for each in views]) - eyes
    across = np.eye(3) - ahead[:, :, None] * ahead[:, None, :]
    # Parallel axes meet nowhere, so the first view's target has a small say.
    point = np.linalg.solve(
        across.mean(axis=0) + 0.005 * np.eye(3),
        (across @ eyes[..., None]).mean(axis=0)[:, 0] + 0.005 * view.target,
    )
    towards = point - eyes
    facing = (towards * ahead).sum(axis=1) > math.cos(0.6) * np.linalg.norm(towards, axis=1)
    return point if facing.mean() > 0.7 else None


def around(scene: Gaussians, cameras: Sequence[Camera], view: Viewpoint) -> Route:
    """A turn about the subject, or only across the side from which it was seen.

    It keeps to the cameras' distance and height on each side, since a scene is only right there.
    """
    target = subject_of(cameras, view) if cameras else None
    if target is None:
        target, eyes = view.target, _good_places(scene, view)
    else:
        eyes = np.array([camera.position.tolist() for camera in cameras])
    axes = _level_axes(view)
    x, y, heights = ((eyes - target) @ axes.T).T
    bearings, radii = np.arctan2(y, x), np.hypot(x, y)

    ordered = np.sort(bearings)
    gaps = np.diff(ordered, append=ordered[0] + 2 * math.pi)
    phases = np.linspace(0, 2 * math.pi, 361)
    closed = gaps.max() < _WIDEST_GAP
    if closed:
        east, north, _ = axes @ (view.eye - target)
        turns = math.atan2(north, east) + phases
    else:
        half = math.pi - gaps.max() / 2
        middle = ordered[(gaps.argmax() + 1) % len(ordered)] + half
        turns = middle + max(0.9 * half, 0.1) * np.linspace(-1, 1, len(phases))
    weights = np.exp(8 * (np.cos(turns[:, None] - bearings) - 1))
    radius, height = (weights @ each / weights.sum(axis=1) for each in (radii, heights))
    places = np.column_stack([radius * np.cos(turns), radius * np.sin(turns), height])
    views = [replace(view, eye=eye, target=target) for eye in target + places @ axes]
    clear = _clear_stretch(scene, views, closed)
    return Route(_unwrapped(_stations(clear, view)), view, closed and len(clear) == len(views))


def _clear_stretch(scene: Gaussians, views: list[Viewpoint], closed: bool) -> list[Viewpoint]:
    """The longest part of a route that does not pass through a tree or behind a wall."""
    scores = np.array([score for score, _ in judge(scene, views[::_JUDGED_STRIDE])])
    good = scores >= _IN_SIGHT * np.median(scores)
    if good.all():
        return views
    if closed:  # the stretch may run on past the end
        views, good = views[:-1] + views, np.r_[good[:-1], good]
    starts, stops = np.flatnonzero(np.diff(np.r_[0, good, 0])).reshape(-1, 2).T
    longest = (stops - starts).argmax()
    return views[starts[longest] * _JUDGED_STRIDE : (stops[longest] - 1) * _JUDGED_STRIDE + 1]


def _good_places(scene: Gaussians, view: Viewpoint) -> np.ndarray:
    """The view's eye turned about its target, either way while the scene stays in sight."""
    turns = Rotation.from_rotvec(np.outer(np.arange(_SECTORS) * 2 * math.pi / _SECTORS, view.up))
    eyes = view.target + turns.apply(view.eye - view.target)
    scores = np.array([score for score, _ in judge(scene, [replace(view, eye=e) for e in eyes])])
    good = scores >= _IN_SIGHT * scores[0]
    return eyes[np.logical_and.accumulate(good) | np.logical_and.accumulate(good[::-1])[::-1]]


def _level_axes(view: Viewpoint) -> np.ndarray:
    return Rotation.align_vectors([0, 0, 1], view.up)[0].as_matrix()


def _stations(views: Sequence[Viewpoint], first: Viewpoint) -> np.ndarray:
    axes = _level_axes(first)
    x, y, z = axes @ np.array([view.target - view.eye for view in views]).T
    eyes = np.array([view.eye for view in views]) @ axes.T
    return np.column_stack([eyes, np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])


def _unwrapped(stations: np.ndarray) -> np.ndarray:
    return np.column_stack([stations[:, :3], np.unwrap(stations[:, 3]), stations[:, 4]])


def _sweeps(steps: np.ndarray, view: Viewpoint) -> np.ndarray:
    """About how far each step [N, 5] moves the image."""
    return np.linalg.norm(steps / [*[view.distance] * 3, 1, 1], axis=1)


def _progress(stations: np.ndarray, view: Viewpoint) -> np.ndarray:
    return np.r_[0, _sweeps(np.diff(stations, axis=0), view).cumsum()]


def _at(stations: np.ndarray, view: Viewpoint, places: np.ndarray) -> np.ndarray:
    progress = _progress(stations, view)
    return np.column_stack([np.interp(places, progress, column) for column in stations.T])


def _nearest_first(stations: np.ndarray, view: Viewpoint) -> np.ndarray:
    """The stations in an order that always goes to the nearest one left."""
    order, left = [0], np.arange(1, len(stations))
    while len(left):
        steps = stations[left] - stations[order[-1]]
        steps[:, 3] = (steps[:, 3] + math.pi) % (2 * math.pi) - math.pi
        nearest = _sweeps(steps, view).argmin()
        order.append(int(left[nearest]))
        left = np.delete(left, nearest)
    return stations[order]
