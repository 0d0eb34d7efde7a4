"""The 3D space of a viser page, in which the camera moves and outlines are drawn."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field

import numpy as np
from viser import ClientHandle, SceneApi, SceneNodeHandle

from aa_gaussians.export.box import Box
from aa_gaussians.viewing.framing import Viewpoint
from aa_gaussians.viewing.painters import aspect_of

_EDGE_WALK = [0, 1, 3, 2, 0, 4, 5, 1, 5, 7, 3, 7, 6, 2, 6, 4]
"""Corners of a box, a bit to an axis, in an order that runs along all twelve edges."""


@dataclass
class Stage:
    """A scene's point p is at scale * (p - origin). viser's camera moves at a fixed speed, and has
    fixed limits, so each scene is presented to it at a size that suits them."""

    nodes: SceneApi
    origin: np.ndarray
    scale: float
    _angles: dict[int, tuple[Viewpoint, float]] = field(default_factory=dict)  # for each page
    _outlined: np.ndarray | None = None
    _outline: SceneNodeHandle | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def from_scene(self, points: np.ndarray) -> np.ndarray:
        return self.scale * (points - self.origin)

    def to_scene(self, points: np.ndarray) -> np.ndarray:
        return points / self.scale + self.origin

    def place(self, client: ClientHandle, view: Viewpoint) -> None:
        with client.atomic():
            client.camera.position = self.from_scene(view.eye)
            client.camera.look_at = self.from_scene(view.target)
            client.camera.up_direction = view.up
            self._set_angle(client, view)

    def fit_window(self, client: ClientHandle) -> None:
        """Keep the scene whole as the window changes shape, unless the user has set the angle."""
        if client.client_id not in self._angles:  # its first view failed
            return
        view, angle = self._angles[client.client_id]
        untouched = math.isclose(client.camera.fov, angle, rel_tol=1e-4)
        if untouched and view.vertical_angle(aspect_of(client)) != angle:
            self._set_angle(client, view)

    def _set_angle(self, client: ClientHandle, view: Viewpoint) -> None:
        client.camera.fov = angle = view.vertical_angle(aspect_of(client))
        self._angles[client.client_id] = view, angle

    def outline(self, box: Box | None) -> None:
        """Show this box's edges, or none."""
        with self._lock:
            if box is None:
                if self._outline is not None:
                    self._outline.remove()
                self._outline = self._outlined = None
                return
            centre, size, turn = (part.numpy() for part in (box.centre, box.size, box.turn))
            signs = (np.array(_EDGE_WALK)[:, None] >> np.arange(3) & 1) - 0.5
            corners = self.from_scene(centre + (signs * size) @ turn.T)
            if self._outlined is None or not np.array_equal(corners, self._outlined):
                self._outlined = corners
                # viser 0.2.7 has no straight lines, but this spline has a point at each corner.
                self._outline = self.nodes.add_spline_catmull_rom(
                    "/crop_box", corners, line_width=2, color=(255, 170, 0), segments=15
                )
