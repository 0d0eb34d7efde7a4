"""Real lenses, and the pinhole views that training resamples their photos into."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import cv2
import numpy as np

from aa_gaussians.camera import Projection

# Rows are a face's axes in the lens's frame: front, right, left, down, up, back.
_CUBE = np.array(
    [
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        [[0, 0, -1], [0, 1, 0], [1, 0, 0]],
        [[0, 0, 1], [0, 1, 0], [-1, 0, 0]],
        [[1, 0, 0], [0, 0, -1], [0, 1, 0]],
        [[1, 0, 0], [0, 0, 1], [0, -1, 0]],
        [[-1, 0, 0], [0, 1, 0], [0, 0, -1]],
    ],
    np.float32,
)
_WIDEST_FACE = math.tan(math.radians(60))
"""A fisheye that sees no further off its axis than this becomes a single view."""
_NARROWEST_FACE = 16
"""Pixels. A thinner strip is not worth a training step."""


@dataclass(frozen=True)
class Lens:
    """Intrinsics with the conventions of `Camera`, plus distortion of its (u, v) coordinates."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    projection: Projection = "pinhole"
    radial: tuple[float, ...] = ()  # coefficients of r^2, r^4, ...
    tangential: tuple[float, float] = (0.0, 0.0)  # OpenCV's p1, p2
    image_circle: float | None = None  # a fisheye's radius in pixels
    rational: tuple[float, ...] = ()  # those of a polynomial that divides the radial one

    @property
    def is_ideal(self) -> bool:
        terms = self.radial + self.tangential + self.rational
        return self.projection == "pinhole" and not any(terms)

    @staticmethod
    def panorama(width: int, height: int) -> Lens:
        """The whole sphere, with longitude across and latitude down."""
        fx, fy = width / math.tau, height / math.pi
        return Lens(width, height, fx, fy, width / 2, height / 2, "equirectangular")

    def radial_polynomial(self) -> tuple[float, ...]:
        """Four coefficients of r^2 to r^8. For a rational lens, the best fit within the photo."""
        if not any(self.rational):
            return (*self.radial, 0.0, 0.0, 0.0, 0.0)[:4]
        across, down = max(self.cx, self.width - self.cx), max(self.cy, self.height - self.cy)
        corner = math.hypot(across / self.fx, down / self.fy)
        r = np.linspace(0, min(2 * corner, 0.99 * math.sqrt(self._fold())), 256)
        r = r[r * (1 + self._bend(r * r)) <= corner]
        terms = r[:, None] ** np.array([3, 5, 7, 9])
        return tuple(np.linalg.lstsq(terms, r * self._bend(r * r), rcond=None)[0].tolist())

    def resized(self, width: int, height: int, x_ratio: float, y_ratio: float) -> Lens:
        return replace(
            self,
            width=width,
            height=height,
            fx=self.fx * x_ratio,
            fy=self.fy * y_ratio,
            cx=self.cx * x_ratio,
            cy=self.cy * y_ratio,
            image_circle=self.image_circle and self.image_circle * x_ratio,
        )

    def project(
        self, x: np.ndarray, y: np.ndarray, z: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The pixel coordinates of rays, and which of them the photo shows."""
        if self.projection == "equirectangular":
            u, v, seen = np.arctan2(x, z), np.arctan2(y, np.hypot(x, z)), np.ones(1, bool)
        elif self.projection == "fisheye":
            radius = np.maximum(np.hypot(x, y), 1e-9)
            angle = np.arctan2(radius, z)
            u, v, seen = self._distort(x * angle / radius, y * angle / radius)
            if self.image_circle is None:
                seen = seen & (z > 0)  # a circular fisheye's black surround may start here
        else:
            u, v, seen = self._distort(x / z, y / z)
        column, row = u * self.fx + self.cx, v * self.fy + self.cy
        inside = (column >= 0) & (column <= self.width) & (row >= 0) & (row <= self.height)
        if self.image_circle is not None:
            inside &= np.hypot(column - self.cx, row - self.cy) <= self.image_circle
        return column, row, seen & inside

    def _distort(self, u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        r2 = u * u + v * v
        gain = self._bend(r2)
        p1, p2 = self.tangential
        gain += 1 + 2 * p1 * v + 2 * p2 * u
        return u * gain + p2 * r2, v * gain + p1 * r2, r2 < self._fold()

    def _bend(self, r2: np.ndarray) -> np.ndarray:
        """The share of its radius by which a point moves outward."""
        above = _power_series(self.radial, r2)
        if not any(self.rational):
            return above
        below = _power_series(self.rational, r2)
        return (above - below) / (1 + below)

    def _fold(self) -> float:
        """The r^2 beyond which the distortion turns back, and maps unseen rays into the photo."""
        above, below = (1.0, *self.radial), (1.0, *self.rational)
        slope = np.zeros(len(above) + len(below) - 1)  # of r * above / below, times below^2
        for (m, a), (n, b) in product(enumerate(above), enumerate(below)):
            slope[m + n] += (2 * (m - n) + 1) * a * b
        roots = np.concatenate([np.roots(slope[::-1]), np.roots(below[::-1])])
        return float(min(roots.real[(roots.imag == 0) & (roots.real > 0)], default=math.inf))


def _power_series(coefficients: tuple[float, ...], x: np.ndarray) -> np.ndarray:
    """c0 x + c1 x^2 + ..."""
    total = np.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = (total + coefficient) * x
    return total


@dataclass(frozen=True)
class Face:
    """An ideal pinhole that shares a lens's centre."""

    pinhole: Lens
    side: int = 0  # of the cube around the lens

    @property
    def rotation(self) -> np.ndarray:
        """From the lens's axes to this face's, [3, 3]."""
        return _CUBE[self.side]


@lru_cache(maxsize=64)
def faces_of(lens: Lens) -> tuple[Face, ...]:
    """Pinhole views that cover what the lens sees, as sharp as the middle of its photos."""
    if lens.is_ideal:
        return (Face(lens),)
    if lens.projection == "pinhole":
        return (Face(_undistorted(lens)),)
    front = _cube_face(lens, 0, _WIDEST_FACE)
    if front and lens.projection == "fisheye":
        view = front.pinhole
        reach = max(view.cx, view.cy, view.width - view.cx, view.height - view.cy)
        if reach < _WIDEST_FACE * view.fx - 1:
            return (front,)
    return tuple(face for side in range(6) if (face := _cube_face(lens, side, 1.0)))


@lru_cache(maxsize=6)
def source_pixels(lens: Lens, face: Face) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """For `cv2.remap`: where each pixel of `face` lies in the photo; and a mask, if any do not."""
    view = face.pinhole
    u = (np.arange(view.width, dtype=np.float32) + 0.5 - view.cx) / view.fx
    v = (np.arange(view.height, dtype=np.float32) + 0.5 - view.cy) / view.fy
    column, row, seen = _project_grid(lens, face.side, u, v)
    return column - 0.5, row - 0.5, None if seen.all() else seen


def _project_grid(
    lens: Lens, side: int, u: np.ndarray, v: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    along = (u[None, :], v[:, None], np.ones((1, 1), u.dtype))
    # Each axis of the lens is plus or minus one axis of the face, so nothing is [H, W] until used.
    x, y, z = (axis.sum() * along[np.abs(axis).argmax()] for axis in _CUBE[side].T)
    column, row, seen = np.broadcast_arrays(*lens.project(x, y, z))
    return column, row, seen


def _cube_face(lens: Lens, side: int, half_width: float) -> Face | None:
    """One side of the cube, cropped to what the lens sees of it."""
    focal = max(lens.fx, lens.fy)
    ticks = np.linspace(-half_width, half_width, 65)
    seen = _project_grid(lens, side, ticks, ticks)[2]
    if not seen.any():
        return None
    u, v = ticks[seen.any(axis=0)], ticks[seen.any(axis=1)]
    width, height = (math.ceil(float(np.ptp(span)) * focal) for span in (u, v))
    if min(width, height) < _NARROWEST_FACE:
        return None
    return Face(Lens(width, height, focal, focal, float(-u[0] * focal), float(-v[0] * focal)), side)


def _undistorted(lens: Lens) -> Lens:
    """The largest pinhole of the same focal length that lies wholly within the photo."""
    along = np.linspace(0, 1, 33)
    edges = [(0 * along, along), (0 * along + 1, along), (along, 0 * along), (along, 0 * along + 1)]
    pixels = np.stack([np.column_stack(edge) for edge in edges]) * (lens.width, lens.height)
    K = np.array([[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]])
    # OpenCV has three radial terms. With more, `source_pixels` masks whatever falls outside.
    k1, k2, k3 = (*lens.radial, 0.0, 0.0, 0.0)[:3]
    coefficients = np.array([k1, k2, *lens.tangential, k3, *lens.rational])
    ideal = cv2.undistortPoints(pixels.reshape(-1, 1, 2), K, coefficients, P=K).reshape(4, -1, 2)
    # A lens that bends strongly has corners where the inversion runs away.
    ideal = ideal.clip(np.array([-0.25, -0.25]) * pixels.max(), 1.25 * pixels.max(axis=(0, 1)))
    left, right = math.ceil(ideal[0, :, 0].max()), math.floor(ideal[1, :, 0].min())
    top, bottom = math.ceil(ideal[2, :, 1].max()), math.floor(ideal[3, :, 1].min())
    return Lens(right - left, bottom - top, lens.fx, lens.fy, lens.cx - left, lens.cy - top)
